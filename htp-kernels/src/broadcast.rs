//! Memory that some workers fill and that several then read, within one job of the pool.
//!
//! A *slot* serves one *round* after another. In a round each of its two *parts* is written in so many *pieces*, by any threads at
//! once, and is finished by one. Then the slot is read so many times.

use crate::hvx::{Cells, Vector};
use crate::os;
use crate::relay::wait_for;
use core::cell::UnsafeCell;
use core::marker::PhantomData;
use core::mem::MaybeUninit;
use core::sync::atomic::{AtomicBool, AtomicU32, Ordering::*};
use fastrpc_idl::MAX_WORKERS;

/// The parts of a slot, which different threads can write at the same time.
const PARTS: usize = 2;

/// A set of slots of vectors, which are written and read in rounds. Each part also has a header of type `H`.
pub struct Broadcast<'a, H> {
    first: *mut Vector,
    part_lens: [usize; PARTS],
    /// The writings of each part in a round.
    pieces: u32,
    /// The readings of each slot in a round.
    readings: u32,
    slots: &'a [Slot<H>],
    borrowed: PhantomData<&'a mut [Vector]>,
}

/// Room for what the scalar core keeps of the slots. The caller has it, as it is too large to move.
pub type Slots<H> = [MaybeUninit<Slot<H>>; MAX_WORKERS];

/// The counters and headers of one slot. They are scalar data, which cannot be in VTCM.
pub struct Slot<H> {
    counters: Counters,
    /// Where a part has one piece, its first writer sets its header up, so that the threads share that work.
    headers: UnsafeCell<MaybeUninit<[H; PARTS]>>,
}

/// How far a slot has come. The counts are never reset, so they run on through all rounds.
#[derive(Default)]
struct Counters {
    writings_begun: [AtomicU32; PARTS],
    writings_over: [AtomicU32; PARTS],
    rounds_finished: [AtomicU32; PARTS],
    readings_begun: AtomicU32,
    readings_over: AtomicU32,
}

// SAFETY: a part and its header are written only once all readings of the round before are over, and are borrowed alone only once all
// writings are. They are read only once both parts are finished, and no more often than the next round waits for.
unsafe impl<H: Send + Sync> Sync for Broadcast<'_, H> {}

/// A slot in one of its rounds.
#[derive(Clone, Copy)]
pub struct Issue {
    pub slot: usize,
    pub round: u32,
}

impl<'a, H: Default> Broadcast<'a, H> {
    /// Cuts `vectors` into `count` slots, each of two parts with these lengths. `slots` is room for their counters and
    /// headers.
    ///
    /// A slot is used in rounds. In each, both parts are written in so many `pieces`, and the slot then has so many
    /// `readings`.
    pub fn new(
        vectors: &'a mut [Vector],
        slots: &'a mut Slots<H>,
        count: usize,
        part_lens: [usize; PARTS],
        [pieces, readings]: [u32; 2],
    ) -> Self {
        assert!(pieces > 0 && readings > 0 && count.strict_mul(part_lens[0].strict_add(part_lens[1])) <= vectors.len());
        // SAFETY: it writes the counters of each slot that it keeps, and the rest of one is `MaybeUninit`.
        let slots = unsafe {
            for slot in slots[..count].iter_mut().map(MaybeUninit::as_mut_ptr) {
                (&raw mut (*slot).counters).write(Counters::default());
                // Where a part has one piece, its writer sets the header up instead.
                let headers = (&raw mut (*slot).headers).cast::<H>();
                (0..PARTS).filter(|_| pieces > 1).for_each(|part| headers.add(part).write(H::default()));
            }
            slots[..count].assume_init_ref()
        };
        Self { first: vectors.as_mut_ptr(), part_lens, pieces, readings, slots, borrowed: PhantomData }
    }

    /// Writes one piece of one `part` of a slot, in the round that `issue` names. It waits until the round before has
    /// been read. `write` then gets the part's header and all its vectors, but must keep to its own piece, as other
    /// threads write theirs meanwhile.
    ///
    /// The thread that ends the part's last piece runs `finish` on the whole part, and releases it to the readers.
    /// If another worker has `failed`, the wait panics, and nothing is written.
    #[inline(always)]
    pub fn write(
        &self,
        (issue, part): (Issue, usize),
        failed: &AtomicBool,
        write: impl FnOnce(&H, &Cells),
        finish: impl FnOnce(&mut H, &mut [Vector]),
    ) {
        let Slot { counters, headers } = &self.slots[issue.slot];
        wait_for(&counters.readings_over, issue.round.strict_mul(self.readings), failed);

        // One writing more than was agreed would race with the finishing.
        let earlier_rounds = issue.round.strict_mul(self.pieces);
        let begun = counters.writings_begun[part].fetch_add(1, Acquire);
        assert!(begun.wrapping_sub(earlier_rounds) < self.pieces, "a part is written too often");
        let header = headers.get().cast::<H>().wrapping_add(part);
        let start = self.start(issue.slot).wrapping_add(part * self.part_lens[0]);
        let vectors = core::ptr::slice_from_raw_parts_mut(start, self.part_lens[part]);
        // SAFETY: until all its pieces are over, a part is only shared among their writers. If two chose the same vector, one would win.
        // A header is set up either by `new`, or here by the only writer.
        unsafe {
            if begun == 0 && self.pieces == 1 {
                header.write(H::default());
            }
            write(&*header, &*(vectors as *const Cells));
        }

        // Vector stores must have landed before another thread sees a count.
        if self.pieces > 1 {
            os::sync();
            // Only the writer that ends last goes on to finish the part.
            if counters.writings_over[part].fetch_add(1, AcqRel) + 1 < earlier_rounds + self.pieces {
                return;
            }
        }
        // SAFETY: all writers have ended, and nobody reads the slot before the store below.
        unsafe { finish(&mut *header, &mut *vectors) };
        os::sync();
        counters.rounds_finished[part].store(issue.round + 1, Release);
    }

    /// Waits until both parts of a slot are finished for the round that `issue` names, and shows `read` their headers
    /// and the whole slot. If another worker has `failed`, the wait panics, and nothing is read.
    #[inline(always)]
    pub fn read(&self, issue: Issue, failed: &AtomicBool, read: impl FnOnce(&[H; PARTS], &[Vector])) {
        let Slot { counters, headers } = &self.slots[issue.slot];
        counters.rounds_finished.iter().for_each(|rounds| wait_for(rounds, issue.round + 1, failed));
        // The next round waits only for the agreed number of readings, so one more would race with its writers.
        let earlier = counters.readings_begun.fetch_add(1, Relaxed);
        assert!(earlier.wrapping_sub(issue.round * self.readings) < self.readings, "a slot is read too often");
        // SAFETY: both parts are finished, and the next round waits for this reading.
        unsafe {
            let vectors = core::slice::from_raw_parts(self.start(issue.slot), self.part_lens.iter().sum());
            read((*headers.get()).assume_init_ref(), vectors);
        }
        os::sync();
        counters.readings_over.fetch_add(1, Release);
    }

    fn start(&self, slot: usize) -> *mut Vector {
        self.first.wrapping_add(slot * self.part_lens.iter().sum::<usize>())
    }
}
