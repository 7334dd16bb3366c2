//! Scores as integers.
//!
//! The usual ones are *short*: halfwords, in 512ths of ln 2. Those have room for what HMX's fp16 resolves, plus a small bias. *Long* ones
//! are words, in 1024ths. They serve the soft cap, ALiBi, large biases, and the rows that are multiplied on HVX.
//!
//! Both end as a [`Peak`] and tiles of halfwords, which `softmax::weigh` takes.

use super::Op;
use super::guard::Rows;
use super::jobs::Owners;
use super::mask::{MASKED, Masks};
use super::product::Tile;
use super::softmax::{NONE, UNIT, round_up};
use crate::hvx::{Q, V, Vector, fence, half_magnitudes, unroll};
use crate::math::{self, float, int};
use core::f32::consts::LOG2_E;
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::attention::STATISTICS;
use fastrpc_idl::matmul::HMX_TILE_VECTORS as TILE;
use half::f16;

/// Takes a score in natural units to a long one.
pub const NATURAL: f32 = UNIT * LOG2_E;
/// The fraction bits of a short score.
const SHORT_BITS: i16 = 9;
/// Those of an fp16, above which its exponent lies.
const HALF_FRACTION_BITS: i16 = 10;
/// In place of a score that is masked.
pub const HIDDEN: i16 = i16::MIN;

/// From about this magnitude on, fp16 is too coarse for a score: its step is 4% of a weight. A row that sees one goes to HVX.
const SCORE_LIMIT: f32 = 60.0;
/// The bits of the least bias that is large. With a smaller one, a short score stays below 63, and so fits when it is rounded up.
pub const LARGE_BIAS: u16 = f16::from_f32_const(2.0).to_bits();

/// For a pair of rows: each one's greatest score, as a long one that is rounded up. Then, in the layout of a tile, the halfword
/// that stands for that score, and all ones where the halfwords are short scores.
pub type Peak = [Vector; STATISTICS];

#[inline(always)]
fn short(value: i16) -> V<i16> {
    V::<i16>::splat(value)
}

/// Multiplies fp16 by 2 to the `power`, and drops the fraction. Adding to the exponent leaves a zero or a subnormal below 1.
#[inline(always)]
fn to_fixed(halves: Vector, power: V<i16>) -> V<i16> {
    (halves.cast() + power).cast::<f16>().truncate()
}

/// What a vector of a mask adds to short scores, or [`HIDDEN`].
#[inline(always)]
pub fn bias(mask: Vector) -> V<i16> {
    /// Fraction bits on the way, beyond those of the result.
    const SPARE_BITS: i16 = 3;
    const FACTOR: i16 = (LOG2_E * (1 << (15 - SPARE_BITS)) as f32) as i16;
    let fixed = to_fixed(mask, short((SHORT_BITS + SPARE_BITS) << HALF_FRACTION_BITS));
    mask.cast::<i16>().equals(short(MASKED)).choose(short(HIDDEN), fixed.times_fraction(short(FACTOR)))
}

/// Makes the short scores of `peaks.len()` pairs of rows, from HMX's `products`. Each row of tiles has so many `stripes`. Gives the bits of
/// the largest magnitude among those products.
#[inline(never)]
pub fn shorten(
    op: &Op,
    products: &[Tile],
    stripes: usize,
    (biases, mut owners): (Masks, Owners),
    scores: &mut [Tile],
    peaks: &mut [Peak],
) -> u16 {
    let gain = (op.params.gain.to_bits() >> 23) as i16 - 127;
    let power = short((SHORT_BITS + gain) << HALF_FRACTION_BITS);
    let mut largest = V::<i16>::zero();
    for (row_of_tiles, peaks) in peaks.chunks_mut(TILE).enumerate() {
        let products = products[row_of_tiles * stripes..][..stripes].as_chunks::<2>().0;
        let scores = scores[row_of_tiles * stripes..][..stripes].as_chunks_mut::<2>().0;
        for (at, peak) in (0..TILE).zip(peaks) {
            let [even, odd] = owners.next_pair().map(|owner| &biases.of(owner)[..products.len()]);
            let mut greatest = short(HIDDEN);
            // A group is two stripes, which share a vector of each row's biases. Two groups fill the packets better than one.
            macro_rules! in_groups {
                ($ways:literal, $first:expr) => {
                    let tiles = products[$first..].as_chunks::<$ways>().0.iter().zip(scores[$first..].as_chunks_mut::<$ways>().0);
                    let rows = even[$first..].as_chunks::<$ways>().0.iter().zip(odd[$first..].as_chunks::<$ways>().0);
                    for ((products, scores), (even, odd)) in tiles.zip(rows) {
                        let mut all = [[V::<i16>::zero(); 2]; $ways];
                        unroll!(way < $ways => {
                            let biases = even[way].cast::<i16>().zip_halfwords(odd[way].cast());
                            let [first, second] = [products[way][0][at], products[way][1][at]];
                            all[way] = [short_score(first, power, biases[0]), short_score(second, power, biases[1])];
                            largest = largest.max(half_magnitudes(first).max(half_magnitudes(second)));
                            greatest = greatest.max(all[way][0].max(all[way][1]));
                        });
                        unroll!(way < $ways => [scores[way][0][at], scores[way][1][at]] = all[way].map(V::cast));
                    }
                };
            }
            in_groups!(2, 0);
            in_groups!(1, products.len() & !1);
            peak[2] = greatest.cast();
        }
    }

    // Four chains of rotations fill each other's gaps.
    let (fours, rest) = peaks.as_chunks_mut::<4>();
    for four in fours {
        let mut tops = [0, 1, 2, 3].map(|pair| four[pair][2].cast::<i16>());
        unroll!(step < 5 => tops = tops.map(|top| top.max(top.rotate(4 << step))));
        unroll!(pair < 4 => four[pair] = short_peak(tops[pair]));
    }
    rest.iter_mut().for_each(|peak| *peak = short_peak(peak[2].cast::<i16>().spread_max_of_pairs()));
    largest.greatest()
}

#[inline(always)]
fn short_score(product: Vector, power: V<i16>, bias: V<i16>) -> V<i16> {
    bias.equals(short(HIDDEN)).choose(bias, to_fixed(product, power) + bias)
}

/// From the greatest short score of each row.
#[inline(always)]
fn short_peak(greatest: V<i16>) -> Peak {
    const FRACTION: i16 = (1 << SHORT_BITS) - 1;
    let top = (greatest + short(FRACTION)) & short(!FRACTION);
    // In the high half of a word, a short score is 2^15 times the long one.
    let [even, odd] = [top.cast::<i32>().shift_left(16), top.cast::<i32>() & int(-1 << 16)]
        .map(|high| high.equals(int(i32::from(HIDDEN) << 16)).choose(int(NONE), high.shift_right(15)));
    [even.cast(), odd.cast(), top.cast(), short(-1).cast()]
}

/// Whether a product with these bits makes a score from [`SCORE_LIMIT`] up.
pub fn is_coarse(op: &Op, magnitude: u16) -> bool {
    f16::from_bits(magnitude).to_f32() * op.params.gain >= SCORE_LIMIT
}

/// Adds the rows that see such a score.
#[cold]
pub fn find_coarse_rows(
    op: &Op,
    products: &[Tile],
    [pairs, stripes]: [usize; 2],
    (masks, mut owners): (Masks, Owners),
    found: &Rows,
) {
    for pair in 0..pairs {
        let [even, odd] = owners.next_pair().map(|owner| masks.of(owner));
        let mut most = V::<i16>::zero();
        for (tiles, (even, odd)) in
            products[pair / TILE * stripes..][..stripes].as_chunks::<2>().0.iter().zip(even.iter().zip(odd))
        {
            for (tile, mask) in tiles.iter().zip(even.zip_halfwords(*odd)) {
                most = most.max(
                    mask.cast::<i16>().equals(short(MASKED)).choose(V::zero(), half_magnitudes(tile[pair % TILE])),
                );
            }
        }
        let both = most.spread_max_of_pairs().cast::<i32>().first();
        (0..2).filter(|row| is_coarse(op, (both >> (16 * row)) as u16)).for_each(|row| found.insert(2 * pair + row));
    }
}

/// The factors that take the masks of two rows with these slopes to long scores, in the layout of a tile.
#[inline(always)]
pub fn slopes([even, odd]: [V<f32>; 2]) -> Vector {
    Q::narrow(even * float(NATURAL), odd * float(NATURAL)).cast()
}

/// The long score for one of any size. Beyond a knee it rises with the logarithm, so huge scores keep their order. Two that
/// differ by more than the rounding of a query to fp16 still differ by 8 halvings.
#[inline(always)]
pub fn compress(score: V<f32>) -> V<i32> {
    const KNEE: i32 = ((1 << 28) as f32).to_bits() as i32;
    /// It keeps the integer between [`NONE`] and its negative. No queries and keys that are finite on the CPU reach it.
    const MOST_STEPS: i32 = 46 << 23;
    let (magnitude, sign) = (score.magnitude(), score.cast::<i32>().shift_right(31));
    let linear = magnitude.min(int(KNEE));
    let steps = (magnitude - linear).min(int(MOST_STEPS));
    (linear.cast::<f32>().truncate().add_shifted(steps, 1) ^ sign) - sign
}

/// Makes the long scores of a pair of rows, which have a vector each for every stripe. Its methods give the greatest, lane by lane.
#[derive(Clone, Copy)]
pub struct Long<'a> {
    pub op: &'a Op<'a>,
    pub slopes: Vector,
    pub masks: [&'a [Vector]; 2],
}

impl Long<'_> {
    /// From vector `at` of HMX's tiles.
    #[inline(always)]
    pub fn of_tiles(&self, products: &[Tile], at: usize, scores: &mut [[Vector; 2]]) -> [V<i32>; 2] {
        if self.op.params.cap[0].to_bits() == 0 {
            return self.of_halves(products, at, f16::from_f32(UNIT * self.op.params.gain), scores);
        }
        for (to, tile) in scores.iter_mut().zip(products) {
            *to = tile[at].cast::<f16>().widen().map(V::cast);
            fence();
        }
        self.of_floats(scores)
    }

    #[inline(never)]
    fn of_halves(&self, products: &[Tile], at: usize, unit: f16, scores: &mut [[Vector; 2]]) -> [V<i32>; 2] {
        let unit = short(unit.to_bits() as i16).cast();
        let widen = |tiles: &&[Tile; 2], _: &_, stripe: usize| {
            // Both stripes at once are more than the registers hold.
            fence();
            tiles[stripe][at % TILE].cast::<f16>().widening_mul(unit)
        };
        self.score(products.as_chunks().0.iter(), widen, V::<f32>::truncate, scores)
    }

    /// From products in fp32, which they replace.
    #[inline(never)]
    pub fn of_floats(&self, scores: &mut [[Vector; 2]]) -> [V<i32>; 2] {
        if self.op.params.cap[0].to_bits() != 0 {
            cap(scores, self.op.params.cap);
        }
        let unit = float(UNIT * self.op.params.gain);
        let widen = |(): &(), rows: &[[Vector; 2]; 2], stripe: usize| {
            // Both stripes at once are more than the registers hold.
            fence();
            rows[stripe].map(|row| row.cast() * unit)
        };
        self.score(core::iter::repeat(()), widen, compress, scores)
    }

    /// It takes two stripes at a time. A masked score is about the least integer, which is so far below [`NONE`] that its weight is zero.
    #[inline(always)]
    fn score<T>(
        &self,
        products: impl Iterator<Item = T>,
        widen: impl Fn(&T, &[[Vector; 2]; 2], usize) -> [Q; 2],
        to_integer: impl Fn(V<f32>) -> V<i32>,
        scores: &mut [[Vector; 2]],
    ) -> [V<i32>; 2] {
        let (mut tops, slopes) = ([int(NONE); 2], self.slopes.cast());
        let places = scores.as_chunks_mut::<2>().0.iter_mut().zip(self.masks[0].iter().zip(self.masks[1]));
        for ((scores, (even, odd)), products) in places.zip(products) {
            let masks = even.zip_halfwords(*odd);
            let both = [0, 1].map(
                #[inline(always)]
                |stripe| {
                    let biases = masks[stripe].cast::<f16>().widening_mul(slopes);
                    let products = widen(&products, scores, stripe);
                    // Each word has a halfword for each row. As the high half of a word, that is a ceiling on the row's score.
                    let is_hidden = masks[stripe].cast::<i16>().equals(short(MASKED));
                    let ceilings = is_hidden.choose(short(i16::MIN), short(i16::MAX)).cast::<i32>();
                    let score = |row: usize| to_integer((products[row] + biases[row]).get());
                    [score(0).min(ceilings.rotate(VECTOR_BYTES - 2)), score(1).min(ceilings)]
                },
            );
            tops = [0, 1].map(|row| both[0][row].max(both[1][row]).max(tops[row]));
            *scores = both.map(|rows| rows.map(V::cast));
        }
        tops
    }
}

/// Applies the soft cap to products in fp32.
#[inline(never)]
fn cap(products: &mut [[Vector; 2]], [cap, inverse]: [f32; 2]) {
    for product in products.as_flattened_mut() {
        *product = (math::tanh((product.cast() * float(inverse)).get()) * float(cap)).get().cast();
        fence();
    }
}

/// Puts long scores, less their greatest, into vector `at` of the tiles. `tops` has that among its lanes. Only the `wanted` rows change.
#[inline(never)]
pub fn narrow(
    long: &[[Vector; 2]],
    tops: [V<i32>; 2],
    wanted: [bool; 2],
    (tiles, at): (&mut [Tile], usize),
    peak: &mut Peak,
) {
    let tops = tops.map(|top| round_up(top.spread_max(4)));
    let [even, odd] = wanted.map(|is_wanted| i32::from(is_wanted) * 0xffff);
    let own = int(even | (odd << 16));
    for ([even, odd], tile) in long.iter().zip(tiles) {
        let gaps =
            V::<i16>::saturate(even.cast::<i32>().saturating_sub(tops[0]), odd.cast::<i32>().saturating_sub(tops[1]));
        tile[at % TILE] = gaps.cast().blend(tile[at % TILE], own);
    }
    let top = |row: usize| if wanted[row] { tops[row].cast() } else { peak[row] };
    *peak = [top(0), top(1), V::zero().blend(peak[2], own), V::zero().blend(peak[3], own)];
}
