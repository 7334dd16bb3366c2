//! Both passes over a pair of rows in a slab. They are bf16 in alternate halfwords, with one vector in each tile.

use super::pack::{arrange, round, to_unsigned, truncate};
use super::{Access, ROWS, argument};
use crate::graph::{Home, Value};
use crate::hvx::{Q, V, op, op_into};
use crate::packet::Class;
use fastrpc_idl::matmul::{HMX_TILE_VECTORS, SLAB_COLUMNS};

type F = V<f32>;
type H = V<i16>;

const MEASURED_TILES: usize = 4;
const MEASURED: Access = Access::Spaced(0, MEASURED_TILES, HMX_TILE_VECTORS);
/// The two arrays are the same vectors.
const PACKED: Access = Access::Pitched(0);
const UNPACKED: Access = Access::Pitched(1);
const _: () = assert!(32 * ROWS == SLAB_COLUMNS);

/// Records an iteration that measures two rows of a slab, from which their scales for HMX are worked out. The rows are bf16 in
/// alternate halfwords, with one vector in each tile. Gives the count of its accumulators, which is 3. The first is the OR of all
/// values, which shows where all are zero. The others are the sums of the squares of each row.
pub fn measure() -> usize {
    let both: [H; MEASURED_TILES] = std::array::from_fn(|tile| MEASURED.load(tile));
    let bits = both.into_iter().reduce(|bits, more| bits | more).expect("there are tiles");
    op_into(Home::Accumulator(0), Class::Alu, "{d}=vor({0},{1})", &[bits.0, Value::Accumulator(0)]);

    // A bf16 in the high half of a word is an fp32. The even row is moved there, over zeros, and the odd one is there already.
    let even = |both: H| op::<f32>(Class::Alu, "{d}.h=vshuffe({0}.h,{1}.h)", &[both.0, H::zero().0]);
    // The even row's bits stay in the odd one's fraction. They add under 1% to its norm, which only has to be an upper bound.
    let odd = |both: H| both.cast::<f32>();
    for (accumulator, values) in [(1, both.map(even)), (2, both.map(odd))] {
        let [a, b, c, d] = values.map(|value| value * value);
        ((a + b) + (c + d)).add_into_accumulator(Q::from(Value::Accumulator(accumulator)), accumulator);
    }
    3
}

/// Records an iteration that scales two rows of a slab from bf16 to the unsigned halfwords that HMX takes, in place. The rows lie
/// in alternate halfwords, with one vector in each tile, and an iteration takes `ROWS` tiles. Gives the count of its
/// accumulators, which is 0.
///
/// A row's factor is applied as a power of two and then a fraction, which takes the shift unit less than a product of
/// floats does. The first two arguments have the fractions, in their high halfwords. The permutations into the weights'
/// order of columns follow, and then what is added to both rows' exponents.
pub fn pack() -> usize {
    /// The argument that is added to the exponents. Two fractions and four vectors of permutations come before it.
    const LIFTS: usize = 6;
    // An iteration has `ROWS`, or 8, vectors of any pitched array. In other sweeps those are rows, but here the pitch is a tile.
    for tile in 0..ROWS {
        let lifted: H =
            op(Class::Alu, "{d}.h=vadd({0}.h,{1}.h)", &[UNPACKED.load::<i16>(tile).0, Value::Argument(LIFTS)]);
        // A bf16 in the high half of a word, over zeros, is the same number as an fp32.
        let spread = ["{d}.h=vshuffe({0}.h,{1}.h)", "{d}.h=vshuffo({0}.h,{1}.h)"];
        let rows: [F; 2] = spread.map(|text| op(Class::Alu, text, &[lifted.0, H::zero().0]));
        let scaled = [0, 1].map(|row| {
            let operands = [truncate(rows[row]).0, argument::<i16>(row).0];
            op(Class::Multipliers, "{d}.w=vmpyo({0}.w,{1}.h):<<1:rnd:sat", &operands)
        });
        // The first and the second tile of each pair have their own order.
        PACKED.store(tile, arrange(to_unsigned(round(scaled)), tile % 2));
    }
    0
}
