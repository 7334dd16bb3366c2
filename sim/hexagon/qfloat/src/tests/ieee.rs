//! Results held against the host's own floating point.

use half::f16;

use super::{FLAVOURS, Random};
use crate::Flavour::{Extended, Legacy};
use crate::format::{HF, SF};
use crate::lanes::build;
use crate::simd::{One, Words};
use crate::*;

fn singles(vector: &Vector) -> [f32; 32] {
    std::array::from_fn(|index| f32::from_le_bytes(vector.as_chunks().0[index]))
}

fn halves(vector: &Vector) -> [f16; 64] {
    std::array::from_fn(|index| f16::from_le_bytes(vector.as_chunks().0[index]))
}

fn splat(value: f32) -> Vector {
    build(SF, |_, _| One(value.to_bits() as i32))
}

fn same(a: f32, b: f32) -> bool {
    a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan()
}

#[test]
fn one_extended_operation_and_its_conversion_are_ieee() {
    let mut random = Random(5);
    for round in 0..20_000 {
        let [u, v] = [SF; 2].map(|format| random.register(format, round % 2 == 0).data);
        let [sum, difference, product] = [vadd_sf, vsub_sf, vmpy_qf32_sf]
            .map(|run| singles(&vconv_sf_qf32(Extended, run(Extended, &u, &v).source())));
        let [negated, absolute, copied] =
            [vneg_qf32_sf, vabs_qf32_sf, vconv_qf32_sf].map(|run| singles(&vconv_sf_qf32(Extended, run(&u).source())));
        for (lane, (a, b)) in singles(&u).into_iter().zip(singles(&v)).enumerate() {
            assert!(same(sum[lane], a + b) && same(difference[lane], a - b), "{a:e} and {b:e}");
            // A subnormal factor is not normalised first, so its product keeps fewer digits.
            assert!(same(product[lane], a * b) || a.is_subnormal() || b.is_subnormal(), "{a:e} times {b:e}");
            assert!(same(negated[lane], -a) && same(absolute[lane], a.abs()) && same(copied[lane], a), "{a:e}");
        }
    }
}

#[test]
fn widening_products_narrow_back_to_ieee_halves() {
    let mut random = Random(6);
    for round in 0..5_000 {
        let [u, v] = [HF; 2].map(|format| random.register(format, round % 2 == 0).data);
        let [low, high] = vmpy_qf32_hf(Extended, &u, &v);
        let narrowed = halves(&vconv_hf_qf32(Extended, low.source(), high.source()));
        let wide = [low, high].map(|product| singles(&vconv_sf_qf32(Extended, product.source())));
        for (lane, (a, b)) in halves(&u).into_iter().zip(halves(&v)).enumerate() {
            let exact = a.to_f32() * b.to_f32();
            assert!(same(wide[lane % 2][lane / 2], exact), "{a} times {b}");
            assert!(same(narrowed[lane].to_f32(), f16::from_f32(exact).to_f32()), "{a} times {b}");
        }
    }
}

#[test]
fn legacy_results_are_within_a_unit_or_so() {
    let mut random = Random(7);
    for _ in 0..5_000 {
        let [u, v] = [SF; 2].map(|format| random.register(format, true).data);
        let [sum, product] =
            [vadd_sf, vmpy_qf32_sf].map(|run| singles(&vconv_sf_qf32(Legacy, run(Legacy, &u, &v).source())));
        for (lane, (a, b)) in singles(&u).into_iter().zip(singles(&v)).enumerate() {
            assert!(product[lane].to_bits().abs_diff((a * b).to_bits()) <= 1, "{a:e} times {b:e}");
            assert!((sum[lane] - (a + b)).abs() <= (a.abs() + b.abs()) * 1.5 * f32::EPSILON, "{a:e} plus {b:e}");
        }
    }
}

#[test]
fn losing_hidden_bits_changes_the_value() {
    let copied = |value: Qfloat| singles(&vconv_sf_qf32(Extended, (&value.data).into()))[0];
    assert_eq!(copied(vsub_sf(Extended, &splat(1.0), &splat(1.0))), 0.5f32.powi(23));
    assert!(copied(vmpy_qf32_sf(Extended, &splat(1e-20), &splat(1e-20))) > 1e37);
    assert!((copied(vadd_sf(Extended, &splat(f32::NEG_INFINITY), &splat(0.0))) + 2.0).abs() < 1e-6);
}

#[test]
fn every_halfword_converts_like_the_host() {
    for first in (0..0x1_0000).step_by(64) {
        let u = build(HF, |index, half| One(first + 2 * index as i32 + half as i32));
        let [floats, truncated, rounded, logs] =
            [vconv_hf_h, vconv_h_hf, vconv_h_hf_rnd, vilog2_hf].map(|f| halves(&f(&u)));
        for (lane, half) in halves(&u).into_iter().enumerate() {
            assert_eq!(floats[lane].to_bits(), f16::from_f32(f32::from(half.to_bits() as i16)).to_bits());
            let value = if half.is_nan() { f16::INFINITY.copysign(half) } else { half }.to_f32();
            assert_eq!(truncated[lane].to_bits() as i16, value as i16, "{half}");
            assert_eq!(rounded[lane].to_bits() as i16, value.round_ties_even() as i16, "{half}");
            let log = if half.is_infinite() { i16::MAX - 1 } else { value.abs().log2().floor() as i16 };
            assert_eq!(logs[lane].to_bits() as i16, log, "{half}");
        }
    }
}

#[test]
fn words_convert_like_the_host() {
    let mut random = Random(8);
    for round in 0..5_000 {
        let u = random.register(SF, round % 2 == 0).data;
        let (floats, integers) = (singles(&vconv_sf_w(&u)), vconv_w_sf(&u));
        assert_eq!(vilog2_sf(&u), vilog2_qf32(vconv_qf32_sf(&u).source()));
        for (lane, value) in singles(&u).into_iter().enumerate() {
            assert_eq!(floats[lane], value.to_bits() as i32 as f32);
            let value = if value.is_nan() { f32::INFINITY.copysign(value) } else { value };
            assert_eq!(One::load(&integers, lane).0, value as i32, "{value:e}");
        }
    }
}

/// Checks one lane's results: its two predicates, its maximum and its minimum.
fn check_order(flavour: Flavour, [a, b]: [f32; 2], [greater, equal]: [bool; 2], [max, min]: [f32; 2]) {
    assert_eq!(equal, a == b, "{a:e} {b:e}");
    let (larger, smaller) = if a.total_cmp(&b).is_gt() { (a, b) } else { (b, a) };
    let expected = match flavour {
        Legacy => (a.total_cmp(&b).is_gt() && a != b, larger, smaller),
        Extended if a.is_nan() == b.is_nan() => (a > b, larger, smaller),
        Extended if a.is_nan() => (false, a, a),
        Extended => (false, b, b),
    };
    assert_eq!((greater, max.to_bits(), min.to_bits()), (expected.0, expected.1.to_bits(), expected.2.to_bits()));
}

#[test]
fn comparisons_order_by_value() {
    let mut random = Random(9);
    for flavour in FLAVOURS.into_iter().cycle().take(10_000) {
        let [u, v] = [SF; 2].map(|format| random.register(format, false).data);
        let values = [u, v, vmax_sf(flavour, &u, &v), vmin_sf(flavour, &u, &v)].map(|vector| singles(&vector));
        let predicates = [vgtsf(flavour, &u, &v), veqsf(&u, &v)];
        for byte in 0..128 {
            let [a, b, max, min] = values.map(|lanes| lanes[byte / 4]);
            check_order(flavour, [a, b], predicates.map(|bits| bits >> byte & 1 != 0), [max, min]);
        }

        let [u, v] = [HF; 2].map(|format| random.register(format, false).data);
        let values = [u, v, vmax_hf(flavour, &u, &v), vmin_hf(flavour, &u, &v)].map(|vector| halves(&vector));
        let predicates = [vgthf(flavour, &u, &v), veqhf(&u, &v)];
        assert_eq!(vgtbf(&u, &v), vgthf(Legacy, &u, &v));
        for byte in 0..128 {
            // Spreading the bits keeps the order and the NaNs, which a conversion would make quiet.
            let spread = |half: f16| {
                let bits = u32::from(half.to_bits());
                f32::from_bits(bits >> 15 << 31 | (bits & 0x7FFF) << 13 | if half.is_finite() { 0 } else { 7 << 28 })
            };
            let [a, b, max, min] = values.each_ref().map(|lanes| spread(lanes[byte / 2]));
            check_order(flavour, [a, b], predicates.map(|bits| bits >> byte & 1 != 0), [max, min]);
        }
    }
}
