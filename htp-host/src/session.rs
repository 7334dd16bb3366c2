//! Sessions. Those of one program share a DSP process, and take turns with its VTCM.

use crate::batch::{self, Scratch, Task};
use crate::link::Link;
use crate::{Buffer, Device, Driver, Error, Options, Report, hmx_test};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// A started DSP library. It closes when the session and all of its buffers are dropped.
pub struct Session {
    pub(crate) link: Arc<Link>,
    device: Device,
    /// Holding it is the right to run.
    scratch: Mutex<Scratch>,
}

impl Session {
    /// Loads the DSP library for this chip, starts it, and tests HMX before trusting it.
    pub fn open(driver: Driver, options: &Options) -> Result<Self, Error> {
        let (link, started) = Link::open(driver, options)?;
        let device = Device {
            arch: link.arch(),
            threads: started.threads,
            hvx_threads: started.granted_workers,
            hmx: started.granted_hmx != 0,
            vtcm_bytes: started.granted_vtcm_bytes as usize,
            engines: options.engines,
            attention_engines: options.attention_engines,
        };
        let mut session = Self { link: Arc::new(link), device, scratch: Mutex::default() };
        if device.hmx
            && let Some(fault) = hmx_test::fault(&session)?
        {
            log::warn!("HMX failed its fp16 known-answer test ({fault}); matrix products will run on HVX");
            session.device.hmx = false;
        }
        Ok(session)
    }

    /// What the session has to work with.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Whether the DSP has died or stalled. Every call then fails at once; open a new session.
    pub fn is_lost(&self) -> bool {
        self.link.is_lost()
    }

    /// Allocates a shared buffer of up to [`Buffer::MAX_BYTES`].
    pub fn alloc(&self, bytes: usize) -> Result<Buffer, Error> {
        Buffer::new(&self.link, bytes)
    }

    /// Runs tasks in order, in as few batches as possible, and waits for them.
    ///
    /// After an error, the outputs of the failed task and of those after it are unspecified.
    pub fn run(&self, tasks: &[Task]) -> Result<Report, Error> {
        let mut scratch = self.scratch();
        let sent = batch::submit(&self.link, &mut scratch, tasks);
        let report = self.link.finish();
        // A failure in flight came first.
        report.and_then(|report| sent.map(|()| report))
    }

    /// Starts tasks after those already submitted, and returns while the last of them are still running.
    ///
    /// Access to any of the session's buffers waits for them. Only [`wait`](Self::wait) says whether they succeeded.
    pub fn submit(&self, tasks: &[Task]) -> Result<(), Error> {
        batch::submit(&self.link, &mut self.scratch(), tasks)
    }

    /// Waits for all that was submitted. It reports on the work since the last report, or gives the first failure.
    pub fn wait(&self) -> Result<Report, Error> {
        let _turn = self.scratch();
        self.link.finish()
    }

    fn scratch(&self) -> MutexGuard<'_, Scratch> {
        self.scratch.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
