//! One session's data caches, as state for each 128-byte line of its address space.
//!
//! The caches hold no data: loads and stores go straight to memory. For hazards, a line stays cached until the program
//! cleans or invalidates it, since nothing promises an eviction. For timing, lines leave L1 and L2 in the order they came.

use std::collections::{HashMap, VecDeque};

use super::{LINE, Zeroed};

/// The bits of a line's state, and the states in which an access can take the fast path.
pub(crate) mod line {
    /// May be in the cache.
    pub const VALID: u16 = 1;
    /// Written and not yet cleaned.
    pub const DIRTY: u16 = 1 << 1;
    /// Memory changed behind it.
    pub const STALE: u16 = 1 << 2;
    /// It was another session that made it stale.
    pub const BY_PEER: u16 = 1 << 3;
    /// For timing, it is in L1.
    pub const IN_L1: u16 = 1 << 4;
    /// For timing, it is in L2.
    pub const IN_L2: u16 = 1 << 5;
    /// A prefetch is bringing it.
    pub const COMING: u16 = 1 << 6;
    /// Part of a shared buffer.
    pub const SHARED: u16 = 1 << 7;
    /// It has held a DMA descriptor.
    pub const DESCRIPTOR: u16 = 1 << 8;
    /// It is in `Cache::listed`.
    pub const LISTED: u16 = 1 << 9;

    /// A hit in L1, where no done bit can be.
    #[inline]
    pub fn is_fast_scalar_load(state: u16) -> bool {
        state & (IN_L1 | STALE | DESCRIPTOR) == IN_L1
    }

    /// A hit on a line that is dirty already.
    #[inline]
    pub fn is_fast_scalar_store(state: u16) -> bool {
        state & (DIRTY | IN_L2 | STALE | DESCRIPTOR) == DIRTY | IN_L2
    }

    /// A hit in L2, on a line that has arrived.
    #[inline]
    pub fn is_fast_vector_load(state: u16) -> bool {
        state & (IN_L2 | STALE | COMING) == IN_L2
    }

    /// As a scalar store, with no copy in L1 to take out.
    #[inline]
    pub fn is_fast_vector_store(state: u16) -> bool {
        state & (DIRTY | IN_L2 | IN_L1 | STALE | DESCRIPTOR) == DIRTY | IN_L2
    }
}

use line::*;

/// Lines in 4 GiB, and one more for an unaligned vector at the very end.
const LINES: usize = (u32::MAX / LINE) as usize + 2;

/// The state of one session's caches. Its tables are indexed by a line's number, which is its address over [`LINE`].
pub(crate) struct Cache {
    /// The [`line`] bits of each line. They are zero for a line that is not mapped.
    pub state: Zeroed<u16>,
    /// For a dirty line, the packet that first wrote it.
    pub writer: Zeroed<u32>,
    /// The low bits of the cycle at which a line came, will come or became dirty.
    pub since: Zeroed<u32>,
    /// For a stale line, which bytes changed and who changed them.
    pub changed: HashMap<usize, (u128, &'static str)>,
    /// Every valid line, and some that were.
    listed: Vec<u32>,
    l1: Fifo,
    l2: Fifo,
    /// Shared lines as they were when the host last had control.
    pub seen: Vec<(usize, [u8; LINE as usize])>,
}

/// The lines of one cache level, in the order in which they came.
struct Fifo {
    lines: VecDeque<u32>,
    capacity: usize,
}

impl Fifo {
    /// Adds a line, and gives the one that it pushes out.
    fn admit(&mut self, line: usize) -> Option<usize> {
        let evicted = if self.lines.len() == self.capacity { self.lines.pop_front() } else { None };
        self.lines.push_back(line as u32);
        evicted.map(|line| line as usize)
    }
}

impl Cache {
    /// Empty caches that hold so many lines. The tables have an entry for each line of the address space, but take memory
    /// only where they are touched. It is `None` if they cannot be allocated.
    pub fn new(l1_lines: usize, l2_lines: usize) -> Option<Cache> {
        let fifo = |capacity| Fifo { lines: VecDeque::new(), capacity };
        Some(Cache {
            state: Zeroed::new(LINES)?,
            writer: Zeroed::new(LINES)?,
            since: Zeroed::new(LINES)?,
            changed: HashMap::new(),
            listed: Vec::new(),
            l1: fifo(l1_lines),
            l2: fifo(l2_lines),
            seen: Vec::new(),
        })
    }

    /// Sets bits of a line in a way that [`Cache::forget`] can undo.
    pub fn set(&mut self, line: usize, bits: u16) {
        if self.state[line] & LISTED == 0 {
            self.listed.push(line as u32);
        }
        self.state[line] |= bits | LISTED;
    }

    pub fn fill_l2(&mut self, line: usize, shared: bool) {
        if let Some(evicted) = self.l2.admit(line) {
            self.state[evicted] &= !(IN_L1 | IN_L2 | COMING);
        }
        self.set(line, VALID | IN_L2 | if shared { SHARED } else { 0 });
    }

    pub fn fill_l1(&mut self, line: usize) {
        if let Some(evicted) = self.l1.admit(line) {
            self.state[evicted] &= !IN_L1;
        }
        self.state[line] |= IN_L1;
    }

    /// Notes that those bytes of a line changed in memory, if the line is cached.
    pub fn mark_stale(&mut self, line: usize, bytes: u128, by: &'static str, flags: u16) {
        if self.state[line] & VALID != 0 {
            self.state[line] |= STALE | flags;
            let entry = self.changed.entry(line).or_insert((0, by));
            *entry = (entry.0 | bytes, by);
        }
    }

    /// Takes the stale mark off a line.
    pub fn clear_stale(&mut self, line: usize) {
        if self.state[line] & STALE != 0 {
            self.state[line] &= !(STALE | BY_PEER);
            self.changed.remove(&line);
        }
    }

    /// Drops a line from the caches. That it has held a descriptor is remembered.
    pub fn invalidate(&mut self, line: usize) {
        self.clear_stale(line);
        self.state[line] &= DESCRIPTOR | LISTED;
    }

    /// Drops every line from the caches. `listed` has the lines whose state is not zero, and keeps only those that have
    /// held a DMA descriptor, which is remembered.
    pub fn invalidate_all(&mut self) {
        let state = &mut self.state;
        self.listed.retain(|&line| {
            let state = &mut state[line as usize];
            *state = if *state & DESCRIPTOR != 0 { DESCRIPTOR | LISTED } else { 0 };
            *state != 0
        });
        self.changed.clear();
        self.l1.lines.clear();
        self.l2.lines.clear();
    }

    /// Drops all that is known of some addresses, which are being unmapped.
    pub fn forget(&mut self, addresses: std::ops::Range<u32>) {
        let lines = (addresses.start / LINE) as usize..(addresses.end / LINE) as usize;
        for line in self.listed.extract_if(.., |line| lines.contains(&(*line as usize))) {
            self.state[line as usize] = 0;
        }
        self.changed.retain(|line, _| !lines.contains(line));
        self.seen.retain(|(line, _)| !lines.contains(line));
    }

    /// The lines that have all of `bits`.
    pub fn lines_with(&self, bits: u16) -> impl Iterator<Item = usize> {
        self.listed.iter().map(|&line| line as usize).filter(move |&line| self.state[line] & bits == bits)
    }

    /// The numbers of the lines of shared buffers that are in L2 now, each once. L2's queue may list a line twice, if it
    /// was dropped and came again.
    pub fn resident_shared(&mut self) -> Vec<usize> {
        let mut lines = Vec::new();
        for line in self.l2.lines.iter().map(|&line| line as usize) {
            if self.state[line] & (SHARED | IN_L2) == SHARED | IN_L2 {
                // The bit is cleared for now, so that a second mention of the line is passed over.
                self.state[line] &= !SHARED;
                lines.push(line);
            }
        }
        lines.iter().for_each(|&line| self.state[line] |= SHARED);
        lines
    }
}
