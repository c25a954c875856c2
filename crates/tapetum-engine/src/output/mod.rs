//! Detokenizes an answer, and decides when and why it ends.

mod repetition;
mod text;

use tapetum_models::ModelSpec;

pub use self::repetition::LoopWatch;
use self::text::TextStream;
use crate::events::Finish;
use crate::request::Stopping;

/// Applies a request's stop rules to one answer, token by token.
#[derive(Clone, Default)]
pub struct Output {
    text: TextStream,
    /// The number of tokens so far.
    length: usize,
}

impl Output {
    /// Returns the text that has become certain, and the reason if the answer ends here.
    /// `otherwise` is the reason to end it if no stop rule does.
    pub fn push(
        &mut self,
        token: u32,
        spec: &ModelSpec,
        stopping: &Stopping,
        otherwise: Option<Finish>,
    ) -> (String, Option<Finish>) {
        self.length += 1;
        let stop_token = stop_by_token(token, spec, stopping);
        let is_skipped = match stopping.skip_special_tokens {
            _ if stopping.markers.contains(&token) => false,
            Some(skips) => skips && spec.tokenizer.is_special(token),
            None => spec.hides(token),
        };
        // A grammar whose mask came late ends with an end token, even where those are ignored.
        let ends_grammar = otherwise == Some(Finish::End) && spec.end_tokens.contains(&token);
        let is_stop = stop_token.is_some() || ends_grammar;
        let is_shown = !is_skipped && (!is_stop || stopping.keep_stop_token);
        let bytes = if is_shown {
            spec.tokenizer.bytes(token)
        } else {
            &[]
        };

        let may_stop = self.length > stopping.min_tokens;
        let (mut text, mut stop_text) =
            self.text
                .push(bytes, &stopping.texts, may_stop, stopping.keep_stop_text);
        // A special token that is left out of the text can still be named as a stop text.
        if is_skipped && may_stop && stop_text.is_none() {
            let name = spec.tokenizer.name(token);
            stop_text = stopping.texts.iter().find(|stop| *stop == name);
        }

        let finish = stop_token
            .or(stop_text.cloned().map(Finish::StopText))
            .or(otherwise);
        if finish.is_some() {
            text += &self.text.flush();
        }
        (text, finish)
    }
}

fn stop_by_token(token: u32, spec: &ModelSpec, stopping: &Stopping) -> Option<Finish> {
    if !stopping.ignore_end_tokens && spec.end_tokens.contains(&token) {
        Some(Finish::End)
    } else if stopping.tokens.contains(&token) {
        Some(Finish::StopToken(token))
    } else {
        None
    }
}
