//! The engine's chain of descriptors.
//!
//! Two rules come from Qualcomm's model of the engine. After a TLB miss it stays stalled until its own thread polls, so
//! every look at an unfinished transfer polls. And it writes its progress into the descriptor, so nothing but the done
//! bit says that a transfer has ended.

use crate::{CHIP, os};
use core::arch::asm;

const SLOTS: usize = 128;

/// Lengths and strides must stay below these.
const LINEAR_LIMIT: usize = 1 << 24;
const STRIDE_LIMIT: usize = if CHIP.wide_dma { 1 << 24 } else { 1 << 16 };
const MAX_ROWS: usize = 0xffff;

// Bits of word 1.
const TWO_DIMENSIONS: u32 = 1 << 24;
const DESTINATION_BYPASS: u32 = 1 << 28;
const SOURCE_BYPASS: u32 = 1 << 29;
const DONE: u32 = 1 << 31;

/// The 2D descriptor type with 24-bit fields.
const WIDE_TYPE: u32 = 9;
/// The bits of `dmpoll`'s result that hold the engine's status, and their value after a fault.
const STATUS: u32 = 3;
const FAULTED: u32 = 2;

#[derive(Clone, Copy)]
#[repr(C, align(32))]
struct Descriptor([u32; 8]);

/// One end of a transfer.
#[derive(Clone, Copy)]
pub struct Side {
    pub address: usize,
    pub stride: usize,
}

/// Which way a transfer goes: into VTCM, or out of it.
#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Fetch,
    Store,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Progress {
    Running,
    Ended,
    /// The engine has stopped for good.
    Faulted,
}

/// Descriptors that are linked one after another for ever. It must not move once it is in use.
#[repr(C)]
pub struct Ring {
    /// Counts of descriptors, which wrap. They come first, where a load's own offset reaches them.
    issued: usize,
    retired: usize,
    slots: [Descriptor; SLOTS],
}

impl Ring {
    /// Linking to the empty last slot starts the idle engine.
    pub fn new() -> Self {
        Self { slots: [Descriptor([0; 8]); SLOTS], issued: 0, retired: 0 }
    }

    /// A mark to [`wait`](Self::wait) for, that covers all transfers so far.
    pub(super) fn mark(&self) -> usize {
        self.issued
    }

    /// Whether some transfer has not been seen to end.
    #[inline(always)]
    pub(super) fn is_busy(&self) -> bool {
        self.issued != self.retired
    }

    /// Whether another transfer would have to wait for a descriptor.
    #[inline(always)]
    pub(super) fn is_full(&self) -> bool {
        self.issued.wrapping_sub(self.retired) == SLOTS
    }

    /// Has the DMA engine copy so many `rows` of `bytes`, in as few descriptors as its limits allow. Rows with no gaps on
    /// either side go as one.
    ///
    /// # Safety
    /// 1. Both sides must be mapped.
    /// 2. They must be left alone until `wait` has returned for a `mark` that is taken after this call.
    #[inline(always)]
    pub(super) unsafe fn copy(
        &mut self,
        direction: Direction,
        from: Side,
        to: Side,
        mut bytes: usize,
        mut rows: usize,
    ) {
        if from.stride == bytes && to.stride == bytes {
            (bytes, rows) = (bytes * rows, 1);
        }
        assert!(bytes < LINEAR_LIMIT, "a row is larger than VTCM can be");
        if rows == 1 && bytes > 0 {
            // SAFETY: the caller's contract.
            return unsafe { self.link(describe(direction, from, to, bytes as u32, 1)) };
        }
        // SAFETY: the caller's contract.
        unsafe { self.copy_rows(direction, from, to, bytes, rows) }
    }

    /// A fetch in one descriptor. It neither waits nor panics.
    ///
    /// # Safety
    /// 1. As for [`copy`](Self::copy).
    /// 2. The ring must not be full.
    /// 3. There must be some bytes, which fit VTCM, in no more than [`most_rows`].
    #[inline(always)]
    pub(super) unsafe fn copy_at_once(&mut self, from: Side, to: Side, mut bytes: usize, mut rows: usize) {
        if from.stride == bytes && to.stride == bytes {
            (bytes, rows) = (bytes * rows, 1);
        }
        // SAFETY: 1 and 2.
        unsafe { self.append(describe(Direction::Fetch, from, to, bytes as u32, rows as u32)) }
    }

    /// Queues rows in as many descriptors as `most_rows` demands. It queues none if there are no bytes.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy).
    #[inline(never)]
    unsafe fn copy_rows(&mut self, direction: Direction, mut from: Side, mut to: Side, bytes: usize, mut rows: usize) {
        let most = most_rows(bytes, [from.stride, to.stride]);
        while rows > 0 && bytes > 0 {
            let count = rows.min(most);
            // SAFETY: the caller's contract.
            unsafe { self.link(describe(direction, from, to, bytes as u32, count as u32)) };
            from.address += count * from.stride;
            to.address += count * to.stride;
            rows -= count;
        }
    }

    /// Hands a descriptor to the engine. If the ring is full, it first waits for the oldest transfer.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy).
    #[inline(always)]
    unsafe fn link(&mut self, descriptor: Descriptor) {
        if self.is_full() {
            self.retire(self.retired.wrapping_add(1));
        }
        // SAFETY: the caller's contract, and there is room now.
        unsafe { self.append(descriptor) }
    }

    /// Writes a descriptor into the next slot, and links that to the one before, which hands it to the engine.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy), and the ring must not be full.
    #[inline(always)]
    unsafe fn append(&mut self, descriptor: Descriptor) {
        let slot = &raw mut self.slots[self.issued % SLOTS];
        let tail = &raw mut self.slots[self.issued.wrapping_sub(1) % SLOTS];
        // SAFETY: the slot's last transfer has ended, and it is not the tail. `release` publishes it, and earlier stores,
        // to the engine.
        unsafe {
            slot.write(descriptor);
            asm!("release({slot}):at", "dmlink({tail},{slot})", slot = in(reg) slot, tail = in(reg) tail, options(nostack));
        }
        self.issued = self.issued.wrapping_add(1);
    }

    /// Tells, without waiting, how far the last transfer before `mark` has come. A mark is the count of descriptors that
    /// had been issued when it was taken. If that descriptor has been used again since, the answer is about a later
    /// transfer, and so is never too early.
    #[inline(always)]
    pub(super) fn progress(&mut self, mark: usize) -> Progress {
        let progress = progress_of(Linked(&raw const self.slots[mark.wrapping_sub(1) % SLOTS]));
        if progress == Progress::Ended {
            // A thread that only fetches for the feed never calls `wait`, so nothing else would free its descriptors.
            // If this one is the oldest, it alone is freed, though later ones may be outstanding.
            if mark.wrapping_sub(self.retired) == 1 {
                self.retired = mark;
            } else {
                self.retire_ended();
            }
        }
        progress
    }

    /// Frees the descriptors of the oldest transfers, as far as those have ended.
    #[inline(never)]
    fn retire_ended(&mut self) {
        while self.has_unretired(self.issued) && is_done(self.oldest()) {
            self.retired = self.retired.wrapping_add(1);
        }
    }

    /// Waits for every transfer before `mark`, which is a count of the descriptors issued. Those are then retired, and so
    /// free to be used again.
    #[inline(always)]
    pub(super) fn wait(&mut self, mark: usize) {
        // Most often just one before the mark is not yet retired, and it has ended.
        if mark.wrapping_sub(self.retired) == 1 && is_done(self.oldest()) {
            self.retired = mark;
        } else if self.has_unretired(mark) {
            self.retire(mark);
        }
        // SAFETY: an empty block. It stops the compiler from moving reads of the data above the wait.
        unsafe { asm!("", options(nostack)) };
    }

    /// Waits for each transfer before `mark`, which is a count of the descriptors issued, and frees its descriptor. It
    /// panics if the engine has faulted.
    #[inline(never)]
    fn retire(&mut self, mark: usize) {
        while self.has_unretired(mark) {
            let oldest = self.oldest();
            os::spin_until("DMA", || {
                let progress = progress_of(oldest);
                assert!(progress != Progress::Faulted, "the DMA engine has faulted");
                progress == Progress::Ended
            });
            self.retired = self.retired.wrapping_add(1);
        }
    }

    #[inline(always)]
    fn has_unretired(&self, mark: usize) -> bool {
        mark.wrapping_sub(self.retired) as isize > 0
    }

    /// The first descriptor that is not retired.
    #[inline(always)]
    fn oldest(&self) -> Linked {
        Linked(&raw const self.slots[self.retired % SLOTS])
    }
}

/// How many rows of `bytes` one descriptor can take, with these strides.
///
/// Rows with no gaps on either side go as one long row, so any number will do.
#[inline(always)]
pub(super) fn most_rows(bytes: usize, [from, to]: [usize; 2]) -> usize {
    if from == bytes && to == bytes {
        return usize::MAX;
    }
    // A row that is wider than a stride is fatal to the engine, so rows that overlap or repeat go one by one.
    let allowed = bytes..STRIDE_LIMIT;
    if allowed.contains(&from) && allowed.contains(&to) { MAX_ROWS } else { 1 }
}

/// A descriptor of a ring that is in use. The engine writes to it, so there is no reference to it.
#[derive(Clone, Copy)]
struct Linked(*const Descriptor);

#[inline(always)]
fn is_done(descriptor: Linked) -> bool {
    // SAFETY: the ring outlives the methods that make and use a `Linked`.
    unsafe { (&raw const (*descriptor.0).0[1]).read_volatile() & DONE != 0 }
}

/// How far a descriptor's transfer has come. Unless it has ended, this polls the engine, which stays stalled after a TLB
/// miss until its thread does so.
#[inline(always)]
fn progress_of(descriptor: Linked) -> Progress {
    if is_done(descriptor) {
        return Progress::Ended;
    }
    let status: u32;
    // SAFETY: it reads the engine's status, and lets a stalled engine go on.
    unsafe { asm!("{0} = dmpoll", out(reg) status, options(nostack)) };
    if status & STATUS == FAULTED { Progress::Faulted } else { Progress::Running }
}

/// Makes the descriptor for so many `rows` of `bytes`, which bypasses the caches wherever the chip allows it.
///
/// Its words are the link to the next, which `dmlink` sets; the control bits; the two addresses; and three for the shape.
#[inline(always)]
fn describe(direction: Direction, from: Side, to: Side, bytes: u32, rows: u32) -> Descriptor {
    // A row that is wider than a stride is fatal to the engine, even if it is the only one.
    let (from_stride, to_stride) = if rows == 1 { (bytes, bytes) } else { (from.stride as u32, to.stride as u32) };
    // Without wide DMA, one row is a linear transfer whose length is in the control word, and several have fields of 16
    // bits. The wide type has 24 bits for the width and the strides, and splits the count of rows between two words.
    let (control, shape) = match (CHIP.wide_dma, rows) {
        (false, 1) => (bytes, [0; 3]),
        (false, _) => (TWO_DIMENSIONS, [0, rows << 16 | bytes, to_stride << 16 | from_stride]),
        _ => (TWO_DIMENSIONS | to_stride, [WIDE_TYPE, rows << 24 | bytes, from_stride << 8 | rows >> 8]),
    };
    let bypass = match direction {
        _ if CHIP.dma_bypass_in_vtcm => SOURCE_BYPASS | DESTINATION_BYPASS,
        Direction::Fetch => SOURCE_BYPASS,
        Direction::Store => DESTINATION_BYPASS,
    };
    Descriptor([0, control | bypass, from.address as u32, to.address as u32, shape[0], shape[1], shape[2], 0])
}
