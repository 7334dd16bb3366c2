//! The DSP's end of the packet queue. It makes the calls that llama.cpp's own backend makes on devices.

use super::check;
use core::ptr::null_mut;
use fastrpc_idl::batch::{Reply, Request};
use hexagon_sdk_sys::error::{AEE_EEXPIRED, AEE_EWOULDBLOCK, normalize};
use hexagon_sdk_sys::{DSPQUEUE_TIMEOUT_NONE, Queue, dsp};

/// An imported packet queue. Dropping it closes it.
pub struct Packets(Queue);

// SAFETY: the firmware's queue may be used from any thread.
unsafe impl Sync for Packets {}

impl Packets {
    /// Opens the queue that the host has exported under `id`.
    ///
    /// It fails on firmware that demands a packet callback. That is the sign of a Queue Monitor, which delivers nothing
    /// under the open FastRPC library.
    pub fn import(id: u64) -> Result<Self, i32> {
        let mut queue = null_mut();
        // SAFETY: a place for the queue, and no callbacks.
        check(unsafe { dsp::dspqueue_import(id, None, None, null_mut(), &mut queue) })?;
        Ok(Self(queue))
    }

    /// Waits for the next request, and gives `None` after the timeout.
    ///
    /// The peek does the waiting, and gives 0 once a packet is there. The read then takes its message, with no room for
    /// buffers.
    pub fn receive(&self, timeout_us: u32) -> Result<Option<Request>, i32> {
        let mut request = Request::default();
        let mut flags = 0;
        let mut buffers = 0;
        let mut length = 0;
        let room = size_of::<Request>() as u32;
        let message = (&raw mut request).cast();
        // SAFETY: the queue is open, and each pointer has the room that is stated.
        let code = unsafe {
            match dsp::dspqueue_peek(self.0, &mut flags, &mut buffers, &mut length, timeout_us) {
                0 => dsp::dspqueue_read_noblock(
                    self.0,
                    &mut flags,
                    0,
                    &mut buffers,
                    null_mut(),
                    room,
                    &mut length,
                    message,
                ),
                code => code,
            }
        };
        match normalize(code) {
            AEE_EEXPIRED | AEE_EWOULDBLOCK => Ok(None),
            _ => check(code).map(|()| Some(request)),
        }
    }

    /// Sends a reply. It never waits, as the ring has room for the replies to all the batches in flight. The zeros are
    /// its flags and its count of buffers.
    pub fn send(&self, reply: &Reply) -> Result<(), i32> {
        let bytes = bytemuck::bytes_of(reply);
        // SAFETY: the queue is open, and the message is live.
        check(unsafe {
            dsp::dspqueue_write(self.0, 0, 0, null_mut(), bytes.len() as u32, bytes.as_ptr(), DSPQUEUE_TIMEOUT_NONE)
        })
    }
}

impl Drop for Packets {
    fn drop(&mut self) {
        // SAFETY: the queue is open, and this is its last use.
        unsafe { dsp::dspqueue_close(self.0) };
    }
}
