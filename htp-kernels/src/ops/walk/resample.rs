//! Resampling along the columns or down the rows. Each tap is a gather.

use super::Tile;
use super::state::multiply_add;
use crate::hvx::{V, fence, gather, strided_mut};
use crate::math::{self, float, int};
use crate::{CHIP, ieee};
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::walk::{Filter, Resampling};

type F = V<f32>;
type I = V<i32>;

/// What the results in 32 lanes are made of.
struct Taps {
    filter: Filter,
    /// Their places in the source.
    places: F,
    first: I,
    /// The first and the last index that may be read.
    bounds: [I; 2],
    /// For a triangle, how steeply it falls; and what makes its weights add up to 1.
    slope: F,
    gain: F,
}

/// Computes `Kernel::Resample`. Each result is a weighted sum of some *taps*, which are neighbouring elements of `x`. A
/// tap beyond the bounds reads the nearest element within them. The filters that only pick an element have no weights.
#[inline(never)]
pub(super) fn resample(Tile { inputs: [x, ..], outputs: [y, _], private, at, args }: Tile) {
    let how: Resampling = bytemuck::cast(args.words);
    let filter = Filter::from_id(how.filter).expect("the filter is known");
    // A *line* runs in the direction of the resampling. Its *positions* are rows, or vectors of a row.
    let vectors = at.columns.div_ceil(32);
    let row_bytes = x.pitch * VECTOR_BYTES;
    let is_vertical = how.is_vertical != 0;
    let [positions, lines] = if is_vertical { [at.rows, vectors] } else { [vectors, at.rows] };
    let [position_pitch, line_pitch] = if is_vertical { [y.pitch, 1] } else { [1, y.pitch] };
    let [index_bytes, line_bytes] = if is_vertical { [row_bytes, VECTOR_BYTES] } else { [size_of::<f32>(), row_bytes] };
    // Down the rows all lanes have one index, and each reads its own word of that row.
    let lane_offsets = if is_vertical { I::LANES.shift_left(2) } else { I::zero() };
    for position in 0..positions {
        let numbers = match is_vertical {
            true => int((at.first_row + position) as i32),
            false => I::LANES + int((at.first_column + 32 * position) as i32),
        };
        let taps = Taps::new(filter, &how, &args.constants, &numbers);
        let results = &mut y.vectors[position * position_pitch..];
        for tap in 0..how.taps as i32 {
            let indices = (taps.first + int(tap)).min(taps.bounds[1]).max(taps.bounds[0]);
            let offsets = indices.wrapping_mul(int(index_bytes as i32)) + lane_offsets;
            if matches!(filter, Filter::Nearest | Filter::Mirror) {
                let results = strided_mut(results, line_pitch, lines).enumerate();
                results.for_each(|(line, result)| gather(result, x.vectors, line * line_bytes, offsets));
                continue;
            }
            let weights = taps.weights(tap);
            let mut first = 0;
            while first < lines {
                // Gather as many lines as the private vectors hold, and then add them to their sums.
                let batch = &mut private[..(lines - first).min(how.batch.max(1) as usize)];
                (first..).zip(&mut *batch).for_each(|(line, to)| gather(to, x.vectors, line * line_bytes, offsets));
                for (sum, term) in strided_mut(&mut results[first * line_pitch..], line_pitch, batch.len()).zip(&*batch)
                {
                    let so_far = if tap == 0 { F::zero() } else { sum.cast() };
                    // Before v79 `multiply_add` is told to take its careful form, which passes on infinities and NaNs.
                    *sum = multiply_add::<{ !CHIP.extended_qfloat }>(term.cast(), weights, so_far).cast();
                    fence();
                }
                first += batch.len();
            }
        }
    }
}

impl Taps {
    /// Finds the *taps*, the elements of the source that are weighted and summed, for the results with these `numbers`.
    /// Result `j` has the place `(j + offset) / scale − offset` in the source. The triangle filter goes as far as
    /// `reach` to each side, and its `gain` makes its weights add up to 1.
    #[inline(never)]
    fn new(filter: Filter, how: &Resampling, &[scale, offset, reach]: &[f32; 3], &numbers: &I) -> Self {
        let last = int(how.size as i32 - 1);
        // The division decides which element is nearest, so it must have the CPU's bits.
        let centres = divide(&add(&numbers.to_f32(), offset), scale);
        let places = add(&centres, -offset);
        let mut taps =
            Self { filter, places, first: I::zero(), bounds: [I::zero(), last], slope: float(1.0), gain: float(1.0) };
        // A place is above −1, so with 1 added it is positive, and truncating rounds it down.
        let floor = || add(&places, 1.0).truncate() - int(1);
        // The last arm is the triangle alone. Its ends are measured from `centres`, before `offset` is taken away. That
        // is 0.5, so adding it rounds them to the nearest index; or 0 if the corners are aligned, and they round down.
        taps.first = match filter {
            Filter::Nearest => places.truncate(),
            Filter::Mirror => last - numbers,
            Filter::Linear => floor(),
            Filter::Cubic => floor() - int(1),
            _ => add(&add(&centres, -reach), offset).truncate().max(I::zero()),
        };
        if filter == Filter::Triangle {
            let end = add(&add(&centres, reach), offset).truncate();
            taps.bounds = [taps.first.min(last), (end - int(1)).min(last)];
            taps.slope = math::reciprocal(float(reach));
            let total = (0..how.taps as i32).fold(F::zero(), |total, tap| (total + taps.weights(tap)).get());
            // The lower bound keeps a total of zero from giving infinity.
            taps.gain = math::reciprocal(total.max(float(1e-20)));
        }
        taps
    }

    /// For each lane's result, the filter's weight for the element of the source that is `tap` after its first. That
    /// depends on the element's distance from the result's place. The linear filter falls to zero at a distance of 1.
    /// The triangle falls by `slope`, which is 1 over its reach, and its `gain` makes its weights add up to 1.
    #[inline(never)]
    fn weights(&self, tap: i32) -> F {
        /// The cubic's slope at a distance of 1.
        const A: f32 = -0.75;
        let indices = self.first + int(tap);
        let distance = math::abs((indices.to_f32() - self.places).get());
        let horner = |[a, b, c, d]: [f32; 4]| {
            [b, c, d].into_iter().fold(float(a), |sum, coefficient| (sum * distance + float(coefficient)).get())
        };
        if self.filter == Filter::Cubic {
            // Keys' cubic has one polynomial within a distance of 1, and another beyond. The highest power comes first.
            let near = horner([A + 2.0, -A - 3.0, 0.0, 1.0]);
            return distance.below(float(1.0)).choose(near, horner([A, -5.0 * A, 8.0 * A, -4.0 * A]));
        }
        let height = (math::negate(distance) * self.slope + float(1.0)).get().max(F::zero());
        if self.filter == Filter::Linear {
            return height;
        }
        // A triangle's taps past its last index count for nothing.
        self.bounds[1].below(indices).choose(F::zero(), (height * self.gain).get())
    }
}

#[inline(never)]
fn add(values: &F, term: f32) -> F {
    ieee::add(*values, float(term))
}

#[inline(never)]
fn divide(values: &F, divisor: f32) -> F {
    ieee::divide(*values, float(divisor))
}
