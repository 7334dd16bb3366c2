//! `hexrock inspect --plan`: what a model's graphs compile to on a Hexagon NPU. Nothing is run.

use super::Output;
use super::workload::{self, Stage};
use crate::target::{self, hexagon::Hexagon};
use anyhow::{Context, Result};
use serde_json::json;

/// Runs `inspect --plan`: prints what the Hexagon backend compiles a model's graphs to, for prefill and for decode. The NPU
/// runs nothing, so even a simulator gets the long default prompt of a real device.
pub fn run(workload: &workload::Args, target: &target::Args, output: &mut Output) -> Result<()> {
    let target = target.open()?;
    let hexagon = target.npu::<Hexagon>().context("only a Hexagon NPU has such a plan")?;
    hexagon.only_compile();
    output.text(format!("{target}\n"))?;
    output.fields(json!({ "target": target.name() }))?;
    // One token is enough to show the graph of decoding. Both lengths are defaults, which `--prompt-tokens` and `-n` override.
    workload.run_with(workload::Lengths { decoded: 1, ..workload::ON_A_DEVICE }, &target, |stage, tokens| {
        let programs = hexagon.take_programs();
        if stage == Stage::WarmUp {
            return Ok(());
        }
        output.text(format!("\n{} of {tokens} tokens\n{}", stage.name(), programs.join("\n")))?;
        output.fields(json!({ stage.name(): programs }))
    })
}
