//! Buffers with separate CPU and device views, and the 32-bit windows that they are mapped in.
//!
//! The CPU's view stands for a cache of unbounded size: nothing moves between the views except by a sync, or when a
//! line that the CPU dirtied is evicted at the worst moment, just after the NPU wrote to the same place.

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::BTreeMap;
use std::hint::black_box;
use std::ops::Range;
use std::ptr::NonNull;

pub const PAGE: usize = 4096;
const LINE: usize = 64;
pub const MAP_SHIFT: u32 = 32;

/// The offset at which a buffer is mapped.
pub fn map_offset(id: u32) -> u64 {
    u64::from(id) << MAP_SHIFT
}

/// Whether the simulator's own process has memory for a buffer of `len` bytes, in both the CPU's view and the device's, and
/// still enough to run jobs. It tries an allocation to find out. If not, the board is out of pages.
pub fn host_has_room(len: usize) -> bool {
    const WORKING_BYTES: usize = 64 << 20;
    let Ok(layout) = Layout::array::<u8>(len.saturating_mul(2).saturating_add(WORKING_BYTES)) else { return false };
    // The program's own allocator may end it on a failure.
    // SAFETY: the size is not zero, and the memory is freed as it was allocated.
    unsafe { NonNull::new(black_box(System.alloc(layout))).map(|trial| System.dealloc(trial.as_ptr(), layout)) }
        .is_some()
}

/// Zeroed, page-aligned bytes that cost no memory until they are written.
struct Pages {
    _store: Vec<u8>,
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: `start` points into `_store`, which moves with it.
unsafe impl Send for Pages {}

impl Pages {
    fn new(len: usize) -> Self {
        let mut store = vec![0u8; len + PAGE];
        let base = store.as_mut_ptr();
        let start = NonNull::new(base.wrapping_add(base.align_offset(PAGE))).expect("inside an allocation");
        Self { _store: store, start, len }
    }

    /// Borrows only `range`, as the program may be using the rest of a mapped view.
    fn get(&self, range: Range<usize>) -> &[u8] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: in bounds, as just checked.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().add(range.start), range.len()) }
    }

    fn get_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: in bounds, as just checked.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr().add(range.start), range.len()) }
    }

    /// Copies `range` from `other`, leaving equal pages untouched so that unused ones stay free.
    fn copy(&mut self, other: &Self, range: Range<usize>) {
        for (to, from) in self.get_mut(range.clone()).chunks_mut(PAGE).zip(other.get(range).chunks(PAGE)) {
            if to != from {
                to.copy_from_slice(from);
            }
        }
    }
}

/// A window's name: a vendor IOMMU domain, or a `rocket` descriptor.
pub type WindowId = i32;

pub struct Buffer {
    cpu: Pages,
    /// Absent for an uncached buffer, where both sides see the same bytes.
    device: Option<Pages>,
    /// The CPU's view as of the last sync, which tells dirty lines from stale ones. Kept once the NPU has written.
    clean: Option<Pages>,
    pub window: WindowId,
    pub address: u64,
    pub kernel_mapped: bool,
    /// How much of its start is on the chip. That is no faster here, since nobody has measured a gain.
    pub sram: u64,
    /// Handles and mappings.
    pub references: u32,
    /// The job that first wrote here.
    pub first_writer: Option<u32>,
    /// Whether the PPU has written a cube here that it cannot read back.
    pub holds_small_pooling: bool,
}

impl Buffer {
    /// A zeroed buffer at `address` in the address window `window`, with one reference. If it is `cached`, the CPU and
    /// the device have separate copies, which stand for the CPU's cache and for memory.
    pub fn new(len: usize, cached: bool, window: WindowId, address: u64) -> Self {
        let cpu = Pages::new(len);
        let device = cached.then(|| Pages::new(len));
        Self {
            cpu,
            device,
            clean: None,
            window,
            address,
            kernel_mapped: false,
            sram: 0,
            references: 1,
            first_writer: None,
            holds_small_pooling: false,
        }
    }

    pub fn len(&self) -> usize {
        self.cpu.len
    }

    pub fn cached(&self) -> bool {
        self.device.is_some()
    }

    pub fn cpu_pointer(&self) -> NonNull<u8> {
        self.cpu.start
    }

    pub fn cpu(&mut self, range: Range<usize>) -> &mut [u8] {
        self.cpu.get_mut(range)
    }

    pub fn device(&self, range: Range<usize>) -> &[u8] {
        self.device.as_ref().unwrap_or(&self.cpu).get(range)
    }

    /// Lets the NPU write to `range`, and then evicts the CPU's dirty cache lines over it, which is the worst moment for
    /// that. A cached buffer has separate copies for the CPU and the device. From now on it also needs `clean`, the bytes
    /// as of the last sync, to tell the lines that the CPU has changed from those that are merely stale.
    pub fn device_write(&mut self, range: Range<usize>, write: impl FnOnce(&mut [u8])) {
        let Some(device) = &mut self.device else { return write(self.cpu.get_mut(range)) };
        self.clean.get_or_insert_with(|| {
            let mut clean = Pages::new(device.len);
            clean.copy(device, 0..device.len);
            clean
        });
        write(device.get_mut(range.clone()));
        self.write_back(range);
    }

    /// Writes the CPU's dirty lines to memory.
    pub fn write_back(&mut self, range: Range<usize>) {
        self.holds_small_pooling = false;
        self.evict(range);
    }

    /// Copies the CPU's dirty cache lines in `range` to the device's view. They are those that differ from `clean`, the
    /// bytes as of the last sync. Until the NPU has written there is no such copy, and any difference is the CPU's. An
    /// uncached buffer has only one view.
    fn evict(&mut self, range: Range<usize>) {
        let range = whole_lines(range);
        let Some(device) = &mut self.device else { return };
        let Some(clean) = &mut self.clean else { return device.copy(&self.cpu, range) };
        let cpu = self.cpu.get(range.clone()).as_chunks::<LINE>().0;
        let clean = clean.get_mut(range.clone()).as_chunks_mut::<LINE>().0;
        for ((cpu, clean), device) in cpu.iter().zip(clean).zip(device.get_mut(range).as_chunks_mut().0) {
            if cpu != clean {
                (*clean, *device) = (*cpu, *cpu);
            }
        }
    }

    /// Drops the CPU's cache lines in `range`, so that it sees what the device sees. Dirty ones reach memory first:
    /// programs that pass on boards rely on that.
    pub fn invalidate(&mut self, range: Range<usize>) {
        self.evict(range.clone());
        let range = whole_lines(range);
        let Some(device) = &self.device else { return };
        for view in [Some(&mut self.cpu), self.clean.as_mut()].into_iter().flatten() {
            view.copy(device, range.clone());
        }
    }
}

fn whole_lines(range: Range<usize>) -> Range<usize> {
    range.start / LINE * LINE..range.end.next_multiple_of(LINE)
}

/// The buffers of one window, as start address → (end address, buffer id).
#[derive(Default)]
pub struct AddressWindow(pub BTreeMap<u64, (u64, u32)>);

impl AddressWindow {
    /// The address of a free run of `len` bytes in `span`: the highest or the lowest.
    pub fn find_room(&self, span: Range<u64>, len: u64, from_top: bool) -> Option<u64> {
        let starts = std::iter::once(span.start).chain(self.0.values().map(|&(end, _)| end));
        let ends = self.0.keys().copied().chain([span.end]);
        let mut gaps = starts.zip(ends).filter(|(start, end)| end - start >= len);
        if from_top { gaps.last().map(|(_, end)| end - len) } else { gaps.next().map(|(start, _)| start) }
    }

    /// The buffer that holds all of `len` bytes at `address`, and their place in it.
    pub fn resolve(&self, address: u64, len: usize) -> Option<(u32, Range<usize>)> {
        let (&start, &(end, id)) = self.0.range(..=address).next_back()?;
        let offset = (address - start) as usize;
        (address + len as u64 <= end).then_some((id, offset..offset + len))
    }
}
