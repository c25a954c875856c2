//! Says where a prompt's tokens went, and what would make it fit.

use super::tokenized::{PictureCost, Prompt};
use crate::error::Error;

/// More pictures than this are summed, to keep the message readable.
const LISTED_PICTURES: usize = 16;
/// No word is this long.
const BASE64_RUN: usize = 500;

fn base64_hint(text: &str) -> &'static str {
    let mut runs = text.split(|c: char| !c.is_ascii_alphanumeric() && !"+/=-_\r\n".contains(c));
    let is_base64 = |run: &str| {
        run.len() >= BASE64_RUN
            && run.contains(char::is_numeric)
            && run.contains(char::is_uppercase)
    };
    if !runs.any(is_base64) {
        return "";
    }
    " The text holds what looks like a picture in base64, which is counted as text. Send it as an image_url part in \
     chat, or as ![](data:image/png;base64,<data>) in a raw prompt."
}

fn advise(budget_to_fit: Option<usize>, has_pictures: bool) -> String {
    match budget_to_fit {
        Some(budget) => format!("Set max_image_tokens to {budget} or start with --fit-images"),
        None if has_pictures => "Send fewer pictures or less text".to_owned(),
        None => "Shorten the text".to_owned(),
    }
}

/// `context` is the one in use, and `most` is the model's own.
pub fn explain(prompt: &Prompt, prompt_limit: Option<usize>, context: usize, most: usize) -> Error {
    let total = prompt.tokens.len();
    let costs: Vec<_> = prompt.picture_costs().collect();
    let (listed, rest) = costs.split_at(costs.len().min(LISTED_PICTURES));
    let describe = |(index, cost): (usize, &PictureCost)| {
        format!(
            "picture {} ({}) costs {}",
            index + 1,
            cost.size,
            cost.tokens
        )
    };
    let mut parts: Vec<String> = listed.iter().enumerate().map(describe).collect();
    if !rest.is_empty() {
        parts.push(format!(
            "{} more pictures cost {}",
            rest.len(),
            rest.iter().map(|cost| cost.tokens).sum::<usize>()
        ));
    }
    parts.push(format!(
        "the text costs {}",
        total.saturating_sub(costs.iter().map(|cost| cost.tokens).sum())
    ));

    let (limit, flag) = match prompt_limit {
        Some(limit) if limit < context => {
            (format!("a prompt may have {limit}"), "--max-input-tokens")
        }
        _ => (
            format!("the context holds {context}, the answer included"),
            "--max-model-len",
        ),
    };
    let shorten = advise(prompt.budget_to_fit, !costs.is_empty());
    let raise = if total < most {
        format!(", or raise {flag} (this model allows {most})")
    } else {
        String::new()
    };
    let (parts, hint) = (parts.join(", "), base64_hint(&prompt.text));
    Error::TooLong(format!(
        "the prompt has {total} tokens, but {limit}: {parts}. {shorten}{raise}.{hint}"
    ))
}

/// For text that is not worth tokenizing.
pub fn explain_text(text: &str, limit: usize) -> Error {
    let (bytes, hint) = (text.len(), base64_hint(text));
    Error::TooLong(format!(
        "the prompt has {bytes} bytes of text, over the limit of {limit} (--max-prompt-bytes). Shorten it.{hint}"
    ))
}

/// Pictures that are not worth counting to the end: the first `pictures` of them have this many slots.
pub struct Hopeless {
    pub pictures: usize,
    pub slots: usize,
}

pub fn explain_pictures(
    Hopeless { pictures, slots }: Hopeless,
    context: usize,
    budget: Option<usize>,
) -> Error {
    let shorten = advise(budget, true);
    Error::TooLong(format!(
        "the first {pictures} picture(s) alone cost more than {slots} tokens, but the context holds {context}. \
         {shorten}."
    ))
}
