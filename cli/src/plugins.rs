//! The shared objects that other programs load. They are inside this program, and an archive also has them as files.

use anyhow::{Context, Result, ensure};
use std::env::{self, consts::DLL_PREFIX, consts::DLL_SUFFIX};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

/// What stands between the entries of the loader's lists.
const SEPARATOR: char = if cfg!(windows) { ';' } else { ':' };

/// A shared object that is embedded in this program.
#[derive(Clone, Copy)]
pub struct Library {
    /// Its place in an archive's `lib`.
    place: &'static str,
    /// Cargo's name for it, without prefix and suffix.
    package: &'static str,
    bytes: &'static [u8],
}

macro_rules! library {
    ($place:expr, $dependency:ident) => {
        Library { place: $place, package: stringify!($dependency), bytes: embed_cdylib::shared_object!($dependency) }
    };
}

const fn named(on_unix: &'static str, on_windows: &'static str) -> &'static str {
    if cfg!(windows) { on_windows } else { on_unix }
}

pub static HEXAGON: Library = library!(named("libggml-hexagon.so", "ggml-hexagon.dll"), ggml_hexagon_plugin);
// Those that are preloaded have directories to themselves, as the loader is told to search there.
pub static HEXAGON_SIMULATOR: Library =
    library!(named("simulator/libcdsprpc.so", "simulator/libcdsprpc.dll"), cdsprpc_sim);
// These three are empty on Windows.
pub static RKNPU: Library = library!("libggml-rknpu.so", ggml_rknpu_plugin);
pub static AUTOLOAD: Library = library!("preload/libggml_autoload.so", ggml_autoload);
pub static RKNPU_SIMULATOR: Library = library!("simulator/librknpu_sim_preload.so", rknpu_sim_preload);
#[cfg(all(target_arch = "aarch64", unix))]
pub static ARMV8_2_CPU: Library = library!("ggml-cpu-armv8.2.so", ggml_cpu_armv8_2);

/// Where the shared objects are taken from.
pub enum Plugins {
    /// A directory that the user has named.
    In(PathBuf),
    /// This program.
    Embedded,
}

impl Plugins {
    pub fn new(dir: Option<&Path>) -> Result<Self> {
        match dir {
            Some(dir) => Ok(Self::In(std::path::absolute(dir)?)),
            None => Ok(Self::Embedded),
        }
    }

    /// Finds the file of a library: in the directory that the user has named, or else by unpacking the embedded one. That
    /// directory may be an archive's `lib`, or the one that cargo has built in, where the files have other names.
    pub fn path(&self, library: Library) -> Result<PathBuf> {
        let Self::In(dir) = self else { return unpacked(library) };
        let built = format!("{DLL_PREFIX}{}{DLL_SUFFIX}", library.package);
        let found = [library.place, &built].map(|name| dir.join(name)).into_iter().find(|path| path.is_file());
        found.with_context(|| {
            let remedy =
                "--plugins takes the `lib` of an archive from `cargo xtask dist`. Without it, hexrock has its own";
            format!("there is no {} in {}. {remedy}", library.place, dir.display())
        })
    }

    /// Has a program load a library before all others. `LD_PRELOAD` cannot have a path with a space, so it gets a bare
    /// name, and `LD_LIBRARY_PATH` the directory. Windows has no such list, and is only told where to look.
    pub fn preload(&self, library: Library, command: &mut Command) -> Result<()> {
        let path = self.path(library)?;
        let dir = path.with_file_name("");
        ensure!(
            !dir.to_string_lossy().contains([SEPARATOR, ';']),
            "the system's loader cannot take {}, whose name has `:` or `;`",
            dir.display()
        );
        if cfg!(windows) {
            prepend(command, "PATH", &dir);
            return Ok(());
        }
        prepend(command, "LD_LIBRARY_PATH", &dir);
        prepend(command, "LD_PRELOAD", path.file_name().unwrap_or_default().as_ref());
        Ok(())
    }
}

/// Gives a file for an embedded library: the archive's if this program lies in one, and otherwise a copy in the cache.
fn unpacked(Library { place, bytes, .. }: Library) -> Result<PathBuf> {
    ensure!(!bytes.is_empty(), "this build of hexrock has no {place} inside; give --plugins");
    // The contents count, since `/usr/local/lib` may have llama.cpp's own backend under the same name.
    // On Windows the one in `bin` is a copy, not a link. llama.cpp's programs load that by themselves, and must not get both.
    let dirs = if cfg!(windows) { ["bin", "lib"].as_slice() } else { &["lib"] };
    // An archive's root is the directory above the program's.
    let root = env::current_exe().map(|program| program.with_file_name("").with_file_name(""));
    let mut in_archive = root.iter().flat_map(|root| dirs.iter().map(|dir| root.join(dir).join(place)));
    if let Some(path) = in_archive.find(|path| std::fs::read(path).is_ok_and(|found| found == bytes)) {
        return Ok(path);
    }

    // The directory is named after the contents, so that different builds never replace each other's files.
    let mut hasher = DefaultHasher::new();
    bytes.hash(&mut hasher);
    let path = hexrock_cache::dir("plugins")?.join(format!("{:016x}", hasher.finish())).join(place);
    htp_libs::install(&path, bytes)?;
    Ok(path)
}

/// Puts `entry` at the front of a list such as `LD_LIBRARY_PATH`, named by `variable`, in a command's environment.
fn prepend(command: &mut Command, variable: &str, entry: &Path) {
    let mut list = entry.as_os_str().to_owned();
    // The list is the one that the command has been given already, or else this process's.
    let given = command.get_envs().find(|(name, _)| *name == variable).and_then(|(_, list)| list.map(PathBuf::from));
    if let Some(rest) = given.or_else(|| hexrock_cache::variable(variable)) {
        list.push(SEPARATOR.to_string());
        list.push(rest);
    }
    command.env(variable, list);
}
