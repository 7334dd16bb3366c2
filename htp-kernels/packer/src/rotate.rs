//! One iteration of the loop that rounds a stripe to bytes after a rotation, for 8-bit activations that have had the same.
//!
//! The rotation is a Hadamard transform of the 16 weights of a block whose places agree in bit 1. They share their scale, so
//! it is done on the codes. Three of its stages fit in bytes, and the fourth comes free with the widening to halfwords.

use crate::graph::{Home, Value};
use crate::hvx::{V, Vector, op, op_into};
use crate::packet::Class;
use crate::requantise::{add_to_accumulator, block_factors, keep, saturating_add, times_fraction};
use fastrpc_idl::matmul::rotation::{CODE_GAIN, FRACTION_BITS};
use htp_formats::{ByteRange, Format};
use std::ops::Range;

/// The vectors of bytes in a tile.
const VECTORS: usize = 8;
/// What is added to each sum of eight centred codes, since the widening takes them as unsigned.
const BIAS: u8 = 128;

/// Records an iteration that *rotates* a stripe's weights and rounds them to tiles of bytes for HMX. The rotation is a Hadamard
/// transform of each 16 weights of a block, in four stages of butterflies. A *frequency* is one of its outputs, and the
/// lowest is the sum of all. Only that one keeps what all codes have in common, their centre and any minimum.
///
/// Gives the count of its accumulators, which is 2: the sum of each row of weights, and the greatest magnitude in each byte lane.
pub fn trace<F: Format>(tiles: &[Vector]) -> usize {
    // The transform is of the codes, so a block must have one scale, and a sum of eight centred codes must fit a byte. `BIAS`
    // is 128, which is added to make such a sum unsigned.
    assert!(F::GROUPS == 1 && F::VALUES.is_none() && ByteRange::of::<F>().centre <= BIAS / VECTORS as u8);
    let greater = "{d}.ub=vmax({0}.ub,{1}.ub)";
    let mut sum = None;
    let mut peak = None::<Value>;
    // An iteration has `PAIRS` pairs of blocks.
    for block in 0..2 * F::PAIRS {
        // Two stages within each half of the block's vectors, the third between the halves, and the fourth in `widen`.
        let [lower, upper] = [0..VECTORS / 2, VECTORS / 2..VECTORS].map(|half| transform::<F>(tiles, block, half));
        for frequency in 0..VECTORS / 2 {
            let [low, high] = butterfly([lower[frequency], upper[frequency]]);
            // Only the sum of all eight vectors is the lowest frequency. A difference never is.
            let [even, odd] = [widen::<F>(tiles, block, low, frequency == 0), widen::<F>(tiles, block, high, false)];
            // The bits of the frequency are rotated left by one, as `sweeps/pack.rs` leaves those of the activations.
            for last_stage in 0..2 {
                // `widen` has applied the scale, and left `FRACTION_BITS` below the point to be rounded away.
                let operands = [odd[last_stage].0, even[last_stage].0, Value::Number(FRACTION_BITS)];
                let bytes: Vector = op(Class::Shift, "{d}.b=vasr({0}.h,{1}.h,{2}):rnd:sat", &operands);
                sum = Some(keep::<F>(bytes, block, 2 * frequency + last_stage, sum));
                let magnitude = op::<u8>(Class::Alu, "{d}.b=vabs({0}.b):sat", &[bytes.0]).0;
                peak = Some(peak.map_or(magnitude, |peak| op::<u8>(Class::Alu, greater, &[peak, magnitude]).0));
            }
        }
    }
    add_to_accumulator(sum);
    op_into(Home::Accumulator(1), Class::Alu, greater, &[peak.expect("an iteration has codes"), Value::Accumulator(1)]);
    2
}

/// The Hadamard transform across some of a block's vectors of codes, byte by byte. Their count is a power of two, and it gives as
/// many vectors, the sum of all first.
///
/// The outputs are signed. Only if `indices` start at 0 do they get `BIAS`, which is 128, added, since `widen` takes bytes as
/// unsigned. The transform of the other half has none, so the caller's sums and differences of both have it once.
fn transform<F: Format>(tiles: &[Vector], block: usize, indices: Range<usize>) -> Vec<Vector> {
    if indices.len() == 1 {
        let codes = F::codes(tiles, block, indices.start);
        // Vector 0 is added to every output that it goes into. So flipping its top bit, which adds `BIAS`, gives it to them all.
        return vec![if indices.start == 0 { codes ^ Vector::splat(BIAS) } else { codes }];
    }
    let middle = indices.start + indices.len() / 2;
    let [lower, upper] = [indices.start..middle, middle..indices.end].map(|half| transform::<F>(tiles, block, half));
    let butterflies = Vec::from_iter(lower.into_iter().zip(upper).map(|(lower, upper)| butterfly([lower, upper])));
    (0..2).flat_map(|half| butterflies.iter().map(move |both| both[half])).collect()
}

/// Gives the sum and the difference of two vectors of bytes. Both may wrap.
fn butterfly([first, second]: [Vector; 2]) -> [Vector; 2] {
    [op(Class::Alu, "{d}.b=vadd({0}.b,{1}.b)", &[first.0, second.0]), first - second]
}

/// The last stage of the Hadamard transform of a block's weights. Gives the sums and the differences of neighbouring
/// `bytes`, times a *ratio* that comes from the block's scale. They are halfwords in units of the final bytes, with
/// `FRACTION_BITS` below the point. The `bytes` are unsigned, with `BIAS` added.
///
/// What all codes have in common, their centre and any minimum, shows only in the transform's first output, the sum of all.
/// `is_lowest` says that these bytes lead to that one, and so are sums of eight codes.
fn widen<F: Format>(tiles: &[Vector], block: usize, bytes: Vector, is_lowest: bool) -> [V<i16>; 2] {
    let centre = ByteRange::of::<F>().centre;
    let bytes = if is_lowest { bytes - Vector::splat(centre * VECTORS as u8) } else { bytes };
    // `vdmpy` multiplies each two neighbours by two of these factors and adds them. That widens them, and applies the gain.
    let [sums, differences] = [CODE_GAIN, -CODE_GAIN].map(|second| {
        let factors = u32::from_le_bytes([CODE_GAIN, second, CODE_GAIN, second].map(i8::cast_unsigned));
        op::<i16>(Class::Multiplier, "{d}.h=vdmpy({0}.ub,{1}.b)", &[bytes.0, Value::Number(factors)])
    });
    // Both bytes have the bias, which cancels in a difference but not in a sum.
    let sums = sums - V::<i16>::splat(2 * i16::from(BIAS) * i16::from(CODE_GAIN));

    // The offset must put back the centres that were taken off all 16 codes, times the gain and the ratio. A product with the
    // ratio drops 15 bits, and the rest is a power of two, so that is the ratio shifted right by this.
    let centre_shift = 15 - (2 * VECTORS * usize::from(centre) * CODE_GAIN as usize).ilog2();
    // A block that is rotated has only group 0.
    let (ratio, offset) = block_factors::<F>(tiles, block, 0, centre_shift);
    let [sums, differences] = [sums, differences].map(|codes| times_fraction(codes, ratio));
    [offset.filter(|_| is_lowest).map_or(sums, |offset| saturating_add(sums, offset)), differences]
}
