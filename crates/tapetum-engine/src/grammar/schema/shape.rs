//! A shape is one way for a value to meet its rules, with every choice among branches made.

use std::ops::RangeInclusive;

use indexmap::IndexSet;
use serde_json::Value;

use super::rules::{Applicable, Claim, Claims, Kind, Properties, Rule, RuleId, Rules};

#[derive(Clone, Copy, PartialEq)]
pub enum Fact<'a> {
    /// The rule speaks of the shape's kind, and has no branches.
    Claim(Claim),
    Absent(&'a str),
    /// The object has this key, and its value fails the rule.
    MemberFails(&'a str, RuleId),
    /// The array has an item at this index, which fails the rule.
    ItemFails(usize, RuleId),
    /// `rest` is for what has no schema in the facts from the index `first` up to this one.
    Unevaluated {
        first: usize,
        rest: RuleId,
    },
}

/// A rule that the value must fail, and the `not` or `oneOf` that says so.
#[derive(Clone, Copy)]
pub struct Exclusion {
    pub rule: RuleId,
    pub reason: RuleId,
}

#[derive(Clone)]
pub enum Shape<'a> {
    /// These meet every rule so far.
    Constants(Vec<&'a Value>),
    Open(Outline<'a>),
}

/// All the values of one kind of which some facts are true.
#[derive(Clone)]
pub struct Outline<'a> {
    rules: &'a Rules,
    pub kind: Kind,
    pub facts: Vec<Fact<'a>>,
    /// These wait until all else is known, since the value may then fail them anyway.
    pub exclusions: Vec<Exclusion>,
    /// How many exclusions have taken values away.
    pub losses: usize,
}

impl<'a> Outline<'a> {
    pub fn new(rules: &'a Rules, kind: Kind) -> Self {
        Self {
            rules,
            kind,
            facts: Vec::new(),
            exclusions: Vec::new(),
            losses: 0,
        }
    }

    pub fn with(&self, fact: Fact<'a>, is_loss: bool) -> Self {
        let mut narrower = self.clone();
        narrower.facts.push(fact);
        narrower.losses += usize::from(is_loss);
        narrower
    }

    pub fn claims(&self) -> impl Iterator<Item = Claim> {
        self.facts.iter().filter_map(|fact| match fact {
            Fact::Claim(claim) => Some(*claim),
            _ => None,
        })
    }

    /// The rules that hold.
    pub fn held(&self) -> impl Iterator<Item = (RuleId, &'a Rule)> {
        let rules = self.rules;
        self.claims().filter_map(move |claim| match claim {
            Claim::Holds(id) => Some((id, &rules[id])),
            Claim::Fails(_) => None,
        })
    }

    /// How many characters, items or keys the value may have.
    pub fn size(&self) -> RangeInclusive<usize> {
        let mut least = 0;
        let mut most = usize::MAX;
        for fact in &self.facts {
            let range = match *fact {
                Fact::ItemFails(index, _) => index + 1..=usize::MAX,
                Fact::Claim(Claim::Holds(id)) => match &self.rules[id] {
                    Rule::Size(_, range) => range.clone(),
                    Rule::Contains(_, counts) if counts.is_empty() => counts.clone(),
                    Rule::Contains(_, counts) => *counts.start()..=usize::MAX,
                    _ => continue,
                },
                Fact::Claim(Claim::Fails(id)) => match &self.rules[id] {
                    Rule::Size(_, range) if *range.start() > 0 => 0..=range.start() - 1,
                    Rule::Size(_, range) => range.end().saturating_add(1)..=usize::MAX,
                    _ => continue,
                },
                _ => continue,
            };
            least = least.max(*range.start());
            most = most.min(*range.end());
        }
        least..=most
    }

    pub fn properties(&self) -> impl Iterator<Item = (RuleId, &'a Properties)> {
        self.held().filter_map(|(id, rule)| match rule {
            Rule::Properties(properties) => Some((id, properties)),
            _ => None,
        })
    }

    pub fn required_keys(&self) -> IndexSet<&'a str> {
        let mut keys = IndexSet::new();
        for fact in &self.facts {
            match *fact {
                Fact::MemberFails(key, _) => keys.extend([key]),
                Fact::Claim(Claim::Holds(id)) => {
                    if let Rule::Required(required) = &self.rules[id] {
                        keys.extend(required.iter().map(String::as_str));
                    }
                }
                _ => {}
            }
        }
        keys
    }

    /// The keys that an answer may have by name, in its order.
    pub fn listed_keys(&self) -> IndexSet<&'a str> {
        let named = self
            .properties()
            .flat_map(|(_, properties)| properties.named.keys());
        named
            .map(String::as_str)
            .chain(self.required_keys())
            .collect()
    }

    /// An object that lists keys or patterns gets no other keys, unless it has a schema for them.
    pub fn takes_other_keys(&self) -> bool {
        let is_unevaluated = |fact: &Fact| matches!(fact, Fact::Unevaluated { .. });
        self.properties().next().is_none()
            || self
                .properties()
                .any(|(_, properties)| properties.rest.is_some())
            || self.facts.iter().any(is_unevaluated)
    }

    pub fn member(&self, key: &str) -> Claims {
        let mut claims = self.part(|rule| match rule {
            Rule::Properties(properties) => properties.rules_for(key, self.rules),
            _ => Vec::new(),
        });
        for fact in &self.facts {
            match *fact {
                Fact::MemberFails(failing, id) if failing == key => claims.push(Claim::Fails(id)),
                _ => {}
            }
        }
        self.tidy(claims)
    }

    /// Past the last index that the facts speak of, all items have the same claims.
    pub fn item(&self, index: usize) -> Claims {
        let mut claims = self.part(|rule| match rule {
            Rule::Items { prefix, rest } => {
                let rule = prefix.get(index).or(rest.as_ref());
                rule.map(|&rule| Applicable::sure(rule))
                    .into_iter()
                    .collect()
            }
            _ => Vec::new(),
        });
        // The items that `contains` asks for come first.
        for (_, rule) in self.held() {
            match rule {
                Rule::Contains(id, counts) if index < *counts.start() => {
                    claims.push(Claim::Holds(*id))
                }
                Rule::Contains(id, counts) if *counts.end() < usize::MAX => {
                    claims.push(Claim::Fails(*id))
                }
                _ => {}
            }
        }
        for fact in &self.facts {
            match *fact {
                Fact::ItemFails(failing, id) if failing == index => claims.push(Claim::Fails(id)),
                _ => {}
            }
        }
        self.tidy(claims)
    }

    /// The number of first items that have claims of their own.
    pub fn prefix_length(&self) -> usize {
        let lengths = self.facts.iter().map(|fact| match *fact {
            Fact::ItemFails(index, _) => index + 1,
            Fact::Claim(Claim::Holds(id)) => match &self.rules[id] {
                Rule::Items { prefix, .. } => prefix.len(),
                Rule::Contains(_, counts) => *counts.start(),
                _ => 0,
            },
            _ => 0,
        });
        lengths.max().unwrap_or(0)
    }

    /// The claims on a member or an item. `applicable` says what one rule asks of it.
    pub fn part(&self, applicable: impl Fn(&Rule) -> Vec<Applicable>) -> Claims {
        let mut claims = Vec::new();
        let mut last_evaluation = None;
        for (index, fact) in self.facts.iter().enumerate() {
            let found = match *fact {
                Fact::Claim(Claim::Holds(id)) => applicable(&self.rules[id]),
                Fact::Unevaluated { first, rest } if last_evaluation < Some(first) => {
                    vec![Applicable::sure(rest)]
                }
                _ => continue,
            };
            if found.iter().any(|applicable| applicable.is_sure) {
                last_evaluation = Some(index);
            }
            claims.extend(found.iter().map(|applicable| Claim::Holds(applicable.rule)));
        }
        self.tidy(claims)
    }

    /// Without repeats, a recursive schema has only so many lists of claims.
    fn tidy(&self, claims: Claims) -> Claims {
        let targets = claims.into_iter().map(|claim| match claim {
            Claim::Holds(id) => Claim::Holds(self.rules.target(id)),
            Claim::Fails(id) => Claim::Fails(self.rules.target(id)),
        });
        targets.collect::<IndexSet<_>>().into_iter().collect()
    }
}
