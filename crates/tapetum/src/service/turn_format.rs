//! Tells whether a raw prompt is written in a chat model's turn format. Without it, such a model answers badly.

use tapetum_engine::{Chat, Content, Input, Message, PictureOptions, PromptBuilder};

/// Stands for each message's text in the prompts from which the format is found.
const QUESTION: &str = "QUESTION";

pub struct TurnFormat {
    /// A prompt of one turn.
    pub example: String,
    /// Special tokens, and words such as `User:` or `[INST]`.
    markers: Vec<String>,
    /// Any prompt may begin with this token, so it is no marker.
    bos: String,
}

impl TurnFormat {
    /// `None` for a model with no chat template. `chat` gives messages the template that the model uses.
    pub fn find(prompts: &PromptBuilder, chat: impl Fn(Vec<Message>) -> Chat) -> Option<Self> {
        let prompt = |roles: &[&str]| {
            let message = |role: &&str| Message::new(role, Content::Text(QUESTION.to_owned()));
            let input = Input::Chat(chat(roles.iter().map(message).collect()));
            prompts.build(&input, &PictureOptions::default()).ok()
        };
        let one_turn = prompt(&["user"])?;
        let example = one_turn.text().to_owned();
        let conversation = prompt(&["user", "assistant", "user"]).unwrap_or(one_turn);

        let tokenizer = &prompts.spec().tokenizer;
        // What comes before the first question may be a system prompt, whose words are no markers.
        let (opening, turns) = conversation.text().split_once(QUESTION)?;
        let mut words = turns.replace(QUESTION, " ");
        let bos = tokenizer
            .role("bos_token")
            .filter(|bos| !turns.contains(bos))
            .unwrap_or_default();
        let mut markers = Vec::new();
        for name in tokenizer.special_names().filter(|&name| name != bos) {
            if opening.contains(name) || turns.contains(name) {
                words = words.replace(name, " ");
                markers.push(name.to_owned());
            }
        }
        markers.extend(
            words
                .split_whitespace()
                .filter(|word| word.contains([':', ']', '>']))
                .map(str::to_owned),
        );
        Some(Self {
            example,
            markers,
            bos: bos.to_owned(),
        })
    }

    pub fn is_used_in(&self, text: &str) -> bool {
        self.markers.iter().any(|marker| text.contains(marker))
    }

    pub fn without_bos<'a>(&self, text: &'a str) -> &'a str {
        text.strip_prefix(self.bos.as_str()).unwrap_or(text)
    }
}
