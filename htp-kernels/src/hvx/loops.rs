//! The inner loops of quantised products, which `htp-packer` writes, behind checks of their arguments.

use super::Vector;
use super::sweeps::Sweep;
use core::mem::MaybeUninit;
use core::ptr::null;
use fastrpc_idl::matmul::HMX_TILE_VECTORS;
use fastrpc_idl::{TileFormat, VECTOR_BYTES};

/// A bound on the columns of a stripe, which keeps its lengths from overflowing.
const COLUMN_LIMIT: usize = 1 << 20;

/// A generated loop over weights. It takes `stripes` of `steps` each from `weights`. Prepared `rows` are `pitch` bytes
/// apart.
///
/// # Safety
/// 1. Neither `steps` nor `stripes` may be 0.
/// 2. Each pointer that the loop uses must reach as far as those counts take it.
type Loop = unsafe fn(
    weights: *const Vector,
    rows: *const Vector,
    pitch: usize,
    output: *mut Vector,
    steps: usize,
    stripes: usize,
);

/// The loops of one format.
struct Set {
    /// Turns a stripe into tiles of fp16.
    expand: Loop,
    /// Rounds a stripe to tiles of bytes. Its first stream is the stripe, and its last the tiles. It has two arguments
    /// and one total.
    requantise: Sweep,
    /// Sums up a stripe's scales. Its one stream is the stripe, and it has four totals. Any second takes two steps at once.
    survey: &'static [Sweep],
    /// The products with one row, with two and perhaps with four.
    dots: &'static [Loop],
    /// The product of one row with two stripes at once, if the format has one. It takes as many stripes again from
    /// `pitch` bytes after the first.
    two_stripes: &'static [Loop],
    /// The rounding after a rotation, if the format has one. It is as `requantise`, with a second total.
    rotate: &'static [Sweep],
    /// For those formats, a quicker `survey` with only its first two totals.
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
    steps: usize,
    /// The vectors in a stripe of weights.
    stripe_len: usize,
    /// The vectors in a prepared row of activations.
    row_len: usize,
    /// The vectors in a stripe once it is tiles of fp16.
    tiles_len: usize,
}

impl Loops {
    /// Finds the loops for stripes of so many `columns`, which must be whole steps of the format.
    pub fn new(format: TileFormat, columns: usize) -> Self {
        let step = format.step_columns();
        assert!((1..COLUMN_LIMIT).contains(&columns) && columns & (step - 1) == 0);
        let stripe_len = format.stripe_bytes(columns) / VECTOR_BYTES;
        let row_len = columns / 64 * format.activation_bytes();
        let tiles_len = columns / 32 * HMX_TILE_VECTORS;
        Self { set: loops(format), steps: columns >> step.ilog2(), stripe_len, row_len, tiles_len }
    }

    /// The largest `size` for [`dot`](Self::dot).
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
            // A single row goes through both halves of the stripes at once, which leaves at most one stripe over.
            if let ([two_stripes], 0, half @ 1..) = (self.set.two_stripes, size, stripes / 2) {
                let apart = half * self.stripe_len;
                two_stripes(weights, rows, apart * VECTOR_BYTES, results, self.steps, half);
                weights = weights.add(2 * apart);
                results = results.add(2 * half);
                stripes %= 2;
            }
            if stripes > 0 {
                self.set.dots[size](weights, rows, pitch * VECTOR_BYTES, results, self.steps, stripes);
            }
        }
    }

    /// Gives the four totals of a stripe's scales that `htp-packer`'s `survey.rs` describes.
    #[inline(always)]
    pub fn survey(&self, stripe: &[Vector]) -> [Vector; 4] {
        // SAFETY: that is how many it has.
        unsafe { self.totals(self.set.survey, stripe) }
    }

    /// Gives the first two of those, for the formats that have a rotation.
    #[inline(always)]
    pub fn survey_size(&self, stripe: &[Vector]) -> [Vector; 2] {
        // SAFETY: that is how many it has.
        unsafe { self.totals(self.set.survey_size, stripe) }
    }

    /// Runs either survey.
    ///
    /// # Safety
    /// 1. The `sweeps` must have `TOTALS` totals.
    #[inline(always)]
    unsafe fn totals<const TOTALS: usize>(&self, sweeps: &[Sweep], stripe: &[Vector]) -> [Vector; TOTALS] {
        assert!(self.stripe_len <= stripe.len());
        // A second sweep takes two steps at once, so it serves only an even number of them.
        let (sweep, steps) = match *sweeps {
            [_, by_twos] if self.steps.is_multiple_of(2) => (by_twos, self.steps / 2),
            _ => (sweeps[0], self.steps),
        };
        let mut totals = MaybeUninit::<[Vector; TOTALS]>::uninit();
        // SAFETY: the stripe was just checked. A survey has no arguments, and writes all its totals.
        unsafe {
            sweep([stripe.as_ptr(), null(), null(), null()], [0; 2], totals.as_mut_ptr().cast(), steps);
            totals.assume_init()
        }
    }

    /// Rounds a stripe to HMX's tiles of bytes, which take the first half of each 16 vectors of `tiles`. The `factors` are what each
    /// column's scales and offsets are multiplied by; see `htp_formats::ByteRange`. Gives the sum of each column's bytes.
    #[inline(always)]
    pub fn requantise(&self, stripe: &[Vector], factors: [Vector; 2], tiles: &mut [Vector]) -> Vector {
        self.round(self.set.requantise, stripe, factors, tiles)[0]
    }

    /// As [`requantise`](Self::requantise), after a rotation, for the formats that have one. It also gives the greatest
    /// magnitudes of the bytes.
    #[inline(always)]
    pub fn rotate(&self, stripe: &[Vector], factors: [Vector; 2], tiles: &mut [Vector]) -> [Vector; 2] {
        self.round(self.set.rotate[0], stripe, factors, tiles)
    }

    /// Runs either sweep that rounds a stripe, and gives its totals, which it writes over the factors.
    #[inline(always)]
    fn round(&self, sweep: Sweep, stripe: &[Vector], mut factors: [Vector; 2], tiles: &mut [Vector]) -> [Vector; 2] {
        assert!(self.stripe_len <= stripe.len() && self.tiles_len <= tiles.len() + HMX_TILE_VECTORS / 2);
        // The sweep reads the first stream and writes the last. It uses neither the others nor the pitches.
        let streams = [stripe.as_ptr(), null(), null(), tiles.as_mut_ptr().cast_const()];
        // SAFETY: both were just checked, and the last half tile is not written.
        unsafe { sweep(streams, [0; 2], factors.as_mut_ptr(), self.steps) };
        factors
    }

    /// Turns a stripe into HMX's tiles of fp16.
    #[inline(always)]
    pub fn expand(&self, stripe: &[Vector], tiles: &mut [Vector]) {
        assert!(self.stripe_len <= stripe.len() && self.tiles_len <= tiles.len());
        // SAFETY: both were just checked, and no rows are read.
        unsafe { (self.set.expand)(stripe.as_ptr(), null(), 0, tiles.as_mut_ptr(), self.steps, 1) }
    }
}
