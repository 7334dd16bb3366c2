//! Programs that give a device whole graphs without ggml's scheduler, as ggml's RPC server does.
//!
//! Such a program never asks which ops the device takes, and marks no buffer as weights. So the wrapper does both jobs.
//! A buffer is *adopted* as weights if it has only been loaded with leaves, and a product then multiplies by one of them. It is
//! *released* if that turns out to be wrong.

use crate::abi::{RawBuffer, RawTensor, usage};
use crate::buffer::BufferEntry;
use crate::cpu::Cpu;
use crate::device::DeviceEntry;
use crate::ggml::ggml;
use crate::{Backend, Graph, Op, Result, Tensor, Type, note_run_on_host};
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A tensor that a program has written into a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Loaded {
    /// Bytes from the buffer's base.
    pub offset: usize,
    /// As [`Tensor::nbytes`].
    pub bytes: usize,
    /// As [`Tensor::ty`].
    pub ty: Type,
    /// As [`Tensor::ne`].
    pub ne: [usize; 4],
    /// As [`Tensor::nb`].
    pub nb: [usize; 4],
}

impl Loaded {
    /// Describes a tensor in the buffer that starts at `base`.
    pub fn new(base: NonNull<u8>, tensor: Tensor) -> Self {
        let offset = tensor.data().addr() - base.addr().get();
        Self { offset, bytes: tensor.nbytes(), ty: tensor.ty(), ne: tensor.ne(), nb: tensor.nb() }
    }
}

/// What is known of the use of a buffer.
pub(crate) struct Contents {
    /// The leaves that have been written, by offset. `None` once the buffer has been adopted, or is seen to hold anything else.
    leaves: Mutex<Option<BTreeMap<usize, Loaded>>>,
    is_adopted: AtomicBool,
    /// Whether adopting it has ever been tried, even if it has been released since.
    was_adopted: AtomicBool,
}

impl Default for Contents {
    fn default() -> Self {
        Self { leaves: Some(BTreeMap::new()).into(), is_adopted: false.into(), was_adopted: false.into() }
    }
}

impl Contents {
    fn leaves(&self) -> MutexGuard<'_, Option<BTreeMap<usize, Loaded>>> {
        self.leaves.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Records that the program has written to `root`, in the buffer that starts at `base`, so that we can guess later whether
    /// the buffer holds weights. Only a leaf, which is no op's result, can be a weight, and only if it is no input and overlaps
    /// no other. Any other write rules that guess out for good, which `None` in `leaves` stands for.
    pub fn note_write(&self, base: NonNull<u8>, root: Tensor) {
        let mut leaves = self.leaves();
        let Some(known) = &mut *leaves else { return };
        let new = Loaded::new(base, root);
        // The known leaves are disjoint, so if any reaches into the new one, the last that starts before its end does.
        let last_before_end = known.range(..new.offset + new.bytes).next_back();
        let clashes = last_before_end.is_some_and(|(_, old)| *old != new && old.offset + old.bytes > new.offset);
        if clashes || root.op() != Op::NONE || root.is_input() {
            *leaves = None;
        } else {
            known.insert(new.offset, new);
        }
    }

    /// Whether the buffer's bytes may no longer be at its base.
    pub fn may_have_moved(&self) -> bool {
        self.was_adopted.load(Relaxed)
    }
}

/// Notes that a buffer holds more than weights. If it has been *adopted*, which is to be treated as weights although the
/// program did not mark it so, that is undone. It is never adopted from now on, since `leaves`, the list of tensors written to
/// it that could be weights, is dropped.
///
/// # Safety
/// 1. The buffer must be live.
/// 2. The entry must be the buffer's own.
pub(crate) unsafe fn release(buffer: *mut RawBuffer, entry: &BufferEntry) -> Result<()> {
    *entry.contents.leaves() = None;
    if entry.contents.is_adopted.load(Relaxed) {
        entry.buffer.release_weights()?;
        entry.contents.is_adopted.store(false, Relaxed);
        // SAFETY: obligation 1.
        unsafe { (ggml().ggml_backend_buffer_set_usage)(buffer, usage::ANY) };
    }
    Ok(())
}

/// Notes that each buffer of ours that a graph writes in holds more than weights. If we had guessed otherwise, that is undone.
pub(crate) fn release_results(graph: Graph) -> Result<()> {
    let mut last = None;
    for (buffer, entry) in graph.nodes().filter_map(|node| node.raw_buffer().zip(node.buffer_entry())) {
        // Most results lie in the same buffer as the one before.
        if last.replace(buffer) != Some(buffer) {
            // SAFETY: (1) the graph's buffers are live, and (2) both come from one node.
            unsafe { release(buffer, entry) }?;
        }
    }
    Ok(())
}

/// Guesses which buffers hold weights, for a program that does not mark them, such as ggml's RPC server.
///
/// A buffer is *adopted* as weights if one of the graph's products takes its weights from there, if only leaves have been
/// written to it, and if the program has set no usage for it. The backend is then told so, and ggml marks it.
pub(crate) fn adopt_weights(graph: Graph) -> Result<()> {
    let products = graph.nodes().filter(|node| matches!(node.op(), Op::MUL_MAT | Op::MUL_MAT_ID));
    for weights in products.filter_map(|node| node.src(0)) {
        let Some((buffer, entry)) = weights.raw_buffer().zip(weights.buffer_entry()) else { continue };
        // SAFETY: the graph's buffers are live.
        let is_unmarked = unsafe { (ggml().ggml_backend_buffer_get_usage)(buffer) } == usage::ANY;
        // Taking the list settles the question for this buffer, whatever the answer.
        let Some(leaves) = entry.contents.leaves().take() else { continue };
        if !is_unmarked || leaves.is_empty() {
            continue;
        }
        // This is noted first, as even an attempt that fails may have moved the bytes.
        entry.contents.was_adopted.store(true, Relaxed);
        entry.buffer.take_as_weights(&Vec::from_iter(leaves.into_values()))?;
        entry.contents.is_adopted.store(true, Relaxed);
        // SAFETY: as above.
        unsafe { (ggml().ggml_backend_buffer_set_usage)(buffer, usage::WEIGHTS) };
    }
    Ok(())
}

/// Computes a graph in host memory: each run of nodes that the device takes on its backend, and the others on the CPU.
pub(crate) fn share_with_cpu(
    graph: Graph,
    device: &DeviceEntry,
    backend: &mut dyn Backend,
    cpu: &mut Cpu,
) -> Result<()> {
    let working = graph.all().enumerate().filter(|(_, node)| node.has_work());
    let verdicts = Vec::from_iter(working.map(|(index, node)| (index, device.supports(node).is_ok())));
    for run in verdicts.chunk_by(|(_, first), (_, second)| first == second) {
        let (first, is_taken) = run[0];
        let (last, _) = run[run.len() - 1];
        let part = graph.part(first..last + 1);
        if is_taken {
            backend.compute(part)?;
            // The CPU may read the results next.
            backend.synchronize()?;
        } else {
            compute_declined(part, cpu)?;
        }
    }
    Ok(())
}

/// Has the CPU compute nodes that the device declines. The device must be idle. It fails if a tensor that has elements is not
/// in host memory, or if the CPU declines a node too.
fn compute_declined(part: Graph, cpu: &mut Cpu) -> Result<()> {
    if let Some(tensor) = part.nodes().flat_map(|node| node.sources().chain([node])).find(is_out_of_reach) {
        return Err(format!("{tensor:?} is not in host memory").into());
    }
    if let Some(node) = part.nodes().find(|&node| !crate::cpu_supports(node)) {
        return Err(format!("it declines {} {node:?}, and no CPU backend takes that", node.op_name()).into());
    }
    // SAFETY: they are nodes of the graph that is being computed, in host memory, and the device is idle.
    unsafe { cpu.compute(&Vec::from_iter(part.nodes().map(|node| node.raw() as *const RawTensor))) }?;
    part.nodes().for_each(note_run_on_host);
    Ok(())
}

fn is_out_of_reach(tensor: &Tensor) -> bool {
    tensor.elements() > 0 && !tensor.is_host()
}
