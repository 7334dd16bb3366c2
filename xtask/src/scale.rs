//! `cargo xtask scale`: the default model on several devices, and a model beyond the address window.

use crate::shell;
use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use serde_json::Value;
use std::process::{Command, Stdio};
use std::time::Duration;

/// A way to divide the model among devices.
struct Split {
    /// What is divided.
    name: &'static str,
    /// The value of `GGML_HEXAGON_DEVICES`.
    devices: &'static str,
    /// The value of `--split-mode`.
    mode: &'static str,
}

const SPLITS: [Split; 7] = [
    Split { name: "Nothing", devices: "1", mode: "layer" },
    Split { name: "Layers", devices: "2", mode: "layer" },
    Split { name: "Layers", devices: "4", mode: "layer" },
    Split { name: "Tensors", devices: "HTP0,HTP1", mode: "tensor" },
    Split { name: "Tensors", devices: "HTP0,HTP1,HTP2,HTP3", mode: "tensor" },
    Split { name: "Rows", devices: "HTP0[0-1]", mode: "layer" },
    Split { name: "Rows", devices: "HTP0[0-3]", mode: "layer" },
];

/// The clock of the simulated v79.
const CYCLES_PER_MS: f64 = 2.110e6;
const GIGABYTE: f64 = 1e9;

/// The arguments for a model that is larger than the window. Its weights on the NPU take 5.2 GB.
const LARGE: &str = "--shape llama-3.1-8b --quant q5_0 --target sim:v75 --ubatch 1";
/// What that chip's sessions can map.
const WINDOW_BYTES: f64 = (3200u64 << 20) as f64;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// `hexrock check` on two and four devices in each mode.
    Devices,
    /// Decoding with 5 GB of weights. It needs 6 GB of disk and 12 GB of memory.
    Window,
}

#[derive(clap::Args)]
pub struct Args {
    /// Only this part.
    part: Option<Part>,
}

/// Builds `hexrock`, and tries a model on several devices and then one that is larger than the window, or only the chosen
/// part.
pub fn run(args: &Args) -> Result<()> {
    shell::run(shell::cargo().args(["build", "--release", "--quiet", "--package", "hexrock"]))?;
    let is_wanted = |part| args.part.is_none_or(|only| only == part);
    if is_wanted(Part::Devices) {
        devices()?;
    }
    if is_wanted(Part::Window) {
        window()?;
    }
    Ok(())
}

/// Runs `hexrock` with `args`, and with `devices` for `GGML_HEXAGON_DEVICES`. It gives the JSON report, and the most bytes of
/// memory that the process had, not counting mapped files. That is sampled every 20 ms.
fn hexrock(args: &str, devices: &str) -> Result<(Value, f64)> {
    let mut command = Command::new(shell::release_dir().join("hexrock"));
    let child = command
        .args(args.split(' '))
        .arg("--json")
        .env("GGML_HEXAGON_DEVICES", devices)
        .stdout(Stdio::piped())
        .spawn()?;
    let status_file = format!("/proc/{}/status", child.id());
    let mut peak = 0f64;
    let output = std::thread::spawn(|| child.wait_with_output());
    while !output.is_finished() {
        let status = std::fs::read_to_string(&status_file).unwrap_or_default();
        let kib = |name| status.split_once(name)?.1.split_whitespace().next()?.parse::<f64>().ok();
        peak = peak.max(1024.0 * ["RssAnon:", "RssShmem:"].into_iter().filter_map(kib).sum::<f64>());
        std::thread::sleep(Duration::from_millis(20));
    }
    let report: Value = serde_json::from_slice(&output.join().ok().context("the wait failed")??.stdout)?;
    ensure!(report["error"].is_null(), "hexrock {args} on {devices}: {}", report["error"]);
    Ok((report, peak))
}

fn number(report: &Value, pointer: &str) -> Result<f64> {
    report.pointer(pointer).and_then(Value::as_f64).with_context(|| format!("the report has no {pointer}"))
}

/// The modelled cycles in one of a report's sets of counters: those of the DSP, and those of the calls to it.
fn cycles(report: &Value, counters: &str) -> Result<f64> {
    Ok(number(report, &format!("/{counters}/cycles"))? + number(report, &format!("/{counters}/call_cycles"))?)
}

/// Divides the default model among simulated devices in each way of `SPLITS`, and prints a row for each. It has the KL
/// divergence, the modelled time of a prefill of 128 tokens, and that of one decoded token.
fn devices() -> Result<()> {
    println!(
        "| Split by (simulated v79) | Devices | Mean KL | Modelled ms, 128 tokens | For one more |\n|---|---|---:|---:|---:|"
    );
    SPLITS.par_iter().try_for_each(|Split { name, devices, mode }| {
        let (check, _) = hexrock(&format!("check --target sim:v79 --tokens 128 --split-mode {mode}"), devices)?;
        let (run, _) = hexrock(&format!("run --target sim:v79 --raw -p The -n 4 --split-mode {mode}"), devices)?;
        let prefill = cycles(&check, "counters")? / CYCLES_PER_MS;
        let decode = cycles(&run, "decode_counters")? / number(&run, "/decode_steps")? / CYCLES_PER_MS;
        println!("| {name} | `{devices}` | {:.4} | {prefill:.1} | {decode:.2} |", number(&check, "/mean_kl")?);
        Ok(())
    })
}

/// Checks and runs a model whose weights are larger than the DSP's address window, so that some are mapped anew for each
/// token. It fails if that takes too much memory, or if much more is mapped anew than does not fit.
fn window() -> Result<()> {
    /// With less on the NPU, the window would hardly be tried.
    const MIN_BUFFER_BYTES: f64 = 4.5 * GIGABYTE;
    /// The most memory, as a multiple of the weights.
    const MAX_MEMORY: f64 = 1.2;
    /// The most that is remapped for a token, as a multiple of what does not fit.
    const MAX_REMAPPED: f64 = 1.3;
    let (check, _) = hexrock(&format!("check --tokens 3 {LARGE}"), "1")?;
    println!("mean KL     {:.5} over 3 tokens (simulated v75)", number(&check, "/mean_kl")?);
    let (run, peak) = hexrock(&format!("run -p a -n 5 {LARGE}"), "1")?;

    // The first token maps everything once, and whatever is mapped after that is mapped again.
    let remapped = number(&run, "/decode_counters/mapped_bytes")?;
    let buffer_bytes = number(&run, "/counters/mapped_bytes")? - remapped;
    let per_token = remapped / number(&run, "/decode_steps")?;
    let weights = number(&run, "/model_bytes")?;
    let excess = buffer_bytes - WINDOW_BYTES;
    println!("weights     {:.2} GB; the NPU's buffers take {:.2}", weights / GIGABYTE, buffer_bytes / GIGABYTE);
    println!(
        "memory      {:.2} GB at most beside the mapped file, {:.2} times the weights",
        peak / GIGABYTE,
        peak / weights
    );
    println!(
        "remapped    {:.2} GB for each token, {:.2} times what does not fit",
        per_token / GIGABYTE,
        per_token / excess
    );
    ensure!(
        buffer_bytes > MIN_BUFFER_BYTES && peak < MAX_MEMORY * weights && per_token <= MAX_REMAPPED * excess,
        "a limit is passed"
    );
    Ok(())
}
