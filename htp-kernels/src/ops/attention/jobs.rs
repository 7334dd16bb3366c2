//! The order of a thread's work.
//!
//! Sweeps go in windows. Within one, each block goes to every sweep before the next does, and the threads take those *visits* in turn.
//! A visit waits only for earlier ones, so the earliest that is not over can always go on.

use super::Op;
use crate::relay::Turn;
use core::ops::Range;

/// A visit loads the keys and the values, and then attends for each unit of the sweep.
#[derive(Clone, Copy, PartialEq)]
pub enum Task {
    LoadKeys,
    LoadValues,
    Attend,
    /// At the first block, a unit's state is set up first. For the first unit that is before the loads, whose data takes longer to come.
    Start,
    StartAndAttend,
}

/// A task for one block and one unit. The unit's rows are the tokens of its first head, then those of its second, and so on.
#[derive(Clone, Copy)]
#[repr(align(8))]
pub struct Job {
    pub task: Task,
    /// Whether it is the cache's last block.
    pub is_last: bool,
    pub first_head: usize,
    pub first_token: usize,
    pub tokens: usize,
    pub sequence: usize,
    pub first_position: usize,
    pub positions: usize,
    /// The unit's state. The step is the block's number.
    pub turn: Turn,
}

pub struct Jobs<'a> {
    op: &'a Op<'a>,
    /// From the window's first sweep to the end of all.
    sweeps: Range<usize>,
    round: u32,
    block: u32,
    /// The sweep's place in the window.
    place: usize,
    /// Jobs of this visit that have been given out or left out.
    given: usize,
}

impl<'a> Jobs<'a> {
    pub fn new(op: &'a Op<'a>, sweeps: Range<usize>, thread: usize) -> Self {
        let mut jobs = Self { op, sweeps, round: 0, block: 0, place: 0, given: 0 };
        jobs.skip_visits(thread);
        jobs
    }

    fn skip_visits(&mut self, count: usize) {
        let params = self.op.params;
        self.place += count;
        while let window @ 1.. = self.sweeps.len().min(params.window as usize)
            && self.place >= window
        {
            self.place -= window;
            self.block += 1;
            if self.block >= params.blocks {
                self.block = 0;
                self.round += 1;
                self.sweeps.start += window;
            }
        }
    }
}

impl Iterator for Jobs<'_> {
    type Item = Job;

    #[inline(never)]
    fn next(&mut self) -> Option<Job> {
        let params = self.op.params;
        let (units, tokens, block) = (params.units as usize, params.tokens as usize, params.block as usize);
        if self.given == 3 + units {
            self.given = 0;
            self.skip_visits(params.threads as usize);
        }
        if self.sweeps.is_empty() {
            return None;
        }
        let is_first_block = self.block == 0;
        if self.given == 0 && !is_first_block {
            self.given = 1;
        }
        let (task, unit) = match self.given {
            0 => (Task::Start, 0),
            1 => (Task::LoadKeys, 0),
            2 => (Task::LoadValues, 0),
            given @ 4.. if is_first_block => (Task::StartAndAttend, given - 3),
            given => (Task::Attend, given - 3),
        };
        self.given += 1;

        let (rest, head_group) = params.radices[0].div_rem((self.sweeps.start + self.place) as u32);
        let (sequence, token_group) = params.radices[1].div_rem(rest);
        let first_token = (token_group as usize * units + unit) * tokens;
        let first_position = self.block as usize * block;
        Some(Job {
            task,
            is_last: self.block + 1 == params.blocks,
            first_head: (head_group * params.heads) as usize,
            first_token,
            tokens: (self.op.queries.shape[1] - first_token).min(tokens),
            sequence: sequence as usize,
            first_position,
            positions: (self.op.cache[0].shape[1] - first_position).min(block),
            turn: Turn { slot: self.place * units + unit, round: self.round, step: self.block },
        })
    }
}

/// Walks through the heads and tokens of a unit's rows.
#[derive(Clone, Copy)]
pub struct Owners {
    head: usize,
    token: usize,
    heads: usize,
    tokens: usize,
}

impl Owners {
    pub fn of(op: &Op, job: &Job) -> Self {
        Self { head: 0, token: 0, tokens: job.tokens, heads: op.params.heads as usize }
    }

    /// The head and the token of each of the next two rows. A row with no partner pairs with itself.
    #[inline(always)]
    pub fn next_pair(&mut self) -> [(usize, usize); 2] {
        [(); 2].map(
            #[inline(always)]
            |()| {
                let owner = (self.head, self.token);
                if self.token + 1 < self.tokens {
                    self.token += 1;
                } else if self.head + 1 < self.heads {
                    (self.head, self.token) = (self.head + 1, 0);
                }
                owner
            },
        )
    }
}
