//! Host storage that starts as zeros and takes memory only where it is touched.

use std::alloc::{self, Layout};
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use bytemuck::Pod;

use super::PAGE;

/// A zeroed array behind a raw pointer, so that the bus can keep a pointer to it while the machine is borrowed.
pub(crate) struct Zeroed<T: Pod> {
    start: NonNull<T>,
    len: usize,
}

// SAFETY: it owns plain data.
unsafe impl<T: Pod> Send for Zeroed<T> {}
// SAFETY: as above.
unsafe impl<T: Pod> Sync for Zeroed<T> {}

impl<T: Pod> Zeroed<T> {
    /// Allocates `len` zeros. Gives `None` if the host is out of memory, or if `len` is 0.
    pub fn new(len: usize) -> Option<Self> {
        let layout = Layout::array::<T>(len).ok().filter(|layout| layout.size() > 0)?;
        // SAFETY: the size is not zero. With a small alignment this is `calloc`, which touches no fresh page.
        NonNull::new(unsafe { alloc::alloc_zeroed(layout) }.cast()).map(|start| Zeroed { start, len })
    }

    pub fn raw(&self) -> *mut T {
        self.start.as_ptr()
    }
}

impl<T: Pod> Deref for Zeroed<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the allocation holds `len` values, and any bits are a `T`.
        unsafe { std::slice::from_raw_parts(self.raw(), self.len) }
    }
}

impl<T: Pod> DerefMut for Zeroed<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.raw(), self.len) }
    }
}

impl<T: Pod> Drop for Zeroed<T> {
    fn drop(&mut self) {
        if let Ok(layout) = Layout::array::<T>(self.len) {
            // SAFETY: `new` allocated it with this layout.
            unsafe { alloc::dealloc(self.raw().cast(), layout) }
        }
    }
}

/// Whole pages of simulated memory. The host program may hold a pointer to them, so they are reached by pointer only.
pub(crate) struct Block {
    storage: Zeroed<u8>,
    /// The bytes of `storage` before its first whole page.
    skip: usize,
    len: usize,
}

impl Block {
    /// Zeroed, page-aligned memory of at least `len` bytes, in whole pages. It is `None` if there is not that much.
    pub fn new(len: usize) -> Option<Block> {
        let page = PAGE as usize;
        let len = len.max(1).checked_next_multiple_of(page)?;
        // A spare page leaves room to align the start.
        let storage = Zeroed::<u8>::new(len.checked_add(page)?)?;
        let address = storage.raw().addr();
        Some(Block { storage, skip: address.next_multiple_of(page) - address, len })
    }

    pub fn start(&self) -> *mut u8 {
        self.storage.raw().wrapping_add(self.skip)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Copies `bytes` in at `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.len);
        // SAFETY: the range was just checked.
        unsafe { self.start().add(offset).copy_from(bytes.as_ptr(), bytes.len()) }
    }
}
