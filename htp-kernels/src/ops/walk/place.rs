//! Where a thread's tiles are.

use core::ops::Range;
use fastrpc_idl::walk::{OUTER, Walk};

/// Where a tile is. It is kept to six doublewords, which the compiler moves without calling `memcpy`.
#[derive(Clone, Default)]
#[repr(align(8))]
pub(super) struct Place {
    pub first_column: usize,
    pub columns: usize,
    pub first_row: usize,
    pub rows: usize,
    pub outer: [u32; OUTER],
    /// The sweeps that are made over this tile: all of them if it has whole rows, else one.
    pub sweeps: Range<u8>,
    /// Whether it has the last column.
    pub ends: bool,
    /// Whether the walk descends, and the thread has more rows to come.
    pub has_rows_below: bool,
}

impl Place {
    /// Vectors in a row of fp32, made even.
    pub fn len(&self) -> usize {
        self.columns.div_ceil(64) * 2
    }
}

/// The tiles of one thread.
pub(super) struct Places<'a> {
    walk: &'a Walk,
    /// The thread has the first of these, and then takes turns with the others.
    units: Range<usize>,
    /// The latest tile.
    place: Place,
    /// Whether that is part of a unit that has more.
    goes_on: bool,
}

impl<'a> Places<'a> {
    #[inline(always)]
    pub fn new(walk: &'a Walk, units: Range<usize>) -> Self {
        Self { walk, units, place: Place::default(), goes_on: false }
    }

    /// Moves `place` to the thread's next tile. A *unit* is the tiles that one thread must do in order. They go down
    /// the rows if the walk `descends`, or else along them, once for each of its `sweeps`. With neither, a unit is one
    /// tile. After that comes the thread's next unit, and the threads take those in turn. The walk's `size` and `tile`
    /// are columns and then rows. `place.sweeps` is a range, since a tile with whole rows makes all sweeps in one
    /// visit.
    #[inline(never)]
    fn advance(&mut self) {
        let walk = self.walk;
        let place = &mut self.place;
        if !self.goes_on {
            start(walk, self.units.start as u32, place);
            self.units.start += walk.threads as usize;
        } else if place.has_rows_below {
            place.first_row += place.rows;
            place.rows = place.rows.min(walk.size[1] as usize - place.first_row);
        } else if place.ends {
            (place.first_column, place.sweeps) = (0, place.sweeps.end..place.sweeps.end + 1);
        } else {
            place.first_column += place.columns;
        }
        let left = walk.size[0] as usize - place.first_column;
        assert!(walk.tile[0] > 0 && place.rows > 0, "a tile cannot be empty");
        place.columns = left.min(walk.tile[0] as usize);
        place.ends = place.columns == left;
        place.has_rows_below = walk.descends != 0 && place.first_row + place.rows < walk.size[1] as usize;
        self.goes_on = place.has_rows_below || walk.sweeps > 0 && (!place.ends || place.sweeps.end < walk.sweeps as u8);
    }
}

/// Moves `place` to the first tile of a *unit*, the tiles that one thread does in order.
///
/// It stops dividing once the unit's number is used up, and leaves the higher outer indices alone. They are still 0,
/// since a thread's units come in rising order.
#[inline(always)]
fn start(walk: &Walk, unit: u32, place: &mut Place) {
    // The digits of a unit's number are its tile along the rows, its tile down them, and its outer indices.
    let [columns, rows, outer @ ..] = &walk.radices;
    let (number, along) = columns.div_rem(unit);
    let (mut number, down) = rows.div_rem(number);
    let mut dim = 0;
    while number != 0 {
        assert!(dim < OUTER, "the walk has too few units");
        (number, place.outer[dim]) = outer[dim].div_rem(number);
        dim += 1;
    }
    let first_column = along * walk.tile[0];
    let first_row = down * walk.tile[1];
    assert!(first_column < walk.size[0] && first_row < walk.size[1], "a tile is beyond its walk");
    (place.first_column, place.first_row) = (first_column as usize, first_row as usize);
    place.rows = walk.tile[1].min(walk.size[1] - first_row) as usize;
    // A *sweep* is one of the kernel's trips along a row. A tile makes one if the row is wider than it, and otherwise
    // all.
    place.sweeps = if walk.size[0] > walk.tile[0] { 0..1 } else { 0..walk.sweeps as u8 };
}

impl Iterator for Places<'_> {
    type Item = Place;

    #[inline(always)]
    fn next(&mut self) -> Option<Place> {
        (self.goes_on || !self.units.is_empty()).then(|| {
            self.advance();
            self.place.clone()
        })
    }
}
