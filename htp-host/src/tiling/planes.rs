//! Planes: the same byte of each of a stripe's 32 rows. Working on planes moves all the rows at once.

use super::ROWS;
use bytemuck::{cast, cast_ref};
use std::array::from_fn;
use wide::{u8x16, u64x2};

/// 32 bytes, one per row. The lanes are wide because few machines can shift bytes; masks keep the rows apart.
pub(super) type Plane = [u64x2; 2];

pub(super) const EMPTY: Plane = [u64x2::ZERO; 2];

const _: () = assert!(cfg!(target_endian = "little"), "the DSP shares memory with a little-endian CPU");

/// The side of the squares of bytes that are transposed: a CPU's vector, and half a plane.
pub(super) const SIDE: usize = 16;

/// The most bytes of a row that are turned into planes at once. They then stay in the first-level cache.
pub(super) const SPAN: usize = 512;

/// Alternates the bytes of the first half of `vectors` with those of the second.
#[inline(always)]
fn shuffle<const N: usize>(vectors: [u8x16; N]) -> [u8x16; N] {
    let mut shuffled = vectors;
    for index in 0..N / 2 {
        let first = vectors[index];
        let second = vectors[index + N / 2];
        shuffled[2 * index] = first.interleave_low(second);
        shuffled[2 * index + 1] = first.interleave_high(second);
    }
    shuffled
}

/// Transposes 16 × 16 bytes.
///
/// A byte's place has four bits for its vector and four for its lane. Each shuffle rotates those eight by one, so four
/// shuffles swap the two.
#[inline(always)]
fn transpose(square: [u8x16; SIDE]) -> [u8x16; SIDE] {
    shuffle(shuffle(shuffle(shuffle(square))))
}

/// Reads up to 16 bytes of a row from `at` on, with zeros for what is not there.
#[inline(always)]
fn piece(row: &[u8], at: usize) -> u8x16 {
    #[cold]
    fn short(rest: &[u8]) -> u8x16 {
        cast(from_fn::<u8, SIDE, _>(|index| rest.get(index).copied().unwrap_or(0)))
    }
    row.get(at..at + SIDE).map_or_else(|| short(row.get(at..).unwrap_or(&[])), bytemuck::pod_read_unaligned)
}

/// Sets `planes` to the bytes of up to 32 `rows` from `start` on: plane `i` has byte `start + i` of each. Absent rows count as
/// zeros, as do bytes past a row's end.
pub(super) fn split(rows: &[&[u8]], start: usize, planes: &mut [[Plane; SIDE]]) {
    // Each half of a plane has 16 rows, and is made by transposing squares of 16 bytes.
    for half in 0..2 {
        let rows: [&[u8]; SIDE] = from_fn(|row| rows.get(SIDE * half + row).copied().unwrap_or(&[]));
        for (index, planes) in planes.iter_mut().enumerate() {
            let mut square = [u8x16::ZERO; SIDE];
            square.iter_mut().zip(rows).for_each(|(bytes, row)| *bytes = piece(row, start + SIDE * index));
            planes.iter_mut().zip(transpose(square)).for_each(|(plane, bytes)| plane[half] = cast(bytes));
        }
    }
}

/// Transposes `planes` back into up to 32 `rows`: byte `i` of each row comes from plane `i`, which has a byte for every
/// row. It undoes [`split`], in squares of 16 rows by 16 planes.
///
/// The rows must end within the last 16 planes.
pub(super) fn join(planes: &[[Plane; SIDE]], rows: &mut [&mut [u8]]) {
    for (half, rows) in rows.chunks_mut(SIDE).enumerate() {
        for (index, planes) in planes.iter().enumerate() {
            for (row, bytes) in rows.iter_mut().zip(transpose(planes.map(|plane| cast(plane[half])))) {
                let rest = &mut row[SIDE * index..];
                match rest.first_chunk_mut() {
                    Some(whole) => *whole = bytes.to_array(),
                    None => rest.copy_from_slice(&bytes.to_array()[..rest.len()]),
                }
            }
        }
    }
}

/// Transposes `BYTES` planes into 32 groups of `BYTES` bytes, one for each row. A plane has one byte of each of 32 rows, in
/// two halves of 16. `BYTES` is 1, 2 or 4.
#[inline(always)]
pub(super) fn interleave<const BYTES: usize>(planes: &[Plane]) -> [[u8; BYTES]; ROWS] {
    let planes = planes.first_chunk::<BYTES>().expect("a section has its planes");
    // A byte's index in its half has the bits of its plane above those of its row. Each shuffle moves the top bit to the bottom.
    let half = |half: usize| {
        (0..BYTES.ilog2()).fold(from_fn::<u8x16, BYTES, _>(|byte| cast(planes[byte][half])), |bytes, _| shuffle(bytes))
    };
    cast([half(0), half(1)])
}

/// Transposes 32 `groups` of `BYTES` bytes, one for each row, into the first `BYTES` `planes`. Plane `i` gets byte `i` of
/// every row, in two halves of 16 rows. It undoes [`interleave`].
#[inline(always)]
pub(super) fn separate<const BYTES: usize>(groups: &[[u8; BYTES]; ROWS], planes: &mut [Plane]) {
    // A byte's index in its half has four bits for its row, above those for its plane. Each shuffle rotates the index left by
    // one bit, so four move the row to the bottom.
    let halves = cast_ref::<_, [[[u8; SIDE]; BYTES]; 2]>(groups)
        .map(|half| shuffle(shuffle(shuffle(shuffle(half.map(u8x16::from_array))))));
    for (byte, plane) in planes[..BYTES].iter_mut().enumerate() {
        *plane = halves.map(|half| cast(half[byte]));
    }
}
