//! The fence protocol, checked by searching every order of its reads and writes.

use fastrpc_idl::fence::{HOST, Line, Verdict, Wait};
use std::collections::{HashMap, HashSet};

const BARRIERS: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Doing {
    Work,
    Wait(Wait),
    /// It has met a failure, and has yet to say so.
    Fail,
    /// It has answered with success, or with a failure.
    Done(bool),
    Dead,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct World {
    /// What each member does, how many pieces of work it has finished, and its line.
    members: Vec<(Doing, u32, Line)>,
    host: Line,
    /// Whether anything has gone wrong.
    faulty: bool,
}

/// The part of the protocol that a search leaves out, to show that it would notice.
#[derive(Clone, Copy, PartialEq)]
enum Omit {
    Nothing,
    Wrapping,
    Release,
    Host,
}

/// Every world that one step leads to. Work may fail, and a member may die at any time.
fn successors(world: &World, first: u32, omit: Omit) -> Vec<World> {
    let mut next = Vec::new();
    for (index, &(doing, done, line)) in world.members.iter().enumerate() {
        let mut add = |member, fault: bool| {
            next.push(World { faulty: world.faulty || fault, ..world.clone() });
            next.last_mut().unwrap().members[index] = member;
        };
        match doing {
            Doing::Work => {
                let (wait, arrived) = Wait::begin(line, first.wrapping_add(done), world.members.len()).unwrap();
                add((Doing::Wait(wait), done + 1, arrived), false);
                add((Doing::Fail, done, line), true);
            }
            Doing::Wait(mut wait) => {
                let mut read = if wait.wants() == HOST { world.host } else { world.members[wait.wants()].2 };
                if omit == Omit::Wrapping && read.arrived >= line.arrived {
                    read.arrived = line.arrived;
                }
                let doing = match wait.step(read) {
                    Verdict::Pass if done == BARRIERS => Doing::Done(true),
                    Verdict::Pass => Doing::Work,
                    Verdict::Next | Verdict::Pause => Doing::Wait(wait),
                    Verdict::Fail => Doing::Fail,
                };
                add((doing, done, line), false);
            }
            Doing::Fail => {
                add((Doing::Done(false), done, Line { failed: (omit != Omit::Release).into(), ..line }), false)
            }
            Doing::Done(_) => continue,
            Doing::Dead => {
                next.push(World { host: Line { failed: (omit != Omit::Host).into(), ..world.host }, ..world.clone() });
                continue;
            }
        }
        add((Doing::Dead, done, line), true);
    }
    next
}

/// Gives the number of worlds, or the first rule that one breaks.
fn search(members: usize, first: u32, omit: Omit) -> Result<usize, &'static str> {
    let line = Line { arrived: first.wrapping_sub(1), failed: 0 };
    let start = World { members: vec![(Doing::Work, 0, line); members], host: line, faulty: false };
    let (mut worlds, mut numbers) = (vec![start.clone()], HashMap::from([(start, 0)]));
    // For each world, those that lead to it without a further fault.
    let (mut causes, mut ends) = (vec![Vec::new()], Vec::new());
    for number in 0.. {
        let Some(world) = worlds.get(number).cloned() else { break };
        let slowest = world.members.iter().map(|member| member.1).min().unwrap();
        for &(doing, done, _) in &world.members {
            if matches!(doing, Doing::Work | Doing::Done(true)) && done > slowest {
                return Err("a member passed a barrier before all had finished their work");
            }
            if doing == Doing::Fail && !world.faulty {
                return Err("a member failed for no reason");
            }
        }
        if world.members.iter().all(|member| matches!(member.0, Doing::Done(_) | Doing::Dead)) {
            ends.push(number);
        }
        for next in successors(&world, first, omit) {
            let is_fault = |(was, is): (&(Doing, _, _), &(Doing, _, _))| {
                was.0 != is.0 && (is.0 == Doing::Dead || (was.0, is.0) == (Doing::Work, Doing::Fail))
            };
            let healthy = !world.members.iter().zip(&next.members).any(is_fault);
            let known = *numbers.entry(next.clone()).or_insert_with(|| {
                worlds.push(next);
                causes.push(Vec::new());
                worlds.len() - 1
            });
            causes[known].extend(healthy.then_some(number));
        }
    }
    let mut can_end: HashSet<_> = ends.iter().copied().collect();
    while let Some(number) = ends.pop() {
        ends.extend(causes[number].iter().filter(|&&cause| can_end.insert(cause)));
    }
    if can_end.len() == worlds.len() { Ok(worlds.len()) } else { Err("a member waits for ever") }
}

#[test]
fn nobody_passes_early_and_nobody_is_left_waiting() {
    for members in [2, 3] {
        let starts = [1, i32::MAX as u32, u32::MAX - 1, u32::MAX, 0];
        let sizes = starts.map(|first| search(members, first, Omit::Nothing).unwrap());
        assert_eq!(sizes, [sizes[0]; 5], "wrapping must change nothing");
    }
}

#[test]
fn the_search_notices_each_missing_part() {
    assert!(search(2, u32::MAX, Omit::Wrapping).unwrap_err().contains("passed a barrier"));
    assert!(search(2, 1, Omit::Release).unwrap_err().contains("for ever"));
    assert!(search(2, 1, Omit::Host).unwrap_err().contains("for ever"));
}

#[test]
fn a_member_that_has_failed_comes_to_no_later_barrier() {
    assert_eq!(Wait::begin(Line { arrived: 4, failed: 1 }, 9, 2), None);
}
