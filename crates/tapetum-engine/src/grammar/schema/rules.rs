//! A schema as a formula of logic, in which every draft's keywords look the same.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::ops::{Index, RangeInclusive};
use std::rc::Rc;

use indexmap::IndexMap;
use serde_json::Value;

use super::fault::{Cause, Fault, Place};
use super::language::{Language, is_unspellable};
use super::numbers::{Bound, Step};
use super::pattern::Pattern;

/// This bounds the work on one grammar's schemas. It is enough for a `oneOf` of a thousand constants.
const MAX_STEPS: usize = 20_000_000;
/// This is the work of building an automaton, beyond what its language's size accounts for.
pub const AUTOMATON_STEPS: usize = 200;

pub type RuleId = usize;
/// The rule of the whole schema.
pub const ROOT: RuleId = 0;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Claim {
    Holds(RuleId),
    Fails(RuleId),
}

/// All that is asked of one value. The order decides that of an object's keys.
pub type Claims = Vec<Claim>;

/// The types that have too many values to list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Object,
    Array,
    String,
    Number,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Object => "object",
            Self::Array => "array",
            Self::String => "string",
            Self::Number => "number",
        }
    }

    pub fn of(value: &Value) -> Option<Self> {
        match value {
            Value::Object(_) => Some(Self::Object),
            Value::Array(_) => Some(Self::Array),
            Value::String(_) => Some(Self::String),
            Value::Number(_) => Some(Self::Number),
            Value::Bool(_) | Value::Null => None,
        }
    }
}

pub enum Rule {
    All(Vec<RuleId>),
    Any(Vec<RuleId>),
    One(Vec<RuleId>),
    Not(RuleId),
    /// Answers meet this rule, but a validator may ignore it, so no value is sure to fail it.
    Advisory(RuleId),
    /// `rest` is for the members or items that `evaluated` has no schema for.
    Unevaluated {
        kind: Kind,
        evaluated: RuleId,
        rest: RuleId,
    },
    /// No value is sure to meet this, or to fail it. It holds the reason.
    Unenforceable(&'static str),
    Types(Vec<&'static str>),
    /// These are no arrays or objects, which become rules of their own.
    Choices(Vec<Value>),
    /// The number of characters, items or keys. It starts at 0 or ends at `usize::MAX`.
    Size(Kind, RangeInclusive<usize>),
    Bound(Bound),
    MultipleOf(Step),
    Pattern(Rc<Pattern>),
    Items {
        prefix: Vec<RuleId>,
        rest: Option<RuleId>,
    },
    Contains(RuleId, RangeInclusive<usize>),
    Unique,
    Properties(Properties),
    Required(Vec<String>),
    KeyNames(RuleId),
}

impl Rule {
    pub fn is_false(&self) -> bool {
        matches!(self, Self::Any(branches) if branches.is_empty())
    }

    /// The one type that this rule speaks of, if there is one. All other values meet it.
    pub fn subject(&self) -> Option<Kind> {
        match self {
            Self::Size(kind, _) => Some(*kind),
            Self::Bound(_) | Self::MultipleOf(_) => Some(Kind::Number),
            Self::Pattern(_) => Some(Kind::String),
            Self::Items { .. } | Self::Contains(..) | Self::Unique => Some(Kind::Array),
            Self::Properties(_) | Self::Required(_) | Self::KeyNames(_) => Some(Kind::Object),
            _ => None,
        }
    }
}

#[derive(Default)]
pub struct Properties {
    pub named: IndexMap<String, RuleId>,
    pub patterns: Vec<(Rc<Pattern>, RuleId)>,
    pub rest: Option<RuleId>,
}

/// A rule that a member must meet, or might have to.
pub struct Applicable {
    pub rule: RuleId,
    /// This is false if validators may differ on whether the member's key matches a pattern.
    pub is_sure: bool,
}

impl Applicable {
    pub fn sure(rule: RuleId) -> Self {
        Self {
            rule,
            is_sure: true,
        }
    }
}

impl Properties {
    pub fn rules_for(&self, key: &str, rules: &Rules) -> Vec<Applicable> {
        let mut found = Vec::new();
        if let Some(&rule) = self.named.get(key) {
            found.push(Applicable::sure(rule));
        }
        for &(ref pattern, rule) in &self.patterns {
            let verdict = rules.matches(pattern, key);
            if verdict != Some(false) {
                let is_sure = verdict.is_some();
                found.push(Applicable { rule, is_sure });
            }
        }
        if let Some(rule) = self.rest
            && !found.iter().any(|applicable| applicable.is_sure)
        {
            let is_sure = found.is_empty();
            found.push(Applicable { rule, is_sure });
        }
        found
    }
}

/// Counts the work on all the schemas that share it.
#[derive(Clone, Default)]
pub struct Steps(Rc<Cell<usize>>);

#[derive(Default)]
pub struct Rules {
    entries: Vec<(Rule, Place)>,
    steps: Steps,
    first_omission: OnceCell<Fault>,
    /// Whether a pattern matches a constant, by the pattern's address.
    verdicts: RefCell<HashMap<(*const Pattern, String), Option<bool>>>,
}

impl Rules {
    pub fn new(steps: Steps) -> Self {
        Self {
            steps,
            ..Self::default()
        }
    }

    pub fn add(&mut self, rule: Rule, place: Place) -> RuleId {
        self.entries.push((rule, place));
        self.entries.len() - 1
    }

    pub fn replace(&mut self, id: RuleId, rule: Rule) {
        self.entries[id].0 = rule;
    }

    pub fn check_keys(&self, most_bytes: usize) -> Result<(), Fault> {
        let is_long = |key: &String| key.len() > most_bytes;
        for (rule, place) in &self.entries {
            let has_long_key = match rule {
                Rule::Properties(properties) => properties.named.keys().any(is_long),
                Rule::Required(keys) => keys.iter().any(is_long),
                _ => false,
            };
            if has_long_key {
                let problem = format!("a key is over the limit of {most_bytes} bytes");
                return Err(Fault::new(Cause::Unenforceable, *place, problem));
            }
        }
        Ok(())
    }

    pub fn place(&self, id: RuleId) -> Place {
        self.entries[id].1
    }

    pub fn fault(&self, cause: Cause, id: RuleId, problem: impl Into<String>) -> Fault {
        Fault::new(cause, self.place(id), problem)
    }

    /// Makes the fault of values that are valid but are left out, and remembers the first.
    pub fn omit(&self, id: RuleId, problem: impl Into<String>) -> Fault {
        let fault = self.fault(Cause::Unenforceable, id, problem);
        self.first_omission.get_or_init(|| fault.clone());
        fault
    }

    pub fn first_omission(&self) -> Option<Fault> {
        self.first_omission.get().cloned()
    }

    /// Skips a schema that is only a `$ref`, so that all uses of a definition share their work.
    pub fn target(&self, id: RuleId) -> RuleId {
        match &self[id] {
            Rule::All(parts) if parts.len() == 1 && self.place(parts[0]).keyword.is_empty() => {
                parts[0]
            }
            _ => id,
        }
    }

    /// Returns `None` if that is too hard to tell.
    pub fn has_text(&self, language: &Language) -> Option<bool> {
        self.spend(AUTOMATON_STEPS + language.size() / 4).ok()?;
        let (has_text, work) = language.search();
        self.spend(work).ok()?;
        has_text
    }

    /// Returns `None` if validators may differ, or if it is too hard to tell.
    pub fn matches(&self, pattern: &Pattern, text: &str) -> Option<bool> {
        self.spend(1 + text.len() / 8).ok()?;
        if text.contains(is_unspellable) {
            return None;
        }
        let is_in = |language: &Language| {
            let json = Language::Literal(Value::from(text).to_string());
            self.has_text(&Language::All(vec![json, language.clone()]))
        };
        let verdict = || {
            if is_in(&pattern.sure)? {
                return Some(true);
            }
            let may_match = pattern.possible != pattern.sure && is_in(&pattern.possible)?;
            (!may_match).then_some(false)
        };
        let mut verdicts = self.verdicts.borrow_mut();
        *verdicts
            .entry((pattern, text.to_owned()))
            .or_insert_with(verdict)
    }

    /// Counts work. Once the budget is used up, this fails for good.
    pub fn spend(&self, steps: usize) -> Result<(), Fault> {
        let Steps(spent) = &self.steps;
        spent.set(spent.get().saturating_add(steps));
        if spent.get() > MAX_STEPS {
            let problem = "the schema is too large, or has too many combinations of branches";
            return Err(self.fault(Cause::Unenforceable, ROOT, problem));
        }
        Ok(())
    }
}

impl Index<RuleId> for Rules {
    type Output = Rule;

    fn index(&self, id: RuleId) -> &Rule {
        &self.entries[id].0
    }
}
