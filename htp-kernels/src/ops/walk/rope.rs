//! Rotary position embedding. A sine costs several times what turning a vector does, so all heads of a token share them.

use super::{Grid, Tile};
use crate::CHIP;
use crate::hvx::{self, Pairs, V, Vector, WordFlags, fence, gather, strided, strided_mut, unroll};
use crate::math::{self, float, int};
use core::ops::Range;
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::walk::rope::{FACTOR, FIRST, Layout, POSITION, SECOND};
use half::bf16;

type F = V<f32>;

/// A quarter of a turn as a *phase*, which is a fraction of a turn with 32 bits. Adding it makes a cosine of a sine.
const QUARTER_TURN: i32 = 1 << 30;

/// Computes `Kernel::Rope`, the rotary position embedding. Each column of a head is rotated with its *partner*, which
/// is `distance` columns away, by an angle of its frequency times the token's position.
#[inline(never)]
pub(super) fn rope(Tile { inputs, outputs: [y, _], private, at, args }: Tile) {
    let [x, table, factors, positions @ ..] = inputs;
    let layout: &Layout = bytemuck::cast_ref(&args.words);
    let len = layout.head_vectors as usize;
    // The table's first row has each column's frequency, in turns per position. Its second has bit fields: which
    // partner the column is, which list of positions it follows, and where its factor is.
    let fields = &table.vectors[table.pitch..];

    // Turn each column's frequency into a *phase*, a fraction of a turn with 32 bits. Times a position, that wraps
    // round to the angle, however large the position is.
    let steps = &mut private[..len];
    for ((step, turns), fields) in steps.iter_mut().zip(&*table.vectors).zip(fields) {
        let mut turns = turns.cast::<f32>();
        // A frequency is divided by its factor, whose byte offset is among the fields.
        if factors.is_present() {
            gather(step, factors.vectors, 0, fields.cast() & int(FACTOR));
            turns = (turns * math::reciprocal(step.cast())).get();
        }
        *step = math::phase(turns).cast();
        fence();
    }

    // A row is either one head of the tile's one token, or some heads of a token of its own.
    let (tokens, heads, head_pitches) = match layout.heads_in_row as usize {
        0 => (1, at.rows, [x.pitch, y.pitch]),
        heads => (at.rows, heads, [len; 2]),
    };
    let token_pitches = [x.pitch, y.pitch];
    let scale = args.constants[0];
    let turner = Turner { layout, steps, fields, positions, scale, tokens, token_pitches, heads, head_pitches };

    // The quick ways need partners in whole vectors, and before v79 finite values. At a distance of 1 they are
    // adjacent.
    let is_done = match (layout.whole_pairs, layout.distance) {
        (0, _) => false,
        (_, 1) => turner.turn_whole_vectors::<true>(x.source(), y.vectors),
        _ => turner.turn_whole_vectors::<false>(x.source(), y.vectors),
    };
    if !is_done {
        turner.turn_any(x.source(), y.vectors);
    }
}

/// What it takes to rotate the heads of one tile.
struct Turner<'a, 'g> {
    layout: &'a Layout,
    /// For each column of a head, its phase at position 1.
    steps: &'a [Vector],
    /// For each column of a head, the second row of the table: which partner it is, and which position it follows.
    fields: &'a [Vector],
    positions: &'a [Grid<'g>; 4],
    scale: f32,
    tokens: usize,
    /// Vectors from one token to the next, in the input and the output.
    token_pitches: [usize; 2],
    /// The heads of one token.
    heads: usize,
    /// Vectors from one head to the next, in the input and the output.
    head_pitches: [usize; 2],
}

impl Turner<'_, '_> {
    /// The position by which RoPE rotates each lane of a head's vector number `column`, for one token. In multimodal
    /// RoPE a token has four, and each column's bit fields say which it follows.
    #[inline(always)]
    fn position(&self, token: usize, column: usize) -> V<i32> {
        let [first, others @ ..] = self.positions;
        let mut position = first.first(token).cast();
        if others[0].is_present() {
            // The field is the number of a list of positions. There is either one list or four.
            let list = self.fields[column].cast() & int(POSITION);
            unroll!(index < 3 => {
                position = list.equals(int(1 + index as i32)).choose(others[index].first(token).cast(), position)
            });
        }
        position
    }

    /// The quick way of RoPE, for when the rotated columns are an even number of whole vectors. It rotates two vectors
    /// of each head at a time, and copies those outside. The two columns that are rotated together are `ADJACENT`
    /// lanes, or else the same lane of both vectors.
    ///
    /// Says whether the tile's results stand, which before v79 they do only if all rotated values were finite.
    #[inline(always)]
    fn turn_whole_vectors<const ADJACENT: bool>(&self, x: &[Vector], y: &mut [Vector]) -> bool {
        let start = self.layout.first_vector as usize;
        let count = self.layout.whole_pairs as usize;
        let mut largest = V::zero();
        // `prepare` leaves the cosines and sines in `y`, where `turn_pairs` reads them and then writes the results.
        for column in start..start + count {
            self.prepare::<ADJACENT>(column, count, &mut y[column..]);
            self.turn_pairs::<ADJACENT>(count, &x[column..], &mut y[column..], &mut largest);
        }
        // There are as many `steps` as a head has vectors.
        self.copy(0..start, x, y);
        self.copy(start + 2 * count..self.steps.len(), x, y);
        // `largest` has the high halves of the magnitudes, which compare as bf16 do.
        CHIP.extended_qfloat || largest.greatest() < bf16::INFINITY.to_bits()
    }

    /// Computes RoPE's cosines and sines for a head's vector `column` and the one that is so far `apart`. For each
    /// token it leaves them in `y`, where its first head's results for those vectors will be. `y` starts at the first
    /// of those.
    ///
    /// Of the two columns that are rotated together, the first gets the cosine and the second the sine. They are
    /// `ADJACENT` lanes, or else the same lane of both vectors. An angle is a column's step times the position, as a
    /// fraction of a turn with 32 bits.
    #[inline(never)]
    fn prepare<const ADJACENT: bool>(&self, column: usize, apart: usize, y: &mut [Vector]) {
        let steps = [column, column + apart].map(|column| self.steps[column].cast::<i32>());
        let offsets = is_even().choose(int(QUARTER_TURN), V::zero());
        let pitch = self.token_pitches[1];
        let scale = float(self.scale);
        // A token has several positions, each from its own list, only where partners are not adjacent. Both vectors
        // then follow the same. `identity` only lets the closure have an attribute.
        let sines = core::convert::identity(
            #[inline(always)]
            |position: V<i32>| {
                let first = steps[0].wrapping_mul(position);
                if !ADJACENT {
                    let [cosine, sine] = math::cosine_and_sine(first, scale);
                    return [cosine.cast(), sine.cast()];
                }
                let second = steps[1].wrapping_mul(position);
                [math::sine(first + offsets, scale).cast(), math::sine(second + offsets, scale).cast()]
            },
        );

        // A sine is a long chain of dependent instructions, so with one list two tokens go at once.
        let [list, second_list, ..] = self.positions;
        if !second_list.is_present() {
            let pairs = Pairs { apart: [0, apart], rows: self.tokens, pitches: [list.pitch, pitch] };
            return pairs.map::<2>(
                list.vectors,
                y,
                #[inline(always)]
                |[position, _]| sines(position.cast()),
            );
        }
        for token in (0..self.tokens).filter(|_| !ADJACENT) {
            let y = &mut y[token * pitch..][..=apart];
            [y[0], y[apart]] = sines(self.position(token, column));
            fence();
        }
    }

    /// Rotates two vectors of every head, which are so far `apart`, by the cosines and sines that
    /// [`prepare`](Self::prepare) has left at their places in `y`. The two columns that are rotated together are
    /// `ADJACENT` lanes, or else the same lane of both vectors.
    ///
    /// Before v79 it raises `largest` to the high halfwords of the inputs' magnitudes, by which the caller finds any
    /// that are not finite.
    #[inline(never)]
    fn turn_pairs<const ADJACENT: bool>(&self, apart: usize, x: &[Vector], y: &mut [Vector], largest: &mut V<i16>) {
        let pairs = Pairs { apart: [apart; 2], rows: self.heads, pitches: self.head_pitches };
        let mut most = *largest;
        for token in 0..self.tokens {
            let x = &x[token * self.token_pitches[0]..];
            let y = &mut y[token * self.token_pitches[1]..];
            let first = y[0].cast::<f32>();
            let second = y[apart].cast::<f32>();
            // Neighbours hold a cosine and a sine. Both lanes need the cosine, and the first needs the sine negated.
            let factors = |own: F| {
                let other = own.swap_pieces(4);
                [is_even().choose(own, other), is_even().choose(math::negate(other), own)]
            };
            let [[a_cosine, a_sine], [b_cosine, b_sine]] = if ADJACENT {
                [factors(first), factors(second)]
            } else {
                [[first, math::negate(second)], [first, second]]
            };
            // Four heads go at once, to fill the packets.
            pairs.map::<4>(
                x,
                y,
                #[inline(always)]
                |[a, b]| {
                    if !CHIP.extended_qfloat {
                        most = most.max(hvx::half_magnitudes(a.zip_odd_halfwords(b)));
                    }
                    let [a_partner, b_partner] = if ADJACENT { [a.swap_pieces(4), b.swap_pieces(4)] } else { [b, a] };
                    [rotated(a, a_cosine, a_partner, a_sine), rotated(b, b_cosine, b_partner, b_sine)]
                },
            );
        }
        *largest = most;
    }

    /// Copies the vectors with the numbers in `columns` from `x` to `y`, in every head of every token. Index 0 of a
    /// pitch is for `x`, and 1 for `y`.
    #[inline(always)]
    fn copy(&self, columns: Range<usize>, x: &[Vector], y: &mut [Vector]) {
        for column in columns {
            for token in 0..self.tokens {
                let from = strided(&x[token * self.token_pitches[0] + column..], self.head_pitches[0], self.heads);
                let to =
                    strided_mut(&mut y[token * self.token_pitches[1] + column..], self.head_pitches[1], self.heads);
                to.zip(from).for_each(|(to, from)| *to = from);
            }
        }
    }

    /// The general way of RoPE. It rotates each column with its *partner*, at any distance, and where either is not
    /// finite, neither is the result: before v79 it is NaN. `column` counts a head's vectors. An angle is a column's
    /// step times the position, as a fraction of a turn with 32 bits.
    #[inline(never)]
    fn turn_any(&self, x: &[Vector], y: &mut [Vector]) {
        let len = self.steps.len();
        // From the first of two partners to the second, in bytes. A column that is neither is copied.
        let distance = 4 * self.layout.distance as isize;
        for (token, column) in (0..self.tokens).flat_map(|token| (0..len).map(move |column| (token, column))) {
            let x = &x[token * self.token_pitches[0]..];
            let y = &mut y[token * self.token_pitches[1]..];
            let position = self.position(token, column);
            let fields = self.fields[column].cast::<i32>();
            let phase = self.steps[column].cast::<i32>().wrapping_mul(position);
            let scale = float(self.scale);
            // These must have the bits that `prepare` gives, or a NaN in one head would change the others.
            let [cosine, sine] = match self.layout.distance {
                1 => [math::sine(phase + int(QUARTER_TURN), scale), math::sine(phase, scale)],
                _ => math::cosine_and_sine(phase, scale),
            };
            let is_first = (fields & int(FIRST)).equals(int(FIRST));
            let is_copied = (fields & int(FIRST | SECOND)).equals(V::zero());
            let sine = is_first.choose(math::negate(sine), sine);

            // The two vectors that a byte offset into a head straddles, and the shift. They are clamped to the head,
            // which only affects lanes that have no partner on that side.
            let reach = |offset: isize| {
                let index = offset.div_euclid(VECTOR_BYTES as isize);
                let vectors = [index, index + 1].map(|index| index.clamp(0, len as isize - 1) as usize);
                (vectors, offset as usize % VECTOR_BYTES)
            };
            let here = (column * VECTOR_BYTES) as isize;
            let down = |column: usize| strided(&x[column..], self.head_pitches[0], self.heads);
            let [above, below] = [reach(here + distance), reach(here - distance)]
                .map(|([low, high], shift)| down(low).zip(down(high)).map(move |(low, high)| low.align(high, shift)));
            let results = strided_mut(&mut y[column..], self.head_pitches[1], self.heads);
            for ((y, x), (above, below)) in results.zip(down(column)).zip(above.zip(below)) {
                let partner = is_first.choose(above, below);
                let turned = rotated(x, cosine, partner, sine);
                *y = is_copied.choose(x, math::carrying(turned.cast(), x.cast(), partner.cast()).cast());
                fence();
            }
        }
    }
}

#[inline(always)]
fn is_even() -> WordFlags {
    (V::<i32>::LANES & int(1)).equals(V::zero())
}

/// Rotates one side of a pair. For the first side, `sine` must come negated.
#[inline(always)]
fn rotated(x: Vector, cosine: F, partner: Vector, sine: F) -> Vector {
    (x.cast() * cosine + partner.cast() * sine).get().cast()
}
