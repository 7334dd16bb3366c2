//! The product of two tiles, at the host's speed.
//!
//! Every operand type becomes `f32`, in which each product is exact. The 32 products of a cell are summed in `f32`, in
//! channel order, which is exact for integers; the accumulators are `f64`. Exact products make a fused multiply-add
//! equal to a separate one, so all hosts agree.

use half::f16;

use crate::layout::{CHANNELS, Element, Layout, MOST_ROWS, TILE};

/// A tile's elements in memory order.
#[repr(align(64))]
pub(crate) struct Activations(pub [f32; TILE]);

/// Indexed by channel, then column.
#[repr(align(64))]
pub(crate) struct Weights(pub [[f32; CHANNELS]; CHANNELS]);

/// Indexed by row, then column. Floats use the first 32 rows.
#[repr(align(64))]
pub(crate) struct Accumulator(pub [[f64; CHANNELS]; MOST_ROWS]);

impl Accumulator {
    pub const ZERO: Self = Self([[0.0; CHANNELS]; MOST_ROWS]);
}

/// Calls the function of this name in [`avx2`] if the processor can run it, else the one in [`portable`].
macro_rules! dispatch {
    ($name:ident($($argument:expr),*)) => {{
        #[cfg(target_arch = "x86_64")]
        if avx2::available() {
            // SAFETY: the processor has the features that the function is compiled for.
            return unsafe { avx2::$name($($argument),*) };
        }
        portable::$name($($argument),*)
    }};
}

impl Activations {
    /// Converts a tile that is to be multiplied by weights of type `element`.
    pub fn load(&mut self, element: Element, tile: &[u8; TILE]) {
        dispatch!(load_activations(self, element, tile))
    }
}

impl Weights {
    /// Converts 32 channels from the start of `bytes`.
    pub fn load(&mut self, element: Element, bytes: &[u8]) {
        dispatch!(load_weights(self, element, bytes))
    }
}

pub(crate) fn multiply_add(layout: Layout, activations: &Activations, weights: &Weights, sums: &mut Accumulator) {
    dispatch!(multiply_add(layout, activations, weights, sums))
}

/// To nearest even.
pub(crate) fn round_to_halves(singles: &[f32; TILE / 2], to: &mut [u8; TILE]) {
    dispatch!(round_to_halves(singles, to))
}

/// The byte offset of the first 16-bit float that is an infinity or a NaN. `infinity` is the mask of the format's exponent.
pub(crate) fn first_not_finite(bytes: &[u8], infinity: u16) -> Option<usize> {
    let exponents = bytes.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair) & infinity);
    // A maximum has no early exit, so it compiles to SIMD.
    let any = with_simd(
        #[inline(always)]
        || exponents.clone().fold(0, u16::max) == infinity,
    );
    any.then(|| exponents.take_while(|&exponent| exponent != infinity).count() * 2)
}

/// Runs `body`, which must be `#[inline(always)]`, with AVX2 where the processor has it.
#[inline(always)]
pub(crate) fn with_simd<R>(body: impl FnOnce() -> R) -> R {
    dispatch!(run(body))
}

mod portable {
    use super::*;

    #[inline(always)]
    pub fn run<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    /// Widens a tile of activations to `f32`, in memory order. `element` is the type of the weights that they are to meet:
    /// floats go with the same type, and integers with unsigned bytes.
    #[inline(always)]
    pub fn load_activations(to: &mut Activations, element: Element, tile: &[u8; TILE]) {
        let halves = to.0.iter_mut().zip(tile.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair)));
        match element {
            Element::Half => halves.for_each(|(to, bits)| *to = f16::from_bits(bits).to_f32()),
            Element::Bfloat => halves.for_each(|(to, bits)| *to = f32::from_bits(u32::from(bits) << 16)),
            Element::Byte | Element::Nibble => to.0.iter_mut().zip(tile).for_each(|(to, &byte)| *to = byte.into()),
        }
    }

    /// Widens a tile of weights to `f32`, by channel and then column. A word holds 2, 4 or 8 consecutive channels of a
    /// column.
    #[inline(always)]
    pub fn load_weights(to: &mut Weights, element: Element, bytes: &[u8]) {
        match element {
            Element::Half => unpack::<2>(to, bytes, |word, k| f16::from_bits((word >> (16 * k)) as u16).to_f32()),
            Element::Bfloat => unpack::<2>(to, bytes, |word, k| f32::from_bits((word >> (16 * k) << 16) as u32)),
            // A weight is shifted to the top of the word, and back with its sign. The four low nibbles come before the high.
            Element::Byte => unpack::<4>(to, bytes, |word, k| (word << (24 - 8 * k) >> 24) as f32),
            Element::Nibble => unpack::<8>(to, bytes, |word, k| (word << (28 - k % 4 * 8 - k / 4 * 4) >> 28) as f32),
        }
    }

    pub fn round_to_halves(singles: &[f32; TILE / 2], to: &mut [u8; TILE]) {
        to.as_chunks_mut()
            .0
            .iter_mut()
            .zip(singles)
            .for_each(|(to, &single)| *to = f16::from_f32(single).to_le_bytes());
    }

    /// Widens a tile of weights, in which each 128 bytes have a word for each of the 32 columns, with `PER_WORD`
    /// consecutive channels. `weight` gives the value of the `k`th of those in a word.
    #[inline(always)]
    fn unpack<const PER_WORD: usize>(to: &mut Weights, bytes: &[u8], weight: impl Fn(i32, usize) -> f32) {
        for (channels, vector) in to.0.as_chunks_mut::<PER_WORD>().0.iter_mut().zip(bytes.as_chunks::<128>().0) {
            for (k, channel) in channels.iter_mut().enumerate() {
                for (to, &word) in channel.iter_mut().zip(vector.as_chunks().0) {
                    *to = weight(i32::from_le_bytes(word), k);
                }
            }
        }
    }

    /// Adds the product of a tile of activations and one of weights to `sums`. A cell's 32 products are summed in `f32`, in
    /// the order of the channels, so that the bits are those of the AVX2 form.
    pub fn multiply_add(layout: Layout, activations: &Activations, weights: &Weights, sums: &mut Accumulator) {
        for (row, cells) in sums.0[..layout.rows()].iter_mut().enumerate() {
            let mut partial = [0f32; CHANNELS];
            for (channel, weights) in weights.0.iter().enumerate() {
                let activation = activations.0[layout.offset(row, channel) / layout.size()];
                partial.iter_mut().zip(weights).for_each(|(sum, weight)| *sum += activation * weight);
            }
            cells.iter_mut().zip(partial).for_each(|(cell, sum)| *cell += f64::from(sum));
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use bytemuck::{cast, cast_mut, cast_ref};

    use super::*;

    pub fn available() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn run<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    /// Widens a tile of activations to `f32`, in memory order. Only fp16 has a loop of its own in AVX2.
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn load_activations(to: &mut Activations, element: Element, tile: &[u8; TILE]) {
        if element != Element::Half {
            return portable::load_activations(to, element, tile);
        }
        for (to, &halves) in to.0.as_chunks_mut::<8>().0.iter_mut().zip(tile.as_chunks::<16>().0) {
            *to = cast(_mm256_cvtph_ps(cast(halves)));
        }
    }

    /// Widens a tile of weights to `f32`, by channel and then column. Only fp16 has a loop of its own in AVX2.
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn load_weights(to: &mut Weights, element: Element, bytes: &[u8]) {
        if element != Element::Half {
            return portable::load_weights(to, element, bytes);
        }
        // Each word has two channels. The shuffle parts them within each 16 bytes, and the permute joins the parts.
        let evens_first = _mm256_broadcastsi128_si256(cast([0u8, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15]));
        for ([even, odd], vector) in to.0.as_chunks_mut().0.iter_mut().zip(bytes.as_chunks::<128>().0) {
            for (part, &words) in vector.as_chunks::<32>().0.iter().enumerate() {
                let sorted = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_shuffle_epi8(cast(words), evens_first));
                let [evens, odds]: [__m128i; 2] = cast(sorted);
                even.as_chunks_mut::<8>().0[part] = cast(_mm256_cvtph_ps(evens));
                odd.as_chunks_mut::<8>().0[part] = cast(_mm256_cvtph_ps(odds));
            }
        }
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn multiply_add(layout: Layout, activations: &Activations, weights: &Weights, sums: &mut Accumulator) {
        match layout {
            Layout::Halves => product::<2, 1>(layout, activations, weights, sums),
            Layout::Bytes => product::<4, 1>(layout, activations, weights, sums),
            Layout::ByteRows => product::<1, CHANNELS>(layout, activations, weights, sums),
        }
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn round_to_halves(singles: &[f32; TILE / 2], to: &mut [u8; TILE]) {
        for (to, &singles) in to.as_chunks_mut::<16>().0.iter_mut().zip(singles.as_chunks::<8>().0) {
            *to = cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(singles)));
        }
    }

    /// Adds the product of a tile of activations and one of weights to `sums`, two rows at a time: their eight vectors of
    /// sums hide the latency of two multiply-add units. Among the activations, neighbouring channels are `STEP` elements
    /// apart, and an odd row starts `ODD` after the even one.
    #[target_feature(enable = "avx2,fma,f16c")]
    fn product<const STEP: usize, const ODD: usize>(
        layout: Layout,
        activations: &Activations,
        weights: &Weights,
        sums: &mut Accumulator,
    ) {
        for (pair, cells) in sums.0[..layout.rows()].as_chunks_mut::<2>().0.iter_mut().enumerate() {
            let rows = &activations.0[layout.offset(2 * pair, 0) / layout.size()..][..(CHANNELS - 1) * STEP + ODD + 1];
            let mut partial = [[_mm256_setzero_ps(); 4]; 2];
            for (channel, weights) in weights.0.iter().enumerate() {
                let weights: &[__m256; 4] = cast_ref(weights);
                for (row, partial) in partial.iter_mut().enumerate() {
                    let activation = _mm256_set1_ps(rows[channel * STEP + row * ODD]);
                    for (sum, &weights) in partial.iter_mut().zip(weights) {
                        *sum = _mm256_fmadd_ps(activation, weights, *sum);
                    }
                }
            }
            for (cells, sums) in cells.iter_mut().zip(partial) {
                for (cells, sums) in cast_mut::<_, [__m256d; 8]>(cells).iter_mut().zip(cast::<_, [__m128; 8]>(sums)) {
                    *cells = _mm256_add_pd(*cells, _mm256_cvtps_pd(sums));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_portable_kernel_gives_the_same_bits(bytes in prop::collection::vec(any::<u8>(), 2 * TILE)) {
            use {Element::*, Layout::*};
            for (layout, element) in [(Halves, Half), (Halves, Bfloat), (Bytes, Byte), (ByteRows, Nibble)] {
                // Keep floats finite, and products of bf16 within the range of f32.
                let tame = |(index, &byte): (usize, &u8)| match element {
                    Half if index % 2 == 1 => byte & !4,
                    Bfloat if index % 2 == 1 => byte & 0x87 | 0x38,
                    _ => byte,
                };
                let bytes: Vec<u8> = bytes.iter().enumerate().map(tame).collect();
                let tiles = bytes.as_chunks::<TILE>().0;
                let mut activations = Activations([0.0; TILE]);
                let mut weights = Weights([[0.0; CHANNELS]; CHANNELS]);
                let (mut fast, mut plain) = (Accumulator::ZERO, Accumulator::ZERO);
                portable::load_activations(&mut activations, element, &tiles[0]);
                portable::load_weights(&mut weights, element, &tiles[1]);
                portable::multiply_add(layout, &activations, &weights, &mut plain);
                let mut activations = Activations([0.0; TILE]);
                let mut weights = Weights([[0.0; CHANNELS]; CHANNELS]);
                activations.load(element, &tiles[0]);
                weights.load(element, &tiles[1]);
                multiply_add(layout, &activations, &weights, &mut fast);
                prop_assert!(fast.0 == plain.0 && fast.0 != Accumulator::ZERO.0, "{:?}", element);

                let singles = std::array::from_fn(|index| fast.0.as_flattened()[index] as f32 / 65536.0);
                let (mut fast, mut plain) = ([0; TILE], [0; TILE]);
                round_to_halves(&singles, &mut fast);
                portable::round_to_halves(&singles, &mut plain);
                prop_assert!(fast == plain);
            }
        }
    }
}
