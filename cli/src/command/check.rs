//! `hexrock check`: a model's logits on a target against those of ggml's CPU backend.

use super::Output;
use crate::files::Staged;
use crate::llama::{self, Model};
use crate::target::{self, Target};
use crate::{files, model, placement, progress};
use anyhow::{Result, ensure};
use serde_json::json;
use std::path::PathBuf;

/// An essay that a language model wrote for this project, so that no model under test has it by heart.
const TEXT: &str = include_str!("check.txt");

/// The length of a full check. Over fewer tokens the share of equal top tokens is too coarse to judge.
const FULL_TOKENS: usize = 512;
const SHORT_TOKENS: usize = 128;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: model::Args,
    /// The text to evaluate, in place of the built-in essay.
    #[arg(short, long, value_name = "TEXT_FILE")]
    file: Option<PathBuf>,
    /// Tokens to compare [default: 512; 128 on sim:v73, sim:v75 and sim:v81, on several simulated devices, or with a smaller --ubatch]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    tokens: Option<u32>,
    /// Let the CPU work on the file's weights expanded to F32, so that it does not round activations to 8 bits.
    #[arg(long)]
    exact: bool,
    /// The most tokens in one graph of the reference [default: --ubatch]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=8192))]
    cpu_ubatch: Option<u32>,
    #[command(flatten)]
    batching: llama::Args,
    #[command(flatten)]
    target: target::Args,
}

pub fn run(args: &Args, output: &mut Output) -> Result<()> {
    let text = args.file.as_deref().map_or(Ok(TEXT.to_owned()), files::read_text)?;
    ensure!(!text.is_empty(), "the text is empty");
    let target = args.target.open_for_measuring()?;
    let path = args.model.path()?;
    let tolerance = target.tolerance();
    let batching = args.batching.resolved(&target);

    // llama.cpp uses any accelerator that it knows of, so the reference is finished before the target is registered.
    let cpu = Target::cpu()?;
    let expanded = args.exact.then(|| model::dequantised(&path)).transpose()?;
    let model = Model::load(&expanded.as_ref().map_or(path.clone(), Staged::path), &cpu, batching.split_mode)?;
    let mut tokens = model.tokenise(&text);
    let available = tokens.len().min(model.context_limit());
    let usual =
        if tolerance.full_length && batching.ubatch as usize >= FULL_TOKENS { FULL_TOKENS } else { SHORT_TOKENS };
    let count = args.tokens.map_or(usual.min(available).max(1), |count| count as usize);
    ensure!(
        count <= available,
        "cannot compare {count} tokens: the text has {}, and the model's context holds {}",
        tokens.len(),
        model.context_limit()
    );
    tokens.truncate(count);
    let mut reference = Vec::with_capacity(count);
    let bar = progress::steps("Evaluating on the CPU", count);
    let cpu_batching = llama::Args { ubatch: args.cpu_ubatch.unwrap_or(batching.ubatch), ..batching };
    model.session(count, &cpu_batching, None)?.evaluate(&tokens, |logits| {
        reference.push(logits.to_vec());
        bar.inc(1);
    })?;
    drop((bar, model, expanded));

    target.register();
    let model = Model::load(&path, &target, batching.split_mode)?;
    let mut session = model.session(count, &batching, None)?;
    let (counters, mut divergences, mut agreeing) = (target.counters(), Vec::new(), 0);
    let bar = progress::steps(&format!("Evaluating on {}", target.name()), count);
    session.evaluate(&tokens, |logits| {
        let expected = &reference[divergences.len()];
        agreeing += u32::from(llama::argmax(expected) == llama::argmax(logits));
        divergences.push(kl_divergence(expected, logits));
        bar.inc(1);
    })?;
    drop(bar);
    let placement = placement::take();
    let mean_kl = divergences.iter().sum::<f64>() / count as f64;
    let max_kl = divergences.into_iter().fold(0.0, f64::max);
    let top1 = f64::from(agreeing) / count as f64;
    let min_top1 = tolerance.min_top1.filter(|_| count >= FULL_TOKENS);

    let mut failures = Vec::new();
    if !mean_kl.is_finite() {
        failures.push("some logits are not finite".to_owned());
    } else if mean_kl > tolerance.max_kl {
        let hint = if args.exact { "" } else { " (--exact shows whether the CPU's own rounding is the cause)" };
        failures.push(format!("the mean KL divergence is {mean_kl:.5}, above {}{hint}", tolerance.max_kl));
    }
    if let Some(least) = min_top1.filter(|&least| top1 < least) {
        failures.push(format!("the top token agrees {:.1}% of the time, below {}%", 100.0 * top1, 100.0 * least));
    }
    if placement.npu_weight_mac_share < 1.0 {
        let share = (1000.0 * placement.npu_weight_mac_share).floor() / 10.0;
        failures.push(format!("the NPU did {share}% of the work of the weight matmuls, and must do it all"));
    }

    let top1_limit = min_top1.map_or("not judged".into(), |least| format!("at least {}%", 100.0 * least));
    output.text(format!(
        "{target}\n{placement}\n\
         compared    {count} tokens of {} in batches of {}{}\n\
         mean KL     {mean_kl:.6} (at most {}); the worst token has {max_kl:.6}\n\
         top token   the same for {:.1}% ({top1_limit})\n\
         result      {}\n",
        path.display(),
        count.min(batching.ubatch as usize),
        if args.exact { ", against its weights in F32" } else { "" },
        tolerance.max_kl,
        100.0 * top1,
        if failures.is_empty() { "pass" } else { "FAIL" },
    ))?;
    output.fields(json!({
        "passed": failures.is_empty(),
        "model": path.to_string_lossy(),
        "tokens": count,
        "ubatch": batching.ubatch,
        "exact": args.exact,
        "mean_kl": mean_kl,
        "max_kl": max_kl,
        "mean_kl_limit": tolerance.max_kl,
        "top1_agreement": top1,
        "top1_agreement_floor": min_top1,
    }))?;
    output.fields(target.report(&counters))?;
    output.fields(placement)?;
    ensure!(failures.is_empty(), "the check failed: {}", failures.join("; "));
    Ok(())
}

/// The divergence, in nats, of the distribution with logits `actual` from that with logits `expected`.
/// It is not finite if a logit is NaN, or if `actual` rules out a token that `expected` allows.
fn kl_divergence(expected: &[f32], actual: &[f32]) -> f64 {
    let log_sum = |logits: &[f32]| {
        let top = f64::from(logits.iter().copied().fold(f32::NEG_INFINITY, f32::max));
        top + logits.iter().map(|&logit| (f64::from(logit) - top).exp()).sum::<f64>().ln()
    };
    let (expected_sum, actual_sum) = (log_sum(expected), log_sum(actual));
    let possible = expected.iter().zip(actual).filter(|(expected, _)| **expected != f32::NEG_INFINITY);
    let logs = possible.map(|(&p, &q)| (f64::from(p) - expected_sum, f64::from(q) - actual_sum));
    logs.map(|(log_p, log_q)| log_p.exp() * (log_p - log_q)).sum()
}

#[cfg(test)]
mod tests {
    use super::kl_divergence;

    #[test]
    fn divergence_matches_a_value_worked_by_hand() {
        // (1/2, 1/2) against (1/4, 3/4): (ln 2 + ln 2/3) / 2. Adding a constant to logits changes nothing.
        let divergence = kl_divergence(&[7.0, 7.0, f32::NEG_INFINITY], &[0.0, 3f32.ln(), f32::NEG_INFINITY]);
        assert!((divergence - (4f64 / 3.0).ln() / 2.0).abs() < 1e-7, "{divergence}");
    }

    #[test]
    fn a_broken_logit_is_never_averaged_away() {
        for broken in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            assert!(!kl_divergence(&[0.0, 1.0], &[broken, 1.0]).is_finite(), "{broken}");
        }
    }
}
