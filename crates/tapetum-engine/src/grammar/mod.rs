//! Structured output. A grammar sees only each token's bytes, so it works the same with every
//! tokenizer.

mod budget;
mod gbnf;
mod progress;
mod schema;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Logger, Matcher, ParserFactory};
use serde_json::Value;
use tapetum_models::ModelSpec;

use self::budget::{Budget, Wake};
pub use self::progress::Grammar;
use crate::error::Error;

const CACHED_GRAMMARS: usize = 64;
/// This bounds the text of a schema, a pattern or a grammar.
const MAX_SOURCE_BYTES: usize = 1 << 20;
/// A reason may quote the request.
const MAX_REASON_CHARACTERS: usize = 1000;

#[derive(Clone, Debug, PartialEq)]
pub enum Constraint {
    JsonSchema(Value),
    Regex(String),
    Choice(Vec<String>),
    /// A grammar in Lark's or GBNF's notation.
    Grammar(String),
}

impl Constraint {
    fn source_bytes(&self) -> usize {
        match self {
            Self::JsonSchema(schema) => schema.to_string().len(),
            Self::Regex(text) | Self::Grammar(text) => text.len(),
            Self::Choice(choices) => choices.iter().map(|choice| choice.len() + 1).sum(),
        }
    }

    fn grammar(&self) -> Result<TopLevelGrammar, String> {
        Ok(match self {
            Self::JsonSchema(schema) => TopLevelGrammar::from_lark(schema::to_lark(schema)?),
            Self::Regex(pattern) => TopLevelGrammar::from_regex(pattern),
            Self::Choice(choices) => {
                let literals: Vec<String> = choices
                    .iter()
                    .map(|choice| Value::from(choice.as_str()).to_string())
                    .collect();
                TopLevelGrammar::from_lark(format!(
                    "start: CHOICE\nCHOICE: {}",
                    literals.join(" | ")
                ))
            }
            Self::Grammar(text) => {
                TopLevelGrammar::from_lark(gbnf::to_lark(text).unwrap_or_else(|| text.clone()))
            }
        })
    }

    /// llguidance's limits bound the work of each mask, and fail a request that goes past them.
    fn limits(&self) -> ParserLimits {
        let limits = ParserLimits {
            verbose_errors: false,
            ..ParserLimits::default()
        };
        match self {
            // A schema's long rows come from its many optional keys, and do not grow with the answer.
            Self::JsonSchema(_) => ParserLimits {
                max_items_in_row: 10 * limits.max_items_in_row,
                step_max_items: 10 * limits.step_max_items,
                ..limits
            },
            _ => limits,
        }
    }

    /// llguidance's message is of use only if it is about text that the caller wrote.
    fn explain(&self, error: impl ToString) -> Error {
        let message = error.to_string();
        tracing::debug!(reason = ?message, "a grammar does not compile");
        let is_limit = [
            "(limit ",
            "limits.",
            "fuel exhausted",
            "check fuel",
            "too many ",
        ]
        .iter()
        .any(|word| {
            message
                .lines()
                .next()
                .is_some_and(|line| line.contains(word))
        });
        match self {
            Self::JsonSchema(_) => refused("at #, the schema is too large or too complex"),
            _ if is_limit => refused("it is too large or too complex"),
            _ => {
                let lines: Vec<&str> = message.lines().map(str::trim).take(4).collect();
                refused(&lines.join(" "))
            }
        }
    }
}

fn refused(reason: &str) -> Error {
    let reason: String = reason.chars().take(MAX_REASON_CHARACTERS).collect();
    Error::Invalid(format!("the output format cannot be enforced: {reason}"))
}

/// This compiles on the caller's thread, and holds no lock meanwhile.
pub struct GrammarCompiler {
    spec: Arc<ModelSpec>,
    factory: OnceLock<Result<ParserFactory, Error>>,
    /// Compiled grammars are found by their text, in which the order of keys counts. The latest
    /// come last.
    cache: Mutex<VecDeque<(String, Matcher)>>,
    wake: Option<Wake>,
}

impl GrammarCompiler {
    pub fn new(spec: Arc<ModelSpec>) -> Self {
        Self {
            spec,
            factory: OnceLock::new(),
            cache: Mutex::default(),
            wake: None,
        }
    }

    /// Gives each request a budget of work. Past it, masks are made on another thread, which calls
    /// `wake` when one is ready.
    pub fn with_budgets(self, wake: Wake) -> Self {
        Self {
            wake: Some(wake),
            ..self
        }
    }

    /// Callers share compiled grammars only if `owner` is equal, since a quick reply would show
    /// what another has sent.
    pub fn compile(&self, constraint: &Constraint, owner: usize) -> Result<Grammar, Error> {
        if constraint.source_bytes() > MAX_SOURCE_BYTES {
            return Err(Error::Invalid(format!(
                "the output format is over the limit of {MAX_SOURCE_BYTES} bytes"
            )));
        }
        let key = format!("{owner} {constraint:?}");
        let budget = self.wake.clone().map(Budget::new);
        let cache = || self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, matcher)) = cache().iter().find(|(known, _)| *known == key) {
            return Ok(Grammar::new(matcher.deep_clone(), budget));
        }
        let factory = self.factory.get_or_init(|| self.build_factory());
        let factory = factory.as_ref().map_err(Clone::clone)?;
        let grammar = constraint.grammar().map_err(|reason| refused(&reason))?;
        let parser = factory.create_parser_from_init_ext(
            GrammarInit::Serialized(grammar),
            Logger::new(0, 0),
            InferenceCapabilities::default(),
            constraint.limits(),
        );
        let parser = parser.map_err(|error| constraint.explain(error))?;
        let mut matcher = Matcher::new(Ok(parser));
        // The first mask builds most of the lexer, which should not happen on the engine's thread.
        matcher
            .compute_mask_or_eos()
            .map_err(|error| constraint.explain(error))?;
        let mut cache = cache();
        if cache.len() == CACHED_GRAMMARS {
            cache.pop_front();
        }
        cache.push_back((key, matcher.deep_clone()));
        Ok(Grammar::new(matcher, budget))
    }

    fn build_factory(&self) -> Result<ParserFactory, Error> {
        let tokenizer = &self.spec.tokenizer;
        let end_tokens = &self.spec.end_tokens;
        let Some(&first_end_token) = end_tokens.first() else {
            return Err(Error::invalid(
                "structured output needs a model with an end token",
            ));
        };
        // llguidance knows a special token by a marker in front of its bytes.
        let marked_bytes = |token: u32| {
            let mut bytes = tokenizer.bytes(token).to_vec();
            if tokenizer.is_special(token) || end_tokens.contains(&token) {
                bytes.insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
            }
            bytes
        };
        let vocabulary = self.spec.decoder().vocabulary as u32;
        let words: Vec<Vec<u8>> = (0..vocabulary).map(marked_bytes).collect();
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary, first_end_token), &words);
        let environment: TokEnv =
            Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(end_tokens)));
        ParserFactory::new_simple(&environment).map_err(|error| Error::Internal(error.to_string()))
    }
}
