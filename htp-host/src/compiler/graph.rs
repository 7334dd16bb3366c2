//! The compiler's input.

use super::group::Few;
use crate::{Op, Tensor};
use smallvec::SmallVec;
use std::fmt;
use std::ops::Range;

/// Ops in the order in which they would run one by one, and the memory that they use.
///
/// Values may share memory, as views of one another or one after the other. The program gives the results of that order.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub(super) values: Vec<Definition>,
    pub(super) nodes: Vec<Node>,
}

/// An input of a graph, or the result of one of its nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(usize);

/// Where a value is kept. The compiler asks only which homes overlap; the memory itself is given when a program runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Home {
    /// Any number that tells its buffer from the others.
    pub buffer: usize,
    /// Its bytes there.
    pub bytes: Range<usize>,
}

/// What a node reads: a value, from so many bytes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Input {
    /// The value.
    pub value: Value,
    /// The bytes before the op's tensor.
    pub skipped: usize,
}

/// What the graph knows of a value.
#[derive(Clone, Debug)]
pub(super) struct Definition {
    pub home: Home,
    /// Whether only the nodes that name it read it; see [`Graph::make_private`].
    pub is_private: bool,
    /// The node whose result it is.
    pub maker: Option<usize>,
    /// The nodes that name it, once for each time.
    pub readers: SmallVec<[usize; 2]>,
}

/// One op of the graph.
#[derive(Clone, Debug)]
pub(super) struct Node {
    pub op: Op,
    pub inputs: Few<Input>,
    /// The type, shape and strides of its `output`.
    pub result: Tensor,
    pub output: Value,
}

impl Value {
    /// Values are numbered from 0, in the order in which they were made.
    pub fn index(self) -> usize {
        self.0
    }
}

impl From<Value> for Input {
    fn from(value: Value) -> Self {
        Self { value, skipped: 0 }
    }
}

impl Home {
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.buffer == other.buffer && self.bytes.start < other.bytes.end && other.bytes.start < self.bytes.end
    }
}

impl Graph {
    /// Adds a value that no node makes. A node that reads it gets whatever its home holds at that time.
    pub fn input(&mut self, home: Home) -> Value {
        self.values.push(Definition { home, is_private: false, maker: None, readers: SmallVec::new() });
        Value(self.values.len() - 1)
    }

    /// Appends a node, with its `inputs` in the order of the op's fields. Nodes are numbered from 0.
    ///
    /// # Panics
    /// If the op has another count of inputs, or one is not of this graph.
    pub fn add(&mut self, op: Op, inputs: impl IntoIterator<Item: Into<Input>>, result: Tensor, home: Home) -> Value {
        let inputs = Few::from_iter(inputs.into_iter().map(Into::into));
        assert_eq!(inputs.len(), op.inputs().len(), "the inputs of {}", op.name());
        for input in &inputs {
            self.values[input.value.0].readers.push(self.nodes.len());
        }
        let output = self.input(home);
        self.values[output.0].maker = Some(self.nodes.len());
        self.nodes.push(Node { op, inputs, result, output });
        output
    }

    /// Promises that nothing reads a result but the nodes that name it. It then need not be stored, or may be
    /// stored elsewhere than in its home.
    ///
    /// This does nothing to the result of [`Op::SetRows`], whose other rows are those that its home already holds.
    pub fn make_private(&mut self, value: Value) {
        let keeps_other_rows = self.maker(value).is_some_and(|node| matches!(self.nodes[node].op, Op::SetRows { .. }));
        self.values[value.0].is_private = !keeps_other_rows;
    }

    pub(super) fn home(&self, value: Value) -> &Home {
        &self.values[value.0].home
    }

    pub(super) fn is_private(&self, value: Value) -> bool {
        self.values[value.0].is_private
    }

    pub(super) fn maker(&self, value: Value) -> Option<usize> {
        self.values[value.0].maker
    }

    /// The node that reads a private value, if no other does, and that one only once.
    pub(super) fn sole_reader(&self, value: Value) -> Option<usize> {
        match &self.values[value.0] {
            Definition { is_private: true, readers, .. } if readers.len() == 1 => Some(readers[0]),
            _ => None,
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.skipped == 0 { self.value.fmt(f) } else { write!(f, "{}+{}", self.value, self.skipped) }
    }
}

/// Joins some things with commas.
pub(super) fn list(items: impl IntoIterator<Item: ToString>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ")
}

/// A line for each node, such as `0: %2 = MulMat(%0, %1): f32[64, 1, 1, 1], private`.
impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (number, Node { op, inputs, result, output }) in self.nodes.iter().enumerate() {
            let privacy = if self.is_private(*output) { ", private" } else { "" };
            writeln!(f, "{number}: {output} = {}({}): {result}{privacy}", op.name(), list(inputs))?;
        }
        Ok(())
    }
}
