//! Memory that DSPs can reach. It belongs to none of them, and so outlives their processes.

use super::Link;
use super::ending::{Ending, Stage};
use crate::driver::Domain;
use crate::error::retry_once;
use crate::{Driver, Error, lock};
use fastrpc_idl::batch::{BufferDesc, PAGE_BYTES};
use hexagon_sdk_sys::host as sys;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Weak};

/// Most bytes in one allocation: v73 maps less than 2 GiB at a time.
pub(crate) const MAX_BYTES: usize = (2 << 30) - PAGE_BYTES;
/// What the open-source FastRPC library passes on as an allocation's address when its `mmap` has failed.
const MAP_FAILED: usize = usize::MAX;

/// An `rpcmem` allocation. It is freed once its owner and every DSP process have let go of it.
pub(crate) struct Allocation {
    driver: Driver,
    pub ptr: NonNull<u8>,
    pub desc: BufferDesc,
    /// The lost processes that were writing to it, and are not yet known to have stopped.
    writers: Mutex<Vec<Arc<Ending>>>,
}

// SAFETY: the allocation belongs to no thread. Owners order their accesses to it.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// Allocates whole pages for so many bytes, and at least one. The kernel has zeroed them.
    fn new(driver: &Driver, bytes: usize) -> Result<Self, Error> {
        let refusal = |reason| Error::Memory { bytes, reason };
        if bytes > MAX_BYTES {
            return Err(refusal(format!("one buffer can have {MAX_BYTES}; split it")));
        }

        let api = &driver.api;
        let size = bytes.max(1).next_multiple_of(PAGE_BYTES);
        // Not every driver has `rpcmem_alloc2`, which differs in taking a size of full width.
        // SAFETY: the calls take no pointers, and a size up to `MAX_BYTES` fits in an `i32`.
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

        // From here on it has an owner, which frees it if it proves to be of no use.
        // SAFETY: it is a live allocation of this driver.
        let fd = unsafe { (api.rpcmem_to_fd)(ptr) };
        let desc = BufferDesc { fd: fd as u32, bytes: size as u32 };
        let allocation = Self { driver: driver.clone(), ptr: start, desc, writers: Mutex::default() };
        if ptr.addr() == MAP_FAILED {
            return Err(refusal("it does not fit this program's address space; see `ulimit -v`".into()));
        }
        if fd < 0 {
            return Err(refusal("the driver gave it no file descriptor".into()));
        }
        Ok(allocation)
    }

    /// Takes IOVA space for all of it, from offset 0, in a domain. The DSP maps it later, by itself. It gives the driver's
    /// code, which is 0 for success, and can block.
    pub(super) fn map(&self, domain: Domain) -> i32 {
        let BufferDesc { fd, bytes } = self.desc;
        let ptr = self.ptr.as_ptr().cast();
        // SAFETY: the allocation's own descriptor, address and size.
        unsafe {
            (self.driver.api.fastrpc_mmap)(domain.id, fd as i32, ptr, 0, bytes as usize, sys::FASTRPC_MAP_FD_DELAYED)
        }
    }

    /// Gives its IOVA space in a domain back, and says whether it could. It can block.
    pub(super) fn unmap(&self, domain: Domain) -> bool {
        let BufferDesc { fd, bytes } = self.desc;
        let ptr = self.ptr.as_ptr().cast();
        // SAFETY: the values that it was mapped with.
        retry_once("withdrawing a shared buffer", || unsafe {
            (self.driver.api.fastrpc_munmap)(domain.id, fd as i32, ptr, bytes as usize)
        })
    }

    /// Keeps it from every op until a lost process has stopped.
    pub(super) fn quarantine(&self, writer: &Arc<Ending>) {
        lock(&self.writers).push(writer.clone());
    }

    /// Fails while a lost process may yet write to it.
    pub(super) fn check_quarantine(&self) -> Result<(), Error> {
        let mut writers = lock(&self.writers);
        writers.retain(|writer| !writer.reaches(Stage::Stopped));
        if writers.is_empty() { Ok(()) } else { Err(Error::Stuck) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and nothing refers to it any more.
        unsafe { (self.driver.api.rpcmem_free)(self.ptr.as_ptr().cast()) }
    }
}

/// The owner's hold on an allocation. Dropping it makes the links let go too, after their batches in flight.
pub(crate) struct Memory {
    pub(super) allocation: Arc<Allocation>,
    /// The links that it has been registered with.
    users: Mutex<Vec<Weak<Link>>>,
}

/// An op's use of some memory.
#[derive(Clone, Copy)]
pub(crate) struct Access<'a> {
    pub memory: &'a Memory,
    /// Whether the op writes there.
    pub written: bool,
}

impl<'a> Access<'a> {
    pub fn write(memory: &'a Memory) -> Self {
        Self { memory, written: true }
    }
}

impl Memory {
    pub fn new(driver: &Driver, bytes: usize) -> Result<Self, Error> {
        Ok(Self { allocation: Arc::new(Allocation::new(driver, bytes)?), users: Mutex::default() })
    }

    /// Waits for the batches of all processes that can reach it, and says whether none can write to it any more.
    pub fn settle(&self) -> bool {
        let users = lock(&self.users).clone();
        users.iter().filter_map(Weak::upgrade).for_each(|link| link.settle());
        self.check_quarantine().is_ok()
    }

    pub(super) fn add_user(&self, link: &Arc<Link>) {
        let mut users = lock(&self.users);
        users.retain(|user| user.strong_count() > 0 && user.as_ptr() != Arc::as_ptr(link));
        users.push(Arc::downgrade(link));
    }
}

impl Deref for Memory {
    type Target = Allocation;

    fn deref(&self) -> &Allocation {
        &self.allocation
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let users = std::mem::take(&mut *lock(&self.users));
        users.iter().filter_map(Weak::upgrade).for_each(|link| link.release(self.desc));
    }
}

/// The RAM that Linux or Android could hand out.
fn available_bytes() -> Option<u64> {
    let report = std::fs::read_to_string("/proc/meminfo").ok()?;
    let (_, rest) = report.split_once("MemAvailable:")?;
    let kibibytes: u64 = rest.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes * 1024)
}
