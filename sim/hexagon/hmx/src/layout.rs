//! Where the elements of a tile lie.

/// Bytes in an activation or output tile.
pub(crate) const TILE: usize = 2048;
/// Channels in a tile, and columns in an accumulator.
pub(crate) const CHANNELS: usize = 32;

/// Rows in a tile of bytes, and in an accumulator. A tile of floats has half as many.
pub(crate) const MOST_ROWS: usize = TILE / CHANNELS;

// The bits of 16-bit floats. Infinity is also the mask of the exponent.
pub(crate) const HALF_SIGN: u16 = 0x8000;
pub(crate) const HALF_ONE: u16 = 0x3C00;
pub(crate) const HALF_LARGEST: u16 = 0x7BFF;
pub(crate) const HALF_INFINITY: u16 = 0x7C00;
pub(crate) const HALF_NAN: u16 = 0x7FFF;
pub(crate) const BFLOAT_INFINITY: u16 = 0x7F80;

/// Which pair of accumulators an instruction uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Float,
    Integer,
}

/// The order of an activation or output tile. The bits of a byte's offset are shared between its row and its channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    /// 32 rows of 16-bit floats, two rows to a word.
    Halves,
    /// 64 rows of bytes, four rows to a word.
    Bytes,
    /// 64 rows of bytes, one after another (`:cm`).
    ByteRows,
}

impl Layout {
    pub fn kind(self) -> Kind {
        if self == Layout::Halves { Kind::Float } else { Kind::Integer }
    }

    /// Bytes in an element.
    #[inline(always)]
    pub fn size(self) -> usize {
        if self == Layout::Halves { 2 } else { 1 }
    }

    #[inline(always)]
    pub fn rows(self) -> usize {
        MOST_ROWS / self.size()
    }

    /// The offset in bytes of an element. Where rows share words, each 128 bytes have one word for each channel.
    #[inline(always)]
    pub fn offset(self, row: usize, channel: usize) -> usize {
        match self {
            Layout::Halves => row / 2 * 128 + channel * 4 + row % 2 * 2,
            Layout::Bytes => row / 4 * 128 + channel * 4 + row % 4,
            Layout::ByteRows => row * CHANNELS + channel,
        }
    }

    /// The row and channel of the element at a byte offset in a tile, of which only the bits within a tile count. Where two
    /// or four rows share words, each 128 bytes have a word for each channel. The low bits of a multiply's registers are
    /// packed the same way.
    pub fn position(self, bits: u32) -> (usize, usize) {
        let offset = bits as usize % TILE;
        match self {
            Layout::Halves => (offset / 128 * 2 + offset / 2 % 2, offset / 4 % CHANNELS),
            Layout::Bytes => (offset / 128 * 4 + offset % 4, offset / 4 % CHANNELS),
            Layout::ByteRows => (offset / CHANNELS, offset % CHANNELS),
        }
    }
}

/// The type of a weight. Word `n` of each 128 bytes holds consecutive channels of column `n`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Element {
    Half,
    Bfloat,
    Byte,
    Nibble,
}

impl Element {
    pub fn kind(self) -> Kind {
        if matches!(self, Element::Half | Element::Bfloat) { Kind::Float } else { Kind::Integer }
    }

    /// Bytes that the 32 columns of one channel take.
    pub fn channel_bytes(self) -> usize {
        match self {
            Element::Half | Element::Bfloat => 64,
            Element::Byte => 32,
            Element::Nibble => 16,
        }
    }
}

/// The bits of a row number that make up one coordinate of a convolution, x or y.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Axis(pub usize);

impl Axis {
    fn bits(self) -> impl Iterator<Item = usize> {
        (0..MOST_ROWS.ilog2() as usize).filter(move |bit| self.0 >> bit & 1 != 0)
    }

    /// This axis's bits of `row`, gathered into a number.
    pub fn coordinate(self, row: usize) -> usize {
        self.bits().enumerate().map(|(index, bit)| (row >> bit & 1) << index).sum()
    }

    /// The row `steps` further along, and whether that wrapped past the edge of the tile.
    pub fn advance(self, row: usize, steps: usize) -> (usize, bool) {
        let coordinate = self.coordinate(row) + steps;
        let spread: usize = self.bits().enumerate().map(|(index, bit)| (coordinate >> index & 1) << bit).sum();
        (row & !self.0 | spread, coordinate >> self.0.count_ones() != 0)
    }
}
