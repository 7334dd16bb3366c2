//! Transposition of words.

use super::{V, Vector};

/// Transposes 32 rows of words, each through `convert`. Rows of 16-bit weights become HMX tiles that way.
///
/// Each of five rounds swaps one bit of the vector's number with the same bit of the word's. They go in two sweeps, as
/// all 32 vectors would leave no register free.
#[inline(always)]
pub fn transpose(rows: &[Vector], tiles: &mut [Vector], convert: impl Fn(Vector) -> Vector) {
    let pitch = rows.len() / 32;
    for (column, pair) in tiles.as_chunks_mut::<32>().0.iter_mut().take(pitch).enumerate() {
        for (eighth, vectors) in pair.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            // SAFETY: the row is below 32, and the column below the pitch. Checks would keep the loads apart.
            let load = |row: usize| unsafe { *rows.get_unchecked((8 * eighth + row) * pitch + column) };
            let [a, b, c, d, e, f, g, h] = [0, 1, 2, 3, 4, 5, 6, 7].map(|row| convert(load(row)));
            let (low, high) = (V::transpose([a, b, c, d], 4), V::transpose([e, f, g, h], 4));
            for index in 0..4 {
                [vectors[index], vectors[index + 4]] = low[index].exchange(high[index], 16);
            }
        }
        for index in 0..8 {
            let swapped = V::transpose([0, 8, 16, 24].map(|offset| pair[index + offset]), 32);
            [pair[index], pair[index + 8], pair[index + 16], pair[index + 24]] = swapped;
        }
    }
}

/// The same, of the words as they are.
#[inline(never)]
pub fn transpose_words(rows: &[Vector], tiles: &mut [Vector]) {
    transpose(rows, tiles, |words| words);
}
