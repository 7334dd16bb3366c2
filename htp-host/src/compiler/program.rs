//! The compiler's output.

use super::graph::{Input, Value, list};
use super::group::Group;
use crate::{Operand, Plan, Task};
use std::fmt;
use std::sync::Arc;

/// A compiled graph, which runs any number of times on the session whose [`Device`](crate::Device) compiled it.
#[derive(Clone, Debug)]
pub struct Program {
    steps: Vec<Step>,
}

/// Some nodes that the DSP computes together.
#[derive(Clone, Debug)]
pub struct Step {
    plan: Arc<Plan>,
    inputs: Vec<Input>,
    nodes: Vec<usize>,
    stored: Vec<(usize, Value)>,
}

impl Program {
    pub(super) fn new(steps: Vec<Step>) -> Self {
        Self { steps }
    }

    /// In the order in which they must run.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// A task for each step. `operands` has the memory of each value, by its [index](Value::index), and must overlap only where the
    /// homes do.
    ///
    /// # Panics
    /// If it is too short.
    pub fn tasks<'a>(&'a self, operands: &[Operand<'a>]) -> Vec<Task<'a>> {
        let task = |step: &'a Step| Task {
            plan: &step.plan,
            inputs: step.inputs.iter().map(|input| operands[input.value.index()].skip(input.skipped)).collect(),
            outputs: step.stored.iter().map(|(_, value)| operands[value.index()]).collect(),
        };
        self.steps.iter().map(task).collect()
    }
}

impl Step {
    pub(super) fn new(plan: Arc<Plan>, Group { inputs, nodes, stored, .. }: Group) -> Self {
        Self { plan, inputs, nodes, stored }
    }

    /// How it runs.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The numbers of its nodes, in their order.
    pub fn nodes(&self) -> &[usize] {
        &self.nodes
    }

    /// Those of them whose results reach their homes.
    pub fn stored_nodes(&self) -> impl Iterator<Item = usize> {
        self.stored.iter().map(|&(node, _)| node)
    }
}

/// A line for each step, such as `nodes 0, 1: %4 = Products(%0, %1, %3) on HVX in 12 KiB`.
impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.steps.iter().try_for_each(|Step { plan, inputs, nodes, stored }| {
            let outputs = list(stored.iter().map(|(_, value)| value));
            let name = plan.name.split(" of ").next().unwrap_or_default();
            let engine = if plan.uses_hmx() { "HMX" } else { "HVX" };
            let vtcm = plan.vtcm_bytes().div_ceil(1 << 10);
            writeln!(f, "nodes {}: {outputs} = {name}({}) on {engine} in {vtcm} KiB", list(nodes), list(inputs))
        })
    }
}
