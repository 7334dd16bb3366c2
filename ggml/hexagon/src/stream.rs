//! Computes graphs. A schedule is kept for as long as its graph comes back unchanged.

use crate::buffer::{operand, session_of};
use crate::device::Npu;
use crate::fusion::{Item, Place, schedule};
use crate::verbose;
use ggml_backend::{Backend, Graph, Result, Tensor};
use htp_host::{Plan, Report, Session, Task};
use std::collections::HashMap;
use std::sync::Arc;

/// Most schedules that are kept. A model that shares its layers with the CPU has a graph or two for each.
const MAX_SCHEDULES: usize = 512;

/// A graph runs on the session that owns its buffers, so a stream outlives the loss of one.
pub struct Stream {
    npu: Arc<Npu>,
    /// By the address of the graph's first node, with the graph's signature.
    schedules: HashMap<usize, (Vec<usize>, Vec<Item>)>,
    /// The session that has work of this stream's under way.
    busy: Option<Arc<Session>>,
}

/// All that a schedule depends on.
fn signature(session: &Session, graph: Graph, nodes: &[Tensor]) -> Vec<usize> {
    let device = session.device();
    let mut words = vec![device.vtcm_bytes, device.hvx_threads as usize, device.hmx.into()];
    for &node in nodes {
        words.extend([node.op().0 as usize, graph.is_private(node).into()]);
        words.extend(node.op_params().iter().map(|&word| word as usize));
        let sources = (0..node.raw().src.len()).filter_map(|index| Some((index, node.src(index)?)));
        for (index, tensor) in sources.chain([(usize::MAX, node)]) {
            words.extend([index, tensor.id(), tensor.data().addr(), tensor.ty().0 as usize]);
            words.extend(tensor.ne().into_iter().chain(tensor.nb()));
        }
    }
    words
}

fn engine(plan: &Plan) -> &'static str {
    if plan.uses_hmx() { "hmx" } else { "hvx" }
}

impl Stream {
    pub fn new(npu: Arc<Npu>) -> Self {
        Self { npu, schedules: HashMap::new(), busy: None }
    }

    fn record(&self, report: &Report) {
        self.npu.count(|totals| {
            totals.batches += report.batches as u64;
            totals.hmx_ops += report.hmx_ops as u64;
            totals.repacked_bytes += report.repacked_bytes as u64;
        });
    }
}

impl Backend for Stream {
    fn compute(&mut self, graph: Graph) -> Result<()> {
        let nodes: Vec<_> = graph.nodes().collect();
        let Some(&first) = nodes.first() else { return Ok(()) };
        let session = session_of(first)?;
        if self.busy.as_ref().is_some_and(|busy| !Arc::ptr_eq(busy, session)) {
            self.synchronize()?;
        }
        let (key, signature, settings) = (first.id(), signature(session, graph, &nodes), &self.npu.settings);
        if self.schedules.get(&key).is_none_or(|(known, _)| *known != signature) {
            if self.schedules.len() == MAX_SCHEDULES {
                self.schedules.clear();
            }
            self.schedules.insert(key, (signature, schedule(*session.device(), settings, graph, &nodes)?));
            self.npu.count(|totals| totals.planned_graphs += 1);
        }
        let (items, mut tasks) = (&self.schedules[&key].1, Vec::new());
        let operands = |places: &[Place]| {
            places.iter().map(|place| operand(place.tensor(&nodes), place.skipped)).collect::<Result<_>>()
        };
        for Item { plan, inputs, outputs, nodes: members } in items {
            for &member in members.iter().filter(|_| settings.verbose) {
                verbose::op(settings.name, "execute-op", nodes[member], engine(plan));
            }
            tasks.push(Task { plan, inputs: operands(inputs)?, outputs: operands(outputs)? });
        }
        self.npu.count(|totals| totals.fused_nodes += (nodes.len() - items.len()) as u64);

        if self.npu.is_profiled() {
            let report = session.run(&tasks)?;
            let task =
                |task: usize| (items[task].nodes.iter().map(|&node| nodes[node]).collect(), engine(&items[task].plan));
            verbose::profile(settings.name, &report, task);
            self.record(&report);
            return Ok(());
        }
        self.busy = Some(session.clone());
        let sent = session.submit(&tasks);
        // The CPU uses host buffers in place, so nothing could make it wait.
        if sent.is_err() || nodes.iter().flat_map(|&node| node.sources().chain([node])).any(Tensor::is_host) {
            self.synchronize()?;
        }
        Ok(sent?)
    }

    fn synchronize(&mut self) -> Result<()> {
        if let Some(session) = self.busy.take() {
            self.record(&session.wait()?);
        }
        Ok(())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Err(error) = self.synchronize() {
            log::error!("{error}");
        }
    }
}
