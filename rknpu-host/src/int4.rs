//! The host's part in int4 products: nibbles, fold form, and int16 sums.
//!
//! The NPU cannot mix precisions. So an int8 activation `16 h + l` goes in as two rows, of its `h` and its `l`.

use crate::plan::{Geometry, INT4_ROWS};

/// The largest int8 whose two nibbles are both from −8 to 7.
pub const MAX_SPLIT: f32 = 119.0;

/// Packs values from −8 to 7, the even one in the low nibble. What is left of `out` gets zeros.
pub fn pack(values: impl IntoIterator<Item = i8>, out: &mut [u8]) {
    let mut nibbles = values.into_iter().map(|value| value as u8 & 15);
    out.fill_with(|| nibbles.next().unwrap_or(0) | nibbles.next().unwrap_or(0) << 4);
}

/// Writes the row of the high nibbles, and then that of the low ones.
pub fn split(values: &[i8], out: &mut [u8]) {
    let (high, low) = out.split_at_mut(values.len() / 2);
    pack(values.iter().map(|value| (value + 8) >> 4), high);
    pack(values.iter().copied(), low);
}

/// Rounds a row of weights with the step that leaves the least squared error, and gives that step.
///
/// With so few levels it pays to clip. A negative step gives the level −8 to the other side.
pub fn quantise(row: &[f32], peak: f32, out: &mut [u8]) -> f32 {
    let level = |value: f32, inverse: f32| ((value * inverse).clamp(-8.0, 7.0) + 12_582_912.0) - 12_582_912.0;
    // Sums in lanes, so that they vectorise.
    let fit = |inverse: f32| {
        let (mut cross, mut squares) = ([0f32; 8], [0f32; 8]);
        for values in row.as_chunks::<8>().0 {
            let levels = values.map(|value| level(value, inverse));
            cross = std::array::from_fn(|lane| cross[lane] + values[lane] / peak * levels[lane]);
            squares = std::array::from_fn(|lane| squares[lane] + levels[lane] * levels[lane]);
        }
        let [cross, squares] = [cross, squares].map(|lanes| lanes.iter().sum::<f32>());
        (cross * cross / squares.max(1.0), inverse, peak * (cross / squares.max(1.0)))
    };
    let candidates = (0..16).flat_map(|clip| [1.0, -1.0].map(|sign| sign * (7.0 + 0.4 * clip as f32) / peak));
    let (_, inverse, step) = candidates.map(fit).max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
    pack(row.iter().map(|&value| level(value, inverse) as i8), out);
    step
}

/// Lays rows out in tiles, each as `[surface][row]`.
pub fn fold(rows: &[u8], row_bytes: usize, out: &mut [u8]) {
    for (rows, out) in rows.chunks(INT4_ROWS * row_bytes).zip(out.chunks_mut(INT4_ROWS * row_bytes)) {
        let (height, out) = (rows.len() / row_bytes, out.as_chunks_mut::<16>().0);
        for (index, row) in rows.chunks(row_bytes).enumerate() {
            out[index..].iter_mut().step_by(height).zip(row.as_chunks().0).for_each(|(to, from)| *to = *from);
        }
    }
}

/// Adds up one row's int16 sums over the slices and the halves, for a piece of so many rows and columns.
pub fn sum(sums: &[[i16; 8]], geometry: Geometry, [rows, columns]: [usize; 2], row: usize, out: &mut [i32]) {
    let (rows, row, halves) = (geometry.halves * rows, geometry.halves * row, geometry.halves);
    let first = row / INT4_ROWS * INT4_ROWS;
    let (height, slices) = (INT4_ROWS.min(rows - first), geometry.slices().len());
    for (surface, out) in out.chunks_mut(8).enumerate() {
        let mut total = [0; 8];
        for start in (0..slices).map(|slice| (slice * rows + first) * (columns / 8) + surface * height + row - first) {
            let whole = sums[start..][..halves]
                .iter()
                .fold([0; 8], |whole, half| std::array::from_fn(|lane| 16 * whole[lane] + i32::from(half[lane])));
            total = std::array::from_fn(|lane| total[lane] + whole[lane]);
        }
        out.copy_from_slice(&total[..out.len()]);
    }
}
