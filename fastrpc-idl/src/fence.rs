//! Fences: the barriers at which DSP processes that share some work wait for each other.
//!
//! A *board* is a page of shared memory with a cache line for each member and one for the host. A line has one writer.
//! The host numbers the barriers, and all members pass the same ones in order. A member announces a barrier in its own
//! line, and goes on once every other line has reached that number.
//!
//! A failure is for good. Whoever fails says so in its line, and so do those who waited for it. The host speaks for a
//! member that has died, and makes a new board afterwards.

use crate::VECTOR_BYTES;
use crate::batch::PAGE_BYTES;
use bytemuck::{Pod, Zeroable};

/// The line of the host, after those of the members.
pub const HOST: usize = PAGE_BYTES / VECTOR_BYTES - 1;
/// Most members of a board.
pub const MAX_MEMBERS: usize = HOST;

/// The start of a cache line of the board.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct Line {
    /// The last barrier that its writer has come to. The numbers wrap.
    pub arrived: u32,
    /// Not 0 once its writer will come to no other.
    pub failed: u32,
}

/// A DSP process's place on a board.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Membership {
    /// How many members the board has, or 0 if the batch has no board.
    pub members: u32,
    /// Which of them this is.
    pub member: u32,
    /// The board, among the batch's buffers.
    pub buffer: u32,
    /// How long to wait at one barrier.
    pub patience_ms: u32,
}

/// A member's wait at one barrier. Each [`step`](Self::step) takes one line, so that they can be interleaved in a test.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Wait {
    /// The barrier's number.
    number: u32,
    members: usize,
    /// The first member that has not been seen to arrive.
    awaited: usize,
    /// Whether the next line to read is the host's, which speaks for a member that has died.
    asks_host: bool,
}

/// What a [`Wait`] makes of a line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Everyone has arrived.
    Pass,
    /// Another line is to be read at once.
    Next,
    /// Another line is to be read after a pause.
    Pause,
    /// The awaited member will never arrive.
    Fail,
}

impl Wait {
    /// Begins a wait at the barrier with that `number`, and gives the member's new line. It gives `None` if its `own`
    /// line has failed.
    pub fn begin(own: Line, number: u32, members: usize) -> Option<(Self, Line)> {
        let wait = Self { number, members, awaited: 0, asks_host: false };
        (own.failed == 0).then_some((wait, Line { arrived: number, failed: 0 }))
    }

    /// The member that is waited for.
    pub fn awaited(&self) -> usize {
        self.awaited
    }

    /// The line that the next step needs.
    pub fn wants(&self) -> usize {
        if self.asks_host { HOST } else { self.awaited }
    }

    /// Takes one step of waiting at a barrier, and says how the wait goes on. `line` is the board's cache line that `wants`
    /// has named, fresh from memory. Each NPU, or *member*, writes the last barrier that it has reached in its own line,
    /// and they are awaited one by one. The host's line tells whether a member has died.
    pub fn step(&mut self, line: Line) -> Verdict {
        // The numbers wrap, so it is the sign of their difference that tells who is ahead.
        if !self.asks_host && line.arrived.wrapping_sub(self.number) as i32 >= 0 {
            self.awaited += 1;
            return if self.awaited == self.members { Verdict::Pass } else { Verdict::Next };
        }
        // While a member is late, its line and the host's are read in turn, with a pause after both.
        self.asks_host = !self.asks_host;
        match (line.failed, self.asks_host) {
            (1.., _) => Verdict::Fail,
            (0, true) => Verdict::Next,
            (0, false) => Verdict::Pause,
        }
    }
}
