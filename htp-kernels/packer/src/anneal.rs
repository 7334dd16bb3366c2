//! Squeezes a schedule into a shorter period, by simulated annealing on the nodes' times.
//!
//! Overfull packets and operands that come too late cost much, and values that wait in registers cost a little. It finds the
//! last few percent of loops that have registers to spare. It uses only integers, so that every machine finds the same.

use crate::graph::{Graph, Home, Node};
use crate::packet::Usage;
use crate::schedule::{Problem, Schedule};

/// Rounds of the search, and the moves of each node in a round.
const ROUNDS: i32 = 200;
const MOVES: usize = 56;
/// The cost of an instruction too many in a packet, or of a packet too few between two.
const FAULT: i32 = 1024;
/// The cost of a register for one packet, in each try. A low one fills packets better, if the registers last.
const RENTS: [i32; 2] = [24, 12];
/// The rise in cost that halves a move's chance, in the first round and the last.
const HEAT: [i32; 2] = [160, 40];

/// The second node must come at least so many packets after the first.
type Edge = (usize, usize, i32);

#[inline(always)]
fn shortfall(edges: &[Edge], times: &[i32]) -> i32 {
    edges.iter().map(|&(first, second, gap)| (times[first] + gap - times[second]).max(0)).sum()
}

/// For each node, what a packet's delay adds to the rent. A value's readers share it.
fn delay_costs(graph: &Graph, rent: i32) -> Vec<i32> {
    let reads =
        graph.nodes.iter().enumerate().flat_map(|(reader, node)| node.inputs().map(move |input| (input.1, reader)));
    let (reads, mut costs) = (Vec::from_iter(reads), vec![0; graph.nodes.len()]);
    for &(input, reader) in &reads {
        let registers = if matches!(graph.nodes[input].home, Home::ScalarPair | Home::VectorPair) { 2 } else { 1 };
        let share = rent * registers / reads.iter().filter(|read| read.0 == input).count() as i32;
        (costs[reader], costs[input]) = (costs[reader] + share, costs[input] - share);
    }
    costs
}

struct State {
    period: i32,
    packets: Vec<Usage>,
    faults: i32,
    // For each node.
    times: Vec<i32>,
    edges: Vec<Vec<Edge>>,
    usages: Vec<Usage>,
    delay_costs: Vec<i32>,
}

impl State {
    fn new(problem: &Problem, start: &Schedule, period: usize, rent: i32) -> Self {
        let times = Vec::from_iter(start.times.iter().map(|time| (time * period / start.period) as i32));
        let (usages, period) = (Vec::from_iter(problem.graph.nodes.iter().map(Node::usage)), period as i32);
        let mut packets = vec![Usage::default(); period as usize];
        times.iter().zip(&usages).for_each(|(time, &usage)| packets[(time % period) as usize] += usage);

        let within = problem.before.iter().enumerate();
        let within =
            within.flat_map(|(node, before)| before.iter().map(move |&(first, gap)| (first, node, gap as i32)));
        let carried = problem.carried.iter().map(|&(writer, reader, gap)| (writer, reader, gap as i32 - period));
        let all = Vec::from_iter(within.chain(carried));
        let touching = |node| all.iter().copied().filter(|edge| edge.0 == node || edge.1 == node).collect();
        Self {
            period,
            faults: packets.iter().map(|packet| packet.excess()).sum::<i32>() + shortfall(&all, &times),
            packets,
            edges: (0..times.len()).map(touching).collect(),
            times,
            usages,
            delay_costs: delay_costs(problem.graph, rent),
        }
    }

    /// Moves a node, and gives the change in cost.
    #[inline(always)]
    fn shift(&mut self, node: usize, by: i32) -> i32 {
        let place = |time: i32| (if time < self.period { time } else { time - self.period }) as usize;
        let (from, to) = (place(self.times[node]), place(self.times[node] + by));
        let faults = |state: &Self| {
            shortfall(&state.edges[node], &state.times) + state.packets[from].excess() + state.packets[to].excess()
        };
        let before = faults(self);
        self.times[node] += by;
        self.packets[from] -= self.usages[node];
        self.packets[to] += self.usages[node];
        let more = faults(self) - before;
        self.faults += more;
        FAULT * more + self.delay_costs[node] * by
    }

    /// Tries to move a node, or to have two that lie close together change places. `order` has the nodes by their packets.
    fn try_move(&mut self, random: &mut fastrand::Rng, order: &[usize], heat: i32) {
        let place = random.u32(..order.len() as u32) as usize;
        let (node, partner) = (order[place], order[(place + random.u32(1..13) as usize) % order.len()]);
        let apart = (self.times[partner] - self.times[node] + 2 * self.period + 4) % self.period - 4;
        let moves = match random.u32(..8) as usize {
            kind @ ..4 => &[(node, [-2, -1, 1, 2][kind])][..],
            _ if (1..5).contains(&apart.abs()) => &[(node, apart), (partner, -apart)],
            _ => return,
        };
        if moves.iter().all(|&(node, by)| (0..2 * self.period - 1).contains(&(self.times[node] + by))) {
            let change: i32 = moves.iter().map(|&(node, by)| self.shift(node, by)).sum();
            if change > heat * random.u32(..).trailing_zeros() as i32 + random.i32(0..heat) {
                moves.iter().for_each(|&(node, by)| _ = self.shift(node, -by));
            }
        }
    }
}

pub fn squeeze(problem: &Problem, start: &Schedule, period: usize) -> Option<Schedule> {
    RENTS.into_iter().find_map(|rent| anneal(problem, State::new(problem, start, period, rent)))
}

/// The shortest pass that it comes across: that leaves the least to do before and after the loop.
fn anneal(problem: &Problem, mut state: State) -> Option<Schedule> {
    let (period, mut random) = (state.period as usize, fastrand::Rng::with_seed(state.period as u64));
    let (mut order, mut found) = (Vec::from_iter(0..state.times.len()), Vec::new());
    for round in 0..ROUNDS {
        order.sort_by_key(|&node| state.times[node] % state.period);
        let before = found.len();
        for _ in 0..MOVES * order.len() {
            state.try_move(&mut random, &order, HEAT[0] + (HEAT[1] - HEAT[0]) * round / ROUNDS);
            if state.faults == 0 && found.len() == before {
                let first = state.times.iter().copied().min().unwrap_or(0);
                found.push(Vec::from_iter(state.times.iter().map(|time| (time - first) as usize)));
            }
        }
    }
    found.sort_by_key(|times| times.iter().copied().max());
    found
        .into_iter()
        .find_map(|times| Some(Schedule { period, registers: problem.allocate(&times, period).ok()?, times }))
}
