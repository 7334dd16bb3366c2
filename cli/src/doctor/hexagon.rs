//! The checks of a Hexagon NPU.

use super::{Advice, BAD_SETTING, Checklist, Status, WRONG_ANSWER};
use crate::target::{self, hexagon};
use ggml_hexagon::Devices;
use htp_host::{DataType, Driver, Engine, Error, Op, Options, Session, Task, Tensor, Tiling, Verdict};

const NO_DRIVER: Advice = Advice(
    "this is no Snapdragon, or Qualcomm's FastRPC library cannot be loaded",
    "on Linux, install the fastrpc package; on Android, run from `adb shell`, without /vendor/lib64 in LD_LIBRARY_PATH; \
     on Windows, install Qualcomm's Hexagon NPU driver",
);
const NO_NODE: Advice = Advice(
    "the kernel may not have started the DSP",
    "if the next checks fail, install the board's cdsp firmware, load the fastrpc module and read dmesg",
);
const NO_ACCESS: Advice = Advice(
    "this user may not use the DSP",
    "join the group that owns that file, or add a udev rule for it, and log in again",
);
const NO_CHIP: Advice = Advice(
    "the driver cannot reach the DSP, or is too old to name it",
    "see to the warnings above, or set GGML_HEXAGON_ARCH to the chip's version, such as 75",
);
const OLD_CHIP: Advice = Advice(
    "chips before the Snapdragon 888 and QCS6490 have neither HMX nor floats in HVX",
    "there is none; use the CPU",
);
const NO_LIBRARY: Advice = Advice(
    "the DSP's loader did not take hexrock's library, or found another of the same name",
    "unset GGML_HEXAGON_LIBHTP_DIR. On Linux, install the fastrpc_shell files that match the firmware; on Windows, sign \
     the library. The DSP's own reason is in logcat or the system log",
);
const NO_ROOM: Advice = Advice(
    "memory or the DSP's resources are taken",
    "close other programs that use the NPU or the camera, and try again",
);
const NO_DEVICES: Advice = Advice(
    "the first NPU works, but the devices of GGML_HEXAGON_DEVICES cannot all be opened. Most chips have one NPU, and each NPU has \
     room for four processes",
    "name fewer devices in GGML_HEXAGON_DEVICES, or unset it",
);
const ODD_DEVICES: Advice =
    Advice("models will run, but perhaps not on all the devices that were meant", "correct the variable");
const DIED: Advice = Advice(
    "the DSP crashed or hung",
    "reboot if it stays so. Try GGML_HEXAGON_DSPQUEUE=0, GGML_HEXAGON_NHMX=0 and GGML_HEXAGON_FEED=0, and file a \
     bug with the output of `hexrock doctor --json` and the DSP's lines from logcat or the system log",
);
const NO_FP16: Advice = Advice(
    "the QCS6490 and some v73 chips have only the integer half of HMX. Attention and float weights then run on HVX, which is slower for long prompts",
    "none is needed. If hmx-int8 is wrong too, or the chip is a flagship, file a bug with the output of `hexrock doctor --json`",
);
const NO_INT8: Advice = Advice(
    "quantised weights are then multiplied in fp16, or on HVX if that is wrong too, which is slower for prompts",
    "none is needed, but the output of `hexrock doctor --json` would make a useful bug report",
);

/// Each test with its name, what it does, and what a wrong answer amounts to.
const ENGINES: [(Engine, &str, &str, Status, Advice); 4] = [
    (Engine::Dma, "dma", "a strided copy through VTCM", Status::Failed, WRONG_ANSWER),
    (Engine::Hvx, "hvx", "products of F16 and Q8_0 weights", Status::Failed, WRONG_ANSWER),
    (Engine::HmxFloat, "hmx-fp16", "a product in fp16", Status::Warning, NO_FP16),
    (Engine::HmxInteger, "hmx-int8", "a product in 8-bit integers", Status::Warning, NO_INT8),
];

/// What an error means for the user, and its remedy. One of no listed kind is taken for a crash.
fn advise(error: &Error) -> Advice {
    match error {
        Error::NoDriver(_) => NO_DRIVER,
        Error::OldChip(_) => OLD_CHIP,
        Error::Library { .. } => NO_LIBRARY,
        Error::Invalid(_) => BAD_SETTING,
        _ if error.is_fatal() => DIED,
        Error::Memory { .. } | Error::Iova { .. } | Error::Call { .. } => NO_ROOM,
        _ => DIED,
    }
}

/// Records a Hexagon NPU's checks in `checklist`, from its driver to a benchmark. `None` means that a failure has cut them
/// short.
pub(super) fn examine(checklist: &mut Checklist, args: &target::Args) -> Option<()> {
    // An error that is not `htp_host`'s is put down to a setting.
    let advise_any = |error: &anyhow::Error| error.downcast_ref().map_or(BAD_SETTING, advise);
    let driver = checklist.need("driver", hexagon::driver(checklist.target, args), advise_any)?;
    checklist.pass(
        "driver",
        if checklist.target == "htp" { "libcdsprpc has every call that is needed" } else { "the simulator" },
    );
    permissions(checklist)?;
    let options = checklist.need("settings", hexagon::options(args), advise_any)?;
    let devices = checklist.need("settings", Devices::from_env(), advise)?;
    checklist.need("settings", ggml_hexagon::check_settings(), advise)?;
    let arch = checklist.need("chip", options.arch.map_or_else(|| driver.arch(), Ok), |_| NO_CHIP)?;
    checklist.need("chip", fastrpc_idl::Chip::for_version(arch).ok_or(Error::OldChip(arch)), advise)?;
    checklist.pass("chip", format_args!("Hexagon v{arch}"));

    // Every chip has NPU 0. It comes first, so that a fault of the installation is not laid to the list of devices.
    examine_npu(checklist, &driver, &options, 0)?;
    if devices != Devices::default() {
        open_together(checklist, &driver, &options, &devices)?;
    }
    let mut other_npus = devices.named_npus().into_iter().filter(|&npu| npu != 0);
    other_npus.try_for_each(|npu| examine_npu(checklist, &driver, &options, npu))
}

/// Checks that all of `devices` can be open at once, as they are for a model.
fn open_together(checklist: &mut Checklist, driver: &Driver, options: &Options, devices: &Devices) -> Option<()> {
    checklist.need("devices", hexagon::open(driver.clone(), options.clone(), devices), |_| NO_DEVICES)?;
    match devices.warnings() {
        [] => checklist.pass("devices", "those of GGML_HEXAGON_DEVICES open together"),
        warnings => checklist.note("devices", Status::Warning, warnings.join(". "), Some(ODD_DEVICES)),
    }
    Some(())
}

/// Records the checks of the NPU with the number `npu`, from loading the library to a benchmark.
fn examine_npu(checklist: &mut Checklist, driver: &Driver, options: &Options, npu: u32) -> Option<()> {
    checklist.further_npu = (npu != 0).then_some(npu);
    let mut options = options.clone();
    options.npus = vec![npu];
    let session = checklist.need("library", Session::open(driver.clone(), &options), advise)?;
    let htp_host::Device { arch, hvx_threads, vtcm_bytes, .. } = *session.device();
    checklist.pass(
        "library",
        format_args!("v{arch} runs, with {hvx_threads} HVX threads and {} KiB of VTCM", vtcm_bytes >> 10),
    );
    checklist.pass("transport", session.transport());
    // Each of the DSP's units does a small test. `status` and `advice` are for a wrong answer.
    for (engine, name, what, status, advice) in ENGINES {
        match checklist.need(name, session.test(engine), advise)? {
            Verdict::Right => checklist.pass(name, what),
            Verdict::Absent => {
                checklist.note(name, Status::Skipped, "there is no HMX, or GGML_HEXAGON_NHMX is 0", None)
            }
            Verdict::Wrong(fault) => checklist.note(name, status, format_args!("{what}: {fault}"), Some(advice)),
        }
    }
    let speeds = checklist.need("benchmark", benchmark(&session), advise)?;
    checklist.pass("benchmark", format_args!("{speeds} ({})", checklist.clock()));
    Some(())
}

/// Checks that the DSP's device files may be opened. One that is refused fails, which gives `None`, and one that is missing
/// is only a warning. It is skipped on a simulator, and on Android and Windows, where programs do not open these files.
fn permissions(checklist: &mut Checklist) -> Option<()> {
    if !cfg!(target_os = "linux") || checklist.target != "htp" {
        checklist.note("permissions", Status::Skipped, "no device file is needed", None);
        return Some(());
    }
    let mut missing = Vec::new();
    // One file of each list is needed.
    for choices in [&["/dev/fastrpc-cdsp", "/dev/fastrpc-cdsp-secure"][..], &["/dev/dma_heap/system"]] {
        let present = Vec::from_iter(choices.iter().filter(|path| std::path::Path::new(path).exists()));
        match present.first() {
            None => missing.push(choices[0]),
            Some(_) if present.iter().any(|path| may_read(path)) => {}
            Some(path) => checklist.need("permissions", Err(format!("{path} may not be opened")), |_| NO_ACCESS)?,
        }
    }
    match missing[..] {
        [] => checklist.pass("permissions", "the DSP and the DMA heap may be opened"),
        _ => checklist.note(
            "permissions",
            Status::Warning,
            format_args!("there is no {}", missing.join(" and no ")),
            Some(NO_NODE),
        ),
    }
    Some(())
}

fn may_read(path: &str) -> bool {
    !std::fs::File::open(path).is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied)
}

/// Times a product of Q4_0 weights, and gives a line for the report: the rate at which weights are read for one token, and
/// that of multiply-adds for many. Each is the best of three runs, by the DSP's own timer.
fn benchmark(session: &Session) -> Result<String, Error> {
    const SIDE: usize = 4096;
    let weights = Tensor::contiguous(DataType::Q4_0, [SIDE, SIDE, 1, 1]);
    let tiling = Tiling::of(&weights).expect("Q4_0 has tiles");
    let stored = session.alloc(tiling.bytes())?;
    // The result is not checked. This byte makes every block's scale a small, finite fp16.
    stored.write(|storage| tiling.write(storage, 0, &vec![0x23; weights.extent()]))?;
    let seconds = |tokens: usize| {
        let rows = Tensor::contiguous(DataType::F32, [SIDE, tokens, 1, 1]);
        // The weights are square, so the result has the shape of the activations.
        let plan = session.device().plan(&Op::MulMat { weights, activations: rows, precise: false }, &rows);
        let plan = plan.map_err(|refusal| Error::Invalid(refusal.to_string()))?;
        let x = session.alloc(rows.extent())?;
        let y = session.alloc(rows.extent())?;
        x.write(|bytes| bytemuck::cast_slice_mut(bytes).fill(0.5f32));
        let tasks =
            [Task { plan: &plan, inputs: vec![stored.tiled(0, tiling, 0), x.flat(0)], outputs: vec![y.flat(0)] }];
        (0..3).try_fold(f64::INFINITY, |least, _| Ok::<_, Error>(least.min(session.run(&tasks)?.seconds)))
    };
    // Without HMX a product of many tokens is far slower, so it gets fewer.
    let tokens = if session.device().hmx || session.device().integer_hmx { 256 } else { 16 };
    let bytes = weights.extent() as f64 / seconds(1)?;
    let macs = (SIDE * SIDE * tokens) as f64 / seconds(tokens)?;
    Ok(format!("Q4_0: {:.1} GB/s for one token, {:.0} G multiply-adds a second for {tokens}", bytes / 1e9, macs / 1e9))
}
