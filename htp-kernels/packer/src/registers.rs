//! Gives each value a register. Nothing is ever copied or spilled: a schedule that would need it is rejected.

use crate::graph::{Graph, Home, Node, Pointer, Value};
use std::collections::HashSet;

const VECTOR_REGISTERS: usize = 32;
/// Scalar registers in the order in which they are pinned. Some instructions reach only the first eight. Those from 8 to 14 hold
/// the arguments, and those from 16 to 27 have to be saved.
const SCALARS: [usize; 22] = [0, 1, 2, 3, 4, 5, 6, 7, 15, 28, 27, 26, 25, 24, 23, 22, 21, 20, 19, 18, 17, 16];
/// Those of the arguments that the loop's set-up is done with.
const FREED_ARGUMENTS: [usize; 2] = [8, 9];
/// A pair starts at an even register.
const EVEN_REGISTERS: u32 = 0x5555_5555;

/// What keeps its register through the whole loop, each with that register.
#[derive(Clone)]
pub struct Pinned {
    /// The accumulators in their order, and then the constants.
    pub vectors: Vec<(Value, usize)>,
    pub numbers: Vec<(u32, usize)>,
    pub pointers: Vec<(Pointer, usize)>,
}

/// The registers of a whole loop.
#[derive(Clone)]
pub struct Registers {
    pub pinned: Pinned,
    /// For each node, the register of its result, or the lower one of a pair.
    pub results: Vec<usize>,
}

impl Pinned {
    /// Gives each of a graph's accumulators, constants, arguments and pointers a register of its own for the whole loop, which is
    /// to *pin* it. Vectors get the highest registers. All `.tmp` loads, which are `Value::Tmp`, share one.
    pub fn of(graph: &Graph) -> Self {
        let mut vectors = Vec::from_iter((0..graph.accumulators).map(Value::Accumulator));
        let mut numbers = Vec::new();
        // Third operands come first, since a scalar there must be in one of the first eight registers.
        let at_position = |position: usize| graph.nodes.iter().filter_map(move |node| node.operands.get(position));
        for &operand in [2, 1, 0].into_iter().flat_map(at_position) {
            match operand {
                Value::Node(..) | Value::Accumulator(_) => {}
                Value::Number(number) => push_if_new(&mut numbers, number),
                Value::Splat(_) | Value::Table(..) | Value::Book(_) | Value::Argument(_) | Value::Tmp => {
                    push_if_new(&mut vectors, operand)
                }
            }
        }
        let mut scalars = SCALARS.into_iter();
        let mut next_scalar = || scalars.next().expect("a loop has too many numbers and pointers");
        Self {
            vectors: vectors.into_iter().zip((0..VECTOR_REGISTERS).rev()).collect(),
            numbers: numbers.into_iter().map(|number| (number, next_scalar())).collect(),
            pointers: graph.pointers.iter().map(|&(pointer, _)| (pointer, next_scalar())).collect(),
        }
    }

    /// Whether there are enough scalar registers for [`of`](Self::of).
    pub fn fits(graph: &Graph) -> bool {
        let operands = graph.nodes.iter().flat_map(|node| &node.operands);
        let numbers = HashSet::<_>::from_iter(operands.filter(|operand| matches!(operand, Value::Number(_))));
        numbers.len() + graph.pointers.len() <= SCALARS.len()
    }

    /// How many registers are left in each [`file`].
    pub fn spare(&self) -> [usize; 2] {
        [VECTOR_REGISTERS - self.vectors.len(), SCALARS.len() + FREED_ARGUMENTS.len() - self.scalars().count()]
    }

    /// The scalar registers that are pinned.
    pub fn scalars(&self) -> impl Iterator<Item = usize> {
        let numbers = self.numbers.iter().map(|&(_, register)| register);
        numbers.chain(self.pointers.iter().map(|&(_, register)| register))
    }

    /// For the vector registers and then the scalar ones, a bit for each that no node's result may take. Those are the
    /// pinned ones, which among vectors are the highest, and the scalars that a loop may not use.
    fn unavailable(&self) -> [u32; 2] {
        let usable = SCALARS.into_iter().chain(FREED_ARGUMENTS);
        let free_scalars = usable.filter(|&register| self.scalars().all(|taken| taken != register));
        [
            u32::MAX.unbounded_shl((VECTOR_REGISTERS - self.vectors.len()) as u32),
            !free_scalars.fold(0, |mask, register| mask | 1 << register),
        ]
    }
}

fn push_if_new<T: PartialEq>(list: &mut Vec<T>, item: T) {
    if !list.contains(&item) {
        list.push(item);
    }
}

/// The register file of a node's result: 0 for vectors, and 1 for scalars.
pub fn file(node: &Node) -> usize {
    node.home.is_scalar().into()
}

/// The register that a result is in: that of a node which takes one of its own, or a half of that node's pair.
#[derive(Clone, Copy)]
struct Owner {
    node: usize,
    half: usize,
}

/// Works out how long registers are in use, if the nodes issue at these `times`.
///
/// First it gives each node's *owner*, the node whose register holds its result: itself, or if it overwrites its first
/// operand, that one's owner. Then it gives the last time at which each owner's register is needed, for both halves of a
/// pair. A result that is no pair has only half 0. No operand is a whole pair: one that reads both halves names each.
fn lifetimes(graph: &Graph, times: &[usize]) -> (Vec<Owner>, Vec<[usize; 2]>) {
    let mut owners = Vec::<Owner>::with_capacity(times.len());
    // A result holds its register into the next packet even if nothing reads it. So does one that is made in place.
    let mut ends = Vec::from_iter(times.iter().map(|time| [time + 1; 2]));
    for (index, node) in graph.nodes.iter().enumerate() {
        let mut owner = Owner { node: index, half: 0 };
        for (position, &operand) in node.operands.iter().enumerate() {
            let Value::Node(input, half) = operand else { continue };
            let read = Owner { node: owners[input].node, half: half.unwrap_or(owners[input].half) };
            let is_overwritten = position == 0 && node.home == Home::InPlace;
            let end = &mut ends[read.node][read.half];
            *end = (*end).max(times[index] + usize::from(is_overwritten));
            if is_overwritten {
                owner = read;
            }
        }
        owners.push(owner);
    }
    (owners, ends)
}

/// The registers for nodes at these `times`, in a loop of `interval` packets, or how many values found none.
pub fn allocate(graph: &Graph, pinned: &Pinned, times: &[usize], interval: usize) -> Result<Registers, usize> {
    let (owners, ends) = lifetimes(graph, times);

    // Pairs are the harder to place, so they choose first.
    let mut order = Vec::from_iter(0..times.len());
    order.sort_by_key(|&index| (matches!(graph.nodes[index].home, Home::Vector | Home::Scalar), times[index]));

    // Each value takes the lowest register that is free for all its life. `busy` has, for each file and packet, a bit for each
    // register that holds a value as the packet starts.
    let mut busy = pinned.unavailable().map(|mask| vec![mask; interval]);
    let mut registers = vec![0; times.len()];
    let mut failures = 0;
    for index in order {
        let node = &graph.nodes[index];
        // How many registers it needs, and a bit for each that it could start at.
        let (halves, mut free) = match node.home {
            Home::Vector | Home::Scalar => (1, u32::MAX),
            Home::VectorPair | Home::ScalarPair => (2, EVEN_REGISTERS),
            Home::Nowhere | Home::InPlace | Home::Accumulator(_) => continue,
        };
        let busy = &mut busy[file(node)];
        let life = |half: usize| (times[index] + 1..=ends[index][half]).map(|time| time % interval);
        for half in 0..halves {
            // A pair that starts at register `r` has its second half in the next.
            free &= !(life(half).fold(0, |mask, packet| mask | busy[packet]) >> half);
        }
        // The next iteration would overwrite a value that lives for longer than an interval.
        if free == 0 || ends[index].iter().any(|end| end - times[index] > interval) {
            failures += 1;
            continue;
        }
        registers[index] = free.trailing_zeros() as usize;
        for half in 0..halves {
            life(half).for_each(|packet| busy[packet] |= 1 << (registers[index] + half));
        }
    }
    if failures > 0 {
        return Err(failures);
    }

    let register_of = |(node, owner): (&Node, Owner)| match node.home {
        Home::Accumulator(accumulator) => pinned.vectors[accumulator].1,
        _ => registers[owner.node] + owner.half,
    };
    Ok(Registers { pinned: pinned.clone(), results: graph.nodes.iter().zip(owners).map(register_of).collect() })
}
