//! The elementary functions against f64, on the floats of v73 and of v79.

use crate::data::Data;
use crate::gguf::Random;
use crate::rig::{Rig, chips};
use crate::walks::ARITHMETIC;
use htp_host::{Attention, Binary, DataType, Engines, Op, Rope, RopeMode, Tensor, Unary};
use std::f64::consts::{FRAC_1_SQRT_2, PI, TAU};

const SOURCE: &str = include_str!("../../../htp-kernels/src/math.rs");

/// The worst error that a function's doc comment states.
fn documented(name: &str) -> f64 {
    let before = SOURCE.split_once(&format!("pub fn {name}(")).unwrap_or_else(|| panic!("there is no {name}")).0;
    let comment = before.rsplit_once("\n\n").unwrap().1;
    let figure = comment.split_once("Worst error").and_then(|(_, rest)| rest.split_once(": "));
    figure.unwrap_or_else(|| panic!("{name} states no error")).1.split(".\n").next().unwrap().parse().unwrap()
}

/// A stated error must be true, and where both kinds of floats were measured, no more than twice the truth.
fn complaint(name: &str, worst: f64) -> Option<String> {
    let (stated, complete) = (documented(name), chips().count() == 4);
    (worst > stated || (complete && 2.0 * worst < stated))
        .then(|| format!("{name} states {stated:.1e}, but errs by {worst:.2e}"))
}

/// Both signs of every exponent, more where the functions bend, and the special values.
fn inputs() -> Vec<f32> {
    let mut random = Random(5);
    let mut values: Vec<_> =
        (0..254 * 64).map(|n| f32::from_bits((1 + n / 64) << 23 | random.below(1 << 23) as u32)).collect();
    values.extend((0..24_000).map(|n| random.unit().abs() * [1.0, 4.0, 16.0, 100.0][n % 4]));
    values.extend([0.0, 0.5, 1.0, 2.0, 88.5, 88.8, 1e4, 1e30, f32::MIN_POSITIVE, f32::MAX, f32::INFINITY, f32::NAN]);
    values.iter().flat_map(|&value| [value, -value]).collect()
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// `x` times a weight, but an infinity stays. The CPU makes no number of one either.
fn gated(x: f64, weight: f64) -> f64 {
    if x.is_infinite() { x } else { x * weight }
}

#[test]
fn each_function_errs_by_what_its_comment_says() {
    type Reference = fn(f64) -> f64;
    let functions: [(&str, Unary, Reference); 9] = [
        ("exp", Unary::Exp, f64::exp),
        ("expm1", Unary::Expm1, f64::exp_m1),
        ("log", Unary::Log, f64::ln),
        ("sigmoid", Unary::Sigmoid, sigmoid),
        ("silu", Unary::Swish { slope: 1.0 }, |x| gated(x, sigmoid(x))),
        ("tanh", Unary::Tanh, f64::tanh),
        ("softplus", Unary::Softplus, |x| if x > 100.0 { x } else { x.exp().ln_1p() }),
        ("gelu", Unary::Gelu, |x| gated(x, sigmoid((8.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))))),
        ("gelu_erf", Unary::GeluErf, |x| gated(x, libm::erfc(-x * FRAC_1_SQRT_2) / 2.0)),
    ];
    let (rigs, inputs): (Vec<_>, _) = (chips().map(Rig::new).collect(), inputs());
    let (x, mut complaints) = (Data::row(&inputs), Vec::new());
    for (name, function, reference) in functions {
        let mut worst = 0f64;
        for rig in &rigs {
            let y = rig.compute(Op::Unary { x: x.tensor, function }, &[&x], x.tensor);
            let mut wrong = inputs.iter().zip(y.values()).filter(|&(&x, got)| {
                let expected = reference(x.into());
                if !(expected as f32).is_finite() {
                    return if expected.is_nan() { !got.is_nan() } else { got != f64::from(expected as f32) };
                }
                // Near the subnormals, which count as zero, the error is relative to 1e-28.
                let error = (got - expected).abs() / expected.abs().max(1e-28);
                worst = worst.max(if error < 1e-3 { error } else { 0.0 });
                error.is_nan() || error >= 1e-3
            });
            let (first, chip) = (Vec::from_iter(wrong.by_ref().take(4)), rig.simulator.config().chip);
            complaints.extend((wrong.count() + first.len() > 0).then(|| format!("{name} on {chip} gives {first:?}")));
        }
        complaints.extend(complaint(name, worst));
    }
    assert!(complaints.is_empty(), "{complaints:#?}");
}

#[test]
fn sines_and_cosines_of_any_angle_err_by_what_their_comment_says() {
    let (x, mut worst) = (Data::row(&inputs()), 0f64);
    for rig in chips().map(Rig::new) {
        for (function, reference) in [(Unary::Sin, f64::sin as fn(f64) -> f64), (Unary::Cos, f64::cos)] {
            let y = rig.compute(Op::Unary { x: x.tensor, function }, &[&x], x.tensor);
            for (x, got) in x.values().into_iter().zip(y.values()) {
                assert_eq!(got.is_nan(), !x.is_finite(), "{function:?} of {x} is {got}");
                worst = worst.max((got - reference(x)).abs());
            }
        }
    }
    assert_eq!(complaint("sin", worst), None);
}

#[test]
fn the_sines_of_rope_err_by_what_their_comments_say() {
    assert_eq!(complaint("sine", worst_rotation(RopeMode::Adjacent, 2)), None);
    assert_eq!(complaint("cosine_and_sine", worst_rotation(RopeMode::Halves, 4)), None);
}

/// The worst error in the first pair of a head of so many columns. There the angle is the position in radians. Its error is that of the
/// frequency, times the position; so the reference takes the frequency as it is rounded.
fn worst_rotation(mode: RopeMode, columns: usize) -> f64 {
    let (mut random, count) = (Random(6), 2000);
    let positions =
        Data::of(DataType::I32, [count, 1, 1, 1], |[n, ..]| (random.unit() * (1u32 << (n % 31)) as f32).round());
    let x = Data::of(DataType::F32, [columns, 1, count, 1], |[column, ..]| f32::from(column == 0));
    let rope = Rope {
        mode,
        offset: 0,
        columns,
        base: 1e4,
        frequency_scale: 1.0,
        extrapolation: 0.0,
        original_context: 0.0,
        turns: [0.0; 2],
        whole_ramp: true,
        magnitude: 1.0,
        inverse: false,
    };
    let errors = chips().flat_map(|chip| {
        let op = Op::Rope { x: x.tensor, positions: positions.tensor, factors: None, rope };
        let y = Rig::new(chip).compute(op, &[&x, &positions], x.tensor).values();
        let first_pairs = y.into_iter().step_by(columns / 2);
        let angles =
            positions.values().into_iter().map(|position| (position * f64::from(TAU.recip() as f32)).fract() * TAU);
        angles
            .flat_map(|angle| [angle.cos(), angle.sin()])
            .zip(first_pairs)
            .map(|(expected, got)| (expected - got).abs())
    });
    errors.max_by(f64::total_cmp).unwrap()
}

#[test]
fn silu_and_swiglu_are_right_far_from_zero() {
    let x = Data::row(&[88.5, -88.5, 1e4, -1e4, 1e30, -1e30, 0.0]);
    let (up, silu) = (Data::row(&[3.0, -2e5, 0.25, 1e30, -0.5, 1e8, 1e30]), Unary::Swish { slope: 1.0 });
    for rig in chips().map(Rig::new) {
        let expected = |index| x.at(index) * sigmoid(x.at(index));
        rig.expect(Op::Unary { x: x.tensor, function: silu }, &[&x], x.tensor, 1e-6, expected);
        let gated = Op::Binary { a: x.tensor, b: up.tensor, operation: Binary::Gated(silu) };
        rig.expect(gated, &[&x, &up], x.tensor, 1e-6, |index| expected(index) * up.at(index));
    }
}

#[test]
fn sixteen_bit_floats_convert_exactly() {
    let mut random = Random(7);
    for (rig, data_type) in chips().flat_map(|chip| [DataType::F16, DataType::BF16].map(|ty| (Rig::new(chip), ty))) {
        let mut all = Data::of(data_type, [1 << 16, 1, 1, 1], |_| 0.0);
        all.bytes = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
        // Every value, the ties between neighbours, and what is just beside those.
        let tie = if data_type == DataType::F16 { 1 << 12 } else { 1 << 15 };
        let mut near =
            |value: f64| f32::from_bits((value as f32).to_bits() | [0, tie - 1, tie, tie + 1][random.below(4)]);
        let wide =
            Data::row(&all.values().into_iter().flat_map(|value| [near(value), near(value * 1.5)]).collect::<Vec<_>>());
        for (from, to) in [(&all, DataType::F32), (&wide, data_type)] {
            let expected = Data::of(to, from.tensor.shape, |index| from.at(index) as f32);
            let got = rig.compute(Op::Copy { x: from.tensor }, &[from], expected.tensor);
            for (got, expected) in got.values().into_iter().zip(expected.values()) {
                assert!(
                    got.to_bits() == expected.to_bits() || (got.is_nan() && expected.is_nan()),
                    "{got:e} for {expected:e} in {to}"
                );
            }
        }
    }
}

/// Before v79, exact results are a little off, which once broke every tie the same way.
#[test]
fn ties_of_sixteen_bit_arithmetic_go_to_even() {
    let mut random = Random(8);
    for (rig, data_type) in chips().flat_map(|chip| [DataType::F16, DataType::BF16].map(|ty| (Rig::new(chip), ty))) {
        // With seven bits each, every sum and product is a tie or is far from one.
        let [a, b] = [(); 2].map(|()| {
            Data::of(data_type, [4000, 1, 1, 1], |_| {
                (64 + random.below(64) as i32) as f32 * [-1.0, 0.125, 1.0 / 64.0][random.below(3)]
            })
        });
        for (operation, reference) in ARITHMETIC {
            let expected = Data::new(a.tensor, |index| reference(a.at(index), b.at(index)) as f32);
            rig.expect(Op::Binary { a: a.tensor, b: b.tensor, operation }, &[&a, &b], a.tensor, 0.0, |index| {
                expected.at(index)
            });
        }
    }
}

/// Of two positions with values 1 and 0, the first has every score in turn, and the second 0. The result is `w / (w + 1)`.
#[test]
fn attention_weights_err_by_what_their_comment_says() {
    let count = 14 * 1024;
    // Half way between steps, scaled by a key so that fp16 holds both parts exactly.
    let queries =
        Data::of(DataType::F32, [2, count, 1, 1], |[part, n, ..]| -[(n / 1024) as f32, (n % 1024) as f32 + 0.5][part]);
    let keys =
        Data::of(DataType::F16, [2, 2, 1, 1], |[part, position, ..]| [[1.0, 1.0 / 1024.0], [0.0; 2]][position][part]);
    let values = Data::of(DataType::F16, [1, 2, 1, 1], |[_, position, ..]| 1.0 - position as f32);
    let scores = Attention { scale: std::f32::consts::LN_2, cap: 0.0, max_bias: 0.0 };
    let op = Op::Attention {
        queries: queries.tensor,
        keys: keys.tensor,
        values: values.tensor,
        mask: None,
        sinks: None,
        scores,
    };
    let errors = chips().flat_map(|chip| {
        let rig = Rig::new(chip);
        let mut device = *rig.session.device();
        device.attention_engines = Engines::Hvx;
        let result = Tensor::contiguous(DataType::F32, [1, 1, count, 1]);
        let shares = rig.try_compute(&device, op, &[&queries, &keys, &values], result).unwrap().0.values();
        shares
            .into_iter()
            .enumerate()
            .map(|(n, share)| (share / (1.0 - share) * (n as f64 / 1024.0).exp2() - 1.0).abs())
    });
    assert_eq!(complaint("exp2_to_half", errors.max_by(f64::total_cmp).unwrap()), None);
}

/// Products of two BF16 values are often ties, which the least error would round the other way.
#[test]
fn a_gate_that_is_wide_open_passes_its_value_exactly() {
    let x = Data::row(&Vec::from_iter((0..512).map(|n| 17.0 + n as f32 / 4.0)));
    let rig = Rig::new(chips().last().unwrap());
    for function in [Unary::Swish { slope: 1.0 }, Unary::Swish { slope: 1.702 }, Unary::Gelu, Unary::GeluErf] {
        assert_eq!(
            rig.compute(Op::Unary { x: x.tensor, function }, &[&x], x.tensor).values(),
            x.values(),
            "{function:?}"
        );
    }
}
