//! Structured output. A grammar sees only each token's bytes, so it works the same with every
//! tokenizer.

mod budget;
mod calls;
mod gbnf;
mod guide;
mod progress;
mod schema;
mod spelling;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Logger, Matcher, ParserFactory};
use serde_json::Value;
use tapetum_models::ModelSpec;
use tapetum_models::chat::ArgumentTypes;

use self::budget::{Budget, Wake};
pub use self::calls::{Callable, Calls};
pub use self::guide::{Guidance, Guide};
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

    fn is_schema(&self) -> bool {
        matches!(self, Self::JsonSchema(_))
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

/// llguidance's limits bound the work of each mask, and fail a request that goes past them.
fn limits(is_from_schemas: bool) -> ParserLimits {
    let limits = ParserLimits {
        verbose_errors: false,
        ..ParserLimits::default()
    };
    if !is_from_schemas {
        return limits;
    }
    // A schema's long rows come from its many optional keys, and do not grow with the answer.
    ParserLimits {
        max_items_in_row: 10 * limits.max_items_in_row,
        step_max_items: 10 * limits.step_max_items,
        ..limits
    }
}

fn check_size(bytes: usize) -> Result<(), Error> {
    if bytes > MAX_SOURCE_BYTES {
        return Err(Error::Invalid(format!(
            "the output format is over the limit of {MAX_SOURCE_BYTES} bytes"
        )));
    }
    Ok(())
}

struct Compiled {
    key: String,
    matcher: Matcher,
    /// A grammar of calls has these for each function.
    types: Vec<ArgumentTypes>,
}

/// This compiles on the caller's thread, and holds no lock meanwhile.
pub struct GrammarCompiler {
    spec: Arc<ModelSpec>,
    factory: OnceLock<Result<ParserFactory, Error>>,
    /// Compiled grammars are found by their text, in which the order of keys counts. The latest
    /// come last.
    cache: Mutex<VecDeque<Compiled>>,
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
        check_size(constraint.source_bytes())?;
        let (grammar, _) = self.cached(format!("{owner} {constraint:?}"), || {
            let grammar = constraint.grammar().map_err(|reason| refused(&reason))?;
            let matcher = self.matcher(grammar, limits(constraint.is_schema()))?;
            Ok((
                matcher.map_err(|error| constraint.explain(error))?,
                Vec::new(),
            ))
        })?;
        Ok(grammar)
    }

    /// Like [`Self::compile`], for calls, or else an `answer` that compiles by itself. Also returns the
    /// types of each function's arguments.
    pub fn compile_calls(
        &self,
        calls: &Calls,
        answer: Option<&Constraint>,
        owner: usize,
    ) -> Result<(Grammar, Vec<ArgumentTypes>), Error> {
        check_size(calls.source_bytes())?;
        self.cached(format!("{owner} {calls:?} {answer:?}"), || {
            let spelling = calls.spelling(&self.spec.tokenizer);
            let written = calls.to_lark(&spelling, answer.is_some());
            let (lark, types) = written.map_err(|reason| refused(&reason))?;
            let mut grammar = TopLevelGrammar::from_lark(lark);
            if let Some(answer) = answer {
                let mut answer = answer.grammar().map_err(|reason| refused(&reason))?;
                answer.grammars[0].name = Some(calls::ANSWER.to_owned());
                grammar.grammars.append(&mut answer.grammars);
            }
            let matcher =
                self.matcher(grammar, limits(answer.is_none_or(Constraint::is_schema)))?;
            let matcher = matcher.map_err(|reason| {
                tracing::debug!(?reason, "a grammar of calls does not compile");
                refused("the functions' schemas are too large or too complex")
            })?;
            Ok((matcher, types))
        })
    }

    /// The types that [`Self::compile_calls`] gives, without a grammar.
    pub fn argument_types(&self, calls: &Calls) -> Result<Vec<ArgumentTypes>, Error> {
        check_size(calls.source_bytes())?;
        let written = calls.to_lark(&calls.spelling(&self.spec.tokenizer), false);
        let (_, types) = written.map_err(|reason| refused(&reason))?;
        Ok(types)
    }

    fn cached(
        &self,
        key: String,
        compile: impl FnOnce() -> Result<(Matcher, Vec<ArgumentTypes>), Error>,
    ) -> Result<(Grammar, Vec<ArgumentTypes>), Error> {
        let budget = self.wake.clone().map(Budget::new);
        let cache = || self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = cache().iter().find(|known| known.key == key) {
            let grammar = Grammar::new(known.matcher.deep_clone(), budget);
            return Ok((grammar, known.types.clone()));
        }
        let (matcher, types) = compile()?;
        let mut cache = cache();
        if cache.len() == CACHED_GRAMMARS {
            cache.pop_front();
        }
        cache.push_back(Compiled {
            key,
            matcher: matcher.deep_clone(),
            types: types.clone(),
        });
        Ok((Grammar::new(matcher, budget), types))
    }

    /// The outer error is the model's fault, and the inner one is llguidance's message about the grammar.
    fn matcher(
        &self,
        grammar: TopLevelGrammar,
        limits: ParserLimits,
    ) -> Result<Result<Matcher, String>, Error> {
        let factory = self.factory.get_or_init(|| self.build_factory());
        let parser = factory
            .as_ref()
            .map_err(Clone::clone)?
            .create_parser_from_init_ext(
                GrammarInit::Serialized(grammar),
                Logger::new(0, 0),
                InferenceCapabilities::default(),
                limits,
            );
        let matcher = parser.and_then(|parser| {
            let mut matcher = Matcher::new(Ok(parser));
            // The first mask builds most of the lexer, which should not happen on the engine's thread.
            matcher.compute_mask_or_eos()?;
            Ok(matcher)
        });
        Ok(matcher.map_err(|error| error.to_string()))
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
