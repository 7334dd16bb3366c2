//! One iteration of the loop that rounds a stripe to integer HMX's bytes. `htp_formats::ByteRange` has its arithmetic.
//!
//! Each code goes into the top of a halfword, and is multiplied by its block's ratio. The product has eight bits below the
//! weight's point, so there is just one rounding that counts.

use crate::graph::{Home, Value, maker};
use crate::hvx::{V, Vector, op, op_into, pair, store, v};
use crate::packet::Class;
use fastrpc_idl::matmul::HMX_TILE_VECTORS;
use htp_formats::{ByteRange, FIELDS, Format};
use std::array::from_fn;

/// The loop's arguments: what scales and offsets are multiplied by, for their fixed point in the top of a word.
const SCALE_FACTOR: usize = 0;
const OFFSET_FACTOR: usize = 1;

/// Records the instructions that round an iteration's `tiles` to a tile of signed bytes for each block, as integer HMX takes
/// them. Each code, less the *centre* of the codes and times a *gain* that fills a byte, is multiplied by a ratio that
/// comes from its scale. With minimums, an offset is then added.
///
/// Gives the count of its accumulators, which is 1: for each row of weights, which is a column to HMX, the sum of its bytes.
pub fn trace<F: Format>(tiles: &[Vector]) -> usize {
    let range = ByteRange::of::<F>();
    // The offset must put back the centre that is taken off the codes. If the centre times the gain is 128, what that adds in
    // fixed point is just the ratio, with no shift.
    assert!(
        !F::MINS || u32::from(range.centre) * u32::from(range.gain) == 128,
        "codes with minimums must fill their bits"
    );
    let centre_shift = 0;
    let mut sum = None;
    // A block's groups share out its vectors of fields in order.
    for (block, index) in (0..2 * F::PAIRS).flat_map(|block| (0..FIELDS).map(move |index| (block, index))) {
        let (ratio, offset) = block_factors::<F>(tiles, block, index * F::GROUPS / FIELDS, centre_shift);
        let [even, odd] = spread::<F>(range, tiles, block, index).map(|codes| {
            let product = times_fraction(codes, ratio);
            offset.map_or(product, |offset| saturating_add(product, offset))
        });
        // This rounds away the eight bits below the point, and puts the even and the odd bytes together again.
        let bytes: Vector = op(Class::Shift, "{d}.b=vround({0}.h,{1}.h):sat", &[odd.0, even.0]);
        sum = Some(keep::<F>(bytes, block, index, sum));
    }
    add_to_accumulator(sum);
    1
}

/// Records the two numbers that take a `group` of a `block` from its codes to HMX's bytes. The *ratio* multiplies the
/// codes, from which their centre has been taken. In formats with minimums, an *offset* is then added. Each row has them in
/// fixed point, in both halves of its word. The loop's two arguments are what a scale and a minimum are multiplied by for
/// that. Both numbers are worked out as integers of 32 bits, of which only the top 16 are given.
///
/// The offset is the minimum plus the centre times the scale. In fixed point, that product is the ratio shifted right by
/// `centre_shift`.
pub fn block_factors<F: Format>(
    tiles: &[Vector],
    block: usize,
    group: usize,
    centre_shift: u32,
) -> (V<i16>, Option<V<i16>>) {
    let factor = |index: usize| v::<f32>(Value::Argument(index));
    let scales = F::scales(tiles, block, group);
    let ratio = truncate((scales.scale.get() * factor(SCALE_FACTOR)).get());
    let offset = F::MINS.then(|| {
        let min = truncate((scales.min.cast::<f32>() * factor(OFFSET_FACTOR)).get());
        in_both_halves(op(Class::Alu, "{d}.w=vadd({0}.w,{1}.w)", &[min.0, ratio.shift_right(centre_shift).0]))
    });
    (in_both_halves(ratio), offset)
}

/// Multiplies by a fraction with 15 bits below its point, and rounds.
pub fn times_fraction(value: V<i16>, fraction: V<i16>) -> V<i16> {
    op(Class::Multiplier, "{d}.h=vmpy({0}.h,{1}.h):<<1:rnd:sat", &[value.0, fraction.0])
}

pub fn saturating_add(first: V<i16>, second: V<i16>) -> V<i16> {
    op(Class::Alu, "{d}.h=vadd({0}.h,{1}.h):sat", &[first.0, second.0])
}

/// Stores `bytes` as vector `index` of a block's tile for HMX, and gives `sum` with them added. That is the sum so far of
/// each row of weights, a word for each, and is `None` for an iteration's first vector. A dot product with a 1 in every byte adds
/// up the four bytes of each word.
pub fn keep<F: Format>(bytes: Vector, block: usize, index: usize, sum: Option<Value>) -> Value {
    // An iteration has `PAIRS` pairs of blocks, and each block has a tile's room in its output.
    store(block * HMX_TILE_VECTORS + index, 2 * F::PAIRS * HMX_TILE_VECTORS, bytes);
    let ones = Vector::splat(1);
    match sum {
        None => op::<i32>(Class::Multiplier, "{d}.w=vrmpy({0}.b,{1}.b)", &[bytes.0, ones.0]).0,
        Some(sum) => op::<i32>(Class::Multiplier, "{d}.w+=vrmpy({1}.b,{2}.b)", &[sum, bytes.0, ones.0]).0,
    }
}

/// Adds an iteration's sum to the loop's first accumulator.
pub fn add_to_accumulator(sum: Option<Value>) {
    op_into(
        Home::Accumulator(0),
        Class::Alu,
        "{d}.w=vadd({0}.w,{1}.w)",
        &[sum.expect("an iteration has codes"), Value::Accumulator(0)],
    );
}

fn truncate(value: V<f32>) -> V<i32> {
    op(Class::Shift, "{d}.w={0}.sf", &[value.0])
}

/// The top halfword of each word, in both its halves.
fn in_both_halves(words: V<i32>) -> V<i16> {
    op(Class::Alu, "{d}.h=vshuffo({0}.h,{0}.h)", &[words.0])
}

/// Widens the even codes and the odd ones of a block's vector `index` to halfwords. Each has the `range`'s centre taken off
/// and is multiplied by its gain, so that the codes fill a signed byte. That byte is the top of the halfword, and what the
/// gain's fraction adds is below it. Each branch is the cheapest way for some formats.
fn spread<F: Format>(range: ByteRange, tiles: &[Vector], block: usize, index: usize) -> [V<i16>; 2] {
    // Puts the even bytes, and the odd ones, in the top of halfwords over zeros.
    let split = |bytes: Vector| {
        [
            op(Class::Alu, "{d}.b=vshuffe({0}.b,{1}.b)", &[bytes.0, Vector::zero().0]),
            bytes.cast() & V::<i16>::splat(-0x100),
        ]
    };
    // Without minimums, codes run from 0 to twice `ZERO` less one. Those of one or two bits go further, but stay far below 16.
    let largest_field = if F::MINS { F::LARGEST_CODE } else { F::ZERO - 1 + F::ZERO };
    if F::VALUES.is_none() && largest_field >= 16 {
        // A table has only 16 entries, so larger codes get their gain by a shift. They are too short to spill into the next byte.
        // The centre is then 128, and flipping the top bit takes that off.
        let codes = F::codes(tiles, block, index);
        let filled = if range.gain == 1 { codes } else { codes.cast::<i32>().shift_left(range.gain.ilog2()).cast() };
        return split(filled ^ Vector::splat(0x80));
    }
    // A field's entry in a table. The gain and its fraction make a number with eight bits below its point.
    let halfword = |field: usize| {
        let centred = F::VALUES.map_or(field as i16 - i16::from(range.centre), |values| values[field].into());
        centred.wrapping_mul(i16::from_be_bytes([range.gain, range.fraction])) as u16
    };
    let fields = F::fields(tiles, block, index);

    // `vlut16` looks for each entry at the start of a word, so each is there twice.
    let table = Value::Table(from_fn(halfword), 2);

    // The shift unit limits this loop. Where the byte is just the field times 16 with its top bit flipped, a field that was
    // shifted down from a high nibble can be masked where it was instead. `source_of` finds the vector that it came from.
    if (0..16).all(|field| halfword(field) == (field as u16) << 12 ^ 0x8000) {
        if let Some(bytes) = source_of(fields, "vlsr", Value::Number(4)) {
            return split(bytes & Vector::splat(0xf0) ^ Vector::splat(0x80));
        }
        // This form of the look-up ignores the high nibble, so a low one needs no mask.
        let bytes = source_of(fields, "vand", Vector::splat(0x0f).0).unwrap_or(fields);
        let operands = [bytes.0, table, Value::Number(0)];
        return pair(Class::ShiftAndPermute, "{d}.h=vlut16({0}.b,{1}.h,{2}):nomatch", &operands).map(v);
    }
    // A look-up of halfwords takes the fewest slots, but also the shift unit. So every other vector looks up bytes, which
    // takes two more slots to `split` them. Formats with minimums do not, as they already spend two on adding their offsets.
    if !F::MINS && range.fraction == 0 && index.is_multiple_of(2) {
        return split(fields.look_up(Vector::table(from_fn(|field| (halfword(field) >> 8) as u8))));
    }
    pair(Class::ShiftAndPermute, "{d}.h=vlut16({0}.b,{1}.h,#0)", &[fields.0, table]).map(v)
}

/// The vector that `result` was made from, if that was by this instruction with this second operand.
fn source_of(result: Vector, instruction: &str, operand: Value) -> Option<Vector> {
    let node = maker(result.0).filter(|node| node.text.contains(instruction) && node.operands[1] == operand)?;
    Some(v(node.operands[0]))
}
