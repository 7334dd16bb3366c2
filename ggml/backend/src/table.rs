//! ggml's backend objects: registries, devices, backends, buffer types and buffers.
//!
//! Each is a C struct of pointers, most of them to functions. Releases insert more, so here each is a [`Table`] of words, and
//! the probes find out which word is which. A word that we do not know stays null, as ggml allows of every later addition.

use std::cell::UnsafeCell;

/// More than three times the words of ggml 1.1.1's largest object.
pub(crate) const WORDS: usize = 64;

/// The number of a word in one of ggml's objects.
pub(crate) type Slot = usize;

/// Which word is which, in each kind of object of the running ggml.
pub(crate) struct Slots {
    pub registry: RegistrySlots,
    pub device: DeviceSlots,
    pub backend: BackendSlots,
    pub buffer_type: BufferTypeSlots,
    pub buffer: BufferSlots,
}

pub(crate) struct RegistrySlots {
    pub name: Slot,
    pub device_count: Slot,
    pub device: Slot,
    pub find_function: Slot,
}

impl RegistrySlots {
    /// An `int`, which no function gives.
    pub const API_VERSION: Slot = 0;
}

pub(crate) struct DeviceSlots {
    pub name: Slot,
    pub description: Slot,
    pub memory: Slot,
    pub kind: Slot,
    pub properties: Slot,
    pub open: Slot,
    pub buffer_type: Slot,
    pub host_buffer_type: Slot,
    pub supports_op: Slot,
    pub supports_buffer_type: Slot,
    pub offload_op: Slot,
    pub registry: Slot,
    pub new_event: Slot,
    pub free_event: Slot,
    pub await_event: Slot,
}

pub(crate) struct BackendSlots {
    pub guid: Slot,
    pub name: Slot,
    pub free: Slot,
    pub synchronize: Slot,
    pub compute: Slot,
    pub copy: Slot,
    pub record_event: Slot,
    pub follow_event: Slot,
    pub device: Slot,
}

pub(crate) struct BufferTypeSlots {
    pub name: Slot,
    pub alloc: Slot,
    pub alignment: Slot,
    pub max_size: Slot,
    pub alloc_size: Slot,
    pub is_host: Slot,
    pub device: Slot,
}

pub(crate) struct BufferSlots {
    pub free: Slot,
    pub base: Slot,
    pub init_tensor: Slot,
    pub fill_tensor: Slot,
    pub set_tensor: Slot,
    pub get_tensor: Slot,
    pub clear: Slot,
    pub reset: Slot,
    pub buffer_type: Slot,
    pub context: Slot,
}

/// A pointer to a function or to data.
pub(crate) type Word = *const ();

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Table(pub [Word; WORDS]);

impl Table {
    /// One that is null but for these words.
    pub fn new(words: &[(Slot, Word)]) -> Self {
        let mut table = Self([std::ptr::null(); WORDS]);
        words.iter().for_each(|&(slot, word)| table.0[slot] = word);
        table
    }
}

/// The place of a word in any of ggml's objects, ours or not.
pub(crate) fn word_of<T>(object: *mut T, slot: Slot) -> *mut Word {
    object.cast::<Word>().wrapping_add(slot)
}

/// An object of ours. ggml has the address of its table, and so we find the rest without using ggml's `context` field.
#[repr(C)]
pub(crate) struct Object<T> {
    table: UnsafeCell<Table>,
    entry: T,
}

impl<T> Object<T> {
    /// Allocates one. `build` is told its address, which it must not read through.
    pub fn leak<Raw>(build: impl FnOnce(*mut Raw) -> (Table, T)) -> *mut Raw {
        let place = Box::into_raw(Box::<Self>::new_uninit()).cast::<Self>();
        let (table, entry) = build(place.cast());
        // SAFETY: it has just been allocated for this type.
        unsafe { place.write(Self { table: table.into(), entry }) };
        place.cast()
    }

    /// The place of our part of an object that [`leak`](Self::leak) has made.
    pub fn entry<Raw>(object: *mut Raw) -> *mut T {
        object.wrapping_byte_add(std::mem::offset_of!(Self, entry)).cast()
    }

    /// Frees it, and gives our part.
    ///
    /// # Safety
    /// 1. It must have come from [`leak`](Self::leak), for this `T`.
    /// 2. It must not be used again.
    pub unsafe fn free<Raw>(object: *mut Raw) -> T {
        // SAFETY: obligations 1 and 2.
        unsafe { Box::from_raw(object.cast::<Self>()) }.entry
    }
}
