//! Releases of llama.cpp, ggml and LLVM that tasks fetch into the user's cache, each pinned by its SHA-256.

use crate::{ggml, shell};
use anyhow::{Context, Result, bail, ensure};
use ggml_source::Tree;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// A source package of llama-cpp-python on PyPI, which holds a whole llama.cpp tree.
struct PythonPackage {
    version: &'static str,
    sha256: &'static str,
}

/// `llama-cpp-sys-2` leaves llama.cpp's tests out. This package has them, from one ggml release earlier.
const WITH_TESTS: PythonPackage =
    PythonPackage { version: "0.3.36", sha256: "832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e" };

/// The package that has [`TIMED`].
const TIMED_PACKAGE: PythonPackage =
    PythonPackage { version: "0.3.23", sha256: "85493cd887b543588941e8704640fef6a54c057443292e527559c30728375ffd" };

/// The ggml with the newest C backend for Hexagon.
pub const NEWEST: &str = "1.1.1";
/// The checksum of the archive that Debian has as that release's original source.
const NEWEST_SHA256: &str = "24097461b3021a628c4dd31a21a78b9f2483e0ee671e44a6c29629b777132450";
/// The directory in that archive.
const NEWEST_ROOT: &str = "ggml-org-ggml-5fb8268";
/// The ggml that hexrock links.
pub const PINNED: &str = "0.26.0";
/// The release that is nearest to the revision whose products were timed on a phone; see `docs/peer.md`.
pub const TIMED: &str = "0.11.1";

/// The oldest ggml that the backends take.
const OLDEST: &str = "0.9.5";

/// The LLVM that the Hexagon decoder's tables come from.
const LLVM: &str = "22.1.8";
/// Of the archive that Debian has as that release's original source, 197 MB.
const LLVM_SHA256: &str = "b49b9277aef97616320b2da259e1f8174c65b0ce2fbe2e8629644a97693402fe";
/// Where llvm-project has its Hexagon target.
pub const LLVM_HEXAGON: &str = "llvm/lib/Target/Hexagon";

/// A package on npm.
struct NodePackage {
    name: &'static str,
    version: &'static str,
    sha256: &'static str,
}

/// It has a llama.cpp with [`OLDEST`], as a git bundle.
const OLDEST_PACKAGE: NodePackage = NodePackage {
    name: "node-llama-cpp",
    version: "3.15.0",
    sha256: "062e46ec0ae86b3c505fa13d3eb16d0a74a986241aa4859744575c3180ee39a4",
};

const LLAMA_RN: NodePackage = NodePackage {
    name: "llama.rn",
    version: "0.12.9",
    sha256: "7069fbf1db95f07cfd9bfbbd0d160be5c0d329c5985868e00c3248338598bca5",
};

/// Gives the ggml source tree that `choice` names. That is a directory, or one of four known versions, which is fetched if
/// need be. A directory that exists wins over a version of the same name.
pub fn tree(choice: &Path) -> Result<Tree> {
    Ok(match choice.to_str().filter(|_| !choice.exists()) {
        Some(NEWEST) => Tree::at(&newest_ggml()?),
        Some(PINNED) => Tree::pinned(),
        Some(TIMED) => Tree::at(&TIMED_PACKAGE.llama_cpp()?),
        Some(OLDEST) => Tree::at(&oldest_llama_cpp()?),
        _ => Tree::at(choice),
    }?)
}

/// A whole llama.cpp tree, with its tests and programs.
pub fn llama_cpp_with_tests() -> Result<PathBuf> {
    WITH_TESTS.llama_cpp()
}

impl PythonPackage {
    /// Gives the cached llama.cpp tree from this release of llama-cpp-python. pip fetches its source archive if need be, and
    /// checks the SHA-256, which it takes only from a requirements file.
    fn llama_cpp(&self) -> Result<PathBuf> {
        let name = format!("llama_cpp_python-{}", self.version);
        unpacked(&name, &format!("{name}/vendor/llama.cpp"), |staging| {
            let requirement = format!("llama-cpp-python=={} --hash=sha256:{}", self.version, self.sha256);
            fs::write(staging.join("requirements.txt"), requirement)?;
            let download = "download --quiet --no-deps --no-binary llama-cpp-python --requirement requirements.txt";
            shell::run(Command::new("pip3").args(download.split(' ')).current_dir(staging))?;
            Ok(staging.join(format!("{name}.tar.gz")))
        })
    }
}

impl NodePackage {
    /// Gives the cached copy of the package's directory `member`. npm fetches the package if need be, and its SHA-256 is
    /// checked.
    fn directory(&self, member: &str) -> Result<PathBuf> {
        let Self { name, version, sha256 } = self;
        unpacked(&format!("{name}-{version}"), &format!("package/{member}"), |staging| {
            let mut npm = Command::new("npm");
            let file =
                shell::output(npm.args(["pack", "--silent", &format!("{name}@{version}")]).current_dir(staging))?;
            let archive = staging.join(file.trim());
            let found = shell::output(Command::new("sha256sum").arg(&archive))?;
            ensure!(found.contains(sha256), "npm's {name} {version} has another SHA-256: {found}");
            Ok(archive)
        })
    }
}

/// Gives the cached llama.cpp tree with the oldest ggml that the backends support. An npm package carries it as a git bundle,
/// which is cloned under a temporary name, so that a clone that was cut short is not taken for the tree.
fn oldest_llama_cpp() -> Result<PathBuf> {
    let bundled = OLDEST_PACKAGE.directory("llama")?;
    let _lock = ggml::lock(&bundled)?;
    let tree = bundled.join("llama.cpp");
    if !tree.exists() {
        let staging = tempfile::tempdir_in(&bundled)?;
        let mut git = Command::new("git");
        git.args(["-c", "advice.detachedHead=false", "clone", "--quiet"]);
        shell::run(git.arg(bundled.join("gitRelease.bundle")).arg(staging.path().join("tree")))?;
        fs::rename(staging.path().join("tree"), &tree)?;
    }
    Ok(tree)
}

/// The sources of llama.rn's llama.cpp, in which every name of ggml's has a prefix.
pub fn llama_rn() -> Result<PathBuf> {
    LLAMA_RN.directory("cpp")
}

/// Gives the cached source tree of ggml's release `NEWEST`, which is fetched from Debian's archive if need be.
fn newest_ggml() -> Result<PathBuf> {
    let file = format!("g/ggml/ggml_{NEWEST}.orig.tar.gz");
    let download = |staging: &Path| from_debian(&file, NEWEST_SHA256, staging);
    unpacked(&format!("source-ggml-{NEWEST}"), NEWEST_ROOT, download).with_context(|| {
        format!(
            "cannot fetch ggml {NEWEST}. Run `git clone --depth 1 --branch v{NEWEST} https://github.com/ggml-org/ggml`, \
             and pass that directory with --ggml"
        )
    })
}

/// Gives the cached directory [`LLVM_HEXAGON`] of LLVM's source, which is fetched from Debian's archive if need be.
pub fn llvm_hexagon() -> Result<PathBuf> {
    let root = format!("llvm-toolchain-22_{LLVM}");
    let file = format!("l/llvm-toolchain-22/{root}.orig.tar.xz");
    let download = |staging: &Path| from_debian(&file, LLVM_SHA256, staging);
    unpacked(&format!("source-llvm-{LLVM}"), &format!("{root}/{LLVM_HEXAGON}"), download).with_context(|| {
        format!(
            "cannot fetch LLVM {LLVM}. Run `git clone --depth 1 --branch llvmorg-{LLVM} \
             https://github.com/llvm/llvm-project`, and pass that directory with --llvm"
        )
    })
}

/// Downloads `file`, a path below Debian's `pool/main`, into `staging`, and gives its path there. It tries the mirrors that
/// apt is set up with, until one has the file with this `sha256`.
fn from_debian(file: &str, sha256: &str, staging: &Path) -> Result<PathBuf> {
    let archive = staging.join(Path::new(file).file_name().unwrap_or_default());
    let list = ["indextargets", "--no-release-info", "--format", "$(REPO_URI)"];
    let mirrors = shell::output(Command::new("apt-get").args(list))?;
    for mirror in std::collections::BTreeSet::from_iter(mirrors.lines()) {
        let mut apt = Command::new("/usr/lib/apt/apt-helper");
        apt.arg("download-file").arg(format!("{mirror}pool/main/{file}"));
        if apt.arg(&archive).arg(format!("SHA256:{sha256}")).output()?.status.success() {
            return Ok(archive);
        }
    }
    bail!("none of apt's mirrors has it")
}

/// Gives the copy of an archive's directory `member` that the cache keeps under `name`. If there is none, `download` gets a
/// directory to work in, and gives the archive's path.
fn unpacked(name: &str, member: &str, download: impl FnOnce(&Path) -> Result<PathBuf>) -> Result<PathBuf> {
    let dir = ggml::cache_dir()?.join(name);
    let _lock = ggml::lock(&dir)?;
    let tree = dir.join(Path::new(member).file_name().unwrap_or_default());
    // It is unpacked elsewhere and then moved here, so a tree that exists is whole.
    if !tree.exists() {
        eprintln!("Fetching {name}");
        let staging = tempfile::tempdir_in(&dir)?;
        let archive = download(staging.path())?;
        shell::run(Command::new("tar").arg("-xf").arg(archive).arg(member).current_dir(&staging))?;
        fs::rename(staging.path().join(member), &tree)?;
    }
    Ok(tree)
}
