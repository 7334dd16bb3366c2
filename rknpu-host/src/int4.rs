//! The host's part in int4 products: nibbles, and the proof that int16 holds their sums.
//!
//! The NPU cannot mix precisions. So an int8 activation `16 h + l` goes in as two rows, of its `h` and its `l`.

use crate::chip::TILE_DEPTH;
use crate::float::ROUNDER;
use crate::plan::Geometry;

/// The largest int8 whose two nibbles are both from −8 to 7.
pub const MAX_SPLIT: f32 = 119.0;

/// What no sum may exceed. The few values between this and saturation are left to the marker of an unwritten output.
const MAX_SUM: i32 = 0x7f80;
/// The depth at which any weights are safe: the last multiple of a tile at which products of −8 × −8 stay within that.
const SAFE_DEPTH: usize = 480;

const LOW_NIBBLE: u8 = 0xf;
/// The steps that are tried for a row of weights put its peak at 7 levels, and at so many places beyond, so far apart.
const CLIPPINGS: usize = 16;
const CLIPPING_STEP: f32 = 0.4;

/// How well one step suits a row of weights.
#[derive(Default)]
struct Fit {
    /// The part of the row's power that its levels reproduce, in units of its peak squared.
    power_kept: f32,
    /// What the weights are multiplied by before they are rounded.
    inverse: f32,
    /// What the levels are multiplied by, for the least squared error.
    step: f32,
}

/// Whether no row of nibbles can take a sum with these weights beyond [`MAX_SUM`].
///
/// The worst has 7 for each weight of one sign and −8 for each of the other. If the weights of the two signs add up to P and −Q,
/// that gives `8 max(P, Q) + 7 min(P, Q)`, which is half of `15 (P + Q) + |P − Q|`.
fn is_safe(levels: impl Iterator<Item = i32>) -> bool {
    let (sum, size) = levels.fold((0, 0), |(sum, size), level| (sum + level, size + level.abs()));
    15 * size + i32::abs(sum) <= 2 * MAX_SUM
}

/// The greatest depth of a slice, up to that of `geometry`, at which no int4 activations can saturate an int16 sum with
/// these weights. Each item of `rows` is a whole matrix. If no longer slice will do, it is the depth at which any weights
/// are safe.
///
/// Every number of slices is tried in turn, since a shorter slice can fail where a longer one does not.
pub fn longest_safe_slice(rows: &[&[i8]], geometry: Geometry) -> usize {
    let depth = geometry.depth;
    let padded = geometry.padded_depth();
    let depths = (geometry.slices().len()..).map(|count| padded.div_ceil(count).next_multiple_of(TILE_DEPTH));
    let all_are_safe = |&slice_depth: &usize| {
        let slices = Geometry { slice_depth, ..geometry }.slices().map(|slice| slice.start..slice.end.min(depth));
        let mut weights = rows.iter().flat_map(|rows| rows.chunks(depth));
        weights.all(|row| slices.clone().all(|slice| is_safe(row[slice].iter().map(|&level| level.into()))))
    };
    depths.take_while(|&depth| depth > SAFE_DEPTH).find(all_are_safe).unwrap_or(SAFE_DEPTH)
}

/// Packs values from −8 to 7, the even one in the low nibble. What is left of `out` gets zeros.
pub fn pack(values: impl IntoIterator<Item = i8>, out: &mut [u8]) {
    let mut nibbles = values.into_iter().map(|value| value as u8 & LOW_NIBBLE);
    out.fill_with(|| nibbles.next().unwrap_or(0) | nibbles.next().unwrap_or(0) << 4);
}

/// Splits int8 activations into two rows of nibbles, since the NPU cannot multiply int8 by int4. Each value is `16 h + l`,
/// with both parts from −8 to 7. `out` gets the packed row of all `h`, and then that of all `l`. No value may exceed
/// `MAX_SPLIT`.
pub fn split(values: &[i8], out: &mut [u8]) {
    let (high, low) = out.split_at_mut(values.len() / 2);
    let join = |even: u8, odd: u8| even & LOW_NIBBLE | odd << 4;
    // The low nibble is signed, so the high one is rounded to the nearest.
    let high_of = |value: i8| (value.wrapping_add(8) >> 4) as u8;
    for ((&[even, odd], high), low) in values.as_chunks().0.iter().zip(high).zip(low) {
        *high = join(high_of(even), high_of(odd));
        *low = join(even as u8, odd as u8);
    }
}

/// Rounds a row of weights to levels from −8 to 7, and packs those into `out`. The row must be padded to whole tiles.
/// `peak` is its largest magnitude, which the caller keeps finite and above 0, even for a row of zeros.
///
/// It gives the step, by which a level is multiplied to get its weight back. Of the candidates that keep every slice's
/// sums from saturating, it is the one with the least squared error. If none does, fewer levels are used. With so few levels
/// it pays to clip. A negative step gives the level −8 to the other side.
pub fn quantise(row: &[f32], peak: f32, geometry: Geometry, out: &mut [u8]) -> f32 {
    // Adding `ROUNDER` and taking it away rounds to the nearest integer.
    let level = |value: f32, inverse: f32| ((value * inverse).clamp(-8.0, 7.0) + ROUNDER) - ROUNDER;
    // By least squares, the step for weights w and levels q is Σwq / Σq², and it keeps (Σwq)² / Σq² of their power. The sums
    // are in lanes, so that they vectorise. A padded row is a multiple of 32, so nothing is left over.
    let fit = |inverse: f32| {
        let mut cross = [0f32; 8];
        let mut squares = [0f32; 8];
        for values in row.as_chunks::<8>().0 {
            let levels = values.map(|value| level(value, inverse));
            cross = std::array::from_fn(|lane| cross[lane] + values[lane] / peak * levels[lane]);
            squares = std::array::from_fn(|lane| squares[lane] + levels[lane] * levels[lane]);
        }
        let [cross, squares] = [cross, squares].map(|lanes| lanes.iter().sum::<f32>());
        Fit { power_kept: cross * cross / squares.max(1.0), inverse, step: peak * (cross / squares.max(1.0)) }
    };
    let keeps_slices_safe = |&Fit { inverse, .. }: &Fit| {
        geometry.slices().all(|slice| is_safe(row[slice].iter().map(|&value| level(value, inverse) as i32)))
    };

    // The candidates put the peak at level 7, or beyond it, where it is clipped. Try the best fits first.
    let levels_at_peak =
        (0..CLIPPINGS).flat_map(|clip| [1.0, -1.0].map(|sign| sign * (7.0 + CLIPPING_STEP * clip as f32)));
    let mut fits = Vec::from_iter(levels_at_peak.map(|levels| fit(levels / peak)));
    fits.sort_unstable_by(|a, b| b.power_kept.total_cmp(&a.power_kept));
    // Weights that are nearly all of one size need fewer levels still. With one level, any are safe.
    let coarser = (1..7).rev().map(|levels| fit(levels as f32 / peak));
    let Fit { inverse, step, .. } = fits.into_iter().chain(coarser).find(keeps_slices_safe).unwrap_or_default();
    pack(row.iter().map(|&value| level(value, inverse) as i8), out);
    step
}
