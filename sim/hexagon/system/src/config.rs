//! What to simulate: the chip, the seed and the checks.

use std::path::PathBuf;
use std::time::Duration;

use crate::{Chip, Error, Hazard, Platform};

/// The size of VTCM is a multiple of this.
const VTCM_STEP: u32 = 64 << 10;

/// Settings of one [`Simulator`](crate::Simulator). Start from [`Config::new`] and assign fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// Chooses the instruction set, the qfloat rules and the timing table.
    pub chip: Chip,
    /// The firmware, driver and library around it.
    pub platform: Platform,
    /// Varies how threads interleave and when DMA and HMX work completes. One seed gives one result.
    pub seed: u64,
    /// Whether hazards are reported. What would stop a device stops the simulator either way.
    pub checks: bool,
    /// Hazards that are counted in [`Simulator::warnings`](crate::Simulator::warnings) and stop nothing.
    pub warn_only: Vec<Hazard>,
    /// VTCM of each NPU in bytes: a multiple of 64 KiB, up to 16 MiB.
    pub vtcm_bytes: u32,
    /// Hardware threads of each NPU, 1 to 16.
    pub hardware_threads: u32,
    /// 128-byte HVX units of each NPU, from 1 to the number of hardware threads.
    pub hvx_units: u32,
    /// HMX units of each NPU, 0 or 1.
    pub hmx_units: u32,
    /// NPUs, 1 to 4: the domains `cdsp`, `cdsp1` and so on.
    pub npus: u32,
    /// Bytes of shared buffers that one session can have mapped at once.
    pub map_budget: u64,
    /// Whether one DMA engine gets at most half of the bandwidth. That is an assumption: the full rate has only been
    /// measured with three engines or more.
    pub limit_dma_engine: bool,
    /// About one transfer in so many misses the TLB, which stalls its engine until that thread polls. With 0 none does.
    /// The default of 32 is an assumption, as no rate has been published.
    pub dma_miss_period: u32,
    /// Directories searched for DSP libraries, ahead of `DSP_LIBRARY_PATH` or `ADSP_LIBRARY_PATH`.
    pub search_path: Vec<PathBuf>,
    /// Whether each line of [`Simulator::log`](crate::Simulator::log) also goes to standard error.
    pub echo_log: bool,
    /// Whether each fault also goes to standard error.
    pub echo_faults: bool,
    /// Whether to keep a [profile](crate::Simulator::profile).
    pub profile: bool,
    /// The DSP runs inside the host's blocking calls. With this, it also runs once the host has made no call for that
    /// long, which a host that polls shared memory needs. Cycle counts can then depend on the host's pauses.
    pub run_unattended_after: Option<Duration>,
}

impl Config {
    /// That SoC as it is sold, with seed 0 and all checks on. The period of DMA's TLB misses and the limit on one engine's
    /// bandwidth are assumptions, as no figures are published.
    pub fn new(chip: Chip) -> Self {
        let soc = chip.soc();
        Config {
            chip,
            platform: soc.platform,
            seed: 0,
            checks: true,
            warn_only: Vec::new(),
            vtcm_bytes: soc.vtcm_bytes,
            hardware_threads: soc.hardware_threads,
            hvx_units: soc.hvx_units,
            hmx_units: 1,
            npus: 1,
            map_budget: soc.map_budget,
            limit_dma_engine: true,
            dma_miss_period: 32,
            search_path: Vec::new(),
            echo_log: false,
            echo_faults: false,
            profile: false,
            run_unattended_after: None,
        }
    }

    /// Checks that the sizes and counts are within what the simulator supports.
    pub(crate) fn validate(&self) -> Result<(), Error> {
        let limits = [
            ("vtcm_bytes", self.vtcm_bytes, VTCM_STEP, 16 << 20),
            ("hardware_threads", self.hardware_threads, 1, 16),
            ("hvx_units", self.hvx_units, 1, self.hardware_threads),
            ("hmx_units", self.hmx_units, 0, 1),
            ("npus", self.npus, 1, 4),
        ];
        for (name, value, least, most) in limits {
            if !(least..=most).contains(&value) {
                return Err(Error::Config(format!("{name} is {value}; it must be from {least} to {most}")));
            }
        }
        if !self.vtcm_bytes.is_multiple_of(VTCM_STEP) {
            return Err(Error::Config(format!(
                "vtcm_bytes is {}; it must be a multiple of {VTCM_STEP}",
                self.vtcm_bytes
            )));
        }
        Ok(())
    }
}
