//! What goes wrong, and how it is told.

use crate::rig::{Case, Rig, chips, driver, libraries, options};
use hexagon_sim::{Chip, Config, Simulator};
use htp_host::DataType::*;
use htp_host::{Buffer, Engines, Error, Op, Options, Session, Task, Tensor};
use std::sync::Arc;

fn open(chip: Chip, options: &Options, lacking: &'static [&str]) -> Result<Session, Error> {
    Session::open(driver(&Arc::new(Simulator::new(Config::new(chip)).unwrap()), lacking)?, options)
}

#[track_caller]
fn assert_says<T>(outcome: Result<T, impl ToString>, parts: &[&str]) {
    let message = outcome.err().expect("it should fail").to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

/// A plan for a larger machine overruns VTCM on the dispatcher, where the threads' areas are cut. A plan for a chip with
/// more threads fails there too.
#[test]
fn a_panic_names_its_place_and_the_session_lives() {
    for chip in chips() {
        let mut config = Config::new(chip);
        config.vtcm_bytes = 64 << 10;
        let (small, case) = (Rig::with(config, &options()), Case::plain(Q8_0, 4096, 256, 1));
        let mut large = *Rig::new(chip).session.device();
        large.feed = false;
        let plan = large.plan(&case.op(), &case.result).unwrap();
        let (w, x, y) =
            (small.upload(&case.weight_bytes), small.upload(&case.activation_bytes), small.upload(&[0; 1024]));
        for _ in 0..2 {
            let outcome = small.session.run(&[Task {
                plan: &plan,
                inputs: vec![w.flat(0), x.flat(0)],
                outputs: vec![y.flat(0)],
            }]);
            assert_says(outcome, &["MulMat of q8_0[4096, 256, 1, 1]", "panic at ", "requests.rs:"]);
            small.check(&case, Engines::Hvx);
        }
    }
}

/// The simulator stops a DSP whose HMX overflows, which makes a way to kill one.
#[test]
fn a_dead_dsp_loses_the_session_and_a_refusal_does_not() {
    let rig = Rig::new(chips().last().unwrap());
    assert!(rig.session.alloc(usize::MAX).is_err() && !rig.session.is_lost());
    let case = Case::plain(F16, 64, 32, 1);
    let (plan, buffer) =
        (rig.session.device().plan(&case.op(), &case.result).unwrap(), rig.session.alloc(8192).unwrap());
    // Once the batch has been sent.
    rig.simulator.inject(1, hexagon_sim::Mishap::Crash(0));
    let task = Task { plan: &plan, inputs: vec![buffer.flat(0), buffer.flat(4096)], outputs: vec![buffer.flat(8000)] };
    assert_says(rig.session.run(&[task]), &["MulMat of f16[64, 32, 1, 1]", "died"]);
    drop(buffer);
    assert!(rig.session.is_lost());
    assert_says(rig.session.alloc(1), &["must be reopened", "died"]);

    let (simulator, session) = (rig.simulator, rig.session);
    drop(session);
    let session = Session::open(driver(&simulator, &[]).unwrap(), &options()).unwrap();
    Rig { session, simulator }.check(&case, Engines::Hvx);
}

#[test]
fn an_id_out_of_range_is_named() {
    let rig = Rig::new(chips().last().unwrap());
    let mut case =
        Case::new(Tensor::contiguous(Q4_0, [64, 8, 4, 1]), Tensor::contiguous(F32, [64, 1, 3, 1]), 1).routed(2, 1);
    for id in [4, -2, i32::MIN] {
        case.ids[5] = id;
        assert_says(rig.run(&case, Engines::Fastest), &[&format!("token 2 asks for expert {id}, but there are 4")]);
    }
    case.ids[5] = 3;
    rig.check(&case, Engines::Fastest);
}

#[test]
fn a_result_may_lie_only_exactly_on_an_input_or_apart_from_it() {
    let rig = Rig::new(chips().last().unwrap());
    // Rows of 128 bytes, with as many between them.
    let x = Tensor { strides: [4, 256, 0, 0], ..Tensor::contiguous(F32, [32, 4, 1, 1]) };
    let buffer = rig.session.alloc(4096).unwrap();
    let run = |op, offset| {
        let plan = rig.session.device().plan(&op, &x).unwrap();
        rig.session.run(&[Task { plan: &plan, inputs: vec![buffer.flat(0)], outputs: vec![buffer.flat(offset)] }])
    };
    for offset in [0, 128, 1024] {
        run(Op::Copy { x }, offset).unwrap();
    }
    for (op, offset) in
        [(Op::Copy { x }, 4), (Op::Copy { x }, 256), (Op::Pad { x, before: [1, 0, 0, 0], circular: true }, 0)]
    {
        assert_says(run(op, offset), &["overlaps another operand"]);
    }
}

#[test]
fn operands_that_do_not_fit_their_plan_are_refused() {
    let chip = chips().last().unwrap();
    let (rig, other, case) = (Rig::new(chip), Rig::new(chip), Case::plain(F32, 32, 32, 1));
    let plan = rig.session.device().plan(&case.op(), &case.result).unwrap();
    let (own, foreign) = (rig.session.alloc(8192).unwrap(), other.session.alloc(8192).unwrap());
    let run = |inputs| rig.session.run(&[Task { plan: &plan, inputs, outputs: vec![own.flat(8000)] }]);
    assert_says(run(vec![own.flat(0)]), &["takes 2 inputs"]);
    assert_says(run(vec![own.flat(4100), own.flat(0)]), &["needs 4096 bytes at 4100"]);
    assert_says(run(vec![own.flat(usize::MAX), own.flat(0)]), &["needs 4096 bytes"]);
    assert_says(run(vec![foreign.flat(0), own.flat(0)]), &["another session"]);
    assert_says(rig.session.alloc(Buffer::MAX_BYTES + 1), &["2147479553 bytes", "can have 2147479552"]);
    rig.simulator.inject(0, hexagon_sim::Mishap::Refuse);
    assert_says(rig.session.alloc(560_000_000), &["560000000 bytes", " available", "offload fewer layers"]);
}

#[test]
fn refusals_give_their_reason() {
    let (rig, tensor) = (Rig::new(chips().last().unwrap()), Tensor::contiguous);
    let plan = |weights: Tensor, activations: Tensor| {
        let result = tensor(F32, [weights.shape[1], activations.shape[1], activations.shape[2], 1]);
        rig.session.device().plan(&Op::MulMat { weights, activations, precise: false }, &result)
    };
    let (weights, row) = (tensor(Q4_0, [64, 8, 1, 1]), tensor(F32, [64, 1, 1, 1]));
    assert_says(plan(tensor(I32, [64, 8, 1, 1]), row), &["i32 weights"]);
    assert_says(plan(weights, tensor(Q8_0, [64, 1, 1, 1])), &["q8_0 activations"]);
    assert_says(plan(weights, tensor(F32, [32, 1, 1, 1])), &["differ in depth"]);
    assert_says(plan(weights, Tensor { strides: [8, 512, 512, 512], ..row }), &["not contiguous"]);
    assert_says(plan(tensor(Q4_0, [64, 8, 2, 1]), tensor(F32, [64, 1, 3, 1])), &["does not broadcast"]);
    assert_says(plan(tensor(Q4_0, [64, 8, 0, 1]), row), &["empty"]);
    assert_says(plan(tensor(Q4_0, [64, usize::MAX, 1, 1]), row), &["2 GiB"]);
    assert!(plan(weights, tensor(F32, [64, 0, 1, 1])).is_ok());
}

#[test]
fn a_missing_or_wrong_library_is_named() {
    let (chip, directory) = (chips().last().unwrap(), tempfile::tempdir().unwrap());
    let (file, place) = (format!("libggml-htp-v{}.so", chip.version()), directory.path().to_str().unwrap());
    let mut options = Options::default();
    options.library_dirs.push(directory.path().into());
    assert_says(open(chip, &options, &[]), &[&file, place, "ADSP_LIBRARY_PATH", "AEE_EUNABLETOLOAD"]);

    std::fs::write(directory.path().join(&file), "not a library").unwrap();
    assert_says(open(chip, &options, &[]), &[&file, &format!("{place}: AEE_EUNABLETOLOAD")]);

    for older in chips().filter(|&older| older != chip) {
        std::fs::copy(libraries().join(format!("libggml-htp-v{}.so", older.version())), directory.path().join(&file))
            .unwrap();
        assert_says(open(chip, &options, &[]), &[&file, place, &format!("built for v{}", older.version())]);
    }
    options.arch = Some(66);
    assert_says(open(chip, &options, &[]), &["v66", "v68 or later"]);
}

#[test]
fn older_drivers_work_and_broken_ones_are_named() {
    let chip = chips().last().unwrap();
    let session = open(chip, &options(), &["rpcmem_alloc2", "remote_handle64_control"]).unwrap();
    assert!(session.device().hmx, "the known-answer test has run");
    assert_says(open(chip, &options(), &["fastrpc_mmap"]), &["lacks fastrpc_mmap"]);
}

#[test]
fn a_chip_without_usable_hmx_runs_on_hvx() {
    for chip in chips() {
        let mut config = Config::new(if chip == Chip::V73 { Chip::V73NoFp16Hmx } else { chip });
        config.hmx_units = u32::from(chip == Chip::V73);
        let rig = Rig::with(config, &options());
        assert!(!rig.session.device().hmx);
        assert_eq!(rig.check(&Case::plain(htp_host::DataType::F16, 256, 16, 5), Engines::Hmx).1.hmx_ops, 0);
        // The chip that lacks only fp16 still multiplies by quantised weights there.
        assert_eq!(rig.check(&Case::plain(Q4_0, 256, 16, 5), Engines::Hmx).1.hmx_ops, usize::from(chip == Chip::V73));
    }
}
