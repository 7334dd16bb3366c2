//! Ops that reduce along rows.

use super::attention::slopes;
use super::pointwise::check_floats;
use super::view::{NONE, View};
use super::walk::{Need, Walker};
use super::{Draft, Refusal, require};
use crate::{DataType, Tensor};
use fastrpc_idl::walk::Kernel;

/// What a row is divided by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Norm {
    /// `√(mean(x²) + ε)`.
    Rms,
    /// The same, after its mean is taken away.
    Layer,
    /// The greater of `√Σx²` and `ε`.
    L2,
}

fn along_rows(kernel: Kernel, x: &View, sweeps: u32) -> Result<Walker, Refusal> {
    require!(x.dim(0).size > 0, "the rows are empty");
    Ok(Walker::new(kernel, x.shape(), [Need::Sweeps(sweeps), Need::Any]))
}

pub(super) fn norm(
    draft: &mut Draft,
    x: Tensor,
    weight: Option<Tensor>,
    norm: Norm,
    epsilon: f32,
    _: &Tensor,
) -> Result<(), Refusal> {
    check_floats(draft, &[])?;
    let centred = norm == Norm::Layer;
    let mut walker = along_rows(Kernel::Normalise, &draft.output(), 2 + u32::from(centred))?;
    walker.args.words[0] = centred.into();
    walker.args.constants = match norm {
        Norm::L2 => [1.0, 0.0, (epsilon * epsilon).max(f32::MIN_POSITIVE)],
        _ => [1.0 / x.shape[0] as f32, epsilon, f32::MIN_POSITIVE],
    };
    let inputs = [Some(draft.input(0).port()), weight.map(|_| draft.input(1).port())];
    walker.inputs(inputs).output(0, draft.output()).add_to(draft)
}

pub(super) fn softmax(
    draft: &mut Draft,
    _: Tensor,
    mask: Option<Tensor>,
    sinks: Option<Tensor>,
    scale: f32,
    max_bias: f32,
    result: &Tensor,
) -> Result<(), Refusal> {
    check_floats(draft, &[])?;
    let ([_, rows, heads, _], per_head) = (result.shape, |view: View| view.pick([NONE, NONE, 0]).port().own_columns());
    require!(mask.is_none_or(|mask| mask.shape[1] >= rows), "the mask has too few rows");
    let slopes = (max_bias > 0.0 && mask.is_some()).then(|| slopes(draft, heads, max_bias)).transpose()?;
    let inputs = [
        Some(draft.input(0).port()),
        mask.map(|_| draft.input(1).slice(1, 0..rows).port()),
        slopes.map(per_head),
        sinks.map(|_| per_head(draft.input(draft.plan.inputs.len() - 1))),
    ];
    let mut walker = along_rows(Kernel::SoftMax, &draft.output(), 3)?;
    walker.args.constants[0] = scale;
    walker.inputs(inputs).output(0, draft.output()).add_to(draft)
}

pub(super) fn sum(draft: &mut Draft, x: Tensor, result: &Tensor) -> Result<(), Refusal> {
    check_floats(draft, &[])?;
    let ([_, rows @ ..], mut terms) = (x.shape, draft.input(0));
    let sum_rows = |draft: &mut Draft, terms: View, sums: View| {
        along_rows(Kernel::Sum, &terms, 1)?
            .inputs([Some(terms.port())])
            .output(0, sums.port().own_columns())
            .add_to(draft)
    };
    if result.shape != [1, rows[0], rows[1], rows[2]] {
        require!(result.shape == [1; 4] && !x.is_empty(), "{result} is no sum of {x}");
        let sums = draft.scratch(DataType::F32, &[1, rows[0], rows[1], rows[2]])?;
        sum_rows(draft, terms, sums.clone())?;
        terms = sums.reshaped(&[rows.iter().product()]);
    }
    sum_rows(draft, terms, draft.output())
}

pub(super) fn running_sum(draft: &mut Draft, _: Tensor, _: &Tensor) -> Result<(), Refusal> {
    check_floats(draft, &[])?;
    along_rows(Kernel::RunningSum, &draft.output(), 1)?
        .inputs([Some(draft.input(0).port())])
        .output(0, draft.output())
        .add_to(draft)
}

pub(super) fn argmax(draft: &mut Draft, x: Tensor, result: &Tensor) -> Result<(), Refusal> {
    require!(x.data_type == DataType::F32 && result.data_type == DataType::I32, "{x} into {result}");
    require!(
        result.shape == [x.shape[1], 1, 1, 1] && x.shape[2..] == [1, 1],
        "{result} does not match the rows of {x}"
    );
    let places = draft.output().pick([NONE, 0]).port().raw().own_columns();
    along_rows(Kernel::ArgMax, &draft.input(0), 1)?
        .inputs([Some(draft.input(0).port())])
        .output(0, places)
        .add_to(draft)
}
