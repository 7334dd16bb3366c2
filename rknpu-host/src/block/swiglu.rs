//! The feed-forward block, and the check that fp16 and the table were fine enough for a row.
//!
//! fp16 rounds in proportion to a value only down to 2^-14, and the sigmoid's table is off by a fixed amount. Rows
//! whose gates are all far below 0, or whose values are tiny beside the bound that scales them, would drown in that.

use super::kinds::{check_widths, floor_power, length, pack, read_scaled, sigmoid};
use super::recipe::{Recipe, SwigluValues};
use super::{Block, HostSteps, Row};
use crate::{Device, Error, Matrix, Result};
use rayon::prelude::*;

/// What no sum may exceed. It is half of fp16's range, which leaves room for rounding.
const LIMIT: f32 = 32768.0;
/// Half the step between fp16's subnormals.
const LEAST_ROUNDING: f32 = 1.0 / (1 << 25) as f32;
/// The table's error where the sigmoid is small: half a count in an entry, and one in rounding down between entries.
const TABLE_ERROR: f32 = 1.5 / (1 << 15) as f32;
/// The most that those fixed errors may be of a row's values, in the root mean square: 4 of fp16's own roundings.
const TOLERANCE: f32 = 1.0 / (1 << 9) as f32;

/// Gives what `measure` makes of each row.
fn each_row(weights: Matrix, measure: impl Fn(&[f32]) -> f32 + Sync) -> Vec<f32> {
    let measure = |row: &mut Vec<f32>, index| {
        weights.read(index, row);
        measure(row)
    };
    (0..weights.rows).into_par_iter().map_init(|| vec![0.0; weights.depth], measure).collect()
}

/// The greatest value, with a floor that keeps a quotient by it finite.
fn largest(values: &[f32]) -> f32 {
    values.iter().copied().fold(1e-15, f32::max)
}

/// The magnitude of a finite fp16, in steps that vectorise.
fn magnitude(bits: u16) -> f32 {
    // Its bits go to their places in an fp32, whose exponent's bias is larger by 112.
    const REBIAS: f32 = (1u128 << 112) as f32;
    const WITHOUT_SIGN: u16 = 0x7fff;
    const EXTRA_MANTISSA_BITS: u32 = f32::MANTISSA_DIGITS - half::f16::MANTISSA_DIGITS;
    f32::from_bits(u32::from(bits & WITHOUT_SIGN) << EXTRA_MANTISSA_BITS) * REBIAS
}

/// Sums a term for each index, in lanes so that it vectorises. Rows are whole groups of 32.
fn sum(len: usize, term: impl Fn(usize) -> f32) -> f32 {
    const LANES: usize = 16;
    let add = |sums: [f32; LANES], group| std::array::from_fn(|lane| sums[lane] + term(LANES * group + lane));
    (0..len / LANES).fold([0.0; LANES], add).iter().sum()
}

/// Bounds a row's error from the values that the NPU has left of it.
struct ErrorBound {
    values: SwigluValues,
    /// The largest sum of magnitudes in a row of the gate's weights, and of up's.
    weight_sums: [f32; 2],
    /// For each middle channel, the length of the weights that read it, relative to the longest.
    reach: Vec<f32>,
    columns: usize,
}

impl ErrorBound {
    /// Whether a row that has been through SwiGLU is precise enough. The sigmoid's table and fp16's subnormals cause errors
    /// of a fixed size, which must be within `TOLERANCE` of the row's values. That is tested for the middle,
    /// `silu(gate) × up`, and for the result.
    ///
    /// `row` gives that row of any of the recipe's values, as the bits of fp16.
    fn accepts(&self, row: &Row) -> bool {
        // The bounds have failed if the weights are so extreme that no scale could be found for them.
        if row(self.values.result)[..self.columns].iter().any(|&bits| !half::f16::from_bits(bits).is_finite()) {
            return false;
        }
        // Value 0 is the gate's input. Value 1 is up's, a copy that is scaled to keep the later values within fp16. A row
        // of zeros is exact.
        let input_sums = [0, 1].map(row).map(|x| sum(x.len(), |at| magnitude(x[at])));
        if input_sums == [0.0; 2] {
            return true;
        }
        // `LEAST_ROUNDING` is half the step between subnormals. Each input and each weight may be off by that, and the 2
        // allows for the rounding of the sum. `weight_sums` has the largest sum of magnitudes in a row of the gate's
        // weights, and of up's.
        let [gate_error, up_error] = [0, 1].map(|at| LEAST_ROUNDING * (input_sums[at] + self.weight_sums[at] + 2.0));
        let SwigluValues { gate, up, middle, result } = self.values;
        let [gate, up, middle, result] = [gate, up, middle, result].map(row);
        let middle_error = |at: usize| {
            let gate = magnitude(gate[at]);
            let up = magnitude(up[at]);
            (gate * TABLE_ERROR + gate_error) * up + gate * up_error + LEAST_ROUNDING
        };
        // Each middle channel counts by the size of the weights that read it.
        let noise = sum(middle.len(), |at| (middle_error(at) * self.reach[at]).powi(2));
        let signal = sum(middle.len(), |at| (magnitude(middle[at]) * self.reach[at]).powi(2));

        // The same for the last product, whose weights' roundings are independent.
        let [middle_squares, result_squares] =
            [middle, result].map(|values| sum(values.len(), |at| magnitude(values[at]).powi(2)));
        let result_noise = self.columns as f32 * LEAST_ROUNDING.powi(2) * (middle_squares + 1.0);
        noise <= TOLERANCE.powi(2) * signal && result_noise <= TOLERANCE.powi(2) * result_squares
    }
}

/// The length of each column, relative to the longest, and then zeros up to `width`.
fn column_lengths(weights: Matrix, width: usize) -> Vec<f32> {
    let squares = crate::encode::channel_squares(weights, width);
    let most = squares.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
    squares.iter().map(|square| (square / most).sqrt() as f32).collect()
}

impl Device {
    /// Builds a `Block`, a sequence of tasks for one submit, that computes `(silu(A × gateᵀ) × (A × upᵀ)) × downᵀ` in fp16.
    ///
    /// Each row is scaled by a bound that keeps all but the gate's sums within fp16. When the block is run, a row for which
    /// those might overflow is [`Error::Range`]. So is one whose values are so small that its results might be off by more
    /// than 0.2%, as when all its gates are far below 0.
    pub fn swiglu(&self, gate: Matrix, up: Matrix, down: Matrix) -> Result<Block> {
        let depth = gate.depth;
        let hidden = gate.rows;
        let columns = down.rows;
        check_widths(&[depth, hidden, columns])?;
        if (up.depth, up.rows, down.depth) != (depth, hidden, hidden) {
            return Err(Error::Invalid("gate and up must have one shape, and as many rows as down has columns".into()));
        }
        // By the Cauchy–Schwarz inequality, these are the most that an input of length 1 can give in each channel: of gate,
        // of up, of the middle, which is `silu(gate) × up`, and of the result.
        let gates = each_row(gate, length);
        let ups = each_row(up, length);
        let middle: Vec<_> = gates.iter().zip(&ups).map(|(gate, up)| gate * up).collect();
        let last = each_row(down, |row| row.iter().zip(&middle).map(|(weight, bound)| weight.abs() * bound).sum());
        let [gate_bound, up_bound, middle_bound] = [&gates, &ups, &middle].map(|bounds| largest(bounds));
        let down_scale = floor_power(middle_bound / largest(&last));

        // Down's weights, which are those of product 2, are scaled by a power of two that brings the result's bound near
        // the middle's.
        let table = sigmoid();
        let (recipe, values) = Recipe::swiglu_with(table.stage(), depth, hidden, columns);
        let packed = pack(&recipe, |product, column, row| {
            read_scaled([gate, up, down][product], column, if product == 2 { down_scale } else { 1.0 }, row)
        })?;

        // The gate must see the row as it is. Up gets a copy that is scaled to bring the later bounds to `LIMIT`, half of
        // fp16's range. The caller gives only the first of those two inputs. `prepare` fills the second, and gives the
        // factor that undoes this scaling and down's.
        let prepare = move |rows: &mut [Vec<f32>]| {
            let [x, scaled] = rows else { unreachable!("the recipe has two inputs") };
            let length = length(x);
            // Up's sums grow with the row's length, and the middle with its square.
            let factor = floor_power(LIMIT / length / up_bound.max(length * middle_bound).max(1.0));
            scaled.iter_mut().zip(&*x).for_each(|(scaled, x)| *scaled = x * factor);
            Some((factor * down_scale).recip()).filter(|back| back.is_normal() && length * gate_bound <= LIMIT)
        };

        // Each row is checked afterwards for what fp16's smallest values and the table have cost it. `reach` weights each
        // middle channel's error by the length of down's weights that read it.
        let weight_sums =
            [gate, up].map(|weights| largest(&each_row(weights, |row| row.iter().map(|weight| weight.abs()).sum())));
        let error_bound =
            ErrorBound { values, weight_sums, reach: column_lengths(down, recipe.widths[values.middle]), columns };

        // The result has a fixed scale of 1 and a shift of 0, since each row's factor undoes all the scaling.
        let results = vec![(values.result, columns, [1.0, 0.0])];
        let host_steps = HostSteps::new(1, depth, prepare, results);
        let block = Block::new(self, recipe, Some(table), &packed, host_steps)?;
        Ok(Block { accepts: Some(Box::new(move |row| error_bound.accepts(row))), ..block })
    }
}
