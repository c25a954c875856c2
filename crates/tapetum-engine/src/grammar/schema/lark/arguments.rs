//! Writes the grammar of a call's arguments, whose outermost object each format spells in its own way.

use serde_json::Value;
use tapetum_models::chat::{ArgumentTypes, Notation, Tags, ValueTypes};

use super::writer::{Entry, Writer};
use crate::grammar::schema::fault::Fault;
use crate::grammar::schema::form::{Form, ObjectForm};
use crate::grammar::schema::language::Language;
use crate::grammar::schema::raw;
use crate::grammar::schema::rules::{Claims, Rules};
use crate::grammar::schema::viable::Values;
use crate::grammar::spelling::{Spelling, literal};

pub struct Arguments {
    pub symbols: String,
    /// The rules and terminals that the symbols need.
    pub definitions: String,
    pub types: ArgumentTypes,
}

/// The names of all definitions have `prefix`, so that a grammar can hold those of several functions.
pub fn write_arguments(
    rules: &Rules,
    values: &Values,
    spelling: &Spelling,
    prefix: &str,
) -> Result<Arguments, Fault> {
    let root = Values::root();
    let objects: Vec<&ObjectForm> = values.viable_forms(&root).filter_map(as_object).collect();
    let types = argument_types(values, &objects);
    let mut writer = Writer::new(rules, values, spelling, prefix);
    let mut alternatives = Vec::new();
    for object in objects {
        alternatives.push(match spelling.notation {
            Notation::Json | Notation::Gemma => writer.object(object)?,
            Notation::Python => python_arguments(&mut writer, object)?,
            Notation::Tagged(tags) => tagged_arguments(&mut writer, object, tags, &types)?,
        });
    }
    Ok(Arguments {
        symbols: writer.rule(&alternatives)?,
        definitions: writer.text,
        types,
    })
}

fn as_object(form: &Form) -> Option<&ObjectForm> {
    match form {
        Form::Object(object) => Some(object),
        _ => None,
    }
}

fn add_types(types: &mut ValueTypes, values: &Values, claims: &Claims) {
    for form in values.viable_forms(claims) {
        match form {
            Form::Constants(constants) => {
                types.null |= constants.iter().any(Value::is_null);
                types.boolean |= constants.iter().any(Value::is_boolean);
                types.number |= constants.iter().any(Value::is_number);
            }
            Form::Text(language) => types.number |= !raw::is_of_strings(language),
            Form::Multiples(_) => types.number = true,
            Form::Array(_) => types.array = true,
            Form::Object(_) => types.object = true,
        }
    }
}

/// A reader does not know which of the objects it has before it, so a key has the types that any of them gives it.
fn argument_types(values: &Values, objects: &[&ObjectForm]) -> ArgumentTypes {
    let mut types = ArgumentTypes::default();
    for (_, claims) in objects.iter().flat_map(|object| &object.others) {
        add_types(&mut types.others, values, claims);
    }
    let unlisted = match objects {
        [_] => ValueTypes::default(),
        _ => types.others,
    };
    for member in objects.iter().flat_map(|object| &object.members) {
        let entry = types.listed.entry(member.key.clone()).or_insert(unlisted);
        add_types(entry, values, &member.value);
    }
    types
}

fn python_arguments(writer: &mut Writer, object: &ObjectForm) -> Result<String, Fault> {
    let values = writer.values;
    let mut entries = Vec::new();
    for member in values.viable_members(object) {
        let key = writer.bare_key(&member.key)?;
        entries.push(Entry {
            symbols: format!("{key} \"=\" {}", writer.value(&member.value)?),
            is_required: member.is_required,
        });
    }
    let mut others = Vec::new();
    for (keys, value) in values.viable_others(object) {
        others.push(format!(
            "{} \"=\" {}",
            writer.bare_keys(keys)?,
            writer.value(value)?
        ));
    }
    let members = writer.members(object, entries, &others, "COMMA")?;
    writer.rule(&[format!("\"(\" {members} \")\"")])
}

fn tagged_arguments(
    writer: &mut Writer,
    object: &ObjectForm,
    tags: &Tags,
    types: &ArgumentTypes,
) -> Result<String, Fault> {
    let values = writer.values;
    let spelling = writer.spelling;
    let tagged = |key: String, value: String| {
        let before_key = spelling.marker(tags.before_key);
        let after_key = spelling.marker(tags.after_key);
        let before_value = spelling.pieces(tags.before_value);
        format!("{before_key} {key} {after_key} {before_value} {value} GAP?")
    };
    let mut entries = Vec::new();
    for member in values.viable_members(object) {
        let value = tagged_value(writer, &member.value, tags, types.of(&member.key))?;
        entries.push(Entry {
            symbols: tagged(literal(&member.key), value),
            is_required: member.is_required,
        });
    }
    let mut others = Vec::new();
    for (keys, value) in values.viable_others(object) {
        let value = tagged_value(writer, value, tags, types.others)?;
        others.push(tagged(writer.bare_keys(keys)?, value));
    }
    // The symbols of an object without members would be empty.
    let members = writer.members(object, entries, &others, "")?;
    Ok(format!("\"\" {members}"))
}

/// A value with the tag that closes it.
fn tagged_value(
    writer: &mut Writer,
    claims: &Claims,
    tags: &Tags,
    types: ValueTypes,
) -> Result<String, Fault> {
    let choices = writer.choices(claims)?;
    let end = writer.spelling.marker(tags.after_value);
    let structures = choices.structures.iter();
    let mut alternatives: Vec<_> = structures.map(|value| format!("{value} {end}")).collect();
    // The lexer is greedy, and would lose a number to a string that began like it, so they are one terminal.
    let mut texts = choices.scalars;
    texts.extend(writer.raw_strings(&choices.strings, tags.after_value, types));
    if !texts.is_empty() {
        alternatives.push(writer.closed(Language::Any(texts), tags.after_value)?);
    }
    writer.viable_rule(&alternatives)
}
