//! Transposition of words.

use super::{Cells, V, Vector, cells, fence};

/// Transposes 32 rows of words, each vector of which first goes through `convert`. Rows of 16-bit weights become HMX
/// tiles that way. Each square of 32 × 32 words becomes 32 consecutive vectors of `tiles`, which is a pair of HMX's
/// tiles.
///
/// Each of five rounds swaps one bit of the vector's number with the same bit of the word's. They go in two stages, as
/// all 32 vectors would leave no register free. If the conversion needs many registers too, it `is_crowded`, and fences
/// keep the groups of rows from overlapping.
#[inline(always)]
pub fn transpose(rows: &[Vector], tiles: &Cells, is_crowded: bool, convert: impl Fn(Vector) -> Vector) {
    let pitch = rows.len() / 32;
    let pairs = &tiles.as_chunks::<32>().0[..pitch];

    // The first stage swaps bits 0 to 2, within groups of eight rows. Bit `n` moves pieces of `4 << n` bytes.
    for (half, first) in [0, 16].into_iter().enumerate() {
        for (column, pair) in pairs.iter().enumerate() {
            for (eighth, vectors) in pair.as_chunks::<16>().0[half].as_chunks::<8>().0.iter().enumerate() {
                // SAFETY: the row is below 32, and the column below the pitch. Checks would keep the loads apart.
                let load = |row: usize| unsafe { *rows.get_unchecked((first + 8 * eighth + row) * pitch + column) };
                let [a, b, c, d, e, f, g, h] = [0, 1, 2, 3, 4, 5, 6, 7].map(|row| convert(load(row)));
                let low = V::transpose([a, b, c, d], 4);
                let high = V::transpose([e, f, g, h], 4);
                for index in 0..4 {
                    let [lower, upper] = low[index].exchange(high[index], 16);
                    vectors[index].set(lower);
                    vectors[index + 4].set(upper);
                }
                if is_crowded {
                    fence();
                }
            }
        }
    }

    // The second swaps bits 3 and 4, among vectors that are eight apart.
    for pair in pairs {
        for index in 0..8 {
            let swapped = V::transpose([0, 8, 16, 24].map(|offset| pair[index + offset].get()), 32);
            [0, 8, 16, 24].into_iter().zip(swapped).for_each(|(offset, vector)| pair[index + offset].set(vector));
        }
    }
}

/// Transposes 32 rows of words as they are.
#[inline(never)]
pub fn transpose_words(rows: &[Vector], tiles: &mut [Vector]) {
    transpose(rows, cells(tiles), false, |words| words);
}
