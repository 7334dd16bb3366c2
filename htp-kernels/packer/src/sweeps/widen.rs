//! Turns a stripe's sums into rows of fp32. Each vector of sums has two rows, in alternate halfwords.

use super::{Addend, ROWS, Walk, argument};
use crate::hvx::{Q, V};
use half::f16;

type F = V<f32>;

const RESULTS: Walk = Walk::Pitched(0);
const TERMS: Walk = Walk::Pitched(1);
const SUMS: Walk = Walk::Dense(2, ROWS / 2);
const SCALES: Walk = Walk::Dense(3, ROWS);

/// Integers have one argument: what each column is multiplied by.
pub fn trace(is_integer: bool, addend: Addend) -> usize {
    for row in 0..ROWS {
        let sums = if is_integer { SUMS.load::<i16>(row / 2).to_f16() } else { SUMS.load(row / 2) };
        let (sum, scale): (Q, F) = (sums.widening_mul(V::<f16>::splat(f16::ONE))[row % 2], SCALES.load(row));
        let product = if is_integer { sum * (scale * argument(0)) } else { sum.get() * scale };
        let result = match addend {
            Addend::None => product.get(),
            Addend::Plain => (product + TERMS.load::<f32>(row)).get(),
            Addend::Guarded => {
                let term: F = TERMS.load(row);
                unless_special((product + term).get(), term)
            }
        };
        RESULTS.store(row, result);
    }
    0
}

/// The term where that is not finite, and otherwise the sum.
fn unless_special(sum: F, term: F) -> F {
    let is_special = (V::<i32>::splat(f32::MAX.to_bits() as i32) - term.magnitude().cast()).shift_right(31);
    sum ^ ((sum ^ term) & is_special.cast())
}
