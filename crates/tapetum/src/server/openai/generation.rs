//! The fields that chat, completions and responses share: sampling, stopping and the number of choices.

use tapetum_engine::{End, Scoring, Stopping};

use super::format;
use crate::field::Field;
use crate::server::call::Call;
use crate::server::unsupported;
use crate::service::{GenerationOptions, Result, SamplingOptions, Truncation};

const MAX_BAD_WORDS: usize = 1024;
const MAX_SALT_BYTES: usize = 1024;
/// Holding back text that may begin a stop text takes time in proportion to this.
const MAX_STOP_BYTES: usize = 4096;

pub fn read_stop_texts(call: &Call, field: &Field<'_>) -> Result<Vec<String>> {
    let texts = field.texts(call.app.settings.limits.stop_texts)?;
    if texts.iter().any(|text| text.len() > MAX_STOP_BYTES) {
        return Err(field.error(format!("has a text of more than {MAX_STOP_BYTES} bytes")));
    }
    Ok(texts)
}

fn read_logit_bias(field: &Field<'_>) -> Result<Vec<(u32, f32)>> {
    let read_entry = |key: &String| {
        let token = key
            .parse()
            .map_err(|_| field.error("has a key that is not a token id"))?;
        let bias = field.get(key).number(-1e9..=1e9)?.unwrap_or(0.0);
        Ok((token, bias.clamp(-100.0, 100.0)))
    };
    field
        .object()?
        .into_iter()
        .flat_map(|biases| biases.keys())
        .map(read_entry)
        .collect()
}

fn read_allowed_tokens(field: &Field<'_>) -> Result<Option<Vec<u32>>> {
    match field.tokens()? {
        Some(tokens) if tokens.is_empty() => Err(field.wrong("a list of at least one token id")),
        tokens => Ok(tokens),
    }
}

fn read_bad_words(field: &Field<'_>) -> Result<Vec<String>> {
    let words = field.texts(MAX_BAD_WORDS)?;
    if words.iter().any(|word| word.len() > MAX_STOP_BYTES) {
        return Err(field.error(format!("has a word of more than {MAX_STOP_BYTES} bytes")));
    }
    Ok(words)
}

fn read_sampling(body: &Field<'_>) -> Result<SamplingOptions> {
    Ok(SamplingOptions {
        logit_bias: read_logit_bias(&body.get("logit_bias"))?,
        repetition_penalty: body
            .first(&["repetition_penalty", "repeat_penalty"])
            .positive(1e6)?,
        presence_penalty: body.get("presence_penalty").number(-2.0..=2.0)?,
        frequency_penalty: body.get("frequency_penalty").number(-2.0..=2.0)?,
        allowed_tokens: read_allowed_tokens(&body.get("allowed_token_ids"))?,
        bad_words: read_bad_words(&body.get("bad_words"))?,
        temperature: body.get("temperature").number(0.0..=2.0)?,
        top_k: body
            .get("top_k")
            .integer(-1..=i64::MAX)?
            .map(|count| count.max(0) as usize),
        top_p: body.get("top_p").positive(1.0)?,
        min_p: body.get("min_p").number(0.0..=1.0)?,
        typical_p: body.get("typical_p").positive(1.0)?,
        seed: body.get("seed").seed()?,
    })
}

fn read_truncation(body: &Field<'_>) -> Result<Option<Truncation>> {
    let field = body.get("truncate_prompt_tokens");
    let mut tokens = if field.value == -1 {
        Some(usize::MAX)
    } else {
        field
            .count(1..=usize::MAX)
            .map_err(|_| field.wrong("-1, or a whole number from 1 up"))?
    };
    // This is how responses ask for it.
    if body.get("truncation").one_of(&["auto", "disabled"])? == Some("auto") {
        tokens.get_or_insert(usize::MAX);
    }
    let cuts_right = body.get("truncation_side").one_of(&["left", "right"])? == Some("right");
    let keep = if cuts_right { End::First } else { End::Last };
    Ok(tokens.map(|tokens| Truncation { tokens, keep }))
}

fn read_stopping(
    call: &Call,
    default_tokens: Option<usize>,
    fewest_tokens: usize,
) -> Result<Stopping> {
    let body = call.body();
    let length = body.first(&["max_completion_tokens", "max_tokens", "max_output_tokens"]);
    let max_tokens = length.count(fewest_tokens..=usize::MAX)?.or(default_tokens);
    let keeps_stop = body.get("include_stop_str_in_output").flag()?;
    Ok(Stopping {
        max_tokens,
        min_tokens: body
            .get("min_tokens")
            .count(0..=max_tokens.unwrap_or(usize::MAX))?
            .unwrap_or(0),
        ignore_end_tokens: body.get("ignore_eos").flag()?,
        tokens: body.get("stop_token_ids").tokens()?.unwrap_or_default(),
        texts: read_stop_texts(call, &body.get("stop"))?,
        keep_stop_text: keeps_stop,
        keep_stop_token: keeps_stop,
        skip_special_tokens: body.get("skip_special_tokens").boolean()?,
    })
}

fn read_cache_salt(field: &Field<'_>) -> Result<String> {
    let salt = field.text()?.unwrap_or_default();
    if salt.len() > MAX_SALT_BYTES {
        return Err(field.wrong(format!("at most {MAX_SALT_BYTES} bytes")));
    }
    Ok(salt.to_owned())
}

/// An answer may have `default_tokens` if the request sets no limit, and the request may set none below `fewest_tokens`.
pub fn read(
    call: &Call,
    default_tokens: Option<usize>,
    fewest_tokens: usize,
) -> Result<GenerationOptions> {
    let body = call.body();
    let limits = &call.app.settings.limits;
    unsupported::check_generation(&body)?;
    let stopping = read_stopping(call, default_tokens, fewest_tokens)?;
    let is_streamed = body.get("stream").flag()?;

    let choices = body.get("n").count(1..=limits.choices)?.unwrap_or(1);
    let best_of = body
        .get("best_of")
        .count(choices..=limits.choices)?
        .unwrap_or(choices);
    let length_penalty = body
        .get("length_penalty")
        .number(-10.0..=10.0)?
        .unwrap_or(1.0);
    let uses_beams = body.get("use_beam_search").flag()?;
    if is_streamed && best_of > choices && !uses_beams {
        return Err(body
            .get("best_of")
            .error("is above `n`, so the answers cannot be streamed"));
    }
    let prompt_logprobs = body.get("prompt_logprobs").count(0..=limits.top_logprobs)?;
    if is_streamed && prompt_logprobs.is_some() {
        return Err(body
            .get("prompt_logprobs")
            .error("cannot be streamed; leave out one of the two"));
    }
    Ok(GenerationOptions {
        sampling: read_sampling(&body)?,
        stopping,
        scoring: Scoring {
            prompt: prompt_logprobs,
            ..Scoring::default()
        },
        choices,
        best_of,
        length_penalty: uses_beams.then_some(length_penalty),
        truncation: read_truncation(&body)?,
        cache_salt: read_cache_salt(&body.get("cache_salt"))?,
        format: format::read_constraint(call)?,
    })
}
