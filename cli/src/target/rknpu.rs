//! A Rockchip NPU and its simulator. They differ only in who answers the system calls.

use super::{Cost, Counters, Npu, Product, Tolerance};
use crate::graph::Difference;
use crate::placement::CpuWork;
use crate::plugins::{self, Plugins};
use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use ggml_backend::Registry;
use ggml_rknpu::{PRECISIONS, Placement, Rknpu, Settings, precision_name};
use rknpu_host::cost::Shape;
use rknpu_host::{Device, Error, Options, Precision};
use rknpu_sim::{Board, Config, Fault};
use std::process::Command;
use std::sync::Arc;

/// Rotated weights are normally distributed, and the best 16 even steps leave 1.15% of such values' power as error.
/// This is twice that, since a few results scatter around it.
const W4A8_MAX_NMSE: f64 = 0.023;
/// The mean KL divergences that `check` allows in int8 and in w4a8. `docs/rk3588.md` has what the default model reaches.
const INT8_KL_LIMIT: f64 = 0.03;
const W4A8_KL_LIMIT: f64 = 0.25;

/// With this set to 1, a simulated board does all but multiply.
const TIMING_ONLY_VARIABLE: &str = "HEXROCK_SIM_TIMING_ONLY";

/// The RK3588's flags. They override the `GGML_RKNPU_*` variables.
#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct Args {
    /// RK3588: the type of the weights on the NPU. w4a8 halves int8's memory, and loses much quality [default: fp16 if the chip has it and the model fits, else int8]
    #[arg(long, value_name = "TYPE", value_parser = PossibleValuesParser::new(PRECISIONS.map(|(name, _)| name)).map(precision))]
    rk_precision: Option<Precision>,
    /// RK3588: what the NPU takes beside prefill [default: auto; npu for check and bench]
    #[arg(long, value_name = "WHAT")]
    pub(super) rk_placement: Option<Where>,
}

fn precision(name: String) -> Precision {
    PRECISIONS.into_iter().find(|known| known.0 == name).expect("clap has checked it").1
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Where {
    /// What the cost model finds quicker there.
    Auto,
    /// Nothing.
    Prefill,
    /// All that it can compute, decode included.
    Npu,
}

/// A board that can be simulated.
struct Simulated {
    target: &'static str,
    config: fn() -> Config,
    /// The value of `RKNPU_SIM_DRIVER` that gives it to the preloaded simulator.
    preload_name: &'static str,
}

const BOARDS: [Simulated; 3] = [
    Simulated { target: "sim:rk3588", config: Config::vendor, preload_name: "rknpu" },
    Simulated { target: "sim:rk3588-rocket", config: Config::rocket, preload_name: "rocket" },
    Simulated { target: "sim:rk3576", config: Config::rk3576, preload_name: "rocket-rk3576" },
];

/// Opens `rknpu`, or one of the simulated `BOARDS`.
pub(super) fn open(name: &str, args: &super::Args) -> Result<Box<dyn Npu>> {
    Ok(Box::new(Rk3588::open(board(name)?, &settings(args)?)?))
}

/// The environment's settings, changed by the flags.
pub(crate) fn settings(args: &super::Args) -> rknpu_host::Result<Settings> {
    let mut settings = Settings::from_env()?;
    if args.rk3588.rk_precision.is_some() {
        settings.set_precision(args.rk3588.rk_precision);
    }
    settings.placement = args.rk3588.rk_placement.map_or(settings.placement, |choice| match choice {
        Where::Auto => Placement::Auto,
        Where::Prefill => Placement::Prefill,
        Where::Npu => Placement::Npu,
    });
    Ok(settings)
}

/// Whether the machine has an NPU, be it one that cannot be used.
pub(crate) fn is_present() -> bool {
    !matches!(Device::open(&Options::default()), Err(Error::NoDevice(_)))
}

/// Sees that the machine's own NPU opens.
fn probe() -> Result<()> {
    Ok(Device::open(&Options::default()).map(drop)?)
}

/// Sets up a llama.cpp program's environment for the Rockchip target `name`: the plug-in, the flags' settings, and the
/// simulator if it is one. For `rknpu` it sees that the NPU opens.
pub(super) fn equip(name: &str, args: &super::Args, plugins: &Plugins, command: &mut Command) -> Result<()> {
    ensure!(cfg!(unix), "other programs can use an RK3588 only on Linux and Android");
    let settings = settings(args)?;
    command.env("GGML_BACKEND_PATH", plugins.path(plugins::RKNPU)?);
    command.env(ggml_backend::REQUIRED_VARIABLE, ggml_rknpu::REGISTRY_NAME);
    // A precision is passed on only if the user has fixed it. Otherwise the plug-in chooses by the chip and the memory.
    command.envs(settings.keeps_precision.then(|| ("GGML_RKNPU_PRECISION", precision_name(settings.precision))));
    if let Some(choice) = args.rk3588.rk_placement.and_then(|choice| choice.to_possible_value()) {
        command.env("GGML_RKNPU_PLACEMENT", choice.get_name());
    }
    if name == "rknpu" {
        return probe().context("cannot open the target rknpu");
    }
    plugins.preload(plugins::RKNPU_SIMULATOR, command)?;
    command
        .envs(BOARDS.iter().filter(|board| board.target == name).map(|board| ("RKNPU_SIM_DRIVER", board.preload_name)));
    Ok(())
}

/// The simulated board that a target's name stands for, if it stands for one.
pub(crate) fn board(name: &str) -> rknpu_host::Result<Option<Arc<Board>>> {
    let config = BOARDS.iter().find(|board| board.target == name).map(|board| (board.config)().with_ram_from_env());
    Ok(config.transpose().map_err(Error::Invalid)?.map(|config| Arc::new(Board::new(config))))
}

/// Opens a simulated board's NPU, or without a board the machine's own.
pub(crate) fn device(board: Option<&Arc<Board>>, options: &Options) -> rknpu_host::Result<Device> {
    board.map_or_else(|| Device::open(options), |board| rknpu_on_sim::open(board, options))
}

fn is_timing_only() -> Result<bool> {
    let value = std::env::var_os(TIMING_ONLY_VARIABLE).unwrap_or_default();
    ensure!(value.is_empty() || value == "0" || value == "1", "{TIMING_ONLY_VARIABLE} is {value:?}; it must be 0 or 1");
    Ok(value == "1")
}

/// An open RK3588 or RK3576.
pub struct Rk3588 {
    backend: Rknpu,
    device: Device,
    board: Option<Arc<Board>>,
}

impl Rk3588 {
    /// Opens a simulated board's NPU, or without a board the machine's own.
    pub fn open(board: Option<Arc<Board>>, settings: &Settings) -> Result<Self> {
        crate::llama::start()?;
        let device = device(board.as_ref(), &settings.options)?;
        settings.check(device.info().chip)?;
        ggml_backend::log_to_ggml(ggml_rknpu::LOG_PREFIX);
        // The simulator may skip its arithmetic only from here on, since opening has tested each core with a known product.
        if let Some(board) = &board
            && is_timing_only()?
        {
            hexrock_base::say(format_args!(
                "warning: {TIMING_ONLY_VARIABLE} is set, so times are modelled as ever, but every result is noise"
            ));
            board.inject(Fault::NoArithmetic);
        }
        Ok(Self { backend: Rknpu::new(device.clone(), settings), device, board })
    }
}

impl Npu for Rk3588 {
    fn registry(&self) -> Registry {
        self.backend.registry()
    }

    fn description(&self) -> String {
        self.backend.description()
    }

    /// What `hexrock check` allows. int8 and w4a8 round more than the CPU does, so each has a fixed limit on the mean KL
    /// divergence. In fp16 the limit follows from the CPU's own error.
    ///
    /// `full_length` is true in all three, as it is the default. It lets a check go over 512 tokens of text, not 128, unless the
    /// user asks for another number or for shorter batches.
    fn tolerance(&self) -> Tolerance {
        let coarse = |limit| Tolerance { coarse_kl_limit: Some(limit), full_length: true };
        match self.backend.precision() {
            Precision::Fp16 => Tolerance::default(),
            Precision::Int8 => coarse(INT8_KL_LIMIT),
            Precision::Int4 => coarse(W4A8_KL_LIMIT),
        }
    }

    fn max_nmse(&self) -> f64 {
        if self.backend.precision() == Precision::Int4 { W4A8_MAX_NMSE } else { Difference::MAX_NMSE }
    }

    /// On a device, only the bytes that were uploaded. A simulated board adds its own counts and two modelled times:
    /// `cycles` is the NPU's part, and `call_nanoseconds` has the host's too.
    fn counters(&self) -> Counters {
        let simulated = self.board.iter().map(|board| board.stats()).flat_map(|stats| {
            [
                ("submits", stats.submits),
                ("tasks", stats.tasks.iter().sum()),
                ("macs", stats.macs),
                ("dma_bytes", stats.dma_bytes),
                ("allocations", stats.allocations),
                ("resets", stats.resets),
                ("domain_switches", stats.domain_switches),
                ("peak_bytes", stats.peak_bytes),
                ("call_nanoseconds", (self.device.modelled_cost().total * 1e9) as u64),
                ("cycles", (stats.seconds * f64::from(self.device.info().clock_hz)) as u64),
            ]
        });
        simulated.chain([("uploaded_bytes", self.backend.uploaded_bytes())]).collect()
    }

    /// Gives the modelled cost of a product, during which the counters gained `spent`. The roofline is the longer of streaming
    /// the weights and multiplying at the peak rate, in seconds. A real device counts no cycles, and gives `None`.
    fn cost(&self, Product { k, n, tokens, .. }: Product, spent: &Counters) -> Option<Cost> {
        let model = self.device.cost_model();
        let cycles = *spent.get("cycles")?;
        let modelled_seconds = cycles as f64 / f64::from(self.device.info().clock_hz);
        // In w4a8, a row of 8-bit activations is multiplied as two rows of int4.
        let halves = if self.backend.precision() == Precision::Int4 { 2.0 } else { 1.0 };
        let multiplying = Shape { m: tokens, k, n }.macs() / model.peak(self.backend.precision()) * halves;
        let streaming = self.backend.precision().bytes(k * n) as f64 / model.bandwidth();
        Some(Cost {
            cycles,
            modelled_seconds,
            packets_per_tile: None,
            roofline_share: streaming.max(multiplying) / modelled_seconds,
            roofline_bound: if streaming >= multiplying { "memory bandwidth" } else { "the multipliers' peak" },
        })
    }

    fn whole_seconds(&self, spent: &Counters, on_cpu: &[CpuWork]) -> Option<f64> {
        let model = self.device.cost_model();
        // The model of the CPU reads only a shape's multiply-adds, so any shape with that many will do.
        let of_cpu = on_cpu.iter().map(|work| model.cpu(Shape { m: 1, k: 1, n: work.macs as usize }, work.bytes));
        Some(*spent.get("call_nanoseconds")? as f64 / 1e9 + of_cpu.sum::<f64>())
    }

    fn fault(&self) -> Option<String> {
        self.board.as_ref()?.complaints().pop()
    }
}
