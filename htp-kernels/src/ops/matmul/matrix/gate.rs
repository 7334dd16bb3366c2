//! Combines the two products of a gate.

use crate::hvx::{Column, Sums, Vector, cells};
use crate::math::float;
use crate::ops::pointwise;
use core::ops::RangeInclusive;
use fastrpc_idl::matmul::HMX_TILE_ROWS as ROWS;
use fastrpc_idl::matmul::gate::{GELU_UNITS, POWER_UNITS};
use fastrpc_idl::pointwise::{Combine, Formula, Function};

/// The slopes of a swish for which the factors below stay far inside fp32's range.
const QUICK_SLOPES: RangeInclusive<f32> = 0.25..=4.0;
/// What the packed loops' sigmoid is multiplied by.
const SIGMOID_UNITS: f32 = 32_768.0;

/// `room` has a tile's rows, three times over.
#[inline(never)]
pub fn apply(formula: &Formula, [gate, up]: &mut [Sums; 2], room: &mut [Vector], results: &Column) {
    let [slope, limit, ..] = formula.parameters;
    let is_plain = gate.is_integer && formula.combine == Combine::Gate as u32;
    let is_swish =
        formula.function == Function::Swish as u32 && limit == f32::INFINITY && QUICK_SLOPES.contains(&slope);
    let is_gelu = formula.function == Function::Gelu as u32;
    if is_plain && (is_swish || is_gelu) {
        let units = if is_gelu { GELU_UNITS } else { slope * POWER_UNITS };
        gate.factors = (gate.factors.cast::<f32>() * float(units)).get().cast();
        up.factors = (up.factors.cast::<f32>() * float(1.0 / (units * SIGMOID_UNITS))).get().cast();
        return gate.gate(up, is_gelu, results);
    }
    let [gates, ups, combined] = room.as_chunks_mut::<ROWS>().0 else { panic!("a gate lacks its room") };
    for first in super::super::steps(results.rows(), ROWS) {
        let rows = ROWS.min(results.rows() - first);
        gate.skip_rows(first).widen(None, &Column::new(cells(gates), 1, rows));
        up.skip_rows(first).widen(None, &Column::new(cells(ups), 1, rows));
        // The rows go in fours. What an earlier tile has left beyond them is as good as any.
        for row in rows..rows.next_multiple_of(4) {
            (gates[row], ups[row]) = (gates[0], ups[0]);
        }
        let len = rows.next_multiple_of(4);
        pointwise::apply(formula, &mut gates[..len]);
        pointwise::combine(formula, &gates[..len], ups, combined);
        results.part(first, rows).fill(combined);
    }
}
