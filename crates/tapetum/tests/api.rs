//! The Rust API, on a tiny checkpoint, against what `transformers` recorded for it.

use serde_json::Value;
use tapetum::{Message, Model, Options, PoolingOptions};

const FIXTURE: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../../tests/fixtures/families/idefics3"
);
const PICTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/sample.png");

fn load() -> Model {
    Model::load_with(&format!("{FIXTURE}/checkpoint"), &["--dtype", "float32"]).unwrap()
}

#[test]
fn a_prompt_has_the_recorded_length_and_a_stream_has_the_answers_text() {
    let cases: Value =
        serde_json::from_slice(&std::fs::read(format!("{FIXTURE}/cases.json")).unwrap()).unwrap();
    let case = &cases["cases"][0];
    let question = Message::user(case["messages"][0]["content"][0]["text"].as_str().unwrap());
    let model = load();
    let options = Options::default().max_tokens(1);
    let answer = model
        .chat(std::slice::from_ref(&question), &options)
        .unwrap();
    let expected = (case["prompt_token_ids"].as_array().unwrap().len(), 1, true);
    assert_eq!(
        (
            answer.prompt_tokens,
            answer.answer_tokens,
            answer.is_cut_off
        ),
        expected
    );

    let bytes = std::fs::read(PICTURE).unwrap();
    let messages = [
        question.picture(bytes.clone()),
        Message::assistant("Yes."),
        Message::user("And?").picture(bytes),
    ];
    let options = options.max_tokens(30).temperature(1.0).seed(1);
    let model = &model;
    let streamed = std::thread::scope(|scope| {
        scope
            .spawn(|| {
                model
                    .stream(&messages, &options)
                    .unwrap()
                    .collect::<Result<String, _>>()
            })
            .join()
            .unwrap()
    });
    assert_eq!(
        streamed.unwrap(),
        model.chat(&messages, &options).unwrap().text
    );
}

/// A reader finds its objects without a table of their offsets.
const TWO_BLANK_PAGES: &str = "%PDF-1.4
1 0 obj <</Type/Catalog/Pages 2 0 R>> endobj
2 0 obj <</Type/Pages/Kids[3 0 R 4 0 R]/Count 2>> endobj
3 0 obj <</Type/Page/Parent 2 0 R/MediaBox[0 0 40 30]>> endobj
4 0 obj <</Type/Page/Parent 2 0 R/MediaBox[0 0 40 30]>> endobj
trailer <</Root 1 0 R>>
%%EOF
";

#[test]
fn each_page_of_a_document_is_a_picture_and_pages_can_be_chosen() {
    let model = load();
    let length = |message: Message, kwargs: &str| {
        let options = Options::default().max_tokens(1).media_io_kwargs(kwargs);
        let answer = model.chat(&[message], &options);
        answer
            .map(|answer| answer.prompt_tokens)
            .map_err(|error| error.to_string())
    };
    let once = Message::user("?").document(TWO_BLANK_PAGES);
    let twice = once.clone().document(TWO_BLANK_PAGES);
    let second_page = r#"{"pdf": {"pages": "2"}}"#;
    let both_pages = length(once.clone(), "{}").unwrap();
    assert_eq!(length(twice, second_page).unwrap(), both_pages);
    assert!(length(once.clone(), second_page).unwrap() < both_pages);

    let error = length(once, r#"{"video": {"fps": 0}}"#).unwrap_err();
    assert!(
        error.starts_with("`media_io_kwargs.video.fps` is 0"),
        "{error}"
    );
    let error = length(Message::user("?").video("no clip"), "{}").unwrap_err();
    assert!(error.starts_with("video 1 "), "{error}");
}

#[test]
fn an_answer_follows_its_schema() {
    let options = Options::default().json_schema(r#"{"enum": ["yes"]}"#);
    assert_eq!(
        load()
            .chat(&[Message::user("Well?")], &options)
            .unwrap()
            .text,
        r#""yes""#
    );
}

#[tokio::test]
async fn errors_have_the_servers_words_and_a_runtime_does_no_harm() {
    let error = load()
        .chat(
            &[Message::user("?").picture("no picture")],
            &Options::default(),
        )
        .unwrap_err();
    assert!(
        error
            .to_string()
            .starts_with("picture 1 is not in a picture format"),
        "{error}"
    );
    let error = Model::load_with(FIXTURE, &["--dtyp=half"]).err().unwrap();
    assert!(
        error.to_string().contains("did you mean --dtype?"),
        "{error}"
    );
}

#[tokio::test]
async fn a_long_answer_comes_whole_inside_a_runtime() {
    let options = Options::default()
        .json_schema(r#"{"type": "string", "minLength": 900}"#)
        .max_tokens(200);
    let answer = load().chat(&[Message::user("Go on.")], &options).unwrap();
    assert_eq!(answer.answer_tokens, 200);
}

#[test]
fn options_out_of_range_are_named() {
    let model = load();
    let error = |options: Options| {
        model
            .chat(&[Message::user("?")], &options)
            .unwrap_err()
            .to_string()
    };
    assert_eq!(
        error(Options::default().temperature(2.5)),
        "`temperature` is 2.5, but must be a number from 0 to 2"
    );
    assert!(error(Options::default().max_tokens(0)).starts_with("`max_tokens` is 0"));
    assert!(
        error(Options::default().json_schema("{")).starts_with("`json_schema` is not valid JSON")
    );
    assert!(error(Options::default().json_schema("7")).starts_with("`json_schema` is refused"));
}

#[test]
fn a_stream_ends_when_its_model_is_dropped() {
    let model = load();
    let options = Options::default().json_schema(r#"{"type": "string", "minLength": 100000}"#);
    let stream = model.stream(&[Message::user("Go on.")], &options).unwrap();
    drop(model);
    assert_eq!(
        stream.last().unwrap().unwrap_err().to_string(),
        "the engine has stopped"
    );
}

#[test]
fn embeddings_are_the_recorded_states_and_scores_are_their_cosines() {
    let read = |path: &str| -> Value {
        serde_json::from_slice(&std::fs::read(format!("{FIXTURE}/{path}")).unwrap()).unwrap()
    };
    let recorded = &read("../../pooling.json")["plain text"];
    let state: Vec<f32> = serde_json::from_value(recorded["last"].clone()).unwrap();
    let norm = state.iter().map(|value| value * value).sum::<f32>().sqrt();

    let flags = ["--dtype", "float32", "--runner", "pooling"];
    let model = Model::load_with(&format!("{FIXTURE}/../qwen3_vl/checkpoint"), &flags).unwrap();
    let inputs = [
        Message::user(recorded["text"].as_str().unwrap()),
        Message::user("").picture(std::fs::read(PICTURE).unwrap()),
    ];
    let options = PoolingOptions::default();
    let embeddings = model.embed(&inputs, &options).unwrap();
    assert_eq!(embeddings[0].len(), state.len());
    for (value, expected) in embeddings[0].iter().zip(&state) {
        assert!((value - expected / norm).abs() < 1e-4);
    }
    let products = embeddings[0].iter().zip(&embeddings[1]).map(|(a, b)| a * b);
    let scores = model.score(&inputs[0], &inputs[1..], &options).unwrap();
    assert!((scores[0] - products.sum::<f32>()).abs() < 1e-4);

    let short = model
        .embed(&inputs, &options.clone().dimensions(8))
        .unwrap();
    assert_eq!(short[1].len(), 8);
    assert!(model.embed(&[Message::system("Hi")], &options).is_err());
    let refusal = load().embed(&inputs, &options).unwrap_err();
    assert!(refusal.to_string().contains("--runner pooling"));
}
