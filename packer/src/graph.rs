//! One pass of a loop as instructions and the values between them, and what each instruction needs of a packet.

use std::cell::RefCell;
use std::collections::HashMap;

// The four HVX units, and the one vector load that a packet may have.
const SHIFT: u8 = 1;
const PERMUTE: u8 = 2;
const FIRST: u8 = 4;
const SECOND: u8 = 8;
const LOAD: u8 = 16;

/// The resources of an instruction, from section "HVX resources" of Qualcomm's manual.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    Scalar,
    ScalarLoad,
    Load,
    Store,
    Alu,
    Shift,
    Permute,
    ShiftAndPermute,
    Multiplier,
    Multipliers,
}

impl Class {
    pub const ALL: [Self; 10] = {
        use Class::*;
        [Scalar, ScalarLoad, Load, Store, Alu, Shift, Permute, ShiftAndPermute, Multiplier, Multipliers]
    };

    /// The slots that can issue it, as a mask, and the sets of units that would do.
    pub fn needs(self) -> (u8, &'static [u8]) {
        const ANY: &[u8] = &[SHIFT, PERMUTE, FIRST, SECOND];
        match self {
            Self::Scalar => (15, &[0]),
            Self::ScalarLoad => (3, &[0]),
            Self::Load => (3, &[LOAD | SHIFT, LOAD | PERMUTE, LOAD | FIRST, LOAD | SECOND]),
            Self::Store => (1, ANY),
            Self::Alu => (15, ANY),
            Self::Shift => (15, &[SHIFT]),
            Self::Permute => (15, &[PERMUTE]),
            Self::ShiftAndPermute => (15, &[SHIFT | PERMUTE]),
            Self::Multiplier => (12, &[FIRST, SECOND]),
            Self::Multipliers => (12, &[FIRST | SECOND]),
        }
    }
}

/// An operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    /// The result of a node, or one half of it.
    Node(usize, Option<usize>),
    /// A vector with this word in every lane.
    Splat(u32),
    /// A vector with these halfwords, so many apart.
    Table([u16; 16], usize),
    /// A scalar register with this in it.
    Number(u32),
    /// A row's running total.
    Total(usize),
}

/// Where a node's result goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Home {
    Nowhere,
    Vector,
    VectorPair,
    Scalar,
    ScalarPair,
    /// The register of its first operand, which nothing else may read.
    InPlace,
    Total(usize),
}

/// Memory that a loop walks through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Stream {
    Weights,
    Row(usize),
    Output,
}

/// A register that walks through a stream. It stands so many bytes into the step.
pub type Pointer = (Stream, usize);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    /// Assembly, with `{d}` for the result, `{0}` and so on for the operands, and `{p}` for the pointer.
    pub text: String,
    pub class: Class,
    pub operands: Vec<Value>,
    pub home: Home,
    pub pointer: Option<Pointer>,
}

impl Node {
    /// Packets from an operand's instruction to this one. With fewer, the thread would stall.
    pub fn latency(&self, operand: usize) -> usize {
        let is_late = matches!(self.class, Class::Alu | Class::Store) || (operand == 0 && self.text.contains("+="));
        if is_late { 1 } else { 2 }
    }

    /// Each operand that another node makes, as its position and that node.
    pub fn inputs(&self) -> impl Iterator<Item = (usize, usize)> {
        let node = |(position, value): (usize, &Value)| {
            if let Value::Node(node, _) = *value { Some((position, node)) } else { None }
        };
        self.operands.iter().enumerate().filter_map(node)
    }
}

/// Operands come before their users. The nodes that move the pointers on come last.
#[derive(Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    /// Each pointer, and the bytes of its stream in a step.
    pub pointers: Vec<(Pointer, usize)>,
    pub rows: usize,
}

thread_local!(static RECORDED: RefCell<(Vec<Node>, HashMap<Node, usize>)> = RefCell::default());

/// Records an instruction, unless there is one like it.
pub fn record(node: Node) -> Value {
    RECORDED.with_borrow_mut(|(nodes, known)| {
        let index = *known.entry(node.clone()).or_insert(nodes.len());
        nodes.extend((index == nodes.len()).then_some(node));
        Value::Node(index, None)
    })
}

impl Graph {
    /// Takes what has been recorded and leads to a store or a total.
    pub fn finish(rows: usize, step_bytes: impl Fn(Stream) -> usize) -> Self {
        let (all, _) = RECORDED.take();
        let mut needed = Vec::from_iter(all.iter().map(|node| matches!(node.home, Home::Nowhere | Home::Total(_))));
        for (index, node) in all.iter().enumerate().rev() {
            node.inputs().for_each(|(_, input)| needed[input] |= needed[index]);
        }
        let (mut graph, mut numbers) = (Self { rows, ..Self::default() }, vec![0; all.len()]);
        for (index, mut node) in all.into_iter().enumerate().filter(|(index, _)| needed[*index]) {
            for operand in &mut node.operands {
                if let Value::Node(input, _) = operand {
                    *input = numbers[*input];
                }
            }
            numbers[index] = graph.nodes.len();
            graph.pointers.extend(node.pointer.map(|pointer| (pointer, step_bytes(pointer.0))));
            graph.nodes.push(node);
        }
        graph.pointers.sort_unstable();
        graph.pointers.dedup();
        for &(pointer, bytes) in &graph.pointers {
            let text = format!("{{p}}=add({{p}},#{bytes})");
            graph.nodes.push(Node {
                text,
                class: Class::Scalar,
                operands: vec![],
                home: Home::Nowhere,
                pointer: Some(pointer),
            });
        }
        graph
    }
}
