//! The operands of a product, as the caller gives them.

use crate::{Error, MAX_DEPTH, Precision, Result, Weights};

#[derive(Clone, Copy)]
pub(crate) enum Elements<'a> {
    Floats(&'a [f32]),
    Read(&'a (dyn Fn(usize, &mut [f32]) + Sync)),
    Integers(&'a [i8]),
}

/// Rows of K elements: the M rows of A, or the N rows of B.
///
/// A float row that holds a NaN or an infinity gives NaN in every result that depends on it.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub(crate) rows: usize,
    pub(crate) depth: usize,
    pub(crate) elements: Elements<'a>,
}

impl<'a> Matrix<'a> {
    /// A matrix of `len` elements in all. Fails unless `depth` is within the limits and they are whole rows of it.
    fn new(len: usize, depth: usize, elements: Elements<'a>) -> Result<Self> {
        if !(1..=MAX_DEPTH).contains(&depth) {
            return Err(Error::Invalid(format!("K is {depth}; it must be from 1 to {MAX_DEPTH}")));
        }
        if !len.is_multiple_of(depth) {
            return Err(Error::Invalid(format!("{len} elements are not whole rows of {depth}")));
        }
        Ok(Self { rows: len / depth, depth, elements })
    }

    /// Dense rows of floats.
    pub fn f32(elements: &'a [f32], depth: usize) -> Result<Self> {
        Self::new(elements.len(), depth, Elements::Floats(elements))
    }

    /// Dense rows of integers. They multiply other integers exactly, into [`Output::I32`].
    pub fn i8(elements: &'a [i8], depth: usize) -> Result<Self> {
        Self::new(elements.len(), depth, Elements::Integers(elements))
    }

    /// Rows of floats that `read` produces by index, for strided or quantised data.
    ///
    /// It is called from several threads, maybe more than once for a row, and must not use the device or drop weights.
    pub fn from_fn(rows: usize, depth: usize, read: &'a (dyn Fn(usize, &mut [f32]) + Sync)) -> Result<Self> {
        let too_many = || Error::Invalid(format!("{rows} rows are more than 2^32"));
        Ok(Self {
            rows: u32::try_from(rows).map_err(|_| too_many())? as usize,
            ..Self::new(0, depth, Elements::Read(read))?
        })
    }

    pub(crate) fn is_exact(&self) -> bool {
        matches!(self.elements, Elements::Integers(_))
    }

    pub(crate) fn check_range(&self, precision: Precision) -> Result<()> {
        let (Elements::Integers(all), Precision::Int4) = (self.elements, precision) else { return Ok(()) };
        all.iter().position(|value| !(-8..8).contains(value)).map_or(Ok(()), |at| {
            Err(Error::Invalid(format!("row {} holds {}, but int4 is from -8 to 7", at / self.depth, all[at])))
        })
    }

    /// Fills `out`, which is at least a row long, with a row and then zeros.
    pub(crate) fn read(&self, row: usize, out: &mut [f32]) {
        let (out, padding) = out.split_at_mut(self.depth);
        padding.fill(0.0);
        match self.elements {
            Elements::Floats(all) => out.copy_from_slice(&all[row * self.depth..][..self.depth]),
            Elements::Read(read) => read(row, out),
            Elements::Integers(all) => {
                out.iter_mut().zip(&all[row * self.depth..]).for_each(|(to, &from)| *to = from.into())
            }
        }
    }
}

/// B, the right-hand side of a product.
#[derive(Clone, Copy)]
pub enum Right<'a> {
    /// Weights that are on the device already.
    Resident(&'a Weights),
    /// An operand that is packed for this call only, such as attention's keys or values. Floats are taken as fp16.
    Transient(Matrix<'a>),
}

impl<'a> From<&'a Weights> for Right<'a> {
    fn from(weights: &'a Weights) -> Self {
        Self::Resident(weights)
    }
}

impl<'a> From<Matrix<'a>> for Right<'a> {
    fn from(matrix: Matrix<'a>) -> Self {
        Self::Transient(matrix)
    }
}

/// C, as M dense rows of N.
pub enum Output<'a> {
    /// For float operands.
    F32(&'a mut [f32]),
    /// For integer operands.
    I32(&'a mut [i32]),
}

impl<'a> From<&'a mut [f32]> for Output<'a> {
    fn from(elements: &'a mut [f32]) -> Self {
        Self::F32(elements)
    }
}

impl<'a> From<&'a mut [i32]> for Output<'a> {
    fn from(elements: &'a mut [i32]) -> Self {
        Self::I32(elements)
    }
}

/// Where a product's results go.
pub(crate) enum Sink<'a> {
    Dense(Output<'a>),
    Scattered(&'a (dyn Fn(usize, usize, &[f32]) + Sync)),
}

/// One product for [`Device::run`](crate::Device::run).
pub struct Product<'a> {
    pub(crate) a: Matrix<'a>,
    pub(crate) b: Right<'a>,
    pub(crate) c: Sink<'a>,
}

impl<'a> Product<'a> {
    /// C = A × Bᵀ. Fails unless the shapes and types agree.
    pub fn new(a: Matrix<'a>, b: impl Into<Right<'a>>, c: impl Into<Output<'a>>) -> Result<Self> {
        let b = b.into();
        let c = c.into();
        let (len, is_exact) = match &c {
            Output::F32(elements) => (elements.len(), false),
            Output::I32(elements) => (elements.len(), true),
        };
        let columns = check(a, b, is_exact)?;
        if a.rows.checked_mul(columns) != Some(len) {
            return Err(Error::Invalid(format!("C has {len} elements, not {} rows of {columns}", a.rows)));
        }
        Ok(Self { a, b, c: Sink::Dense(c) })
    }

    /// C = A × Bᵀ for floats, where the rows of C lie apart. `write` gets each run of a row once: the row's number, the
    /// run's first column, and its values. It is called from several threads, and must not use the device or drop weights.
    pub fn scattered(
        a: Matrix<'a>,
        b: impl Into<Right<'a>>,
        write: &'a (dyn Fn(usize, usize, &[f32]) + Sync),
    ) -> Result<Self> {
        let b = b.into();
        let is_exact = false;
        check(a, b, is_exact).map(|_| Self { a, b, c: Sink::Scattered(write) })
    }
}

/// Gives the columns of C if the operands agree with each other, and with its type. `is_exact` says that C holds integers.
fn check(a: Matrix, b: Right, is_exact: bool) -> Result<usize> {
    let (columns, depth, has_integers) = match b {
        Right::Resident(weights) => (weights.geometry.columns, weights.geometry.depth, weights.encoding.is_exact()),
        Right::Transient(matrix) => (matrix.rows, matrix.depth, matrix.is_exact()),
    };
    if a.depth != depth {
        return Err(Error::Invalid(format!("A has rows of {} and B has rows of {depth}", a.depth)));
    }
    if a.is_exact() != is_exact || has_integers != is_exact {
        return Err(Error::Invalid("A, B and C must be all floats, or all integers".into()));
    }
    // Only integers that meet int4 weights can be out of range. A transient B of integers is always int8, which holds any.
    if let Right::Resident(weights) = b {
        a.check_range(weights.geometry.precision)?;
    }
    Ok(columns)
}
