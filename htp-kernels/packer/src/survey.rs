//! One iteration of the loop that looks at a stripe's scales, before HMX meets its weights.
//!
//! A block's *bound* is the most that any of its weights can be. Without minimums it is left to the caller to multiply the
//! bounds by the codes' reach.

use crate::graph::{Home, Value};
use crate::hvx::{Q, V, Vector, op_into};
use crate::packet::Class;
use htp_formats::{ByteRange, Format};

type Floats = V<f32>;

/// From this largest code on, one more makes next to no difference to a bound.
const MANY_CODES: u8 = 15;

/// What some bounds come to, in one respect. Positive floats compare as their bits do.
#[derive(Clone, Copy)]
struct Summary {
    greatest: V<i32>,
    sum: Q,
}

impl Summary {
    /// The largest, and the sum of the squares.
    fn size([first, second]: [Floats; 2]) -> Self {
        Self { greatest: first.cast::<i32>().max(second.cast()), sum: first * first + second * second }
    }

    /// The largest once they are [`reversed`], and the plain sum.
    fn evenness([first, second]: [Floats; 2]) -> Self {
        Self { greatest: reversed(first).max(reversed(second)), sum: first + second }
    }

    fn join(self, earlier: Self) -> Self {
        Self { greatest: self.greatest.max(earlier.greatest), sum: self.sum + earlier.sum }
    }

    /// Adds it to two accumulators, from the `first` on.
    fn add_to_accumulators(self, first: usize) {
        op_into(
            Home::Accumulator(first),
            Class::Alu,
            "{d}.w=vmax({0}.w,{1}.w)",
            &[self.greatest.0, Value::Accumulator(first)],
        );
        self.sum.add_into_accumulator(Value::Accumulator(first + 1).into(), first + 1);
    }
}

/// Records an iteration that sums up a stripe's scales, before its weights are converted for HMX. `unrolled` has the
/// tiles of one iteration, or of several if the loop is unrolled. A *bound* is the largest magnitude that a weight in some
/// group can have, if the format has minimums. Otherwise it is only the magnitude of the group's scale, and the code that runs
/// the loop allows for the size of the codes afterwards.
///
/// Gives the count of the accumulators, which have a lane for each row. They are the greatest bound and the sum of the bounds'
/// squares. `with_evenness` adds two more: one that tells the least bound that is not zero, and the bounds' plain sum.
pub fn trace<F: Format>(unrolled: &[Vector], with_evenness: bool) -> usize {
    let summarisers: &[fn(_) -> _] = if with_evenness { &[Summary::size, Summary::evenness] } else { &[Summary::size] };

    // Combine all the bounds first, so that each accumulator is touched once.
    let mut summaries = vec![None::<Summary>; summarisers.len()];
    let pairs = unrolled.chunks(F::VECTORS).flat_map(|tiles| (0..F::PAIRS).map(move |pair| (tiles, pair)));
    for (tiles, pair, group) in pairs.flat_map(|(tiles, pair)| (0..F::GROUPS).map(move |group| (tiles, pair, group))) {
        let bounds = [2 * pair, 2 * pair + 1].map(|block| bound::<F>(tiles, block, group));
        for (summary, summarise) in summaries.iter_mut().zip(summarisers) {
            let own = summarise(bounds);
            *summary = Some(summary.map_or(own, |earlier| own.join(earlier)));
        }
    }
    for (index, summary) in summaries.into_iter().enumerate() {
        summary.expect("an iteration has scales").add_to_accumulators(2 * index);
    }
    2 * summarisers.len()
}

/// The largest magnitude that a weight of a block's group can have, a row to a lane. It decides how coarsely the row is
/// rounded to bytes. Without minimums this is only the scale's magnitude. The DSP code that runs the loop then applies the
/// codes' [reach](ByteRange::reach) to the loop's results. The `centre` is the code that becomes a byte of zero.
fn bound<F: Format>(tiles: &[Vector], block: usize, group: usize) -> Floats {
    let scales = F::scales(tiles, block, group);
    if !F::MINS {
        return scales.scale.get().magnitude();
    }
    let centre = ByteRange::of::<F>().centre;
    let lowest = scales.min.cast::<f32>();
    // The scale is a qfloat, and can be multiplied only by another. Multiplying by one makes the code such.
    let times_scale = |code: u8| scales.scale * (Floats::splat(code.into()) * Floats::splat(1.0));
    // The greater magnitude. Positive floats compare as their bits do.
    let greater = |a: Floats, b: Floats| a.magnitude().cast::<i32>().max(b.magnitude().cast()).cast();
    if F::LARGEST_CODE >= MANY_CODES {
        // The bytes stand for codes from zero to twice the centre, and the weight is greatest at one of those ends.
        return greater(lowest, (times_scale(2 * centre) + lowest).get());
    }
    // Twice the centre is one more than any code. With few codes, that would make the rounding a quarter coarser, and the errors
    // of so few values do not average out. So here the bound is that of the real codes. It is at least the centre times the
    // scale, since the loop that rounds multiplies each code by a fraction, which a lesser bound would take beyond 1.
    greater(greater(lowest, (times_scale(F::LARGEST_CODE) + lowest).get()), times_scale(centre).get())
}

/// Bits that are greater for a lesser magnitude: 2^31 less its own. For zero that wraps to the least word, and so never counts.
fn reversed(magnitude: Floats) -> V<i32> {
    V::<i32>::splat(i32::MIN) - magnitude.cast()
}
