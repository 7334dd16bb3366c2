//! Compiling a crate for Hexagon, shielded from the settings of whatever build asks for it.

use crate::{Arch, Toolchain, rust_src};
use anyhow::{Context, Result, ensure};
use std::collections::BTreeSet;
use std::io::BufRead;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, io};

/// Variables with these prefixes describe the outer build. Network and registry settings stay.
const OUTER_SETTINGS: &[&str] = &[
    "CARGO_BUILD_RUST",
    "CARGO_BUILD_TARGET",
    "CARGO_BUILD_DEP_INFO",
    "CARGO_CFG_",
    "CARGO_FEATURE_",
    "CARGO_INCREMENTAL",
    "CARGO_PROFILE_",
    "CARGO_TARGET_HEXAGON",
    "CARGO_UNSTABLE_",
    "CLIPPY_ARGS",
];

/// Builds one `no_std` library crate for any Hexagon version.
///
/// The crate needs a panic handler and a function whose name ends in `_skel_handle_invoke`. It sees its version as
/// `cfg(htp_arch = "v73")` and so on, and may use unstable features. Its dependencies are built once for all versions.
#[derive(Debug)]
pub struct Builder {
    toolchain: Toolchain,
    rust_src: PathBuf,
    crate_dir: PathBuf,
    target_dir: PathBuf,
    /// A builder copies between the versions' directories, so one at a time may use them.
    _lock: fs::File,
}

impl Builder {
    /// Finds the compiler and the source of `core`, fetching the latter if need be, and waits for other builders that
    /// use `target_dir`. That must not be the target directory of a running cargo, though it may lie inside one.
    pub fn new(crate_dir: &Path, target_dir: &Path) -> Result<Self> {
        ensure!(crate_dir.join("Cargo.toml").is_file(), "{} holds no Cargo.toml", crate_dir.display());
        let toolchain = Toolchain::find()?;
        let rust_src = rust_src::locate(&toolchain)?;
        let prepare = || {
            fs::create_dir_all(target_dir)?;
            let lock = fs::File::create(target_dir.join("builder.lock"))?;
            lock.lock()?;
            fs::write(target_dir.join("dsp.toml"), include_str!("../dsp.toml"))?;
            io::Result::Ok(lock)
        };
        let _lock = prepare().with_context(|| format!("cannot write to {}", target_dir.display()))?;
        let crate_dir = std::path::absolute(crate_dir)?;
        let target_dir = std::path::absolute(target_dir)?;
        Ok(Self { toolchain, rust_src, crate_dir, target_dir, _lock })
    }

    /// [Builds](Self::build) the library for each of `archs` into `output_dir`. Returns the local files that they were
    /// made from, for a build script to watch.
    ///
    /// Cargo locks its directory, so each version has its own. The last is built first, being the quickest. The others then
    /// start from copies of its dependencies, and are compiled side by side.
    pub fn build_all(&self, archs: &[Arch], output_dir: &Path) -> Result<BTreeSet<PathBuf>> {
        let build = |arch: Arch| self.build(arch, &output_dir.join(arch.library_name()));
        let Some((&first, others)) = archs.split_last() else { return Ok(BTreeSet::new()) };
        let mut inputs = build(first)?;
        for &arch in others {
            copy_newer(&self.dir_of(first), &self.dir_of(arch))
                .with_context(|| format!("cannot write to {}", self.target_dir.display()))?;
        }
        std::thread::scope(|scope| {
            for thread in Vec::from_iter(others.iter().map(|&arch| scope.spawn(move || build(arch)))) {
                inputs.extend(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
            }
            Ok(inputs)
        })
    }

    /// Where cargo leaves what it has compiled for a version.
    pub fn products_dir(&self, arch: Arch) -> PathBuf {
        self.dir_of(arch).join("hexagon-unknown-linux-musl/dsp")
    }

    fn dir_of(&self, arch: Arch) -> PathBuf {
        self.target_dir.join(arch.to_string())
    }

    /// Compiles and links the library as `output`. The compiler's messages go to standard error.
    ///
    /// Returns the local files that it was made from, for a build script to watch.
    pub fn build(&self, arch: Arch, output: &Path) -> Result<BTreeSet<PathBuf>> {
        let products = self.products_dir(arch);
        let archives = || {
            let files = fs::read_dir(&products).into_iter().flatten().flatten().map(|entry| entry.path());
            files.filter(|path| path.extension().is_some_and(|extension| extension == "a"))
        };
        // Old archives are only hard links, which cargo restores. With them removed, the one that appears is this crate's.
        archives().try_for_each(fs::remove_file)?;
        let codegen = [
            &format!("-Ctarget-cpu=hexagon{arch}"),
            &format!("-Ctarget-feature=+hvx{arch},+hvx-length128b,+hvx-qfloat"),
            // LLVM's qfloat optimiser keeps IEEE values in qfloat form, which a spill corrupts from v79 on.
            "-Cllvm-args=-disable-qfp-opt",
            // A call of `memcpy` or `memset` costs thirty packets before it moves anything, so small structs go inline.
            "-Cllvm-args=-max-store-memcpy=16",
            "-Cllvm-args=-max-store-memset=16",
            // A few comparisons take no longer than a jump table, and cannot miss in the cache.
            "-Cllvm-args=-hexagon-emit-jump-tables=false",
        ];
        self.run(self.cargo("cargo", &self.dir_of(arch)).args(["rustc", "--crate-type=staticlib"]), arch, &codegen)?;
        let archive = archives().next().context("cargo made no archive")?;
        self.toolchain.link([&archive], output)?;

        // Cargo lists the sources in a make rule beside the archive. Those of `core`, and generated ones, are not watched. The
        // manifests and lock files in the directories above the others are.
        let mut inputs = prerequisites(&fs::read_to_string(archive.with_extension("d"))?);
        inputs.retain(|path| !path.starts_with(&self.rust_src) && !path.starts_with(&self.target_dir));
        let dirs = inputs.iter().flat_map(|path| path.ancestors());
        let manifests: Vec<_> = dirs.flat_map(|dir| ["Cargo.toml", "Cargo.lock"].map(|name| dir.join(name))).collect();
        inputs.extend(manifests.into_iter().filter(|path| path.is_file()));
        Ok(inputs)
    }

    /// Runs clippy, with warnings denied, on the crate and its local dependencies as one version sees them.
    pub fn clippy(&self, arch: Arch) -> Result<()> {
        // Clippy hands its flags to build scripts too, which run on the host. So it gets none that name the processor.
        self.run(self.cargo("cargo-clippy", &self.target_dir.join("clippy")).arg("clippy"), arch, &["-Dwarnings"])
    }

    /// A command for cargo or `cargo-clippy` that builds the crate in the target directory `dir`. It has the pinned
    /// compiler and the source of `core`, and none of the outer build's settings. Its standard error is piped, for
    /// `run` to filter.
    fn cargo(&self, program: &str, dir: &Path) -> Command {
        let mut command = Command::new(self.toolchain.program(program));
        for (name, _) in env::vars_os() {
            if OUTER_SETTINGS.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes())) {
                command.env_remove(name);
            }
        }
        command
            .current_dir(&self.crate_dir)
            .env("CARGO", self.toolchain.program("cargo"))
            .env("RUSTC", self.toolchain.program("rustc"))
            .envs(rust_src::variables(&self.rust_src))
            // Empty values also override what configuration files say.
            .envs([("RUSTC_WRAPPER", ""), ("RUSTC_WORKSPACE_WRAPPER", ""), ("CARGO_ENCODED_RUSTFLAGS", "")])
            .envs([("CARGO_TARGET_DIR", dir), ("CARGO_BUILD_BUILD_DIR", dir)])
            // Cargo would take a build script's standard output for instructions.
            .stdout(io::stderr())
            .stderr(Stdio::piped());
        command
    }

    /// Runs a `command` from `Self::cargo` on the crate's library, as one version sees it, and passes its messages on
    /// to standard error.
    fn run(&self, command: &mut Command, arch: Arch, rustc_flags: &[&str]) -> Result<()> {
        command.args(["--lib", "--profile=dsp", "--config"]).arg(self.target_dir.join("dsp.toml"));
        command.arg("--").args(rustc_flags).args([
            format!("--cfg=htp_arch=\"{arch}\""),
            r#"--check-cfg=cfg(htp_arch,values("v68","v69","v73","v75","v79","v81"))"#.into(),
        ]);
        let mut child = command.spawn().with_context(|| format!("cannot start {}", command.get_program().display()))?;
        // rustc warns of each of the three HVX features in every build, and has no switch for that. So each such
        // warning is dropped, up to the empty line that ends it, and so is cargo's count of them.
        let mut muted = false;
        for line in io::BufReader::new(child.stderr.take().context("cargo has no output")?).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).into_owned();
            muted |= line.contains("feature specified for `-Ctarget-feature`");
            if !muted && !line.contains("(lib) generated 3 warnings") {
                eprintln!("{line}");
            }
            muted &= !line.is_empty();
        }
        ensure!(
            child.wait()?.success(),
            "{} did not build for Hexagon {arch}; cargo's reason is above",
            self.crate_dir.display()
        );
        Ok(())
    }
}

/// Copies the files that `to` lacks or has older. They keep their times, by which cargo tells what is fresh. A copy that it finds
/// stale is merely built again.
fn copy_newer(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let original = entry.metadata()?;
        let copy = to.join(entry.file_name());
        if original.is_dir() {
            copy_newer(&entry.path(), &copy)?;
        } else if fs::metadata(&copy).and_then(|copy| copy.modified()).ok() < Some(original.modified()?) {
            // Cargo's files are often hard links of each other, which must not be written through.
            _ = fs::remove_file(&copy);
            fs::copy(entry.path(), &copy)?;
            fs::File::options().write(true).open(&copy)?.set_modified(original.modified()?)?;
        }
    }
    Ok(())
}

/// The files after the colon in a make rule, where a backslash protects a space.
fn prerequisites(rule: &str) -> BTreeSet<PathBuf> {
    let protected = rule.replace("\\ ", "\0");
    protected.split_ascii_whitespace().skip(1).map(|word| word.replace('\0', " ").into()).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn watched_paths_keep_their_spaces() {
        let found = super::prerequisites("/a\\ b/lib.a: /a\\ b/é.rs /c.rs\n");
        assert_eq!(found, ["/a b/é.rs".into(), "/c.rs".into()].into());
    }
}
