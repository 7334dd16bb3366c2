//! QuRT threads, futexes and HVX units.

use super::heap::Block;
use core::ffi::c_void;
use core::sync::atomic::AtomicU32;
use hexagon_sdk_sys::dsp;
use hexagon_sdk_sys::error::{AEE_ENOMEMORY, on_dsp};

/// How much more urgent a new thread is than its maker.
const PRIORITY_BOOST: u32 = 10;
/// The range of priorities that a new thread is kept within.
const MOST_URGENT: u32 = 1;
const LEAST_URGENT: u32 = 254;

/// A running thread. Dropping it waits for its end.
pub struct Thread {
    id: u32,
    _stack: Block,
}

impl Thread {
    /// Runs `body` on a new thread that is a little more urgent than the caller.
    ///
    /// # Safety
    /// 1. Whatever `body` borrows must outlive the result.
    /// 2. The result must be dropped, and not forgotten.
    /// 3. `stack_bytes` must be a multiple of the closure's alignment.
    pub unsafe fn spawn<F: FnOnce() + Send>(name: &str, stack_bytes: usize, body: F) -> Result<Self, i32> {
        /// The thread's entry point.
        ///
        /// # Safety
        /// 1. `body` must point to an `F`, which nothing else uses or drops.
        unsafe extern "C" fn run<F: FnOnce()>(body: *mut c_void) {
            // SAFETY: 1. `spawn` put the closure there, for this thread alone. A panic that gets this far is in the log.
            _ = crate::failure::catch(unsafe { body.cast::<F>().read() });
        }
        // The closure waits for its thread just above the stack.
        let stack = Block::new(stack_bytes + size_of::<F>()).ok_or(on_dsp(AEE_ENOMEMORY))?;
        // A lower number is more urgent.
        let priority = priority().saturating_sub(PRIORITY_BOOST).clamp(MOST_URGENT, LEAST_URGENT) as u16;
        let mut attributes = dsp::ThreadAttr::new(name, priority, stack.as_ptr(), stack_bytes as u32);
        let mut id = 0;
        // SAFETY: the block has room for the closure, and lives until the thread is joined.
        super::check(unsafe {
            let place = stack.as_ptr::<F>().byte_add(stack_bytes);
            place.write(body);
            dsp::qurt_thread_create(&mut id, &mut attributes, run::<F>, place.cast())
        })?;
        Ok(Self { id, _stack: stack })
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // SAFETY: the thread is ours and not yet joined. The only other outcome is that it has ended already.
        unsafe { dsp::qurt_thread_join(self.id, &mut 0) };
    }
}

/// The calling thread's priority. Lower is more urgent.
pub fn priority() -> u32 {
    // SAFETY: no precondition.
    unsafe { dsp::qurt_thread_get_priority(dsp::qurt_thread_get_id()) as u32 }
}

/// Counts the chip's hardware threads and its HVX units, in that order.
pub fn count_units() -> (u32, u32) {
    let mut threads = 0;
    // SAFETY: a place for the answer.
    let (code, units) = unsafe { (dsp::qurt_sysenv_get_max_hw_threads(&mut threads), dsp::qurt_hvx_get_units()) };
    // Bits 8 to 15 count the units in 128-byte mode.
    let units = units as u32 >> 8 & 0xff;
    // Every known chip has at least as many threads as units.
    (if code == 0 { threads } else { units }, units)
}

/// Sleeps until woken, unless `word` differs from `expected`.
pub fn sleep_on(word: &AtomicU32, expected: u32) {
    // SAFETY: the word outlives the call.
    unsafe { dsp::qurt_futex_wait(word.as_ptr().cast(), expected as i32) };
}

pub fn sleep(microseconds: u64) {
    // SAFETY: no precondition.
    unsafe { dsp::qurt_sleep(microseconds) }
}

/// Wakes all who sleep on `word`.
pub fn wake(word: &AtomicU32) {
    // SAFETY: the word outlives the call.
    unsafe { dsp::qurt_futex_wake(word.as_ptr().cast(), i32::MAX) };
}

/// Runs `body` with an HVX unit, and gives the unit up for other programs afterwards.
pub fn with_hvx<T>(body: impl FnOnce() -> T) -> T {
    // SAFETY: no precondition. If the lock is refused, the first vector instruction claims a unit.
    unsafe { dsp::qurt_hvx_lock(dsp::QURT_HVX_MODE_128B) };
    let value = body();
    // SAFETY: no vector value is live across this call.
    unsafe { dsp::qurt_hvx_unlock() };
    value
}
