//! Vectors that several threads reach at once, each its own part: those of resident tensors.

use super::{V, Vector};
use core::cell::Cell;
use fastrpc_idl::VECTOR_BYTES;

/// Vectors that may be written while they are shared, and may be the same as another argument's.
pub type Cells = [Cell<Vector>];

/// Turns vectors that are borrowed alone into ones that can be shared.
#[inline(always)]
pub fn cells(vectors: &mut [Vector]) -> &Cells {
    Cell::from_mut(vectors).as_slice_of_cells()
}

/// One vector of each of some rows. Its bounds are checked once.
#[derive(Clone, Copy)]
pub struct Column<'a> {
    cells: &'a Cells,
    pitch: usize,
    rows: usize,
}

impl<'a> Column<'a> {
    /// Takes every `pitch`th vector, for so many `rows`. With a `pitch` of 0, all rows are the same.
    #[inline(always)]
    pub fn new(cells: &'a Cells, pitch: usize, rows: usize) -> Self {
        assert!(rows == 0 || ((rows - 1) as u64 * pitch as u64) < cells.len() as u64);
        Self { cells, pitch, rows }
    }

    #[inline(always)]
    pub fn rows(self) -> usize {
        self.rows
    }

    /// So many of its rows, from `first` on.
    #[inline(always)]
    pub fn part(self, first: usize, rows: usize) -> Self {
        assert!(first + rows <= self.rows);
        Self::new(&self.cells[first * self.pitch..], self.pitch, rows)
    }

    /// Sets its rows to the first of some vectors.
    #[inline(always)]
    pub fn fill(self, from: &[Vector]) {
        assert!((1..=from.len()).contains(&self.rows));
        let to = self.cells.as_ptr() as usize;
        let step = self.pitch * VECTOR_BYTES;
        // SAFETY: 1 and 2 were checked, here and in `new`. Cells may be written through a shared reference.
        unsafe { copy_strided(from.as_ptr() as usize, to, VECTOR_BYTES, step, self.rows) }
    }

    #[inline(always)]
    pub(super) fn get(self, row: usize) -> Vector {
        self.cells[row * self.pitch].get()
    }

    #[inline(always)]
    pub(super) fn pitch(self) -> usize {
        self.pitch
    }

    /// Its first row, which may be written.
    #[inline(always)]
    pub(super) fn as_ptr(self) -> *const Vector {
        self.cells.as_ptr().cast()
    }
}

/// Copies `count` lines of `bytes`. Each side is an address and the bytes from one line to the next.
///
/// # Safety
/// 1. Both sides must be in VTCM. The rest of the source's first and last vectors is read too.
/// 2. They must not overlap.
#[inline(never)]
pub unsafe fn copy_lines(from: (usize, usize), to: (usize, usize), mut bytes: usize, mut count: usize) {
    if bytes == 0 || count == 0 {
        return;
    }
    // Lines that follow one another on both sides are one long line.
    if from.1 == bytes && to.1 == bytes {
        bytes *= count;
        count = 1;
    }
    let is_aligned = (from.0 | from.1 | to.0 | to.1 | bytes).is_multiple_of(VECTOR_BYTES);
    // SAFETY: 1 and 2 are this function's own. The other obligations were just checked.
    unsafe {
        if is_aligned {
            return copy_vectors(from, to, bytes / VECTOR_BYTES, count);
        }
        (0..count).for_each(|line| copy_bytes(from.0 + line * from.1, to.0 + line * to.1, bytes));
    }
}

/// Copies `count` lines of `len` whole vectors. Each side is an address and the bytes from one line to the next.
///
/// # Safety
/// 1. Both sides must be in VTCM.
/// 2. They must not overlap.
/// 3. All addresses and strides must be whole vectors, and neither `len` nor `count` may be 0.
#[inline(always)]
unsafe fn copy_vectors(from: (usize, usize), to: (usize, usize), len: usize, count: usize) {
    // The longer of the two directions is the inner loop. Each is a count of steps, the bytes of a step in the source,
    // and those in the target.
    let along = (len, VECTOR_BYTES, VECTOR_BYTES);
    let across = (count, from.1, to.1);
    let (inner, outer) = if len >= count { (along, across) } else { (across, along) };
    for index in 0..outer.0 {
        // SAFETY: 1 and 2 follow from this function's 1 and 3.
        unsafe { copy_strided(from.0 + index * outer.1, to.0 + index * outer.2, inner.1, inner.2, inner.0) }
    }
}

/// Copies `count` vectors, at a step in bytes on each side. One packet loads a vector and stores it, which the
/// compiler's own loop takes two for. The arguments come in r0 to r4, and `.cur` lets the store see the load of its own
/// packet.
///
/// # Safety
/// 1. Both sides must have `count` vectors at those steps.
/// 2. `count` must not be 0.
#[unsafe(naked)]
unsafe extern "C" fn copy_strided(from: usize, to: usize, from_step: usize, to_step: usize, count: usize) {
    core::arch::naked_asm!(
        "m0 = r2",
        "m1 = r3",
        "loop0(2f,r4)",
        "2:",
        "{{ v0.cur = vmem(r0++m0); vmem(r1++m1) = v0 }}:endloop0",
        "jumpr r31",
    )
}

/// Copies one line of any length and alignment, by whole vectors of the target.
///
/// # Safety
/// 1. Both sides must be in VTCM.
/// 2. They must not overlap.
/// 3. `bytes` must not be 0.
#[inline(never)]
unsafe fn copy_bytes(from: usize, to: usize, bytes: usize) {
    let first = to / VECTOR_BYTES;
    let end = (to + bytes).div_ceil(VECTOR_BYTES);
    let sources = from / VECTOR_BYTES..(from + bytes).div_ceil(VECTOR_BYTES);
    for index in first..end {
        let address = index * VECTOR_BYTES;

        // The bytes for this vector start here, and in general straddle two vectors of the source.
        let source = (from + address).wrapping_sub(to);
        // What would come from beyond the line is not stored, so the nearest vector within it stands in.
        let load = |index: usize| {
            let address = index.max(sources.start).min(sources.end - 1) * VECTOR_BYTES;
            // SAFETY: the vector holds some of the source line, which is in VTCM by 1.
            unsafe { (address as *const Vector).read_volatile() }
        };
        let value = load(source / VECTOR_BYTES).align(load(source / VECTOR_BYTES + 1), source % VECTOR_BYTES);

        // A mask of the vector's bytes that lie before an address. Those of the line are before its end, and not before
        // its start.
        let before = |edge: usize| match edge.saturating_sub(address) {
            0 => V::zero(),
            bytes @ 1..VECTOR_BYTES => V::<u8>::splat(0xff).align(V::zero(), VECTOR_BYTES - bytes),
            _ => V::<u8>::splat(0xff),
        };
        // SAFETY: 1. The mask has only bytes of the target line.
        unsafe { store_where(before(to + bytes) ^ before(to), address, value) };
    }
}

/// Stores the bytes that are set in `mask`. Another thread may be writing the others.
///
/// # Safety
/// 1. Those bytes of the vector at `address` must be valid to write.
#[inline(always)]
unsafe fn store_where(mask: Vector, address: usize, value: Vector) {
    /// Does the store in assembly, since the compiler cannot select the intrinsic for it. Each byte of the first vector
    /// that is not zero selects that byte of the second.
    ///
    /// # Safety
    /// 1. As for `store_where`.
    /// 2. `mask_and_value` must be valid to read.
    #[unsafe(naked)]
    unsafe extern "C" fn masked_store(mask_and_value: *const [Vector; 2], address: usize) {
        core::arch::naked_asm!(
            "{{ v0 = vmem(r0+#0); r2 = #-1 }}",
            "{{ v1 = vmem(r0+#1); q0 = vand(v0,r2) }}",
            "if (q0) vmem(r1+#0) = v1",
            "jumpr r31",
        )
    }
    // SAFETY: 1 is this function's own. 2. It is a reference.
    unsafe { masked_store(&[mask, value], address) }
}
