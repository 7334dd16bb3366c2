//! Known-answer tests of the DSP's engines. Some v73 chips lack HMX's fp16 half, and give wrong products with no fault.

use crate::{DataType, Device, Engines, Error, Op, Plan, Precision, Refusal, Session, Task, Tensor};
use fastrpc_idl::VECTOR_BYTES;
use half::f16;

/// The length of the rows that are multiplied.
const DEPTH: usize = 64;
/// The rows of weights in a stripe, and of activations in an fp16 tile.
const SIDE: usize = 32;
/// Where the weights and the activations start in the sequence of [`values`].
const WEIGHT_SEED: usize = 1;
const ACTIVATION_SEED: usize = 7777;
/// How far a result may be from the known answer, in the units that its test compares in.
const TOLERANCE: f32 = 0.25;
/// What the activations of a product are multiples of. It is a power of two, so that the sums stay exact.
const ACTIVATION_UNIT: f32 = 1.0 / 1024.0;
/// What the weights of a product in integers are multiples of.
const WEIGHT_UNIT: f32 = 15.0;

/// A part of the DSP that [`Session::test`] can try.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Engine {
    /// Transfers to VTCM and back.
    Dma,
    /// The vector unit, in integers and in floats.
    Hvx,
    /// The matrix unit in fp16.
    HmxFloat,
    /// The matrix unit in integers.
    HmxInteger,
    /// The matrix unit in integers with 8-bit activations, which only [`Precision::W8a8`] uses.
    HmxBytes,
}

/// How a known-answer test ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Every value was right.
    Right,
    /// The first thing that was wrong.
    Wrong(String),
    /// The chip has no such engine, or the options leave it off.
    Absent,
}

/// Why a test did not pass.
enum Failure {
    Wrong(String),
    Session(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Dsp { message, .. } => Self::Wrong(message),
            other => Self::Session(other),
        }
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Wrong(refusal.to_string())
    }
}

/// Makes `count` integers from -4 to 3, with no pattern that a transposed or shifted tile would share. Their sums are exact in
/// fp16. `seed` is where they start in one fixed sequence.
fn values(seed: usize, count: usize) -> Vec<f32> {
    /// 2^32 over the golden ratio, as in Fibonacci hashing.
    const MULTIPLIER: u32 = 0x9e37_79b9;
    const BITS: u32 = 3;
    const MIDDLE: f32 = (1u32 << (BITS - 1)) as f32;
    let top_bits = |index: usize| (index as u32).wrapping_mul(MULTIPLIER) >> (u32::BITS - BITS);
    (seed..seed + count).map(|index| top_bits(index) as f32 - MIDDLE).collect()
}

/// Multiplies every row of `activations` by every row of `weights`. Rows have `DEPTH` columns, and the result has a row for
/// each row of activations.
fn products(weights: &[f32], activations: &[f32]) -> Vec<f32> {
    let mut sums = Vec::new();
    for activation_row in activations.chunks(DEPTH) {
        for weight_row in weights.chunks(DEPTH) {
            sums.push(weight_row.iter().zip(activation_row).map(|(w, x)| w * x).sum::<f32>());
        }
    }
    sums
}

/// Fails at the first value that is NaN, or further than [`TOLERANCE`] from the expected one.
fn compare(got: impl Iterator<Item = f32>, expected: impl Iterator<Item = f32>) -> Result<(), Failure> {
    for (got, expected) in got.zip(expected) {
        if got.is_nan() || (got - expected).abs() > TOLERANCE {
            return Err(Failure::Wrong(format!("it gave {got} for {expected}")));
        }
    }
    Ok(())
}

fn floats(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes)
}

impl Session {
    /// Runs a known-answer test. HMX is tried even if it failed its test when the session was opened.
    ///
    /// A failure that the DSP reports is a verdict of `Wrong`. Only other failures, such as a lost process, are errors.
    pub fn test(&self, engine: Engine) -> Result<Verdict, Error> {
        let outcome = match engine {
            Engine::HmxFloat | Engine::HmxInteger | Engine::HmxBytes if !self.has_hmx => return Ok(Verdict::Absent),
            // 8-bit activations are used only where HMX can convert sums and store them in separate instructions.
            Engine::HmxBytes if !self.device().chip().hmx_converts => return Ok(Verdict::Absent),
            Engine::Dma => self.test_copy(),
            Engine::Hvx => {
                // F16 weights try its floats, and Q8_0 weights its integers.
                [DataType::F16, DataType::Q8_0].into_iter().try_for_each(|ty| self.test_product(ty, Engines::Hvx))
            }
            Engine::HmxFloat => self.test_product(DataType::F16, Engines::Hmx),
            Engine::HmxInteger => self.test_integers(Precision::W8a16),
            Engine::HmxBytes => self.test_integers(Precision::W8a8),
        };
        match outcome {
            Ok(()) => Ok(Verdict::Right),
            Err(Failure::Wrong(what)) => Ok(Verdict::Wrong(what)),
            Err(Failure::Session(error)) => Err(error),
        }
    }

    /// Runs a plan on the bytes of its inputs, and gives those of its result.
    fn evaluate(&self, plan: &Plan, inputs: &[&[u8]]) -> Result<Vec<u8>, Failure> {
        // One buffer holds the inputs, in slots of one size, and then the result.
        let longest_input = inputs.iter().map(|input| input.len()).max().unwrap_or(0);
        let place = |index: usize| index * longest_input.next_multiple_of(VECTOR_BYTES);
        let result_start = place(inputs.len());
        let result_bytes = plan.outputs[0].extent();
        let buffer = self.alloc(result_start + result_bytes)?;
        for (index, input) in inputs.iter().enumerate() {
            buffer.write(|bytes| bytes[place(index)..][..input.len()].copy_from_slice(input));
        }

        let operands = (0..inputs.len()).map(|index| buffer.flat(place(index))).collect();
        let report = self.run(&[Task { plan, inputs: operands, outputs: vec![buffer.flat(result_start)] }])?;
        // A right answer proves nothing about HMX if HVX has taken over. So each NPU must have counted an op on HMX, and none
        // may have computed it again by its fallback.
        if plan.uses_hmx() && (report.hmx_ops < self.device().npus as usize || report.retries > 0) {
            return Err(Failure::Wrong("its results were out of range".into()));
        }
        Ok(buffer.read(|bytes| bytes[result_start..][..result_bytes].to_vec()))
    }

    /// Tests DMA with rows that are no multiple of a vector, and have gaps between them.
    fn test_copy(&self) -> Result<(), Failure> {
        const COLUMNS: usize = 101;
        const COLUMNS_WITH_GAP: usize = 111;
        const ROWS: usize = 300;
        const ELEMENT_BYTES: usize = size_of::<i32>();
        let result = Tensor::contiguous(DataType::I32, [COLUMNS, ROWS, 1, 1]);
        let x = Tensor { strides: [ELEMENT_BYTES, ELEMENT_BYTES * COLUMNS_WITH_GAP, 0, 0], ..result };
        // Each word differs from all others. They are floats for `compare`, and I32 to the DSP, which only moves their bits.
        let words = Vec::from_iter((0..COLUMNS_WITH_GAP * ROWS).map(|index| index as f32));
        let plan = self.device().plan(&Op::Copy { x }, &result)?;
        let copy = self.evaluate(&plan, &[bytemuck::cast_slice(&words)])?;
        compare(floats(&copy), words.chunks(COLUMNS_WITH_GAP).flat_map(|row| &row[..COLUMNS]).copied())
    }

    /// Tests a product with weights of F16 or Q8_0, on HVX or on HMX in fp16, as `engines` says.
    fn test_product(&self, data_type: DataType, engines: Engines) -> Result<(), Failure> {
        // HMX is allowed here even if it failed at open.
        let device = Device { engines, hmx: true, precision: Precision::Fp16, ..*self.device() };
        // Each NPU gets a stripe.
        let n = SIDE * device.npus as usize;
        let weights = Tensor::contiguous(data_type, [DEPTH, n, 1, 1]);
        let activations = Tensor::contiguous(DataType::F32, [DEPTH, SIDE, 1, 1]);
        let result = Tensor::contiguous(DataType::F32, [n, SIDE, 1, 1]);
        let plan = device.plan(&Op::MulMat { weights, activations, precise: false }, &result)?;
        if plan.uses_hmx() != (engines == Engines::Hmx) {
            return Err(Failure::Wrong("there is too little VTCM to run it".into()));
        }

        let w = values(WEIGHT_SEED, DEPTH * n);
        // With float weights, HMX leaves activations to HVX if all are multiples of 1/256. So they are scaled by a smaller
        // power of two, which keeps the sums exact, and that is undone for the comparison.
        let x = Vec::from_iter(values(ACTIVATION_SEED, DEPTH * SIDE).into_iter().map(|x| x * ACTIVATION_UNIT));
        let bytes: Vec<u8> = match data_type {
            DataType::Q8_0 => as_q8_0(&w),
            _ => w.iter().flat_map(|&w| f16::from_f32(w).to_le_bytes()).collect(),
        };
        let results = self.evaluate(&plan, &[&bytes, bytemuck::cast_slice(&x)])?;
        let in_units = |sum: f32| sum / ACTIVATION_UNIT;
        compare(floats(&results).map(in_units), products(&w, &x).into_iter().map(in_units))
    }

    /// Tests a product on HMX in integers, with two whole tiles of tokens, and a pair of stripes so that both of HMX's
    /// accumulators are used.
    ///
    /// With `Precision::W8a8` the activations are bytes, and the weights Q4_0. Otherwise they have 16 bits, and the weights are
    /// Q8_0.
    fn test_integers(&self, precision: Precision) -> Result<(), Failure> {
        /// Added to each activation, so that none is a whole number. That is a choice: HMX takes whole numbers too, beside
        /// quantised weights.
        const FRACTION: f32 = 0.37;
        /// The margin for a sum grows by the sum's magnitude over this.
        const SUM_PER_MARGIN: f32 = 256.0;
        let device = Device { engines: Engines::Hmx, integer_hmx: true, precision, ..*self.device() };
        let is_in_bytes = precision == Precision::W8a8;
        // A tile of bytes has twice as many rows.
        let tokens = if is_in_bytes { 4 * SIDE } else { 2 * SIDE };
        // Each NPU gets a pair of stripes.
        let n = 2 * SIDE * device.npus as usize;
        let data_type = if is_in_bytes { DataType::Q4_0 } else { DataType::Q8_0 };
        let weights = Tensor::contiguous(data_type, [DEPTH, n, 1, 1]);
        let activations = Tensor::contiguous(DataType::F32, [DEPTH, tokens, 1, 1]);
        let result = Tensor::contiguous(DataType::F32, [n, tokens, 1, 1]);
        let plan = device.plan(&Op::MulMat { weights, activations, precise: false }, &result)?;
        if !plan.uses_hmx() {
            return Err(Failure::Wrong("there is too little VTCM to run it".into()));
        }

        // For HMX, the DSP rounds Q8_0's range of 128 to 127 steps. That leaves codes up to 64 as they are, and these, from -4
        // to 3 times a `WEIGHT_UNIT` of 15, are at most 60 in magnitude.
        let w = Vec::from_iter(values(WEIGHT_SEED, DEPTH * n).into_iter().map(|w| w * WEIGHT_UNIT));
        let bytes = if is_in_bytes { as_q4_0(&w) } else { as_q8_0(&w) };
        let x = Vec::from_iter(values(ACTIVATION_SEED, DEPTH * tokens).into_iter().map(|x| x + FRACTION));
        let results = self.evaluate(&plan, &[&bytes, bytemuck::cast_slice(&x)])?;

        // Each of those steps stands for 128/127, so Q8_0's sums come out larger by that factor.
        let gain = if is_in_bytes { 1.0 } else { 128.0 / 127.0 };
        let expected = Vec::from_iter(products(&w, &x).into_iter().map(|sum| sum * gain));
        // A sum may be off by `TOLERANCE`, a quarter, times its margin: by at least 2, or 160 with `W8a8`. It leaves HMX in 16
        // bits, which costs it less than 1 here. It is then rounded to 11 significant bits, which `SUM_PER_MARGIN` allows for.
        // With `W8a8` both operands are also rounded after a Hadamard rotation. That costs it up to 100, whereas a wrong byte
        // would cost hundreds.
        let margin = if is_in_bytes { 640.0 } else { 8.0 };
        let in_units = |(sum, expected): (f32, &f32)| sum / (margin + expected.abs() / SUM_PER_MARGIN);
        compare(floats(&results).zip(&expected).map(in_units), expected.iter().copied().zip(&expected).map(in_units))
    }
}

/// Encodes weights, which must be whole numbers that fit a signed byte, as Q8_0 blocks with a scale of 1.
fn as_q8_0(weights: &[f32]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for block in weights.chunks(DataType::Q8_0.block_columns()) {
        bytes.extend(f16::ONE.to_le_bytes());
        bytes.extend(block.iter().map(|&weight| weight as i8 as u8));
    }
    bytes
}

/// Encodes weights as Q4_0 blocks with a scale of [`WEIGHT_UNIT`]. Byte `i` has the codes of weights `i` and `i + 16`.
fn as_q4_0(weights: &[f32]) -> Vec<u8> {
    /// The code that stands for a weight of 0.
    const ZERO: f32 = 8.0;
    let code = |weight: f32| (weight / WEIGHT_UNIT + ZERO) as u8;
    let mut bytes = Vec::new();
    for block in weights.chunks(DataType::Q4_0.block_columns()) {
        let (low, high) = block.split_at(block.len() / 2);
        bytes.extend(f16::from_f32(WEIGHT_UNIT).to_le_bytes());
        bytes.extend(low.iter().zip(high).map(|(&low, &high)| code(low) | code(high) << 4));
    }
    bytes
}
