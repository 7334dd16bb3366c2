//! `cargo xtask fuzz`: the seeded mutations of `tests/fuzz`, many times over.

use crate::shell;

#[derive(clap::Args)]
pub struct Args {
    /// The multiple of the inputs that `cargo test` tries.
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Only the tests whose names start with this, such as `descriptors` or `files::checkpoints`.
    #[arg(default_value = "")]
    filter: String,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let mut command = shell::cargo();
    command.args(["test", "--release", "--workspace", "--test", "end-to-end", "--", "--nocapture"]);
    shell::run(command.arg(format!("fuzz::{}", args.filter)).env("HEXROCK_FUZZ_ROUNDS", args.rounds.to_string()))
}
