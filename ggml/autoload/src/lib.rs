//! Makes a program load the plug-in that `GGML_BACKEND_PATH` names. `hexrock exec` preloads it.
//!
//! llama.cpp looks for plug-ins only if ggml has no backend yet, or an option names a device. Its default build links the
//! CPU backend in, so there `llama-server` would ignore the variable, and run on the CPU without a word.

#![cfg(any(target_os = "linux", target_os = "android"))]

use std::ffi::{c_char, c_void};
use std::mem::transmute;

#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = load;

extern "C" fn load() {
    // SAFETY: the names are terminated, both functions have had these types in every ggml with plug-ins, and no other
    // thread can change the environment before `main`.
    unsafe {
        // Android's loader starts a preloaded library first. This makes it start ggml.
        if cfg!(target_os = "android") {
            libc::dlopen(c"libggml.so".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        }
        let [count, load] = [c"ggml_backend_reg_count", c"ggml_backend_load"]
            .map(|name| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()));
        let path = libc::getenv(c"GGML_BACKEND_PATH".as_ptr());
        if count.is_null() || load.is_null() || path.is_null() {
            return;
        }
        // With no backend, the program will load them all, but not if it finds one. A second load of ours does nothing,
        // and ggml logs a failure.
        if transmute::<*mut c_void, extern "C" fn() -> usize>(count)() > 0 {
            transmute::<*mut c_void, extern "C" fn(*const c_char) -> *mut c_void>(load)(path);
        }
    }
}
