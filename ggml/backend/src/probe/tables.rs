//! Finds which word of ggml's backend objects is which.
//!
//! A *decoy* is an object whose every word points to a function of its own, which only notes that it was called. A public
//! function such as `ggml_backend_dev_name` is given a decoy, and so shows the word that it calls, and with what.

use super::require;
use crate::abi::{Properties, RawBackend, RawBufferType, RawDevice, RawEvent, RawRegistry};
use crate::context::Context;
use crate::ggml::Functions;
use crate::table::*;
use crate::{Result, Type};
use std::cell::{Cell, RefCell, UnsafeCell};
use std::ffi::c_void;

/// The most that a function in a table takes. They are all pointers and integers.
type Arguments = [usize; 5];

/// Stands for an argument that is narrower than a word, whose upper bits may be anything.
const NARROW: usize = usize::MAX;

thread_local! {
    static CALLS: RefCell<Vec<(Slot, Arguments)>> = const { RefCell::new(Vec::new()) };
    /// What the decoys' functions return.
    static ANSWER: Cell<usize> = const { Cell::new(0) };
}

/// The function in word `SLOT` of a decoy.
extern "C" fn note_call<const SLOT: Slot>(a: usize, b: usize, c: usize, d: usize, e: usize) -> usize {
    CALLS.with_borrow_mut(|calls| calls.push((SLOT, [a, b, c, d, e])));
    ANSWER.get()
}

pub(super) struct Decoy(UnsafeCell<Table>);

impl Decoy {
    /// Makes a stand-in for any of ggml's structs of function pointers. Each of its 64 pointers is to a function that only
    /// records its own index and its arguments, which shows the one that ggml has called.
    fn table() -> Table {
        macro_rules! table {
            ($($slot:literal)*) => { Table([$(note_call::<$slot> as Word),*]) };
        }
        table!(
            0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31
            32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61 62 63
        )
    }

    pub fn new() -> Self {
        Self(Self::table().into())
    }

    pub fn as_ptr<T>(&self) -> *mut T {
        self.0.get().cast()
    }

    /// The slot that holds the `value` that a function of ggml's has returned.
    fn field<T>(&self, function: &str, value: *const T) -> Result<Slot> {
        // SAFETY: ggml is not using the table at this moment.
        let slot = unsafe { &*self.0.get() }.0.iter().position(|&word| word == value.cast());
        slot.ok_or_else(|| format!("{function} does not return a field").into())
    }
}

/// Runs `call`, which hands a function of ggml's a decoy: a table of function pointers that record their calls in `CALLS`. It
/// gives the index of the pointer that ggml called, and fails unless there was just one call.
///
/// That call's first arguments must be the `expected` ones, of which `NARROW` matches anything. `function` is the name of
/// ggml's function, for the error.
fn called(function: &str, expected: &[usize], call: impl FnOnce()) -> Result<Slot> {
    CALLS.take();
    call();
    let passes_on = |passed: &Arguments| expected.iter().zip(passed).all(|(&want, &got)| want == NARROW || want == got);
    match CALLS.take()[..] {
        [(slot, passed)] if passes_on(&passed) => Ok(slot),
        _ => Err(format!("{function} does not call a backend as hexrock knows it").into()),
    }
}

/// An argument as the decoy's function sees it.
trait Argument {
    fn word(self) -> usize;
}

impl<T> Argument for *mut T {
    fn word(self) -> usize {
        self.addr()
    }
}

impl<T> Argument for *const T {
    fn word(self) -> usize {
        self.addr()
    }
}

impl Argument for usize {
    fn word(self) -> usize {
        self
    }
}

impl Argument for u8 {
    fn word(self) -> usize {
        NARROW
    }
}

/// Finds the slot, or index, of each pointer in ggml's registries, devices, backends, buffer types and buffers.
///
/// Each of ggml's public functions is given a decoy: a table whose every pointer is to a function that records its call and
/// returns `ANSWER`. The pointer that ggml calls, or returns, shows the slot.
///
/// # Safety
/// 1. The functions must be those of a ggml whose tensors have been probed.
pub(super) unsafe fn probe(functions: &Functions) -> Result<Slots> {
    /// The slot that a function of ggml's calls with its own arguments, after `$first` if that is given.
    macro_rules! slot {
        ($function:ident($($argument:expr),*) $(, after $first:expr)?) => {
            called(stringify!($function), &[$($first.word(),)? $($argument.word()),*], || {
                _ = (functions.$function)($($argument),*);
            })?
        };
    }
    /// The slot that a function of ggml's reads.
    macro_rules! field {
        ($function:ident($decoy:ident)) => {
            $decoy.field(stringify!($function), (functions.$function)($decoy.as_ptr()))?
        };
    }

    const ELEMENTS: usize = 64;
    const BYTES: usize = ELEMENTS * size_of::<f32>();
    // Room for `tensor`, `other` and the smallest graph.
    let context = Context::new(functions, 2, 1)?;
    let decoy = Decoy::new();
    // For whatever ggml writes by itself. No decoy touches it.
    let mut room = [0usize; WORDS];
    let room: *mut c_void = room.as_mut_ptr().cast();
    // ggml asserts that a buffer's base is not null, and that a tensor is allotted at least its own size. This answer passes
    // both.
    ANSWER.set(BYTES);
    let mut event = crate::event::table_of(decoy.as_ptr());
    let event: *mut RawEvent = (&raw mut event).cast();

    // SAFETY: obligation 1. ggml only reads a decoy's words and calls them. The buffer is ggml's own, and is freed last.
    unsafe {
        let tensor = context.tensor(Type::F32, &[ELEMENTS as i64]);
        let node = tensor.cast_const();
        let graph = context.graph();

        // One decoy stands for an object of each kind.
        let registry: *mut RawRegistry = decoy.as_ptr();
        let device: *mut RawDevice = decoy.as_ptr();
        let backend: *mut RawBackend = decoy.as_ptr();
        let buft: *mut RawBufferType = decoy.as_ptr();

        let registry = RegistrySlots {
            name: slot!(ggml_backend_reg_name(registry)),
            device_count: slot!(ggml_backend_reg_dev_count(registry)),
            // Any index would do. It only has to reach the decoy.
            device: slot!(ggml_backend_reg_dev_get(registry, 3usize)),
            find_function: slot!(ggml_backend_reg_get_proc_address(registry, FUNCTION_NAME.as_ptr())),
        };
        require(registry.name > RegistrySlots::API_VERSION, "the start of ggml_backend_reg")?;

        let free = room.cast::<usize>();
        let total = room.cast::<usize>().add(1);
        let device = DeviceSlots {
            name: slot!(ggml_backend_dev_name(device)),
            description: slot!(ggml_backend_dev_description(device)),
            memory: slot!(ggml_backend_dev_memory(device, free, total)),
            kind: slot!(ggml_backend_dev_type(device)),
            properties: slot!(ggml_backend_dev_get_props(device, room.cast::<Properties>())),
            open: slot!(ggml_backend_dev_init(device, FUNCTION_NAME.as_ptr())),
            buffer_type: slot!(ggml_backend_dev_buffer_type(device)),
            host_buffer_type: slot!(ggml_backend_dev_host_buffer_type(device)),
            supports_op: slot!(ggml_backend_dev_supports_op(device, node)),
            supports_buffer_type: slot!(ggml_backend_dev_supports_buft(device, buft)),
            offload_op: slot!(ggml_backend_dev_offload_op(device, node)),
            registry: field!(ggml_backend_dev_backend_reg(decoy)),
            new_event: slot!(ggml_backend_event_new(device)),
            free_event: slot!(ggml_backend_event_free(event), after device),
            await_event: slot!(ggml_backend_event_synchronize(event), after device),
        };

        // Unless the backend says that it has made the copy, ggml goes on to make it.
        let other = context.tensor(Type::F32, &[ELEMENTS as i64]).cast_const();
        ANSWER.set(true.into());
        let copy = slot!(ggml_backend_tensor_copy_async(backend, backend, node, other));
        ANSWER.set(BYTES);
        // ggml passes these two on in the opposite order, which `slot!` cannot express.
        let record = || (functions.ggml_backend_event_record)(event, backend);
        let backend = BackendSlots {
            guid: field!(ggml_backend_guid(decoy)),
            name: slot!(ggml_backend_name(backend)),
            free: slot!(ggml_backend_free(backend)),
            synchronize: slot!(ggml_backend_synchronize(backend)),
            compute: slot!(ggml_backend_graph_compute_async(backend, graph)),
            copy,
            record_event: called("ggml_backend_event_record", &[backend.word(), event.word()], record)?,
            follow_event: slot!(ggml_backend_event_wait(backend, event)),
            device: field!(ggml_backend_get_device(decoy)),
        };

        let buffer_type = BufferTypeSlots {
            name: slot!(ggml_backend_buft_name(buft)),
            alloc: slot!(ggml_backend_buft_alloc_buffer(buft, BYTES)),
            alignment: slot!(ggml_backend_buft_get_alignment(buft)),
            max_size: slot!(ggml_backend_buft_get_max_size(buft)),
            alloc_size: slot!(ggml_backend_buft_get_alloc_size(buft, node)),
            is_host: slot!(ggml_backend_buft_is_host(buft)),
            device: field!(ggml_backend_buft_get_device(decoy)),
        };

        // ggml allocates a buffer itself, and copies the table into it. The search for a field ends where it is found, and
        // so stays inside.
        let buffer = (functions.ggml_backend_buffer_init)(buft, Decoy::table(), room, BYTES);
        let stored = |value: Word| {
            let slot = (0..WORDS).find(|&slot| *word_of(buffer, slot) == value);
            slot.ok_or("ggml_backend_buffer_init does not keep its arguments")
        };
        (*tensor).buffer = buffer;
        (*tensor).data = room;
        // Any bytes within the tensor would do, whose offset and size can be told apart.
        let offset = 8usize;
        let size = 12usize;
        let buffer = BufferSlots {
            buffer_type: stored(buft.cast())?,
            context: stored(room.cast())?,
            base: slot!(ggml_backend_buffer_get_base(buffer)),
            init_tensor: slot!(ggml_backend_buffer_init_tensor(buffer, tensor)),
            fill_tensor: slot!(ggml_backend_tensor_memset(tensor, 1u8, offset, size), after buffer),
            set_tensor: slot!(ggml_backend_tensor_set(tensor, room.cast_const(), offset, size), after buffer),
            get_tensor: slot!(ggml_backend_tensor_get(node, room, offset, size), after buffer),
            clear: slot!(ggml_backend_buffer_clear(buffer, 1u8)),
            reset: slot!(ggml_backend_buffer_reset(buffer)),
            free: slot!(ggml_backend_buffer_free(buffer)),
        };
        Ok(Slots { registry, device, backend, buffer_type, buffer })
    }
}

/// Any text would do. It is a static so that it has one address.
static FUNCTION_NAME: &std::ffi::CStr = c"probe";
