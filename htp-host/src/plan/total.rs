//! Plans the all-reduce.

use super::{Device, Plan, Refusal, Source, Split};
use crate::{DataType, Tensor};
use fastrpc_idl::LANES;
use fastrpc_idl::batch::Opcode;

/// The fewest vectors that are worth a unit.
const LEAST_UNIT_VECTORS: usize = 16;
/// The most that still let the pipeline fill quickly.
const MOST_UNIT_VECTORS: usize = 256;
/// The slots of each thread's pipeline, as the kernel has them.
const SLOTS: usize = 2;

impl Device {
    /// Plans an all-reduce: the sum of some rows of so many F32 `elements`, which is written over each of them. These terms
    /// are the plan's outputs. `counted` has an entry for each, which says whether it is added or only overwritten.
    pub(crate) fn plan_total(&self, counted: &[bool], elements: usize) -> Result<Plan, Refusal> {
        let rows = vec![Tensor::contiguous(DataType::F32, [elements, 1, 1, 1]); counted.len()];
        self.draft("an all-reduce", Vec::new(), rows, |draft| {
            let vectors = elements.div_ceil(LANES);
            let threads = self.hvx_threads as usize;
            // A unit is the vectors that a thread adds at a time. Each of its buffers has a unit of the sum, and one of each
            // term.
            let room = self.vtcm_vectors() / (SLOTS * threads * (1 + counted.len()));
            // The vectors of a unit: an even share for each thread of each NPU, within the limits.
            let len =
                vectors.div_ceil(threads * self.npus as usize).clamp(LEAST_UNIT_VECTORS, MOST_UNIT_VECTORS).min(room);
            if len == 0 {
                return Err(draft.too_little_vtcm());
            }

            // Bit `i` is set if term `i` counts.
            let present = counted.iter().rev().fold(0, |bits, &counts| bits << 1 | u32::from(counts));
            let tensors = (0..counted.len()).map(Source::Output).collect();
            let split = Split::lines(vectors.div_ceil(len));
            draft.step(Opcode::Total, tensors, &[threads as u32, len as u32, present], split, self.vtcm_vectors());
            Ok(())
        })
    }
}
