//! Counters, and the rates that turn them into times and rooflines.

use std::ops::Sub;

use hexagon_socs::Timing;

/// Multiply-adds in a product of two 32 × 32 tiles.
const PRODUCT_MACS: f64 = 32.0 * 32.0 * 32.0;

macro_rules! stats {
    ($($(#[$doc:meta])* $field:ident,)*) => {
        /// Totals over all sessions since the simulator started. Subtract two snapshots to measure what lies between.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Stats {
            $($(#[$doc])* pub $field: u64,)*
        }

        impl Stats {
            /// Each counter with its name.
            pub fn fields(&self) -> Vec<(&'static str, u64)> {
                vec![$((stringify!($field), self.$field),)*]
            }
        }

        impl Sub for Stats {
            type Output = Stats;

            fn sub(self, earlier: Stats) -> Stats {
                Stats { $($field: self.$field.saturating_sub(earlier.$field),)* }
            }
        }
    };
}

stats! {
    /// Modelled core cycles in which a thread or a DMA engine was at work. Time asleep is left out, and so is
    /// `call_cycles`.
    cycles,
    /// Modelled cycles that calls and queue packets spent on their way between the host and an idle DSP.
    call_cycles,
    /// Remote calls and queue packets that the host sent.
    calls,
    /// Packets of all threads, without those of wait loops.
    packets,
    /// Packets executed in wait loops: short loops around `pause` or `dmpoll`.
    wait_packets,
    /// Bytes that DMA moved.
    dma_bytes,
    /// Descriptors that DMA completed.
    dma_transfers,
    /// Times that a TLB miss stalled a DMA engine.
    dma_misses,
    /// Multiply-adds of HVX instructions, counted by lane.
    hvx_macs,
    /// Multiply-adds of HMX instructions, padding included.
    hmx_macs,
    /// Those of them that are of bytes. An activation of 16 bits counts twice.
    hmx_integer_macs,
    /// Cycles for which HMX was multiplying or storing.
    hmx_busy_cycles,
    /// 128-byte lines that loads and `l2fetch` brought from DDR through the cache.
    cache_fills,
    /// Bytes of shared buffers that were put into an address space.
    mapped_bytes,
}

/// A chip's modelled peak rates.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rates {
    /// The core clock.
    pub clock_hz: f64,
    /// DMA bandwidth between DDR and VTCM.
    pub dma_bytes_per_cycle: f64,
    /// HMX multiply-adds in fp16.
    pub hmx_macs_per_cycle: f64,
    /// HMX multiply-adds of bytes, with `:deep` weights.
    pub hmx_integer_macs_per_cycle: f64,
    /// Whether the timing model has been compared with whole ops that were timed on this SoC.
    pub calibrated: bool,
}

impl Rates {
    /// The peak rates that follow from a chip's timing, which has HMX's as the cycles of one product of tiles.
    pub(crate) fn of(timing: &Timing) -> Rates {
        Rates {
            clock_hz: timing.clock_mhz as f64 * 1e6,
            dma_bytes_per_cycle: timing.dma_mb_per_s as f64 / timing.clock_mhz as f64,
            hmx_macs_per_cycle: PRODUCT_MACS / timing.hmx.fp16,
            hmx_integer_macs_per_cycle: PRODUCT_MACS / timing.hmx.integer_deep,
            calibrated: timing.calibrated,
        }
    }

    /// The modelled time of that many cycles.
    pub fn seconds(&self, cycles: u64) -> f64 {
        cycles as f64 / self.clock_hz
    }
}
