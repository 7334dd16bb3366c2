//! Memory: host storage, address spaces, the cache model and VTCM.

mod allocator;
mod block;
mod cache;
mod coherence;
mod space;
mod vtcm;

pub(crate) use allocator::Allocator;
pub(crate) use block::{Block, Zeroed};
pub(crate) use cache::{Cache, line};
pub(crate) use coherence::{Access, Maintenance};
pub(crate) use space::{GRANULE, RegionKind, Space};
pub(crate) use vtcm::{VTCM_BASE, Vtcm, mark};

/// Bytes in a cache line, and in a vector.
pub(crate) const LINE: u32 = 128;
/// Bytes in a page.
pub(crate) const PAGE: u32 = 4096;

/// The numbers of the lines that `len` bytes at `address` touch.
#[inline]
pub(crate) fn lines_of(address: u32, len: u32) -> std::ops::Range<usize> {
    let first = (address / LINE) as usize;
    if len == 0 { first..first } else { first..(address as usize + len as usize).div_ceil(LINE as usize) }
}

/// Rows of equal width at equal distances.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Area {
    pub address: u32,
    pub width: u32,
    pub rows: u32,
    pub stride: u32,
}

impl Area {
    /// An area of one row.
    pub fn flat(address: u32, len: u32) -> Area {
        Area { address, width: len, rows: 1, stride: len }
    }

    /// Bytes from the first to just past the last.
    pub fn extent(&self) -> u64 {
        u64::from(self.rows - 1) * u64::from(self.stride) + u64::from(self.width)
    }

    /// The address of row `n`.
    pub fn row(&self, n: u32) -> u32 {
        self.address + n * self.stride
    }

    /// The lines that it touches, each once, as ranges of their numbers.
    pub fn line_runs(self) -> impl Iterator<Item = std::ops::Range<usize>> {
        // If the gaps between the rows are shorter than a line, no line is left out.
        let solid = self.stride < self.width + LINE;
        let (runs, len) = if solid { (1, self.extent() as u32) } else { (self.rows, self.width) };
        (0..runs).map(move |n| lines_of(self.row(n), len))
    }

    /// Whether one of its rows overlaps the `len` bytes at `address`.
    fn meets_bytes(&self, address: u32, len: u32) -> bool {
        let start = u64::from(address);
        let end = u64::from(address) + u64::from(len);
        // Only the first row that ends after `start` can decide.
        let row = match start.checked_sub(u64::from(self.address) + u64::from(self.width)) {
            Some(past) => past / u64::from(self.stride.max(1)) + 1,
            None => 0,
        };
        row < u64::from(self.rows) && u64::from(self.address) + row * u64::from(self.stride) < end
    }

    /// Whether the two share a byte.
    pub fn meets(&self, other: &Area) -> bool {
        let a = u64::from(self.address);
        let b = u64::from(other.address);
        a < b + other.extent()
            && b < a + self.extent()
            && (0..other.rows).any(|n| self.meets_bytes(other.row(n), other.width))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn area() -> impl Strategy<Value = Area> {
        (0..900u32, 1..200u32, 1..5u32, 1..400u32).prop_map(|(address, width, rows, stride)| Area {
            address,
            width,
            rows,
            stride,
        })
    }

    fn bytes(area: Area) -> std::collections::BTreeSet<u32> {
        (0..area.rows).flat_map(|n| area.row(n)..area.row(n) + area.width).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn areas_meet_when_they_share_a_byte(a in area(), b in area()) {
            prop_assert_eq!(a.meets(&b), !bytes(a).is_disjoint(&bytes(b)));
        }

        #[test]
        fn line_runs_give_each_touched_line_once(a in area()) {
            let mut expected: Vec<_> = bytes(a).iter().map(|byte| (byte / LINE) as usize).collect();
            expected.dedup();
            prop_assert_eq!(a.line_runs().flatten().collect::<Vec<_>>(), expected);
        }
    }
}
