//! Walks, as `fastrpc_idl::walk` describes them. `port` moves and converts the data, so that a kernel is arithmetic alone.

mod map;
mod port;
mod recurrent;
mod reduce;
mod rope;
mod sort;

use super::{Context, convert};
use crate::CHIP;
use crate::dma::{Direction, Stage, Transfers, stream};
use crate::failure::{Failure, failure};
use crate::hvx::Vector;
use crate::pool::Worker;
use crate::tensor::{Tensor, Words};
use core::cell::Cell;
use core::ops::Range;
use fastrpc_idl::DataType;
use fastrpc_idl::trace::Phase;
use fastrpc_idl::walk::{Access, Args, INPUTS, Kernel, OUTER, OUTPUTS, Port, Walk};

/// One port's rows in VTCM. They are empty if the port is absent. Lanes past the tile's columns hold anything.
#[derive(Default)]
struct Grid<'a> {
    vectors: &'a mut [Vector],
    pitch: usize,
}

impl Grid<'_> {
    fn is_present(&self) -> bool {
        !self.vectors.is_empty()
    }

    /// The first `len` vectors of a row.
    #[inline(always)]
    fn row(&mut self, index: usize, len: usize) -> &mut [Vector] {
        &mut self.vectors[index * self.pitch..][..len]
    }

    /// The first vector of a row.
    #[inline(always)]
    fn first(&self, index: usize) -> Vector {
        self.vectors[index * self.pitch]
    }
}

/// What a kernel works on. It may overwrite its inputs.
struct Tile<'a> {
    inputs: &'a mut [Grid<'a>; INPUTS],
    outputs: &'a mut [Grid<'a>; OUTPUTS],
    private: &'a mut [Vector],
    at: &'a Place,
    args: &'a Args,
}

/// Where a tile is. It is kept to six doublewords, which the compiler moves without calling `memcpy`.
#[derive(Clone)]
#[repr(align(8))]
struct Place {
    first_column: usize,
    columns: usize,
    first_row: usize,
    rows: usize,
    outer: [u32; OUTER],
    /// The sweeps that are made over this tile: all of them if it has whole rows, else one.
    sweeps: Range<u8>,
    /// Whether it has the last column.
    ends: bool,
}

impl Place {
    /// Vectors in a row of fp32, made even.
    fn len(&self) -> usize {
        self.columns.div_ceil(64) * 2
    }
}

pub fn run(context: &mut Context, walk: &Walk, tensors: &[Tensor]) -> Result<(), Failure> {
    let kernel: fn(Tile) = match Kernel::from_id(walk.kernel) {
        Some(Kernel::Map) => map::map,
        Some(Kernel::Fill) => map::fill,
        Some(Kernel::Band) => map::band,
        Some(Kernel::Normalise) => reduce::normalise,
        Some(Kernel::SoftMax) => reduce::softmax,
        Some(Kernel::Sum) => reduce::sum,
        Some(Kernel::RunningSum) => reduce::running_sum,
        Some(Kernel::ArgMax) => reduce::argmax,
        Some(Kernel::Rope) => rope::rope,
        Some(Kernel::Convolve) => recurrent::convolve,
        Some(Kernel::Solve) => recurrent::solve,
        Some(Kernel::DeltaNet) => recurrent::delta_net,
        Some(Kernel::Sort) => sort::sort,
        Some(Kernel::Merge) => sort::merge,
        _ => return Err(failure!(Invalid, "unknown kernel {}", walk.kernel)),
    };
    let words = (walk.index.access != Access::Absent as u32)
        .then(|| context.crew.probe().span(Phase::Flush, 0, || tensors[walk.index.tensor as usize].words()));
    let (threads, slots) = (walk.threads as usize, (walk.depth as usize, walk.slot as usize));
    let area_len = walk.private as usize + slots.0 * slots.1;
    let (first, end) = (context.units.start, context.units.end as u32);
    if end > walk.radices.iter().fold(1, |units: u32, radix| units.wrapping_mul(radix.get())) {
        return Err(failure!(Invalid, "the walk has fewer than {end} units"));
    }
    context.crew.run(threads, context.vtcm, area_len, None, &|worker, area| {
        let (private, area) = area.split_at_mut(walk.private as usize);
        let places = Places { walk, unit: (first + worker.probe.track) as u32, end, rest: None };
        stream(
            worker,
            area,
            slots,
            &mut Walker { walk, tensors, words, kernel, private, fresh_slots: walk.depth.into() },
            places,
        );
    })
}

/// The tiles of one thread.
struct Places<'a> {
    walk: &'a Walk,
    unit: u32,
    end: u32,
    /// The next tile of a row that takes several.
    rest: Option<Place>,
}

impl Places<'_> {
    fn next_unit(&mut self) -> Option<Place> {
        let walk = self.walk;
        let mut number = Some(self.unit).filter(|&unit| unit < self.end)?;
        self.unit += walk.threads;
        let mut digits = [0; 2 + OUTER];
        for (digit, radix) in digits.iter_mut().zip(&walk.radices) {
            if number == 0 {
                break;
            }
            (number, *digit) = radix.div_rem(number);
        }
        let [along, down, outer @ ..] = digits;
        let (first_column, first_row) = ((along * walk.tile[0]) as usize, down * walk.tile[1]);
        assert!(first_column < walk.size[0] as usize && first_row < walk.size[1], "a tile is beyond its walk");
        let sweeps = if walk.size[0] > walk.tile[0] { 0..1 } else { 0..walk.sweeps as u8 };
        let rows = walk.tile[1].min(walk.size[1] - first_row) as usize;
        Some(Place { first_column, columns: 0, first_row: first_row as usize, rows, outer, sweeps, ends: false })
    }
}

impl Iterator for Places<'_> {
    type Item = Place;

    #[inline(never)]
    fn next(&mut self) -> Option<Place> {
        let (mut place, walk) = (self.rest.take().or_else(|| self.next_unit())?, self.walk);
        let left = walk.size[0] as usize - place.first_column;
        assert!(walk.tile[0] > 0, "a tile cannot be empty");
        place.columns = left.min(walk.tile[0] as usize);
        place.ends = place.columns == left;
        if walk.sweeps > 0 && !place.ends {
            self.rest = Some(Place { first_column: place.first_column + place.columns, ..place.clone() });
        } else if place.sweeps.end < walk.sweeps as u8 {
            self.rest =
                Some(Place { first_column: 0, sweeps: place.sweeps.end..place.sweeps.end + 1, ..place.clone() });
        }
        Some(place)
    }
}

struct Walker<'a> {
    walk: &'a Walk,
    tensors: &'a [Tensor<'a>],
    /// The index tensor.
    words: Option<Words<'a>>,
    kernel: fn(Tile),
    private: &'a mut [Vector],
    /// Slots that have yet to be filled for the first time.
    fresh_slots: Cell<u32>,
}

impl Walker<'_> {
    /// Whether a tile has its final values for an output. One with columns of its own has them at the end of a row.
    fn is_final(&self, port: &Port, place: &Place) -> bool {
        place.sweeps.end >= self.walk.sweeps as u8 && (port.columns == 0 || place.ends)
    }

    fn transfer(&self, direction: Direction, place: &Place, transfers: &mut Transfers) {
        let mut at = 0;
        for (index, port) in self.walk.ports.iter().enumerate().filter(|(_, port)| port.len != 0) {
            let wanted = match direction {
                Direction::Fetch => index < INPUTS && (port.stays == 0 || self.fresh_slots.get() > 0),
                Direction::Store => index >= INPUTS && self.is_final(port, place),
            };
            if wanted {
                self.transfer_port(direction, port, place, at, transfers);
            }
            at += (port.len + port.staging[0]) as usize;
        }
    }
}

impl Stage for Walker<'_> {
    type Job = Place;

    fn fetch(&self, place: &Place, transfers: &mut Transfers) {
        self.transfer(Direction::Fetch, place, transfers);
        self.fresh_slots.update(|count| count.saturating_sub(1));
    }

    fn compute(&mut self, place: &Place, slot: &mut [Vector], worker: &mut Worker) {
        let probe = worker.probe;
        let (walk, mut rest) = (self.walk, &mut *slot);
        let (mut inputs, mut outputs): ([Grid; INPUTS], [Grid; OUTPUTS]) = Default::default();
        probe.span(Phase::Prepare, place.first_row, || {
            for (index, (port, grid)) in walk.ports.iter().zip(inputs.iter_mut().chain(&mut outputs)).enumerate() {
                if port.len != 0 {
                    let area =
                        rest.split_off_mut(..(port.len + port.staging[0]) as usize).expect("ports fit in a slot");
                    let (vectors, staged) = area.split_at_mut(port.len as usize);
                    if index < INPUTS {
                        port::arrive(port, place, vectors, staged);
                    }
                    *grid = Grid { vectors, pitch: port.pitch as usize };
                }
            }
        });
        if walk.index_skips != 0 {
            self.clear_skipped(place, &mut inputs);
        }
        let ([from, ..], [to, _]) = (&inputs, &mut outputs);
        if !CHIP.extended_qfloat
            && walk.ports[INPUTS].data_type == DataType::F16 as u32
            && walk.ports[INPUTS].converted != 0
            && walk.only_moves()
            && from.pitch == to.pitch
        {
            let copy = || convert::copy_to_f16(&from.vectors[..place.rows * from.pitch], to.vectors, from.pitch);
            return probe.span(Phase::Output, place.first_row, copy);
        }
        let tile =
            Tile { inputs: &mut inputs, outputs: &mut outputs, private: self.private, at: place, args: &walk.args };
        probe.span(Phase::HvxCompute, place.first_row, || (self.kernel)(tile));

        let mut end = walk.slot as usize;
        for port in walk.ports[INPUTS..].iter().rev() {
            end -= port.len as usize;
            if port.converted != 0 && self.is_final(port, place) {
                probe.span(Phase::Output, place.first_row, || {
                    port::leave(port, place, walk.misses_exact_results(), &mut slot[end..])
                });
            }
        }
    }

    fn store(&self, place: &Place, transfers: &mut Transfers) {
        self.transfer(Direction::Store, place, transfers);
    }
}
