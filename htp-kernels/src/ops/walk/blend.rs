//! Kernels that mix a few rows, or a few lanes.

use super::Tile;
use super::state::multiply_add;
use crate::CHIP;
use crate::hvx::{V, Vector, fence, strided};
use crate::math::{self, float};
use crate::ops::pointwise;

type F = V<f32>;

/// Computes `Kernel::Blend`, which gives one row: the sum over the rows of `f(a) b`, times `constants[0]`, plus any
/// addend. `f` is the formula's function.
#[inline(never)]
pub(super) fn blend(Tile { inputs: [a, b, addend, ..], outputs: [y, _], at, args, .. }: Tile) {
    let len = a.first_rows(at.rows).len();
    pointwise::apply(&args.formula, &mut a.vectors[..len]);
    for (column, y) in y.row(0, at.columns.div_ceil(32)).iter_mut().enumerate() {
        let terms =
            strided(&a.vectors[column..], a.pitch, at.rows).zip(strided(&b.vectors[column..], b.pitch, at.rows));
        // Before v79 HVX takes an infinity or a NaN for a large number. The constant has `multiply_add` pass those through.
        let sum =
            terms.fold(F::zero(), |sum, (a, b)| multiply_add::<{ !CHIP.extended_qfloat }>(a.cast(), b.cast(), sum));
        let scaled = math::product(sum, float(args.constants[0]));
        *y = if addend.is_present() { math::sum(scaled, addend.vectors[column].cast()) } else { scaled }.cast();
    }
}

/// The bytes from a lane of a square to its neighbour in a row, and in a column.
const ALONG_ROWS: u8 = 4;
const ALONG_COLUMNS: u8 = 16;

/// Computes `Kernel::Sinkhorn`. Each 16 columns are a matrix of 4 × 4, whose rows go through a softmax, plus epsilon.
/// Its columns and rows are then divided by their sums in turn, until the columns have been so `words[0]` times.
#[inline(never)]
pub(super) fn sinkhorn(Tile { inputs: [x, ..], outputs: [y, _], at, args, .. }: Tile) {
    let x = x.row(0, at.len());
    let y = y.row(0, at.len());
    let epsilon = args.constants[0];
    for (x, y) in x.iter().zip(&mut *y) {
        let top = fold_four(x.cast(), ALONG_ROWS, F::max);
        *y = math::exp(math::sum(x.cast(), math::negate(top))).cast();
        fence();
    }
    normalise(y, ALONG_ROWS, 0.0);
    y.iter_mut().for_each(|y| *y = math::sum(y.cast(), float(epsilon)).cast());
    for turn in 0..args.words[0] {
        if turn > 0 {
            normalise(y, ALONG_ROWS, epsilon);
        }
        normalise(y, ALONG_COLUMNS, epsilon);
    }
}

/// Gives each lane a function of the four that are so many `bytes` apart.
#[inline(always)]
fn fold_four(values: F, bytes: u8, join: impl Fn(F, F) -> F) -> F {
    let pairs = join(values, values.swap_pieces(bytes));
    join(pairs, pairs.swap_pieces(2 * bytes))
}

/// Divides each four lanes that are so many `bytes` apart by their sum plus `epsilon`.
#[inline(never)]
fn normalise(squares: &mut [Vector], bytes: u8, epsilon: f32) {
    for values in squares {
        let sums = math::sum(fold_four(values.cast(), bytes, math::sum), float(epsilon));
        fence();
        *values = math::product(values.cast(), math::reciprocal(sums)).cast();
    }
}
