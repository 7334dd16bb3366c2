//! Failures, and the panic handler that turns a panic into one.
//!
//! There is no unwinder. [`catch`] saves the callee-saved registers, and the handler jumps back to it, so the frames in
//! between are abandoned with no destructor run. Code that borrows across threads or from DMA therefore has a `catch`
//! of its own, after which it waits for the borrowers.

use crate::os::heap::Owned;
use core::arch::naked_asm;
use core::fmt::{Arguments, Write};
use core::marker::PhantomData;
use core::mem::{ManuallyDrop, MaybeUninit};
use core::panic::PanicInfo;
use core::ptr::null_mut;
use core::sync::atomic::{AtomicPtr, AtomicU32, Ordering::*};
use fastrpc_idl::batch::{MESSAGE_BYTES, Status};
use hexagon_sdk_sys::dsp;

/// Why a request failed, in words for the host. The words are on the heap, so that success costs nothing to return.
pub struct Failure {
    pub status: Status,
    message: Option<Owned<heapless::String<MESSAGE_BYTES>>>,
}

impl Failure {
    /// A message that is too long loses its end.
    #[cold]
    pub fn new(status: Status, text: Arguments) -> Self {
        let mut message = heapless::String::new();
        _ = message.write_fmt(text);
        Self { status, message: Owned::new(message) }
    }

    pub fn message(&self) -> &str {
        self.message.as_ref().map_or("the DSP's heap has no room for the reason", |message| message.as_str())
    }
}

/// A [`Failure`] with a status and a formatted message.
macro_rules! failure {
    ($status:ident, $($text:tt)*) => {
        $crate::failure::Failure::new(fastrpc_idl::batch::Status::$status, format_args!($($text)*))
    };
}
pub(crate) use failure;

/// The place where a panic lands, which is in the frame of a `catch`.
struct Landing {
    /// The stack pointer within [`enter`], where it has saved the registers.
    stack: usize,
    failure: Option<Failure>,
}

/// A thread's entry in [`SLOTS`], which holds its innermost landing. The loader has no thread-local storage.
struct Slot {
    /// The complement of the thread's id, or 0 if free.
    owner: AtomicU32,
    landing: AtomicPtr<Landing>,
}

/// The most threads that can be within a [`catch`] at once.
const MAX_THREADS: usize = 32;

static SLOTS: [Slot; MAX_THREADS] =
    [const { Slot { owner: AtomicU32::new(0), landing: AtomicPtr::new(null_mut()) } }; _];

/// Gives the calling thread's slot, and claims one if it has none. Gives `None` if all are taken.
///
/// The owner is the complement of the thread's id, since 0 marks a free slot.
fn own_slot() -> Option<&'static Slot> {
    // SAFETY: no precondition.
    let owner = !unsafe { dsp::qurt_thread_get_id() };
    let held = SLOTS.iter().find(|slot| slot.owner.load(Relaxed) == owner);
    held.or_else(|| SLOTS.iter().find(|slot| slot.owner.compare_exchange(0, owner, Acquire, Relaxed).is_ok()))
}

/// Runs `body`, and returns a panic in it as a failure. There is no unwinder: the panic handler jumps straight back
/// here, and runs no destructor. It finds the way through the thread's entry in `SLOTS`, which stands in for
/// thread-local storage.
pub fn catch<T>(body: impl FnOnce() -> T) -> Result<T, Failure> {
    let slot = own_slot().ok_or_else(|| failure!(Resource, "more than {} threads are in the library", SLOTS.len()))?;
    let outcome = Catcher { slot, on_one_thread: PhantomData }.catch(body);
    // The outermost `catch` frees the slot, as FastRPC's threads come and go.
    if slot.landing.load(Relaxed).is_null() {
        slot.owner.store(0, Release);
    }
    outcome
}

/// A thread's slot, kept so that its many short jobs need not each ask the kernel which thread they are on.
#[derive(Clone, Copy)]
pub struct Catcher {
    slot: &'static Slot,
    on_one_thread: PhantomData<*const ()>,
}

impl Catcher {
    /// Looks up the calling thread's slot.
    ///
    /// # Safety
    /// 1. The thread must be within a [`catch`] for as long as it uses the result, since it gives up its slot after
    ///    that.
    pub unsafe fn of_this_thread() -> Self {
        Self { slot: own_slot().expect("a thread in a `catch` has a slot"), on_one_thread: PhantomData }
    }

    /// Runs `body`, and returns a panic in it as a failure. A *landing* records where the panic handler is to jump back
    /// to, and takes its failure.
    #[inline(always)]
    pub fn catch<T, F: FnOnce() -> T>(self, body: F) -> Result<T, Failure> {
        /// Neither field is dropped in place: the body is moved out, and the value is there only if that has returned.
        struct Call<T, F> {
            body: ManuallyDrop<F>,
            value: MaybeUninit<T>,
        }
        /// Takes the body out of the `Call` at `call`, runs it, and leaves its value there. It has the C ABI, so that
        /// the assembly of `enter` can call it.
        extern "C" fn run<T, F: FnOnce() -> T>(call: *mut ()) {
            // SAFETY: `catch` passes its own `Call`, once.
            let (body, value) = unsafe {
                let Call::<T, F> { body, value } = &mut *call.cast();
                (ManuallyDrop::take(body), value)
            };
            value.write(body());
        }

        // Make this the thread's innermost landing for as long as the body runs.
        let mut call = Call { body: ManuallyDrop::new(body), value: MaybeUninit::uninit() };
        let mut landing = Landing { stack: 0, failure: None };
        let pointer = &raw mut landing;
        let outer = self.slot.landing.load(Relaxed);
        self.slot.landing.store(pointer, Relaxed);
        // SAFETY: 1. `run` is made for this type of `Call`. 2. The landing outlives the call.
        unsafe { enter((&raw mut call).cast(), run::<T, F>, &raw mut (*pointer).stack) };
        self.slot.landing.store(outer, Relaxed);
        // SAFETY: there has been no panic, so the body has returned.
        landing.failure.map_or_else(|| Ok(unsafe { call.value.assume_init() }), Err)
    }
}

/// Calls `function(argument)`, having stored at `stack` what [`leave`] needs to return from here early.
///
/// Its frame has 48 bytes, for the twelve callee-saved registers r16 to r27. Only `leave` reads them back, since a
/// function that returns has preserved them.
///
/// # Safety
/// 1. `argument` must be what `function` expects.
/// 2. `stack` must be valid to write.
#[unsafe(naked)]
unsafe extern "C" fn enter(argument: *mut (), function: extern "C" fn(*mut ()), stack: *mut usize) {
    naked_asm!(
        "allocframe(#48)",
        "{{ memd(r29+#0) = r17:16; memd(r29+#8) = r19:18 }}",
        "{{ memd(r29+#16) = r21:20; memd(r29+#24) = r23:22 }}",
        "{{ memd(r29+#32) = r25:24; memd(r29+#40) = r27:26 }}",
        "memw(r2+#0) = r29",
        "callr r1",
        "dealloc_return",
    )
}

/// Returns from the [`enter`] that stored `stack`.
///
/// It restores the stack pointer, r29, and the frame pointer, r30, which is above the 48 bytes of saved registers.
///
/// # Safety
/// 1. That call of `enter` must be under way on this thread.
#[unsafe(naked)]
unsafe extern "C" fn leave(stack: usize) -> ! {
    naked_asm!(
        "{{ r29 = r0; r30 = add(r0,#48) }}",
        "{{ r17:16 = memd(r29+#0); r19:18 = memd(r29+#8) }}",
        "{{ r21:20 = memd(r29+#16); r23:22 = memd(r29+#24) }}",
        "{{ r25:24 = memd(r29+#32); r27:26 = memd(r29+#40) }}",
        "dealloc_return",
    )
}

/// Logs the panic, and returns it as a failure from this thread's innermost `catch`. With none, it aborts. There is no
/// unwinder, so it jumps straight to the stack pointer that the `catch` has saved in its *landing*.
#[panic_handler]
fn panic(info: &PanicInfo) -> ! {
    let (file, line) = info.location().map_or(("?", 0), |place| (place.file(), place.line()));
    let failure = failure!(Panic, "panic at {file}:{line}: {}", info.message());
    crate::os::log(failure.message());
    // SAFETY: 1. A landing in a thread's slot belongs to a `catch` that is further up its stack.
    unsafe {
        match own_slot().and_then(|slot| slot.landing.load(Relaxed).as_mut()) {
            Some(landing) => {
                landing.failure = Some(failure);
                leave(landing.stack)
            }
            None => dsp::abort(),
        }
    }
}
