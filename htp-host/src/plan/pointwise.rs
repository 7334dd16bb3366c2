//! Ops that treat each element alone.

use super::blocks::has_layout;
use super::copy::{copy, packed};
use super::view::{NONE, View};
use super::walk::{Need, Walker};
use super::{Draft, Refusal, require};
use crate::{DataType, Tensor};
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::pointwise::{Combine, Formula, Function};
use fastrpc_idl::walk::Kernel;

/// A function of one value.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Unary {
    Abs,
    Sign,
    Negate,
    /// 1 above zero, else 0.
    Step,
    /// `scale x + bias`.
    Affine {
        scale: f32,
        bias: f32,
    },
    Clamp {
        min: f32,
        max: f32,
    },
    /// `x` above zero, else 0.
    Relu,
    /// `x` above zero, else `slope x`.
    LeakyRelu {
        slope: f32,
    },
    Square,
    Sqrt,
    Log,
    Exp,
    Expm1,
    Tanh,
    Sigmoid,
    Softplus,
    /// `x sigmoid(slope x)`: SiLU with a slope of 1.
    Swish {
        slope: f32,
    },
    /// GELU by way of tanh.
    Gelu,
    GeluErf,
    HardSigmoid,
    HardSwish,
    Elu,
    /// `beta x`, plus `alpha_p x²` above zero, or else `alpha_n (expm1(min(x, epsilon)) − x)`.
    Xielu {
        alpha_n: f32,
        alpha_p: f32,
        beta: f32,
        epsilon: f32,
    },
    Floor,
    Ceil,
    /// Halves go away from zero.
    Round,
    Trunc,
    Sin,
    Cos,
}

/// A function of two values, `a` and `b`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Binary {
    Add,
    Subtract,
    Multiply,
    Divide,
    /// A gated linear unit: this function of `a`, times `b`.
    Gated(Unary),
    /// `swish(min(a, limit)) (clamp(b, −limit, limit) + bias)`.
    ClampedSwish {
        slope: f32,
        limit: f32,
        bias: f32,
    },
}

/// A part of a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Triangle {
    Upper,
    UpperAndDiagonal,
    Lower,
    LowerAndDiagonal,
    Diagonal,
}

impl Unary {
    /// Encodes the function for the DSP, with no second operand. [`Function`] says what the parameters mean. A swish's second
    /// is a limit on its input, and so is infinite here.
    pub(super) fn formula(self) -> Formula {
        // The functions before the `;` have no parameters, and the same name on the DSP.
        macro_rules! plain {
            ($($name:ident)* ; $($pattern:pat => $special:expr,)*) => {
                match self {
                    $(Self::$name => (Function::$name, [0.0; 4]),)*
                    $($pattern => $special,)*
                }
            };
        }
        let (function, parameters) = plain! {
            Abs Sign Negate Step Square Sqrt Log Exp Expm1 Tanh Sigmoid Softplus Gelu GeluErf HardSigmoid HardSwish Elu
            Floor Ceil Round Trunc Relu Sin Cos;
            Self::Affine { scale, bias } => (Function::Affine, [scale, bias, 0.0, 0.0]),
            Self::Clamp { min, max } => (Function::Clamp, [min, max, 0.0, 0.0]),
            Self::LeakyRelu { slope } => (Function::LeakyRelu, [slope, 0.0, 0.0, 0.0]),
            Self::Swish { slope } => (Function::Swish, [slope, f32::INFINITY, 0.0, 0.0]),
            Self::Xielu { alpha_n, alpha_p, beta, epsilon } => (Function::Xielu, [alpha_n, alpha_p, beta, epsilon]),
        };
        Formula { function: function as u32, combine: Combine::None as u32, parameters }
    }
}

impl Binary {
    /// Encodes the operation for the DSP: a function of the left operand, which is then combined with the right one. A gated
    /// ReLU has a way of combining of its own, `Rectify`.
    pub(crate) fn formula(self) -> Formula {
        let plain =
            |combine| Formula { function: Function::Identity as u32, combine: combine as u32, parameters: [0.0; 4] };
        match self {
            Self::Add => plain(Combine::Add),
            Self::Subtract => plain(Combine::Subtract),
            Self::Multiply => plain(Combine::Multiply),
            Self::Divide => plain(Combine::Divide),
            Self::Gated(Unary::Relu) => plain(Combine::Rectify),
            Self::Gated(function) => Formula { combine: Combine::Gate as u32, ..function.formula() },
            Self::ClampedSwish { slope, limit, bias } => Formula {
                function: Function::Swish as u32,
                parameters: [slope, limit, bias, 0.0],
                ..plain(Combine::GateClamped)
            },
        }
    }
}

pub(super) fn is_float(tensor: &Tensor) -> bool {
    matches!(tensor.data_type, DataType::F32 | DataType::F16 | DataType::BF16)
}

/// Refuses an op with a tensor that is not of floats, other than the inputs with these numbers.
pub(super) fn check_floats(draft: &Draft, except: &[usize]) -> Result<(), Refusal> {
    let inputs = draft.plan.inputs.iter().enumerate().filter(|(index, _)| !except.contains(index));
    for tensor in inputs.map(|(_, tensor)| tensor).chain(&draft.plan.outputs) {
        require!(is_float(tensor), "{} elements", tensor.data_type);
    }
    Ok(())
}

/// Refuses parameters that the kernel does not handle. Only a swish has such: `m sigmoid(slope m)`, where `m` is the lesser
/// of its input and `limit`, needs both to be positive.
pub(super) fn check_formula(formula: &Formula) -> Result<(), Refusal> {
    let [slope, limit, ..] = formula.parameters;
    require!(
        formula.function != Function::Swish as u32 || (slope > 0.0 && limit > 0.0),
        "a swish with slope {slope} and limit {limit}"
    );
    Ok(())
}

/// Adds a walk that applies a formula to each element of `a`, and of `b` if it takes two. A view that is smaller than
/// `result` repeats.
pub(super) fn map(draft: &mut Draft, formula: Formula, a: View, b: Option<View>, result: View) -> Result<(), Refusal> {
    check_formula(&formula)?;
    let mut walker = Walker::new(Kernel::Map, result.shape(), [Need::Any; 2]);
    walker.args.formula = formula;
    walker.inputs([Some(a.port()), b.map(View::port)]).output(0, result).add_to(draft)
}

/// Plans `Op::Unary`, a function of each element.
pub(super) fn unary(draft: &mut Draft, _: Tensor, function: Unary, _: &Tensor) -> Result<(), Refusal> {
    check_floats(draft, &[])?;
    map(draft, function.formula(), draft.input(0), None, draft.output())
}

/// Plans `Op::Binary`, arithmetic on the elements of two tensors. They must be floats, except that F32 may be added to a
/// narrower type.
pub(super) fn binary(
    draft: &mut Draft,
    a: Tensor,
    b: Tensor,
    operation: Binary,
    result: &Tensor,
) -> Result<(), Refusal> {
    // ggml also adds to quantised weights, and to floats of one byte, as when it merges an adapter into them.
    let is_narrow = a.data_type == DataType::F8_E4M3 || a.data_type.block_columns() > 1;
    let is_merge = is_narrow && operation == Binary::Add && b.data_type == DataType::F32;
    if !(is_merge && [a.data_type, DataType::F32].contains(&result.data_type)) {
        // The empty list exempts no input from being floats.
        check_floats(draft, &[])?;
    }
    if has_layout(a.data_type) {
        // No port converts this quantised type, but it has a *layout*, and so kernels that do. The sum is made in an F32 copy.
        // A type with a code book has no layout, and the walk below refuses it.
        require!(a.shape == result.shape, "{a} does not make {result}");
        let sums = packed(draft, draft.input(0), DataType::F32)?;
        map(draft, operation.formula(), sums.clone(), Some(draft.input(1)), sums.clone())?;
        return copy(draft, sums, draft.output());
    }
    map(draft, operation.formula(), draft.input(0), Some(draft.input(1)), draft.output())
}

/// Plans [`Op::AddRows`](super::Op::AddRows), which adds to each row of its first input the one of `rows` that its id picks.
/// It is a sum whose second operand moves by the ids.
pub(super) fn add_rows(draft: &mut Draft, _: Tensor, rows: Tensor, _: Tensor, result: &Tensor) -> Result<(), Refusal> {
    // Input 1 is the rows, and input 2 the ids.
    check_floats(draft, &[2])?;
    let picked = draft.input(1);
    let mut walker = Walker::new(Kernel::Map, result.shape.into(), [Need::Pieces, Need::Any]);
    walker.args.formula = Binary::Add.formula();
    // A negative id adds a row of zeros.
    walker.skips = true;
    // Ids are read only for a port whose stride is not 0. A single row may have a stride of 0, and any other will do for it,
    // as its only id is 0.
    let stride = if rows.shape[1] == 1 { VECTOR_BYTES as isize } else { picked.dim(1).stride };
    require!(stride != 0, "the rows of {rows} lie on each other");
    let inputs = [draft.input(0).port(), picked.pick([0]).port().indexed(stride)];
    walker
        .inputs(inputs.map(Some))
        .index(draft.input(2).pick([NONE, 0, 1]), rows.shape[1])
        .output(0, draft.output())
        .add_to(draft)
}

/// Plans `Op::Fill`, which sets every element to `value`.
pub(super) fn fill(draft: &mut Draft, value: f32, _: &Tensor) -> Result<(), Refusal> {
    check_floats(draft, &[])?;
    fill_view(draft, value.to_bits() as i32, draft.output())
}

/// Sets every element to what the fp32 with these bits converts to.
pub(super) fn fill_view(draft: &mut Draft, bits: i32, view: View) -> Result<(), Refusal> {
    let mut walker = Walker::new(Kernel::Fill, view.shape(), [Need::Any; 2]);
    walker.args.words[0] = bits;
    walker.output(0, view).add_to(draft)
}

/// Plans [`Op::Triangle`](super::Op::Triangle), which keeps a triangle or the diagonal of each matrix, and zeroes the rest.
pub(super) fn triangle(draft: &mut Draft, _: Tensor, kept: Triangle, _: &Tensor) -> Result<(), Refusal> {
    // An element is kept if its column minus its row is from the first of these to the second.
    let diagonals = match kept {
        Triangle::Upper => [1, i32::MAX],
        Triangle::UpperAndDiagonal => [0, i32::MAX],
        Triangle::Lower => [i32::MIN, -1],
        Triangle::LowerAndDiagonal => [i32::MIN, 0],
        Triangle::Diagonal => [0, 0],
    };
    band(draft, diagonals, 0.0)
}

/// Plans [`Op::MaskFuture`](super::Op::MaskFuture), which puts `value` in the elements whose column is more than `past`
/// beyond their row.
pub(super) fn mask_future(draft: &mut Draft, _: Tensor, past: usize, value: f32, _: &Tensor) -> Result<(), Refusal> {
    band(draft, [i32::MIN, past.try_into().unwrap_or(i32::MAX)], value)
}

/// Copies the elements whose column minus their row is from `first` to `last`, and sets the others to `filler`.
fn band(draft: &mut Draft, [first, last]: [i32; 2], filler: f32) -> Result<(), Refusal> {
    check_floats(draft, &[])?;
    let mut walker = Walker::new(Kernel::Band, draft.output().shape(), [Need::Pieces; 2]);
    walker.args.words = [first, last, filler.to_bits() as i32, 0, 0];
    walker.inputs([Some(draft.input(0).port())]).output(0, draft.output()).add_to(draft)
}
