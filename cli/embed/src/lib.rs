//! Gives a crate the bytes of the shared object that cargo has built for one of its dependencies.
//!
//! Cargo's own way, artifact dependencies, is not stable, and a build script would have to compile everything a second time.

use proc_macro::TokenStream;
use std::path::{Path, PathBuf};

/// The shared object of the named dependency, as a `&'static [u8]`. That must have the crate types `cdylib` and `rlib`.
///
/// Cargo tells the compiler where the `rlib` is, and the same run of the compiler has put the shared object beside that. Where
/// nothing is built, as under `cargo check`, the slice is empty.
#[proc_macro]
pub fn shared_object(dependency: TokenStream) -> TokenStream {
    // A macro runs inside the compiler, whose command line has `--extern NAME=PATH` for each dependency.
    let prefix = format!("{dependency}=");
    let mut arguments = std::env::args_os().filter_map(|argument| argument.into_string().ok());
    let library = arguments.find_map(|argument| argument.strip_prefix(&prefix).map(PathBuf::from));
    let code = match library.filter(|path| path.extension().is_some_and(|extension| extension == "rlib")) {
        Some(rlib) => {
            let [unix, windows] = shared_objects_beside(&rlib);
            format!("core::cfg_select! {{ windows => include_bytes!({windows:?}), _ => include_bytes!({unix:?}), }}")
        }
        None => "&[]".into(),
    };
    code.parse().expect("both forms are expressions")
}

/// Its names on Unix and on Windows. This macro does not know which the program is for.
fn shared_objects_beside(rlib: &Path) -> [PathBuf; 2] {
    let stem = rlib.file_stem().unwrap_or_default().to_string_lossy();
    [rlib.with_extension("so"), rlib.with_file_name(format!("{}.dll", stem.strip_prefix("lib").unwrap_or(&stem)))]
}
