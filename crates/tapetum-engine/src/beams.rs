//! Beam search, with the rules of `generate` in `transformers`. Each beam is a sequence, and forks share pages.

use tapetum_kernels::sampling;

use crate::sequence::Sequence;
use crate::{Beams, Error, Event, Score, Token};

/// What a beam has beyond any other sequence.
#[derive(Clone, Default)]
pub struct Beam {
    /// Nothing is sent until the search ends.
    tokens: Vec<Token>,
    logprob: f32,
    /// The likeliest next tokens, once they are known.
    pub candidates: Option<Vec<(u32, f32)>>,
}

impl Beam {
    /// Enough candidates are kept that `width` of them go on, even if every end token is among them.
    pub fn consider(sequence: &mut Sequence, logits: &mut [f32]) -> Result<(), Error> {
        sampling::log_softmax(logits);
        sequence.edits()?.apply(logits);
        let width = sequence.request().beams.map_or(1, |beams| beams.width);
        let end_tokens = sequence.shared.spec.end_tokens.len() + sequence.request().stopping.tokens.len();
        let count = ((1 + end_tokens).max(2) * width).max(sequence.request().scoring.answer.unwrap_or(0));
        sequence.beam.candidates = Some(sampling::top(logits, count));
        Ok(())
    }
}

#[derive(Default)]
pub struct Search {
    /// With their scores, the best first.
    finished: Vec<(f32, Vec<Token>)>,
}

impl Search {
    /// Takes beams that all have their candidates. Returns the next beams with their parents' indices; if there are
    /// none, the search is over and its answers have been sent.
    pub fn advance(
        &mut self,
        Beams { width, length_penalty }: Beams,
        beams: &[&Sequence],
    ) -> Result<Vec<(usize, Sequence)>, Error> {
        let mut candidates = Vec::new();
        for (parent, Sequence { beam, .. }) in beams.iter().enumerate() {
            let tokens = beam.candidates.iter().flatten().enumerate();
            candidates
                .extend(tokens.map(|(rank, &(token, logprob))| (beam.logprob + logprob, parent, rank, token, logprob)));
        }
        candidates.sort_by(|a, b| b.0.total_cmp(&a.0));
        let (request, length) = (beams[0].request(), beams[0].answer().len() + 1);
        let score = |logprob: f32| logprob / (length as f32).powf(length_penalty);

        let mut next = Vec::new();
        for (place, (total, parent, rank, token, logprob)) in candidates.into_iter().enumerate() {
            if next.len() == width || place >= width && length == beams[0].shared.submission.limit {
                break;
            }
            let mut child = beams[parent].clone();
            let top =
                child.beam.candidates.take().into_iter().flatten().take(request.scoring.answer.unwrap_or(0)).collect();
            let token = child.append(token, Some(Score { logprob, rank: rank + 1, top }))?;
            child.beam.tokens.push(token);
            child.beam.logprob = total;
            if !child.is_over() {
                next.push((parent, child));
            } else if place < width {
                let index = self.finished.partition_point(|(other, _)| *other >= score(total));
                self.finished.insert(index, (score(total), child.beam.tokens));
                self.finished.truncate(width);
            }
        }
        let worst_kept = self.finished.get(width - 1).map_or(f32::NEG_INFINITY, |(score, _)| *score);
        if next.first().is_some_and(|(_, best)| score(best.beam.logprob) > worst_kept) {
            return Ok(next);
        }
        if self.finished.len() < request.choices {
            return Err(Error::Invalid(format!(
                "the request's constraints leave only {} different answers",
                self.finished.len()
            )));
        }
        for (choice, (_, tokens)) in self.finished.drain(..request.choices).enumerate() {
            tokens.into_iter().for_each(|token| beams[0].shared.send(Event::Token(Token { choice, ..token })));
        }
        Ok(Vec::new())
    }
}
