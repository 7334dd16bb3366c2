//! How requests reach the DSP: through a packet queue where that works, and otherwise by a plain call for each.

use super::process::Process;
use super::queue::Queue;
use crate::Error;
use crate::caller::Pending;
use fastrpc_idl::batch::{Reply, Request};
use fastrpc_idl::methods::{Start, StartStep, Started, Stop};
use hexagon_sdk_sys::error::{AEE_EBADPARM, Code, normalize};
use std::fmt;
use std::time::{Duration, Instant};

/// How long a new queue has to answer an empty batch, which takes well under a millisecond. Giving up too soon only
/// costs a little speed.
const TRIAL: Duration = Duration::from_millis(500);
/// The pause between two looks for that answer.
const TRIAL_PAUSE: Duration = Duration::from_micros(200);

/// In [`Start`], the id that stands for no queue.
const NO_QUEUE: u64 = 0;

/// The way in which a session's batches travel.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// As packets of a dspqueue. The DSP goes from one batch to the next with no pause.
    Queue,
    /// As one FastRPC call each.
    Calls {
        /// Why there is no queue.
        reason: String,
    },
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Queue => f.write_str("dspqueue"),
            Self::Calls { reason } => write!(f, "plain calls, since {reason}"),
        }
    }
}

/// Starts the library, with a queue if one is wanted and proves to work.
///
/// It sets the `queue` of `request` itself, and gives what the library was granted and how batches will travel.
pub(super) fn start(process: &mut Process, request: Start, wants_queue: bool) -> Result<(Started, Transport), Error> {
    let queue = if wants_queue {
        process.open_queue()?.map_err(|error| error.to_string())
    } else {
        Err("GGML_HEXAGON_DSPQUEUE is 0".into())
    };
    let queue_id = queue.as_ref().copied().unwrap_or(NO_QUEUE);
    let mut started = start_library(process, Start { queue: queue_id, ..request })?;

    // The queue is used only if it was made, the DSP has imported it, and it answers. Otherwise this says why not.
    let reason = match (queue, started.queue_code as i32) {
        (Err(reason), _) => reason,
        // A code of 0 says that the DSP has imported it.
        (Ok(_), 0) => {
            let queue = process.queue()?.expect("it has been made");
            // SAFETY: (1) the queue is closed only after this thread's calls, and the closure holds the driver.
            let trial = process.bounded("trying the packet queue", move |_| unsafe { try_queue(queue) })?;
            let Err(reason) = trial else { return Ok((started, Transport::Queue)) };
            // The DSP lets go of the queue only when the library stops.
            process.call(Stop {})?;
            started = start_library(process, Start { queue: NO_QUEUE, ..request })?;
            reason
        }
        // Firmware with Qualcomm's Queue Monitor refuses with this code a queue that has no callbacks, as ours has not.
        (Ok(_), code) if normalize(code) == AEE_EBADPARM => {
            "the firmware has a Queue Monitor, or demands packet callbacks".into()
        }
        (Ok(_), code) => format!("the DSP cannot import the packet queue: {}", Code(code)),
    };
    process.close_queue()?;
    Ok((started, Transport::Calls { reason }))
}

/// Calls the library's `Start`, and gives what it was granted. If a stage of starting has failed on the DSP, the error names
/// that.
fn start_library(process: &mut Process, request: Start) -> Result<Started, Error> {
    let started = process.call(request)?;
    let action = match StartStep::from_id(started.failed_step) {
        // The open-source FastRPC library reports success, with all outputs zero, for a call that fails while its session is
        // closing. A real start grants at least one worker.
        None if started.granted_workers == 0 => "starting the DSP library",
        None => return Ok(started),
        Some(StartStep::Power) => "voting for the DSP's clocks",
        Some(StartStep::Vtcm) => "claiming VTCM, which another program may hold,",
        Some(StartStep::Heap) => "allocating from the DSP's heap",
        Some(StartStep::Thread) => "creating a DSP thread",
        // The only other step is `Control`.
        Some(_) => "mapping the control block on the DSP",
    };
    Err(Error::Call { action: action.into(), code: started.failed_code as i32 })
}

/// Sends an empty batch, and polls for the reply for as long as `TRIAL`. The error is why the queue is of no use.
///
/// # Safety
/// 1. The queue must be open, and its driver alive, until the call returns.
unsafe fn try_queue(queue: Queue) -> Result<(), String> {
    let began = Instant::now();
    // SAFETY: (1) is our obligation 1.
    unsafe { queue.write(&Request::default()) }.map_err(|error| error.to_string())?;
    loop {
        // Time is up only if a read that began after it has found nothing, however long this thread was kept waiting.
        let is_last = began.elapsed() >= TRIAL;
        // A read that blocks could not be taken back.
        let block = false;
        // SAFETY: (1) is our obligation 1.
        match unsafe { queue.read(block) } {
            Ok(Some(_)) => return Ok(()),
            Ok(None) if is_last => return Err(format!("the packet queue did not answer in {TRIAL:?}")),
            Ok(None) => std::thread::sleep(TRIAL_PAUSE),
            Err(code) => return Err(format!("reading the packet queue failed: {}", Code(code))),
        }
    }
}

/// The reply to a request, on its way.
pub(super) struct Awaited {
    /// The call or the read that will bring it. A read is begun only when the reply is wanted.
    pending: Option<Pending<Result<Option<Reply>, i32>>>,
}

impl Awaited {
    /// Sends a request, after all that were sent before, and does not wait for its reply. It goes through the dspqueue if there
    /// is one, and otherwise as a FastRPC call that another thread makes.
    pub fn send(process: &Process, request: Request) -> Result<Self, Error> {
        if let Some(queue) = process.queue()? {
            // SAFETY: (1) the process has the queue and the driver, so the one is open and the other alive.
            unsafe { queue.write(&request) }?;
            // `receive` begins the read.
            return Ok(Self { pending: None });
        }
        let handle = process.handle()?;
        // SAFETY: (1) the handle is closed only after the calls that have not begun are cancelled.
        let call = process.begin(move |driver| unsafe { driver.invoke(handle, request) }.map(Some))?;
        Ok(Self { pending: Some(call) })
    }

    /// Waits up to `patience` for the reply, which must be the oldest that is due. It gives `None` if that has not come yet,
    /// and may then be called again. The error is the driver's code.
    pub fn receive(&mut self, process: &Process, patience: Duration) -> Result<Option<Reply>, i32> {
        if self.pending.is_none()
            && let Ok(Some(queue)) = process.queue()
        {
            // The read waits without limit, but on another thread. This one waits for that below.
            const BLOCK: bool = true;
            // SAFETY: (1) the queue is closed only after that thread's calls, and the closure holds the driver.
            self.pending = process.begin(move |_| unsafe { queue.read(BLOCK) }).ok();
        }
        let Some(outcome) = self.pending.as_ref().and_then(|pending| pending.wait(patience)) else { return Ok(None) };
        self.pending = None;
        outcome
    }
}
