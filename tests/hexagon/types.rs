//! The bits of each type, against ggml's CPU backend: code books, and the blocks of caches.

use super::rig::Rig;
use crate::support::ops::{Builder, evaluate, op};
use ggml_backend::Type;
use half::{bf16, f16};
use hexagon_sim::Chip;
use hexrock::graph::{Backend, Context, Difference, Node, Role, random_rows};
use htp_host::Engines;

const CHIPS: [Chip; 2] = [Chip::V73, Chip::V79];
const CACHE_TYPES: [Type; 6] = [Type::Q8_0, Type::Q4_0, Type::Q4_1, Type::Q5_0, Type::Q5_1, Type::IQ4_NL];

fn assert_same_as_cpu(rig: &Rig, ty: Type, role: Role, build: impl for<'a> Fn(&Builder<'a>) -> Node<'a>) {
    let expected = evaluate(&Backend::cpu().unwrap(), Role::Data, &build).unwrap();
    let actual = rig.evaluate(ty.name(), role, &build);
    let wrong = expected.iter().zip(&actual).position(|(expected, actual)| expected != actual);
    assert_eq!(wrong.map(|at| (at, expected[at], actual[at])), None, "{}", ty.name());
}

pub fn values_of(ty: Type, blocks: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; blocks.len() / ty.block_bytes() * ty.block_len()];
    ty.dequantiser().unwrap()(blocks, &mut values);
    values
}

/// Any bytes make a block. With 32,768 indices, the chance that an entry of the largest book is missed is 1 in 4,000.
#[test]
fn every_entry_of_every_code_book_is_ggmls() {
    const SHAPE: [usize; 2] = [4096, 64];
    let rig = Rig::new(Chip::V79, Engines::Fastest);
    // Each with the byte of a block that has the top of its fp16.
    #[rustfmt::skip]
    let types = [
        (Type::IQ1_S, 1), (Type::IQ1_M, 55), (Type::IQ2_XXS, 1), (Type::IQ2_XS, 1), (Type::IQ2_S, 1), (Type::IQ3_XXS, 1),
        (Type::IQ3_S, 1), (Type::TQ1_0, 53), (Type::TQ2_0, 65),
    ];
    for (ty, top) in types {
        let mut bytes = vec![0; SHAPE[0] * SHAPE[1] / ty.block_len() * ty.block_bytes()];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        // That keeps it finite.
        bytes.chunks_mut(ty.block_bytes()).for_each(|block| block[top] &= 0xbf);
        assert_same_as_cpu(&rig, ty, Role::Weights, |graph| {
            graph.ops.get_rows(graph.blocks(ty, &SHAPE, &bytes), graph.ids(SHAPE[1], SHAPE[1], 1))
        });
    }
}

/// Rows of all sizes of value. Those from fp16 and bf16 are full of ties, and the last has blocks of zeros and of equal values.
fn awkward_rows(columns: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(2);
    let mut values = Vec::new();
    for row in 0..60 {
        let size = 2f32.powi(row % 20 * 2 - 24);
        let round: fn(f32) -> f32 = match row % 4 {
            0 => |x| x,
            1 => |x| f16::from_f32(x).to_f32(),
            2 => |x| bf16::from_f32(x).to_f32(),
            _ => |x| (16.0 * x).round() / 16.0,
        };
        values.extend((0..columns).map(|_| size * round(2.0 * random.f32() - 1.0)));
    }
    values.extend((0..columns).map(|column| [0.0, 0.3, -0.0, -2.0][column / 32 % 4]));
    values
}

#[test]
fn a_cache_is_written_with_the_cpus_bytes() {
    for rig in CHIPS.map(|chip| Rig::new(chip, Engines::Fastest)) {
        for (ty, columns) in CACHE_TYPES.into_iter().flat_map(|ty| [32, 192, 544].map(|columns| (ty, columns))) {
            let values = awkward_rows(columns);
            let count = values.len() / columns;
            let [actual, expected] = [&rig.backend, &Backend::cpu().unwrap()].map(|backend| {
                let context = Context::new();
                let (cache, ids) = (context.tensor(ty, &[columns, count]), context.tensor(Type::I64, &[count]));
                let rows = context.tensor(Type::F32, &[columns, count]);
                let write = op!(&context, ggml_set_rows(cache, rows, ids));
                assert!(backend.supports(write), "{}", ty.name());
                context.allocate(backend, Role::Data).unwrap();
                rows.write(0, bytemuck::cast_slice(&values));
                ids.write(0, bytemuck::cast_slice(&Vec::from_iter(0..count as i64)));
                backend.compute(write).unwrap();
                cache.read(0, cache.tensor().nbytes())
            });
            // Blocks are compared by their values, as a zero may have either sign, and a scale of zero any codes.
            let [actual, expected] = [actual, expected].map(|bytes| values_of(ty, &bytes));
            // Q8_0's and IQ4_NL's scales may round to the next fp16, and the CPU's Q8_0 breaks ties by its instruction set.
            let (share, blocks) = match ty {
                Type::Q8_0 => (1.0 / 100.0, usize::MAX),
                Type::IQ4_NL => (1.0 / 1000.0, 1 + values.len() / 32 / 100),
                _ => (0.0, 0),
            };
            let pairs = actual.chunks(32).zip(expected.chunks(32)).filter(|(actual, expected)| actual != expected);
            for (number, (actual, expected)) in pairs.enumerate() {
                let largest = expected.iter().fold(0f32, |most, value| most.max(value.abs()));
                let is_near = actual
                    .iter()
                    .zip(expected)
                    .all(|(a, b)| (a - b).abs() <= share * largest + 128.0 / (1 << 24) as f32);
                assert!(is_near && number < blocks, "{} of {columns}: {actual:?} for {expected:?}", ty.name());
            }
        }
    }
}

#[test]
fn a_cache_is_read_with_the_cpus_bits() {
    for rig in CHIPS.map(|chip| Rig::new(chip, Engines::Fastest)) {
        for (ty, columns) in CACHE_TYPES.into_iter().flat_map(|ty| [32, 544].map(|columns| (ty, columns))) {
            let values = awkward_rows(columns);
            let bytes = hexrock_models::quantise(ty, columns, &values);
            assert_same_as_cpu(
                &rig,
                ty,
                Role::Data,
                |graph| op!(graph.ops, ggml_cast(graph.blocks(ty, &[columns, values.len() / columns], &bytes); Type::F32)),
            );
        }
    }
}

/// llama.cpp's graph for a quantised cache whose positions move: it expands the keys, rotates them, and writes them back in place.
#[test]
fn the_keys_of_a_cache_are_shifted() {
    const WIDTH: usize = 64;
    const HEADS: usize = 3;
    const CELLS: usize = 40;
    for (rig, ty) in CHIPS.into_iter().flat_map(|chip| CACHE_TYPES.map(|ty| (Rig::new(chip, Engines::Fastest), ty))) {
        let [actual, expected] = [&rig.backend, &Backend::cpu().unwrap()].map(|backend| {
            let context = Context::new();
            let (cache, shifts) = (context.tensor(ty, &[WIDTH * HEADS, CELLS]), context.tensor(Type::I32, &[CELLS]));
            let head_bytes = WIDTH / ty.block_len() * ty.block_bytes();
            let strides = [head_bytes, head_bytes * HEADS, head_bytes * HEADS * CELLS];
            let keys = context.view(cache, [WIDTH, HEADS, CELLS, 1], strides, 0);
            let expanded = op!(&context, ggml_cast(keys; Type::F32));
            let rotated = op!(&context, ggml_rope(expanded, shifts; WIDTH as i32, 0));
            let written = op!(&context, ggml_cpy(rotated, keys));
            assert!([expanded, rotated, written].into_iter().all(|node| backend.supports(node)), "{}", ty.name());
            context.allocate(backend, Role::Data).unwrap();
            cache.write(0, &random_rows(ty, WIDTH * HEADS, CELLS, 3));
            shifts.write(0, bytemuck::cast_slice(&Vec::from_iter((0..CELLS as i32).map(|cell| -cell))));
            backend.compute(written).unwrap();
            values_of(ty, &cache.read(0, cache.tensor().nbytes()))
        });
        let difference = Difference::between(&expected, &actual);
        assert!(difference.nmse < 1e-4, "{}: {difference}", ty.name());
    }
}

/// Neither side is packed, so the blocks go through scratch.
#[test]
fn a_copy_within_one_type_keeps_its_blocks() {
    let rig = Rig::new(Chip::V79, Engines::Fastest);
    for ty in CACHE_TYPES.into_iter().chain([Type::Q2_K, Type::TQ1_0]) {
        let [actual, expected] = [&rig.backend, &Backend::cpu().unwrap()].map(|backend| {
            let context = Context::new();
            let [from, to] = [(); 2].map(|()| context.tensor(ty, &[256, 2, 3, 4]));
            let copy = op!(&context, ggml_cpy(context.permute(from, [0, 3, 1, 2]), context.permute(to, [0, 2, 1, 3])));
            assert!(backend.supports(copy), "{}", ty.name());
            context.allocate(backend, Role::Data).unwrap();
            from.write(0, &random_rows(ty, 256, 24, 4));
            backend.compute(copy).unwrap();
            to.read(0, to.tensor().nbytes())
        });
        assert!(actual == expected, "{}", ty.name());
    }
}
