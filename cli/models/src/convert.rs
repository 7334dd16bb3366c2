//! Converts a Transformers checkpoint with a byte-level BPE tokeniser to an F16 GGUF file.

use super::Base;
use super::architecture::{Config, Layout, Mapping};
use super::gguf::{self, Header};
use anyhow::{Context, Result, bail, ensure};
use ggml_backend::Type;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use hexrock_base::progress;
use llama_cpp_sys_2::{LLAMA_FTYPE_MOSTLY_F16, LLAMA_TOKEN_TYPE_CONTROL, LLAMA_TOKEN_TYPE_NORMAL};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use std::collections::HashMap;
use std::io::Write;

/// The contents of a repository's files.
#[expect(missing_docs)]
pub struct Checkpoint<'a> {
    pub config: &'a [u8],
    pub tokeniser: &'a [u8],
    pub tokeniser_config: &'a [u8],
    pub weights: &'a [u8],
}

/// Writes a checkpoint as an F16 GGUF file. `base` gives the model's name, and the way its tokeniser splits text.
pub fn to_gguf(base: Base, checkpoint: Checkpoint, mut out: impl Write) -> Result<()> {
    let Checkpoint { config, tokeniser, tokeniser_config, weights } = checkpoint;
    let settings: serde_json::Value = serde_json::from_slice(tokeniser_config).context("tokenizer_config.json")?;
    let config: Config = serde_json::from_slice(config).context("config.json")?;
    let tokeniser: Tokeniser = serde_json::from_slice(tokeniser).context("tokenizer.json")?;
    let weights = SafeTensors::deserialize(weights).context("model.safetensors")?;

    // The header comes first in the file and lists every tensor, so all are checked before any is converted.
    let mut header = Header::default();
    let mappings = config.architecture.describe(&mut header).context("config.json")?;
    header.set("general.name", base.name());
    header.set("general.file_type", LLAMA_FTYPE_MOSTLY_F16);
    header.set("tokenizer.ggml.pre", base.pre_tokeniser());
    if let Some(template) = settings["chat_template"].as_str() {
        header.set("tokenizer.chat_template", template);
    }
    tokeniser.describe(&config, &mut header).context("tokenizer.json")?;
    let plan = |mapping: &Mapping| Conversion::plan(weights.tensor(&mapping.from)?, mapping, &mut header);
    let conversions = mappings.iter().map(plan).collect::<Result<Vec<_>>>().context("model.safetensors")?;

    header.write(&mut out)?;
    for conversion in progress::steps("Converting", conversions.len()).wrap_iter(conversions.iter()) {
        conversion.write(&mut out)?;
    }
    Ok(())
}

/// A tensor of the checkpoint, and the form in which it is to be written.
struct Conversion<'a> {
    source: TensorView<'a>,
    layout: Layout,
    ty: Type,
}

impl<'a> Conversion<'a> {
    /// Checks a tensor of the checkpoint, chooses its type and shape in the GGUF file, and lists it in `header`. `mapping` has
    /// its names in both, and how it is rearranged.
    fn plan(source: TensorView<'a>, mapping: &Mapping, header: &mut Header) -> Result<Self> {
        let name = &mapping.from;
        let dtype = source.dtype();
        let shape = source.shape();
        ensure!([Dtype::F32, Dtype::F16, Dtype::BF16].contains(&dtype), "{name} has the type {dtype}");
        // ggml lists the dimensions innermost first, which is the reverse of the checkpoint's order.
        let (layout, ne) = match (mapping.layout, shape) {
            _ if shape.contains(&0) => bail!("{name} is empty"),
            (_, &[length]) => (Layout::Same, vec![length]),
            (Layout::Transposed, &[rows, columns]) => (mapping.layout, vec![rows, columns]),
            (Layout::Interleaved(heads), &[rows, _]) if !rows.is_multiple_of(2 * heads) => {
                bail!("the {rows} rows of {name} do not divide into {heads} heads of pairs")
            }
            (layout, &[rows, columns]) => (layout, vec![columns, rows]),
            _ => bail!("{name} has the shape {shape:?}"),
        };
        // Vectors and position embeddings stay F32. llama.cpp applies them to F32 activations, and never quantises them.
        let stays_f32 = ne.len() == 1 || mapping.to.starts_with("position");
        let ty = if stays_f32 { Type::F32 } else { Type::F16 };
        let element_bytes = if stays_f32 { size_of::<f32>() } else { size_of::<f16>() };
        header.add_tensor(&mapping.to, ty, &ne, element_bytes * ne.iter().product::<usize>());
        Ok(Self { source, layout, ty })
    }

    /// Writes the tensor's data in its new layout and type, padded to GGUF's alignment.
    /// `plan` has allowed only F16, BF16 and F32.
    fn write(&self, out: &mut impl Write) -> std::io::Result<()> {
        let bytes = self.source.data();
        let values: Vec<f32> = match self.source.dtype() {
            Dtype::F16 => bytes.as_chunks().0.iter().map(|&value| f16::from_le_bytes(value).to_f32()).collect(),
            Dtype::BF16 => bytes.as_chunks().0.iter().map(|&value| bf16::from_le_bytes(value).to_f32()).collect(),
            _ => bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect(),
        };
        let values = rearrange(values, self.source.shape()[0], self.layout);
        if self.ty == Type::F32 {
            return gguf::write_padded(out, bytemuck::cast_slice(&values));
        }
        let mut halves = vec![f16::ZERO; values.len()];
        halves.convert_from_f32_slice(&values);
        gguf::write_padded(out, bytemuck::cast_slice(halves.reinterpret_cast()))
    }
}

/// Brings a row-major matrix of the checkpoint, which has `rows` rows there, into the order that ggml wants.
fn rearrange(values: Vec<f32>, rows: usize, layout: Layout) -> Vec<f32> {
    let columns = values.len() / rows;
    match layout {
        Layout::Same => values,
        Layout::Transposed => {
            (0..columns).flat_map(|column| values[column..].iter().step_by(columns)).copied().collect()
        }
        Layout::Interleaved(heads) => {
            // RoPE turns pairs of values. Transformers pairs a head's first half with its second, and ggml pairs neighbours.
            // So rows 2i and 2i + 1 of a head are taken from row i of its first half and row i of its second.
            let head_rows = rows / heads;
            let source = |row: usize| {
                let head_start = row / head_rows * head_rows;
                let pair = row % head_rows / 2;
                let half = row % 2;
                head_start + half * (head_rows / 2) + pair
            };
            (0..rows).flat_map(|row| &values[source(row) * columns..][..columns]).copied().collect()
        }
    }
}

#[derive(Deserialize)]
struct Tokeniser {
    added_tokens: Vec<AddedToken>,
    model: BytePairs,
}

#[derive(Deserialize)]
struct AddedToken {
    id: usize,
    content: String,
}

#[derive(Deserialize)]
struct BytePairs {
    vocab: HashMap<String, usize>,
    merges: Vec<Merge>,
}

/// Newer files give a merge as a pair, older ones as its two parts with a space between.
#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair([String; 2]),
}

impl Tokeniser {
    /// Writes the vocabulary and the merges into `header`.
    fn describe(&self, config: &Config, header: &mut Header) -> Result<()> {
        let ordinary = self.model.vocab.iter().map(|(text, &id)| (id, (text.as_str(), LLAMA_TOKEN_TYPE_NORMAL as i32)));
        let added =
            self.added_tokens.iter().map(|token| (token.id, (&*token.content, LLAMA_TOKEN_TYPE_CONTROL as i32)));
        // An added token replaces an ordinary one of the same id.
        let by_id: HashMap<_, _> = ordinary.chain(added).collect();
        let token = |id| by_id.get(&id).copied().with_context(|| format!("there is no token {id}"));
        let (tokens, types): (Vec<_>, Vec<_>) = (0..config.vocab_size).map(token).collect::<Result<_>>()?;
        let join = |merge: &Merge| match merge {
            Merge::Joined(text) => text.clone(),
            Merge::Pair(pair) => pair.join(" "),
        };
        let merges: Vec<_> = self.model.merges.iter().map(join).collect();
        // This is llama.cpp's name for byte-level BPE, whatever the model.
        header.set("tokenizer.ggml.model", "gpt2");
        header.set("tokenizer.ggml.tokens", tokens);
        header.set("tokenizer.ggml.token_type", types);
        header.set("tokenizer.ggml.merges", merges.iter().map(String::as_str).collect::<Vec<_>>());
        header.set("tokenizer.ggml.bos_token_id", config.bos_token_id);
        header.set("tokenizer.ggml.eos_token_id", config.eos_token_id);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matrices_are_rearranged_as_ggml_wants_them() {
        let counting = |n: u8| (0..n).map(f32::from).collect::<Vec<_>>();
        assert_eq!(rearrange(counting(6), 2, Layout::Transposed), [0., 3., 1., 4., 2., 5.]);
        assert_eq!(rearrange(counting(8), 8, Layout::Interleaved(2)), [0., 2., 1., 3., 4., 6., 5., 7.]);
    }
}
