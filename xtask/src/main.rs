//! `cargo xtask`: builds and suites that are too long, or too foreign, for `cargo test`.
//!
//! Each subcommand is one module with an `Args` struct and a `run` function.

mod archs;
mod conformance;
mod dist;
mod dsp;
mod encodings;
mod fuzz;
mod ggml;
mod harness;
mod licences;
mod models;
mod oracle;
mod peer;
mod placement;
mod platform;
mod plugin;
mod portability;
mod ports;
mod programs;
mod rk3588;
mod scale;
mod shell;
mod socs;
mod sources;
mod stock;
mod zig;

use clap::Parser;

/// hexrock's build and long-test commands.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run llama.cpp's `test-llama-archs`, which compares small random models with the CPU, on the Hexagon plug-in.
    Archs(archs::Args),
    /// Run llama.cpp's `test-backend-ops` against a plug-in on its simulator, and count the cases per op.
    Conformance(conformance::Args),
    /// Build an archive of hexrock, its libraries and llama.cpp's programs into target/dist.
    Dist(dist::Args),
    /// Build the DSP libraries into target/dsp, or lint them.
    Dsp(dsp::Args),
    /// Write the Hexagon decoder's tables of encodings from LLVM's source, or check them.
    Encodings(encodings::Args),
    /// Try random graphs against the CPU, and spoilt inputs on our parsers, for longer than the tests do.
    Fuzz(fuzz::Args),
    /// Run `hexrock check` over weight types, batch sizes and chip versions, and print a table.
    Models(models::Args),
    /// Compare the Hexagon core with QEMU and with LLVM's disassembler, at full size.
    Oracle(oracle::Args),
    /// Build llama.cpp's C Hexagon backend, and run it on the simulator beside ours.
    Peer(peer::Args),
    /// Build for Windows, Android and AArch64 Linux, and run what Wine and QEMU can.
    Ports(ports::Args),
    /// Run the RK3588's tests at full size, and its model checks.
    Rk3588(rk3588::Args),
    /// Check the default model on several devices, and a model that is larger than the address window.
    Scale(scale::Args),
    /// Run and check the default model on every simulated SoC and board, over several seeds.
    Socs(socs::Args),
    /// Run llama.cpp's own programs, packaged ones and a static build on both backends, from an unpacked archive.
    Stock(stock::Args),
}

/// Runs the chosen subcommand. While `cargo xtask fuzz` builds, cargo also starts this program as a wrapper of `rustc`, and it
/// then does only that.
fn main() -> anyhow::Result<()> {
    if let Some(code) = fuzz::wrap_rustc() {
        std::process::exit(code);
    }
    match Task::parse() {
        Task::Archs(args) => archs::run(&args),
        Task::Conformance(args) => conformance::run(&args),
        Task::Dist(args) => dist::run(&args),
        Task::Dsp(args) => dsp::run(&args),
        Task::Encodings(args) => encodings::run(&args),
        Task::Fuzz(args) => fuzz::run(&args),
        Task::Models(args) => models::run(&args),
        Task::Oracle(args) => oracle::run(&args),
        Task::Peer(args) => peer::run(&args),
        Task::Ports(args) => ports::run(&args),
        Task::Rk3588(args) => rk3588::run(&args),
        Task::Scale(args) => scale::run(&args),
        Task::Socs(args) => socs::run(&args),
        Task::Stock(args) => stock::run(&args),
    }
}
