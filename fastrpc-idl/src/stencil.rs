//! Stencils: ops whose every result comes from a window on an image. They are convolutions and pooling.
//!
//! Results are made in *tiles* of some columns by some lines of one plane. The part of the input that a tile sees, its *field*, comes
//! into VTCM with a row for each channel. A tile's pixels lie in lanes, 32 to a *pixel vector*. Each *tap* of the window is
//! then a shifted load or a gather from the field, and padding is a mask. So no patch of a convolution is ever in memory.
//!
//! A dense convolution goes in *passes*, each with a slice of the input channels and of the output channels. The threads share that
//! part of the kernel. Every pass but the first of an output slice adds to the results.

use crate::matmul::{HMX_TILE_ROWS, HMX_TILE_VECTORS as TILE};
use crate::{FastDiv, HALF_LANES, LANES, wire_enum};
use bytemuck::{Pod, Zeroable};

/// Most terms of a sum on HMX. With more it could overflow.
pub const MAX_HMX_TERMS: usize = 4096;
/// Rows of the kernel that a thread fetches at once.
pub const KERNEL_ROWS: usize = 4;
/// Vectors before a field's first row and after its last, which a shifted load may touch.
pub const MARGINS: [usize; 2] = [1, 2];

wire_enum! {
    /// What is made of a window.
    Kind {
        /// For each output channel, the weighted sum over all input channels, in fp16 on HMX.
        DenseHmx = 0,
        /// The same in fp32 on HVX.
        DenseHvx = 1,
        /// For each channel, a weighted sum of its own. The kernel is F32.
        Depthwise = 2,
        /// For each channel, the mean, in which padding counts as zeros.
        Mean = 3,
        /// The mean of what is not padding.
        MeanInside = 4,
        /// The greatest.
        Max = 5,
    }
}

impl Kind {
    /// Whether each result has terms from all channels.
    pub const fn is_dense(self) -> bool {
        matches!(self, Self::DenseHmx | Self::DenseHvx)
    }
}

/// Some F32 images whose lines are contiguous. All is in bytes.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Images {
    /// Of the first element in its tensor.
    pub offset: u32,
    /// From one line to the next.
    pub line: u32,
    /// From one plane to the next.
    pub plane: u32,
    /// From one channel to the next.
    pub channel: u32,
    /// From one image to the next.
    pub image: u32,
}

/// How the window moves along the columns, the lines or the planes.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Axis {
    /// Of the input.
    pub size: u32,
    /// Of the result.
    pub results: u32,
    /// Of the window.
    pub taps: FastDiv,
    /// From one window to the next.
    pub stride: u32,
    /// From one tap to the next.
    pub dilation: u32,
    /// How far before the input the first window starts.
    pub padding: u32,
}

/// The parameters of `Opcode::Stencil`. Its tensors are the input, the result, and any kernel.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// A [`Kind`].
    pub kind: u32,
    /// HVX threads.
    pub threads: u32,
    /// Slots in each thread's pipeline.
    pub slots: u32,
    /// Where the input is.
    pub input: Images,
    /// Where the result goes.
    pub output: Images,
    /// The kernel's [`DataType`](crate::DataType). It has a row for each output channel, with the taps of one input channel after another.
    pub kernel_type: u32,
    /// The offset of its first row, and the bytes from one to the next.
    pub kernel_rows: [u32; 2],
    /// Columns, lines and planes.
    pub axes: [Axis; 3],
    /// Of the input and of the result.
    pub channels: [u32; 2],
    /// The input and the output channels of a pass. If channels are apart, both are the channels of a tile.
    pub slice: [u32; 2],
    /// The columns and the lines of a tile.
    pub tile: [u32; 2],
    /// Lanes from one line of a tile to the next.
    pub tile_pitch: FastDiv,
    /// The lines of a field.
    pub field_lines: u32,
    /// Lanes from one line of a field to the next. It has as many columns, as far as the input does.
    pub field_pitch: FastDiv,
    /// 1 if taps are gathered. Otherwise the neighbours in a pixel vector must be neighbours in the field.
    pub gathers: u32,
    /// The radices of a unit's number: tiles across, tiles down, planes, and slices of channels that are apart. The rest is the image.
    pub radices: [FastDiv; 4],
}

/// Where a stencil keeps things, in vectors.
///
/// The op's area has a tile for HMX's bias sets, the `kernel` and its `factors`, and then each thread's area. That has `patches`,
/// `sums`, `gathered`, a mask for each pixel vector, and the slots. A slot has the `field`, the `results` and the `extras`.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// Taps in the window.
    pub taps: usize,
    /// Terms of a dense sum in one pass, made whole tiles.
    pub terms: usize,
    /// Pixel vectors in a tile.
    pub pixel_vectors: usize,
    /// One plane of one channel's field.
    pub plane: usize,
    /// All planes of it.
    pub channel: usize,
    /// A pass's part of the kernel.
    pub kernel: usize,
    /// What each row of that was divided by.
    pub factors: usize,
    /// The terms of one pixel vector.
    pub patches: usize,
    /// HMX's results for them.
    pub sums: usize,
    /// One tap of each channel.
    pub gathered: usize,
    /// That of an even number of channels, with its margins.
    pub field: usize,
    /// A row of pixel vectors for each channel.
    pub results: usize,
    /// The results so far, or a depthwise kernel's rows.
    pub extras: usize,
    /// One buffer of the pipeline.
    pub slot: usize,
    /// One thread's whole area.
    pub thread: usize,
}

impl Layout {
    /// Sizes the VTCM buffers of a convolution or a pooling, in vectors.
    ///
    /// Results are made in tiles of some columns by some lines. A tile's *field* is the part of the input that it sees, and
    /// a *tap* is one position in the window. A *dense* convolution sums over all input channels, a slice of them in each
    /// pass. Each row of its kernel has a *factor*, which fills a vector. That undoes the row's scaling for HMX, and is
    /// negative if the row is not finite. A *slot* is one buffer of a thread's pipeline, which has `params.slots` of them.
    pub fn new(kind: Kind, params: &Params) -> Self {
        let [inputs, outputs] = params.slice.map(|channels| channels as usize);
        let taps: usize = params.axes.iter().map(|axis| axis.taps.get() as usize).product();
        // A tile's size is its columns and then its lines. Its pixels lie in lanes, line after line.
        let pixel_vectors =
            ((params.tile[1] - 1) * params.tile_pitch.get() + params.tile[0]).div_ceil(LANES as u32) as usize;
        let plane = (params.field_lines as usize * params.field_pitch.get() as usize).div_ceil(LANES);
        // The third axis is that of the planes. A field has one for each of the window's taps along it.
        let channel = plane * params.axes[2].taps.get() as usize;

        // A dense sum is a product of the kernel, `rows` by `terms`, and the patches of a pixel vector, `terms` by 32 pixels.
        // Input channels go in pairs. On HMX all is fp16, so a vector has two terms, or two rows, of a pixel vector.
        let terms = (inputs.next_multiple_of(2) * taps).next_multiple_of(HMX_TILE_ROWS);
        let rows = outputs.next_multiple_of(if kind == Kind::DenseHmx { HMX_TILE_ROWS } else { KERNEL_ROWS });
        let [kernel, patches, sums] = match kind {
            Kind::DenseHmx => [rows * terms / HALF_LANES, terms / 2, rows / 2],
            Kind::DenseHvx => [rows * terms / LANES, terms, 0],
            _ => [0; 3],
        };

        // A slot, and what a thread keeps beside its slots. A tap is a shifted load from the field, unless neighbours in a
        // pixel vector are not neighbours there, when it `gathers`. For HMX, two taps are gathered at once, each into half the
        // room. A half needs a vector for each pair of channels, and one more that a shifted load may touch. Four extra
        // vectors cover that.
        let gathered = if params.gathers == 0 { 0 } else { inputs + 4 };
        // The margins are what a shifted load may touch before the field's first row, and after its last.
        let field = MARGINS[0] + inputs.next_multiple_of(2) * channel + MARGINS[1];
        let results = outputs.next_multiple_of(KERNEL_ROWS) * pixel_vectors;
        let extras = match kind {
            // Each channel's weights come with the field, as a row of fp32 that starts a vector. A shifted load may touch one
            // vector past the last row.
            Kind::Depthwise => inputs * taps.div_ceil(LANES) + 1,
            // If a pass has only some of the input channels, it fetches the results so far.
            _ if kind.is_dense() && params.slice[0] < params.channels[0] => results,
            _ => 0,
        };
        let slot = field + results + extras;

        // A thread first loads its share of the kernel and then streams tiles, both in the same area. Each pixel vector has a
        // mask there, in which a dense convolution marks the pixels whose window has a value that is not finite.
        let streaming = patches + sums + gathered + pixel_vectors + params.slots as usize * slot;
        let (factors, loading) =
            if kind.is_dense() { (rows, params.slots as usize * Self::kernel_slot(terms)) } else { (0, 0) };
        // `TILE` is the vectors of one of HMX's tiles, to which its operands must be aligned. The threads' areas follow one
        // another, and each starts with two such operands, the patches and the sums.
        let thread = streaming.max(loading).next_multiple_of(TILE);
        Self {
            taps,
            terms,
            pixel_vectors,
            plane,
            channel,
            kernel,
            factors,
            patches,
            sums,
            gathered,
            field,
            results,
            extras,
            slot,
            thread,
        }
    }

    /// The vectors of a slot for rows of the kernel, which may be fp32 and take whole pairs of vectors. A thread's area
    /// holds such slots before its tiles.
    pub const fn kernel_slot(terms: usize) -> usize {
        KERNEL_ROWS * terms.div_ceil(HALF_LANES) * 2
    }

    /// The kernel and its factors, in whole tiles.
    pub const fn shared(&self) -> usize {
        (self.kernel + self.factors).next_multiple_of(TILE)
    }

    /// All of it.
    pub const fn total(&self, threads: usize) -> usize {
        TILE + self.shared() + threads * self.thread
    }
}
