//! One multiply instruction, broken into products of whole tiles.
//!
//! HMX is made for convolutions. The rows of a tile are places in an image, whose two coordinates share the bits of a row's
//! number, and a filter has several *taps* along each. A product of matrices is a filter with one tap.

use std::array::from_fn;
use std::ops::Range;

use crate::decode::Columns;
use crate::kernel::{self, Accumulator, Activations, Weights};
use crate::layout::{Axis, BFLOAT_INFINITY, CHANNELS, Element, HALF_INFINITY, Kind, Layout, TILE};

/// A checked multiply. Positions are offsets into VTCM.
#[derive(Clone, Debug)]
pub(crate) struct Multiply {
    pub layout: Layout,
    pub activations: usize,
    pub tiles: usize,
    /// The tile that supplies the rows under the bottom edge, if any are needed.
    pub below: Option<usize>,
    /// Where the channels start in the first tile.
    pub first_channel: usize,
    /// Where they end in the last.
    pub end_channel: usize,
    /// Which bits of a row's number are each coordinate.
    pub x: Axis,
    pub y: Axis,
    /// The filter's taps along x, which start at 0.
    pub x_taps: usize,
    /// Its taps along y, as the rows by which each moves the tile up.
    pub y_taps: Range<usize>,
    pub element: Element,
    pub columns: Columns,
    pub weights: usize,
    pub negate: bool,
}

/// Operands as `f32`, and room for tiles that have to be rearranged first.
pub(crate) struct Scratch {
    activations: Activations,
    weights: Weights,
    bytes: [u8; TILE],
}

impl Scratch {
    pub fn new() -> Self {
        Self { activations: Activations([0.0; TILE]), weights: Weights([[0.0; CHANNELS]; CHANNELS]), bytes: [0; TILE] }
    }
}

/// An infinity or NaN among the operands: which operand, and its offset in VTCM.
pub(crate) type NotFinite = (&'static str, usize);

impl Multiply {
    /// How many groups of 32 columns the weights have.
    fn column_groups(&self) -> usize {
        if self.columns == Columns::Deep { 2 } else { 1 }
    }

    /// How many times each activation is used.
    pub fn passes(&self) -> usize {
        self.y_taps.len() * self.column_groups() * self.x_taps
    }

    pub fn channels(&self) -> usize {
        (self.tiles - 1) * CHANNELS + self.end_channel - self.first_channel
    }

    pub fn weight_bytes(&self) -> usize {
        self.channels() * self.passes() * self.element.channel_bytes()
    }

    pub fn reads(&self) -> [Option<Range<usize>>; 3] {
        [
            Some(self.activations..self.activations + self.tiles * TILE),
            self.below.map(|below| below..below + TILE),
            Some(self.weights..self.weights + self.weight_bytes()),
        ]
    }

    /// Whether it adds to the other accumulator too.
    pub fn uses_other(&self) -> bool {
        self.columns == Columns::Deep || self.columns == Columns::Carry && self.x_taps > 1
    }

    /// Where row `row` of tile `tile` comes from when the tile is moved up by `down` rows.
    fn source(&self, tile: usize, down: usize, row: usize) -> (usize, usize) {
        let (row, wrapped) = self.y.advance(row, down);
        (self.below.filter(|_| wrapped).unwrap_or(self.activations + tile * TILE), row)
    }

    /// The offset of the first 16-bit float in `bytes` that is not finite.
    fn first_not_finite(&self, bytes: &[u8]) -> Option<usize> {
        let infinity = if self.element == Element::Bfloat { BFLOAT_INFINITY } else { HALF_INFINITY };
        (self.element.kind() == Kind::Float).then(|| kernel::first_not_finite(bytes, infinity))?
    }

    /// Widens activation tile number `tile` into `scratch`, with zeros outside `channels`. For a convolution's tap along y,
    /// each row is taken from `down` steps further along y, which may be in the tile below. Gives the place in VTCM of the
    /// first value that is not finite.
    fn load_activations(
        &self,
        vtcm: &[u8],
        (tile, down): (usize, usize),
        channels: &Range<usize>,
        scratch: &mut Scratch,
    ) -> Option<NotFinite> {
        let layout = self.layout;
        let size = self.layout.size();
        let step = self.layout.offset(0, 1);
        let bytes = if down == 0 && channels.len() == CHANNELS {
            tile_at(vtcm, self.activations + tile * TILE)
        } else {
            scratch.bytes.fill(0);
            for row in 0..layout.rows() {
                let (start, from) = self.source(tile, down, row);
                let from = &vtcm[start + layout.offset(from, 0)..];
                let to = &mut scratch.bytes[layout.offset(row, 0)..];
                for offset in channels.clone().map(|channel| channel * step) {
                    // An element's first byte and its last.
                    (to[offset], to[offset + size - 1]) = (from[offset], from[offset + size - 1]);
                }
            }
            &scratch.bytes
        };
        scratch.activations.load(self.element, bytes);
        let (row, channel) = layout.position(self.first_not_finite(bytes)? as u32);
        let (start, row) = self.source(tile, down, row);
        Some(("activation", start + layout.offset(row, channel)))
    }

    /// Widens a tile of weights into `scratch`, negated if the instruction says so. `bytes` has only those of `channels`,
    /// and the other channels become zero.
    fn load_weights(&self, bytes: &[u8], channels: &Range<usize>, scratch: &mut Scratch) {
        if channels.len() == CHANNELS {
            scratch.weights.load(self.element, bytes);
        } else {
            scratch.bytes.fill(0);
            scratch.bytes[channels.start * self.element.channel_bytes()..][..bytes.len()].copy_from_slice(bytes);
            scratch.weights.load(self.element, &scratch.bytes);
        }
        if self.negate {
            scratch.weights.0.as_flattened_mut().iter_mut().for_each(|weight| *weight = -*weight);
        }
    }

    /// Carries out the multiply, tile by tile, and adds it to `sums`: HMX's current accumulator and its other one. In
    /// general it is a convolution, whose filter has taps along x and y, and a product of matrices has just one. Gives the
    /// place in VTCM of the first operand that is not finite.
    pub fn run(&self, vtcm: &[u8], mut sums: [&mut Accumulator; 2], scratch: &mut Scratch) -> Option<NotFinite> {
        let weights = &vtcm[self.weights..][..self.weight_bytes()];
        let mut found = self.first_not_finite(weights).map(|offset| ("weight", self.weights + offset));

        // The weights lie in the order of these loops: by tile, by tap along y, by group of columns, and by tap along x.
        let mut unread = weights;
        for tile in 0..self.tiles {
            let first = if tile == 0 { self.first_channel } else { 0 };
            let channels = first..if tile + 1 == self.tiles { self.end_channel } else { CHANNELS };
            for down in self.y_taps.clone() {
                found = found.or(self.load_activations(vtcm, (tile, down), &channels, scratch));
                for (group, right) in
                    (0..self.column_groups()).flat_map(|group| (0..self.x_taps).map(move |tap| (group, tap)))
                {
                    let (bytes, rest) = unread.split_at(channels.len() * self.element.channel_bytes());
                    unread = rest;
                    self.load_weights(bytes, &channels, scratch);
                    if right == 0 {
                        kernel::multiply_add(self.layout, &scratch.activations, &scratch.weights, sums[group]);
                    } else {
                        self.add_moved(group, right, scratch, &mut sums);
                    }
                }
            }
        }
        found
    }

    /// Adds the product of the tiles in `scratch` to accumulator `group`, for a convolution's tap along x: each row's terms
    /// go to the row `right` steps further along x. Those that pass the tile's edge go to the other accumulator, or are
    /// dropped.
    #[inline(never)]
    fn add_moved(&self, group: usize, right: usize, scratch: &Scratch, sums: &mut [&mut Accumulator; 2]) {
        let mut product = Accumulator::ZERO;
        kernel::multiply_add(self.layout, &scratch.activations, &scratch.weights, &mut product);
        for (row, terms) in product.0[..self.layout.rows()].iter().enumerate() {
            let (row, wrapped) = self.x.advance(row, right);
            if !wrapped || self.columns == Columns::Carry {
                let cells = &mut sums[if wrapped { 1 } else { group }].0[row];
                *cells = from_fn(|column| cells[column] + terms[column]);
            }
        }
    }
}

fn tile_at(vtcm: &[u8], offset: usize) -> &[u8; TILE] {
    &vtcm[offset..offset + TILE].as_chunks().0[0]
}
