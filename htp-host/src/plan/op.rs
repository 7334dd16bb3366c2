//! The ops that can be planned.

use super::{Attention, Binary, Draft, Interpolation, Norm, Place, Pooling, Refusal, Rope, Sliding, Triangle, Unary};
use super::{attention, copy, matmul, patches, pointwise, positions, recurrent, reduce, resample, rope};
use super::{scan, sort, sparse, stencil, streams};
use crate::Tensor;

/// Finds the tensors among an op's fields: each field is asked for its own, and most kinds have none.
trait Inputs {
    fn tensor(&mut self) -> Option<&mut Tensor> {
        None
    }
}

impl Inputs for Tensor {
    fn tensor(&mut self) -> Option<&mut Tensor> {
        Some(self)
    }
}

impl Inputs for Option<Tensor> {
    fn tensor(&mut self) -> Option<&mut Tensor> {
        self.as_mut()
    }
}

macro_rules! no_inputs {
    ($($ty:ty),*) => { $(impl Inputs for $ty {})* };
}
no_inputs!(bool, usize, f32, [usize; 2], [usize; 3], [usize; 4]);
no_inputs!(Attention, Binary, Interpolation, Norm, Place, Pooling, Rope, Sliding, Triangle, Unary);

/// Declares each op with the function that plans it, which takes the op's fields in their order.
macro_rules! ops {
    ($($(#[$doc:meta])* $name:ident = $lower:path { $($(#[$field_doc:meta])* $field:ident: $ty:ty,)* })*) => {
        /// An operation, with the descriptions of its inputs.
        ///
        /// Unless it says otherwise, an op takes and gives F32, F16 or BF16 with any strides, computes in fp32, and has a
        /// result of its first input's shape. An input that *repeats* has sizes that divide the result's.
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Op {
            $($(#[$doc])* $name { $($(#[$field_doc])* $field: $ty,)* },)*
        }

        impl Op {
            pub(crate) fn name(&self) -> &'static str {
                match self {
                    $(Self::$name { .. } => stringify!($name),)*
                }
            }

            /// Its tensors, in the order of its fields, without those that are absent.
            pub(crate) fn inputs(mut self) -> Vec<Tensor> {
                self.inputs_mut().into_iter().map(|tensor| *tensor).collect()
            }

            pub(crate) fn inputs_mut(&mut self) -> Vec<&mut Tensor> {
                match self {
                    $(Self::$name { $($field),* } => [$($field.tensor()),*].into_iter().flatten().collect(),)*
                }
            }

            /// Adds its steps to a plan.
            pub(super) fn lower(self, draft: &mut Draft, result: &Tensor) -> Result<(), Refusal> {
                match self {
                    $(Self::$name { $($field),* } => $lower(draft, $($field,)* result),)*
                }
            }
        }
    };
}

ops! {
    /// The dot product of every activation row with every weight row. The result is F32, `[n, m, a, b]`.
    MulMat = matmul::dense {
        /// `[k, n, c, d]`, where `c` divides `a` and `d` divides `b`. Consecutive slices of activations share a matrix.
        weights: Tensor,
        /// `[k, m, a, b]`, F32, F16 or BF16.
        activations: Tensor,
        /// Asks for sums and results in fp32, which rules out HMX.
        precise: bool,
    }
    /// The same, with the weight matrix of each row chosen by an id. The result is F32, `[n, used, tokens]`.
    MulMatId = matmul::routed {
        /// `[k, n, experts]`.
        weights: Tensor,
        /// `[k, r, tokens]`, F32, F16 or BF16, where `r` divides `used`. Slot `i` of a token takes row `i % r`.
        activations: Tensor,
        /// `[used, tokens]`, I32. An id of −1 gives a row of zeros.
        ids: Tensor,
        /// As for [`Op::MulMat`].
        precise: bool,
    }
    /// Softmax attention. The result is F32, `[dv, heads, tokens, sequences]`.
    Attention = attention::plan {
        /// `[dk, tokens, heads, sequences]`, F32.
        queries: Tensor,
        /// `[dk, positions, h, s]`, flat. Consecutive heads, and sequences, of the queries share one.
        /// A quantised type that is not [for caches](crate::DataType::is_for_caches) is first expanded into F32.
        keys: Tensor,
        /// `[dv, positions, h, s]`, likewise.
        values: Tensor,
        /// `[positions, at least tokens, h, s]`, F16, added to the scores. It repeats.
        mask: Option<Tensor>,
        /// For each head, the F32 score of a position that has no value.
        sinks: Option<Tensor>,
        /// How the scores are made.
        scores: Attention,
    }
    /// The softmax of each row of `scale x + slope mask`.
    SoftMax = reduce::softmax {
        /// `[columns, rows, heads, sequences]`.
        x: Tensor,
        /// It has at least the rows of `x`, and repeats along the other two.
        mask: Option<Tensor>,
        /// For each head, one more term of the denominator.
        sinks: Option<Tensor>,
        /// What `x` is multiplied by.
        scale: f32,
        /// As [`Attention::max_bias`].
        max_bias: f32,
    }
    /// Rotary position embedding.
    Rope = rope::plan {
        /// `[columns, heads, tokens, sequences]`.
        x: Tensor,
        /// An I32 for each token; with sections, four such lists.
        positions: Tensor,
        /// For each pair, an F32 that divides its frequency.
        factors: Option<Tensor>,
        /// The angles.
        rope: Rope,
    }
    /// A function of each element.
    Unary = pointwise::unary {
        /// The elements.
        x: Tensor,
        /// The function.
        function: Unary,
    }
    /// Arithmetic on the elements of two tensors. Both repeat.
    Binary = pointwise::binary {
        /// The left operand.
        a: Tensor,
        /// The right one.
        b: Tensor,
        /// What is done with them.
        operation: Binary,
    }
    /// Adds to row `[i, j]` of `x` the row of `rows` that `ids[i, j]` picks.
    AddRows = pointwise::add_rows {
        /// `[columns, used, tokens]`.
        x: Tensor,
        /// `[columns, choices]`.
        rows: Tensor,
        /// `[used, tokens]`, I32. An id of −1 adds nothing.
        ids: Tensor,
    }
    /// Sets every element. It has no input.
    Fill = pointwise::fill {
        /// The value.
        value: f32,
    }
    /// Keeps part of each matrix, and zeroes the rest.
    Triangle = pointwise::triangle {
        /// The matrices. It repeats, so one row gives a diagonal matrix.
        x: Tensor,
        /// The part to keep.
        kept: Triangle,
    }
    /// Normalises each row.
    Norm = reduce::norm {
        /// The rows.
        x: Tensor,
        /// What the result is multiplied by. It repeats, but not along a row.
        weight: Option<Tensor>,
        /// The kind of norm.
        norm: Norm,
        /// What keeps the divisor from zero.
        epsilon: f32,
    }
    /// The sum of each row if the result has as many rows, or of everything if it is one element.
    Sum = reduce::sum {
        /// The terms.
        x: Tensor,
    }
    /// The running sums along each row.
    RunningSum = reduce::running_sum {
        /// The terms.
        x: Tensor,
    }
    /// For each row of a matrix, the last column that has its greatest value. The result is I32, `[rows]`.
    ArgMax = reduce::argmax {
        /// The matrix.
        x: Tensor,
    }
    /// Each row's columns in the order of their values, as I32. A result with fewer columns gets the first so many.
    Sort = sort::plan {
        /// The rows.
        x: Tensor,
        /// Whether the greatest comes first.
        descending: bool,
    }
    /// The columns of each row's greatest values, as I32, in the order of ggml's CPU backend: the second, the first, and then
    /// the others from the third on. A sampler with a seed draws by that order.
    Top = sort::top {
        /// The rows.
        x: Tensor,
    }
    /// Copies elements in their order, into any shape. It converts among I32 and the flat types of caches, and copies any
    /// type to itself.
    Copy = copy::reshape {
        /// The elements.
        x: Tensor,
    }
    /// Fills the result with copies of a tensor of its type.
    Repeat = copy::repeat {
        /// It repeats.
        x: Tensor,
    }
    /// Joins two tensors of the result's type.
    Concat = copy::concat {
        /// The first.
        a: Tensor,
        /// The second.
        b: Tensor,
        /// The dimension along which it follows.
        dimension: usize,
    }
    /// Places a tensor in a result that is at least as large.
    Pad = copy::pad {
        /// The tensor.
        x: Tensor,
        /// Where its first element goes.
        before: [usize; 4],
        /// Whether it wraps round and repeats to fill the result. Otherwise the rest is zero.
        circular: bool,
    }
    /// The rows that ids pick. The result is `[columns, n, a, b]`; from quantised weights it is F32.
    GetRows = copy::get_rows {
        /// `[columns, rows, a, b]`.
        rows: Tensor,
        /// `[n, a, b]`, I32.
        ids: Tensor,
    }
    /// Writes rows to the places in the result that ids pick, and leaves the others. It converts as [`Op::Copy`] does.
    SetRows = copy::set_rows {
        /// `[columns, n, a, b]`.
        rows: Tensor,
        /// `[n, a, b]`, I32 or I64. It repeats. Those of one matrix must differ.
        ids: Tensor,
    }
    /// The patches of a convolution. The result is `[kernel width × height × channels, width, height, images]`.
    Patches = patches::of_images {
        /// `[width, height, channels, images]`.
        images: Tensor,
        /// The kernel's width and height.
        kernel: [usize; 2],
        /// From one patch to the next.
        stride: [usize; 2],
        /// Zeros on each side.
        padding: [usize; 2],
        /// From one tap to the next.
        dilation: [usize; 2],
    }
    /// A convolution along time for each channel. The result is `[channels, tokens, sequences]`.
    Convolve = recurrent::convolve {
        /// `[taps − 1 + tokens, channels, sequences]`.
        x: Tensor,
        /// `[taps, channels]`.
        taps: Tensor,
    }
    /// Solves `a x = b`. The result has the shape of `b`.
    Solve = recurrent::solve {
        /// `[n, n, ..]`, lower triangular.
        a: Tensor,
        /// `[k, n, ..]`.
        b: Tensor,
    }
    /// The gated delta rule. The result is F32 with no gaps: outputs in the shape of the values, then the snapshots.
    DeltaNet = recurrent::delta_net {
        /// `[size, h, tokens, s]`. Heads repeat, and consecutive sequences share one.
        queries: Tensor,
        /// Of the same shape.
        keys: Tensor,
        /// `[size, heads, tokens, sequences]`.
        values: Tensor,
        /// The logarithm of the decay: the same, or with one column.
        gate: Tensor,
        /// `[1, heads, tokens, sequences]`.
        beta: Tensor,
        /// `[size, size, heads, sequences]`.
        state: Tensor,
        /// How many states to keep: after the last token, after the one before, and so on.
        snapshots: usize,
    }
    /// The same with one snapshot, after the state has first been taken through some pending tokens.
    DeltaNetReplay = recurrent::replay_delta_net {
        /// As for [`Op::DeltaNet`].
        queries: Tensor,
        /// Likewise.
        keys: Tensor,
        /// Likewise.
        values: Tensor,
        /// Likewise.
        gate: Tensor,
        /// Likewise.
        beta: Tensor,
        /// That before the pending tokens.
        state: Tensor,
        /// `[size, h, pending, sequences]`.
        pending_keys: Tensor,
        /// `[size, heads, pending, sequences]`.
        pending_values: Tensor,
        /// `[the gate's columns, heads, 2 pending, sequences]`: the gates, and then the betas in the first column.
        pending_gates: Tensor,
        /// For each sequence, an I32 that says how many of them are taken.
        counts: Tensor,
        /// Whether the snapshot is the state before the new tokens, and not after them.
        keeps_replayed: bool,
    }
    /// Mamba's selective scan. The result is F32 with no gaps: outputs in the shape of `x`, then the snapshots.
    Scan = scan::plan {
        /// `[size, width, heads, choices]`, with no gaps.
        states: Tensor,
        /// `[width, heads, tokens, sequences]`. A token has no gaps.
        x: Tensor,
        /// `[heads, tokens, sequences]`, before their softplus.
        steps: Tensor,
        /// `[1 or size, heads]`. The decay is `exp(step × rate)`.
        rates: Tensor,
        /// `[size, groups, tokens, sequences]`, Mamba's B. Consecutive heads share a group.
        writers: Tensor,
        /// Of the same shape, Mamba's C.
        readers: Tensor,
        /// For each sequence, the I32 that picks its state.
        ids: Tensor,
        /// As for [`Op::DeltaNet`].
        snapshots: usize,
    }
    /// Gated linear attention, or RWKV 6. The result is F32 with no gaps: outputs in the shape of the queries, then the state.
    LinearAttention = recurrent::linear_attention {
        /// `[size, heads, tokens]`, one sequence after another.
        queries: Tensor,
        /// The same: what each key's row of the state is multiplied by.
        decays: Tensor,
        /// The same.
        keys: Tensor,
        /// The same.
        values: Tensor,
        /// `[size, heads]`. With it a token reads the state before its own write, and that write times the bonus.
        bonus: Option<Tensor>,
        /// `[size, size, heads, sequences]`, with a row for each key.
        state: Tensor,
        /// What the outputs are multiplied by.
        scale: f32,
    }
    /// RWKV 7, whose state becomes `state × decays + (state · a) b + values keys`. The result is as for [`Op::LinearAttention`].
    Rwkv7 = recurrent::rwkv7 {
        /// `[size, heads, tokens]`, one sequence after another.
        queries: Tensor,
        /// The same.
        decays: Tensor,
        /// The same.
        keys: Tensor,
        /// The same.
        values: Tensor,
        /// The same.
        a: Tensor,
        /// The same.
        b: Tensor,
        /// `[size, size, heads, sequences]`, with a row for each value.
        state: Tensor,
    }
    /// The mean of each row.
    Mean = reduce::mean {
        /// The terms.
        x: Tensor,
    }
    /// Normalises groups of channels as [`Norm::Layer`] does rows. The result has no gaps.
    GroupNorm = reduce::group_norm {
        /// `[width, height, channels, images]`.
        x: Tensor,
        /// Each has the channels divided by this, rounded up, as far as they go.
        groups: usize,
        /// What keeps the divisor from zero.
        epsilon: f32,
    }
    /// Replaces the elements of each matrix whose column is more than `past` beyond their row.
    MaskFuture = pointwise::mask_future {
        /// The matrices.
        x: Tensor,
        /// The columns before the first row's own.
        past: usize,
        /// What replaces them.
        value: f32,
    }
    /// A tensor with another written over a part of it, or added to that. All have one type, and the result has no gaps.
    Insert = copy::insert {
        /// What the rest of the result is.
        base: Tensor,
        /// The other.
        part: Tensor,
        /// Where that goes.
        place: Place,
        /// Whether it is added.
        adds: bool,
        /// Whether the result's memory is that of `base`, which is then not copied.
        in_place: bool,
    }
    /// Lengthens each row by mirroring it about its first and its last element.
    Reflect = resample::reflect {
        /// The rows.
        x: Tensor,
        /// Where their first element goes.
        before: usize,
    }
    /// Stretches a tensor to the result's shape. Its last two dimensions take the nearest element.
    Resize = resample::resize {
        /// The images.
        x: Tensor,
        /// How the first two are filled in.
        interpolation: Interpolation,
        /// Whether the centres of the corner pixels meet, and not their edges.
        aligns_corners: bool,
    }
    /// One row, `start + step × column`. It has no input.
    Ramp = positions::ramp {
        /// The first element.
        start: f32,
        /// From one to the next.
        step: f32,
    }
    /// For each time, a row of cosines and then sines of it, with ever longer periods. The result is F32.
    TimestepEmbedding = positions::timestep_embedding {
        /// One row.
        times: Tensor,
        /// Of `n` frequencies, number `j` is this to the power of `−j / n`.
        max_period: f32,
    }
    /// Cuts an image into squares, and pads those at its edges with zeros. The result is `[channels, side, side, windows]`.
    Windows = positions::windows {
        /// `[channels, width, height]`.
        image: Tensor,
    }
    /// The way back.
    JoinWindows = positions::join_windows {
        /// `[channels, side, side, windows]`.
        windows: Tensor,
    }
    /// For each key and query, the row for their distance. The result is `[columns, keys, queries]`.
    RelativeRows = positions::relative_rows {
        /// `[columns, keys + queries − 1]`. Its first row is for the last key and the first query.
        table: Tensor,
    }
    /// Adds to the scores of a square of keys a term for their column and one for their line.
    AddRelative = positions::add_relative {
        /// `[side × side, width × height, heads]`.
        scores: Tensor,
        /// `[side, width, height, heads]`.
        across: Tensor,
        /// Of the same shape.
        down: Tensor,
    }
    /// A convolution over images. The result is `[width, height, output channels, images]`.
    Conv2d = stencil::convolve_images {
        /// `[width, height, input channels, output channels]`.
        kernel: Tensor,
        /// `[width, height, input channels, images]`.
        images: Tensor,
        /// How the kernel moves.
        sliding: Sliding,
    }
    /// The same over volumes. The result is `[width, height, depth, output channels × volumes]`.
    Conv3d = stencil::convolve_volumes {
        /// `[width, height, depth, input channels × output channels]`.
        kernel: Tensor,
        /// `[width, height, depth, input channels × volumes]`.
        volumes: Tensor,
        /// The input channels.
        channels: usize,
        /// How the kernel moves.
        sliding: Sliding,
    }
    /// A convolution of each channel by itself.
    DepthwiseConv2d = stencil::convolve_channels {
        /// `[width, height, 1, channels]`.
        kernel: Tensor,
        /// `[width, height, channels, images]`.
        images: Tensor,
        /// How the kernel moves.
        sliding: Sliding,
    }
    /// The transpose of [`Op::Conv2d`] with no padding: each pixel adds a patch to the result. An F32 kernel rules out HMX.
    TransposedConv2d = patches::convolve_transposed {
        /// `[width, height, output channels, input channels]`.
        kernel: Tensor,
        /// `[width, height, input channels, images]`.
        images: Tensor,
        /// From one patch to the next.
        stride: [usize; 2],
    }
    /// One value for each window of each channel.
    Pool = stencil::pool {
        /// `[width, height, channels, images]`.
        images: Tensor,
        /// Its width and height.
        window: [usize; 2],
        /// How it moves.
        sliding: Sliding,
        /// What is made of it.
        pooling: Pooling,
    }
    /// As [`Op::Patches`], over volumes. The result is `[taps × channels, width, height, depth × volumes]`.
    Patches3d = patches::of_volumes {
        /// `[width, height, depth, channels × volumes]`.
        volumes: Tensor,
        /// The channels.
        channels: usize,
        /// The kernel's width, height and depth.
        kernel: [usize; 3],
        /// How it moves.
        sliding: Sliding,
    }
    /// Adds up patches that overlap in time. The result is `[samples, channels]`.
    OverlapAdd = patches::overlap_add {
        /// `[taps × channels, patches]`.
        patches: Tensor,
        /// From one patch to the next.
        stride: usize,
        /// The samples that are left out at the start.
        padding: usize,
    }
    /// For each token, a weighted sum of its residual streams. The result is `[columns, tokens]`.
    MergeStreams = streams::merge {
        /// `[columns, streams, tokens]`.
        streams: Tensor,
        /// `[streams, tokens]`.
        weights: Tensor,
        /// Whether the weights are instead the sigmoids of a tensor of the streams' shape.
        gated: bool,
        /// What the sums are multiplied by.
        scale: f32,
    }
    /// Mixes the residual streams, and adds a share of `x` to each. The result has their shape.
    UpdateStreams = streams::update {
        /// `[columns, tokens]`.
        x: Tensor,
        /// `[columns, streams, tokens]`.
        streams: Tensor,
        /// `[streams, tokens]`: the shares.
        weights: Tensor,
        /// `[to, from, tokens]`. Without it each stream keeps to itself.
        mixing: Option<Tensor>,
    }
    /// Sinkhorn's doubly stochastic matrices of `scale × logits + bias`. The result is F32 with no gaps, `[4, 4, tokens]`.
    Sinkhorn = streams::mixing {
        /// `[16, tokens]`.
        logits: Tensor,
        /// One element.
        scale: Tensor,
        /// `[16]`.
        bias: Tensor,
        /// What is added to each sum.
        epsilon: f32,
        /// How often the columns are normalised.
        turns: usize,
    }
    /// Scores each position: `Σ weight × relu(query · key)` over the heads, plus the mask. The result is `[positions, tokens, 1, sequences]`.
    Indexer = sparse::score {
        /// `[depth, heads, tokens, sequences]`.
        queries: Tensor,
        /// `[depth, 1, positions, sequences]`, in any type that [`Op::Copy`] converts.
        keys: Tensor,
        /// `[heads, tokens, 1, sequences]`.
        weights: Tensor,
        /// `[positions, tokens, 1, s]`. It repeats.
        mask: Tensor,
    }
    /// A mask in the columns that each row picks, and −∞ in the others. Ids are I32, and those that are out of range are ignored.
    KeepColumns = sparse::keep {
        /// It repeats, but not along a row.
        mask: Tensor,
        /// A list for each row of the result.
        picks: Tensor,
        /// For each row, a score for each choice. A pick whose score is not above −∞ is ignored.
        scores: Option<Tensor>,
        /// `[columns in a block, choices]`, with no gaps. Without it the choices are single columns.
        blocks: Option<Tensor>,
        /// For each row, a list of columns that are kept anyway.
        extras: Option<Tensor>,
    }
    /// [`Op::Attention`] to lists of rows, or with biases from a table.
    SparseAttention = sparse::attend {
        /// As for [`Op::Attention`].
        queries: Tensor,
        /// Likewise. With `rows`, all sequences share them.
        keys: Tensor,
        /// Likewise.
        values: Tensor,
        /// Likewise.
        mask: Tensor,
        /// Likewise.
        sinks: Option<Tensor>,
        /// `[positions, sequences]`, I32: the row of the cache for each column of the mask. A negative one must be masked.
        rows: Option<Tensor>,
        /// `[bins, heads, tokens × sequences]`. One of each row is added to the mask, and the sum rounded to F16.
        biases: Option<Tensor>,
        /// `[positions, tokens × sequences]`, I32, which say which.
        bins: Option<Tensor>,
        /// How the scores are made.
        scores: Attention,
    }
}

impl Op {
    /// Whether the result may lie exactly over an input: each part of it is written only after that part of each input has
    /// been read.
    pub(crate) fn works_in_place(&self) -> bool {
        use Op::*;
        matches!(
            self,
            Unary { .. }
                | Binary { .. }
                | AddRows { .. }
                | Triangle { .. }
                | Copy { .. }
                | Norm { .. }
                | SoftMax { .. }
                | Rope { .. }
                | RunningSum { .. }
                | GroupNorm { .. }
                | MaskFuture { .. }
                | AddRelative { .. }
                | Insert { in_place: true, .. }
        )
    }
}
