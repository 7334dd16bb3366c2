//! The order of a plan's work. While the NPU is on one round, the host drains the round before and readies the round after.

use super::Plan;

/// What the NPU and the host do at the same time. The host's part is in the order of these fields, but for the programs,
/// which are written meanwhile.
#[derive(Default)]
pub struct Phase {
    /// The round that the NPU runs.
    pub run: Option<usize>,
    /// The round that is drained.
    pub drain: Option<usize>,
    /// The blocks that are encoded from the caller's rows.
    pub encode: Vec<usize>,
    /// The round whose inputs are synced, and whose programs are written.
    pub ready: Option<usize>,
}

impl Plan {
    /// The plan's phases, in order. A phase is what happens at the same time: the NPU runs one round, while the host drains
    /// the round before, encodes the row blocks that are due, and readies the next round, which is to flush its inputs and
    /// write its programs.
    pub fn phases(&self) -> Vec<Phase> {
        let count = self.rounds.len();

        // The blocks that must be encoded before each round.
        let mut due = vec![Vec::new(); count + 1];
        for (index, block) in self.blocks.iter().enumerate() {
            block.due.inspect(|&round| due[round].push(index));
        }
        let feeds_the_next = |round: usize| {
            let mut fed = self.rounds[round].blocks.iter().filter_map(|&block| self.blocks[block].feeds);
            fed.any(|block| self.blocks[block].round == round + 1)
        };

        // The host readies the first round alone. After that it works beside each round, on the one before and the one
        // after.
        let mut due = due.into_iter();
        let first =
            Phase { encode: due.next().unwrap_or_default(), ready: (count > 0).then_some(0), ..Phase::default() };
        let mut phases = vec![first];
        let mut undrained = None;
        for (round, encode) in due.enumerate() {
            let next = (round + 1 < count).then_some(round + 1);
            let phase = Phase { run: Some(round), drain: undrained.take(), encode, ready: None };
            if next.is_none() || feeds_the_next(round) {
                // Nothing can run until this round's sums are drained, so the NPU waits for a phase.
                phases.extend([phase, Phase { drain: Some(round), ready: next, ..Phase::default() }]);
            } else {
                phases.push(Phase { ready: next, ..phase });
                undrained = Some(round);
            }
        }
        phases
    }
}
