//! Checks that each format is read as its publisher writes it, wherever its text is cut.

use std::sync::Arc;

use fastrand::Rng;
use serde_json::{Value, json};

use super::{
    ArgumentTypes, CallFormat, Delta, Offer, Output, Reader, Reasoning, ReasoningFormat, Signature,
    ValueTypes,
};

const NAMES: [&str; 3] = ["look", "look_up", "wait"];
const ANY_TYPE: ValueTypes = ValueTypes {
    null: true,
    boolean: true,
    number: true,
    array: true,
    object: true,
};

/// The reasoning, the text, and each call's name and arguments.
type Reply = (String, String, Vec<(String, String)>);

/// The argument `text` is a string, and any other may be anything.
fn reader(reasoning: Option<Reasoning>, format: &'static CallFormat) -> Reader {
    let signature = |name: &str| Signature {
        name: name.to_owned(),
        types: ArgumentTypes {
            listed: [("text".to_owned(), ValueTypes::default())].into(),
            others: ANY_TYPE,
        },
    };
    let offer = Offer {
        format,
        functions: NAMES.map(signature).into(),
        follows_text: !format.marker.is_empty(),
        parallel: format.has_name,
    };
    Reader::new(reasoning, Some(Arc::new(offer)))
}

fn read<'a>(reader: &Reader, pieces: impl IntoIterator<Item = &'a str>) -> Reply {
    let mut reader = reader.clone();
    let mut deltas = Vec::new();
    for piece in pieces {
        deltas.extend(reader.read(piece, false));
    }
    deltas.extend(reader.read("", true));
    for delta in &deltas {
        if let Delta::Reasoning(text) | Delta::Text(text) | Delta::Arguments { text, .. } = delta {
            assert!(!text.is_empty());
        }
    }
    let output: Output = deltas.into_iter().collect();
    let calls = output.calls.into_iter();
    let calls = calls.map(|call| (call.name, call.arguments));
    (output.reasoning, output.text, calls.collect())
}

/// Reads the answer whole, in two pieces for a cut at each byte, and a character at a time. All must agree. As in the
/// engine, a character that is cut goes with the piece that completes it.
fn read_with_every_cut(reader: &Reader, answer: &str) -> Reply {
    let whole = read(reader, [answer]);
    for byte in 0..answer.len() {
        let (first, second) = answer.split_at(answer.floor_char_boundary(byte));
        assert_eq!(read(reader, [first, second]), whole, "{first:?} {second:?}");
    }
    assert_eq!(read(reader, answer.split_inclusive(|_: char| true)), whole);
    whole
}

fn parsed(calls: &[(String, String)]) -> Vec<(&str, Value)> {
    let parse = |arguments: &str| serde_json::from_str(arguments).expect(arguments);
    let calls = calls.iter();
    calls
        .map(|(name, arguments)| (name.as_str(), parse(arguments)))
        .collect()
}

/// No marker is whole in it, but many begin.
fn random_text(random: &mut Rng) -> String {
    let scraps: Vec<&str> =
        "a~ ~\n~é~🦉~\"~'~\\~<~{~]~,~=~12~None~</thin~<tool_c~\n</param~</arg_~<|\"~[TOOL"
            .split('~')
            .collect();
    let length = random.usize(..6);
    (0..length)
        .map(|_| scraps[random.usize(..scraps.len())])
        .collect()
}

fn random_value(random: &mut Rng, depth: usize) -> Value {
    match random.usize(..if depth == 0 { 5 } else { 7 }) {
        0 => Value::Null,
        1 => random.bool().into(),
        2 => random.i32(-999..999).into(),
        3 => (f64::from(random.i32(-99..99)) + 0.5).into(),
        4 => format!("x{}", random_text(random)).into(),
        5 => (0..random.usize(..3))
            .map(|_| random_value(random, depth - 1))
            .collect(),
        _ => random_arguments(random, depth - 1),
    }
}

fn random_arguments(random: &mut Rng, depth: usize) -> Value {
    let mut arguments = json!({});
    for key in ["text", "at", "two words", "null"] {
        if random.usize(..3) == 0 {
            arguments[key] = match key {
                "text" => random_text(random).into(),
                _ => random_value(random, depth),
            };
        }
    }
    arguments
}

fn every_format() -> impl Iterator<Item = &'static CallFormat> {
    CallFormat::NAMED.into_iter().chain([
        &CallFormat::MISTRAL_LIST,
        &CallFormat::BARE_LIST,
        &CallFormat::BARE_ARGUMENTS,
    ])
}

#[test]
fn the_pieces_add_up_to_the_whole_wherever_an_answer_is_cut() {
    let mut random = Rng::with_seed(0);
    for format in every_format() {
        for round in 0..30 {
            let markers = ReasoningFormat::NAMED[round % 3];
            let reasoning = Reasoning {
                format: markers,
                is_open: random.bool(),
            };
            let reader = reader(Some(reasoning), format);
            let mut answer = String::new();
            let mut thought = String::new();
            if reasoning.is_open || random.bool() {
                if !reasoning.is_open {
                    answer = format!("{}{}", markers.open, markers.label);
                }
                thought = random_text(&mut random);
                answer += &format!("\n{thought}\n{}\n\n", markers.close);
            }
            let mut text = String::new();
            if !format.marker.is_empty() && random.bool() {
                text = format!("So{}", random_text(&mut random));
            }
            answer += &text;
            let most = if format.has_name { NAMES.len() } else { 1 };
            let calls: Vec<_> = NAMES[..random.usize(1..=most)]
                .iter()
                .map(|&name| (name, random_arguments(&mut random, 2)))
                .collect();
            answer += &format.write(calls.iter().map(|(name, arguments)| (*name, arguments)));

            let reply = read_with_every_cut(&reader, &answer);
            assert_eq!(reply.0, thought.trim(), "{answer}");
            assert_eq!(reply.1, text, "{answer}");
            assert_eq!(parsed(&reply.2), calls, "{answer}");

            // An answer that is cut off or damaged is read the same way too, however it arrives.
            let end = answer.floor_char_boundary(random.usize(..answer.len()));
            read_with_every_cut(&reader, &answer[..end]);
            answer.insert_str(end, &random_text(&mut random));
            read_with_every_cut(&reader, &answer);
        }
    }
}

/// These follow each family's published chat template.
#[test]
fn calls_are_read_as_each_family_writes_them() {
    let listed = r#"[{"name": "look", "arguments": {"text": "12", "at": [1, true]}}, {"name": "wait", "arguments": {}}]"#;
    for (format, answer) in [
        (
            &CallFormat::HERMES,
            "<tool_call>\n{\"name\": \"look\", \"arguments\": {\"text\": \"12\", \"at\": [1, true]}}\n</tool_call>\n\
             <tool_call>\n{\"name\": \"wait\", \"arguments\": {}}\n</tool_call>",
        ),
        (
            &CallFormat::QWEN_XML,
            "<tool_call>\n<function=look>\n<parameter=text>\n12\n</parameter>\n<parameter=at>\n[1, true]\n\
             </parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=wait>\n</function>\n</tool_call>",
        ),
        (
            &CallFormat::GLM,
            "\n<tool_call>look\n<arg_key>text</arg_key>\n<arg_value>12</arg_value>\n<arg_key>at</arg_key>\n\
             <arg_value>[1, true]</arg_value>\n</tool_call><tool_call>wait</tool_call>",
        ),
        (
            &CallFormat::GEMMA4,
            "<|tool_call>call:look{at:[1,true],text:<|\"|>12<|\"|>}<tool_call|><|tool_call>call:wait{}<tool_call|>",
        ),
        (
            &CallFormat::MISTRAL,
            r#"[TOOL_CALLS]look[ARGS]{"text": "12", "at": [1, true]}[TOOL_CALLS]wait[ARGS]{}"#,
        ),
        (
            &CallFormat::MISTRAL_LIST,
            format!("[TOOL_CALLS] {listed}").as_str(),
        ),
        (
            &CallFormat::LFM2,
            "<|tool_call_start|>[look(text='12', at=[1, True]), wait()]<|tool_call_end|>",
        ),
    ] {
        let (_, text, calls) = read_with_every_cut(&reader(None, format), answer);
        let look = json!({"text": "12", "at": [1, true]});
        assert_eq!(parsed(&calls), [("look", look), ("wait", json!({}))]);
        assert_eq!(text, "");
    }
}

#[test]
fn what_is_not_a_call_stays_text() {
    for answer in [
        " a <tool",
        "a <tool_call>{\"name\": \"loo",
        "<tool_call>{\"name\": \"unknown\", \"arguments\": {}}</tool_call>",
        "<tool_call> is a tag",
    ] {
        let reply = read_with_every_cut(&reader(None, &CallFormat::HERMES), answer);
        assert_eq!(reply, (String::new(), answer.to_owned(), Vec::new()));
    }
}

#[test]
fn a_call_may_end_reasoning_that_was_left_open() {
    let reasoning = ReasoningFormat::THINK.after("assistant\n<think>\n");
    let answer = "Hm.\n<tool_call>\n<function=wait>\n</function>\n</tool_call>";
    let reply = read_with_every_cut(&reader(reasoning, &CallFormat::QWEN_XML), answer);
    assert_eq!(reply.0, "Hm.");
    assert_eq!(parsed(&reply.2), [("wait", json!({}))]);
}

#[test]
fn a_string_comes_out_before_it_ends() {
    for format in every_format() {
        let answer = format.write([("look", &json!({"text": "one two|three"}))]);
        let (begun, _) = answer.split_once("|three").unwrap();
        let output: Output = reader(None, format)
            .read(begun, false)
            .into_iter()
            .collect();
        assert!(output.calls[0].arguments.ends_with("\"one two"), "{answer}");
    }
}
