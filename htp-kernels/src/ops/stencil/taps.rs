//! Finds what each tap of the window sees, for the 32 pixels of a vector.

use super::{Pass, Tile};
use crate::hvx::{Shifted, V, Vector, gather};
use crate::math::{self, int};
use fastrpc_idl::stencil::MARGINS;
use fastrpc_idl::{FastDiv, VECTOR_BYTES};

type I = V<i32>;

/// A column that no tap brings into the image.
const NOWHERE: i32 = i32::MIN / 2;

/// The column and the line of each lane of a vector, where lines are `pitch` lanes apart; and those of its first lane.
#[inline(never)]
pub(super) fn places(vector: usize, pitch: &FastDiv) -> ([I; 2], [usize; 2]) {
    let (line, column) = pitch.div_rem(32 * vector as u32);
    let [further, columns] = math::divide_lanes(I::LANES + int(column as i32), pitch.get() as usize);
    ([columns, further + int(line as i32)], [column as usize, line as usize])
}

pub(super) struct PixelVector<'a> {
    pass: &'a Pass<'a>,
    tile: &'a Tile,
    field: &'a [Vector],
    /// The column and the line of the input at which each lane's window starts.
    starts: [I; 2],
    /// How many lanes into a plane of the field that is, for each lane and for the first.
    offsets: I,
    first_offset: i32,
}

/// What one tap sees in some channels.
pub(super) struct Tap<'a> {
    pub values: Shifted<'a>,
    /// All bits of the lanes that see the image. The others have anything.
    pub inside: I,
}

impl<'a> PixelVector<'a> {
    /// Finds where the window of each pixel starts, for the tile's vector of 32 pixels with that `number`. `starts` has
    /// those places in the image. `offsets` has them as lanes into the `field`, the part of the input that is in VTCM,
    /// which begins at the tile's `corner`. In each pair here, the column comes first and then the line.
    #[inline(never)]
    pub fn new(pass: &'a Pass<'a>, tile: &'a Tile, field: &'a [Vector], number: usize) -> Self {
        let params = pass.params;
        // The place in the tile of each lane's pixel, and of the first lane's.
        let (lanes, first) = places(number, &params.tile_pitch);
        // Where the tile's first window starts in the input. In the padding that is negative.
        let origin =
            |dim: usize| (tile.first[dim] as u32 * params.axes[dim].stride) as i32 - params.axes[dim].padding as i32;
        let [columns, lines] =
            [0, 1].map(|dim| lanes[dim].wrapping_mul(int(params.axes[dim].stride as i32)) + int(origin(dim)));
        let [column, line] = [0, 1].map(|dim| first[dim] as i32 * params.axes[dim].stride as i32 + origin(dim));
        let pitch = params.field_pitch.get() as i32;
        let corner = tile.corner.map(|index| index as i32);
        // A lane beyond the tile's columns or lines has no pixel, and is put where none of its taps sees the image.
        let is_pixel = |dim: usize| lanes[dim].below(int(tile.size[dim] as i32));
        Self {
            pass,
            tile,
            field,
            starts: [is_pixel(0).choose(is_pixel(1).choose(columns, int(NOWHERE)), int(NOWHERE)), lines],
            offsets: (lines - int(corner[1])).wrapping_mul(int(pitch)) + columns - int(corner[0]),
            first_offset: (line - corner[1]).wrapping_mul(pitch).wrapping_add(column - corner[0]),
        }
    }

    /// Gives what one tap of the window sees for these 32 pixels, in `count` of the tile's channels, every
    /// `step`th from `first` on. It also marks the lanes for which that is inside the image. If the pixels' inputs are
    /// neighbours, the values are unaligned loads from the field. Otherwise they are gathered into `gathered`.
    ///
    /// Taps are numbered along the window's columns, then its lines, and then its planes.
    #[inline(never)]
    pub fn tap<'t>(&'t self, number: usize, [first, step, count]: [usize; 3], gathered: &'t mut [Vector]) -> Tap<'t> {
        let Pass { params, layout, .. } = *self.pass;
        let [across, down, _] = &params.axes;
        let (rest, column) = across.taps.div_rem(number as u32);
        let (plane, line) = down.taps.div_rem(rest);
        let [right, below] = [column * across.dilation, line * down.dilation].map(|distance| distance as i32);

        // A place is outside if it is negative, or its distance from the last is.
        let [columns, lines] = [self.starts[0] + int(right), self.starts[1] + int(below)];
        let outside = columns | (int(across.size as i32 - 1) - columns) | lines | (int(down.size as i32 - 1) - lines);
        let has_plane = self.tile.plane(self.pass, plane as usize).is_some();
        let inside = outside.below(I::zero()).choose(I::zero(), int(-i32::from(has_plane)));

        // `distance` is in lanes from the window's start, `start` is in bytes, and `pitch` is in vectors.
        let distance = below.wrapping_mul(params.field_pitch.get() as i32).wrapping_add(right);
        let start = (MARGINS[0] + first * layout.channel + plane as usize * layout.plane) * VECTOR_BYTES;
        let pitch = step * layout.channel;
        if params.gathers == 0 {
            // Beyond these bounds no lane is inside.
            let lanes = self.first_offset.wrapping_add(distance).clamp(-32, 32 * layout.plane as i32);
            let values = Shifted::new(self.field, start.wrapping_add_signed(4 * lanes as isize), pitch);
            return Tap { values, inside };
        }
        // A gather takes offsets in bytes. The lanes that are outside get 0, which keeps them within the field.
        let offsets = (self.offsets + int(distance)).shift_left(2) & inside;
        for (index, to) in gathered[..count].iter_mut().enumerate() {
            gather(to, self.field, start + index * pitch * VECTOR_BYTES, offsets);
        }
        Tap { values: Shifted::new(gathered, 0, 1), inside }
    }
}
