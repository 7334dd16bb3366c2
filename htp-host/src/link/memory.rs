//! Memory that DSPs can reach. It belongs to none of them, and so outlives their processes.

use super::Link;
use crate::error::{check, insist};
use crate::{Driver, Error, lock};
use fastrpc_idl::batch::{BufferDesc, PAGE_BYTES};
use hexagon_sdk_sys::host as sys;
use std::ptr::NonNull;
use std::sync::{Mutex, Weak};

/// Most bytes in one allocation: v73 maps less than 2 GiB at a time.
pub(crate) const MAX_BYTES: usize = (2 << 30) - PAGE_BYTES;

/// An `rpcmem` allocation.
pub(crate) struct Memory {
    driver: Driver,
    pub ptr: NonNull<u8>,
    pub desc: BufferDesc,
    /// The links that must let go of it before it is freed.
    pub(super) users: Mutex<Vec<Weak<Link>>>,
}

// SAFETY: the allocation belongs to no thread. Owners order their accesses to it.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// Allocates whole pages, which the kernel has zeroed.
    pub fn new(driver: &Driver, bytes: usize) -> Result<Self, Error> {
        let refusal = |reason| Error::Memory { bytes, reason };
        if bytes > MAX_BYTES {
            return Err(refusal(format!("one buffer can have {MAX_BYTES}; split it")));
        }
        let (api, size) = (&driver.api, bytes.max(1).next_multiple_of(PAGE_BYTES));
        // SAFETY: plain values.
        let ptr = unsafe {
            match api.rpcmem_alloc2 {
                Some(alloc) => alloc(sys::RPCMEM_HEAP_ID_SYSTEM, sys::RPCMEM_DEFAULT_FLAGS, size),
                None => (api.rpcmem_alloc)(sys::RPCMEM_HEAP_ID_SYSTEM, sys::RPCMEM_DEFAULT_FLAGS, size as i32),
            }
        };
        let start = NonNull::new(ptr.cast()).ok_or_else(|| {
            let available = available_bytes().map_or(String::new(), |bytes| format!(" with {bytes} available"));
            refusal(format!("the driver refused{available}; free some RAM, or offload fewer layers"))
        })?;
        // SAFETY: a live allocation of this driver.
        let fd = unsafe { (api.rpcmem_to_fd)(ptr) };
        let desc = BufferDesc { fd: fd as u32, bytes: size as u32 };
        let memory = Self { driver: driver.clone(), ptr: start, desc, users: Mutex::default() };
        if fd < 0 { Err(refusal("the driver gave it no file descriptor".into())) } else { Ok(memory) }
    }

    /// Lets the process of a domain map it, for as long as the result is kept.
    pub(super) fn register(&self, domain: i32) -> Result<Registration, Error> {
        let (BufferDesc { fd, bytes }, ptr) = (self.desc, self.ptr.as_ptr().cast());
        // SAFETY: the allocation's own descriptor, address and size.
        let code = unsafe {
            (self.driver.api.fastrpc_mmap)(domain, fd as i32, ptr, 0, bytes as usize, sys::FASTRPC_MAP_FD_DELAYED)
        };
        check(code, || format!("sharing {bytes} bytes with the DSP"))?;
        Ok(Registration { driver: self.driver.clone(), domain, address: ptr.expose_provenance(), desc: self.desc })
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        std::mem::take(&mut *lock(&self.users))
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|link| link.release(self.desc));
        // SAFETY: the allocation is ours, and nothing refers to it any more.
        unsafe { (self.driver.api.rpcmem_free)(self.ptr.as_ptr().cast()) }
    }
}

/// The RAM that Linux or Android could hand out.
fn available_bytes() -> Option<u64> {
    let report = std::fs::read_to_string("/proc/meminfo").ok()?;
    Some(report.split_once("MemAvailable:")?.1.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

/// A DSP process's right to map some memory. The DSP must have dropped its mapping before this is dropped.
pub(super) struct Registration {
    driver: Driver,
    domain: i32,
    address: usize,
    desc: BufferDesc,
}

impl Drop for Registration {
    fn drop(&mut self) {
        let (BufferDesc { fd, bytes }, ptr) = (self.desc, std::ptr::with_exposed_provenance_mut(self.address));
        // SAFETY: the values that it was registered with.
        insist("withdrawing a shared buffer", || unsafe {
            (self.driver.api.fastrpc_munmap)(self.domain, fd as i32, ptr, bytes as usize)
        });
    }
}
