//! Mainline Linux's `rocket` driver.

use super::{Buffer, Entry, Job, Node, Object, PAGE_BYTES, Space, abi, sync_outputs};
use crate::regcmd::TRAILER;
use crate::{CORES, Error, Kernel, Result};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// A kernel worker lets go of a job's buffers shortly after the wait for it has ended, and needs the descriptor for
/// that. No request tells when it has, so a descriptor stays open for this long after its last job.
const CLEANUP_GRACE: Duration = Duration::from_millis(10);

/// What is known of a descriptor's last job. A job cannot be cancelled, and closing its descriptor can crash the kernel.
#[derive(Clone, Copy)]
enum LastJob {
    None,
    /// It may be queued or running, and writes the buffer with this handle.
    InFlight(u32),
    Ended(Instant),
    /// It had not ended when its buffers were dropped, so they and the descriptor stay open.
    Abandoned,
}

/// An open node, with an address window and a queue of jobs of its own.
struct Descriptor {
    node: Arc<Node>,
    timeout: Duration,
    last_job: Mutex<LastJob>,
}

/// The monotonic clock's reading, in nanoseconds, after `timeout`.
fn deadline(timeout: Duration) -> i64 {
    (crate::kernel::monotonic_time() + timeout).as_nanos() as i64
}

impl Descriptor {
    /// Opens the device node once more. Under `rocket`, each file descriptor has an address window and a queue of jobs of
    /// its own. `timeout` limits each wait for a job.
    fn open(kernel: &Arc<dyn Kernel>, path: &str, timeout: Duration) -> Result<Arc<Self>> {
        let node = Node::open(kernel, path).map_err(|cause| Error::System { call: "opening the NPU again", cause })?;
        // The first buffer gets address 0, which every unused address register holds. This page, which lives until the
        // descriptor is closed, keeps our data from there.
        // SAFETY: the request holds only numbers.
        unsafe { node.call(abi::CreateBo { size: PAGE_BYTES as u32, ..Default::default() }) }?;
        Ok(Arc::new(Self { node, timeout, last_job: Mutex::new(LastJob::None) }))
    }

    fn last_job(&self) -> MutexGuard<'_, LastJob> {
        self.last_job.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for the jobs that write a buffer, and makes their writes visible.
    fn wait(&self, handle: u32) -> Result<()> {
        // SAFETY: the request holds only numbers.
        unsafe { self.node.call(abi::PrepBo { handle, reserved: 0, deadline_ns: deadline(self.timeout) }) }?;
        let mut last_job = self.last_job();
        if matches!(*last_job, LastJob::InFlight(output) if output == handle) {
            *last_job = LastJob::Ended(Instant::now());
        }
        Ok(())
    }

    /// Waits for the last job, if an earlier wait for it has failed.
    fn settle(&self) -> Result<()> {
        let last_job = *self.last_job();
        match last_job {
            LastJob::None | LastJob::Ended(_) => Ok(()),
            LastJob::InFlight(output) => self.wait(output).map_err(|error| Error::Busy(error.to_string())),
            LastJob::Abandoned => Err(Error::Busy("its buffers have been dropped since".into())),
        }
    }

    /// Queues a job, without waiting for it.
    ///
    /// # Safety
    /// 1. Its programs must be validated, and flushed with their operands.
    /// 2. Nothing else may use its output until it has been waited for.
    unsafe fn submit(&self, job: &Job) -> Result<()> {
        // The driver oopses on a job that it rejects, so nothing here may be short, null or unknown to it.
        let task = |task: &Entry| abi::RocketTask { program: task.address, words: (task.writes + TRAILER) as u32 };
        let tasks: Vec<_> = job.tasks.iter().map(task).collect();
        let described = abi::RocketJob {
            tasks: abi::pointer(tasks.as_ptr()),
            inputs: abi::pointer(job.inputs.as_ptr()),
            outputs: abi::pointer(&job.output.handle),
            task_count: tasks.len() as u32,
            task_size: size_of::<abi::RocketTask>() as u32,
            input_count: job.inputs.len() as u32,
            output_count: 1,
        };
        let job_size = size_of_val(&described) as u32;
        let request = abi::SubmitJobs { jobs: abi::pointer(&described), job_count: 1, job_size, reserved: 0 };
        // SAFETY: the arrays outlive the call, which copies them; the rest is obligations 1 and 2.
        unsafe { self.node.call(request) }?;
        *self.last_job() = LastJob::InFlight(job.output.handle);
        Ok(())
    }
}

impl Drop for Descriptor {
    /// Puts off closing the file descriptor until the kernel has finished with its last job, as closing it sooner can crash
    /// the kernel.
    fn drop(&mut self) {
        // If a job may still be running, the node is leaked, and so stays open.
        match *self.last_job() {
            LastJob::None => {}
            LastJob::Ended(when) => std::thread::sleep(CLEANUP_GRACE.saturating_sub(when.elapsed())),
            LastJob::InFlight(_) | LastJob::Abandoned => std::mem::forget(self.node.clone()),
        }
    }
}

struct BufferObject {
    descriptor: Arc<Descriptor>,
    handle: u32,
}

impl Object for BufferObject {
    /// Hands the whole buffer to the NPU, or back to the CPU. `rocket` cannot sync a range.
    fn sync(&self, _range: Range<usize>, to_device: bool) -> Result<()> {
        // The request that hands a buffer to the CPU is also the wait for its job.
        if !to_device {
            return self.descriptor.wait(self.handle);
        }
        // SAFETY: the request holds only numbers.
        unsafe { self.descriptor.node.call(abi::FiniBo { handle: self.handle, reserved: 0 }) }.map(drop)
    }

    fn syncs_whole(&self) -> bool {
        true
    }
}

impl Drop for BufferObject {
    /// Frees the buffer. If a job may still be writing it, this first waits for that job.
    fn drop(&mut self) {
        // The kernel keeps the buffers that a job reads alive by itself. But a job can be waited for only through its
        // output, so this is the last chance.
        let is_awaited = matches!(*self.descriptor.last_job(), LastJob::InFlight(output) if output == self.handle);
        if is_awaited && let Err(error) = self.descriptor.settle() {
            log::warn!("an NPU descriptor stays open until the process ends: {error}");
            *self.descriptor.last_job() = LastJob::Abandoned;
        }
        // SAFETY: the request holds only numbers.
        if let Err(error) = unsafe { self.descriptor.node.call(abi::GemClose { handle: self.handle, pad: 0 }) } {
            log::warn!("an NPU buffer stays allocated until the device is closed: {error}");
        }
    }
}

/// A descriptor for each core: the driver has no core mask, and runs one descriptor's jobs on one core at a time.
pub struct Descriptors([Arc<Descriptor>; CORES]);

impl Descriptors {
    pub fn open(kernel: &Arc<dyn Kernel>, path: &str, timeout: Duration) -> Result<Self> {
        let open = || Descriptor::open(kernel, path, timeout);
        Ok(Self([open()?, open()?, open()?]))
    }
}

impl Space for Descriptors {
    /// Creates and maps a buffer through that core's file descriptor, so only that core's jobs can use it.
    fn alloc(&self, core: usize, len: usize) -> Result<Buffer> {
        let descriptor = &self.0[core];
        let size = len.try_into().map_err(|_| Error::Invalid(format!("a buffer of {len} bytes exceeds 4 GiB")))?;
        // SAFETY: the request holds only numbers.
        let made = unsafe { descriptor.node.call(abi::CreateBo { size, ..Default::default() }) }?;
        let object = Box::new(BufferObject { descriptor: descriptor.clone(), handle: made.handle });
        Buffer::map(&descriptor.node, object, made.handle, len, made.address, made.offset)
    }

    unsafe fn run(&self, jobs: &[Option<&Job>; CORES]) -> Result<()> {
        let mut own_jobs = self.0.iter().zip(jobs).filter_map(|(descriptor, job)| Some((descriptor, (*job)?)));
        // SAFETY: obligations 1 and 2 of `Space::run`.
        own_jobs.try_for_each(|(descriptor, job)| unsafe { descriptor.submit(job) }).and(sync_outputs(jobs))
    }

    fn settle(&self) -> Result<()> {
        self.0.iter().try_for_each(|descriptor| descriptor.settle())
    }

    /// The driver has no request for a reset. Its watchdog resets a core that hangs, and ends the job.
    fn recover(&self, _failure: &Error) -> Result<()> {
        self.settle()
    }
}
