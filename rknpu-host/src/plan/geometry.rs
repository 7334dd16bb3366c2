//! How one matrix of weights is cut: along N into *panels*, each tied to a core, and along K into *slices*. The rows that
//! meet it are cut into *tiles*.

use crate::chip::TILE_DEPTH;
use crate::float::FP32_BYTES;
use crate::regcmd::{self, PROVED_DATA_BANKS, TALL_DEPTH, TALL_WIDTH, rk3576};
use crate::{Chip, Precision};
use std::ops::Range;

/// The largest K. Beyond it, int8 sums could overflow 32 bits.
pub const MAX_DEPTH: usize = (1 << 17) - TILE_DEPTH;
/// The bytes of a panel, unless the address window is fragmented.
pub const PANEL_BYTES: usize = 16 << 20;
/// Weights smaller than this stay on one core: streaming them takes less time than a submit.
const SPLIT_BYTES: usize = 128 << 10;
/// The columns of a panel that meets many rows. Rows of C more than 4 KiB apart slow the NPU down, and up to here that
/// costs no more than reading A for another panel does.
const PANEL_COLUMNS: usize = 1408;
/// The bytes of a row of A in one slice.
const SLICE_BYTES: usize = 2048;

/// What weights are packed for. Either layout gives right results at any M.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Layout {
    /// K in slices of at most 2 KiB, which leaves the banks room for many rows.
    #[default]
    Prefill,
    /// K whole, up to 8192, so that one row is one task and leaves no partial sums.
    Decode,
}

/// How a whole product's A and C lie in memory: the kind of [`Form`](regcmd::Form) that its tasks have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FormKind {
    /// A is `[row]`, and C `[slice][row]`.
    Row,
    /// For int4: A is `[slice][line][atom][row of the line]`, and C `[slice][tile][atom][row of the tile]`.
    Tall,
    /// On the RK3576: the same with a tile for a line, and each tile of C as that chip arranges it.
    Cube,
}

/// The shape of a packed B.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub chip: Chip,
    pub precision: Precision,
    pub layout: Layout,
    pub depth: usize,
    pub columns: usize,
    /// The rows that each row of A becomes: 2 if int8 activations meet int4 weights, else 1.
    pub halves: usize,
    /// The most that a slice has of the depth.
    pub slice_depth: usize,
    /// Whether the host multiplies one direction of it.
    pub has_lead: bool,
}

/// The tasks that some rows are shared among.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    /// The rows of each but the last.
    pub height: usize,
    /// Those of all. Except in row form, the last is padded to the same height with whatever lies there.
    pub rows: usize,
}

impl Tiling {
    pub fn tiles(self) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
        (0..self.rows).step_by(self.height).map(move |first| first..self.rows.min(first + self.height))
    }
}

/// Some columns of B, padded to whole kernel groups, and where they are multiplied.
#[derive(Clone, Debug)]
pub struct Panel {
    pub columns: Range<usize>,
    pub core: usize,
    pub space: usize,
}

/// Splits `0..len` into the fewest, most equal runs of at most `most`, cut at multiples of `unit`.
pub fn even_runs(len: usize, most: usize, unit: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let units = len.div_ceil(unit);
    let count = units.div_ceil((most / unit).max(1));
    (0..count).map(move |index| index * units / count * unit..len.min((index + 1) * units / count * unit))
}

impl Geometry {
    /// How weights are packed for activations that come as floats, with K as `depth` and N as `columns`. Prefill gets short
    /// slices, which leave the CBUF room for many rows, and decode the longest that a task takes. int4's are the same in
    /// both layouts.
    ///
    /// Beside int4 weights, a row of A is rounded to 8 bits and split into two `halves`, a row of high nibbles and one of
    /// low.
    pub fn new(chip: Chip, precision: Precision, layout: Layout, depth: usize, columns: usize) -> Self {
        let slice_depth = match (precision, layout, chip) {
            (Precision::Int4, ..) => TALL_DEPTH,
            (_, Layout::Prefill, _) => SLICE_BYTES / precision.bytes(1),
            (_, Layout::Decode, Chip::Rk3576) => rk3576::MAX_DEPTH,
            (_, Layout::Decode, _) => regcmd::MAX_SIDE,
        };
        let halves = if precision == Precision::Int4 { 2 } else { 1 };
        // A lead is a direction of int4 weights that the host multiplies itself. The caller sets this if their encoding has
        // one.
        Self { chip, precision, layout, depth, columns, halves, slice_depth, has_lead: false }
    }

    /// The packing of an operand that meets `rows` rows, once.
    pub fn transient(chip: Chip, precision: Precision, rows: usize, depth: usize, columns: usize) -> Self {
        Self::new(chip, precision, if rows == 1 { Layout::Decode } else { Layout::Prefill }, depth, columns)
    }

    pub fn form(self) -> FormKind {
        match (self.chip, self.precision) {
            (Chip::Rk3576, _) => FormKind::Cube,
            (_, Precision::Int4) => FormKind::Tall,
            _ => FormKind::Row,
        }
    }

    pub fn padded_depth(self) -> usize {
        self.depth.next_multiple_of(TILE_DEPTH)
    }

    pub fn row_bytes(self) -> usize {
        self.precision.bytes(self.padded_depth())
    }

    /// The bytes that a row of A becomes.
    pub fn a_bytes(self) -> usize {
        self.halves * self.row_bytes()
    }

    /// The bytes of partial sums that a row of A gives, for one slice and column.
    pub fn sum_bytes(self) -> usize {
        if self.precision == Precision::Int4 { size_of::<i16>() * self.halves } else { FP32_BYTES }
    }

    /// The runs of the padded depth that are packed and multiplied apart.
    pub fn slices(self) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
        // int8 slices are whole entries of the banks. int4's must be free to be as long as is safe.
        let unit = if self.precision == Precision::Int4 { TILE_DEPTH } else { regcmd::ENTRY_BYTES };
        even_runs(self.padded_depth(), self.slice_depth, unit)
    }

    /// The rows of A whose atoms share cache lines, and which one thread therefore takes together.
    pub fn band(self) -> usize {
        match self.form() {
            FormKind::Row => 1,
            FormKind::Tall => TALL_WIDTH / self.halves,
            FormKind::Cube => *rk3576::ROWS.start(),
        }
    }

    /// The most rows of A in one task, for a slice of this `depth` and so many `columns`. This keeps inside what has run on
    /// boards, which can be less than the banks allow.
    ///
    /// A is the activations, and B the weights, whose `columns` these are. `Cube` is the RK3576's form, and `Tall`
    /// that for int4, where a row of int8 activations becomes two `halves`.
    pub fn tile_rows(self, depth: usize, columns: usize) -> usize {
        let by_banks = regcmd::max_rows(self.precision, depth);
        let in_proved_banks = by_banks.min(regcmd::rows_in(PROVED_DATA_BANKS, self.precision, depth));
        match (self.form(), self.precision, depth) {
            (FormKind::Cube, ..) => (rk3576::ENTRIES / depth.div_ceil(regcmd::ENTRY_BYTES)).min(*rk3576::ROWS.end()),
            (FormKind::Tall, ..) => regcmd::tall_rows(depth) / self.halves,
            // Boards have run only four rows at these depths.
            (_, Precision::Int8, 3073..4096) => 4,
            // Deep int8, and any task with a narrow B, has been seen to run only with A in fewer banks.
            (_, Precision::Int8, 1025..) => in_proved_banks,
            _ if self.precision.bytes(depth) * columns <= regcmd::NARROW_B_BYTES => in_proved_banks,
            _ => by_banks,
        }
    }

    /// The same for all slices: the fewest that any of them allows.
    pub fn most_tile_rows(self, columns: usize) -> usize {
        self.slices().map(|slice| self.tile_rows(slice.len(), columns)).min().unwrap_or(1)
    }

    /// Cuts `rows` evenly into the fewest tiles that tasks can take, for a panel of so many `columns`.
    ///
    /// With [`FormKind::Row`] the last tile may be shorter. The other forms pad it, and ignore `columns`.
    pub fn tiling(self, rows: usize, columns: usize) -> Tiling {
        let count = rows.div_ceil(self.most_tile_rows(columns));
        // A tall tile is whole lines, of `band` rows each. An RK3576's tile has one row, or else at least the start of
        // `ROWS`, as boards have run none between.
        let height = match (self.form(), rows.div_ceil(count)) {
            (FormKind::Row, height) => return Tiling { height, rows },
            (FormKind::Tall, height) => height.next_multiple_of(self.band()),
            (FormKind::Cube, 1) => 1,
            (FormKind::Cube, height) => height.max(*rk3576::ROWS.start()),
        };
        Tiling { height, rows: rows.next_multiple_of(height) }
    }

    /// The most columns of a task with so many rows.
    pub fn task_columns(self, rows: usize) -> usize {
        if self.chip == Chip::Rk3576 && rows > 1 { rk3576::TALL_COLUMNS } else { regcmd::MAX_COLUMNS }
    }

    /// Cuts N into panels of whole kernel groups, each of at most `most_bytes` unless one group is more.
    ///
    /// They are dealt to `cores`, from the index `turn` on; the turn moves on by one for each panel. Their address space is
    /// left at 0, for the caller to set.
    pub fn panels(self, cores: &[usize], most_bytes: usize, turn: &mut usize) -> impl Iterator<Item = Panel> {
        let group = self.precision.tile().columns;
        let groups = self.columns.div_ceil(group);

        // The fewest panels that keep to the limits on columns and on bytes. Panels for many rows are narrower, as rows of
        // C that lie far apart slow the NPU down. An RK3576 gets the narrower ones in both layouts, which is a choice.
        let is_wide = self.layout == Layout::Decode && self.chip != Chip::Rk3576;
        let widest = (if is_wide { regcmd::MAX_COLUMNS } else { PANEL_COLUMNS }).min(most_bytes / self.row_bytes());
        let fewest = groups.div_ceil((widest / group).max(1));

        // Unless the matrix is small, every core gets as many.
        let is_small = groups * group * self.row_bytes() < SPLIT_BYTES;
        let count = if is_small { fewest } else { fewest.next_multiple_of(cores.len()).min(groups) };
        let first = *turn;
        *turn = (first + count) % cores.len();
        (0..count).map(move |index| Panel {
            columns: index * groups / count * group..(index + 1) * groups / count * group,
            core: cores[(first + index) % cores.len()],
            space: 0,
        })
    }
}
