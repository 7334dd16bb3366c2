//! The all-reduce that llama.cpp asks for when it splits tensors among devices.

use crate::abi::{RawBackend, RawTensor};
use crate::backend::Opened;
use crate::guard::{guard, guard_drop};
use crate::{Backend, Result, Tensor};
use std::ffi::c_void;
use std::ptr::null_mut;

/// Adds up the partial results of some backends.
pub trait Communicator: Send {
    /// Replaces each backend's tensor by the sum of all, after the work that it was given before. One that was not
    /// [computed](Tensor::is_computed) counts as zeros.
    ///
    /// With `false` it has done nothing, and ggml copies and adds by itself.
    fn all_reduce(&mut self, backends: &mut [&mut dyn Backend], tensors: &[Tensor]) -> Result<bool>;
}

/// What ggml's handle for a communicator points to.
struct Joined {
    communicator: Box<dyn Communicator>,
    backends: Vec<*mut RawBackend>,
}

/// Gives our side of each backend, or nothing at all if any of them is not ours.
///
/// # Safety
/// 1. The backends must be live and distinct.
/// 2. Nothing else may use them during `'a`.
unsafe fn opened<'a>(backends: &[*mut RawBackend]) -> Vec<&'a mut Opened> {
    // SAFETY: obligations 1 and 2.
    let all: Option<_> = backends.iter().map(|&backend| unsafe { Opened::of(backend) }).collect();
    all.unwrap_or_default()
}

fn members<'a>(opened: &'a mut [&mut Opened]) -> Vec<&'a mut dyn Backend> {
    opened.iter_mut().map(|opened| &mut *opened.backend as &mut dyn Backend).collect()
}

/// ggml's `ggml_backend_comm_init`: joins the backends of a tensor split, and gives the handle by which they add up their
/// results. It gives null if the backends have no all-reduce of their own.
///
/// # Safety
/// 1. `backends` must point to `count` distinct backends, which outlive the result.
/// 2. Nothing else may use them during the call.
pub(crate) unsafe extern "C" fn init(backends: *mut *mut RawBackend, count: usize) -> *mut c_void {
    // SAFETY: obligation 1.
    let backends = unsafe { std::slice::from_raw_parts(backends, count) }.to_vec();
    let communicator = guard(c"a backend", "join others", || {
        // SAFETY: (1) and (2) are our own obligations.
        let mut opened = unsafe { opened(&backends) };
        let mut members = members(&mut opened);
        Ok(members.split_first_mut().and_then(|(first, others)| first.join(others)))
    });
    match communicator.flatten() {
        Some(communicator) => Box::into_raw(Box::new(Joined { communicator, backends })).cast(),
        None => null_mut(),
    }
}

/// ggml's `ggml_backend_comm_free`.
///
/// # Safety
/// 1. `joined` must be what [`init`] has made, and must not be used again.
pub(crate) unsafe extern "C" fn free(joined: *mut c_void) {
    // SAFETY: obligation 1.
    let joined = unsafe { Box::from_raw(joined.cast::<Joined>()) };
    guard_drop(c"an all-reduce", "close", joined);
}

/// ggml's `ggml_backend_comm_allreduce_tensor`: replaces each backend's tensor by the sum of all. With `false`, ggml copies and
/// adds by itself.
///
/// # Safety
/// 1. `joined` must be what [`init`] has made.
/// 2. Nothing else may use it or its backends during the call.
/// 3. `tensors` must point to a live tensor for each of those backends.
pub(crate) unsafe extern "C" fn all_reduce(joined: *mut c_void, tensors: *mut *mut RawTensor) -> bool {
    // SAFETY: obligations 1 and 2.
    let joined = unsafe { &mut *joined.cast::<Joined>() };
    // SAFETY: (1) was an obligation of `init`, and (2) is our obligation 2.
    let mut opened = unsafe { opened(&joined.backends) };
    // SAFETY: obligation 3.
    let tensor = |index| unsafe { Tensor::from_raw(*tensors.add(index)) };
    let tensors = Vec::from_iter((0..joined.backends.len()).map(tensor));

    let mut members = members(&mut opened);
    let outcome = guard(c"an all-reduce", "run", || joined.communicator.all_reduce(&mut members, &tensors));
    if let Some(is_done) = outcome {
        return is_done;
    }
    // ggml has no way to hear of a failure here, so that fails the graph that follows on each backend. ggml then need not
    // add by itself.
    for backend in opened {
        backend.failed = true;
    }
    true
}
