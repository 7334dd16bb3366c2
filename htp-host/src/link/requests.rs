//! Requests in flight, and their replies. The DSP answers in order.

use super::Link;
use crate::error::check;
use crate::{Error, Report};
use bytemuck::Zeroable;
use fastrpc_idl::batch::{BufferDesc, Command, Control, MAX_IN_FLIGHT, OpDesc, Reply, Request, Status, TensorDesc};
use fastrpc_idl::trace::TRACK_EVENTS;
use hexagon_sdk_sys::error::{AEE_EEXPIRED, AEE_EWOULDBLOCK, normalize};
use std::collections::VecDeque;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long one wait for a reply lasts before the heartbeat is looked at.
const POLL: Duration = Duration::from_millis(200);

/// The descriptors of one request.
#[derive(Default)]
pub(crate) struct Tables {
    pub buffers: Vec<BufferDesc>,
    pub tensors: Vec<TensorDesc>,
    pub ops: Vec<OpDesc>,
    pub words: Vec<u32>,
    /// For each op, its task's number among those submitted together, and what to call it in a message.
    pub tasks: Vec<(usize, Arc<str>)>,
}

struct Flight {
    sequence: u32,
    tasks: Vec<(usize, Arc<str>)>,
}

impl Flight {
    fn place(&self, op: usize) -> String {
        self.tasks.get(op).map_or("a batch", |(_, name)| name).into()
    }
}

#[derive(Default)]
pub(super) struct State {
    sequence: u32,
    flights: VecDeque<Flight>,
    /// Of the batches that were answered since [`Link::finish`].
    report: Report,
    /// The first failure among them.
    failure: Option<Error>,
    /// The failure that ended the session.
    pub lost: Option<Error>,
}

impl State {
    pub fn check(&self) -> Result<(), Error> {
        self.lost.clone().map_or(Ok(()), |cause| Err(Error::Lost(Box::new(cause))))
    }

    /// Passes an outcome on. A failure ends the session.
    fn vital<T>(&mut self, outcome: Result<T, Error>) -> Result<T, Error> {
        outcome.inspect_err(|error| {
            self.lost = Some(error.clone());
            self.flights.clear();
        })
    }
}

impl Link {
    /// Sends a batch, once there is room for it. Nothing is sent after a failure that [`finish`](Self::finish) has yet to tell.
    pub fn submit(&self, tables: Tables) -> Result<(), Error> {
        let state = &mut self.state();
        self.land(state, self.depth - 1);
        state.failure.clone().map_or(Ok(()), Err)?;
        let flight = self.send(state, Command::Run, tables)?;
        state.flights.push_back(flight);
        Ok(())
    }

    /// Waits until no batch is in flight.
    pub fn settle(&self) {
        self.land(&mut self.state(), 0);
    }

    /// The same, and gives the outcome of all batches since the last call.
    pub fn finish(&self) -> Result<Report, Error> {
        let state = &mut self.state();
        self.land(state, 0);
        let report = std::mem::take(&mut state.report);
        state.failure.take().map_or(Ok(report), Err)
    }

    /// Adds to what [`finish`](Self::finish) will report.
    pub fn note(&self, add: impl FnOnce(&mut Report)) {
        add(&mut self.state().report);
    }

    /// Has the DSP drop its mapping of a buffer, after the batches in flight.
    pub fn unmap(&self, buffer: BufferDesc) -> Result<(), Error> {
        let state = &mut self.state();
        self.land(state, 0);
        let tables =
            Tables { buffers: vec![buffer], tasks: vec![(0, "unmapping a buffer".into())], ..Tables::default() };
        let flight = self.send(state, Command::Unmap, tables)?;
        self.outcome(state, &flight).map(drop)
    }

    fn control(&self) -> *mut Control {
        self.control.ptr.cast().as_ptr()
    }

    fn send(&self, state: &mut State, command: Command, tables: Tables) -> Result<Flight, Error> {
        state.check()?;
        state.sequence = state.sequence.wrapping_add(1);
        // SAFETY: the block is a `Control`. The lock is held, and no request in flight uses these tables.
        let shared = unsafe { &mut (*self.control()).tables[state.sequence as usize % MAX_IN_FLIGHT] };
        shared.buffers[..tables.buffers.len()].copy_from_slice(&tables.buffers);
        shared.tensors[..tables.tensors.len()].copy_from_slice(&tables.tensors);
        shared.ops[..tables.ops.len()].copy_from_slice(&tables.ops);
        shared.words[..tables.words.len()].copy_from_slice(&tables.words);
        let request = Request {
            command: command as u32,
            sequence: state.sequence,
            buffers: tables.buffers.len() as u32,
            tensors: tables.tensors.len() as u32,
            ops: tables.ops.len() as u32,
            words: tables.words.len() as u32,
            trace: self.trace,
        };
        let (api, bytes) = (&self.library.driver.api, bytemuck::bytes_of(&request));
        // SAFETY: the queue is open, and the message is live.
        let code = unsafe {
            (api.dspqueue_write)(self.queue, 0, 0, null_mut(), bytes.len() as u32, bytes.as_ptr(), 1_000_000)
        };
        state.vital(check(code, || "sending work to the DSP".into()))?;
        Ok(Flight { sequence: request.sequence, tasks: tables.tasks })
    }

    /// Takes replies until at most `left` batches are in flight.
    fn land(&self, state: &mut State, left: usize) {
        while state.flights.len() > left {
            let flight = state.flights.pop_front().expect("there are more than none");
            match self.outcome(state, &flight) {
                Ok(reply) => {
                    // SAFETY: the block is a `Control`. Events are written only by a batch that is alone in flight, and
                    // this one flushed them before replying.
                    let track = |(index, &count): (usize, &u32)| unsafe {
                        let events = (&raw const (*self.control()).events[index]).cast();
                        std::slice::from_raw_parts(events, TRACK_EVENTS.min(count as usize))
                    };
                    state.report.add(
                        &reply,
                        reply.events.iter().enumerate().map(track),
                        flight.tasks.iter().map(|task| task.0),
                    );
                }
                Err(error) => _ = state.failure.get_or_insert(error),
            }
        }
    }

    fn outcome(&self, state: &mut State, flight: &Flight) -> Result<Reply, Error> {
        let reply = state.vital(self.receive(flight))?;
        if reply.status == Status::Ok as u32 {
            return Ok(reply);
        }
        let text = reply.message.get(..reply.message_bytes as usize).unwrap_or(&reply.message);
        Err(Error::Dsp { place: flight.place(reply.ops_done as usize), message: String::from_utf8_lossy(text).into() })
    }

    /// Waits for a reply for as long as the heartbeat moves.
    fn receive(&self, flight: &Flight) -> Result<Reply, Error> {
        let (api, poll_us) = (&self.library.driver.api, POLL.min(self.timeout).as_micros() as u32);
        let (mut beats, mut since) = (self.heartbeat().0, Instant::now());
        loop {
            let (mut reply, mut flags, mut buffers, mut length) = (Reply::zeroed(), 0, 0, 0);
            let (room, message) = (size_of::<Reply>() as u32, (&raw mut reply).cast());
            // SAFETY: the queue is open, and each pointer has the room that is stated.
            let code = unsafe {
                (api.dspqueue_read)(
                    self.queue,
                    &mut flags,
                    0,
                    &mut buffers,
                    null_mut(),
                    room,
                    &mut length,
                    message,
                    poll_us,
                )
            };
            let (now_beats, op) = self.heartbeat();
            match normalize(code) {
                0 if length == room && reply.sequence == flight.sequence => return Ok(reply),
                0 => {
                    return Err(Error::Dsp {
                        place: flight.place(op),
                        message: "its reply is not to this request".into(),
                    });
                }
                AEE_EEXPIRED | AEE_EWOULDBLOCK if now_beats != beats => (beats, since) = (now_beats, Instant::now()),
                AEE_EEXPIRED | AEE_EWOULDBLOCK if since.elapsed() < self.timeout => {}
                AEE_EEXPIRED | AEE_EWOULDBLOCK => {
                    return Err(Error::Stalled { place: flight.place(op), waited: self.timeout });
                }
                _ => return Err(Error::Call { action: format!("waiting for the DSP in {}", flight.place(op)), code }),
            }
        }
    }

    /// The DSP's progress counter, and the op that it is in.
    fn heartbeat(&self) -> (u32, usize) {
        // SAFETY: the block is a `Control`. The DSP writes this field at any time, hence the volatile read.
        let heartbeat = unsafe { (&raw const (*self.control()).heartbeat).read_volatile() };
        (heartbeat.beats, heartbeat.op as usize)
    }
}
