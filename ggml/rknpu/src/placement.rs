//! Whether the NPU can compute a node, and whether that is worth it.

use crate::attention::Flash;
use crate::chain::RowOp;
use crate::grid::Grid;
use crate::pages::PageMap;
use crate::product::MulMat;
use crate::{Npu, Placement, load, lock};
use ggml_backend::{Op, Refusal, Tensor};
use rknpu_host::cost::Shape;
use rknpu_host::{Heads, Precision};
use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The most products of a batch that are priced. Longer batches cost in proportion.
const PRICED: usize = 48;
/// The most ops from a product to one that follows it to the NPU: a bias, a norm, its weights, RoPE and the cache, and one more.
const FOLLOWERS: usize = 6;

/// What the cost model is asked.
#[derive(PartialEq, Eq, Hash)]
enum Question {
    Products { shape: Shape, count: usize, resident: Option<Precision>, b_bytes: usize },
    Attention { heads: Heads, tokens: usize, positions: usize, position_bytes: usize },
}

/// Its answers. ggml asks several times about each node of each layer.
#[derive(Default)]
pub struct Answers(Mutex<HashMap<Question, bool>>);

/// Recognises the graph with which llama.cpp resolves `-fa auto`. It turns flash attention off unless the CPU gets that op.
///
/// The graph has a token for each sequence. Nothing marks it, but it is the first that a new context asks about.
#[derive(Default)]
pub struct AttentionProbe {
    /// Those of the first attention that was asked about, or one of the two states below.
    tokens: AtomicUsize,
}

impl AttentionProbe {
    const AWAITED: usize = 0;
    const OVER: usize = usize::MAX;
    /// A first graph with more is taken for real work, since other programs have no probe.
    const MOST_TOKENS: usize = 31;

    /// To be called when a stream is opened.
    pub fn await_next(&self) {
        self.tokens.store(Self::AWAITED, Relaxed);
    }

    /// Whether attention on so many tokens may be the probe's. The first other number ends the probe.
    fn includes(&self, tokens: usize) -> bool {
        let is_first_graph = [Self::AWAITED, tokens].contains(&self.tokens.load(Relaxed));
        self.tokens.store(if is_first_graph { tokens } else { Self::OVER }, Relaxed);
        is_first_graph && tokens <= Self::MOST_TOKENS
    }
}

/// Whether a single row of activations is the one that a prompt's logits come from, and so belongs to a prefill. llama.cpp
/// picks it out of the batch with a `GET_ROWS` before the last feed-forward block, which is at most `REACH` ops before the
/// output head.
fn ends_a_prefill(activations: Tensor) -> bool {
    const REACH: usize = 24;

    // Follow a `MUL_MAT`'s second source, and any other op's first. At a `MUL_MAT_ID` that is the weights, so the search ends.
    let ancestors = std::iter::successors(Some(activations), |node| node.src(usize::from(node.op() == Op::MUL_MAT)));
    // Rows that come from a leaf are embeddings, and no batch.
    let picks_from_a_batch = |node: Tensor| {
        node.op() == Op::GET_ROWS && node.src(0).is_some_and(|rows| rows.root().op() != Op::NONE && rows.ne()[1] > 1)
    };
    ancestors.take(REACH).any(picks_from_a_batch)
}

impl MulMat<'_> {
    /// Whether B is a weight that can stay resident. A program may ask before it has allocated or marked anything.
    fn has_weights(&self) -> bool {
        let is_undeclared = !self.b.is_weight() || self.b.data().is_null();
        self.owner().is_some()
            || (self.can_be_resident() && self.b.op() == Op::NONE && !self.b.is_input() && is_undeclared)
    }
}

impl Npu {
    /// ggml's `supports_op`: whether the NPU takes a node, or else why not. A loader's question about where to put a weight
    /// comes this way too, and is answered apart.
    pub(crate) fn place(&self, node: Tensor) -> Result<(), Refusal> {
        if let Some(weight) = load::announced_by(node) {
            let suits =
                MulMat::of(node).is_ok_and(|product| product.b.id() == weight.id() && product.can_be_resident());
            return self.announce(
                node,
                weight,
                suits.then_some(()).ok_or("the NPU keeps only matrices of weights".into()),
            );
        }
        // This ggml may have a known op in a form that we do not know.
        if let Some(doubt) = node.doubt() {
            return Err(doubt);
        }
        match node.op() {
            Op::MUL_MAT | Op::MUL_MAT_ID => self.place_product(MulMat::of(node)?),
            _ if node.sources().any(Tensor::is_repacked) => Err("its weights are repacked for the CPU".into()),
            Op::FLASH_ATTN_EXT => self.place_attention(Flash::of(node)?),
            _ => self.place_row_op(node),
        }
    }

    pub(crate) fn require_fp16(&self) -> Result<(), Refusal> {
        self.device.info().chip.require(Precision::Fp16).map_err(|error| format!("it needs fp16: {error}").into())
    }

    /// Whether the NPU takes a product, or else why not. The first question about a model's weights also ends their load,
    /// and copies to the NPU those that are still due.
    fn place_product(&self, product: MulMat) -> Result<(), Refusal> {
        let MulMat { a, b, .. } = product;
        let owner = product.owner();

        // First, whether the NPU can have the operands at all. `owner` is our buffer, if the weights lie in one. There they may
        // be repacked for the CPU, since the NPU's copy is made from the loader's bytes. Without an owner, a repacked operand
        // cannot be read. Any B but weights is packed for each call, in fp16.
        if let Some(owner) = owner {
            owner.end_load().map_err(|error| format!("its weights cannot be copied: {error}"))?;
            if owner.leaves_out(b) {
                return Err("the NPU has no memory left for its weights".into());
            }
        } else if b.is_repacked() || a.is_repacked() {
            return Err("llama.cpp has repacked its weights for the CPU".into());
        }
        let has_weights = product.has_weights();
        if !has_weights {
            self.require_fp16()?;
        }

        // The setting decides some cases, and a prefill with dense weights is always worth it. The node is `count` products of
        // `m` rows each. With experts, A's third dimension counts the tokens.
        let (count, m) = product.batch();
        let is_prefill = has_weights && if product.has_experts() { a.ne()[2] > 1 } else { m > 1 || ends_a_prefill(a) };
        match self.settings.placement {
            Placement::Npu => return Ok(()),
            _ if is_prefill && !product.has_experts() => return Ok(()),
            Placement::Prefill if !is_prefill => return Err("the NPU is set to take only prefill".into()),
            Placement::Prefill | Placement::Auto => {}
        }

        // The cost model decides the rest. `resident` is the precision of B's copy, if it has or will get one, and
        // `b_bytes` is what the CPU would read of one matrix. No more than `PRICED` products are priced, as more cost in
        // proportion.
        let [k, n, ..] = b.ne();
        let resident = has_weights.then(|| owner.map_or(self.settings.precision, |owner| owner.precision_of(b)));
        let b_bytes = n * Grid::of(b).row_bytes();
        if self.is_quicker(Question::Products { shape: Shape { m, k, n }, count: count.min(PRICED), resident, b_bytes })
        {
            Ok(())
        } else if is_prefill {
            Err("few tokens for each expert: the cost model finds the CPU quicker".into())
        } else if has_weights {
            Err("decode: the cost model finds the CPU quicker; GGML_RKNPU_PLACEMENT=npu overrides it".into())
        } else {
            Err("no resident weights: the cost model finds the CPU quicker".into())
        }
    }

    /// Whether the NPU takes a node of attention, or else why not. It never does for one token. Nor does it if set to take
    /// only prefill, which means a prompt's products and the row ops that follow them, but not its attention.
    ///
    /// Unless it is set to take all it can, it also declines llama.cpp's trial graph for `-fa auto`, since flash attention is
    /// turned off if the CPU does not get that.
    fn place_attention(&self, flash: Flash) -> Result<(), Refusal> {
        self.require_fp16()?;
        let is_probe = self.attention_probe.includes(flash.tokens);
        match self.settings.placement {
            Placement::Prefill => Err("the NPU is set to take only prefill".into()),
            Placement::Npu if flash.tokens > 1 => Ok(()),
            _ if flash.tokens == 1 || is_probe => Err("attention for one token stays with the CPU".into()),
            // Within `FOLLOWERS` ops of a product on the NPU, declining would cut the graph at each layer. The stream still gives
            // it to the CPU if that is quicker.
            _ if self.follows_a_product(flash.node, FOLLOWERS) => Ok(()),
            _ if self.prefers_npu_for_attention(flash, flash.positions) => Ok(()),
            _ => Err("attention: the cost model finds the CPU quicker".into()),
        }
    }

    /// Whether the NPU should compute attention in which only the first `positions` of the cache are seen.
    pub(crate) fn prefers_npu_for_attention(&self, flash: Flash, positions: usize) -> bool {
        let Flash { heads, tokens, .. } = flash;
        let question = Question::Attention { heads, tokens, positions, position_bytes: flash.position_bytes() };
        self.require_fp16().is_ok() && (self.settings.placement == Placement::Npu || self.is_quicker(question))
    }

    /// Whether the NPU takes an op that works on each token by itself, or else why not. The host computes such an op in the
    /// passes between products, so it is taken only soon after one of those, unless the NPU is set to take all it can.
    fn place_row_op(&self, node: Tensor) -> Result<(), Refusal> {
        // A batch without outputs has empty nodes among its last layer's products. They cost nothing to take.
        if node.elements() == 0 {
            return Ok(());
        }
        RowOp::alone(node)?;
        let is_taken = self.settings.placement == Placement::Npu || self.follows_a_product(node, FOLLOWERS);
        is_taken.then_some(()).ok_or("it does not follow a product on the NPU".into())
    }

    /// Whether the node is at most `reach` ops after a product with weights that the NPU takes, with only row ops between.
    fn follows_a_product(&self, node: Tensor, reach: usize) -> bool {
        let leads_here = |source: Tensor| match source.op() {
            Op::MUL_MAT | Op::MUL_MAT_ID => {
                MulMat::of(source).is_ok_and(|product| product.has_weights() && self.place_product(product).is_ok())
            }
            _ => reach > 1 && RowOp::alone(source).is_ok() && self.follows_a_product(source, reach - 1),
        };
        node.sources().map(Tensor::root).any(leads_here)
    }

    /// Whether the cost model finds the NPU quicker than the CPU at some products or attention. Answers are remembered.
    fn is_quicker(&self, question: Question) -> bool {
        const MAX_ANSWERS: usize = 4096;
        let mut answers = lock(&self.answers.0);
        if answers.len() == MAX_ANSWERS {
            answers.clear();
        }
        *answers.entry(question).or_insert_with_key(|question| self.ask_cost_model(question))
    }

    /// Whether the NPU is modelled to take fewer seconds than the CPU. A `count` of products may be at most `PRICED`, to which
    /// `place_product` cuts it.
    fn ask_cost_model(&self, question: &Question) -> bool {
        let model = self.device.cost_model();
        match *question {
            Question::Products { shape, count, resident, b_bytes } => {
                // Where the kernel's page map cannot tell that weights have not been written, they are hashed at each use.
                // That is priced as a product on the CPU with no rows, and counts against the NPU.
                let is_hashed = resident.is_some() && PageMap::get().is_none();
                let check = if is_hashed { model.cpu(Shape { m: 0, ..shape }, b_bytes) } else { 0.0 };
                // A B that is not resident has no layout, and is packed in fp16 by the call.
                let layout = resident.map(|_| self.settings.layout);
                let call = model.call(resident.unwrap_or(Precision::Fp16), layout, &[shape; PRICED][..count]);
                call.total < (model.cpu(shape, b_bytes) - check) * count as f64
            }
            Question::Attention { heads, tokens, positions, position_bytes } => {
                // The CPU too passes over what a causal mask hides: on average, half of the new tokens' positions. Its two
                // products, by the keys and by the values, are priced as one that has both depths.
                let seen = positions - tokens.min(positions) / 2;
                let shape =
                    Shape { m: tokens * heads.count * heads.group, k: heads.key_depth + heads.value_depth, n: seen };
                model.attention(heads, tokens, positions).total < model.cpu(shape, positions * position_bytes)
            }
        }
    }
}
