//! The traits in which platforms differ, each beside a platform that lacks it.

use std::ptr::null_mut;
use std::sync::mpsc::channel;
use std::time::Duration;

use hexagon_sdk_sys::host;
use hexagon_sim::{Chip, Config, Mishap, Platform, Queues};

use crate::common::call;
use crate::host::{Command, Host, MIB, Method, SECOND};

const FAILED: u32 = 0x01;
const EXPIRED: u32 = 0x0c;
const UNSUPPORTED: u32 = 0x14;
const RPC: u32 = 0x200;
const UNABLE_TO_LOAD: u32 = 0x8000_0406;
const DELAYED: u32 = host::FASTRPC_MAP_FD_DELAYED;

fn on(mut platform: Platform, change: impl FnOnce(&mut Platform)) -> Host {
    let mut config = Config::new(Chip::V73);
    change(&mut platform);
    config.platform = platform;
    Host::with(config)
}

#[test]
fn the_laptop_and_the_board_are_linux_and_the_phones_are_android() {
    let platform = |chip| Config::new(chip).platform;
    assert_eq!([Chip::Snapdragon8Gen1, Chip::V73, Chip::V75, Chip::V79].map(platform), [Platform::ANDROID; 4]);
    assert_eq!([Chip::V73NoFp16Hmx, Chip::Snapdragon8sGen3].map(platform), [Platform::ANDROID; 2]);
    let mut newest = Platform::ANDROID;
    newest.iova_bytes = 8 << 30;
    assert_eq!(platform(Chip::V81), newest);
    assert_eq!(platform(Chip::XElite), Platform::LINUX);
    let mut board = Platform::LINUX;
    board.queues = Queues::Absent;
    assert_eq!(platform(Chip::Qcs6490), board);
    assert!("macos".parse::<Platform>().unwrap_err().to_string().contains("android, linux, windows"));
}

#[test]
fn a_queue_is_made_imported_and_answered_as_the_firmware_allows() {
    for (queues, start, imports, answers) in [
        (Queues::Callbacks, Method::Start, false, false),
        (Queues::Callbacks, Method::StartWithCallback, true, true),
        (Queues::Unmonitored, Method::Start, false, false),
        (Queues::Unmonitored, Method::StartWithCallback, true, false),
        (Queues::Silent, Method::Start, true, false),
    ] {
        let host = on(Platform::LINUX, |platform| platform.queues = queues);
        let server = host.serve_in("cdsp", 0, start, (None, null_mut()));
        assert_eq!(host.0.log().concat().contains("demands a packet callback"), !imports, "{queues:?}");
        if !imports {
            continue;
        }
        host.send(&server, Command::Copy).unwrap();
        let expected = if answers { (u32::MAX, Ok(0)) } else { (SECOND / 10, Err(EXPIRED)) };
        assert_eq!(host.receive(server.queue, expected.0), expected.1, "{queues:?}");
    }
    let host = on(Platform::ANDROID, |platform| platform.queues = Queues::Absent);
    host.open().unwrap();
    assert_eq!(call!(host.dspqueue_create(3, 0, 0, 0, None, None, null_mut(), &mut null_mut())) as u32, UNSUPPORTED);
}

#[test]
fn windows_takes_no_timeout_on_a_queue() {
    let host = on(Platform::WINDOWS, |_| {});
    let (server, copy) = (host.serve(), (Command::Copy as u32).to_le_bytes());
    assert_eq!(host.write(server.queue, server.buffer.fd, &copy, SECOND), Err(RPC));
    host.write(server.queue, server.buffer.fd, &copy, u32::MAX).unwrap();
    assert_eq!([0, SECOND, u32::MAX].map(|timeout| host.receive(server.queue, timeout)), [Err(RPC), Err(RPC), Ok(0)]);
    assert!(host.fault().starts_with("dspqueue_read has a timeout of 1000000"), "{}", host.fault());
}

#[test]
fn only_a_phone_kills_a_process_or_takes_an_absolute_path() {
    let elsewhere = tempfile::tempdir().unwrap();
    std::fs::write(elsewhere.path().join("libfar.so"), &*crate::host::SERVER).unwrap();
    let uri =
        format!("file:///{}/libfar.so?server_skel_handle_invoke&_modver=1.0&_dom=cdsp", elsewhere.path().display());
    for (_, platform) in Platform::ALL {
        let host = on(platform, |_| {});
        host.open().unwrap();
        let outcomes = [host.open_uri(&uri).map(drop), host.control(host::FASTRPC_REMOTE_PROCESS_KILL, &mut 3)];
        let is_phone = platform == Platform::ANDROID;
        assert_eq!(outcomes, if is_phone { [Ok(()); 2] } else { [Err(UNABLE_TO_LOAD), Err(UNSUPPORTED)] });
    }
}

#[test]
fn mapping_and_closing_wait_for_a_hung_process() {
    let host = on(Platform::LINUX, |_| {});
    let (handle, [mapped, unmapped]) = (host.open().unwrap(), [(); 2].map(|()| host.allocate(MIB).fd));
    assert_eq!(call!(host.fastrpc_mmap(3, mapped, null_mut(), 0, MIB, DELAYED)), 0);
    let calls: [&(dyn Fn() -> i32 + Sync); 3] = [
        &|| call!(host.fastrpc_mmap(3, unmapped, null_mut(), 0, MIB, DELAYED)),
        &|| call!(host.fastrpc_munmap(3, mapped, null_mut(), MIB)),
        &|| call!(host.remote_handle64_close(handle)),
    ];
    for blocked in calls {
        host.0.strike(Mishap::Hang(0));
        let (sender, result) = channel();
        std::thread::scope(|scope| {
            scope.spawn(move || sender.send(blocked()));
            let early = result.recv_timeout(Duration::from_millis(100)).ok();
            host.0.strike(Mishap::Wake(0));
            assert_eq!((early, result.recv().ok()), (None, Some(0)));
        });
    }
}

#[test]
fn a_signal_strands_a_call_and_on_linux_a_restart_repeats_it() {
    for (platform, mishap, outcome, arrivals) in [
        (Platform::LINUX, Mishap::Signal, Err(RPC), 1),
        (Platform::LINUX, Mishap::Suspend, Ok(()), 2),
        (Platform::ANDROID, Mishap::Suspend, Ok(()), 1),
    ] {
        let host = on(platform, |_| {});
        let (handle, before) = (host.open().unwrap(), host.0.stats());
        host.0.inject(0, mishap);
        assert_eq!(host.invoke(handle, Method::CountDown, 0).map(drop), outcome);
        assert_eq!((host.0.stats() - before).calls, arrivals);
    }
}

#[test]
fn iova_space_is_taken_by_mapping_and_given_back_as_the_platform_says() {
    for (shared, unmap_frees) in [(false, true), (true, true), (false, false)] {
        let host = on(Platform::ANDROID, |platform| {
            (platform.iova_bytes, platform.iova_shared, platform.unmap_frees_iova) =
                (3 * MIB as u64, shared, unmap_frees);
        });
        let [own, other] = [0, 1].map(|session| host.open_in("cdsp", session).unwrap().0);
        let [a, b, c] = [(); 3].map(|()| host.allocate(2 * MIB));
        host.map(own, &a, DELAYED).unwrap();
        assert_eq!(host.map(own, &b, DELAYED), Err(FAILED));
        assert_eq!(host.map(other, &c, DELAYED).is_err(), shared);
        host.unmap(own, &a).unwrap();
        assert_eq!(host.map(own, &b, DELAYED).is_ok(), unmap_frees);
        call!(host.rpcmem_free(a.start));
        assert_eq!(host.map(own, &b, DELAYED).is_ok(), !unmap_frees, "it is mapped by now, or can be");
    }
}

#[test]
fn freeing_what_the_dsp_has_mapped_is_a_fault_and_the_descriptor_comes_back() {
    let host = on(Platform::ANDROID, |_| {});
    let (handle, buffer) = (host.open().unwrap(), host.allocate(MIB));
    host.map(3, &buffer, DELAYED).unwrap();
    host.invoke(handle, Method::Map, (MIB as u64) << 32 | buffer.fd as u64).unwrap();
    call!(host.rpcmem_free(buffer.start));
    assert!(host.fault().starts_with("rpcmem_free: "), "{}", host.fault());
    let next = host.allocate(MIB);
    assert_eq!((next.fd, host.map(3, &next, DELAYED)), (buffer.fd, Err(0x1a)));
}
