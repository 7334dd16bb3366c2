//! Compares this crate's source with an SDK's headers, once as the host sees them and once as the DSP does.
//!
//! bindgen gives the headers' functions and constants. Layouts go through a C probe that repeats the numbers of each
//! `assert_layout!`, which the Rust compiler holds against the structs.

mod layout;
mod source;

#[allow(dead_code)]
#[path = "../src/error.rs"]
mod error;

use source::Declarations;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// A processor, with our declarations for it and the SDK's headers for those.
struct Side {
    name: &'static str,
    /// `None` for the machine that runs the check.
    triple: Option<&'static str>,
    pointer_bytes: usize,
    sources: &'static [&'static str],
    headers: &'static str,
}

impl Side {
    fn is_dsp(&self) -> bool {
        self.triple.is_some()
    }
}

const SIDES: [Side; 2] = [
    Side {
        name: "host",
        triple: None,
        pointer_bytes: size_of::<usize>(),
        sources: &[include_str!("../src/lib.rs"), include_str!("../src/host.rs")],
        headers: "AEEStdErr.h remote.h rpcmem.h dspqueue.h",
    },
    Side {
        name: "DSP",
        triple: Some("hexagon-unknown-elf"),
        pointer_bytes: 4,
        sources: &[
            include_str!("../src/lib.rs"),
            include_str!("../src/dsp/mod.rs"),
            include_str!("../src/dsp/imports.rs"),
            include_str!("../src/dsp/power.rs"),
        ],
        headers: "AEEStdErr.h remote.h dspqueue.h HAP_farf.h HAP_perf.h HAP_mem.h HAP_power.h HAP_compute_res.h qurt.h",
    },
];

/// Where SDKs keep headers. A `*` stands for each entry of its directory.
const INCLUDE_DIRS: &str = "incs incs/stddef ipc/fastrpc/incs ipc/fastrpc/rpcmem/inc";
const DSP_INCLUDE_DIRS: &str = "rtos/qurt/computev73/include/qurt tools/HEXAGON_Tools/*/Tools/target/hexagon/include";

#[derive(Default)]
struct Findings {
    differences: Vec<String>,
    /// Headers vary between SDK releases in what they declare, so a missing name is no error.
    absent: Vec<String>,
}

/// Runs the check if there is an SDK, and tells cargo what it has found.
pub fn for_build_script() {
    println!("cargo::rerun-if-env-changed=HEXAGON_SDK_ROOT");
    let Some(root) = env::var_os("HEXAGON_SDK_ROOT").filter(|root| !root.is_empty()).map(PathBuf::from) else { return };
    let mut findings = Findings::default();
    for side in &SIDES {
        if let Err(error) = compare(side, &root, &mut findings) {
            findings.differences.push(error.to_string());
        }
    }
    if !findings.absent.is_empty() {
        println!("cargo::warning=not in the SDK's headers, so not checked: {}", findings.absent.join(", "));
    }
    if !findings.differences.is_empty() {
        let root = root.display();
        println!("cargo::error=the declarations do not fit the SDK at {root}; unset HEXAGON_SDK_ROOT to build anyway");
        findings.differences.iter().flat_map(|text| text.lines()).for_each(|line| println!("cargo::error={line}"));
    }
}

/// Where the host's C compiler keeps `stddef.h` and the like, which suit any target. With no `clang` program beside it,
/// libclang does not find its own.
fn compiler_headers() -> Option<String> {
    let compiler = cc::Build::new().target(&env::var("HOST").ok()?).try_get_compiler().ok()?;
    let output = compiler.to_command().arg("-print-file-name=include").output().ok()?;
    Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
}

/// Compares our declarations for one `side`, the host or the DSP, with the headers of the SDK at `root`. Functions and
/// constants that differ or are missing go into `findings`. It fails if the headers cannot be parsed, or if a struct's
/// layout differs.
fn compare(side: &Side, root: &Path, findings: &mut Findings) -> Result<(), Box<dyn std::error::Error>> {
    let dirs = include_dirs(side, root);
    for dir in &dirs {
        println!("cargo::rerun-if-changed={}", dir.display());
    }
    let includes: String = side.headers.split(' ').map(|header| format!("#include <{header}>\n")).collect();
    let triple = side.triple.map_or_else(|| env::var("HOST"), |triple| Ok(triple.into()))?;
    let own_headers = side.triple.and_then(|_| compiler_headers());
    let bindgen = |text: &str| {
        let builder = bindgen::builder().header_contents("probe.h", text).clang_arg(format!("--target={triple}"));
        let builder = builder.clang_args(side.triple.map(|_| "-ffreestanding"));
        let builder = builder.clang_args(own_headers.iter().map(|dir| format!("-isystem{dir}")));
        let builder = builder.clang_args(dirs.iter().map(|dir| format!("-I{}", dir.display())));
        let builder = builder.prepend_enum_name(false).layout_tests(false).formatter(bindgen::Formatter::None);
        builder.generate().map_err(|error| format!("{}: {error}", side.name))
    };

    // Functions and constants. The result codes come from a macro, which the parser does not expand.
    let theirs = Declarations::parse(&[&bindgen(&includes)?.to_string()], side.pointer_bytes)?;
    let mut ours = Declarations::parse(side.sources, side.pointer_bytes)?;
    for code in 0..error::CODE_LIMIT {
        let Some(known) = error::describe(code) else { continue };
        let value = if side.is_dsp() { error::on_dsp(code) } else { code };
        ours.facts.insert(known.name.into(), source::constant(value as u32));
    }
    compare_facts(side, &ours, &theirs, findings);

    // Layouts, which agree if the probe compiles.
    let probe = includes + &layout::probe(&ours.layouts)?;
    if side.is_dsp() {
        // The machine's C compiler seldom knows Hexagon, but libclang always does.
        bindgen(&probe)?;
    } else {
        let file = Path::new(&env::var("OUT_DIR")?).join("probe.c");
        fs::write(&file, probe)?;
        let compiler = cc::Build::new().target(&triple).includes(&dirs).warnings(false).try_get_compiler()?;
        let output = compiler.to_command().arg("-c").arg(&file).current_dir(env::var("OUT_DIR")?).output()?;
        if !output.status.success() {
            return Err(format!("{}: {}", side.name, String::from_utf8_lossy(&output.stderr)).into());
        }
    }
    Ok(())
}

/// Holds each of our function signatures and constants against the SDK's of the same name, and notes in `findings` those
/// that differ, and those that the SDK lacks.
fn compare_facts(side: &Side, ours: &Declarations, theirs: &Declarations, findings: &mut Findings) {
    // The C library's functions are in none of these headers.
    for (name, fact) in ours.facts.iter().filter(|(name, _)| !name.starts_with("__wrap_") && *name != "abort") {
        match theirs.facts.get(name) {
            Some(other) if other == fact => {}
            Some(other) => findings.differences.push(format!("{}: {name} is {fact} here, {other} there", side.name)),
            None => findings.absent.push(name.clone()),
        }
    }
}

/// Lists the directories under the SDK's `root` that have headers for one `side`, the host or the DSP. Those that do not
/// exist are left out. A `*` in a pattern stands for each entry of its directory.
fn include_dirs(side: &Side, root: &Path) -> Vec<PathBuf> {
    let mut patterns = Vec::from_iter(INCLUDE_DIRS.split(' '));
    if side.is_dsp() {
        patterns.extend(DSP_INCLUDE_DIRS.split(' '));
    }
    let mut dirs = Vec::new();
    for pattern in patterns {
        match pattern.split_once("/*/") {
            Some((above, below)) => {
                let Ok(entries) = fs::read_dir(root.join(above)) else { continue };
                dirs.extend(entries.flatten().map(|entry| entry.path().join(below)));
            }
            None => dirs.push(root.join(pattern)),
        }
    }
    dirs.retain(|dir| dir.is_dir());
    dirs
}
