//! How products become tasks, and when the host works on each. This is pure arithmetic, shared by the executor and the
//! cost model.
//!
//! A *row block*, or block, is some rows, encoded once, and the products that they go into. It has a *subproduct* for each panel
//! that it meets, and a subproduct is a task for each slice and tile.
//!
//! A *round* is the blocks that the NPU computes together, as a rule in one submit. The host *drains* a block when it turns
//! its sums into results, or into the rows of a later block. A *phase* is what the NPU and the host do at the same time.

mod chunks;
mod geometry;
mod phases;

pub use chunks::{Needs, Setup, Stage};
pub use geometry::{FormKind, Geometry, Layout, MAX_DEPTH, PANEL_BYTES, Panel, Tiling, even_runs};
pub use phases::Phase;

use crate::CORES;
use crate::chip::TILE_BYTES;
use crate::cost::Work;
use crate::driver::MAX_TASKS;
use crate::float::FP32_BYTES;
use crate::regcmd::{Form, Matmul};
use std::ops::Range;

/// The bytes of one round's input, and of its output on one core, unless memory is short.
pub const SCRATCH_BYTES: usize = 64 << 20;
/// One job's cycles: 250 ms at 200 MHz, which is half of what `rocket`'s watchdog allows.
pub const MAX_CYCLES: usize = 50_000_000;
/// The weights that one job streams, counting each pass: as long again, at 16 bytes a cycle.
pub const MAX_STREAMED: usize = 16 * MAX_CYCLES;
/// Once every core has this much, further work goes in a round of its own, so that the host's can hide behind it.
pub const OVERLAP_CYCLES: usize = 250_000;

/// What is asked of one core.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    /// Bytes of its input buffer, and of its output buffer.
    pub input: usize,
    pub output: usize,
    pub tasks: usize,
    /// Those of its multipliers.
    pub cycles: usize,
    /// Bytes of weights that it reads, counting each pass over them.
    pub streamed: usize,
}

impl Demand {
    /// The demand of one subproduct: the rows of `tiling` times a panel of so many `columns`. Its input is left out, as
    /// subproducts share that. A core multiplies a row by `TILE_BYTES` of weights in a cycle, and streams all the weights once
    /// for each tile of rows.
    fn of(geometry: Geometry, tiling: Tiling, columns: usize) -> Self {
        let tiles = tiling.tiles().len();
        let slices = geometry.slices().len();
        Self {
            input: 0,
            output: geometry.sum_bytes() * slices * tiling.rows * columns,
            tasks: slices * tiles * columns.div_ceil(geometry.task_columns(tiling.height)),
            // `row_bytes` is one column's weights. `a_bytes` is twice that where a row of A is split in two, and so meets
            // them twice.
            cycles: tiling.rows * geometry.a_bytes() * columns / TILE_BYTES,
            streamed: tiles * geometry.row_bytes() * columns,
        }
    }

    /// The sum of two demands on a core. `streamed` is the bytes that it reads, counting each pass over the weights.
    fn plus(self, more: Self) -> Self {
        Self {
            input: self.input + more.input,
            output: self.output + more.output,
            tasks: self.tasks + more.tasks,
            cycles: self.cycles + more.cycles,
            streamed: self.streamed + more.streamed,
        }
    }

    pub fn fits_a_job(self) -> bool {
        self.tasks <= MAX_TASKS && self.cycles <= MAX_CYCLES && self.streamed <= MAX_STREAMED
    }
}

/// Which of a core's scratch buffers a round has.
#[derive(Clone, Copy)]
pub struct Slots {
    pub input: usize,
    /// Which of the two buffers of programs, and of outputs.
    pub parity: usize,
}

impl Slots {
    pub const FIRST: Self = Self { input: 0, parity: 0 };
}

/// One product of a block.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub geometry: Geometry,
    pub panels: &'a [Panel],
    /// Which encoding of the block's rows it takes. They are numbered in the order of their first use.
    pub input: usize,
    /// Whether B is packed beside A, for this block alone.
    pub is_transient: bool,
}

/// What a round takes of the scratch buffers of one address space.
#[derive(Debug)]
pub struct Usage {
    pub space: usize,
    pub demands: [Demand; CORES],
}

/// A job on each of some cores.
#[derive(Debug)]
pub struct Submit {
    pub space: usize,
    pub subproducts: Vec<usize>,
    pub demands: [Demand; CORES],
    /// What the round's earlier submits have taken of the same buffers.
    pub before: [Demand; CORES],
}

/// The blocks that the NPU computes together.
#[derive(Debug, Default)]
pub struct Round {
    pub blocks: Vec<usize>,
    pub submits: Vec<Submit>,
    pub usage: Vec<Usage>,
}

/// Bytes of an input buffer.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub space: usize,
    /// The core whose buffer it is.
    pub owner: usize,
    pub offset: usize,
}

/// A block's rows in one encoding.
#[derive(Debug)]
pub struct Input {
    pub geometry: Geometry,
    pub tiling: Tiling,
    /// One for each buffer through which some core reads them.
    pub places: Vec<Place>,
    /// Where its rows' scales are, among the plan's.
    pub first_scale: usize,
}

/// Some rows, and the products that they go into.
#[derive(Debug)]
pub struct RowBlock {
    pub round: usize,
    pub rows: usize,
    pub inputs: Vec<Input>,
    /// The subproducts of each part.
    pub parts: Vec<Range<usize>>,
    pub subproducts: Range<usize>,
    /// Unless another block feeds it: the round before which the host encodes it.
    pub due: Option<usize>,
    /// The block whose rows the host makes as it drains this one.
    pub feeds: Option<usize>,
    /// What the host does to encode it, unless it is fed, and to drain it.
    pub encoding: Work,
    pub draining: Work,
}

/// A block's rows times one panel, on one core.
#[derive(Debug)]
pub struct Subproduct {
    pub block: usize,
    pub part: usize,
    /// The index of its panel in the part.
    pub panel: usize,
    pub input: usize,
    pub geometry: Geometry,
    pub tiling: Tiling,
    pub columns: Range<usize>,
    pub core: usize,
    /// Where its rows are.
    pub a: Place,
    /// Where a transient panel is, in the same buffer as A.
    pub b: Option<usize>,
    /// Where its partial sums are in the core's output buffer.
    pub c: Range<usize>,
}

/// All the work of one call. Its parts name one another by their indices here.
pub struct Plan {
    pub rounds: Vec<Round>,
    pub blocks: Vec<RowBlock>,
    pub subproducts: Vec<Subproduct>,
    /// The rows of all inputs.
    pub scales: usize,
    /// The core whose input buffers all cores read, where they can.
    shared_owner: Option<usize>,
    /// How many rounds can have rows in input buffers at once.
    input_slots: usize,
}

/// Takes so many bytes, and gives where they start.
fn take(used: &mut usize, bytes: usize) -> usize {
    std::mem::replace(used, *used + bytes)
}

impl Round {
    fn usage_mut(&mut self, space: usize) -> &mut [Demand; CORES] {
        let known = self.usage.iter().position(|usage| usage.space == space).unwrap_or_else(|| {
            self.usage.push(Usage { space, demands: Default::default() });
            self.usage.len() - 1
        });
        &mut self.usage[known].demands
    }

    pub fn demand(&self, space: usize, core: usize) -> Demand {
        self.usage.iter().find(|usage| usage.space == space).map_or(Demand::default(), |usage| usage.demands[core])
    }

    /// Gives subproduct number `subproduct` to the last submit in its space, or to a new one if its core's job there would be too
    /// large. Returns the range of bytes that its sums get in that core's output buffer.
    fn take_subproduct(&mut self, subproduct: usize, panel: &Panel, demand: Demand) -> Range<usize> {
        let before = *self.usage_mut(panel.space);
        self.usage_mut(panel.space)[panel.core] = before[panel.core].plus(demand);
        let last = self.submits.iter().rposition(|submit| submit.space == panel.space);
        let index = last
            .filter(|&last| self.submits[last].demands[panel.core].plus(demand).fits_a_job())
            .unwrap_or_else(|| {
                self.submits.push(Submit {
                    space: panel.space,
                    subproducts: Vec::new(),
                    demands: Default::default(),
                    before,
                });
                self.submits.len() - 1
            });
        let submit = &mut self.submits[index];
        submit.subproducts.push(subproduct);
        submit.demands[panel.core] = submit.demands[panel.core].plus(demand);
        before[panel.core].output..before[panel.core].output + demand.output
    }
}

impl Plan {
    /// A plan with no rounds yet. `scales` counts the encoded rows, whose scales the host keeps. `shared_owner` is the core
    /// whose input buffers all cores read, if the driver lets them.
    pub fn new(setup: &Setup) -> Self {
        Self {
            rounds: Vec::new(),
            blocks: Vec::new(),
            subproducts: Vec::new(),
            scales: 0,
            shared_owner: setup.shared_owner(),
            // The host fills one round's input while the NPU reads another's.
            input_slots: 2,
        }
    }

    /// Starts another round, which gets the blocks that are added from now on.
    pub fn open_round(&mut self) {
        self.rounds.push(Round::default());
    }

    pub fn slots(&self, round: usize) -> Slots {
        Slots { input: round % self.input_slots, parity: round % 2 }
    }

    /// Adds a row block of `rows` rows to the last round, and gives its number. It gets a subproduct for each panel of each of
    /// `parts`, with places in the scratch buffers. Its rows are encoded just before its round, unless `encode_before` or
    /// `feed` changes that.
    ///
    /// `encoding` and `draining` are the host's work on all its rows, before the NPU's and after it.
    pub fn add(&mut self, rows: usize, parts: &[Part], encoding: Work, draining: Work) -> usize {
        let round_index = self.rounds.len() - 1;
        let index = self.blocks.len();
        let first_subproduct = self.subproducts.len();
        let round = &mut self.rounds[round_index];
        let mut inputs = Vec::<Input>::new();
        let mut ranges = Vec::new();
        for (part_index, &Part { geometry, panels, input, is_transient }) in parts.iter().enumerate() {
            // `input` is the number of the encoding in which a part takes the rows. The first part with a new one adds it.
            if input == inputs.len() {
                // An input's tiling serves only to scatter its atoms in tall and cube form. Their tiles do not depend on
                // the columns, so 0 will do for those.
                let tiling = geometry.tiling(rows, 0);
                let first_scale = take(&mut self.scales, rows);
                inputs.push(Input { geometry, tiling, places: Vec::new(), first_scale });
            }
            ranges.push(self.subproducts.len()..self.subproducts.len() + panels.len());
            for (panel_index, panel) in panels.iter().enumerate() {
                // The rows go into the buffer that all cores share, or if the driver allows none, into this core's. An
                // earlier subproduct may have put them there.
                let space = panel.space;
                let owner = self.shared_owner.unwrap_or(panel.core);
                let places = &mut inputs[input].places;
                let used = &mut round.usage_mut(space)[owner].input;
                let tiling = geometry.tiling(rows, panel.columns.len());
                let known = places.iter().find(|place| (place.space, place.owner) == (space, owner)).copied();
                let a = known.unwrap_or_else(|| {
                    places.push(Place { space, owner, offset: take(used, tiling.rows * geometry.a_bytes()) });
                    places[places.len() - 1]
                });

                // A transient panel follows the rows, and the sums go to the end of the core's output.
                let b = is_transient.then(|| take(used, panel.columns.len() * geometry.row_bytes()));
                let c = round.take_subproduct(
                    self.subproducts.len(),
                    panel,
                    Demand::of(geometry, tiling, panel.columns.len()),
                );
                self.subproducts.push(Subproduct {
                    block: index,
                    part: part_index,
                    panel: panel_index,
                    input,
                    geometry,
                    tiling,
                    columns: panel.columns.clone(),
                    core: panel.core,
                    a,
                    b,
                    c,
                });
            }
        }
        round.blocks.push(index);
        self.blocks.push(RowBlock {
            round: round_index,
            rows,
            inputs,
            parts: ranges,
            subproducts: first_subproduct..self.subproducts.len(),
            due: Some(round_index),
            feeds: None,
            encoding,
            draining,
        });
        index
    }

    /// Has a block encoded before an earlier round than its own.
    pub fn encode_before(&mut self, block: usize, due: usize) {
        self.blocks[block].due = Some(due);

        // Its rows hold a buffer from the round that runs meanwhile until its own.
        self.input_slots = self.input_slots.max(self.blocks[block].round - due + 2);
    }

    /// Has the host make one block's rows as it drains another of as many, in an earlier round.
    pub fn feed(&mut self, from: usize, to: usize) {
        self.blocks[from].feeds = Some(to);
        self.blocks[to].due = None;
        self.input_slots = self.input_slots.max(self.blocks[to].round - self.blocks[from].round);
    }
}

impl Subproduct {
    /// Its tasks, by slice, then by tile of rows, then by run of columns. Each comes without addresses, and with the
    /// offsets in bytes of its A in the input, its B in the panel and its C in the output.
    pub fn tasks(&self) -> impl Iterator<Item = (Matmul, [usize; 3])> {
        let &Self { geometry, tiling, .. } = self;
        let width = self.columns.len();
        let a = self.a.offset;
        let c = self.c.start;
        let task_columns = geometry.task_columns(tiling.height);
        let tiles = geometry
            .slices()
            .enumerate()
            .flat_map(move |(index, slice)| tiling.tiles().map(move |tile| (index, slice.clone(), tile)));
        tiles.flat_map(move |(index, slice, tile)| {
            (0..width).step_by(task_columns).map(move |first_column| {
                let m = geometry.halves * tile.len();
                let k = slice.len();
                let n = task_columns.min(width - first_column);
                // The bytes of a row before this slice, and in it.
                let along = geometry.precision.bytes(slice.start);
                let slice_bytes = geometry.precision.bytes(k);

                // Unless A is plain rows, it lies slice after slice, and within a slice tile after tile. So does C in every
                // form. Beside int4 a row of A may be two `halves`, its high and its low nibbles.
                let plain = Matmul::new(geometry.precision, m, k, n);
                let by_slices = geometry.halves * (along * tiling.rows + tile.start * slice_bytes);
                let (task, a_offset) = match geometry.form() {
                    FormKind::Row => {
                        let form = Form::Row { a_pitch: geometry.row_bytes(), c_pitch: FP32_BYTES * width };
                        (Matmul { form, ..plain }, tile.start * geometry.row_bytes() + along)
                    }
                    FormKind::Tall => (Matmul { form: Form::Tall, ..plain }, by_slices),
                    FormKind::Cube => (Matmul::rk3576(m, k, n), by_slices),
                };
                let sums_before = (index * tiling.rows + tile.start) * width + tile.len() * first_column;
                let b_offset = along * width + first_column * slice_bytes;
                (task, [a + a_offset, b_offset, c + geometry.sum_bytes() * sums_before])
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cost::Model;
    use crate::{Chip, Precision, regcmd};

    #[test]
    fn any_shape_is_covered_once_by_valid_tasks_within_the_limits() {
        let mut rng = fastrand::Rng::with_seed(4);
        for _ in 0..400 {
            let mut size = |bits: u32| {
                let top = rng.u32(0..=bits);
                rng.usize(1..=1 << top)
            };
            let rows = size(12);
            let depth = size(17).min(MAX_DEPTH);
            let columns = size(14);
            let chip = if rng.u8(..5) == 0 { Chip::Rk3576 } else { Chip::Rk3588 };
            let precision = *rng.choice(chip.precisions()).unwrap();
            let layout = if rng.bool() { Layout::Decode } else { Layout::Prefill };
            let mut geometry = Geometry::new(chip, precision, layout, depth, columns);
            geometry.halves = rng.usize(1..=geometry.halves);
            let cores = rng.choice([&[0, 1, 2][..], &[1, 2], &[2]]).unwrap();
            let panels: Vec<_> = geometry.panels(cores, PANEL_BYTES, &mut 0).collect();
            let model = Model::new(cores.len(), 1).with_stages(rng.usize(1..5)).on(chip, rng.bool());
            let parts = vec![Part { geometry, panels: &panels, input: 0, is_transient: false }];
            let setup = Setup { model, cores, scratch: SCRATCH_BYTES };
            let plan = setup.plan(rows, &[Stage { parts, before: Work::default() }], Work::default());

            let mut macs = 0;
            for round in &plan.rounds {
                let mut written = [0; CORES];
                for submit in &round.submits {
                    let mut tasks = [0; CORES];
                    for subproduct in submit.subproducts.iter().map(|&subproduct| &plan.subproducts[subproduct]) {
                        for (task, [a, _, c]) in subproduct.tasks() {
                            task.task(regcmd::Dialect::Short).unwrap();
                            assert!(task.n <= 4096);
                            let is_narrow = task.extents()[1] <= 128 << 10;
                            assert!(task.m * precision.bytes(task.k) <= if is_narrow { 8 } else { 10 } * 32768);
                            assert!(a + task.extents()[0] <= round.demand(0, subproduct.a.owner).input);
                            assert_eq!(c, written[subproduct.core], "outputs are dense and in order");
                            written[subproduct.core] += task.extents()[2];
                            tasks[subproduct.core] += 1;
                            macs += task.m * task.k * task.n;
                        }
                    }
                    assert_eq!(tasks, submit.demands.map(|demand| demand.tasks));
                    assert!(submit.demands.iter().all(|demand| demand.fits_a_job()));
                }
                for (demand, written) in round.usage[0].demands.iter().zip(written) {
                    assert!(demand.output == written && demand.output.max(demand.input) <= SCRATCH_BYTES);
                }
            }
            let padded = plan.blocks.iter().map(|block| block.inputs[0].tiling.rows).sum::<usize>();
            assert_eq!(plan.blocks.iter().map(|block| block.rows).sum::<usize>(), rows);
            assert!(padded == rows || precision == Precision::Int4 || chip == Chip::Rk3576);
            let padded_columns = columns.next_multiple_of(precision.tile().columns);
            assert_eq!(macs, geometry.halves * padded * geometry.padded_depth() * padded_columns);
        }
    }
}
