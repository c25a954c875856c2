//! What a request's sampling settings ask of a sequence's next draw. The backend makes the draw itself.

use std::collections::{BTreeMap, HashMap};

use tapetum_kernels::{Edits, Filters};

use crate::Sampling;

/// In [0, 1). It does not depend on the draws before it, so neither a set-back nor a draft can change an answer.
pub fn uniform(seed: u64, choice: usize, position: usize) -> f64 {
    let hash = blake3::hash(bytemuck::cast_slice(&[seed, choice as u64, position as u64].map(u64::to_le)));
    (u64::from_le_bytes(hash.as_bytes().as_chunks().0[0]) >> 11) as f64 / (1_u64 << 53) as f64
}

/// For each token that a sequence holds, how often its answer has it.
#[derive(Clone, Default)]
pub struct TokenCounts(HashMap<u32, u32>);

impl TokenCounts {
    /// Only the repetition penalty looks at the prompt.
    pub fn new(sampling: &Sampling, prompt: &[u32]) -> Self {
        let counted = if sampling.repetition_penalty == 1.0 { &[] } else { prompt };
        Self(counted.iter().map(|&token| (token, 0)).collect())
    }

    pub fn record(&mut self, token: u32) {
        *self.0.entry(token).or_default() += 1;
    }
}

impl Sampling {
    pub(crate) fn filters(&self) -> Filters {
        let Self { temperature, top_k, top_p, min_p, typical_p, .. } = *self;
        Filters { temperature, top_k, top_p, min_p, typical_p }
    }

    /// For the token after `answer`, which may be none of `ruled_out`.
    pub(crate) fn edits(
        &self,
        counts: &TokenCounts,
        answer: &[u32],
        ruled_out: impl Iterator<Item = u32>,
        vocabulary: usize,
    ) -> Edits {
        let mut biases = BTreeMap::new();
        for &(token, bias) in &self.logit_bias {
            *biases.entry(token).or_default() += bias;
        }
        let endings = self.banned_sequences.iter().filter_map(|banned| banned.split_last());
        let banned = endings.filter(|(_, start)| answer.ends_with(start)).map(|(&last, _)| last);
        biases.extend(banned.chain(ruled_out).map(|token| (token, f32::NEG_INFINITY)));

        let Self { repetition_penalty, presence_penalty, frequency_penalty, .. } = *self;
        let has_penalties = repetition_penalty != 1.0 || presence_penalty != 0.0 || frequency_penalty != 0.0;
        let counts =
            if has_penalties { counts.0.iter().map(|(&token, &count)| (token, count)).collect() } else { Vec::new() };
        let allowed = self.allowed_tokens.as_ref().map(|tokens| {
            let mut mask = vec![0; vocabulary.div_ceil(32)];
            tokens.iter().for_each(|&token| mask[token as usize / 32] |= 1 << (token % 32));
            mask
        });
        Edits {
            biases: biases.into_iter().collect(),
            counts,
            repetition_penalty,
            presence_penalty,
            frequency_penalty,
            allowed,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::uniform;

    #[test]
    fn draws_are_spread_evenly_over_seeds_choices_and_positions() {
        let mut tenths = [0; 10];
        for index in 0..8000 {
            tenths[(uniform(index as u64 % 20, index / 20 % 20, index / 400) * 10.0) as usize] += 1;
        }
        // Four standard deviations of a count with mean 800.
        assert!(tenths.iter().all(|count| (693..=907).contains(count)), "{tenths:?}");
    }
}
