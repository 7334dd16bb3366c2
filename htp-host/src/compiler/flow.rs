//! The groups in their final order, with who makes and reads each value, and what keeps two groups out of one region.

use super::graph::{Graph, Home, Input, Value};
use super::group::{Group, Work};
use super::tokens::{Axes, token_bytes};
use crate::Device;
use crate::plan::{EARLY_ROWS, Rates};
use fastrpc_idl::matmul::Engine;
use smallvec::SmallVec;
use std::fmt;

/// The most groups in a region. It keeps the compiler's time in proportion to the graph.
pub(super) const LONGEST: usize = 20;
/// The most buffers that a region's homes may be in, out of those that a batch can name.
const MOST_BUFFERS: usize = 32;

/// A graph's groups in the order in which they run. From here on, a group is known by its index in that.
pub(super) struct Flow<'a> {
    pub graph: &'a Graph,
    pub groups: Vec<Stage>,
    /// Who makes and reads each value, by the value's index.
    pub values: Vec<Uses>,
}

/// A group, and what is known of it.
pub(super) struct Stage {
    pub group: Group,
    /// Where its tokens are, if it can be in a region.
    pub axes: Option<Axes>,
    /// For a product on HMX whose depth fits one pass, its engine, with `features::FINE` if all its weights are fine or else 0.
    pub hmx: Option<(Engine, u32)>,
    /// How far back a region that has it may start: if the region has one chunk, and if it has more.
    pub limits: [Limit; 2],
}

/// The first group that may share a region with another, and why no earlier one may.
#[derive(Clone, Copy)]
pub(super) struct Limit {
    pub first: usize,
    pub why: Boundary,
}

/// The groups that make and read a value. An input of the graph has no maker.
#[derive(Clone, Default)]
pub(super) struct Uses {
    pub maker: Option<usize>,
    /// Its readers, from the first on.
    pub readers: SmallVec<[Reader; 2]>,
}

/// A group that reads a value.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Reader {
    pub group: usize,
    /// Which of the group's inputs the value is.
    pub input: usize,
}

/// Why a region ends where it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Boundary {
    End,
    NotByTokens,
    OtherTokens,
    AllTokens,
    Overwrites,
    Longest,
    Vtcm,
    Slower,
}

impl fmt::Display for Boundary {
    /// Says why a region ends, for the printed form of a program. In these words, "this" is the region.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::End => "the graph ends",
            Self::NotByTokens => "the next op cannot be cut along tokens",
            Self::OtherTokens => "the next op has other tokens",
            Self::AllTokens => "the next op needs all tokens of what this writes",
            Self::Overwrites => "the next op writes over what this reads",
            Self::Longest => "no region is longer",
            Self::Vtcm => "the next op would not fit VTCM",
            Self::Slower => "the next op is quicker apart",
        })
    }
}

impl<'a> Flow<'a> {
    /// Takes the groups in their order, and notes who makes and reads each value. For each group it finds its `axes`, the
    /// dimensions that have its tokens; its engine on HMX; and its `limits`, how far back a region that has it may start. One
    /// limit is for a region of one chunk. The other is for several chunks, where no group may need all tokens of an earlier one.
    ///
    /// Without `has_regions`, none gets axes, and so none can be in a region.
    pub fn new(device: &Device, graph: &'a Graph, groups: Vec<Group>, has_regions: bool) -> Self {
        let mut flow =
            Self { graph, groups: Vec::with_capacity(groups.len()), values: vec![Uses::default(); graph.values.len()] };
        for (at, group) in groups.into_iter().enumerate() {
            for (number, input) in group.inputs.iter().enumerate() {
                flow.values[input.value.index()].readers.push(Reader { group: at, input: number });
            }
            for stored in &group.stored {
                flow.values[stored.value.index()].maker = Some(at);
            }

            // Only a group with work to do, on more than a few tokens, is worth a region.
            let has_work = has_regions && !group.plan.steps.is_empty() && group.results()[0].shape[1..] != [1, 1, 1];
            let axes = has_work.then(|| Axes::of(&group)).flatten().filter(|axes| axes.tokens > EARLY_ROWS);
            // A region's products on HMX have one pass. A deeper one can be there only as a `Member::Op`.
            let hmx = match &*group.work {
                Work::Products(products)
                    if group.plan.uses_hmx() && products.activations.shape[0] <= Rates::MAX_COLUMNS =>
                {
                    device.hmx_for(products)
                }
                _ => None,
            };
            let limit = Limit { first: at, why: Boundary::NotByTokens };
            flow.groups.push(Stage { group, axes, hmx, limits: [limit; 2] });
            flow.groups[at].limits = flow.limits_of(at).unwrap_or([limit; 2]);
        }
        flow
    }

    pub fn uses(&self, value: Value) -> &Uses {
        &self.values[value.index()]
    }

    /// Finds the earliest group that may share a region with the group `at`, and why no earlier one may: for a region of one
    /// chunk, and for one of several. Gives `None` if the group cannot be cut along tokens.
    fn limits_of(&self, at: usize) -> Option<[Limit; 2]> {
        let own = self.groups[at].axes.as_ref()?;
        // The first is for a region of one chunk, and the second for one of more.
        let mut limits = [None; 2];
        let mut buffers = SmallVec::<[_; MOST_BUFFERS]>::from_iter(self.homes(at).map(|home| home.buffer));
        // A region's fallback computes it again. So a group that writes over its own operand joins no region.
        if self.overwrites(at, at) {
            return Some([Limit { first: at + 1, why: Boundary::Overwrites }; 2]);
        }
        for earlier in (0..at).rev() {
            for home in self.homes(earlier) {
                if !buffers.contains(&home.buffer) {
                    buffers.push(home.buffer);
                }
            }
            // These reasons hold for any region.
            let for_both = match &self.groups[earlier].axes {
                None => Some(Boundary::NotByTokens),
                Some(axes) if axes.tokens != own.tokens || !self.reads_by_tokens(at, earlier) => {
                    Some(Boundary::OtherTokens)
                }
                _ if at - earlier >= LONGEST || buffers.len() > MOST_BUFFERS => Some(Boundary::Longest),
                _ => self.overwrites(at, earlier).then_some(Boundary::Overwrites),
            };
            // With several chunks, this group would also take the first before the earlier group has written the others.
            let for_chunks = for_both.or_else(|| self.meets_writes_of(at, earlier).then_some(Boundary::AllTokens));
            for (limit, why) in limits.iter_mut().zip([for_both, for_chunks]) {
                *limit = limit.or(why.map(|why| Limit { first: earlier + 1, why }));
            }
            if for_both.is_some() {
                break;
            }
        }
        // Where nothing was met, a region may start with the graph.
        Some(limits.map(|limit| limit.unwrap_or(Limit { first: 0, why: Boundary::End })))
    }

    /// The homes of all that a group reads and writes.
    fn homes(&self, at: usize) -> impl Iterator<Item = &Home> {
        let group = &self.groups[at].group;
        group.reads(self.graph).chain(group.writes(self.graph))
    }

    /// The results of a group that a region leaves in their homes, each with its home. A region finds other places for
    /// private ones.
    fn lasting_writes(&self, at: usize) -> impl Iterator<Item = (Value, &Home)> {
        let values = self.groups[at].group.stored.iter().map(|stored| stored.value);
        values.filter(|&value| !self.graph.is_private(value)).map(|value| (value, self.graph.home(value)))
    }

    /// Whether a region would have the group `writer` write where the group `reader` has read. Its fallback could then not
    /// compute it again.
    fn overwrites(&self, writer: usize, reader: usize) -> bool {
        let reads = || self.groups[reader].group.reads(self.graph);
        self.lasting_writes(writer).any(|(_, written)| reads().any(|read| read.overlaps(written)))
    }

    /// Whether the group `at` reads or writes the home of a result of the earlier group `writer` that is not private. It must
    /// then wait for all the writer's tokens, so the two cannot go through several chunks together.
    ///
    /// Reading that very value does not count if it is written token by token, as rows that ids scatter are not.
    fn meets_writes_of(&self, at: usize, writer: usize) -> bool {
        let Stage { group, .. } = &self.groups[at];
        let is_by_tokens = self.groups[writer].axes.as_ref().is_some_and(|axes| axes.results.is_some());
        self.lasting_writes(writer).any(|(value, written)| {
            let read = group.inputs.iter().filter(|input| !(input.value == value && is_by_tokens));
            let own = self.lasting_writes(at).map(|(_, home)| home);
            read.map(|input| self.graph.home(input.value)).chain(own).any(|home| home.overlaps(written))
        })
    }

    /// Whether each token of the group `at` reads only its own token of what the earlier group `maker` makes, if it reads
    /// any.
    fn reads_by_tokens(&self, at: usize, maker: usize) -> bool {
        let made = &self.groups[maker];
        // A result whose rows are scattered by ids has no tokens to compare. It is never private, so `meets_writes_of` looks at it.
        let Some(axis) = made.axes.as_ref().and_then(|axes| axes.results) else { return true };
        for (stored, result) in made.group.stored.iter().zip(made.group.results()) {
            let (stride, bytes) = token_bytes(result, axis);
            for reader in self.uses(stored.value).readers.iter().filter(|reader| reader.group == at) {
                // Both must step from token to token alike, and neither may reach into the next token.
                match self.token_read(at, reader.input) {
                    Some((read_stride, read_end)) if read_stride == stride && read_end.max(bytes) <= stride => {}
                    _ => return false,
                }
            }
        }
        true
    }

    /// Tells how a group reads an input, if that is token by token: the bytes from one token to the next, and where the
    /// first ends within the value.
    pub fn token_read(&self, at: usize, number: usize) -> Option<(usize, usize)> {
        let Stage { group, axes, .. } = &self.groups[at];
        let Input { skipped, .. } = group.inputs[number];
        let (stride, bytes) = token_bytes(&group.tensors()[number], axes.as_ref()?.inputs[number]?);
        Some((stride, skipped + bytes))
    }
}
