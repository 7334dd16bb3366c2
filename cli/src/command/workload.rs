//! The work that `bench model` and `trace` measure: a prompt of random tokens, and then single tokens.

use crate::llama::{self, Model};
use crate::target::Target;
use anyhow::{Result, ensure};
use hexrock_base::Usage;

/// The size of a workload, in tokens.
#[derive(Clone, Copy)]
pub struct Lengths {
    pub prompt: u32,
    pub decoded: u32,
}

pub const ON_A_DEVICE: Lengths = Lengths { prompt: 512, decoded: 32 };
const ON_A_SIMULATOR: Lengths = Lengths { prompt: 32, decoded: 2 };
const WARM_UP_TOKENS: usize = 2;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    model: hexrock_models::Args,
    /// Tokens in the prompt [default: 512; 32 on a simulator]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    prompt_tokens: Option<u32>,
    /// Tokens to decode after it [default: 32; 2 on a simulator]
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    tokens: Option<u32>,
    #[command(flatten)]
    batching: llama::Args,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// Maps buffers and makes resident copies, which a model pays for once.
    WarmUp,
    Prefill,
    Decode,
}

impl Stage {
    pub fn name(self) -> &'static str {
        match self {
            Self::WarmUp => "warm-up",
            Self::Prefill => "prefill",
            Self::Decode => "decode",
        }
    }
}

impl Args {
    /// Loads the model and runs the stages. After each, `done` gets its number of tokens.
    pub fn run(&self, target: &Target, done: impl FnMut(Stage, usize) -> Result<()>) -> Result<()> {
        self.run_with(if target.is_simulated() { ON_A_SIMULATOR } else { ON_A_DEVICE }, target, done)
    }

    /// Loads the model, and runs a warm-up, a prefill and a decode of random tokens. Their lengths are the `defaults` unless
    /// the user has given others. After each stage, `done` gets its number of tokens.
    pub fn run_with(
        &self,
        defaults: Lengths,
        target: &Target,
        mut done: impl FnMut(Stage, usize) -> Result<()>,
    ) -> Result<()> {
        let prompt = self.prompt_tokens.unwrap_or(defaults.prompt) as usize;
        let steps = self.tokens.unwrap_or(defaults.decoded) as usize;
        let path = self.model.path()?;
        // SAFETY: the program uses llama.cpp from one thread.
        unsafe { target.register() };
        let model = Model::load(&path, target, self.batching.split_mode)?;
        let limit = model.context_limit();
        ensure!(
            prompt + steps <= limit,
            Usage(format!("{} tokens do not fit this model's context of {limit}", prompt + steps))
        );
        let tokens = model.random_tokens(prompt + steps);
        // The `None` means that no hidden states are recorded.
        let mut session = model.session(prompt + steps, &self.batching, None)?;

        // The prompt and the decode have at least one token each, which is enough for the warm-up.
        session.feed(&tokens[..WARM_UP_TOKENS])?;
        session.restart();
        done(Stage::WarmUp, WARM_UP_TOKENS)?;
        session.feed(&tokens[..prompt])?;
        done(Stage::Prefill, prompt)?;
        for &token in &tokens[prompt..] {
            session.feed(&[token])?;
        }
        done(Stage::Decode, steps)
    }
}
