//! The contents of inputs, from ordinary to extreme.

use fastrand::Rng;
use ggml_backend::Type;
use half::f16;

const SPECIAL: [f32; 9] = [f32::NAN, f32::INFINITY, 0.0, 1.0, 65_504.0, 65_520.0, f32::MAX, f32::MIN_POSITIVE, 1e-40];

/// From −1 to 1.
pub fn unit(random: &mut Rng) -> f32 {
    2.0 * random.f32() - 1.0
}

/// A power of ten, most often a moderate one.
pub fn magnitude(random: &mut Rng) -> f32 {
    let most = random.choice([2.0, 5.0, 9.0, 38.0]).unwrap();
    10f32.powf(most * unit(random))
}

pub fn special(random: &mut Rng) -> f32 {
    let value = random.choice(SPECIAL).unwrap();
    if random.bool() { value } else { -value }
}

/// Rows of `columns` values. Unless they may be `wild`, they are like a model's, or are counts.
pub fn floats(random: &mut Rng, columns: usize, rows: usize, wild: bool) -> Vec<f32> {
    let mut values = Vec::from_iter((0..columns * rows).map(|_| unit(random)));
    let (scale, column) = (magnitude(random), random.usize(..columns));
    match random.u8(..if wild { 16 } else { 6 }) {
        0..4 => {}
        4 => values.iter_mut().for_each(|value| *value *= 8.0),
        5 | 6 => {
            let most = random.choice([1.0, 4.0, 100.0, 5000.0]).unwrap();
            values.iter_mut().for_each(|value| *value = (*value * most).round());
        }
        7 | 8 => values.iter_mut().for_each(|value| *value *= scale),
        9 => values.fill(if random.bool() { scale } else { special(random) }),
        10 => values.iter_mut().for_each(|value| *value *= f32::from(random.u8(..8) == 0)),
        11 => values.chunks_mut(columns).for_each(|row| row[column] *= scale),
        12 => values.chunks_mut(columns).for_each(|row| {
            let scale = if random.u8(..4) == 0 { 0.0 } else { magnitude(random) };
            row.iter_mut().for_each(|value| *value *= scale);
        }),
        13 => values.iter_mut().for_each(|value| *value *= magnitude(random)),
        _ => (0..random.usize(1..4)).for_each(|_| values[random.usize(..columns * rows)] = special(random)),
    }
    values
}

/// The bytes of some rows in any type.
pub fn encode(random: &mut Rng, ty: Type, columns: usize, mut values: Vec<f32>) -> Vec<u8> {
    if ty.block_len() == 1 {
        return hexrock_models::quantise(ty, columns, &values);
    }
    // ggml's quantisers index tables with what they compute, so they get no value whose square is not normal or zero.
    let was_finite = values.iter().all(|value| value.is_finite());
    let tame = |value: f32| if value.abs() > 1e-9 { value.clamp(-1e9, 1e9) } else { 0.0 };
    values.iter_mut().for_each(|value| *value = tame(*value));
    let mut bytes = hexrock_models::quantise(ty, columns, &values);
    if !was_finite && ty != Type::MXFP4 {
        // A block has its scale in its first two bytes or its last.
        let block = random.usize(..bytes.len() / ty.block_bytes()) * ty.block_bytes();
        let at = block + if random.bool() { 0 } else { ty.block_bytes() - 2 };
        bytes[at..at + 2].copy_from_slice(&random.choice([f16::NAN, f16::INFINITY]).unwrap().to_le_bytes());
    }
    bytes
}

/// A mask for `tokens` rows of `positions`.
pub fn mask(random: &mut Rng, positions: usize, tokens: usize, wild: bool) -> Vec<f32> {
    let (kind, lead) = (random.u8(..5), random.usize(..positions));
    let cell = |index: usize| {
        let (position, token) = (index % positions, index / positions);
        match kind {
            0 => 0.0,
            1 if position <= lead + token => 0.0,
            2 if position <= lead + token => position as f32 - (lead + token) as f32,
            3 if random.bool() => unit(random),
            4 if (lead..=lead + token).contains(&position) && token % 5 != 4 => 0.0,
            _ => f32::NEG_INFINITY,
        }
    };
    let mut values = Vec::from_iter((0..positions * tokens).map(cell));
    if wild && random.u8(..6) == 0 {
        values[random.usize(..positions * tokens)] = special(random);
    }
    values
}
