//! The program and the libraries that the system's loader has mapped.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ops::{ControlFlow, Range};

// ELF's flags of a segment, which the `libc` crate lacks on Android.
const WRITABLE: u32 = 2;
const READABLE: u32 = 4;

/// The program, or a library.
pub struct Object {
    /// Empty for the program, under glibc.
    pub name: CString,
    is_program: bool,
    addresses: Range<usize>,
}

/// Visits the program and each loaded library under the lock of the system's loader, so `visit` must not call the loader. The
/// program comes first.
fn for_each(mut visit: impl FnMut(&libc::dl_phdr_info) -> ControlFlow<()>) {
    type Visit<'a> = &'a mut dyn FnMut(&libc::dl_phdr_info) -> ControlFlow<()>;
    /// # Safety
    /// 1. `info` must be a valid description.
    /// 2. `visit` must point to a `Visit` that nothing else is using.
    unsafe extern "C" fn call(info: *mut libc::dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: obligations 1 and 2.
        unsafe { (*visit.cast::<Visit>())(&*info) }.is_break().into()
    }
    let mut visit: Visit = &mut visit;
    // SAFETY: the loader calls `call` with (1) a description and (2) this pointer.
    unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut visit).cast()) };
}

/// The addresses and flags of an object's mapped segments, each as far as it comes from the file.
fn segments(info: &libc::dl_phdr_info) -> impl Iterator<Item = (Range<usize>, u32)> {
    // SAFETY: the loader describes so many headers.
    let headers = (0..usize::from(info.dlpi_phnum)).map(|index| unsafe { &*info.dlpi_phdr.add(index) });
    headers.filter(|header| header.p_type == libc::PT_LOAD).map(|header| {
        let start = info.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
        (start..start + header.p_filesz as usize, header.p_flags)
    })
}

/// Lists the loaded objects whose descriptions pass a test. That runs under the loader's lock, and must not call the loader.
fn matching(mut is_wanted: impl FnMut(&libc::dl_phdr_info) -> bool) -> Vec<Object> {
    // SAFETY: it only asks.
    let program_headers = unsafe { libc::getauxval(libc::AT_PHDR) } as usize;
    let mut objects = Vec::new();
    for_each(|info| {
        if is_wanted(info) {
            // SAFETY: a name is terminated.
            let name = unsafe { info.dlpi_name.as_ref().map(|name| CStr::from_ptr(name)) }.unwrap_or_default().into();
            // ELF lists the segments in the order of their addresses. Each counts only as far as it comes from the file, so
            // the span leaves out the zero-filled data at the object's end.
            let span = segments(info).map(|(addresses, _)| addresses).reduce(|first, last| first.start..last.end);
            let is_program = info.dlpi_phdr.addr() == program_headers;
            objects.push(Object { name, is_program, addresses: span.unwrap_or_default() });
        }
        ControlFlow::Continue(())
    });
    objects
}

pub fn all() -> Vec<Object> {
    matching(|_| true)
}

/// Lists the loaded objects, the program or libraries, that have these bytes in a read-only segment.
pub fn with_constant(bytes: &[u8]) -> Vec<Object> {
    matching(|info| {
        let mut constant = segments(info).filter(|(_, flags)| flags & (READABLE | WRITABLE) == READABLE);
        constant.any(|(addresses, _)| {
            // SAFETY: the segment is readable, and the loader's lock keeps it mapped.
            let segment = unsafe { std::slice::from_raw_parts(addresses.start as *const u8, addresses.len()) };
            memchr::memmem::find(segment, bytes).is_some()
        })
    })
}

/// How many objects the system's loader has ever loaded into this process. It changes whenever a library is added.
pub fn loads() -> u64 {
    // Every description has the same count, so the first will do.
    let mut count = 0;
    for_each(|info| {
        count = info.dlpi_adds;
        ControlFlow::Break(())
    });
    count
}

/// A handle of the loader's, which is closed when this is dropped.
struct Handle(*mut c_void);

impl Handle {
    /// Opens what is already loaded; with `None`, the program.
    fn of(name: Option<&CStr>) -> Option<Self> {
        // SAFETY: the name is terminated, and nothing new is loaded.
        let handle =
            unsafe { libc::dlopen(name.map_or(std::ptr::null(), CStr::as_ptr), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        (!handle.is_null()).then(|| Self(handle))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: it is open. Asking for the last error forgets it, so that the program does not take it for one of its own.
        unsafe {
            libc::dlclose(self.0);
            libc::dlerror();
        }
    }
}

pub fn is_loaded(path: &CStr) -> bool {
    Handle::of(Some(path)).is_some()
}

/// Tries to load a library, and gives the loader's own words if it cannot.
pub fn why_it_cannot_load(path: &CStr) -> Option<String> {
    // SAFETY: the path is terminated, and so is an error.
    unsafe {
        let handle = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
        let error = libc::dlerror();
        if !handle.is_null() || error.is_null() {
            return None;
        }
        Some(CStr::from_ptr(error).to_string_lossy().into_owned())
    }
}

impl Object {
    pub fn program() -> Option<Self> {
        all().into_iter().find(|object| object.is_program)
    }

    /// This library.
    pub fn own() -> Option<Self> {
        let address = all as *const () as usize;
        matching(|info| segments(info).any(|(addresses, _)| addresses.contains(&address))).pop()
    }

    pub fn holds(&self, address: *mut c_void) -> bool {
        self.addresses.contains(&address.addr())
    }

    /// Its name for people.
    pub fn title(&self) -> String {
        let program = || std::env::current_exe().unwrap_or_default().display().to_string();
        if self.is_program { program() } else { self.name.to_string_lossy().into_owned() }
    }

    /// Opens the object, if it defines a function itself.
    fn handle_for(&self, function: &CStr) -> Option<Handle> {
        let handle = Handle::of((!self.is_program).then_some(&self.name))?;
        // SAFETY: the handle is open, and the name is terminated.
        let address = unsafe { libc::dlsym(handle.0, function.as_ptr()) };
        // The loader also searches the object's dependencies.
        self.holds(address).then_some(handle)
    }

    pub fn exports(&self, function: &CStr) -> bool {
        self.handle_for(function).is_some()
    }

    /// Gives its title and a handle that keeps it loaded for good, if it defines that function itself.
    pub fn open_if_it_defines(&self, function: &CStr) -> Option<(String, *mut c_void)> {
        let handle = std::mem::ManuallyDrop::new(self.handle_for(function)?);
        Some((self.title(), handle.0))
    }
}
