//! Gives places to things that are each needed for a time.

use smallvec::{SmallVec, smallvec};
use std::ops::Range;

/// A list with an entry for each value or member of a region. Thousands of maps are tried, so it seldom allocates.
pub(super) type Many<T> = SmallVec<[T; 32]>;

/// Something that takes so much room during a range of turns.
#[derive(Clone, Debug)]
pub(super) struct Lifetime {
    pub size: usize,
    pub turns: Range<usize>,
}

/// Which items lie lowest.
#[derive(Clone, Copy)]
pub(super) enum Order {
    /// Those that live longest, which leaves the room above the living in one piece.
    Longest,
    /// Those that start first, which leaves the most room in the first turn.
    Earliest,
}

/// Gives each item a start in one stretch of memory, such that no two overlap if their `turns`, the times when they are
/// needed, do. `order` says which lie lowest. Every start is a sum of sizes, and so is aligned as those are.
///
/// Those up to a `small` size lie below all others, lest one be left above a large hole.
pub(super) fn lowest_first(items: &[Lifetime], small: usize, order: Order) -> Many<usize> {
    // The least rank is placed first, and so lies lowest.
    let rank = |item: &Lifetime| match order {
        Order::Longest => usize::MAX - item.turns.len(),
        Order::Earliest => item.turns.start,
    };
    let mut order = Many::from_iter(0..items.len());
    order.sort_unstable_by_key(|&index| (items[index].size > small, rank(&items[index]), index));
    let mut starts: Many<_> = smallvec![0; items.len()];
    // The items that have a place, in the order of their starts.
    let mut placed = Many::<usize>::new();
    for index in order {
        let Lifetime { size, turns } = &items[index];
        // Take the lowest gap that is large enough, among those that live at the same time.
        let rivals = placed
            .iter()
            .filter(|&&other| items[other].turns.start < turns.end && turns.start < items[other].turns.end);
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
/// order of their first `turns`, the times when they are needed. Unlike [`lowest_first`], it takes time for each only in
/// proportion to those that live at once.
pub(super) fn in_order(items: &[Lifetime]) -> Vec<usize> {
    // The items that are still needed, each with its start, in the order of those.
    let mut living = Vec::<(usize, &Lifetime)>::new();
    let mut starts = Vec::new();
    for item in items {
        let Lifetime { size, turns } = item;
        living.retain(|(_, other)| other.turns.end > turns.start);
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

/// The most that the living items add up to in any turn. No way of placing them takes less room.
pub(super) fn peak(items: &[Lifetime]) -> usize {
    let mut totals: Many<_> = smallvec![0; items.iter().map(|item| item.turns.end).max().unwrap_or(0)];
    for item in items {
        totals[item.turns.clone()].iter_mut().for_each(|total| *total += item.size);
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
            let items = Vec::from_iter(all.iter().map(|&(first, len, size)| Lifetime { size, turns: first..first + len }));
            for starts in [Order::Longest, Order::Earliest].map(|order| lowest_first(&items, 2, order).to_vec()).into_iter().chain([in_order(&items)]) {
                let mut cells = std::collections::HashSet::new();
                for (item, &start) in items.iter().zip(&starts) {
                    for cell in item.turns.clone().flat_map(|turn| (start..start + item.size).map(move |at| (turn, at))) {
                        prop_assert!(cells.insert(cell));
                    }
                }
                prop_assert!((peak(&items)..=items.iter().map(|item| item.size).sum()).contains(&extent(&items, &starts)));
            }
        }
    }
}
