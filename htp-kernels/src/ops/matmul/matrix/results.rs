//! Turns HMX's tiles of sums into rows of fp32.

use crate::CHIP;
use crate::hvx::{Column, Q, V, Vector, fence};
use crate::math::int;
use core::cell::Cell;
use half::f16;

/// The sums of one stripe.
#[derive(Clone, Copy)]
pub struct Sums<'a> {
    pub tiles: &'a [Vector],
    /// For each row, what its sums are multiplied by.
    pub scales: &'a [Vector],
    /// The same for the columns, if the sums are integers.
    pub factors: Vector,
    pub is_integer: bool,
}

impl Sums<'_> {
    /// Those of so many rows from an even `first` on, as far as they go.
    #[inline(always)]
    pub fn rows(self, first: usize, count: usize) -> Self {
        let scales = &self.scales[first..];
        Self { tiles: &self.tiles[first / 2..], scales: &scales[..count.min(scales.len())], ..self }
    }

    /// Writes their results, plus what is in `earlier`, which may be the same place.
    #[inline(always)]
    pub fn widen(&self, earlier: Option<Column>, results: Column) {
        let Self { tiles, scales, factors, is_integer } = *self;
        match (is_integer, earlier) {
            (true, Some(earlier)) => widen::<true, true>(tiles, scales, factors, &earlier, &results),
            (true, None) => widen::<true, false>(tiles, scales, factors, &results, &results),
            (false, Some(earlier)) => widen::<false, true>(tiles, scales, factors, &earlier, &results),
            (false, None) => widen::<false, false>(tiles, scales, factors, &results, &results),
        }
    }
}

#[inline(never)]
fn widen<const INTEGER: bool, const ADDS: bool>(
    tiles: &[Vector],
    scales: &[Vector],
    factors: Vector,
    earlier: &Column,
    results: &Column,
) {
    assert!(results.rows() == scales.len() && earlier.rows() == scales.len() && 2 * tiles.len() >= scales.len());
    let (earlier, results) = (*earlier, *results);
    let unpack = |pair: Vector| if INTEGER { pair.cast::<i16>().to_f16() } else { pair.cast::<f16>() }.to_q();
    let finish = |sum: Q, scale: Vector, earlier: &Cell<Vector>| {
        let product = if INTEGER { sum * (scale.cast::<f32>() * factors.cast()) } else { sum.get() * scale.cast() };
        if ADDS { add(product, earlier.get().cast()) } else { product.get() }.cast::<u8>()
    };

    // Four rows at a time fill the packets.
    let (fours, rest) = scales.as_chunks::<4>();
    let places = earlier.groups::<4>(0).zip(results.groups::<4>(0));
    for ((&[upper, lower], scales), (earlier, results)) in tiles.as_chunks().0.iter().zip(fours).zip(places) {
        let ([a, b], [c, d]) = (unpack(upper), unpack(lower));
        let finished = [
            finish(a, scales[0], earlier[0]),
            finish(b, scales[1], earlier[1]),
            finish(c, scales[2], earlier[2]),
            finish(d, scales[3], earlier[3]),
        ];
        results.iter().zip(finished).for_each(|(result, value)| result.set(value));
    }
    let done = 4 * fours.len();
    let places = earlier.groups::<1>(done).zip(results.groups::<1>(done));
    for ((row, &scale), ([earlier], [result])) in (done..).zip(rest).zip(places) {
        let pair = tiles[row / 2];
        let [sum, _] = unpack(if row % 2 == 0 { pair } else { pair.cast::<i32>().shift_right(16).cast() });
        result.set(finish(sum, scale, earlier));
        fence();
    }
}

/// The product is finite. Before v79, a term that is not would be taken for a large number.
#[inline(always)]
fn add(product: Q, term: V<f32>) -> V<f32> {
    let sum = (product + term).get();
    if CHIP.extended_qfloat {
        sum
    } else {
        term.magnitude().below(int(f32::INFINITY.to_bits() as i32)).choose(sum, term)
    }
}

/// Adds the sums of a fine stripe's low bytes to those of its high bytes. Both are in the same units.
#[inline(never)]
pub fn add_low(high: &mut [Vector], low: &[Vector]) {
    for (high, low) in high.iter_mut().zip(low) {
        *high = (high.cast::<i16>() + low.cast()).cast();
    }
}
