//! Android, without the NDK: the libraries are linked against stand-ins that have only what Android 12 has.

use crate::platform::{ANDROID, ANDROID_API, System};
use crate::zig::Zig;
use crate::{portability, shell};
use anyhow::{Context, Result};
use htp_linker::Toolchain;
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

/// The packages that are shared libraries.
const SHARED: [&str; 4] = ["ggml-hexagon-plugin", "ggml-rknpu-plugin", "ggml-autoload", "cdsprpc-sim"];
/// The packages that are static libraries, with the function that each is entered by.
const STATIC: [(&str, &str); 2] = [("ggml-hexagon-static", "hexrock_hexagon"), ("ggml-rknpu-static", "hexrock_rknpu")];
const IMPORTS: &str = include_str!("android-imports.txt");

/// Lints our libraries for Android, and sees that they link there, without the NDK. They are linked against stand-ins for the
/// system's libraries, which have only symbols that Android 12 has. Nothing is run.
pub fn run() -> Result<()> {
    super::lint(ANDROID.cargo_without_tools("clippy")?, &SHARED)?;
    let stand_ins = ANDROID.release_dir().with_file_name("stand-ins");
    let libraries = write_stand_ins(&stand_ins)?;

    // Build with only the stand-ins to link against, so that any import that Android lacks is an error.
    let mut cargo = ANDROID.cargo_without_tools("build")?;
    let lld_for_clang = Toolchain::find()?.lld().with_file_name("gcc-ld/ld.lld");
    let link_args = ["-nostdlib", "-Wl,--no-undefined", &format!("--ld-path={}", lld_for_clang.display())];
    let mut flags = Vec::from(link_args.map(|argument| format!("-Clink-arg={argument}")));
    flags.push(format!("-L{}", stand_ins.display()));
    cargo.arg("--config").arg(format!("target.{}.rustflags={flags:?}", ANDROID.triple));
    // The build's only C file includes no system header, so a plain Clang will do.
    let zig = Zig::get()?;
    let target = format!("{}{ANDROID_API}", ANDROID.triple);
    let clang = zig.tool("clang", &target)?;
    cargo.env(ANDROID.setting("LINKER"), &clang).env(ANDROID.c_setting("CC"), &clang);
    cargo.env(ANDROID.c_setting("AR"), zig.tool("ar", &target)?);
    let packages = SHARED.into_iter().chain(STATIC.map(|(package, _)| package));
    shell::run(cargo.args(packages.clone().flat_map(|package| ["--package", package])))?;

    // A static library's imports show only when something links it.
    let built =
        |package: &str, extension| ANDROID.release_dir().join(format!("lib{}.{extension}", package.replace('-', "_")));
    for (package, entry) in STATIC {
        // As an app would, but for the size of pages, which is the app's to choose.
        let mut link = lld()?;
        link.args(["--no-undefined", "--gc-sections", "--undefined", entry]).arg(built(package, "a"));
        link.args(libraries.iter().map(|name| stand_ins.join(name)));
        shell::run(link.arg("-o").arg(stand_ins.join("app.so")))?;
    }
    SHARED.iter().try_for_each(|package| portability::examine(&built(package, "so"), System::Android))?;
    println!("{} link for Android 12, with 16 KB pages", Vec::from_iter(packages).join(", "));
    Ok(())
}

/// Writes stand-ins for Android's system libraries into `dir`, and gives their file names. They have symbols and no code.
/// [`IMPORTS`] lists each library's name with a colon, and then its symbols.
fn write_stand_ins(dir: &Path) -> Result<Vec<&'static str>> {
    let mut libraries: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    let mut current = None;
    for word in IMPORTS.lines().filter(|line| !line.starts_with('#')).flat_map(str::split_whitespace) {
        match word.strip_suffix(':') {
            Some(library) => current = Some(libraries.entry(library).or_default()),
            None => current.as_mut().context("the list starts without a library")?.push(word),
        }
    }
    fs::create_dir_all(dir)?;
    for (&name, symbols) in &libraries {
        // A linker script defines the symbols. For a static library the script itself serves, since the linker takes one in an
        // archive's place.
        let script = |define: fn(&&str) -> String| String::from_iter(symbols.iter().map(define));
        if name.ends_with(".a") {
            fs::write(dir.join(name), script(|symbol| format!("HIDDEN({symbol} = .);\n")))?;
            continue;
        }
        let script_file = dir.join("symbols.ld");
        fs::write(&script_file, script(|symbol| format!("{symbol} = .;\n")))?;
        shell::run(lld()?.args(["-soname", name]).arg(script_file).arg("-o").arg(dir.join(name)))?;
    }
    Ok(libraries.into_keys().collect())
}

fn lld() -> Result<Command> {
    let mut lld = Command::new(Toolchain::find()?.lld());
    lld.args(["-flavor", "gnu", "-m", "aarch64linux", "-shared"]);
    Ok(lld)
}
