//! Finds the forms of the values that meet some claims, by making each choice that the rules offer.
//!
//! A branch of `oneOf` must also fail the other branches. Unless it plainly does, it is given a
//! fact that makes it fail, such as an absent key. Estimates only pick the fact that costs the fewest
//! values, so a wrong one cannot make an answer invalid.

use std::collections::HashMap;
use std::rc::Rc;

use serde_json::Value;

use super::constants::{lists_only_failing, meets, steps};
use super::fault::{Cause, Fault, any_of};
use super::form::{Form, describe};
use super::rules::{Claim, Claims, Kind, Properties, ROOT, Rule, RuleId, Rules};
use super::shape::{Exclusion, Fact, Outline, Shape};

/// Choices in a row multiply the shapes, all of which the parser follows at once. Past this many,
/// each shape keeps only its first branches.
const MAX_COMBINATIONS: usize = 64;
/// This bounds the shapes into which exclusions split one shape.
const MAX_VARIANTS: usize = 8;
/// This bounds the rules that lie inside one another and speak of the same value.
const MAX_DEPTH: usize = 256;
/// An estimate looks this many levels into an object's members.
const MAX_ESTIMATE_DEPTH: usize = 4;

static WORDS: [Value; 3] = [Value::Null, Value::Bool(true), Value::Bool(false)];

pub type Forms = Result<Rc<[Form]>, Fault>;
/// There is at least one shape, or a fault.
type Shapes<'a> = Result<Vec<Shape<'a>>, Fault>;

pub struct Solver<'a> {
    rules: &'a Rules,
    known: HashMap<Claims, Forms>,
    /// The claims that are being solved, from the outermost value to the innermost.
    unfinished: Vec<Claims>,
    /// The rules that are being applied to the innermost value, or excluded from it.
    path: Vec<Claim>,
}

impl<'a> Solver<'a> {
    pub fn new(rules: &'a Rules) -> Self {
        Self {
            rules,
            known: HashMap::new(),
            unfinished: Vec::new(),
            path: Vec::new(),
        }
    }

    pub fn forms(&mut self, claims: &Claims) -> Forms {
        if let Some(forms) = self.known.get(claims) {
            return forms.clone();
        }
        self.unfinished.push(claims.clone());
        let kinds = [Kind::Object, Kind::Array, Kind::String, Kind::Number];
        let mut starts = Vec::from(kinds.map(|kind| Shape::Open(Outline::new(self.rules, kind))));
        starts.push(Shape::Constants(WORDS.iter().collect()));
        let forms = self.solve(starts, claims).map(Rc::from);
        self.unfinished.pop();
        self.known.insert(claims.clone(), forms.clone());
        forms
    }

    fn solve(&mut self, starts: Vec<Shape<'a>>, claims: &[Claim]) -> Result<Vec<Form>, Fault> {
        let rules = self.rules;
        rules.spend(100)?;
        let outer_path = std::mem::take(&mut self.path);
        let attempts = starts.into_iter().map(|start| {
            let shapes = self.assume_all(start, claims)?;
            any_of(shapes.into_iter().map(|shape| self.finish(shape))).map_err(nothing(rules, ROOT))
        });
        let forms = any_of(attempts).map_err(nothing(rules, ROOT));
        self.path = outer_path;
        forms
    }

    /// Carries out a shape's exclusions, and describes what is left.
    fn finish(&mut self, shape: Shape<'a>) -> Result<Vec<Form>, Fault> {
        let rules = self.rules;
        let mut unsettled = vec![shape];
        let mut attempts = Vec::new();
        let mut variants = 0;
        while variants < MAX_VARIANTS
            && let Some(shape) = unsettled.pop()
        {
            let attempt = match shape {
                Shape::Constants(values) => {
                    rules.spend(values.iter().map(|value| 4 * steps(value)).sum())?;
                    Ok(Form::Constants(values.into_iter().cloned().collect()))
                }
                Shape::Open(mut outline) => match outline.exclusions.pop() {
                    None => self.describe(&outline),
                    Some(Exclusion { rule, reason }) => {
                        let left = self.exclude(Shape::Open(outline), rule);
                        if !left.is_empty() {
                            unsettled.extend(left.into_iter().rev());
                            continue;
                        }
                        Err(cannot_exclude(rules, reason))
                    }
                },
            };
            variants += usize::from(attempt.is_ok());
            attempts.push(attempt.map(|form| vec![form]));
        }
        any_of(attempts).map_err(nothing(rules, ROOT))
    }

    fn describe(&mut self, outline: &Outline<'a>) -> Result<Form, Fault> {
        let on_names = outline.held().filter_map(|(_, rule)| match rule {
            Rule::KeyNames(names) => Some(Claim::Holds(*names)),
            _ => None,
        });
        let on_names: Claims = on_names.collect();
        if on_names.is_empty() {
            return describe(self.rules, outline, None);
        }
        let strings = Shape::Open(Outline::new(self.rules, Kind::String));
        let names = self.solve(vec![strings], &on_names).unwrap_or_default();
        describe(self.rules, outline, Some(&names))
    }

    fn assume_all(&mut self, shape: Shape<'a>, claims: &[Claim]) -> Shapes<'a> {
        let rules = self.rules;
        let mut shapes = vec![shape];
        for &claim in claims {
            let share = match shapes.len() {
                1 => usize::MAX,
                count => MAX_COMBINATIONS.div_ceil(count),
            };
            let attempts = shapes.into_iter().map(|shape| {
                let mut narrower = match claim {
                    Claim::Holds(id) => self.apply(shape, id)?,
                    Claim::Fails(id) => vec![self.exclude_later(shape, id, id)?],
                };
                narrower.truncate(share);
                Ok(narrower)
            });
            shapes = any_of(attempts).map_err(nothing(rules, ROOT))?;
        }
        Ok(shapes)
    }

    fn exclude_later(
        &self,
        shape: Shape<'a>,
        rule: RuleId,
        reason: RuleId,
    ) -> Result<Shape<'a>, Fault> {
        match shape {
            Shape::Open(mut outline) => {
                self.rules.spend(1)?;
                outline.exclusions.push(Exclusion { rule, reason });
                Ok(Shape::Open(outline))
            }
            Shape::Constants(values) => self.keep(values, Claim::Fails(rule)),
        }
    }

    fn keep(&self, mut values: Vec<&'a Value>, claim: Claim) -> Result<Shape<'a>, Fault> {
        let are_words = values.iter().all(|value| Kind::of(value).is_none());
        values.retain(|value| meets(self.rules, claim, value));
        if values.is_empty() {
            let (Claim::Holds(id) | Claim::Fails(id)) = claim;
            let cause = if are_words {
                Cause::OtherType
            } else {
                Cause::Impossible
            };
            return Err(self.rules.fault(cause, id, "this rules out every constant"));
        }
        Ok(Shape::Constants(values))
    }

    /// Runs `work` unless the claim leads back to itself, as references may.
    fn guarded<T>(
        &mut self,
        claim: Claim,
        outline: &Outline,
        work: impl FnOnce(&mut Self) -> T,
    ) -> Result<T, Fault> {
        self.rules
            .spend(4 + (outline.facts.len() + outline.exclusions.len()) / 8)?;
        if self.path.len() == MAX_DEPTH || self.path.contains(&claim) {
            let (Claim::Holds(id) | Claim::Fails(id)) = claim;
            return Err(self
                .rules
                .omit(id, "references form a circle, or too long a chain"));
        }
        self.path.push(claim);
        let outcome = work(self);
        self.path.pop();
        Ok(outcome)
    }

    /// Narrows a shape to the values that meet a rule.
    fn apply(&mut self, shape: Shape<'a>, id: RuleId) -> Shapes<'a> {
        match shape {
            Shape::Constants(values) => Ok(vec![self.keep(values, Claim::Holds(id))?]),
            Shape::Open(outline) => self.guarded(Claim::Holds(id), &outline, |solver| {
                solver.apply_to(outline.clone(), id)
            })?,
        }
    }

    fn apply_to(&mut self, mut outline: Outline<'a>, id: RuleId) -> Shapes<'a> {
        let rules = self.rules;
        let kind = outline.kind;
        let other_type = || {
            let problem = "this allows no type that the keywords before it allow";
            rules.fault(Cause::OtherType, id, problem)
        };
        match &rules[id] {
            Rule::All(parts) => {
                let claims: Claims = parts.iter().copied().map(Claim::Holds).collect();
                return self.assume_all(Shape::Open(outline), &claims);
            }
            Rule::Any(branches) => return self.choose(&outline, id, branches, false),
            Rule::One(branches) => return self.choose(&outline, id, branches, true),
            Rule::Not(inner) => {
                return Ok(vec![self.exclude_later(
                    Shape::Open(outline),
                    *inner,
                    id,
                )?]);
            }
            Rule::Advisory(inner) => return self.apply(Shape::Open(outline), *inner),
            &Rule::Unevaluated {
                kind: subject,
                evaluated,
                rest,
            } => {
                let first = outline.facts.len();
                let mut shapes = self.apply(Shape::Open(outline), evaluated)?;
                for shape in &mut shapes {
                    if let Shape::Open(outline) = shape
                        && kind == subject
                    {
                        outline.facts.push(Fact::Unevaluated { first, rest });
                    }
                }
                return Ok(shapes);
            }
            Rule::Unenforceable(problem) => return Err(rules.omit(id, *problem)),
            Rule::Choices(choices) => {
                rules.spend(choices.len())?;
                let values: Vec<_> = choices
                    .iter()
                    .filter(|choice| Kind::of(choice) == Some(kind))
                    .collect();
                if values.is_empty() {
                    return Err(other_type());
                }
                let mut claims: Claims = outline.claims().collect();
                claims.extend(
                    outline
                        .exclusions
                        .iter()
                        .map(|exclusion| Claim::Fails(exclusion.rule)),
                );
                return self.assume_all(Shape::Constants(values), &claims);
            }
            Rule::Types(names) if names.contains(&kind.name()) => {}
            Rule::Types(names) if kind == Kind::Number && names.contains(&"integer") => {
                outline.facts.push(Fact::Claim(Claim::Holds(id)));
            }
            Rule::Types(_) => return Err(other_type()),
            rule if rule.subject() == Some(kind) => {
                outline.facts.push(Fact::Claim(Claim::Holds(id)))
            }
            _ => {}
        }
        Ok(vec![Shape::Open(outline)])
    }

    fn choose(
        &mut self,
        outline: &Outline<'a>,
        id: RuleId,
        branches: &[RuleId],
        only_one: bool,
    ) -> Shapes<'a> {
        let rules = self.rules;
        let attempts = branches.iter().enumerate().map(|(index, &branch)| {
            let shapes = self.apply(Shape::Open(outline.clone()), branch)?;
            rules.spend(8 * shapes.len())?;
            let rivals = if only_one { branches } else { &[] };
            let attempts = shapes.into_iter().map(|mut shape| {
                self.check_members(&shape)?;
                for (_, &rival) in rivals
                    .iter()
                    .enumerate()
                    .filter(|(other, _)| *other != index)
                {
                    shape = self
                        .exclude_later(shape, rival, id)
                        .map_err(|_| cannot_exclude(rules, id))?;
                }
                Ok(vec![shape])
            });
            any_of(attempts).map_err(nothing(rules, id))
        });
        any_of(attempts).map_err(nothing(rules, id))
    }

    /// Estimates whether some value meets the claims. It errs on the side of yes.
    fn estimate(&mut self, claims: &Claims) -> Result<(), Fault> {
        let is_too_deep = self.unfinished.len() > MAX_ESTIMATE_DEPTH;
        if !self.known.contains_key(claims) && (is_too_deep || self.unfinished.contains(claims)) {
            return Ok(());
        }
        self.forms(claims).map(drop)
    }

    /// Finds hopeless objects early, before later choices multiply them.
    fn check_members(&mut self, shape: &Shape<'a>) -> Result<(), Fault> {
        let Shape::Open(outline) = shape else {
            return Ok(());
        };
        for key in outline.required_keys() {
            self.rules.spend(10 + outline.facts.len())?;
            let claims = outline.member(key);
            // It takes two claims to contradict one another, unless one is `false`.
            let is_false =
                |claim: &Claim| matches!(claim, Claim::Holds(id) if self.rules[*id].is_false());
            if claims.len() > 1 || claims.iter().any(is_false) {
                self.estimate(&claims)?;
            }
        }
        Ok(())
    }

    /// Narrows a shape to values that fail a rule. There may be none.
    fn exclude(&mut self, shape: Shape<'a>, id: RuleId) -> Vec<Shape<'a>> {
        let claim = Claim::Fails(id);
        match shape {
            Shape::Constants(values) => self.keep(values, claim).into_iter().collect(),
            Shape::Open(outline) => {
                let left =
                    self.guarded(claim, &outline, |solver| solver.exclude_from(&outline, id));
                left.unwrap_or_default()
            }
        }
    }

    fn exclude_from(&mut self, outline: &Outline<'a>, id: RuleId) -> Vec<Shape<'a>> {
        let rules = self.rules;
        let kind = outline.kind;
        let whole = || Shape::Open(outline.clone());
        let failing = |is_loss| {
            vec![Shape::Open(
                outline.with(Fact::Claim(Claim::Fails(id)), is_loss),
            )]
        };
        match &rules[id] {
            Rule::All(parts) => cheapest(
                outline,
                parts.iter().map(|&part| self.exclude(whole(), part)),
            ),
            Rule::Any(branches) | Rule::One(branches) => {
                let mut shapes = vec![whole()];
                for &branch in branches {
                    let left = shapes
                        .into_iter()
                        .flat_map(|shape| self.exclude(shape, branch));
                    shapes = left.take(MAX_VARIANTS).collect();
                }
                shapes
            }
            Rule::Not(inner) => {
                let mut narrower = outline.clone();
                narrower.losses += 1;
                self.apply(Shape::Open(narrower), *inner)
                    .unwrap_or_default()
            }
            Rule::Unevaluated { evaluated, .. } => self.exclude(whole(), *evaluated),
            Rule::Types(names) if names.contains(&kind.name()) => Vec::new(),
            Rule::Types(names) if kind == Kind::Number && names.contains(&"integer") => {
                let is_integer = outline
                    .held()
                    .any(|(_, rule)| matches!(rule, Rule::Types(_)));
                if is_integer {
                    Vec::new()
                } else {
                    failing(true)
                }
            }
            Rule::Choices(choices)
                if choices.iter().any(|choice| Kind::of(choice) == Some(kind)) =>
            {
                failing(true)
            }
            Rule::Types(_) | Rule::Choices(_) => vec![whole()],
            rule if rule.subject() != Some(kind) => Vec::new(),
            Rule::Bound(_) | Rule::Pattern(_) => failing(true),
            Rule::Size(_, range) => {
                let size = outline.size();
                if range.contains(size.start()) && range.contains(size.end()) {
                    return Vec::new();
                }
                failing(range.contains(size.start()) || range.contains(size.end()))
            }
            Rule::Required(keys) => self.leave_out_key(outline, keys),
            Rule::Properties(properties) => self.spoil_member(outline, properties),
            Rule::Items { prefix, rest } => self.spoil_item(outline, prefix.iter().chain(rest)),
            _ => Vec::new(),
        }
    }

    fn leave_out_key(&self, outline: &Outline<'a>, keys: &'a [String]) -> Vec<Shape<'a>> {
        let required = outline.required_keys();
        let listed = outline.listed_keys();
        if self
            .rules
            .spend(listed.len() + keys.len() * (1 + outline.facts.len()))
            .is_err()
        {
            return Vec::new();
        }
        let optional = keys
            .iter()
            .map(String::as_str)
            .filter(|key| !required.contains(key));
        let ways = optional.map(|key| {
            let is_loss = listed.contains(key) && !outline.facts.contains(&Fact::Absent(key));
            vec![Shape::Open(outline.with(Fact::Absent(key), is_loss))]
        });
        cheapest(outline, ways)
    }

    /// Gives an object a member that fails `properties`. No key is invented for that, unless the
    /// object lists none.
    fn spoil_member(
        &mut self,
        outline: &Outline<'a>,
        properties: &'a Properties,
    ) -> Vec<Shape<'a>> {
        let required = outline.required_keys();
        if self.rules.spend(required.len()).is_err() {
            return Vec::new();
        }
        if required
            .iter()
            .any(|key| self.has_other_tag(outline, key, properties))
        {
            return vec![Shape::Open(outline.clone())];
        }
        let mut keys = required.clone();
        keys.extend(outline.listed_keys());
        if outline.properties().next().is_none() {
            keys.extend(properties.named.keys().map(String::as_str));
        }
        if self.rules.spend(keys.len()).is_err() {
            return Vec::new();
        }
        let mut ways = Vec::new();
        for key in keys {
            if self
                .rules
                .spend(10 + outline.facts.len() + properties.patterns.len())
                .is_err()
            {
                break;
            }
            if outline.facts.contains(&Fact::Absent(key)) {
                continue;
            }
            let member = outline.member(key);
            for applicable in properties
                .rules_for(key, self.rules)
                .iter()
                .filter(|applicable| applicable.is_sure)
            {
                let Some(overlap) = self.overlap(&member, applicable.rule) else {
                    continue;
                };
                let is_loss = overlap == Overlap::Partial || !required.contains(key);
                let way =
                    Shape::Open(outline.with(Fact::MemberFails(key, applicable.rule), is_loss));
                if !is_loss || overlap == Overlap::OtherTag {
                    return vec![way];
                }
                ways.push(way);
            }
        }
        ways.truncate(MAX_VARIANTS);
        ways
    }

    /// Whether a member has only constants that `properties` does not allow. This is the common case
    /// of a union, and needs neither an estimate nor another fact.
    fn has_other_tag(&self, outline: &Outline, key: &str, properties: &Properties) -> bool {
        let rules = self.rules;
        let Some(&other) = properties.named.get(key) else {
            return false;
        };
        let mut own = outline
            .properties()
            .filter_map(|(_, own)| own.named.get(key));
        rules.spend(outline.facts.len()).is_ok()
            && own.any(|&own| lists_only_failing(rules, rules.target(own), other))
    }

    fn spoil_item(
        &mut self,
        outline: &Outline<'a>,
        item_rules: impl Iterator<Item = &'a RuleId>,
    ) -> Vec<Shape<'a>> {
        let (least, most) = outline.size().into_inner();
        let ways = item_rules.take(most).enumerate().map(|(index, &rule)| {
            let Some(overlap) = self.overlap(&outline.item(index), rule) else {
                return Vec::new();
            };
            let is_loss = overlap == Overlap::Partial || index >= least;
            vec![Shape::Open(
                outline.with(Fact::ItemFails(index, rule), is_loss),
            )]
        });
        cheapest(outline, ways)
    }

    /// Estimates how many values of a member or an item meet a rule. Returns `None` if all do.
    fn overlap(&mut self, claims: &Claims, rule: RuleId) -> Option<Overlap> {
        self.rules.spend(10 + claims.len()).ok()?;
        let rule = self.rules.target(rule);
        // Earlier exclusions would make each list of claims a new one.
        let held = claims
            .iter()
            .copied()
            .filter(|claim| matches!(claim, Claim::Holds(_)));
        let held: Claims = held.collect();
        if held.contains(&Claim::Holds(rule)) {
            return None;
        }
        let with = |claim| [held.as_slice(), &[claim]].concat();
        let failing = with(Claim::Fails(rule));
        self.estimate(&failing).ok()?;
        if self.estimate(&with(Claim::Holds(rule))).is_ok() {
            return Some(Overlap::Partial);
        }
        let is_tag = match self.known.get(&failing) {
            Some(Ok(forms)) => matches!(&forms[..], [Form::Constants(values)] if values.len() == 1),
            _ => false,
        };
        Some(if is_tag {
            Overlap::OtherTag
        } else {
            Overlap::Disjoint
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Overlap {
    Partial,
    Disjoint,
    /// It is disjoint, and the member has only one value.
    OtherTag,
}

/// Returns the first way to fail a rule that loses none of the outline's values, or else several.
fn cheapest<'a>(outline: &Outline, ways: impl Iterator<Item = Vec<Shape<'a>>>) -> Vec<Shape<'a>> {
    let is_whole =
        |shape: &Shape| matches!(shape, Shape::Open(left) if left.losses == outline.losses);
    let mut shapes = Vec::new();
    for way in ways {
        if way.iter().any(is_whole) {
            return way;
        }
        shapes.extend(way);
        shapes.truncate(MAX_VARIANTS);
    }
    shapes
}

/// Supplies the fault of a choice that has no branches.
fn nothing(rules: &Rules, id: RuleId) -> impl FnOnce(Option<Fault>) -> Fault {
    move |fault| fault.unwrap_or_else(|| rules.fault(Cause::Impossible, id, "this allows no value"))
}

fn cannot_exclude(rules: &Rules, reason: RuleId) -> Fault {
    let problem = match rules.place(reason).keyword {
        "oneOf" => {
            "every answer may match two branches of `oneOf`; use `anyOf`, or give each branch a key \
             with its own `const`"
        }
        "not" => "no answer is sure to fail the schema in `not`",
        _ => "every answer may match this, but must not",
    };
    rules.fault(Cause::Unenforceable, reason, problem)
}
