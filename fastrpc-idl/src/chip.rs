//! What each Hexagon version can do. Host and DSP code ask this table, and never test a version number.
//!
//! What differs between chips of one version (threads, VTCM, whether HMX has fp16) is found when a session starts.

/// One Hexagon version, for which there is a DSP library.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Chip {
    /// Such as 79.
    pub version: u32,
    /// Whether 2D DMA descriptors have 24-bit widths and strides. Otherwise they have 16.
    pub wide_dma: bool,
    /// Whether a descriptor may ask to bypass the caches on a side that is in VTCM. Otherwise that faults.
    pub dma_bypass_in_vtcm: bool,
    /// Whether HVX converts between floats and integers.
    pub float_conversions: bool,
    /// Whether HVX gives the high halves of the products of unsigned halfwords in one instruction.
    pub high_products: bool,
    /// Whether HMX multiplies its fp16 sums by a factor in the bias set.
    pub hmx_float_scale: bool,
    /// The most tiles that one HMX instruction can be trusted with.
    pub hmx_run_tiles: u32,
    /// No operand of HMX may straddle a multiple of this.
    pub hmx_page_bytes: u32,
    /// Whether all of VTCM can be had as one page. Otherwise the pages have at least [`hmx_page_bytes`](Self::hmx_page_bytes).
    pub vtcm_is_one_page: bool,
    /// Whether a qfloat has hidden bits. With them, results round as IEEE's do and carry infinities and NaNs, but a
    /// qfloat that is copied or spilled changes its value.
    pub extended_qfloat: bool,
    /// Whether the firmware has `HAP_mmap2`.
    pub mmap2: bool,
    /// Whether the firmware takes a vote for HMX's own clock.
    pub hmx_clock_vote: bool,
    /// Whether HMX can convert sums and store them in separate instructions. Devices have given exact bytes that way.
    pub hmx_converts: bool,
    /// Bytes of shared buffers that a process can map. It is what llama.cpp's own backend finds room for on phones.
    pub window_bytes: u64,
    /// What the planner expects things to cost.
    pub costs: Costs,
}

/// Rates in core cycles, from measurements on phones; `docs/simulator.md` has the sources. They only rank the ways to
/// run an op, so an error costs speed and never a result.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Costs {
    /// Bytes that all DMA engines together move in a cycle.
    pub dma_bytes: f32,
    /// Cycles for HMX to multiply two fp16 tiles.
    pub hmx_tile: f32,
    /// The same for 16-bit integers by bytes.
    pub hmx_integer_tile: f32,
    /// Cycles for a packet while all HVX threads are busy.
    pub packet: f32,
}

const V68: Chip = Chip {
    version: 68,
    wide_dma: false,
    dma_bypass_in_vtcm: false,
    float_conversions: false,
    high_products: false,
    hmx_float_scale: false,
    hmx_run_tiles: 8,
    hmx_page_bytes: 256 << 10,
    vtcm_is_one_page: false,
    extended_qfloat: false,
    mmap2: false,
    hmx_clock_vote: false,
    hmx_converts: false,
    window_bytes: 3000 << 20,
    costs: Costs { dma_bytes: 8.8, hmx_tile: 16.9, hmx_integer_tile: 16.2, packet: 2.0 },
};

const V69: Chip = Chip {
    version: 69,
    high_products: true,
    costs: Costs { dma_bytes: 15.7, hmx_tile: 14.9, hmx_integer_tile: 10.7, packet: 2.6 },
    ..V68
};

const V73: Chip = Chip {
    version: 73,
    dma_bypass_in_vtcm: true,
    float_conversions: true,
    hmx_float_scale: true,
    hmx_converts: true,
    hmx_run_tiles: 32,
    hmx_page_bytes: 4 << 20,
    vtcm_is_one_page: true,
    costs: Costs { dma_bytes: 34.0, hmx_tile: 11.4, hmx_integer_tile: 5.2, packet: 2.6 },
    ..V69
};

const V75: Chip = Chip {
    version: 75,
    wide_dma: true,
    mmap2: true,
    hmx_clock_vote: true,
    window_bytes: 3200 << 20,
    costs: Costs { dma_bytes: 31.0, hmx_tile: 11.5, hmx_integer_tile: 5.0, packet: 2.0 },
    ..V73
};

const V79: Chip = Chip {
    version: 79,
    extended_qfloat: true,
    costs: Costs { dma_bytes: 27.0, hmx_tile: 7.8, hmx_integer_tile: 4.14, packet: 2.0 },
    ..V75
};

const V81: Chip =
    Chip { version: 81, costs: Costs { dma_bytes: 34.0, hmx_tile: 6.3, hmx_integer_tile: 2.8, packet: 2.0 }, ..V79 };

impl Chip {
    /// Every row, oldest first.
    pub const ALL: [Self; 6] = [V68, V69, V73, V75, V79, V81];

    /// Versions that have no row, and are known to lack nothing of the one before them. The compiler ends at v81.
    const SUCCESSORS: [u32; 1] = [85];

    /// Whether a version has a row, or is known to run the library of one.
    pub fn is_known(version: u32) -> bool {
        Self::SUCCESSORS.contains(&version) || Self::ALL.iter().any(|chip| chip.version == version)
    }

    /// The newest of the known chips whose library runs on a chip of that version, or `None` if the chip is too old for any.
    pub const fn for_version(version: u32) -> Option<Self> {
        let mut index = Self::ALL.len();
        while index > 0 {
            index -= 1;
            if Self::ALL[index].version <= version {
                return Some(Self::ALL[index]);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::Chip;

    #[test]
    fn a_chip_gets_the_newest_library_that_it_can_run() {
        let library = |version| Chip::for_version(version).map(|chip| chip.version);
        assert_eq!([66, 68, 71, 77, 79, 85].map(library), [None, Some(68), Some(69), Some(75), Some(79), Some(81)]);
        assert_eq!([66, 68, 77, 85, 87].map(Chip::is_known), [false, true, false, true, false]);
        assert!(Chip::ALL.is_sorted_by_key(|chip| chip.version));
    }
}
