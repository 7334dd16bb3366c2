//! Host memory that owns the NPU copies of the weights in it.
//!
//! The CPU's own buffers would do for the tensors, but they do not tell when a weight is rewritten or freed.

use ggml_backend::{Buffer, BufferType, Result, Tensor, Type};
use rknpu_host::{Block, Weights};
use std::alloc::Layout;
use std::collections::hash_map::{Entry, HashMap};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

const ALIGNMENT: usize = 64;

pub struct HostType;

impl BufferType for HostType {
    fn name(&self) -> String {
        crate::REGISTRY_NAME.into()
    }

    fn alignment(&self) -> usize {
        ALIGNMENT
    }

    fn is_host(&self) -> bool {
        true
    }

    fn alloc(&self, size: usize) -> Result<Box<dyn Buffer>> {
        let layout = Layout::from_size_align(size.max(1), ALIGNMENT)?;
        // SAFETY: the size is not zero.
        let base = NonNull::new(unsafe { std::alloc::alloc(layout) }).ok_or("out of RAM")?;
        Ok(Box::new(HostBuffer { base, layout, weights: Copies::new(), blocks: Copies::new() }))
    }
}

/// What tells one view of weights from another: addresses, type, shape and row stride.
type Key = (Range<usize>, Type, [usize; 4], usize);

pub struct HostBuffer {
    base: NonNull<u8>,
    layout: Layout,
    pub weights: Copies<Weights>,
    /// `None` for weights of which no block can be made.
    pub blocks: Copies<Option<Block>>,
}

// SAFETY: the allocation is the buffer's own, and ggml orders the accesses to it.
unsafe impl Send for HostBuffer {}
// SAFETY: as for `Send`.
unsafe impl Sync for HostBuffer {}

/// The addresses of a tensor's bytes.
pub fn span(tensor: Tensor) -> Range<usize> {
    tensor.data().addr()..tensor.data().addr() + tensor.nbytes()
}

pub fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

/// What the NPU has made of some tensors.
pub struct Copies<T>(Mutex<HashMap<Vec<Key>, Arc<T>>>);

impl<T> Copies<T> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Vec<Key>, Arc<T>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The copy of weights in this buffer, which `upload` makes the first time.
    pub fn get(&self, tensors: &[Tensor], upload: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let keys = tensors.iter().map(|&tensor| (span(tensor), tensor.ty(), tensor.ne(), tensor.nb()[1]));
        Ok(match self.lock().entry(keys.collect()) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(place) => place.insert(Arc::new(upload()?)).clone(),
        })
    }

    fn forget(&self, addresses: &Range<usize>) {
        self.lock().retain(|keys, _| !keys.iter().any(|key| overlap(&key.0, addresses)));
    }
}

impl HostBuffer {
    fn forget(&self, addresses: &Range<usize>) {
        self.weights.forget(addresses);
        self.blocks.forget(addresses);
    }
}

// SAFETY: `base` has the size and alignment asked for, until the drop.
unsafe impl Buffer for HostBuffer {
    fn base(&self) -> NonNull<u8> {
        self.base
    }

    fn set_tensor(&self, tensor: Tensor, offset: usize, data: &[u8]) -> Result<()> {
        self.forget(&span(tensor));
        // SAFETY: the tensor lies in this buffer, and ggml does not use a tensor while it writes it.
        let bytes = unsafe { tensor.bytes_mut() };
        bytes[offset..offset + data.len()].copy_from_slice(data);
        Ok(())
    }

    fn forget_tensors(&self) {
        self.forget(&(0..usize::MAX));
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout.
        unsafe { std::alloc::dealloc(self.base.as_ptr(), self.layout) }
    }
}
