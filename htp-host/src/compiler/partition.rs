//! Cuts the groups into regions, and chooses each one's chunks, for the least cost in all.

use super::cost;
use super::flow::{Boundary, Flow, LONGEST, Reader};
use super::map::{Choice, Map};
use super::region::Region;
use super::tenants::{self, Loading};
use crate::{Device, Plan};
use fastrpc_idl::matmul::HMX_TILE_ROWS;
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::Arc;

/// The most tokens of a chunk that are tried, in turn. The tokens are spread evenly over as many chunks as that makes.
const CHUNKS: [usize; 9] = [1024, 768, 512, 384, 256, 192, 128, 64, 32];
/// How many sizes that fit are priced. Smaller chunks than the first few only read the weights more often.
const CHUNKS_TRIED: usize = 3;
/// The most chunks of a region. Its steps are written out for each, and so is the fallback.
const MOST_CHUNKS: usize = 64;
/// The bytes of the largest private result in a region. Those that leave it are kept beside their homes, so large ones
/// would double a graph's memory.
const LARGEST_RESULT: usize = 64 << 20;

/// Some groups that run together. Without a choice it is one group, on its own.
pub(super) struct Piece {
    pub groups: Range<usize>,
    pub choice: Option<Choice>,
    /// Why the next group is not in it.
    pub end: Boundary,
}

/// The best choice for a run of groups with its cycles: if it must be one chunk, and if it may be more.
type Offers = [Option<(Choice, f32)>; 2];

/// What the cost of a region takes from one of its groups. Other groups count by their distance, so that the same
/// group in another layer is alike.
#[derive(PartialEq, Eq, Hash)]
struct Likeness {
    plan: *const Plan,
    numbers: Vec<usize>,
}

/// Remembers the offers for each run of like groups, as the layers of a model repeat them.
#[derive(Default)]
struct Runs {
    /// A run's number, by that of the run without its last group, and the number of that group's likeness.
    numbers: FxHashMap<(usize, usize), usize>,
    /// The offers of each run, by its number.
    offers: Vec<Offers>,
}

/// Cuts the groups into the runs that cost the fewest cycles in all, and gives those in order. Each is a region with its
/// `choice` of chunk, or one group on its own.
///
/// This is dynamic programming: it works back from the last group, so that the best way on from each later one is known.
pub(super) fn run(device: &Device, flow: &Flow) -> Vec<Piece> {
    let count = flow.groups.len();
    // Groups that cost the same, as in repeated layers, have one *likeness*. `runs` remembers the price of each run of those.
    let likenesses = number_likenesses(flow);
    let mut runs = Runs::default();

    // For each start, the least cycles from there on, and the piece that it begins with.
    let mut best =
        Vec::from_iter((0..=count).map(|at| (0.0, Piece { groups: at..at, choice: None, end: Boundary::End })));
    for start in (0..count).rev() {
        let alone = Piece { groups: start..start + 1, choice: None, end: Boundary::NotByTokens };
        best[start] = (f64::from(cost::alone(device, flow, start)) + best[start + 1].0, alone);

        // Try each run of groups from `start` on, one group longer each time. A region has at most `LONGEST` groups, and the
        // one after those, which its `limits` always bar, is looked at only to note why it ends. A group with no `axes` cannot
        // be cut along tokens.
        let mut run = Runs::EMPTY;
        // Whether the run may have several chunks. If no choice fits it, `cut_limit` is the reason that is printed.
        let mut may_be_cut = true;
        let mut cut_limit = Boundary::Vtcm;
        for last in start..count.min(start + LONGEST + 1) {
            let stage = &flow.groups[last];
            // The first group that may share a region with `last`, if the region has one chunk and if it has more.
            let [whole, in_chunks] = stage.limits;
            let is_barred = stage.axes.is_none() || start < whole.first || is_too_large(flow, last);
            if may_be_cut && start < in_chunks.first {
                may_be_cut = false;
                cut_limit = in_chunks.why;
            }
            // This is `None` if no longer run can do either, and `Some(None)` if just this one has no choice that fits.
            let offer = (!is_barred).then(|| {
                let offers;
                (run, offers) = runs.extend(run, likenesses[last], || offers_for(device, flow, start..last + 1));
                // The first offer is for one chunk, and the second for any number.
                offers[usize::from(may_be_cut)]
            });

            // If the best piece so far ends just before `last`, note why it does not take that in.
            if best[start].1.groups.end == last {
                best[start].1.end = match offer {
                    None if stage.axes.is_none() || flow.groups[start].axes.is_none() => Boundary::NotByTokens,
                    None if start < whole.first => whole.why,
                    None => Boundary::Vtcm,
                    Some(None) => cut_limit,
                    Some(Some(_)) => Boundary::Slower,
                };
            }

            // One group is never a region.
            let Some(offer) = offer else { break };
            if let Some((choice, cycles)) = offer.filter(|_| last > start) {
                let total = f64::from(cycles) + best[last + 1].0;
                if total < best[start].0 {
                    best[start] = (total, Piece { groups: start..last + 1, choice: Some(choice), end: Boundary::End });
                }
            }
        }
    }

    // Follow the best pieces from the first group on.
    let mut pieces = Vec::<Piece>::new();
    for (at, (_, piece)) in best.into_iter().enumerate().take(count) {
        if pieces.last().is_none_or(|last| last.groups.end == at) {
            pieces.push(piece);
        }
    }
    pieces
}

impl Runs {
    /// The number of the run that has no groups.
    const EMPTY: usize = usize::MAX;

    /// Gives the number and the offers of a run with one more group. It calls `offers` only if that run is new.
    fn extend(&mut self, run: usize, likeness: usize, offers: impl FnOnce() -> Offers) -> (usize, Offers) {
        let number = *self.numbers.entry((run, likeness)).or_insert_with(|| {
            self.offers.push(offers());
            self.offers.len() - 1
        });
        (number, self.offers[number])
    }
}

/// Whether a group has a private result of more than [`LARGEST_RESULT`].
fn is_too_large(flow: &Flow, at: usize) -> bool {
    let group = &flow.groups[at].group;
    let mut results = group.stored.iter().zip(group.results());
    results.any(|(stored, result)| flow.graph.is_private(stored.value) && result.extent() > LARGEST_RESULT)
}

/// Gives each group a number, which is the same for groups that add the same to a region's cost, such as one op in each
/// layer. A run of such numbers is then priced only once. That of a group which can be in no region is never used.
fn number_likenesses(flow: &Flow) -> Vec<usize> {
    let mut known = FxHashMap::default();
    let mut numbers = vec![0; flow.groups.len()];
    for (at, stage) in flow.groups.iter().enumerate() {
        if stage.axes.is_some() {
            let next = known.len();
            numbers[at] = *known.entry(likeness(flow, at)).or_insert(next);
        }
    }
    numbers
}

/// Describes a group by its plan, and by how far away the makers and the readers of its values are. That is the key under
/// which the same group of another layer shares its price. It leaves out which homes overlap, though that can keep a value out of
/// VTCM. So a shared price may be off, but each region that is chosen gets a map of its own.
fn likeness(flow: &Flow, at: usize) -> Likeness {
    let group = &flow.groups[at].group;
    // Any group that is too far away to share a region is as good as none.
    let distance =
        |other: Option<usize>| other.map(|other| other.abs_diff(at)).filter(|&far| far < LONGEST).unwrap_or(LONGEST);
    let mut numbers = Vec::new();

    // For each input: the bytes of its value that are `skipped` before it, who makes it, and who has read it last.
    for (number, input) in group.inputs.iter().enumerate() {
        let uses = flow.uses(input.value);
        let own = Reader { group: at, input: number };
        let before = uses.readers[..uses.readers.partition_point(|&reader| reader < own)].last();
        let before = before.filter(|reader| at - reader.group < LONGEST);
        numbers.extend([input.skipped, distance(uses.maker), distance(before.map(|reader| reader.group))]);
        numbers.push(before.map_or(0, |reader| reader.input));
    }
    // For each result: whether it is private, who reads it last, and how many do.
    for value in group.stored.iter().map(|stored| stored.value) {
        let last = flow.uses(value).readers.last().map(|reader| reader.group);
        numbers.extend([flow.graph.is_private(value).into(), distance(last), flow.uses(value).readers.len()]);
    }
    Likeness { plan: Arc::as_ptr(&group.plan), numbers }
}

/// Prices a run of groups as a region, for each size of chunk and way of loading that is worth a try.
/// It gives the best with all tokens in one chunk, and the best of all. A single group is no region, and has neither.
fn offers_for(device: &Device, flow: &Flow, groups: Range<usize>) -> Offers {
    if groups.len() == 1 {
        return [None; 2];
    }
    let region = Region::new(flow, groups);

    // The sizes of chunk, from the largest down. Each spreads the tokens evenly over the chunks, in whole tiles.
    let mut sizes = Vec::from_iter(CHUNKS.map(|most| {
        let even = region.tokens.div_ceil(region.tokens.div_ceil(most));
        even.next_multiple_of(HMX_TILE_ROWS).min(region.tokens)
    }));
    sizes.dedup();

    // For each size, compare loading inputs into VTCM with loading none. `Thrifty` loads all that pays. If that does not fit,
    // `Late` keeps fewer inputs, and for less time.
    let has_late_loads = tenants::has_late_loads(flow, &region);
    let best_for = |chunk: usize| {
        let price = |loading: Loading| {
            let choice = Choice { chunk, loading };
            Some((choice, cost::region(device, flow, &region, &Map::new(device, flow, &region, choice)?)))
        };
        let loaded = price(Loading::Thrifty).or_else(|| has_late_loads.then(|| price(Loading::Late)).flatten());
        [loaded, price(Loading::None)].into_iter().flatten().min_by(|a, b| a.1.total_cmp(&b.1))
    };
    let sizes = sizes.into_iter().filter(|&chunk| region.tokens.div_ceil(chunk) <= MOST_CHUNKS);
    // Only the first few sizes that fit are priced. Smaller chunks would just read the weights more often.
    let offers = Vec::from_iter(sizes.filter_map(best_for).take(CHUNKS_TRIED));
    let whole = offers.iter().copied().find(|(choice, _)| choice.chunk == region.tokens);
    [whole, offers.into_iter().min_by(|a, b| a.1.total_cmp(&b.1))]
}
