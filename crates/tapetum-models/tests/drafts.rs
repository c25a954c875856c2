//! A layer for multi-token prediction changes no answer, so only its own logits can show that it is right.

use std::ops::Range;

use serde::Deserialize;
use tapetum_kernels::cpu::{Cpu, InstructionSet};
use tapetum_kernels::{DType, PagedRun, StateSegment};
use tapetum_models::checkpoint::{Checkpoint, HubOptions};
use tapetum_models::{Batch, CacheSize, Capacity, Decoder, ModelSpec, SpecOverrides, Weights};

const FAMILIES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/families");
const PAGES: [u32; 2] = [1, 0];
const MAX_GAP: f32 = 1e-4;

/// What `transformers` drafts after each token but the last: its likeliest tokens, with their log-probabilities.
#[derive(Deserialize)]
struct Recorded {
    tokens: Vec<u32>,
    drafts: Vec<Vec<(usize, f32)>>,
}

fn load(variant: &str, ranks: usize) -> Decoder {
    let checkpoint = Checkpoint::open(
        &format!("{FAMILIES}/{variant}/checkpoint"),
        &HubOptions::default(),
    )
    .unwrap();
    let spec = ModelSpec::read(checkpoint, SpecOverrides::default()).unwrap();
    let cpu = Cpu::new(InstructionSet::Portable, 1).unwrap();
    let ranks: Vec<_> = (0..ranks).map(|_| cpu.backend(DType::F32)).collect();
    let capacity = Capacity {
        step_tokens: 64,
        context: 64,
        sequences: 1,
        drafts: true,
    };
    let weights = Weights::open(&spec, None).unwrap();
    let mut decoder = weights.load(&ranks, capacity).unwrap().0.decoder;
    let size = CacheSize {
        pages: PAGES.len(),
        sliding_pages: 0,
        state_slots: 1,
    };
    decoder.reserve_cache(size).unwrap();
    decoder
}

/// Makes a batch for the cache's `places`, whose tokens and positions are `shift` further on.
fn batch(tokens: &[u32], places: Range<usize>, shift: usize) -> Batch<'static> {
    let rows = 0..places.len();
    let shifted = places.start + shift..places.end + shift;
    Batch {
        tokens: tokens[shifted.clone()].to_vec(),
        positions: shifted.map(|index| [index as u32; 3]).collect(),
        frequency_sets: vec![0; rows.len()],
        visible: places.clone().map(|index| index..index + 1).collect(),
        runs: vec![PagedRun {
            rows: rows.clone(),
            start: places.start,
            pages: &PAGES,
        }],
        states: vec![StateSegment {
            rows: rows.clone(),
            from: (places.start > 0).then_some(0),
            to: 0,
        }],
        wanted_rows: (0..rows.end as u32).collect(),
        ..Batch::default()
    }
}

fn check(variant: &str, ranks: usize) {
    let recorded = std::fs::read(format!("{FAMILIES}/{variant}/drafts.json")).unwrap();
    let Recorded { tokens, drafts } = serde_json::from_slice(&recorded).unwrap();
    let mut decoder = load(variant, ranks);
    for places in [0..9, 9..10, 10..drafts.len()] {
        decoder.forward(batch(&tokens, places.clone(), 0));
        let shifted = batch(&tokens, places.clone(), 1);
        decoder.draft(&shifted, &shifted.wanted_rows);
        for (row, place) in (0..).zip(places) {
            let logits = decoder.read_logits(row);
            let total: f32 = logits.iter().map(|logit| logit.exp()).sum();
            for &(token, expected) in &drafts[place] {
                let gap = (logits[token] - total.ln() - expected).abs();
                assert!(gap < MAX_GAP, "{variant}, after token {place}: {gap}");
            }
        }
    }
}

#[test]
fn the_drafts_are_those_of_transformers_on_one_rank_and_on_two() {
    for variant in ["qwen3_5", "qwen3_5_moe", "glm_ocr"] {
        check(variant, 1);
        check(variant, 2);
    }
}
