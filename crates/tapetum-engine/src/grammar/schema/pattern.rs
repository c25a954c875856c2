//! Translates a schema's regular expression into languages of JSON strings.
//!
//! Validators differ: `\d`, `\w`, `\s`, `.` and `$` mean more in Python than in JavaScript. So a
//! pattern has two languages, of the strings that match in both, and of those that may match.

use fancy_regex::{Assertion, Expr, LookAround};
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, HirKind};

use super::language::{CHARACTER, Language, is_unspellable};

/// A class such as `\p{L}` is written out, and what follows a choice is copied into each branch.
const MAX_TRANSLATED_BYTES: usize = 1 << 20;
/// Each assertion makes a language one level deeper.
const MAX_ASSERTIONS: usize = 256;
const TOO_COMPLEX: &str = "is too complex";

type Translated<T> = Result<T, &'static str>;

pub struct Pattern {
    pub sure: Language,
    pub possible: Language,
    /// Why the pattern has no translation. No string is then sure to match, and every one may.
    pub problem: Option<&'static str>,
    /// The bytes that were written to translate it.
    pub work: usize,
}

impl Pattern {
    pub fn new(source: &str) -> Self {
        let mut translator = Translator::default();
        let translated = translator.translate(source);
        let problem = translated.as_ref().err().copied();
        let [sure, possible] = translated.unwrap_or([Language::NOTHING, Language::characters()]);
        Self {
            sure: sure.quoted(),
            possible: possible.quoted(),
            problem,
            work: translator.bytes,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Reading {
    Sure,
    Possible,
}

impl Reading {
    /// A text is sure not to match only if it cannot possibly match.
    fn negated(self) -> Self {
        match self {
            Self::Sure => Self::Possible,
            Self::Possible => Self::Sure,
        }
    }
}

/// Where in a string a part of the pattern begins to match.
#[derive(Clone, Copy, PartialEq)]
enum Position {
    Start,
    Later,
    Either,
}

#[derive(Default)]
struct Translator {
    bytes: usize,
    assertions: usize,
}

impl Translator {
    fn spend(&mut self, bytes: usize) -> Translated<()> {
        self.bytes += bytes;
        if self.bytes > MAX_TRANSLATED_BYTES {
            return Err(TOO_COMPLEX);
        }
        Ok(())
    }

    /// Returns the insides of the strings that are sure to match, and of those that may.
    fn translate(&mut self, source: &str) -> Translated<[Language; 2]> {
        let tree = Expr::parse_tree(source).map_err(|_| "is not a regular expression")?;
        let sure = self.search(&tree.expr, Reading::Sure)?;
        Ok([sure, self.search(&tree.expr, Reading::Possible)?])
    }

    /// The strings in which `expr` matches anywhere.
    fn search(&mut self, expr: &Expr, reading: Reading) -> Translated<Language> {
        let anything = Language::characters;
        if !has_assertion(expr) {
            let regex = Language::Regex(self.regex(expr, reading)?);
            return Ok(Language::Sequence(vec![anything(), regex, anything()]));
        }
        let at_start = self.then(expr, anything(), Position::Start, reading)?;
        let later = self.then(expr, anything(), Position::Later, reading)?;
        if later == Language::NOTHING {
            return Ok(at_start);
        }
        let skipped = Language::Regex(format!("{CHARACTER}+"));
        let later = Language::Sequence(vec![skipped, later]);
        Ok(Language::Any(vec![at_start, later]))
    }

    /// The texts that are a match of `expr` and then a text of `rest`. An assertion takes no text,
    /// and only narrows `rest`.
    fn then(
        &mut self,
        expr: &Expr,
        rest: Language,
        position: Position,
        reading: Reading,
    ) -> Translated<Language> {
        if !has_assertion(expr) {
            return self.plain_then(std::slice::from_ref(expr), rest, reading);
        }
        self.assertions += 1;
        if self.assertions > MAX_ASSERTIONS {
            return Err(TOO_COMPLEX);
        }
        match expr {
            Expr::Assertion(Assertion::StartText) => Ok(match (position, reading) {
                (Position::Start, _) | (Position::Either, Reading::Possible) => rest,
                _ => Language::NOTHING,
            }),
            Expr::Assertion(Assertion::EndText) => {
                let end = match reading {
                    Reading::Sure => Language::Literal(String::new()),
                    Reading::Possible => Language::Regex(r"(?:\\[n])?".to_owned()),
                };
                Ok(both(rest, end))
            }
            Expr::LookAround(ahead, LookAround::LookAhead) => {
                let wanted = self.then(ahead, Language::characters(), position, reading)?;
                Ok(both(rest, wanted))
            }
            Expr::LookAround(ahead, LookAround::LookAheadNeg) => {
                let anything = Language::characters();
                let unwanted = self.then(ahead, anything, position, reading.negated())?;
                Ok(Language::All(vec![rest, unwanted.complement()]))
            }
            Expr::Group(inner) => self.then(inner, rest, position, reading),
            Expr::Concat(parts) => self.parts_then(parts, rest, position, reading),
            Expr::Alt(branches) => {
                let mut languages = Vec::new();
                for branch in branches {
                    self.spend(rest.size())?;
                    languages.push(self.then(branch, rest.clone(), position, reading)?);
                }
                languages.retain(|language| *language != Language::NOTHING);
                Ok(Language::Any(languages))
            }
            Expr::Repeat {
                child,
                lo: 0,
                hi: 1,
                ..
            } => {
                self.spend(rest.size())?;
                let present = self.then(child, rest.clone(), position, reading)?;
                Ok(Language::Any(vec![rest, present]))
            }
            Expr::Repeat { .. } => {
                Err("repeats a lookaround or an anchor, which cannot be enforced")
            }
            _ => {
                Err("has a lookbehind, or a boundary of a word or a line, which cannot be enforced")
            }
        }
    }

    fn parts_then(
        &mut self,
        parts: &[Expr],
        mut rest: Language,
        position: Position,
        reading: Reading,
    ) -> Translated<Language> {
        let takes_text = |part: &Expr| !matches!(part, Expr::Assertion(_) | Expr::LookAround(..));
        let first_text = parts.iter().position(takes_text).unwrap_or(parts.len());
        let mut end = parts.len();
        while let Some(index) = parts[..end].iter().rposition(has_assertion) {
            rest = self.plain_then(&parts[index + 1..end], rest, reading)?;
            let position = match position {
                Position::Start if index > first_text => Position::Either,
                position => position,
            };
            rest = self.then(&parts[index], rest, position, reading)?;
            end = index;
        }
        self.plain_then(&parts[..end], rest, reading)
    }

    /// This is `then` for parts without assertions.
    fn plain_then(
        &mut self,
        parts: &[Expr],
        rest: Language,
        reading: Reading,
    ) -> Translated<Language> {
        let regex = self.regexes(parts, reading)?.concat();
        if regex.is_empty() || rest == Language::NOTHING {
            return Ok(rest);
        }
        Ok(Language::Sequence(vec![Language::Regex(regex), rest]))
    }

    fn regexes(&mut self, parts: &[Expr], reading: Reading) -> Translated<Vec<String>> {
        parts.iter().map(|part| self.regex(part, reading)).collect()
    }

    /// Rewrites an expression without assertions, so that it matches the JSON of its texts.
    fn regex(&mut self, expr: &Expr, reading: Reading) -> Translated<String> {
        Ok(match expr {
            Expr::Empty => "(?:)".to_owned(),
            Expr::Any { newline: true } => CHARACTER.to_owned(),
            Expr::Any { newline: false } => match reading {
                Reading::Sure => self.class(r"[^\n\r\u2028\u2029]", false)?,
                Reading::Possible => self.class(r"[^\n]", false)?,
            },
            Expr::Literal { val, .. } if val.contains(is_unspellable) => {
                return Err("holds a control character, which cannot be enforced");
            }
            Expr::Literal { val, casei } => {
                let mut regex = String::new();
                for character in val.chars() {
                    regex += &self.spell(single(character), *casei)?;
                }
                regex
            }
            Expr::Delegate { inner, casei, .. } => {
                self.class(&with_portable_classes(inner, reading), *casei)?
            }
            Expr::Group(inner) => self.regex(inner, reading)?,
            Expr::Concat(parts) => self.regexes(parts, reading)?.concat(),
            Expr::Alt(branches) => format!("(?:{})", self.regexes(branches, reading)?.join("|")),
            Expr::Repeat { child, lo, hi, .. } => {
                let child = self.regex(child, reading)?;
                match *hi {
                    usize::MAX => format!("(?:{child}){{{lo},}}"),
                    hi => format!("(?:{child}){{{lo},{hi}}}"),
                }
            }
            _ => return Err("has a backreference or the like, which cannot be enforced"),
        })
    }

    fn class(&mut self, source: &str, ignores_case: bool) -> Translated<String> {
        let problem = "has a class of characters that is not known";
        let class = match regex_syntax::parse(source)
            .map_err(|_| problem)?
            .into_kind()
        {
            HirKind::Class(Class::Unicode(class)) => class,
            // A class of nothing is taken for one of bytes, and a class of one for a literal.
            HirKind::Class(Class::Bytes(class)) => class.to_unicode_class().ok_or(problem)?,
            HirKind::Literal(literal) => {
                let text = String::from_utf8_lossy(&literal.0);
                single(text.parse().map_err(|_| problem)?)
            }
            _ => return Err(problem),
        };
        // Folding comes before the negation.
        if ignores_case && source.starts_with("[^") {
            let mut excluded = class;
            excluded.negate();
            excluded.case_fold_simple();
            excluded.negate();
            return self.spell(excluded, false);
        }
        self.spell(class, ignores_case)
    }

    /// Writes a regular expression for the JSON of one character of a class.
    fn spell(&mut self, mut class: ClassUnicode, ignores_case: bool) -> Translated<String> {
        if ignores_case {
            class.case_fold_simple();
        }
        let escapes = [
            ('"', "\""),
            ('\\', r"\\"),
            ('\x08', "b"),
            ('\x0c', "f"),
            ('\n', "n"),
            ('\r', "r"),
            ('\t', "t"),
        ];
        let mut escaped = String::new();
        for (character, letter) in escapes {
            let has =
                |range: &ClassUnicodeRange| (range.start()..=range.end()).contains(&character);
            if class.iter().any(has) {
                escaped += letter;
            }
        }
        let not_plain = [('\0', '\x1f'), ('"', '"'), ('\\', '\\'), ('\x7f', '\x7f')];
        let not_plain = not_plain.map(|(first, last)| ClassUnicodeRange::new(first, last));
        class.difference(&ClassUnicode::new(not_plain));
        let mut plain = String::new();
        for range in class.iter() {
            plain += &hexadecimal(range.start());
            if range.end() != range.start() {
                plain += "-";
                plain += &hexadecimal(range.end());
            }
        }
        let regex = match (plain.is_empty(), escaped.is_empty()) {
            (true, true) => "[a&&b]".to_owned(),
            (false, true) => format!("[{plain}]"),
            (true, false) => format!(r"\\[{escaped}]"),
            (false, false) => format!(r"(?:[{plain}]|\\[{escaped}])"),
        };
        self.spend(regex.len())?;
        Ok(regex)
    }
}

fn hexadecimal(character: char) -> String {
    if character.is_ascii_alphanumeric() {
        return character.into();
    }
    format!(r"\x{{{:X}}}", u32::from(character))
}

fn single(character: char) -> ClassUnicode {
    ClassUnicode::new([ClassUnicodeRange::new(character, character)])
}

fn both(rest: Language, other: Language) -> Language {
    if rest == Language::characters() {
        other
    } else {
        Language::All(vec![rest, other])
    }
}

fn has_assertion(expr: &Expr) -> bool {
    match expr {
        Expr::Assertion(_) | Expr::LookAround(..) => true,
        Expr::Concat(parts) | Expr::Alt(parts) => parts.iter().any(has_assertion),
        Expr::Group(child) | Expr::Repeat { child, .. } => has_assertion(child),
        _ => false,
    }
}

/// Replaces `\d`, `\w`, `\s` and their negations by what they mean to every validator, or to any.
fn with_portable_classes(source: &str, reading: Reading) -> String {
    let reading = if source.starts_with("[^") {
        reading.negated()
    } else {
        reading
    };
    let mut replaced = String::new();
    let mut characters = source.chars();
    while let Some(character) = characters.next() {
        let escaped = match character {
            '\\' => characters.next().unwrap_or('\\'),
            _ => {
                replaced.push(character);
                continue;
            }
        };
        let (negation, reading) = if escaped.is_ascii_uppercase() {
            ("^", reading.negated())
        } else {
            ("", reading)
        };
        let members = match (escaped.to_ascii_lowercase(), reading) {
            ('d', Reading::Sure) => "0-9",
            ('d', Reading::Possible) => r"\d",
            ('w', Reading::Sure) => "0-9A-Za-z_",
            ('w', Reading::Possible) => r"0-9A-Za-z_\x80-\x{10FFFF}",
            ('s', Reading::Sure) => r"\s--\x85",
            ('s', Reading::Possible) => r"\s\uFEFF",
            _ => {
                replaced.extend(['\\', escaped]);
                continue;
            }
        };
        replaced += &format!("[{negation}{members}]");
    }
    replaced
}
