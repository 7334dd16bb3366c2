//! dspqueue: the two rings of a queue, and the rules that both of its ends share.

use std::cmp::Reverse;
use std::collections::VecDeque;

use crate::code;
use crate::machine::Machine;
use crate::thread::{Role, State, Wait};

/// The timeout that never ends.
pub(crate) const FOREVER: u32 = u32::MAX;
const MOST_BUFFERS: u32 = 64;
const MOST_MESSAGE_BYTES: u32 = 64 << 10;

/// In a ring, each packet has a header of this size, and is padded to a multiple of it. So much of a ring stays empty.
const HEADER_BYTES: usize = 8;

// The flags of a packet.
const HAS_MESSAGE: u32 = 1;
const HAS_BUFFERS: u32 = 2;

/// `struct dspqueue_buffer`, which is laid out alike on both sides.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Buffer {
    pub fd: i32,
    pub size: u32,
    pub offset: u32,
    pub flags: u32,
    pub address: u64,
}

/// One message of a queue. It has nothing to do with a packet of instructions.
pub(crate) struct Packet {
    /// When the other side can read it.
    pub arrival: u64,
    pub buffers: Vec<Buffer>,
    pub message: Vec<u8>,
}

impl Packet {
    /// The flags that a reader gets.
    pub fn flags(&self) -> u32 {
        let message = if self.message.is_empty() { 0 } else { HAS_MESSAGE };
        let buffers = if self.buffers.is_empty() { 0 } else { HAS_BUFFERS };
        message | buffers
    }
}

fn packet_bytes(buffers: usize, message: usize) -> usize {
    (HEADER_BYTES + size_of::<Buffer>() * buffers + message).next_multiple_of(HEADER_BYTES)
}

/// The packets that are on their way in one direction.
pub(crate) struct Ring {
    capacity: usize,
    packets: VecDeque<Packet>,
}

impl Ring {
    pub fn new(capacity: u32) -> Ring {
        Ring { capacity: capacity as usize, packets: VecDeque::new() }
    }

    /// Whether a queue entry with so many `buffers` and bytes of `message` fits now. One that never could is an error. A
    /// header's worth of the ring always stays empty.
    pub fn has_room(&self, buffers: u32, message: u32) -> Result<bool, i32> {
        let needed = packet_bytes(buffers as usize, message as usize) + HEADER_BYTES;
        if buffers > MOST_BUFFERS || message > MOST_MESSAGE_BYTES || needed > self.capacity {
            return Err(code::BAD_PARAMETER);
        }
        let used: usize = self.packets.iter().map(|p| packet_bytes(p.buffers.len(), p.message.len())).sum();
        Ok(used + needed <= self.capacity)
    }

    pub fn front(&self, now: u64) -> Option<&Packet> {
        self.packets.front().filter(|packet| packet.arrival <= now)
    }

    /// Takes the first entry of the ring, if it has arrived by `now`. If it has more buffers or bytes of message than the
    /// reader has room for, it stays, and that is an error.
    pub fn take(&mut self, now: u64, most_buffers: u32, most_bytes: u32) -> Result<Option<Packet>, i32> {
        match self.front(now) {
            None => Ok(None),
            Some(p) if p.buffers.len() > most_buffers as usize || p.message.len() > most_bytes as usize => {
                Err(code::BAD_PARAMETER)
            }
            Some(_) => Ok(self.packets.pop_front()),
        }
    }
}

/// The DSP's end, once it has imported the queue.
pub(crate) struct Reader {
    /// Zero for none.
    pub callback: u32,
    pub context: u32,
    /// Requests that the callback has been told of.
    pub told: u64,
}

/// Requests go from the host to the DSP, and responses back.
pub(crate) struct Queue {
    pub domain: i32,
    /// `None` once the DSP process is gone.
    pub process: Option<usize>,
    pub requests: Ring,
    pub responses: Ring,
    pub reader: Option<Reader>,
    /// Requests written so far.
    pub written: u64,
    /// Requests less responses.
    pub unanswered: u64,
    /// Whether the DSP has found the response ring full.
    pub writer_waits: bool,
}

impl Queue {
    pub fn has_callback(&self) -> bool {
        self.reader.as_ref().is_some_and(|reader| reader.callback != 0)
    }
}

impl Machine {
    /// Checks that the buffers to which a queue entry refers are registered with the process, and that each range lies
    /// within its buffer. A size of 0 stands for the whole buffer, and is filled in.
    pub fn check_buffers(&self, process: usize, buffers: &mut [Buffer]) -> Result<(), i32> {
        for buffer in buffers {
            let len = self.processes[process].attachments.get(&buffer.fd).ok_or(code::NO_SUCH_MAP)?.block.len();
            if (buffer.size == 0 && buffer.offset != 0) || buffer.offset as usize + buffer.size as usize > len {
                return Err(code::BAD_PARAMETER);
            }
            if buffer.size == 0 {
                buffer.size = u32::try_from(len).map_err(|_| code::BAD_PARAMETER)?;
            }
        }
        Ok(())
    }

    /// Adds an entry to a queue: for the DSP if it is a `request`, and otherwise for the host. An alarm tells the scheduler
    /// of its arrival.
    pub fn post(&mut self, queue: u32, request: bool, packet: Packet) {
        self.alarms.push(Reverse(packet.arrival));
        let Some(queue) = self.queues.get_mut(&queue) else { return };
        if request {
            queue.requests.packets.push_back(packet);
            queue.written += 1;
            queue.unanswered += 1;
        } else {
            queue.responses.packets.push_back(packet);
            queue.unanswered = queue.unanswered.saturating_sub(1);
        }
    }

    /// Tells the DSP of the requests that have arrived in its queues by `time`. It wakes the threads that wait for them,
    /// and calls each queue's callback with the queue, no error and its context.
    pub fn notify_readers(&mut self, time: u64) {
        let ready = self.queues.iter().filter(|(_, queue)| queue.requests.front(time).is_some());
        for id in ready.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.wake_all(time, |thread| thread.waits_for() == Some(Wait::Queue(id)));

            // A queue's callback runs on one thread at a time, and only for requests that it has not been told of.
            let role = Role::Callbacks(Some(id));
            let busy = self.threads.iter().any(|(_, thread)| thread.role == role && thread.state != State::Parked);
            let Some(Queue { process: Some(process), reader: Some(reader), requests, written, .. }) =
                self.queues.get_mut(&id)
            else {
                continue;
            };
            let arrived = *written - requests.packets.iter().filter(|packet| packet.arrival > time).count() as u64;
            if reader.callback != 0 && reader.told < arrived && !busy {
                reader.told = arrived;
                let process = *process;
                let callback = reader.callback;
                let context = reader.context;
                self.call_back(process, Some(id), callback, &[id, 0, context], time);
            }
        }
    }
}
