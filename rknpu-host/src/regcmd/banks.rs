//! The bank rule. A core's buffer is twelve banks; all of a task's A must fit in those not needed to stream B.

use crate::Precision;

/// The banks of a core's buffer, the CBUF, which A and B share.
pub const BANKS: usize = 12;
const BANK_ENTRIES: usize = 512;
pub const ENTRY_BYTES: usize = 64;
/// FEATURE_GRAINS has ten bits, and holds one more than the lines.
pub const MAX_LINES: usize = 1022;
/// The depth that one bank holds a kernel group of, in every precision.
pub const BANK_DEPTH: usize = 1024;
/// With one bank, a B of 32 or 64 KiB has hung boards until they were power-cycled. This leaves a margin.
pub const NARROW_B_BYTES: usize = 128 << 10;

/// The most banks that A has been seen to take beside a narrow B, in deep int8 tasks, and in tall form.
pub const PROVED_DATA_BANKS: usize = 8;
/// The rows of a line in tall form, and the greatest depth and rows that boards have run so.
pub const TALL_WIDTH: usize = 8;
pub const TALL_DEPTH: usize = 2048;
const TALL_ROWS: usize = 512;

/// The entries of a line of `width` rows. Lines do not share entries, so banks cannot be counted from bytes.
///
/// The rows of an int4 line are given whole entries, which is the only way in which boards have run them.
pub fn entries(precision: Precision, width: usize, depth: usize) -> usize {
    match precision {
        Precision::Int4 => width * precision.bytes(depth).div_ceil(ENTRY_BYTES),
        _ => shared_entries(precision, width, depth),
    }
}

/// The entries of a line whose rows lie end to end.
pub fn shared_entries(precision: Precision, width: usize, depth: usize) -> usize {
    precision.bytes(width * depth).div_ceil(ENTRY_BYTES)
}

/// Whether a row of int4 fills three quarters of its last entry.
pub fn ends_in_three_atoms(depth: usize) -> bool {
    Precision::Int4.bytes(depth) % ENTRY_BYTES == 3 * super::ATOM
}

/// The entries of a line in tall form. Rows that end in one atom or two share entries, and those that end in three do not.
pub fn tall_entries(depth: usize) -> usize {
    (if ends_in_three_atoms(depth) { entries } else { shared_entries })(Precision::Int4, TALL_WIDTH, depth)
}

/// The most rows of a task in tall form.
pub fn tall_rows(depth: usize) -> usize {
    (PROVED_DATA_BANKS * BANK_ENTRIES / tall_entries(depth) * TALL_WIDTH).min(TALL_ROWS)
}

pub fn data_banks(lines: usize, entries: usize) -> usize {
    (lines * entries).div_ceil(BANK_ENTRIES)
}

/// The banks below which a task is known to fail. int8 has been seen to fail with one bank where fp16 does not.
pub fn least_weight_banks(precision: Precision, depth: usize) -> usize {
    depth.div_ceil(BANK_DEPTH).max(if precision == Precision::Int8 && depth > 512 { 2 } else { 1 })
}

/// The banks that we leave for B. One is never enough, and fp16 is proved at every depth only with two kernel groups'.
pub fn safe_weight_banks(precision: Precision, depth: usize) -> usize {
    let groups = if precision == Precision::Fp16 { 2 } else { 1 };
    (groups * depth).div_ceil(BANK_DEPTH).clamp(2, BANKS - 1)
}

/// The rows of this depth that so many banks hold, a row to a line.
pub fn rows_in(banks: usize, precision: Precision, depth: usize) -> usize {
    (banks * BANK_ENTRIES / entries(precision, 1, depth).max(1)).min(MAX_LINES)
}

/// The most rows that one task of this depth is given.
pub fn max_rows(precision: Precision, depth: usize) -> usize {
    rows_in(BANKS - safe_weight_banks(precision, depth), precision, depth)
}

/// The FEATURE_GRAINS of int8 tasks that are deep and have many lines, which are known to work with no other.
pub fn required_grains(precision: Precision, depth: usize, lines: usize) -> Option<usize> {
    (precision == Precision::Int8 && depth > 4096 && lines >= 16).then_some(30)
}

/// The lines that fill two banks, as an even number. Boards have run int8 rows with no more grains than this.
pub fn two_banks_of_lines(entries: usize) -> usize {
    (2 * BANK_ENTRIES).div_ceil(entries).next_multiple_of(2)
}
