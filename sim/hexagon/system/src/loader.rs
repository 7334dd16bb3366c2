//! Loads a DSP library, and refuses what a device's loader is known to refuse or is not known to take.

use std::sync::Arc;

use hexagon_socs::Soc;
use object::elf::{self, FileHeader32, ProgramHeader32, Rela32, Sym32};
use object::read::elf::{Dyn, FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, pod};

use crate::imports;
use crate::memory::{Block, PAGE, RegionKind};
use crate::process::Process;

/// The type of the section that holds "SWIV" and a CRC-32 of the segments.
const CRC_SECTION: u32 = 0xD357_4956;
const MOST_BYTES: u32 = 128 << 20;
const DT_RELR: u32 = 36;
const R_HEX_NONE: u32 = 0;
const R_HEX_GLOB_DAT: u32 = 33;
const R_HEX_JMP_SLOT: u32 = 34;
const R_HEX_RELATIVE: u32 = 35;

/// Dynamic entries that stop a load.
const REFUSED_TAGS: [(u32, &str); 7] = [
    (elf::DT_GNU_HASH, "it has DT_GNU_HASH; link with --hash-style=sysv"),
    (elf::DT_TEXTREL, "it has text relocations; build position-independent code"),
    (elf::DT_REL, "it has REL relocations, not RELA"),
    (DT_RELR, "it has packed relocations (RELR)"),
    (elf::DT_INIT, "it has DT_INIT, which a device is not known to run"),
    (elf::DT_INIT_ARRAY, "it has an init array, which a device is not known to run"),
    (elf::DT_NEEDED, "it needs another library, and only the shell's exports are simulated"),
];

/// Program headers that stop a load.
const REFUSED_SEGMENTS: [(u32, &str); 3] = [
    (elf::PT_GNU_RELRO, "it has a RELRO segment; link with -z norelro"),
    (elf::PT_NOTE, "it has a note segment; link with --build-id=none"),
    (elf::PT_TLS, "it has thread-local storage, which a device is not known to support"),
];

/// A symbol of code. They sort by address.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Function {
    start: u32,
    size: u32,
    name: String,
}

/// A loaded library.
pub(crate) struct Image {
    pub name: String,
    pub base: u32,
    code_len: u32,
    /// Sorted.
    functions: Vec<Function>,
    exports: Vec<(String, u32)>,
    /// Open handles.
    pub uses: u32,
}

impl Image {
    pub fn holds(&self, pc: u32) -> bool {
        pc.wrapping_sub(self.base) < self.code_len
    }

    pub fn export(&self, name: &str) -> Option<u32> {
        self.exports.iter().find(|export| export.0 == name).map(|export| export.1)
    }

    /// The start and name of the function that holds `pc`. A label without a size reaches to the next.
    pub fn function_at(&self, pc: u32) -> Option<(u32, &str)> {
        let earlier = self.functions.partition_point(|function| function.start <= pc);
        let Function { start, size, name } = self.functions[..earlier].last()?;
        (*size == 0 || pc - start < *size).then_some((*start, name))
    }

    pub fn locate(&self, pc: u32) -> String {
        let place = format!("{pc:#010x}, {}+{:#x}", self.name, pc - self.base);
        match self.function_at(pc) {
            Some((start, name)) => format!("{:#}+{:#x} ({place})", rustc_demangle::demangle(name), pc - start),
            None => format!("an unnamed function ({place})"),
        }
    }
}

fn malformed(error: impl std::fmt::Display) -> String {
    format!("it is malformed or cut short: {error}")
}

/// Checks a DSP library's ELF headers as a device's loader would, and lays its two segments out as in memory. Gives also
/// where the writable one starts. Some chips demand a section that holds "SWIV" and a CRC-32 of the segments.
fn lay_out(file: &[u8], header: &FileHeader32<LE>, soc: &Soc) -> Result<(Vec<u8>, u32), String> {
    if header.e_type(LE) != elf::ET_DYN || header.e_machine(LE) != elf::EM_HEXAGON || header.e_ident.os_abi != 0 {
        return Err("it is not a Hexagon shared object with OS ABI 0".into());
    }
    let segments = header.program_headers(LE, file).map_err(malformed)?;
    let has = |kind| segments.iter().any(|segment| segment.p_type(LE) == kind);
    if let Some((_, why)) = REFUSED_SEGMENTS.iter().find(|(kind, _)| has(*kind)) {
        return Err((*why).into());
    }

    // There must be just two segments to load: code, and then data on pages of its own.
    let loads: Vec<_> = segments.iter().filter(|segment| segment.p_type(LE) == elf::PT_LOAD).collect();
    let &[code, data] = loads.as_slice() else {
        return Err(format!("it has {} loadable segments, not 2; link with --no-rosegment -z norelro", loads.len()));
    };
    if (code.p_flags(LE), code.p_vaddr(LE), data.p_flags(LE)) != (elf::PF_R | elf::PF_X, 0, elf::PF_R | elf::PF_W) {
        return Err("its segments are not read-and-execute at address 0, then read-and-write".into());
    }
    let start = data.p_vaddr(LE);
    if !(start | data.p_offset(LE)).is_multiple_of(PAGE) || start < code.p_memsz(LE) {
        return Err("cannot protect segment: the writable one does not start a 4 KiB page of its own".into());
    }

    // The CRC is of the segments as they are in memory, with the zeros that the file leaves out.
    let len = start.checked_add(data.p_memsz(LE)).filter(|&len| len <= MOST_BYTES);
    let mut memory = vec![0; len.ok_or(format!("it takes more than {} MiB", MOST_BYTES >> 20))? as usize];
    let mut crc = crc32fast::Hasher::new();
    for segment in [code, data] {
        let bytes = segment.data(LE, file).map_err(|()| malformed("a segment lies past the end"))?;
        let place = &mut memory[segment.p_vaddr(LE) as usize..][..segment.p_memsz(LE) as usize];
        place.get_mut(..bytes.len()).ok_or(malformed("a segment is larger in the file"))?.copy_from_slice(bytes);
        crc.update(place);
    }
    let sections = header.section_headers(LE, file).map_err(malformed)?;
    match sections.iter().find(|section| section.sh_type(LE) == CRC_SECTION) {
        None if soc.demands_crc => return Err("section header for CRC segment not found".into()),
        None => {}
        Some(section) => {
            let expected = [*b"SWIV", crc.finalize().to_le_bytes()];
            if !section.data(LE, file).map_err(malformed)?.starts_with(expected.as_flattened()) {
                return Err("its CRC section does not match: the file was changed after it was added".into());
            }
        }
    }
    Ok((memory, start))
}

/// The tables that the dynamic segment points to.
struct Dynamic<'a> {
    symbols: &'a [Sym32<LE>],
    strings: &'a [u8],
    relocations: Vec<&'a Rela32<LE>>,
}

impl<'a> Dynamic<'a> {
    /// Finds a library's symbols, their names and its relocations in `memory`, its laid-out image, by the entries of its
    /// dynamic segment. It refuses the entries that a device's loader is not known to take.
    fn read(file: &[u8], segments: &[ProgramHeader32<LE>], memory: &'a [u8]) -> Result<Dynamic<'a>, String> {
        let entries = segments.iter().find_map(|segment| segment.dynamic(LE, file).transpose());
        let entries = entries.ok_or("it has no dynamic segment")?.map_err(malformed)?;
        let entries = || entries.iter().take_while(|entry| entry.d_tag(LE) != elf::DT_NULL);
        let value = |tag| entries().find(|entry| entry.d_tag(LE) == tag).map(|entry| entry.d_val(LE) as usize);
        if let Some((_, why)) = REFUSED_TAGS.iter().find(|(tag, _)| value(*tag).is_some()) {
            return Err((*why).into());
        }
        let from = |tag| memory.get(value(tag)?..);
        let hash = from(elf::DT_HASH).ok_or("it has no DT_HASH; link with --hash-style=sysv")?;
        let table = || {
            // Only the hash table says how many symbols there are, in its second word.
            let count = u32::from_le_bytes(*hash.get(4..)?.first_chunk()?);
            let (symbols, _) = pod::slice_from_bytes(from(elf::DT_SYMTAB)?, count as usize).ok()?;
            let mut relocations = Vec::new();
            for (start, size) in [(elf::DT_RELA, elf::DT_RELASZ), (elf::DT_JMPREL, elf::DT_PLTRELSZ)] {
                if let Some(size) = value(size) {
                    relocations.extend(pod::slice_from_all_bytes::<Rela32<LE>>(from(start)?.get(..size)?).ok()?);
                }
            }
            Some(Dynamic { symbols, strings: from(elf::DT_STRTAB)?, relocations })
        };
        table().ok_or_else(|| malformed("a dynamic table lies outside the segments"))
    }

    fn name(&self, symbol: &Sym32<LE>) -> &'a str {
        let name = self.strings.get(symbol.st_name(LE) as usize..).unwrap_or_default();
        std::ffi::CStr::from_bytes_until_nul(name).ok().and_then(|name| name.to_str().ok()).unwrap_or_default()
    }

    /// Every strong import must exist, used or not.
    fn check_imports(&self, soc: &Soc) -> Result<(), String> {
        let strong = self.symbols.iter().skip(1).filter(|symbol| symbol.is_undefined(LE) && !symbol.is_weak());
        let missing: Vec<_> =
            strong.map(|s| self.name(s)).filter(|name| imports::address_of(name, soc).is_none()).collect();
        if missing.is_empty() { Ok(()) } else { Err(format!("undefined symbol {}", missing.join(", "))) }
    }

    /// Applies the relocations to the library in `block`, which the DSP sees at `base`. Each must lie among the `writable`
    /// offsets. An import gets its address in the firmware, or 0 if it is missing, which by now only a weak one can be.
    fn relocate(&self, block: &Block, base: u32, writable: std::ops::Range<usize>, soc: &Soc) -> Result<(), String> {
        for relocation in &self.relocations {
            let symbol = self.symbols.get(relocation.r_sym(LE) as usize).ok_or(malformed("no such symbol"))?;
            let target = match relocation.r_type(LE) {
                R_HEX_NONE => continue,
                R_HEX_RELATIVE => base,
                elf::R_HEX_32 | R_HEX_GLOB_DAT | R_HEX_JMP_SLOT if symbol.is_undefined(LE) => {
                    imports::address_of(self.name(symbol), soc).unwrap_or(0)
                }
                elf::R_HEX_32 | R_HEX_GLOB_DAT | R_HEX_JMP_SLOT => base.wrapping_add(symbol.st_value(LE)),
                other => return Err(format!("it has a relocation of type {other}")),
            };
            let offset = relocation.r_offset.get(LE) as usize;
            if offset < writable.start || offset + 4 > writable.end {
                return Err(format!("it has a relocation at {offset:#x}, outside its writable segment"));
            }
            block.write(offset, &target.wrapping_add_signed(relocation.r_addend.get(LE)).to_le_bytes());
        }
        Ok(())
    }
}

/// Loads the ELF `file` into a DSP process, and collects its exports and the functions that reports name. The error says
/// why it is refused.
pub(crate) fn load(process: &mut Process, name: &str, file: &[u8], soc: &Soc) -> Result<Image, String> {
    let header = FileHeader32::<LE>::parse(file).ok().filter(|header| header.is_little_endian());
    let header = header.ok_or("it is not a 32-bit little-endian ELF file")?;
    let (memory, code_len) = lay_out(file, header, soc)?;
    let dynamic = Dynamic::read(file, header.program_headers(LE, file).map_err(malformed)?, &memory)?;
    dynamic.check_imports(soc)?;

    let block = Arc::new(Block::new(memory.len()).ok_or("the host is out of memory")?);
    block.write(0, &memory);
    let base = process.space.map(block.clone(), RegionKind::Private, code_len).ok_or("the address space is full")?;
    dynamic.relocate(&block, base, code_len as usize..memory.len(), soc).inspect_err(|_| process.unmap(base))?;

    // Exports come from the dynamic symbols. Reports also use the full table, unless that has been stripped.
    let mut named: Vec<_> = dynamic.symbols.iter().map(|symbol| (symbol, dynamic.name(symbol))).collect();
    named.retain(|(symbol, _)| !symbol.is_undefined(LE));
    let address = |symbol: &Sym32<LE>| base.wrapping_add(symbol.st_value(LE));
    let exports = named.iter().map(|&(symbol, name)| (name.to_owned(), address(symbol))).collect();
    if let Ok(table) = header.sections(LE, file).and_then(|sections| sections.symbols(LE, file, elf::SHT_SYMTAB)) {
        let name = |symbol| std::str::from_utf8(table.symbol_name(LE, symbol).ok()?).ok();
        named.extend(table.iter().filter_map(|symbol| Some((symbol, name(symbol)?))));
    }
    named.retain(|(symbol, _)| symbol.st_type() == elf::STT_FUNC && !symbol.is_undefined(LE));
    let mut functions = Vec::new();
    for (symbol, name) in named {
        functions.push(Function { start: address(symbol), size: symbol.st_size(LE), name: name.to_owned() });
    }
    functions.sort_unstable();
    Ok(Image { name: name.to_owned(), base, code_len, functions, exports, uses: 0 })
}
