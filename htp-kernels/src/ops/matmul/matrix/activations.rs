//! Packs rows of fp32 into HMX's tiles, each scaled by a factor of its own, which is kept beside them.
//!
//! For fp16 that is the power of two which brings the sum of the row's magnitudes just below [`ROW_SUM`]. For integers it makes the
//! row's Euclidean length [`ROW_LENGTH`]. Either bounds every result by the weights alone, so no sum can overflow.

use super::super::order;
use super::{Fit, Pass};
use crate::hvx::{Measure, Permutation, RowPair, V, Vector};
use crate::math::{self, float, int};
use crate::staging::Scatter;
use core::ops::Range;
use fastrpc_idl::matmul::{ACTIVATION_FRACTION_BITS, HMX_TILE_ROWS, HMX_TILE_VECTORS as TILE};

type F = V<f32>;

/// The sum is at least half of this. Even in a row of 16,384 values, the usual one is then 100 times fp16's least normal number.
pub const ROW_SUM: u32 = 256;
/// Rounding the widest pass adds at most 91 to it.
const ROW_LENGTH: f32 = 32_000.0;

const EXPONENT_SHIFT: u32 = 23;
const EXPONENT_MASK: i32 = 0xff << EXPONENT_SHIFT;

/// The bits of `2^power`.
const fn two_to(power: i32) -> i32 {
    (127 + power) << EXPONENT_SHIFT
}

/// Where squares are summed, a row's greatest magnitude must be zero or within these. No square, nor a product of two results
/// in a gate, then leaves fp32's range.
const SQUARABLE: Range<i32> = two_to(-40)..two_to(30);
/// It keeps a row's scale and the inverse of that normal, when the row is all but zero.
const TINY: i32 = two_to(-100);
/// Sums and magnitudes must be below this.
const HUGE: i32 = two_to(127);

/// Packs rows that are a pitch apart into some `places` of the chunk, the first of them even. If they are the `last` of a segment,
/// zeros fill their tiles.
#[inline(never)]
pub fn pack(
    pass: &Pass,
    (vectors, pitch): (&[Vector], usize),
    places: Range<usize>,
    last: bool,
    (prepared, fit): (&Scatter, &Fit),
) {
    let len = pass.width / 32;
    let norm = pass.operands.norm.map(|norm| &norm.vectors(0)[..len]);
    let start = |row: usize| row / HMX_TILE_ROWS * pass.tile_pitch() + row % HMX_TILE_ROWS / 2;
    let order = match pass.tiles.map(order::of_tiles) {
        Some(order) if pass.is_integer() => &order.integer_words,
        Some(order) => &order.words,
        None => &order::PLAIN.integer_words,
    };
    let mut is_beyond = norm.is_some_and(|norm| math::largest_magnitude(norm).first() >= SQUARABLE.end);
    let mut strays = V::zero();

    let mut place = places.start;
    while place < places.end {
        // A row with no partner pairs with itself. Its twin's results are never stored.
        let row = |place: usize| &vectors[(place.min(places.end - 1) - places.start) * pitch..][..len];
        let rows = [row(place), row(place + 1)];
        if pass.tiles.is_none() && norm.is_none() {
            fit.note_counts(rows);
        }
        let to = (prepared, start(place));
        let (ups, stray) = match (pass.is_integer(), norm) {
            (true, Some(norm)) => pack_pair::<true, true>(pass, rows, norm, order, to),
            (true, None) => pack_pair::<true, false>(pass, rows, &[], order, to),
            (false, Some(norm)) => pack_pair::<false, true>(pass, rows, norm, order, to),
            (false, None) => pack_pair::<false, false>(pass, rows, &[], order, to),
        };
        prepared.set_all(pass.scales_at() + place, 1, ups);
        strays = strays | stray;
        place += 2;
    }
    is_beyond |= strays.spread_or().first() != 0;
    if is_beyond {
        fit.refuse();
    }
    while last && !place.is_multiple_of(HMX_TILE_ROWS) {
        (0..len).for_each(|tile| prepared.set(start(place) + tile * TILE, Vector::zero()));
        place += 2;
    }
}

/// Gives what each row's results must be multiplied by, which is zero for a row of zeros; and bits that are set if either is
/// beyond this arithmetic.
#[inline(never)]
fn pack_pair<const INTEGER: bool, const NORMED: bool>(
    pass: &Pass,
    rows: [&[Vector]; 2],
    norm: &[Vector],
    order: &[Permutation; 2],
    to: (&Scatter, usize),
) -> ([F; 2], V<i32>) {
    let pair = RowPair { rows, norm: NORMED.then_some(norm), is_integer: INTEGER };
    let Scaling { downs, ups, strays } = Scaling::new::<INTEGER, NORMED>(pass, pair.measure());
    pair.pack(downs, order, to);
    (ups, strays)
}

/// For the even row and the odd one.
struct Scaling {
    downs: [F; 2],
    ups: [F; 2],
    strays: V<i32>,
}

impl Scaling {
    /// All four sums share one vector, a quarter each, so that the long chains here run once for both rows.
    #[inline(always)]
    fn new<const INTEGER: bool, const NORMED: bool>(pass: &Pass, [even, odd]: [Measure; 2]) -> Self {
        /// A lane in each of the quarters: the even row's size and power, and the odd row's.
        const SIZES: [usize; 2] = [0, 16];
        const QUARTER_BYTES: u8 = 32;
        let merge = |a: F, b: F, bytes: usize| {
            let [first, second] = a.exchange(b, bytes);
            (first + second).get()
        };
        let [even_sums, odd_sums] = [even, odd].map(|row| merge(row.size, row.power, QUARTER_BYTES.into()));
        let sums = merge(even_sums, odd_sums, 2 * usize::from(QUARTER_BYTES));
        let sums = [16, 8, 4].into_iter().fold(sums, |sums, bytes| (sums + sums.swap_pieces(bytes)).get());
        let [first, second] = even.largest.exchange(odd.largest, 64);
        let largest =
            [32, 16, 8, 4].into_iter().fold(first.max(second), |most, bytes| most.max(most.swap_pieces(bytes)));

        let is_power = (V::<i32>::LANES & int(8)).equals(int(8));
        let mean = (sums * float(1.0 / pass.columns as f32) + float(pass.params.epsilon)).get();
        let roots = math::reciprocal_sqrt(if NORMED { is_power.choose(mean, sums) } else { sums });
        let exponent = sums.cast() & int(EXPONENT_MASK);
        let (down, up) = if INTEGER {
            let length = (sums * roots).get();
            (
                (roots * float(ROW_LENGTH * (1 << ACTIVATION_FRACTION_BITS) as f32)).get(),
                (length * float(1.0 / ROW_LENGTH)).get(),
            )
        } else {
            let up = exponent.max(int(TINY)) - int((ROW_SUM.ilog2() as i32 - 1) << EXPONENT_SHIFT);
            // Exponents of reciprocals add up to twice the bias.
            ((int(2 * two_to(0)) - up).cast(), up.cast())
        };
        let up = if NORMED { (up * roots.swap_pieces(QUARTER_BYTES)).get() } else { up };

        // The lanes of a power have no meaning here, and are not read.
        let (is_zero, outside) = if INTEGER || NORMED {
            let is_small = (largest - int(SQUARABLE.start)) | (exponent - int(two_to(-90)));
            (largest.equals(V::zero()), is_small | (int(SQUARABLE.end - 1) - largest) | (int(two_to(80)) - exponent))
        } else {
            (exponent.equals(V::zero()), int(HUGE - 1) - exponent.max(largest))
        };
        // A norm with no epsilon makes NaN of zeros.
        let of_zeros = int(i32::from(NORMED && pass.params.epsilon < f32::MIN_POSITIVE));
        let strays = is_power.choose(V::zero(), is_zero.choose(of_zeros, outside.shift_right(31)));
        // Before v79 the lanes' sums differ in their last bit, which could give them different exponents.
        let spread = |values: F| SIZES.map(|lane| is_zero.choose(V::zero(), values).spread(lane));
        Self { downs: spread(down), ups: spread(up), strays }
    }
}
