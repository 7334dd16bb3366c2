//! The compiler's output.

use super::flow::{Flow, Stage};
use super::graph::{Graph, Input, Value, list};
use super::group::Few;
use super::outline::Outline;
use super::place::{self, Lifetime};
use super::region::Region;
use super::schedule::Scheduled;
use crate::{Buffer, Operand, Plan, TaskRef};
use fastrpc_idl::VECTOR_BYTES;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::{SmallVec, smallvec};
use std::fmt;
use std::sync::Arc;

/// A compiled graph, which runs any number of times on the session whose [`Device`](crate::Device) compiled it.
#[derive(Clone, Debug)]
pub struct Program {
    steps: Vec<Step>,
    /// The private values that are kept in its scratch, and where.
    moved: FxHashMap<Value, usize>,
    scratch_bytes: usize,
}

/// A [`Program`], with the memory that its steps read and write.
pub struct BoundProgram<'a> {
    program: &'a Program,
    /// For each step in turn, its inputs and then its outputs.
    operands: Vec<Operand<'a>>,
}

/// Some nodes that are one task: a node, a few that are fused, or a *region*, which keeps the values between its nodes in VTCM.
#[derive(Clone, Debug)]
pub struct Step {
    plan: Arc<Plan>,
    inputs: Few<Input>,
    outputs: Few<Value>,
    parts: SmallVec<[Part; 1]>,
    outline: Option<Box<Outline>>,
}

/// Some nodes of a step that are computed as one, and are timed together.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Part {
    /// Their numbers, in their order.
    pub nodes: Vec<usize>,
    /// Those of them that have results of their own.
    pub stored: Vec<usize>,
    /// Whether they multiply on HMX.
    pub uses_hmx: bool,
}

impl Program {
    /// Makes a program of some steps, each a group or a whole region, and lays out its scratch memory.
    ///
    /// ggml chose the homes for nodes that run one by one. A region, which is a step with an `outline`, writes its results at
    /// other times, and so do the makers of the `displaced` values, which have been moved. So if those are private, they go
    /// to the scratch.
    pub(super) fn new(graph: &Graph, steps: Vec<Step>, displaced: &FxHashSet<Value>) -> Self {
        // Each such value lives from the step that makes it to the last that reads it. The map has the index of its
        // lifetime.
        let mut values = FxHashMap::<Value, usize>::default();
        let mut lifetimes = Vec::<Lifetime>::new();
        for (at, step) in steps.iter().enumerate() {
            for &number in step.inputs.iter().filter_map(|input| values.get(&input.value)) {
                lifetimes[number].live.end = at + 1;
            }
            for (&value, result) in step.outputs.iter().zip(&step.plan.outputs) {
                if graph.is_private(value) && (step.outline.is_some() || displaced.contains(&value)) {
                    let size = result.extent().next_multiple_of(VECTOR_BYTES);
                    values.insert(value, lifetimes.len());
                    lifetimes.push(Lifetime { size, live: at..at + 1 });
                }
            }
        }
        let starts = place::in_order(&lifetimes);
        let moved = values.into_iter().map(|(value, number)| (value, starts[number])).collect();
        Self { steps, moved, scratch_bytes: place::extent(&lifetimes, &starts) }
    }

    /// Its steps, in the order in which they must run.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// The memory of its own that it needs while it runs. It is 0 if regions were not allowed.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    /// Whether every value that passes between its steps is in its home, and each step is one [`Part`]. Another backend could then
    /// take over a step.
    pub fn is_plain(&self) -> bool {
        self.moved.is_empty() && self.steps.iter().all(|step| step.outline.is_none())
    }

    /// Binds the program to memory.
    ///
    /// `operands` has the memory of each value, by its [index](Value::index), and must overlap only where the homes do.
    ///
    /// # Panics
    /// If `operands` is too short, or if there is no `scratch` though the program needs [some](Self::scratch_bytes).
    pub fn bind<'a>(&'a self, operands: &[Operand<'a>], scratch: Option<&'a Buffer>) -> BoundProgram<'a> {
        let find = |value: Value| match self.moved.get(&value) {
            Some(&start) => scratch.expect("the program needs scratch").flat(start),
            None => operands[value.index()],
        };
        let count = self.steps.iter().map(|step| step.inputs.len() + step.outputs.len()).sum();
        let mut found = Vec::with_capacity(count);
        for step in &self.steps {
            found.extend(step.inputs.iter().map(|input| find(input.value).skip(input.skipped)));
            found.extend(step.outputs.iter().map(|&value| find(value)));
        }
        BoundProgram { program: self, operands: found }
    }
}

impl<'a> BoundProgram<'a> {
    /// The program that was bound.
    pub fn program(&self) -> &'a Program {
        self.program
    }

    /// A task for each of the program's groups and regions, in order, to [run](crate::Session::run_borrowed) or to
    /// [submit](crate::Session::submit_borrowed).
    pub fn tasks(&self) -> Vec<TaskRef<'_>> {
        let mut rest = &self.operands[..];
        let mut take = |count: usize| rest.split_off(..count).expect("each operand is bound");
        let steps = self.program.steps.iter();
        steps
            .map(|step| TaskRef {
                plan: &step.plan,
                inputs: take(step.inputs.len()),
                outputs: take(step.outputs.len()),
            })
            .collect()
    }
}

impl Part {
    /// The part that a group's nodes make.
    fn of(Stage { group, .. }: &Stage) -> Self {
        let stored = group.stored.iter().map(|stored| stored.node).collect();
        Self { nodes: group.nodes.to_vec(), stored, uses_hmx: group.plan.uses_hmx() }
    }
}

impl Step {
    /// Makes the program's entry for a group that runs alone. It has one part, the nodes that are timed together, and no
    /// `outline`, which is what is printed of a region.
    pub(super) fn of_group(stage: &Stage) -> Self {
        let outputs = stage.group.stored.iter().map(|stored| stored.value).collect();
        Self {
            plan: stage.group.plan.clone(),
            inputs: stage.group.inputs.clone(),
            outputs,
            parts: smallvec![Part::of(stage)],
            outline: None,
        }
    }

    /// Makes the program's entry for a region, from its `scheduled` plan and the `outline` that is printed of it. Each of its
    /// groups is a part, which is timed on its own.
    pub(super) fn of_region(flow: &Flow, region: &Region, scheduled: Scheduled, outline: Outline) -> Self {
        let Scheduled { plan, inputs, outputs } = scheduled;
        let parts = flow.groups[region.groups.clone()].iter().map(Part::of).collect();
        Self {
            plan: Arc::new(plan),
            inputs: inputs.into(),
            outputs: outputs.into(),
            parts,
            outline: Some(Box::new(outline)),
        }
    }

    /// How it runs.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Its parts, of which there is one unless it is a region. A norm that products take in is a part with no time of
    /// its own.
    pub fn parts(&self) -> &[Part] {
        &self.parts
    }
}

/// A line for each step, such as `nodes 0, 1: %4 = Products(%0, %1, %3) on HVX in 12 KiB`. A region goes on with its own steps, and
/// with what lies where in VTCM.
impl fmt::Display for Program {
    /// Lists each step with its nodes. A region, which has an `outline`, prints that in place of an op.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.steps.iter().try_for_each(|Step { plan, inputs, outputs, parts, outline }| {
            write!(f, "nodes {}: ", list(parts.iter().flat_map(|part| &part.nodes)))?;
            if let Some(outline) = outline {
                return outline.fmt(f);
            }
            // A plan's name is its op, followed by its inputs.
            let name = plan.name.split(" of ").next().unwrap_or_default();
            let engine = if plan.uses_hmx() { "HMX" } else { "HVX" };
            let vtcm = plan.vtcm_bytes().div_ceil(1 << 10);
            writeln!(f, "{} = {name}({}) on {engine} in {vtcm} KiB", list(outputs), list(inputs))
        })
    }
}
