//! A band of a block's rows, on their way into the NPU's buffers and out of them.

use super::Run;
use crate::local::{self, with_row};
use crate::plan::{FormKind, Input, Subproduct};
use crate::regcmd::{ATOM, TALL_WIDTH, rk3576};
use crate::simd::Partials;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

local::rows!(ENCODED: u8, GATHERED: i32);

/// What the host keeps of a row that it has encoded, for its sums.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Scales {
    pub scale: f32,
    /// Its amount of the weights' lead.
    pub lead: f32,
}

impl Scales {
    pub const fn of(scale: f32) -> Self {
        Self { scale, lead: 0.0 }
    }
}

/// Where some rows of a block are encoded to.
pub struct InputRows<'a> {
    run: &'a Run<'a>,
    pub block: usize,
    rows: Range<usize>,
}

impl<'a> InputRows<'a> {
    /// # Safety
    /// 1. Nothing else may use these rows of the block's inputs while the value lives.
    pub(super) unsafe fn new(run: &'a Run<'a>, block: usize, rows: Range<usize>) -> Self {
        Self { run, block, rows }
    }

    /// Has `fill` write all the bytes of one encoded row, puts them in each buffer from which a core reads them, and keeps
    /// the scales that `fill` gives. `input` is the number of one of the row block's encodings, and `row` counts from the
    /// start of the block.
    pub fn write(&mut self, input: usize, row: usize, fill: impl FnOnce(&mut [u8]) -> Scales) {
        assert!(self.rows.contains(&row));
        let block = self.run.block(self.block);
        let input = &block.inputs[input];
        let len = input.geometry.a_bytes();

        // A plain row is encoded straight into the first buffer, and copied to the others. In any other form it is encoded
        // aside, and its atoms are scattered.
        let scales = if input.geometry.form() == FormKind::Row {
            let mut copies = input.places.iter().map(|&place| {
                let start = place.offset + row * len;
                // SAFETY: only this value has the row, and each place is in another buffer.
                unsafe { self.run.input(block.round, place).bytes_mut(start..start + len) }
            });
            let first = copies.next().expect("an input has a subproduct that reads it");
            let scales = fill(first);
            copies.for_each(|copy| copy.copy_from_slice(first));
            scales
        } else {
            with_row(&ENCODED, len, |bytes| {
                let scales = fill(bytes);
                self.scatter(block.round, input, row, bytes);
                scales
            })
        };
        self.run.scales[input.first_scale + row].store(bytemuck::cast(scales), Relaxed);
    }

    /// Puts each atom of an encoded row among those of the other rows of its line, in each of a round's buffers that holds
    /// the input. The layout is `[slice][line][atom][row of the line]`.
    fn scatter(&self, round: usize, Input { geometry, tiling, places, .. }: &Input, row: usize, bytes: &[u8]) {
        let line = if geometry.form() == FormKind::Tall { TALL_WIDTH } else { tiling.height };
        // A row that is split into high and low nibbles is two neighbouring rows to the NPU.
        for (half, bytes) in bytes.chunks(geometry.row_bytes()).enumerate() {
            let row = geometry.halves * row + half;
            for slice in geometry.slices() {
                let [start, end] = [slice.start, slice.end].map(|depth| geometry.precision.bytes(depth));
                let earlier_slices = start * geometry.halves * tiling.rows;
                let earlier_lines = row / line * line * (end - start);
                let offset = earlier_slices + earlier_lines + row % line * ATOM;
                for &place in places {
                    let atoms = bytes[start..end].as_chunks().0;
                    // SAFETY: these atoms are those of one row, which only this value has.
                    unsafe { self.run.input(round, place).scatter(place.offset + offset, line * ATOM, atoms) };
                }
            }
        }
    }
}

/// What the NPU has made of some rows of a block.
pub struct Sums<'a> {
    run: &'a Run<'a>,
    pub block: usize,
    rows: Range<usize>,
    /// For the subproducts that are not in row form: their whole sums, as `[subproduct][row][column]`.
    gathered: &'a [i32],
    /// Where each subproduct's are among those; empty if there are none.
    starts: &'a [usize],
}

impl<'a> Sums<'a> {
    /// Lends `work` the sums of some rows of a row block. Where the NPU has not left them as plain rows, their slices are
    /// first added up into plain rows in a buffer of this thread's.
    ///
    /// # Safety
    /// 1. The block's outputs must have been synced.
    /// 2. Nothing may write them during the call.
    pub(super) unsafe fn with(run: &Run, block: usize, rows: Range<usize>, work: impl FnOnce(&Sums)) {
        let bare = Sums { run, block, rows: rows.clone(), gathered: &[], starts: &[] };
        if run.block(block).inputs.iter().all(|input| input.geometry.form() == FormKind::Row) {
            return work(&bare);
        }
        // These rows' sums share cache lines, so they are gathered together. `starts` has each subproduct's place in the buffer.
        let subproducts = &run.plan.subproducts[run.block(block).subproducts.clone()];
        let mut starts = Vec::with_capacity(subproducts.len());
        let mut len = 0;
        for subproduct in subproducts {
            starts.push(len);
            len += if subproduct.geometry.form() == FormKind::Row { 0 } else { rows.len() * subproduct.columns.len() };
        }
        with_row(&GATHERED, len, |gathered| {
            for (subproduct, &start) in subproducts.iter().zip(&starts) {
                bare.gather(subproduct, &mut gathered[start..]);
            }
            work(&Sums { gathered, starts: &starts, ..bare })
        })
    }

    fn output(&self, subproduct: &Subproduct) -> &'a [u8] {
        let buffer = self.run.output(self.run.block(self.block).round, subproduct.a.space, subproduct.core);
        // SAFETY: obligations 1 and 2 of `with`.
        unsafe { buffer.bytes(subproduct.c.clone()) }
    }

    /// Adds up the slices of these rows' sums for one subproduct, into `out` as `[row][column]`. It does nothing for a subproduct
    /// whose sums are plain rows already. With two `halves`, each row has separate sums for its high and its low nibbles.
    fn gather(&self, subproduct: &Subproduct, out: &mut [i32]) {
        let geometry = subproduct.geometry;
        let height = subproduct.tiling.height;
        let width = subproduct.columns.len();
        if geometry.form() == FormKind::Row {
            return;
        }
        let tile_bytes = geometry.sum_bytes() * height * width;
        let slice_bytes = geometry.sum_bytes() * subproduct.tiling.rows * width;
        for (row, out) in self.rows.clone().zip(out.chunks_mut(width)) {
            for (index, slice) in self.output(subproduct).chunks(slice_bytes).enumerate() {
                let tile = &slice[row / height * tile_bytes..][..tile_bytes];

                // The first slice starts the sum. For int4 that has a quicker loop of its own.
                if index == 0 && geometry.halves == 2 {
                    crate::simd::join_halves(bytemuck::cast_slice(tile), height, row % height, out);
                    continue;
                } else if index == 0 {
                    out.fill(0);
                }
                match (geometry.form(), geometry.halves) {
                    (FormKind::Cube, _) => add_cube(bytemuck::cast_slice(tile), height, row % height, out),
                    (_, 1) => add_halves::<1>(bytemuck::cast_slice(tile), height, row % height, out),
                    _ => add_halves::<2>(bytemuck::cast_slice(tile), height, row % height, out),
                }
            }
        }
    }

    /// The subproducts of the row block's product number `part`, each with its number in the plan and with the partial sums of a
    /// `row`, which counts from the start of the block.
    ///
    /// A row has partial sums for each slice of the depth. Where the NPU has not left them as plain rows, they have been
    /// gathered and added up already, and are one slice.
    pub fn of(&self, part: usize, row: usize) -> impl Iterator<Item = (usize, &'a Subproduct, Partials<'a>)> {
        assert!(self.rows.contains(&row));
        let block = self.run.block(self.block);
        block.parts[part].clone().map(move |number| {
            let subproduct = &self.run.plan.subproducts[number];
            let width = subproduct.columns.len();
            let partials = if subproduct.geometry.form() == FormKind::Row {
                let bits = &bytemuck::cast_slice(self.output(subproduct))[row * width..];
                Partials { bits, stride: subproduct.tiling.rows * width, count: subproduct.geometry.slices().len() }
            } else {
                let start = self.starts[number - block.subproducts.start] + (row - self.rows.start) * width;
                Partials { bits: bytemuck::cast_slice(&self.gathered[start..]), stride: 0, count: 1 }
            };
            (number, subproduct, partials)
        })
    }

    /// What was kept of a row when it was encoded.
    pub fn scales(&self, input: usize, row: usize) -> Scales {
        bytemuck::cast(self.run.scales[self.run.block(self.block).inputs[input].first_scale + row].load(Relaxed))
    }
}

/// Adds one row's int16 sums of an int4 product to `out`, from a tile of `height` rows that lies as
/// `[8 columns][row][half]`. With two halves, the first has the sums of the activations' high nibbles, which count 16
/// times, and the second those of their low ones.
pub fn add_halves<const HALVES: usize>(tile: &[[[i16; 8]; HALVES]], height: usize, row: usize, out: &mut [i32]) {
    for (out, halves) in out.as_chunks_mut::<8>().0.iter_mut().zip(tile[row..].iter().step_by(height)) {
        let add =
            |whole: [i32; 8], half: &[i16; 8]| std::array::from_fn(|lane| 16 * whole[lane] + i32::from(half[lane]));
        let whole = halves.iter().fold([0; 8], add);
        *out = std::array::from_fn(|lane| out[lane] + whole[lane]);
    }
}

/// Adds one row's sums to `out`, from an RK3576's tile of `height` rows. An atom has four sums. Each group of 32 columns
/// has eight atoms of the row, at the same places in every group.
pub fn add_cube(tile: &[[i32; 4]], height: usize, row: usize, out: &mut [i32]) {
    let places: [usize; 8] = std::array::from_fn(|atom| rk3576::place_of(height, row, atom));
    let groups = out.as_chunks_mut::<4>().0.as_chunks_mut::<8>().0;
    for (out, group) in groups.iter_mut().zip(tile.chunks_exact(8 * height)) {
        for (out, &place) in out.iter_mut().zip(&places) {
            *out = std::array::from_fn(|lane| out[lane].wrapping_add(group[place][lane]));
        }
    }
}
