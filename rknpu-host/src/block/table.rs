//! Functions as the NPU's look-up tables.
//!
//! Boards give a spike wherever a result is exactly 0. So a function's whole range is put on
//! the table for positive indices, with entries from 1 up, and the host restores its sign and size.

use crate::regcmd::{Lookup, OutputStage, TABLE_ENTRIES, TABLE_REACH, TABLE_STEP, Tables};
use crate::{Error, Result};
use half::f16;
use std::ops::RangeInclusive;

/// The greatest entry, and the fraction bits that make it just under 1.
const FULL_SCALE: f64 = i16::MAX as f64;
const FRACTION_BITS: u8 = 15;

/// A function, sampled at 513 even steps and interpolated between them. It is constant from half a step beyond its range.
#[derive(Clone, Debug)]
pub struct Table {
    pub(super) entries: Box<Tables>,
    lookup: Lookup,
    /// What the host multiplies the NPU's result by, and then adds.
    pub(super) restore: [f32; 2],
}

impl Table {
    /// Makes a look-up table of `function` over `range`, where it must be finite. Its values are mapped onto the entries
    /// from 1 up, since boards give a spike for a result of 0, and the host maps the results back. So they have the
    /// precision of fp16 relative to the function's spread.
    pub fn new(range: RangeInclusive<f32>, function: impl Fn(f64) -> f64) -> Result<Self> {
        let (lookup, samples) = sample(&range, function)?;
        let (least, most) = samples.iter().fold((f64::MAX, f64::MIN), |(least, most), &y| (least.min(y), most.max(y)));
        let step = ((most - least) / (FULL_SCALE - 1.0)).max(f64::MIN_POSITIVE);
        // An entry is `1 + (y − least) / step`, and the NPU gives that over 2^15. `restore` is the scale and the shift that
        // make y of it again.
        let restore = [f64::from(1 << FRACTION_BITS) * step, least - step].map(|value| value as f32);
        Ok(Self { restore, ..Self::of(lookup, FRACTION_BITS, samples.map(|y| 1.0 + (y - least) / step)) })
    }

    /// `exp(x)` from −16 to 2.
    pub fn exp() -> Self {
        Self::new(-16.0..=2.0, f64::exp).expect("it is finite there")
    }

    /// `1 / √x` from 0.5 to 32.
    pub fn rsqrt() -> Self {
        Self::new(0.5..=32.0, |x| x.sqrt().recip()).expect("it is finite there")
    }

    /// A positive function whose results are right as they leave the NPU, with so many fraction bits.
    pub(super) fn direct(range: RangeInclusive<f32>, fraction_bits: u8, function: impl Fn(f64) -> f64) -> Self {
        let (lookup, samples) = sample(&range, function).expect("it is finite there");
        Self::of(lookup, fraction_bits, samples.map(|y| y * f64::from(1 << fraction_bits)))
    }

    /// A table whose entries are `counts`, in units of 2 to the minus `fraction_bits`. None is below 1, as a result of 0
    /// spikes. The table for negative indices repeats the first, so the function is constant below its range.
    fn of(lookup: Lookup, fraction_bits: u8, counts: [f64; TABLE_ENTRIES]) -> Self {
        let entries = counts.map(|count| count.round().clamp(1.0, FULL_SCALE) as i16);
        let lookup = Lookup { fraction_bits: Some(fraction_bits), ..lookup };
        Self { entries: Box::new([[entries[0]; TABLE_ENTRIES], entries]), lookup, restore: [1.0, 0.0] }
    }

    pub(super) fn stage(&self) -> OutputStage {
        OutputStage { lookup: Some(self.lookup), ..OutputStage::PLAIN }
    }

    /// `N` inputs that are spread over the table's range, each with the result that the NPU must give for it. They test
    /// whether a core has this table.
    pub(super) fn probes<const N: usize>(&self) -> [(f16, f32); N] {
        let multiplier = f16::from_bits(self.lookup.multiplier).to_f32();
        let bias = f32::from_bits(self.lookup.bias);
        std::array::from_fn(|probe| {
            // The NPU looks up the index `x × multiplier + bias`, and has an entry every `TABLE_STEP` indices. Solve that
            // for x. Rounding x to fp16 moves it, so its place is found again, and the result is interpolated in
            // `entries[1]`, the table for positive indices. `count` is what one unit of an entry comes out as.
            let x = f16::from_f32(((probe * TABLE_REACH / N + TABLE_STEP) as f32 - bias) / multiplier);
            let place = ((x.to_f32() * multiplier + bias) / TABLE_STEP as f32).clamp(0.0, (TABLE_ENTRIES - 1) as f32);
            let [left, right] = [place.floor(), place.ceil()].map(|entry| f32::from(self.entries[1][entry as usize]));
            (x, (left + (right - left) * place.fract()) * self.count())
        })
    }

    /// One count of an entry, as the NPU gives it out.
    pub(super) fn count(&self) -> f32 {
        0.5f32.powi(self.lookup.fraction_bits.unwrap_or(0).into())
    }
}

/// The least width of a table's range, which keeps the look-up's multiplier within fp16.
const LEAST_WIDTH: f64 = 0.5;
/// The largest magnitude in a table's range, a round number within fp16.
const LARGEST_INPUT: f64 = 60_000.0;

/// Gives the look-up that maps a range onto the table's indices, as `x × multiplier + bias`, and the function's value at
/// each entry. There is an entry every `TABLE_STEP` indices, from 0 to `TABLE_REACH`.
///
/// The look-up has no slope beyond the ends. Fails for a range that is too narrow or too far out, and for a
/// function that is not finite there.
fn sample(range: &RangeInclusive<f32>, function: impl Fn(f64) -> f64) -> Result<(Lookup, [f64; TABLE_ENTRIES])> {
    let start = f64::from(*range.start());
    let end = f64::from(*range.end());
    if !(end - start >= LEAST_WIDTH && start.abs().max(end.abs()) <= LARGEST_INPUT) {
        return Err(Error::Invalid(format!(
            "a table's range is {range:?}; it must be at least {LEAST_WIDTH} wide, and within ±{LARGEST_INPUT}"
        )));
    }
    // The multiplier is fp16. It is rounded down, so that the table reaches the end of the range or a little further.
    let wanted = TABLE_REACH as f64 / (end - start);
    let nearest = f16::from_f64(wanted);
    let multiplier = f16::from_bits(nearest.to_bits() - u16::from(nearest.to_f64() > wanted));
    let bias = (-start * multiplier.to_f64()) as f32;

    // An entry's input is the look-up run backwards.
    let input =
        |entry: usize| (((entry * TABLE_STEP) as f64 - f64::from(bias)) / multiplier.to_f64()).clamp(start, end);
    let mut samples: [f64; TABLE_ENTRIES] = std::array::from_fn(|entry| function(input(entry)));
    if let Some(entry) = samples.iter().position(|y| !(*y as f32).is_finite()) {
        return Err(Error::Invalid(format!("a table's function is {} at {}", samples[entry], input(entry))));
    }
    // The last entry may lie up to half a step past the end of the range, where it was sampled. It is extrapolated, so that
    // interpolation gives the sampled value at that end.
    let [.., before, last] = &mut samples;
    let reached = (end - input(TABLE_ENTRIES - 2)) * multiplier.to_f64() / TABLE_STEP as f64;
    *last = *before + (*last - *before) / reached;
    // A slope is a scale and a shift. The fraction bits say where the point lies in an entry, and `Table::of` sets them.
    Ok((
        Lookup { multiplier: multiplier.to_bits(), bias: bias.to_bits(), slopes: [(0, 0); 2], fraction_bits: None },
        samples,
    ))
}
