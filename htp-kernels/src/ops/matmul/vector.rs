//! The jobs of a product on HVX.

use super::chunk::{Chunk, Segment};
use super::jobs::Job;
use super::{Pass, Product, float, quantised};
use crate::dma::{Pieces, Stage, Transfers};
use crate::hvx::{Vector, fence};
use crate::monitor::Probe;
use crate::ops::pointwise;
use crate::pool::Worker;
use crate::staging::Staged;
use crate::{CHIP, ieee};
use fastrpc_idl::trace::Phase;

/// The stage that takes one thread's jobs through a chunk.
pub struct Multiply<'a> {
    pub pass: &'a Pass<'a>,
    pub chunk: &'a Chunk<'a>,
    pub prepared: Staged<'a, 'a>,
    pub pieces: Pieces<'a>,
}

impl Multiply<'_> {
    /// Multiplies the job's stripes of one matrix, which start `weights`, by its segment's rows. Each row of `results` gets
    /// a vector for each stripe. It first waits until all rows are prepared.
    #[inline(always)]
    fn multiply(&self, job: &Job, weights: &[Vector], results: &mut [Vector], probe: Probe) {
        let pass = self.pass;
        let stripe_len = self.pass.stripe_len;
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
        // Only quantised weights have packed loops.
        let Some(loops) = &pass.loops else { return self.multiply_floats(job, product, probe) };
        probe.span(
            Phase::HvxCompute,
            job.first,
            #[inline(always)]
            || quantised::multiply(pass, loops, product),
        );
        // Put right the results of the rows that were huge or not finite when they were quantised.
        if !self.chunk.delicate.is_empty() {
            quantised::restore(self.chunk, first_row..first_row + rows, results, job.count);
        }
    }

    /// Multiplies the stripes of a gate's two targets, which are the halves of `weights`.
    #[inline(never)]
    fn multiply_both(&self, job: &Job, weights: &[Vector], (gate, up): (&mut [Vector], &mut [Vector]), probe: Probe) {
        self.multiply(job, weights, gate, probe);
        self.multiply(job, &weights[weights.len() / 2..], up, probe);
    }

    #[inline(never)]
    fn multiply_floats(&self, job: &Job, product: Product, probe: Probe) {
        probe.span(Phase::HvxCompute, job.first, || float::multiply(self.pass, product, self.chunk));
    }
}

impl<'a> Stage for Multiply<'a> {
    type Job = Job<'a>;

    #[inline(always)]
    fn fetch(&self, job: &Job<'a>, transfers: &mut Transfers) {
        if let Some(earlier) = job.earlier(self.pass) {
            job.fetch_earlier((self.pass, self.chunk), earlier, transfers);
        }
    }

    /// Multiplies a job's weights by its segment's rows on HVX, and applies any gate or addition. It leaves the results at
    /// the start of the slot. After them, the slot has what they are added to, or room for a gate's two products.
    #[inline(always)]
    fn compute(&mut self, job: &Job<'a>, slot: &mut [Vector], worker: &mut Worker) {
        let pass = self.pass;
        let probe = worker.probe;
        let len = job.segment.rows * job.count;
        let (results, extras) = slot.split_at_mut(pass.layout.results);
        let mut loan = job.weights(pass, self.pieces, worker);

        // The loan ends as soon as the products are done, so that the feed can refill its room.
        if pass.gated {
            // The pointwise kernels take vectors in pairs.
            let even = len.next_multiple_of(2);
            let (gate, up) = extras[..2 * even].split_at_mut(even);
            self.multiply_both(job, loan.vectors(), (gate, up), probe);
            drop(loan);
            return probe.span(Phase::Output, job.first, || {
                pointwise::apply(&pass.params.gate, gate);
                pointwise::combine(&pass.params.gate, gate, up, results);
            });
        }
        self.multiply(job, loan.vectors(), results, probe);
        drop(loan);
        if job.earlier(pass).is_some() {
            // A bias is one row, which serves all.
            let period = if job.has_bias(pass) { job.count } else { len };
            add_repeating(&mut results[..len], &extras[..period]);
        }
    }

    fn store(&self, job: &Job<'a>, transfers: &mut Transfers) {
        job.store((self.pass, self.chunk), transfers);
    }
}

/// Adds `terms`, which repeat, to `results`. They are a fused `ADD`'s operand, or the results of earlier passes. It
/// rounds as the CPU would for an `ADD`.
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
