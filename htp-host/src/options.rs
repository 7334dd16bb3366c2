//! The settings of a session.

use crate::Error;
use crate::variables::{self, Variable, parse_size, parse_switch};
use fastrpc_idl::batch::{MAX_IN_FLIGHT, MAX_OPS};
use hexagon_sdk_sys::dsp;
use std::ffi::OsString;
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// Which units may compute matrix products, or attention.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Engines {
    /// Whichever the planner expects to be faster.
    #[default]
    Fastest,
    /// HVX alone. A row's result then has the same bits whatever else is in its batch.
    Hvx,
    /// HMX wherever it can, even where it is slower.
    Hmx,
    /// None: every such op is refused.
    None,
}

/// The arithmetic in which HMX multiplies by quantised weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Weights rounded to 8 bits, or to 16 where they need it, by activations in 16. It is about as close to the exact result as
    /// ggml's CPU backend, and twice as fast as fp16.
    #[default]
    W8a16,
    /// Both in fp16. On a chip whose HMX lacks that, all weights get 16 bits.
    Fp16,
    /// For large batches, both in 8 bits after a Hadamard rotation. It is the quickest, and errs a few times as much as the CPU.
    W8a8,
}

impl Precision {
    /// Every precision, with its name in `GGML_HEXAGON_PRECISION`.
    pub const NAMED: [(&str, Self); 3] = [("w8a16", Self::W8a16), ("fp16", Self::Fp16), ("w8a8", Self::W8a8)];
}

/// How fast the DSP's core and bus run. The sessions of a process share the choice of the last to open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Clocks {
    /// Fixed at their highest.
    #[default]
    Highest,
    /// Fixed at the turbo corner.
    Turbo,
    /// Fixed at about three quarters of that.
    Balanced,
    /// Scaled by the firmware, which may also put the DSP to sleep.
    Scaled,
}

impl Clocks {
    /// The voltage corner, Qualcomm's word for a level of voltage and clock, that the DSP asks its firmware for. `DISABLE` asks
    /// for none, and leaves the choice to the firmware.
    pub(crate) fn corner(self) -> u8 {
        /// The nominal corner, `HAP_DCVS_VCORNER_NOM`.
        const NOMINAL: u8 = 4;
        match self {
            Self::Highest => dsp::HAP_DCVS_VCORNER_MAX,
            Self::Turbo => dsp::HAP_DCVS_VCORNER_TURBO,
            Self::Balanced => NOMINAL,
            Self::Scaled => dsp::HAP_DCVS_VCORNER_DISABLE,
        }
    }
}

/// How closely the DSP's work is recorded. With any recording, one batch is in flight at a time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Trace {
    /// Not at all.
    #[default]
    Off,
    /// The time of each task.
    Tasks,
    /// The time of each task, and what each thread did.
    Threads,
}

/// Settings for [`Session::open`](crate::Session::open). Start from the default and assign fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Where to look for `libggml-htp-vNN.so` before the driver's own search path.
    pub library_dirs: Vec<PathBuf>,
    /// The NPUs to run on, numbered from 0. Several share the rows of each op.
    pub npus: Vec<u32>,
    /// Whether the session gets a DSP process, and so an address space, of its own on each NPU. An NPU has three to give out.
    /// Sessions that do not ask share a fourth.
    pub own_process: bool,
    /// Most bytes of buffers to keep mapped on each NPU. Less is used if the DSP turns out to have less room.
    pub window_bytes: Option<u64>,
    /// Overrides the Hexagon version that the driver reports.
    pub arch: Option<u32>,
    /// Most HVX threads, or 0 for all.
    pub hvx_threads: u32,
    /// Whether to power HMX.
    pub hmx: bool,
    /// Whether to fetch quantised weights ahead of their ops.
    pub feed: bool,
    /// Whether batches go through a dspqueue where that works. Otherwise each is a plain FastRPC call.
    pub dspqueue: bool,
    /// How fast the DSP runs.
    pub clocks: Clocks,
    /// Most VTCM to claim, or 0 for all.
    pub vtcm_bytes: u32,
    /// The choice of unit for matrix products.
    pub engines: Engines,
    /// The choice of unit for attention.
    pub attention_engines: Engines,
    /// HMX's arithmetic for quantised weights.
    pub precision: Precision,
    /// Most ops in a batch. No more than 2048 are ever sent. Those that share values in VTCM count as one.
    pub batch_ops: usize,
    /// Most batches that are sent and not yet answered. No more than four ever are.
    pub batches_in_flight: usize,
    /// How long the DSP may show no progress before the session is given up. Half of it bounds a wait for other NPUs.
    pub timeout: Duration,
    /// What each [`Report`](crate::Report) lists.
    pub trace: Trace,
}

impl Default for Options {
    /// All of the first NPU, in the DSP process that sessions share. A limit of 0 on threads or VTCM means all, and `None`
    /// leaves the window and the version to the chip.
    fn default() -> Self {
        Self {
            library_dirs: Vec::new(),
            npus: vec![0],
            own_process: false,
            window_bytes: None,
            arch: None,
            hvx_threads: 0,
            hmx: true,
            feed: true,
            dspqueue: true,
            clocks: Clocks::default(),
            vtcm_bytes: 0,
            engines: Engines::default(),
            attention_engines: Engines::default(),
            precision: Precision::default(),
            batch_ops: MAX_OPS,
            batches_in_flight: MAX_IN_FLIGHT,
            timeout: DEFAULT_TIMEOUT,
            trace: Trace::default(),
        }
    }
}

impl Options {
    /// The defaults, overridden by the `GGML_HEXAGON_*` variables that `docs/hexagon.md` lists.
    pub fn from_env() -> Result<Self, Error> {
        Self::from_variables(variables::from_env)
    }

    fn from_variables(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self, Error> {
        let mut options = Self::default();
        // A path need not be text, and so has no row in the table.
        options.library_dirs.extend(lookup("LIBHTP_DIR").map(PathBuf::from));
        variables::apply(VARIABLES, &mut options, lookup)?;
        Ok(options)
    }
}

const VARIABLES: &[Variable<Options>] = &[
    Variable {
        name: "ARCH",
        expected: "a version such as 79 or v79",
        apply: |options, text| parse_arch(text).map(|arch| options.arch = Some(arch)),
    },
    Variable {
        name: "NHVX",
        expected: "a number of threads, or 0 for all",
        apply: |options, text| text.parse().ok().map(|threads| options.hvx_threads = threads),
    },
    Variable { name: "NHMX", expected: SWITCH, apply: |options, text| parse_switch(text).map(|on| options.hmx = on) },
    Variable { name: "FEED", expected: SWITCH, apply: |options, text| parse_switch(text).map(|on| options.feed = on) },
    Variable {
        name: "DSPQUEUE",
        expected: SWITCH,
        apply: |options, text| parse_switch(text).map(|on| options.dspqueue = on),
    },
    Variable {
        name: "VTCM_SIZE",
        expected: "a size such as 512K or 4M, under 4G",
        apply: |options, text| parse_size(text)?.try_into().ok().map(|bytes| options.vtcm_bytes = bytes),
    },
    Variable {
        name: "VMEM",
        expected: "a size such as 2G, or 0 for all that the DSP can map",
        apply: |options, text| {
            let bytes = parse_size(text)?;
            options.window_bytes = Some(if bytes == 0 { u64::MAX } else { bytes });
            Some(())
        },
    },
    Variable {
        name: "MM_SELECT",
        expected: ENGINES,
        apply: |options, text| parse_engines(text).map(|engines| options.engines = engines),
    },
    Variable {
        name: "FA_SELECT",
        expected: ENGINES,
        apply: |options, text| parse_engines(text).map(|engines| options.attention_engines = engines),
    },
    Variable {
        name: "PRECISION",
        expected: "w8a16, fp16 or w8a8",
        apply: |options, text| parse_precision(text).map(|precision| options.precision = precision),
    },
    Variable {
        name: "OPBATCH",
        expected: "a positive number",
        apply: |options, text| parse_positive(text).map(|ops| options.batch_ops = ops),
    },
    Variable {
        name: "OPQUEUE",
        expected: "a positive number",
        apply: |options, text| parse_positive(text).map(|batches| options.batches_in_flight = batches),
    },
    Variable {
        name: "POWER_MODE",
        expected: "burst, [sustained_]high_performance, [low_]balanced, [low_|high_]power_saver or default",
        apply: |options, text| parse_clocks(text).map(|clocks| options.clocks = clocks),
    },
    Variable {
        name: "PROFILE",
        expected: "0 to 3, or eight numbers of events",
        apply: |options, text| parse_trace(text).map(|trace| options.trace = trace),
    },
    Variable {
        name: "TIMEOUT",
        expected: "a positive number of seconds",
        apply: |options, text| parse_timeout(text).map(|timeout| options.timeout = timeout),
    },
];

const SWITCH: &str = "0 or 1";
const ENGINES: &str = "0 (CPU), 1 (HVX), 2 to 4 (the faster unit) or hmx";

fn parse_arch(text: &str) -> Option<u32> {
    text.strip_prefix('v').unwrap_or(text).parse().ok()
}

fn parse_positive(text: &str) -> Option<usize> {
    text.parse::<NonZero<usize>>().ok().map(NonZero::get)
}

fn parse_precision(text: &str) -> Option<Precision> {
    let (_, precision) = Precision::NAMED.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(text))?;
    Some(precision)
}

/// Reads a name of `GGML_HEXAGON_POWER_MODE`. Several names share each choice of clocks.
fn parse_clocks(text: &str) -> Option<Clocks> {
    match text {
        "burst" => Some(Clocks::Highest),
        "high_performance" | "sustained_high_performance" => Some(Clocks::Turbo),
        "balanced" | "low_balanced" => Some(Clocks::Balanced),
        "power_saver" | "low_power_saver" | "high_power_saver" | "default" => Some(Clocks::Scaled),
        _ => None,
    }
}

/// Reads `GGML_HEXAGON_PROFILE`, whose levels are those of llama.cpp's own backend. Level 2, or a list of events, asks for
/// hardware counters, and gets the tasks' times alone.
fn parse_trace(text: &str) -> Option<Trace> {
    /// llama.cpp's own backend takes a list of events, one for each of the DSP's hardware counters.
    const COUNTERS: usize = 8;
    match text {
        "0" => Some(Trace::Off),
        "1" => Some(Trace::Tasks),
        "3" => Some(Trace::Threads),
        _ if text == "2" || text.split(',').count() == COUNTERS => {
            log::warn!("GGML_HEXAGON_PROFILE asks for hardware counters, which this backend does not read");
            Some(Trace::Tasks)
        }
        _ => None,
    }
}

fn parse_timeout(text: &str) -> Option<Duration> {
    let seconds = text.parse().ok()?;
    Duration::try_from_secs_f64(seconds).ok().filter(|timeout| !timeout.is_zero())
}

/// Reads `GGML_HEXAGON_MM_SELECT` or `GGML_HEXAGON_FA_SELECT`. The levels from 2 to 4 all leave the choice to the planner, and
/// 0 has it refuse such ops, so that the CPU gets them.
fn parse_engines(text: &str) -> Option<Engines> {
    match text {
        "0" => Some(Engines::None),
        "1" => Some(Engines::Hvx),
        "2" | "3" | "4" => Some(Engines::Fastest),
        "hmx" => Some(Engines::Hmx),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Options, Error> {
        Options::from_variables(|asked| (asked == name).then(|| value.into()))
    }

    #[test]
    fn variables_take_their_documented_forms() {
        assert_eq!(with("ARCH", "v75").unwrap().arch, Some(75));
        assert_eq!(with("ARCH", "").unwrap().arch, None);
        assert_eq!(with("VTCM_SIZE", "2").unwrap().vtcm_bytes, 2 << 20);
        assert_eq!(with("VTCM_SIZE", "512K").unwrap().vtcm_bytes, 512 << 10);
        assert_eq!(with("MM_SELECT", " 1 ").unwrap().engines, Engines::Hvx);
        assert_eq!(with("TIMEOUT", "0.5").unwrap().timeout, Duration::from_millis(500));
        assert!(!with("NHMX", "0").unwrap().hmx);
    }

    #[test]
    fn a_malformed_value_is_named() {
        for &Variable { name, .. } in VARIABLES {
            for value in ["-1", "lots", "é", "1e999"] {
                let message = with(name, value).unwrap_err().to_string();
                assert!(message.contains(name) && message.contains(value), "{message}");
            }
        }
        assert!(with("VTCM_SIZE", "4G").is_err());
    }
}
