//! The JSON texts of the numbers between two bounds.
//!
//! A parser rounds a number to a double, so 0.99999999999999999 is not below 1. An exclusive bound
//! therefore becomes an inclusive one on the next double.

use std::cmp::Ordering;

use serde_json::{Number, Value, json};

use super::language::Language;

/// Bounds are drawn in to this size, and out to its inverse, since their digits go into the grammar.
const LARGEST_BOUND: f64 = 1e30;
const SMALLEST_BOUND: f64 = 1e-30;
/// From here on, doubles skip whole numbers.
pub const FIRST_INEXACT: f64 = (1_u64 << 53) as f64;
/// A double keeps every decimal number of 15 digits.
const MAX_SCALED: i128 = 10_i128.pow(15) - 1;
/// llguidance works out remainders in 32 bits.
const MAX_STEP_UNITS: i128 = 100_000_000;
const MAX_STEP_DECIMALS: usize = 8;
/// A range of up to this many multiples is a list of choices.
const MAX_LISTED: i128 = 64;
/// Up to this many multiples below 1 are written out.
const MAX_FRACTIONS: i128 = 200;

const WHOLE: &str = "(?:0|[1-9][0-9]*)";
const DECIMAL: &str = r"(?:0|[1-9][0-9]*)(?:\.[0-9]+)?";
/// With more digits, a double might round the fraction away.
const FRACTIONAL: &str = r"(?:0|[1-9][0-9]{0,8})\.[0-9]{0,5}[1-9]";

pub fn compare(first: &Number, second: &Number) -> Option<Ordering> {
    match (first.as_i128(), second.as_i128()) {
        (Some(first), Some(second)) => Some(first.cmp(&second)),
        _ => first.as_f64().partial_cmp(&second.as_f64()),
    }
}

#[derive(Clone)]
pub struct Bound {
    pub limit: Number,
    pub is_upper: bool,
    pub is_exclusive: bool,
}

impl Bound {
    pub fn allows(&self, number: &Number) -> bool {
        match compare(number, &self.limit) {
            Some(Ordering::Less) => self.is_upper,
            Some(Ordering::Greater) => !self.is_upper,
            _ => !self.is_exclusive,
        }
    }

    pub fn negated(&self) -> Self {
        Self {
            limit: self.limit.clone(),
            is_upper: !self.is_upper,
            is_exclusive: !self.is_exclusive,
        }
    }

    /// The decimal text of the last number that it allows, or `None` if all of them are huge.
    fn inclusive(&self, is_integer: bool) -> Option<String> {
        // An upper bound on a number is a lower bound on its negative.
        let sign: i8 = if self.is_upper { -1 } else { 1 };
        let mut least = (f64::from(sign) * self.limit.as_f64()?).max(-LARGEST_BOUND);
        if least > LARGEST_BOUND {
            return None;
        }
        if is_integer {
            let least = match self.limit.as_i128() {
                Some(limit) => i128::from(sign) * limit + i128::from(self.is_exclusive),
                None if self.is_exclusive => least.floor() as i128 + 1,
                None => least.ceil() as i128,
            };
            return Some((i128::from(sign) * least).to_string());
        }
        if least.abs() >= FIRST_INEXACT {
            least = least.next_up();
        }
        if self.is_exclusive {
            least = least.next_up();
        }
        if least.abs() < SMALLEST_BOUND {
            least = if least > 0.0 { SMALLEST_BOUND } else { 0.0 };
        }
        // Adding zero turns -0 into 0.
        Some((f64::from(sign) * least + 0.0).to_string())
    }
}

/// The value of `multipleOf`, which is `units` divided by ten to the power of `decimals`.
#[derive(Clone, Copy, PartialEq)]
pub struct Step {
    units: i128,
    decimals: usize,
}

impl Step {
    pub const ONE: Self = Self {
        units: 1,
        decimals: 0,
    };

    /// Returns `None` if it has too many digits, or is not positive.
    pub fn new(number: &Number) -> Option<Self> {
        let text = number.as_f64()?.to_string();
        let decimals = split(&text).1.len();
        let (units, _) = scale(&text, decimals)?;
        Self { units, decimals }.checked()
    }

    fn checked(self) -> Option<Self> {
        let fits = (1..=MAX_STEP_UNITS).contains(&self.units) && self.decimals <= MAX_STEP_DECIMALS;
        fits.then_some(self)
    }

    /// The least common multiple.
    pub fn and(self, other: Self) -> Option<Self> {
        let decimals = self.decimals.max(other.decimals);
        let units = |step: Self| step.units * 10_i128.pow((decimals - step.decimals) as u32);
        let mut divisor = units(self);
        let mut remainder = units(other);
        while remainder != 0 {
            (divisor, remainder) = (remainder, divisor % remainder);
        }
        let mut units = units(self) / divisor * units(other);
        let mut decimals = decimals;
        while decimals > 0 && units % 10 == 0 {
            units /= 10;
            decimals -= 1;
        }
        Self { units, decimals }.checked()
    }

    pub fn divides(self, number: &Number) -> Option<bool> {
        let text = match number.as_i128() {
            Some(whole) => whole.to_string(),
            None => number.as_f64()?.to_string(),
        };
        let (scaled, is_exact) = scale(&text, self.decimals)?;
        Some(is_exact && scaled % self.units == 0)
    }

    /// The magnitudes of its multiples, if their fraction alone decides, as for 0.01 and 0.25.
    /// llguidance would lose some of these, such as -0.5 in steps of 0.25.
    fn syntax(self) -> Option<String> {
        let decimals = self.decimals;
        let one = 10_i128.pow(decimals as u32);
        if decimals == 0 || one % self.units != 0 {
            return None;
        }
        if self.units == 1 {
            return Some(format!(r"{WHOLE}(?:\.[0-9]{{1,{decimals}}})?"));
        }
        if one / self.units > MAX_FRACTIONS {
            return None;
        }
        let mut fractions = vec![format!("0{{1,{decimals}}}")];
        for count in 1..one / self.units {
            let digits = format!("{:0decimals$}", count * self.units);
            fractions.push(digits.trim_end_matches('0').to_owned());
            fractions.push(digits);
        }
        Some(format!(r"{WHOLE}(?:\.(?:{}))?", fractions.join("|")))
    }

    fn times(self, count: i128) -> Value {
        let scaled = (count * self.units) as i64;
        match self.decimals {
            0 => scaled.into(),
            decimals => (scaled as f64 / 10_f64.powi(decimals as i32)).into(),
        }
    }
}

fn split(text: &str) -> (&str, &str) {
    text.split_once('.').unwrap_or((text, ""))
}

/// Moves the point to the right and cuts off the fraction. Also returns whether that was zero.
fn scale(text: &str, decimals: usize) -> Option<(i128, bool)> {
    let (whole, fraction) = split(text);
    let (kept, dropped) = fraction.split_at(decimals.min(fraction.len()));
    let scaled = format!("{whole}{kept:0<decimals$}").parse().ok()?;
    Some((scaled, dropped.is_empty()))
}

/// What is asked of a number.
#[derive(Default)]
pub struct Numbers {
    pub bounds: Vec<Bound>,
    pub step: Option<Step>,
    pub is_fractional: bool,
    pub excluded: Vec<Number>,
}

pub enum Spelling {
    /// These are within the bounds, but may break the other conditions.
    Candidates(Vec<Value>),
    Language(Language),
    /// A schema for llguidance, whose lexer alone can work out remainders.
    Multiples(Value),
}

impl Numbers {
    /// Returns `None` if the conditions cannot be enforced together.
    pub fn spell(&self) -> Option<Spelling> {
        let is_integer = self.step.is_some_and(|step| step.decimals == 0);
        let lower = self.tightest(false, is_integer)?;
        let upper = self.tightest(true, is_integer)?;
        let stepped = self.step.and_then(Step::syntax);
        if let Some(step) = self.step {
            let first = first_count(lower.as_deref(), step, 1)?;
            let last = -first_count(upper.as_deref(), step, -1)?;
            let is_small = first.abs().max(last.abs()) < MAX_SCALED / step.units;
            if is_small && last - first < MAX_LISTED {
                let multiples = (first..=last).map(|count| step.times(count));
                return Some(Spelling::Candidates(multiples.collect()));
            }
            if step != Step::ONE && (stepped.is_none() || self.is_fractional) {
                let is_plain = !self.is_fractional && self.excluded.is_empty();
                return (is_plain && first <= last).then(|| multiples(step, first, last));
            }
        }
        let syntax = match (is_integer, self.is_fractional) {
            (true, true) => return Some(Spelling::Candidates(Vec::new())),
            (true, false) => WHOLE,
            _ if let Some(stepped) = &stepped => stepped.as_str(),
            (false, true) => FRACTIONAL,
            (false, false) if self.bounds.is_empty() && self.excluded.is_empty() => {
                let any = format!("-?{DECIMAL}(?:[eE][+-]?[0-9]{{1,2}})?");
                return Some(Spelling::Language(Language::Regex(any)));
            }
            (false, false) => DECIMAL,
        };
        let mut parts = vec![between(syntax, lower.as_deref(), upper.as_deref())];
        for number in &self.excluded {
            let beside = |is_upper| {
                let bound = Bound {
                    limit: number.clone(),
                    is_upper,
                    is_exclusive: true,
                };
                bound.inclusive(is_integer)
            };
            let below = between(syntax, None, Some(&beside(true)?));
            let above = between(syntax, Some(&beside(false)?), None);
            parts.push(Language::Any(vec![below, above]));
        }
        Some(Spelling::Language(Language::All(parts)))
    }

    /// The inner `None` means that this side has no bound.
    fn tightest(&self, is_upper: bool, is_integer: bool) -> Option<Option<String>> {
        let bounds = self
            .bounds
            .iter()
            .filter(|bound| bound.is_upper == is_upper);
        let tightest = bounds.reduce(|best, bound| {
            if bound.allows(&best.limit) {
                best
            } else {
                bound
            }
        });
        match tightest {
            Some(bound) => bound.inclusive(is_integer).map(Some),
            None => Some(None),
        }
    }
}

/// The least count of steps that reaches `sign` times the bound, within the digits of a double.
fn first_count(bound: Option<&str>, step: Step, sign: i128) -> Option<i128> {
    let least = -(MAX_SCALED / step.units);
    let Some(bound) = bound else {
        return Some(least);
    };
    let (scaled, is_exact) = scale(bound, step.decimals)?;
    let is_positive = bound.starts_with('-') == (sign < 0);
    let scaled = sign * scaled + i128::from(is_positive && !is_exact);
    Some((-(-scaled).div_euclid(step.units)).max(least))
}

fn multiples(step: Step, first: i128, last: i128) -> Spelling {
    Spelling::Multiples(json!({
        "type": if step.decimals == 0 { "integer" } else { "number" },
        "multipleOf": step.times(1),
        "minimum": step.times(first),
        "maximum": step.times(last),
        "x-guidance": {"whitespace_flexible": false},
    }))
}

/// The numbers from `lower` to `upper`, both included. `syntax` is that of a magnitude.
fn between(syntax: &str, lower: Option<&str>, upper: Option<&str>) -> Language {
    let is_negative = |bound: &str| bound.starts_with('-');
    let mut halves = Vec::new();
    if !upper.is_some_and(is_negative) {
        let least = lower.filter(|bound| !is_negative(bound));
        halves.push(magnitudes(syntax, least, upper));
    }
    if lower.is_none_or(is_negative) {
        let least = upper.and_then(|bound| bound.strip_prefix('-'));
        let most = lower.and_then(|bound| bound.strip_prefix('-'));
        let minus = Language::Literal('-'.into());
        halves.push(Language::Sequence(vec![
            minus,
            magnitudes(syntax, least, most),
        ]));
    }
    Language::Any(halves)
}

fn magnitudes(syntax: &str, least: Option<&str>, most: Option<&str>) -> Language {
    let mut parts = vec![Language::Regex(syntax.to_owned())];
    if let Some(least) = least {
        let equal = match split(least) {
            (whole, "") => format!(r"{whole}(?:\.0+)?"),
            (whole, fraction) => format!(r"{whole}\.{fraction}0*"),
        };
        parts.push(Language::Regex(format!("{equal}|{}", above(least))));
    }
    if let Some(most) = most {
        parts.push(Language::Regex(above(most)).complement());
    }
    Language::All(parts)
}

/// Among magnitudes, this matches those above `bound`. Such a one has a longer whole part, or starts
/// as the bound does and then has a greater digit.
fn above(bound: &str) -> String {
    let (whole, fraction) = split(bound);
    let greater = |digit: u8| format!("[0-9&&[^0-{}]]", char::from(digit));
    let mut forms = vec![format!("[0-9]{{{}}}", whole.len() + 1)];
    for (index, digit) in whole.bytes().enumerate() {
        let rest = whole.len() - index - 1;
        forms.push(format!(
            "{}{}[0-9]{{{rest}}}",
            &whole[..index],
            greater(digit)
        ));
    }
    for (index, digit) in fraction.bytes().enumerate() {
        forms.push(format!(
            r"{whole}\.{}{}",
            &fraction[..index],
            greater(digit)
        ));
    }
    forms.push(format!(r"{whole}\.{fraction}0*[1-9]"));
    format!("(?:{})[.0-9]*", forms.join("|"))
}
