//! Arranges a walk's dimensions: as few as possible, with those first that make the longest transfers.

use super::{Need, Walker};
use crate::plan::view::{UNIT, View};
use crate::plan::{Refusal, require};
use fastrpc_idl::walk::OUTER;

/// So many rows make a fair tile.
const FAIR_ROWS: usize = 16;

impl Walker {
    /// Every view, with whether it has its own columns and rows.
    fn views(&mut self) -> impl Iterator<Item = (&mut View, [bool; 2])> {
        // The indices have one column whatever the walk's are, and follow its rows.
        let index = self.index.iter_mut().map(|(view, _)| (view, [true, false]));
        self.ports.iter_mut().map(|(_, port)| (&mut port.view, port.own)).chain(index)
    }

    /// Simplifies the walk's dimensions: as few as possible, with those first that make the longest transfers. Every view is
    /// left with the walk's own dimensions, at least two of them, and a stride of 0 where it broadcasts.
    pub(super) fn arrange(&mut self) -> Result<(), Refusal> {
        // Give every view the same count of dimensions.
        let rank = self.views().map(|(view, _)| view.dims.len()).max().unwrap_or(0).max(self.shape.len()).max(2);
        self.shape.resize(rank, 1);
        self.views().for_each(|(view, _)| view.dims.resize(rank, UNIT));

        // The dimensions that the kernel has needs for are *pinned*: they keep their places and sizes. So are the
        // columns of quantised blocks.
        if self.needs[0] == Need::Any && self.views().any(|(view, _)| view.data_type.block_columns() > 1) {
            self.needs[0] = Need::Pieces;
        }
        let pinned = self.needs.iter().take_while(|&&need| need != Need::Any).count();
        self.unroll_repeats(pinned)?;

        // Drop the other dimensions of size 1, and put the rest in the order of the output's memory.
        let output = self.ports.last().expect("a walk has an output").1.view.clone();
        let mut order: Vec<_> = (0..self.shape.len()).filter(|&dim| dim < pinned || self.shape[dim] > 1).collect();
        order[pinned..].sort_by_key(|&dim| (output.dims[dim].stride == 0, output.dims[dim].stride.abs()));
        self.reorder(&order);

        // Merge each with the one before it, if every view goes straight on from the one to the other.
        for dim in (pinned + 1..self.shape.len()).rev() {
            let size = self.shape[dim - 1];
            if self.views().all(|(view, _)| view.dims[dim].stride == view.dims[dim - 1].stride * size as isize) {
                self.shape[dim - 1] *= self.shape.remove(dim);
                self.views().for_each(|(view, _)| _ = view.dims.remove(dim));
            }
        }

        // If the rows of a tile are free to choose, bring the best dimension to second place.
        let mut order: Vec<_> = (0..self.shape.len().max(2)).collect();
        if pinned < 2 && order.len() > 2 {
            let rows = self.best_rows();
            order[1..=rows].rotate_right(1);
        }
        self.reorder(&order);
        require!(self.shape.len() <= 2 + OUTER, "its broadcast has more than {} dimensions", 2 + OUTER);
        Ok(())
    }

    /// Splits each dimension along which a shorter view repeats into its period and the repeats, so that strides alone
    /// describe the view: that of the repeats is 0. The first `pinned` dimensions cannot be split, so a view must have all of
    /// each, or a size of 1.
    fn unroll_repeats(&mut self, pinned: usize) -> Result<(), Refusal> {
        let mut dim = 0;
        while let Some(&size) = self.shape.get(dim) {
            // A view follows the walk along this dimension, unless it has columns or rows of its own there. Its size is
            // then the period with which it repeats.
            let follows = |own: [bool; 2]| own.get(dim) != Some(&true);
            let periods: Vec<_> =
                self.views().filter(|view| follows(view.1)).map(|(view, _)| view.dims[dim].size).collect();
            let shortest = periods.iter().copied().filter(|&period| period != 1).min().unwrap_or(size);
            let repeats =
                |&period: &usize| period == 1 || (size.is_multiple_of(period) && period.is_multiple_of(shortest));
            require!(
                periods.iter().all(repeats) && (shortest == size || dim >= pinned),
                "sizes {periods:?} do not broadcast to {size}"
            );
            // Split off the shortest period. The next turn of the loop takes what is left, and any longer period in it.
            if shortest < size {
                self.shape.splice(dim..=dim, [shortest, size / shortest]);
                for (view, own) in self.views() {
                    *view = view.split(dim, if follows(own) { shortest } else { view.dims[dim].size });
                }
            }
            for (view, _) in self.views().filter(|(view, own)| follows(*own) && view.dims[dim].size == 1) {
                view.dims[dim].stride = 0;
            }
            dim += 1;
        }
        Ok(())
    }

    /// Keeps just these dimensions, in this order. Any that does not exist has size 1.
    fn reorder(&mut self, order: &[usize]) {
        self.shape = order.iter().map(|&dim| self.shape.get(dim).copied().unwrap_or(1)).collect();
        self.views().for_each(|(view, _)| view.dims = order.iter().map(|&dim| view.dim(dim)).collect());
    }

    /// Chooses the dimension for a tile's rows: the one along which a transposed port is contiguous, or else the innermost of
    /// fair length, or else the longest.
    fn best_rows(&self) -> usize {
        let dims = || 1..self.shape.len();
        for (_, port) in &self.ports {
            let view = &port.view;
            let element = view.data_type.block_bytes() as isize;
            let is_transposed = self.shape[0] > 1 && view.dims[0].stride > element;
            if is_transposed && let Some(dim) = dims().find(|&dim| view.dims[dim].stride == element) {
                return dim;
            }
        }
        let fair = dims().find(|&dim| self.shape[dim] >= FAIR_ROWS);
        // `max_by_key` takes the last of equals, which after `rev` is the innermost.
        fair.or_else(|| dims().rev().max_by_key(|&dim| self.shape[dim])).unwrap_or(1)
    }
}
