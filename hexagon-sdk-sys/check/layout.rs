//! Writes the C probe that asserts our structs' layouts of the SDK's.

/// One of our types, and the SDK's type that it stands for.
struct Counterpart {
    ours: &'static str,
    theirs: &'static str,
    /// The C operator that must hold between their size and ours.
    relation: &'static str,
    /// The fields that they name differently, as `ours=theirs` with spaces between.
    renamed: &'static str,
}

impl Counterpart {
    const fn new(ours: &'static str, theirs: &'static str, relation: &'static str, renamed: &'static str) -> Self {
        Self { ours, theirs, relation, renamed }
    }

    /// The SDK's name for a field of ours.
    fn their_field<'a>(&self, field: &'a str) -> &'a str {
        let mut pairs = self.renamed.split(' ').filter_map(|pair| pair.split_once('='));
        pairs.find(|&(ours, _)| ours == field).map_or(field, |(_, theirs)| theirs)
    }
}

/// Some of ours are larger on purpose. A power payload may be smaller, as it lies in a zeroed request.
const COUNTERPARTS: &[Counterpart] = &[
    Counterpart::new("RemoteArg", "remote_arg", "==", ""),
    Counterpart::new("QueueBuffer", "struct dspqueue_buffer", "==", ""),
    Counterpart::new("ThreadParams", "struct remote_rpc_thread_params", "==", "priority=prio"),
    Counterpart::new("UnsignedModule", "struct remote_rpc_control_unsigned_module", "==", ""),
    Counterpart::new("ReserveSession", "struct remote_rpc_reserve_new_session", "==", ""),
    Counterpart::new("EffectiveDomain", "struct remote_rpc_effective_domain_id", "==", ""),
    Counterpart::new("GetUri", "struct remote_rpc_get_uri", "==", ""),
    Counterpart::new("Latency", "struct remote_rpc_control_latency", "==", "mode=enable latency_us=latency"),
    Counterpart::new("Capability", "struct remote_dsp_capability", "==", "attribute=attribute_ID value=capability"),
    Counterpart::new("ThreadAttr", "qurt_thread_attr_t", "<=", ""),
    Counterpart::new("ComputeResAttr", "compute_res_attr_t", "<=", ""),
    Counterpart::new("VtcmLayout", "compute_res_vtcm_page_t", "<=", ""),
    Counterpart::new("PowerRequest", "HAP_power_request_t", "<=", "payload=dcvs_v3"),
    Counterpart::new("DcvsV2", "HAP_power_dcvs_v2_payload", ">=", "set_corners=set_dcvs_params corners=dcvs_params"),
    Counterpart::new("DcvsV3", "HAP_power_dcvs_v3_payload", ">=", "core=core_params bus=bus_params"),
    Counterpart::new("HmxV2", "HAP_power_hmx_payload_v2", ">=", "corners=target_corner"),
];

/// Writes a *probe*: C source whose static assertions hold our structs' layouts against the SDK's. `layouts` has the
/// arguments of each `assert_layout!`, without spaces: `Type,size,field:offset,...`. The probe compiles only if the SDK's
/// offsets equal ours, and its sizes compare with ours as [`COUNTERPARTS`] says.
pub fn probe(layouts: &[String]) -> Result<String, String> {
    let mut probe = String::from("#include <stddef.h>\n");
    let mut assert = |test: String| probe += &format!("_Static_assert({test}, \"{test}\");\n");
    for layout in layouts {
        let mut parts = layout.split(',');
        let ours = parts.next().unwrap_or_default();
        let size = parts.next().unwrap_or_default();
        let counterpart = COUNTERPARTS.iter().find(|counterpart| counterpart.ours == ours);
        let counterpart = counterpart.ok_or(format!("{ours} has no counterpart in check/layout.rs"))?;
        let Counterpart { theirs, relation, .. } = counterpart;
        assert(format!("sizeof({theirs}) {relation} {size}"));
        for (field, offset) in parts.filter_map(|part| part.split_once(':')) {
            assert(format!("offsetof({theirs}, {}) == {offset}", counterpart.their_field(field)));
        }
    }
    Ok(probe)
}
