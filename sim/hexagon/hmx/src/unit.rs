//! The unit's state, and what each operation does to it.

use crate::convert::{self, BiasSet};
use crate::kernel::Accumulator;
use crate::layout::{CHANNELS, HALF_LARGEST, HALF_NAN, Kind, Layout, MOST_ROWS, TILE};
use crate::multiply::{Multiply, Scratch};
use crate::plan::{Action, Conversion};
use crate::{Capabilities, Doubt, Operation, Refusal};

/// What a program may assume about an accumulator.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Content {
    Unknown,
    Zero,
    Sums,
}

/// The two accumulators of one kind. The current one comes first.
struct Bank {
    sums: [Box<Accumulator>; 2],
    content: [Content; 2],
}

impl Bank {
    fn new() -> Self {
        Self { sums: [(); 2].map(|()| Box::new(Accumulator::ZERO)), content: [Content::Unknown; 2] }
    }

    fn clear(&mut self, kind: Kind, index: usize) {
        if self.content[index] != Content::Zero {
            let rows = if kind == Kind::Float { Layout::Halves.rows() } else { MOST_ROWS };
            self.sums[index].0[..rows].fill([0.0; CHANNELS]);
            self.content[index] = Content::Zero;
        }
    }
}

#[derive(Clone, Copy)]
struct Bias {
    bytes: BiasSet,
    /// Bytes from the start that have been loaded since the lock was taken.
    loaded: usize,
    /// The address of a field that would not be finite in a float convert.
    not_finite: Option<u32>,
}

/// One matrix unit, which all threads of an NPU share.
pub struct Unit {
    capabilities: Capabilities,
    /// Indexed by [`Kind`].
    banks: [Bank; 2],
    biases: [Bias; 4],
    /// The kind of the last `cvt`, whose result is in `converted`: an output tile of floats, or rows of bytes.
    converted_kind: Option<Kind>,
    converted: Box<[u8; TILE]>,
    scratch: Box<Scratch>,
}

impl Unit {
    /// A matrix unit in which nothing has been cleared or loaded. It has a bank of two accumulators for floats and one for
    /// integers, and four bias sets.
    pub fn new(capabilities: Capabilities) -> Self {
        Self {
            capabilities,
            banks: [Bank::new(), Bank::new()],
            biases: [Bias { bytes: [0; 256], loaded: 0, not_finite: None }; 4],
            converted_kind: None,
            converted: Box::new([0; TILE]),
            scratch: Box::new(Scratch::new()),
        }
    }

    /// Marks all state as unknown. Call it when a thread takes the lock: on a device, anyone may have used the unit.
    pub fn forget(&mut self) {
        self.banks.iter_mut().for_each(|bank| bank.content = [Content::Unknown; 2]);
        self.biases.iter_mut().for_each(|bias| bias.loaded = 0);
        self.converted_kind = None;
    }

    /// Carries out an operation on `vtcm`. Gives the first doubt about it, if there is one: something after which a chip
    /// might differ from the simulator, such as an overflow or an accumulator that was never cleared.
    ///
    /// # Panics
    ///
    /// If `vtcm` is shorter than the range of addresses that the operation was planned with.
    pub fn execute(&mut self, operation: &Operation, vtcm: &mut [u8]) -> Result<Option<Doubt>, Refusal> {
        let mut doubt = None;
        match operation.action {
            Action::Multiply(ref multiply) => doubt = self.multiply(multiply, operation.base, vtcm),
            Action::LoadBias { set, ref from } => {
                let bias = &mut self.biases[set];
                bias.bytes[..from.len()].copy_from_slice(&vtcm[from.clone()]);
                bias.loaded = bias.loaded.max(from.len());
                bias.not_finite =
                    convert::first_not_finite(&bias.bytes).map(|offset| operation.base + (from.start + offset) as u32);
            }
            Action::StoreBias { set, ref to } => vtcm[to.clone()].copy_from_slice(&self.biases[set].bytes[..to.len()]),
            Action::Clear(kind) => (0..2).for_each(|index| self.banks[kind as usize].clear(kind, index)),
            Action::Swap(kind) => self.swap(kind),
            Action::Convert(conversion) => {
                let mut tile = [0; TILE];
                doubt = self.convert(conversion, None, &mut tile)?;
                self.converted_kind = Some(conversion.kind);
                *self.converted = tile;
            }
            Action::StoreConverted { rows, to } => match (self.converted_kind, rows) {
                (Some(Kind::Integer), false) => convert::arrange(&self.converted, Layout::Bytes, tile_at(vtcm, to)),
                (Some(Kind::Integer), true) | (Some(Kind::Float), false) => *tile_at(vtcm, to) = *self.converted,
                _ => return Err(Refusal::NothingConverted),
            },
            Action::Store { conversion, layout, to } => {
                doubt = self.convert(conversion, Some(layout), tile_at(vtcm, to))?;
            }
        }
        Ok(operation.doubt.or(doubt))
    }

    /// Adds a multiply to the accumulators of its kind, and reports any operand that is not finite. `base` is the address
    /// of `vtcm`. On a chip without float multipliers, a float multiply silently adds nothing.
    fn multiply(&mut self, multiply: &Multiply, base: u32, vtcm: &[u8]) -> Option<Doubt> {
        let kind = multiply.layout.kind();
        if kind == Kind::Float && !self.capabilities.float {
            return None;
        }
        let Bank { sums: [current, other], content } = &mut self.banks[kind as usize];
        // An accumulator that was unknown stays so, whatever is added to it.
        for content in content[..1 + usize::from(multiply.uses_other())].iter_mut().filter(|c| **c == Content::Zero) {
            *content = Content::Sums;
        }
        let (operand, offset) = multiply.run(vtcm, [current, other], &mut self.scratch)?;
        Some(Doubt::NotFinite { operand, address: base + offset as u32 })
    }

    /// Makes the other accumulator of this kind, float or integer, the current one. A program can then rely on those of the
    /// other kind only if both are zero.
    fn swap(&mut self, kind: Kind) {
        let bank = &mut self.banks[kind as usize];
        bank.sums.swap(0, 1);
        bank.content.swap(0, 1);
        // The two kinds may share the bit that says which accumulator is current.
        let bystander = &mut self.banks[1 - kind as usize];
        if bystander.content != [Content::Zero; 2] {
            bystander.content = [Content::Unknown; 2];
        }
    }

    /// Converts the current accumulator into a tile, and then clears it and swaps unless it is to be retained. `fused` is
    /// the layout of a store that converts by itself, and `None` for `cvt`. Gives any reason why a chip might differ: state
    /// that was never set, or else a value that is not finite. A float overflow saturates from v73 to v79, and is a NaN on
    /// other chips.
    fn convert(
        &mut self,
        how: Conversion,
        fused: Option<Layout>,
        to: &mut [u8; TILE],
    ) -> Result<Option<Doubt>, Refusal> {
        let bank = &mut self.banks[how.kind as usize];
        let bias = &self.biases[how.bias_set];
        let stale = if bias.loaded < bias.bytes.len() {
            Some(Doubt::UnloadedBias(how.bias_set))
        } else {
            (bank.content[0] == Content::Unknown).then_some(Doubt::Uncleared)
        };
        let extreme = if how.kind == Kind::Float {
            let saturates = how.finite || (73..81).contains(&self.capabilities.version);
            let overflow = if saturates { HALF_LARGEST } else { HALF_NAN };
            let old_set = (self.capabilities.version < 73).then(|| convert::modernise(&bias.bytes)).transpose()?;
            let doubt =
                convert::halves(&bank.sums[0], old_set.as_ref().unwrap_or(&bias.bytes), how.clamp, overflow, to);
            bias.not_finite.map(|address| Doubt::NotFinite { operand: "scale or bias", address }).or(doubt)
        } else if fused == Some(Layout::Halves) {
            convert::halfwords(&bank.sums[0], &bias.bytes, how.clamp, to)?;
            None
        } else {
            let rows = convert::bytes(&bank.sums[0], &bias.bytes, how.clamp, fused.is_none())?;
            convert::arrange(&rows, fused.unwrap_or(Layout::ByteRows), to);
            None
        };
        if !how.retain {
            bank.clear(how.kind, 0);
            self.swap(how.kind);
        }
        Ok(stale.or(extreme))
    }
}

fn tile_at(vtcm: &mut [u8], offset: usize) -> &mut [u8; TILE] {
    &mut vtcm[offset..offset + TILE].as_chunks_mut().0[0]
}
