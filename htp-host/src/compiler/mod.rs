//! The compiler: a [`Graph`] of ops in, a [`Program`] for the DSP out. Each has a printed form. Nothing here touches a device.
//!
//! 1. `fuse` joins nodes into *groups* by rule, and `planner` chooses each group's engine.
//! 2. `sink` moves the making of queries to their attention.
//! 3. `tokens` and `flow` find how groups can be cut along their tokens, and which may be cut together.
//! 4. `partition` chooses *regions*: runs of groups that go through a chunk of tokens at a time, with the values between them in
//!    VTCM. It tries each run as a `region`, with a `map` of VTCM and its `cost`.
//! 5. `schedule` writes a region's steps, and `program` finds memory for the private values that pass between regions.

mod cost;
mod flow;
mod fuse;
mod graph;
mod group;
mod map;
mod outline;
mod partition;
mod place;
mod planner;
mod program;
mod region;
mod schedule;
mod sink;
mod tenants;
mod tokens;

pub use fuse::{Fusion, Fusions};
pub use graph::{Graph, Home, Input, Value};
pub use program::{BoundProgram, Part, Program, Step};

use crate::{Device, Refusal};
use flow::Flow;
use map::Map;
use outline::Outline;
use planner::Planner;
use region::Region;
use rustc_hash::FxHashSet;
use std::borrow::Cow;

impl Device {
    /// Works out how to compute a graph. It refuses just those that have an op which [`plan`](Self::plan) refuses.
    pub fn compile(&self, graph: &Graph, fusions: Fusions) -> Result<Program, Refusal> {
        // Several NPUs each compute some columns of an op, so none has a whole value to keep.
        let has_regions = fusions.contains(Fusion::Regions) && self.npus == 1;

        // Form the groups, in their final order, and plan each as if it ran alone. Only that can refuse the graph. The `late`
        // nodes make attention's queries, and `sink` moves them down to it, so that they need not wait in memory for all the
        // keys and values. That adds values, so only then is the graph copied. The `displaced` values are the results of what
        // has moved, whose homes may be in use at the new time.
        let mut planner = Planner::new(self);
        let late = if has_regions { sink::late_nodes(self, graph) } else { FxHashSet::default() };
        let mut groups = fuse::run(graph, fusions, &late, &mut planner)?;
        let mut graph = Cow::Borrowed(graph);
        let displaced =
            if late.is_empty() { FxHashSet::default() } else { sink::run(graph.to_mut(), &mut groups, &late) };
        let flow = Flow::new(self, &graph, groups, has_regions);

        // Cut the groups into runs, and write the steps of each. A run with a `choice` of chunk is to be a region.
        let mut steps = Vec::with_capacity(flow.groups.len());
        for piece in partition::run(self, &flow) {
            // The shares of VTCM that ops are left with are guesses. Where one proves too small, the groups run alone.
            let as_region = piece.choice.and_then(|choice| {
                let region = Region::new(&flow, piece.groups.clone());
                let map = Map::new(self, &flow, &region, choice)?;
                let scheduled = schedule::run(&mut planner, &flow, &region, &map).ok().flatten()?;
                let outline = Outline::new(&flow, &region, &map, piece.end);
                Some(Step::of_region(&flow, &region, scheduled, outline))
            });
            match as_region {
                Some(step) => steps.push(step),
                None => steps.extend(flow.groups[piece.groups].iter().map(Step::of_group)),
            }
        }
        Ok(Program::new(&graph, steps, &displaced))
    }
}
