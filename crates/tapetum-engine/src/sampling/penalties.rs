//! Changes to the logits that come before the temperature: biases, penalties and bans.

use std::collections::HashMap;

use crate::Sampling;

/// For each token that a sequence holds, how often its answer has it.
#[derive(Clone, Default)]
pub struct Penalties(HashMap<u32, u32>);

impl Penalties {
    pub fn new(sampling: &Sampling, prompt: &[u32]) -> Self {
        Self(prompt.iter().filter(|_| sampling.repetition_penalty != 1.0).map(|&token| (token, 0)).collect())
    }

    pub fn record(&mut self, token: u32) {
        *self.0.entry(token).or_default() += 1;
    }

    pub fn apply(&self, sampling: &Sampling, answer: &[u32], logits: &mut [f32]) {
        for &(token, bias) in &sampling.logit_bias {
            logits[token as usize] += bias;
        }
        let Sampling {
            repetition_penalty: repetition, presence_penalty: presence, frequency_penalty: frequency, ..
        } = *sampling;
        if (repetition, presence, frequency) != (1.0, 0.0, 0.0) {
            for (&token, &count) in &self.0 {
                let logit = &mut logits[token as usize];
                *logit = if *logit < 0.0 { *logit * repetition } else { (*logit / repetition).min(f32::MAX) };
                *logit -= frequency * count as f32 + if count > 0 { presence } else { 0.0 };
            }
        }
        if let Some(allowed) = &sampling.allowed_tokens {
            let kept: Vec<f32> = allowed.iter().map(|&token| logits[token as usize]).collect();
            logits.fill(f32::NEG_INFINITY);
            allowed.iter().zip(kept).for_each(|(&token, logit)| logits[token as usize] = logit);
        }
        for (last, start) in sampling.banned_sequences.iter().filter_map(|banned| banned.split_last()) {
            if answer.ends_with(start) {
                logits[*last as usize] = f32::NEG_INFINITY;
            }
        }
    }
}
