//! Kernels whose rows depend on earlier rows. Their lanes are independent columns.

use super::state::{self, are_moderate, multiply, multiply_add};
use super::{Grid, Tile};
use crate::CHIP;
use crate::hvx::{V, Vector, fence, transpose_words, unroll, zero_from};
use crate::math::{self, float};

type F = V<f32>;

/// Computes `Kernel::Convolve`. Row `r` of `y` is the sum, over the taps `t`, of row `t` of `taps` times row `r + t` of
/// `x`. `words[0]` is the number of taps.
#[inline(never)]
pub(super) fn convolve(Tile { inputs: [x, taps, ..], outputs: [y, _], at, args, .. }: Tile) {
    for row in 0..at.rows {
        for (column, y) in y.row(row, at.len()).iter_mut().enumerate() {
            let at = |grid: &Grid, row: usize| grid.vectors[row * grid.pitch + column].cast::<f32>();
            let terms = 0..args.words[0] as usize;
            let add = |sum: F, tap| math::sum(math::product(at(x, row + tap), at(taps, tap)), sum);
            *y = terms.fold(F::zero(), add).cast();
        }
    }
}

/// Computes `Kernel::Solve`: finds `x` with `a x = b`, where `a` is lower triangular, by substitution from the first
/// row down. `entry` spreads one element of a row of `a` over all lanes.
#[inline(never)]
pub(super) fn solve(Tile { inputs: [b, a, ..], outputs: [x, _], at, .. }: Tile) {
    for row in 0..at.rows {
        let entry = |column: usize| a.vectors[row * a.pitch + column / 32].cast::<f32>().spread(column % 32);
        let inverse = math::reciprocal(entry(row));
        for column in 0..at.columns.div_ceil(32) {
            // Before v79 `multiply_add` is told to take its careful form, which passes on infinities and NaNs.
            let add = |sum: F, earlier| {
                multiply_add::<{ !CHIP.extended_qfloat }>(
                    entry(earlier),
                    x.vectors[earlier * x.pitch + column].cast(),
                    sum,
                )
            };
            let rest = math::sum(b.vectors[row * b.pitch + column].cast(), math::negate((0..row).fold(F::zero(), add)));
            x.vectors[row * x.pitch + column] = math::product(rest, inverse).cast();
        }
    }
}

/// Computes `Kernel::DeltaNet`, the gated delta rule, for one head with a row for each token. With a `count`, only so
/// many tokens are taken, of which `words[0]` came before this tile's. The new state goes to `next`.
///
/// The state is transposed while the tokens pass, so that no sum goes across lanes. The private vectors hold it, in a
/// *stripe* for each 32 of its rows, and then three vectors for each column of a token, which its decay, `k` and `q`
/// fill.
#[inline(never)]
pub(super) fn delta_net(Tile { inputs, outputs: [y, next], private, at, args }: Tile) {
    let [q, k, v, gate, beta, state, count] = inputs;
    let counted = || (count.first(0).cast::<i32>().first().saturating_sub(args.words[0]).max(0) as usize).min(at.rows);
    let count = if count.is_present() { counted() } else { at.rows };
    let size = at.columns;
    let stripes = at.columns.div_ceil(32);
    let stripe_len = 32 * at.len();
    let (transposed, spread) = private.split_at_mut(stripes * stripe_len);
    let spread = &mut spread.as_chunks_mut::<3>().0[..size];
    // The gates come as the logarithms of the decays. With a pitch of 0, all tokens have one gate.
    for token in 0..if gate.pitch == 0 { 1 } else { count } {
        gate.row(token, stripes).iter_mut().for_each(|gate| *gate = math::exp(gate.cast()).cast());
    }
    if !CHIP.extended_qfloat {
        // The lanes past the columns would otherwise have a say in which arithmetic is used, and so in the last bits.
        for grid in [&mut *q, k, v, gate] {
            (0..count).for_each(|token| zero_from(grid.row(token, stripes), size * size_of::<f32>()));
        }
        zero_from(&mut state.vectors[size * at.len()..stripes * stripe_len], 0);
    }
    let tokens = Tokens { count, q, k, v, gate, beta, stripe_len, scale: args.constants[0] };
    let start = |transposed: &mut [Vector]| {
        for stripe in (0..stripes).map(|stripe| stripe * stripe_len..(stripe + 1) * stripe_len) {
            transpose_words(&state.vectors[stripe.clone()], &mut transposed[stripe]);
        }
    };
    start(transposed);
    let is_moderate =
        |grid: &Grid| (0..count).all(|token| are_moderate(&grid.vectors[token * grid.pitch..][..stripes]));
    let is_state_moderate =
        |transposed: &[Vector]| transposed.chunks(stripe_len).all(|stripe| are_moderate(&stripe[..size]));
    let starts_moderate = CHIP.extended_qfloat
        || ([&*q, k, v, gate].into_iter().all(is_moderate)
            && (0..count).all(|token| are_moderate(&[beta.first(token)]))
            && is_state_moderate(transposed));
    // Take the quick arithmetic first. Before v79 that knows no infinity or NaN, so it stands only if all was
    // *moderate*, or far from overflowing. Otherwise the careful one starts over.
    tokens.pass::<false>(transposed, spread, y);
    let stands = CHIP.extended_qfloat || (starts_moderate && is_moderate(y) && is_state_moderate(transposed));
    if !stands {
        start(transposed);
        tokens.pass::<true>(transposed, spread, y);
    }
    // The old state has been read, so its room serves as the spare that the transposing needs.
    state::store_transposed(transposed, [size, size], state.vectors, next);
}

/// The tokens that a delta net's head takes in one step.
struct Tokens<'a, 'g> {
    count: usize,
    q: &'a Grid<'g>,
    k: &'a Grid<'g>,
    v: &'a Grid<'g>,
    /// What the state decays by.
    gate: &'a Grid<'g>,
    beta: &'a Grid<'g>,
    stripe_len: usize,
    scale: f32,
}

impl Tokens<'_, '_> {
    /// Takes the `transposed` state through the tokens by the gated delta rule, and writes their outputs to `y`. The
    /// state is in *stripes*, with a lane for each of 32 values and a vector for each column of the keys. `spread` is
    /// room for a token's decay, `k` and `q`, each column of which fills a vector.
    ///
    /// For each token the state decays, and its product with `k` is what it already knows. The difference of `v` from
    /// that, times `beta`, is added as an outer product with `k`. The product with `q` is then the answer. Before v79
    /// it must be `CAREFUL` if anything may not be finite.
    #[inline(never)]
    fn pass<const CAREFUL: bool>(&self, transposed: &mut [Vector], spread: &mut [[Vector; 3]], y: &mut Grid) {
        let Self { q, k, v, gate, beta, .. } = *self;
        for token in 0..self.count {
            for (column, spread) in spread.iter_mut().enumerate() {
                let entry = |grid: &Grid| grid.vectors[token * grid.pitch + column / 32].spread(column % 32);
                *spread = [entry(gate), entry(k), entry(q)];
            }
            for (stripe, state) in transposed.chunks_mut(self.stripe_len).enumerate() {
                let mut known = F::zero();
                by_columns(
                    state,
                    spread,
                    #[inline(always)]
                    |state, [decay, k, _]| {
                        let decayed = multiply::<CAREFUL>(state.cast(), decay.cast());
                        (*state, known) = (decayed.cast(), multiply_add::<CAREFUL>(decayed, k.cast(), known));
                    },
                );
                let surprise = math::sum(v.vectors[token * v.pitch + stripe].cast(), math::negate(known));
                let delta = multiply::<CAREFUL>(surprise, beta.first(token).cast());
                let mut answer = F::zero();
                by_columns(
                    state,
                    spread,
                    #[inline(always)]
                    |state, [_, k, q]| {
                        let updated = multiply_add::<CAREFUL>(delta, k.cast(), state.cast());
                        (*state, answer) = (updated.cast(), multiply_add::<CAREFUL>(updated, q.cast(), answer));
                    },
                );
                y.vectors[token * y.pitch + stripe] = multiply::<CAREFUL>(answer, float(self.scale)).cast();
            }
        }
    }
}

/// Visits each vector of the delta rule's `state`, with the token's decay, key and query for that column.
///
/// The columns go eight at a time, and the rest behind fences. LLVM 22 miscompiles the plain loop: where it pipelines a store
/// that steps its pointer over three stages, the load through that pointer skips an element.
#[inline(always)]
fn by_columns(state: &mut [Vector], spread: &[[Vector; 3]], mut visit: impl FnMut(&mut Vector, &[Vector; 3])) {
    let (eights, rest) = state[..spread.len()].as_chunks_mut::<8>();
    let (spread_eights, spread_rest) = spread.as_chunks::<8>();
    for (state, spread) in eights.iter_mut().zip(spread_eights) {
        unroll!(column < 8 => visit(&mut state[column], &spread[column]));
    }
    for (state, spread) in rest.iter_mut().zip(spread_rest) {
        visit(state, spread);
        fence();
    }
}
