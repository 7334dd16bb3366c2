//! The PPU, which pools an fp16 cube that PPU_RDMA reads for it.

use crate::axis::{Axis, windows};
use crate::cost::Work;
use crate::dpu::ATOM;
use crate::fetch::Running;
use crate::offsets::rk3588::*;
use crate::registers::{Fixed, Registers, first_broken};
use crate::state::State;
use half::f16;

/// The channels in an atom.
const LANES: usize = ATOM / 2;
/// A cube with a shorter side is misread by the next pooling, unless the CPU has written it.
const LEAST_CHAINED_SIDE: usize = 4;

const FIXED: &[Fixed] = &[
    (PPU_OPERATION_MODE_CFG, PPU_OPERATION_MODE_CFG, !3, 0x10, "a pooling mode"),
    (PPU_PADDING_VALUE_2, PPU_PADDING_VALUE_2, !0, 0, "a wide pad value"),
    (PPU_DATA_FORMAT, PPU_DATA_FORMAT, 0xf, 2, "a pooling that is not fp16 from memory"),
    (PPU_MISC_CTRL, PPU_MISC_CTRL, !0, 3, "a burst length"),
    (PPU_RDMA_DATA_FORMAT, PPU_RDMA_DATA_FORMAT, !0, 2, "a pooling that is not fp16"),
];

enum Method {
    /// The PPU cannot divide, so it multiplies the sum by this.
    Average(f32),
    Max,
    Min,
}

pub struct Pool {
    x: Axis,
    y: Axis,
    surfaces: usize,
    method: Method,
    pad_value: f16,
    source: u64,
    destination: u64,
}

impl Pool {
    /// Reads a pooling from the registers, whose fields `bits` takes by their high and low bit. An error says why the core
    /// would hang, or what is not known about silicon.
    pub fn decode(r: &Registers) -> Result<Self, String> {
        r.check_fixed(FIXED)?;
        // The fields of the width come first, and those of the height after them.
        let axis = |index: u16| {
            let shift = 4 * u32::from(index);
            Ok::<_, String>(Axis {
                input: r.bits(PPU_IN_WIDTH + 4 * index, 12, 0)? + 1,
                output: r.bits(PPU_OUT_WIDTH + 4 * index, 12, 0)? + 1,
                kernel: r.bits(PPU_KERNEL_CFG, 2 * shift + 3, 2 * shift)? + 1,
                stride: r.bits(PPU_KERNEL_CFG, shift + 19, shift + 16)? + 1,
                dilation: 1,
                padding: r.bits(PPU_PADDING_CFG, shift + 2, shift)?,
            })
        };
        let x = axis(0)?;
        let y = axis(1)?;

        // Each is an fp16 of 2^16 over the kernel's side.
        let reciprocal = |offset| Ok::<_, String>(f16::from_bits(r.bits(offset, 15, 0)? as u16).to_f32() / 65536.0);
        let method = match r.bits(PPU_OPERATION_MODE_CFG, 1, 0)? {
            0 => Method::Average(reciprocal(PPU_RECIP_KERNEL_WIDTH)? * reciprocal(PPU_RECIP_KERNEL_HEIGHT)?),
            1 => Method::Max,
            2 => Method::Min,
            other => return Err(format!("pooling method {other} is not established")),
        };

        // The PPU and its reader each have a copy of the sizes.
        let last_channel = r.bits(PPU_IN_CHANNEL, 12, 0)?;
        r.check_copies(&[
            (PPU_OUT_CHANNEL, 12, 0, last_channel),
            (PPU_DST_SURF_STRIDE, 31, 0, ATOM * x.output * y.output),
            (PPU_DATA_FORMAT, 31, 4, x.output * y.output),
            (PPU_RDMA_IN_WIDTH, 12, 0, x.input - 1),
            (PPU_RDMA_IN_HEIGHT, 12, 0, y.input - 1),
            (PPU_RDMA_IN_CHANNEL, 12, 0, last_channel),
            (PPU_RDMA_SRC_LINE_STRIDE, 31, 0, ATOM * x.input),
            (PPU_RDMA_SRC_SURF_STRIDE, 31, 0, ATOM * x.input * y.input),
        ])?;
        let pool = Self {
            x,
            y,
            surfaces: last_channel / LANES + 1,
            method,
            pad_value: f16::from_bits(r.bits(PPU_PADDING_VALUE_1, 15, 0)? as u16),
            source: r.get(PPU_RDMA_SRC_BASE_ADDR)?.into(),
            destination: r.get(PPU_DST_BASE_ADDR)?.into(),
        };
        let overruns = |axis: Axis, after: usize| {
            (axis.output - 1) * axis.stride + axis.kernel > axis.padding + axis.input + after
        };
        let broken = first_broken(&[
            (overruns(x, r.bits(PPU_PADDING_CFG, 10, 8)?), "its last window lies beyond the padded width"),
            (overruns(y, r.bits(PPU_PADDING_CFG, 14, 12)?), "its last window lies beyond the padded height"),
            (matches!(pool.method, Method::Average(scale) if !scale.is_finite()), "a reciprocal is not finite"),
            (!(pool.source | pool.destination).is_multiple_of(ATOM as u64), "an address is not 16-byte aligned"),
        ]);
        broken.map_or(Ok(pool), |why| Err(format!("a pooling of {}x{} positions: {why}", x.input, y.input)))
    }

    /// Pools the values under one window. The PPU cannot divide, so for an average it multiplies the sum by a reciprocal.
    fn reduce(&self, window: impl Iterator<Item = f16>) -> f16 {
        let values = window.map(f16::to_f32);
        f16::from_f32(match self.method {
            Method::Average(scale) => values.sum::<f32>() * scale,
            Method::Max => values.fold(f32::NEG_INFINITY, f32::max),
            Method::Min => values.fold(f32::INFINITY, f32::min),
        })
    }

    /// Pools a cube of fp16 from memory to memory, and gives the counts from which its time is modelled. A surface has
    /// `LANES` channels of each position. An error is the reason why the core hangs.
    pub fn execute(&self, state: &mut State, job: &Running) -> Result<Work, String> {
        let &Self { x, y, surfaces, .. } = self;
        let [read, written] = [x.input * y.input, x.output * y.output].map(|positions| ATOM * surfaces * positions);
        let (from, source) = state.resolve(job.window, "the pooling's input", self.source, read)?;
        let (to, destination) = state.resolve(job.window, "the pooling's output", self.destination, written)?;
        if state.buffers[&from].holds_small_pooling {
            return Err("the PPU misreads a cube with a side under 4 that it has written itself".into());
        }
        let input: &[[u8; 2]] = state.buffers[&from].device(source).as_chunks().0;
        let windows = Vec::from_iter(windows(x, y));
        let mut output = Vec::with_capacity(written / 2);
        for surface in input.chunks(LANES * x.input * y.input) {
            for (window, lane) in windows.iter().flat_map(|window| (0..LANES).map(move |lane| (window, lane))) {
                let value = |tap: &Option<usize>| {
                    tap.map_or(self.pad_value, |at| f16::from_le_bytes(surface[LANES * at + lane]))
                };
                output.push(self.reduce(window.iter().map(value)).to_bits());
            }
        }
        let buffer = state.buffer(to);
        buffer.device_write(destination, |memory| memory.copy_from_slice(bytemuck::cast_slice(&output)));
        buffer.holds_small_pooling = x.output.min(y.output) < LEAST_CHAINED_SIDE;
        Ok(Work { macs: 0, macs_per_cycle: 1, bytes: (read + written) as u64, output_pitch: 0 })
    }
}
