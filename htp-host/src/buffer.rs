//! Shared buffers, and the places in them that ops read and write.

use crate::link::{MAX_BYTES, Memory};
use crate::team::Team;
use crate::{Error, Tiling};
use std::sync::{Arc, PoisonError, RwLock, RwLockWriteGuard};

/// Page-aligned memory that both the CPU and one session's DSP can use. It starts as zeros, and outlives a lost DSP.
pub struct Buffer {
    // Dropped in this order: the memory must go while the session is open.
    pub(crate) memory: Memory,
    team: Arc<Team>,
    len: usize,
    /// Stands for the bytes. It is held for writing while a batch is sent.
    access: RwLock<()>,
}

impl Buffer {
    /// The largest size.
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

    /// Its first byte. Whoever goes through this must keep clear of running ops, and of `read` and `write`.
    pub fn as_ptr(&self) -> *mut u8 {
        self.memory.ptr.as_ptr()
    }

    /// Lends out the bytes, once no op is using them.
    pub fn read<T>(&self, reader: impl FnOnce(&[u8]) -> T) -> T {
        let _access = self.access.read().unwrap_or_else(PoisonError::into_inner);
        self.team.settle();
        // SAFETY: the allocation has `len` initialised bytes, and the lock keeps writers out.
        reader(unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) })
    }

    /// Lends out the bytes for changing, once nothing else is using them.
    pub fn write<T>(&self, writer: impl FnOnce(&mut [u8]) -> T) -> T {
        let _access = self.lock();
        self.team.settle();
        // SAFETY: the allocation has `len` initialised bytes, and the lock keeps everyone else out.
        writer(unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len) })
    }

    /// A tensor that starts at `offset` and is laid out as its strides say.
    pub fn flat(&self, offset: usize) -> Operand<'_> {
        Operand { buffer: self, offset, tiled: None }
    }

    /// A tensor that was stored at `offset` through `tiling`, or a view that starts `view_offset` bytes into it.
    ///
    /// `view_offset` and the view's strides count in the original, untiled bytes.
    pub fn tiled(&self, offset: usize, tiling: Tiling, view_offset: usize) -> Operand<'_> {
        Operand { buffer: self, offset, tiled: Some((tiling, view_offset)) }
    }

    pub(crate) fn lock(&self) -> RwLockWriteGuard<'_, ()> {
        self.access.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn belongs_to(&self, team: &Arc<Team>) -> bool {
        Arc::ptr_eq(&self.team, team)
    }
}

/// Where an op's input or output is. Made by [`Buffer::flat`] or [`Buffer::tiled`].
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub(crate) buffer: &'a Buffer,
    pub(crate) offset: usize,
    pub(crate) tiled: Option<(Tiling, usize)>,
}
