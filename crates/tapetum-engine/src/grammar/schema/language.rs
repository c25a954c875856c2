//! Regular languages of JSON text, with the intersections and complements that llguidance's lexer
//! has.

use llguidance::derivre::{RegexAst, RegexBuilder};

/// This bounds the search for a text in a language, in derivre's units of work.
const MAX_SEARCH_FUEL: u64 = 100_000;

/// One character of a JSON string. It has one spelling, so that an additional key cannot spell a
/// listed one with `\u`. That leaves out most control characters.
pub const CHARACTER: &str = r#"(?:[^"\\\x00-\x1F\x7F]|\\["\\bfnrt])"#;

#[derive(Clone, PartialEq)]
pub enum Language {
    /// A regular expression that matches the whole text. It has no slash and no line break.
    Regex(String),
    Literal(String),
    Sequence(Vec<Self>),
    All(Vec<Self>),
    Any(Vec<Self>),
    /// This includes bytes that are not JSON, so it belongs inside `All`.
    Not(Box<Self>),
}

impl Language {
    pub const NOTHING: Self = Self::Any(Vec::new());

    /// The insides of all strings.
    pub fn characters() -> Self {
        Self::Regex(format!("{CHARACTER}*"))
    }

    /// Puts the inside of a string between quotes.
    pub fn quoted(self) -> Self {
        let quote = Self::Literal('"'.into());
        Self::Sequence(vec![quote.clone(), self, quote])
    }

    pub fn complement(self) -> Self {
        Self::Not(Box::new(self))
    }

    /// The bytes that it takes to write down.
    pub fn size(&self) -> usize {
        match self {
            Self::Regex(text) | Self::Literal(text) => 1 + text.len(),
            Self::Sequence(parts) | Self::All(parts) | Self::Any(parts) => {
                1 + parts.iter().map(Self::size).sum::<usize>()
            }
            Self::Not(inner) => 1 + inner.size(),
        }
    }

    /// Says whether the language has any text, or `None` if that is too hard to tell. Also returns
    /// the work that it took.
    pub fn search(&self) -> (Option<bool>, usize) {
        let mut builder = RegexBuilder::new();
        let automaton = builder
            .mk(&self.tree())
            .and_then(|expression| builder.into_regex_limited(expression, MAX_SEARCH_FUEL));
        match automaton {
            Ok(mut automaton) => (Some(!automaton.always_empty()), automaton.cost() as usize),
            Err(_) => (None, MAX_SEARCH_FUEL as usize),
        }
    }

    fn tree(&self) -> RegexAst {
        let trees = |parts: &[Self]| parts.iter().map(Self::tree).collect();
        match self {
            Self::Regex(regex) => RegexAst::Regex(regex.clone()),
            Self::Literal(text) => RegexAst::Literal(text.clone()),
            Self::Sequence(parts) => RegexAst::Concat(trees(parts)),
            Self::All(parts) => RegexAst::And(trees(parts)),
            Self::Any(parts) => RegexAst::Or(trees(parts)),
            Self::Not(inner) => RegexAst::Not(Box::new(inner.tree())),
        }
    }
}

/// Whether [`CHARACTER`] cannot spell this.
pub fn is_unspellable(character: char) -> bool {
    character.is_ascii_control() && !"\n\r\t\x08\x0c".contains(character)
}
