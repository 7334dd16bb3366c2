//! Large buffers that are shared out among panels of weights.

use crate::driver::Buffer;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

/// Part of an arena.
pub struct Extent {
    pub buffer: Arc<Buffer>,
    pub bytes: Range<usize>,
}

pub struct Arena {
    buffer: Arc<Buffer>,
    /// The end of each run of unused bytes, by its start. Neighbours are merged.
    free: BTreeMap<usize, usize>,
}

impl Arena {
    pub fn new(buffer: Buffer) -> Self {
        Self { free: BTreeMap::from([(0, buffer.len())]), buffer: Arc::new(buffer) }
    }

    pub fn len(&self) -> usize {
        self.buffer.len()
    }

    /// Whether it has one free run of its whole length.
    pub fn is_unused(&self) -> bool {
        self.free.get(&0) == Some(&self.len())
    }

    /// Takes `len` bytes from the start of the first free run that is long enough, if there is one.
    pub fn take(&mut self, len: usize) -> Option<Extent> {
        let (&start, &end) = self.free.iter().find(|&(start, end)| end - start >= len)?;
        self.free.remove(&start);
        if start + len < end {
            self.free.insert(start + len, end);
        }
        Some(Extent { buffer: self.buffer.clone(), bytes: start..start + len })
    }

    /// Frees an extent, if it is one of this arena's, and merges it with any free run on either side.
    pub fn give_back(&mut self, Extent { buffer, bytes }: &Extent) {
        if !Arc::ptr_eq(&self.buffer, buffer) {
            return;
        }
        let before = self.free.range(..bytes.start).next_back().filter(|&(_, &end)| end == bytes.start);
        let start = before.map_or(bytes.start, |(&start, _)| start);
        let end = self.free.remove(&bytes.end).unwrap_or(bytes.end);
        self.free.insert(start, end);
    }
}
