//! Views of ggml's graphs.

use crate::Tensor;
use crate::abi::{RawGraph, RawTensor};
use crate::ggml::ggml;
use std::ops::Range;

/// The part of a graph that ggml hands to one backend.
#[derive(Clone, Copy)]
pub struct Graph<'a> {
    raw: *const RawGraph,
    nodes: &'a [*mut RawTensor],
}

impl<'a> Graph<'a> {
    /// # Safety
    /// The graph and its tensors must stay valid for `'a`.
    pub(crate) unsafe fn from_raw(raw: *mut RawGraph) -> Self {
        // SAFETY: the caller's promise.
        let nodes = unsafe {
            match (ggml().ggml_graph_n_nodes)(raw) {
                ..=0 => &[],
                count => std::slice::from_raw_parts((ggml().ggml_graph_nodes)(raw), count as usize),
            }
        };
        Self { raw, nodes }
    }

    /// All its nodes, views included.
    pub(crate) fn all(self) -> impl Iterator<Item = Tensor<'a>> {
        // SAFETY: `from_raw` covers the nodes.
        self.nodes.iter().map(|&node| unsafe { Tensor::from_raw(node) })
    }

    /// Some of [`all`](Self::all) its nodes.
    pub(crate) fn part(self, range: Range<usize>) -> Self {
        Self { nodes: &self.nodes[range], ..self }
    }

    /// The nodes that have something to compute, in order. Those on a branch that was not selected are left out.
    pub fn nodes(self) -> impl Iterator<Item = Tensor<'a>> {
        self.all().filter(|&node| node.has_work())
    }

    /// The nodes that only give another view of a tensor, in order.
    pub fn views(self) -> impl Iterator<Item = Tensor<'a>> {
        self.all().filter(|&node| node.is_noop())
    }

    /// How many nodes of the whole graph name a tensor as a source, views included, unless the program reads it too or ggml does
    /// not say.
    pub fn readers(self, tensor: Tensor) -> Option<usize> {
        let is_counted = ggml().structs.counts_uses && !tensor.is_output();
        // SAFETY: the graph is valid, and the probe has passed.
        is_counted.then(|| unsafe { use_count(self.raw, tensor.raw()) })??.try_into().ok()
    }

    /// Whether just one node of the whole graph reads a tensor, and the program does not. Then it need not be stored.
    pub fn is_private(self, tensor: Tensor) -> bool {
        tensor.root().id() == tensor.id() && self.readers(tensor) == Some(1)
    }
}

/// ggml counts uses in a hash table of addresses, with linear probing.
///
/// # Safety
/// The graph must be valid, and have the layout of [`RawGraph`].
pub(crate) unsafe fn use_count(graph: *const RawGraph, tensor: *const RawTensor) -> Option<i32> {
    /// The hash leaves out the bits that alignment makes zero.
    const ALIGNMENT_BITS: u32 = 4;
    // SAFETY: the table has a bit, a key and a count for each slot. Keys are read only where the bit is set.
    unsafe {
        let RawGraph { use_counts, slots, occupied, keys, .. } = *graph;
        let size = if use_counts.is_null() { 0 } else { slots };
        let probed = (0..size).map(|step| ((tensor.addr() >> ALIGNMENT_BITS) + step) % size);
        let mut taken = probed.take_while(|slot| *occupied.add(slot / 32) >> (slot % 32) & 1 != 0);
        taken.find(|&slot| *keys.add(slot) == tensor).map(|slot| *use_counts.add(slot))
    }
}
