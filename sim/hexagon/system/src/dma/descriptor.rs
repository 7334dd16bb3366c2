//! A descriptor's words: what they ask of the engine, and what it writes back. The rules are those of Qualcomm's model
//! of the engine, `target/hexagon/dma/dma.c` in qualcomm/qemu.

use hexagon_socs::Soc;

use crate::memory::Area;

// The words, by their indices. A 1D descriptor has only the first four.
/// The address of the next descriptor, or 0.
pub(super) const LINK: usize = 0;
pub(super) const CONTROL: usize = 1;
const SOURCE: usize = 2;
const DESTINATION: usize = 3;
const TYPE: usize = 4;
/// The width of a row, below the count of rows. The wide form has only the count's low byte here.
const SHAPE: usize = 5;
/// The source's stride, below the destination's. The wide form has the count's high byte, below the source's stride.
const STRIDES: usize = 6;
/// How far into its row the transfer has come.
const ROW_OFFSET: usize = 7;

/// The bytes before [`CONTROL`], which stay the program's to change.
pub(super) const LINK_BYTES: u32 = 4;
/// The offset of the byte that has [`DONE`].
pub(super) const DONE_BYTE: u32 = 4 * CONTROL as u32 + DONE.ilog2() / 8;

// The fields of `CONTROL`.
/// The length of a 1D transfer, or the destination's stride in the wide form. A wide row's width has the same mask.
const LENGTH: u32 = 0xFF_FFFF;
/// Two bits from here are 0 for a descriptor of four words, and 1 for one of eight.
const SIZE_SHIFT: u32 = 24;
const COMPRESSED: u32 = 3 << 26;
/// The bypass bits of the source and the destination.
const BYPASS: [u32; 2] = [1 << 29, 1 << 28];
const ORDERED: u32 = 1 << 30;
const DONE: u32 = 1 << 31;

// The values of `TYPE`.
const NARROW_TYPE: u32 = 0;
const WIDE_TYPE: u32 = 9;

#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// 1D: just a length.
    Linear,
    /// 2D with 16-bit fields.
    Narrow,
    /// 2D with 24-bit widths and strides.
    Wide,
}

/// A descriptor that the engine accepts.
#[derive(Clone, Copy)]
pub(super) struct Descriptor {
    words: [u32; 8],
    form: Form,
    /// Source, then destination: an index is also "is written".
    pub sides: [Area; 2],
}

fn size_field(control: u32) -> u32 {
    control >> SIZE_SHIFT & 3
}

/// How many words a descriptor with that control word has.
pub(super) fn word_count(control: u32) -> u32 {
    if size_field(control) == 0 { 4 } else { 8 }
}

impl Descriptor {
    /// Reads the words of a DMA descriptor. It is linear (1D), or 2D in the form that the chip has: narrow, with 16-bit
    /// fields, or wide, with 24-bit widths and strides and a count of rows that is split between two words. An error says
    /// what is wrong, as the end of a sentence about the descriptor.
    pub fn decode(words: [u32; 8], soc: &Soc) -> Result<Self, String> {
        let control = words[CONTROL];
        let kind = words[TYPE];
        let form = match (size_field(control), kind) {
            (0, _) => Form::Linear,
            (1, NARROW_TYPE) if !soc.wide_dma => Form::Narrow,
            (1, WIDE_TYPE) if soc.wide_dma => Form::Wide,
            (1, _) => return Err(format!("has type word {kind:#x}, which is not simulated on v{}", soc.version)),
            (size, _) => return Err(format!("has the unknown size field {size}")),
        };

        let width = match form {
            Form::Linear => control & LENGTH,
            Form::Narrow => words[SHAPE] & 0xFFFF,
            Form::Wide => words[SHAPE] & LENGTH,
        };
        let rows = match form {
            Form::Linear => 1,
            Form::Narrow => words[SHAPE] >> 16,
            Form::Wide => words[SHAPE] >> 24 | (words[STRIDES] & 0xFF) << 8,
        };
        // The source's, then the destination's.
        let strides = match form {
            Form::Linear => [width; 2],
            Form::Narrow => [words[STRIDES] & 0xFFFF, words[STRIDES] >> 16],
            Form::Wide => [words[STRIDES] >> 8, control & LENGTH],
        };

        // A stride of 0 stands for the largest, which no row exceeds. The engine checks even a lone row.
        if let Some(stride) = strides.into_iter().find(|&stride| stride != 0 && stride < width) {
            return Err(format!("has rows of {width} bytes, which is more than their stride of {stride}"));
        }
        let side = |address, stride| Area { address, width, rows, stride };
        let sides = [side(words[SOURCE], strides[0]), side(words[DESTINATION], strides[1])];
        match () {
            _ if control & DONE != 0 => Err("already has its done bit set".into()),
            _ if control & COMPRESSED != 0 => Err("asks for compression, which is not simulated".into()),
            _ if words[ROW_OFFSET] != 0 => Err("has a row offset, which is not simulated".into()),
            _ if width == 0 || rows == 0 => Err(format!("is empty: {rows} rows of {width} bytes")),
            _ if rows > 1 && strides.contains(&0) => Err("has a stride of 0, which means the largest stride".into()),
            _ => Ok(Self { words, form, sides }),
        }
    }

    /// Its own size in bytes.
    pub fn size(&self) -> u32 {
        4 * word_count(self.words[CONTROL])
    }

    /// The bytes that it moves.
    pub fn bytes(&self) -> u64 {
        u64::from(self.sides[0].rows) * u64::from(self.sides[0].width)
    }

    /// Whether it starts only after the engine's earlier transfers have ended.
    pub fn is_ordered(&self) -> bool {
        self.words[CONTROL] & ORDERED != 0
    }

    /// Whether its destination, or else its source, passes the caches by.
    pub fn bypasses(&self, write: bool) -> bool {
        self.words[CONTROL] & BYPASS[usize::from(write)] != 0
    }

    /// The descriptor's words as the engine writes them back once `moved` bytes have gone. Short of the end they describe
    /// the rest. At the end the done bit is set and nothing is left, so a descriptor cannot be used again as it stands. The
    /// wide form has the low byte of its count of rows in `SHAPE`, and the high byte in `STRIDES`.
    pub fn written_back(&self, moved: u64) -> [u32; 8] {
        let Area { width, rows, .. } = self.sides[0];
        let ended = moved == self.bytes();
        let whole_rows = (moved / u64::from(width)) as u32;
        let into_row = (moved % u64::from(width)) as u32;
        let rows_left = rows - whole_rows;
        let width_left = if ended { 0 } else { width };

        let mut words = self.words;
        match self.form {
            Form::Linear => words[CONTROL] = words[CONTROL] & !LENGTH | (width - moved as u32),
            Form::Narrow => {
                words[SHAPE] = rows_left << 16 | width_left;
                words[ROW_OFFSET] = into_row;
            }
            Form::Wide => {
                words[SHAPE] = rows_left << 24 | width_left;
                words[STRIDES] = words[STRIDES] & !0xFF | rows_left >> 8;
                words[ROW_OFFSET] = into_row;
            }
        }
        if ended {
            // The addresses stay as they were given.
            words[CONTROL] |= DONE;
        } else {
            for (word, side) in words[SOURCE..=DESTINATION].iter_mut().zip(self.sides) {
                *word = side.row(whole_rows) + if self.form == Form::Linear { into_row } else { 0 };
            }
        }
        words
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Chip;

    /// A 2D descriptor in the form that the chip has.
    fn words(chip: Chip, width: u32, rows: u32, [from, to]: [u32; 2]) -> [u32; 8] {
        let control = 1 << SIZE_SHIFT;
        match chip.soc().wide_dma {
            true => [0, control | to, 0x1000, 0x9000, WIDE_TYPE, rows << 24 | width, from << 8 | rows >> 8, 0],
            false => [0, control, 0x1000, 0x9000, NARROW_TYPE, rows << 16 | width, to << 16 | from, 0],
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_row_may_not_be_wider_than_a_stride(width in 1..40u32, rows in 1..3u32, strides in [1..40u32, 1..40u32]) {
            for chip in [Chip::V73, Chip::V79] {
                let accepted = Descriptor::decode(words(chip, width, rows, strides), chip.soc()).is_ok();
                prop_assert_eq!(accepted, width <= strides[0] && width <= strides[1]);
            }
        }

        #[test]
        fn progress_describes_the_rows_that_are_left(width in 1..500u32, gone in 0..600u32, left in 1..600u32) {
            for chip in [Chip::V73, Chip::V79] {
                let decode = |words| Descriptor::decode(words, chip.soc());
                let whole = decode(words(chip, width, gone + left, [512, 640])).unwrap();
                let rest = decode(whole.written_back(u64::from(gone * width))).unwrap();
                prop_assert_eq!(rest.sides, whole.sides.map(|side| Area { address: side.row(gone), rows: left, ..side }));
                let ended = whole.written_back(whole.bytes());
                prop_assert_eq!((ended[1] & DONE, ended[5]), (DONE, 0));
            }
        }
    }

    #[test]
    fn a_linear_descriptor_counts_down_in_the_word_of_its_done_bit() {
        let linear = Descriptor::decode([0, BYPASS[0] | 256, 0x1000, 0x9000, 0, 0, 0, 0], Chip::V73.soc()).unwrap();
        assert_eq!(linear.written_back(100)[1..4], [BYPASS[0] | 156, 0x1064, 0x9064]);
        assert_eq!(linear.written_back(256)[1..4], [BYPASS[0] | DONE, 0x1000, 0x9000]);
    }
}
