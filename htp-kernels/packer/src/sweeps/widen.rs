//! Turns a stripe's sums into rows of fp32. Each vector of sums has two rows, in alternate halfwords.

use super::{Access, Addend, Floats, ROWS, argument};
use crate::hvx::{Q, V, op};
use crate::packet::Class;
use half::f16;

type F = V<f32>;
type I = V<i32>;

const RESULTS: Access = Access::Pitched(0);
const TERMS: Access = Access::Pitched(1);
const SUMS: Access = Access::Dense(2, ROWS / 2);
const SCALES: Access = Access::Dense(3, ROWS);

/// Records an iteration that turns `ROWS` rows of HMX's sums for a stripe into fp32 results. It multiplies each by its row's
/// scale, and adds a term from memory if there is an `addend`. Gives the count of its accumulators, which is 0.
///
/// The sums are fp16, or halfwords if `is_integer`. Then the loop has one argument, a further factor for each column.
///
/// With an `Earlier` term the sum's last place does not matter. It is the result of earlier passes, or the operand of a fused
/// `ADD` if the plan allows that. With an `Exact` one, which is such an operand, the sum must round as the CPU's does.
pub fn trace(is_integer: bool, addend: Addend) -> usize {
    for row in 0..ROWS {
        let sums = if is_integer { SUMS.load::<i16>(row / 2).to_f16() } else { SUMS.load(row / 2) };
        // A vector has two rows in alternate halfwords. Multiplying by one parts them, and makes them qfloats.
        let (sum, scale): (Q, F) = (sums.widening_mul(V::<f16>::splat(f16::ONE))[row % 2], SCALES.load(row));
        let product = if is_integer { sum * (scale * argument(0)) } else { sum.get() * scale };
        let term = || TERMS.load::<f32>(row);
        // An exact sum starts from the product rounded to fp32. Before v79, `Legacy` arithmetic would change a term that has
        // zero added to it, or that is not finite, so there such a term is passed on as it is.
        let result = match addend {
            Addend::None => product.get(),
            Addend::Earlier(Floats::Extended) => (product + term()).get(),
            Addend::Exact(Floats::Extended) => (product.get() + term()).get(),
            Addend::Earlier(Floats::Legacy) => unless_term_stands((product + term()).get(), product.get(), term()),
            Addend::Exact(Floats::Legacy) => {
                unless_term_stands(exact_sum(product.get(), term()), product.get(), term())
            }
        };
        RESULTS.store(row, result);
    }
    0
}

/// All ones where the value is negative.
fn mask(value: I) -> I {
    value.shift_right(31)
}

fn bits(value: f32) -> I {
    F::splat(value).cast()
}

/// The term where that is not finite or the product is as good as zero, and otherwise their sum.
fn unless_term_stands(sum: F, product: F, term: F) -> F {
    // Each difference is negative just where its case holds.
    let stands =
        (bits(f32::MAX) - term.magnitude().cast()) | (product.magnitude().cast() - bits(2.0 * f32::MIN_POSITIVE));
    // This picks the term where the mask is all ones, and the sum elsewhere.
    sum ^ ((sum ^ term) & mask(stands).cast())
}

/// The IEEE sum of finite numbers, but that a subnormal one may be off by the least normal number. It adds their significands as
/// integers, since before v79 HVX's own sum may be a unit off.
fn exact_sum(a: F, b: F) -> F {
    /// The larger operand is scaled to between this and twice this. As an integer it then has six bits below its significand.
    const TOP: f32 = (1 << 29) as f32;
    let add = |x: I, y: I| op::<i32>(Class::Alu, "{d}.w=vadd({0}.w,{1}.w)", &[x.0, y.0]);
    let min = |x: I, y: I| op::<i32>(Class::Alu, "{d}.w=vmin({0}.w,{1}.w)", &[x.0, y.0]);
    let truncate = |x: I| op::<i32>(Class::Shift, "{d}.w={0}.sf", &[x.0]);
    let [first, second] = [a, b].map(|value| value.magnitude().cast::<i32>());
    let unlike = (a ^ b).cast::<i32>();
    // The sum has the sign of the larger. XOR with `unlike` turns the bits of `a` into those of `b`.
    let sign = (a.cast() ^ (unlike & mask(first - second))) & I::splat(i32::MIN);

    // Adding to the exponents scales both alike, and the conversion to integers then aligns them.
    let most = first.max(second);
    // The bits of infinity mask the exponent.
    let lift = bits(TOP) - (most & bits(f32::INFINITY));
    let small = add(min(first, second), lift).max(I::zero());
    let kept = truncate(small);
    // The last bit is set if any was dropped, which is all that the rounding needs to know.
    let aligned = kept | min(small - kept.to_f32().cast(), I::splat(1));
    // Where the signs differ the mask is −1, and `(x ^ −1) + 1` is −x.
    let sum = add(truncate(add(most, lift)), (aligned ^ mask(unlike)) - mask(unlike));
    // The conversion rounds the sum, and the lift is taken off again. A sum of zero gives +0.
    let magnitude = min((sum.to_f32().cast() - lift).max(I::zero()), bits(f32::INFINITY));
    ((magnitude | sign) & mask(I::zero() - sum)).cast()
}
