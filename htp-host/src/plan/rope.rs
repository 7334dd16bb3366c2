//! Rotary position embedding. Every mode comes down to a table that gives each column its frequency and its partner.

use super::pointwise::check_floats;
use super::view::{Dim, NONE, View};
use super::walk::{Need, Walker};
use super::{Draft, Refusal, require};
use crate::{DataType, Tensor};
use fastrpc_idl::LANES;
use fastrpc_idl::walk::Kernel;
use fastrpc_idl::walk::rope::{FIRST, Layout, SECOND};
use std::f64::consts::TAU;

/// The lists of positions that the modes with sections have.
const LISTS: usize = 4;
/// A bound on the pairs of a section, which keeps their sum from overflowing.
const SECTION_LIMIT: usize = 1 << 24;
/// The fewest pairs that YaRN's ramp is spread over, which keeps its slope finite.
const NARROWEST_RAMP: f64 = 0.001;
/// YaRN multiplies the rotated columns by 1, plus this times the logarithm of how far the context is stretched.
const YARN_GAIN: f32 = 0.1;

/// Which columns are partners, and which of a token's four positions each pair follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RopeMode {
    /// Neighbours, with one position.
    Adjacent,
    /// The two halves of the rotated columns, with one position.
    Halves,
    /// Halves, with so many pairs for each position in turn.
    Sections([usize; 4]),
    /// Halves, with the first three positions alternating for so many pairs each.
    Interleaved([usize; 4]),
    /// As sections, but on twice [`Rope::columns`], and each section starts from the highest frequency.
    Vision([usize; 4]),
}

/// The angles of a rotary embedding, with YaRN's stretching of the context.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    /// The pairing.
    pub mode: RopeMode,
    /// The first column that is rotated.
    pub offset: usize,
    /// How many are. The others are copied.
    pub columns: usize,
    /// Pair `i` turns by `base^(−2i / columns)` radians for each position.
    pub base: f32,
    /// What stretched frequencies are multiplied by.
    pub frequency_scale: f32,
    /// How much the high frequencies are spared that. 0 turns YaRN off.
    pub extrapolation: f32,
    /// The context that the model was trained on.
    pub original_context: f32,
    /// Pairs that turn more often than the first of these within it are spared, and less than the second are not.
    pub turns: [f32; 2],
    /// Whether the ramp between those two is widened to whole pairs, as it is for most models.
    pub whole_ramp: bool,
    /// What the rotated columns are multiplied by, before YaRN's own factor.
    pub magnitude: f32,
    /// Whether to rotate backwards.
    pub inverse: bool,
}

impl Rope {
    /// For one pair of rotated columns, gives which of a token's positions it follows, and the `i` of its frequency,
    /// `base^(−2i / columns)`. Multimodal RoPE has four positions, with a *section* of pairs for each. Other modes have only
    /// position 0.
    fn source(&self, pair: usize) -> (usize, usize) {
        let (RopeMode::Sections(sections) | RopeMode::Interleaved(sections) | RopeMode::Vision(sections)) = self.mode
        else {
            return (0, pair);
        };
        // The sections repeat if there are more pairs than they have.
        let sector = pair % sections.iter().sum::<usize>();
        // Interleaved, the first three positions take turns until each has had its pairs. The fourth gets the rest.
        if let RopeMode::Interleaved(_) = self.mode {
            return (if sector < 3 * sections[sector % 3] { sector % 3 } else { 3 }, pair);
        }
        let start = |section: usize| sections[..section].iter().sum::<usize>();
        let section = (1..4).rfind(|&section| sector >= start(section)).unwrap_or(0);
        (section, if let RopeMode::Vision(_) = self.mode { sector - start(section) } else { pair })
    }

    /// The angle by which a pair of columns is rotated for each position, in whole turns of 2π. YaRN stretches the context by
    /// scaling the low frequencies, spares the high ones, and has a ramp between.
    fn frequency(&self, pair: usize) -> f32 {
        let columns = self.columns as f64;
        let base = f64::from(self.base);

        // YaRN's ramp falls from 1 to 0 between two pairs. Solving `context × base^(−2i / columns) = 2π × turns` for
        // `i` gives the pair that turns so often within the original context.
        let edge = |turns: f32| columns * (f64::from(self.original_context / turns) / TAU).ln() / (2.0 * base.ln());
        let [low, high] = self.turns.map(edge);
        let low = if self.whole_ramp { low.floor() } else { low }.max(0.0);
        let high = if self.whole_ramp { high.ceil() } else { high }.min(columns - 1.0);
        let ramp = 1.0 - ((pair as f64 - low) / (high - low).max(NARROWEST_RAMP)).clamp(0.0, 1.0);

        // The frequency is a blend of the stretched one and the original. An `extrapolation` of 0 turns YaRN off, and no pair is
        // spared. The ramp is never NaN, so that case only spells out what the product would give.
        let spared = if self.extrapolation == 0.0 { 0.0 } else { ramp * f64::from(self.extrapolation) };
        let stretch = f64::from(self.frequency_scale) * (1.0 - spared) + spared;
        // This is `pair`, except in the vision mode, where each section starts again from 0, the highest frequency.
        let (_, steps_down) = self.source(pair);
        let turns = base.powf(-2.0 * steps_down as f64 / columns) * stretch / TAU;
        (if self.inverse { -turns } else { turns }) as f32
    }
}

/// Plans a rotary position embedding, RoPE, as one walk. The draft's inputs are the rows, the positions and any `factors`,
/// which divide each pair's frequency. Every mode comes down to a table that gives each column its frequency and its partner.
pub(super) fn plan(
    draft: &mut Draft,
    _: Tensor,
    positions: Tensor,
    factors: Option<Tensor>,
    rope: Rope,
    result: &Tensor,
) -> Result<(), Refusal> {
    // Input 1, the positions, is of integers.
    check_floats(draft, &[1])?;
    let [columns, _, tokens, _] = result.shape;
    // The pairs that are rotated, and the lists of positions, each of which has an entry for every token. In the vision mode,
    // `columns` counts the pairs, as it does in ggml. `SECTION_LIMIT` keeps the sum of the sections from overflowing.
    let (pairs, lists) = match rope.mode {
        RopeMode::Adjacent | RopeMode::Halves => (rope.columns / 2, 1),
        RopeMode::Sections(sections) | RopeMode::Interleaved(sections) | RopeMode::Vision(sections) => {
            require!(sections != [0; 4] && sections.iter().all(|&size| size < SECTION_LIMIT), "sections {sections:?}");
            (if let RopeMode::Vision(_) = rope.mode { rope.columns } else { rope.columns / 2 }, LISTS)
        }
    };
    let end = pairs.saturating_mul(2).saturating_add(rope.offset);
    require!(pairs > 0 && end <= columns, "{pairs} pairs from column {} are not within {columns}", rope.offset);
    require!(
        positions.data_type == DataType::I32 && positions.shape[0] >= lists * tokens,
        "{positions} are no positions for {result}"
    );
    require!(factors.is_none_or(|factors| factors.shape[0] >= pairs), "there are fewer frequency factors than pairs");

    // The table has two words for each column: its frequency, and its fields. Both are 0 for a column that is copied.
    // `distance` is the columns from the first of a pair to the second.
    let distance = if rope.mode == RopeMode::Adjacent { 1 } else { pairs };
    let entry = |column: usize| match column.checked_sub(rope.offset).filter(|_| column < end) {
        None => [0, 0],
        Some(place) => {
            let (pair, second) =
                if distance == 1 { (place / 2, place % 2 == 1) } else { (place % pairs, place >= pairs) };
            // The fields are the byte offset of the pair's factor; which list of positions it follows, in the two low bits
            // that this leaves free; and whether the column is the first of its pair or the second.
            let (list, _) = rope.source(pair);
            let fields = (size_of::<f32>() * pair + list) as i32 | if second { SECOND } else { FIRST };
            [rope.frequency(pair).to_bits(), fields as u32]
        }
    };
    let words = (0..2).flat_map(|row| (0..columns).map(move |column| entry(column)[row]));
    let table = draft.constant(words, &[columns, 2])?.port().own_columns().own_rows();
    let factors = factors.map(|_| draft.input(2).slice(0, 0..pairs).pick([0, NONE]).port().own_columns().own_rows());

    // Where a row is several heads, the rows of a tile are tokens. Otherwise they are the heads of one token.
    let heads_in_row = heads_in_row(draft);
    let arrange = |view: View| match heads_in_row {
        Some(heads) => {
            let groups = view.split(1, heads);
            view.with([Dim { size: heads * columns, ..view.dim(0) }, view.dim(2), groups.dim(2), view.dim(3)])
        }
        None => view,
    };
    let x = arrange(draft.input(0));
    let y = arrange(draft.output());
    let list = |index: usize| {
        let list = draft.input(1).slice(0, index * tokens..(index + 1) * tokens);
        let list = if heads_in_row.is_some() { list.pick([NONE, 0]) } else { list.pick([NONE, NONE, 0]) };
        Some(list.port().raw().own_columns())
    };

    // The kernel has quicker ways for partners that fill whole vectors.
    let is_whole = pairs.is_multiple_of(LANES) && rope.offset.is_multiple_of(LANES);
    let layout = Layout {
        heads_in_row: heads_in_row.unwrap_or(0) as u32,
        head_vectors: columns.div_ceil(LANES) as u32,
        distance: distance as u32,
        whole_pairs: if is_whole { (pairs / LANES) as u32 } else { 0 },
        first_vector: (rope.offset / LANES) as u32,
    };
    let mut walker = Walker::new(Kernel::Rope, y.shape(), [Need::Whole, Need::Pieces]);
    // YaRN's factor grows with the logarithm of how far the context is stretched, which is `1 / frequency_scale`.
    let yarn = if rope.extrapolation == 0.0 { 1.0 } else { 1.0 - YARN_GAIN * rope.frequency_scale.ln() };
    walker.args.words = bytemuck::cast(layout);
    // The kernel multiplies the rotated columns by this.
    walker.args.constants[0] = rope.magnitude * yarn;
    // There it keeps the frequency of each of a head's columns, divided by any factor, as a fraction of a turn.
    walker.private = layout.head_vectors as usize;
    let inputs = [Some(x.port()), Some(table), factors].into_iter().chain((0..lists).map(list));
    walker.inputs(inputs).output(0, y).add_to(draft)
}

/// Chooses how many heads of a token lie side by side in one row of RoPE's walk, so that a tile can have several tokens. It
/// is the most that divide the heads, and are within a thread's share of the work and of VTCM. It gives `None` if each must
/// be a row by itself.
fn heads_in_row(draft: &Draft) -> Option<usize> {
    /// The elements in such a row that are worth keeping on one thread, even if others then have no work.
    const SMALL_ROW_ELEMENTS: usize = 1024;
    /// The same, if no thread then gets a second row.
    const TINY_ROW_ELEMENTS: usize = 512;
    /// The most in any case.
    const LARGEST_ROW_ELEMENTS: usize = 4096;
    /// Bytes of VTCM for each element: it comes and goes as fp32, in each of two slots, which leave as much again for the table.
    const ELEMENT_BYTES: usize = 32;
    let device = draft.device;
    let result = &draft.plan.outputs[0];
    let [columns, heads, ..] = result.shape;
    let is_packed =
        |view: &View| view.shape() == result.shape && view.dim(1).stride == view.dim(0).stride * columns as isize;
    if result.is_empty() || !columns.is_multiple_of(LANES) || ![draft.input(0), draft.output()].iter().all(is_packed) {
        return None;
    }
    let threads = device.hvx_threads as usize;
    let elements = result.shape.iter().product::<usize>();
    let share = elements / (threads * device.npus as usize);
    let wanted = match share {
        // So small an op is done before a second thread would have started.
        ..=TINY_ROW_ELEMENTS if elements <= SMALL_ROW_ELEMENTS => SMALL_ROW_ELEMENTS,
        ..=TINY_ROW_ELEMENTS => TINY_ROW_ELEMENTS,
        _ => share.clamp(SMALL_ROW_ELEMENTS, LARGEST_ROW_ELEMENTS),
    };
    let most = wanted.min(device.vtcm_bytes / (threads * ELEMENT_BYTES));
    // The heads in a row share their sines, which are costly. So a row needs at least two, unless there is only one.
    (heads.min(2)..=heads.min(most / columns)).rfind(|&count| heads.is_multiple_of(count))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ramp runs from pair 0.5 to 2.5, or else from 0 to 3.
    #[test]
    fn yarn_may_have_a_ramp_between_pairs() {
        for (whole_ramp, spared) in [(false, 0.75), (true, 2.0 / 3.0)] {
            let rope = Rope {
                mode: RopeMode::Halves,
                offset: 0,
                columns: 8,
                base: 16.0,
                frequency_scale: 0.0,
                extrapolation: 1.0,
                original_context: TAU as f32,
                turns: [-0.5, -2.5].map(f32::exp2),
                whole_ramp,
                magnitude: 1.0,
                inverse: false,
            };
            assert!((f64::from(rope.frequency(1)) * TAU - spared / 2.0).abs() < 1e-6, "{rope:?}");
        }
    }
}
