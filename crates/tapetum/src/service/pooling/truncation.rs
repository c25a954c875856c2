//! Cuts inputs that are too long. A result is read from a prompt's last token, so what the template and the tokenizer
//! have put around an input always stays.

use tapetum_engine::{Content, End, Input, Part, Prompt};
use tapetum_models::pooling::PairTemplate;
use tapetum_models::tokenizer::Tokenizer;

use super::drafts::{Draft, Drafter, Guidance};
use crate::service::error::{Error, Kind, Result};
use crate::service::input::{Piece, Role};
use crate::service::options::Truncation;

/// Two prompts that differ only in these texts have in common what surrounds an input.
const FILLERS: [&str; 2] = ["a", "7"];

/// Returns a draft that has `filler` in place of all that the user has said, and no media. `draft` ends up as it was.
fn with_filler(draft: &mut Draft, filler: &str) -> Option<Draft> {
    let filled = || vec![Part::Text(filler.to_owned())];
    let input = match draft {
        Draft::Loaded(Input::Tokens(_)) => return None,
        Draft::Loaded(Input::Raw {
            add_special_tokens, ..
        }) => Input::Raw {
            parts: filled(),
            add_special_tokens: *add_special_tokens,
        },
        Draft::Loaded(Input::Chat(chat)) => {
            let mut chat = chat.clone();
            for message in &mut chat.messages {
                if message.role != "system" {
                    message.content = Content::Parts(filled());
                }
            }
            Input::Chat(chat)
        }
        Draft::Conversation(conversation) => {
            // The pieces hold whole files, so they are set aside while the rest is copied.
            let turns = conversation.turns.iter_mut();
            let contents: Vec<_> = turns.map(|turn| std::mem::take(&mut turn.pieces)).collect();
            let mut copy = conversation.clone();
            let turns = conversation.turns.iter_mut().zip(&mut copy.turns);
            for ((turn, copied), pieces) in turns.zip(contents) {
                turn.pieces = pieces;
                copied.pieces.push(Piece::Text(match turn.role {
                    Role::User | Role::Tool => filler.to_owned(),
                    Role::System | Role::Assistant => turn.joined_text(),
                }));
            }
            return Some(Draft::Conversation(copy));
        }
    };
    Some(Draft::Loaded(input))
}

fn common_length<'a>(
    left: impl Iterator<Item = &'a u32>,
    right: impl Iterator<Item = &'a u32>,
) -> usize {
    left.zip(right).take_while(|(a, b)| a == b).count()
}

impl Drafter<'_> {
    /// Builds a prompt, cuts it as the options ask, and checks that the model takes what is left.
    pub fn fit(&self, mut draft: Draft) -> Result<Prompt> {
        let mut probes = Vec::new();
        if self.options.truncation.is_some() {
            probes.extend(
                FILLERS
                    .map(|filler| with_filler(&mut draft, filler))
                    .into_iter()
                    .flatten(),
            );
        }
        self.fit_with_probes(draft, probes)
    }

    /// Like [`Drafter::fit`], for a reranker's pair. Only the document is cut, since a score without its whole query
    /// would mean nothing.
    pub fn fit_pair(
        &self,
        query: &[Part],
        document: Vec<Part>,
        guidance: Guidance<'_>,
        template: Option<&PairTemplate>,
    ) -> Result<Prompt> {
        let pair = |document| self.pair(query, document, guidance, template);
        let mut probes = Vec::new();
        if self.options.truncation.is_some() {
            for filler in FILLERS {
                probes.push(pair(vec![Part::Text(filler.to_owned())])?);
            }
        }
        self.fit_with_probes(pair(document)?, probes)
    }

    /// The probes are the draft with each of the [`FILLERS`] in place of what may be cut.
    fn fit_with_probes(&self, draft: Draft, probes: Vec<Draft>) -> Result<Prompt> {
        let mut prompt = self.build(draft)?;
        if let Some(truncation) = self.options.truncation {
            self.truncate(&mut prompt, truncation, probes)?;
        }
        let prompts = self.model.engine.prompts();
        prompts.check_length(&prompt).map_err(|error| {
            let fills_context = prompt.tokens().len() > prompts.context();
            Error::new(Kind::PromptLength { fills_context }, error.to_string())
        })?;
        Ok(prompt)
    }

    /// Counts the tokens at the start and at the end of a prompt that are not its input's.
    fn margins(&self, prompt: &Prompt, probes: Vec<Draft>) -> Result<[usize; 2]> {
        let tokens = prompt.tokens();
        let mut head = if probes.is_empty() { 0 } else { tokens.len() };
        let mut tail = head;
        for probe in probes {
            let probe = self.build(probe)?;
            let others = probe.tokens();
            head = head.min(common_length(tokens.iter(), others.iter()));
            tail = tail.min(common_length(tokens.iter().rev(), others.iter().rev()));
        }
        Ok([head, tail])
    }

    fn truncate(&self, prompt: &mut Prompt, asked: Truncation, probes: Vec<Draft>) -> Result<()> {
        let total = prompt.tokens().len();
        let kept = asked
            .tokens
            .min(self.model.engine.prompts().longest_prompt());
        if total <= kept {
            return Ok(());
        }
        let [head, tail] = self.margins(prompt, probes)?;
        if head + tail >= kept {
            let fixed = head + tail;
            let problem = if self.pooling.is_reranker() {
                format!(
                    "keeps {kept} tokens, but the query and the template take {fixed}; keep more, or give \
                     `max_tokens_per_query`"
                )
            } else {
                format!(
                    "keeps {kept} tokens, but the prompt has {fixed} around its input; keep more than that"
                )
            };
            return Err(Error::in_field("truncate_prompt_tokens", problem));
        }
        let excess = total - kept;
        let first_removed = match asked.keep {
            End::First => kept - tail,
            End::Last => head,
        };
        Ok(prompt.remove(first_removed..first_removed + excess)?)
    }
}

/// Keeps the first `most` tokens of the texts together, and all the media.
pub fn shorten_texts(pieces: &mut [Piece], most: usize, tokenizer: &Tokenizer) -> Result<()> {
    let mut room = most;
    for piece in pieces {
        let Piece::Text(text) = piece else {
            continue;
        };
        // No more than this can be kept, so no more is tokenized. The last token of a cut text may be another one.
        let reach = room
            .saturating_add(1)
            .saturating_mul(tokenizer.longest_token());
        text.truncate(text.floor_char_boundary(reach));
        let tokens = tokenizer.encode(text, None);
        let tokens = tokens.map_err(|error| Error::invalid(error.to_string()))?;
        if tokens.len() > room {
            let decoded = tokenizer.decode(&tokens[..room]);
            decoded
                .trim_end_matches(char::REPLACEMENT_CHARACTER)
                .clone_into(text);
        }
        room = room.saturating_sub(tokens.len());
    }
    Ok(())
}
