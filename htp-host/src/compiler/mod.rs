//! The compiler: a [`Graph`] of ops in, a [`Program`] for the DSP out. Each has a printed form.
//!
//! `fuse` joins nodes by rule, and `planner` chooses each group's engine and tiles. Nothing here touches a device.

mod fuse;
mod graph;
mod group;
mod planner;
mod program;

pub use fuse::{Fusion, Fusions};
pub use graph::{Graph, Home, Input, Value};
pub use program::{Program, Step};

use crate::{Device, Refusal};
use planner::Planner;

impl Device {
    /// Works out how to compute a graph. It refuses just those that have an op which [`plan`](Self::plan) refuses.
    pub fn compile(&self, graph: &Graph, fusions: Fusions) -> Result<Program, Refusal> {
        let mut planner = Planner::new(self);
        let groups = fuse::run(graph, fusions, &mut planner);
        let steps = groups.into_iter().map(|group| Ok(Step::new(planner.plan(graph, &group)?, group)));
        Ok(Program::new(steps.collect::<Result<_, _>>()?))
    }
}
