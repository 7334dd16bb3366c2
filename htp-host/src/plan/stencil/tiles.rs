//! Cuts a stencil up to fit VTCM. [`fastrpc_idl::stencil`] explains the words.

use super::cost::cycles;
use crate::plan::Device;
use fastrpc_idl::FastDiv;
use fastrpc_idl::matmul::HMX_TILE_ROWS;
use fastrpc_idl::stencil::{Axis, KERNEL_ROWS, Kind, Layout, MAX_HMX_TERMS, Params};
use std::iter::successors;

const LANES: u32 = fastrpc_idl::LANES as u32;
/// Most pixels in a tile.
const MAX_PIXELS: u32 = 4096;
/// The longest line of a field. The DSP divides a lane's number by it in fp32.
const MAX_FIELD_PITCH: u32 = 1 << 18;

/// A way to compute a stencil, and its cost.
pub(super) struct Way {
    pub kind: Kind,
    pub params: Params,
    pub cycles: f32,
}

/// The quickest way to cut up a convolution or a pooling of so many images, or `None` if none fits VTCM. `base` has the
/// parameters that do not depend on that. It tries a selection of tile shapes, each with a selection of *slices*, the input
/// and output channels that are taken at once.
pub(super) fn cheapest(device: &Device, kind: Kind, base: &Params, images: usize) -> Option<Way> {
    let slices = slices(kind, base);
    let mut best = None::<Way>;
    for tiled in tilings(base) {
        for &slice in &slices {
            // A dense stencil, which sums over all input channels, takes its slices in passes. For any other, each slice has
            // tiles of its own, and the fourth digit of a tile's number counts them.
            let apart = if kind.is_dense() { 1 } else { base.channels[0].div_ceil(slice[0]) };
            let mut params = Params { kind: kind as u32, slice, ..tiled };
            params.radices[3] = FastDiv::new(apart);
            for slots in [2, 1] {
                params.slots = slots;
                let layout = Layout::new(kind, &params);
                // As many threads as fit beside what they share.
                let room = device.vtcm_vectors().saturating_sub(layout.total(0));
                params.threads = device.hvx_threads.min((room / layout.thread) as u32);
                if params.threads == 0 {
                    continue;
                }
                let cycles = cycles(device, kind, &params, &layout, images);
                if best.as_ref().is_none_or(|best| cycles < best.cycles) {
                    best = Some(Way { kind, params, cycles });
                }
                // A single buffer is tried only if two leave no room for all threads.
                if params.threads == device.hvx_threads {
                    break;
                }
            }
        }
    }
    best
}

/// The sizes that are worth trying for the parts of something that is `size` long: `size` itself, and then ever smaller
/// multiples of `multiple`, down to that. Each cuts it about evenly.
fn pieces(size: u32, multiple: u32) -> impl Iterator<Item = u32> {
    successors(Some(size), move |&piece| {
        // Aim for one and a half times as many parts. Rounding up must not bring back the same size.
        let count = size.div_ceil(piece);
        let next = size.div_ceil(count + count.div_ceil(2)).next_multiple_of(multiple);
        (piece > multiple).then(|| next.min((piece - 1) / multiple * multiple))
    })
}

/// The numbers of input and output channels that are worth taking at once. A dense convolution, which sums over all input
/// channels, takes so many in a pass. Any other kind takes so many in a tile, and as many outputs as inputs.
fn slices(kind: Kind, params: &Params) -> Vec<[u32; 2]> {
    let [inputs, outputs] = params.channels;
    if !kind.is_dense() {
        return pieces(inputs, 1).map(|channels| [channels; 2]).collect();
    }
    let taps: usize = params.axes.iter().map(|axis| axis.taps.get() as usize).product();
    let is_hmx = kind == Kind::DenseHmx;
    // Input channels go in pairs. With too many terms, a sum on HMX could overflow.
    let can_sum = |inputs: &u32| !is_hmx || inputs.next_multiple_of(2) as usize * taps <= MAX_HMX_TERMS;
    // Output channels are rows of the weights, which go so many at a time.
    let rows = if is_hmx { HMX_TILE_ROWS } else { KERNEL_ROWS } as u32;
    let both = |inputs| pieces(outputs, rows).map(move |outputs| [inputs, outputs]);
    pieces(inputs, 2).filter(can_sum).flat_map(both).collect()
}

/// How much of the input a tile with so many results has along an axis.
fn extent(axis: &Axis, results: u32) -> u32 {
    ((results - 1) * axis.stride + (axis.taps.get() - 1) * axis.dilation + 1).min(axis.size)
}

/// How the lines of a tile, and those of its field, lie in the lanes.
struct Lanes {
    /// Lanes from one line of the tile to the next.
    tile_pitch: u32,
    /// Likewise in the field.
    field_pitch: u32,
    /// Whether each tap is a gather, and not a shifted load.
    gathers: bool,
}

/// The ways to lay out a tile of so many columns and lines of results in the lanes of vectors, with its *field*, the input
/// that it sees. A pitch is the lanes from one line to the next, and a *pixel vector* has 32 results.
///
/// Gathers serve any. The quicker shifted loads need the neighbours in a pixel vector to be neighbours in the field.
fn ways_to_lay_out([across, down, _]: &[Axis; 3], columns: u32, lines: u32) -> Vec<Lanes> {
    let width = extent(across, columns);
    let mut ways = vec![Lanes { tile_pitch: columns, field_pitch: width, gathers: true }];
    // Each line starts a pixel vector, so that none has two lines.
    if across.stride == 1 || columns == 1 && lines == 1 {
        let tile_pitch = if lines == 1 { columns } else { columns.next_multiple_of(LANES) };
        ways.push(Lanes { tile_pitch, field_pitch: width, gathers: false });
    }
    // The tile and the field have one pitch, so that a pixel vector can run on from line to line in both.
    if across.stride == 1 && down.stride == 1 && lines > 1 {
        let pitch = columns.max(width);
        ways.push(Lanes { tile_pitch: pitch, field_pitch: pitch, gathers: false });
    }
    ways
}

/// Gives `base` with each of some shapes of tile, in columns by lines of the result, and each layout of it that is worth trying.
/// A tile's *field* is the input that it sees, and a pitch is the lanes from one line to the next. A layout that `gathers`
/// picks each tap's pixels out of the field lane by lane, where the others load a shifted vector.
fn tilings(base: &Params) -> Vec<Params> {
    let [across, down, deep] = &base.axes;
    let mut found = Vec::new();
    // Not every size is tried. `pieces` starts with the whole, and each next size makes about one and a half times as many parts.
    for columns in pieces(across.results, LANES) {
        for lines in pieces(down.results, 1) {
            for Lanes { tile_pitch, field_pitch, gathers } in ways_to_lay_out(&base.axes, columns, lines) {
                let pixels = (lines - 1).saturating_mul(tile_pitch).saturating_add(columns);
                if pixels > MAX_PIXELS || field_pitch > MAX_FIELD_PITCH {
                    continue;
                }
                // The tiles across, down and along the planes. The last is the slices of channels, which the caller sets.
                let radices = [across.results.div_ceil(columns), down.results.div_ceil(lines), deep.results, 1];
                found.push(Params {
                    tile: [columns, lines],
                    tile_pitch: FastDiv::new(tile_pitch),
                    field_lines: extent(down, lines),
                    field_pitch: FastDiv::new(field_pitch),
                    gathers: gathers.into(),
                    radices: radices.map(FastDiv::new),
                    ..*base
                });
            }
        }
    }
    found
}
