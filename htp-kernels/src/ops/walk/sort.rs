//! Bitonic sorting of keys, which their columns follow. The private vectors hold the keys and then the columns.

use super::Tile;
use crate::hvx::{self, V, Vector, fill_from};
use crate::math::int;

#[inline(never)]
pub(super) fn sort(Tile { inputs: [x, ..], outputs, private, at, args }: Tile) {
    let [flip, first, step, padded, _] = args.words;
    let (keys, columns) = private.split_at_mut(padded as usize / 32);
    for row in 0..at.rows {
        for (x, key) in x.row(row, at.columns.div_ceil(32)).iter().zip(&mut *keys) {
            *key = (x.cast::<f32>().rank() ^ int(flip)).min(int(i32::MAX - 1)).cast();
        }
        fill_from(keys, 4 * at.columns, int(i32::MAX).cast());
        let mut numbers = V::<i32>::LANES + int(first + (at.first_row + row) as i32 * step);
        for column in &mut *columns {
            (*column, numbers) = (numbers.cast(), numbers + int(32));
        }
        (1..=at.columns.next_power_of_two().ilog2()).for_each(|level| merge_runs(keys, columns, 1 << level));
        for (sorted, output) in [&*keys, &*columns].into_iter().zip(outputs.iter_mut()) {
            hvx::copy(sorted, output.row(row, output.pitch));
        }
    }
}

#[inline(never)]
pub(super) fn merge(Tile { inputs, outputs, private, at, .. }: Tile) {
    let len = at.len();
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
    exchange(keys, columns, run - 1);
    (0..run.ilog2() - 1).rev().for_each(|level| exchange(keys, columns, 1 << level));
}

/// Puts each key in order with the one whose position differs by the bits of `partner`.
#[inline(never)]
fn exchange(keys: &mut [Vector], columns: &mut [Vector], partner: usize) {
    let across = |vector: Vector| vector.swap_pieces((partner % 32 * 4) as u8).cast::<i32>();
    let (vectors, columns) = (partner / 32, &mut columns[..keys.len()]);
    if vectors == 0 {
        let lower = (V::<i32>::LANES & int(1 << partner.ilog2())).equals(V::zero());
        for (key, column) in keys.iter_mut().zip(columns) {
            let (own, other) = (key.cast::<i32>(), across(*key));
            let kept = lower.choose(own.min(other), own.max(other));
            (*key, *column) = (kept.cast(), kept.equals(own).choose(*column, across(*column).cast()));
        }
        return;
    }
    let below = (1 << vectors.ilog2()) - 1;
    for pair in 0..keys.len() / 2 {
        let low = (pair & !below) << 1 | pair & below;
        let high = low ^ vectors;
        let (own, other) =
            ((keys[low].cast::<i32>(), columns[low].cast::<i32>()), (across(keys[high]), across(columns[high])));
        let swapped = other.0.below(own.0);
        (keys[low], keys[high]) = (own.0.min(other.0).cast(), across(own.0.max(other.0).cast()).cast());
        columns[low] = swapped.choose(other.1, own.1).cast();
        columns[high] = across(swapped.choose(own.1, other.1).cast()).cast();
    }
}
