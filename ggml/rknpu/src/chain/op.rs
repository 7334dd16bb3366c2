//! The ops that work on each token's row by itself.

use super::rope::Rope;
use ggml_backend::{Op, Refusal, Tensor, Type};
use rknpu_host::row::Gate;

pub const FLOAT: usize = size_of::<f32>();
/// The parameter of a gated op that says that the gate is the second half of the row.
const SWAPPED: usize = 1;

/// A run of floats for each token. All is counted in floats.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub tensor: Tensor<'a>,
    /// From the tensor's start to the first token's.
    pub offset: usize,
    pub width: usize,
    /// From one token's to the next's. With 0 they all have the same.
    pub pitch: usize,
}

impl<'a> Rows<'a> {
    /// Sees a tensor as a run of floats for each token. It must be aligned F32. Its outer dimensions must be so many tokens,
    /// evenly spaced and not overlapping, and its inner ones must have no gaps. Otherwise this gives `None`.
    pub fn of(tensor: Tensor<'a>, tokens: usize) -> Option<Self> {
        let ne = tensor.ne();
        let nb = tensor.nb();

        // The dimensions from `split` on are the tokens.
        let split = (1..=ne.len()).rfind(|&split| ne[split..].iter().product::<usize>() == tokens)?;
        let width = ne[..split].iter().product();
        // This is in bytes. A single token has no dimension to take it from.
        let pitch = if tokens == 1 { FLOAT * width } else { nb[split] };

        // Whether some dimensions together step through memory as a single one would.
        let is_even = |dimensions: std::ops::Range<usize>, step: usize| {
            let first = dimensions.start;
            dimensions
                .into_iter()
                .all(|axis| ne[axis] == 1 || nb[axis] == step * ne[first..axis].iter().product::<usize>())
        };
        let is_aligned = pitch.is_multiple_of(FLOAT) && tensor.view_offset().is_multiple_of(FLOAT);
        (tensor.ty() == Type::F32
            && is_even(0..split, FLOAT)
            && is_even(split..ne.len(), pitch)
            && is_aligned
            && pitch >= FLOAT * width)
            .then_some(Self { tensor, offset: 0, width, pitch: pitch / FLOAT })
    }
}

/// What an op does to a row.
#[derive(Clone, Copy)]
pub enum Function<'a> {
    RmsNorm {
        epsilon: f32,
    },
    LayerNorm {
        epsilon: f32,
    },
    Add,
    Multiply,
    Scale {
        factor: f32,
        bias: f32,
    },
    /// The result is multiplied by the second operand, if there is one.
    Gate(Gate),
    Rope(Rope<'a>),
    /// Takes rows of the first operand, by number.
    Gather {
        ids: Tensor<'a>,
    },
    /// Puts rows in the node, by number.
    Scatter {
        ids: Tensor<'a>,
    },
}

/// A node, with its operands as rows.
#[derive(Clone, Copy)]
pub struct RowOp<'a> {
    pub node: Tensor<'a>,
    pub function: Function<'a>,
    pub first: Rows<'a>,
    /// If it is narrower than the first, it is repeated.
    pub second: Option<Rows<'a>>,
    /// Absent for a scatter.
    pub result: Option<Rows<'a>>,
}

impl<'a> RowOp<'a> {
    /// Reads a node as an op on each token's row, where no earlier node tells how many tokens there are. It gives the first
    /// number of tokens that suits the node's shape, with the op, or else why there is none.
    pub fn alone(node: Tensor<'a>) -> Result<(usize, Self), Refusal> {
        let function = Self::function(node)
            .ok_or("the Rockchip backend takes only products, attention, and what lies between those")?;
        // A scatter's node has the shape of its destination, so its tokens are counted in the rows that it puts there.
        let ne = if let Function::Scatter { .. } = function { node.src(0).unwrap_or(node).ne() } else { node.ne() };

        // The tokens may be the outermost dimension, as in `[channel, head, token]`, the outer two, or all but the row.
        let outermost = ne[1..].iter().copied().rfind(|&len| len > 1).unwrap_or(1);
        let mut candidates = [outermost, ne[2] * ne[3], ne[1] * ne[2] * ne[3]].into_iter();
        candidates
            .find_map(|tokens| Some((tokens, Self::of(node, tokens)?)))
            .ok_or("its operands are not plain rows of floats".into())
    }

    /// What a node does to a token's row, with its parameters, or `None` if it is not an op that the host computes between
    /// products.
    fn function(node: Tensor<'a>) -> Option<Function<'a>> {
        // ggml keeps a float parameter as its bits. The indices below are those of ggml's parameters and sources.
        let float = |index: usize| f32::from_bits(node.op_params()[index] as u32);
        Some(match node.op() {
            Op::RMS_NORM => Function::RmsNorm { epsilon: float(0) },
            Op::NORM => Function::LayerNorm { epsilon: float(0) },
            Op::ADD => Function::Add,
            Op::MUL => Function::Multiply,
            Op::SCALE => Function::Scale { factor: float(0), bias: float(1) },
            Op::SILU | Op::SWIGLU => Function::Gate(Gate::Silu),
            Op::GELU | Op::GEGLU => Function::Gate(Gate::Gelu),
            Op::ROPE => Function::Rope(Rope::of(node)?),
            Op::GET_ROWS => Function::Gather { ids: node.src(1)? },
            Op::SET_ROWS => Function::Scatter { ids: node.src(1)? },
            _ => return None,
        })
    }

    /// Reads a node as an op on so many tokens, whose operands and result have a run of floats for each. It gives `None` if
    /// it is not an op that the host computes between products, or the shapes or types do not suit.
    pub fn of(node: Tensor<'a>, tokens: usize) -> Option<Self> {
        let function = Self::function(node)?;
        let source = node.src(0)?;
        let rows = |tensor| Rows::of(tensor, tokens);
        let is_matrix = |tensor: Tensor| tensor.ne()[2..] == [1, 1];
        let is_list = |ids: Tensor| ids.ne() == [tokens, 1, 1, 1] && [Type::I32, Type::I64].contains(&ids.ty());

        // Find the operands. A second one has the first's shape, or is one row for all tokens.
        let (first, second) = match (function, node.src(1)) {
            (Function::Scatter { ids }, _) => {
                let is_plain = [Type::F32, Type::F16].contains(&node.ty()) && node.is_contiguous() && is_matrix(node);
                let first = rows(source).filter(|first| is_plain && is_list(ids) && first.width == node.ne()[0])?;
                return Some(Self { node, function, first, second: None, result: None });
            }
            // Its operand is a table, which is seen as its own rows and not as tokens.
            (Function::Gather { ids }, _) => {
                (Rows::of(source, source.ne()[1]).filter(|_| is_list(ids) && is_matrix(source))?, None)
            }
            // RoPE has a position for each index of the third dimension, so those must be the tokens.
            (Function::Rope(_), _) => (rows(source).filter(|_| node.ne()[2..] == [tokens, 1])?, None),
            (_, Some(other)) if other.ne() == source.ne() => (rows(source)?, Some(rows(other)?)),
            (Function::Add | Function::Multiply, Some(other)) if other.ne() == [source.ne()[0], 1, 1, 1] => {
                // With a pitch of 0, every token gets the same row.
                (rows(source)?, Some(Rows { pitch: 0, ..Rows::of(other, 1)? }))
            }
            (_, Some(_)) => return None,
            // One row has both of a gate's operands.
            (_, None) if matches!(node.op(), Op::SWIGLU | Op::GEGLU) => {
                let both = rows(source).filter(|both| both.width == 2 * node.ne()[0])?;
                let half = |index: usize| Rows { offset: index * both.width / 2, width: both.width / 2, ..both };
                // The gate is the first half, unless the node says that they are swapped.
                let gate = usize::from(node.op_params()[SWAPPED] != 0);
                (half(gate), Some(half(1 - gate)))
            }
            (_, None) => (rows(source)?, None),
        };
        let result = rows(node).filter(|result| result.width == first.width)?;
        Some(Self { node, function, first, second, result: Some(result) })
    }

    /// The operands of which it takes each token's own row.
    pub fn token_operands(&self) -> impl Iterator<Item = Rows<'a>> {
        let first = Some(self.first).filter(|_| !matches!(self.function, Function::Gather { .. }));
        first.into_iter().chain(self.second.filter(|second| second.pitch > 0))
    }

    /// The sources that must be whole before it starts.
    pub fn tables(&self) -> impl Iterator<Item = Tensor<'a>> {
        let is_by_token = |source: Tensor| self.token_operands().any(|rows| rows.tensor.id() == source.id());
        self.node.sources().filter(move |&source| !is_by_token(source))
    }
}
