//! Hexagon NPUs and their simulator. Both get the embedded DSP libraries, and differ only in the FastRPC driver.

use super::{Args, Cost, Counters, Npu, Product, Tolerance};
use crate::plugins::{self, Plugins};
use anyhow::{Context, Result, ensure};
use ggml_backend::Registry;
use ggml_hexagon::{Devices, Htp, Profile};
use hexagon_sim::{Chip, Config, Simulator};
use htp_host::{DataType, Driver, Options, Precision, Trace};
use std::process::Command;
use std::sync::Arc;

/// Opens `htp`.
pub(super) fn open_device(_: &str, args: &Args) -> Result<Box<dyn Npu>> {
    Ok(Hexagon { htp: open(Driver::load()?, options(args)?, &Devices::from_env()?)?, simulator: None }.boxed(args))
}

/// Opens `sim:vNN`.
pub(super) fn open_simulator(name: &str, args: &Args) -> Result<Box<dyn Npu>> {
    Ok(Hexagon::simulated(config(name, args)?, options(args)?, &Devices::from_env()?)?.boxed(args))
}

/// Sees that a DSP answers, and starts nothing on it. The user names its version where the driver cannot.
fn probe() -> Result<()> {
    let driver = Driver::load()?;
    if Options::from_env()?.arch.is_none() {
        driver.arch()?;
    }
    Ok(())
}

/// The FastRPC driver of a target.
pub(crate) fn driver(name: &str, args: &Args) -> Result<Driver> {
    if name == "htp" { Ok(Driver::load()?) } else { driver_of(Arc::new(Simulator::new(config(name, args)?)?)) }
}

fn driver_of(simulator: Arc<Simulator>) -> Result<Driver> {
    // SAFETY: the simulator's symbols are those of `libcdsprpc`, and serve for as long as the closure holds it.
    Ok(unsafe { Driver::from_resolver(move |name| simulator.symbol(name)) }?)
}

/// The environment's settings, with the embedded DSP libraries.
pub(crate) fn options(args: &Args) -> Result<Options> {
    let mut options = Options::from_env()?;
    options.trace = if args.traced { Trace::Threads } else { options.trace };
    let chosen = Precision::NAMED.into_iter().find(|(name, _)| args.htp_precision.as_deref() == Some(name));
    options.precision = chosen.map_or(options.precision, |(_, precision)| precision);
    with_libraries(options)
}

/// Unpacks the embedded DSP libraries into the cache and names that directory, unless the options have one already.
fn with_libraries(mut options: Options) -> Result<Options> {
    // A directory that the user has named is not quietly passed over for ours.
    if options.library_dirs.is_empty() {
        options.library_dirs.push(htp_libs::unpack(&hexrock_cache::dir("dsp")?)?);
    }
    Ok(options)
}

/// The simulator's configuration for a target such as `sim:v79`, from the options and the environment.
fn config(name: &str, args: &Args) -> Result<Config> {
    let mut config = Config::new(name.trim_start_matches("sim:").parse()?);
    (config.seed, config.checks, config.profile) = (args.seed.unwrap_or(0), !args.no_checks, args.traced);
    config.platform = config.platform.with_variables()?;
    config.npus = Devices::from_env()?.npus();
    Ok(config)
}

/// Sets up a llama.cpp program's environment for the Hexagon target `name`: the plug-in, the DSP libraries, and the
/// simulator if it is one. For `htp` it sees that a DSP answers.
pub(super) fn equip(name: &str, args: &Args, plugins: &Plugins, command: &mut Command) -> Result<()> {
    let plugin = plugins.path(plugins::HEXAGON)?;
    // Only in an archive does the plug-in have the DSP libraries beside it.
    // Otherwise it is told the first directory of the options, which always have one.
    if !htp_libs::LIBRARIES.iter().all(|library| plugin.with_file_name(library.file_name).exists()) {
        command.env("GGML_HEXAGON_LIBHTP_DIR", &options(args)?.library_dirs[0]);
    }
    command.env("GGML_BACKEND_PATH", plugin).env(ggml_backend::REQUIRED_VARIABLE, ggml_hexagon::REGISTRY_NAME);
    command.envs(args.htp_precision.as_ref().map(|precision| ("GGML_HEXAGON_PRECISION", precision)));
    let Some(chip) = name.strip_prefix("sim:") else { return probe().context("cannot open the target htp") };
    let Config { seed, checks, npus, .. } = config(name, args)?;
    // On Windows the plug-in asks the driver's service before it searches, and so would never find the simulator.
    ensure!(
        !(cfg!(windows) && Driver::is_installed()),
        "this machine has Qualcomm's driver, which a program would take for {name}"
    );
    // Once it is loaded, the simulator answers to the driver's name.
    plugins.preload(plugins::HEXAGON_SIMULATOR, command)?;
    let numbers = [("SEED", seed), ("CHECKS", checks.into()), ("NPUS", npus.into())];
    command
        .env("HEXROCK_SIM", chip)
        .envs(numbers.map(|(name, value)| (format!("HEXROCK_SIM_{name}"), value.to_string())));
    Ok(())
}

/// Opens the ggml backend on `devices`, with the embedded DSP libraries unless the options name others.
pub(crate) fn open(driver: Driver, options: Options, devices: &Devices) -> Result<Htp> {
    crate::llama::start()?;
    ggml_backend::log_to_ggml(ggml_hexagon::LOG_PREFIX);
    Ok(Htp::open(driver, with_libraries(options)?, devices)?)
}

/// The mean KL divergence that `check` allows with 8-bit activations.
const W8A8_KL_LIMIT: f64 = 0.03;

/// An open Hexagon NPU.
pub struct Hexagon {
    htp: Htp,
    simulator: Option<Arc<Simulator>>,
}

impl Hexagon {
    /// Powers up a simulated chip and opens it.
    pub fn simulated(config: Config, options: Options, devices: &Devices) -> Result<Self> {
        let simulator = Arc::new(Simulator::new(config)?);
        let driver = driver_of(simulator.clone())?;
        // Several places are tried for the DSP library, so the last fault may not be the one that matters.
        let whole_log = || Some(simulator.log().join("\n  ")).filter(|log| !log.is_empty());
        let htp = open(driver, options, devices).map_err(|error| super::with_fault(error, whole_log()))?;
        Ok(Self { htp, simulator: Some(simulator) })
    }

    fn boxed(self, args: &Args) -> Box<dyn Npu> {
        if args.traced {
            self.htp.keep_profiles();
        }
        Box::new(self)
    }

    /// If it was opened for tracing, the graphs since the last call.
    pub fn take_profiles(&self) -> Vec<Profile> {
        self.htp.take_profiles()
    }

    /// From now on, graphs are compiled but not run.
    pub fn only_compile(&self) {
        self.htp.only_compile();
    }

    /// The printed forms of the graphs that were given to it since `only_compile`, or since the last call.
    pub fn take_programs(&self) -> Vec<String> {
        self.htp.take_programs()
    }

    /// The chip, if it is simulated.
    pub fn simulator(&self) -> Option<Arc<Simulator>> {
        self.simulator.clone()
    }
}

impl Npu for Hexagon {
    fn registry(&self) -> Registry {
        self.htp.registry()
    }

    /// Describes the first device's units. The devices' names are added only if there are several devices, or several NPUs
    /// in one.
    fn description(&self) -> String {
        let devices = self.htp.devices();
        let htp_host::Device { arch, npus, hvx_threads, hmx, integer_hmx, vtcm_bytes, .. } = devices[0].1;
        let names = Vec::from_iter(devices.iter().map(|device| device.0)).join(", ");
        let names = if devices.len() == 1 && npus == 1 { String::new() } else { format!(", as {names}") };
        let hmx = match (hmx, integer_hmx) {
            (true, _) => "HMX",
            (false, true) => "HMX for integers",
            (false, false) => "no HMX",
        };
        let vtcm = vtcm_bytes as f64 / f64::from(1 << 20);
        let checks = self.simulator.as_ref().map(|simulator| simulator.config().checks);
        let checks = checks.map_or("", |on| if on { "; hazard checks on" } else { "; hazard checks off" });
        format!("Hexagon v{arch} with {hvx_threads} HVX threads, {hmx} and {vtcm} MiB of VTCM{names}{checks}")
    }

    /// By default, a check is of full length on a device, and on one simulated v79 with one NPU.
    /// Only 8-bit activations have a limit of their own.
    fn tolerance(&self) -> Tolerance {
        let is_plain = matches!(self.htp.devices()[..], [(_, htp_host::Device { npus: 1, .. })]);
        let full_length =
            self.simulator.as_ref().is_none_or(|simulator| is_plain && simulator.config().chip == Chip::V79);
        let is_coarse = self.htp.devices()[0].1.precision == Precision::W8a8;
        Tolerance { full_length, coarse_kl_limit: is_coarse.then_some(W8A8_KL_LIMIT) }
    }

    /// All of the backend's totals, and on a simulator that one's counts too. The pattern has `..` only because `Totals` is
    /// `non_exhaustive`.
    fn counters(&self) -> Counters {
        let ggml_hexagon::Totals {
            batches,
            hmx_ops,
            repacked_bytes,
            fused_nodes,
            planned_graphs,
            all_reduces,
            device_copies,
            ..
        } = self.htp.totals();
        let host = [
            ("batches", batches),
            ("hmx_ops", hmx_ops),
            ("repacked_bytes", repacked_bytes),
            ("fused_nodes", fused_nodes),
            ("planned_graphs", planned_graphs),
            ("all_reduces", all_reduces),
            ("device_copies", device_copies),
        ];
        self.simulator.iter().flat_map(|simulator| simulator.stats().fields()).chain(host).collect()
    }

    /// Gives the modelled cost of a product, during which the counters gained `spent`. The roofline is the longer of fetching
    /// the weights by DMA and multiplying on HMX, each shared among the NPUs. It gives `None` on a real device, and for a type
    /// that the DSP lacks.
    fn cost(&self, product: Product, spent: &Counters) -> Option<Cost> {
        let rates = self.simulator.as_ref()?.rates();
        let cycles = spent["cycles"];
        let Product { ty, k, n, tokens } = product;
        // What the DSP must fetch: tiles, without the bytes that only serve to read a tensor back, or plain rows.
        let data_type = DataType::from_id(ty.0)?;
        let weight_bytes = match data_type.tiles() {
            // A tile has 32 rows.
            Some(format) => n.div_ceil(32) * (k / format.columns()) * format.bytes(),
            None => n * k * data_type.block_bytes(),
        };
        let npus = f64::from(self.htp.devices()[0].1.npus);
        // This and `multiplying` are in cycles.
        let streaming = weight_bytes as f64 / rates.dma_bytes_per_cycle / npus;
        // Integer HMX multiplies bytes, so an activation of 16 bits halves its rate. In w8a8 the roofline always has the full
        // rate, even for a product whose activations the planner has left at 16 bits.
        let activation_bytes = if self.htp.devices()[0].1.precision == Precision::W8a8 { 1.0 } else { 2.0 };
        let rate = if spent["hmx_integer_macs"] > 0 {
            rates.hmx_integer_macs_per_cycle / activation_bytes
        } else {
            rates.hmx_macs_per_cycle
        };
        let multiplying = (k * n) as f64 * tokens as f64 / rate / npus;
        Some(Cost {
            cycles,
            modelled_seconds: rates.seconds(cycles),
            // This figure counts 32 × 32 weights as a tile, whatever the type's own tiles are.
            packets_per_tile: Some(spent["packets"] as f64 / (k.div_ceil(32) * n.div_ceil(32)) as f64),
            roofline_share: streaming.max(multiplying) / cycles as f64,
            roofline_bound: if streaming >= multiplying { "DMA bandwidth" } else { "the HMX rate" },
        })
    }

    fn fault(&self) -> Option<String> {
        self.simulator.as_ref()?.last_fault()
    }
}
