//! Random operands for a task, and what the CPU makes of them.

use super::Replay;
use crate::Precision;
use crate::regcmd::{
    ATOM, Affine, Cube, Operand, Operation, OutputStage, Program, Sum, TABLE_ENTRIES, TABLE_REACH, TABLE_STEP, Tables,
    rk3576,
};
use half::f16;
use std::collections::HashMap;

/// A task's operands as numbers, a row after another.
pub struct Case {
    program: Program,
    values: HashMap<Operand, Vec<f32>>,
    pub tables: Tables,
}

/// The bytes from the start of an operand to one atom of a row. A product's A and C lie as its form has them. Those of a task
/// without a product, and the second operand of an element-wise op, lie surface after surface.
///
/// It is not for B, which is in tiles, nor for the channels' biases and multipliers, which have layouts of their own.
fn offset(program: &Program, operand: Operand, row: usize, atom: usize) -> usize {
    let Cube { width, height, .. } = program.cube();
    match (program, operand) {
        (Program::Product(product), Operand::A) => product.a_offset(row, atom),
        (Program::Product(product), Operand::C) => product.c_offset(row, atom),
        _ => ATOM * (row + atom * width * height),
    }
}

/// Makes look-up tables for a replayed task that loads none. If its entries are unsigned they hold a sigmoid, and otherwise
/// what the vendor's SiLU table has been found to hold.
fn tables(stage: &OutputStage) -> Tables {
    /// That table reaches this far to either side of 0, and its entries are SiLU times `SILU_COUNTS`.
    const SILU_REACH: f64 = 5.802;
    const SILU_COUNTS: f64 = 5664.6;
    // Fraction bits switch the output converter to unsigned fixed point.
    let unsigned = stage.lookup.is_some_and(|lookup| lookup.fraction_bits.is_some());
    // The table for negative indices ends at 0, and the other starts there. `first` counts entries from 0.
    [1.0 - TABLE_ENTRIES as f64, 0.0].map(|first| {
        std::array::from_fn(|entry| {
            let x = (first + entry as f64) * SILU_REACH / (TABLE_ENTRIES - 1) as f64;
            ((if unsigned { f64::from(i16::MAX) } else { SILU_COUNTS * x }) / (1.0 + (-x).exp())).round() as i16
        })
    })
}

impl Case {
    pub fn new(program: Program) -> Self {
        Self { program, values: HashMap::new(), tables: tables(program.stage()) }
    }

    /// Draws random values for one of the task's operands, keeps them for the CPU's reference, and lays them out in
    /// `memory` as the task reads them.
    pub fn fill(&mut self, rng: &mut fastrand::Rng, operand: Operand, memory: &mut [u8]) {
        let Cube { precision, width, height, channels, .. } = self.program.cube();
        let depth = if let Program::Product(product) = self.program { product.k } else { channels };
        let (rows, columns) = match operand {
            Operand::A => (width * height, depth),
            Operand::B => (channels, depth),
            Operand::Second => (width * height, channels),
            Operand::Channels => return self.fill_channels(rng, memory),
            Operand::Coefficients => return rk3576::fill_coefficients(channels, memory),
            Operand::C => return,
        };
        // Floats are drawn from ±`reach`, and kept within fp16. A table is looked up at `x × multiplier + bias`, and covers
        // the indices within ±`TABLE_REACH`. So without a product, and if the bias is 0, they go a quarter beyond both of
        // its ends.
        let reach = match (self.program, self.program.stage().lookup) {
            (Program::Pass(_), Some(lookup)) => {
                1.25 * TABLE_REACH as f32 / f16::from_bits(lookup.multiplier).to_f32().abs()
            }
            _ => 1.0,
        };

        // Draw the elements, both as numbers and as their bytes.
        let mut values = Vec::new();
        let mut bytes = Vec::new();
        while values.len() < rows * columns {
            if precision == Precision::Fp16 {
                let value = f16::from_f32((rng.f32() * 2.0 - 1.0) * reach.min(6e4));
                bytes.extend(value.to_le_bytes());
                values.push(value.to_f32());
            } else {
                let byte = rng.i8(..);
                bytes.push(byte as u8);
                // A byte of int4 is two signed nibbles, the low one first.
                let parts = if precision == Precision::Int8 { &[byte][..] } else { &[byte << 4 >> 4, byte >> 4] };
                values.extend(parts.iter().map(|&part| f32::from(part)));
            }
        }

        // Lay each row out as the task reads it.
        for (row, bytes) in bytes.chunks(precision.bytes(columns)).enumerate() {
            if operand == Operand::B {
                precision.tile().scatter(row, bytes, memory);
                continue;
            }
            for (surface, atom) in bytes.chunks(ATOM).enumerate() {
                memory[offset(&self.program, operand, row, surface)..][..ATOM].copy_from_slice(atom);
            }
        }
        self.values.insert(operand, values);
    }

    /// Makes up each channel's bias and multiplier, and lays them out in `memory`. As numbers, they are kept in pairs.
    /// Their ranges are a choice.
    fn fill_channels(&mut self, rng: &mut fastrand::Rng, memory: &mut [u8]) {
        let channels = (0..self.program.cube().channels).map(|_| (rng.i32(-50_000..50_000), rng.i16(1..16_384)));
        let channels: Vec<_> = channels.collect();
        memory.copy_from_slice(&Affine::pack(&channels));
        self.values.insert(
            Operand::Channels,
            channels.iter().flat_map(|&(bias, scale)| [bias as f32, scale.into()]).collect(),
        );
    }

    /// What goes into the output stage for one element, and how far the NPU's rounding may have moved it. For a product
    /// that is the sum. For a task without one it is an element of the input, which is exact.
    fn input(&self, row: usize, column: usize) -> (f64, f64) {
        let a = &self.values[&Operand::A];
        let Program::Product(product) = self.program else {
            return (a[row * self.program.cube().channels + column].into(), 0.0);
        };
        let k = product.k;
        let mut lanes = [0f64; 8];
        for (a, b) in
            a[row * k..][..k].as_chunks::<8>().0.iter().zip(self.values[&Operand::B][column * k..].as_chunks::<8>().0)
        {
            lanes = std::array::from_fn(|lane| lanes[lane] + f64::from(a[lane]) * f64::from(b[lane]));
        }
        // Integer sums are exact. An fp32 sum is rounded twice for each run of 32, at magnitudes that stay well below K, so
        // the allowance grows with K.
        (lanes.iter().sum(), if product.precision == Precision::Fp16 { k as f64 * 1e-7 + 1e-4 } else { 0.0 })
    }

    /// What the output stage makes of `x`, the element at a row and a column, in real numbers. Only an integer's rounding
    /// is followed, and the result is not yet saturated to the output's type.
    fn finish(&self, mut x: f64, row: usize, column: usize) -> f64 {
        let stage = self.program.stage();
        let cube = self.program.cube();
        let is_integer = cube.precision != Precision::Fp16;
        let scaled = |x: f64, (scale, shift): (i16, u8)| x * f64::from(scale) * 0.5f64.powi(shift.into());
        let settled = |x: f64| if is_integer { x.round_ties_even().clamp(i32::MIN.into(), i32::MAX.into()) } else { x };
        x = settled(match stage.affine {
            None => x,
            Some(Affine::Fixed { bias, multiplier }) => scaled(x + f64::from(bias), multiplier.unwrap_or((1, 0))),
            Some(Affine::PerChannel { shift, .. }) => {
                // Each channel has its bias and then its multiplier.
                let own = &self.values[&Operand::Channels][2 * column..];
                scaled(x + f64::from(own[0]), (own[1] as i16, shift))
            }
        });

        // A table interpolates between two entries, and goes on along a slope beyond its ends.
        if let Some(lookup) = stage.lookup {
            let index = x * f16::from_bits(lookup.multiplier).to_f64() + f64::from(f32::from_bits(lookup.bias));
            let reach = TABLE_REACH as f64;
            let side = usize::from(index >= 0.0);
            let inside = index.clamp(-reach, reach);
            let place = (inside + if side == 0 { reach } else { 0.0 }) / TABLE_STEP as f64;
            let [left, right] = [place.floor(), place.ceil()].map(|entry| f64::from(self.tables[side][entry as usize]));
            let q = left + (right - left) * place.fract() + scaled(index - inside, lookup.slopes[side]);
            return scaled(q + f64::from(stage.offset), (1, lookup.fraction_bits.unwrap_or(0)));
        }
        if let Some(second) = stage.second {
            let b = f64::from(self.values[&Operand::Second][row * cube.channels + column]);
            let b = settled(scaled(b + f64::from(second.offset), second.scale));
            x = settled(match second.operation {
                Operation::Multiply => x * b,
                Operation::Add => x + b,
                Operation::Max => x.max(b),
                Operation::Min => x.min(b),
            });
        }
        let y = scaled(x, stage.scale);
        f64::from(stage.offset)
            + if !is_integer {
                y
            } else if stage.ties_away {
                y.round()
            } else {
                y.round_ties_even()
            }
    }

    /// Compares each element of the NPU's output with what the CPU computes. Gives how many differ by more than rounding
    /// explains, and the largest difference.
    pub fn compare(&self, output: &[u8]) -> Replay {
        let Cube { sum, width, height, channels, .. } = self.program.cube();
        let stage = self.program.stage();
        // How a table interpolates, and how a scaled operand is rounded, is known only to one unit in the last place.
        // `count` is that unit, or 0 for a task with neither. A scale is a multiplier and a right shift, and rounds only if
        // that shift is above 0.
        let count = stage.lookup.map(|lookup| 0.5f64.powi(lookup.fraction_bits.unwrap_or(0).into()));
        let count = count.or(stage.second.filter(|second| second.scale.1 > 0).map(|_| 1.0)).unwrap_or(0.0);
        let mut outcome = Replay { program: self.program, mismatches: 0, max_error: 0.0 };
        for (column, row) in (0..channels).flat_map(|column| (0..width * height).map(move |row| (column, row))) {
            let (x, drift) = self.input(row, column);
            let byte = column * sum.bytes();
            let exact = self.finish(x, row, column);
            let bytes = &output[offset(&self.program, Operand::C, row, byte / ATOM) + byte % ATOM..][..sum.bytes()];
            // The input's own rounding is allowed for by what it would do to the result.
            let moved = |x| (self.finish(x, row, column) - exact).abs();
            let slack = count + if drift > 0.0 { moved(x - drift).max(moved(x + drift)) } else { 0.0 };
            // An fp16 may be off by one step: a part in 1024, or about 6e-8 among the subnormals.
            let (found, expected, rounding): (f64, _, _) = match sum {
                Sum::Fp32 => (bytemuck::pod_read_unaligned::<f32>(bytes).into(), f64::from(exact as f32), 0.0),
                Sum::Fp16 => (f16::from_le_bytes([bytes[0], bytes[1]]).into(), exact, exact.abs() / 1024.0 + 6e-8),
                Sum::Int32 => (bytemuck::pod_read_unaligned::<i32>(bytes).into(), exact, 0.0),
                Sum::Int16 => (bytemuck::pod_read_unaligned::<i16>(bytes).into(), exact.clamp(-32768.0, 32767.0), 0.0),
                Sum::Int8 => ((bytes[0] as i8).into(), exact.clamp(-128.0, 127.0), 0.0),
            };
            let error = if found.is_nan() { f64::INFINITY } else { (found - expected).abs() };
            outcome.mismatches += usize::from(error > slack + rounding);
            outcome.max_error = outcome.max_error.max(error);
        }
        outcome
    }
}
