//! The checks of a Rockchip NPU.

use super::{Advice, BAD_SETTING, Checklist, Status, WRONG_ANSWER};
use crate::graph::Difference;
use crate::target::{self, rknpu};
use ggml_rknpu::PRECISIONS;
use rknpu_host::{Device, Driver, Error, Layout, Matrix, Precision};
use rknpu_sim::Board;
use std::sync::Arc;
use std::time::Instant;

const NO_DRIVER: Advice = Advice(
    "this is no RK3588 or RK3576, or its kernel has not started the NPU",
    "use Rockchip's kernel with rknpu 0.9.6 or later, or Linux 6.18 or later with `modprobe rocket`, and enable the NPU in the device tree; an RK3576 needs rocket with patches",
);
const NO_ACCESS: Advice = Advice(
    "this user may not open a device that may be the NPU",
    "run `sudo usermod -aG render,video $USER` and log in again; in a container, pass the device in",
);
const UNSUPPORTED: Advice = Advice(
    "hexrock's register programs are for the RK3588 under known drivers and the RK3576 under rocket, so none was sent",
    "do as the line above says, or use the CPU",
);
const NO_ROOM: Advice =
    Advice("memory or the NPU's addresses are taken", "close other programs that use the NPU, and try again");
const JOB_FAILED: Advice = Advice(
    "the driver refused a request, or the NPU hung",
    "reboot if it stays so, and file a bug with the output of `hexrock doctor --json` and the NPU's lines from dmesg",
);
const FEW_CORES: Advice = Advice(
    "the others are absent, as on an RK3582, or failed their test, so products are slower",
    "on an RK3588, read dmesg and check the power supply",
);

/// Tokens, depth and rows of weights. Each shape crosses the edges of tiles, and is shared by all cores.
const TEST_SHAPE: [usize; 3] = [37, 700, 300];
const BENCHMARK_SHAPE: [usize; 3] = [256, 1024, 1536];

/// What an error means for the user, and its remedy.
fn advise(error: &Error) -> Advice {
    match error {
        Error::NoDevice(_) => NO_DRIVER,
        Error::NoAccess(_) => NO_ACCESS,
        Error::Unsupported(_) => UNSUPPORTED,
        Error::WrongAnswer(_) => WRONG_ANSWER,
        Error::Invalid(_) => BAD_SETTING,
        Error::OutOfRam { .. } | Error::OutOfAddresses { .. } => NO_ROOM,
        _ => JOB_FAILED,
    }
}

/// The most normalised squared error on uniform random values: about four times what the rounding alone gives.
fn limit(precision: Precision) -> f64 {
    match precision {
        Precision::Fp16 => 1e-6,
        Precision::Int8 => 5e-4,
        Precision::Int4 => 5e-2,
    }
}

fn random(count: usize, seed: u64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| 2.0 * random.f32() - 1.0).collect()
}

/// Records a Rockchip NPU's checks in `checklist`, from its driver to a benchmark. `None` means that a failure has cut them
/// short.
pub(super) fn examine(checklist: &mut Checklist, args: &target::Args) -> Option<()> {
    // This is `None` for the machine's own NPU, and fails only if the simulator's settings are bad.
    let board = rknpu::board(checklist.target);
    let board = if board.is_err() { checklist.need("settings", board, advise)? } else { board.ok()? };
    examine_device(checklist, args, board)
}

/// Records those checks for a simulated `board`, or without one for the machine's own NPU.
fn examine_device(checklist: &mut Checklist, args: &target::Args, board: Option<Arc<Board>>) -> Option<()> {
    // Bad settings of the backend are reported once the device is known to be there. Until then the defaults serve.
    let settings = rknpu::settings(args);
    let options = settings.as_ref().map(|settings| settings.options.clone()).unwrap_or_default();
    // Opening goes through the `stages` in order, and the kind of its error tells how far it came.
    let opened = rknpu::device(board.as_ref(), &options);
    let stages = [
        ("driver", "the kernel has an NPU driver"),
        ("permissions", "its device may be opened"),
        ("chip", ""),
        ("cores", ""),
    ];
    // The index in `stages` of the check that an error is blamed on.
    let reached = match &opened {
        Err(Error::NoDevice(_)) => 0,
        Err(Error::NoAccess(_)) => 1,
        Ok(_) | Err(Error::Unsupported(_)) => 2,
        Err(_) => 3,
    };
    // The chip and the cores are reported below, with what was found.
    stages[..reached.min(2)].iter().for_each(|(name, detail)| checklist.pass(name, detail));
    let device = checklist.need(stages[reached].0, opened, advise)?;
    checklist.need("settings", settings.and_then(|settings| settings.check(device.info().chip)), advise)?;

    // Say what was found.
    let info = device.info();
    // Under rocket the clock is assumed, not read.
    let clock = if info.driver == Driver::Rocket { "taken to be " } else { "" };
    checklist.pass(
        "chip",
        format_args!("{} under {} at {}, {clock}{} MHz", info.chip, info.driver, info.path, info.clock_hz / 1_000_000),
    );
    let working = info.core_mask.count_ones() as usize;
    let usable = info.chip.usable_cores();
    let limit_note = if usable < info.chip.cores() { "; two at once are not established" } else { "" };
    let cores = format!("{working} of {usable} pass their test{limit_note}");
    // Cores that the settings leave out are not missed.
    let has_all = working == usable.min(options.core_mask.count_ones() as usize);
    let (status, advice) = if has_all { (Status::Passed, None) } else { (Status::Warning, Some(FEW_CORES)) };
    checklist.note("cores", status, cores, advice);

    // Check one product in each precision against the CPU.
    let precisions = PRECISIONS.into_iter().filter(|(_, precision)| info.chip.precisions().contains(precision));
    for (name, precision) in precisions.clone() {
        let nmse = checklist.need(name, test(&device, precision), advise)?;
        let (status, advice) =
            if nmse <= limit(precision) { (Status::Passed, None) } else { (Status::Failed, Some(WRONG_ANSWER)) };
        checklist.note(
            name,
            status,
            format_args!("a product errs by {nmse:.1e} (NMSE; the limit is {:.0e})", limit(precision)),
            advice,
        );
    }

    // Time the two most exact precisions. A simulated board's clock is its modelled time.
    let started = Instant::now();
    let now = || board.as_ref().map_or(started.elapsed().as_secs_f64(), |board| board.stats().seconds);
    let speeds = precisions.take(2).map(|precision| benchmark(&device, precision, &now));
    let speeds: Vec<_> = checklist.need("benchmark", speeds.collect(), advise)?;
    let part = if board.is_some() { ", the NPU's part" } else { "" };
    checklist.pass(
        "benchmark",
        format_args!("G multiply-adds a second: {} ({}{part})", speeds.join(", "), checklist.clock()),
    );
    Some(())
}

/// The normalised mean squared error of one product against the CPU's in f32. The operands are random, from fixed seeds.
fn test(device: &Device, precision: Precision) -> Result<f64, Error> {
    let [m, k, n] = TEST_SHAPE;
    let a = random(m * k, 1);
    let b = random(n * k, 2);
    // A result that is never written makes the error infinite.
    let mut c = vec![f32::NAN; m * n];
    device.matmul(Matrix::f32(&a, k)?, &device.upload(Matrix::f32(&b, k)?, precision, Layout::Prefill)?, &mut c[..])?;
    let exact = a.chunks(k).flat_map(|a| b.chunks(k).map(move |b| a.iter().zip(b).map(|(a, b)| a * b).sum()));
    Ok(Difference::between(&Vec::from_iter(exact), &c).nmse)
}

/// Times a product in a precision, and gives the best of three runs as text, in billions of multiply-adds a second. `name`
/// is the precision's, and `now` reads a clock in seconds.
fn benchmark(device: &Device, (name, precision): (&str, Precision), now: &dyn Fn() -> f64) -> Result<String, Error> {
    let [m, k, n] = BENCHMARK_SHAPE;
    let a = random(m * k, 1);
    let mut c = vec![0.0; m * n];
    let weights = device.upload(Matrix::f32(&random(n * k, 2), k)?, precision, Layout::Prefill)?;
    let seconds = (0..3).try_fold(f64::INFINITY, |least, _| {
        let start = now();
        device.matmul(Matrix::f32(&a, k)?, &weights, &mut c[..]).map(|()| least.min(now() - start))
    })?;
    Ok(format!("{:.0} in {name}", (m * k * n) as f64 / seconds / 1e9))
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::{Args as _, FromArgMatches};
    use rknpu_sim::Fault;

    #[test]
    fn a_core_that_is_wrong_or_hangs_is_not_taken_for_an_unknown_chip() {
        let matches = target::Args::augment_args(clap::Command::new("doctor")).get_matches_from(["doctor"]);
        let args = target::Args::from_arg_matches(&matches).unwrap();
        for target in ["sim:rk3588", "sim:rk3588-rocket", "sim:rk3576"] {
            let hang = Fault::Hang { after: 0, jobs: u32::MAX };
            for (fault, Advice(meaning, _)) in [(Fault::NoArithmetic, WRONG_ANSWER), (hang, JOB_FAILED)] {
                let board = rknpu::board(target).unwrap();
                board.as_ref().unwrap().inject(fault);
                let mut checklist = Checklist { target, checks: Vec::new(), further_npu: None, show: &mut |_| {} };
                examine_device(&mut checklist, &args, board);
                let last = checklist.checks.last().unwrap();
                assert!(last.status == Status::Failed, "{target}: {}", last.detail);
                assert_eq!((last.name, last.meaning), ("cores", Some(meaning)), "{target}: {}", last.detail);
            }
        }
    }
}
