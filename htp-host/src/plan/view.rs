//! Views: strided parts of a plan's memory, with any number of dimensions.

use super::Source;
use crate::{DataType, Tensor};
use std::ops::Range;

/// One dimension. For the first of a quantised type, the stride is from block to block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Dim {
    pub size: usize,
    pub stride: isize,
}

/// A dimension that is not there, and so broadcasts.
pub(super) const UNIT: Dim = Dim { size: 1, stride: 0 };

/// For [`View::pick`]: the number of a dimension that no view has.
pub(super) const NONE: usize = usize::MAX;

/// Some elements of a [`Source`]. Slicing, splitting and permuting one moves no data.
#[derive(Clone, Debug)]
pub(super) struct View {
    pub source: Source,
    pub data_type: DataType,
    /// Bytes from the start of the source to its first element.
    pub offset: isize,
    /// The columns first, then the rows, and so on outwards.
    pub dims: Vec<Dim>,
}

impl View {
    /// The whole of a tensor that starts where `source` does.
    pub fn of(source: Source, tensor: &Tensor) -> Self {
        let dims = tensor.shape.iter().zip(tensor.strides).map(|(&size, stride)| Dim { size, stride: stride as isize });
        Self { source, data_type: tensor.data_type, offset: 0, dims: dims.collect() }
    }

    /// A view with no gaps.
    pub fn packed(source: Source, offset: usize, data_type: DataType, shape: &[usize]) -> Self {
        Self { source, data_type, offset: offset as isize, dims: Vec::new() }.reshaped(shape)
    }

    /// A view with the same start and another shape, whose elements follow one another with no gaps. It ignores the old
    /// strides.
    pub fn reshaped(&self, shape: &[usize]) -> Self {
        let mut stride = self.data_type.block_bytes();
        let dims = shape.iter().enumerate().map(|(index, &size)| {
            let dim = Dim { size, stride: stride as isize };
            // Along a row, the stride is from block to block.
            stride *= if index == 0 { size / self.data_type.block_columns() } else { size };
            dim
        });
        Self { dims: dims.collect(), ..*self }
    }

    pub fn shape(&self) -> Vec<usize> {
        self.dims.iter().map(|dim| dim.size).collect()
    }

    /// Describes its first four dimensions as a tensor, without its offset. None of them may have a negative stride.
    pub fn tensor(&self) -> Tensor {
        let dims = [0, 1, 2, 3].map(|index| self.dim(index));
        Tensor {
            data_type: self.data_type,
            shape: dims.map(|dim| dim.size),
            strides: dims.map(|dim| dim.stride as usize),
        }
    }

    /// Whether its elements are in order, with no gaps.
    pub fn is_packed(&self) -> bool {
        self.dims.iter().zip(self.reshaped(&self.shape()).dims).all(|(dim, packed)| dim.size == 1 || *dim == packed)
    }

    /// One dimension, or a [`UNIT`] for any beyond its last.
    pub fn dim(&self, index: usize) -> Dim {
        self.dims.get(index).copied().unwrap_or(UNIT)
    }

    /// The sizes of its first `N` dimensions.
    pub fn sizes<const N: usize>(&self) -> [usize; N] {
        std::array::from_fn(|index| self.dim(index).size)
    }

    /// The same memory with other dimensions.
    pub fn with(&self, dims: impl Into<Vec<Dim>>) -> Self {
        Self { dims: dims.into(), ..*self }
    }

    /// The dimensions with these numbers, in this order. One that it lacks, such as [`NONE`], is a [`UNIT`].
    ///
    /// So `pick([1, 0])` transposes a matrix, and `pick([NONE, 0])` stands a row on end. A dimension that is left out
    /// stays at its first index.
    pub fn pick<const N: usize>(&self, order: [usize; N]) -> Self {
        self.with(order.map(|index| self.dim(index)))
    }

    /// Keeps only a `range` of the dimension at `index`.
    pub fn slice(&self, index: usize, range: Range<usize>) -> Self {
        let mut view = self.clone();
        // Along a row, the stride is from block to block.
        let block = if index == 0 { self.data_type.block_columns() } else { 1 };
        view.offset += (range.start / block) as isize * view.dims[index].stride;
        view.dims[index].size = range.len();
        view
    }

    /// Makes two dimensions of the one at `index`: the first has `inner` of its elements, and the second counts such runs. A
    /// dimension that is shorter than `inner` keeps its size, and the second is then 1.
    pub fn split(&self, index: usize, inner: usize) -> Self {
        let mut view = self.clone();
        let Dim { size, stride } = self.dim(index);
        // Along a row, the stride is from block to block.
        let block = if index == 0 { self.data_type.block_columns() } else { 1 };
        // A dimension that the view lacks has size 1.
        view.dims.resize(self.dims.len().max(index + 1), UNIT);
        view.dims[index].size = size.min(inner);
        view.dims.insert(index + 1, Dim { size: size.div_ceil(inner), stride: stride * (inner / block) as isize });
        view
    }

    /// The same elements, with the dimension at `index` running backwards.
    pub fn reversed(&self, index: usize) -> Self {
        let mut view = self.slice(index, self.dims[index].size - 1..self.dims[index].size);
        view.dims[index] = Dim { stride: -self.dims[index].stride, ..self.dims[index] };
        view
    }

    /// The same memory as another type. The sizes and strides stay, so the caller must set those if the elements differ in
    /// size.
    pub fn cast(&self, data_type: DataType) -> Self {
        Self { data_type, ..self.clone() }
    }
}

/// Cuts `0..size` into the part that is whole pieces, and the rest. It leaves out either if that is empty.
///
/// A view has one size along each dimension, so a last piece that is shorter needs a view of its own.
pub(super) fn whole_and_rest(size: usize, piece: usize) -> impl Iterator<Item = Range<usize>> {
    let whole = size / piece * piece;
    [0..whole, whole..size].into_iter().filter(|range| !range.is_empty())
}

/// The bytes from one fp32 to the next.
pub(super) const F32_STRIDE: isize = size_of::<f32>() as isize;
