//! The control block: the host's descriptors, and the heartbeat and trace events that go back.

use crate::failure::{Failure, failure};
use crate::os::mapping::Mapping;
use crate::os::{self, cache};
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};
use fastrpc_idl::batch::{BufferDesc, Control, MAX_IN_FLIGHT, OpDesc, PAGE_BYTES, Request, TensorDesc};
use fastrpc_idl::trace::{Event, Phase, TRACK_EVENTS, TRACKS};

/// The least time between two heartbeats within an op.
const BEAT_CYCLES: u32 = 20_000;

/// The descriptors of a request.
pub struct Tables<'a> {
    pub buffers: &'a [BufferDesc],
    pub tensors: &'a [TensorDesc],
    pub ops: &'a [OpDesc],
    pub words: &'a [u32],
}

/// The DSP's view of the control block, which all its threads share.
pub struct Monitor {
    mapping: Mapping,
    /// A bit for each track whose events the host wants.
    tracing: AtomicU32,
    /// The events of each track in this request, including those for which there was no room.
    counts: [AtomicU32; TRACKS],
    /// The cycle counter's low word at the last heartbeat.
    last_beat: AtomicU32,
}

impl Monitor {
    /// Maps the control block that has this file descriptor.
    pub fn new(fd: u32) -> Option<Self> {
        let mapping = Mapping::new(BufferDesc { fd, bytes: size_of::<Control>().next_multiple_of(PAGE_BYTES) as u32 })?;
        Some(Self { mapping, tracing: AtomicU32::new(0), counts: Default::default(), last_beat: AtomicU32::new(0) })
    }

    fn control(&self) -> *mut Control {
        self.mapping.address as *mut Control
    }

    /// Begins a request: resets the trace, for the tracks that have a bit in `request.trace`, and gives the request's
    /// tables of descriptors, fresh from the memory that the host shares. Each batch in flight has its own set, which
    /// its sequence number picks.
    ///
    /// # Safety
    /// 1. The tables must be out of use before the reply is sent, since the host then writes others there.
    pub unsafe fn begin(&self, request: &Request) -> Result<Tables<'_>, Failure> {
        // Gives the first `count` entries of a table, and drops what the cache has of them, as the host has written
        // them anew.
        fn fresh<T>(table: &[T], count: u32) -> Result<&[T], Failure> {
            let used =
                table.get(..count as usize).ok_or_else(|| failure!(Invalid, "{count} descriptors are too many"))?;
            // SAFETY: 1. The table is mapped.
            unsafe { cache::refresh(used.as_ptr(), used.len()) };
            Ok(used)
        }
        self.tracing.store(request.trace, Relaxed);
        self.counts.iter().for_each(|count| count.store(0, Relaxed));
        // SAFETY: the block is mapped, and the host leaves these tables alone until it has the reply.
        unsafe {
            let tables = &(*self.control()).tables[request.sequence as usize % MAX_IN_FLIGHT];
            Ok(Tables {
                buffers: fresh(&tables.buffers, request.buffers)?,
                tensors: fresh(&tables.tensors, request.tensors)?,
                ops: fresh(&tables.ops, request.ops)?,
                words: fresh(&tables.words, request.words)?,
            })
        }
    }

    /// Flushes the request's trace events from the cache, for the host to read. Gives how many each thread's track has
    /// had, including those that found no room.
    pub fn finish(&self) -> [u32; TRACKS] {
        core::array::from_fn(|track| {
            let count = self.counts[track].load(Relaxed);
            // SAFETY: 1. The range is within the block.
            unsafe { cache::synchronise(self.events(track), TRACK_EVENTS.min(count as usize)) };
            count
        })
    }

    fn events(&self, track: usize) -> *mut Event {
        // SAFETY: the block is mapped, and the index is checked.
        unsafe { (&raw mut (*self.control()).events[track]).cast() }
    }
}

/// One thread's access to the monitor.
#[derive(Clone, Copy)]
pub struct Probe<'a> {
    pub monitor: &'a Monitor,
    /// The thread's number. 0 is the dispatcher.
    pub track: usize,
}

impl<'a> Probe<'a> {
    pub fn new(monitor: &'a Monitor, track: usize) -> Self {
        Self { monitor, track }
    }

    /// Runs `body`, and records it if the host has asked for events.
    #[inline(always)]
    pub fn span<T>(self, phase: Phase, detail: usize, body: impl FnOnce() -> T) -> T {
        let start = os::cycles();
        let value = body();
        self.span_from(start, phase, detail);
        value
    }

    /// Records the time since the cycle counter stood at `start`, if the host has asked for events.
    /// `detail` tells events of one phase apart, as an op's index does. Only its low 16 bits are kept.
    #[inline(always)]
    pub fn span_from(self, start: u32, phase: Phase, detail: usize) {
        if self.monitor.tracing.load(Relaxed) != 0 {
            self.record(Event {
                phase: phase as u16,
                detail: detail as u16,
                start,
                cycles: os::cycles().wrapping_sub(start),
            });
        }
    }

    /// Adds an event to this thread's track of the trace, if the host has set that track's bit in `tracing`. One that
    /// finds no room is only counted.
    #[cold]
    fn record(self, event: Event) {
        if self.monitor.tracing.load(Relaxed) >> self.track & 1 == 0 {
            return;
        }
        let index = self.monitor.counts[self.track].fetch_add(1, Relaxed) as usize;
        if index < TRACK_EVENTS {
            // SAFETY: the entry is within this thread's track, and no other call has its index.
            unsafe { self.monitor.events(self.track).add(index).write(event) };
        }
    }

    /// Tells the host that work advances, and in which op if that is new. The dispatcher speaks for all threads.
    #[inline(always)]
    pub fn beat(self, op: Option<usize>) {
        if self.track == 0
            && (op.is_some() || os::cycles().wrapping_sub(self.monitor.last_beat.load(Relaxed)) > BEAT_CYCLES)
        {
            self.publish(op);
        }
    }

    /// Writes the heartbeat, by which the host sees that the DSP is alive, and the index of any `op` that begins. The
    /// host only looks for a change, so the cycle counter serves as its value.
    #[inline(never)]
    fn publish(self, op: Option<usize>) {
        self.monitor.last_beat.store(os::cycles(), Relaxed);
        // SAFETY: the block is mapped, and only this thread writes the field. Counting up would have to read it, which
        // would miss the cache.
        unsafe {
            let heartbeat = &raw mut (*self.monitor.control()).heartbeat;
            (*heartbeat).beats = os::cycles();
            op.inspect(|&op| (*heartbeat).op = op as u32);
            cache::write_back(heartbeat);
        }
    }
}
