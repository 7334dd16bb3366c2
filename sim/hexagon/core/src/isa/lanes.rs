//! Argument and result types of the HVX tables, and the loops over lanes, written so that the compiler vectorises them.

use super::{Argument, Outcome};
use crate::Thread;
use crate::op::MicroOp;
pub(super) use crate::thread::Vector;
use crate::thread::{Origin, vector_index};
use bytemuck::{Pod, Zeroable};
use std::marker::PhantomData;

// A vector as lanes of bytes, halfwords or words, signed or unsigned, as in the suffixes `.b` to `.uw`.
pub type B = [i8; 128];
pub type Ub = [u8; 128];
pub type H = [i16; 64];
pub type Uh = [u16; 64];
pub type W = [i32; 32];
pub type Uw = [u32; 32];
/// A register whose lanes do not matter.
pub type V = [u64; 16];
/// A predicate: each byte is 0 or 0xFF.
pub type Q = Ub;

/// Two vector registers, the low one first.
pub struct Pair<T>(PhantomData<T>);
/// A scalar register, as a word or as an array of lanes.
pub struct R<T>(PhantomData<T>);
/// A scalar pair, as an array of lanes.
pub struct Rr<T>(PhantomData<T>);

// A scalar register as such lanes.
pub type Rb = R<[i8; 4]>;
pub type Rub = R<[u8; 4]>;
pub type Rh = R<[i16; 2]>;
pub type Ruh = R<[u16; 2]>;
pub type Rw = R<u32>;

impl<T: Pod, const N: usize> Argument for [T; N]
where
    [T; N]: Pod,
{
    type Value<'a> = &'a [T; N];

    #[inline(always)]
    fn get<'a>(thread: &'a Thread, op: &MicroOp, n: usize) -> &'a [T; N] {
        bytemuck::cast_ref(&thread.v[vector_index(op.src[n][0])])
    }

    #[inline(always)]
    fn origin(thread: &Thread, op: &MicroOp, n: usize) -> Origin {
        thread.origin[vector_index(op.src[n][0])]
    }
}

impl<T: Pod> Argument for Pair<T> {
    type Value<'a> = [&'a T; 2];

    #[inline(always)]
    fn get<'a>(thread: &'a Thread, op: &MicroOp, n: usize) -> [&'a T; 2] {
        [
            bytemuck::cast_ref(&thread.v[vector_index(op.src[n][0])]),
            bytemuck::cast_ref(&thread.v[vector_index(op.src[n][1])]),
        ]
    }
}

impl<T: Pod> Argument for R<T> {
    type Value<'a> = T;

    #[inline(always)]
    fn get(thread: &Thread, op: &MicroOp, n: usize) -> T {
        bytemuck::cast(thread.word(op, n))
    }
}

impl<T: Pod> Argument for Rr<T> {
    type Value<'a> = T;

    #[inline(always)]
    fn get(thread: &Thread, op: &MicroOp, n: usize) -> T {
        bytemuck::cast(thread.double(op, n))
    }
}

impl Thread {
    #[inline(always)]
    pub(super) fn put_vector(&mut self, index: u8, value: Vector, origin: Origin) {
        self.v[vector_index(index)] = value;
        self.origin[vector_index(index)] = origin;
    }
}

impl Outcome for Vector {
    #[inline(always)]
    fn put(self, thread: &mut Thread, op: &MicroOp, origin: Origin) {
        thread.put_vector(op.dst[0], self, origin);
    }
}

/// A pair, the low register first.
impl Outcome for [Vector; 2] {
    #[inline(always)]
    fn put(self, thread: &mut Thread, op: &MicroOp, origin: Origin) {
        thread.put_vector(op.dst[0], self[0], origin);
        thread.put_vector(op.dst[1], self[1], origin);
    }
}

/// A vector and a predicate.
impl Outcome for (Vector, Vector) {
    #[inline(always)]
    fn put(self, thread: &mut Thread, op: &MicroOp, origin: Origin) {
        thread.put_vector(op.dst[0], self.0, origin);
        thread.put_vector(op.dst[2], self.1, origin);
    }
}

/// A vector whose lane `i` is `lane(i)`; the lane's type decides how many there are.
#[inline(always)]
pub fn each<T: Pod>(lane: impl Fn(usize) -> T) -> Vector {
    let mut vector = Vector::zeroed();
    let lanes: &mut [T] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut vector));
    #[expect(clippy::needless_range_loop, reason = "a constant trip count lets the bounds checks in `lane` vanish")]
    for i in 0..128 / size_of::<T>() {
        lanes[i] = lane(i);
    }
    vector
}

/// A pair of vector registers, the low one first, whose register `half` has `lane(half, i)` in lane `i`.
#[inline(always)]
pub fn both<T: Pod>(lane: impl Fn(usize, usize) -> T) -> [Vector; 2] {
    [
        each(
            #[inline(always)]
            |i| lane(0, i),
        ),
        each(
            #[inline(always)]
            |i| lane(1, i),
        ),
    ]
}

/// A pair of wide lanes from narrow lanes `k`: the even ones in the low register and the odd ones in the high.
#[inline(always)]
pub fn widen<T: Pod>(lane: impl Fn(usize) -> T) -> [Vector; 2] {
    both(
        #[inline(always)]
        |half, i| lane(2 * i + half),
    )
}

/// Byte or halfword `k`, read as part of a lane twice as wide. Unlike `u[k]`, that vectorises when `k` steps by two. The
/// vector `u` has `N` lanes: 128 bytes or 64 halfwords.
#[inline(always)]
pub fn at<T: Pod + Into<i32>, const N: usize>(u: &[T; N], k: usize) -> i32 {
    let bytes: &[u8] = bytemuck::cast_slice(u);
    let wide = match N {
        128 => u16::from_le_bytes(bytes.as_chunks().0[k / 2]).into(),
        _ => u32::from_le_bytes(bytes.as_chunks().0[k / 2]),
    };
    let lane = wide >> (k % 2 * 8 * size_of::<T>());
    bytemuck::pod_read_unaligned::<T>(&lane.to_le_bytes()[..size_of::<T>()]).into()
}

/// Narrow lanes from two vectors of wide ones: the even lanes from `even` and the odd from `odd`.
#[inline(always)]
pub fn narrow<S: Copy, T: Into<i32>, const N: usize>(odd: &[S; N], even: &[S; N], lane: impl Fn(S) -> T) -> Vector {
    match N {
        64 => each(|i| (lane(odd[i]).into() << 8 | lane(even[i]).into() & 0xFF) as u16),
        _ => each(|i| lane(odd[i]).into() << 16 | lane(even[i]).into() & 0xFFFF),
    }
}

/// One vector of the lanes of two, each narrowed by `lane`: all those of `low`, and then all those of `high`.
#[inline(always)]
pub fn concatenate<S: Copy, T: Pod, const N: usize>(high: &[S; N], low: &[S; N], lane: impl Fn(S) -> T) -> Vector {
    let mut vector = Vector::zeroed();
    let lanes: &mut [T] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut vector));
    for i in 0..N {
        (lanes[i], lanes[N + i]) = (lane(low[i]), lane(high[i]));
    }
    vector
}

#[inline(always)]
pub fn vector<T: Pod>(lanes: &T) -> Vector {
    bytemuck::cast(*lanes)
}

/// A lane, widened so that sums and 16-bit products are exact.
#[inline(always)]
pub fn int(lane: impl Into<i32>) -> i32 {
    lane.into()
}

/// A lane, widened so that 32-bit products are exact.
#[inline(always)]
pub fn long(lane: impl Into<i64>) -> i64 {
    lane.into()
}

macro_rules! saturations {
    ($($name:ident: $from:ty => $to:ty;)*) => {$(
        #[inline(always)]
        pub fn $name(x: $from) -> $to {
            x.clamp(<$to>::MIN.into(), <$to>::MAX.into()) as $to
        }
    )*};
}

saturations! {
    sat_b: i32 => i8;
    sat_ub: i32 => u8;
    sat_h: i32 => i16;
    sat_uh: i32 => u16;
    sat_w: i64 => i32;
}
