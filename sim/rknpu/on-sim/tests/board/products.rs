//! Products of any shape, how they are submitted, and what they cost.

use crate::{Case, Rig, assert_mentions, both_drivers, is_long, random_floats, relative_error};
use rknpu_host::cost::Shape;
use rknpu_host::{Layout, MAX_DEPTH, Matrix, Precision, Product};
use rknpu_sim::Config;

const PRECISIONS: [Precision; 2] = [Precision::Fp16, Precision::Int8];

#[test]
fn random_shapes_match_the_cpu() {
    let mut rng = fastrand::Rng::with_seed(5);
    for config in both_drivers() {
        let rig = Rig::new(config);
        let mut left = if is_long() { 1000 } else { 100 };
        while left > 0 {
            let shape = [11, 14, 14].map(|bits| rng.u32(0..=bits)).map(|bits| rng.usize(1..=1 << bits));
            if shape[0].max(16) * shape[1] * shape[2].max(32) < 1 << 26 {
                let layout = rng.choice([Layout::Prefill, Layout::Decode]).unwrap();
                rig.check(rng.choice(PRECISIONS).unwrap(), layout, shape);
                left -= 1;
            }
        }
        assert_eq!(rig.board.complaints(), [""; 0]);
    }
}

#[test]
fn without_overlap_large_shapes_are_one_submit_per_core() {
    let mut options = rknpu_host::Options::default();
    options.stages = 1;
    let (tall, deep) =
        if is_long() { ([256, 11008, 4096], [512, 8192, 512]) } else { ([130, 11008, 96], [200, 8192, 96]) };
    for config in both_drivers() {
        let rig = Rig::with(config, &options).unwrap();
        for (shape, precision) in [tall, deep, [1, 288, 32000]].into_iter().flat_map(|s| PRECISIONS.map(|p| (s, p))) {
            let before = rig.board.stats();
            rig.check(precision, Layout::Prefill, shape);
            let after = rig.board.stats();
            assert!(after.submits - before.submits <= 3, "{shape:?}");
            assert_eq!(after.jobs, before.jobs.map(|jobs| jobs + 1), "{shape:?}");
        }
    }
}

#[test]
fn the_deepest_product_of_extreme_values_is_exact() {
    let rig = Rig::new(Config::vendor());
    let case =
        Case { a: vec![-128; MAX_DEPTH], b: [vec![-128; MAX_DEPTH], vec![127; MAX_DEPTH]].concat(), k: MAX_DEPTH };
    assert_eq!(case.multiply(&rig.device, &case.upload(&rig.device).unwrap()).unwrap(), case.expected());
}

#[test]
fn decode_is_one_task_over_all_of_k_on_each_core() {
    let rig = Rig::new(Config::vendor());
    for precision in PRECISIONS {
        let before = rig.board.stats().tasks;
        rig.check(precision, Layout::Decode, [1, 8192, 1536]);
        assert_eq!(rig.board.stats().tasks, before.map(|tasks| tasks + 1));
    }
}

#[test]
fn five_hundred_and_twelve_matrices_are_used_without_allocating() {
    for config in both_drivers() {
        let rig = Rig::new(config);
        let cases: Vec<_> = (0..512).map(|seed| Case::seeded([3, 256, 192], seed)).collect();
        let opened = rig.board.stats();
        let weights: Vec<_> = cases.iter().map(|case| case.upload(&rig.device).unwrap()).collect();
        assert!(rig.board.stats().allocations - opened.allocations <= 9, "24 MiB of weights take a few arenas");
        // `rocket` gets scratch of the right size at each core's first use, and an arena is synced at its own.
        for (case, weights) in cases.iter().zip(&weights) {
            case.multiply(&rig.device, weights).unwrap();
        }
        let before = rig.board.stats();
        for (case, weights) in cases.iter().zip(&weights) {
            assert_eq!(case.multiply(&rig.device, weights).unwrap(), case.expected());
        }
        let after = rig.board.stats();
        assert_eq!((after.allocations, after.submits), (before.allocations, before.submits + 512));
        assert!(after.synced_bytes - before.synced_bytes < 512 * (300 << 10), "no call syncs an arena");
    }
}

#[test]
fn freed_weights_make_room_for_others() {
    let rig = Rig::new(Config::vendor());
    let (empty, mut rng, mut held) = (rig.board.stats().live_bytes, fastrand::Rng::with_seed(6), Vec::new());
    for seed in 0..200 {
        let case = Case::seeded([1, rng.usize(1..2000), rng.usize(1..600)], seed);
        held.push((case.upload(&rig.device).unwrap(), case));
        if held.len() > 8 {
            let (weights, case) = held.swap_remove(rng.usize(..held.len()));
            assert_eq!(case.multiply(&rig.device, &weights).unwrap(), case.expected());
        }
    }
    assert_eq!(rig.device.memory().0, 3 * (4 << 20));
    drop(held);
    assert_eq!(rig.board.stats().live_bytes, empty);
    drop(rig.device);
    assert_eq!(rig.board.stats().live_bytes, 0);
}

#[test]
fn attention_heads_go_to_the_cores_in_turn_and_share_a_submit() {
    let (heads, tokens, width, cached) = (12, 37, 80, 150);
    let (queries, keys) = (random_floats(heads * tokens * width, 1), random_floats(heads * cached * width, 2));
    for config in both_drivers() {
        let rig = Rig::new(config);
        let (before, mut scores) = (rig.board.stats(), vec![0.0; heads * tokens * cached]);
        let operands = || queries.chunks(tokens * width).zip(keys.chunks(cached * width));
        let matrix = |elements| Matrix::f32(elements, width).unwrap();
        let head = |((q, k), c)| Product::new(matrix(q), matrix(k), c).unwrap();
        rig.device.run(&mut operands().zip(scores.chunks_mut(tokens * cached)).map(head).collect::<Vec<_>>()).unwrap();
        for ((q, k), c) in operands().zip(scores.chunks(tokens * cached)) {
            assert!(relative_error(q, k, width, c) < 5e-4);
        }
        let after = rig.board.stats();
        assert_eq!(after.jobs, before.jobs.map(|jobs| jobs + 1));
        assert_eq!([0, 1, 2].map(|core| after.tasks[core] - before.tasks[core]), [4; 3]);
    }
}

#[test]
fn a_pipeline_of_resident_and_transient_products_keeps_them_apart() {
    let shapes =
        [[300, 1500, 1800], [2, 70, 9], [260, 2100, 1500], [0, 5, 5], [5, 5, 0], [280, 1600, 1800], [9, 300, 40]];
    let cases = shapes.map(Case::new);
    let expected = cases.each_ref().map(Case::expected);
    for config in both_drivers() {
        let rig = Rig::new(config);
        let weights = cases.each_ref().map(|case| case.upload(&rig.device).unwrap());
        for parity in 0..2 {
            let (before, mut outputs) = (rig.board.stats().jobs[0], cases.each_ref().map(Case::output));
            let product = |(index, c): (usize, _)| {
                let b: rknpu_host::Right =
                    if index % 2 == parity { cases[index].b().into() } else { (&weights[index]).into() };
                Product::new(cases[index].a(), b, Vec::as_mut_slice(c)).unwrap()
            };
            rig.device.run(&mut outputs.iter_mut().enumerate().map(product).collect::<Vec<_>>()).unwrap();
            assert!(outputs == expected);
            assert!(rig.board.stats().jobs[0] - before >= 3, "each large product is a round, with host work behind it");
        }
    }
}

#[test]
fn any_finite_range_survives_and_a_nan_stays_in_its_row_or_column() {
    let (rig, k, n) = (Rig::new(Config::vendor()), 200, 40);
    for (precision, tolerance) in [(Precision::Fp16, 5e-4), (Precision::Int8, 2e-2)] {
        for (a_scale, b_scale) in [(1e6, 1.0), (1e-30, 1e20), (1e25, 1e-12), (1e-9, 1e-9)] {
            let mut a: Vec<_> = random_floats(4 * k, 3).iter().map(|x| x * a_scale).collect();
            let mut b: Vec<_> = random_floats(n * k, 4).iter().map(|x| x * b_scale).collect();
            let multiply = |a: &[f32], b: &[f32]| {
                let weights = rig.device.upload(Matrix::f32(b, k).unwrap(), precision, Layout::Prefill).unwrap();
                let mut c = vec![0.0; 4 * n];
                rig.device.matmul(Matrix::f32(a, k).unwrap(), &weights, &mut c[..]).unwrap();
                c
            };
            a[3 * k..].fill(0.0);
            assert!(relative_error(&a, &b, k, &multiply(&a, &b)) < tolerance, "{precision} {a_scale} {b_scale}");
            (a[k + 7], b[5 * k + 9]) = (f32::INFINITY, f32::NAN);
            for (index, value) in multiply(&a, &b).iter().enumerate() {
                assert_eq!(value.is_nan(), index / n == 1 || index % n == 5);
            }
        }
    }
}

#[test]
fn operands_that_disagree_are_named() {
    let (rig, other) = (Rig::new(Config::vendor()), Rig::new(Config::vendor()));
    let (case, floats) = (Case::new([2, 8, 3]), [0.0; 16]);
    let (weights, mut c) = (case.upload(&rig.device).unwrap(), case.output());
    let refusal = |a, c: &mut [i32]| rig.device.matmul(a, &weights, c).unwrap_err();
    assert_mentions(refusal(Matrix::i8(&case.a, 4).unwrap(), &mut c), &["rows of 4", "rows of 8"]);
    assert_mentions(refusal(case.a(), &mut c[1..]), &["5 elements", "2 rows of 3"]);
    assert_mentions(refusal(Matrix::f32(&floats, 8).unwrap(), &mut c), &["all floats"]);
    assert_mentions(case.multiply(&other.device, &weights).unwrap_err(), &["another device"]);
    assert_mentions(rig.device.upload(case.b(), Precision::Fp16, Layout::Prefill).err().unwrap(), &["fp16"]);
    for (depth, word) in [(0, "K is 0"), (5, "whole rows"), (MAX_DEPTH + 1, "131040")] {
        assert_mentions(Matrix::f32(&floats, depth).err().unwrap(), &[word]);
    }
}

/// The host prices its plan and the simulator prices the registers that reach it.
#[test]
fn the_two_cost_models_agree() {
    let large = if is_long() { [512, 4096, 4096] } else { [300, 2500, 800] };
    for config in both_drivers() {
        let rig = Rig::new(config);
        let cases = [(large, Layout::Prefill), ([1, 2048, 2048], Layout::Decode), ([8, 64, 9000], Layout::Decode)];
        for ((shape @ [m, k, n], layout), precision) in cases.into_iter().flat_map(|c| PRECISIONS.map(|p| (c, p))) {
            let before = rig.board.stats().seconds;
            rig.check(precision, layout, shape);
            let estimate = rig.device.cost_model().call(precision, Some(layout), &[Shape { m, k, n }]);
            let simulated = rig.board.stats().seconds - before;
            assert!((estimate.npu / simulated - 1.0).abs() < 1e-6, "{shape:?}: {estimate:?} and {simulated}");
        }
    }
}

#[test]
fn the_plan_for_a_large_int8_product_is_modelled_above_60_percent_of_peak_and_50_with_the_host() {
    let (model, shape) = (Rig::new(Config::vendor()).device.cost_model(), Shape { m: 512, k: 4096, n: 4096 });
    let estimate = model.call(Precision::Int8, Some(Layout::Prefill), &[shape]);
    assert!(shape.macs() / estimate.npu >= 0.6 * 3072e9, "{estimate:?}");
    assert!(shape.macs() / estimate.total >= 0.5 * 3072e9, "with the host's work: {estimate:?}");
}

#[test]
fn a_large_product_is_cut_into_chunks_that_overlap_and_a_small_one_is_not() {
    for rig in both_drivers().map(Rig::new) {
        for (shape, is_cut) in [([531, 1024, 2300], true), ([20, 64, 2300], false)] {
            let before = rig.board.stats().jobs;
            rig.check(Precision::Fp16, Layout::Prefill, shape);
            assert_eq!(rig.board.stats().jobs[0] - before[0] > 1, is_cut);
        }
    }
}
