//! Compiles consecutive nodes of a ggml graph: first into an [`htp_host::Graph`], and from that into a [`Program`].

use crate::buffer::{Location, locate};
use crate::device::Npu;
use crate::node::{self, Translated};
use crate::privacy::private_results;
use ggml_backend::{Graph, Op, Refusal, Result, Tensor};
use htp_host::{Fusion, Fusions, Home, Input, Program, Value};
use std::cell::OnceCell;
use std::collections::HashMap;

/// A tensor by its place in the graph: a node by its number, or one of its sources.
#[derive(Clone, Copy)]
struct Place {
    node: usize,
    source: Option<usize>,
}

/// The program for some nodes. It holds no tensors, so it also serves a later graph that is just like theirs.
pub struct Compiled {
    pub program: Program,
    graph: htp_host::Graph,
    /// The program without regions, once that has been needed.
    plain: OnceCell<Program>,
    /// The tensor of each value.
    places: Vec<Place>,
}

/// The bytes that ggml has given a tensor, from which the compiler tells what overlaps.
fn home(tensor: Tensor) -> Home {
    // A weight's tiles may be longer than its bytes, but nothing is written among weights.
    let start = tensor.data().addr();
    Home { buffer: tensor.buffer_id(), bytes: start..start + tensor.nbytes() }
}

/// Declines a node that reads or writes quantised weights in a way that does not suit how they are stored. `inputs` are those
/// that `node::translate` gave for it. Only a node that has such weights, and is no product, is planned again for this.
fn check_tiled_operands(npu: &Npu, node: Tensor, inputs: &[node::Input]) -> Result<(), Refusal> {
    // Products take their weights in tiles, and nothing else of theirs can be quantised.
    let is_product = matches!(node.op(), Op::MUL_MAT | Op::MUL_MAT_ID);
    // A type is quantised if its blocks have more than one element. Weights in host memory count too, though they are flat.
    let is_tiled = |tensor: Tensor| tensor.ty().block_len() > 1 && tensor.is_weight();
    if is_product || !node.sources().chain([node]).any(is_tiled) {
        return Ok(());
    }
    let Translated { op, result, .. } = node::translate(node)?;
    let plan = npu.session.device().plan(&op, &result).map_err(|refusal| refusal.to_string())?;
    node::check_tiles(node, inputs, &plan)
}

impl Compiled {
    /// Compiles `nodes`, which are consecutive in the graph `whole`, into a program for the DSP. It fails if any of them is
    /// declined.
    ///
    /// For each value, `places` notes which node's result or source it is, so that a later graph just like this one can reuse
    /// the program.
    pub fn new(npu: &Npu, whole: Graph, nodes: &[Tensor]) -> Result<Self, Refusal> {
        let mut graph = htp_host::Graph::default();
        let mut values = HashMap::<usize, Value>::new();
        let mut places = Vec::new();
        let mut all_inputs = Vec::new();
        let private = private_results(whole, nodes);
        for (number, &node) in nodes.iter().enumerate() {
            npu.reaches(node)?;
            npu.settings.admit(node)?;
            let Translated { op, inputs, result } = node::translate(node)?;

            // A source that is not itself one of these nodes becomes an input of the graph, the first time that it is read. That
            // includes a view of a node's result, unless that result is private.
            let mut read = Vec::new();
            for &node::Input { source, skipped } in &inputs {
                let tensor = node.src(source).ok_or("an input is missing")?;
                // All who read a private result name the one value, whichever view they see it through. The view's offset is
                // then added to `skipped`, the bytes before the first that is read.
                let is_private = private.contains(&tensor.root().id());
                let (tensor, skipped) =
                    if is_private { (tensor.root(), tensor.view_offset() + skipped) } else { (tensor, skipped) };
                let value = *values.entry(tensor.id()).or_insert_with(|| {
                    places.push(Place { node: number, source: Some(source) });
                    graph.input(home(tensor))
                });
                read.push(Input { value, skipped });
            }

            // The result is the graph's next value, and so has the next place.
            places.push(Place { node: number, source: None });
            let value = graph.add(op, read, result, home(node));
            if private.contains(&node.id()) {
                graph.make_private(value);
            }
            values.insert(node.id(), value);
            all_inputs.push(inputs);
        }

        let program =
            npu.session.device().compile(&graph, npu.settings.fusions).map_err(|refusal| refusal.to_string())?;
        if npu.settings.verbose {
            program.to_string().lines().for_each(|line| log::debug!("{} program {line}", npu.name));
        }
        for (&node, inputs) in nodes.iter().zip(&all_inputs) {
            check_tiled_operands(npu, node, inputs)?;
        }
        // `plain`, the same program without regions, is compiled from `graph` only if it is needed.
        Ok(Self { program, graph, plain: OnceCell::new(), places })
    }

    /// Gives the program without regions, whose steps the CPU can take over one by one. It is compiled when it is first needed.
    pub fn plain(&self, npu: &Npu) -> Result<&Program> {
        if self.program.is_plain() {
            return Ok(&self.program);
        }
        if let Some(plain) = self.plain.get() {
            return Ok(plain);
        }
        let fusions = Fusions(npu.settings.fusions.0 & !(Fusion::Regions as u32));
        let plain = npu.session.device().compile(&self.graph, fusions)?;
        Ok(self.plain.get_or_init(|| plain))
    }

    /// Finds where each value is now, in the order of the graph's values. Each was noted as a node's result, or as one of its
    /// sources. The nodes must be those that were compiled, or just like them.
    pub fn locate(&self, nodes: &[Tensor]) -> Result<Vec<Location>> {
        let find = |&Place { node, source }: &Place| {
            let tensor = match source {
                Some(source) => nodes[node].src(source).ok_or("the graph has changed")?,
                None => nodes[node],
            };
            locate(tensor)
        };
        self.places.iter().map(find).collect()
    }
}
