//! Stores quantised weights in the tiles that the DSP reads, and gives the original bytes back.
//!
//! This file lays out a tensor's stripes. Within a stripe, the type's `recipe` from `formats` says where each bit goes.

mod formats;
mod planes;
mod recipe;
mod section;

use crate::{DataType, Error, Tensor};
use fastrpc_idl::TileFormat;
use fastrpc_idl::matmul::{step_columns, stripe_bytes};
use rayon::prelude::*;
use recipe::Recipe;
use std::ops::Range;

const ROWS: usize = TileFormat::ROWS;

/// The fewest bytes of tiles in a parallel task: enough to outweigh handing them to another thread.
const TASK_BYTES: usize = 128 << 10;

/// The most weights for which wide tiles beat compact ones that must be padded. Both take about as long for twice as many.
const MAX_WIDE_WEIGHTS: usize = 1 << 20;

/// Padding one row to a stripe, with its kept scales, grows it less than this many times.
const MAX_GROWTH: usize = 2 * ROWS;

impl Tensor {
    /// The same weights, with the type whose tiles multiply fastest. Use the result both to tile them and to plan.
    ///
    /// That is the type they have, but for small matrices of Q3_K or Q6_K with an odd number of blocks in a row. Kernels
    /// take the ordinary tiles of those in pairs, so such rows are padded in VTCM. *Wide* tiles, whose scales are
    /// multiplied out into fp16, are larger but need no padding.
    #[must_use]
    pub fn with_fastest_tiles(self) -> Self {
        let wide = match self.data_type {
            DataType::Q3_K => DataType::Q3_K_WIDE,
            DataType::Q6_K => DataType::Q6_K_WIDE,
            _ => return self,
        };
        let is_padded = !self.shape[0].is_multiple_of(step_columns(self.data_type));
        let is_small = self.shape.into_iter().fold(1, usize::saturating_mul) <= MAX_WIDE_WEIGHTS;
        if is_padded && is_small { Self { data_type: wide, ..self } } else { self }
    }
}

/// The tiled form of a contiguous quantised tensor.
///
/// The storage holds each matrix's stripes of 32 rows, the last padded with zeros. Wide tiles have multiplied-out scales, so
/// the original scale bytes are kept after all their stripes, and every type reads back exactly. Last comes a byte for each
/// stripe, which is set if an fp16 in its tiles is not finite.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    data_type: DataType,
    columns: usize,
    rows: usize,
    matrices: usize,
}

/// Where the DSP finds a tensor in its buffer.
#[derive(Clone, Copy)]
pub(crate) struct Placement {
    pub offset: usize,
    /// Bytes from `offset` to its end.
    pub extent: usize,
    /// Bytes from one row to the next, or from one stripe if it is tiled; and those of its two outer dimensions.
    pub strides: [usize; 3],
}

impl Placement {
    /// That of a tensor which is not tiled.
    pub fn flat(offset: usize, tensor: &Tensor) -> Self {
        let [_, strides @ ..] = tensor.strides;
        Self { offset, extent: tensor.extent(), strides }
    }
}

impl Tiling {
    /// The tiling of `tensor`, or `None` if it is not quantised, not contiguous, not of whole blocks, empty or beyond
    /// addressing.
    pub fn of(tensor: &Tensor) -> Option<Self> {
        let Tensor { data_type, shape: [columns, rows, inner, outer], .. } = *tensor;
        let packed = Tensor::contiguous(data_type, tensor.shape);
        // Tiling grows a tensor less than `MAX_GROWTH` times, so the last test keeps its size from overflowing.
        let usable = data_type.tiles().is_some()
            && columns.is_multiple_of(data_type.block_columns())
            && (0..4).all(|dimension| tensor.steps_by(dimension, packed.strides[dimension]))
            && (1..usize::MAX / MAX_GROWTH).contains(&packed.extent());
        usable.then(|| Self { data_type, columns, rows, matrices: inner * outer })
    }

    /// Bytes of storage that it needs.
    pub fn bytes(&self) -> usize {
        self.flags().end
    }

    /// Where the storage has each stripe's flag.
    pub(crate) fn flags(&self) -> Range<usize> {
        let start = self.stripes() * (self.stripe_bytes() + self.kept_bytes());
        start..start + self.stripes()
    }

    /// Stores `data` as the tensor's original bytes from `offset` on. Pieces may have any size and order.
    ///
    /// `storage` starts with this tensor's tiles. It fails if that is too short, or if the bytes are outside the tensor.
    pub fn write(&self, storage: &mut [u8], offset: usize, data: &[u8]) -> Result<(), Error> {
        let stripes = self.stripes_of(storage.len(), offset, data.len())?;
        let recipe = self.recipe();
        let row_bytes = self.row_bytes();
        self.for_stripes(storage, stripes, |stripe, tiles, kept| {
            let (span, covered) = self.overlap(stripe, offset, data.len());
            let piece = &data[covered.start - offset..covered.end - offset];
            if covered == span {
                return recipe.pack(&Vec::from_iter(piece.chunks(row_bytes)), tiles, kept);
            }
            // Only whole stripes can be packed, so the rest of this one is read back first.
            let mut whole = vec![0; span.len()];
            recipe.unpack(tiles, kept, &mut whole, row_bytes);
            whole[covered.start - span.start..][..piece.len()].copy_from_slice(piece);
            recipe.pack(&Vec::from_iter(whole.chunks(row_bytes)), tiles, kept)
        });
        Ok(())
    }

    /// Fills `data` with the tensor's original bytes from `offset` on.
    ///
    /// `storage` starts with this tensor's tiles. It fails if that is too short, or if the bytes are outside the tensor.
    pub fn read(&self, storage: &[u8], offset: usize, mut data: &mut [u8]) -> Result<(), Error> {
        let len = data.len();
        let recipe = self.recipe();
        let row_bytes = self.row_bytes();

        // Give each stripe its piece of `data`, so that they can be filled in parallel.
        let mut pieces = Vec::new();
        for stripe in self.stripes_of(storage.len(), offset, len)? {
            let (_, covered) = self.overlap(stripe, offset, len);
            pieces.push((stripe, data.split_off_mut(..covered.len()).expect("the pieces add up to the whole")));
        }

        // After all tiles come the original scale bytes, for types whose tiles have only rounded scales.
        let (tiles, kept) = storage.split_at(self.stripes() * self.stripe_bytes());
        pieces.into_par_iter().with_min_len(self.task_stripes()).for_each(|(stripe, piece)| {
            let tiles = &tiles[stripe * self.stripe_bytes()..];
            let kept = &kept[stripe * self.kept_bytes()..];
            let (span, covered) = self.overlap(stripe, offset, len);
            if covered == span {
                return recipe.unpack(tiles, kept, piece, row_bytes);
            }
            let mut whole = vec![0; span.len()];
            recipe.unpack(tiles, kept, &mut whole, row_bytes);
            piece.copy_from_slice(&whole[covered.start - span.start..][..covered.len()]);
        });
        Ok(())
    }

    /// Stores all of `tensor`, which has this tiling's type and shape but any strides, from `source`.
    pub(crate) fn gather(&self, storage: &mut [u8], tensor: &Tensor, source: &[u8]) {
        self.for_stripes(storage, 0..self.stripes(), |stripe, tiles, kept| {
            let (matrix, rows) = self.locate(stripe);
            // Matrices are numbered through dimension 2, and then dimension 3.
            let start = matrix % tensor.shape[2] * tensor.strides[2] + matrix / tensor.shape[2] * tensor.strides[3];
            let rows: Vec<_> = rows.map(|row| &source[start + row * tensor.strides[1]..][..self.row_bytes()]).collect();
            self.recipe().pack(&rows, tiles, kept)
        });
    }

    /// Whether `view`, starting `view_offset` into the original bytes, lies within them.
    pub(crate) fn holds(&self, view: &Tensor, view_offset: usize) -> bool {
        view.data_type == self.data_type && view_offset.saturating_add(view.extent()) <= self.flat_bytes()
    }

    /// Where the DSP finds the tiles of a view that it [holds](Self::holds), or `None` if the view is not whole stripes.
    ///
    /// The storage is at `offset` in its buffer, and the view starts `view_offset` into the original bytes.
    pub(crate) fn place(&self, offset: usize, view: &Tensor, view_offset: usize) -> Option<Placement> {
        let row_bytes = self.row_bytes();
        let matrix_bytes = self.rows * row_bytes;
        let offset_in_matrix = view_offset % matrix_bytes;
        let first_row = offset_in_matrix / row_bytes;

        // It must have whole rows that start with a stripe and stay in their matrix, and step by whole matrices beyond those.
        let has_whole_rows = view.shape[0] == self.columns && view.steps_by(1, row_bytes);
        let starts_stripe = offset_in_matrix.is_multiple_of(ROWS * row_bytes);
        let steps_by_matrices =
            |outer: usize| view.shape[outer] == 1 || view.strides[outer].is_multiple_of(matrix_bytes);
        if !(has_whole_rows && starts_stripe && first_row + view.shape[1] <= self.rows && (2..4).all(steps_by_matrices))
        {
            return None;
        }

        // Count the same stripes and matrices in the storage.
        let stripe_bytes = self.stripe_bytes();
        let tiled_matrix_bytes = self.rows.div_ceil(ROWS) * stripe_bytes;
        let stride = |outer: usize| match view.shape[outer] {
            // A dimension of one element takes no step, and its stride may be anything.
            1 => 0,
            _ => view.strides[outer] / matrix_bytes * tiled_matrix_bytes,
        };
        let last_matrix: usize = (2..4).map(|outer| (view.shape[outer] - 1) * stride(outer)).sum();
        Some(Placement {
            offset: offset + view_offset / matrix_bytes * tiled_matrix_bytes + first_row / ROWS * stripe_bytes,
            extent: last_matrix + view.shape[1].div_ceil(ROWS) * stripe_bytes,
            strides: [stripe_bytes, stride(2), stride(3)],
        })
    }

    /// Visits some `stripes` in parallel, each with its number, its tiles and its kept bytes. Those are the original scale
    /// bytes of types whose tiles have only rounded scales. The visit gives the stripe's flag: whether one of its scales is
    /// not finite.
    ///
    /// `storage` has all tiles, then all kept bytes, and then a flag for each stripe.
    fn for_stripes(
        &self,
        storage: &mut [u8],
        stripes: Range<usize>,
        visit: impl Fn(usize, &mut [u8], &mut [u8]) -> bool + Sync,
    ) {
        let (storage, flags) = storage.split_at_mut(self.flags().start);
        let flags = &mut flags[stripes.clone()];
        let (tiles, kept) = storage.split_at_mut(self.stripes() * self.stripe_bytes());
        let mut kept = &mut kept[stripes.start * self.kept_bytes()..];
        let tiles = tiles[stripes.start * self.stripe_bytes()..].chunks_mut(self.stripe_bytes());
        // Most types keep no bytes, and `chunks_mut` takes no size of 0.
        let parts: Vec<_> = (stripes.zip(tiles))
            .map(|(stripe, tiles)| {
                (stripe, tiles, kept.split_off_mut(..self.kept_bytes()).expect("the size was checked"))
            })
            .collect();
        parts
            .into_par_iter()
            .zip(flags)
            .with_min_len(self.task_stripes())
            .for_each(|((stripe, tiles, kept), flag)| *flag = visit(stripe, tiles, kept).into());
    }

    /// The stripes that `len` original bytes at `offset` touch. It fails if those are outside the tensor, or if `storage`, a
    /// length in bytes, is too little for its tiles.
    fn stripes_of(&self, storage: usize, offset: usize, len: usize) -> Result<Range<usize>, Error> {
        let needed = self.bytes();
        let flat = self.flat_bytes();
        if storage < needed {
            return Err(Error::Invalid(format!("the tiles need {needed} bytes of storage, not {storage}")));
        }
        if offset.saturating_add(len) > flat {
            return Err(Error::Invalid(format!("{len} bytes at {offset} are outside a tensor of {flat}")));
        }
        let stripe_at = |byte: usize| {
            let row = byte / self.row_bytes();
            let matrix = row / self.rows;
            matrix * self.rows.div_ceil(ROWS) + row % self.rows / ROWS
        };
        Ok(if len == 0 { 0..0 } else { stripe_at(offset)..stripe_at(offset + len - 1) + 1 })
    }

    /// A stripe's range in the original bytes, and the part of it that `len` bytes at `offset` cover.
    fn overlap(&self, stripe: usize, offset: usize, len: usize) -> (Range<usize>, Range<usize>) {
        let (matrix, rows) = self.locate(stripe);
        let [start, end] = [rows.start, rows.end].map(|row| (matrix * self.rows + row) * self.row_bytes());
        (start..end, start.max(offset)..end.min(offset + len))
    }

    /// A stripe's matrix, and its rows there.
    fn locate(&self, stripe: usize) -> (usize, Range<usize>) {
        let per_matrix = self.rows.div_ceil(ROWS);
        let first = stripe % per_matrix * ROWS;
        (stripe / per_matrix, first..self.rows.min(first + ROWS))
    }

    fn recipe(&self) -> &'static Recipe {
        formats::recipe(self.data_type)
    }

    /// Blocks in a row.
    fn blocks(&self) -> usize {
        self.columns / self.data_type.block_columns()
    }

    fn row_bytes(&self) -> usize {
        self.blocks() * self.data_type.block_bytes()
    }

    /// The original bytes.
    fn flat_bytes(&self) -> usize {
        self.matrices * self.rows * self.row_bytes()
    }

    fn stripes(&self) -> usize {
        self.matrices * self.rows.div_ceil(ROWS)
    }

    fn stripe_bytes(&self) -> usize {
        stripe_bytes(self.data_type, self.columns)
    }

    /// Original scale bytes that are kept for one stripe.
    fn kept_bytes(&self) -> usize {
        self.blocks() * self.recipe().kept_bytes()
    }

    /// The fewest stripes in a parallel task.
    fn task_stripes(&self) -> usize {
        TASK_BYTES.div_ceil(self.stripe_bytes())
    }
}
