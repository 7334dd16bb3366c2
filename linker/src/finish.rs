//! The two edits that make lld's output look like that of Qualcomm's tools.

use anyhow::{Context, Result, ensure};
use object::LittleEndian as Le;
use object::elf::{DT_RUNPATH, Dyn32, EM_HEXAGON, FileHeader32, PT_DYNAMIC, PT_LOAD, ProgramHeader32, SectionHeader32};
use object::read::elf::{FileHeader, ProgramHeader};

/// The tag of the dynamic entry that holds [`ABI_VERSION`].
const DT_HEXAGON_VER: u32 = 0x7000_0001;
const ABI_VERSION: u32 = 3;
/// The type of the checksum section. That holds [`CHECKSUM_MAGIC`], a CRC-32 of the loaded segments, and two words of zeros.
const SHT_CHECKSUM: u32 = 0xd357_4956;
const CHECKSUM_MAGIC: u32 = u32::from_le_bytes(*b"SWIV");
const CHECKSUM_BYTES: u32 = 16;

/// Records the ABI version, then appends the checksum section that some v81 firmware demands.
pub(crate) fn finish(mut file: Vec<u8>) -> Result<Vec<u8>> {
    let header = *FileHeader32::<Le>::parse(&*file).context("the linker's output is not 32-bit ELF")?;
    ensure!(header.e_machine(Le) == EM_HEXAGON, "the linker's inputs are not Hexagon code");
    let segments = header.program_headers(Le, &*file)?.to_vec();
    record_abi_version(&mut file, &segments)?;
    append_checksum(&mut file, &header, &segments)?;
    Ok(file)
}

/// Writes `DT_HEXAGON_VER` over the `DT_RUNPATH` entry, which the linker was asked for only to keep a place.
fn record_abi_version(file: &mut [u8], segments: &[ProgramHeader32<Le>]) -> Result<()> {
    let dynamic = segments.iter().find(|segment| segment.p_type(Le) == PT_DYNAMIC).context("no dynamic segment")?;
    let entries = dynamic.dynamic(Le, &*file)?.unwrap_or_default();
    let spare = entries.iter().position(|entry| entry.d_tag.get(Le) == DT_RUNPATH).context("no spare dynamic entry")?;
    let at = dynamic.p_offset(Le) as usize + spare * size_of::<Dyn32<Le>>();
    let entry = [DT_HEXAGON_VER, ABI_VERSION].map(u32::to_le_bytes);
    file[at..at + size_of::<Dyn32<Le>>()].copy_from_slice(entry.as_flattened());
    Ok(())
}

/// Adds the checksum section's header to the section table, which ends the file, and then its content.
fn append_checksum(file: &mut Vec<u8>, header: &FileHeader32<Le>, segments: &[ProgramHeader32<Le>]) -> Result<()> {
    // The first segment holds the file header, so the new section count is part of what is summed.
    let sections = header.e_shnum(Le);
    let header_bytes = size_of::<SectionHeader32<Le>>();
    let table_end = header.e_shoff(Le) as usize + usize::from(sections) * header_bytes;
    ensure!(table_end == file.len(), "the section table is not at the end of the file");
    let at = std::mem::offset_of!(FileHeader32<Le>, e_shnum);
    file[at..at + size_of::<u16>()].copy_from_slice(&(sections + 1).to_le_bytes());

    // The sum is of the segments as they are in memory, with their zero-filled ends.
    let mut crc = crc32fast::Hasher::new();
    for segment in segments.iter().filter(|segment| segment.p_type(Le) == PT_LOAD) {
        let mut image = segment.data(Le, file.as_slice()).ok().context("a segment lies outside the file")?.to_vec();
        image.resize(segment.p_memsz(Le) as usize, 0);
        crc.update(&image);
    }

    // The header's words are name, type, flags, address, offset, size, link, info, alignment and entry size.
    let content_offset = (table_end + header_bytes) as u32;
    let section = [0, SHT_CHECKSUM, 0, 0, content_offset, CHECKSUM_BYTES, 0, 0, 0, 0];
    // The content's last two words carry nothing of ours. They fill it to the section's size.
    let content = [CHECKSUM_MAGIC, crc.finalize(), 0, 0];
    file.extend(section.into_iter().chain(content).flat_map(u32::to_le_bytes));
    Ok(())
}
