//! What coded tiles hold that is no bit of a GGUF block: entries of its book in other forms, and signs that it leaves out.

use crate::tiling::recipe::Derivation;
use fastrpc_idl::books::{TRIT_VECTORS, TRITS_IN_BYTE};
use std::array::from_fn;

/// A block's groups of eight columns.
pub(super) const OCTETS: usize = 32;

/// The eight bits of a block from bit `first` on, with zeros for any that it lacks.
fn bits_from(block: &[u8], first: usize) -> u8 {
    let next = block.get(first / 8 + 1).copied().unwrap_or(0);
    (u16::from_le_bytes([block[first / 8], next]) >> (first % 8)) as u8
}

/// Turns a block's indices into entries of its book, and back.
#[derive(Clone)]
pub(super) struct Indices {
    book: &'static [u16],
    /// For each run, the byte with its index's low bits, and the bit at which the others start.
    places: Vec<(usize, usize)>,
}

impl Indices {
    /// For a block of so many `runs`, each with its `place`.
    pub fn new(book: &'static [u16], runs: usize, place: impl Fn(usize) -> (usize, usize)) -> Self {
        Self { book, places: (0..runs).map(place).collect() }
    }

    fn index(&self, block: &[u8], run: usize) -> usize {
        let (low_byte, high_bits) = self.places[run];
        // A book's length is a power of two.
        usize::from(u16::from_le_bytes([block[low_byte], bits_from(block, high_bits)])) & (self.book.len() - 1)
    }

    fn entry(&self, block: &[u8], run: usize) -> u16 {
        self.book[self.index(block, run)]
    }

    /// Finds `entry` in the code book, and writes its index into a GGUF `block`, as that of the `run` of columns with this
    /// number. The index's high bits there must be clear.
    ///
    /// Tiles that have not been written yet may hold an entry that is not in the book. It counts as the first.
    fn set_entry(&self, block: &mut [u8], run: usize, entry: u16) {
        let (low_byte, high_bits) = self.places[run];
        let index = self.book.binary_search(&entry).unwrap_or(0);
        block[low_byte] = index as u8;
        // The other bits may straddle two bytes.
        let shifted = ((index >> 8) << (high_bits % 8)) as u16;
        block[high_bits / 8..].iter_mut().zip(shifted.to_le_bytes()).for_each(|(byte, bits)| *byte |= bits);
    }
}

/// The last sign of each octet, a bit each. It is the parity of the other seven.
pub(super) struct Parities {
    /// For each octet, the bit at which those start.
    pub first_signs: [usize; OCTETS],
}

impl Derivation for Parities {
    fn bytes(&self) -> usize {
        OCTETS / 8
    }

    fn derive(&self, block: &[u8], derived: &mut [u8]) {
        const SEVEN_SIGNS: u8 = 0x7f;
        let parity = |first: usize| (bits_from(block, first) & SEVEN_SIGNS).count_ones() % 2;
        let all = self.first_signs.iter().rev().fold(0, |all, &first| all << 1 | parity(first));
        derived.copy_from_slice(&all.to_le_bytes());
    }

    fn recover(&self, _: &[u8], _: &mut [u8]) {}
}

/// The entries of some runs under other numbers than GGUF's indices: a *code* in a halfword for each.
pub(super) struct Recoded {
    indices: Indices,
    runs: Vec<usize>,
    /// The code for each of GGUF's indices.
    codes: Vec<u16>,
    entry_of: fn(u16) -> u16,
}

impl Recoded {
    /// Prepares to replace a block's indices into its code book by other numbers, or *codes*, which the DSP decodes more
    /// cheaply. `runs` lists the indices to replace, in the order in which their codes are written. `entry_of` says which
    /// entry a code stands for. Each entry of the book must have a code among `all_codes`, and gets the last.
    pub fn new(
        indices: Indices,
        runs: impl Iterator<Item = usize>,
        all_codes: impl IntoIterator<Item = u16>,
        entry_of: fn(u16) -> u16,
    ) -> Self {
        let mut codes = vec![None; indices.book.len()];
        for code in all_codes {
            if let Ok(index) = indices.book.binary_search(&entry_of(code)) {
                codes[index] = Some(code);
            }
        }
        let codes = codes.into_iter().collect::<Option<_>>().expect("every entry has a code");
        Self { indices, runs: runs.collect(), codes, entry_of }
    }
}

impl Derivation for Recoded {
    fn bytes(&self) -> usize {
        self.runs.len() * size_of::<u16>()
    }

    fn derive(&self, block: &[u8], derived: &mut [u8]) {
        for (&run, code) in self.runs.iter().zip(derived.as_chunks_mut().0) {
            *code = self.codes[self.indices.index(block, run)].to_le_bytes();
        }
    }

    fn recover(&self, derived: &[u8], block: &mut [u8]) {
        for (&run, &code) in self.runs.iter().zip(derived.as_chunks().0) {
            self.indices.set_entry(block, run, (self.entry_of)(u16::from_le_bytes(code)));
        }
    }
}

/// The entries of some parts of 32 columns as base-3 digits, in bytes like TQ1_0's.
///
/// Two entries of eight levels make a word whose bytes have four levels each. A *field* is the same level of each of those bytes.
/// The fields follow one another as the digits of words, five to each.
pub(super) struct Trits {
    pub indices: Indices,
    pub parts: &'static [usize],
}

impl Trits {
    /// What each of a byte's digits counts for.
    const POWERS: [u8; TRITS_IN_BYTE] = [81, 27, 9, 3, 1];
    /// The numbers that five digits can make.
    const NUMBERS: u16 = 243;
    /// The fields of two entries.
    const PAIR_FIELDS: usize = 4;

    /// The vectors that they take in a tile, which are also the words for a row.
    pub fn vectors(&self) -> usize {
        (2 * self.parts.len() * Self::PAIR_FIELDS).div_ceil(TRITS_IN_BYTE)
    }

    /// For each pair of entries, its first field and its first run.
    fn pairs(&self) -> impl Iterator<Item = (usize, usize)> {
        (0..2 * self.parts.len()).map(|pair| (pair * Self::PAIR_FIELDS, 4 * self.parts[pair / 2] + pair % 2 * 2))
    }

    /// One `digit` of a byte, counted from the first. Tripling a fraction of 256 carries its first digit out.
    fn digit(fraction: u8, digit: usize) -> u8 {
        let rest = fraction.wrapping_mul(Self::POWERS[TRITS_IN_BYTE - 1 - digit]);
        ((u16::from(rest) * 3) >> 8) as u8
    }
}

impl Derivation for Trits {
    fn bytes(&self) -> usize {
        4 * self.vectors()
    }

    /// Looks up the code book's entries for the parts of 32 columns that `self.parts` lists, and writes their levels as base-3
    /// digits, five to a byte. A byte holds its digits' number as a fraction of 256.
    ///
    /// An entry has eight levels of two bits, so a pair of entries is a word with four levels in each byte. A `field` is
    /// the same level of all four bytes, and five fields make a word of `derived`.
    fn derive(&self, block: &[u8], derived: &mut [u8]) {
        const LOW_LEVEL_OF_EACH_BYTE: u32 = 0x0303_0303;

        // Add up four bytes' numbers at once. Each stays below 243, so none carries into the next.
        let mut words = [0; TRIT_VECTORS];
        for (first_field, run) in self.pairs() {
            let pair = u32::from(self.indices.entry(block, run)) | u32::from(self.indices.entry(block, run + 1)) << 16;
            for level in 0..Self::PAIR_FIELDS {
                let field = first_field + level;
                let digits = pair >> (2 * level) & LOW_LEVEL_OF_EACH_BYTE;
                words[field / TRITS_IN_BYTE] += digits * u32::from(Self::POWERS[field % TRITS_IN_BYTE]);
            }
        }

        // Rounded up, a fraction is less than a 243rd too large, and so has the number's digits.
        for (fraction, &number) in derived.iter_mut().zip(bytemuck::cast_slice::<u32, u8>(&words)) {
            *fraction = (u16::from(number) * 256).div_ceil(Self::NUMBERS) as u8;
        }
    }

    /// Undoes `derive`: it puts the code book's entries together from their base-3 digits, and writes their indices into
    /// the block.
    ///
    /// An entry has eight levels of two bits, so a pair of entries is a word with four levels in each byte. A `field` is
    /// the same level of all four bytes, and five fields make a word of `derived`.
    fn recover(&self, derived: &[u8], block: &mut [u8]) {
        for (first_field, run) in self.pairs() {
            let mut pair = 0;
            for level in 0..Self::PAIR_FIELDS {
                let field = first_field + level;
                let word = &derived[4 * (field / TRITS_IN_BYTE)..];
                let digits = from_fn(|byte| Self::digit(word[byte], field % TRITS_IN_BYTE));
                pair |= u32::from_le_bytes(digits) << (2 * level);
            }
            self.indices.set_entry(block, run, pair as u16);
            self.indices.set_entry(block, run + 1, (pair >> 16) as u16);
        }
    }
}
