//! HVX histograms, whose bins are the whole register file: each 16 bytes of input has its own 16 bytes of v0 to v31.
//!
//! The sources are the input, a predicate, and the parity of the values to count (negative for both).

use super::modifier::SATURATE;
use crate::Thread;
use crate::op::MicroOp;
use crate::thread::{PLAIN, vector_index};

/// The loop of HVX's histogram instructions, whose bins of type `T` fill v0 to v31. It calls `add` with the bin and the
/// weight of each input that the mask enables. An input has `width` bytes: its value is the first, and its weight the last.
/// Sources 0 and 1 are the inputs and the mask, and source 2 is the parity of the values to count, or negative for all.
fn each_bin<T: bytemuck::Pod>(thread: &mut Thread, op: &MicroOp, width: usize, add: impl Fn(&mut T, u8)) {
    let [input, mask] = [0, 1].map(|n| thread.v[vector_index(op.src[n][0])].0);
    for at in (0..128).step_by(width).filter(|&at| mask[at] != 0) {
        let value = usize::from(input[at]);
        if op.imm[2] < 0 || op.imm[2] as usize == value % 2 {
            let bins: &mut [T] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut thread.v[value / 8]));
            // The value's top five bits chose the register. Its low three choose a halfword among this input's 16 bytes.
            let offset = at / 16 * 16 + value % 8 * 2;
            let weight = input[at + width - 1];
            add(&mut bins[offset / size_of::<T>()], weight);
        }
    }
    // No register holds a qfloat any longer.
    thread.origin[..32].fill(PLAIN);
}

/// `vhist`.
pub fn count(thread: &mut Thread, op: &MicroOp) {
    each_bin(thread, op, 1, |bin: &mut u16, _| *bin = bin.wrapping_add(1));
}

/// `vwhist256`.
pub fn weigh_in_halfwords(thread: &mut Thread, op: &MicroOp) {
    let add = if op.aux & SATURATE != 0 { u16::saturating_add } else { u16::wrapping_add };
    each_bin(thread, op, 2, |bin, weight| *bin = add(*bin, weight.into()));
}

/// `vwhist128`.
pub fn weigh_in_words(thread: &mut Thread, op: &MicroOp) {
    each_bin(thread, op, 2, |bin: &mut u32, weight| *bin = bin.wrapping_add(weight.into()));
}
