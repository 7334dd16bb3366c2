//! Devices: what one must answer, and the functions through which ggml asks.

use crate::abi::*;
use crate::buffer::TypeEntry;
use crate::ggml::ggml;
use crate::guard::{c_string, guard};
use crate::table::{Object, Table, Word};
use crate::{Backend, BufferType, Event, Memory, Op, Result, Tensor, backend, event};
use std::borrow::Cow;
use std::ffi::{CString, c_char, c_int};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Why a device declines an op, as a phrase for the user. Equal reasons are counted together.
pub type Refusal = Cow<'static, str>;

/// How llama.cpp treats a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Layers are assigned to it, under `--device` and `-ngl`. It reads only its own buffer types.
    Gpu,
    /// It is always used beside the CPU, and reads any host memory.
    Accelerator,
    /// The same, but it reads only its own buffer types.
    SeparateAccelerator,
}

/// The fixed facts about a device.
pub struct DeviceInfo {
    /// The name for `--device`, such as `HTP0`.
    pub name: String,
    /// What it is, for people.
    pub description: String,
    /// How llama.cpp treats it.
    pub kind: Kind,
    /// Where its weights and results go. `None` is the CPU's own buffer type.
    pub buffer_type: Option<Box<dyn BufferType>>,
    /// Host memory that it reads without a copy. Its buffers must be interchangeable with those of `buffer_type`,
    /// which are relabelled as this type when the program clears them.
    pub host_buffer_type: Option<Box<dyn BufferType>>,
}

/// One device, as ggml sees it.
pub trait Device: Send + Sync {
    /// Describes it. It must always give the same.
    fn info(&self) -> DeviceInfo;

    /// What it has room for now. llama.cpp gives it as many layers as fit in that.
    fn memory(&self) -> Memory {
        Memory::of_system()
    }

    /// Whether it can compute `node`, which may not be allocated yet.
    ///
    /// Leaves, views and products without elements are accepted without asking.
    fn supports_op(&self, node: Tensor) -> Result<(), Refusal>;

    /// Whether it wants `node` although the weights lie in the CPU's memory.
    fn offload_op(&self, _node: Tensor) -> bool {
        false
    }

    /// An event for its backends to record. A device that has them tells ggml that it is asynchronous, and llama.cpp then pipelines
    /// a split by layers. It must have them always or never.
    fn new_event(&self) -> Option<Box<dyn Event>> {
        None
    }

    /// Whether it may have a copy of its own of weights that are [repacked](Tensor::is_repacked), and so is to be asked about them.
    fn copies_repacked_weights(&self) -> bool {
        false
    }

    /// Whether the streams that an accelerator opens now keep their results in the CPU's own buffers. llama.cpp pins a layer's
    /// norms to the CPU, and ggml's scheduler moves them to another backend only if the two have one buffer type.
    fn computes_in_cpu_buffers(&self) -> bool {
        false
    }

    /// Opens a stream of work on it.
    fn open(&self) -> Result<Box<dyn Backend>>;
}

/// What ggml sees of a [`Device`].
pub(crate) struct DeviceEntry {
    pub device: Arc<dyn Device>,
    /// The same device with the CPU's buffer type, which only streams name. Null unless this is an accelerator's first entry.
    pub twin: *mut RawDevice,
    pub name: CString,
    pub has_events: bool,
    description: CString,
    kind: Kind,
    /// What tells its registry's backends from those of others.
    pub guid: [u8; 16],
    pub own_type: *mut RawBufferType,
    /// Null if it has none.
    pub host_type: *mut RawBufferType,
    /// Whether ggml has ever called its `supports_op`.
    was_asked: AtomicBool,
}

impl DeviceEntry {
    /// Builds the table of function pointers that ggml knows a device by. ggml never frees one.
    ///
    /// A `Kind::Accelerator`, though not a `SeparateAccelerator`, also gets a twin: a second table that has the CPU's buffer
    /// type, and is in no registry's list. ggml takes a stream's buffer type from its device, so streams are opened on the twin
    /// when they are to keep their results in the CPU's buffers.
    pub(crate) fn leak(device: Box<dyn Device>, registry_name: &str, registry: *mut RawRegistry) -> *mut RawDevice {
        let device = Arc::<dyn Device>::from(device);
        let info = device.info();
        let twin = (info.kind == Kind::Accelerator).then(|| {
            let info = DeviceInfo { buffer_type: None, host_buffer_type: None, ..device.info() };
            Self::leak_as(device.clone(), info, ptr::null_mut(), registry_name, registry)
        });
        Self::leak_as(device, info, twin.unwrap_or_default(), registry_name, registry)
    }

    /// Builds one table of function pointers, which shows a device to ggml as `info` says. Each goes in the slot where the
    /// running ggml looks for it. `twin` is the same device's table with the CPU's buffer type, or null. Streams that are to
    /// keep their results in the CPU's buffers are opened on that one.
    fn leak_as(
        device: Arc<dyn Device>,
        info: DeviceInfo,
        twin: *mut RawDevice,
        registry_name: &str,
        registry: *mut RawRegistry,
    ) -> *mut RawDevice {
        let slots = &ggml().slots.device;
        let table = Table::new(&[
            (slots.name, name as Word),
            (slots.description, description as Word),
            (slots.memory, memory as Word),
            (slots.kind, device_type as Word),
            (slots.properties, properties as Word),
            (slots.open, backend::open as Word),
            (slots.buffer_type, buffer_type as Word),
            (slots.host_buffer_type, host_buffer_type as Word),
            (slots.supports_op, supports_op as Word),
            (slots.supports_buffer_type, supports_buft as Word),
            (slots.offload_op, offload_op as Word),
            (slots.registry, registry as Word),
            (slots.new_event, event::new as Word),
            (slots.free_event, event::free as Word),
            (slots.await_event, event::synchronize as Word),
        ]);
        // The GUID is a hash of the registry's name, so all devices of one registry share it.
        let mut hasher = DefaultHasher::new();
        registry_name.hash(&mut hasher);
        let entry = |raw| Self {
            has_events: device.new_event().is_some(),
            device,
            twin,
            name: c_string(&info.name),
            description: c_string(&info.description),
            kind: info.kind,
            guid: u128::from(hasher.finish()).to_le_bytes(),
            own_type: match info.buffer_type {
                Some(kind) => TypeEntry::leak(kind, raw),
                // SAFETY: returns a static.
                None => unsafe { (ggml().ggml_backend_cpu_buffer_type)() },
            },
            host_type: info.host_buffer_type.map_or(ptr::null_mut(), |kind| TypeEntry::leak(kind, raw)),
            // ggml's first call of `supports_op` sets this, which we take to mean that the program has a scheduler.
            was_asked: AtomicBool::new(false),
        };
        Object::leak(|raw| (table, entry(raw)))
    }

    /// The entry behind a device that [`leak`](Self::leak) made.
    pub(crate) fn of(device: *mut RawDevice) -> &'static Self {
        // SAFETY: ggml calls a device's functions with that device.
        unsafe { &*Object::entry(device) }
    }

    /// Whether the program asks which ops it takes, as ggml's scheduler does. See [`unscheduled`](crate::unscheduled) for one that does not.
    pub(crate) fn is_scheduled(&self) -> bool {
        self.was_asked.load(Relaxed)
    }

    fn memory(&self) -> Memory {
        guard(&self.name, "tell its memory", || Ok(self.device.memory())).unwrap_or_default()
    }

    /// Whether the device takes a node. Those with nothing to compute are taken without asking it.
    pub(crate) fn supports(&self, node: Tensor) -> Result<(), Refusal> {
        // llama.cpp leaves empty products in the graph for a batch of tokens that has no outputs. Were one declined, ggml would
        // copy its weights to the CPU.
        if node.is_noop() || (node.elements() == 0 && matches!(node.op(), Op::MUL_MAT | Op::MUL_MAT_ID)) {
            return Ok(());
        }
        guard(&self.name, "plan an op", || Ok(self.device.supports_op(node)))
            .unwrap_or(Err("the planner failed".into()))
    }
}

extern "C" fn name(device: *mut RawDevice) -> *const c_char {
    DeviceEntry::of(device).name.as_ptr()
}

extern "C" fn description(device: *mut RawDevice) -> *const c_char {
    DeviceEntry::of(device).description.as_ptr()
}

/// # Safety
/// 1. `free` and `total` must be valid for writing.
unsafe extern "C" fn memory(device: *mut RawDevice, free: *mut usize, total: *mut usize) {
    let memory = DeviceEntry::of(device).memory();
    // SAFETY: obligation 1.
    unsafe { (*free, *total) = (memory.free, memory.total) };
}

extern "C" fn device_type(device: *mut RawDevice) -> c_int {
    match DeviceEntry::of(device).kind {
        Kind::Gpu => device_kind::GPU,
        Kind::Accelerator | Kind::SeparateAccelerator => device_kind::ACCELERATOR,
    }
}

/// A device's `get_props`. The fields that are not set here stay null or false.
///
/// # Safety
/// 1. `properties` must be valid for writing, and zeroed.
unsafe extern "C" fn properties(device: *mut RawDevice, properties: *mut Properties) {
    let entry = DeviceEntry::of(device);
    let memory = entry.memory();
    // SAFETY: obligation 1. It goes field by field, as a later ggml has flags in our padding.
    unsafe {
        (*properties).name = name(device);
        (*properties).description = description(device);
        (*properties).free_bytes = memory.free;
        (*properties).total_bytes = memory.total;
        (*properties).kind = device_type(device);
        (*properties).has_host_buffers = !entry.host_type.is_null();
        (*properties).is_asynchronous = entry.has_events;
        (*properties).has_events = entry.has_events;
        (*properties).loads_by_mmap = true;
    }
}

extern "C" fn buffer_type(device: *mut RawDevice) -> *mut RawBufferType {
    DeviceEntry::of(device).own_type
}

extern "C" fn host_buffer_type(device: *mut RawDevice) -> *mut RawBufferType {
    DeviceEntry::of(device).host_type
}

/// # Safety
/// 1. `node` must be a live tensor.
unsafe extern "C" fn supports_op(device: *mut RawDevice, node: *const RawTensor) -> bool {
    let entry = DeviceEntry::of(device);
    entry.was_asked.store(true, Relaxed);
    // SAFETY: (1) is our obligation 1.
    entry.supports(unsafe { Tensor::from_raw(node) }).is_ok()
}

/// # Safety
/// 1. `node` must be a live tensor.
unsafe extern "C" fn offload_op(device: *mut RawDevice, node: *const RawTensor) -> bool {
    let entry = DeviceEntry::of(device);
    // SAFETY: (1) is our obligation 1.
    let node = unsafe { Tensor::from_raw(node) };
    guard(&entry.name, "plan an op", || Ok(entry.device.offload_op(node))).unwrap_or(false)
}

/// Whether the device can use tensors in buffers of that type, with no copy by ggml.
///
/// # Safety
/// 1. `buft` must be a live buffer type.
unsafe extern "C" fn supports_buft(device: *mut RawDevice, buft: *mut RawBufferType) -> bool {
    let entry = DeviceEntry::of(device);
    // SAFETY: obligation 1.
    let is_host = || unsafe { (ggml().ggml_backend_buft_is_host)(buft) };
    // SAFETY: (1) is our obligation 1.
    let is_copied = || entry.device.copies_repacked_weights() && unsafe { crate::repack::is_repacked_type(buft) };
    // An accelerator also reads any host memory, and accepts the CPU backend's repacked weights if it may keep a copy of its
    // own, which it reads in their place.
    buft == entry.own_type || buft == entry.host_type || (entry.kind == Kind::Accelerator && (is_host() || is_copied()))
}
