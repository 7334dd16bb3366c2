//! `cargo xtask ports`: the host code on the platforms that have these NPUs, as far as that can be tried without one.

use crate::platform::{AARCH64_LINUX, ANDROID, Platform};
use crate::shell;
use anyhow::{Result, ensure};

#[derive(clap::Args)]
pub struct Args {
    /// `windows` and `android` lint the plug-ins. `aarch64` runs the tests of both host libraries under QEMU.
    #[arg(value_parser = ["windows", "android", "aarch64"], default_values = ["windows", "android", "aarch64"])]
    parts: Vec<String>,
    /// Arguments for the test programs, such as a filter.
    #[arg(last = true)]
    test_args: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    args.parts.iter().try_for_each(|part| match part.as_str() {
        "windows" => lint("aarch64-pc-windows-msvc", &["ggml-hexagon-plugin"]),
        "android" => lint(ANDROID, &["ggml-hexagon-plugin", "ggml-rknpu-plugin", "ggml-autoload", "cdsprpc-sim"]),
        _ => test(&args.test_args),
    })
}

fn lint(triple: &str, packages: &[&str]) -> Result<()> {
    let mut command = Platform::new(Some(triple))?.cargo("clippy")?;
    // Where thread-locals are emulated, that lint fires on those that are `const` already.
    shell::run(command.args(packages.iter().flat_map(|package| ["--package", package])).args([
        "--",
        "-Dwarnings",
        "-Aclippy::missing_const_for_thread_local",
    ]))
}

fn test(test_args: &[String]) -> Result<()> {
    let platform = Platform::new(Some(AARCH64_LINUX))?;
    let mut command = platform.cargo_with_linker("test")?;
    if std::env::consts::ARCH != "aarch64" {
        ensure!(shell::is_installed("qemu-aarch64"), "qemu-aarch64 is missing; on Debian, install qemu-user");
        // The cores of an RK3588.
        command
            .env(platform.setting("RUNNER"), "qemu-aarch64 -cpu cortex-a76")
            .env("QEMU_LD_PREFIX", platform.libraries());
    }
    command.args([
        "--no-fail-fast",
        "--tests",
        "--package=htp-host",
        "--package=rknpu-host",
        "--package=rknpu-on-sim",
        "--",
    ]);
    shell::run(command.args(test_args))
}
