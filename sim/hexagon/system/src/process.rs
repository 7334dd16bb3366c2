//! A DSP process: the address space, heap and libraries of one session.

use std::collections::BTreeMap;
use std::sync::Arc;

use hexagon_core::{Arch, CodeCache};
use hexagon_socs::{IssueTiming, Soc};

use crate::code;
use crate::loader::Image;
use crate::machine::{CallResult, Machine};
use crate::memory::{Allocator, Block, Cache, RegionKind, Space};
use crate::thread::Wait;

const HEAP_BYTES: u32 = 256 << 20;
/// Every allocation is aligned to this, and takes a multiple of it.
pub(crate) const HEAP_ALIGNMENT: u32 = 8;
/// What fresh heap memory and newly granted VTCM hold: a NaN in every float format.
pub(crate) const GARBAGE: u8 = 0xFF;

/// How the threads that serve remote calls and callbacks are made.
#[derive(Clone, Copy)]
pub(crate) struct CallThreads {
    pub priority: u32,
    pub stack_bytes: u32,
}

/// An `rpcmem` buffer that the host has made reachable.
pub(crate) struct Attachment {
    pub block: Arc<Block>,
    /// Whether the host's `fastrpc_mmap` itself put it in the address space.
    pub pinned: bool,
    /// `HAP_mmap` calls not yet undone.
    pub uses: u32,
}

/// The DSP's side of one session.
pub(crate) struct Process {
    pub npu: usize,
    pub space: Space,
    pub cache: Cache,
    /// Its translated code, which is lent to the core while a thread runs.
    pub code: Option<Box<CodeCache>>,
    pub images: Vec<Image>,
    pub heap: Allocator,
    pub attachments: BTreeMap<i32, Attachment>,
    /// The IOVA space that each descriptor has taken.
    pub iova: BTreeMap<i32, u64>,
    pub hmx_powered: bool,
    pub call_threads: CallThreads,
    /// Whether it has crashed or been killed. It stays until the host closes its session.
    pub dead: bool,
    /// Whether [`Mishap::Hang`](crate::Mishap::Hang) has stopped it.
    pub hung: bool,
}

impl Process {
    pub fn image_at(&self, pc: u32) -> Option<&Image> {
        self.images.iter().find(|image| image.holds(pc))
    }

    /// Names a code address.
    pub fn locate(&self, pc: u32) -> String {
        self.image_at(pc).map_or_else(|| format!("{pc:#010x}"), |image| image.locate(pc))
    }

    /// The start of the function that holds `pc`.
    pub fn function_at(&self, pc: u32) -> u32 {
        self.image_at(pc).and_then(|image| image.function_at(pc)).map_or(pc, |(start, _)| start)
    }

    /// Takes heap memory and fills it with `byte`.
    pub fn allocate(&mut self, len: u32, align: u32, byte: u8) -> Option<u32> {
        let address = self.heap.take(len.checked_next_multiple_of(HEAP_ALIGNMENT)?, align.max(HEAP_ALIGNMENT))?;
        // SAFETY: the heap is one region.
        unsafe { self.space.host(address).write_bytes(byte, len as usize) };
        Some(address)
    }

    pub fn unmap(&mut self, base: u32) {
        let addresses = self.space.unmap(base);
        self.cache.forget(addresses);
    }
}

/// What the core must know of an SoC.
fn core_config(soc: &Soc) -> hexagon_core::Config {
    let arch = Arch::of_version(soc.version).expect("the core knows the version of every SoC in the table");
    let IssueTiming { scalar_packet, hvx_packet, hvx_stall, taken_branch, vector_extract, gather } = soc.timing.issue;
    let timing = hexagon_core::Timing { scalar_packet, hvx_packet, hvx_stall, taken_branch, vector_extract, gather };
    hexagon_core::Config { arch, timing }
}

impl Machine {
    /// Makes a DSP process on that NPU, with an empty heap, and gives its index. `call_threads` is the priority and stack
    /// size of the threads that will serve its calls. It gives `None` if the simulator is out of memory.
    pub fn start_process(&mut self, npu: usize, call_threads: CallThreads) -> Option<usize> {
        let mut space = Space::new()?;
        let heap = space.map(Arc::new(Block::new(HEAP_BYTES as usize)?), RegionKind::Private, 0)?;
        Some(self.processes.insert(Process {
            npu,
            space,
            cache: Cache::new(self.timing.l1_lines, self.timing.l2_lines)?,
            code: Some(Box::new(CodeCache::new(core_config(self.config.chip.soc())))),
            images: Vec::new(),
            heap: Allocator::new(heap, heap + HEAP_BYTES),
            attachments: BTreeMap::new(),
            iova: BTreeMap::new(),
            hmx_powered: false,
            call_threads,
            dead: false,
            hung: false,
        }))
    }

    /// Maps the host's buffer `fd` into a process with which it is registered, unless it is mapped, and gives its address.
    /// The session may have only so many bytes mapped at once. An error is a FastRPC code.
    pub fn map_shared(&mut self, process: usize, fd: i32) -> Result<u32, i32> {
        let owner = &mut self.processes[process];
        if let Some(region) = owner.space.shared(fd) {
            return Ok(region.base);
        }
        let block = owner.attachments.get(&fd).ok_or(code::NO_SUCH_MAP)?.block.clone();
        let mapped = owner.space.shared_bytes();
        let len = block.len() as u64;
        let budget = self.config.map_budget;
        let base = (mapped + len <= budget).then(|| owner.space.map(block, RegionKind::Shared(fd), 0)).flatten();
        self.stats.mapped_bytes += base.map_or(0, |_| len);
        base.ok_or_else(|| {
            self.log(format!("no room to map {len} bytes: {mapped} of {budget} are mapped"));
            code::NO_MEMORY
        })
    }

    /// Ends all threads of a process and frees what it holds of the NPU. Calls in progress fail.
    pub fn stop_process(&mut self, process: usize) {
        let threads: Vec<_> = self.threads.iter().filter(|(_, t)| t.process == process).map(|(id, _)| id).collect();
        for thread in threads {
            self.cancel_transfers(thread);
            self.drop_hmx(thread, self.now);
            if let Some(call) = self.threads.remove(thread).call {
                self.results.insert(call, CallResult { status: code::CONNECTION_RESET, ready_at: 0 });
            }
        }
        // Their HVX units are free now.
        self.wake_all(self.now, |thread| thread.waits_for() == Some(Wait::HvxUnit));
        self.resources.retain(|_, resource| resource.process != process);
        for queue in self.queues.values_mut().filter(|queue| queue.process == Some(process)) {
            queue.process = None;
            queue.reader = None;
        }
        self.processes[process].cache.invalidate_all();
        self.processes[process].dead = true;
        self.resources_changed(self.now);
        self.reschedule = true;
    }
}
