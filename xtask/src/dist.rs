//! `cargo xtask dist`: the archive that goes to a phone, a laptop or a board. `docs/install.md` has its layout.

use crate::platform::{AARCH64_LINUX, ANDROID, Platform, X86_64_LINUX};
use crate::shell;
use anyhow::{Context, Result};
use flate2::{Compression, write::GzEncoder};
use ggml_source::{TREE_VARIABLE, Tree};
use htp_linker::{Arch, Builder};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Args {
    /// The machine that is to run it [default: this one]
    #[arg(long, value_name = "TRIPLE", value_parser = [X86_64_LINUX, AARCH64_LINUX, ANDROID])]
    pub target: Option<String>,
    /// The source tree of the llama.cpp that is to load the plug-ins [default: the one inside hexrock]
    #[arg(long, value_name = "DIR")]
    pub llama_cpp: Option<PathBuf>,
}

/// Packages of shared objects, and their places in the archive.
const PLUGINS: [(&str, &str); 2] =
    [("ggml-hexagon-plugin", "lib/libggml-hexagon.so"), ("ggml-rknpu-plugin", "lib/libggml-rknpu.so")];
const TOOLS: [(&str, &str); 4] = [
    ("ggml-autoload", "lib/preload/libggml_autoload.so"),
    ("cdsprpc-sim", "lib/simulator/libcdsprpc.so"),
    ("rknpu-sim-preload", "lib/simulator/librknpu_sim_preload.so"),
    ("rknpu-trace", "lib/librknpu_trace.so"),
];

pub fn run(args: &Args) -> Result<()> {
    println!("{}", build(args)?.display());
    Ok(())
}

/// Builds the archive in `target/dist`, and gives its path. It has one directory, of the same name.
pub fn build(args: &Args) -> Result<PathBuf> {
    let platform = Platform::new(args.target.as_deref())?;
    let tree = args.llama_cpp.as_deref().map_or_else(Tree::selected, Tree::at)?;
    let name = format!("hexrock-{}-{}-ggml-{}", env!("CARGO_PKG_VERSION"), platform.triple, tree.version);
    let dist = shell::release_dir().with_file_name("dist");
    fs::create_dir_all(&dist).with_context(|| format!("cannot create {}", dist.display()))?;
    let scratch = tempfile::tempdir_in(&dist)?;
    let packed = scratch.path().join("archive");
    let mut archive = tar::Builder::new(GzEncoder::new(File::create(&packed)?, Compression::default()));
    archive.mode(tar::HeaderMode::Deterministic);
    let mut add = |from: &Path, to: &str| {
        archive
            .append_path_with_name(from, Path::new(&name).join(to))
            .with_context(|| format!("cannot pack {}", from.display()))
    };

    // The RK3588's preloads are for Linux alone.
    let tools = if platform.triple == ANDROID { &TOOLS[..2] } else { &TOOLS };
    let compile = |libraries: &[(&str, &str)], tree: Option<&Tree>| {
        let mut command = platform.cargo_with_linker("build")?;
        command.env_remove("HEXROCK_DSP_ARCHS").args(libraries.iter().flat_map(|(package, _)| ["--package", package]));
        // `hexrock` links the pinned ggml, so plug-ins for another are built apart from it.
        match tree {
            Some(tree) => shell::run(command.env(TREE_VARIABLE, &tree.dir)),
            None => shell::run(command.env_remove(TREE_VARIABLE).arg("--package=hexrock")),
        }
    };
    compile(&[&PLUGINS, tools].concat(), None)?;
    add(&platform.release_dir().join("hexrock"), "bin/hexrock")?;
    if tree.dir != Tree::pinned()?.dir {
        compile(&PLUGINS, Some(&tree))?;
    }
    for (package, place) in PLUGINS.iter().chain(tools) {
        add(&platform.release_dir().join(format!("lib{}.so", package.replace('-', "_"))), place)?;
    }

    let root = shell::workspace_root();
    let builder = Builder::new(&root.join("htp-kernels"), &shell::release_dir().with_file_name("dsp"))?;
    for arch in Arch::ALL {
        let library = scratch.path().join(arch.library_name());
        builder.build(arch, &library)?;
        add(&library, &format!("lib/{}", arch.library_name()))?;
    }
    let pages = fs::read_dir(root.join("docs"))?.map(|page| Ok(format!("docs/{}", page?.file_name().display())));
    let mut texts = pages.collect::<Result<Vec<_>>>()?;
    texts.extend(["README.md", "LICENSE-APACHE", "LICENSE-MIT"].map(String::from));
    texts.sort();
    texts.iter().try_for_each(|text| add(&root.join(text), text))?;
    // `hexrock` contains llama.cpp.
    add(&Tree::pinned()?.dir.with_file_name("LICENSE"), "LICENSE-llama.cpp")?;

    archive.into_inner()?.finish()?.sync_all()?;
    let path = dist.join(format!("{name}.tar.gz"));
    fs::rename(packed, &path)?;
    Ok(path)
}
