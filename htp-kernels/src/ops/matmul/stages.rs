//! The two pipeline stages of a chunk: what they transfer, and how they pad it for the engines.

use super::chunk::{Chunk, Segment};
use super::range::Fit;
use super::{Pass, Product, float, matrix, order, quantised};
use crate::dma::{Loan, Pieces, Rows, Stage, Transfers};
use crate::hmx::Desk;
use crate::hvx::{Vector, fence, zero_from};
use crate::monitor::Probe;
use crate::ops::{convert, pointwise};
use crate::pool::Worker;
use crate::staging::{Scatter, Staged};
use crate::tensor::Tensor;
use crate::{CHIP, ieee};
use core::ops::Range;
use fastrpc_idl::matmul::Engine;
use fastrpc_idl::trace::Phase;
use fastrpc_idl::{DataType, TileFormat, VECTOR_BYTES};

const STRIPE_ROWS: usize = TileFormat::ROWS;

/// Fetches activation rows, and leaves them in the engine's form.
pub struct Prepare<'a> {
    pub pass: &'a Pass<'a>,
    pub chunk: &'a Chunk<'a>,
    pub prepared: &'a Scatter,
    /// Present for HMX.
    pub fit: Option<&'a Fit>,
}

impl<'a> Prepare<'a> {
    pub fn jobs(&self) -> impl Iterator<Item = (&'a Segment, Range<usize>)> + use<'a> {
        let step = self.pass.blocking.prepare_rows as usize;
        let starts = move |segment: &'a Segment| {
            super::steps(segment.rows, step).map(move |start| (segment, start..segment.rows.min(start + step)))
        };
        self.chunk.segments.iter().flat_map(starts)
    }

    /// Vectors in a row of fp32, padded to the 128 columns that are quantised together.
    fn pitch(&self) -> usize {
        self.pass.width.next_multiple_of(128) / 32
    }
}

impl<'a> Stage for Prepare<'a> {
    /// Some rows of a segment.
    type Job = (&'a Segment, Range<usize>);

    fn fetch(&self, (segment, rows): &Self::Job, transfers: &mut Transfers) {
        let Pass { activations, first_column, columns, .. } = *self.pass;
        let (size, pitch) = (activations.data_type.block_bytes(), self.pitch());
        self.chunk.for_runs(segment, rows.clone(), |position, run| {
            let offset = run.activations + first_column * size;
            transfers.fetch(
                activations,
                Rows { offset, bytes: columns * size, count: run.rows, at: position * pitch, pitch },
            );
        });
    }

    fn compute(&mut self, (segment, rows): &Self::Job, slot: &mut [Vector], probe: Probe) {
        let (pass, pitch, first_row) = (self.pass, self.pitch(), segment.first_row + rows.start);
        probe.span(Phase::Prepare, first_row, || {
            let fetched = &mut slot[..rows.len() * pitch];
            for row in fetched.chunks_mut(pitch) {
                if pass.activations.data_type == DataType::F16 {
                    zero_from(&mut row[..pitch / 2], pass.columns * 2);
                    convert::to_f32(DataType::F16, row);
                } else {
                    zero_from(row, pass.columns * 4);
                }
            }
            if pass.engine == Engine::Hvx && (!CHIP.extended_qfloat || pass.tiles.is_some_and(quantised::sums_blocks)) {
                for (row, values) in (first_row..).zip(fetched.chunks_mut(pitch)) {
                    match pass.tiles {
                        Some(_) => quantised::admit(self.chunk, row, values),
                        None if float::is_delicate(values) => self.chunk.delicate.insert(row),
                        None => {}
                    }
                }
            }
            let (fetched, order) = (fetched.chunks(pitch), pass.tiles.map(order::of_tiles));
            match (self.fit, pass.tiles) {
                (Some(fit), _) => {
                    matrix::prepare(pass, order, fetched, first_row, rows.end == segment.rows, (self.prepared, fit))
                }
                (None, Some(format)) => quantised::prepare(pass, format, fetched, first_row, self.prepared),
                (None, None) => float::prepare(pass, fetched, first_row, self.prepared),
            }
        });
    }
}

/// Streams weights past the prepared rows, and stores the results.
pub struct Multiply<'a> {
    pub pass: &'a Pass<'a>,
    pub chunk: &'a Chunk<'a>,
    pub prepared: Staged<'a, 'a>,
    /// Present if the weights are fed.
    pub pieces: Option<Pieces<'a>>,
    /// The number of this thread's next job, among those of all.
    pub turn: usize,
    /// That job's piece, once it has been received.
    pub loan: Option<Loan<'a>>,
    pub private: &'a mut [Vector],
    /// Present for HMX.
    pub hmx: Option<(&'a Desk<'a>, &'a Fit)>,
}

/// Some stripes of a segment's matrix.
pub struct Stripes<'a> {
    segment: &'a Segment,
    /// The weights and the result. With a gate, the same stripes of the second target count too.
    target: &'a [Tensor<'a>; 2],
    first: usize,
    count: usize,
    /// The weight rows that exist in them.
    weight_rows: usize,
}

impl<'a> Multiply<'a> {
    /// The jobs of one of `threads` threads.
    pub fn jobs(&self, thread: usize, threads: usize) -> impl Iterator<Item = Stripes<'a>> + use<'a> {
        let (Pass { share, targets, .. }, segments) = (self.pass, &self.chunk.segments);
        let (mut segment, mut position) = (0, thread * share.job);
        core::iter::from_fn(move || {
            while position >= share.len() {
                (segment, position) = (segment + 1, position - share.len());
            }
            let (segment, (target, first, weight_rows)) = (segments.get(segment)?, share.job_at(position));
            position += threads * share.job;
            Some(Stripes {
                segment,
                target: &targets[target],
                first,
                count: weight_rows.div_ceil(STRIPE_ROWS),
                weight_rows,
            })
        })
    }

    /// The transfers of a job's weights: whole stripes of tiles, or single rows of floats.
    #[inline(always)]
    fn weight_rows(&self, job: &Stripes, weights: &Tensor) -> Rows {
        let Pass { tiles, skipped_bytes, fetched_bytes, stripe_len, .. } = *self.pass;
        let (first, count, pitch) = match tiles {
            Some(_) => (job.first, job.count, stripe_len),
            None => (job.first * STRIPE_ROWS, job.weight_rows, stripe_len / STRIPE_ROWS),
        };
        let offset = weights.row([first, job.segment.matrix[0], job.segment.matrix[1]]) + skipped_bytes;
        Rows { offset, bytes: fetched_bytes, count, at: 0, pitch }
    }

    /// Visits the transfers of a job's part of `result`, which start at vector `at` of the slot.
    #[inline(always)]
    fn result_rows(&self, job: &Stripes, result: &Tensor, at: usize, mut visit: impl FnMut(Rows)) {
        self.chunk.for_runs(job.segment, 0..job.segment.rows, |position, run| {
            let (offset, bytes) =
                (run.slice + run.first * result.strides[0] + job.first * VECTOR_BYTES, job.weight_rows * 4);
            visit(Rows { offset, bytes, count: run.rows, at: at + position * job.count, pitch: job.count });
        });
    }

    /// What the job's products are added to: the results so far, or in the first pass the addend.
    #[inline(always)]
    fn earlier(&self, job: &Stripes<'a>) -> Option<&'a Tensor<'a>> {
        if self.pass.first_column > 0 { Some(&job.target[1]) } else { self.pass.addend }
    }

    /// Fetches what only some jobs need.
    #[inline(never)]
    fn fetch_extras(&self, job: &Stripes<'a>, transfers: &mut Transfers) {
        let (layout, at) = (&self.pass.layout, self.pass.layout.weights + self.pass.layout.results);
        match self.earlier(job) {
            Some(bias) if self.is_bias(bias) => transfers.fetch(
                bias,
                Rows { offset: job.first * VECTOR_BYTES, bytes: job.weight_rows * 4, count: 1, at, pitch: 0 },
            ),
            Some(earlier) => self.result_rows(job, earlier, at, |rows| transfers.fetch(earlier, rows)),
            None if self.pieces.is_some() => {}
            None => {
                let [up, _] = &self.pass.targets[1];
                transfers.fetch(up, Rows { at: layout.weights / 2, ..self.weight_rows(job, up) });
            }
        }
    }

    fn is_bias(&self, earlier: &Tensor) -> bool {
        self.pass.first_column == 0 && earlier.shape[1] == 1
    }

    /// Fills up the stripes of one target. Whatever lay in the slot could be NaN, which a zero activation would not cancel.
    #[inline(never)]
    fn pad(&self, job: &Stripes, weights: &mut [Vector]) {
        let (pass, fetched) = (self.pass, self.weight_rows(job, self.pass.weights));
        let (present, absent) = weights[..job.count * pass.stripe_len].split_at_mut(fetched.count * fetched.pitch);
        if pass.columns < pass.width {
            present.chunks_mut(fetched.pitch).for_each(|row| zero_from(row, fetched.bytes));
        }
        zero_from(absent, 0);
    }

    /// Multiplies the stripes of the job's target, or of the `up` beside that gate.
    #[inline(always)]
    fn multiply(&mut self, job: &Stripes, is_up: bool, weights: &[Vector], results: &mut [Vector], probe: Probe) {
        let (pass, stripe_len) = (self.pass, self.pass.stripe_len);
        let Segment { first_row, rows, .. } = *job.segment;
        let product = Product {
            weights: &weights[..job.count * stripe_len],
            stripe_len,
            stripes: job.count,
            prepared: self.prepared.wait(),
            first_row,
            rows,
            results: &mut results[..rows * job.count],
        };
        let (None, Some(loops)) = (self.hmx, &pass.loops) else {
            return self.multiply_floats(job, is_up, product, probe);
        };
        probe.span(
            Phase::HvxCompute,
            job.first,
            #[inline(always)]
            || quantised::multiply(pass, loops, product),
        );
        if !self.chunk.delicate.is_empty() {
            quantised::restore(self.chunk, first_row..first_row + rows, results, job.count);
        }
    }

    /// The same for a gate's two targets.
    #[inline(never)]
    fn multiply_both(
        &mut self,
        job: &Stripes,
        weights: &[Vector],
        (gate, up): (&mut [Vector], &mut [Vector]),
        probe: Probe,
    ) {
        self.multiply(job, false, weights, gate, probe);
        self.multiply(job, true, &weights[weights.len() / 2..], up, probe);
    }

    #[inline(never)]
    fn multiply_floats(&mut self, job: &Stripes, is_up: bool, product: Product, probe: Probe) {
        let Some(hmx) = self.hmx else {
            return probe.span(Phase::HvxCompute, job.first, || float::multiply(self.pass, product, self.chunk));
        };
        let target = self.pass.targets.iter().take_while(|&target| !core::ptr::eq(target, job.target)).count();
        matrix::multiply(self.pass, target + usize::from(is_up), product, self.private, hmx, probe);
    }
}

impl<'a> Stage for Multiply<'a> {
    type Job = Stripes<'a>;

    #[inline(always)]
    fn fetch(&self, job: &Stripes<'a>, transfers: &mut Transfers) {
        if self.pieces.is_none() {
            transfers.fetch(&job.target[0], self.weight_rows(job, &job.target[0]));
        }
        if self.pass.gated || self.earlier(job).is_some() {
            self.fetch_extras(job, transfers);
        }
    }

    #[inline(always)]
    fn receive(&mut self, worker: &mut Worker) {
        match self.pieces {
            Some(pieces) => self.loan = Some(pieces.take(self.turn, worker)),
            None => worker.carry(),
        }
        self.turn += self.pass.blocking.threads as usize;
    }

    #[inline(always)]
    fn compute(&mut self, job: &Stripes<'a>, slot: &mut [Vector], probe: Probe) {
        let (pass, len) = (self.pass, job.segment.rows * job.count);
        let (weights, rest) = slot.split_at_mut(pass.layout.weights);
        let (results, extras) = rest.split_at_mut(pass.layout.results);
        let (loan, even) = (self.loan.take(), len.next_multiple_of(2));
        if loan.is_none() && (pass.tiles.is_none() || pass.columns < pass.width) {
            weights.chunks_mut(pass.layout.weights >> u32::from(pass.gated)).for_each(|weights| self.pad(job, weights));
        }
        let weights = loan.as_ref().map_or(&*weights, |loan| loan.vectors());
        if pass.gated {
            self.multiply_both(job, weights, extras.split_at_mut(even), probe);
        } else {
            self.multiply(job, false, weights, results, probe);
        }
        drop(loan);
        if pass.gated {
            let (gate, up) = extras[..2 * even].split_at_mut(even);
            return probe.span(Phase::Output, job.first, || {
                pointwise::apply(&pass.params.gate, gate);
                pointwise::combine(&pass.params.gate, gate, up, results);
            });
        }
        if let Some(earlier) = self.earlier(job) {
            let period = if self.is_bias(earlier) { job.count } else { len };
            add_repeating(&mut results[..len], &extras[..period]);
        }
    }

    fn store(&self, job: &Stripes, transfers: &mut Transfers) {
        let [_, result] = job.target;
        self.result_rows(job, result, self.pass.layout.weights, |rows| transfers.store(result, rows));
    }
}

/// Adds `terms`, which repeat, to `results`. It rounds as the `ADD` that it stands for.
#[inline(never)]
fn add_repeating(results: &mut [Vector], terms: &[Vector]) {
    for (result, term) in results.iter_mut().zip(terms.iter().cycle()) {
        *result = ieee::add(result.cast(), term.cast()).cast();
        // Two exact sums at once are more than the registers hold.
        if !CHIP.extended_qfloat {
            fence();
        }
    }
}
