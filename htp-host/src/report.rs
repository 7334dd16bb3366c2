//! What the DSP says of its work.

use crate::Phase;
use fastrpc_idl::batch::{PAGE_BYTES, Reply};
use fastrpc_idl::trace::{Event, OPS_TRACK, TICKS_PER_SECOND};

/// What running some tasks took. On several NPUs, times are those of the slowest, and tasks are timed on the first.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// Packets of ops that went to the DSP.
    pub batches: usize,
    /// The DSP's own count of core cycles, from taking each batch to replying.
    pub cycles: u64,
    /// The same time by the chip's timer.
    pub seconds: f64,
    /// Ops that HMX computed, on all NPUs.
    pub hmx_ops: usize,
    /// How often an op or a region had to be computed again, because HMX's arithmetic would not do for its operands.
    pub retries: usize,
    /// Bytes that had to be mapped into the address space of a DSP.
    pub mapped_bytes: u64,
    /// Bytes of quantised weights that had to be tiled for this run, because they were not stored so.
    pub repacked_bytes: usize,
    /// From [`Trace::Tasks`](crate::Trace::Tasks) on, the time of each task that had something to compute.
    pub tasks: Vec<TaskTime>,
    /// With [`Trace::Threads`](crate::Trace::Threads), what each DSP thread did.
    pub spans: Vec<Span>,
    /// Spans for which the DSP had no room.
    pub dropped_spans: usize,
}

/// The time of one task, or of one turn of a part of it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TaskTime {
    /// Its number among those that were submitted together.
    pub task: usize,
    /// For a region of a [`Program`](crate::Program), which of its [parts](crate::Step::parts). Otherwise 0.
    pub part: usize,
    /// The low word of the cycle counter at the start.
    pub start: u32,
    /// The cycles of all its steps.
    pub cycles: u64,
}

/// A stretch of one DSP thread's time.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Span {
    /// Which of the session's NPUs, counted from 0.
    pub member: usize,
    /// 0 to 7 are the HVX threads, and 8 is the HMX thread.
    pub thread: usize,
    /// What it was doing.
    pub phase: Phase,
    /// Progress within the op, such as a stripe's number.
    pub detail: u16,
    /// The low word of the cycle counter at the start.
    pub start: u32,
    /// Its length in cycles.
    pub cycles: u32,
}

impl Report {
    /// Joins the reports of a session's NPUs. They ran at the same time, so the time is the slowest one's, and counts add up.
    /// Each span of the trace gets its NPU's index as its `member`.
    pub(crate) fn side_by_side(mut reports: impl Iterator<Item = Self>) -> Self {
        // The first NPU's report supplies the batches, the repacked bytes and the tasks' times.
        let mut all = reports.next().unwrap_or_default();
        for (member, other) in (1..).zip(reports) {
            all.cycles = all.cycles.max(other.cycles);
            all.seconds = all.seconds.max(other.seconds);
            all.hmx_ops += other.hmx_ops;
            all.retries += other.retries;
            all.mapped_bytes += other.mapped_bytes;
            all.spans.extend(other.spans.into_iter().map(|span| Span { member, ..span }));
            all.dropped_spans += other.dropped_spans;
        }
        all
    }

    /// Adds the reply to a batch. `tracks` gives the lists of trace events: one for each DSP thread, and one of the ops' times.
    ///
    /// `tasks` gives, for each op, its task's number and the part of that task which its time counts for. A region has several
    /// parts that are timed apart, and `None` means that of the op before.
    pub(crate) fn add<'a>(
        &mut self,
        reply: &Reply,
        tracks: impl Iterator<Item = &'a [Event]>,
        mut tasks: impl Iterator<Item = (usize, Option<usize>)>,
    ) {
        self.batches += 1;
        self.cycles += reply.cycles;
        self.seconds += f64::from(reply.ticks) / TICKS_PER_SECOND;
        self.mapped_bytes += u64::from(reply.mapped_pages) * PAGE_BYTES as u64;
        self.hmx_ops += reply.hmx_ops as usize;
        self.retries += reply.retries as usize;
        for (thread, events) in tracks.enumerate() {
            // The reply also counts the events for which the track had no room.
            self.dropped_spans += reply.events[thread] as usize - events.len();
            // That track is no thread's. It has an event for each op, in their order.
            if thread == OPS_TRACK {
                for (event, (task, part)) in events.iter().zip(tasks.by_ref()) {
                    self.add_op_time(event, task, part);
                }
            } else {
                self.add_spans(thread, events);
            }
        }
    }

    /// Counts an op's time for a part of its task. Without a `part`, that is the one of the op before.
    fn add_op_time(&mut self, event: &Event, task: usize, part: Option<usize>) {
        let cycles = u64::from(event.cycles);
        match self.tasks.last_mut() {
            Some(last) if last.task == task && part.is_none_or(|part| part == last.part) => last.cycles += cycles,
            _ => self.tasks.push(TaskTime { task, part: part.unwrap_or(0), start: event.start, cycles }),
        }
    }

    /// Adds a thread's events, but for any whose phase is unknown. `side_by_side` sets their member later.
    fn add_spans(&mut self, thread: usize, events: &[Event]) {
        for &Event { phase, detail, start, cycles, .. } in events {
            if let Some(phase) = Phase::from_id(phase.into()) {
                self.spans.push(Span { member: 0, thread, phase, detail, start, cycles });
            }
        }
    }
}
