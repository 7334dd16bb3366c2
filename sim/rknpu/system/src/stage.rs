//! The DPU's arithmetic: BS, BN, EW with its tables, and the output converter, at the settings that boards have shown.

use crate::offsets::rk3588::*;
use crate::registers::Registers;
use crate::registers::precision::*;
use half::f16;

pub const TABLE_ENTRIES: usize = 513;
/// The LE table, and then LO.
pub type Tables = [[i16; TABLE_ENTRIES]; 2];

// The settings of BS_CFG and BN_CFG that boards have shown.
const BYPASS: u32 = 0x53;
const ADD: u32 = 0x2_0050;
const ADD_AND_MULTIPLY: u32 = 0x2_0040;
const ADD_FROM_MEMORY: u32 = 0x2_0150;
const ADD_AND_MULTIPLY_FROM_MEMORY: u32 = 0x2_0140;
/// The bits of BS_MUL_CFG that are neither its multiplier nor its shift, and the one that takes the multiplier from memory.
const MULTIPLIER_MODE: u32 = 0xc0ff;
const MULTIPLIER_FROM_MEMORY: u32 = 1;

/// Those of EW_CFG.
mod ew {
    pub const BYPASS: u32 = 0x383;
    /// Programs have a table both with the op's own bypass and without it.
    pub const TABLE: u32 = 0x300;
    pub const TABLE_ALONE: u32 = 0x302;
    pub const MULTIPLY_INTEGERS: u32 = 0x9040_02c4;
    pub const ADD_INTEGERS: u32 = 0x9042_02c0;
    pub const MULTIPLY_FLOATS: u32 = 0x1080_03c4;
    pub const ADD_FLOATS: u32 = 0x1082_02c0;
    pub const MAX_OF_FLOATS: u32 = 0x1080_02c0;
    pub const MIN_OF_FLOATS: u32 = 0x1081_02c0;
}

// The parts of OUT_CVT_SHIFT that may be set.
const FIXED_POINT: u32 = 1 << 31;
const TIES_AWAY: u32 = 1 << 30;
const FRACTION_BITS: u32 = 0xf_f000;
const SHIFT: u32 = 0x3f;

/// The half-width of the range of both tables, and the step from entry to entry.
const TABLE_REACH: f32 = 16384.0;
const TABLE_STEP: f32 = 32.0;
/// The counts that an unsigned table gives in place of 0.
const ZERO_SPIKE: f32 = (1 << 17) as f32;

/// The type of the output.
#[derive(Clone, Copy, PartialEq)]
pub enum Output {
    Int8,
    Int16,
    Int32,
    Fp16,
    Fp32,
}

impl Output {
    /// The type that a register's code for a precision stands for.
    pub fn of(code: usize) -> Result<Self, String> {
        match code {
            INT8 => Ok(Self::Int8),
            INT16 => Ok(Self::Int16),
            INT32 => Ok(Self::Int32),
            FP16 => Ok(Self::Fp16),
            FP32 => Ok(Self::Fp32),
            _ => Err(format!("output precision {code} is not simulated")),
        }
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::Int8 => 1,
            Self::Int16 | Self::Fp16 => 2,
            Self::Int32 | Self::Fp32 => 4,
        }
    }
}

/// The first stage, for integers: `(x + bias) × multiplier / 2^shift`.
#[derive(Clone, Copy, PartialEq)]
pub enum Affine {
    None,
    Fixed([i64; 2]),
    /// The bias and the multiplier of each channel come from memory.
    PerChannel,
    /// Only the bias does.
    PerChannelBias,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Multiply,
    Add,
    Max,
    Min,
}

struct Lookup {
    multiplier: f32,
    bias: f32,
    /// Below LE, and above LO.
    slopes: [f32; 2],
}

pub struct Stage {
    float: bool,
    pub output: Output,
    pub affine: Affine,
    affine_shift: u32,
    lookup: Option<Lookup>,
    pub operation: Option<Operation>,
    /// What is added to an integer operand, what it is then multiplied by, and the shift after that.
    operand: (i64, i64, u32),
    offset: i32,
    scale: i64,
    shift: u32,
    ties_away: bool,
    /// With it, a table's result is unsigned fixed point with so many fraction bits.
    fraction_bits: Option<i32>,
}

fn unknown<T>(r: &Registers, offset: u16, what: &str) -> Result<T, String> {
    Err(format!("register {offset:#06x} = {:#x} selects {what}, which is not established", r.get(offset)?))
}

/// `value / 2^shift`, to the nearest.
pub fn round(value: i64, shift: u32, ties_away: bool) -> i64 {
    let floor = value >> shift;
    let twice_rest = i128::from(value - (value >> shift << shift)) * 2;
    let tie_goes_up = if ties_away { value > 0 } else { floor % 2 != 0 };
    floor + i64::from(twice_rest > 1 << shift || (twice_rest == 1 << shift && tie_goes_up))
}

impl Stage {
    /// Reads the DPU's arithmetic from the registers, whose fields `bits` takes by their high and low bit. A value goes
    /// through the stages BS, BN and EW, and then the output converter, which scales, shifts and offsets it. Only the
    /// settings that boards have shown are accepted. Bit 4 of `DPU_BS_CFG` is set where BS does not multiply, and so does
    /// not shift.
    pub fn decode(r: &Registers) -> Result<Self, String> {
        let float = matches!(r.bits(DPU_DATA_FORMAT, 2, 0)?, FP16 | BF16 | FP32);
        let output = Output::of(r.bits(DPU_DATA_FORMAT, 31, 29)?)?;

        // BS adds a bias and multiplies.
        let add = i64::from(r.get(DPU_BS_ALU_CFG)? as i32);
        let multiply = r.get(DPU_BS_MUL_CFG)?;
        let affine = match (r.get(DPU_BS_CFG)?, multiply & MULTIPLIER_MODE, float) {
            (BYPASS, ..) => Affine::None,
            (ADD, _, false) => Affine::Fixed([add, 1]),
            (ADD_AND_MULTIPLY, 0, false) => Affine::Fixed([add, (multiply as i32 >> 16).into()]),
            (ADD_AND_MULTIPLY_FROM_MEMORY, MULTIPLIER_FROM_MEMORY, false) => Affine::PerChannel,
            (ADD_FROM_MEMORY, _, false) => Affine::PerChannelBias,
            _ => return unknown(r, DPU_BS_CFG, "a BS stage"),
        };
        let affine_shift = if r.bits(DPU_BS_CFG, 4, 4)? == 0 { r.bits(DPU_BS_MUL_CFG, 13, 8)? } else { 0 };
        if r.bits(DPU_DATA_FORMAT, 25, 3)? != affine_shift << 1 {
            return unknown(r, DPU_DATA_FORMAT, "a shift of its own for negative values");
        }

        // EW has a second operand or a table. BN serves only to make a table's index.
        let (operation, has_table) = match (r.get(DPU_EW_CFG)?, float) {
            (ew::BYPASS, _) => (None, false),
            (ew::TABLE | ew::TABLE_ALONE, true) => (None, true),
            (ew::TABLE | ew::TABLE_ALONE, false) => return unknown(r, DPU_EW_CFG, "a table with an integer index"),
            (ew::MULTIPLY_INTEGERS, false) | (ew::MULTIPLY_FLOATS, true) => (Some(Operation::Multiply), false),
            (ew::ADD_INTEGERS, false) | (ew::ADD_FLOATS, true) => (Some(Operation::Add), false),
            (ew::MAX_OF_FLOATS, true) => (Some(Operation::Max), false),
            (ew::MIN_OF_FLOATS, true) => (Some(Operation::Min), false),
            _ => return unknown(r, DPU_EW_CFG, "an EW stage"),
        };
        if r.get(DPU_BN_CFG)? != if has_table { ADD_AND_MULTIPLY } else { BYPASS } {
            return unknown(r, DPU_BN_CFG, "a BN stage");
        }
        let stage = Self {
            float,
            output,
            affine,
            affine_shift: affine_shift as u32,
            lookup: has_table.then(|| Lookup::decode(r)).transpose()?,
            operation,
            operand: (
                (r.get(DPU_EW_CVT_OFFSET_VALUE)? as i32).into(),
                (r.get(DPU_EW_CVT_SCALE_VALUE)? as i16).into(),
                r.bits(DPU_EW_CVT_SCALE_VALUE, 21, 16)? as u32,
            ),
            offset: r.get(DPU_OUT_CVT_OFFSET)? as i32,
            scale: (r.get(DPU_OUT_CVT_SCALE)? as i16).into(),
            shift: r.bits(DPU_OUT_CVT_SHIFT, 11, 0)? as u32,
            ties_away: r.bits(DPU_OUT_CVT_SHIFT, 30, 30)? == 1,
            fraction_bits: (r.bits(DPU_OUT_CVT_SHIFT, 31, 31)? == 1)
                .then_some(r.bits(DPU_OUT_CVT_SHIFT, 19, 12)? as i32),
        };
        stage.check_conversions(r).map(|()| stage)
    }

    /// Refuses conversions of the second operand and of the output that no board has shown. A conversion is an offset, a
    /// scale and a shift, and is plain if it changes nothing.
    fn check_conversions(&self, r: &Registers) -> Result<(), String> {
        let &Self { float, output, operation, .. } = self;
        let has_table = self.has_table();
        let (operand_offset, operand_scale, operand_shift) = self.operand;
        let scales_operand = !float && operation == Some(Operation::Add);
        let operand_is_plain = operand_scale == 1 && operand_shift == 0 && (!float || operand_offset == 0);
        if operation.is_some()
            && (r.bits(DPU_EW_CVT_SCALE_VALUE, 31, 22)? != 0 || !(scales_operand || operand_is_plain))
        {
            return unknown(r, DPU_EW_CVT_SCALE_VALUE, "a conversion of the second operand");
        }
        let is_plain = (self.offset, self.scale, r.get(DPU_OUT_CVT_SHIFT)?) == (0, 1, 0);
        let converts = match (float, output) {
            (false, Output::Int8 | Output::Int16) => {
                self.shift < 48 && r.get(DPU_OUT_CVT_SHIFT)? & !(TIES_AWAY | SHIFT) == 0
            }
            (false, Output::Int32) => is_plain,
            // The converter's type means nothing to an integer, which is scaled and then cast.
            (false, Output::Fp32) => {
                self.offset == 0 && self.scale > 0 && r.get(DPU_OUT_CVT_SHIFT)? & !FIXED_POINT == 0
            }
            (true, Output::Fp16 | Output::Fp32) => {
                is_plain || (has_table && self.scale == 1 && r.get(DPU_OUT_CVT_SHIFT)? & !FRACTION_BITS == FIXED_POINT)
            }
            _ => return unknown(r, DPU_DATA_FORMAT, "that output of that precision"),
        };
        // The bit that narrows to fp16 must agree with the output, but the vendor leaves it set when a table gives fp32.
        let narrows = r.flag(DPU_OUT_CVT_SCALE, 16)?;
        let agrees = narrows == (output == Output::Fp16) || (has_table && output == Output::Fp32);
        if !(converts && agrees) {
            return unknown(r, DPU_OUT_CVT_SCALE, "with 0x4080 and 0x4088 an output conversion");
        }
        Ok(())
    }

    pub fn is_float(&self) -> bool {
        self.float
    }

    pub fn has_table(&self) -> bool {
        self.lookup.is_some()
    }

    /// Whether the output has the very bits of the input.
    pub fn is_transparent(&self) -> bool {
        let same_type = self.output == if self.float { Output::Fp32 } else { Output::Int32 };
        same_type && self.affine == Affine::None && !self.has_table() && self.operation.is_none()
    }

    /// Takes one element through the DPU's arithmetic, and gives the bits of the output. `x` and the second `operand` are
    /// fp32 or int32 bits, and `channel` is the bias and the multiplier of the element's channel, which only integers use.
    pub fn apply(&self, x: u32, channel: [i64; 2], operand: u32, tables: &Tables) -> Result<u32, &'static str> {
        if !self.float {
            return Ok(self.integer((x as i32).into(), channel, (operand as i32).into()));
        }
        let x = f32::from_bits(x);
        let operand = f32::from_bits(operand);
        let y = match (self.operation, &self.lookup) {
            (Some(Operation::Multiply), _) => x * operand,
            (Some(Operation::Add), _) => x + operand,
            (Some(Operation::Max), _) => x.max(operand),
            (Some(Operation::Min), _) => x.min(operand),
            (None, Some(lookup)) => self.look_up(lookup, x, tables),
            (None, None) => x,
        };
        if !(x + operand).is_finite() {
            return Err("an operand holds an fp16 NaN or infinity, whose handling is not established");
        }
        // A result beyond fp16's range becomes an infinity, as it does on boards.
        Ok(if self.output == Output::Fp32 { y.to_bits() } else { f16::from_f32(y).to_bits().into() })
    }

    /// Takes an integer through the DPU's stages: the bias and multiplier, which may be its `channel`'s; a sum or product
    /// with the second `operand`, after that has had its own offset, scale and shift; and the output's scale and offset.
    /// The first two round ties to even, and saturate to 32 bits. Gives the bits of the output.
    fn integer(&self, x: i64, channel: [i64; 2], operand: i64) -> u32 {
        let int32 = |value: i64| value.clamp(i32::MIN.into(), i32::MAX.into());
        let [bias, multiplier] = match self.affine {
            Affine::None => [0, 1],
            Affine::Fixed(fixed) => fixed,
            Affine::PerChannel | Affine::PerChannelBias => channel,
        };
        let x = int32(round((x + bias) * multiplier, self.affine_shift, false));
        let operand = int32(round((operand + self.operand.0) * self.operand.1, self.operand.2, false));
        let x = int32(
            self.operation.map_or(x, |operation| if operation == Operation::Add { x + operand } else { x * operand }),
        );
        let y = round(x * self.scale, self.shift, self.ties_away) + i64::from(self.offset);
        match self.output {
            Output::Int8 => y.clamp(i8::MIN.into(), i8::MAX.into()) as u32,
            Output::Int16 => y.clamp(i16::MIN.into(), i16::MAX.into()) as u32,
            Output::Fp32 => (y as f32).to_bits(),
            _ => y as u32,
        }
    }

    /// Applies the DPU's look-up tables to `x`. It is scaled to an index, for which table 0 serves below zero and table 1
    /// from there on. The result is interpolated between entries, and follows a slope beyond the tables. With
    /// `fraction_bits`, it is fixed point with an offset.
    fn look_up(&self, lookup: &Lookup, x: f32, tables: &Tables) -> f32 {
        let index = x * lookup.multiplier + lookup.bias;
        let inside = index.clamp(-TABLE_REACH, TABLE_REACH);
        let side = usize::from(index >= 0.0);
        let place = (inside + if side == 0 { TABLE_REACH } else { 0.0 }) / TABLE_STEP;
        let first = (place as usize).min(TABLE_ENTRIES - 2);
        let [left, right] = [first, first + 1].map(|entry| f32::from(tables[side][entry]));
        let between = left + (right - left) * (place - first as f32);
        let beyond = (index - inside) * lookup.slopes[side];
        let Some(bits) = self.fraction_bits else { return between + beyond };
        // Boards give a spike for a result of exactly 0, as if its exponent had wrapped. The spikes' widths show that
        // a value between entries is rounded down. A slope crosses 0 without one, so its part keeps its fraction.
        let count = between.floor() + beyond + self.offset as f32;
        (if count == 0.0 { ZERO_SPIKE } else { count }) * 2f32.powi(-bits)
    }
}

impl Lookup {
    /// Reads how the DPU uses its two look-up tables, LE for negative indices and LO for the others: the multiplier and
    /// bias that make the index, and the slopes beyond their ends. The low half of the multiplier's register must be zero.
    fn decode(r: &Registers) -> Result<Self, String> {
        // Only the vendor's geometry is known: two tables of 512 steps of 32, which meet at 0.
        let geometry = [
            (DPU_LUT_CFG, 0x68),
            (DPU_LUT_INFO, 0x5_0500),
            (DPU_LUT_LE_START, 0xffff_c000),
            (DPU_LUT_LE_END, 0),
            (DPU_LUT_LO_START, 0),
            (DPU_LUT_LO_END, 0x4000),
        ];
        for (offset, known) in geometry.into_iter().chain([(DPU_BN_MUL_CFG, r.get(DPU_BN_MUL_CFG)? & !0xffff)]) {
            if r.get(offset)? != known {
                return unknown(r, offset, "a table geometry");
            }
        }
        let slope = |scale: usize, shift: usize| f32::from(scale as i16) * 2f32.powi(-(shift as i32));
        Ok(Self {
            multiplier: f16::from_bits(r.bits(DPU_BN_MUL_CFG, 31, 16)? as u16).to_f32(),
            bias: f32::from_bits(r.get(DPU_BN_ALU_CFG)?),
            slopes: [
                slope(r.bits(DPU_LUT_LE_SLOPE_SCALE, 15, 0)?, r.bits(DPU_LUT_LE_SLOPE_SHIFT, 4, 0)?),
                slope(r.bits(DPU_LUT_LO_SLOPE_SCALE, 31, 16)?, r.bits(DPU_LUT_LO_SLOPE_SHIFT, 9, 5)?),
            ],
        })
    }
}
