//! `cargo xtask stock`: other people's unmodified programs on both backends, all from one unpacked archive.
//!
//! Each runs under `hexrock exec` on the CPU and then on the simulators. It must say the same, and the simulator's own counters
//! must show that it has done the matrix work.

mod packages;
mod programs;
mod rpc;
mod server;
mod static_link;
mod whisper;

pub use programs::complete;

use crate::{dist, shell};
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const TARGETS: [&str; 2] = ["sim:v79", "sim:rk3588"];
/// Prompts, and the word that the default model continues each with. For four tokens its first choice is far ahead of its second,
/// so that no rounding can change the text.
pub const PROMPTS: [(&str, &str); 2] =
    [("One, two, three, four, five,", "six"), ("January, February, March, April,", "May")];
/// The multiply-adds with weights for the ten tokens of the first, but for the last layer's.
pub const PROMPT_MACS: u64 = 10 * 100_000_000;

/// A part of the suite, which tries one program or package.
type Part = fn(&Setup) -> Result<()>;

const PARTS: [(&str, Part); 10] = [
    ("programs", programs::run),
    ("rpc", rpc::run),
    ("static", static_link::run),
    ("conda-llama", packages::conda_llama),
    ("conda-whisper", packages::conda_whisper),
    ("llama-cpp-python", packages::llama_cpp_python),
    ("pywhispercpp", packages::pywhispercpp),
    ("node-llama-cpp", packages::node_llama_cpp),
    ("ggml", packages::newest_ggml),
    ("ollama", packages::ollama),
];

#[derive(clap::Args)]
pub struct Args {
    /// What to try [default: all]
    #[arg(value_parser = PARTS.map(|(name, _)| name))]
    parts: Vec<String>,
    /// The source of the llama.cpp whose programs the archive carries [default: a release with ggml 0.25.3]
    #[arg(long, value_name = "DIR")]
    llama_cpp: Option<PathBuf>,
    /// Use this archive in place of building one.
    #[arg(long, value_name = "FILE", conflicts_with = "llama_cpp")]
    archive: Option<PathBuf>,
}

/// What all the parts work with.
struct Setup {
    /// The unpacked archive.
    root: PathBuf,
    /// The default model.
    model: PathBuf,
    /// The home and the working directory of every program.
    dir: PathBuf,
}

impl Setup {
    fn bundled(&self, program: &str) -> PathBuf {
        self.root.join("bin").join(program)
    }

    /// A command that runs a program under `hexrock exec`, with an environment that says nothing of libraries.
    fn exec(&self, target: &str, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(self.bundled("hexrock"));
        command.env_clear().env("HOME", &self.dir).envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.args(["exec", "--target", target, "--"]).arg(program).current_dir(&self.dir).stdin(Stdio::null());
        command
    }

    /// Has a command's simulator write its counters to a file of this name.
    fn counters(&self, command: &mut Command, name: &str) -> Result<Counters> {
        Counters::of(command, self.dir.join(format!("{name}.json")))
    }

    /// Runs `program` under `hexrock exec`, on the CPU and then on each simulator. `work` adds its arguments to the command,
    /// runs it, and gives the text that it wrote. That must contain `word` and be the same on all, and each simulator must
    /// have done `least_macs` multiply-adds or more.
    fn compare(
        &self,
        program: &Path,
        word: &str,
        least_macs: u64,
        work: impl Fn(&mut Command) -> Result<String>,
    ) -> Result<()> {
        self.compare_commands(program, |target| self.exec(target, program), word, least_macs, work)
    }

    /// Runs a program on the CPU and then on each simulator. `command_for` makes its command for a target's name, and `work`
    /// runs that and gives the text that it wrote. The text must contain `word` and be the same on all, and each simulator
    /// must have done `least_macs` multiply-adds or more. `program` only names it in messages.
    fn compare_commands(
        &self,
        program: &Path,
        command_for: impl Fn(&str) -> Command,
        word: &str,
        least_macs: u64,
        work: impl Fn(&mut Command) -> Result<String>,
    ) -> Result<()> {
        let name = program.file_name().unwrap_or_default().display();
        let expected = work(&mut command_for("cpu")).with_context(|| format!("{name} on the CPU"))?;
        ensure!(expected.contains(word), "{name} says {expected:?} on the CPU");
        for target in TARGETS {
            let mut command = command_for(target);
            let counters = self.counters(&mut command, "counters")?;
            let text = work(&mut command).with_context(|| format!("{name} on {target}"))?;
            ensure!(text == expected, "{name} says {text:?} on {target}, and {expected:?} on the CPU");
            println!("  {name} on {target}: {text:?}, as on the CPU; {}", counters.require(least_macs)?);
        }
        Ok(())
    }
}

/// The file of a simulator's counters.
pub struct Counters(PathBuf);

impl Counters {
    /// Has the simulator under a command write them there as it ends.
    pub fn of(command: &mut Command, path: PathBuf) -> Result<Self> {
        fs::write(&path, "")?;
        command.env("HEXROCK_SIM_STATS", &path);
        Ok(Self(path))
    }

    /// Sees that it has done so many multiply-adds, and says how many.
    pub fn require(&self, least_macs: u64) -> Result<String> {
        let counters: Value = serde_json::from_slice(&fs::read(&self.0)?).context("no simulator has run")?;
        let macs: u64 = ["macs", "hvx_macs", "hmx_macs"].iter().filter_map(|key| counters[key].as_u64()).sum();
        ensure!(macs >= least_macs, "the NPU has done only {macs} multiply-adds, of at least {least_macs}");
        Ok(format!("{:.3} G multiply-adds on the NPU", macs as f64 / 1e9))
    }
}

/// Runs a program whose log is of interest only if it fails, and gives its output.
fn quietly(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot start {}", command.get_program().display()))?;
    ensure!(
        output.status.success(),
        "{command:?} ended with {}:\n{}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}

/// Unpacks a release archive, which is built unless one is given, and tries the chosen programs and packages of other people
/// with it. It goes on after one has failed, and fails at the end.
pub fn run(args: &Args) -> Result<()> {
    let build = || dist::build(&dist::Args { llama_cpp: args.llama_cpp.clone(), ..Default::default() });
    let archive = args.archive.clone().map_or_else(build, Ok)?;
    // Users' paths have spaces and accents.
    let scratch = tempfile::Builder::new().prefix("hexrock déjà vu ").tempdir()?;
    let dir = scratch.path().to_owned();
    let root = dist::unpack(&archive, &dir)?;

    // The archive's own program fetches the model that the parts use, and says where it is.
    let (prompt, word) = PROMPTS[0];
    let mut hexrock = Command::new(root.join("bin/hexrock"));
    hexrock.args(["run", "--target", "sim:v79", "--raw", "-n", "2", "--json", "-p", prompt]).current_dir(&dir);
    let report: Value = serde_json::from_str(&shell::output(&mut hexrock)?)?;
    ensure!(report["text"].to_string().contains(word), "hexrock wrote {}", report["text"]);
    let setup = Setup { root, model: report["model"].as_str().context("hexrock names no model")?.into(), dir };

    let mut failed = Vec::new();
    let is_wanted = |name: &str| args.parts.is_empty() || args.parts.iter().any(|part| part == name);
    for (name, part) in PARTS.into_iter().filter(|(name, _)| is_wanted(name)) {
        println!("{name} (simulated):");
        if let Err(error) = part(&setup) {
            println!("  FAILED: {error:#}");
            failed.push(name);
        }
    }
    ensure!(failed.is_empty(), "not passed: {}", failed.join(", "));
    Ok(())
}
