//! How a Transformers checkpoint's settings and tensors map to llama.cpp's.

use super::gguf::Header;
use anyhow::{Result, ensure};
use serde::Deserialize;

/// The part of `config.json` that llama.cpp needs.
#[derive(Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub bos_token_id: u32,
    pub eos_token_id: u32,
    #[serde(flatten)]
    pub architecture: Architecture,
}

#[derive(Deserialize)]
#[serde(tag = "model_type", rename_all = "lowercase")]
pub enum Architecture {
    Llama(Llama),
    Gpt2(Gpt2),
}

#[derive(Deserialize)]
pub struct Llama {
    max_position_embeddings: u32,
    hidden_size: u32,
    intermediate_size: u32,
    num_hidden_layers: u8,
    num_attention_heads: u32,
    num_key_value_heads: u32,
    rms_norm_eps: f32,
    rope_theta: f32,
    tie_word_embeddings: bool,
}

#[derive(Deserialize)]
pub struct Gpt2 {
    n_positions: u32,
    n_embd: u32,
    n_layer: u8,
    n_head: u32,
    layer_norm_epsilon: f32,
}

/// How a matrix is rearranged on its way from the checkpoint to the GGUF file.
#[derive(Clone, Copy)]
pub enum Layout {
    Same,
    /// GPT-2 keeps one column for each output, and ggml one row.
    Transposed,
    /// In each of this many heads, Transformers rotates the first half with the second, and ggml neighbours.
    Interleaved(usize),
}
use Layout::*;

/// One tensor to convert.
pub struct Mapping {
    /// Its name in the checkpoint.
    pub from: String,
    /// Its name in the GGUF file.
    pub to: String,
    pub layout: Layout,
}

/// A module of the checkpoint, llama.cpp's name for it, and the layout of its matrix.
type Module = (&'static str, &'static str, Layout);

impl Architecture {
    /// Writes the settings into `header`, and lists the tensors.
    pub fn describe(&self, header: &mut Header) -> Result<Vec<Mapping>> {
        match self {
            Self::Llama(llama) => llama.describe(header),
            Self::Gpt2(gpt2) => gpt2.describe(header),
        }
    }
}

impl Llama {
    /// Checks the settings and writes them into `header`, and lists the tensors to convert.
    fn describe(&self, header: &mut Header) -> Result<Vec<Mapping>> {
        let heads = self.num_attention_heads;
        let kv_heads = self.num_key_value_heads;
        let sizes = Sizes {
            layers: self.num_hidden_layers,
            context: self.max_position_embeddings,
            width: self.hidden_size,
            feed_forward: self.intermediate_size,
            heads,
        };
        describe_sizes(header, "llama", sizes)?;
        ensure!(kv_heads > 0 && heads.is_multiple_of(kv_heads), "{heads} heads cannot share {kv_heads} keys");
        header.set("llama.attention.head_count_kv", kv_heads);
        header.set("llama.attention.layer_norm_rms_epsilon", self.rms_norm_eps);
        header.set("llama.rope.dimension_count", self.hidden_size / heads);
        header.set("llama.rope.freq_base", self.rope_theta);

        // Each entry has a module's name in the checkpoint, its name in the GGUF file, and how its matrix is rearranged.
        let outer = [("model.embed_tokens", "token_embd", Same), ("model.norm", "output_norm", Same)];
        let layer = [
            ("input_layernorm", "attn_norm", Same),
            ("self_attn.q_proj", "attn_q", Interleaved(heads as usize)),
            ("self_attn.k_proj", "attn_k", Interleaved(kv_heads as usize)),
            ("self_attn.v_proj", "attn_v", Same),
            ("self_attn.o_proj", "attn_output", Same),
            ("post_attention_layernorm", "ffn_norm", Same),
            ("mlp.gate_proj", "ffn_gate", Same),
            ("mlp.up_proj", "ffn_up", Same),
            ("mlp.down_proj", "ffn_down", Same),
        ];
        let mut tensors = mappings(&outer, "", "", &["weight"]);
        // A tied model has no output head of its own, as the token embeddings serve.
        if !self.tie_word_embeddings {
            tensors.extend(mappings(&[("lm_head", "output", Same)], "", "", &["weight"]));
        }
        for index in 0..self.num_hidden_layers {
            tensors.extend(mappings(&layer, &format!("model.layers.{index}."), &format!("blk.{index}."), &["weight"]));
        }
        Ok(tensors)
    }
}

impl Gpt2 {
    /// Writes the settings into `header`, and lists the tensors to convert. Only the sizes are checked.
    fn describe(&self, header: &mut Header) -> Result<Vec<Mapping>> {
        /// How many times as wide as the model GPT-2's feed-forward layers are.
        const EXPANSION: u32 = 4;
        let sizes = Sizes {
            layers: self.n_layer,
            context: self.n_positions,
            width: self.n_embd,
            feed_forward: self.n_embd.saturating_mul(EXPANSION),
            heads: self.n_head,
        };
        describe_sizes(header, "gpt2", sizes)?;
        header.set("gpt2.attention.layer_norm_epsilon", self.layer_norm_epsilon);
        let layer = [
            // A module's name in the checkpoint, its name in the GGUF file, and how its matrix is rearranged.
            ("ln_1", "attn_norm", Same),
            ("attn.c_attn", "attn_qkv", Transposed),
            ("attn.c_proj", "attn_output", Transposed),
            ("ln_2", "ffn_norm", Same),
            ("mlp.c_fc", "ffn_up", Transposed),
            ("mlp.c_proj", "ffn_down", Transposed),
        ];
        let mut tensors = mappings(&[("wte", "token_embd", Same), ("wpe", "position_embd", Same)], "", "", &["weight"]);
        tensors.extend(mappings(&[("ln_f", "output_norm", Same)], "", "", &["weight", "bias"]));
        for index in 0..self.n_layer {
            tensors.extend(mappings(&layer, &format!("h.{index}."), &format!("blk.{index}."), &["weight", "bias"]));
        }
        Ok(tensors)
    }
}

/// The sizes that every architecture has.
struct Sizes {
    layers: u8,
    context: u32,
    width: u32,
    feed_forward: u32,
    heads: u32,
}

/// Checks the sizes, and writes them into `header` under `architecture`, which is llama.cpp's name for the model's kind.
fn describe_sizes(header: &mut Header, architecture: &str, sizes: Sizes) -> Result<()> {
    let Sizes { layers, context, width, feed_forward, heads } = sizes;
    ensure!(layers > 0 && ![context, width, feed_forward, heads].contains(&0), "a size in config.json is 0");
    ensure!(width.is_multiple_of(heads), "a width of {width} does not divide into {heads} heads");
    header.set("general.architecture", architecture);
    for (key, value) in [
        ("block_count", layers.into()),
        ("context_length", context),
        ("embedding_length", width),
        ("feed_forward_length", feed_forward),
        ("attention.head_count", heads),
    ] {
        header.set(&format!("{architecture}.{key}"), value);
    }
    Ok(())
}

/// Lists the tensors of some modules, each of which has these `parameters`, such as `weight` and `bias`.
/// `from_prefix` goes before their names in the checkpoint, and `to_prefix` before those in the GGUF file. A module's `layout`
/// says how its matrix is rearranged on the way: not at all, by transposing, or by interleaving each head's rows for RoPE.
fn mappings(modules: &[Module], from_prefix: &str, to_prefix: &str, parameters: &[&str]) -> Vec<Mapping> {
    let mut tensors = Vec::new();
    for &(from, to, layout) in modules {
        for parameter in parameters {
            tensors.push(Mapping {
                from: format!("{from_prefix}{from}.{parameter}"),
                to: format!("{to_prefix}{to}.{parameter}"),
                layout,
            });
        }
    }
    tensors
}
