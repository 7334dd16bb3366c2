//! The sizes and the bit tricks of floats, which several passes share.

pub const FP16_BYTES: usize = 2;
pub const FP32_BYTES: usize = 4;
/// The bits of an fp32 below its exponent.
pub const MANTISSA_BITS: u32 = f32::MANTISSA_DIGITS - 1;
pub const EXPONENT_BIAS: f32 = 127.0;

/// 1.5 × 2^23. Floats from 2^23 to 2^24 are one apart, so adding this rounds a value of up to ±2^22 to the nearest integer, and
/// leaves that in the low bits of the sum.
pub const ROUNDER: f32 = (3 << (MANTISSA_BITS - 1)) as f32;

/// The greatest power of two that does not exceed a normal, positive value: that value without its mantissa.
#[inline]
pub fn power_of_two_within(value: f32) -> f32 {
    f32::from_bits(value.to_bits() >> MANTISSA_BITS << MANTISSA_BITS)
}
