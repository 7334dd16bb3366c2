//! The angles of ggml's `ROPE`, which every layer of a batch shares.

use crate::grid::{integers, row_reader};
use ggml_backend::{Result, Tensor, Type};
use rknpu_host::row::Turns;
use std::f32::consts::TAU;
use std::sync::Arc;

// The node's parameters.
const DIMENSIONS: usize = 1;
const MODE: usize = 2;
const UNTRUNCATED: usize = 3;
const TRAINED_CONTEXT: usize = 4;
const FIRST_FLOAT: usize = 5;
const OFFSET: usize = 15;
// Its modes with one position for each token.
const NEIGHBOURS: i32 = 0;
const HALVES: i32 = 2;
/// A model has one kind for each kind of layer.
const KEPT_TABLES: usize = 4;

/// A node of RoPE with one position for each token.
#[derive(Clone, Copy)]
pub struct Rope<'a>(Tensor<'a>);

impl<'a> Rope<'a> {
    /// Takes a `ROPE` node if it turns a whole number of pairs within each head, and a pair is two neighbours or the same
    /// place in two halves. The bounds of YaRN's blend must be rounded to whole pairs. They are unless
    /// `ggml_rope_set_truncate` has turned that off, which sets the parameter `UNTRUNCATED`.
    ///
    /// Its source 1 has the position of each token. Source 2, if it is there, has a divisor for the frequency of each pair.
    pub fn of(node: Tensor<'a>) -> Option<Self> {
        let parameters = node.op_params();
        let [head, _, tokens, _] = node.ne();
        let dimensions = usize::try_from(parameters[DIMENSIONS]).ok()?;
        let offset = usize::try_from(parameters[OFFSET]).ok()?;
        let is_known = [NEIGHBOURS, HALVES].contains(&parameters[MODE]) && parameters[UNTRUNCATED] == 0;
        let fits = dimensions > 0 && dimensions.is_multiple_of(2) && offset + dimensions <= head;
        let has_positions = node.src(1)?.ty() == Type::I32 && node.src(1)?.ne() == [tokens, 1, 1, 1];
        let pairs = dimensions / 2;
        let has_divisors =
            node.src(2).is_none_or(|all| all.ty() == Type::F32 && all.is_contiguous() && all.ne()[0] >= pairs);
        (is_known && fits && has_positions && has_divisors).then_some(Self(node))
    }
}

/// All that the angles depend on.
#[derive(PartialEq)]
struct TableKey {
    parameters: Vec<i32>,
    positions: Vec<i64>,
    /// What each pair's frequency is divided by.
    divisors: Vec<f32>,
}

pub struct Table {
    key: TableKey,
    /// For each token, its cosines and then its sines.
    values: Vec<f32>,
}

impl Table {
    /// Works out the cosine and sine of each pair's angle at each of the key's positions, both times the gain.
    ///
    /// It rounds as the CPU does, since at a late position the last bit of an angle is a visible turn.
    fn new(key: TableKey) -> Self {
        let parameters = &key.parameters;
        // ggml calls these `freq_base`, `freq_scale`, `ext_factor`, `attn_factor`, `beta_fast` and `beta_slow`.
        let [base, stretch, yarn, gain, fast_turns, slow_turns] =
            std::array::from_fn(|index| f32::from_bits(parameters[FIRST_FLOAT + index] as u32));
        let dimensions = parameters[DIMENSIONS] as f32;

        // YaRN stretches the pairs that turn slowly over the trained context, leaves the fast ones, and blends between.
        // `pair_with` gives the pair that makes so many turns over that context. The bounds, and the 0.001 that keeps the
        // blend from dividing by zero, are ggml's.
        let pair_with =
            |turns: f32| dimensions * (parameters[TRAINED_CONTEXT] as f32 / (turns * TAU)).ln() / (2.0 * base.ln());
        let fast = pair_with(fast_turns).floor().max(0.0);
        let slow = pair_with(slow_turns).ceil().min(dimensions - 1.0);
        let unstretched =
            |pair: usize| yarn * (1.0 - ((pair as f32 - fast) / (slow - fast).max(0.001)).clamp(0.0, 1.0));
        // YaRN also scales the vectors up, by a factor that rises with the context's growth, which is `1 / stretch`.
        let gain = if yarn == 0.0 { gain } else { gain * (1.0 + 0.1 * stretch.recip().ln()) };

        // Each pair's angle is the one before times this. The CPU too gets them by repeated multiplication.
        let ratio = base.powf(-2.0 / dimensions);
        let pairs = key.divisors.len();
        let mut values = vec![0.0; 2 * pairs * key.positions.len()];
        for (row, &position) in values.chunks_mut(2 * pairs).zip(&key.positions) {
            let angles = std::iter::successors(Some(position as f32), |angle| Some(angle * ratio));
            for (pair, (angle, divisor)) in angles.zip(&key.divisors).enumerate() {
                let angle = angle / divisor;
                let share = if yarn == 0.0 { 0.0 } else { unstretched(pair) };
                let (sine, cosine) = (stretch * angle * (1.0 - share) + angle * share).sin_cos();
                row[pair] = gain * cosine;
                row[pairs + pair] = gain * sine;
            }
        }
        Self { key, values }
    }

    /// Turns a token's heads.
    pub fn turn(&self, token: usize, heads: std::slice::ChunksMut<f32>) {
        let TableKey { parameters, divisors, .. } = &self.key;
        let (cosines, sines) = self.values[2 * divisors.len() * token..][..2 * divisors.len()].split_at(divisors.len());
        let turns = Turns { cosines, sines, are_neighbours: parameters[MODE] == NEIGHBOURS };
        heads.for_each(|head| turns.apply(&mut head[parameters[OFFSET] as usize..]));
    }
}

/// The tables that were made last.
#[derive(Default)]
pub struct Angles(Vec<Arc<Table>>);

impl Angles {
    /// The table of angles for a node. It is made unless one of the last few that were made has the same parameters, positions
    /// and divisors, as that of an earlier layer mostly has.
    pub fn table(&mut self, Rope(node): Rope) -> Result<Arc<Table>> {
        let pairs = node.op_params()[DIMENSIONS] as usize / 2;
        // Source 2, if it is there, divides each pair's frequency. Its row is read whole, and may be longer than needed.
        let mut divisors = vec![1.0; node.src(2).map_or(pairs, |all| all.ne()[0])];
        if let Some(all) = node.src(2) {
            row_reader(all, 0)?(0, &mut divisors);
            divisors.truncate(pairs);
        }
        let positions = integers(node.src(1).ok_or("ROPE has no positions")?)?;
        let key = TableKey { parameters: node.op_params().to_vec(), positions, divisors };
        if let Some(known) = self.0.iter().find(|table| table.key == key) {
            return Ok(known.clone());
        }
        self.0.truncate(KEPT_TABLES - 1);
        self.0.insert(0, Arc::new(Table::new(key)));
        Ok(self.0[0].clone())
    }
}
