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

/// `a b + c`. Before v79 HVX knows no infinity or NaN, so it must be `CAREFUL` if there may be one. That takes many
/// registers, hence the fence.
#[inline(always)]
pub fn multiply_add<const CAREFUL: bool>(a: F, b: F, c: F) -> F {
    if CAREFUL {
        fence();
        math::sum(math::product(a, b), c)
    } else {
        (a * b + c).get()
    }
}

/// `a b + c d`. Before v79 it must be `CAREFUL` if anything may not be finite.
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

/// Transposes a recurrence's state into `stripes`, each with a lane for each of 32 values and a vector for each key.
/// `grid` has a row for each of so many `values`, and a column for each of the `keys`, and room for a multiple of 32
/// rows. What lies past the last value or the last key becomes zero.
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

/// Transposes a recurrence's state back from `stripes`, each with a lane for each of 32 values and a vector for each
/// key. `grid` gets a row for each of so many `values`, and a column for each of the `keys`. Each square of 32 × 32
/// goes through `spare`.
#[inline(never)]
pub fn store_transposed(stripes: &[Vector], [values, keys]: [usize; 2], spare: &mut [Vector], grid: &mut Grid) {
    let square = &mut spare[..32];
    let pitch = grid.pitch;
    for stripe in 0..values.div_ceil(32) {
        for column in 0..keys.div_ceil(32) {
            transpose_words(&stripes[32 * (stripe * pitch + column)..][..32], square);
            let rows = (values - 32 * stripe).min(32);
            let cells = crate::hvx::cells(&mut grid.vectors[32 * stripe * pitch + column..]);
            crate::hvx::Column::new(cells, pitch, rows).fill(square);
        }
    }
}

/// Fills vector `i` of `spread` with element `i` of a `row` of fp32. `spread` must be a multiple of eight vectors.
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
    /// Chooses the arithmetic for some operands. Before v79 it is the slow, careful one if any is huge or not finite.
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

    /// Multiplies a stripe of a recurrence's state, which has a vector for each key, by the decay, and adds each key
    /// times the values. Gives the sum over the keys of the new stripe times the readers. It takes the slower
    /// arithmetic if that has to pass on infinities and NaNs.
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

/// Reads a stripe of a recurrence's state, which has a lane for each of 32 values and a vector for each key. Gives the
/// sum over the keys of the stripe times `readers`. Two sums take turns, so that no addition waits for the one before.
/// Before v79 it must be `CAREFUL` if anything may not be finite.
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

/// Updates a stripe of a recurrence's state, which has a lane for each of 32 values and a vector for each key. Each
/// vector is multiplied by its key's decay, and gains the key times `values`. Before v79 it must be `CAREFUL` if
/// anything may not be finite.
#[inline(never)]
fn write<const CAREFUL: bool>(stripe: &mut [Vector], decays_and_keys: [&[Vector]; 2], &values: &F) {
    by_keys::<CAREFUL>(
        stripe,
        decays_and_keys,
        #[inline(always)]
        |state, [decay, key]| *state = two_products::<CAREFUL>([state.cast(), decay], [key, values]).cast(),
    );
}

/// Updates a stripe of a recurrence's state, which has a lane for each of 32 values and a vector for each key. Each
/// vector is multiplied by `decay`, and gains its key times `values`. Gives the sum over the keys of the new stripe
/// times the readers. Before v79 it must be `CAREFUL` if anything may not be finite.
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

/// Visits each vector of a stripe of a recurrence's state, one for each key, with the vectors of `a` and `b` for that
/// key. The keys go eight at a time, and must be a multiple of that, or one at a time for the long `CAREFUL`
/// arithmetic, which passes on infinities and NaNs before v79. The fences keep LLVM from pipelining the loop, which it
/// gets wrong.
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
