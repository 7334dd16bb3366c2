//! OpenAI's smallest Whisper in whisper.cpp's file format, and something for it to hear.

use crate::{ggml, shell};
use anyhow::{Context, Result};
use half::f16;
use safetensors::SafeTensors;
use serde_json::Value;
use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const REPOSITORY: &str = "openai/whisper-tiny";
const SENTENCE: &str = "The weather is very nice today.";
/// What a transcript must have.
pub const WORDS: &str = "very nice today";
/// The multiply-adds with the encoder's weights: 1500 positions, and four layers of twelve matrices of 384 × 384.
pub const ENCODER_MACS: u64 = 1500 * 4 * 12 * 384 * 384;

/// Parts of Transformers' names, and whisper.cpp's for them. They are replaced in this order.
const NAMES: [(&str, &str); 17] = [
    ("model.", ""),
    ("layers.", "blocks."),
    ("embed_positions.weight", "positional_embedding"),
    ("embed_tokens", "token_embedding"),
    ("encoder.layer_norm", "encoder.ln_post"),
    ("decoder.layer_norm", "decoder.ln"),
    ("self_attn_layer_norm", "attn_ln"),
    ("encoder_attn_layer_norm", "cross_attn_ln"),
    ("final_layer_norm", "mlp_ln"),
    ("self_attn", "attn"),
    ("encoder_attn", "cross_attn"),
    ("q_proj", "query"),
    ("k_proj", "key"),
    ("v_proj", "value"),
    ("out_proj", "out"),
    ("fc1", "mlp.0"),
    ("fc2", "mlp.2"),
];

/// The keys of `config.json`, in the order of the file's header.
const SIZES: [&str; 10] = [
    "vocab_size",
    "max_source_positions",
    "d_model",
    "encoder_attention_heads",
    "encoder_layers",
    "max_target_positions",
    "d_model",
    "decoder_attention_heads",
    "decoder_layers",
    "num_mel_bins",
];

/// Has Festival Lite speak the sentence into a file of 16 kHz.
pub fn speech(dir: &Path) -> Result<PathBuf> {
    let path = dir.join("speech.wav");
    let spoken = shell::run(Command::new("flite").args(["-voice", "slt", "-t", SENTENCE, "-o"]).arg(&path));
    spoken.context("on Debian, install flite").map(|()| path)
}

/// Gives the cached file of OpenAI's smallest Whisper in whisper.cpp's format, which is fetched and converted if need be.
pub fn model() -> Result<PathBuf> {
    let dir = ggml::dir_for("whisper", REPOSITORY)?;
    let _lock = ggml::lock(&dir)?;
    let path = dir.join("ggml-tiny.bin");
    if !path.exists() {
        eprintln!("Fetching and converting {REPOSITORY}");
        let partial = path.with_extension("part");
        fs::write(&partial, convert(&dir)?)?;
        fs::rename(partial, &path)?;
    }
    Ok(path)
}

/// Downloads the file `name` of Whisper's repository on the Hugging Face hub, through a temporary file in `dir`, and gives its
/// bytes. curl gives up on a transfer that stalls for 60 seconds.
fn fetch(name: &str, dir: &Path) -> Result<Vec<u8>> {
    let hub = std::env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let file = tempfile::NamedTempFile::new_in(dir)?;
    let mut curl = Command::new("curl");
    curl.args(["--fail", "--silent", "--show-error", "--location", "--speed-time", "60", "--output"]).arg(file.path());
    shell::run(curl.arg(format!("{hub}/{REPOSITORY}/resolve/main/{name}")))?;
    Ok(fs::read(file)?)
}

/// Appends numbers as 32-bit words.
fn put(out: &mut Vec<u8>, numbers: impl IntoIterator<Item = usize>) {
    out.extend(numbers.into_iter().flat_map(|number| (number as u32).to_le_bytes()));
}

/// Fetches Whisper's checkpoint, and makes the bytes of whisper.cpp's model file from it: a header, the mel filters, the
/// vocabulary and the tensors. `put` writes numbers as 32-bit words. Downloads pass through `dir`.
fn convert(dir: &Path) -> Result<Vec<u8>> {
    /// "ggml".
    const MAGIC: usize = 0x6767_6d6c;
    const MOSTLY_F16: usize = 1;
    let json = |name| anyhow::Ok(serde_json::from_slice::<Value>(&fetch(name, dir)?)?);
    let mut out = Vec::new();

    let config = json("config.json")?;
    put(&mut out, [MAGIC]);
    for key in SIZES {
        put(&mut out, [config[key].as_u64().with_context(|| format!("config.json lacks {key}"))? as usize]);
    }
    put(&mut out, [MOSTLY_F16]);

    let filters: Vec<Vec<f32>> = serde_json::from_value(json("preprocessor_config.json")?["mel_filters"].take())?;
    put(&mut out, [filters.len(), filters.first().map_or(0, Vec::len)]);
    out.extend(filters.iter().flatten().flat_map(|weight| weight.to_le_bytes()));

    let ids: HashMap<String, usize> = serde_json::from_value(json("vocab.json")?)?;
    let tokens = BTreeMap::from_iter(ids.iter().map(|(token, id)| (id, token)));
    // The vocabulary spells each byte as a letter, and the file has the bytes themselves.
    let byte_of = bytes_by_letter();
    put(&mut out, [tokens.len()]);
    for token in tokens.values() {
        put(&mut out, [token.chars().count()]);
        out.extend(token.chars().map(|letter| byte_of[&letter]));
    }

    for (name, tensor) in SafeTensors::deserialize(&fetch("model.safetensors", dir)?)?.iter() {
        // A tensor gets whisper.cpp's name for it. The checkpoint is in F32, and its matrices become F16.
        let name = NAMES.iter().fold(name.to_owned(), |name, (theirs, ours)| name.replacen(theirs, ours, 1));
        let is_f16 = tensor.shape().len() > 1 && !name.ends_with("positional_embedding");
        // The file has the dimensions innermost first. A convolution's bias is a column.
        let mut shape = Vec::from_iter(tensor.shape().iter().rev().copied());
        if name.contains("conv") && name.ends_with("bias") {
            shape.insert(0, 1);
        }
        put(&mut out, [shape.len(), name.len(), is_f16.into()].into_iter().chain(shape));
        out.extend(name.bytes());
        if is_f16 {
            let values = tensor.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
            out.extend(values.flat_map(|value| f16::from_f32(value).to_le_bytes()));
        } else {
            out.extend(tensor.data());
        }
    }
    Ok(out)
}

/// GPT-2's tokeniser spells a printable byte as itself, and the others as the letters from U+0100 on.
fn bytes_by_letter() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=u8::MAX).partition(|byte| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..));
    printable.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(others)).collect()
}
