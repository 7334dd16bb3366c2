//! Scalar arithmetic, logic, shifts, bit fields, comparisons and predicates.

use super::modifier::HIGH;
use super::scalar::*;

super::table! { scalar, c;
    "R=R" | "R=P" => |a: U| a as u32;
    "P=R" | "R=zxtb(R)" => |a: U| a & 0xFF;
    "R=zxth(R)" => |a: U| a & 0xFFFF;
    "R=sxtb(R)" => |a: S| signed(a, 8);
    "R=sxth(R)" => |a: S| signed(a, 16);
    "RR=sxtw(R)" => |a: S| a;
    "R.h=R" => |x: U, a: U| x & 0xFFFF | a << 16;
    "R.l=R" => |x: U, a: U| x & !0xFFFF | a;
    "R=combine(H,H)" => |a: U, b: U| a << 16 | b & 0xFFFF;
    "RR=combine(R,R)" => |a: U, b: U| a << 32 | b;
    "R=mux(P,R,R)" => |p: Flag, a: U, b: U| if p { a } else { b };

    "R=add(R,R)" => |a: U, b: U| (a + b) as u32;
    "R=sub(R,R)" => |a: U, b: U| (a - b) as u32;
    "R=add(R,R):sat" => |a: S, b: S| c.sat(a + b, 32);
    "R=sub(R,R):sat" => |a: S, b: S| c.sat(a - b, 32);
    "R=add(H,H):*" => |a: S, b: S| signed(c.fit(a + b, 16), 16) << if c.has(HIGH) { 16 } else { 0 };
    "R=sub(H,H):*" => |a: S, b: S| signed(c.fit(a - b, 16), 16) << if c.has(HIGH) { 16 } else { 0 };
    "RR=add(RR,RR)" => |a: D, b: D| a.wrapping_add(b);
    "RR=sub(RR,RR)" => |a: D, b: D| a.wrapping_sub(b);
    "RR=add(RR,RR):sat" => |a: D, b: D| c.sat(i128::from(a) + i128::from(b), 64);
    "RR=add(RR,RR):raw:lo" => |a: Sw, b: D| b.wrapping_add(a[0]);
    "RR=add(RR,RR):raw:hi" => |a: Sw, b: D| b.wrapping_add(a[1]);
    "RR=add(RR,RR,P):carry" => |a: Ud, b: Ud, p: Flag| add_with_carry(a, b, p);
    "RR=sub(RR,RR,P):carry" => |a: Ud, b: Ud, p: Flag| add_with_carry(a, !b, p);
    "R=add(R,add(R,R))" => |a: S, b: S, d: S| a + b + d;
    "R=add(R,sub(R,R))" => |a: S, b: S, d: S| a + b - d;
    "R=addasl(R,R,R)" | "R=add(R,asl(R,R))" => |a: U, b: U, n: U| a + (b << n);
    "R=add(R,lsr(R,R))" => |a: U, b: U, n: U| a + (b >> n);
    "R=sub(R,asl(R,R))" => |a: U, b: U, n: U| a - (b << n);
    "R=sub(R,lsr(R,R))" => |a: U, b: U, n: U| a - (b >> n);
    "R=abs(R):*" => |a: S| c.fit(a.abs(), 32);
    "RR=abs(RR)" => |a: D| a.wrapping_abs();
    "R=neg(R):sat" => |a: S| c.sat(-a, 32);
    "RR=neg(RR)" => |a: D| a.wrapping_neg();
    "R=max(R,R)" => |a: S, b: S| a.max(b);
    "R=min(R,R)" => |a: S, b: S| a.min(b);
    "RR=max(RR,RR)" => |a: D, b: D| a.max(b);
    "RR=min(RR,RR)" => |a: D, b: D| a.min(b);
    "R=maxu(R,R)" | "RR=maxu(RR,RR)" => |a: Ud, b: Ud| a.max(b);
    "R=minu(R,R)" | "RR=minu(RR,RR)" => |a: Ud, b: Ud| a.min(b);
    "R=modwrap(R,R)" => |a: S, b: U| if a < 0 { a + b } else if a >= b { a - b } else { a };
    "R=round(R,R):*" => |a: S, n: U| c.fit(a + (1 << (n & 31) >> 1), 32) >> (n & 31);
    "R=round(RR):sat" => |a: D| c.sat(i128::from(a) + (1 << 31), 64) >> 32;
    // Just under a half is added, and one more if the result would be odd: a tie goes to even.
    "R=cround(R,R)" =>
        |a: S, n: U| if n & 31 == 0 { a } else { (a + ones((n & 31) - 1) + (a >> (n & 31) & 1)) >> (n & 31) };
    "R=sat(RR)" => |a: D| c.sat(a, 32);
    "R=sath(R)" => |a: S| c.sat(a, 16);
    "R=satb(R)" => |a: S| c.sat(a, 8);
    "R=satuh(R)" => |a: S| c.usat(a, 16);
    "R=satub(R)" => |a: S| c.usat(a, 8);

    "R=and(R,R)" | "P=and(P,P)" => |a: U, b: U| (a & b) as u32;
    "R=or(R,R)" | "P=or(P,P)" => |a: U, b: U| (a | b) as u32;
    "R=xor(R,R)" | "P=xor(P,P)" => |a: U, b: U| (a ^ b) as u32;
    "RR=and(RR,RR)" => |a: D, b: D| a & b;
    "RR=or(RR,RR)" => |a: D, b: D| a | b;
    "RR=xor(RR,RR)" => |a: D, b: D| a ^ b;
    "RR=not(RR)" => |a: D| !a;
    "R=and(R,~R)" | "RR=and(RR,~RR)" | "P=and(P,!P)" => |a: D, b: D| a & !b;
    "R=or(R,~R)" | "RR=or(RR,~RR)" => |a: D, b: D| a | !b;
    "R=or(R,and(R,R))" | "P=or(P,and(P,P))" => |a: U, b: U, d: U| a | b & d;
    "R=and(R,asl(R,R))" => |a: U, b: U, n: U| a & b << n;
    "R=and(R,lsr(R,R))" => |a: U, b: U, n: U| a & b >> n;
    "R=or(R,asl(R,R))" => |a: U, b: U, n: U| a | b << n;
    "R=or(R,lsr(R,R))" => |a: U, b: U, n: U| a | b >> n;
    "P=not(P)" => |a: U| a ^ 0xFF;
    "P=or(P,!P)" => |a: U, b: U| a | b ^ 0xFF;
    "P=and(P,and(P,P))" => |a: U, b: U, d: U| a & b & d;
    "P=and(P,and(P,!P))" => |a: U, b: U, d: U| a & b & !d;
    "P=and(P,or(P,P))" => |a: U, b: U, d: U| a & (b | d);
    "P=and(P,or(P,!P))" => |a: U, b: U, d: U| a & (b | !d);
    "P=or(P,and(P,!P))" => |a: U, b: U, d: U| a | b & !d;
    "P=or(P,or(P,P))" => |a: U, b: U, d: U| a | b | d;
    "P=or(P,or(P,!P))" => |a: U, b: U, d: U| a | b | d ^ 0xFF;
    "P=all8(P)" => |a: U| a == 0xFF;
    "P=any8(P)" => |a: U| a != 0;
    "P=fastcorner9(P,P)" => |a: U, b: U| nine_in_a_ring(a, b);
    "P=!fastcorner9(P,P)" => |a: U, b: U| !nine_in_a_ring(a, b);
    "R=vitpack(P,P)" => |a: U, b: U| a & 0x55 | b & 0xAA;

    "R=asl(R,R)" => |a: S, n: Count| shift(a, n);
    "R=asr(R,R)" => |a: S, n: Count| shift(a, -n);
    "R=lsl(R,R)" => |a: U, n: Count| shift(a, n);
    "R=lsr(R,R)" => |a: U, n: Count| shift(a, -n);
    "RR=asl(RR,R)" => |a: D, n: Count| shift(a, n);
    "RR=asr(RR,R)" => |a: D, n: Count| shift(a, -n);
    "RR=lsl(RR,R)" => |a: Ud, n: Count| shift(a, n);
    "RR=lsr(RR,R)" => |a: Ud, n: Count| shift(a, -n);
    "R=asl(R,R):sat" => |a: S, n: Count| c.sat(shift(a, n.min(32)), 32);
    "R=asr(R,R):sat" => |a: S, n: Count| c.sat(shift(a, (-n).min(32)), 32);
    "R=asr(R,R):rnd" => |a: S, n: U| ((a >> n) + 1) >> 1;
    "RR=asr(RR,R):rnd" => |a: D, n: U| (a >> n >> 1) + (a >> n & 1);
    "R=aslh(R)" => |a: S| a << 16;
    "R=asrh(R)" => |a: S| a >> 16;
    "R=rol(R,R)" => |a: U, n: U| (a as u32).rotate_left(n as u32);
    "RR=rol(RR,R)" => |a: Ud, n: U| a.rotate_left(n as u32);

    "R=setbit(R,R)" => |a: U, n: Count| a | shift(1, n);
    "R=clrbit(R,R)" => |a: U, n: Count| a & !shift(1, n);
    "R=togglebit(R,R)" => |a: U, n: Count| a ^ shift(1, n);
    "R=mask(R,R)" => |width: U, at: U| ones(width) << at;
    "R=extractu(R,R,R)" | "RR=extractu(RR,R,R)" => |a: Ud, width: U, at: U| (a >> at) as i64 & ones(width);
    "R=extract(R,R,R)" | "RR=extract(RR,R,R)" => |a: Ud, width: U, at: U| signed((a >> at) as i64, width);
    "R=extractu(R,RR)" | "RR=extractu(RR,RR)" => |a: Ud, f: Sw| shift(a, -signed(f[0], 7)) & ones(f[1] & 63);
    "R=extract(R,RR)" | "RR=extract(RR,RR)" => |a: Ud, f: Sw| signed(shift(a, -signed(f[0], 7)), f[1] & 63);
    "R=insert(R,R,R)" | "RR=insert(RR,R,R)" => |x: D, a: D, width: U, at: U| insert(x, a, width, at);
    "R=insert(R,RR)" | "RR=insert(RR,RR)" =>
        |x: D, a: D, f: Sw| if f[0] & 64 != 0 { 0 } else { insert(x, a, f[1] & 63, f[0] & 63) };
    "R=tableidxb(R,R,R):raw" => |x: U, a: U, width: U, at: S| insert(x, shift(a, -at), width, 0);
    "R=tableidxh(R,R,R):raw" => |x: U, a: U, width: U, at: S| insert(x, shift(a, -at - 1), width, 1);
    "R=tableidxw(R,R,R):raw" => |x: U, a: U, width: U, at: S| insert(x, shift(a, -at - 2), width, 2);
    "R=tableidxd(R,R,R):raw" => |x: U, a: U, width: U, at: S| insert(x, shift(a, -at - 3), width, 3);
    "RR=bitsplit(R,R)" => |a: U, n: U| a >> (n & 31) << 32 | a & ones(n & 31);
    "R=brev(R)" => |a: U| (a as u32).reverse_bits();
    "RR=brev(RR)" => |a: Ud| a.reverse_bits();
    "R=swiz(R)" => |a: U| (a as u32).swap_bytes();
    "RR=interleave(RR)" => |a: D| (0..64).fold(0i64, |all, i| all | (a >> (i / 2 + i % 2 * 32) & 1) << i);
    "RR=deinterleave(RR)" => |a: D| (0..64).fold(0i64, |all, i| all | (a >> i & 1) << (i / 2 + i % 2 * 32));
    "RR=lfs(RR,RR)" => |a: Ud, b: Ud| a >> 1 | u64::from((a & b).count_ones()) << 63;
    "R=parity(R,R)" | "R=parity(RR,RR)" => |a: Ud, b: Ud| (a & b).count_ones() & 1;
    "R=popcount(RR)" => |a: Ud| a.count_ones();
    "R=cl0(R)" => |a: U| (a as u32).leading_zeros();
    "R=cl1(R)" => |a: U| (a as u32).leading_ones();
    "R=ct0(R)" => |a: U| (a as u32).trailing_zeros();
    "R=cl0(RR)" => |a: Ud| a.leading_zeros();
    "R=cl1(RR)" => |a: Ud| a.leading_ones();
    "R=ct0(RR)" => |a: Ud| a.trailing_zeros();
    "R=ct1(R)" | "R=ct1(RR)" => |a: Ud| a.trailing_ones();
    "R=clb(R)" => |a: S| sign_bits(a) - 32;
    "R=clb(RR)" => |a: D| sign_bits(a);
    "R=add(clb(R),R)" => |a: S, b: S| sign_bits(a) - 32 + b;
    "R=add(clb(RR),R)" => |a: D, b: S| sign_bits(a) + b;
    "R=normamt(R)" => |a: S| if a == 0 { 0 } else { sign_bits(a) - 33 };
    "R=normamt(RR)" => |a: D| if a == 0 { 0 } else { sign_bits(a) - 1 };

    "P=cmp.eq(R,R)" => |a: U, b: U| a == b;
    "P=cmp.gt(R,R)" => |a: S, b: S| a > b;
    "P=cmp.gtu(R,R)" => |a: U, b: U| a > b;
    "P=!cmp.eq(R,R)" => |a: U, b: U| a != b;
    "P=!cmp.gt(R,R)" => |a: S, b: S| a <= b;
    "P=!cmp.gtu(R,R)" => |a: U, b: U| a <= b;
    "R=cmp.eq(R,R)" => |a: U, b: U| u32::from(a == b);
    "R=!cmp.eq(R,R)" => |a: U, b: U| u32::from(a != b);
    "P=cmp.eq(RR,RR)" => |a: D, b: D| a == b;
    "P=cmp.gt(RR,RR)" => |a: D, b: D| a > b;
    "P=cmp.gtu(RR,RR)" => |a: Ud, b: Ud| a > b;
    "P=cmpb.eq(R,R)" => |a: Ub, b: Ub| a[0] == b[0];
    "P=cmpb.gt(R,R)" => |a: Sb, b: Sb| a[0] > b[0];
    "P=cmpb.gtu(R,R)" => |a: Ub, b: Ub| a[0] > b[0];
    "P=cmph.eq(R,R)" => |a: Sh, b: Sh| a[0] == b[0];
    "P=cmph.gt(R,R)" => |a: Sh, b: Sh| a[0] > b[0];
    "P=cmph.gtu(R,R)" => |a: Uh, b: Uh| a[0] > b[0];
    // An extended immediate is compared whole.
    "P=cmpb.gtu(R,#)" => |a: Ub, b: U| a[0] > b;
    "P=cmph.eq(R,#)" => |a: Sh, b: S| a[0] == b;
    "P=cmph.gt(R,#)" => |a: Sh, b: S| a[0] > b;
    "P=cmph.gtu(R,#)" => |a: Uh, b: U| a[0] > b;
    "P=tstbit(R,R)" => |a: U, n: Count| a & shift(1, n) != 0;
    "P=!tstbit(R,R)" => |a: U, n: Count| a & shift(1, n) == 0;
    "P=bitsclr(R,R)" => |a: U, b: U| a & b == 0;
    "P=!bitsclr(R,R)" => |a: U, b: U| a & b != 0;
    "P=bitsset(R,R)" => |a: U, b: U| a & b == b;
    "P=!bitsset(R,R)" => |a: U, b: U| a & b != b;
    "P=boundscheck(RR,RR):*" => |a: Uw, b: Uw| (b[0]..b[1]).contains(&a[usize::from(c.has(HIGH))]);
    // The entry must be valid, and agree with `a` but for the bits within its page, whose size its lowest set bit gives.
    "P=tlbmatch(RR,R)" => |entry: Uw, a: U|
        entry[1] >> 31 != 0 && (entry[1] ^ a) & 0x07FF_FFFF & -1 << (2 * entry[0].trailing_zeros().min(6)) == 0;

    // Parts of other instructions: reading p3:0, and the bit-reversed and circular addressing modes.
    "R=bytes(P,P,P,P)" => |p0: U, p1: U, p2: U, p3: U| p3 << 24 | p2 << 16 | p1 << 8 | p0;
    "R=brev.l(R)" => |a: U| a & !0xFFFF | i64::from((a as u16).reverse_bits());
    // M's increment is 11 signed bits: 31:28, and then 23:17.
    "R=step(M,R)" => |m: U, size: U| signed(m >> 28 << 7 | m >> 17 & 0x7F, 11) * size;
    "R=circular(R,R,M,C)" => |x: U, step: S, m: U, start: U| circular(x as u32, step as i32, m as u32, start as u32);
}

/// The sum, and its carry as a predicate.
fn add_with_carry(a: u64, b: u64, carry: bool) -> (i64, i64) {
    let sum = u128::from(a) + u128::from(b) + u128::from(carry);
    (sum as i64, -((sum >> 64) as i64))
}

/// How many leading bits equal the sign.
fn sign_bits(a: i64) -> i64 {
    (a ^ a >> 63).leading_zeros().into()
}

fn insert(into: i64, field: i64, width: i64, at: i64) -> i64 {
    into & !(ones(width) << at) | (field & ones(width)) << at
}

/// Whether two predicates, joined in a ring, have nine ones in a row.
fn nine_in_a_ring(high: i64, low: i64) -> bool {
    (0..16).any(|n| ((high << 8 | low) as u16).rotate_right(n) & 0x1FF == 0x1FF)
}

/// Advances a pointer by `step` in a circular buffer. The modifier register `m` has the buffer's length in bits 16:0, and a
/// field K in bits 27:24. The buffer begins at `start`, unless K is set or the length is under 4: then it begins at the
/// multiple of 2^(K + 2) at or below the pointer.
fn circular(pointer: u32, step: i32, m: u32, start: u32) -> u32 {
    let length = m & 0x1_FFFF;
    let k = m >> 24 & 15;
    let aligned = pointer & !0 << (k + 2);
    let (start, end) =
        if k == 0 && length >= 4 { (start, start.wrapping_add(length)) } else { (aligned, aligned | length) };
    match pointer.wrapping_add_signed(step) {
        next if next >= end => next.wrapping_sub(length),
        next if next < start => next.wrapping_add(length),
        next => next,
    }
}
