//! Products that are well formed, and that boards are known to get wrong or to hang on.

use super::banks::{self, BANK_DEPTH, BANKS, NARROW_B_BYTES};
use super::{Form, Matmul};
use crate::{Chip, Precision, Result};

/// The most columns of our tasks. One of 8192 in fp16 or int4 is right itself, but int8 tasks after it hang or are wrong.
pub const MAX_COLUMNS: usize = 4096;
/// int4 has been seen to leave no such trace up to here.
const MAX_INT4_COLUMNS: usize = 8128;
/// The fp16 depth at which one weight bank is reported to hang with a B that is not narrow.
const ONE_BANK_HANGS_AT: usize = 384;
/// The banks that A takes in fp16 fold form, as far as boards have run it.
const FP16_FOLD_BANKS: usize = 4;

impl Matmul {
    /// Refuses a product that boards are known to get wrong or to hang on. Unless [`banks`](Self::banks) gives a division
    /// of the CBUF, as a program that was read does, it also keeps to our own, wider margins.
    pub(crate) fn check_hazards(&self) -> Result<()> {
        if self.chip == Chip::Rk3576 {
            return super::rk3576::check_hazards(self);
        }
        let &Self { precision, m, k, n, .. } = self;
        if self.form == Form::Tall && (k > banks::TALL_DEPTH || m > banks::tall_rows(k)) {
            let depth = banks::TALL_DEPTH;
            let rows = banks::tall_rows(k);
            return self.refuse(format_args!("tall form has run up to K = {depth}, and at this K up to {rows} rows"));
        }

        // A program that came with its own banks is held only to what is known to fail.
        let widest = match (precision, self.banks) {
            (Precision::Fp16, _) | (_, None) => MAX_COLUMNS,
            (Precision::Int4, Some(_)) => MAX_INT4_COLUMNS,
            (Precision::Int8, Some(_)) => usize::MAX,
        };
        if n > widest {
            return self.refuse(format_args!("N must be at most {widest}, as wider tasks have spoilt later int8 ones"));
        }
        let data = self.data_banks();
        if precision == Precision::Fp16 && self.form.is_fold() && data > FP16_FOLD_BANKS {
            return self.refuse(format_args!("fp16 folds have run in {FP16_FOLD_BANKS} banks, and this needs {data}"));
        }
        // A fold is one line, and boards have run it with whatever banks that leaves.
        // Even so, B gets at least two, as one can hang a board.
        let weight = match self.form.is_fold() {
            true => banks::least_weight_banks(precision, k).max(2),
            false => banks::safe_weight_banks(precision, k),
        };
        match self.banks {
            Some(split) => self.check_split(split).and_then(|()| self.check_buffering(split.1)),
            None if data + weight > BANKS => self.refuse(format_args!(
                "it needs {data} banks for A and {weight} for B of {BANKS}; at most {} rows fit",
                banks::max_rows(precision, k)
            )),
            None => Ok(()),
        }
    }

    /// Refuses a division of the CBUF's banks between A and B that gives either too few, or is known to hang a board.
    fn check_split(&self, (for_a, for_b): (usize, usize)) -> Result<()> {
        let &Self { precision, k, n, .. } = self;
        let data = self.data_banks();
        let weight = banks::least_weight_banks(precision, k);
        let b_bytes = precision.bytes(k) * n;
        if for_b == 1 && b_bytes <= NARROW_B_BYTES {
            self.refuse(format_args!("one bank for a B of {b_bytes} bytes can hang a board until it is power-cycled"))
        } else if for_a < data || for_b < weight || for_a + for_b > BANKS {
            self.refuse(format_args!(
                "it needs {data} banks for A and {weight} for B of {BANKS}, and is given {for_a} and {for_b}"
            ))
        } else if (precision, k, for_b) == (Precision::Fp16, ONE_BANK_HANGS_AT, 1) {
            self.refuse("one bank for B is reported to hang at this K")
        } else {
            Ok(())
        }
    }

    /// Refuses ways to buffer A in the CBUF that boards have not run or have got wrong, and too few `weight_banks` for B in
    /// deep fp16 rows. DATA_ENTRIES is the entries that a line takes, and FEATURE_GRAINS the lines that are buffered before
    /// the product starts.
    fn check_buffering(&self, weight_banks: usize) -> Result<()> {
        let &Self { precision, k, .. } = self;
        let (width, lines) = self.plane();
        let entries = self.entries();
        let grains = self.grains();
        // Rows that end in one atom or two can share an entry. Those that end in three are not known to.
        if precision == Precision::Int4
            && banks::ends_in_three_atoms(k)
            && entries < banks::entries(precision, width, k)
        {
            return self
                .refuse(format_args!("DATA_ENTRIES is {entries}, and boards have run only a whole number a row"));
        }
        if let Some(required) = banks::required_grains(precision, k, lines).filter(|&required| required != grains) {
            return self.refuse(format_args!("FEATURE_GRAINS is {grains}, and only {required} is established"));
        }
        // Deep fp16 with several lines needs all of them buffered, and more banks for B. Depths that are powers of two are
        // exempt, as the vendor's runtime runs those with fewer of both. Deep is beyond `BANK_DEPTH`, at which a kernel
        // group's weights fill one bank. Only row form is held to more banks, as cubes have passed with fewer.
        let is_at_risk = precision == Precision::Fp16 && k > BANK_DEPTH && !k.is_power_of_two() && lines > 1;
        let safe_banks = if matches!(self.form, Form::Row { .. }) { banks::safe_weight_banks(precision, k) } else { 0 };
        if is_at_risk && grains <= lines {
            self.refuse(format_args!("FEATURE_GRAINS is {grains}; below {} it corrupts fp16 at such a K", lines + 1))
        } else if is_at_risk && weight_banks < safe_banks {
            self.refuse(format_args!(
                "fp16 rows of such a K are proved with {safe_banks} banks for B, not {weight_banks}"
            ))
        } else {
            Ok(())
        }
    }
}
