//! Products and converts against plain arithmetic.

use half::f16;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::*;

fn halves(count: usize) -> impl Strategy<Value = Vec<f16>> {
    vec(any::<i16>().prop_map(|n| f16::from_f32(f32::from(n) / 16384.0)), count)
}

fn to_bytes(halves: &[f16]) -> Vec<u8> {
    halves.iter().flat_map(|half| half.to_le_bytes()).collect()
}

/// Whether an output is the sum of `terms`, to within its own rounding and that of a 22-bit accumulator.
fn is_sum(output: u16, terms: impl Iterator<Item = f64>) -> bool {
    let (sum, size) = terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
    (f16::from_bits(output).to_f64() - sum).abs() <= sum.abs().max(0.5f64.powi(14)) / 2048.0 + size * 0.5f64.powi(22)
}

/// Reads the current integer accumulator a byte at a time, row after row, and moves on to the other.
fn read_integers(rig: &mut Rig) -> Vec<i32> {
    let mut cells = vec![0; 2048];
    for byte in 0..4 {
        rig.bias(0, |_| (24 - 8 * byte) << 10);
        rig.must(CVT_UB, 0x8002 | u32::from(byte < 3));
        rig.must(STORE_CVT + 1, OUTPUT);
        cells.iter_mut().zip(rig.output()).for_each(|(cell, &part)| *cell |= i32::from(part) << (8 * byte));
    }
    cells
}

fn cells(rows: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..rows).flat_map(|row| (0..32).map(move |column| (row, column)))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: RngSeed::Fixed(2),
        max_shrink_iters: 0,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn deep_float_products(
        a in halves(4 * 1024), w in halves(8 * 1024),
        tiles in 2..=4usize, first in 0..32usize, last in 0..32usize, wide: bool, negate: bool,
    ) {
        let mut rig = Rig::new(79);
        rig.write(ACTIVATIONS, &to_bytes(&a));
        rig.write(WEIGHTS, &to_bytes(&w));
        let range = ((tiles - 1) << 11 | last << 2 | 0x783) as u32;
        let weight = [if wide { WEIGHT_HF_DEEP } else { WEIGHT_HF }, WEIGHTS | u32::from(negate) << 5, 16383];
        let packet = [[ACTIVATION_HF_DEEP, ACTIVATIONS | (first as u32) << 2, range], weight];
        prop_assert_eq!(rig.packet(&packet), Ok(None));

        // Each row of weights, in memory order, with its accumulator and its channel.
        let channels = first & !7..(tiles - 1) * 32 + (last | 7) + 1;
        let mut order = Vec::new();
        for (tile, half) in (0..tiles).flat_map(|tile| (0..=usize::from(wide)).map(move |half| (tile, half))) {
            order.extend(channels.clone().filter(|k| k / 32 == tile).map(|k| (half, k)));
        }
        let operation = rig.plan(&packet).unwrap();
        prop_assert_eq!(operation.multiply_adds(), order.len() as u64 * 1024);
        prop_assert_eq!(operation.products(), Some((hmx_sim::Mode::Float, (tiles as u32) << u32::from(wide))));
        let reads = [ACTIVATIONS..ACTIVATIONS + 2048 * tiles as u32, WEIGHTS..WEIGHTS + 64 * order.len() as u32];
        prop_assert!(operation.reads().eq(reads) && operation.writes().is_none());

        for half in 0..2 {
            rig.must(STORE_HF, OUTPUT);
            for (r, n) in cells(32) {
                let terms = order.iter().enumerate().filter(|(_, entry)| entry.0 == half).map(|(row, &(_, k))| {
                    let weight = w[half_index(row, n)].to_f64();
                    a[k / 32 * 1024 + half_index(r, k % 32)].to_f64() * if negate { -weight } else { weight }
                });
                prop_assert!(is_sum(rig.output_half(r, n), terms), "half {} row {} column {}", half, r, n);
            }
        }
    }

    #[test]
    fn single_slides_a_window_over_two_tiles(a in halves(2048), w in halves(1024), shift in 0..32usize) {
        let mut rig = Rig::new(75);
        rig.write(ACTIVATIONS, &to_bytes(&a));
        rig.write(WEIGHTS, &to_bytes(&w));
        let start = ACTIVATIONS + 2 * half_index(shift, 0) as u32;
        prop_assert_eq!(rig.packet(&[[ACTIVATION_HF_SINGLE, start, 0xFFE], [WEIGHT_HF, WEIGHTS, 2047]]), Ok(None));
        rig.must(STORE_HF, OUTPUT);
        for (r, n) in cells(32) {
            let terms = (0..32).map(|k| a[half_index(r + shift, k)].to_f64() * w[half_index(k, n)].to_f64());
            prop_assert!(is_sum(rig.output_half(r, n), terms));
        }
    }

    #[test]
    fn integer_products_are_exact(
        a in vec(any::<u8>(), 3 * 2048), w in vec(any::<i8>(), 6 * 1024), in_rows: bool, form in 0..3usize,
    ) {
        let mut rig = Rig::new(73);
        rig.write(ACTIVATIONS, &a);
        rig.write(WEIGHTS, &w.iter().map(|&weight| weight as u8).collect::<Vec<_>>());
        let weight = [[WEIGHT_B, WEIGHT_B_DEEP, WEIGHT_N][form], WEIGHTS, 6143];
        prop_assert_eq!(rig.packet(&[[ACTIVATION_UB_DEEP + u32::from(in_rows), ACTIVATIONS, 6143], weight]), Ok(None));
        for half in 0..2 {
            let activation = |r: usize, k: usize| {
                a[k / 32 * 2048 + if in_rows { r * 32 + k % 32 } else { r / 4 * 128 + k % 32 * 4 + r % 4 }]
            };
            let weight = |k: usize, n: usize| match (form, half) {
                (0, 0) => w[k / 4 * 128 + n * 4 + k % 4],
                (1, _) => w[(k / 32 + half) * 1024 + k / 4 * 128 + n * 4 + k % 4],
                (2, 0) => w[k / 8 * 128 + n * 4 + k % 4] << (4 - (k & 4)) >> 4,
                _ => 0,
            };
            let cell = |(r, n)| (0..96).map(|k| i32::from(activation(r, k)) * i32::from(weight(k, n))).sum();
            prop_assert!(read_integers(&mut rig) == cells(64).map(cell).collect::<Vec<i32>>());
        }
    }

    #[test]
    fn filters_carry_into_the_other_accumulator(
        a in vec(any::<u8>(), 4096), w in vec(any::<u8>(), 6 * 1024), drop: bool,
    ) {
        let mut rig = Rig::new(81);
        rig.write(ACTIVATIONS, &a);
        rig.write(WEIGHTS, &w);
        // Rows in order, 8 by 8, with 2 taps in y and 3 in x.
        let weight = [if drop { 0x9202_E3E7 } else { WEIGHT_B }, WEIGHTS, 6143];
        prop_assert_eq!(rig.packet(&[[ACTIVATION_UB + 1, ACTIVATIONS | 1 << 8 | 2 << 5, 0xF1F], weight]), Ok(None));
        let mut expected = [[0; 2048]; 2];
        for ((r, n), tap) in cells(64).flat_map(|cell| (0..6).map(move |tap| (cell, tap))) {
            let (x, below) = (r % 8 + tap % 3, r + tap / 3 * 8);
            let weight = |k: usize| i32::from(w[tap * 1024 + k / 4 * 128 + n * 4 + k % 4] as i8);
            let sum: i32 = (0..32).map(|k| i32::from(a[below * 32 + k]) * weight(k)).sum();
            expected[x / 8][(r / 8 * 8 + x % 8) * 32 + n] += if drop && x >= 8 { 0 } else { sum };
        }
        prop_assert!(read_integers(&mut rig) == expected[0] && read_integers(&mut rig) == expected[1]);
    }

    #[test]
    fn integer_converts(words in vec((any::<u32>(), any::<i32>(), 0..32u32), 32), wrap: bool, fused: bool) {
        let mut rig = Rig::new(79);
        let column = |n: usize| (words[n].0 & 0x8001_7FFF, words[n].1 >> words[n].2);
        rig.bias(0, |n| u64::from(column(n).0) | u64::from(column(n).1 as u32) << 32);
        if fused {
            rig.must(STORE_SAT_UB + 2 * u32::from(wrap), OUTPUT);
        } else {
            rig.must(CVT_UB, 2 * u32::from(wrap));
            rig.must(STORE_CVT, OUTPUT);
        }
        for (n, (low, sum)) in (0..32).map(|n| (n, column(n))) {
            let scale = f64::from((!low >> 16 & 1) << 11 | (low & 1023) << 1 | low >> 31);
            let t = match i64::from(sum) << (low >> 10 & 31) >> 20 {
                t @ 8192.. => 8192 + t % 8192,
                t @ ..-8192 => -16384 + t.rem_euclid(8192),
                t => t,
            };
            let value = ((t as f64 + if fused || t == 0 { 0.0 } else { 0.5 }) * scale / 2048.0).floor() as i64;
            let value = if wrap { value.rem_euclid(4096) } else { value.clamp(0, 4095) };
            prop_assert_eq!(i64::from(rig.output()[4 * n + 1]), value >> 4, "{:#x} {}", low, sum);
        }
    }

    /// Activations of 16 bits lie where those of fp16 would, and so do the results.
    #[test]
    fn the_joined_store_gives_products_of_halfwords(
        activations in vec(any::<u16>(), 1024),
        weights in vec(any::<i8>(), 1024),
        columns in vec((-1_000_000..1_000_000, 8..=16u32), 32),
        wrap: bool,
    ) {
        let mut rig = Rig::new(73);
        rig.write(ACTIVATIONS, &Vec::from_iter(activations.iter().flat_map(|value| value.to_le_bytes())));
        rig.write(WEIGHTS, &Vec::from_iter(weights.iter().map(|&weight| weight as u8)));
        rig.packet(&[[ACTIVATION_UB_DEEP, ACTIVATIONS, 2047], [WEIGHT_B, WEIGHTS, 1023]]).unwrap();
        rig.bias(0, |n| u64::from(columns[n].1) << 10 | u64::from(columns[n].0 as u32) << 32);
        rig.must(STORE_SAT_UH_JOINED + u32::from(wrap), OUTPUT);
        for (row, n) in cells(32) {
            let term = |k: usize| i64::from(activations[half_index(row, k)]) * i64::from(weights[k / 4 * 128 + 4 * n + k % 4]);
            let (input_bias, exponent) = columns[n];
            let value = (((0..32).map(term).sum::<i64>() >> 8) + i64::from(input_bias)) >> (16 - exponent);
            let value = if wrap { value } else { value.clamp(0, 65_535) };
            prop_assert_eq!(rig.output_half(row, n), value as u16, "row {}, column {}", row, n);
        }
    }

    #[test]
    fn float_converts(sums in halves(32), fields in halves(96), shapes in vec(0..8u64, 32), relu: bool) {
        let mut rig = Rig::new(79);
        // Multiples of 2⁻⁸ below 4 survive the cut to 15 bits, so only the last rounding is inexact.
        let coarse = |half: f16| f16::from_f64((half.to_f64() * 256.0).round() / 256.0);
        rig.fill(ACTIVATIONS, ONE, 2048);
        for (n, &sum) in sums.iter().enumerate() {
            rig.write(WEIGHTS + 4 * n as u32, &coarse(sum).to_le_bytes());
        }
        prop_assert_eq!(rig.packet(&[[ACTIVATION_HF, ACTIVATIONS, 2047], [WEIGHT_HF, WEIGHTS, 2047]]), Ok(None));
        let column = |n: usize| [fields[n], coarse(fields[32 + n]), coarse(fields[64 + n])];
        rig.bias(2, |n| {
            let [scale, after, before] = column(n).map(|half| u64::from(half.to_bits()));
            scale | after << 16 | shapes[n] << 40 | before << 48
        });
        rig.must(CVT_HF, 0x2000 | if relu { 0 } else { 2 });
        rig.must(STORE_CVT, OUTPUT);
        for n in 0..32 {
            let [scale, after, before] = column(n).map(f16::to_f64);
            let x = coarse(sums[n]).to_f64() + before;
            let shaped = [x, x.min(0.0), x.max(0.0), x.abs()][shapes[n] as usize % 4];
            let value = if shapes[n] < 4 { scale } else { -scale } * shaped + after;
            let value = if relu { value.max(0.0) } else { value };
            prop_assert_eq!(f16::from_bits(rig.output_half(31, n)), f16::from_f64(value));
        }
    }
}

#[test]
fn every_half_passes_through_unchanged() {
    let mut rig = Rig::new(79);
    (0..32).for_each(|k| rig.write(WEIGHTS + 2 * half_index(k, k) as u32, &ONE.to_le_bytes()));
    for first in (0..0x7C00u16).chain(0x8001..0xF801).step_by(1024) {
        let tile: Vec<u8> = (first..first + 1024).flat_map(u16::to_le_bytes).collect();
        rig.write(ACTIVATIONS, &tile);
        assert_eq!(rig.packet(&[[ACTIVATION_HF, ACTIVATIONS, 2047], [WEIGHT_HF, WEIGHTS, 2047]]), Ok(None));
        rig.must(STORE_HF, OUTPUT);
        assert_eq!(rig.output(), tile);
    }
}

#[test]
fn the_extra_fraction_bits_of_a_bias_count() {
    let mut rig = Rig::new(79);
    let (one, minus_one) = (u64::from(ONE), 0xBC00);
    // Each column leaves 1 + a step of its field, less 1.
    let fields = [
        one << 48 | 1 << 43 | minus_one << 16,
        one << 48 | 1 << 32 | minus_one << 16,
        minus_one << 48 | one << 16 | 1 << 36,
    ];
    rig.bias(0, |n| fields[n % 3] | one);
    rig.must(STORE_HF, OUTPUT);
    // The input bias's fifth extra bit is below the cut, and sets the last bit kept.
    assert_eq!([0, 1, 2].map(|n| f16::from_bits(rig.output_half(0, n)).to_f32()), [1.0 / 16384.0; 3]);
}

#[test]
fn stores_retain_or_clear_and_swap() {
    let mut rig = Rig::new(79);
    assert_eq!(rig.multiply_ones(), Ok(None));
    let mut store = |word| {
        rig.must(word, OUTPUT);
        rig.output_half(5, 7)
    };
    let (retaining, swap) = (STORE_HF + 8, 0xA6E0_C015);
    assert_eq!(
        [retaining, swap, STORE_HF, STORE_HF, STORE_HF, STORE_HF].map(&mut store),
        [0x5000, 0x5000, 0, 0x5000, 0, 0]
    );

    rig.bias(0, |_| 0xBC00);
    assert_eq!(rig.multiply_ones(), Ok(None));
    rig.must(retaining, OUTPUT);
    assert_eq!(rig.output_half(0, 0), 0xD000);
    rig.must(0xA6E0_E109, OUTPUT);
    assert_eq!(rig.output_half(0, 0), 0);
}

#[test]
fn a_bias_set_can_be_stored_back() {
    let mut rig = Rig::new(81);
    rig.bias(3, |n| 0x0101_0101_0101_0101 * n as u64);
    assert_eq!(rig.plan(&[[0xA6E0_C016, OUTPUT | 3, 0]]).unwrap().writes(), Some(OUTPUT..OUTPUT + 256));
    rig.must(0xA6E0_C016, OUTPUT | 3);
    assert_eq!(rig.output()[..256], rig.vtcm[(BIAS - BASE) as usize..][..256]);
}

#[test]
fn a_chip_without_float_multipliers_is_silently_wrong() {
    let mut rig = Rig::fresh(Capabilities { version: 73, float: false });
    rig.must(CLEAR_HF, 0);
    rig.bias(0, |_| ONE.into());
    assert_eq!(rig.multiply_ones(), Ok(None));
    rig.must(STORE_HF, OUTPUT);
    assert_ne!(rig.output_half(0, 0), 0x5000);

    rig.must(CLEAR, 0);
    assert_eq!(rig.packet(&[[ACTIVATION_UB, ACTIVATIONS, 2047], [WEIGHT_B, WEIGHTS, 1023]]), Ok(None));
    assert_eq!(read_integers(&mut rig)[32], 16 * 0x3C * 0x3C);
}
