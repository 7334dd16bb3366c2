//! From a packet's words to assembly text.

mod table;

use crate::CodeError;
use std::fmt;
pub(crate) use table::Class;
use table::Encoding;

/// The most words in a packet.
pub(crate) const MOST_WORDS: usize = 4;

/// Bits 15:14 of a word, which say where it stands in its packet.
mod parse {
    /// The last word, which holds two short instructions.
    pub const DUPLEX: u32 = 0;
    /// In the first word, the packet ends hardware loop 0. In the second, it ends loop 1.
    pub const END_OF_LOOP: u32 = 2;
    pub const LAST: u32 = 3;
}

pub(crate) const SLOT_0: u8 = 1;
pub(crate) const SLOT_1: u8 = 2;

/// An *extender* is a word that gives the next instruction's immediate all but this many low bits.
const UNEXTENDED_BITS: u32 = 6;

/// Every HMX instruction has one of these two values in the bits of that mask.
const HMX_MAJOR_OPCODES: [u32; 2] = [0x9200_0000, 0xA6E0_0000];
const MAJOR_OPCODE_MASK: u32 = 0xFFE0_0000;

/// The groups of a duplex's high (slot 1) and low (slot 0) halves, by its class bits.
#[rustfmt::skip]
const DUPLEXES: [[&str; 2]; 15] = [
    ["L1", "L1"], ["L1", "L2"], ["L2", "L2"], ["A", "A"], ["A", "L1"], ["A", "L2"], ["A", "S1"], ["A", "S2"],
    ["L1", "S1"], ["L2", "S1"], ["S1", "S1"], ["S1", "S2"], ["L1", "S2"], ["L2", "S2"], ["S2", "S2"],
];

/// An instruction, or half a duplex.
#[derive(Clone, Debug)]
pub(crate) struct Instruction {
    pub address: u32,
    pub word: u32,
    pub text: String,
    /// The slots that can issue it, as a mask.
    pub slots: u8,
    pub class: Class,
    /// The first version that has it.
    pub since: u32,
    /// What a `.new` operand that points here means, by the operand's low bit.
    produces: [Option<String>; 2],
}

/// A packet as assembly text. It displays as `{ first; second }:endloop0`.
#[derive(Clone, Debug)]
pub struct Disassembly {
    pub(crate) pc: u32,
    pub(crate) instructions: Vec<Instruction>,
    pub(crate) ends_loop: [bool; 2],
    words: usize,
}

impl Disassembly {
    /// How many words the packet takes.
    pub fn words(&self) -> usize {
        self.words
    }

    /// Whether it is the last of hardware loop 0, and of loop 1.
    pub fn ends_loop(&self) -> [bool; 2] {
        self.ends_loop
    }

    /// Each instruction's text, with extenders folded in, decimal numbers and absolute branch targets.
    pub fn instructions(&self) -> impl Iterator<Item = &str> {
        self.instructions.iter().map(|instruction| instruction.text.as_str())
    }

    /// For each of those, the first version that has it, or 68 for anything older. That of HMX's is not known here, and is 0.
    pub fn versions(&self) -> impl Iterator<Item = u32> {
        self.instructions.iter().map(|instruction| instruction.since)
    }
}

impl fmt::Display for Disassembly {
    /// Writes the packet as assembly, with a suffix for the hardware loops that it ends.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{{ {} }}", self.instructions().collect::<Vec<_>>().join("; "))?;
        f.write_str(match self.ends_loop {
            [false, false] => "",
            [true, false] => ":endloop0",
            [false, true] => ":endloop1",
            [true, true] => ":endloop01",
        })
    }
}

/// Disassembles the packet that starts at `words[0]`, whose address is `pc`. HMX instructions come out as `hmx(word)`.
pub fn disassemble(words: &[u32], pc: u32) -> Result<Disassembly, CodeError> {
    let end = words.iter().position(|&word| ends_packet(word)).map_or(words.len(), |last| last + 1);
    packet(&words[..end.min(MOST_WORDS)], pc)
}

fn parse_bits(word: u32) -> u32 {
    word >> 14 & 3
}

pub(crate) fn ends_packet(word: u32) -> bool {
    matches!(parse_bits(word), parse::DUPLEX | parse::LAST)
}

pub(crate) fn illegal<T>(reason: impl Into<String>) -> Result<T, CodeError> {
    Err(CodeError::IllegalPacket(reason.into()))
}

/// Disassembles `words`, which must be exactly one packet, at address `pc`.
///
/// Two parse bits in each word mark the end of the packet or of a hardware loop. A word is an instruction, a duplex (two
/// short instructions), or an extender (the high bits of the next instruction's immediate). The tables lack HMX's
/// instructions, which are kept as raw words.
pub(crate) fn packet(words: &[u32], pc: u32) -> Result<Disassembly, CodeError> {
    if !words.last().copied().is_some_and(ends_packet) {
        return illegal("it does not end within four words");
    }
    let ends_loop = [0, 1].map(|n| words.get(n).is_some_and(|&word| parse_bits(word) == parse::END_OF_LOOP));
    let mut packet = Disassembly { pc, instructions: Vec::new(), ends_loop, words: words.len() };
    let mut extender = None;
    for (index, &word) in words.iter().enumerate() {
        let address = pc.wrapping_add(4 * index as u32);
        let unknown = || CodeError::Unknown { address, word };
        let blank = Instruction {
            address,
            word,
            text: String::new(),
            slots: SLOT_0 | SLOT_1,
            class: Class::Hmx,
            since: 0,
            produces: [None, None],
        };
        if parse_bits(word) == parse::DUPLEX {
            // Its class is in bits 31:29 and 13, beside the two halves of 13 bits.
            let class = word >> 29 << 1 | word >> 13 & 1;
            let groups = DUPLEXES.get(class as usize).ok_or_else(unknown)?;
            for (group, bits, slots) in [(groups[0], word >> 16, SLOT_1), (groups[1], word, SLOT_0)] {
                let encoding = table::half(bits, group).ok_or_else(unknown)?;
                let low_only = ["jumpr", "return", "allocframe("].iter().any(|name| encoding.syntax.contains(name));
                let slots = if low_only { SLOT_0 } else { slots };
                packet.push(Instruction { slots, ..blank.clone() }, encoding, bits, extender.take())?;
            }
        } else if word >> 28 == 0 && extender.is_none() {
            // An extender has 0 in its top four bits, and its 26 bits on both sides of the parse bits.
            extender = Some((word >> 16 << 14 | word & 0x3FFF) << UNEXTENDED_BITS);
        } else if let Some(encoding) = table::word(word, extender.is_some()) {
            // The table lists the issue slots as digits.
            let slots = encoding.slots.bytes().fold(0, |mask, digit| mask | 1 << (digit - b'0'));
            packet.push(Instruction { slots, ..blank }, encoding, word, extender.take())?;
        } else if HMX_MAJOR_OPCODES.contains(&(word & MAJOR_OPCODE_MASK)) && extender.is_none() {
            packet.instructions.push(Instruction { text: format!("hmx({word:#010x})"), ..blank });
        } else {
            return Err(unknown());
        }
    }
    if extender.is_some() { illegal("it ends with an extender") } else { Ok(packet) }
}

impl Disassembly {
    /// Appends `instruction`, with the text that `encoding` gives to `bits`. `extender` has the high bits of its immediate,
    /// if an extender word came before it.
    ///
    /// In the syntax, `{is2x}` is an immediate from field `i`: signed (or `u`nsigned, or `r`elative to the packet), shifted
    /// left by 2, and extendable. `{Rs}` is the register of file R that field `s` numbers. The files N and O are a scalar
    /// and a vector that an earlier instruction of this packet produces.
    fn push(
        &mut self,
        mut instruction: Instruction,
        encoding: &Encoding,
        bits: u32,
        mut extender: Option<u32>,
    ) -> Result<(), CodeError> {
        let text = &mut instruction.text;
        // Copy the syntax, and fill in each operand in braces. `table.rs` explains their notation.
        let mut rest = encoding.syntax;
        while let Some((literal, tail)) = rest.split_once('{') {
            let (operand, tail) = tail.split_once('}').expect("a table's braces are balanced");
            rest = tail;
            text.push_str(literal);
            if let [letter @ (b'i' | b'j'), kind, shift, extendable @ ..] = operand.as_bytes() {
                let (field, width) = encoding.field(*letter, bits);
                let shift = shift - b'0';
                let value = match extender.take_if(|_| !extendable.is_empty()) {
                    // An extended immediate is not scaled.
                    Some(high) => high | field & ((1 << UNEXTENDED_BITS) - 1),
                    None if *kind == b'u' => field << shift,
                    None => (sign_extend(field, width) << shift) as u32,
                };
                text.push_str(&match kind {
                    b'r' => self.pc.wrapping_add(value).to_string(),
                    b's' => (value as i32).to_string(),
                    _ => value.to_string(),
                });
                continue;
            }
            let file = &operand[..operand.len() - 1];
            let letter = operand.as_bytes()[operand.len() - 1];
            let (field, width) = encoding.field(letter, bits);
            let name = match file {
                "N" | "O" => self.producer(field, file == "O")?,
                _ => register_name(file, field, width),
            };

            // Results have the letter `d`, or `x` or `y` if they are read too. A later `.new` operand may mean one of them.
            let produces = &mut instruction.produces;
            match (file, letter) {
                ("R" | "V", b'd') => produces[0] = Some(name.clone()),
                ("V", b'y') => produces[1] = Some(name.clone()),
                ("R" | "V", b'x' | b'y') if produces[0].is_none() => produces[0] = Some(name.clone()),
                ("VV", b'd' | b'x') => *produces = [field, field ^ 1].map(|n| Some(format!("v{n}"))),
                _ => {}
            }
            text.push_str(&name);
        }
        text.push_str(rest);
        if text.contains("vgather") {
            instruction.produces[0] = Some("vtmp".into());
        }
        if extender.is_some() {
            return illegal(format!("`{text}` cannot take an extender"));
        }
        self.instructions.push(Instruction { class: encoding.class, since: encoding.since, ..instruction });
        Ok(())
    }

    /// The register that a `.new` operand means: a result of the instruction `field / 2` back in the packet, counting only
    /// HVX ones if it is a `vector`. The low bit of `field` chooses between that instruction's two results.
    fn producer(&self, field: u32, vector: bool) -> Result<String, CodeError> {
        let is_hvx = |instruction: &&Instruction| matches!(instruction.class, Class::Hvx { .. } | Class::Ieee);
        let mut earlier = self.instructions.iter().rev().filter(|instruction| !vector || is_hvx(instruction));
        let producer = (field as usize / 2).checked_sub(1).and_then(|back| earlier.nth(back));
        match producer.and_then(|producer| producer.produces[field as usize % 2].clone()) {
            Some(name) if name.starts_with('v') == vector => Ok(name),
            _ => illegal("a .new operand has no producer"),
        }
    }
}

fn sign_extend(field: u32, width: u32) -> i32 {
    (field << (32 - width)) as i32 >> (32 - width)
}

/// The name of the register that an instruction's `field` of `width` bits numbers, such as `r3` or `v5:4`. `file` is the
/// letter of the register file, doubled for a pair.
fn register_name(file: &str, field: u32, width: u32) -> String {
    // Short fields reach r0 to r7 and r16 to r23.
    let widen = |n: u32| if n < 8 { n } else { n + 8 };
    let letter = file[..1].to_lowercase();
    let low = match (file, width) {
        ("R", 4) => widen(field),
        ("RR", 3) => widen(2 * field),
        ("RR", _) => field & !1,
        _ => field,
    };
    if file.len() == 1 { format!("{letter}{low}") } else { format!("{letter}{}:{low}", low ^ 1) }
}
