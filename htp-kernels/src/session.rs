//! A session's resources and threads, from `start` to `stop`.

use crate::dispatch;
use crate::hvx::Vector;
use crate::monitor::Monitor;
use crate::os::heap::{Block, Owned};
use crate::os::mailbox::Mailbox;
use crate::os::packets::Packets;
use crate::os::power::Votes;
use crate::os::thread::{self, Thread};
use crate::os::vtcm::Vtcm;
use crate::pool::{HMX_THREAD, Pool};
use bytemuck::Zeroable;
use core::sync::atomic::{AtomicBool, Ordering::SeqCst};
use fastrpc_idl::MAX_WORKERS;
use fastrpc_idl::batch::{Reply, Request};
use fastrpc_idl::matmul::QUANTISED_VECTORS;
use fastrpc_idl::methods::{Start, StartStep, Started};
use hexagon_sdk_sys::error::{AEE_EBADPARM, AEE_ENOMEMORY, AEE_ENOSUCHMAP, on_dsp};

const DISPATCHER_STACK_BYTES: usize = 192 << 10;
const WORKER_STACK_BYTES: usize = 64 << 10;

/// What the threads use. The fields are released in this order.
pub struct Shared {
    pub stopping: AtomicBool,
    pub pool: Pool,
    /// Where requests come from, if the session has a queue.
    pub packets: Option<Packets>,
    /// Where they come from otherwise.
    pub mailbox: Mailbox,
    pub monitor: Monitor,
    /// [`QUANTISED_VECTORS`] of cached memory.
    pub cached: Block,
    pub vtcm: Vtcm,
    _votes: Votes,
}

/// A started session. Dropping it ends its threads, and then releases what they shared.
pub struct Session {
    pub request: Start,
    pub started: Started,
    /// The reply to the last batch that came by call, kept in case that call is repeated.
    last_reply: Reply,
    dispatcher: Option<Thread>,
    workers: heapless::Vec<Thread, MAX_WORKERS>,
    shared: Owned<Shared>,
}

impl Session {
    /// Claims power, VTCM and memory, and starts the threads. On failure, whatever was claimed is released again. The
    /// error is the step that failed, and its code. A request for 0 workers gets as many as the chip can run. Its
    /// `corner` is the firmware's level of voltage and frequency to vote for.
    pub fn start(request: &Start) -> Result<Self, (StartStep, i32)> {
        let no_memory = (StartStep::Heap, on_dsp(AEE_ENOMEMORY));
        let votes = Votes::cast(request.hmx != 0, request.corner as u8).map_err(|code| (StartStep::Power, code))?;
        // A chip without HMX may accept the vote and refuse the reservation.
        let vtcm = Vtcm::reserve(request.vtcm_bytes, votes.hmx)
            .or_else(|code| if votes.hmx { Vtcm::reserve(request.vtcm_bytes, false) } else { Err(code) })
            .map_err(|code| (StartStep::Vtcm, code))?;

        // HMX needs a hardware thread of its own.
        let (threads, hvx_units) = thread::count_units();
        let most = hvx_units.min(threads.saturating_sub(vtcm.hmx.into())).clamp(1, MAX_WORKERS as u32);
        let workers = if request.workers == 0 { most } else { request.workers.min(most) };

        // A queue that cannot be imported is no failure: the host is told, and batches can come by call.
        let packets = (request.queue != 0).then(|| Packets::import(request.queue)).transpose();
        let started = Started {
            threads,
            hvx_units,
            granted_workers: workers,
            granted_hmx: (vtcm.hmx && threads > workers).into(),
            granted_vtcm_bytes: vtcm.bytes,
            queue_code: packets.as_ref().err().map_or(0, |&code| code as u32),
            ..Started::default()
        };

        // The threads borrow this, so it goes on the heap, where it stays when the session moves. `cached` is DDR for
        // quantised activations, which the scalar core reads.
        let shared = Shared {
            stopping: AtomicBool::new(false),
            pool: Pool::new(workers as usize, threads > workers).ok_or(no_memory)?,
            monitor: Monitor::new(request.control_fd).ok_or((StartStep::Control, on_dsp(AEE_ENOSUCHMAP)))?,
            cached: Block::new(QUANTISED_VECTORS * size_of::<Vector>()).ok_or(no_memory)?,
            packets: packets.ok().flatten(),
            mailbox: Mailbox::new(),
            vtcm,
            _votes: votes,
        };
        let mut session = Self {
            request: *request,
            started,
            last_reply: Reply::zeroed(),
            dispatcher: None,
            workers: heapless::Vec::new(),
            shared: Owned::new(shared).ok_or(no_memory)?,
        };
        session.spawn().map_err(|code| (StartStep::Thread, code))?;
        Ok(session)
    }

    /// Runs a batch that has come by remote call. Linux repeats a call when a program that was stopped continues, so a
    /// repeat gets the same reply without running again.
    pub fn run(&mut self, request: &Request) -> Result<Reply, i32> {
        // The same number as last time is a repeat, and the next is a new batch. A session with a queue takes neither.
        match request.sequence.wrapping_sub(self.last_reply.sequence) {
            _ if self.shared.packets.is_some() => return Err(AEE_EBADPARM),
            0 => {}
            // SAFETY: 1. `&mut self` makes this the only caller.
            1 => self.last_reply = unsafe { self.shared.mailbox.ask(request) },
            // The driver has dropped a call, whose results this batch may need.
            _ => return Err(AEE_EBADPARM),
        }
        Ok(self.last_reply)
    }

    /// Starts the pool's threads, the dispatcher last.
    fn spawn(&mut self) -> Result<(), i32> {
        let shared = &*self.shared;
        // Worker 0 is the dispatcher.
        for thread_id in (1..shared.pool.workers).chain(shared.pool.has_hmx_thread.then_some(HMX_THREAD)) {
            let name = if thread_id == HMX_THREAD { "hexrock-hmx" } else { "hexrock-hvx" };
            // SAFETY: of `spawn`: 1. `shared` is on the heap, and is dropped after the threads. 2. The session drops
            // them. 3. The size is whole KiB. Of `serve`: 1. A thread runs its body within a `catch`.
            // 2. Each id comes once.
            let worker = unsafe {
                Thread::spawn(name, WORKER_STACK_BYTES, move || shared.pool.serve(&shared.monitor, thread_id))
            }?;
            assert!(self.workers.push(worker).is_ok());
        }
        // SAFETY: of `spawn`, as above. Of `serve`: 1. This is the only dispatcher. 2. Every other thread is in `serve`.
        self.dispatcher =
            Some(unsafe { Thread::spawn("hexrock", DISPATCHER_STACK_BYTES, move || dispatch::serve(shared)) }?);
        Ok(())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.shared.stopping.store(true, SeqCst);
        self.shared.mailbox.close();
        // The dispatcher finishes its batch first, for which it needs the workers.
        self.dispatcher = None;
        self.shared.pool.end();
    }
}
