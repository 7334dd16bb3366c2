//! The quantised types that no cache has, written and read flat, against ggml's CPU backend.

use super::rig::Rig;
use super::types::values_of;
use crate::support::ops::{evaluate, op};
use ggml_backend::Type;
use half::{bf16, f16};
use hexagon_sim::{Chip, Config};
use hexrock::graph::{Backend, Context, Difference, Node, Role, random_rows};
use htp_host::Engines;

const CHIPS: [Chip; 2] = [Chip::V73, Chip::V79];
/// The backends find it by its name, and so have no constant for it.
const NVFP4: Type = Type(40);
#[rustfmt::skip]
const TYPES: [Type; 12] = [
    Type::Q1_0, Type::Q2_0, Type::TQ1_0, Type::TQ2_0, Type::MXFP4, NVFP4,
    Type::Q2_K, Type::Q3_K, Type::Q4_K, Type::Q5_K, Type::Q6_K, Type::IQ4_XS,
];
const COLUMNS: usize = 256;
/// Those of [`awkward_rows`].
const PATTERNS: usize = 14;

/// A row of each pattern at each of some sizes.
fn awkward_rows(sizes: &[f32]) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(5);
    let mut values = Vec::new();
    for (size, pattern) in sizes.iter().flat_map(|size| (0..PATTERNS).map(move |pattern| (size, pattern))) {
        values.extend((0..COLUMNS).map(|column| {
            let x = 2.0 * random.f32() - 1.0;
            let group = column / 32;
            size * match pattern {
                0 => x,
                1 => [0.0, -0.0][column % 2],
                // One sign.
                2 => x.abs(),
                3 => -0.5 - x.abs(),
                // Ties, also between the greatest magnitudes.
                4 => f16::from_f32(x).to_f32(),
                5 => bf16::from_f32(x).to_f32(),
                6 => (8.0 * x).round() / 8.0,
                7 => x.signum(),
                // An outlier in the block, and in each group of zeros.
                8 if column == 77 => 1000.0,
                8 => x,
                9 if column % 16 == group => x,
                9 => 0.0,
                // Groups of equal values, and of all sizes.
                10 => [0.0, 0.3, -0.0, -2.0][group % 4],
                11 => x / (1 << (2 * group)) as f32,
                // The greatest magnitude is just under a power of two.
                12 if column % 32 == 3 => 1.0 - (1 << group) as f32 * f32::EPSILON / 2.0,
                12 => x / 2.0,
                _ => x.powi(5),
            }
        }));
    }
    values
}

/// The bytes of a tensor after a node has written to it, from some F32 rows. It starts with random blocks.
fn written(
    backend: &Backend,
    ty: Type,
    values: &[f32],
    write: impl for<'a> Fn(&'a Context, Node<'a>, Node<'a>) -> Node<'a>,
) -> Vec<u8> {
    let context = Context::new();
    let count = values.len() / COLUMNS;
    let [rows, blocks] = [Type::F32, ty].map(|ty| context.tensor(ty, &[COLUMNS, count]));
    let node = write(&context, rows, blocks);
    let guard = context.tensor(Type::I8, &[256]);
    assert!(backend.supports(node), "{}", ty.name());
    context.allocate(backend, Role::Data).unwrap();
    rows.write(0, bytemuck::cast_slice(values));
    blocks.write(0, &random_rows(ty, COLUMNS, count, 6));
    guard.fill(0, 256, 0x5a);
    backend.compute(node).unwrap();
    assert_eq!(guard.read(0, 256), [0x5a; 256]);
    node.read(0, node.tensor().nbytes())
}

fn copied(backend: &Backend, ty: Type, values: &[f32]) -> Vec<u8> {
    written(backend, ty, values, |context, rows, blocks| op!(context, ggml_cpy(rows, blocks)))
}

/// The numbers of the rows in which two lists differ.
fn differing_rows<T: PartialEq>(actual: &[T], expected: &[T], rows: usize) -> Vec<usize> {
    let pairs = actual.chunks(actual.len() / rows).zip(expected.chunks(expected.len() / rows));
    pairs.enumerate().filter(|(_, (actual, expected))| actual != expected).map(|(row, _)| row).collect()
}

#[test]
fn blocks_are_written_with_the_cpus_bytes() {
    const SIZES: [f32; 4] = [1.0, 1.0 / 65536.0, 0.013, 512.0];
    // At these, sums underflow or overflow, and a scale may be zero, with any codes, or infinite.
    const EXTREME_SIZES: [f32; 2] = [1e-20, 2e5];
    let cpu = Backend::cpu().unwrap();
    let mut faults = Vec::new();
    for (chip, rig) in CHIPS.map(|chip| (chip, Rig::new(chip, Engines::Fastest))) {
        for ty in TYPES {
            let values = awkward_rows(&[&SIZES[..], &EXTREME_SIZES].concat());
            let [actual, expected] = [&rig.backend, &cpu].map(|backend| copied(backend, ty, &values));
            let rows = values.len() / COLUMNS;
            let mut wrong = differing_rows(&actual, &expected, rows);
            let finite = |value: f32| value.is_finite().then_some(value);
            let [actual, expected] =
                [actual, expected].map(|bytes| Vec::from_iter(values_of(ty, &bytes).into_iter().map(finite)));
            let wrong_values = differing_rows(&actual, &expected, rows);
            wrong.retain(|row| *row < SIZES.len() * PATTERNS || wrong_values.contains(row));
            faults.extend((!wrong.is_empty()).then(|| format!("{} on {chip}: rows {wrong:?}", ty.name())));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

/// It has the least VTCM that a session takes.
#[test]
fn a_wild_value_reaches_its_own_block_and_no_other() {
    let cpu = Backend::cpu().unwrap();
    for chip in CHIPS {
        let mut config = Config::new(chip);
        config.vtcm_bytes = 64 << 10;
        let rig = Rig::with_config(config, Engines::Fastest);
        let wild = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, f32::MIN, f32::from_bits(1)];
        let tame = awkward_rows(&[1.0]);
        let mut values = tame.clone();
        wild.iter().enumerate().for_each(|(row, &value)| values[row * COLUMNS + 5] = value);
        for ty in TYPES {
            let actual = values_of(ty, &copied(&rig.backend, ty, &values));
            let expected = values_of(ty, &copied(&cpu, ty, &tame));
            for (row, (actual, expected)) in actual.chunks(COLUMNS).zip(expected.chunks(COLUMNS)).enumerate() {
                let untouched = if row < wild.len() { ty.block_len() } else { 0 };
                assert_eq!(actual[untouched..], expected[untouched..], "{} on {chip}", ty.name());
                let has_nan = ![Type::MXFP4, NVFP4].contains(&ty);
                let is_carried = wild.get(row).is_none_or(|value| value.is_finite() || actual[5].is_nan());
                assert!(is_carried || !has_nan, "{} on {chip}", ty.name());
            }
        }
    }
}

/// A sum in F32 shows that every block is read with the CPU's bits.
#[test]
fn an_adapter_is_merged_into_blocks() {
    let cpu = Backend::cpu().unwrap();
    let values = awkward_rows(&[0.1]);
    for rig in CHIPS.map(|chip| Rig::new(chip, Engines::Fastest)) {
        for ty in TYPES.into_iter().chain([Type::Q4_0, Type::Q5_1]) {
            let [actual, expected] = [&rig.backend, &cpu].map(|backend| {
                written(
                    backend,
                    ty,
                    &values,
                    |context, rows, blocks| op!(context, ggml_add_cast(blocks, rows; Type::F32)),
                )
            });
            assert!(actual == expected, "{}", ty.name());
        }
        for ty in [Type::Q4_0, NVFP4, Type::Q3_K] {
            let [actual, expected] = [&rig.backend, &cpu].map(|backend| {
                written(backend, ty, &values, |context, rows, blocks| op!(context, ggml_add_inplace(blocks, rows)))
            });
            assert!(actual == expected, "{}", ty.name());
        }
    }
}

/// The CPU rounds its queries to eight bits for these types, so it is given the cache's values in F32.
#[test]
fn attention_takes_keys_and_values_of_any_type() {
    const SHAPE: [usize; 3] = [COLUMNS, 2, 40];
    let cpu = Backend::cpu().unwrap();
    for rig in CHIPS.map(|chip| Rig::new(chip, Engines::Fastest)) {
        for types in [[Type::Q1_0, Type::Q4_K], [Type::Q8_0, Type::Q2_0], [Type::IQ3_S, Type::TQ1_0]] {
            let caches = types.map(|ty| (ty, random_rows(ty, COLUMNS, SHAPE[1] * SHAPE[2], 7)));
            let floats =
                caches.clone().map(|(ty, bytes)| (Type::F32, bytemuck::cast_slice(&values_of(ty, &bytes)).to_vec()));
            let [actual, expected] = [(&rig.backend, caches), (&cpu, floats)].map(|(backend, caches)| {
                let result = evaluate(backend, Role::Data, |graph| {
                    // As in a model, the heads of a position follow each other.
                    let [keys, values] = caches
                        .each_ref()
                        .map(|(ty, bytes)| graph.ops.permute(graph.blocks(*ty, &SHAPE, bytes), [0, 2, 1, 3]));
                    let queries = graph.data(Type::F32, &[COLUMNS, 3, 4]);
                    op!(graph.ops, ggml_flash_attn_ext(queries, keys, values; std::ptr::null_mut(), 0.1, 0.0, 0.0))
                });
                result.unwrap()
            });
            let difference = Difference::between(&expected, &actual);
            assert!(difference.nmse < 1e-5, "{:?}: {difference}", types.map(Type::name));
        }
    }
}
