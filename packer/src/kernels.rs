//! The arithmetic of one step of each loop.
//!
//! `vrmpy` multiplies four columns of all 32 weight rows by four activations from a scalar register, which leaves the one
//! vector load of each packet to the weights. Codes stay unsigned: the accumulator starts at `−ZERO` times the block's sum.

use crate::Work;
use crate::formats::{Format, with_format};
use crate::graph::{Graph, Stream, Value};
use crate::hvx::{Q, V, Vector, load, store, v, word};
use fastrpc_idl::matmul::{HMX_TILE_VECTORS, prepared};
use fastrpc_idl::{TileFormat, VECTOR_BYTES};
use half::f16;

pub fn trace(format: TileFormat, work: Work) -> Graph {
    with_format!(format, F => trace_as::<F>(work))
}

fn trace_as<F: Format>(work: Work) -> Graph {
    let step = Vec::from_iter((0..F::VECTORS).map(load));
    let rows = match work {
        Work::Dot(rows) => dot::<F>(&step, rows),
        Work::Expand => expand::<F>(&step),
    };
    Graph::finish(rows, |stream| {
        VECTOR_BYTES
            * match stream {
                Stream::Weights => F::VECTORS,
                Stream::Row(_) => F::PAIRS * F::TILES.activation_bytes(),
                Stream::Output => 2 * F::PAIRS * HMX_TILE_VECTORS,
            }
    })
}

/// Each row's arithmetic is the same whatever their number, and so are its bits.
fn dot<F: Format>(step: &[Vector], rows: usize) -> usize {
    let mut totals = Vec::from_iter((0..rows).map(|row| v::<f32>(Value::Total(row))));
    for (pair, group) in (0..F::PAIRS).flat_map(|pair| (0..F::GROUPS).map(move |group| (pair, group))) {
        let [first, second] = [0, 1].map(|half| terms::<F>(step, 2 * pair + half, group, rows));
        for (row, total) in totals.iter_mut().enumerate() {
            let sum = first[row] + second[row] + *total;
            if (pair + 1, group + 1) == (F::PAIRS, F::GROUPS) {
                sum.keep_as_total(row);
            } else {
                *total = sum.get();
            }
        }
    }
    rows
}

/// For each row, the product over the columns of a block that share their scales.
fn terms<F: Format>(step: &[Vector], block: usize, group: usize, rows: usize) -> Vec<Q> {
    let bytes = F::TILES.activation_bytes();
    let first_word = |byte: usize| (block / 2 * bytes + byte) * VECTOR_BYTES / 4;
    let splat = |row, place: usize| V::<f32>::of_word(word(row, first_word(0) + place + block % 2, rows == 1));
    // The sum of the last byte's products, which have the least weight, is the one that starts from the offset.
    let start =
        |row, byte| if F::MINS || byte + 1 < bytes { V::zero() } else { splat(row, prepared::SUMS[group]).cast() };
    let mut sums = Vec::from_iter((0..rows).map(|row| Vec::from_iter((0..bytes).map(|byte| start(row, byte)))));
    for indices in (0..8 / F::GROUPS).step_by(2).map(|part| [0, 1].map(|half| 4 * group + part + half)) {
        let codes = indices.map(|index| (F::codes(step, block, index), block % 2 * 8 + index));
        for (row, sums) in sums.iter_mut().enumerate() {
            for (byte, sum) in sums.iter_mut().enumerate() {
                let add = |sum: V<i32>, (codes, index)| sum.add_dot(codes, word(row, first_word(byte) + index, true));
                *sum = codes.into_iter().fold(*sum, add);
            }
        }
    }
    let scales = F::scales(step, block, group);
    let term = |(row, sums): (usize, Vec<V<i32>>)| {
        let sum =
            sums.into_iter().reduce(|coarse, fine| fine.add_shifted(coarse, 8)).expect("an activation has a byte");
        let term = sum.to_f32() * splat(row, prepared::SCALES) * scales.scale;
        if F::MINS { term + scales.min * splat(row, prepared::SUMS[group]) } else { term }
    };
    sums.into_iter().enumerate().map(term).collect()
}

fn expand<F: Format>(step: &[Vector]) -> usize {
    let values = F::VALUES.unwrap_or(std::array::from_fn(|code| (code as u8).wrapping_sub(F::ZERO) as i8));
    let is_narrow = !matches!(F::TILES, TileFormat::Q5_0 | TileFormat::Q5_1 | TileFormat::Q6_K | TileFormat::Q8_0);
    for (block, index) in (0..2 * F::PAIRS).flat_map(|block| (0..8).map(move |index| (block, index))) {
        let (scales, fields) = (F::scales(step, block, index * F::GROUPS / 8), F::fields(step, block, index));
        let centred = |codes: V<i16>| if F::ZERO == 0 { codes } else { codes - V::<i16>::splat(F::ZERO.into()) };
        let scale = scales.scale.get().to_halves();
        let floats = match is_narrow {
            true => fields.look_up_halves(values.map(f16::from)),
            false => fields.widen().map(|codes| centred(codes).to_f16()),
        };
        for (half, floats) in floats.into_iter().enumerate() {
            store(block * HMX_TILE_VECTORS + 2 * index + half, floats.times(scale, F::MINS.then_some(scales.min)));
        }
    }
    0
}
