//! Works out the factors of a batch of activation rows. Its long chains of arithmetic run once for all of them.
//!
//! For fp16 a row's factor is the power of two which brings the sum of its magnitudes just below [`ROW_SUM`]. For integers it makes the
//! row's Euclidean length [`ROW_LENGTH`]. Either bounds every result by the weights alone, so no sum can overflow.

use super::Pass;
use crate::hvx::{Measures, V, fence};
use crate::math::{self, float, int};
use core::ops::Range;
use fastrpc_idl::matmul::{ACTIVATION_FRACTION_BITS, PACKED_ROWS};

type F = V<f32>;

/// The pairs of rows in a batch.
pub const PAIRS: usize = PACKED_ROWS / 2;
/// The lanes that each row of a batch has in a vector. They all hold the same.
const ROW_LANES: usize = 32 / PACKED_ROWS;

/// The bound on the sum of a scaled row's magnitudes in fp16. The sum is at least half of this. Even in a row of 16,384
/// values, the usual one is then 100 times fp16's least normal number.
pub const ROW_SUM: u32 = 256;
/// The Euclidean length of a scaled row of integers. Rounding the widest pass adds at most 91 to it.
pub const ROW_LENGTH: f32 = 32_000.0;

/// The place of the exponent in an fp32.
pub const EXPONENT_SHIFT: u32 = 23;
const EXPONENT_MASK: i32 = 0xff << EXPONENT_SHIFT;

/// The bits of `2^power`.
pub const fn two_to(power: i32) -> i32 {
    (127 + power) << EXPONENT_SHIFT
}

/// Where squares are summed, a row's greatest magnitude must be zero or within these. No square, nor a product of two results
/// in a gate, then leaves fp32's range.
pub const SQUARABLE: Range<i32> = two_to(-40)..two_to(30);
/// Likewise the sum of those squares, after any norm's weights.
const SQUARES: Range<i32> = two_to(-90)..two_to(80);
/// The least sum that a row is scaled for. It keeps a row's scale and the inverse of that normal, when the row is all
/// but zero.
const TINY: i32 = two_to(-100);
/// Sums and magnitudes must be below this.
const HUGE: i32 = two_to(127);

/// A value for each row of a batch.
#[derive(Clone, Copy)]
pub struct ByRows<T>(pub V<T>);

impl<T> ByRows<T> {
    /// Reduces each row's vector to one value with `join`, for a batch of four pairs of rows. Each of the eight rows gets
    /// four lanes of the result. `rows` gives the vectors of a pair. Beyond so many `pairs`, the last is repeated.
    ///
    /// Each exchange halves the lanes that a row has, and puts two rows' in one vector.
    #[inline(always)]
    pub fn gather(pairs: usize, rows: impl Fn(usize) -> [V<T>; 2], join: impl Fn(V<T>, V<T>) -> V<T>) -> Self {
        const ROW_BYTES: usize = 4 * ROW_LANES;
        let merge = |[first, second]: [V<T>; 2], bytes: usize| {
            let [lower, upper] = first.exchange(second, bytes);
            join(lower, upper)
        };
        let pair = |number: usize| merge(rows(number.min(pairs - 1)), ROW_BYTES);
        let four = |first: usize| merge([pair(first), pair(first + 1)], 2 * ROW_BYTES);
        let all = merge([four(0), four(2)], 4 * ROW_BYTES);
        // Each row is left with four lanes. Two swaps among those join them, and leave the outcome in all four.
        let halved = join(all, all.swap_pieces(8));
        Self(join(halved, halved.swap_pieces(4)))
    }

    /// The values of a pair's rows, each in all lanes.
    #[inline(always)]
    pub fn of_pair(self, pair: usize) -> [V<T>; 2] {
        [self.0.spread(2 * pair * ROW_LANES), self.0.spread((2 * pair + 1) * ROW_LANES)]
    }
}

/// The factors of a batch of rows.
pub struct Scaling {
    /// What each row is multiplied by. It is zero for a row of zeros.
    pub downs: ByRows<f32>,
    /// What each row's results are multiplied by, which undoes `downs` and applies any norm. It too is zero for a row
    /// of zeros.
    pub ups: ByRows<f32>,
    /// Bits that are set if some row is beyond this arithmetic.
    pub strays: V<i32>,
}

impl Scaling {
    /// Finds the factors that scale a batch of activation rows for HMX, from the `measures` of its pairs of rows. Each kind
    /// of arithmetic has its own code, with a fused norm and without.
    #[inline(always)]
    pub fn new(pass: &Pass, measures: &[Measures]) -> Self {
        match (pass.is_integer(), pass.operands.norm.is_some()) {
            (true, true) => Self::of::<true, true>(pass, measures),
            (true, false) => Self::of::<true, false>(pass, measures),
            (false, true) => Self::of::<false, true>(pass, measures),
            (false, false) => Self::of::<false, false>(pass, measures),
        }
    }

    /// Finds the factors of a batch of activation rows from the `measures` of its pairs of rows. For `INTEGER` HMX they
    /// bring a row's Euclidean length to `ROW_LENGTH`, and for fp16 the sum of its magnitudes to just below `ROW_SUM`, so
    /// that no sum can overflow. The results of `NORMED` rows are also divided by the root of their mean square.
    ///
    /// Each row has four lanes, which hold the same. `strays` has bits set for the rows that are out of range.
    #[inline(never)]
    fn of<const INTEGER: bool, const NORMED: bool>(pass: &Pass, measures: &[Measures]) -> Self {
        let pairs = measures.len();
        let add = |a: F, b: F| (a + b).get();
        let largest = ByRows::gather(pairs, |pair| measures[pair].largest, V::<i32>::max).0;
        // These are sums of squares for integers, and otherwise of magnitudes. `powers` are those of the squares before a
        // norm.
        let sums = ByRows::gather(pairs, |pair| measures[pair].size, add).0;
        fence();
        let powers = if NORMED { ByRows::gather(pairs, |pair| measures[pair].power, add).0 } else { sums };
        fence();

        // Find each row's factor, `down`, and what undoes it, `up`.
        let exponent = sums.cast() & int(EXPONENT_MASK);
        let (down, up) = if INTEGER {
            let inverse_length = math::reciprocal_sqrt(sums);
            let length = (sums * inverse_length).get();
            let down = inverse_length * float(ROW_LENGTH * (1 << ACTIVATION_FRACTION_BITS) as f32);
            (down.get(), (length * float(1.0 / ROW_LENGTH)).get())
        } else {
            // Over its own power of two, a sum is from 1 to 2. This power leaves it from half of `ROW_SUM` to all of
            // it. A sum below `TINY` is scaled as if it were that, which keeps both factors normal.
            let up = exponent.max(int(TINY)) - int((ROW_SUM.ilog2() as i32 - 1) << EXPONENT_SHIFT);
            // Exponents of reciprocals add up to twice the bias.
            ((int(2 * two_to(0)) - up).cast(), up.cast())
        };
        // A norm's own factor is the same for a whole row, so it can wait for the results.
        let mean = (powers * float(1.0 / pass.columns as f32) + float(pass.params.epsilon)).get();
        let up = if NORMED { (up * math::reciprocal_sqrt(mean)).get() } else { up };

        // Find the rows that are out of range. Each difference is negative only outside its bound, so the sign of their
        // OR tells. The bounds are the bits of powers of two. Where squares are summed, `SQUARABLE` bounds the largest
        // magnitude and `SQUARES` the sum, so that both stay well within fp32. Otherwise both need only be below `HUGE`.
        let (is_zero, outside) = if INTEGER || NORMED {
            let is_small = (largest - int(SQUARABLE.start)) | (exponent - int(SQUARES.start));
            let is_large = (int(SQUARABLE.end - 1) - largest) | (int(SQUARES.end) - exponent);
            (largest.equals(V::zero()), is_small | is_large)
        } else {
            (exponent.equals(V::zero()), int(HUGE - 1) - exponent.max(largest))
        };
        // A norm with no epsilon makes NaN of zeros.
        let of_zeros = int(i32::from(NORMED && pass.params.epsilon < f32::MIN_POSITIVE));
        Self {
            downs: ByRows(is_zero.choose(V::zero(), down)),
            ups: ByRows(is_zero.choose(V::zero(), up)),
            strays: is_zero.choose(of_zeros, outside.shift_right(31)),
        }
    }
}
