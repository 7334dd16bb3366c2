//! The CBUF: twelve banks that hold a task's features and stream its weights, and what boards do when they are misused.

use crate::conv::Conv;
use crate::dpu::ATOM;
use crate::mac::Input;
use crate::offsets::rk3588::*;
use crate::registers::{Registers, first_broken};
use crate::state::State;

const BANKS: usize = 12;
const BANK_ENTRIES: usize = 512;
const ENTRY: usize = 64;
const BANK_BYTES: usize = BANK_ENTRIES * ENTRY;
/// With one bank, 32 and 64 KiB of weights froze a board and 7 MiB did not. Those who found it allow this margin.
const NARROW_WEIGHT_BYTES: usize = 128 << 10;
/// The depth at which fp16 is reported to hang with one weight bank, though its weights were not narrow.
const ONE_BANK_HANGS_AT: usize = 384;

/// How a task uses the banks.
#[derive(Clone, Copy)]
pub struct Banks {
    pub data: usize,
    weight: usize,
    /// Those of one line of features.
    entries: usize,
    /// The lines that are buffered before work starts.
    grains: usize,
    /// The bank that features are read from first. Only 0 is where they were put.
    first_data: usize,
    pub reuses_data: bool,
    pub reuses_weights: bool,
}

/// What a task leaves in the banks for the next to reuse.
pub struct Contents {
    job: u32,
    split: (usize, usize),
    pub features: Vec<u8>,
    /// Absent if they did not all fit, so that the first were overwritten.
    pub weights: Option<Vec<u8>>,
}

/// Makes operands wrong, and keeps floats finite. Which wrong values silicon gives is not known.
pub fn spoil(bytes: &mut [u8]) {
    for (index, byte) in bytes.iter_mut().enumerate() {
        // The odd bytes of floats hold their exponents.
        *byte ^= if index % 2 == 1 { 0x80 } else { 0x40 | (index % 3) as u8 };
    }
}

/// How many of the CBUF's 64-byte entries one line of the input takes. What a position has beyond whole entries shares one
/// with its neighbours if that is one atom or two. Three atoms take an entry to themselves.
fn line_entries(conv: &Conv) -> usize {
    const ENTRY_ATOMS: usize = ENTRY / ATOM;
    let width = conv.x.input;
    let atoms = conv.position_bytes() / ATOM;
    let tails = match atoms % ENTRY_ATOMS {
        0 => 0,
        tail => width.div_ceil(ENTRY_ATOMS / tail),
    };
    width * (atoms / ENTRY_ATOMS) + tails
}

impl Banks {
    /// Reads how a task uses the CBUF: its banks for features and for weights, the entries of one line of features, the
    /// lines that are buffered before work starts (grains), the bank that is read first, and which operand it keeps from
    /// the task before.
    pub fn decode(r: &Registers) -> Result<Self, String> {
        Ok(Self {
            data: r.bits(CNA_CBUF_CON0, 3, 0)?,
            weight: r.bits(CNA_CBUF_CON0, 7, 4)?,
            entries: r.bits(CNA_CBUF_CON1, 13, 0)?,
            grains: r.bits(CNA_CONV_CON2, 13, 4)?,
            first_data: r.bits(CNA_CBUF_CON0, 10, 8)?,
            reuses_data: r.flag(CNA_CBUF_CON0, 12)?,
            reuses_weights: r.flag(CNA_CBUF_CON0, 13)?,
        })
    }

    /// Why the task's use of the CBUF would hang it or is not established, if that is so. The limits are what boards have
    /// shown. `entries` is the 64-byte entries that it gives a line of features, and `grains` the lines that it buffers
    /// before work starts.
    pub fn objection(self, conv: &Conv) -> Option<&'static str> {
        let unshared_entries = conv.x.input * conv.position_bytes().div_ceil(ENTRY);
        let is_line =
            self.entries == line_entries(conv) || (conv.input, self.entries) == (Input::Int4, unshared_entries);
        let is_deep_and_tall = conv.input == Input::Int8 && conv.channels > 4096 && conv.y.input >= 16;
        first_broken(&[
            (self.grains == 0, "FEATURE_GRAINS is zero, or wrapped in its field"),
            (self.data == 0 || self.weight == 0 || self.data + self.weight > BANKS, "the bank split is impossible"),
            (!is_line, "DATA_ENTRIES is not the length of a line"),
            (is_deep_and_tall && self.grains != 30, "FEATURE_GRAINS must be 30"),
            (self.reuses_data && self.reuses_weights, "reusing both operands is not established"),
            (
                (conv.input, conv.channels, self.weight) == (Input::Fp16, ONE_BANK_HANGS_AT, 1),
                "one weight bank is reported to hang at this depth",
            ),
        ])
    }

    /// The weight banks that a kernel group needs. int8 is seen to need a second one sooner than its size explains.
    fn needed_for_weights(conv: &Conv) -> usize {
        let least = if conv.input == Input::Int8 && conv.channels > 512 && !conv.depthwise { 2 } else { 1 };
        conv.group_bytes().div_ceil(BANK_BYTES).max(least)
    }

    /// Why the task hangs the whole NPU until it is power-cycled, if it does. The rules are what boards have shown.
    /// `weight` is its banks for weights, `grains` the lines that it buffers before work starts, and `group_line_off` says
    /// that its features are rows and no cube.
    pub fn freeze(self, conv: &Conv) -> Option<String> {
        let needed = Self::needed_for_weights(conv);
        // The one such task that is known to pass is a cube that is buffered whole, with weights that leave room in the bank.
        let is_whole_cube = !conv.group_line_off && conv.y.input > 1 && self.grains > conv.y.input;
        let is_known_to_pass = is_whole_cube && conv.weight_bytes() < BANK_BYTES;
        if self.weight == 1 && conv.weight_bytes() <= NARROW_WEIGHT_BYTES && !is_known_to_pass {
            Some(format!("one weight bank and only {} bytes of weights", conv.weight_bytes()))
        } else if self.weight < needed && conv.input.is_float() {
            Some(format!("a kernel group needs {needed} weight banks and has {}", self.weight))
        } else {
            None
        }
    }

    /// Spoils the features, from some line on, where a board gives wrong sums for this use of the CBUF. The task finishes
    /// all the same. `grains` is the lines that it buffers before work starts, and `group_line_off` says that its features
    /// are in row form.
    pub fn corrupt(self, conv: &Conv, state: &mut State, features: &mut [u8]) {
        let lines = conv.y.input;
        let line_bytes = conv.x.input * conv.position_bytes();
        let mut spoil_from = |line: usize, why: String| {
            state.complain(why);
            spoil(&mut features[line * line_bytes..]);
        };
        let needed = Self::needed_for_weights(conv);
        let capacity = self.data * BANK_ENTRIES / self.entries;
        // The vendor runs powers of two with fewer grains and banks. Reports of other depths in row form do not tell
        // which of the two was short; cubes pass with fewer banks.
        let is_at_risk = conv.input == Input::Fp16 && conv.channels > 1024 && !conv.channels.is_power_of_two();
        let safe_weight_banks = if conv.group_line_off { conv.channels.div_ceil(512).min(BANKS - 1) } else { needed };
        if self.first_data != 0 {
            spoil_from(0, format!("FC_DATA_BANK is {}, so features are read from the wrong banks", self.first_data));
        } else if self.weight < needed {
            spoil_from(0, format!("a kernel group needs {needed} weight banks and has {}", self.weight));
        } else if lines > capacity {
            spoil_from(capacity, format!("{} data banks hold {capacity} of {lines} lines", self.data));
        } else if is_at_risk
            && !conv.depthwise
            && lines > 1
            && (self.grains <= lines || self.weight < safe_weight_banks)
        {
            let has = format!("FEATURE_GRAINS {} and {} weight banks", self.grains, self.weight);
            let needs = format!("{} and {safe_weight_banks}", lines + 1);
            spoil_from(lines - 1, format!("fp16 with {} channels has {has}, and needs {needs}", conv.channels));
        }
    }

    /// What the task before has left, if this one can rely on it. Between two jobs, another program's may have run.
    pub fn inherit(self, left: Option<Contents>, job: u32) -> Option<Contents> {
        left.filter(|left| (left.job, left.split) == (job, (self.data, self.weight)))
    }

    pub fn leave(self, job: u32, features: Vec<u8>, weights: &[u8]) -> Contents {
        let weights = (weights.len() <= self.weight * BANK_BYTES).then(|| weights.to_vec());
        Contents { job, split: (self.data, self.weight), features, weights }
    }
}
