//! One 1×1 convolution through CNA and CORE into the DPU, with every size and address taken from the registers.

use crate::cost::Work;
use crate::dpu::{ATOM, Dpu};
use crate::fetch::{Fixed, Registers, Running};
use crate::mac::{self, Input};
use crate::state::State;

const ENTRY: usize = 64;
const BANK_ENTRIES: usize = 512;
const BANKS: usize = 12;

const FIXED: &[Fixed] = &[
    (0x100c, 0x100c, !0x2000_03f0, 0, "a convolution mode"),
    (0x1010, 0x1010, !0x3ff0, 0, "a kernel group count"),
    (0x1014, 0x1014, !0, 9, "a stride or dilation"),
    (0x1038, 0x1038, !0x3fff, 0x0101_0000, "a kernel larger than 1x1"),
    (0x1040, 0x1040, !0xff, 0, "operand reuse or FC_DATA_BANK"),
    (0x104c, 0x104c, !0, 0xb, "input conversion"),
    (0x1050, 0x105c, !0, 0x1_0000, "input conversion"),
    (0x1060, 0x1068, !0, 0, "zero skipping or padding"),
    (0x1074, 0x1074, !0, 0, "zero skipping"),
    (0x1078, 0x1078, !0, 0xf_000f, "a burst length"),
    (0x1100, 0x1104, !0, 0, "weight decompression"),
    (0x1140, 0x1180, !0, 0, "weight decompression or per-channel conversion"),
    (0x3010, 0x3010, !0x701, 0, "depthwise mode"),
];

pub struct Conv {
    input: Input,
    dpu: Dpu,
    width: usize,
    height: usize,
    channels: usize,
    kernels: usize,
    entries: usize,
    data_banks: usize,
    weight_banks: usize,
    features: u64,
    weights: u64,
    group_line_off: bool,
    // The strides are in atoms.
    line_stride: i64,
    surface_stride: i64,
}

impl Conv {
    /// Reads a register set. An error says why the core would hang, or what is not known about silicon.
    pub fn decode(r: &Registers, rdma: bool) -> Result<Self, String> {
        r.check_fixed(FIXED)?;
        let precision = r.bits(0x100c, 6, 4)?;
        let input = match (precision, r.bits(0x4010, 31, 29)?) {
            (2, _) => Input::Half,
            (0, _) => Input::Byte,
            (6, 1) => Input::Nibble,
            (from, to) => return Err(format!("precision {from} into precision {to} is not simulated")),
        };
        let conv = Self {
            input,
            dpu: Dpu::decode(r, rdma, Some(input.group()))?,
            width: r.bits(0x1020, 26, 16)?,
            height: r.bits(0x1020, 10, 0)?,
            channels: r.bits(0x1024, 15, 0)?,
            kernels: r.bits(0x1038, 13, 0)?,
            entries: r.bits(0x1044, 13, 0)?,
            data_banks: r.bits(0x1040, 3, 0)?,
            weight_banks: r.bits(0x1040, 7, 4)?,
            features: r.get(0x1070)?.into(),
            weights: r.get(0x1110)?.into(),
            group_line_off: r.bits(0x100c, 29, 29)? == 1,
            line_stride: r.bits(0x107c, 27, 0)? as i64,
            surface_stride: i64::from((r.get(0x1080)? << 4) as i32 >> 4),
        };
        conv.check_limits(r.bits(0x1010, 13, 4)?)?;
        conv.check_agreement(r, precision)?;
        Ok(conv)
    }

    fn row_bytes(&self) -> usize {
        self.channels * self.input.bits() / 8
    }

    fn check_limits(&self, grains: usize) -> Result<(), String> {
        let &Self { input, width, height, channels, kernels, data_banks, weight_banks, .. } = self;
        let rows = width * height;
        let broken = [
            (rows == 0 || channels == 0 || kernels == 0 || grains == 0, "a size is zero, or wrapped in its field"),
            (width > 1 && height > 1, "a plane with both sides above 1 is not established"),
            (channels % 32 != 0, "the channels are not whole runs of 32"),
            (kernels % input.group() != 0, "the kernels are not whole groups"),
            (kernels > if input == Input::Nibble { 8128 } else { 8192 }, "the DPU cannot count that many kernels"),
            (channels > if rows == 1 { 10752 } else { 8192 }, "that many channels are not established"),
            (self.dpu.stage.has_table() && channels == 32, "a table after 32 channels is reported to be wrong"),
            (height > 1022, "more than 1022 lines are not established"),
            (data_banks == 0 || weight_banks == 0 || data_banks + weight_banks > BANKS, "the bank split is impossible"),
            (self.entries != (width * self.row_bytes()).div_ceil(ENTRY), "DATA_ENTRIES is not the length of a line"),
            (input == Input::Nibble && self.group_line_off && height > 1, "int4 in row form is not established"),
            (input == Input::Byte && channels > 4096 && height >= 16 && grains != 30, "FEATURE_GRAINS must be 30"),
            (!(self.features | self.weights).is_multiple_of(16), "an address is not 16-byte aligned"),
        ];
        match broken.iter().find(|(is_broken, _)| *is_broken) {
            Some((_, why)) => Err(format!("{width}x{height} positions, {channels} channels, {kernels} kernels: {why}")),
            None => Ok(()),
        }
    }

    /// Each block has its own copy of the sizes. If they differ, one block waits for data that never comes.
    fn check_agreement(&self, r: &Registers, precision: usize) -> Result<(), String> {
        let &Self { width, height, channels, kernels, .. } = self;
        let real_channels = r.bits(0x1024, 29, 16)?;
        let short_count = self.input == Input::Byte && real_channels == (channels - 1) % 64;
        let copies = [
            (0x100c, 9, 7, precision),
            (0x1024, 29, 16, if short_count { real_channels } else { channels - 1 }),
            (0x1028, 31, 0, width),
            (0x102c, 31, 0, width * height),
            (0x1030, 31, 0, self.row_bytes() * kernels),
            (0x1034, 18, 0, self.row_bytes()),
            (0x1084, 31, 0, width << 16 | height),
            (0x1088, 15, 0, channels),
            (0x3010, 10, 8, precision),
            (0x3014, 31, 0, (height - 1) << 16 | (width - 1)),
            (0x3018, 15, 0, kernels - 1),
            (0x4010, 2, 0, precision),
            (0x4030, 12, 0, width - 1),
            (0x4034, 12, 0, height - 1),
            (0x4058, 12, 0, kernels - 1),
        ];
        r.check_copies(&copies)
    }

    pub fn execute(&self, state: &mut State, job: &Running) -> Result<Work, String> {
        let rows = self.width * self.height;
        let mut features = self.load_features(state, job)?;
        let capacity = self.data_banks * BANK_ENTRIES / self.entries;
        if self.height > capacity {
            state.complain(format!("{} data banks hold {capacity} of {} lines", self.data_banks, self.height));
            spoil(&mut features[capacity * self.width * self.row_bytes()..]);
        }
        // A kernel group takes 32 bytes a channel. int8 is seen to need a second bank sooner than that explains.
        let needed =
            self.channels.div_ceil(1024).max(1 + usize::from(self.input == Input::Byte && self.channels > 512));
        if self.weight_banks < needed {
            state.complain(format!("a kernel group needs {needed} weight banks and has {}", self.weight_banks));
            spoil(&mut features);
        }

        let (id, range) = state.resolve(job.window, "B", self.weights, self.row_bytes() * self.kernels)?;
        let weights = state.buffers[&id].device(range);
        if self.input == Input::Half && !(mac::all_finite(&features) && mac::all_finite(weights)) {
            return Err("an operand holds an fp16 NaN or infinity, whose handling is not established".into());
        }
        let sums = mac::multiply(self.input, &features, weights, self.channels);
        let bytes = (features.len() + weights.len()) as u64;
        let output = self.dpu.execute(state, job, Some(sums))?;
        let (macs, macs_per_cycle) = ((rows * self.channels * self.kernels) as u64, 32 * self.input.group() as u64);
        Ok(Work { macs, macs_per_cycle, bytes: bytes + output.bytes, ..output })
    }

    /// The CNA's gather: every position's channels, contiguous.
    fn load_features(&self, state: &mut State, job: &Running) -> Result<Vec<u8>, String> {
        let (width, surfaces) = (self.width as i64, self.row_bytes() / ATOM);
        let step = self.surface_stride + if self.group_line_off { width } else { 4 * width };
        if step < 0 {
            return Err("surfaces that run backwards are not established".into());
        }
        let start_of = |position: usize| {
            let (h, w) = (position as i64 / width, position as i64 % width);
            (w + if self.group_line_off { h * self.line_stride } else { h / 4 * self.line_stride + h % 4 * width })
                as usize
        };
        let positions = 0..self.width * self.height;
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

/// Makes operands wrong, and keeps fp16 ones finite. Which wrong values an overfull bank gives is not known.
fn spoil(bytes: &mut [u8]) {
    for (index, byte) in bytes.iter_mut().enumerate() {
        *byte ^= 0x80 | (index % 3) as u8;
    }
}
