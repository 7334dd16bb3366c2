//! Settings, control requests, mappings and remote calls.

use std::collections::BTreeSet;

use hexagon_sdk_sys::host;
use hexagon_sim::{Chip, Config, Hazard, Simulator};

use crate::common::call;
use crate::host::{Host, MIB, Method, status};

const BAD_PARAMETER: u32 = 0x0e;

fn capability(host: &Host, domain: u32, attribute: u32) -> Result<u32, u32> {
    let mut query = [domain, attribute, 0];
    status(call!(host.remote_handle_control(host::DSPRPC_GET_DSP_INFO, query.as_mut_ptr().cast(), 12)))
        .map(|()| query[2])
}

#[test]
fn settings_out_of_range_are_named() {
    type Change = fn(&mut Config);
    let changes: [(&str, Change); 5] = [
        ("vtcm_bytes", |config| config.vtcm_bytes = (1 << 20) + 1),
        ("vtcm_bytes", |config| config.vtcm_bytes = 0),
        ("hvx_units", |config| config.hvx_units = 9),
        ("hmx_units", |config| config.hmx_units = 2),
        ("npus", |config| config.npus = 0),
    ];
    for (name, change) in changes {
        let mut config = Config::new(Chip::V79);
        change(&mut config);
        assert!(Simulator::new(config).err().unwrap().to_string().starts_with(name));
    }
    assert!("v66".parse::<Chip>().unwrap_err().to_string().contains("v73, "));
    for chip in Chip::ALL {
        assert!(chip.soc().names.iter().all(|name| name.parse() == Ok(chip)), "{chip} shares a name");
        assert!(hexagon_core::Arch::of_version(chip.version()).is_some(), "the core lacks the version of {chip}");
    }
    let names = |chip: Chip| (chip.own_name(), chip.version_name());
    assert_eq!([Chip::V79, Chip::Qcs6490].map(names), [("8-elite", Some("v79")), ("qcs6490", Some("v68"))]);
    assert_eq!(names(Chip::XElite), ("x-elite", None));
    assert!(Hazard::ALL.iter().all(|hazard| hazard.name().parse::<Hazard>().unwrap() == *hazard));
}

#[test]
fn different_chips_work_at_the_same_time() {
    std::thread::scope(|scope| {
        for (chip, architecture, units) in [(Chip::V73, 0x73, 4), (Chip::V79, 0x79, 6), (Chip::V81, 0x81, 8)] {
            scope.spawn(move || {
                let host = Host::with(Config::new(chip));
                host.copy(&host.serve(), architecture);
                assert_eq!(capability(&host, 3, host::ARCH_VER).unwrap() & 0xFF, architecture);
                assert_eq!(capability(&host, 3, host::HVX_SUPPORT_128B), Ok(units));
                assert_eq!(host.0.stats().dma_bytes, 2 * MIB as u64);
            });
        }
    });
}

#[test]
fn control_requests_are_checked() {
    let host = Host::new();
    assert_eq!(capability(&host, 4, host::ARCH_VER), Err(BAD_PARAMETER), "there is no second NPU");
    assert_eq!(host.control(host::DSPRPC_CONTROL_UNSIGNED_MODULE, &mut [3, 1, 0]), Err(BAD_PARAMETER));
    assert_eq!(host.control(999, &mut [3, 1]), Err(0x14));
    assert_eq!(host.open_in("adsp", 0), Err(BAD_PARAMETER));
    assert!(host.0.symbol("remote_system_request").is_none());

    let reserve = || {
        let mut request = host::ReserveSession {
            domain_name: c"cdsp".as_ptr(),
            domain_name_len: 4,
            session_name: c"s".as_ptr(),
            session_name_len: 1,
            effective_domain_id: 0,
            session_id: 0,
        };
        host.control(host::FASTRPC_RESERVE_NEW_SESSION, &mut request).map(|()| request.session_id)
    };
    assert_eq!([(); 4].map(|()| reserve()), [Ok(1), Ok(2), Ok(3), Err(0x8a)]);
    host.close(host.open_in("cdsp", 2).unwrap().1).unwrap();
    assert_eq!(reserve(), Ok(2), "closing frees the session");
}

#[test]
fn calls_carry_inputs_outputs_and_errors() {
    let host = Host::new();
    let handle = host.open().unwrap();
    let output = host.invoke(handle, Method::Format, 2.625f64.to_bits()).unwrap();
    assert_eq!(output.map(u32::to_le_bytes).as_flattened(), b"text|-0042|1a  |4294967296|2.62\0");
    let [present, absent, ..] = host.invoke(handle, Method::WeakImport, 0).unwrap();
    assert!(present != 0 && absent == 0);
    assert_eq!(host.invoke(handle, Method::Unknown, 0), Err(0x8000_0414));
    host.close(handle).unwrap();
    assert_eq!(host.invoke(handle, Method::Format, 0), Err(BAD_PARAMETER));
}

#[test]
fn mappings_keep_to_their_rules_and_their_budget() {
    let host = Host::new();
    let handle = host.open().unwrap();
    let [a, b, c] = [2048, 1024, 256].map(|mebibytes| host.allocate(mebibytes * MIB));
    let on_dsp = |buffer: &crate::host::Shared| {
        host.invoke(handle, Method::Map, (buffer.len as u64) << 32 | buffer.fd as u64).unwrap()[0]
    };
    assert_eq!(on_dsp(&c), u32::MAX, "the host has not mapped it");
    assert_eq!(host.unmap(3, &c), Err(0x48));
    assert_eq!(host.map(3, &a, 17), Err(BAD_PARAMETER));
    host.map(3, &a, host::FASTRPC_MAP_FD).unwrap();
    assert_eq!(host.map(3, &a, host::FASTRPC_MAP_FD), Err(0x1a));
    host.map(3, &b, host::FASTRPC_MAP_FD).unwrap();
    assert_eq!(host.map(3, &c, host::FASTRPC_MAP_FD), Err(0x8000_0402), "3328 MiB are more than 3200");
    host.map(3, &c, host::FASTRPC_MAP_FD_DELAYED).unwrap();
    assert_eq!(on_dsp(&c), u32::MAX);
    host.unmap(3, &b).unwrap();
    assert!((0x8000_0000..u32::MAX).contains(&on_dsp(&c)));
    assert_eq!(host.unmap(3, &c), Err(0x8000_0420), "the DSP still has it");
}

#[test]
fn a_seed_fixes_the_outcome_of_a_race() {
    let race = |seed| {
        let mut config = Config::new(Chip::V75);
        config.seed = seed;
        let host = Host::with(config);
        let [plain, atomic, ..] = host.invoke(host.open().unwrap(), Method::Race, 0).unwrap();
        assert_eq!(atomic, 40000);
        (plain, host.0.stats())
    };
    let outcomes: Vec<_> = (0..4).map(race).collect();
    assert_eq!(outcomes, (0..4).map(race).collect::<Vec<_>>());
    assert!(outcomes.iter().map(|outcome| outcome.0).collect::<BTreeSet<_>>().len() > 1);
}

#[test]
fn threads_overlap_only_on_hardware_threads() {
    let cycles = |threads| {
        let mut config = Config::new(Chip::V79);
        (config.hardware_threads, config.hvx_units) = (threads, 1);
        let host = Host::with(config);
        host.invoke(host.open().unwrap(), Method::Race, 0).unwrap();
        host.0.stats().cycles as f64
    };
    assert!((1.9..2.1).contains(&(cycles(1) / cycles(2))));
}

#[test]
fn a_counted_wait_loop_takes_its_time_and_is_no_deadlock() {
    let host = Host::new();
    let handle = host.open().unwrap();
    let before = host.0.stats();
    host.invoke(handle, Method::CountDown, 0).unwrap();
    let cost = host.0.stats() - before;
    assert!((100_000..110_000).contains(&cost.cycles), "{cost:?}");
    assert!(cost.wait_packets > 1900 && cost.packets < 100, "{cost:?}");
}

#[test]
fn a_large_frame_overflows_the_default_stack_only() {
    let run = |stack_size| {
        let host = Host::new();
        host.control(host::FASTRPC_THREAD_PARAMS, &mut host::ThreadParams { domain: 3, priority: -1, stack_size })
            .unwrap();
        host.invoke(host.open().unwrap(), Method::Overflow, 0).map_err(|code| (code, host.fault()))
    };
    let (code, fault) = run(-1).unwrap_err();
    assert!(code == 104 && fault.starts_with("stack-overflow: ") && fault.contains(" in overflow+0x"), "{fault}");
    assert!(run(32 << 10).is_ok());
}
