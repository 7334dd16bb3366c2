//! Loops over one column of a matrix, whose items are two vectors. The bounds are checked once, which lets the compiler overlap the steps.

use super::Vector;

/// Two neighbouring vectors of a row.
pub type Two = [Vector; 2];

/// Yields the first item of each row, for `count` groups of `ROWS` rows. A row is `pitch` items long. An item is two
/// neighbouring vectors.
#[inline(always)]
pub fn row_groups<const ROWS: usize>(items: &[Two], pitch: usize, count: usize) -> impl Iterator<Item = [Two; ROWS]> {
    assert!(reaches(items.len(), pitch, ROWS.strict_mul(count)));
    (0..count).map(
        #[inline(always)]
        // SAFETY: the last index was just checked.
        move |group| core::array::from_fn(|row| unsafe { *items.get_unchecked((ROWS * group + row) * pitch) }),
    )
}

/// Goes through `count` pairs of rows, which are `pitch` items long. An item is two neighbouring vectors. `function`
/// gets a pair's number and the first item of both its rows, and its result goes to those places in `to`. Without a
/// `from`, it works in place. Two pairs go at once, to fill the packets.
#[inline(always)]
pub fn map_row_pairs(
    from: Option<&[Two]>,
    to: &mut [Two],
    [pitch, count]: [usize; 2],
    function: impl Fn(usize, [Two; 2]) -> [Two; 2],
) {
    assert!(reaches(to.len().min(from.map_or(usize::MAX, <[_]>::len)), pitch, count.strict_mul(2)));
    let to = to.as_mut_ptr();
    let from = from.map_or(to.cast_const(), <[_]>::as_ptr);
    // SAFETY: each pair is below `count`, whose last row was just checked in both.
    unsafe {
        let read = |pair: usize| [*from.add(2 * pair * pitch), *from.add((2 * pair + 1) * pitch)];
        let write = |pair: usize, items| [*to.add(2 * pair * pitch), *to.add((2 * pair + 1) * pitch)] = items;
        for first in (0..count / 2).map(|two| 2 * two) {
            let both = [function(first, read(first)), function(first + 1, read(first + 1))];
            write(first, both[0]);
            write(first + 1, both[1]);
        }
        if count % 2 == 1 {
            write(count - 1, function(count - 1, read(count - 1)));
        }
    }
}

/// Whether a slice of `len` items has the first item of so many rows.
#[inline(always)]
fn reaches(len: usize, pitch: usize, rows: usize) -> bool {
    rows == 0 || ((rows - 1) as u64 * pitch as u64) < len as u64
}
