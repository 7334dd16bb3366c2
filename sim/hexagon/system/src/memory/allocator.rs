//! A first-fit allocator of address ranges, for the heap and for mappings.

use std::collections::BTreeMap;

pub(crate) struct Allocator {
    start: u32,
    end: u32,
    /// The length of each range that is taken, by its start.
    taken: BTreeMap<u32, u32>,
}

impl Allocator {
    pub fn new(start: u32, end: u32) -> Allocator {
        Allocator { start, end, taken: BTreeMap::new() }
    }

    /// Takes the lowest free range of `len` bytes at a multiple of `align`, and gives its start.
    pub fn take(&mut self, len: u32, align: u32) -> Option<u32> {
        let len = len.max(1);
        // Try the gap before each taken range, and then the one before the end.
        let mut from = self.start;
        let start = self.taken.iter().chain([(&self.end, &0)]).find_map(|(&next, &next_len)| {
            let start = std::mem::replace(&mut from, next + next_len).checked_next_multiple_of(align)?;
            (start.checked_add(len)? <= next).then_some(start)
        })?;
        self.taken.insert(start, len);
        Some(start)
    }

    /// The length of the range that starts at `start`.
    pub fn len_at(&self, start: u32) -> Option<u32> {
        self.taken.get(&start).copied()
    }

    /// Frees the range that starts at `start`, and gives its length.
    pub fn free(&mut self, start: u32) -> Option<u32> {
        self.taken.remove(&start)
    }
}
