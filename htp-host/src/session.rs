//! Sessions. Those on one NPU take turns with its VTCM.

use crate::link::Link;
use crate::task::{self, Scratch, Task, TaskRef};
use crate::team::Team;
use crate::{Buffer, Device, Driver, Engine, Error, Options, Precision, Report, Transport, Verdict, lock};
use fastrpc_idl::Chip;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

/// A started DSP library, on one NPU or on several that share each op. It closes when the session and all of its
/// buffers are dropped.
pub struct Session {
    /// Holding it is the right to run.
    scratch: Mutex<Scratch>,
    pub(crate) team: Arc<Team>,
    device: Device,
    /// Whether HMX is powered, be it right or wrong.
    pub(crate) has_hmx: bool,
}

/// A point in a session's work, from [`Session::mark`].
pub struct Mark {
    /// Each of its links, with the number of the last batch that had gone there.
    last_batches: Vec<(Weak<Link>, u32)>,
}

impl Mark {
    /// Waits for the work before it, and no longer. Only [`Session::wait`] says whether that succeeded.
    pub fn wait(&self) {
        for (link, last) in &self.last_batches {
            if let Some(link) = link.upgrade() {
                link.settle_up_to(*last);
            }
        }
    }
}

impl Session {
    /// Loads the DSP library for this chip, starts it, and tests HMX before trusting it.
    pub fn open(driver: Driver, options: &Options) -> Result<Self, Error> {
        let (team, device) = Team::open(driver.clone(), options)?;
        let mut session = Self { team: Arc::new(team), device, has_hmx: device.hmx, scratch: Mutex::default() };
        session.test_newer_chip(&driver, options.timeout)?;
        session.test_hmx()?;
        Ok(session)
    }

    /// If the chip is newer than every DSP library, runs the known-answer tests of DMA and HVX, and fails if either is wrong.
    /// Such a chip gets the newest library, whose assumptions may no longer hold.
    fn test_newer_chip(&self, driver: &Driver, timeout: Duration) -> Result<(), Error> {
        let library = self.device.arch;
        // Only a chip that has got the newest library is asked for its version. If the driver does not say, it counts as no
        // newer.
        let is_newest = Chip::ALL.last().is_some_and(|chip| chip.version == library);
        let arch = if is_newest { driver.arch_within(timeout).unwrap_or(library) } else { library };
        if arch <= library {
            return Ok(());
        }
        for engine in [Engine::Dma, Engine::Hvx] {
            if let Verdict::Wrong(fault) = self.test(engine)? {
                let reason = format!("on this v{arch}, {engine:?} failed its known-answer test ({fault})");
                return Err(Error::Library { file: format!("the v{library} library"), reason });
            }
        }
        Ok(())
    }

    /// Tests each arithmetic of HMX's that plans could use, and takes those that fail out of the [`Device`].
    fn test_hmx(&mut self) -> Result<(), Error> {
        if let Verdict::Wrong(fault) = self.test(Engine::HmxInteger)? {
            log::warn!("HMX failed its known-answer test in integers ({fault}), and will not be used for those");
            self.device.integer_hmx = false;
        }
        if self.device.precision == Precision::W8a8
            && let Verdict::Wrong(fault) = self.test(Engine::HmxBytes)?
        {
            log::warn!("HMX failed its known-answer test for w8a8 ({fault}); activations will have 16 bits");
            self.device.precision = Precision::W8a16;
        }
        if let Verdict::Wrong(fault) = self.test(Engine::HmxFloat)? {
            // While integers work, quantised weights stay on HMX.
            let left = if self.device.integer_hmx { "attention and float weights" } else { "matrix products" };
            log::warn!("HMX failed its fp16 known-answer test ({fault}); {left} will run on HVX");
            // This field stands for the fp16 half alone.
            self.device.hmx = false;
        }
        Ok(())
    }

    /// What the session has to work with.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// How batches travel to the DSP. On several NPUs it is the queue only if all have one.
    pub fn transport(&self) -> Transport {
        self.team.transport()
    }

    /// Whether the DSP has died or stalled. Work then fails at once, until [`reopen`](Self::reopen).
    pub fn is_lost(&self) -> bool {
        self.team.is_lost()
    }

    /// Starts the DSP again if it is lost. Plans stay valid, and buffers keep all but the outputs of the failed tasks.
    ///
    /// Other sessions in the same DSP process are lost with it. While the driver has not ended a hung process, this fails
    /// with [`Error::Stuck`], and the outputs of the failed tasks may still change.
    pub fn reopen(&self) -> Result<(), Error> {
        let _turn = lock(&self.scratch);
        if self.is_lost() { self.team.reopen(&self.device) } else { Ok(()) }
    }

    /// Allocates a shared buffer of up to [`Buffer::MAX_BYTES`].
    pub fn alloc(&self, bytes: usize) -> Result<Buffer, Error> {
        Buffer::new(&self.team, bytes)
    }

    /// Runs tasks in order, in as few batches as possible, and waits for them.
    ///
    /// After an error, the outputs of the failed task and of those after it are unspecified.
    pub fn run(&self, tasks: &[Task]) -> Result<Report, Error> {
        self.run_borrowed(&Vec::from_iter(tasks.iter().map(TaskRef::from)))
    }

    /// As [`run`](Self::run), for the tasks of a [`BoundProgram`](crate::BoundProgram).
    pub fn run_borrowed(&self, tasks: &[TaskRef]) -> Result<Report, Error> {
        let mut scratch = lock(&self.scratch);
        let sent = task::submit(&self.team, &mut scratch, tasks);
        let report = self.team.finish();
        // A failure in flight came first.
        Error::root(report.as_ref().err().cloned().into_iter().chain(sent.err())).map_or(report, Err)
    }

    /// Starts tasks after those already submitted, and returns while the last of them are still running.
    ///
    /// Access to any of the session's buffers waits for them. Only [`wait`](Self::wait) says whether they succeeded.
    pub fn submit(&self, tasks: &[Task]) -> Result<(), Error> {
        self.submit_borrowed(&Vec::from_iter(tasks.iter().map(TaskRef::from)))
    }

    /// As [`submit`](Self::submit), for the tasks of a [`BoundProgram`](crate::BoundProgram).
    pub fn submit_borrowed(&self, tasks: &[TaskRef]) -> Result<(), Error> {
        task::submit(&self.team, &mut lock(&self.scratch), tasks)
    }

    /// The end of what has been submitted so far.
    pub fn mark(&self) -> Mark {
        let links = self.team.links().unwrap_or_default();
        Mark { last_batches: links.iter().map(|link| (Arc::downgrade(link), link.last_sent())).collect() }
    }

    /// Waits for all that was submitted. It reports on the work since the last report, or gives the first failure.
    pub fn wait(&self) -> Result<Report, Error> {
        let _turn = lock(&self.scratch);
        self.team.finish()
    }
}
