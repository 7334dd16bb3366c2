//! Memory of which the kernel can tell whether it has been written, without anyone reading it. To *seal* pages is to start that
//! watch.

#[cfg_attr(unix, path = "linux.rs")]
#[cfg_attr(not(unix), path = "unwatched.rs")]
mod system;

pub use system::{PageMap, Pages, let_go_of_file, page_bytes};

use std::ops::Range;
use std::ptr::NonNull;

// SAFETY: the memory is its own, and every access to the bytes is `unsafe`.
unsafe impl Send for Pages {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pages {}

impl Pages {
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The bytes at some addresses.
    ///
    /// # Safety
    /// 1. Nothing may write them while the slice lives.
    pub unsafe fn bytes(&self, addresses: Range<usize>) -> &[u8] {
        let first = self.start.addr().get();
        assert!(first <= addresses.start && addresses.end <= first + self.len);
        // SAFETY: inside the mapping; the rest is obligation 1.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().with_addr(addresses.start), addresses.len()) }
    }
}
