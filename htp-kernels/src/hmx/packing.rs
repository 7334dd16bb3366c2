//! How far the workers have come in packing a chunk's activations, so that HMX can start on the first rows.

use crate::monitor::Probe;
use crate::os;
use core::sync::atomic::{AtomicUsize, Ordering::*};
use fastrpc_idl::MAX_WORKERS;

/// Stands for the next row of a worker that has packed all its own.
const NONE_LEFT: usize = usize::MAX;

/// Each worker packs its rows in order, so all rows before the least of their next ones are there.
pub struct Packing {
    /// For each worker, the row of tiles that its next row of activations is in.
    next_rows: [AtomicUsize; MAX_WORKERS],
    workers: usize,
}

impl Packing {
    /// The first so many `workers` have yet to begin.
    pub fn new(workers: usize) -> Self {
        Self { next_rows: Default::default(), workers: workers.min(MAX_WORKERS) }
    }

    /// Tells which row of tiles a worker will write to next, or that it has finished.
    #[inline(always)]
    pub fn report(&self, probe: Probe, next_row: Option<usize>) {
        os::sync();
        self.next_rows[probe.track].store(next_row.unwrap_or(NONE_LEFT), Release);
    }

    /// How many rows of tiles are whole, or `None` once all workers have finished.
    #[inline(always)]
    pub(super) fn whole_rows(&self) -> Option<usize> {
        let next_rows = self.next_rows[..self.workers].iter().map(|row| row.load(Acquire));
        next_rows.min().filter(|&row| row != NONE_LEFT)
    }
}
