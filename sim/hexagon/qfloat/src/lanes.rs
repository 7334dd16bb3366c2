//! Taking lanes out of a register, and putting them in.
//!
//! Every closure passed to these functions must be `#[inline(always)]`, to be compiled for the right processor.

use crate::format::{Format, Lane};
use crate::simd::{WORDS, Words};
use crate::{Qfloat, Source, Vector};

/// As many lanes of a register as `W` holds, from its 32-bit word `first` on, with their hidden bits. If the format has 16
/// bits, `half` is 0 for the even lanes or 1 for the odd. Each is then sign-extended, and has two of its word's four hidden
/// bits.
#[inline(always)]
pub(crate) fn read<W: Words>(source: Source<'_>, format: Format, first: usize, half: u32) -> Lane<W> {
    let bits = W::load(source.data, first);
    let hidden = W::load_hidden(source.hidden, first);
    if format.width == 32 {
        Lane { bits, hidden }
    } else {
        Lane { bits: bits << (16 - 16 * half) >> 16, hidden: hidden >> (2 * half) & 3 }
    }
}

/// Builds a register with its hidden bits. `lanes(first, half)` gives as many lanes as `W` holds, from word `first` on. If
/// the format has 16 bits, `half` is 0 for the even lanes and 1 for the odd.
#[inline(always)]
pub(crate) fn build_qfloat<W: Words>(format: Format, mut lanes: impl FnMut(usize, u32) -> Lane<W>) -> Qfloat {
    let mut data = [0; 128];
    // A word for each lane, until they are narrowed to bytes.
    let mut hidden = [0; 128];
    for group in 0..WORDS / W::LANES {
        let first = group * W::LANES;
        let mut whole = lanes(first, 0);
        if format.width == 16 {
            let odd = lanes(first, 1);
            whole = Lane { bits: whole.bits & 0xFFFF | odd.bits << 16, hidden: whole.hidden | odd.hidden << 2 };
        }
        whole.bits.store(&mut data, first);
        whole.hidden.store(&mut hidden, first);
    }
    Qfloat { data, hidden: W::narrow(&hidden) }
}

/// Builds a register without hidden bits. `lanes(first, half)` gives as many lanes as `W` holds, from word `first` on. If
/// the format has 16 bits, `half` is 0 for the even lanes and 1 for the odd.
#[inline(always)]
pub(crate) fn build<W: Words>(format: Format, lanes: impl Fn(usize, u32) -> W) -> Vector {
    build_qfloat(
        format,
        #[inline(always)]
        |first, half| Lane { bits: lanes(first, half), hidden: W::from(0) },
    )
    .data
}
