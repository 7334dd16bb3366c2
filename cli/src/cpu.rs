//! The CPU backend inside this program.

use ggml_sys::*;
use std::ffi::CStr;

/// Puts the fastest CPU backend in place of the linked one.
///
/// On AArch64 the linked backend uses only instructions that every core has. If this machine has the dot-product and fp16
/// instructions, an embedded one that uses them is loaded. Elsewhere nothing changes.
///
/// # Safety
/// 1. Nothing may have used ggml's devices.
pub unsafe fn take_fastest() {
    #[cfg(all(target_arch = "aarch64", unix))]
    if std::arch::is_aarch64_feature_detected!("dotprod") && std::arch::is_aarch64_feature_detected!("fp16") {
        // SAFETY: (1) is our obligation 1.
        if let Err(error) = unsafe { replace_with(crate::plugins::ARMV8_2_CPU) } {
            hexrock_base::say(format_args!("warning: the CPU will be slower than it could be: {error:#}"));
        }
    }
}

/// Loads another CPU backend, and unloads the linked one.
///
/// # Safety
/// 1. Nothing may have used ggml's devices.
#[cfg(all(target_arch = "aarch64", unix))]
unsafe fn replace_with(library: crate::plugins::Library) -> anyhow::Result<()> {
    let path = crate::plugins::Plugins::Embedded.path(library)?;
    let name = std::ffi::CString::new(path.as_os_str().as_encoded_bytes())?;
    // SAFETY: the library is ggml's own backend, of the linked version, and by obligation 1 nothing holds the old one.
    unsafe {
        let linked = ggml_backend_reg_by_name(c"CPU".as_ptr());
        anyhow::ensure!(!ggml_backend_load(name.as_ptr()).is_null(), hexrock_base::llama_log::cause());
        ggml_backend_unload(linked);
    }
    Ok(())
}

/// Lists ggml's names for the instructions and methods that the CPU backend uses, such as `DOTPROD`.
pub fn features() -> Vec<String> {
    let mut names = Vec::new();
    // SAFETY: the CPU is always registered. The function of this name has this type, and its list ends with a null name.
    unsafe {
        let registry = ggml_backend_reg_by_name(c"CPU".as_ptr());
        let address = ggml_backend_reg_get_proc_address(registry, c"ggml_backend_get_features".as_ptr());
        let list: ggml_backend_get_features_t = std::mem::transmute(address);
        let mut feature = list.map_or(std::ptr::null_mut(), |list| list(registry));
        while !feature.is_null() && !(*feature).name.is_null() {
            names.push(CStr::from_ptr((*feature).name).to_string_lossy().into_owned());
            feature = feature.add(1);
        }
    }
    names
}
