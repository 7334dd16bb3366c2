//! Hands a request from the thread of a remote call to the dispatcher, and its reply back.
//!
//! FastRPC's thread cannot run a batch itself: it may have only 16 KiB of stack, and it need not be the same each time.

use super::thread;
use bytemuck::Zeroable;
use core::cell::UnsafeCell;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Release};
use fastrpc_idl::batch::{Reply, Request};

/// The cells are the caller's.
const IDLE: u32 = 0;
/// The cells are the dispatcher's.
const ASKED: u32 = 1;
const CLOSED: u32 = 2;

/// Room for one request and its reply.
pub struct Mailbox {
    state: AtomicU32,
    request: UnsafeCell<Request>,
    reply: UnsafeCell<Reply>,
}

// SAFETY: `state` says whose the cells are.
unsafe impl Sync for Mailbox {}

impl Mailbox {
    pub fn new() -> Self {
        Self { state: AtomicU32::new(IDLE), request: Request::zeroed().into(), reply: Reply::zeroed().into() }
    }

    /// Hands a request to the dispatcher, and sleeps until it is answered. There is no timeout here, as the host has
    /// its own.
    ///
    /// # Safety
    /// 1. Only one thread may be in here or in [`close`](Self::close) at a time.
    pub unsafe fn ask(&self, request: &Request) -> Reply {
        // SAFETY: the last request has been answered, so the cells are ours.
        unsafe { *self.request.get() = *request };
        self.set(ASKED);
        self.wait_while(ASKED);
        // SAFETY: they are ours again.
        unsafe { *self.reply.get() }
    }

    /// Waits for a request and answers it. Gives `false` once the mailbox is closed.
    ///
    /// # Safety
    /// 1. Only one thread may do this.
    pub unsafe fn serve(&self, answer: impl FnOnce(&Request) -> Reply) -> bool {
        if self.wait_while(IDLE) == CLOSED {
            return false;
        }
        // SAFETY: there is a request, so the cells are ours.
        unsafe { *self.reply.get() = answer(&*self.request.get()) };
        self.set(IDLE);
        true
    }

    /// Ends the dispatcher's wait for good. No request may be under way.
    pub fn close(&self) {
        self.set(CLOSED);
    }

    fn set(&self, state: u32) {
        self.state.store(state, Release);
        thread::wake(&self.state);
    }

    /// Sleeps for as long as the mailbox is in `state`, and gives the state that follows.
    fn wait_while(&self, state: u32) -> u32 {
        loop {
            match self.state.load(Acquire) {
                now if now == state => thread::sleep_on(&self.state, state),
                now => return now,
            }
        }
    }
}
