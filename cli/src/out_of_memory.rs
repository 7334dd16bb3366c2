//! Ends the program with a message and status 1 when memory runs out. Rust's answer is an abort, and so is ggml's.
//! C++ throws, and llama.cpp lets that reach Rust, which aborts too.

use hexrock_base::{llama_log, say};
use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::{CStr, c_char};
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static IS_JSON: AtomicBool = AtomicBool::new(false);

/// Takes over ggml's aborts and C++'s failed allocations. With `is_json`, the message goes to standard output as well, as an object.
pub(crate) fn prepare(is_json: bool) {
    IS_JSON.store(is_json, Relaxed);
    // SAFETY: the function has the callback's type.
    unsafe { ggml_sys::ggml_set_abort_callback(Some(before_abort)) };
    set_new_handler(Some(instead_of_bad_alloc));
}

type NewHandler = Option<extern "C" fn()>;

unsafe extern "C" {
    /// `std::set_new_handler`, as each C++ ABI spells it.
    #[cfg_attr(not(target_env = "msvc"), link_name = "_ZSt15set_new_handlerPFvvE")]
    #[cfg_attr(target_env = "msvc", link_name = "?set_new_handler@std@@YAP6AXXZP6AXXZ@Z")]
    safe fn set_new_handler(handler: NewHandler) -> NewHandler;
}

/// C++ does not tell its handler the size.
extern "C" fn instead_of_bad_alloc() {
    give_up(format_args!("llama.cpp needs more"))
}

/// The one assertion of this form in ggml. It follows `pthread_create`, which fails if there is no room for the thread's stack.
const THREAD_STARTED: &str = "GGML_ASSERT(rc == 0)";

/// ggml's abort callback. ggml logs a failed allocation with its size, and then fails an assertion.
///
/// # Safety
/// 1. `assertion` must be a terminated string.
unsafe extern "C" fn before_abort(assertion: *const c_char) {
    // SAFETY: obligation 1.
    let assertion = unsafe { CStr::from_ptr(assertion) }.to_string_lossy();
    if assertion.contains(THREAD_STARTED) {
        give_up(format_args!("ggml cannot start another thread"));
    }
    let cause = llama_log::cause();
    // An abort with another cause only has its assertion shown, and ggml then goes on to abort.
    match cause.split_once("to allocate") {
        Some((_, size)) => give_up(format_args!("ggml needs {} more", size.trim_matches([' ', ')']))),
        None => say(assertion),
    }
}

/// The system's allocator, for the `hexrock` program.
pub struct Allocator;

unsafe extern "C" {
    /// Ends the process without its exit handlers, which may allocate or wait for this thread.
    safe fn _exit(status: std::ffi::c_int) -> !;
}

/// Passes an allocation on, or ends the program if it has failed.
fn checked(memory: *mut u8, bytes: usize) -> *mut u8 {
    if memory.is_null() { give_up(format_args!("{bytes} more bytes are needed")) } else { memory }
}

/// Says that memory has run out, and ends the process with status 1. `need` says what was wanted.
#[cold]
fn give_up(need: std::fmt::Arguments) -> ! {
    static IS_ENDING: AtomicBool = AtomicBool::new(false);
    if IS_ENDING.swap(true, Relaxed) {
        // Another thread is writing the message, and is given time to finish it.
        std::thread::sleep(std::time::Duration::from_secs(1));
    } else {
        let remedy = "free some, lift any limit such as ulimit -v, or choose a smaller model or shape";
        let message = format_args!("out of memory: {need}; {remedy}");
        // There is nobody to tell if these fail.
        let _ = writeln!(std::io::stderr(), "error: {message}");
        if IS_JSON.load(Relaxed) {
            let _ = writeln!(std::io::stdout(), r#"{{"error": "{message}"}}"#);
        }
    }
    _exit(1)
}

// SAFETY: every call is passed on, and one that fails does not return.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        checked(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        checked(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        checked(unsafe { System.realloc(memory, layout, bytes) }, bytes)
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}
