//! Each FastRPC call of a short run goes wrong in turn.

use crate::data::Data;
use crate::groups::on_npus;
use crate::rig::{chips, driver};
use hexagon_sim::{Holdings, Mishap, Simulator};
use htp_host::{Binary, Buffer, DataType, Error, Group, Op, Session, Task, Term};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Layout {
    Single,
    Rows,
    AllReduce,
}

/// Opens, computes, and closes. After an error it tries again, on the sessions and buffers that it has. Gives the errors.
fn short_run(simulator: &Arc<Simulator>, layout: Layout, timeout: Duration) -> Vec<Error> {
    let (mut errors, mut sessions, mut buffers) = (Vec::new(), Vec::<Session>::new(), Vec::<[Buffer; 2]>::new());
    let (row, mut group) = (Data::of(DataType::F32, [2048, 1, 1, 1], |[column, ..]| column as f32), Group::default());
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
            group.all_reduce(&Vec::from_iter(terms), 2048)?;
        }
        Error::root(Vec::from_iter(sessions.iter().filter_map(|session| session.wait().err()))).map_or(Ok(()), Err)?;
        for [_, y] in &buffers {
            let mut pairs = y.read(|bytes| bytemuck::cast_slice::<_, f32>(bytes).to_vec()).into_iter().zip(0..);
            assert!(pairs.all(|(sum, column)| (sum - (3 * count * column) as f32).abs() < 0.1), "a wrong output");
        }
        Ok(())
    };
    while let Err(error) = attempt() {
        errors.push(error);
        assert!(errors.len() < 5, "it does not recover: {errors:#?}; {:?}", simulator.log());
    }
    errors
}

fn sweep(layout: Layout, mishap: Mishap) {
    let chip = chips().next().unwrap();
    let simulator = || Arc::new(Simulator::new(on_npus(chip, 2).0).unwrap());
    // A hang costs the whole timeout, but no processor, so several are waited out at once.
    let (timeout, threads) = if matches!(mishap, Mishap::Hang(_)) { (1.0, 6) } else { (30.0, 1) };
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
            assert_eq!(simulator.holdings(), Holdings::default(), "{mishap:?} at call {call}: {errors:?}");
            let fault = simulator.last_fault();
            assert!(
                fault.as_ref().is_none_or(|fault| fault.contains("injected") || fault.contains("cannot load")),
                "{fault:?}"
            );
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
    assert!(failures.into_inner() > calls / 5, "{mishap:?} does too little");
}

#[test]
fn a_refused_call_leaks_nothing_and_the_run_can_be_repeated() {
    [Layout::Single, Layout::Rows, Layout::AllReduce].into_iter().for_each(|layout| sweep(layout, Mishap::Refuse));
}

#[test]
fn so_it_is_if_a_dsp_dies() {
    sweep(Layout::Single, Mishap::Crash(0));
    for layout in [Layout::Rows, Layout::AllReduce] {
        [0, 1].into_iter().for_each(|npu| sweep(layout, Mishap::Crash(npu)));
    }
}

#[test]
fn so_it_is_if_a_dsp_hangs() {
    sweep(Layout::Single, Mishap::Hang(0));
    sweep(Layout::Rows, Mishap::Hang(1));
    sweep(Layout::AllReduce, Mishap::Hang(0));
}
