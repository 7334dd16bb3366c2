//! The scan of a single token, as in decode. The state stays as it is in memory, with a row for each channel, since transposing it
//! there and back would take longer than the token does. Each channel's result is then a sum across lanes.

use super::super::Grid;
use super::super::norm::sum_lanes_of_each;
use super::super::state::{Arithmetic, MODERATE};
use super::Tokens;
use crate::CHIP;
use crate::hvx::{self, V, Vector, fence, half_magnitudes};
use fastrpc_idl::LANES;
use half::bf16;

/// The vectors of a channel's states that go at once.
const GROUP: usize = 4;
type Group = [Vector; GROUP];

impl Tokens<'_, '_> {
    /// Takes Mamba's state from `start` to `next` through a single token, without transposing it, and says whether it
    /// could. It needs a multiple of 32 channels, which go in *stripes* of so many, and 128 or 256 states, as models
    /// have. Before v79, whose quick arithmetic knows no infinity or NaN, all operands must also be below `MODERATE`,
    /// 2^36, so that nothing overflows. The `writers` and `readers` are Mamba's B and C.
    #[inline(never)]
    pub(super) fn pass_single(&mut self, start: &Grid, next: &mut Grid) -> bool {
        let channels = (self.shape.heads * self.shape.width) as usize;
        // The constant counts the groups of four vectors in a channel's states.
        let update_stripe = match self.shape.states {
            128 if channels.is_multiple_of(LANES) => update_stripe::<1>,
            256 if channels.is_multiple_of(LANES) => update_stripe::<2>,
            _ => return false,
        };
        let len = self.shape.states as usize / LANES;
        let stripes = channels / LANES;
        let [writers, readers] = [&self.writers.vectors[..len], &self.readers.vectors[..len]];
        let inputs = &self.inputs.vectors[..stripes];
        let decays = &self.results.vectors[..stripes];

        // The results wait in the unused room of the transposed state. Their own has the decays, which the general way
        // needs if this one fails.
        let results = &mut self.state[..stripes];
        let (largest, spare) = self.spare.split_first_mut().expect("there is spare room");
        let (sums, spare) = spare[..2 * LANES].split_at_mut(LANES);
        *largest = V::zero();
        for (stripe, result) in results.iter_mut().enumerate() {
            let rows = stripe * LANES * len..(stripe + 1) * LANES * len;
            let states = (start.vectors[rows.clone()].as_chunks().0, next.vectors[rows].as_chunks_mut().0);
            let keys = [writers.as_chunks().0, readers.as_chunks().0];
            update_stripe(states, keys, [&decays[stripe], &inputs[stripe]], sums, largest);
            *result = sum_lanes_of_each(sums, spare).cast();
        }

        // `largest` has the high halves of the old states' magnitudes, which compare as bf16 do.
        let has_huge_state =
            !CHIP.extended_qfloat && largest.cast::<i16>().greatest() >= bf16::from_f32_const(MODERATE).to_bits();
        if has_huge_state || Arithmetic::for_operands(&[inputs, writers, readers, decays]).is_careful() {
            return false;
        }
        hvx::copy(results, self.results.vectors);
        true
    }
}

/// Takes the states of 32 channels of Mamba's scan through one token, from `before` to `after`. Each channel has a row
/// of so many `GROUPS` of four vectors, and a lane of `decays` and of `inputs`. A state becomes
/// `state × decay + writer × input`. Each of the `sums` gets its channel's new states times the `readers`, with the
/// lanes still to be added up.
///
/// Before v79, the halfwords of `largest` are raised to the high halves of the old states' magnitudes, so that the
/// caller can check their range.
#[inline(never)]
fn update_stripe<const GROUPS: usize>(
    (before, after): (&[Group], &mut [Group]),
    [writers, readers]: [&[Group]; 2],
    [decays, inputs]: [&Vector; 2],
    sums: &mut [Vector],
    largest: &mut Vector,
) {
    let before = before.as_chunks::<GROUPS>().0;
    let after = after.as_chunks_mut::<GROUPS>().0;
    for group in 0..GROUPS {
        // Both loops take two channels at once, to fill the packets. As one they would run out of registers.
        let writers = writers[group];
        let mut decays = decays.cast::<f32>();
        let mut inputs = inputs.cast::<f32>();
        let mut most = largest.cast::<i16>();
        for (old, new) in before.as_chunks::<2>().0.iter().zip(after.as_chunks_mut::<2>().0) {
            for (row, (old, new)) in old.iter().zip(new).enumerate() {
                let decay = decays.spread(row);
                let input = inputs.spread(row);
                let old = old[group];
                for ((state, new), writer) in old.iter().zip(&mut new[group]).zip(writers) {
                    *new = (state.cast::<f32>() * decay + writer.cast() * input).get().cast();
                }
                if !CHIP.extended_qfloat {
                    let [a, b, c, d] = old;
                    most =
                        most.max(half_magnitudes(a.zip_odd_halfwords(b)).max(half_magnitudes(c.zip_odd_halfwords(d))));
                }
            }
            decays = decays.rotate(2 * size_of::<f32>());
            inputs = inputs.rotate(2 * size_of::<f32>());
        }
        *largest = most.cast();

        let readers = readers[group];
        for (new, sums) in after.as_chunks::<2>().0.iter().zip(sums.as_chunks_mut::<2>().0) {
            for (new, total) in new.iter().zip(sums) {
                let read = |index: usize| new[group][index].cast::<f32>() * readers[index].cast();
                let sum = (read(0) + read(1)) + (read(2) + read(3));
                *total = if group == 0 { sum.get() } else { (sum + total.cast::<f32>()).get() }.cast();
            }
        }
        fence();
    }
}
