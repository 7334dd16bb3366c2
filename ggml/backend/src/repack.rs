//! Weights in a buffer of ours that have the layout in which the CPU backend multiplies them fastest.
//!
//! The CPU knows such a weight by the type of its buffer. So it is handed to a *companion*: a second name for our buffer,
//! with that type. ggml's own functions choose the layout and write it.

use crate::abi::{RawBuffer, RawBufferType, RawDevice, RawTensor, status, usage};
use crate::context::Context;
use crate::ggml::{ggml, text};
use crate::table::{Slot, Table, word_of};
use crate::{Result, Tensor, Type, cpu_supports};
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

const TYPE_NAME: &str = "CPU_REPACK";

type ListTypes = unsafe extern "C" fn(*mut RawDevice) -> *const *mut RawBufferType;
type InitTensor = unsafe extern "C" fn(*mut RawBuffer, *mut RawTensor) -> c_int;
type SetTensor = unsafe extern "C" fn(*mut RawBuffer, *const RawTensor, *const c_void, usize, usize);

/// Whether a buffer type is the CPU backend's for repacked weights.
///
/// # Safety
/// 1. The type must be live.
pub(crate) unsafe fn is_repacked_type(buft: *mut RawBufferType) -> bool {
    // SAFETY: obligation 1, and a type owns its terminated name.
    unsafe { text((ggml().ggml_backend_buft_name)(buft)) == Some(TYPE_NAME) }
}

/// Allocates a buffer of the CPU backend's type for repacked weights, if it has that among its extra ones. The buffer has
/// one byte, since ggml gives an empty one no functions. It is null if the allocation fails.
fn allocate_sample() -> Option<*mut RawBuffer> {
    let cpu = ggml().cpu_device()?;
    // SAFETY: (1) the device is ggml's, and (2) every ggml gives the function of that name this type.
    let list_types = unsafe { ggml().device_function::<ListTypes>(cpu, "ggml_backend_dev_get_extra_bufts") }?;
    // SAFETY: the list has live types, and ends with null.
    unsafe {
        let list = Some(list_types(cpu)).filter(|list| !list.is_null())?;
        let mut types = (0..).map(|index| *list.add(index)).take_while(|buft| !buft.is_null());
        Some((ggml().ggml_backend_buft_alloc_buffer)(types.find(|&buft| is_repacked_type(buft))?, 1))
    }
}

/// A buffer of the CPU's own of that type, which lends its functions. It is never freed.
fn sample() -> Option<*mut RawBuffer> {
    static SAMPLE: OnceLock<AtomicPtr<RawBuffer>> = OnceLock::new();
    let sample = SAMPLE.get_or_init(|| allocate_sample().unwrap_or_default().into());
    Some(sample.load(Relaxed)).filter(|sample| !sample.is_null())
}

/// The [`sample`], and the function in one slot of its table.
///
/// # Safety
/// 1. `F` must be the type of the function in that slot.
unsafe fn lent<F: Copy>(slot: Slot) -> Result<(*mut RawBuffer, F)> {
    const UNABLE: &str = "the CPU backend cannot repack weights";
    let sample = sample().ok_or(UNABLE)?;
    // SAFETY: the sample is live, and the word is null or, by obligation 1, an `F`.
    let function = unsafe { *word_of(sample, slot).cast::<Option<F>>() }.ok_or(UNABLE)?;
    Ok((sample, function))
}

/// Whether the CPU backend would repack the weights of a product, into a layout of its own that it multiplies faster.
pub fn cpu_repacks(product: Tensor) -> bool {
    let Some(sample) = sample() else { return false };
    let Some(weights) = product.src(0) else { return false };
    // Room for two stand-ins, whose type and shape will be overwritten, and the smallest graph.
    let Ok(context) = Context::new(ggml(), 2, 1) else { return false };

    // `sample` is a buffer of the CPU's type for repacked weights. The CPU takes a product whose weights are in such a buffer
    // only if it can repack them. So it is asked about a copy of this one, with its weights there.
    // SAFETY: ggml makes both stand-ins, so that they have the fields after ours. They outlast the question.
    unsafe {
        let [repacked, node] = [(); 2].map(|()| context.tensor(Type::F32, &[1]));
        repacked.write(RawTensor { buffer: sample, ..*weights.raw() });
        node.write(RawTensor { ..*product.raw() });
        (*node).src[0] = repacked;
        cpu_supports(Tensor::from_raw(node))
    }
}

/// Writes a whole tensor that [is repacked](Tensor::is_repacked), from bytes in its type's own layout.
///
/// # Safety
/// 1. Nothing else may use its bytes meanwhile, and `data` must not be among them.
pub unsafe fn repack(tensor: Tensor, data: &[u8]) -> Result<()> {
    if !tensor.is_repacked() || tensor.root().id() != tensor.id() || data.len() != tensor.nbytes() {
        return Err(format!("{tensor:?} can be repacked only as a whole").into());
    }
    // The CPU backend does the repacking, through the `set_tensor` of a sample buffer of its own.
    // SAFETY: that is the slot's type. The tensor has its layout from `adopt`, and the rest is obligation 1.
    unsafe {
        let (sample, set) = lent::<SetTensor>(ggml().slots.buffer.set_tensor)?;
        set(sample, tensor.raw(), data.as_ptr().cast(), 0, data.len());
    }
    Ok(())
}

/// A buffer's companion, once it has one.
#[derive(Default)]
pub(crate) struct Companion(AtomicPtr<RawBuffer>);

impl Companion {
    /// Assigns a tensor of `buffer` to its companion, and has the CPU backend choose the tensor's repacked layout. `table` and
    /// `size` are the buffer's functions and bytes.
    ///
    /// The CPU knows a repacked weight by its buffer's type. So the companion, which the first call makes, is a second ggml
    /// buffer over the same memory that has this type. `sample` is a buffer of the CPU's own, which lends the type and its
    /// `init_tensor`.
    ///
    /// # Safety
    /// 1. The buffer must be live and own this companion, and no other thread may be laying it out.
    /// 2. The tensor must lie in it, and [`cpu_repacks`] must hold for a product with such weights.
    pub unsafe fn adopt(
        &self,
        buffer: *mut RawBuffer,
        table: Table,
        size: usize,
        tensor: *mut RawTensor,
    ) -> Result<()> {
        // SAFETY: that is the slot's type. By 1 the context outlasts the companion, and by 2 ggml finds a layout.
        unsafe {
            let (sample, choose_layout) = lent::<InitTensor>(ggml().slots.buffer.init_tensor)?;
            // The companion has the CPU's type, but our buffer's functions and context.
            if self.0.load(Relaxed).is_null() {
                let context = (*word_of(buffer, ggml().slots.buffer.context)).cast_mut().cast();
                let companion = (ggml().ggml_backend_buffer_init)(
                    (ggml().ggml_backend_buffer_get_type)(sample),
                    table,
                    context,
                    size,
                );
                (ggml().ggml_backend_buffer_set_usage)(companion, usage::WEIGHTS);
                self.0.store(companion, Relaxed);
            }
            (*tensor).buffer = self.0.load(Relaxed);
            if choose_layout(sample, tensor) == status::SUCCESS {
                Ok(())
            } else {
                Err("the CPU has no layout for it".into())
            }
        }
    }
}

impl Drop for Companion {
    /// Frees the companion, if there is one: the second ggml buffer over our buffer's memory, which holds its repacked weights.
    /// The memory itself is left alone.
    fn drop(&mut self) {
        let companion = *self.0.get_mut();
        if !companion.is_null() {
            // The companion has our buffer's `free`, which would free the context that the two share.
            // SAFETY: it is freed once, and without its function it leaves the context, which is its buffer's, alone.
            unsafe {
                *word_of(companion, ggml().slots.buffer.free) = ptr::null();
                (ggml().ggml_backend_buffer_free)(companion);
            }
        }
    }
}
