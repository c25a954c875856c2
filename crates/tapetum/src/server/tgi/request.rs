//! The body of TGI's generate routes: `{inputs, parameters}`.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use tapetum_engine::{End, Scoring, Stopping};

use crate::fields::{PictureFields, TgiGrammar, check_stop_texts, unsupported};
use crate::json::{
    self, Count, FieldError, FieldResult, Number, Positive, Seed, Texts, Whole, Within,
};
use crate::server::call::{Call, ModelField};
use crate::service::{GenerationOptions, SamplingOptions, Served, Truncation};

#[derive(JsonSchema)]
pub struct GenerateRequest {
    #[schemars(flatten)]
    pub model: ModelField,
    /// A picture in it is `![](URL)`.
    pub inputs: String,
    pub parameters: Option<Parameters>,
}

#[derive(Deserialize, JsonSchema)]
pub struct StreamField {
    /// The reply comes as server-sent events.
    pub stream: Option<bool>,
}

/// The body of `/`. Its two parts are read one after the other, since the second decides the form of the first's
/// errors.
#[derive(JsonSchema)]
#[expect(dead_code)]
pub struct RootRequest {
    #[schemars(flatten)]
    generate: GenerateRequest,
    #[schemars(flatten)]
    stream: StreamField,
}

#[derive(Default, JsonSchema)]
pub struct Parameters {
    #[schemars(flatten)]
    pub generation: GenerationParameters,
    #[schemars(flatten)]
    pub pictures: PictureFields,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct GenerationParameters {
    /// Without it, decoding is greedy unless the temperature or a filter is set.
    do_sample: Option<bool>,
    temperature: Option<Number<0, 1_000_000>>,
    top_k: Option<Whole<1>>,
    top_p: Option<Positive<1>>,
    typical_p: Option<Positive<1>>,
    repetition_penalty: Option<Positive<1_000_000>>,
    frequency_penalty: Option<Number<-2, 2>>,
    seed: Option<Seed>,
    max_new_tokens: Option<Whole<1>>,
    /// The text that ends an answer stays in it.
    stop: Texts,
    /// Another name for `stop`.
    stop_sequences: Texts,
    /// How many answers are drawn. The likeliest is returned, and `details` has the others.
    best_of: Count,
    /// How many of the prompt's last tokens are kept.
    truncate: Count,
    grammar: Option<TgiGrammar>,
    details: Option<bool>,
    /// `details` has the prompt's tokens too.
    decoder_input_details: Option<bool>,
    /// How many of the likeliest tokens to report at each position.
    top_n_tokens: Count,
    /// The inputs are repeated before the answer.
    pub return_full_text: Option<bool>,
    /// Inputs that have a picture and no turn markers run as written, and do not become a user's turn.
    pub raw: Option<bool>,
    /// The name of one of the adapters that the server was started with.
    pub adapter_id: Option<String>,
}

impl GenerateRequest {
    /// It takes the body, so that a picture in it is not kept twice.
    pub fn read(body: Value) -> FieldResult<Self> {
        let inputs: String = json::read(&body["inputs"]).within("inputs")?;
        let parameters = match &body["parameters"] {
            Value::Null => None,
            parameters => Some(Parameters::read(parameters).within("parameters")?),
        };
        if inputs.is_empty() {
            return Err(FieldError::new("inputs", "cannot be empty"));
        }
        unsupported::check_unread_input(json::object(&body)?, &["inputs", "parameters"])?;
        Ok(Self {
            model: json::read(&body)?,
            inputs,
            parameters,
        })
    }
}

impl Parameters {
    fn read(sent: &Value) -> FieldResult<Self> {
        let fields = json::object(sent)?;
        unsupported::check_tgi_parameters(fields)?;
        unsupported::check_media(fields, &[])?;
        Ok(Self {
            generation: json::read(sent)?,
            pictures: json::read(sent)?,
        })
    }

    /// TGI samples for a request that has no parameters at all.
    pub fn when_absent() -> Self {
        let mut parameters = Self::default();
        parameters.generation.do_sample = Some(true);
        parameters
    }
}

impl GenerationParameters {
    pub fn wants_details(&self) -> bool {
        self.details == Some(true) || self.decoder_input_details == Some(true)
    }

    /// Every option is set, so that none of a model's defaults applies.
    fn sampling(&self, call: &Call) -> SamplingOptions {
        let temperature = self.temperature.map_or(1.0, Number::get);
        let top_k = self.top_k.map_or(0, Whole::count);
        let top_p = self.top_p.map_or(1.0, Positive::get);
        let typical_p = self.typical_p.map_or(1.0, Positive::get);
        let is_neutral = temperature == 1.0 && top_k == 0 && top_p == 1.0 && typical_p == 1.0;
        let is_greedy = is_neutral && self.do_sample != Some(true);
        let seed = self.seed.map(Seed::get);
        SamplingOptions {
            repetition_penalty: Some(self.repetition_penalty.map_or(1.0, Positive::get)),
            presence_penalty: Some(0.0),
            frequency_penalty: Some(self.frequency_penalty.map_or(0.0, Number::get)),
            temperature: Some(if is_greedy { 0.0 } else { temperature }),
            top_k: Some(top_k),
            top_p: Some(top_p),
            min_p: Some(0.0),
            typical_p: Some(typical_p),
            seed: Some(seed.unwrap_or_else(|| call.app.service.next_seed())),
            ..SamplingOptions::default()
        }
    }

    /// An error's path starts inside `parameters`.
    pub fn options(
        &self,
        call: &Call,
        model: &Served,
        is_streamed: bool,
    ) -> FieldResult<GenerationOptions> {
        let limits = call.limits();
        let sampling = self.sampling(call);
        let stopping = Stopping {
            max_tokens: self.max_new_tokens.map(Whole::count),
            texts: check_stop_texts(&self.stop, &self.stop_sequences, limits)?.into(),
            keep_stop_text: true,
            ..Stopping::default()
        };

        let choices = self.best_of.check("best_of", 1..=limits.choices)?;
        let choices = choices.unwrap_or(1);
        let is_greedy = sampling.temperature == Some(0.0);
        if choices > 1 && (is_greedy || is_streamed || self.seed.is_some()) {
            let problem = "is above 1, which needs sampling, no `seed` and no streaming";
            return Err(FieldError::new("best_of", problem));
        }

        let scores_prompt = self.decoder_input_details == Some(true);
        if is_streamed && scores_prompt {
            return Err(FieldError::new(
                "decoder_input_details",
                "cannot be streamed",
            ));
        }
        let top = self
            .top_n_tokens
            .check("top_n_tokens", 0..=limits.top_logprobs)?;
        let scores_answer = self.wants_details() || is_streamed || choices > 1;

        let longest_prompt = model.engine.prompts().longest_prompt();
        let kept_tokens = self.truncate.check("truncate", 1..=longest_prompt)?;
        Ok(GenerationOptions {
            sampling,
            stopping,
            scoring: Scoring {
                answer: scores_answer.then_some(top.unwrap_or(0)),
                prompt: scores_prompt.then_some(0),
                processed: true,
            },
            // TGI's replies have all of them, and rank them in their own way.
            choices,
            best_of: choices,
            truncation: kept_tokens.map(|tokens| Truncation {
                tokens,
                keep: End::Last,
            }),
            ..GenerationOptions::default()
        })
    }

    pub fn take_grammar(&mut self) -> Option<TgiGrammar> {
        self.grammar.take()
    }
}
