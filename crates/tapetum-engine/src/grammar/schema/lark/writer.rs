//! Writes the rules and terminals of a schema's values.

use std::collections::HashMap;
use std::ops::{Range, RangeInclusive};

use indexmap::IndexSet;
use serde_json::Value;
use tapetum_models::chat::{GEMMA_QUOTE, Notation, ValueTypes, is_bare_key};

use crate::grammar::schema::constants::spell;
use crate::grammar::schema::fault::{Cause, Fault};
use crate::grammar::schema::form::{ArrayForm, Form, ObjectForm, repetition};
use crate::grammar::schema::language::Language;
use crate::grammar::schema::raw;
use crate::grammar::schema::rules::{Claims, ROOT, Rules};
use crate::grammar::schema::viable::Values;
use crate::grammar::spelling::{Spelling, literal};

/// The only whitespace is an optional space after a comma or a colon.
pub const PREAMBLE: &str = "COMMA: /, ?/\nCOLON: /: ?/\n";
/// The keys that a schema does not list, in a notation whose keys have no quotes.
const BARE_KEY: &str = r"[a-zA-Z0-9_$@.\-\x{C0}-\x{167F}\x{3040}-\x{D7FF}]+";
/// This and llguidance both follow values into one another by recursion.
const MAX_DEPTH: usize = 1000;
/// A rule's parameter remembers the items so far, with a bit for each. It can count this many bits.
const PARAMETER_BITS: usize = 63;

pub fn write(rules: &Rules, values: &Values) -> Result<String, Fault> {
    let spelling = Spelling::json();
    let mut writer = Writer::new(rules, values, &spelling, "");
    let root = writer.value(&Values::root())?;
    Ok(format!("start: {root}\n{PREAMBLE}{}", writer.text))
}

/// An element of a list, as symbols of the grammar.
pub struct Entry {
    pub symbols: String,
    pub is_required: bool,
}

/// All that a value may be.
#[derive(Default)]
pub struct Choices {
    /// They are spelled as JSON.
    pub strings: Vec<Language>,
    /// Numbers, booleans and null.
    pub scalars: Vec<Language>,
    /// The symbols of what no terminal can be.
    pub structures: IndexSet<String>,
    has_parts: bool,
}

impl Choices {
    fn add_constant(&mut self, value: &Value, notation: Notation) {
        let json = Language::Literal(spell(value));
        if value.is_string() {
            self.strings.push(json);
            return;
        }
        self.scalars.push(json);
        let in_python = match value {
            Value::Null => "None",
            Value::Bool(true) => "True",
            Value::Bool(false) => "False",
            _ => return,
        };
        // The templates of these notations print them as Python does.
        if notation != Notation::Json {
            self.scalars.push(Language::Literal(in_python.to_owned()));
        }
    }
}

/// A list of entries, with the rules that have been made for its parts.
struct Selection {
    entries: Vec<Entry>,
    separator: &'static str,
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

pub struct Writer<'a> {
    rules: &'a Rules,
    pub values: &'a Values<'a>,
    pub spelling: &'a Spelling,
    /// It begins each name.
    prefix: &'a str,
    pub text: String,
    value_names: HashMap<Claims, String>,
    /// Each definition is written once. They are found by their kind and their body.
    names: HashMap<(char, String), String>,
    depth: usize,
}

impl<'a> Writer<'a> {
    pub fn new(
        rules: &'a Rules,
        values: &'a Values,
        spelling: &'a Spelling,
        prefix: &'a str,
    ) -> Self {
        Self {
            rules,
            values,
            spelling,
            prefix,
            text: String::new(),
            value_names: HashMap::new(),
            names: HashMap::new(),
            depth: 0,
        }
    }

    /// In Lark, a name in upper case is a terminal, and one in lower case is a rule.
    fn define(&mut self, initial: char, body: String) -> Result<String, Fault> {
        self.rules.spend(20 + body.len())?;
        let mut name = format!("{}{initial}{}", self.prefix, self.names.len());
        if initial.is_ascii_uppercase() {
            name.make_ascii_uppercase();
        }
        let entry = self.names.entry((initial, body));
        let name = entry.or_insert_with_key(|(_, body)| {
            self.text += &format!("{name}: {body}\n");
            name
        });
        Ok(name.clone())
    }

    pub fn rule(&mut self, alternatives: &[String]) -> Result<String, Fault> {
        self.define('r', alternatives.join(" | "))
    }

    /// The rule of a value, which may have lost all its alternatives to the notation.
    pub fn viable_rule(&mut self, alternatives: &[String]) -> Result<String, Fault> {
        if alternatives.is_empty() {
            return Err(self.unspellable());
        }
        self.rule(alternatives)
    }

    fn unspellable(&self) -> Fault {
        let problem = "a key or a string cannot be written in the model's format of calls";
        self.rules.fault(Cause::Unenforceable, ROOT, problem)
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

    pub fn choices(&mut self, claims: &Claims) -> Result<Choices, Fault> {
        let mut choices = Choices::default();
        let values = self.values;
        for form in values.viable_forms(claims) {
            choices.has_parts |= matches!(form, Form::Array(_) | Form::Object(_));
            match form {
                Form::Constants(constants) => {
                    for constant in constants {
                        choices.add_constant(constant, self.spelling.notation);
                    }
                }
                Form::Text(language) if raw::is_of_strings(language) => {
                    choices.strings.push(language.clone());
                }
                Form::Text(language) => choices.scalars.push(language.clone()),
                Form::Multiples(schema) => choices.structures.extend([format!("%json {schema}")]),
                Form::Array(array) => choices.structures.extend([self.array(array)?]),
                Form::Object(object) => choices.structures.extend([self.object(object)?]),
            }
        }
        Ok(choices)
    }

    /// Those of the strings that can stand without quotes before `end`, and are not taken for one of `types`.
    pub fn raw_strings(
        &self,
        strings: &[Language],
        end: &str,
        types: ValueTypes,
    ) -> Option<Language> {
        if strings.is_empty() {
            return None;
        }
        let strings = Language::Any(strings.iter().map(raw::strings).collect());
        let language = Language::All(vec![strings, raw::misread(end, types).complement()]);
        (self.rules.has_text(&language) != Some(false)).then_some(language)
    }

    /// The symbols of a text and then a marker. The lexer does not go back, so a marker that is text joins the terminal.
    pub fn closed(&mut self, text: Language, end: &str) -> Result<String, Fault> {
        if self.spelling.special_tokens.contains_key(end) {
            return Ok(format!(
                "{} {}",
                self.terminal(&text)?,
                self.spelling.marker(end)
            ));
        }
        let end = Language::Literal(end.to_owned());
        self.terminal(&Language::Sequence(vec![text, end]))
    }

    fn spell_choices(&mut self, choices: Choices) -> Result<String, Fault> {
        let mut alternatives = choices.structures;
        let mut texts = choices.scalars;
        if self.spelling.notation != Notation::Gemma {
            texts.extend(choices.strings);
        } else if let Some(strings) =
            self.raw_strings(&choices.strings, GEMMA_QUOTE, ValueTypes::default())
        {
            let quote = self.spelling.marker(GEMMA_QUOTE);
            alternatives.insert(format!("{quote} {}", self.closed(strings, GEMMA_QUOTE)?));
        }
        if !texts.is_empty() {
            alternatives.insert(self.terminal(&Language::Any(texts))?);
        }
        self.viable_rule(&Vec::from_iter(alternatives))
    }

    /// The symbols of a constant, which is given as JSON.
    fn constant(&mut self, json: &str) -> Result<String, Fault> {
        if self.spelling.notation != Notation::Gemma || !json.starts_with('"') {
            return Ok(literal(json));
        }
        self.spell_choices(Choices {
            strings: vec![Language::Literal(json.to_owned())],
            ..Choices::default()
        })
    }

    /// The symbols of a key, which has quotes only if it needs them.
    pub fn bare_key(&mut self, key: &str) -> Result<String, Fault> {
        if is_bare_key(key) {
            return Ok(literal(key));
        }
        self.constant(&Value::from(key).to_string())
    }

    /// The terminal of those of the keys that need no quotes.
    pub fn bare_keys(&mut self, keys: &Language) -> Result<String, Fault> {
        let keys = Language::All(vec![
            raw::strings(keys),
            Language::Regex(BARE_KEY.to_owned()),
        ]);
        if self.rules.has_text(&keys) == Some(false) {
            return Err(self.unspellable());
        }
        self.terminal(&keys)
    }

    pub fn value(&mut self, claims: &Claims) -> Result<String, Fault> {
        if let Some(name) = self.value_names.get(claims) {
            return Ok(name.clone());
        }
        if self.depth == MAX_DEPTH {
            let problem = format!("references lead through more than {MAX_DEPTH} definitions");
            return Err(self.rules.fault(Cause::Unenforceable, ROOT, problem));
        }
        let name = format!("{}v{}", self.prefix, self.value_names.len());
        self.value_names.insert(claims.clone(), name.clone());
        self.depth += 1;
        let choices = self.choices(claims)?;
        self.depth -= 1;
        let has_parts = choices.has_parts;
        let body = self.spell_choices(choices)?;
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
                return self.brackets(items, least == 0);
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
                "COMMA",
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
        self.brackets(items, least == 0)
    }

    /// One or more of an item, between separators.
    fn repeated(
        &mut self,
        item: &str,
        least: usize,
        most: usize,
        separator: &str,
    ) -> Result<String, Fault> {
        if most == 1 {
            return Ok(item.to_owned());
        }
        let counts = repetition(&(least.saturating_sub(1)..=most_after(most, 1)));
        self.rule(&[format!("({item} {separator}){counts} {item}")])
    }

    fn unique_items(
        &mut self,
        choices: &IndexSet<String>,
        least: usize,
        most: usize,
    ) -> Result<Option<String>, Fault> {
        let mut entries = Vec::new();
        for choice in choices {
            entries.push(Entry {
                symbols: self.constant(choice)?,
                is_required: false,
            });
        }
        if !(2..=PARAMETER_BITS).contains(&entries.len()) {
            return self.select(entries, least..=most, "COMMA");
        }
        self.permute(entries, least..=most, "COMMA").map(Some)
    }

    /// One or more of the entries, in any order and with all the required ones.
    fn permute(
        &mut self,
        mut entries: Vec<Entry>,
        counts: RangeInclusive<usize>,
        separator: &str,
    ) -> Result<String, Fault> {
        self.rules
            .spend(entries.iter().map(|entry| 50 + entry.symbols.len()).sum())?;
        entries.sort_by_key(|entry| !entry.is_required);
        let name = format!("{}u{}", self.prefix, self.text.len());
        let mut unused = Vec::new();
        for (bit, entry) in entries.iter().enumerate() {
            let symbols = &entry.symbols;
            unused.push(format!(
                "{symbols} {name}_more::set_bit({bit}) %if bit_clear({bit})"
            ));
        }
        let mut may_end = format!("bit_count_ge(_, {})", counts.start());
        let required = entries.iter().filter(|entry| entry.is_required).count();
        if required > 0 {
            may_end = format!("and({may_end}, is_ones([0:{required}]))");
        }
        let most = entries.len().min(*counts.end());
        self.text += &format!("{name}::_ : {}\n", unused.join(" | "));
        self.text += &format!(
            "{name}_more::_ : \"\" %if {may_end} | {separator} {name}::_ %if bit_count_le(_, {})\n",
            most - 1
        );
        Ok(format!("{name}::0x0"))
    }

    pub fn object(&mut self, object: &ObjectForm) -> Result<String, Fault> {
        let values = self.values;
        let has_bare_keys = self.spelling.notation == Notation::Gemma;
        let mut entries = Vec::new();
        for member in values.viable_members(object) {
            let key = if has_bare_keys {
                self.bare_key(&member.key)?
            } else {
                literal(&Value::from(member.key.as_str()).to_string())
            };
            entries.push(Entry {
                symbols: format!("{key} COLON {}", self.value(&member.value)?),
                is_required: member.is_required,
            });
        }
        let mut others = Vec::new();
        for (keys, value) in values.viable_others(object) {
            let keys = if has_bare_keys {
                self.bare_keys(keys)?
            } else {
                self.terminal(keys)?
            };
            others.push(format!("{keys} COLON {}", self.value(value)?));
        }
        let members = self.members(object, entries, &others, "COMMA")?;
        self.rule(&[format!("\"{{\" {members} \"}}\"")])
    }

    /// The inside of an object, from the symbols of its listed members and of its others.
    pub fn members(
        &mut self,
        object: &ObjectForm,
        mut entries: Vec<Entry>,
        others: &[String],
        separator: &'static str,
    ) -> Result<String, Fault> {
        let (least, mut most) = object.size.clone().into_inner();
        // The keys that are not listed are one last entry, with the room that the listed ones leave.
        if !others.is_empty() {
            let room = most_after(most, entries.len()).max(1);
            if room > 1 {
                most = usize::MAX;
            }
            let other = self.rule(others)?;
            entries.push(Entry {
                symbols: self.repeated(&other, 1, room, separator)?,
                is_required: false,
            });
        }
        let may_be_empty = least == 0 && !entries.iter().any(|entry| entry.is_required);
        let is_permuted = self.spelling.has_free_order
            && (2..=PARAMETER_BITS).contains(&entries.len())
            && most >= entries.len();
        let members = if is_permuted {
            Some(self.permute(entries, least..=most, separator)?)
        } else {
            self.select(entries, least..=most, separator)?
        };
        Ok(optional(members, may_be_empty))
    }

    fn brackets(&mut self, items: Option<String>, may_be_empty: bool) -> Result<String, Fault> {
        let items = optional(items, may_be_empty);
        self.rule(&[format!("\"[\" {items} \"]\"")])
    }

    /// One or more of the entries, in their order and with all the required ones. Returns `None` if
    /// no such number is among `counts`.
    fn select(
        &mut self,
        entries: Vec<Entry>,
        counts: RangeInclusive<usize>,
        separator: &'static str,
    ) -> Result<Option<String>, Fault> {
        let range = 0..entries.len();
        let mut selection = Selection {
            entries,
            separator,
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
        let separator = format!(" {} ", selection.separator);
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
            return Ok(Some(entries.collect::<Vec<_>>().join(&separator)));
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
                    .map(|(first, second)| format!("{first}{separator}{second}")),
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

fn optional(symbols: Option<String>, may_be_empty: bool) -> String {
    match symbols {
        None => String::new(),
        Some(symbols) if may_be_empty => format!("[{symbols}]"),
        Some(symbols) => symbols,
    }
}
