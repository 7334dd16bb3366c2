//! Builds the C backend and the programs that drive it. The results are cached under a hash of what they are made from.

use super::{asm, idl};
use crate::{ggml, shell};
use anyhow::{Context, Result};
use ggml_source::Tree;
use htp_linker::{Arch, Toolchain};
use rayon::prelude::*;
use std::fs;
use std::hash::Hash;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The backend's own release flags, as far as upstream clang has them, and then ours. Only ggml 0.11.1 reads the last two
/// definitions, whose values are its defaults.
const DSP_FLAGS: &str = "--target=hexagon-unknown-elf -mhvx-length=128B -mhvx-qfloat -O2 -fvectorize -G0 -fpic \
    -fno-zero-initialized-in-bss -fdata-sections -ffunction-sections -DNDEBUG=1 -DHTP_HAS_HMX=1 \
    -DFP32_QUANTIZE_GROUP_SIZE=128 -w -Wno-int-conversion -Wno-incompatible-pointer-types";
/// Keeps vector loops from becoming calls of the scalar `memcpy` and `memset`. It also saves registers inline, as the
/// helpers for that are in the SDK.
const LLVM_FLAGS: &str = "-mllvm -disable-loop-idiom-all -mllvm -disable-memcpy-idiom -mllvm -disable-memmove-idiom \
    -mllvm -spill-func-threshold=100";
/// lld defines the offset table's symbol only if it is asked for before LTO.
const DSP_LINK_FLAGS: &str = "--wrap=malloc --wrap=calloc --wrap=free --wrap=realloc --wrap=memalign --lto-O2 \
    --undefined=_GLOBAL_OFFSET_TABLE_";
/// How many of llama.cpp's files of models are compiled as one, so that their headers are read less often.
const MODELS_PER_UNIT: usize = 16;
const EMPTY_LIBC_HEADERS: [&str; 7] = ["assert.h", "inttypes.h", "math.h", "stdio.h", "stdlib.h", "string.h", "time.h"];

/// Builds things from one ggml tree.
pub struct Workshop<'a> {
    pub tree: &'a Tree,
    pub ggml: &'a ggml::Build,
}

impl Workshop<'_> {
    /// Builds the C backend's host plug-in into the cache, and gives its path. The FastRPC stub is generated here, and our
    /// stand-ins take the place of the headers of Qualcomm's SDK.
    pub fn plugin(&self) -> Result<PathBuf> {
        let interface = self.interface()?;
        let inputs = (contents(&self.backend())?, contents(&stand_ins())?, &interface.stub, &self.ggml.bin_dir);
        cached("host", inputs, "libggml-hexagon.so", |scratch, output| {
            fs::write(scratch.join("htp_iface.h"), &interface.header)?;
            fs::write(scratch.join("stub.cpp"), &interface.stub)?;
            let sources = [files(&self.backend(), "cpp")?, vec![scratch.join("stub.cpp")]].concat();
            let mut flags = words("-O2 -DGGML_BACKEND_DL -DGGML_BACKEND_BUILD -DGGML_BACKEND_SHARED");
            flags.extend(self.includes(scratch));
            let objects = self.compile_for_host(&sources, &flags, scratch)?;
            shell::run(self.host_link(&objects, output).arg("-shared"))
        })
    }

    /// Builds the C backend's DSP library for one Hexagon version into the cache, and gives its path. It uses upstream clang,
    /// a generated FastRPC skeleton, and our stand-ins for the headers of Qualcomm's SDK.
    pub fn dsp_library(&self, arch: Arch) -> Result<PathBuf> {
        let dir = self.backend().join("htp");
        let interface = self.interface()?;
        let recipe = (DSP_FLAGS, LLVM_FLAGS, DSP_LINK_FLAGS, fs::read(asset("prelude.h"))?, include_str!("asm.rs"));
        let inputs = (contents(&dir)?, contents(&stand_ins())?, &interface.skeleton, recipe);
        cached(&format!("dsp-{arch}"), inputs, &arch.library_name(), |scratch, output| {
            fs::write(scratch.join("htp_iface.h"), &interface.header)?;
            fs::write(scratch.join("skeleton.c"), &interface.skeleton)?;
            // There is no C library for the DSP here. `prelude.h` declares what the sources use of these headers.
            EMPTY_LIBC_HEADERS.iter().try_for_each(|name| fs::write(scratch.join(name), ""))?;

            let sources = [files(&dir, "c")?, vec![scratch.join("skeleton.c")]].concat();
            let compile = |source: &PathBuf| self.compile_for_dsp(arch, source, scratch);
            let mut inputs = sources.par_iter().map(compile).collect::<Result<Vec<_>>>()?;
            inputs.push(compiler_helpers(scratch)?);
            // The machine code is made at link time, so the linker needs LLVM's flags too.
            let link_flags = words(&format!("{DSP_LINK_FLAGS} {LLVM_FLAGS} --plugin-opt=mcpu=hexagon{arch}"));
            inputs.extend(link_flags.into_iter().map(PathBuf::from));
            Toolchain::find()?.link(inputs, output)
        })
    }

    /// Compiles a C source into an object in `scratch`. It goes by way of LLVM's text form, in which [`asm`] can replace the
    /// instructions that LLVM does not know.
    fn compile_for_dsp(&self, arch: Arch, source: &Path, scratch: &Path) -> Result<PathBuf> {
        let clang = || {
            let mut command = Command::new("clang-22");
            command.args(words(DSP_FLAGS)).args(words(LLVM_FLAGS));
            command.args([format!("-m{arch}"), format!("-mhvx={arch}")]);
            command
        };
        let object = scratch.join(source.file_name().unwrap_or_default()).with_extension("o");
        let rewritten = object.with_extension("ll");
        let mut front = clang();
        front.args(words("-nostdlibinc -S -emit-llvm -Xclang -disable-llvm-passes -o - -include"));
        let module = shell::output(front.arg(asset("prelude.h")).args(self.includes(scratch)).arg(source))?;
        fs::write(&rewritten, asm::rewrite(&module)?)?;
        shell::run(clang().args(["-flto=thin", "-c", "-o"]).arg(&object).arg(&rewritten))?;
        Ok(object)
    }

    /// Builds the program of `measure.cpp`.
    pub fn measure(&self) -> Result<PathBuf> {
        self.program("measure", &[], &[])
    }

    /// Builds `libllama` into the cache, and gives its path and the `-I` flag for its header. If this tree is ggml alone, the
    /// sources are those of the llama.cpp that hexrock links.
    pub fn llama(&self) -> Result<(PathBuf, String)> {
        let has_llama = self.tree.dir.with_file_name("include").join("llama.h").exists();
        let ggml_dir = if has_llama { self.tree.dir.clone() } else { Tree::pinned()?.dir };
        let src = ggml_dir.with_file_name("src");
        let include = ggml_dir.with_file_name("include");
        let include = format!("-I{}", include.display());
        // Unoptimised, as it does none of the measured work and compiles several times faster.
        let library = cached("llama", (contents(&src)?, &self.ggml.bin_dir), "libllama.so", |scratch, output| {
            fs::copy(src.join("llama-version.h.in"), scratch.join("llama-version.h"))?;
            let mut sources = files(&src, "cpp")?;
            // Several models' files are compiled as one, so that their headers are read less often.
            for (index, models) in files(&src.join("models"), "cpp")?.chunks(MODELS_PER_UNIT).enumerate() {
                let lines = models.iter().map(|model| format!("#include \"{}\"\n", model.display()));
                let batch = scratch.join(format!("models-{index}.cpp"));
                fs::write(&batch, lines.collect::<String>())?;
                sources.push(batch);
            }
            let flags = [include.clone(), format!("-I{}", src.display()), format!("-I{}", scratch.display())];
            shell::run(self.host_link(&self.compile_for_host(&sources, &flags, scratch)?, output).arg("-shared"))
        })?;
        Ok((library, include))
    }

    /// Builds the program of `generate.cpp` or `divergence.cpp`, by that `name`.
    pub fn on_llama(&self, name: &str) -> Result<PathBuf> {
        let (library, include) = self.llama()?;
        self.program(name, &[include], &[library])
    }

    /// Builds `xtask/peer/NAME.cpp` into the cache, with these further compiler `flags` and `libraries`, and gives its path.
    fn program(&self, name: &str, flags: &[String], libraries: &[PathBuf]) -> Result<PathBuf> {
        let source = asset(&format!("{name}.cpp"));
        cached(name, (fs::read(&source)?, libraries, &self.ggml.bin_dir), name, |scratch, output| {
            let objects = self.compile_for_host(&[source], &[flags, &words("-O2")].concat(), scratch)?;
            shell::run(self.host_link(&[&objects, libraries].concat(), output).arg("-lggml-cpu"))
        })
    }

    /// Compiles C++ sources into objects in `scratch`.
    pub fn compile_for_host(&self, sources: &[PathBuf], flags: &[String], scratch: &Path) -> Result<Vec<PathBuf>> {
        let compile = |source: &PathBuf| {
            let object = scratch.join(source.file_name().unwrap_or_default()).with_extension("o");
            let mut command = Command::new("clang++-22");
            command.args(words("-std=c++17 -fPIC -w -DNDEBUG -DGGML_SHARED -c")).args(flags);
            shell::run(command.arg("-I").arg(self.tree.dir.join("include")).arg(source).arg("-o").arg(&object))?;
            Ok(object)
        };
        sources.par_iter().map(compile).collect()
    }

    /// Makes the command that links `inputs` into `output`, against the shared ggml libraries, whose directory it records for
    /// the loader.
    pub fn host_link(&self, inputs: &[PathBuf], output: &Path) -> Command {
        let mut command = Command::new("clang++-22");
        command.args(inputs).arg("-o").arg(output).arg("-L").arg(&self.ggml.bin_dir);
        command.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(&self.ggml.bin_dir).args([
            "-lggml",
            "-lggml-base",
            "-ldl",
        ]);
        command
    }

    fn backend(&self) -> PathBuf {
        self.tree.dir.join("src/ggml-hexagon")
    }

    fn interface(&self) -> Result<idl::Generated> {
        let path = self.backend().join("htp/htp_iface.idl");
        idl::generate(&fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?)
    }

    fn includes(&self, scratch: &Path) -> Vec<String> {
        let in_tree = ["include", "src", "src/ggml-hexagon", "src/ggml-hexagon/htp"].map(|dir| self.tree.dir.join(dir));
        [scratch.to_owned(), stand_ins()].iter().chain(&in_tree).map(|dir| format!("-I{}", dir.display())).collect()
    }
}

/// Makes a static library of the routines that compiled code calls, such as division, and gives its path. It is the
/// `compiler_builtins` of our own DSP build. Its `memcpy` and mathematics are hidden, so that the C backend imports the DSP's
/// own, as it does on a device.
fn compiler_helpers(scratch: &Path) -> Result<PathBuf> {
    let builder = crate::dsp::builder()?;
    builder.build(Arch::V79, &scratch.join("ours.so"))?;
    let archives = files(&builder.products_dir(Arch::V79).join("deps"), "rlib")?;
    let archive = archives.into_iter().find(|path| path.to_string_lossy().contains("libcompiler_builtins-"));
    let archive = archive.context("the DSP build has no compiler_builtins")?;
    let copy = scratch.join("helpers.a");
    // The C library's names start with a lower-case letter, and the compiler's routines with underscores.
    let hide = ["--regex", "--localize-symbol=[a-z].*"];
    shell::run(Command::new("llvm-objcopy-22").args(hide).arg(archive).arg(&copy))?;
    Ok(copy)
}

/// Gives the path of a built `file` in the cache, in a directory that is named by `kind` and a hash of `inputs`. If it is not
/// there, `make` gets a scratch directory and the path to write. The file is moved into place only once `make` has succeeded.
pub fn cached(
    kind: &str,
    inputs: impl Hash,
    file: &str,
    make: impl FnOnce(&Path, &Path) -> Result<()>,
) -> Result<PathBuf> {
    let dir = ggml::dir_for(&format!("peer-{kind}"), inputs)?;
    let _lock = ggml::lock(&dir)?;
    let path = dir.join(file);
    let scratch = dir.join("scratch");
    if !path.exists() {
        eprintln!("Building {}", path.display());
        fs::create_dir_all(&scratch)?;
        make(&scratch, &scratch.join(file))?;
        fs::rename(scratch.join(file), &path)?;
        fs::remove_dir_all(scratch)?;
    }
    Ok(path)
}

/// Lists the files in `dir` that have this extension, sorted by name.
fn files(dir: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(dir).with_context(|| format!("cannot list {}", dir.display()))?;
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|found| found == extension));
    paths.sort();
    Ok(paths)
}

/// Reads the C and C++ sources in a directory, so that a cache's key changes with them. Two subdirectories count too: `htp`,
/// which has the C backend's DSP code, and `models`, which has llama.cpp's architectures.
fn contents(dir: &Path) -> Result<Vec<Vec<u8>>> {
    let mut found = Vec::new();
    for extension in ["c", "cpp", "h"] {
        found.extend(files(dir, extension)?.iter().map(fs::read).collect::<Result<Vec<_>, _>>()?);
    }
    for below in ["htp", "models"].map(|name| dir.join(name)).iter().filter(|below| below.is_dir()) {
        found.extend(contents(below)?);
    }
    Ok(found)
}

fn words(flags: &str) -> Vec<String> {
    flags.split_whitespace().map(str::to_owned).collect()
}

fn asset(name: &str) -> PathBuf {
    shell::workspace_root().join("xtask/peer").join(name)
}

fn stand_ins() -> PathBuf {
    shell::workspace_root().join("hexagon-sdk-sys/stand-in/incs")
}
