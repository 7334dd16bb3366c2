mod agreement;
mod ieee;
mod published;

use crate::definition::Lane;
use crate::format::Format;
use crate::lanes::build_qfloat;
use crate::simd::One;
use crate::{Flavour, Qfloat, Source};

pub(crate) type Instruction<R> = fn(Flavour, Source<'_>, Source<'_>) -> R;

/// Turns a [`Source`] into what an instruction takes for an operand of the given format.
macro_rules! pass {
    (SF, $source:ident) => {
        $source.data
    };
    (HF, $source:ident) => {
        $source.data
    };
    ($qfloat:ident, $source:ident) => {
        $source
    };
}
pub(crate) use pass;

const FLAVOURS: [Flavour; 2] = [Flavour::Legacy, Flavour::Extended];

fn lane(format: Format, bits: u32, hidden: u32) -> Lane {
    Lane { bits: One(bits as i32) << (32 - format.width) >> (32 - format.width), hidden: One(hidden as i32) }
}

fn splat(format: Format, lane: Lane) -> Qfloat {
    build_qfloat(format, |_, _| lane)
}

/// SplitMix64.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u32 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        ((mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB) >> 32) as u32
    }

    /// A field of `width` bits, with a liking for the ends of its range and for runs of equal bits.
    fn field(&mut self, width: u32) -> u32 {
        let (bits, shift, small) = (self.next(), self.next() % width, self.next() % 3);
        let value = match self.next() % 8 {
            0 => small,
            1 => (1 << shift) + small - 1,
            2 => bits << shift,
            3 => (bits & ((1 << width) - 1)) >> shift,
            4 => (1 << (width - 1)) + small,
            _ => bits,
        };
        (if self.next() & 1 == 0 { value } else { !value }) & ((1 << width) - 1)
    }

    /// Any lane. If `ordinary`, its exponent is near 0, so that sums overlap and nothing overflows.
    fn lane(&mut self, format: Format, ordinary: bool) -> Lane {
        let mut hidden = self.next() % if format.width == 32 { 16 } else { 4 };
        let mut exponent = self.field(format.exponent_bits());
        if ordinary {
            let spread = format.width / 3;
            exponent = format.bias() as u32 - spread + self.next() % (2 * spread);
            hidden |= if format.width == 32 { 2 } else { 0 };
        }
        let bits = if format.ieee {
            self.next() & (1 << (format.width - 1)) | exponent << format.fraction | self.field(format.fraction)
        } else {
            self.field(format.fraction + 1) << format.exponent_bits() | exponent
        };
        lane(format, bits, hidden)
    }

    fn register(&mut self, format: Format, ordinary: bool) -> Qfloat {
        build_qfloat(format, |_, _| self.lane(format, ordinary))
    }
}
