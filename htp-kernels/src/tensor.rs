//! Tensors in shared memory, or resident in VTCM.

use crate::failure::{Failure, failure};
use crate::hvx::{Cells, Vector};
use crate::os::cache;
use crate::staging::Staging;
use core::marker::PhantomData;
use core::ops::Range;
use fastrpc_idl::batch::{TensorDesc, VTCM_BUFFER};
use fastrpc_idl::{DataType, VECTOR_BYTES};

/// A mapped tensor. Every access is checked against its extent.
pub struct Tensor<'a> {
    pub data_type: DataType,
    pub shape: [usize; 4],
    /// The strides of dimensions 1 to 3, in bytes.
    pub strides: [usize; 3],
    address: usize,
    /// The bytes from `address` on that may be reached.
    extent: usize,
    is_resident: bool,
    mapped: PhantomData<&'a ()>,
}

impl<'a> Tensor<'a> {
    /// Checks a descriptor against the `memory` of its buffer.
    ///
    /// # Safety
    /// 1. `memory` must be the addresses of the tensor's buffer, and be mapped for `'a`.
    /// 2. For a resident tensor it must be VTCM that is apart from the op's area and from the feed's ring.
    #[inline(always)]
    pub unsafe fn new(desc: &TensorDesc, memory: Range<usize>) -> Result<Self, Failure> {
        let TensorDesc { buffer, offset, extent, data_type, shape, strides } = *desc;
        let data_type = DataType::from_id(data_type).ok_or_else(|| failure!(Invalid, "unknown type {data_type}"))?;
        if offset.saturating_add(extent) as usize > memory.end.wrapping_sub(memory.start) {
            return Err(failure!(Invalid, "{extent} bytes at {offset} are outside buffer {buffer}"));
        }
        Ok(Self {
            data_type,
            shape: shape.map(|size| size as usize),
            strides: strides.map(|stride| stride as usize),
            address: memory.start + offset as usize,
            extent: extent as usize,
            is_resident: buffer == VTCM_BUFFER,
            mapped: PhantomData,
        })
    }

    /// The offset of a row, by its indices along dimensions 1 to 3.
    #[inline]
    pub fn row(&self, [i1, i2, i3]: [usize; 3]) -> usize {
        i1 * self.strides[0] + i2 * self.strides[1] + i3 * self.strides[2]
    }

    /// The address of `bytes` at `offset`. Panics if they are outside the tensor.
    #[inline]
    pub fn address(&self, offset: usize, bytes: u64) -> usize {
        assert!(offset as u64 + bytes <= self.extent as u64, "{bytes} bytes at {offset} are outside their tensor");
        self.address + offset
    }

    #[inline(always)]
    pub fn is_resident(&self) -> bool {
        self.is_resident
    }

    /// The vectors of a resident tensor, from `offset` on.
    #[inline(always)]
    fn resident(&self, offset: usize) -> *mut [Vector] {
        let start = self.address(offset, 0);
        assert!(self.is_resident && start.is_multiple_of(VECTOR_BYTES), "a tensor is not in whole vectors of VTCM");
        core::ptr::slice_from_raw_parts_mut(start as *mut Vector, (self.extent - offset) / VECTOR_BYTES)
    }

    /// Lends a resident tensor from `offset` on, for a thread to read while the op writes none of it.
    #[inline(always)]
    pub fn vectors(&self, offset: usize) -> &[Vector] {
        // SAFETY: they are in VTCM, and any bytes are a vector. If the host had planned a write meanwhile, either value would do.
        unsafe { &*self.resident(offset) }
    }

    /// Lends a resident tensor from `offset` on, for a thread to write its own part of.
    #[inline(always)]
    pub fn cells(&self, offset: usize) -> &Cells {
        // SAFETY: as above. If two threads chose the same vector, one would win.
        unsafe { &*(self.resident(offset) as *const Cells) }
    }

    /// Lends so many vectors of a resident tensor from `offset` on, for a thread to read, and perhaps to write its results over.
    #[inline(always)]
    pub fn lend(&self, offset: usize, len: usize) -> Lent<'_> {
        Lent(&self.cells(offset)[..len])
    }

    /// Lends a resident tensor for so many `workers` to fill together, unless it `is_filled` already.
    #[inline(always)]
    pub fn staging(&self, workers: usize, is_filled: bool) -> Staging<'_> {
        // SAFETY: 1. They are in VTCM, and apart from the op's area and the ring by the contract of `new`.
        unsafe { Staging::from_raw(self.resident(0), if is_filled { 0 } else { workers }) }
    }

    /// Lets the core read the tensor's current contents, which DMA or the host may have written behind its caches.
    #[inline(never)]
    pub fn words(&self) -> Words<'_> {
        assert!(!self.is_resident, "indices cannot be in VTCM");
        // SAFETY: 1. The extent is mapped.
        unsafe { cache::refresh(self.address as *const u8, self.extent) };
        Words(self)
    }
}

/// One thread's part of a resident tensor. It cannot be written through this while it is being read through this.
#[derive(Default)]
pub struct Lent<'a>(&'a Cells);

impl Lent<'_> {
    #[inline(always)]
    pub fn vectors(&self) -> &[Vector] {
        // SAFETY: a cell has its content's layout, and writing takes `&mut self`. Whoever writes one loan while reading another first
        // sees that they are apart.
        unsafe { &*(core::ptr::from_ref(self.0) as *const [Vector]) }
    }

    #[inline(always)]
    pub fn cells(&mut self) -> &Cells {
        self.0
    }

    /// Whether the two have no vector in common.
    #[inline(always)]
    pub fn is_apart_from(&self, other: &Self) -> bool {
        let [own, other] = [self.0, other.0].map(<[_]>::as_ptr_range);
        own.end <= other.start || other.end <= own.start
    }
}

/// A tensor that the scalar core may read.
#[derive(Clone, Copy)]
pub struct Words<'a>(&'a Tensor<'a>);

impl Words<'_> {
    /// Reads `count` integers that are `stride` bytes apart: I64 if they are `long`, and otherwise I32. `count` must
    /// not be 0.
    #[inline]
    pub fn integers(self, offset: usize, stride: usize, count: usize, long: bool) -> impl Iterator<Item = i64> {
        // This checks all up to the end of the last integer, which has 4 bytes or 8. An I64 is read as two words, low
        // first.
        let first = self.0.address(offset, (count as u64 - 1) * stride as u64 + (4 << u32::from(long)));
        let is_aligned = (first | stride).is_multiple_of(4);
        (0..count).map(move |index| {
            let at = |half: usize| (first + index * stride + 4 * half) as *const i32;
            // SAFETY: the words are within the extent. A volatile read must be aligned. The compiler keeps it as one
            // load of a word, which an unaligned read need not be.
            let word = |half| unsafe { if is_aligned { at(half).read_volatile() } else { at(half).read_unaligned() } };
            if long { i64::from(word(1)) << 32 | i64::from(word(0) as u32) } else { word(0).into() }
        })
    }

    /// Reads the I32 at a byte offset.
    #[inline]
    pub fn at(self, offset: usize) -> i32 {
        // SAFETY: the four bytes are within the extent.
        unsafe { (self.0.address(offset, 4) as *const i32).read_unaligned() }
    }
}
