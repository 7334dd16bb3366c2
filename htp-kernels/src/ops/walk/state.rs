//! The state of a recurrence, while tokens pass.
//!
//! It is a matrix that takes in the outer product of each token's *keys* and *values*. A *stripe* has a lane for each of 32 values and a
//! vector for each key, so that no sum goes across lanes. A token's keys are *spread*: each fills a vector. They go in eights, and zeros
//! make up the last.

use super::Grid;
use crate::CHIP;
use crate::hvx::{V, Vector, fence, transpose_words, unroll, zero_from};
use crate::math;

type F = V<f32>;

/// `a b`. Before v79 it must be `CAREFUL` if anything may not be finite.
#[inline(always)]
pub fn multiply<const CAREFUL: bool>(a: F, b: F) -> F {
    if CAREFUL { math::product(a, b) } else { (a * b).get() }
}

/// `a b + c`, likewise.
#[inline(always)]
pub fn multiply_add<const CAREFUL: bool>(a: F, b: F, c: F) -> F {
    if CAREFUL {
        fence();
        math::sum(math::product(a, b), c)
    } else {
        (a * b + c).get()
    }
}

/// `a b + c d`, likewise.
#[inline(always)]
fn two_products<const CAREFUL: bool>([a, b]: [F; 2], [c, d]: [F; 2]) -> F {
    if CAREFUL { multiply_add::<true>(a, b, math::product(c, d)) } else { (a * b + c * d).get() }
}

/// Values below this are so far from overflowing that a product of three cannot.
pub const MODERATE: f32 = (1u64 << 36) as f32;

/// Whether some fp32 are all below [`MODERATE`].
#[inline(never)]
pub fn are_moderate(values: &[Vector]) -> bool {
    math::largest_magnitude(values).first() < MODERATE.to_bits() as i32
}

/// Makes stripes of a grid that has a row for each of so many values, and a column for each key. It must have room for squares.
/// A stripe is 32 rows of the grid, transposed. What lies past the last value or the last key becomes zero.
#[inline(never)]
pub fn load_transposed(grid: &mut Grid, [values, keys]: [usize; 2], stripes: &mut [Vector]) {
    let stripe_len = 32 * grid.pitch;
    zero_from(&mut grid.vectors[values * grid.pitch..], 0);
    let mut rows = &*grid.vectors;
    let mut stripes = stripes;
    while let Some(rows) = rows.split_off(..stripe_len) {
        let stripe = stripes.split_off_mut(..stripe_len).expect("there is room for each stripe");
        transpose_words(rows, stripe);
        zero_from(&mut stripe[keys..], 0);
    }
    zero_from(stripes, 0);
}

/// Turns stripes back into a grid that has a row for each of so many values, and a column for each key. Each square of
/// 32 × 32 goes through `spare`.
#[inline(never)]
pub fn store_transposed(stripes: &[Vector], [values, keys]: [usize; 2], spare: &mut [Vector], grid: &mut Grid) {
    let (square, pitch) = (&mut spare[..32], grid.pitch);
    for stripe in 0..values.div_ceil(32) {
        for column in 0..keys.div_ceil(32) {
            transpose_words(&stripes[32 * (stripe * pitch + column)..][..32], square);
            let rows = (values - 32 * stripe).min(32);
            let cells = crate::hvx::cells(&mut grid.vectors[32 * stripe * pitch + column..]);
            crate::hvx::Column::new(cells, pitch, rows).fill(square);
        }
    }
}

/// Fills each vector of `spread`, which are eights, with a lane of `row`.
#[inline(never)]
pub fn spread(row: &[Vector], spread: &mut [Vector]) {
    for (&(mut keys), some) in row.iter().zip(spread.chunks_mut(32)) {
        for eight in some.as_chunks_mut::<8>().0 {
            unroll!(key < 8 => eight[key] = keys.spread(key));
            keys = keys.rotate(8 * size_of::<f32>());
            fence();
        }
    }
}

/// The arithmetic on one stripe. Before v79 it is slow if it has to carry what is not finite.
#[derive(Clone, Copy)]
pub struct Arithmetic {
    is_careful: bool,
}

impl Arithmetic {
    /// That for some operands. They are looked at only before v79.
    #[inline(always)]
    pub fn for_operands(operands: &[&[Vector]]) -> Self {
        Self { is_careful: !CHIP.extended_qfloat && !operands.iter().all(|values| are_moderate(values)) }
    }

    /// Whether it is the slow one.
    #[inline(always)]
    pub fn is_careful(self) -> bool {
        !CHIP.extended_qfloat && self.is_careful
    }

    /// The sum over the keys of the stripe times `readers`.
    #[inline(always)]
    pub fn read(self, stripe: &mut [Vector], readers: &[Vector]) -> F {
        if self.is_careful() { read::<true>(stripe, readers) } else { read::<false>(stripe, readers) }
    }

    /// Multiplies the stripe by each key's decay, and adds `keys` times `values`.
    #[inline(always)]
    pub fn write(self, stripe: &mut [Vector], decays: &[Vector], keys: &[Vector], values: F) {
        let write = if self.is_careful() { write::<true> } else { write::<false> };
        write(stripe, [decays, keys], &values)
    }

    /// Writes with one decay for all keys, and then reads.
    #[inline(always)]
    pub fn write_and_read(
        self,
        stripe: &mut [Vector],
        keys_and_readers: [&[Vector]; 2],
        decay_and_values: [F; 2],
    ) -> F {
        let both = if self.is_careful() { write_and_read::<true> } else { write_and_read::<false> };
        both(stripe, keys_and_readers, &decay_and_values)
    }
}

/// The sum over the keys of the stripe times `readers`. Two sums take turns, so that no addition waits for the one before.
#[inline(never)]
fn read<const CAREFUL: bool>(stripe: &mut [Vector], readers: &[Vector]) -> F {
    let mut sums = [F::zero(); 2];
    by_keys::<CAREFUL>(
        stripe,
        [readers; 2],
        #[inline(always)]
        |state, [reader, _]| sums = [sums[1], multiply_add::<CAREFUL>(state.cast(), reader, sums[0])],
    );
    math::sum(sums[0], sums[1])
}

/// Multiplies the stripe by each key's decay, and adds the key times `values`.
#[inline(never)]
fn write<const CAREFUL: bool>(stripe: &mut [Vector], decays_and_keys: [&[Vector]; 2], &values: &F) {
    by_keys::<CAREFUL>(
        stripe,
        decays_and_keys,
        #[inline(always)]
        |state, [decay, key]| *state = two_products::<CAREFUL>([state.cast(), decay], [key, values]).cast(),
    );
}

/// Multiplies the stripe by `decay`, and adds each key times `values`. Gives the sum over the keys of the new stripe
/// times the readers.
#[inline(never)]
fn write_and_read<const CAREFUL: bool>(
    stripe: &mut [Vector],
    keys_and_readers: [&[Vector]; 2],
    &[decay, values]: &[F; 2],
) -> F {
    let mut sum = F::zero();
    by_keys::<CAREFUL>(
        stripe,
        keys_and_readers,
        #[inline(always)]
        |state, [key, reader]| {
            let next = two_products::<CAREFUL>([state.cast(), decay], [key, values]);
            (*state, sum) = (next.cast(), multiply_add::<CAREFUL>(next, reader, sum));
        },
    );
    sum
}

/// Visits each key of a stripe, with its vectors of two spreads. The fences keep LLVM from pipelining the loop, which it gets wrong.
/// The keys go eight at a time, or one at a time for the long `CAREFUL` arithmetic.
#[inline(always)]
fn by_keys<const CAREFUL: bool>(
    stripe: &mut [Vector],
    [a, b]: [&[Vector]; 2],
    mut visit: impl FnMut(&mut Vector, [F; 2]),
) {
    if CAREFUL {
        return stripe.iter_mut().zip(a).zip(b).for_each(|((state, a), b)| {
            visit(state, [a.cast(), b.cast()]);
            fence();
        });
    }
    for ((states, a), b) in stripe.as_chunks_mut::<8>().0.iter_mut().zip(a.as_chunks::<8>().0).zip(b.as_chunks::<8>().0)
    {
        unroll!(key < 8 => visit(&mut states[key], [a[key].cast(), b[key].cast()]));
        fence();
    }
}
