//! Translates GBNF, the notation of llama.cpp that vLLM also takes, into the Lark that `llguidance`
//! reads.

use std::iter::Peekable;
use std::str::Chars;

type Characters<'a> = Peekable<Chars<'a>>;

/// Returns `None` if the text has no `root ::=` rule. Mistakes are passed on, for the Lark parser
/// to report.
pub fn to_lark(text: &str) -> Option<String> {
    if !text.lines().any(is_root_rule) {
        return None;
    }
    let characters = &mut text.chars().peekable();
    let mut words: Vec<String> = Vec::new();
    while let Some(character) = characters.next() {
        let word = match character {
            '#' => {
                skip_comment(characters);
                continue;
            }
            '"' => format!("\"{}\"", read_quoted(characters, '"')),
            '[' => format!("/[{}]/", read_quoted(characters, ']')),
            '{' => {
                let counts: String = characters.take_while(|&next| next != '}').collect();
                format!("{{{counts}}}")
            }
            '.' => "/(?s:.)/".to_owned(),
            // A rule may span lines in GBNF, so only its name starts a new line.
            ':' if skip_rest_of_definition_sign(characters) => format!("\n{}:", words.pop()?),
            _ if is_in_name(character) => lark_name(&read_name(character, characters)),
            _ if character.is_whitespace() => continue,
            _ => character.to_string(),
        };
        words.push(word);
    }
    Some(words.join(" ").replace(" \n", "\n"))
}

fn is_root_rule(line: &str) -> bool {
    line.split_once("::=")
        .is_some_and(|(name, _)| name.trim() == "root")
}

fn skip_comment(characters: &mut Characters<'_>) {
    while characters.next_if(|&next| next != '\n').is_some() {}
}

/// After one colon, this skips the rest of `::=`, and returns whether it was there.
fn skip_rest_of_definition_sign(characters: &mut Characters<'_>) -> bool {
    let has_colon = characters.next_if_eq(&':').is_some();
    let has_equals = characters.next_if_eq(&'=').is_some();
    has_colon && has_equals
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '-' || character == '_'
}

fn read_name(first: char, characters: &mut Characters<'_>) -> String {
    let mut name = String::from(first);
    while let Some(next) = characters.next_if(|&next| is_in_name(next)) {
        name.push(next);
    }
    name
}

/// Lark takes capitals for terminals and reserves `start`, so names get a prefix and lose their
/// capitals.
fn lark_name(name: &str) -> String {
    if name == "root" {
        return "start".to_owned();
    }
    let mut translated = "r_".to_owned();
    for character in name.chars() {
        if character.is_ascii_uppercase() {
            translated.push('_');
        }
        translated.push(character.to_ascii_lowercase());
    }
    translated
}

/// Reads a string or a character class up to `end`, and gives it the escapes of Lark's strings and
/// patterns.
fn read_quoted(characters: &mut Characters<'_>, end: char) -> String {
    let is_class = end == ']';
    let mut inside = String::new();
    while let Some(character) = characters.next()
        && character != end
    {
        match character {
            '\\' => match characters.next() {
                Some('x') => inside += "\\u00",
                Some(literal @ ('[' | ']' | '\'')) if !is_class => inside.push(literal),
                Some(escaped) => inside.extend(['\\', escaped]),
                None => inside.push('\\'),
            },
            '/' | '[' | '&' | '~' if is_class => inside.extend(['\\', character]),
            _ => inside.push(character),
        }
    }
    inside
}
