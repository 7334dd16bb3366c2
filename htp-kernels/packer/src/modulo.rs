//! Modulo scheduling by hill climbing, for short loops.
//!
//! Each node has a wish for its time, and takes the first packet from then on that has its operands and room for it. The
//! search disturbs the wishes until all nodes fit and their values fit the registers.

use crate::packet::Usage;
use crate::problem::Problem;
use crate::schedule::Schedule;

/// Nodes that the search may place for each period that it tries.
const EFFORT: usize = 600_000;
/// The packets before its wish at which a node may be placed.
const EARLINESS: f32 = 2.0;
/// The cost of a node without a packet, a value without a register, or a packet of lateness. Two packets of a step's length cost 1.
const FAULT: usize = 8;
/// The most wishes that change from one trial to the next.
const MAX_CHANGES: u32 = 3;
/// The most packets by which one changes, either way.
const MAX_CHANGE: f32 = 4.0;

/// Looks for a modulo schedule of that `period` by hill climbing. Each node has a *wish*, the time from which it is placed,
/// and each trial changes a few of those. Of the valid schedules that it meets, it gives the one with the shortest step,
/// which leaves the least to do before and after the loop.
pub fn search(problem: &Problem, period: usize) -> Option<Schedule> {
    let mut random = fastrand::Rng::with_seed(period as u64);
    let mut best_wishes = problem.first_wishes(period);
    let mut best_cost = usize::MAX;
    let mut best_unplaced = Vec::new();
    let mut wishes = best_wishes.clone();
    let mut found = None;
    let mut found_length = usize::MAX;
    for _ in 0..EFFORT / wishes.len() {
        let (times, unplaced) = place(problem, &wishes, period);
        // Its error is the count of the values that found no register.
        let registers = problem.allocate(&times, period);
        let faults = unplaced.len() + problem.lateness(&times, period) + registers.as_ref().err().unwrap_or(&0);
        let length = times.iter().copied().max().unwrap_or(0);
        if let Ok(registers) = registers
            && faults == 0
            && length < found_length
        {
            found = Some(Schedule { period, times, registers });
            found_length = length;
        }

        // Go on from these wishes unless they are worse, so that the search can cross level ground.
        // Of wishes with as many faults, those with the shorter step are better.
        let cost = FAULT * faults + length / 2;
        if cost <= best_cost {
            best_cost = cost;
            best_unplaced = unplaced;
            best_wishes.clone_from(&wishes);
        }
        wishes.clone_from(&best_wishes);
        disturb(&mut wishes, &best_unplaced, &mut random);
    }
    found
}

/// Moves a few of the nodes' `wishes`, the times at which they are to be placed, by a random amount either way. Nearly half
/// the time, it picks one of the nodes that were left `unplaced`, if there are any.
fn disturb(wishes: &mut [f32], unplaced: &[usize], random: &mut fastrand::Rng) {
    for _ in 0..random.u32(1..MAX_CHANGES + 1) {
        // An index beyond the list, which just over half of these are, leaves the choice to `any`.
        let suspect = unplaced.get(random.u32(..2 * unplaced.len() as u32 + 1) as usize).copied();
        let change = 2.0 * MAX_CHANGE * random.f32() - MAX_CHANGE;
        let any = random.u32(..wishes.len() as u32) as usize;
        wishes[suspect.unwrap_or(any)] += change;
    }
}

/// Places each node in the first packet, from just before its wish on, that has its operands and room for it.
///
/// Gives the nodes' times, and the nodes that found no room. Those get the time at which they were ready, so that their users
/// can still be placed.
fn place(problem: &Problem, wishes: &[f32], period: usize) -> (Vec<usize>, Vec<usize>) {
    let mut packets = vec![Usage::default(); period];
    let mut times = vec![0; wishes.len()];
    let mut unplaced = Vec::new();
    for index in problem.turns(wishes) {
        let usage = problem.usages[index];
        let earliest = (wishes[index] - EARLINESS) as usize;
        let ready = problem.before[index].iter().map(|edge| times[edge.first] + edge.gap).fold(earliest, usize::max);
        // A step must stay shorter than two periods.
        let time = (ready..2 * period - 1).find(|time| (packets[time % period] + usage).fits());
        match time {
            Some(time) => packets[time % period] += usage,
            None => unplaced.push(index),
        }
        times[index] = time.unwrap_or(ready);
    }
    (times, unplaced)
}
