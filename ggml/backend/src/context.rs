//! Tensors and graphs of our own, made by the running ggml and so in its layout.

use crate::abi::{ContextParameters, RawContext, RawGraph, RawTensor};
use crate::ggml::Functions;
use crate::{Result, Type};
use std::ops::Range;

/// Memory that is aligned as ggml aligns a tensor's.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(crate) struct Line(#[expect(dead_code, reason = "ggml reads and writes it")] [u8; 64]);

impl Line {
    /// Allocates at least so many bytes.
    pub fn zeros(bytes: usize) -> Vec<Self> {
        vec![Self([0; 64]); bytes.div_ceil(size_of::<Self>())]
    }
}

/// Holds descriptions of tensors, without their data, and one graph. ggml aborts if more is made than there is room for.
pub(crate) struct Context<'a> {
    functions: &'a Functions,
    pub raw: *mut RawContext,
    memory: Vec<Line>,
    nodes: usize,
}

impl<'a> Context<'a> {
    /// Makes a context with room for so many tensors, and for a graph of so many nodes.
    pub fn new(functions: &'a Functions, tensors: usize, nodes: usize) -> Result<Self> {
        // `false` leaves out the graph's gradients.
        // SAFETY: both functions only compute a size.
        let bytes = unsafe {
            tensors * (functions.ggml_tensor_overhead)() + (functions.ggml_graph_overhead_custom)(nodes, false)
        };
        let mut memory = Line::zeros(bytes);
        let parameters = ContextParameters { bytes, memory: memory.as_mut_ptr().cast(), without_data: true };
        // SAFETY: the memory is aligned, and outlives the context.
        let raw = unsafe { (functions.ggml_init)(parameters) };
        if raw.is_null() {
            return Err("ggml_init fails".into());
        }
        Ok(Self { functions, raw, memory, nodes })
    }

    /// The addresses of all that it holds.
    pub fn addresses(&self) -> Range<usize> {
        let Range { start, end } = self.memory.as_ptr_range();
        start.addr()..end.addr()
    }

    /// Makes a contiguous tensor, which has no data.
    ///
    /// # Safety
    /// 1. The running ggml must have the type.
    pub unsafe fn tensor(&self, ty: Type, shape: &[i64]) -> *mut RawTensor {
        // SAFETY: obligation 1, and the shape has so many dimensions.
        unsafe { (self.functions.ggml_new_tensor)(self.raw, ty, shape.len() as _, shape.as_ptr()) }
    }

    /// Makes the one graph, which is empty and has no gradients.
    pub fn graph(&self) -> *mut RawGraph {
        // SAFETY: the context is live.
        unsafe { (self.functions.ggml_new_graph_custom)(self.raw, self.nodes, false) }
    }
}

impl Drop for Context<'_> {
    fn drop(&mut self) {
        // SAFETY: it is freed once.
        unsafe { (self.functions.ggml_free)(self.raw) }
    }
}
