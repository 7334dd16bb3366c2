//! `libcdsprpc`, found at run time.

use crate::error::{check, insist};
use crate::{Error, lock};
use hexagon_sdk_sys::host::{
    self as sys, Capability, EffectiveDomain, GetUri, Latency, ReserveSession, UnsignedModule,
};
use std::any::Any;
use std::ffi::{CStr, CString, c_void};
use std::mem::transmute;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

/// A place for a DSP process: one of the driver's sessions on an NPU.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Domain {
    pub npu: u32,
    session: u32,
    /// What the driver calls the effective domain.
    pub id: i32,
}

/// The driver's name for an NPU. Open sources give the first two.
fn domain_name(npu: u32) -> CString {
    CString::new(if npu == 0 { "cdsp".into() } else { format!("cdsp{npu}") }).expect("it has no NUL")
}

#[cfg(not(windows))]
fn library_names() -> impl Iterator<Item = PathBuf> {
    ["libcdsprpc.so", "libcdsprpc.so.1"].into_iter().map(PathBuf::from)
}

/// Windows keeps it in the driver store, beside the binary of the NPU's service, and on no search path.
#[cfg(windows)]
fn library_names() -> impl Iterator<Item = PathBuf> {
    const NAME: &str = "libcdsprpc.dll";
    let beside_service = || {
        let service = windows_registry::LOCAL_MACHINE.open(r"SYSTEM\CurrentControlSet\Services\qcnspmcdm").ok()?;
        let binary = service.get_string("ImagePath").ok()?;
        // The path is absolute, or within Windows' own directory.
        let within = binary.trim_start_matches(r"\??\").trim_start_matches(r"\SystemRoot\");
        Some(PathBuf::from(std::env::var_os("windir")?).join(within).with_file_name(NAME))
    };
    beside_service().into_iter().chain([NAME.into()])
}

macro_rules! entry_points {
    (required: $($required:ident)*; optional: $($optional:ident)*;) => {
        /// The driver's functions.
        pub(crate) struct Api {
            $(pub $required: sys::$required,)*
            $(pub $optional: Option<sys::$optional>,)*
        }

        impl Api {
            /// # Safety
            /// As for [`Driver::from_resolver`].
            unsafe fn resolve(find: impl Fn(&str) -> Option<NonNull<c_void>>) -> Result<Self, Error> {
                let need = |name| find(name).ok_or_else(|| Error::NoDriver(format!("libcdsprpc lacks {name}")));
                // SAFETY: the caller vouches that each name gives the function of that name.
                unsafe {
                    Ok(Self {
                        $($required: transmute::<NonNull<c_void>, sys::$required>(need(stringify!($required))?),)*
                        $($optional: find(stringify!($optional)).map(|f| transmute::<NonNull<c_void>, sys::$optional>(f)),)*
                    })
                }
            }
        }
    };
}

entry_points! {
    required: remote_handle64_open remote_handle64_invoke remote_handle64_close remote_session_control
        remote_handle_control rpcmem_alloc rpcmem_free rpcmem_to_fd fastrpc_mmap fastrpc_munmap dspqueue_create
        dspqueue_export dspqueue_write dspqueue_read dspqueue_close;
    optional: rpcmem_alloc2 remote_handle64_control;
}

/// The FastRPC user-space library. Clones share it.
#[derive(Clone)]
pub struct Driver {
    pub(crate) api: Arc<Api>,
    /// Sessions that were reserved and never opened. The driver takes one back only when its last handle closes.
    unused: Arc<Mutex<Vec<Domain>>>,
    /// Keeps the functions callable.
    _owner: Arc<dyn Any + Send + Sync>,
}

impl Driver {
    /// Loads the system's `libcdsprpc`.
    pub fn load() -> Result<Self, Error> {
        let mut failures = Vec::new();
        for name in library_names() {
            // SAFETY: the library of this name is the FastRPC driver, whose initialisers are harmless.
            match unsafe { libloading::Library::new(name) } {
                Ok(library) => {
                    // The driver starts threads that outlive its handles, so it is never unloaded.
                    let library = &*Box::leak(Box::new(library));
                    // SAFETY: only the address is read here, and these are the driver's own exports.
                    return unsafe {
                        Self::from_resolver(|name| NonNull::new(*library.get::<*mut c_void>(name.as_bytes()).ok()?))
                    };
                }
                Err(error) => failures.push(error.to_string()),
            }
        }
        Err(Error::NoDriver(failures.join("; ")))
    }

    /// Takes the driver's functions from `resolve`, which stands for `dlsym`, and keeps `resolve` alive while in use.
    ///
    /// # Safety
    /// For a name, `resolve` must give `None` or a thread-safe function with the signature and behaviour that
    /// `libcdsprpc` has for it, callable until `resolve` is dropped.
    pub unsafe fn from_resolver(
        resolve: impl Fn(&str) -> Option<NonNull<c_void>> + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        // SAFETY: the caller's contract.
        let api = unsafe { Api::resolve(&resolve) }?;
        Ok(Self { api: Arc::new(api), unused: Arc::default(), _owner: Arc::new(resolve) })
    }

    /// The chip's Hexagon version, such as 79. Opens no session.
    pub fn arch(&self) -> Result<u32, Error> {
        let mut query = Capability { domain: sys::CDSP_DOMAIN_ID as u32, attribute: sys::ARCH_VER, value: 0 };
        // SAFETY: the request's own struct, with its size.
        let code = unsafe {
            (self.api.remote_handle_control)(
                sys::DSPRPC_GET_DSP_INFO,
                (&raw mut query).cast(),
                size_of_val(&query) as u32,
            )
        };
        check(code, || "asking for the DSP's version".into())?;
        Ok((query.value >> 4 & 15) * 10 + (query.value & 15))
    }

    /// # Safety
    /// `data` must be the struct of `request`, with valid pointers.
    unsafe fn session_control<T>(&self, request: u32, data: &mut T) -> i32 {
        // SAFETY: the caller's contract.
        unsafe { (self.api.remote_session_control)(request, (data as *mut T).cast(), size_of::<T>() as u32) }
    }

    /// Readies a session of an NPU for an unsigned library: the first, or with `own` one that nobody uses.
    pub(crate) fn prepare_domain(&self, npu: u32, own: bool) -> Result<Domain, Error> {
        let domain = if own { self.reserve(npu)? } else { self.first_domain(npu)? };
        // SAFETY: the request's own struct.
        let code = unsafe {
            self.session_control(
                sys::DSPRPC_CONTROL_UNSIGNED_MODULE,
                &mut UnsignedModule { domain: domain.id, enable: 1 },
            )
        };
        check(code, || format!("asking for an unsigned DSP process on NPU {npu}"))
            .inspect_err(|_| self.put_back(domain))?;
        Ok(domain)
    }

    fn first_domain(&self, npu: u32) -> Result<Domain, Error> {
        let name = domain_name(npu);
        let (domain_name, domain_name_len) = (name.as_ptr(), name.count_bytes() as u32);
        let mut query = EffectiveDomain { domain_name, domain_name_len, session_id: 0, effective_domain_id: 0 };
        // SAFETY: the request's own struct, with a string that outlives the call.
        let id = match (unsafe { self.session_control(sys::FASTRPC_GET_EFFECTIVE_DOMAIN_ID, &mut query) }, npu) {
            (0, _) => query.effective_domain_id as i32,
            // Drivers that predate the request have one session, under the base id.
            (_, 0) => sys::CDSP_DOMAIN_ID,
            (_, 1) => sys::CDSP1_DOMAIN_ID,
            (code, _) => return Err(Error::Call { action: format!("finding NPU {npu}"), code }),
        };
        Ok(Domain { npu, session: 0, id })
    }

    fn reserve(&self, npu: u32) -> Result<Domain, Error> {
        if let Some(domain) = lock(&self.unused).extract_if(.., |domain| domain.npu == npu).next() {
            return Ok(domain);
        }
        let (name, label) = (domain_name(npu), c"hexrock");
        let mut request = ReserveSession {
            domain_name: name.as_ptr(),
            domain_name_len: name.count_bytes() as u32,
            session_name: label.as_ptr(),
            session_name_len: label.count_bytes() as u32,
            effective_domain_id: 0,
            session_id: 0,
        };
        // SAFETY: the request's own struct, with strings that outlive the call.
        let code = unsafe { self.session_control(sys::FASTRPC_RESERVE_NEW_SESSION, &mut request) };
        check(code, || format!("reserving another DSP process on NPU {npu}"))?;
        Ok(Domain { npu, session: request.session_id, id: request.effective_domain_id as i32 })
    }

    /// Keeps a session in which nothing could be opened for the next attempt.
    pub(crate) fn put_back(&self, domain: Domain) {
        lock(&self.unused).extend((domain.session != 0).then_some(domain));
    }

    /// Ends the process of a session, and says whether it could.
    pub(crate) fn kill(&self, mut domain: Domain) -> bool {
        // SAFETY: the request takes the effective domain.
        insist("ending the DSP process", || unsafe {
            self.session_control(sys::FASTRPC_REMOTE_PROCESS_KILL, &mut domain.id)
        })
    }

    /// Opens the library that `module` names in that session. The error is the driver's code.
    pub(crate) fn open(&self, domain: Domain, module: &CStr) -> Result<u64, i32> {
        let (mut uri, name) = (vec![0u8; module.count_bytes() + 128], domain_name(domain.npu));
        let mut query = GetUri {
            domain_name: name.as_ptr(),
            domain_name_len: name.count_bytes() as u32,
            session_id: domain.session,
            module_uri: module.as_ptr(),
            module_uri_len: module.count_bytes() as u32,
            uri: uri.as_mut_ptr().cast(),
            uri_len: uri.len() as u32,
        };
        // SAFETY: the request's own struct; both strings and the buffer outlive the call.
        let code = unsafe { self.session_control(sys::FASTRPC_GET_URI, &mut query) };
        let uri = match CStr::from_bytes_until_nul(&uri) {
            Ok(uri) if code == 0 => uri.to_owned(),
            _ => {
                let place = format!("&_dom={}&_session={}", name.to_string_lossy(), domain.session);
                CString::new([module.to_bytes(), place.as_bytes()].concat()).expect("no part has a NUL")
            }
        };
        let mut handle = 0;
        // SAFETY: a C string and a place for the handle.
        match unsafe { (self.api.remote_handle64_open)(uri.as_ptr(), &mut handle) } {
            0 => Ok(handle),
            code => Err(code),
        }
    }

    /// Keeps the CPU out of its deepest sleep while `handle` is open, which shortens every call. Best effort.
    pub(crate) fn reduce_latency(&self, handle: u64) {
        let mut latency = Latency { mode: sys::RPC_PM_QOS, latency_us: 100 };
        // SAFETY: the request's own struct, with its size.
        let code = self.api.remote_handle64_control.map(|control| unsafe {
            control(handle, sys::DSPRPC_CONTROL_LATENCY, (&raw mut latency).cast(), size_of::<Latency>() as u32)
        });
        if code != Some(0) {
            log::debug!("the driver has no latency control; calls will be slower");
        }
    }
}
