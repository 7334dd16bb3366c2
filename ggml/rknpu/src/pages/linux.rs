//! Pages on Linux. To seal them is to move their contents to a file in RAM, and map that privately in their place. A write then
//! gives the process its own copy of the page, and `/proc/self/pagemap` shows which pages are still the file's.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::ptr::{self, NonNull};
use std::sync::LazyLock;

// The bits of a page's entry in the page map.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const OF_A_FILE: u64 = 1 << 61;
const ENTRY_BYTES: usize = 8;
/// `MREMAP_MAYMOVE | MREMAP_FIXED`. The `libc` crate has neither them nor their function on Android.
const MOVE_TO_ADDRESS: libc::c_ulong = 0x1 | 0x2;

pub fn page_bytes() -> usize {
    // SAFETY: it only asks.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Unmaps the pages of some bytes if they come unchanged from a mapped file, so that the process does not hold them beside
/// the copy that it has made. They come back when they are read.
pub fn let_go_of_file(bytes: &[u8]) {
    let start = bytes.as_ptr().addr();
    let end = bytes.as_ptr_range().end.addr();
    // Only pages that lie wholly within the bytes are unmapped.
    let pages = start.next_multiple_of(page_bytes())..end / page_bytes() * page_bytes();
    // `is_sealed` says that the process has no private copy of any of them, which would be lost.
    if !pages.is_empty() && PageMap::get().is_some_and(|map| map.is_sealed(&pages)) {
        // SAFETY: no page has contents of the process's own, and nothing writes one while it is borrowed. Locked pages refuse.
        unsafe {
            libc::madvise(bytes.as_ptr().with_addr(pages.start).cast_mut().cast(), pages.len(), libc::MADV_DONTNEED)
        };
    }
}

/// A private mapping, which starts on a page.
pub struct Pages {
    pub(super) start: NonNull<u8>,
    pub(super) len: usize,
}

impl Pages {
    /// Zeros.
    pub fn new(len: usize) -> io::Result<Self> {
        Self::map(len, None)
    }

    /// Maps `len` bytes privately, to read and write: the start of a file, or without one, zeros.
    fn map(len: usize, file: Option<&File>) -> io::Result<Self> {
        let (flags, fd) = file.map_or((libc::MAP_ANONYMOUS, -1), |file| (0, file.as_raw_fd()));
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, access, libc::MAP_PRIVATE | flags, fd, 0) };
        let start = NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED);
        start.map(|start| Self { start, len }).ok_or_else(io::Error::last_os_error)
    }

    /// Seals whole pages: moves their contents to a file in RAM, and maps that privately in their place, so that the page map
    /// shows any later write. The contents stay the same throughout, so other threads may go on reading.
    ///
    /// # Safety
    /// 1. Nothing may write those pages during the call.
    pub unsafe fn seal(&self, addresses: Range<usize>) -> io::Result<()> {
        let place = self.start.as_ptr().with_addr(addresses.start).cast();
        let len = addresses.len();
        // SAFETY: obligation 1.
        let contents = unsafe { self.bytes(addresses) };
        // A new mapping would undo an `mlock` by the application. On private memory this `msync` does nothing, except that
        // it fails if the pages are locked.
        // SAFETY: the pages are ours.
        if unsafe { libc::msync(place, len, libc::MS_INVALIDATE) } != 0 {
            return Err(io::Error::last_os_error());
        }
        let sealed = Self::map(len, Some(&file_in_ram(contents)?))?;
        // Unlike mapping the file in place, a move that is refused leaves the old pages.
        // SAFETY: both mappings are ours, and hold the same bytes.
        if unsafe { libc::syscall(libc::SYS_mremap, sealed.start.as_ptr(), len, len, MOVE_TO_ADDRESS, place) } == -1 {
            return Err(io::Error::last_os_error());
        }
        // The mapping has moved, so nothing is left to unmap at its old address.
        std::mem::forget(sealed);
        Ok(())
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and slices of it borrow `self`.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// Makes a file with these contents, which is in RAM and has no path.
fn file_in_ram(contents: &[u8]) -> io::Result<File> {
    // Writing beyond `ulimit -f` would raise a fatal signal.
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is a place to write.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    if limit.rlim_cur < contents.len() as libc::rlim_t {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    // Android's C library has the function only from version 11.
    // SAFETY: the name is a C string.
    let fd = unsafe { libc::syscall(libc::SYS_memfd_create, c"ggml-rknpu".as_ptr(), libc::MFD_CLOEXEC) };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new.
    let mut file = unsafe { File::from_raw_fd(fd as i32) };
    file.write_all(contents).map(|()| file)
}

/// The kernel's list of this process's pages.
pub struct PageMap {
    file: File,
    /// A child after `fork` inherits the file, which goes on describing its parent.
    process: u32,
}

impl PageMap {
    /// It is absent where it cannot be opened, or fails a trial, as under emulators and in some sandboxes.
    pub fn get() -> Option<&'static Self> {
        static MAP: LazyLock<Option<PageMap>> = LazyLock::new(|| {
            let map = PageMap { file: File::open("/proc/self/pagemap").ok()?, process: std::process::id() };
            map.passes_trial().then_some(map)
        });
        MAP.as_ref().filter(|map| map.process == std::process::id())
    }

    /// Tests that the kernel's page map can be trusted to show writes. A page is sealed, which maps it privately from a
    /// file. It must still show as the file's after a read, and no longer after a write.
    fn passes_trial(&self) -> bool {
        let Ok(page) = Pages::new(page_bytes()) else { return false };
        let addresses = page.start.addr().get()..page.start.addr().get() + page.len;
        // SAFETY: nothing else knows of the page.
        unsafe {
            let survives_a_read =
                page.seal(addresses.clone()).is_ok() && page.start.read_volatile() == 0 && self.is_sealed(&addresses);
            page.start.write_volatile(1);
            survives_a_read && !self.is_sealed(&addresses)
        }
    }

    /// Whether the process has no copy of its own of any of the whole pages at some addresses. If they were sealed, none has
    /// been written since. The answer is no if the page map cannot be read.
    pub fn is_sealed(&self, addresses: &Range<usize>) -> bool {
        // The map has an entry for each page, and so many are read at once.
        const BATCH: usize = 1024;
        let pages = addresses.start / page_bytes()..addresses.end / page_bytes();
        let mut entries = [[0; ENTRY_BYTES]; BATCH];
        pages.clone().step_by(BATCH).all(|first| {
            let entries = &mut entries[..BATCH.min(pages.end - first)];
            let is_own_copy = |entry: u64| entry & (PRESENT | SWAPPED) != 0 && entry & OF_A_FILE == 0;
            self.file.read_exact_at(entries.as_flattened_mut(), (first * ENTRY_BYTES) as u64).is_ok()
                && !entries.iter().any(|&entry| is_own_copy(u64::from_ne_bytes(entry)))
        })
    }
}
