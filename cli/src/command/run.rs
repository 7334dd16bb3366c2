//! `hexrock run`: generates text.

use super::Output;
use crate::llama::{self, Model};
use crate::{hidden, placement, prompt, sampling, target};
use anyhow::{Result, ensure};
use hexrock_base::{Usage, say};
use llama_cpp_2::token::LlamaToken;
use serde_json::json;
use std::path::PathBuf;
use std::time::Instant;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: hexrock_models::Args,
    #[command(flatten)]
    prompt: prompt::Args,
    /// The system message of the chat. If it is empty, there is none.
    #[arg(long, value_name = "TEXT", default_value = "You are a helpful assistant.", allow_hyphen_values = true)]
    system: String,
    /// Continue the prompt as it stands, without the model's chat template.
    #[arg(long, conflicts_with = "system")]
    raw: bool,
    /// The most tokens to generate.
    #[arg(short = 'n', long, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..))]
    tokens: u32,
    /// The tokens of context, for the prompt and the reply; 0 is all that the model has [default: as many as those need]
    #[arg(short, long, value_name = "N")]
    ctx_size: Option<u32>,
    /// A LoRA adapter, as a GGUF file.
    #[arg(long, value_name = "GGUF")]
    lora: Option<PathBuf>,
    /// How strongly the adapter applies.
    #[arg(long, value_name = "SCALE", default_value_t = 1.0, requires = "lora", allow_negative_numbers = true)]
    lora_scale: f32,
    #[command(flatten)]
    hidden: hidden::Args,
    #[command(flatten)]
    batching: llama::Args,
    #[command(flatten)]
    sampling: sampling::Args,
    #[command(flatten)]
    target: target::Args,
}

/// The limit on the prompt and the reply together.
#[derive(Clone, Copy)]
struct ContextLimit {
    tokens: usize,
    /// What a message calls it.
    name: &'static str,
}

impl Args {
    /// The context that `-c` asks for, which may not exceed the model's. With 0 or without `-c`, it is all of the model's.
    fn context_limit(&self, model: &Model) -> Result<ContextLimit> {
        let trained = model.context_limit();
        let asked = self.ctx_size.unwrap_or(0) as usize;
        if asked == 0 {
            return Ok(ContextLimit { tokens: trained, name: "this model's context" });
        }
        ensure!(asked <= trained, Usage(format!("-c is {asked}, and this model's context has only {trained} tokens")));
        Ok(ContextLimit { tokens: asked, name: "the context (-c)" })
    }

    /// Gives the prompt's tokens, which leave room for a reply, and whether they are in the model's chat template.
    fn tokenise(&self, model: &Model, prompt: &str, limit: ContextLimit) -> Result<(Vec<LlamaToken>, bool)> {
        let ContextLimit { tokens: limit, name: context } = limit;
        // A huge text is refused without tokenising all of it.
        ensure!(
            model.start_beyond(prompt, limit).len() == prompt.len(),
            "the prompt is too long: it has more tokens than {context} of {limit}"
        );
        let wants_chat = !self.raw && model.has_chat_template();
        let chat_tokens = if wants_chat { model.tokenise_chat(&self.system, prompt) } else { None };
        let is_chat = chat_tokens.is_some();
        if wants_chat && !is_chat {
            say("llama.cpp does not know this model's chat template, so the prompt is continued as it stands");
        }
        let tokens = chat_tokens.unwrap_or_else(|| model.tokenise(prompt));
        ensure!(!tokens.is_empty(), Usage("the prompt holds no token that this model knows".into()));
        ensure!(
            tokens.len() < limit,
            "the prompt is too long: it has {} tokens, and {context} of {limit} must hold the reply too",
            tokens.len()
        );
        Ok((tokens, is_chat))
    }
}

/// Runs `run`: generates text until it ends, reaches `-n` tokens or fills the context, and then says what ran where.
pub fn run(args: &Args, output: &mut Output) -> Result<()> {
    // What can be refused quickly comes before the model, which may have to be fetched.
    ensure!(args.lora_scale.is_finite(), Usage("--lora-scale must be a finite number".into()));
    let prompt = args.prompt.text()?;
    let recorder = args.hidden.recorder(args.prompt.file())?;
    let target = args.target.open()?;
    let path = args.model.path()?;
    // SAFETY: the program uses llama.cpp from one thread.
    unsafe { target.register() };
    let mut model = Model::load(&path, &target, args.batching.split_mode)?;
    if let Some(adapter) = &args.lora {
        model.adapt(adapter, args.lora_scale)?;
    }

    // Unless the user has chosen a size, the cache is no larger than the prompt and the reply need.
    let limit = args.context_limit(&model)?;
    let (tokens, chat) = args.tokenise(&model, &prompt, limit)?;
    let wanted = (args.tokens as usize).min(limit.tokens - tokens.len());
    let cache_tokens = if args.ctx_size.is_some() { limit.tokens } else { tokens.len() + wanted };
    let mut session = model.session(cache_tokens, &args.batching, recorder.as_ref())?;
    let mut sampler = args.sampling.sampler(args.target.seed);

    // Prefill.
    let counters = target.counters();
    let started = Instant::now();
    let mut next = session.feed_for(&tokens, |logits| sampler.choose(logits))??;
    let prefill_seconds = started.elapsed().as_secs_f64();
    let after_prefill = target.counters();
    // The file of hidden states is finished even if nobody reads the text.
    let show = |text: &[u8]| if recorder.is_some() { output.text(text) } else { output.stream(text) };
    // Without a chat, the text continues the prompt, so that is shown first.
    if !chat {
        show(prompt.as_bytes())?;
    }

    // Decode. A token that reaches the limit is shown but not evaluated, since nothing is to follow it. One that ends the text
    // is neither shown nor evaluated.
    let mut text = Vec::new();
    let mut generated = 0;
    let mut evaluated = tokens.clone();
    let stop = loop {
        let Some(piece) = model.piece(next) else { break "end_of_text" };
        show(&piece)?;
        text.extend(piece);
        generated += 1;
        if generated == wanted {
            break if wanted < args.tokens as usize { "context_full" } else { "token_limit" };
        }
        evaluated.push(next);
        next = session.feed_for(&[next], |logits| sampler.choose(logits))??;
    };
    let steps = (evaluated.len() - tokens.len()) as u32;
    let decode_seconds = started.elapsed().as_secs_f64() - prefill_seconds;
    let rate = (steps > 0).then(|| f64::from(steps) / decode_seconds);
    let placement = placement::take();

    // Report: remarks for people, and fields for `--json`.
    show(b"\n")?;
    output.remark(format_args!("\n{target}\n{placement}"));
    output.remark(format_args!(
        "wall time   {} prompt tokens in {prefill_seconds:.1} s, then {generated} tokens{}{}",
        tokens.len(),
        rate.map_or(String::new(), |rate| format!(" at {rate:.1} a second")),
        if target.is_simulated() { " (the simulator's speed, not a device's)" } else { "" },
    ));
    // The session borrows the recorder.
    drop(session);
    if let Some(recorder) = recorder {
        let path = recorder.save(&evaluated, model.width())?;
        output.remark(format_args!("states      {} tokens in {}", evaluated.len(), path.display()));
    }
    if stop == "context_full" {
        output.remark(format_args!("stopped     {} of {} tokens is full", limit.name, limit.tokens));
    }
    if let Some(seed) = sampler.seed() {
        output.remark(format_args!("sampling    with --sampling-seed {seed}"));
    }
    output.fields(json!({
        "text": String::from_utf8_lossy(&text),
        "prompt": prompt,
        "chat": chat,
        "model": path.to_string_lossy(),
        "model_bytes": model.bytes(),
        "prompt_tokens": tokens.len(),
        "generated_tokens": generated,
        "stop": stop,
        "sampling_seed": sampler.seed(),
        "prefill_wall_seconds": prefill_seconds,
        "decode_steps": steps,
        "decode_counters": target.spent_since(&after_prefill),
        "decode_wall_tokens_per_second": rate,
    }))?;
    output.fields(target.report(&counters))?;
    output.fields(placement)
}
