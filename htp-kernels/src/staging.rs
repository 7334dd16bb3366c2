//! Memory that all workers fill together and then read, within one job of the pool.

use crate::hvx::{Cells, V, Vector};
use crate::os;
use crate::pool::Worker;
use core::marker::PhantomData;
use core::sync::atomic::{AtomicBool, AtomicU32, Ordering::*};

/// A slice with a latch: it can be read once every worker has done its writing.
///
/// Between the two, a worker is free to start transfers. That keeps DMA busy while the others finish.
pub struct Staging<'a> {
    vectors: *mut [Vector],
    /// A bit for each worker that has not begun to write.
    unstarted: AtomicU32,
    /// A bit for each worker that has not finished.
    unfinished: AtomicU32,
    borrowed: PhantomData<&'a mut [Vector]>,
}

// SAFETY: the latch keeps reads after all writes. Writes are volatile stores of plain bytes; if two threads chose the
// same vector, one would win.
unsafe impl Sync for Staging<'_> {}

impl<'a> Staging<'a> {
    /// Makes a staging that the first so many `workers` must fill.
    pub fn new(vectors: &'a mut [Vector], workers: usize) -> Self {
        // SAFETY: 1. They are borrowed for `'a`.
        unsafe { Self::from_raw(vectors, workers) }
    }

    /// As [`new`](Self::new), from a pointer. With no `workers`, it counts as filled already.
    ///
    /// # Safety
    /// 1. The vectors must be VTCM that nothing else uses for `'a`.
    pub unsafe fn from_raw(vectors: *mut [Vector], workers: usize) -> Self {
        let all = || AtomicU32::new((1 << workers) - 1);
        Self { vectors, unstarted: all(), unfinished: all(), borrowed: PhantomData }
    }

    /// Has a worker `write` its share of the contents, which it may do only once. Gives the handle with which it can wait
    /// for the other workers' shares, and then read them all.
    pub fn fill<'w>(&self, worker: &mut Worker<'w>, write: impl FnOnce(&mut Worker<'w>, &Scatter)) -> Staged<'_, 'w> {
        let bit = 1 << worker.probe.track;
        assert!(self.unstarted.fetch_and(!bit, Relaxed) & bit != 0, "a worker has one turn to write");
        write(worker, &Scatter(self.vectors));
        os::sync();
        self.unfinished.fetch_and(!bit, Release);
        self.skip(worker)
    }

    /// Gives a worker the handle with which it can wait for the contents, without writing any.
    pub fn skip<'w>(&self, worker: &Worker<'w>) -> Staged<'_, 'w> {
        Staged { staging: self, failed: worker.failed }
    }
}

/// Write access to a staging. It reaches all of it, and each worker must keep to its own vectors.
pub struct Scatter(*mut [Vector]);

impl Scatter {
    #[inline(always)]
    pub fn set<T>(&self, index: usize, value: V<T>) {
        self.set_all(index, 1, [value]);
    }

    /// Checks that there are `len` vectors from `start` on, and points to the first. Assembly may read and write them.
    #[inline(always)]
    pub fn span(&self, start: usize, len: usize) -> *const Vector {
        assert!(start <= self.0.len() && len <= self.0.len() - start);
        self.0.cast::<Vector>().wrapping_add(start)
    }

    /// Zeroes `count` vectors that are `pitch` apart.
    #[inline(always)]
    pub fn clear(&self, start: usize, pitch: usize, count: usize) {
        let first = self.span(start, pitch.saturating_mul(count.saturating_sub(1)).saturating_add(1)).cast_mut();
        for index in 0..count {
            // SAFETY: the last was just checked, and nobody reads the slice while a `Scatter` exists.
            unsafe { first.add(index * pitch).write_volatile(Vector::zero()) }
        }
    }

    /// Sets vectors that are `pitch` apart. With one check for all, the compiler can interleave their arithmetic.
    #[inline(always)]
    pub fn set_all<T, const N: usize>(&self, start: usize, pitch: usize, values: [V<T>; N]) {
        assert!(start < self.0.len().saturating_sub(pitch.saturating_mul(N - 1)));
        for (index, value) in (0..N).map(|index| start + index * pitch).zip(values) {
            // SAFETY: the index is within the slice, which nobody reads while a `Scatter` exists.
            unsafe { self.0.cast::<V<T>>().add(index).write_volatile(value) }
        }
    }
}

/// Read access. A worker must have had its turn before it waits.
pub struct Staged<'a, 'w> {
    staging: &'a Staging<'a>,
    failed: &'w AtomicBool,
}

impl<'a> Staged<'a, '_> {
    /// The contents, written or not, for their place to be handed to HMX.
    #[inline(always)]
    pub fn cells(&self) -> &'a Cells {
        // SAFETY: they are in VTCM, and any bytes are a vector. Cells promise nothing of their contents.
        unsafe { &*(self.staging.vectors as *const Cells) }
    }

    /// Waits until every worker has cleared its bit in `unfinished`, and gives the contents.
    #[inline(always)]
    pub fn wait(&self) -> &'a [Vector] {
        os::spin_until("the other workers", || {
            // A worker that has failed will never finish. Only its failure is reported, so this panic just gets the thread
            // out.
            assert!(!self.failed.load(Relaxed));
            self.staging.unfinished.load(Acquire) == 0
        });
        // SAFETY: every turn to write is over.
        unsafe { &*self.staging.vectors }
    }
}
