//! Parameters and VTCM layout of matrix products.
//!
//! A product is cut up in three ways. Its depth goes in *passes*; every pass after the first adds to the result. Within
//! a pass, activation rows go in *chunks*, which are prepared once and then stay put. The weights stream past a chunk in
//! *jobs* of a few stripes, dealt to the threads in turn.
//!
//! Up to three *targets*, each some weights and their result, can share the activations. Their jobs follow one another.

use crate::pointwise::Formula;
use crate::{DataType, FastDiv, TileFormat, VECTOR_BYTES, wire_enum};
use bytemuck::{Pod, Zeroable};

/// Most activation rows in a chunk.
pub const MAX_CHUNK_ROWS: usize = 1024;
/// Most weight matrices that meet a chunk.
pub const MAX_SEGMENTS: usize = 128;
/// Most weight matrices that the ids of one product can choose from.
pub const MAX_EXPERTS: usize = 4096;
/// Most targets of a product.
pub const MAX_TARGETS: usize = 3;
/// Most buffers in one thread's pipeline.
pub const MAX_DEPTH: usize = 4;
/// Vectors of cached memory for quantised activations. They feed `vrmpy` from scalar registers, so VTCM will not do.
pub const QUANTISED_VECTORS: usize = 2048;
/// Vectors in an HMX tile of 32 × 32 fp16 values.
pub const HMX_TILE_VECTORS: usize = 16;

/// The words of a vector of quantised activations, which is for a pair of blocks. The first sixteen are the codes. For
/// formats with 16-bit activations a second vector follows each, with what rounding left over, in 256ths.
///
/// With 12 bits, the two activations for a byte of weights share three codes: `low = 16 a + c` and `high = b + 16 c`. The
/// first vector has `a` and `b`, which multiply the nibbles. The second starts with eight words of `c`, for the whole byte.
pub mod prepared {
    /// The two blocks' scales.
    pub const SCALES: usize = 16;
    /// For each group, their sums: times the weights' zero point and negated, or for formats with minimums, as floats.
    pub const SUMS: [usize; 2] = [18, 26];
}

/// The unit that multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    /// Vector dot products: in integers for quantised weights, otherwise in fp32.
    Hvx,
    /// The matrix unit, on fp16 tiles that the HVX threads make.
    Hmx,
}

impl Engine {
    /// Each weight matrix's rows in a chunk are padded to a multiple of this.
    pub const fn row_multiple(self) -> usize {
        match self {
            Self::Hvx => 1,
            Self::Hmx => 32,
        }
    }
}

/// How one engine cuts up a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Blocking {
    /// HVX threads. 0 means that this engine is not to be used.
    pub threads: u32,
    /// Buffers in each thread's pipeline.
    pub depth: u32,
    /// Columns in a pass: a multiple of [`column_multiple`].
    pub columns: u32,
    /// Activation rows in a chunk: a multiple of [`Engine::row_multiple`].
    pub rows: u32,
    /// Activation rows that a thread fetches at once to prepare them. HMX needs an even number.
    pub prepare_rows: u32,
    /// Stripes of results in a job. With a gate it has twice as many of weights.
    pub job: FastDiv,
    /// 1 if the weights come from the feed. They must then be one matrix of tiles, met in one pass and one chunk.
    pub fed: u32,
}

impl Blocking {
    /// Stripes of weights in a job.
    pub fn stripes(&self, epilogue: Epilogue) -> usize {
        (self.job.get() as usize) << u32::from(epilogue == Epilogue::Gate)
    }
}

wire_enum! {
    /// What is done to the products before they are stored.
    Epilogue {
        /// Nothing.
        None = 0,
        /// The tensor after the targets is added. It has a row for each row of the result, or one for all.
        Add = 1,
        /// Two targets have one result, [`Params::gate`] of their products. A job has as many stripes of each.
        Gate = 2,
    }
}

/// The parameters of `MulMat` and `MulMatId`. Their tensors are the activations, then each target's weights and result.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// Used if present. Its results are fp16, so if one overflows, the product is done again on HVX.
    pub hmx: Blocking,
    /// Always present.
    pub hvx: Blocking,
    /// How many consecutive slices of activations share a weight matrix, along dimensions 2 and 3.
    pub broadcast: [u32; 2],
    /// How many targets there are.
    pub targets: u32,
    /// An [`Epilogue`].
    pub epilogue: u32,
    /// For [`Epilogue::Gate`].
    pub gate: Formula,
}

/// Columns that the kernels for these weights take at a time. Anything narrower is padded with zeros in VTCM.
pub const fn step_columns(weights: DataType) -> usize {
    match weights.tiles() {
        Some(tiles) => tiles.step_columns(),
        None => 64,
    }
}

/// What the width of a pass must be a multiple of: whole steps, and the 128 columns that are quantised together.
pub const fn column_multiple(weights: DataType) -> usize {
    if step_columns(weights) > 128 { step_columns(weights) } else { 128 }
}

/// Bytes in 32 rows of weights, `columns` wide.
pub const fn stripe_bytes(weights: DataType, columns: usize) -> usize {
    match weights.tiles() {
        Some(tiles) => tiles.stripe_bytes(columns),
        None => TileFormat::ROWS * columns * weights.block_bytes(),
    }
}

/// Where a product keeps things, in vectors.
///
/// VTCM holds `shared`, then one `thread` area after another. A thread's area is `private`, then its pipeline's slots.
/// A slot holds activation rows while a chunk is prepared; afterwards `weights`, `results` and as much again for the
/// results so far, an addend or the two products of a gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// Prepared activations in cached memory, out of [`QUANTISED_VECTORS`].
    pub cached: usize,
    /// Prepared activations in VTCM. For HMX: the tiles, a scale for each row, and a tile's room for the bias block.
    pub shared: usize,
    /// For HMX, one stripe in fp16 tiles and then its result tiles.
    pub private: usize,
    /// One job's weights.
    pub weights: usize,
    /// One job's results: a vector for each row and stripe.
    pub results: usize,
    /// One buffer of the pipeline.
    pub slot: usize,
    /// One thread's whole area.
    pub thread: usize,
    /// All of it.
    pub total: usize,
}

impl Layout {
    /// The layout for a product of `depth` columns.
    pub fn new(engine: Engine, weights: DataType, depth: usize, epilogue: Epilogue, blocking: &Blocking) -> Self {
        let (columns, rows) = (blocking.columns as usize, blocking.rows as usize);
        let (cached, shared, private) = match (engine, weights.tiles()) {
            (Engine::Hvx, Some(tiles)) => (rows * (columns / 64) * tiles.activation_bytes(), 0, 0),
            (Engine::Hvx, None) => (0, rows * (columns / 32), 0),
            (Engine::Hmx, _) => (0, rows * (columns / 64) + rows + HMX_TILE_VECTORS, (columns + rows) / 2),
        };
        let stripes = blocking.stripes(epilogue);
        let results = (rows * stripes).next_multiple_of(4);
        let fetched = if blocking.fed == 0 { stripes } else { 0 };
        let weights = fetched * (stripe_bytes(weights, columns) / VECTOR_BYTES);
        let job = weights + if depth > columns || epilogue != Epilogue::None { 2 * results } else { results };
        let slot = job.max(blocking.prepare_rows as usize * (columns / 32));
        let thread = (private + blocking.depth as usize * slot).next_multiple_of(HMX_TILE_VECTORS);
        Self {
            cached,
            shared,
            private,
            weights,
            results,
            slot,
            thread,
            total: shared + blocking.threads as usize * thread,
        }
    }
}
