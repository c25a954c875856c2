//! The scheduler drives a toy model whose "keys and values" are a running hash of the tokens. A
//! wrong, stale or overwritten page changes every later token.

use std::collections::BTreeMap;
use std::ops::Range;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{
    Budget, Chunk, PAGE_TOKENS, PageCopy, PageKey, RequestId, Schedulable, Scheduler, SequenceId,
    Sequences,
};
use crate::owner::Owner;

#[derive(Clone, Debug)]
struct Toy {
    owner: Owner,
    tokens: Vec<u64>,
    final_length: usize,
    /// A two-way picture, which is encoded after `delay` steps.
    picture: Range<usize>,
    delay: usize,
    shares_pages: bool,
    speculative: usize,
    forks: usize,
    lifetime: usize,
}

impl Schedulable for &Toy {
    fn owner(&self) -> Owner {
        self.owner
    }

    fn length(&self) -> usize {
        self.tokens.len()
    }

    fn speculative_tokens(&self) -> usize {
        self.speculative
            .min(self.final_length - self.tokens.len() - 1)
    }

    fn page_key(&self, page: usize) -> Option<PageKey> {
        self.shares_pages.then(|| {
            blake3::hash(bytemuck::cast_slice(
                &self.tokens[..(page + 1) * PAGE_TOKENS],
            ))
        })
    }

    fn may_use_cache(&self) -> bool {
        true
    }

    fn ready_until(&self, first: usize) -> usize {
        if self.delay > 0 && first < self.picture.end {
            self.picture.start.max(first)
        } else {
            self.tokens.len()
        }
    }

    fn indivisible(&self, token: usize) -> Option<Range<usize>> {
        self.picture.contains(&token).then(|| self.picture.clone())
    }
}

impl Sequences for BTreeMap<SequenceId, Toy> {
    fn get(&self, id: SequenceId) -> impl Schedulable {
        &self[&id]
    }
}

/// Returns the id of the sequence that was added or forked as that number.
fn id(number: u64) -> SequenceId {
    SequenceId {
        request: RequestId(number),
        number: 0,
    }
}

fn mix(state: u64, token: u64) -> u64 {
    (state ^ token)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .rotate_left(23)
        + 1
}

fn next_token(tokens: &[u64]) -> u64 {
    tokens.iter().fold(0, |state, &token| mix(state, token)) % 5
}

fn toy(prompt: usize, answer: usize) -> Toy {
    let tokens = vec![1; prompt];
    Toy {
        owner: Owner::unique(),
        tokens,
        final_length: prompt + answer,
        picture: 0..0,
        delay: 0,
        shares_pages: true,
        speculative: 0,
        forks: 0,
        lifetime: usize::MAX,
    }
}

fn budget(pages: usize, step_tokens: usize) -> Budget {
    Budget {
        pages,
        window: None,
        sliding_pages: 0,
        state_slots: 0,
        sequences: 6,
        step_tokens,
        step_cost: 400,
        token_cost: 10,
        context_cost: 0,
        memory_bound_rows: 8,
    }
}

struct Simulation {
    scheduler: Scheduler,
    toys: BTreeMap<SequenceId, Toy>,
    added: u64,
    cache: Vec<u64>,
    finished: usize,
}

impl Simulation {
    fn new(budget: Budget) -> Self {
        let cache = vec![0; budget.pages * PAGE_TOKENS];
        Self {
            scheduler: Scheduler::new(budget),
            toys: BTreeMap::new(),
            added: 0,
            cache,
            finished: 0,
        }
    }

    fn insert(&mut self, toy: Toy) -> SequenceId {
        self.toys.insert(id(self.added), toy);
        self.added += 1;
        id(self.added - 1)
    }

    fn add(&mut self, toy: Toy) {
        let id = self.insert(toy);
        self.scheduler.add(id, &self.toys);
    }

    fn step(&mut self) -> Vec<Chunk> {
        self.scheduler.allocate(&self.toys);
        let plan = self.scheduler.plan(&self.toys);
        for chunk in plan.clone() {
            self.run(chunk);
        }
        for toy in self.toys.values_mut() {
            toy.delay = toy.delay.saturating_sub(1);
            toy.lifetime -= 1;
            self.finished += usize::from(toy.tokens.len() == toy.final_length);
        }
        self.toys
            .retain(|_, toy| toy.tokens.len() < toy.final_length && toy.lifetime > 0);
        self.scheduler.retain(|id| self.toys.contains_key(&id));
        plan
    }

    fn run(&mut self, Chunk { sequence, tokens }: Chunk) {
        let pages = self.scheduler.allocation(sequence).pages.clone();
        let slot =
            |index: usize| pages[index / PAGE_TOKENS] as usize * PAGE_TOKENS + index % PAGE_TOKENS;
        let work = self.toys.get_mut(&sequence).unwrap();
        let speculates = tokens.end > work.tokens.len();
        assert!(speculates || tokens.end <= (&*work).ready_until(tokens.start));
        assert!(
            !work.picture.contains(&tokens.end) || tokens.end == work.picture.start,
            "a picture was cut"
        );

        let mut computed = tokens.start;
        let mut rejected = false;
        for index in tokens.clone() {
            let before = index
                .checked_sub(1)
                .map_or(0, |previous| self.cache[slot(previous)]);
            // Every speculative token is 0, so some are right.
            let token = if speculates && index > tokens.start {
                0
            } else {
                work.tokens[index]
            };
            self.cache[slot(index)] = mix(before, token);
            rejected |=
                work.tokens.get(index) != Some(&token) || work.tokens.len() == work.final_length;
            if !rejected {
                computed = index + 1;
                if computed == work.tokens.len() {
                    let mut state = 0;
                    for (index, &token) in work.tokens.iter().enumerate() {
                        state = mix(state, token);
                        assert_eq!(
                            self.cache[slot(index)],
                            state,
                            "token {index} has another sequence's state"
                        );
                    }
                    work.tokens.push(next_token(&work.tokens));
                }
            }
        }
        let forks = if computed + 1 == work.tokens.len() {
            std::mem::take(&mut work.forks)
        } else {
            0
        };
        let parent = work.clone();
        self.scheduler.commit(sequence, computed, &self.toys);
        for fork in 0..forks {
            let mut child = parent.clone();
            child.tokens[computed] = 7 + fork as u64;
            let child = self.insert(child);
            for PageCopy { from, to, .. } in self.scheduler.fork(sequence, child) {
                self.cache.copy_within(
                    from as usize * PAGE_TOKENS..(from as usize + 1) * PAGE_TOKENS,
                    to as usize * PAGE_TOKENS,
                );
            }
        }
    }
}

prop_compose! {
    fn toys()(
        (prompt, answer, variant_at) in (1..150_usize, 1..100_usize, 0..150_usize),
        (picture_at, picture_length, delay) in (0..150_usize, 0..50_usize, 0..9_usize),
        (shares_pages, speculative, forks) in (prop::bool::weighted(0.8), 0..5_usize, 0..3_usize),
        (key, call) in (0..2_usize, 0..3_u64),
        lifetime in prop_oneof![3 => Just(usize::MAX), 1 => 1..60_usize],
    ) -> Toy {
        let picture = picture_at.min(prompt)..(picture_at + picture_length).min(prompt);
        let mut toy = Toy { owner: Owner { key, call }, picture, delay, shares_pages, speculative, forks, lifetime, ..toy(prompt, answer) };
        toy.tokens[variant_at.min(prompt)..].fill(2);
        toy
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_answer_is_right_nobody_starves_and_no_page_leaks(
        arrivals in prop::collection::vec((0..20_usize, toys()), 1..12),
        (pages, step_tokens) in (8..24_usize, 1..80_usize),
    ) {
        let mut simulation = Simulation::new(budget(pages, step_tokens));
        let staying: usize = arrivals.iter().filter(|(_, toy)| toy.lifetime == usize::MAX).map(|(_, toy)| 1 + toy.forks).sum();
        for (pause, toy) in arrivals {
            simulation.add(toy);
            for _ in 0..pause {
                let rows: usize = simulation.step().iter().map(|chunk| chunk.tokens.len()).sum();
                prop_assert!(rows < step_tokens + 50, "only one picture may go over the ceiling");
            }
        }
        for _ in 0..100_000 {
            if simulation.toys.is_empty() {
                break;
            }
            simulation.step();
        }
        prop_assert!(simulation.toys.is_empty());
        prop_assert!(simulation.finished >= staying);
        prop_assert_eq!(simulation.scheduler.usage().pages, 0);
    }
}

#[test]
fn clients_may_leave_while_sequences_are_being_removed() {
    for leave_after in 0..8 {
        let mut simulation = Simulation::new(budget(16, 512));
        for _ in 0..3 {
            simulation.add(toy(3, 9));
        }
        simulation.step();
        let mut questions = 0..;
        simulation
            .scheduler
            .retain(|_| questions.next() < Some(leave_after));
        let left = leave_after.min(3);
        assert_eq!(simulation.scheduler.running().len(), left);
        assert_eq!(simulation.scheduler.usage().pages, left);
        assert_eq!(simulation.step().len(), left);
    }
}

#[test]
fn a_repeated_prompt_computes_only_its_last_page() {
    let mut simulation = Simulation::new(budget(16, 512));
    for (number, expected) in (0..).zip([0..96, 64..96]) {
        simulation.add(toy(96, 1));
        assert_eq!(
            simulation.step(),
            [Chunk {
                sequence: id(number),
                tokens: expected
            }]
        );
    }
}

#[test]
fn a_prompt_that_is_preempted_does_not_count_its_own_pages_as_cached() {
    let mut simulation = Simulation::new(budget(9, 5));
    simulation.add(Toy {
        tokens: vec![2; 33],
        ..toy(33, 1)
    });
    while !simulation.step().is_empty() {}
    simulation.add(toy(30, 45));
    simulation.add(Toy {
        tokens: vec![2; 220],
        ..toy(220, 2)
    });
    let mut computed = 0;
    let mut preempted_at = 0;
    while simulation.toys[&id(2)].tokens.len() == 220 {
        simulation.step();
        let before = std::mem::replace(
            &mut computed,
            simulation.scheduler.allocation(id(2)).computed,
        );
        if computed < before {
            preempted_at = before;
        }
    }
    assert!(
        preempted_at >= 2 * PAGE_TOKENS,
        "it had no page of its own to find"
    );
    assert_eq!(simulation.scheduler.allocation(id(2)).cached, PAGE_TOKENS);
}

#[test]
fn equal_prompts_computed_side_by_side_end_up_sharing_their_pages() {
    let mut simulation = Simulation::new(Budget {
        step_cost: 4000,
        ..budget(16, 512)
    });
    simulation.add(toy(70, 5));
    simulation.add(toy(70, 5));
    assert_eq!(simulation.step().len(), 2);
    assert_eq!(simulation.scheduler.usage().pages, 4);
}

#[test]
fn a_short_prompt_and_a_stream_do_not_wait_for_a_long_prompt() {
    let mut simulation = Simulation::new(budget(64, 512));
    simulation.add(toy(3, 9));
    simulation.step();
    simulation.add(toy(1000, 1));
    simulation.add(toy(10, 1));
    let chunks = [(0, 3..4), (2, 0..10), (1, 0..30)].map(|(number, tokens)| Chunk {
        sequence: id(number),
        tokens,
    });
    assert_eq!(simulation.step(), chunks);
}

/// Returns the steps that a short request of `key` takes, when it comes after the `crowd`.
fn steps_beside(budget: Budget, crowd: Vec<Toy>, pause: usize, key: usize) -> usize {
    let mut simulation = Simulation::new(budget);
    for toy in crowd {
        simulation.add(toy);
    }
    for _ in 0..pause {
        simulation.step();
    }
    let short = id(simulation.added);
    simulation.add(Toy {
        owner: Owner {
            key,
            call: u64::MAX,
        },
        tokens: vec![3; 30],
        ..toy(30, 4)
    });
    let mut steps = 0;
    while simulation.toys.contains_key(&short) {
        simulation.step();
        steps += 1;
    }
    steps
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// The crowd is one call, or many calls of another key. It fills the places, or the cache.
    #[test]
    fn a_short_request_waits_a_few_steps_for_a_crowd(
        (prompt, answer, forks) in (1..60_usize, 1..60_usize, 0..8_usize),
        (pages, pause, is_one_call) in (12..200_usize, 0..80_usize, any::<bool>()),
    ) {
        let member = |number: u64| Toy {
            owner: Owner { key: 0, call: if is_one_call { 0 } else { number } },
            forks,
            shares_pages: false,
            ..toy(prompt, answer)
        };
        let crowd = (0..256).map(member).collect();
        let steps = steps_beside(budget(pages, 512), crowd, pause, usize::from(!is_one_call));
        prop_assert!(steps <= 12, "it took {steps} steps");
    }
}

#[test]
fn a_prompt_of_more_than_half_a_step_overtakes_long_ones() {
    let long = |_| Toy {
        shares_pages: false,
        ..toy(4000, 50)
    };
    let mut crowd: Vec<Toy> = (0..3).map(long).collect();
    crowd.push(toy(3, 900));
    assert!(steps_beside(budget(500, 512), crowd, 20, 0) <= 8);
}

#[test]
fn a_call_has_the_whole_step_only_while_it_is_alone() {
    let budget = Budget {
        sequences: 64,
        ..budget(200, 512)
    };
    let mut simulation = Simulation::new(budget);
    simulation.add(Toy {
        forks: 63,
        ..toy(3, 20)
    });
    simulation.step();
    assert_eq!(simulation.step().len(), 64);
    simulation.add(toy(3, 20));
    assert_eq!(simulation.step().len(), budget.rows_for_one_call() + 1);
}
