//! Norms of rows.

use super::Tile;
use super::reduce::{accumulate, add_up, update};
use crate::hvx::{V, Vector, map_strided, zero_from};
use crate::math::{self, float};
use crate::{CHIP, ieee};

type F = V<f32>;

/// Before v79, arithmetic on an infinity or a NaN may leave a finite number, but none below this.
const NEARLY_INFINITE: f32 = f32::MAX / 4.0;

#[inline(never)]
pub(super) fn normalise(Tile { inputs: [x, weight, ..], outputs: [y, _], private, at, args }: Tile) {
    let ([factor, epsilon, floor], centred) = (args.constants, args.words[0] != 0);
    let [sum, squares] = private.first_chunk_mut().expect("there is room for the sums");
    let sweeps = |sweep: u8| at.sweeps.contains(&(sweep + u8::from(centred)));
    for row in 0..at.rows {
        let (x, y) = (x.row(row, at.len()), y.row(row, at.len()));
        if centred && at.sweeps.start == 0 {
            add_up(sum, at, x);
        }
        if centred && at.sweeps.end > 1 {
            let mut mean = (sum.cast() * float(factor)).get();
            if !CHIP.extended_qfloat {
                // An infinity less itself would be zero. Left as it is, it shows in the squares.
                mean = sum.cast::<f32>().magnitude().below(float(NEARLY_INFINITE).cast()).choose(mean, V::zero());
            }
            update(x, |x| (x - mean).get());
        }
        let mut is_known_finite = false;
        if sweeps(0) {
            zero_from(x, 4 * at.columns);
            let before = if at.first_column == 0 { V::zero() } else { *squares };
            // The sum of the squares could overflow where their mean does not.
            accumulate(squares, at, x, |x, sum| ((x * float(factor)).get() * x + sum).get());
            // At the end of a row the sum is in all lanes, and one trip to the scalar core serves both checks.
            is_known_finite = at.ends && is_finite(*squares);
            if !CHIP.extended_qfloat && !is_known_finite && !math::are_finite(core::slice::from_ref(squares)) {
                *squares = overflow_or_nan(before, x, centred);
            }
        }
        if !sweeps(1) {
            continue;
        }
        if !is_known_finite && !is_finite(*squares) {
            divide_by_non_finite(x, squares.cast(), y);
            if weight.is_present() {
                ieee::multiply_each(y, weight.row(row, at.len()));
            }
            continue;
        }
        let power = (squares.cast() + float(epsilon)).get().max(float(floor));
        let scale = math::reciprocal_sqrt(power);
        if weight.is_present() {
            let weigh = |[x, weight]: [Vector; 2]| {
                math::carrying(((x.cast() * scale).get() * weight.cast()).get(), weight.cast(), weight.cast()).cast()
            };
            map_strided([x, weight.row(row, at.len())], 1, (y, 1), at.len(), weigh);
        } else {
            x.iter().zip(y).for_each(|(x, y)| *y = (x.cast() * scale).get().cast());
        }
    }
}

/// What a sum of squares that is not finite would be from v79 on, given the sum `before` these values.
#[cold]
fn overflow_or_nan(before: Vector, values: &[Vector], centred: bool) -> Vector {
    let largest = math::largest_magnitude(values);
    // Less the mean, an infinity is NaN; but before v79 the two are then just numbers near the top of the range.
    let is_spoilt = float(if centred { NEARLY_INFINITE } else { f32::INFINITY }).cast::<i32>().below(largest);
    let own = is_spoilt.choose(float(f32::NAN), float(f32::INFINITY)).cast::<i32>();
    own.max(before.cast::<f32>().magnitude()).spread_max(4).cast()
}

/// Divides by infinity or by NaN.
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
