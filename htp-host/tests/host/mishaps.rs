//! Each FastRPC call of a short run goes wrong in turn.

use crate::data::Data;
use crate::rig::{assert_all_given_back, chips, driver, eventually};
use crate::several_npus::on_npus;
use hexagon_sim::{Holdings, Mishap, Platform, Simulator};
use htp_host::{Binary, Buffer, Collective, DataType, Error, Op, Session, Task, Term};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Layout {
    Single,
    Rows,
    AllReduce,
}

const LAYOUTS: [Layout; 3] = [Layout::Single, Layout::Rows, Layout::AllReduce];

/// Where nothing can be killed, a hang must end by itself before the run can be repeated.
fn wake_unkillable(simulator: &Simulator) {
    if !simulator.config().platform.kills {
        (0..simulator.config().npus).for_each(|npu| simulator.strike(Mishap::Wake(npu)));
    }
}

/// Opens, computes, and closes. After an error it tries again, on the sessions and buffers that it has. Gives the errors.
fn short_run(simulator: &Arc<Simulator>, layout: Layout, timeout: Duration) -> Vec<Error> {
    let (mut errors, mut sessions, mut buffers) = (Vec::new(), Vec::<Session>::new(), Vec::<[Buffer; 2]>::new());
    let (row, mut collective) =
        (Data::of(DataType::F32, [2048, 1, 1, 1], |[column, ..]| column as f32), Collective::default());
    let (driver, count) = (driver(simulator, &[]).unwrap(), if layout == Layout::AllReduce { 2 } else { 1 });
    let mut attempt = || -> Result<(), Error> {
        for index in sessions.len()..count {
            let mut options = on_npus(simulator.config().chip, if layout == Layout::Rows { 2 } else { 1 }).1;
            (options.timeout, options.batch_ops, options.hvx_threads, options.hmx) = (timeout, 1, 2, false);
            if index == 1 {
                (options.npus, options.own_process) = (vec![1], true);
            }
            sessions.push(Session::open(driver.clone(), &options)?);
        }
        sessions.iter().for_each(|session| drop(session.wait()));
        sessions.iter().try_for_each(Session::reopen)?;
        for session in &sessions[buffers.len()..] {
            buffers.push([session.alloc(row.bytes.len())?, session.alloc(row.bytes.len())?]);
            buffers.last().unwrap()[0].write(|bytes| bytes.copy_from_slice(&row.bytes));
        }
        let plan = sessions[0]
            .device()
            .plan(&Op::Binary { a: row.tensor, b: row.tensor, operation: Binary::Add }, &row.tensor);
        let plan = plan.unwrap();
        for (session, [x, y]) in sessions.iter().zip(&buffers) {
            y.write(|bytes| bytes.fill(0xff));
            let task = |a| Task { plan: &plan, inputs: vec![Buffer::flat(a, 0), x.flat(0)], outputs: vec![y.flat(0)] };
            session.submit(&[task(x), task(y)])?;
        }
        if layout == Layout::AllReduce {
            let terms =
                sessions.iter().zip(&buffers).map(|(session, [_, y])| Term { session, place: y.flat(0), counts: true });
            collective.all_reduce(&Vec::from_iter(terms), 2048)?;
        }
        Error::root(Vec::from_iter(sessions.iter().filter_map(|session| session.wait().err()))).map_or(Ok(()), Err)?;
        for [_, y] in &buffers {
            let mut pairs = y.read(|bytes| bytemuck::cast_slice::<_, f32>(bytes).to_vec()).into_iter().zip(0..);
            assert!(pairs.all(|(sum, column)| (sum - (3 * count * column) as f32).abs() < 0.1), "a wrong output");
        }
        Ok(())
    };
    eventually("the run succeeds", || {
        let Err(error) = attempt() else { return true };
        // A process that has woken takes a while to close, so this error may come any number of times.
        if !matches!((&error, errors.last()), (Error::Stuck, Some(Error::Stuck))) {
            errors.push(error);
        }
        wake_unkillable(simulator);
        assert!(errors.len() < 5, "it does not recover: {errors:#?}; {:?}", simulator.log());
        false
    });
    errors
}

/// Lets the mishap happen at each call in turn. Gives the share of the runs in which the caller saw an error.
fn sweep(platform: Platform, layout: Layout, mishap: Mishap) -> f64 {
    let mut config = on_npus(chips().next().unwrap(), 2).0;
    config.platform = platform;
    let simulator = || Arc::new(Simulator::new(config.clone()).unwrap());
    // A hang costs the whole timeout, but no processor, so several are waited out at once.
    let (timeout, threads) = if matches!(mishap, Mishap::Hang(_)) { (1.0, 6) } else { (30.0, 2) };
    let healthy = simulator();
    assert!(short_run(&healthy, layout, Duration::from_secs(30)).is_empty());
    let (calls, next, failures) = (healthy.host_calls(), AtomicU64::new(0), AtomicU64::new(0));
    let work = || {
        while let Some(call) = Some(next.fetch_add(1, Relaxed)).filter(|&call| call < calls) {
            println!("{layout:?}: {mishap:?} at call {call}");
            let simulator = simulator();
            simulator.inject(call, mishap);
            let errors = short_run(&simulator, layout, Duration::from_secs_f64(timeout));
            failures.fetch_add(u64::from(!errors.is_empty()), Relaxed);
            let fault = simulator.last_fault();
            assert!(
                fault.as_ref().is_none_or(|fault| fault.contains("injected") || fault.contains("cannot load")),
                "{fault:?}"
            );
            if platform.kills {
                assert_eq!(simulator.holdings(), Holdings::default(), "{mishap:?} at call {call}: {errors:?}");
            }
            wake_unkillable(&simulator);
            if platform.open_library && matches!(mishap, Mishap::Crash(_)) {
                // That library cannot close a dead process that has a queue beside its handle.
                eventually("the memory is given back", || simulator.holdings().buffers == 0);
            } else {
                assert_all_given_back(&simulator);
            }
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
    failures.into_inner() as f64 / calls as f64
}

#[track_caller]
fn recovers(platform: Platform, layout: Layout, mishap: Mishap) {
    let share = sweep(platform, layout, mishap);
    assert!(share > 0.2, "{mishap:?} does too little to {layout:?}: {share}");
}

#[test]
fn a_refused_call_leaks_nothing_and_the_run_can_be_repeated() {
    for (_, platform) in Platform::ALL {
        LAYOUTS.into_iter().for_each(|layout| recovers(platform, layout, Mishap::Refuse));
    }
}

#[test]
fn so_it_is_if_a_dsp_dies() {
    for (_, platform) in Platform::ALL {
        recovers(platform, Layout::Single, Mishap::Crash(0));
        for layout in [Layout::Rows, Layout::AllReduce] {
            [0, 1].into_iter().for_each(|npu| recovers(platform, layout, Mishap::Crash(npu)));
        }
    }
}

#[test]
fn so_it_is_if_a_dsp_hangs() {
    recovers(Platform::ANDROID, Layout::Single, Mishap::Hang(0));
    recovers(Platform::ANDROID, Layout::Rows, Mishap::Hang(1));
    recovers(Platform::ANDROID, Layout::AllReduce, Mishap::Hang(0));
}

#[test]
fn so_it_is_if_a_dsp_hangs_and_cannot_be_killed() {
    recovers(Platform::LINUX, Layout::Single, Mishap::Hang(0));
    recovers(Platform::LINUX, Layout::AllReduce, Mishap::Hang(0));
    recovers(Platform::WINDOWS, Layout::Rows, Mishap::Hang(1));
}

/// The second task adds to its own output, so a batch that ran twice would show.
#[test]
fn a_signal_neither_fails_a_call_nor_repeats_one() {
    for (platform, mishap) in
        [(Platform::ANDROID, Mishap::Signal), (Platform::LINUX, Mishap::Signal), (Platform::LINUX, Mishap::Suspend)]
    {
        assert_eq!([Layout::Single, Layout::Rows].map(|layout| sweep(platform, layout, mishap)), [0.0; 2]);
    }
}
