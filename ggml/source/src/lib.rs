//! Finds ggml's source for `ggml-sys` and for `cargo xtask`: that of the pinned `llama-cpp-sys-2` package, or the tree named by
//! [`TREE_VARIABLE`].

use std::io::{Error, Result};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// The environment variable that names a llama.cpp or ggml tree for `cargo xtask` to test with, in place of the pinned one.
pub const TREE_VARIABLE: &str = "HEXROCK_LLAMA_CPP";

/// The directory that cargo unpacks the pinned package into. It must be the version that `hexrock` depends on.
const PINNED_PACKAGE: &str = "llama-cpp-sys-2-0.1.161";

/// A ggml source tree.
#[derive(Clone, Debug)]
pub struct Tree {
    /// The directory that holds `include/ggml.h`.
    pub dir: PathBuf,
    /// The version that its `CMakeLists.txt` declares, such as `0.26.0`.
    pub version: String,
}

impl Tree {
    /// The tree named by [`TREE_VARIABLE`], else the pinned one.
    pub fn selected() -> Result<Self> {
        match env::var_os(TREE_VARIABLE).filter(|dir| !dir.is_empty()) {
            Some(dir) => Self::at(Path::new(&dir)).map_err(|error| Error::other(format!("{TREE_VARIABLE}: {error}"))),
            None => Self::pinned(),
        }
    }

    /// The tree in the pinned `llama-cpp-sys-2` package, which cargo downloads if need be.
    pub fn pinned() -> Result<Self> {
        let package = match unpacked_package() {
            Some(package) => package,
            None => ask_cargo()?,
        };
        Self::at(&package.join("llama.cpp"))
    }

    /// The tree at `dir`, which is the root of either llama.cpp or ggml.
    pub fn at(dir: &Path) -> Result<Self> {
        let found = [dir.join("ggml"), dir.to_owned()].into_iter().find(|dir| dir.join("include/ggml.h").is_file());
        let dir = found.ok_or_else(|| Error::other(format!("{} is not a llama.cpp or ggml tree", dir.display())))?;
        let version = declared_version(&fs::read_to_string(dir.join("CMakeLists.txt"))?)
            .ok_or_else(|| Error::other(format!("{}/CMakeLists.txt declares no ggml version", dir.display())))?;
        Ok(Self { dir: std::path::absolute(dir)?, version })
    }
}

/// Reads the version from lines such as `set(GGML_VERSION_MAJOR 0)`.
fn declared_version(cmake: &str) -> Option<String> {
    let part = |name: &str| {
        let (_, rest) = cmake.split_once(&format!("set(GGML_VERSION_{name} "))?;
        let (number, _) = rest.split_once(')')?;
        Some(number.trim())
    };
    Some(format!("{}.{}.{}", part("MAJOR")?, part("MINOR")?, part("PATCH")?))
}

/// Looks in cargo's registry cache, where the package already is whenever `hexrock` itself is being built.
fn unpacked_package() -> Option<PathBuf> {
    let home = env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cargo")))?;
    let registries = fs::read_dir(home.join("registry/src")).ok()?;
    let mut candidates = registries.flatten().map(|registry| registry.path().join(PINNED_PACKAGE));
    // Cargo writes this file once it has unpacked a package whole.
    candidates.find(|dir| dir.join(".cargo-ok").exists())
}

/// Has cargo fetch the workspace's packages, and gives the directory of the one that has llama.cpp's source. This covers
/// vendored sources too.
fn ask_cargo() -> Result<PathBuf> {
    let output = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()))
        .args(["metadata", "--format-version=1", "--locked", "--filter-platform=host-tuple"])
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()?;

    // One field is wanted, which is not worth a JSON parser. The only escape that it usually has is that of Windows' separator.
    let metadata = String::from_utf8_lossy(&output.stdout);
    for field in metadata.split(r#""manifest_path":""#) {
        let Some((manifest, _)) = field.split_once('"') else { continue };
        let package = PathBuf::from(manifest.replace(r"\\", r"\")).with_file_name("");
        if package.join("llama.cpp/ggml").is_dir() {
            return Ok(package);
        }
    }
    let said = String::from_utf8_lossy(&output.stderr);
    Err(Error::other(format!("cannot find {PINNED_PACKAGE}. {said}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_of_finding_the_pinned_package_agree() {
        let asked = Tree::at(&ask_cargo().unwrap().join("llama.cpp")).unwrap();
        assert_eq!(asked.version, Tree::pinned().unwrap().version);
    }

    #[test]
    fn a_directory_without_ggml_is_named() {
        let error = Tree::at(Path::new("/no/such/tree")).unwrap_err();
        assert_eq!(error.to_string(), "/no/such/tree is not a llama.cpp or ggml tree");
    }
}
