//! Modulo scheduling by hill climbing, for short loops.
//!
//! Each node has a preferred time, and takes the first packet from then on that has its operands and room for it. The
//! search disturbs the preferred times until all nodes fit and their values fit the registers.

use crate::packet::Usage;
use crate::problem::Problem;
use crate::schedule::Schedule;

/// Nodes that the search may place for each initiation interval that it tries.
const EFFORT: usize = 600_000;
/// The packets before its preferred time at which a node may be placed.
const EARLINESS: f32 = 2.0;
/// The cost of a node without a packet, a value without a register, or a packet of lateness. Two packets of an iteration's
/// length cost 1.
const FAULT: usize = 8;
/// The most preferred times that change from one trial to the next.
const MAX_CHANGES: u32 = 3;
/// The most packets by which one changes, either way.
const MAX_CHANGE: f32 = 4.0;

/// Looks for a modulo schedule of that initiation `interval` by hill climbing. Each node has a preferred time, from which it
/// is placed, and each trial changes a few of those. Of the valid schedules that it meets, it gives the one with the shortest
/// iteration, which leaves the least to do before and after the loop.
pub fn search(problem: &Problem, interval: usize) -> Option<Schedule> {
    let mut random = fastrand::Rng::with_seed(interval as u64);
    let mut best_preferred = problem.preferred_times(interval);
    let mut best_cost = usize::MAX;
    let mut best_unplaced = Vec::new();
    let mut preferred = best_preferred.clone();
    let mut found = None;
    let mut found_length = usize::MAX;
    for _ in 0..EFFORT / preferred.len() {
        let (times, unplaced) = place(problem, &preferred, interval);
        // Its error is the count of the values that found no register.
        let registers = problem.allocate(&times, interval);
        let faults = unplaced.len() + problem.lateness(&times, interval) + registers.as_ref().err().unwrap_or(&0);
        let length = times.iter().copied().max().unwrap_or(0);
        if let Ok(registers) = registers
            && faults == 0
            && length < found_length
        {
            found = Some(Schedule { interval, times, registers });
            found_length = length;
        }

        // Go on from these preferred times unless they are worse, so that the search can cross level ground.
        // Of preferred times with as many faults, those with the shorter iteration are better. The weights are a choice, by
        // which a fault costs as much as 16 packets of length.
        let cost = FAULT * faults + length / 2;
        if cost <= best_cost {
            best_cost = cost;
            best_unplaced = unplaced;
            best_preferred.clone_from(&preferred);
        }
        preferred.clone_from(&best_preferred);
        disturb(&mut preferred, &best_unplaced, &mut random);
    }
    found
}

/// Moves a few of the nodes' `preferred` times by a random amount either way. Nearly half
/// the time, it picks one of the nodes that were left `unplaced`, if there are any.
fn disturb(preferred: &mut [f32], unplaced: &[usize], random: &mut fastrand::Rng) {
    for _ in 0..random.u32(1..MAX_CHANGES + 1) {
        // An index beyond the list, which just over half of these are, leaves the choice to `any`.
        let suspect = unplaced.get(random.u32(..2 * unplaced.len() as u32 + 1) as usize).copied();
        let change = 2.0 * MAX_CHANGE * random.f32() - MAX_CHANGE;
        let any = random.u32(..preferred.len() as u32) as usize;
        preferred[suspect.unwrap_or(any)] += change;
    }
}

/// Places each node in the first packet, from just before its preferred time on, that has its operands and room for it.
///
/// Gives the nodes' times, and the nodes that found no room. Those get the time at which they were ready, so that their users
/// can still be placed.
fn place(problem: &Problem, preferred: &[f32], interval: usize) -> (Vec<usize>, Vec<usize>) {
    let mut packets = vec![Usage::default(); interval];
    let mut times = vec![0; preferred.len()];
    let mut unplaced = Vec::new();
    for index in problem.turns(preferred) {
        let usage = problem.usages[index];
        let earliest = (preferred[index] - EARLINESS) as usize;
        let ready =
            problem.before[index].iter().map(|edge| times[edge.first] + edge.latency).fold(earliest, usize::max);
        // An iteration must stay shorter than two intervals.
        let time = (ready..2 * interval - 1).find(|time| (packets[time % interval] + usage).fits());
        match time {
            Some(time) => packets[time % interval] += usage,
            None => unplaced.push(index),
        }
        times[index] = time.unwrap_or(ready);
    }
    (times, unplaced)
}
