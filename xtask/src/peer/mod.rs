//! `cargo xtask peer`: llama.cpp's C Hexagon backend on the simulator, beside ours. See `docs/peer.md`.

mod asm;
pub mod build;
mod chart;
mod idl;
mod tables;

use crate::plugin::{self, Plugin};
use crate::{ggml, shell};
use anyhow::{Context, Result, ensure};
use build::Workshop;
use ggml_source::Tree;
use htp_linker::Arch;
use std::path::{Path, PathBuf};
use std::process::Command;
use tables::Work;

/// The checks that the C backend is known to trip; `docs/peer.md` explains each. They warn, and all others stop it.
const KNOWN_HAZARDS: &str = "hmx-in-flight,hmx-state,hmx-value,qfloat-moved,scalar-vtcm";

/// What to run, and on which chip.
#[derive(clap::Args)]
pub struct Args {
    /// A llama.cpp or ggml tree to use in place of the pinned one.
    #[arg(long, value_name = "DIR", global = true)]
    ggml: Option<PathBuf>,
    /// The simulated Hexagon versions [default: v73,v79 for the comparison, else v79]
    #[arg(long, value_name = "vNN", value_delimiter = ',', global = true)]
    arch: Vec<Arch>,
    /// Draw the comparison's speed-ups in this SVG file.
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Compare on this instead of the usual list: TYPE:K:N:TOKENS, or another work as in that list. May be repeated.
    #[arg(long)]
    work: Vec<Work>,
    #[command(subcommand)]
    task: Option<Task>,
}

#[derive(clap::Subcommand)]
enum Task {
    /// Set the C backend's modelled times beside those published for a v79 phone.
    Published {
        /// Only the four rows that the timing model is fitted to.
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

/// The C backend, on the simulator.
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

/// Builds what is missing, and runs the task.
pub fn run(args: &Args) -> Result<()> {
    for tool in ["clang-22", "llvm-objcopy-22"] {
        ensure!(
            shell::is_installed(tool),
            "{tool} is not installed; on Debian and Ubuntu, install clang-22 and llvm-22"
        );
    }
    if let Some(dir) = &args.ggml {
        // SAFETY: no other thread has started. Our plug-in's build reads the variable, and so uses the same tree.
        unsafe { std::env::set_var(ggml_source::TREE_VARIABLE, Tree::at(dir)?.dir) };
    }
    let tree = Tree::selected()?;
    let workshop = Workshop { tree: &tree, ggml: &ggml::Build::of(&tree)? };
    let usual: &[Arch] = if args.task.is_none() { &[Arch::V73, Arch::V79] } else { &[Arch::V79] };
    let mut series = Vec::new();
    for &arch in if args.arch.is_empty() { usual } else { &args.arch } {
        let theirs = theirs(&workshop, arch)?;
        println!("The C backend of ggml {}, built with clang 22, on a simulated {arch}.\n", tree.version);
        match &args.task {
            Some(task) => on_theirs(task, &workshop, arch, theirs)?,
            None => {
                let ours = Plugin::for_target(&format!("sim:{arch}"))?;
                series.push((arch, tables::compare(&workshop.measure()?, &ours, &theirs, &args.work)?));
            }
        }
    }
    args.chart.iter().try_for_each(|path| {
        std::fs::write(path, chart::draw(&series)).with_context(|| format!("cannot write {}", path.display()))
    })
}

fn on_theirs(task: &Task, workshop: &Workshop, arch: Arch, theirs: Plugin) -> Result<()> {
    match task {
        Task::Published { fitted } => {
            ensure!(arch == Arch::V79, "times are published for v79 only");
            tables::published(&workshop.measure()?, &theirs, *fitted)
        }
        Task::Ops { op, params } => {
            let mut command = workshop.ggml.test_backend_ops(&theirs.path);
            tables::ops(command.envs(theirs.environment).args(["-b", &theirs.device, "-o", op, "-p", params]))
        }
        Task::Generate { model, prompt, tokens } => {
            let default = htp_linker::cache_dir()?.join("models/smollm2-135m-instruct-q4_0.gguf");
            let model = model.as_ref().unwrap_or(&default);
            ensure!(model.is_file(), "there is no {}; `hexrock run` fetches the default model", model.display());
            let mut command = command(&workshop.generate()?, &theirs);
            print!("{prompt}");
            std::io::Write::flush(&mut std::io::stdout())?;
            shell::run(command.arg(model).arg(prompt).arg(tokens.to_string()))
        }
    }
}
