//! A rough model of the cycles that a stencil takes. It only ranks the ways to cut it up.

use crate::DataType;
use crate::plan::{Device, Rates};
use fastrpc_idl::matmul::HMX_TILE_ROWS;
use fastrpc_idl::stencil::{KERNEL_ROWS, Kind, Layout, Params};
use fastrpc_idl::{FastDiv, VECTOR_BYTES};

/// Cycles to start the threads for a pass.
const PASS_CYCLES: f32 = 1500.0;

/// Counts of packets, from the kernels. A *term* is one tap of one input channel, and a *row* is an output channel.
mod packets {
    /// Finding a tile.
    pub const TILE: f32 = 500.0;
    /// Queueing one transfer.
    pub const TRANSFER: f32 = 50.0;
    /// Starting a pixel vector.
    pub const PIXEL_VECTOR: f32 = 150.0;
    /// Starting one of its taps.
    pub const TAP: f32 = 70.0;
    /// One gather of 32 words.
    pub const GATHER: f32 = 12.0;
    /// Handing a pixel vector to HMX, and getting it back.
    pub const HAND_OVER: f32 = 300.0;
    /// Readying a term for HMX, and finishing a row of its sums.
    pub const HMX_TERM: f32 = 2.0;
    pub const HMX_ROW: f32 = 3.0;
    /// In a dense sum on HVX: loading a term, adding it to one row, and finishing a row.
    pub const HVX_TERM: f32 = 2.0;
    pub const HVX_PRODUCT: f32 = 2.0;
    pub const HVX_ROW: f32 = 20.0;
    /// A term where the channels are apart.
    pub const SEPARATE_TERM: f32 = 4.0;
    /// Packing a row of the kernel, and each of its vectors.
    pub const KERNEL_ROW: usize = 100;
    pub const KERNEL_VECTOR: usize = 4;
}

/// What it takes to bring something into VTCM, or to send it back.
struct Transfers {
    /// Cycles of DMA.
    moving: f32,
    /// Packets of the thread that queues them.
    queueing: f32,
}

/// Estimates the cycles of a convolution or a pooling over so many images, cut up as `params` says. A *dense* one sums over
/// all input channels. It takes a pass for each slice of those with each slice of the output channels.
pub(super) fn cycles(device: &Device, kind: Kind, params: &Params, layout: &Layout, images: usize) -> f32 {
    let costs = device.chip().costs;
    // Side 0 is the input channels, and side 1 the output channels.
    let passes =
        |side: usize| if kind.is_dense() { params.channels[side].div_ceil(params.slice[side]) as f32 } else { 1.0 };
    let input_passes = passes(0);
    let output_passes = passes(1);

    // One tile, whose pixels go in vectors of 32. A dense kernel first looks through its *field*, the input that the tile sees,
    // for the greatest value and any that is not finite. That costs a packet for each vector of the field. For each vector of
    // one `plane` of a channel it also masks the lanes, which is taken to cost as much as starting a tap.
    let Transfers { moving, queueing } = tile_transfers(device, params, input_passes);
    let survey = if kind.is_dense() { layout.field as f32 + layout.plane as f32 * packets::TAP } else { 0.0 };
    // The tiles of weights that HMX multiplies each pixel vector by. `terms` is the depth of a pass's sums: its input channels
    // times the taps, padded to whole tiles.
    let hmx_tiles = match kind {
        Kind::DenseHmx => (params.slice[1] as usize).div_ceil(HMX_TILE_ROWS) * layout.terms / HMX_TILE_ROWS,
        _ => 0,
    };
    let multiplying = (layout.pixel_vectors * hmx_tiles) as f32 * costs.hmx_tile;
    let pixels = layout.pixel_vectors as f32 * pixel_vector_packets(kind, params, layout);
    let computing = (packets::TILE + queueing + survey + pixels) * costs.packet + multiplying;

    // One pass. The threads work side by side, but share DMA and HMX. With a single slot, a thread waits for its transfers.
    // The `radices` count an image's tiles across, down and along the planes, and then its slices of channels if it is not dense.
    let all_tiles = params.radices.iter().map(|radix| radix.get() as usize).product::<usize>() * images;
    let tiles = all_tiles.div_ceil(device.npus as usize);
    let threads = params.threads as usize;
    let each_turn = if params.slots == 1 { computing + moving } else { computing };
    let busiest = (tiles.div_ceil(threads) as f32 * each_turn).max(tiles as f32 * moving.max(multiplying));
    // Nothing hides each thread's first tile. With more rounds than one, the threads also end about half a tile apart.
    let ragged_end = if tiles > threads { computing / 2.0 } else { 0.0 };
    let filling = moving * tiles.min(threads) as f32 + ragged_end;
    let loading = if kind.is_dense() { kernel_cycles(device, params, layout) } else { 0.0 };
    input_passes * output_passes * (PASS_CYCLES + loading + filling + busiest)
}

/// What one tile's transfers take: DMA's cycles for `moving`, and its thread's packets for `queueing` them. They are of its
/// *field*, the input that it sees, and of its results. It is the average over the `input_passes`, one for each slice of the
/// input channels.
fn tile_transfers(device: &Device, params: &Params, input_passes: f32) -> Transfers {
    let rates = Rates::of(device);
    // One plane of some channels. A transfer takes a line of all those channels. Lines that have gaps neither in memory nor in
    // VTCM travel as one.
    let plane = |[columns, lines]: [u32; 2], pitch: &FastDiv, line_bytes: u32, channels: u32| {
        let row_bytes = size_of::<f32>() * columns as usize;
        let has_no_gaps = columns == pitch.get() && row_bytes == line_bytes as usize;
        let transfers = if has_no_gaps { 1 } else { lines as usize };
        let bytes = row_bytes * lines as usize;
        Transfers {
            moving: rates.scattering(bytes * channels as usize, bytes / transfers),
            queueing: transfers as f32 * packets::TRANSFER,
        }
    };
    // The axes are the columns, the lines and the planes. A field has a plane for each tap along the last.
    let [inputs, outputs] = params.slice;
    let field_size = [params.field_pitch.get().min(params.axes[0].size), params.field_lines];
    let field = plane(field_size, &params.field_pitch, params.input.line, inputs);
    let results = plane(params.tile, &params.tile_pitch, params.output.line, outputs);

    let field_planes = params.axes[2].taps.get() as f32;
    // The results are stored in every pass, and fetched in every pass but the first.
    let result_trips = 2.0 - 1.0 / input_passes;
    Transfers {
        moving: field.moving * field_planes + results.moving * result_trips,
        queueing: field.queueing * field_planes + results.queueing * result_trips,
    }
}

/// A thread's packets for one vector of 32 pixels of a tile. A *term* is one tap of one input channel, and a *row* is an
/// output channel.
fn pixel_vector_packets(kind: Kind, params: &Params, layout: &Layout) -> f32 {
    let [inputs, outputs] = params.slice.map(|channels| channels as usize);
    let terms = (inputs * layout.taps) as f32;
    let rows = outputs as f32;
    let taps = layout.taps as f32 * packets::TAP;
    // HMX's patches take the channels in pairs, and start each tap once for either of the two. So the taps count twice there.
    let arithmetic = match kind {
        Kind::DenseHmx => packets::HAND_OVER + taps + packets::HMX_TERM * terms + packets::HMX_ROW * rows,
        Kind::DenseHvx => {
            let each_term = packets::HVX_TERM + packets::HVX_PRODUCT * outputs.next_multiple_of(KERNEL_ROWS) as f32;
            terms * each_term + packets::HVX_ROW * rows
        }
        _ => packets::SEPARATE_TERM * terms,
    };
    // `gathers` is 1 if each term is a gather, and else 0.
    packets::PIXEL_VECTOR + taps + params.gathers as f32 * packets::GATHER * terms + arithmetic
}

/// The cycles to load one pass's part of a dense convolution's weights, which are its kernel. They have a row for each output
/// channel. All threads pack the rows as they arrive, so the slower of DMA and packing counts.
fn kernel_cycles(device: &Device, params: &Params, layout: &Layout) -> f32 {
    let [inputs, outputs] = params.slice.map(|channels| channels as usize);
    let element_bytes = DataType::from_id(params.kernel_type).map_or(size_of::<f32>(), DataType::block_bytes);
    let row_vectors = layout.terms * element_bytes / VECTOR_BYTES;
    let row_packets = row_vectors * packets::KERNEL_VECTOR + packets::KERNEL_ROW;
    let packing = (outputs * row_packets) as f32 * device.chip().costs.packet;
    Rates::of(device).moving(inputs * layout.taps * outputs * element_bytes).max(packing / params.threads as f32)
}
