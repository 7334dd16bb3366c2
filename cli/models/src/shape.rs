//! Models with the dimensions of well-known ones, and random weights.

use super::gguf::{self, Header};
use super::quant::Quant;
use anyhow::{Context, Result};
use ggml_backend::Type;
use hexrock_base::{Usage, progress};
use llama_cpp_sys_2::LLAMA_TOKEN_TYPE_NORMAL;
use std::collections::HashMap;
use std::io::Write;

/// Quantising is slow, so each matrix draws its rows from this many.
const DISTINCT_ROWS: usize = 1024;

/// The dimensions of a model, as its published configuration gives them.
#[derive(Clone, Copy)]
pub struct Shape {
    pub name: &'static str,
    architecture: &'static str,
    layers: usize,
    width: usize,
    feed_forward: usize,
    /// Query heads, key heads, and the columns of one.
    heads: [usize; 3],
    vocabulary: usize,
    /// Whether the token embeddings serve as the output head.
    tied: bool,
}

const LLAMA_1B: Shape = Shape {
    name: "llama-3.2-1b",
    architecture: "llama",
    layers: 16,
    width: 2048,
    feed_forward: 8192,
    heads: [32, 8, 64],
    vocabulary: 128_256,
    tied: true,
};

const QWEN3_4B: Shape = Shape {
    name: "qwen3-4b",
    architecture: "qwen3",
    layers: 36,
    width: 2560,
    feed_forward: 9728,
    heads: [32, 8, 128],
    vocabulary: 151_936,
    tied: true,
};

const ALL: &[Shape] = &[
    LLAMA_1B,
    Shape {
        name: "llama-3.1-8b",
        layers: 32,
        width: 4096,
        feed_forward: 14_336,
        heads: [32, 8, 128],
        tied: false,
        ..LLAMA_1B
    },
    Shape { name: "qwen3-1.7b", layers: 28, width: 2048, feed_forward: 6144, heads: [16, 8, 128], ..QWEN3_4B },
    QWEN3_4B,
    Shape {
        name: "small",
        layers: 24,
        width: 512,
        feed_forward: 2048,
        heads: [8, 4, 64],
        vocabulary: 2048,
        tied: false,
        ..LLAMA_1B
    },
];

impl clap::ValueEnum for Shape {
    fn value_variants<'a>() -> &'a [Self] {
        ALL
    }

    fn to_possible_value(&self) -> Option<clap::builder::PossibleValue> {
        Some(self.name.into())
    }
}

/// The types of most matrices and of those that `llama-quantize` favours, for the formats that have just those two.
/// A single type is both. `q4_k_m` and `q5_k_m`, in which `_m` marks a mixture, favour with Q6_K. Other formats are refused.
fn types(quant: Quant) -> Result<[Type; 2]> {
    let (name, mixed) = quant.name.strip_suffix("_m").map_or((quant.name, false), |name| (name, true));
    let ty = crate::weight_types()?.into_iter().find(|ty| ty.name().eq_ignore_ascii_case(name));
    let ty = ty.filter(|&ty| !mixed || [Type::Q4_K, Type::Q5_K].contains(&ty));
    let ty = ty.with_context(|| Usage(format!("--shape takes a single type, q4_k_m or q5_k_m, not {}", quant.name)))?;
    Ok([ty, if mixed { Type::Q6_K } else { ty }])
}

impl Shape {
    /// Each tensor's name, type, columns and rows. A norm's weights are a vector, which 0 rows stand for. Most matrices get
    /// the type `common`. In some layers, attention's values and the down projection get `favoured`.
    fn tensors(&self, [common, favoured]: [Type; 2]) -> Vec<(String, Type, usize, usize)> {
        let Self { layers, width, feed_forward, heads: [heads, key_heads, head], vocabulary, .. } = *self;
        // The output head is Q6_K, unless the common type has more than a byte for each weight.
        let wide = common.block_bytes() > common.block_len();
        let output = if wide { common } else { Type::Q6_K };
        let mut tensors = Vec::new();
        let mut add = |name: &str, ty, columns, rows| tensors.push((format!("{name}.weight"), ty, columns, rows));
        add("token_embd", if self.tied { output } else { common }, width, vocabulary);
        add("output_norm", Type::F32, width, 0);
        if !self.tied {
            add("output", output, width, vocabulary);
        }
        for layer in 0..layers {
            // As in llama.cpp's quantiser: the first and last eighths of the layers, and every third between them.
            let is_favoured = layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
            let sensitive = if is_favoured { favoured } else { common };
            let head_norms = [("attn_q_norm", Type::F32, head, 0), ("attn_k_norm", Type::F32, head, 0)];
            let parts = [
                ("attn_norm", Type::F32, width, 0),
                ("attn_q", common, width, heads * head),
                ("attn_k", common, width, key_heads * head),
                ("attn_v", sensitive, width, key_heads * head),
                ("attn_output", common, heads * head, width),
                ("ffn_norm", Type::F32, width, 0),
                ("ffn_gate", common, width, feed_forward),
                ("ffn_up", common, width, feed_forward),
                ("ffn_down", sensitive, feed_forward, width),
            ];
            for (name, ty, columns, rows) in
                parts.into_iter().chain(head_norms.into_iter().filter(|_| self.architecture == "qwen3"))
            {
                add(&format!("blk.{layer}.{name}"), ty, columns, rows);
            }
        }
        tensors
    }

    /// The GGUF metadata: the dimensions, and a stand-in tokeniser that spells any text in bytes.
    fn header(&self) -> Header {
        let mut header = Header::default();
        let [heads, key_heads, head] = self.heads;
        header.set("general.architecture", self.architecture);
        header.set("general.name", format!("{} with random weights", self.name).as_str());
        for (key, value) in [
            ("context_length", 32_768),
            ("block_count", self.layers),
            ("embedding_length", self.width),
            ("feed_forward_length", self.feed_forward),
            ("attention.head_count", heads),
            ("attention.head_count_kv", key_heads),
            ("attention.key_length", head),
            ("attention.value_length", head),
            ("rope.dimension_count", head),
        ] {
            header.set(&format!("{}.{key}", self.architecture), value as u32);
        }
        // With random weights, any plausible values will do for these two and for the context's length.
        header.set(&format!("{}.attention.layer_norm_rms_epsilon", self.architecture), 1e-5f32);
        header.set(&format!("{}.rope.freq_base", self.architecture), 5e5f32);

        // Byte-level BPE writes a printable byte as itself, and numbers the others from U+0100.
        let bytes = ('!'..='~').chain('\u{a1}'..='\u{ac}').chain('\u{ae}'..).take(256).map(String::from);
        // Made-up words fill the rest of the vocabulary. The last of them both starts and ends a text.
        let tokens: Vec<_> =
            bytes.chain(["th".into()]).chain((0..).map(|n| format!("w{n}"))).take(self.vocabulary).collect();
        header.set("tokenizer.ggml.model", "gpt2");
        header.set("tokenizer.ggml.pre", "gpt-2");
        header.set("tokenizer.ggml.tokens", tokens.iter().map(String::as_str).collect::<Vec<_>>());
        header.set("tokenizer.ggml.token_type", vec![LLAMA_TOKEN_TYPE_NORMAL as i32; tokens.len()]);
        // llama.cpp refuses a BPE tokeniser that has no merges. This one is why "th" is a token.
        header.set("tokenizer.ggml.merges", vec!["t h"]);
        ["bos", "eos"]
            .iter()
            .for_each(|end| header.set(&format!("tokenizer.ggml.{end}_token_id"), tokens.len() as u32 - 1));
        header
    }

    /// Writes a GGUF model of this shape, with random weights in the format `quant`. They are scaled so that each product
    /// keeps the variance of its input, which gives logits with a standard deviation of about 1.
    pub fn write(&self, quant: Quant, out: impl Write) -> Result<()> {
        let tensors = self.tensors(types(quant)?);
        let mut header = self.header();
        let mut out = std::io::BufWriter::new(out);
        let row_bytes = |ty: Type, columns: usize| columns / ty.block_len() * ty.block_bytes();
        // A tensor of 0 rows is a norm's vector. It has one dimension, and all its weights are 1.
        for &(ref name, ty, columns, rows) in &tensors {
            header.add_tensor(
                name,
                ty,
                &[columns, rows][..1 + usize::from(rows > 0)],
                row_bytes(ty, columns) * rows.max(1),
            );
        }
        header.write(&mut out)?;
        let mut random = fastrand::Rng::with_seed(1);
        // Quantising is slow, so matrices of one type and depth draw their rows from one pool.
        let mut pools = HashMap::new();
        for &(_, ty, columns, rows) in progress::steps("Generating", tensors.len()).wrap_iter(tensors.iter()) {
            if rows == 0 {
                gguf::write_padded(&mut out, bytemuck::cast_slice(&vec![1f32; columns]))?;
                continue;
            }
            let pool = pools.entry((ty, columns)).or_insert_with(|| {
                // Uniform within this bound, weights have the variance 1 / columns.
                let weights =
                    (0..DISTINCT_ROWS * columns).map(|_| (2.0 * random.f32() - 1.0) * (3.0 / columns as f32).sqrt());
                crate::quantise(ty, columns, &Vec::from_iter(weights))
            });
            let len = row_bytes(ty, columns);
            let picked: Vec<_> = (0..rows).map(|_| &pool[random.usize(..DISTINCT_ROWS) * len..][..len]).collect();
            gguf::write_padded(&mut out, &picked.concat())?;
        }
        Ok(out.flush()?)
    }
}
