//! Combines the two products of a gate.

use crate::hvx::{Column, Sums, Vector, cells};
use crate::math::float;
use crate::ops::pointwise;
use fastrpc_idl::matmul::features::QUICK_GATE;
use fastrpc_idl::matmul::gate::{GELU_UNITS, POWER_UNITS, is_quick};
use fastrpc_idl::matmul::{HMX_TILE_ROWS as ROWS, Params};
use fastrpc_idl::pointwise::{Formula, Function};

/// What the packed loops' sigmoid is multiplied by.
const SIGMOID_UNITS: f32 = 32_768.0;

/// Brings the factors of a quick gate into the units of its loops. Those of `up` undo that, and the sigmoid's units too.
/// Says whether it is GEGLU.
#[inline(always)]
fn to_units(formula: &Formula, [gate, up]: &mut [Sums; 2]) -> bool {
    let is_gelu = formula.function == Function::Gelu as u32;
    // A swish's first parameter is its slope.
    let units = if is_gelu { GELU_UNITS } else { formula.parameters[0] * POWER_UNITS };
    gate.factors = (gate.factors.cast::<f32>() * float(units)).get().cast();
    up.factors = (up.factors.cast::<f32>() * float(1.0 / (units * SIGMOID_UNITS))).get().cast();
    is_gelu
}

/// Leaves so many rows of a quick gate in `pairs`, as a slab has them.
#[inline(always)]
pub fn apply_for_slab(formula: &Formula, both: &mut [Sums; 2], rows: usize, pairs: &mut [Vector]) {
    assert!(both[0].is_integer && is_quick(formula), "only a quick gate makes a slab");
    let is_gelu = to_units(formula, both);
    both[0].gate_for_slab(&both[1], is_gelu, rows, pairs);
}

/// Writes the `results` of a gate from the sums of `both` its products. `room` must have a vector for each row of a
/// tile, three times over.
#[inline(never)]
pub fn apply(params: &Params, both: &mut [Sums; 2], room: &mut [Vector], results: &Column) {
    let formula = &params.gate;
    if (both[0].is_integer || params.has(QUICK_GATE)) && is_quick(formula) {
        let is_gelu = to_units(formula, both);
        return both[0].gate(&both[1], is_gelu, results);
    }

    // Any other gate widens a tile's rows at a time to fp32, for the pointwise kernels.
    let [gate, up] = both;
    let [gates, ups, combined] = room.as_chunks_mut::<ROWS>().0 else { panic!("a gate lacks its room") };
    for first in super::super::steps(results.rows(), ROWS) {
        let rows = ROWS.min(results.rows() - first);
        gate.skip_rows(first).widen(None, &Column::new(cells(gates), 1, rows));
        up.skip_rows(first).widen(None, &Column::new(cells(ups), 1, rows));
        // The rows go in fours, which copies of the first make up.
        for row in rows..rows.next_multiple_of(4) {
            (gates[row], ups[row]) = (gates[0], ups[0]);
        }
        let len = rows.next_multiple_of(4);
        pointwise::apply(formula, &mut gates[..len]);
        pointwise::combine(formula, &gates[..len], ups, combined);
        results.part(first, rows).fill(combined);
    }
}
