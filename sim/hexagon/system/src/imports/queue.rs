//! dspqueue, at the DSP's end.

use super::{Call, Import, Outcome, Reply, returns, returns_code};
use crate::code;
use crate::memory::Maintenance;
use crate::queue::{Buffer, FOREVER, Packet, Queue, Reader};
use crate::report::Fault;
use crate::thread::Wait;

/// A buffer's flags that ask one side for a flush, and for an invalidation.
const SENDER: [u32; 2] = [0x10, 0x20];
const RECIPIENT: [u32; 2] = [0x40, 0x80];

pub(super) const IMPORTS: &[Import] = &[
    ("dspqueue_import", import),
    ("dspqueue_close", |c| {
        returns_code(queue(c).and_then(|queue| queue.reader.take()).map_or(code::BAD_PARAMETER, |_| 0))
    }),
    ("dspqueue_peek", |c| peek(c, Some(c.r[4]))),
    ("dspqueue_peek_noblock", |c| peek(c, None)),
    ("dspqueue_read", |c| c.stacked(2).and_then(|timeout| read(c, Some(timeout)))),
    ("dspqueue_read_noblock", |c| read(c, None)),
    ("dspqueue_write", |c| c.stacked(0).and_then(|timeout| write(c, Some(timeout)))),
    ("dspqueue_write_noblock", |c| write(c, None)),
];

/// The imported queue in `r0`.
fn queue<'a>(call: &'a mut Call) -> Option<&'a mut Queue> {
    let process = Some(call.who.process);
    call.machine.queues.get_mut(&call.r[0]).filter(|queue| queue.process == process && queue.reader.is_some())
}

/// `dspqueue_import`, by which the DSP opens its end of a queue that the host has made. It stores the queue's handle at
/// `out`. `callback`, unless it is null, is called with `context` when requests arrive, even those that are there already.
fn import(call: &mut Call) -> Reply {
    // The id has 64 bits, and the error callback is never called.
    let [id, high, callback, _, context, out] = call.r;
    if callback == 0 && call.machine.config.platform.queues.demand_callback() {
        call.machine.log("dspqueue_import: this firmware demands a packet callback".into());
        return returns_code(code::BAD_PARAMETER);
    }
    let found = call.machine.queues.get_mut(&id).filter(|queue| high == 0 && queue.process == Some(call.who.process));
    match found {
        None => return returns_code(code::BAD_PARAMETER),
        Some(queue) if queue.reader.is_some() => return returns_code(code::BUSY),
        Some(queue) => queue.reader = Some(Reader { callback, context, told: 0 }),
    }
    call.set_word(out, id)?;
    call.machine.notify_readers(call.who.now);
    returns(0)
}

/// Blocks on a ring that is empty or full. With no `timeout`, the call is one that must not.
fn wait(call: &mut Call, timeout: Option<u32>) -> Reply {
    match timeout {
        None => returns_code(code::WOULD_BLOCK),
        Some(timeout) if timeout != FOREVER && call.timed_out(timeout.into()) => returns_code(code::EXPIRED),
        Some(_) => Ok(Outcome::Block(Wait::Queue(call.r[0]))),
    }
}

/// `dspqueue_peek`. It stores the next request's flags, count of buffers and length of message through the pointers in `r1`
/// to `r3`, and leaves it queued. `timeout` is in microseconds, and `None` for the call that does not block.
fn peek(call: &mut Call, timeout: Option<u32>) -> Reply {
    let now = call.who.now;
    let Some(queue) = queue(call) else { return returns_code(code::BAD_PARAMETER) };
    let Some(packet) = queue.requests.front(now) else { return wait(call, timeout) };
    let values = [packet.flags(), packet.buffers.len() as u32, packet.message.len() as u32];
    for (n, value) in values.into_iter().enumerate() {
        call.set_optional(call.r[1 + n], value)?;
    }
    returns(0)
}

/// Flushes or invalidates the DSP's cache for a buffer that a queue's message refers to, if the buffer has the flags
/// `flush` or `invalidate`, which are the sender's or the recipient's. Gives its address, or 0 if it is not mapped.
fn hand_over(call: &mut Call, buffer: &Buffer, [flush, invalidate]: [u32; 2]) -> Result<u32, Fault> {
    let Some(address) = call.process().space.shared(buffer.fd).map(|region| region.base + buffer.offset) else {
        return Ok(0);
    };
    if buffer.flags & (flush | invalidate) != 0 {
        let what = Maintenance { clean: buffer.flags & flush != 0, invalidate: buffer.flags & invalidate != 0 };
        let cycles = call.machine.maintain_range(call.who.process, address, buffer.size, what)?;
        call.charge(cycles);
    }
    Ok(address)
}

/// `dspqueue_read` on the DSP. It takes the next request, and copies out its references to buffers and its message. The
/// last two pointers are arguments on the stack. `timeout` is in microseconds, and `None` for the call that does not block.
fn read(call: &mut Call, timeout: Option<u32>) -> Reply {
    let [_, flags_out, most_buffers, count_out, buffers_out, most_bytes] = call.r;
    let now = call.who.now;
    let taken = queue(call).ok_or(code::BAD_PARAMETER).and_then(|q| q.requests.take(now, most_buffers, most_bytes));
    let mut packet = match taken {
        Ok(Some(packet)) => packet,
        Ok(None) => return wait(call, timeout),
        Err(error) => return returns_code(error),
    };
    for buffer in &mut packet.buffers {
        buffer.address = hand_over(call, buffer, RECIPIENT)?.into();
    }
    let len_out = call.stacked(0)?;
    let message_out = call.stacked(1)?;
    call.set_optional(flags_out, packet.flags())?;
    call.set_optional(count_out, packet.buffers.len() as u32)?;
    call.set_optional(len_out, packet.message.len() as u32)?;
    call.write(buffers_out, bytemuck::cast_slice(&packet.buffers))?;
    call.write(message_out, &packet.message)?;
    returns(0)
}

/// `dspqueue_write` on the DSP. It sends the host a response, of a message and references to buffers. By then no shared
/// memory may be dirty in the DSP's cache. `timeout` is in microseconds, and `None` for the call that does not block.
fn write(call: &mut Call, timeout: Option<u32>) -> Reply {
    let [id, _, count, buffers, len, message] = call.r;
    let Some(queue) = queue(call) else { return returns_code(code::BAD_PARAMETER) };
    match queue.responses.has_room(count, len) {
        Ok(true) => {}
        Ok(false) => {
            queue.writer_waits = true;
            return wait(call, timeout);
        }
        Err(error) => return returns_code(error),
    }
    let bytes = call.read(buffers, count * size_of::<Buffer>() as u32)?;
    let mut buffers: Vec<Buffer> = bytes.chunks_exact(size_of::<Buffer>()).map(bytemuck::pod_read_unaligned).collect();
    if let Err(error) = call.machine.check_buffers(call.who.process, &mut buffers) {
        return returns_code(error);
    }
    for buffer in &buffers {
        hand_over(call, buffer, SENDER)?;
    }
    let message = call.read(message, len)?;
    call.machine.check_published(call.who)?;
    let is_request = false;
    call.machine.post(id, is_request, Packet { arrival: call.who.now, buffers, message });
    returns(0)
}
