//! The inside of the `hexrock` program. It is a library for the sake of the end-to-end tests, and no stable API.

mod command;
mod cpu;
mod doctor;
mod exact;
pub mod graph;
mod hidden;
pub mod llama;
mod out_of_memory;
pub mod placement;
mod plugins;
pub mod program;
mod prompt;
mod sampling;
mod spelling;
pub mod target;

pub use out_of_memory::Allocator;

use clap::{CommandFactory, Parser, Subcommand};
use command::{Output, bench, check, exec, inspect, regcmd, run, trace};
use hexrock_base::llama_log;
use std::process::ExitCode;

/// Runs GGUF models on Hexagon and RK3588 NPUs, or on their simulators.
#[derive(Parser)]
#[command(name = "hexrock", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object on standard output, and nothing else there.
    #[arg(long, global = true)]
    json: bool,
    /// Show the logs of llama.cpp and the backend.
    #[arg(short, long, global = true)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Generate text, and say what ran where.
    Run(run::Args),
    /// Compare a model's logits with the exact ones, and with those of ggml's CPU backend.
    Check(check::Args),
    /// Run a stock llama.cpp program on the target.
    Exec(exec::Args),
    /// Find out whether this machine's NPU works, and if not, why.
    Doctor(command::doctor::Args),
    /// Measure the cost of work on the NPU.
    #[command(subcommand)]
    Bench(bench::Command),
    /// Write a timeline of a Hexagon NPU's work on a model, and say where the time went.
    Trace(trace::Args),
    /// Find spills, f64, divisions and moved qfloats in a DSP library, or disassemble it; or show what a model compiles to.
    Inspect(inspect::Args),
    /// Synthesise, decode, compare and replay RK3588 and RK3576 register programs.
    #[command(subcommand)]
    Regcmd(regcmd::Command),
    /// Print a script with which a shell completes hexrock's options.
    Completions { shell: clap_complete::Shell },
}

/// Runs the command line. The status is 0 for success, 1 for failure and 2 for wrong usage.
pub fn main() -> ExitCode {
    // llama.cpp's options of one hyphen and several letters, such as `-hf`, are first replaced by their long forms.
    let cli = Cli::parse_from(spelling::spelt_out(std::env::args_os().collect()));
    let mut output = Output::new(cli.json);
    out_of_memory::prepare(cli.json);
    llama_log::capture(cli.verbose);
    let result = match &cli.command {
        Command::Run(args) => run::run(args, &mut output),
        Command::Check(args) => check::run(args, &mut output),
        Command::Exec(args) => exec::run(args, &output),
        Command::Doctor(args) => command::doctor::run(args, &mut output),
        Command::Bench(command) => bench::run(command, &mut output),
        Command::Trace(args) => trace::run(args, &mut output),
        Command::Inspect(args) => inspect::run(args, &mut output),
        Command::Regcmd(command) => regcmd::run(command, &mut output),
        Command::Completions { shell } => completions(*shell, &mut output),
    };
    output.finish(result)
}

fn completions(shell: clap_complete::Shell, output: &mut Output) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "hexrock", &mut script);
    output.fields(serde_json::json!({ "script": String::from_utf8_lossy(&script) }))?;
    output.text(script)
}
