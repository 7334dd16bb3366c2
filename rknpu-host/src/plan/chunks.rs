//! Cuts the rows of a chain of products into *chunks*, so that the host has one while the NPU has another.

use super::{Demand, MAX_CYCLES, MAX_STREAMED, OVERLAP_CYCLES, Part, Plan, even_runs};
use crate::CORES;
use crate::chip::TILE_BYTES;
use crate::cost::{Model, Work};
use crate::driver::MAX_TASKS;

/// The numbers of chunks that are tried, beside the least.
const CHUNK_COUNTS: [usize; 7] = [2, 3, 4, 6, 8, 12, 16];
/// The fewest rows of a chunk that is made for the sake of overlap.
const LEAST_ROWS: usize = 16;

/// What a plan is made for.
pub struct Setup<'a> {
    pub model: Model,
    pub cores: &'a [usize],
    /// The bytes that a round keeps to, of input and of output on each core, unless a single row needs more.
    pub scratch: usize,
}

/// Products that share their rows, and what the host does to make one such row.
pub struct Stage<'a> {
    pub parts: Vec<Part<'a>>,
    pub before: Work,
}

/// What a block takes for each row, and whatever its rows.
pub struct Needs {
    pub row_input: usize,
    pub fixed_input: usize,
    /// On the core that has the most.
    pub row_output: usize,
}

/// For each encoding of the rows, the first part that takes it.
fn first_of_each_input<'a, 'b>(parts: &'a [Part<'b>]) -> impl Iterator<Item = &'a Part<'b>> {
    let is_first = |&(index, part): &(usize, &Part)| parts[..index].iter().all(|earlier| earlier.input != part.input);
    parts.iter().enumerate().filter(is_first).map(|(_, part)| part)
}

impl Needs {
    /// The bytes of scratch that a row block with these parts takes: of input and of output for each row, and of input
    /// whatever its rows, which is the transient weights. Each encoding of a row counts once, and the output is that of the
    /// core with the most.
    pub fn of(parts: &[Part]) -> Self {
        let row_input = first_of_each_input(parts).map(|part| part.geometry.a_bytes()).sum();
        let mut fixed_input = 0;
        let mut outputs = [0; CORES];
        for &Part { geometry, panels, is_transient, .. } in parts {
            for panel in panels {
                outputs[panel.core] += geometry.sum_bytes() * geometry.slices().len() * panel.columns.len();
                fixed_input += if is_transient { geometry.row_bytes() * panel.columns.len() } else { 0 };
            }
        }
        Self { row_input, fixed_input, row_output: outputs.into_iter().max().unwrap_or(0) }
    }
}

impl Stage<'_> {
    /// What the host does to encode a row in every way that the parts take.
    pub fn encoding(&self) -> Work {
        first_of_each_input(&self.parts).map(|part| Work::to_encode(part.geometry)).sum()
    }

    /// The same to add up and scale a row's sums.
    pub fn summing(&self) -> Work {
        let columns = |part: &Part| part.panels.iter().map(|panel| panel.columns.len()).sum();
        self.parts.iter().map(|part| Work::to_sum(part.geometry, columns(part))).sum()
    }

    /// The same to pack the transient weights of a block.
    pub fn packing(&self) -> Work {
        let transient = self.parts.iter().filter(|part| part.is_transient);
        let of_panels = |part: &Part| {
            part.panels.iter().map(|panel| Work::to_pack(part.geometry) * panel.columns.len()).sum::<Work>()
        };
        transient.map(of_panels).sum()
    }

    /// The rows of its lowest tile.
    pub fn tile_rows(&self) -> usize {
        let narrowest = |part: &Part| part.panels.iter().map(|panel| panel.columns.len()).min().unwrap_or(0);
        self.parts.iter().map(|part| part.geometry.most_tile_rows(narrowest(part))).min().unwrap_or(1)
    }

    /// Those that one core would take to multiply one row by all its parts.
    fn row_cycles(&self) -> usize {
        self.parts.iter().map(|part| part.geometry.a_bytes() * part.geometry.columns).sum::<usize>() / TILE_BYTES
    }
}

impl Setup<'_> {
    /// The core whose input buffers all cores read, if the driver lets them.
    pub fn shared_owner(&self) -> Option<usize> {
        self.model.shares_inputs().then_some(self.cores[0])
    }

    /// The most rows that one row block with the products of `stage` may have, within the scratch and the limits of a job.
    /// It is 1 even if no row fits.
    pub fn most_rows(&self, stage: &Stage) -> usize {
        let needs = Needs::of(&stage.parts);
        let by_input = self.scratch.saturating_sub(needs.fixed_input) / needs.row_input.max(1);
        let mut most = by_input.min(self.scratch / needs.row_output.max(1));
        // No subproduct may be more than a job. `streamed` is the bytes of weights that it reads, once for each tile.
        for Part { geometry, panels, .. } in &stage.parts {
            for columns in panels.iter().map(|panel| panel.columns.len()) {
                let height = geometry.most_tile_rows(columns);
                let tile = Demand::of(*geometry, geometry.tiling(height, columns), columns);
                let tiles =
                    (MAX_TASKS / tile.tasks).min(MAX_STREAMED / tile.streamed).min(MAX_CYCLES / tile.cycles.max(1));
                most = most.min(tiles.max(1) * height);
            }
        }
        // Unless the NPU takes plain rows, each tile may be padded to a multiple of `band` rows. Leave room for those.
        let padding = stage.parts.iter().map(|part| part.geometry.band() - 1).max().unwrap_or(0);
        most.saturating_sub(padding * most.div_ceil(stage.tile_rows())).max(1)
    }

    /// Chooses the most rows of a chunk, for the least modelled time of `rows` rows through the stages. A stage is the
    /// products that share an input. More chunks let more of the host's work overlap the NPU's, and cost more submits.
    /// `last` is the host's work on a row of the last stage's results.
    pub fn chunk_rows(&self, rows: usize, stages: &[Stage], last: Work) -> usize {
        let most = stages.iter().map(|stage| self.most_rows(stage)).min().unwrap_or(rows);
        let fewest = rows.div_ceil(most);

        // So little work is not worth more submits than it needs.
        if rows * stages.iter().map(Stage::row_cycles).sum::<usize>() < OVERLAP_CYCLES {
            return rows.div_ceil(fewest);
        }
        // Each chunk with fewer rows than a tile reads the weights once more, so little more than two chunks for each tile
        // are tried. `model.stages` is the user's limit on the number of chunks.
        let tiles = rows.div_ceil(stages.iter().map(Stage::tile_rows).min().unwrap_or(rows));
        let limit = self.model.stages().min(rows / LEAST_ROWS).min(2 * tiles + 2);
        let counts = CHUNK_COUNTS.into_iter().chain([tiles]).filter(|count| (fewest + 1..=limit).contains(count));
        let mut candidates = [fewest].into_iter().chain(counts).map(|count| rows.div_ceil(count)).peekable();

        // Price each candidate's whole plan, unless there is only one.
        let seconds = |chunk: usize| self.model.price(&self.in_chunks(rows, chunk, stages, last)).total;
        let first = candidates.next().unwrap_or(rows);
        if candidates.peek().is_none() {
            return first;
        }
        let priced = [first].into_iter().chain(candidates).map(|chunk| (seconds(chunk), chunk));
        priced.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(first, |(_, chunk)| chunk)
    }

    /// Takes `rows` through the stages. The blocks are each stage's chunks in turn, as [`even_runs`] cuts them.
    ///
    /// The host ends each pass for all chunks before it starts the next.
    pub fn plan(&self, rows: usize, stages: &[Stage], last: Work) -> Plan {
        self.in_chunks(rows, self.chunk_rows(rows, stages, last), stages, last)
    }

    /// The plan that takes `rows` rows through the stages, in chunks of at most `chunk`. A stage is the products that share
    /// an input. Each chunk of each stage is a row block, in a round of its own. `last` is the host's work on a row of the
    /// last stage's results.
    fn in_chunks(&self, rows: usize, chunk: usize, stages: &[Stage], last: Work) -> Plan {
        let mut plan = Plan::new(self);
        // A chunk may end at any row. `before` is the host's work to make a row for a stage, ahead of encoding it.
        let chunks = even_runs(rows, chunk, 1);
        let making = |stage: &Stage| stage.before + stage.encoding();
        for (index, stage) in stages.iter().enumerate() {
            let encoding = making(stage);
            let packing = stage.packing();
            let draining = stage.summing() + stages.get(index + 1).map_or(last, making);
            for rows in chunks.clone() {
                plan.open_round();
                let block = plan.add(rows.len(), &stage.parts, encoding * rows.len() + packing, draining * rows.len());

                // A chunk of a later stage is made from the same chunk of the stage before. Of the first stage's chunks,
                // the first is encoded before round 0 and all others before round 1, so that the first pass has ended for all
                // rows before the next starts. `Device::pipeline` promises that, so a pass may read or overwrite memory that
                // an earlier pass has used for other rows.
                match block.checked_sub(chunks.len()) {
                    Some(earlier) => plan.feed(earlier, block),
                    None => plan.encode_before(block, block.min(1)),
                }
            }
        }
        plan
    }
}
