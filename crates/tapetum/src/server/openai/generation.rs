//! The fields that chat, completions and responses share: sampling, stopping and the number of choices.

use tapetum_engine::{Beams, Choice, End, Grammar, Prompt, Request, Sampling, Scoring, Stopping};

use crate::server::call::Call;
use crate::server::error::ApiResult;
use crate::server::models::Served;
use crate::server::{Field, unsupported};

const MAX_BAD_WORDS: usize = 1024;
const MAX_SALT_BYTES: usize = 1024;
/// Holding back text that may begin a stop text takes time in proportion to this.
const MAX_STOP_BYTES: usize = 4096;

pub struct Generation {
    sampling: Sampling,
    pub stopping: Stopping,
    pub scoring: Scoring,
    pub grammar: Option<Grammar>,
    /// Choices in the reply.
    pub n: usize,
    /// Choices that are generated.
    pub best_of: usize,
    beams: Option<Beams>,
    /// How many of the prompt's tokens are kept, and at which end.
    truncation: Option<(usize, End)>,
    cache_salt: String,
    pub stream: bool,
}

pub fn read_stop_texts(call: &Call, field: &Field<'_>) -> ApiResult<Vec<String>> {
    let texts = field.texts(call.app.settings.limits.stop_texts)?;
    if texts.iter().any(|text| text.len() > MAX_STOP_BYTES) {
        return Err(field.error(format!("has a text of more than {MAX_STOP_BYTES} bytes")));
    }
    Ok(texts)
}

fn read_sampling(call: &Call, model: &Served) -> ApiResult<Sampling> {
    let (body, defaults) = (call.body(), Sampling::new(&model.defaults));
    let biases = body.get("logit_bias");
    let bias = |key: &String| {
        let token = key.parse().map_err(|_| biases.error("has a key that is not a token id"))?;
        Ok((token, biases.get(key).number(-1e9..=1e9)?.unwrap_or(0.0).clamp(-100.0, 100.0)))
    };
    let allowed = body.get("allowed_token_ids");
    // A word is tokenized differently at the start of a text and after a space.
    let words = body.get("bad_words").texts(MAX_BAD_WORDS)?;
    let spellings = words
        .iter()
        .map(|word| word.trim_start())
        .filter(|word| !word.is_empty())
        .flat_map(|word| [word.to_owned(), format!(" {word}")]);
    let encode = |word: String| {
        let tokens = (word.len() <= MAX_STOP_BYTES).then(|| model.spec().tokenizer.encode(&word, None).ok()).flatten();
        tokens.ok_or_else(|| body.get("bad_words").error(format!("has a word of more than {MAX_STOP_BYTES} bytes")))
    };
    Ok(Sampling {
        logit_bias: biases
            .object()?
            .into_iter()
            .flat_map(|biases| biases.keys())
            .map(bias)
            .collect::<ApiResult<_>>()?,
        repetition_penalty: body
            .first(&["repetition_penalty", "repeat_penalty"])
            .positive(1e6)?
            .unwrap_or(defaults.repetition_penalty),
        presence_penalty: body
            .get("presence_penalty")
            .number(-2.0..=2.0)?
            .or(model.config.presence_penalty)
            .unwrap_or(0.0),
        frequency_penalty: body
            .get("frequency_penalty")
            .number(-2.0..=2.0)?
            .or(model.config.frequency_penalty)
            .unwrap_or(0.0),
        allowed_tokens: match allowed.tokens()? {
            Some(tokens) if tokens.is_empty() => return Err(allowed.wrong("a list of at least one token id")),
            tokens => tokens,
        },
        banned_sequences: spellings.map(encode).collect::<ApiResult<_>>()?,
        temperature: body.get("temperature").number(0.0..=2.0)?.unwrap_or(defaults.temperature),
        top_k: body.get("top_k").integer(-1..=i64::MAX)?.map_or(defaults.top_k, |count| count.max(0) as usize),
        top_p: body.get("top_p").positive(1.0)?.unwrap_or(defaults.top_p),
        min_p: body.get("min_p").number(0.0..=1.0)?.unwrap_or(defaults.min_p),
        typical_p: body.get("typical_p").positive(1.0)?.or(model.config.typical_p).unwrap_or(1.0),
        seed: body.get("seed").seed()?.or(model.config.seed).unwrap_or_else(|| call.app.next_seed()),
    })
}

fn read_truncation(body: &Field<'_>, model: &Served) -> ApiResult<Option<(usize, End)>> {
    let longest = model.engine.prompts().longest_prompt();
    let field = body.get("truncate_prompt_tokens");
    let length = if field.value == -1 {
        Some(longest)
    } else {
        field.count(1..=usize::MAX).map_err(|_| field.wrong("-1, or a whole number from 1 up"))?
    };
    // This is how responses ask for it.
    let is_automatic = body.get("truncation").one_of(&["auto", "disabled"])? == Some("auto");
    let cuts_right = body.get("truncation_side").one_of(&["left", "right"])? == Some("right");
    let keep = if cuts_right { End::First } else { End::Last };
    Ok(length.or(is_automatic.then_some(longest)).map(|length| (length.min(longest), keep)))
}

impl Generation {
    /// `max_tokens` applies if the request sets none; it may set no less than `fewest_tokens`.
    pub fn read(call: &Call, model: &Served, max_tokens: Option<usize>, fewest_tokens: usize) -> ApiResult<Self> {
        let (body, limits) = (call.body(), &call.app.settings.limits);
        unsupported::check_generation(&body)?;
        let max_tokens = body
            .first(&["max_completion_tokens", "max_tokens", "max_output_tokens"])
            .count(fewest_tokens..=usize::MAX)?
            .or(max_tokens);
        let stopping = Stopping {
            max_tokens,
            min_tokens: body.get("min_tokens").count(0..=max_tokens.unwrap_or(usize::MAX))?.unwrap_or(0),
            ignore_end_tokens: body.get("ignore_eos").flag()?,
            tokens: body.get("stop_token_ids").tokens()?.unwrap_or_default(),
            texts: read_stop_texts(call, &body.get("stop"))?,
            keep_stop_text: body.get("include_stop_str_in_output").flag()?,
            keep_stop_token: body.get("include_stop_str_in_output").flag()?,
            skip_special_tokens: body.get("skip_special_tokens").boolean()?,
        };
        let (n, stream) = (body.get("n").count(1..=limits.choices)?.unwrap_or(1), body.get("stream").flag()?);
        let best_of = body.get("best_of").count(n..=limits.choices)?.unwrap_or(n);
        let length_penalty = body.get("length_penalty").number(-10.0..=10.0)?.unwrap_or(1.0);
        let beams = body.get("use_beam_search").flag()?.then_some(Beams { width: best_of, length_penalty });
        if stream && best_of > n && beams.is_none() {
            return Err(body.get("best_of").error("is above `n`, so the answers cannot be streamed"));
        }
        let scoring =
            Scoring { prompt: body.get("prompt_logprobs").count(0..=limits.top_logprobs)?, ..Scoring::default() };
        if stream && scoring.prompt.is_some() {
            return Err(body.get("prompt_logprobs").error("cannot be streamed; leave out one of the two"));
        }
        Ok(Self {
            sampling: read_sampling(call, model)?,
            best_of: if beams.is_some() { n } else { best_of },
            truncation: read_truncation(&body, model)?,
            cache_salt: match body.get("cache_salt").text()?.unwrap_or_default() {
                salt if salt.len() > MAX_SALT_BYTES => {
                    return Err(body.get("cache_salt").wrong(format!("at most {MAX_SALT_BYTES} bytes")));
                }
                salt => salt.to_owned(),
            },
            grammar: None,
            stopping,
            scoring,
            n,
            beams,
            stream,
        })
    }

    pub fn request(&self, mut prompt: Prompt) -> ApiResult<Request> {
        if let Some((length, keep)) = self.truncation {
            prompt.truncate(length, keep)?;
        }
        let answer = self.scoring.answer.or((self.best_of > self.n).then_some(0));
        Ok(Request {
            stopping: self.stopping.clone(),
            scoring: Scoring { answer, ..self.scoring },
            choices: self.best_of,
            cache_salt: self.cache_salt.clone(),
            grammar: self.grammar.clone(),
            beams: self.beams,
            ..Request::new(prompt, self.sampling.clone())
        })
    }
}

/// The `n` likeliest, if more were generated.
pub fn best(mut choices: Vec<Choice>, n: usize) -> Vec<Choice> {
    if choices.len() > n {
        choices.sort_by(|a, b| b.logprob().total_cmp(&a.logprob()));
        choices.truncate(n);
    }
    choices
}
