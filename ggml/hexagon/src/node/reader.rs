//! Reads a node's sources and parameters.

use super::{Input, describe};
use ggml_backend::Refusal;
use htp_host::Tensor;
use std::ops::Range;

/// Reads a node, and notes its sources as the op's inputs, in the order in which they are *taken*.
pub(super) struct Reader<'a> {
    pub node: ggml_backend::Tensor<'a>,
    pub inputs: Vec<Input>,
    /// The node's result, which an op may see in another shape.
    pub result: Tensor,
}

impl Reader<'_> {
    /// Describes a source without taking it.
    pub fn peek(&self, source: usize) -> Result<Tensor, Refusal> {
        describe(self.node.src(source).ok_or("an input is missing")?)
    }

    /// Describes a source, and makes it the op's next input.
    pub fn take(&mut self, source: usize) -> Result<Tensor, Refusal> {
        self.inputs.push(Input { source, skipped: 0 });
        self.peek(source)
    }

    /// Takes a source if the node has it.
    pub fn optional(&mut self, source: usize) -> Result<Option<Tensor>, Refusal> {
        self.node.src(source).map(|_| self.take(source)).transpose()
    }

    /// Takes the first source, with the type of the tiles that it is stored in. A view has those of its root.
    pub fn weights(&mut self) -> Result<Tensor, Refusal> {
        let weights = self.take(0)?;
        let root = self.node.src(0).and_then(|weights| describe(weights.root()).ok());
        let root = root.filter(|root| root.data_type == weights.data_type).unwrap_or(weights);
        Ok(Tensor { data_type: root.with_fastest_tiles().data_type, ..weights })
    }

    /// Makes a contiguous source the op's next input, seen in another shape. `shape` makes that from the shape of source 0.
    ///
    /// It is declined if it has gaps, or if the new shape has another size.
    pub fn reshaped(&mut self, source: usize, shape: impl Fn([usize; 4]) -> [usize; 4]) -> Result<Tensor, Refusal> {
        let tensor = self.take(source)?;
        let reshaped = Tensor::contiguous(tensor.data_type, shape(self.peek(0)?.shape));
        let without_gaps = Tensor::contiguous(tensor.data_type, tensor.shape).extent();
        if tensor.extent() != without_gaps || reshaped.extent() != without_gaps {
            return Err(format!("{tensor} is not {reshaped} with no gaps").into());
        }
        Ok(reshaped)
    }

    /// Makes some columns of a source the op's next input. Its type must not be quantised. It is declined if it has too few
    /// columns.
    pub fn columns(&mut self, source: usize, columns: Range<usize>) -> Result<Tensor, Refusal> {
        let mut tensor = self.peek(source)?;
        if tensor.shape[0] < columns.end {
            return Err(format!("{tensor} has too few columns").into());
        }
        self.inputs.push(Input { source, skipped: columns.start * tensor.strides[0] });
        tensor.shape[0] = columns.len();
        Ok(tensor)
    }

    /// The parameter with this number, as an integer.
    pub fn int(&self, index: usize) -> i32 {
        self.node.op_params()[index]
    }

    /// The parameter with this number, as the bits of a float.
    pub fn float(&self, index: usize) -> f32 {
        f32::from_bits(self.int(index) as u32)
    }

    /// The parameter with this number, which is declined if it is negative.
    pub fn size(&self, index: usize) -> Result<usize, Refusal> {
        self.sizes([index]).map(|[size]| size)
    }

    /// The same for several.
    pub fn sizes<const N: usize>(&self, indices: [usize; N]) -> Result<[usize; N], Refusal> {
        if indices.iter().any(|&index| self.int(index) < 0) {
            return Err("a size is negative".into());
        }
        Ok(indices.map(|index| self.int(index) as usize))
    }
}
