//! GBNF, the notation of llama.cpp that vLLM also takes, rewritten as the Lark that `llguidance` reads.

use std::iter::Peekable;
use std::str::Chars;

fn is_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '-' || character == '_'
}

/// `None` if the text has no `root ::=` rule. Mistakes are passed on, for the Lark parser to report.
pub fn to_lark(text: &str) -> Option<String> {
    text.lines().find(|line| {
        line.split_once("::=")
            .is_some_and(|(name, _)| name.trim() == "root")
    })?;
    let (mut characters, mut words) = (text.chars().peekable(), Vec::<String>::new());
    while let Some(character) = characters.next() {
        match character {
            '#' => while characters.next_if(|&next| next != '\n').is_some() {},
            '"' => words.push(format!("\"{}\"", quoted(&mut characters, '"'))),
            '[' => words.push(format!("/[{}]/", quoted(&mut characters, ']'))),
            '{' => words.push(format!(
                "{{{}}}",
                characters
                    .by_ref()
                    .take_while(|&next| next != '}')
                    .collect::<String>()
            )),
            '.' => words.push("/(?s:.)/".to_owned()),
            // A rule may span lines in GBNF, so only its name starts a new one.
            ':' if characters
                .next_if_eq(&':')
                .and(characters.next_if_eq(&'='))
                .is_some() =>
            {
                let name = words.pop()?;
                words.push(format!("\n{name}:"));
            }
            _ if is_name(character) => {
                let name: String = std::iter::successors(Some(character), |_| {
                    characters.next_if(|&next| is_name(next))
                })
                .collect();
                // Lark takes capitals for terminals, and reserves `start`.
                let spell = |c: char| {
                    if c.is_ascii_uppercase() {
                        format!("_{}", c.to_ascii_lowercase())
                    } else {
                        c.to_string()
                    }
                };
                words.push(if name == "root" {
                    "start".to_owned()
                } else {
                    format!("r_{}", name.chars().map(spell).collect::<String>())
                });
            }
            _ if character.is_whitespace() => {}
            _ => words.push(character.to_string()),
        }
    }
    Some(words.join(" ").replace(" \n", "\n"))
}

/// The inside of a string or a character class, up to `end`, with escapes that Lark's strings and patterns read.
fn quoted(characters: &mut Peekable<Chars<'_>>, end: char) -> String {
    let mut inside = String::new();
    while let Some(character) = characters.next().filter(|&character| character != end) {
        match (character, end) {
            ('\\', _) => match characters.next() {
                Some('x') => inside += "\\u00",
                Some(literal @ ('[' | ']' | '\'')) if end == '"' => inside.push(literal),
                escaped => inside.extend(['\\'].into_iter().chain(escaped)),
            },
            ('/' | '[' | '&' | '~', ']') => inside.extend(['\\', character]),
            _ => inside.push(character),
        }
    }
    inside
}
