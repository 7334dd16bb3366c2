//! `rpcmem` buffers and their mappings. The host and every session reach the same bytes; nothing is copied.

use std::sync::Arc;

use super::Device;
use crate::code;
use crate::machine::Machine;
use crate::memory::Block;
use crate::process::Attachment;

/// The descriptors below it are taken to be the program's files.
const FIRST_FD: i32 = 10;

// The flags of `fastrpc_mmap`. The first two map the buffer on the DSP at once, and the others leave that to `HAP_mmap`.
const MAP_STATIC: u32 = 0;
const MAP_FD: u32 = 2;
const MAP_FD_DELAYED: u32 = 3;
const MAP_FD_NOMAP: u32 = 16;

impl Machine {
    /// Takes IOVA space for the buffer `fd`, unless the process has some for it. On some platforms all processes share one
    /// space.
    fn take_iova(&mut self, process: usize, fd: i32, bytes: u64) -> Result<(), i32> {
        let platform = self.config.platform;
        let rivals = self.processes.iter().filter(|&(other, _)| platform.iova_shared || other == process);
        let taken: u64 = rivals.flat_map(|(_, rival)| rival.iova.values()).sum();
        if !self.processes[process].iova.contains_key(&fd) && taken + bytes > platform.iova_bytes {
            self.log(format!("no IOVA space for {bytes} bytes: {taken} of {} are taken", platform.iova_bytes));
            return Err(code::FAILED);
        }
        self.processes[process].iova.insert(fd, bytes);
        Ok(())
    }

    /// Registers the host's buffer `fd` with a DSP process, and maps it there at once if it is pinned. If that fails, the
    /// process is left without it.
    fn attach(&mut self, process: usize, fd: i32, attachment: Attachment) -> Result<(), i32> {
        let pinned = attachment.pinned;
        self.take_iova(process, fd, attachment.block.len() as u64)?;
        self.processes[process].attachments.insert(fd, attachment);
        if pinned && let Err(error) = self.map_shared(process, fd) {
            self.processes[process].attachments.remove(&fd);
            self.processes[process].iova.remove(&fd);
            return Err(code::on_dsp(error));
        }
        Ok(())
    }

    /// The open library has one code for whatever the kernel or the DSP says of a mapping, even for a dead process.
    fn mapping_error(&self, error: i32) -> i32 {
        if self.config.platform.open_library { code::FAILED } else { error }
    }
}

/// Each method is the C function of its name.
impl Device {
    pub fn rpcmem_init(&self) {}

    pub fn rpcmem_deinit(&self) {}

    pub fn rpcmem_alloc(&self, heap: i32, flags: u32, size: i32) -> Option<*mut u8> {
        self.rpcmem_alloc2(heap, flags, size.try_into().ok()?)
    }

    /// FastRPC's function of this name, which allocates memory that the DSP can map. As in a kernel, the buffer gets the
    /// lowest free descriptor, even if a mapping of a freed buffer still goes by that number.
    pub fn rpcmem_alloc2(&self, _heap: i32, _flags: u32, size: usize) -> Option<*mut u8> {
        let block = Block::new(size).filter(|_| size > 0)?;
        let start = block.start();
        let mut machine = self.lock();
        let fd = (FIRST_FD..).find(|fd| !machine.buffers.contains_key(fd))?;
        machine.buffers.insert(fd, Arc::new(block));
        Some(start)
    }

    /// FastRPC's function of this name, which frees a shared buffer. As with a dma-buf, the pages live on while a session
    /// has them mapped. `uses` counts the DSP's own `HAP_mmap` calls that it has not undone.
    pub fn rpcmem_free(&self, buffer: *mut u8) {
        let Some(fd) = self.rpcmem_to_fd(buffer) else { return };
        let mut machine = self.lock();
        machine.buffers.remove(&fd);
        // IOVA space that outlived its mapping comes back now. A buffer that the DSP still maps must not be freed.
        let mut in_reach = false;
        for (_, process) in &mut machine.processes {
            match process.attachments.get(&fd) {
                Some(attachment) => in_reach |= attachment.uses > 0 && !process.dead,
                None => _ = process.iova.remove(&fd),
            }
        }
        if in_reach {
            machine
                .record_fault(format!("rpcmem_free: a live DSP process has fd {fd} mapped, and may yet write to it"));
        }
    }

    pub fn rpcmem_to_fd(&self, buffer: *mut u8) -> Option<i32> {
        self.lock().buffers.iter().find(|(_, block)| block.start() == buffer).map(|(&fd, _)| fd)
    }

    /// FastRPC's function of this name, which registers the buffer `fd` with the session `domain`. Some flags map it on the
    /// DSP at once (it is pinned), and the others leave that to the DSP's `HAP_mmap`. `open_library` means that the
    /// platform has the open-source FastRPC library, which starts no process for this.
    pub fn fastrpc_mmap(
        &self,
        domain: i32,
        fd: i32,
        _: *mut u8,
        offset: i32,
        len: usize,
        flags: u32,
    ) -> Result<(), i32> {
        let pinned = match flags {
            MAP_STATIC | MAP_FD => true,
            MAP_FD_DELAYED | MAP_FD_NOMAP => false,
            _ => return Err(code::BAD_PARAMETER),
        };
        let mut machine = self.lock_when_awake(domain);
        let block = machine.buffers.get(&fd).filter(|block| offset == 0 && (1..=block.len()).contains(&len));
        let block = block.ok_or(code::BAD_PARAMETER)?.clone();
        if machine.config.platform.open_library && machine.process_of(domain).is_none() {
            return Err(code::NOT_INITIALISED);
        }
        let process = machine.live_process_of(domain).map_err(|error| machine.mapping_error(error))?;
        if machine.processes[process].attachments.contains_key(&fd) {
            return Err(code::ALREADY);
        }
        let attachment = Attachment { block, pinned, uses: 0 };
        machine.attach(process, fd, attachment).map_err(|error| machine.mapping_error(error))
    }

    /// FastRPC's function of this name, which takes the buffer `fd` from the session `domain`. It fails while a live
    /// process has a `HAP_mmap` of it. On some platforms its IOVA space comes back only when the buffer is freed.
    pub fn fastrpc_munmap(&self, domain: i32, fd: i32, _: *mut u8, _len: usize) -> Result<(), i32> {
        let mut machine = self.lock_when_awake(domain);
        let frees_iova = machine.config.platform.unmap_frees_iova;
        let process = machine.process_of(domain).ok_or(code::NO_SUCH_MAP)?;
        let process = &mut machine.processes[process];
        let attachment = process.attachments.get(&fd).ok_or(code::NO_SUCH_MAP)?;
        if attachment.uses > 0 && !process.dead {
            machine.log(format!("fastrpc_munmap: the DSP still has fd {fd} mapped"));
            return Err(machine.mapping_error(code::on_dsp(code::BUSY)));
        }
        process.attachments.remove(&fd);
        if frees_iova {
            process.iova.remove(&fd);
        }
        if let Some(base) = process.space.shared(fd).map(|region| region.base) {
            process.unmap(base);
        }
        Ok(())
    }
}
