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

/// Readies the sums of a gate's two products for the packed loops of SwiGLU or GEGLU, which work in fixed point. It
/// multiplies the columns' factors of `gate` by the units of the loop's input. Those of `up` undo that, and the units of
/// the loop's sigmoid too. Says whether it is GEGLU.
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
    // A plain SwiGLU or GEGLU is quick: it has a packed loop, which is good to 0.1%. Sums in fp16 take that only if the
    // plan allows it.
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
        // The pointwise kernels take several vectors at a time, so copies of the first row make up a multiple of four.
        for row in rows..rows.next_multiple_of(4) {
            (gates[row], ups[row]) = (gates[0], ups[0]);
        }
        let len = rows.next_multiple_of(4);
        pointwise::apply(formula, &mut gates[..len]);
        pointwise::combine(formula, &gates[..len], ups, combined);
        results.part(first, rows).fill(combined);
    }
}
