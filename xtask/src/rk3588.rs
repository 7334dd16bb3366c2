//! `cargo xtask rk3588`: what is too long for `cargo test`.

use crate::shell;
use anyhow::Result;

#[derive(clap::Args)]
pub struct Args {
    /// The parts to run: the library's tests with large shapes and 4.5 GiB of weights (they need 12 GB of memory), and
    /// the default model in each precision, with its hidden states.
    #[arg(value_parser = ["library", "models"], default_values = ["library", "models"])]
    parts: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    for part in &args.parts {
        let filters = if part == "library" { "board --" } else { "end-to-end -- rknpu::models hidden_states" };
        let mut command = shell::cargo();
        command.args(["test", "--release", "--workspace", "--test"]).args(filters.split(' '));
        shell::run(command.arg("--nocapture").env("HEXROCK_LONG_TESTS", "1"))?;
    }
    Ok(())
}
