//! The loops in plain Rust. They define the results.

use super::Partials;
use crate::float::ROUNDER;
use half::f16;
use half::slice::HalfFloatSliceExt;

/// The largest magnitude; not finite if any element is not.
pub fn peak(row: &[f32]) -> f32 {
    // As integers, the bits of magnitudes have the same order, and a NaN's are the greatest.
    f32::from_bits(row.iter().fold(0, |most, value| (value.abs().to_bits() as i32).max(most)) as u32)
}

/// Multiplies by `factor` and rounds to fp16, into two bytes for each value. Only whole groups of 32 are converted.
pub fn to_fp16(row: &[f32], factor: f32, out: &mut [u8]) {
    for (from, to) in row.as_chunks::<32>().0.iter().zip(out.as_chunks_mut::<64>().0) {
        let mut halves = [f16::ZERO; 32];
        halves.convert_from_f32_slice(&from.map(|value| value * factor));
        *to = bytemuck::cast(halves.map(f16::to_bits));
    }
}

/// Scales into ±127 and rounds to int8.
pub fn to_int8(row: &[f32], factor: f32, out: &mut [u8]) {
    out.iter_mut().zip(row).for_each(|(to, value)| *to = (value * factor + ROUNDER).to_bits() as u8);
}

/// Multiplies by `gains`, then by Hadamard's matrix. The length is a power of two, from 32.
pub fn hadamard(block: &mut [f32], gains: &[f32]) {
    // The first two stages of butterflies lie within four values. Each later one pairs values twice as far apart.
    for (values, gains) in block.as_chunks_mut::<4>().0.iter_mut().zip(gains.as_chunks::<4>().0) {
        let [a, b, c, d] = std::array::from_fn(|lane| values[lane] * gains[lane]);
        let [a, b, c, d] = [a + b, a - b, c + d, c - d];
        *values = [a + c, b + d, a - c, b - d];
    }
    for stride in (2..block.len().ilog2()).map(|stage| 1 << stage) {
        for pair in block.chunks_exact_mut(2 * stride) {
            let (low, high) = pair.split_at_mut(stride);
            low.iter_mut().zip(high).for_each(|(low, high)| (*low, *high) = (*low + *high, *low - *high));
        }
    }
}

/// Adds fp32 partial sums, and applies the row's scale and each column's.
/// The two are multiplied first, as a huge one alone could overflow a sum that the other would bring back.
pub fn sum_fp32(partials: Partials, scale: f32, scales: &[f32], out: &mut [f32]) {
    out.fill(0.0);
    for slice in partials.at(0, out.len()) {
        out.iter_mut().zip(slice).for_each(|(total, &bits)| *total += f32::from_bits(bits));
    }
    out.iter_mut().zip(scales).for_each(|(total, column)| *total *= scale * column);
}

/// Adds int32 partial sums exactly, and applies the row's scale and each column's.
pub fn sum_int32(partials: Partials, scale: f32, scales: &[f32], out: &mut [f32]) {
    sum_exact(partials, bytemuck::cast_slice_mut(out));
    out.iter_mut().zip(scales).for_each(|(total, column)| *total = total.to_bits() as i32 as f32 * (scale * column));
}

/// One row's int4 sums, from a tile of so many rows: 16 times those of its high nibbles, and those of its low ones. The columns
/// are a multiple of 32.
pub fn join_halves(tile: &[[[i16; 8]; 2]], height: usize, row: usize, out: &mut [i32]) {
    for (out, [high, low]) in out.as_chunks_mut::<8>().0.iter_mut().zip(tile[row..].iter().step_by(height)) {
        *out = std::array::from_fn(|lane| 16 * i32::from(high[lane]) + i32::from(low[lane]));
    }
}

/// Adds int32 partial sums.
pub fn sum_exact(partials: Partials, out: &mut [i32]) {
    out.fill(0);
    for slice in partials.at(0, out.len()) {
        out.iter_mut().zip(slice).for_each(|(total, &bits)| *total = total.wrapping_add(bits as i32));
    }
}
