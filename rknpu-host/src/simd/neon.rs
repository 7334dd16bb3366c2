//! The loops of [`portable`], sixteen elements at a time. Every AArch64 core has these instructions.

use super::{Partials, portable};
use bytemuck::{Pod, cast};
use std::arch::aarch64::*;
use std::array::from_fn;

/// Wraps each function so that callers need not name the feature.
macro_rules! with_neon {
    ($(pub fn $name:ident($($arg:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        pub fn $name($($arg: $type),*) $(-> $result)? {
            #[target_feature(enable = "neon")]
            fn inner($($arg: $type),*) $(-> $result)? $body
            // SAFETY: NEON is part of the architecture.
            unsafe { inner($($arg),*) }
        }
    )*};
}

/// Sixteen elements as four vectors.
#[inline]
fn vectors<T: Pod, V: Pod>(elements: &[T]) -> [V; 4] {
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(elements))
}

/// Adds up a row's partial sums, slice after slice, sixteen columns at a time. `add` adds two vectors, and `finish` turns
/// sixteen sums into results, with the next of `extras`, such as those columns' scales.
///
/// For the columns that are left over, it gives their partial sums, the number of the first, and their part of `out`. Each
/// loop only steps through runs of memory, and so has no bounds to check.
#[inline(always)]
fn by_sixteens<'a, 'b, T: Pod, V: Pod, X>(
    partials: Partials<'a>,
    out: &'b mut [T],
    extras: impl Iterator<Item = X>,
    add: impl Fn(V, V) -> V,
    finish: impl Fn([V; 4], X) -> [T; 16],
) -> (Partials<'a>, usize, &'b mut [T]) {
    let (whole, rest) = out.as_chunks_mut::<16>();
    let done = 16 * whole.len();
    let add = |sums: [V; 4], next: &[u32; 16]| from_fn::<_, 4, _>(|i| add(sums[i], vectors(next)[i]));
    let mut slices = partials.at(0, done).map(|slice| slice.as_chunks::<16>().0);
    match (slices.next(), slices.next_back()) {
        (Some(only), None) => {
            whole.iter_mut().zip(only).zip(extras).for_each(|((to, sums), extra)| *to = finish(vectors(sums), extra))
        }

        // The running sums are kept in `out`, as bits, until the last slice finishes them.
        (Some(first), Some(last)) => {
            bytemuck::cast_slice_mut(whole).copy_from_slice(first);
            slices.for_each(|slice| {
                whole.iter_mut().zip(slice).for_each(|(to, next)| *to = cast(add(vectors(to), next)))
            });
            whole
                .iter_mut()
                .zip(last)
                .zip(extras)
                .for_each(|((to, next), extra)| *to = finish(add(vectors(to), next), extra));
        }
        (None, _) => whole.fill([T::zeroed(); 16]),
    }
    (Partials { bits: &partials.bits[done..], ..partials }, done, rest)
}

/// Sixteen sums times their row's scale and their columns'.
#[target_feature(enable = "neon")]
#[inline]
fn scaled(sums: [float32x4_t; 4], scale: f32, scales: &[f32; 16]) -> [f32; 16] {
    let scales = vectors(scales);
    cast::<[_; 4], _>(from_fn(|i| vmulq_f32(sums[i], vmulq_n_f32(scales[i], scale))))
}

with_neon! {
    // The largest magnitude in a row of whole groups of sixteen. It is not finite if any element is not.
    pub fn peak(row: &[f32]) -> f32 {
        // The magnitudes are compared as integers, which have the same order, with a NaN larger than everything.
        let step = |most: [uint32x4_t; 4], next: [float32x4_t; 4]| {
            from_fn(|i| vmaxq_u32(most[i], vreinterpretq_u32_f32(vabsq_f32(next[i]))))
        };
        let [a, b, c, d] = row.chunks_exact(16).map(vectors).fold([vdupq_n_u32(0); 4], step);
        f32::from_bits(vmaxvq_u32(vmaxq_u32(vmaxq_u32(a, b), vmaxq_u32(c, d))))
    }

    // Multiplies by `factor` and rounds to fp16, into two bytes for each value. Only whole groups of sixteen are converted.
    pub fn to_fp16(row: &[f32], factor: f32, out: &mut [u8]) {
        for (from, to) in row.chunks_exact(16).zip(out.as_chunks_mut::<32>().0) {
            let narrow = |values| vreinterpret_u16_f16(vcvt_f16_f32(vmulq_n_f32(values, factor)));
            *to = cast(vectors(from).map(narrow));
        }
    }

    // Multiplies by `factor`, rounds to the nearest integer, and narrows that with saturation to 16 bits and then to int8.
    // Only whole groups of sixteen are converted.
    pub fn to_int8(row: &[f32], factor: f32, out: &mut [u8]) {
        for (from, to) in row.chunks_exact(16).zip(out.as_chunks_mut::<16>().0) {
            let [a, b, c, d] = vectors(from).map(|values| vcvtnq_s32_f32(vmulq_n_f32(values, factor)));
            let low = vqmovn_high_s32(vqmovn_s32(a), b);
            let high = vqmovn_high_s32(vqmovn_s32(c), d);
            *to = cast(vqmovn_high_s16(vqmovn_s16(low), high));
        }
    }

    // Multiplies by `gains`, then by Hadamard's matrix, in stages of butterflies. The length is a power of two, from 32.
    pub fn hadamard(block: &mut [f32], gains: &[f32]) {
        let odd_lanes = cast([1f32, -1.0, 1.0, -1.0]);
        let high_lanes = cast([1f32, 1.0, -1.0, -1.0]);
        let butterfly = |a, b| (vaddq_f32(a, b), vsubq_f32(a, b));
        let radix_4 = |[a, b, c, d]: [float32x4_t; 4]| {
            let (a, b) = butterfly(a, b);
            let (c, d) = butterfly(c, d);
            let (a, c) = butterfly(a, c);
            let (b, d) = butterfly(b, d);
            [a, b, c, d]
        };

        // One stage between two groups of sixteen.
        let across = |a: [_; 4], b: [_; 4]| -> [[f32; 16]; 2] {
            let results: [_; 4] = from_fn(|i| butterfly(a[i], b[i]));
            [cast(results.map(|r| r.0)), cast(results.map(|r| r.1))]
        };

        // The gains, and the four stages within a group. In the first two, a lane's partner comes by a shuffle, and the
        // lane itself is added with the sign of its side.
        let within = |values: &[f32; 16], gains: &[f32; 16]| {
            let values = vectors(values);
            let gains = vectors(gains);
            radix_4(from_fn(|i| {
                let v = vmulq_f32(values[i], gains[i]);
                let v = vfmaq_f32(vrev64q_f32(v), v, odd_lanes);
                vfmaq_f32(vextq_f32::<2>(v, v), v, high_lanes)
            }))
        };
        // The first five stages stay in registers.
        let groups = block.as_chunks_mut::<16>().0;
        let gains = gains.as_chunks::<16>().0;
        for (pair, gains) in groups.as_chunks_mut::<2>().0.iter_mut().zip(gains.as_chunks::<2>().0) {
            *pair = across(within(&pair[0], &gains[0]), within(&pair[1], &gains[1]));
        }
        // The later stages go two at a time, and the last may be alone. `stride` counts groups of sixteen.
        let mut stride = 2;
        while 4 * stride <= groups.len() {
            for run in groups.chunks_exact_mut(4 * stride) {
                let (low, high) = run.split_at_mut(2 * stride);
                let (a, b) = low.split_at_mut(stride);
                let (c, d) = high.split_at_mut(stride);
                for (((a, b), c), d) in a.iter_mut().zip(b).zip(c).zip(d) {
                    let quarters = [vectors(a), vectors(b), vectors(c), vectors(d)];
                    let results: [_; 4] = from_fn(|i| radix_4(from_fn(|quarter| quarters[quarter][i])));
                    [*a, *b, *c, *d] = from_fn(|quarter| cast::<[_; 4], _>(from_fn(|i| results[i][quarter])));
                }
            }
            stride *= 4;
        }
        let (low, high) = groups.split_at_mut(stride);
        low.iter_mut().zip(high).for_each(|(low, high)| [*low, *high] = across(vectors(low), vectors(high)));
    }

    // Adds up a row's fp32 partial sums, and applies the row's `scale` and each column's.
    pub fn sum_fp32(partials: Partials, scale: f32, scales: &[f32], out: &mut [f32]) {
        let columns = scales[..out.len()].as_chunks().0.iter();
        let finish = |sums, columns| scaled(sums, scale, columns);
        let (partials, done, rest) = by_sixteens(partials, out, columns, |a, b| vaddq_f32(a, b), finish);
        portable::sum_fp32(partials, scale, &scales[done..], rest);
    }

    // Adds up a row's int32 partial sums exactly, and applies the row's `scale` and each column's.
    pub fn sum_int32(partials: Partials, scale: f32, scales: &[f32], out: &mut [f32]) {
        let columns = scales[..out.len()].as_chunks().0.iter();
        let finish = |sums: [_; 4], columns| scaled(sums.map(|sums| vcvtq_f32_s32(sums)), scale, columns);
        let (partials, done, rest) = by_sixteens(partials, out, columns, |a, b| vaddq_s32(a, b), finish);
        portable::sum_int32(partials, scale, &scales[done..], rest);
    }

    // Writes one row's sums of an int4 product to `out`, from a tile of `height` rows that lies as
    // `[8 columns][row][high, low]`. Those two are the sums of the activations' high and low nibbles. It takes 32 columns,
    // or four atoms, at a time.
    pub fn join_halves(tile: &[[[i16; 8]; 2]], height: usize, row: usize, out: &mut [i32]) {
        // 16 × high + low, widened to 32 bits.
        let join = |halves: [[i16; 8]; 2]| {
            let [high, low]: [int16x8_t; 2] = cast(halves);
            let first = vaddw_s16(vshll_n_s16::<4>(vget_low_s16(high)), vget_low_s16(low));
            [first, vaddw_high_s16(vshll_high_n_s16::<4>(high), low)]
        };
        for (out, atoms) in out.as_chunks_mut::<32>().0.iter_mut().zip(tile.chunks_exact(4 * height)) {
            let at = |atom: usize| join(atoms[atom * height + row]);
            *out = cast([at(0), at(1), at(2), at(3)]);
        }
    }

    // Adds up a row's int32 partial sums.
    pub fn sum_exact(partials: Partials, out: &mut [i32]) {
        // The sums need no finishing, so the extras are only a range that does not run out.
        let (partials, _, rest) = by_sixteens(partials, out, 0..usize::MAX, |a, b| vaddq_s32(a, b), |sums, _| cast(sums));
        portable::sum_exact(partials, rest);
    }
}
