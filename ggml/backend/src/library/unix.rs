//! Loaded libraries on Linux and Android.

use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// A loaded library, or the program. It stays loaded from now on, since its handle is never closed.
pub(crate) struct Library {
    handle: *mut c_void,
    /// `None` for the program itself.
    name: Option<&'static CStr>,
}

/// Asks the loader for the file name and the base of what is mapped at an address.
fn locate(address: *const c_void) -> Option<libc::Dl_info> {
    // SAFETY: zeros are a valid `Dl_info`, and any address may be asked about.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null()).then_some(info)
    }
}

impl Library {
    /// Finds the one that is mapped at an address, and keeps it loaded from now on.
    pub fn holding(address: *const c_void) -> Option<Self> {
        let found = locate(address)?;
        // SAFETY: the name is the loader's own terminated string. Only what is already loaded is opened, so nothing runs.
        unsafe {
            // The program cannot be opened by its name. It is known by holding the program headers.
            let program = locate(libc::getauxval(libc::AT_PHDR) as *const c_void);
            let is_program = program.is_some_and(|program| program.dli_fbase == found.dli_fbase);
            let name = (!is_program).then(|| CStr::from_ptr(found.dli_fname));
            let handle = libc::dlopen(name.map_or(std::ptr::null(), CStr::as_ptr), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            (!handle.is_null()).then_some(Self { handle, name })
        }
    }

    pub fn path(&self) -> Option<PathBuf> {
        self.name.map_or_else(|| std::env::current_exe().ok(), |name| Some(OsStr::from_bytes(name.to_bytes()).into()))
    }

    /// A function that it or one of its dependencies exports, or null.
    pub fn find(&self, name: &CStr) -> *const c_void {
        // SAFETY: the handle is open, and the name is terminated.
        unsafe { libc::dlsym(self.handle, name.as_ptr()) }
    }
}
