//! `cargo xtask models`: `hexrock check` over weight formats, batch sizes and chip versions.

use crate::shell;
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

#[derive(clap::Args)]
pub struct Args {
    /// Only the checks that have all of these words among their target, model, format and batch size.
    #[arg(value_name = "WORD")]
    words: Vec<String>,
    /// Compare this many tokens in every check, in place of its usual number.
    #[arg(long, value_name = "N")]
    tokens: Option<u32>,
    /// Checks to run at once. Each takes a core, and under 1.5 GB.
    #[arg(short, long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..))]
    jobs: u8,
}

/// The values of `--target`, `--base`, `--quant` and `--ubatch`.
type Check = [&'static str; 4];

/// Lists the runs of `hexrock check`, each as its target, model, weight format and tokens in a batch. v79 gets many formats,
/// in batches of 512 and token by token. Three other versions get the two commonest.
fn checks() -> Vec<Check> {
    let mut checks = Vec::new();
    for target in ["sim:v73", "sim:v75", "sim:v81"] {
        checks.extend(["q4_0", "q8_0"].map(|quant| [target, "smollm2", quant, "512"]));
    }
    // SmolLM2 is too narrow for most K-quants, and the quantiser puts other types in their place. So GPT-2 gets them too.
    let k_quants = ["q4_k_m", "q5_k_m", "q6_k"];
    let smollm2 = ["q4_0", "q8_0", "iq4_nl", "f16"].into_iter().chain(k_quants).map(|quant| ("smollm2", quant));
    let others = ["q4_0", "q8_0", "q2_k", "q3_k_m", "iq4_xs", "iq3_m", "tq2_0"];
    let gpt2 = k_quants.into_iter().chain(others).map(|quant| ("gpt2", quant));
    for (base, quant) in smollm2.chain(gpt2) {
        checks.extend(["512", "1"].map(|ubatch| ["sim:v79", base, quant, ubatch]));
    }
    // Token by token takes longest, so it comes last.
    checks.sort_by_key(|&[.., ubatch]| ubatch == "1");
    checks
}

/// Runs the checks that have all the given words, `--jobs` at a time, and prints a row of a table as each ends. It fails if
/// any has failed.
pub fn run(args: &Args) -> Result<()> {
    let mut checks = checks();
    checks.retain(|check| args.words.iter().all(|word| check.contains(&word.as_str())));
    ensure!(!checks.is_empty(), "no check has all of the words {:?}", args.words);
    build_hexrock()?;

    println!(
        "| Target (simulated) | Model | Format | Batch | Tokens | KL from exact | From the CPU | The CPU's from exact | Limit | Same top token | NPU share | Wall time | Result |"
    );
    println!("|---|---|---|{}---|", "---:|".repeat(9));
    let queue = Mutex::new(checks.iter());
    let failures = AtomicUsize::new(0);
    let next = || queue.lock().ok()?.next();
    std::thread::scope(|scope| {
        for _ in 0..args.jobs {
            scope.spawn(|| {
                while let Some(check) = next() {
                    let started = Instant::now();
                    let report = check_once(check, args.tokens)
                        .unwrap_or_else(|error| serde_json::json!({ "error": format!("{error:#}") }));
                    failures.fetch_add(usize::from(report["passed"] != true), Ordering::Relaxed);
                    println!("{}", row(check, &report, started.elapsed().as_secs()));
                }
            });
        }
    });
    let failures = failures.into_inner();
    ensure!(failures == 0, "{failures} of {} checks failed", checks.len());
    Ok(())
}

pub fn build_hexrock() -> Result<()> {
    shell::run(shell::cargo().args(["build", "--release", "--quiet", "--package", "hexrock"]))
}

fn check_once([target, base, quant, ubatch]: &Check, tokens: Option<u32>) -> Result<Value> {
    let tokens = tokens.map(|tokens| format!("--tokens={tokens}"));
    let args = ["check", "--target", target, "--base", base, "--quant", quant, "--ubatch", ubatch];
    report(&Vec::from_iter(args.into_iter().chain(tokens.as_deref())))
}

/// What `hexrock` prints with these arguments and `--json`, whether it succeeds or not.
pub fn report(args: &[&str]) -> Result<Value> {
    let output = Command::new(shell::release_dir().join("hexrock")).args(args).arg("--json").output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    serde_json::from_slice(&output.stdout)
        .with_context(|| format!("hexrock ended with {}: {}", output.status, said.trim()))
}

/// Formats one line of the Markdown table, from a check's arguments, the JSON that `hexrock check` printed for it, and its
/// wall time. A figure that the JSON lacks becomes `-`.
fn row(check: &Check, report: &Value, seconds: u64) -> String {
    let cell = |key: &str, show: fn(f64) -> String| report[key].as_f64().map_or("-".into(), show);
    let percent = |share: f64| format!("{:.1}%", 100.0 * share);
    let divergence = |kl: f64| format!("{kl:.5}");
    let cells = [
        cell("tokens", |tokens| tokens.to_string()),
        cell("mean_kl_from_exact", divergence),
        cell("mean_kl_from_cpu", divergence),
        cell("cpu_mean_kl_from_exact", divergence),
        cell("mean_kl_limit", divergence),
        cell("top1_agreement", percent),
        cell("npu_mac_share", percent),
        format!("{seconds} s"),
        report["error"].as_str().unwrap_or("pass").replace('|', "\\|").replace('\n', " "),
    ];
    format!("| {} | {} |", check.join(" | "), cells.join(" | "))
}
