//! Views of ggml's tensors.

use crate::abi::{MAX_SOURCES, RawBuffer, RawTensor, flag, precision, usage};
use crate::buffer::{Buffer, BufferEntry};
use crate::ggml::{ggml, text};
use crate::{Op, Refusal, Type};
use std::any::Any;
use std::borrow::Cow;
use std::ffi::CStr;
use std::fmt;

/// A tensor, which is also the node that computes it.
#[derive(Clone, Copy)]
pub struct Tensor<'a>(&'a RawTensor);

impl<'a> Tensor<'a> {
    /// The most inputs that an op can have.
    pub const MAX_SOURCES: usize = MAX_SOURCES;

    /// Wraps one of ggml's tensors.
    ///
    /// # Safety
    /// 1. The tensor, and the tensors and buffers it refers to, must stay valid and keep their descriptions for `'a`.
    pub unsafe fn from_raw(raw: *const RawTensor) -> Self {
        // SAFETY: obligation 1.
        Self(unsafe { &*raw })
    }

    /// Wraps a tensor that this one refers to, unless the pointer is null.
    fn related(self, raw: *const RawTensor) -> Option<Self> {
        // SAFETY: `from_raw` covers the tensors that this one refers to.
        unsafe { raw.as_ref() }.map(Self)
    }

    /// The C struct, for what has no accessor.
    pub fn raw(self) -> &'a RawTensor {
        self.0
    }

    /// What tells it from every other tensor.
    pub fn id(self) -> usize {
        std::ptr::from_ref(self.0).addr()
    }

    /// The name that the program gave it, which may be empty.
    pub fn name(self) -> Cow<'a, str> {
        // SAFETY: ggml keeps names terminated.
        unsafe { CStr::from_ptr((ggml().ggml_get_name)(self.0)) }.to_string_lossy()
    }

    /// Whether its name is as long as one can be, and so may have been cut short.
    pub fn has_longest_name(self) -> bool {
        self.name().len() >= ggml().structs.longest_name
    }

    /// The type of its elements.
    pub fn ty(self) -> Type {
        // SAFETY: ggml has made the tensor.
        unsafe { self.0.ty.admit() }
    }

    /// Elements along each dimension, innermost first.
    pub fn ne(self) -> [usize; 4] {
        self.0.ne.map(|n| n as usize)
    }

    /// Bytes between neighbours along each dimension; between blocks for the first.
    pub fn nb(self) -> [usize; 4] {
        self.0.nb
    }

    /// The number of elements.
    pub fn elements(self) -> usize {
        self.ne().iter().product()
    }

    /// Bytes from its first element to the end of its last.
    pub fn nbytes(self) -> usize {
        // SAFETY: the tensor is valid.
        unsafe { (ggml().ggml_nbytes)(self.0) }
    }

    /// Whether its elements are in order, without gaps.
    pub fn is_contiguous(self) -> bool {
        // SAFETY: the tensor is valid.
        unsafe { (ggml().ggml_is_contiguous)(self.0) }
    }

    /// The op that computes it; [`Op::OTHER`] unless the probes have proved all that the node says.
    pub fn op(self) -> Op {
        ggml().forms.op_of(self.0)
    }

    /// If its op is one that the wrapper knows, and is given as [`Op::OTHER`] all the same: why.
    pub fn doubt(self) -> Option<Refusal> {
        ggml().forms.doubt(self.0, self.op_name())
    }

    /// The op's name, such as `MUL_MAT`; for a unary or gated op, that of its function, such as `SILU`.
    pub fn op_name(self) -> &'static str {
        // SAFETY: the tensor is valid, and ggml returns a string literal.
        unsafe { text((ggml().ggml_op_desc)(self.0)) }.unwrap_or_default()
    }

    /// The op's parameters.
    pub fn op_params(self) -> &'a [i32] {
        &self.0.op_params
    }

    /// Whether one of those is a precision with more range than fp16 has. In a product, 0 is for sums and 3 for activations.
    pub fn asks_for_range(self, param: usize) -> bool {
        [precision::F32, precision::BF16].contains(&self.op_params()[param])
    }

    /// Whether it is a leaf or a view, which nothing computes.
    pub(crate) fn is_noop(self) -> bool {
        matches!(self.op(), Op::NONE | Op::VIEW | Op::RESHAPE | Op::PERMUTE | Op::TRANSPOSE)
    }

    /// Whether a backend has anything to compute for it.
    pub(crate) fn has_work(self) -> bool {
        !self.is_noop() && self.elements() > 0 && self.is_computed()
    }

    /// Whether it is on a branch of the graph that was selected.
    pub fn is_computed(self) -> bool {
        self.0.flags & flag::COMPUTE != 0 || !ggml().structs.marks_computed_nodes
    }

    /// Whether the program has said that it will write it.
    pub fn is_input(self) -> bool {
        self.0.flags & flag::INPUT != 0
    }

    /// Whether the program has said that it will read it.
    pub fn is_output(self) -> bool {
        self.0.flags & flag::OUTPUT != 0
    }

    /// The op's input number `index`.
    pub fn src(self, index: usize) -> Option<Self> {
        self.related(*self.0.src.get(index)?)
    }

    /// The op's inputs that are present.
    pub fn sources(self) -> impl Iterator<Item = Self> {
        self.0.src.iter().filter_map(move |&source| self.related(source))
    }

    /// The tensor that owns its memory: itself, unless it is a view.
    pub fn root(self) -> Self {
        self.related(self.0.view_src).unwrap_or(self)
    }

    /// Bytes from the start of [`root`](Self::root) to its first element.
    pub fn view_offset(self) -> usize {
        self.0.view_offs
    }

    /// The address of its first element; null until it is allocated.
    pub fn data(self) -> *mut u8 {
        self.0.data.cast()
    }

    /// Its [`nbytes`](Self::nbytes) bytes.
    ///
    /// # Safety
    /// 1. They must be host memory that nothing writes while the slice lives.
    pub unsafe fn bytes(self) -> &'a [u8] {
        assert!(!self.data().is_null(), "tensor {} is not allocated", self.name());
        // SAFETY: ggml allocated that many bytes; the rest is obligation 1.
        unsafe { std::slice::from_raw_parts(self.data(), self.nbytes()) }
    }

    /// Its [`nbytes`](Self::nbytes) bytes, for writing.
    ///
    /// # Safety
    /// 1. They must be host memory that nothing else touches while the slice lives.
    pub unsafe fn bytes_mut(self) -> &'a mut [u8] {
        assert!(!self.data().is_null(), "tensor {} is not allocated", self.name());
        // SAFETY: ggml allocated that many bytes; the rest is obligation 1.
        unsafe { std::slice::from_raw_parts_mut(self.data(), self.nbytes()) }
    }

    /// ggml's handle for the buffer that holds it, if it is allocated. That is live for `'a`.
    pub(crate) fn raw_buffer(self) -> Option<*mut RawBuffer> {
        Some(self.root().0.buffer).filter(|buffer| !buffer.is_null())
    }

    /// Our side of its buffer, if that is one of ours.
    pub(crate) fn buffer_entry(self) -> Option<&'a BufferEntry> {
        // SAFETY: `from_raw` covers the buffer.
        unsafe { BufferEntry::of(self.raw_buffer()?) }
    }

    /// Whether its buffer is marked as holding weights, which no op writes.
    pub fn is_weight(self) -> bool {
        // SAFETY: the buffer is live.
        self.raw_buffer()
            .is_some_and(|buffer| unsafe { (ggml().ggml_backend_buffer_get_usage)(buffer) } == usage::WEIGHTS)
    }

    /// Whether its buffer is host memory in ggml's own layout.
    pub fn is_host(self) -> bool {
        // SAFETY: a live buffer has a live type.
        self.raw_buffer().is_some_and(|buffer| unsafe {
            (ggml().ggml_backend_buft_is_host)((ggml().ggml_backend_buffer_get_type)(buffer))
        })
    }

    /// Whether it is in a layout of the CPU backend's own, which nothing else can read.
    pub fn is_repacked(self) -> bool {
        // SAFETY: a live buffer has a live type.
        self.raw_buffer().is_some_and(|buffer| unsafe {
            crate::repack::is_repacked_type((ggml().ggml_backend_buffer_get_type)(buffer))
        })
    }

    /// The name of its buffer's type.
    pub fn buffer_name(self) -> Option<&'a str> {
        // SAFETY: a live buffer has a live type, which owns its terminated name.
        unsafe { text((ggml().ggml_backend_buft_name)((ggml().ggml_backend_buffer_get_type)(self.raw_buffer()?))) }
    }

    /// A number that tells its buffer from the others that exist.
    pub fn buffer_id(self) -> usize {
        self.raw_buffer().map_or(0, <*mut _>::addr)
    }

    /// The buffer that holds it, if that is a `B`.
    pub fn buffer<B: Buffer>(self) -> Option<&'a B> {
        (&*self.buffer_entry()?.buffer as &dyn Any).downcast_ref()
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "'{}' {} {:?}", self.name(), self.ty().name(), self.ne())
    }
}
