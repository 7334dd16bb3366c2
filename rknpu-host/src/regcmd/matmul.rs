//! One product as a 1×1 convolution: K channels, N kernels, M positions.

use super::banks::{self, BANKS, MAX_LINES, TALL_WIDTH};
use super::fields::*;
use super::rk3576;
use super::stage::{self, ATOM, BURST_OF_16, Cube, INPUT_CODES, OutputStage, Sum, code_of};
use super::stream::{Dialect, Task, Word};
use crate::chip::TILE_DEPTH;
use crate::{Chip, Error, Precision, Result};

/// How A and C lie in memory. A surface is 16 bytes of every row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// Plain rows, which may be part of longer ones.
    Row {
        /// Bytes from one row of A to the next.
        a_pitch: usize,
        /// Bytes from one row of C to the next.
        c_pitch: usize,
    },
    /// Surface after surface, with a row to each line of the convolution.
    Cube,
    /// Surface after surface, with all rows in one line.
    Fold,
    /// As `Fold`, for some rows of a taller tensor.
    FoldTile {
        /// The rows of the whole tensor.
        tensor_rows: usize,
    },
    /// For int4: A is lines of eight rows, each surface after surface. C is as in `Fold`.
    Tall,
}

impl Form {
    pub(super) fn is_fold(self) -> bool {
        matches!(self, Self::Fold | Self::FoldTile { .. })
    }
}

/// The most channels, and the most kernels, that the blocks can count.
pub const MAX_SIDE: usize = 8192;
/// The LINE_STRIDE with which boards have run whole fp16 folds. Their one line never uses it.
const UNUSED_LINE_STRIDE: usize = 0x200;

/// How a program that was read buffers its A.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Buffering {
    entries: usize,
    grains: usize,
}

/// The device addresses of a task's first elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "the fields are the operands' names")]
pub struct Addresses {
    pub a: u32,
    pub b: u32,
    pub c: u32,
}

/// A product that is small enough for one task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Matmul {
    /// The chip that it is for.
    pub chip: Chip,
    /// The type of A and B.
    pub precision: Precision,
    /// The type of C.
    pub sum: Sum,
    /// Rows of A and C.
    pub m: usize,
    /// The depth: a multiple of 32.
    pub k: usize,
    /// Columns of C: a multiple of the [tile's](Precision::tile).
    pub n: usize,
    /// The layout of A and C.
    pub form: Form,
    /// Banks for A and for B, where they are not those of the bank rule.
    pub banks: Option<(usize, usize)>,
    /// Where the operands are.
    pub addresses: Addresses,
    /// Where the columns' biases and multipliers are. Only the RK3576 needs them.
    pub coefficients: u32,
    pub(crate) stage: OutputStage,
    /// What stands in place of our own choice.
    pub(crate) found: Option<Buffering>,
}

impl Matmul {
    /// An RK3588's product of dense rows, M × K by N × K, with the widest sum. Its addresses are 0, and nothing is checked
    /// yet. Only an RK3576 needs `coefficients`, the address of its columns' biases and multipliers. Only a program that
    /// was read has `found`, its own way to buffer A.
    pub fn new(precision: Precision, m: usize, k: usize, n: usize) -> Self {
        let sum = match precision {
            Precision::Fp16 => Sum::Fp32,
            Precision::Int8 => Sum::Int32,
            Precision::Int4 => Sum::Int16,
        };

        // An absurd size must not overflow here. It is refused when the task is made.
        let form = Form::Row { a_pitch: precision.bytes(k.min(1 << 30)), c_pitch: n.saturating_mul(sum.bytes()) };
        Self {
            chip: Chip::Rk3588,
            coefficients: 0,
            precision,
            sum,
            m,
            k,
            n,
            form,
            banks: None,
            addresses: Addresses::default(),
            stage: OutputStage::PLAIN,
            found: None,
        }
    }

    /// An RK3576's product of int8 into int32. A is surface after surface, and C is in an order of that chip's own.
    pub fn rk3576(m: usize, k: usize, n: usize) -> Self {
        // Boards have run all rows as one line wherever they fill whole entries.
        let form = if m.wrapping_mul(k).is_multiple_of(banks::ENTRY_BYTES) { Form::Fold } else { Form::Cube };
        Self { chip: Chip::Rk3576, form, ..Self::new(Precision::Int8, m, k, n) }
    }

    /// The program as the vendor's runtime writes it; with `rdma`, in the longer form that `rocket` needs.
    ///
    /// Fails for a task that silicon is known to get wrong, or has not been seen to run. With [`banks`](Self::banks) set,
    /// only its form is checked, so that the limits can be probed.
    pub fn program(&self, rdma: bool) -> Result<Vec<Word>> {
        Ok(self.task(if rdma { Dialect::WithRdma } else { Dialect::Short })?.words())
    }

    /// Width and height of the convolution's input.
    pub(super) fn plane(&self) -> (usize, usize) {
        match self.form {
            Form::Tall => (TALL_WIDTH, self.m / TALL_WIDTH),
            Form::Fold | Form::FoldTile { .. } => (self.m, 1),
            Form::Row { .. } | Form::Cube => (1, self.m),
        }
    }

    /// What the output stage works on.
    pub(super) fn cube(&self) -> Cube {
        // The DPU takes the lines of a tall task as one.
        let (width, height) = if self.form == Form::Tall { (self.m, 1) } else { self.plane() };
        Cube { precision: self.precision, sum: self.sum, width, height, channels: self.n }
    }

    /// The bytes from the start of A to one atom of a row. An atom is 16 bytes, and `atom` counts along the row.
    pub(crate) fn a_offset(&self, row: usize, atom: usize) -> usize {
        match self.form {
            Form::Row { a_pitch, .. } => row * a_pitch + ATOM * atom,
            Form::Cube | Form::Fold => ATOM * (row + atom * self.m),
            Form::FoldTile { tensor_rows } => ATOM * (row + atom * tensor_rows),
            Form::Tall => {
                let line = row / TALL_WIDTH * self.precision.bytes(TALL_WIDTH * self.k);
                line + ATOM * (row % TALL_WIDTH + atom * TALL_WIDTH)
            }
        }
    }

    /// The bytes from the start of C to one atom of a row. `atom` counts along the row. A `FoldTile` is some rows of a
    /// taller tensor in fold form, so its surfaces are as far apart as that has rows.
    pub(crate) fn c_offset(&self, row: usize, atom: usize) -> usize {
        match self.form {
            _ if self.chip == Chip::Rk3576 => ATOM * rk3576::place_of(self.m, row, atom),
            Form::Row { c_pitch, .. } => row * c_pitch + ATOM * atom,
            Form::Cube | Form::Fold | Form::Tall => ATOM * (row + atom * self.m),
            Form::FoldTile { tensor_rows } => ATOM * (row + atom * tensor_rows),
        }
    }

    /// The bytes from the first to the last that the task touches, in A, B and C.
    pub(crate) fn extents(&self) -> [usize; 3] {
        let last_row = self.m - 1;
        let row_bytes = self.precision.bytes(self.k);
        [
            self.a_offset(last_row, row_bytes / ATOM - 1) + ATOM,
            row_bytes * self.n,
            self.c_offset(last_row, self.n * self.sum.bytes() / ATOM - 1) + ATOM,
        ]
    }

    /// DATA_ENTRIES: the CBUF's entries of 64 bytes that one line of A takes. A program that was read keeps its own count.
    pub(super) fn entries(&self) -> usize {
        match (self.found, self.form) {
            (Some(found), _) => found.entries,
            (None, Form::Tall) => banks::tall_entries(self.k),
            (None, _) => banks::entries(self.precision, self.plane().0, self.k),
        }
    }

    /// FEATURE_GRAINS, the lines of A that are buffered before the product starts. As a rule it is all lines and one more,
    /// as fewer corrupt fp16 at some depths. For int8 rows and tall form, boards have run no more than fill two banks, and
    /// deep int8 with many lines works with only one value. A program that was read keeps its own.
    pub(super) fn grains(&self) -> usize {
        if let Some(found) = self.found {
            return found.grains;
        }
        let (_, lines) = self.plane();
        let proved = match (self.precision, self.form) {
            (Precision::Int8, Form::Row { .. }) => banks::two_banks_of_lines(self.entries()).min(lines + 1),
            (_, Form::Tall) => {
                banks::two_banks_of_lines(banks::shared_entries(self.precision, TALL_WIDTH, self.k)).min(lines + 1)
            }
            _ => lines + 1,
        };
        banks::required_grains(self.precision, self.k, lines).unwrap_or(proved)
    }

    /// The banks that A needs.
    pub(super) fn data_banks(&self) -> usize {
        banks::data_banks(self.plane().1, self.entries())
    }

    pub(super) fn refuse<T>(&self, why: impl std::fmt::Display) -> Result<T> {
        Err(Error::Program(format!("{} M={} K={} N={}: {why}", self.precision, self.m, self.k, self.n)))
    }

    /// Refuses sizes that the registers cannot hold, and combinations that no board has shown.
    fn check_shape(&self) -> Result<()> {
        use Precision as P;
        let &Self { precision, sum, m, k, n, form, addresses: Addresses { a, b, c }, .. } = self;
        if !(1..=MAX_SIDE).contains(&n) || !n.is_multiple_of(precision.tile().columns) {
            return self.refuse(format_args!("N must be a multiple of {}, up to {MAX_SIDE}", precision.tile().columns));
        }
        if !(1..=MAX_SIDE).contains(&k) || !k.is_multiple_of(TILE_DEPTH) {
            return self.refuse(format_args!("K must be a multiple of {TILE_DEPTH}, up to {MAX_SIDE}"));
        }
        if !(1..=MAX_LINES).contains(&m) {
            return self.refuse(format_args!("M must be from 1 to {MAX_LINES}"));
        }
        // Whether a pitch is whole atoms, covers a row of so many bytes, and fits 32 bits.
        let holds = |pitch: usize, row: usize| (row..1 << 32).contains(&pitch) && pitch.is_multiple_of(ATOM);
        if let Some(why) = self.stage.objection(precision, sum) {
            return self.refuse(why);
        }
        match (precision, sum, form) {
            _ if self.stage.lookup.is_some() && k == 32 => self.refuse("a table after K = 32 is reported to be wrong"),
            _ if self.stage.second.is_some() && !(form == Form::Fold || (form == Form::Cube && m >= 12)) => {
                self.refuse("EW_FROM_MEMORY has been seen in fold form, and in cube form from 12 rows")
            }
            (_, _, Form::Tall) if precision != P::Int4 || !m.is_multiple_of(TALL_WIDTH) => {
                self.refuse(format_args!("tall form takes int4, and a multiple of {TALL_WIDTH} rows"))
            }
            (P::Int4, _, Form::Row { .. }) => self.refuse("int4 has not been seen to run in row form"),
            (P::Fp16, ..) if form.is_fold() && (sum != Sum::Fp16 || self.stage != OutputStage::PLAIN) => {
                self.refuse("fp16 has been seen to run in fold form only into fp16, with no other stage")
            }
            (P::Fp16, ..) if form.is_fold() && m > 1 && m % 2 == 1 => {
                self.refuse("fp16 in fold form must have one row, or an even number")
            }
            (_, _, Form::Row { a_pitch, c_pitch })
                if !holds(a_pitch, precision.bytes(k)) || !holds(c_pitch, n * sum.bytes()) =>
            {
                self.refuse("a pitch is shorter than its row, or not a multiple of 16 bytes")
            }
            // The bound keeps the tensor's strides within their fields of 28 bits.
            (_, _, Form::FoldTile { tensor_rows }) if !(m..1 << 24).contains(&tensor_rows) => {
                self.refuse(format_args!("it is not a tile of a tensor of {tensor_rows} rows"))
            }
            _ if !(a | b | c).is_multiple_of(ATOM as u32) => self.refuse("an address is not 16-byte aligned"),
            _ => Ok(()),
        }
    }

    /// The product's register values. They include DPU_RDMA's if the dialect has that unit, or the output stage reads
    /// memory.
    ///
    /// Fails for a shape that is not established. On the RK3588, what boards get wrong is refused too, unless `banks` gives
    /// a division of the CBUF, so that the limits can be probed.
    pub(crate) fn task(&self, dialect: Dialect) -> Result<Task> {
        if self.chip != Chip::Rk3588 {
            self.chip.require(self.precision)?;
            return self.check_shape().and_then(|()| rk3576::task(self));
        }
        self.check_shape()?;
        if self.banks.is_none() {
            self.check_hazards()?;
        }
        let mut values = Values::ZERO;
        self.set_sizes(&mut values)?;
        self.set_strides(&mut values)?;
        self.set_formats(&mut values)?;
        self.stage.set(&mut values, self.cube())?;
        if dialect == Dialect::Short && !self.stage.reads() {
            return Ok(Task::new(values, dialect));
        }
        // The stage has no source in memory, as the product feeds it.
        self.stage.set_reads(&mut values, self.cube(), None)?;
        Ok(Task::new(values, Dialect::WithRdma))
    }

    /// Sets the convolution's sizes, and the division of the CBUF. Some fields hold a count less one. Unless `banks` is
    /// set, B gets all the banks that A does not need.
    fn set_sizes(&self, v: &mut Values) -> Result<()> {
        let &Self { precision, m, k, n, .. } = self;
        let (width, height) = self.plane();
        v.set(&[IN_WIDTH, OUT_WIDTH, DMA_WIDTH], width)?;
        v.set(&[IN_HEIGHT, DMA_HEIGHT], height)?;
        v.set(&[OUT_POSITIONS], m)?;
        v.set(&[CORE_WIDTH], width - 1)?;
        v.set(&[CORE_HEIGHT], height - 1)?;
        v.set(&[IN_CHANNELS, DMA_CHANNELS], k)?;
        v.set(&[IN_CHANNEL_REAL], k - 1)?;
        v.set(&[KERNELS], n)?;
        v.set(&[CORE_CHANNEL], n - 1)?;
        v.set(&[KERNEL_WIDTH, KERNEL_HEIGHT, X_STRIDE, Y_STRIDE], 1)?;
        v.set(&[BYTES_PER_KERNEL], precision.bytes(k))?;
        v.set(&[WEIGHT_BYTES], precision.bytes(k) * n)?;

        // DATA_ENTRIES is the entries that a line of A takes, and FEATURE_GRAINS the lines that are buffered before the
        // product starts.
        let data = self.data_banks();
        let (for_a, for_b) = self.banks.unwrap_or((data, BANKS.saturating_sub(data)));
        v.set(&[DATA_ENTRIES], self.entries())?;
        v.set(&[DATA_BANK], for_a)?;
        v.set(&[WEIGHT_BANK], for_b)?;
        v.set(&[FEATURE_GRAINS], self.grains())
    }

    /// Sets where A, B and C lie: their addresses, and the strides that the form gives A and C. Strides count atoms of 16
    /// bytes.
    fn set_strides(&self, v: &mut Values) -> Result<()> {
        let m = self.m as i64;
        // From one atom of a row of C to its next.
        let surface_bytes = self.c_offset(0, 1);
        // Unless GROUP_LINE_OFF is set, the CNA takes lines in fours, and adds four lines to the surface stride itself. If
        // it is set, the CNA adds one line. So 0 makes a line's surfaces follow one another, and a tile of a taller tensor
        // skips that tensor's other rows. A fold's one line never uses the line stride, and fp16 has the value that boards
        // have run.
        let (line_off, line_stride, surface_stride) = match self.form {
            Form::Row { a_pitch, .. } => (true, a_pitch / ATOM, 0),
            Form::Cube => (false, 4, m - 4),
            Form::Fold if self.precision == Precision::Fp16 => (false, UNUSED_LINE_STRIDE, m - 4 * m),
            Form::Fold => (false, 4 * self.m, m - 4 * m),
            Form::FoldTile { tensor_rows } => (true, tensor_rows, tensor_rows as i64 - m),
            Form::Tall => (true, self.a_offset(TALL_WIDTH, 0) / ATOM, 0),
        };
        v.set(&[GROUP_LINE_OFF], line_off.into())?;
        v.set(&[LINE_STRIDE], line_stride)?;
        v.set_signed(SURF_STRIDE, surface_stride)?;

        // The notch is the atoms that the DPU skips between two lines of C.
        let notch = if let Form::Row { c_pitch, .. } = self.form { c_pitch / ATOM - 1 } else { 0 };
        v.set(&[NOTCH_0, NOTCH_1], notch)?;
        // The atoms that one kernel group's sums take in a row of C.
        let surfaces_per_group = self.precision.tile().columns * self.sum.bytes() / ATOM;
        v.set(&[SIZE_E_0, SIZE_E_1, SIZE_E_2], surfaces_per_group - 1)?;
        v.set(&[DST_SURF_ATOMS], surface_bytes / ATOM)?;
        v.set(&[GROUP_ATOMS], surfaces_per_group * surface_bytes / ATOM)?;
        v.set(&[WEIGHT_BURST, DATA_BURST], BURST_OF_16)?;
        v.set(&[A_ADDRESS], self.addresses.a as usize)?;
        v.set(&[B_ADDRESS], self.addresses.b as usize)?;
        v.set(&[C_ADDRESS], self.addresses.c as usize)
    }

    /// Precisions, and the bypass of the input's converter.
    fn set_formats(&self, v: &mut Values) -> Result<()> {
        v.set(&[CNA_IN_PRECISION, CNA_PROC_PRECISION, CORE_PRECISION], code_of(&INPUT_CODES, self.precision))?;
        v.set(&[ZERO_POINT_BYPASS], (self.precision != Precision::Int8).into())?;
        v.set(&[DATA_SIGNED, CVT_TYPE, CVT_BYPASS, QD_EN, CVT_SCALE0, CVT_SCALE1, CVT_SCALE2, CVT_SCALE3], 1)
    }

    /// Reads a product from an RK3588's register values. It looks only at the fields in which products differ. The caller
    /// must check all others, by comparing them with those that the result would set.
    pub(super) fn read(v: &Values) -> Result<Self> {
        if let Some(&side) = [KERNEL_WIDTH, KERNEL_HEIGHT].iter().find(|&&side| v.get(side) != 1) {
            return stage::unestablished(v, side, "the layout of a kernel larger than 1 × 1");
        }
        let (precision, sum) = stage::types(v, CNA_IN_PRECISION)?;

        // Tell the form from the strides, as the inverse of `set_strides`. GROUP_LINE_OFF stops the CNA from taking lines
        // in fours. The notch is the atoms that are skipped between two lines of C, which only row form does. A `FoldTile`
        // is some rows of a taller tensor in fold form.
        let is_tall = precision == Precision::Int4
            && v.get(SURF_STRIDE) == 0
            && ATOM * v.get(LINE_STRIDE) == precision.bytes(TALL_WIDTH * v.get(IN_CHANNELS));
        let form = match (v.get(GROUP_LINE_OFF), v.get(NOTCH_0), v.get(IN_WIDTH)) {
            (0, _, 1) => Form::Cube,
            (0, ..) => Form::Fold,
            (_, 0, TALL_WIDTH) if is_tall => Form::Tall,
            (_, 0, _) => Form::FoldTile { tensor_rows: v.get(LINE_STRIDE) },
            (_, notch, _) => Form::Row { a_pitch: ATOM * v.get(LINE_STRIDE), c_pitch: ATOM * (notch + 1) },
        };
        let [a, b, c] = [A_ADDRESS, B_ADDRESS, C_ADDRESS].map(|field| v.get(field) as u32);

        // Others' programs buffer A in other ways than ours, so theirs is kept. One that makes no sense is refused.
        let found = Buffering { entries: v.get(DATA_ENTRIES), grains: v.get(FEATURE_GRAINS) };
        let line_entries = [banks::entries, banks::shared_entries];
        if !line_entries.iter().any(|count| count(precision, v.get(IN_WIDTH), v.get(IN_CHANNELS)) == found.entries) {
            return stage::unestablished(v, DATA_ENTRIES, "a count that is not that of a line");
        } else if found.grains == 0 {
            return stage::unestablished(v, FEATURE_GRAINS, "starting before any line is buffered");
        }
        Ok(Self {
            chip: Chip::Rk3588,
            // Only an RK3576 reads these biases and multipliers.
            coefficients: 0,
            precision,
            sum,
            found: Some(found),
            m: v.get(OUT_POSITIONS),
            k: v.get(IN_CHANNELS),
            n: v.get(KERNELS),
            form,
            banks: Some((v.get(DATA_BANK), v.get(WEIGHT_BANK))),
            addresses: Addresses { a, b, c },
            stage: OutputStage::read(v, precision)?,
        })
    }

    /// The fields that working programs set in more than one way. Each comes with whether its value in `found`, the
    /// registers of another program, is one of those ways, and so may be copied. With `true`, any value is.
    pub(super) fn free_fields(&self, found: &Values) -> [(Field, bool); 4] {
        // The vendor's int8 programs count only the channels of the last 64-byte entry.
        let short_count = self.precision == Precision::Int8 && found.get(IN_CHANNEL_REAL) == (self.k - 1) % 64;
        // A single line never uses the stride between lines. Programs have that of four lines, or a fixed value. With
        // GROUP_LINE_OFF set, `read` takes the form from that stride, so it is not free.
        let is_one_line = self.plane().1 == 1 && found.get(GROUP_LINE_OFF) == 0;
        // Nothing is padded, so the value for that does not matter. QD_EN is a flag of CORE that working programs have both
        // set and clear.
        [
            (QD_EN, true),
            (PAD_VALUE, true),
            (LINE_STRIDE, is_one_line && [4 * self.m, UNUSED_LINE_STRIDE].contains(&found.get(LINE_STRIDE))),
            (IN_CHANNEL_REAL, short_count),
        ]
    }
}
