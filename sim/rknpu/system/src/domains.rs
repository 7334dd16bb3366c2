//! The vendor driver's IOMMU domains. One is live for all cores, and a count of its users guards each switch.
//!
//! An aborted job gives a reference back whether it holds one or not, and does so before the NPU has stopped.

use crate::Errno;
use crate::cost;
use crate::state::State;
use crate::user::EINVAL;

const DOMAINS: u32 = 16;

#[derive(Default)]
pub struct Domains {
    pub live: u32,
    /// References given back that were never taken. The driver switches only at a count of 0, which it never sees again.
    pub excess_releases: u32,
    /// Aborted jobs whose cores have not been reset yet.
    pub aborting: u32,
    /// Whether the domain was switched under running cores. Every switch and allocation fails from then on.
    pub mismatched: bool,
}

/// Makes an IOMMU domain of the vendor's driver the live one, as each request about its buffers or jobs does. Two faults of
/// that driver are simulated. Once an aborted job has released a reference too many, every switch times out. A switch while
/// a job is being aborted succeeds, but makes all later ones fail.
pub fn enter(state: &mut State, domain: u32) -> Result<(), Errno> {
    if domain == state.domains.live {
        return Ok(());
    }
    if state.domains.excess_releases > 0 {
        state.stats.seconds += cost::VENDOR_SWITCH_WAIT;
        state.complain(format!("the switch to domain {domain} timed out: an aborted job has upset the count of users"));
        return Err(EINVAL);
    }
    if domain >= DOMAINS || state.domains.mismatched {
        return Err(EINVAL);
    }
    if state.domains.aborting > 0 {
        state.domains.mismatched = true;
        state.complain(format!("domain {domain} became live under an aborted job; only a reboot mends that"));
    }
    state.domains.live = domain;
    state.stats.domain_switches += 1;
    Ok(())
}
