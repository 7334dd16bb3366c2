//! HVX instructions that move data unchanged: copies, logic, selects, shuffles and table look-ups.

use super::Context;
use super::lanes::*;

super::table! { moves, c;
    "V=V" => |u: V| vector(u);
    "V.w=vinsert(R)" => |x: Uw, r: Rw| each(|i| if i == 0 { r } else { x[i] });
    "V=vand(V,V)" | "V=vand(Q,V)" | "Q=and(Q,Q)" => |u: V, v: V| each(|i| u[i] & v[i]);
    "V=vor(V,V)" | "Q=or(Q,Q)" => |u: V, v: V| each(|i| u[i] | v[i]);
    "V=vxor(V,V)" | "Q=xor(Q,Q)" => |u: V, v: V| each(|i| u[i] ^ v[i]);
    "V=vnot(V)" | "Q=not(Q)" => |u: V| each(|i| !u[i]);
    "V=vand(!Q,V)" => |q: V, v: V| each(|i| !q[i] & v[i]);
    "V=vmux(Q,V,V)" => |q: V, u: V, v: V| select(q, u, v);
    "VV=vswap(Q,V,V)" => |q: V, u: V, v: V| [select(q, u, v), select(q, v, u)];

    "V=valign(V,V,R)" => |u: Ub, v: Ub, r: Rw| window(u, v, r % 128);
    "V=vlalign(V,V,R)" => |u: Ub, v: Ub, r: Rw| window(u, v, 128 - r % 128);
    "V=vror(V,R)" => |u: Ub, r: Rw| window(u, u, r % 128);
    "VV=vshuff(V,V,R)" => |u: V, v: V, r: Rw| transpose(u, v, r, false);
    "VV=vdeal(V,V,R)" => |u: V, v: V, r: Rw| transpose(u, v, r, true);
    "V=vdelta(V,V)" => |u: V, v: V| butterfly(u, v, true);
    "V=vrdelta(V,V)" => |u: V, v: V| butterfly(u, v, false);
    "V.b=vshuff(V.b)" => |u: Ub| each(|i| u16::from(u[64 + i]) << 8 | u16::from(u[i]));
    "V.h=vshuff(V.h)" => |u: Uh| each(|i| u32::from(u[32 + i]) << 16 | u32::from(u[i]));
    "V.b=vdeal(V.b)" => |u: Uh| concatenate(&bytemuck::cast(each(|i| u[i] >> 8)), u, |x| x as u8);
    "V.h=vdeal(V.h)" => |u: Uw| vector(&deal_halves(u));
    "V.b=vdeale(V.b,V.b)" => |u: Uw, v: Uw| concatenate(&deal_halves(u), &deal_halves(v), |x| x as u8);
    "V.b=vshuffe(V.b,V.b)" => |u: Uh, v: Uh| each(|i| u[i] << 8 | v[i] & 0xFF);
    "V.b=vshuffo(V.b,V.b)" => |u: Uh, v: Uh| each(|i| u[i] & 0xFF00 | v[i] >> 8);
    "V.h=vshuffe(V.h,V.h)" => |u: Uw, v: Uw| each(|i| u[i] << 16 | v[i] & 0xFFFF);
    "V.h=vshuffo(V.h,V.h)" => |u: Uw, v: Uw| each(|i| u[i] & !0xFFFF | v[i] >> 16);
    "VV.b=vshuffoe(V.b,V.b)" => |u: Uh, v: Uh| [each(|i| u[i] << 8 | v[i] & 0xFF), each(|i| u[i] & 0xFF00 | v[i] >> 8)];
    "VV.h=vshuffoe(V.h,V.h)" =>
        |u: Uw, v: Uw| [each(|i| u[i] << 16 | v[i] & 0xFFFF), each(|i| u[i] & !0xFFFF | v[i] >> 16)];
    "V.b=vpacke(V.h,V.h)" => |u: Uh, v: Uh| concatenate(u, v, |x| x as u8);
    "V.b=vpacko(V.h,V.h)" => |u: Uh, v: Uh| concatenate(u, v, |x| (x >> 8) as u8);
    "V.h=vpacke(V.w,V.w)" => |u: Uw, v: Uw| concatenate(u, v, |x| x as u16);
    "V.h=vpacko(V.w,V.w)" => |u: Uw, v: Uw| concatenate(u, v, |x| (x >> 16) as u16);

    // An index counts only if its top bits equal `r`. The XOR then clears them, and puts any other beyond the table.
    "V.b=vlut32(V.b,V.b,R)" => |u: Ub, v: Uh, r: Rw| c.look_up(&each(|i| u[i] ^ (r << 5) as u8).0, &byte_table(v, r));
    "V.b=vlut32(V.b,V.b,R):nomatch" => |u: Ub, v: Uh, r: Rw| c.look_up(&each(|i| u[i] % 32).0, &byte_table(v, r));
    "VV.h=vlut16(V.b,V.h,R)" => |u: Ub, v: Uw, r: Rw| c.look_up_halves(&each(|i| u[i] ^ (r << 4) as u8), v, r);
    "VV.h=vlut16(V.b,V.h,R):nomatch" => |u: Ub, v: Uw, r: Rw| c.look_up_halves(&each(|i| u[i] % 16), v, r);
}

#[inline(always)]
fn select(q: &V, u: &V, v: &V) -> Vector {
    each(|i| q[i] & u[i] | !q[i] & v[i])
}

/// The even halfwords, then the odd ones.
#[inline(always)]
fn deal_halves(u: &Uw) -> Uh {
    bytemuck::cast(concatenate(&bytemuck::cast(each(|i| u[i] >> 16)), u, |x| x as u16))
}

/// The 128 bytes that start `offset` into `low` followed by `high`.
#[inline(always)]
fn window(high: &Ub, low: &Ub, offset: u32) -> Vector {
    let joined = [*low, *high];
    Vector(*joined.as_flattened()[offset as usize..].first_chunk().expect("the offset is at most 128"))
}

/// Runs `$stage::<DISTANCE>` for each power of two below 128, downward if `$descending`.
macro_rules! stages {
    ($descending:expr, $stage:ident $arguments:tt) => {
        if $descending {
            stages!(@ $stage $arguments 64 32 16 8 4 2 1)
        } else {
            stages!(@ $stage $arguments 1 2 4 8 16 32 64)
        }
    };
    (@ $stage:ident $arguments:tt $($distance:literal)*) => {{ $($stage::<$distance> $arguments;)* }};
}

/// `lanes` with byte `k` taken from byte `k ^ DISTANCE`.
#[inline(always)]
fn exchanged<const DISTANCE: usize>(lanes: &V) -> V {
    bytemuck::cast(each(|i| {
        // Near bytes change places within a doubleword, and far ones as whole doublewords.
        let mask = lower_bytes::<DISTANCE>(i);
        let bits = 8 * DISTANCE % 64;
        if DISTANCE < 8 { (lanes[i] & mask) << bits | lanes[i] >> bits & mask } else { lanes[i ^ (DISTANCE / 8)] }
    }))
}

/// A mask of the bytes in a vector's doubleword `i` whose index in the vector has the bit `DISTANCE` clear.
#[inline(always)]
fn lower_bytes<const DISTANCE: usize>(i: usize) -> u64 {
    match DISTANCE {
        1 => 0x00FF_00FF_00FF_00FF,
        2 => 0x0000_FFFF_0000_FFFF,
        4 => 0x0000_0000_FFFF_FFFF,
        _ if i & (DISTANCE / 8) == 0 => !0,
        _ => 0,
    }
}

/// `vshuff` or, with the distances `descending`, `vdeal`. For each power of two that `control` has, the bytes of `high`
/// whose index lacks that bit are swapped with the bytes of `low` that far further on. Gives the low register first.
#[inline(always)]
fn transpose(high: &V, low: &V, control: u32, descending: bool) -> [Vector; 2] {
    /// If `control` has the bit `DISTANCE`, swaps byte `k` of `high` with byte `k + DISTANCE` of `low`, for each `k`
    /// without it.
    #[inline(always)]
    fn stage<const DISTANCE: usize>(high: &mut V, low: &mut V, control: u32) {
        if control as usize & DISTANCE != 0 {
            let from_low = exchanged::<DISTANCE>(low);
            let from_high = exchanged::<DISTANCE>(high);
            let lower = bytemuck::cast(each(lower_bytes::<DISTANCE>));
            *high = bytemuck::cast(select(&lower, &from_low, high));
            *low = bytemuck::cast(select(&lower, low, &from_high));
        }
    }
    let mut high = *high;
    let mut low = *low;
    stages!(descending, stage(&mut high, &mut low, control));
    [vector(&low), vector(&high)]
}

/// The permutation network of `vdelta` (`descending`) and `vrdelta`. For each distance, a power of two from 1 to 64, byte
/// `k` takes byte `k ^ distance` if byte `k` of `control` has that bit.
#[inline(always)]
fn butterfly(data: &V, control: &V, descending: bool) -> Vector {
    #[inline(always)]
    fn stage<const DISTANCE: usize>(data: &mut V, control: &Ub) {
        let chosen = bytemuck::cast(each(|k| -i8::from(control[k] & DISTANCE as u8 != 0)));
        *data = bytemuck::cast(select(&chosen, &exchanged::<DISTANCE>(data), data));
    }
    let mut data = *data;
    stages!(descending, stage(&mut data, bytemuck::cast_ref(control)));
    vector(&data)
}

/// One of the four tables of 32 bytes that `vlut32` finds in a register. Bit 0 of `segment` picks the register's upper
/// half, and bit 1 the odd bytes of that half in place of the even.
#[inline(always)]
fn byte_table(tables: &Uh, segment: u32) -> [u8; 32] {
    let half = &tables.as_chunks::<32>().0[segment as usize % 2];
    let mut table = [0; 32];
    for i in 0..32 {
        table[i] = (half[i] >> (4 * (segment & 2))) as u8;
    }
    table
}

impl Context {
    /// Each index's entry of `table`, or 0 for an index beyond it.
    #[inline(always)]
    fn look_up(&self, indices: &Ub, table: &[u8; 32]) -> Vector {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            // SAFETY: only the AVX2 build of an entry sets the flag.
            return unsafe { super::avx2::look_up(indices, table) };
        }
        each(|i| table.get(usize::from(indices[i])).copied().unwrap_or(0))
    }

    /// `vlut16`: each byte's entry in a table of 16 halfwords, or 0 for an index beyond it. `tables` holds four tables. Bit
    /// 0 of `segment` picks its upper half, and bit 1 the odd halfwords of that. Even bytes of `indices` fill the low
    /// register.
    #[inline(always)]
    fn look_up_halves(&self, indices: &Vector, tables: &Uw, segment: u32) -> [Vector; 2] {
        let half = &tables.as_chunks::<16>().0[segment as usize % 2];
        // Look the low bytes and the high bytes up apart, and then join them.
        let mut planes = [[0; 32]; 2];
        for i in 0..16 {
            [planes[0][i], planes[1][i]] = ((half[i] >> (8 * (segment & 2))) as u16).to_le_bytes();
        }
        let low: Uh = bytemuck::cast(self.look_up(&indices.0, &planes[0]));
        let high: Uh = bytemuck::cast(self.look_up(&indices.0, &planes[1]));
        [each(|i| high[i] << 8 | low[i] & 0xFF), each(|i| high[i] & 0xFF00 | low[i] >> 8)]
    }
}
