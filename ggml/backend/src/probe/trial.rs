//! One call of an op's constructor: the arguments, and where each is expected to turn up in the node.

use crate::abi::{MAX_PARAMETERS, MAX_SOURCES, RawContext, RawTensor};
use crate::context::Context;
use crate::ggml::{Functions, text};
use crate::op::{Form, Number};
use crate::{Op, Result, Type};
use std::ptr;

/// Each method makes an argument. Those with an `index` note it as that source or parameter.
pub(super) struct Trial<'a> {
    functions: &'a Functions,
    context: Context<'a>,
    sources: [*mut RawTensor; MAX_SOURCES],
    parameters: [i32; MAX_PARAMETERS],
    /// The parameter that an older ggml may lack.
    later: Option<usize>,
}

/// With this shape, an operand of most ops is valid.
const SQUARE: [i64; 2] = [4, 4];

impl<'a> Trial<'a> {
    pub fn new(functions: &'a Functions) -> Result<Self> {
        // Room for the sources, as many again for the node and any other tensors, and the smallest graph.
        let context = Context::new(functions, 2 * MAX_SOURCES, 1)?;
        Ok(Self { functions, context, sources: [ptr::null_mut(); _], parameters: [0; _], later: None })
    }

    pub fn context(&self) -> *mut RawContext {
        self.context.raw
    }

    /// A value that the node does not keep.
    pub fn plain<T>(&self, value: T) -> T {
        value
    }

    /// A tensor that gives only a shape.
    pub fn like_square(&self) -> *mut RawTensor {
        // SAFETY: every ggml has the type.
        unsafe { self.context.tensor(Type::F32, &SQUARE) }
    }

    pub fn square(&mut self, index: usize) -> *mut RawTensor {
        self.floats(index, &SQUARE)
    }

    /// One element, which is valid in most shapes.
    pub fn single(&mut self, index: usize) -> *mut RawTensor {
        self.floats(index, &[1])
    }

    pub fn floats(&mut self, index: usize, shape: &[i64]) -> *mut RawTensor {
        self.typed(index, Type::F32, shape)
    }

    pub fn ids(&mut self, index: usize, shape: &[i64]) -> *mut RawTensor {
        self.typed(index, Type::I32, shape)
    }

    pub fn typed(&mut self, index: usize, ty: Type, shape: &[i64]) -> *mut RawTensor {
        // SAFETY: the probes use only types that have been proved.
        self.sources[index] = unsafe { self.context.tensor(ty, shape) };
        self.sources[index]
    }

    /// An integer, which must not be 0, nor equal to another of the call.
    pub fn int(&mut self, index: usize, value: i32) -> i32 {
        self.parameters[index] = value;
        value
    }

    pub fn long(&mut self, index: usize, value: i32) -> i64 {
        self.int(index, value).into()
    }

    /// The same as a last argument, which an older ggml does not take. It then ignores it, and leaves the parameter 0.
    pub fn later_long(&mut self, index: usize, value: i32) -> i64 {
        self.later = Some(index);
        self.long(index, value)
    }

    pub fn bytes(&mut self, index: usize, value: u16) -> usize {
        self.int(index, value.into());
        value.into()
    }

    /// A float that is kept as an integer.
    pub fn whole_float(&mut self, index: usize, value: u16) -> f32 {
        self.int(index, value.into());
        value.into()
    }

    /// Integers, from this parameter on.
    pub fn ints(&mut self, first: usize, values: &'static [i32]) -> *const i32 {
        self.parameters[first..][..values.len()].copy_from_slice(values);
        values.as_ptr()
    }

    /// RoPE's four sections, from this parameter on. Any values would do that differ from the call's others.
    pub fn sections(&mut self, first: usize) -> *const i32 {
        self.ints(first, &[11, 12, 13, 14])
    }

    /// A `bool` that makes the parameter 1.
    pub fn switch(&mut self, index: usize, value: bool) -> bool {
        self.int(index, 1);
        value
    }

    /// A float that tells by its value which parameter it is.
    pub fn float(&mut self, index: usize) -> f32 {
        self.float_stored_as(index, index as f32 + 0.5, index as f32 + 0.5)
    }

    /// A float `argument`, for which the node is expected to keep `stored`.
    pub fn float_stored_as(&mut self, index: usize, argument: f32, stored: f32) -> f32 {
        self.int(index, stored.to_bits() as i32);
        argument
    }

    /// Checks that a node which ggml's constructor has built has just the sources and parameters that this trial passed, each
    /// at its expected index. It gives ggml's number for the op, and the form that is thereby proved: a bit for each parameter
    /// and each source that was set, and found in its place.
    ///
    /// # Safety
    /// 1. `node` must be null, or the tensor that the constructor has made.
    pub unsafe fn judge(mut self, op: Op, node: *const RawTensor) -> Result<(Number, Form)> {
        // SAFETY: obligation 1.
        let node = unsafe { node.as_ref() }.ok_or("it makes no node")?;
        // SAFETY: the node is valid, and its names are string literals.
        let [name, family] =
            unsafe { [text((self.functions.ggml_op_desc)(node)), text((self.functions.ggml_op_name)(node.op))] };
        if name != Some(op.name()) {
            return Err(format!("it makes a node of {}", name.unwrap_or("no name")).into());
        }

        // A node of `UNARY` or `GLU` goes by the name of its function, whose number is its first parameter.
        let function = (name != family).then(|| u8::try_from(node.op_params[0])).transpose()?;
        let number = Number { op: node.op.try_into()?, function };
        if matches!(op, Op::NONE | Op::VIEW | Op::RESHAPE | Op::PERMUTE | Op::TRANSPOSE) {
            // Their shapes and strides say everything, so any parameter or source is allowed.
            return Ok((number, Form { op, parameters: u16::MAX, sources: u16::MAX }));
        }

        // The function's number is expected too. `later` is a parameter that an older ggml lacks, so it may be 0.
        if let Some(function) = function {
            self.parameters[0] = function.into();
        }
        if let Some(index) = self.later.filter(|&index| node.op_params[index] == 0) {
            self.parameters[index] = 0;
        }

        // All else must be just as noted, with nothing more.
        if let Some(index) = (0..MAX_SOURCES).find(|&index| node.src[index] != self.sources[index]) {
            return Err(format!("its source {index} is not the expected one").into());
        }
        if let Some(index) = (0..MAX_PARAMETERS).find(|&index| node.op_params[index] != self.parameters[index]) {
            return Err(format!("its parameter {index} is not the expected one").into());
        }
        let parameters = (0..MAX_PARAMETERS).map(|index| u16::from(self.parameters[index] != 0) << index).sum();
        let sources = (0..MAX_SOURCES).map(|index| u16::from(!self.sources[index].is_null()) << index).sum();
        Ok((number, Form { op, parameters, sources }))
    }
}
