//! Independent products, from the caller's rows to the caller's results.

use crate::cost::Work;
use crate::device::outside_pools;
use crate::driver::{Buffer, MAX_TASKS};
use crate::encode::{Columns, Encoding, Side};
use crate::execute::{InputRows, Passes, Sums};
use crate::float::FP32_BYTES;
use crate::local::{self, with_row};
use crate::plan::{Geometry, Needs, OVERLAP_CYCLES, Panel, Part, Plan, Setup, Stage, Subproduct, even_runs};
use crate::product::Sink;
use crate::{Chip, Device, Matrix, Output, Precision, Product, Result, Right};
use rayon::prelude::*;
use std::ops::Range;
use std::sync::OnceLock;

local::rows!(RESULTS: f32);

/// Which part of which product a block is.
struct Origin {
    product: usize,
    first_row: usize,
    first_panel: usize,
}

/// Packs products into rounds.
pub struct Planner<'a> {
    setup: &'a Setup<'a>,
    pub plan: Plan,
    /// By block.
    origins: Vec<Origin>,
}

impl<'a> Planner<'a> {
    pub fn new(setup: &'a Setup<'a>) -> Self {
        Self { setup, plan: Plan::new(setup), origins: Vec::new() }
    }

    /// Adds the row blocks of product number `product`: `rows` rows of A times the `panels` of a B that is packed as
    /// `geometry`. `is_transient` says that the call itself must pack B.
    pub fn add(&mut self, product: usize, rows: usize, geometry: Geometry, panels: &[Panel], is_transient: bool) {
        if rows == 0 || panels.is_empty() {
            return;
        }
        // `reading` is the cost, for each row, of reading the caller's floats, and `writing` below is the same for its
        // results. A `Stage` is how the planner takes products that share their rows. Here it has just one.
        let reading = Work::of_bytes(FP32_BYTES * geometry.depth);
        let stage = |panels| Stage { parts: vec![Part { geometry, panels, input: 0, is_transient }], before: reading };
        // A very wide product takes its panels in several runs, so that scratch has room for half a tile of rows, or for
        // all there are. At least two rows are asked for, since `most_rows` gives 1 even if none fits.
        let mut most_panels = panels.len();
        while most_panels > 1 {
            let run = stage(&panels[..most_panels]);
            if self.setup.most_rows(&run) >= rows.min(run.tile_rows() / 2).max(2) {
                break;
            }
            most_panels = most_panels.div_ceil(2);
        }

        // Each run has a block for each chunk of the rows. Only the first chunk may share a round with earlier products.
        for run in even_runs(panels.len(), most_panels, 1) {
            let columns = panels[run.clone()].iter().map(|panel| panel.columns.len()).sum::<usize>();
            let stages = [stage(&panels[run.clone()])];
            let writing = Work::of_bytes(FP32_BYTES * columns);
            let chunks = even_runs(rows, self.setup.chunk_rows(rows, &stages, writing), 1);
            let [stage] = &stages;
            let encoding = reading + stage.encoding();
            let draining = stage.summing() + writing;
            for chunk in chunks {
                if chunk.start > 0 || !self.has_room(stage, chunk.len()) {
                    self.plan.open_round();
                }
                let rows = chunk.len();
                self.plan.add(rows, &stage.parts, encoding * rows + stage.packing(), draining * rows);
                self.origins.push(Origin { product, first_row: chunk.start, first_panel: run.start });
            }
        }
    }

    /// Whether a row block of so many rows, with the products of `stage`, should join the last round. It must fit the
    /// scratch, and some core must still be short of work. Once each has `OVERLAP_CYCLES`, a new round is better, as the
    /// host's work can then overlap the NPU's.
    fn has_room(&self, stage: &Stage, rows: usize) -> bool {
        let Some(round) = self.plan.rounds.last() else { return false };
        let needs = Needs::of(&stage.parts);
        // `usage` has an entry for each address space that the round uses, with a demand for each core. So a core that is
        // busy in two spaces counts twice.
        let demands = || round.usage.iter().flat_map(|usage| usage.demands);
        let busy = demands().filter(|demand| demand.cycles >= OVERLAP_CYCLES || demand.tasks >= MAX_TASKS).count();
        busy < self.setup.cores.len()
            && demands().all(|demand| {
                demand.input + needs.fixed_input + rows * needs.row_input <= self.setup.scratch
                    && demand.output + rows * needs.row_output <= self.setup.scratch
            })
    }
}

/// The caller's results, of which threads write different parts.
#[derive(Clone, Copy)]
enum Results<'a> {
    /// Floats or integers, in rows of so many.
    Dense(*mut f32, usize),
    Scattered(&'a (dyn Fn(usize, usize, &[f32]) + Sync)),
}

// SAFETY: the pointer stands for a `&mut [f32]`, and no two threads are given the same elements.
unsafe impl Sync for Results<'_> {}
// SAFETY: as for `Sync`.
unsafe impl Send for Results<'_> {}

/// The passes of one call.
struct Batch<'a> {
    chip: Chip,
    operands: Vec<(Matrix<'a>, Right<'a>, Results<'a>)>,
    origins: Vec<Origin>,
    /// By product, for a transient B. Resident weights keep their own.
    encodings: Vec<Option<Encoding>>,
    /// By subproduct, for a transient B.
    columns: Vec<OnceLock<Columns>>,
}

impl Batch<'_> {
    /// Plans all the products, and gives for each row block the product, rows and panels that it comes from. Transient
    /// operands go to address space `space`. `turn` says which core gets the next panel, and is moved on.
    fn plan(&self, setup: &Setup, space: usize, turn: &mut usize) -> (Plan, Vec<Origin>) {
        let mut planner = Planner::new(setup);
        for (index, &(a, b, _)) in self.operands.iter().enumerate() {
            let geometry = b.geometry(self.chip, a.rows);
            if let Right::Resident(weights) = b {
                let is_transient = false;
                planner.add(index, a.rows, geometry, &weights.panels, is_transient);
            } else {
                // A transient panel shares the input buffer with the rows, and keeps to a quarter of it, unless one kernel
                // group is more.
                let panels = geometry.panels(setup.cores, setup.scratch / 4, turn);
                let panels = Vec::from_iter(panels.map(|panel| Panel { space, ..panel }));
                let is_transient = true;
                planner.add(index, a.rows, geometry, &panels, is_transient);
            }
        }
        (planner.plan, planner.origins)
    }

    fn encoding(&self, product: usize) -> &Encoding {
        match self.operands[product].1 {
            Right::Resident(weights) => &weights.encoding,
            Right::Transient(_) => self.encodings[product].as_ref().expect("each transient operand has one"),
        }
    }

    /// Adds up one row's partial sums, and writes them to the caller's results: as scaled floats, or for a product of
    /// integers as the bits of exact int32. `row` counts from the start of the row block.
    fn finish(&self, sums: &Sums, row: usize) {
        let Origin { product, first_row, first_panel } = self.origins[sums.block];
        let (_, b, results) = self.operands[product];
        // Such a row block has one part and one encoding, both number 0. `real` leaves out the columns that are padding,
        // and `columns` has the scale of each column.
        for (number, subproduct, partials) in sums.of(0, row) {
            let real = subproduct.columns.start..subproduct.columns.end.min(subproduct.geometry.columns);
            let columns = match b {
                Right::Resident(weights) => &weights.columns[first_panel + subproduct.panel],
                Right::Transient(_) => self.columns[number].get().expect("it was packed"),
            };
            let finish = |out: &mut [f32]| self.encoding(product).finish(partials, sums.scales(0, row), columns, out);
            match results {
                Results::Dense(start, columns) => {
                    let first = (first_row + row) * columns + real.start;
                    // SAFETY: `Product::new` has checked the length, and only this subproduct has these columns of the row.
                    finish(unsafe { std::slice::from_raw_parts_mut(start.add(first), real.len()) })
                }
                Results::Scattered(write) => with_row(&RESULTS, real.len(), |out| {
                    finish(out);
                    write(first_row + row, real.start, out)
                }),
            }
        }
    }
}

impl Passes for Batch<'_> {
    fn panel(&self, subproduct: &Subproduct) -> (&Buffer, usize) {
        let origin = &self.origins[subproduct.block];
        let Right::Resident(weights) = self.operands[origin.product].1 else {
            unreachable!("it would be in the input")
        };
        weights.panel(origin.first_panel + subproduct.panel)
    }

    fn pack(&self, index: usize, subproduct: &Subproduct, out: &mut [u8]) {
        let product = self.origins[subproduct.block].product;
        let Right::Transient(matrix) = self.operands[product].1 else { return };
        self.columns[index]
            .get_or_init(|| self.encoding(product).panel(matrix, subproduct.geometry, subproduct.columns.clone(), out));
    }

    /// Either turns the sums `from` of some rows into the caller's results, or encodes those rows of the caller's A into
    /// `to`, in its one encoding, number 0. It is never both, as these products are independent.
    fn pass(&self, rows: Range<usize>, from: Option<&Sums>, to: Option<&mut InputRows>) {
        if let Some(sums) = from {
            rows.for_each(|row| self.finish(sums, row));
        } else if let Some(to) = to {
            let Origin { product, first_row, .. } = self.origins[to.block];
            let (a, b, _) = self.operands[product];
            let geometry = b.geometry(self.chip, a.rows);
            for row in rows {
                to.write(0, row, |out| self.encoding(product).row(a, Side::A, geometry, first_row + row, out));
            }
        }
    }
}

impl Right<'_> {
    /// How B is packed for a product with so many rows of A. A transient B is packed as int8 if it holds integers, and
    /// otherwise as fp16.
    fn geometry(self, chip: Chip, rows: usize) -> Geometry {
        match self {
            Self::Resident(weights) => weights.geometry,
            Self::Transient(matrix) => {
                let precision = if matrix.is_exact() { Precision::Int8 } else { Precision::Fp16 };
                Geometry::transient(chip, precision, rows, matrix.depth, matrix.rows)
            }
        }
    }
}

impl Device {
    /// Computes C = A × Bᵀ.
    pub fn matmul<'a>(&self, a: Matrix<'a>, b: impl Into<Right<'a>>, c: impl Into<Output<'a>>) -> Result<()> {
        self.run(&mut [Product::new(a, b, c)?])
    }

    /// Computes a batch of independent products, such as a layer's experts.
    ///
    /// Small ones go to the cores in turn and share a submit. Large ones are cut by rows, and the host encodes the next
    /// and sums the last while the NPU runs. After an error the outputs are incomplete, but hold nothing from a failed job.
    pub fn run(&self, products: &mut [Product]) -> Result<()> {
        let chip = self.info().chip;
        for Product { a, b, .. } in products.iter() {
            match b {
                Right::Resident(weights) => weights.check_device(self)?,
                Right::Transient(_) => chip.require(b.geometry(chip, a.rows).precision)?,
            }
        }

        // Threads write different parts of each result, so the borrows become pointers.
        let operands = Vec::from_iter(products.iter_mut().map(|Product { a, b, c }| {
            let columns = b.geometry(chip, a.rows).columns;
            let results = match c {
                Sink::Dense(Output::F32(elements)) => Results::Dense(elements.as_mut_ptr(), columns),
                Sink::Dense(Output::I32(elements)) => Results::Dense(elements.as_mut_ptr().cast(), columns),
                Sink::Scattered(write) => Results::Scattered(*write),
            };
            (*a, *b, results)
        }));
        let mut batch = Batch { chip, operands, origins: Vec::new(), encodings: Vec::new(), columns: Vec::new() };
        // A worker of the caller's rayon pool could deadlock, by taking up a job that wants the device while it holds that.
        outside_pools(move || {
            let state = &mut *self.0.settled_state()?;
            let space = state.memory.current;
            // `turn` says which core gets the next panel. `origins` has the product, first row and first panel of each row
            // block.
            let (plan, origins) = self.0.prepare(state, |setup, turn| batch.plan(setup, space, turn))?;

            // An operand that is packed for this call needs an encoding, chosen from its values. `columns` will keep the
            // scales of each subproduct's columns, from when they are packed.
            let transient = |&(_, b, _): &(Matrix, Right, Results)| match b {
                Right::Transient(matrix) if matrix.is_exact() => Some(Encoding::Exact),
                Right::Transient(matrix) => Some(Encoding::half(matrix)),
                Right::Resident(_) => None,
            };
            if batch.operands.iter().any(|(_, b, _)| matches!(b, Right::Transient(_))) {
                batch.encodings = self.0.threads.install(|| batch.operands.par_iter().map(transient).collect());
                batch.columns.resize_with(plan.subproducts.len(), OnceLock::new);
            }
            batch.origins = origins;
            self.0.execute(state, &plan, &batch)
        })
    }
}
