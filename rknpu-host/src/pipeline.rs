//! Chains of products. Between two of them a row passes through the host once, and stays in one thread's cache meanwhile.

use crate::cost::Work;
use crate::device::outside_pools;
use crate::driver::Buffer;
use crate::encode::Side;
use crate::execute::{InputRows, Passes, Scales, Sums};
use crate::local::{self, with_row};
use crate::plan::{self, Part, Subproduct};
use crate::{Device, Error, Result, Weights};
use rayon::prelude::*;
use std::ops::Range;

local::rows!(PADDED: f32);

/// Products that take the same rows.
pub struct Stage<'a> {
    /// They must have one depth, and have been uploaded as floats.
    pub weights: Vec<&'a Weights>,
    /// What the pass before them does for each row, beside reading sums and feeding rows. It only steers the plan.
    pub before: Work,
}

/// One row in one pass of a [pipeline](Device::pipeline).
pub struct Row<'a, 'b> {
    /// The number of the stage that it leads to. The last pass has that after the last stage's.
    pub pass: usize,
    /// Which of the pipeline's rows it is.
    pub index: usize,
    /// The same within its chunk.
    local: usize,
    from: Option<(&'a Sums<'a>, &'a Stage<'a>)>,
    to: Option<(&'a mut InputRows<'b>, &'a [&'a Weights])>,
}

impl Row<'_, '_> {
    /// Fills `out` with this row's results for product number `product` of the stage before, a stage being the products
    /// that share an input. It panics unless there is that product, and `out` has one element for each of its columns.
    pub fn read(&self, product: usize, out: &mut [f32]) {
        let (sums, stage) = self.from.expect("the first pass has no results to read");
        let weights = stage.weights[product];
        assert_eq!(out.len(), weights.geometry.columns);
        // `local` is the row's number within its chunk. `real` leaves out the columns that are padding.
        for (_, subproduct, partials) in sums.of(product, self.local) {
            let real = subproduct.columns.start..subproduct.columns.end.min(out.len());
            let scales = sums.scales(subproduct.input, self.local);
            weights.encoding.finish(partials, scales, &weights.columns[subproduct.panel], &mut out[real]);
        }
    }

    /// Gives these values to the pipeline's next products, as their input for this row. It panics in the last pass, on a
    /// second call, and unless there are as many values as those products' depth.
    pub fn feed(&mut self, values: &[f32]) {
        let (rows, encodings) = self.to.take().expect("a row is fed once, and not in the last pass");
        // The row is encoded once for each encoding that the stage's weights use.
        for (input, weights) in encodings.iter().enumerate() {
            with_row(&PADDED, weights.geometry.padded_depth(), |row| {
                let (real, padding) = row.split_at_mut(weights.geometry.depth);
                real.copy_from_slice(values);
                padding.fill(0.0);
                rows.write(input, self.local, |out| weights.encoding.floats(row, Side::A, weights.geometry, out));
            });
        }
    }

    /// Ends the host's pass for this row. If the caller has not fed it to the next products, it becomes zeros with a scale
    /// of NaN in each encoding, so that the NPU gets no stale bytes, and its results will be NaN.
    fn end(self) {
        let Some((rows, encodings)) = self.to else { return };
        for input in 0..encodings.len() {
            rows.write(input, self.local, |out| {
                out.fill(0);
                Scales::of(f32::NAN)
            });
        }
    }
}

/// The passes of one call. Its blocks are numbered `stage × chunks + chunk`.
struct Pipeline<'a> {
    stages: &'a [Stage<'a>],
    /// For each stage, the first weights of each encoding.
    encodings: Vec<Vec<&'a Weights>>,
    /// The first row of each chunk.
    starts: Vec<usize>,
    pass: &'a (dyn Fn(&mut Row) + Sync),
}

impl Passes for Pipeline<'_> {
    fn panel(&self, subproduct: &Subproduct) -> (&Buffer, usize) {
        self.stages[subproduct.block / self.starts.len()].weights[subproduct.part].panel(subproduct.panel)
    }

    /// Calls the caller's function for some rows of a chunk, between two stages of products. `from` has the sums of the
    /// stage before, and is `None` in the first pass. `to` takes the input of the next, and is `None` in the last.
    fn pass(&self, rows: Range<usize>, from: Option<&Sums>, mut to: Option<&mut InputRows>) {
        let chunks = self.starts.len();
        // The row block that these rows go into, numbered `stage × chunks + chunk`. After the last stage, it is the number
        // that a further one would have.
        let next = from.map(|sums| sums.block + chunks).or(to.as_ref().map(|rows| rows.block)).unwrap_or(0);
        let pass = next / chunks;
        let start = self.starts[next % chunks];
        for local in rows {
            let from = from.map(|sums| (sums, &self.stages[pass - 1]));
            let to = to.as_deref_mut().map(|rows| (rows, &self.encodings[pass][..]));
            let mut row = Row { pass, index: start + local, local, from, to };
            (self.pass)(&mut row);
            row.end();
        }
    }
}

impl<'a> Stage<'a> {
    /// Fails unless the stage has weights, and all are on this device, were uploaded from floats, have one depth, and have
    /// columns.
    fn check(&self, device: &Device) -> Result<()> {
        self.weights.iter().try_for_each(|weights| weights.check_device(device))?;
        let suits = |weights: &&Weights| {
            let geometry = weights.geometry;
            geometry.depth == self.weights[0].geometry.depth && geometry.columns > 0 && !weights.encoding.is_exact()
        };
        let refusal = || Error::Invalid("a stage needs weights, all of floats, of one depth and with columns".into());
        (!self.weights.is_empty() && self.weights.iter().all(suits)).then_some(()).ok_or_else(refusal)
    }

    /// Gives the stage as the planner takes it, and the first weights of each distinct encoding. Each part's `input` is an
    /// index into those, so products that share an encoding share their encoded rows.
    fn planned(&self) -> (plan::Stage<'a>, Vec<&'a Weights>) {
        let mut encodings = Vec::<&Weights>::new();
        let parts = Vec::from_iter(self.weights.iter().map(|&weights| {
            let input =
                encodings.iter().position(|known| known.encoding.is_same(&weights.encoding)).unwrap_or_else(|| {
                    encodings.push(weights);
                    encodings.len() - 1
                });
            Part { geometry: weights.geometry, panels: &weights.panels, input, is_transient: false }
        }));
        (plan::Stage { parts, before: self.before }, encodings)
    }
}

impl Device {
    /// Takes `rows` rows through a sequence of stages, each of which is some products that share their input. `pass` gets
    /// each row before each stage and after the last: it [reads](Row::read) the results of the stage before, and
    /// [feeds](Row::feed) the next. `last` is the work of that last pass for the cost model, as in [`Stage::before`].
    ///
    /// The rows go in chunks, so that the passes run while the NPU does. A pass has ended for all rows before the next
    /// starts. `pass` is called from several threads, and must not use the device or drop weights. If memory is short, the
    /// error comes before its first call.
    pub fn pipeline(&self, rows: usize, stages: &[Stage], last: Work, pass: &(dyn Fn(&mut Row) + Sync)) -> Result<()> {
        stages.iter().try_for_each(|stage| stage.check(self))?;
        let (planned, encodings): (Vec<_>, _) = stages.iter().map(Stage::planned).unzip();
        outside_pools(|| {
            let state = &mut *self.0.settled_state()?;

            // Without a product there is only the last pass, and nothing to plan.
            if stages.is_empty() || rows == 0 {
                state.spent += self.0.model.host(last * rows, rows);
                let alone = |index| pass(&mut Row { pass: 0, index, local: index, from: None, to: None });
                self.0.threads.install(|| (0..rows).into_par_iter().for_each(alone));
                return Ok(());
            }
            let (plan, ()) = self.0.prepare(state, |setup, _| (setup.plan(rows, &planned, last), ()))?;

            // The first stage's blocks tell how the rows were cut.
            let chunks = plan.blocks[..plan.blocks.len() / stages.len()].iter();
            let starts = chunks.scan(0, |start, block| Some(std::mem::replace(start, *start + block.rows))).collect();
            self.0.execute(state, &plan, &Pipeline { stages, encodings, starts, pass })
        })
    }
}
