//! One iteration of a loop, as instructions and the values between them.

mod recorder;
mod rematerialise;

pub use recorder::{claim, is_table_kept, keep_tables, maker, number_of_table, record};

use crate::packet::{Class, Usage};
use fastrpc_idl::VECTOR_BYTES;

/// An operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    /// The result of the node with this index, or one half of it if that is a pair of registers.
    Node(usize, Option<usize>),
    /// A vector with this word in every lane.
    Splat(u32),
    /// A vector with these halfwords over and over, each so many times in a row.
    Table([u16; 16], usize),
    /// One of [`Graph::tables`].
    Book(usize),
    /// A scalar register with this in it.
    Number(u32),
    /// One of a sweep's argument vectors.
    Argument(usize),
    /// One of the vectors that are carried from one iteration to the next, such as the sum for a row and a stripe.
    Accumulator(usize),
    /// What the instruction's own `.tmp` load brings.
    Tmp,
}

/// Where a node's result goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Home {
    /// It has none: it stores, or moves a pointer on.
    Nowhere,
    Vector,
    VectorPair,
    Scalar,
    ScalarPair,
    /// The register of its first operand, which nothing else may read.
    InPlace,
    /// The register of that [`Value::Accumulator`].
    Accumulator(usize),
}

impl Home {
    pub fn is_scalar(self) -> bool {
        matches!(self, Self::Scalar | Self::ScalarPair)
    }

    pub fn is_pair(self) -> bool {
        matches!(self, Self::VectorPair | Self::ScalarPair)
    }
}

/// An array that a loop reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Array {
    /// One of the stripes that are taken together.
    Weights(usize),
    /// One of the prepared rows of activations.
    Row(usize),
    /// The tiles that it makes for HMX.
    Output,
    /// One of a sweep's.
    Swept(usize),
    /// One of a sweep's, which has a pointer for each row of an iteration.
    Pitched(usize),
    /// The tables that it loads as it goes. They are the same in every iteration.
    Tables,
}

/// A register that points into an array. It stands so many bytes into an iteration's share, or so many rows if that is pitched.
pub type Pointer = (Array, usize);

/// An instruction.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    /// Assembly, with `{d}` for the result, `{0}` and so on for the operands, and `{p}` for the pointer. `{-0}` is the bare
    /// number of an operand's register, as the second name in a pair needs.
    pub text: String,
    pub class: Class,
    pub operands: Vec<Value>,
    pub home: Home,
    pub pointer: Option<Pointer>,
}

impl Node {
    /// What it takes of a packet, with its `.tmp` load or its constant extender if it has one.
    pub fn usage(&self) -> Usage {
        let extra = |has: bool, class: Class| if has { class.usage() } else { Usage::default() };
        self.class.usage()
            + extra(self.operands.contains(&Value::Tmp), Class::TmpLoad)
            + extra(self.text.contains("##"), Class::Scalar)
    }

    /// Packets from an operand's instruction to this one. With fewer, the thread would stall.
    pub fn latency(&self, operand: usize) -> usize {
        let is_added_to = operand == 0 && self.text.contains("+=");
        let is_read_late = is_added_to || matches!(self.class, Class::Alu | Class::Store);
        if is_read_late { 1 } else { 2 }
    }

    /// Each operand that another node makes, as its position and that node.
    pub fn inputs(&self) -> impl Iterator<Item = (usize, usize)> {
        self.operands.iter().enumerate().filter_map(|(position, operand)| match *operand {
            Value::Node(input, _) => Some((position, input)),
            _ => None,
        })
    }

    /// Whether it moves its pointer on as it loads or stores.
    fn post_increments(&self) -> bool {
        self.text.contains("++")
    }
}

/// An iteration's instructions. Operands come before their users, and the nodes that move the pointers on come last.
pub struct Graph {
    pub nodes: Vec<Node>,
    /// Each pointer, and the bytes of its array in an iteration.
    pub pointers: Vec<(Pointer, usize)>,
    /// The count of its [`Value::Accumulator`]s.
    pub accumulators: usize,
    /// Those of a code book, which are also what [`Array::Tables`] has.
    pub tables: Vec<[u8; VECTOR_BYTES]>,
}

impl Graph {
    /// Whether it has a pointer into such an array.
    pub fn accesses(&self, is_wanted: impl Fn(Array) -> bool) -> bool {
        self.pointers.iter().any(|&((array, _), _)| is_wanted(array))
    }
}

/// Whether an instruction can hold a number itself. A longer one takes a second slot, for a constant extender.
pub fn is_short(number: usize) -> bool {
    i16::try_from(number).is_ok()
}

/// A number in assembly.
fn immediate(number: usize) -> String {
    format!("{}{number}", if is_short(number) { "#" } else { "##" })
}
