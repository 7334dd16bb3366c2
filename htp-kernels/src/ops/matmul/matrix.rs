//! Products on HMX.
//!
//! Each worker expands a stripe of weights into fp16 tiles, has HMX multiply it, and widens the results. While it waits
//! for its turn the others expand, and DMA fetches what comes next.
//!
//! fp16 has little range, so each activation row is scaled by a power of two that fixes the size of its largest value, and
//! its results are scaled back. In a tile, each vector holds two rows (or two columns of weights) in alternate halfwords.

use super::order::Order;
use super::{Pass, Product};
use crate::hmx::Desk;
use crate::hvx::{Q, V, Vector, transpose, transpose_words};
use crate::monitor::Probe;
use crate::staging::Scatter;
use core::slice::Chunks;
use fastrpc_idl::DataType;
use fastrpc_idl::matmul::HMX_TILE_VECTORS as TILE;
use fastrpc_idl::trace::Phase;
use half::{bf16, f16};

/// A result, or a weight, was beyond fp16.
pub struct Overflow;

const EXPONENT: i32 = 0xff << 23;
/// A row's largest value is brought to between 2^LIFT and twice that. Results may then be a thousand times larger before
/// they overflow, and a quarter of a million times smaller before they lose bits.
const LIFT: i32 = 4;

impl Pass<'_> {
    /// Vectors from one row of activation tiles to the next.
    fn tile_pitch(&self) -> usize {
        self.blocking.columns as usize / 32 * TILE
    }

    /// Where the rows' scales start, after the activation tiles.
    fn scales_at(&self) -> usize {
        self.blocking.rows as usize / 32 * self.tile_pitch()
    }
}

/// Turns rows of fp32 into tiles, from an even `first_row`. If they are the `last` of a segment, zeros fill their tiles.
#[inline(never)]
pub fn prepare(
    pass: &Pass,
    order: Option<&Order>,
    mut rows: Chunks<Vector>,
    first_row: usize,
    last: bool,
    prepared: &Scatter,
) {
    let (mut row, tiles) = (first_row, pass.width / 32);
    let start = |row: usize| row / 32 * pass.tile_pitch() + row % 32 / 2;
    while let Some(even) = rows.next() {
        // A row with no partner pairs with itself. Its twin's results are never stored.
        let (even, odd) = (&even[..tiles], &rows.next().unwrap_or(even)[..tiles]);
        let [even_range, odd_range] = [even, odd].map(Range::of);
        prepared.set(pass.scales_at() + row, even_range.up);
        prepared.set(pass.scales_at() + row + 1, odd_range.up);
        for (pair, (even, odd)) in even.as_chunks::<2>().0.iter().zip(odd.as_chunks::<2>().0).enumerate() {
            let narrow = |block: usize| Q::narrow(even_range.lower(even[block]), odd_range.lower(odd[block])).cast();
            let [a, b] = [narrow(0), narrow(1)];
            prepared.set_all(
                start(row) + 2 * pair * TILE,
                TILE,
                order.map_or([a, b], |order| [order.words[0].apply(a), order.words[1].apply(b)]),
            );
        }
        row += 2;
    }
    while last && !row.is_multiple_of(32) {
        (0..tiles).for_each(|tile| prepared.set(start(row) + tile * TILE, Vector::zero()));
        row += 2;
    }
}

/// The powers of two that take a row into fp16's range and back.
struct Range {
    down: V<f32>,
    /// NaN if the row is not finite, so that its results are NaN too.
    up: V<f32>,
    /// Clear if the row is not finite. HMX then gets zeros, since what it makes of infinity depends on the firmware.
    keep: Vector,
}

impl Range {
    #[inline(always)]
    fn of(row: &[Vector]) -> Self {
        let int = V::<i32>::splat;
        let largest =
            row.iter().fold(V::zero(), |most: V<i32>, values| most.max(values.cast() & int(EXPONENT))).spread_max(4);
        let (finite, up) = ((largest - int(EXPONENT)).shift_right(31), largest.max(int(27 << 23)) - int(LIFT << 23));
        Self { down: (int(254 << 23) - up).cast(), up: up.blend(int(i32::MAX), finite).cast(), keep: finite.cast() }
    }

    #[inline(always)]
    fn lower(&self, values: Vector) -> Q {
        (values & self.keep).cast::<f32>() * self.down
    }
}

/// Multiplies. `private` is this worker's room for a stripe in fp16 and for its result tiles.
pub fn multiply(
    pass: &Pass,
    product: Product,
    private: &mut [Vector],
    desk: &Desk,
    probe: Probe,
) -> Result<(), Overflow> {
    let expand = |stripe: &[Vector], tiles: &mut [Vector]| match (&pass.loops, pass.weights.data_type) {
        (Some(loops), _) => loops.expand(stripe, tiles),
        (None, DataType::F16) => transpose_words(stripe, tiles),
        (None, DataType::BF16) => transpose_bf16(stripe, tiles),
        (None, other) => panic!("HMX cannot take {other} weights"),
    };
    let (expanded, tiles) = private.split_at_mut(pass.tile_pitch());
    let (expanded, tiles) = (&mut expanded[..pass.width / 32 * TILE], &mut tiles[..product.rows.div_ceil(32) * TILE]);
    let (activations, scales) = product.prepared.split_at(pass.scales_at());
    let (activations, scales) =
        (&activations[product.first_row / 32 * pass.tile_pitch()..], &scales[product.first_row..]);

    let mut largest = V::<i16>::zero();
    for stripe in 0..product.stripes {
        if pass.weights.data_type == DataType::BF16 && !fits_fp16(product.stripe(stripe)) {
            return Err(Overflow);
        }
        probe.span(Phase::Expand, stripe, || expand(product.stripe(stripe), expanded));
        probe.span(Phase::HmxCompute, stripe, || {
            desk.multiply(probe, activations, pass.tile_pitch(), expanded, 1, tiles)
        });
        probe.span(Phase::Output, stripe, || {
            let results = &mut product.results[stripe..];
            largest = largest.max(widen(tiles, &scales[..product.rows], results, product.stripes));
        });
    }
    // Depending on the firmware, an overflow gives infinity, NaN or the largest finite value.
    if largest.greatest() < f16::MAX.to_bits() { Ok(()) } else { Err(Overflow) }
}

/// Whether the largest of some bf16 is zero, or is a normal fp16.
fn fits_fp16(weights: &[Vector]) -> bool {
    let magnitudes = weights.iter().map(|weights| weights.cast() & V::<i16>::splat(i16::MAX));
    let largest = magnitudes.fold(V::zero(), V::<i16>::max).greatest();
    largest == 0 || ((127 - 14) << 7..(127 + 16) << 7).contains(&largest)
}

/// Scales result tiles back into fp32 rows that are `pitch` apart, and gives the greatest magnitudes that were in them.
fn widen(tiles: &[Vector], scales: &[Vector], results: &mut [Vector], pitch: usize) -> V<i16> {
    let mut largest = V::<i16>::zero();
    for (pair, (both, scales)) in tiles.iter().zip(scales.chunks(2)).enumerate() {
        largest = largest.max(both.cast() & V::<i16>::splat(i16::MAX));
        let [even, odd] = both.cast::<f16>().widen();
        results[2 * pair * pitch] = (even * scales[0].cast()).get().cast();
        if let Some(scale) = scales.get(1) {
            results[(2 * pair + 1) * pitch] = (odd * scale.cast()).get().cast();
        }
    }
    largest
}

#[inline(never)]
fn transpose_bf16(rows: &[Vector], tiles: &mut [Vector]) {
    transpose(rows, tiles, true, narrow_bf16)
}

#[inline(always)]
fn narrow_bf16(halves: Vector) -> Vector {
    let ([even, odd], one) = (halves.cast::<bf16>().widen(), V::<f32>::splat(1.0));
    Q::narrow(even * one, odd * one).cast()
}
