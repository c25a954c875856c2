//! The handle to a loaded model and its thread.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use tapetum_kernels::{Device, PAGE_TOKENS};
use tapetum_models::ModelSpec;

use crate::adapters::Adapters;
use crate::error::Error;
use crate::events::Generation;
use crate::grammar::GrammarCompiler;
use crate::options::EngineOptions;
use crate::prompt::PromptBuilder;
use crate::request::Request;
use crate::runner::Runner;
use crate::scheduler::StatePool;
use crate::scheduler::Usage;
use crate::startup::{self, Started};
use crate::step::{EngineCore, Policy};
use crate::tasks::{Reporter, Submission};

/// Stop tokens are limited because a beam search keeps more candidates for each of them.
const MAX_STOP_TOKENS: usize = 64;
/// Grammars are followed by recursion. A stack takes memory only as far as it is used.
const STACK_BYTES: usize = 64 << 20;

enum Command {
    Submit(Box<Submission>),
    /// A picture's pixels or a grammar's mask are ready.
    Wake,
    Stop,
}

/// The numbers of sequences and of KV pages, as of the last step.
#[derive(Default)]
pub struct Load {
    pub running: AtomicUsize,
    pub waiting: AtomicUsize,
    pub used_pages: AtomicUsize,
    pub pages: usize,
    sliding_pages: usize,
    /// The steps so far, and the tokens that they have computed.
    pub steps: AtomicU64,
    pub step_tokens: AtomicU64,
}

impl Load {
    fn update(&self, usage: Usage) {
        self.running.store(usage.running, Relaxed);
        self.waiting.store(usage.waiting, Relaxed);
        // Whichever pool is fuller says how near the cache is to preempting a sequence.
        let for_windows = usage.sliding_pages * self.pages / self.sliding_pages.max(1);
        self.used_pages.store(usage.pages.max(for_windows), Relaxed);
    }
}

/// The engine's thread. It sleeps only when a step has found nothing to do.
fn serve(mut core: EngineCore<impl Runner>, commands: &mpsc::Receiver<Command>, load: &Load) {
    let mut is_busy = false;
    loop {
        let mut received = Vec::new();
        if !is_busy {
            received.push(commands.recv().unwrap_or(Command::Stop));
        }
        received.extend(commands.try_iter());
        for command in received {
            match command {
                Command::Submit(submission) => core.submit(*submission),
                Command::Wake => {}
                Command::Stop => return,
            }
        }
        is_busy = core.step(|usage| load.update(usage));
        load.steps.store(core.totals.steps, Relaxed);
        load.step_tokens.store(core.totals.tokens, Relaxed);
    }
}

/// A loaded model. Dropping it ends its requests and frees the model.
pub struct Engine {
    prompts: PromptBuilder,
    grammars: GrammarCompiler,
    adapters: Adapters,
    policy: Policy,
    planned_bytes: usize,
    commands: mpsc::Sender<Command>,
    thread: Option<JoinHandle<()>>,
    load: Arc<Load>,
}

impl Engine {
    /// Loads the model, and downloads its weights first if need be.
    pub fn load(
        spec: Arc<ModelSpec>,
        device: &Device,
        options: &EngineOptions,
    ) -> anyhow::Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let waker = commands.clone();
        let wake = Arc::new(move || drop(waker.send(Command::Wake)));
        let Started {
            runner,
            adapters,
            policy,
            memory,
        } = startup::start(&spec, device, options, wake.clone())?;

        let core = EngineCore::new(runner, Arc::clone(&spec), policy);
        let load = Arc::new(Load {
            pages: memory.pages,
            sliding_pages: memory.sliding_pages,
            ..Load::default()
        });
        let reported = Arc::clone(&load);
        let builder = std::thread::Builder::new()
            .name("engine".to_owned())
            .stack_size(STACK_BYTES);
        let thread = builder.spawn(move || serve(core, &inbox, &reported))?;
        Ok(Self {
            prompts: PromptBuilder::new(Arc::clone(&spec), memory.context, options.limits.clone()),
            grammars: GrammarCompiler::new(spec).with_budgets(wake),
            adapters,
            policy,
            planned_bytes: memory.host_bytes(),
            commands,
            thread: Some(thread),
            load,
        })
    }

    pub fn prompts(&self) -> &PromptBuilder {
        &self.prompts
    }

    pub fn grammars(&self) -> &GrammarCompiler {
        &self.grammars
    }

    pub fn adapters(&self) -> &Adapters {
        &self.adapters
    }

    /// The most of the host's memory that the model will take.
    pub fn planned_bytes(&self) -> usize {
        self.planned_bytes
    }

    pub fn current_load(&self) -> &Load {
        &self.load
    }

    pub fn is_alive(&self) -> bool {
        self.thread
            .as_ref()
            .is_some_and(|thread| !thread.is_finished())
    }

    pub fn generate(&self, request: Request) -> Result<Generation, Error> {
        self.check_generates()?;
        self.prompts.check_length(&request.prompt)?;
        self.check_tokens(&request)?;
        let room = self.prompts.context() - request.prompt.tokens.len();
        let max_tokens = request.stopping.max_tokens.unwrap_or(room).clamp(1, room);
        self.check_beams(&request, max_tokens)?;
        self.submit(request, max_tokens)
    }

    /// Refuses to generate with a model that pools.
    pub fn check_generates(&self) -> Result<(), Error> {
        let Some(pooling) = &self.prompts.spec().pooling else {
            return Ok(());
        };
        let (result, route) = if pooling.is_reranker() {
            ("scores", "/v1/rerank or /v1/score")
        } else {
            ("embeddings", "/v1/embeddings")
        };
        Err(Error::Invalid(format!(
            "this model gives {result} ({route}), and generates no text; for that, load it with --runner generate"
        )))
    }

    /// Runs a prompt through a pooling model. Nothing is drawn, so the request's options for that are not read.
    pub fn pool(&self, request: Request) -> Result<Generation, Error> {
        assert!(self.prompts.spec().pooling.is_some());
        self.prompts.check_length(&request.prompt)?;
        self.submit(request, 0)
    }

    fn submit(&self, request: Request, max_tokens: usize) -> Result<Generation, Error> {
        let (sender, events) = tokio::sync::mpsc::unbounded_channel();
        let generation = Generation {
            events,
            unfinished: request.choices,
            memory: Arc::clone(&request.reply_memory),
        };
        let submission = Submission {
            request,
            reporter: Reporter::new(sender),
            max_tokens,
        };
        self.commands
            .send(Command::Submit(Box::new(submission)))
            .map_err(|_| Error::Stopped)?;
        Ok(generation)
    }

    fn check_tokens(&self, request: &Request) -> Result<(), Error> {
        let sampling = &request.sampling;
        let stopping = &request.stopping;
        let biased: Vec<u32> = sampling
            .logit_bias
            .iter()
            .map(|&(token, _)| token)
            .collect();
        let allowed = sampling.allowed_tokens.as_deref().unwrap_or_default();
        let banned = sampling.banned_sequences.highest_token();
        let prompts = &self.prompts;
        prompts.check_tokens("logit_bias", &biased)?;
        prompts.check_tokens("allowed_token_ids", allowed)?;
        prompts.check_tokens("bad_words", banned.as_slice())?;
        prompts.check_tokens("stop_token_ids", &stopping.tokens)?;
        let count = stopping.tokens.len();
        if count > MAX_STOP_TOKENS {
            return Err(Error::Invalid(format!(
                "stop_token_ids has {count} ids, over the limit of {MAX_STOP_TOKENS}"
            )));
        }
        Ok(())
    }

    /// A search waits for all its beams, so it ends only if they fit the cache together.
    fn check_beams(&self, request: &Request, max_tokens: usize) -> Result<(), Error> {
        let Some(width) = request.beams.map(|beams| beams.width) else {
            return Ok(());
        };
        let budget = &self.policy.budget;
        let prompt_length = request.prompt.tokens.len();
        // Beams that are preempted find the prompt's pages again only through the prefix cache.
        // They may also need a snapshot or a sliding window, which may have been evicted.
        let is_recurrent = budget.state_slots > 0;
        let shared_pages = if self.policy.prefix_caching && !is_recurrent && budget.window.is_none()
        {
            (prompt_length - 1) / PAGE_TOKENS
        } else {
            0
        };
        let own_pages = (prompt_length + max_tokens).div_ceil(PAGE_TOKENS) + 1 - shared_pages;
        let mut most_beams = ((budget.pages - shared_pages) / own_pages).min(budget.sequences);
        if is_recurrent {
            most_beams = most_beams.min(StatePool::most_sequences(budget.state_slots));
        }
        if let Some(window) = budget.window {
            let pages = own_pages.min(window.pages_per_sequence() + 1);
            most_beams = most_beams.min(budget.sliding_pages / pages);
        }
        if width > most_beams.max(1) {
            return Err(Error::Invalid(format!(
                "{width} beams of this length do not fit, but {most_beams} would; lower n or \
                 max_tokens, or raise --max-num-seqs and --max-batch-total-tokens"
            )));
        }
        Ok(())
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let _ = self.commands.send(Command::Stop);
        if let Some(thread) = self.thread.take() {
            // If the thread has panicked, its requests have already been told that it stopped.
            let _ = thread.join();
        }
    }
}
