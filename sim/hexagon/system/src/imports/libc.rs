//! The heap, memory and string functions. Plain `malloc` and its relatives are absent, as on some devices.

use super::{Call, Import, Reply, address_of, bad_call, returns};
use crate::Hazard;
use crate::memory::Access;
use crate::process::{GARBAGE, HEAP_ALIGNMENT};
use crate::report::Fault;

/// An estimate of the cycles that it takes to enter and leave a routine.
const CALL_CYCLES: u64 = 10;

pub(super) const IMPORTS: &[Import] = &[
    ("__wrap_malloc", |c| allocate(c, c.r[0], HEAP_ALIGNMENT, GARBAGE)),
    ("__wrap_calloc", |c| allocate(c, c.r[0].saturating_mul(c.r[1]), HEAP_ALIGNMENT, 0)),
    ("__wrap_memalign", |c| if c.r[0].is_power_of_two() { allocate(c, c.r[1], c.r[0], GARBAGE) } else { returns(0) }),
    ("__wrap_realloc", reallocate),
    ("__wrap_free", |c| free(c, c.r[0]).and_then(|()| returns(0))),
    ("memcpy", |c| copy(c, c.r[0], c.r[1], c.r[2])),
    ("memmove", |c| copy(c, c.r[0], c.r[1], c.r[2])),
    ("memset", |c| fill(c, c.r[0], c.r[1] as u8, c.r[2])),
    ("memcmp", |c| {
        charge_bytes(c, c.r[2]);
        returns(c.read(c.r[0], c.r[2])?.cmp(&c.read(c.r[1], c.r[2])?) as u32)
    }),
    ("strlen", |c| returns(c.string(c.r[0], usize::MAX)?.len() as u32)),
    ("strcmp", |c| compare(c, usize::MAX)),
    ("strncmp", |c| compare(c, c.r[2] as usize)),
    ("strcpy", |c| {
        let len = c.string(c.r[1], usize::MAX)?.len();
        copy(c, c.r[0], c.r[1], len as u32 + 1)
    }),
    ("strncpy", |c| {
        let len = c.string(c.r[1], c.r[2] as usize)?.len() as u32;
        fill(c, c.r[0].wrapping_add(len), 0, c.r[2] - len)?;
        copy(c, c.r[0], c.r[1], len)
    }),
    ("abort", |c| {
        let last = c.machine.journal.log.back().map_or(String::new(), |line| format!(" (last log line: {line})"));
        Err(Fault::new(Hazard::Abort, format!("the program gave up{last}")))
    }),
    ("_Assert", |c| Err(Fault::new(Hazard::Abort, format!("assertion failed: {}", c.text(c.r[0])?)))),
    ("dlsym", |c| {
        let name = c.text(c.r[1])?;
        let imported = address_of(&name, c.machine.config.chip.soc());
        returns(imported.or_else(|| c.process().images.iter().find_map(|image| image.export(&name))).unwrap_or(0))
    }),
];

/// Charges for a routine that loops over so many bytes.
fn charge_bytes(call: &mut Call, len: u32) {
    call.charge(CALL_CYCLES + u64::from(len) / call.machine.timing.copy_bytes_per_cycle);
}

/// `malloc` and its relatives. It takes `len` bytes of the heap and fills them with `byte`, which is 0 only for `calloc`.
/// It returns their address, or null.
fn allocate(call: &mut Call, len: u32, align: u32, byte: u8) -> Reply {
    call.charge(call.machine.timing.system_call);
    match call.process().allocate(len, align, byte) {
        // `calloc` writes its zeros through the cache.
        Some(address) if byte == 0 => fill(call, address, 0, len),
        address => returns(address.unwrap_or(0)),
    }
}

fn free(call: &mut Call, address: u32) -> Result<(), Fault> {
    call.charge(call.machine.timing.system_call);
    if address != 0 && call.process().heap.free(address).is_none() {
        return bad_call(format!("{address:#010x} is not an allocation, or is already free"));
    }
    Ok(())
}

/// `realloc`, which always moves the allocation. If there is no room, it returns null and leaves the old one.
fn reallocate(call: &mut Call) -> Reply {
    let [old, len, ..] = call.r;
    let Some(new) = call.process().allocate(len, HEAP_ALIGNMENT, GARBAGE) else { return returns(0) };
    let kept = call.process().heap.len_at(old).unwrap_or(0).min(len);
    copy(call, new, old, kept)?;
    free(call, old)?;
    returns(new)
}

/// `memcpy` and `memmove`, with their modelled time and all checks of the accesses. It returns `to`.
fn copy(call: &mut Call, to: u32, from: u32, len: u32) -> Reply {
    charge_bytes(call, len);
    let source = call.memory(from, len, Access::WIDE_LOAD)?.as_ptr();
    let destination = call.memory(to, len, Access::WIDE_STORE)?.as_mut_ptr();
    // SAFETY: both are valid for `len` bytes, and the second check unmaps nothing.
    unsafe { destination.copy_from(source, len as usize) };
    returns(to)
}

fn fill(call: &mut Call, to: u32, byte: u8, len: u32) -> Reply {
    charge_bytes(call, len);
    call.memory(to, len, Access::WIDE_STORE)?.fill(byte);
    returns(to)
}

fn compare(call: &mut Call, most: usize) -> Reply {
    returns(call.string(call.r[0], most)?.cmp(&call.string(call.r[1], most)?) as u32)
}
