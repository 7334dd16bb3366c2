//! Consecutive nodes of ggml's, as a graph of the compiler's and then as its program.

use crate::buffer::{Location, locate};
use crate::device::Npu;
use crate::node::{self, Translated};
use ggml_backend::{Graph, Refusal, Result, Tensor};
use htp_host::{Home, Input, Program, Value};
use std::collections::HashMap;

/// A tensor by its place in the graph: a node by its number, or one of its sources.
#[derive(Clone, Copy)]
struct Place {
    node: usize,
    source: Option<usize>,
}

pub struct Compiled {
    pub program: Program,
    /// The tensor of each value.
    places: Vec<Place>,
}

fn home(tensor: Tensor) -> Home {
    // A weight's tiles may be longer than its bytes, but nothing is written among weights.
    let start = tensor.data().addr();
    Home { buffer: tensor.buffer_id(), bytes: start..start + tensor.nbytes() }
}

impl Compiled {
    /// Fails if any of the nodes is declined.
    pub fn new(npu: &Npu, whole: Graph, nodes: &[Tensor]) -> Result<Self, Refusal> {
        let mut graph = htp_host::Graph::default();
        let mut values = HashMap::<usize, Value>::new();
        let (mut places, mut all_inputs) = (Vec::new(), Vec::new());
        for (number, &node) in nodes.iter().enumerate() {
            npu.reaches(node)?;
            npu.settings.admit(node)?;
            let Translated { op, inputs, result } = node::translate(node)?;
            let mut read = Vec::new();
            for &node::Input { source, skipped } in &inputs {
                let tensor = node.src(source).ok_or("an input is missing")?;
                let value = *values.entry(tensor.id()).or_insert_with(|| {
                    places.push(Place { node: number, source: Some(source) });
                    graph.input(home(tensor))
                });
                // Its one reader is then this node, and not a view that others may read.
                if whole.is_private(tensor) {
                    graph.make_private(value);
                }
                read.push(Input { value, skipped });
            }
            places.push(Place { node: number, source: None });
            values.insert(node.id(), graph.add(op, read, result, home(node)));
            all_inputs.push(inputs);
        }

        let program =
            npu.session.device().compile(&graph, npu.settings.fusions).map_err(|refusal| refusal.to_string())?;
        for step in program.steps() {
            if let &[number] = step.nodes() {
                node::check_tiles(nodes[number], &all_inputs[number], step.plan())?;
            }
        }
        Ok(Self { program, places })
    }

    /// Where each value is now. The nodes must be those that were compiled, or just like them.
    pub fn locate(&self, nodes: &[Tensor]) -> Result<Vec<Location>> {
        let find = |&Place { node, source }: &Place| {
            locate(source.map_or(Some(nodes[node]), |source| nodes[node].src(source)).ok_or("the graph has changed")?)
        };
        self.places.iter().map(find).collect()
    }
}
