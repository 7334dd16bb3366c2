//! Collects a thread's instructions as a kernel is traced, and makes a [`Graph`] of them.

use super::{Array, Graph, Home, Node, Value, immediate};
use crate::packet::Class;
use fastrpc_idl::VECTOR_BYTES;
use std::cell::RefCell;
use std::collections::HashMap;

#[derive(Default)]
struct Recording {
    nodes: Vec<Node>,
    /// The index of each node whose result a later one like it may share.
    shared: HashMap<Node, usize>,
    tables: Vec<[u8; VECTOR_BYTES]>,
    /// How many of the first of those stay in registers.
    kept_tables: usize,
}

// Symbolic vectors have operators, which leave no room to pass a recorder along.
thread_local!(static RECORDING: RefCell<Recording> = RefCell::default());

/// Adds an instruction to this thread's recording, and gives its result. If an equal one was recorded before, it gives that
/// one's result instead, unless `claim` has reserved that for being overwritten.
pub fn record(node: Node) -> Value {
    RECORDING.with_borrow_mut(|Recording { nodes, shared, .. }| {
        let index = *shared.entry(node.clone()).or_insert(nodes.len());
        if index == nodes.len() {
            nodes.push(node);
        }
        // `None` means the whole result, and not one half of a pair of registers.
        Value::Node(index, None)
    })
}

/// The index of a code book's table among the graph's. A table that is new is added to them.
pub fn number_of_table(table: &[u8; VECTOR_BYTES]) -> usize {
    RECORDING.with_borrow_mut(|Recording { tables, .. }| {
        tables.iter().position(|known| known == table).unwrap_or_else(|| {
            tables.push(*table);
            tables.len() - 1
        })
    })
}

/// Has the first `count` tables of this recording stay in registers.
pub fn keep_tables(count: usize) {
    RECORDING.with_borrow_mut(|recording| recording.kept_tables = count);
}

/// Whether the table with that number stays in a register.
pub fn is_table_kept(number: usize) -> bool {
    RECORDING.with_borrow(|recording| number < recording.kept_tables)
}

/// The instruction that made `value`, unless that is a constant or half of a pair.
pub fn maker(value: Value) -> Option<Node> {
    let Value::Node(index, None) = value else { return None };
    Some(RECORDING.with_borrow(|recording| recording.nodes[index].clone()))
}

/// Keeps later instructions from sharing the result of the one that made `value`, so that it may be overwritten.
pub fn claim(value: Value) {
    RECORDING.with_borrow_mut(|recording| recording.shared.retain(|_, index| value != Value::Node(*index, None)));
}

impl Graph {
    /// Ends this thread's recording, and makes a graph of the instructions that lead to a store or to one of so many
    /// `accumulators`.
    ///
    /// With `folds_loads`, a vector load that has one reader may join that reader's packet as a `.tmp` load, which takes no
    /// HVX unit. `stride` gives the bytes by which an array's pointers move on in each iteration, or 0 if no instruction is
    /// to be added for that.
    pub fn finish(accumulators: usize, folds_loads: bool, stride: impl Fn(Array) -> usize) -> Self {
        let Recording { mut nodes, tables, .. } = RECORDING.take();
        if folds_loads {
            fold_loads(&mut nodes);
        }
        let mut nodes = without_dead(nodes);

        // Every iteration reads the same tables, so their pointer stays where it is.
        let stride = |array| if array == Array::Tables { 0 } else { stride(array) };
        let used = nodes.iter().filter_map(|node| node.pointer);
        let mut pointers = Vec::from_iter(used.map(|pointer @ (array, _)| (pointer, stride(array))));
        pointers.sort_unstable();
        pointers.dedup();

        // Move each pointer on to the next iteration, unless an access does that.
        for &(pointer, bytes) in &pointers {
            let pointer = Some(pointer);
            if bytes > 0 && !nodes.iter().any(|node| node.pointer == pointer && node.post_increments()) {
                let text = format!("{{p}}=add({{p}},{})", immediate(bytes));
                nodes.push(Node { text, class: Class::Scalar, operands: vec![], home: Home::Nowhere, pointer });
            }
        }
        Self { nodes, pointers, accumulators, tables }
    }
}

/// For each node, how often it is read on the way to a store or an accumulator. A store or an accumulator itself counts as
/// read once, so 0 means that the node is dead.
fn count_readers(nodes: &[Node]) -> Vec<usize> {
    let ends = nodes.iter().map(|node| matches!(node.home, Home::Nowhere | Home::Accumulator(_)).into());
    let mut readers = Vec::from_iter(ends);
    // Operands come before their users, so going backwards a node's count is complete when it is reached.
    for (index, node) in nodes.iter().enumerate().rev() {
        if readers[index] > 0 {
            node.inputs().for_each(|(_, input)| readers[input] += 1);
        }
    }
    readers
}

/// Drops the nodes that lead to no store or accumulator, and numbers the others anew. Those two count as read, and so stay.
fn without_dead(nodes: Vec<Node>) -> Vec<Node> {
    let readers = count_readers(&nodes);
    let mut new_indices = vec![0; nodes.len()];
    let mut live = Vec::new();
    for (index, mut node) in nodes.into_iter().enumerate().filter(|(index, _)| readers[*index] > 0) {
        for operand in &mut node.operands {
            if let Value::Node(input, _) = operand {
                *input = new_indices[*input];
            }
        }
        new_indices[index] = live.len();
        live.push(node);
    }
    live
}

/// Turns vector loads that have one reader into `.tmp` loads in that reader's packet, which need no unit. A reader takes only the
/// last of its own, and any others stay plain loads. A folded load's node stays, but is then dead. Dead readers are skipped, but
/// not stores, which count as read. The reader takes over the load's `pointer`, the pinned register that its address comes from.
fn fold_loads(nodes: &mut [Node]) {
    let readers = count_readers(nodes);
    for index in (0..nodes.len()).filter(|&index| readers[index] > 0) {
        let is_own_load = |&(_, input): &(usize, usize)| nodes[input].class == Class::Load && readers[input] == 1;
        let Some((position, input)) = nodes[index].inputs().filter(is_own_load).last() else { continue };
        let load = nodes[input].clone();
        let reader = &mut nodes[index];

        // The load's address, if that is an operand, goes after the reader's own. Its result is the operand that it replaces.
        let load_text = load.text.replace("{0}", &format!("{{{}}}", reader.operands.len()));
        let load_text = load_text.replace("{d}", &format!("{{{position}}}.tmp"));
        reader.text = format!("{load_text}; {}", reader.text);
        reader.operands.extend(load.operands);
        reader.operands[position] = Value::Tmp;
        reader.pointer = load.pointer;
    }
}
