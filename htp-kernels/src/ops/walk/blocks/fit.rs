//! The searches that fit levels to the values of one group, for the K-quants and IQ4_XS.
//!
//! A *trial* at `r` gives each value `x` the level `l` that is nearest to `r x`. Sums go in the order of the columns, products
//! from left to right, and each operation rounds to fp32. An earlier trial wins a tie.
//!
//! **Through zero** (Q3_K, Q6_K, IQ4_XS), a value weighs `w = x²`. With `P = Σ w x l` and `Q = Σ w l l`, the best step is `P / Q`,
//! and the *merit* of those levels is that step times `P`. A trial wins if `Q > 0` and `P²` exceeds `Q` times the merit so far. Let
//! `e` be the first value of the greatest magnitude. If that is under 10⁻¹⁵, the step and the codes are zero.
//!
//! | Type | Trials, in order |
//! |---|---|
//! | Q6_K | `−32 / e`, then `−(32 + 0.1 k) / e` for the other `k` from −9 to 9 |
//! | IQ4_XS | `1 / (e / 127)`, then `(k − 127) / e` for `k` from −7 to 7. It forms the terms of `P` as `w l x` |
//! | Q3_K | `−4 / e` alone. Then, five times over, each column in turn leaves the sums. If `P` stays positive, it returns at the level nearest to `x Q / P`, provided that this raises `P² / Q` |
//!
//! **With a floor** (Q2_K, Q4_K, Q5_K), levels go from 0 to `n`, and a value is modelled as `step × l + floor`, with no floor above
//! zero. A trial that *spans* `s` takes the levels of `r (x − floor)`, at `r = s / (greatest x − floor)`, with the best floor so far.
//! The first spans `n`, from the least of zero and the values, and has the step `1 / r`. Each later one gets the step and the floor of
//! weighted least squares, or if that floor is positive, the step of least squares through zero. It wins if its weighted error is less.
//! [`Spans`] has each type's trials and weights.

use super::fields::Levels;
use super::real::{Mask, Real, extreme, greatest, real, total, whole};
use crate::hvx::{V, Vector, copy, zero_from};
use htp_formats::IQ4_VALUES;

/// The distance between the trials of a K-quant.
const TENTH: f32 = 0.1;
/// A group whose magnitudes are all below this counts as zeros.
const LEAST_MAGNITUDE: f32 = 1e-15;

/// The later trials of a type with a floor. Number `k` spans `first + 0.1 k + n`.
pub struct Spans {
    pub first: f32,
    pub count: i32,
    /// Whether errors are squared, and weigh `|x|` plus the group's root mean square. Otherwise their magnitudes weigh `|x|`.
    pub squares: bool,
}

/// A model of a group's values: `step × level + floor`.
#[derive(Clone, Copy)]
pub struct Line {
    pub step: Real,
    pub floor: Real,
}

impl Line {
    #[inline(always)]
    fn choose(mask: Mask, then: Self, otherwise: Self) -> Self {
        Self { step: mask.choose(then.step, otherwise.step), floor: mask.choose(then.floor, otherwise.floor) }
    }
}

/// `P` and `Q`, or one column's terms of them.
#[derive(Clone, Copy)]
struct Moments {
    cross: Real,
    square: Real,
}

impl Moments {
    #[inline(always)]
    fn plus(self, other: Self) -> Self {
        Self { cross: self.cross + other.cross, square: self.square + other.square }
    }

    /// The step of least squares, or zero if all the levels or weights are zero.
    #[inline(always)]
    fn step(self) -> Real {
        self.square.is_positive().choose(self.cross / self.square, real(0.0))
    }
}

/// One group of each of 32 blocks. All its slices have a vector for each column.
pub struct Group<'a> {
    pub levels: Levels,
    pub values: &'a [Vector],
    /// Those of the best trial so far.
    pub codes: &'a mut [Vector],
    /// The codes of the latest.
    pub trial: &'a mut [Vector],
    pub weights: &'a mut [Vector],
}

impl Group<'_> {
    #[inline(always)]
    fn values(&self) -> impl Iterator<Item = Real> {
        self.values.iter().copied().map(Real)
    }

    /// Each column's value, weight, and level in the latest trial.
    #[inline(always)]
    fn columns(&self) -> impl Iterator<Item = [Real; 3]> {
        let weighted = self.values().zip(self.weights.iter());
        weighted.zip(self.trial.iter()).map(|((x, &weight), code)| [x, Real(weight), self.levels.level(code.cast())])
    }

    /// Makes a trial: gives each value, less any `floor` and times `ratio`, the code of the nearest level.
    #[inline(never)]
    fn try_at(&mut self, ratio: Real, floor: Option<Real>) {
        for (code, &x) in self.trial.iter_mut().zip(self.values) {
            *code = self.levels.nearest(ratio * floor.map_or(Real(x), |floor| Real(x) - floor)).cast();
        }
    }

    /// Copies the codes of the latest trial over the best so far, in the lanes where it `wins`.
    #[inline(never)]
    fn keep(&mut self, wins: Mask) {
        for (code, &tried) in self.codes.iter_mut().zip(self.trial.iter()) {
            *code = wins.choose_bits(tried, *code);
        }
    }

    /// Quantises a group of columns as `step × level`, with no minimum, by the search that ggml's CPU backend makes. It
    /// leaves the codes in `codes`, and gives the step. Each lane is another block.
    ///
    /// A *trial* at a ratio gives each value the level that is nearest to that ratio times the value. The ratios take
    /// the value of the greatest magnitude to about the least level, but for IQ4_XS's first, which has the other sign. No
    /// floor is taken from the values first, hence the `None`.
    #[inline(never)]
    pub fn fit_through_zero(&mut self) -> Real {
        let extreme = extreme(self.values);
        // Q3_K, whose least level is −4, then Q6_K, then IQ4_XS. The module's table lists the trials of each.
        let step = match self.levels {
            Levels::Whole { least: least @ -4, .. } => {
                self.try_at(whole(least) / extreme, None);
                self.descend()
            }
            Levels::Whole { least, .. } => {
                let ratio = |k: i32| (whole(least) - real(TENTH) * whole(k)) / extreme;
                self.best_of(ratio(0), &mut (-9..=9).filter(|&k| k != 0).map(ratio))
            }
            _ => {
                let least = i32::from(IQ4_VALUES[0]);
                self.best_of(real(1.0) / (extreme / whole(-least)), &mut (-7..=7).map(|k| whole(k + least) / extreme))
            }
        };
        // A group that is all but zero gets zeros for its codes and its step.
        let is_blank = real(LEAST_MAGNITUDE).exceeds(extreme.abs());
        zero_from(self.trial, 0);
        self.keep(is_blank);
        is_blank.choose(real(0.0), step)
    }

    /// One column's terms of the two sums that give the step of least squares, `cross / square`. They are `w x l` and
    /// `w l l`, for the value `x`, its weight `w = x²`, and the code's level `l`.
    #[inline(never)]
    fn terms(&self, x: Real, code: V<i32>) -> Moments {
        let level = self.levels.level(code);
        let weight = x * x;
        // A choice between two products would copy a qfloat, so the choice is between their operands.
        // IQ4_XS multiplies in the other order, which rounds differently.
        let [first, second] = if matches!(self.levels, Levels::Iq4) { [level, x] } else { [x, level] };
        Moments { cross: weight * first * second, square: weight * level * level }
    }

    /// The sums `Σ w x l` and `Σ w l l` over the columns, for the values `x`, their weights `w`, and the levels `l` of
    /// the latest trial.
    #[inline(never)]
    fn moments(&self) -> Moments {
        let terms = self.values().zip(self.trial.iter()).map(|(x, code)| self.terms(x, code.cast()));
        terms.fold(Moments { cross: real(0.0), square: real(0.0) }, Moments::plus)
    }

    /// Rounds the values to levels after multiplying them by the ratio `first`, and again by each of the `others`. No
    /// floor is taken from them first, hence the `None`. Keeps the codes that fit best, and gives their step.
    ///
    /// For values `x`, levels `l` and weights `w`, the step of least squares is `cross / square`, where `cross` is
    /// `Σ w x l` and `square` is `Σ w l l`. The error is then least where the *merit*, `cross² / square`, is greatest.
    #[inline(never)]
    fn best_of(&mut self, first: Real, others: &mut dyn Iterator<Item = Real>) -> Real {
        self.try_at(first, None);
        copy(self.trial, self.codes);
        let mut best = self.moments();
        for ratio in others {
            self.try_at(ratio, None);
            let tried = self.moments();
            let merit = best.step() * best.cross;
            let wins = tried.square.is_positive() & (tried.cross * tried.cross).exceeds(merit * tried.square);
            best =
                Moments { cross: wins.choose(tried.cross, best.cross), square: wins.choose(tried.square, best.square) };
            self.keep(wins);
        }
        best.step()
    }

    /// Improves the codes in `trial` by coordinate descent, a column at a time, as ggml does for Q3_K. Leaves them in
    /// `codes`, and gives their step.
    ///
    /// For values `x`, levels `l` and weights `w`, the step of least squares is `cross / square`, where `cross` is
    /// `Σ w x l` and `square` is `Σ w l l`. A change is kept if it raises the *merit*, `cross² / square`, which lowers
    /// the error.
    #[inline(never)]
    fn descend(&mut self) -> Real {
        const ROUNDS: usize = 5;
        copy(self.trial, self.codes);
        let mut all = self.moments();
        for _ in 0..ROUNDS {
            for column in 0..self.values.len() {
                // Take the column out, and find the level that suits the step of the others.
                let x = Real(self.values[column]);
                let old_code = self.codes[column].cast();
                let own = self.terms(x, old_code);
                let others = all.plus(Moments { cross: -own.cross, square: -own.square });
                let code = self.levels.nearest(x * others.square / others.cross);

                // Put it back at that level, and compare the merits without dividing.
                let tried = others.plus(self.terms(x, code));
                let is_valid =
                    others.cross.is_positive() & tried.square.is_positive() & Mask::differing(code, old_code);
                let wins =
                    is_valid & (tried.cross * tried.cross * all.square).exceeds(all.cross * all.cross * tried.square);
                all = Moments {
                    cross: wins.choose(tried.cross, all.cross),
                    square: wins.choose(tried.square, all.square),
                };
                self.codes[column] = wins.choose_bits(code, old_code).cast();
            }
        }
        all.step()
    }

    /// Quantises a group of columns as `step × level + floor`, with levels from 0 to `top` and no floor above zero, by
    /// the search that ggml's CPU backend makes. It leaves the codes in `codes`, and gives the step and the floor. Each
    /// lane is another block.
    ///
    /// The first trial stretches the values' range over exactly `top` levels. Each of the `spans` stretches it over up
    /// to one level more or fewer, rounds to levels, and fits a line to those. The least weighted error wins.
    #[inline(never)]
    pub fn fit_with_floor(&mut self, top: i32, spans: &Spans) -> Line {
        // Weigh the values.
        let mean_square = total(self.values().map(|x| x * x)) / whole(self.values.len() as i32);
        let least_weight = if spans.squares { mean_square.sqrt() } else { real(0.0) };
        for (weight, &x) in self.weights.iter_mut().zip(self.values) {
            *weight = (least_weight + Real(x).abs()).0;
        }
        let weight_sum = total(self.weights.iter().copied().map(Real));
        let value_sum = total(self.values().zip(self.weights.iter()).map(|(x, &weight)| Real(weight) * x));

        // The first trial spans the values exactly. Where they span nothing, its step is zero, and no other can do better.
        let ceiling = greatest(real(f32::NEG_INFINITY), self.values());
        let floor = -greatest(real(0.0), self.values().map(|x| -x));
        let ratio = whole(top) / (ceiling - floor);
        self.try_at(ratio, Some(floor));
        copy(self.trial, self.codes);
        let mut best = Line { step: real(1.0) / ratio, floor };
        let mut least_error = self.error(&best, spans.squares);

        for k in 0..spans.count {
            let span = real(spans.first) + real(TENTH) * whole(k) + whole(top);
            self.try_at(span / (ceiling - best.floor), Some(best.floor));
            let (line, is_solved) = self.least_squares(weight_sum, value_sum);
            let error = self.error(&line, spans.squares);
            let wins = is_solved & least_error.exceeds(error);
            best = Line::choose(wins, line, best);
            least_error = wins.choose(error, least_error);
            self.keep(wins);
        }

        // Values that span nothing have the code 0.
        zero_from(self.trial, 0);
        self.keep(real(f32::MIN_POSITIVE).exceeds(ceiling - floor));
        best
    }

    /// Fits `step × level + floor` to the values `x` by least squares with the weights `w`, for the levels of the codes
    /// in `trial`. It is given `Σ w` and `Σ w x`. If the floor would be positive, the line goes through zero instead.
    /// The mask has the lanes whose levels determine a line.
    #[inline(never)]
    fn least_squares(&self, weight_sum: Real, value_sum: Real) -> (Line, Mask) {
        let [mut level_sum, mut square, mut cross] = [real(0.0); 3];
        for [x, weight, level] in self.columns() {
            let weighted_level = weight * level;
            level_sum = level_sum + weighted_level;
            square = square + weighted_level * level;
            cross = cross + weighted_level * x;
        }
        let determinant = weight_sum * square - level_sum * level_sum;
        let free = Line {
            step: (weight_sum * cross - value_sum * level_sum) / determinant,
            floor: (square * value_sum - level_sum * cross) / determinant,
        };
        let through_zero = Line { step: cross / square, floor: real(0.0) };
        (Line::choose(free.floor.is_positive(), through_zero, free), determinant.is_positive())
    }

    /// The weighted error of a line through the latest trial's levels. It sums the misses' `squares`, or else their
    /// magnitudes.
    #[inline(never)]
    fn error(&self, line: &Line, squares: bool) -> Real {
        total(self.columns().map(|[x, weight, level]| {
            let miss = line.step * level + line.floor - x;
            weight * if squares { miss * miss } else { miss.abs() }
        }))
    }
}
