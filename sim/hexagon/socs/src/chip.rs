//! The columns of the table, and how to find a row.

use std::fmt;
use std::str::FromStr;

use crate::{BadSetting, Chip, Platform, Timing};

/// What one SoC has.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Soc {
    /// Its name in prose, without "Snapdragon".
    pub title: &'static str,
    /// All that [`FromStr`] takes for it. The first is the one that is printed. One SoC of each version stands for that
    /// version, and so also has a name such as `v79`.
    pub names: &'static [&'static str],
    /// Whether `hexrock` offers it as a target, as it does every real product. The other rows are there for tests.
    pub is_sold: bool,
    /// The software that it is simulated with.
    pub platform: Platform,
    /// The Hexagon version, such as 79.
    pub version: u32,
    /// From v75 on this is an assumption: two more than the HVX units.
    pub hardware_threads: u32,
    /// How many threads can use HVX at once.
    pub hvx_units: u32,
    /// The size of VTCM.
    pub vtcm_bytes: u32,
    /// Whether HMX multiplies fp16 as well as integers.
    pub fp16_hmx: bool,
    /// Whether 2D DMA descriptors are those with 24-bit fields, or those with 16.
    pub wide_dma: bool,
    /// Whether a descriptor may ask to bypass the caches on a side that is in VTCM.
    pub dma_bypass_in_vtcm: bool,
    /// Functions of newer firmware that this lacks.
    pub missing_imports: &'static [&'static str],
    /// Whether the firmware takes a vote for HMX's own clock.
    pub hmx_clock_vote: bool,
    /// Whether the loader refuses a library without a CRC section.
    pub demands_crc: bool,
    /// Bytes of shared buffers that a session can map.
    pub map_budget: u64,
    /// What things cost.
    pub timing: Timing,
}

impl Chip {
    /// The SoCs that are real products.
    pub fn sold() -> impl Iterator<Item = Chip> {
        Chip::ALL.into_iter().filter(|chip| chip.soc().is_sold)
    }

    /// The architecture version, such as 79.
    pub fn version(self) -> u32 {
        self.soc().version
    }

    /// Whether its HMX multiplies fp16 as well as integers.
    pub fn has_fp16_hmx(self) -> bool {
        self.soc().fp16_hmx
    }

    /// The name that is printed. [`FromStr`] takes it, and also the SoC's own, such as `8-elite` for `v79`.
    pub fn name(self) -> &'static str {
        self.soc().names[0]
    }

    /// The name, such as `v79`, by which it stands for its version, if it does.
    pub fn version_name(self) -> Option<&'static str> {
        self.soc().names.iter().copied().find(|name| *name == format!("v{}", self.version()))
    }

    /// The name that is not its version's, such as `8-elite`.
    pub fn own_name(self) -> &'static str {
        self.soc().names.iter().copied().find(|&name| Some(name) != self.version_name()).unwrap_or(self.name())
    }
}

impl fmt::Display for Chip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Chip {
    type Err = BadSetting;

    fn from_str(name: &str) -> Result<Self, BadSetting> {
        let known = || Chip::ALL.map(|chip| chip.soc().names.join(", ")).join(", ");
        let found = Chip::ALL.into_iter().find(|chip| chip.soc().names.contains(&name));
        found.ok_or_else(|| BadSetting(format!("unknown chip {name:?}; choose one of {}", known())))
    }
}
