//! `cargo xtask rk3588`: what is too long for `cargo test`.

use crate::platform::AARCH64_LINUX;
use crate::ports::AARCH64_LIBRARIES;
use crate::{harness, shell};
use anyhow::{Context, Result, ensure};
use std::io::{BufRead, BufReader};
use std::process::Stdio;

/// The function that `rknpu-host` calls before and after each loop.
const MARK: &str = "hexrock_count_mark";
/// How far the cost model's figure may be from the count. Compilers differ.
const TOLERANCE: f64 = 0.15;

#[derive(clap::Args)]
pub struct Args {
    /// The parts to run: the library's tests with large shapes and 4.5 GiB of weights (they need 12 GB of memory), the default
    /// model in each precision, with its hidden states, and a count under QEMU of the instructions that the cost model prices.
    #[arg(value_parser = ["library", "models", "instructions"], default_values = ["library", "models"])]
    parts: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    args.parts.iter().try_for_each(|part| match part.as_str() {
        "library" => test("board", harness::evidence_option(), &[]),
        "models" => test("end-to-end", None, &["rknpu::models", "hidden_states"]),
        _ => count_instructions(),
    })
}

/// Runs the tests of the test binary `program` that `filters` select, at their long sizes and with their output shown.
/// `option` is one more option for that binary.
fn test(program: &str, option: Option<&str>, filters: &[&str]) -> Result<()> {
    let cargo_test = || {
        let mut cargo = shell::cargo();
        cargo.args(["test", "--release", "--workspace", "--test", program]).env("HEXROCK_LONG_TESTS", "1");
        Ok(cargo)
    };
    let options = Vec::from_iter(option.into_iter().chain(["--nocapture"]));
    harness::run(cargo_test, &options, filters)
}

/// Counts the instructions between each pair of calls of the function `MARK`: from the first call to the second, from the
/// third to the fourth, and so on. QEMU's `log` has a line for each instruction, which ends with its function's name.
fn between_marks(log: impl BufRead) -> Result<Vec<u64>> {
    let mut counts = Vec::new();
    // The count so far, while a pair of calls is open.
    let mut open = None;
    let mut was_mark = false;
    for line in log.lines() {
        let is_mark = line?.ends_with(MARK);
        // A call takes several lines. Its first closes the open count, or else opens one.
        if is_mark && !was_mark {
            counts.extend(open);
            open = open.is_none().then_some(0);
        } else if !is_mark {
            open = open.map(|count| count + 1);
        }
        was_mark = is_mark;
    }
    Ok(counts)
}

/// Counts under QEMU the instructions that each of `rknpu-host`'s loops on the CPU takes for an element, and prints them
/// beside the cost model's figures. It fails if a figure is off by more than `TOLERANCE`.
fn count_instructions() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let log = scratch.path().join("log");
    let mut cargo = AARCH64_LINUX.cargo("test")?;
    // QEMU logs each translated block as it runs, and is told to make a block of each instruction.
    cargo.env(AARCH64_LINUX.setting("RUNNER"), "qemu-aarch64 -cpu cortex-a76 -d exec,nochain");
    // `QEMU_SINGLESTEP` is the older name of `QEMU_ONE_INSN_PER_TB`.
    cargo.envs([("QEMU_SINGLESTEP", "1"), ("QEMU_ONE_INSN_PER_TB", "1"), ("QEMU_LD_PREFIX", AARCH64_LIBRARIES)]);
    // The log names functions only if the program keeps its symbols.
    cargo.env("QEMU_LOG_FILENAME", &log).env("CARGO_PROFILE_RELEASE_STRIP", "false");
    cargo.args([
        "--package=rknpu-host",
        "--lib",
        "--",
        "--ignored",
        "--nocapture",
        "--test-threads=1",
        "each_loop_between_marks",
    ]);
    let output = cargo.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "the loops did not run under qemu-aarch64");

    let counts = between_marks(BufReader::new(std::fs::File::open(&log)?))?;
    // For each loop, the test prints `loop NAME ELEMENTS FIGURE`.
    let printed = String::from_utf8(output.stdout)?;
    let loops = Vec::from_iter(printed.lines().filter_map(|line| line.strip_prefix("loop ")));
    ensure!(!loops.is_empty() && loops.len() == counts.len(), "{} loops have {} counts", loops.len(), counts.len());
    println!("| Loop | Counted | In the cost model |\n|---|---:|---:|");
    let mut stale = 0;
    for (line, count) in loops.into_iter().zip(counts) {
        let [name, elements, modelled] =
            Vec::from_iter(line.split(' ')).try_into().ok().context("a loop's line has changed")?;
        let counted = count as f64 / elements.parse::<f64>()?;
        println!("| {name} | {counted:.2} | {modelled} |");
        stale += usize::from((modelled.parse::<f64>()? / counted - 1.0).abs() > TOLERANCE);
    }
    ensure!(stale == 0, "{stale} figures in rknpu-host/src/cost/host.rs are out of date");
    Ok(())
}
