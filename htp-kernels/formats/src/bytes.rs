//! How a format's codes fill signed bytes, on their way to integer HMX.

use crate::Format;

/// A code less `centre`, times `gain`, is a signed byte. A weight is then `scale / gain × byte + offset`, where the offset is
/// `min + scale × (centre − ZERO)`.
///
/// To round a column's weights to multiples of a step, the byte is multiplied by `scale / (gain × step)` with 15 fraction bits.
/// That is below 1 if the step is at least a 127th of `reach × |scale| + |offset|` in every block.
#[derive(Clone, Copy)]
pub struct ByteRange {
    /// The code that becomes zero.
    pub centre: u8,
    /// As large as the bytes allow, since the product's rounding counts in their units.
    pub gain: u8,
    /// In 256ths, where a whole gain would leave much of the range unused. The bytes then have a fraction too.
    pub fraction: u8,
}

impl ByteRange {
    /// Works out how a format's codes, or the `VALUES` that they stand for, become signed bytes for HMX. A byte is the code
    /// less the `centre`, times the `gain`, which is the largest that fits. `ZERO` is the code of a weight of zero, and
    /// formats with minimums, `MINS`, have none. `LARGEST_CODE` is counted from `ZERO`, so without minimums it is the
    /// farthest that a code lies from the centre. `fraction` adds 256ths to the gain, and only formats with `VALUES` use it.
    pub const fn of<F: Format>() -> Self {
        if let Some(values) = F::VALUES {
            return Self::of_values(F::ZERO, largest_magnitude(values));
        }
        /// From this `ZERO` on, there is one code more below it than above, as in a signed byte.
        const LEAST_LOPSIDED_ZERO: u8 = 4;
        let centre = if F::MINS { F::LARGEST_CODE.div_ceil(2) } else { F::ZERO };
        let is_lopsided = F::MINS || F::ZERO >= LEAST_LOPSIDED_ZERO;
        // Lopsided codes take their lowest to −128. Others reach at least as far up as down, and must stay within 127.
        let gain = if is_lopsided { i8::MIN.unsigned_abs() / centre } else { i8::MAX as u8 / F::LARGEST_CODE };
        Self { centre, gain, fraction: 0 }
    }

    /// That of a format whose fields stand for values up to `largest`.
    const fn of_values(centre: u8, largest: u8) -> Self {
        /// A whole gain will do if it takes the largest value this far.
        const LEAST_FILLED: u8 = 112;
        // 127 over the largest value, with eight bits below the point.
        let [gain, fraction] = (((i8::MAX as u16) << 8) / largest as u16).to_be_bytes();
        Self { centre, gain, fraction: if gain * largest < LEAST_FILLED { fraction } else { 0 } }
    }

    /// The gain with its fraction.
    pub const fn full_gain(self) -> f32 {
        self.gain as f32 + self.fraction as f32 / 256.0
    }

    /// The distance from the centre, in codes, that a byte can stand for.
    pub const fn reach(self) -> f32 {
        128.0 / self.full_gain()
    }
}

/// The greatest absolute value. It is a plain loop because iterators are not `const`.
const fn largest_magnitude(values: [i8; 16]) -> u8 {
    let mut largest = 0;
    let mut index = 0;
    while index < values.len() {
        if values[index].unsigned_abs() > largest {
            largest = values[index].unsigned_abs();
        }
        index += 1;
    }
    largest
}
