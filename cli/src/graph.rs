//! Small ggml graphs on one backend, for benchmarks and tests. ggml aborts on shapes that an op does not allow.

use crate::llama;
use ::ggml_backend::{Tensor, Type};
use anyhow::{Context as _, Result, ensure};
use ggml_sys::*;
use hexrock_base::llama_log;
use hexrock_models::quantise;
use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;
use std::ptr::{self, NonNull};

/// An open stream of work on a device.
pub struct Backend(NonNull<ggml_backend>);

impl Backend {
    /// ggml's CPU backend, on one thread.
    pub fn cpu() -> Result<Self> {
        llama::start()?;
        // SAFETY: (1) the CPU's device is ggml's, and (2) it stays registered once llama.cpp has started. The second call
        // is given a backend of that device.
        unsafe {
            let cpu = Self::open(ggml_backend_dev_by_type(ggml_backend_dev_type::CPU))?;
            llama_cpp_sys_2::ggml_backend_cpu_set_n_threads(cpu.0.as_ptr().cast(), 1);
            Ok(cpu)
        }
    }

    /// Opens a device.
    ///
    /// # Safety
    /// 1. `device` must be one of ggml's devices.
    /// 2. It must outlive the backend.
    pub unsafe fn open(device: ggml_backend_dev_t) -> Result<Self> {
        // SAFETY: obligations 1 and 2.
        let backend = unsafe { ggml_backend_dev_init(device, ptr::null()) };
        NonNull::new(backend).map(Self).with_context(llama_log::cause)
    }

    /// Gives ggml's handle for it.
    pub fn as_ptr(&self) -> ggml_backend_t {
        self.0.as_ptr()
    }

    /// Whether it accepts the op of `node`.
    pub fn supports(&self, node: Node) -> bool {
        // SAFETY: both are live.
        unsafe { ggml_backend_supports_op(self.0.as_ptr(), node.0) }
    }

    /// Computes `node` and all it depends on. Their contexts must have been allocated on this backend.
    pub fn compute(&self, node: Node) -> Result<()> {
        assert!(!node.tensor().data().is_null(), "the graph is not allocated");
        // It holds only the graph, which is made without gradients.
        let scratch = Context::new();
        // SAFETY: the node is live, and the graph lives in `scratch` until the call has returned.
        let status = unsafe {
            let graph = ggml_new_graph_custom(scratch.raw, Context::TENSORS, false);
            ggml_build_forward_expand(graph, node.0);
            ggml_backend_graph_compute(self.0.as_ptr(), graph)
        };
        ensure!(status == ggml_status::SUCCESS, llama_log::cause());
        Ok(())
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        // SAFETY: this is the only handle.
        unsafe { ggml_backend_free(self.0.as_ptr()) }
    }
}

/// What a program tells the backend about a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It holds weights, which the backend may lay out as it likes.
    Weights,
    /// The backend is told nothing.
    Data,
}

/// Owns tensors, and their memory once that is allocated.
pub struct Context {
    raw: *mut ggml_context,
    buffers: RefCell<Vec<ggml_backend_buffer_t>>,
}

impl Context {
    const TENSORS: usize = 1024;

    /// An empty context, with room for the descriptions of 1024 tensors and for one graph without gradients.
    /// Their data comes from `allocate`.
    #[expect(clippy::new_without_default)]
    pub fn new() -> Self {
        // SAFETY: ggml allocates the memory itself, and aborts if it cannot.
        let raw = unsafe {
            let mem_size = Self::TENSORS * ggml_tensor_overhead() + ggml_graph_overhead_custom(Self::TENSORS, false);
            ggml_init(ggml_init_params { mem_size, mem_buffer: ptr::null_mut(), no_alloc: true })
        };
        Self { raw, buffers: RefCell::default() }
    }

    /// A contiguous tensor of one to four dimensions, innermost first.
    pub fn tensor(&self, ty: Type, ne: &[usize]) -> Node<'_> {
        let ne: Vec<i64> = ne.iter().map(|&n| n as i64).collect();
        // SAFETY: the count is that of `ne`.
        Node::new(unsafe { ggml_new_tensor(self.raw, ty, ne.len() as i32, ne.as_ptr()) })
    }

    /// `weights` × `activations`.
    pub fn mul_mat<'a>(&'a self, weights: Node<'a>, activations: Node<'a>) -> Node<'a> {
        // SAFETY: the operands live as long as the result.
        Node::new(unsafe { ggml_mul_mat(self.raw, weights.0, activations.0) })
    }

    /// The products of `activations` with the matrices of `experts` that `ids` picks.
    pub fn mul_mat_id<'a>(&'a self, experts: Node<'a>, activations: Node<'a>, ids: Node<'a>) -> Node<'a> {
        // SAFETY: the operands live as long as the result.
        Node::new(unsafe { ggml_mul_mat_id(self.raw, experts.0, activations.0, ids.0) })
    }

    /// The rows of `table` that `ids` picks.
    pub fn get_rows<'a>(&'a self, table: Node<'a>, ids: Node<'a>) -> Node<'a> {
        // SAFETY: the operands live as long as the result.
        Node::new(unsafe { ggml_get_rows(self.raw, table.0, ids.0) })
    }

    /// A view of the shape `ne` into `source`, from the byte `offset` on, with the byte strides `nb` for its three outer
    /// dimensions. It panics if the view leaves the source.
    pub fn view<'a>(&'a self, source: Node<'a>, ne: [usize; 4], nb: [usize; 3], offset: usize) -> Node<'a> {
        // ggml's own check of the extent can overflow. This one cannot, and makes the sum in the full check below safe.
        let spans = ne[1..].iter().zip(nb).map(|(count, stride)| count.saturating_sub(1).strict_mul(stride));
        assert!(spans.fold(offset, usize::strict_add) <= source.tensor().nbytes(), "the view leaves its source");
        let [a, b, c, d] = ne.map(|n| n as i64);
        // SAFETY: the source lives as long as the view.
        let view = Node::new(unsafe { ggml_view_4d(self.raw, source.0, a, b, c, d, nb[0], nb[1], nb[2], offset) });
        assert!(offset + view.tensor().nbytes() <= source.tensor().nbytes(), "the view leaves its source");
        view
    }

    /// `source` with its dimension `i` moved to `axes[i]`.
    pub fn permute<'a>(&'a self, source: Node<'a>, axes: [i32; 4]) -> Node<'a> {
        // SAFETY: the source lives as long as the view.
        Node::new(unsafe { ggml_permute(self.raw, source.0, axes[0], axes[1], axes[2], axes[3]) })
    }

    /// Makes any other node, by ggml's own functions.
    ///
    /// # Safety
    /// 1. `make` must return a tensor of the context that it is given.
    /// 2. That tensor's sources must live as long as the context.
    pub unsafe fn node(&self, make: impl FnOnce(*mut ggml_context) -> *mut ggml_tensor) -> Node<'_> {
        Node::new(make(self.raw))
    }

    /// Gives memory on `backend` to the tensors that have none. `role` says whether it holds weights, which the backend may
    /// lay out as it likes. A context that this one has views of must be allocated first.
    pub fn allocate(&self, backend: &Backend, role: Role) -> Result<()> {
        // SAFETY: both are live; the buffer is freed with the context.
        let buffer = unsafe { ggml_backend_alloc_ctx_tensors(self.raw, backend.0.as_ptr()) };
        ensure!(!buffer.is_null(), llama_log::cause());
        self.buffers.borrow_mut().push(buffer);
        if role == Role::Weights {
            self.mark_as_weights();
        }
        Ok(())
    }

    /// Gives its memory the role of weights.
    pub fn mark_as_weights(&self) {
        for &buffer in self.buffers.borrow().iter() {
            // SAFETY: the buffer is live.
            unsafe { ggml_backend_buffer_set_usage(buffer, ggml_backend_buffer_usage::WEIGHTS) };
        }
    }

    /// Sets every byte of its memory.
    pub fn clear(&self, value: u8) {
        // SAFETY: the buffers are live.
        self.buffers.borrow().iter().for_each(|&buffer| unsafe { ggml_backend_buffer_clear(buffer, value) });
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: no node outlives the context that owns these.
        unsafe {
            self.buffers.get_mut().drain(..).for_each(|buffer| ggml_backend_buffer_free(buffer));
            ggml_free(self.raw);
        }
    }
}

/// A tensor in a [`Context`].
#[derive(Clone, Copy)]
pub struct Node<'a>(*mut ggml_tensor, PhantomData<&'a Context>);

impl Node<'_> {
    fn new(raw: *mut ggml_tensor) -> Self {
        Self(raw, PhantomData)
    }

    /// Gives ggml's handle for it.
    pub fn as_ptr(self) -> *mut ggml_tensor {
        self.0
    }

    /// Its description. Do not keep it across [`Context::allocate`] or [`Backend::compute`], which change it.
    pub fn tensor(&self) -> Tensor<'_> {
        // SAFETY: the context is live.
        unsafe { Tensor::from_raw(self.0) }
    }

    /// The inputs of its op.
    pub fn sources(self) -> impl Iterator<Item = Self> {
        self.tensor().raw().src.into_iter().filter(|source| !source.is_null()).map(Self::new)
    }

    /// Panics if some bytes are outside the tensor. ggml's own check wraps round.
    fn check_range(self, offset: usize, len: usize) {
        assert!(offset.strict_add(len) <= self.tensor().nbytes(), "{len} bytes at {offset} are outside the tensor");
    }

    /// Writes bytes at an offset.
    pub fn write(self, offset: usize, bytes: &[u8]) {
        self.check_range(offset, bytes.len());
        // SAFETY: the range is checked, and ggml checks that the tensor is allocated.
        unsafe { ggml_backend_tensor_set(self.0, bytes.as_ptr().cast(), offset, bytes.len()) }
    }

    /// Sets `len` bytes at an offset.
    pub fn fill(self, offset: usize, len: usize, value: u8) {
        self.check_range(offset, len);
        // SAFETY: as in `write`.
        unsafe { ggml_backend_tensor_memset(self.0, value, offset, len) }
    }

    /// Reads `len` bytes at an offset.
    pub fn read(self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0u8; len];
        self.check_range(offset, len);
        // SAFETY: as in `write`.
        unsafe { ggml_backend_tensor_get(self.0, bytes.as_mut_ptr().cast(), offset, len) };
        bytes
    }

    /// The values of a contiguous F32 tensor.
    pub fn floats(self) -> Vec<f32> {
        assert!(self.tensor().ty() == Type::F32 && self.tensor().is_contiguous());
        self.read(0, self.tensor().nbytes()).as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes)).collect()
    }
}

/// Makes seeded rows of `k` values from -1 to 1, as the bytes of the type `ty`.
/// Quantising is slow, so beyond 4096 rows earlier ones recur at random.
pub fn random_rows(ty: Type, k: usize, rows: usize, seed: u64) -> Vec<u8> {
    const MAX_DISTINCT_ROWS: usize = 4096;
    let mut random = fastrand::Rng::with_seed(seed);
    let distinct = rows.min(MAX_DISTINCT_ROWS);
    let row_bytes = k / ty.block_len() * ty.block_bytes();
    let mut bytes = Vec::with_capacity(rows * row_bytes);
    for _ in 0..distinct {
        let values: Vec<f32> = (0..k).map(|_| 2.0 * random.f32() - 1.0).collect();
        bytes.extend(quantise(ty, k, &values));
    }
    for _ in distinct..rows {
        let start = random.usize(..distinct) * row_bytes;
        bytes.extend_from_within(start..start + row_bytes);
    }
    bytes
}

/// How far a result lies from a reference. Both figures are infinite if a value is not finite.
#[derive(Clone, Copy, Debug)]
pub struct Difference {
    /// The largest error, as a share of the reference's largest magnitude.
    pub max_error: f64,
    /// The sum of squared errors over the reference's sum of squares.
    pub nmse: f64,
}

impl Difference {
    /// What llama.cpp's `test-backend-ops` allows a matmul.
    pub const MAX_NMSE: f64 = 5e-4;

    /// Compares a result with its reference. It gives the largest error as a share of the reference's largest magnitude, and
    /// the NMSE, which is the sum of squared errors over the reference's sum of squares.
    pub fn between(expected: &[f32], actual: &[f32]) -> Self {
        assert_eq!(expected.len(), actual.len());
        let mut worst_error = 0f64;
        let mut squared_errors = 0f64;
        // The two divisors start above 0, so that a reference of zeros gives no NaN.
        let mut largest = f64::MIN_POSITIVE;
        let mut squares = f64::MIN_POSITIVE;
        for (&expected, &actual) in expected.iter().zip(actual) {
            let expected = f64::from(expected);
            let error = expected - f64::from(actual);
            if !error.is_finite() {
                return Self { max_error: f64::INFINITY, nmse: f64::INFINITY };
            }
            worst_error = worst_error.max(error.abs());
            squared_errors += error * error;
            largest = largest.max(expected.abs());
            squares += expected * expected;
        }
        Self { max_error: worst_error / largest, nmse: squared_errors / squares }
    }

    /// Whether `test-backend-ops` would pass it.
    pub fn is_tolerable(self) -> bool {
        self.nmse <= Self::MAX_NMSE
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { max_error, nmse } = self;
        write!(f, "at most {max_error:.1e} of the largest value; NMSE {nmse:.1e}")
    }
}
