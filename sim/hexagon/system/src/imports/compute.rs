//! The compute resource manager, which shares out VTCM and HMX.

use super::{Call, Import, Outcome, Reply, bad_call, returns, returns_code};
use crate::machine::Machine;
use crate::memory::{PAGE, VTCM_BASE};
use crate::process::GARBAGE;
use crate::report::Fault;
use crate::thread::Wait;
use crate::{Hazard, code};

/// The words of the attribute block, whose layout is the manager's own business.
#[derive(Clone, Copy)]
enum Field {
    Magic,
    Cached,
    Hmx,
    Size,
    LeastSize,
    Callback,
    Context,
    GrantedAddress,
    GrantedSize,
}

const FIELDS: usize = Field::GrantedSize as usize + 1;
const MAGIC: u32 = u32::from_le_bytes(*b"attr");

/// A reservation of VTCM, HMX or both.
pub(crate) struct Resource {
    pub process: usize,
    pub offset: u32,
    pub size: u32,
    /// Whether the session may use it now.
    pub held: bool,
    id: u32,
    npu: usize,
    /// Whether it is in *cache mode*, in which it keeps its address while it is released and acquired again.
    cached: bool,
    hmx: bool,
    /// That of its holder. Only a more urgent thread has it asked to release.
    priority: u32,
    /// The function that asks the holder to release it, or 0.
    callback: u32,
    context: u32,
    /// Whether the callback has been called since it was last acquired.
    asked: bool,
}

impl Resource {
    fn overlaps(&self, offset: u32, size: u32) -> bool {
        size > 0 && self.offset < offset + size && offset < self.offset + self.size
    }
}

pub(super) const IMPORTS: &[Import] = &[
    ("compute_resource_query_VTCM", query),
    ("compute_resource_attr_init", |c| {
        c.write(c.r[0], &[0; 4 * FIELDS])?;
        c.set_word(c.r[0], MAGIC).and_then(|()| returns(0))
    }),
    ("compute_resource_attr_set_serialize", |c| set(c, &[])),
    ("compute_resource_attr_set_cache_mode", |c| set(c, &[(Field::Cached, c.r[1] & 0xFF)])),
    ("compute_resource_attr_set_hmx_param", |c| set(c, &[(Field::Hmx, c.r[1] & 0xFF)])),
    ("compute_resource_attr_set_vtcm_param_v2", |c| set(c, &[(Field::Size, c.r[1]), (Field::LeastSize, c.r[3])])),
    ("compute_resource_attr_set_release_callback", |c| set(c, &[(Field::Callback, c.r[1]), (Field::Context, c.r[2])])),
    ("compute_resource_attr_get_vtcm_ptr_v2", |c| {
        let address = get(c, Field::GrantedAddress)?;
        let size = get(c, Field::GrantedSize)?;
        c.set_word(c.r[1], address)?;
        c.set_word(c.r[2], size)?;
        returns_code(if size == 0 { code::FAILED } else { 0 })
    }),
    ("compute_resource_acquire", acquire),
    ("compute_resource_acquire_cached", |c| with_resource(c, acquire_cached)),
    ("compute_resource_update_priority", |c| {
        with_resource(c, |c, index| {
            c.machine.resources[index].priority = c.r[1] & 0xFFFF;
            c.machine.resources_changed(c.who.now);
            returns(0)
        })
    }),
    ("compute_resource_release_cached", |c| with_resource(c, |c, index| release(c, index, false))),
    ("compute_resource_release", |c| with_resource(c, |c, index| release(c, index, true))),
    ("compute_resource_hmx_lock", |c| with_resource(c, lock_hmx)),
    ("compute_resource_hmx_unlock", |c| with_resource(c, unlock_hmx)),
];

impl Machine {
    /// Lets the threads that wait for VTCM or HMX try again.
    pub fn resources_changed(&mut self, time: u64) {
        self.wake_all(time, |thread| thread.waits_for() == Some(Wait::Resource));
    }
}

/// Reads a field of the attributes at `r0`.
fn get(call: &mut Call, field: Field) -> Result<u32, Fault> {
    if call.word(call.r[0])? != MAGIC {
        return bad_call(format!("the attributes at {:#010x} were not initialised", call.r[0]));
    }
    call.word(call.r[0].wrapping_add(4 * field as u32))
}

fn set(call: &mut Call, fields: &[(Field, u32)]) -> Reply {
    get(call, Field::Magic)?;
    for &(field, value) in fields {
        call.set_word(call.r[0].wrapping_add(4 * field as u32), value)?;
    }
    returns(0)
}

/// Calls `action` with the index of the reservation whose id is in `r0`.
fn with_resource(call: &mut Call, action: impl FnOnce(&mut Call, usize) -> Reply) -> Reply {
    let found = call.machine.resources.iter().find(|(_, r)| r.id == call.r[0] && r.process == call.who.process);
    match found.map(|(index, _)| index) {
        Some(index) => action(call, index),
        None => returns_code(code::BAD_PARAMETER),
    }
}

/// `compute_resource_query_VTCM`. It stores the size and layout of all VTCM through the pointers in `r1` and `r2`, and
/// those of what is free through `r3` and `r4`. Any of them may be null.
fn query(call: &mut Call) -> Reply {
    let npu = call.process().npu;
    let total = call.machine.config.vtcm_bytes;
    let held: u32 = call.machine.resources.iter().filter(|(_, r)| r.npu == npu && r.held).map(|(_, r)| r.size).sum();
    for (size_out, layout_out, size) in [(call.r[1], call.r[2], total), (call.r[3], call.r[4], total - held)] {
        call.set_optional(size_out, size)?;
        // No layout is public. Its first word is taken to be the size of the largest block.
        call.set_optional(layout_out, size)?;
    }
    returns(0)
}

/// The lowest offset at which `size` bytes overlap none of the chosen reservations.
fn place(call: &Call, size: u32, chosen: impl Fn(&Resource) -> bool) -> Option<u32> {
    let npu = call.machine.processes[call.who.process].npu;
    let others = || call.machine.resources.iter().map(|(_, r)| r).filter(|r| r.npu == npu && chosen(r));
    let fits = |&offset: &u32| offset + size <= call.machine.config.vtcm_bytes;
    let starts = others().map(|other| other.offset + other.size).chain([0]).filter(fits);
    starts.filter(|&offset| !others().any(|other| other.overlaps(offset, size))).min()
}

/// Asks for `size` bytes of VTCM at `offset`: each reservation that holds some of them gets its release callback called,
/// once, if the calling thread is more urgent than its holder. A lower priority number is more urgent.
fn ask_for(call: &mut Call, offset: u32, size: u32) {
    let npu = call.process().npu;
    let priority = call.thread().priority;
    let mut asked = Vec::new();
    for (_, other) in &mut call.machine.resources {
        let in_the_way = other.npu == npu && other.held && other.overlaps(offset, size);
        if in_the_way && other.callback != 0 && priority < other.priority && !other.asked {
            other.asked = true;
            asked.push((other.process, other.callback, [other.id, other.context]));
        }
    }
    for (process, function, arguments) in asked {
        call.machine.call_back(process, None, function, &arguments, call.who.now);
    }
}

/// Lets the calling thread use reservation `index` of VTCM or HMX. Its VTCM is filled with garbage, so that no program
/// relies on what it held before.
fn grant(call: &mut Call, index: usize) {
    let priority = call.thread().priority;
    let resource = &mut call.machine.resources[index];
    resource.held = true;
    resource.asked = false;
    resource.priority = priority;
    call.machine.npus[resource.npu].vtcm.bytes()[resource.offset as usize..][..resource.size as usize].fill(GARBAGE);
}

/// `compute_resource_acquire`. It reserves VTCM, HMX or both as the attributes at `r0` ask, within the timeout in `r1`, and
/// returns the id, or 0 if it fails. A reservation in cache mode keeps its address while it is released and acquired again,
/// and is not held yet. `place` finds an offset that avoids the reservations that its closure chooses.
fn acquire(call: &mut Call) -> Reply {
    let cached = get(call, Field::Cached)? != 0;
    let hmx = get(call, Field::Hmx)? != 0;
    let wanted = get(call, Field::Size)?;
    let least = get(call, Field::LeastSize)?;
    let callback = get(call, Field::Callback)?;
    let context = get(call, Field::Context)?;
    let total = call.machine.config.vtcm_bytes;
    let process = call.who.process;

    // Refuse at once what the chip could never grant.
    let needed = if least == 0 { wanted } else { least.min(wanted) };
    if needed > total || (hmx && call.machine.config.hmx_units == 0) {
        call.machine
            .log(format!("cannot grant {wanted} of {total} bytes of VTCM{}", if hmx { " and HMX" } else { "" }));
        return returns(0);
    }

    // Find it a place, or else ask the holders to leave, and wait.
    let size = wanted.min(total).next_multiple_of(PAGE);
    // In cache mode only the address is fixed now, and it may be another session's too.
    let shared = || place(call, size, |other| other.process == process).or(Some(0)).filter(|_| cached);
    let Some(offset) = place(call, size, |other| other.held || cached).or_else(shared) else {
        ask_for(call, 0, total);
        return if call.timed_out(call.r[1].into()) { returns(0) } else { Ok(Outcome::Block(Wait::Resource)) };
    };

    let id = call.machine.new_id();
    let npu = call.process().npu;
    let resource = Resource {
        process,
        offset,
        size,
        held: false,
        id,
        npu,
        cached,
        hmx,
        priority: 0,
        callback,
        context,
        asked: false,
    };
    let index = call.machine.resources.insert(resource);
    if !cached {
        grant(call, index);
    }
    set(call, &[(Field::GrantedAddress, if size == 0 { 0 } else { VTCM_BASE + offset }), (Field::GrantedSize, size)])?;
    returns(id)
}

/// `compute_resource_acquire_cached`. It takes hold of a reservation in cache mode, which has kept its address in VTCM. If
/// others hold some of that, they are asked to release it, and the thread waits for up to the microseconds in `r1`.
fn acquire_cached(call: &mut Call, index: usize) -> Reply {
    let Resource { offset, size, npu, cached, held, .. } = call.machine.resources[index];
    if !cached || held {
        return returns_code(if cached { code::ALREADY } else { code::BAD_PARAMETER });
    }
    if !call.machine.resources.iter().any(|(_, other)| other.npu == npu && other.held && other.overlaps(offset, size)) {
        grant(call, index);
        return returns(0);
    }
    ask_for(call, offset, size);
    if call.timed_out(call.r[1].into()) { returns_code(code::EXPIRED) } else { Ok(Outcome::Block(Wait::Resource)) }
}

/// Gives up holding a reservation of VTCM or HMX, which DMA and HMX must be done with. Unless that is `for_good`, it must
/// be in cache mode, in which it keeps its address for the next time.
fn release(call: &mut Call, index: usize, for_good: bool) -> Reply {
    let Resource { offset, size, cached, held, .. } = call.machine.resources[index];
    if !(for_good || cached && held) {
        return returns_code(code::BAD_PARAMETER);
    }
    if held && size > 0 {
        call.machine.check_vtcm_unused(call.who, VTCM_BASE + offset, size)?;
    }
    call.machine.resources[index].held = false;
    if for_good {
        call.machine.resources.remove(index);
    }
    call.machine.resources_changed(call.who.now);
    returns(0)
}

/// `compute_resource_hmx_lock`. It gives the calling thread the use of HMX, under reservation `index`, and blocks while
/// another thread has it.
fn lock_hmx(call: &mut Call, index: usize) -> Reply {
    let Resource { npu, hmx, held, .. } = call.machine.resources[index];
    if !(hmx && held) {
        call.machine.log("the HMX lock is refused: that resource is not held, or has no HMX".into());
        return returns_code(code::BAD_PARAMETER);
    }
    if !call.process().hmx_powered {
        return Err(Fault::new(Hazard::HmxUse, "HMX is locked while it has no power, which resets the DSP"));
    }
    match call.machine.npus[npu].hmx.owner {
        None => call.machine.npus[npu].hmx.lock(call.who.thread),
        Some(owner) if owner == call.who.thread => return returns_code(code::ALREADY),
        Some(_) => return Ok(Outcome::Block(Wait::Resource)),
    }
    returns(0)
}

/// `compute_resource_hmx_unlock`. It waits for the calling thread's HMX work to end, and lets other threads have the lock.
fn unlock_hmx(call: &mut Call, index: usize) -> Reply {
    if call.machine.npus[call.machine.resources[index].npu].hmx.owner != Some(call.who.thread) {
        return returns_code(code::BAD_PARAMETER);
    }
    let cycles = call.machine.sync_hmx(call.who)?;
    call.charge(cycles);
    call.machine.drop_hmx(call.who.thread, call.who.now);
    returns(0)
}
