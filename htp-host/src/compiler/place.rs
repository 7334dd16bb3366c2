//! Gives places to things that are each needed for a time.

use smallvec::{SmallVec, smallvec};
use std::ops::Range;

/// A list with an entry for each value or member of a region. Thousands of maps are tried, so it seldom allocates.
pub(super) type Many<T> = SmallVec<[T; 32]>;

/// Something that takes so much room while it is live.
#[derive(Clone, Debug)]
pub(super) struct Lifetime {
    pub size: usize,
    /// The times at which it is needed, counted in members, groups or steps.
    pub live: Range<usize>,
}

/// Which items lie lowest.
#[derive(Clone, Copy)]
pub(super) enum Order {
    /// Those that live longest, which leaves the room above the living in one piece.
    Longest,
    /// Those that start first, which leaves the most room at the beginning.
    Earliest,
}

/// Gives each item a start in one stretch of memory, such that no two overlap while both are live. `order` says which lie
/// lowest. Every start is a sum of sizes, and so is aligned as those are.
///
/// Those up to a `small` size lie below all others, lest one be left above a large hole.
pub(super) fn lowest_first(items: &[Lifetime], small: usize, order: Order) -> Many<usize> {
    // The least rank is placed first, and so lies lowest.
    let rank = |item: &Lifetime| match order {
        Order::Longest => usize::MAX - item.live.len(),
        Order::Earliest => item.live.start,
    };
    let mut order = Many::from_iter(0..items.len());
    order.sort_unstable_by_key(|&index| (items[index].size > small, rank(&items[index]), index));
    let mut starts: Many<_> = smallvec![0; items.len()];
    // The items that have a place, in the order of their starts.
    let mut placed = Many::<usize>::new();
    for index in order {
        let Lifetime { size, live } = &items[index];
        // Take the lowest gap that is large enough, among those that live at the same time.
        let rivals =
            placed.iter().filter(|&&other| items[other].live.start < live.end && live.start < items[other].live.end);
        let mut start = 0;
        for &other in rivals {
            if starts[other] >= start + size {
                break;
            }
            start = start.max(starts[other] + items[other].size);
        }
        starts[index] = start;
        placed.insert(placed.partition_point(|&other| starts[other] <= start), index);
    }
    starts
}

/// Gives each item the lowest start at which it overlaps no earlier one that is still needed. The items must come in the
/// order in which they become live. Unlike [`lowest_first`], it takes time for each only in proportion to those that
/// live at once.
pub(super) fn in_order(items: &[Lifetime]) -> Vec<usize> {
    // The items that are still needed, each with its start, in the order of those.
    let mut living = Vec::<(usize, &Lifetime)>::new();
    let mut starts = Vec::new();
    for item in items {
        let Lifetime { size, live } = item;
        living.retain(|(_, other)| other.live.end > live.start);
        // Pass the living from the lowest up, until there is a gap that is large enough.
        let mut start = 0;
        let mut before = 0;
        while living.get(before).is_some_and(|&(at, _)| at < start + size) {
            start = living[before].0 + living[before].1.size;
            before += 1;
        }
        living.insert(before, (start, item));
        starts.push(start);
    }
    starts
}

/// The most that the living items add up to at any time. No way of placing them takes less room.
pub(super) fn peak(items: &[Lifetime]) -> usize {
    let mut totals: Many<_> = smallvec![0; items.iter().map(|item| item.live.end).max().unwrap_or(0)];
    for item in items {
        totals[item.live.clone()].iter_mut().for_each(|total| *total += item.size);
    }
    totals.into_iter().max().unwrap_or(0)
}

/// The room that the items take in all, up to the end of the highest.
pub(super) fn extent(items: &[Lifetime], starts: &[usize]) -> usize {
    items.iter().zip(starts).map(|(item, start)| start + item.size).max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_two_meet_while_both_live(mut all in prop::collection::vec((0..12usize, 1..6usize, 1..9usize), 0..12)) {
            all.sort_unstable();
            let items = Vec::from_iter(all.iter().map(|&(first, len, size)| Lifetime { size, live: first..first + len }));
            for starts in [Order::Longest, Order::Earliest].map(|order| lowest_first(&items, 2, order).to_vec()).into_iter().chain([in_order(&items)]) {
                let mut cells = std::collections::HashSet::new();
                for (item, &start) in items.iter().zip(&starts) {
                    for cell in item.live.clone().flat_map(|time| (start..start + item.size).map(move |at| (time, at))) {
                        prop_assert!(cells.insert(cell));
                    }
                }
                prop_assert!((peak(&items)..=items.iter().map(|item| item.size).sum()).contains(&extent(&items, &starts)));
            }
        }
    }
}
