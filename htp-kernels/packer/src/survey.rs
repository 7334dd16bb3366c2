//! One step of the loop that looks at a stripe's scales, before HMX meets its weights.
//!
//! A block's *bound* is the most that any of its weights can be. Without minimums it is left to the caller to multiply the bounds by
//! the codes' reach.

use crate::graph::{Home, Value};
use crate::hvx::{Q, V, Vector, op_into};
use crate::packet::Class;
use htp_formats::{ByteRange, Format};

type Floats = V<f32>;

/// From this largest code on, one more makes next to no difference to a bound.
const MANY_CODES: u8 = 15;

/// What some bounds come to.
#[derive(Clone, Copy)]
struct Summary {
    /// The bits of the largest, and of the largest once they are [`reversed`]. Positive floats compare as their bits do.
    maxima: [V<i32>; 2],
    /// Their sum, and that of their squares.
    sums: [Q; 2],
}

impl Summary {
    fn of_two(first: Floats, second: Floats) -> Self {
        Self {
            maxima: [first.cast::<i32>().max(second.cast()), reversed(first).max(reversed(second))],
            sums: [first + second, first * first + second * second],
        }
    }

    fn join(self, earlier: Self) -> Self {
        Self {
            maxima: [0, 1].map(|index| self.maxima[index].max(earlier.maxima[index])),
            sums: [0, 1].map(|index| self.sums[index] + earlier.sums[index]),
        }
    }
}

/// Records the instructions of one step, and gives the count of its totals. Those are the fields of a [`Summary`], in their order.
pub fn trace<F: Format>(step: &[Vector]) -> usize {
    // Combine all the step's bounds first, so that each total is touched once.
    let groups = (0..F::PAIRS).flat_map(|pair| (0..F::GROUPS).map(move |group| (pair, group)));
    let of_pair =
        |(pair, group)| Summary::of_two(bound::<F>(step, 2 * pair, group), bound::<F>(step, 2 * pair + 1, group));
    let Summary { maxima, sums } =
        groups.map(of_pair).reduce(|earlier, next| next.join(earlier)).expect("a step has scales");

    for index in 0..2 {
        op_into(Home::Total(index), Class::Alu, "{d}.w=vmax({0}.w,{1}.w)", &[maxima[index].0, Value::Total(index)]);
        let total = maxima.len() + index;
        sums[index].add_into_total(Value::Total(total).into(), total);
    }
    maxima.len() + sums.len()
}

/// The bound of one group of a block. [`ByteRange`] has its formula.
fn bound<F: Format>(step: &[Vector], block: usize, group: usize) -> Floats {
    let scales = F::scales(step, block, group);
    if !F::MINS {
        return scales.scale.get().magnitude();
    }
    let centre = ByteRange::of::<F>().centre;
    let lowest = scales.min.cast::<f32>();
    let times_scale = |code: u8| scales.scale * (Floats::splat(code.into()) * Floats::splat(1.0));
    let greater = |a: Floats, b: Floats| a.magnitude().cast::<i32>().max(b.magnitude().cast()).cast();
    if F::LARGEST_CODE >= MANY_CODES {
        // The bytes stand for codes from zero to twice the centre, and the weight is greatest at one of those ends.
        return greater(lowest, (times_scale(2 * centre) + lowest).get());
    }
    // Twice the centre is one more than any code. With few, that would make the steps a quarter coarser, and the rounding errors
    // of so few values do not average out. So here the bound is that of the real codes, or what keeps the ratio below 1.
    greater(greater(lowest, (times_scale(F::LARGEST_CODE) + lowest).get()), times_scale(centre).get())
}

/// Bits that are greater for a lesser magnitude, but least for zero: they are negated modulo 2^31. Doing it twice gives the magnitude back.
fn reversed(magnitude: Floats) -> V<i32> {
    (V::<i32>::zero() - magnitude.cast()) & V::<i32>::splat(i32::MAX)
}
