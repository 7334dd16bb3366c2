//! Tensors in shared memory.

use crate::failure::{Failure, failure};
use crate::monitor::Tables;
use crate::os::cache;
use core::marker::PhantomData;
use fastrpc_idl::DataType;
use fastrpc_idl::batch::{TensorDesc, WORDS_BUFFER};

/// A mapped tensor. Every access is checked against its extent.
pub struct Tensor<'a> {
    pub data_type: DataType,
    pub shape: [usize; 4],
    /// Of dimensions 1 to 3, in bytes.
    pub strides: [usize; 3],
    address: usize,
    extent: usize,
    mapped: PhantomData<&'a ()>,
}

impl<'a> Tensor<'a> {
    /// # Safety
    /// The tensor's buffer must be mapped at `base` for `'a`, unless that is the batch's words.
    pub unsafe fn new(desc: &TensorDesc, tables: &Tables<'a>, base: usize) -> Result<Self, Failure> {
        let TensorDesc { buffer, offset, extent, data_type, shape, strides } = *desc;
        let data_type = DataType::from_id(data_type).ok_or_else(|| failure!(Invalid, "unknown type {data_type}"))?;
        let place = match buffer {
            WORDS_BUFFER => Some((tables.words.as_ptr() as usize, size_of_val(tables.words) as u32)),
            _ => tables.buffers.get(buffer as usize).map(|desc| (base, desc.bytes)),
        };
        let Some((start, _)) = place.filter(|&(_, bytes)| offset.saturating_add(extent) <= bytes) else {
            return Err(failure!(Invalid, "{extent} bytes at {offset} are outside buffer {buffer}"));
        };
        Ok(Self {
            data_type,
            shape: shape.map(|size| size as usize),
            strides: strides.map(|stride| stride as usize),
            address: start + offset as usize,
            extent: extent as usize,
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

    /// Lets the core read the tensor's current contents, which DMA or the host may have written behind its caches.
    #[inline(never)]
    pub fn words(&self) -> Words<'_> {
        // SAFETY: the extent is mapped.
        unsafe { cache::refresh(self.address as *const u8, self.extent) };
        Words(self)
    }
}

/// A tensor that the scalar core may read.
#[derive(Clone, Copy)]
pub struct Words<'a>(&'a Tensor<'a>);

impl Words<'_> {
    /// So many I32, or I64 if they are `long`, at a stride. There must be one.
    #[inline]
    pub fn integers(self, offset: usize, stride: usize, count: usize, long: bool) -> impl Iterator<Item = i64> {
        let first = self.0.address(offset, (count as u64 - 1) * stride as u64 + (4 << u32::from(long)));
        let is_aligned = (first | stride).is_multiple_of(4);
        (0..count).map(move |index| {
            let at = |half: usize| (first + index * stride + 4 * half) as *const i32;
            // SAFETY: the words are within the extent.
            let word = |half| unsafe { if is_aligned { at(half).read_volatile() } else { at(half).read_unaligned() } };
            if long { i64::from(word(1)) << 32 | i64::from(word(0) as u32) } else { word(0).into() }
        })
    }

    #[inline]
    pub fn at(self, offset: usize) -> i32 {
        // SAFETY: the four bytes are within the extent.
        unsafe { (self.0.address(offset, 4) as *const i32).read_unaligned() }
    }
}
