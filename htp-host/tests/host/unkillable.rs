//! A lost DSP process under a driver that cannot kill it.

use crate::data::Data;
use crate::rig::{Rig, assert_all_given_back, chips, driver};
use crate::several_npus::on_npus;
use hexagon_sim::{Mishap, Platform, Queues, Simulator};
use htp_host::{Binary, Buffer, Collective, Error, Op, Options, Session, Task, Term};
use std::sync::Arc;
use std::time::Duration;

const ELEMENTS: usize = 64;

fn setting(platform: Platform) -> (Arc<Simulator>, Options) {
    let (mut config, mut options) = on_npus(chips().next().unwrap(), 2);
    config.platform = platform;
    (options.npus, options.timeout, options.hmx) = (vec![0], Duration::from_secs(2), false);
    (Arc::new(Simulator::new(config).unwrap()), options)
}

fn rig(platform: Platform) -> Rig {
    let (simulator, options) = setting(platform);
    Rig { session: Session::open(driver(&simulator, &[]).unwrap(), &options).unwrap(), simulator }
}

fn ones(session: &Session) -> Buffer {
    let buffer = session.alloc(4 * ELEMENTS).unwrap();
    buffer.write(|bytes| bytemuck::cast_slice_mut(bytes).fill(1f32));
    buffer
}

fn first(buffer: &Buffer) -> f32 {
    buffer.read(|bytes| bytemuck::cast_slice::<_, f32>(bytes)[0].round())
}

/// Adds `term` to `sum`.
fn add(session: &Session, sum: &Buffer, term: &Buffer) -> Result<(), Error> {
    let row = Data::row(&[0.0; ELEMENTS]).tensor;
    let plan = session.device().plan(&Op::Binary { a: row, b: row, operation: Binary::Add }, &row).unwrap();
    session.run(&[Task { plan: &plan, inputs: vec![sum.flat(0), term.flat(0)], outputs: vec![sum.flat(0)] }]).map(drop)
}

#[test]
fn the_session_stays_lost_until_the_process_has_made_its_late_writes() {
    for platform in [Platform::LINUX, Platform::WINDOWS] {
        let Rig { session, simulator } = rig(platform);
        let (sum, term) = (ones(&session), ones(&session));
        simulator.strike(Mishap::Hang(0));
        assert!(matches!(add(&session, &sum, &term), Err(Error::Stalled { .. })));
        assert!(matches!(session.reopen(), Err(Error::Stuck)));
        assert!(matches!(add(&session, &sum, &term), Err(Error::Stuck)));
        assert_eq!(first(&sum), 1.0);

        simulator.strike(Mishap::Wake(0));
        crate::rig::eventually("the session reopens", || session.reopen().is_ok());
        // Whether the old process got as far as its batch or not, nothing of it comes after this.
        let late = first(&sum);
        add(&session, &sum, &term).unwrap();
        assert!(late <= 2.0 && first(&sum) == late + 1.0);
        drop((sum, term, session));
        assert_all_given_back(&simulator);
    }
}

#[test]
fn all_can_be_dropped_and_nothing_is_freed_under_the_process() {
    for platform in [Platform::LINUX, Platform::WINDOWS] {
        for is_noticed_first in [true, false] {
            let Rig { session, simulator } = rig(platform);
            let (sum, term) = (ones(&session), ones(&session));
            add(&session, &sum, &term).unwrap();
            let held = simulator.holdings();
            simulator.strike(Mishap::Hang(0));
            assert!(!is_noticed_first || add(&session, &sum, &term).is_err());
            drop((sum, term, session));
            assert_eq!(simulator.holdings(), held);
            simulator.strike(Mishap::Wake(0));
            assert_all_given_back(&simulator);
        }
    }
}

#[test]
fn a_new_session_is_refused_the_place_of_a_hung_one() {
    let (simulator, options) = setting(Platform::LINUX);
    let driver = driver(&simulator, &[]).unwrap();
    let session = Session::open(driver.clone(), &options).unwrap();
    simulator.strike(Mishap::Hang(0));
    drop(session);
    assert!(matches!(Session::open(driver, &options), Err(Error::Stuck)));
    simulator.strike(Mishap::Wake(0));
    assert_all_given_back(&simulator);
}

#[test]
fn another_sessions_buffer_is_kept_from_its_ops_while_the_process_may_write_there() {
    let (simulator, mut options) = setting(Platform::LINUX);
    let driver = driver(&simulator, &[]).unwrap();
    let sessions = [0, 1].map(|npu| {
        options.npus = vec![npu];
        Session::open(driver.clone(), &options).unwrap()
    });
    let (buffers, spare, mut collective) = (sessions.each_ref().map(ones), ones(&sessions[0]), Collective::default());
    let terms = [0, 1].map(|at| Term { session: &sessions[at], place: buffers[at].flat(0), counts: true });
    collective.all_reduce(&terms, ELEMENTS).unwrap();
    assert!(sessions.iter().all(|session| session.wait().is_ok()));

    simulator.strike(Mishap::Hang(1));
    collective.all_reduce(&terms, ELEMENTS).unwrap();
    assert!(sessions.iter().rev().all(|session| session.wait().is_err()) && !sessions[0].is_lost());
    assert!(matches!(add(&sessions[0], &spare, &buffers[0]), Err(Error::Stuck)));
    add(&sessions[0], &spare, &spare).unwrap();
    simulator.strike(Mishap::Wake(1));
    crate::rig::eventually("the buffer is usable", || add(&sessions[0], &spare, &buffers[0]).is_ok());
}

/// The likeliest hang is one of our own threads. Closing the last handle then ends the process.
#[test]
fn under_the_open_library_a_stalled_batch_costs_one_failure() {
    let Rig { session, simulator } = rig(Platform::LINUX);
    let (sum, term) = (ones(&session), ones(&session));
    simulator.strike(Mishap::Stall(0));
    assert!(matches!(add(&session, &sum, &term), Err(Error::Stalled { .. })));
    session.reopen().unwrap();
    add(&session, &sum, &term).unwrap();
    assert_eq!(first(&sum), 2.0);
    drop((sum, term, session));
    assert_all_given_back(&simulator);
}

/// With a queue it has two handles, and the open library can close neither.
#[test]
fn a_dead_process_that_keeps_its_place_is_replaced_by_another() {
    let mut platform = Platform::LINUX;
    platform.queues = Queues::Working;
    let Rig { session, simulator } = rig(platform);
    let (sum, term) = (ones(&session), ones(&session));
    simulator.strike(Mishap::Crash(0));
    assert!(add(&session, &sum, &term).unwrap_err().is_fatal());
    session.reopen().unwrap();
    add(&session, &sum, &term).unwrap();
    assert_eq!(first(&sum), 2.0);
}

/// The open library has the same code for that as for a lack of IOVA space.
#[test]
fn a_death_that_only_a_mapping_meets_is_told_as_one() {
    let Rig { session, simulator } = rig(Platform::LINUX);
    simulator.strike(Mishap::Crash(0));
    let sum = ones(&session);
    assert!(add(&session, &sum, &sum).unwrap_err().is_fatal() && session.is_lost());
}
