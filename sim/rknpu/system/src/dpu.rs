//! The DPU's memory traffic: what DPU_RDMA reads for it, and where its results go.

use crate::conv::DEPTHWISE_MODE;
use crate::cost::Work;
use crate::fetch::Running;
use crate::offsets::rk3588::*;
use crate::registers::precision::*;
use crate::registers::{Fixed, Registers, first_broken};
use crate::stage::{Affine, Output, Stage};
use crate::state::State;
use half::f16;

/// The unit of strides, and the alignment of operands.
pub const ATOM: usize = 16;

// Parts of DPU_RDMA's FEATURE_MODE_CFG.
const BURSTS_OF_16: usize = 0x7800;
const BOTH_CHANNELS_FOR_OPERAND: usize = 0x500;
const MAIN_READ_OFF: usize = 0x10;
const FP16_TO_FP32: usize = 0x8;
const INPUT_FROM_MEMORY: usize = 0x1;
// What its BRDMA_CFG and ERDMA_CFG hold.
const READ_BIASES: usize = 0x2;
const READ_ALL_COEFFICIENTS: usize = 0xe;
const OPERAND_FOR_EACH_ELEMENT: usize = 0x4000_0000;
const NO_OPERAND: usize = 0x1;

const FIXED: &[Fixed] = &[
    (DPU_FEATURE_MODE_CFG, DPU_FEATURE_MODE_CFG, !0x19, 0x1e4, "a DPU mode"),
    (DPU_OFFSET_PEND, DPU_OFFSET_PEND, !0, 0, "an output offset"),
    (DPU_BS_OW_CFG, DPU_BS_OW_CFG, !0x7ff, 0, "a zero-point term"),
    (DPU_UNNAMED_40C4, DPU_UNNAMED_40C4, !0, 0, "an unnamed setting"),
];

const FIXED_RDMA: &[Fixed] = &[
    (RDMA_NRDMA_CFG, RDMA_NRDMA_CFG, !0, 0, "BN operands from memory"),
    (RDMA_SRC_DMA_CFG, RDMA_SRC_DMA_CFG, !0, 0, "a line gap"),
];

/// What the first stage reads from memory for eight channels.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Coefficients {
    pub biases: [i32; 8],
    pub zero_point_terms: [i16; 8],
    pub multipliers: [i16; 8],
}

impl Coefficients {
    pub const BYTES_PER_CHANNEL: usize = size_of::<Self>() / 8;

    pub fn all_in(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.chunks_exact(size_of::<Self>()).map(bytemuck::pod_read_unaligned)
    }
}

/// The convolution that feeds the DPU.
#[derive(Clone, Copy)]
pub struct Feed {
    /// The channels that it gives together.
    pub group: usize,
    pub depthwise: bool,
}

pub struct Dpu {
    pub stage: Stage,
    /// The DPU adds this times the sum of a depthwise window's inputs, which is to add it to each weight.
    pub weight_offset: i32,
    width: usize,
    pub height: usize,
    channels: usize,
    /// Bytes in an element that is read from memory.
    input_bytes: usize,
    /// Of the main input if that is no product, of the channels' biases and multipliers, and of the second operand.
    source: Option<u64>,
    per_channel: Option<u64>,
    operand: Option<u64>,
    reads_zero_points: bool,
    destination: u64,
    surfaces_per_group: usize,
    // These three are in atoms.
    surface_stride: usize,
    group_stride: usize,
    notch: usize,
}

impl Dpu {
    /// Reads the DPU's part of a task from the registers, whose fields `bits` takes by their high and low bit. `feed` is
    /// the convolution that gives it its input, which otherwise comes from memory. `rdma` says whether the task enables
    /// DPU_RDMA. `notch` is the gap after each output line, in atoms. An error says why the core would hang, or what is not
    /// established.
    pub fn decode(r: &Registers, rdma: bool, feed: Option<Feed>) -> Result<Self, String> {
        r.check_fixed(FIXED)?;
        let group = feed.map(|feed| feed.group);
        let depthwise = feed.is_some_and(|feed| feed.depthwise);
        let conv_mode = if depthwise { DEPTHWISE_MODE } else { 0 };
        let weight_offset = i32::from(r.bits(DPU_BS_OW_OP, 15, 0)? as i16);
        let stage = Stage::decode(r)?;
        let precision = r.bits(DPU_DATA_FORMAT, 2, 0)?;
        let width = r.bits(DPU_DATA_CUBE_WIDTH, 12, 0)? + 1;
        let height = r.bits(DPU_DATA_CUBE_HEIGHT, 12, 0)? + 1;
        let channels = r.bits(DPU_WDMA_SIZE_0, 12, 0)? + 1;
        let input_bytes = if stage.is_float() { 2 } else { 1 };
        let notch = r.bits(DPU_DATA_CUBE_NOTCH_ADDR, 12, 0)?;
        let surfaces_per_group = group.unwrap_or(ATOM / input_bytes) * stage.output.bytes() / ATOM;
        let per_channel = matches!(stage.affine, Affine::PerChannel | Affine::PerChannelBias);
        let has_operand = stage.operation.is_some();

        // Refuse what hangs, or what no board has shown.
        let broken = first_broken(&[
            (!rdma && (per_channel || has_operand), "an operand is to come from DPU_RDMA, which is not enabled"),
            (group.is_none() && (height > 1 || notch > 0 || per_channel), "that input from memory is not established"),
            (group.is_none() && !matches!(precision, INT8 | FP16), "that precision from memory is not established"),
            (width > 4096, "widths above 4096 corrupt some positions"),
            (channels % (ATOM / input_bytes) != 0, "the channels are not whole atoms"),
            (
                precision == INT4 && (stage.affine != Affine::None || has_operand),
                "int4 with a stage is not established",
            ),
            (has_operand && notch > 0, "a second operand in row form is not established"),
            (
                has_operand && group.is_some() && precision == FP16 && width * height < 12,
                "a fused operand needs 12 rows",
            ),
            (
                !per_channel && r.bits(DPU_BS_OW_CFG, 0, 0)? == 1,
                "zero-point terms are to be read, but nothing reads them",
            ),
            (weight_offset != 0 && !depthwise, "a zero-point term is established only for a depthwise convolution"),
            (
                depthwise && r.flag(DPU_BS_OW_CFG, 1)?,
                "a depthwise convolution is established only with its zero-point term",
            ),
            (depthwise && stage.output.bytes() != input_bytes, "a depthwise convolution cannot widen its output"),
            (
                matches!(precision, BF16 | FP32) && !stage.is_transparent(),
                "bf16 and tf32 with a stage are not established",
            ),
        ]);
        if let Some(why) = broken {
            return Err(format!("{width}x{height} positions, {channels} channels: {why}"));
        }

        // The copies of each size must agree. BS_OW_CFG repeats one in three fields of three bits, hence the octal factor.
        r.check_copies(&[
            (DPU_FEATURE_MODE_CFG, 0, 0, group.is_none().into()),
            (DPU_FEATURE_MODE_CFG, 4, 3, conv_mode),
            (DPU_DATA_FORMAT, 28, 26, precision),
            (DPU_DATA_CUBE_NOTCH_ADDR, 28, 16, notch),
            (DPU_DATA_CUBE_CHANNEL, 28, 16, channels - 1),
            (DPU_DATA_CUBE_CHANNEL, 12, 0, channels - 1),
            (DPU_BS_OW_CFG, 10, 2, (surfaces_per_group - 1) * 0o111),
            (DPU_WDMA_SIZE_1, 31, 0, (height - 1) << 16 | (width - 1)),
        ])?;
        let address = |offset, used: bool| used.then(|| r.get(offset).map(u64::from)).transpose();
        let dpu = Self {
            weight_offset,
            width,
            height,
            channels,
            input_bytes,
            source: address(RDMA_SRC_BASE_ADDR, group.is_none())?,
            per_channel: address(RDMA_BS_BASE_ADDR, per_channel)?,
            operand: address(if group.is_none() { RDMA_EW_BASE_ADDR } else { RDMA_SRC_BASE_ADDR }, has_operand)?,
            reads_zero_points: r.bits(DPU_BS_OW_CFG, 0, 0)? == 1,
            destination: r.get(DPU_DST_BASE_ADDR)?.into(),
            surfaces_per_group,
            surface_stride: r.bits(DPU_DST_SURF_STRIDE, 31, 4)?,
            group_stride: r.bits(DPU_SURFACE_ADD, 31, 4)?,
            notch,
            stage,
        };
        if [dpu.source, dpu.per_channel, dpu.operand, Some(dpu.destination)]
            .iter()
            .flatten()
            .any(|at| at % ATOM as u64 != 0)
        {
            return Err("an address is not 16-byte aligned".into());
        }
        if rdma { dpu.check_reads(r, precision, conv_mode).map(|()| dpu) } else { Ok(dpu) }
    }

    /// Checks that DPU_RDMA is set to read just what the DPU takes: a read that nothing takes, or a stage that is not fed,
    /// never ends. `source` is the main input if that is in memory, and `operand` the second operand. `precision` and
    /// `conv_mode` are the codes that the DPU's own registers have. Fields are checked as (register, high bit, low bit,
    /// value).
    fn check_reads(&self, r: &Registers, precision: usize, conv_mode: usize) -> Result<(), String> {
        r.check_fixed(FIXED_RDMA)?;
        let surface = ATOM * self.width * self.height;

        // The mode has the precision twice: that of the input, and that of the processing.
        let precisions = precision << 15 | precision << 5;
        let mode = match (self.source, self.operand) {
            (Some(_), _) => {
                BURSTS_OF_16 | INPUT_FROM_MEMORY | precisions | if precision == FP16 { FP16_TO_FP32 } else { 0 }
            }
            (None, Some(_)) => BURSTS_OF_16 | BOTH_CHANNELS_FOR_OPERAND | precisions,
            (None, None) if r.bits(RDMA_FEATURE_MODE_CFG, 4, 4)? == 0 => {
                return Err("register 0x5044 selects a main read that nothing feeds, so the DPU waits for ever".into());
            }
            (None, None) => {
                BURSTS_OF_16 | MAIN_READ_OFF | (r.get(RDMA_FEATURE_MODE_CFG)? as usize & FP16_TO_FP32) | conv_mode << 1
            }
        };
        let gap = if self.source.is_none() && self.operand.is_some() { surface } else { 0 };
        let channel_reads = match self.stage.affine {
            Affine::PerChannel => READ_ALL_COEFFICIENTS,
            Affine::PerChannelBias => READ_BIASES,
            Affine::None | Affine::Fixed(_) => 0,
        };
        r.check_copies(&[
            (RDMA_DATA_CUBE_WIDTH, 12, 0, self.width - 1),
            (RDMA_DATA_CUBE_HEIGHT, 12, 0, self.height - 1),
            (RDMA_DATA_CUBE_CHANNEL, 12, 0, self.channels - 1),
            (RDMA_BRDMA_CFG, 31, 0, channel_reads),
            (
                RDMA_ERDMA_CFG,
                31,
                0,
                if self.operand.is_some() { OPERAND_FOR_EACH_ELEMENT | self.input_bytes << 2 } else { NO_OPERAND },
            ),
            (RDMA_FEATURE_MODE_CFG, 31, 0, mode),
        ])?;
        // A gap comes between surfaces, so with one surface a program may leave it as an earlier task did.
        if self.channels * self.input_bytes > ATOM {
            r.check_copies(&[(RDMA_SURF_NOTCH, 31, 0, gap), (RDMA_EW_SURF_NOTCH, 31, 0, gap)])?;
        }
        // Beside a product, DPU_RDMA's main reader takes the operand's even surfaces, and its other reader the odd ones.
        let second = self
            .operand
            .map(|operand| [(RDMA_EW_SURF_STRIDE, 31, 0, surface), (RDMA_EW_BASE_ADDR, 31, 0, operand as usize + gap)]);
        second.map_or(Ok(()), |copies| r.check_copies(&copies))
    }

    /// Reads a cube of int8 or fp16 at `address`, which `what` names in errors. Gives int32 or fp32 bits, as
    /// `[position][channel]`.
    fn load(&self, state: &mut State, job: &Running, what: &str, address: u64) -> Result<Vec<u32>, String> {
        let positions = self.width * self.height;
        let lanes = ATOM / self.input_bytes;
        let atoms =
            state.read(job.window, what, address, positions * self.channels * self.input_bytes)?.as_chunks::<ATOM>().0;
        let mut values = Vec::with_capacity(positions * self.channels);
        for atom in (0..positions)
            .flat_map(|position| (0..self.channels / lanes).map(move |surface| surface * positions + position))
        {
            match self.input_bytes {
                1 => values.extend(atoms[atom].map(|byte| byte as i8 as u32)),
                _ => values.extend(
                    bytemuck::cast::<_, [u16; 8]>(atoms[atom]).map(|half| f16::from_bits(half).to_f32().to_bits()),
                ),
            }
        }
        Ok(values)
    }

    /// Reads each channel's bias and multiplier at `address`. Memory has just the biases, whose multiplier is then 1, or
    /// else records for eight channels each.
    fn load_channels(&self, state: &mut State, job: &Running, address: u64) -> Result<Vec<[i64; 2]>, String> {
        let what = "the channels' biases";
        if self.stage.affine == Affine::PerChannelBias {
            let biases = state.read(job.window, what, address, size_of::<i32>() * self.channels)?.as_chunks().0;
            return Ok(biases.iter().map(|&bias| [i32::from_le_bytes(bias).into(), 1]).collect());
        }
        let bytes = state.read(job.window, what, address, Coefficients::BYTES_PER_CHANNEL * self.channels)?;
        if self.reads_zero_points && Coefficients::all_in(bytes).any(|eight| eight.zero_point_terms != [0; 8]) {
            return Err("what a zero-point term other than 0 does is not established".into());
        }
        let channels = Coefficients::all_in(bytes).flat_map(|eight| eight.biases.into_iter().zip(eight.multipliers));
        Ok(channels.map(|(bias, multiplier)| [bias.into(), multiplier.into()]).collect())
    }

    /// Takes a product's sums, or else its input in memory, through the stages and out. Gives the counts from which its
    /// time is modelled. A channel without a bias and multiplier of its own gets 0 and 1. An error is the reason why the
    /// core hangs.
    pub fn execute(&self, state: &mut State, job: &Running, sums: Option<Vec<u32>>) -> Result<Work, String> {
        let mut values = sums.map_or_else(|| self.load(state, job, "the input", self.source.unwrap_or(0)), Ok)?;
        let operand = self.operand.map(|address| self.load(state, job, "the second operand", address)).transpose()?;
        let channels = self.per_channel.map(|address| self.load_channels(state, job, address)).transpose()?;
        if self.stage.has_table() && state.cores[job.core].tables[1].iter().all(|&entry| entry == 0) {
            state.complain(format!("core {} looks up a table that has not been loaded since its reset", job.core));
        }
        let tables = &state.cores[job.core].tables;
        for (index, value) in values.iter_mut().enumerate().filter(|_| !self.stage.is_transparent()) {
            let channel = channels.as_ref().map_or([0, 1], |channels| channels[index % self.channels]);
            *value = self.stage.apply(*value, channel, operand.as_ref().map_or(0, |operand| operand[index]), tables)?;
        }
        self.store(state, job, &values)?;
        let read = self.input_bytes * [self.source, self.operand].iter().flatten().count();
        Ok(Work {
            macs: 0,
            macs_per_cycle: 1,
            bytes: (values.len() * (read + self.stage.output.bytes())
                + Coefficients::BYTES_PER_CHANNEL * channels.map_or(0, |all| all.len())) as u64,
            output_pitch: if self.height > 1 { (ATOM * (self.width + self.notch)) as u64 } else { 0 },
        })
    }

    /// Writes the results' bits, given as `[position][channel]`, to the output cube, which reports call C. Its surfaces
    /// come in groups, with one stride within a group and another between groups, and `notch` is a gap after each line. All
    /// are in atoms.
    fn store(&self, state: &mut State, job: &Running, values: &[u32]) -> Result<(), String> {
        let per_atom = ATOM / self.stage.output.bytes();
        let surface_at =
            |s| s / self.surfaces_per_group * self.group_stride + s % self.surfaces_per_group * self.surface_stride;
        let surfaces: Vec<usize> = (0..self.channels / per_atom).map(surface_at).collect();
        let start_of = |position: usize| position / self.width * (self.width + self.notch) + position % self.width;
        let atoms = start_of(self.width * self.height - 1) + surfaces.iter().max().unwrap_or(&0) + 1;
        let (id, range) = state.resolve(job.window, "C", self.destination, atoms * ATOM)?;
        let end = self.destination + (atoms * ATOM) as u64;
        if self.operand.is_some_and(|operand| (self.destination..end).contains(&operand)) {
            return Err("writing over the second operand corrupts it".into());
        }

        // The injected fault of a cold output loses all that the first job writes to a buffer.
        let cold = state.faults.cold_output;
        let buffer = state.buffer(id);
        if *buffer.first_writer.get_or_insert(job.id) == job.id && cold {
            return Ok(());
        }
        buffer.device_write(range, |memory| {
            let memory = memory.as_chunks_mut::<ATOM>().0;
            for (position, row) in values.chunks(self.channels).enumerate() {
                let line = &mut memory[start_of(position)..];
                for (&surface, values) in surfaces.iter().zip(row.chunks_exact(per_atom)) {
                    line[surface] = match self.stage.output {
                        Output::Int8 => std::array::from_fn(|lane| values[lane] as u8),
                        Output::Int16 | Output::Fp16 => {
                            bytemuck::cast::<[u16; 8], _>(std::array::from_fn(|lane| values[lane] as u16))
                        }
                        Output::Int32 | Output::Fp32 => {
                            bytemuck::cast::<[u32; 4], _>(std::array::from_fn(|lane| values[lane]))
                        }
                    };
                }
            }
        });
        Ok(())
    }
}
