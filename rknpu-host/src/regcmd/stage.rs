//! The output stage, which every task ends in: bias and scale, a table or a second operand, and the output converter.

use super::fields::*;
use crate::{Error, Precision, Result};

/// The unit of strides, and the alignment of operands.
pub const ATOM: usize = 16;
/// The tables cover the indices from minus this to this, with an entry every [`TABLE_STEP`].
pub const TABLE_REACH: usize = 16384;
pub const TABLE_STEP: usize = 32;
pub const TABLE_ENTRIES: usize = TABLE_REACH / TABLE_STEP + 1;
/// The table for negative indices, and that for the others.
pub type Tables = [[i16; TABLE_ENTRIES]; 2];

/// S_POINTER's setting that makes tasks alternate between the two register sets.
pub const ALTERNATE_SETS: usize = 0xe;
/// The one that starts again from the first set.
pub const RESTART_SETS: usize = 0x30;
pub const BURST_OF_16: usize = 15;
const TO_MEMORY: usize = 2;
// An ALU's operations.
const ALU_MAX: usize = 0;
const ALU_MIN: usize = 1;
const ALU_ADD: usize = 2;
/// BS_READS for biases, zero-point terms and multipliers.
const READS_ALL_THREE: usize = 0b111;
/// EW_DATA_MODE and ERDMA_MODE for a second operand that has a value for each element, and not one for each channel.
const PER_ELEMENT: usize = 1;
/// COMB_USE that gives the second operand both of DPU_RDMA's channels.
const BOTH_FOR_OPERAND: usize = 5;

/// The type of a task's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sum {
    /// From fp16 or int8.
    Fp32,
    /// From fp16.
    Fp16,
    /// From int8.
    Int32,
    /// From int4 or int8, saturated.
    Int16,
    /// From int8, saturated.
    Int8,
}

impl Sum {
    const CODES: [(Self, usize); 5] =
        [(Self::Int8, 0), (Self::Int16, 1), (Self::Fp16, 2), (Self::Int32, 4), (Self::Fp32, 5)];

    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::Fp32 | Self::Int32 => 4,
            Self::Fp16 | Self::Int16 => 2,
            Self::Int8 => 1,
        }
    }
}

pub const INPUT_CODES: [(Precision, usize); 3] = [(Precision::Int8, 0), (Precision::Fp16, 2), (Precision::Int4, 6)];

pub fn code_of<T: PartialEq>(codes: &[(T, usize)], value: T) -> usize {
    codes.iter().find(|(known, _)| *known == value).map_or(0, |entry| entry.1)
}

/// The first step, for integers: `(x + bias) × multiplier / 2^shift`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Affine {
    Fixed {
        bias: i32,
        multiplier: Option<(i16, u8)>,
    },
    /// Every eight channels have 64 bytes there: int32 biases, int16 zero-point terms, and int16 multipliers.
    PerChannel {
        address: u32,
        shift: u8,
    },
}

impl Affine {
    /// Those of a channel's bias, zero-point term and multiplier.
    pub const CHANNEL_BYTES: usize = 8;

    /// Lays out each channel's bias and multiplier as the output stage reads them from memory. The channels must be a
    /// multiple of eight.
    pub fn pack(channels: &[(i32, i16)]) -> Vec<u8> {
        let block = |eight: &[(i32, i16)]| {
            // Eight channels have their biases, then their int16 zero-point terms, which are 0, and then their multipliers.
            let biases = eight.iter().flat_map(|channel| channel.0.to_le_bytes());
            Vec::from_iter(biases.chain([0; 16]).chain(eight.iter().flat_map(|channel| channel.1.to_le_bytes())))
        };
        channels.chunks(8).flat_map(block).collect()
    }
}

/// A look-up of fp16 or fp32 values, at the index `x × multiplier + bias`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lookup {
    /// The bits of an fp16 and of an fp32.
    pub multiplier: u16,
    pub bias: u32,
    /// Below and above the tables, as a scale and a shift.
    pub slopes: [(i16, u8); 2],
    /// With these the entries are unsigned fixed point.
    pub fraction_bits: Option<u8>,
}

/// What is done with two operands, element by element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the variants are the operations' names")]
pub enum Operation {
    Multiply,
    Add,
    Max,
    Min,
}

/// A second operand of the input's type, in cube form. An integer becomes `(b + offset) × scale / 2^shift`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Second {
    pub operation: Operation,
    pub address: u32,
    pub offset: i32,
    pub scale: (i16, u8),
}

/// What happens to each sum, in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutputStage {
    pub affine: Option<Affine>,
    pub lookup: Option<Lookup>,
    pub second: Option<Second>,
    /// An integer result is `x × scale / 2^shift + offset`; a table's is `(q + offset) / 2^fraction_bits`.
    pub scale: (i16, u8),
    pub offset: i32,
    pub ties_away: bool,
}

/// The cube that a stage works on.
#[derive(Clone, Copy)]
pub struct Cube {
    pub precision: Precision,
    pub sum: Sum,
    pub width: usize,
    pub height: usize,
    pub channels: usize,
}

/// Refuses a field's value, which selects `what`.
pub fn unestablished<T>(v: &Values, field: Field, what: &str) -> Result<T> {
    Err(Error::Program(format!("{} is {}: {what} is not established", field.name, v.get(field))))
}

/// Reads the types of a task's input and output.
pub fn types(v: &Values, input: Field) -> Result<(Precision, Sum)> {
    let Some(&(precision, _)) = INPUT_CODES.iter().find(|entry| entry.1 == v.get(input)) else {
        return unestablished(v, input, "that precision");
    };
    let sum = Sum::CODES.iter().find(|entry| entry.1 == v.get(OUT_PRECISION));
    sum.map_or_else(|| unestablished(v, OUT_PRECISION, "that precision"), |entry| Ok((precision, entry.0)))
}

impl OutputStage {
    /// It changes nothing.
    pub const PLAIN: Self =
        Self { affine: None, lookup: None, second: None, scale: (1, 0), offset: 0, ties_away: false };

    pub fn with_second(operation: Operation, address: u32) -> Self {
        Self { second: Some(Second { operation, address, offset: 0, scale: (1, 0) }), ..Self::PLAIN }
    }

    /// Whether DPU_RDMA has something to read for it.
    pub fn reads(&self) -> bool {
        self.second.is_some() || matches!(self.affine, Some(Affine::PerChannel { .. }))
    }

    /// Why boards have not been seen to run this stage from an input of `precision` to an output of `sum`, or `None` if
    /// they have. A table after int8 is not refused here, but by `read`.
    pub fn objection(&self, precision: Precision, sum: Sum) -> Option<&'static str> {
        // A scale is a multiplier and a shift, so `(1, 0)` changes nothing. A table with fraction bits has unsigned
        // entries. The reasons name the register fields that are at fault.
        let converts = (self.scale, self.offset, self.ties_away) != ((1, 0), 0, false);
        let unsigned = self.lookup.is_some_and(|lookup| lookup.fraction_bits.is_some());
        let scales_second = self.second.is_some_and(|second| second.scale != (1, 0));
        let operation = self.second.map(|second| second.operation);
        match (precision, sum) {
            (Precision::Int4, Sum::Int16) => (*self != Self::PLAIN).then_some("int4 has no output stage"),
            (Precision::Int8, Sum::Int32 | Sum::Fp32) if converts => Some("OUT_SCALE needs an int8 or int16 output"),
            (Precision::Int8, _) if self.scale.1 >= 48 => Some("OUT_SHIFT is beyond the product's width"),
            (Precision::Int8, Sum::Int8 | Sum::Int16 | Sum::Int32 | Sum::Fp32) => match operation {
                Some(Operation::Max | Operation::Min) => Some("EW_ALU_OP of integers can only add"),
                Some(Operation::Multiply) if scales_second => Some("EW_SCALE applies only to a sum"),
                _ => None,
            },
            (Precision::Fp16, Sum::Fp16 | Sum::Fp32) => [
                (self.affine.is_some(), "BS_BYPASS must be set for floats"),
                (self.lookup.is_some() && operation.is_some(), "EW_LUT_BYPASS must be set beside a second operand"),
                (scales_second || self.second.is_some_and(|second| second.offset != 0), "EW_SCALE is for integers"),
                (self.offset < 0 && unsigned, "a negative OUT_OFFSET makes a table spike near 0"),
                (converts && !(unsigned && self.scale == (1, 0)), "OUT_SCALE is for integers"),
            ]
            .into_iter()
            .find_map(|(broken, why)| broken.then_some(why)),
            _ => Some("OUT_PRECISION is not supported after that input"),
        }
    }

    /// Sets the DPU's fields for this output stage, but for where its output goes. `cube` has the types and the size of
    /// what it works on. Sizes are a count less one, and signed values go in as their bits.
    pub fn set(&self, v: &mut Values, cube: Cube) -> Result<()> {
        let Cube { precision, sum, width, height, channels } = cube;
        // The unit has two sets of registers, which tasks take in turn.
        v.set(&[DPU_POINTER], ALTERNATE_SETS)?;
        v.set(&[OUTPUT_MODE], TO_MEMORY)?;
        v.set(&[DPU_BURST], BURST_OF_16)?;
        v.set(&[CUBE_WIDTH, WDMA_WIDTH], width - 1)?;
        v.set(&[CUBE_HEIGHT, WDMA_HEIGHT], height - 1)?;
        v.set(&[CUBE_CHANNEL, CUBE_CHANNEL_REAL, WDMA_CHANNEL], channels - 1)?;
        v.set(&[DPU_IN_PRECISION, DPU_PROC_PRECISION], code_of(&INPUT_CODES, precision))?;
        v.set(&[OUT_PRECISION], code_of(&Sum::CODES, sum))?;
        // This bit narrows the output to fp16. The vendor's programs leave it set when a table gives fp32, so ours do too.
        v.set(&[FP32_TO_FP16], (sum == Sum::Fp16 || self.lookup.is_some()).into())?;
        v.set(&[OUT_SCALE], (self.scale.0 as u16).into())?;
        v.set(&[OUT_SHIFT], self.scale.1.into())?;
        v.set(&[OUT_OFFSET], self.offset as u32 as usize)?;
        v.set(&[TIES_AWAY], self.ties_away.into())?;
        // Values go through three units, BS, BN and EW, which the three calls below set. None applies its ReLU.
        v.set(&[BS_RELU_BYPASS, BN_RELU_BYPASS, EW_RELU_BYPASS], 1)?;
        self.set_affine(v)?;
        self.set_lookup(v)?;
        self.set_second(v, precision)
    }

    /// Sets the DPU's first unit, BS, to add the bias, multiply and shift, or bypasses it if the stage does none of that.
    fn set_affine(&self, v: &mut Values) -> Result<()> {
        let Some(affine) = self.affine else { return v.set(&[BS_BYPASS, BS_ALU_BYPASS, BS_MUL_BYPASS], 1) };
        v.set(&[BS_ALU_OP], ALU_ADD)?;
        let shift = match affine {
            Affine::Fixed { bias, multiplier } => {
                v.set(&[BS_ALU_OPERAND], bias as u32 as usize)?;
                v.set(&[BS_MUL_BYPASS], multiplier.is_none().into())?;
                v.set(&[BS_MULTIPLIER], (multiplier.unwrap_or_default().0 as u16).into())?;
                multiplier.unwrap_or_default().1
            }
            Affine::PerChannel { shift, .. } => {
                v.set(&[BS_ALU_FROM_MEMORY, BS_MUL_FROM_MEMORY], 1)?;
                shift
            }
        };
        // Negative values have a shift of their own, and get the same.
        v.set(&[BS_SHIFT, BS_NEGATIVE_SHIFT], shift.into())
    }

    /// Sets the look-up in a table, or bypasses it. The DPU's second unit, BN, makes the index, as `x × multiplier + bias`.
    /// The table LE has the negative indices, and LO the others. Beyond their ends the result goes on along a slope, which
    /// is a scale and a shift.
    fn set_lookup(&self, v: &mut Values) -> Result<()> {
        let Some(Lookup { multiplier, bias, slopes: [below, above], fraction_bits }) = self.lookup else {
            return v.set(&[BN_BYPASS, BN_ALU_BYPASS, BN_MUL_BYPASS, EW_LUT_BYPASS], 1);
        };
        for (fields, value) in [
            (&[BN_ALU_OP][..], ALU_ADD),
            (&[BN_MULTIPLIER], multiplier.into()),
            (&[BN_ALU_OPERAND], bias as usize),
            // The second table wins where both apply, and above both.
            (&[LUT_PRIORITIES], 0b110),
            // This is the value with which boards have run tables. What the others do is not established.
            (&[LUT_MUX], 2),
            (&[LE_INDEX_SHIFT, LO_INDEX_SHIFT], TABLE_STEP.ilog2() as usize),
            (&[LE_START], (TABLE_REACH as u32).wrapping_neg() as usize),
            (&[LO_END], TABLE_REACH),
            (&[LE_SCALE_BELOW], (below.0 as u16).into()),
            (&[LE_SHIFT_BELOW], below.1.into()),
            (&[LO_SCALE_ABOVE], (above.0 as u16).into()),
            (&[LO_SHIFT_ABOVE], above.1.into()),
            // With fraction bits, the result is divided by 2 to that power.
            (&[OUT_CVT_TYPE], fraction_bits.is_some().into()),
            (&[MINUS_EXP], fraction_bits.unwrap_or(0).into()),
        ] {
            v.set(fields, value)?;
        }
        Ok(())
    }

    /// Sets the element-wise unit, EW, to combine each value with the second operand, whose type is `precision`.
    fn set_second(&self, v: &mut Values, precision: Precision) -> Result<()> {
        let Some(Second { operation, offset, scale, .. }) = self.second else {
            // The look-up lies in this unit too, so that keeps it on.
            v.set(&[EW_BYPASS], self.lookup.is_none().into())?;
            return v.set(&[EW_OP_BYPASS, EW_CVT_BYPASS, EW_SCALE], 1);
        };
        let is_float = precision == Precision::Fp16;
        // Mode 1 is an operand for each element, and not one that is broadcast.
        v.set(&[EW_DATA_MODE, EW_FROM_MEMORY], 1)?;
        v.set(&[EW_DATA_SIZE], precision.bytes(1))?;
        // The operand's converter adds an offset to an integer before it scales it. Boards have multiplied floats with
        // that converter bypassed.
        v.set(&[EW_ADD_FIRST], (!is_float).into())?;
        v.set(&[EW_MULTIPLY], (operation == Operation::Multiply).into())?;
        v.set(&[EW_CVT_BYPASS], (is_float && operation == Operation::Multiply).into())?;
        v.set(
            &[EW_ALU_OP],
            code_of(&[(Operation::Max, ALU_MAX), (Operation::Min, ALU_MIN), (Operation::Add, ALU_ADD)], operation),
        )?;
        v.set(&[EW_OFFSET], offset as u32 as usize)?;
        v.set(&[EW_SCALE], (scale.0 as u16).into())?;
        v.set(&[EW_SHIFT], scale.1.into())
    }

    /// Sets the fields of DPU_RDMA, which reads what the output stage takes from memory: each channel's bias and
    /// multiplier, a second operand, and the input at `source`. That is `None` if the input comes from a product. A read
    /// that is on and not fed hangs the core.
    pub fn set_reads(&self, v: &mut Values, cube: Cube, source: Option<u32>) -> Result<()> {
        let Cube { precision, sum, width, height, channels } = cube;
        let surface = ATOM * cube.width * cube.height;
        // The unit has two sets of registers, which tasks take in turn.
        v.set(&[RDMA_POINTER], ALTERNATE_SETS)?;
        v.set(&[RDMA_WIDTH], width - 1)?;
        v.set(&[RDMA_HEIGHT], height - 1)?;
        v.set(&[RDMA_CHANNEL], channels - 1)?;
        v.set(&[RDMA_BURST], BURST_OF_16)?;
        // The unit has four channels for reading, which get equal weights.
        v.set(&[E_WEIGHT, N_WEIGHT, B_WEIGHT, M_WEIGHT], 1)?;
        if let Some(Affine::PerChannel { address, .. }) = self.affine {
            // The third is a zero-point term, which lies between the biases and the multipliers.
            v.set(&[BS_READS], READS_ALL_THREE)?;
            v.set(&[BS_ADDRESS], address as usize)?;
        }

        // The main channel reads the input, or beside a product the second operand. With neither, it is off. The channel
        // ERDMA reads only a second operand. Flying mode says that the input comes from memory.
        let second = self.second.map(|second| second.address);
        v.set(&[ERDMA_DISABLE], second.is_none().into())?;
        let Some(main) = source.or(second) else {
            // With the channel off, this bit has nothing to convert, and no reason is known why it should follow the output's
            // type. Even so, `Program::of` compares it, and refuses a recorded program that sets it otherwise.
            v.set(&[FP16_TO_FP32], (sum == Sum::Fp16).into())?;
            return v.set(&[MAIN_READ_OFF], 1);
        };
        v.set(&[SOURCE_ADDRESS], main as usize)?;
        v.set(&[RDMA_IN_PRECISION, RDMA_PROC_PRECISION], code_of(&INPUT_CODES, precision))?;
        v.set(&[RDMA_FLYING_MODE], source.is_some().into())?;
        v.set(&[FP16_TO_FP32], (source.is_some() && precision == Precision::Fp16).into())?;
        let Some(second) = second else { return Ok(()) };
        // Beside a product both channels read the operand, a surface each in turn.
        let gap = if source.is_none() { surface } else { 0 };
        v.set(&[COMB_USE], if source.is_none() { BOTH_FOR_OPERAND } else { 0 })?;
        v.set(&[ERDMA_MODE], PER_ELEMENT)?;
        v.set(&[ERDMA_SIZE], precision.bytes(1))?;
        v.set(&[EW_ADDRESS], second as usize + gap)?;
        v.set(&[EW_SURF_BYTES], surface)?;
        v.set(&[SURF_GAP, EW_SURF_GAP], gap)
    }

    /// Reads an output stage from a task's register values, for an input of `precision`. The DPU's unit BS has the bias and
    /// the scale, BN makes a table's index, and EW has the table and the second operand.
    ///
    /// It looks only at the fields in which stages differ. The caller must check all others, by comparing them with those
    /// that the result would set.
    pub fn read(v: &Values, precision: Precision) -> Result<Self> {
        let scale = |scale, shift| (v.get(scale) as i16, v.get(shift) as u8);
        if v.get(EW_LUT_BYPASS) == 0 && precision != Precision::Fp16 {
            return unestablished(v, BN_MULTIPLIER, "how a table's index is made from an integer");
        } else if v.get(EW_OP_BYPASS) == 0 && v.get(EW_DATA_MODE) != PER_ELEMENT {
            return unestablished(v, EW_DATA_MODE, "an operand that is broadcast");
        }
        let affine = match v.get(BS_ALU_FROM_MEMORY) {
            1 => Affine::PerChannel { address: v.get(BS_ADDRESS) as u32, shift: v.get(BS_SHIFT) as u8 },
            _ => Affine::Fixed {
                bias: v.get(BS_ALU_OPERAND) as i32,
                multiplier: (v.get(BS_MUL_BYPASS) == 0).then(|| scale(BS_MULTIPLIER, BS_SHIFT)),
            },
        };
        // Below the table for negative indices, LE, and above the other, LO, the result goes on along a slope. OUT_CVT_TYPE 1
        // makes a table's result unsigned fixed point, with MINUS_EXP fraction bits.
        let lookup = Lookup {
            multiplier: v.get(BN_MULTIPLIER) as u16,
            bias: v.get(BN_ALU_OPERAND) as u32,
            slopes: [scale(LE_SCALE_BELOW, LE_SHIFT_BELOW), scale(LO_SCALE_ABOVE, LO_SHIFT_ABOVE)],
            fraction_bits: (v.get(OUT_CVT_TYPE) == 1).then(|| v.get(MINUS_EXP) as u8),
        };
        // A task without a product has flying mode, and its second operand is at EW_ADDRESS. Beside a product it is at
        // SOURCE_ADDRESS.
        let second = Second {
            operation: match (v.get(EW_MULTIPLY), v.get(EW_ALU_OP)) {
                (1, _) => Operation::Multiply,
                (_, ALU_MAX) => Operation::Max,
                (_, ALU_MIN) => Operation::Min,
                _ => Operation::Add,
            },
            address: v.get(if v.get(DPU_FLYING_MODE) == 1 { EW_ADDRESS } else { SOURCE_ADDRESS }) as u32,
            offset: v.get(EW_OFFSET) as i32,
            scale: scale(EW_SCALE, EW_SHIFT),
        };
        Ok(Self {
            affine: (v.get(BS_BYPASS) == 0).then_some(affine),
            lookup: (v.get(EW_LUT_BYPASS) == 0).then_some(lookup),
            second: (v.get(EW_OP_BYPASS) == 0).then_some(second),
            scale: scale(OUT_SCALE, OUT_SHIFT),
            offset: v.get(OUT_OFFSET) as i32,
            ties_away: v.get(TIES_AWAY) == 1,
        })
    }
}

impl std::fmt::Display for OutputStage {
    /// Describes what the stage does, for the end of a task's description: each step after a comma, or nothing if it has
    /// none.
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let affine = self.affine.map(|affine| match affine {
            Affine::Fixed { .. } => "with a bias".into(),
            Affine::PerChannel { .. } => "with each channel's bias and scale".into(),
        });
        let second = self.second.map(|second| format!("{:?} with a second operand", second.operation).to_lowercase());
        [affine, self.lookup.map(|_| "through the table".into()), second]
            .iter()
            .flatten()
            .try_for_each(|step: &String| write!(f, ", {step}"))
    }
}
