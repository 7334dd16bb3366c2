//! Signals that reach a host thread while it is inside a call. None is really sent: the call behaves as if one had come.

use std::cell::Cell;

use super::Mishap;

thread_local! {
    /// The mishap of the call that this thread is in.
    static MISHAP: Cell<Option<Mishap>> = const { Cell::new(None) };
}

/// Notes the mishap of the call that this thread is entering.
pub(super) fn enter_call(mishap: Option<Mishap>) {
    MISHAP.set(mishap);
}

/// Whether a signal with a handler ends this call's wait in the kernel.
pub(super) fn interrupts_call() -> bool {
    MISHAP.get() == Some(Mishap::Signal) && !is_blocked()
}

/// Whether the kernel starts this call again, as it does when a stopped program continues.
pub(super) fn restarts_call() -> bool {
    MISHAP.get() == Some(Mishap::Suspend)
}

/// Whether this thread blocks all the signals that programs commonly handle.
#[cfg(unix)]
fn is_blocked() -> bool {
    use libc::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGPROF, SIGTERM, SIGWINCH};
    // SAFETY: zeros are a valid set, and without a new mask the call only reads the old one.
    unsafe {
        let mut mask = std::mem::zeroed();
        libc::pthread_sigmask(libc::SIG_BLOCK, std::ptr::null(), &mut mask);
        let common = [SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGPROF, SIGTERM, SIGWINCH];
        common.into_iter().all(|signal| libc::sigismember(&mask, signal) == 1)
    }
}

/// There are no signals.
#[cfg(not(unix))]
fn is_blocked() -> bool {
    true
}
