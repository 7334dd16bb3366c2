//! ggml's nodes in the planner's terms.
//!
//! A node has *sources*, and sixteen words of *parameters*. Which is which follows from ggml's constructor for its op, and
//! the table in `ggml/backend/src/probe/ops.rs` has proved that of the running ggml.

mod images;
mod reader;
mod sequences;

use ggml_backend::{Op as GgmlOp, Refusal, Tensor, Type};
use htp_host::{Binary, DataType, Device, Norm, Op, Plan, Rope, RopeMode, Triangle, Unary};
use reader::Reader;

const NO_KERNEL: Refusal = Refusal::Borrowed("the DSP library has no kernel for it");
/// ggml's quick GELU is `x sigmoid(x × this)`.
const QUICK_GELU_SLOPE: f32 = 1.702;

/// The values of ggml's `GGML_ROPE_TYPE_*`.
mod rope_type {
    pub const NORMAL: i32 = 0;
    pub const NEOX: i32 = 2;
    pub const MROPE: i32 = 8;
    pub const VISION: i32 = 24;
    pub const IMROPE: i32 = 40;
}

/// In the order of ggml's `ggml_tri_type`.
const TRIANGLES: [Triangle; 4] =
    [Triangle::UpperAndDiagonal, Triangle::Upper, Triangle::LowerAndDiagonal, Triangle::Lower];

/// A type as the DSP library knows it: the one with the same name and the same blocks.
pub fn data_type(ty: Type) -> Option<DataType> {
    // Forks of ggml have types of their own under the numbers that it has added lately.
    let is_same = |known: &DataType| {
        (known.name(), known.block_columns(), known.block_bytes()) == (ty.name(), ty.block_len(), ty.block_bytes())
    };
    DataType::from_id(ty.0).filter(is_same).or_else(|| DataType::ALL.iter().copied().find(is_same))
}

/// A tensor's type, shape and strides.
pub fn describe(tensor: Tensor) -> Result<htp_host::Tensor, Refusal> {
    let ty = tensor.ty();
    let data_type = data_type(ty).ok_or_else(|| format!("the DSP library does not know {}", ty.name()))?;
    Ok(htp_host::Tensor { data_type, shape: tensor.ne(), strides: tensor.nb() })
}

/// An input of an op: one of the node's sources, from so many bytes on.
#[derive(Clone, Copy)]
pub struct Input {
    pub source: usize,
    pub skipped: usize,
}

/// A node as an op.
pub struct Translated {
    pub op: Op,
    /// In the op's order.
    pub inputs: Vec<Input>,
    pub result: htp_host::Tensor,
}

/// Plans a node alone.
pub fn plan(device: Device, node: Tensor) -> Result<Plan, Refusal> {
    let Translated { op, inputs, result } = translate(node)?;
    let plan = device.plan(&op, &result).map_err(|refusal| refusal.to_string())?;
    check_tiles(node, &inputs, &plan)?;
    Ok(plan)
}

/// Declines a node whose quantised weights are not stored as its plan needs them.
///
/// `inputs` are the sources that its plan reads, in the plan's order. Quantised weights count as being in tiles unless they lie
/// in host memory, even if their buffer has had no room to tile them.
pub fn check_tiles(node: Tensor, inputs: &[Input], plan: &Plan) -> Result<(), Refusal> {
    let sources = inputs.iter().filter_map(|input| node.src(input.source));
    let wishes = sources.enumerate().map(|(index, tensor)| (tensor, plan.takes_tiles(index)));
    // No plan writes tiles.
    for (tensor, takes_tiles) in wishes.chain([(node, false)]) {
        // A type is quantised if its blocks have more than one element.
        if !tensor.is_weight() || tensor.ty().block_len() <= 1 {
            continue;
        }
        let is_in_tiles = !tensor.is_host();
        if is_in_tiles && !takes_tiles {
            return Err("its quantised operand is a weight, and so is stored in tiles".into());
        }
        // These ops only expand a table's rows: `GET_ROWS` those that its ids name, and a copy all of them. For the DSP, the host
        // would first have to tile the whole table at each use, whereas the CPU reads it in place.
        if !is_in_tiles && takes_tiles && [GgmlOp::GET_ROWS, GgmlOp::CPY, GgmlOp::DUP].contains(&node.op()) {
            return Err("its table is in the CPU's memory".into());
        }
    }
    Ok(())
}

/// Finds the op that a node stands for. Whether the DSP can run that is for the planner to say.
pub fn translate(node: Tensor) -> Result<Translated, Refusal> {
    let mut reader = Reader { node, inputs: Vec::new(), result: describe(node)? };
    let op = reader.op()?;
    Ok(Translated { op, inputs: reader.inputs, result: reader.result })
}

impl Reader<'_> {
    /// Translates the node into the planner's op. To `take` a source makes it the op's next input, so each arm takes the
    /// sources in the order of the op's fields.
    ///
    /// A number is a source's for `take` and `optional`, and a parameter's for `int`, `float`, `size` and `sizes`. Both are
    /// where ggml's constructor puts them.
    fn op(&mut self) -> Result<Op, Refusal> {
        let op = self.node.op();
        if let Some(function) = self.unary(op) {
            return Ok(Op::Unary { x: self.take(0)?, function });
        }
        if let Some(operation) = self.gate(op) {
            return self.gated(operation);
        }
        if let Some(op) = self.of_sequences()? {
            return Ok(op);
        }
        if let Some(op) = self.of_images()? {
            return Ok(op);
        }
        Ok(match op {
            GgmlOp::MUL_MAT => {
                Op::MulMat { weights: self.weights()?, activations: self.take(1)?, precise: self.precise() }
            }
            GgmlOp::MUL_MAT_ID => Op::MulMatId {
                weights: self.weights()?,
                activations: self.take(1)?,
                ids: self.take(2)?,
                precise: self.precise(),
            },
            GgmlOp::SOFT_MAX => Op::SoftMax {
                x: self.take(0)?,
                mask: self.optional(1)?,
                sinks: self.optional(2)?,
                scale: self.float(0),
                max_bias: self.float(1),
            },
            GgmlOp::ROPE | GgmlOp::ROPE_BACK => {
                Op::Rope { x: self.take(0)?, positions: self.take(1)?, factors: self.optional(2)?, rope: self.rope()? }
            }
            GgmlOp::ADD | GgmlOp::ADD1 => self.binary(Binary::Add)?,
            GgmlOp::SUB => self.binary(Binary::Subtract)?,
            GgmlOp::MUL => self.binary(Binary::Multiply)?,
            GgmlOp::DIV => self.binary(Binary::Divide)?,
            GgmlOp::ADD_ID => Op::AddRows { x: self.take(0)?, rows: self.take(1)?, ids: self.take(2)? },
            GgmlOp::FILL => Op::Fill { value: self.float(0) },
            GgmlOp::DIAG => Op::Triangle { x: self.take(0)?, kept: Triangle::Diagonal },
            GgmlOp::TRI => Op::Triangle { x: self.take(0)?, kept: *TRIANGLES.get(self.size(0)?).ok_or(NO_KERNEL)? },
            GgmlOp::NORM => self.norm(Norm::Layer)?,
            GgmlOp::RMS_NORM => self.norm(Norm::Rms)?,
            GgmlOp::L2_NORM => self.norm(Norm::L2)?,
            // The shape of the result tells the two apart.
            GgmlOp::SUM | GgmlOp::SUM_ROWS => Op::Sum { x: self.take(0)? },
            GgmlOp::CUMSUM => Op::RunningSum { x: self.take(0)? },
            GgmlOp::ARGMAX => Op::ArgMax { x: self.take(0)? },
            GgmlOp::ARGSORT => Op::Sort { x: self.take(0)?, descending: self.int(0) != 0 },
            GgmlOp::TOP_K => Op::Top { x: self.take(0)? },
            GgmlOp::CPY | GgmlOp::CONT | GgmlOp::DUP => Op::Copy { x: self.take(0)? },
            GgmlOp::REPEAT => Op::Repeat { x: self.take(0)? },
            GgmlOp::CONCAT => Op::Concat { a: self.take(0)?, b: self.take(1)?, dimension: self.size(0)? },
            // The padding before and after each dimension alternate. That after follows from the shape of the result.
            GgmlOp::PAD => Op::Pad { x: self.take(0)?, before: self.sizes([0, 2, 4, 6])?, circular: self.int(8) != 0 },
            // A roll is a circular pad that adds nothing. A negative shift is the same as one the other way round.
            GgmlOp::ROLL => {
                let shift =
                    |dim: usize| (self.int(dim) as isize).rem_euclid(self.result.shape[dim].max(1) as isize) as usize;
                Op::Pad { before: std::array::from_fn(shift), x: self.take(0)?, circular: true }
            }
            GgmlOp::GET_ROWS => Op::GetRows { rows: self.weights()?, ids: self.take(1)? },
            GgmlOp::SET_ROWS => Op::SetRows { rows: self.take(0)?, ids: self.take(1)? },
            GgmlOp::MEAN => Op::Mean { x: self.take(0)? },
            // Parameter 1 is where it stops, which the length of the result already says.
            GgmlOp::ARANGE => Op::Ramp { start: self.float(0), step: self.float(2) },
            GgmlOp::DIAG_MASK_INF => Op::MaskFuture { x: self.take(0)?, past: self.size(0)?, value: f32::NEG_INFINITY },
            GgmlOp::DIAG_MASK_ZERO => Op::MaskFuture { x: self.take(0)?, past: self.size(0)?, value: 0.0 },
            // Both write a tensor into a part of another. The flag says whether it is added to what is there.
            GgmlOp::SET => self.insert(false)?,
            GgmlOp::ACC => self.insert(true)?,
            // A *doubt* is why a known op counts as `OTHER`: it has failed its probe, or the node has a source or a parameter
            // that no probe has seen.
            _ => return Err(self.node.doubt().unwrap_or(NO_KERNEL)),
        })
    }

    /// Whether a product asks for more range than fp16 has, and so must keep off HMX.
    fn precise(&self) -> bool {
        /// The parameters that hold the precision of the sums, and that of the activations.
        const SUMS: usize = 0;
        const ACTIVATIONS: usize = 3;
        // What is asked for the activations matters only with float weights, whose types have no tiles. With quantised ones,
        // activations keep fp32's range on both HMX and HVX, and HMX leaves them more bits than HVX, or the CPU, does.
        let has_float_weights = || self.peek(0).is_ok_and(|weights| weights.data_type.tiles().is_none());
        self.node.asks_for_range(SUMS) || (self.node.asks_for_range(ACTIVATIONS) && has_float_weights())
    }

    /// The function of an op that treats each element alone, or `None` for any other.
    ///
    /// The numbers are those of the node's parameters, where ggml's constructor puts them.
    fn unary(&self, op: GgmlOp) -> Option<Unary> {
        Some(match op {
            GgmlOp::SCALE => Unary::Affine { scale: self.float(0), bias: self.float(1) },
            GgmlOp::CLAMP => Unary::Clamp { min: self.float(0), max: self.float(1) },
            GgmlOp::LEAKY_RELU => Unary::LeakyRelu { slope: self.float(0) },
            GgmlOp::SQR => Unary::Square,
            GgmlOp::SQRT => Unary::Sqrt,
            GgmlOp::LOG => Unary::Log,
            GgmlOp::SIN => Unary::Sin,
            GgmlOp::COS => Unary::Cos,
            GgmlOp::ABS => Unary::Abs,
            GgmlOp::SGN => Unary::Sign,
            GgmlOp::NEG => Unary::Negate,
            GgmlOp::STEP => Unary::Step,
            GgmlOp::TANH => Unary::Tanh,
            GgmlOp::ELU => Unary::Elu,
            GgmlOp::RELU => Unary::Relu,
            GgmlOp::SIGMOID => Unary::Sigmoid,
            GgmlOp::GELU => Unary::Gelu,
            GgmlOp::GELU_QUICK => Unary::Swish { slope: QUICK_GELU_SLOPE },
            GgmlOp::GELU_ERF => Unary::GeluErf,
            GgmlOp::SILU => Unary::Swish { slope: 1.0 },
            GgmlOp::HARDSWISH => Unary::HardSwish,
            GgmlOp::HARDSIGMOID => Unary::HardSigmoid,
            GgmlOp::EXP => Unary::Exp,
            GgmlOp::EXPM1 => Unary::Expm1,
            GgmlOp::SOFTPLUS => Unary::Softplus,
            // Parameter 0 is ggml's number for the function.
            GgmlOp::XIELU => Unary::Xielu {
                alpha_n: self.float(1),
                alpha_p: self.float(2),
                beta: self.float(3),
                epsilon: self.float(4),
            },
            GgmlOp::FLOOR => Unary::Floor,
            GgmlOp::CEIL => Unary::Ceil,
            GgmlOp::ROUND => Unary::Round,
            GgmlOp::TRUNC => Unary::Trunc,
            _ => return None,
        })
    }

    fn binary(&mut self, operation: Binary) -> Result<Op, Refusal> {
        Ok(Op::Binary { a: self.take(0)?, b: self.take(1)?, operation })
    }

    /// What a gated linear unit does with its two operands, or `None` for any other op.
    ///
    /// A clamped one has its limit in parameter 3. OpenAI's also has a slope in parameter 2, and adds 1 to its second operand.
    fn gate(&self, op: GgmlOp) -> Option<Binary> {
        Some(match op {
            GgmlOp::REGLU => Binary::Gated(Unary::Relu),
            GgmlOp::GEGLU => Binary::Gated(Unary::Gelu),
            GgmlOp::GEGLU_ERF => Binary::Gated(Unary::GeluErf),
            GgmlOp::GEGLU_QUICK => Binary::Gated(Unary::Swish { slope: QUICK_GELU_SLOPE }),
            GgmlOp::SWIGLU => Binary::Gated(Unary::Swish { slope: 1.0 }),
            GgmlOp::SWIGLU_OAI => Binary::ClampedSwish { slope: self.float(2), limit: self.float(3), bias: 1.0 },
            GgmlOp::SWIGLU_CLAMP => Binary::ClampedSwish { slope: 1.0, limit: self.float(3), bias: 0.0 },
            _ => return None,
        })
    }

    /// A gated linear unit. With one source, its operands are the two halves of each row.
    ///
    /// The gate's function then goes on the first half, or on the second if parameter 1 says that they are swapped.
    fn gated(&mut self, operation: Binary) -> Result<Op, Refusal> {
        if self.node.src(1).is_some() {
            return self.binary(operation);
        }
        let half = htp_host::Tensor { shape: self.result.shape, ..self.peek(0)? };
        let first_half = Input { source: 0, skipped: 0 };
        let second_half = Input { source: 0, skipped: half.shape[0] * half.strides[0] };
        let is_swapped = self.int(1) != 0;
        self.inputs.extend(if is_swapped { [second_half, first_half] } else { [first_half, second_half] });
        Ok(Op::Binary { a: half, b: half, operation })
    }

    fn norm(&mut self, norm: Norm) -> Result<Op, Refusal> {
        Ok(Op::Norm { x: self.take(0)?, weight: None, norm, epsilon: self.float(0) })
    }

    /// Reads the settings of a node of rotary position embedding (RoPE). The numbers are those of its parameters, where ggml
    /// puts them.
    ///
    /// ggml calls the columns `n_dims`, the turns `beta_fast` and `beta_slow`, the extrapolation `ext_factor`, and the
    /// magnitude `attn_factor`. The offset is the first column that is rotated, and the sections are those of multimodal RoPE.
    fn rope(&self) -> Result<Rope, Refusal> {
        let columns = self.size(1)?;
        let offset = self.size(15)?;
        let sections = || self.sizes([11, 12, 13, 14]);
        let mode = match self.int(2) {
            rope_type::NORMAL => RopeMode::Adjacent,
            rope_type::NEOX => RopeMode::Halves,
            rope_type::MROPE => RopeMode::Sections(sections()?),
            rope_type::IMROPE => RopeMode::Interleaved(sections()?),
            rope_type::VISION => RopeMode::Vision(sections()?),
            _ => return Err(NO_KERNEL),
        };
        Ok(Rope {
            mode,
            offset,
            columns,
            base: self.float(5),
            frequency_scale: self.float(6),
            extrapolation: self.float(7),
            original_context: self.int(4) as f32,
            turns: [self.float(9), self.float(10)],
            // Whether YaRN's ramp between the two turns is widened to whole pairs of columns. The parameter is 0 unless
            // `ggml_rope_set_truncate` has turned that off.
            whole_ramp: self.int(3) == 0,
            magnitude: self.float(8),
            inverse: self.node.op() == GgmlOp::ROPE_BACK,
        })
    }

    /// ggml's `SET`, or if it `adds`, its `ACC`. The parameters are the three outer strides of the part's place, its offset in
    /// bytes, and whether it works in place.
    fn insert(&mut self, adds: bool) -> Result<Op, Refusal> {
        let place = htp_host::Place { offset: self.size(3)?, strides: self.sizes([0, 1, 2])? };
        Ok(Op::Insert { base: self.take(0)?, part: self.take(1)?, place, adds, in_place: self.int(4) != 0 })
    }
}
