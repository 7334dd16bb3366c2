//! The multiplier array.
//!
//! Weights arrive as tiles of one kernel group by 32 channels. Integer sums are exact. For fp16, silicon sums each
//! run of 32 products exactly, rounds the run to fp32 and adds the runs in order. Here a run is summed in f64, which
//! is exact while its products lie within 2^26 of each other. bf16 and tf32 are taken to be summed in the same way.

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

const RUN: usize = 32;
/// The weights that are multiplied in one cycle.
const TILE_BYTES: usize = 1024;
/// Kernels that one pass of an inner loop handles.
const KERNELS: usize = 4;
/// Rows in the vector lanes of the fp16 loop and of the integer loop.
const HALF_ROWS: usize = 8;
const INTEGER_ROWS: usize = 16;

/// The bytes of a run of floats, whatever their type.
const FLOAT_RUN_BYTES: usize = 64;
/// tf32 is an fp32 without the low 13 bits of its mantissa.
const TF32_MASK: u32 = !0x1fff;

/// The exponent's bits in an fp16, and in the top half of an fp32.
const FP16_EXPONENT: i16 = 0x7c00;
const FP32_EXPONENT: i16 = 0x7f80;

/// The type of both operands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Input {
    Fp16,
    Bf16,
    Tf32,
    Int8,
    Int4,
}

impl Input {
    pub fn is_float(self) -> bool {
        !matches!(self, Self::Int8 | Self::Int4)
    }

    /// The bytes that so many elements take.
    pub fn bytes(self, elements: usize) -> usize {
        match self {
            Self::Tf32 => 4 * elements,
            Self::Fp16 | Self::Bf16 => 2 * elements,
            Self::Int8 => elements,
            Self::Int4 => elements / 2,
        }
    }

    /// Channels in a tile of weights.
    pub fn run(self) -> usize {
        if self == Self::Tf32 { RUN / 2 } else { RUN }
    }

    /// Kernels in a tile of weights.
    pub fn group(self) -> usize {
        TILE_BYTES / self.bytes(self.run())
    }

    /// Channels whose depthwise weights lie together.
    pub fn depthwise_group(self) -> usize {
        2 * self.group()
    }
}

/// Whether `bytes`, as elements of type `input`, hold no infinity or NaN.
pub fn all_finite(input: Input, bytes: &[u8]) -> bool {
    // With the sign cleared, the top 16 bits of a value that is not finite are at least its type's exponent mask.
    let larger = |most: i16, top: [u8; 2]| (i16::from_le_bytes(top) & i16::MAX).max(most);
    match input {
        Input::Fp16 => bytes.as_chunks().0.iter().copied().fold(0, larger) < FP16_EXPONENT,
        Input::Bf16 => bytes.as_chunks().0.iter().copied().fold(0, larger) < FP32_EXPONENT,
        Input::Tf32 => bytes.as_chunks().0.iter().map(|&[_, _, low, high]| [low, high]).fold(0, larger) < FP32_EXPONENT,
        Input::Int8 | Input::Int4 => true,
    }
}

/// A depthwise convolution at one output position: the bits of each channel's fp32 or int32 sum. `taps` has the channels
/// under each tap of the kernel, and the weights are `[group of channels][tap][channel]`. `offset` is added to each int8
/// weight.
pub fn depthwise(input: Input, taps: &[&[u8]], weights: &[u8], offset: i32) -> Vec<u32> {
    let group = input.depthwise_group();
    let half = |bytes: &[u8], index: usize| f16::from_le_bytes(bytes.as_chunks().0[index]).to_f32();
    let byte = |bytes: &[u8], index: usize| i32::from(bytes[index] as i8);
    let sum = |channel: usize| {
        let first_weight = channel / group * taps.len() * group + channel % group;
        let pairs = taps.iter().zip((first_weight..).step_by(group));
        match input {
            Input::Fp16 => pairs.map(|(tap, at)| half(tap, channel) * half(weights, at)).sum::<f32>().to_bits(),
            _ => pairs.fold(0i32, |sum, (tap, at)| sum.wrapping_add(byte(tap, channel) * (byte(weights, at) + offset)))
                as u32,
        }
    };
    (0..taps[0].len() / input.bytes(1)).map(sum).collect()
}

/// The bits of `count` small sums that mean nothing, for runs that skip the arithmetic and want only the time. They differ
/// from seed to seed, as real ones do from job to job, so no program finds its data unchanged and skips work.
pub fn noise(input: Input, count: usize, seed: u32) -> Vec<u32> {
    /// 2^32 over the golden ratio, whose multiples are spread evenly.
    const GOLDEN: u32 = 0x9e37_79b9;
    let start = seed.wrapping_mul(seed);
    let top_byte = |index: u32| start.wrapping_add(index).wrapping_mul(GOLDEN) as i32 >> 24;
    let bytes = (0..count as u32).map(top_byte);
    match input.is_float() {
        true => bytes.map(|byte| (byte as f32 / 128.0).to_bits()).collect(),
        false => bytes.map(|byte| byte as u32).collect(),
    }
}

/// Multiplies `features`, as `[row][channel]`, by `weights` in the NPU's layout. Gives the bits of the fp32 or int32 sums,
/// as `[row][kernel]`.
pub fn multiply(input: Input, features: &[u8], weights: &[u8], channels: usize) -> Vec<u32> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c") {
        // SAFETY: the processor has the features, as just checked.
        return unsafe { avx2::multiply(input, features, weights, channels) };
    }
    portable(input, features, weights, channels)
}

/// The product of `features` and `weights` in plain loops, with the same bits as in AVX2. Each type of input has a function
/// that widens it, and an inner loop: `half_block` serves all floats.
fn portable(input: Input, features: &[u8], weights: &[u8], channels: usize) -> Vec<u32> {
    match input {
        Input::Fp16 => blocked(input, features, weights, channels, widen_halves, half_block),
        Input::Bf16 | Input::Tf32 => {
            blocked(input, features, weights, channels, |from, to| widen_singles(input, from, to), half_block)
        }
        _ => blocked(input, features, weights, channels, |from, to| widen_integers(input, from, to), integer_block),
    }
}

/// Multiplies `features`, as `[row][channel]`, by `weights`, as `[group of kernels][run of channels][kernel][channel]`.
/// Gives the bits of the sums, as `[row][kernel]`.
///
/// `widen` turns elements into `T`, which is one float as an f64, or two integers as i16, so `run` and `depth` count those.
/// `block` multiplies `ROWS` rows by `KERNELS` kernels. Rows go in its SIMD lanes, so that the weights, which are most of
/// the data, need widening but no shuffling.
#[inline(always)]
fn blocked<T: Copy + Default, const ROWS: usize>(
    input: Input,
    features: &[u8],
    weights: &[u8],
    channels: usize,
    widen: impl Fn(&[u8], &mut [T]),
    block: impl Fn(&[[T; ROWS]], &[T]) -> [[u32; ROWS]; KERNELS],
) -> Vec<u32> {
    let row_bytes = input.bytes(channels);
    let run_bytes = input.bytes(input.run());
    let rows = features.len() / row_bytes;
    let kernels = weights.len() / row_bytes;
    let run = if input.is_float() { RUN } else { RUN / 2 };
    let depth = channels / input.run() * run;

    // Widen the features, and transpose them in blocks of `ROWS`, as `[block][channel][row]`.
    let mut lanes = vec![[T::default(); ROWS]; rows.div_ceil(ROWS) * depth];
    let mut wide = vec![T::default(); depth];
    for (row, bytes) in features.chunks(row_bytes).enumerate() {
        widen(bytes, &mut wide);
        for (lane, &value) in lanes[row / ROWS * depth..].iter_mut().zip(&wide) {
            lane[row % ROWS] = value;
        }
    }

    let mut sums = vec![0; rows * kernels];
    // One kernel group, as [pass][run][kernel][channel].
    let mut group = vec![T::default(); depth * input.group()];
    for (index, tiles) in weights.chunks(row_bytes * input.group()).enumerate() {
        for (tile, bytes) in tiles.chunks(run_bytes * input.group()).enumerate() {
            for (pass, bytes) in bytes.chunks(run_bytes * KERNELS).enumerate() {
                widen(bytes, &mut group[(pass * depth + tile * run) * KERNELS..][..run * KERNELS]);
            }
        }

        // Each block of rows meets the group in passes of a few kernels.
        for (lanes, sums) in lanes.chunks(depth).zip(sums.chunks_mut(ROWS * kernels)) {
            for (pass, weights) in group.chunks(depth * KERNELS).enumerate() {
                let done = block(lanes, weights);
                for (row, sums) in sums.chunks_mut(kernels).enumerate() {
                    let values: [u32; KERNELS] = std::array::from_fn(|kernel| done[kernel][row]);
                    sums[index * input.group() + pass * KERNELS..][..KERNELS].copy_from_slice(&values);
                }
            }
        }
    }
    sums
}

fn widen_halves(from: &[u8], to: &mut [f64]) {
    for (from, to) in from.as_chunks::<{ 2 * RUN }>().0.iter().zip(to.chunks_mut(RUN)) {
        bytemuck::cast::<_, [u16; RUN]>(*from).reinterpret_cast::<f16>().convert_to_f64_slice(to);
    }
}

/// Widens bf16 or tf32, which are the top bits of an fp32, in runs of 64 bytes. The inner loop takes `RUN` channels for
/// each, and tf32 has only half as many, so zeros follow those.
#[inline(always)]
fn widen_singles(input: Input, from: &[u8], to: &mut [f64]) {
    for (&from, to) in from.as_chunks::<FLOAT_RUN_BYTES>().0.iter().zip(to.as_chunks_mut::<RUN>().0) {
        let bits = if input == Input::Bf16 {
            bytemuck::cast::<_, [u16; RUN]>(from).map(|top| u32::from(top) << 16)
        } else {
            let singles = bytemuck::cast::<_, [u32; RUN / 2]>(from);
            std::array::from_fn(|lane| singles.get(lane).map_or(0, |bits| bits & TF32_MASK))
        };
        *to = bits.map(|bits| f32::from_bits(bits).into());
    }
}

/// Sign-extends int8 or int4 to pairs of i16. A byte of int4 has its first element in the low nibble.
#[inline(always)]
fn widen_integers(input: Input, from: &[u8], to: &mut [[i16; 2]]) {
    if input == Input::Int8 {
        to.as_flattened_mut().iter_mut().zip(from).for_each(|(to, &byte)| *to = (byte as i8).into());
    } else {
        to.iter_mut()
            .zip(from)
            .for_each(|(to, &byte)| *to = [((byte << 4) as i8 >> 4).into(), (byte as i8 >> 4).into()]);
    }
}

/// Multiplies some rows of floats, as `[channel][row]`, by some kernels, as `[run][kernel][channel]`. Gives the bits of the
/// fp32 sums, as `[kernel][row]`. Silicon sums each run of channels exactly and then rounds it, so a run is summed in f64.
fn half_block(lanes: &[[f64; HALF_ROWS]], weights: &[f64]) -> [[u32; HALF_ROWS]; KERNELS] {
    let mut totals = [[0f32; HALF_ROWS]; KERNELS];
    for (lanes, weights) in lanes.chunks_exact(RUN).zip(weights.chunks_exact(RUN * KERNELS)) {
        for (total, weights) in totals.iter_mut().zip(weights.chunks_exact(RUN)) {
            let mut run = [0f64; HALF_ROWS];
            for (lane, weight) in lanes.iter().zip(weights) {
                run = std::array::from_fn(|row| run[row] + lane[row] * weight);
            }
            *total = std::array::from_fn(|row| total[row] + run[row] as f32);
        }
    }
    bytemuck::cast(totals)
}

/// Multiplies some rows of integers, as `[pair of channels][row]`, by some kernels, as `[run][kernel][pair of channels]`.
/// Gives the bits of the int32 sums, as `[kernel][row]`.
fn integer_block(lanes: &[[[i16; 2]; INTEGER_ROWS]], weights: &[[i16; 2]]) -> [[u32; INTEGER_ROWS]; KERNELS] {
    let mut totals = [[0i32; INTEGER_ROWS]; KERNELS];
    for (lanes, weights) in lanes.chunks_exact(RUN / 2).zip(weights.chunks_exact(RUN / 2 * KERNELS)) {
        for (total, weights) in totals.iter_mut().zip(weights.chunks_exact(RUN / 2)) {
            for (lane, weight) in lanes.iter().zip(weights) {
                let product = |row: usize, half: usize| i32::from(lane[row][half]) * i32::from(weight[half]);
                *total = std::array::from_fn(|row| total[row] + product(row, 0) + product(row, 1));
            }
        }
    }
    bytemuck::cast(totals)
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use super::{HALF_ROWS, INTEGER_ROWS, Input, KERNELS, RUN, blocked, widen_integers, widen_singles};
    use bytemuck::cast;
    use std::arch::x86_64::*;

    /// Multiplies `features`, as `[row][channel]`, by `weights` in AVX2. Gives the bits of the sums, as `[row][kernel]`.
    /// Each type of input has a function that widens it, and an inner loop: `half_block` serves all floats.
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn multiply(input: Input, features: &[u8], weights: &[u8], channels: usize) -> Vec<u32> {
        if input == Input::Fp16 {
            blocked(input, features, weights, channels, |from, to| widen_halves(from, to), |a, b| half_block(a, b))
        } else if input.is_float() {
            let widen = |from: &[u8], to: &mut [f64]| widen_singles(input, from, to);
            blocked(input, features, weights, channels, widen, |a, b| half_block(a, b))
        } else {
            let widen = |from: &[u8], to: &mut [[i16; 2]]| widen_integers(input, from, to);
            blocked(input, features, weights, channels, widen, |a, b| integer_block(a, b))
        }
    }

    #[target_feature(enable = "avx2,f16c")]
    #[inline]
    fn widen_halves(from: &[u8], to: &mut [f64]) {
        for (from, to) in from.as_chunks::<8>().0.iter().zip(to.as_chunks_mut::<4>().0) {
            *to = cast(_mm256_cvtps_pd(_mm_cvtph_ps(_mm_cvtsi64_si128(i64::from_le_bytes(*from)))));
        }
    }

    /// Multiplies some rows of floats, as `[channel][row]`, by some kernels, as `[run][kernel][channel]`, in AVX2. Gives
    /// the bits of the fp32 sums, as `[kernel][row]`. Silicon sums each run of channels exactly and then rounds it, so a
    /// run is summed in f64.
    #[target_feature(enable = "avx2,fma")]
    fn half_block(lanes: &[[f64; HALF_ROWS]], weights: &[f64]) -> [[u32; HALF_ROWS]; KERNELS] {
        let mut totals = [_mm256_setzero_ps(); KERNELS];
        for (lanes, weights) in lanes.as_chunks::<RUN>().0.iter().zip(weights.as_chunks::<{ RUN * KERNELS }>().0) {
            let mut runs = [[_mm256_setzero_pd(); 2]; KERNELS];
            for channel in 0..RUN {
                let [low, high]: [__m256d; 2] = cast(lanes[channel]);
                for (kernel, run) in runs.iter_mut().enumerate() {
                    let weight = _mm256_set1_pd(weights[kernel * RUN + channel]);
                    *run = [_mm256_fmadd_pd(low, weight, run[0]), _mm256_fmadd_pd(high, weight, run[1])];
                }
            }
            for (total, [low, high]) in totals.iter_mut().zip(runs) {
                *total = _mm256_add_ps(*total, _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low)));
            }
        }
        cast(totals)
    }

    /// Multiplies some rows of integers, as `[pair of channels][row]`, by some kernels, as
    /// `[run][kernel][pair of channels]`, in AVX2. Gives the bits of the int32 sums, as `[kernel][row]`.
    #[target_feature(enable = "avx2")]
    fn integer_block(lanes: &[[[i16; 2]; INTEGER_ROWS]], weights: &[[i16; 2]]) -> [[u32; INTEGER_ROWS]; KERNELS] {
        const PAIRS: usize = RUN / 2;
        let mut totals = [[_mm256_setzero_si256(); 2]; KERNELS];
        for (lanes, weights) in lanes.as_chunks::<PAIRS>().0.iter().zip(weights.as_chunks::<{ PAIRS * KERNELS }>().0) {
            for pair in 0..PAIRS {
                let [low, high]: [__m256i; 2] = cast(lanes[pair]);
                for (kernel, total) in totals.iter_mut().enumerate() {
                    let weight = _mm256_set1_epi32(cast(weights[kernel * PAIRS + pair]));
                    total[0] = _mm256_add_epi32(total[0], _mm256_madd_epi16(low, weight));
                    total[1] = _mm256_add_epi32(total[1], _mm256_madd_epi16(high, weight));
                }
            }
        }
        cast(totals)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Element `index` of a stream, as an integer: fp16 in units of 2^-24.
    fn element(input: Input, bytes: &[u8], index: usize) -> i128 {
        match input {
            Input::Fp16 => {
                (f16::from_le_bytes([bytes[2 * index], bytes[2 * index + 1]]).to_f64() * 16_777_216.0) as i128
            }
            Input::Bf16 | Input::Tf32 => unreachable!("they are tested through the board"),
            Input::Int8 => (bytes[index] as i8).into(),
            Input::Int4 => (i128::from(bytes[index / 2] >> (4 * (index % 2)) & 15) ^ 8) - 8,
        }
    }

    #[test]
    fn both_paths_give_the_bits_of_exact_runs() {
        let mut rng = fastrand::Rng::with_seed(1);
        for input in [Input::Fp16, Input::Int8, Input::Int4].repeat(8) {
            let rows = rng.usize(1..36);
            let channels = RUN * rng.usize(1..5);
            let kernels = input.group() * rng.usize(1..3);
            let mut random = |count: usize| -> Vec<u8> {
                let mut word =
                    || if input == Input::Fp16 { rng.u16(0x2000..0x5000) | rng.u16(..2) << 15 } else { rng.u16(..) };
                (0..input.bytes(count * channels) / 2).flat_map(|_| word().to_le_bytes()).collect()
            };
            let features = random(rows);
            let weights = random(kernels);
            let sum = |index: usize| {
                let row = index / kernels;
                let group = index % kernels / input.group();
                let kernel = index % input.group();
                let runs = (0..channels / RUN).map(|run| -> i128 {
                    let first = ((group * channels / RUN + run) * input.group() + kernel) * RUN;
                    let feature = |i| element(input, &features, row * channels + run * RUN + i);
                    (0..RUN).map(|i| feature(i) * element(input, &weights, first + i)).sum()
                });
                match input {
                    Input::Fp16 => runs.fold(0.0, |total, run| total + run as f32 / (1u64 << 48) as f32).to_bits(),
                    _ => runs.sum::<i128>() as u32,
                }
            };
            let expected: Vec<u32> = (0..rows * kernels).map(sum).collect();
            assert_eq!(portable(input, &features, &weights, channels), expected, "{input:?}");
            assert_eq!(multiply(input, &features, &weights, channels), expected, "{input:?}");
        }
    }
}
