//! Both passes over a pair of rows of activations. An iteration takes two vectors of each, which make two tiles' worth.

use super::{Access, Rows, argument};
use crate::graph::{Home, Value};
use crate::hvx::{Q, V, narrow, op, op_into, pair};
use crate::packet::Class;
use fastrpc_idl::matmul::{ACTIVATION_FRACTION_BITS, HMX_TILE_VECTORS};

type F = V<f32>;
type H = V<i16>;

/// The vectors of each row in an iteration.
const BLOCKS: usize = 2;
/// Where the accumulators of `measure` for the size and for the power start, after those for the greatest magnitude. Each
/// kind has one for each row.
const SIZES: usize = 2;
const POWERS: usize = 4;
/// Where the permutations start among the arguments, after the rows' factors. Each block has two.
const PERMUTATIONS: usize = 2;
const ROWS: [Access; 2] = [Access::Dense(0, BLOCKS), Access::Dense(1, BLOCKS)];
const NORM: Access = Access::Dense(2, BLOCKS);
const TILES: Access = Access::Spaced(3, BLOCKS, HMX_TILE_VECTORS);

/// Records an iteration that measures two vectors of each of two rows of activations, from which their scales for HMX are worked
/// out. If `is_normed`, the rows are multiplied by a norm's weights. Gives the count of its accumulators.
///
/// There are two accumulators of each kind, one for each row. First comes the greatest magnitude, before any norm. Those from
/// `SIZES` on sum the values as they are packed: their squares for integers, and their magnitudes for fp16. With a norm,
/// those from `POWERS` on sum the squares before it.
pub fn measure(Rows { is_integer, is_normed }: Rows) -> usize {
    let add_up = |[first, second]: [Q; 2], accumulator: usize| {
        (first + second).add_into_accumulator(Value::Accumulator(accumulator).into(), accumulator)
    };
    for (row, access) in ROWS.into_iter().enumerate() {
        let values: [F; 2] = [0, 1].map(|block| access.load(block));
        let magnitudes = values.map(F::magnitude);
        // Positive floats compare as their bits do.
        let both = magnitudes[0].cast::<i32>().max(magnitudes[1].cast());
        op_into(Home::Accumulator(row), Class::Alu, "{d}.w=vmax({0}.w,{1}.w)", &[both.0, Value::Accumulator(row)]);

        let squares = || values.map(|value| value * value);
        let weighed = |block: usize| values[block] * NORM.load(block);
        match (is_integer, is_normed) {
            (true, true) => add_up([0, 1].map(|block| weighed(block) * weighed(block)), SIZES + row),
            (true, false) => add_up(squares(), SIZES + row),
            (false, true) => {
                add_up([0, 1].map(|block| magnitudes[block] * NORM.load::<f32>(block).magnitude()), SIZES + row)
            }
            (false, false) => (magnitudes[0] + magnitudes[1])
                .add_into_accumulator(Value::Accumulator(SIZES + row).into(), SIZES + row),
        };
        if is_normed {
            add_up(squares(), POWERS + row);
        }
    }
    if is_normed { POWERS + ROWS.len() } else { SIZES + ROWS.len() }
}

/// Records an iteration that scales two rows of fp32 activations, and stores them in HMX's tiles as fp16 or as unsigned
/// halfwords. A `block` is 32 columns of both rows, and becomes one vector of a tile. Gives the count of its accumulators, which
/// is 0. If the rows are normed, they are also multiplied by the norm's weights.
///
/// The loop's arguments are what each row is multiplied by. Then come two vectors for each block, with which `arrange`
/// permutes its columns into the order in which the weights unpack.
pub fn pack(rows: Rows) -> usize {
    for block in 0..BLOCKS {
        let scaled = scale(rows, block, BLOCKS);
        let halfwords = if rows.is_integer { to_unsigned(to_integers(scaled)) } else { narrow(scaled).cast() };
        TILES.store(block, arrange(halfwords, block));
    }
    0
}

/// Records an iteration that scales two rows of activations to signed halfwords, *rotates* them by a Hadamard transform, and
/// stores the vectors side by side. If `is_normed`, the rows are also multiplied by a norm's weights, before the transform.
/// It takes `iteration_blocks` vectors of each row, an even number. A block is such a vector, of 32 columns. The recorded
/// loop's arguments are as for [`pack`]: each row's factor, and then the permutations for `arrange`. Gives the count of its
/// accumulators, which is 1: the results' greatest magnitudes.
///
/// One transform takes the 16 columns of a block whose places agree in bit 1, as it does for the weights in `rotate.rs`.
/// Each stage first trades one bit of the places for the bit that tells two vectors apart, so its butterflies are whole
/// vectors. That leaves the four bits of each output's number rotated left by one.
pub fn rotated(is_normed: bool, iteration_blocks: usize) -> usize {
    /// The bytes from a word to its partner, in each stage.
    const STAGES: [usize; 4] = [4, 16, 32, 64];
    let rows = Rows { is_integer: true, is_normed };
    let stage = |[first, second]: [H; 2], bytes: usize| {
        let [lower, upper] = first.exchange(second, bytes);
        [op(Class::Alu, "{d}.h=vadd({0}.h,{1}.h)", &[lower.0, upper.0]), lower - upper]
    };
    let greater = |first: Value, second: Value| op::<i16>(Class::Alu, "{d}.h=vmax({0}.h,{1}.h)", &[first, second]).0;
    let mut peak = None;
    for start in (0..iteration_blocks).step_by(BLOCKS) {
        let blocks = [0, 1].map(|block| arrange(to_integers(scale(rows, start + block, iteration_blocks)), block));
        let [first, second] = STAGES.into_iter().fold(blocks, stage);
        // One more trade makes the bit that tells the vectors apart the block's again.
        let blocks = first.exchange(second, STAGES[0]);
        // The output is the last array, number 3.
        (0..BLOCKS).for_each(|block| Access::Dense(3, iteration_blocks).store(start + block, blocks[block]));

        let [first, second] = blocks.map(|block| op::<i16>(Class::Alu, "{d}.h=vabs({0}.h):sat", &[block.0]).0);
        let both = greater(first, second);
        peak = Some(peak.map_or(both, |earlier| greater(earlier, both)));
    }
    op_into(
        Home::Accumulator(0),
        Class::Alu,
        "{d}.h=vmax({0}.h,{1}.h)",
        &[peak.expect("an iteration has blocks"), Value::Accumulator(0)],
    );
    1
}

/// Loads vector `block` of both rows of activations, and gives each times its row's factor and any norm's weights, as
/// qfloats. The factor is the loop's argument with the row's number. An iteration has so many `blocks`, or vectors, of each row.
/// `is_integer` says that the results will become integers, and not fp16.
fn scale(Rows { is_integer, is_normed }: Rows, block: usize, blocks: usize) -> [Q; 2] {
    let [first_row, second_row, norm] = [0, 1, 2].map(|number| Access::Dense(number, blocks));
    let values: [F; 2] = [first_row.load(block), second_row.load(block)];
    // Qfloats are narrowed to fp16 from one pair of registers. So for fp16 the rows are copied into a pair, and multiplied there.
    let values = match is_integer {
        true => values.map(|value| value.0),
        false => pair(Class::Multipliers, "{d}=vcombine({1},{0})", &values.map(|value| value.0)),
    };
    let home = if is_integer { Home::Vector } else { Home::InPlace };
    [0, 1].map(|row| {
        let factor: F = if is_normed { norm.load(block) } else { argument(row) };
        let text = "{d}.qf32=vmpy({0}.sf,{1}.sf)";
        let product = Q::from(op_into(home, Class::Multipliers, text, &[values[row], factor.0]));
        // A qfloat can be multiplied only by another. Multiplying by one makes the row's factor such.
        if is_normed { product.times_in_place(argument::<f32>(row) * F::splat(1.0)) } else { product }
    })
}

fn to_integers(scaled: [Q; 2]) -> H {
    round(scaled.map(|value| truncate(value.get())))
}

pub(super) fn truncate(value: F) -> V<i32> {
    op(Class::Shift, "{d}.w={0}.sf", &[value.0])
}

/// Rounds the fraction bits of both rows away.
pub(super) fn round([even, odd]: [V<i32>; 2]) -> H {
    let operands = [odd.0, even.0, Value::Number(ACTIVATION_FRACTION_BITS)];
    op(Class::Shift, "{d}.h=vasr({0}.w,{1}.w,{2}):rnd:sat", &operands)
}

/// HMX takes activations as unsigned, so half their range is added. The bias sets take it off again.
pub(super) fn to_unsigned(halfwords: H) -> H {
    halfwords ^ H::splat(i16::MIN)
}

/// Puts the words of the first or the second block of a pair in the weights' order.
pub(super) fn arrange(halfwords: H, block: usize) -> H {
    let inward: H =
        op(Class::Permute, "{d}=vdelta({0},{1})", &[halfwords.0, Value::Argument(PERMUTATIONS + 2 * block)]);
    op(Class::Permute, "{d}=vrdelta({0},{1})", &[inward.0, Value::Argument(PERMUTATIONS + 2 * block + 1)])
}
