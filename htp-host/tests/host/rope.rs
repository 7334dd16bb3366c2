//! Rotary position embedding, with heads side by side in a row or a row each, and partners in whole vectors or not.

use crate::data::{Data, indices};
use crate::gguf::Random;
use crate::rig::{Rig, chips};
use crate::walks::rigs;
use htp_host::DataType::{F16, F32, I32};
use htp_host::{Op, Rope, RopeMode, Tensor};

const BASE: f32 = 1e4;
const MAGNITUDE: f32 = 0.75;
const SECTIONS: [usize; 4] = [5, 7, 3, 1];
const MODES: [RopeMode; 3] = [RopeMode::Adjacent, RopeMode::Halves, RopeMode::Sections(SECTIONS)];

fn rope(mode: RopeMode, offset: usize, columns: usize) -> Rope {
    Rope {
        mode,
        offset,
        columns,
        base: BASE,
        frequency_scale: 1.0,
        extrapolation: 0.0,
        original_context: 0.0,
        turns: [0.0; 2],
        whole_ramp: true,
        magnitude: MAGNITUDE,
        inverse: false,
    }
}

/// A rotated column's pair, its partner, and whether it is the first of the two.
fn pairing(rope: &Rope, column: usize) -> Option<(usize, usize, bool)> {
    let (place, pairs) = (column.checked_sub(rope.offset).filter(|&place| place < rope.columns)?, rope.columns / 2);
    let (pair, is_first, distance) = match rope.mode {
        RopeMode::Adjacent => (place / 2, place % 2 == 0, 1),
        _ => (place % pairs, place < pairs, pairs),
    };
    Some((pair, if is_first { column + distance } else { column - distance }, is_first))
}

fn turned(rope: &Rope, x: &Data, positions: &Data, factors: Option<&Data>, at: [usize; 4]) -> f64 {
    let [column, head, token, sequence] = at;
    let Some((pair, partner, is_first)) = pairing(rope, column) else { return x.at(at) };
    let lists = Vec::from_iter((0..4).flat_map(|list| std::iter::repeat_n(list, SECTIONS[list])));
    let list = if let RopeMode::Sections(_) = rope.mode { lists[pair % lists.len()] } else { 0 };
    let frequency = f64::from(BASE).powf(-2.0 * pair as f64 / rope.columns as f64);
    let frequency = frequency / factors.map_or(1.0, |factors| factors.at([pair, 0, 0, 0]));
    let (sine, cosine) = (positions.at([list * x.tensor.shape[2] + token, 0, 0, 0]) * frequency).sin_cos();
    let across = x.at([partner, head, token, sequence]) * if is_first { -sine } else { sine };
    f64::from(MAGNITUDE) * (x.at(at) * cosine + across)
}

#[test]
fn every_layout_turns_by_its_tokens_angles() {
    let mut random = Random(1);
    // The shape, the first column that is rotated, and how many are.
    let cases = [
        ([64, 32, 1, 1], 0, 64),
        ([64, 8, 40, 1], 0, 64),
        ([128, 7, 5, 2], 0, 128),
        ([256, 1, 19, 1], 0, 256),
        ([256, 37, 2, 1], 0, 64),
        ([192, 6, 3, 1], 96, 64),
        ([96, 5, 9, 1], 0, 96),
        ([128, 4, 6, 1], 6, 64),
        ([80, 5, 3, 2], 0, 64),
        ([80, 3, 4, 1], 0, 32),
    ];
    for rig in rigs() {
        for ((shape, offset, columns), mode) in cases.into_iter().flat_map(|case| MODES.map(|mode| (case, mode))) {
            let (rope, result) = (rope(mode, offset, columns), Tensor::contiguous(F32, shape));
            // A gap after each head, or only after each token.
            let mut padded = shape;
            padded[random.below(2)] += random.below(2);
            let tensor = Tensor { shape, ..Tensor::contiguous([F32, F32, F16][random.below(3)], padded) };
            let x = Data::new(tensor, |_| random.unit());
            let positions = Data::of(I32, [4 * shape[2], 1, 1, 1], |_| random.below(30) as f32);
            let factors = Data::of(F32, [columns / 2, 1, 1, 1], |_| 2.0 + random.unit());
            for factors in [None, Some(&factors)] {
                let op = Op::Rope { x: tensor, positions: positions.tensor, factors: factors.map(|f| f.tensor), rope };
                let inputs = Vec::from_iter([&x, &positions].into_iter().chain(factors));
                rig.expect(op, &inputs, result, 1e-5, |at| turned(&rope, &x, &positions, factors, at));
            }
        }
    }
}

#[test]
fn what_is_not_finite_reaches_its_pair_and_changes_no_other_bit() {
    let mut random = Random(2);
    let shape = [128, 6, 4, 1];
    let positions = Data::of(I32, [4 * shape[2], 1, 1, 1], |[index, ..]| 1.0 + index as f32);
    for rig in chips().map(Rig::new) {
        for rope in MODES.map(|mode| rope(mode, 0, shape[0])) {
            let x = Data::of(F32, shape, |_| random.unit());
            let op = Op::Rope { x: x.tensor, positions: positions.tensor, factors: None, rope };
            let plain = rig.compute(op, &[&x, &positions], x.tensor);
            for (poison, column) in [(f32::NAN, 3), (-f32::NAN, 40), (f32::INFINITY, 70), (f32::NEG_INFINITY, 127)] {
                let place = [column, random.below(shape[1]), random.below(shape[2]), 0];
                let partner = [pairing(&rope, column).unwrap().1, place[1], place[2], 0];
                let spoilt = Data::new(x.tensor, |at| if at == place { poison } else { x.at(at) as f32 });
                let y = rig.compute(op, &[&spoilt, &positions], x.tensor);
                for at in indices(shape) {
                    let is_right =
                        if [place, partner].contains(&at) { !y.at(at).is_finite() } else { y.at(at) == plain.at(at) };
                    assert!(is_right, "{} at {at:?}, with {poison} at {place:?} in {:?}", y.at(at), rope.mode);
                }
            }
        }
    }
}
