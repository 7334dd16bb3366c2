//! One iteration of the loop that turns a stripe into HMX's tiles of fp16.

use crate::hvx::{V, Vector, store};
use fastrpc_idl::matmul::HMX_TILE_VECTORS;
use half::f16;
use htp_formats::{FIELDS, Format};

/// The entries of a table of halfwords.
const TABLE_ENTRIES: u32 = 16;

/// Records the instructions that turn an iteration's `tiles` into a tile of fp16 for each block. Gives the count of its
/// accumulators, which is 0.
pub fn trace<F: Format>(tiles: &[Vector]) -> usize {
    let blocks = 2 * F::PAIRS;
    for (block, index) in (0..blocks).flat_map(|block| (0..FIELDS).map(move |index| (block, index))) {
        let scales = F::scales(tiles, block, index * F::GROUPS / FIELDS);
        let fields = F::fields(tiles, block, index);
        let scale = scales.scale.get().to_halves();
        let min = F::MINS.then_some(scales.min.cast());
        // A vector of fields has four columns, and one of the tile has two. So the even fields make one, and the odd
        // ones the next. `store` takes a vector's index, and the count of those that an iteration writes.
        for (half, values) in values::<F>(fields).into_iter().enumerate() {
            store(block * HMX_TILE_VECTORS + 2 * index + half, blocks * HMX_TILE_VECTORS, values.times(scale, min));
        }
    }
    0
}

/// Turns a vector of `fields`, a byte for each weight, into the weights' values in fp16, before their scale. It gives those
/// of the even bytes, and those of the odd ones. A value is the code less `ZERO`, or the field's entry in the format's
/// `VALUES`. One table look-up gives both vectors, if all fields are below 16.
fn values<F: Format>(fields: Vector) -> [V<f16>; 2] {
    // `LARGEST_CODE` is the farthest that a code lies from `ZERO`. In Q4_0 both are 8, but the codes reach that far only below,
    // and end at 15. So a sum of 16 still fits.
    if F::VALUES.is_some() || u32::from(F::ZERO) + u32::from(F::LARGEST_CODE) <= TABLE_ENTRIES {
        let values = F::VALUES.unwrap_or(std::array::from_fn(|code| (code as u8).wrapping_sub(F::ZERO) as i8));
        return fields.look_up_halves(values.map(f16::from));
    }
    let centred = |codes: V<i16>| if F::ZERO == 0 { codes } else { codes - V::<i16>::splat(F::ZERO.into()) };
    fields.widen().map(|codes| centred(codes).to_f16())
}
