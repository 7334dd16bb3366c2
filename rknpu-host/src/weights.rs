//! Weights that are packed once and stay on the device.

use crate::device::{Shared, State, outside_pools};
use crate::driver::Buffer;
use crate::encode::{Columns, Encoding};
use crate::memory::{Extent, Spaces};
use crate::plan::{Geometry, PANEL_BYTES, Panel};
use crate::product::Elements;
use crate::{Device, Error, Layout, Matrix, Precision, Result, int4};
use rayon::prelude::*;
use std::sync::Arc;

/// The panel size below which a refusal is final.
const LEAST_PANEL_BYTES: usize = 1 << 20;

/// A packed B in the NPU's memory. Dropping it frees that memory.
pub struct Weights {
    pub(crate) geometry: Geometry,
    pub(crate) encoding: Arc<Encoding>,
    pub(crate) panels: Vec<Panel>,
    /// These two are by panel.
    pub(crate) columns: Vec<Columns>,
    extents: Vec<Extent>,
    device: Arc<Shared>,
}

impl Weights {
    /// The bytes that they take on the device.
    pub fn bytes(&self) -> usize {
        self.extents.iter().map(|extent| extent.bytes.len()).sum()
    }

    /// Their type on the device.
    pub fn precision(&self) -> Precision {
        self.geometry.precision
    }

    /// The buffer that holds a panel, and where that starts.
    pub(crate) fn panel(&self, index: usize) -> (&Buffer, usize) {
        (&self.extents[index].buffer, self.extents[index].bytes.start)
    }

    pub(crate) fn check_device(&self, device: &Device) -> Result<()> {
        let foreign = || Error::Invalid("the weights were uploaded to another device".into());
        Arc::ptr_eq(&self.device, &device.0).then_some(()).ok_or_else(foreign)
    }

    /// Finds memory in `spaces` for all panels or for none. Fragmented windows may serve smaller panels than they have
    /// refused, so each lack of addresses quarters their size. The size that has worked is kept for the next weights.
    fn place(&mut self, state: &mut State, spaces: Spaces) -> Result<()> {
        // A new space may take what the open ones have stopped taking.
        let mut panel_bytes = if spaces == Spaces::Any { PANEL_BYTES } else { state.panel_bytes };
        while let Err(error) = self.place_panels(state, panel_bytes, spaces) {
            self.release(state);
            match error {
                Error::OutOfAddresses { .. } if panel_bytes > LEAST_PANEL_BYTES => panel_bytes /= 4,
                _ => return Err(error),
            }
        }
        state.panel_bytes = panel_bytes;
        Ok(())
    }

    /// Cuts the weights into panels of at most `panel_bytes`, or of one kernel group if that is more. It finds each an extent in
    /// the address spaces that `spaces` allows. The cores take the panels in turn, from `state.turn` on. After an error, the
    /// caller must release the extents that it has found.
    fn place_panels(&mut self, state: &mut State, panel_bytes: usize, spaces: Spaces) -> Result<()> {
        self.panels = self.geometry.panels(&state.memory.cores, panel_bytes, &mut state.turn).collect();
        for panel in &mut self.panels {
            let extent;
            (panel.space, extent) =
                state.memory.place(panel.core, panel.columns.len() * self.geometry.row_bytes(), spaces)?;
            self.extents.push(extent);
        }
        Ok(())
    }

    /// Gives its memory back.
    fn release(&mut self, state: &mut State) {
        for (panel, extent) in self.panels.iter().zip(self.extents.drain(..)) {
            state.memory.release(panel.space, panel.core, extent);
        }
    }

    /// Encodes `matrix` into the panels, which must have been placed, and keeps each column's scale. For int4 it may also keep
    /// each column's part along the lead, a direction that the host multiplies itself.
    fn pack(&mut self, matrix: Matrix) {
        let pack = |(panel, extent): (&Panel, &Extent)| {
            // SAFETY: the extent is this panel's alone, and no job can name it before the upload returns.
            let bytes = unsafe { extent.buffer.bytes_mut(extent.bytes.clone()) };
            self.encoding.panel(matrix, self.geometry, panel.columns.clone(), bytes)
        };
        self.columns = self.panels.par_iter().zip(&self.extents).map(pack).collect();
        // `rocket` syncs a whole arena whatever the range, so that waits for the first job that reads it.
        self.extents.iter().for_each(|extent| extent.buffer.flush_later(extent.bytes.clone()));
    }
}

impl Drop for Weights {
    fn drop(&mut self) {
        let device = self.device.clone();
        self.release(&mut device.state());
    }
}

impl Device {
    /// Says that weights of so many [bytes](Weights::bytes) in all are about to be uploaded, in the order of their use.
    ///
    /// It is only a hint. With it, less RAM is left unused behind them, and a model that needs several address spaces leaves
    /// room in each for the caches of its layers.
    pub fn expect_weights(&self, bytes: usize) {
        self.0.state().memory.expect_weights(bytes);
    }

    /// Packs B, given as N rows of K, into the NPU's memory. After an error nothing stays allocated.
    ///
    /// Floats become fp16, or int8 or int4 with a scale for each row. Such int4 weights meet 8-bit activations, and lose
    /// much more than a format with a scale for each block. Integers stay as they are; for int4 both they and those of A
    /// must be from −8 to 7.
    pub fn upload(&self, matrix: Matrix, precision: Precision, layout: Layout) -> Result<Weights> {
        Ok(self.upload_together(&[matrix], precision, layout)?.remove(0))
    }

    /// Packs several matrices of weights that multiply the same activations into the NPU's memory, as `upload` does one.
    /// They share an encoding, so a [pipeline](Self::pipeline) encodes each row of activations just once for them all.
    pub fn upload_together(&self, matrices: &[Matrix], precision: Precision, layout: Layout) -> Result<Vec<Weights>> {
        let Some(first) = matrices.first() else { return Ok(Vec::new()) };
        self.info().chip.require(precision)?;
        if matrices.iter().any(|matrix| (matrix.depth, matrix.is_exact()) != (first.depth, first.is_exact())) {
            return Err(Error::Invalid("matrices that are uploaded together must have one depth and type".into()));
        } else if precision == Precision::Fp16 && first.is_exact() {
            return Err(Error::Invalid("integers cannot be uploaded as fp16; use int8".into()));
        }
        matrices.iter().try_for_each(|matrix| matrix.check_range(precision))?;

        // int4 sums have only 16 bits. Floats are rounded coarsely enough not to saturate those, but integers must stay as
        // they are, so their slices are made short enough instead. The columns are 0 for now, as each matrix has its own.
        let mut geometry = Geometry::new(self.info().chip, precision, layout, first.depth, 0);
        if precision == Precision::Int4 && first.is_exact() {
            let integers = matrices.iter().filter_map(|matrix| match matrix.elements {
                Elements::Integers(all) => Some(all),
                _ => None,
            });
            // A's integers are nibbles too, so its rows are not split in two.
            geometry.halves = 1;
            geometry.slice_depth = int4::longest_safe_slice(&Vec::from_iter(integers), geometry);
        }
        // A worker of the caller's rayon pool could deadlock, by taking up a job that wants the device while it holds that.
        outside_pools(|| {
            let encoding = Arc::new(self.0.threads.install(|| encoding_for(matrices, geometry))?);
            self.place_and_pack(matrices, geometry, &encoding)
        })
    }

    /// Finds memory for all the matrices or for none, and packs them there as resident weights. They all get `encoding`,
    /// and `geometry` with their own columns.
    fn place_and_pack(
        &self,
        matrices: &[Matrix],
        geometry: Geometry,
        encoding: &Arc<Encoding>,
    ) -> Result<Vec<Weights>> {
        // A lead is a direction of int4 weights that the host multiplies itself. The geometry notes it for the cost model.
        let unplaced = |matrix: &Matrix| {
            let geometry = Geometry { columns: matrix.rows, has_lead: encoding.has_lead(), ..geometry };
            Weights {
                geometry,
                encoding: encoding.clone(),
                panels: Vec::new(),
                columns: Vec::new(),
                extents: Vec::new(),
                device: self.0.clone(),
            }
        };
        let mut all = Vec::from_iter(matrices.iter().map(unplaced));
        // Declared after the weights, so that it is unlocked before they are dropped.
        let mut state = self.0.settled_state()?;
        place_together(&mut all, &mut state)?;
        self.0.threads.install(|| all.par_iter_mut().zip(matrices).for_each(|(weights, &matrix)| weights.pack(matrix)));
        drop(state);
        Ok(all)
    }
}

/// Finds memory for all the weights or for none, in one address space if it can.
fn place_together(all: &mut [Weights], state: &mut State) -> Result<()> {
    let mut place_all = |state: &mut State, spaces| {
        let outcome = all.iter_mut().try_for_each(|weights| weights.place(state, spaces));
        outcome.inspect_err(|_| all.iter_mut().for_each(|weights| weights.release(state)))
    };

    // Each switch between address spaces is a risk under the vendor's driver, so a new one is opened only if those in use
    // have no room, or the current one has had its share of a large model. Weights that straddle two would need switches
    // for every chunk of rows.
    let in_use = if state.memory.has_had_its_share() { Vec::new() } else { state.memory.spaces_in_use() };
    for space in in_use {
        match place_all(state, Spaces::Only(space)) {
            Err(Error::OutOfAddresses { .. }) => {}
            outcome => return outcome,
        }
    }
    state.memory.move_on();
    place_all(state, Spaces::Any)
}

/// The encoding that suits the rows of all these matrices, taken as one. The caller has checked that all hold integers or
/// none does. Floats for int8 or int4 are rotated, by Hadamard's matrix, which spreads their outliers.
fn encoding_for(matrices: &[Matrix], geometry: Geometry) -> Result<Encoding> {
    if matrices[0].is_exact() {
        return Ok(Encoding::Exact);
    }

    // Read the matrices as one, each below the one before.
    let ends = Vec::from_iter(matrices.iter().scan(0, |end, matrix| {
        *end += matrix.rows;
        Some(*end)
    }));
    let read = |row: usize, out: &mut [f32]| {
        let index = ends.partition_point(|&end| end <= row);
        matrices[index].read(row + matrices[index].rows - ends[index], out)
    };
    let stacked = Matrix::from_fn(ends[ends.len() - 1], geometry.depth, &read)?;
    Ok(match geometry.precision {
        Precision::Fp16 => Encoding::half(stacked),
        precision => Encoding::rotated(stacked, precision, geometry.padded_depth()),
    })
}
