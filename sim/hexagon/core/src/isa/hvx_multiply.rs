//! HVX integer multiplies and reductions. An accumulating form has a line only where it is hot or does not just add.

use super::Context;
use super::lanes::*;
use bytemuck::Pod;

super::table! { vector, c;
    "V.uw=vrmpy(V.ub,R.ub)" => |u: Uw, r: Rw| c.dot4::<false, false>(&[0; 32], u, &[r; 32]);
    "V.w=vrmpy(V.ub,R.b)" => |u: Uw, r: Rw| c.dot4::<false, true>(&[0; 32], u, &[r; 32]);
    "V.uw=vrmpy(V.ub,V.ub)" => |u: Uw, v: Uw| c.dot4::<false, false>(&[0; 32], u, v);
    "V.w=vrmpy(V.ub,V.b)" => |u: Uw, v: Uw| c.dot4::<false, true>(&[0; 32], u, v);
    "V.w=vrmpy(V.b,V.b)" => |u: Uw, v: Uw| c.dot4::<true, true>(&[0; 32], u, v);
    "V.uw+=vrmpy(V.ub,R.ub)" => |x: Uw, u: Uw, r: Rw| c.dot4::<false, false>(x, u, &[r; 32]);
    "V.w+=vrmpy(V.ub,R.b)" => |x: Uw, u: Uw, r: Rw| c.dot4::<false, true>(x, u, &[r; 32]);
    "V.uw+=vrmpy(V.ub,V.ub)" => |x: Uw, u: Uw, v: Uw| c.dot4::<false, false>(x, u, v);
    "V.w+=vrmpy(V.ub,V.b)" => |x: Uw, u: Uw, v: Uw| c.dot4::<false, true>(x, u, v);
    "V.w+=vrmpy(V.b,V.b)" => |x: Uw, u: Uw, v: Uw| c.dot4::<true, true>(x, u, v);
    "VV.uw=vrmpy(VV.ub,R.ub,R)" => |u: Pair<Ub>, r: Rub, n: Rw| slide4(u, r.map(int), n, |a, b| a * b);
    "VV.w=vrmpy(VV.ub,R.b,R)" => |u: Pair<Ub>, r: Rb, n: Rw| slide4(u, r.map(int), n, |a, b| a * b);
    "VV.uw=vrsad(VV.ub,R.ub,R)" => |u: Pair<Ub>, r: Rub, n: Rw| slide4(u, r.map(int), n, |a, b| (a - b).abs());
    "VV.w=v6mpy(VV.ub,VV.b,R):v" => |u: Pair<Ub>, v: Pair<W>, phase: Rw| filter6(u, v, phase, &VERTICAL);
    "VV.w=v6mpy(VV.ub,VV.b,R):h" => |u: Pair<Ub>, v: Pair<W>, phase: Rw| filter6(u, v, phase, &HORIZONTAL);

    "V.h=vdmpy(V.ub,R.b)" => |u: Ub, r: Rb| { let r = repeat(r); each(|i| pair_product(u, &r, i) as i16) };
    "V.w=vdmpy(V.h,R.b)" => |u: H, r: Rb| { let r = repeat(r); each(|i| pair_product(u, &r, i)) };
    "VV.h=vdmpy(VV.ub,R.b)" =>
        |u: Pair<Ub>, r: Rb| { let r = repeat(r); both(|half, i| taps(u, &r, half, i, 0) as i16) };
    "VV.w=vdmpy(VV.h,R.b)" => |u: Pair<H>, r: Rb| { let r = repeat(r); both(|half, i| taps(u, &r, half, i, 0)) };
    "VV.h=vtmpy(VV.b,R.b)" => |u: Pair<B>, r: Rb| { let r = repeat(r); both(|half, i| taps(u, &r, half, i, 1) as i16) };
    "VV.h=vtmpy(VV.ub,R.b)" =>
        |u: Pair<Ub>, r: Rb| { let r = repeat(r); both(|half, i| taps(u, &r, half, i, 1) as i16) };
    "VV.w=vtmpy(VV.h,R.b)" => |u: Pair<H>, r: Rb| { let r = repeat(r); both(|half, i| taps(u, &r, half, i, 1)) };
    "V.w=vdmpy(V.h,V.h):sat" =>
        |u: H, v: H| each(|i| dot2(0, [at(u, 2 * i), at(u, 2 * i + 1)], [at(v, 2 * i), at(v, 2 * i + 1)]));
    "V.w=vdmpy(V.h,R.h):sat" => |u: H, r: Rh| each(|i| dot2(0, [at(u, 2 * i), at(u, 2 * i + 1)], r));
    "V.w=vdmpy(V.h,R.uh):sat" => |u: H, r: Ruh| each(|i| dot2(0, [at(u, 2 * i), at(u, 2 * i + 1)], r));
    "V.w=vdmpy(VV.h,R.h):sat" => |u: Pair<H>, r: Rh| each(|i| dot2(0, [at(u[0], 2 * i + 1), at(u[1], 2 * i)], r));
    "V.w=vdmpy(VV.h,R.uh,R):sat" => |u: Pair<H>, r: Ruh| each(|i| dot2(0, [at(u[0], 2 * i + 1), at(u[1], 2 * i)], r));
    "V.w+=vdmpy(V.h,V.h):sat" =>
        |x: W, u: H, v: H| each(|i| dot2(x[i], [at(u, 2 * i), at(u, 2 * i + 1)], [at(v, 2 * i), at(v, 2 * i + 1)]));
    "V.w+=vdmpy(V.h,R.h):sat" => |x: W, u: H, r: Rh| each(|i| dot2(x[i], [at(u, 2 * i), at(u, 2 * i + 1)], r));
    "V.w+=vdmpy(V.h,R.uh):sat" => |x: W, u: H, r: Ruh| each(|i| dot2(x[i], [at(u, 2 * i), at(u, 2 * i + 1)], r));
    "V.w+=vdmpy(VV.h,R.h):sat" =>
        |x: W, u: Pair<H>, r: Rh| each(|i| dot2(x[i], [at(u[0], 2 * i + 1), at(u[1], 2 * i)], r));
    "V.w+=vdmpy(VV.h,R.uh,R):sat" =>
        |x: W, u: Pair<H>, r: Ruh, _one: Rw| each(|i| dot2(x[i], [at(u[0], 2 * i + 1), at(u[1], 2 * i)], r));
    "VV.uw=vdsad(VV.uh,R.uh)" => |u: Pair<Uh>, r: Ruh| both(|half, i|
        int(u[0][2 * i + half].abs_diff(r[0])) + int(u[half][2 * i + 1 - half].abs_diff(r[1])));

    "VV.h=vmpa(VV.ub,R.b)" => |u: Pair<Ub>, r: Rb| both(|half, i| across(u, r, half, i) as i16);
    "VV.h=vmpa(VV.ub,R.ub)" => |u: Pair<Ub>, r: Rub| both(|half, i| across(u, r, half, i) as i16);
    "VV.w=vmpa(VV.h,R.b)" => |u: Pair<H>, r: Rb| both(|half, i| across(u, r, half, i));
    "VV.w=vmpa(VV.uh,R.b)" => |u: Pair<Uh>, r: Rb| both(|half, i| across(u, r, half, i));
    "VV.h=vmpa(VV.ub,VV.b)" =>
        |u: Pair<Ub>, v: Pair<B>| widen(|k| (mul(at(u[0], k), at(v[0], k)) + mul(at(u[1], k), at(v[1], k))) as i16);
    "VV.h=vmpa(VV.ub,VV.ub)" =>
        |u: Pair<Ub>, v: Pair<Ub>| widen(|k| (mul(at(u[0], k), at(v[0], k)) + mul(at(u[1], k), at(v[1], k))) as i16);

    "VV.h=vmpy(V.b,V.b)" => |u: B, v: B| widen(|k| mul(at(u, k), at(v, k)) as i16);
    "VV.h=vmpy(V.ub,V.b)" => |u: Ub, v: B| widen(|k| mul(at(u, k), at(v, k)) as i16);
    "VV.uh=vmpy(V.ub,V.ub)" => |u: Ub, v: Ub| widen(|k| mul(at(u, k), at(v, k)) as u16);
    "VV.h=vmpy(V.ub,R.b)" => |u: Ub, r: Rb| { let r = repeat(r); widen(|k| mul(at(u, k), at(&r, k)) as i16) };
    "VV.uh=vmpy(V.ub,R.ub)" => |u: Ub, r: Rub| { let r = repeat(r); widen(|k| mul(at(u, k), at(&r, k)) as u16) };
    "VV.w=vmpy(V.h,V.h)" => |u: H, v: H| widen(|k| mul(at(u, k), at(v, k)));
    "VV.w=vmpy(V.h,V.uh)" => |u: H, v: Uh| widen(|k| mul(at(u, k), at(v, k)));
    "VV.uw=vmpy(V.uh,V.uh)" => |u: Uh, v: Uh| widen(|k| mul(at(u, k), at(v, k)));
    "VV.w=vmpy(V.h,R.h)" => |u: H, r: Rh| both(|half, i| mul(at(u, 2 * i + half), r[half]));
    "VV.uw=vmpy(V.uh,R.uh)" => |u: Uh, r: Ruh| both(|half, i| mul(at(u, 2 * i + half), r[half]));
    "VV.w+=vmpy(V.h,R.h):sat" =>
        |x: Pair<W>, u: H, r: Rh| both(|half, i| x[half][i].saturating_add(mul(at(u, 2 * i + half), r[half])));
    "V.h=vmpy(V.h,V.h):*" => |u: H, v: H| each(|i| sat_h((mul(u[i], v[i]) + c.rounding(15) as i32) >> 15));
    "V.h=vmpy(V.h,R.h):*" => |u: H, r: Rh| each(|i| sat_h((mul(u[i], r[i % 2]) + c.rounding(15) as i32) >> 15));
    "V.uh=vmpy(V.uh,V.uh):>>16" => |u: Uh, v: Uh| each(|i| (mul(u[i], v[i]) >> 16) as u16);
    "V.uw=vmpye(V.uh,R.uh)" => |u: Uw, r: Ruh| each(|i| mul(u[i] as u16, r[0]));

    "V.h=vmpyi(V.h,V.h)" => |u: H, v: H| each(|i| u[i].wrapping_mul(v[i]));
    "V.h=vmpyi(V.h,R.b)" => |u: H, r: Rb| { let r = repeat(r); each(|i| mul(u[i], r[i]) as i16) };
    "V.w=vmpyi(V.w,R.b)" => |u: W, r: Rb| { let r = repeat(r); each(|i| mul(u[i], r[i])) };
    "V.w=vmpyi(V.w,R.ub)" => |u: W, r: Rub| { let r = repeat(r); each(|i| mul(u[i], r[i])) };
    "V.w=vmpyi(V.w,R.h)" => |u: W, r: Rh| each(|i| mul(u[i], r[i % 2]));
    "V.w=vmpyie(V.w,V.h)" => |u: W, v: W| each(|i| mul(u[i], v[i] as i16));
    "V.w=vmpyie(V.w,V.uh)" => |u: W, v: W| each(|i| mul(u[i], v[i] as u16));
    "V.w=vmpyio(V.w,V.h)" => |u: W, v: W| each(|i| mul(u[i], v[i] >> 16));
    "V.w=vmpyieo(V.h,V.h)" => |u: W, v: W| each(|i| mul(u[i], v[i] >> 16) << 16);
    "V.w=vmpye(V.w,V.uh)" => |u: W, v: W| each(|i| ((long(u[i]) * long(v[i] as u16)) >> 16) as i32);
    "V.w=vmpyo(V.w,V.h):*" => |u: W, v: W| each(|i| sat_w((long(u[i]) * long(v[i] >> 16) + c.rounding(15)) >> 15));
    "V.w+=vmpyo(V.w,V.h):*" =>
        |x: W, u: W, v: W| each(|i| sat_w((long(x[i]) + long(u[i]) * long(v[i] >> 16) + c.rounding(15)) >> 15));
    "VV=vmpye(V.w,V.uh)" => |u: W, v: W| both(|half, i| ((long(u[i]) * long(v[i] as u16)) << 16 >> (32 * half)) as i32);
    "VV+=vmpyo(V.w,V.h)" => |x: Pair<W>, u: W, v: W| both(|half, i|
        (((long(u[i]) * long(v[i] >> 16) + long(x[1][i])) << 16 | long(x[0][i] as u32 >> 16)) >> (32 * half)) as i32);

    // Piecewise polynomials: the top two bits of a lane choose the coefficient.
    "V.h=vlut4(V.uh,RR.h)" => |u: Uh, r: Rr<[i16; 4]>| each(|i| r[usize::from(u[i] >> 14)]);
    "V.h=vmpa(V.h,V.h,RR.h):sat" => |x: H, u: H, r: Rr<[i16; 4]>|
        each(|i| polynomial(2 * long(x[i]) * long(u[i]), long(r[usize::from(u[i] as u16 >> 14)])));
    "V.h=vmpa(V.h,V.uh,RR.uh):sat" =>
        |x: H, u: Uh, r: Rr<[u16; 4]>| each(|i| polynomial(long(x[i]) * long(u[i]), long(r[usize::from(u[i] >> 14)])));
    "V.h=vmps(V.h,V.uh,RR.uh):sat" =>
        |x: H, u: Uh, r: Rr<[u16; 4]>| each(|i| polynomial(long(x[i]) * long(u[i]), -long(r[usize::from(u[i] >> 14)])));
}

impl Context {
    /// Adds to each word of `x` the dot product of the four bytes of that word in `u` and `v`, signed or not.
    #[inline(always)]
    fn dot4<const U_SIGNED: bool, const V_SIGNED: bool>(&self, x: &Uw, u: &Uw, v: &Uw) -> Vector {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            // SAFETY: only the AVX2 build of an entry sets the flag.
            return unsafe { super::avx2::dot4::<U_SIGNED, V_SIGNED>(x, u, v) };
        }
        let byte = |word: u32, k: u32, signed| if signed { int((word >> k) as i8) } else { int((word >> k) as u8) };
        each(|i| {
            (0..4).fold(x[i], |x, k| x.wrapping_add_signed(byte(u[i], 8 * k, U_SIGNED) * byte(v[i], 8 * k, V_SIGNED)))
        })
    }
}

/// The low 32 bits of a product.
#[inline(always)]
fn mul(a: impl Into<i32>, b: impl Into<i32>) -> i32 {
    a.into().wrapping_mul(b.into())
}

/// A scalar's bytes across a whole vector.
#[inline(always)]
fn repeat<T: Pod>(bytes: [T; 4]) -> [T; 128] {
    bytemuck::cast([bytemuck::cast::<_, u32>(bytes); 32])
}

/// The dot product of lanes `2i` and `2i + 1`.
#[inline(always)]
fn pair_product<T: Pod + Into<i32>, const N: usize>(u: &[T; N], r: &B, i: usize) -> i32 {
    at(u, 2 * i) * at(r, 2 * i) + at(u, 2 * i + 1) * at(r, 2 * i + 1)
}

/// `x` plus a dot product of two, saturated.
#[inline(always)]
fn dot2<T: Copy + Into<i32>>(x: i32, a: [i32; 2], b: [T; 2]) -> i32 {
    sat_w(long(x) + long(mul(a[0], b[0])) + long(mul(a[1], b[1])))
}

/// A filter along lanes `2i` and `2i + 1` of the low register and then of the high one, starting `half` along.
/// Two taps come from `r`, and the third is `last`.
#[inline(always)]
fn taps<T: Pod + Into<i32>, const N: usize>(u: [&[T; N]; 2], r: &B, half: usize, i: usize, last: i32) -> i32 {
    let tap = |k: usize| at(u[(half + k) / 2], 2 * i + (half + k) % 2);
    tap(0) * at(r, 2 * i) + tap(1) * at(r, 2 * i + 1) + tap(2) * last
}

/// Lane `i` of register `half` of the result of `vmpa`. It takes the same narrow lane from both registers of `u`, and sums
/// them with two weights from `r`. The low result has the even lanes and the first two weights, and the high one the
/// others.
#[inline(always)]
fn across<T: Pod + Into<i32>, S: Copy + Into<i32>, const N: usize>(
    u: [&[T; N]; 2],
    r: [S; 4],
    half: usize,
    i: usize,
) -> i32 {
    mul(at(u[0], 2 * i + half), r[2 * half]) + mul(at(u[1], 2 * i + half), r[2 * half + 1])
}

/// A four-byte window over word `i` of the low register and then of the high one, starting at byte `first` for the
/// low result and two further on for the high.
#[inline(always)]
fn slide4(u: [&Ub; 2], r: [i32; 4], first: u32, term: impl Fn(i32, i32) -> i32) -> [Vector; 2] {
    both(|half, i| {
        let start = first as usize % 2 + 2 * half;
        (0..4).map(|k| term(int(u[(start + k) / 4][4 * i + (start + k) % 4]), r[k])).sum::<i32>()
    })
}

/// By bit 1 of the phase: two neighbouring runs of three bytes, among the eight of word `i` in both registers.
type Runs = [[[usize; 3]; 2]; 2];
const VERTICAL: Runs = [[[1, 4, 5], [3, 6, 7]], [[0, 1, 4], [2, 3, 6]]];
const HORIZONTAL: Runs = [[[6, 4, 2], [7, 5, 3]], [[4, 2, 0], [5, 3, 1]]];

/// `v6mpy`: a small filter over the eight bytes that word `i` has in the pair `u`. Each register of `v` has a row of three
/// 10-bit coefficients in each word. Bit 1 of `phase` chooses two runs of three bytes from `runs`, which numbers them 0
/// to 7. Row `row` meets run `half + row − 1`, or the next if bit 0 of `phase` is set, and adds nothing if there is no such
/// run.
fn filter6(u: [&Ub; 2], v: [&W; 2], phase: u32, runs: &Runs) -> [Vector; 2] {
    // Coefficient `k` has byte `k` of the word as its low bits, and two signed bits of the top byte above them.
    let coefficient = |word: i32, k: usize| word << (6 - 2 * k) >> 30 << 8 | word >> (8 * k) & 0xFF;
    both(|half, i| {
        let row = |row: usize| {
            let run = runs[phase as usize / 2].get((phase as usize % 2 + half + row).checked_sub(1)?)?;
            Some((0..3).map(|k| mul(u[run[k] / 4][4 * i + run[k] % 4], coefficient(v[row][i], k))).sum::<i32>())
        };
        (0..2).filter_map(row).sum::<i32>()
    })
}

/// One step of Horner's rule in 16-bit fixed point.
#[inline(always)]
fn polynomial(product: i64, coefficient: i64) -> i16 {
    sat_h(((product + (coefficient << 15)) >> 16) as i32)
}
