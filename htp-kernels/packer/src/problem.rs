//! What every search for a schedule works from: the nodes' needs, and the order that they must keep.
//!
//! An iteration starts every `interval` packets, the *initiation interval*, and overlaps the one before. A node's *time*
//! counts packets from the start of its iteration, so it is in the loop's packet `time % interval`.

use crate::graph::{Graph, Home, Node, Value};
use crate::packet::{Class, Usage};
use crate::registers::{self, Pinned, Registers};

/// A node that must come at least `latency` packets after another.
#[derive(Clone, Copy)]
pub struct Edge {
    pub first: usize,
    pub second: usize,
    pub latency: usize,
}

/// A graph, prepared for searching.
pub struct Problem<'a> {
    pub graph: &'a Graph,
    pub pinned: Pinned,
    /// For each node, what it takes of a packet.
    pub usages: Vec<Usage>,
    /// For each node, the edges in which it is second.
    pub before: Vec<Vec<Edge>>,
    /// The edges into the next iteration: from a node that writes a pointer or an accumulator, to one that reads it there.
    pub carried: Vec<Edge>,
}

/// The resource that an iteration needs for the most packets.
pub struct Bottleneck {
    /// Its index in a [`Usage`].
    resource: usize,
    /// No schedule has a shorter initiation interval.
    pub packets: usize,
}

impl Bottleneck {
    /// Finds the resource whose uses in an iteration, over what one packet has of it, come to the most packets.
    pub fn of(graph: &Graph) -> Self {
        let of_resource = |(resource, room): (usize, u8)| {
            let uses: usize = graph.nodes.iter().map(|node| usize::from(node.usage().0[resource])).sum();
            Self { resource, packets: uses.div_ceil(room.into()) }
        };
        let all = Usage::PACKET.0.into_iter().enumerate().map(of_resource);
        all.max_by_key(|one| one.packets).expect("there are resources")
    }
}

impl<'a> Problem<'a> {
    /// Prepares a graph for scheduling. It finds which instructions must follow which, and by how many packets: `before`
    /// has those edges within an iteration, and `carried` those into the next. It also gives the constants and pointers their
    /// fixed registers.
    pub fn new(graph: &'a Graph) -> Self {
        /// The most packets that any reader has to wait.
        const ACCUMULATOR_LATENCY: usize = 2;

        let operand_edges = |(second, node): (usize, &Node)| {
            Vec::from_iter(node.inputs().map(|(position, first)| Edge {
                first,
                second,
                latency: node.latency(position),
            }))
        };
        let mut before = Vec::from_iter(graph.nodes.iter().enumerate().map(operand_edges));

        let mut carried = Vec::new();
        for (writer, node) in graph.nodes.iter().enumerate() {
            for (reader, earlier) in graph.nodes[..writer].iter().enumerate() {
                // Only the nodes that move a pointer on are of this class.
                if node.class == Class::Scalar && node.pointer == earlier.pointer {
                    // A pointer may move on in the packet of its last use, as a packet reads before it writes.
                    before[writer].push(Edge { first: reader, second: writer, latency: 0 });
                    carried.push(Edge { first: writer, second: reader, latency: 1 });
                } else if matches!(node.home, Home::Accumulator(n) if earlier.operands.contains(&Value::Accumulator(n)))
                {
                    carried.push(Edge { first: writer, second: reader, latency: ACCUMULATOR_LATENCY });
                }
            }
        }
        Self {
            graph,
            pinned: Pinned::of(graph),
            usages: graph.nodes.iter().map(Node::usage).collect(),
            before,
            carried,
        }
    }

    /// The registers for nodes at these `times`, or how many values found none.
    pub fn allocate(&self, times: &[usize], interval: usize) -> Result<Registers, usize> {
        registers::allocate(self.graph, &self.pinned, times, interval)
    }

    /// For each node, its preferred time, which a search tries first.
    ///
    /// Most nodes are *paced*: they keep the order of their recording, and are spread over the `interval` so that the
    /// scarcest resource is used evenly. The others, such as loads, come just before their users.
    pub fn preferred_times(&self, interval: usize) -> Vec<f32> {
        /// What a node weighs that does not use the bottleneck. One that fills it for a packet weighs 1 more.
        const LEAST_WEIGHT: f32 = 0.1;

        let nodes = &self.graph.nodes;
        // Loads, moves of pointers, and nodes that follow no other are not paced.
        let is_paced =
            |index: usize| !self.before[index].is_empty() && !matches!(nodes[index].class, Class::Scalar | Class::Load);
        let scarce = Bottleneck::of(self.graph).resource;
        let share = |index: usize| f32::from(self.usages[index].0[scarce]) / f32::from(Usage::PACKET.0[scarce]);
        let weight = |index: usize| if is_paced(index) { LEAST_WEIGHT + share(index) } else { 0.0 };

        // Spread the paced nodes over the interval by their weights, and put the others at its end.
        let pace = interval as f32 / (0..nodes.len()).map(weight).sum::<f32>();
        let mut weight_so_far = 0.0;
        let mut preferred = Vec::from_iter((0..nodes.len()).map(|index| {
            weight_so_far += weight(index);
            if is_paced(index) { weight_so_far * pace } else { interval as f32 }
        }));

        // From the last node back, bring each operand ahead of its user. Paced nodes that work in place, as in a chain of sums,
        // stay where they are.
        let is_link = |index: usize| is_paced(index) && nodes[index].home == Home::InPlace;
        for index in (0..nodes.len()).rev().filter(|&index| nodes[index].class != Class::Scalar) {
            for edge in self.before[index].iter().filter(|edge| !is_link(edge.first)) {
                // An operand should be at least half its latency ahead. The searches enforce the whole latency as they place
                // the nodes.
                preferred[edge.first] = preferred[edge.first].min(preferred[index] - edge.latency as f32 / 2.0);
            }
        }

        // Each time so far is the end of its node's share of the interval, so start a packet earlier.
        preferred.iter().map(|time| time - 1.0).collect()
    }

    /// The packets by which values come too late for the next iteration, in all.
    pub fn lateness(&self, times: &[usize], interval: usize) -> usize {
        let late = |edge: &Edge| (times[edge.first] + edge.latency).saturating_sub(times[edge.second] + interval);
        self.carried.iter().map(late).sum()
    }

    /// The nodes' indices in the order of their `preferred` times, but none before one that it must follow.
    pub fn turns(&self, preferred: &[f32]) -> Vec<usize> {
        let mut turns = preferred.to_vec();
        for (index, before) in self.before.iter().enumerate() {
            turns[index] = before.iter().fold(turns[index], |turn, edge| turn.max(turns[edge.first]));
        }
        // The sort is stable, so in a tie an operand stays before its user.
        let mut order = Vec::from_iter(0..preferred.len());
        order.sort_by(|&a, &b| turns[a].total_cmp(&turns[b]));
        order
    }
}
