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

/// How a matrix is rearranged on its way.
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
    pub from: String,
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
    fn describe(&self, header: &mut Header) -> Result<Vec<Mapping>> {
        let (heads, kv_heads) = (self.num_attention_heads, self.num_key_value_heads);
        let sizes = [self.max_position_embeddings, self.hidden_size, self.intermediate_size, heads];
        describe_sizes(header, "llama", self.num_hidden_layers, sizes)?;
        ensure!(kv_heads > 0 && heads.is_multiple_of(kv_heads), "{heads} heads cannot share {kv_heads} keys");
        header.set("llama.attention.head_count_kv", kv_heads);
        header.set("llama.attention.layer_norm_rms_epsilon", self.rms_norm_eps);
        header.set("llama.rope.dimension_count", self.hidden_size / heads);
        header.set("llama.rope.freq_base", self.rope_theta);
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
    fn describe(&self, header: &mut Header) -> Result<Vec<Mapping>> {
        let sizes = [self.n_positions, self.n_embd, self.n_embd.saturating_mul(4), self.n_head];
        describe_sizes(header, "gpt2", self.n_layer, sizes)?;
        header.set("gpt2.attention.layer_norm_epsilon", self.layer_norm_epsilon);
        let layer = [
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

fn describe_sizes(header: &mut Header, architecture: &str, layers: u8, sizes: [u32; 4]) -> Result<()> {
    let [context, width, feed_forward, heads] = sizes;
    ensure!(layers > 0 && !sizes.contains(&0), "a size in config.json is 0");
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

fn mappings(modules: &[Module], from_prefix: &str, to_prefix: &str, parameters: &[&str]) -> Vec<Mapping> {
    let pairs = modules.iter().flat_map(|module| parameters.iter().map(move |parameter| (module, parameter)));
    pairs
        .map(|(&(from, to, layout), parameter)| Mapping {
            from: format!("{from_prefix}{from}.{parameter}"),
            to: format!("{to_prefix}{to}.{parameter}"),
            layout,
        })
        .collect()
}
