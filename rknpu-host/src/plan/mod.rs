//! How products become tasks, and when the host works on each. This is pure arithmetic, shared by the executor and the
//! cost model.
//!
//! A *row block*, or block, is some rows, encoded once, and the products that they go into. It has a *piece* for each panel
//! that it meets, and a piece is a task for each slice and tile.
//!
//! A *step* is the blocks that the NPU computes together, as a rule in one submit. The host *drains* a block when it turns
//! its sums into results, or into the rows of a later block. A *phase* is what the NPU and the host do at the same time.

mod chunks;
mod geometry;
mod phases;

pub use chunks::{Needs, Setup, Stage};
pub use geometry::{Geometry, Layout, MAX_DEPTH, Order, PANEL_BYTES, Panel, Tiling, even_runs};
pub use phases::Phase;

use crate::CORES;
use crate::chip::TILE_BYTES;
use crate::cost::Work;
use crate::driver::MAX_TASKS;
use crate::float::FP32_BYTES;
use crate::regcmd::{Form, Matmul};
use std::ops::Range;

/// The bytes of one step's input, and of its output on one core, unless memory is short.
pub const SCRATCH_BYTES: usize = 64 << 20;
/// One job's cycles: 250 ms at 200 MHz, which is half of what `rocket`'s watchdog allows.
pub const MAX_CYCLES: usize = 50_000_000;
/// The weights that one job streams, counting each pass: as long again, at 16 bytes a cycle.
pub const MAX_STREAMED: usize = 16 * MAX_CYCLES;
/// Once every core has this much, further work goes in a step of its own, so that the host's can hide behind it.
pub const OVERLAP_CYCLES: usize = 250_000;

/// What is asked of one core.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    /// Bytes of its input buffer, and of its output buffer.
    pub input: usize,
    pub output: usize,
    pub tasks: usize,
    /// Those of its multipliers.
    pub cycles: usize,
    /// Bytes of weights that it reads, counting each pass over them.
    pub streamed: usize,
}

impl Load {
    /// The load of one piece: the rows of `tiling` times a panel of so many `columns`. Its input is left out, as pieces
    /// share that. A core multiplies a row by `TILE_BYTES` of weights in a cycle, and streams all the weights once for each
    /// tile of rows.
    fn of(geometry: Geometry, tiling: Tiling, columns: usize) -> Self {
        let tiles = tiling.tiles().len();
        let slices = geometry.slices().len();
        Self {
            input: 0,
            output: geometry.sum_bytes() * slices * tiling.rows * columns,
            tasks: slices * tiles * columns.div_ceil(geometry.task_columns(tiling.height)),
            cycles: tiling.rows * geometry.a_bytes() * columns / TILE_BYTES,
            streamed: tiles * geometry.row_bytes() * columns,
        }
    }

    /// What both loads ask of a core together.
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

/// Which of a core's scratch buffers a step has.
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

/// What a step takes of the scratch buffers of one address space.
#[derive(Debug)]
pub struct Usage {
    pub space: usize,
    pub loads: [Load; CORES],
}

/// A job on each of some cores.
#[derive(Debug)]
pub struct Submit {
    pub space: usize,
    pub pieces: Vec<usize>,
    pub loads: [Load; CORES],
    /// What the step's earlier submits have taken of the same buffers.
    pub before: [Load; CORES],
}

/// The blocks that the NPU computes together.
#[derive(Debug, Default)]
pub struct Step {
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
    pub step: usize,
    pub rows: usize,
    pub inputs: Vec<Input>,
    /// The pieces of each part.
    pub parts: Vec<Range<usize>>,
    pub pieces: Range<usize>,
    /// Unless another block feeds it: the step before which the host encodes it.
    pub due: Option<usize>,
    /// The block whose rows the host makes as it drains this one.
    pub feeds: Option<usize>,
    /// What the host does to encode it, unless it is fed, and to drain it.
    pub encoding: Work,
    pub draining: Work,
}

/// A block's rows times one panel, on one core.
#[derive(Debug)]
pub struct Piece {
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
    pub steps: Vec<Step>,
    pub blocks: Vec<RowBlock>,
    pub pieces: Vec<Piece>,
    /// The rows of all inputs.
    pub scales: usize,
    /// The core whose input buffers all cores read, where they can.
    shared_owner: Option<usize>,
    /// How many steps can have rows in input buffers at once.
    input_slots: usize,
}

/// Takes so many bytes, and gives where they start.
fn take(used: &mut usize, bytes: usize) -> usize {
    std::mem::replace(used, *used + bytes)
}

impl Step {
    fn usage_mut(&mut self, space: usize) -> &mut [Load; CORES] {
        let known = self.usage.iter().position(|usage| usage.space == space).unwrap_or_else(|| {
            self.usage.push(Usage { space, loads: Default::default() });
            self.usage.len() - 1
        });
        &mut self.usage[known].loads
    }

    pub fn load(&self, space: usize, core: usize) -> Load {
        self.usage.iter().find(|usage| usage.space == space).map_or(Load::default(), |usage| usage.loads[core])
    }

    /// Gives piece number `piece` to the last submit in its space, or to a new one if its core's job there would be too
    /// large. Returns the range of bytes that its sums get in that core's output buffer.
    fn take_piece(&mut self, piece: usize, panel: &Panel, load: Load) -> Range<usize> {
        let before = *self.usage_mut(panel.space);
        self.usage_mut(panel.space)[panel.core] = before[panel.core].plus(load);
        let last = self.submits.iter().rposition(|submit| submit.space == panel.space);
        let index =
            last.filter(|&last| self.submits[last].loads[panel.core].plus(load).fits_a_job()).unwrap_or_else(|| {
                self.submits.push(Submit { space: panel.space, pieces: Vec::new(), loads: Default::default(), before });
                self.submits.len() - 1
            });
        let submit = &mut self.submits[index];
        submit.pieces.push(piece);
        submit.loads[panel.core] = submit.loads[panel.core].plus(load);
        before[panel.core].output..before[panel.core].output + load.output
    }
}

impl Plan {
    /// A plan with no steps yet.
    pub fn new(setup: &Setup) -> Self {
        Self {
            steps: Vec::new(),
            blocks: Vec::new(),
            pieces: Vec::new(),
            scales: 0,
            shared_owner: setup.shared_owner(),
            // The host fills one step's input while the NPU reads another's.
            input_slots: 2,
        }
    }

    /// Starts another step, which gets the blocks that are added from now on.
    pub fn open_step(&mut self) {
        self.steps.push(Step::default());
    }

    pub fn slots(&self, step: usize) -> Slots {
        Slots { input: step % self.input_slots, parity: step % 2 }
    }

    /// Adds a row block of `rows` rows to the last step, and gives its number. It gets a piece for each panel of each of
    /// `parts`, with places in the scratch buffers. Its rows are encoded just before its step, unless `encode_before` or
    /// `feed` changes that.
    ///
    /// `encoding` and `draining` are the host's work on all its rows, before the NPU's and after it.
    pub fn add(&mut self, rows: usize, parts: &[Part], encoding: Work, draining: Work) -> usize {
        let step_index = self.steps.len() - 1;
        let index = self.blocks.len();
        let first_piece = self.pieces.len();
        let step = &mut self.steps[step_index];
        let mut inputs = Vec::<Input>::new();
        let mut ranges = Vec::new();
        for (part_index, &Part { geometry, panels, input, is_transient }) in parts.iter().enumerate() {
            // `input` is the number of the encoding in which a part takes the rows. The first part with a new one adds it.
            if input == inputs.len() {
                // An input's tiling is used only by the orders that ignore the columns, so 0 will do for those.
                let tiling = geometry.tiling(rows, 0);
                let first_scale = take(&mut self.scales, rows);
                inputs.push(Input { geometry, tiling, places: Vec::new(), first_scale });
            }
            ranges.push(self.pieces.len()..self.pieces.len() + panels.len());
            for (panel_index, panel) in panels.iter().enumerate() {
                // The rows go into this core's buffer, unless an earlier piece has put them there.
                let space = panel.space;
                let owner = self.shared_owner.unwrap_or(panel.core);
                let places = &mut inputs[input].places;
                let used = &mut step.usage_mut(space)[owner].input;
                let tiling = geometry.tiling(rows, panel.columns.len());
                let known = places.iter().find(|place| (place.space, place.owner) == (space, owner)).copied();
                let a = known.unwrap_or_else(|| {
                    places.push(Place { space, owner, offset: take(used, tiling.rows * geometry.a_bytes()) });
                    places[places.len() - 1]
                });

                // A transient panel follows the rows, and the sums go to the end of the core's output.
                let b = is_transient.then(|| take(used, panel.columns.len() * geometry.row_bytes()));
                let c = step.take_piece(self.pieces.len(), panel, Load::of(geometry, tiling, panel.columns.len()));
                self.pieces.push(Piece {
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
        step.blocks.push(index);
        self.blocks.push(RowBlock {
            step: step_index,
            rows,
            inputs,
            parts: ranges,
            pieces: first_piece..self.pieces.len(),
            due: Some(step_index),
            feeds: None,
            encoding,
            draining,
        });
        index
    }

    /// Has a block encoded before an earlier step than its own.
    pub fn encode_before(&mut self, block: usize, due: usize) {
        self.blocks[block].due = Some(due);

        // Its rows hold a buffer from the step that runs meanwhile until its own.
        self.input_slots = self.input_slots.max(self.blocks[block].step - due + 2);
    }

    /// Has the host make one block's rows as it drains another of as many, in an earlier step.
    pub fn feed(&mut self, from: usize, to: usize) {
        self.blocks[from].feeds = Some(to);
        self.blocks[to].due = None;
        self.input_slots = self.input_slots.max(self.blocks[to].step - self.blocks[from].step);
    }
}

impl Piece {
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
                // order. Beside int4 a row of A may be two `halves`, its high and its low nibbles.
                let plain = Matmul::new(geometry.precision, m, k, n);
                let by_slices = geometry.halves * (along * tiling.rows + tile.start * slice_bytes);
                let (task, a_offset) = match geometry.order() {
                    Order::Rows => {
                        let form = Form::Row { a_pitch: geometry.row_bytes(), c_pitch: FP32_BYTES * width };
                        (Matmul { form, ..plain }, tile.start * geometry.row_bytes() + along)
                    }
                    Order::Tall => (Matmul { form: Form::Tall, ..plain }, by_slices),
                    Order::Cube => (Matmul::rk3576(m, k, n), by_slices),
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
            for step in &plan.steps {
                let mut written = [0; CORES];
                for submit in &step.submits {
                    let mut tasks = [0; CORES];
                    for piece in submit.pieces.iter().map(|&piece| &plan.pieces[piece]) {
                        for (task, [a, _, c]) in piece.tasks() {
                            task.task(regcmd::Dialect::Short).unwrap();
                            assert!(task.n <= 4096);
                            let is_narrow = task.extents()[1] <= 128 << 10;
                            assert!(task.m * precision.bytes(task.k) <= if is_narrow { 8 } else { 10 } * 32768);
                            assert!(a + task.extents()[0] <= step.load(0, piece.a.owner).input);
                            assert_eq!(c, written[piece.core], "outputs are dense and in order");
                            written[piece.core] += task.extents()[2];
                            tasks[piece.core] += 1;
                            macs += task.m * task.k * task.n;
                        }
                    }
                    assert_eq!(tasks, submit.loads.map(|load| load.tasks));
                    assert!(submit.loads.iter().all(|load| load.fits_a_job()));
                }
                for (load, written) in step.usage[0].loads.iter().zip(written) {
                    assert!(load.output == written && load.output.max(load.input) <= SCRATCH_BYTES);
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
