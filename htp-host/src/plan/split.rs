//! How the units of a step are shared among NPUs. All partitioning is here; the DSP sees only a range.
//!
//! Units are numbered through all outer dimensions at once. They are cut only where both sides write different cache
//! lines, and a step that has too few such places is left to the first NPU.

use fastrpc_idl::VECTOR_BYTES;
use std::ops::Range;

/// The bytes of a cache line.
const LINE: isize = VECTOR_BYTES as isize;

/// Where the units of a step write one of its results. No two elements overlap, or interleave.
#[derive(Clone, Debug)]
pub(super) struct Footprint {
    /// The bytes from the start of a line to the first element.
    pub offset: isize,
    /// Bytes for one step of each digit of a unit's number.
    pub digits: Vec<isize>,
    /// The strides of the dimensions that have several elements within a unit.
    pub within: Vec<isize>,
}

/// The units of a step, and where they may be cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Split {
    units: usize,
    /// The units may be cut at multiples of this.
    chunk: usize,
}

impl Split {
    /// Finds the finest places at which a step's units of work can be divided among NPUs, such that no two NPUs write the
    /// same cache line of any of the `results`. If there are none, all units stay together.
    ///
    /// A unit's number has digits of these `radices`, the lowest first. Each result gives its bytes for one step of each
    /// digit.
    pub(super) fn new(radices: &[usize], results: &[Footprint]) -> Self {
        let units = radices.iter().product();
        // The units between two cuts within the digit at `level`, if it can be cut. The lowest such digit gives the finest cuts.
        let chunk_at = |level: usize| {
            // The steps of this digit after which every result has moved by whole lines. Each factor of two in a stride
            // halves them.
            let to_line =
                |result: &Footprint| VECTOR_BYTES >> result.digits[level].trailing_zeros().min(VECTOR_BYTES.ilog2());
            let steps = results.iter().map(to_line).max()?;
            let below = radices[..level].iter().product::<usize>();
            // The units between two cuts must not straddle a step of a higher digit.
            let whole = radices[level].is_multiple_of(steps) || below * radices[level] == units;
            let apart = results.iter().all(|result| result.parts_on_lines(radices, level, steps));
            (radices[level] > steps && whole && apart).then_some(below * steps)
        };
        Self { units, chunk: (0..radices.len()).find_map(chunk_at).unwrap_or(units) }
    }

    /// Makes the split of units that each write whole cache lines of their own, and so may be cut anywhere.
    pub fn lines(units: usize) -> Self {
        Self { units, chunk: 1 }
    }

    /// Gives the same units with no place to cut, for results that do not start on a line.
    pub fn unaligned(self) -> Self {
        Self { chunk: self.units, ..self }
    }

    /// Whether the first of `members` NPUs has them all.
    pub fn is_solo(self, members: usize) -> bool {
        members == 1 || self.units.div_ceil(self.chunk) < members
    }

    /// The units that the NPU numbered `member`, of so many `members`, computes. The chunks are spread as evenly as can be.
    pub fn share(self, member: usize, members: usize) -> Range<usize> {
        if self.is_solo(members) {
            return 0..if member == 0 { self.units } else { 0 };
        }
        let edge = |member: usize| (self.units.div_ceil(self.chunk) * member / members * self.chunk).min(self.units);
        edge(member)..edge(member + 1)
    }
}

impl Footprint {
    /// Whether the units on the two sides of each cut write separate cache lines of this result. A unit's number has digits
    /// of these `radices`. The cuts come every so many `steps` of the digit at `level`, and at each step of a higher one.
    ///
    /// They do if the result starts on a line, and every stride that is at least that of the nearest cuts is whole lines.
    fn parts_on_lines(&self, radices: &[usize], level: usize, steps: usize) -> bool {
        // A digit of radix 1 never steps, so its stride does not matter.
        let used = |levels: Range<usize>| levels.filter(|&at| radices[at] > 1).map(|at| self.digits[at]);
        let cuts = || used(level + 1..radices.len()).chain([self.digits[level] * steps as isize]);
        let nearest = cuts().min().unwrap_or(0);
        let aligned = |stride: isize| stride % LINE == 0;
        // Any other stride must stay within the nearest cut, or keep to lines as well.
        let mut others = used(0..level).chain(self.within.iter().copied()).chain([self.digits[level]]);
        let fits = |stride: isize| stride >= 0 && (stride < nearest || aligned(stride));
        nearest > 0 && aligned(self.offset) && cuts().all(aligned) && others.all(fits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use std::collections::HashMap;

    /// A dimension of a result: its size, the size of a tile along it, and the gap after it in memory.
    fn dimension() -> impl Strategy<Value = (usize, usize, usize)> {
        let sizes = prop::sample::select(vec![1, 1, 2, 3, 4, 5, 8, 16, 17, 32, 64]);
        (sizes.clone(), sizes, prop::sample::select(vec![0, 0, 0, 1, 3, 32]))
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(6), ..Default::default() })]

        #[test]
        fn shares_cover_each_unit_once_and_never_meet_on_a_line(
            dims in prop::collection::vec(dimension(), 3),
            order in Just(vec![0, 1, 2]).prop_shuffle(),
            element in prop::sample::select(vec![2, 4, 34, 128]),
            offset in prop::sample::select(vec![0, 0, 0, 0, 4, 128]),
            members in 1usize..6,
        ) {
            let mut strides = [0; 3];
            let mut span = element;
            for &at in &order {
                strides[at] = span;
                span *= dims[at].0 + dims[at].2;
            }
            let radices: Vec<_> = dims.iter().map(|&(size, tile, _)| size.div_ceil(tile)).collect();
            let footprint = Footprint {
                offset: offset as isize,
                digits: (0..3).map(|at| (strides[at] * dims[at].1) as isize).collect(),
                within: (0..3).filter(|&at| dims[at].0.min(dims[at].1) > 1).map(|at| strides[at] as isize).collect(),
            };
            let split = Split::new(&radices, &[footprint]);
            let shares: Vec<_> = (0..members).map(|member| split.share(member, members)).collect();
            prop_assert!(shares.iter().cloned().flatten().eq(0..radices.iter().product()));
            prop_assert!(!shares[0].is_empty() && shares.iter().any(Range::is_empty) == (members > 1 && split.is_solo(members)));

            let mut owners = HashMap::new();
            for number in 0..dims.iter().map(|dim| dim.0).product() {
                let index = [number % dims[0].0, number / dims[0].0 % dims[1].0, number / dims[0].0 / dims[1].0];
                let unit = (0..3).rev().fold(0, |unit, at| unit * radices[at] + index[at] / dims[at].1);
                let owner = shares.iter().position(|share| share.contains(&unit));
                let start = offset + (0..3).map(|at| index[at] * strides[at]).sum::<usize>();
                for line in [start / 128, (start + element - 1) / 128] {
                    prop_assert_eq!(*owners.entry(line).or_insert(owner), owner);
                }
            }
        }
    }

    /// The footprints that planners give are held against the ports that the DSP follows.
    #[test]
    fn the_walks_of_real_plans_never_meet_on_a_line() {
        use crate::{Binary, DataType, Device, Engines, Op, Tensor};
        use fastrpc_idl::walk::{INPUTS, Walk};
        let mut random = fastrand::Rng::with_seed(6);
        let mut shared = 0;
        let engines = Engines::Fastest;
        for _ in 0..400 {
            let npus = random.u32(2..=4);
            let device = Device {
                feed: true,
                arch: 79,
                npus,
                threads: 8,
                hvx_threads: 2,
                hmx: false,
                integer_hmx: false,
                precision: Default::default(),
                vtcm_bytes: 1 << 20,
                engines,
                attention_engines: engines,
                residents: Default::default(),
            };
            let shape = [[1, 3, 24, 64, 100, 4096], [1, 2, 7, 8, 16, 33], [1, 1, 1, 2, 3, 4], [1; 6]]
                .map(|sizes| sizes[random.usize(..6)]);
            let a = Tensor::contiguous([DataType::F16, DataType::F32][random.usize(..2)], shape);
            let padded = Tensor::contiguous(
                a.data_type,
                shape.map(|size| size + [0, 0, 0, 1, 32][random.usize(..5)] % (size + 1)),
            );
            let plan =
                device.plan(&Op::Binary { a, b: a, operation: Binary::Add }, &Tensor { shape, ..padded }).unwrap();
            let step = &plan.steps[0];
            let mut owners = HashMap::new();
            let walk: &Walk = bytemuck::from_bytes(bytemuck::cast_slice(&step.params));
            let port = &walk.ports[INPUTS];
            shared += u32::from(!step.split.is_solo(npus as usize));
            for (member, mut unit) in (0..npus as usize)
                .flat_map(|member| step.split.share(member, npus as usize).map(move |unit| (member, unit as u32)))
            {
                let digits = walk.radices.map(|radix| {
                    let digit;
                    (unit, digit) = radix.div_rem(unit);
                    digit
                });
                let start: u32 = digits[2..].iter().zip(port.outer_strides).map(|(digit, stride)| digit * stride).sum();
                let tile =
                    |dim: usize| digits[dim] * walk.tile[dim]..walk.size[dim].min((digits[dim] + 1) * walk.tile[dim]);
                for (row, column) in tile(1).flat_map(|row| tile(0).map(move |column| (row, column))) {
                    let line = (port.offset + start + row * port.row_stride + column * port.column_stride) / 128;
                    assert_eq!(*owners.entry(line).or_insert(member), member, "{plan}");
                }
            }
        }
        assert!(shared > 80, "only {shared} were shared");
    }

    #[test]
    fn rows_are_cut_across_all_outer_dimensions_in_whole_lines() {
        let rows = |bytes: isize, radices: [usize; 2]| {
            let footprint = Footprint { offset: 0, digits: vec![bytes, bytes * radices[0] as isize], within: vec![4] };
            [0, 1].map(|member| Split::new(&radices, std::slice::from_ref(&footprint)).share(member, 2))
        };
        assert_eq!(rows(256, [3, 3]), [0..4, 4..9]);
        assert_eq!(rows(96, [22, 1]), [0..12, 12..22]);
        assert_eq!(rows(32, [2, 6]), [0..4, 4..12]);
        assert_eq!(rows(4, [32, 1]), [0..32, 0..0]);
    }
}
