//! Describes a sequence's next draw from its request's settings. The backend makes the draw itself.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tapetum_kernels::{Draw, Edits, Filters};

use super::context::Context;
use crate::error::Error;
use crate::grammar::{Grammar, Guide};

/// Returns a random number in [0, 1). It does not depend on earlier draws, so neither preemption
/// nor speculation can change an answer.
pub fn uniform(seed: u64, choice: usize, position: usize) -> f64 {
    let words = [seed, choice as u64, position as u64].map(u64::to_le);
    let hash = blake3::hash(bytemuck::cast_slice(&words));
    let (hash_words, _) = hash.as_bytes().as_chunks();
    let bits = u64::from_le_bytes(hash_words[0]);
    // An f64 holds 53 bits exactly.
    (bits >> 11) as f64 / (1_u64 << 53) as f64
}

/// What a sequence's tokens so far mean for its next one.
#[derive(Clone)]
pub struct SamplerState {
    /// For each token that the sequence holds, how often its answer has it.
    counts: HashMap<u32, u32>,
    guide: Guide,
}

/// Returns the request's own biases, with minus infinity for the tokens that may not follow
/// `answer`.
fn biases(context: &Context, answer: &[u32]) -> Vec<(u32, f32)> {
    let sampling = &context.request.sampling;
    let stopping = &context.request.stopping;
    let mut biases = BTreeMap::new();
    for &(token, bias) in &*sampling.logit_bias {
        *biases.entry(token).or_default() += bias;
    }
    let mut ban = |tokens: &[u32]| {
        for &token in tokens {
            biases.insert(token, f32::NEG_INFINITY);
        }
    };
    ban(&sampling.banned_sequences.after(answer));
    if answer.len() < stopping.min_tokens {
        ban(&stopping.tokens);
        if !stopping.ignore_end_tokens {
            ban(&context.spec.end_tokens);
        }
    }
    biases.into_iter().collect()
}

/// Builds a mask with one bit for each token of the vocabulary.
fn token_mask(tokens: &[u32], words: usize) -> Vec<u32> {
    let mut mask = vec![0; words];
    for &token in tokens {
        mask[token as usize / 32] |= 1 << (token % 32);
    }
    mask
}

/// Counts each token among a sequence's last `window`.
fn count_latest(prompt: &[u32], answer: &[u32], window: usize) -> HashMap<u32, u32> {
    let mut counts = HashMap::new();
    for &token in prompt.iter().chain(answer).rev().take(window) {
        *counts.entry(token).or_default() += 1;
    }
    counts
}

impl SamplerState {
    pub fn new(context: &Context) -> Self {
        // Only the repetition penalty looks at the prompt.
        let counted = if context.request.sampling.repetition_penalty == 1.0 {
            &[]
        } else {
            context.prompt().tokens()
        };
        Self {
            counts: counted.iter().map(|&token| (token, 0)).collect(),
            guide: Guide::new(Arc::clone(&context.request.guidance)),
        }
    }

    pub fn grammar(&self) -> Option<&Grammar> {
        self.guide.grammar()
    }

    /// Records a token of the answer. Returns whether the grammar allows nothing after it.
    pub fn accept(&mut self, context: &Context, token: u32) -> Result<bool, Error> {
        *self.counts.entry(token).or_default() += 1;
        self.guide.accept(&context.spec, token)
    }

    /// Returns the edits to the logits that come before the temperature, for the token after
    /// `answer`.
    pub fn edits(&mut self, context: &Context, answer: &[u32]) -> Result<Edits, Error> {
        let sampling = &context.request.sampling;
        let mask_words = context.spec.decoder().vocabulary.div_ceil(32);
        let mut edits = Edits {
            biases: biases(context, answer),
            counts: Vec::new(),
            repetition_penalty: sampling.repetition_penalty,
            presence_penalty: sampling.presence_penalty,
            frequency_penalty: sampling.frequency_penalty,
            allowed: sampling
                .allowed_tokens
                .as_ref()
                .map(|tokens| token_mask(tokens, mask_words)),
        };
        let has_penalties = edits.repetition_penalty != 1.0
            || edits.presence_penalty != 0.0
            || edits.frequency_penalty != 0.0;
        if has_penalties {
            let count = |window| count_latest(context.prompt().tokens(), answer, window);
            let latest = sampling.penalty_window.map(count);
            let counts = latest.as_ref().unwrap_or(&self.counts);
            let counts = counts.iter().map(|(&token, &count)| (token, count));
            edits.counts.extend(counts);
        }
        self.guide.restrict(&context.spec, &mut edits, mask_words)?;
        Ok(edits)
    }

    /// Describes how the token after `answer` is drawn from a row of logits.
    pub fn next_draw(
        &mut self,
        context: &Context,
        answer: &[u32],
        choice: usize,
        row: u32,
    ) -> Result<Draw, Error> {
        let sampling = &context.request.sampling;
        let filters = Filters {
            temperature: sampling.temperature,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            typical_p: sampling.typical_p,
        };
        Ok(Draw {
            row,
            given: None,
            edits: self.edits(context, answer)?,
            filters,
            uniform: uniform(sampling.seed, choice, answer.len()),
            top: context.request.scoring.answer,
            scores_processed: context.request.scoring.processed,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::uniform;

    #[test]
    fn draws_are_spread_evenly_over_seeds_choices_and_positions() {
        let mut tenths = [0; 10];
        for index in 0..8000 {
            let number = uniform(index as u64 % 20, index / 20 % 20, index / 400);
            tenths[(number * 10.0) as usize] += 1;
        }
        // The range is four standard deviations of a count with mean 800.
        assert!(
            tenths.iter().all(|count| (693..=907).contains(count)),
            "{tenths:?}"
        );
    }
}
