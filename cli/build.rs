//! What the program needs of the linker.

use std::env;

/// Gives the linker the further options and libraries that the program needs on AArch64 Unix, and on Windows with GNU tools.
fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let is = |key: &str, value: &str| env::var(format!("CARGO_CFG_TARGET_{key}")).is_ok_and(|found| found == value);
    if is("ARCH", "aarch64") && is("FAMILY", "unix") {
        // The CPU backend for ARMv8.2 is a shared object that calls the ggml in the program, so that must export its symbols.
        println!("cargo::rustc-link-arg=-rdynamic");
    }
    if is("OS", "windows") && is("ENV", "gnu") {
        // llama-cpp-sys-2 names these only for Microsoft's tools.
        println!("cargo::rustc-link-lib={}", if is("ABI", "llvm") { "c++" } else { "stdc++" });
        println!("cargo::rustc-link-lib=advapi32");
    }
}
