//! Zig's C compiler and linker, through `cargo-zigbuild`. They build for Windows and for an old glibc from any Linux machine.

use crate::{ggml, shell};
use anyhow::{Context, Result};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

/// Their makers' own packages on PyPI.
const PACKAGES: [&str; 2] = ["ziglang==0.15.2", "cargo-zigbuild==0.24.1"];

/// An installed copy.
pub struct Zig {
    dir: PathBuf,
}

impl Zig {
    /// Installs Zig and `cargo-zigbuild` from PyPI into the user's cache, unless they are there.
    pub fn get() -> Result<Self> {
        let home = ggml::dir_for("zig", PACKAGES)?;
        let _lock = ggml::lock(&home)?;
        let dir = home.join("packages");
        // They are installed elsewhere and then moved here, so a directory that exists is whole.
        if !dir.exists() {
            eprintln!("Fetching {}", PACKAGES.join(" and "));
            let staging = tempfile::tempdir_in(&home)?;
            let mut pip = Command::new("pip3");
            pip.args(["install", "--quiet", "--only-binary=:all:", "--target"]).arg(staging.path().join("packages"));
            shell::run(pip.args(PACKAGES)).context("cannot fetch Zig")?;
            fs::rename(staging.path().join("packages"), &dir)?;
        }
        Ok(Self { dir })
    }

    /// The environment that makes `cargo-zigbuild` use this copy of Zig, and makes both keep their caches beside it.
    fn variables(&self) -> [(&'static str, PathBuf); 4] {
        [
            ("CARGO_ZIGBUILD_ZIG_PATH", self.dir.join("ziglang/zig")),
            // It would prefer whichever Zig the user's Python has. With the program `false` for Python, it finds none.
            ("CARGO_ZIGBUILD_PYTHON_PATH", "false".into()),
            ("CARGO_ZIGBUILD_CACHE_DIR", self.dir.with_file_name("wrappers")),
            ("ZIG_GLOBAL_CACHE_DIR", self.dir.with_file_name("cache")),
        ]
    }

    fn zigbuild(&self) -> PathBuf {
        self.dir.join("bin/cargo-zigbuild")
    }

    /// A command that takes cargo's arguments, with `zigbuild` for `build`.
    pub fn cargo(&self) -> Command {
        let mut command = shell::in_checkout(self.zigbuild());
        command.envs(self.variables());
        command
    }

    /// Writes a shell script that runs one of Zig's tools, and gives its path, since build systems want a tool as a single
    /// path. `name` is `cc`, `c++`, `ar` or `ranlib`, with a `target` as Zig spells it; or `clang`, with one as Clang does.
    pub fn tool(&self, name: &str, target: &str) -> Result<PathBuf> {
        let quote = |path: &PathBuf| format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"));
        let variables = self.variables().map(|(name, value)| format!("{name}={}", quote(&value))).join(" ");
        let wrapped = format!("{} zig {name} --", quote(&self.zigbuild()));
        let command = match name {
            "clang" => format!("{} clang --target={target}", quote(&self.dir.join("ziglang/zig"))),
            // By default Zig adds debug information, and puts sanitiser checks into unoptimised code.
            "cc" | "c++" => format!("{wrapped} -target {target} -g0 -fno-sanitize=all"),
            _ => wrapped,
        };
        let script = format!("#!/bin/sh\n{variables} exec {command} \"$@\"\n");

        let path = self.dir.with_file_name(format!("{target}-{name}"));
        if fs::read_to_string(&path).ok().as_ref() != Some(&script) {
            fs::write(&path, script).with_context(|| format!("cannot write {}", path.display()))?;
            fs::set_permissions(&path, fs::Permissions::from_mode(0o755))?;
        }
        Ok(path)
    }
}
