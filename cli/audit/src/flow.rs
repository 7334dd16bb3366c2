//! A function's control flow, packet by packet, and its loops.

use super::image::Packet;
use super::{Function, Image};
use petgraph::algo::kosaraju_scc;
use petgraph::graphmap::DiGraphMap;
use std::collections::BTreeSet;

/// Loops that are nested deeper than this count as one.
const MAX_DEPTH: usize = 16;

/// The control flow of one function. Packets are named by their indices in the function.
pub struct Flow {
    /// Where each can go next.
    pub successors: Vec<Vec<usize>>,
    /// How many loops each is in.
    pub depths: Vec<usize>,
    /// The packets of each loop that has no other inside, in order.
    pub innermost: Vec<Vec<usize>>,
}

/// Where a direct jump or call goes.
pub fn target(text: &str) -> Option<u32> {
    if !text.contains("jump") && !text.contains("call") {
        return None;
    }
    let (_, address) = text.rsplit_once(" #")?;
    address.parse().ok()
}

fn is_return(text: &str) -> bool {
    text.contains("dealloc_return") || (text.contains("jumpr") && text.ends_with("r31"))
}

/// Whether a function has a way out: a return, an indirect jump, or a jump beyond its own code. Those that panic have none.
fn returns(function: &Function) -> bool {
    let leaves = |text: &String| {
        is_return(text) || (text.contains("jump") && target(text).is_none_or(|to| !function.range.contains(&to)))
    };
    function.packets.iter().flat_map(|packet| &packet.instructions).any(leaves)
}

fn index_at(packets: &[Packet], address: u32) -> Option<usize> {
    packets.binary_search_by_key(&address, |packet| packet.address).ok()
}

/// The indices of the packets at which one of Hexagon's two hardware loops can start. `set_up` is how the instruction that
/// sets it up begins, such as `loop0(#`. The address of the loop's first packet follows that, in decimal.
fn loop_starts(packets: &[Packet], set_up: &str) -> BTreeSet<usize> {
    let start = |text: &String| {
        let (_, operands) = text.split_once(set_up)?;
        let address = operands.split(',').next()?.parse().ok()?;
        index_at(packets, address)
    };
    packets.iter().flat_map(|packet| &packet.instructions).filter_map(start).collect()
}

/// Guesses where a function's indirect jumps go. Each packet that nothing reaches is added to the `successors` of the last of
/// the `jumps` before it, or else of the first. All are indices of packets, and `jumps` is sorted.
fn connect_indirect_jumps(successors: &mut [Vec<usize>], jumps: &[usize]) {
    let mut reached = vec![false; successors.len()];
    for &index in successors.iter().flatten() {
        reached[index] = true;
    }
    // Packet 0 is the function's entry, which needs nothing to lead to it.
    for index in (1..reached.len()).filter(|&index| !reached[index]) {
        // Such a jump is taken to go through a table, whose cases come after it.
        let earlier = &jumps[..jumps.partition_point(|&jump| jump < index)];
        if let Some(&jump) = earlier.last().or(jumps.first()) {
            successors[jump].push(index);
        }
    }
}

impl Flow {
    /// Works out where each packet of a function can go next, and from that its loops. An indirect jump is taken to reach the
    /// packets that nothing else does.
    pub fn of(image: &Image, function: &Function) -> Self {
        let packets = &function.packets;
        let hardware_loops = ["loop0(#", "loop1(#"].map(|set_up| loop_starts(packets, set_up));
        let mut successors = Vec::new();
        let mut indirect_jumps = Vec::new();
        for (index, packet) in packets.iter().enumerate() {
            let mut next = Vec::new();
            let mut falls_through = index + 1 < packets.len();
            for text in &packet.instructions {
                let is_jump = text.contains("jump") || is_return(text);
                let destination = target(text);
                match destination {
                    Some(address) if is_jump => next.extend(index_at(packets, address)),
                    None if is_jump && !is_return(text) => indirect_jumps.push(index),
                    _ => {}
                }
                // Nothing comes after a jump, or a call that never returns, unless that has a condition.
                let callee = destination.and_then(|address| image.function_at(address));
                if !text.contains("if (") && (is_jump || callee.is_some_and(|callee| !returns(callee))) {
                    falls_through = false;
                }
            }
            // The end of a hardware loop goes back to the nearest start of that loop.
            for (starts, is_end) in hardware_loops.iter().zip(packet.ends_loop) {
                if is_end {
                    next.extend(starts.range(..=index).next_back());
                }
            }
            if falls_through {
                next.push(index + 1);
            }
            successors.push(next);
        }
        connect_indirect_jumps(&mut successors, &indirect_jumps);

        let mut flow = Self { successors, depths: vec![0; packets.len()], innermost: Vec::new() };
        // The outermost loops have the depth 1.
        flow.find_loops(&Vec::from_iter(0..packets.len()), 1);
        flow.innermost.sort();
        flow
    }

    /// Finds the loops among `members`, which are sorted indices of packets, and says whether there are any. Their packets get
    /// the nesting `depth`, and the loops within them are found in turn. Those with none inside are added to `innermost`.
    fn find_loops(&mut self, members: &[usize], depth: usize) -> bool {
        let inside = |all: &[usize], index: &usize| all.binary_search(index).is_ok();
        let edges = members.iter().flat_map(|&from| self.successors[from].iter().map(move |&to| (from, to)));
        let graph = DiGraphMap::<usize, ()>::from_edges(edges.filter(|(_, to)| inside(members, to)));
        // A loop is a strongly connected component. A single packet is one only if it goes to itself.
        let mut cycles = kosaraju_scc(&graph);
        cycles.retain(|cycle| cycle.len() > 1 || graph.contains_edge(cycle[0], cycle[0]));
        for cycle in &mut cycles {
            cycle.sort_unstable();
            for &index in cycle.iter() {
                self.depths[index] = depth;
            }
            // Without the packet that it is entered by, only the loops within it remain.
            let is_entry =
                |&index: &usize| graph.neighbors_directed(index, petgraph::Incoming).any(|from| !inside(cycle, &from));
            let head = cycle.iter().copied().find(is_entry).unwrap_or(cycle[0]);
            let body = Vec::from_iter(cycle.iter().copied().filter(|&index| index != head));
            if depth == MAX_DEPTH || !self.find_loops(&body, depth + 1) {
                self.innermost.push(cycle.clone());
            }
        }
        !cycles.is_empty()
    }
}
