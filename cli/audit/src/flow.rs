//! A function's control flow, packet by packet, and its loops.

use super::{Function, Image};
use petgraph::algo::kosaraju_scc;
use petgraph::graphmap::DiGraphMap;

/// Loops that are nested deeper than this count as one.
const MAX_DEPTH: usize = 16;

/// Packets are named by their indices in the function.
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
    (text.contains("jump") || text.contains("call")).then(|| text.rsplit_once(" #")?.1.parse().ok())?
}

fn is_return(text: &str) -> bool {
    text.contains("dealloc_return") || (text.contains("jumpr") && text.ends_with("r31"))
}

/// Whether a function has a way out. Those that panic have none.
fn returns(function: &Function) -> bool {
    let leaves = |text: &String| {
        is_return(text) || (text.contains("jump") && target(text).is_none_or(|to| !function.range.contains(&to)))
    };
    function.packets.iter().flat_map(|packet| &packet.instructions).any(leaves)
}

impl Flow {
    /// An indirect jump is taken to reach every packet that nothing else does.
    pub fn of(image: &Image, function: &Function) -> Self {
        let packets = &function.packets;
        let index_of = |address| packets.binary_search_by_key(&address, |packet| packet.address).ok();
        let texts = || packets.iter().flat_map(|packet| &packet.instructions);
        let starts = ["loop0(#", "loop1(#"].map(|name| {
            let start = |text: &String| index_of(text.split_once(name)?.1.split(',').next()?.parse().ok()?);
            std::collections::BTreeSet::from_iter(texts().filter_map(start))
        });
        let (mut successors, mut indirect) = (Vec::new(), Vec::new());
        for (index, packet) in packets.iter().enumerate() {
            let (mut next, mut goes_on) = (Vec::new(), index + 1 < packets.len());
            for text in &packet.instructions {
                let (is_jump, callee) =
                    (text.contains("jump") || is_return(text), target(text).and_then(|to| image.function_at(to)));
                next.extend(target(text).filter(|_| is_jump).and_then(index_of));
                indirect.extend((is_jump && !is_return(text) && target(text).is_none()).then_some(index));
                goes_on &= text.contains("if (") || !(is_jump || callee.is_some_and(|callee| !returns(callee)));
            }
            let ended = starts.iter().zip(packet.ends_loop).filter(|(_, ends)| *ends);
            next.extend(ended.filter_map(|(starts, _)| starts.range(..=index).next_back()));
            next.extend(goes_on.then_some(index + 1));
            successors.push(next);
        }
        let mut reached = vec![false; packets.len()];
        successors.iter().flatten().for_each(|&index: &usize| reached[index] = true);
        // The cases of a table follow its jump.
        for index in (1..packets.len()).filter(|&index| !reached[index]) {
            let jump = indirect[..indirect.partition_point(|&jump| jump < index)].last().or(indirect.first());
            jump.inspect(|&&jump| successors[jump].push(index));
        }
        let mut flow = Self { successors, depths: vec![0; packets.len()], innermost: Vec::new() };
        flow.find_loops(&Vec::from_iter(0..packets.len()), 1);
        flow.innermost.sort();
        flow
    }

    /// Finds the cycles among some packets, and those that remain in each without its entries. Says whether there were any.
    fn find_loops(&mut self, members: &[usize], depth: usize) -> bool {
        let inside = |all: &[usize], index: &usize| all.binary_search(index).is_ok();
        let edges = members.iter().flat_map(|&from| self.successors[from].iter().map(move |&to| (from, to)));
        let graph = DiGraphMap::<usize, ()>::from_edges(edges.filter(|(_, to)| inside(members, to)));
        let mut cycles = kosaraju_scc(&graph);
        cycles.retain(|cycle| cycle.len() > 1 || graph.contains_edge(cycle[0], cycle[0]));
        for cycle in &mut cycles {
            cycle.sort_unstable();
            cycle.iter().for_each(|&index| self.depths[index] = depth);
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
