//! A set of addresses that is asked and extended in logarithmic time.

use std::collections::BTreeMap;
use std::ops::Range;

/// The end of each run of addresses, by its start. Runs do not overlap.
#[derive(Default)]
pub struct Ranges(BTreeMap<usize, usize>);

impl Ranges {
    fn last_overlap(&self, range: &Range<usize>) -> Option<Range<usize>> {
        self.0.range(..range.end).next_back().map(|(&start, &end)| start..end).filter(|run| run.end > range.start)
    }

    pub fn overlaps(&self, range: &Range<usize>) -> bool {
        self.last_overlap(range).is_some()
    }

    pub fn insert(&mut self, mut range: Range<usize>) {
        while let Some(run) = self.last_overlap(&range) {
            self.0.remove(&run.start);
            range = range.start.min(run.start)..range.end.max(run.end);
        }
        self.0.insert(range.start, range.end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_flag_for_each_address() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut ranges = Ranges::default();
            let mut flags = [false; 256];
            for _ in 0..30 {
                let start = rng.usize(..220);
                let range = start..start + rng.usize(1..30);
                assert_eq!(ranges.overlaps(&range), flags[range.clone()].contains(&true));
                if rng.bool() {
                    flags[range.clone()].fill(true);
                    ranges.insert(range);
                }
            }
        }
    }
}
