//! Hidden states of chosen layers, collected while llama.cpp evaluates, for draft heads such as EAGLE-3.
//!
//! The state of layer N is what goes into it, as in Transformers' `hidden_states[N]`.

use anyhow::{Context, Result, ensure};
use ggml_backend::{Tensor, Type};
use ggml_sys as sys;
use hexrock_base::Usage;
use hexrock_base::files::OutputFile;
use llama_cpp_2::context::params::LlamaContextParams;
use llama_cpp_2::token::LlamaToken;
use llama_cpp_sys_2::llama_context_params;
use safetensors::tensor::{Dtype, TensorView};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::io::Write;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Save the input of these layers, counted from 0, for every token that is evaluated.
    #[arg(long, value_name = "LAYERS", value_delimiter = ',', requires = "hidden_out")]
    hidden_states: Vec<u32>,
    /// The safetensors file for them.
    #[arg(long, value_name = "FILE", requires = "hidden_states")]
    hidden_out: Option<PathBuf>,
}

/// The states so far, and the file that they will go to.
pub struct Recorder {
    layers: RefCell<BTreeMap<u32, Vec<f32>>>,
    file: OutputFile,
    path: PathBuf,
}

impl Args {
    /// Makes sure that the file can be written, before any work is done. It must not be the `prompt`'s.
    pub fn recorder(&self, prompt: Option<&Path>) -> Result<Option<Recorder>> {
        let Some(path) = self.hidden_out.clone() else { return Ok(None) };
        let layers = RefCell::new(self.hidden_states.iter().map(|&layer| (layer, Vec::new())).collect());
        Ok(Some(Recorder { layers, file: OutputFile::new(&path, prompt)?, path }))
    }
}

impl Recorder {
    /// Gives `params` with a callback that reports to this recorder.
    /// It fails if a chosen layer is not among the model's `layer_count`.
    ///
    /// # Safety
    /// 1. The recorder must outlive the context.
    /// 2. The context must be used only on the recorder's thread.
    pub unsafe fn attach(&self, params: LlamaContextParams, layer_count: u32) -> Result<LlamaContextParams> {
        let last = self.layers.borrow().keys().last().copied().unwrap_or(0);
        ensure!(
            last < layer_count,
            Usage(format!("--hidden-states names layer {last}; this model has 0 to {}", layer_count - 1))
        );
        // SAFETY: the wrapper, whose version is pinned, has that one field and no setter for the callback.
        unsafe {
            let mut raw: llama_context_params = std::mem::transmute(params);
            raw.cb_eval = Some(observe);
            raw.cb_eval_user_data = std::ptr::from_ref(self).cast_mut().cast();
            Ok(std::mem::transmute::<llama_context_params, LlamaContextParams>(raw))
        }
    }

    /// Writes the safetensors file, and gives its path. It has `tokens` as `input_ids`, and for each layer
    /// `hidden_states.N`, with an F32 row of `width` for each token.
    pub fn save(self, tokens: &[LlamaToken], width: usize) -> Result<PathBuf> {
        let layers = self.layers.into_inner();
        let ids = Vec::from_iter(tokens.iter().map(|token| token.0));
        let mut tensors =
            vec![("input_ids".into(), TensorView::new(Dtype::I32, vec![ids.len()], bytemuck::cast_slice(&ids))?)];
        for (layer, values) in &layers {
            let view = TensorView::new(Dtype::F32, vec![ids.len(), width], bytemuck::cast_slice(values)).ok();
            let view = view.with_context(|| format!("this model's graph does not show the input of layer {layer}"))?;
            tensors.push((format!("hidden_states.{layer}"), view));
        }
        let written = self.file.file().write_all(&safetensors::serialize(tensors, None)?);
        written.with_context(|| format!("cannot write {}", Path::display(&self.path)))?;
        self.file.finish().map(|()| self.path)
    }
}

/// The layer whose input a node is or reads, and that input.
/// Nodes are known by llama.cpp's names for them, which end in the layer's number. Any other node gives `None`.
fn layer_input(node: Tensor<'_>) -> Option<(u32, Tensor<'_>)> {
    // One layer's output is the next one's input.
    if let Some(before) = node.name().strip_prefix("l_out-") {
        return Some((before.parse::<u32>().ok()? + 1, node));
    }
    // The embedding's name varies, but the first norm of the first layer reads it.
    if node.name() != "attn_norm-0" {
        return None;
    }
    // This node applies the norm's weight, or else its bias, in which case the weight's node lies between.
    let source = node.src(0)?;
    let norm = if source.name() == "norm-0" { source } else { source.src(0)? };
    Some((0, norm.src(0)?))
}

/// ggml's callback for each node. With `ask` it says whether the node is wanted. ggml calls again when a wanted one has been
/// computed, and the result then says whether to go on.
///
/// # Safety
/// 1. `node` must be a node of the running graph.
/// 2. `recorder` must be what [`Recorder::attach`] has given the context.
unsafe extern "C" fn observe(node: *mut llama_cpp_sys_2::ggml_tensor, ask: bool, recorder: *mut c_void) -> bool {
    // SAFETY: obligation 1.
    let node = unsafe { Tensor::from_raw(node.cast()) };
    // SAFETY: obligation 2, and those of `attach`.
    let recorder = unsafe { &*recorder.cast::<Recorder>() };
    let mut layers = recorder.layers.borrow_mut();
    let wanted = layer_input(node).filter(|(_, state)| state.ty() == Type::F32 && state.is_contiguous());
    let Some((values, state)) = wanted.and_then(|(layer, state)| Some((layers.get_mut(&layer)?, state))) else {
        return !ask;
    };
    if !ask {
        let start = values.len();
        values.resize(start + state.elements(), 0.0);
        // SAFETY: the state has been computed, is still needed by the layer, and has that many bytes.
        unsafe { sys::ggml_backend_tensor_get(state.raw(), values[start..].as_mut_ptr().cast(), 0, state.nbytes()) };
    }
    true
}
