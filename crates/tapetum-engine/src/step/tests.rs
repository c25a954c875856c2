//! The whole engine on a fake model. However its steps are cut and overlapped, each request must
//! get the answer that it gets alone.

use std::collections::HashSet;
use std::sync::{Arc, Barrier, LazyLock};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tapetum_kernels::sampling;
use tapetum_models::checkpoint::{Checkpoint, HubOptions};
use tapetum_models::{GenerationDefaults, ModelSpec, SpecOverrides};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::{EngineCore, Policy};
use crate::grammar::{Constraint, GrammarCompiler, Guidance};
use crate::runner::Runner;
use crate::runner::fake::{FakeRunner, logits_after};
use crate::scheduler::{Budget, Usage, Window};
use crate::tasks::{Reporter, Submission};
use crate::{
    BannedSequences, Beams, Error, Event, Input, Owner, PictureOptions, PredictedText, Prompt,
    PromptBuilder, PromptLimits, Request, Sampling,
};

/// Only its tokenizer and its settings are read.
static SPEC: LazyLock<Arc<ModelSpec>> = LazyLock::new(|| {
    let folder = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../tests/fixtures/families/llama/checkpoint"
    );
    let checkpoint = Checkpoint::open(folder, &HubOptions::default()).unwrap();
    Arc::new(ModelSpec::read(checkpoint, SpecOverrides::default()).unwrap())
});

const PLAIN: Policy = Policy {
    budget: Budget {
        pages: 200,
        window: None,
        sliding_pages: 0,
        state_slots: 0,
        sequences: 16,
        step_tokens: 512,
        step_cost: 4000,
        token_cost: 10,
        context_cost: 0,
        memory_bound_rows: 12,
    },
    prefix_caching: false,
    speculation: false,
    is_asynchronous: false,
    runs_ahead: false,
};

#[derive(Clone, Debug)]
struct Case {
    prompt_length: usize,
    max_tokens: usize,
    choices: usize,
    temperature: f32,
    presence_penalty: f32,
    stop_token: Option<u32>,
    uses_beams: bool,
    scores_prompt: bool,
}

const GREEDY: Case = Case {
    prompt_length: 40,
    max_tokens: 60,
    choices: 1,
    temperature: 0.0,
    presence_penalty: 0.0,
    stop_token: None,
    uses_beams: false,
    scores_prompt: false,
};

#[derive(Debug, Default, PartialEq)]
struct Reply {
    prompt_logprobs: Vec<f32>,
    answers: Vec<Vec<u32>>,
}

type Events = UnboundedReceiver<Result<Event, Error>>;

fn new_core(policy: Policy) -> EngineCore<FakeRunner> {
    EngineCore::new(
        FakeRunner::new(SPEC.decoder().vocabulary, policy.budget),
        Arc::clone(&SPEC),
        policy,
    )
}

/// All prompts begin alike, so they share pages.
fn prompt_tokens(case: &Case) -> Vec<u32> {
    (0..case.prompt_length as u32)
        .map(|index| 100 + index % 7)
        .collect()
}

fn build_prompt(tokens: Vec<u32>) -> Prompt {
    let prompts = PromptBuilder::new(Arc::clone(&SPEC), 4096, PromptLimits::default());
    let prompt = prompts.build(&Input::Tokens(tokens), &PictureOptions::default());
    prompt.unwrap()
}

fn submit(
    core: &mut EngineCore<FakeRunner>,
    case: &Case,
    edit: impl FnOnce(&mut Request),
) -> Events {
    let prompt = build_prompt(prompt_tokens(case));
    let mut request = Request::new(prompt, Sampling::new(&GenerationDefaults::default()));
    request.sampling.seed = 1;
    request.sampling.temperature = case.temperature;
    request.sampling.presence_penalty = case.presence_penalty;
    request.stopping.tokens.extend(case.stop_token);
    request.scoring.prompt = case.scores_prompt.then_some(0);
    request.choices = case.choices;
    request.beams = case.uses_beams.then_some(Beams {
        width: case.choices,
        length_penalty: 1.0,
    });
    edit(&mut request);
    let (sender, events) = unbounded_channel();
    core.submit(Submission {
        request,
        reporter: Reporter::new(sender),
        max_tokens: case.max_tokens,
    });
    events
}

/// Returns what the scheduler still holds when there is nothing more to do.
fn finish(core: &mut EngineCore<FakeRunner>) -> Usage {
    let mut usage = Usage::default();
    while core.step(|latest| usage = latest) {}
    usage
}

fn read(mut events: Events) -> Result<Reply, Error> {
    let mut reply = Reply::default();
    while let Ok(event) = events.try_recv() {
        match event? {
            Event::Progress { .. } | Event::Pooled(_) => {}
            Event::Start(start) => reply
                .prompt_logprobs
                .extend(start.prompt_scores.iter().map(|score| score.logprob)),
            Event::Token(token) => {
                reply
                    .answers
                    .resize(reply.answers.len().max(token.choice + 1), Vec::new());
                reply.answers[token.choice].push(token.id);
            }
        }
    }
    Ok(reply)
}

/// Runs a case alone, and returns its reply and the runner with its counts.
fn alone(case: &Case, policy: Policy) -> (Reply, FakeRunner) {
    let mut core = new_core(policy);
    let events = submit(&mut core, case, |_| {});
    finish(&mut core);
    (read(events).unwrap(), core.runner)
}

#[test]
fn a_greedy_answer_follows_the_likeliest_tokens_however_it_is_computed() {
    let mut tokens = prompt_tokens(&GREEDY);
    for _ in 0..GREEDY.max_tokens {
        tokens.push(sampling::top(&logits_after(&tokens, SPEC.decoder().vocabulary), 1)[0].0);
    }
    let expected = [&tokens[GREEDY.prompt_length..]];

    let (reply, plain) = alone(&GREEDY, PLAIN);
    assert_eq!(reply.answers, expected);
    assert_eq!(plain.rows, tokens.len() - 1);

    let (reply, ahead) = alone(
        &GREEDY,
        Policy {
            is_asynchronous: true,
            runs_ahead: true,
            ..PLAIN
        },
    );
    assert_eq!(reply.answers, expected);
    assert_eq!(
        (ahead.rows, ahead.rows_ahead),
        (plain.rows, GREEDY.max_tokens - 1)
    );

    let (reply, speculating) = alone(
        &GREEDY,
        Policy {
            speculation: true,
            ..PLAIN
        },
    );
    assert_eq!(reply.answers, expected);
    assert!(
        speculating.rows > plain.rows,
        "no speculative token was rejected"
    );
}

const RECURRENT: Policy = Policy {
    budget: Budget {
        state_slots: 8,
        ..PLAIN.budget
    },
    prefix_caching: true,
    ..PLAIN
};

/// Answers a prompt, and returns how many of its tokens were cached, and it with its answer.
fn ask(core: &mut EngineCore<FakeRunner>, tokens: &[u32], max_tokens: usize) -> (usize, Vec<u32>) {
    let case = Case {
        max_tokens,
        ..GREEDY
    };
    let rows_before = core.runner.rows;
    let events = submit(core, &case, |request| {
        request.prompt = Arc::new(build_prompt(tokens.to_vec()));
    });
    finish(core);
    let conversation = [tokens, &read(events).unwrap().answers[0]].concat();
    let computed = core.runner.rows - rows_before;
    (conversation.len() - 1 - computed, conversation)
}

#[test]
fn more_choices_than_slots_compute_their_prompt_once() {
    let case = Case {
        prompt_length: 600,
        max_tokens: 4,
        choices: 12,
        temperature: 1.0,
        ..GREEDY
    };
    let (reply, runner) = alone(&case, RECURRENT);
    assert_eq!(reply.answers, alone(&case, PLAIN).0.answers);
    // A choice that has to wait starts again from the prompt's last full page.
    assert!(runner.rows <= 600 + 12 * (600 % 32 + 4), "{}", runner.rows);
}

#[test]
fn a_recurrent_model_resumes_after_a_prompt_and_after_a_long_answer() {
    let mut core = new_core(RECURRENT);
    let prompt: Vec<u32> = (0..98).collect();
    // The answer has more pages than there are slots, and must not evict the prompt's snapshots.
    let (cached, conversation) = ask(&mut core, &prompt, 400);
    assert_eq!(cached, 0);
    assert_eq!(ask(&mut core, &prompt, 1).0, 96);

    let next_turn = [&conversation[..], &[1, 2, 3]].concat();
    assert_eq!(ask(&mut core, &next_turn, 1).0, 480);
    let without_opening = [&prompt[..94], &[7; 40]].concat();
    assert_eq!(ask(&mut core, &without_opening, 1).0, 64);
}

#[test]
fn a_recurrent_model_learns_where_prompts_part() {
    let mut core = new_core(RECURRENT);
    let system_prompt: Vec<u32> = (0..70).collect();
    let cached = [1, 2, 3].map(|question| {
        let prompt = [&system_prompt[..], &[question; 100]].concat();
        ask(&mut core, &prompt, 1).0
    });
    assert_eq!(cached, [0, 0, 64]);
}

#[test]
fn a_recurrent_model_runs_ahead_and_keeps_its_snapshots() {
    let mut core = new_core(Policy {
        is_asynchronous: true,
        runs_ahead: true,
        ..RECURRENT
    });
    let prompt: Vec<u32> = (0..64).collect();
    let (_, conversation) = ask(&mut core, &prompt, 100);
    assert_eq!(core.runner.rows_ahead, 99);
    let next_turn = [&conversation[..], &[1, 2, 3]].concat();
    assert_eq!(ask(&mut core, &next_turn, 1).0, 160);
}

#[test]
fn a_sliding_window_needs_only_its_own_pages_and_is_resumed_where_it_is_cached() {
    let window = Window {
        tokens: 40,
        longest_chunk: 64,
    };
    let budget = Budget {
        window: Some(window),
        sliding_pages: window.pages_per_sequence(),
        step_tokens: window.longest_chunk,
        ..PLAIN.budget
    };
    assert_eq!(budget.sliding_pages, 6);
    let mut core = new_core(Policy {
        budget,
        prefix_caching: true,
        ..PLAIN
    });
    let prompt: Vec<u32> = (0..1000).map(|index| index % 251).collect();
    let (cached, conversation) = ask(&mut core, &prompt, 300);
    assert_eq!(cached, 0);
    assert_eq!(ask(&mut new_core(PLAIN), &prompt, 300).1, conversation);

    let next_turn = [&conversation[..], &[1, 2, 3]].concat();
    assert_eq!(ask(&mut core, &next_turn, 1).0, 1280);
    // The other layers still have these pages, but their window has been evicted.
    assert_eq!(ask(&mut core, &prompt[..500], 1).0, 0);
}

#[test]
fn a_draft_layer_that_is_right_halves_the_steps() {
    let mut core = new_core(Policy {
        speculation: true,
        ..RECURRENT
    });
    core.runner.has_draft_layer = true;
    let events = submit(&mut core, &GREEDY, |_| {});
    finish(&mut core);
    assert_eq!(read(events).unwrap(), alone(&GREEDY, PLAIN).0);
    // A few steps go to guesses from the prompt, which come first.
    assert!(
        core.runner.steps <= GREEDY.max_tokens * 6 / 10,
        "{}",
        core.runner.steps
    );
}

#[test]
fn a_request_that_fails_costs_its_neighbour_nothing() {
    let mut core = new_core(PLAIN);
    let impossible = submit(&mut core, &GREEDY, |request| {
        request.sampling.allowed_tokens = Some([100].into());
        let mut banned = BannedSequences::default();
        banned.insert(&[100, 100]);
        request.sampling.banned_sequences = Arc::new(banned);
    });
    let neighbour = submit(&mut core, &GREEDY, |_| {});
    assert_eq!(finish(&mut core), Usage::default());
    assert!(matches!(read(impossible), Err(Error::Invalid(_))));
    assert_eq!(read(neighbour).unwrap(), alone(&GREEDY, PLAIN).0);
}

/// Submits a request whose answer has `length` digits.
fn submit_digits(core: &mut EngineCore<FakeRunner>, length: usize) -> Events {
    let case = Case {
        choices: 2,
        temperature: 1.0,
        ..GREEDY
    };
    let pattern = Constraint::Regex(format!("[0-9]{{{length}}}"));
    let grammar = GrammarCompiler::new(Arc::clone(&SPEC)).compile(&pattern, 0);
    submit(core, &case, |request| {
        request.guidance = Arc::new(Guidance {
            grammar: Some(grammar.unwrap()),
            ..Guidance::default()
        });
    })
}

#[test]
fn masks_of_several_requests_are_made_at_once_and_reach_their_own_rows() {
    let mut core = new_core(PLAIN);
    let lengths = [9, 4, 12];
    let together = lengths.map(|length| submit_digits(&mut core, length));
    let plain = submit(&mut core, &GREEDY, |_| {});

    core.schedule();
    let ids = core.scheduler.running().to_vec();
    let all_three = Barrier::new(3);
    let threads = core.tasks.map(&ids, core.runner.threads(), |task, _| {
        if task.has_grammar() {
            all_three.wait();
        }
        std::thread::current().id()
    });
    assert_eq!(HashSet::<_>::from_iter(threads).len(), 3);

    finish(&mut core);
    assert_eq!(read(plain).unwrap(), alone(&GREEDY, PLAIN).0);
    for (events, length) in together.into_iter().zip(lengths) {
        let mut core = new_core(PLAIN);
        let single = submit_digits(&mut core, length);
        finish(&mut core);
        let reply = read(events).unwrap();
        assert_eq!(SPEC.tokenizer.decode(&reply.answers[1]).len(), length);
        assert_eq!(reply, read(single).unwrap());
    }
}

prop_compose! {
    fn cases()(
        prompt_length in 1..100_usize,
        max_tokens in 1..50_usize,
        choices in 1..4_usize,
        temperature in prop::sample::select(&[0.0, 1.0_f32][..]),
        presence_penalty in prop::sample::select(&[0.0, 0.3_f32][..]),
        stop_token in prop::option::weighted(0.2, Just(102_u32)),
        uses_beams in prop::bool::weighted(0.2),
        scores_prompt in prop::bool::weighted(0.2),
    ) -> Case {
        Case { prompt_length, max_tokens, choices, temperature, presence_penalty, stop_token, uses_beams, scores_prompt }
    }
}

prop_compose! {
    /// The widest search of the longest case needs 18 pages.
    fn policies()(
        pages in 18..30_usize,
        step_tokens in 1..80_usize,
        prefix_caching: bool,
        speculation: bool,
        is_asynchronous: bool,
        // The widest search needs 6 slots, beside the one that is kept for snapshots.
        state_slots in prop_oneof![Just(0), 7..16_usize],
        window_tokens in prop::option::of(1..70_usize),
        spare_sliding_pages in 0..4_usize,
    ) -> Policy {
        let runs_ahead = is_asynchronous && !speculation;
        let window = window_tokens.map(|tokens| Window { tokens, longest_chunk: step_tokens });
        // It has room for the three beams of the widest search.
        let sliding_pages = window.map_or(0, |window| 3 * window.pages_per_sequence().min(6) + spare_sliding_pages);
        let budget = Budget { pages, window, sliding_pages, state_slots, step_tokens, sequences: 6, ..PLAIN.budget };
        Policy { budget, prefix_caching, speculation, is_asynchronous, runs_ahead }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 800, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_request_gets_the_answer_that_it_gets_alone_and_no_page_or_slot_leaks(
        policy in policies(),
        has_draft_layer: bool,
        arrivals in prop::collection::vec((cases(), 0..12_usize, prop::bool::weighted(0.2)), 1..10),
    ) {
        let mut core = new_core(policy);
        core.runner.has_draft_layer = has_draft_layer;
        let mut staying = Vec::new();
        for (case, steps, leaves) in arrivals {
            let events = submit(&mut core, &case, |request| {
                request.owner = Owner { key: steps % 2, call: steps as u64 % 3 };
                // Its tokens are the likely ones, so some guesses are right.
                let predicted: Vec<u32> = (0..60).map(|index| 100 + index * index % 3).collect();
                let texts = vec![SPEC.tokenizer.decode(&predicted); case.prompt_length % 2];
                request.predictions = Some(Arc::new(PredictedText::new(&texts)));
            });
            for _ in 0..steps {
                core.step(|_| {});
            }
            if !leaves {
                staying.push((case, events));
            }
        }
        prop_assert_eq!(finish(&mut core), Usage::default());
        for (case, events) in staying {
            prop_assert_eq!(read(events).unwrap(), alone(&case, PLAIN).0);
        }
    }
}
