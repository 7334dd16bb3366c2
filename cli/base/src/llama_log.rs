//! llama.cpp's log, which backends write to as well. It is quiet by default, and errors are kept for our own message.

use crate::{say, terminal};
use ggml_sys::ggml_log_level as Level;
use indicatif::ProgressBar;
use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_void};
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

static VERBOSE: AtomicBool = AtomicBool::new(false);

// llama.cpp and the backends report a failure on the thread that called them.
thread_local! {
    static FIRST_ERROR: RefCell<Option<String>> = const { RefCell::new(None) };
    static TENSOR_BAR: RefCell<Option<ProgressBar>> = const { RefCell::new(None) };
}

/// Takes over the log. Once any call has been `verbose`, all of it goes to standard error; until then, only the backends'
/// warnings.
pub fn capture(verbose: bool) {
    VERBOSE.fetch_or(verbose, Ordering::Relaxed);
    // SAFETY: `receive` has the callback's type and uses no context.
    unsafe { llama_cpp_sys_2::llama_log_set(Some(receive), std::ptr::null_mut()) }
}

/// Why the last call failed: the first error logged since this was last asked. Later ones only pass it up.
pub fn cause() -> String {
    FIRST_ERROR.take().unwrap_or("llama.cpp gave no reason; --verbose shows its log".into())
}

/// Runs the quantiser, whose only sign of progress is a log line "[done/total] ..." for each tensor.
pub fn follow_tensors<T>(bar: ProgressBar, quantise: impl FnOnce() -> T) -> T {
    TENSOR_BAR.set(Some(bar));
    let result = quantise();
    TENSOR_BAR.take();
    result
}

/// llama.cpp's log callback. It shows everything with `--verbose`, and otherwise only the backends' warnings. It also keeps the
/// first error for `cause`, and moves the quantiser's progress bar by that one's lines.
///
/// # Safety
/// 1. `text` must be a terminated string.
unsafe extern "C" fn receive(level: llama_cpp_sys_2::ggml_log_level, text: *const c_char, _: *mut c_void) {
    // SAFETY: obligation 1.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    // The backends' lines are known by their prefix, `ggml-`.
    if VERBOSE.load(Ordering::Relaxed) {
        let _ = std::io::stderr().write_all(&terminal::escaped(text.as_bytes()));
    } else if Level(level) == Level::WARN && text.starts_with("ggml-") {
        say(text.trim_end());
    }
    // `try_with`, as ggml may log while the process exits.
    if Level(level) == Level::ERROR {
        let _ = FIRST_ERROR.try_with(|first| {
            first.borrow_mut().get_or_insert_with(|| without_origin(&text).into());
        });
    } else if let Some((done, total)) = tensor_count(&text) {
        let _ = TENSOR_BAR.try_with(|bar| {
            if let Some(bar) = &*bar.borrow() {
                bar.set_length(total);
                bar.set_position(done);
            }
        });
    }
}

/// Drops the name of the function or backend that a line starts with.
fn without_origin(line: &str) -> &str {
    match line.split_once(": ") {
        Some((origin, rest)) if !origin.contains(' ') => rest.trim(),
        _ => line.trim(),
    }
}

/// Reads the two numbers of a line that starts with `[done/total]`.
fn tensor_count(line: &str) -> Option<(u64, u64)> {
    let (fraction, _) = line.strip_prefix('[')?.split_once(']')?;
    let (done, total) = fraction.split_once('/')?;
    Some((done.trim().parse().ok()?, total.trim().parse().ok()?))
}
