//! What the tests need of the linker.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let is = |key: &str, value: &str| env::var(format!("CARGO_CFG_TARGET_{key}")).is_ok_and(|found| found == value);
    if is("ARCH", "aarch64") && is("FAMILY", "unix") {
        // As for `hexrock` itself, whose CPU backend for ARMv8.2 calls the rest of ggml in the program.
        println!("cargo::rustc-link-arg=-rdynamic");
    } else if is("OS", "linux") {
        // The tests load plug-ins, which look for ggml's functions as in a shared llama.cpp.
        println!("cargo::rustc-link-arg-tests=-Wl,--export-dynamic-symbol=ggml_*");
    }
}
