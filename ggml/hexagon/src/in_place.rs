//! Nodes that work in place, in the memory of their *root*.
//!
//! ggml's scheduler may give such a node to another backend than its root. It still takes a view of the result for the root's
//! backend's, and copies that before the split in which the node runs. Whatever reads the copy gets the old values. So this
//! backend asks for the nodes whose roots it expects to get, and mends the copies where it gets another.

use crate::device::Npu;
use ggml_backend::{Graph, Op, Result, Tensor};
use std::collections::HashSet;

/// Says whether this device is likely to compute a node's root. It gives `None` unless the node works in place in a result that
/// has no memory yet.
pub fn expects_root(npu: &Npu, node: Tensor) -> Option<bool> {
    let root = node.root();
    let is_undecided = root.id() != node.id() && root.op() != Op::NONE && root.buffer_name().is_none();
    // The scheduler gives an op to the backend that has its weights.
    let has_its_weights = || root.sources().all(|source| !source.is_weight() || npu.holds(source));
    is_undecided.then(|| has_its_weights() && npu.takes(root).is_ok())
}

/// A source that is the scheduler's copy of a view, which has changed since the copy was made.
pub struct StaleCopy {
    /// The number of the node that reads it.
    pub reader: usize,
    /// Which of that node's sources it is.
    pub source: usize,
    /// Its original's number among the graph's views.
    pub view: usize,
}

/// Finds the stale copies that `nodes` read, in their order.
///
/// ggml's scheduler copies a view of another backend's tensor to this device before any of the nodes runs. The copy is stale if
/// an earlier one of them then writes to that tensor in place. It fails if it cannot tell which view is the original.
pub fn stale_copies(npu: &Npu, graph: Graph, nodes: &[Tensor]) -> Result<Vec<StaleCopy>> {
    // The tensors of other backends that the nodes so far have written to.
    let mut changed_roots = HashSet::new();
    let mut found = Vec::new();
    for (reader, &node) in nodes.iter().enumerate() {
        let sources = (0..Tensor::MAX_SOURCES).filter_map(|source| Some((source, node.src(source)?)));
        for (source, copy) in sources.filter(|_| !changed_roots.is_empty()) {
            let originals = Vec::from_iter(graph.views().enumerate().filter(|&(_, view)| is_copy(npu, copy, view)));
            let Some(&(view, original)) = originals.iter().find(|(_, view)| changed_roots.contains(&view.root().id()))
            else {
                continue;
            };
            // Views of one layout and name cannot be told apart, which matters only if they show different bytes.
            if originals.iter().any(|(_, other)| other.data() != original.data()) {
                let cause = "an op has changed another backend's tensor in place, and several views could be";
                return Err(format!("{cause} the original of {copy:?}; give them names with ggml_set_name").into());
            }
            found.push(StaleCopy { reader, source, view });
        }
        if !npu.holds(node) {
            changed_roots.insert(node.root().id());
        }
    }
    Ok(found)
}

/// Whether `copy` looks like the copy that ggml's scheduler has made of `view`, another backend's tensor, for this device.
///
/// A copy has no link to its original. It has its layout, and the name `BACKEND#NAME#NUMBER`, as far as there is room for that.
fn is_copy(npu: &Npu, copy: Tensor, view: Tensor) -> bool {
    let layout = |tensor: Tensor| (tensor.ty(), tensor.ne(), tensor.nb());
    // A copy is no op's result, and only another backend's tensor is copied.
    if copy.op() != Op::NONE || layout(copy) != layout(view) || npu.holds(view) {
        return false;
    }
    let name = copy.name();
    let expected = format!("{}#{}#", npu.name, view.name());
    name.starts_with(&expected) || (copy.has_longest_name() && expected.starts_with(&*name))
}
