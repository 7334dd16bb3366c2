//! The results of the slots that no expert serves, which are zeros.

use super::Pass;
use super::route::NO_EXPERT;
use crate::dma::{Rows, Stage, Transfers, stream};
use crate::failure::Failure;
use crate::hvx::{Vector, zero_from};
use crate::ops::Context;
use crate::pool::Worker;
use crate::tensor::Tensor;
use fastrpc_idl::{TileFormat, VECTOR_BYTES};

/// The most vectors in each of the pipeline's two slots.
const LARGEST_SLOT: usize = 64;

/// A stage that writes zeros to pieces of a result.
struct Clear<'a>(&'a Tensor<'a>);

impl Stage for Clear<'_> {
    /// The offset and the bytes of a piece of a row.
    type Job = (usize, usize);

    fn fetch(&self, _: &Self::Job, _: &mut Transfers) {}

    fn compute(&mut self, _: &Self::Job, slot: &mut [Vector], _: &mut Worker) {
        zero_from(slot, 0);
    }

    fn store(&self, &(offset, bytes): &Self::Job, transfers: &mut Transfers) {
        transfers.store(self.0, Rows { offset, bytes, count: 1, at: 0, pitch: 0 });
    }
}

/// Clears this process's share of the results whose id is [`NO_EXPERT`].
#[inline(never)]
pub fn clear(context: &mut Context, pass: &Pass, ids: &Tensor) -> Result<(), Failure> {
    let words = ids.words();
    let len = LARGEST_SLOT.min(context.vtcm.len() / 2);
    // One thread does it, with two slots of `len` vectors. Ids and results have four bytes each.
    context.workers.run(1, context.vtcm, 2 * len, None, &|worker, area| {
        for (target, stripes, _) in pass.share.parts() {
            let result = &pass.targets[target][1];
            // A stripe makes one vector of each row of results.
            let first = stripes.start * VECTOR_BYTES;
            let bytes = 4 * result.shape[0].min(stripes.end * TileFormat::ROWS) - first;

            // Cut each skipped row into pieces of at most `len` vectors. `which` is an id's place among its token's.
            let all = (0..ids.shape[1]).flat_map(|token| (0..ids.shape[0]).map(move |which| (token, which)));
            let skipped = all.filter(|&(token, which)| words.at(ids.row([token, 0, 0]) + 4 * which) == NO_EXPERT);
            let pieces = skipped.flat_map(|(token, which)| {
                let row = result.row([which, token, 0]) + first;
                let step = len * VECTOR_BYTES;
                super::steps(bytes, step).map(move |start| (row + start, step.min(bytes - start)))
            });
            stream(worker, area, (2, len), &mut Clear(result), pieces);
        }
    })
}
