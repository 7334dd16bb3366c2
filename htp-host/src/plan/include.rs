//! Lets one op be a part of another.

use super::view::View;
use super::{Draft, Op, Refusal, Source, Step, Subtensor};
use crate::{DataType, Tensor};
use fastrpc_idl::batch::flags;

impl Draft<'_> {
    /// Plans another op as a part of this one, and adds its steps. Its operands are these views, and `op` must have their
    /// [tensors](View::tensor). An input is in tiles only if its source is [`Source::Weights`].
    pub(super) fn include(&mut self, op: &Op, inputs: &[&View], result: &View) -> Result<(), Refusal> {
        let inner = self.device.plan(op, &result.tensor())?;
        let subtensor = |view: &View| Subtensor::new(view.source, view.offset as usize, view.tensor());

        // Its scratch and its constants become parts of ours.
        let scratch = subtensor(&self.scratch(DataType::I8, &[inner.scratch_bytes])?);
        let table = Tensor::contiguous(DataType::I32, [inner.constants.len(), 1, 1, 1]);
        let constants = Subtensor::new(Source::Constants, self.plan.append_constants(&inner), table);

        // Its steps stay as they are, but each of their tensors becomes a `Subtensor`, which says where it lies in our memory.
        self.plan.hmx |= inner.hmx;
        for step in inner.steps {
            let tensors = self.plan.add_subtensors(step.tensors.iter().map(|&source| match source {
                Source::Input(index) | Source::Weights(index) => subtensor(inputs[index]),
                Source::Output(_) => subtensor(result),
                Source::Scratch => scratch,
                Source::Constants => constants,
                _ => unreachable!("no op that is included has {source:?}"),
            }));
            // An earlier step may have yet to write its weights, so they must not be fetched early.
            self.plan.steps.push(Step { tensors, flags: step.flags & !flags::EARLY, ..step });
        }
        Ok(())
    }
}
