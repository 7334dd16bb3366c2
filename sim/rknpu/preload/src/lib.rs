//! Gives any dynamically linked Linux program a simulated RK3588: `LD_PRELOAD=librknpu_sim_preload.so PROGRAM`.
//!
//! `RKNPU_SIM_DRIVER` is `rknpu` (the default), `rocket`, or `rocket-rk3576` for that chip. The library answers for the NPU's device nodes and the
//! files that name the chip, and hands every other call to the kernel. The board's complaints go to standard error.
//!
//! `open` and `ioctl` are variadic in C. They are defined here with fixed arguments, which is the same calling
//! convention on x86-64 and AArch64 Linux.
#![cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]

use libc::{c_char, c_int, c_ulong, c_void, mode_t, off_t, size_t};
use rknpu_sim::{Board, Config, Errno, Stats};
use std::ffi::CStr;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};

static BOARD: LazyLock<Option<Board>> = LazyLock::new(|| {
    let config = match std::env::var("RKNPU_SIM_DRIVER").as_deref() {
        Err(_) | Ok("rknpu") => Config::vendor(),
        Ok("rocket") => Config::rocket(),
        Ok("rocket-rk3576") => Config::rk3576(),
        Ok(other) => {
            report(&format!(
                "RKNPU_SIM_DRIVER is {other:?}, not rknpu, rocket or rocket-rk3576, so there is no device"
            ));
            return None;
        }
    };
    let config = config.with_ram_from_env().inspect_err(|why| report(&format!("{why}, so there is no device"))).ok()?;
    // SAFETY: a preloaded library is never unloaded.
    unsafe { libc::atexit(write_stats) };
    Some(Board::new(config))
});

/// Runs at exit, and writes the simulated board's counters as JSON to the file that `HEXROCK_SIM_STATS` names, if it is
/// set.
extern "C" fn write_stats() {
    let Some((board, path)) = BOARD.as_ref().zip(std::env::var_os("HEXROCK_SIM_STATS").filter(|path| !path.is_empty()))
    else {
        return;
    };
    let Stats { submits, macs, dma_bytes, seconds, .. } = board.stats();
    let json = format!(r#"{{"submits":{submits},"macs":{macs},"dma_bytes":{dma_bytes},"modelled_seconds":{seconds}}}"#);
    if let Err(error) = std::fs::write(&path, json + "\n") {
        report(&format!("cannot write {}: {error}", path.display()));
    }
}

// Allocators and signal handlers call `close`, `mmap` and `munmap`, so telling our objects from the program's must
// neither lock nor allocate.
/// The board's descriptor behind each of the process's; 0 for none.
static DESCRIPTORS: [AtomicI32; 1 << 16] = [const { AtomicI32::new(0) }; _];
/// The addresses of live mappings; 0 for a free slot.
static MAPPINGS: [AtomicUsize; 1 << 12] = [const { AtomicUsize::new(0) }; _];

fn report(text: &str) {
    // With standard error closed there is nobody to tell.
    let _ = writeln!(std::io::stderr(), "rknpu-sim: {text}");
}

fn slot(fd: c_int) -> Option<&'static AtomicI32> {
    DESCRIPTORS.get(usize::try_from(fd).ok()?)
}

/// The board's descriptor behind one of the process's.
fn simulated(fd: c_int) -> Option<i32> {
    slot(fd).map(|slot| slot.load(SeqCst)).filter(|&inner| inner != 0)
}

/// Makes a `call` on the simulated board in C's way: a failure, or a panic, sets `errno` and gives `failed`. The board's
/// complaints go to standard error. Before the call, an NPU that has been idle for long enough powers down.
fn on_board<T>(failed: T, call: impl FnOnce(&Board) -> Result<T, Errno>) -> T {
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let board = BOARD.as_ref().ok_or(libc::ENODEV)?;
        board.rest_if_idle();
        let outcome = call(board);
        board.complaints().iter().for_each(|complaint| report(complaint));
        if board.has_crashed() {
            // SAFETY: it only ends this process, as the kernel ends the one in whose request it has crashed.
            unsafe { libc::raise(libc::SIGKILL) };
        }
        outcome
    }));
    outcome.unwrap_or(Err(libc::EIO)).unwrap_or_else(|errno| {
        // SAFETY: the pointer is to this thread's `errno`.
        unsafe { *libc::__errno_location() = errno };
        failed
    })
}

/// A real descriptor that reads as `contents`.
fn memory_file(contents: &[u8]) -> Result<c_int, Errno> {
    // SAFETY: the name is a C string, and `contents` is valid for its length.
    unsafe {
        let fd = libc::memfd_create(c"rknpu-sim".as_ptr(), libc::MFD_CLOEXEC);
        let written = fd >= 0 && libc::pwrite(fd, contents.as_ptr().cast(), contents.len(), 0) >= 0;
        if written { Ok(fd) } else { Err(*libc::__errno_location()) }
    }
}

/// Opens a file or a device node of the simulated board. For a node the program gets a real descriptor of an empty file, so
/// that its number is given to nothing else, and the board's own descriptor is kept in a table under that number.
fn open_on_board(board: &Board, path: &str) -> Result<c_int, Errno> {
    if let Some(contents) = board.read_file(path) {
        return memory_file(&contents);
    }
    let inner = board.open(path)?;
    let opened = memory_file(&[]).and_then(|fd| {
        slot(fd).ok_or(libc::EMFILE)?.store(inner, SeqCst);
        Ok(fd)
    });
    opened.inspect_err(|_| board.close(inner))
}

/// Stands in for the C library's `openat`. The NPU's nodes, and the files that describe the board, are the simulator's. Any
/// other path goes to the kernel.
///
/// # Safety
/// 1. `path` must be null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn openat(dir: c_int, path: *const c_char, flags: c_int, mode: mode_t) -> c_int {
    // Every DRM and accelerator node is ours, so that a real NPU is never reached by mistake.
    const OURS: [&str; 4] = ["/dev/dri/", "/dev/accel/", "/proc/device-tree/compatible", "/sys/class/drm/"];
    // SAFETY: a path that is not null is a C string.
    let text = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) }.to_str().ok()).flatten();
    let is_of_board = |text: &str| {
        text == "/proc/meminfo" && std::env::var_os(Config::RAM_VARIABLE).is_some_and(|value| !value.is_empty())
    };
    match text.filter(|text| OURS.iter().any(|prefix| text.starts_with(prefix)) || is_of_board(text)) {
        Some(text) => on_board(-1, |board| open_on_board(board, text)),
        // SAFETY: the caller's own call, passed on.
        None => unsafe { libc::syscall(libc::SYS_openat, dir, path, flags, mode) as c_int },
    }
}

/// Stands in for the C library's `close`. If the simulated board has a descriptor behind `fd`, that is closed too.
///
/// # Safety
/// 1. The descriptor must be the caller's, and not be used afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn close(fd: c_int) -> c_int {
    if let Some(inner) = slot(fd).map(|slot| slot.swap(0, SeqCst)).filter(|&inner| inner != 0) {
        on_board((), |board| {
            board.close(inner);
            Ok(())
        });
    }
    // SAFETY: the caller's own call, passed on.
    unsafe { libc::syscall(libc::SYS_close, fd) as c_int }
}

/// Stands in for the C library's `ioctl`. A request on a simulated device node goes to the board, and any other to the
/// kernel.
///
/// # Safety
/// 1. `arg` must be what `ioctl(2)` takes for this request, with valid pointers in it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, arg: *mut c_void) -> c_int {
    match simulated(fd) {
        // SAFETY: the caller owes the board what it would owe the driver.
        Some(inner) => on_board(-1, |board| unsafe { board.ioctl(inner, request as u32, arg) }.map(|()| 0)),
        // SAFETY: the caller's own call, passed on.
        None => unsafe { libc::syscall(libc::SYS_ioctl, fd, request, arg) as c_int },
    }
}

/// Stands in for the C library's `mmap`. A simulated device node maps a buffer of the board's, whose address is kept in a
/// free entry of `MAPPINGS` for `munmap` to recognise. Any other call goes to the kernel.
///
/// # Safety
/// 1. With `MAP_FIXED`, nothing may still use the memory that is replaced.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mmap(
    at: *mut c_void,
    len: size_t,
    prot: c_int,
    flags: c_int,
    fd: c_int,
    offset: off_t,
) -> *mut c_void {
    let Some(inner) = simulated(fd).filter(|_| flags & libc::MAP_ANONYMOUS == 0) else {
        let [prot, flags, fd] = [prot, flags, fd].map(libc::c_long::from);
        // SAFETY: the caller's own call, passed on.
        return unsafe { libc::syscall(libc::SYS_mmap, at, len, prot, flags, fd, offset) } as *mut c_void;
    };
    on_board(libc::MAP_FAILED, |board| {
        if flags & libc::MAP_FIXED != 0 {
            return Err(libc::EINVAL);
        }
        let start = board.mmap(inner, len, offset as u64)?;
        if MAPPINGS.iter().any(|slot| slot.compare_exchange(0, start.addr().get(), SeqCst, SeqCst).is_ok()) {
            return Ok(start.as_ptr().cast());
        }
        // SAFETY: just mapped, and given to nobody.
        unsafe { board.munmap(start) };
        Err(libc::ENOMEM)
    })
}

/// Stands in for the C library's `munmap`. An address in `MAPPINGS` is taken out of that and goes to the simulated board,
/// and any other to the kernel. The search takes no lock, since allocators call this.
///
/// # Safety
/// 1. The mapping must be the caller's, and not be used afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn munmap(at: *mut c_void, len: size_t) -> c_int {
    let claim = |slot: &AtomicUsize| slot.load(SeqCst) == at.addr() && slot.swap(0, SeqCst) != 0;
    match NonNull::new(at.cast()).filter(|_| MAPPINGS.iter().any(claim)) {
        Some(start) => on_board(-1, |board| {
            // SAFETY: the table held it, so it is a live mapping of the board's.
            unsafe { board.munmap(start) };
            Ok(0)
        }),
        // SAFETY: the caller's own call, passed on.
        None => unsafe { libc::syscall(libc::SYS_munmap, at, len) as c_int },
    }
}

/// The C library's other names for the calls above.
macro_rules! aliases {
    ($($name:ident($($arg:ident: $type:ty),*) -> $result:ty = $call:expr;)*) => {$(
        /// # Safety
        /// 1. The obligations of the function that it stands for must be met.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($arg: $type),*) -> $result {
            // SAFETY: the same contract under another name.
            unsafe { $call }
        }
    )*};
}

aliases! {
    open(path: *const c_char, flags: c_int, mode: mode_t) -> c_int = openat(libc::AT_FDCWD, path, flags, mode);
    open64(path: *const c_char, flags: c_int, mode: mode_t) -> c_int = openat(libc::AT_FDCWD, path, flags, mode);
    __open_2(path: *const c_char, flags: c_int) -> c_int = openat(libc::AT_FDCWD, path, flags, 0);
    __open64_2(path: *const c_char, flags: c_int) -> c_int = openat(libc::AT_FDCWD, path, flags, 0);
    openat64(dir: c_int, path: *const c_char, flags: c_int, mode: mode_t) -> c_int = openat(dir, path, flags, mode);
    mmap64(at: *mut c_void, len: size_t, prot: c_int, flags: c_int, fd: c_int, offset: off_t) -> *mut c_void =
        mmap(at, len, prot, flags, fd, offset);
}
