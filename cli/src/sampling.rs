//! Choosing the next token: the likeliest, or a draw by llama.cpp's samplers.

use crate::llama::argmax;
use anyhow::{Context, Result};
use llama_cpp_2::sampling::LlamaSampler;
use llama_cpp_2::token::LlamaToken;
use llama_cpp_2::token::data::LlamaTokenData;
use llama_cpp_2::token::data_array::LlamaTokenDataArray;

// llama.cpp's defaults.
const TEMPERATURE: f32 = 0.8;
const TOP_K: i32 = 40;
const TOP_P: f32 = 0.95;
const MIN_P: f32 = 0.05;

/// llama.cpp takes the one seed above this for "any".
const LAST_SEED: u32 = u32::MAX - 1;

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Sampling (greedy, unless one of the first four is given)")]
pub struct Args {
    /// The temperature; 0 is greedy [default with the others: 0.8]
    #[arg(long, value_name = "T", value_parser = number_up_to(f32::MAX))]
    temp: Option<f32>,
    /// Draw among so many of the likeliest tokens; 0 for all [default: 40]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(0..))]
    top_k: Option<i32>,
    /// Draw among the likeliest tokens that add up to this probability [default: 0.95]
    #[arg(long, value_name = "P", value_parser = number_up_to(1.0))]
    top_p: Option<f32>,
    /// Leave out tokens that are less likely than this share of the likeliest [default: 0.05]
    #[arg(long, value_name = "P", value_parser = number_up_to(1.0))]
    min_p: Option<f32>,
    /// The seed of the draws [default: --seed if that is given, else a random one]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=i64::from(LAST_SEED)))]
    sampling_seed: Option<u32>,
}

/// Makes a parser for numbers from 0 to `most`.
fn number_up_to(most: f32) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| {
        let refuse =
            || if most == f32::MAX { "it must be 0 or more".into() } else { format!("it must be from 0 to {most}") };
        text.parse().ok().filter(|number| (0.0..=most).contains(number)).ok_or_else(refuse)
    }
}

/// Chooses one token after another.
pub struct Sampler {
    /// llama.cpp's samplers, with their seed. `None` is greedy.
    chain: Option<(LlamaSampler, u32)>,
}

impl Args {
    /// Makes the sampler that the options ask for. `common_seed` is that of `--seed`.
    pub fn sampler(&self, common_seed: Option<u64>) -> Sampler {
        let has_filter = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        let temperature = self.temp.unwrap_or(if has_filter { TEMPERATURE } else { 0.0 });
        if temperature == 0.0 {
            return Sampler { chain: None };
        }
        // llama.cpp's seeds have 32 bits, and the greatest means "any". So this one is folded into the range below that.
        let common_seed = common_seed.map(|seed| (seed % (u64::from(LAST_SEED) + 1)) as u32);
        let seed = self.sampling_seed.or(common_seed).unwrap_or_else(|| fastrand::u32(..=LAST_SEED));
        // In llama.cpp's order. Each filter keeps at least one token.
        let chain = LlamaSampler::chain_simple([
            LlamaSampler::top_k(self.top_k.unwrap_or(TOP_K)),
            LlamaSampler::top_p(self.top_p.unwrap_or(TOP_P), 1),
            LlamaSampler::min_p(self.min_p.unwrap_or(MIN_P), 1),
            LlamaSampler::temp(temperature),
            LlamaSampler::dist(seed),
        ]);
        Sampler { chain: Some((chain, seed)) }
    }
}

impl Sampler {
    /// The seed with which the same text comes again, unless it is greedy.
    pub fn seed(&self) -> Option<u32> {
        self.chain.as_ref().map(|(_, seed)| *seed)
    }

    /// Picks the next token from the logits of the whole vocabulary: the likeliest if it is greedy, and otherwise a draw.
    pub fn choose(&mut self, logits: &[f32]) -> Result<LlamaToken> {
        let likeliest = argmax(logits).context("the model's logits are not numbers")?;
        let Some((chain, _)) = &mut self.chain else { return Ok(LlamaToken(likeliest as i32)) };
        // With the top one at 0, no temperature is so low that the scaled logits overflow to +∞.
        let candidates =
            (0..).zip(logits).map(|(id, logit)| LlamaTokenData::new(LlamaToken(id), logit - logits[likeliest], 0.0));
        // They are not sorted, and the samplers work out the probabilities, which are 0 so far.
        let mut candidates = LlamaTokenDataArray::from_iter(candidates, false);
        candidates.apply_sampler(chain);
        candidates.selected_token().context("the sampler has drawn no token")
    }
}
