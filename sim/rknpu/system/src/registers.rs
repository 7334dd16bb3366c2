//! One set of a core's registers, and the checks that blocks make of them.

use std::ops::Range;

/// The offset after the last register of the last block.
const END: u16 = 0x8000;

/// The codes of the registers' precision fields.
pub mod precision {
    pub const INT8: usize = 0;
    pub const INT16: usize = 1;
    pub const FP16: usize = 2;
    pub const BF16: usize = 3;
    pub const INT32: usize = 4;
    pub const FP32: usize = 5;
    pub const INT4: usize = 6;
    pub const TF32: usize = 7;
}

/// Register bits that are simulated at one setting only, as (first offset, last offset, mask, value, meaning).
pub type Fixed = (u16, u16, u32, u32, &'static str);

/// Every block's registers. `None` is a value that cannot be known.
#[derive(Clone)]
pub struct Registers(Vec<Option<u32>>);

impl Default for Registers {
    /// Programs that pass on boards leave out registers that must be 0, so that is taken for their value after a reset.
    fn default() -> Self {
        Self(vec![Some(0); usize::from(END / 4)])
    }
}

fn indices(offsets: &Range<u16>) -> Range<usize> {
    usize::from(offsets.start / 4)..usize::from(offsets.end / 4)
}

impl Registers {
    pub fn set(&mut self, offset: u16, value: u32) {
        self.0[usize::from(offset / 4)] = Some(value);
    }

    /// Trades a block's registers with those of the other set.
    pub fn swap(&mut self, other: &mut Self, offsets: &Range<u16>) {
        self.0[indices(offsets)].swap_with_slice(&mut other.0[indices(offsets)]);
    }

    pub fn forget(&mut self, offsets: &Range<u16>) {
        self.0[indices(offsets)].fill(None);
    }

    pub fn get(&self, offset: u16) -> Result<u32, String> {
        let value = self.0[usize::from(offset / 4)];
        value.ok_or_else(|| format!("register {offset:#06x} has not been written since its sets were restarted"))
    }

    /// Bits `high` down to `low` of a register.
    pub fn bits(&self, offset: u16, high: u32, low: u32) -> Result<usize, String> {
        // Shift the higher bits out at the top, and then the lower ones at the bottom.
        Ok((self.get(offset)? << (31 - high) >> (31 - high + low)) as usize)
    }

    pub fn flag(&self, offset: u16, bit: u32) -> Result<bool, String> {
        Ok(self.bits(offset, bit, bit)? == 1)
    }

    /// Checks the bits that are simulated at one setting only. Each entry has a range of registers, a mask, the value that
    /// they must have under it, and what any other would mean.
    pub fn check_fixed(&self, fixed: &[Fixed]) -> Result<(), String> {
        for &(first, last, mask, fixed, meaning) in fixed {
            for offset in (first..=last).step_by(4) {
                let value = self.get(offset)?;
                if value & mask != fixed {
                    return Err(format!("register {offset:#06x} = {value:#x} selects {meaning}: not simulated"));
                }
            }
        }
        Ok(())
    }

    /// Checks fields, as (offset, high bit, low bit), against what the rest of the task implies.
    pub fn check_copies(&self, copies: &[(u16, u32, u32, usize)]) -> Result<(), String> {
        copies.iter().try_for_each(|&(offset, high, low, needed)| match self.bits(offset, high, low)? {
            found if found == needed => Ok(()),
            found => Err(format!("bits {high}:{low} of {offset:#06x} are {found:#x}; the task needs {needed:#x}")),
        })
    }
}

/// The reason beside the first rule that is broken.
pub fn first_broken(rules: &[(bool, &'static str)]) -> Option<&'static str> {
    rules.iter().find(|(is_broken, _)| *is_broken).map(|&(_, why)| why)
}
