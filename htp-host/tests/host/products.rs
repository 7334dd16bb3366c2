//! Matrix products against sums in f64.

use crate::gguf::{Random, map_halves, weight_types};
use crate::rig::{Case, Rig, chips, driver, every_chip, options, relative_error};
use hexagon_sim::{Chip, Config};
use htp_host::DataType::{self, *};
use htp_host::{Engines, Phase, Precision, Task, Tensor, Tiling};
use std::iter::repeat;

const BOTH: [Engines; 2] = [Engines::Hvx, Engines::Hmx];

/// Seven rows take the kernels for four, two and one. So every kernel of every library runs, and a qfloat that the
/// compiler has moved or spilled in any of them stops the simulator.
#[test]
fn every_format_on_both_engines_of_every_chip() {
    for (chip, precision) in every_chip().flat_map(|chip| [(chip, Precision::W8a16), (chip, Precision::Fp16)]) {
        if precision == Precision::Fp16 && !chip.has_fp16_hmx() {
            continue;
        }
        let rig = Rig::with_precision(chip, precision);
        // Only HMX heeds the precision.
        let engines = &BOTH[usize::from(precision == Precision::Fp16)..];
        for (data_type, &engines) in weight_types().flat_map(|data_type| repeat(data_type).zip(engines)) {
            for blocks in [1, 13] {
                let k = if data_type.block_columns() == 1 { 67 } else { data_type.block_columns() } * blocks;
                let (_, report) = rig.check(&Case::plain(data_type, k, 45, 7), engines);
                let fits_hmx = data_type.block_columns() > 1 || (chip.has_fp16_hmx() && data_type != F32);
                assert_eq!(report.hmx_ops == 1, engines == Engines::Hmx && fits_hmx, "{data_type} on {chip}");
                assert_eq!(report.repacked_bytes, 0);
            }
        }
    }
}

/// Lays a tensor out with its outer dimensions in a random order, and perhaps a gap after each row.
fn scramble(random: &mut Random, data_type: DataType, shape: [usize; 4]) -> Tensor {
    let mut tensor = Tensor::contiguous(data_type, shape);
    let mut stride = tensor.strides[1] + random.below(2) * 3 * data_type.block_bytes();
    for dimension in [[1, 2, 3], [1, 2, 3], [2, 1, 3], [3, 2, 1]][random.below(4)] {
        tensor.strides[dimension] = stride;
        stride *= shape[dimension];
    }
    tensor
}

/// The chip's VTCM, threads and order of completion vary too, so products come in many passes and chunks.
#[test]
fn random_shapes_on_random_machines() {
    let (types, chips): (Vec<_>, Vec<_>) = (weight_types().collect(), chips().collect());
    for seed in 0..40 {
        let random = &mut Random(seed);
        let mut config = Config::new(chips[seed as usize % chips.len()]);
        (config.seed, config.vtcm_bytes) = (seed, 64 << 10 << random.below(8));
        config.hvx_units = 1 + random.below(config.hvx_units as usize) as u32;
        let rig = Rig::with(config, &options());
        for _ in 0..4 {
            let (data_type, activation_type) =
                (types[random.below(types.len())], [F32, F32, F16, BF16][random.below(4)]);
            let k = (1 + random.below(900)).next_multiple_of(data_type.block_columns());
            let [n, m, c, d, shares] = [130, 40, 3, 2, 2].map(|most| 1 + random.below(most));
            let routed = random.below(3) == 0;
            let (weights, activations) = match routed {
                true => ([k, n, 2 * c + d, 1], [k, shares, m, 1]),
                false => ([k, n, c, d], [k, m, c * shares, d]),
            };
            let (weights, activations) =
                (scramble(random, data_type, weights), scramble(random, activation_type, activations));
            let mut case = Case::new(weights, activations, seed);
            case.tiled = random.below(2) == 0;
            rig.check(&if routed { case.routed(2 * shares, seed) } else { case }, BOTH[random.below(2)]);
        }
    }
}

/// Activations of few bits often lie halfway between two codes. Weights with a minimum would sum any bias in how those round.
#[test]
fn ties_among_activations_add_no_error() {
    for chip in [Chip::V73, Chip::V79] {
        let rig = Rig::new(chip);
        for data_type in [DataType::Q2_K, DataType::Q4_1, Q4_0] {
            let mut case = Case::plain(data_type, 768, 64, 48);
            let error = |case: &Case| relative_error(case, &rig.run(case, Engines::Hvx).unwrap().0);
            let with_all_bits = error(&case);
            case.map_activations(|_, value| half::bf16::from_f32(value).to_f32());
            let with_few_bits = error(&case);
            assert!(with_few_bits < 1.15 * with_all_bits, "{data_type} on {chip}: {with_few_bits}, {with_all_bits}");
        }
    }
}

/// Beyond the widest pass, the most rows of a chunk, the window of ids and v73's 16-bit DMA strides.
#[test]
fn sizes_beyond_the_internal_limits() {
    for chip in chips().filter(|chip| [Chip::V73, Chip::V79].contains(chip)) {
        let rig = Rig::new(chip);
        let many_ids = |experts| {
            Case::new(Tensor::contiguous(Q4_0, [32, 5, experts, 1]), Tensor::contiguous(F32, [32, 1, 1100, 1]), 3)
                .routed(4, 4)
        };
        let cases = [
            Case::plain(Q4_0, 40_000, 33, 2),
            Case::plain(F16, 40_001, 3, 2),
            Case::plain(Q8_0, 32, 3, 2100),
            Case::plain(Q4_0, 32, 17_000, 2),
            many_ids(3),
            many_ids(300),
        ];
        for case in &cases {
            BOTH.into_iter().for_each(|engines| _ = rig.check(case, engines));
        }
    }
}

/// The stride is past the 24 bits of the later chips' DMA descriptors.
#[test]
fn a_slot_with_no_expert_gets_zeros() {
    for rig in chips().map(Rig::new) {
        for (data_type, n, tokens, period) in [(Q4_0, 45, 1, 1), (Q4_0, 2100, 3, 2), (F32, 1, 40, 3)] {
            let (weights, rows) = ([64, n, 3, 1], [64, 1, tokens, 1]);
            let case = Case::new(Tensor::contiguous(data_type, weights), Tensor::contiguous(F32, rows), 1);
            let case = case.routed(2, 1).skipping(period);
            BOTH.iter().for_each(|&engines| _ = rig.check(&case, engines));
        }
    }
}

#[test]
fn rows_far_apart() {
    let mut activations = Tensor::contiguous(F32, [64, 2, 1, 1]);
    activations.strides[1] = (1 << 24) + 128;
    let case = Case::new(Tensor::contiguous(Q4_0, [64, 32, 1, 1]), activations, 1);
    chips().for_each(|chip| _ = Rig::new(chip).check(&case, Engines::Hmx));
}

#[test]
fn activations_of_any_magnitude() {
    for chip in chips() {
        let rig = Rig::new(chip);
        for data_type in [Q4_0, Q4_K, F16] {
            let mut case = Case::plain(data_type, 256, 32, 6);
            case.map_activations(|index, x| x * [1e-20, 1e-5, 7e4, 1e12, 1e30, 1.0][index / 256]);
            BOTH.into_iter().for_each(|engines| _ = rig.check(&case, engines));

            // Neither a row of zeros nor one with a NaN disturbs its neighbours.
            for engines in BOTH {
                let mut case = Case::plain(data_type, 256, 32, 3);
                let (before, _) = rig.check(&case, engines);
                let largest = before.iter().fold(0f32, |most, value| most.max(value.abs()));
                case.map_activations(|index, x| if index == 7 { f32::NAN } else { x * f32::from(index / 256 != 2) });
                let (after, _) = rig.run(&case, engines).unwrap();
                // The NaN sends all rows to HVX.
                assert!(engines == Engines::Hmx || after[32..64] == before[32..64]);
                assert!(after[32..64].iter().zip(&before[32..]).all(|(a, b)| (a - b).abs() <= 0.02 * largest));
                assert!(after[64..].iter().all(|value| value.abs() < 1e-25), "{chip} {data_type} {:?}", &after[64..]);
                assert!(after[..32].iter().all(|value| value.is_nan()));
            }
        }
    }
}

/// No term cancels another, so these are the largest sums that such weights can give.
#[test]
fn hmx_meets_no_overflow_whatever_the_weights() {
    for (chip, precision) in chips().flat_map(|chip| [(chip, Precision::Fp16), (chip, Precision::W8a16)]) {
        let (rig, is_fp16) = (Rig::with_precision(chip, precision), precision == Precision::Fp16);
        for (weight, is_on_hmx) in [(1.0, true), (200.0, true), (-60_000.0, false), (3e-7, false)] {
            let weight = half::f16::from_f32(weight);
            let mut floats = Case::plain(F16, 4096, 32, 2);
            floats.weight_bytes = bytemuck::cast_slice(&vec![weight; 4096 * 32]).to_vec();
            // A code of 9 stands for 1, and the largest for 8 times that.
            let mut blocks = Case::plain(Q4_0, 4096, 32, 2);
            let block = [&weight.to_le_bytes()[..], &[0x99; 16]].concat();
            blocks.weight_bytes = block.repeat(4096);
            let takes_blocks = if is_fp16 { is_on_hmx && weight.to_f32() < 25.0 } else { weight.to_f32() > 0.0 };
            // In bytes, a code of 1 in 8 is 15.875 steps, which all round the same way.
            let tolerance = if is_fp16 { 1e-3 } else { 1e-2 };
            for (mut case, is_on_hmx, tolerance) in [(floats, is_on_hmx, 1e-3), (blocks, takes_blocks, tolerance)] {
                // Whole numbers would go to HVX beside floats.
                case.map_activations(|_, _| 1.001);
                let (sums, report) = rig.run(&case, Engines::Hmx).unwrap();
                let expected = 4096.0 * 1.001 * weight.to_f32();
                assert!(
                    sums.iter().all(|sum| (sum / expected - 1.0).abs() < tolerance),
                    "{sums:?} for {expected} on {chip}"
                );
                assert_eq!(report.hmx_ops == 1, is_on_hmx, "{} of {weight} on {chip}", case.weights);
            }
        }
    }
}

/// A block's fp16 is subnormal in many a model. Times its factors, it may also be beyond fp16.
#[test]
fn compact_weights_of_any_magnitude() {
    for rig in chips().map(Rig::new) {
        let types = [Q3_K, Q4_K, Q5_K, Q6_K, IQ4_XS, TQ1_0, IQ1_M, IQ2_XS, IQ3_S];
        for (data_type, gain) in types.into_iter().flat_map(|one| [(one, 1e-4), (one, 8e6)]) {
            let mut case = Case::plain(data_type, 768, 40, 3);
            map_halves(data_type, &mut case.weight_bytes, |half| half * gain);
            BOTH.into_iter().for_each(|engines| _ = rig.check(&case, engines));
        }
    }
}

/// Their scales are powers of two from all of fp32's range.
#[test]
fn mxfp4_weights_of_any_magnitude() {
    for rig in chips().map(Rig::new) {
        for exponent in [40, 103, 120, 127, 145, 200] {
            let mut case = Case::plain(MXFP4, 256, 32, 64);
            case.weight_bytes.chunks_mut(MXFP4.block_bytes()).for_each(|block| block[0] = exponent);
            rig.check(&case, Engines::Hmx);
        }
    }
}

/// Each row has one of the bytes, but for F8's NaNs.
#[test]
fn e4m3_weights_and_scales_of_any_magnitude() {
    for rig in chips().map(Rig::new) {
        let mut floats = Case::plain(F8_E4M3, 200, 256, 3);
        let finite = |byte: u8| if byte & 0x7f == 0x7f { 1 } else { byte };
        floats.weight_bytes.chunks_mut(200).zip(0..=255).for_each(|(row, byte)| row[1..].fill(finite(byte)));
        let mut blocks = Case::plain(NVFP4, 128, 256, 3);
        blocks
            .weight_bytes
            .chunks_mut(2 * NVFP4.block_bytes())
            .zip(0..=255)
            .for_each(|(row, byte)| row[..4].fill(byte));
        for engines in BOTH {
            rig.check(&floats, engines);
            rig.check(&blocks, engines);
        }
    }
}

#[test]
fn bf16_weights_outside_fp16_go_to_hvx() {
    for chip in chips() {
        let rig = Rig::new(chip);
        for (all, first, on_hmx) in [(1e-8, 1.0, false), (1.0, 1e7, false), (1e-3, 1.0, true), (0.0, 1.0, false)] {
            let mut case = Case::plain(BF16, 64, 40, 5);
            for (index, bytes) in case.weight_bytes.as_chunks_mut().0.iter_mut().enumerate() {
                let scale = if index == 0 { all * first } else { all };
                *bytes = half::bf16::from_f32(half::bf16::from_le_bytes(*bytes).to_f32() * scale).to_le_bytes();
            }
            let (_, report) =
                if all == 0.0 { rig.run(&case, Engines::Hmx).unwrap() } else { rig.check(&case, Engines::Hmx) };
            assert_eq!(report.hmx_ops == 1, on_hmx, "{chip} {all} {first}");
        }
    }
}

/// Scaled into fp16, the other channels' activations and these channels' weights would be lost.
#[test]
fn channels_of_huge_activations_and_tiny_weights() {
    const DEPTH: usize = 256;
    for rig in chips().map(Rig::new) {
        for (gain, period) in [(1e9, DEPTH), (1e5, DEPTH), (1e9, 2), (1e-9, DEPTH), (1e20, 50)] {
            let gain_at = |index: usize| if (index % DEPTH).is_multiple_of(period) { gain } else { 1.0 };
            let mut case = Case::plain(BF16, DEPTH, 40, 64);
            case.map_activations(|index, x| x * gain_at(index));
            for (index, bytes) in case.weight_bytes.as_chunks_mut().0.iter_mut().enumerate() {
                *bytes = half::bf16::from_f32(0.02 * half::bf16::from_le_bytes(*bytes).to_f32() / gain_at(index))
                    .to_le_bytes();
            }
            let pairs = rig.run(&case, Engines::Hmx).unwrap().0.into_iter().zip(case.reference());
            let (error, size) = pairs.fold((0.0, 0.0), |(error, size), (got, (sum, _))| {
                (error + (f64::from(got) - sum).powi(2), size + sum * sum)
            });
            assert!(error < 1e-5 * size, "{} for {gain} on {}", error / size, rig.simulator.config().chip);
        }
    }
}

/// They share a DSP process and its VTCM, and closing one must leave the other's HMX powered.
#[test]
fn two_sessions_take_turns_and_close_apart() {
    let first = Rig::new(chips().last().unwrap());
    let session = htp_host::Session::open(driver(&first.simulator, &[]).unwrap(), &options()).unwrap();
    let (second, case) = (Rig { session, simulator: first.simulator.clone() }, Case::plain(Q4_0, 256, 64, 32));
    for rig in [&first, &second, &first] {
        assert_eq!(rig.check(&case, Engines::Hmx).1.hmx_ops, 1);
    }
    drop(first);
    assert_eq!(second.check(&case, Engines::Hmx).1.hmx_ops, 1);
}

#[test]
fn every_hvx_unit_works_unless_hmx_needs_its_thread() {
    for (hmx, workers) in [(true, 3), (false, 4)] {
        let (mut config, mut options) = (Config::new(chips().last().unwrap()), options());
        (config.hardware_threads, config.hvx_units, options.hmx) = (4, 4, hmx);
        let rig = Rig::with(config, &options);
        assert_eq!((rig.session.device().hvx_threads, rig.session.device().hmx), (workers, hmx));
        rig.check(&Case::plain(Q4_0, 256, 256, 32), Engines::Fastest);
    }
}

#[test]
fn on_hvx_a_row_has_the_same_bits_in_any_company() {
    let rig = Rig::new(chips().last().unwrap());
    for data_type in weight_types() {
        let mut case = Case::plain(data_type, 512, 40, 7);
        let (together, _) = rig.check(&case, Engines::Hvx);
        (case.activations.shape[1], case.result.shape[1]) = (1, 1);
        for row in together.chunks(40) {
            assert_eq!(rig.run(&case, Engines::Hvx).unwrap().0, row, "{data_type}");
            case.activation_bytes.rotate_left(512 * 4);
        }
    }
}

/// Two rows take one stripe at a time. One row takes two, and then what is left over.
#[test]
fn on_hvx_a_stripe_has_the_same_bits_in_any_company() {
    for rig in chips().map(Rig::new) {
        let paired = weight_types().filter(|data_type| data_type.tiles().is_some_and(|tiles| tiles.pairs_stripes()));
        for (data_type, n) in paired.flat_map(|one| [(one, 1536), (one, 2590)]) {
            let mut case = Case::plain(data_type, 512, n, 2);
            let (singly, _) = rig.check(&case, Engines::Hvx);
            (case.activations.shape[1], case.result.shape[1]) = (1, 1);
            assert_eq!(rig.run(&case, Engines::Hvx).unwrap().0, singly[..n], "{data_type}");
        }
    }
}

/// Values at and near a block's largest, of either sign, are those whose codes could overflow.
#[test]
fn wide_activations_keep_their_bits() {
    for rig in chips().map(Rig::new) {
        for (data_type, steps) in
            [(Q4_1, 1904.0), (Q4_K, 1904.0), (Q5_1, 32512.0), (Q5_K, 32512.0), (Q6_K, 32512.0), (Q8_0, 32512.0)]
        {
            let mut case = Case::plain(data_type, 1024, 64, 16);
            case.map_activations(|index, x| x.signum() * (1.0 - x.abs() * [0.0, 0.01, 0.1, 1.0][index / 1024 % 4]));
            let (values, _) = rig.run(&case, Engines::Hvx).unwrap();
            // `Rig::check`'s bound is for 127 steps.
            for (got, (sum, size)) in values.into_iter().zip(case.reference()) {
                assert!((f64::from(got) - sum).abs() <= 2.4e-2 * 127.0 / steps * size, "{data_type}: {got} for {sum}");
            }
        }
    }
}

#[test]
fn the_planner_gives_few_rows_to_hvx_and_many_to_hmx() {
    let rig = Rig::new(chips().last().unwrap());
    for (rows, hmx) in [(1, false), (2, false), (32, true), (512, true)] {
        let (weights, activations) =
            (Tensor::contiguous(Q4_0, [4096, 4096, 1, 1]), Tensor::contiguous(F32, [4096, rows, 1, 1]));
        let plan =
            |precise| rig.session.device().plan(&htp_host::Op::MulMat { weights, activations, precise }, &activations);
        assert_eq!((plan(false).unwrap().uses_hmx(), plan(true).unwrap().uses_hmx()), (hmx, false), "{rows} rows");
    }
}

/// Each op reads what the last wrote, across more ops and buffers than one batch can hold.
#[test]
fn a_long_chain_is_cut_into_batches() {
    let rig = Rig::new(chips().last().unwrap());
    let mut case = Case::plain(F32, 4, 4, 1);
    let rotation: Vec<f32> = (0..16).map(|index| f32::from(index % 4 == (index / 4 + 1) % 4)).collect();
    case.weight_bytes = bytemuck::cast_slice(&rotation).to_vec();
    let plan = rig.session.device().plan(&case.op(), &case.result).unwrap();
    let weights = rig.upload(&case.weight_bytes);
    for (buffers, ops, batches) in [(2, 2049, 2), (150, 149, 3)] {
        let rows: Vec<_> = (0..buffers).map(|_| rig.upload(bytemuck::cast_slice(&[1f32, 2.0, 3.0, 4.0]))).collect();
        let task = |op: usize| Task {
            plan: &plan,
            inputs: vec![weights.flat(0), rows[op % buffers].flat(0)],
            outputs: vec![rows[(op + 1) % buffers].flat(0)],
        };
        assert_eq!(rig.session.run(&(0..ops).map(task).collect::<Vec<_>>()).unwrap().batches, batches);
        let last = rows[ops % buffers].read(bytemuck::pod_read_unaligned::<[f32; 4]>);
        assert_eq!(last.map(f32::round), [2.0, 3.0, 4.0, 1.0]);
    }
}

#[test]
fn views_of_tiled_weights() {
    let rig = Rig::new(chips().last().unwrap());
    let whole = Case::new(Tensor::contiguous(Q4_K, [512, 70, 3, 1]), Tensor::contiguous(F32, [512, 2, 3, 1]), 1);
    let tiling = Tiling::of(&whole.weights).unwrap();
    let stored = rig.session.alloc(tiling.bytes()).unwrap();
    stored.write(|storage| tiling.write(storage, 0, &whole.weight_bytes)).unwrap();

    let [_, row, matrix, _] = whole.weights.strides;
    let views =
        [(matrix + 32 * row, [512, 38, 2, 1], true), (5 * row, [512, 40, 3, 1], false), (144, [256, 70, 1, 1], false)];
    for (offset, shape, in_place) in views {
        let view = Tensor { shape, ..whole.weights };
        let mut case = Case::new(view, Tensor::contiguous(F32, [shape[0], 2, shape[2], 1]), 2);
        case.weight_bytes = whole.weight_bytes[offset..][..view.extent()].to_vec();
        let (expected, _) = rig.check(&case, Engines::Fastest);

        let plan = rig.session.device().plan(&case.op(), &case.result).unwrap();
        let (x, y) = (rig.upload(&case.activation_bytes), rig.session.alloc(case.result.extent()).unwrap());
        let task =
            Task { plan: &plan, inputs: vec![stored.tiled(0, tiling, offset), x.flat(0)], outputs: vec![y.flat(0)] };
        assert_eq!(rig.session.run(&[task]).unwrap().repacked_bytes == 0, in_place);
        y.read(|bytes| assert_eq!(bytemuck::cast_slice::<_, f32>(bytes), expected));
    }
}

#[test]
fn every_thread_traces_its_work() {
    let mut options = options();
    options.trace = htp_host::Trace::Threads;
    let rig = Rig::with(Config::new(chips().last().unwrap()), &options);
    let case = Case::plain(Q4_0, 256, 1024, 40);
    let threads = |report: &htp_host::Report, phase| {
        let spans = report.spans.iter().filter(|span| span.phase == phase);
        spans.fold(0u32, |seen, span| seen | u32::from(span.cycles > 0) << span.thread)
    };
    let workers = (1 << rig.session.device().hvx_threads) - 1;
    let ((_, hvx), (_, hmx)) = (rig.check(&case, Engines::Hvx), rig.check(&case, Engines::Hmx));
    assert_eq!([Phase::Prepare, Phase::HvxCompute].map(|phase| threads(&hvx, phase)), [workers, workers]);
    assert_eq!([Phase::Expand, Phase::HmxCompute].map(|phase| threads(&hmx, phase)), [workers, workers | 1 << 8]);
    assert!(
        matches!(hvx.tasks[..], [time] if (hvx.cycles / 2..hvx.cycles).contains(&time.cycles))
            && hvx.dropped_spans == 0
    );
    let clock = hvx.cycles as f64 / hvx.seconds / rig.simulator.rates().clock_hz;
    assert!((0.98..1.02).contains(&clock), "{clock}");
}

/// Rows of Q8_0 whose blocks have these scales.
fn with_scales(case: &mut Case, scale: impl Fn(usize) -> f32) {
    let blocks = case.weights.shape[0] / 32;
    for (index, block) in case.weight_bytes.chunks_mut(Q8_0.block_bytes()).enumerate() {
        block[..2].copy_from_slice(&half::f16::from_f32(scale(index % blocks)).to_le_bytes());
    }
}

/// Real models have a few columns whose activations are huge. Their weights may be ordinary, or as much smaller, or larger.
/// The CPU's 8-bit activations err by 0.4% at best, and by far more in a block with such a column.
#[test]
fn outlier_channels_cost_integer_hmx_no_more_than_the_cpu_loses() {
    const OUTLIER: usize = 5;
    for rig in chips().map(Rig::new) {
        for (activations, weights) in
            [(1.0, 1.0), (300.0, 1.0), (300.0, 1.0 / 300.0), (1e5, 1e-4), (0.01, 100.0), (1.0, 30.0)]
        {
            let mut case = Case::plain(Q8_0, 1024, 128, 40);
            with_scales(&mut case, |block| if block == OUTLIER { weights } else { 1.0 } / 256.0);
            case.map_activations(|index, value| if index % 1024 / 32 == OUTLIER { value * activations } else { value });
            let (results, _) = rig.run(&case, Engines::Hmx).unwrap();
            let (error, chip) = (relative_error(&case, &results), rig.simulator.config().chip);
            assert!(error < 0.015, "{error} for activations × {activations} and weights × {weights} on {chip}");
        }
    }
}

/// Where a block has few values, each one's rounding error comes many times, and activations of one sign add those up.
#[test]
fn activations_of_one_sign_do_not_add_up_rounding_errors() {
    for rig in chips().map(Rig::new) {
        for data_type in [DataType::Q2_K, DataType::Q2_0, DataType::Q3_K, DataType::Q4_1, DataType::Q4_K] {
            let mut case = Case::plain(data_type, 1024, 128, 16);
            case.map_activations(|_, value| value.abs());
            let (results, _) = rig.run(&case, Engines::Hmx).unwrap();
            // Its square is the tolerance of `test-backend-ops`.
            let error = relative_error(&case, &results);
            assert!(error < 0.022, "{error} for {data_type} on {}", rig.simulator.config().chip);
        }
    }
}

/// With 8, these would err by 1%. With many tokens, a thread finds that out in the midst of packing, and has to put its pair off.
#[test]
fn uneven_weights_get_sixteen_bits() {
    for rig in chips().map(Rig::new) {
        for (rows, tokens) in [(96, 40), (480, 150)] {
            let mut case = Case::plain(Q8_0, 512, rows, tokens);
            with_scales(&mut case, |block| if block == 3 { 0.01 } else { 0.002 });
            let (results, report) = rig.run(&case, Engines::Hmx).unwrap();
            let error = relative_error(&case, &results);
            assert!(error < 2e-3 && (report.hmx_ops, report.retries) == (1, 0), "{error}");
        }
    }
}
