//! The parameters of the timing model. Their values, and the source of each, are in `table.rs`.

/// The rate of the DSP's timer, 19.2 MHz, in ticks for each 10 µs.
const TICKS_PER_10_US: u128 = 192;

/// What things cost on one SoC. Times are in core cycles, unless their names say otherwise.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// Whether the model has been compared with whole ops that were timed on this SoC.
    pub calibrated: bool,
    /// The core clock, at the highest vote.
    pub clock_mhz: u64,
    /// Packet issue and interlocks.
    pub issue: IssueTiming,
    /// How much each other busy HVX thread stretches a thread's issue time, in thousandths.
    pub hvx_contention: u64,
    /// How much longer a vector loop takes if it writes the part of VTCM that it reads, as a share of its time.
    pub hvx_in_place: f64,

    /// DDR bandwidth in MB/s, shared by the DMA engines of an NPU.
    pub dma_mb_per_s: u64,
    /// The share of that which is left for a transfer that does not bypass the caches.
    pub dma_cached_share: f64,
    /// Bandwidth of a transfer with both ends in VTCM.
    pub dma_vtcm_bytes_per_cycle: u64,
    /// From linking a descriptor on an idle engine to its first byte.
    pub dma_latency: u64,
    /// Between two queued descriptors of one engine.
    pub dma_gap: u64,
    /// The least time that one engine takes for a row.
    pub dma_engine_row: u64,
    /// The least time that a row holds the shared path to DDR.
    pub dma_shared_row: u64,
    /// `dmpoll` and `dmwait`.
    pub dma_poll: u64,

    /// Lines of 128 bytes in the L1 data cache.
    pub l1_lines: usize,
    /// The same in L2.
    pub l2_lines: usize,
    /// A scalar load that misses L1 and hits L2.
    pub l1_miss: u64,
    /// A vector load that hits L2.
    pub l2_vector: u64,
    /// A scalar load from DDR.
    pub scalar_miss: u64,
    /// A vector load from DDR; such loads overlap.
    pub vector_miss: u64,
    /// Bandwidth in MB/s of loads that miss, on the path behind L2 that all threads share.
    pub load_mb_per_s: u64,
    /// Likewise of stores to lines that are not cached.
    pub store_mb_per_s: u64,
    /// Each line of an `l2fetch`, on a path that all threads share.
    pub prefetch_line: u64,
    /// Writing one dirty line back.
    pub write_back: u64,
    /// Walking the whole cache, beside its write-backs.
    pub flush_all: u64,
    /// A scalar access to VTCM.
    pub scalar_vtcm: u64,
    /// The least that `syncht` takes.
    pub syncht: u64,

    /// The matrix unit.
    pub hmx: HmxTiming,

    /// From the host's call or queue write to the DSP, in microseconds.
    pub call_us: u64,
    /// A QuRT or HAP call.
    pub system_call: u64,
    /// From waking a thread to its first packet.
    pub wake: u64,
    /// A single-precision libm function; double precision takes three times as long.
    pub libm: u64,
    /// `memcpy` and its relatives.
    pub copy_bytes_per_cycle: u64,
}

/// What a thread's packets cost, apart from memory and devices.
#[derive(Clone, Copy, Debug)]
pub struct IssueTiming {
    /// A packet with no HVX instruction.
    pub scalar_packet: u32,
    /// A packet with one.
    pub hvx_packet: u32,
    /// Added when a packet needs a vector that the one before it wrote, and reads it early.
    pub hvx_stall: u32,
    /// Added for a taken jump, call or return.
    pub taken_branch: u32,
    /// Added for `vextract`.
    pub vector_extract: u32,
    /// Added for a gather or scatter.
    pub gather: u32,
}

/// What the matrix unit's work costs. A *product* is 32 × 32 × 32 multiply-adds.
#[derive(Clone, Copy, Debug)]
pub struct HmxTiming {
    /// A product in fp16.
    pub fp16: f64,
    /// A product of bytes, with weights of 32 columns.
    pub integer: f64,
    /// The same with `:deep` weights, of 64 columns.
    pub integer_deep: f64,
    /// Converting and storing a tile of fp16.
    pub fp16_store: u64,
    /// The same for a tile of bytes.
    pub integer_store: u64,
    /// How much longer a multiply takes while DMA runs at its full rate, as a share of its time.
    pub beside_dma: f64,
    /// The same while the thread that issued it runs vector code.
    pub beside_hvx: f64,
}

impl Timing {
    /// The cycles in so many microseconds.
    pub fn cycles(&self, microseconds: u64) -> u64 {
        microseconds.saturating_mul(self.clock_mhz)
    }

    /// The cycles that so many bytes take at a bandwidth.
    pub fn cycles_to_move(&self, bytes: u64, mb_per_s: u64) -> f64 {
        (bytes * self.clock_mhz) as f64 / mb_per_s as f64
    }

    /// The reading of the timer at that cycle.
    pub fn ticks(&self, cycles: u64) -> u64 {
        (u128::from(cycles) * TICKS_PER_10_US / u128::from(self.clock_mhz * 10)) as u64
    }
}
