//! Several NPUs and DSP processes: shared ops, fences, the all-reduce, and turns with VTCM.

use crate::acceptance::{KINDS, Maker};
use crate::data::Data;
use crate::gguf::Random;
use crate::rig::{BOTH_TRANSPORTS, Case, Rig, chips, driver, libraries, options};
use hexagon_sim::{Chip, Config, Platform, Queues};
use htp_host::DataType::*;
use htp_host::{Binary, Collective, Engines, Error, Op, Options, Session, Task, Tensor, Term, Trace};

pub fn on_npus(chip: Chip, npus: u32) -> (Config, Options) {
    let (mut config, mut options) = (Config::new(chip), options());
    (config.npus, options.npus) = (npus, (0..npus).collect());
    (config, options)
}

/// A phone on which batches go by queue, or else by call. Unlike the open library, its driver knows four NPUs.
fn phone(by_queue: bool) -> Platform {
    let mut platform = Platform::ANDROID;
    platform.queues = if by_queue { Queues::Working } else { Queues::Absent };
    platform
}

fn team(chip: Chip, npus: u32, seed: u64) -> Rig {
    let (mut config, options) = on_npus(chip, npus);
    config.seed = seed;
    Rig::with(config, &options)
}

/// Another session on a rig's chip, in a process of its own.
pub fn beside(rig: &Rig, npu: u32) -> Session {
    let mut options = options();
    (options.npus, options.own_process) = (vec![npu], true);
    Session::open(driver(&rig.simulator, &[]).unwrap(), &options).unwrap()
}

#[test]
fn any_op_gives_the_bits_that_one_npu_does() {
    let (mut maker, mut random, mut shared) = (Maker::new(6), Random(6), std::collections::BTreeSet::new());
    for (chip, (npus, by_queue)) in chips().zip([(2, true), (3, false), (4, true), (2, false)]) {
        let (mut config, mut options) = on_npus(chip, npus);
        (config.platform, options.trace) = (phone(by_queue), Trace::Threads);
        let rigs = [Rig::with(config, &options), Rig::new(chip)];
        for round in 0..25 * KINDS {
            let (op, tensors) = maker.case(round % KINDS);
            let Ok(plan) = rigs[0].session.device().plan(&op, tensors.last().unwrap()) else { continue };
            let fill = |tensor: &Tensor| match tensor.data_type {
                F32 if tensor.extent().is_multiple_of(4) => random.blocks(F32, tensor.extent()),
                F16 => (0..tensor.extent()).map(|_| random.below(0x38) as u8).collect(),
                _ => vec![0; tensor.extent()],
            };
            let contents: Vec<_> = tensors.iter().map(fill).collect();
            let [together, alone] = rigs.each_ref().map(|rig| {
                let buffers: Vec<_> = contents.iter().map(|bytes| rig.upload(bytes)).collect();
                let mut inputs: Vec<_> = buffers.iter().map(|buffer| buffer.flat(0)).collect();
                let outputs = inputs.split_off(inputs.len() - 1);
                let report = rig.session.run(&[Task { plan: &plan, inputs, outputs }]);
                let report = report.unwrap_or_else(|error| panic!("{error}; {:?}", rig.simulator.last_fault()));
                let helped = report.spans.iter().any(|span| span.member > 0 && span.phase == htp_host::Phase::Dma);
                shared.extend(helped.then_some(round % KINDS));
                buffers.last().unwrap().read(<[u8]>::to_vec)
            });
            // All its indices are 0, so which row is stored last is left open.
            assert!(together == alone || matches!(op, Op::SetRows { .. }), "{op:?} on {npus} of {chip}");
        }
    }
    assert!(shared.len() >= KINDS * 3 / 4 || chips().count() < 4, "only {shared:?} were ever shared");
}

#[test]
fn products_of_every_kind_are_shared() {
    for (chip, npus) in chips().zip([2, 3, 4, 2]) {
        let rig = team(chip, npus, 0);
        let experts = Case::new(Tensor::contiguous(Q8_0, [64, 160, 4, 1]), Tensor::contiguous(F32, [64, 1, 5, 1]), 1);
        let cases = [Case::plain(Q4_0, 256, 250, 1), Case::plain(Q4_K, 256, 224, 40), experts.routed(2, 1).skipping(3)];
        for (case, engines) in cases.iter().flat_map(|case| [(case, Engines::Hvx), (case, Engines::Hmx)]) {
            assert_eq!(rig.check(case, engines).1.hmx_ops, if engines == Engines::Hmx { npus as usize } else { 0 });
        }
        // Its rows meet within lines, so it is left to the first NPU.
        assert_eq!(rig.check(&Case::plain(Q4_0, 256, 250, 3), Engines::Hmx).1.hmx_ops, 1);
    }
}

/// Each step reads all that the one before wrote, in part by the scalar core.
fn shuffles(rig: &Rig, bad_id: bool) -> Result<(), Error> {
    const ROWS: usize = 16;
    let rows = Data::of(F32, [1024, ROWS, 1, 1], |[column, row, ..]| (column % 7 + 10 * row) as f32);
    let ids = |step: usize| Data::of(I32, [ROWS, 1, 1, 1], |[row, ..]| ((row * step + 1) % ROWS) as f32);
    let plan = rig.session.device().plan(&Op::GetRows { rows: rows.tensor, ids: ids(1).tensor }, &rows.tensor).unwrap();
    let (buffers, picks) = ([(); 2].map(|()| rig.session.alloc(rows.bytes.len())), rig.session.alloc(4 * ROWS)?);
    let buffers = buffers.into_iter().collect::<Result<Vec<_>, _>>()?;
    for step in [3, 5] {
        buffers[0].write(|bytes| bytes.copy_from_slice(&rows.bytes));
        picks.write(|bytes| {
            bytes.copy_from_slice(&ids(step).bytes);
            bytes[4 * ROWS - 2] = bad_id.into();
        });
        let task = |n: usize| Task {
            plan: &plan,
            inputs: vec![buffers[n % 2].flat(0), picks.flat(0)],
            outputs: vec![buffers[1 - n % 2].flat(0)],
        };
        rig.session.run(&Vec::from_iter((0..7).map(task)))?;
        let result = Data { bytes: buffers[1].read(<[u8]>::to_vec), ..rows.clone() };
        let source = |row| (0..7).fold(row, |row, _| (row * step + 1) % ROWS);
        if (0..ROWS).any(|row| (result.at([1023, row, 0, 0]) - rows.at([1023, source(row), 0, 0])).abs() > 0.01) {
            return Err(Error::Invalid("the rows are wrong".into()));
        }
    }
    Ok(())
}

#[test]
fn each_op_sees_the_one_before_and_a_failure_releases_every_member() {
    let variants = [(1, true), (2, true), (1, false), (2, false)];
    for (chip, (seed, by_queue)) in chips().flat_map(|chip| variants.map(|variant| (chip, variant))) {
        let (mut config, mut options) = on_npus(chip, 2 + seed as u32);
        config.platform = phone(by_queue);
        (config.seed, options.batch_ops) = (seed, if seed == 1 { 2 } else { 100 });
        let rig = Rig::with(config, &options);
        for _ in 0..2 {
            shuffles(&rig, false).unwrap();
            let message = shuffles(&rig, true).unwrap_err().to_string();
            assert!(message.contains(&format!("on NPU {}", 1 + seed)) && message.contains("65"), "{message}");
            assert!(!rig.session.is_lost());
        }
    }
}

/// The library has each of its `dccleaninva` instructions replaced in turn by a `nop`.
#[test]
fn no_flush_can_be_removed() {
    let (chip, directory) = (Chip::V79, tempfile::tempdir().unwrap());
    let file = format!("libggml-htp-{chip}.so");
    let mut words: Vec<u32> =
        std::fs::read(libraries().join(&file)).unwrap().chunks(4).map(bytemuck::pod_read_unaligned).collect();
    // The last section is the checksum, which this chip can do without.
    let checksum = words.len() - 13;
    words[checksum] = 0;
    let attempt = |words: &[u32]| {
        std::fs::write(directory.path().join(&file), bytemuck::cast_slice(words)).unwrap();
        let (config, mut options) = on_npus(chip, 2);
        (options.library_dirs, options.trace) = (vec![directory.path().into()], Trace::Threads);
        options.timeout = std::time::Duration::from_secs(10);
        let simulator = std::sync::Arc::new(hexagon_sim::Simulator::new(config).unwrap());
        let rig = Rig { session: Session::open(driver(&simulator, &[])?, &options)?, simulator };
        (0..3).try_for_each(|_| shuffles(&rig, false))?;
        let experts = Case::new(Tensor::contiguous(F16, [64, 64, 4, 1]), Tensor::contiguous(F32, [64, 1, 3, 1]), 1);
        rig.run(&experts.routed(2, 1), Engines::Hvx)?;
        // A refusal is the last thing that it does, so its own flush must publish it.
        shuffles(&rig, true).err().filter(|error| !matches!(error, Error::Dsp { .. })).map_or(Ok(()), Err)
    };
    attempt(&words).unwrap();
    let is_flush = |word: u32| word & 0xffe0_3fff == 0xa040_0000 && word & 0xc000 != 0;
    let flushes: Vec<_> = (0..words.len()).filter(|&at| is_flush(words[at])).collect();
    assert!(!flushes.is_empty());
    for at in flushes {
        let mut spoilt = words.clone();
        spoilt[at] = 0x7f00_0000 | words[at] & 0xc000;
        assert!(attempt(&spoilt).is_err(), "the flush at {:#x} is not needed", 4 * at);
    }
}

#[test]
fn two_npus_take_little_more_than_half_the_cycles_of_a_large_product() {
    let case = Case::plain(Q4_0, 4096, 4096, 1);
    let [one, two] = [1, 2].map(|npus| team(Chip::V79, npus, 0).run(&case, Engines::Hvx).unwrap());
    assert!(one.0 == two.0 && two.1.cycles * 10 <= one.1.cycles * 6, "{} against {}", two.1.cycles, one.1.cycles);
}

#[test]
fn an_all_reduce_follows_each_session_and_gives_all_the_same_bits() {
    let layouts = chips().zip([[1, 2, 3], [0, 0, 1], [1, 0, 0], [0, 0, 0]]);
    for ((chip, npus), by_queue) in layouts.flat_map(|layout| [(layout, true), (layout, false)]) {
        let mut config = Config::new(chip);
        (config.npus, config.platform) = (4, phone(by_queue));
        let (rig, mut collective) = (Rig::with(config, &options()), Collective::default());
        let others = npus.map(|npu| beside(&rig, npu));
        let sessions: Vec<_> = others.iter().chain([&rig.session]).collect();
        for (elements, count) in [(1, 2), (576, 4), (100_001, 3), (576, 4)] {
            let row = Data::of(F32, [elements, 1, 1, 1], |[column, ..]| (column % 11) as f32);
            let double = Op::Binary { a: row.tensor, b: row.tensor, operation: Binary::Add };
            let plan = rig.session.device().plan(&double, &row.tensor).unwrap();
            let buffers: Vec<_> =
                sessions[..count].iter().map(|session| session.alloc(row.bytes.len() + 4).unwrap()).collect();
            for (times, (session, buffer)) in sessions.iter().zip(&buffers).enumerate() {
                buffer.write(|bytes| bytes[..row.bytes.len()].copy_from_slice(&row.bytes));
                let task = |_| Task { plan: &plan, inputs: vec![buffer.flat(0); 2], outputs: vec![buffer.flat(0)] };
                session.submit(&Vec::from_iter((0..times).map(task))).unwrap();
            }
            let term = |at: usize| Term { session: sessions[at], place: buffers[at].flat(0), counts: at != 2 };
            collective.all_reduce(&Vec::from_iter((0..count).map(term)), elements).unwrap();
            let sums: Vec<Vec<f32>> =
                buffers.iter().map(|buffer| buffer.read(|bytes| bytemuck::cast_slice(bytes).to_vec())).collect();
            let factor = [0.0, 1.0, 3.0, 3.0, 11.0][count];
            let mut pairs = sums[0].iter().zip(row.values().into_iter().chain([0.0]));
            assert!(pairs.all(|(&sum, value)| (f64::from(sum) - factor * value).abs() < 1e-4), "{elements} on {chip}");
            assert!(sums.iter().all(|sum| *sum == sums[0]) && sessions.iter().all(|session| session.wait().is_ok()));
        }
        let buffer = rig.session.alloc(4).unwrap();
        let twice = [Term { session: &rig.session, place: buffer.flat(0), counts: true }; 2];
        assert!(collective.all_reduce(&twice, 1).unwrap_err().to_string().contains("one DSP process"));
    }
}

#[test]
fn vtcm_is_handed_over_within_a_batch_and_the_work_resumes() {
    BOTH_TRANSPORTS.into_iter().for_each(hand_over_vtcm);
}

fn hand_over_vtcm(platform: Platform) {
    let mut config = Config::new(chips().last().unwrap());
    config.platform = platform;
    let rig = Rig::with(config, &options());
    let other = Rig { session: beside(&rig, 0), simulator: rig.simulator.clone() };
    let row = Data::of(F32, [1 << 18, 1, 1, 1], |_| 1.0);
    let plan =
        rig.session.device().plan(&Op::Binary { a: row.tensor, b: row.tensor, operation: Binary::Add }, &row.tensor);
    let (plan, sum, term) = (plan.unwrap(), rig.upload(&row.bytes), rig.upload(&row.bytes));
    let task = |_| Task { plan: &plan, inputs: vec![sum.flat(0), term.flat(0)], outputs: vec![sum.flat(0)] };
    rig.session.submit(&Vec::from_iter((0..200).map(task))).unwrap();
    let short = other.check(&Case::plain(Q4_0, 256, 64, 40), Engines::Hmx).1;
    let long = rig.session.wait().unwrap();
    assert!(long.batches == 1 && short.cycles < long.cycles / 2, "{} within {}", short.cycles, long.cycles);
    sum.read(|bytes| assert!(bytemuck::cast_slice::<_, f32>(bytes).iter().all(|sum| (sum - 201.0).abs() < 0.01)));
}

#[test]
fn a_place_that_the_chip_lacks_is_named() {
    let rig = Rig::new(chips().next().unwrap());
    let open = |npus: &[u32], own_process| {
        let mut options = options();
        (options.npus, options.own_process) = (npus.into(), own_process);
        Session::open(driver(&rig.simulator, &[]).unwrap(), &options).map_err(|error| error.to_string())
    };
    for (npus, words) in [(&[0, 1][..], "NPU 1"), (&[2], "NPU 2"), (&[0, 0], "twice"), (&[], "needs an NPU")] {
        assert!(open(npus, false).is_err_and(|message| message.contains(words)), "{npus:?}");
    }
    let own: Vec<_> = (0..4).map(|_| open(&[0], true)).collect();
    assert!(own[2].is_ok() && own[3].as_ref().is_err_and(|message| message.contains("every DSP session is taken")));
}

#[test]
fn a_copy_between_sessions_follows_the_work_of_both_and_a_mark_waits_for_it() {
    let (config, mut options) = on_npus(chips().last().unwrap(), 2);
    options.npus = vec![0];
    let rig = Rig::with(config, &options);
    let (sessions, mut collective) = ([&rig.session, &beside(&rig, 1)], Collective::default());
    let x = Tensor::contiguous(F32, [30_001, 1, 1, 1]);
    let buffers = sessions.map(|session| session.alloc(x.extent()).unwrap());
    for (value, (session, buffer)) in [7.0, 9.0].into_iter().zip(sessions.iter().zip(&buffers)) {
        let plan = session.device().plan(&Op::Fill { value }, &x).unwrap();
        session.submit(&[Task { plan: &plan, inputs: Vec::new(), outputs: vec![buffer.flat(0)] }]).unwrap();
    }
    collective.copy([0, 1].map(|end| (sessions[end], buffers[end].flat(0))), x.extent() - 4).unwrap();
    sessions[1].mark().wait();
    // SAFETY: the mark was after the last op, and the buffer holds so many aligned floats.
    let copied = unsafe { std::slice::from_raw_parts(buffers[1].as_ptr().cast::<f32>(), x.shape[0]) };
    assert!(copied[..30_000].iter().all(|&value| value == 7.0) && copied[30_000] == 9.0);
    sessions.iter().for_each(|session| _ = session.wait().unwrap());
}
