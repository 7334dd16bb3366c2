//! Loops over rows of fp32 for the ops between products: both passes of a norm, and a sum.

use super::{Access, ROWS, argument};
use crate::graph::Value;
use crate::hvx::{Q, V};
use std::ops::Range;

type F = V<f32>;

const VALUES: Access = Access::Dense(0, ROWS);
const OTHERS: Access = Access::Dense(1, ROWS);
const RESULTS: Access = Access::Dense(2, ROWS);

/// Records an iteration that adds up squares, and gives the count of its accumulators, which is that sum alone.
pub fn square() -> usize {
    sum_of_squares(0..ROWS).add_into_accumulator(Q::from(Value::Accumulator(0)), 0);
    1
}

/// Records an iteration that multiplies by its one argument, and then by the weights in the second array. Each product is
/// rounded, as the CPU's is.
pub fn scale() -> usize {
    for index in 0..ROWS {
        let scaled: F = (VALUES.load::<f32>(index) * argument::<f32>(0)).get();
        RESULTS.store(index, (scaled * OTHERS.load::<f32>(index)).get());
    }
    0
}

/// Records an iteration that is a whole row, and stores the sum of its squares.
pub fn square_each() -> usize {
    Access::Dense(1, 1).store(0, sum_of_squares(0..ROWS).get());
    0
}

/// Records the second pass of a norm, for rows that are just `ROWS` vectors long, one iteration. It multiplies a row by its
/// scale, and then by the norm's weights, which are the loop's arguments. The scale is the first of every `ROWS` vectors in
/// array 1. Gives the count of its accumulators, which is 0.
///
/// `ROWS` is 8, and is named for the sweeps that take a vector from each of so many rows. `get` rounds each product to fp32.
pub fn scale_each() -> usize {
    let scale: F = Access::Dense(1, ROWS).load(0);
    for index in 0..ROWS {
        let scaled: F = (VALUES.load::<f32>(index) * scale).get();
        RESULTS.store(index, (scaled * argument::<f32>(index)).get());
    }
    0
}

/// Adds up the squares of some of an iteration's vectors, by halves.
fn sum_of_squares(indices: Range<usize>) -> Q {
    if indices.len() == 1 {
        return VALUES.load::<f32>(indices.start) * VALUES.load::<f32>(indices.start);
    }
    let middle = indices.start + indices.len() / 2;
    sum_of_squares(indices.start..middle) + sum_of_squares(middle..indices.end)
}

/// Records an iteration that adds the second array to the first. Only from v79 on does that round as the CPU does.
pub fn add() -> usize {
    for index in 0..ROWS {
        RESULTS.store(index, (VALUES.load::<f32>(index) + OTHERS.load::<f32>(index)).get());
    }
    0
}
