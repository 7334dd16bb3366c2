//! Compiles the backend, with the sources and definitions that ggml's CMake files have for AArch64.

use ggml_source::Tree;
use std::path::PathBuf;
use std::{env, fs};

/// Below `src/ggml-cpu`.
const SOURCE_DIRS: [&str; 4] = [".", "arch/arm", "llamafile", "tiled"];
const DEFINITIONS: [&str; 4] = ["NDEBUG", "_GNU_SOURCE", "GGML_USE_CPU_REPACK", "GGML_USE_LLAMAFILE"];

/// Compiles ggml's CPU backend for ARMv8.2 with dot products and fp16. It does nothing unless the target is an AArch64 Unix.
fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var("CARGO_CFG_TARGET_ARCH")? != "aarch64" || env::var_os("CARGO_CFG_UNIX").is_none() {
        return Ok(());
    }
    let ggml = Tree::pinned()?.dir;
    let backend = ggml.join("src/ggml-cpu");
    let mut sources: Vec<PathBuf> = Vec::new();
    for dir in SOURCE_DIRS {
        sources.extend(fs::read_dir(backend.join(dir))?.flatten().map(|entry| entry.path()));
    }
    sources.sort();

    let mut common = cc::Build::new();
    common.includes([ggml.join("include"), ggml.join("src"), backend]).warnings(false);
    common.flag("-march=armv8.2-a+dotprod+fp16");
    DEFINITIONS.iter().for_each(|name| _ = common.define(name, None));
    // A phone has no libc++_shared.so for programs outside apps.
    if env::var("CARGO_CFG_TARGET_OS")? == "android" {
        common.cpp_link_stdlib("c++_static");
        println!("cargo::rustc-link-arg-cdylib=-lc++abi");
    }
    let ending_in =
        |extension: &'static str| sources.iter().filter(move |path| path.extension() == Some(extension.as_ref()));
    // The two languages call each other, so they share an archive.
    let c_objects = common.clone().std("gnu11").files(ending_in("c")).try_compile_intermediates()?;
    Ok(common.cpp(true).std("gnu++17").files(ending_in("cpp")).objects(c_objects).try_compile("ggml-cpu-armv8.2")?)
}
