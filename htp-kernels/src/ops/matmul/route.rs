//! Which activation rows meet which weight matrix. Rows are listed matrix by matrix, so that each is read once.

use super::Pass;
use super::chunk::{Chunk, Execute, Run, empty};
use crate::failure::{Failure, failure};
use crate::monitor::Probe;
use crate::tensor::Tensor;
use fastrpc_idl::matmul::MAX_EXPERTS;
use fastrpc_idl::trace::Phase;
use heapless::Vec;

/// The most ids that are sorted at once. With more, an expert may be read once for each such window.
const WINDOW: usize = 4096;

/// The id of a slot that is not used.
pub const NO_EXPERT: i32 = -1;

/// Adds all rows of a product without ids to the chunk, which goes to `execute` whenever it is full. Each matrix serves
/// some consecutive slices along dimensions 2 and 3, which are `inner` and `outer` here.
pub fn dense(pass: &Pass, chunk: &mut Chunk, execute: &mut Execute) -> Result<(), Failure> {
    let Pass { weights, activations, .. } = pass;
    let [_, result] = &pass.targets[0];
    let [inner_share, outer_share] = pass.params.broadcast.map(|count| count as usize);
    for outer in 0..weights.shape[3] {
        for inner in 0..weights.shape[2] {
            for outer_slice in outer * outer_share..(outer + 1) * outer_share {
                for inner_slice in inner * inner_share..(inner + 1) * inner_share {
                    let slice = [0, inner_slice, outer_slice];
                    let run = Run {
                        activations: activations.row(slice),
                        slice: result.row(slice),
                        first: 0,
                        rows: activations.shape[1],
                    };
                    chunk.add([inner, outer], run, execute)?;
                }
            }
        }
    }
    Ok(())
}

/// A row of activations that has asked for an expert.
#[derive(Clone, Copy)]
struct Entry {
    /// The row's byte offset.
    activations: usize,
    /// The byte offset of its token's slice in the result.
    slice: usize,
    /// Which of the token's ids it has asked with, which is also its row in that slice.
    slot: usize,
    /// The index of the expert's entry before this one, or [`Lists::END`].
    next: u16,
}

/// For each expert, a linked list of its entries.
struct Lists {
    heads: Vec<u16, MAX_EXPERTS>,
    entries: Vec<Entry, WINDOW>,
}

impl Lists {
    /// The link that ends a list. It is beyond any entry, so looking it up gives `None`.
    const END: u16 = u16::MAX;

    /// Adds all listed rows to a chunk, expert by expert, and empties the lists. Each expert has a linked list of entries,
    /// which starts at its `head`. An entry's `slice` is the byte offset of its token's results, and its `slot` is its row
    /// among those. Experts lie along the weights' dimension 2, and the index along dimension 3 is always 0.
    #[inline(never)]
    fn flush(&mut self, chunk: &mut Chunk, execute: &mut Execute) -> Result<(), Failure> {
        for (expert, head) in self.heads.iter_mut().enumerate() {
            let first = self.entries.get(usize::from(core::mem::replace(head, Self::END)));
            let entries = core::iter::successors(first, |entry| self.entries.get(usize::from(entry.next)));
            let rows =
                entries.map(|&Entry { activations, slice, slot, .. }| Run { activations, slice, first: slot, rows: 1 });
            chunk.add_rows([expert, 0], rows, execute)?;
        }
        self.entries.clear();
        Ok(())
    }
}

/// Adds all rows of a routed product to the chunk, which goes to `execute` whenever it is full. Each token has some ids, and
/// each id picks an expert's matrix. A `slot` here is an id's place among its token's. The rows are first sorted into a
/// linked list for each expert, so that they share its weights. A target is a tensor of weights and its result. All results
/// here have the same shape and strides, so the first's offsets serve all.
///
/// Tells whether any id is [`NO_EXPERT`].
#[inline(never)]
pub fn by_ids(
    pass: &Pass,
    ids: &Tensor,
    probe: Probe,
    chunk: &mut Chunk,
    execute: &mut Execute,
) -> Result<bool, Failure> {
    let Pass { weights, activations, .. } = pass;
    let [_, result] = &pass.targets[0];
    let words = probe.span(Phase::Flush, 0, || ids.words());
    let experts = weights.shape[2];
    let mut lists = Lists { heads: empty(), entries: empty() };
    lists.heads.resize(experts, Lists::END).expect("the planner limits the experts");

    // As an index, a negative id lies beyond all the lists.
    let are_i64 = false;
    let mut has_gaps = false;
    for token in 0..ids.shape[1] {
        let slice = result.row([0, token, 0]);
        // The slots take the token's rows of activations in turn. Often there is one for all.
        let mut row = 0;
        for (slot, id) in words.integers(ids.row([token, 0, 0]), size_of::<i32>(), ids.shape[0], are_i64).enumerate() {
            if lists.entries.is_full() {
                lists.flush(chunk, execute)?;
            }
            match lists.heads.get_mut(id as usize) {
                Some(head) => {
                    let next = core::mem::replace(head, lists.entries.len() as u16);
                    _ = lists.entries.push(Entry { activations: activations.row([row, token, 0]), slice, slot, next });
                }
                None if id == NO_EXPERT.into() => has_gaps = true,
                None => return Err(failure!(Invalid, "token {token} asks for expert {id}, but there are {experts}")),
            }
            row = if row + 1 < activations.shape[1] { row + 1 } else { 0 };
        }
    }
    lists.flush(chunk, execute)?;
    Ok(has_gaps)
}
