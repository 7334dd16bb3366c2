//! RMS norms, whose whole rows go in batches, with a loop for each short length.

use crate::data::Data;
use crate::gguf::Random;
use crate::rig::{Rig, chips};
use crate::walks::rigs;
use htp_host::DataType::F32;
use htp_host::{Norm, Op};

const EPSILON: f32 = 1e-6;
const LENGTHS: [usize; 8] = [1, 40, 64, 100, 128, 256, 330, 1024];

fn rms(x: &Data, weight: Option<&Data>) -> Op {
    Op::Norm { x: x.tensor, weight: weight.map(|weight| weight.tensor), norm: Norm::Rms, epsilon: EPSILON }
}

/// Rows of very different sizes, so that none would do with another's scale.
fn rows(random: &mut Random, columns: usize, count: usize) -> Data {
    Data::of(F32, [columns, count, 1, 1], |[_, row, ..]| random.unit() * 3f32.powi(row as i32 % 37 - 5))
}

#[test]
fn each_row_has_its_own_scale() {
    let mut random = Random(1);
    for rig in rigs() {
        for (columns, count) in
            LENGTHS.into_iter().flat_map(|columns| [(columns, 3), (columns, 90_000 / (columns + 60))])
        {
            let x = rows(&mut random, columns, count);
            let root =
                |row: &[f64]| (row.iter().map(|x| x * x).sum::<f64>() / columns as f64 + f64::from(EPSILON)).sqrt();
            let roots = Vec::from_iter(x.values().chunks(columns).map(root));
            rig.expect(rms(&x, None), &[&x], x.tensor, 1e-6, |at| x.at(at) / roots[at[1]]);
            for weight_rows in [1, count] {
                let weight = Data::of(F32, [columns, weight_rows, 1, 1], |_| 4.0 * random.unit());
                let expected = |at: [usize; 4]| x.at(at) / roots[at[1]] * weight.at(at);
                rig.expect(rms(&x, Some(&weight)), &[&x, &weight], x.tensor, 1e-6, expected);
            }
        }
    }
}

/// Whether it is alone or in a batch, and whatever the others hold.
#[test]
fn a_row_has_the_same_bits_among_any_others() {
    let mut random = Random(2);
    for rig in chips().map(Rig::new) {
        for columns in LENGTHS {
            let (x, weight) = (rows(&mut random, columns, 300), Data::of(F32, [columns, 1, 1, 1], |_| random.unit()));
            let normalise = |x: &Data| rig.compute(rms(x, Some(&weight)), &[x, &weight], x.tensor).values();
            let plain = normalise(&x);
            let alone = Data::of(F32, [columns, 1, 1, 1], |[column, ..]| x.at([column, 13, 0, 0]) as f32);
            assert_eq!(normalise(&alone), plain[13 * columns..][..columns], "{columns} columns");

            // The squares of the third overflow, though their mean need not.
            let oddity = |row: usize| [f32::NAN, f32::NEG_INFINITY, 1.8e19].get(row % 11).copied();
            let spoilt = Data::new(x.tensor, |at| oddity(at[1]).filter(|_| at[0] < 3).unwrap_or(x.at(at) as f32));
            for (row, (got, plain)) in normalise(&spoilt).chunks(columns).zip(plain.chunks(columns)).enumerate() {
                let is_right = match oddity(row) {
                    None => got == plain,
                    Some(value) if value.is_nan() => got.iter().all(|y| y.is_nan()),
                    Some(value) if value.is_infinite() => got[0].is_nan() && got.iter().skip(3).all(|&y| y == 0.0),
                    Some(_) => {
                        let expected = (columns as f64 / columns.min(3) as f64).sqrt() * weight.at([0; 4]);
                        (got[0] / expected - 1.0).abs() < 1e-5
                    }
                };
                assert!(is_right, "row {row} of {columns} columns on {}", rig.simulator.config().chip);
            }
        }
    }
}

#[test]
fn a_shared_weight_that_is_not_finite_reaches_its_column() {
    let mut random = Random(3);
    for rig in rigs() {
        for (columns, poison) in LENGTHS.into_iter().chain([9000]).zip([f32::NAN, f32::INFINITY].into_iter().cycle()) {
            let x = Data::of(F32, [columns, 20, 1, 1], |_| random.unit());
            let weight =
                Data::of(F32, [columns, 1, 1, 1], |[column, ..]| if column == columns / 2 { poison } else { 1.0 });
            let y = rig.compute(rms(&x, Some(&weight)), &[&x, &weight], x.tensor).values();
            let is_right = |(index, y): (usize, &f64)| y.is_finite() == (index % columns != columns / 2);
            assert!(y.iter().enumerate().all(is_right), "{poison} among {columns} columns");
        }
    }
}
