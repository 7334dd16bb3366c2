//! A thread's share in bringing the feed's weights.
//!
//! An engine belongs to one hardware thread, and the full bandwidth has only been measured with three engines or more.
//! So the HMX thread and all HVX workers but the dispatcher are *carriers*: each has one part of the feed on its engine,
//! and looks after it whenever it waits or begins a job. The dispatcher's engine is left free, since it runs the ops of
//! a single row, whose time is all latency, and the moves of resident tensors. Only where it is alone does it carry.

use super::Queue;
use super::feed::Feed;
use super::ring::Progress;
use crate::monitor::Probe;
use crate::os;
use fastrpc_idl::trace::Phase;

enum State {
    /// The thread is no carrier.
    Off,
    /// It has no part in hand.
    Free,
    /// Some lines of a piece are on their way.
    Fetching {
        piece: u32,
        lines: usize,
        /// The ring's mark after their transfer.
        mark: usize,
        /// The cycle counter's low word at its start.
        start: u32,
    },
}

/// One thread's state as a carrier of the feed.
pub struct Carrier<'a> {
    feed: &'a Feed,
    state: State,
    /// The numbers of the pieces that it may fetch whole, as the first and the count.
    pub(super) urgent: (u32, u32),
}

impl<'a> Carrier<'a> {
    /// Starts with no part in hand. The thread is a carrier if it `is_on`. One that `only_carries` has no transfers of its
    /// own, which a long part could hold up, so all pieces are urgent to it.
    pub fn new(feed: &'a Feed, is_on: bool, only_carries: bool) -> Self {
        let state = if is_on { State::Free } else { State::Off };
        Self { feed, state, urgent: (0, if only_carries { u32::MAX } else { 0 }) }
    }

    /// Does this thread's share in fetching the feed: it reports its part of a piece once that has arrived, and starts on
    /// the next. It neither waits nor panics. `dma` must be the same each time.
    ///
    /// While a transfer is on its way this polls the engine, which would otherwise stay stalled after a TLB miss. A thread
    /// whose state is `Off` fetches nothing for the feed, and only polls.
    #[inline(always)]
    pub fn carry(&mut self, dma: &mut Queue, probe: Probe) {
        match &self.state {
            State::Free if self.feed.may_have_work() => {}
            State::Free => return,
            State::Off => return dma.poll(),
            State::Fetching { piece, lines, mark, start } => {
                let progress = dma.ring.progress(*mark);
                if progress == Progress::Running {
                    return;
                }
                self.feed.deliver(*piece, *lines, progress == Progress::Ended);
                probe.span_from(*start, Phase::Feed, *piece as usize);
                self.state = State::Free;
            }
        }
        self.start_next(dma);
    }

    /// Claims a part of the feed and starts its transfer, if there is one and the engine's ring of descriptors has room.
    /// The `urgent` pieces, which are a first number and a count, come in parts as long as a descriptor allows, unless they
    /// are spread over all engines. Others come in short parts.
    #[inline(never)]
    fn start_next(&mut self, dma: &mut Queue) {
        if dma.ring.is_full() {
            return;
        }
        let (first, count) = self.urgent;
        if let Some(part) = self.feed.claim(|piece| piece.wrapping_sub(first) < count) {
            // SAFETY: 1. The source is as `Feed::place` demands, and nobody touches that room until the part is
            // delivered.
            // 2. The ring was just found not to be full.
            // 3. A part is some lines of a piece, which is in VTCM, and no more than `most_rows`.
            unsafe { dma.ring.copy_at_once(part.from, part.to, part.line_bytes, part.lines) };
            let mark = dma.ring.mark();
            let start = os::cycles();
            self.state = State::Fetching { piece: part.piece, lines: part.lines, mark, start };
        }
    }
}
