//! The hot lane loops that the compiler does not vectorise well by itself.

use super::lanes::{Ub, Uw, Vector};
use bytemuck::cast;
use std::arch::x86_64::*;

/// An HVX vector as four of AVX2.
type Quarters = [__m256i; 4];

/// The even and the odd bytes, each extended to a halfword.
#[inline]
#[target_feature(enable = "avx2")]
fn split<const SIGNED: bool>(bytes: __m256i) -> [__m256i; 2] {
    if SIGNED {
        [_mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(bytes)), _mm256_srai_epi16::<8>(bytes)]
    } else {
        [_mm256_and_si256(bytes, _mm256_set1_epi16(0xFF)), _mm256_srli_epi16::<8>(bytes)]
    }
}

/// Adds to each word of `x` the dot product of that word's four bytes in `u` and `v`, in AVX2. One multiply-add of
/// halfwords sums the even bytes' products in each word, and another the odd.
#[inline]
#[target_feature(enable = "avx2")]
pub fn dot4<const U_SIGNED: bool, const V_SIGNED: bool>(x: &Uw, u: &Uw, v: &Uw) -> Vector {
    let mut x: Quarters = cast(*x);
    let u: Quarters = cast(*u);
    let v: Quarters = cast(*v);
    for i in 0..4 {
        let u = split::<U_SIGNED>(u[i]);
        let v = split::<V_SIGNED>(v[i]);
        x[i] = _mm256_add_epi32(x[i], _mm256_add_epi32(_mm256_madd_epi16(u[0], v[0]), _mm256_madd_epi16(u[1], v[1])));
    }
    cast(x)
}

/// Each index's entry of `table`, or 0 for an index beyond it, in AVX2. A shuffle has a table of only 16 bytes, so each
/// half of the table gets a shuffle, which gives 0 for the other half's indices.
#[inline]
#[target_feature(enable = "avx2")]
pub fn look_up(indices: &Ub, table: &[u8; 32]) -> Vector {
    let [low, high]: [__m128i; 2] = cast(*table);
    let low = _mm256_broadcastsi128_si256(low);
    let high = _mm256_broadcastsi128_si256(high);
    // Adding this with saturation sets the top bit of any index above 15, for which a shuffle gives 0.
    let excess = _mm256_set1_epi8(0x70);
    let mut lanes: Quarters = cast(*indices);
    for lane in &mut lanes {
        let upper = _mm256_xor_si256(*lane, _mm256_set1_epi8(16));
        *lane = _mm256_or_si256(
            _mm256_shuffle_epi8(low, _mm256_adds_epu8(*lane, excess)),
            _mm256_shuffle_epi8(high, _mm256_adds_epu8(upper, excess)),
        );
    }
    cast(lanes)
}
