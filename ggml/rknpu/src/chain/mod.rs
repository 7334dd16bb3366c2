//! A *chain*: consecutive nodes that work token by token, computed as one [pipeline](rknpu_host::Device::pipeline).
//!
//! Products that share an input are a *stage*, and all that lies between two stages is a *pass*. A pass takes one token at a
//! time through all its ops, so a value that only its own pass reads never reaches ggml's memory.

mod op;
mod program;
mod rope;

pub use op::RowOp;
pub use rope::Angles;

use crate::Npu;
use crate::buffer::Resident;
use crate::grid::span;
use crate::product::MulMat;
use ggml_backend::{Graph, Result, Tensor};
use op::{Function, Rows};
use program::Program;
use std::collections::HashMap;
use std::ops::Range;

/// The most products in a stage.
pub const MAX_SHARING: usize = 8;
/// The most nodes in a chain. A layer has about 25.
const MAX_NODES: usize = 64;
/// A wider product, such as an output head, is better cut by columns, which a batch does.
const MAX_COLUMNS: usize = 1 << 15;

/// Who reads the values of a graph.
pub struct Readers<'a> {
    graph: Graph<'a>,
    /// By their root's id.
    views: HashMap<usize, Vec<Tensor<'a>>>,
    last: Option<Tensor<'a>>,
}

impl<'a> Readers<'a> {
    pub fn new(graph: Graph<'a>) -> Self {
        let mut views = HashMap::<_, Vec<_>>::new();
        graph.views().for_each(|view| views.entry(view.root().id()).or_default().push(view));
        Self { graph, views, last: graph.nodes().last() }
    }

    /// How often the ops of the whole graph name a value, or a view of it, as a source. It gives `None` if the application
    /// may read it too, or ggml does not say.
    fn count(&self, value: Tensor) -> Option<usize> {
        // An application's callback gets a graph's last node, and may look at its sources.
        if self.last?.sources().any(|source| source.root().id() == value.id()) {
            return None;
        }
        let views = self.views.get(&value.id()).map_or(&[][..], Vec::as_slice);
        // A tensor that no op reads is there for the application. So is one marked as an output, for which the graph gives no
        // count. ggml counts each view as a reader of what it was made from, so 1 is taken off for each.
        let readers = |tensor: Tensor| self.graph.readers(tensor).filter(|&count| count > 0);
        views.iter().try_fold(readers(value)?, |sum, &view| Some(sum + readers(view)? - 1))
    }
}

#[derive(Clone, Copy)]
enum Action<'a> {
    /// Gives the next stage its input, which ends the pass.
    Feed(Rows<'a>),
    /// Takes the result of one of the last stage's products.
    Read {
        product: usize,
        result: Rows<'a>,
    },
    Apply(RowOp<'a>),
}

/// One action of a pass.
struct Step<'a> {
    action: Action<'a>,
    /// The number of its node.
    node: usize,
    pass: usize,
    /// How often ops of its own pass name its value.
    local_reads: usize,
    /// Whether its value may be [counts](MulMat::minds_counts).
    may_be_counts: bool,
}

/// Products that share their input.
struct Stage<'a> {
    input: Tensor<'a>,
    weights: Vec<Resident>,
}

struct Chain<'a> {
    tokens: usize,
    /// How many of the graph's nodes it covers.
    nodes: usize,
    steps: Vec<Step<'a>>,
    stages: Vec<Stage<'a>>,
    /// The step that computes each value, by its id.
    values: HashMap<usize, usize>,
    /// What has been written other than as a value of its own.
    overwritten: Vec<Range<usize>>,
}

impl<'a> Chain<'a> {
    /// The longest chain that `nodes` start with: consecutive products, and ops that work on each token by itself, which
    /// can run as one pipeline. It may be empty. All nodes before them must have been computed.
    fn new(nodes: &[Tensor<'a>]) -> Result<Self> {
        // The first node sets the number of tokens, which all others must have. A product has one for each row of A.
        let of_row_op = |_| RowOp::alone(nodes[0]).map_or(0, |(tokens, _)| tokens);
        let tokens = MulMat::of(nodes[0]).map_or_else(of_row_op, |product| product.batch().1);
        let mut chain = Self {
            tokens,
            nodes: 0,
            steps: Vec::new(),
            stages: Vec::new(),
            values: HashMap::new(),
            overwritten: Vec::new(),
        };
        for &node in nodes {
            let is_added = match MulMat::of(node) {
                Ok(product) => chain.add_product(product)?,
                Err(_) => RowOp::of(node, tokens).is_some_and(|op| chain.add_row_op(op)),
            };
            if !is_added {
                break;
            }
            chain.nodes += 1;
        }
        Ok(chain)
    }

    /// The step that computes a tensor, or what it is a view of.
    fn step_of(&self, tensor: Tensor) -> Option<usize> {
        self.values.get(&tensor.root().id()).copied()
    }

    /// The same if that step is in a given pass.
    fn step_in(&self, pass: usize, tensor: Tensor) -> Option<usize> {
        self.step_of(tensor).filter(|&step| self.steps[step].pass == pass)
    }

    fn is_overwritten(&self, tensor: Tensor) -> bool {
        let span = span(tensor);
        self.overwritten.iter().any(|other| span.start < other.end && other.start < span.end)
    }

    /// Whether the current pass can read an operand token by token. It can if the operand is complete before the pass. If the
    /// pass itself computes it, each token's part must lie within that token's own row of the value.
    fn can_read(&self, rows: Rows) -> bool {
        let root = Rows::of(rows.tensor.root(), self.tokens);
        let is_within = |root: Rows| {
            (self.tokens == 1 || rows.pitch == root.width) && program::start_in_root(rows) + rows.width <= root.width
        };
        self.step_in(self.stages.len(), rows.tensor).is_none() || root.is_some_and(is_within)
    }

    /// Counts a read of a value, if its own pass makes it.
    fn note_read(&mut self, pass: usize, tensor: Tensor) {
        if let Some(step) = self.step_in(pass, tensor) {
            self.steps[step].local_reads += 1;
        }
    }

    /// Adds a step to the current pass. `value` is the tensor that it computes, if that has memory of its own.
    /// `may_be_counts` says whether that may hold only whole multiples of 1/256, which a graph may expect to stay exact.
    fn push(&mut self, action: Action<'a>, value: Option<Tensor>, may_be_counts: bool) {
        self.values.extend(value.map(|value| (value.id(), self.steps.len())));
        self.steps.push(Step { action, node: self.nodes, pass: self.stages.len(), local_reads: 0, may_be_counts });
    }

    /// Adds a product to the chain, and says whether it could. Products that share an input are a stage, so it joins the
    /// last stage or starts a new one. Before each stage the host makes a pass over the tokens.
    ///
    /// It cannot be added if its weights are not quantised and its activations may be counts: whole multiples of 1/256,
    /// such as indices, whose sums a graph may expect to be exact. The CPU must multiply those.
    fn add_product(&mut self, product: MulMat<'a>) -> Result<bool> {
        let MulMat { a, b, c } = product;
        // Each token must have just one row of A, and one of the result.
        let rows = |tensor: Tensor<'a>| Rows::of(tensor, self.tokens).filter(|rows| rows.width == tensor.ne()[0]);
        let (Some(input), Some(result)) = (rows(a), rows(c)) else { return Ok(false) };

        // It needs resident weights, and operands that are complete when its stage starts. The `owner` is our buffer, if the
        // weights lie in one and can be resident.
        let is_shared =
            self.stages.last().is_some_and(|last| last.input.id() == a.id() && last.weights.len() < MAX_SHARING);
        let suits = product.owner().is_some() && !product.has_experts() && result.width <= MAX_COLUMNS;
        let is_ready = self.step_of(b).is_none()
            && !self.is_overwritten(a)
            && !self.is_overwritten(b)
            && (is_shared || self.can_read(input));
        if !suits || !is_ready {
            return Ok(false);
        }
        // Counts can be looked for only in what has been computed.
        let has_counts = match self.step_of(a) {
            Some(step) => self.steps[step].may_be_counts && product.minds_counts(),
            None => product.multiplies_counts()?,
        };
        let Some(weights) = (if has_counts { None } else { product.resident()? }) else { return Ok(false) };

        // A new input ends the current pass, and the next one starts by reading the sums. The two steps pass `false` for
        // `may_be_counts`, as feeding computes no value, and sums are not taken for counts.
        if !is_shared {
            self.push(Action::Feed(input), None, false);
            self.stages.push(Stage { input: a, weights: Vec::new() });
        }
        let stage = self.stages.len() - 1;
        // A stage has the number of the pass that feeds it.
        self.note_read(stage, a);
        self.push(Action::Read { product: self.stages[stage].weights.len(), result }, Some(c), false);
        self.stages[stage].weights.push(weights);
        Ok(true)
    }

    /// Adds an op that works on each token by itself to the current pass, which is the host's work after the chain's last
    /// products so far. It says whether it could.
    fn add_row_op(&mut self, op: RowOp<'a>) -> bool {
        // A scatter, or an op that was built to work in place, changes a tensor that others may know by another name.
        let is_own_value = op.node.root().id() == op.node.id();
        // Its `tables`, the sources of which any token may read any part, must not come from this chain. No source may lie
        // where the chain has written in place, and it may not itself write in one of the chain's values.
        let is_ready = op.token_operands().all(|rows| self.can_read(rows))
            && op.tables().all(|table| self.step_of(table).is_none())
            && !op.node.sources().any(|source| self.is_overwritten(source))
            && (is_own_value || self.step_of(op.node).is_none());
        if !is_ready {
            return false;
        }

        // Track whether its value may be counts: whole multiples of 1/256, which a later product must keep exact. They can
        // come only from counts, by ops that may keep them whole. A source from outside the chain may hold them.
        let is_exact = matches!(
            op.function,
            Function::Add | Function::Multiply | Function::Scale { .. } | Function::Gather { .. }
        );
        let may_be_counts =
            op.node.sources().all(|source| self.step_of(source).is_none_or(|step| self.steps[step].may_be_counts));
        op.node.sources().for_each(|source| self.note_read(self.stages.len(), source));
        self.push(Action::Apply(op), is_own_value.then_some(op.node), is_exact && may_be_counts);
        self.overwritten.extend((!is_own_value).then(|| span(op.node)));
        true
    }
}

/// Computes the chain that `nodes` start with, and gives the number of its nodes. With 0, nothing has been computed. A
/// chain is consecutive products, and ops that work on each token by itself, which run as one pipeline.
///
/// `readers` tells which values must be stored, and `angles` keeps RoPE's tables. If the NPU is short of memory, the CPU
/// computes those nodes.
pub fn compute(npu: &Npu, nodes: &[Tensor], readers: &Readers, angles: &mut Angles) -> Result<usize> {
    let mut len = nodes.len().min(MAX_NODES);
    while len > 0 {
        let chain = Chain::new(&nodes[..len])?;
        let program = Program::new(&chain, readers, angles)?;

        // Where one token's writes would spoil another's reads, try again with a chain that ends before that node.
        match program.first_clash() {
            Some(node) => len = node,
            None if chain.nodes == 0 => break,
            None => return npu.or_on_cpu(program.run(npu, &chain), &nodes[..chain.nodes]).map(|()| chain.nodes),
        }
    }
    Ok(0)
}
