//! Register programs: synthesis from named fields, validation, and a text format.
//!
//! A program is a list of 64-bit [`Word`]s: register writes, then a four-word trailer that links to the next program
//! and starts the blocks.

mod banks;
mod fields;
mod hazards;
mod matmul;
mod program;
pub(crate) mod rk3576;
mod stage;
mod stream;
mod text;

pub use banks::{BANKS, max_rows};
pub use matmul::{Addresses, Form, Matmul};
pub use program::{Pass, Program};
pub use stage::{Operation, Sum};
pub use stream::{Word, chip_of};
pub use text::{Difference, completed, describe, describe_for, diff, format, parse, tasks};

pub(crate) use banks::{ENTRY_BYTES, NARROW_B_BYTES, PROVED_DATA_BANKS, TALL_DEPTH, TALL_WIDTH, rows_in, tall_rows};
pub(crate) use hazards::MAX_COLUMNS;
pub(crate) use matmul::MAX_SIDE;
pub(crate) use program::Operand;
pub(crate) use stage::{ATOM, Affine, Cube, Lookup, OutputStage, TABLE_ENTRIES, TABLE_REACH, TABLE_STEP, Tables};
pub(crate) use stream::{Dialect, PROGRAM_ALIGNMENT, TRAILER, Task, link};
pub(crate) use text::lines;
