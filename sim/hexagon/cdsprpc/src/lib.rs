//! The Hexagon simulator as `libcdsprpc.so`, so that any FastRPC program runs on it.
//!
//! `HEXROCK_SIM*` variables choose the chip and the checks; `docs/simulator-usage.md` lists them.

use std::error::Error;
use std::ffi::c_int;
use std::sync::OnceLock;
use std::time::Duration;

use hexagon_sim::{Chip, Config, Simulator};
use hexagon_socs::{switch, variable};
use serde_json::{Map, Value, json};

/// How long the host may stay away before the DSP runs without it, unless a variable says otherwise.
const UNATTENDED_MS: u64 = 500;
/// How many functions of the profile are printed.
const HOTSPOTS: usize = 20;

/// `None` if the settings were refused.
static SIMULATOR: OnceLock<Option<Simulator>> = OnceLock::new();

unsafe extern "C" {
    safe fn atexit(function: extern "C" fn()) -> c_int;
}

/// The simulator's settings, from the environment. `variable` and `switch` read `HEXROCK_SIM` with the given suffix, so the
/// empty suffix is the variable that names the chip.
fn config_from_variables() -> Result<Config, Box<dyn Error>> {
    let mut config = Config::new(variable("")?.unwrap_or(Chip::V79));
    config.platform = config.platform.with_variables()?;
    config.seed = variable("_SEED")?.unwrap_or(0);
    config.checks = switch("_CHECKS", true)?;
    config.echo_log = switch("_LOG", false)?;
    config.limit_dma_engine = switch("_DMA_ENGINE_LIMIT", true)?;
    config.echo_faults = true;
    config.profile = switch("_PROFILE", false)?;
    for name in variable::<String>("_WARN")?.iter().flat_map(|names| names.split(',')) {
        config.warn_only.push(name.trim().parse().map_err(|error| format!("HEXROCK_SIM_WARN: {error}"))?);
    }
    let counts = [
        ("_VTCM_BYTES", &mut config.vtcm_bytes),
        ("_THREADS", &mut config.hardware_threads),
        ("_HVX", &mut config.hvx_units),
        ("_HMX", &mut config.hmx_units),
        ("_NPUS", &mut config.npus),
        ("_DMA_MISS_PERIOD", &mut config.dma_miss_period),
    ];
    for (suffix, count) in counts {
        *count = variable(suffix)?.unwrap_or(*count);
    }
    let unattended = variable("_UNATTENDED_MS")?.unwrap_or(UNATTENDED_MS);
    config.run_unattended_after = (unattended > 0).then(|| Duration::from_millis(unattended));
    config.map_budget = variable("_MAP_BYTES")?.unwrap_or(config.map_budget);
    Ok(config)
}

/// Makes the simulator, and arranges its report at exit. Each entry of `HEXROCK_SIM_INJECT`, such as `crash@40`, injects a
/// fault after that many calls of the library.
fn start() -> Result<Simulator, Box<dyn Error>> {
    let simulator = Simulator::new(config_from_variables()?)?;
    for entry in variable::<String>("_INJECT")?.iter().flat_map(|entries| entries.split(',')) {
        let parsed = entry.split_once('@').and_then(|(mishap, call)| Some((call.parse().ok()?, mishap.parse().ok()?)));
        let (call, mishap) = parsed.ok_or(format!("HEXROCK_SIM_INJECT has {entry:?}, not a form such as crash@40"))?;
        simulator.inject(call, mishap);
    }
    atexit(finish);
    Ok(simulator)
}

fn simulator() -> Option<&'static Simulator> {
    SIMULATOR.get_or_init(|| start().inspect_err(|why| eprintln!("hexagon-sim: {why}")).ok()).as_ref()
}

/// The statistics, as JSON.
fn report(simulator: &Simulator) -> String {
    let rates = simulator.rates();
    let mut report: Map<_, _> = simulator.stats().fields().into_iter().map(|(k, v)| (k.to_owned(), v.into())).collect();
    let warnings = simulator.warnings().into_iter();
    let warnings = warnings.map(|w| json!({ "check": w.hazard.name(), "count": w.count, "first": w.first }));
    let others = [
        ("chip", simulator.config().chip.name().into()),
        ("clock_mhz", ((rates.clock_hz / 1e6) as u64).into()),
        ("dma_bytes_per_cycle", rates.dma_bytes_per_cycle.into()),
        ("hmx_macs_per_cycle", rates.hmx_macs_per_cycle.into()),
        ("hmx_integer_macs_per_cycle", rates.hmx_integer_macs_per_cycle.into()),
        ("calibrated", rates.calibrated.into()),
        ("fault", simulator.last_fault().into()),
        ("warnings", warnings.collect()),
    ];
    report.extend(others.map(|(key, value)| (key.to_owned(), value)));
    Value::Object(report).to_string()
}

/// Runs at exit. It prints the warnings and the profile, and writes the statistics to the file that `HEXROCK_SIM_STATS`
/// names.
extern "C" fn finish() {
    let Some(simulator) = simulator() else { return };
    for warning in simulator.warnings() {
        eprintln!("hexagon-sim: warning, {} times: {}", warning.count, warning.first);
    }
    for hotspot in simulator.profile().iter().take(HOTSPOTS) {
        let hexagon_sim::Hotspot { packets, cycles, stalls, function, .. } = hotspot;
        eprintln!("hexagon-sim: {packets:>11} packets {cycles:>11} cycles {stalls:>11} stalled  {function}");
    }
    if let Some(path) = std::env::var_os("HEXROCK_SIM_STATS").filter(|path| !path.is_empty())
        && let Err(error) = std::fs::write(&path, report(simulator) + "\n")
    {
        eprintln!("hexagon-sim: cannot write {}: {error}", path.display());
    }
}

/// Writes the statistics so far as JSON, as `snprintf` would: gives the whole length, and cuts the text to fit with a NUL.
///
/// # Safety
///
/// 1. `buffer` is null, or valid for writes of `capacity` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hexrock_sim_stats(buffer: *mut u8, capacity: usize) -> usize {
    let text = simulator().map_or_else(|| "{}".to_owned(), report);
    if !buffer.is_null() && capacity > 0 {
        let len = text.len().min(capacity - 1);
        // SAFETY: obligation 1, and `len` is less than `capacity`.
        unsafe {
            buffer.copy_from(text.as_ptr(), len);
            buffer.add(len).write(0);
        }
    }
    text.len()
}

/// What a function gives when there is no simulator.
trait Refusal {
    const VALUE: Self;
}

impl Refusal for i32 {
    const VALUE: i32 = -1;
}

impl Refusal for *mut u8 {
    const VALUE: *mut u8 = std::ptr::null_mut();
}

impl Refusal for () {
    const VALUE: () = ();
}

/// Exports each entry point, which has the obligations of the simulator's function of its name.
macro_rules! export {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(clippy::unused_unit, reason = "every signature has a result")]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            type Function = unsafe extern "C" fn($($type),*) -> $result;
            match simulator().and_then(|simulator| simulator.symbol(stringify!($name))) {
                // SAFETY: the simulator's function was made from the same signature, and has the same contract.
                Some(address) => unsafe { std::mem::transmute::<std::ptr::NonNull<_>, Function>(address)($($argument),*) },
                None => Refusal::VALUE,
            }
        }
    )*};
}

hexagon_sim::entry_points!(export);
