//! The connection to a started DSP library: its transport, its control block and the buffers that it can reach.
//!
//! A [`Link`] opens the `library` in a DSP `process`. It keeps `requests` in flight through a `transport`. `memory` must
//! be registered with the process (`iova`) and fit in its address space (`window`) before an op can use it. Several
//! links keep in step through a `board`.

mod board;
mod ending;
mod iova;
mod library;
mod memory;
mod process;
mod queue;
mod requests;
mod search;
mod transport;
mod window;

pub(crate) use board::Board;
pub(crate) use ending::{Ending, Stage};
pub(crate) use memory::{Access, MAX_BYTES, Memory};
pub(crate) use requests::{Origin, Tables};
pub use transport::Transport;
pub(crate) use window::NextUses;

use crate::driver::Domain;
use crate::{Driver, Error, Options, Trace, lock};
use fastrpc_idl::Chip;
use fastrpc_idl::batch::{BufferDesc, Control, MAX_IN_FLIGHT, MAX_OPS};
use fastrpc_idl::methods::{Start, Started, Stop};
use fastrpc_idl::trace::OPS_TRACK;
use iova::Leases;
use requests::State;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;
use window::Window;

/// A running DSP library.
pub(crate) struct Link {
    // Dropped in this order, so that the control block is free by the time that the process has closed.
    /// The control block: the shared memory for descriptors, the heartbeat and trace events.
    control: Memory,
    /// Keeps the control block registered for as long as the link lives.
    control_lease: OnceLock<Leases>,
    state: Mutex<State>,
    driver: Driver,
    domain: Domain,
    /// What the library was built for.
    chip: Chip,
    /// How long the DSP may show no progress.
    timeout: Duration,
    /// A bit for each track that records.
    trace: u32,
    /// Most groups of steps in a batch.
    pub batch_ops: usize,
    /// Most batches in flight.
    most_in_flight: usize,
}

impl Link {
    /// Opens and starts the library on an NPU. It gives the link, what the library was granted, and how batches travel.
    pub fn open(driver: Driver, options: &Options, npu: u32) -> Result<(Arc<Self>, Started, Transport), Error> {
        let (process, chip) = library::open(driver.clone(), options, npu)?;
        let control = Memory::new(&driver, size_of::<Control>())?;
        // The control block is the shared memory for batches' descriptors, the heartbeat and trace events. It is always mapped,
        // so buffers get what is left of the address space.
        let window_bytes = options.window_bytes.unwrap_or(chip.window_bytes);
        let window = Window::new(window_bytes.saturating_sub(control.desc.bytes.into()));
        let link = Arc::new(Self {
            control,
            control_lease: OnceLock::new(),
            domain: process.domain,
            state: Mutex::new(State::new(process, window)),
            driver,
            chip,
            timeout: options.timeout,
            // A bit for each list of events that is recorded. There is a list for each thread, and one for the ops' times.
            trace: match options.trace {
                Trace::Off => 0,
                Trace::Tasks => 1 << OPS_TRACK,
                Trace::Threads => u32::MAX,
            },
            batch_ops: options.batch_ops.clamp(1, MAX_OPS),
            // All batches write their trace events to one place, so with a trace only one may be in flight.
            most_in_flight: if options.trace != Trace::Off {
                1
            } else {
                options.batches_in_flight.clamp(1, MAX_IN_FLIGHT)
            },
        });

        // The library maps the control block as it starts, so that must be registered first.
        let mut lease = Leases::default();
        link.lease(&[Access::write(&link.control)], &mut lease, NextUses::default)?;
        link.control_lease.get_or_init(|| lease);

        let request = Start {
            // `transport::start` fills this in, if it makes a queue.
            queue: 0,
            workers: options.hvx_threads,
            hmx: options.hmx.into(),
            vtcm_bytes: options.vtcm_bytes,
            control_fd: link.control.desc.fd,
            corner: options.clocks.corner().into(),
        };
        let (started, transport) = transport::start(&mut link.state().process, request, options.dspqueue)?;
        link.driver.note_link(&link);
        Ok((link, started, transport))
    }

    /// The version that the library was built for.
    pub fn arch(&self) -> u32 {
        self.chip.version
    }

    pub fn npu(&self) -> u32 {
        self.domain.npu
    }

    /// Whether the two libraries are in one DSP process.
    pub fn shares_process(&self, other: &Self) -> bool {
        self.domain == other.domain
    }

    /// Makes room in the DSP's address space for the leased memory of an op, and gives the mappings to drop before that op.
    pub fn admit(&self, used: &[Access], next_uses: impl FnOnce() -> NextUses) -> Vec<BufferDesc> {
        self.state().window.admit(used.iter().map(|access| (access.memory.desc, access.written)), next_uses)
    }

    /// Whether the DSP has died or stalled.
    pub fn is_lost(&self) -> bool {
        self.state().process.ending().is_some()
    }

    /// Whether it is lost, and its process may yet write to its buffers.
    pub fn is_stuck(&self) -> bool {
        let ending = self.state().process.ending().cloned();
        ending.is_some_and(|ending| !ending.reaches(Stage::Stopped))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

impl Drop for Link {
    /// Waits for the batches in flight, and stops the library. Dropping the fields then closes it.
    fn drop(&mut self) {
        self.settle();
        // The queue cannot be closed, nor memory withdrawn, while the DSP uses them.
        let process = &mut self.state().process;
        if let Err(error) = process.call(Stop {}) {
            log::debug!("{error}");
            // It may still be running, so try to kill it.
            let kill = true;
            process.lose(&error, kill);
        }
    }
}
