//! Windows. The x86-64 archive runs under Wine, on the simulator.

use super::{default_model, require_pass};
use crate::platform::{AARCH64_WINDOWS, X86_64_WINDOWS};
use crate::stock::{self, PROMPT_MACS};
use crate::zig::Zig;
use crate::{dist, shell};
use anyhow::{Result, ensure};
use std::path::Path;
use std::process::Command;

/// The chip of the Windows laptops.
const TARGET: &str = "sim:x-elite";

/// Builds the archive for x86-64 Windows, and tries it under Wine on a simulated laptop: `hexrock doctor`, `hexrock check`,
/// and then llama.cpp's own program with the plug-in, which must write what it does on the CPU.
pub fn run() -> Result<()> {
    ensure!(shell::is_installed("wine"), "wine is missing; on Debian, install wine and wine64");
    let archive = dist::build(&dist::Args::of(X86_64_WINDOWS))?;
    // Users' paths have spaces and accents.
    let scratch = tempfile::Builder::new().prefix("hexrock déjà vu ").tempdir()?;
    let bin = dist::unpack(&archive, scratch.path())?.join("bin");

    // Rust's standard library imports this DLL, which not every Wine has.
    let mut cc = Command::new(Zig::get()?.tool("cc", "x86_64-windows-gnu")?);
    cc.arg("-shared").arg(shell::workspace_root().join("xtask/src/ports/bcryptprimitives.c"));
    shell::run(cc.arg("-o").arg(bin.join("bcryptprimitives.dll")))?;
    // llama.cpp's programs get their arguments in a narrow character set on Windows, and cannot open a path with accents. So
    // the model has a plain, relative name.
    let model = Path::new("model.gguf");
    std::fs::copy(default_model()?, scratch.path().join(model))?;
    let hexrock = || {
        let mut wine = Command::new("wine");
        wine.env("WINEPREFIX", scratch.path().join("wine")).env("WINEDEBUG", "-all").env("LC_ALL", "C.UTF-8");
        wine.arg(bin.join("hexrock.exe")).env_remove("HEXROCK_CACHE").env_remove("XDG_CACHE_HOME");
        wine.current_dir(scratch.path());
        wine
    };

    require_pass(hexrock(), &format!("doctor --target {TARGET}"))?;
    require_pass(hexrock(), &format!("check --target {TARGET} -m {}", model.display()))?;

    // The plug-in, in llama.cpp's own program.
    let exec = |target: &str| {
        let mut command = hexrock();
        command.args(["exec", "--target", target, "--"]).arg(bin.join("llama-completion.exe"));
        command
    };
    let expected = stock::complete(&mut exec("cpu"), model)?;
    let mut on_npu = exec(TARGET);
    let counters = stock::Counters::of(&mut on_npu, scratch.path().join("counters.json"))?;
    let text = stock::complete(&mut on_npu, model)?;
    ensure!(
        text == expected && text.contains(stock::PROMPTS[0].1),
        "llama-completion says {text:?}, and {expected:?} on the CPU"
    );
    println!("llama-completion.exe on {TARGET}: {text:?}, as on the CPU; {}", counters.require(PROMPT_MACS)?);

    Ok(())
}

/// Builds the laptops' own archive, which nothing here can run.
pub fn build_for_arm() -> Result<()> {
    super::lint(AARCH64_WINDOWS.cargo_without_tools("clippy")?, &["ggml-hexagon-plugin", "ggml-rknpu", "cdsprpc-sim"])?;
    println!("{}", dist::build(&dist::Args::of(AARCH64_WINDOWS))?.display());
    Ok(())
}
