//! Tasks that fit the registers and fail on boards. The simulator fails on each, and the library sends none.

use crate::client::with;
use crate::{Case, Rig, assert_mentions, both_drivers, random_floats, relative_error};
use rknpu_host::Precision::{Fp16, Int4, Int8};
use rknpu_host::regcmd::{Form, Matmul, Program, Sum, Word};
use rknpu_host::{Activation, Banks, Layout, Matrix, Options};
use rknpu_sim::Config;

fn with_banks(mut task: Matmul, data: usize) -> Vec<Word> {
    task.banks = Some((data, 12 - data));
    task.program(false).unwrap()
}

/// All the work goes to one core, so that each task meets what the last has left.
fn one_core(config: Config) -> Rig {
    let mut options = Options::default();
    options.core_mask = 1;
    Rig::with(config, &options).unwrap()
}

/// The library reads the program and refuses it with these words. Gives what becomes of it when it is sent anyway.
#[track_caller]
fn probe(rig: &Rig, program: &[Word], refusal: &str) -> rknpu_host::Result<usize> {
    Program::read(program).unwrap();
    assert_mentions(rig.device.replay(program, 1, Banks::Enforce).unwrap_err(), &[refusal]);
    rig.device.replay(program, 1, Banks::Probe).map(|outcome| outcome.mismatches)
}

#[test]
fn one_weight_bank_freezes_the_board_unless_b_is_wide() {
    let cases =
        [([171, 1024, 32], "hang"), ([144, 1024, 16], "hang"), ([700, 256, 256], "hang"), ([4, 3584, 64], "4 for B")];
    for (config, ([m, k, n], refusal)) in both_drivers().into_iter().cycle().zip(cases) {
        let rig = Rig::new(config);
        assert_mentions(
            probe(&rig, &with_banks(Matmul::new(Fp16, m, k, n), 11), refusal).unwrap_err(),
            &["power-cycle"],
        );
        assert_mentions(rig.board.complaints().join("\n"), &["hangs the NPU until it is power-cycled"]);
        rig.board.rest();
        assert!(rknpu_on_sim::open(&rig.board, &Options::default()).is_err(), "no reset clears it");
    }
    let rig = Rig::new(Config::vendor());
    let wide = with_banks(Matmul::new(Fp16, 176, 1024, 128), 11);
    assert_eq!(rig.device.replay(&wide, 1, Banks::Enforce).unwrap().mismatches, 0);
    assert!(probe(&rig, &with_banks(Matmul::new(Fp16, 469, 384, 384), 11), "hang").is_err());
    let mut cube = Matmul::new(Fp16, 256, 704, 16);
    cube.form = Form::Cube;
    assert_eq!(probe(&rig, &with_banks(cube, 11), "hang").unwrap(), 0, "this one passes on boards");
    cube.n = 32;
    assert!(probe(&rig, &with_banks(cube, 11), "hang").is_err());
}

#[test]
fn tall_products_with_a_narrow_b_keep_their_weight_banks() {
    let mut rng = fastrand::Rng::with_seed(9);
    for rig in both_drivers().map(Rig::new) {
        rig.check(Fp16, Layout::Prefill, [512, 2048, 32]);
        for (precision, _) in [Fp16, Int8].into_iter().cycle().zip(0..24) {
            // So many rows would fill eleven banks.
            let k = 32 * rng.usize(6..=32);
            let m = 11 * 512 / precision.bytes(k).div_ceil(64);
            rig.check(precision, Layout::Prefill, [m, k, rng.usize(1..=64)]);
        }
        assert_eq!(rig.board.complaints(), [""; 0]);
    }
}

#[test]
fn int4_rows_get_whole_entries() {
    let rig = Rig::new(Config::vendor());
    for k in [32, 64, 96, 128, 480] {
        let mut task = Matmul::new(Int4, 128, k, 64);
        task.form = Form::Fold;
        let program = task.program(false).unwrap();
        assert!(program.contains(&Word::new(0x0201, 0x1044, 128 * k.div_ceil(128) as u32)));
        assert_eq!(rig.device.replay(&program, 1, Banks::Enforce).unwrap().mismatches, 0);
        let shared = with(program, 0x1044, k as u32);
        if k % 128 == 96 {
            assert!(probe(&rig, &shared, "DATA_ENTRIES").is_err());
        } else {
            assert_eq!(rig.device.replay(&shared, 1, Banks::Enforce).unwrap().mismatches, 0);
        }
    }
}

#[test]
fn the_widest_tasks_spoil_the_int8_ones_after_them() {
    for (precision, form) in [(Fp16, Form::Cube), (Int4, Form::Fold)] {
        let (rig, case) = (one_core(Config::vendor()), Case::new([2, 64, 32]));
        let mut task = Matmul::new(precision, 4, 128, 8192);
        task.form = form;
        assert_mentions(task.program(false).unwrap_err(), &["N must be at most"]);
        assert_eq!(probe(&rig, &with_banks(task, 1), "N must be at most").unwrap(), 0);
        let after = case.multiply(&rig.device, &case.upload(&rig.device).unwrap());
        assert!(if precision == Fp16 { after.is_err() } else { after.unwrap() != case.expected() });
    }
}

#[test]
fn wide_tasks_that_leave_no_trace_replay_though_we_write_none() {
    let rig = one_core(Config::vendor());
    for (precision, n) in [(Int4, 8128), (Int8, 8192)] {
        let mut task = Matmul::new(precision, 4, 128, n);
        task.form = Form::Fold;
        assert_mentions(task.program(false).unwrap_err(), &["N must be at most 4096"]);
        assert_eq!(rig.device.replay(&with_banks(task, 1), 1, Banks::Enforce).unwrap().mismatches, 0);
    }
    rig.check(Int8, Layout::Prefill, [2, 64, 32]);
}

#[test]
fn int8_is_right_after_the_widest_products_and_blocks() {
    let (k, n) = (64, 8192);
    let (a, b, mut c) = (random_floats(3 * k, 1), random_floats(n * k, 2), vec![0.0; 3 * n]);
    let [left, right] = [&a, &b].map(|values| Matrix::f32(values, k).unwrap());
    for rig in both_drivers().map(one_core) {
        for precision in [Fp16, Int4, Int8] {
            rig.check(precision, Layout::Decode, [1, k, n]);
        }
        rig.device.matmul(Matrix::f32(&a[..k], k).unwrap(), right, &mut c[..n]).unwrap();
        rig.device.linear(right, None, None, Activation::None).unwrap().run(&[left], &mut c).unwrap();
        assert!(relative_error(&a, &b, k, &c) < 1e-3);

        let (case, mut found) = (Case::new([3, k, n]), vec![0; 3 * n]);
        let bias = Vec::from_iter((0..n as i32).map(|column| 8 * column - 30_000));
        rig.device.requantised(case.b(), &bias, &vec![1e-3; n]).unwrap().run_int8(case.a(), &mut found).unwrap();
        let exact = case.expected().into_iter().zip(bias.iter().cycle()).map(|(sum, bias)| (sum + bias) as f32 * 1e-3);
        assert!(exact.zip(found).all(|(exact, found)| (exact.clamp(-128.0, 127.0) - f32::from(found)).abs() <= 1.0));
    }
}

#[test]
fn deep_fp16_rows_need_a_grain_for_each_line_and_twice_the_weight_banks() {
    let rig = Rig::new(Config::vendor());
    let few_grains = with(Matmul::new(Fp16, 20, 3584, 32).program(false).unwrap(), 0x1010, 16 * 16);
    assert!(probe(&rig, &few_grains, "FEATURE_GRAINS").unwrap() > 0);
    assert!(probe(&rig, &with_banks(Matmul::new(Fp16, 36, 3584, 32), 8), "7 banks for B").unwrap() > 0);
}

#[test]
fn deep_slices_are_right_for_many_rows() {
    let mut rng = fastrand::Rng::with_seed(10);
    let rig = Rig::new(Config::vendor());
    for k in [1536, 3584, 3840, 8192].into_iter().chain((0..6).map(|_| rng.usize(1025..8192))) {
        for precision in [Fp16, Int8] {
            rig.check(precision, Layout::Decode, [110, k, 32]);
        }
    }
    assert_eq!(rig.board.complaints(), [""; 0]);
}

#[test]
fn fp16_runs_in_fold_form_as_far_as_boards_have_run_it() {
    let fold = |m, k, form, sum| {
        let mut task = Matmul::new(Fp16, m, k, 48);
        (task.form, task.sum) = (form, sum);
        task.program(false)
    };
    for rig in both_drivers().map(Rig::new) {
        for (m, k) in [(1, 64), (2, 32), (50, 1280), (12, 5120), (1022, 64)] {
            for form in [Form::Fold, Form::FoldTile { tensor_rows: m + 7 }] {
                let program = fold(m, k, form, Sum::Fp16).unwrap();
                assert!(program.contains(&Word::new(0x0201, 0x1010, 0x20)));
                assert_eq!(rig.device.replay(&program, 1, Banks::Enforce).unwrap().mismatches, 0, "{m} {k} {form:?}");
            }
        }
    }
    assert_mentions(fold(4, 64, Form::Fold, Sum::Fp32).unwrap_err(), &["only into fp16"]);
    assert_mentions(fold(5, 64, Form::Fold, Sum::Fp16).unwrap_err(), &["even"]);
    assert_mentions(fold(52, 1280, Form::Fold, Sum::Fp16).unwrap_err(), &["4 banks"]);
}
