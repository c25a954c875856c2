//! Languages of strings as they stand between markers, with no quotes and nothing escaped.

use tapetum_models::chat::ValueTypes;

use super::language::Language;

/// How a regular expression of JSON begins a class of escapes, as in `\\[nt]`.
const ESCAPES: &str = r"\\[";
const ANYTHING: &str = "(?s:.*)";
const NUMBER: &str = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?";

/// The strings of a language of JSON values. Its other values are left out.
pub fn strings(language: &Language) -> Language {
    match language {
        Language::Sequence(parts) => match parts.as_slice() {
            [Language::Literal(quote), inside, _] if quote == "\"" => unescaped(inside),
            _ => Language::NOTHING,
        },
        Language::Literal(json) => {
            serde_json::from_str(json).map_or(Language::NOTHING, Language::Literal)
        }
        Language::Regex(_) => Language::NOTHING,
        Language::All(parts) => Language::All(parts.iter().map(strings).collect()),
        Language::Any(parts) => Language::Any(parts.iter().map(strings).collect()),
        Language::Not(inner) => strings(inner).complement(),
    }
}

/// Takes a language whose values all have one type.
pub fn is_of_strings(language: &Language) -> bool {
    match language {
        Language::Literal(json) => json.starts_with('"'),
        Language::Sequence(parts) | Language::All(parts) | Language::Any(parts) => {
            parts.first().is_some_and(is_of_strings)
        }
        Language::Regex(_) | Language::Not(_) => false,
    }
}

/// Takes a language of the insides of JSON strings, whose only literal is the empty one.
fn unescaped(language: &Language) -> Language {
    let each = |parts: &[Language]| parts.iter().map(unescaped).collect();
    match language {
        Language::Regex(regex) => Language::Regex(unescaped_regex(regex)),
        Language::Literal(_) => language.clone(),
        Language::Sequence(parts) => Language::Sequence(each(parts)),
        Language::All(parts) => Language::All(each(parts)),
        Language::Any(parts) => Language::Any(each(parts)),
        Language::Not(inner) => unescaped(inner).complement(),
    }
}

/// Makes each class of escapes a class of the characters that they stand for.
fn unescaped_regex(mut regex: &str) -> String {
    let mut written = String::new();
    while let Some((before, rest)) = regex.split_once(ESCAPES)
        && let Some((letters, after)) = rest.split_once(']')
    {
        written += before;
        written.push('[');
        for letter in letters.chars() {
            match letter {
                'b' => written += r"\x08",
                'f' | 'n' | 'r' | 't' => written.extend(['\\', letter]),
                _ => written.push(letter),
            }
        }
        written.push(']');
        regex = after;
    }
    written + regex
}

/// The texts that would be read as something else than a string which `end` closes.
pub fn misread(end: &str, types: ValueTypes) -> Language {
    let regex = |regex: &str| Language::Regex(regex.to_owned());
    let closed_early = vec![
        regex(ANYTHING),
        Language::Literal(end.to_owned()),
        regex(ANYTHING),
    ];
    let mut texts = vec![Language::Sequence(closed_early)];
    for (is_allowed, spelling) in [
        (types.null, "null|None"),
        (types.boolean, "[tT]rue|[fF]alse"),
        (types.number, NUMBER),
        (types.array, r"\[(?s:.*)"),
        (types.object, r"\{(?s:.*)"),
    ] {
        if is_allowed {
            texts.push(regex(spelling));
        }
    }
    Language::Any(texts)
}
