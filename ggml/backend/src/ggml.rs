//! The running ggml: its functions, and what the probes have found out about it.
//!
//! The functions are looked up by name, never imported. So a plug-in loads wherever ggml is in the process, and can name
//! what it lacks where the dynamic linker would only fail.

use crate::abi::*;
use crate::op::Forms;
use crate::probe::{self, Structs};
use crate::table::Slots;
use crate::{Result, Type};
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::{Mutex, OnceLock, PoisonError};

/// Gives the address of a function of ggml's, or null.
pub(crate) type Resolver<'a> = &'a dyn Fn(&CStr) -> *const c_void;

/// Whether a ggml must have a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// Without it, that ggml is refused.
    Required,
    /// It is used if it is there.
    Optional,
}

/// Defines `Functions`, a table of ggml's functions, from their names and types.
macro_rules! functions {
    (
        required { $($name:ident: fn $arguments:tt $(-> $result:ty)?;)* }
        optional { $($optional:ident: fn $optional_arguments:tt $(-> $optional_result:ty)?;)* }
    ) => {
        #[derive(Clone, Copy)]
        pub(crate) struct Functions {
            $(pub $name: unsafe extern "C" fn $arguments $(-> $result)?,)*
            $(pub $optional: Option<unsafe extern "C" fn $optional_arguments $(-> $optional_result)?>,)*
        }

        impl Functions {
            const NAMES: &[(&str, Need)] =
                &[$((stringify!($name), Need::Required),)* $((stringify!($optional), Need::Optional),)*];

            /// Looks up all of ggml's functions by their names. It fails if a required one is missing.
            ///
            /// # Safety
            /// 1. What `resolve` finds must be ggml's function of that name.
            unsafe fn look_up(resolve: Resolver) -> Result<Self> {
                // SAFETY: (1) is our obligation 1, and (2) these are the types that ggml's headers give them.
                unsafe {
                    Ok(Self {
                        $($name: function(resolve, stringify!($name))
                            .ok_or(concat!("it has no function ", stringify!($name)))?,)*
                        $($optional: function(resolve, stringify!($optional)),)*
                    })
                }
            }
        }
    };
}

functions! {
    required {
        ggml_log_internal: fn(c_int, *const c_char, ...);
        ggml_set_abort_callback: fn(AbortCallback) -> AbortCallback;

        ggml_type_name: fn(Type) -> *const c_char;
        ggml_type_size: fn(Type) -> usize;
        ggml_blck_size: fn(Type) -> i64;
        ggml_get_type_traits: fn(Type) -> *const TypeTraits;

        ggml_init: fn(ContextParameters) -> *mut RawContext;
        ggml_free: fn(*mut RawContext);
        ggml_tensor_overhead: fn() -> usize;
        ggml_new_tensor: fn(*mut RawContext, Type, c_int, *const i64) -> *mut RawTensor;
        ggml_view_1d: fn(*mut RawContext, *mut RawTensor, i64, usize) -> *mut RawTensor;
        ggml_add: fn(*mut RawContext, *mut RawTensor, *mut RawTensor) -> *mut RawTensor;
        ggml_get_name: fn(*const RawTensor) -> *const c_char;
        ggml_set_name: fn(*mut RawTensor, *const c_char) -> *mut RawTensor;
        ggml_get_data: fn(*const RawTensor) -> *mut c_void;
        ggml_set_input: fn(*mut RawTensor);
        ggml_set_output: fn(*mut RawTensor);
        ggml_op_name: fn(u32) -> *const c_char;
        ggml_op_desc: fn(*const RawTensor) -> *const c_char;
        ggml_nbytes: fn(*const RawTensor) -> usize;
        ggml_is_contiguous: fn(*const RawTensor) -> bool;

        ggml_graph_overhead_custom: fn(usize, bool) -> usize;
        ggml_new_graph_custom: fn(*mut RawContext, usize, bool) -> *mut RawGraph;
        ggml_build_forward_expand: fn(*mut RawGraph, *mut RawTensor);
        ggml_graph_add_node: fn(*mut RawGraph, *mut RawTensor);
        ggml_graph_n_nodes: fn(*mut RawGraph) -> c_int;
        ggml_graph_nodes: fn(*mut RawGraph) -> *mut *mut RawTensor;

        ggml_backend_reg_name: fn(*mut RawRegistry) -> *const c_char;
        ggml_backend_reg_dev_count: fn(*mut RawRegistry) -> usize;
        ggml_backend_reg_dev_get: fn(*mut RawRegistry, usize) -> *mut RawDevice;
        ggml_backend_reg_get_proc_address: fn(*mut RawRegistry, *const c_char) -> *mut c_void;

        ggml_backend_dev_name: fn(*mut RawDevice) -> *const c_char;
        ggml_backend_dev_description: fn(*mut RawDevice) -> *const c_char;
        ggml_backend_dev_memory: fn(*mut RawDevice, *mut usize, *mut usize);
        ggml_backend_dev_type: fn(*mut RawDevice) -> c_int;
        ggml_backend_dev_get_props: fn(*mut RawDevice, *mut Properties);
        ggml_backend_dev_backend_reg: fn(*mut RawDevice) -> *mut RawRegistry;
        ggml_backend_dev_init: fn(*mut RawDevice, *const c_char) -> *mut RawBackend;
        ggml_backend_dev_buffer_type: fn(*mut RawDevice) -> *mut RawBufferType;
        ggml_backend_dev_host_buffer_type: fn(*mut RawDevice) -> *mut RawBufferType;
        ggml_backend_dev_supports_op: fn(*mut RawDevice, *const RawTensor) -> bool;
        ggml_backend_dev_supports_buft: fn(*mut RawDevice, *mut RawBufferType) -> bool;
        ggml_backend_dev_offload_op: fn(*mut RawDevice, *const RawTensor) -> bool;

        ggml_backend_guid: fn(*mut RawBackend) -> *const [u8; 16];
        ggml_backend_name: fn(*mut RawBackend) -> *const c_char;
        ggml_backend_free: fn(*mut RawBackend);
        ggml_backend_get_device: fn(*mut RawBackend) -> *mut RawDevice;
        ggml_backend_synchronize: fn(*mut RawBackend);
        ggml_backend_graph_compute: fn(*mut RawBackend, *mut RawGraph) -> c_int;
        ggml_backend_graph_compute_async: fn(*mut RawBackend, *mut RawGraph) -> c_int;

        ggml_backend_tensor_copy_async: fn(*mut RawBackend, *mut RawBackend, *const RawTensor, *const RawTensor);
        ggml_backend_event_new: fn(*mut RawDevice) -> *mut RawEvent;
        ggml_backend_event_free: fn(*mut RawEvent);
        ggml_backend_event_synchronize: fn(*mut RawEvent);
        ggml_backend_event_record: fn(*mut RawEvent, *mut RawBackend);
        ggml_backend_event_wait: fn(*mut RawBackend, *mut RawEvent);

        ggml_backend_cpu_buffer_type: fn() -> *mut RawBufferType;
        ggml_backend_buft_name: fn(*mut RawBufferType) -> *const c_char;
        ggml_backend_buft_alloc_buffer: fn(*mut RawBufferType, usize) -> *mut RawBuffer;
        ggml_backend_buft_get_alignment: fn(*mut RawBufferType) -> usize;
        ggml_backend_buft_get_max_size: fn(*mut RawBufferType) -> usize;
        ggml_backend_buft_get_alloc_size: fn(*mut RawBufferType, *const RawTensor) -> usize;
        ggml_backend_buft_is_host: fn(*mut RawBufferType) -> bool;
        ggml_backend_buft_get_device: fn(*mut RawBufferType) -> *mut RawDevice;

        // ggml takes its own, shorter, table by value. On every ABI that we run on, it then reads the start of ours.
        ggml_backend_buffer_init: fn(*mut RawBufferType, crate::table::Table, *mut c_void, usize) -> *mut RawBuffer;
        ggml_backend_buffer_free: fn(*mut RawBuffer);
        ggml_backend_buffer_get_base: fn(*mut RawBuffer) -> *mut c_void;
        ggml_backend_buffer_init_tensor: fn(*mut RawBuffer, *mut RawTensor) -> c_int;
        ggml_backend_buffer_get_type: fn(*mut RawBuffer) -> *mut RawBufferType;
        ggml_backend_buffer_get_usage: fn(*mut RawBuffer) -> c_int;
        ggml_backend_buffer_set_usage: fn(*mut RawBuffer, c_int);
        ggml_backend_buffer_clear: fn(*mut RawBuffer, u8);
        ggml_backend_buffer_reset: fn(*mut RawBuffer);
        ggml_backend_tensor_get: fn(*const RawTensor, *mut c_void, usize, usize);
        ggml_backend_tensor_set: fn(*mut RawTensor, *const c_void, usize, usize);
        ggml_backend_tensor_memset: fn(*mut RawTensor, u8, usize, usize);
    }
    optional {
        ggml_version: fn() -> *const c_char;
        // Only its presence matters: it came with version 3 of the backend interface.
        ggml_backend_buft_alloc_buffer_n: fn();
        // ggml keeps its list of backends in a library of its own, which a program need not have.
        ggml_backend_register: fn(*mut RawRegistry);
        ggml_backend_unload: fn(*mut RawRegistry);
        ggml_backend_reg_count: fn() -> usize;
        ggml_backend_reg_get: fn(usize) -> *mut RawRegistry;
        ggml_backend_dev_by_type: fn(c_int) -> *mut RawDevice;
    }
}

/// Finds a function by its name.
///
/// # Safety
/// 1. What `resolve` finds must be ggml's function of that name.
/// 2. `F` must be a pointer to a function of its type.
pub(crate) unsafe fn function<F: Copy>(resolve: Resolver, name: &str) -> Option<F> {
    const { assert!(size_of::<F>() == size_of::<*const c_void>()) };
    let address = resolve(&CString::new(name).ok()?);
    // SAFETY: obligations 1 and 2, and the sizes agree.
    (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
}

/// The name of every function of ggml's that the wrapper looks up.
pub fn imports() -> BTreeMap<&'static str, Need> {
    probe::constructors().map(|name| (name, Need::Optional)).chain(Functions::NAMES.iter().copied()).collect()
}

/// The same as lines of `REQUIRED(name)` or `OPTIONAL(name)`, for the C file that gives a static library its ggml.
pub fn imports_in_c() -> String {
    let line = |(name, need)| format!("{}({name})\n", if need == Need::Required { "REQUIRED" } else { "OPTIONAL" });
    imports().into_iter().map(line).collect()
}

/// A ggml that has passed the probes, and what they have found.
pub(crate) struct Ggml {
    pub functions: Functions,
    pub structs: Structs,
    pub slots: Slots,
    pub forms: Forms,
}

impl std::ops::Deref for Ggml {
    type Target = Functions;

    fn deref(&self) -> &Functions {
        &self.functions
    }
}

static BOUND: OnceLock<Ggml> = OnceLock::new();

/// The running ggml. It panics before [`bind`].
pub(crate) fn ggml() -> &'static Ggml {
    BOUND.get().expect("ggml_backend::bind must be called first")
}

impl Functions {
    /// Its name for people, such as `ggml 0.26.0`.
    pub fn title(&self) -> String {
        // SAFETY: ggml returns a string literal. A fork may return null.
        let version = self.ggml_version.and_then(|version| unsafe { text(version()) });
        version.map_or("a ggml without a version".into(), |version| format!("ggml {version}"))
    }

    /// The CPU backend's device, if the program has one.
    pub fn cpu_device(&self) -> Option<*mut RawDevice> {
        // SAFETY: a look-up in ggml's list, which a program does not change while it uses a backend.
        self.ggml_backend_dev_by_type.map(|find| unsafe { find(device_kind::CPU) }).filter(|device| !device.is_null())
    }

    /// Finds one of the optional functions that a device's registry offers by name.
    ///
    /// # Safety
    /// 1. The device must be live.
    /// 2. `F` must be a pointer to a function of the type that ggml gives `name`.
    pub unsafe fn device_function<F: Copy>(&self, device: *mut RawDevice, name: &str) -> Option<F> {
        // SAFETY: obligation 1. For `function`, (1) the registry finds its own, and (2) is our obligation 2.
        unsafe {
            let registry = (self.ggml_backend_dev_backend_reg)(device);
            function(&|name| (self.ggml_backend_reg_get_proc_address)(registry, name.as_ptr()).cast_const(), name)
        }
    }

    /// The backends in ggml's list.
    pub fn registries(&self) -> Vec<*mut RawRegistry> {
        let Some((count, get)) = self.ggml_backend_reg_count.zip(self.ggml_backend_reg_get) else { return Vec::new() };
        // SAFETY: as in `cpu_device`.
        unsafe { (0..count()).map(|index| get(index)).collect() }
    }
}

/// A C string as text, or `None` if it is null or is not UTF-8.
///
/// # Safety
/// 1. `pointer` must be null, or a terminated string that lasts for `'a`.
pub(crate) unsafe fn text<'a>(pointer: *const c_char) -> Option<&'a str> {
    // SAFETY: obligation 1.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_str().ok())?
}

/// Makes this crate call the ggml whose functions `resolve` finds, if that passes the probes, which check its layouts and
/// numbers.
///
/// A second call with the same ggml does nothing, and one with another fails.
///
/// # Safety
/// 1. `resolve` must give null, or the address of one ggml's function of that name.
/// 2. Those functions must stay loaded.
pub unsafe fn bind(resolve: &dyn Fn(&CStr) -> *const c_void) -> Result<()> {
    // One call at a time, so that the probes do not run twice at once.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: (1) is our obligation 1.
    let functions = unsafe { Functions::look_up(resolve) }
        .map_err(|cause| format!("this program's ggml is refused: {cause}. {SUPPORTED}"))?;
    match BOUND.get() {
        Some(bound) if std::ptr::fn_addr_eq(bound.ggml_init, functions.ggml_init) => Ok(()),
        Some(bound) => {
            let first = bound.title();
            let second = functions.title();
            Err(format!("this process has {first} and also {second}, and the NPU serves only one").into())
        }
        None => {
            // SAFETY: (1) is our obligation 1.
            let probed = unsafe { probe::run(functions, resolve) };
            let probed = probed.map_err(|cause| format!("{} is refused: {cause}. {SUPPORTED}", functions.title()))?;
            BOUND.get_or_init(|| probed);
            Ok(())
        }
    }
}

pub(crate) const SUPPORTED: &str = "Every release from 0.9.5 to 1.1.1 is taken";
