//! Modulo scheduling. A pass starts every `period` packets, and its end overlaps the start of the next.
//!
//! Each node has a wish for its time, and takes the first packet from then on that has its operands and room for it. The
//! search disturbs the wishes until all nodes fit and their values fit the registers.

use crate::graph::{Class, Graph, Home, Value};
use crate::registers::{self, Pinned, Registers};
use std::sync::LazyLock;

/// Nodes that the search may place for each period that it tries.
const EFFORT: usize = 600_000;

pub struct Schedule {
    pub period: usize,
    /// For each node. All are below two periods.
    pub times: Vec<usize>,
    pub registers: Registers,
}

/// A packet's classes, as digits that count from 1.
type Packet = usize;
const RADIX: usize = Class::ALL.len() + 1;

/// Whether each packet of up to four instructions is legal.
static LEGAL: LazyLock<Vec<bool>> = LazyLock::new(|| {
    fn fits(packet: Packet, slots: u8, units: u8) -> bool {
        let Some(class) = (packet % RADIX).checked_sub(1) else { return packet == 0 };
        let (own_slots, choices) = Class::ALL[class].needs();
        let mut free_slots = [1, 2, 4, 8].into_iter().filter(|slot| own_slots & !slots & slot != 0);
        free_slots
            .any(|slot| choices.iter().any(|set| set & units == 0 && fits(packet / RADIX, slots | slot, units | set)))
    }
    (0..RADIX.pow(4)).map(|packet| fits(packet, 0, 0)).collect()
});

/// The share of a packet that each class takes of the set of slots or units that a pass needs most.
fn bottleneck(graph: &Graph) -> [f32; Class::ALL.len()] {
    let share = |set: u8, count: u32| count as f32 / set.count_ones() as f32;
    let slots = (1..16).map(|set| Class::ALL.map(|class| share(set, (class.needs().0 & !set == 0).into())));
    let fewest =
        |class: Class, set: u8| class.needs().1.iter().map(|units| (units & set).count_ones()).min().unwrap_or(0);
    let units = (1..32).map(|set| Class::ALL.map(|class| share(set, fewest(class, set))));
    slots.chain(units).max_by(|a, b| load(graph, a).total_cmp(&load(graph, b))).expect("there are sets")
}

fn load(graph: &Graph, shares: &[f32]) -> f32 {
    graph.nodes.iter().map(|node| shares[node.class as usize]).sum()
}

/// The fewest packets that could hold a pass.
pub fn bound(graph: &Graph) -> usize {
    (load(graph, &bottleneck(graph)) - 0.01).ceil() as usize
}

struct Problem<'a> {
    graph: &'a Graph,
    pinned: Pinned,
    /// For each node, those that it must follow, and by how many packets.
    before: Vec<Vec<(usize, usize)>>,
    /// A node that overwrites what the next pass starts from, one that reads that, and the packets between them.
    carried: Vec<(usize, usize, usize)>,
}

impl<'a> Problem<'a> {
    fn new(graph: &'a Graph) -> Self {
        let nodes = || graph.nodes.iter().enumerate();
        let mut before =
            Vec::from_iter(nodes().map(|(_, node)| {
                Vec::from_iter(node.inputs().map(|(position, input)| (input, node.latency(position))))
            }));
        let mut carried = Vec::new();
        for ((writer, node), (reader, other)) in
            nodes().flat_map(|one| nodes().take(one.0).map(move |other| (one, other)))
        {
            if node.class == Class::Scalar && node.pointer == other.pointer {
                before[writer].push((reader, 0));
                carried.push((writer, reader, 1));
            } else if matches!(node.home, Home::Total(row) if other.operands.contains(&Value::Total(row))) {
                carried.push((writer, reader, 2));
            }
        }
        Self { graph, pinned: Pinned::of(graph), before, carried }
    }

    /// The nodes in the order of their recording, at the pace of the bottleneck. Loads come just before their users.
    fn first_wishes(&self, period: usize) -> Vec<f32> {
        let nodes = &self.graph.nodes;
        let is_paced = |index: usize| !self.before[index].is_empty() && nodes[index].class != Class::Scalar;
        let shares = bottleneck(self.graph);
        let weight = |index: usize| if is_paced(index) { 0.1 + shares[nodes[index].class as usize] } else { 0.0 };
        let (pace, mut count) = (period as f32 / (0..nodes.len()).map(weight).sum::<f32>(), 0.0);
        let mut wishes = Vec::from_iter((0..nodes.len()).map(|index| {
            count += weight(index);
            if is_paced(index) { count * pace } else { period as f32 }
        }));
        for index in (0..nodes.len()).rev().filter(|&index| nodes[index].class != Class::Scalar) {
            for &(input, gap) in
                self.before[index].iter().filter(|(input, _)| !is_paced(*input) || nodes[*input].home != Home::InPlace)
            {
                wishes[input] = wishes[input].min(wishes[index] - gap as f32 / 2.0);
            }
        }
        wishes.iter().map(|wish| wish - 1.0).collect()
    }

    /// Places the nodes, and gives their times and those that found no room.
    fn place(&self, wishes: &[f32], period: usize) -> (Vec<usize>, Vec<usize>) {
        let mut turns = wishes.to_vec();
        for (index, before) in self.before.iter().enumerate() {
            turns[index] = before.iter().fold(turns[index], |turn, &(input, _)| turn.max(turns[input]));
        }
        let mut order = Vec::from_iter(0..wishes.len());
        order.sort_by(|&a, &b| turns[a].total_cmp(&turns[b]));
        let (mut packets, mut times, mut homeless, legal) =
            (vec![0; period], vec![0; wishes.len()], Vec::new(), &*LEGAL);
        for index in order {
            let ready = self.before[index]
                .iter()
                .map(|&(input, gap)| times[input] + gap)
                .fold((wishes[index] - 2.0) as usize, usize::max);
            let with = |packet: Packet| packet * RADIX + 1 + self.graph.nodes[index].class as usize;
            let time = (ready..2 * period - 1).find(|time| legal.get(with(packets[time % period])) == Some(&true));
            match time {
                Some(time) => packets[time % period] = with(packets[time % period]),
                None => homeless.push(index),
            }
            times[index] = time.unwrap_or(ready);
        }
        (times, homeless)
    }

    fn solve(&self, period: usize) -> Option<Schedule> {
        let (mut wishes, mut random) = (self.first_wishes(period), fastrand::Rng::with_seed(period as u64));
        let (mut best, mut trial, count) = (usize::MAX, wishes.clone(), wishes.len() as u32);
        let (mut suspects, mut found, mut shortest) = (Vec::new(), None, usize::MAX);
        for _ in 0..EFFORT / wishes.len() {
            let (times, homeless) = self.place(&trial, period);
            let late = self
                .carried
                .iter()
                .map(|&(writer, reader, gap)| (times[writer] + gap).saturating_sub(times[reader] + period));
            let (late, registers) =
                (late.sum::<usize>(), registers::allocate(self.graph, &self.pinned, &times, period));
            let faults = homeless.len() + late + registers.as_ref().err().unwrap_or(&0);
            // A short pass leaves less to do before and after the loop.
            let length = times.iter().copied().max().unwrap_or(0);
            if let (0, Ok(registers), true) = (faults, registers, length < shortest) {
                (found, shortest) = (Some(Schedule { period, times, registers }), length);
            }
            let cost = 8 * faults + length / 2;
            if cost <= best {
                (best, suspects) = (cost, homeless);
                wishes.clone_from(&trial);
            }
            trial.clone_from(&wishes);
            for _ in 0..random.u32(1..4) {
                let suspect = suspects.get(random.u32(..2 * suspects.len() as u32 + 1) as usize).copied();
                trial[suspect.unwrap_or(random.u32(..count) as usize)] += 8.0 * random.f32() - 4.0;
            }
        }
        found
    }
}

pub fn search(graph: &Graph) -> Schedule {
    let (problem, least) = (Problem::new(graph), bound(graph));
    let mut periods = (least..4 * least).step_by(least.div_ceil(40));
    periods.find_map(|period| problem.solve(period)).expect("a long enough period has room for anything")
}
