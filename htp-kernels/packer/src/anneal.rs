//! Squeezes a schedule into a shorter initiation interval, by simulated annealing on the nodes' times.
//!
//! Overfull packets and operands that come too late cost much, and values that wait in registers cost a little. It finds the
//! last few percent of loops that have registers to spare. It uses only integers, so that every machine finds the same.

use crate::graph::Graph;
use crate::packet::Usage;
use crate::problem::{Edge, Problem};
use crate::schedule::Schedule;

/// The rounds of the search, which cools from one to the next.
const ROUNDS: i32 = 200;
/// The moves that a round tries for each node.
const MOVES: usize = 56;
/// The cost of an instruction too many in a packet, or of a packet too few between two.
const FAULT: i32 = 1024;
/// The cost of a register for one packet, in each try. A low one fills packets better, if the registers last.
const REGISTER_COSTS: [i32; 2] = [24, 12];
/// The rise in cost that halves a move's chance, in the first round.
const FIRST_TEMPERATURE: i32 = 160;
/// That in the last.
const LAST_TEMPERATURE: i32 = 40;

/// A node's partner in a swap is up to so many places after it, in the order of their packets.
const PARTNER_PLACES: u32 = 12;
/// The most packets that two nodes may be apart to be swapped.
const SWAP_PACKETS: i32 = 4;
/// The packets that a node is moved by on its own. Half of all moves are such, and the rest are swaps.
const NUDGES: [i32; 4] = [-2, -1, 1, 2];

/// An [`Edge`] between the times of one iteration. Its latency is negative if it leads into the next.
#[derive(Clone, Copy)]
struct Constraint {
    first: usize,
    second: usize,
    latency: i32,
}

/// The packets by which some latencies are not met, in all.
#[inline(always)]
fn shortfall(constraints: &[Constraint], times: &[i32]) -> i32 {
    constraints
        .iter()
        .map(|&Constraint { first, second, latency }| (times[first] + latency - times[second]).max(0))
        .sum()
}

/// For each node, what it costs to put it one packet later, which is negative if that frees registers. `register_cost` is that
/// of one register for one packet, and a value's readers share it.
fn delay_costs(graph: &Graph, register_cost: i32) -> Vec<i32> {
    let mut reads = vec![0; graph.nodes.len()];
    graph.nodes.iter().flat_map(|node| node.inputs()).for_each(|(_, input)| reads[input] += 1);

    let mut costs = vec![0; graph.nodes.len()];
    for (reader, node) in graph.nodes.iter().enumerate() {
        for (_, input) in node.inputs() {
            let registers = if graph.nodes[input].home.is_pair() { 2 } else { 1 };
            let share = register_cost * registers / reads[input];
            // A later reader keeps the value waiting longer, and a later writer less long.
            costs[reader] += share;
            costs[input] -= share;
        }
    }
    costs
}

/// A schedule that may still break rules.
struct State {
    /// The initiation interval, which is the packets of the loop.
    interval: i32,
    /// What each packet's instructions take.
    packets: Vec<Usage>,
    /// The instructions too many and the packets too few, in all. The schedule is valid when this is 0.
    faults: i32,
    /// For each node, its packet from the start of its iteration. An iteration may span two intervals.
    times: Vec<i32>,
    /// For each node, the constraints that it is an end of.
    constraints: Vec<Vec<Constraint>>,
    /// For each node, what it takes of a packet.
    usages: Vec<Usage>,
    /// What [`delay_costs`] gives.
    delay_costs: Vec<i32>,
}

impl State {
    /// Starts from a valid schedule, with its times scaled down to the shorter `interval`. That may overfill packets and leave
    /// latencies unmet, which count as faults. `register_cost` is that of one register for one packet.
    fn new(problem: &Problem, start: &Schedule, interval: usize, register_cost: i32) -> Self {
        let times = Vec::from_iter(start.times.iter().map(|time| (time * interval / start.interval) as i32));
        let usages = problem.usages.clone();
        let interval = interval as i32;
        let mut packets = vec![Usage::default(); interval as usize];
        times.iter().zip(&usages).for_each(|(time, &usage)| packets[(time % interval) as usize] += usage);

        // The next iteration starts an interval later, so an edge into it needs that much less latency between the two times.
        let constraint = |&Edge { first, second, latency }: &Edge, grace: i32| Constraint {
            first,
            second,
            latency: latency as i32 - grace,
        };
        let within = problem.before.iter().flatten().map(|edge| constraint(edge, 0));
        let all = Vec::from_iter(within.chain(problem.carried.iter().map(|edge| constraint(edge, interval))));
        let touching = |node| all.iter().copied().filter(|one| one.first == node || one.second == node).collect();
        Self {
            interval,
            faults: packets.iter().map(|packet| packet.excess()).sum::<i32>() + shortfall(&all, &times),
            packets,
            constraints: (0..times.len()).map(touching).collect(),
            times,
            usages,
            delay_costs: delay_costs(problem.graph, register_cost),
        }
    }

    /// Moves an instruction, the `node`, later `by` so many packets, or earlier if that is negative. Gives the rise in the
    /// cost that annealing minimises: that of the *faults*, which are overfull packets and operands that come too late, and
    /// that of holding values in registers.
    #[inline(always)]
    fn shift(&mut self, node: usize, by: i32) -> i32 {
        // Times are below two intervals, so this is the remainder, without a division.
        let packet_at = |time: i32| (if time < self.interval { time } else { time - self.interval }) as usize;
        let from = packet_at(self.times[node]);
        let to = packet_at(self.times[node] + by);
        let faults = |state: &Self| {
            shortfall(&state.constraints[node], &state.times)
                + state.packets[from].excess()
                + state.packets[to].excess()
        };
        let before = faults(self);
        self.times[node] += by;
        self.packets[from] -= self.usages[node];
        self.packets[to] += self.usages[node];
        let more = faults(self) - before;
        self.faults += more;
        FAULT * more + self.delay_costs[node] * by
    }

    /// Makes one trial of simulated annealing. It moves a random node by a packet or two, or has two that lie close
    /// together change places. The higher the `temperature`, the likelier a move for the worse is to stay.
    ///
    /// `order` has the nodes by their times modulo the interval, as those were when the round began. Trials since then have
    /// moved them, so it is only a guide to which lie close together.
    fn try_move(&mut self, random: &mut fastrand::Rng, order: &[usize], temperature: i32) {
        let place = random.u32(..order.len() as u32) as usize;
        let node = order[place];
        let partner = order[(place + random.u32(1..PARTNER_PLACES + 1) as usize) % order.len()];
        // How many packets later the partner is, round the loop. It is negative if it is just before.
        // Adding two intervals keeps the dividend positive.
        let apart =
            (self.times[partner] - self.times[node] + 2 * self.interval + SWAP_PACKETS) % self.interval - SWAP_PACKETS;

        // Half of the draws nudge the node. The others swap it with its partner, if that is near enough.
        let moves = match random.u32(..2 * NUDGES.len() as u32) as usize {
            kind if kind < NUDGES.len() => &[(node, NUDGES[kind])][..],
            _ if (1..=SWAP_PACKETS).contains(&apart.abs()) => &[(node, apart), (partner, -apart)],
            _ => return,
        };
        // Each move is a node and the packets by which it is put later. An iteration must stay shorter than two intervals.
        if !moves.iter().all(|&(node, by)| (0..2 * self.interval - 1).contains(&(self.times[node] + by))) {
            return;
        }

        // Make the moves, and take them back if they cost too much. Each further trailing zero of a random word is half as
        // likely, so each `temperature` of cost halves the chance that they stay.
        let change: i32 = moves.iter().map(|&(node, by)| self.shift(node, by)).sum();
        let allowed = temperature * random.u32(..).trailing_zeros() as i32 + random.i32(0..temperature);
        if change > allowed {
            moves.iter().for_each(|&(node, by)| _ = self.shift(node, -by));
        }
    }
}

/// Looks for a schedule of that `interval`, which is shorter than the one that it can `start` from.
pub fn squeeze(problem: &Problem, start: &Schedule, interval: usize) -> Option<Schedule> {
    REGISTER_COSTS
        .into_iter()
        .find_map(|register_cost| anneal(problem, State::new(problem, start, interval, register_cost)))
}

/// Runs simulated annealing from `state`, cooling from round to round, to find a valid schedule of its interval. Of those
/// that it meets and has registers for, it gives the one with the shortest iteration, which leaves the least to do before and
/// after the loop.
fn anneal(problem: &Problem, mut state: State) -> Option<Schedule> {
    let interval = state.interval as usize;
    let mut random = fastrand::Rng::with_seed(state.interval as u64);
    let mut order = Vec::from_iter(0..state.times.len());
    let mut found = Vec::new();
    for round in 0..ROUNDS {
        order.sort_by_key(|&node| state.times[node] % state.interval);
        let temperature = FIRST_TEMPERATURE + (LAST_TEMPERATURE - FIRST_TEMPERATURE) * round / ROUNDS;
        let before = found.len();
        for _ in 0..MOVES * order.len() {
            state.try_move(&mut random, &order, temperature);
            // Keep the first valid schedule of each round.
            if state.faults == 0 && found.len() == before {
                // The times may all have drifted, so count them from the first node's.
                let first = state.times.iter().copied().min().unwrap_or(0);
                found.push(Vec::from_iter(state.times.iter().map(|time| (time - first) as usize)));
            }
        }
    }
    found.sort_by_key(|times| times.iter().copied().max());
    found
        .into_iter()
        .find_map(|times| Some(Schedule { interval, registers: problem.allocate(&times, interval).ok()?, times }))
}
