//! Mainline Linux's `rocket` driver.

use super::{Buffer, Entry, Job, Node, Object, Space, abi, fetch_outputs};
use crate::regcmd::TRAILER;
use crate::{CORES, Error, Kernel, Result};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

/// A job cannot be cancelled, and its buffers must not be reused while it runs. So a wait outlasts the driver's
/// 500 ms watchdog, even for three jobs that queue on one core.
const LEAST_WAIT: Duration = Duration::from_secs(2);

struct BufferObject {
    node: Arc<Node>,
    handle: u32,
    timeout: Duration,
}

/// The monotonic clock's reading, in nanoseconds, after `timeout`.
fn deadline(timeout: Duration) -> i64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is a place to write; this clock always exists.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
        .saturating_add(timeout)
        .as_nanos()
        .try_into()
        .unwrap_or(i64::MAX)
}

impl Object for BufferObject {
    fn sync(&self, _range: Range<usize>, to_device: bool) -> Result<()> {
        let Self { node, handle, timeout } = self;
        // SAFETY: these requests hold only numbers.
        unsafe {
            if to_device {
                node.call(abi::FiniBo { handle: *handle, reserved: 0 }).map(drop)
            } else {
                node.call(abi::PrepBo { handle: *handle, reserved: 0, deadline_ns: deadline(*timeout) }).map(drop)
            }
        }
    }
}

impl Drop for BufferObject {
    fn drop(&mut self) {
        // SAFETY: the request holds only numbers.
        if let Err(error) = unsafe { self.node.call(abi::GemClose { handle: self.handle, pad: 0 }) } {
            log::warn!("an NPU buffer stays allocated until the device is closed: {error}");
        }
    }
}

/// A descriptor for each core: the driver has no core mask, and runs one descriptor's jobs on one core at a time.
pub struct Descriptors {
    nodes: [Arc<Node>; CORES],
    timeout: Duration,
}

impl Descriptors {
    pub fn open(kernel: &Arc<dyn Kernel>, path: &str, timeout: Duration) -> Result<Self> {
        let open = || Node::open(kernel, path).map_err(|cause| Error::System { call: "opening the NPU again", cause });
        Ok(Self { nodes: [open()?, open()?, open()?], timeout: timeout.max(LEAST_WAIT) })
    }

    /// # Safety
    /// As [`Space::run`].
    unsafe fn submit(&self, core: usize, job: &Job) -> Result<()> {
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
        // SAFETY: the arrays outlive the call, which copies them; the programs are the caller's promise.
        unsafe { self.nodes[core].call(request) }.map(drop)
    }
}

impl Space for Descriptors {
    fn alloc(&self, core: usize, len: usize) -> Result<Buffer> {
        let node = &self.nodes[core];
        let size = len.try_into().map_err(|_| Error::Invalid(format!("a buffer of {len} bytes exceeds 4 GiB")))?;
        // SAFETY: the request holds only numbers.
        let made = unsafe { node.call(abi::CreateBo { size, ..Default::default() }) }?;
        let object = Box::new(BufferObject { node: node.clone(), handle: made.handle, timeout: self.timeout });
        Buffer::map(node, object, made.handle, len, made.address, made.offset)
    }

    unsafe fn run(&self, jobs: &[Option<&Job>; CORES]) -> Result<()> {
        // SAFETY: the caller's promise.
        let submit =
            |(core, job): (usize, &Option<&Job>)| job.as_ref().map_or(Ok(()), |job| unsafe { self.submit(core, job) });
        jobs.iter().enumerate().try_for_each(submit).and(fetch_outputs(jobs))
    }

    /// The driver has no such request: its watchdog has already reset a core that hung.
    fn reset(&self) -> Result<()> {
        Ok(())
    }
}
