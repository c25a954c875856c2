//! Says how the values of one shape are spelled, down to the claims on their members and items.

use std::ops::RangeInclusive;
use std::rc::Rc;

use indexmap::IndexSet;
use llguidance::api::ParserLimits;
use llguidance::{GrammarBuilder, JsonCompileOptions};
use serde_json::Value;

use super::constants::{meets, spell};
use super::fault::{Cause, Fault};
use super::language::{CHARACTER, Language};
use super::numbers::{Numbers, Spelling, Step};
use super::pattern::Pattern;
use super::rules::{AUTOMATON_STEPS, Applicable, Claim, Claims, Kind, ROOT, Rule, RuleId, Rules};
use super::shape::{Fact, Outline};

/// A larger limit on characters, items or keys is drawn in to this. No answer is that long.
const MAX_SIZE: usize = 1 << 24;

pub enum Form {
    Constants(Vec<Value>),
    /// Strings or numbers.
    Text(Language),
    /// Numbers, as a schema for llguidance.
    Multiples(Value),
    Array(ArrayForm),
    Object(ObjectForm),
}

pub struct ArrayForm {
    pub prefix: Vec<Claims>,
    pub rest: Claims,
    pub size: RangeInclusive<usize>,
    /// The rule that asks for unique items.
    pub unique: Option<RuleId>,
}

pub struct ObjectForm {
    pub members: Vec<Member>,
    /// Keys that are not listed, with the claims on their values.
    pub others: Vec<(Language, Claims)>,
    pub size: RangeInclusive<usize>,
    /// The rule to blame if the size cannot be met.
    pub sized_by: RuleId,
}

pub struct Member {
    pub key: String,
    pub value: Claims,
    pub is_required: bool,
}

/// `key_names` has the strings that `propertyNames` allows, if an object has that keyword.
pub fn describe(
    rules: &Rules,
    outline: &Outline,
    key_names: Option<&[Form]>,
) -> Result<Form, Fault> {
    let describer = Describer { rules, outline };
    match outline.kind {
        Kind::String => describer.string(),
        Kind::Number => describer.number(),
        Kind::Array => describer.array().map(Form::Array),
        Kind::Object => describer.object(key_names).map(Form::Object),
    }
}

struct Describer<'a> {
    rules: &'a Rules,
    outline: &'a Outline<'a>,
}

impl Describer<'_> {
    fn rule_ids(&self) -> impl Iterator<Item = RuleId> {
        self.outline
            .claims()
            .map(|(Claim::Holds(id) | Claim::Fails(id))| id)
    }

    fn last_rule(&self) -> RuleId {
        self.rule_ids().last().unwrap_or(ROOT)
    }

    fn keywords(&self) -> String {
        let keywords = self.rule_ids().map(|id| self.rules.place(id).keyword);
        let quoted: IndexSet<_> = keywords.map(|keyword| format!("`{keyword}`")).collect();
        Vec::from_iter(quoted).join(" and ")
    }

    fn impossible(&self) -> Fault {
        let problem = format!("no {} meets {}", self.outline.kind.name(), self.keywords());
        self.rules
            .fault(Cause::Impossible, self.last_rule(), problem)
    }

    fn too_complex(&self) -> Fault {
        let problem = format!("{} is too complex to enforce", self.keywords());
        self.rules.omit(self.last_rule(), problem)
    }

    fn size(&self) -> Result<RangeInclusive<usize>, Fault> {
        let (least, most) = self.outline.size().into_inner();
        let most = if most == usize::MAX {
            most
        } else {
            most.min(MAX_SIZE)
        };
        if least > most.min(MAX_SIZE) {
            return Err(self.impossible());
        }
        Ok(least..=most)
    }

    /// Fails if the language has no text, since an answer would get stuck in it.
    fn inhabited(&self, language: Language) -> Result<Language, Fault> {
        match self.rules.has_text(&language) {
            Some(true) => Ok(language),
            Some(false) => Err(self.impossible()),
            None => Err(self.too_complex()),
        }
    }

    fn string(&self) -> Result<Form, Fault> {
        let mut wanted = Vec::new();
        let mut unwanted = Vec::new();
        for claim in self.outline.claims() {
            let (Claim::Holds(id) | Claim::Fails(id)) = claim;
            match (&self.rules[id], claim) {
                (Rule::Pattern(pattern), _) if let Some(problem) = pattern.problem => {
                    return Err(self.rules.omit(id, format!("`pattern` {problem}")));
                }
                (Rule::Pattern(pattern), Claim::Holds(_)) => wanted.push(pattern.sure.clone()),
                (Rule::Pattern(pattern), Claim::Fails(_)) => {
                    unwanted.push(pattern.possible.clone())
                }
                (Rule::Choices(choices), Claim::Fails(_)) => {
                    unwanted.extend(
                        choices
                            .iter()
                            .map(|choice| Language::Literal(spell(choice))),
                    );
                }
                _ => {}
            }
        }
        let size = self.size()?;
        let characters = Language::Regex(format!("{CHARACTER}{}", repetition(&size))).quoted();
        if wanted.is_empty() && unwanted.is_empty() {
            return Ok(Form::Text(characters));
        }
        if wanted.is_empty() || size != (0..=usize::MAX) {
            wanted.push(characters);
        }
        if !unwanted.is_empty() {
            wanted.push(Language::Any(unwanted).complement());
        }
        self.inhabited(Language::All(wanted)).map(Form::Text)
    }

    fn number(&self) -> Result<Form, Fault> {
        let mut numbers = Numbers::default();
        let mut steps = Vec::new();
        for claim in self.outline.claims() {
            let (Claim::Holds(id) | Claim::Fails(id)) = claim;
            match (&self.rules[id], claim) {
                (Rule::Bound(bound), Claim::Holds(_)) => numbers.bounds.push(bound.clone()),
                (Rule::Bound(bound), Claim::Fails(_)) => numbers.bounds.push(bound.negated()),
                (Rule::MultipleOf(step), Claim::Holds(_)) => steps.push(*step),
                // A number has a claim on its type only if that is about integers.
                (Rule::Types(_), Claim::Holds(_)) => steps.push(Step::ONE),
                (Rule::Types(_), Claim::Fails(_)) => numbers.is_fractional = true,
                (Rule::Choices(choices), Claim::Fails(_)) => {
                    self.rules.spend(choices.len() * AUTOMATON_STEPS)?;
                    numbers
                        .excluded
                        .extend(choices.iter().filter_map(Value::as_number).cloned());
                }
                _ => {}
            }
        }
        for step in steps {
            let common = numbers.step.unwrap_or(step).and(step);
            numbers.step = Some(common.ok_or_else(|| self.too_complex())?);
        }
        match numbers.spell().ok_or_else(|| self.too_complex())? {
            Spelling::Candidates(mut values) => {
                values.retain(|value| {
                    self.outline
                        .claims()
                        .all(|claim| meets(self.rules, claim, value))
                });
                if values.is_empty() {
                    return Err(self.impossible());
                }
                Ok(Form::Constants(values))
            }
            Spelling::Language(language) if self.outline.facts.is_empty() => {
                Ok(Form::Text(language))
            }
            Spelling::Language(language) => self.inhabited(language).map(Form::Text),
            Spelling::Multiples(schema) => {
                self.rules.spend(20 * AUTOMATON_STEPS)?;
                let builder = GrammarBuilder::new(None, ParserLimits::default());
                let trial = JsonCompileOptions::default()
                    .json_to_llg_with_overrides(builder, schema.clone());
                trial.map_err(|_| self.too_complex())?;
                Ok(Form::Multiples(schema))
            }
        }
    }

    fn array(&self) -> Result<ArrayForm, Fault> {
        let size = self.size()?;
        let length = self.outline.prefix_length().min(*size.end());
        self.rules
            .spend(length.saturating_mul(20 * self.outline.facts.len()))?;
        let unique = self
            .outline
            .held()
            .find(|(_, rule)| matches!(rule, Rule::Unique));
        Ok(ArrayForm {
            prefix: (0..length).map(|index| self.outline.item(index)).collect(),
            rest: self.outline.item(length),
            size,
            unique: unique.map(|(id, _)| id),
        })
    }

    fn object(&self, key_names: Option<&[Form]>) -> Result<ObjectForm, Fault> {
        let outline = self.outline;
        let required = outline.required_keys();
        let patterns = self.key_patterns();
        let is_open = outline.takes_other_keys();
        let takes = |key: &&str| {
            is_open
                || patterns
                    .iter()
                    .any(|pattern| self.rules.matches(pattern, key) == Some(true))
        };
        let mut keys = outline.listed_keys();
        // Names that are a list of choices are listed too, so that none can come twice.
        let mut name_languages = Vec::new();
        for form in key_names.unwrap_or_default() {
            match form {
                Form::Constants(names) => {
                    let names = names.iter().filter_map(Value::as_str);
                    keys.extend(names.filter(takes));
                }
                Form::Text(language) => name_languages.push(language.clone()),
                _ => {}
            }
        }
        self.rules
            .spend(keys.len() * (10 + outline.facts.len() + patterns.len()))?;

        let mut members = Vec::new();
        for &key in &keys {
            self.rules.spend(key.len() / 4)?;
            let is_required = required.contains(key);
            match self.ban_on(key) {
                Some(id) if is_required => {
                    let problem = format!("the key {key:?} is required, but also forbidden");
                    return Err(self.rules.fault(Cause::Impossible, id, problem));
                }
                Some(_) => {}
                None => members.push(Member {
                    key: key.to_owned(),
                    value: outline.member(key),
                    is_required,
                }),
            }
        }

        for fact in &outline.facts {
            if let Fact::Absent(key) = fact {
                keys.insert(key);
            }
        }
        let taken = keys
            .iter()
            .map(|&key| Language::Literal(Value::from(key).to_string()));
        let taken: Vec<_> = taken.collect();
        let names = key_names.map(|_| Language::Any(name_languages));
        let mut regions: Vec<_> = patterns.iter().copied().map(Some).collect();
        if is_open {
            regions.push(None);
        }
        let others = regions
            .into_iter()
            .filter_map(|region| self.other_keys(region, &patterns, &taken, names.as_ref()));
        let sizes = outline
            .held()
            .filter(|(_, rule)| matches!(rule, Rule::Size(..)));
        Ok(ObjectForm {
            members,
            others: others.collect(),
            size: self.size()?,
            sized_by: sizes.last().map_or(self.last_rule(), |(id, _)| id),
        })
    }

    fn key_patterns(&self) -> Vec<&Rc<Pattern>> {
        let entries = self
            .outline
            .properties()
            .flat_map(|(_, properties)| &properties.patterns);
        let mut seen = IndexSet::new();
        let patterns = entries.map(|(pattern, _)| pattern);
        patterns
            .filter(|pattern| seen.insert(Rc::as_ptr(pattern)))
            .collect()
    }

    /// Returns a rule that forbids the key.
    fn ban_on(&self, key: &str) -> Option<RuleId> {
        if self.outline.facts.contains(&Fact::Absent(key)) {
            return Some(self.last_rule());
        }
        let forbids = |(_, rule): &(RuleId, &Rule)| match rule {
            Rule::KeyNames(names) => !meets(self.rules, Claim::Holds(*names), &key.into()),
            _ => false,
        };
        self.outline.held().find(forbids).map(|(id, _)| id)
    }

    /// The keys that match only the pattern `region`, or none if that is `None`, and are not taken.
    fn other_keys(
        &self,
        region: Option<&Rc<Pattern>>,
        patterns: &[&Rc<Pattern>],
        taken: &[Language],
        names: Option<&Language>,
    ) -> Option<(Language, Claims)> {
        let is_region =
            |pattern: &Rc<Pattern>| region.is_some_and(|region| Rc::ptr_eq(region, pattern));
        let claims = self.outline.part(|rule| {
            let Rule::Properties(properties) = rule else {
                return Vec::new();
            };
            let own = properties
                .patterns
                .iter()
                .find(|(pattern, _)| is_region(pattern));
            let rule = own.map(|&(_, rule)| rule).or(properties.rest);
            rule.map(Applicable::sure).into_iter().collect()
        });
        if claims
            .iter()
            .any(|claim| matches!(claim, Claim::Holds(id) if self.rules[*id].is_false()))
        {
            return None;
        }
        self.rules
            .spend(taken.len() + patterns.iter().map(|pattern| pattern.work).sum::<usize>())
            .ok()?;
        let mut wanted = Vec::from_iter(region.map(|pattern| pattern.sure.clone()));
        wanted.extend(names.cloned());
        let is_plain = wanted.is_empty() && patterns.is_empty();
        if wanted.is_empty() {
            wanted.push(Language::characters().quoted());
        }
        let rivals = patterns.iter().filter(|pattern| !is_region(pattern));
        let mut unwanted = taken.to_vec();
        unwanted.extend(rivals.map(|pattern| pattern.possible.clone()));
        if !unwanted.is_empty() {
            wanted.push(Language::Any(unwanted).complement());
        }
        let keys = Language::All(wanted);
        let keys = if is_plain {
            keys
        } else {
            self.inhabited(keys).ok()?
        };
        Some((keys, claims))
    }
}

/// Writes a range of counts as a regular expression and Lark both do.
pub fn repetition(counts: &RangeInclusive<usize>) -> String {
    match (counts.start(), *counts.end()) {
        (least, usize::MAX) => format!("{{{least},}}"),
        (least, most) => format!("{{{least},{most}}}"),
    }
}
