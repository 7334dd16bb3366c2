//! Jobs: some stripes of one matrix, whose weights are one piece of the feed. Here is all that they transfer.

use super::Pass;
use super::chunk::{Chunk, Segment};
use crate::dma::{FeedRequest, FeedRequests, Loan, Pieces, Rows, Transfers};
use crate::hvx::zero_from;
use crate::ops::convert;
use crate::pool::Worker;
use crate::tensor::Tensor;
use core::ops::Range;
use fastrpc_idl::{DataType, TileFormat, VECTOR_BYTES};

const STRIPE_ROWS: usize = TileFormat::ROWS;

impl Pass<'_> {
    /// The lines in which a stripe travels: one of tiles, or a row of floats each.
    #[inline(always)]
    fn lines_in_stripe(&self) -> usize {
        if self.tiles.is_some() { 1 } else { STRIPE_ROWS }
    }

    /// Vectors from one of those to the next in VTCM.
    #[inline(always)]
    fn line_pitch(&self) -> usize {
        if self.tiles.is_some() { self.stripe_len } else { self.stripe_len / STRIPE_ROWS }
    }
}

/// Requests from the feed a piece for each job of one matrix, which has these indices along dimensions 2 and 3. A line is a
/// stripe of tiles, or one row of floats.
///
/// `pass.share` is the stripes that this NPU computes, of which a job takes `share.job`. Each target that has some of those gets
/// a request. A target is a tensor of weights with its result.
#[inline(never)]
pub fn request_weights(feed_requests: &mut FeedRequests, pass: &Pass, [inner, outer]: [usize; 2]) {
    let lines_in_stripe = pass.lines_in_stripe();
    for (target, stripes, jobs) in pass.share.parts() {
        let [weights, _] = &pass.targets[target];
        // A gate's piece also has the same stripes of the second target's weights.
        let up = pass.gated.then(|| &pass.targets[1][0]);
        // These count lines. Tiles are padded to whole stripes in memory, but rows of floats may end within the last.
        let first = stripes.start * lines_in_stripe;
        let end = if pass.tiles.is_some() { stripes.end } else { weights.shape[1].min(stripes.end * STRIPE_ROWS) };
        let offset = |weights: &Tensor| weights.row([first, inner, outer]) + pass.skipped_bytes;
        let request = FeedRequest {
            addresses: [offset(weights), up.map_or(0, offset)],
            lines: end - first,
            line_bytes: pass.fetched_bytes,
            stride: weights.strides[0],
            pitch: pass.line_pitch() * VECTOR_BYTES,
            piece_lines: pass.share.job * lines_in_stripe,
        };
        feed_requests.place(weights, up, request, jobs);
    }
}

/// It is kept small enough for the compiler to move without calling `memcpy`.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub segment: &'a Segment,
    /// Which of the pass's targets. With a gate, the same stripes of the second count too.
    pub target: usize,
    /// Its first stripe there, and their count.
    pub first: usize,
    pub count: usize,
    /// The weight rows that exist in them.
    weight_rows: usize,
    /// Its number among those of all threads.
    piece: usize,
}

/// The jobs of one thread.
#[derive(Clone)]
pub struct Jobs<'a> {
    pass: &'a Pass<'a>,
    segments: &'a [Segment],
    /// In the first of those, as [`Share`](super::share::Share) counts.
    position: usize,
    piece: usize,
}

impl<'a> Jobs<'a> {
    pub fn new(pass: &'a Pass<'a>, chunk: &'a Chunk<'a>, thread: usize) -> Self {
        Self { pass, segments: &chunk.segments, position: thread * pass.share.job, piece: thread }
    }
}

impl<'a> Iterator for Jobs<'a> {
    type Item = Job<'a>;

    /// Gives the thread's next job. The jobs of one segment after another are dealt to the threads in turn, and each has
    /// the feed's next piece.
    ///
    /// Each segment meets all the stripes of this process's `share`, and `position` counts through those, with each target's
    /// padded to whole jobs.
    #[inline(always)]
    fn next(&mut self) -> Option<Job<'a>> {
        let share = &self.pass.share;
        let threads = self.pass.blocking.threads as usize;
        while self.position >= share.len() {
            self.segments.split_off_first()?;
            self.position -= share.len();
        }
        let (target, first, weight_rows) = share.job_at(self.position);
        let count = weight_rows.div_ceil(STRIPE_ROWS);
        let job = Job { segment: self.segments.first()?, target, first, count, weight_rows, piece: self.piece };
        self.position += threads * share.job;
        self.piece += threads;
        Some(job)
    }
}

impl<'a> Job<'a> {
    /// Whether [`weights`](Self::weights) would not have to wait.
    #[inline(always)]
    pub fn has_weights(&self, pieces: Pieces) -> bool {
        pieces.has_arrived(self.piece)
    }

    /// Waits for its weights, which are padded with zeros to whole stripes. With a gate, the second half has the other target's.
    #[inline(always)]
    pub fn weights<'p>(&self, pass: &Pass, pieces: Pieces<'p>, worker: &mut Worker) -> Loan<'p> {
        let mut loan = pieces.take(self.piece, worker);
        if pass.tiles.is_none() || pass.columns < pass.width {
            self.pad(pass, &mut loan);
        }
        loan
    }

    /// Clears the columns and the rows that the job's weights lack for whole stripes of the pass's width. Whatever lay in
    /// the ring could be NaN, which a zero activation would not cancel. Floats of one byte are widened here too. A line is
    /// a stripe of tiles, or one row of floats.
    #[inline(never)]
    fn pad(&self, pass: &Pass, loan: &mut Loan) {
        let lines = if pass.tiles.is_some() { self.count } else { self.weight_rows };
        // With a gate, the piece has such a part for each of its two matrices.
        for weights in loan.vectors().chunks_mut(pass.share.job * pass.stripe_len) {
            let (present, absent) = weights[..self.count * pass.stripe_len].split_at_mut(lines * pass.line_pitch());
            if pass.columns < pass.width {
                present.chunks_mut(pass.line_pitch()).for_each(|line| zero_from(line, pass.fetched_bytes));
            }
            if pass.weights.data_type == DataType::F8_E4M3 {
                present.chunks_mut(pass.line_pitch()).for_each(convert::f8_to_f16);
            }
            zero_from(absent, 0);
        }
    }

    #[inline(always)]
    pub fn result(&self, pass: &Pass<'a>) -> &'a Tensor<'a> {
        &pass.targets[self.target][1]
    }

    /// The bytes that it makes of each row of its result. A stripe makes one vector.
    #[inline(always)]
    pub fn result_bytes(&self) -> Range<usize> {
        let start = self.first * VECTOR_BYTES;
        start..start + self.weight_rows * size_of::<f32>()
    }

    /// What its products are added to: the results so far, or in the first pass the addend.
    #[inline(always)]
    pub fn earlier(&self, pass: &Pass<'a>) -> Option<&'a Tensor<'a>> {
        if pass.first_column > 0 { Some(self.result(pass)) } else { pass.operands.addend }
    }

    /// Whether its products are added to an addend of one row, which serves all.
    #[inline(always)]
    pub fn has_bias(&self, pass: &Pass) -> bool {
        pass.first_column == 0 && pass.operands.addend.is_some_and(|addend| addend.shape[1] == 1)
    }

    /// Fetches its part of the `earlier` tensor, which its products are added to, into a slot after the results. Of a bias
    /// it fetches the one row. A stripe makes one vector of each row.
    #[inline(never)]
    pub fn fetch_earlier(&self, (pass, chunk): (&Pass, &Chunk), earlier: &Tensor, transfers: &mut Transfers) {
        let at = pass.layout.results;
        if self.has_bias(pass) {
            let offset = self.first * VECTOR_BYTES;
            let bytes = self.weight_rows * size_of::<f32>();
            return transfers.fetch(earlier, Rows { offset, bytes, count: 1, at, pitch: 0 });
        }
        self.for_rows(chunk, earlier, at, |rows| transfers.fetch(earlier, rows));
    }

    /// Stores its results, from the start of a slot.
    #[inline(always)]
    pub fn store(&self, (pass, chunk): (&Pass<'a>, &Chunk), transfers: &mut Transfers) {
        let result = self.result(pass);
        self.for_rows(chunk, result, 0, |rows| transfers.store(result, rows));
    }

    /// Visits the transfers of its part of a tensor like the result, which start at vector `at` of the slot.
    #[inline(always)]
    fn for_rows(&self, chunk: &Chunk, tensor: &Tensor, at: usize, mut visit: impl FnMut(Rows)) {
        chunk.for_runs(self.segment, 0..self.segment.rows, |position, run| {
            let offset = run.slice + run.first * tensor.strides[0] + self.first * VECTOR_BYTES;
            let bytes = self.weight_rows * size_of::<f32>();
            visit(Rows { offset, bytes, count: run.rows, at: at + position * self.count, pitch: self.count });
        });
    }
}
