//! The order of a plan's work. While the NPU is on one step, the host drains the step before and readies the step after.

use super::Plan;

/// What the NPU and the host do at the same time. The host's part is in the order of these fields, but for the programs,
/// which are written meanwhile.
#[derive(Default)]
pub struct Phase {
    /// The step that the NPU runs.
    pub run: Option<usize>,
    /// The step that is drained.
    pub drain: Option<usize>,
    /// The blocks that are encoded from the caller's rows.
    pub encode: Vec<usize>,
    /// The step whose inputs are synced, and whose programs are written.
    pub load: Option<usize>,
}

impl Plan {
    /// The plan's phases, in order. A phase is what happens at the same time: the NPU runs one step, while the host drains
    /// the step before, encodes the row blocks that are due, and loads the next step, which is to flush its inputs and
    /// write its programs.
    pub fn phases(&self) -> Vec<Phase> {
        let count = self.steps.len();

        // The blocks that must be encoded before each step.
        let mut due = vec![Vec::new(); count + 1];
        for (index, block) in self.blocks.iter().enumerate() {
            block.due.inspect(|&step| due[step].push(index));
        }
        let feeds_the_next = |step: usize| {
            let mut fed = self.steps[step].blocks.iter().filter_map(|&block| self.blocks[block].feeds);
            fed.any(|block| self.blocks[block].step == step + 1)
        };

        // The host readies the first step alone. After that it works beside each step, on the one before and the one
        // after.
        let mut due = due.into_iter();
        let first =
            Phase { encode: due.next().unwrap_or_default(), load: (count > 0).then_some(0), ..Phase::default() };
        let mut phases = vec![first];
        let mut undrained = None;
        for (step, encode) in due.enumerate() {
            let next = (step + 1 < count).then_some(step + 1);
            let phase = Phase { run: Some(step), drain: undrained.take(), encode, load: None };
            if next.is_none() || feeds_the_next(step) {
                // Nothing can run until this step's sums are drained, so the NPU waits for a phase.
                phases.extend([phase, Phase { drain: Some(step), load: next, ..Phase::default() }]);
            } else {
                phases.push(Phase { load: next, ..phase });
                undrained = Some(step);
            }
        }
        phases
    }
}
