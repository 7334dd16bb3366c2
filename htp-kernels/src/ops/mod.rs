//! The ops. The host has planned and checked each; a descriptor that lies can only end in a panic, which is reported.
#![forbid(unsafe_code)]

mod attention;
mod convert;
mod integer_tile;
mod matmul;
mod pointwise;
mod row_set;
mod total;
mod walk;

use crate::dma::{Order, Pieces};
use crate::failure::{Failure, failure};
use crate::hmx;
use crate::hvx::Vector;
use crate::pool::Crew;
use crate::tensor::Tensor;
use bytemuck::Pod;
use core::ops::Range;
use fastrpc_idl::batch::{OpDesc, Opcode};
use fastrpc_idl::matmul::MAX_TARGETS;

/// What an op has to work with. No memory keeps its contents from one op to the next.
pub struct Context<'a, 'w> {
    pub crew: Crew<'a, 'w>,
    pub vtcm: &'a mut [Vector],
    /// Memory that the scalar core can read quickly.
    pub cached: &'a mut [Vector],
    pub hmx: Option<hmx::Unit<'a>>,
    /// Its weights, if they come from the feed.
    pub pieces: Option<Pieces<'a>>,
    /// The units of the op that are this process's to compute.
    pub units: Range<usize>,
    /// Products that HMX has computed.
    pub hmx_ops: u32,
}

/// Runs one op, whose parameters are at the start of `words`.
pub fn run(context: &mut Context, opcode: u32, words: &[u32], tensors: &[Tensor]) -> Result<(), Failure> {
    match (Opcode::from_id(opcode), tensors) {
        (Some(Opcode::MulMat), [x, rest @ ..]) => matmul::run(context, params(words), x, rest, None),
        (Some(Opcode::MulMatId), [x, rest @ .., ids]) => matmul::run(context, params(words), x, rest, Some(ids)),
        (Some(Opcode::Walk), _) => walk::run(context, params(words), tensors),
        (Some(Opcode::Attention), _) => attention::run(context, params(words), tensors),
        (Some(Opcode::TiledRows), [tiles, ids, y]) => matmul::rows::run(context, *params(words), tiles, ids, y),
        (Some(Opcode::Total), _) => total::run(context, *params(words), tensors),
        (Some(Opcode::IntegerTile), [operands, result]) => integer_tile::run(context, operands, result),
        _ => Err(failure!(Invalid, "opcode {opcode} with {} tensors is unknown", tensors.len())),
    }
}

/// Whether an op takes its weights from the feed.
pub fn is_fed(op: &OpDesc, words: &[u32]) -> bool {
    op.opcode == Opcode::MulMat as u32 && matmul::first_blocking(params(&words[op.params as usize..])).fed != 0
}

/// What such an op needs from it.
pub fn orders(op: &OpDesc, words: &[u32], tensors: &[Tensor]) -> heapless::Vec<Order, MAX_TARGETS> {
    matmul::orders(params(&words[op.params as usize..]), &tensors[1..], &(op.units[0] as usize..op.units[1] as usize))
}

fn params<P: Pod>(words: &[u32]) -> &P {
    bytemuck::from_bytes(&bytemuck::cast_slice(words)[..size_of::<P>()])
}
