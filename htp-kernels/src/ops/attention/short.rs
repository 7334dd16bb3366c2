//! *Short* scores, which are the usual ones: halfwords, in 512ths of ln 2.
//!
//! They have room for what HMX's fp16 resolves, plus a small bias. In memory they are unsigned, with [`ORIGIN`] for a score of zero, and
//! 0 for one that is masked. One saturating subtraction then takes both a masked score and a low one to a weight of zero.

use super::Op;
use super::guard::Rows;
use super::jobs::Owners;
use super::mask::{MASKED, Masks, seen_magnitudes};
use super::product::Tile;
use super::softmax::{NONE, Peaks, REACH, greatest_by_pair};
use crate::hvx::{self, V, Vector, half_magnitudes};
use crate::math::int;
use core::f32::consts::LOG2_E;
use core::mem::MaybeUninit;
use fastrpc_idl::attention::QUAD;
use fastrpc_idl::matmul::HMX_TILE_VECTORS as TILE;
use half::f16;

/// The halfword that stands for zero. Adding it turns a signed halfword into an unsigned one, and back.
pub const ORIGIN: i16 = i16::MIN;
/// The fraction bits of a short score.
const SHORT_BITS: i16 = 9;
/// The fraction bits of an fp16, above which its exponent lies.
const HALF_FRACTION_BITS: i16 = 10;

/// From about this magnitude on, fp16 is too coarse for a score: its step is 4% of a weight. A row that sees one goes to HVX.
const SCORE_LIMIT: f16 = f16::from_f32_const(60.0);
/// The bits of the least bias that is large. With a smaller one, a short score stays below 63, and so fits when it is rounded up.
pub const LARGE_BIAS: u16 = f16::from_f32_const(2.0).to_bits();

#[inline(always)]
fn short(value: i16) -> V<i16> {
    V::<i16>::splat(value)
}

/// What multiplying by the op's gain adds to the bits of an fp16. The gain is a power of two.
#[inline(always)]
fn gain_bits(op: &Op) -> i16 {
    const F32_FRACTION_BITS: u32 = 23;
    const F32_BIAS: i16 = 127;
    let power = (op.params.gain.to_bits() >> F32_FRACTION_BITS) as i16 - F32_BIAS;
    power << HALF_FRACTION_BITS
}

/// The bits of the least product that makes a score from [`SCORE_LIMIT`] up.
#[inline(always)]
pub fn least_coarse(op: &Op) -> u16 {
    SCORE_LIMIT.to_bits() - gain_bits(op) as u16
}

/// A unit's mask as short scores, a quad after another. Heads that share a mask share them, as the rows come round again.
pub struct Biases<'a> {
    all: &'a [[Vector; QUAD]],
    quads: usize,
    /// The quad that the next band starts with.
    next: usize,
}

impl<'a> Biases<'a> {
    /// Converts a unit's mask to short scores in `room`, laid out as the tiles are, for so many `stripes` of 32 positions
    /// and so many `quads` of rows. `owners` gives each row's head and token, which pick its mask. Also gives the fp16 bits
    /// of the mask's largest magnitude, apart from the −∞ that hides a position.
    ///
    /// `quads` may be fewer than the unit has, as it ends where the rows' masks start to repeat.
    #[inline(never)]
    pub fn new(masks: Masks, mut owners: Owners, [quads, stripes]: [usize; 2], room: &'a mut [Vector]) -> (Self, u16) {
        let all = &mut room.as_chunks_mut::<QUAD>().0[..quads * stripes];
        let mut largest = V::<i16>::zero();
        for quad in 0..quads {
            // A vector of a mask has two stripes' positions. Zipping two rows' makes a vector of each stripe's tile.
            let groups = all[quad * stripes..][..stripes].as_chunks_mut::<2>().0;
            let rows = [(); QUAD].map(
                #[inline(always)]
                |()| owners.next_pair().map(|owner| &masks.of(owner)[..groups.len()]),
            );
            for (group, [first, second]) in groups.iter_mut().enumerate() {
                let biases = rows.map(
                    #[inline(always)]
                    |[even, odd]| {
                        largest = largest.max(seen_magnitudes(even[group]).max(seen_magnitudes(odd[group])));
                        bias(even[group]).zip_halfwords(bias(odd[group]))
                    },
                );
                [*first, *second] = [0, 1].map(|stripe| biases.map(|both| both[stripe].cast()));
            }
        }
        (Self { all, quads, next: 0 }, largest.greatest())
    }

    /// Gives all the biases and the quad that the next band starts with, and moves on by a band.
    #[inline(always)]
    fn next_band(&mut self) -> (&'a [[Vector; QUAD]], usize) {
        let first = self.next;
        for _ in 0..TILE / QUAD {
            self.next = if self.next + 1 == self.quads { 0 } else { self.next + 1 };
        }
        (self.all, first)
    }
}

/// Converts a vector of a mask, in fp16, to short scores, to which the products can then be added. They are unsigned:
/// `ORIGIN` stands for zero, and 0 for a position that is hidden. Large values overflow, but the caller uses the results only
/// if all are below `LARGE_BIAS`.
#[inline(always)]
fn bias(mask: Vector) -> V<i16> {
    /// Fraction bits on the way, beyond those of the result.
    const SPARE_BITS: i16 = 3;
    /// log₂ e, over 2^SPARE_BITS, as a fraction of 15 bits. It changes the unit to ln 2, and drops the spare bits.
    const FACTOR: i16 = (LOG2_E * (1 << (15 - SPARE_BITS)) as f32) as i16;
    // Adding to the exponent scales a value to fixed point. It leaves a zero or a subnormal below 1, which truncates to
    // 0.
    let fixed = (mask.cast() + short((SHORT_BITS + SPARE_BITS) << HALF_FRACTION_BITS)).cast::<f16>().truncate();
    mask.cast::<i16>().equals(short(MASKED)).choose(V::zero(), fixed.times_fraction(short(FACTOR)) + short(ORIGIN))
}

/// Makes the short `scores` of a band's first so many `pairs`, from HMX's `products` and the mask's `biases`, which it
/// moves on by a band. `peaks` gets each row's greatest score, and its floor: the score at which no weight is left. Scores
/// are unsigned, with `ORIGIN` for zero and 0 for one that is masked.
///
/// Gives true if the caller must look for rows that need long scores. That is so if any product, masked or not, is so large
/// that fp16's steps are too wide, and also if a row's scores had to be raised.
#[inline(never)]
pub fn score(
    op: &Op,
    products: &[Tile],
    pairs: usize,
    biases: &mut Biases,
    scores: &mut [Tile],
    peaks: &mut Peaks,
) -> bool {
    const FRACTION: i16 = (1 << SHORT_BITS) - 1;

    // Adding this to the bits of a product applies the gain, and scales it to a short score.
    let power = (SHORT_BITS << HALF_FRACTION_BITS) + gain_bits(op);
    let mut room = MaybeUninit::uninit();
    let greatest = hvx::score_quads(products, pairs.div_ceil(QUAD), power, biases.next_band(), scores, &mut room);

    // Each row's greatest score, with a sign again, and rounded up to a whole ln 2.
    let top =
        (greatest_by_pair(&greatest.scores, |score| score.cast() + short(ORIGIN)) + short(FRACTION)) & short(!FRACTION);
    // In the high half of a word, a short score is 2^15 times the long one. The least halfword means that all is
    // masked.
    let tops = [top.cast::<i32>().shift_left(16), top.cast::<i32>() & int(-1 << 16)]
        .map(|high| high.equals(int(i32::MIN)).choose(int(NONE), high.shift_right(15)));

    // A floor lies `reach` below the greatest score, but cannot go below 0. Where it would, the row's scores are raised by
    // the shortfall instead.
    let top = top + short(ORIGIN);
    // A short score has one fraction bit less than a long one, which is also the shift.
    let reach = short(REACH / 2);
    *peaks = Peaks { tops, floors: top.saturating_sub_unsigned(reach), shifts: short(1) };
    let shortfalls = top.equals(V::zero()).choose(V::zero(), reach.saturating_sub_unsigned(top));
    // Reading a vector into a scalar register is slow, so one read tells of both rare cases.
    let is_unusual =
        shortfalls.equals(V::zero()).choose(greatest.magnitudes, short(i16::MAX)).greatest() >= least_coarse(op);
    if is_unusual && shortfalls.greatest() != 0 {
        raise(scores, pairs, shortfalls);
    }
    is_unusual
}

/// Adds word `n` of `amounts`, a halfword for each row, to the short `scores` of pair `n`, for the first so many `pairs`. A
/// score of 0 is masked, and stays 0.
#[cold]
fn raise(scores: &mut [Tile], pairs: usize, amounts: V<i16>) {
    for pair in 0..pairs {
        let amount = amounts.spread(pair);
        for tile in &mut *scores {
            let score = tile[pair].cast::<i16>();
            tile[pair] = score.equals(V::zero()).choose(score, score + amount).cast();
        }
    }
}

/// Adds to `found` the rows, among some `pairs` of one band, that see a product so large that fp16's steps are too wide for
/// a score. `products` are HMX's for that band. `owners` gives each row's head and token, which pick its mask.
#[cold]
pub fn find_coarse_rows(
    op: &Op,
    products: &[Tile],
    pairs: core::ops::Range<usize>,
    (masks, mut owners): (Masks, Owners),
    found: &Rows,
) {
    for pair in pairs {
        let [even, odd] = owners.next_pair().map(|owner| masks.of(owner));
        let mut most = V::<i16>::zero();
        for (tiles, (even, odd)) in products.as_chunks::<2>().0.iter().zip(even.iter().zip(odd)) {
            for (tile, mask) in tiles.iter().zip(even.zip_halfwords(*odd)) {
                let is_masked = mask.cast::<i16>().equals(short(MASKED));
                most = most.max(is_masked.choose(V::zero(), half_magnitudes(tile[pair % TILE])));
            }
        }
        // The even row's greatest is in the low half, and the odd row's in the high one.
        let both = most.spread_max_of_pairs().cast::<i32>().first();
        let is_coarse = |row: &usize| (both >> (16 * row)) as u16 >= least_coarse(op);
        (0..2).filter(is_coarse).for_each(|row| found.insert(2 * pair + row));
    }
}
