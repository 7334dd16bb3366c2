//! Cuts a graph into calls of `rknpu-host`.

use crate::Npu;
use crate::attention::{Caches, Flash};
use crate::chain::{self, Angles, Readers};
use crate::product::{self, MulMat};
use ggml_backend::{Backend, Graph, Op, Result, Tensor};
use std::sync::Arc;

/// One of ggml's backends, and what it keeps from graph to graph.
pub struct Stream {
    npu: Arc<Npu>,
    caches: Caches,
    angles: Angles,
}

impl Stream {
    pub fn new(npu: Arc<Npu>) -> Self {
        Self { npu, caches: Caches::default(), angles: Angles::default() }
    }

    /// Computes the first of `nodes`, with as many more as can run in the same call, and gives their number, which is at
    /// least 1. `readers` tells which values are read later, and so must be stored.
    fn advance(&mut self, nodes: &[Tensor], readers: &Readers) -> Result<usize> {
        let npu = &*self.npu;
        let node = nodes[0];
        let refused = |reason| format!("{node:?}: {reason}");
        match node.op() {
            Op::FLASH_ATTN_EXT => return self.caches.attend(npu, Flash::of(node).map_err(refused)?).map(|()| 1),
            Op::MUL_MAT_ID => return npu.multiply_by_experts(MulMat::of(node).map_err(refused)?).map(|()| 1),
            _ => {}
        }

        // A chain, which runs products and the ops between them as one pipeline, is best. It is not tried if there are more
        // independent products than it lets share one input.
        let products = product::independent(nodes);
        if products.len() <= chain::MAX_SHARING {
            let count = chain::compute(npu, nodes, readers, &mut self.angles)?;
            if count > 0 {
                return Ok(count);
            }
        }

        // What no chain takes is a batch of products, or else the CPU's.
        if products.is_empty() {
            npu.on_cpu(&[node]).map(|()| 1)
        } else {
            npu.multiply(&products).map(|()| products.len())
        }
    }
}

impl Backend for Stream {
    /// Computes a graph's nodes in order, several at a time where they can share a call of the NPU.
    fn compute(&mut self, graph: Graph) -> Result<()> {
        let nodes = Vec::from_iter(graph.nodes());
        let readers = Readers::new(graph);
        let mut done = 0;
        while done < nodes.len() {
            done += self.advance(&nodes[done..], &readers)?;
        }
        Ok(())
    }
}

impl Npu {
    /// Computes on the CPU some nodes that ggml has given to this backend.
    pub(crate) fn on_cpu(&self, nodes: &[Tensor]) -> Result<()> {
        let is_out_of_reach = |tensor: &Tensor| tensor.data().is_null() || !(tensor.is_host() || tensor.is_repacked());
        if let Some(tensor) = nodes.iter().flat_map(|&node| node.sources().chain([node])).find(is_out_of_reach) {
            return Err(format!("{tensor:?} is not in host memory").into());
        }
        // SAFETY: they are the next nodes of the graph that is being computed, and the CPU can reach all their tensors.
        unsafe { ggml_backend::compute_in_place(nodes, self.settings.options.threads) }
    }

    /// Has the CPU compute `nodes` if `outcome` says that the NPU found no memory for them, and so has left their operands as
    /// they were. Any other outcome is passed on.
    pub(crate) fn or_on_cpu(&self, outcome: Result<()>, nodes: &[Tensor]) -> Result<()> {
        outcome.or_else(|failure| self.tolerate_shortage(failure).and_then(|()| self.on_cpu(nodes)))
    }
}
