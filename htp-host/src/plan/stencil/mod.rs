//! Convolutions and pooling. `tiles` cuts them up, in the way that `cost` expects to be quickest.

mod cost;
mod tiles;

use super::copy::{copy, packed};
use super::pointwise::{check_floats, fill_view};
use super::view::{Dim, F32_STRIDE, NONE, View};
use super::{Draft, Footprint, Refusal, Split, reduce, require};
use crate::{DataType, Engines, Tensor};
use bytemuck::Zeroable;
use fastrpc_idl::FastDiv;
use fastrpc_idl::batch::Opcode;
use fastrpc_idl::stencil::{Axis, Images, Kind, Layout, Params};

/// Sizes, and the reach of a window, stay below this. Sums of a few then fit in a word.
const MAX_SIZE: usize = 1 << 28;

/// How a window moves along the columns, the lines and the planes. Images have one plane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sliding {
    /// From one window to the next.
    pub stride: [usize; 3],
    /// How far before the input the first window starts, and how far after it the last may end.
    pub padding: [usize; 3],
    /// From one tap to the next.
    pub dilation: [usize; 3],
}

/// What pooling makes of a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// The mean, in which padding counts as zeros.
    Mean,
    /// The mean of what is not padding.
    MeanInside,
    /// The greatest.
    Max,
}

impl Sliding {
    /// A window at every place, and no padding.
    pub const PLAIN: Self = Self { stride: [1; 3], padding: [0; 3], dilation: [1; 3] };

    /// How many elements of the padded input the windows span along one dimension, from the first tap of the first result to the
    /// last tap of the last. Both ends count.
    pub(super) fn reach(&self, dim: usize, taps: usize, results: usize) -> usize {
        let steps = |count: usize, step: usize| (count - 1).saturating_mul(step);
        steps(results, self.stride[dim]).saturating_add(steps(taps, self.dilation[dim])).saturating_add(1)
    }

    /// Refuses a sliding window that does not stay on the padded input for so many `results`. As in ggml, a single window may
    /// overhang the padding by less than a stride. `taps`, the window's size, and the first three of `results` are along the
    /// columns, the lines and the planes.
    pub(super) fn check(&self, taps: [usize; 3], input: &View, results: &[usize]) -> Result<(), Refusal> {
        require!(!taps.contains(&0) && !input.shape().contains(&0), "the window or the input is empty");
        for (dim, &results) in results.iter().enumerate().take(3) {
            let size = input.dim(dim).size;
            let reach = self.reach(dim, taps[dim], results);
            let sizes = [size, reach, self.stride[dim], self.padding[dim], self.dilation[dim]];
            require!(sizes.iter().all(|&size| size < MAX_SIZE), "a size is beyond 2^28");
            require!(self.stride[dim] > 0, "a stride is 0");
            let overhang = if results == 1 { self.stride[dim] - 1 } else { 0 };
            require!(
                reach <= size + 2 * self.padding[dim] + overhang,
                "{results} windows of {} taps do not fit in {size}",
                taps[dim]
            );
        }
        Ok(())
    }
}

/// A stencil on views of `[columns, lines, planes, channels, images]`.
pub(super) struct Stencil {
    pub input: View,
    pub result: View,
    pub taps: [usize; 3],
    pub sliding: Sliding,
}

/// Images as volumes of one plane.
pub(super) fn as_volumes(images: &View) -> View {
    images.pick([0, 1, NONE, 2, 3])
}

/// Plans [`Op::Conv2d`](super::Op::Conv2d), a convolution over `[width, height, channels, images]`, as one over volumes of
/// one plane. The draft's inputs are the kernel's weights and the images.
pub(super) fn convolve_images(
    draft: &mut Draft,
    kernel: Tensor,
    _: Tensor,
    sliding: Sliding,
    _: &Tensor,
) -> Result<(), Refusal> {
    let [input, result] = [draft.input(1), draft.output()].map(|view| as_volumes(&view));
    let stencil = Stencil { input, result, taps: [kernel.shape[0], kernel.shape[1], 1], sliding };
    require!(
        kernel.shape[2..] == [stencil.input.dim(3).size, stencil.result.dim(3).size],
        "{kernel} has other channels than the images"
    );
    stencil.convolve(draft)
}

/// Plans [`Op::Conv3d`](super::Op::Conv3d), a convolution over volumes with so many input `channels`. The last dimension of
/// the input, and of the result, has the channels of one volume after another.
pub(super) fn convolve_volumes(
    draft: &mut Draft,
    kernel: Tensor,
    volumes: Tensor,
    channels: usize,
    sliding: Sliding,
    result: &Tensor,
) -> Result<(), Refusal> {
    // The kernel has a window for each pair of an input and an output channel.
    let [width, height, depth, pairs] = kernel.shape;
    let are_whole = channels > 0 && pairs.is_multiple_of(channels) && volumes.shape[3].is_multiple_of(channels);
    require!(
        are_whole && result.shape[3] == (pairs / channels) * (volumes.shape[3] / channels),
        "{kernel} and {volumes} with {channels} channels do not make {result}"
    );
    let input = draft.input(1).split(3, channels);
    let result = draft.output().split(3, pairs / channels);
    Stencil { input, result, taps: [width, height, depth], sliding }.convolve(draft)
}

/// Plans [`Op::DepthwiseConv2d`](super::Op::DepthwiseConv2d), which convolves each channel of some images with its own window
/// of the `kernel`.
pub(super) fn convolve_channels(
    draft: &mut Draft,
    kernel: Tensor,
    images: Tensor,
    sliding: Sliding,
    result: &Tensor,
) -> Result<(), Refusal> {
    // The empty list exempts no input from being floats.
    check_floats(draft, &[])?;
    let [width, height, ..] = kernel.shape;
    let channels = images.shape[2];
    require!(
        kernel.shape[2..] == [1, channels] && result.shape[2] == channels,
        "{kernel} and {images} do not make {result}"
    );
    // The DSP takes the kernel as F32, with a row of taps for each channel.
    let rows = packed(draft, draft.input(0), DataType::F32)?.reshaped(&[width * height, channels]);
    let [input, result] = [draft.input(1), draft.output()].map(|view| as_volumes(&view));
    Stencil { input, result, taps: [width, height, 1], sliding }.add_to(draft, &[Kind::Depthwise], Some(rows))
}

/// Plans [`Op::Pool`](super::Op::Pool): the mean or the greatest of each sliding `window`, of that width and height, in each
/// channel. `Mean` counts padding as zeros, and `MeanInside` leaves it out of the divisor.
pub(super) fn pool(
    draft: &mut Draft,
    images: Tensor,
    window: [usize; 2],
    sliding: Sliding,
    pooling: Pooling,
    result: &Tensor,
) -> Result<(), Refusal> {
    check_floats(draft, &[])?;
    require!(result.shape[2..] == images.shape[2..], "{images} does not make {result}");
    let input = draft.input(0);
    let [width, height, channels, count] = images.shape;
    // A window that is the whole image has one result, which would fill only one lane of a vector. Its mean is planned as
    // that of a row.
    let is_whole = window == [width, height] && result.shape[..2] == [1, 1] && sliding.padding == [0; 3];
    if is_whole && sliding.dilation == [1; 3] && pooling != Pooling::Max && input.is_packed() {
        let planes = input.reshaped(&[width * height, 1, channels, count]);
        return reduce::average(draft, planes, draft.output());
    }
    let kind = match pooling {
        Pooling::Mean => Kind::Mean,
        Pooling::MeanInside => Kind::MeanInside,
        Pooling::Max => Kind::Max,
    };
    let [input, result] = [input, draft.output()].map(|view| as_volumes(&view));
    Stencil { input, result, taps: [window[0], window[1], 1], sliding }.add_to(draft, &[kind], None)
}

/// Whether DMA can move its lines as they are.
fn has_plain_lines(view: &View) -> bool {
    view.data_type == DataType::F32 && (view.dim(0).size == 1 || view.dim(0).stride == F32_STRIDE)
}

impl Stencil {
    /// Adds it as a dense convolution, one that sums over all input channels, whose weights are the plan's first input.
    fn convolve(self, draft: &mut Draft) -> Result<(), Refusal> {
        // The empty list exempts no input from being floats.
        check_floats(draft, &[])?;
        let kernel = draft.input(0);
        let terms = self.taps.iter().product::<usize>() * self.input.dim(3).size;
        if terms == 0 {
            // A sum of no terms is zero.
            return fill_view(draft, 0, draft.output());
        }
        let rows = packed(draft, kernel.clone(), kernel.data_type)?.reshaped(&[terms, self.result.dim(3).size]);
        // It need not be precise, so it may have HMX.
        self.add_dense(draft, rows, false)
    }

    /// Adds it as a dense convolution, one that sums over all input channels. The weights in `kernel` have a row for each
    /// output channel. To be `precise` rules out HMX, which multiplies in fp16.
    pub fn add_dense(self, draft: &mut Draft, kernel: View, precise: bool) -> Result<(), Refusal> {
        let has_hmx = draft.device.hmx && !precise;
        // The planner takes the quickest of these, or the first that fits if HMX is insisted on. The other is no fallback at
        // run time.
        let kinds: &[Kind] = match draft.device.engines {
            Engines::Fastest | Engines::Hmx if has_hmx => &[Kind::DenseHmx, Kind::DenseHvx],
            _ => &[Kind::DenseHvx],
        };
        self.add_to(draft, kinds, Some(kernel))
    }

    /// Adds this convolution or pooling to a plan, as a step of the quickest of some `kinds`. The weights in `kernel` have a
    /// row for each output channel. Pooling has none.
    fn add_to(mut self, draft: &mut Draft, kinds: &[Kind], kernel: Option<View>) -> Result<(), Refusal> {
        self.sliding.check(self.taps, &self.input, &self.result.shape())?;
        require!(self.input.dim(4).size == self.result.dim(4).size, "the result has another number of images");
        let taps = self.taps.iter().try_fold(1usize, |taps, &more| taps.checked_mul(more));
        require!(taps.is_some_and(|taps| taps < MAX_SIZE), "the window has 2^28 taps or more");

        // The DSP takes and gives *plain* lines, of F32 with no gaps. Any others go by way of the scratch.
        if !has_plain_lines(&self.input) {
            self.input = packed(draft, self.input, DataType::F32)?;
        }
        let wanted = self.result.clone();
        if !has_plain_lines(&wanted) {
            self.result = draft.scratch(DataType::F32, &wanted.shape())?;
        }
        let made = self.result.clone();
        self.join_lines();

        // Choose the kind and the tiles. Where HMX is insisted on, that is the first kind that fits.
        let device = draft.device;
        let base = self.describe(kernel.as_ref());
        let mut ways = kinds.iter().filter_map(|&kind| tiles::cheapest(device, kind, &base, made.dim(4).size));
        let way = match device.engines {
            Engines::Hmx => ways.next(),
            _ => ways.min_by(|a, b| a.cycles.total_cmp(&b.cycles)),
        };
        let tiles::Way { kind, params, .. } = way.ok_or_else(|| draft.too_little_vtcm())?;

        draft.plan.hmx |= kind == Kind::DenseHmx;
        let tensors = [&self.input, &self.result].into_iter().chain(&kernel).map(|view| view.source).collect();
        let vtcm = Layout::new(kind, &params).total(params.threads as usize);
        // `split` says how NPUs may share the tiles.
        draft.step(Opcode::Stencil, tensors, &params, self.split(&params), vtcm);
        if has_plain_lines(&wanted) { Ok(()) } else { copy(draft, made, wanted) }
    }

    /// Makes each plane of the input and of the result one long line, which fills the vectors better. It does so only if each
    /// result comes from its own pixel alone, and the planes have no gaps.
    fn join_lines(&mut self) {
        let Sliding { stride, padding, .. } = self.sliding;
        let is_pointwise = self.taps[..2] == [1, 1] && stride[..2] == [1, 1] && padding[..2] == [0, 0];
        let planes = [&self.input, &self.result].map(|view| view.pick([0, 1]));
        if is_pointwise && planes.iter().all(View::is_packed) && planes[0].shape() == planes[1].shape() {
            for view in [&mut self.input, &mut self.result] {
                view.dims[0] = Dim { size: view.dims[0].size * view.dims[1].size, stride: F32_STRIDE };
                view.dims[1].size = 1;
            }
        }
    }

    /// The DSP's parameters that do not depend on the tiles: where the operands lie, and how the window moves. `kernel` has
    /// the weights, with a row for each output channel. Pooling has none.
    fn describe(&self, kernel: Option<&View>) -> Params {
        let images = |view: &View| {
            let [line, plane, channel, image] = [1, 2, 3, 4].map(|dim| view.dim(dim).stride as u32);
            Images { offset: view.offset as u32, line, plane, channel, image }
        };
        let axis = |dim: usize| Axis {
            size: self.input.dim(dim).size as u32,
            results: self.result.dim(dim).size as u32,
            taps: FastDiv::new(self.taps[dim] as u32),
            stride: self.sliding.stride[dim] as u32,
            dilation: self.sliding.dilation[dim] as u32,
            padding: self.sliding.padding[dim] as u32,
        };
        Params {
            input: images(&self.input),
            output: images(&self.result),
            kernel_type: kernel.map_or(DataType::F32, |rows| rows.data_type) as u32,
            kernel_rows: kernel.map_or([0; 2], |rows| [rows.offset as u32, rows.dim(1).stride as u32]),
            axes: std::array::from_fn(axis),
            channels: [&self.input, &self.result].map(|view| view.dim(3).size as u32),
            ..Params::zeroed()
        }
    }

    /// Finds where the tiles may be divided among NPUs, such that no two write the same cache line of the result.
    fn split(&self, params: &Params) -> Split {
        // A tile's number has a digit for each dimension of the result: columns, lines, planes, channels and images. `digits`
        // is the bytes for one step of each.
        let result = &self.result;
        let radices = params.radices.iter().map(|radix| radix.get() as usize).chain([result.dim(4).size]);
        let tile_shape = [params.tile[0], params.tile[1], 1, params.slice[1], 1];
        let digits = (0..).zip(tile_shape).map(|(dim, size)| result.dim(dim).stride * size as isize).collect();
        // A tile may have several columns, lines and channels, but has one plane of one image.
        let within = [0, 1, 3].map(|dim| result.dim(dim)).into_iter().filter(|dim| dim.size > 1).map(|dim| dim.stride);
        Split::new(&Vec::from_iter(radices), &[Footprint { offset: result.offset, digits, within: within.collect() }])
    }
}
