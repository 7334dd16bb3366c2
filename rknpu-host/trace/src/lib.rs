//! Records a program's NPU ioctls and register programs: `LD_PRELOAD=librknpu_trace.so RKNPU_TRACE=FILE PROGRAM`.
//!
//! The file is made at the first request to an NPU. `%p` in its name is the process id; the default is `rknpu-%p.tsv`.
//!
//! `ioctl` is variadic in C. It is defined here with fixed arguments, which is the same calling convention on x86-64 and
//! AArch64.
#![cfg(all(any(target_os = "linux", target_os = "android"), any(target_arch = "x86_64", target_arch = "aarch64")))]

use libc::{c_int, c_ulong, c_void};
use rknpu_host::{Kernel, Linux, Tracer};
use std::cell::Cell;
use std::fs::File;
use std::io::{self, Write};
use std::panic::catch_unwind;
use std::ptr::NonNull;
use std::sync::LazyLock;

type Ioctl = unsafe extern "C" fn(c_int, c_ulong, *mut c_void) -> c_int;

/// The `ioctl` that this one stands in front of.
// SAFETY: the C library has the function, with that type.
static NEXT: LazyLock<Ioctl> =
    LazyLock::new(|| unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_NEXT, c"ioctl".as_ptr())) });
static TRACER: LazyLock<Tracer<Next, Lazy>> = LazyLock::new(|| Tracer::new(Next, Lazy(None)));

thread_local! {
    /// The program's own request, and what came of it. Some return a number, and the tracer's calls change `errno`.
    static OWN: Cell<(*mut c_void, Option<(c_int, c_int)>)> = const { Cell::new((std::ptr::null_mut(), None)) };
}

/// The kernel, as the next library in line presents it.
struct Next;

// SAFETY: the mappings are those of `Linux`.
unsafe impl Kernel for Next {
    fn open(&self, path: &str) -> io::Result<i32> {
        Linux.open(path)
    }

    fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        Linux.read(path)
    }

    unsafe fn close(&self, fd: i32) {
        // SAFETY: the same contract.
        unsafe { Linux.close(fd) }
    }

    /// Passes a request on. If it is the program's own, and not one of the tracer's, its status and `errno` are kept in
    /// `OWN`.
    unsafe fn ioctl(&self, fd: i32, request: u32, arg: *mut c_void) -> io::Result<()> {
        // SAFETY: the same contract.
        let status = unsafe { NEXT(fd, request.into(), arg) };
        let error = io::Error::last_os_error();
        if OWN.get().0 == arg {
            OWN.set((arg, Some((status, error.raw_os_error().unwrap_or(0)))));
        }
        if status < 0 { Err(error) } else { Ok(()) }
    }

    fn mmap(&self, fd: i32, len: usize, offset: u64) -> io::Result<NonNull<u8>> {
        Linux.mmap(fd, len, offset)
    }

    unsafe fn munmap(&self, start: NonNull<u8>, len: usize) {
        // SAFETY: the same contract.
        unsafe { Linux.munmap(start, len) }
    }
}

/// The trace's file, which is created at its first write.
struct Lazy(Option<File>);

impl Write for Lazy {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let file = self.0.take().map_or_else(create, Ok)?;
        self.0.insert(file).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn create() -> io::Result<File> {
    let name = std::env::var_os("RKNPU_TRACE").filter(|name| !name.is_empty()).unwrap_or("rknpu-%p.tsv".into());
    let name = name.to_str().map_or(name.clone(), |name| name.replace("%p", &std::process::id().to_string()).into());
    File::create(&name).map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", name.display())))
}

/// Stands in for the C library's `ioctl`. The program gets the status and the `errno` of its own request. That is made just
/// once, even if the tracer panics.
///
/// # Safety
/// 1. `arg` must be what `ioctl(2)` takes for this request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, arg: *mut c_void) -> c_int {
    // Only DRM's requests, whose second byte is this letter, can be an NPU's.
    if request.to_le_bytes()[1] == b'd' {
        OWN.set((arg, None));
        // SAFETY: the caller's own call. Its outcome is in `OWN`, and a panic has been printed.
        _ = catch_unwind(|| unsafe { TRACER.ioctl(fd, request as u32, arg) });
        if let Some((status, errno)) = OWN.get().1 {
            errno::set_errno(errno::Errno(errno));
            return status;
        }
    }
    // SAFETY: the caller's own call, passed on.
    unsafe { NEXT(fd, request, arg) }
}
