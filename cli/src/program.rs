//! Finding somebody's program, and how it has ggml.

use anyhow::{Context, Result};
use object::read::elf::{Dyn, ElfFile64};
use object::{Endianness, Object, ObjectSection, ObjectSymbol, elf};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

/// How a program has ggml.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ggml {
    /// A plug-in can reach it, or it cannot be told, as of a script.
    Reachable,
    /// A plug-in can reach it, but llama.cpp's own Hexagon backend comes with it.
    WithHexagon,
    /// It is inside, and not exported.
    Static,
}

/// The file that a shell would start.
pub fn find(name: &OsStr) -> Result<PathBuf> {
    which::which(name).ok().with_context(|| format!("there is no program {}, or it may not be run", name.display()))
}

/// Tells whether our plug-ins can reach a program's ggml, and whether llama.cpp's own Hexagon backend comes with it. It looks
/// at the program's file and the plug-ins beside it, and does not run it. One that cannot be read or judged counts as
/// reachable.
pub fn ggml_of(path: &Path) -> Ggml {
    // SAFETY: the file is only read. One that is cut short meanwhile could not have been run either.
    let bytes = std::fs::File::open(path).and_then(|file| unsafe { memmap2::Mmap::map(&file) });
    let beside = path.canonicalize().and_then(|path| path.with_file_name("libggml-hexagon.so").canonicalize());
    // Our Hexagon plug-in has the RK3588's next to it, so one that is alone is llama.cpp's own.
    let has_another = beside.is_ok_and(|plugin| !plugin.with_file_name("libggml-rknpu.so").exists());
    match bytes.ok().and_then(|bytes| examine(&bytes)).unwrap_or(Ggml::Reachable) {
        Ggml::Reachable if has_another => Ggml::WithHexagon,
        found => found,
    }
}

/// Tells from a program's bytes whether our plug-ins can reach its ggml. They cannot if that is linked statically and not
/// exported. `WithHexagon` means that it links llama.cpp's own Hexagon backend. It gives `None` unless the bytes are an ELF
/// file that it can judge.
pub fn examine(bytes: &[u8]) -> Option<Ggml> {
    let file = ElfFile64::<Endianness>::parse(bytes).ok()?;
    let endian = file.endian();
    let sections = file.elf_section_table();
    // Finds a shared library that the program needs, by the start of its name.
    let needs = |wanted: &str| {
        let (entries, strings) = sections.dynamic(endian, bytes).ok()??;
        let strings = sections.strings(endian, bytes, strings).ok()?;
        let mut needed = entries.iter().filter(|entry| entry.tag32(endian) == Some(elf::DT_NEEDED));
        needed.find(|entry| entry.string(endian, strings).is_ok_and(|name| name.starts_with(wanted.as_bytes())))
    };
    if needs("libggml-hexagon").is_some() {
        return Some(Ggml::WithHexagon);
    }
    if needs("libggml").is_some() {
        return Some(Ggml::Reachable);
    }

    /// Every ggml names this in the message of an assertion.
    const MARK: &[u8] = b"ggml_backend_buffer_get_base(";
    let constants = file.section_by_name(".rodata")?.data().ok()?;
    let has_ggml = memchr::memmem::find(constants, MARK).is_some();
    let exports_ggml = || file.dynamic_symbols().any(|symbol| symbol.name() == Ok("ggml_version"));
    Some(if has_ggml && !exports_ggml() { Ggml::Static } else { Ggml::Reachable })
}
