//! The build script of both static libraries. It gives each its registration function, for a ggml whose symbols have no prefix.

use std::env;
use std::path::PathBuf;

const SOURCE: &str = "../../cmake/registration.c";

/// Compiles `registration.c` for the backend in the name of the package, with the list of ggml's functions that it includes.
fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={SOURCE}");
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    std::fs::write(out_dir.join("imports.inc"), ggml_backend::imports_in_c())?;
    let package = env::var("CARGO_PKG_NAME")?;
    let backend = package.split('-').nth(1).ok_or("the package is not named ggml-BACKEND-static")?;
    let mut build = cc::Build::new();
    build.file(SOURCE).include(out_dir).define(&format!("HEXROCK_{}", backend.to_uppercase()), None);
    Ok(build.try_compile(&format!("{backend}-registration"))?)
}
