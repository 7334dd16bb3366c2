//! The nodes that carry something from token to token, or from layer to layer: attention, recurrences and hyper-connections.

use super::Reader;
use ggml_backend::{Op as GgmlOp, Refusal};
use htp_host::{Attention, Op, Tensor};
use std::ops::Range;

/// A hyper-connection has 24 *mixes* for a token: 4 to merge its streams, 4 to update them, and these for the matrix
/// that mixes them.
const MATRIX_MIXES: Range<usize> = 8..24;
/// It has a scale for each of those three parts. This is the matrix's.
const MATRIX_SCALE: Range<usize> = 2..3;

impl Reader<'_> {
    /// Translates a node of attention, of a recurrence or of hyper-connections into the planner's op, or gives `None` for any
    /// other.
    ///
    /// A number is a parameter's for `int`, `float` and `size`, and otherwise a source's. Both are where ggml's constructor
    /// puts them. Sources are taken in the order of the op's fields, which need not be ggml's.
    pub(super) fn of_sequences(&mut self) -> Result<Option<Op>, Refusal> {
        Ok(Some(match self.node.op() {
            GgmlOp::FLASH_ATTN_EXT => self.attention()?,
            GgmlOp::LIGHTNING_INDEXER => {
                Op::Indexer { queries: self.take(0)?, keys: self.take(1)?, weights: self.take(2)?, mask: self.take(3)? }
            }
            GgmlOp::TOP_K_MASK => Op::KeepColumns {
                mask: self.take(0)?,
                picks: self.take(1)?,
                scores: self.optional(2)?,
                blocks: self.optional(3)?,
                extras: self.optional(4)?,
            },
            GgmlOp::SSM_CONV => Op::Convolve { x: self.take(0)?, taps: self.take(1)? },
            GgmlOp::SSM_SCAN => Op::Scan {
                states: self.take(0)?,
                x: self.take(1)?,
                steps: self.take(2)?,
                rates: self.take(3)?,
                writers: self.take(4)?,
                readers: self.take(5)?,
                ids: self.take(6)?,
                // An older ggml has no such parameter. It then reads as 0, and the last state alone is kept.
                snapshots: self.size(0)?.max(1),
            },
            GgmlOp::SOLVE_TRI => Op::Solve { a: self.take(0)?, b: self.take(1)? },
            GgmlOp::GATED_DELTA_NET => self.delta_net()?,
            GgmlOp::RWKV_WKV6 => Op::LinearAttention {
                queries: self.take(2)?,
                decays: self.take(4)?,
                keys: self.take(0)?,
                values: self.take(1)?,
                bonus: Some(self.reshaped(3, |[size, heads, ..]| [size, heads, 1, 1])?),
                state: self.state(5)?,
                scale: 1.0,
            },
            GgmlOp::GATED_LINEAR_ATTN => Op::LinearAttention {
                queries: self.take(2)?,
                decays: self.take(3)?,
                keys: self.take(0)?,
                values: self.take(1)?,
                bonus: None,
                state: self.state(4)?,
                scale: self.float(0),
            },
            GgmlOp::RWKV_WKV7 => Op::Rwkv7 {
                queries: self.take(0)?,
                decays: self.take(1)?,
                keys: self.take(2)?,
                values: self.take(3)?,
                a: self.take(4)?,
                b: self.take(5)?,
                state: self.state(6)?,
            },
            GgmlOp::DSV4_HC_PRE => Op::MergeStreams {
                streams: self.take(0)?,
                weights: self.take(1)?,
                gated: self.int(1) != 0,
                scale: self.float(0),
            },
            GgmlOp::DSV4_HC_POST => Op::UpdateStreams {
                x: self.take(0)?,
                streams: self.take(1)?,
                weights: self.take(2)?,
                mixing: self.optional(3)?,
            },
            // The sources have columns for merging the streams, for updating them, and for the matrix that mixes them. Only the
            // matrix's are read.
            GgmlOp::DSV4_HC_COMB => Op::Sinkhorn {
                logits: self.columns(0, MATRIX_MIXES)?,
                scale: self.columns(1, MATRIX_SCALE)?,
                bias: self.columns(2, MATRIX_MIXES)?,
                epsilon: self.float(0),
                turns: self.size(1)?,
            },
            _ => return Ok(None),
        }))
    }

    /// Translates `FLASH_ATTN_EXT` into plain attention, or into the sparse kind if it has lists of rows or a table of biases.
    /// The numbers are those of its sources, and for `float` of its parameters.
    ///
    /// Not every ggml has those sources. `ggml_flash_attn_ext_rows` sets 5, and `ggml_flash_attn_ext_add_indexed_bias`
    /// sets 6 and 7. [`Op::SparseAttention`] says what they hold.
    fn attention(&mut self) -> Result<Op, Refusal> {
        let queries = self.take(0)?;
        let keys = self.take(1)?;
        let values = self.take(2)?;
        let mask = self.optional(3)?;
        let sinks = self.optional(4)?;
        let rows = self.optional(5)?;
        let biases = self.optional(6)?;
        let bins = self.optional(7)?;
        let scores = Attention { scale: self.float(0), max_bias: self.float(1), cap: self.float(2) };
        if [rows, biases, bins] == [None; 3] {
            return Ok(Op::Attention { queries, keys, values, mask, sinks, scores });
        }
        let mask = mask.ok_or("the mask is missing")?;
        Ok(Op::SparseAttention { queries, keys, values, mask, sinks, rows, biases, bins, scores })
    }

    /// Translates `GATED_DELTA_NET`, the recurrence of the gated delta rule. It may have pending tokens, which the state has
    /// yet to go through. Those are then replayed before the new ones.
    ///
    /// Only `ggml_gated_delta_net_ext` sets sources 6 to 9, which describe those tokens. Parameter 0 is the number of states to
    /// keep, and parameter 2 the switch for keeping the replayed state.
    fn delta_net(&mut self) -> Result<Op, Refusal> {
        let queries = self.take(0)?;
        let keys = self.take(1)?;
        let values = self.take(2)?;
        let gate = self.take(3)?;
        let beta = self.take(4)?;
        let state = self.take(5)?;
        if self.node.src(6).is_none() {
            return Ok(Op::DeltaNet { queries, keys, values, gate, beta, state, snapshots: self.size(0)? });
        }
        Ok(Op::DeltaNetReplay {
            queries,
            keys,
            values,
            gate,
            beta,
            state,
            pending_keys: self.take(6)?,
            pending_values: self.take(7)?,
            pending_gates: self.take(8)?,
            // There is one for each sequence.
            counts: self.reshaped(9, |_| [values.shape[3], 1, 1, 1])?,
            keeps_replayed: self.int(2) != 0,
        })
    }

    /// Takes the state of linear attention as a square for each head. ggml has it as one row for each sequence.
    fn state(&mut self, source: usize) -> Result<Tensor, Refusal> {
        let sequences = self.peek(source)?.shape[1];
        self.reshaped(source, |[size, heads, ..]| [size, size, heads, sequences])
    }
}
