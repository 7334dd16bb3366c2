//! The instructions, from v79, that save and restore hidden bits. Hidden bit `i` of a lane goes with its byte `i`.

use std::array::from_fn;

use crate::{Hidden, Qfloat, Vector};

/// `Vd = vgetqfext(Vu.x, Rt)`: each byte is the same byte of `rt` where its hidden bit is set, and zero elsewhere.
pub fn get_qfext(u: &Hidden, rt: u32) -> Vector {
    from_fn(|byte| rt.to_le_bytes()[byte % 4] * (u[byte / 4] >> (byte % 4) & 1))
}

/// `Vd.x = vsetqfext(Vu, Rt)`: a hidden bit is set where its byte of `u` shares a bit with the same byte of `rt`.
pub fn set_qfext(u: &Vector, rt: u32) -> Hidden {
    from_fn(|lane| (0..4).map(|bit| u8::from(u[4 * lane + bit] & rt.to_le_bytes()[bit] != 0) << bit).sum())
}

/// `Vd = vmerge(Vu.x, Vv.w)`: the hidden bits of one register with the data of another.
pub fn vmerge_qf(u: &Hidden, v: &Vector) -> Qfloat {
    Qfloat { data: *v, hidden: *u }
}
