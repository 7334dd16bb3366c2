//! The host's buffers in the DSP's address space.

use crate::failure::{Failure, failure};
use core::ptr::null_mut;
use fastrpc_idl::batch::{BufferDesc, MAX_BUFFERS, MAX_MAPPINGS, PAGE_BYTES};
use hexagon_sdk_sys::dsp;

/// How often a mapping is asked for before room is made, since a refusal may be for the moment only.
const MAP_TRIES: i32 = 2;

/// One mapped buffer. Dropping it unmaps it.
pub struct Mapping {
    pub address: usize,
    buffer: BufferDesc,
}

impl Mapping {
    /// Maps a buffer for reading and writing, unless the firmware refuses.
    pub fn new(buffer: BufferDesc) -> Option<Self> {
        let access = dsp::HAP_PROT_READ | dsp::HAP_PROT_WRITE;
        // The older call takes a signed length. The zeros below are the flags and the offset.
        let length = i32::try_from(buffer.bytes).ok()?;
        // SAFETY: the firmware chooses the address, and checks the descriptor.
        let address = unsafe {
            match dsp::HAP_mmap2.filter(|_| crate::CHIP.mmap2) {
                Some(map) => map(null_mut(), length as usize, access, 0, buffer.fd as i32, 0),
                None => dsp::HAP_mmap(null_mut(), length, access, 0, buffer.fd as i32, 0),
            }
        } as usize;
        (address != 0 && address != dsp::MAP_FAILED).then(|| Self { address, buffer })
    }
}

impl Drop for Mapping {
    /// Unmaps the buffer, by the newer call if that is what has mapped it.
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no op outlives the borrow that it was found through.
        unsafe {
            match dsp::HAP_munmap2.filter(|_| crate::CHIP.mmap2) {
                Some(unmap) => unmap(self.address as _, self.buffer.bytes as usize),
                None => dsp::HAP_munmap(self.address as _, self.buffer.bytes as i32),
            }
        };
    }
}

/// The buffers that are mapped, oldest first. The host says which to drop, but may not know how much room there is.
#[derive(Default)]
pub struct Mappings {
    mapped: heapless::Vec<Mapping, MAX_MAPPINGS>,
    /// The addresses of the batch's buffers, or 0 where they have to be looked up.
    addresses: heapless::Vec<usize, MAX_BUFFERS>,
    /// The pages that this batch has mapped, for the reply.
    pub mapped_pages: u32,
    /// The total of mapped pages that the firmware last refused in this batch, or 0. It tells the host how much room
    /// there is.
    pub refused_pages: u32,
}

impl Mappings {
    /// Begins a batch with so many buffers.
    pub fn begin(&mut self, buffers: usize) {
        self.addresses.clear();
        self.addresses.resize(buffers, 0).expect("the table has room for no more");
        self.mapped_pages = 0;
        self.refused_pages = 0;
    }

    /// The address of a buffer of the batch, if it is mapped.
    #[inline(always)]
    pub fn find(&mut self, buffers: &[BufferDesc], index: usize) -> Option<usize> {
        self.addresses.get(index).copied().filter(|&address| address != 0).or_else(|| self.look_up(buffers, index))
    }

    /// Searches the mappings for a buffer of the batch, and notes its address for the next time.
    #[inline(never)]
    fn look_up(&mut self, buffers: &[BufferDesc], index: usize) -> Option<usize> {
        let buffer = buffers.get(index)?;
        self.addresses[index] = self.mapped.iter().find(|mapping| mapping.buffer == *buffer)?.address;
        Some(self.addresses[index])
    }

    /// Gives the address of the batch's buffer with that `index`, and maps it if need be. To make room, others that are
    /// not `needed` may be dropped, the newest first. `settle` is called before that, and must end all transfers.
    #[inline(never)]
    pub fn map(
        &mut self,
        buffers: &[BufferDesc],
        index: usize,
        needed: &[BufferDesc],
        settle: &mut dyn FnMut(),
    ) -> Result<usize, Failure> {
        let &buffer = buffers.get(index).ok_or_else(|| failure!(Invalid, "there is no buffer {index}"))?;
        self.addresses[index] = self.find(buffers, index).map_or_else(|| self.add(buffer, needed, settle), Ok)?;
        Ok(self.addresses[index])
    }

    /// Maps a buffer. While that is refused, it drops the newest mapping that is not `needed`. It first calls
    /// `settle`, which must end all transfers. Gives the buffer's address. The counts of pages that were mapped and
    /// refused go to the host, which learns from them how much room there is.
    fn add(&mut self, buffer: BufferDesc, needed: &[BufferDesc], settle: &mut dyn FnMut()) -> Result<usize, Failure> {
        // The total of pages that the firmware has last refused, or 0.
        let mut refused = 0;
        loop {
            // A refusal may be for the moment only, so it asks again before it makes room.
            let mut tries = (0..if self.mapped.is_full() { 0 } else { MAP_TRIES }).filter_map(|_| Mapping::new(buffer));
            if let Some(mapping) = tries.next() {
                let address = mapping.address;
                assert!(self.mapped.push(mapping).is_ok());
                self.mapped_pages += pages(buffer);
                self.refused_pages = if refused == 0 { self.refused_pages } else { refused };
                return Ok(address);
            }

            settle();

            // Make room. A full table says nothing about the size of the address space, so it does not count as a
            // refusal.
            let held: u32 = self.mapped.iter().map(|mapping| pages(mapping.buffer)).sum();
            refused = if self.mapped.is_full() { 0 } else { held + pages(buffer) };
            let Some(spare) = self.mapped.iter().rposition(|mapping| !needed.contains(&mapping.buffer)) else {
                let [wanted, got] = [needed.iter().copied().map(pages).sum(), held]
                    .map(|pages: u32| u64::from(pages) * PAGE_BYTES as u64);
                return Err(failure!(
                    Resource,
                    "its buffers need {wanted} bytes of address space, but only {got} could be mapped; lower \
                     GGML_HEXAGON_MBUF, the context or the batch size"
                ));
            };
            self.remove(&[self.mapped[spare].buffer]);
        }
    }

    /// Unmaps some buffers. All addresses have to be looked up again afterwards.
    pub fn remove(&mut self, buffers: &[BufferDesc]) {
        self.mapped.retain(|mapping| !buffers.contains(&mapping.buffer));
        self.addresses.fill(0);
    }
}

fn pages(buffer: BufferDesc) -> u32 {
    buffer.bytes / PAGE_BYTES as u32
}
