//! Products on HMX.
//!
//! Each worker expands a stripe of weights into fp16 tiles, has HMX multiply it, and widens the results. While it waits
//! for its turn the others expand, and DMA fetches what comes next.
//!
//! Each activation row is scaled by a power of two that fixes the sum of its magnitudes, and its results are scaled back.
//! `range` then sees to it that fp16 holds the product. In a tile, each vector holds two rows (or two columns of weights) in alternate halfwords.

use super::order::Order;
use super::range::Fit;
use super::{Pass, Product};
use crate::hmx::{Desk, Operands, Scale};
use crate::hvx::{Q, V, Vector, fence, strided_mut, transpose, transpose_words, unroll};
use crate::monitor::Probe;
use crate::staging::Scatter;
use core::slice::Chunks;
use fastrpc_idl::DataType;
use fastrpc_idl::matmul::HMX_TILE_VECTORS as TILE;
use fastrpc_idl::trace::Phase;
use half::{bf16, f16};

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
    (prepared, fit): (&Scatter, &Fit),
) {
    let (mut row, tiles) = (first_row, pass.width / 32);
    let start = |row: usize| row / 32 * pass.tile_pitch() + row % 32 / 2;
    while let Some(even) = rows.next() {
        // A row with no partner pairs with itself. Its twin's results are never stored.
        let odd = rows.next().unwrap_or(even);
        let [even_range, odd_range] = fit.scale_rows(pass, row, [even, odd]);
        let (even, odd) = (&even[..tiles], &odd[..tiles]);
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

/// Multiplies by some weights of a target. `private` is this worker's room for a stripe in fp16 and for its result tiles.
pub fn multiply(
    pass: &Pass,
    target: usize,
    product: Product,
    private: &mut [Vector],
    (desk, fit): (&Desk, &Fit),
    probe: Probe,
) {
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

    let Some(least_result) = fit.admit_weights(pass, product.weights) else { return };
    for stripe in 0..product.stripes {
        probe.span(Phase::Expand, stripe, || expand(product.stripe(stripe), expanded));
        let operands = Operands {
            activations,
            weights: expanded,
            pitches: [pass.tile_pitch(); 2],
            rows: product.rows.div_ceil(32),
            stripes: 1,
            depth: pass.width / 32,
            scale: Scale::One,
        };
        desk.multiply(probe, operands, tiles, &mut || {});
        probe.span(Phase::Output, stripe, || {
            fit.note_results(target, product.first_row, product.rows, tiles, least_result);
            let results = &mut product.results[stripe..];
            widen(tiles, &scales[..product.rows], results, product.stripes);
        });
    }
}

/// Scales result tiles back into fp32 rows that are `pitch` apart.
#[inline(never)]
fn widen(tiles: &[Vector], scales: &[Vector], results: &mut [Vector], pitch: usize) {
    let scale = |values: V<f32>, scale: Vector| (values * scale.cast()).get().cast();
    let mut rows = strided_mut(results, pitch, scales.len());
    // Four rows at a time fill the packets.
    let (fours, rest) = scales.as_chunks::<4>();
    for (&[upper, lower], &[a, b, c, d]) in tiles.as_chunks().0.iter().zip(fours) {
        let ([first, second], [third, fourth]) = (upper.cast::<f16>().widen(), lower.cast::<f16>().widen());
        let scaled = [scale(first, a), scale(second, b), scale(third, c), scale(fourth, d)];
        unroll!(row < 4 => rows.next().into_iter().for_each(|to| *to = scaled[row]));
    }
    for (row, (to, &factor)) in (4 * fours.len()..).zip(rows.zip(rest)) {
        let [even, odd] = tiles[row / 2].cast::<f16>().widen();
        *to = scale(if row % 2 == 0 { even } else { odd }, factor);
        fence();
    }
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
