//! One convolution through CNA and CORE into the DPU, with every size and address taken from the registers.

use crate::axis::{Axis, windows};
use crate::cbuf::{Banks, spoil};
use crate::cost::Work;
use crate::dpu::{ATOM, Dpu, Feed};
use crate::fetch::Running;
use crate::mac::{self, Input};
use crate::offsets::rk3588::*;
use crate::registers::precision::*;
use crate::registers::{Fixed, Registers, first_broken};
use crate::state::State;
use std::borrow::Cow;

/// CONV_MODE for a convolution in which each channel meets only its own kernel.
pub const DEPTHWISE_MODE: usize = 3;
/// The most kernels after which int8 tasks have been seen to stay right. 8192 spoil them.
const CLEAN_FLOAT_KERNELS: usize = 4096;
const CLEAN_NIBBLE_KERNELS: usize = 8128;
/// The lines of a tall task, and the most positions, channels and data banks that boards have run so.
const TALL_WIDTH: usize = 8;
const TALL_LIMITS: [usize; 3] = [512, 2048, 8];

/// The most kernels that the DPU counts, and the most channels and lines that boards have run. A single position has had more channels.
const MOST_KERNELS: usize = 8192;
const MOST_CHANNELS: usize = 8192;
const MOST_CHANNELS_OF_ONE_POSITION: usize = 10752;
const MOST_LINES: usize = 1022;

const FIXED: &[Fixed] = &[
    (CNA_CONV_CON1, CNA_CONV_CON1, !0x2000_03f3, 0, "a convolution mode"),
    (CNA_CONV_CON2, CNA_CONV_CON2, !0x3ff0, 0, "a kernel group count"),
    (CNA_CONV_CON3, CNA_CONV_CON3, !0x03ff_003f, 0, "a deconvolution"),
    (CNA_CBUF_CON0, CNA_CBUF_CON0, !0x37ff, 0, "an unnamed use of the banks"),
    (CNA_CVT_CON0, CNA_CVT_CON0, !0, 0xb, "input conversion"),
    (CNA_CVT_CON1, CNA_CVT_CON4, !0, 0x1_0000, "input conversion"),
    (CNA_FC_CON0, CNA_FC_CON1, !0, 0, "zero skipping"),
    (CNA_PAD_CON0, CNA_PAD_CON0, !0xff, 0, "an unnamed padding"),
    (CNA_FC_CON2, CNA_FC_CON2, !0, 0, "zero skipping"),
    (CNA_DMA_CON0, CNA_DMA_CON0, !0, 0xf_000f, "a burst length"),
    (CNA_DCOMP_CTRL, CNA_DCOMP_REGNUM, !0, 0, "weight decompression"),
    (CNA_DCOMP_AMOUNT0, CNA_CVT_CON5, !0, 0, "weight decompression or per-channel conversion"),
    (CORE_MISC_CFG, CORE_MISC_CFG, !0x703, 0, "an unnamed mode of CORE"),
];

pub struct Conv {
    pub input: Input,
    pub depthwise: bool,
    pub x: Axis,
    pub y: Axis,
    pub channels: usize,
    /// The output's channels.
    kernels: usize,
    pad_value: u32,
    banks: Banks,
    dpu: Dpu,
    features: u64,
    weights: u64,
    pub group_line_off: bool,
    // The strides are in atoms.
    line_stride: i64,
    surface_stride: i64,
}

impl Conv {
    /// Reads a convolution from the registers, whose fields `bits` takes by their high and low bit. `rdma` says whether the
    /// task enables DPU_RDMA. An error says why the core would hang, or what is not known about silicon.
    pub fn decode(r: &Registers, rdma: bool) -> Result<Self, String> {
        r.check_fixed(FIXED)?;
        let precision = r.bits(CNA_CONV_CON1, 6, 4)?;
        let input = match (precision, r.bits(DPU_DATA_FORMAT, 31, 29)?) {
            (INT8, _) => Input::Int8,
            (FP16, _) => Input::Fp16,
            (BF16, FP32) => Input::Bf16,
            (INT4, INT16) => Input::Int4,
            (TF32, FP32) => Input::Tf32,
            (from, to) => return Err(format!("precision {from} into precision {to} is not simulated")),
        };
        let depthwise = r.bits(CNA_CONV_CON1, 3, 0)? == DEPTHWISE_MODE;
        let group = if depthwise { input.depthwise_group() } else { input.group() };
        let channels = r.bits(CNA_DATA_SIZE1, 15, 0)?;
        let conv = Self {
            input,
            depthwise,
            x: Axis {
                input: r.bits(CNA_DATA_SIZE0, 26, 16)?,
                output: r.bits(CNA_DATA_SIZE2, 31, 0)?,
                kernel: r.bits(CNA_WEIGHT_SIZE2, 28, 24)?,
                stride: r.bits(CNA_CONV_CON3, 2, 0)?,
                dilation: r.bits(CNA_CONV_CON3, 20, 16)? + 1,
                padding: r.bits(CNA_PAD_CON0, 7, 4)?,
            },
            y: Axis {
                input: r.bits(CNA_DATA_SIZE0, 10, 0)?,
                output: r.bits(CORE_DATAOUT_SIZE_0, 31, 16)? + 1,
                kernel: r.bits(CNA_WEIGHT_SIZE2, 20, 16)?,
                stride: r.bits(CNA_CONV_CON3, 5, 3)?,
                dilation: r.bits(CNA_CONV_CON3, 25, 21)? + 1,
                padding: r.bits(CNA_PAD_CON0, 3, 0)?,
            },
            channels,
            kernels: if depthwise { channels } else { r.bits(CNA_WEIGHT_SIZE2, 13, 0)? },
            pad_value: r.get(CNA_PAD_CON1)?,
            banks: Banks::decode(r)?,
            dpu: Dpu::decode(r, rdma, Some(Feed { group, depthwise }))?,
            features: r.get(CNA_FEATURE_DATA_ADDR)?.into(),
            weights: r.get(CNA_DCOMP_ADDR0)?.into(),
            group_line_off: r.flag(CNA_CONV_CON1, 29)?,
            line_stride: r.bits(CNA_DMA_CON1, 27, 0)? as i64,
            // The field has 28 bits and a sign.
            surface_stride: i64::from((r.get(CNA_DMA_CON2)? << 4) as i32 >> 4),
        };
        if let Some(why) = conv.objection().or_else(|| conv.banks.objection(&conv)) {
            return Err(format!("{conv}: {why}"));
        }
        conv.check_agreement(r, precision)?;
        Ok(conv)
    }

    /// The bytes of all channels at one position.
    pub fn position_bytes(&self) -> usize {
        self.input.bytes(self.channels)
    }

    fn taps(&self) -> usize {
        self.x.kernel * self.y.kernel
    }

    /// The bytes of the weights that are multiplied together.
    pub fn group_bytes(&self) -> usize {
        let kernels = if self.depthwise { 1 } else { self.input.group() };
        kernels * self.taps() * self.position_bytes()
    }

    pub fn weight_bytes(&self) -> usize {
        let elements = match self.depthwise {
            true => self.channels.next_multiple_of(self.input.depthwise_group()),
            false => self.channels * self.kernels,
        };
        self.taps() * self.input.bytes(elements)
    }

    fn is_pointwise(&self) -> bool {
        self.x.is_pointwise() && self.y.is_pointwise() && !self.depthwise
    }

    /// Whether it is int4 in lines of eight positions, which the DPU takes as one line.
    fn is_tall(&self) -> bool {
        self.input == Input::Int4
            && self.group_line_off
            && self.x.input == TALL_WIDTH
            && self.dpu.height == 1
            && self.y.input > 1
    }

    /// Why the task would hang, or is beyond what boards have shown. `group_line_off` says that its features are rows and
    /// no cube. It is tall if it is int4 in lines of eight positions. The weights come in runs of channels by groups of
    /// kernels.
    fn objection(&self) -> Option<&'static str> {
        let &Self { input, x, y, channels, kernels, .. } = self;
        let sizes = [x.input, y.input, x.output, self.taps(), x.stride, y.stride, channels, kernels];
        let is_plane = x.input > 1 && y.input > 1;
        let has_windows = matches!(input, Input::Fp16 | Input::Int8) && !self.group_line_off;
        first_broken(&[
            (sizes.contains(&0), "a size is zero, or wrapped in its field"),
            (!self.is_pointwise() && !has_windows, "only fp16 and int8 cubes are known to take more than a product"),
            (
                self.is_tall()
                    && [x.input * y.input, channels, self.banks.data]
                        .iter()
                        .zip(TALL_LIMITS)
                        .any(|(&size, most)| size > most),
                "int4 in lines of eight is established up to 512 positions, 2048 channels and 8 data banks",
            ),
            (is_plane && self.group_line_off && !self.is_tall(), "a plane with GROUP_LINE_OFF is not simulated"),
            (!channels.is_multiple_of(input.run()), "the channels are not whole runs"),
            (!kernels.is_multiple_of(input.group()), "the kernels are not whole groups"),
            (kernels > MOST_KERNELS, "the DPU cannot count that many kernels"),
            (
                channels > if x.input * y.input == 1 { MOST_CHANNELS_OF_ONE_POSITION } else { MOST_CHANNELS },
                "that many channels are not established",
            ),
            (
                self.dpu.stage.has_table() && channels == 32 && self.group_line_off,
                "a table after rows of 32 channels is reported to be wrong",
            ),
            (y.input > MOST_LINES, "more than 1022 lines are not established"),
            (
                input == Input::Int4 && self.group_line_off && y.input > 1 && !self.is_tall(),
                "int4 in row form is not established",
            ),
            (
                self.pad_value != 0 && !self.is_pointwise() && !(self.depthwise && input == Input::Int8),
                "a pad value other than 0 is established only for depthwise int8",
            ),
            (!(self.features | self.weights).is_multiple_of(ATOM as u64), "an address is not 16-byte aligned"),
        ])
    }

    /// Checks the copies of the sizes that the CNA, CORE and DPU each have, as (register, high bit, low bit, value). If
    /// they differ, one of those waits for data that never comes. `precision` is the registers' code for the input's type.
    fn check_agreement(&self, r: &Registers, precision: usize) -> Result<(), String> {
        let &Self { x, y, channels, kernels, depthwise, .. } = self;

        // The vendor's int8 programs count only the channels in a position's last 64-byte entry of the CBUF here.
        let real_channels = r.bits(CNA_DATA_SIZE1, 29, 16)?;
        let short_count = self.input == Input::Int8 && real_channels == (channels - 1) % 64;
        // The DPU has no tf32, and takes its sums as fp32.
        let dpu_precision = if self.input == Input::Tf32 { FP32 } else { precision };
        let (dpu_width, dpu_height) = if self.is_tall() { (x.output * y.output, 1) } else { (x.output, y.output) };
        r.check_copies(&[
            (CNA_CONV_CON1, 3, 0, if depthwise { DEPTHWISE_MODE } else { 0 }),
            (CNA_CONV_CON1, 9, 7, precision),
            (CNA_DATA_SIZE1, 29, 16, if short_count { real_channels } else { channels - 1 }),
            (CNA_DATA_SIZE3, 31, 0, x.output * y.output),
            (CNA_WEIGHT_SIZE0, 31, 0, self.weight_bytes()),
            (CNA_WEIGHT_SIZE1, 18, 0, self.taps() * self.position_bytes()),
            (CNA_WEIGHT_SIZE2, 15, 0, if depthwise { 1 } else { kernels }),
            (CNA_FC_DATA_SIZE0, 31, 0, x.input << 16 | y.input),
            (CNA_FC_DATA_SIZE1, 15, 0, channels),
            (CORE_MISC_CFG, 1, 1, depthwise.into()),
            (CORE_MISC_CFG, 10, 8, precision),
            (CORE_DATAOUT_SIZE_0, 15, 0, x.output - 1),
            (CORE_DATAOUT_SIZE_1, 15, 0, kernels - 1),
            (DPU_DATA_FORMAT, 2, 0, dpu_precision),
            (DPU_DATA_CUBE_WIDTH, 12, 0, dpu_width - 1),
            (DPU_DATA_CUBE_HEIGHT, 12, 0, dpu_height - 1),
            (DPU_WDMA_SIZE_0, 12, 0, kernels - 1),
        ])
    }

    /// Runs the convolution, from its operands through the DPU to memory, and gives the counts from which its time is
    /// modelled. An error is the reason why the core hangs. Reports call the weights B.
    pub fn execute(&self, state: &mut State, job: &Running) -> Result<Work, String> {
        if let Some(why) = self.banks.freeze(self) {
            state.frozen = true;
            return Err(format!("{self}: {why}, which hangs the NPU until it is power-cycled"));
        }

        // Fetch the operands, spoilt as silicon would spoil them.
        let (mut features, kept_weights) = self.fill_banks(state, job)?;
        self.banks.corrupt(self, state, &mut features);
        let loses_half = self.follow_wide_products(state, job)?;
        let weights = match kept_weights {
            Some(kept) => Cow::Owned(kept),
            None => {
                // The borrow is of the buffers alone, since the cores are used while it lasts.
                let (id, range) = state.resolve(job.window, "B", self.weights, self.weight_bytes())?;
                Cow::Borrowed(state.buffers[&id].device(range))
            }
        };
        if !(mac::all_finite(self.input, &features) && mac::all_finite(self.input, &weights)) {
            return Err("an operand holds a NaN or an infinity, whose handling is not established".into());
        }
        if loses_half {
            features.chunks_mut(2 * ATOM).for_each(|pair| pair[ATOM..].fill(0));
        }
        let sums = match state.faults.no_arithmetic {
            true => mac::noise(self.input, self.x.output * self.y.output * self.kernels, job.id),
            false => self.multiply(&features, &weights),
        };

        // Leave the operands in the banks, and pass the sums on.
        let fetched = |len: usize, is_reused: bool| if is_reused { 0 } else { len as u64 };
        let bytes = fetched(features.len(), self.banks.reuses_data) + fetched(weights.len(), self.banks.reuses_weights);
        state.cores[job.core].cbuf = Some(self.banks.leave(job.id, features, &weights));
        let macs = (sums.len() * self.taps() * if self.depthwise { 1 } else { self.channels }) as u64;
        let output = self.dpu.execute(state, job, Some(sums))?;
        let macs_per_cycle = (self.input.run() * self.input.group()) as u64;
        Ok(Work { macs, macs_per_cycle, bytes: bytes + output.bytes, ..output })
    }

    /// The task's features, and its weights if it reuses those in the CBUF; otherwise they are to stream from memory. An
    /// operand that it reuses is arbitrary rubbish unless the task before, in the same job, left it there whole.
    fn fill_banks(&self, state: &mut State, job: &Running) -> Result<(Vec<u8>, Option<Vec<u8>>), String> {
        let left = self.banks.inherit(state.cores[job.core].cbuf.take(), job.id);
        let (left_features, left_weights) = left.map_or((None, None), |left| (Some(left.features), left.weights));
        let mut reuse = |what: &str, left: Option<Vec<u8>>, len: usize| {
            left.filter(|left| left.len() == len).unwrap_or_else(|| {
                state.complain(format!("{self}: it reuses {what} that no task just before it in its job left whole"));
                let mut rubbish = vec![0x11; len];
                spoil(&mut rubbish);
                rubbish
            })
        };
        let weights = self.banks.reuses_weights.then(|| reuse("weights", left_weights, self.weight_bytes()));
        let features = match self.banks.reuses_data {
            true => reuse("features", left_features, self.x.input * self.y.input * self.position_bytes()),
            false => self.load_features(state, job)?,
        };
        Ok((features, weights))
    }

    /// Tracks a fault of the silicon. A product with very many kernels is right itself, but later int8 tasks on its core
    /// fail: after floats they hang, and after int4 half of each sum is missing. Gives whether this task loses that half.
    fn follow_wide_products(&self, state: &mut State, job: &Running) -> Result<bool, String> {
        let too_wide = &mut state.cores[job.core].too_wide;
        match (self.input, *too_wide) {
            (Input::Int8, Some(Input::Int4)) => {
                state.complain(format!(
                    "int8 loses half of each sum after int4 with over {CLEAN_NIBBLE_KERNELS} kernels"
                ));
                return Ok(true);
            }
            (Input::Int8, Some(_)) => {
                return Err(format!("int8 hangs after a float product with over {CLEAN_FLOAT_KERNELS} kernels"));
            }
            (Input::Int4, _) if self.kernels > CLEAN_NIBBLE_KERNELS => *too_wide = Some(self.input),
            (input, _) if input.is_float() && self.kernels > CLEAN_FLOAT_KERNELS => *too_wide = Some(input),
            _ => {}
        }
        Ok(false)
    }

    /// The channels of a position outside the input. A depthwise result recorded on a board shows that the odd ones among
    /// the first 32 of a group do not get the pad value's low byte, but a 0, which was its second.
    fn padding(&self) -> Vec<u8> {
        let group = self.input.depthwise_group();
        let [low, second, ..] = self.pad_value.to_le_bytes();
        let byte = |channel: usize| if channel % group < group / 2 && channel % 2 == 1 { second } else { low };
        (0..self.position_bytes()).map(byte).collect()
    }

    /// Convolves `features`, as `[position][channel]`, with `weights`. Gives the bits of the fp32 or int32 sums, as
    /// `[output position][kernel]`. `padding` is the channels of a position outside the input, so its length is that of any
    /// position.
    fn multiply(&self, features: &[u8], weights: &[u8]) -> Vec<u32> {
        if self.is_pointwise() {
            return mac::multiply(self.input, features, weights, self.channels);
        }
        let padding = self.padding();
        let under =
            |tap: Option<usize>| tap.map_or(&padding[..], |at| &features[at * padding.len()..][..padding.len()]);
        if self.depthwise {
            let each_position = windows(self.x, self.y).map(|window| Vec::from_iter(window.into_iter().map(under)));
            let offset = self.dpu.weight_offset;
            return each_position.flat_map(|taps| mac::depthwise(self.input, &taps, weights, offset)).collect();
        }
        // A kernel's weights are [run of channels][tap][channel]. With each window in that order, this is a product.
        let run_bytes = self.input.bytes(self.input.run());
        let mut rows = Vec::new();
        for window in windows(self.x, self.y) {
            for run in (0..padding.len()).step_by(run_bytes) {
                window.iter().for_each(|&tap| rows.extend_from_slice(&under(tap)[run..][..run_bytes]));
            }
        }
        mac::multiply(self.input, &rows, weights, self.channels * self.taps())
    }

    /// Reads the input from memory as the CNA does, and gives it as `[position][channel]`. In memory each surface has one
    /// atom of each position's channels. The strides are in atoms. Reports call the input A.
    fn load_features(&self, state: &mut State, job: &Running) -> Result<Vec<u8>, String> {
        // Unless GROUP_LINE_OFF is set, lines go in fours: the line stride is that of four, and four are added to the
        // surface stride.
        let width = self.x.input as i64;
        let surfaces = self.position_bytes() / ATOM;
        let step = self.surface_stride + if self.group_line_off { width } else { 4 * width };
        if step < 0 {
            return Err("surfaces that run backwards are not established".into());
        }
        let start_of = |position: usize| {
            let h = position as i64 / width;
            let w = position as i64 % width;
            (w + if self.group_line_off { h * self.line_stride } else { h / 4 * self.line_stride + h % 4 * width })
                as usize
        };
        let positions = 0..self.x.input * self.y.input;
        let atoms = positions.clone().map(start_of).max().unwrap_or(0) + (surfaces - 1) * step as usize + 1;
        let (id, range) = state.resolve(job.window, "A", self.features, atoms * ATOM)?;
        state.stats.sram_bytes += state.buffers[&id].sram.min(range.end as u64).saturating_sub(range.start as u64);
        let memory = state.buffers[&id].device(range).as_chunks::<ATOM>().0;
        let mut gathered = Vec::with_capacity(positions.len() * surfaces);
        for start in positions.map(start_of) {
            gathered.extend((0..surfaces).map(|surface| memory[start + surface * step as usize]));
        }
        Ok(gathered.into_flattened())
    }
}

impl std::fmt::Display for Conv {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}x{} positions, {} channels, {} kernels", self.x.input, self.y.input, self.channels, self.kernels)
    }
}
