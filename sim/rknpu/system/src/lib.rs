//! A simulated RK3588 or RK3576 board, seen from user space: device nodes, ioctls and mappings.
//!
//! [`Board`] plays either the vendor `rknpu` driver or mainline `rocket`, and the NPU cores behind it. It
//! executes register programs and knows nothing of who wrote them. Where silicon hangs or computes rubbish, so does
//! the board; where nobody has established what silicon does, the job hangs. Either way [`Board::complaints`] says why.

mod axis;
mod cbuf;
mod config;
mod conv;
mod cores;
mod cost;
mod domains;
mod dpu;
mod fetch;
mod mac;
mod memory;
mod offsets;
mod pool;
mod registers;
mod rk3576;
mod rocket;
mod stage;
mod state;
mod user;
mod vendor;

pub use config::{Config, Driver, Fault, Soc, Stats};

use state::{File, State};
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use user::{EBADF, EINVAL, EIO, ENOENT, ENOTTY, User};

/// A Linux error number.
pub type Errno = i32;

const DRM_TYPE: u8 = b'd';
// DRM picks a handler by a request's low byte alone.
const DRM_VERSION: u8 = 0x00;
const DRM_GEM_CLOSE: u8 = 0x09;
/// A request's bits that say whether its argument is copied in, and out.
const COPY_IN: u32 = 1 << 30;
const COPY_OUT: u32 = 1 << 31;
/// No handler's argument is longer.
const LONGEST_ARGUMENT: usize = 128;

/// One board. Its methods are the system calls of the same names, and any thread may make them.
pub struct Board(Mutex<State>);

impl Board {
    /// Powers a board on.
    pub fn new(config: Config) -> Self {
        Self(Mutex::new(State::new(config)))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Opens a device node, and returns a descriptor that means something to this board only.
    pub fn open(&self, path: &str) -> Result<i32, Errno> {
        let mut state = self.state();
        if !state.config.nodes().contains(&path) {
            return Err(ENOENT);
        }
        let fd = state.fresh_id() as i32;
        state.files.insert(fd, File::default());
        Ok(fd)
    }

    /// The contents of a `/proc` or `/sys` file that describes the board.
    pub fn read_file(&self, path: &str) -> Option<Vec<u8>> {
        let state = self.state();
        state.config.file(path, state.stats.live_bytes).map(String::into_bytes)
    }

    /// Closes a descriptor and drops its buffer handles. Jobs that `rocket` still has queued run first. One of this
    /// descriptor's that was never waited for crashes the kernel, as it can a real one.
    pub fn close(&self, fd: i32) {
        let mut state = self.state();
        if state.files.get(&fd).is_some_and(|file| !file.in_flight.is_empty()) {
            state.crash(
                "a descriptor was closed before its job was waited for, so the job's buffers outlive their file",
            );
        }
        rocket::drain(&mut state);
        for id in state.files.remove(&fd).into_iter().flat_map(|file| file.handles.into_values()) {
            state.release(id);
        }
    }

    /// Makes a driver request.
    ///
    /// # Safety
    /// 1. `arg` must be null, or point to as many readable and writable bytes as `request` encodes.
    /// 2. The pointers inside those must be null, or valid for the lengths beside them.
    pub unsafe fn ioctl(&self, fd: i32, request: u32, arg: *mut c_void) -> Result<(), Errno> {
        let [number, kind, ..] = request.to_le_bytes();
        // The 14 bits between those two bytes and the directions are the length of the argument.
        let len = ((request & !(COPY_IN | COPY_OUT)) >> 16) as usize;
        if kind != DRM_TYPE {
            return Err(ENOTTY);
        }
        // SAFETY: obligations 1 and 2.
        let mut given = unsafe { User::new(arg.cast(), len) }?;
        // A handler gets a copy that is extended with zeros, so programs built for an older, shorter structure work.
        let mut copy = vec![0; len.max(LONGEST_ARGUMENT)];
        if request & COPY_IN != 0 {
            copy[..len].copy_from_slice(given.bytes());
        }
        // SAFETY: the bytes are the copy's own, and the pointers in them are the caller's or null.
        let outcome = self.dispatch(fd, number, &mut unsafe { User::new(copy.as_mut_ptr(), copy.len()) }?);
        if request & COPY_OUT != 0 {
            given.bytes().copy_from_slice(&copy[..len]);
        }
        outcome
    }

    /// Serves the DRM request `number`, itself or through the board's driver. If that has aborted a job of the vendor's
    /// driver, the abort is finished before it returns.
    fn dispatch(&self, fd: i32, number: u8, arg: &mut User) -> Result<(), Errno> {
        let mut state = self.state();
        if !state.files.contains_key(&fd) {
            return Err(EBADF);
        } else if state.crashed {
            return Err(EIO);
        }
        let aborting = state.domains.aborting;
        let outcome = match (number, state.config.driver) {
            (DRM_VERSION, driver) => describe(driver, arg),
            (DRM_GEM_CLOSE, _) => state.close_handle(fd, arg.u32(0)),
            (_, Driver::Vendor { version }) => vendor::ioctl(&mut state, version, fd, number, arg),
            (_, Driver::Rocket) => rocket::ioctl(&mut state, fd, number, arg),
        };
        if state.domains.aborting > aborting {
            // The driver sleeps before it stops the cores, and serves other threads meanwhile. That can only do harm
            // if there is another domain for them to ask for.
            if state.windows.len() > 1 {
                drop(state);
                std::thread::sleep(Duration::from_secs_f64(cost::VENDOR_ABORT));
                state = self.state();
            }
            vendor::finish_abort(&mut state);
        }
        outcome
    }

    /// Maps the CPU's view of a buffer, by the offset that the driver gave for it. That has the buffer's id in its high
    /// bits. The mapping keeps the buffer alive.
    pub fn mmap(&self, fd: i32, len: usize, offset: u64) -> Result<NonNull<u8>, Errno> {
        let state = &mut *self.state();
        let id = (offset >> memory::MAP_SHIFT) as u32;
        let owned = state.files.get(&fd).ok_or(EBADF)?.handles.values().any(|&held| held == id);
        match state.buffers.get_mut(&id) {
            Some(buffer) if owned && offset == memory::map_offset(id) && (1..=buffer.len()).contains(&len) => {
                buffer.references += 1;
                Ok(buffer.cpu_pointer())
            }
            _ => Err(EINVAL),
        }
    }

    /// Ends a mapping.
    ///
    /// # Safety
    /// 1. `address` must come from [`Board::mmap`], and be unmapped only once.
    /// 2. It must not be used afterwards.
    pub unsafe fn munmap(&self, address: NonNull<u8>) {
        let mut state = self.state();
        if let Some((&id, _)) = state.buffers.iter().find(|(_, buffer)| buffer.cpu_pointer() == address) {
            state.release(id);
        }
    }

    /// Lets the NPU power down, as it does when it is idle for some seconds. The cores forget registers and tables.
    pub fn rest(&self) {
        self.state().cores = Default::default();
    }

    /// Lets an RK3576 [rest](Self::rest) if it has had no job for so long, by the real clock, that its driver would have
    /// powered it down. Programs sleep for that, since a core writes nothing until then once a task has set its output
    /// stage only partly to int32.
    pub fn rest_if_idle(&self) {
        /// Twice `rocket`'s delay of autosuspend, after which boards have always written again.
        const IDLE: Duration = Duration::from_millis(100);
        let mut state = self.state();
        let may_rest = state.config.soc == Soc::Rk3576 && state.queue.is_empty();
        if may_rest && state.last_job_end.take_if(|end| end.elapsed() >= IDLE).is_some() {
            state.cores = Default::default();
        }
    }

    /// Arms a fault.
    pub fn inject(&self, fault: Fault) {
        self.state().inject(fault);
    }

    /// What the board has counted since it was powered on.
    pub fn stats(&self) -> Stats {
        self.state().stats
    }

    /// Whether a request has crashed the kernel. All later ones fail with `EIO`.
    pub fn has_crashed(&self) -> bool {
        self.state().crashed
    }

    /// Takes the reasons why jobs hung or computed rubbish since the last call, oldest first (at most 64).
    pub fn complaints(&self) -> Vec<String> {
        std::mem::take(&mut self.state().complaints)
    }
}

/// Fills in a `struct drm_version`.
fn describe(driver: Driver, arg: &mut User) -> Result<(), Errno> {
    let (name, version) = match driver {
        Driver::Vendor { version } => ("rknpu", version),
        Driver::Rocket => ("rocket", 0),
    };

    // Three numbers come first. The name, the date and the description are each a length and then a pointer.
    for (at, part) in [(0, version / 10_000), (4, version / 100 % 100), (8, version % 100)] {
        arg.set_u32(at, part);
    }
    for (at, text) in [(16, name), (32, "0"), (48, "simulated NPU")] {
        let room = text.len().min(arg.u64(at) as usize);
        if room > 0 && arg.u64(at + 8) != 0 {
            arg.follow(at + 8, room)?.bytes().copy_from_slice(&text.as_bytes()[..room]);
        }
        arg.set_u64(at, text.len() as u64);
    }
    Ok(())
}
