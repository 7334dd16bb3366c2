//! A simulated RK3588 board, seen from user space: device nodes, ioctls and mappings.
//!
//! [`Board`] plays either the vendor `rknpu` driver or mainline `rocket`, and the three NPU cores behind it. It
//! executes register programs and knows nothing of who wrote them. Where silicon hangs or computes rubbish, so does
//! the board; where nobody has established what silicon does, the job hangs. Either way [`Board::complaints`] says why.

mod config;
mod conv;
mod cost;
mod dpu;
mod fetch;
mod mac;
mod memory;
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
use user::{EBADF, EINVAL, ENOENT, User};

/// A Linux error number.
pub type Errno = i32;

const DRM_VERSION: u32 = 0xc040_6400;
const DRM_GEM_CLOSE: u32 = 0x4008_6409;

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

    /// Closes a descriptor and drops its buffer handles.
    pub fn close(&self, fd: i32) {
        let mut state = self.state();
        rocket::drain(&mut state);
        for id in state.files.remove(&fd).into_iter().flat_map(|file| file.handles.into_values()) {
            state.release(id);
        }
    }

    /// Makes a driver request.
    ///
    /// # Safety
    /// `arg` must point to as many readable and writable bytes as `request` encodes, and the pointers inside them
    /// must be valid for the lengths beside them.
    pub unsafe fn ioctl(&self, fd: i32, request: u32, arg: *mut c_void) -> Result<(), Errno> {
        let state = &mut *self.state();
        if !state.files.contains_key(&fd) {
            return Err(EBADF);
        }
        // SAFETY: the caller's promise.
        let mut arg = unsafe { User::new(arg.cast(), (request >> 16 & 0x3fff) as usize) }?;
        match (request, state.config.driver) {
            (DRM_VERSION, driver) => describe(driver, &mut arg),
            (DRM_GEM_CLOSE, _) => {
                rocket::drain(state);
                state.close_handle(fd, arg.u32(0))
            }
            (_, Driver::Vendor { version }) => vendor::ioctl(state, version, fd, request, &mut arg),
            (_, Driver::Rocket) => rocket::ioctl(state, fd, request, &mut arg),
        }
    }

    /// Maps the CPU's view of a buffer, by the offset that the driver gave for it.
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
    /// `address` must come from [`Board::mmap`], be unmapped only once, and not be used afterwards.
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

    /// Arms a fault.
    pub fn inject(&self, fault: Fault) {
        self.state().faults.arm(fault);
    }

    /// What the board has counted since it was powered on.
    pub fn stats(&self) -> Stats {
        self.state().stats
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
