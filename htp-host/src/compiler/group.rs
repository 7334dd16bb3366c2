//! Nodes that the DSP computes together.

use super::graph::{Graph, Home, Input, Node, Value};
use crate::{Finish, Op, Products, Tensor};

/// What the planner is asked for.
#[derive(Clone, PartialEq)]
pub(super) enum Work {
    Op(Op),
    Products(Products),
}

impl Work {
    /// In the order of its fields.
    pub fn inputs(&self) -> Vec<Tensor> {
        match self {
            Self::Op(op) => op.inputs(),
            Self::Products(products) => products.inputs(),
        }
    }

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

#[derive(Clone)]
pub(super) struct Group {
    pub work: Work,
    /// In the order of the work's fields.
    pub inputs: Vec<Input>,
    /// In their order.
    pub nodes: Vec<usize>,
    /// Those whose results are stored, in the order of the plan's outputs, and their values.
    pub stored: Vec<(usize, Value)>,
    /// The tensors of those.
    pub results: Vec<Tensor>,
}

impl Group {
    pub fn of_node(graph: &Graph, number: usize) -> Self {
        if let Some(product) = Product::of_node(graph, number) {
            return Product::join(graph, &[&product], Finish::Store, None);
        }
        let Node { op, inputs, output, result } = &graph.nodes[number];
        let (nodes, stored) = (vec![number], vec![(number, *output)]);
        Self { work: Work::Op(*op), inputs: inputs.clone(), nodes, stored, results: vec![*result] }
    }

    pub fn reads<'a>(&'a self, graph: &'a Graph) -> impl Iterator<Item = &'a Home> {
        self.inputs.iter().map(|input| graph.home(input.value))
    }

    pub fn writes<'a>(&'a self, graph: &'a Graph) -> impl Iterator<Item = &'a Home> {
        self.stored.iter().map(|&(_, value)| graph.home(value))
    }

    /// Whether the two give the same in either order: neither writes what the other uses.
    pub fn commutes_with(&self, other: &Self, graph: &Graph) -> bool {
        let disturbs = |writer: &Self, user: &Self| {
            writer
                .writes(graph)
                .any(|written| user.reads(graph).chain(user.writes(graph)).any(|used| used.overlaps(written)))
        };
        !disturbs(self, other) && !disturbs(other, self)
    }
}

/// A node that is one matrix product.
pub(super) struct Product {
    pub number: usize,
    pub alone: Products,
    pub weights: Input,
    /// The activations, and any ids.
    pub shared: Vec<Input>,
}

impl Product {
    pub fn of_node(graph: &Graph, number: usize) -> Option<Self> {
        let Node { op, inputs, .. } = &graph.nodes[number];
        let (weights, activations, ids, precise) = match *op {
            Op::MulMat { weights, activations, precise } => (weights, activations, None, precise),
            Op::MulMatId { weights, activations, ids, precise } => (weights, activations, Some(ids), precise),
            _ => return None,
        };
        let alone = Products { weights: vec![weights], activations, ids, finish: Finish::Store, precise };
        Some(Self { number, alone, weights: inputs[0], shared: inputs[1..].to_vec() })
    }

    /// Whether the two differ only in their weights, and those are of one type.
    pub fn is_sibling_of(&self, other: &Self) -> bool {
        let kind = |Products { weights, activations, ids, precise, .. }: &Products| {
            (weights[0].data_type, *activations, *ids, *precise)
        };
        self.shared == other.shared && kind(&self.alone) == kind(&other.alone)
    }

    /// Joins some siblings. With a `last` node, that finishes them and alone is stored; its `extra` input comes after theirs.
    pub fn join(graph: &Graph, members: &[&Self], finish: Finish, last: Option<(usize, Option<Input>)>) -> Group {
        let weights = members.iter().map(|member| member.alone.weights[0]).collect();
        let own = members.iter().map(|member| member.weights);
        let products = || members.iter().map(|member| member.number);
        let stored: Vec<_> = last.map_or_else(|| products().collect(), |(node, _)| vec![node]);
        let mut nodes = Vec::from_iter(products().chain(last.map(|(node, _)| node)));
        nodes.sort_unstable();
        Group {
            work: Work::Products(Products { weights, finish, ..members[0].alone }),
            inputs: own.chain(members[0].shared.iter().copied()).chain(last.and_then(|(_, extra)| extra)).collect(),
            nodes,
            results: stored.iter().map(|&node| graph.nodes[node].result).collect(),
            stored: stored.into_iter().map(|node| (node, graph.nodes[node].output)).collect(),
        }
    }
}
