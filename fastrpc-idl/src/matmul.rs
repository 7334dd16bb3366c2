//! Parameters and VTCM layout of matrix products.
//!
//! A product is cut up in three ways. Its depth goes in *passes*; every pass after the first adds to the result. Within
//! a pass, activation rows go in *chunks*, which are prepared once and then stay put. The weights stream past a chunk in
//! *jobs* of a few stripes, dealt to the threads in turn.
//!
//! Up to three *targets*, each some weights and their result, can share the activations. Their jobs follow one another.

use crate::pointwise::Formula;
use crate::{DataType, FastDiv, TileFormat, wire_enum};
use bytemuck::{Pod, Zeroable};

/// Most activation rows in a chunk.
pub const MAX_CHUNK_ROWS: usize = 1024;
/// Most weight matrices that meet a chunk.
pub const MAX_SEGMENTS: usize = 128;
/// Most weight matrices that the ids of one product can choose from.
pub const MAX_EXPERTS: usize = 4096;
/// Most targets of a product.
pub const MAX_TARGETS: usize = 3;
/// Most slots in one thread's pipeline.
pub const MAX_SLOTS: usize = 4;
/// Vectors of cached memory for quantised activations. They feed `vrmpy` from scalar registers, so VTCM will not do.
pub const QUANTISED_VECTORS: usize = 2048;
/// Vectors in an HMX tile of 32 × 32 fp16 values.
pub const HMX_TILE_VECTORS: usize = 16;
/// Rows in such a tile. A tile of bytes has twice as many.
pub const HMX_TILE_ROWS: usize = 32;
/// Activation rows that are scaled for HMX together.
pub const PACKED_ROWS: usize = 8;
/// What the columns of a [slab](features::MAKES_SLAB) must be a multiple of.
pub const SLAB_COLUMNS: usize = 256;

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

wire_enum! {
    /// The unit that multiplies, and its arithmetic.
    Engine {
        /// Vector dot products: in integers for quantised weights, otherwise in fp32.
        Hvx = 0,
        /// The matrix unit, on fp16 tiles that the HVX threads make.
        HmxFloat = 1,
        /// The matrix unit, on 16-bit activations and on quantised weights that the HVX threads round to 8 bits.
        HmxInteger = 2,
        /// The matrix unit, on activations and weights that are both rotated, and then rounded to 8 bits. See [`rotates`].
        HmxBytes = 3,
    }
}

impl Engine {
    /// Whether it is one of HMX's. Those may [spoil](crate::batch::flags) their group.
    pub const fn is_hmx(self) -> bool {
        !matches!(self, Self::Hvx)
    }

    /// Whether it is one of HMX's that multiply integers.
    pub const fn is_integer_hmx(self) -> bool {
        matches!(self, Self::HmxInteger | Self::HmxBytes)
    }

    /// Each weight matrix's rows in a chunk are padded to a multiple of this. On HMX it is the rows of a tile.
    pub const fn row_multiple(self) -> usize {
        match self {
            Self::Hvx => 1,
            Self::HmxFloat | Self::HmxInteger => HMX_TILE_ROWS,
            Self::HmxBytes => 2 * HMX_TILE_ROWS,
        }
    }

    /// The activation rows that share a vector once they are prepared.
    pub const fn rows_in_vector(self) -> usize {
        self.row_multiple().div_ceil(HMX_TILE_VECTORS)
    }
}

/// Whether [`Engine::HmxBytes`] can take weights in these tiles. They need one scale a block, and codes so short that a sum of eight
/// fits a byte, or rotating would cost HVX more time than it saves HMX. Q5_K has those, but its loop would not fit the registers.
pub const fn rotates(tiles: TileFormat) -> bool {
    use TileFormat::*;
    matches!(tiles, Q4_0 | Q4_K | Q5_0)
}

/// How a product is cut up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Blocking {
    /// HVX threads.
    pub threads: u32,
    /// Slots in each thread's pipeline.
    pub slots: u32,
    /// Columns in a pass: a multiple of [`column_multiple`].
    pub columns: u32,
    /// Activation rows in a chunk: a multiple of [`Engine::row_multiple`].
    pub rows: u32,
    /// Activation rows that a thread fetches at once to prepare them: a multiple of [`Engine::rows_in_vector`].
    pub prepare_rows: u32,
    /// Stripes of results in a job. With a gate it has twice as many of weights. HMX takes those of weights in pairs.
    pub job: FastDiv,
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

/// The bits of [`Params::features`].
pub mod features {
    /// The last tensor has ids, which pick the weight matrix for each row.
    pub const ROUTED: u32 = 1;
    /// The activations are first divided by the root of their mean square, and multiplied by a resident row. It is for HMX.
    pub const NORMED: u32 = 2;
    /// The prepared rows are a resident tensor, and so outlast the op. It is for HMX, in one pass and one chunk.
    pub const KEEPS_PREPARED: u32 = 4;
    /// An earlier op has filled that tensor, and the activations are not read.
    pub const IS_PREPARED: u32 = 8;
    /// HMX's threads read the activations where they are: resident rows of fp32 that are whole steps long.
    pub const DIRECT_ACTIVATIONS: u32 = 16;
    /// They write the results where those are, which is likewise in whole vectors.
    pub const DIRECT_RESULTS: u32 = 32;
    /// They read the addend where it is.
    pub const DIRECT_ADDEND: u32 = 64;
    /// On integer HMX, all weights get 16 bits, and not only those of stripes whose scales are uneven.
    pub const FINE: u32 = 128;
    /// The direct activations are not there yet. Each thread loads its rows from their home in memory, and packs them as they come.
    pub const LOADS_ACTIVATIONS: u32 = 256;
    /// Each job also stores its direct results in their home in memory. There is one result.
    pub const STORES_RESULTS: u32 = 512;
    /// A [quick](super::gate::is_quick) gate's direct results go to a *slab* instead: bf16, in the layout of the tiles that `HmxInteger` takes.
    pub const MAKES_SLAB: u32 = 1024;
    /// The direct activations are such a slab, which is the tensor of prepared rows. It is packed where it lies.
    pub const TAKES_SLAB: u32 = 2048;
    /// In fp16, a [quick](super::gate::is_quick) gate takes its packed loop, as it always does in integers. That loop is good to 0.1%
    /// and carries no infinity, so the weights must be quantised and the activations a norm's.
    pub const QUICK_GATE: u32 = 4096;
    /// The sum with the addend may be a unit off in its last place. Before v79, rounding it as the CPU does takes three times the packets.
    pub const ROUGH_ADD: u32 = 8192;
    /// With that, the addend is finite too, or the group is spoilt anyway. Before v79, carrying what is not takes half as long again.
    pub const FINITE_ADD: u32 = 16_384;
}

/// The parameters of `Opcode::Product`.
///
/// Its tensors are the activations, and each target's weights and result. Any of these follow: the addend, the norm's row,
/// the prepared rows, the activations' home, the results' home or slab, the ids.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// An [`Engine`].
    pub engine: u32,
    /// The sum of some [`features`].
    pub features: u32,
    /// How it is cut up.
    pub blocking: Blocking,
    /// The column of the weights that meets the first of the activations: a multiple of [`column_multiple`].
    pub first_column: u32,
    /// How many consecutive slices of activations share a weight matrix, along dimensions 2 and 3.
    pub broadcast: [u32; 2],
    /// How many targets there are.
    pub targets: u32,
    /// An [`Epilogue`].
    pub epilogue: u32,
    /// For [`Epilogue::Gate`].
    pub gate: Formula,
    /// What is added to the mean square, for [`features::NORMED`].
    pub epsilon: f32,
}

impl Params {
    /// Whether it has any of some [`features`].
    #[inline(always)]
    pub const fn has(&self, features: u32) -> bool {
        self.features & features != 0
    }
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

/// The type that weights have when they are multiplied. Floats of one byte are widened where they arrive.
#[inline]
pub const fn multiplied_type(weights: DataType) -> DataType {
    if matches!(weights, DataType::F8_E4M3) { DataType::F16 } else { weights }
}

/// Bytes that 32 rows of weights take in VTCM, `columns` wide.
#[inline]
pub const fn stripe_bytes(weights: DataType, columns: usize) -> usize {
    match weights.tiles() {
        Some(tiles) => tiles.stripe_bytes(columns),
        None => TileFormat::ROWS * columns * multiplied_type(weights).block_bytes(),
    }
}

/// Vectors of activations that are prepared for HMX: the tiles, and then a scale for each row.
pub const fn hmx_prepared_vectors(engine: Engine, rows: usize, columns: usize) -> usize {
    (rows >> engine.rows_in_vector().ilog2()) * (columns / 32) + rows
}

/// The parts of a thread's private area on HMX, in vectors and in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HmxParts {
    /// One stripe in 16 bits, or two in 8.
    pub weights: usize,
    /// One of two sets of sums: for the pair of stripes that HMX works on, and for the pair before. It starts with a tile's room
    /// for their columns' parameters. Each stripe's tiles follow, and for integers room for a third.
    pub sums: usize,
    /// For a gate, a tile's rows of both products and of their result in fp32.
    pub gate: usize,
    /// What packing needs beyond the second set of sums and the gate's room, which it borrows. With 8-bit activations it
    /// keeps [`PACKED_ROWS`] rows there in 16 bits, after their measures.
    pub packing: usize,
}

impl HmxParts {
    /// Sizes a thread's private buffers for a product on HMX, in vectors, for chunks of so many `rows` and passes of so
    /// many `columns`. They hold converted weights, two sets of `sums`, a gate's operands, and scratch for packing
    /// activations. Packing borrows one of those sets and the gate's room, so only what it needs beyond them counts.
    ///
    /// The weights are one stripe if they take 16 bits each, as fp16 or as fine integers. Otherwise they are rounded to bytes,
    /// and the same room holds both stripes of a pair.
    pub const fn new(engine: Engine, epilogue: Epilogue, rows: usize, columns: usize) -> Self {
        /// A row is scaled by its greatest magnitude and two sums, which take a vector each.
        const MEASURES: usize = 3 * PACKED_ROWS;
        // A tile's room for the columns' parameters comes first. A vector has two rows of a stripe's sums. A pair has two
        // stripes, and integers have a third place for low bytes.
        let sums = HMX_TILE_VECTORS + rows / 2 * if engine.is_integer_hmx() { 3 } else { 2 };
        // A tile's rows of both products and of their result, a vector for each.
        let gate = if matches!(epilogue, Epilogue::Gate) { 3 * HMX_TILE_ROWS } else { 0 };
        // A vector holds 64 halfwords: two columns of a stripe of 16-bit weights, or 64 of a row of activations that waits,
        // after its Hadamard rotation, to be rounded to bytes.
        let rotated_rows = if matches!(engine, Engine::HmxBytes) { PACKED_ROWS * columns / 64 } else { 0 };
        Self { weights: columns / 2, sums, gate, packing: (MEASURES + rotated_rows).saturating_sub(sums + gate) }
    }

    const fn total(&self) -> usize {
        self.weights + 2 * self.sums + self.gate + self.packing
    }
}

/// Where a product keeps things, in vectors. Its weights are apart from these, in the feed's ring.
///
/// The op's area holds `shared`, then one `thread` area after another. A thread's area is `private`, then its pipeline's slots.
/// A slot holds activation rows while a chunk is prepared. Afterwards it holds `results`, and then the results so far, an addend
/// or, on HVX, the two products of a gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// Prepared activations in cached memory, out of [`QUANTISED_VECTORS`].
    pub cached: usize,
    /// Prepared activations in VTCM, unless they are kept. For HMX, a tile's room for its bias sets follows.
    pub shared: usize,
    /// [`HmxParts`].
    pub private: usize,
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
    /// Sizes the buffers of a product that sums over `depth` columns in all, in vectors. `features` are the
    /// [`Params::features`], of which the direct ones say that an operand is used where it lies, and needs no buffer.
    ///
    /// The prepared activations are `cached` in ordinary memory, or `shared` in VTCM. Each thread has a `private` area, and
    /// `blocking.slots` *slots*, the buffers of its pipeline, which each serve one job.
    pub fn new(
        engine: Engine,
        weights: DataType,
        depth: usize,
        epilogue: Epilogue,
        features: u32,
        blocking: &Blocking,
    ) -> Self {
        let columns = blocking.columns as usize;
        let rows = blocking.rows as usize;
        let unless = |feature: u32, vectors: usize| if features & feature == 0 { vectors } else { 0 };
        // On HVX, quantised activations take a vector for each byte of 64 columns, and those in fp32 one for 32
        // columns. On HMX, the prepared rows are followed by a tile's room for the bias sets, which control its stores.
        // With `KEEPS_PREPARED` those rows are a resident tensor that outlasts the op, and take no room here.
        let (cached, shared, private) = match (engine, weights.tiles()) {
            (Engine::Hvx, Some(tiles)) => (rows * (columns / 64) * tiles.activation_bytes(), 0, 0),
            (Engine::Hvx, None) => (0, rows * (columns / 32), 0),
            _ => {
                let prepared = unless(features::KEEPS_PREPARED, hmx_prepared_vectors(engine, rows, columns));
                (0, prepared + HMX_TILE_VECTORS, HmxParts::new(engine, epilogue, rows, columns).total())
            }
        };
        // HMX applies a gate in the private area. HVX makes its two products in `extras`, and combines them into `results`,
        // which has the same size but needs only half. The pointwise kernels take vectors in pairs, so each product has an even
        // number, and both a multiple of four. `job` counts stripes of results. A gate has twice as many `stripes` of weights.
        let stripes = if engine.is_hmx() { blocking.job.get() as usize } else { blocking.stripes(epilogue) };
        let per_job = (rows * stripes).next_multiple_of(4);
        let results = unless(features::DIRECT_RESULTS, per_job);
        // What follows the results in a slot: those of earlier passes, an addend, or a gate's two products. One area serves all,
        // as only the first pass takes the addend, and the planner gives a gate a single pass.
        let extras = match epilogue {
            _ if depth > columns => per_job,
            Epilogue::Add => unless(features::DIRECT_ADDEND, per_job),
            Epilogue::Gate if !engine.is_hmx() => per_job,
            _ => 0,
        };
        // Before that, the same slot takes the rows of fp32 that are fetched to be prepared.
        let fetched = blocking.prepare_rows as usize * (columns / 32);
        let slot = (results + extras).max(unless(features::DIRECT_ACTIVATIONS | features::IS_PREPARED, fetched));
        let thread = (private + blocking.slots as usize * slot).next_multiple_of(HMX_TILE_VECTORS);
        Self { cached, shared, private, results, slot, thread, total: shared + blocking.threads as usize * thread }
    }
}

/// The bits below the point that an activation has on its way to integer HMX's halfwords.
pub const ACTIVATION_FRACTION_BITS: u32 = 15;

/// What the packed loops that rotate weights share with their caller.
pub mod rotation {
    /// What a sum of 16 codes is multiplied by, so that its ratio to a step is a fraction.
    pub const CODE_GAIN: i8 = 64;
    /// The bits below the point that a rotated weight has before it is rounded, in steps.
    pub const FRACTION_BITS: u32 = 4;
}

/// What the packed loops of a gate share with their caller.
pub mod gate {
    use crate::pointwise::{Combine, Formula, Function};
    use core::ops::RangeInclusive;

    /// The slopes of a swish for which the loops' factors stay far inside fp32's range.
    const QUICK_SLOPES: RangeInclusive<f32> = 0.25..=4.0;

    /// Whether a gate has packed loops: it is a plain SwiGLU or GEGLU.
    #[inline(always)]
    pub fn is_quick(formula: &Formula) -> bool {
        // A swish holds its input below a limit, so an infinite one is none.
        let [slope, limit, ..] = formula.parameters;
        let is_swish =
            formula.function == Function::Swish as u32 && limit == f32::INFINITY && QUICK_SLOPES.contains(&slope);
        formula.combine == Combine::Gate as u32 && (is_swish || formula.function == Function::Gelu as u32)
    }

    /// What takes an exponent of `e` to 256ths of a power of two. A halfword of those reaches 128, beyond which fp32 has only zero.
    pub const POWER_UNITS: f32 = core::f32::consts::LOG2_E * 256.0;
    /// GELU is `x sigmoid(x (a + b x²))`, with these.
    pub const GELU: [f32; 2] = [1.595_769, 1.595_769 * 0.044_715];
    /// What its `x` is multiplied by. A halfword of those reaches just beyond where the power does.
    pub const GELU_UNITS: f32 = 3200.0;
}
