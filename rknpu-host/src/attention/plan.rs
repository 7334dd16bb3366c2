//! Attention as a plan. A *unit* is some tokens' queries for one cached head. It is two blocks: queries times keys, and
//! weights times values. The softmax is the pass from the one to the other.

use super::cache::CacheLayout;
use super::{Heads, Visible};
use crate::cost::{Estimate, Loop, Model, Work};
use crate::float::{FP16_BYTES, FP32_BYTES};
use crate::plan::{Geometry, Panel, Part, Plan, Setup, Stage, even_runs};
use crate::{Layout, Precision};
use std::ops::Range;

/// The rows of a unit: those of one task on a slice of values. Each unit reads its head's cache.
const UNIT_ROWS: usize = 256;
/// The most positions in one task on keys, which keeps its rows of scores 4 KiB apart.
const PANEL_POSITIONS: usize = 1024;
/// The scores that a round should give each core, so that a submit is a small part of it.
const ROUND_SCORES: usize = 150_000;

pub struct Unit {
    pub head: usize,
    pub tokens: Range<usize>,
    /// The positions that it has scores for: whole kernel groups.
    pub positions: Range<usize>,
    /// The slices of values that those lie in.
    pub slices: Range<usize>,
}

/// Which of its two products a block is, and for which unit.
#[derive(Clone, Copy)]
pub enum Role {
    Scores(usize),
    Values(usize),
}

pub struct Schedule {
    pub units: Vec<Unit>,
    /// By block.
    pub roles: Vec<Role>,
}

pub struct Planner<'a> {
    pub setup: &'a Setup<'a>,
    pub space: usize,
    pub heads: Heads,
    pub shape: CacheLayout,
    /// What any head sees, by token.
    pub visible: &'a [Visible],
}

impl Planner<'_> {
    /// Cuts attention into units. A unit is the queries of some consecutive tokens for one head of the cache, with the
    /// positions that they see.
    fn units(&self) -> Vec<Unit> {
        // The positions in a kernel group. It has nothing to do with a group of heads.
        let group = Precision::Fp16.tile().columns;
        let farthest = self.visible.iter().map(|token| token.positions.end).max().unwrap_or(0);
        // A row of softmax's weights has an fp16 for each position. The two factors of 2 leave room for other units: a round
        // has some for each core, and their weights may share one buffer.
        let row_bytes = 2 * FP16_BYTES * farthest.next_multiple_of(self.shape.slice).max(self.shape.slice);
        let rows = UNIT_ROWS.min(self.setup.scratch / 2 / row_bytes);
        let mut units = Vec::new();
        for tokens in even_runs(self.visible.len(), rows / self.heads.group, 1) {
            let seen = Visible::union(&self.visible[tokens.clone()]).positions;
            // Tokens that see nothing still get one kernel group, so that no product is empty.
            let positions = seen.start / group * group..seen.end.max(seen.start + 1).next_multiple_of(group);
            let slices = positions.start / self.shape.slice..positions.end.div_ceil(self.shape.slice);
            units.extend((0..self.heads.count).map(|head| Unit {
                head,
                tokens: tokens.clone(),
                positions: positions.clone(),
                slices: slices.clone(),
            }));
        }
        units
    }

    /// Some columns on the core that has the unit's head.
    fn panel(&self, unit: &Unit, columns: Range<usize>) -> Panel {
        Panel { columns, core: self.setup.cores[unit.head % self.setup.cores.len()], space: self.space }
    }

    /// Adds the row block that multiplies a unit's queries by its keys, and gives its number. A unit is some tokens'
    /// queries for one head of the cache. The keys are the B of that product, with a column for each position.
    fn add_scores(&self, plan: &mut Plan, unit: &Unit) -> usize {
        let depth = self.heads.key_depth;
        let Range { start, end } = unit.positions;
        // The panels number their columns from position 0, so B has `end` columns, of which those before `start` are not
        // used.
        let geometry = Geometry::new(self.setup.model.chip(), Precision::Fp16, Layout::Prefill, depth, end);
        let runs = even_runs(end - start, PANEL_POSITIONS, Precision::Fp16.tile().columns);
        let panels = Vec::from_iter(runs.map(|run| self.panel(unit, start + run.start..start + run.end)));
        let parts = [Part { geometry, panels: &panels, input: 0, is_transient: false }];

        // Price the host's work: encoding the queries before the product, and the softmax after it, which writes `weights`.
        // Converting a mask from fp16 and adding it costs about as much as two norms.
        let rows = unit.tokens.len() * self.heads.group;
        let encoding = (Work::of_bytes(FP32_BYTES * depth) + Work::to_encode(geometry)) * rows;
        let softmax = self.visible[unit.tokens.clone()].iter().map(|token| {
            let seen = token.positions.len();
            let masking = if token.is_plain {
                Work::default()
            } else {
                Work::of_bytes(FP16_BYTES * seen) + Loop::RmsNorm.over(2 * seen)
            };
            (Work::of_bytes(FP32_BYTES * seen) + Loop::Softmax.over(seen) + masking) * self.heads.group
        });
        let weights = Work::of_bytes(FP16_BYTES * unit.slices.len() * self.shape.slice) * rows;
        plan.add(rows, &parts, encoding, softmax.sum::<Work>() + weights)
    }

    /// Adds the row block that multiplies a unit's softmax weights by its values, and gives its number. A unit is some
    /// tokens' queries for one head of the cache. There is no cost of encoding, as the rows are made when the scores are
    /// drained.
    fn add_values(&self, plan: &mut Plan, unit: &Unit) -> usize {
        let depth = unit.slices.len() * self.shape.slice;
        let columns = self.heads.value_depth;
        let geometry = Geometry::new(self.setup.model.chip(), Precision::Fp16, Layout::Prefill, depth, columns);
        // The depth is the positions, and must be cut as the cache has cut them. `value_columns` pads the columns to whole
        // kernel groups.
        let geometry = Geometry { slice_depth: self.shape.slice, ..geometry };
        let panels = [self.panel(unit, 0..self.shape.value_columns())];
        let parts = vec![Part { geometry, panels: &panels, input: 0, is_transient: false }];
        // The stage only prices the summing. Its `before`, the host's work to make a row, is not needed for that.
        let stage = Stage { parts, before: Work::default() };
        let rows = unit.tokens.len() * self.heads.group;
        let draining = stage.summing() + Work::of_bytes(FP32_BYTES * columns) + Loop::Copy.over(columns);
        plan.add(rows, &stage.parts, Work::default(), draining * rows)
    }

    /// Plans attention, and gives what each of the plan's row blocks stands for.
    ///
    /// A unit is some tokens' queries for one head of the cache, and has two row blocks: its scores, and its product with
    /// the values. Each round has the scores of some units, and the values of those whose softmax the host did during the
    /// round before.
    pub fn plan(&self) -> (Plan, Schedule) {
        let units = self.units();
        let cores = self.setup.cores.len();

        // Group the units into rounds of enough work, with as many for each core. A round is closed once it has reached
        // `most_scores`, and so may exceed that. At four bytes a score, that is at most a quarter of each core's scratch.
        let most_scores = ROUND_SCORES.min(self.setup.scratch / 16) * cores;
        let mut groups = Vec::<Range<usize>>::new();
        let mut scores = 0;
        for (index, unit) in units.iter().enumerate() {
            match groups.last_mut() {
                Some(last) if !last.len().is_multiple_of(cores) || scores < most_scores => last.end += 1,
                _ => {
                    groups.push(index..index + 1);
                    scores = 0;
                }
            }
            scores += unit.tokens.len() * self.heads.group * unit.slices.len() * self.shape.slice;
        }

        // A group's values come two rounds after its scores, so that the round between hides its softmax.
        let mut plan = Plan::new(self.setup);
        let mut roles = Vec::new();
        let mut score_blocks = Vec::new();
        // A single group has no round between.
        let lag = groups.len().min(2);
        for round in 0..groups.len() + lag {
            plan.open_round();
            for unit in groups.get(round).cloned().unwrap_or_default() {
                score_blocks.push(self.add_scores(&mut plan, &units[unit]));
                roles.push(Role::Scores(unit));
            }
            for unit in round.checked_sub(lag).map(|earlier| groups[earlier].clone()).unwrap_or_default() {
                let block = self.add_values(&mut plan, &units[unit]);
                plan.feed(score_blocks[unit], block);
                roles.push(Role::Values(unit));
            }
        }
        (plan, Schedule { units, roles })
    }
}

/// The work to find what each of so many rows of a mask lets through.
pub fn scanning(rows: usize, positions: usize) -> Work {
    (Work::of_bytes(FP16_BYTES * positions) + Loop::Arithmetic.over(positions)) * rows
}

/// The modelled cost of attention for the last `tokens` of `positions`, each of which sees itself and all before it. The
/// whole cache is hashed, and only those tokens are packed. See [`Model::attention`].
pub fn estimate(model: &Model, heads: Heads, tokens: usize, positions: usize) -> Estimate {
    // Such a mask is zero wherever it does not hide, which is called plain, and need not be added to the scores.
    let seen = |token: usize| 0..(positions + token + 1).saturating_sub(tokens).max(1);
    let visible = Vec::from_iter((0..tokens).map(|token| Visible { positions: seen(token), is_plain: true }));
    let shape = CacheLayout::new(heads, positions);
    let (plan, _) = Planner { setup: &model.setup(), space: 0, heads, shape, visible: &visible }.plan();
    let updating = shape.updating(tokens.min(positions), positions * heads.count * shape.position_bytes());
    let mut estimate = model.price(&plan);
    // The threads are taken to share this work by position.
    estimate += model.host(scanning(tokens, positions) + updating, positions);
    estimate
}
