//! Chooses among the searches, which lay a graph's nodes into the packets of a loop.

use crate::graph::{Array, Graph};
use crate::problem::{Bottleneck, Problem};
use crate::registers::Registers;
use crate::{anneal, list, modulo};

/// The nodes from which a loop is left to [`list`], if that finds a schedule.
const LONG: usize = 335;
/// Those from which no other search would finish.
const TOO_LONG: usize = 2 * LONG;

/// When each node runs, and in which registers.
pub struct Schedule {
    /// The initiation interval: the packets from the start of one iteration to that of the next, and so those of the loop.
    pub interval: usize,
    /// For each node, its packet from the start of its iteration. All are below two intervals.
    pub times: Vec<usize>,
    pub registers: Registers,
}

/// The schedule with the shortest initiation interval that the searches find.
///
/// A long loop gets only list scheduling, unless that runs out of registers. Any other also gets the slower search for
/// short loops.
pub fn search(graph: &Graph) -> Schedule {
    let problem = Problem::new(graph);
    let least = Bottleneck::of(graph).packets;
    match list::search(&problem, least) {
        Some(listed) if graph.nodes.len() >= LONG => listed,
        listed => {
            assert!(graph.nodes.len() < TOO_LONG, "a long loop needs more registers than there are");
            let searched = search_short(&problem, least);
            listed.filter(|listed| listed.interval < searched.interval).unwrap_or(searched)
        }
    }
}

/// A schedule, if so many `rounds` of a short search find one.
pub fn search_briefly(graph: &Graph, rounds: u64) -> Option<Schedule> {
    list::search_briefly(&Problem::new(graph), Bottleneck::of(graph).packets, rounds)
}

/// Schedules a loop of few instructions. It tries modulo scheduling with initiation intervals from the `least` that the
/// resources allow up to four times that, until one works. For some loops it then tries for a shorter interval by simulated
/// annealing.
fn search_short(problem: &Problem, least: usize) -> Schedule {
    /// The most intervals that are tried between the least and twice that. It sets the stride, which stays the same beyond.
    const TRIES: usize = 40;

    let mut intervals = (least..4 * least).step_by(least.div_ceil(TRIES));
    let found = intervals
        .find_map(|interval| modulo::search(problem, interval))
        .expect("a long enough interval has room for anything");

    // Only loops with one accumulator or two, and no `Output` of weights' tiles, are squeezed. Those that store such tiles, or
    // have four rows and so four accumulators, are short of registers, and annealing seldom helps them. The rule also leaves
    // out most sweeps and some surveys, whether or not they have registers to spare.
    let graph = problem.graph;
    if !(1..=2).contains(&graph.accumulators) || graph.accesses(|array| array == Array::Output) {
        return found;
    }
    (least..found.interval).find_map(|interval| anneal::squeeze(problem, &found, interval)).unwrap_or(found)
}
