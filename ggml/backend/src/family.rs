//! A backend's two ways into a program that is not ours: as a plug-in, and as a static library.

use crate::abi::RawRegistry;
use crate::ggml::{SUPPORTED, ggml};
use crate::guard::catch;
use crate::library::Library;
use crate::{Registry, Result, bind, log_to_ggml, probe};
use std::ffi::{CStr, OsString, c_char, c_int, c_void};
use std::io::Write;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Names a backend, such as `HTP`, without which the program is not to go on. Our others then offer no device. `hexrock exec` sets it.
pub const REQUIRED_VARIABLE: &str = "HEXROCK_REQUIRE_BACKEND";

/// The backend for a family of NPUs.
pub struct Family {
    name: &'static str,
    log_prefix: &'static str,
    registry: OnceLock<Registry>,
}

/// A function of ggml's, as the C part of a static library lists it.
#[repr(C)]
pub struct Import {
    /// Null at the end of the list.
    name: *const c_char,
    /// Null if this ggml lacks it.
    address: *const c_void,
}

unsafe extern "C" {
    fn atexit(handler: extern "C" fn()) -> c_int;
    /// Runs no destructors, which could wait for the call that we are in.
    safe fn _exit(status: c_int) -> !;
}

impl Family {
    /// Declares a family. `name` is that of its registry, and `log_prefix` starts each line that it logs.
    pub const fn new(name: &'static str, log_prefix: &'static str) -> Self {
        Self { name, log_prefix, registry: OnceLock::new() }
    }

    /// Gives the registry to the ggml that is loading the plug-in, or null if that ggml fails the probes. It is the body of
    /// [`plugin!`](crate::plugin). `open` opens the family's devices, and is called only the first time.
    ///
    /// # Safety
    /// 1. `caller` must be the address to which `ggml_backend_init` returns.
    /// 2. No other thread may be using ggml's list of backends, as is so while ggml loads a plug-in.
    #[doc(hidden)]
    pub unsafe fn load(&self, caller: *const c_void, open: fn() -> Result<Registry>) -> *mut RawRegistry {
        // ggml unloads a plug-in that it turns down, and a thread of ours may outlast that. Looking our own library up keeps it
        // loaded for good.
        Library::own();
        let bind_to_caller = || {
            let library = Library::holding(caller).ok_or("the library that loads this plug-in cannot be found")?;
            if library.find(c"ggml_init").is_null() {
                let path = library.path().unwrap_or_default();
                let remedy = "Build it with BUILD_SHARED_LIBS=ON, or link hexrock's static libraries into it";
                return Err(format!("{} exports no ggml functions. {remedy}", path.display()).into());
            }
            // SAFETY: by obligation 1, this is the ggml that has called. For `check_properties`, (1) `bind` has run the probes,
            // and (2) ggml makes its list of backends before it loads any.
            unsafe {
                bind(&|name| library.find(name))?;
                probe::check_properties(ggml())
                    .map_err(|cause| format!("{} is refused: {cause}. {SUPPORTED}", ggml().title()).into())
            }
        };
        let Some(registry) = self.start(bind_to_caller, open) else { return ptr::null_mut() };
        // SAFETY: (1) is our obligation 2.
        unsafe { registry.prepare_for_loader() };
        registry.raw()
    }

    /// Gives the registry to a program that links both ggml and the backend, or null if its ggml is refused. ggml may be in the
    /// midst of making its list of backends. `open` opens the family's devices, and is called only the first time.
    ///
    /// # Safety
    /// 1. `imports` must be a list that ends with a null name.
    /// 2. Its entries must be functions of one ggml, under their own names.
    pub unsafe fn register_linked(&self, imports: *const Import, open: fn() -> Result<Registry>) -> *mut RawRegistry {
        // SAFETY: the walk ends within the list by obligation 1, and `bind` gets one ggml's functions by obligation 2.
        let bind_to_imports = || unsafe {
            let all = || (0..).map(|index| &*imports.add(index)).take_while(|import| !import.name.is_null());
            let find = |name: &CStr| all().find(|import| CStr::from_ptr(import.name) == name);
            bind(&|name| find(name).map_or(ptr::null(), |import| import.address))
        };
        self.start(bind_to_imports, open).map_or(ptr::null_mut(), Registry::raw)
    }

    /// Calls `bind`, which finds and probes the program's ggml, and then `open` if the devices are not open yet. If that ggml
    /// is refused it gives `None`, or ends the process if `HEXROCK_REQUIRE_BACKEND` names this family of NPUs.
    fn start(&self, bind: impl FnOnce() -> Result<()>, open: fn() -> Result<Registry>) -> Option<Registry> {
        if let Err(cause) = catch(bind) {
            // This goes to standard error, since ggml's log may be the very thing that is missing.
            self.say(&cause);
            self.stop_if_required();
            return None;
        }
        Some(*self.registry.get_or_init(|| self.open(open)))
    }

    /// Makes the registry, which is ggml's list of this family's devices. It is empty if `HEXROCK_REQUIRE_BACKEND` names
    /// another family, or if `open` fails. If it names this one, that failure ends the process instead, and a program that
    /// opens a stream but computes no graph is warned at exit.
    fn open(&self, open: fn() -> Result<Registry>) -> Registry {
        if required().is_some_and(|name| name != self.name) {
            return Registry::new(self.name, Vec::new());
        }
        log_to_ggml(self.log_prefix);
        // These ops failed their probes: this ggml does not build their nodes as we expect.
        for (op, cause) in &ggml().forms.doubted {
            log::info!(target: self.log_prefix, "{} of {} is left to the CPU ({cause})", op.name(), ggml().title());
        }
        if self.is_required() {
            // SAFETY: the handler is in a library that stays loaded.
            unsafe { atexit(warn_if_idle) };
        }
        catch(open).unwrap_or_else(|cause| {
            if self.is_required() {
                // A program may silence ggml's log.
                self.say(&format!("no device: {cause}"));
                self.stop_if_required();
            }
            log::warn!(target: self.log_prefix, "no device: {cause}");
            Registry::new(self.name, Vec::new())
        })
    }

    fn is_required(&self) -> bool {
        required().is_some_and(|name| name == self.name)
    }

    fn stop_if_required(&self) {
        if self.is_required() {
            self.say("the program is stopped, as it was to use the NPU");
            _exit(1);
        }
    }

    fn say(&self, line: &str) {
        // If standard error is closed, nobody is left to tell.
        let _ = writeln!(std::io::stderr(), "{}: {line}", self.log_prefix);
    }
}

fn required() -> Option<OsString> {
    std::env::var_os(REQUIRED_VARIABLE).filter(|name| !name.is_empty())
}

// What the program has done with any device, for `warn_if_idle`.
static HAS_OPENED: AtomicBool = AtomicBool::new(false);
static HAS_COMPUTED: AtomicBool = AtomicBool::new(false);

pub(crate) fn note_opened() {
    HAS_OPENED.store(true, Relaxed);
}

pub(crate) fn note_computed() {
    HAS_COMPUTED.store(true, Relaxed);
}

/// At exit, warns if the program has opened a device and never given it a graph.
extern "C" fn warn_if_idle() {
    if HAS_OPENED.load(Relaxed) && !HAS_COMPUTED.load(Relaxed) {
        let advice = "Ask for GPU layers: -ngl 99 in llama.cpp, n_gpu_layers=-1 in Python";
        let _ = writeln!(std::io::stderr(), "hexrock: the program opened the NPU, and gave it no work. {advice}");
    }
}

/// Defines the entry point of a plug-in, given a static [`Family`] and a `fn() -> Result<Registry>` that opens its devices.
///
/// A plug-in that finds no hardware logs the reason, and has a registry without devices.
#[macro_export]
macro_rules! plugin {
    ($family:expr, $open:expr) => {
        /// The function that ggml looks up in a plug-in.
        ///
        /// # Safety
        /// 1. Only ggml's loader of plug-ins may call it.
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        pub unsafe extern "C" fn ggml_backend_init() -> *mut $crate::RawRegistry {
            /// # Safety
            /// 1. Only the code below may call it, on behalf of ggml's loader.
            unsafe extern "C" fn load(caller: *const ::std::ffi::c_void) -> *mut $crate::RawRegistry {
                // SAFETY: by obligation 1, (1) this is the return address, and (2) ggml's loader is at work.
                unsafe { $family.load(caller, $open) }
            }
            // The return address tells which ggml in the process has called. It becomes the first argument of a tail call.
            ::std::arch::naked_asm!(
                #[cfg(all(target_arch = "x86_64", unix))]
                "mov rdi, [rsp]",
                #[cfg(all(target_arch = "x86_64", windows))]
                "mov rcx, [rsp]",
                #[cfg(target_arch = "x86_64")]
                "jmp {load}",
                #[cfg(target_arch = "aarch64")]
                "mov x0, x30",
                #[cfg(target_arch = "aarch64")]
                "b {load}",
                load = sym load,
            )
        }
    };
}
