//! The path to DDR that the DMA engines of an NPU share.

/// Work on the path is counted in these parts of a cycle.
pub(super) const PARTS: u64 = 64;

/// The part of a transfer that an engine is working on.
pub(super) struct Stream {
    pub thread: usize,
    pub start: u64,
    /// What is left of its time on the path, in [`PARTS`].
    pub left: u64,
    /// The engine cannot get through the rows sooner.
    pub earliest_end: u64,
}

/// Streams that have started get equal shares of the bandwidth.
pub(crate) struct SharedPath {
    streams: Vec<Stream>,
    /// The bandwidth is cut into at least so many shares, even if fewer streams use them.
    least_shares: u64,
    /// The cycle up to which the streams' progress has been counted.
    time: u64,
    /// When a stream next starts or ends.
    pub next_event: Option<u64>,
}

impl SharedPath {
    /// With `limit_engine`, a stream gets half of the bandwidth at most. That is an assumption: the full rate has been
    /// measured with three engines and more, and nobody has published a figure for one.
    pub fn new(limit_engine: bool) -> Self {
        Self { streams: Vec::new(), least_shares: if limit_engine { 2 } else { 1 }, time: 0, next_event: None }
    }

    /// The streams that are using the path now.
    fn sharers(&self) -> u64 {
        self.streams.iter().filter(|stream| stream.start <= self.time && stream.left > 0).count() as u64
    }

    /// The shares that the bandwidth is cut into now.
    fn shares(&self) -> u64 {
        self.sharers().max(self.least_shares)
    }

    /// The part of the bandwidth that is in use, from 0 to 1.
    pub fn load(&self) -> f64 {
        self.sharers() as f64 / self.shares() as f64
    }

    pub(super) fn add(&mut self, stream: Stream) {
        self.streams.push(stream);
        self.plan();
    }

    /// Works out when a stream (an engine's current transfer) next starts or ends, if the bandwidth stays cut into as many
    /// equal shares. `left` is the time that one would still need with the path to itself, in `PARTS` of a cycle.
    fn plan(&mut self) {
        let shares = self.shares();
        let events = self.streams.iter().map(|stream| match stream.left {
            _ if stream.start > self.time => stream.start,
            0 => stream.earliest_end.max(self.time),
            left => self.time + (left * shares).div_ceil(PARTS),
        });
        self.next_event = events.min();
    }

    /// Moves on to `time`, which is no later than the next event. Each stream (an engine's current transfer) that has
    /// started gets an equal share of the cycles, counted in `PARTS`. If one has ended, it is removed, and its thread is
    /// given.
    pub(super) fn advance(&mut self, time: u64) -> Option<usize> {
        let share = (time - self.time) * PARTS / self.shares();
        for stream in self.streams.iter_mut().filter(|stream| stream.start <= self.time) {
            stream.left = stream.left.saturating_sub(share);
        }
        self.time = time;
        let ended = self.streams.iter().position(|stream| stream.left == 0 && stream.earliest_end <= time);
        let thread = ended.map(|index| self.streams.remove(index).thread);
        self.plan();
        thread
    }

    pub(super) fn cancel(&mut self, thread: usize) {
        self.streams.retain(|stream| stream.thread != thread);
        self.plan();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When the last of so many streams ends, if they start together and take 1200 cycles of the path between them.
    fn end_of(streams: u64, limit_engine: bool) -> u64 {
        let mut path = SharedPath::new(limit_engine);
        for thread in 0..streams as usize {
            path.add(Stream { thread, start: 0, left: 1200 * PARTS / streams, earliest_end: 0 });
        }
        while let Some(time) = path.next_event {
            path.advance(time);
        }
        path.time
    }

    #[test]
    fn one_engine_gets_half_of_the_bandwidth_unless_that_is_lifted() {
        assert_eq!([1, 2, 3, 4].map(|streams| end_of(streams, true)), [2400, 1200, 1200, 1200]);
        assert_eq!([1, 2, 3, 4].map(|streams| end_of(streams, false)), [1200; 4]);
    }
}
