//! `cargo xtask peer`: llama.cpp's C Hexagon backend on the simulator, beside ours. See `docs/peer.md`.

mod asm;
pub mod build;
mod chart;
mod divergence;
mod idl;
mod socs;
mod tables;

use crate::conformance::cases::Outcome;
use crate::plugin::{self, Plugin};
use crate::{conformance, ggml, shell, sources};
use anyhow::{Context, Result, ensure};
use build::Workshop;
use ggml_source::Tree;
use htp_linker::Arch;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use tables::Work;

/// The checks that the C backend is known to trip; `docs/peer.md` explains each. They warn, and all others stop it.
const KNOWN_HAZARDS: &str = "dma-in-flight,hmx-in-flight,hmx-state,hmx-value,qfloat-moved,scalar-vtcm";

/// Turns off the two costs that the simulator only assumes, so that no time and no ratio rests on them.
const MEASURED_ONLY: [(&str, &str); 2] = [("HEXROCK_SIM_DMA_ENGINE_LIMIT", "0"), ("HEXROCK_SIM_DMA_MISS_PERIOD", "0")];

/// What to run, and on which chip.
#[derive(clap::Args)]
pub struct Args {
    /// A llama.cpp or ggml tree, or one of the versions 1.1.1, 0.26.0, 0.11.1 and 0.9.5 [default: 1.1.1;
    /// for `published`, the nearest to what was timed]
    #[arg(long, value_name = "DIR", global = true)]
    ggml: Option<PathBuf>,
    /// The simulated Hexagon versions [default: v73,v79 for the comparison, else v79]
    #[arg(long, value_name = "vNN", value_delimiter = ',', global = true)]
    arch: Vec<Arch>,
    /// Draw the speed-ups in this SVG file: those of the models, or of each `--work`.
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Compare on this instead of the usual list: TYPE:K:N:TOKENS, or another work as in that list. May be repeated.
    #[arg(long)]
    work: Vec<Work>,
    /// In place of the comparison, print whole models' tokens a second on each simulated SoC, beside published figures.
    #[arg(long, conflicts_with_all = ["arch", "chart", "work"])]
    socs: bool,
    /// Keep the simulator's assumed costs: one DMA engine has half the bandwidth, and TLB misses stall it.
    #[arg(long, global = true)]
    assumptions: bool,
    #[command(subcommand)]
    task: Option<Task>,
}

#[derive(clap::Subcommand)]
enum Task {
    /// Set the C backend's modelled times beside those published for a v79 phone.
    Published {
        /// Only the four rows that a timing value may be fitted to.
        #[arg(long)]
        fitted: bool,
    },
    /// Run `test-backend-ops` on the C backend.
    Ops {
        /// The op to test.
        #[arg(short, long, default_value = "MUL_MAT")]
        op: String,
        /// Only the cases whose parameters match this regular expression.
        #[arg(short, long, default_value = "")]
        params: String,
    },
    /// Check that hexrock accepts every case of `test-backend-ops` that the C backend does.
    Support,
    /// Print how far each backend's predictions for a prompt of 512 tokens are from the exact ones.
    Divergence {
        /// A GGUF file. The default is the one that `hexrock run` has cached.
        #[arg(short, long)]
        model: Option<PathBuf>,
    },
    /// Generate text with the C backend.
    Generate {
        /// A GGUF file. The default is the one that `hexrock run` has cached.
        #[arg(short, long)]
        model: Option<PathBuf>,
        /// The text to continue.
        #[arg(short, long, default_value = "Once upon a time, there was a little")]
        prompt: String,
        /// How many tokens to add.
        #[arg(short = 'n', long, default_value_t = 16)]
        tokens: u16,
    },
}

/// Builds the C backend for one Hexagon version, and our simulated driver. It gives the backend's plug-in, with the
/// environment that runs it on the simulator. The hazards that it is known to have only warn, unless the user has chosen
/// others.
fn theirs(workshop: &Workshop, arch: Arch) -> Result<Plugin> {
    let driver_dir = shell::release_dir().join("plugins/simulator");
    plugin::build_libraries(&[("cdsprpc-sim", &driver_dir.join("libcdsprpc.so"))])?;
    let environment = vec![
        ("LD_LIBRARY_PATH", driver_dir.into()),
        ("HEXROCK_SIM", arch.to_string().into()),
        ("HEXROCK_SIM_WARN", std::env::var_os("HEXROCK_SIM_WARN").unwrap_or(KNOWN_HAZARDS.into())),
        ("DSP_LIBRARY_PATH", workshop.dsp_library(arch)?.with_file_name("").into()),
        // Mappings above 4 GiB need an SDK call that is not public.
        ("GGML_HEXAGON_DMA64", "0".into()),
        // Otherwise ggml starts a debugger when the simulator reports a fault.
        ("GGML_NO_BACKTRACE", "1".into()),
    ];
    Ok(Plugin { path: workshop.plugin()?, device: "HTP0".into(), environment })
}

/// One of the programs in `xtask/peer`, which take a plug-in as their first argument.
fn command(program: &Path, plugin: &Plugin) -> Command {
    let mut command = Command::new(program);
    command.envs(plugin.environment.clone()).arg(&plugin.path);
    command
}

/// Runs `cargo xtask peer`. Without a subcommand it compares the two backends' modelled times. What each subcommand needs is
/// fetched and built first, unless it is in the cache.
pub fn run(args: &Args) -> Result<()> {
    for tool in ["clang-22", "llvm-objcopy-22"] {
        ensure!(
            shell::is_installed(tool),
            "{tool} is not installed; on Debian and Ubuntu, install clang-22 and llvm-22"
        );
    }
    let tree = |default: &str| sources::tree(args.ggml.as_deref().unwrap_or(default.as_ref()));
    match &args.task {
        None if args.socs => {
            let tree = tree(sources::NEWEST)?;
            let workshop = Workshop { tree: &tree, ggml: &ggml::Build::libraries_of(&tree)? };
            // Any SoC's name would do here. Unlike a version's, it has all the DSP libraries built.
            socs::print(&workshop.measure()?, &args.for_timing(Plugin::for_target("sim:x-elite")?))
        }
        None => compare(args, &tree(sources::NEWEST)?),
        Some(Task::Published { fitted }) => {
            ensure!(args.arch.iter().all(|&arch| arch == Arch::V79), "times are published for v79 only");
            tables::published(*fitted, |version| {
                let tree = tree(version)?;
                let workshop = Workshop { tree: &tree, ggml: &ggml::Build::libraries_of(&tree)? };
                Ok((workshop.measure()?, args.for_timing(theirs(&workshop, Arch::V79)?), tree.version))
            })
        }
        Some(Task::Ops { op, params }) => {
            let tree = tree(sources::NEWEST)?;
            let workshop = Workshop { tree: &tree, ggml: &ggml::Build::of(&tree)? };
            args.on_each_arch(&workshop, &[Arch::V79], |_, theirs| {
                let mut command = workshop.ggml.test_backend_ops(&theirs.path);
                tables::ops(command.envs(theirs.environment).args(["-b", &theirs.device, "-o", op, "-p", params]))
            })
        }
        Some(Task::Support) => {
            let tree = tree(sources::NEWEST)?;
            let workshop = Workshop { tree: &tree, ggml: &ggml::Build::of(&tree)? };
            args.on_each_arch(&workshop, &[Arch::V73, Arch::V79], |arch, theirs| {
                let ours = conformance::support(workshop.ggml, &Plugin::for_target(&format!("sim:{arch}"))?, None)?;
                let declined = Vec::from_iter(ours.iter().filter(|case| case.outcome == Outcome::Declined));

                // Asked about every op, the C backend's run ends early. Only those of which we decline a case matter.
                let ops = Vec::from_iter(BTreeSet::from_iter(declined.iter().map(|case| case.op()))).join(",");
                let theirs = conformance::support(workshop.ggml, &theirs, Some(&ops))?;
                let accepted = theirs.iter().filter(|case| case.outcome == Outcome::Passed);
                let accepted = BTreeSet::from_iter(accepted.map(|case| case.name.as_str()));
                println!("hexrock declines {} of {} cases, of these ops: {ops}.\n", declined.len(), ours.len());
                ensure!(!accepted.is_empty(), "the C backend accepts no case of those ops");

                let names = declined.iter().map(|case| case.name.as_str());
                let lacking = Vec::from_iter(names.filter(|name| accepted.contains(name)));
                ensure!(lacking.is_empty(), "only the C backend accepts:\n{}", lacking.join("\n"));
                Ok(())
            })
        }
        Some(Task::Divergence { model }) => {
            let model = model_or_default(model.as_deref())?;
            let tree = tree(sources::NEWEST)?;
            let workshop = Workshop { tree: &tree, ggml: &ggml::Build::libraries_of(&tree)? };
            args.on_each_arch(&workshop, &[Arch::V79], |arch, theirs| {
                let ours = Plugin::for_target(&format!("sim:{arch}"))?;
                divergence::compare(&workshop.on_llama("divergence")?, &model, &ours, &theirs)
            })
        }
        Some(Task::Generate { model, prompt, tokens }) => {
            let model = &model_or_default(model.as_deref())?;
            let tree = tree(sources::NEWEST)?;
            let workshop = Workshop { tree: &tree, ggml: &ggml::Build::libraries_of(&tree)? };
            args.on_each_arch(&workshop, &[Arch::V79], |_, theirs| {
                let mut command = command(&workshop.on_llama("generate")?, &theirs);
                print!("{prompt}");
                std::io::Write::flush(&mut std::io::stdout())?;
                shell::run(command.arg(model).arg(prompt).arg(tokens.to_string()))
            })
        }
    }
}

fn model_or_default(model: Option<&Path>) -> Result<PathBuf> {
    let default = hexrock_cache::root()?.join("models/smollm2-135m-instruct-q4_0.gguf");
    let model = model.map_or(default, Path::to_owned);
    ensure!(model.is_file(), "there is no {}; `hexrock run` fetches the default model", model.display());
    Ok(model)
}

/// Prints a table of our modelled times beside the C backend's for each Hexagon version, and with `--chart` draws the
/// speed-ups.
fn compare(args: &Args, tree: &Tree) -> Result<()> {
    let workshop = Workshop { tree, ggml: &ggml::Build::libraries_of(tree)? };
    let mut series = Vec::new();
    args.on_each_arch(&workshop, &[Arch::V73, Arch::V79], |arch, theirs| {
        let [ours, theirs] = [Plugin::for_target(&format!("sim:{arch}"))?, theirs].map(|side| args.for_timing(side));
        let mut speed_ups = tables::compare(&workshop.measure()?, &ours, &theirs, &args.work)?;
        // Unless the user has chosen the workloads, the chart has only the models. All of the default list would not fit a
        // screen.
        speed_ups.retain(|(work, _)| !args.work.is_empty() || tables::is_model(work));
        series.push((arch, speed_ups));
        Ok(())
    })?;
    args.chart.iter().try_for_each(|path| {
        std::fs::write(path, chart::draw(&series)).with_context(|| format!("cannot write {}", path.display()))
    })
}

impl Args {
    /// Calls `run` with each Hexagon version of `--arch`, or else of `defaults`, and with the C backend as built for it. A
    /// heading is printed before each.
    fn on_each_arch(
        &self,
        workshop: &Workshop,
        defaults: &[Arch],
        mut run: impl FnMut(Arch, Plugin) -> Result<()>,
    ) -> Result<()> {
        for &arch in if self.arch.is_empty() { defaults } else { &self.arch } {
            let theirs = theirs(workshop, arch)?;
            println!("The C backend of ggml {}, built with clang 22, on a simulated {arch}.\n", workshop.tree.version);
            run(arch, theirs)?;
        }
        Ok(())
    }

    /// Turns off the costs that the simulator only assumes, unless `--assumptions` keeps them.
    fn for_timing(&self, mut plugin: Plugin) -> Plugin {
        if !self.assumptions {
            plugin.environment.extend(MEASURED_ONLY.map(|(name, value)| (name, value.into())));
        }
        plugin
    }
}
