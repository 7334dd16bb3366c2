//! `cargo xtask oracle`: the Hexagon core's comparisons with QEMU and LLVM, at full size.

use crate::{harness, shell};

#[derive(clap::Args)]
pub struct Args {
    /// How many times to try each instruction; each round also draws 1000 cases of mixed packets.
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
}

/// Runs the tests that compare the simulated Hexagon core with LLVM's disassembler and with QEMU. A plain `cargo test` ignores
/// them.
pub fn run(args: &Args) -> anyhow::Result<()> {
    let cargo_test = || {
        let mut cargo = shell::cargo();
        cargo.args(["test", "--release", "-p", "hexagon-core", "--test", "core"]);
        cargo.env("HEXROCK_ORACLE_ROUNDS", args.rounds.to_string());
        Ok(cargo)
    };
    harness::run(cargo_test, &["--ignored"], &["llvm::", "qemu::"])
}
