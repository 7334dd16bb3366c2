//! Finds out how the running ggml lays things out, by calling its own functions and watching what they do.

mod ops;
mod structs;
mod tables;
mod trial;

pub(crate) use ops::constructors;
pub(crate) use structs::{Structs, check_properties};

use crate::Result;
use crate::abi::AbortCallback;
use crate::ggml::{Functions, Ggml, Resolver, text};
use std::cell::RefCell;
use std::ffi::c_char;
use std::io::Write;
use std::sync::{Mutex, PoisonError, mpsc};
use std::time::Duration;

/// How long one probe may take. They take about a millisecond; this is for a machine that is very busy.
const PATIENCE: Duration = Duration::from_secs(60);

/// Runs all the probes, which call ggml's own functions to find out how it lays out its structs, its tables of functions and
/// its ops' nodes. It fails if no backend can work with this ggml.
///
/// # Safety
/// 1. The functions, and what `resolve` finds, must be one ggml's.
pub(crate) unsafe fn run(functions: Functions, resolve: Resolver) -> Result<Ggml> {
    // SAFETY: obligation 1. Each step relies only on what those before it have proved.
    unsafe {
        // One `?` is for an abort, a panic or a hang, and the other for the probe's own verdict.
        let structs = survive(functions, move || structs::probe(&functions))??;
        let slots = survive(functions, move || tables::probe(&functions))??;
        let forms = ops::probe(functions, resolve)?;
        Ok(Ggml { functions, structs, slots, forms })
    }
}

type Listener = Box<dyn Fn(String)>;

thread_local! {
    /// On a probe's thread: where to tell of an abort.
    static ON_ABORT: RefCell<Option<Listener>> = const { RefCell::new(None) };
}

/// The program's own callback, while ours stands in its place.
static DISPLACED: Mutex<AbortCallback> = Mutex::new(None);

/// Runs a probe, and gives an error if it trips one of ggml's assertions, which would otherwise end the process.
///
/// Nothing can unwind through ggml. So the probe gets a thread, which after an assertion sleeps for ever. ggml holds no lock in
/// the functions that are probed.
fn survive<T: Send + 'static>(functions: Functions, probe: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    let work = move || {
        let on_abort = sender.clone();
        // Nobody listens if the wait has ended.
        ON_ABORT.set(Some(Box::new(move |message| drop(on_abort.send(Err(format!("it aborts at {message}")))))));
        drop(sender.send(crate::guard::catch(|| Ok(probe()))));
    };

    // ggml has one callback for the whole process, so ours is in place only while the probe runs.
    let set_callback = functions.ggml_set_abort_callback;
    // SAFETY: it only swaps a pointer.
    let displaced = unsafe { set_callback(Some(before_abort)) };
    *DISPLACED.lock().unwrap_or_else(PoisonError::into_inner) = displaced;
    let outcome = match std::thread::Builder::new().name("ggml probe".into()).spawn(work) {
        Ok(_) => receiver.recv_timeout(PATIENCE).unwrap_or(Err("a probe does not end".into())),
        Err(error) => Err(format!("there is no thread to probe it on: {error}")),
    };
    // SAFETY: as above.
    unsafe { set_callback(displaced) };
    Ok(outcome?)
}

/// ggml's abort callback during a probe. On the probe's thread it reports the message and never returns, and so ggml
/// never aborts. On any other it passes the message on to the program's own callback, or else prints it.
///
/// # Safety
/// 1. `message` must be null or a terminated string.
unsafe extern "C" fn before_abort(message: *const c_char) {
    // SAFETY: obligation 1.
    let words = unsafe { text(message) }.unwrap_or_default();
    if let Some(tell) = ON_ABORT.take() {
        tell(words.into());
        loop {
            std::thread::park();
        }
    }
    // Another thread of the program is aborting. If standard error is closed, nobody is left to tell.
    match *DISPLACED.lock().unwrap_or_else(PoisonError::into_inner) {
        // SAFETY: the program's callback gets the argument meant for it.
        Some(callback) => unsafe { callback(message) },
        None => drop(writeln!(std::io::stderr(), "{words}")),
    }
}

/// Fails, naming `what`, unless it `holds`.
fn require(holds: bool, what: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(format!("it differs from the known ones in {what}").into()) }
}
