//! Schedules: which of a graph's nodes the DSP computes, by which programs, and which are left to the CPU's code.
//!
//! A schedule is kept for as long as its graph comes back unchanged.

use crate::compiled::Compiled;
use crate::device::Npu;
use crate::in_place::{StaleCopy, stale_copies};
use ggml_backend::{Graph, Result, Tensor};
use std::collections::HashMap;
use std::ops::Range;

/// Most schedules that are kept. A model that shares its layers with the CPU has a graph or two for each.
const MAX_SCHEDULES: usize = 512;

/// One entry of a schedule.
pub enum Piece {
    /// Consecutive nodes. The program numbers them from the first.
    Dsp { nodes: Range<usize>, compiled: Box<Compiled> },
    /// A node that the DSP declines.
    Cpu(usize),
    /// A copy of the scheduler's, which must be made again before it is read.
    Refresh(StaleCopy),
}

impl Piece {
    pub fn scratch_bytes(&self) -> usize {
        match self {
            Self::Dsp { compiled, .. } => compiled.program.scratch_bytes(),
            Self::Cpu(_) | Self::Refresh(_) => 0,
        }
    }
}

struct Schedule {
    /// That of the graph that it was made for.
    signature: Vec<usize>,
    pieces: Vec<Piece>,
}

/// The schedules of one stream, by the address of each graph's first node.
#[derive(Default)]
pub struct Schedules(HashMap<usize, Schedule>);

impl Schedules {
    /// Compiles a graph's `nodes` into a schedule, unless the one that is kept under their first node was made for a graph just
    /// like this. There must be some nodes.
    pub fn update(&mut self, npu: &Npu, graph: Graph, nodes: &[Tensor]) -> Result<()> {
        let key = nodes[0].id();
        let signature = signature(graph, nodes);
        if self.0.get(&key).is_some_and(|kept| kept.signature == signature) {
            return Ok(());
        }
        // No record of their use is kept, so all go. Those that are still needed are made again.
        if self.0.len() == MAX_SCHEDULES {
            self.0.clear();
        }
        self.0.insert(key, Schedule { signature, pieces: cut(npu, graph, nodes)? });
        npu.count(|totals| totals.planned_graphs += 1);
        Ok(())
    }

    /// The schedule for the nodes of the last [`update`](Self::update).
    pub fn of(&self, nodes: &[Tensor]) -> &[Piece] {
        &self.0[&nodes[0].id()].pieces
    }
}

/// Cuts a graph's `nodes` into a schedule: programs for the DSP, and what the host does between them.
///
/// Most graphs are one program. Others are cut at the nodes that the DSP declines, which the CPU computes. They are also cut
/// where a node reads a stale copy: one that ggml's scheduler made of a tensor that has since been changed in place, and that
/// must be made again. It fails at a node that the CPU's code cannot compute either.
fn cut(npu: &Npu, graph: Graph, nodes: &[Tensor]) -> Result<Vec<Piece>> {
    let for_dsp = |range: Range<usize>| {
        Compiled::new(npu, graph, &nodes[range.clone()])
            .map(|compiled| Piece::Dsp { nodes: range, compiled: compiled.into() })
    };
    // A copy goes stale only through a node that writes in another backend's memory. Such a node does not compile, so a graph
    // that compiles whole has none.
    if let Ok(whole) = for_dsp(0..nodes.len()) {
        return Ok(vec![whole]);
    }

    // A run of nodes for the DSP ends before each that reads a stale copy, and before each that it declines.
    let mut stale = stale_copies(npu, graph, nodes)?.into_iter().peekable();
    let mut pieces = Vec::new();
    let mut start = 0;
    for (at, &node) in nodes.iter().enumerate() {
        while let Some(copy) = stale.next_if(|copy| copy.reader == at) {
            pieces.extend([for_dsp(start..at)?, Piece::Refresh(copy)]);
            start = at;
        }
        let Err(why) = npu.reaches(node).and_then(|()| npu.takes(node)) else { continue };
        if !ggml_backend::cpu_supports(node) {
            return Err(format!("it was given {} {node:?}, which it declines: {why}", node.op_name()).into());
        }
        pieces.extend([for_dsp(start..at)?, Piece::Cpu(at)]);
        start = at + 1;
    }
    pieces.push(for_dsp(start..nodes.len())?);
    Ok(pieces)
}

/// Lists, as numbers, all that compiling a graph depends on. Graphs with equal lists can share one compiled schedule.
fn signature(graph: Graph, nodes: &[Tensor]) -> Vec<usize> {
    /// In place of a source's number, it marks the node's own result.
    const RESULT: usize = usize::MAX;
    // The counts of readers decide which results are private. `usize::MAX` stands for an output, or a count that is unknown.
    let readers = |tensor: Tensor| graph.readers(tensor).unwrap_or(usize::MAX);
    let mut words = Vec::from_iter(graph.views().flat_map(|view| [view.id(), view.root().id(), readers(view)]));
    for &node in nodes {
        words.extend([node.raw().op as usize, readers(node)]);
        words.extend(node.op_params().iter().map(|&word| word as usize));
        let sources = (0..Tensor::MAX_SOURCES).filter_map(|index| Some((index, node.src(index)?)));
        for (index, tensor) in sources.chain([(RESULT, node)]) {
            words.extend([index, tensor.id(), tensor.data().addr(), tensor.ty().0 as usize, tensor.is_weight().into()]);
            words.extend(tensor.ne().into_iter().chain(tensor.nb()));
        }
    }
    words
}
