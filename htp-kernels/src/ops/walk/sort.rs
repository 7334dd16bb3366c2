//! Bitonic sorting of keys, which their columns follow. The private vectors hold the keys and then the columns.

use super::Tile;
use crate::hvx::{self, LANE_BYTES, V, Vector, fill_from};
use crate::math::int;

/// The keys in a vector.
const LANES: usize = 32;
/// The key that pads a row to a power of two. Every real key is below it, so the padding sorts last.
const PADDING: i32 = i32::MAX;

/// Sorts each row by a bitonic sort, for `Kernel::Sort`. A value's *key* is an integer in the same order. The outputs
/// are the keys in rising order, if they are wanted, and the column that each came from.
///
/// Row `r` numbers its columns from `first + r × step`. `step` is 0 unless the rows are blocks of one long row, which
/// are merged later. The keys are `padded` to so many, a power of two, with `PADDING`, which is `i32::MAX` and above
/// every real key.
#[inline(never)]
pub(super) fn sort(Tile { inputs: [x, ..], outputs, private, at, args }: Tile) {
    let [flip, first, step, padded, _] = args.words;
    let (keys, columns) = private.split_at_mut(padded as usize / LANES);
    for row in 0..at.rows {
        // Make the keys. For a falling order `flip` is all ones, which reverses the order of integers.
        for (x, key) in x.row(row, at.columns.div_ceil(LANES)).iter().zip(&mut *keys) {
            *key = (x.cast::<f32>().rank() ^ int(flip)).min(int(PADDING - 1)).cast();
        }
        fill_from(keys, LANE_BYTES * at.columns, int(PADDING).cast());
        let mut numbers = V::<i32>::LANES + int(first + (at.first_row + row) as i32 * step);
        for column in &mut *columns {
            (*column, numbers) = (numbers.cast(), numbers + int(LANES as i32));
        }

        // Sort runs of 2 keys, then of 4, and so on up to the whole row.
        (1..=at.columns.next_power_of_two().ilog2()).for_each(|level| merge_runs(keys, columns, 1 << level));
        // An output that is not wanted has a pitch of 0, and so gets nothing.
        for (sorted, output) in [&*keys, &*columns].into_iter().zip(outputs.iter_mut()) {
            hvx::copy(sorted, output.row(row, output.pitch));
        }
    }
}

/// Merges two sorted lists, for `Kernel::Merge`. Each input has a row of keys, and a row of the columns that they came
/// from. The first output gets the lower half, and any second the upper.
#[inline(never)]
pub(super) fn merge(Tile { inputs, outputs, private, at, .. }: Tile) {
    let len = at.len();
    // Put the keys of both lists side by side, and then their columns.
    for (plane, both) in private.chunks_exact_mut(2 * len).enumerate() {
        (0..2).for_each(|half| hvx::copy(inputs[half].row(plane, len), &mut both[half * len..]));
    }
    let (keys, columns) = private.split_at_mut(2 * len);
    merge_runs(keys, columns, 2 * at.columns);
    for (half, output) in outputs.iter_mut().enumerate().filter(|(_, output)| output.is_present()) {
        hvx::copy(&keys[half * len..], output.row(0, len));
        hvx::copy(&columns[half * len..], output.row(1, len));
    }
}

/// Sorts each run of `run` keys, whose halves are sorted.
fn merge_runs(keys: &mut [Vector], columns: &mut [Vector], run: usize) {
    // Ordering each key with its mirror image leaves the lesser keys in the lower half, and each half bitonic.
    // Exchanges at distances that halve then sort those.
    exchange(keys, columns, run - 1);
    (0..run.ilog2() - 1).rev().for_each(|level| exchange(keys, columns, 1 << level));
}

/// One stage of a bitonic sort: puts each key in order with the one whose position is its own XOR `partner`. The lesser
/// goes to the lower position, and `columns` move with their keys.
#[inline(never)]
fn exchange(keys: &mut [Vector], columns: &mut [Vector], partner: usize) {
    // `across` brings each lane its partner's lane, and `vectors` has the bits by which their vectors' numbers differ.
    let across = |vector: Vector| vector.swap_pieces((partner % LANES * 4) as u8).cast::<i32>();
    let vectors = partner / LANES;
    let columns = &mut columns[..keys.len()];

    // Partners within one vector: the lane without the partner's top bit keeps the lesser key.
    if vectors == 0 {
        let lower = (V::<i32>::LANES & int(1 << partner.ilog2())).equals(V::zero());
        for (key, column) in keys.iter_mut().zip(columns) {
            let own = key.cast::<i32>();
            let other = across(*key);
            let kept = lower.choose(own.min(other), own.max(other));
            (*key, *column) = (kept.cast(), kept.equals(own).choose(*column, across(*column).cast()));
        }
        return;
    }

    // Partners in different vectors. Putting a 0 into the pair's number, at the top bit of `vectors`, gives the lower
    // one's.
    let below = (1 << vectors.ilog2()) - 1;
    for pair in 0..keys.len() / 2 {
        let low = (pair & !below) << 1 | pair & below;
        let high = low ^ vectors;
        let own_keys = keys[low].cast::<i32>();
        let own_columns = columns[low].cast::<i32>();
        let other_keys = across(keys[high]);
        let other_columns = across(columns[high]);
        let swapped = other_keys.below(own_keys);
        (keys[low], keys[high]) = (own_keys.min(other_keys).cast(), across(own_keys.max(other_keys).cast()).cast());
        columns[low] = swapped.choose(other_columns, own_columns).cast();
        columns[high] = across(swapped.choose(own_columns, other_columns).cast()).cast();
    }
}
