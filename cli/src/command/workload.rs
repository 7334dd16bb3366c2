//! The work that `bench model` and `trace` measure: a prompt of random tokens, and then single tokens.

use crate::llama::{self, Model};
use crate::target::Target;
use anyhow::{Result, ensure};
use hexrock_base::Usage;

/// The usual tokens in the prompt, and after it.
pub const ON_A_DEVICE: [u32; 2] = [512, 32];
const ON_A_SIMULATOR: [u32; 2] = [32, 2];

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

    /// The same, with these numbers of tokens unless the user has given others.
    pub fn run_with(
        &self,
        usual: [u32; 2],
        target: &Target,
        mut done: impl FnMut(Stage, usize) -> Result<()>,
    ) -> Result<()> {
        let [prompt, steps] =
            [self.prompt_tokens.unwrap_or(usual[0]), self.tokens.unwrap_or(usual[1])].map(|count| count as usize);
        let path = self.model.path()?;
        // SAFETY: the program uses llama.cpp from one thread.
        unsafe { target.register() };
        let model = Model::load(&path, target, self.batching.split_mode)?;
        let limit = model.context_limit();
        ensure!(
            prompt + steps <= limit,
            Usage(format!("{} tokens do not fit this model's context of {limit}", prompt + steps))
        );
        let (tokens, mut session) =
            (model.random_tokens(prompt + steps), model.session(prompt + steps, &self.batching, None)?);
        session.feed(&tokens[..2])?;
        session.restart();
        done(Stage::WarmUp, 2)?;
        session.feed(&tokens[..prompt])?;
        done(Stage::Prefill, prompt)?;
        tokens[prompt..].chunks(1).try_for_each(|token| session.feed(token).map(drop))?;
        done(Stage::Decode, steps)
    }
}
