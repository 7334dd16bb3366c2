//! The SoCs that can be simulated, a row for each. A row gives what differs from another, which it names last.
//!
//! Units and VTCM are as strongtz/cdsp_peak found them on devices, or else as the machines in `hw/hexagon/` of
//! qualcomm/qemu have them. Each timing value has its source beside it, and none is fitted. "Estimate" marks one for which
//! no public measurement was found. What a row inherits from the 8 Elite has been measured only there. The sources:
//!
//! - \[hvx\] Qualcomm's HVX programmer's reference manuals for V73 and V79.
//! - \[qemu\] qualcomm/qemu, `target/hexagon/cycle_estimates.h.inc`.
//! - \[peak\] strongtz/cdsp_peak, `results/` (each SoC here but the 8 Gen 1). Its clocks are cycles over wall time, at the highest vote.
//! - \[rate\] ggml-org/llama.cpp issue 18139 (v79).
//! - \[tile\] xwhzz/tilelang-hexagon, `docs/hexagon_hmx_int.md` and `examples/hexagon/lfm/OPTIMIZATION.md` (v79, v73).
//! - \[kokoro\] MansfieldPlumbing/Kokoro-Hexagon, `docs/` (v73).
//! - \[tman\] T-MAN, arXiv 2511.11248, table 2 (v75).
//! - \[forge\] LibreStatic/lightforge-hvx (v81).
//! - \[gemm\] onnxsim/onnxsim, `scripts/android/hmx_gemm/README.md` (v69: an 8+ Gen 1, at the turbo vote).
//! - \[q6a\] pingu_98/llamacpp_on_dragon_wing_q6a_guide on forgejo.devinemarsa.com (QCS6490).
//! - \[log\] one developer's public tuning log for a v81 laptop.

use crate::platform::GIB;
use crate::{HmxTiming, IssueTiming, Platform, Queues, Soc, Timing};

/// Each row is a variant of [`Chip`], the name by which other rows inherit from it, and its [`Soc`].
macro_rules! socs {
    ($($(#[$doc:meta])* $variant:ident as $constant:ident = $soc:expr;)*) => {
        /// A Snapdragon SoC. One that is named for a Hexagon version is that version's flagship phone.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Chip {
            $($(#[$doc])* $variant,)*
        }

        $(const $constant: Soc = $soc;)*

        impl Chip {
            /// Every SoC, in the order of the table.
            pub const ALL: [Chip; [$(Chip::$variant),*].len()] = [$(Chip::$variant),*];

            /// Its row.
            pub fn soc(self) -> &'static Soc {
                match self {
                    $(Chip::$variant => &$constant,)*
                }
            }
        }
    };
}

socs! {
    /// QCS6490, as on single-board computers: a v68 with two HVX units, 2 MiB of VTCM, and an HMX that is integer only.
    Qcs6490 as QCS6490 = Soc {
        title: "QCS6490",
        names: &["qcs6490", "v68"],
        platform: Platform { queues: Queues::Absent, ..Platform::LINUX },
        version: 68,
        hvx_units: 2,
        vtcm_bytes: 2 << 20,
        fp16_hmx: false,
        timing: Timing {
            clock_mhz: 1438,        // [peak]
            hvx_contention: 0,      // [peak]: two threads run twice as fast as one
            dma_mb_per_s: 12_700,   // estimate: the least that explains [q6a]'s 9.6 tokens a second with 1.32 GB of weights
            l1_lines: 128,          // [qemu], in its machine for this SoC: 16 KiB
            load_mb_per_s: 8_440,   // [peak]
            store_mb_per_s: 17_640, // [peak]
            // [peak]. The fp16 instructions take their time, though their results are wrong.
            hmx: HmxTiming { fp16: 32.75, integer: 8.2, integer_deep: 8.1, integer_store: 15, ..GEN_2.timing.hmx },
            ..GEN_2.timing
        },
        ..GEN_1
    };

    /// Snapdragon 8 Gen 1, a v69.
    Snapdragon8Gen1 as GEN_1 = Soc {
        title: "8 Gen 1",
        names: &["8gen1", "v69"],
        version: 69,
        dma_bypass_in_vtcm: false,
        timing: Timing {
            clock_mhz: 1400,      // [gemm]
            dma_mb_per_s: 22_000, // estimate: the rate at which [gemm] brings weights to VTCM with prefetched loads
            hmx: HmxTiming {
                fp16: 14.9,         // [gemm]: 3.07 million million multiply-adds a second
                integer: 3.25,      // [gemm]: 14.15 of them
                integer_deep: 2.67, // [gemm]: 17.2 of them
                ..GEN_2.timing.hmx
            },
            ..GEN_2.timing
        },
        ..GEN_2
    };

    /// Snapdragon 8 Gen 2.
    V73 as GEN_2 = Soc {
        title: "8 Gen 2",
        names: &["v73", "8gen2"],
        version: 73,
        hardware_threads: 6,
        hvx_units: 4,
        wide_dma: false,
        missing_imports: &["HAP_mmap2", "HAP_munmap2"],
        hmx_clock_vote: false,
        map_budget: 3000 << 20,
        // [peak] measured it as the QCS8550, which is the same die.
        timing: Timing {
            calibrated: false,
            clock_mhz: 1477,        // [peak]
            hvx_contention: 98,     // [kokoro]: four threads run 3.09 times as fast as one
            dma_mb_per_s: 50_000,   // estimate: three quarters of the DDR peak of 67 GB/s, as on the 8 Gen 3
            load_mb_per_s: 12_740,  // [peak]
            store_mb_per_s: 38_420, // [peak]
            hmx: HmxTiming {
                fp16: 11.4,        // [peak]
                integer: 3.3,      // [peak]
                integer_deep: 2.6, // [peak]
                fp16_store: 17,    // [tile], on another v73
                integer_store: 17, // [tile], on another v73: 11 to 17
                ..ELITE.timing.hmx
            },
            ..ELITE.timing
        },
        ..ELITE
    };

    /// A v73 whose HMX is integer only, as in 7 Gen 4. Float products run, and come out wrong. All else is the 8 Gen 2's.
    V73NoFp16Hmx as GEN_2_WITHOUT_FP16 = Soc {
        title: "8 Gen 2 without fp16 HMX",
        names: &["v73-no-fp16-hmx"],
        is_sold: false,
        fp16_hmx: false,
        ..GEN_2
    };

    /// Snapdragon 8s Gen 3: a v73 with half the VTCM, and an HMX that is integer only.
    Snapdragon8sGen3 as S_GEN_3 = Soc {
        title: "8s Gen 3",
        names: &["8s-gen3"],
        vtcm_bytes: 4 << 20,
        fp16_hmx: false,
        timing: Timing {
            clock_mhz: 1399,        // [peak]
            dma_mb_per_s: 53_170,   // estimate: the rate of its stores
            load_mb_per_s: 11_880,  // [peak]
            store_mb_per_s: 53_170, // [peak]
            // [peak]. The fp16 instructions take their time, though their results are wrong.
            hmx: HmxTiming { fp16: 9.1, integer: 4.1, integer_deep: 4.0, ..GEN_2.timing.hmx },
            ..GEN_2.timing
        },
        ..GEN_2
    };

    /// Snapdragon X Elite: a v73 in a laptop.
    XElite as X_ELITE = Soc {
        title: "X Elite",
        names: &["x-elite"],
        platform: Platform::LINUX,
        timing: Timing {
            clock_mhz: 1400,        // [peak]
            dma_mb_per_s: 50_110,   // estimate: the rate of its stores. Nothing shows that the DSP gets more of the 135 GB/s
            load_mb_per_s: 12_210,  // [peak]
            store_mb_per_s: 50_110, // [peak]
            hmx: HmxTiming { fp16: 9.25, integer: 3.3, integer_deep: 2.1, ..GEN_2.timing.hmx }, // [peak]
            ..GEN_2.timing
        },
        ..GEN_2
    };

    /// Snapdragon 8 Gen 3.
    V75 as GEN_3 = Soc {
        title: "8 Gen 3",
        names: &["v75", "8gen3"],
        version: 75,
        hardware_threads: 6,
        hvx_units: 4,
        timing: Timing {
            calibrated: false,
            clock_mhz: 1937,        // [peak]
            dma_mb_per_s: 59_500,   // [tman]: 59 to 60 GB/s
            load_mb_per_s: 13_840,  // [peak]
            store_mb_per_s: 42_490, // [peak]
            hmx: HmxTiming { fp16: 11.5, integer: 4.0, integer_deep: 2.5, ..GEN_2.timing.hmx }, // [peak]
            ..ELITE.timing
        },
        ..ELITE
    };

    /// Snapdragon 8 Elite.
    V79 as ELITE = Soc {
        title: "8 Elite",
        names: &["v79", "8-elite"],
        is_sold: true,
        platform: Platform::ANDROID,
        version: 79,
        hardware_threads: 8,
        hvx_units: 6,
        vtcm_bytes: 8 << 20,
        fp16_hmx: true,
        wide_dma: true,
        dma_bypass_in_vtcm: true,
        missing_imports: &[],
        hmx_clock_vote: true,
        demands_crc: false,
        map_budget: 3200 << 20,
        timing: Timing {
            calibrated: true,
            clock_mhz: 2110, // [peak]
            issue: IssueTiming {
                scalar_packet: 2,   // [hvx]: a thread issues every second cycle
                hvx_packet: 2,      // [hvx]
                hvx_stall: 2,       // [hvx]: one packet time
                taken_branch: 2,    // estimate: one packet time
                vector_extract: 30, // estimate
                gather: 32,         // estimate: 64 elements at two a cycle
            },
            hvx_contention: 0,  // [rate]: 2.05 cycles a packet with all threads at work
            hvx_in_place: 0.37, // [tile]: 15.9 million cycles against 11.6

            dma_mb_per_s: 57_700,         // [tile]: 53 to 58 GB/s, from three threads on
            dma_cached_share: 0.6,        // [tile]: 30 GB/s against 50
            dma_vtcm_bytes_per_cycle: 64, // estimate: half a vector each cycle
            dma_latency: 150,             // [tile]: about 150 cycles to submit and retire a transfer
            dma_gap: 24,                  // estimate: a descriptor comes from L2
            dma_engine_row: 25,           // [log]: 12 ns a row
            dma_shared_row: 12,           // [log]: rows of 576 bytes give 100 GB/s
            dma_poll: 21,                 // [qemu]

            l1_lines: 256,          // estimate: 32 KiB
            l2_lines: 8192,         // estimate: 1 MiB
            l1_miss: 20,            // estimate
            l2_vector: 2,           // estimate: one packet time
            scalar_miss: 250,       // estimate: 120 ns
            vector_miss: 54,        // [tman]: 5 GB/s, the low end for plain loads
            load_mb_per_s: 19_710,  // [peak]
            store_mb_per_s: 48_720, // [peak]
            prefetch_line: 9,       // [tman]: 26 to 32 GB/s with prefetch
            write_back: 9,          // estimate: the rate of prefetch_line
            flush_all: 8192,        // estimate: a cycle for each line
            scalar_vtcm: 30,        // estimate
            syncht: 125,            // [qemu]

            // All from one phone of [tile]'s, which alone separates multiplies from stores. [peak]'s has 9.3, 3.5 and 2.2.
            hmx: HmxTiming {
                fp16: 7.79,
                integer: 3.34,
                integer_deep: 2.07,
                fp16_store: 13,    // 8.00 a product with the store, over 64 products
                integer_store: 7,  // likewise; 5 to 7
                beside_dma: 0.135, // 9.7 cycles a product against 8.55
                beside_hvx: 0.146, // 9.8 against 8.55
            },

            call_us: 83,             // [forge]: the median call with the latency vote
            system_call: 100,        // estimate
            wake: 1000,              // estimate: a kernel entry and a context switch
            libm: 80,                // estimate: 40 packets
            copy_bytes_per_cycle: 4, // estimate: a 64-bit load and store in each packet
        },
    };

    /// Snapdragon 8 Elite Gen 5.
    V81 as ELITE_GEN_5 = Soc {
        title: "8 Elite Gen 5",
        names: &["v81", "8-elite-gen5"],
        // A 5.0 GB model loads on it. Its limit is unknown; this is the next power of two.
        platform: Platform { iova_bytes: 8 * GIB, ..Platform::ANDROID },
        version: 81,
        hardware_threads: 10,
        hvx_units: 8,
        demands_crc: true,
        // Its DMA rate is an estimate: the 8 Elite's, which has the same DDR peak of 84.8 GB/s.
        timing: Timing {
            calibrated: false,
            clock_mhz: 1708,        // [peak]
            load_mb_per_s: 23_150,  // [peak]
            store_mb_per_s: 41_160, // [peak]
            hmx: HmxTiming { fp16: 6.3, integer: 2.9, integer_deep: 1.4, ..ELITE.timing.hmx }, // [peak]
            ..ELITE.timing
        },
        ..ELITE
    };
}
