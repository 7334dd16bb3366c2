//! Ops that reduce along rows.

use super::attention::slopes;
use super::copy::packed;
use super::pointwise::{check_floats, map};
use super::view::{NONE, View, whole_and_rest};
use super::walk::{Need, Walker};
use super::{Draft, Refusal, Unary, require};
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

/// Starts a walk over `x` in which one thread takes each row from start to end, so many times.
fn along_rows(kernel: Kernel, x: &View, sweeps: u32) -> Result<Walker, Refusal> {
    require!(x.dim(0).size > 0, "the rows are empty");
    Ok(Walker::new(kernel, x.shape(), [Need::Sweeps(sweeps), Need::Any]))
}

/// Plans [`Op::Norm`](super::Op::Norm), which normalises each row of the first input, and multiplies it by any `weight`.
pub(super) fn norm(
    draft: &mut Draft,
    _: Tensor,
    weight: Option<Tensor>,
    norm: Norm,
    epsilon: f32,
    _: &Tensor,
) -> Result<(), Refusal> {
    check_floats(draft, &[])?;
    normalise(draft, [draft.input(0), draft.output()], weight.map(|_| draft.input(1)), norm, epsilon)
}

/// Normalises each row of `x` into `y`, and multiplies it by any `weight`.
fn normalise(
    draft: &mut Draft,
    [x, y]: [View; 2],
    weight: Option<View>,
    norm: Norm,
    epsilon: f32,
) -> Result<(), Refusal> {
    let centred = norm == Norm::Layer;
    // The kernel goes along each row once to add up the squares, and once to divide. Before those, it may find the mean.
    let mut walker = along_rows(Kernel::Normalise, &y, 2 + u32::from(centred))?;
    // Word 0 has the kernel take the mean away.
    walker.args.words[0] = centred.into();
    // The kernel divides by `√max(c0 Σx² + c1, c2)`, where `c0` to `c2` are these. The last keeps the divisor from zero.
    walker.args.constants = match norm {
        Norm::L2 => [1.0, 0.0, (epsilon * epsilon).max(f32::MIN_POSITIVE)],
        _ => [1.0 / x.dim(0).size as f32, epsilon, f32::MIN_POSITIVE],
    };
    walker.inputs([Some(x.port()), weight.map(View::port)]).output(0, y).add_to(draft)
}

/// Plans [`Op::GroupNorm`](super::Op::GroupNorm), which gives each of so many `groups` of an image's channels a mean of 0 and
/// a variance of 1.
pub(super) fn group_norm(
    draft: &mut Draft,
    x: Tensor,
    groups: usize,
    epsilon: f32,
    result: &Tensor,
) -> Result<(), Refusal> {
    check_floats(draft, &[])?;
    require!(groups > 0 && x.shape == result.shape, "{x} in {groups} groups does not make {result}");
    require!(draft.output().is_packed(), "the result has gaps");
    let from = packed(draft, draft.input(0), x.data_type)?;
    let [width, height, channels, images] = x.shape;
    let image = width * height * channels;
    let group = width * height * channels.div_ceil(groups);
    // Each whole group is one row of a layer norm. A last group with fewer channels takes a walk of its own.
    for range in whole_and_rest(image, group) {
        let rows = |view: &View| view.reshaped(&[image, images]).slice(0, range.clone()).split(0, group);
        // The op has no weight.
        normalise(draft, [rows(&from), rows(&draft.output())], None, Norm::Layer, epsilon)?;
    }
    Ok(())
}

/// Plans [`Op::SoftMax`](super::Op::SoftMax), the softmax of each row of `scale x + slope mask`. Each head's slope is ALiBi's
/// for `max_bias`, or 1 if that is 0. `sinks` has one more term of each head's denominator.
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
    let [_, rows, heads, _] = result.shape;
    // A list with a value for each head lies along the walk's heads, as one column that all rows share.
    let per_head = |view: View| view.pick([NONE, NONE, 0]).port().own_columns();
    require!(mask.is_none_or(|mask| mask.shape[1] >= rows), "the mask has too few rows");
    let slopes = (max_bias > 0.0 && mask.is_some()).then(|| slopes(draft, heads, max_bias)).transpose()?;
    // The sinks are the plan's last input, whether or not there is a mask.
    let inputs = [
        Some(draft.input(0).port()),
        mask.map(|_| draft.input(1).slice(1, 0..rows).port()),
        slopes.map(per_head),
        sinks.map(|_| per_head(draft.input(draft.plan.inputs.len() - 1))),
    ];
    // It goes along each row three times: to find the maximum, to add up the exponentials, and to divide.
    let mut walker = along_rows(Kernel::SoftMax, &draft.output(), 3)?;
    walker.args.constants[0] = scale;
    walker.inputs(inputs).output(0, draft.output()).add_to(draft)
}

/// Plans [`Op::Sum`](super::Op::Sum): the sum of each row, or of everything if the result is one element.
pub(super) fn sum(draft: &mut Draft, x: Tensor, result: &Tensor) -> Result<(), Refusal> {
    // The empty list exempts no input from being floats.
    check_floats(draft, &[])?;
    let [_, rows, matrices, batches] = x.shape;
    let one_for_each_row = [1, rows, matrices, batches];
    if result.shape == one_for_each_row {
        return sum_rows(draft, draft.input(0), draft.output());
    }
    // The sum of everything is that of the rows' sums, taken as one row.
    require!(result.shape == [1; 4] && !x.is_empty(), "{result} is no sum of {x}");
    let sums = draft.scratch(DataType::F32, &one_for_each_row)?;
    sum_rows(draft, draft.input(0), sums.clone())?;
    sum_rows(draft, sums.reshaped(&[rows * matrices * batches]), draft.output())
}

/// Adds a walk that writes the sum of each row of `terms` to the one column of `sums`.
fn sum_rows(draft: &mut Draft, terms: View, sums: View) -> Result<(), Refusal> {
    along_rows(Kernel::Sum, &terms, 1)?.inputs([Some(terms.port())]).output(0, sums.port().own_columns()).add_to(draft)
}

/// Plans `Op::Mean`, the mean of each row.
pub(super) fn mean(draft: &mut Draft, x: Tensor, result: &Tensor) -> Result<(), Refusal> {
    check_floats(draft, &[])?;
    require!(result.shape[0] == 1 && result.shape[1..] == x.shape[1..], "{result} are no means of {x}");
    average(draft, draft.input(0), draft.output())
}

/// The mean of each row.
pub(super) fn average(draft: &mut Draft, terms: View, means: View) -> Result<(), Refusal> {
    let share = Unary::Affine { scale: 1.0 / terms.dim(0).size as f32, bias: 0.0 };
    let sums = draft.scratch(DataType::F32, &means.shape())?;
    sum_rows(draft, terms, sums.clone())?;
    map(draft, share.formula(), sums, None, means)
}

/// Plans `Op::RunningSum`, with one sweep along each row.
pub(super) fn running_sum(draft: &mut Draft, _: Tensor, _: &Tensor) -> Result<(), Refusal> {
    check_floats(draft, &[])?;
    along_rows(Kernel::RunningSum, &draft.output(), 1)?
        .inputs([Some(draft.input(0).port())])
        .output(0, draft.output())
        .add_to(draft)
}

/// Plans [`Op::ArgMax`](super::Op::ArgMax), which finds the last column that has the greatest value of each row of a matrix.
pub(super) fn argmax(draft: &mut Draft, x: Tensor, result: &Tensor) -> Result<(), Refusal> {
    require!(x.data_type == DataType::F32 && result.data_type == DataType::I32, "{x} into {result}");
    require!(
        result.shape == [x.shape[1], 1, 1, 1] && x.shape[2..] == [1, 1],
        "{result} does not match the rows of {x}"
    );
    // The result becomes one column, with an I32 for each row of `x`. Going along the row once finds it.
    let places = draft.output().pick([NONE, 0]).port().raw().own_columns();
    along_rows(Kernel::ArgMax, &draft.input(0), 1)?
        .inputs([Some(draft.input(0).port())])
        .output(0, places)
        .add_to(draft)
}
