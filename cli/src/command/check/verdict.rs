//! How far two sets of logits or embeddings lie apart, and how far a target's may lie.
//!
//! ggml's CPU backend is not exact, so its own distance from the exact result is the scale. A target that rounds less than the
//! CPU is near the exact result, and one that rounds as the CPU does is near the CPU; so the nearer of the two counts.

use crate::graph::Difference;
use crate::llama::argmax;

/// A target may be so many times as far from a reference as the CPU is from the exact result.
const ALLOWED_RATIO: f64 = 2.0;
/// The most that is asked of the share of equal top tokens, which near ties decide.
const HIGHEST_TOP1_FLOOR: f64 = 0.9;

/// How one token's output is compared with another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Measure {
    /// The KL divergence, for logits.
    Kl,
    /// The squared error over the reference's squared length, for embeddings.
    Nmse,
}

impl Measure {
    /// The word for it in the JSON keys.
    pub fn key(self) -> &'static str {
        if self == Self::Kl { "kl" } else { "nmse" }
    }

    pub fn label(self) -> &'static str {
        if self == Self::Kl { "KL divergence" } else { "NMSE" }
    }

    /// The least and the most that the limit on its mean may be. Unquantised weights leave the CPU all but exact, and some
    /// models leave it so far off that twice that would pass anything.
    fn limits(self) -> (f64, f64) {
        const LEAST_KL: f64 = 0.002;
        const MOST: f64 = 0.03;
        let least = if self == Self::Kl { LEAST_KL } else { Difference::MAX_NMSE };
        (least, MOST)
    }
}

/// How far some outputs lie from a reference's, over the tokens so far.
#[derive(Clone, Copy)]
pub struct Distance {
    measure: Measure,
    tokens: u32,
    same_top_tokens: u32,
    total: f64,
    /// The worst token's.
    pub max: f64,
}

impl Distance {
    pub fn new(measure: Measure) -> Self {
        Self { measure, tokens: 0, same_top_tokens: 0, total: 0.0, max: 0.0 }
    }

    /// Counts one more token, from the reference's logits or embedding for it and those that are being judged.
    pub fn add(&mut self, expected: &[f32], actual: &[f32]) {
        let distance = match self.measure {
            Measure::Kl => kl_divergence(expected, actual),
            Measure::Nmse => Difference::between(expected, actual).nmse,
        };
        self.tokens += 1;
        self.same_top_tokens += u32::from(argmax(expected) == argmax(actual));
        self.total += distance;
        self.max = self.max.max(distance);
    }

    pub fn mean(&self) -> f64 {
        self.total / f64::from(self.tokens)
    }

    /// The share of tokens after which both have the same greatest logit.
    pub fn top1(&self) -> f64 {
        f64::from(self.same_top_tokens) / f64::from(self.tokens)
    }

    /// The greatest mean that a target may have, if this is the CPU's distance from the exact result.
    pub fn limit(&self) -> f64 {
        let (least, most) = self.measure.limits();
        (ALLOWED_RATIO * self.mean()).clamp(least, most)
    }

    /// The least share of equal top tokens that a target may have, if this is the CPU's distance from the exact result.
    pub fn top1_floor(&self) -> f64 {
        (1.0 - ALLOWED_RATIO * (1.0 - self.top1())).clamp(0.0, HIGHEST_TOP1_FLOOR)
    }
}

/// The divergence, in nats, of the distribution with logits `actual` from that with logits `expected`.
/// It is not finite if a logit is NaN, or if `actual` rules out a token that `expected` allows.
fn kl_divergence(expected: &[f32], actual: &[f32]) -> f64 {
    // A logit less this is the logarithm of a probability. Taking out the top one keeps the exponentials finite.
    let log_sum = |logits: &[f32]| {
        let top = f64::from(logits.iter().copied().fold(f32::NEG_INFINITY, f32::max));
        top + logits.iter().map(|&logit| (f64::from(logit) - top).exp()).sum::<f64>().ln()
    };
    let expected_sum = log_sum(expected);
    let actual_sum = log_sum(actual);
    let mut divergence = 0.0;
    for (&expected, &actual) in expected.iter().zip(actual) {
        // A token that cannot occur adds nothing, though the formula would give NaN.
        if expected != f32::NEG_INFINITY {
            let log_p = f64::from(expected) - expected_sum;
            let log_q = f64::from(actual) - actual_sum;
            divergence += log_p.exp() * (log_p - log_q);
        }
    }
    divergence
}

#[cfg(test)]
mod tests {
    use super::kl_divergence;

    #[test]
    fn divergence_matches_a_value_worked_by_hand() {
        // (1/2, 1/2) against (1/4, 3/4): (ln 2 + ln 2/3) / 2. Adding a constant to logits changes nothing.
        let divergence = kl_divergence(&[7.0, 7.0, f32::NEG_INFINITY], &[0.0, 3f32.ln(), f32::NEG_INFINITY]);
        assert!((divergence - (4f64 / 3.0).ln() / 2.0).abs() < 1e-7, "{divergence}");
    }

    #[test]
    fn a_broken_logit_is_never_averaged_away() {
        for broken in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            assert!(!kl_divergence(&[0.0, 1.0], &[broken, 1.0]).is_finite(), "{broken}");
        }
    }
}
