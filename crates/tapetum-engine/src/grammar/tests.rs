//! Checks that narrowing keeps the values that people want, and that the budget holds.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use llguidance::toktrie::ApproximateTokEnv;
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};
use tapetum_kernels::Edits;

use super::budget::Budget;
use super::{Constraint, Grammar};

/// Each byte is a token.
fn matcher(constraint: &Constraint) -> Matcher {
    let mut factory = ParserFactory::new_simple(&ApproximateTokEnv::single_byte_env()).unwrap();
    let parser = factory.quiet().create_parser(constraint.grammar().unwrap());
    Matcher::new(Ok(parser.unwrap()))
}

fn language(schema: &Value) -> impl Fn(&str) -> bool + use<> {
    let start = matcher(&Constraint::JsonSchema(schema.clone()));
    move |text| {
        let tokens: Vec<u32> = text.bytes().map(u32::from).collect();
        let mut matcher = start.clone();
        matcher.consume_tokens(&tokens).is_ok() && matcher.is_accepting().unwrap()
    }
}

#[test]
fn a_number_is_allowed_exactly_if_it_is_within_its_bounds() {
    let mut random = fastrand::Rng::with_seed(0);
    let mut number = || {
        let digits = 10_i32.pow(random.u32(0..5));
        f64::from(random.i32(-digits..=digits)) / 10_f64.powi(random.i32(0..3)) + 0.0
    };
    for round in 0..120 {
        let lower = number();
        let upper = ((lower + number().abs() + 6.0) * 100.0).round() / 100.0;
        let is_exclusive = round % 2 == 0;
        let mut schema = if is_exclusive {
            json!({"exclusiveMinimum": lower, "exclusiveMaximum": upper})
        } else {
            json!({"minimum": lower, "maximum": upper})
        };
        let step = [None, Some(1.0), Some(0.25), Some(5.0)][round / 2 % 4];
        if let Some(step) = step {
            schema["multipleOf"] = step.into();
        }
        let allows = language(&schema);
        let edges = [
            lower,
            upper,
            lower.ceil(),
            lower.floor(),
            upper.ceil(),
            upper.floor(),
        ];
        for value in (0..40)
            .map(|_| number())
            .chain(edges.map(|edge| edge + 0.0))
        {
            let is_edge = value == lower || value == upper;
            let is_inside = (lower..=upper).contains(&value) && !(is_exclusive && is_edge);
            let is_valid = is_inside && step.is_none_or(|step| value % step == 0.0);
            let is_allowed = allows(&value.to_string());
            assert_eq!(is_allowed, is_valid, "{value} under {schema}");
        }
    }
}

#[test]
fn keys_are_allowed_exactly_if_their_number_fits() {
    let keys = ["a", "b", "c", "d", "e"];
    let properties: Value = keys.iter().map(|&key| (key, json!({"const": 1}))).collect();
    for required in [&[][..], &["c"], &["a", "e"]] {
        for (least, most) in [(0, 5), (1, 5), (2, 2), (0, 3), (3, 5), (2, 4), (5, 9)] {
            let allows = language(&json!({
                "properties": properties,
                "required": required,
                "minProperties": least,
                "maxProperties": most,
            }));
            for subset in 0..32 {
                let present = (0..5).filter(|bit| subset >> bit & 1 == 1);
                let object: serde_json::Map<_, _> = present
                    .map(|bit| (keys[bit].to_owned(), json!(1)))
                    .collect();
                let is_valid = (least..=most).contains(&object.len())
                    && required.iter().all(|key| object.contains_key(*key));
                let text = Value::from(object).to_string();
                assert_eq!(
                    allows(&text),
                    is_valid,
                    "{text}, {least} to {most} with {required:?}"
                );
            }
        }
    }
}

#[test]
fn narrowing_keeps_ordinary_values() {
    let text = json!({"type": "string"});
    let tagged = |tag| json!({"properties": {"type": {"const": tag}, "note": text}});
    let cases = [
        (
            json!({"exclusiveMaximum": 1}),
            vec![json!(0.9), json!(-3), json!("a")],
        ),
        (
            json!({"maximum": i64::MAX, "type": "integer"}),
            vec![json!(i64::MAX)],
        ),
        (
            json!({"multipleOf": 0.01, "minimum": 0}),
            vec![json!(0.07), json!(19.9), json!(3)],
        ),
        (
            json!({"not": {"enum": ["a", 1]}}),
            vec![json!("aé"), json!(""), json!(1.5), json!(null)],
        ),
        (json!({"pattern": "^(?!x)\\S+$"}), vec![json!("a\"é\\")]),
        (json!({"pattern": "(?i)b[\\w-.]"}), vec![json!("aB-\n")]),
        (
            json!({"format": "email"}),
            vec![json!("a.b+c@mail.example.org")],
        ),
        (
            json!({"format": "uri"}),
            vec![json!("https://a.org:8/b%20c?d=e#f"), json!("urn:a:b")],
        ),
        (
            json!({"format": "ipv6"}),
            vec![json!("::1"), json!("2001:db8::8a2e:370:7334")],
        ),
        (
            json!({"format": "regex"}),
            vec![json!("^[a-z]+(\\d{2}|x)?$")],
        ),
        (
            json!({"uniqueItems": true, "items": {"enum": [1, 12, "a"]}}),
            vec![json!(["a", 12, 1]), json!([])],
        ),
        (
            json!({"prefixItems": [text, {"type": "null"}]}),
            vec![json!(["a"]), json!(["a", null, 1, 2])],
        ),
        (
            json!({"propertyNames": text, "additionalProperties": text}),
            vec![json!({"b": "", "a": ""})],
        ),
        (
            json!({"oneOf": [tagged("a"), tagged("b")]}),
            vec![json!({"type": "a"}), json!({"type": "b", "note": ""})],
        ),
        (
            json!({"properties": {"a": text, "b": text}, "dependentRequired": {"a": ["b"]}}),
            vec![json!({}), json!({"b": ""}), json!({"a": "", "b": ""})],
        ),
    ];
    for (schema, values) in cases {
        let allows = language(&schema);
        for value in values {
            assert!(allows(&value.to_string()), "{value} under {schema}");
        }
    }
}

/// Follows a text with and without a budget, and checks that the masks agree. Returns how many
/// tokens went to the request's own thread.
fn tokens_set_aside(constraint: &Constraint, text: &str) -> usize {
    let wakes = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&wakes);
    let budget = Budget::new(Arc::new(move || {
        counter.fetch_add(1, Relaxed);
    }));
    let mut grammars = [Some(budget), None].map(|budget| Grammar::new(matcher(constraint), budget));
    for byte in text.bytes() {
        let [budgeted, plain] = grammars.each_mut().map(|grammar| {
            let mut edits = Edits::NONE;
            grammar.restrict(&mut edits, 9, &[]).unwrap();
            grammar.accept(byte.into()).unwrap();
            edits.allowed
        });
        assert_eq!(budgeted, plain);
    }
    wakes.load(Relaxed)
}

#[test]
fn only_an_ambiguous_grammar_leaves_the_engines_thread() {
    let grammar = |rule| Constraint::Grammar(format!("root ::= s\ns ::= {rule} | [a-z ]"));
    let text = "a".repeat(300);
    assert!(tokens_set_aside(&grammar("s s"), &text) > 150);
    assert_eq!(tokens_set_aside(&grammar("s [a-z ]"), &text), 0);
    let json = json!({"a": [1, 2.5, {"b": text}]}).to_string();
    assert_eq!(
        tokens_set_aside(&Constraint::JsonSchema(json!({})), &json),
        0
    );
}
