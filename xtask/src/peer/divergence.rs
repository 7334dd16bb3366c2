//! `cargo xtask peer divergence`: what each backend's rounding costs a real model.

use super::command;
use crate::plugin::Plugin;
use crate::shell;
use anyhow::{Context, Result, ensure};
use std::path::Path;

/// The text of `hexrock check`.
const TEXT: &str = "cli/src/command/check/essay.txt";
/// Both round activations to 8 bits. With its rotation, our `w8a8` may lose only one part in so many of what the C backend does.
const LEAST_ADVANTAGE: f64 = 3.0;

/// Prints a table of a model's mean KL divergence from the exact result, on the C backend and on ours in two precisions.
/// `program` is built from `divergence.cpp`. It fails unless ours, with 8-bit activations as the C backend has, is
/// `LEAST_ADVANTAGE` times as near.
pub fn compare(program: &Path, model: &Path, ours: &Plugin, theirs: &Plugin) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let measure = |label: &str, plugin: &Plugin, precision: Option<&str>| {
        let mut command = command(program, plugin);
        // The program writes the model in F32 to the last path, for the exact result.
        command.arg(model).arg(shell::workspace_root().join(TEXT)).arg(scratch.path().join("f32.gguf"));
        command.envs(precision.map(|precision| ("GGML_HEXAGON_PRECISION", precision)));
        let printed = shell::output(&mut command)?;
        let divergence: f64 = printed.trim().parse().with_context(|| format!("{printed:?} is no divergence"))?;
        println!("| {label} | {divergence:.5} |");
        anyhow::Ok(divergence)
    };
    println!("| Backend (simulated) | Mean KL from the exact result |\n|---|---:|");
    let c_backend = measure("The C backend", theirs, None)?;
    measure("hexrock", ours, Some("w8a16"))?;
    let w8a8 = measure("hexrock with `w8a8`", ours, Some("w8a8"))?;
    ensure!(LEAST_ADVANTAGE * w8a8 <= c_backend, "w8a8 loses more than 1/{LEAST_ADVANTAGE} of what the C backend does");
    Ok(())
}
