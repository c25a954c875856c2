//! Writes the grammar of an answer in llguidance's dialect of Lark.

use std::collections::HashMap;
use std::ops::{Range, RangeInclusive};

use indexmap::IndexSet;
use serde_json::Value;

use super::constants::spell;
use super::fault::{Cause, Fault};
use super::form::{ArrayForm, Form, ObjectForm, repetition};
use super::language::Language;
use super::rules::{Claims, ROOT, Rules};
use super::viable::Values;

/// The only whitespace is an optional space after a comma or a colon.
const PREAMBLE: &str = "COMMA: /, ?/\nCOLON: /: ?/\n";
/// This and llguidance both follow values into one another by recursion.
const MAX_DEPTH: usize = 1000;
/// A rule's parameter remembers the items so far, with a bit for each. It can count this many bits.
const PARAMETER_BITS: usize = 63;

pub fn write(rules: &Rules, values: &Values) -> Result<String, Fault> {
    let mut writer = Writer {
        rules,
        values,
        text: PREAMBLE.to_owned(),
        value_names: HashMap::new(),
        names: HashMap::new(),
        depth: 0,
    };
    let root = writer.value(&Values::root())?;
    Ok(format!("start: {root}\n{}", writer.text))
}

/// An element of a list in a fixed order, as symbols of the grammar.
struct Entry {
    symbols: String,
    is_required: bool,
}

/// A list of entries, with the rules that have been made for its parts.
struct Selection {
    entries: Vec<Entry>,
    /// These are by the entries to select from, and how many to select.
    names: HashMap<(Range<usize>, RangeInclusive<usize>), String>,
}

impl Selection {
    fn required(&self, range: Range<usize>) -> usize {
        self.entries[range]
            .iter()
            .filter(|entry| entry.is_required)
            .count()
    }
}

struct Writer<'a> {
    rules: &'a Rules,
    values: &'a Values<'a>,
    text: String,
    value_names: HashMap<Claims, String>,
    /// Each definition is written once. They are found by their kind and their body.
    names: HashMap<(char, String), String>,
    depth: usize,
}

impl Writer<'_> {
    /// In Lark, a name in upper case is a terminal, and one in lower case is a rule.
    fn define(&mut self, initial: char, body: String) -> Result<String, Fault> {
        self.rules.spend(20 + body.len())?;
        let name = format!("{initial}{}", self.names.len());
        let entry = self.names.entry((initial, body));
        let name = entry.or_insert_with_key(|(_, body)| {
            self.text += &format!("{name}: {body}\n");
            name
        });
        Ok(name.clone())
    }

    fn rule(&mut self, alternatives: &[String]) -> Result<String, Fault> {
        self.define('r', alternatives.join(" | "))
    }

    fn terminal(&mut self, language: &Language) -> Result<String, Fault> {
        let (parts, separator) = match language {
            Language::Regex(regex) => return self.define('T', format!("/{regex}/")),
            Language::Literal(text) => return Ok(literal(text)),
            Language::Not(inner) => {
                let inner = self.terminal(inner)?;
                return self.define('T', format!("~{inner}"));
            }
            Language::Any(parts) if parts.is_empty() => return self.define('T', "/[a&&b]/".into()),
            Language::Sequence(parts) => (parts, " "),
            Language::All(parts) => (parts, " & "),
            Language::Any(parts) => (parts, " | "),
        };
        let names: Result<Vec<_>, _> = parts.iter().map(|part| self.terminal(part)).collect();
        self.define('T', names?.join(separator))
    }

    fn value(&mut self, claims: &Claims) -> Result<String, Fault> {
        if let Some(name) = self.value_names.get(claims) {
            return Ok(name.clone());
        }
        if self.depth == MAX_DEPTH {
            let problem = format!("references lead through more than {MAX_DEPTH} definitions");
            return Err(self.rules.fault(Cause::Unenforceable, ROOT, problem));
        }
        let name = format!("v{}", self.value_names.len());
        self.value_names.insert(claims.clone(), name.clone());
        self.depth += 1;
        let mut texts = Vec::new();
        let mut alternatives = IndexSet::new();
        let mut has_parts = false;
        let values = self.values;
        for form in values.viable_forms(claims) {
            has_parts |= matches!(form, Form::Array(_) | Form::Object(_));
            match form {
                Form::Constants(values) => {
                    texts.extend(values.iter().map(|value| Language::Literal(spell(value))));
                }
                Form::Text(language) => texts.push(language.clone()),
                Form::Multiples(schema) => alternatives.extend([format!("%json {schema}")]),
                Form::Array(array) => alternatives.extend([self.array(array)?]),
                Form::Object(object) => alternatives.extend([self.object(object)?]),
            }
        }
        self.depth -= 1;
        if !texts.is_empty() {
            alternatives.insert(self.terminal(&Language::Any(texts))?);
        }
        let body = self.rule(&Vec::from_iter(alternatives))?;
        if has_parts {
            self.text += &format!("{name}: {body}\n");
            return Ok(name);
        }
        // Nothing has used the name yet. Without it, the branches of a choice share equal members.
        self.value_names.insert(claims.clone(), body.clone());
        Ok(body)
    }

    fn array(&mut self, array: &ArrayForm) -> Result<String, Fault> {
        let (least, mut most) = array.size.clone().into_inner();
        if let Some(unique) = array.unique
            && most > 1
        {
            if let Some(choices) = self.values.item_choices(array) {
                let items = self.unique_items(&choices, least, most)?;
                return self.enclose('[', items, ']', least == 0);
            }
            self.rules.omit(
                unique,
                "these are no list of choices, so there is at most one item",
            );
            most = 1;
        }
        let claims = array.prefix.iter().chain([&array.rest]).take(most);
        let values = self.values;
        let mut items = Vec::new();
        for item in claims.take_while(|item| values.is_viable(item)) {
            items.push(self.value(item)?);
        }
        let length = array.prefix.len();
        if items.len() > length {
            items[length] = self.repeated(
                &items[length],
                least.saturating_sub(length),
                most_after(most, length),
            )?;
        }
        // Each optional item needs the one before it.
        if items.len().saturating_sub(least) > MAX_DEPTH - self.depth {
            items.truncate(least + MAX_DEPTH - self.depth);
        }
        let mut tail = String::new();
        while items.len() > least.max(1)
            && let Some(item) = items.pop()
        {
            tail = self.rule(&[format!("[COMMA {item} {tail}]")])?;
        }
        let items = (!items.is_empty()).then(|| format!("{} {tail}", items.join(" COMMA ")));
        self.enclose('[', items, ']', least == 0)
    }

    /// One or more of an item, between commas.
    fn repeated(&mut self, item: &str, least: usize, most: usize) -> Result<String, Fault> {
        if most == 1 {
            return Ok(item.to_owned());
        }
        let counts = repetition(&(least.saturating_sub(1)..=most_after(most, 1)));
        self.rule(&[format!("({item} COMMA){counts} {item}")])
    }

    fn unique_items(
        &mut self,
        choices: &IndexSet<String>,
        least: usize,
        most: usize,
    ) -> Result<Option<String>, Fault> {
        if choices.len() > PARAMETER_BITS || choices.len() < 2 {
            let entry = |choice: &String| Entry {
                symbols: literal(choice),
                is_required: false,
            };
            return self.select(choices.iter().map(entry).collect(), least..=most);
        }
        self.rules
            .spend(choices.iter().map(|choice| 50 + choice.len()).sum())?;
        let name = format!("u{}", self.text.len());
        let unused = choices.iter().enumerate().map(|(bit, choice)| {
            format!(
                "{} {name}_more::set_bit({bit}) %if bit_clear({bit})",
                literal(choice)
            )
        });
        let unused: Vec<_> = unused.collect();
        let most = most.min(choices.len());
        self.text += &format!("{name}::_ : {}\n", unused.join(" | "));
        self.text += &format!(
            "{name}_more::_ : \"\" %if bit_count_ge(_, {least}) | COMMA {name}::_ %if bit_count_le(_, {})\n",
            most - 1
        );
        Ok(Some(format!("{name}::0x0")))
    }

    fn object(&mut self, object: &ObjectForm) -> Result<String, Fault> {
        let values = self.values;
        let mut entries = Vec::new();
        for member in object
            .members
            .iter()
            .filter(|member| values.is_viable(&member.value))
        {
            let key = literal(&Value::from(member.key.as_str()).to_string());
            entries.push(Entry {
                symbols: format!("{key} COLON {}", self.value(&member.value)?),
                is_required: member.is_required,
            });
        }
        let (least, mut most) = object.size.clone().into_inner();
        let mut others = Vec::new();
        for (keys, value) in object
            .others
            .iter()
            .filter(|(_, value)| values.is_viable(value))
        {
            others.push(format!(
                "{} COLON {}",
                self.terminal(keys)?,
                self.value(value)?
            ));
        }
        // The keys that are not listed are one last entry, with the room that the listed ones leave.
        if !others.is_empty() {
            let room = most_after(most, entries.len()).max(1);
            if room > 1 {
                most = usize::MAX;
            }
            let other = self.rule(&others)?;
            entries.push(Entry {
                symbols: self.repeated(&other, 1, room)?,
                is_required: false,
            });
        }
        let may_be_empty = least == 0 && !entries.iter().any(|entry| entry.is_required);
        let members = self.select(entries, least..=most)?;
        self.enclose('{', members, '}', may_be_empty)
    }

    fn enclose(
        &mut self,
        open: char,
        inside: Option<String>,
        close: char,
        may_be_empty: bool,
    ) -> Result<String, Fault> {
        let inside = match inside {
            None => String::new(),
            Some(inside) if may_be_empty => format!("[{inside}]"),
            Some(inside) => inside,
        };
        self.rule(&[format!("\"{open}\" {inside} \"{close}\"")])
    }

    /// One or more of the entries, in their order and with all the required ones. Returns `None` if
    /// no such number is among `counts`.
    fn select(
        &mut self,
        entries: Vec<Entry>,
        counts: RangeInclusive<usize>,
    ) -> Result<Option<String>, Fault> {
        let range = 0..entries.len();
        let mut selection = Selection {
            entries,
            names: HashMap::new(),
        };
        self.select_from(&mut selection, range, counts)
    }

    /// This halves the range, since a chain of rules would be as deep as the list is long.
    fn select_from(
        &mut self,
        selection: &mut Selection,
        range: Range<usize>,
        counts: RangeInclusive<usize>,
    ) -> Result<Option<String>, Fault> {
        self.rules.spend(5 + range.len() / 8)?;
        let fewest = selection.required(range.clone()).max(1);
        let least = fewest.max(*counts.start());
        let most = range.len().min(*counts.end());
        if least > most {
            return Ok(None);
        }
        if fewest == range.len() {
            let entries = selection.entries[range]
                .iter()
                .map(|entry| entry.symbols.as_str());
            return Ok(Some(entries.collect::<Vec<_>>().join(" COMMA ")));
        }
        let key = (range.clone(), least..=most);
        if let Some(name) = selection.names.get(&key) {
            return Ok(Some(name.clone()));
        }
        let middle = range.start.midpoint(range.end);
        let left = range.start..middle;
        let right = middle..range.end;
        let mut alternatives = Vec::new();
        for (alone, absent) in [(&left, &right), (&right, &left)] {
            if selection.required(absent.clone()) == 0 {
                alternatives.extend(self.select_from(selection, alone.clone(), least..=most)?);
            }
        }
        // With entries from both halves, the numbers matter only if `counts` rules some out.
        let splits = if least <= fewest.max(2) && most == range.len() {
            vec![(1..=most, 1..=most)]
        } else {
            let split = |count| (count..=count, least.saturating_sub(count)..=most - count);
            (1..=left.len().min(most - 1)).map(split).collect()
        };
        for (left_counts, right_counts) in splits {
            let first = self.select_from(selection, left.clone(), left_counts)?;
            let second = self.select_from(selection, right.clone(), right_counts)?;
            alternatives.extend(
                first
                    .zip(second)
                    .map(|(first, second)| format!("{first} COMMA {second}")),
            );
        }
        let name = self.rule(&alternatives)?;
        selection.names.insert(key, name.clone());
        Ok(Some(name))
    }
}

/// How many more there may be after `count`. `usize::MAX` stands for no limit.
fn most_after(most: usize, count: usize) -> usize {
    if most == usize::MAX {
        most
    } else {
        most.saturating_sub(count)
    }
}

/// Lark's strings are JSON's, but cannot hold the character DEL as it is.
fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}
