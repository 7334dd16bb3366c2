//! Plans the all-reduce.

use super::{Device, Plan, Refusal, Source, Split};
use crate::{DataType, Tensor};
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::batch::Opcode;

/// The fewest vectors that are worth a unit, and the most that still let the pipeline fill quickly.
const UNIT_VECTORS: [usize; 2] = [16, 256];

impl Device {
    /// Its outputs are the terms, each with whether it counts.
    pub(crate) fn plan_total(&self, counted: &[bool], elements: usize) -> Result<Plan, Refusal> {
        let rows = vec![Tensor::contiguous(DataType::F32, [elements, 1, 1, 1]); counted.len()];
        self.draft("an all-reduce", Vec::new(), rows, |draft| {
            let (vectors, threads) = (elements.div_ceil(VECTOR_BYTES / 4), self.hvx_threads as usize);
            let room = self.vtcm_bytes / VECTOR_BYTES / (2 * threads * (1 + counted.len()));
            let len = vectors.div_ceil(threads * self.npus as usize).clamp(UNIT_VECTORS[0], UNIT_VECTORS[1]).min(room);
            if len == 0 {
                return Err(draft.too_little_vtcm());
            }
            let present = counted.iter().rev().fold(0, |bits, &counts| bits << 1 | u32::from(counts));
            let (tensors, split) =
                ((0..counted.len()).map(Source::Output).collect(), Split::lines(vectors.div_ceil(len)));
            draft.step(
                Opcode::Total,
                tensors,
                &[threads as u32, len as u32, present],
                split,
                draft.device.vtcm_bytes / VECTOR_BYTES,
            );
            Ok(())
        })
    }
}
