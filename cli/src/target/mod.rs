//! Where the work runs: the CPU, an NPU, or an NPU's simulator.
//!
//! A family of NPUs is one module that implements [`Npu`], and its rows in [`NPUS`].

pub mod hexagon;
pub mod rknpu;

use crate::graph::{Backend, Difference};
use crate::llama;
use crate::placement::CpuWork;
use crate::plugins::Plugins;
use anyhow::{Context, Result, anyhow};
use clap::builder::PossibleValuesParser;
use ggml_backend::{Refusal, Registry, Tensor, Type};
use hexagon_sim::Chip;
use hexrock_base::say;
use serde::Serialize;
use serde_json::{Value, json};
use std::any::Any;
use std::collections::BTreeMap;
use std::fmt;
use std::process::Command;
use std::sync::LazyLock;

/// Opens the target of that name, or says why it is absent.
type Open = fn(name: &str, args: &Args) -> Result<Box<dyn Npu>>;

/// The names of simulators start with `sim:`. `auto` tries the others in this order.
static NPUS: LazyLock<Vec<(String, Open)>> = LazyLock::new(|| {
    let mut npus: Vec<(String, Open)> = vec![("htp".into(), hexagon::open_device), ("rknpu".into(), rknpu::open)];
    let versions = Chip::sold().filter_map(Chip::version_name);
    for name in versions.chain(Chip::sold().map(Chip::own_name)) {
        npus.push((format!("sim:{name}"), hexagon::open_simulator));
    }
    for name in ["sim:rk3588", "sim:rk3588-rocket", "sim:rk3576"] {
        npus.push((name.into(), rknpu::open));
    }
    npus
});

const FALLBACK: &str = "sim:v79";

/// The choice of a target on the command line.
#[derive(Clone, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Target")]
pub struct Args {
    /// Where to run. `auto` takes a real NPU if there is a driver for one, else sim:v79.
    #[arg(long, default_value = "auto", value_parser = PossibleValuesParser::new(names()))]
    pub target: String,
    /// The simulator's seed, which varies the order of threads and transfers [default: 0]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// Turn the simulator's hazard checks off.
    #[arg(long)]
    pub no_checks: bool,
    /// Hexagon: the arithmetic of HMX with quantised weights. fp16 is closer to exact, and slower [default: w8a16]
    #[arg(long, value_name = "TYPE", value_parser = PossibleValuesParser::new(htp_host::Precision::NAMED.map(|(name, _)| name)))]
    htp_precision: Option<String>,
    #[command(flatten)]
    rk3588: rknpu::Args,
    /// Whether a Hexagon NPU keeps the times of its work.
    #[arg(skip)]
    traced: bool,
}

fn names() -> impl Iterator<Item = &'static str> {
    ["auto", "cpu"].into_iter().chain(NPUS.iter().map(|(name, _)| name.as_str()))
}

/// The targets that are devices.
pub(crate) fn real_npus() -> impl Iterator<Item = &'static str> {
    NPUS.iter().map(|(name, _)| name.as_str()).filter(|name| !name.starts_with("sim:"))
}

/// Whether a target is a Rockchip NPU, real or simulated.
pub(crate) fn is_rockchip(name: &str) -> bool {
    name.trim_start_matches("sim:").starts_with("rk")
}

/// Chooses the target for `auto`: the first NPU whose driver this machine has, or else the `FALLBACK` simulator, which it
/// announces. An NPU is chosen even if it will fail to open, since a simulator in its place could be mistaken for it.
fn automatic() -> &'static str {
    let is_present =
        |name: &&str| if is_rockchip(name) { rknpu::is_present() } else { htp_host::Driver::is_installed() };
    real_npus().find(is_present).unwrap_or_else(|| {
        say(format_args!(
            "No NPU driver was found (`hexrock doctor` says more), so the target is the simulator {FALLBACK}"
        ));
        FALLBACK
    })
}

impl Args {
    /// The chosen target's name, with `auto` settled.
    pub(crate) fn resolved(&self) -> &str {
        if self.target == "auto" { automatic() } else { &self.target }
    }

    /// Sets up a llama.cpp program's environment for that target.
    pub(crate) fn equip(&self, name: &str, plugins: &Plugins, command: &mut Command) -> Result<()> {
        (if is_rockchip(name) { rknpu::equip } else { hexagon::equip })(name, self, plugins, command)
    }

    /// Opens the chosen target.
    pub fn open(&self) -> Result<Target> {
        match self.resolved() {
            "cpu" => Target::cpu(),
            name => self.open_npu(name),
        }
    }

    /// Opens the chosen target. Unless `--rk-placement` is given, a Rockchip NPU also takes work that it would leave to the
    /// CPU as quicker there.
    pub fn open_for_measuring(&self) -> Result<Target> {
        let mut args = self.clone();
        args.rk3588.rk_placement.get_or_insert(rknpu::Where::Npu);
        args.open()
    }

    /// Opens the chosen target as `open` does, and has a Hexagon NPU keep the times of its work.
    pub fn open_for_tracing(&self) -> Result<Target> {
        Self { traced: true, ..self.clone() }.open()
    }

    fn open_npu(&self, name: &str) -> Result<Target> {
        llama::start()?;
        let (name, open) = NPUS.iter().find(|(known, _)| known == name).context("unknown target")?;
        let npu = open(name, self).with_context(|| format!("cannot open the target {name}"))?;
        Ok(Target { name, npu: Some(npu) })
    }
}

/// What the backend and the simulator have counted, by name.
pub type Counters = BTreeMap<&'static str, u64>;

/// An open NPU or simulator.
pub trait Npu: Any {
    /// Its ggml devices, of which there is at least one.
    fn registry(&self) -> Registry;

    /// The chip and its units, for people.
    fn description(&self) -> String;

    /// What `hexrock check` asks of it.
    fn tolerance(&self) -> Tolerance {
        Tolerance::default()
    }

    /// The normalised mean squared error that `hexrock bench` allows a product in its precision.
    fn max_nmse(&self) -> f64 {
        Difference::MAX_NMSE
    }

    /// The totals so far.
    fn counters(&self) -> Counters;

    /// The modelled cost of a product that added `spent` to the counters; `None` for a device.
    fn cost(&self, product: Product, spent: &Counters) -> Option<Cost>;

    /// The modelled time of work that added `spent` to the counters, with the host's part and the CPU's ops, if it has a model of those.
    fn whole_seconds(&self, _spent: &Counters, _on_cpu: &[CpuWork]) -> Option<f64> {
        None
    }

    /// What stopped the simulator, if anything has.
    fn fault(&self) -> Option<String>;
}

/// What `hexrock check` must know of a target.
#[derive(Clone, Copy)]
pub struct Tolerance {
    /// For a precision that is coarser than the CPU's: its own limit on the mean KL divergence.
    pub coarse_kl_limit: Option<f64>,
    /// Whether a check is of full length unless the user says otherwise.
    pub full_length: bool,
}

impl Default for Tolerance {
    fn default() -> Self {
        Self { coarse_kl_limit: None, full_length: true }
    }
}

/// `n` rows of `k` weights, times `tokens` rows of F32 activations.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs)]
pub struct Product {
    pub ty: Type,
    pub k: usize,
    pub n: usize,
    pub tokens: usize,
}

/// What a simulator's timing model says of a product.
#[derive(Serialize)]
pub struct Cost {
    /// Cycles of the NPU's clock.
    pub cycles: u64,
    /// The time of those cycles.
    pub modelled_seconds: f64,
    /// Instruction packets of all threads, outside wait loops, for each 32 × 32 weights. Only a DSP has them.
    pub packets_per_tile: Option<f64>,
    /// The least time that the hardware's peak rates allow, over the modelled time.
    pub roofline_share: f64,
    /// The rate that sets that least time.
    pub roofline_bound: &'static str,
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { cycles, modelled_seconds, roofline_share, roofline_bound, .. } = self;
        writeln!(f, "modelled    {cycles} cycles, {:.1} µs", modelled_seconds * 1e6)?;
        writeln!(f, "roofline    {:.1}% of what {roofline_bound} allows (modelled)", roofline_share * 100.0)?;
        self.packets_per_tile.map_or(Ok(()), |packets| writeln!(f, "packets     {packets:.2} for each 32 × 32 tile"))
    }
}

/// An open target.
pub struct Target {
    name: &'static str,
    npu: Option<Box<dyn Npu>>,
}

impl Target {
    /// ggml's CPU backend alone.
    pub fn cpu() -> Result<Self> {
        llama::start()?;
        Ok(Self { name: "cpu", npu: None })
    }

    /// An NPU that was opened with settings that the command line does not offer.
    pub fn new(name: &'static str, npu: impl Npu + 'static) -> Self {
        Self { name, npu: Some(Box::new(npu)) }
    }

    /// Its name for `--target`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Whether it is an NPU, real or simulated.
    pub fn is_npu(&self) -> bool {
        self.npu.is_some()
    }

    /// Whether it is a simulator.
    pub fn is_simulated(&self) -> bool {
        self.name.starts_with("sim:")
    }

    /// Its NPU, if that is of this family.
    pub fn npu<T: Npu>(&self) -> Option<&T> {
        (self.npu.as_deref()? as &dyn Any).downcast_ref()
    }

    pub(crate) fn registry(&self) -> Option<Registry> {
        self.npu.as_ref().map(|npu| npu.registry())
    }

    /// Lets llama.cpp use it for every model loaded from now on.
    ///
    /// # Safety
    /// 1. No other thread may be using llama.cpp.
    pub unsafe fn register(&self) {
        if let Some(registry) = self.registry() {
            // SAFETY: the caller's promise.
            unsafe { registry.register() };
        }
    }

    /// Opens its first device, for graphs made by hand.
    pub fn backend(&self) -> Result<Backend> {
        // SAFETY: a registry's devices live as long as the process.
        self.registry().map_or_else(Backend::cpu, |registry| unsafe { Backend::open(registry.devices()[0]) })
    }

    /// Whether it can compute `node`, and if not, why.
    pub fn supports(&self, node: Tensor) -> Result<(), Refusal> {
        self.registry().map_or(Ok(()), |registry| registry.supports_op(node))
    }

    pub(crate) fn tolerance(&self) -> Tolerance {
        self.npu.as_ref().map(|npu| npu.tolerance()).unwrap_or_default()
    }

    pub(crate) fn max_nmse(&self) -> f64 {
        self.npu.as_ref().map_or(Difference::MAX_NMSE, |npu| npu.max_nmse())
    }

    /// The totals so far.
    pub fn counters(&self) -> Counters {
        self.npu.as_ref().map(|npu| npu.counters()).unwrap_or_default()
    }

    /// What the counters have gained since they stood at `before`.
    pub fn spent_since(&self, before: &Counters) -> Counters {
        self.counters().into_iter().map(|(name, now)| (name, now - before.get(name).unwrap_or(&0))).collect()
    }

    pub(crate) fn cost(&self, product: Product, before: &Counters) -> Option<Cost> {
        self.npu.as_ref()?.cost(product, &self.spent_since(before))
    }

    pub(crate) fn whole_seconds(&self, before: &Counters, on_cpu: &[CpuWork]) -> Option<f64> {
        self.npu.as_ref()?.whole_seconds(&self.spent_since(before), on_cpu)
    }

    /// Adds the simulator's account of a failure, if it has one.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        with_fault(error, self.npu.as_ref().and_then(|npu| npu.fault()))
    }

    /// The JSON fields that describe the target, with what its counters have gained since `before`. The two counters of memory
    /// are given in full, so that they include the model's load.
    pub(crate) fn report(&self, before: &Counters) -> Value {
        let mut before = before.clone();
        before.retain(|name, _| !["uploaded_bytes", "peak_bytes"].contains(name));
        json!({
            "target": self.name,
            "simulated": self.is_simulated(),
            "cpu_features": crate::cpu::features(),
            "counters": self.spent_since(&before),
        })
    }
}

fn with_fault(error: anyhow::Error, fault: Option<String>) -> anyhow::Error {
    match fault {
        Some(fault) => anyhow!("{error:#}; the simulator says: {fault}"),
        None => error,
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let of_cpu = || format!("ggml's CPU backend, with {}", crate::cpu::features().join(" "));
        let description = self.npu.as_ref().map_or_else(of_cpu, |npu| npu.description());
        write!(f, "target      {}: {}{description}", self.name, if self.is_simulated() { "simulated " } else { "" })
    }
}
