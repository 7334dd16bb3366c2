//! Finding the pinned compiler, and linking with the `rust-lld` that comes with it.

use anyhow::{Context, Result, bail, ensure};
use std::env::consts::EXE_SUFFIX;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The only compiler whose Hexagon output is tested. The DSP code also uses its unstable features.
pub(crate) const RUST_VERSION: &str = "1.95.0";

const LINK_FLAGS: &[&str] = &[
    // Two page-aligned segments and a SysV hash table: the loader refuses lld's default layout.
    "-shared",
    "--hash-style=sysv",
    "-zmax-page-size=4096",
    "-znorelro",
    "--no-rosegment",
    "-zseparate-loadable-segments",
    // Nothing that the loader might trip over.
    "--build-id=none",
    "-znognustack",
    "--no-eh-frame-hdr",
    "-ztext",
    "-Bsymbolic",
    "--apply-dynamic-relocs",
    // Reserves the dynamic entry that `finish` turns into DT_HEXAGON_VER.
    "--enable-new-dtags",
    "-rpath=x",
    // Keeps what the entry point reaches.
    "--undefined-glob=*_skel_handle_invoke",
    "--gc-sections",
];

/// An installed Rust 1.95.0.
#[derive(Clone, Debug)]
pub struct Toolchain {
    pub(crate) sysroot: PathBuf,
    host: String,
}

impl Toolchain {
    /// Takes the current compiler if it is the pinned one, and otherwise asks rustup for that.
    ///
    /// `rust-toolchain.toml` does not settle this, because `cargo install --git` ignores it.
    pub fn find() -> Result<Self> {
        let current = match Self::probe(&std::env::var_os("RUSTC").unwrap_or("rustc".into())) {
            Ok(toolchain) => return Ok(toolchain),
            Err(error) => error,
        };
        match stdout(Command::new("rustup").args(["which", "--toolchain", RUST_VERSION, "rustc"])) {
            Ok(rustc) => Self::probe(rustc.as_ref()),
            Err(_) => bail!(
                "the DSP libraries need Rust {RUST_VERSION}, but {current:#}. \
                 Run `rustup toolchain install {RUST_VERSION}`; it need not become your default"
            ),
        }
    }

    /// Asks a compiler about itself, and fails unless it is the pinned one.
    fn probe(rustc: &OsStr) -> Result<Self> {
        let report = stdout(Command::new(rustc).arg("-vV"))?;
        let field = |key| report.lines().find_map(|line| line.strip_prefix(key)).unwrap_or("unknown");
        ensure!(field("release: ") == RUST_VERSION, "{} is version {}", rustc.display(), field("release: "));
        let sysroot = stdout(Command::new(rustc).args(["--print", "sysroot"]))?;
        Ok(Self { sysroot: sysroot.into(), host: field("host: ").into() })
    }

    /// The target triple of this machine.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// Whether rustup has installed the standard library for a target.
    pub fn has_standard_library(&self, triple: &str) -> bool {
        self.sysroot.join("lib/rustlib").join(triple).join("lib").is_dir()
    }

    /// Lets a cargo command build the standard library, whose source is fetched if need be.
    pub fn use_source(&self, cargo: &mut Command) -> Result<()> {
        cargo.envs(crate::rust_src::variables(&crate::rust_src::locate(self)?));
        Ok(())
    }

    /// A program of this toolchain, or its namesake on the search path if it is installed elsewhere.
    pub fn program(&self, name: &str) -> PathBuf {
        let own = self.sysroot.join("bin").join(format!("{name}{EXE_SUFFIX}"));
        if own.exists() { own } else { name.into() }
    }

    /// The linker that comes with it.
    pub fn lld(&self) -> PathBuf {
        self.sysroot.join("lib/rustlib").join(&self.host).join(format!("bin/rust-lld{EXE_SUFFIX}"))
    }

    /// Links Hexagon objects and archives into a loadable library, and replaces `output` with it in one step.
    ///
    /// `inputs` may include further linker flags. Only symbols that end in `_skel_handle_invoke` are exported.
    /// The symbol table stays, for debuggers and the simulator.
    pub fn link(&self, inputs: impl IntoIterator<Item = impl AsRef<OsStr>>, output: &Path) -> Result<()> {
        let (Some(dir), Some(soname)) = (output.parent(), output.file_name()) else {
            bail!("{} is not a file name", output.display());
        };
        // It is linked beside its destination, so that a renaming can put it there.
        let scratch = fs::create_dir_all(dir)
            .and_then(|()| tempfile::tempdir_in(dir))
            .with_context(|| format!("cannot write to {}", dir.display()))?;
        let script = scratch.path().join("exports.map");
        let linked = scratch.path().join(soname);
        fs::write(&script, include_str!("../exports.map"))?;

        let mut command = Command::new(self.lld());
        command.args(["-flavor", "gnu"]).args(LINK_FLAGS).arg("-soname").arg(soname);
        stdout(command.arg("--version-script").arg(&script).args(inputs).arg("-o").arg(&linked))?;

        // `finish` records the ABI version as Qualcomm's tools do, and adds the checksum section that some v81 firmware demands.
        fs::write(&linked, crate::finish::finish(fs::read(&linked)?)?)?;
        fs::rename(&linked, output).with_context(|| format!("cannot write {}", output.display()))
    }
}

/// Runs a program to its end and returns what it printed. A failure carries its messages.
fn stdout(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("{program} cannot be started"))?;
    ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
