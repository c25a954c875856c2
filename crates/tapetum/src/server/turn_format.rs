//! Tells whether a raw prompt is written in a chat model's turn format. Without it, such a model answers badly.

use tapetum_engine::{Content, Input, Message, PictureOptions};

use super::models::Served;
use super::pictures::Piece;

const QUESTION: &str = "QUESTION";

pub struct TurnFormat {
    /// A prompt of one turn.
    example: String,
    /// Special tokens, and words such as `User:` or `[INST]`.
    markers: Vec<String>,
    /// Any prompt may begin with this token, so it is no marker.
    bos: String,
}

impl TurnFormat {
    /// `None` for a model with no chat template.
    pub fn of(model: &Served) -> Option<Self> {
        let prompt = |roles: &[&str]| {
            let messages = roles.iter().map(|role| Message::new(role, Content::Text(QUESTION.to_owned())));
            model.engine.prompts().build(&Input::Chat(model.chat(messages.collect())), &PictureOptions::default()).ok()
        };
        let one_turn = prompt(&["user"])?;
        let example = one_turn.text().to_owned();
        let conversation = prompt(&["user", "assistant", "user"]).unwrap_or(one_turn);

        let tokenizer = &model.spec().tokenizer;
        // What comes before the first question may be a system prompt, whose words are no markers.
        let (opening, turns) = conversation.text().split_once(QUESTION)?;
        let mut words = turns.replace(QUESTION, " ");
        let bos = tokenizer.role("bos_token").filter(|bos| !turns.contains(bos)).unwrap_or_default();
        let mut markers = Vec::new();
        for name in tokenizer.special_names().filter(|&name| name != bos) {
            if opening.contains(name) || turns.contains(name) {
                words = words.replace(name, " ");
                markers.push(name.to_owned());
            }
        }
        markers.extend(words.split_whitespace().filter(|word| word.contains([':', ']', '>'])).map(str::to_owned));
        Some(Self { example, markers, bos: bos.to_owned() })
    }

    fn is_used_in(&self, text: &str) -> bool {
        self.markers.iter().any(|marker| text.contains(marker))
    }

    /// The content of a user's turn, if the prompt has a picture and no markers.
    pub fn as_turn<'a>(&self, pieces: &[Piece<'a>]) -> Option<Vec<Piece<'a>>> {
        let has_picture = pieces.iter().any(|piece| matches!(piece, Piece::Picture { .. }));
        if !has_picture || pieces.iter().any(|piece| matches!(piece, Piece::Text(text) if self.is_used_in(text))) {
            return None;
        }
        // The template writes its own BOS token, and its own white space around the turn.
        let mut turn = pieces.to_vec();
        if let Some(Piece::Text(first)) = turn.first_mut() {
            *first = first.strip_prefix(self.bos.as_str()).unwrap_or(first).trim_start();
        }
        if let Some(Piece::Text(last)) = turn.last_mut() {
            *last = last.trim_end();
        }
        turn.retain(|piece| !matches!(piece, Piece::Text("")));
        Some(turn)
    }
}

/// Warns once for each model, since users take a bad answer for the server's fault.
pub fn warn_if_unformatted(model: &Served, text: &str) {
    if model.raw_prompt_warning.is_completed() {
        return;
    }
    if let Some(format) = model.turn_format().filter(|format| !format.is_used_in(text)) {
        model.raw_prompt_warning.call_once(|| {
            tracing::warn!(
                "a raw prompt has none of {}'s turn markers, and runs as written; its turn format is {:?}",
                model.name(),
                format.example
            );
        });
    }
}
