//! Scalar instructions on packed bytes, halfwords and words.

use super::modifier::ROUND;
use super::scalar::*;

super::table! { scalar, c;
    "RR=vaddub(RR,RR):*" => |a: Ub, b: Ub| bytes(|i| c.ufit(a[i] + b[i], 8));
    "RR=vsubub(RR,RR):*" => |a: Ub, b: Ub| bytes(|i| c.ufit(a[i] - b[i], 8));
    "R=vaddh(R,R):*" | "RR=vaddh(RR,RR):*" => |a: Sh, b: Sh| halves(|i| c.fit(a[i] + b[i], 16));
    "R=vsubh(R,R):*" | "RR=vsubh(RR,RR):*" => |a: Sh, b: Sh| halves(|i| c.fit(a[i] - b[i], 16));
    "R=vadduh(R,R):sat" | "RR=vadduh(RR,RR):sat" => |a: Uh, b: Uh| halves(|i| c.usat(a[i] + b[i], 16));
    "R=vsubuh(R,R):sat" | "RR=vsubuh(RR,RR):sat" => |a: Uh, b: Uh| halves(|i| c.usat(a[i] - b[i], 16));
    "RR=vaddw(RR,RR):*" => |a: Sw, b: Sw| words(|i| c.fit(a[i] + b[i], 32));
    "RR=vsubw(RR,RR):*" => |a: Sw, b: Sw| words(|i| c.fit(a[i] - b[i], 32));
    "R=vaddhub(RR,RR):sat" => |a: Sh, b: Sh| word_of(4, |i| c.usat(a[i] + b[i], 8));
    "RR=vxaddsubh(RR,RR):*" => |a: Sh, b: Sh| halves(|i| c.sat(cross(&a, &b, i, 0, c.has(ROUND)), 16));
    "RR=vxsubaddh(RR,RR):*" => |a: Sh, b: Sh| halves(|i| c.sat(cross(&a, &b, i, 1, c.has(ROUND)), 16));
    "RR=vxaddsubw(RR,RR):sat" => |a: Sw, b: Sw| words(|i| c.sat(cross(&a, &b, i, 0, false), 32));
    "RR=vxsubaddw(RR,RR):sat" => |a: Sw, b: Sw| words(|i| c.sat(cross(&a, &b, i, 1, false), 32));
    "RR=vavgub(RR,RR):*" => |a: Ub, b: Ub| bytes(|i| c.halve(a[i] + b[i]));
    "R=vavgh(R,R):*" | "RR=vavgh(RR,RR):*" => |a: Sh, b: Sh| halves(|i| c.halve(a[i] + b[i]));
    "RR=vavguh(RR,RR):*" => |a: Uh, b: Uh| halves(|i| c.halve(a[i] + b[i]));
    "RR=vavgw(RR,RR):*" => |a: Sw, b: Sw| words(|i| c.halve(a[i] + b[i]));
    "RR=vavguw(RR,RR):*" => |a: Uw, b: Uw| words(|i| c.halve(a[i] + b[i]));
    "R=vnavgh(R,R)" | "RR=vnavgh(RR,RR):*" => |a: Sh, b: Sh| halves(|i| c.fit(c.halve(a[i] - b[i]), 16));
    "RR=vnavgw(RR,RR):*" => |a: Sw, b: Sw| words(|i| c.fit(c.halve(a[i] - b[i]), 32));
    "RR=vabsh(RR):*" => |a: Sh| halves(|i| c.fit(a[i].abs(), 16));
    "RR=vabsw(RR):*" => |a: Sw| words(|i| c.fit(a[i].abs(), 32));
    "RR=vabsdiffb(RR,RR)" => |a: Sb, b: Sb| bytes(|i| (a[i] - b[i]).abs());
    "RR=vabsdiffub(RR,RR)" => |a: Ub, b: Ub| bytes(|i| (a[i] - b[i]).abs());
    "RR=vabsdiffh(RR,RR)" => |a: Sh, b: Sh| halves(|i| (a[i] - b[i]).abs());
    "RR=vabsdiffw(RR,RR)" => |a: Sw, b: Sw| words(|i| (a[i] - b[i]).abs());
    "RR*=vraddub(RR,RR)" => |x: Sw, a: Ub, b: Ub| words(|i| x[i] + sum(4, |k| a[4 * i + k] + b[4 * i + k]));
    "RR*=vrsadub(RR,RR)" => |x: Sw, a: Ub, b: Ub| words(|i| x[i] + sum(4, |k| (a[4 * i + k] - b[4 * i + k]).abs()));
    "R=vraddh(RR,RR)" => |a: Sh, b: Sh| sum(4, |i| a[i] + b[i]);
    "R=vradduh(RR,RR)" => |a: Uh, b: Uh| sum(4, |i| a[i] + b[i]);
    "RR,P=vacsh(RR,RR)" => |x: Sh, a: Sh, b: Sh|
        (halves(|i| c.sat((x[i] + b[i]).max(a[i] - b[i]), 16)), flags(4, |i| x[i] + b[i] > a[i] - b[i]));

    "RR=vmaxb(RR,RR)" => |a: Sb, b: Sb| bytes(|i| a[i].max(b[i]));
    "RR=vmaxub(RR,RR)" => |a: Ub, b: Ub| bytes(|i| a[i].max(b[i]));
    "RR=vmaxh(RR,RR)" => |a: Sh, b: Sh| halves(|i| a[i].max(b[i]));
    "RR=vmaxuh(RR,RR)" => |a: Uh, b: Uh| halves(|i| a[i].max(b[i]));
    "RR=vmaxw(RR,RR)" => |a: Sw, b: Sw| words(|i| a[i].max(b[i]));
    "RR=vmaxuw(RR,RR)" => |a: Uw, b: Uw| words(|i| a[i].max(b[i]));
    "RR=vminb(RR,RR)" => |a: Sb, b: Sb| bytes(|i| a[i].min(b[i]));
    "RR=vminub(RR,RR)" => |a: Ub, b: Ub| bytes(|i| a[i].min(b[i]));
    "RR=vminh(RR,RR)" => |a: Sh, b: Sh| halves(|i| a[i].min(b[i]));
    "RR=vminuh(RR,RR)" => |a: Uh, b: Uh| halves(|i| a[i].min(b[i]));
    "RR=vminw(RR,RR)" => |a: Sw, b: Sw| words(|i| a[i].min(b[i]));
    "RR=vminuw(RR,RR)" => |a: Uw, b: Uw| words(|i| a[i].min(b[i]));
    "RR,P=vminub(RR,RR)" => |a: Ub, b: Ub| (bytes(|i| a[i].min(b[i])), flags(8, |i| a[i] > b[i]));
    "RR=vrmaxh(RR,R)" => |x: Sh, a: Sh, at: U| search(x, a, at, i64::gt);
    "RR=vrmaxuh(RR,R)" => |x: Uh, a: Uh, at: U| search(x, a, at, i64::gt);
    "RR=vrmaxw(RR,R)" => |x: Sw, a: Sw, at: U| search(x, a, at, i64::gt);
    "RR=vrmaxuw(RR,R)" => |x: Uw, a: Uw, at: U| search(x, a, at, i64::gt);
    "RR=vrminh(RR,R)" => |x: Sh, a: Sh, at: U| search(x, a, at, i64::lt);
    "RR=vrminuh(RR,R)" => |x: Uh, a: Uh, at: U| search(x, a, at, i64::lt);
    "RR=vrminw(RR,R)" => |x: Sw, a: Sw, at: U| search(x, a, at, i64::lt);
    "RR=vrminuw(RR,R)" => |x: Uw, a: Uw, at: U| search(x, a, at, i64::lt);

    "P=vcmpb.eq(RR,RR)" => |a: Ub, b: Ub| flags(8, |i| a[i] == b[i]);
    "P=vcmpb.gt(RR,RR)" => |a: Sb, b: Sb| flags(8, |i| a[i] > b[i]);
    "P=vcmpb.gtu(RR,RR)" => |a: Ub, b: Ub| flags(8, |i| a[i] > b[i]);
    "P=vcmph.eq(RR,RR)" => |a: Sh, b: Sh| flags(4, |i| a[i] == b[i]);
    "P=vcmph.gt(RR,RR)" => |a: Sh, b: Sh| flags(4, |i| a[i] > b[i]);
    "P=vcmph.gtu(RR,RR)" => |a: Uh, b: Uh| flags(4, |i| a[i] > b[i]);
    "P=vcmpw.eq(RR,RR)" => |a: Sw, b: Sw| flags(2, |i| a[i] == b[i]);
    "P=vcmpw.gt(RR,RR)" => |a: Sw, b: Sw| flags(2, |i| a[i] > b[i]);
    "P=vcmpw.gtu(RR,RR)" => |a: Uw, b: Uw| flags(2, |i| a[i] > b[i]);
    "P=vcmpb.eq(RR,R)" => |a: Ub, b: S| flags(8, |i| a[i] == b);
    "P=vcmpb.gt(RR,R)" => |a: Sb, b: S| flags(8, |i| a[i] > b);
    "P=vcmpb.gtu(RR,R)" => |a: Ub, b: S| flags(8, |i| a[i] > b);
    "P=vcmph.eq(RR,R)" => |a: Sh, b: S| flags(4, |i| a[i] == b);
    "P=vcmph.gt(RR,R)" => |a: Sh, b: S| flags(4, |i| a[i] > b);
    "P=vcmph.gtu(RR,R)" => |a: Uh, b: S| flags(4, |i| a[i] > b);
    "P=vcmpw.eq(RR,R)" => |a: Sw, b: S| flags(2, |i| a[i] == b);
    "P=vcmpw.gt(RR,R)" => |a: Sw, b: S| flags(2, |i| a[i] > b);
    "P=vcmpw.gtu(RR,R)" => |a: Uw, b: S| flags(2, |i| a[i] > b);
    "P=any8(vcmpb.eq(RR,RR))" => |a: Ub, b: Ub| (0..8).any(|i| a[i] == b[i]);
    "P=!any8(vcmpb.eq(RR,RR))" => |a: Ub, b: Ub| (0..8).all(|i| a[i] != b[i]);
    "RR=vmux(P,RR,RR)" => |p: U, a: Ub, b: Ub| bytes(|i| if p >> i & 1 != 0 { a[i] } else { b[i] });
    "RR=mask(P)" => |p: U| bytes(|i| -(p >> i & 1));

    "RR=vaslh(RR,R)" => |a: Sh, n: Count| halves(|i| shift(a[i], n));
    "RR=vasrh(RR,R)" => |a: Sh, n: Count| halves(|i| shift(a[i], -n));
    "RR=vlslh(RR,R)" => |a: Uh, n: Count| halves(|i| shift(a[i], n));
    "RR=vlsrh(RR,R)" => |a: Uh, n: Count| halves(|i| shift(a[i], -n));
    "RR=vaslw(RR,R)" => |a: Sw, n: Count| words(|i| shift(a[i], n));
    "RR=vasrw(RR,R)" => |a: Sw, n: Count| words(|i| shift(a[i], -n));
    "RR=vlslw(RR,R)" => |a: Uw, n: Count| words(|i| shift(a[i], n));
    "RR=vlsrw(RR,R)" => |a: Uw, n: Count| words(|i| shift(a[i], -n));
    "R=vasrw(RR,R)" => |a: Sw, n: Count| word_of(2, |i| shift(a[i], -n));
    "RR=vasrh(RR,R):raw" => |a: Sh, n: U| halves(|i| ((a[i] >> n) + 1) >> 1);
    "R=vasrhub(RR,R):raw" => |a: Sh, n: U| word_of(4, |i| c.usat(((a[i] >> n) + 1) >> 1, 8));
    "R=vasrhub(RR,R):sat" => |a: Sh, n: U| word_of(4, |i| c.usat(a[i] >> n, 8));

    "R=vsathb(R)" | "R=vsathb(RR)" => |a: Sh| word_of(4, |i| c.sat(a[i], 8));
    "R=vsathub(R)" | "R=vsathub(RR)" => |a: Sh| word_of(4, |i| c.usat(a[i], 8));
    "R=vsatwh(RR)" => |a: Sw| word_of(2, |i| c.sat(a[i], 16));
    "R=vsatwuh(RR)" => |a: Sw| word_of(2, |i| c.usat(a[i], 16));
    "RR=vsathb(RR)" => |a: Sh| halves(|i| c.sat(a[i], 8));
    "RR=vsathub(RR)" => |a: Sh| halves(|i| c.usat(a[i], 8));
    "RR=vsatwh(RR)" => |a: Sw| words(|i| c.sat(a[i], 16));
    "RR=vsatwuh(RR)" => |a: Sw| words(|i| c.usat(a[i], 16));
    "R=vrndwh(RR):*" => |a: Sw| word_of(2, |i| c.fit(a[i] + 0x8000, 32) >> 16);
    "RR=vsxtbh(R)" => |a: Sb| halves(|i| a[i]);
    "RR=vzxtbh(R)" => |a: Ub| halves(|i| a[i]);
    "RR=vsxthw(R)" => |a: Sh| words(|i| a[i]);
    "RR=vzxthw(R)" => |a: Uh| words(|i| a[i]);
    "R=vsplatb(R)" | "RR=vsplatb(R)" => |a: U| bytes(|_| a);
    "RR=vsplath(R)" => |a: U| halves(|_| a);
    "R=vtrunehb(RR)" => |a: Uh| word_of(4, |i| a[i]);
    "R=vtrunohb(RR)" => |a: Uh| word_of(4, |i| a[i] >> 8);
    "RR=vtrunehb(RR,RR)" => |a: Uh, b: Uh| bytes(|i| [b, a][i / 4][i % 4]);
    "RR=vtrunohb(RR,RR)" => |a: Uh, b: Uh| bytes(|i| [b, a][i / 4][i % 4] >> 8);
    "RR=vtrunewh(RR,RR)" => |a: Uw, b: Uw| halves(|i| [b, a][i / 2][i % 2]);
    "RR=vtrunowh(RR,RR)" => |a: Uw, b: Uw| halves(|i| [b, a][i / 2][i % 2] >> 16);
    "RR=packhl(R,R)" => |a: Uh, b: Uh| halves(|i| [b, a][i % 2][i / 2]);
    "RR=shuffeb(RR,RR)" => |a: Ub, b: Ub| bytes(|i| [b, a][i % 2][i & !1]);
    "RR=shuffob(RR,RR)" => |a: Ub, b: Ub| bytes(|i| [b, a][i % 2][i | 1]);
    "RR=shuffeh(RR,RR)" => |a: Uh, b: Uh| halves(|i| [b, a][i % 2][i & !1]);
    "RR=shuffoh(RR,RR)" => |a: Uh, b: Uh| halves(|i| [b, a][i % 2][i | 1]);
    "RR=valignb(RR,RR,R)" | "RR=valignb(RR,RR,P)" =>
        |a: Ud, b: Ud, n: U| shift(a, 64 - 8 * (n & 7)) | shift(b, -8 * (n & 7));
    "RR=vspliceb(RR,RR,R)" | "RR=vspliceb(RR,RR,P)" => |a: D, b: D, n: U| b << (8 * (n & 7)) | a & ones(8 * (n & 7));

    "RR=vconj(RR):sat" => |a: Sh| halves(|i| if i % 2 == 1 { c.sat(-a[i], 16) } else { a[i] });
    "RR=vcnegh(RR,R)" => |a: Sh, b: U| halves(|i| if b >> i & 1 != 0 { c.sat(-a[i], 16) } else { a[i] });
    "RR=vrcnegh(RR,R)" => |a: Sh, b: U| sum(4, |i| if b >> i & 1 != 0 { -a[i] } else { a[i] });
    "RR=vcrotate(RR,R)" => |a: Sh, b: U| halves(|i| c.sat(rotate(&a[i & !1..], b >> (i & !1))[i % 2], 16));
    "RR*=vrcrotate(RR,R,R)" => |x: Sw, a: Sb, b: U, n: U|
        words(|i| x[i] + sum(4, |k| rotate(&a[2 * k..], b >> (8 * n) >> (2 * k))[i]));
}

/// Lane `i` of `a`, plus or minus the neighbouring lane of `b`: plus where `i` has the parity `adds`.
fn cross(a: &[i64], b: &[i64], i: usize, adds: usize, halve: bool) -> i64 {
    let total = if i % 2 == adds { a[i] + b[i ^ 1] } else { a[i] - b[i ^ 1] };
    if halve { (total + 1) >> 1 } else { total }
}

/// Turns the complex number at the start of `z` by the quarter turns that the low two bits of `control` name.
fn rotate(z: &[i64], control: i64) -> [i64; 2] {
    [[z[0], z[1]], [z[1], -z[0]], [-z[1], z[0]], [-z[0], -z[1]]][control as usize % 4]
}

/// `vrmax` and `vrmin`: carries a search on through `N` more `lanes` of a doubleword, which lies at address `base`. The
/// best value so far is lane 0 of `state`, and its address the high word, which is put together again if the lanes are
/// halfwords. Gives the new best value in the low word, and its address in the high.
fn search<const N: usize>(state: [i64; N], lanes: [i64; N], base: i64, better: fn(&i64, &i64) -> bool) -> i64 {
    let address = if N == 2 { state[1] } else { halves(|i| state[i % N]) >> 32 };
    let mut best = [state[0], address];
    for (i, lane) in lanes.into_iter().enumerate() {
        if better(&lane, &best[0]) {
            best = [lane, base | (i * 8 / N) as i64];
        }
    }
    words(|i| best[i])
}
