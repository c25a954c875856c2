//! Narrows or refuses the keywords under which llguidance would allow a value that is not valid.

use regex_syntax::ast::{self, Ast, ClassSet, ClassSetItem};
use serde_json::{Value, json};

use super::keywords::{Keywords, all_of, branches, list, members};

/// This matches a day of the Gregorian calendar from the year 1 on. llguidance's pattern has the
/// year 0, and 29 February in every year.
const DATE: &str = concat!(
    "(?:(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])-",
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)",
    // A leap year is a multiple of 4 that does not end in 00, or a multiple of 400.
    "|(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)-02-29)",
);
/// llguidance's pattern for a time has second 60 in every minute, and a lower-case `z` that many
/// parsers refuse.
const TIME: &str = r"(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-](?:[01][0-9]|2[0-3]):[0-5][0-9])";
const MAX_HOSTNAME_LENGTH: usize = 253;
/// llguidance holds numbers as doubles, which skip whole numbers beyond this.
const MAX_EXACT_INTEGER: i64 = (1 << 53) - 1;
/// This stands for the least number above zero, whose own 324 digits would all go into the grammar.
const NEAR_ZERO: f64 = 1e-30;

pub fn narrow(schema: &mut Value) -> Result<(), String> {
    schema.as_object_mut().map_or(Ok(()), narrow_keywords)
}

fn narrow_keywords(schema: &mut Keywords) -> Result<(), String> {
    members(schema).try_for_each(narrow_keywords)?;
    branches(schema).try_for_each(narrow_keywords)?;
    narrow_format(schema);
    narrow_exclusive_bounds(schema);
    narrow_large_bounds(schema)?;
    check_constants(schema)?;
    check_patterns(schema)?;
    check_min_properties(schema)
}

fn check_constants(schema: &Keywords) -> Result<(), String> {
    for keyword in ["const", "enum"] {
        if let Some(fault) = schema.get(keyword).and_then(unwritable) {
            return Err(format!("`{keyword}` holds {fault}"));
        }
    }
    Ok(())
}

fn check_patterns(schema: &Keywords) -> Result<(), String> {
    if let Some(Value::String(pattern)) = schema.get("pattern")
        && spells_control_character(pattern)
    {
        return Err("`pattern` holds a control character".to_owned());
    }
    if let Some(Value::Object(by_pattern)) = schema.get("patternProperties")
        && by_pattern.keys().any(|key| spells_control_character(key))
    {
        return Err("`patternProperties` holds a control character".to_owned());
    }
    Ok(())
}

/// A grammar cannot keep additional keys from repeating, and a repeated key counts once.
fn check_min_properties(schema: &Keywords) -> Result<(), String> {
    let least_keys = schema
        .get("minProperties")
        .and_then(Value::as_u64)
        .unwrap_or(0);
    if least_keys > list(schema, "required").len() as u64 + 1 {
        return Err(
            "`minProperties` may ask for only one key more than `required` lists".to_owned(),
        );
    }
    Ok(())
}

fn narrow_format(schema: &mut Keywords) {
    let stricter = match schema.get("format").and_then(Value::as_str) {
        Some("date") => json!({"pattern": format!("^{DATE}$")}),
        Some("time") => json!({"pattern": format!("^{TIME}$")}),
        Some("date-time") => json!({"pattern": format!("^{DATE}T{TIME}$")}),
        Some("hostname") => json!({"format": "hostname", "maxLength": MAX_HOSTNAME_LENGTH}),
        _ => return,
    };
    schema.shift_remove("format");
    if let Some(parts) = all_of(schema) {
        parts.push(stricter);
    }
}

/// llguidance allows a whole exclusive bound itself if the other bound is less than 1 further from
/// zero, such as 0 in the range (0, 0.5]. The other bound may come from another schema, so every
/// such bound is moved off the whole number.
fn narrow_exclusive_bounds(schema: &mut Keywords) {
    for (keyword, inclusive, sign) in [
        ("exclusiveMinimum", "minimum", 1.0),
        ("exclusiveMaximum", "maximum", -1.0),
    ] {
        // In draft 4, the keyword is a flag on the inclusive bound.
        let source = if schema.get(keyword) == Some(&Value::Bool(true)) {
            inclusive
        } else {
            keyword
        };
        let Some(bound) = schema.get(source) else {
            continue;
        };
        let distance = bound.as_f64().map(|bound| bound * sign);
        schema[keyword] = match distance {
            Some(distance) if distance >= 0.0 && distance.fract() == 0.0 && !is_inexact(bound) => {
                (sign * distance.next_up().max(NEAR_ZERO)).into()
            }
            _ => bound.clone(),
        };
    }
}

/// Whether this is a whole number that a double might round.
fn is_inexact(number: &Value) -> bool {
    !number.is_f64()
        && number
            .as_f64()
            .is_some_and(|number| number.abs() > MAX_EXACT_INTEGER as f64)
}

/// A bound that a double would round is drawn in, such as that of a 64-bit integer.
fn narrow_large_bounds(schema: &mut Keywords) -> Result<(), String> {
    for (keyword, sign) in [
        ("minimum", -1),
        ("exclusiveMinimum", -1),
        ("maximum", 1),
        ("exclusiveMaximum", 1),
    ] {
        let Some(bound) = schema.get_mut(keyword).filter(|bound| is_inexact(bound)) else {
            continue;
        };
        if bound.as_f64().map(f64::signum) != Some(sign as f64) {
            return Err(format!(
                "`{keyword}` allows only numbers beyond ±{MAX_EXACT_INTEGER}"
            ));
        }
        *bound = (sign * MAX_EXACT_INTEGER).into();
    }
    Ok(())
}

/// Says what in a constant could not be written as it is.
fn unwritable(constant: &Value) -> Option<String> {
    match constant {
        Value::Number(_) if is_inexact(constant) => {
            Some(format!("a whole number beyond ±{MAX_EXACT_INTEGER}"))
        }
        Value::String(text) if text.contains(needs_unicode_escape) => {
            Some("a control character".to_owned())
        }
        Value::Array(items) => items.iter().find_map(unwritable),
        Value::Object(properties) => properties.values().find_map(unwritable),
        _ => None,
    }
}

/// Answers have no `\u` escapes. llguidance takes such a character out of a class, but leaves it
/// out of a literal.
fn needs_unicode_escape(letter: char) -> bool {
    letter.is_ascii_control() && !"\n\r\t\x08\x0c".contains(letter)
}

/// A pattern that does not parse is left for llguidance to explain.
fn spells_control_character(pattern: &str) -> bool {
    ast::parse::Parser::new()
        .parse(pattern)
        .is_ok_and(|tree| ast::visit(&tree, ControlFinder).is_err())
}

/// This visitor fails at the first literal that needs a `\u` escape. A class of one character is a
/// literal too.
struct ControlFinder;

impl ast::Visitor for ControlFinder {
    type Output = ();
    type Err = ();

    fn finish(self) -> Result<(), ()> {
        Ok(())
    }

    fn visit_pre(&mut self, node: &Ast) -> Result<(), ()> {
        let letter = match node {
            Ast::Literal(literal) => literal.c,
            Ast::ClassBracketed(class) => match &class.kind {
                ClassSet::Item(ClassSetItem::Literal(literal)) if !class.negated => literal.c,
                _ => return Ok(()),
            },
            _ => return Ok(()),
        };
        if needs_unicode_escape(letter) {
            Err(())
        } else {
            Ok(())
        }
    }
}
