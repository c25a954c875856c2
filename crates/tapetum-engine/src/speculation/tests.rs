//! Counts the steps that answers take, as a step with room for every proposal would verify them.

use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tapetum_models::checkpoint::{Checkpoint, HubOptions};
use tapetum_models::{ModelSpec, SpecOverrides};

use super::{MAX_PREDICTION_BYTES, Speculation};
use crate::events::PredictionCounts;

const PAGE: &str = "Harbour report\n\
    The ferry left late on most days in March, because the\n\
    channel had to be dredged. The ferry company paid for it.\n\
    Port Ships Tons\nDover 12 3400\nCalais 17 5100\nOstend 4 900\n\
    Crews were told to expect more delays until the new\n\
    breakwater is finished, which may take until autumn.";

fn read_spec(family: &str) -> ModelSpec {
    let root = env!("CARGO_MANIFEST_DIR");
    let folder = format!("{root}/../../tests/fixtures/families/{family}/checkpoint");
    let checkpoint = Checkpoint::open(&folder, &HubOptions::default()).unwrap();
    ModelSpec::read(checkpoint, SpecOverrides::default()).unwrap()
}

/// The first has a byte-level tokenizer, and the second one from SentencePiece.
static SPECS: LazyLock<[ModelSpec; 2]> =
    LazyLock::new(|| ["llama", "internvl2_internlm2"].map(read_spec));

#[derive(Debug, Default)]
struct Cost {
    tokens: usize,
    steps: usize,
    speculative_rows: usize,
    counts: PredictionCounts,
}

fn cost_of(spec: &ModelSpec, answer: &str, predictions: &[&str]) -> Cost {
    let answer = spec.tokenizer.encode(answer, None).unwrap();
    let predictions: Vec<String> = predictions.iter().map(|&text| text.to_owned()).collect();
    let mut speculation = Speculation::new(Some(super::PredictedText::new(&predictions).into()));
    let mut cost = Cost::default();
    while cost.tokens < answer.len() {
        let guesses = speculation.tokens.clone();
        speculation.begin_verifying(guesses.len());
        let pairs = guesses.iter().zip(&answer[cost.tokens..]);
        let gained = 1 + pairs.take_while(|(guess, token)| guess == token).count();
        for &token in &answer[cost.tokens..][..gained] {
            cost.counts += speculation.verify(token, false);
        }
        cost.tokens += gained;
        cost.steps += 1;
        cost.speculative_rows += guesses.len();
        let written = &answer[..cost.tokens];
        let room = (answer.len() - cost.tokens).saturating_sub(1);
        speculation.propose(spec, written, written, gained, room);
    }
    cost
}

fn assert_tokens_a_step(answer: &str, predictions: &[&str], least: f64) {
    for spec in &*SPECS {
        let cost = cost_of(spec, answer, predictions);
        assert!(cost.tokens as f64 >= least * cost.steps as f64, "{cost:?}");
    }
}

#[test]
fn an_exact_prediction_is_accepted_whole() {
    let code = "fn main() {\n    let größe = 3;\n\n\tprintln!(\"{größe}\");\n}";
    for answer in [PAGE, code] {
        assert_tokens_a_step(answer, &[answer], 5.0);
    }
    let cost = cost_of(&SPECS[0], PAGE, &[PAGE]);
    assert_eq!(cost.counts.accepted, cost.tokens - cost.steps);
    assert_eq!(cost.counts.rejected, 0);
}

#[test]
fn copying_resumes_after_markup_and_across_joined_lines() {
    let doctags = "<title><loc_59><loc_40>Harbour report</title>\n\
        <text><loc_58><loc_79>The ferry left late on most days in March, because the channel had \
        to be dredged. The ferry company paid for it.</text>\n\
        <otsl><loc_58><loc_196><fcel>Port<fcel>Ships<fcel>Tons<nl><fcel>Dover<fcel>12<fcel>3400<nl>\
        <fcel>Calais<fcel>17<fcel>5100<nl><fcel>Ostend<fcel>4<fcel>900<nl></otsl>\n\
        <text><loc_58><loc_287>Crews were told to expect more delays until the new breakwater is \
        finished, which may take until autumn.</text>";
    assert_tokens_a_step(doctags, &[PAGE], 2.0);
    let markdown = "# Harbour report\n\nThe ferry left late on most days in March, because the \
        channel had to be dredged. The ferry company paid for it.\n\n| Port | Ships | Tons |\n\
        |---|---|---|\n| Dover | 12 | 3400 |\n| Calais | 17 | 5100 |\n| Ostend | 4 | 900 |\n\n\
        Crews were told to expect more delays until the new breakwater is finished, which may \
        take until autumn.";
    assert_tokens_a_step(markdown, &[PAGE], 2.5);
}

#[test]
fn the_cursor_finds_the_answer_after_a_misreading_and_in_another_order() {
    assert_tokens_a_step(&PAGE.replace("March", "Marsh"), &[PAGE], 4.0);
    let (first, second) = PAGE.split_once("Port").unwrap();
    let filler = "0123456789 ".repeat(1000);
    assert_tokens_a_step(PAGE, &[second, &filler, first], 3.5);
}

#[test]
fn a_wrong_prediction_costs_few_rows() {
    let answer = "I cannot tell from this picture who signed the letter, since the lower third of \
        it is torn off. What remains suggests that it was written in a hurry, with a broad pen.";
    for spec in &*SPECS {
        let cost = cost_of(spec, answer, &[PAGE]);
        let without = cost_of(spec, answer, &[]);
        let extra_rows = cost
            .speculative_rows
            .saturating_sub(without.speculative_rows);
        assert!(extra_rows <= cost.tokens / 4, "{cost:?}");
    }
}

#[test]
fn no_more_than_the_limit_is_read() {
    let filler = "#".repeat(MAX_PREDICTION_BYTES);
    let cost = cost_of(&SPECS[0], PAGE, &[&filler, PAGE]);
    assert_eq!(cost.counts.accepted, 0);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_answer_is_followed_through_any_predictions(
        answer in "[ab1é🦉<> \n]{1,60}",
        first in "[ab1é🦉 \n]{0,40}",
        second in "[ab \t]{0,40}",
    ) {
        for spec in &*SPECS {
            let cost = cost_of(spec, &answer, &[&first, &second]);
            prop_assert!(cost.counts.accepted <= cost.tokens - cost.steps);
            prop_assert!(cost.counts.accepted + cost.counts.rejected <= cost.speculative_rows);
        }
    }
}
