//! Loops down one column of some rows. The bounds are checked once, which lets the compiler overlap the steps.

use super::{V, Vector, fence, unroll};
use fastrpc_idl::VECTOR_BYTES;

/// A vector from each of some rows, which starts at any byte of the row.
#[derive(Clone, Copy)]
pub struct Shifted<'a> {
    vectors: &'a [Vector],
    pitch: usize,
    shift: usize,
}

impl<'a> Shifted<'a> {
    /// The first row's vector starts `offset` bytes into `vectors`, and the rows are `pitch` vectors apart. The vector
    /// after each must be there too.
    #[inline(always)]
    pub fn new(vectors: &'a [Vector], offset: usize, pitch: usize) -> Self {
        Self { vectors: &vectors[offset / VECTOR_BYTES..], pitch, shift: offset % VECTOR_BYTES }
    }
}

/// Goes down `count` rows, and sets one vector of each in `to`, where rows are `pitch` apart. `function` gets that
/// row's vectors of `a` and of `b`, which may start at any byte, and what `to` had. What it ignores is not loaded.
/// `WAYS` rows go at once, to fill the packets.
#[inline(always)]
pub fn zip_shifted<const WAYS: usize>(
    [a, b]: [Shifted; 2],
    (to, pitch): (&mut [Vector], usize),
    count: usize,
    function: impl Fn([V<f32>; 3]) -> Vector,
) {
    let Some(last) = count.checked_sub(1) else { return };
    // A shifted row needs the vector after its own too, so 1 is `beyond` for both operands.
    let reaches = |len: usize, pitch: usize, beyond: u64| last as u64 * pitch as u64 + beyond < len as u64;
    assert!(
        reaches(a.vectors.len(), a.pitch, 1) && reaches(b.vectors.len(), b.pitch, 1) && reaches(to.len(), pitch, 0)
    );
    let mut from = [a.vectors.as_ptr(), b.vectors.as_ptr()];
    let mut to = to.as_mut_ptr();
    let mut old = to.cast_const();
    // SAFETY: the cursors pass each row once, and the last was just checked in all three.
    let mut read = || unsafe {
        let [x, y] = from;
        let operands = [(*x).align(*x.add(1), a.shift).cast(), (*y).align(*y.add(1), b.shift).cast(), (*old).cast()];
        (from, old) = ([x.wrapping_add(a.pitch), y.wrapping_add(b.pitch)], old.wrapping_add(pitch));
        operands
    };
    let mut write = |result: Vector| {
        // SAFETY: as above.
        unsafe { *to = result };
        to = to.wrapping_add(pitch);
    };
    for _ in 0..count / WAYS {
        let mut results = [V::zero(); WAYS];
        unroll!(way < WAYS => results[way] = function(read()));
        unroll!(way < WAYS => write(results[way]));
        fence();
    }
    for _ in 0..count % WAYS {
        write(function(read()));
        fence();
    }
}

/// Yields every `pitch`th vector, in `count` groups of `ROWS`.
#[inline(always)]
pub fn strided_groups<const ROWS: usize>(
    vectors: &[Vector],
    pitch: usize,
    count: usize,
) -> impl DoubleEndedIterator<Item = [Vector; ROWS]> + ExactSizeIterator {
    assert!(count == 0 || (count as u64 * ROWS as u64 - 1) * (pitch as u64) < vectors.len() as u64);
    (0..count).map(
        #[inline(always)]
        move |group| {
            let mut rows = [V::zero(); ROWS];
            // SAFETY: the last index was just checked.
            unroll!(row < ROWS => rows[row] = unsafe { *vectors.get_unchecked((ROWS * group + row) * pitch) });
            rows
        },
    )
}

/// Every `pitch`th item, in `count` fours.
#[inline(always)]
pub fn strided_fours<T>(items: &[T], pitch: usize, count: usize) -> impl Iterator<Item = [&T; 4]> {
    assert!(count == 0 || (4 * count as u64 - 1) * (pitch as u64) < items.len() as u64);
    // SAFETY: the last index was just checked.
    let item = move |row: usize| unsafe { items.get_unchecked(row * pitch) };
    (0..count).map(move |four| [item(4 * four), item(4 * four + 1), item(4 * four + 2), item(4 * four + 3)])
}
