//! Brings a chunk's activation rows into the form that its engine multiplies.

use super::chunk::{Chunk, Segment};
use super::matrix::{self, Fit};
use super::{Pass, float, quantised};
use crate::CHIP;
use crate::dma::{Rows, Stage, Transfers, stream};
use crate::hvx::{Vector, zero_from};
use crate::ops::convert;
use crate::pool::Worker;
use crate::staging::Scatter;
use core::ops::Range;
use fastrpc_idl::matmul::features::DIRECT_ACTIVATIONS;
use fastrpc_idl::trace::Phase;
use fastrpc_idl::{DataType, VECTOR_BYTES};

/// One thread's part. `fit` is present for HMX.
#[inline(always)]
pub fn run(
    pass: &Pass,
    chunk: &Chunk,
    fit: Option<&Fit>,
    worker: &mut Worker,
    area: &mut [Vector],
    prepared: &Scatter,
) {
    let thread = worker.probe.track;
    // There are no more jobs than rows, and with one token most threads can tell so at once.
    if thread >= chunk.end() {
        return;
    }
    let step = pass.blocking.prepare_rows as usize;
    let jobs = chunk.segments.iter().flat_map(move |segment| {
        super::steps(segment.rows, step).map(move |start| (segment, start..segment.rows.min(start + step)))
    });
    let jobs = jobs.skip(thread).step_by(pass.blocking.threads as usize);
    let slots = (pass.blocking.depth as usize, pass.layout.slot);
    stream(worker, &mut area[pass.layout.private..], slots, &mut Prepare { pass, chunk, prepared, fit }, jobs);
}

struct Prepare<'a> {
    pass: &'a Pass<'a>,
    chunk: &'a Chunk<'a>,
    prepared: &'a Scatter,
    fit: Option<&'a Fit>,
}

impl Prepare<'_> {
    /// Vectors in a row of fp32 in a slot, padded to the 128 columns that are quantised together.
    fn pitch(&self) -> usize {
        self.pass.width.next_multiple_of(128) / 32
    }

    /// Turns rows that have arrived into fp32, with zeros after them.
    #[inline(always)]
    fn widen(&self, fetched: &mut [Vector]) {
        let (pass, pitch) = (self.pass, self.pitch());
        for row in fetched.chunks_mut(pitch) {
            if pass.activations.data_type == DataType::F16 {
                zero_from(&mut row[..pitch / 2], pass.columns * 2);
                convert::to_f32(DataType::F16, row);
            } else {
                zero_from(row, pass.columns * 4);
            }
        }
    }

    #[inline(always)]
    fn for_hvx(&self, fetched: &mut [Vector], first_row: usize) {
        let (pass, pitch) = (self.pass, self.pitch());
        if !CHIP.extended_qfloat || pass.tiles.is_some_and(quantised::sums_blocks) {
            for (row, values) in (first_row..).zip(fetched.chunks_mut(pitch)) {
                match pass.tiles {
                    Some(_) => quantised::admit(self.chunk, row, values),
                    None if float::is_delicate(values) => self.chunk.delicate.insert(row),
                    None => {}
                }
            }
        }
        match pass.tiles {
            Some(format) => quantised::prepare(pass, format, fetched.chunks(pitch), first_row, self.prepared),
            None => float::prepare(pass, fetched.chunks(pitch), first_row, self.prepared),
        }
    }

    #[inline(never)]
    fn for_hmx(&self, fit: &Fit, (segment, rows): &(&Segment, Range<usize>), slot: &mut [Vector]) {
        let pass = self.pass;
        let (vectors, pitch) = if pass.params.has(DIRECT_ACTIVATIONS) {
            // The activations are one matrix, so a segment is one run.
            let mut offset = 0;
            self.chunk.for_runs(segment, rows.clone(), |_, run| offset = run.activations);
            let offset = offset + pass.first_column * size_of::<f32>();
            (pass.activations.vectors(offset), pass.activations.strides[0] / VECTOR_BYTES)
        } else {
            self.widen(&mut slot[..rows.len() * self.pitch()]);
            (&*slot, self.pitch())
        };
        let places = segment.first_row + rows.start..segment.first_row + rows.end;
        matrix::pack(pass, (vectors, pitch), places, rows.end == segment.rows, (self.prepared, fit));
    }
}

impl<'a> Stage for Prepare<'a> {
    /// Some rows of a segment.
    type Job = (&'a Segment, Range<usize>);

    fn fetch(&self, (segment, rows): &Self::Job, transfers: &mut Transfers) {
        let Pass { activations, first_column, columns, params, .. } = *self.pass;
        if params.has(DIRECT_ACTIVATIONS) {
            return;
        }
        let (size, pitch) = (activations.data_type.block_bytes(), self.pitch());
        self.chunk.for_runs(segment, rows.clone(), |position, run| {
            let offset = run.activations + first_column * size;
            transfers.fetch(
                activations,
                Rows { offset, bytes: columns * size, count: run.rows, at: position * pitch, pitch },
            );
        });
    }

    fn compute(&mut self, job: &Self::Job, slot: &mut [Vector], worker: &mut Worker) {
        let (segment, rows) = job;
        let first_row = segment.first_row + rows.start;
        worker.probe.span(Phase::Prepare, first_row, || match self.fit {
            Some(fit) => self.for_hmx(fit, job, slot),
            None => {
                let fetched = &mut slot[..rows.len() * self.pitch()];
                self.widen(fetched);
                self.for_hvx(fetched, first_row);
            }
        });
    }
}
