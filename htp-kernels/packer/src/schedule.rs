//! Chooses among the searches, which lay a graph's nodes into the packets of a loop.

use crate::graph::{Graph, Stream};
use crate::problem::{Bottleneck, Problem};
use crate::registers::Registers;
use crate::{anneal, list, modulo};

/// The nodes from which a loop is left to [`list`], if that finds a schedule.
const LONG: usize = 335;
/// Those from which no other search would finish.
const TOO_LONG: usize = 2 * LONG;

/// When each node runs, and in which registers.
pub struct Schedule {
    /// The packets of the loop.
    pub period: usize,
    /// For each node, its packet from the start of its step. All are below two periods.
    pub times: Vec<usize>,
    pub registers: Registers,
}

/// The schedule with the shortest period that the searches find.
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
            listed.filter(|listed| listed.period < searched.period).unwrap_or(searched)
        }
    }
}

/// A schedule, if so many `rounds` of a short search find one.
pub fn search_briefly(graph: &Graph, rounds: u64) -> Option<Schedule> {
    list::search_briefly(&Problem::new(graph), Bottleneck::of(graph).packets, rounds)
}

/// Schedules a loop of few instructions. It tries modulo scheduling with periods from the `least` that the resources allow
/// up to four times that, until one works. Then it tries for a shorter period by simulated annealing.
fn search_short(problem: &Problem, least: usize) -> Schedule {
    /// The most periods that are tried between the least and twice that. It sets the stride, which stays the same beyond.
    const TRIES: usize = 40;

    let mut periods = (least..4 * least).step_by(least.div_ceil(TRIES));
    let found =
        periods.find_map(|period| modulo::search(problem, period)).expect("a long enough period has room for anything");

    // Only loops with one total or two, and no tiles to store, are squeezed. Those that store tiles, or have four rows and so
    // four totals, are short of registers, and annealing seldom helps them.
    let graph = problem.graph;
    if !(1..=2).contains(&graph.totals) || graph.walks(|stream| stream == Stream::Output) {
        return found;
    }
    (least..found.period).find_map(|period| anneal::squeeze(problem, &found, period)).unwrap_or(found)
}
