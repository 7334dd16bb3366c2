//! Matrix products.

use super::Case;
use crate::estimate::{Estimate, LARGEST, ROUNDING, TINY, are_whole, peak, rows};
use ggml_backend::Type;

/// What rounding both operands and the result to fp16 may do to a term.
const HALF_ERROR: f64 = 1.0 / 512.0;
/// What 8 bits may do to an activation, relative to the greatest of its 32.
const BYTE_ERROR: f64 = 1.0 / 240.0;
/// What fp16's subnormals may do to a result, relative to the greatest of its row.
const UNDERFLOW_ERROR: f64 = 1.0 / 128.0;
/// What the CPU may do to a small activation. It keeps the scale of each 32 in fp16, whose subnormals are 2^-24 apart, and an
/// activation is up to 127 times that scale.
const CPU_SCALE_ERROR: f64 = 127.0 / (1 << 25) as f64;
/// Below this, fp32 holds every whole number.
const WHOLE_LIMIT: f64 = (1 << 24) as f64;

/// For each value, the greatest magnitude in its block.
fn block_peaks(values: &[Estimate], len: usize) -> Vec<f64> {
    values.chunks(len).flat_map(|block| std::iter::repeat_n(peak(block), block.len())).collect()
}

/// Whether it is open if the CPU overflows on these activations. Beside weights of these types it keeps the sum of each 32 in
/// fp16. That matters where it has computed the product in the trial too, from values that were rounded otherwise.
fn cpu_may_overflow(weights: Type, activations: &[Estimate]) -> bool {
    const LEAST_INFINITE_F16: f64 = 65_520.0;
    let is_near_the_end = |block: &[Estimate]| {
        let (sum, slack) = block.iter().fold((0.0, 0.0), |(sum, slack), x| (sum + x.value, slack + x.slack));
        let rounding = 32.0 * BYTE_ERROR * peak(block);
        slack > 0.0 && (f64::abs(sum) - LEAST_INFINITE_F16).abs() <= slack + rounding
    };
    matches!(weights, Type::Q4_1 | Type::Q5_1) && activations.chunks(32).any(is_near_the_end)
}

impl Case<'_> {
    pub(super) fn product(&self) -> Vec<Estimate> {
        let (weights, activations, ty) = (self.source(0), self.source(1), self.node.src(0).unwrap().ty());
        let ([depth, width, inner, outer], is_quantised) = (weights.ne, ty.block_len() > 1);
        let is_fp32 = ty == Type::F32 && !self.narrows_f32;
        let term_error = if is_fp32 { ROUNDING * (40 + depth / 32) as f64 } else { HALF_ERROR };
        let is_counting = !is_quantised && are_whole(&weights.values) && are_whole(&activations.values);
        let is_left_to_cpu = is_quantised && weights.values.iter().any(|weight| !weight.value.is_finite());
        let weight_peaks = block_peaks(&weights.values, ty.block_len());

        let row = |at @ [slot, token, sequence]: [usize; 3]| {
            let matrix = match &self.sources[2] {
                Some(ids) => ids.row([token, 0, 0])[slot].value as usize,
                None => token / (activations.ne[2] / inner) + sequence / (activations.ne[3] / outer) * inner,
            };
            let x = Vec::from_iter(activations.row(at).iter().map(|x| x.stored()));
            let step =
                |(peak, x): (f64, &Estimate)| x.slack + if is_quantised { BYTE_ERROR * peak } else { 0.0 } + TINY;
            let x_errors = Vec::from_iter(block_peaks(&x, 32).into_iter().zip(&x).map(step));
            let dot = |column: usize| {
                let start = (matrix * width + column) * depth;
                let (mut value, mut size, mut slack) = (0.0, 0.0, TINY);
                for ((w, w_peak), (x, x_error)) in
                    weights.values[start..][..depth].iter().zip(&weight_peaks[start..]).zip(x.iter().zip(&x_errors))
                {
                    value += w.value * x.value;
                    size += w_peak * x.value.abs();
                    // A weight may be off by the least normal number, whatever the activation turns out to be.
                    slack += w.value.abs() * x_error + (x.value.abs() + x.slack) * f64::from(f32::MIN_POSITIVE);
                    if is_left_to_cpu && x.slack > 0.0 {
                        // It multiplies by a weight less its block's minimum.
                        slack += 2.0 * w_peak * CPU_SCALE_ERROR;
                    }
                }
                (value, size, slack + term_error * size)
            };
            let sums = Vec::from_iter((0..width).map(dot));
            let greatest =
                sums.iter().map(|(value, ..)| value.abs()).filter(|size| size.is_finite()).fold(0.0, f64::max);
            let floor = if is_fp32 { 0.0 } else { UNDERFLOW_ERROR * greatest };
            // Whether a sum overflows on the way depends on its order. On the RK3588, one that does makes NaN of its row.
            let may_overflow = |size: f64| size.is_finite() && size > LARGEST / 4.0;
            let is_spoilt = (self.narrows_f32 && sums.iter().any(|&(_, size, _)| may_overflow(size)))
                || (is_left_to_cpu && cpu_may_overflow(ty, &x));
            sums.into_iter().map(move |(value, size, slack)| match Estimate::within(value, slack + floor) {
                _ if is_counting && size < WHOLE_LIMIT => Estimate::exact(value),
                estimate if is_spoilt || may_overflow(size) => estimate.overflowing(),
                estimate => estimate,
            })
        };
        rows(self.node.ne()).flat_map(row).collect()
    }
}
