//! dspqueue, at the host's end.

#![allow(clippy::too_many_arguments, reason = "the C API fixes the signatures")]

use std::sync::Weak;

use super::{Device, Timeout, put, signal};
use crate::machine::Machine;
use crate::queue::{Buffer, FOREVER, Packet, Queue, Ring};
use crate::thread::Wait;
use crate::{Queues, code};

const MOST_RING_BYTES: u32 = 16 << 20;
const MOST_QUEUES: usize = 64;
/// The sizes of rings for which the program gives 0.
const DEFAULT_REQUEST_BYTES: u32 = 64 << 10;
const DEFAULT_RESPONSE_BYTES: u32 = 16 << 10;
/// The thread for callbacks lets go of the simulator this often, and so ends soon after that is dropped.
const CALLBACK_WAIT: Timeout = Timeout::Microseconds(100_000);

/// Takes the queue, an error code and the context.
type Callback = Option<unsafe extern "C" fn(usize, i32, usize)>;

fn find(machine: &mut Machine, id: usize) -> Result<&mut Queue, i32> {
    u32::try_from(id).ok().and_then(|id| machine.queues.get_mut(&id)).ok_or(code::BAD_PARAMETER)
}

/// The body of a host thread that runs the DSP, and calls `on_packet` while queue `id` has a response. If the DSP process
/// dies, it calls `on_error` and ends. It also ends with the queue or the simulator.
fn serve_callbacks(device: Weak<Device>, id: usize, on_packet: Callback, on_error: Callback, context: usize) {
    while let Some(device) = device.upgrade() {
        let mut machine = device.lock();
        let process = find(&mut machine, id).ok().and_then(|queue| queue.process);
        let arrived = device.wait(machine, process, CALLBACK_WAIT, |machine| {
            let now = machine.now;
            let queue = find(machine, id)?;
            match queue.responses.front(now) {
                Some(_) => Ok(Some(())),
                None => queue.process.map(|_| None).ok_or(code::INTERRUPTED),
            }
        });
        let (callback, error) = match arrived {
            Ok(()) => (on_packet, 0),
            Err(code::EXPIRED) => continue,
            Err(code::INTERRUPTED) => (on_error, code::INTERRUPTED),
            Err(_) => return,
        };
        if let Some(callback) = callback {
            // SAFETY: obligation 2 of `dspqueue_create`.
            unsafe { callback(id, error, context) }
        }
        if error != 0 {
            return;
        }
    }
}

/// Each `dspqueue_` method is the C function of its name.
impl Device {
    /// FastRPC's function of this name. It makes a queue to the session `domain`, with a ring of so many bytes in each
    /// direction (0 for the default), and stores its handle at `out`. With `on_packet`, a thread is started that waits for
    /// responses.
    ///
    /// # Safety
    ///
    /// 1. `out` is null, or valid for a write.
    /// 2. Another thread may call each callback with `context`, for as long as the queue is open.
    pub unsafe fn dspqueue_create(
        &self,
        domain: i32,
        flags: u32,
        request_bytes: u32,
        response_bytes: u32,
        on_packet: Callback,
        on_error: Callback,
        context: usize,
        out: *mut usize,
    ) -> Result<(), i32> {
        if flags != 0 || out.is_null() || request_bytes.max(response_bytes) > MOST_RING_BYTES {
            return Err(code::BAD_PARAMETER);
        }
        let mut machine = self.lock_when_awake(domain);
        if machine.config.platform.queues == Queues::Absent {
            return Err(code::UNSUPPORTED);
        }
        let process = Some(machine.live_process_of(domain)?);
        if machine.queues.values().filter(|queue| queue.process == process).count() == MOST_QUEUES {
            return Err(code::BAD_PARAMETER);
        }
        let ring = |bytes, default| Ring::new(if bytes == 0 { default } else { bytes });
        let requests = ring(request_bytes, DEFAULT_REQUEST_BYTES);
        let responses = ring(response_bytes, DEFAULT_RESPONSE_BYTES);
        let id = machine.new_id();
        let queue = Queue {
            domain,
            process,
            requests,
            responses,
            reader: None,
            written: 0,
            unanswered: 0,
            writer_waits: false,
        };
        machine.queues.insert(id, queue);
        // A host that reads for itself learns of errors from its reads.
        if on_packet.is_some() {
            let device = self.myself.clone();
            std::thread::spawn(move || serve_callbacks(device, id as usize, on_packet, on_error, context));
        }
        // SAFETY: obligation 1.
        unsafe { put(out, id as usize) };
        Ok(())
    }

    /// # Safety
    ///
    /// 1. `out` is null, or valid for a write.
    pub unsafe fn dspqueue_export(&self, queue: usize, out: *mut u64) -> Result<(), i32> {
        find(&mut self.lock(), queue)?;
        // SAFETY: obligation 1.
        unsafe { put(out, queue as u64) };
        Ok(())
    }

    /// FastRPC's function of this name. It removes a queue once the DSP has closed its own end, and ends the session if
    /// nothing else keeps that open.
    pub fn dspqueue_close(&self, queue: usize) -> Result<(), i32> {
        let domain = find(&mut self.lock(), queue)?.domain;
        let mut machine = self.lock_when_awake(domain);
        if find(&mut machine, queue)?.reader.is_some() {
            machine.log("dspqueue_close: the DSP still has the queue imported".into());
            return Err(code::BAD_PARAMETER);
        }
        machine.queues.remove(&(queue as u32));
        machine.end_session_if_unused(domain);
        self.changed.notify_all();
        Ok(())
    }

    /// FastRPC's function of this name. It sends the DSP a request, of a message and references to buffers, and waits for
    /// room for up to `timeout` microseconds.
    ///
    /// # Safety
    ///
    /// 1. `buffers` is null or holds `count` of [`Buffer`], and `message` is null or holds `len` bytes.
    pub unsafe fn dspqueue_write(
        &self,
        queue: usize,
        _flags: u32,
        count: u32,
        buffers: *const u8,
        len: u32,
        message: *const u8,
        timeout: u32,
    ) -> Result<(), i32> {
        // SAFETY: obligation 1.
        unsafe {
            self.write(queue, (buffers.cast(), count), (message, len), self.read_timeout("dspqueue_write", timeout)?)
        }
    }

    /// FastRPC's function of this name. It sends the DSP a request, of a message and references to buffers, or fails if
    /// there is no room.
    ///
    /// # Safety
    ///
    /// 1. `buffers` is null or holds `count` of [`Buffer`], and `message` is null or holds `len` bytes.
    pub unsafe fn dspqueue_write_noblock(
        &self,
        queue: usize,
        _flags: u32,
        count: u32,
        buffers: *const u8,
        len: u32,
        message: *const u8,
    ) -> Result<(), i32> {
        // SAFETY: obligation 1.
        unsafe { self.write(queue, (buffers.cast(), count), (message, len), Timeout::Poll) }
    }

    /// FastRPC's function of this name. It waits up to `timeout` microseconds for a response, and copies out its flags, its
    /// references to buffers with their `count`, and its message with its `len`.
    ///
    /// # Safety
    ///
    /// 1. `flags`, `count` and `len` are each null, or valid for a write.
    /// 2. `buffers` is null or has room for `most_buffers` of [`Buffer`], and `message` likewise for `most_bytes`.
    pub unsafe fn dspqueue_read(
        &self,
        queue: usize,
        flags: *mut u32,
        most_buffers: u32,
        count: *mut u32,
        buffers: *mut u8,
        most_bytes: u32,
        len: *mut u32,
        message: *mut u8,
        timeout: u32,
    ) -> Result<(), i32> {
        let buffers = (buffers.cast(), most_buffers, count);
        let message = (message, most_bytes, len);
        // SAFETY: obligations 1 and 2.
        unsafe { self.read(queue, flags, buffers, message, self.read_timeout("dspqueue_read", timeout)?) }
    }

    /// FastRPC's function of this name. If there is a response, it copies out its flags, its references to buffers with
    /// their `count`, and its message with its `len`. The DSP runs a little meanwhile, so that a host that polls gets on.
    ///
    /// # Safety
    ///
    /// 1. `flags`, `count` and `len` are each null, or valid for a write.
    /// 2. `buffers` is null or has room for `most_buffers` of [`Buffer`], and `message` likewise for `most_bytes`.
    pub unsafe fn dspqueue_read_noblock(
        &self,
        queue: usize,
        flags: *mut u32,
        most_buffers: u32,
        count: *mut u32,
        buffers: *mut u8,
        most_bytes: u32,
        len: *mut u32,
        message: *mut u8,
    ) -> Result<(), i32> {
        let buffers = (buffers.cast(), most_buffers, count);
        let message = (message, most_bytes, len);
        // SAFETY: obligations 1 and 2.
        unsafe { self.read(queue, flags, buffers, message, Timeout::Poll) }
    }

    /// Interprets the `timeout`, in microseconds, that the queue call `function` was given. Some platforms allow only
    /// `FOREVER`.
    fn read_timeout(&self, function: &str, timeout: u32) -> Result<Timeout, i32> {
        if timeout == FOREVER {
            return Ok(Timeout::Forever);
        }
        let mut machine = self.lock();
        if !machine.config.platform.queue_timeouts {
            machine.record_fault(format!(
                "{function} has a timeout of {timeout} µs, which this platform's driver is not known to survive"
            ));
            return Err(code::RPC);
        }
        Ok(Timeout::Microseconds(timeout))
    }

    /// Waits for room among the requests of queue `id`, and sends one: a message, and references to shared buffers. On a
    /// platform whose queues do not deliver, it is silently lost.
    ///
    /// # Safety
    ///
    /// 1. Each pointer is null, or holds as many items as the count beside it.
    unsafe fn write(
        &self,
        id: usize,
        (buffers, count): (*const Buffer, u32),
        (message, len): (*const u8, u32),
        timeout: Timeout,
    ) -> Result<(), i32> {
        if (buffers.is_null() && count > 0) || (message.is_null() && len > 0) {
            return Err(code::BAD_PARAMETER);
        }
        let mut machine = self.lock();
        let process = find(&mut machine, id)?.process;
        self.wait(machine, process, timeout, |machine| {
            let queue = find(machine, id)?;
            let process = queue.process.ok_or(code::INTERRUPTED)?;
            if !queue.requests.has_room(count, len)? {
                return Ok(None);
            }
            // SAFETY: obligation 1.
            let mut buffers = Vec::from_iter((0..count as usize).map(|n| unsafe { buffers.add(n).read_unaligned() }));
            // SAFETY: obligation 1.
            let message = Vec::from_iter((0..len as usize).map(|n| unsafe { message.add(n).read() }));
            machine.check_buffers(process, &mut buffers)?;
            let arrival = machine.send();
            if machine.config.platform.queues.deliver() {
                let is_request = true;
                machine.post(id as u32, is_request, Packet { arrival, buffers, message });
            }
            self.attended.store(true, std::sync::atomic::Ordering::Relaxed);
            Ok(Some(()))
        })
    }

    /// Waits for a response on queue `id`, and copies it out. It fails if an injected signal interrupts the wait, or if the
    /// DSP process is gone and has left nothing to read.
    ///
    /// Each triple is where to put the items, how many fit, and where to put their number.
    ///
    /// # Safety
    ///
    /// 1. `flags`, `count` and `len` are each null, or valid for a write.
    /// 2. `buffers` and `message` are each null, or have room for as many items as are said to fit.
    unsafe fn read(
        &self,
        id: usize,
        flags: *mut u32,
        (buffers, most_buffers, count): (*mut Buffer, u32, *mut u32),
        (message, most_bytes, len): (*mut u8, u32, *mut u32),
        timeout: Timeout,
    ) -> Result<(), i32> {
        if timeout != Timeout::Poll && signal::interrupts_call() {
            return Err(code::INTERRUPTED);
        }
        let most_buffers = if buffers.is_null() { 0 } else { most_buffers };
        let most_bytes = if message.is_null() { 0 } else { most_bytes };
        let mut machine = self.lock();
        let process = find(&mut machine, id)?.process;
        let packet = self.wait(machine, process, timeout, |machine| {
            let now = machine.now;
            let queue = find(machine, id)?;
            // What a dead process had sent is still there to read.
            let now = queue.process.map_or(u64::MAX, |_| now);
            let Some(mut packet) = queue.responses.take(now, most_buffers, most_bytes)? else {
                return queue.process.map(|_| None).ok_or(code::INTERRUPTED);
            };
            if std::mem::take(&mut queue.writer_waits) {
                machine.wake_all(machine.now, |thread| thread.waits_for() == Some(Wait::Queue(id as u32)));
            }
            // The reader gets each buffer's address on its own side.
            for buffer in &mut packet.buffers {
                let start = machine.buffers.get(&buffer.fd).map(|block| block.start().expose_provenance());
                buffer.address = start.map_or(0, |start| start as u64 + u64::from(buffer.offset));
            }
            Ok(Some(packet))
        })?;
        // SAFETY: obligations 1 and 2, and `take` has found that the packet fits.
        unsafe {
            put(flags, packet.flags());
            put(count, packet.buffers.len() as u32);
            put(len, packet.message.len() as u32);
            packet.buffers.iter().enumerate().for_each(|(n, &buffer)| put(buffers.add(n), buffer));
            packet.message.iter().enumerate().for_each(|(n, &byte)| put(message.add(n), byte));
        }
        Ok(())
    }
}
