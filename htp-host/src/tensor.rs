//! The description of a tensor.

use crate::DataType;
use std::fmt;

/// A tensor's type, shape and strides, without its data. Dimension 0 runs along a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tensor {
    /// The type of its elements.
    pub data_type: DataType,
    /// Elements along each dimension.
    pub shape: [usize; 4],
    /// Bytes from one index to the next; for dimension 0, from one block to the next.
    pub strides: [usize; 4],
}

impl Tensor {
    /// Describes a tensor with no gaps.
    #[inline]
    pub fn contiguous(data_type: DataType, shape: [usize; 4]) -> Self {
        // The outer strides are filled in below. They saturate if they overflow.
        let mut tensor = Self { data_type, shape, strides: [data_type.block_bytes(), 0, 0, 0] };
        tensor.strides[1] = tensor.row_bytes();
        for dimension in 2..4 {
            tensor.strides[dimension] = tensor.strides[dimension - 1].saturating_mul(shape[dimension - 1]);
        }
        tensor
    }

    /// The distance from its first byte to just past its last, or `usize::MAX` if that overflows.
    #[inline]
    pub fn extent(&self) -> usize {
        if self.is_empty() {
            return 0;
        }
        // The last block starts `count - 1` strides along each dimension, and its own bytes come on top.
        let spans =
            self.counts().into_iter().zip(self.strides).map(|(count, stride)| (count - 1).saturating_mul(stride));
        spans.fold(self.data_type.block_bytes(), usize::saturating_add)
    }

    /// Whether each dimension steps past all that the shorter strides cover. Then no two elements share a byte.
    pub(crate) fn is_nested(&self) -> bool {
        if self.is_empty() {
            return true;
        }
        let mut dims: Vec<_> = self.strides.into_iter().zip(self.counts()).filter(|&(_, count)| count > 1).collect();
        dims.sort_unstable();
        let mut covered = self.data_type.block_bytes();
        for (stride, count) in dims {
            if stride < covered {
                return false;
            }
            covered += (count - 1) * stride;
        }
        true
    }

    /// The strides of the dimensions that have more than one element.
    pub(crate) fn long_strides(&self) -> Vec<isize> {
        (0..4)
            .filter(|&dimension| self.shape[dimension] > 1)
            .map(|dimension| self.strides[dimension] as isize)
            .collect()
    }

    /// The shape, with a row counted in blocks. A last block that is not full counts too.
    #[inline]
    pub(crate) fn counts(&self) -> [usize; 4] {
        let [columns, rows, matrices, batches] = self.shape;
        let blocks = self.blocks_in(columns.saturating_add(self.data_type.block_columns() - 1));
        [blocks, rows, matrices, batches]
    }

    #[inline]
    pub(crate) fn row_bytes(&self) -> usize {
        self.blocks_in(self.shape[0]).saturating_mul(self.data_type.block_bytes())
    }

    /// The whole blocks in so many columns. Every block is a power of two long, and dividing would be much of the time to send a graph.
    #[inline]
    fn blocks_in(&self, columns: usize) -> usize {
        columns >> self.data_type.block_columns().trailing_zeros()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Whether a dimension has this stride, or is too short for it to matter.
    pub(crate) fn steps_by(&self, dimension: usize, stride: usize) -> bool {
        let unit = if dimension == 0 { self.data_type.block_columns() } else { 1 };
        self.shape[dimension] <= unit || self.strides[dimension] == stride
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.data_type, self.shape)
    }
}
