//! The blocks that there are: their steps, their weights, and what the host does to a row at each end.

use super::recipe::{MAX_WIDTH, Recipe};
use super::{Block, HostSteps, Table};
use crate::chip::TILE_DEPTH;
use crate::float::{FP16_BYTES, power_of_two_within};
use crate::product::Elements;
use crate::regcmd::{Affine, Operation, OutputStage};
use crate::{Device, Error, Matrix, Precision, Result, simd};
use half::f16;
use rayon::prelude::*;

/// What follows a product.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Activation {
    /// Nothing.
    None,
    /// `x σ(x)`, within 0.01 for `x` up to ±8, and within 0.1% of `x` beyond.
    Silu,
    /// `x Φ(x)`, likewise.
    Gelu,
    /// Any function over a range.
    Table(Table),
}

/// What a row is divided by.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Norm {
    /// `√(mean(x²) + ε)`.
    Rms(f32),
    /// `√(Σx² + ε)`.
    L2(f32),
}

/// The fraction bits of a table whose results are below 1.
const UNIT_FRACTION_BITS: u8 = 15;
/// Those of the table of `1 / √x`, whose results reach 4.
const RSQRT_FRACTION_BITS: u8 = 12;
/// Below this, `exp` is less than fp16 can add to 1.
const LEAST_EXPONENT: f32 = -16.0;
/// A requantised product's multipliers are fixed point, with the largest near 2 to this power.
const MULTIPLIER_BITS: i32 = 14;

pub(super) fn sigmoid() -> Table {
    Table::direct(-12.0..=12.0, UNIT_FRACTION_BITS, |x| 1.0 / (1.0 + (-x).exp()))
}

pub(super) fn check_widths(widths: &[usize]) -> Result<()> {
    widths.iter().find(|width| !(1..=MAX_WIDTH).contains(width)).map_or(Ok(()), |width| {
        Err(Error::Invalid(format!(
            "a block has rows of {width}, with any bias or ε; they must be from 1 to {MAX_WIDTH}"
        )))
    })
}

fn check_channels(name: &str, len: Option<usize>, rows: usize) -> Result<()> {
    len.filter(|&len| len != rows)
        .map_or(Ok(()), |len| Err(Error::Invalid(format!("{len} {name} for {rows} rows of weights"))))
}

/// The largest power of two up to a positive value, within bounds that keep it and its inverse normal.
pub(super) fn floor_power(value: f32) -> f32 {
    power_of_two_within(value.clamp(1e-30, 1e30))
}

/// The Euclidean length.
pub(super) fn length(row: &[f32]) -> f32 {
    row.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt() as f32
}

/// Packs the fp16 weights of all the products in a `Block`'s recipe, one product after another. `fill` gets a product's
/// number, a column, and that column's weights as zeros, which it sets. Fails if a weight is not finite in fp16.
pub(super) fn pack(recipe: &Recipe, fill: impl Fn(usize, usize, &mut [f32]) + Sync) -> Result<Vec<u8>> {
    let mut packed = vec![0; recipe.weight_bytes];
    let tile = Precision::Fp16.tile();
    let mut rest = &mut packed[..];
    for (product, [depth, columns]) in recipe.products().enumerate() {
        let own = rest.split_off_mut(..FP16_BYTES * depth * columns).expect("the recipe has counted them");
        own.par_chunks_mut(FP16_BYTES * depth * tile.columns).enumerate().try_for_each(|(group, out)| {
            let mut row = vec![0.0; depth];
            let mut bytes = vec![0; FP16_BYTES * depth];
            (0..tile.columns).try_for_each(|column| {
                row.fill(0.0);
                fill(product, group * tile.columns + column, &mut row);
                simd::to_fp16(&row, 1.0, &mut bytes);
                tile.scatter(column, &bytes, out);
                let fits = simd::peak(&row) <= f16::MAX.to_f32();
                fits.then_some(()).ok_or_else(|| {
                    Error::Invalid(format!(
                        "row {} of a block's weights does not fit fp16",
                        group * tile.columns + column
                    ))
                })
            })
        })?;
    }
    Ok(packed)
}

/// Reads a row of weights times a factor, or leaves the zeros of one that is padding.
pub(super) fn read_scaled(weights: Matrix, index: usize, factor: f32, row: &mut [f32]) {
    if index < weights.rows {
        weights.read(index, row);
        row.iter_mut().for_each(|weight| *weight *= factor);
    }
}

impl Device {
    /// Builds a `Block`, a sequence of tasks for one submit, that computes `f(scale × (A × Bᵀ) + bias)` in fp16. B is
    /// `weights`, each of whose rows has a scale and a bias, and `f` is the activation.
    ///
    /// The sums must stay within ±65504, unless the activation is a `Table`.
    pub fn linear(
        &self,
        weights: Matrix,
        scales: Option<&[f32]>,
        bias: Option<&[f32]>,
        activation: Activation,
    ) -> Result<Block> {
        // No bias in the output stage is established for floats, so the bias is the weight of one more input, which is
        // always 1.
        let columns = weights.rows;
        let depth = weights.depth + usize::from(bias.is_some());
        check_widths(&[depth, columns])?;
        check_channels("scales", scales.map(<[_]>::len), columns)?;
        check_channels("biases", bias.map(<[_]>::len), columns)?;

        // SiLU and GELU are the product times a table of it, in two more tasks. The table is the sigmoid, or the normal
        // distribution's Φ, which is flat beyond ±6. Any other table follows in the product's own task.
        let (table, is_gate) = match activation {
            Activation::None => (None, false),
            Activation::Silu => (Some(sigmoid()), true),
            Activation::Gelu => {
                (Some(Table::direct(-6.0..=6.0, UNIT_FRACTION_BITS, |x| 0.5 + 0.5 * libm::erf(x / 2f64.sqrt()))), true)
            }
            Activation::Table(table) => (Some(table), false),
        };
        // The recipe has one input, which is value 0.
        let mut recipe = Recipe::new(Precision::Fp16, 1, depth);
        let stage = table.as_ref().map_or(OutputStage::PLAIN, Table::stage);
        let product = recipe.product(0, columns, if is_gate { OutputStage::PLAIN } else { stage });
        let result = if is_gate { recipe.gated(product, stage) } else { product };

        // The scales go into the weights.
        let packed = pack(&recipe, |_, column, row| {
            read_scaled(weights, column, scales.and_then(|scales| scales.get(column).copied()).unwrap_or(1.0), row);
            bias.and_then(|bias| bias.get(column)).inspect(|&&bias| row[weights.depth] = bias);
        })?;

        // The host sets the input of the bias, and undoes the table's scaling. The rows themselves are not scaled, so their
        // factor is 1.
        let [scale, shift] = table.as_ref().map_or([1.0, 0.0], |table| table.restore);
        let given = weights.depth;
        let prepare = move |rows: &mut [Vec<f32>]| {
            rows[0][given..depth].fill(1.0);
            Some(1.0)
        };
        let host_steps = HostSteps::new(1, given, prepare, vec![(result, columns, [scale, shift])]);
        Block::new(self, recipe, table, &packed, host_steps)
    }

    /// Builds a `Block`, a sequence of tasks for one submit, that divides each row by its norm and multiplies it by
    /// `weight`. The sum of squares is a product, and its inverse root comes from a look-up table.
    pub fn norm(&self, norm: Norm, weight: &[f32]) -> Result<Block> {
        let columns = weight.len();
        let (count, epsilon) = match norm {
            Norm::Rms(epsilon) => (columns as f32, epsilon),
            Norm::L2(epsilon) => (1.0, epsilon),
        };
        check_widths(&[columns, columns + 1])?;
        if !(0.0..=1e6).contains(&epsilon) {
            return Err(Error::Invalid(format!("a norm's ε is {epsilon}")));
        }
        // ε goes in as the square of one more element. The host puts a row's largest element from 1/2 to 1, so the mean
        // square over `n` is from 1/(4 n) to 1. The table of 1/√x reaches down only to 1/16, and gives 4 below that. So it
        // takes a look-up for each factor of 16, or four bits, in 4 n.
        let n = (columns + 1).next_power_of_two();
        let table = Table::direct(0.0625..=1.0625, RSQRT_FRACTION_BITS, |x| x.sqrt().recip());
        // The recipe has one input, which is value 0. Each round multiplies the mean by the square of the last look-up,
        // which brings it nearer to 1, and `inverse` is the product of all the look-ups.
        let mut recipe = Recipe::new(Precision::Fp16, 1, columns + 1);
        let squares = recipe.combine(0, Operation::Multiply, 0);
        let mut mean = recipe.product(squares, 1, OutputStage::PLAIN);
        let mut last = recipe.apply(mean, table.stage());
        let mut inverse = last;
        for _ in 1..(4 * n).ilog2().div_ceil(4) {
            let half_way = recipe.combine(mean, Operation::Multiply, last);
            mean = recipe.combine(half_way, Operation::Multiply, last);
            last = recipe.apply(mean, table.stage());
            inverse = recipe.combine(inverse, Operation::Multiply, last);
        }

        // A product with the weights spreads the row's one inverse over its columns.
        let factors = recipe.product(inverse, columns + 1, OutputStage::PLAIN);
        let result = recipe.combine(0, Operation::Multiply, factors);

        // The first product's weights take the mean. The second's are scaled to about 1, which the host undoes.
        // `peak` takes whole groups of 32, so zeros are appended.
        let size = floor_power(simd::peak(&[weight, &[0.0; TILE_DEPTH][columns % TILE_DEPTH..]].concat()));
        let packed = pack(&recipe, |product, column, row| match product {
            0 => row.fill(if column == 0 { (n as f32).recip() } else { 0.0 }),
            _ => row[0] = weight.get(column).map_or(0.0, |weight| weight / size),
        })?;

        // A norm does not depend on its row's scale, so the host can put the largest element from 1/2 to 1. That leaves
        // nothing to undo, so the factor for its results is 1.
        let prepare = move |rows: &mut [Vec<f32>]| {
            rows[0][columns] = (count * epsilon).sqrt();
            let factor = 0.5 / floor_power(simd::peak(&rows[0]));
            rows[0].iter_mut().for_each(|value| *value *= factor);
            Some(1.0)
        };
        // The NPU's mean was over `n`, and the norm's is over `count`. The host's scale corrects that, and its shift is 0.
        let results = vec![(result, columns, [size * (count / n as f32).sqrt(), 0.0])];
        Block::new(self, recipe, Some(table), &packed, HostSteps::new(1, columns, prepare, results))
    }

    /// Builds a `Block`, a sequence of tasks for one submit, that is softmax but for its division. Each row of `columns`
    /// gives `exp(x − max x)`, and then one more column with their sum.
    pub fn exp_and_sum(&self, columns: usize) -> Result<Block> {
        check_widths(&[columns])?;
        let table = Table::new(LEAST_EXPONENT..=0.0, f64::exp)?;
        let mut recipe = Recipe::new(Precision::Fp16, 1, columns);
        // Value 0 is the input. The sum is a product with one column of ones.
        let exponentials = recipe.apply(0, table.stage());
        let sum = recipe.product(exponentials, 1, OutputStage::PLAIN);
        let packed = pack(&recipe, |_, column, row| row[..columns].fill(if column == 0 { 1.0 } else { 0.0 }))?;
        let prepare = move |rows: &mut [Vec<f32>]| {
            // The host subtracts the maximum, and keeps the row within the table's range. Its results need no factor.
            let most = rows[0][..columns].iter().copied().fold(f32::MIN, f32::max);
            rows[0][..columns].iter_mut().for_each(|value| *value = (*value - most).clamp(LEAST_EXPONENT, 0.0));
            Some(1.0)
        };
        let [scale, shift] = table.restore;
        // The host undoes the table's scaling. The sum has the table's shift once for each column.
        let results = vec![(exponentials, columns, [scale, shift]), (sum, 1, [scale, shift * columns as f32])];
        Block::new(self, recipe, Some(table), &packed, HostSteps::new(1, columns, prepare, results))
    }

    /// An operation on two matrices with rows of `columns`, in fp16. The results must stay within ±65504.
    ///
    /// The CPU does this faster than a submit does; it pays only within a longer block.
    pub fn elementwise(&self, operation: Operation, columns: usize) -> Result<Block> {
        check_widths(&[columns])?;
        let mut recipe = Recipe::new(Precision::Fp16, 2, columns);
        // Values 0 and 1 are the two inputs. The host scales neither them nor the result.
        let results = vec![(recipe.combine(0, operation, 1), columns, [1.0, 0.0])];
        Block::new(self, recipe, None, &[], HostSteps::new(2, columns, |_| Some(1.0), results))
    }

    /// Builds a `Block` that computes `(A × Bᵀ + bias) × scale` from int8 to saturated int8, for [`Block::run_int8`]. B is
    /// `weights`, each of whose rows has a bias and a scale. A scale keeps 14 bits relative to the largest.
    pub fn requantised(&self, weights: Matrix, bias: &[i32], scales: &[f32]) -> Result<Block> {
        let Matrix { rows: columns, depth, elements: Elements::Integers(all) } = weights else {
            return Err(Error::Invalid("a requantised product needs int8 weights".into()));
        };
        check_widths(&[depth, columns])?;
        check_channels("biases", Some(bias.len()), columns)?;
        check_channels("scales", Some(scales.len()), columns)?;
        let largest = scales.iter().map(|scale| scale.abs()).max_by(f32::total_cmp).unwrap_or(0.0);
        // These limits are a choice. They keep `first_shift` above 0, and `last_shift` below the 48 that the output stage
        // refuses.
        if !(1e-9..=128.0).contains(&largest) {
            return Err(Error::Invalid(format!("the largest scale is {largest}; it must be from 1e-9 to 128")));
        }
        // The output stage scales twice, so a channel's scale is `multiplier / 2^first_shift × gain / 2^last_shift`. The
        // gain is the largest scale in 14 bits, and each multiplier is that channel's share of it in as many. The first
        // scaling rounds to whole numbers, so its result is left at least 16 times as large as the final one.
        let shift = MULTIPLIER_BITS - 1 - largest.log2().floor() as i32;
        let first_shift = MULTIPLIER_BITS - (largest * 16.0).log2().ceil().max(0.0) as i32;
        let last_shift = shift + MULTIPLIER_BITS - first_shift;
        let gain = (largest * 2f32.powi(shift)).round();
        // The address is filled in when the product is cut into tasks.
        let stage = OutputStage {
            affine: Some(Affine::PerChannel { address: 0, shift: first_shift as u8 }),
            scale: (gain as i16, last_shift as u8),
            ..OutputStage::PLAIN
        };
        // The recipe has one input, which is value 0. The host scales neither that nor the result.
        let mut recipe = Recipe::new(Precision::Int8, 1, depth);
        let results = vec![(recipe.product(0, columns, stage), columns, [1.0, 0.0])];

        // Pack the weights, and after them each channel's bias and multiplier. The two widths are the padded depth and
        // columns.
        let mut packed = vec![0; recipe.widths[0] * recipe.widths[1]];
        let mut row = vec![0; recipe.widths[0]];
        for (column, weights) in all.chunks(depth).enumerate() {
            row[..depth].copy_from_slice(bytemuck::cast_slice(weights));
            Precision::Int8.tile().scatter(column, &row, &mut packed);
        }
        let multiplier = |scale: f32| (scale * 2f32.powi(shift + MULTIPLIER_BITS) / gain).round() as i16;
        let channels =
            bias.iter().zip(scales).map(|(&bias, &scale)| (bias, multiplier(scale))).chain(std::iter::repeat((0, 0)));
        packed.extend(Affine::pack(&Vec::from_iter(channels.take(recipe.widths[1]))));
        Block::new(self, recipe, None, &packed, HostSteps::new(1, depth, |_| Some(1.0), results))
    }
}
