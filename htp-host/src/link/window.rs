//! Which buffers a DSP process keeps in its address space.
//!
//! Decoding walks the weights in a cycle, in which the buffer that was used longest ago is the one needed next. So room
//! is made by dropping the buffer that is needed last. Buffers that ops write are pinned: they go only if nothing else can.

use fastrpc_idl::batch::{BufferDesc, MAX_MAPPINGS};
use rustc_hash::FxHashMap;

/// For each buffer, by its file descriptor, how soon the ops that are known to follow use it.
pub(crate) type NextUses = FxHashMap<u32, usize>;

/// What is known of a buffer that some op has used.
struct Entry {
    buffer: BufferDesc,
    mapped: bool,
    /// Whether any op has written to it.
    pinned: bool,
    /// The window's clock at its latest use.
    last_use: u64,
}

/// How soon a buffer should be dropped: the greatest goes first. The fields are compared in their order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct EvictionRank {
    is_unpinned: bool,
    /// Whether it has sat out a whole cycle, and so belongs to something that is idle, such as another model.
    is_idle: bool,
    /// `usize::MAX` if no op is known to need it.
    next_use: usize,
    /// In a cycle, what was used last is needed last.
    last_use: u64,
    /// Breaks ties, so that the choice does not depend on the order of a hash map.
    fd: u32,
}

/// The host's record of a DSP process's mappings.
pub(crate) struct Window {
    /// The bytes that may be mapped. An op that needs more is tried all the same.
    room: u64,
    mapped_bytes: u64,
    mapped_count: usize,
    /// Counts the ops.
    clock: u64,
    /// By file descriptor.
    entries: FxHashMap<u32, Entry>,
}

impl Window {
    pub fn new(room: u64) -> Self {
        Self { room, mapped_bytes: 0, mapped_count: 0, clock: 0, entries: FxHashMap::default() }
    }

    /// Learns that the DSP could not map so many bytes at once.
    pub fn refused(&mut self, bytes: u64) {
        self.room = self.room.min(bytes - 1);
    }

    /// Notes that an op uses these buffers, each with whether it writes there, and gives the mappings that the DSP must drop
    /// before it, so that they fit.
    ///
    /// Decoding goes through the weights in a cycle, once for each token, so the buffers that are needed last are dropped. One
    /// that an op has written is *pinned*, and goes only if no other can.
    ///
    /// `next_uses` is asked only if some must go.
    pub fn admit(
        &mut self,
        used: impl IntoIterator<Item = (BufferDesc, bool)>,
        next_uses: impl FnOnce() -> NextUses,
    ) -> Vec<BufferDesc> {
        self.clock += 1;

        // Count the op's buffers as mapped. If one must be mapped again, its previous use was one cycle ago. The clock counts
        // ops from 1, so a use at 0 means none.
        let mut cycle_start = 0;
        for (buffer, written) in used {
            let entry =
                self.entries.entry(buffer.fd).or_insert(Entry { buffer, mapped: false, pinned: false, last_use: 0 });
            if !entry.mapped {
                entry.mapped = true;
                self.mapped_bytes += u64::from(buffer.bytes);
                self.mapped_count += 1;
                cycle_start = cycle_start.max(entry.last_use);
            }
            entry.pinned |= written;
            entry.last_use = self.clock;
        }
        if self.fits() {
            return Vec::new();
        }

        // Drop buffers that this op does not use, until the rest fit.
        let next_uses = next_uses();
        let spare = self.entries.values().filter(|entry| entry.mapped && entry.last_use < self.clock);
        let mut spare: Vec<_> = spare.map(|entry| entry.buffer).collect();
        spare.sort_by_cached_key(|&buffer| self.eviction_rank(buffer, cycle_start, &next_uses));
        let mut victims = Vec::new();
        while !self.fits()
            && let Some(victim) = spare.pop()
        {
            self.unmap(victim);
            victims.push(victim);
        }
        victims
    }

    /// Chooses which of some buffers to give up for another that is `wanted`, or gives `None` if there are none.
    ///
    /// One that an op has written is chosen only if there is no other. Apart from that, idle ones go first. Decoding goes
    /// through the weights in a cycle, so the wanted one was last used one cycle ago. A buffer is idle if it has not been used
    /// since, and is not in `next_uses`. If the wanted one has no last use, none is idle.
    pub fn needed_last(
        &self,
        buffers: impl Iterator<Item = BufferDesc>,
        wanted: Option<BufferDesc>,
        next_uses: &NextUses,
    ) -> Option<BufferDesc> {
        let cycle_start = wanted.and_then(|wanted| self.entries.get(&wanted.fd)).map_or(0, |entry| entry.last_use);
        buffers.max_by_key(|&buffer| self.eviction_rank(buffer, cycle_start, next_uses))
    }

    /// Ranks a buffer for dropping: the greatest goes first, and the fields are compared in their order.
    ///
    /// So buffers that no op has written go first. Among those come first the idle ones, which have no known next use and have
    /// sat out a whole cycle through the weights; `cycle_start` is the count of ops one cycle ago. Then come those whose next
    /// use is furthest off, and then the most recently used, which a cycle needs last. A buffer that no op has used has a last
    /// use of 0.
    fn eviction_rank(&self, buffer: BufferDesc, cycle_start: u64, next_uses: &NextUses) -> EvictionRank {
        let entry = self.entries.get(&buffer.fd);
        let last_use = entry.map_or(0, |entry| entry.last_use);
        let next_use = next_uses.get(&buffer.fd).copied().unwrap_or(usize::MAX);
        EvictionRank {
            is_unpinned: entry.is_none_or(|entry| !entry.pinned),
            is_idle: next_use == usize::MAX && last_use < cycle_start,
            next_use,
            last_use,
            fd: buffer.fd,
        }
    }

    fn fits(&self) -> bool {
        self.mapped_bytes <= self.room && self.mapped_count <= MAX_MAPPINGS
    }

    /// Counts a buffer as mapped no longer, if it was. The record of its uses stays.
    fn unmap(&mut self, buffer: BufferDesc) {
        if let Some(entry) = self.entries.get_mut(&buffer.fd)
            && entry.mapped
        {
            entry.mapped = false;
            self.mapped_bytes -= u64::from(buffer.bytes);
            self.mapped_count -= 1;
        }
    }

    /// Notes that a buffer is being withdrawn, and says whether any op has used it.
    pub fn evict(&mut self, buffer: BufferDesc) -> bool {
        self.unmap(buffer);
        self.entries.contains_key(&buffer.fd)
    }

    /// Forgets a withdrawn buffer that is being freed.
    pub fn forget(&mut self, buffer: BufferDesc) {
        self.entries.remove(&buffer.fd);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    const STATE: BufferDesc = BufferDesc { fd: 0, bytes: 50 };

    /// Runs `ops`, which each read a buffer and write [`STATE`], `sight` at a time. Gives the bytes that were dropped.
    fn walk(window: &mut Window, ops: &[BufferDesc], sight: usize) -> u64 {
        let mut dropped = 0;
        for ops in ops.chunks(sight) {
            for (at, &buffer) in ops.iter().enumerate() {
                let later = || ops.iter().enumerate().skip(at).rev().map(|(at, buffer)| (buffer.fd, at)).collect();
                let victims = window.admit([(buffer, false), (STATE, true)], later);
                assert!(window.fits() && !victims.contains(&STATE) && !victims.contains(&buffer));
                dropped += victims.iter().map(|victim| u64::from(victim.bytes)).sum::<u64>();
            }
        }
        dropped
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(6), ..Default::default() })]

        /// No policy can remap less than what does not fit.
        #[test]
        fn a_cycle_remaps_little_more_than_what_does_not_fit(
            sizes in prop::collection::vec(90u32..128, 34..60),
            idle in 0u32..20,
            sees_all: bool,
        ) {
            let room = 3200;
            let mut ops = Vec::new();
            let buffers: Vec<_> = (1..).zip(&sizes).map(|(fd, &bytes)| BufferDesc { fd, bytes }).collect();
            for pair in buffers.windows(2) {
                // A layer that straddles two buffers goes to and fro.
                ops.extend(if sees_all { [pair[0], pair[1], pair[0]] } else { [pair[0]; 3] });
            }
            ops.extend(buffers.last());
            let mut window = Window::new(room);
            walk(&mut window, &Vec::from_iter((0..idle).map(|fd| BufferDesc { fd: 100 + fd, bytes: 100 })), 1);
            let sight = if sees_all { ops.len() } else { 1 };
            let tokens: Vec<_> = (0..22).map(|_| walk(&mut window, &ops, sight)).collect();
            let excess = (sizes.iter().map(|&bytes| u64::from(bytes)).sum::<u64>() + 50).saturating_sub(room);
            let mean = tokens[2..].iter().sum::<u64>() / 20;
            prop_assert!(mean >= excess && mean <= excess + excess / 10 + 200, "{mean} for {excess}");
        }
    }

    #[test]
    fn the_number_of_mappings_is_bounded_too() {
        let ops: Vec<_> = (1..=300).map(|fd| BufferDesc { fd, bytes: 1 }).collect();
        assert_eq!(walk(&mut Window::new(u64::MAX), &ops, 1), 301 - MAX_MAPPINGS as u64);
    }
}
