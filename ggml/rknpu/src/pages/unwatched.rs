//! Pages on a system that is not Linux, where only a simulated board runs. They cannot be sealed.

use std::alloc::{self, Layout};
use std::io;
use std::ops::Range;
use std::ptr::NonNull;

pub fn page_bytes() -> usize {
    4096
}

pub fn let_go_of_file(_: &[u8]) {}

/// An allocation that starts on a page.
pub struct Pages {
    pub(super) start: NonNull<u8>,
    pub(super) len: usize,
    layout: Layout,
}

impl Pages {
    /// Zeros.
    pub fn new(len: usize) -> io::Result<Self> {
        let layout = Layout::from_size_align(len.max(1), page_bytes()).map_err(io::Error::other)?;
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { start, len, layout })
    }

    /// # Safety
    /// 1. Nothing may write those pages during the call, as on Linux.
    pub unsafe fn seal(&self, _: Range<usize>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and slices of it borrow `self`.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) };
    }
}

/// There is none.
pub enum PageMap {}

impl PageMap {
    pub fn get() -> Option<&'static Self> {
        None
    }

    pub fn is_sealed(&self, _: &Range<usize>) -> bool {
        match *self {}
    }
}
