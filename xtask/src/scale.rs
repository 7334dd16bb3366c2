//! `cargo xtask scale`: the default model on several devices, and a model beyond the address window.

use crate::shell;
use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use serde_json::Value;
use std::process::{Command, Stdio};
use std::time::Duration;

/// The values of `GGML_HEXAGON_DEVICES` and `--split-mode`, after what they amount to.
const SPLITS: [[&str; 3]; 6] = [
    ["Layers", "2", "layer"],
    ["Layers", "4", "layer"],
    ["Tensors", "HTP0,HTP1", "tensor"],
    ["Tensors", "HTP0,HTP1,HTP2,HTP3", "tensor"],
    ["Rows", "HTP0[0-1]", "layer"],
    ["Rows", "HTP0[0-3]", "layer"],
];

/// Its weights on the NPU take 5.2 GB.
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

pub fn run(args: &Args) -> Result<()> {
    shell::run(shell::cargo().args(["build", "--release", "--quiet", "--package", "hexrock"]))?;
    [(Part::Devices, devices as fn() -> _), (Part::Window, window)]
        .into_iter()
        .filter(|(part, _)| args.part.is_none_or(|only| only == *part))
        .try_for_each(|(_, run)| run())
}

/// Runs `hexrock`, and gives its report and the most memory that it had beside mapped files, sampled every 20 ms.
fn hexrock(args: &str, devices: &str) -> Result<(Value, f64)> {
    let mut command = Command::new(shell::release_dir().join("hexrock"));
    let child = command
        .args(args.split(' '))
        .arg("--json")
        .env("GGML_HEXAGON_DEVICES", devices)
        .stdout(Stdio::piped())
        .spawn()?;
    let (status, mut peak) = (format!("/proc/{}/status", child.id()), 0f64);
    let output = std::thread::spawn(|| child.wait_with_output());
    while !output.is_finished() {
        let status = std::fs::read_to_string(&status).unwrap_or_default();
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

fn devices() -> Result<()> {
    println!(
        "| Split by (simulated v79) | Devices | Mean KL | Modelled ms, 128 tokens | For one more |\n|---|---|---:|---:|---:|"
    );
    [["Nothing", "1", "layer"]].par_iter().chain(&SPLITS).try_for_each(|[name, devices, mode]| {
        let check = hexrock(&format!("check --target sim:v79 --tokens 128 --split-mode {mode}"), devices)?.0;
        let run = hexrock(&format!("run --target sim:v79 --raw -p The -n 4 --split-mode {mode}"), devices)?.0;
        let cycles = |report, counters| {
            Ok::<_, anyhow::Error>(
                number(report, &format!("/{counters}/cycles"))? + number(report, &format!("/{counters}/call_cycles"))?,
            )
        };
        let [prefill, decode] =
            [cycles(&check, "counters")?, cycles(&run, "decode_counters")? / number(&run, "/decode_steps")?]
                .map(|cycles| cycles / 2.112e6);
        println!("| {name} | `{devices}` | {:.4} | {prefill:.1} | {decode:.2} |", number(&check, "/mean_kl")?);
        Ok(())
    })
}

fn window() -> Result<()> {
    let check = hexrock(&format!("check --tokens 3 {LARGE}"), "1")?.0;
    println!("mean KL     {:.5} over 3 tokens (simulated v75)", number(&check, "/mean_kl")?);
    let (run, peak) = hexrock(&format!("run -p a -n 5 {LARGE}"), "1")?;
    // The first token maps everything once.
    let again = number(&run, "/decode_counters/mapped_bytes")?;
    let (all, each) = (number(&run, "/counters/mapped_bytes")? - again, again / number(&run, "/decode_steps")?);
    let (weights, least) = (number(&run, "/model_bytes")?, all - WINDOW_BYTES);
    println!("weights     {:.2} GB; the NPU's buffers take {:.2}", weights / 1e9, all / 1e9);
    println!(
        "memory      {:.2} GB at most beside the mapped file, {:.2} times the weights",
        peak / 1e9,
        peak / weights
    );
    println!("remapped    {:.2} GB for each token, {:.2} times what does not fit", each / 1e9, each / least);
    ensure!(all > 4.5e9 && peak < 1.2 * weights && each <= 1.3 * least, "a limit is passed");
    Ok(())
}
