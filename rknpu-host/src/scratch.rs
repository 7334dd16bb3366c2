//! The buffers that a core's jobs are staged in. They are kept from call to call.

use crate::driver::{Buffer, Found, Space};
use crate::plan::{Demand, Slots};
use crate::regcmd::rk3576;
use crate::{Chip, Driver, Result};

/// The size of the buffers that every core has from the start, so that work can go on however full memory gets. Its
/// outputs have twice that.
pub const FLOOR_BYTES: usize = 512 << 10;

/// No buffer is smaller, which limits the number of sizes.
const LEAST_BYTES: usize = 64 << 10;

/// Buffers for one purpose, by rising size.
#[derive(Default)]
pub struct Pool {
    buffers: Vec<Buffer>,
    /// The bytes of the first that are in SRAM. It is then kept beside a larger one.
    pub on_chip: usize,
}

impl Pool {
    /// The smallest buffer that holds `len` bytes, which must have been reserved.
    pub fn get(&self, len: usize) -> &Buffer {
        self.buffers.iter().find(|buffer| buffer.len() >= len).expect("scratch is reserved before a plan runs")
    }

    /// Sees that this pool of scratch buffers has one for `len` bytes. `alloc` makes a buffer of so many bytes.
    ///
    /// The vendor's driver syncs ranges, so one buffer does for all sizes. That also keeps A at one address, which is the
    /// advice after reports of stale results. `rocket` syncs whole buffers, so it gets one for each power of two.
    fn reserve(&mut self, len: usize, driver: Driver, alloc: impl Fn(usize) -> Result<Buffer>) -> Result<()> {
        let size = len.next_power_of_two().max(LEAST_BYTES);
        let place = self.buffers.partition_point(|buffer| buffer.len() < size);
        let larger = self.buffers.get(place).map(Buffer::len);
        if len == 0 || larger.is_some_and(|found| found == size || driver != Driver::Rocket) {
            return Ok(());
        }
        match alloc(size) {
            Ok(buffer) if driver == Driver::Rocket => self.buffers.insert(place, buffer),
            // It replaces the smaller ones, but for one in SRAM.
            Ok(buffer) => _ = self.buffers.splice(usize::from(self.on_chip > 0).., [buffer]),
            // If memory is short, a larger buffer will do.
            Err(error) if error.is_no_room() && larger.is_some() => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

/// One core's buffers in one address space.
#[derive(Default)]
pub struct Scratch {
    /// One for each round whose rows the host has encoded, or is encoding.
    pub inputs: Vec<Pool>,
    /// Rounds alternate between these, so that the host works on one while the NPU has the other.
    pub programs: [Pool; 2],
    pub outputs: [Pool; 2],
    /// On the RK3576, what [`rk3576::fill_coefficients`] writes for its widest task.
    pub coefficients: Option<Buffer>,
}

impl Scratch {
    /// Allocates a core's first buffers, with two each for inputs, programs and outputs. The first input starts in SRAM if
    /// the driver has any.
    pub fn new(space: &dyn Space, core: usize, found: &Found) -> Result<Self> {
        // Weights have been measured to gain nothing from SRAM. It goes to A, which each panel reads again.
        let (input, on_chip) = space.alloc_on_chip(core, FLOOR_BYTES)?;
        let mut scratch =
            Self { inputs: vec![Pool { buffers: vec![input], on_chip }, Pool::default()], ..Self::default() };
        let alloc = |len| space.alloc(core, len);
        for pool in scratch.inputs[1..].iter_mut().chain(&mut scratch.programs) {
            pool.reserve(FLOOR_BYTES, found.driver, alloc)?;
        }
        for pool in &mut scratch.outputs {
            pool.reserve(2 * FLOOR_BYTES, found.driver, alloc)?;
        }
        // An RK3576 always reads a bias and a multiplier for each column. These leave the sums as they are.
        if found.chip == Chip::Rk3576 {
            let len = rk3576::coefficient_bytes(rk3576::MAX_COLUMNS);
            let buffer = scratch.coefficients.insert(alloc(len)?);
            // SAFETY: the buffer is new.
            rk3576::fill_coefficients(rk3576::MAX_COLUMNS, unsafe { buffer.bytes_mut(0..len) });
            buffer.flush(0..len)?;
        }
        Ok(scratch)
    }

    /// Makes room for `demand`, which a round makes of this core. Rounds take turns with the buffers, so `slots` says which input
    /// buffer this one has, and which of the two for programs and for outputs. `alloc` makes a buffer of so many bytes.
    /// `found` is the NPU with its driver, which decide how long a task's program is, and which sizes of buffer are kept.
    pub fn reserve(
        &mut self,
        alloc: impl Fn(usize) -> Result<Buffer> + Copy,
        found: &Found,
        slots: Slots,
        demand: Demand,
    ) -> Result<()> {
        self.inputs.resize_with(self.inputs.len().max(slots.input + 1), Pool::default);
        self.inputs[slots.input].reserve(demand.input, found.driver, alloc)?;
        self.programs[slots.parity].reserve(demand.tasks * found.dialect().stride(), found.driver, alloc)?;
        self.outputs[slots.parity].reserve(demand.output, found.driver, alloc)
    }

    pub fn bytes(&self) -> usize {
        let pools = self.inputs.iter().chain(&self.programs).chain(&self.outputs);
        pools.flat_map(|pool| &pool.buffers).chain(&self.coefficients).map(Buffer::len).sum()
    }
}
