//! Kernels that treat each element alone.

use super::Tile;
use crate::CHIP;
use crate::hvx::{self, V, fill_from};
use crate::math::int;
use crate::ops::{convert, pointwise};
use fastrpc_idl::pointwise::{Combine, Formula, Function};

/// Computes `Kernel::Map`: applies the formula's function to `a`, and combines that with any `b`. An input with a pitch
/// of 0 has one row, which serves for all.
#[inline(never)]
pub(super) fn map(Tile { inputs: [a, b, ..], outputs: [y, _], at, args, .. }: Tile) {
    // Padding is computed with the rest, since one long loop is faster than many short ones.
    let whole = at.rows * y.pitch;
    let a_len = if a.pitch == 0 { a.vectors.len() } else { at.rows * a.pitch };
    if args.formula.function != Function::Identity as u32 {
        pointwise::apply(&args.formula, &mut a.vectors[..a_len]);
    }
    if a.pitch == y.pitch && (b.pitch == y.pitch || !b.is_present()) {
        return pointwise::combine(&args.formula, a.source(), b.source(), &mut y.vectors[..whole]);
    }
    for row in 0..at.rows {
        let results = &mut y.vectors[row * y.pitch..][..y.pitch];
        pointwise::combine(&args.formula, &a.source()[row * a.pitch..], &b.source()[row * b.pitch..], results);
    }
}

/// Adds the second input to the first, if the formula combines them by a plain sum, and says whether it has. The first
/// must be resident, and be the output too: see [`is_in_place`](super::port::is_in_place). The formula's function needs
/// no check, as the host lends that input to the kernel only if it is the identity.
#[inline(never)]
pub(super) fn add_in_place(Tile { inputs: [a, b, ..], args, .. }: &mut Tile) -> bool {
    let is_sum = args.formula.combine == Combine::Add as u32 && b.pitch == a.pitch;
    // Before v79 a plain sum does not round as the CPU's does.
    if !CHIP.extended_qfloat || !is_sum || !a.lent.is_apart_from(&b.lent) {
        return false;
    }
    let rows = a.lent.cells();
    let terms = &b.source()[..rows.len()];
    // A sweep does all but the last few vectors.
    let done = hvx::add_by_sweep_in_place(rows, terms);
    for (sum, term) in rows[done..].iter().zip(&terms[done..]) {
        sum.set((sum.get().cast::<f32>() + term.cast::<f32>()).get().cast());
    }
    true
}

/// Computes `Kernel::Narrow`, which converts fp32 to fp16. If the results' pitch is half the input's, all rows go as
/// one.
#[inline(never)]
pub(super) fn narrow(Tile { inputs: [x, ..], outputs: [y, _], at, .. }: Tile) {
    if x.pitch == 2 * y.pitch {
        return convert::copy_to_f16(&x.source()[..(at.rows - 1) * x.pitch + at.len()], y.vectors);
    }
    (0..at.rows).for_each(|row| convert::copy_to_f16(x.source_row(row, at.len()), y.row(row, at.len() / 2)));
}

/// Computes `Kernel::Fill`, which puts the bits of `words[0]` in every lane.
#[inline(never)]
pub(super) fn fill(Tile { outputs: [y, _], at, args, .. }: Tile) {
    fill_from(&mut y.vectors[..at.rows * y.pitch], 0, int(args.words[0]).cast());
}

/// Computes `Kernel::Band`, a mask of diagonals. It keeps the elements whose column less their row is from `words[0]`
/// to `words[1]`, and gives the others the bits of `words[2]`.
#[inline(never)]
pub(super) fn band(Tile { inputs: [x, ..], outputs: [y, _], at, args, .. }: Tile) {
    let (least, most) = (int(args.words[0]), int(args.words[1]));
    for row in 0..at.rows {
        let mut distance = V::<i32>::LANES + int(at.first_column as i32 - (at.first_row + row) as i32);
        for (x, y) in x.row(row, at.len()).iter().zip(y.row(row, at.len())) {
            *y = distance.max(least).min(most).equals(distance).choose(*x, int(args.words[2]).cast());
            distance = distance + int(32);
        }
    }
}

/// Computes `Kernel::Ramp`, one row that has `start + step × column`.
#[inline(never)]
pub(super) fn ramp(Tile { outputs: [y, _], at, args, .. }: Tile) {
    let [start, step, _] = args.constants;
    let y = y.row(0, at.len());
    let mut columns = V::<i32>::LANES + int(at.first_column as i32);
    for y in &mut *y {
        (*y, columns) = (columns.to_f32().cast(), columns + int(32));
    }
    // `combine` is 0 for none, and `apply` does not look at it.
    pointwise::apply(
        &Formula { function: Function::Affine as u32, combine: 0, parameters: [step, start, 0.0, 0.0] },
        y,
    );
}
