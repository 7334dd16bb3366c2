//! Events and asynchronous copies, by which ggml's scheduler keeps several devices busy at once.

use crate::abi::{RawBackend, RawDevice, RawEvent, RawTensor};
use crate::backend::Opened;
use crate::device::DeviceEntry;
use crate::guard::{guard, guard_drop};
use crate::table::{Object, Table, WORDS, Word};
use crate::{Result, Tensor};
use std::any::Any;
use std::ptr;

/// A point in the work of a [`Backend`](crate::Backend).
pub trait Event: Any + Send {
    /// Waits until the work before it has ended, well or not. One that was never recorded has none.
    fn wait(&mut self) -> Result<()>;
}

/// Our side of an event.
struct Entry {
    event: Box<dyn Event>,
    device: &'static DeviceEntry,
}

/// ggml reads only an event's device. That is in every word, so it does not matter which is meant for it.
pub(crate) fn table_of(device: *mut RawDevice) -> Table {
    Table([device as Word; WORDS])
}

/// A device's `event_new`. It gives null if the device has no events, or fails to make one.
pub(crate) extern "C" fn new(raw_device: *mut RawDevice) -> *mut RawEvent {
    let device = DeviceEntry::of(raw_device);
    let event = guard(&device.name, "make an event", || Ok(device.device.new_event())).flatten();
    event.map_or(ptr::null_mut(), |event| Object::leak(|_| (table_of(raw_device), Entry { event, device })))
}

/// A device's `event_free`.
///
/// # Safety
/// 1. `event` must be what [`new`] has made, and must not be used again.
pub(crate) unsafe extern "C" fn free(_: *mut RawDevice, event: *mut RawEvent) {
    // SAFETY: (1) and (2) are our obligation 1.
    let Entry { event, device } = unsafe { Object::free(event) };
    guard_drop(&device.name, "free an event", event);
}

/// A device's `event_synchronize`: the calling thread waits.
///
/// # Safety
/// 1. `event` must be what [`new`] has made, and in use by nothing else.
pub(crate) unsafe extern "C" fn synchronize(_: *mut RawDevice, event: *mut RawEvent) {
    // SAFETY: obligation 1.
    let Entry { event, device } = unsafe { &mut *Object::entry(event) };
    guard(&device.name, "wait for an event", || event.wait());
}

/// A backend's `event_record`.
///
/// # Safety
/// 1. `backend` must be one of ours, and in use by nothing else.
/// 2. `event` must be what [`new`] has made, and in use by nothing else.
pub(crate) unsafe extern "C" fn record(backend: *mut RawBackend, event: *mut RawEvent) {
    // SAFETY: obligation 1.
    let opened: &mut Opened = unsafe { &mut *Object::entry(backend) };
    // SAFETY: obligation 2.
    let entry: &mut Entry = unsafe { &mut *Object::entry(event) };
    opened.attempt("record an event", |backend| backend.record(&mut *entry.event));
}

/// A backend's `event_wait`: its later work waits.
///
/// # Safety
/// 1. `backend` must be one of ours, and in use by nothing else.
/// 2. `event` must be what [`new`] has made, and in use by nothing else.
pub(crate) unsafe extern "C" fn wait(backend: *mut RawBackend, event: *mut RawEvent) {
    // SAFETY: obligation 1.
    let opened: &mut Opened = unsafe { &mut *Object::entry(backend) };
    // SAFETY: obligation 2.
    let entry: &mut Entry = unsafe { &mut *Object::entry(event) };
    opened.attempt("wait for an event", |backend| backend.follow(&mut *entry.event));
}

/// A backend's `cpy_tensor_async`: starts to copy `from`, on `source`, to `to`, on `target`. With `false`, ggml makes the
/// copy itself. That is always so within one backend, and from one that is not ours.
///
/// # Safety
/// 1. `source` must be a live backend, and in use by nothing else.
/// 2. So must `target`, which must be one of ours.
/// 3. Both tensors must be live.
pub(crate) unsafe extern "C" fn copy(
    source: *mut RawBackend,
    target: *mut RawBackend,
    from: *const RawTensor,
    to: *const RawTensor,
) -> bool {
    if source == target {
        return false;
    }
    // SAFETY: (1) and (2) are our obligation 1.
    let Some(source) = (unsafe { Opened::of(source) }) else { return false };
    // SAFETY: obligation 2, and it is not the source.
    let target: &mut Opened = unsafe { &mut *Object::entry(target) };
    // SAFETY: (1) is our obligation 3.
    let [from, to] = [from, to].map(|tensor| unsafe { Tensor::from_raw(tensor) });
    // After a failure the next graph fails, so ggml need not copy by itself.
    target.attempt("copy a tensor", |backend| backend.copy_from(&mut *source.backend, from, to)).unwrap_or(true)
}
