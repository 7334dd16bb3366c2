//! HAP: mappings, power and time.

use super::{Call, Import, Outcome, Reply, returns, returns_code};
use crate::code;
use crate::memory::{PAGE, RegionKind};

const MAP_FAILED: u32 = u32::MAX;

// The types of a power request, which are in its first byte.
const POWER_HVX: u8 = 2;
const APPLICATION_CLASS: u8 = 3;
const CLOCKS_V2: u8 = 7;
const CLOCKS_V3: u8 = 12;
const POWER_HMX: u8 = 13;
const POWER_HMX_V2: u8 = 14;
/// Where its fields start, and how much of it is read.
const PAYLOAD: usize = 8;
const REQUEST_BYTES: u32 = 12;

pub(super) const IMPORTS: &[Import] = &[
    // The older call's length is signed.
    ("HAP_mmap", |c| if (c.r[1] as i32) < 0 { returns(MAP_FAILED) } else { map(c) }),
    ("HAP_mmap2", map),
    ("HAP_munmap", unmap),
    ("HAP_munmap2", unmap),
    ("HAP_power_set", power),
    ("HAP_perf_get_time_us", |c| Ok(Outcome::Return(c.who.now / c.machine.timing.clock_mhz))),
    ("HAP_perf_get_pcycles", |c| Ok(Outcome::Return(c.who.now))),
    // Every message is logged, whatever the mask.
    ("HAP_setFARFRuntimeLoggingParams", |_| returns(0)),
];

/// `HAP_mmap`. It maps a buffer that the host has registered, and returns the DSP's address of `offset` in it. The whole
/// buffer is mapped, once, and the calls are counted. The hint of an address, the protection and the flags are ignored.
fn map(call: &mut Call) -> Reply {
    let [_, len, _, _, fd, offset] = call.r;
    let size = call.process().attachments.get(&(fd as i32)).map(|attachment| attachment.block.len());
    if len == 0 || !offset.is_multiple_of(PAGE) || size.is_none_or(|size| offset as usize + len as usize > size) {
        call.machine.log(format!("HAP_mmap: the host has not mapped {len} bytes at offset {offset} of fd {fd}"));
        return returns(MAP_FAILED);
    }
    let Ok(base) = call.machine.map_shared(call.who.process, fd as i32) else { return returns(MAP_FAILED) };
    call.process().attachments.entry(fd as i32).and_modify(|attachment| attachment.uses += 1);
    returns(base + offset)
}

/// `HAP_munmap`. It undoes one `HAP_mmap` of the buffer that holds the address in `r0`. After the last the buffer is
/// unmapped, unless it is pinned, which means that the host's `fastrpc_mmap` mapped it.
fn unmap(call: &mut Call) -> Reply {
    let address = call.r[0];
    let process = call.process();
    let Some((RegionKind::Shared(fd), base)) =
        process.space.region(address, 1).map(|region| (region.kind, region.base))
    else {
        return returns_code(code::NO_SUCH_MAP);
    };
    let Some(attachment) = process.attachments.get_mut(&fd).filter(|attachment| attachment.uses > 0) else {
        return returns_code(code::NO_SUCH_MAP);
    };
    attachment.uses -= 1;
    if attachment.uses == 0 && !attachment.pinned {
        process.unmap(base);
    }
    returns(0)
}

/// `HAP_power_set`, whose request is at `r1` and starts with its type. Only HMX's power matters. Votes for clocks are
/// accepted and change nothing, as the simulator always runs at the highest clock.
fn power(call: &mut Call) -> Reply {
    let request = call.read(call.r[1], REQUEST_BYTES)?;
    let has_hmx = call.machine.config.hmx_units > 0;
    let soc = call.machine.config.chip.soc();
    match request[0] {
        // `r0` tells the clients apart, and may be any address but null.
        _ if call.r[0] == 0 => return returns_code(code::BAD_PARAMETER),
        POWER_HVX | APPLICATION_CLASS | CLOCKS_V2 | CLOCKS_V3 => {}
        POWER_HMX if has_hmx => call.process().hmx_powered = request[PAYLOAD] != 0,
        POWER_HMX_V2 if has_hmx && soc.hmx_clock_vote => {
            let sets_power = request[PAYLOAD] != 0;
            if sets_power {
                call.process().hmx_powered = request[PAYLOAD + 1] != 0;
            }
        }
        _ => return returns_code(code::UNSUPPORTED),
    }
    returns(0)
}
