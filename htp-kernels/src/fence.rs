//! This process's membership of a board, as `fastrpc_idl::fence` describes it.

use crate::failure::{Failure, failure};
use crate::os::{self, cache, thread};
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::fence::{Line, MAX_MEMBERS, Membership, Verdict, Wait};

/// How often [`Fence::try_pass`] looks at the board before it gives up: about 100 µs.
const SPINS: usize = 512;
/// A nap is this fraction of the time slept so far, which bounds what it adds to a long wait.
const NAP_DIVISOR: u64 = 16;
const SHORTEST_NAP_US: u64 = 10;
const LONGEST_NAP_US: u64 = 10_000;

/// One process's side of the barriers of a batch.
pub struct Fence {
    /// The address of the board, which has one line for each member.
    board: usize,
    membership: Membership,
    /// Set from arriving at a barrier until it is passed.
    wait: Option<Wait>,
}

impl Fence {
    /// Joins the board at an address.
    ///
    /// # Safety
    /// 1. A page must be mapped at `board` for as long as the result is used.
    pub unsafe fn new(board: usize, membership: Membership) -> Self {
        assert!(
            membership.member < membership.members && membership.members as usize <= MAX_MEMBERS,
            "the member is not on the board"
        );
        Self { board, membership, wait: None }
    }

    fn line(&self, index: usize) -> *mut Line {
        (self.board + index * VECTOR_BYTES) as *mut Line
    }

    /// Reads a member's line from memory, past the cache.
    fn read(&self, index: usize) -> Line {
        // SAFETY: the line is on the board. Others write it at any time, hence the volatile read.
        unsafe {
            cache::synchronise(self.line(index), 1);
            self.line(index).read_volatile()
        }
    }

    fn own(&self) -> Line {
        // SAFETY: the line is on the board, and only this process writes it.
        unsafe { self.line(self.membership.member as usize).read_volatile() }
    }

    /// Sets this process's entry on the board, and flushes it from the cache for the others to see.
    #[inline(never)]
    fn write(&self, line: Line) {
        let own = self.line(self.membership.member as usize);
        // SAFETY: the line is on the board, and only this process writes it.
        unsafe {
            own.write_volatile(line);
            cache::synchronise(own, 1);
        }
    }

    /// Arrives at the barrier with that `number` unless it has, and says whether the others have too. It does not wait.
    /// It fails if this process has failed before, if a late member has, or if the host says that a member has died.
    fn look(&mut self, number: u32) -> Result<bool, Failure> {
        let mut wait = match self.wait.take() {
            Some(wait) => wait,
            None => {
                let (wait, line) = Wait::begin(self.own(), number, self.membership.members as usize)
                    .ok_or_else(|| failure!(Peer, "an earlier batch has failed"))?;
                self.write(line);
                wait
            }
        };
        loop {
            // Read the members' entries on the board one by one. At one that has yet to arrive, read the host's too, and
            // keep the wait for the next call.
            match wait.step(self.read(wait.wants())) {
                Verdict::Pass => return Ok(true),
                Verdict::Next => {}
                Verdict::Pause => break self.wait = Some(wait),
                Verdict::Fail => return Err(failure!(Peer, "another member of its group has failed")),
            }
        }
        Ok(false)
    }

    /// Passes a barrier if that takes no more than a moment, and nobody is `waiting` for what this process holds.
    /// Says whether it has passed. If not, it has still arrived, and a later call goes on with the same wait.
    pub fn try_pass(&mut self, number: u32, waiting: impl Fn() -> bool) -> Result<bool, Failure> {
        for _ in 0..SPINS {
            if self.look(number)? {
                return Ok(true);
            } else if waiting() {
                break;
            }
            os::pause();
        }
        Ok(false)
    }

    /// Passes a barrier, calling `idle` before each nap. The naps grow, so that they add a sixteenth to a long wait.
    /// It fails once they add up to more than `patience_ms`.
    pub fn pass(&mut self, number: u32, idle: impl Fn()) -> Result<(), Failure> {
        let mut slept_us = 0u64;
        while !self.look(number)? {
            if slept_us > 1000 * u64::from(self.membership.patience_ms) {
                let member = self.wait.map_or(0, |wait| wait.awaited());
                let ms = self.membership.patience_ms;
                return Err(failure!(Peer, "member {member} of its group did not come to a barrier in {ms} ms"));
            }
            idle();
            let nap = (slept_us / NAP_DIVISOR).clamp(SHORTEST_NAP_US, LONGEST_NAP_US);
            thread::sleep(nap);
            slept_us += nap;
        }
        Ok(())
    }

    /// Releases whoever waits for this process, now or later.
    pub fn fail(&self) {
        self.write(Line { failed: 1, ..self.own() });
    }
}
