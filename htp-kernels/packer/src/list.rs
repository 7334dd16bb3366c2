//! List scheduling, for long loops. The other searches move a few nodes at a time, and would never finish with thousands.
//!
//! It fills one packet after another with the first nodes in a queue that are ready. A node may go ahead of its turn only if that
//! leaves registers for those that it passes. An iteration ends in a few sparse packets, so it is laid out again around its
//! own end.

use crate::graph::{Array, Node, Value};
use crate::packet::{Class, Usage};
use crate::problem::{Edge, Problem};
use crate::registers::file;
use crate::schedule::Schedule;
use std::array::from_fn;
use std::ops::Range;

/// Queues that are tried, each with its own disturbance and limits.
const TRIALS: u64 = 120;
/// The most packets that an iteration shares with the next.
const OVERLAP: usize = 12;
/// The most packets by which a queue disturbs the nodes' preferred times.
const MAX_DISTURBANCE: f32 = 3.0;
/// The registers of each file that a queue leaves unused. Pairs must be neighbours, so not all can be filled.
const RESERVE: Range<i32> = 1..7;
/// How many waiting nodes a queue looks at for a packet.
const WINDOW: Range<u32> = 24..80;

/// A number of registers in each [`file`].
type Count = [i32; 2];

fn add(first: Count, second: Count) -> Count {
    from_fn(|file| first[file] + second[file])
}

/// One register's worth of a node's result: twice the node's index, plus the half.
type Part = usize;

/// What is taken in one packet.
#[derive(Clone, Copy, Default)]
struct Packet {
    usage: Usage,
    /// Registers that hold a value as it ends.
    live: Count,
}

/// The nodes in the order of their turns, with what they do to the registers.
struct Queue<'a> {
    problem: &'a Problem<'a>,
    order: Vec<usize>,
    /// How many waiting nodes are looked at for a packet.
    window: usize,
    /// The registers that it may fill.
    room: Count,
    /// For each part, how many nodes read it.
    readers: Vec<u32>,
    /// For each node, the parts that it reads.
    reads: Vec<Vec<Part>>,
    /// For each node, the registers that it takes.
    takes: Vec<Count>,
    /// Those less the ones that it frees, if all nodes keep their turns.
    growth: Vec<Count>,
}

/// An iteration that is being laid out.
struct Layout {
    /// For each node that has been placed.
    times: Vec<Option<usize>>,
    /// For each part, how many nodes have yet to read it.
    readers: Vec<u32>,
    packets: Vec<Packet>,
}

/// A sweep is a few long chains of operations, so it looks so many times as far for something to do, and its iterations
/// overlap more.
fn lookahead(problem: &Problem) -> usize {
    if problem.graph.accesses(|array| matches!(array, Array::Swept(_))) { 4 } else { 1 }
}

/// Lists the registers that a node reads from other nodes' results, each once. A register is given as a `Part`: twice the
/// index of the node that makes it, plus 1 for the upper half of a pair.
fn parts_read(node: &Node) -> Vec<Part> {
    let part = |value: &Value| match *value {
        Value::Node(input, half) => Some(2 * input + half.unwrap_or(0)),
        _ => None,
    };
    let mut parts = Vec::from_iter(node.operands.iter().filter_map(part));
    parts.sort_unstable();
    parts.dedup();
    parts
}

impl<'a> Queue<'a> {
    /// Makes a randomised queue for list scheduling: the order in which nodes are offered a place in a packet, and how many
    /// registers each takes and frees in that order. Nodes are sorted by their preferred times, which are spread over
    /// so many `packets`.
    ///
    /// `random` decides how far the preferred times are disturbed, how many registers stay in reserve, and how far ahead the
    /// queue looks.
    fn new(problem: &'a Problem, packets: usize, random: &mut fastrand::Rng) -> Self {
        let nodes = &problem.graph.nodes;
        let disturbance = MAX_DISTURBANCE * random.f32();
        // A pointer moves on as soon as it may, since the next iteration waits for that. `turns` still keeps it behind its uses.
        let disturb = |(time, node): (f32, &Node)| match node.class {
            Class::Scalar => f32::MIN,
            _ => time + disturbance * random.f32(),
        };
        let order =
            problem.turns(&Vec::from_iter(problem.preferred_times(packets).into_iter().zip(nodes).map(disturb)));

        // From the back, the first reader that we meet is the one that frees a part's register. A node has two parts,
        // one for each half of a pair, and only those that are read take a register.
        let reads = Vec::from_iter(nodes.iter().map(parts_read));
        let mut readers = vec![0; 2 * nodes.len()];
        let mut takes = vec![Count::default(); nodes.len()];
        let mut growth = takes.clone();
        for &node in order.iter().rev() {
            for &part in &reads[node] {
                if readers[part] == 0 {
                    let maker = part / 2;
                    let file = file(&nodes[maker]);
                    takes[maker][file] += 1;
                    growth[maker][file] += 1;
                    growth[node][file] -= 1;
                }
                readers[part] += 1;
            }
        }

        let room = problem.pinned.spare().map(|spare| spare as i32 - random.i32(RESERVE));
        let window = random.u32(WINDOW) as usize * lookahead(problem);
        Self { problem, order, window, room, readers, reads, takes, growth }
    }

    /// List-schedules one iteration, packet by packet, choosing among the first `window` nodes of the queue that have no place
    /// yet. Its first packets are shared with `tail`, the last packets of the iteration before. Gives the nodes' times, and what
    /// this iteration alone takes of each packet.
    fn fill(&self, tail: &[Packet]) -> (Vec<usize>, Vec<Packet>) {
        let mut layout =
            Layout { times: vec![None; self.order.len()], readers: self.readers.clone(), packets: Vec::new() };
        let mut rest = self.order.iter().copied();
        let mut waiting = Vec::new();
        loop {
            waiting.extend(rest.by_ref().take(self.window - waiting.len()));
            if waiting.is_empty() {
                return (layout.times.into_iter().flatten().collect(), layout.packets);
            }
            let earlier_iteration = tail.get(layout.packets.len()).copied().unwrap_or_default();
            self.add_packet(&mut layout, &mut waiting, earlier_iteration);
        }
    }

    /// Makes the next packet of those `waiting` nodes that can join it, beside what the `earlier_iteration` has in it. They
    /// leave `waiting`, and the others stay in their order.
    ///
    /// `waiting` is in the queue's order, and a node is *in its turn* if none before it still waits. Registers are counted
    /// for each of the two files, vectors and scalars. A `part` is one register of a result, and `part / 2` the node that
    /// makes it.
    fn add_packet(&self, layout: &mut Layout, waiting: &mut Vec<usize>, earlier_iteration: Packet) {
        let Problem { graph, before, usages, .. } = self.problem;
        let now = layout.packets.len();
        let mut usage = Usage::default();
        let mut live = layout.packets.last().map_or(Count::default(), |packet| packet.live);
        // The registers that the nodes passed so far will have taken; and, once there is one, the most that they take on the way.
        let mut passed = Count::default();
        let mut peak = None::<Count>;

        waiting.retain(|&node| {
            let is_met = |edge: &Edge| layout.times[edge.first].is_some_and(|time| time + edge.latency <= now);
            if (earlier_iteration.usage + usage + usages[node]).fits() && before[node].iter().all(is_met) {
                // Out of turn, it need not free the same registers. It frees those of which it is now the last reader.
                let mut growth = self.takes[node];
                let freed = self.reads[node].iter().filter(|&&part| layout.readers[part] == 1);
                freed.for_each(|part| growth[file(&graph.nodes[part / 2])] -= 1);

                // A node in its turn goes without a check. One that passes others must leave them their registers, in each
                // file of which it takes more than it frees.
                let left = |file: usize| self.room[file] - earlier_iteration.live[file] - live[file];
                let leaves_room = |peak: Count| (0..2).all(|file| growth[file] <= (left(file) - peak[file]).max(0));
                if peak.is_none_or(leaves_room) {
                    self.reads[node].iter().for_each(|&part| layout.readers[part] -= 1);
                    layout.times[node] = Some(now);
                    usage += usages[node];
                    live = add(live, growth);
                    return false;
                }
            }
            passed = add(passed, self.growth[node]);
            peak = Some(from_fn(|file| peak.unwrap_or_default()[file].max(passed[file])));
            true
        });
        layout.packets.push(Packet { usage, live });
    }

    /// Makes a loop's schedule, in which each iteration starts among `tail`, the last packets of the iteration before. There
    /// is none unless its initiation interval is below `limit`, and all its values find registers.
    fn wrap(&self, tail: &[Packet], limit: usize) -> Option<Schedule> {
        // Laid out anew, the iteration may end otherwise than `tail`. So find the most that it can share with itself.
        let (times, packets) = self.fill(tail);
        // The packets that two iterations share must have room for both, and pointers and accumulators must be ready for the
        // second.
        let is_sound = |&interval: &usize| {
            let mut shared = packets.iter().zip(&packets[interval..]);
            shared.all(|(head, tail)| (head.usage + tail.usage).fits()) && self.problem.lateness(&times, interval) == 0
        };
        let interval =
            (packets.len() - tail.len()..=packets.len()).find(is_sound).filter(|&interval| interval < limit)?;
        Some(Schedule { interval, registers: self.problem.allocate(&times, interval).ok()?, times })
    }
}

/// The shortest schedule that it finds. None can have fewer packets than `least`.
pub fn search(problem: &Problem, least: usize) -> Option<Schedule> {
    search_queues(problem, least, (0..TRIALS).map(|seed| (seed, least)))
}

/// A short search by list scheduling, which tries eight random orders of the nodes, or *queues*, in each of up to so many
/// `rounds`. It gives the best schedule of the first round in which any fits the registers.
///
/// Rounds differ in how many packets they spread the nodes' preferred times over. The more those are, the closer a queue keeps to
/// the order of recording, in which few values are alive at once.
pub fn search_briefly(problem: &Problem, least: usize, rounds: u64) -> Option<Schedule> {
    const AT_ONCE: u64 = 8;
    (0..rounds).find_map(|round| {
        // Each queue has a seed of its own, and spreads its preferred times over 1 to 32 times the `least` packets that an
        // iteration can take.
        let queue = |trial: u64| (round * AT_ONCE + trial, least << (round % 4 + trial % 3));
        search_queues(problem, least, (0..AT_ONCE).map(queue))
    })
}

/// List-schedules the loop once for each of some `queues`, which are random orders of its nodes. Gives the schedule with
/// the shortest initiation interval, unless none fits the registers. A queue is given as its random seed, and the packets
/// over which it spreads the nodes' preferred times. No interval can be below `least`.
fn search_queues(problem: &Problem, least: usize, queues: impl Iterator<Item = (u64, usize)>) -> Option<Schedule> {
    let mut best = None::<Schedule>;
    for (seed, packets) in queues {
        let queue = Queue::new(problem, packets, &mut fastrand::Rng::with_seed(seed));
        // The packets of an iteration that overlaps no other. Its end stands in for that of the iteration before.
        let (_, alone) = queue.fill(&[]);
        // Try each even overlap that could beat the best so far, the longest first. None is more than half the iteration,
        // or `OVERLAP` packets times the `lookahead`, which is 4 for the long chains of a sweep and otherwise 1. Skipping the
        // odd ones is a choice, which halves the search.
        let max_overlap = (OVERLAP * lookahead(problem)).min(alone.len() / 4 * 2);
        for overlap in (0..=max_overlap).rev().step_by(2) {
            let limit = best.as_ref().map_or(usize::MAX, |best| best.interval);
            let tail_start = alone.len() - overlap;
            if tail_start.max(least) < limit {
                best = queue.wrap(&alone[tail_start..], limit).or(best);
            }
        }
    }
    best
}
