//! Nodes that the DSP computes together.

use super::graph::{Graph, Home, Input, Node, Value};
use super::planner::Planner;
use crate::{Finish, Op, Plan, Products, Refusal, Tensor};
use smallvec::{SmallVec, smallvec};
use std::rc::Rc;
use std::sync::Arc;

/// A list that is nearly always short, and then needs no allocation.
pub(super) type Few<T> = SmallVec<[T; 4]>;

/// What the planner is asked for.
#[derive(Clone, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "most are ops, which patterns look into")]
pub(super) enum Work {
    Op(Op),
    Products(Products),
}

impl Work {
    /// The tensors that it reads, in the order of its fields.
    pub fn inputs_mut(&mut self) -> Vec<&mut Tensor> {
        match self {
            Self::Op(op) => op.inputs_mut(),
            Self::Products(products) => products.inputs_mut(),
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Op(op) => op.name(),
            Self::Products(_) => "Products",
        }
    }
}

/// One node, or a few that are fused, with its plan for when it runs alone.
#[derive(Clone)]
pub(super) struct Group {
    /// Like groups share this and their plan, which keeps a long graph in the host's caches.
    pub work: Rc<Work>,
    pub plan: Arc<Plan>,
    /// What it reads, in the order of the work's fields.
    pub inputs: Few<Input>,
    /// The numbers of its nodes, from the least up.
    pub nodes: Few<usize>,
    /// The results that it writes, in the order of the plan's outputs.
    pub stored: Few<Stored>,
}

/// A result that a group writes. Those between its own nodes never exist.
#[derive(Clone, Copy)]
pub(super) struct Stored {
    pub node: usize,
    pub value: Value,
}

impl Group {
    /// Plans some work, which computes these `nodes` of the graph and writes the results of those that are `stored`.
    pub fn new(
        graph: &Graph,
        planner: &mut Planner,
        work: &Work,
        inputs: Few<Input>,
        nodes: Few<usize>,
        stored: &[usize],
    ) -> Result<Self, Refusal> {
        let results = Few::from_iter(stored.iter().map(|&node| graph.nodes[node].result));
        let (work, plan) = planner.plan_alone(work, &results)?;
        let stored = stored.iter().map(|&node| Stored { node, value: graph.nodes[node].output }).collect();
        Ok(Self { work, plan, inputs, nodes, stored })
    }

    /// Makes a group of one node. A matrix product becomes [`Work::Products`], as fused ones do.
    pub fn of_node(graph: &Graph, planner: &mut Planner, number: usize) -> Result<Self, Refusal> {
        if let Some(product) = Product::of_node(graph, number) {
            return Product::join(graph, planner, &[product], Finish::Store, None);
        }
        let Node { op, inputs, .. } = &graph.nodes[number];
        Self::new(graph, planner, &Work::Op(*op), Few::from_slice(inputs), smallvec![number], &[number])
    }

    /// The tensor of each input.
    pub fn tensors(&self) -> &[Tensor] {
        &self.plan.inputs
    }

    /// The tensor of each result that it stores.
    pub fn results(&self) -> &[Tensor] {
        &self.plan.outputs
    }

    /// The homes of its inputs.
    pub fn reads<'a>(&'a self, graph: &'a Graph) -> impl Iterator<Item = &'a Home> {
        self.inputs.iter().map(|input| graph.home(input.value))
    }

    /// The homes of the results that it stores.
    pub fn writes<'a>(&'a self, graph: &'a Graph) -> impl Iterator<Item = &'a Home> {
        self.stored.iter().map(|stored| graph.home(stored.value))
    }
}

/// A node that is one matrix product.
#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    pub number: usize,
    /// Its weights, its activations, and any ids.
    inputs: &'a [Input],
    weights: &'a Tensor,
    activations: &'a Tensor,
    pub ids: Option<&'a Tensor>,
    precise: bool,
}

impl<'a> Product<'a> {
    /// Gives the node of that number as a product, or `None` if it is another op.
    pub fn of_node(graph: &'a Graph, number: usize) -> Option<Self> {
        let Node { op, inputs, .. } = &graph.nodes[number];
        let (weights, activations, ids, &precise) = match op {
            Op::MulMat { weights, activations, precise } => (weights, activations, None, precise),
            Op::MulMatId { weights, activations, ids, precise } => (weights, activations, Some(ids), precise),
            _ => return None,
        };
        Some(Self { number, inputs, weights, activations, ids, precise })
    }

    /// The inputs that it may share with another product: the activations, and any ids.
    pub fn shared(&self) -> &'a [Input] {
        &self.inputs[1..]
    }

    /// Whether the two products differ only in their weights, and those are of one type. Such *siblings* can be one step.
    pub fn is_sibling_of(&self, other: &Self) -> bool {
        let kind = |product: &Self| (product.weights.data_type, product.activations, product.ids, product.precise);
        self.shared() == other.shared() && kind(self) == kind(other)
    }

    /// Makes one group of products that share their activations. Without `last`, it stores the result of each.
    ///
    /// `last` is the number of the node that does what `finish` says, a gate or an addition, with the addend if there is one.
    /// Only that node's result is then stored.
    pub fn join(
        graph: &Graph,
        planner: &mut Planner,
        members: &[Self],
        finish: Finish,
        last: Option<(usize, Option<Input>)>,
    ) -> Result<Group, Refusal> {
        let last_node = last.map(|(node, _)| node);
        let last_input = last.and_then(|(_, input)| input);
        let Self { activations, ids, precise, .. } = members[0];
        let weights = members.iter().map(|member| *member.weights).collect();
        let work = Work::Products(Products { weights, activations: *activations, ids: ids.copied(), finish, precise });

        // The inputs are in the order of the work's fields: each member's weights, what they share, and any addend.
        let mut inputs = Few::from_iter(members.iter().map(|member| member.inputs[0]));
        inputs.extend_from_slice(members[0].shared());
        inputs.extend(last_input);

        let mut nodes = Few::from_iter(members.iter().map(|member| member.number));
        let stored = last_node.map_or_else(|| nodes.clone(), |node| smallvec![node]);
        nodes.extend(last_node);
        nodes.sort_unstable();
        Group::new(graph, planner, &work, inputs, nodes, &stored)
    }
}
