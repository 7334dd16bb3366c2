//! Tile bytes against the formulas of the tile specification, and round trips.

use crate::gguf::{Random, code, factors, places_of_halves, scale_and_min, set_scattered_half, weight_types};
use crate::rig::{Case, Rig, chips};
use half::f16;
use htp_host::DataType::{self, *};
use htp_host::{Task, Tensor, Tiling};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::array::from_fn;

fn quantised_types() -> Vec<DataType> {
    weight_types().filter(|data_type| data_type.block_columns() > 1).collect()
}

/// The types whose tiles this file builds from their formulas. For all types, `walks` checks the rows that the DSP reads from the
/// tiles, bit for bit.
#[rustfmt::skip]
const WITH_FORMULAS: [DataType; 21] = [
    Q1_0, Q2_0, TQ2_0, Q2_K, Q4_0, Q4_1, IQ4_NL, MXFP4, NVFP4, Q5_0, Q5_1, Q8_0, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_XS,
    Q3_K_WIDE, Q4_K_WIDE, Q5_K_WIDE, Q6_K_WIDE,
];

/// A tile's columns and bytes.
fn tile_size(data_type: DataType) -> (usize, usize) {
    match data_type {
        Q1_0 => (128, 576),
        Q2_0 | TQ2_0 => (64, 576),
        NVFP4 => (64, 1152),
        Q2_K => (32, 336),
        Q3_K_WIDE => (32, 512),
        MXFP4 => (32, 544),
        Q4_0 | IQ4_NL => (32, 576),
        Q4_1 | Q4_K_WIDE => (32, 640),
        Q5_0 => (32, 704),
        Q5_1 | Q5_K_WIDE => (32, 768),
        Q6_K_WIDE => (32, 896),
        Q3_K | Q4_K | Q5_K | Q6_K | IQ4_XS => (256, 32 * data_type.block_bytes()),
        _ => (32, 1088),
    }
}

/// Adds row `r` to the tile that starts at column `first` of `block`.
fn add_row(data_type: DataType, tile: &mut [u8], r: usize, block: &[u8], first: usize) {
    for k in 0..tile_size(data_type).0 {
        let (q, g, lane) = (code(data_type, block, first + k), k / 4, 4 * r + k % 4);
        let mut or = |at: usize, bits: u8, shift: usize| tile[at] |= bits << shift;
        match data_type {
            Q8_0 => or(k / 2 * 64 + 2 * r + k % 2, q, 0),
            Q1_0 => or(k / 32 * 128 + lane, q, g % 8),
            Q2_0 | TQ2_0 | Q2_K | Q3_K_WIDE => or(g / 4 * 128 + lane, q & 3, g % 4 * 2),
            Q5_0 | Q6_K_WIDE | NVFP4 => or(g / 2 * 128 + lane, q & 15, g % 2 * 4),
            _ => or(k / 2 * 32 + r, q & 15, k % 2 * 4),
        }
        match data_type {
            Q3_K_WIDE => or(256 + lane, u8::from(q < 4), g),
            Q5_0 => or(512 + lane, q >> 4, g),
            Q6_K_WIDE => or(512 + g / 4 * 128 + lane, q >> 4, g % 4 * 2),
            Q5_1 | Q5_K_WIDE => or(640 + (k / 2 * 32 + r) % 128, q >> 4, 2 * (k / 8) + k % 2),
            _ => {}
        }
    }
    let (end, j) = (tile.len(), first / 32);
    let [(scale, min), (second_scale, _)] = [0, 16].map(|k| scale_and_min(data_type, block, first + k));
    let mut put = |at: usize, value: f32| tile[at..at + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
    match data_type {
        MXFP4 => tile[512 + r] = block[0],
        NVFP4 => tile[1024 + 4 * r..][..4].copy_from_slice(&[block[0], block[2], block[1], block[3]]),
        Q4_1 | Q5_1 | Q4_K_WIDE | Q5_K_WIDE => _ = (put(512 + 4 * r, scale), put(514 + 4 * r, min)),
        Q3_K_WIDE | Q6_K_WIDE => _ = (put(end - 128 + 2 * r, scale), put(end - 64 + 2 * r, second_scale)),
        Q2_K => {
            if r / 8 == j % 4 {
                put(
                    320 + 2 * (r % 8),
                    if j < 4 { crate::gguf::half(block, 80) } else { -crate::gguf::half(block, 82) },
                );
            }
            (tile[256 + r], tile[288 + r]) = (block[2 * j], block[2 * j + 1]);
        }
        _ => put(end - 64 + 2 * r, scale),
    }
}

/// Adds row `r` to a compact tile.
fn add_compact_row(data_type: DataType, tile: &mut [u8], r: usize, block: &[u8]) {
    let (width, factor_width, factor_zero) = match data_type {
        Q3_K => (3, 6, 32),
        Q4_K => (4, 6, 0),
        IQ4_XS => (4, 6, 32),
        Q5_K => (5, 6, 0),
        _ => (6, 8, 0),
    };
    // Puts eight or four numbers end to end, and each byte of the whole in its place.
    let mut pack = |width: usize, numbers: &[u8], place: &dyn Fn(usize) -> usize| {
        let whole = numbers.iter().rev().fold(0u64, |whole, &number| whole << width | u64::from(number));
        (0..width * numbers.len() / 8).for_each(|n| tile[4 * r + place(n)] = whole.to_le_bytes()[n]);
    };
    for (j, b) in (0..8).flat_map(|j| (0..4).map(move |b| (j, b))) {
        let column = |i: usize| if data_type == Q4_K { i / 2 * 8 + 2 * b + i % 2 } else { 4 * i + b };
        let codes: [u8; 8] = from_fn(|i| code(data_type, block, 32 * j + column(i)));
        pack(width, &codes, &|n| 128 * (width * j + n) + b);
    }
    for b in 0..if data_type == IQ4_XS { 2 } else { 4 } {
        let factor = |j: usize| match data_type {
            Q3_K | Q6_K => factors(data_type, block, 32 * j + b / 2 * 16)[0],
            _ => factors(data_type, block, 32 * j)[b / 2],
        };
        let stored: [u8; 4] = from_fn(|i| (factor(2 * i + b % 2) + factor_zero) as u8);
        let place = |n: usize| if data_type == IQ4_XS { n / 2 * 128 + n % 2 * 2 } else { 128 * n };
        pack(factor_width, &stored, &|n| 1024 * width + place(n) + b);
    }
    let end = tile.len();
    match data_type {
        Q4_K | Q5_K => tile[end - 128 + 4 * r..][..4].copy_from_slice(&[block[0], block[1], block[2], block[3] ^ 0x80]),
        IQ4_XS => tile[end - 126 + 4 * r..][..2].copy_from_slice(&block[..2]),
        _ => tile[end - 64 + 2 * r..][..2].copy_from_slice(&block[data_type.block_bytes() - 2..][..2]),
    }
}

#[test]
fn tiles_follow_their_formulas() {
    let (columns, rows, matrices) = (1280, 45, 2);
    for data_type in WITH_FORMULAS {
        let tensor = Tensor::contiguous(data_type, [columns, rows, matrices, 1]);
        let (flat, tiling) = (Random(1).blocks(data_type, tensor.extent()), Tiling::of(&tensor).unwrap());
        let mut storage = vec![0xaa; tiling.bytes()];
        tiling.write(&mut storage, 0, &flat).unwrap();

        let (tile_columns, tile_bytes) = tile_size(data_type);
        let (across, down) = (columns / tile_columns, rows.div_ceil(32));
        for (index, tile) in storage.chunks(tile_bytes).take(matrices * down * across).enumerate() {
            let (matrix, first_row, column) =
                (index / across / down, index / across % down * 32, index % across * tile_columns);
            let mut expected = vec![0; tile_bytes];
            for row in first_row..rows.min(first_row + 32) {
                let block = column / data_type.block_columns() * data_type.block_bytes();
                let block = &flat[matrix * tensor.strides[2] + row * tensor.strides[1] + block..];
                match tile_columns {
                    256 => add_compact_row(data_type, &mut expected, row - first_row, block),
                    _ => add_row(data_type, &mut expected, row - first_row, block, column % data_type.block_columns()),
                }
            }
            if matches!(data_type, Q3_K | Q6_K) && index % across % 2 == 1 {
                expected.rotate_right(64);
            }
            assert_eq!(tile, expected, "{data_type}, tile {index}");
        }
    }
}

#[test]
fn a_scale_that_is_not_finite_flags_its_stripe() {
    for data_type in quantised_types() {
        let tensor = Tensor::contiguous(data_type, [512, 70, 1, 1]);
        let (sound, tiling) = (Random(2).blocks(data_type, tensor.extent()), Tiling::of(&tensor).unwrap());
        let flags = |flat: &[u8]| {
            let mut storage = vec![0xaa; tiling.bytes()];
            tiling.write(&mut storage, 0, flat).unwrap();
            *storage.last_chunk::<3>().unwrap()
        };
        assert_eq!(flags(&sound), [0, 0, 0], "{data_type}");
        for (&at, block) in places_of_halves(data_type).iter().flat_map(|at| [(at, 0), (at, 1)]) {
            let mut spoilt = sound.clone();
            let start = 40 * tensor.strides[1] + block * data_type.block_bytes() + at;
            spoilt[start..][..2].copy_from_slice(&f16::NEG_INFINITY.to_le_bytes());
            assert_eq!(flags(&spoilt), [0, 1, 0], "{data_type}, byte {at} of block {block}");
        }
        if data_type == IQ1_M {
            let mut spoilt = sound.clone();
            set_scattered_half(&mut spoilt[40 * tensor.strides[1]..], f32::NAN);
            assert_eq!(flags(&spoilt), [0, 1, 0]);
        }
    }
}

#[test]
fn tiles_take_little_more_than_their_file() {
    for data_type in quantised_types().into_iter().filter(|&data_type| data_type == data_type.in_gguf()) {
        let tensor = Tensor::contiguous(data_type, [4096, 4096, 1, 1]);
        let growth = Tiling::of(&tensor).unwrap().bytes() as f64 / tensor.extent() as f64;
        assert!(growth <= 1.15, "{growth} for {data_type}");
    }
}

/// The matrices of Llama 3.2 1B, Qwen2.5 1.5B, Gemma 2 2B and a small model. The last three have odd numbers of blocks.
#[test]
fn a_q4_k_m_model_takes_little_more_than_its_file() {
    let models = [
        [2048, 512, 8192, 128_256, 16],
        [1536, 256, 8960, 151_936, 28],
        [2304, 1024, 9216, 256_000, 26],
        [768, 768, 2304, 32_000, 12],
    ];
    for [width, cache, hidden, vocabulary, layers] in models {
        let layer = |sensitive| {
            let attention =
                [(Q4_K, width, width), (Q4_K, width, cache), (sensitive, width, cache), (Q4_K, width, width)];
            attention.into_iter().chain([(Q4_K, width, hidden), (Q4_K, width, hidden), (sensitive, hidden, width)])
        };
        let matrices = (0..layers).flat_map(|index| layer([Q6_K, Q4_K][index % 2])).chain([(Q6_K, width, vocabulary)]);
        let (mut file, mut memory) = (0, 0);
        for (data_type, columns, rows) in matrices {
            let tensor = Tensor::contiguous(data_type, [columns, rows, 1, 1]);
            file += tensor.extent();
            memory += Tiling::of(&tensor.with_fastest_tiles()).unwrap().bytes().next_multiple_of(128);
        }
        assert!(memory as f64 <= 1.02 * file as f64, "{memory} bytes for {file} at width {width}");
    }
}

/// The cycles of a few products in a row, as in a model, once their buffers are mapped.
fn steady_cycles(rig: &Rig, case: &Case) -> u64 {
    let (plan, tiling) =
        (rig.session.device().plan(&case.op(), &case.result).unwrap(), Tiling::of(&case.weights).unwrap());
    let [weights, result] = [tiling.bytes(), case.result.extent()].map(|bytes| rig.session.alloc(bytes).unwrap());
    weights.write(|storage| tiling.write(storage, 0, &case.weight_bytes)).unwrap();
    let activations = rig.upload(&case.activation_bytes);
    let tasks: [Task; 3] = from_fn(|_| Task {
        plan: &plan,
        inputs: vec![weights.tiled(0, tiling, 0), activations.flat(0)],
        outputs: vec![result.flat(0)],
    });
    rig.session.run(&tasks[..1]).unwrap();
    rig.session.run(&tasks).unwrap().cycles
}

/// For rows that compact tiles must pad, the tiles that are chosen take fewer cycles for a token than the others.
#[test]
fn wide_tiles_are_chosen_where_they_are_faster() {
    /// One choice serves all chips, and on some it is a tie, which the order of transfers decides.
    const TIE_PERCENT: u64 = 5;
    for rig in chips().map(Rig::new) {
        let mut gained = 0;
        for (compact, wide) in [(Q3_K, Q3_K_WIDE), (Q6_K, Q6_K_WIDE)] {
            // Without padding, small matrices take about as long in both, and the smaller tiles stay.
            assert_eq!(Tensor::contiguous(compact, [4096, 256, 1, 1]).with_fastest_tiles().data_type, compact);
            for (columns, rows, faster, slower) in
                [(256, 4096, wide, compact), (768, 768, wide, compact), (2304, 4096, compact, wide)]
            {
                assert_eq!(Tensor::contiguous(compact, [columns, rows, 1, 1]).with_fastest_tiles().data_type, faster);
                let cycles = |data_type| steady_cycles(&rig, &Case::plain(data_type, columns, rows, 1));
                let ([fast, slow], chip) = ([faster, slower].map(cycles), rig.simulator.config().chip);
                assert!(
                    100 * fast < (100 + TIE_PERCENT) * slow,
                    "{fast} cycles for {faster} and {slow} for {slower} of {columns} × {rows} on {chip}"
                );
                gained += slow as i64 - fast as i64;
            }
        }
        assert!(gained > 0, "{gained}");
    }
}

#[test]
fn ranges_outside_the_tensor_are_refused() {
    let tiling = Tiling::of(&Tensor::contiguous(Q4_0, [32, 1, 1, 1])).unwrap();
    let mut storage = vec![0; tiling.bytes()];
    assert!(tiling.write(&mut storage, 1, &[0; 18]).is_err());
    assert!(tiling.write(&mut storage, usize::MAX, &[0; 2]).is_err());
    assert!(tiling.read(&storage[1..], 0, &mut [0; 18]).is_err());
    assert!(Tiling::of(&Tensor::contiguous(Q4_0, [48, 1, 1, 1])).is_none());
    assert!(Tiling::of(&Tensor::contiguous(Q4_0, [1 << 40, 1 << 40, 1, 1])).is_none());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    /// The bytes are arbitrary, so scales are also NaN, infinite and subnormal.
    #[test]
    fn any_bytes_written_in_any_pieces_read_back(
        data_type in prop::sample::select(quantised_types()),
        (blocks, rows, matrices) in (1..30usize, 1..70usize, 1..3usize),
        seed: u64,
    ) {
        let tensor = Tensor::contiguous(data_type, [blocks * data_type.block_columns(), rows, matrices, 1]);
        let (tiling, mut random) = (Tiling::of(&tensor).unwrap(), Random(seed));
        let (flat, mut storage) = (random.bytes(tensor.extent()), random.bytes(tiling.bytes()));
        let mut cuts = [0, random.below(flat.len()), random.below(flat.len()), flat.len()];
        cuts.sort();
        for piece in [1, 2, 0] {
            tiling.write(&mut storage, cuts[piece], &flat[cuts[piece]..cuts[piece + 1]]).unwrap();
        }
        let mut at_once = vec![0; tiling.bytes()];
        tiling.write(&mut at_once, 0, &flat).unwrap();
        prop_assert!(storage == at_once);

        for (start, end) in [(0, flat.len()), (cuts[1], cuts[2])] {
            let mut back = vec![0; end - start];
            tiling.read(&storage, start, &mut back).unwrap();
            prop_assert!(back == flat[start..end]);
        }
    }
}
