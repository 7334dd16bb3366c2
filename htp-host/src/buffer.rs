//! Shared buffers, and the places in them that ops read and write.

use crate::link::{MAX_BYTES, Memory};
use crate::team::Team;
use crate::{Error, Tiling};
use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock, RwLockWriteGuard};

/// Page-aligned memory that both the CPU and one session's DSP can use. It starts as zeros, and outlives a lost DSP.
pub struct Buffer {
    // Dropped in this order: the memory must go while the session is open.
    pub(crate) memory: Memory,
    team: Arc<Team>,
    len: usize,
    /// Guards the bytes against the host's other threads. It is held for writing while a batch is sent.
    access: RwLock<()>,
}

impl Buffer {
    /// The most bytes that one buffer can have.
    pub const MAX_BYTES: usize = MAX_BYTES;

    pub(crate) fn new(team: &Arc<Team>, len: usize) -> Result<Self, Error> {
        Ok(Self { memory: team.alloc(len)?, team: team.clone(), len, access: RwLock::new(()) })
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether its size is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address of its first byte. Whoever goes through this must keep clear of running ops, and of `read` and `write`.
    pub fn as_ptr(&self) -> *mut u8 {
        self.memory.ptr.as_ptr()
    }

    /// Lends out the bytes, once no op is using them.
    pub fn read<T>(&self, reader: impl FnOnce(&[u8]) -> T) -> T {
        self.read_range(0..self.len, reader)
    }

    /// Lends out the bytes for changing, once nothing else is using them.
    pub fn write<T>(&self, writer: impl FnOnce(&mut [u8]) -> T) -> T {
        self.write_range(0..self.len, writer)
    }

    /// Lends out some of the bytes, once no op is using them. It panics if they are outside the buffer. While a hung DSP may
    /// yet write to them, `reader` gets a copy.
    pub fn read_range<T>(&self, range: Range<usize>, reader: impl FnOnce(&[u8]) -> T) -> T {
        let _access = self.access.read().unwrap_or_else(PoisonError::into_inner);
        let bytes = self.pointer_to(range);
        // This waits for the batches in flight, and is false if a hung DSP may yet write.
        if !self.settle() {
            // SAFETY: (1) `pointer_to` has checked that they are within the allocation.
            let words = unsafe { snapshot(bytes) };
            return reader(&bytemuck::cast_slice(&words)[..bytes.len()]);
        }
        // SAFETY: the bytes are initialised, no DSP writes them, and the lock keeps other writers out.
        reader(unsafe { &*bytes })
    }

    /// Lends out some of the bytes for changing, once nothing else is using them. It panics if they are outside the buffer.
    /// While a hung DSP may yet write to them, `writer` gets a copy, which is then written back.
    pub fn write_range<T>(&self, range: Range<usize>, writer: impl FnOnce(&mut [u8]) -> T) -> T {
        let _access = self.lock();
        let bytes = self.pointer_to(range);
        // This waits for the batches in flight, and is false if a hung DSP may yet write.
        if !self.settle() {
            // SAFETY: (1) `pointer_to` has checked that they are within the allocation.
            let mut words = unsafe { snapshot(bytes) };
            let copy = &mut bytemuck::cast_slice_mut(&mut words)[..bytes.len()];
            let outcome = writer(copy);
            for (index, &byte) in copy.iter().enumerate() {
                // SAFETY: the byte is within the allocation. A hung DSP may write it too, hence the volatile write.
                unsafe { bytes.cast::<u8>().add(index).write_volatile(byte) };
            }
            return outcome;
        }
        // SAFETY: the bytes are initialised, no DSP uses them, and the lock keeps everyone else out.
        writer(unsafe { &mut *bytes })
    }

    fn pointer_to(&self, range: Range<usize>) -> *mut [u8] {
        assert!(range.start <= range.end && range.end <= self.len, "{range:?} is outside a buffer of {}", self.len);
        std::ptr::slice_from_raw_parts_mut(self.as_ptr().wrapping_add(range.start), range.len())
    }

    /// Waits for the batches of every session that can reach it. Gives false if a hung DSP may yet write to it, in which
    /// case only a copy can be lent out.
    fn settle(&self) -> bool {
        self.team.settle();
        self.memory.settle()
    }

    /// Names a tensor that starts at `offset` and is laid out as its strides say.
    pub fn flat(&self, offset: usize) -> Operand<'_> {
        Operand { buffer: self, offset, tiled: None }
    }

    /// Names a tensor that was stored at `offset` through `tiling`, or a view that starts `view_offset` bytes into it.
    ///
    /// `view_offset` and the view's strides count in the original, untiled bytes.
    pub fn tiled(&self, offset: usize, tiling: Tiling, view_offset: usize) -> Operand<'_> {
        Operand { buffer: self, offset, tiled: Some((tiling, view_offset)) }
    }

    /// Keeps the host's other threads from the bytes. It does not wait for the DSP.
    pub(crate) fn lock(&self) -> RwLockWriteGuard<'_, ()> {
        self.access.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn belongs_to(&self, team: &Arc<Team>) -> bool {
        Arc::ptr_eq(&self.team, team)
    }
}

/// Copies bytes that may be changing, into memory that is aligned for any element. The last word is filled up with zeros.
///
/// # Safety
/// 1. All of `bytes` must stay mapped during the call.
unsafe fn snapshot(bytes: *const [u8]) -> Vec<u64> {
    let mut words = vec![0; bytes.len().div_ceil(size_of::<u64>())];
    for (index, byte) in bytemuck::cast_slice_mut::<_, u8>(&mut words)[..bytes.len()].iter_mut().enumerate() {
        // SAFETY: the byte is mapped, by obligation 1.
        *byte = unsafe { bytes.cast::<u8>().add(index).read_volatile() };
    }
    words
}

/// Where an op's input or output is. Made by [`Buffer::flat`] or [`Buffer::tiled`].
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub(crate) buffer: &'a Buffer,
    pub(crate) offset: usize,
    pub(crate) tiled: Option<(Tiling, usize)>,
}

impl Operand<'_> {
    /// Gives the operand that starts so many bytes further on. They count in the untiled layout.
    pub(crate) fn skip(self, bytes: usize) -> Self {
        match self.tiled {
            Some((tiling, view_offset)) => Self { tiled: Some((tiling, view_offset.saturating_add(bytes))), ..self },
            None => Self { offset: self.offset.saturating_add(bytes), ..self },
        }
    }

    /// Whether it is in tiles, of which some have a scale that is not finite. It waits for no op, as none writes tiles.
    pub(crate) fn has_wild_scales(&self) -> bool {
        let Some((tiling, _)) = self.tiled else { return false };
        let _access = self.buffer.access.read().unwrap_or_else(PoisonError::into_inner);
        let range = tiling.flags();
        let flags = self.buffer.pointer_to(self.offset + range.start..self.offset + range.end);
        // Each stripe has a byte, which is set if one of its scales is not finite.
        let mut any_flag = 0;
        for index in 0..flags.len() {
            // SAFETY: they are within the allocation, and the lock keeps the host's writers out.
            any_flag |= unsafe { flags.cast::<u8>().add(index).read_volatile() };
        }
        any_flag != 0
    }
}
