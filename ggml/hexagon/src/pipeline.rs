//! A split by layers as a pipeline, in which each device works on another batch of tokens.
//!
//! ggml's scheduler then keeps several copies of each device's inputs, and an event for each says when it may be written again.

use crate::buffer::locate;
use crate::device::Npu;
use ggml_backend::{Event, Result, Tensor};
use htp_host::{Collective, Mark};
use std::collections::HashMap;
use std::sync::Arc;

/// A stream's part in a pipeline.
#[derive(Default)]
pub struct Pipeline {
    /// Its own device, and all whose results have come to it. It is empty until the stream has recorded an event or been sent a result.
    devices: Vec<Arc<Npu>>,
    /// For the copies from each device, by its name.
    collectives: HashMap<String, Collective>,
}

/// What a device had been given when the event was recorded.
#[derive(Default)]
pub struct Recorded(pub Option<(Arc<Npu>, Mark)>);

impl Event for Recorded {
    fn wait(&mut self) -> Result<()> {
        if let Some((_, mark)) = self.0.take() {
            mark.wait();
        }
        Ok(())
    }
}

impl Pipeline {
    pub fn devices(&self) -> &[Arc<Npu>] {
        &self.devices
    }

    pub fn add(&mut self, npu: &Arc<Npu>) {
        if !self.devices.iter().any(|known| Arc::ptr_eq(known, npu)) {
            self.devices.push(npu.clone());
        }
    }

    /// Has two devices copy the tensor `from` to `to` once both are ready, and says whether they will. They will if they are
    /// different devices, and each tensor is in its device's own memory and is neither a weight nor host memory.
    ///
    /// `earlier` is the pipeline of the source's stream, whose devices this one then depends on too.
    pub fn copy(&mut self, earlier: &Self, [(source, from), (target, to)]: [(&Arc<Npu>, Tensor); 2]) -> Result<bool> {
        let is_flat = |npu: &Npu, tensor: Tensor| npu.holds(tensor) && !tensor.is_weight() && !tensor.is_host();
        if Arc::ptr_eq(source, target) || !is_flat(source, from) || !is_flat(target, to) {
            return Ok(false);
        }
        earlier.devices.iter().chain([target]).for_each(|npu| self.add(npu));
        let places = [locate(from)?, locate(to)?];
        let ends = [(&source.session, places[0].operand()), (&target.session, places[1].operand())];
        self.collectives.entry(source.name.clone()).or_default().copy(ends, from.nbytes())?;
        target.count(|totals| totals.device_copies += 1);
        Ok(true)
    }
}

/// Whether the program may touch what these nodes use without asking the device: an output, or host memory that may change.
pub fn is_exposed(nodes: &[Tensor]) -> bool {
    // llama.cpp leaves an empty output in the graph of a batch that has none.
    let is_output = |node: &Tensor| node.is_output() && node.elements() > 0;
    let mut used = nodes.iter().flat_map(|&node| node.sources().chain([node]));
    nodes.iter().any(is_output) || used.any(|tensor| tensor.is_host() && !tensor.is_weight())
}
