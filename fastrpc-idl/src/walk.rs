//! Walks: the data movement that most ops share.
//!
//! A walk covers a space of up to eight dimensions in *tiles* of some columns by some rows. Each operand is a *port* with
//! a stride for every dimension, so broadcasts, permutations and slices are all the same thing. The DSP brings each tile's
//! inputs into VTCM as rows of fp32, runs a [`Kernel`] on them, and sends the outputs back.

use crate::matmul::HMX_TILE_VECTORS;
use crate::pointwise::{Combine, Formula};
use crate::{FastDiv, wire_enum};
use bytemuck::{Pod, Zeroable};

/// Dimensions beyond the columns and the rows.
pub const OUTER: usize = 6;
/// Most ports that a kernel reads.
pub const INPUTS: usize = 7;
/// Most ports that it writes.
pub const OUTPUTS: usize = 2;

wire_enum! {
    /// How a port's part of a tile gets to or from VTCM.
    Access {
        /// The port is not used.
        Absent = 0,
        /// A transfer of contiguous rows.
        Rows = 1,
        /// One element for each row, which fills it.
        Splat = 2,
        /// Rows with small gaps between their elements come whole, and are then picked from.
        GatherRows = 3,
        /// Columns come whole, and are then picked from.
        GatherColumns = 4,
        /// DMA moves single elements. It is slow, and serves what nothing else does.
        Elements = 5,
    }
}

/// One operand of a walk. Offsets and strides are in bytes, and wrap, so that a stride may be negative.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Port {
    /// An [`Access`].
    pub access: u32,
    /// Which of the op's tensors it lies in.
    pub tensor: u32,
    /// Its [`DataType`](crate::DataType) in memory.
    pub data_type: u32,
    /// The bytes in a block of that type, and the logarithm of its columns.
    pub block: [u32; 2],
    /// 1 if the kernel sees fp32 in place of that type.
    pub converted: u32,
    /// Of its first element.
    pub offset: u32,
    /// From one block of the type to the next.
    pub column_stride: u32,
    /// From one row to the next.
    pub row_stride: u32,
    /// Along the outer dimensions.
    pub outer_strides: [u32; OUTER],
    /// If not 0, each row also moves by this times its value in [`Walk::index`].
    pub index_stride: u32,
    /// If not 0, every tile has the port's first so many columns, and not the tile's own.
    pub columns: u32,
    /// The same for rows.
    pub rows: u32,
    /// Rows that it has beyond the tile's.
    pub halo: u32,
    /// Vectors from one row to the next in VTCM, an even number. 0 if one row serves for all.
    pub pitch: u32,
    /// The vector of a slot at which its rows start.
    pub at: u32,
    /// Vectors of a slot that its rows take.
    pub len: u32,
    /// For a gather: the vectors after those that hold what is picked from, and the bytes from one line there to the next.
    pub staging: [u32; 2],
}

wire_enum! {
    /// What a walk does with each tile. Its ports are listed as inputs → outputs; `?` marks one that may be absent.
    Kernel {
        /// `a, b? → y` by [`Args::formula`].
        Map = 0,
        /// ` → y`, with the bits of word 0 in every lane.
        Fill = 1,
        /// `x → y`, with the bits of word 2 unless the column less the row is from word 0 to word 1.
        Band = 2,
        /// `x, weight? → y = x / √max(c0 Σx² + c1, c2)`. If word 0 is set, one more sweep takes away the mean, `c0 Σx`.
        Normalise = 3,
        /// `x, mask?, slope?, sink? → y`, the softmax of `c0 x + slope mask`.
        SoftMax = 4,
        /// `x → Σx`.
        Sum = 5,
        /// `x →` its running sums.
        RunningSum = 6,
        /// `x →` the last column that has its greatest value.
        ArgMax = 7,
        /// `x, table, factors?, position, position?, position?, position? → y`; see [`rope`].
        Rope = 8,
        /// `x, taps → y`, where row `r` of `y` is the sum, over `t` below word 0, of tap `t` times row `r + t` of `x`.
        Convolve = 9,
        /// `b, a → x` with `a x = b`, where `a` is lower triangular.
        Solve = 10,
        /// `q, k, v, gate, beta, state, count? → y, state`: the gated delta rule, with a row for each token and `c0` on `y`.
        /// With a `count`, only so many tokens are taken, of which word 0 came before these.
        DeltaNet = 11,
        /// `x → keys?, columns`, in rising order of the keys, which are the values in integer order XOR word 0.
        /// Row `r` numbers its columns from word 1 plus `r` times word 2. Word 3 is the power of two to pad to.
        Sort = 12,
        /// `a, b → lower, upper?`. Each has two rows, sorted keys and their columns.
        Merge = 13,
        /// `x → y`, the bits of fp16. Filling a cache is mostly this, so it has no pass of its own for the conversion.
        Narrow = 14,
        /// ` → y = c0 + c1 column`.
        Ramp = 15,
        /// `a, b, addend? → y`, one row: `c0` times the sum over the rows of `f(a) b`, by [`Args::formula`], plus the addend.
        Blend = 16,
        /// `table, indices, addend → y`: the entry of each row's table, plus the addend.
        LookUp = 17,
        /// `mask, picks, scores?, blocks?, extras? → y`, the mask in the columns that are picked or extra, and else −∞. A pick counts
        /// if it is below word 1 and its score is above −∞. It stands for word 2 entries of `blocks`. Words 0 and 3 count the picks
        /// and the extras.
        Keep = 18,
        /// `x → y` through a [`Filter`], whose arguments are a [`Resampling`]. `x` is whole along that dimension.
        Resample = 19,
        /// `x → y`, one row that has the first column of each of the word 0 rows of `x`, then the second, and so on. It leaves out
        /// the first word 1 elements.
        Weave = 20,
        /// `x → y`. Each 16 columns are a square whose rows go through a softmax. Its columns and rows are then normalised in turn,
        /// with `c0` added to each sum, until the columns have had word 0 turns.
        Sinkhorn = 21,
        /// `x, steps, rates, writers, readers, state → y, state`: Mamba's scan. It descends, and its words are a
        /// [`Shape`](crate::scan::Shape).
        Scan = 22,
        /// `r, decay, k, v, bonus?, state → y, state`: linear attention with `c0` on `y`. It descends. With a bonus, as in RWKV 6, a
        /// token reads the state before its own write, and that write times the bonus.
        LinearAttention = 23,
        /// `r, decay, k, v, a, b, state → y, state`: RWKV 7, whose state has a row for each value. It descends.
        Rwkv7 = 24,
        /// `x → bytes`: each of up to 32 rows as one block of the type in word 0, which has a [`Layout`](crate::blocks::Layout).
        Quantise = 25,
        /// `bytes → y`, the way back.
        Dequantise = 26,
    }
}

wire_enum! {
    /// How [`Kernel::Resample`] makes a result of the elements around its place in the source.
    Filter {
        /// It takes the one that the place is in.
        Nearest = 0,
        /// A straight line through two.
        Linear = 1,
        /// Keys' cubic through four, with the slope −0.75.
        Cubic = 2,
        /// A triangle that reaches `c2` to each side, over what is inside the source.
        Triangle = 3,
        /// It takes the element that is as far from the end.
        Mirror = 4,
    }
}

/// The words of [`Kernel::Resample`]. Result `j` has the place `(j + c1) / c0 − c1`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Resampling {
    /// A [`Filter`].
    pub filter: u32,
    /// 1 if it goes down the rows, and 0 if along them.
    pub is_vertical: u32,
    /// Elements of the source in that direction.
    pub size: u32,
    /// Most of those in one result.
    pub taps: u32,
    /// The private vectors, which hold what has been gathered.
    pub batch: u32,
}

/// The table of [`Kernel::Rope`] has two rows. The first has each column's angle per position, in turns; the second
/// these fields. It covers one head. The arguments' words are a [`Layout`](rope::Layout), and `c0` scales what is rotated.
pub mod rope {
    use bytemuck::{Pod, Zeroable};

    /// How heads lie in a tile, and partners in a head.
    #[derive(Clone, Copy, Debug, Pod, Zeroable)]
    #[repr(C)]
    pub struct Layout {
        /// If not 0, each row is a token, with so many heads side by side. Else a tile's rows are the heads of one token.
        pub heads_in_row: u32,
        /// Vectors that a head's columns take. The kernel needs as many private ones.
        pub head_vectors: u32,
        /// Columns from the first of a pair to the second.
        pub distance: u32,
        /// If not 0, the rotated columns are twice so many whole vectors.
        pub whole_pairs: u32,
        /// The first of those.
        pub first_vector: u32,
    }

    /// The byte offset of the column's frequency factor.
    pub const FACTOR: i32 = 0xff_fffc;
    /// Which position it follows.
    pub const POSITION: i32 = 3;
    /// It is the first of its pair.
    pub const FIRST: i32 = 1 << 24;
    /// It is the second. A column that is neither is copied.
    pub const SECOND: i32 = 1 << 25;
}

/// What a kernel needs beyond its ports.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Args {
    /// For [`Kernel::Map`].
    pub formula: Formula,
    /// `c0` to `c2`.
    pub constants: [f32; 3],
    /// Words 0 to 4.
    pub words: [i32; 5],
}

/// The parameters of `Opcode::Walk`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Walk {
    /// A [`Kernel`].
    pub kernel: u32,
    /// Its arguments.
    pub args: Args,
    /// HVX threads.
    pub threads: u32,
    /// Slots in each thread's pipeline.
    pub slots: u32,
    /// Vectors in a slot.
    pub slot: u32,
    /// Vectors that each thread keeps for the kernel, from one tile to the next.
    pub private: u32,
    /// Columns and rows in all.
    pub size: [u32; 2],
    /// Columns and rows in a tile.
    pub tile: [u32; 2],
    /// How often one thread goes along each row, if it is wider than a tile. With 0, tiles are independent.
    pub sweeps: u32,
    /// 1 if one thread takes all tiles from the first row to the last. An input with rows of its own then comes only with the first
    /// tile, and such an output leaves only with the last.
    pub descends: u32,
    /// 1 if the kernel may multiply on HMX. Its private vectors then start a tile.
    pub hmx: u32,
    /// A bit for each port that is used, so that the DSP need not look at the others.
    pub present: u32,
    /// A bit for each input that is the same in every tile, and that the kernel leaves as it is. A slot gets it once.
    pub staying: u32,
    /// A bit for each input that lies in VTCM just as a slot would have it. The kernel reads it there, and it has no room in a slot.
    pub lent: u32,
    /// What every index must be less than.
    pub index_limit: u32,
    /// 1 if an index may also be negative, which gives an input a row of zeros.
    pub index_skips: u32,
    /// Units of work are dealt to the threads in turn. These are the radices of a unit's number:
    /// tiles along a row (1 with sweeps), tiles down (1 if it descends), and the outer sizes.
    pub radices: [FastDiv; 2 + OUTER],
    /// An I32 or I64 for each row, which the scalar core reads.
    pub index: Port,
    /// The inputs, then the outputs. They lie in a slot in this order.
    pub ports: [Port; INPUTS + OUTPUTS],
}

impl Walk {
    /// The vectors of one thread: its private ones, and its slots.
    pub fn area(&self) -> usize {
        let area = (self.slots as usize).saturating_mul(self.slot as usize).saturating_add(self.private as usize);
        // HMX's operands start on tiles. This rounds up to one without overflowing, as the planner also asks about
        // walks that are far too large.
        if self.hmx == 0 { area } else { area.saturating_add(HMX_TILE_VECTORS - 1) & !(HMX_TILE_VECTORS - 1) }
    }

    /// The vectors of VTCM that it uses. On HMX, a tile for the bias sets follows the threads' areas.
    pub fn vtcm(&self) -> usize {
        self.area().saturating_mul(self.threads as usize).saturating_add(self.hmx as usize * HMX_TILE_VECTORS)
    }

    /// Whether a result that is exact on the CPU may be a few units in the last place off here, as HVX's own arithmetic leaves it
    /// before v79. The answer is the same for all chips, but only those older ones act on it: they round off an output's last
    /// bits before they convert it from fp32, so that ties stay ties.
    pub fn misses_exact_results(&self) -> bool {
        // Only the kernels listed here keep such results exact, and those only without a gate.
        let is_gate =
            [Combine::Gate, Combine::GateClamped].map(|gate| gate as u32).contains(&self.args.formula.combine);
        is_gate
            || ![Kernel::Map, Kernel::Fill, Kernel::Band, Kernel::Keep, Kernel::Dequantise]
                .map(|kernel| kernel as u32)
                .contains(&self.kernel)
    }
}
