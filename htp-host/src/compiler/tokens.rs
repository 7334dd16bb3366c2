//! Finds the dimension along which a group can be cut: that of its tokens, none of which depends on another.

use super::group::{Group, Work};
use crate::plan::is_only_for_weights;
use crate::{Op, RopeMode, Tensor};

/// A group's count of tokens, and for each operand the dimension that has them. One with `None` is needed whole for every token.
#[derive(Clone, Debug)]
pub(super) struct Axes {
    pub tokens: usize,
    pub inputs: Vec<Option<usize>>,
    /// The dimension that has them in every result. It is `None` for rows that are scattered.
    pub results: Option<usize>,
}

impl Axes {
    /// Finds a group's count of tokens, and each operand's *axis*: the dimension that has them, or `None` if every token
    /// needs all of the operand. It gives `None` if the group cannot be cut along tokens.
    pub fn of(group: &Group) -> Option<Self> {
        let inputs = group.tensors();
        let result = group.results()[0];
        let is_matrix = |tensor: &Tensor| tensor.shape[2..] == [1, 1];
        // Takes the count of tokens, the axes of the first inputs, and that of the results. Any other input is whole.
        let with = |tokens: usize, given: &[Option<usize>], results| {
            let inputs = given.iter().copied().chain(std::iter::repeat(None)).take(inputs.len()).collect();
            Some(Self { tokens, inputs, results })
        };
        let op = match &*group.work {
            Work::Op(op) => op,
            Work::Products(products) => {
                let is_dense =
                    products.ids.is_none() && is_matrix(&products.activations) && is_matrix(&products.weights[0]);
                let weights = products.weights.iter().map(|_| None);
                // After the weights come the activations, and any addend. A bias has one row, and so no tokens.
                let rest = inputs[products.weights.len()..].iter().map(|input| (input.shape[1] > 1).then_some(1));
                let axes = Vec::from_iter(weights.chain(rest));
                return with(result.shape[1], &axes, Some(1)).filter(|_| is_dense);
            }
        };
        // These have their tokens in dimension 2, so several sequences would be several runs of tokens.
        if result.shape[3] > 1 && matches!(op, Op::Attention { .. } | Op::Rope { .. } | Op::AddRows { .. }) {
            return None;
        }
        match *op {
            // A quantised type that is only for weights is in tiles, which can be cut only between stripes, or is converted
            // whole, in steps of its own.
            _ if inputs.iter().chain([&result]).any(|tensor| is_only_for_weights(tensor.data_type)) => None,
            // The queries and the mask have a row for each token. Every token needs all the keys and values.
            Op::Attention { mask, .. } => with(result.shape[2], &[Some(1), None, None, mask.map(|_| 1)], Some(2)),
            // The positions are one list. The other modes have four, one after another, which no single axis cuts.
            Op::Rope { rope, .. } if matches!(rope.mode, RopeMode::Adjacent | RopeMode::Halves) => {
                with(result.shape[2], &[Some(2), Some(0)], Some(2))
            }
            // The ids have a row for each token, and any token may pick any of the rows.
            Op::AddRows { .. } => with(result.shape[2], &[Some(2), None, Some(1)], Some(2)),
            // Each token has a row and an id, which may send it anywhere in the result.
            Op::SetRows { rows, ids } if is_matrix(&rows) && ids.shape[0] == rows.shape[1] => {
                with(rows.shape[1], &[Some(1), Some(0)], None)
            }
            // A copy into another shape has no one dimension of tokens on both sides.
            Op::Copy { x } if x.shape != result.shape => None,
            Op::Unary { .. }
            | Op::Binary { .. }
            | Op::Norm { .. }
            | Op::Copy { .. }
            | Op::SoftMax { mask: None, sinks: None, .. } => {
                // Rows are independent here, so the outermost dimension serves. Each input must have all of it, or be
                // broadcast.
                let axis = (1..4).rfind(|&axis| result.shape[axis] > 1)?;
                let tokens = result.shape[axis];
                let along = |input: &Tensor| match input.shape[axis] {
                    1 => Some(None),
                    size => (size == tokens).then_some(Some(axis)),
                };
                with(tokens, &inputs.iter().map(along).collect::<Option<Vec<_>>>()?, Some(axis))
            }
            _ => None,
        }
    }

    /// Gives the group's work and results for so many of its tokens.
    pub fn cut(&self, group: &Group, tokens: usize) -> (Work, Vec<Tensor>) {
        let mut work = Work::clone(&group.work);
        for (input, &axis) in work.inputs_mut().into_iter().zip(&self.inputs) {
            *input = with_tokens(*input, axis, tokens);
        }
        (work, group.results().iter().map(|&result| with_tokens(result, self.results, tokens)).collect())
    }
}

/// Gives a tensor so many tokens along its `axis`, if it has one. The strides stay as they are.
pub(super) fn with_tokens(mut tensor: Tensor, axis: Option<usize>, tokens: usize) -> Tensor {
    if let Some(axis) = axis {
        tensor.shape[axis] = tokens;
    }
    tensor
}

/// The bytes from one token of a tensor to the next along its `axis`, and the bytes that one token spans.
pub(super) fn token_bytes(tensor: &Tensor, axis: usize) -> (usize, usize) {
    (tensor.strides[axis], with_tokens(*tensor, Some(axis), 1).extent())
}
