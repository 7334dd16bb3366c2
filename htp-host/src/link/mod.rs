//! The connection to a started DSP library: its packet queue and control block.

mod library;
mod memory;
mod requests;

pub(crate) use memory::{MAX_BYTES, Memory};
pub(crate) use requests::Tables;

use crate::error::check;
use crate::{Driver, Error, Options, Trace};
use fastrpc_idl::batch::{Control, MAX_IN_FLIGHT, MAX_OPS};
use fastrpc_idl::methods::{Start, StartStep, Started, Stop};
use fastrpc_idl::trace::OPS_TRACK;
use hexagon_sdk_sys::error::{AEE_ECONNRESET, AEE_EINTERRUPTED, AEE_ENOSUCH};
use hexagon_sdk_sys::{Queue, host as sys};
use library::Library;
use requests::State;
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// A running DSP library.
pub(crate) struct Link {
    // Dropped in this order.
    control: Memory,
    library: Library,
    queue: Queue,
    timeout: Duration,
    /// A bit for each track that records.
    trace: u32,
    /// Most ops in a batch.
    pub batch_ops: usize,
    /// Most batches in flight.
    depth: usize,
    state: Mutex<State>,
}

// SAFETY: the queue may be used from any thread, and `state` makes them take turns.
unsafe impl Send for Link {}
// SAFETY: as above.
unsafe impl Sync for Link {}

impl Link {
    /// Opens and starts the library, and says what it was granted.
    pub fn open(driver: Driver, options: &Options) -> Result<(Self, Started), Error> {
        let library = Library::open(driver, options)?;
        let control = Memory::new(&library.driver, library.domain, size_of::<Control>(), sys::FASTRPC_MAP_FD_DELAYED)?;
        let (mut queue, mut id) = (null_mut(), 0);
        // SAFETY: default ring sizes, no callbacks, and a place for the queue.
        let code = unsafe {
            (library.driver.api.dspqueue_create)(library.domain, 0, 0, 0, None, None, null_mut(), &mut queue)
        };
        check(code, || "creating the packet queue".into())?;
        let link = Self {
            control,
            library,
            queue,
            timeout: options.timeout,
            trace: match options.trace {
                Trace::Off => 0,
                Trace::Tasks => 1 << OPS_TRACK,
                Trace::Threads => u32::MAX,
            },
            batch_ops: options.batch_ops.clamp(1, MAX_OPS),
            // All batches write their events to one place.
            depth: if options.trace != Trace::Off { 1 } else { options.batches_in_flight.clamp(1, MAX_IN_FLIGHT) },
            state: Mutex::default(),
        };
        // SAFETY: the queue is open.
        check(unsafe { (link.library.driver.api.dspqueue_export)(queue, &mut id) }, || {
            "exporting the packet queue".into()
        })?;

        let started = link.library.call(Start {
            queue: id,
            workers: options.hvx_threads,
            hmx: options.hmx.into(),
            vtcm_bytes: options.vtcm_bytes,
            control_fd: link.control.desc.fd,
            corner: options.clocks.corner().into(),
        })?;
        let action = match StartStep::from_id(started.failed_step) {
            None => return Ok((link, started)),
            Some(StartStep::Power) => "voting for the DSP's clocks",
            Some(StartStep::Vtcm) => "claiming VTCM, which another program may hold,",
            Some(StartStep::Heap) => "allocating from the DSP's heap",
            Some(StartStep::Thread) => "creating a DSP thread",
            Some(StartStep::Queue) => "importing the packet queue on the DSP",
            Some(_) => "mapping the control block on the DSP",
        };
        Err(Error::Call { action: action.into(), code: started.failed_code as i32 })
    }

    /// The version that the library was built for.
    pub fn arch(&self) -> u32 {
        self.library.arch
    }

    /// Allocates memory that the DSP maps when a batch first names it.
    pub fn alloc(&self, bytes: usize) -> Result<Memory, Error> {
        let mut state = self.state();
        state.check()?;
        let outcome = Memory::new(&self.library.driver, self.library.domain, bytes, sys::FASTRPC_MAP_FD_DELAYED);
        if let Err(error @ Error::Call { code: AEE_ENOSUCH | AEE_EINTERRUPTED | AEE_ECONNRESET, .. }) = &outcome {
            state.lost = Some(error.clone());
        }
        outcome
    }

    /// Whether the DSP has died or stalled.
    pub fn is_lost(&self) -> bool {
        self.state().lost.is_some()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.settle();
        let lost = self.state().lost.clone();
        match lost {
            None => self.library.call(Stop {}).map_or_else(|error| log::warn!("{error}"), drop),
            Some(Error::Stalled { .. }) => self.library.stuck = true,
            Some(_) => {}
        }
        // SAFETY: the queue is open, and this is its last use.
        let code = unsafe { (self.library.driver.api.dspqueue_close)(self.queue) };
        if let Err(error) = check(code, || "closing the packet queue".into()) {
            log::debug!("{error}");
        }
    }
}
