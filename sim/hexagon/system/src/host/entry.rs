//! The C entry points. They take no context, so each simulator gets a numbered copy of them all.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use super::{Device, Mishap, signal};
use crate::{Error, code};

/// Hands the signatures of `libcdsprpc`'s functions to another macro.
#[doc(hidden)]
#[macro_export]
macro_rules! entry_points {
    ($with:ident) => {
        $with! {
            remote_handle64_open(uri: *const u8, handle: *mut u64) -> i32;
            remote_handle64_invoke(handle: u64, scalars: u32, arguments: *mut u8) -> i32;
            remote_handle64_close(handle: u64) -> i32;
            remote_handle64_control(handle: u64, request: u32, data: *mut u8, len: u32) -> i32;
            remote_handle_control(request: u32, data: *mut u8, len: u32) -> i32;
            remote_session_control(request: u32, data: *mut u8, len: u32) -> i32;
            rpcmem_init() -> ();
            rpcmem_deinit() -> ();
            rpcmem_alloc(heap: i32, flags: u32, size: i32) -> *mut u8;
            rpcmem_alloc2(heap: i32, flags: u32, size: usize) -> *mut u8;
            rpcmem_free(buffer: *mut u8) -> ();
            rpcmem_to_fd(buffer: *mut u8) -> i32;
            fastrpc_mmap(domain: i32, fd: i32, address: *mut u8, offset: i32, len: usize, flags: u32) -> i32;
            fastrpc_munmap(domain: i32, fd: i32, address: *mut u8, len: usize) -> i32;
            dspqueue_create(
                domain: i32, flags: u32, request_bytes: u32, response_bytes: u32,
                on_packet: Option<unsafe extern "C" fn(usize, i32, usize)>,
                on_error: Option<unsafe extern "C" fn(usize, i32, usize)>,
                context: usize, queue: *mut usize
            ) -> i32;
            dspqueue_export(queue: usize, id: *mut u64) -> i32;
            dspqueue_close(queue: usize) -> i32;
            dspqueue_write(
                queue: usize, flags: u32, count: u32, buffers: *const u8, len: u32, message: *const u8, timeout: u32
            ) -> i32;
            dspqueue_write_noblock(
                queue: usize, flags: u32, count: u32, buffers: *const u8, len: u32, message: *const u8
            ) -> i32;
            dspqueue_read(
                queue: usize, flags: *mut u32, most_buffers: u32, count: *mut u32, buffers: *mut u8,
                most_bytes: u32, len: *mut u32, message: *mut u8, timeout: u32
            ) -> i32;
            dspqueue_read_noblock(
                queue: usize, flags: *mut u32, most_buffers: u32, count: *mut u32, buffers: *mut u8,
                most_bytes: u32, len: *mut u32, message: *mut u8
            ) -> i32;
        }
    };
}

/// How many copies of the entry points there are, and so how many simulators a process can hold.
const SLOTS: usize = 32;
static DEVICES: [RwLock<Option<Arc<Device>>>; SLOTS] = [const { RwLock::new(None) }; SLOTS];
/// Slots are taken in rotation, so that a stale entry point is unlikely to reach a newer simulator.
static NEXT: Mutex<usize> = Mutex::new(0);

/// A simulator's claim on one copy of the entry points.
pub(crate) struct Slot(usize);

impl Slot {
    /// Claims a free copy of the C entry points for a simulator's `device`. Those take no context, so each simulator needs
    /// a copy of its own. They are taken in rotation, so that a stale pointer to one is unlikely to reach a newer
    /// simulator.
    pub fn take(device: Arc<Device>) -> Result<Slot, Error> {
        let mut next = NEXT.lock().unwrap_or_else(PoisonError::into_inner);
        let slot = (*next..*next + SLOTS).map(|slot| slot % SLOTS).find(|&slot| self::device(slot).is_none());
        let slot = slot.ok_or(Error::TooMany(SLOTS))?;
        *DEVICES[slot].write().unwrap_or_else(PoisonError::into_inner) = Some(device);
        *next = slot + 1;
        Ok(Slot(slot))
    }

    /// The address of this simulator's copy of the C function `name`. Each copy has its number as a const parameter, so all
    /// are listed.
    pub fn symbol(&self, name: &str) -> Option<*mut c_void> {
        macro_rules! copies {
            ($($slot:literal)*) => { [$(symbol::<$slot>),*] };
        }
        let copies: [fn(&str) -> _; SLOTS] =
            copies!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31);
        copies[self.0](name)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        *DEVICES[self.0].write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

fn device(slot: usize) -> Option<Arc<Device>> {
    DEVICES[slot].read().unwrap_or_else(PoisonError::into_inner).clone()
}

/// A C function's result, made from what its method gives.
trait Reply<From>: Sized {
    /// For a simulator that is gone or broken.
    const FAILURE: Self;
    /// For a call that is made to fail, if it can.
    const REFUSAL: Option<Self>;
    fn of(value: From) -> Self;
}

impl Reply<Result<(), i32>> for i32 {
    const FAILURE: i32 = code::NO_SUCH;
    const REFUSAL: Option<i32> = Some(code::FAILED);
    fn of(value: Result<(), i32>) -> i32 {
        value.err().unwrap_or(code::SUCCESS)
    }
}

impl Reply<Option<i32>> for i32 {
    const FAILURE: i32 = -1;
    const REFUSAL: Option<i32> = Some(-1);
    fn of(fd: Option<i32>) -> i32 {
        fd.unwrap_or(-1)
    }
}

impl Reply<Option<*mut u8>> for *mut u8 {
    const FAILURE: *mut u8 = std::ptr::null_mut();
    const REFUSAL: Option<*mut u8> = Some(std::ptr::null_mut());
    fn of(value: Option<*mut u8>) -> *mut u8 {
        value.unwrap_or_default()
    }
}

impl Reply<()> for () {
    const FAILURE: () = ();
    const REFUSAL: Option<()> = None;
    fn of((): ()) {}
}

/// Runs a C entry point: calls `method` on the simulator that has copy `slot` of those, and makes its result C's. The call
/// is counted first, which may inject a fault that refuses it. A panic stops all DSP processes, and does not unwind into C.
fn guarded<T, R: Reply<T>>(slot: usize, method: impl FnOnce(&Device) -> T) -> R {
    let Some(device) = device(slot) else { return R::FAILURE };
    let call = || {
        let mishap = device.lock().count_call();
        signal::enter_call(mishap);
        R::REFUSAL.filter(|_| mishap == Some(Mishap::Refuse)).unwrap_or_else(|| R::of(method(&device)))
    };
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| {
        let _ = catch_unwind(AssertUnwindSafe(|| {
            let mut machine = device.lock();
            machine.record_fault("the simulator itself failed; see the panic message".into());
            let processes: Vec<_> = machine.processes.iter().map(|(process, _)| process).collect();
            processes.into_iter().for_each(|process| machine.stop_process(process));
        }));
        R::FAILURE
    })
}

/// Defines `symbol`, which finds the copy of an entry point for one slot. A copy only adds its slot to the arguments, so the
/// 32 of them cost little code. Each has the obligations of the [`Device`] method of its name.
macro_rules! define {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        /// The address of the C function `name` for simulator number `SLOT`. It only passes that number on to a body that
        /// all copies share, which calls the device's method of the same name.
        fn symbol<const SLOT: usize>(name: &str) -> Option<*mut c_void> {
            $(
                #[allow(clippy::unused_unit, reason = "every signature has a result")]
                unsafe extern "C" fn $name<const SLOT: usize>($($argument: $type),*) -> $result {
                    #[inline(never)]
                    #[allow(clippy::too_many_arguments, unused_unsafe, reason = "the C API fixes the signatures")]
                    fn shared(slot: usize, $($argument: $type),*) -> $result {
                        // SAFETY: the C caller vouches for its pointers, as it does to the real library.
                        guarded(slot, |device| unsafe { device.$name($($argument),*) })
                    }
                    shared(SLOT, $($argument),*)
                }
                if name == stringify!($name) {
                    return Some($name::<SLOT> as *mut c_void);
                }
            )*
            None
        }
    };
}

entry_points!(define);
