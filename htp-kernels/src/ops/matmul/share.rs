//! This process's share of a product: a range of the stripes of all results, one target after another.

use crate::tensor::Tensor;
use core::ops::Range;
use fastrpc_idl::matmul::MAX_TARGETS;
use fastrpc_idl::{FastDiv, TileFormat};

/// The stripes that this process computes. A *position* counts through them, with each target's part padded to whole
/// jobs.
pub struct Share {
    /// The stripes in a job.
    pub job: usize,
    /// The number of jobs of each target.
    jobs: [usize; MAX_TARGETS],
    /// The position after each target.
    ends: [usize; MAX_TARGETS],
    /// For each target, what takes a position to a stripe, and the weight row at which its part ends.
    parts: [(usize, usize); MAX_TARGETS],
}

impl Share {
    /// Finds each target's part of this process's `stripes`, which are numbered on through all targets. A target is a
    /// tensor of weights and its result. With a gate only the first counts, as its jobs take the second's stripes too.
    ///
    /// Positions count through those parts, each padded to whole jobs of `job_size` stripes.
    pub fn new(targets: &[[Tensor; 2]], gated: bool, stripes: &Range<usize>, job_size: FastDiv) -> Self {
        let targets = if gated { &targets[..1] } else { targets };
        let job = job_size.get() as usize;
        let mut share = Self { job, jobs: [0; _], ends: [0; _], parts: [(0, 0); _] };
        // The stripes of the targets so far, and the positions that the share has of them.
        let mut before = 0;
        let mut position = 0;
        for (index, [weights, _]) in targets.iter().enumerate() {
            let count = weights.shape[1].div_ceil(TileFormat::ROWS);
            let [start, end] = [stripes.start, stripes.end].map(|edge| edge.saturating_sub(before).min(count));
            // Keep what must be added to a position to give its stripe, and the row of weights at which the part ends.
            share.parts[index] = (start.wrapping_sub(position), weights.shape[1].min(end * TileFormat::ROWS));
            share.jobs[index] = job_size.div_rem((end - start + job - 1) as u32).0 as usize;
            position += share.jobs[index] * job;
            share.ends[index..].fill(position);
            before += count;
        }
        assert!(position > 0, "the share is empty");
        share
    }

    /// The number of positions, padding included.
    pub fn len(&self) -> usize {
        self.ends[MAX_TARGETS - 1]
    }

    /// The targets that have a part in it, each with its stripes and its count of jobs.
    pub fn parts(&self) -> impl Iterator<Item = (usize, Range<usize>, usize)> {
        let start = |target: usize| target.checked_sub(1).map_or(0, |before| self.ends[before]);
        (0..MAX_TARGETS).filter(move |&target| start(target) < self.ends[target]).map(move |target| {
            let (shift, end) = self.parts[target];
            (target, start(target).wrapping_add(shift)..end.div_ceil(TileFormat::ROWS), self.jobs[target])
        })
    }

    /// The job at a position: its target, its first stripe there, and its weight rows.
    #[inline(always)]
    pub fn job_at(&self, position: usize) -> (usize, usize, usize) {
        let target = usize::from(position >= self.ends[0]) + usize::from(position >= self.ends[1]);
        let (shift, end) = self.parts[target];
        let first = position.wrapping_add(shift);
        (target, first, (end - first * TileFormat::ROWS).min(self.job * TileFormat::ROWS))
    }
}
