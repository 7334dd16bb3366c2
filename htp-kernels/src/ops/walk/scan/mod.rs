//! Mamba's selective scan, as `fastrpc_idl::scan` lays it out.
//!
//! Each token has a *step* for each head, which scales its input and its rate of decay. Here the tokens go one by one, in fp32.
//! `chunk` takes them all at once on HMX, and `single` is for a sequence of one.

mod chunk;
mod single;

use super::state::{self, Arithmetic};
use super::{Grid, Tile};
use crate::hmx::HmxQueue;
use crate::hvx::{self, V, Vector, fence, gather, strided, unroll};
use crate::math::{self, int};
use crate::monitor::Probe;
use crate::ops::pointwise;
use bytemuck::Zeroable;
use core::ops::Range;
use fastrpc_idl::pointwise::{Formula, Function};
use fastrpc_idl::scan::{FEWEST_FOR_HMX, Shape};

/// A tile, once its inputs have been multiplied by their steps.
struct Tokens<'a, 'g> {
    shape: Shape,
    count: usize,
    inputs: &'a mut Grid<'g>,
    /// What each token adds to the states, and reads of them.
    writers: &'a mut Grid<'g>,
    readers: &'a mut Grid<'g>,
    /// Until it has the results, it has each channel's decays; or if each state has a rate, the channel's steps.
    results: &'a mut Grid<'g>,
    /// For each token, the decays of all heads.
    decays: &'a [Vector],
    state: &'a mut [Vector],
    spare: &'a mut [Vector],
}

/// Computes `Kernel::Scan`, Mamba's selective scan, for some heads and a chunk of tokens, a row each. A *channel* is a
/// column of `x`, and a *stripe* is 32 of those. The `writers` and `readers` are Mamba's B and C. A *step*, its Δ, is
/// the softplus of its raw value, and a *decay* is `e` to the step times a rate, its A.
///
/// The state comes from `start` with the first chunk, stays in the private vectors, and goes to `next` with the last.
#[inline(never)]
pub(super) fn scan(
    Tile { inputs, outputs: [y, next], private, at, args }: Tile,
    hmx_queue: Option<&HmxQueue>,
    probe: Probe,
) {
    let [x, raw_steps, rates, writers, readers, start, _] = inputs;
    let shape: Shape = bytemuck::cast(args.words);
    let parts = shape.parts();
    let size = [at.columns, shape.states as usize];
    let (for_hmx, rest) = private.split_at_mut(parts.hmx);
    let (state, rest) = rest.split_at_mut(parts.state);
    let (state_rates, rest) = rest.split_at_mut(parts.rates);
    let (steps, rest) = rest.split_at_mut(parts.steps);
    let (decays, spare) = rest.split_at_mut(parts.steps);
    let has_rates_by_state = shape.rates_by_state != 0;

    // The steps and the decays of the heads. A tile may have only a few heads, so `crowd` puts all tokens' values end
    // to end for the costly functions, and `uncrowd` gives each token its own vectors again.
    let heads = shape.heads as usize;
    let head_vectors = shape.heads.div_ceil(32) as usize;
    // Those functions take whole pairs of vectors.
    let len = (at.rows * heads).div_ceil(64) * 2;
    crowd(raw_steps.vectors, raw_steps.pitch, [heads, at.rows], &mut steps[..len]);
    apply(Function::Softplus, &mut steps[..len]);
    if !has_rates_by_state {
        // With a pitch of 0, the one row of rates serves every token.
        crowd(rates.vectors, 0, [heads, at.rows], &mut decays[..len]);
        multiply_column(decays, 1, strided(steps, 1, len));
        apply(Function::Exp, &mut decays[..len]);
        uncrowd(decays, [heads, at.rows]);
    }
    uncrowd(steps, [heads, at.rows]);

    // Multiply each channel's inputs by its head's steps, and leave its decays in the room of the results. If each
    // state has a rate, its steps are left there instead. `trim` zeroes the lanes past the columns, and gives the rows.
    let inputs = x.trim(at.rows, at.columns);
    // The quick way takes a pair of stripes, which is 64 channels, if one head has them all. Its loops are unrolled for
    // four tokens, and have no code for a remainder.
    let is_plain = !has_rates_by_state && head_vectors == 1 && at.rows.is_multiple_of(4);
    let is_plain = is_plain && !Arithmetic::for_operands(&[inputs, &steps[..at.rows]]).is_careful();
    for pair in 0..shape.stripes() / 2 {
        let has_pair = |head: &usize| {
            let own = channels_of(&shape, *head);
            own.start <= 64 * pair && 64 * (pair + 1) <= own.end
        };
        if let Some(head) = (0..if is_plain { heads } else { 0 }).find(has_pair) {
            expand_one_head(head, pair, [&steps[..at.rows], &decays[..at.rows]], [x.vectors, y.vectors], y.pitch);
            continue;
        }
        for stripe in 2 * pair..2 * (pair + 1) {
            let channels = &mut y.vectors[stripe..];
            expand(&shape, stripe, &steps[..at.rows * head_vectors], channels, y.pitch, at.rows);
            multiply_column(&mut x.vectors[stripe..], x.pitch, strided(channels, y.pitch, at.rows));
            if !has_rates_by_state {
                expand(&shape, stripe, &decays[..at.rows * head_vectors], channels, y.pitch, at.rows);
            }
        }
    }

    writers.trim(at.rows, size[1]);
    readers.trim(at.rows, size[1]);
    let mut tokens = Tokens { shape, count: at.rows, inputs: x, writers, readers, results: y, decays, state, spare };
    // A sequence of one token need not transpose the state.
    let is_single = at.rows == 1 && at.first_row == 0 && !at.has_rows_below;
    if is_single && !has_rates_by_state && tokens.pass_single(start, next) {
        return;
    }

    if at.first_row == 0 {
        state::load_transposed(start, size, tokens.state);
        if has_rates_by_state {
            state::load_transposed(rates, size, state_rates);
        }
    }
    let is_done = at.rows >= FEWEST_FOR_HMX
        && hmx_queue.is_some_and(|hmx_queue| chunk::pass(&mut tokens, for_hmx, hmx_queue, probe));
    if !is_done {
        tokens.pass(state_rates);
    }
    if !at.has_rows_below {
        state::store_transposed(tokens.state, size, tokens.spare, next);
    }
}

fn apply(function: Function, values: &mut [Vector]) {
    pointwise::apply(&Formula { function: function as u32, ..Formula::zeroed() }, values);
}

/// Gathers the first columns of some rows, which are `pitch` apart, end to end into `to`. `size` is the columns and the
/// rows. The last element is repeated to the end.
#[inline(never)]
fn crowd(from: &[Vector], pitch: usize, size: [usize; 2], to: &mut [Vector]) {
    to.iter_mut().enumerate().for_each(|(vector, to)| crowd_one(from, pitch, size, vector, to));
}

/// Gathers one `vector` of what `crowd` gives: the columns of some rows, end to end. It is a call, since within the
/// loop the division's constants would be spilt.
#[inline(never)]
fn crowd_one(from: &[Vector], pitch: usize, [columns, rows]: [usize; 2], vector: usize, to: &mut Vector) {
    let numbers = (V::<i32>::LANES + int(32 * vector as i32)).min(int((columns * rows - 1) as i32));
    let [row, column] = math::divide_lanes(numbers, columns);
    gather(to, from, 0, (row.wrapping_mul(int(32 * pitch as i32)) + column).shift_left(2));
}

/// Moves each of so many `rows` of `columns` fp32, which `crowd` has put end to end, to the start of a vector, in
/// place. The lanes past its columns get other rows' values. It goes from the end, so that nothing is overwritten
/// unread.
#[inline(never)]
fn uncrowd(values: &mut [Vector], [columns, rows]: [usize; 2]) {
    let row_vectors = columns.div_ceil(32);
    let last = (columns * rows - 1) / 32;
    for row in (0..rows).rev() {
        for vector in (0..row_vectors).rev() {
            let first = row * columns + 32 * vector;
            let next = values[last.min(first / 32 + 1)];
            values[row * row_vectors + vector] = values[first / 32].align(next, first % 32 * size_of::<f32>());
        }
    }
}

/// Multiplies every `pitch`th vector by one of `factors`.
#[inline(never)]
fn multiply_column(values: &mut [Vector], pitch: usize, factors: impl Iterator<Item = Vector>) {
    for (row, factors) in factors.enumerate() {
        values[row * pitch] = math::product(values[row * pitch].cast(), factors.cast()).cast();
    }
}

/// The channels of a head.
fn channels_of(shape: &Shape, head: usize) -> Range<usize> {
    head * shape.width as usize..(head + 1) * shape.width as usize
}

/// Gives each of the 32 channels in a `stripe` the value of its head, for `count` tokens. `by_head` has a lane for each
/// head of each token, and the tokens' `rows` are `pitch` apart. Lanes past the last channel get the last head's value,
/// or anything if a head has only one channel. Unless it has only one, the planner gives a tile at most 32 heads, so
/// that `by_head` has one vector for each token.
#[inline(never)]
fn expand(shape: &Shape, stripe: usize, by_head: &[Vector], rows: &mut [Vector], pitch: usize, count: usize) {
    let head_vectors = shape.heads.div_ceil(32) as usize;
    // With one channel to a head, the heads' vectors are the stripes.
    if shape.width == 1 {
        let values = strided(&by_head[stripe.min(head_vectors - 1)..], head_vectors, count);
        return hvx::strided_mut(rows, pitch, count).zip(values).for_each(|(to, values)| *to = values);
    }
    // Each head that reaches into the stripe sets all lanes from its first on, so the next overwrites what is not its
    // own.
    let lanes = 32 * stripe..32 * (stripe + 1);
    let last = shape.heads as usize - 1;
    let reaches = |&head: &usize| head == last || channels_of(shape, head).end > lanes.start;
    for head in (0..=last).filter(reaches).take_while(|&head| channels_of(shape, head).start < lanes.end) {
        let is_earlier = V::<i32>::LANES.below(int(channels_of(shape, head).start as i32 - lanes.start as i32));
        for (to, values) in hvx::strided_mut(rows, pitch, count).zip(by_head) {
            *to = is_earlier.choose(*to, values.spread(head));
        }
    }
}

/// The quick way to prepare the scan's 64 channels from `64 × pair` on, if they all belong to one `head` and the tokens
/// are a multiple of four. It multiplies their `inputs` by the head's steps, Mamba's Δ, and fills `channels` with its
/// decays.
///
/// `steps` and `decays` have a vector for each token, with a lane for each head. The others have a row for each token,
/// `pitch` apart.
#[inline(never)]
fn expand_one_head(
    head: usize,
    pair: usize,
    [steps, decays]: [&[Vector]; 2],
    [inputs, channels]: [&mut [Vector]; 2],
    pitch: usize,
) {
    let count = steps.len();
    let inputs = hvx::cells(&mut inputs[2 * pair..]);
    let channels = hvx::cells(&mut channels[2 * pair..]);
    let [inputs, channels] = [inputs, channels].map(|cells| cells.as_chunks::<2>().0);
    let [inputs, channels] = [inputs, channels].map(|pairs| hvx::strided_fours(pairs, pitch / 2, count / 4));
    for (steps, rows) in steps.as_chunks::<4>().0.iter().zip(inputs) {
        let mut scaled = [[Vector::zero(); 2]; 4];
        unroll!(token < 4 => {
            let step = steps[token].spread(head).cast::<f32>();
            unroll!(half < 2 => scaled[token][half] = (rows[token][half].get().cast() * step).get().cast());
        });
        unroll!(token < 4 => unroll!(half < 2 => rows[token][half].set(scaled[token][half])));
        fence();
    }
    for (&decays, rows) in decays.as_chunks::<4>().0.iter().zip(channels) {
        unroll!(token < 4 => {
            let decay = decays[token].spread(head);
            unroll!(half < 2 => rows[token][half].set(decay));
        });
        fence();
    }
}

impl Tokens<'_, '_> {
    /// Takes Mamba's state through the tokens one by one, in fp32. For each, the state decays and takes in the inputs
    /// times the `writers`, Mamba's B. Its product with the `readers`, C, is the result.
    ///
    /// The state is in *stripes* of 32 channels, with a vector for each of a channel's states. In Mamba 1 each of those
    /// has its own rate of decay, which `rates` has in the same form. Otherwise that is empty.
    #[inline(never)]
    fn pass(&mut self, rates: &[Vector]) {
        let Self { shape, count, inputs, writers, readers, results, state, spare, .. } = self;
        let stripe_len = shape.stripe_len();
        let keys = shape.states.next_multiple_of(8) as usize;
        let [x, b, c, decays] = [&**inputs, writers, readers, results].map(|grid| grid.first_rows(*count));
        let arithmetic = Arithmetic::for_operands(&[x, b, c, decays, state, rates]);
        // A token's writers, readers and decays are spread, with a vector for each state. Those go in eights.
        let (written, rest) = spare.split_at_mut(keys);
        let (read, rest) = rest.split_at_mut(keys);
        let state_decays = &mut rest[..keys];
        for token in 0..*count {
            state::spread(&writers.vectors[token * writers.pitch..], written);
            state::spread(&readers.vectors[token * readers.pitch..], read);
            for stripe in 0..(shape.heads * shape.width).div_ceil(32) as usize {
                let states = &mut state[stripe * stripe_len..][..keys];
                let values = inputs.vectors[token * inputs.pitch + stripe].cast();
                let result = &mut results.vectors[token * results.pitch + stripe];
                // Until now the result's place has the channels' decays, or with `rates` their steps.
                if rates.is_empty() {
                    *result = arithmetic.write_and_read(states, [written, read], [result.cast(), values]).cast();
                    continue;
                }
                exponents(&rates[stripe * stripe_len..], result, state_decays);
                apply(Function::Exp, state_decays);
                arithmetic.write(states, state_decays, written, values);
                *result = arithmetic.read(states, read).cast();
            }
        }
    }
}

/// Multiplies each vector of `rates` by the channels' `steps`. These are the logarithms of Mamba 1's decays.
#[inline(never)]
fn exponents(rates: &[Vector], steps: &Vector, products: &mut [Vector]) {
    let steps = steps.cast();
    for (rates, products) in rates.as_chunks::<2>().0.iter().zip(products.as_chunks_mut::<2>().0) {
        *products = rates.map(|rates| math::product(rates.cast(), steps).cast());
        fence();
    }
}
