//! What becomes of a step's logits: which draws each row asks for, and what a sequence does with the results.

use tapetum_kernels::{Draw, DrawFailure, DrawResult, Drawn};
use tapetum_models::Decoder;

use crate::beams::Beam;
use crate::sequence::Sequence;
use crate::{Error, Event};

/// A row of a step whose logits are wanted.
#[derive(Clone, Copy)]
pub struct WantedRow {
    /// Its place among the step's chunks.
    pub chunk: usize,
    /// The index in its sequence of the token that the logits follow.
    pub index: usize,
    /// Of the batch and, once they are computed, of the logits.
    pub row: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// One draw scores the prompt's next token.
    ScorePrompt,
    /// There is a draw for each of this many choices, which is 1 but for a request's first token.
    Continue(usize),
    /// A beam reads the whole row, and has no draw.
    Search,
}

/// What a chunk has come to so far.
#[derive(Default)]
pub struct Outcome {
    /// Tokens that the sequence gained.
    pub gained: usize,
    /// The other choices of its request, each with a first token of its own.
    pub siblings: Vec<Sequence>,
}

fn check(result: DrawResult) -> Result<Drawn, Error> {
    result.map_err(|failure| match failure {
        DrawFailure::NotFinite => Error::Internal("the model's logits are not finite; try --dtype float32".to_owned()),
        DrawFailure::AllRuledOut => {
            Error::Invalid("the request's constraints leave no token that may come next".to_owned())
        }
    })
}

impl Outcome {
    /// The row's purpose and its draws. `None` if it has turned out to be of no use, as after a wrong draft.
    pub fn ask(&self, sequence: &mut Sequence, wanted: WantedRow) -> Result<Option<(Purpose, Vec<Draw>)>, Error> {
        let WantedRow { index, row, .. } = wanted;
        if let Some(&next) = sequence.tokens.get(index + 1) {
            let top = Some(sequence.request().scoring.prompt.unwrap_or(0));
            return Ok(Some((Purpose::ScorePrompt, vec![Draw { given: Some(next), top, ..Draw::greedy(row) }])));
        }
        let guessed_right =
            self.gained == 0 || sequence.drafter.tokens.get(self.gained - 1) == sequence.tokens.get(index);
        if sequence.is_over() || !guessed_right {
            return Ok(None);
        }
        if sequence.request().beams.is_some() {
            return Ok(Some((Purpose::Search, Vec::new())));
        }
        let own = sequence.next_draw(row)?;
        let choices = if sequence.answer().is_empty() { sequence.request().choices } else { 1 };
        let of_sibling = |choice| Draw { uniform: sequence.uniform(choice), ..own.clone() };
        let siblings: Vec<Draw> = (1..choices).map(of_sibling).collect();
        Ok(Some((Purpose::Continue(choices), std::iter::once(own).chain(siblings).collect())))
    }

    /// Takes the results of the row's draws. `cached` is the number of the prompt's tokens that were not computed.
    pub fn take(
        &mut self,
        sequence: &mut Sequence,
        (wanted, purpose): (WantedRow, Purpose),
        results: Vec<DrawResult>,
        cached: usize,
        decoder: &mut Decoder,
    ) -> Result<(), Error> {
        if sequence.is_over() {
            return Ok(());
        }
        if purpose != Purpose::ScorePrompt && sequence.answer().is_empty() {
            sequence.announce_start(cached);
        }
        let drawn: Vec<Drawn> = results.into_iter().map(check).collect::<Result<_, _>>()?;
        match purpose {
            Purpose::ScorePrompt => sequence.prompt_scores.extend(drawn.into_iter().filter_map(|drawn| drawn.score)),
            Purpose::Search => Beam::consider(sequence, &mut decoder.read_logits(wanted.row))?,
            Purpose::Continue(choices) => {
                let sibling = |choice| Sequence::with_choice(sequence, choice);
                let mut siblings: Vec<Sequence> = (1..choices).map(sibling).collect();
                for (answer, Drawn { token, score }) in std::iter::once(sequence).chain(&mut siblings).zip(drawn) {
                    let token = answer.append(token, score)?;
                    answer.shared.send(Event::Token(token));
                }
                self.gained += 1;
                self.siblings.append(&mut siblings);
            }
        }
        Ok(())
    }
}
