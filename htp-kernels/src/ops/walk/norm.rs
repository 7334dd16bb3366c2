//! Norms of rows.
//!
//! Adding up a row's lanes and taking a root are long chains, which would outweigh a short row. So whole rows go in *batches*,
//! which have a lane for each. Rows in pieces, centred ones and those that are not finite go one by one.

use super::reduce::{accumulate, add_up, update};
use super::{Grid, Place, Tile};
use crate::hvx::{self, ALL_LANES, LANE_BYTES, Q, V, Vector, fence, unroll, zero_from};
use crate::math::{self, float};
use crate::{CHIP, ieee};
use core::ops::Range;
use fastrpc_idl::walk::Args;

type F = V<f32>;

/// Before v79, arithmetic on an infinity or a NaN may leave a finite number, but none below this.
const NEARLY_INFINITE: f32 = f32::MAX / 4.0;
/// The most rows in a batch: one for each lane.
const BATCH: usize = 32;
/// The vectors in a step of the packed loops.
const SWEPT: usize = 8;

/// Normalises the rows of a tile, for `Kernel::Normalise`. A *centred* norm first takes away each row's mean. With
/// `may_be_in_place`, the input is resident just where the output belongs. Says whether the results were then written
/// [over the input](super::port::is_in_place), and not into `y`.
#[inline(never)]
pub(super) fn normalise(
    Tile { inputs: [x, weight, ..], outputs: [y, _], private, at, args }: Tile,
    may_be_in_place: bool,
) -> bool {
    let mut norm = Norm { x, weight, y, private, at, args };
    let is_centred = args.words[0] != 0;
    // A norm takes two *sweeps* along a row: one sums the squares, and one scales. A centred norm has a third. A tile
    // makes them all if it has whole rows, and otherwise one.
    if is_centred || at.sweeps != (0..2) {
        (0..at.rows).for_each(|row| norm.one_row(row));
    } else {
        // Before v79 this needs finite weights, so there is then nothing for `carry_weights` to do.
        let is_in_place = may_be_in_place && norm.can_scale_in_place();
        (0..at.rows).step_by(BATCH).for_each(|first| norm.batch(first..at.rows.min(first + BATCH), is_in_place));
        if is_in_place {
            return true;
        }
    }
    // Only a tile that has made the last sweep has results.
    if !CHIP.extended_qfloat && at.sweeps.end > 1 + u8::from(is_centred) && norm.weight.is_present() {
        // Before v79, a weight that is not finite could leave a finite result.
        norm.carry_weights();
    }
    false
}

/// The operands of one tile.
struct Norm<'a, 'g> {
    x: &'a mut Grid<'g>,
    weight: &'a mut Grid<'g>,
    y: &'a mut Grid<'g>,
    private: &'a mut [Vector],
    at: &'a Place,
    args: &'a Args,
}

impl Norm<'_, '_> {
    /// Works out what rows are multiplied by. `power` is their sums of squares, times the kernel's first constant.
    #[inline(always)]
    fn scale(&self, power: F) -> F {
        let [_, epsilon, floor] = self.args.constants;
        math::reciprocal_sqrt((power + float(epsilon)).get().max(float(floor)))
    }

    /// Normalises up to [`BATCH`] whole rows, in place or else into `y`. Each row's sum of squares gets a lane, so that
    /// one reciprocal square root serves them all.
    #[inline(always)]
    fn batch(&mut self, rows: Range<usize>, is_in_place: bool) {
        let len = self.at.len();
        let columns = self.at.columns;
        // The loops take two vectors at a time, so what lies beyond a row's end must add nothing.
        if !columns.is_multiple_of(64) {
            rows.clone().for_each(|row| zero_from(self.x.row(row, len), LANE_BYTES * columns));
        }
        // Short rows that follow each other and share their weights have loops of their own.
        let is_packed = self.x.pitch == len && self.y.pitch == len && self.weight.pitch == 0;
        let short_len = if is_packed { len } else { 0 };
        let squares = match short_len {
            2 => self.square_short_rows::<2>(rows.clone()),
            4 => self.square_short_rows::<4>(rows.clone()),
            8 => self.square_short_rows::<8>(rows.clone()),
            _ => self.square_long_rows(rows.clone()),
        };
        // `constants[0]` is the factor on a row's sum of squares.
        let mut scales = self.scale((squares * float(self.args.constants[0])).get());

        // Before v79, arithmetic on an infinity or a NaN may leave a finite number, but none below `NEARLY_INFINITE`.
        let is_in_range = |squares: V<i32>| squares.first() < NEARLY_INFINITE.to_bits() as i32;
        let are_in_range = is_in_range(squares.magnitude().spread_max(ALL_LANES));
        match short_len {
            _ if is_in_place && are_in_range => return self.scale_in_place(rows, scales),
            2 => self.scale_short_rows::<2>(rows.clone(), scales),
            4 => self.scale_short_rows::<4>(rows.clone(), scales),
            8 => self.scale_short_rows::<8>(rows.clone(), scales),
            _ => rows.clone().for_each(|row| {
                self.scale_row(row, &scales);
                scales = scales.rotate(LANE_BYTES);
            }),
        }
        if are_in_range {
            return;
        }

        // Do again, one by one, any row whose sum may have met an infinity or a NaN.
        for (lane, row) in rows.clone().enumerate() {
            if !is_in_range(squares.magnitude().rotate(LANE_BYTES * lane)) {
                self.one_row(row);
            }
        }
        if !is_in_place {
            return;
        }
        // The results have gone into `y` after all, so copy them over the input.
        let vectors = rows.start * len..rows.end * len;
        for (cell, result) in self.x.lent.cells()[vectors.clone()].iter().zip(&self.y.vectors[vectors]) {
            cell.set(*result);
            // Without it this would be a `memmove`, whose scalar loads cannot reach VTCM.
            fence();
        }
    }

    /// Gives the sums of squares of rows of `LEN` vectors that follow each other, with a lane for each row.
    #[inline(always)]
    fn square_short_rows<const LEN: usize>(&mut self, rows: Range<usize>) -> F {
        let vectors = rows.start * LEN..rows.end * LEN;
        // The results' room holds the sums until then.
        let (sums, spare) = self.y.vectors[vectors.clone()].split_at_mut(rows.len());
        square_short_rows(self.x.source()[vectors].as_chunks::<LEN>().0, sums);
        sum_lanes_of_each(sums, spare)
    }

    /// Gives the sums of squares of rows of any length and pitch, with a lane for each row. It uses their results'
    /// room.
    #[inline(always)]
    fn square_long_rows(&mut self, rows: Range<usize>) -> F {
        let (sums, spare) = self.y.vectors[rows.start * self.y.pitch..].split_at_mut(rows.len());
        for (row, sum) in rows.zip(&mut *sums) {
            square_long_row(self.x.source_row(row, self.at.len()), sum);
        }
        sum_lanes_of_each(sums, spare)
    }

    /// Multiplies each of some short rows by its own lane of `scales`, and by the weights that they share.
    #[inline(always)]
    fn scale_short_rows<const LEN: usize>(&mut self, rows: Range<usize>, scales: F) {
        let vectors = rows.start * LEN..rows.end * LEN;
        let x = self.x.source()[vectors.clone()].as_chunks().0;
        let y = self.y.vectors[vectors].as_chunks_mut().0;
        scale_short_rows::<LEN>(x, scales, self.weight.vectors.first_chunk(), y);
    }

    /// Whether the packed loops can do all of this tile's scaling, so that its rows can be scaled where they lie.
    #[inline(always)]
    fn can_scale_in_place(&self) -> bool {
        let len = self.at.len();
        let is_whole_steps = len.is_multiple_of(SWEPT) && self.x.pitch == len;
        let shares_weights = self.weight.is_present() && self.weight.pitch == 0;
        is_whole_steps && shares_weights && (CHIP.extended_qfloat || math::are_finite(&self.weight.vectors[..len]))
    }

    /// Multiplies each of some `rows` of the resident input, in place, by its own lane of `scales` and by the weights.
    /// A row is whole *steps* of `SWEPT` vectors.
    #[inline(never)]
    fn scale_in_place(&mut self, rows: Range<usize>, mut scales: F) {
        let len = self.at.len();
        let mut next_scale = || {
            let scale = scales.spread(0);
            scales = scales.rotate(LANE_BYTES);
            scale
        };
        let steps = self.x.lent.cells()[rows.start * len..rows.end * len].as_chunks::<SWEPT>().0;
        match self.weight.vectors[..len].as_chunks().0 {
            // Rows of one step go through one loop, which finds each row's scale in the unused room of its results.
            [weights] => {
                let spread = &mut self.y.vectors.as_chunks_mut().0[rows];
                spread.iter_mut().for_each(|row| row[0] = next_scale().cast());
                hvx::scale_each_in_place(steps, spread, weights);
            }
            weights => (0..rows.len()).for_each(|row| {
                hvx::scale_in_place(&steps[row * weights.len()..][..weights.len()], next_scale(), weights);
            }),
        }
    }

    /// Multiplies a row by the first lane of `scales`, and by its weights.
    #[inline(always)]
    fn scale_row(&mut self, row: usize, scales: &F) {
        let len = self.at.len();
        let weights = self.weight.is_present().then(|| &*self.weight.row(row, len));
        scale_long_row(self.x.source_row(row, len), scales, weights, self.y.row(row, len));
    }

    /// Normalises the tile's part of one row. That takes several *sweeps* along the row. A tile with whole rows makes
    /// them all, and any other the one in `at.sweeps`. The private vectors carry the row's sums from tile to tile.
    #[inline(never)]
    fn one_row(&mut self, row: usize) {
        let at = self.at;
        // The factor is 1 over the row's length, which makes means of the sum and of the sum of the squares. In an L2
        // norm it is 1, and the squares are only summed.
        let factor = self.args.constants[0];
        let centred = self.args.words[0] != 0;
        let [sum, squares] = self.private.first_chunk_mut().expect("there is room for the sums");
        // Sweep 0 sums the squares, and sweep 1 scales the row. A centred norm has one before those, for the mean.
        let sweeps = |sweep: u8| at.sweeps.contains(&(sweep + u8::from(centred)));

        // Find the mean, and take it away in each later sweep.
        if centred && at.sweeps.start == 0 {
            add_up(sum, at, self.x.row(row, at.len()));
        }
        if centred && at.sweeps.end > 1 {
            let mut mean = (sum.cast() * float(factor)).get();
            if !CHIP.extended_qfloat {
                // An infinity less itself would be zero. Left as it is, it shows in the squares.
                mean = sum.cast::<f32>().magnitude().below(float(NEARLY_INFINITE).cast()).choose(mean, V::zero());
            }
            update(self.x.row(row, at.len()), |x| (x - mean).get());
        }

        // Sum the squares. The loops take whole pairs of vectors, which are 64 columns, so any lanes beyond must be
        // zeros. `row` is in the slot, while `source_row` also finds an input that is resident, which has no such
        // lanes.
        if sweeps(0) && !at.columns.is_multiple_of(64) {
            zero_from(self.x.row(row, at.len()), LANE_BYTES * at.columns);
        }
        let x = self.x.source_row(row, at.len());
        let mut is_known_finite = false;
        if sweeps(0) {
            let before = if at.first_column == 0 { V::zero() } else { *squares };
            // The sum of the squares could overflow where their mean does not.
            accumulate(squares, at, x, |x, sum| ((x * float(factor)).get() * x + sum).get());
            // At the end of a row the sum is in all lanes, and one trip to the scalar core serves both checks.
            is_known_finite = at.ends && is_finite(*squares);
            if !CHIP.extended_qfloat && !is_known_finite && !math::are_finite(core::slice::from_ref(squares)) {
                *squares = overflow_or_nan(before, x, centred);
            }
        }

        // Scale the row. A sum that is not finite takes a slower way, to the CPU's zeros and NaNs.
        if !sweeps(1) {
            return;
        }
        let power = squares.cast();
        if is_known_finite || is_finite(*squares) {
            return self.scale_row(row, &self.scale(power));
        }
        let y = self.y.row(row, at.len());
        divide_by_non_finite(x, power, y);
        if self.weight.is_present() {
            ieee::multiply_each(y, self.weight.row(row, at.len()));
        }
    }

    /// Sets the results to NaN wherever their weights are not finite. It is for before v79, where the arithmetic takes
    /// those for large numbers.
    #[inline(never)]
    fn carry_weights(&mut self) {
        let rows = self.at.rows;
        let len = self.at.len();
        if math::are_finite(&self.weight.vectors[..(rows - 1) * self.weight.pitch + len]) {
            return;
        }
        for row in 0..rows {
            for (y, weight) in self.y.row(row, len).iter_mut().zip(self.weight.row(row, len)) {
                *y = math::carrying(y.cast(), weight.cast(), weight.cast()).cast();
            }
        }
    }
}

/// The sum of the squares of 2 or 4 vectors, lane by lane.
#[inline(always)]
fn sum_of_squares<const LEN: usize>(values: &[Vector; LEN]) -> Q {
    let square = |index: usize| values[index].cast::<f32>() * values[index].cast();
    let two = |first: usize| square(first) + square(first + 1);
    if LEN == 2 { two(0) } else { two(0) + two(2) }
}

/// Sets each of the `sums` to the squares of a row, added lane by lane. `LEN` is 2, 4 or 8.
#[inline(never)]
fn square_short_rows<const LEN: usize>(rows: &[[Vector; LEN]], sums: &mut [Vector]) {
    if LEN == SWEPT {
        return hvx::sum_squares_of_each(rows.as_flattened().as_chunks().0, sums);
    }
    rows.iter().zip(sums).for_each(|(row, sum)| *sum = sum_of_squares(row).get().cast());
}

/// Sets `sum` to the squares of a row, added lane by lane. The row is whole pairs of vectors.
#[inline(never)]
fn square_long_row(row: &[Vector], sum: &mut Vector) {
    let (eights, rest) = row.as_chunks::<SWEPT>();
    let most = hvx::sum_squares(eights);
    let all = rest.as_chunks::<2>().0.iter().fold(most, |sum, pair| {
        fence();
        (sum_of_squares(pair) + sum).get()
    });
    *sum = all.cast();
}

/// Adds up the lanes of each of up to 32 `vectors`. Lane `i` of the result has the sum of vector `i`, and other lanes
/// repeat those. Both slices are overwritten, and `spare` must be as long.
///
/// Each round adds the halves of two vectors into one. A vector's lanes meet in the same order however many others
/// there are.
#[inline(always)]
pub(super) fn sum_lanes_of_each<'a>(mut vectors: &'a mut [Vector], mut spare: &'a mut [Vector]) -> F {
    let mut bytes = size_of::<f32>();
    while vectors.len() > 1 {
        let merged = &mut spare[..vectors.len().div_ceil(2)];
        merge_pairs(vectors, bytes, merged);
        (vectors, spare, bytes) = (merged, vectors, 2 * bytes);
    }
    let mut sums = vectors[0];
    while bytes < size_of::<Vector>() {
        sums = merge([sums; 2], bytes);
        bytes *= 2;
    }
    sums.cast()
}

/// Makes one round of [`sum_lanes_of_each`]: merges each two `vectors` into one, which has half as many partial sums of
/// both, in alternate runs of `bytes`. A last vector with no partner is merged with itself. Four pairs go at once, to
/// fill the packets.
#[inline(never)]
fn merge_pairs(vectors: &[Vector], bytes: usize, merged: &mut [Vector]) {
    let (eights, rest) = vectors.as_chunks::<8>();
    let (fours, others) = merged.split_at_mut(4 * eights.len());
    for (eight, four) in eights.iter().zip(fours.as_chunks_mut::<4>().0) {
        unroll!(pair < 4 => four[pair] = merge([eight[2 * pair], eight[2 * pair + 1]], bytes));
        fence();
    }
    for (pair, merged) in rest.chunks(2).zip(others) {
        *merged = merge([pair[0], pair[pair.len() - 1]], bytes);
        fence();
    }
}

/// Cuts both into pieces of `bytes`, and adds them two by two. The sums of the first and of the second alternate.
#[inline(always)]
fn merge([even, odd]: [Vector; 2], bytes: usize) -> Vector {
    let [lower, upper] = even.cast::<f32>().exchange(odd.cast(), bytes);
    (lower + upper).get().cast()
}

/// Multiplies some vectors by a scale, and by their weights.
#[inline(always)]
fn scale_group<const LEN: usize>(x: &[Vector; LEN], scale: F, weights: Option<&[Vector; LEN]>, y: &mut [Vector; LEN]) {
    let mut results = [F::zero(); LEN];
    unroll!(index < LEN => results[index] = (x[index].cast() * scale).get());
    if let Some(weights) = weights {
        unroll!(index < LEN => results[index] = (results[index] * weights[index].cast()).get());
    }
    unroll!(index < LEN => y[index] = results[index].cast());
}

/// Multiplies each row of `LEN` vectors by its own lane of `scales`, and by any weights, which all rows share. `LEN` is
/// 2, 4 or 8, and so never more than `SWEPT`.
#[inline(never)]
fn scale_short_rows<const LEN: usize>(
    x: &[[Vector; LEN]],
    mut scales: F,
    weights: Option<&[Vector; LEN]>,
    y: &mut [[Vector; LEN]],
) {
    let mut next_scale = || {
        let scale = scales.spread(0);
        scales = scales.rotate(LANE_BYTES);
        scale
    };
    // Rows of `SWEPT` vectors take a sweep of the packer's, which finds each row's scale where its first result goes.
    if let Some(weights) = weights.and_then(|weights| weights.first_chunk::<SWEPT>()) {
        y.iter_mut().for_each(|y| y[0] = next_scale().cast());
        return hvx::scale_each_by_weights(
            x.as_flattened().as_chunks().0,
            weights,
            y.as_flattened_mut().as_chunks_mut().0,
        );
    }
    let rows = x.iter().zip(y);
    // Each arm is a loop of its own, with no test of the weights in it.
    match weights {
        Some(_) => rows.for_each(|(x, y)| scale_group(x, next_scale(), weights, y)),
        None => rows.for_each(|(x, y)| scale_group(x, next_scale(), None, y)),
    }
}

/// Multiplies a row by the first lane of `scales`, and by its weights.
#[inline(never)]
fn scale_long_row(x: &[Vector], scales: &F, weights: Option<&[Vector]>, y: &mut [Vector]) {
    let scale = scales.spread(0);
    // Eight vectors at a time hide each other's stalls. The rest goes in twos, as a row has an even number.
    let most = x.len() / SWEPT * SWEPT;
    match weights {
        Some(weights) => hvx::scale_by_weights(x.as_chunks().0, scale, weights.as_chunks().0, y.as_chunks_mut().0),
        None => scale_groups::<SWEPT>(&x[..most], scale, None, y),
    }
    scale_groups::<2>(&x[most..], scale, weights.map(|weights| &weights[most..]), &mut y[most..]);
}

/// Multiplies the whole groups of `LEN` vectors in `x` by a scale, and by any weights.
#[inline(always)]
fn scale_groups<const LEN: usize>(x: &[Vector], scale: F, weights: Option<&[Vector]>, y: &mut [Vector]) {
    let groups = x.as_chunks::<LEN>().0.iter().zip(y.as_chunks_mut().0);
    match weights.map(|weights| weights.as_chunks().0) {
        Some(weights) => groups.zip(weights).for_each(|((x, y), weights)| scale_group(x, scale, Some(weights), y)),
        None => groups.for_each(|(x, y)| scale_group(x, scale, None, y)),
    }
}

/// Before v79 HVX knows no infinity or NaN, so this works out which of the two a sum of squares that has left the range
/// should be. It is NaN if there is one among the `values` or in the sum `before` them, and otherwise infinity. The
/// values of a `centred` norm have had their mean taken away.
#[cold]
fn overflow_or_nan(before: Vector, values: &[Vector], centred: bool) -> Vector {
    let largest = math::largest_magnitude(values);
    // Less the mean, an infinity is NaN; but before v79 the two are then just numbers near the top of the range.
    let has_nan = float(if centred { NEARLY_INFINITE } else { f32::INFINITY }).cast::<i32>().below(largest);
    let own = has_nan.choose(float(f32::NAN), float(f32::INFINITY)).cast::<i32>();
    // The bits of NaN are above those of infinity, so a NaN in any lane or any earlier tile wins.
    own.max(before.cast::<f32>().magnitude()).spread_max(ALL_LANES).cast()
}

/// Divides by a `divisor` that is infinity or NaN. A finite value over infinity is zero, and all else is NaN.
#[cold]
fn divide_by_non_finite(values: &[Vector], divisor: F, results: &mut [Vector]) {
    for (x, y) in values.iter().zip(results) {
        let is_finite = x.cast::<f32>().magnitude().below(float(f32::INFINITY).cast());
        *y = math::unless_nan(divisor, is_finite.choose(V::zero(), float(f32::NAN))).cast();
    }
}

/// Whether a value that is the same in all lanes is finite.
#[inline(always)]
fn is_finite(spread: Vector) -> bool {
    f32::from_bits(spread.cast::<i32>().first() as u32).is_finite()
}
