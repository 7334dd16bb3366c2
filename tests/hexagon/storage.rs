//! Tensors read back as the bytes that were written, whether they lie in tiles or flat.

use super::rig::Rig;
use crate::support::ops::assert_matches_cpu;
use fastrand::Rng;
use ggml_backend::Type;
use hexagon_sim::Chip;
use hexrock::graph::{Context, Node, Role, random_rows};
use hexrock_models::quantise;
use htp_host::Engines;
use std::ops::Range;

fn for_each_type(test: impl Fn(&Rig, Type, &mut Rng)) {
    let rig = Rig::new(Chip::V79, Engines::Fastest);
    rig.for_each_type(|ty| test(&rig, ty, &mut Rng::with_seed(ty.0.into())));
}

fn range_within(len: usize, random: &mut Rng) -> Range<usize> {
    let start = random.usize(..len);
    let longest = (len - start).min(1 << random.u32(..16));
    start..start + random.usize(1..=longest)
}

/// Writes `bytes` in pieces of any size, in any order.
fn write_in_pieces(node: Node, bytes: &[u8], random: &mut Rng) {
    let mut cuts: Vec<_> = (0..20).map(|_| random.usize(..bytes.len())).chain([0, 1, bytes.len()]).collect();
    cuts.sort_unstable();
    let mut pieces: Vec<_> = cuts.windows(2).map(|pair| pair[0]..pair[1]).collect();
    random.shuffle(&mut pieces);
    pieces.into_iter().for_each(|piece| node.write(piece.start, &bytes[piece]));
}

#[test]
fn what_ggml_quantises_reads_back_at_any_offset() {
    for_each_type(|rig, ty, random| {
        for role in [Role::Weights, Role::Data] {
            let context = Context::new();
            let mut shape =
                || [random.usize(1..=768 / ty.block_len()) * ty.block_len(), random.usize(1..70), random.usize(1..3)];
            let nodes: Vec<_> = (0..4).map(|_| context.tensor(ty, &shape())).collect();
            context.allocate(&rig.backend, role).unwrap();
            // Rows of zeros, and rows whose scales are subnormal or near the top of fp16.
            let contents = nodes.iter().map(|node| {
                let [k, rows, matrices, _] = node.tensor().ne();
                let mut values = Vec::new();
                for _ in 0..rows * matrices {
                    let scale = [0.0, 1e-6, 0.02, 1.0, 3e4][random.usize(..5)];
                    values.extend((0..k).map(|_| scale * (2.0 * random.f32() - 1.0)));
                }
                quantise(ty, k, &values)
            });
            let contents: Vec<_> = contents.collect();
            // All are written before any is read, so that one that overran its room would show in its neighbour.
            nodes.iter().zip(&contents).rev().for_each(|(node, bytes)| node.write(0, bytes));
            for (node, bytes) in nodes.iter().zip(&contents) {
                for range in (0..20).map(|_| range_within(bytes.len(), random)).chain(std::iter::once(0..bytes.len())) {
                    assert!(
                        node.read(range.start, range.len()) == bytes[range.clone()],
                        "{:?} at {range:?}",
                        node.tensor()
                    );
                }
            }
        }
    });
}

#[test]
fn any_bytes_survive_any_order_of_writes_and_fills() {
    for_each_type(|rig, ty, random| {
        let (weights, row) = (Context::new(), 512 / ty.block_len() * ty.block_bytes());
        let node = weights.tensor(ty, &[512, 45]);
        let tail = weights.view(node, [512, 40, 1, 1], [row; 3], 5 * row);
        weights.allocate(&rig.backend, Role::Weights).unwrap();
        let mut model = vec![0; 45 * row];
        for step in 0..60 {
            let (through, start) = if random.bool() { (node, 0) } else { (tail, 5 * row) };
            let range = range_within(model.len() - start, random);
            let bytes = &mut model[start..][range.clone()];
            if step % 4 == 3 {
                bytes.fill(step);
                through.fill(range.start, range.len(), step);
            } else {
                random.fill(bytes);
                through.write(range.start, bytes);
            }
            if step == 30 {
                model.fill(0x3c);
                weights.clear(0x3c);
            }
            assert!(through.read(0, model.len() - start) == model[start..], "{} after step {step}", ty.name());
        }
    });
}

/// Loads weights by `load`, multiplies by them twice, and reads them back. They must end up in tiles for good.
fn multiply_after(load: impl Fn(&Rig, &Context, Node, &[u8], &mut Rng)) {
    for_each_type(|rig, ty, random| {
        let (weights, ops) = (Context::new(), Context::new());
        let (matrix, rows) = (weights.tensor(ty, &[512, 45]), ops.tensor(Type::F32, &[512, 2]));
        let (result, bytes) = (ops.mul_mat(matrix, rows), random_rows(ty, 512, 45, 0));
        load(rig, &weights, matrix, &bytes, random);
        ops.allocate(&rig.backend, Role::Data).unwrap();
        rows.write(0, &random_rows(Type::F32, 512, 2, 1));
        for _ in 0..2 {
            rig.backend.compute(result).unwrap();
            assert_matches_cpu(ty.name(), &result.floats(), |graph| graph.product(ty, [512, 45, 2]));
        }
        assert!(matrix.read(0, bytes.len()) == bytes, "{}", ty.name());
        assert_eq!(rig.counter("repacked_bytes"), 0, "{}", ty.name());
    });
}

#[test]
fn weights_written_in_pieces_over_others_multiply() {
    multiply_after(|rig, weights, matrix, bytes, random| {
        weights.allocate(&rig.backend, Role::Weights).unwrap();
        matrix.write(0, &random_rows(matrix.tensor().ty(), 512, 45, 99));
        write_in_pieces(matrix, bytes, random);
    });
}

#[test]
fn weights_written_in_pieces_into_fresh_memory_multiply() {
    multiply_after(|rig, weights, matrix, bytes, random| {
        weights.allocate(&rig.backend, Role::Weights).unwrap();
        write_in_pieces(matrix, bytes, random);
    });
}

#[test]
fn weights_marked_during_or_after_loading_multiply() {
    for written_before in [1, 2] {
        multiply_after(|rig, weights, matrix, bytes, _| {
            let (before, after) = bytes.split_at(bytes.len() * written_before / 2);
            weights.allocate(&rig.backend, Role::Data).unwrap();
            matrix.write(0, before);
            weights.mark_as_weights();
            matrix.write(before.len(), after);
        });
    }
}
