//! What attention fetches and stores.

use super::{Job, Op};
use crate::dma::{Direction, Lines, Transfers};
use crate::tensor::Tensor;
use fastrpc_idl::VECTOR_BYTES;

impl Op<'_> {
    /// The offset in bytes of each part of a slot.
    fn places(&self) -> [usize; 6] {
        let mut end = 0;
        self.layout.slot.map(|len| {
            end += len;
            (end - len) * VECTOR_BYTES
        })
    }

    #[inline(never)]
    pub(super) fn fetch(&self, job: &Job, transfers: &mut Transfers) {
        let (params, [keys_at, values_at, mask_at, queries_at, heads_at, _]) = (self.params, self.places());
        for (index, (tensor, at)) in self.cache.into_iter().zip([keys_at, values_at]).enumerate() {
            let head = params.head_shares[index].div_rem(job.first_head as u32).0 as usize;
            let sequence = params.sequence_shares[index].div_rem(job.sequence as u32).0 as usize;
            let (offset, data_type) = (tensor.row([job.first_position, head, sequence]), tensor.data_type);
            let bytes =
                (tensor.shape[0] >> data_type.block_columns().ilog2()) * (data_type.block_bytes() << params.paired);
            let (stride, pitch) = (tensor.strides[0], 2 * self.layout.widths[index]);
            transfers.lines(Direction::Fetch, tensor, Lines { offset, stride, bytes, count: job.positions, at, pitch });
        }
        if let Some(mask) = self.mask {
            let (sequence, pitch) = (params.mask_periods[1].div_rem(job.sequence as u32).1, 2 * params.block as usize);
            for head in 0..if self.has_head_masks() { params.heads as usize } else { 1 } {
                let slice = params.mask_periods[0].div_rem((job.first_head + head) as u32).1;
                let offset = mask.row([job.first_token, slice as usize, sequence as usize]) + 2 * job.first_position;
                let (at, bytes) = (mask_at + head * job.tokens * pitch, 2 * job.positions);
                transfers.lines(
                    Direction::Fetch,
                    mask,
                    Lines { offset, stride: mask.strides[0], bytes, count: job.tokens, at, pitch },
                );
            }
        }
        if job.first_position == 0 {
            let [token_stride, head_stride, _] = self.queries.strides;
            let place = (queries_at, 4 * self.layout.widths[0]);
            self.rows(job, Direction::Fetch, self.queries, [token_stride, head_stride], place, transfers);
            for (index, tensor) in [self.slopes].into_iter().chain(self.sinks).enumerate() {
                let (at, count) = (heads_at + index * VECTOR_BYTES, params.heads as usize);
                let lines =
                    Lines { offset: 4 * job.first_head, stride: 4, bytes: 4, count, at, pitch: 2 * VECTOR_BYTES };
                transfers.lines(Direction::Fetch, tensor, lines);
            }
        }
    }

    #[inline(never)]
    pub(super) fn store(&self, job: &Job, transfers: &mut Transfers) {
        if job.last {
            let [head_stride, token_stride, _] = self.result.strides;
            let place = (self.places()[5], 4 * self.layout.widths[1]);
            self.rows(job, Direction::Store, self.result, [token_stride, head_stride], place, transfers);
        }
    }

    /// Moves a unit's rows of fp32.
    fn rows(
        &self,
        job: &Job,
        direction: Direction,
        tensor: &Tensor,
        [token_stride, head_stride]: [usize; 2],
        (at, pitch): (usize, usize),
        transfers: &mut Transfers,
    ) {
        let offset = job.first_token * token_stride + job.first_head * head_stride + job.sequence * tensor.strides[2];
        let (bytes, heads) = (4 * tensor.shape[0], self.params.heads as usize);
        if job.tokens == 1 {
            return transfers.lines(
                direction,
                tensor,
                Lines { offset, stride: head_stride, bytes, count: heads, at, pitch },
            );
        }
        for head in 0..heads {
            let (offset, at) = (offset + head * head_stride, at + head * job.tokens * pitch);
            transfers.lines(
                direction,
                tensor,
                Lines { offset, stride: token_stride, bytes, count: job.tokens, at, pitch },
            );
        }
    }
}
