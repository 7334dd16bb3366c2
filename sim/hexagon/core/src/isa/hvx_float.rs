//! HVX floating point. `hvx_qfloat` does the arithmetic; this file keeps the hidden bits and notices their loss.

use super::lanes::*;
use super::{Argument, Context, Outcome, modifier};
use crate::op::MicroOp;
use crate::thread::{LIVE, Origin, PLAIN, vector_index};
use crate::{Hazard, Thread};
use hvx_qfloat::{self as q, Flavour, HIDDEN_RESET, Predicate, Qfloat, Source};

super::table! { vector, c;
    "V.qf32=vadd(V.sf,V.sf)" => |u: Ub, v: Ub| q::vadd_sf(c.flavour(), u, v);
    "V.qf32=vadd(V.qf32,V.sf)" => |u: Qf, v: Ub| q::vadd_qf32_mix(c.flavour(), u, v);
    "V.qf32=vadd(V.qf32,V.qf32)" => |u: Qf, v: Qf| q::vadd_qf32(c.flavour(), u, v);
    "V.qf16=vadd(V.hf,V.hf)" => |u: Ub, v: Ub| q::vadd_hf(c.flavour(), u, v);
    "V.qf16=vadd(V.qf16,V.hf)" => |u: Qf, v: Ub| q::vadd_qf16_mix(c.flavour(), u, v);
    "V.qf16=vadd(V.qf16,V.qf16)" => |u: Qf, v: Qf| q::vadd_qf16(c.flavour(), u, v);
    "V.qf32=vsub(V.sf,V.sf)" => |u: Ub, v: Ub| q::vsub_sf(c.flavour(), u, v);
    "V.qf32=vsub(V.qf32,V.sf)" => |u: Qf, v: Ub| q::vsub_qf32_mix(c.flavour(), u, v);
    "V.qf32=vsub(V.sf,V.qf32)" => |u: Ub, v: Qf| q::vsub_sf_mix(c.flavour(), u, v);
    "V.qf32=vsub(V.qf32,V.qf32)" => |u: Qf, v: Qf| q::vsub_qf32(c.flavour(), u, v);
    "V.qf16=vsub(V.hf,V.hf)" => |u: Ub, v: Ub| q::vsub_hf(c.flavour(), u, v);
    "V.qf16=vsub(V.qf16,V.hf)" => |u: Qf, v: Ub| q::vsub_qf16_mix(c.flavour(), u, v);
    "V.qf16=vsub(V.hf,V.qf16)" => |u: Ub, v: Qf| q::vsub_hf_mix(c.flavour(), u, v);
    "V.qf16=vsub(V.qf16,V.qf16)" => |u: Qf, v: Qf| q::vsub_qf16(c.flavour(), u, v);
    "V.qf32=vmpy(V.sf,V.sf)" => |u: Ub, v: Ub| q::vmpy_qf32_sf(c.flavour(), u, v);
    "V.qf32=vmpy(V.sf,R.sf)" => |u: Ub, r: Rw| q::vmpy_qf32_sf(c.flavour(), u, &each(|_| r).0);
    "V.qf32=vmpy(V.qf32,V.qf32)" => |u: Qf, v: Qf| q::vmpy_qf32(c.flavour(), u, v);
    "V.qf16=vmpy(V.hf,V.hf)" => |u: Ub, v: Ub| q::vmpy_qf16_hf(c.flavour(), u, v);
    "V.qf16=vmpy(V.hf,R.hf)" => |u: Ub, r: Rw| q::vmpy_qf16_hf(c.flavour(), u, &each(|_| r).0);
    "V.qf16=vmpy(V.qf16,V.hf)" => |u: Qf, v: Ub| q::vmpy_qf16_mix_hf(c.flavour(), u, v);
    "V.qf16=vmpy(V.qf16,R.hf)" => |u: Qf, r: Rw| q::vmpy_qf16_mix_hf(c.flavour(), u, &each(|_| r).0);
    "V.qf16=vmpy(V.qf16,V.qf16)" => |u: Qf, v: Qf| q::vmpy_qf16(c.flavour(), u, v);
    "VV.qf32=vmpy(V.hf,V.hf)" => |u: Ub, v: Ub| q::vmpy_qf32_hf(c.flavour(), u, v);
    "VV.qf32=vmpy(V.qf16,V.hf)" => |u: Qf, v: Ub| q::vmpy_qf32_mix_hf(c.flavour(), u, v);
    "VV.qf32=vmpy(V.qf16,V.qf16)" => |u: Qf, v: Qf| q::vmpy_qf32_qf16(c.flavour(), u, v);

    "V.sf=V.qf32" => |u: Qf| Vector(q::vconv_sf_qf32(c.flavour(), u));
    "V.hf=V.qf16" => |u: Qf| Vector(q::vconv_hf_qf16(c.flavour(), u));
    "V.hf=VV.qf32" => |u: QfPair| Vector(q::vconv_hf_qf32(c.flavour(), u[0], u[1]));
    "V.bf=VV.qf32" => |u: QfPair| Vector(q::vconv_bf_qf32(u[0], u[1]));
    "V.sf=V.w" => |u: Ub| Vector(q::vconv_sf_w(u));
    "V.hf=V.h" => |u: Ub| Vector(q::vconv_hf_h(u));
    "V.w=V.sf" => |u: Ub| Vector(q::vconv_w_sf(u));
    "V.h=V.hf" => |u: Ub| Vector(q::vconv_h_hf(u));
    "V.h=V.hf:rnd" => |u: Ub| Vector(q::vconv_h_hf_rnd(u));
    "V.qf32=V.sf" => |u: Ub| q::vconv_qf32_sf(u);
    "V.qf32=V.qf32" => |u: Qf| q::vconv_qf32_qf32(u);
    "V.qf16=V.hf" => |u: Ub| q::vconv_qf16_hf(u);
    "V.qf16=V.qf16" => |u: Qf| q::vconv_qf16_qf16(u);
    "V.qf32=vneg(V.sf)" => |u: Ub| q::vneg_qf32_sf(u);
    "V.qf32=vneg(V.qf32)" => |u: Qf| q::vneg_qf32_qf32(u);
    "V.qf16=vneg(V.hf)" => |u: Ub| q::vneg_qf16_hf(u);
    "V.qf16=vneg(V.qf16)" => |u: Qf| q::vneg_qf16_qf16(u);
    "V.qf32=vabs(V.sf)" => |u: Ub| q::vabs_qf32_sf(u);
    "V.qf32=vabs(V.qf32)" => |u: Qf| q::vabs_qf32_qf32(u);
    "V.qf16=vabs(V.hf)" => |u: Ub| q::vabs_qf16_hf(u);
    "V.qf16=vabs(V.qf16)" => |u: Qf| q::vabs_qf16_qf16(u);
    "V.w=vilog2(V.sf)" => |u: Ub| Vector(q::vilog2_sf(u));
    "V.w=vilog2(V.hf)" => |u: Ub| Vector(q::vilog2_hf(u));
    "V.w=vilog2(V.qf32)" => |u: Qf| Vector(q::vilog2_qf32(u));
    "V.w=vilog2(V.qf16)" => |u: Qf| Vector(q::vilog2_qf16(u));

    "V.sf=vmax(V.sf,V.sf)" => |u: Ub, v: Ub| Vector(q::vmax_sf(c.flavour(), u, v));
    "V.sf=vmin(V.sf,V.sf)" => |u: Ub, v: Ub| Vector(q::vmin_sf(c.flavour(), u, v));
    "V.hf=vmax(V.hf,V.hf)" => |u: Ub, v: Ub| Vector(q::vmax_hf(c.flavour(), u, v));
    "V.hf=vmin(V.hf,V.hf)" => |u: Ub, v: Ub| Vector(q::vmin_hf(c.flavour(), u, v));
    "Q=vcmp.gt(V.sf,V.sf)" => |u: Ub, v: Ub| spread(q::vgtsf(c.flavour(), u, v));
    "Q=vcmp.gt(V.hf,V.hf)" => |u: Ub, v: Ub| spread(q::vgthf(c.flavour(), u, v));
    "Q=vcmp.gt(V.bf,V.bf)" => |u: Ub, v: Ub| spread(q::vgtbf(u, v));
    "Q=vcmp.eq(V.sf,V.sf)" => |u: Ub, v: Ub| spread(q::veqsf(u, v));
    "Q=vcmp.eq(V.hf,V.hf)" => |u: Ub, v: Ub| spread(q::veqhf(u, v));

    "V=vgetqfext(V.x,R)" => |u: Whole, r: Rw| Vector(q::get_qfext(&u.value.hidden, r));
    "V.x=vsetqfext(V,R)" => |x: Ub, u: Ub, r: Rw| Qfloat { data: *x, hidden: q::set_qfext(u, r) };
    "V=vmerge(V.x,V.w)" => |u: Whole, v: Ub| q::vmerge_qf(&u.value.hidden, v);
    // A copy that only the simulator makes, so it loses nothing.
    "V=exactly(V)" => |u: Whole| u;
    // The halves of the pair do not mix, so one may be a lost qfloat and the other not.
    "VV=vcombine(V,V)" => |u: Moved, v: Moved| [v, u];
}

impl Context {
    #[inline(always)]
    fn flavour(&self) -> Flavour {
        if self.has(modifier::EXTENDED) { Flavour::Extended } else { Flavour::Legacy }
    }
}

/// A predicate's bits as bytes.
#[inline(always)]
fn spread(bits: Predicate) -> Vector {
    let bytes = bits.to_le_bytes();
    // The product copies a byte into all eight of a doubleword, and the mask leaves bit `n` in copy `n`.
    let isolated = each(|i| (u64::from(bytes[i]) * 0x0101_0101_0101_0101) & 0x8040_2010_0804_0201);
    each(|k| -i8::from(isolated.0[k] != 0))
}

/// A register read as qfloat.
struct Qf;
/// A pair read as qfloat.
struct QfPair;

/// A register with its hidden bits and origin.
struct Whole {
    value: Qfloat,
    origin: Origin,
}

/// A register's data, with the origin that a copy of it has.
struct Moved(Vector, Origin);

impl Thread {
    /// A register with the hidden bits that a qfloat instruction sees in it.
    #[inline(always)]
    fn qfloat(&self, index: u8) -> Source<'_> {
        let hidden =
            if self.origin[vector_index(index)] == LIVE { &self.hidden[vector_index(index)] } else { &HIDDEN_RESET };
        Source { data: &self.v[vector_index(index)].0, hidden }
    }

    /// Raises a hazard if the register holds a qfloat that has lost its hidden bits.
    #[inline(always)]
    fn check_qfloat(&mut self, index: u8) {
        if self.origin[vector_index(index)] > LIVE {
            self.hazard = Some(Hazard::QfloatLostBits { lost_at: self.origin[vector_index(index)] });
        }
    }

    #[inline(always)]
    fn put_qfloat(&mut self, op: &MicroOp, n: usize, value: &Qfloat) {
        self.put_vector(op.dst[n], Vector(value.data), if op.aux & modifier::EXTENDED != 0 { LIVE } else { PLAIN });
        self.hidden[vector_index(op.dst[n])] = value.hidden;
    }
}

impl Argument for Qf {
    type Value<'a> = Source<'a>;

    #[inline(always)]
    fn get<'a>(thread: &'a Thread, op: &MicroOp, n: usize) -> Source<'a> {
        thread.qfloat(op.src[n][0])
    }

    #[inline(always)]
    fn check(thread: &mut Thread, op: &MicroOp, n: usize) {
        thread.check_qfloat(op.src[n][0]);
    }
}

impl Argument for QfPair {
    type Value<'a> = [Source<'a>; 2];

    #[inline(always)]
    fn get<'a>(thread: &'a Thread, op: &MicroOp, n: usize) -> [Source<'a>; 2] {
        op.src[n].map(|index| thread.qfloat(index))
    }

    #[inline(always)]
    fn check(thread: &mut Thread, op: &MicroOp, n: usize) {
        op.src[n].into_iter().for_each(|index| thread.check_qfloat(index));
    }
}

impl Argument for Whole {
    type Value<'a> = Self;

    #[inline(always)]
    fn get(thread: &Thread, op: &MicroOp, n: usize) -> Self {
        let Source { data, hidden } = thread.qfloat(op.src[n][0]);
        Self { value: Qfloat { data: *data, hidden: *hidden }, origin: thread.origin[vector_index(op.src[n][0])] }
    }
}

impl Argument for Moved {
    type Value<'a> = Self;

    #[inline(always)]
    fn get(thread: &Thread, op: &MicroOp, n: usize) -> Self {
        Self(thread.v[vector_index(op.src[n][0])], thread.moved(thread.origin[vector_index(op.src[n][0])]))
    }
}

impl Outcome for Qfloat {
    #[inline(always)]
    fn put(self, thread: &mut Thread, op: &MicroOp, _: Origin) {
        thread.put_qfloat(op, 0, &self);
    }
}

impl Outcome for [Qfloat; 2] {
    #[inline(always)]
    fn put(self, thread: &mut Thread, op: &MicroOp, _: Origin) {
        thread.put_qfloat(op, 0, &self[0]);
        thread.put_qfloat(op, 1, &self[1]);
    }
}

impl Outcome for Whole {
    #[inline(always)]
    fn put(self, thread: &mut Thread, op: &MicroOp, _: Origin) {
        thread.put_qfloat(op, 0, &self.value);
        thread.origin[vector_index(op.dst[0])] = self.origin;
    }
}

impl Outcome for [Moved; 2] {
    #[inline(always)]
    fn put(self, thread: &mut Thread, op: &MicroOp, _: Origin) {
        thread.put_vector(op.dst[0], self[0].0, self[0].1);
        thread.put_vector(op.dst[1], self[1].0, self[1].1);
    }
}
