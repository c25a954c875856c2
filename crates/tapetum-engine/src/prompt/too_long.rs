//! Says where the tokens of a prompt that is too long went, and what would make it fit.

use super::tokenized::Prompt;
use crate::error::Error;

/// Pictures after this many are summed, to keep the message readable.
const LISTED_PICTURES: usize = 16;
/// No word is this long, so such a run of base64's letters is taken for a picture.
const MIN_BASE64_RUN: usize = 500;

/// `context` is the one in use, and `model_context` is the longest that the model allows.
pub fn explain(
    prompt: &Prompt,
    prompt_limit: Option<usize>,
    context: usize,
    model_context: usize,
) -> Error {
    let total = prompt.tokens.len();
    let (limit, flag) = match prompt_limit {
        Some(limit) if limit < context => {
            (format!("a prompt may have {limit}"), "--max-input-tokens")
        }
        _ => (
            format!("the context holds {context}, the answer included"),
            "--max-model-len",
        ),
    };
    let costs = list_costs(prompt);
    let mut advice = advise(prompt.budget_to_fit, !prompt.pictures.is_empty());
    if total < model_context {
        advice += &format!(", or raise {flag} (this model allows {model_context})");
    }
    let hint = base64_hint(&prompt.text);
    Error::TooLong(format!(
        "the prompt has {total} tokens, but {limit}: {costs}. {advice}.{hint}"
    ))
}

/// Refuses a text that is too long to be worth tokenizing. `limit` is in bytes.
pub fn explain_text(text: &str, limit: usize) -> Error {
    let bytes = text.len();
    let hint = base64_hint(text);
    Error::TooLong(format!(
        "the prompt has {bytes} bytes of text, over the limit of {limit} (--max-prompt-bytes). \
         Shorten it.{hint}"
    ))
}

/// The first `pictures` of a prompt have this many `slots`, so the rest are not worth counting.
pub struct TooManySlots {
    pub pictures: usize,
    pub slots: usize,
}

impl TooManySlots {
    pub fn explain(self, context: usize, budget_to_fit: Option<usize>) -> Error {
        let Self { pictures, slots } = self;
        let advice = advise(budget_to_fit, true);
        Error::TooLong(format!(
            "the first {pictures} picture(s) alone cost more than {slots} tokens, but the context \
             holds {context}. {advice}."
        ))
    }
}

fn list_costs(prompt: &Prompt) -> String {
    let costs: Vec<_> = prompt.picture_costs().collect();
    let (listed, rest) = costs.split_at(costs.len().min(LISTED_PICTURES));
    let mut items = Vec::new();
    for (number, cost) in (1..).zip(listed) {
        items.push(format!(
            "picture {number} ({}) costs {}",
            cost.size, cost.tokens
        ));
    }
    if !rest.is_empty() {
        let tokens: usize = rest.iter().map(|cost| cost.tokens).sum();
        items.push(format!("{} more pictures cost {tokens}", rest.len()));
    }
    items.push(format!("the text costs {}", prompt.text_tokens()));
    items.join(", ")
}

fn advise(budget_to_fit: Option<usize>, has_pictures: bool) -> String {
    match budget_to_fit {
        Some(budget) => format!("Set max_image_tokens to {budget} or start with --fit-images"),
        None if has_pictures => "Send fewer pictures or less text".to_owned(),
        None => "Shorten the text".to_owned(),
    }
}

fn base64_hint(text: &str) -> &'static str {
    let ends_run = |letter: char| !letter.is_ascii_alphanumeric() && !"+/=-_\r\n".contains(letter);
    let is_base64 = |run: &str| {
        run.len() >= MIN_BASE64_RUN
            && run.contains(char::is_numeric)
            && run.contains(char::is_uppercase)
    };
    if !text.split(ends_run).any(is_base64) {
        return "";
    }
    " The text holds what looks like a picture in base64, which is counted as text. Send it as an \
     image_url part in chat, or as ![](data:image/png;base64,<data>) in a raw prompt."
}
