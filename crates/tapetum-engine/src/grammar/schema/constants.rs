//! Validates a string, a number, a boolean or null against a rule.

use std::cmp::Ordering;

use serde_json::Value;

use super::numbers::{FIRST_INEXACT, Step, compare};
use super::rules::{Claim, Kind, Rule, RuleId, Rules};

/// References may form a circle.
const MAX_DEPTH: usize = 128;

/// Whether every validator would agree with the claim.
pub fn meets(rules: &Rules, claim: Claim, value: &Value) -> bool {
    match claim {
        Claim::Holds(id) => verdict(rules, id, value, 0) == Some(true),
        Claim::Fails(id) => verdict(rules, id, value, 0) == Some(false),
    }
}

/// Whether the rule lists its values, and all of them fail `other`.
pub fn lists_only_failing(rules: &Rules, id: RuleId, other: RuleId) -> bool {
    let parts = match &rules[id] {
        Rule::All(parts) => parts.as_slice(),
        _ => &[id],
    };
    let fails = |value| meets(rules, Claim::Fails(other), value);
    rules.spend(parts.len()).is_ok()
        && parts
            .iter()
            .any(|&part| matches!(&rules[part], Rule::Choices(values) if values.iter().all(fails)))
}

/// The work of comparing or copying a constant.
pub fn steps(value: &Value) -> usize {
    1 + value.as_str().map_or(0, str::len) / 16
}

/// The JSON of a constant, which is the same for equal numbers such as 1 and 1.0.
pub fn spell(value: &Value) -> String {
    match value.as_f64() {
        Some(number) if number.fract() == 0.0 && number.abs() < FIRST_INEXACT => {
            (number as i64).to_string()
        }
        _ => value.to_string(),
    }
}

/// Returns `None` if validators may differ, or if it cannot be worked out.
fn verdict(rules: &Rules, id: RuleId, value: &Value, depth: usize) -> Option<bool> {
    let steps = steps(value);
    rules.spend(steps).ok()?;
    if depth > MAX_DEPTH {
        return None;
    }
    let of = |id: &RuleId| verdict(rules, *id, value, depth + 1);
    match (&rules[id], value) {
        (Rule::All(parts), _) => any_is(false, parts.iter().map(of)).map(|fails| !fails),
        (Rule::Any(branches), _) => any_is(true, branches.iter().map(of)),
        (Rule::One(branches), _) => {
            let verdicts: Vec<bool> = branches.iter().map(of).collect::<Option<_>>()?;
            Some(verdicts.iter().filter(|&&holds| holds).count() == 1)
        }
        (Rule::Not(inner), _) => of(inner).map(|holds| !holds),
        (Rule::Advisory(inner), _) => of(inner).filter(|&holds| holds),
        (Rule::Unevaluated { evaluated, .. }, _) => of(evaluated),
        (Rule::Unenforceable(_), _) => None,
        (Rule::Types(names), _) => Some(names.iter().any(|name| has_type(value, name))),
        (Rule::Choices(choices), _) => {
            rules.spend(choices.len() * steps / 8).ok()?;
            Some(choices.iter().any(|choice| equal(choice, value)))
        }
        (Rule::Size(Kind::String, range), Value::String(text)) => {
            Some(range.contains(&text.chars().count()))
        }
        (Rule::Pattern(pattern), Value::String(text)) => rules.matches(pattern, text),
        (Rule::Bound(bound), Value::Number(number)) => Some(bound.allows(number)),
        (Rule::MultipleOf(step), Value::Number(number)) => step.divides(number),
        _ => Some(true),
    }
}

fn any_is(wanted: bool, verdicts: impl Iterator<Item = Option<bool>>) -> Option<bool> {
    let mut outcome = Some(false);
    for verdict in verdicts {
        match verdict {
            Some(verdict) if verdict == wanted => return Some(true),
            Some(_) => {}
            None => outcome = None,
        }
    }
    outcome
}

fn has_type(value: &Value, name: &str) -> bool {
    match value {
        Value::Null => name == "null",
        Value::Bool(_) => name == "boolean",
        Value::Number(number) if name == "integer" => Step::ONE.divides(number) == Some(true),
        _ => Kind::of(value).is_some_and(|kind| kind.name() == name),
    }
}

fn equal(first: &Value, second: &Value) -> bool {
    match (first, second) {
        (Value::Number(first), Value::Number(second)) => {
            compare(first, second) == Some(Ordering::Equal)
        }
        _ => first == second,
    }
}
