//! *Long* scores: words, in 1024ths of ln 2.
//!
//! They serve the soft cap, ALiBi, large biases, and the rows that are multiplied on HVX. Less their row's greatest, they fit the
//! same tiles as [short](super::short) ones.

use super::Op;
use super::mask::MASKED;
use super::product::Tile;
use super::short::ORIGIN;
use super::softmax::{NONE, Peaks, REACH, UNIT, round_up, with_lane};
use crate::hvx::{ALL_LANES, Q, V, Vector, fence};
use crate::math::{self, float, int};
use core::f32::consts::LOG2_E;
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::matmul::HMX_TILE_VECTORS as TILE;
use half::f16;

/// The factor that takes a score in natural units to a long one.
pub const NATURAL: f32 = UNIT * LOG2_E;

#[inline(always)]
fn short(value: i16) -> V<i16> {
    V::<i16>::splat(value)
}

/// The peaks of a band before any row is scored. No halfword is above such a floor, so rows that stay like this get no
/// weight.
#[inline(always)]
pub fn no_peaks() -> Peaks {
    Peaks { tops: [int(NONE); 2], floors: short(u16::MAX as i16), shifts: V::zero() }
}

/// What [`slopes`] gives where both are 1, as they are without ALiBi.
#[inline(always)]
pub fn plain_slopes() -> Vector {
    short(f16::from_f32_const(NATURAL).to_bits() as i16).cast()
}

/// The factors that take the masks of two rows with these slopes to long scores, in the layout of a tile.
#[inline(always)]
pub fn slopes([even, odd]: [V<f32>; 2]) -> Vector {
    Q::narrow(even * float(NATURAL), odd * float(NATURAL)).cast()
}

/// Truncates a `score` of any size, which is in 1024ths of ln 2, to a long one. Beyond a knee at 2^28 the result rises only
/// with the logarithm, so huge scores fit a word and keep their order. Two that differ by more than the rounding of a query
/// to fp16 still get weights that differ by 8 halvings.
#[inline(always)]
pub fn compress(score: V<f32>) -> V<i32> {
    const KNEE: i32 = ((1 << 28) as f32).to_bits() as i32;
    /// This is 46 doublings beyond the knee, in an fp32's bits. It keeps the integer between [`NONE`] and its negative. No
    /// queries and keys that are finite on the CPU reach it.
    const MOST_STEPS: i32 = 46 << 23;

    // The bits of a float rise with its logarithm. The result is the value up to the knee, plus twice the amount by which
    // its bits exceed the knee's.
    let magnitude = score.magnitude();
    let sign = score.cast::<i32>().shift_right(31);
    let linear = magnitude.min(int(KNEE));
    let steps = (magnitude - linear).min(int(MOST_STEPS));
    // `sign` is −1 or 0, and `(x ^ −1) + 1` is −x.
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
    /// Makes the long `scores` of one pair of rows, from their masks and vector `at` of each tile of HMX's `products` of
    /// queries and keys. `scores` gets a vector of each row for every tile. Gives each row's greatest, lane by lane.
    #[inline(always)]
    pub fn of_tiles(&self, products: &[Tile], at: usize, scores: &mut [[Vector; 2]]) -> [V<i32>; 2] {
        // `cap` has the soft cap and its reciprocal, or zeros if there is none. `gain` is the power of two that takes a
        // product to units of ln 2.
        if self.op.params.cap[0].to_bits() == 0 {
            return self.of_halves(products, at, f16::from_f32(UNIT * self.op.params.gain), scores);
        }
        // The soft cap works in fp32.
        for (to, tile) in scores.iter_mut().zip(products) {
            *to = tile[at].cast::<f16>().widen().map(V::cast);
            fence();
        }
        self.of_floats(scores)
    }

    /// Makes the long `scores` of the pair of rows in vector `at` of each tile of `products`, which are fp16, where there is
    /// no soft cap. `unit` is the factor that takes a product to a long score, and the masks are then added. Gives each row's
    /// greatest, lane by lane.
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

    /// Turns a pair of rows of products in fp32, which `scores` holds, into long scores in place. It applies the soft cap,
    /// unless that is zero, and adds the masks. Gives each row's greatest, lane by lane.
    #[inline(never)]
    pub fn of_floats(&self, scores: &mut [[Vector; 2]]) -> [V<i32>; 2] {
        if self.op.params.cap[0].to_bits() != 0 {
            cap(scores, self.op.params.cap);
        }
        // The gain takes a product to units of ln 2, and `UNIT` to 1024ths of those. `compress` makes integers of the sums,
        // in such a way that huge ones fit a word and keep their order.
        let unit = float(UNIT * self.op.params.gain);
        let widen = |(): &(), rows: &[[Vector; 2]; 2], stripe: usize| {
            // Both stripes at once are more than the registers hold.
            fence();
            rows[stripe].map(|row| row.cast() * unit)
        };
        self.score(core::iter::repeat(()), widen, compress, scores)
    }

    /// Makes the long `scores` of a pair of rows: it adds their masks, times their slopes, to their products, and converts
    /// the sums with `to_integer`. The slopes include the factor that makes long scores. Gives each row's greatest, lane by
    /// lane.
    ///
    /// It takes two stripes of keys at a time, for which `products` has one item. `widen` is given that item, the two
    /// stripes' present `scores`, and 0 or 1 for the stripe. It gives both rows' products in that stripe, in the units of
    /// long scores.
    ///
    /// A score whose mask is `MASKED`, or −∞, is about the least integer. That is so far below [`NONE`], the maximum of −2^30
    /// that a row starts with, that its weight is zero.
    #[inline(always)]
    fn score<T>(
        &self,
        products: impl Iterator<Item = T>,
        widen: impl Fn(&T, &[[Vector; 2]; 2], usize) -> [Q; 2],
        to_integer: impl Fn(V<f32>) -> V<i32>,
        scores: &mut [[Vector; 2]],
    ) -> [V<i32>; 2] {
        let mut tops = [int(NONE); 2];
        let slopes = self.slopes.cast();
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
                    // The rotation moves the even row's halfword up into the high half.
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

/// Narrows a pair of rows of `long` scores to the halfwords that the softmax takes, in vector `at` of the `tiles`. Each has
/// its row's greatest taken off, and `ORIGIN` added to make it unsigned. `peaks` gets what the softmax needs to weigh those
/// rows.
///
/// Each of `tops` has its row's greatest score among its lanes. Only the `wanted` rows change.
#[inline(never)]
pub fn narrow(
    long: &[[Vector; 2]],
    tops: [V<i32>; 2],
    wanted: [bool; 2],
    (tiles, at): (&mut [Tile], usize),
    peaks: &mut Peaks,
) {
    // Each maximum is rounded up to a whole ln 2, so that blocks are merged by powers of two, which add no error.
    let tops = tops.map(|top| round_up(top.spread_max(ALL_LANES)));
    // A mask of the wanted rows: the even row has the low half of each word, and the odd row the high one.
    let [even, odd] = wanted.map(|is_wanted| i32::from(is_wanted) * 0xffff);
    let own = int(even | (odd << 16));
    for ([even, odd], tile) in long.iter().zip(tiles) {
        let gaps =
            V::<i16>::saturate(even.cast::<i32>().saturating_sub(tops[0]), odd.cast::<i32>().saturating_sub(tops[1]));
        tile[at % TILE] = (gaps + short(ORIGIN)).cast().blend(tile[at % TILE], own);
    }

    // Note the rows' peaks. Their maximum is now `ORIGIN`, or 2^15, and the floor, at which no weight is left, lies `REACH`,
    // or 25 halvings, below that. The halfwords have all the fraction bits of a long score, so they need no shift.
    for row in (0..2).filter(|&row| wanted[row]) {
        peaks.tops[row] = with_lane(peaks.tops[row], at, tops[row]);
    }
    let own = with_lane(V::zero(), at, own);
    peaks.floors = short(ORIGIN.wrapping_sub(REACH)).blend(peaks.floors, own);
    peaks.shifts = V::zero().blend(peaks.shifts, own);
}
