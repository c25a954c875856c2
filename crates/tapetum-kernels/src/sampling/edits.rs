//! Biases, penalties and the mask of allowed tokens.

use crate::Edits;

impl Edits {
    pub fn apply(&self, logits: &mut [f32]) {
        for &(token, bias) in &self.biases {
            logits[token as usize] += bias;
        }
        for &(token, count) in &self.counts {
            logits[token as usize] = self.penalize(logits[token as usize], count);
        }
        let Some(allowed) = &self.allowed else {
            return;
        };
        for (logits, &word) in logits.chunks_mut(32).zip(allowed) {
            if word == u32::MAX {
                continue;
            }
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 {
                    *logit
                } else {
                    f32::NEG_INFINITY
                };
            }
        }
    }

    /// Applies the penalties to the logit of a token that occurs `count` times in the answer.
    fn penalize(&self, logit: f32, count: u32) -> f32 {
        let repetition = self.repetition_penalty;
        let logit = if logit < 0.0 {
            logit * repetition
        } else {
            (logit / repetition).min(f32::MAX)
        };
        let presence = if count > 0 {
            self.presence_penalty
        } else {
            0.0
        };
        logit - (self.frequency_penalty * count as f32 + presence)
    }
}
