//! A session's 32-bit address space.

use std::sync::Arc;

use super::{Allocator, Block, Zeroed};

/// Blocks are placed on multiples of this, with one unmapped granule after each.
pub(crate) const GRANULE: u32 = 1 << 16;
/// Libraries, the heap and call arguments lie below this, and shared buffers above.
const SHARED_START: u32 = 0x2000_0000;
/// No block is mapped below the first of these, or from the second on.
const PRIVATE_START: u32 = 0x0100_0000;
const SHARED_END: u32 = 0xFC00_0000;
/// The granules in 4 GiB.
const GRANULES: usize = (u32::MAX / GRANULE) as usize + 1;

/// What a region holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RegionKind {
    Code,
    Private,
    /// The `rpcmem` buffer with that descriptor.
    Shared(i32),
}

/// A mapped range of addresses, all of one kind.
pub(crate) struct Region {
    pub base: u32,
    pub len: u32,
    pub kind: RegionKind,
    pub writable: bool,
    /// Whether any line may be cached. DMA skips its per-line checks where none is.
    pub cached: bool,
    /// Transfers in flight that read it, and that write it.
    pub dma: [u32; 2],
    /// Keeps the pages alive, which are reached through [`Space::host`].
    _storage: Arc<Block>,
}

impl Region {
    /// Whether a transfer in flight may race with an access here. Two reads never race.
    pub fn dma_may_race(&self, write: bool) -> bool {
        let [readers, writers] = self.dma;
        writers > 0 || (write && readers > 0)
    }
}

/// What is mapped where.
pub(crate) struct Space {
    /// Sorted by base.
    regions: Vec<Region>,
    private: Allocator,
    shared: Allocator,
    /// For each granule, what to add to a DSP address to get the host's.
    offsets: Zeroed<usize>,
}

impl Space {
    /// An empty 32-bit address space, with one range for the process's own memory and one for shared buffers. It is `None`
    /// if its table of translations cannot be allocated.
    pub fn new() -> Option<Space> {
        Some(Space {
            regions: Vec::new(),
            private: Allocator::new(PRIVATE_START, SHARED_START),
            shared: Allocator::new(SHARED_START, SHARED_END),
            offsets: Zeroed::new(GRANULES)?,
        })
    }

    /// Maps a block of memory, and gives its address. Its first `code` bytes are executable and read-only. An unmapped
    /// granule follows it, so that an overrun faults. `offsets` has, for each granule, what turns a DSP address into the
    /// simulator's pointer.
    pub fn map(&mut self, block: Arc<Block>, kind: RegionKind, code: u32) -> Option<u32> {
        let len = u32::try_from(block.len()).ok()?;
        let ranges = if matches!(kind, RegionKind::Shared(_)) { &mut self.shared } else { &mut self.private };
        let base = ranges.take(len.checked_add(GRANULE)?, GRANULE)?;
        let granules = (base / GRANULE) as usize..(base + len).div_ceil(GRANULE) as usize;
        self.offsets[granules].fill(block.start().expose_provenance().wrapping_sub(base as usize));
        for (base, len, kind) in [(base, code, RegionKind::Code), (base + code, len - code, kind)] {
            if len > 0 {
                let writable = kind != RegionKind::Code;
                let region = Region { base, len, kind, writable, cached: false, dma: [0; 2], _storage: block.clone() };
                self.regions.insert(self.regions.partition_point(|other| other.base < base), region);
            }
        }
        Some(base)
    }

    /// Unmaps the block at `base`, and gives the addresses that it held.
    pub fn unmap(&mut self, base: u32) -> std::ops::Range<u32> {
        let ranges = if base >= SHARED_START { &mut self.shared } else { &mut self.private };
        let held = base..base + ranges.free(base).unwrap_or(0);
        self.regions.retain(|region| !held.contains(&region.base));
        held
    }

    /// The index of the region that holds all of those bytes.
    fn index(&self, address: u32, len: u64) -> Option<usize> {
        let index = self.regions.partition_point(|region| region.base <= address).checked_sub(1)?;
        let region = &self.regions[index];
        (u64::from(address - region.base) + len.max(1) <= u64::from(region.len)).then_some(index)
    }

    /// The region that holds all of those bytes.
    pub fn region(&self, address: u32, len: u64) -> Option<&Region> {
        self.index(address, len).map(|index| &self.regions[index])
    }

    pub fn region_mut(&mut self, address: u32, len: u64) -> Option<&mut Region> {
        self.index(address, len).map(|index| &mut self.regions[index])
    }

    pub fn regions_mut(&mut self) -> &mut [Region] {
        &mut self.regions
    }

    /// Where that buffer is mapped.
    pub fn shared(&self, fd: i32) -> Option<&Region> {
        self.regions.iter().find(|region| region.kind == RegionKind::Shared(fd))
    }

    pub fn shared_bytes(&self) -> u64 {
        self.regions.iter().filter(|region| region.base >= SHARED_START).map(|region| u64::from(region.len)).sum()
    }

    /// The table behind [`Space::host`].
    pub fn offsets(&self) -> *const usize {
        self.offsets.raw()
    }

    /// The host's pointer for `address`. It is valid as far as the region of `address` reaches.
    pub fn host(&self, address: u32) -> *mut u8 {
        let offset = self.offsets[(address / GRANULE) as usize];
        std::ptr::with_exposed_provenance_mut(offset.wrapping_add(address as usize))
    }

    /// Reads memory behind the cache's back.
    pub fn peek<const N: usize>(&self, address: u32) -> Option<[u8; N]> {
        // SAFETY: one region holds all the bytes.
        self.region(address, N as u64).map(|_| unsafe { self.host(address).cast::<[u8; N]>().read() })
    }

    pub fn peek_word(&self, address: u32) -> Option<u32> {
        self.peek(address).map(u32::from_le_bytes)
    }

    /// Writes memory behind the cache's back, and says whether it could.
    pub fn poke(&mut self, address: u32, bytes: &[u8]) -> bool {
        let writable = self.region(address, bytes.len() as u64).is_some_and(|region| region.writable);
        if writable {
            // SAFETY: one region holds all the bytes.
            unsafe { self.host(address).copy_from(bytes.as_ptr(), bytes.len()) }
        }
        writable
    }
}
