//! `cargo xtask dsp`: builds or lints the DSP libraries.

use crate::shell;
use anyhow::Result;
use htp_linker::{Arch, Builder};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    /// Only these Hexagon versions.
    #[arg(long, value_name = "vNN", value_delimiter = ',', default_values_t = Arch::ALL)]
    arch: Vec<Arch>,
    /// Run clippy with warnings denied instead of building.
    #[arg(long)]
    clippy: bool,
}

/// Builds the DSP library of each chosen Hexagon version and prints its path, or with `--clippy` lints it.
pub fn run(args: &Args) -> Result<()> {
    let builder = builder()?;
    if args.clippy {
        return args.arch.iter().try_for_each(|&arch| builder.clippy(arch));
    }
    // This puts the chosen versions in order, and drops repeats.
    let archs = Vec::from_iter(Arch::ALL.into_iter().filter(|arch| args.arch.contains(arch)));
    builder.build_all(&archs, &dir())?;
    archs.iter().for_each(|arch| println!("{}", dir().join(arch.library_name()).display()));
    Ok(())
}

/// The builder of our kernels. It shares its work with the build script of `htp-libs`.
pub fn builder() -> Result<Builder> {
    Builder::new(&shell::workspace_root().join("htp-kernels"), &dir())
}

fn dir() -> PathBuf {
    shell::release_dir().with_file_name("dsp")
}
