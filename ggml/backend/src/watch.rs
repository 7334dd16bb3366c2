//! Reports the graphs that each device really computes, the CPU included.
//!
//! ggml's own evaluation callback names no device, and a tensor's buffer does not tell an accelerator from the CPU.
//! So the report is taken where the work is handed over: in each backend's `graph_compute`.

use crate::abi::{RawBackend, RawDevice, RawGraph, device_kind, status};
use crate::ggml::ggml;
use crate::guard::guard;
use crate::table::word_of;
use crate::{Graph, Tensor};
use std::cell::RefCell;
use std::collections::HashSet;
use std::ffi::{c_char, c_int};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Told of each graph that a device has computed, with whether that device is the CPU.
pub type Watcher = fn(graph: Graph, on_cpu: bool);

thread_local! {
    /// While a watched backend has a graph: the nodes that it has computed on the host.
    static ON_HOST: RefCell<Option<HashSet<usize>>> = const { RefCell::new(None) };
}

/// Lets a backend say that it has computed a node on the host, although it had accepted it for its device.
pub fn note_run_on_host(node: Tensor) {
    ON_HOST.with_borrow_mut(|nodes| nodes.as_mut().map(|nodes| nodes.insert(node.id())));
}

/// Tells a watcher whether the backend has said so of a node of its graph.
pub fn was_run_on_host(node: Tensor) -> bool {
    ON_HOST.with_borrow(|nodes| nodes.as_ref().is_some_and(|nodes| nodes.contains(&node.id())))
}

type Init = unsafe extern "C" fn(*mut RawDevice, *const c_char) -> *mut RawBackend;
type Compute = unsafe extern "C" fn(*mut RawBackend, *mut RawGraph) -> c_int;

/// A device whose functions have been replaced by ours.
#[derive(Clone, Copy)]
struct Watched {
    /// Its address.
    device: usize,
    is_cpu: bool,
    watcher: Watcher,
    /// Its own function to open a backend.
    init: Init,
    /// Its backends' own function to compute a graph, once one has been opened.
    compute: Option<Compute>,
}

fn watched() -> MutexGuard<'static, Vec<Watched>> {
    static WATCHED: Mutex<Vec<Watched>> = Mutex::new(Vec::new());
    WATCHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Reports to `watcher` from every backend that is opened on `device` from now on. For that it replaces the device's function
/// that opens a backend by `init_backend`. A second call changes nothing.
///
/// # Safety
/// 1. `device` must be a live device that no other thread is using.
pub unsafe fn watch_graphs(device: *mut RawDevice, watcher: Watcher) {
    let mut watched = watched();
    let place = word_of(device, ggml().slots.device.open).cast::<Option<Init>>();
    // SAFETY: obligation 1. Devices are mutable objects, and the probe has shown what that word is.
    unsafe {
        let Some(init) = *place else { return };
        if watched.iter().all(|known| known.device != device.addr()) {
            let is_cpu = (ggml().ggml_backend_dev_type)(device) == device_kind::CPU;
            watched.push(Watched { device: device.addr(), is_cpu, watcher, init, compute: None });
            *place = Some(init_backend);
        }
    }
}

fn find(device: *mut RawDevice) -> Option<Watched> {
    watched().iter().copied().find(|known| known.device == device.addr())
}

/// Stands in for a watched device's function: it opens a backend, and puts [`graph_compute`] in place of that one's
/// own.
///
/// # Safety
/// 1. The arguments must be valid for the device's own function.
unsafe extern "C" fn init_backend(device: *mut RawDevice, parameters: *const c_char) -> *mut RawBackend {
    let Some(known) = find(device) else { return std::ptr::null_mut() };
    // SAFETY: obligation 1, and nothing else has the new backend yet.
    unsafe {
        let backend = (known.init)(device, parameters);
        if !backend.is_null() {
            let place = word_of(backend, ggml().slots.backend.compute).cast::<Option<Compute>>();
            // `graph_compute` finds this record by the backend's own device. That may be another than the one that opened it:
            // an accelerator has a twin with the CPU's buffer type.
            let device = (ggml().ggml_backend_get_device)(backend).addr();
            let mut watched = watched();
            watched.retain(|other| other.device != device);
            watched.push(Watched { device, compute: place.replace(Some(graph_compute)), ..known });
        }
        backend
    }
}

/// Stands in for a watched backend's function: it computes a graph, and then tells the watcher.
///
/// # Safety
/// 1. The arguments must be valid for the backend's own function.
unsafe extern "C" fn graph_compute(backend: *mut RawBackend, graph: *mut RawGraph) -> c_int {
    // SAFETY: obligation 1, by which both are live.
    unsafe {
        let Some(known @ Watched { compute: Some(compute), .. }) = find((ggml().ggml_backend_get_device)(backend))
        else {
            return status::FAILED;
        };
        // `ON_HOST` collects, for the watcher, the nodes that the backend computes on the CPU after all. The CPU's graphs for
        // those come through here too. Only in such an inner call is `outer` present: it is the backend's set so far.
        let outer = ON_HOST.replace(Some(HashSet::new()));
        let status = compute(backend, graph);
        // Those nodes are reported with the graph that they came from, and must not count twice.
        let is_handed_over = known.is_cpu && outer.is_some();
        if status == status::SUCCESS && !is_handed_over {
            guard(c"a watcher", "count a graph", || {
                (known.watcher)(Graph::from_raw(graph), known.is_cpu);
                Ok(())
            });
        }
        ON_HOST.set(outer);
        status
    }
}
