//! Beam search, with the rules of `generate` in `transformers`. Each beam is a sequence, and forks
//! share pages.

use tapetum_kernels::{Score, sampling};

use super::context::Context;
use super::sequence::Sequence;
use crate::error::Error;
use crate::events::Token;
use crate::request::Beams;
use crate::scheduler::SequenceId;

/// An answer so far. Nothing is sent until the search ends.
#[derive(Clone, Default)]
pub struct Hypothesis {
    tokens: Vec<Token>,
    logprob: f32,
}

struct Beam {
    id: SequenceId,
    hypothesis: Hypothesis,
    /// The likeliest next tokens with their log-probabilities, once they are known.
    next_tokens: Option<Vec<(u32, f32)>>,
}

/// One way in which a beam may go on.
struct Candidate<'a> {
    beam: &'a Beam,
    token: u32,
    score: Score,
    total_logprob: f32,
}

/// A beam of the next round, which has no id yet.
pub struct Child {
    pub parent: SequenceId,
    pub sequence: Sequence,
    pub hypothesis: Hypothesis,
}

pub enum Round {
    Continues(Vec<Child>),
    /// This holds the tokens of each answer, the best answer first.
    Ends(Vec<Vec<Token>>),
}

struct Finished {
    /// Its log-probability, after the length penalty.
    score: f32,
    tokens: Vec<Token>,
}

pub struct BeamSearch {
    settings: Beams,
    beams: Vec<Beam>,
    /// These are the best answers so far, the best first.
    finished: Vec<Finished>,
}

/// Lists the candidates of all beams, the likeliest first.
fn candidates(beams: &[Beam], top_logprobs: usize) -> Vec<Candidate<'_>> {
    let mut candidates = Vec::new();
    for beam in beams {
        let next_tokens = beam.next_tokens.as_deref().unwrap_or_default();
        let top = &next_tokens[..top_logprobs.min(next_tokens.len())];
        for (&(token, logprob), rank) in next_tokens.iter().zip(1..) {
            let score = Score {
                logprob,
                rank,
                top: top.to_vec(),
            };
            candidates.push(Candidate {
                beam,
                token,
                score,
                total_logprob: beam.hypothesis.logprob + logprob,
            });
        }
    }
    candidates.sort_by(|a, b| b.total_logprob.total_cmp(&a.total_logprob));
    candidates
}

impl BeamSearch {
    pub fn new(settings: Beams, first: SequenceId) -> Self {
        let mut search = Self {
            settings,
            beams: Vec::new(),
            finished: Vec::new(),
        };
        search.add_beam(first, Hypothesis::default());
        search
    }

    pub fn add_beam(&mut self, id: SequenceId, hypothesis: Hypothesis) {
        self.beams.push(Beam {
            id,
            hypothesis,
            next_tokens: None,
        });
    }

    /// Takes a beam's logits. Enough tokens are kept that `width` beams go on, even if every end
    /// token is among them.
    pub fn consider(
        &mut self,
        context: &Context,
        id: SequenceId,
        sequence: &mut Sequence,
        logits: &mut [f32],
    ) -> Result<(), Error> {
        sampling::log_softmax(logits);
        sequence.next_edits(context)?.apply(logits);
        let end_tokens = context.spec.end_tokens.len() + context.request.stopping.tokens.len();
        let needed = (1 + end_tokens).max(2) * self.settings.width;
        let count = needed.max(context.request.scoring.answer.unwrap_or(0));
        let beam = self
            .beams
            .iter_mut()
            .find(|beam| beam.id == id)
            .expect("every sequence of a search is a beam");
        beam.next_tokens = Some(sampling::top(logits, count));
        Ok(())
    }

    /// Whether the logits of every beam have been considered.
    pub fn is_ready(&self) -> bool {
        !self.beams.is_empty() && self.beams.iter().all(|beam| beam.next_tokens.is_some())
    }

    /// Ends the present beams. The caller gives each child an id, and adds it.
    pub fn advance<'a>(
        &mut self,
        context: &Context,
        sequence_of: impl Fn(SequenceId) -> &'a Sequence,
    ) -> Result<Round, Error> {
        let Beams {
            width,
            length_penalty,
        } = self.settings;
        let beams = std::mem::take(&mut self.beams);
        let length = beams[0].hypothesis.tokens.len() + 1;
        let score_of = |logprob: f32| logprob / (length as f32).powf(length_penalty);

        let mut children = Vec::new();
        let top_logprobs = context.request.scoring.answer.unwrap_or(0);
        for (place, candidate) in candidates(&beams, top_logprobs).into_iter().enumerate() {
            // Only the `width` likeliest candidates may become answers.
            let may_finish = place < width;
            let must_finish = length == context.max_tokens;
            if children.len() == width || (must_finish && !may_finish) {
                break;
            }
            let mut sequence = sequence_of(candidate.beam.id).clone();
            let mut tokens = candidate.beam.hypothesis.tokens.clone();
            tokens.push(sequence.append(context, candidate.token, Some(candidate.score))?);
            if !sequence.is_finished {
                let hypothesis = Hypothesis {
                    tokens,
                    logprob: candidate.total_logprob,
                };
                children.push(Child {
                    parent: candidate.beam.id,
                    sequence,
                    hypothesis,
                });
            } else if may_finish {
                self.keep_finished(score_of(candidate.total_logprob), tokens);
            }
        }

        let worst_kept = self
            .finished
            .get(width - 1)
            .map_or(f32::NEG_INFINITY, |finished| finished.score);
        if let Some(best) = children.first()
            && score_of(best.hypothesis.logprob) > worst_kept
        {
            return Ok(Round::Continues(children));
        }
        let found = self.finished.len();
        if found < context.request.choices {
            return Err(Error::Invalid(format!(
                "the request's constraints leave only {found} different answers"
            )));
        }
        let best = self.finished.drain(..context.request.choices);
        Ok(Round::Ends(best.map(|finished| finished.tokens).collect()))
    }

    fn keep_finished(&mut self, score: f32, tokens: Vec<Token>) {
        let place = self.finished.partition_point(|other| other.score >= score);
        self.finished.insert(place, Finished { score, tokens });
        self.finished.truncate(self.settings.width);
    }
}
