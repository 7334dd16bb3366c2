//! The encoding tables, in `encodings/`. `cargo xtask encodings` writes them from LLVM 22's.
//!
//! A line that starts with `#` is a comment. Any other holds, in order:
//!
//! 1. The bits, highest first: `0` and `1` are fixed, `-` is ignored, and a letter belongs to that field.
//! 2. The slots that can issue the instruction or, for half a duplex, its group.
//! 3. Its [`Class`].
//! 4. The first version that has it (68 for anything older).
//! 5. The syntax. `{Rs}` is a register of file R numbered by field `s`, and `{RRs}` a pair; the files are R, P, M, C,
//!    V and Q, with N and O for a scalar or vector that this packet produces. `{is2x}` is an immediate from field `i`:
//!    **s**igned, **u**nsigned or **r**elative to the packet, shifted left by 2, and e**x**tendable.

use std::sync::LazyLock;

/// What an instruction needs besides a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// `-`: nothing.
    Scalar,
    /// `extended`: an extender; without one, the same bits may mean a GP-relative access.
    Extended,
    /// `solo`: the packet to itself.
    Solo,
    /// An HMX instruction, which the tables do not hold.
    Hmx,
    /// `ieee`: HVX's optional IEEE unit.
    Ieee,
    /// Any other word: HVX units.
    Hvx {
        /// The sets of units that would do, as masks.
        units: &'static [u8],
        /// Whether it reads its vector operands a packet early.
        early: bool,
        /// Whether it takes both multipliers on v68.
        wide_on_v68: bool,
    },
}

// HVX's four units, as bits of a mask.
const SHIFT: u8 = 1;
const PERMUTE: u8 = 2;
const MULTIPLY0: u8 = 4;
const MULTIPLY1: u8 = 8;

impl Class {
    /// Reads the column of an encoding table that says what an instruction needs to issue. For HVX, `units` lists the
    /// alternatives, each a mask of functional units that are taken together. An instruction that is `early` reads its
    /// vector operands a packet early, and so stalls if the packet before wrote them.
    fn parse(name: &str) -> Self {
        let (units, early): (&[u8], _) = match name {
            "-" => return Self::Scalar,
            "extended" => return Self::Extended,
            "solo" => return Self::Solo,
            "ieee" => return Self::Ieee,
            "free" => (&[0], false),
            "alu" | "mem" => (&[SHIFT, PERMUTE, MULTIPLY0, MULTIPLY1], false),
            "alu2" | "mem2" => (&[SHIFT | PERMUTE, MULTIPLY0 | MULTIPLY1], false),
            // The V79 manual lets the permute unit do any shift. LLVM lets it do only those of `shiftperm`, and no device
            // has shown more, so the stricter reading holds.
            "shift" => (&[SHIFT], true),
            "shiftperm" => (&[SHIFT, PERMUTE], true),
            "perm" | "unaligned" => (&[PERMUTE], true),
            "perm2" => (&[SHIFT | PERMUTE], true),
            "mpy" | "mpywide" => (&[MULTIPLY0, MULTIPLY1], true),
            "mpylate" => (&[MULTIPLY0, MULTIPLY1], false),
            "mpy2" => (&[MULTIPLY0 | MULTIPLY1], true),
            "shiftmpy" => (&[SHIFT | MULTIPLY0, SHIFT | MULTIPLY1, PERMUTE | MULTIPLY0, PERMUTE | MULTIPLY1], true),
            "all" => (&[SHIFT | PERMUTE | MULTIPLY0 | MULTIPLY1], true),
            _ => panic!("the encoding tables have an unknown class, {name}"),
        };
        Self::Hvx { units, early, wide_on_v68: name == "mpywide" }
    }

    /// The sets of HVX units that would do.
    pub fn units(self, arch: crate::Arch) -> &'static [u8] {
        match self {
            Self::Hvx { wide_on_v68: true, .. } if arch == crate::Arch::V68 => &[MULTIPLY0 | MULTIPLY1],
            Self::Hvx { units, .. } => units,
            _ => &[0],
        }
    }
}

/// One line of a table.
#[derive(Debug)]
pub struct Encoding {
    /// A word is this instruction if it has the bits of `fixed` wherever `mask` is set.
    mask: u32,
    fixed: u32,
    bits: &'static str,
    pub slots: &'static str,
    pub class: Class,
    pub since: u32,
    pub syntax: &'static str,
}

impl Encoding {
    /// Reads a line of an encoding table: the bits, highest first (`0` and `1` are fixed, and letters belong to fields),
    /// the issue slots, the class, the first version that has the instruction, and its syntax.
    fn parse(line: &'static str) -> Self {
        let mut rest = line;
        let [bits, slots, class, since] = std::array::from_fn(|_| {
            let (column, tail) = rest.split_once(' ').expect("a table line has five columns");
            rest = tail.trim_start();
            column
        });
        let collect = |wanted: &[u8]| bits.bytes().fold(0, |mask, bit| mask << 1 | u32::from(wanted.contains(&bit)));
        let since = since.parse().expect("a table's version is a number");
        Self {
            mask: collect(b"01"),
            fixed: collect(b"1"),
            bits,
            slots,
            class: Class::parse(class),
            since,
            syntax: rest,
        }
    }

    /// The value and width of a field of `word`; the width is 0 if there is no such field.
    pub fn field(&self, letter: u8, word: u32) -> (u32, u32) {
        let positions = (0..self.bits.len()).rev().zip(self.bits.bytes()).filter(|&(_, bit)| bit == letter);
        positions.fold((0, 0), |(value, width), (position, _)| (value << 1 | word >> position & 1, width + 1))
    }
}

fn parse_table(table: &'static str) -> impl Iterator<Item = Encoding> {
    table.lines().filter(|line| !line.starts_with('#')).map(Encoding::parse)
}

/// By their top four bits, which are always fixed.
static WORDS: LazyLock<[Vec<Encoding>; 16]> = LazyLock::new(|| {
    let tables = [
        include_str!("encodings/alu.txt"),
        include_str!("encodings/control.txt"),
        include_str!("encodings/memory.txt"),
        include_str!("encodings/multiply.txt"),
        include_str!("encodings/hvx.txt"),
        include_str!("encodings/hvx-memory.txt"),
    ];
    let mut classes: [Vec<Encoding>; 16] = Default::default();
    for encoding in tables.into_iter().flat_map(parse_table) {
        classes[encoding.fixed as usize >> 28].push(encoding);
    }
    classes
});

static HALVES: LazyLock<Vec<Encoding>> = LazyLock::new(|| parse_table(include_str!("encodings/duplex.txt")).collect());

/// The encoding of a whole word, which follows an extender if `extended`.
pub fn word(word: u32, extended: bool) -> Option<&'static Encoding> {
    let matches = WORDS[word as usize >> 28].iter().filter(|encoding| word & encoding.mask == encoding.fixed);
    // The most specific line wins. Of two with the same bits, the extender decides.
    matches.max_by_key(|encoding| (encoding.mask.count_ones(), (encoding.class == Class::Extended) == extended))
}

/// The encoding of half a duplex.
pub fn half(bits: u32, group: &str) -> Option<&'static Encoding> {
    HALVES.iter().find(|encoding| bits & encoding.mask == encoding.fixed && encoding.slots == group)
}
