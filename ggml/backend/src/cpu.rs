//! ggml's CPU backend, for nodes that a device has been given and cannot compute.
//!
//! Unless a device's buffers are host memory, the CPU cannot use them, and so works on copies.

use crate::abi::{RawBackend, RawTensor, status};
use crate::context::{Context, Line};
use crate::ggml::ggml;
use crate::{Result, Tensor, Type, note_run_on_host};
use std::collections::HashMap;
use std::ffi::c_int;
use std::ptr::{self, NonNull};

/// The CPU backend, which is opened when it is first needed.
#[derive(Default)]
pub(crate) struct Cpu {
    backend: Option<NonNull<RawBackend>>,
    /// `None` leaves ggml's default.
    pub threads: Option<c_int>,
}

impl Cpu {
    /// Gives ggml's CPU backend, which the first call opens, with the number of threads that has been asked for.
    fn open(&mut self) -> Result<*mut RawBackend> {
        type SetThreads = unsafe extern "C" fn(*mut RawBackend, c_int);
        let device = ggml().cpu_device().ok_or("there is no CPU backend")?;
        if self.backend.is_none() {
            // SAFETY: the device is ggml's.
            self.backend = NonNull::new(unsafe { (ggml().ggml_backend_dev_init)(device, ptr::null()) });
        }
        let backend = self.backend.ok_or("the CPU backend cannot be opened")?.as_ptr();
        // SAFETY: (1) the device is ggml's, and (2) every ggml gives the function of that name this type.
        let set_threads = unsafe { ggml().device_function::<SetThreads>(device, "ggml_backend_set_n_threads") };
        if let Some((set_threads, threads)) = set_threads.zip(self.threads) {
            // SAFETY: the backend is that device's.
            unsafe { set_threads(backend, threads) };
        }
        Ok(backend)
    }

    /// Computes nodes in their places.
    ///
    /// # Safety
    /// 1. They and their sources must be valid, and in host memory.
    /// 2. Nothing else may be using them.
    pub unsafe fn compute(&mut self, nodes: &[*const RawTensor]) -> Result<()> {
        // The nodes exist already, so only a graph needs room.
        let context = Context::new(ggml(), 0, nodes.len())?;
        // It has no use counts, and so the CPU fuses nothing in it.
        let graph = context.graph();
        // SAFETY: obligations 1 and 2, and the graph has room.
        let status = unsafe {
            nodes.iter().for_each(|node| (ggml().ggml_graph_add_node)(graph, node.cast_mut()));
            (ggml().ggml_backend_graph_compute)(self.open()?, graph)
        };
        if status == status::SUCCESS { Ok(()) } else { Err(format!("the CPU backend failed with {status}").into()) }
    }
}

impl Drop for Cpu {
    fn drop(&mut self) {
        if let Some(backend) = self.backend {
            // SAFETY: it is freed once.
            unsafe { (ggml().ggml_backend_free)(backend.as_ptr()) };
        }
    }
}

/// Copies of tensors, each of which owns its memory, by their ids.
#[derive(Default)]
struct Copies(HashMap<usize, Vec<Line>>);

impl Copies {
    /// The address of the host's copy of `root`, a tensor that is no view. The first call for it reads it from its backend.
    fn of(&mut self, root: Tensor) -> *mut u8 {
        let read = || {
            let mut lines = Line::zeros(root.nbytes());
            // SAFETY: the tensor is valid and allocated, and there is room for all of it.
            unsafe { (ggml().ggml_backend_tensor_get)(root.raw(), lines.as_mut_ptr().cast(), 0, root.nbytes()) };
            lines
        };
        self.0.entry(root.id()).or_insert_with(read).as_mut_ptr().cast()
    }

    /// Makes a tensor like this one for the CPU to work on: its data is in the host's copy of its root, and it has no sources.
    /// It takes the room of one tensor in `context`.
    fn stand_in(&mut self, context: &Context, tensor: Tensor) -> *mut RawTensor {
        let description = RawTensor {
            data: self.of(tensor.root()).wrapping_add(tensor.view_offset()).cast(),
            buffer: ptr::null_mut(),
            view_src: ptr::null_mut(),
            view_offs: 0,
            src: [ptr::null_mut(); _],
            ..*tensor.raw()
        };
        // Any type and shape would do, as the description overwrites them.
        // SAFETY: ggml makes it, so that it has the fields after ours.
        unsafe {
            let stand_in = context.tensor(Type::F32, &[1]);
            stand_in.write(description);
            stand_in
        }
    }
}

/// Whether the program has a CPU backend that takes `node`.
pub fn cpu_supports(node: Tensor) -> bool {
    // SAFETY: a device of ggml's, and a valid tensor.
    ggml().cpu_device().is_some_and(|cpu| unsafe { (ggml().ggml_backend_dev_supports_op)(cpu, node.raw()) })
}

fn check_cpu_supports(node: Tensor) -> Result<()> {
    if !cpu_supports(node) {
        return Err(format!("the CPU backend is absent, or declines {} {node:?} too", node.op_name()).into());
    }
    Ok(())
}

/// Has the CPU backend compute nodes where they lie, on so many threads.
///
/// # Safety
/// 1. The nodes must be of a graph that the calling backend is computing, in memory that the CPU reads.
/// 2. All work before them must have ended.
pub unsafe fn compute_in_place(nodes: &[Tensor], threads: usize) -> Result<()> {
    nodes.iter().copied().try_for_each(check_cpu_supports)?;
    let mut cpu = Cpu { backend: None, threads: threads.try_into().ok() };
    // SAFETY: (1) and (2) follow from our own obligations.
    unsafe { cpu.compute(&Vec::from_iter(nodes.iter().map(|node| ptr::from_ref(node.raw())))) }?;
    nodes.iter().copied().for_each(note_run_on_host);
    Ok(())
}

/// Has the CPU backend compute `nodes` in turn, on host copies of their tensors, and then writes those that are `results` back
/// to their buffers. A result may lie where an input did.
///
/// # Safety
/// 1. The nodes must be of a graph that the calling backend is computing.
/// 2. All work before them must have ended, or be waited for by an access to its buffers.
pub unsafe fn compute_on_cpu(nodes: &[Tensor], results: &[Tensor]) -> Result<()> {
    let mut copies = Copies::default();
    let mut cpu = Cpu::default();
    for &node in nodes {
        check_cpu_supports(node)?;
        // Room for stand-ins of the node and of its sources, and for the smallest graph.
        let context = Context::new(ggml(), 1 + Tensor::MAX_SOURCES, 1)?;
        let sources = std::array::from_fn(|index| {
            node.src(index).map_or(ptr::null_mut(), |source| copies.stand_in(&context, source))
        });
        let result = copies.stand_in(&context, node);
        // SAFETY: it and its sources describe what ggml built, in memory that `copies` keeps.
        unsafe {
            (*result).src = sources;
            cpu.compute(&[result])?;
        }
        note_run_on_host(node);
    }
    // Copies are of whole roots, so a result that is a view is stored with all of its root.
    for root in results.iter().map(|result| result.root()) {
        let tensor = ptr::from_ref(root.raw()).cast_mut();
        // SAFETY: the copy has all its bytes, and by obligation 2 nothing else is using them.
        unsafe { (ggml().ggml_backend_tensor_set)(tensor, copies.of(root).cast(), 0, root.nbytes()) };
    }
    Ok(())
}

/// Copies a tensor's bytes to another of the same size, whichever backends hold them.
///
/// # Safety
/// 1. Both must be of a graph that the calling backend is computing.
/// 2. All earlier work on them must have ended, or be waited for by an access to its buffers.
pub unsafe fn copy_tensor(from: Tensor, to: Tensor) -> Result<()> {
    if from.nbytes() != to.nbytes() {
        return Err(format!("{from:?} cannot be copied to {to:?}").into());
    }
    let mut bytes = vec![0u8; from.nbytes()];
    // SAFETY: both are allocated and have so many bytes, and by obligation 2 nothing else is using them.
    unsafe {
        (ggml().ggml_backend_tensor_get)(from.raw(), bytes.as_mut_ptr().cast(), 0, bytes.len());
        (ggml().ggml_backend_tensor_set)(ptr::from_ref(to.raw()).cast_mut(), bytes.as_ptr().cast(), 0, bytes.len());
    }
    Ok(())
}
