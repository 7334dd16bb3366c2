//! The chips, their number formats and their weight layouts.

use crate::{Error, Result};
use std::fmt;

/// The elements along K in a tile of weights. Every depth is padded to a multiple of it.
pub(crate) const TILE_DEPTH: usize = 32;
/// The bytes of weights that a core multiplies by one row in a cycle, in every precision.
pub(crate) const TILE_BYTES: usize = 1024;

/// A Rockchip NPU. Programs are synthesised for the RK3588 and the RK3576; for the others, only the layouts are known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Chip {
    /// The RK3588, RK3588S, and the RK3582 and RK3583 with fewer cores.
    Rk3588,
    /// The RK3576.
    Rk3576,
    /// The RK3562.
    Rk3562,
    /// The RK3566 and RK3568.
    Rk356x,
}

/// The type of both operands of a product.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Precision {
    /// IEEE half, summed in fp32.
    #[default]
    Fp16,
    /// Signed bytes, summed exactly in int32.
    Int8,
    /// Signed nibbles, summed into int16, in slices too short to saturate.
    Int4,
}

impl Precision {
    /// The bytes that `elements` take.
    pub const fn bytes(self, elements: usize) -> usize {
        match self {
            Self::Fp16 => elements * 2,
            Self::Int8 => elements,
            Self::Int4 => elements / 2,
        }
    }

    /// The RK3588's weight tile, which is also what one core multiplies in a cycle.
    pub const fn tile(self) -> Tile {
        Tile { columns: TILE_BYTES / self.bytes(TILE_DEPTH), depth: TILE_DEPTH, precision: self }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Fp16 => "fp16",
            Self::Int8 => "int8",
            Self::Int4 => "int4",
        })
    }
}

impl std::str::FromStr for Precision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = [Self::Fp16, Self::Int8, Self::Int4].into_iter().find(|known| known.to_string() == text);
        found.ok_or_else(|| Error::Invalid(format!("{text:?} is not fp16, int8 or int4")))
    }
}

/// What is known of a chip.
struct Traits {
    title: &'static str,
    /// What follows `rockchip,` in a device tree.
    names: &'static [&'static str],
    cores: usize,
    /// The columns and the depth of a tile of weights, in the order of [`Precision`].
    tiles: [Option<(usize, usize)>; 3],
    /// What boards have run with programs like ours, the finest first.
    precisions: &'static [Precision],
    /// The cores that boards have run at once.
    usable_cores: usize,
    runs_under_vendor: bool,
    /// The clock at which `rocket` leaves it. That driver has no request that tells.
    rocket_clock_hz: u32,
}

const RK3588: Traits = Traits {
    title: "RK3588",
    names: &["rk3588", "rk3583", "rk3582"],
    cores: 3,
    tiles: [Some((16, 32)), Some((32, 32)), Some((64, 32))],
    precisions: &[Precision::Fp16, Precision::Int8, Precision::Int4],
    usable_cores: 3,
    runs_under_vendor: true,
    rocket_clock_hz: 200_000_000,
};

const RK3562: Traits = Traits {
    title: "RK3562",
    names: &["rk3562"],
    cores: 1,
    tiles: [Some((8, 32)), Some((16, 32)), None],
    precisions: &[],
    usable_cores: 0,
    runs_under_vendor: false,
    rocket_clock_hz: 0,
};

/// In the order of [`Chip`].
const CHIPS: [(Chip, Traits); 4] = [
    (Chip::Rk3588, RK3588),
    (
        Chip::Rk3576,
        Traits {
            title: "RK3576",
            names: &["rk3576"],
            cores: 2,
            precisions: &[Precision::Int8],
            // With two jobs at once, boards get nearly every result wrong.
            usable_cores: 1,
            runs_under_vendor: false,
            rocket_clock_hz: 786_000_000,
            ..RK3588
        },
    ),
    (Chip::Rk3562, RK3562),
    (
        Chip::Rk356x,
        Traits {
            title: "RK3566/RK3568",
            names: &["rk3566", "rk3568", "rknpu"],
            tiles: [Some((8, 16)), Some((16, 32)), None],
            ..RK3562
        },
    ),
];

impl Chip {
    const fn traits(self) -> &'static Traits {
        &CHIPS[self as usize].1
    }

    /// Finds the chip in a device tree's `compatible` strings.
    pub(crate) fn named_in(text: &str) -> Option<Self> {
        let is_named = |name: &&str| text.contains(&format!("rockchip,{name}"));
        CHIPS.iter().find(|(_, traits)| traits.names.iter().any(is_named)).map(|&(chip, _)| chip)
    }

    /// The unit in which the chip reads weights, if it has the precision.
    pub const fn tile(self, precision: Precision) -> Option<Tile> {
        match self.traits().tiles[precision as usize] {
            Some((columns, depth)) => Some(Tile { columns, depth, precision }),
            None => None,
        }
    }

    /// Its cores.
    pub const fn cores(self) -> usize {
        self.traits().cores
    }

    /// How many of them this crate uses at most.
    pub const fn usable_cores(self) -> usize {
        self.traits().usable_cores
    }

    /// The precisions in which this crate runs it, the finest first.
    pub const fn precisions(self) -> &'static [Precision] {
        self.traits().precisions
    }

    /// Fails unless `precision` is among those.
    pub fn require(self, precision: Precision) -> Result<()> {
        let refusal = || Error::Unsupported(format!("{precision} is not established on the {self}"));
        self.precisions().contains(&precision).then_some(()).ok_or_else(refusal)
    }

    pub(crate) const fn runs_under_vendor(self) -> bool {
        self.traits().runs_under_vendor
    }

    pub(crate) const fn rocket_clock_hz(self) -> u32 {
        self.traits().rocket_clock_hz
    }
}

impl fmt::Display for Chip {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.traits().title)
    }
}

/// A block of weights. A packed matrix is `[N / columns][K / depth][columns][depth]`, padded with zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tile {
    /// Columns of C, which the hardware calls a kernel group.
    pub columns: usize,
    /// Elements along K.
    pub depth: usize,
    precision: Precision,
}

impl Tile {
    /// Packs a matrix of weights into tiles of this size, as `[columns / tile][depth / tile][column][depth]`. It is given
    /// as rows of `row_bytes`, one for each column of C. Both its depth and its columns are padded with zeros to whole
    /// tiles.
    pub fn pack(self, rows: &[u8], row_bytes: usize) -> Result<Vec<u8>> {
        if row_bytes == 0 || !rows.len().is_multiple_of(row_bytes) {
            return Err(Error::Invalid(format!("{} bytes are not whole rows of {row_bytes}", rows.len())));
        }
        let mut padded = vec![0; row_bytes.next_multiple_of(self.precision.bytes(self.depth))];
        let mut packed = vec![0; (rows.len() / row_bytes).next_multiple_of(self.columns) * padded.len()];
        for (column, row) in rows.chunks(row_bytes).enumerate() {
            padded[..row_bytes].copy_from_slice(row);
            self.scatter(column, &padded, &mut packed);
        }
        Ok(packed)
    }

    /// Copies `row`, the weights of one column of C, to their places in the matrix `packed`. The row must already be padded
    /// to whole tiles.
    pub(crate) fn scatter(self, column: usize, row: &[u8], packed: &mut [u8]) {
        // A tile of weights is a kernel group by `self.depth` elements. The column's group has a tile for each such run of
        // its row, and the column is one line of each.
        let run = self.precision.bytes(self.depth);
        let group = &mut packed[column / self.columns * self.columns * row.len()..][..self.columns * row.len()];
        for (tile, from) in group.chunks_exact_mut(self.columns * run).zip(row.chunks_exact(run)) {
            tile[column % self.columns * run..][..run].copy_from_slice(from);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_chip_packs_as_the_vendor_header_documents() {
        use {Chip::*, Precision::*};
        #[rustfmt::skip]
        let documented = [
            (Rk3588, Fp16, 16, 32), (Rk3588, Int8, 32, 32), (Rk3588, Int4, 64, 32),
            (Rk3576, Fp16, 16, 32), (Rk3576, Int8, 32, 32), (Rk3576, Int4, 64, 32),
            (Rk3562, Fp16, 8, 32), (Rk3562, Int8, 16, 32), (Rk356x, Fp16, 8, 16), (Rk356x, Int8, 16, 32),
        ];
        assert!(CHIPS.iter().enumerate().all(|(index, &(chip, _))| chip as usize == index));
        let depth = 70usize;
        let columns = 131usize;
        for (chip, precision, nt, kt) in documented {
            let mut rng = fastrand::Rng::with_seed(7);
            let rows: Vec<u8> = (0..precision.bytes(depth * columns)).map(|_| rng.u8(1..)).collect();
            let packed = chip.tile(precision).unwrap().pack(&rows, precision.bytes(depth)).unwrap();
            let mut expected = vec![0; precision.bytes(depth.next_multiple_of(kt) * columns.next_multiple_of(nt))];
            for (n, k) in (0..columns).flat_map(|n| (0..depth).step_by(2).map(move |k| (n, k))) {
                let index = (n / nt * depth.div_ceil(kt) + k / kt) * nt * kt + n % nt * kt + k % kt;
                let pair = &rows[precision.bytes(n * depth + k)..][..precision.bytes(2)];
                expected[precision.bytes(index)..][..pair.len()].copy_from_slice(pair);
            }
            assert_eq!(packed, expected, "{chip} {precision}");
        }
        assert_eq!((Rk3562.tile(Int4), Rk356x.tile(Int4)), (None, None));
    }
}
