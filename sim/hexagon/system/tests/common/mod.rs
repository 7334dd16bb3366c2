//! Builds DSP libraries from assembly, and calls `libcdsprpc`.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use htp_linker::Toolchain;

/// Assembles and links `text`. rustc is the assembler: without `core`, it needs no source and takes a moment.
pub fn assemble(text: &str, library: &Path) {
    static TOOLCHAIN: LazyLock<Toolchain> = LazyLock::new(|| Toolchain::find().unwrap());
    let object = library.with_extension("o");
    let mut rustc = Command::new(TOOLCHAIN.program("rustc"))
        .env("RUSTC_BOOTSTRAP", "1")
        .args(["-", "--crate-type=lib", "--emit=obj", "--target=hexagon-unknown-linux-musl", "-Ctarget-cpu=hexagonv73"])
        .args(["-Ctarget-feature=+hvxv73,+hvx-length128b,+hvx-qfloat,+hvx-ieee-fp", "-o"])
        .arg(&object)
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let source = format!(
        "#![feature(no_core, rustc_attrs, asm_experimental_arch)] #![no_core]
        #[rustc_builtin_macro] macro_rules! global_asm {{ () => {{}} }}
        global_asm!({text:?}, options(raw));"
    );
    rustc.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = rustc.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    TOOLCHAIN.link([object], library).unwrap();
}

/// Calls the `libcdsprpc` function of this name, through the simulator in the host's first field.
macro_rules! call {
    ($host:ident.$name:ident($($argument:expr),*)) => {{
        let address = $host.0.symbol(stringify!($name)).unwrap();
        // SAFETY: the symbol has the type of its name, and each caller here passes pointers to live values of the
        // types and sizes that the function takes.
        unsafe {
            std::mem::transmute::<std::ptr::NonNull<std::ffi::c_void>, hexagon_sdk_sys::host::$name>(address)($($argument),*)
        }
    }};
}
pub(crate) use call;
