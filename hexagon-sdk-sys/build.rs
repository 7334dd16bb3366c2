//! With the `sdk-check` feature and `HEXAGON_SDK_ROOT` set, holds the declarations against that SDK's headers.

#[cfg(feature = "sdk-check")]
mod check;

/// With the `sdk-check` feature, compares the crate's declarations with an SDK's headers. It also passes on its own path,
/// for `CHECK_SCRIPT`.
fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "sdk-check")]
    {
        let this = std::env::current_exe().expect("a build script has a path");
        println!("cargo::rustc-env=SDK_CHECK_SCRIPT={}", this.display());
        check::for_build_script();
    }
}
