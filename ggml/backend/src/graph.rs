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
    /// Wraps a graph of ggml's.
    ///
    /// # Safety
    /// 1. The graph and its tensors must stay valid for `'a`.
    pub(crate) unsafe fn from_raw(raw: *mut RawGraph) -> Self {
        // SAFETY: obligation 1.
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

    /// The graph of a range of its nodes, which are numbered as in [`all`](Self::all).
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

    /// Counts the nodes of the whole graph that name a tensor as a source, views included. It gives `None` if the program reads
    /// the tensor too, or ggml does not say.
    pub fn readers(self, tensor: Tensor) -> Option<usize> {
        if !ggml().structs.counts_uses || tensor.is_output() {
            return None;
        }
        // SAFETY: (1) `from_raw` has the graph valid, and (2) `counts_uses` says that the probe has found this layout.
        let count = unsafe { use_count(self.raw, tensor.raw()) }?;
        count.try_into().ok()
    }

    /// Whether just one node of the whole graph reads a tensor, and the program does not. Then it need not be stored.
    pub fn is_private(self, tensor: Tensor) -> bool {
        tensor.root().id() == tensor.id() && self.readers(tensor) == Some(1)
    }
}

/// Looks up how often a graph uses a tensor. ggml keeps that in a hash table of addresses, with linear probing. It gives
/// `None` if the graph has no counts, or the tensor is not in the table.
///
/// # Safety
/// 1. The graph must be valid.
/// 2. It must have the layout of [`RawGraph`].
pub(crate) unsafe fn use_count(graph: *const RawGraph, tensor: *const RawTensor) -> Option<i32> {
    /// The hash leaves out the bits that alignment makes zero.
    const ALIGNMENT_BITS: u32 = 4;
    /// The bits in each word of the set of occupied slots.
    const WORD_BITS: usize = 32;
    // SAFETY: obligations 1 and 2.
    let &RawGraph { use_counts, slots, occupied, keys, .. } = unsafe { &*graph };
    if use_counts.is_null() {
        return None;
    }
    let hash = tensor.addr() >> ALIGNMENT_BITS;
    for step in 0..slots {
        let slot = (hash + step) % slots;
        // SAFETY: the table has a bit, a key and a count for each slot. A key is read only where the bit is set.
        unsafe {
            let is_occupied = (*occupied.add(slot / WORD_BITS) >> (slot % WORD_BITS)) & 1 != 0;
            if !is_occupied {
                return None;
            }
            if *keys.add(slot) == tensor {
                return Some(*use_counts.add(slot));
            }
        }
    }
    None
}
