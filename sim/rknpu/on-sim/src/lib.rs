//! Opens an [`rknpu_host::Device`] on an [`rknpu_sim::Board`]. It is a crate of its own so that neither knows the other.

use rknpu_host::{Device, Kernel, Options};
use rknpu_sim::Board;
use std::ffi::c_void;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

/// A board as the kernel that a device calls. Where there is a log, the board's complaints go to it.
pub struct Simulated(pub Arc<Board>);

/// Opens the NPU of a simulated board.
pub fn open(board: &Arc<Board>, options: &Options) -> rknpu_host::Result<Device> {
    Device::open_on(Arc::new(Simulated(board.clone())), options)
}

// SAFETY: the board's mappings are page-aligned, and live until they are unmapped.
unsafe impl Kernel for Simulated {
    fn open(&self, path: &str) -> io::Result<i32> {
        self.0.open(path).map_err(io::Error::from_raw_os_error)
    }

    fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        self.0.read_file(path).ok_or(io::ErrorKind::NotFound.into())
    }

    unsafe fn close(&self, fd: i32) {
        self.0.close(fd);
    }

    /// Passes a request to the simulated board, and logs its complaints, which say why a job hung or went wrong. Without a
    /// log they stay with the board.
    unsafe fn ioctl(&self, fd: i32, request: u32, arg: *mut c_void) -> io::Result<()> {
        // SAFETY: the trait's obligations 1 and 2 are the board's.
        let outcome = unsafe { self.0.ioctl(fd, request, arg) };
        if log::log_enabled!(log::Level::Warn) {
            self.0.complaints().iter().for_each(|complaint| log::warn!("the simulated NPU: {complaint}"));
        }
        outcome.map_err(io::Error::from_raw_os_error)
    }

    fn mmap(&self, fd: i32, len: usize, offset: u64) -> io::Result<NonNull<u8>> {
        self.0.mmap(fd, len, offset).map_err(io::Error::from_raw_os_error)
    }

    unsafe fn munmap(&self, start: NonNull<u8>, _len: usize) {
        // SAFETY: the trait's obligations 1 and 2 are the board's.
        unsafe { self.0.munmap(start) }
    }
}
