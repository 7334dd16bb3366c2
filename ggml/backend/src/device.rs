//! Devices, and the backends that compute on them.

use crate::api::api;
use crate::buffer::TypeEntry;
use crate::guard::{c_string, guard};
use crate::sys::*;
use crate::{BufferType, Communicator, Graph, Op, Result, Tensor};
use std::any::Any;
use std::borrow::Cow;
use std::ffi::{CString, c_char};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ptr;

/// Why a device declines an op, as a phrase for the user. Equal reasons are counted together.
pub type Refusal = Cow<'static, str>;

/// How llama.cpp treats a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Layers are assigned to it, under `--device` and `-ngl`. It reads only its own buffer types.
    Gpu,
    /// It is always used beside the CPU, and reads any host memory.
    Accelerator,
}

/// The fixed facts about a device.
pub struct DeviceInfo {
    /// The name for `--device`, such as `HTP0`.
    pub name: String,
    /// What it is, for people.
    pub description: String,
    /// How llama.cpp treats it.
    pub kind: Kind,
    /// The bytes of memory to report; 0 for none.
    pub memory: usize,
    /// Where its weights and results go. `None` is the CPU's own buffer type.
    pub buffer_type: Option<Box<dyn BufferType>>,
    /// Host memory that it reads without a copy. Its buffers must be interchangeable with those of `buffer_type`,
    /// which are relabelled as this type when the program clears them.
    pub host_buffer_type: Option<Box<dyn BufferType>>,
}

/// One device, as ggml sees it.
pub trait Device: Send + Sync {
    /// Describes it. Called once.
    fn info(&self) -> DeviceInfo;

    /// Whether it can compute `node`, which may not be allocated yet.
    ///
    /// Leaves, views and products without elements are accepted without asking.
    fn supports_op(&self, node: Tensor) -> Result<(), Refusal>;

    /// Whether it wants `node` although the weights lie in the CPU's memory.
    fn offload_op(&self, _node: Tensor) -> bool {
        false
    }

    /// Opens a stream of work on it.
    fn open(&self) -> Result<Box<dyn Backend>>;
}

/// A stream of work on a device.
pub trait Backend: Any + Send {
    /// Computes the nodes. It may return early if access to their buffers waits for the results.
    fn compute(&mut self, graph: Graph) -> Result<()>;

    /// Waits for what `compute` has left running. ggml has no way to hear of a failure here, so that is logged, and
    /// fails the next graph.
    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }

    /// Teams up with the streams among which llama.cpp will split tensors, if it can add up their results itself.
    fn join(&mut self, _others: &mut [&mut dyn Backend]) -> Option<Box<dyn Communicator>> {
        None
    }
}

/// What ggml sees of a [`Device`].
pub(crate) struct DeviceEntry {
    device: Box<dyn Device>,
    name: CString,
    description: CString,
    kind: Kind,
    memory: usize,
    guid: ggml_guid,
    own_type: ggml_backend_buffer_type_t,
    pub host_type: ggml_backend_buffer_type_t,
}

impl DeviceEntry {
    /// Builds ggml's table for a device. ggml never frees one.
    pub(crate) fn leak(device: Box<dyn Device>, registry_name: &str, reg: ggml_backend_reg_t) -> ggml_backend_dev_t {
        let iface = ggml_backend_device_i {
            get_name: Some(name),
            get_description: Some(description),
            get_memory: Some(memory),
            get_type: Some(device_type),
            get_props: Some(properties),
            init_backend: Some(init_backend),
            get_buffer_type: Some(buffer_type),
            get_host_buffer_type: Some(host_buffer_type),
            supports_op: Some(supports_op),
            supports_buft: Some(supports_buft),
            offload_op: Some(offload_op),
            ..Default::default()
        };
        let raw = Box::into_raw(Box::new(ggml_backend_device { iface, reg, context: ptr::null_mut() }));
        let info = device.info();
        let mut hasher = DefaultHasher::new();
        registry_name.hash(&mut hasher);
        let entry = Self {
            device,
            name: c_string(&info.name),
            description: c_string(&info.description),
            kind: info.kind,
            memory: info.memory,
            guid: u128::from(hasher.finish()).to_le_bytes(),
            own_type: match info.buffer_type {
                Some(kind) => TypeEntry::leak(kind, raw),
                // SAFETY: returns a static.
                None => unsafe { (api().ggml_backend_cpu_buffer_type)() },
            },
            host_type: info.host_buffer_type.map_or(ptr::null_mut(), |kind| TypeEntry::leak(kind, raw)),
        };
        // SAFETY: `raw` was allocated above, and nothing uses it yet.
        unsafe { (*raw).context = Box::into_raw(Box::new(entry)).cast() };
        raw
    }

    /// The entry behind a device that [`leak`](Self::leak) made.
    pub(crate) fn of(device: ggml_backend_dev_t) -> &'static Self {
        // SAFETY: ggml calls a device's functions with that device.
        unsafe { &*(*device).context.cast() }
    }

    pub(crate) fn supports(&self, node: Tensor) -> Result<(), Refusal> {
        // llama.cpp leaves empty products in the graph of a batch with no outputs. Were one declined, ggml would copy
        // its weights to the CPU.
        if node.is_noop() || (node.elements() == 0 && matches!(node.op(), Op::MUL_MAT | Op::MUL_MAT_ID)) {
            return Ok(());
        }
        guard(&self.name, "plan an op", || Ok(self.device.supports_op(node)))
            .unwrap_or(Err("the planner failed".into()))
    }
}

extern "C" fn name(device: ggml_backend_dev_t) -> *const c_char {
    DeviceEntry::of(device).name.as_ptr()
}

extern "C" fn description(device: ggml_backend_dev_t) -> *const c_char {
    DeviceEntry::of(device).description.as_ptr()
}

unsafe extern "C" fn memory(device: ggml_backend_dev_t, free: *mut usize, total: *mut usize) {
    let bytes = DeviceEntry::of(device).memory;
    // SAFETY: ggml passes two places to write.
    unsafe { (*free, *total) = (bytes, bytes) };
}

extern "C" fn device_type(device: ggml_backend_dev_t) -> ggml_backend_dev_type {
    match DeviceEntry::of(device).kind {
        Kind::Gpu => ggml_backend_dev_type::GPU,
        Kind::Accelerator => ggml_backend_dev_type::ACCEL,
    }
}

unsafe extern "C" fn properties(device: ggml_backend_dev_t, properties: *mut ggml_backend_dev_props) {
    let entry = DeviceEntry::of(device);
    let described = ggml_backend_dev_props {
        name: name(device),
        description: description(device),
        memory_free: entry.memory,
        memory_total: entry.memory,
        type_: device_type(device),
        caps: ggml_backend_dev_caps {
            host_buffer: !entry.host_type.is_null(),
            mmap_support: true,
            ..Default::default()
        },
        ..Default::default()
    };
    // SAFETY: ggml passes a place to write.
    unsafe { properties.write(described) };
}

extern "C" fn buffer_type(device: ggml_backend_dev_t) -> ggml_backend_buffer_type_t {
    DeviceEntry::of(device).own_type
}

extern "C" fn host_buffer_type(device: ggml_backend_dev_t) -> ggml_backend_buffer_type_t {
    DeviceEntry::of(device).host_type
}

unsafe extern "C" fn supports_op(device: ggml_backend_dev_t, node: *const ggml_tensor) -> bool {
    // SAFETY: ggml passes a live tensor.
    DeviceEntry::of(device).supports(unsafe { Tensor::from_raw(node) }).is_ok()
}

unsafe extern "C" fn offload_op(device: ggml_backend_dev_t, node: *const ggml_tensor) -> bool {
    // SAFETY: ggml passes a live tensor.
    let (entry, node) = (DeviceEntry::of(device), unsafe { Tensor::from_raw(node) });
    guard(&entry.name, "plan an op", || Ok(entry.device.offload_op(node))).unwrap_or(false)
}

unsafe extern "C" fn supports_buft(device: ggml_backend_dev_t, buft: ggml_backend_buffer_type_t) -> bool {
    let entry = DeviceEntry::of(device);
    // SAFETY: ggml passes a live buffer type.
    let is_host = || unsafe { (api().ggml_backend_buft_is_host)(buft) };
    buft == entry.own_type || buft == entry.host_type || (entry.kind == Kind::Accelerator && is_host())
}

/// The context of one of ggml's backends.
pub(crate) struct Opened {
    pub backend: Box<dyn Backend>,
    /// Whether work has failed after its `graph_compute` had returned.
    pub failed: bool,
}

/// Taken once, so that it identifies our backends.
static FREE_BACKEND: unsafe extern "C" fn(ggml_backend_t) = free_backend;

impl Opened {
    /// The context of a backend, if this wrapper made it.
    ///
    /// # Safety
    /// The backend must be live, and in use by nothing else.
    pub(crate) unsafe fn of<'a>(backend: ggml_backend_t) -> Option<&'a mut Self> {
        // SAFETY: the caller's promise. A backend that `free_backend` frees has this context.
        unsafe { ptr::fn_addr_eq((*backend).iface.free?, FREE_BACKEND).then(|| &mut *(*backend).context.cast()) }
    }
}

extern "C" fn init_backend(device: ggml_backend_dev_t, _parameters: *const c_char) -> ggml_backend_t {
    let entry = DeviceEntry::of(device);
    let Some(backend) = guard(&entry.name, "open", || entry.device.open()) else { return ptr::null_mut() };
    let iface = ggml_backend_i {
        get_name: Some(backend_name),
        free: Some(FREE_BACKEND),
        synchronize: Some(synchronize),
        graph_compute: Some(graph_compute),
        ..Default::default()
    };
    let (guid, context) =
        ((&raw const entry.guid).cast_mut(), Box::into_raw(Box::new(Opened { backend, failed: false })).cast());
    Box::into_raw(Box::new(ggml_backend { guid, iface, device, context }))
}

unsafe extern "C" fn backend_name(backend: ggml_backend_t) -> *const c_char {
    // SAFETY: ggml passes a backend that `init_backend` made.
    name(unsafe { (*backend).device })
}

unsafe extern "C" fn free_backend(backend: ggml_backend_t) {
    // SAFETY: ggml frees a backend once, and both boxes come from `init_backend`.
    let (backend, raw) = unsafe { (Box::from_raw((*backend).context.cast::<Opened>()), Box::from_raw(backend)) };
    guard(&DeviceEntry::of(raw.device).name, "close", move || {
        drop(backend);
        Ok(())
    });
}

unsafe extern "C" fn synchronize(backend: ggml_backend_t) {
    // SAFETY: ggml passes a backend from `init_backend`, which one thread uses at a time.
    let (device, opened) = unsafe { ((*backend).device, &mut *(*backend).context.cast::<Opened>()) };
    opened.failed |= guard(&DeviceEntry::of(device).name, "compute", || opened.backend.synchronize()).is_none();
}

unsafe extern "C" fn graph_compute(backend: ggml_backend_t, graph: *mut ggml_cgraph) -> ggml_status {
    // SAFETY: ggml passes a live graph and a backend from `init_backend`, which one thread uses at a time.
    let (device, opened, graph) =
        unsafe { ((*backend).device, &mut *(*backend).context.cast::<Opened>(), Graph::from_raw(graph)) };
    let computed = guard(&DeviceEntry::of(device).name, "compute", || {
        let mut inputs = graph.nodes().flat_map(Tensor::sources);
        match inputs.find(|input| input.slot().is_some_and(|slot| slot.has_failed())) {
            Some(input) => Err(format!("an earlier access to the buffer that holds {input:?} failed").into()),
            None if std::mem::take(&mut opened.failed) => Err("the graph before this one failed".into()),
            None => opened.backend.compute(graph),
        }
    });
    computed.map_or(ggml_status::FAILED, |()| ggml_status::SUCCESS)
}
