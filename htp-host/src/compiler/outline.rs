//! What is printed of a region.

use super::flow::{Boundary, Flow};
use super::graph::{Input, Value, list};
use super::map::Map;
use super::region::{Member, Region};
use super::tenants::Tenant;
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::matmul::Engine;
use std::fmt;
use std::ops::Range;

/// A summary of a region and its map, which a program keeps in order to print it.
#[derive(Clone, Debug)]
pub(super) struct Outline {
    tokens: usize,
    chunk: usize,
    members: Vec<Line>,
    /// What lies in VTCM, each with its vectors and the members during which it has them.
    tenants: Vec<(Label, Range<usize>, Range<usize>)>,
    ring: usize,
    end: Boundary,
}

/// What is printed of one member.
#[derive(Clone, Debug)]
struct Line {
    names: Vec<&'static str>,
    results: Vec<Value>,
    engine: Option<Engine>,
    slab: usize,
}

/// What is printed of one thing in VTCM.
#[derive(Clone, Copy, Debug)]
enum Label {
    Value { value: Value, is_loaded: bool, is_stored: bool },
    Reloaded(Value),
    Packed(Input),
    Slab,
}

impl Outline {
    /// Collects what is printed of a region: a line for each member, and what lies in VTCM from the bottom up. `end` is why
    /// the region has no further group.
    pub fn new(flow: &Flow, region: &Region, map: &Map, end: Boundary) -> Self {
        let line = |(at, &member): (usize, &Member)| {
            let (groups, engine) = match member {
                Member::Op { group } => (vec![group], None),
                Member::Product { group, packed, second } => {
                    let packed = &region.packed_rows[packed];
                    // A norm that is applied during packing is named only with the member that packs its rows.
                    let norm = packed.norm.filter(|_| packed.users.start == at).map(|norm| norm.group);
                    (norm.into_iter().chain([group]).chain(second).collect(), Some(packed.engine))
                }
            };
            let names = groups.iter().map(|&group| flow.groups[group].group.work.name()).collect();
            let results = flow.groups[member.last_group()].group.stored.iter().map(|stored| stored.value).collect();
            Line { names, results, engine, slab: map.slabs[at] }
        };
        let label = |tenant: Tenant| match tenant {
            Tenant::Value(number) => {
                let info = &region.values[number];
                let is_stored = map.is_stored(region, number);
                Label::Value { value: info.value, is_loaded: info.maker.is_none(), is_stored }
            }
            Tenant::Reloaded(number) => Label::Reloaded(region.values[number].value),
            Tenant::Packed(packed) => Label::Packed(region.packed_rows[packed].source),
            Tenant::NormWeight(packed) => {
                let weight = region.packed_rows[packed].norm.expect("it has a weight").weight;
                Label::Value { value: weight.value, is_loaded: true, is_stored: false }
            }
        };
        let mut tenants = Vec::new();
        for placed in &map.tenants {
            tenants.push((label(placed.tenant), placed.vectors.clone(), placed.members.clone()));
        }
        // A slab is no tenant of the map: it lies just above the tenants that are live while its member runs.
        for (at, (&slab, &start)) in map.slabs.iter().zip(&map.first_free).enumerate() {
            if slab > 0 {
                tenants.push((Label::Slab, start..start + map.slab_vectors(flow, region, at, slab), at..at + 1));
            }
        }
        tenants.sort_by_key(|(_, vectors, members)| (vectors.start, members.start));
        let members = region.members.iter().enumerate().map(line).collect();
        Self { tokens: region.tokens, chunk: map.choice.chunk, members, tenants, ring: map.ring, end }
    }
}

fn kibibytes(vectors: usize) -> usize {
    (vectors * VECTOR_BYTES).div_ceil(1 << 10)
}

/// It goes on from the line that names the region's nodes.
impl fmt::Display for Outline {
    /// Prints a region's tokens and why it ends, a line for each member, and then what lies where in VTCM during which
    /// members. The text calls a member a step.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "a region of {} tokens, {} at a time; {}", self.tokens, self.chunk, self.end)?;
        for (at, Line { names, results, engine, slab }) in self.members.iter().enumerate() {
            write!(f, "  step {at}: {} = {}", list(results), names.join(" + "))?;
            match engine {
                Some(Engine::HmxInteger) => write!(f, " on HMX in integers")?,
                Some(Engine::HmxBytes) => write!(f, " on HMX in bytes")?,
                Some(_) => write!(f, " on HMX in fp16")?,
                None => {}
            }
            if *slab > 0 { writeln!(f, ", by slabs of {slab} columns") } else { writeln!(f) }?;
        }
        for (label, vectors, members) in &self.tenants {
            write!(
                f,
                "  {:>5} to {:>5} KiB, steps {} to {}: ",
                kibibytes(vectors.start),
                kibibytes(vectors.end),
                members.start,
                members.end - 1
            )?;
            match label {
                Label::Value { value, is_loaded: true, .. } => writeln!(f, "{value}, loaded"),
                Label::Value { value, is_stored: true, .. } => writeln!(f, "{value}, stored"),
                Label::Value { value, .. } => writeln!(f, "{value}"),
                Label::Reloaded(value) => writeln!(f, "{value}, loaded again"),
                Label::Packed(input) => writeln!(f, "{input}, packed"),
                Label::Slab => writeln!(f, "a slab"),
            }?;
        }
        if self.ring > 0 { writeln!(f, "  the last {} KiB: weights", kibibytes(self.ring)) } else { Ok(()) }
    }
}
