//! Converts stripes of weights into HMX's tiles.
//!
//! In integers, one sum has one scale for each column, so the blocks' scales go into the bytes: a column's *step* is a 127th of its
//! largest weight. Where that would lose too much, the stripe is *fine*, and each weight is split into two bytes.
//!
//! A sum leaves HMX in 16 bits. It is at most the row's length times the column's, which fixes the power of two to divide it by.
//! That leaves a usual sum about 200 units, while rounding the weights to 8 bits has already cost it two or three.

use super::Pass;
use crate::hmx::Loaned;
use crate::hvx::{Loops, Q, V, Vector, cells, fence, transpose, transpose_words, unroll};
use crate::math::{self, float, int};
use fastrpc_idl::DataType;
use fastrpc_idl::matmul::rotation::{CODE_GAIN, FRACTION_BITS};
use fastrpc_idl::matmul::{Engine, HMX_TILE_VECTORS as TILE};
use half::{bf16, f16};
use htp_formats::{ByteRange, Format, with_format};

type F = V<f32>;

/// A set of sums starts with up to four bias sets of two vectors each. Then, for each stripe, come the factors that take its sums to
/// results.
pub const FACTORS: usize = 8;

const EXPONENT_SHIFT: u32 = 23;
const EXPONENT_BIAS: i32 = 127;
/// The largest weight in steps.
const STEPS: f32 = 127.0;

/// Turns a stripe into tiles of fp16.
#[inline(never)]
pub fn expand(pass: &Pass, stripe: &[Vector], tiles: &mut [Vector]) {
    let tiles = &mut tiles[..pass.width / 32 * TILE];
    match (&pass.loops, pass.weight_type) {
        (Some(loops), _) => loops.expand(stripe, tiles),
        (None, DataType::F16) => transpose_words(stripe, tiles),
        (None, DataType::BF16) => transpose_bf16(stripe, tiles),
        (None, other) => panic!("HMX cannot take {other} weights"),
    }
}

#[inline(never)]
fn transpose_bf16(rows: &[Vector], tiles: &mut [Vector]) {
    transpose(rows, cells(tiles), true, narrow_bf16)
}

#[inline(always)]
fn narrow_bf16(halves: Vector) -> Vector {
    let [even, odd] = halves.cast::<bf16>().widen();
    let one = V::<f32>::splat(1.0);
    Q::narrow(even * one, odd * one).cast()
}

/// The numbers that all stripes of a pass are surveyed and rounded with. Working them out for each would cost 1% of a product.
pub struct Rounding<'a> {
    pass: &'a Pass<'a>,
    loops: &'a Loops,
    /// What takes the survey's maxima, its sum and its sum of squares to an [`Extent`].
    reach: f32,
    mean_factor: f32,
    square_factor: f32,
    /// One over the pass's width.
    column_share: f32,
    /// The fixed point of a block's ratio, over the gain of its codes.
    ratio_units: f32,
    /// The square of the largest sum, in units of what 16 bits hold, is a column's times `sum_factor`, plus `sum_slack`.
    sum_factor: f32,
    sum_slack: f32,
    least_shift: i32,
}

impl<'a> Rounding<'a> {
    /// Works out a pass's numbers from its format, width and engine. Gives `None` unless the weights are quantised.
    #[inline(never)]
    pub fn new(pass: &'a Pass<'a>) -> Option<Self> {
        /// The length of a row whose sums fit unshifted, beside a column of length 1.
        const FULL_ROW: f32 = 32_768.0;
        // `reach` takes a scale to its block's bound. With minimums, the survey gives the bounds themselves.
        let (groups, reach, ratio_units) = with_format!(pass.tiles?, F => const {
            let range = ByteRange::of::<F>();
            (F::GROUPS, if F::MINS { 1.0 } else { range.reach() }, (1u32 << 31) as f32 / range.full_gain())
        });
        let column_share = 1.0 / pass.width as f32;
        let group_columns = (32 >> groups.ilog2()) as f32;

        // With fewer bits the input bias could not round. For 16-bit activations it counts in 256ths.
        let (row_length, least_shift) = match pass.engine {
            Engine::HmxBytes => (pass.byte_row_length() + pass.root_of_width(), 1),
            _ => (FULL_ROW, 9),
        };
        // Each weight may grow by half a step, which adds no more than `root_of_width` to the length. The square of that sum is at most
        // (1 + 1/n) times the first's plus (1 + n) times the second's.
        const N: f32 = 32.0;
        let row_square = row_length * row_length * (1.0 / (FULL_ROW * FULL_ROW));
        Some(Self {
            pass,
            loops: pass.loops.as_ref()?,
            reach,
            mean_factor: reach * group_columns * column_share,
            square_factor: reach * reach * group_columns,
            column_share,
            ratio_units,
            sum_factor: (1.0 + 1.0 / N) * row_square,
            sum_slack: (1.0 + N) * pass.root_of_width() * pass.root_of_width() * row_square,
            least_shift,
        })
    }
}

/// What the scales of a stripe of tiles say of each column. A block's *bound* is the most that any of its weights can be.
#[derive(Clone, Copy)]
pub struct Extent {
    pub largest: F,
    /// The least bound that is not zero.
    pub least: F,
    pub mean: F,
    /// No less than the column's Euclidean length, squared.
    square: F,
}

impl Extent {
    /// Surveys a stripe's scales. The extent is all zeros for a stripe which is not there.
    #[inline(never)]
    pub fn of(rounding: &Rounding, stripe: Option<&[Vector]>) -> Self {
        let [largest, square, reversed, sum] = match stripe {
            Some(stripe) => rounding.loops.survey(stripe).map(Vector::cast::<f32>),
            None => [V::zero(), V::zero(), V::zero(), V::zero()],
        };
        // The survey finds the least bound as the greatest in a reversed order. This turns its bits back.
        let least = ((V::<i32>::zero() - reversed.cast()) & int(i32::MAX)).cast::<f32>();
        Self {
            largest: (largest * float(rounding.reach)).get(),
            least: (least * float(rounding.reach)).get(),
            mean: (sum * float(rounding.mean_factor)).get(),
            square: (square * float(rounding.square_factor)).get(),
        }
    }

    /// Surveys the scales of a stripe that is to be rotated. That evens its weights out, so `least` and `mean` are not
    /// looked for, and are zero. The extent is all zeros for a stripe which is not there.
    #[inline(never)]
    pub fn for_rotation(rounding: &Rounding, stripe: Option<&[Vector]>) -> Self {
        let [largest, square] = match stripe {
            Some(stripe) => rounding.loops.survey_size(stripe).map(Vector::cast::<f32>),
            None => [V::zero(), V::zero()],
        };
        Self {
            largest: (largest * float(rounding.reach)).get(),
            least: V::zero(),
            mean: V::zero(),
            square: (square * float(rounding.square_factor)).get(),
        }
    }

    /// A guess at what few of a column's weights exceed after their rotation, which is about 5.3 deviations. One stripe in a hundred
    /// then clips; at 4.7 one in five would.
    ///
    /// For normal weights, whose largest bound is 1.5 times the usual, that is 2.25 times the usual bound. Where all bounds are alike, the
    /// weights lie closer to them, and it is 3.05 times. It is never below the largest, which the loop's fixed point needs.
    #[inline(always)]
    fn rotated_level(&self, rounding: &Rounding) -> F {
        const FOR_NORMAL: f32 = 2.25;
        /// The factors of the usual bound and of the largest, in a line through both cases.
        const BETWEEN: [f32; 2] = [4.65, -1.6];
        /// Half the bits of 1, less a little that centres the error.
        const HALF_OF_ONE: i32 = 0x1fbb_4000;
        let least = super::fit::LEAST_WEIGHT;
        // Beside a positive float, others compare as their bits do.
        let greater = |positive: F, other: F| positive.cast::<i32>().max(other.cast()).cast::<f32>();
        let mean_square = greater(float(least * least), (self.square * float(rounding.column_share)).get());
        // Halving the exponent gives a root within 4%.
        let usual = (mean_square.cast::<i32>().shift_right(1) + int(HALF_OF_ONE)).cast::<f32>();
        let between = (usual * float(BETWEEN[0]) + self.largest * float(BETWEEN[1])).get();
        greater(greater((usual * float(FOR_NORMAL)).get(), between), self.largest)
    }

    /// The bits by which a column's sums are shifted down so that the largest possible fits 16 bits, if each unit of its
    /// weights stands for `1 / per_step`.
    #[inline(always)]
    fn shift(&self, rounding: &Rounding, per_step: F) -> V<i32> {
        let factor = (per_step * float(rounding.sum_factor)).get();
        let square = ((self.square * per_step).get() * factor + float(rounding.sum_slack)).get();
        // `square` is that sum's square, in units of what 16 bits hold. A root only halves an exponent, and one more rounds
        // it up.
        let exponent = square.cast::<i32>().shift_right(EXPONENT_SHIFT) - int(EXPONENT_BIAS);
        (exponent.shift_right(1) + int(1)).max(int(rounding.least_shift))
    }
}

/// A store multiplies by two to the power of a field of its bias set. At this value a byte is the lowest of its sum, and so is a
/// halfword of 16-bit activations.
const UNSHIFTED: i32 = 24;
const EXPONENT_FIELD: u32 = 10;

/// Writes the parameters that make HMX divide its sums by `2^shift`, to the nearest, for columns whose bytes add up to `total`.
#[inline(always)]
fn write_bias_set(set: &mut [Vector], shift: V<i32>, total: V<i32>) {
    set[0] = (int(UNSHIFTED) - shift).shift_left(EXPONENT_FIELD).cast();
    // Each activation has 32,768 added, and the store takes 256ths of the sums. A negative count shifts left.
    let half = int(1).shift_right_by(int(9) - shift);
    set[1] = (half - total.shift_left(7)).cast();
}

/// Writes the parameters that make HMX divide its sums of 8-bit activations by `2^shift`, to the nearest, for columns whose
/// bytes add up to `total`. There is a set for the high bytes of the sums, which are shifted by 8 more, and one for the
/// low.
#[inline(always)]
fn write_byte_sets(sets: &mut [Vector], shift: V<i32>, total: V<i32>) {
    // Each activation has 128 added.
    let half = int(1).shift_right_by(int(1) - shift);
    let bias = (half - total.shift_left(7)).cast();
    let exponent = |bits: i32| (int(UNSHIFTED - bits) - shift).shift_left(EXPONENT_FIELD).cast();
    let [high, high_bias, low, low_bias] = sets.first_chunk_mut().expect("there is room for the sets");
    (*high, *high_bias, *low, *low_bias) = (exponent(8), bias, exponent(0), bias);
}

/// `value × 2^power`, for a value that is not zero.
#[inline(always)]
fn times_two_to(value: F, power: V<i32>) -> F {
    (value.cast() + power.shift_left(EXPONENT_SHIFT)).cast()
}

/// Rounds stripe `number` of a pair, 0 or 1, to bytes in `memory.weights`, where the two stripes' tiles alternate. Its bias
/// set of two vectors, and the factors that take its sums to results, go to `memory.sums`.
///
/// If the stripe is not there, HMX multiplies whatever is, and nobody reads the sums. So any valid shift will do.
#[inline(never)]
pub fn requantise(
    rounding: &Rounding,
    (stripe, number): (Option<&[Vector]>, usize),
    extent: &Extent,
    memory: &mut Loaned,
) {
    let Loaned { weights, sums } = memory;
    let Some(stripe) = stripe else {
        return write_bias_set(&mut sums[2 * number..], int(16), V::zero());
    };
    // Positive floats compare as their bits do.
    let largest = extent.largest.cast::<i32>().max(float(super::fit::LEAST_WEIGHT).cast()).cast::<f32>();
    let per_step = (math::reciprocal_above(extent.largest, super::fit::LEAST_WEIGHT) * float(STEPS)).get();
    // Both end up in the high half of a word: the ratio with 15 bits below its point, and the offset with 8.
    let factors = [(per_step * float(rounding.ratio_units)).get().cast(), times_two_to(per_step, int(24)).cast()];
    let total = rounding.loops.requantise(stripe, factors, &mut weights[number * TILE / 2..]).cast();

    let shift = extent.shift(rounding, per_step);
    write_bias_set(&mut sums[2 * number..], shift, total);
    sums[FACTORS + number] = times_two_to((largest * float(1.0 / STEPS)).get(), shift).cast();
}

/// As [`requantise`], after the rotation that 8-bit activations have had: it rounds stripe `number` of a pair to bytes, and
/// writes its factors and its two bias sets, which take four vectors. Nobody reads the sums of a stripe that is not there.
///
/// The scales do not tell how large a rotated weight will be: at worst four times the largest, but mostly no larger. So the
/// steps start from a guess, and a stripe that proves to have clipped is rounded again, with those columns' steps doubled.
#[inline(never)]
pub fn rotate(rounding: &Rounding, (stripe, number): (Option<&[Vector]>, usize), extent: &Extent, memory: &mut Loaned) {
    /// After so many, nothing can clip.
    const MOST_DOUBLINGS: usize = 2;
    // The factors end up in the high half of a word. A sum of 16 is four times the rotated weight, and it has 16 offsets.
    const RATIO_BITS: i32 = 31 + FRACTION_BITS as i32 - 2 - CODE_GAIN.ilog2() as i32;
    const OFFSET_BITS: i32 = 16 + FRACTION_BITS as i32 + 2;
    let Loaned { weights, sums } = memory;
    let Some(stripe) = stripe else {
        return write_byte_sets(&mut sums[4 * number..], int(8), V::zero());
    };
    let mut step = (extent.rotated_level(rounding) * float(1.0 / STEPS)).get();
    let mut per_step = math::reciprocal(step);
    let mut doublings = 0;
    let total = loop {
        let factors = [RATIO_BITS, OFFSET_BITS].map(|bits| times_two_to(per_step, int(bits)).cast());
        let [total, peaks] =
            rounding.loops.rotate(stripe, factors, &mut weights[number * TILE / 2..]).map(V::cast::<i32>);
        // A byte of 127 carries into its top bit.
        let clipped = (peaks + Vector::splat(1).cast()) & Vector::splat(0x80).cast();
        if doublings == MOST_DOUBLINGS || clipped.spread_or().first() == 0 {
            break total;
        }
        let power = clipped.equals(V::zero()).choose(V::zero(), int(1));
        step = times_two_to(step, power);
        per_step = times_two_to(per_step, V::zero() - power);
        doublings += 1;
    };

    let shift = extent.shift(rounding, per_step);
    write_byte_sets(&mut sums[4 * number..], shift, total);
    sums[FACTORS + number] = times_two_to(step, shift).cast();
}

/// Splits stripe `number` of a pair, 0 or 1, into its high and its low bytes, which HMX takes as two stripes. Their two
/// bias sets, and the factors that take the stripe's sums to results, go to `memory.sums`.
#[inline(never)]
pub fn split(rounding: &Rounding, (stripe, number): (&[Vector], usize), extent: &Extent, memory: &mut Loaned) {
    /// The largest weight is brought to this power of two or just above, which leaves room for rounding.
    const TOP: i32 = 13;
    /// Two factors of fp16 reach this far.
    const MOST_LIFT: i32 = 30;
    const HALF_EXPONENT_SHIFT: u32 = 10;
    const HALF_EXPONENT_BIAS: i32 = 15;
    let pass = rounding.pass;
    expand(pass, stripe, memory.weights);
    // Each column is multiplied by `2^lift` to make integers of it. That may be beyond fp16, so it goes in two factors.
    let lift =
        (int(TOP + EXPONENT_BIAS) - extent.largest.cast::<i32>().shift_right(EXPONENT_SHIFT)).min(int(MOST_LIFT));
    let in_both_halves = |power: V<i32>| {
        let bits = (power + int(HALF_EXPONENT_BIAS)).shift_left(HALF_EXPONENT_SHIFT);
        (bits | bits.shift_left(16)).cast::<f16>()
    };
    let half_lift = lift.shift_right(1);
    let factors = [in_both_halves(half_lift), in_both_halves(lift - half_lift)];
    let [low_total, high_total] = split_tiles(&mut memory.weights[..pass.width / 32 * TILE], factors);

    // A unit of the high bytes is 2^8 of the low ones. So the low sums are shifted by 8 more, and both can then be added.
    let per_step = times_two_to(float(1.0), lift - int(8));
    let shift = extent.shift(rounding, per_step);
    write_bias_set(memory.sums, shift, high_total);
    write_bias_set(&mut memory.sums[2..], shift + int(8), low_total);
    memory.sums[FACTORS + number] = times_two_to(float(1.0), shift + int(8) - lift).cast();
}

/// Replaces each tile of fp16, times both factors, by a tile of high bytes and one of low bytes. Gives the sums of the low, and the high.
#[inline(never)]
fn split_tiles(tiles: &mut [Vector], [first, second]: [V<f16>; 2]) -> [V<i32>; 2] {
    let mut totals = [V::<i32>::zero(); 2];
    for tile in tiles.as_chunks_mut::<TILE>().0 {
        // Zeros would be set by `memset`.
        let mut lows = [tile[0]; TILE / 2];
        unroll!(index < TILE / 2 => {
            let [even, odd] = [0, 1].map(|half| tile[2 * index + half].cast::<f16>().product(first).product(second).truncate());
            let [low, _] = even.split_bytes(odd);
            // The low byte is signed, so the high one is rounded.
            let high = V::<i8>::round_halfwords(even, odd);
            totals = [totals[0] + low.word_sums(), totals[1] + high.word_sums()];
            (tile[index], lows[index]) = (high.cast(), low.cast());
            if index % 2 == 1 {
                fence();
            }
        });
        unroll!(index < TILE / 2 => tile[TILE / 2 + index] = lows[index]);
    }
    totals
}
