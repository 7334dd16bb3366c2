//! llama.cpp's own programs, unmodified, as the archive carries them.

use crate::platform::{Platform, System};
use crate::{ggml, shell};
use anyhow::Result;
use std::path::{Path, PathBuf};

const PROGRAMS: [&str; 6] =
    ["llama-cli", "llama-server", "llama-bench", "llama-completion", "llama-gguf-split", "ggml-rpc-server"];

/// With `GGML_BACKEND_DL` they look for backends beside themselves. Nothing is downloaded, and they need no library beyond C's.
const OPTIONS: &str = "-DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=OFF -DGGML_BACKEND_DL=ON -DGGML_RPC=ON -DGGML_NATIVE=OFF \
    -DGGML_OPENMP=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_UI=OFF \
    -DLLAMA_USE_PREBUILT_UI=OFF -DCMAKE_BUILD_WITH_INSTALL_RPATH=ON -DCMAKE_INSTALL_RPATH=$ORIGIN";

/// What the Cortex-A55 and all later cores have. Only an RK3576's lack it, and that runs Linux.
const ARM_FEATURES: &str = "-DGGML_CPU_ARM_ARCH=armv8.2-a+dotprod+fp16";
const ARM_BASELINE: &str = "-DGGML_CPU_ARM_ARCH=armv8-a";
/// ggml's CPU backend with those features. ggml loads it in place of the plain one on a chip that has them.
const ARM_VARIANT: &str = "ggml-cpu-armv8.2_2";

/// Builds llama.cpp's `PROGRAMS` from the tree at `source`, in the cache, and gives the directory that holds them and their
/// libraries.
pub fn build(source: &Path, platform: Platform) -> Result<PathBuf> {
    let mut cross = platform.cmake_options()?;
    let shared_ggml = shell::workspace_root().join("xtask/shared-ggml.cmake");
    cross.push(format!("-DCMAKE_PROJECT_ggml_INCLUDE={}", shared_ggml.display()));
    let mut options = Vec::from_iter(OPTIONS.split_whitespace().chain(cross.iter().map(String::as_str)));
    // Some ARM boards with Linux lack the dot-product and fp16 instructions. So Linux gets a baseline build, and a second CPU
    // backend, `variant`, that uses them. On other systems every ARM chip has them.
    let is_arm = platform.processor() == "aarch64";
    let variant = (is_arm && platform.system == System::Linux).then(|| build_variant(source, &options)).transpose()?;
    options.extend(is_arm.then_some(if variant.is_some() { ARM_BASELINE } else { ARM_FEATURES }));
    let dir = ggml::dir_for("programs", (source, &options))?;
    let _lock = ggml::lock(&dir)?;
    // In older trees, `ggml-rpc-server` is called `rpc-server`.
    let is_renamed = std::fs::read_to_string(source.join("tools/rpc/CMakeLists.txt"))?.contains("ggml-rpc-server");
    let targets = PROGRAMS.map(|name| if is_renamed { name } else { name.trim_start_matches("ggml-") });
    ggml::cmake(source, &dir, &options, &targets)?;
    if let Some(library) = variant {
        std::fs::copy(&library, dir.join("bin").join(library.file_name().unwrap_or_default()))?;
    }
    Ok(dir.join("bin"))
}

/// Builds ggml's CPU backend for ARMv8.2, and gives its path. ggml offers such variants only all together, and they take long.
/// So this is a CMake build of its own, in which just that one target is made.
fn build_variant(source: &Path, options: &[&str]) -> Result<PathBuf> {
    let options = [options, &["-DGGML_CPU_ALL_VARIANTS=ON"]].concat();
    let dir = ggml::dir_for("cpu-variant", (source, &options))?;
    let _lock = ggml::lock(&dir)?;
    ggml::cmake(source, &dir, &options, &[ARM_VARIANT])?;
    Ok(dir.join(format!("bin/lib{ARM_VARIANT}.so")))
}
