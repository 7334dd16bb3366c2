//! Chunks: the activation rows that are prepared together, grouped by weight matrix.

use super::Pass;
use crate::failure::Failure;
use crate::ops::row_set::RowSet;
use core::ops::Range;
use fastrpc_idl::matmul::{MAX_CHUNK_ROWS, MAX_SEGMENTS};
use heapless::Vec;

/// The words of a set that has a bit for each row of a chunk.
const DELICATE_WORDS: usize = MAX_CHUNK_ROWS / 32;

/// Consecutive rows of the activations, and of the results.
#[derive(Clone, Copy)]
pub struct Run {
    /// The byte offset of the first in the activations.
    pub activations: usize,
    /// The byte offset of their slice in a result.
    pub slice: usize,
    /// The first's number within that slice.
    pub first: usize,
    pub rows: usize,
}

/// The rows of a chunk that meet one weight matrix.
pub struct Segment {
    /// The matrix's indices along dimensions 2 and 3.
    pub matrix: [usize; 2],
    /// Where they start among the chunk's prepared rows.
    pub first_row: usize,
    pub rows: usize,
    /// Its part of the chunk's list of runs.
    runs: Range<usize>,
}

/// A list of the rows that are prepared and multiplied together.
pub struct Chunk<'a> {
    pass: &'a Pass<'a>,
    pub segments: Vec<Segment, MAX_SEGMENTS>,
    runs: Vec<Run, MAX_CHUNK_ROWS>,
    /// The prepared rows that HVX's own arithmetic is not good enough for.
    pub delicate: RowSet<DELICATE_WORDS>,
    /// Beside quantised weights, those of them that are finite. They have been shrunk, so that no sum overflows.
    pub shrunk: RowSet<DELICATE_WORDS>,
}

/// Makes an empty list, out of line.
///
/// Inlined beside other zeros, the list's unused room would be cleared with them, by a scalar `memset` of 16 KB for
/// each op.
#[inline(never)]
pub fn empty<T, const N: usize>() -> Vec<T, N> {
    Vec::new()
}

/// What multiplies a full chunk.
pub type Execute<'e> = dyn FnMut(&Chunk) -> Result<(), Failure> + 'e;

impl<'a> Chunk<'a> {
    pub fn new(pass: &'a Pass<'a>) -> Self {
        Self { pass, segments: empty(), runs: empty(), delicate: RowSet::default(), shrunk: RowSet::default() }
    }

    /// Adds a `run` of consecutive rows of activations, which meet the weight `matrix` with these indices along dimensions 2
    /// and 3. Whenever the chunk has no more room, it goes to `execute` and starts afresh. That also forgets which rows were
    /// `delicate`, and which of those were `shrunk` so that no sum overflows.
    pub fn add(&mut self, matrix: [usize; 2], mut run: Run, execute: &mut Execute) -> Result<(), Failure> {
        let capacity = self.pass.blocking.rows as usize;
        let padding = self.pass.engine.row_multiple() - 1;
        assert!((1..=MAX_CHUNK_ROWS).contains(&capacity), "a chunk cannot have {capacity} rows");
        while run.rows > 0 {
            // Rows for a new matrix begin a new segment, at the engine's next multiple of rows.
            let continues =
                self.segments.last().is_some_and(|last| last.matrix[0] == matrix[0] && last.matrix[1] == matrix[1]);
            let end = self.end();
            let first_row = if continues { end } else { (end + padding) & !padding };
            if first_row >= capacity || (!continues && self.segments.is_full()) {
                execute(self)?;
                self.segments.clear();
                self.runs.clear();
                self.delicate.clear();
                self.shrunk.clear();
                continue;
            }
            // Each run has a row, and both limits were just looked at, so the pushes succeed.
            if !continues {
                _ = self.segments.push(Segment { matrix, first_row, rows: 0, runs: self.runs.len()..self.runs.len() });
            }
            let rows = run.rows.min(capacity - first_row);
            let segment = self.segments.last_mut().expect("it was pushed");
            _ = self.runs.push(Run { rows, ..run });
            segment.rows += rows;
            segment.runs.end += 1;
            run = self.skip(run, rows);
        }
        Ok(())
    }

    /// Adds `rows` of activations that meet the weight `matrix` with these indices along dimensions 2 and 3, as
    /// [`add`](Self::add) does, where each run is a single row. The other threads wait meanwhile, so after a segment's first
    /// row, as many as fit are pushed without further checks.
    #[inline(always)]
    pub fn add_rows(
        &mut self,
        matrix: [usize; 2],
        mut rows: impl Iterator<Item = Run>,
        execute: &mut Execute,
    ) -> Result<(), Failure> {
        while let Some(first) = rows.next() {
            self.add(matrix, first, execute)?;
            let room = self.pass.blocking.rows as usize - self.end();
            // A chunk has no more runs than rows, so the pushes succeed.
            rows.by_ref().take(room).for_each(|run| _ = self.runs.push(run));
            let segment = self.segments.last_mut().expect("a row was just added");
            segment.rows += self.runs.len() - segment.runs.end;
            segment.runs.end = self.runs.len();
        }
        Ok(())
    }

    /// The number of the prepared row after the chunk's last.
    pub fn end(&self) -> usize {
        self.segments.last().map_or(0, |last| last.first_row + last.rows)
    }

    /// Visits some `rows` of a segment, in runs that are consecutive in the activations. `visit` is given each run, after
    /// its position among those rows.
    pub fn for_runs(&self, segment: &Segment, rows: Range<usize>, mut visit: impl FnMut(usize, Run)) {
        let runs = &self.runs[segment.runs.clone()];
        // Routed rows are a run each, and need no search.
        if runs.len() == segment.rows {
            return runs[rows].iter().enumerate().for_each(|(position, &run)| visit(position, run));
        }
        let mut start = 0;
        for &run in runs {
            let from = start.max(rows.start);
            let to = (start + run.rows).min(rows.end);
            if from < to {
                visit(from - rows.start, Run { rows: to - from, ..self.skip(run, from - start) });
            }
            start += run.rows;
            if start >= rows.end {
                break;
            }
        }
    }

    /// Gives the number in the activations of a segment's `row`. They must be one matrix, so that the segment is one
    /// run.
    #[inline(always)]
    pub fn first_token(&self, segment: &Segment, row: usize) -> usize {
        self.runs[segment.runs.start].first + row
    }

    /// Gives what is left of a run of consecutive rows after its first so many `rows`. `activations` is a byte offset, and a
    /// tensor's strides start with that of its rows. `slice` is the byte offset in the result of the matrix that the rows go
    /// to, and `first` is the first one's number in that matrix.
    fn skip(&self, run: Run, rows: usize) -> Run {
        Run {
            activations: run.activations + rows * self.pass.activations.strides[0],
            slice: run.slice,
            first: run.first + rows,
            rows: run.rows - rows,
        }
    }
}
