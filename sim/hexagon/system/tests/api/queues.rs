//! Queues, several sessions, and a DSP that dies or waits.

use std::ffi::c_void;
use std::ptr::{from_ref, null_mut};
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use hexagon_sdk_sys::Queue;
use hexagon_sim::{Chip, Config, Stats};

use crate::common::call;
use crate::host::{Command, Host, MIB, Method, SECOND};

const EXPIRED: u32 = 0x0c;
const BAD_PARAMETER: u32 = 0x0e;
const NO_SUCH: u32 = 39;
const INTERRUPTED: u32 = 46;
const LONG: Duration = Duration::from_secs(60);

#[test]
fn a_copy_costs_its_bytes_over_the_bandwidth() {
    let mut config = Config::new(Chip::V79);
    config.limit_dma_engine = false;
    let host = Host::with(config);
    let server = host.serve();
    let before = host.0.stats();
    host.copy(&server, 7);
    let (cost, rates) = (host.0.stats() - before, host.0.rates());
    assert_eq!((cost.dma_bytes, cost.dma_transfers, cost.calls), (2 * MIB as u64, 2, 1));
    let roofline = cost.dma_bytes as f64 / rates.dma_bytes_per_cycle;
    assert!((roofline..1.4 * roofline).contains(&(cost.cycles as f64)), "{cost:?}");
    assert!((80e-6..90e-6).contains(&rates.seconds(cost.call_cycles)));
    assert!(cost.packets + cost.wait_packets < 500, "the polling loop is skipped: {cost:?}");

    assert_eq!(call!(host.dspqueue_close(server.queue)) as u32, BAD_PARAMETER, "the DSP still has it");
    host.invoke(server.handle, Method::Stop, 0).unwrap();
    assert_eq!(call!(host.dspqueue_close(server.queue)), 0);
    host.close(server.handle).unwrap();
    assert_eq!(host.0.last_fault(), None);
}

#[test]
fn the_hosts_pace_changes_no_count() {
    let run = |pause, timeout| -> Stats {
        let host = Host::new();
        let servers = [0, 1].map(|session| host.serve_in("cdsp", session, Method::Start, (None, null_mut())));
        host.invoke(servers[0].handle, Method::Spin, 0).unwrap();
        for server in servers.iter().cycle().take(5) {
            host.send(server, Command::Copy).unwrap();
            std::thread::sleep(Duration::from_millis(pause));
            let answer = (0..100_000).map(|_| host.receive(server.queue, timeout)).find(|read| *read != Err(EXPIRED));
            answer.unwrap().unwrap();
        }
        host.0.stats()
    };
    let steady = run(0, u32::MAX);
    for (pause, timeout) in [(5, SECOND), (1, 50), (0, 0)] {
        assert_eq!(run(pause, timeout), steady, "with a timeout of {timeout}");
    }
}

#[test]
fn sessions_of_one_npu_hand_vtcm_over() {
    let host = Host::new();
    let [a, b] = [0, 1].map(|session| host.serve_in("cdsp", session, Method::Start, (None, null_mut())));
    assert_eq!([&a, &a, &b, &a, &b].map(|server| host.copy(server, 3)), [0, 0, 0, 1, 1]);
}

#[test]
fn two_npus_work_side_by_side() {
    let mut config = Config::new(Chip::V73);
    config.npus = 2;
    let host = Host::with(config);
    let servers = ["cdsp", "cdsp1"].map(|name| host.serve_in(name, 0, Method::Start, (None, null_mut())));
    let cycles = |count| {
        let before = host.0.stats();
        servers[..count].iter().for_each(|server| host.send(server, Command::Copy).unwrap());
        servers[..count].iter().for_each(|server| assert_eq!(host.receive(server.queue, u32::MAX), Ok(0)));
        (host.0.stats() - before).cycles as f64
    };
    assert!((0.9..1.1).contains(&(cycles(2) / cycles(1))));
}

#[test]
fn packets_are_checked_and_a_full_ring_waits() {
    let host = Host::new();
    let server = host.serve();
    assert_eq!(host.receive(server.queue, 1000), Err(EXPIRED));
    assert_eq!(host.write(server.queue, host.allocate(1).fd, &[0; 4], 0), Err(0x48));
    assert_eq!(host.write(server.queue, server.buffer.fd, &[0; 160], 0), Err(BAD_PARAMETER));
    assert_eq!(host.receive(null_mut(), 0), Err(BAD_PARAMETER));
    host.send(&server, Command::AwaitHost).unwrap();
    let written = (0..9).take_while(|_| host.write(server.queue, server.buffer.fd, &[0; 4], 100_000).is_ok()).count();
    assert_eq!(written, 4);
    server.buffer.set_word(32, 1);
    (0..5).for_each(|_| assert_eq!(host.receive(server.queue, u32::MAX), Ok(0)));
}

#[test]
fn a_dead_process_gives_its_codes_and_can_be_reopened() {
    let host = Host::new();
    for (command, report) in
        [(Command::Crash, "unmapped: "), (Command::Hang, "deadlock: "), (Command::ForgetFlush, "missing-flush: ")]
    {
        let server = host.serve();
        host.send(&server, command).unwrap();
        assert_eq!(host.receive(server.queue, 60 * SECOND), Err(INTERRUPTED));
        let fault = host.fault();
        assert!(
            fault.starts_with(report) && fault.contains(" in obey+0x") && fault.contains("called from "),
            "{fault}"
        );
        assert_eq!(host.send(&server, Command::Copy), Err(INTERRUPTED));
        assert_eq!(host.invoke(server.handle, Method::Stop, 0), Err(NO_SUCH));
        assert_eq!(call!(host.dspqueue_close(server.queue)), 0);
        assert_eq!(host.close(server.handle), Err(NO_SUCH));
    }
    host.copy(&host.serve(), 9);
}

#[test]
fn a_host_that_polls_memory_is_served_if_it_asks() {
    let mut config = Config::new(Chip::V79);
    config.run_unattended_after = Some(Duration::from_millis(1));
    let host = Host::with(config);
    let (server, start) = (host.serve(), Instant::now());
    host.send(&server, Command::AwaitHost).unwrap();
    while server.buffer.word(0) == 0 {
        assert!(start.elapsed() < LONG);
        std::thread::sleep(Duration::from_millis(1));
    }
    assert_eq!(host.receive(server.queue, 1000), Err(EXPIRED), "waiting for the host is no deadlock");
    server.buffer.set_word(32, 1);
    assert_eq!(host.receive(server.queue, u32::MAX), Ok(0));
}

#[test]
fn callbacks_run_on_both_sides() {
    static HOST: std::sync::LazyLock<Host> = std::sync::LazyLock::new(Host::new);
    extern "C" fn on_packet(queue: Queue, _: i32, context: *mut c_void) {
        // SAFETY: the context is the leaked sender below.
        unsafe { &*context.cast::<Sender<Result<u32, u32>>>() }.send(HOST.receive(queue, 0)).unwrap();
    }
    let (sender, answers) = channel::<Result<u32, u32>>();
    let context = from_ref(Box::leak(Box::new(sender))).cast_mut().cast();
    let server = HOST.serve_in("cdsp", 0, Method::StartWithCallback, (Some(on_packet), context));
    for _ in 0..3 {
        HOST.send(&server, Command::Copy).unwrap();
        assert_eq!(answers.recv_timeout(LONG), Ok(Ok(0)));
    }
    HOST.close(server.handle).unwrap();
}
