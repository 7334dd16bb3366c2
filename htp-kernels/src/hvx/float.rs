//! Floating point.
//!
//! HVX arithmetic gives *qfloat*, which must be converted back. From v79 a qfloat has hidden bits that a copy, shuffle or
//! spill loses, so [`Q`] offers only arithmetic and conversion, and should be short-lived. The compiler does not
//! know of those bits; the simulator checks the built library for their loss. The IEEE instructions are never used, as
//! some chips lack them and silently give zeros.

use super::{V, Vector, intrinsics, v};
use core::arch::hexagon::v128::*;
use core::ops::{Add, Mul, Sub};
use half::{bf16, f16};

/// 32 lanes of qf32: the result of arithmetic, before it is converted.
#[derive(Clone, Copy)]
pub struct Q(HvxVector);

impl Q {
    intrinsics! {
        pub fn get(self) -> V<f32> = v(q6_vsf_equals_vqf32(self.0));
        /// Narrows into the even and the odd halfwords.
        pub fn narrow(even: Self, odd: Self) -> V<f16> = v(q6_vhf_equals_wqf32(q6_w_vcombine_vv(odd.0, even.0)));
    }
}

impl Add for Q {
    type Output = Q;
    intrinsics! { fn add(self, other: Q) -> Q = Q(q6_vqf32_vadd_vqf32vqf32(self.0, other.0)); }
}

impl Mul for Q {
    type Output = Q;
    intrinsics! { fn mul(self, other: Q) -> Q = Q(q6_vqf32_vmpy_vqf32vqf32(self.0, other.0)); }
}

impl Add<V<f32>> for Q {
    type Output = Q;
    intrinsics! { fn add(self, other: V<f32>) -> Q = Q(q6_vqf32_vadd_vqf32vsf(self.0, other.0)); }
}

impl Add for V<f32> {
    type Output = Q;
    intrinsics! { fn add(self, other: Self) -> Q = Q(q6_vqf32_vadd_vsfvsf(self.0, other.0)); }
}

impl Sub for V<f32> {
    type Output = Q;
    intrinsics! { fn sub(self, other: Self) -> Q = Q(q6_vqf32_vsub_vsfvsf(self.0, other.0)); }
}

impl Mul for V<f32> {
    type Output = Q;
    intrinsics! { fn mul(self, other: Self) -> Q = Q(q6_vqf32_vmpy_vsfvsf(self.0, other.0)); }
}

impl V<f32> {
    intrinsics! {
        pub fn splat(value: f32) -> Self = v(q6_v_vsplat_r(value.to_bits() as i32));
    }

    /// The bits of the absolute value. They order as the values do, with NaN above infinity.
    #[inline(always)]
    pub fn magnitude(self) -> V<i32> {
        self.cast() & V::<i32>::splat(i32::MAX)
    }

    /// The sum of all lanes, in every lane.
    #[inline(always)]
    pub fn spread_sum(self) -> Self {
        [4, 8, 16, 32, 64].into_iter().fold(self, |sum, step| (sum + sum.rotate(step)).get())
    }

    /// The reciprocal of values in 1 ≤ x < 2, by Newton's method from the best straight line.
    #[inline(always)]
    pub fn reciprocal_of_significand(self) -> Self {
        let negated = self | Self::splat(-0.0);
        // The line is `24/17 − 8x/17`, which is within 1/17. Each step, `guess × (2 − x × guess)`, squares that error.
        let guess = (negated * Self::splat(8.0 / 17.0) + Self::splat(24.0 / 17.0)).get();
        (0..3).fold(guess, |guess, _| (guess * (negated * guess + Self::splat(2.0)).get()).get())
    }
}

impl V<f16> {
    intrinsics! {
        /// The products of the even lanes, and of the odd ones.
        pub fn widening_mul(self, other: Self) -> [Q; 2] =
            Self::halves(q6_wqf32_vmpy_vhfvhf(self.0, other.0)).map(|half| Q(half.0));
        /// The product, rounded once. Going through qf16 would lose bits, most of all for small values.
        pub fn product(self, other: Self) -> Self = v(q6_vhf_equals_wqf32(q6_wqf32_vmpy_vhfvhf(self.0, other.0)));
    }

    /// Widens the even lanes and the odd ones to qfloats. Before v79 they may be a unit off in the last place.
    #[inline(always)]
    pub fn to_q(self) -> [Q; 2] {
        self.widening_mul(V::<i16>::splat(f16::ONE.to_bits() as i16).cast())
    }

    /// Widens the even lanes and the odd ones to fp32. Before v79 they may be a unit off in the last place.
    #[inline(always)]
    pub fn widen(self) -> [V<f32>; 2] {
        self.to_q().map(Q::get)
    }
}

impl V<bf16> {
    /// Widens the even lanes and the odd ones to fp32, exactly.
    #[inline(always)]
    pub fn widen(self) -> [V<f32>; 2] {
        self.cast::<i16>().to_high_halves().map(V::cast)
    }
}

/// The bits of the absolute values of fp16 or bf16. They order as the values do, with NaN above infinity.
#[inline(always)]
pub fn half_magnitudes(halves: Vector) -> V<i16> {
    halves.cast() & V::<i16>::splat(i16::MAX)
}

/// The bits of the greatest magnitude among some fp16 or bf16. They must be a multiple of 4 vectors.
#[inline(never)]
pub fn largest_halfword(halves: &[Vector]) -> u16 {
    let of_four = |[a, b, c, d]: [V<i16>; 4]| a.max(b).max(c.max(d));
    let fours = halves.as_chunks::<4>().0.iter();
    fours.fold(V::<i16>::zero(), |most, four| most.max(of_four(four.map(half_magnitudes)))).greatest()
}
