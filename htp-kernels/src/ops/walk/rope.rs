//! Rotary position embedding. A tile's rows are the heads of one token, so they share their angles.

use super::Tile;
use crate::hvx::{V, Vector, gather, map_strided, strided, strided_mut};
use crate::math::{self, float, int};
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::walk::rope::{FACTOR, FIRST, POSITION, SECOND};

#[inline(never)]
pub(super) fn rope(Tile { inputs, outputs: [y, _], private, at, args }: Tile) {
    let [x, table, factors, positions @ ..] = inputs;
    let (scale, distance, len) = (float(args.constants[0]), 4 * args.words[0] as usize, at.columns.div_ceil(32));
    for column in 0..len {
        let (mut turns, fields) =
            (table.vectors[column].cast::<f32>(), table.vectors[table.pitch + column].cast::<i32>());
        if factors.is_present() {
            gather(&mut private[0], factors.vectors, 0, fields & int(FACTOR));
            turns = (turns * math::reciprocal(private[0].cast())).get();
        }
        let mut position = V::zero();
        for (index, grid) in positions.iter().enumerate().filter(|(_, grid)| grid.is_present()) {
            position = (fields & int(POSITION)).equals(int(index as i32)).choose(grid.first(0).cast(), position);
        }
        let phase = math::phase(turns).wrapping_mul(position);
        let (sine, cosine) = (math::sine(phase, scale), math::sine(phase + int(1 << 30), scale));
        let (first, copied) =
            ((fields & int(FIRST)).equals(int(FIRST)), (fields & int(FIRST | SECOND)).equals(V::zero()));
        let sine = first.choose(math::negate(sine), sine);

        let down = |column: usize| strided(&x.vectors[column..], x.pitch, at.rows);
        let turn = |x: Vector, partner: Vector| {
            let turned = (x.cast() * cosine + partner.cast() * sine).get();
            copied.choose(x, math::carrying(turned, x.cast(), partner.cast()).cast())
        };
        // Partners differ in one bit of their column.
        if args.words[1] != 0 {
            let (partners, swap) = ((column ^ (distance / VECTOR_BYTES)).min(len - 1), (distance % VECTOR_BYTES) as u8);
            let (from, to) = ([column, partners].map(|column| &x.vectors[column..]), &mut y.vectors[column..]);
            map_strided(from, x.pitch, (to, y.pitch), at.rows, |[x, partner]| turn(x, partner.swap_pieces(swap)));
            continue;
        }

        // A partner's vectors are held within the row. Lanes that would need others have no partner on that side.
        let reach = |offset: isize| {
            let index = offset.div_euclid(VECTOR_BYTES as isize);
            ([index, index + 1].map(|index| index.clamp(0, len as isize - 1) as usize), offset as usize % VECTOR_BYTES)
        };
        let here = (column * VECTOR_BYTES) as isize;
        let sides = [reach(here + distance as isize), reach(here - distance as isize)];
        let [above, below] =
            sides.map(|([low, high], shift)| down(low).zip(down(high)).map(move |(low, high)| low.align(high, shift)));
        let results = strided_mut(&mut y.vectors[column..], y.pitch, at.rows);
        for ((y, x), (above, below)) in results.zip(down(column)).zip(above.zip(below)) {
            *y = turn(x, first.choose(above, below));
        }
    }
}
