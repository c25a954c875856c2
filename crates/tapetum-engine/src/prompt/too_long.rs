//! Says where the tokens of a prompt that is too long went, and what would make it fit.

use tapetum_models::ModelSpec;

use super::tokenized::{PictureCost, Prompt, Remedies};
use crate::error::Error;

/// Pictures after this many are summed, to keep the message readable.
const LISTED_PICTURES: usize = 16;
/// No word is this long, so such a run of base64's letters is taken for a picture.
const MIN_BASE64_RUN: usize = 500;

/// `context` is the one in use, which may be shorter than the model allows.
pub fn explain(
    prompt: &Prompt,
    prompt_limit: Option<usize>,
    context: usize,
    spec: &ModelSpec,
) -> Error {
    let model_context = spec.decoder().context;
    let total = prompt.tokens.len();
    let (limit, flag) = match prompt_limit {
        Some(limit) if limit < context => {
            (format!("a prompt may have {limit}"), "--max-input-tokens")
        }
        _ if spec.pooling.is_some() => (format!("the context holds {context}"), "--max-model-len"),
        _ => (
            format!("the context holds {context}, the answer included"),
            "--max-model-len",
        ),
    };
    let costs = list_costs(prompt);
    let mut advice = advise(prompt.remedies, &prompt.media);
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

/// The first `media` of a prompt have this many `slots`, so the rest are not worth counting.
pub struct TooManySlots {
    pub media: Vec<PictureCost>,
    pub slots: usize,
}

impl TooManySlots {
    pub fn explain(self, context: usize, remedies: Remedies) -> Error {
        let Self { media, slots } = self;
        let advice = advise(remedies, &media);
        let count = media.len();
        let kinds = kinds(&media, "(s)");
        Error::TooLong(format!(
            "the first {count} {kinds} alone cost more than {slots} tokens, but the context holds \
             {context}. {advice}."
        ))
    }
}

/// Names the kinds of media that there are, such as `pictures or pages`.
fn kinds(media: &[PictureCost], ending: &str) -> String {
    let mut words = Vec::new();
    for cost in media {
        let word = format!("{}{ending}", cost.name.kind());
        if !words.contains(&word) {
            words.push(word);
        }
    }
    words.join(" or ")
}

fn list_costs(prompt: &Prompt) -> String {
    let (listed, rest) = prompt
        .media
        .split_at(prompt.media.len().min(LISTED_PICTURES));
    let mut items = Vec::new();
    for cost in listed {
        let frames = match cost.frames {
            0 => String::new(),
            frames => format!("{frames} frame(s) of "),
        };
        items.push(format!(
            "{} ({frames}{}) costs {}",
            cost.name, cost.size, cost.tokens
        ));
    }
    if !rest.is_empty() {
        let tokens: usize = rest.iter().map(|cost| cost.tokens).sum();
        items.push(format!(
            "{} more {} cost {tokens}",
            rest.len(),
            kinds(rest, "s")
        ));
    }
    items.push(format!("the text costs {}", prompt.text_tokens()));
    items.join(", ")
}

fn advise(remedies: Remedies, media: &[PictureCost]) -> String {
    let mut settings = Vec::new();
    if let Some(budget) = remedies.reduction.budget {
        settings.push(format!("max_image_tokens to {budget}"));
    }
    if let Some(frames) = remedies.reduction.max_frames {
        settings.push(format!("max_frames to {frames} in mm_processor_kwargs,"));
    }
    let reduce = format!("{} or start with --fit-images", settings.join(" and "));
    let choose = |pages| {
        format!("Only {pages} page(s) would fit: choose them with media_io_kwargs.pdf.pages")
    };
    match (remedies.pages, settings.is_empty()) {
        (Some(pages), true) => choose(pages),
        (Some(pages), false) => format!("{}, or set {reduce}", choose(pages)),
        (None, false) => format!("Set {reduce}"),
        (None, true) if media.is_empty() => "Shorten the text".to_owned(),
        (None, true) => format!("Send fewer {} or less text", kinds(media, "s")),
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
