//! GGUF's block formats, decoded one value at a time and with nothing taken from the repacker.
//!
//! A new type needs an arm in [`level`], and one in [`places_of_halves`] unless its one fp16 starts its block.

use fastrpc_idl::books;
use half::{bf16, f16};
use htp_host::DataType::{self, *};

/// Every type that weights can have.
pub fn weight_types() -> impl Iterator<Item = DataType> {
    DataType::ALL.iter().copied().filter(|&data_type| ![I8, I16, I32, I64].contains(&data_type))
}

/// A seeded generator (SplitMix64).
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((z ^ z >> 31) % bound as u64) as usize
    }

    /// Between −1 and 1.
    pub fn unit(&mut self) -> f32 {
        self.below(1 << 20) as f32 / (1 << 19) as f32 - 1.0
    }

    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        (0..len).map(|_| self.below(256) as u8).collect()
    }

    /// Whole blocks with random codes and moderate scales.
    pub fn blocks(&mut self, data_type: DataType, len: usize) -> Vec<u8> {
        let mut bytes = self.bytes(len);
        for block in bytes.chunks_exact_mut(data_type.block_bytes()) {
            match data_type {
                F32 => block.copy_from_slice(&self.unit().to_le_bytes()),
                BF16 => block.copy_from_slice(&bf16::from_f32(self.unit()).to_le_bytes()),
                MXFP4 => block[0] = 120 + block[0] % 8,
                // The smallest and the largest, beside ggml's NaN, have tests of their own.
                NVFP4 => block[..4].iter_mut().for_each(|scale| *scale %= 40),
                F8_E4M3 => block[0] &= 0xbf,
                IQ1_M => set_scattered_half(block, self.unit() / 128.0),
                _ => {}
            }
            for &at in places_of_halves(data_type) {
                block[at..at + 2].copy_from_slice(&f16::from_f32(self.unit() / 128.0).to_le_bytes());
            }
        }
        bytes
    }
}

/// Where a block has fp16 values.
pub fn places_of_halves(data_type: DataType) -> &'static [usize] {
    match data_type.in_gguf() {
        F32 | BF16 | MXFP4 | NVFP4 | F8_E4M3 | IQ1_M => &[],
        TQ1_0 => &[52],
        TQ2_0 => &[64],
        Q4_1 | Q5_1 | Q4_K | Q5_K => &[0, 2],
        Q2_K => &[80, 82],
        Q3_K => &[108],
        Q6_K => &[208],
        _ => &[0],
    }
}

/// Changes every fp16 of some blocks.
pub fn map_halves(data_type: DataType, bytes: &mut [u8], mut map: impl FnMut(f32) -> f32) {
    for block in bytes.chunks_exact_mut(data_type.block_bytes()) {
        if data_type == IQ1_M {
            set_scattered_half(block, map(scattered_half(block)));
        }
        for &at in places_of_halves(data_type) {
            let mapped = f16::from_f32(map(half(block, at)));
            block[at..at + 2].copy_from_slice(&mapped.to_le_bytes());
        }
    }
}

pub fn half(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
}

/// IQ1_M has its fp16 in the top nibbles of its last four halfwords.
fn scattered_half(block: &[u8]) -> f32 {
    f16::from_bits((0..4).map(|n| u16::from(block[49 + 2 * n] >> 4) << (4 * n)).sum()).to_f32()
}

pub fn set_scattered_half(block: &mut [u8], value: f32) {
    let bits = f16::from_f32(value).to_bits();
    (0..4).for_each(|n| block[49 + 2 * n] = block[49 + 2 * n] & 15 | ((bits >> (4 * n)) as u8) << 4);
}

/// The magnitude of an E4M3, as if none were NaN.
pub fn e4m3(byte: u8) -> f32 {
    match (i32::from(byte >> 3 & 15), f32::from(byte & 7)) {
        (0, fraction) => fraction / 512.0,
        (exponent, fraction) => (8.0 + fraction) * 2f32.powi(exponent - 10),
    }
}

/// The value of column `c` of a block that has a code book, or `None` for another type.
fn book_value(data_type: DataType, block: &[u8], c: usize) -> Option<f32> {
    let number =
        |at: usize, len: usize| block[at..at + len].iter().rev().fold(0, |all, &byte| all << 8 | usize::from(byte));
    let (part, octet, within) = (c / 32, c / 8, c % 32 / 8);
    let of_eight = |book: &[u16], index: usize| usize::from(book[index] >> (c % 8 * 2) & 3);
    let of_four = |book: &[u16], index: usize| usize::from(book[index] >> (c % 4 * 3) & 7);
    let signed = |magnitude: usize, signs: usize| magnitude as f32 * if signs >> (c % 8) & 1 == 1 { -1.0 } else { 1.0 };
    let with_parity = |signs: usize| signs & 127 | ((signs & 127).count_ones() as usize % 2) << 7;
    let iq1 = |index: usize, lowered: usize| of_eight(&books::IQ1, index) as f32 - [0.875, 1.125][lowered & 1];
    let iq2 = |book: &[u16], index: usize, signs: usize| signed([8, 25, 43][of_eight(book, index)], signs) / 8.0;
    let nibble = |at: usize, index: usize| number(at + index / 2, 1) >> (index % 2 * 4) & 15;
    let (factor, level) = match data_type {
        IQ1_S => {
            let high = number(34 + 2 * part, 2);
            (high >> 12 & 7, iq1(number(2 + octet, 1) | (high >> (3 * within) & 7) << 8, high >> 15))
        }
        IQ1_M => {
            let (high, factor) = (nibble(32, octet), number(48 + c / 64 * 2, 2) >> (c % 64 / 16 * 3) & 7);
            (factor, iq1(number(octet, 1) | (high & 7) << 8, high >> 3))
        }
        IQ2_XXS => {
            let (index, rest) = (number(2 + 8 * part + within, 1), number(6 + 8 * part, 4));
            (rest >> 28, iq2(&books::IQ2_XXS, index, with_parity(rest >> (7 * within))))
        }
        IQ2_XS => {
            let both = number(2 + 2 * octet, 2);
            (nibble(66, c / 16), iq2(&books::IQ2_XS, both & 511, with_parity(both >> 9)))
        }
        IQ2_S => {
            let index = number(2 + octet, 1) | (number(66 + part, 1) >> (2 * within) & 3) << 8;
            (nibble(74, c / 16), iq2(&books::IQ2_S, index, number(34 + octet, 1)))
        }
        IQ3_XXS => {
            let rest = number(66 + 4 * part, 4);
            let magnitude = [4, 12, 20, 28, 36, 44, 52, 62][of_four(&books::IQ3_XXS, number(2 + c / 4, 1))];
            (rest >> 28, signed(magnitude, with_parity(rest >> (7 * within))) / 4.0)
        }
        IQ3_S => {
            let index = number(2 + c / 4, 1) | (number(66 + part, 1) >> (c % 32 / 4) & 1) << 8;
            (nibble(106, part), signed(2 * of_four(&books::IQ3_S, index) + 1, number(74 + octet, 1)))
        }
        _ => return None,
    };
    let common = if data_type == IQ1_M { scattered_half(block) } else { half(block, 0) };
    Some(common * (2 * factor + 1) as f32 * level)
}

/// The code of column `c` of a block, with its bits put together.
pub fn code(data_type: DataType, block: &[u8], c: usize) -> u8 {
    let nibble = |at: usize| block[at + c / 32 * 16 + c % 16] >> (c % 32 / 16 * 4) & 15;
    let crumb = |at: usize| block[at + c / 128 * 32 + c % 32] >> (c % 128 / 32 * 2) & 3;
    let wide_nibble = |at: usize| block[at + c / 64 * 32 + c % 32] >> (c % 64 / 32 * 4) & 15;
    let (bit, wide_bit) =
        (|at: usize| block[at + c / 8] >> (c % 8) & 1, |at: usize| block[at + c % 32] >> (c / 32) & 1);
    match data_type.in_gguf() {
        Q1_0 => bit(2),
        Q2_0 => block[2 + c / 4] >> (c % 4 * 2) & 3,
        TQ2_0 => crumb(0),
        TQ1_0 => {
            let (start, first, run) = [(0, 0, 32), (32, 160, 16), (48, 240, 4)][usize::from(c >= 160) + c / 240];
            let shifted = u32::from(block[start + (c - first) % run]) * 3u32.pow(((c - first) / run) as u32) % 256;
            (shifted * 3 / 256) as u8
        }
        NVFP4 => block[4 + c / 16 * 8 + c % 8] >> (c % 16 / 8 * 4) & 15,
        Q4_0 | IQ4_NL => nibble(2),
        Q4_1 => nibble(4),
        MXFP4 => nibble(1),
        IQ4_XS => nibble(8),
        Q5_0 => nibble(6) | bit(2) << 4,
        Q5_1 => nibble(8) | bit(4) << 4,
        Q8_0 => block[2 + c],
        Q2_K => crumb(16),
        Q3_K => crumb(32) | wide_bit(0) << 2,
        Q4_K => wide_nibble(16),
        Q5_K => wide_nibble(48) | wide_bit(16) << 4,
        Q6_K => block[c / 128 * 64 + c % 64] >> (c % 128 / 64 * 4) & 15 | crumb(128) << 4,
        _ => panic!("{data_type} needs an arm in `level`, in htp-host/tests/host/gguf.rs"),
    }
}

/// The small integers that a block's fp16 values are multiplied by, for the scale and the minimum of column `c`.
pub fn factors(data_type: DataType, block: &[u8], c: usize) -> [i32; 2] {
    let (g, j) = (c / 16, c / 32);
    match data_type.in_gguf() {
        Q2_K => [block[g] & 15, block[g] >> 4].map(i32::from),
        Q3_K => {
            let factor = block[96 + g % 8] >> (g / 8 * 4) & 15 | (block[104 + g % 4] >> (g / 4 * 2) & 3) << 4;
            [i32::from(factor) - 32, 0]
        }
        Q4_K | Q5_K => {
            let s = &block[4..16];
            match j {
                ..4 => [s[j] & 63, s[j + 4] & 63],
                _ => [s[j + 4] & 15 | s[j - 4] >> 6 << 4, s[j + 4] >> 4 | s[j] >> 6 << 4],
            }
            .map(i32::from)
        }
        Q6_K => [(block[192 + g] as i8).into(), 0],
        IQ4_XS => {
            let factor = block[4 + j / 2] >> (j % 2 * 4) & 15 | (block[2 + j / 4] >> (j % 4 * 2) & 3) << 4;
            [i32::from(factor) - 32, 0]
        }
        _ => [1, 0],
    }
}

/// What column `c`'s code is multiplied by, and what is then added.
pub fn scale_and_min(data_type: DataType, block: &[u8], c: usize) -> (f32, f32) {
    let [scale, min] = factors(data_type, block, c).map(|factor| factor as f32);
    match (data_type, places_of_halves(data_type)) {
        (Q4_1 | Q5_1, _) => (half(block, 0), half(block, 2)),
        (MXFP4, _) => (2f32.powi(i32::from(block[0]) - 128), 0.0),
        (NVFP4, _) => (if block[c / 16] == 0x7f { 0.0 } else { e4m3(block[c / 16]) / 2.0 }, 0.0),
        (_, &[d, dmin]) => (half(block, d) * scale, -(half(block, dmin) * min)),
        (_, places) => (half(block, places[0]) * scale, 0.0),
    }
}

/// The value of column `c` of a row.
pub fn value(data_type: DataType, row: &[u8], c: usize) -> f32 {
    value_rounding_scales(data_type, row, c, |exact| exact)
}

/// The same as its tiles hold it. Wide ones have each scale and minimum rounded to fp16.
pub fn tiled_value(data_type: DataType, row: &[u8], c: usize) -> f32 {
    let is_wide = data_type != data_type.in_gguf();
    value_rounding_scales(data_type, row, c, |exact| if is_wide { f16::from_f32(exact).to_f32() } else { exact })
}

fn value_rounding_scales(data_type: DataType, row: &[u8], c: usize, round: impl Fn(f32) -> f32) -> f32 {
    let (block, c) = (&row[c / data_type.block_columns() * data_type.block_bytes()..], c % data_type.block_columns());
    match data_type {
        F32 => return f32::from_le_bytes(block[..4].try_into().unwrap()),
        F16 => return half(block, 0),
        BF16 => return bf16::from_le_bytes([block[0], block[1]]).to_f32(),
        F8_E4M3 if block[0] & 0x7f == 0x7f => return f32::NAN,
        F8_E4M3 => return e4m3(block[0]).copysign(f32::from(block[0] as i8)),
        _ => {}
    }
    if let Some(value) = book_value(data_type, block, c) {
        return value;
    }
    let (scale, min) = scale_and_min(data_type, block, c);
    level(data_type, block, c) as f32 * round(scale) + round(min)
}

/// The whole number that the scale of column `c` of a block multiplies.
fn level(data_type: DataType, block: &[u8], c: usize) -> i32 {
    const IQ4: [i32; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
    const FP4: [i32; 8] = [0, 1, 2, 3, 4, 6, 8, 12];
    let code = || i32::from(code(data_type, block, c));
    match data_type.in_gguf() {
        Q1_0 => 2 * code() - 1,
        Q2_0 | TQ1_0 | TQ2_0 => code() - 1,
        Q3_K => code() - 4,
        Q4_0 => code() - 8,
        Q5_0 => code() - 16,
        Q6_K => code() - 32,
        Q8_0 => (code() as i8).into(),
        IQ4_NL | IQ4_XS => IQ4[code() as usize],
        MXFP4 | NVFP4 => FP4[code() as usize % 8] * if code() < 8 { 1 } else { -1 },
        _ => code(),
    }
}
