//! The inner loops of quantised products, which `htp-packer` writes, behind checks of their arguments.

use super::Vector;
use super::sweeps::Sweep;
use core::mem::MaybeUninit;
use core::ptr::null;
use fastrpc_idl::matmul::HMX_TILE_VECTORS;
use fastrpc_idl::{TileFormat, VECTOR_BYTES};

/// A bound on the columns of a stripe, which keeps its lengths from overflowing.
const COLUMN_LIMIT: usize = 1 << 20;
/// The columns of one of HMX's tiles.
const TILE_COLUMNS: usize = 32;
/// The columns of two blocks of activations, which are prepared together.
const PAIR_COLUMNS: usize = 64;

/// A generated loop over weights. It takes `stripes` of `iterations` each from `weights`. Prepared `rows` are `pitch` bytes
/// apart.
///
/// # Safety
/// 1. Neither `iterations` nor `stripes` may be 0.
/// 2. Each pointer that the loop uses must reach as far as those counts take it.
type Loop = unsafe fn(
    weights: *const Vector,
    rows: *const Vector,
    pitch: usize,
    output: *mut Vector,
    iterations: usize,
    stripes: usize,
);

/// The loops of one format.
struct Set {
    /// Turns a stripe into tiles of fp16.
    expand: Loop,
    /// Rounds a stripe to tiles of bytes. Its first array is the stripe, and its last the tiles. It has two arguments
    /// and one accumulator.
    requantise: Sweep,
    /// Sums up a stripe's scales. Its one array is the stripe, and it has four accumulators. Any second is unrolled twice.
    survey: &'static [Sweep],
    /// The products with one row, with two and perhaps with four.
    dots: &'static [Loop],
    /// The product of one row with two stripes at once, if the format has one. It takes as many stripes again from
    /// `pitch` bytes after the first.
    two_stripes: &'static [Loop],
    /// The rounding after a rotation, if the format has one. It is as `requantise`, with a second accumulator.
    rotate: &'static [Sweep],
    /// For those formats, a quicker `survey` with only its first two accumulators.
    survey_size: &'static [Sweep],
}

/// Constant vectors that the generated loops load.
#[repr(align(128))]
struct Tables<const N: usize>([[u16; 64]; N]);

include!(concat!(env!("OUT_DIR"), "/loops.rs"));

/// The loops of a format, for stripes of one width.
#[derive(Clone, Copy)]
pub struct Loops {
    set: &'static Set,
    iterations: usize,
    /// The vectors in a stripe of weights.
    stripe_len: usize,
    /// The vectors in a prepared row of activations.
    row_len: usize,
    /// The vectors in a stripe once it is tiles of fp16.
    tiles_len: usize,
}

impl Loops {
    /// Finds the loops for stripes of so many `columns`. Those must be a multiple of the columns that one iteration of its
    /// loops takes.
    pub fn new(format: TileFormat, columns: usize) -> Self {
        let iteration_columns = format.step_columns();
        assert!((1..COLUMN_LIMIT).contains(&columns) && columns & (iteration_columns - 1) == 0);
        let stripe_len = format.stripe_bytes(columns) / VECTOR_BYTES;
        // For each pair of blocks, a prepared row has one vector for each byte of an activation.
        let row_len = columns / PAIR_COLUMNS * format.activation_bytes();
        let tiles_len = columns / TILE_COLUMNS * HMX_TILE_VECTORS;
        Self { set: loops(format), iterations: columns >> iteration_columns.ilog2(), stripe_len, row_len, tiles_len }
    }

    /// The logarithm of the most rows that [`dot`](Self::dot) can take at once, which is its largest `size`.
    pub fn most(&self) -> usize {
        self.set.dots.len() - 1
    }

    /// Multiplies stripes by `1 << size` prepared rows that are `pitch` apart in cached memory. Each row gets a
    /// vector of `results` for each stripe.
    /// `weights` comes with its number of stripes. The pitch is in vectors.
    #[inline(always)]
    pub fn dot(
        &self,
        size: usize,
        (weights, mut stripes): (&[Vector], usize),
        (rows, pitch): (&[Vector], usize),
        results: &mut [Vector],
    ) {
        let span = |count: usize, len: usize| count as u64 * len as u64;
        assert!(
            stripes > 0 && span(stripes, self.stripe_len) <= weights.len() as u64 && stripes << size <= results.len()
        );
        assert!(span((1 << size) - 1, pitch) + self.row_len as u64 <= rows.len() as u64);
        let mut weights = weights.as_ptr();
        let rows = rows.as_ptr();
        let mut results = results.as_mut_ptr();
        // SAFETY: 1. Each loop runs only if it has stripes. 2. All three slices were just checked.
        unsafe {
            // For a single row, some formats have a loop that takes a stripe from each half of the `weights` at once.
            // That leaves at most one stripe over.
            if let ([two_stripes], 0, half @ 1..) = (self.set.two_stripes, size, stripes / 2) {
                let apart = half * self.stripe_len;
                two_stripes(weights, rows, apart * VECTOR_BYTES, results, self.iterations, half);
                weights = weights.add(2 * apart);
                results = results.add(2 * half);
                stripes %= 2;
            }
            if stripes > 0 {
                self.set.dots[size](weights, rows, pitch * VECTOR_BYTES, results, self.iterations, stripes);
            }
        }
    }

    /// Sums up the bounds that a stripe's scales put on its weights. The four accumulators, which `htp-packer`'s `survey.rs`
    /// describes, tell how large and how even those are.
    #[inline(always)]
    pub fn survey(&self, stripe: &[Vector]) -> [Vector; 4] {
        // SAFETY: that is how many it has.
        unsafe { self.accumulators(self.set.survey, stripe) }
    }

    /// Gives only the first two accumulators of `survey`: the largest bound on a stripe's weights, and the sum of the bounds'
    /// squares. It is for the formats that can have a Hadamard transform.
    #[inline(always)]
    pub fn survey_size(&self, stripe: &[Vector]) -> [Vector; 2] {
        // SAFETY: that is how many it has.
        unsafe { self.accumulators(self.set.survey_size, stripe) }
    }

    /// Runs a *survey*, a generated loop that sums up the scales of a stripe, and gives the accumulators that it
    /// ends with. `sweeps` has that loop, and perhaps a second form of it.
    ///
    /// # Safety
    /// 1. The `sweeps` must have `ACCUMULATORS` accumulators.
    #[inline(always)]
    unsafe fn accumulators<const ACCUMULATORS: usize>(
        &self,
        sweeps: &[Sweep],
        stripe: &[Vector],
    ) -> [Vector; ACCUMULATORS] {
        assert!(self.stripe_len <= stripe.len());
        // The second form does two iterations at once, so it serves only an even number of them.
        let (sweep, iterations) = match *sweeps {
            [_, by_twos] if self.iterations.is_multiple_of(2) => (by_twos, self.iterations / 2),
            _ => (sweeps[0], self.iterations),
        };
        let mut accumulators = MaybeUninit::<[Vector; ACCUMULATORS]>::uninit();
        // SAFETY: the stripe was just checked. A survey has no arguments, and writes all its accumulators.
        unsafe {
            sweep([stripe.as_ptr(), null(), null(), null()], [0; 2], accumulators.as_mut_ptr().cast(), iterations);
            accumulators.assume_init()
        }
    }

    /// Rounds a stripe to HMX's tiles of bytes, which take the first half of each 16 vectors of `tiles`. The `factors` are
    /// what each column's scales and offsets are multiplied by; see `htp_formats::ByteRange`. Gives the sum of each column's
    /// bytes.
    #[inline(always)]
    pub fn requantise(&self, stripe: &[Vector], factors: [Vector; 2], tiles: &mut [Vector]) -> Vector {
        self.round(self.set.requantise, stripe, factors, tiles)[0]
    }

    /// As [`requantise`](Self::requantise), which rounds a stripe to HMX's tiles of bytes, but after a Hadamard
    /// transform, for the formats that have one. Gives the sums of the bytes, and their greatest magnitudes.
    #[inline(always)]
    pub fn rotate(&self, stripe: &[Vector], factors: [Vector; 2], tiles: &mut [Vector]) -> [Vector; 2] {
        self.round(self.set.rotate[0], stripe, factors, tiles)
    }

    /// Runs a generated loop that rounds a stripe of weights to HMX's `tiles` of bytes, after multiplying its scales
    /// and offsets by the `factors`. Gives the accumulators that the loop writes over those: the sums of the bytes, and after
    /// a Hadamard transform their greatest magnitudes.
    ///
    /// A tile of bytes fills only the first half of the room of one in fp16, so `tiles` may be half a tile short.
    #[inline(always)]
    fn round(&self, sweep: Sweep, stripe: &[Vector], mut factors: [Vector; 2], tiles: &mut [Vector]) -> [Vector; 2] {
        assert!(self.stripe_len <= stripe.len() && self.tiles_len <= tiles.len() + HMX_TILE_VECTORS / 2);
        // The sweep reads the first array and writes the last. It uses neither the others nor the pitches.
        let arrays = [stripe.as_ptr(), null(), null(), tiles.as_mut_ptr().cast_const()];
        // SAFETY: both were just checked, and the last half tile is not written.
        unsafe { sweep(arrays, [0; 2], factors.as_mut_ptr(), self.iterations) };
        factors
    }

    /// Turns a stripe into HMX's tiles of fp16.
    #[inline(always)]
    pub fn expand(&self, stripe: &[Vector], tiles: &mut [Vector]) {
        assert!(self.stripe_len <= stripe.len() && self.tiles_len <= tiles.len());
        // SAFETY: both were just checked, and no rows are read.
        unsafe { (self.set.expand)(stripe.as_ptr(), null(), 0, tiles.as_mut_ptr(), self.iterations, 1) }
    }
}
