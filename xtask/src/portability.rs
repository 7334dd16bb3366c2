//! Whether a built file will load on every machine that its archive is for.

use crate::platform::{ANDROID_PAGE_BYTES, GLIBC, System};
use anyhow::{Context, Result, ensure};
use object::read::elf::{Dyn, ElfFile64, ProgramHeader};
use object::{Endianness, elf};
use std::path::Path;

type Elf<'a> = ElfFile64<'a, Endianness>;

/// The starts of the names of the libraries that a file may need. ggml's are in the archive.
const LINUX_LIBRARIES: [&str; 8] =
    ["libc.so", "libm.so", "libdl.so", "libpthread.so", "librt.so", "libutil.so", "ld-linux", "libggml"];
const ANDROID_LIBRARIES: [&str; 6] = ["libc.so", "libm.so", "libdl.so", "liblog.so", "libandroid.so", "libggml"];

/// Fails if a program or shared library might not load on every machine of `system` that we support. A file that is not 64-bit
/// ELF passes, such as a text, a Windows program or one of the DSP's 32-bit libraries.
pub fn examine(path: &Path, system: System) -> Result<()> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let Ok(file) = Elf::parse(bytes.as_slice()) else { return Ok(()) };
    let outcome = match system {
        System::Android => needs_only(&file, &ANDROID_LIBRARIES).and_then(|()| takes_large_pages(&file)),
        _ => needs_only(&file, &LINUX_LIBRARIES).and_then(|()| takes_glibc(&file, GLIBC)),
    };
    outcome.with_context(|| format!("{} would not load everywhere", path.display()))
}

/// Fails if the file needs a library whose name starts with none of those `allowed`.
fn needs_only(file: &Elf, allowed: &[&str]) -> Result<()> {
    let endian = file.endian();
    let sections = file.elf_section_table();
    let Some((entries, strings)) = sections.dynamic(endian, file.data())? else { return Ok(()) };
    let strings = sections.strings(endian, file.data(), strings)?;
    for entry in entries.iter().filter(|entry| entry.tag32(endian) == Some(elf::DT_NEEDED)) {
        let name = String::from_utf8_lossy(entry.string(endian, strings)?);
        ensure!(allowed.iter().any(|start| name.starts_with(start)), "it needs {name}");
    }
    Ok(())
}

/// Fails if the file needs a version of a symbol that the `oldest` glibc does not have. `oldest` is a major and a minor
/// number. A version that is not named like `GLIBC_2.31` fails too.
fn takes_glibc(file: &Elf, oldest: [u32; 2]) -> Result<()> {
    let endian = file.endian();
    let sections = file.elf_section_table();
    let Some((mut libraries, strings)) = sections.gnu_verneed(endian, file.data())? else { return Ok(()) };
    let strings = sections.strings(endian, file.data(), strings)?;
    while let Some((_, mut versions)) = libraries.next()? {
        while let Some(version) = versions.next()? {
            let name = String::from_utf8_lossy(version.name(endian, strings)?);
            let numbers: Option<Vec<u32>> =
                name.strip_prefix("GLIBC_").and_then(|rest| rest.split('.').map(|part| part.parse().ok()).collect());
            ensure!(numbers.is_some_and(|numbers| numbers.as_slice() <= oldest.as_slice()), "it needs {name}");
        }
    }
    Ok(())
}

/// Fails if the file could not load on an Android phone with pages of 16 KiB, to which each loaded segment must be aligned.
fn takes_large_pages(file: &Elf) -> Result<()> {
    let endian = file.endian();
    for segment in file.elf_program_headers().iter().filter(|segment| segment.p_type(endian) == elf::PT_LOAD) {
        let alignment = segment.p_align(endian);
        ensure!(alignment >= ANDROID_PAGE_BYTES, "a segment is aligned to only {alignment} bytes");
    }
    Ok(())
}

#[cfg(all(test, target_arch = "x86_64", target_env = "gnu"))]
mod tests {
    use super::*;

    /// The test program itself is the sample. It needs a glibc newer than 2.2 and system libraries, and has pages of 4 KiB.
    #[test]
    fn each_rule_can_fail() {
        let bytes = std::fs::read(std::env::current_exe().unwrap()).unwrap();
        let this_program = Elf::parse(bytes.as_slice()).unwrap();
        let cause = |outcome: Result<()>| outcome.unwrap_err().to_string();
        assert!(cause(takes_glibc(&this_program, [2, 2])).starts_with("it needs G"));
        assert!(cause(needs_only(&this_program, &["libggml"])).starts_with("it needs l"));
        assert_eq!(cause(takes_large_pages(&this_program)), "a segment is aligned to only 4096 bytes");
        needs_only(&this_program, &["lib", "ld-"]).unwrap();
    }
}
