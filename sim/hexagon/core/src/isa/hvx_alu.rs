//! HVX integer arithmetic, comparisons, shifts and predicates.

use super::lanes::*;

super::table! { vector, c;
    "V=vsplat(R)" => |r: Rw| each(|_| r);
    "V.h=vsplat(R)" => |r: Rw| each(|_| r as u16);
    "V.b=vsplat(R)" => |r: Rw| each(|_| r as u8);
    "R=vextract(V,R)" => |u: Uw, r: Rw| u[r as usize / 4 % 32];

    "V.b=vadd(V.b,V.b)" => |u: B, v: B| each(|i| u[i].wrapping_add(v[i]));
    "V.h=vadd(V.h,V.h)" => |u: H, v: H| each(|i| u[i].wrapping_add(v[i]));
    "V.w=vadd(V.w,V.w)" => |u: W, v: W| each(|i| u[i].wrapping_add(v[i]));
    "V.b=vsub(V.b,V.b)" => |u: B, v: B| each(|i| u[i].wrapping_sub(v[i]));
    "V.h=vsub(V.h,V.h)" => |u: H, v: H| each(|i| u[i].wrapping_sub(v[i]));
    "V.w=vsub(V.w,V.w)" => |u: W, v: W| each(|i| u[i].wrapping_sub(v[i]));
    "V.b=vadd(V.b,V.b):sat" => |u: B, v: B| each(|i| u[i].saturating_add(v[i]));
    "V.h=vadd(V.h,V.h):sat" => |u: H, v: H| each(|i| u[i].saturating_add(v[i]));
    "V.w=vadd(V.w,V.w):sat" => |u: W, v: W| each(|i| u[i].saturating_add(v[i]));
    "V.ub=vadd(V.ub,V.ub):sat" => |u: Ub, v: Ub| each(|i| u[i].saturating_add(v[i]));
    "V.uh=vadd(V.uh,V.uh):sat" => |u: Uh, v: Uh| each(|i| u[i].saturating_add(v[i]));
    "V.uw=vadd(V.uw,V.uw):sat" => |u: Uw, v: Uw| each(|i| u[i].saturating_add(v[i]));
    "V.b=vsub(V.b,V.b):sat" => |u: B, v: B| each(|i| u[i].saturating_sub(v[i]));
    "V.h=vsub(V.h,V.h):sat" => |u: H, v: H| each(|i| u[i].saturating_sub(v[i]));
    "V.w=vsub(V.w,V.w):sat" => |u: W, v: W| each(|i| u[i].saturating_sub(v[i]));
    "V.ub=vsub(V.ub,V.ub):sat" => |u: Ub, v: Ub| each(|i| u[i].saturating_sub(v[i]));
    "V.uh=vsub(V.uh,V.uh):sat" => |u: Uh, v: Uh| each(|i| u[i].saturating_sub(v[i]));
    "V.uw=vsub(V.uw,V.uw):sat" => |u: Uw, v: Uw| each(|i| u[i].saturating_sub(v[i]));
    "V.ub=vadd(V.ub,V.b):sat" => |u: Ub, v: B| each(|i| sat_ub(int(u[i]) + int(v[i])));
    "V.ub=vsub(V.ub,V.b):sat" => |u: Ub, v: B| each(|i| sat_ub(int(u[i]) - int(v[i])));
    "VV.h=vadd(V.ub,V.ub)" => |u: Ub, v: Ub| widen(|k| (at(u, k) + at(v, k)) as i16);
    "VV.h=vsub(V.ub,V.ub)" => |u: Ub, v: Ub| widen(|k| (at(u, k) - at(v, k)) as i16);
    "VV.w=vadd(V.h,V.h)" => |u: H, v: H| widen(|k| at(u, k) + at(v, k));
    "VV.w=vsub(V.h,V.h)" => |u: H, v: H| widen(|k| at(u, k) - at(v, k));
    "VV.w=vadd(V.uh,V.uh)" => |u: Uh, v: Uh| widen(|k| at(u, k) + at(v, k));
    "VV.w=vsub(V.uh,V.uh)" => |u: Uh, v: Uh| widen(|k| at(u, k) - at(v, k));
    "V.w=vadd(V.w,V.w,Q):carry" => |u: Uw, v: Uw, q: Uw| with_carry(|i| long(u[i]) + long(v[i]) + long(q[i] & 1));
    "V.w=vsub(V.w,V.w,Q):carry" => |u: Uw, v: Uw, q: Uw| with_carry(|i| long(u[i]) + long(!v[i]) + long(q[i] & 1));
    "V.w,Q=vadd(V.w,V.w):carry" => |u: Uw, v: Uw| with_carry(|i| long(u[i]) + long(v[i]));
    "V.w,Q=vsub(V.w,V.w):carry" => |u: Uw, v: Uw| with_carry(|i| long(u[i]) + long(!v[i]) + 1);
    "V.w=vadd(V.w,V.w,Q):carry:sat" => |u: W, v: W, q: W| each(|i| sat_w(long(u[i]) + long(v[i]) + long(q[i] & 1)));

    "V.b=vavg(V.b,V.b):*" => |u: B, v: B| each(|i| ((int(u[i]) + int(v[i]) + c.rounding(1) as i32) >> 1) as i8);
    "V.ub=vavg(V.ub,V.ub):*" => |u: Ub, v: Ub| each(|i| ((int(u[i]) + int(v[i]) + c.rounding(1) as i32) >> 1) as u8);
    "V.h=vavg(V.h,V.h):*" => |u: H, v: H| each(|i| ((int(u[i]) + int(v[i]) + c.rounding(1) as i32) >> 1) as i16);
    "V.uh=vavg(V.uh,V.uh):*" => |u: Uh, v: Uh| each(|i| ((int(u[i]) + int(v[i]) + c.rounding(1) as i32) >> 1) as u16);
    "V.w=vavg(V.w,V.w):*" => |u: W, v: W| each(|i| ((long(u[i]) + long(v[i]) + c.rounding(1)) >> 1) as i32);
    "V.uw=vavg(V.uw,V.uw):*" => |u: Uw, v: Uw| each(|i| ((long(u[i]) + long(v[i]) + c.rounding(1)) >> 1) as u32);
    "V.b=vnavg(V.b,V.b)" => |u: B, v: B| each(|i| ((int(u[i]) - int(v[i])) >> 1) as i8);
    "V.b=vnavg(V.ub,V.ub)" => |u: Ub, v: Ub| each(|i| ((int(u[i]) - int(v[i])) >> 1) as i8);
    "V.h=vnavg(V.h,V.h)" => |u: H, v: H| each(|i| ((int(u[i]) - int(v[i])) >> 1) as i16);
    "V.w=vnavg(V.w,V.w)" => |u: W, v: W| each(|i| ((long(u[i]) - long(v[i])) >> 1) as i32);
    "V.b=vabs(V.b)" => |u: B| each(|i| u[i].wrapping_abs());
    "V.h=vabs(V.h)" => |u: H| each(|i| u[i].wrapping_abs());
    "V.w=vabs(V.w)" => |u: W| each(|i| u[i].wrapping_abs());
    "V.b=vabs(V.b):sat" => |u: B| each(|i| u[i].saturating_abs());
    "V.h=vabs(V.h):sat" => |u: H| each(|i| u[i].saturating_abs());
    "V.w=vabs(V.w):sat" => |u: W| each(|i| u[i].saturating_abs());
    "V.ub=vabsdiff(V.ub,V.ub)" => |u: Ub, v: Ub| each(|i| u[i].abs_diff(v[i]));
    "V.uh=vabsdiff(V.uh,V.uh)" => |u: Uh, v: Uh| each(|i| u[i].abs_diff(v[i]));
    "V.uh=vabsdiff(V.h,V.h)" => |u: H, v: H| each(|i| u[i].abs_diff(v[i]));
    "V.uw=vabsdiff(V.w,V.w)" => |u: W, v: W| each(|i| u[i].abs_diff(v[i]));
    "V.b=vmax(V.b,V.b)" => |u: B, v: B| each(|i| u[i].max(v[i]));
    "V.ub=vmax(V.ub,V.ub)" => |u: Ub, v: Ub| each(|i| u[i].max(v[i]));
    "V.h=vmax(V.h,V.h)" => |u: H, v: H| each(|i| u[i].max(v[i]));
    "V.uh=vmax(V.uh,V.uh)" => |u: Uh, v: Uh| each(|i| u[i].max(v[i]));
    "V.w=vmax(V.w,V.w)" => |u: W, v: W| each(|i| u[i].max(v[i]));
    "V.b=vmin(V.b,V.b)" => |u: B, v: B| each(|i| u[i].min(v[i]));
    "V.ub=vmin(V.ub,V.ub)" => |u: Ub, v: Ub| each(|i| u[i].min(v[i]));
    "V.h=vmin(V.h,V.h)" => |u: H, v: H| each(|i| u[i].min(v[i]));
    "V.uh=vmin(V.uh,V.uh)" => |u: Uh, v: Uh| each(|i| u[i].min(v[i]));
    "V.w=vmin(V.w,V.w)" => |u: W, v: W| each(|i| u[i].min(v[i]));

    "V.h=vasl(V.h,R)" => |u: H, r: Rw| each(|i| u[i].wrapping_shl(r));
    "V.w=vasl(V.w,R)" => |u: W, r: Rw| each(|i| u[i].wrapping_shl(r));
    "V.h=vasr(V.h,R)" => |u: H, r: Rw| each(|i| u[i].wrapping_shr(r));
    "V.w=vasr(V.w,R)" => |u: W, r: Rw| each(|i| u[i].wrapping_shr(r));
    "V.ub=vlsr(V.ub,R)" => |u: Ub, r: Rw| each(|i| u[i].wrapping_shr(r));
    "V.uh=vlsr(V.uh,R)" => |u: Uh, r: Rw| each(|i| u[i].wrapping_shr(r));
    "V.uw=vlsr(V.uw,R)" => |u: Uw, r: Rw| each(|i| u[i].wrapping_shr(r));
    "V.h=vasl(V.h,V.h)" => |u: H, v: H| each(|i| shift(int(u[i]), count(int(v[i]), 5)) as i16);
    "V.h=vasr(V.h,V.h)" => |u: H, v: H| each(|i| shift(int(u[i]), -count(int(v[i]), 5)) as i16);
    "V.h=vlsr(V.h,V.h)" => |u: Uh, v: H| each(|i| shift(int(u[i]), -count(int(v[i]), 5)) as i16);
    "V.w=vasl(V.w,V.w)" => |u: W, v: W| each(|i| shift(u[i], count(v[i], 6)));
    "V.w=vasr(V.w,V.w)" => |u: W, v: W| each(|i| shift(u[i], -count(v[i], 6)));
    "V.w=vlsr(V.w,V.w)" => |u: Uw, v: W| each(|i| shift_right_logical(u[i], count(v[i], 6)));
    "V.uw=vrotr(V.uw,V.uw)" => |u: Uw, v: Uw| each(|i| u[i].rotate_right(v[i]));
    "VV.w=vasrinto(V.w,V.w)" =>
        |x: Pair<Uw>, u: W, v: W| both(|half, i| (shift_into(x[0][i], u[i], v[i]) >> (32 * half)) as u32);
    "V.uh=vcl0(V.uh)" => |u: Uh| each(|i| u[i].leading_zeros() as u16);
    "V.uw=vcl0(V.uw)" => |u: Uw| each(|i| u[i].leading_zeros());
    "V.h=vpopcount(V.h)" => |u: Uh| each(|i| u[i].count_ones() as u16);
    "V.h=vnormamt(V.h)" => |u: H| each(|i| (u[i] ^ u[i] >> 15).leading_zeros() as u16 - 1);
    "V.w=vnormamt(V.w)" => |u: W| each(|i| (u[i] ^ u[i] >> 31).leading_zeros() - 1);
    "V.h=vadd(vclb(V.h),V.h)" => |u: H, v: Uh| each(|i| v[i].wrapping_add((u[i] ^ u[i] >> 15).leading_zeros() as u16));
    "V.w=vadd(vclb(V.w),V.w)" => |u: W, v: Uw| each(|i| v[i].wrapping_add((u[i] ^ u[i] >> 31).leading_zeros()));

    "V.h=vasr(V.w,V.w,R)" => |u: W, v: W, r: Rw| narrow(u, v, |x| (x >> (r & 15)) as i16);
    "V.h=vasr(V.w,V.w,R):*" => |u: W, v: W, r: Rw| narrow(u, v, |x| sat_h(c.reduce(x, r & 15)));
    "V.uh=vasr(V.w,V.w,R):*" => |u: W, v: W, r: Rw| narrow(u, v, |x| sat_uh(c.reduce(x, r & 15)));
    "V.uh=vasr(V.uw,V.uw,R):*" => |u: Uw, v: Uw, r: Rw| narrow(u, v, |x| sat_uh(c.reduce(capped(x), r & 15)));
    "V.b=vasr(V.h,V.h,R):*" => |u: H, v: H, r: Rw| narrow(u, v, |x| sat_b(c.reduce(int(x), r & 7)));
    "V.ub=vasr(V.h,V.h,R):*" => |u: H, v: H, r: Rw| narrow(u, v, |x| sat_ub(c.reduce(int(x), r & 7)));
    "V.ub=vasr(V.uh,V.uh,R):*" => |u: Uh, v: Uh, r: Rw| narrow(u, v, |x| sat_ub(c.reduce(int(x), r & 7)));
    "V.uh=vasr(VV.w,V.uh):*" => |u: Pair<W>, v: Uh| each(|k| sat_uh(c.reduce(u[k % 2][k / 2], u32::from(v[k] & 15))));
    "V.ub=vasr(VV.uh,V.ub):*" =>
        |u: Pair<Uh>, v: Ub| each(|k| sat_ub(c.reduce(int(u[k % 2][k / 2]), u32::from(v[k] & 7))));
    "V.h=vround(V.w,V.w):sat" => |u: W, v: W| narrow(u, v, |x| sat_h(((x >> 15) + 1) >> 1));
    "V.uh=vround(V.w,V.w):sat" => |u: W, v: W| narrow(u, v, |x| sat_uh(((x >> 15) + 1) >> 1));
    "V.uh=vround(V.uw,V.uw):sat" => |u: Uw, v: Uw| narrow(u, v, |x| sat_uh(((x >> 15) as i32 + 1) >> 1));
    "V.b=vround(V.h,V.h):sat" => |u: H, v: H| narrow(u, v, |x| sat_b((int(x) + 128) >> 8));
    "V.ub=vround(V.h,V.h):sat" => |u: H, v: H| narrow(u, v, |x| sat_ub((int(x) + 128) >> 8));
    "V.ub=vround(V.uh,V.uh):sat" => |u: Uh, v: Uh| narrow(u, v, |x| sat_ub((int(x) + 128) >> 8));
    "V.h=vsat(V.w,V.w)" => |u: W, v: W| narrow(u, v, sat_h);
    "V.uh=vsat(V.uw,V.uw)" => |u: Uw, v: Uw| narrow(u, v, |x| sat_uh(capped(x)));
    "V.ub=vsat(V.h,V.h)" => |u: H, v: H| narrow(u, v, |x| sat_ub(int(x)));
    "V.w=vsatdw(V.w,V.w)" => |u: W, v: Uw| each(|i| sat_w(long(u[i]) << 32 | long(v[i])));
    "V.b=vpack(V.h,V.h):sat" => |u: H, v: H| concatenate(u, v, |x| sat_b(int(x)));
    "V.ub=vpack(V.h,V.h):sat" => |u: H, v: H| concatenate(u, v, |x| sat_ub(int(x)));
    "V.h=vpack(V.w,V.w):sat" => |u: W, v: W| concatenate(u, v, sat_h);
    "V.uh=vpack(V.w,V.w):sat" => |u: W, v: W| concatenate(u, v, sat_uh);
    "VV.h=vsxt(V.b)" => |u: H| [each(|i| u[i] << 8 >> 8), each(|i| u[i] >> 8)];
    "VV.w=vsxt(V.h)" => |u: W| [each(|i| u[i] << 16 >> 16), each(|i| u[i] >> 16)];
    "VV.uh=vzxt(V.ub)" => |u: Uh| [each(|i| u[i] & 0xFF), each(|i| u[i] >> 8)];
    "VV.uw=vzxt(V.uh)" => |u: Uw| [each(|i| u[i] & 0xFFFF), each(|i| u[i] >> 16)];
    "VV.h=vunpack(V.b)" => |u: B| both(|half, i| i16::from(u[64 * half + i]));
    "VV.w=vunpack(V.h)" => |u: H| both(|half, i| i32::from(u[32 * half + i]));
    "VV.uh=vunpack(V.ub)" => |u: Ub| both(|half, i| u16::from(u[64 * half + i]));
    "VV.uw=vunpack(V.uh)" => |u: Uh| both(|half, i| u32::from(u[32 * half + i]));
    "VV.h=vunpacko(V.b)" => |u: Ub| both(|half, i| u16::from(u[64 * half + i]) << 8);
    "VV.w=vunpacko(V.h)" => |u: Uh| both(|half, i| u32::from(u[32 * half + i]) << 16);

    "Q=vcmp.eq(V.b,V.b)" => |u: B, v: B| each(|i| -i8::from(u[i] == v[i]));
    "Q=vcmp.eq(V.h,V.h)" => |u: H, v: H| each(|i| -i16::from(u[i] == v[i]));
    "Q=vcmp.eq(V.w,V.w)" => |u: W, v: W| each(|i| -i32::from(u[i] == v[i]));
    "Q=vcmp.gt(V.b,V.b)" => |u: B, v: B| each(|i| -i8::from(u[i] > v[i]));
    "Q=vcmp.gt(V.h,V.h)" => |u: H, v: H| each(|i| -i16::from(u[i] > v[i]));
    "Q=vcmp.gt(V.w,V.w)" => |u: W, v: W| each(|i| -i32::from(u[i] > v[i]));
    "Q=vcmp.gt(V.ub,V.ub)" => |u: Ub, v: Ub| each(|i| -i8::from(u[i] > v[i]));
    "Q=vcmp.gt(V.uh,V.uh)" => |u: Uh, v: Uh| each(|i| -i16::from(u[i] > v[i]));
    "Q=vcmp.gt(V.uw,V.uw)" => |u: Uw, v: Uw| each(|i| -i32::from(u[i] > v[i]));
    "Q=and(Q,!Q)" => |s: V, t: V| each(|i| s[i] & !t[i]);
    "Q=or(Q,!Q)" => |s: V, t: V| each(|i| s[i] | !t[i]);
    "Q=vand(V,R)" => |u: Uw, r: Rw| { let bits = each(|i| u[i] & r); each(|i| -i8::from(bits.0[i] != 0)) };
    "V=vand(Q,R)" => |q: Uw, r: Rw| each(|i| q[i] & r);
    "V=vand(!Q,R)" => |q: Uw, r: Rw| each(|i| !q[i] & r);
    "Q=vsetq(R)" => |r: Rw| each(|i| -i8::from((i as u8) < r as u8 % 128));
    "Q=vsetq2(R)" => |r: Rw| each(|i| -i8::from(i as u8 <= r.wrapping_sub(1) as u8 % 128));
    "Q.b=vshuffe(Q.h,Q.h)" => |s: Uh, t: Uh| narrow(s, t, |x| x as u8);
    "Q.h=vshuffe(Q.w,Q.w)" => |s: Uw, t: Uw| narrow(s, t, |x| x as u16);
    "V.b=prefixsum(Q)" => |q: Q| Vector(running_count(q));
    "V.h=prefixsum(Q)" => |q: Q| { let counts = running_count(q); each(|i| u16::from(counts[2 * i + 1])) };
    "V.w=prefixsum(Q)" => |q: Q| { let counts = running_count(q); each(|i| u32::from(counts[4 * i + 3])) };
}

impl super::Context {
    /// Shifts right, rounding if the instruction says so.
    #[inline(always)]
    fn reduce(&self, x: i32, n: u32) -> i32 {
        // To round is to add the last bit that was shifted out. For a shift of 0 that is the new zero of `x << 1`.
        (x >> n) + (x << 1 >> n & self.rounding(1) as i32)
    }
}

/// An unsigned word as a signed one that saturates to the same halfword after any shift below 16.
#[inline(always)]
fn capped(x: u32) -> i32 {
    x.min(i32::MAX as u32) as i32
}

/// The low words of 33-bit sums, and their carries as a predicate.
#[inline(always)]
fn with_carry(sum: impl Fn(usize) -> i64) -> (Vector, Vector) {
    (each(|i| sum(i) as u32), each(|i| -(sum(i) >> 32) as i32))
}

/// The low `bits` of a lane as a signed shift count.
#[inline(always)]
fn count(lane: i32, bits: u32) -> i32 {
    lane << (32 - bits) >> (32 - bits)
}

/// Shifts left by up to 32; a negative count shifts right.
#[inline(always)]
fn shift(x: i32, n: i32) -> i32 {
    if n < 0 { x >> (-n).min(31) } else { x.unbounded_shl(n as u32) }
}

#[inline(always)]
fn shift_right_logical(x: u32, n: i32) -> u32 {
    if n < 0 { x.unbounded_shl(-n as u32) } else { x.unbounded_shr(n as u32) }
}

/// `word` in the high half of a doubleword whose low half is ones, shifted right; `old` shows through those ones.
fn shift_into(old: u32, word: i32, amount: i32) -> i64 {
    let shifted = |x: i64| super::scalar::shift(x, (-count(amount, 7)).into());
    shifted(long(word) << 32) | shifted(0xFFFF_FFFF) & (long(old) << 32 | long(old))
}

/// How many bytes of a predicate are set, up to and including each.
fn running_count(q: &Q) -> Ub {
    let mut total = 0;
    q.map(|byte| {
        total += byte & 1;
        total
    })
}
