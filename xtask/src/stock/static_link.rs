//! The archive's example: a static llama.cpp, built through the CMake package.

use super::{PROMPT_MACS, PROMPTS, Setup, quietly};
use crate::{ggml, shell, sources};
use anyhow::Result;
use std::fs;
use std::path::Path;
use std::process::Command;

/// CMake's options. The first three skip optimising llama.cpp's C++, which takes minutes and does none of the arithmetic.
const QUICK: [&str; 5] = [
    "-DCMAKE_BUILD_TYPE=Quick",
    "-DCMAKE_CXX_FLAGS_QUICK=-O0 -DNDEBUG",
    "-DCMAKE_C_FLAGS_QUICK=-O2 -DNDEBUG",
    "-DGGML_NATIVE=OFF",
    "-DGGML_OPENMP=OFF",
];

/// Builds the archive's example, which links llama.cpp and our backends statically through the CMake package, and compares its
/// two programs on the CPU and on each simulator. It then does the same for a ggml whose symbols have a prefix.
pub fn run(setup: &Setup) -> Result<()> {
    let dir = ggml::dir_for("static", QUICK)?;
    let _lock = ggml::lock(&dir)?;
    // CMake remembers paths, so the archive's files are copied to one that is the same in every run. The copies' new dates
    // make it link again.
    let archive = dir.join("archive");
    fs::create_dir_all(&archive)?;
    shell::run(
        Command::new("cp").arg("-R").args(["lib", "include", "example"]).arg(&archive).current_dir(&setup.root),
    )?;
    let prefix_path = format!("-DCMAKE_PREFIX_PATH={}", archive.display());

    let build = dir.join("example");
    let llama_cpp = format!("-DLLAMA_CPP={}", sources::llama_cpp_with_tests()?.display());
    ggml::cmake(&archive.join("example"), &build, &[&QUICK[..], &[&prefix_path, &llama_cpp]].concat(), &["all"])?;
    for program in ["generate", "generate-in-library"] {
        on_each_target(
            setup,
            &build.join(program),
            &[setup.model.to_str().unwrap_or_default(), PROMPTS[0].0],
            PROMPTS[0].1,
            PROMPT_MACS,
        )?;
    }
    with_a_prefix(setup, &dir, &prefix_path)
}

/// Runs a statically linked program with `args`, on the CPU and on each simulator. Its text must contain `word` and be the
/// same on all, and each simulator must have done `least_macs` multiply-adds or more.
///
/// `hexrock exec` sets up the simulator, but would refuse a static program. So it starts `env`, which also removes the
/// variables that name the plug-in and the DSP libraries.
fn on_each_target(setup: &Setup, program: &Path, args: &[&str], word: &str, least_macs: u64) -> Result<()> {
    let command_for = |target: &str| {
        let mut command = setup.exec(target, "env");
        command.args(["-u", "GGML_BACKEND_PATH", "-u", "GGML_HEXAGON_LIBHTP_DIR"]).arg(program).args(args);
        command
    };
    setup.compare_commands(program, command_for, word, least_macs, quietly)
}

/// Builds and runs a small program on llama.rn's own ggml, whose symbols start with `lm_`. It has the DSP libraries as files,
/// and not embedded. `prefix_path` is the CMake option that finds our package.
fn with_a_prefix(setup: &Setup, dir: &Path, prefix_path: &str) -> Result<()> {
    /// The depth, width and tokens of the program's one product.
    const MACS: u64 = 256 * 128 * 128;
    let build = dir.join("prefixed");
    let llama_rn = format!("-DLLAMA_RN={}", sources::llama_rn()?.display());
    let project = shell::workspace_root().join("xtask/prefixed");
    // The first three options spare optimising C++. The others are for ggml's own CMake project, which is not used here.
    ggml::cmake(&project, &build, &[&QUICK[..3], &[prefix_path, &llama_rn]].concat(), &["all"])?;
    on_each_target(setup, &build.join("multiply-with-llama-rn"), &[], "all 16384 sums are right", MACS)
}
