//! Records a program's NPU ioctls as comments, and the register programs of its submits as `regcmd` text.

use crate::Kernel;
use crate::driver::abi::{self, Request};
use crate::regcmd::{self, TRAILER, Word};
use bytemuck::Pod;
use std::collections::HashMap;
use std::ffi::c_void;
use std::fmt::Write as _;
use std::io::{self, Write};
use std::sync::{Mutex, PoisonError};

/// The most that `hexrock regcmd` reads.
const MAX_BYTES: usize = 16 << 20;
const LAST_LINE: &str = "# The trace ends here, at its limit of 16 MiB\n";
/// No task has more words, and no job more tasks.
const MAX_WORDS: usize = 1 << 17;
const MAX_TASKS: usize = 1 << 16;
/// MEM_CREATE as programs send it that were built before it had a domain.
const SHORT_MEM_CREATE: u32 = 0xc028_6442;
const SHORT_MEM_CREATE_BYTES: usize = 40;

/// A buffer of the NPU's.
struct Object {
    /// The IOMMU domain under `rknpu`; under `rocket`, each descriptor is a window.
    domain: u32,
    address: u64,
    len: u64,
    /// What the vendor's driver calls it in a submit.
    pointer: u64,
    /// Where it is mapped from, under `rocket`.
    offset: Option<u64>,
}

/// The live buffers, by descriptor and handle.
type Objects = HashMap<(i32, u32), Object>;

struct State<W> {
    out: W,
    /// The bytes so far, or `usize::MAX` once the trace has ended.
    written: usize,
    objects: Objects,
}

/// Stands between a program and the kernel. It maps buffers by itself, so it needs to see no other call.
pub struct Tracer<K, W> {
    kernel: K,
    state: Mutex<State<W>>,
}

/// Reads the argument of an ioctl if `request` is the one that takes an `R`, and otherwise gives `None`. Programs that were
/// built before MEM_CREATE had a domain send it shorter, under another number, and that is read too.
///
/// # Safety
/// 1. `arg` must point to the structure that `request` takes.
unsafe fn argument<R: Request>(request: u32, arg: *mut c_void) -> Option<R> {
    if (request, R::NUMBER) == (SHORT_MEM_CREATE, abi::MemCreate::NUMBER) {
        // The kernel takes the fields that it lacks as zeros.
        let mut extended = R::zeroed();
        // SAFETY: obligation 1.
        let given = unsafe { arg.cast::<[u8; SHORT_MEM_CREATE_BYTES]>().read() };
        bytemuck::bytes_of_mut(&mut extended)[..given.len()].copy_from_slice(&given);
        return Some(extended);
    }
    // SAFETY: obligation 1.
    (request == R::NUMBER).then(|| unsafe { arg.cast::<R>().read_unaligned() })
}

impl<K: Kernel, W: Write> Tracer<K, W> {
    /// A trace ends at 16 MiB, with a comment that says so.
    pub fn new(kernel: K, out: W) -> Self {
        Self { kernel, state: Mutex::new(State { out, written: 0, objects: HashMap::new() }) }
    }

    /// Passes a request on to the kernel, and records it if it is to an NPU. A submit's programs are recorded before it is
    /// made, as they may hang the board.
    ///
    /// # Safety
    /// 1. `arg` must point to the structure that `request` takes.
    /// 2. The pointers and kernel objects in that must be valid.
    pub unsafe fn ioctl(&self, fd: i32, request: u32, arg: *mut c_void) -> io::Result<()> {
        // SAFETY: obligations 1 and 2.
        let forward = || unsafe { self.kernel.ioctl(fd, request, arg) };
        // A request's second byte is its type, and both drivers use DRM's.
        if request.to_le_bytes()[1] != abi::DRM_TYPE || arg.is_null() || !self.is_npu(fd) {
            return forward();
        }
        // SAFETY: obligations 1 and 2, in both.
        unsafe {
            self.record(|objects| self.before(objects, fd, request, arg));
            let outcome = forward();
            self.record(|objects| match &outcome {
                Ok(()) => after(objects, fd, request, arg),
                Err(error) => format!("# fd {fd}: ioctl {request:#x} failed: {error}\n"),
            });
            outcome
        }
    }

    /// Whether a descriptor's driver is `rknpu` or `rocket`. It asks each time, as the number may have been given to
    /// another device since.
    fn is_npu(&self, fd: i32) -> bool {
        // The driver may fill all but the last byte, so the name always ends in a zero.
        let mut name = [0u8; 8];
        let mut version = abi::Version { name_len: 7, name: abi::pointer(name.as_mut_ptr()), ..Default::default() };
        // SAFETY: the request's own structure, with room for the name.
        let asked = unsafe { self.kernel.ioctl(fd, abi::Version::NUMBER, (&raw mut version).cast()) };
        asked.is_ok() && [&b"rknpu\0"[..], b"rocket\0"].iter().any(|known| name.starts_with(known))
    }

    /// Appends the text that `describe` makes, unless the trace has ended. It ends at its limit of bytes or at a failed
    /// write, and `written` is then `usize::MAX`.
    fn record(&self, describe: impl FnOnce(&mut Objects) -> String) {
        let state = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if state.written == usize::MAX {
            return;
        }
        let mut text = describe(&mut state.objects);
        state.written += text.len();
        if state.written > MAX_BYTES - LAST_LINE.len() {
            text = LAST_LINE.into();
            state.written = usize::MAX;
        }
        if let Err(error) = state.out.write_all(text.as_bytes()).and_then(|()| state.out.flush()) {
            // With standard error closed too, there is nobody to tell.
            _ = writeln!(io::stderr(), "rknpu-trace: the trace ends, since it cannot be written: {error}");
            state.written = usize::MAX;
        }
    }

    /// Copies `count` items out of a buffer, from its byte `start` on, through a mapping of its own. The buffer is given as
    /// its entry in `Objects`. The result is `None` if they lie beyond its end, or it cannot be mapped.
    fn read<T: Pod>(
        &self,
        (&(fd, handle), object): (&(i32, u32), &Object),
        start: u64,
        count: usize,
    ) -> Option<Vec<T>> {
        let end = start.checked_add((count * size_of::<T>()) as u64).filter(|&end| end <= object.len)? as usize;
        // `rocket` has told the offset to map from. The vendor's driver must be asked for it.
        let mut map = abi::MemMap { handle, ..Default::default() };
        // SAFETY: the request's own structure.
        let mut ask =
            || unsafe { self.kernel.ioctl(fd, abi::MemMap::NUMBER, (&raw mut map).cast()) }.ok().map(|()| map.offset);
        let base = self.kernel.mmap(fd, object.len as usize, object.offset.or_else(&mut ask)?).ok()?;
        // SAFETY: the bytes are within the mapping, which is ours and is not used again.
        unsafe {
            let items = (start as usize..end)
                .step_by(size_of::<T>())
                .map(|at| base.add(at).cast::<T>().read_unaligned())
                .collect();
            self.kernel.munmap(base, object.len as usize);
            Some(items)
        }
    }

    /// The text of a program of so many `words`, at a device address in the window of a descriptor and a domain. If it
    /// cannot be read, the text is a comment that says so.
    fn program(&self, objects: &Objects, (fd, domain): (i32, u32), address: u64, words: usize) -> String {
        let holds = |((owner, _), object): &(&(i32, u32), &Object)| {
            (*owner, object.domain) == (fd, domain) && (object.address..object.address + object.len).contains(&address)
        };
        let found = objects.iter().find(holds).filter(|_| words <= MAX_WORDS);
        let read = found.and_then(|found| self.read::<Word>(found, address - found.1.address, words));
        read.map_or(format!("# Its {words} words at {address:#x} are in no buffer that can be read\n"), |words| {
            regcmd::lines(&words)
        })
    }

    /// The text of a request's programs if it is a submit to either driver, and otherwise an empty string.
    ///
    /// # Safety
    /// 1. `arg` must point to the structure that `request` takes.
    /// 2. The pointers in that must be valid.
    unsafe fn before(&self, objects: &Objects, fd: i32, request: u32, arg: *mut c_void) -> String {
        // SAFETY: obligation 1 for the arguments, and 2 for the arrays.
        unsafe {
            if let Some(submit) = argument(request, arg) {
                self.vendor_submit(objects, fd, submit)
            } else {
                argument(request, arg).map_or_else(String::new, |submit| self.rocket_submit(objects, fd, submit))
            }
        }
    }

    /// The text of a submit to the vendor's driver, with each core's programs. The driver finds those through task
    /// descriptors, which lie in a buffer of the NPU's.
    fn vendor_submit(&self, objects: &Objects, fd: i32, submit: abi::Submit) -> String {
        let mut text = String::new();
        let abi::Submit { flags, core_mask, domain, timeout_ms, .. } = submit;
        _ = writeln!(
            text,
            "# fd {fd}: submit, flags {flags:#x}, core mask {core_mask}, domain {domain}, time-out {timeout_ms} ms"
        );
        let table = objects.iter().find(|(key, object)| key.0 == fd && object.pointer == submit.task_object);
        // With a mask of 0 the driver picks a core, and each has the same tasks.
        for core in (0..crate::CORES).filter(|core| core_mask.max(1) >> core & 1 != 0) {
            let [first, count] = submit.start_and_count[abi::Submit::slot(core_mask, core)];
            let start = u64::from(first) * size_of::<abi::Descriptor>() as u64;
            let Some(tasks) =
                table.and_then(|table| self.read::<abi::Descriptor>(table, start, MAX_TASKS.min(count as usize)))
            else {
                _ = writeln!(text, "# The {count} tasks of core {core} are in no buffer that can be read");
                continue;
            };
            for (task, index) in tasks.iter().zip(first..) {
                _ = writeln!(text, "# Core {core}, descriptor {index}, interrupt mask {:#x}", task.int_mask);
                // A descriptor counts only the register writes. The `TRAILER` words after them link to the next program and
                // start the units.
                text += &self.program(objects, (fd, domain), task.program, task.writes as usize + TRAILER);
            }
        }
        text
    }

    /// The text of a submit to `rocket`, with its programs. That driver gets an array of jobs, each with an array of tasks,
    /// in the program's own memory. It has no domains, so its buffers are noted under domain 0.
    ///
    /// # Safety
    /// 1. The pointers in `submit`, and those in its jobs, must be null or valid for the sizes beside them.
    unsafe fn rocket_submit(&self, objects: &Objects, fd: i32, submit: abi::SubmitJobs) -> String {
        let mut text = String::new();
        // SAFETY: obligation 1.
        let jobs = unsafe { read_array::<abi::RocketJob>(submit.jobs, submit.job_count, submit.job_size) };
        for (index, job) in jobs.into_iter().enumerate() {
            _ = writeln!(text, "# fd {fd}: submit of job {index}, with {} tasks", job.task_count);
            // SAFETY: obligation 1.
            for task in unsafe { read_array::<abi::RocketTask>(job.tasks, job.task_count, job.task_size) } {
                text += &self.program(objects, (fd, 0), task.program.into(), task.words as usize);
            }
        }
        text
    }
}

/// The items of an array that a request points to, `stride` bytes apart. There are none if the driver would refuse it.
///
/// # Safety
/// 1. `address` must be 0, or valid for `count × stride` bytes.
unsafe fn read_array<T: Pod>(address: u64, count: u32, stride: u32) -> Vec<T> {
    if address == 0 || (stride as usize) < size_of::<T>() {
        return Vec::new();
    }
    let start = std::ptr::with_exposed_provenance::<u8>(address as usize);
    // SAFETY: obligation 1, and an item is no longer than its stride.
    let read = |index: usize| unsafe { start.add(index * stride as usize).cast::<T>().read_unaligned() };
    (0..count as usize).map(read).collect()
}

/// Notes in `objects` any buffer that a successful request has created or destroyed, and gives the trace's line for the
/// request.
///
/// # Safety
/// 1. `arg` must point to the structure that `request` takes.
unsafe fn after(objects: &mut Objects, fd: i32, request: u32, arg: *mut c_void) -> String {
    let mut created = |handle: u32, object: Object| {
        let Object { domain, address, len, .. } = object;
        // Closing a descriptor frees its buffers unseen. So any that the new one overlaps must be gone.
        objects.retain(|key, old| {
            (key.0, old.domain) != (fd, domain) || old.address >= address + len || address >= old.address + old.len
        });
        objects.insert((fd, handle), object);
        format!("create buffer {handle}, {len} bytes at {address:#x}")
    };
    // SAFETY: obligation 1.
    let text = unsafe {
        if let Some(made @ abi::MemCreate { domain, address, .. }) = argument(request, arg) {
            let text =
                created(made.handle, Object { domain, address, len: made.size, pointer: made.object, offset: None });
            format!("{text} of domain {domain}, flags {:#x}, {} in SRAM", made.flags, made.sram_size)
        } else if let Some(made @ abi::CreateBo { address, .. }) = argument(request, arg) {
            created(
                made.handle,
                Object { domain: 0, address, len: made.size.into(), pointer: 0, offset: Some(made.offset) },
            )
        } else if let Some(handle) = argument(request, arg)
            .map(|gone: abi::MemDestroy| gone.handle)
            .or(argument(request, arg).map(|gone: abi::GemClose| gone.handle))
        {
            objects.remove(&(fd, handle));
            format!("destroy buffer {handle}")
        } else if let Some(abi::Submit { task_counter, elapsed_ns, .. }) = argument(request, arg) {
            format!("{task_counter} tasks done in {elapsed_ns} ns")
        } else if let Some(abi::MemSync { flags, object, offset, size, .. }) = argument(request, arg) {
            // The request has a kernel address, which does not belong in a file that may be shared.
            let handle = objects.iter().find(|(_, known)| known.pointer == object).map_or(0, |(key, _)| key.1);
            format!("sync {size} bytes at {offset} of buffer {handle}, flags {flags}")
        } else if let Some(abi::Action { action, value }) = argument(request, arg) {
            format!("action {action} gives {value}")
        } else if let Some(abi::PrepBo { handle, .. }) = argument(request, arg) {
            format!("buffer {handle} is ready for the CPU")
        } else if let Some(abi::FiniBo { handle, .. }) = argument(request, arg) {
            format!("buffer {handle} is ready for the NPU")
        } else {
            format!("ioctl {request:#x}")
        }
    };
    format!("# fd {fd}: {text}\n")
}
