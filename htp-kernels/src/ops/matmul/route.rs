//! Which activation rows meet which weight matrix. Rows are listed matrix by matrix, so that each is read once.

use super::Pass;
use super::chunk::Run;
use crate::failure::{Failure, failure};
use crate::monitor::Probe;
use crate::tensor::Tensor;
use fastrpc_idl::matmul::MAX_EXPERTS;
use fastrpc_idl::trace::Phase;
use heapless::Vec;

/// Ids that are sorted at once. With more, an expert may be read once for each such window.
const WINDOW: usize = 4096;

/// The id of a slot that is not used.
pub const NO_EXPERT: i32 = -1;

/// Each matrix serves some consecutive slices along dimensions 2 and 3.
pub fn dense(pass: &Pass, mut add: impl FnMut([usize; 2], Run) -> Result<(), Failure>) -> Result<(), Failure> {
    let (Pass { weights, activations, .. }, [_, result]) = (pass, &pass.targets[0]);
    let grid = |[inner, outer]: [usize; 2]| (0..outer).flat_map(move |b| (0..inner).map(move |a| [a, b]));
    let shares = pass.params.broadcast.map(|count| count as usize);
    for [c, d] in grid([weights.shape[2], weights.shape[3]]) {
        for [a, b] in grid(shares) {
            let slice = [0, c * shares[0] + a, d * shares[1] + b];
            let run = Run {
                activations: activations.row(slice),
                slice: result.row(slice),
                first: 0,
                rows: activations.shape[1],
            };
            add([c, d], run)?;
        }
    }
    Ok(())
}

/// Each slot of each token has an id, which picks its matrix. Tells whether any is [`NO_EXPERT`].
pub fn by_ids(
    pass: &Pass,
    ids: &Tensor,
    probe: Probe,
    mut add: impl FnMut([usize; 2], Run) -> Result<(), Failure>,
) -> Result<bool, Failure> {
    const END: u16 = u16::MAX;
    let (Pass { weights, activations, .. }, [_, result]) = (pass, &pass.targets[0]);
    let (words, experts) = (probe.span(Phase::Flush, 0, || ids.words()), weights.shape[2]);
    let mut slots = (0..ids.shape[1])
        .flat_map(|token| {
            (0..ids.shape[0]).zip((0..activations.shape[1]).cycle()).map(move |(slot, row)| (token, slot, row))
        })
        .peekable();

    // For each expert a linked list of its entries: the offsets of an activation row and a result's slice, the slot and the next.
    let (mut heads, mut entries) = (Vec::<u16, MAX_EXPERTS>::new(), Vec::<(usize, usize, usize, u16), WINDOW>::new());
    let mut has_gaps = false;
    while slots.peek().is_some() {
        heads.clear();
        entries.clear();
        heads.resize(experts, END).expect("the planner limits the experts");
        for (token, slot, row) in slots.by_ref().take(WINDOW) {
            let id = words.at(ids.row([token, 0, 0]) + 4 * slot);
            if id == NO_EXPERT {
                has_gaps = true;
                continue;
            }
            let Some(head) = heads.get_mut(id as usize) else {
                return Err(failure!(Invalid, "token {token} asks for expert {id}, but there are {experts}"));
            };
            let next = core::mem::replace(head, entries.len() as u16);
            _ = entries.push((activations.row([row, token, 0]), result.row([0, token, 0]), slot, next));
        }
        for (expert, mut next) in heads.iter().copied().enumerate() {
            while let Some(&(activations, slice, first, after)) = entries.get(usize::from(next)) {
                add([expert, 0], Run { activations, slice, first, rows: 1 })?;
                next = after;
            }
        }
    }
    Ok(has_gaps)
}
