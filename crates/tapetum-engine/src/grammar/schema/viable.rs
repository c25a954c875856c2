//! Finds every value that an answer may hold, and which of them can be written to the end.

use std::collections::HashSet;

use indexmap::{IndexMap, IndexSet};

use super::constants::spell;
use super::fault::{Cause, Fault, any_of};
use super::form::{ArrayForm, Form, Member, ObjectForm};
use super::language::Language;
use super::rules::{Claim, Claims, ROOT, Rules};
use super::solve::{Forms, Solver};

/// The search for a cause is recursive, and gives up after this many values.
const MAX_EXPLAINED: usize = 1000;

pub struct Values<'a> {
    rules: &'a Rules,
    /// The whole answer comes first.
    forms: IndexMap<Claims, Forms>,
    viable: HashSet<Claims>,
}

/// What keeps a form from being written.
enum Obstacle<'a> {
    /// A member or an item that it must have is not viable.
    Part(&'a Claims),
    Fault(Fault),
}

impl<'a> Values<'a> {
    pub fn find(rules: &'a Rules) -> Result<Self, Fault> {
        let mut solver = Solver::new(rules);
        let mut values = Self {
            rules,
            forms: IndexMap::new(),
            viable: HashSet::new(),
        };
        let mut wanted = IndexSet::from([Self::root()]);
        while let Some(claims) = wanted.get_index(values.forms.len()).cloned() {
            let forms = solver.forms(&claims);
            rules.spend(0)?;
            for form in forms.iter().flat_map(|forms| forms.iter()) {
                wanted.extend(parts(form).into_iter().cloned());
            }
            values.forms.insert(claims, forms);
        }
        while values.find_more_viable()? {}
        if !values.is_viable(&Self::root()) {
            return Err(values.explain(&Self::root(), &mut HashSet::new()));
        }
        Ok(values)
    }

    pub fn root() -> Claims {
        vec![Claim::Holds(ROOT)]
    }

    /// Returns whether there were any. Inner values come later in the list, so it is walked backwards.
    fn find_more_viable(&mut self) -> Result<bool, Fault> {
        let before = self.viable.len();
        for (claims, forms) in self.forms.iter().rev() {
            self.rules.spend(2)?;
            if self.is_viable(claims) {
                continue;
            }
            let forms = forms.as_deref().unwrap_or_default();
            self.rules
                .spend(forms.iter().map(|form| parts(form).len()).sum())?;
            if self.viable_forms(claims).next().is_some() {
                self.viable.insert(claims.clone());
            }
        }
        Ok(self.viable.len() > before)
    }

    pub fn is_viable(&self, claims: &Claims) -> bool {
        self.viable.contains(claims)
    }

    pub fn viable_forms(&self, claims: &Claims) -> impl Iterator<Item = &Form> {
        let forms = self.forms[claims].as_deref().unwrap_or_default();
        forms.iter().filter(|form| self.obstacle(form).is_none())
    }

    pub fn viable_members<'f>(&self, object: &'f ObjectForm) -> impl Iterator<Item = &'f Member> {
        let members = object.members.iter();
        members.filter(|member| self.is_viable(&member.value))
    }

    pub fn viable_others<'f>(
        &self,
        object: &'f ObjectForm,
    ) -> impl Iterator<Item = &'f (Language, Claims)> {
        let others = object.others.iter();
        others.filter(|(_, value)| self.is_viable(value))
    }

    /// The different items of an array, if they are a list of choices.
    pub fn item_choices(&self, array: &ArrayForm) -> Option<IndexSet<String>> {
        if !array.prefix.is_empty() {
            return None;
        }
        let mut choices = IndexSet::new();
        for form in self.forms[&array.rest].as_deref().unwrap_or_default() {
            let Form::Constants(values) = form else {
                return None;
            };
            choices.extend(values.iter().map(spell));
        }
        Some(choices)
    }

    fn obstacle<'f>(&self, form: &'f Form) -> Option<Obstacle<'f>> {
        match form {
            Form::Array(array) => self.array_obstacle(array),
            Form::Object(object) => self.object_obstacle(object),
            _ => None,
        }
    }

    fn array_obstacle<'f>(&self, array: &'f ArrayForm) -> Option<Obstacle<'f>> {
        let least = *array.size.start();
        let mut needed = array.prefix.iter().chain([&array.rest]).take(least);
        if let Some(item) = needed.find(|item| !self.is_viable(item)) {
            return Some(Obstacle::Part(item));
        }
        let unique = array.unique?;
        let (cause, problem) = match self.item_choices(array) {
            Some(choices) if choices.len() < least => (
                Cause::Impossible,
                "`uniqueItems` has fewer choices than `minItems` asks for",
            ),
            None if least > 1 => (
                Cause::Unenforceable,
                "`uniqueItems` with a `minItems` above 1 needs items that are a list of choices",
            ),
            _ => return None,
        };
        Some(Obstacle::Fault(self.rules.fault(cause, unique, problem)))
    }

    fn object_obstacle<'f>(&self, object: &'f ObjectForm) -> Option<Obstacle<'f>> {
        let mut required = 0;
        // Keys that are not listed may repeat, so together they count as one.
        let has_others = object.others.iter().any(|(_, value)| self.is_viable(value));
        let mut available = usize::from(has_others);
        for member in &object.members {
            let is_viable = self.is_viable(&member.value);
            if member.is_required && !is_viable {
                return Some(Obstacle::Part(&member.value));
            }
            required += usize::from(member.is_required);
            available += usize::from(is_viable);
        }
        let problem = if required > *object.size.end() {
            "more keys are required than `maxProperties` allows"
        } else if available < *object.size.start() {
            "`minProperties` may ask for only one key beyond those that can be listed"
        } else {
            return None;
        };
        Some(Obstacle::Fault(self.rules.fault(
            Cause::Impossible,
            object.sized_by,
            problem,
        )))
    }

    /// Says why a value is not viable.
    fn explain(&self, claims: &Claims, visited: &mut HashSet<Claims>) -> Fault {
        let id = claims
            .first()
            .map_or(ROOT, |(Claim::Holds(id) | Claim::Fails(id))| *id);
        let endless = || {
            self.rules.fault(
                Cause::Impossible,
                id,
                "every value would have to contain itself",
            )
        };
        let forms = match &self.forms[claims] {
            Ok(forms) => forms,
            Err(fault) => return fault.clone(),
        };
        if visited.len() > MAX_EXPLAINED || !visited.insert(claims.clone()) {
            return endless();
        }
        let obstacles = forms.iter().filter_map(|form| self.obstacle(form));
        let faults = obstacles.map(|obstacle| match obstacle {
            Obstacle::Part(part) => Err(self.explain(part, visited)),
            Obstacle::Fault(fault) => Err(fault),
        });
        any_of::<()>(faults).err().flatten().unwrap_or_else(endless)
    }
}

fn parts(form: &Form) -> Vec<&Claims> {
    match form {
        Form::Array(array) => array.prefix.iter().chain([&array.rest]).collect(),
        Form::Object(object) => {
            let members = object.members.iter().map(|member| &member.value);
            members
                .chain(object.others.iter().map(|(_, value)| value))
                .collect()
        }
        _ => Vec::new(),
    }
}
