//! Structured output. A grammar sees only each token's bytes, so it works the same with every
//! tokenizer.

mod gbnf;
mod schema;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value;
use tapetum_models::ModelSpec;

use crate::error::Error;

const CACHED_GRAMMARS: usize = 64;
/// This bounds the text of a schema, a pattern or a grammar.
const MAX_SOURCE_BYTES: usize = 1 << 20;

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
            Self::JsonSchema(schema) => TopLevelGrammar::from_json_schema(schema::prepare(schema)?),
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
}

/// Shortens a message of llguidance's, which goes on with the whole grammar and its parser's state.
fn invalid(what: &str, error: impl ToString) -> Error {
    let message = error.to_string();
    let summary: Vec<&str> = message
        .lines()
        .map(str::trim)
        .take_while(|line| !line.starts_with("<state>"))
        .take(4)
        .collect();
    let summary: String = summary.join(" ").chars().take(400).collect();
    Error::Invalid(format!("{what}: {summary}"))
}

fn refused(error: impl ToString) -> Error {
    invalid("the output format cannot be enforced", error)
}

fn too_complex(error: impl ToString) -> Error {
    invalid("the output format is too complex to follow", error)
}

/// Where an answer has got to in its grammar.
#[derive(Clone)]
pub struct Grammar(Matcher);

impl Grammar {
    /// Narrows a mask of allowed tokens, of `words` words, to those that may come next.
    pub(crate) fn restrict(
        &mut self,
        allowed: &mut Option<Vec<u32>>,
        words: usize,
    ) -> Result<(), Error> {
        let mask = self.0.compute_mask_or_eos().map_err(too_complex)?;
        let allowed = allowed.get_or_insert_with(|| vec![u32::MAX; words]);
        for (word, grammar_word) in allowed.iter_mut().zip(mask.as_slice()) {
            *word &= grammar_word;
        }
        Ok(())
    }

    /// Moves past a token. Returns whether nothing more may follow.
    pub(crate) fn accept(&mut self, token: u32) -> Result<bool, Error> {
        if !self.0.is_stopped() {
            self.0.consume_token(token).map_err(too_complex)?;
        }
        Ok(self.0.is_stopped())
    }
}

/// This compiles on the caller's thread, and holds no lock meanwhile.
pub struct GrammarCompiler {
    spec: Arc<ModelSpec>,
    factory: OnceLock<Result<ParserFactory, Error>>,
    /// Compiled grammars are found by their text, in which the order of keys counts. The latest
    /// come last.
    cache: Mutex<VecDeque<(String, Matcher)>>,
}

impl GrammarCompiler {
    pub fn new(spec: Arc<ModelSpec>) -> Self {
        Self {
            spec,
            factory: OnceLock::new(),
            cache: Mutex::default(),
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
        let cache = || self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, matcher)) = cache().iter().find(|(known, _)| *known == key) {
            return Ok(Grammar(matcher.deep_clone()));
        }
        let factory = self.factory.get_or_init(|| self.build_factory());
        let factory = factory.as_ref().map_err(Clone::clone)?;
        let grammar = constraint.grammar().map_err(refused)?;
        let parser = factory.create_parser(grammar).map_err(refused)?;
        let mut matcher = Matcher::new(Ok(parser));
        // The first mask builds most of the lexer, which should not happen on the engine's thread.
        matcher.compute_mask_or_eos().map_err(refused)?;
        let mut cache = cache();
        if cache.len() == CACHED_GRAMMARS {
            cache.pop_front();
        }
        cache.push_back((key, matcher.deep_clone()));
        Ok(Grammar(matcher))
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
        let mut factory = ParserFactory::new_simple(&environment)
            .map_err(|error| Error::Internal(error.to_string()))?;
        factory.quiet();
        Ok(factory)
    }
}
