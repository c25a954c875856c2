//! The handle to a loaded model and its thread.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Instant;

use tapetum_kernels::self_test::{self, Depth};
use tapetum_kernels::{DType, Device, KEPT_DRAWS, PAGE_TOKENS, Pending};
use tapetum_models::{Attachment, Capacity, Model, ModelSpec, Needs, Weights};

use crate::memory::{self, Demand, MemoryPlan};
use crate::pictures::{self, PictureQueue};
use crate::scheduler::Budget;
use crate::sequence::Submission;
use crate::worker::{self, Command, Parts};
use crate::{Beams, Error, Generation, GrammarCompiler, PromptBuilder, PromptLimits, Request};

/// A beam search keeps more candidates for each of them.
const MAX_STOP_TOKENS: usize = 64;
/// Grammars are followed by recursion. A stack takes memory only as far as it is used.
const STACK_BYTES: usize = 64 << 20;

/// How much work suits one step.
#[derive(Clone, Copy)]
struct Pace {
    /// While streams run, a step spends about this many tokens' worth of work on prompts.
    busy_tokens: usize,
    /// The default ceiling.
    step_tokens: usize,
    /// The device reads the weights in about the time that it multiplies this many rows.
    free_rows: usize,
    /// A step spends about this many tokens' worth of work on pictures.
    vision_tokens: usize,
}

const CPU_PACE: Pace = Pace { busy_tokens: 96, step_tokens: 512, free_rows: 6, vision_tokens: 48 };
const GPU_PACE: Pace = Pace { busy_tokens: 2048, step_tokens: 2048, free_rows: 64, vision_tokens: 2048 };

#[derive(Clone, Debug)]
pub struct EngineOptions {
    /// Unset, it follows the weights.
    pub dtype: Option<DType>,
    /// The checkpoint's own method, or what to make of an ordinary one.
    pub quantization: Option<String>,
    /// Tokens of a prompt and its answer together. Unset, it is the model's own, or as many as the KV cache holds.
    pub context: Option<usize>,
    pub limits: PromptLimits,
    /// Bytes that the model may take, if that is less than what is free.
    pub memory: Option<usize>,
    /// Of each card's whole memory.
    pub gpu_memory_share: f64,
    /// What the bodies of waiting requests may take.
    pub request_bytes: usize,
    pub step_tokens: Option<usize>,
    pub sequences: usize,
    /// The KV cache's size.
    pub cache_tokens: Option<usize>,
    pub feature_cache_bytes: Option<usize>,
    /// Turns on both the prefix cache and the feature cache.
    pub caching: bool,
    /// Unset, it is on wherever drafts cannot change an answer.
    pub speculation: Option<bool>,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            dtype: None,
            quantization: None,
            context: None,
            limits: PromptLimits::default(),
            memory: None,
            gpu_memory_share: 0.92,
            request_bytes: 0,
            step_tokens: None,
            sequences: 256,
            cache_tokens: None,
            feature_cache_bytes: None,
            caching: true,
            speculation: None,
        }
    }
}

/// As of the last step.
#[derive(Default)]
pub struct Load {
    pub running: AtomicUsize,
    pub waiting: AtomicUsize,
    pub used_pages: AtomicUsize,
    pub pages: usize,
}

/// Dropping it ends its requests and frees the model.
pub struct Engine {
    prompts: PromptBuilder,
    grammars: GrammarCompiler,
    options: EngineOptions,
    planned_bytes: usize,
    commands: mpsc::Sender<Command>,
    thread: Option<JoinHandle<()>>,
    load: Arc<Load>,
}

impl Engine {
    /// Downloads the weights if need be.
    pub fn load(spec: Arc<ModelSpec>, device: &Device, options: &EngineOptions) -> anyhow::Result<Self> {
        let most = spec.decoder().context;
        if let Some(asked) = options.context.filter(|&asked| asked > most) {
            tracing::warn!("a context of {asked} is more than this model's, so it is lowered to {most}");
        }
        let context = options.context.unwrap_or(most).min(most).max(2);
        let indivisible = match spec.vision().map(|vision| vision.markers().attachment) {
            Some(Attachment::TwoWay { most_slots }) => most_slots,
            _ => 0,
        };
        let pace = if device.is_gpu() { GPU_PACE } else { CPU_PACE };
        // The cost budget keeps a step below this, so a higher ceiling would only reserve memory.
        let step_tokens = options.step_tokens.unwrap_or(pace.step_tokens).min(options.sequences + 8 * pace.busy_tokens);
        let capacity = Capacity { step_tokens: step_tokens + indivisible, context, sequences: options.sequences };
        let weights = Weights::open(&spec, options.quantization.as_deref())?;
        let ranks = device.backends(options.dtype.unwrap_or(device.preferred_dtype(weights.stored_dtype())))?;
        let Needs { mut footprints, heads } = weights.rehearse(&ranks, capacity)?;
        for (operation, outcome) in self_test::run(&ranks, Depth::Quick, &heads) {
            outcome.map_err(|problem| anyhow::anyhow!("the self-test of {operation} failed: {problem}"))?;
        }
        let left_on_cards = || {
            let cards = ranks.iter().filter_map(|rank| rank.accelerator());
            cards.map(|card| card.free_memory(options.gpu_memory_share)).collect::<Result<Vec<_>, _>>()
        };
        let on_cards = left_on_cards()?;
        // With several cards, each reads features that any other may have made, so those go through the host.
        let is_one_card = on_cards.len() == 1;
        let pixel_bytes = if spec.vision().is_some() { pictures::most_bytes(options.limits.picture_pixels) } else { 0 };
        let mut demand = Demand {
            available: options.memory.unwrap_or(usize::MAX).min(memory::available_bytes()),
            on_card: on_cards.iter().copied().min(),
            keeps_features_on_card: is_one_card && spec.vision().is_some(),
            footprints: &[],
            requests: options.request_bytes.saturating_add(pixel_bytes),
            context,
            context_may_shrink: options.context.is_none(),
            workspace_follows_context: false,
            sequences: options.sequences,
            cache_tokens: options.cache_tokens,
            feature_cache: options.feature_cache_bytes.or((!options.caching).then_some(0)),
        };
        if MemoryPlan::new(Demand { footprints: &footprints, ..demand }).is_err() {
            // Only the refusal's advice is worth a second rehearsal.
            let shortest = weights.rehearse(&ranks, Capacity { context: 2, ..capacity })?;
            demand.workspace_follows_context = shortest.footprints[0].workspace < footprints[0].workspace;
            MemoryPlan::new(Demand { footprints: &footprints, ..demand })?;
        }
        let Model { mut decoder, encoders } = weights.load(&ranks, capacity)?;
        drop(weights);
        // A card rounds allocations up, and act-order's groups are padded, so a rehearsal may count too little.
        for ((footprint, before), after) in footprints.iter_mut().zip(on_cards).zip(left_on_cards()?) {
            let taken = before.saturating_sub(after);
            footprint.weights = footprint.weights.max(taken.saturating_sub(footprint.workspace));
        }
        let plan = MemoryPlan::new(Demand { footprints: &footprints, ..demand })?;
        let store = decoder.reserve_features(plan.feature_store)?;
        decoder.reserve_cache(plan.pages)?;
        // The server is ready only once the graphs are.
        decoder.progress().into_iter().for_each(Pending::wait);
        let context = plan.context;
        if options.context.is_none() && context < most {
            tracing::warn!(
                "the KV cache holds less than this model's context of {most}; --max-model-len asks for more"
            );
        }
        let prompts = PromptBuilder::new(Arc::clone(&spec), context, options.limits.clone());
        let grammars = GrammarCompiler::new(Arc::clone(&spec));
        let split = if ranks.len() > 1 { format!(", the first of {} ranks", ranks.len()) } else { String::new() };
        tracing::info!("{} is on {}{split}, with a context of {context}", spec.checkpoint.name(), ranks[0].describe());
        tracing::info!("memory, at most: {plan}");
        if device.is_gpu() {
            tracing::info!("on a GPU, the last bits of a request's logits depend on what shares its batch");
        }

        let (commands, inbox) = mpsc::channel();
        let waker = commands.clone();
        let wake = Arc::new(move || drop(waker.send(Command::Wake)));
        let feature_cache = if options.caching { plan.feature_cache } else { 0 };
        let (token_cost, context_cost) = decoder.token_cost();
        let load = Arc::new(Load { pages: plan.pages, ..Load::default() });
        let speculation = options.speculation.unwrap_or(!device.is_gpu());
        let parts = Parts {
            pictures: (!encoders.is_empty())
                .then(|| PictureQueue::new(encoders, store, feature_cache, options.limits.picture_pixels, wake)),
            budget: Budget {
                pages: plan.pages,
                sequences: options.sequences,
                step_tokens,
                step_cost: pace.busy_tokens * token_cost,
                token_cost,
                context_cost,
                free_rows: pace.free_rows,
            },
            prefix_caching: options.caching,
            speculation,
            vision_cost: pace.vision_tokens * token_cost,
            is_asynchronous: device.is_gpu(),
            runs_ahead: is_one_card && !speculation && options.sequences <= KEPT_DRAWS,
            load: Arc::clone(&load),
            spec,
            decoder,
        };
        let thread = std::thread::Builder::new()
            .name("engine".to_owned())
            .stack_size(STACK_BYTES)
            .spawn(move || worker::run(parts, &inbox))?;
        Ok(Self {
            prompts,
            grammars,
            options: options.clone(),
            planned_bytes: plan.host_bytes(),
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

    /// The most of the host's memory that the model will take.
    pub fn planned_bytes(&self) -> usize {
        self.planned_bytes
    }

    pub fn current_load(&self) -> &Load {
        &self.load
    }

    pub fn is_alive(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    pub fn generate(&self, mut request: Request) -> Result<Generation, Error> {
        self.prompts.check_length(&request.prompt)?;
        let Request { sampling, stopping, .. } = &mut request;
        self.prompts
            .check_tokens("logit_bias", &sampling.logit_bias.iter().map(|&(token, _)| token).collect::<Vec<_>>())?;
        self.prompts.check_tokens("allowed_token_ids", sampling.allowed_tokens.as_deref().unwrap_or_default())?;
        self.prompts.check_tokens("bad_words", &sampling.banned_sequences.concat())?;
        self.prompts.check_tokens("stop_token_ids", &stopping.tokens)?;
        if stopping.tokens.len() > MAX_STOP_TOKENS {
            return Err(Error::Invalid(format!(
                "stop_token_ids has {} ids, over the limit of {MAX_STOP_TOKENS}",
                stopping.tokens.len()
            )));
        }
        stopping.texts.retain(|stop| !stop.is_empty());

        let room = self.prompts.context() - request.prompt.tokens.len();
        let limit = request.stopping.max_tokens.unwrap_or(room).clamp(1, room);
        // A search waits for all its beams, so it ends only if they fit together.
        // Beams that are set back find the prompt's pages again only through the prefix cache.
        let shared = if self.options.caching { (request.prompt.tokens.len() - 1) / PAGE_TOKENS } else { 0 };
        let own = (request.prompt.tokens.len() + limit).div_ceil(PAGE_TOKENS) + 1 - shared;
        let most_beams = ((self.load.pages - shared) / own).min(self.options.sequences);
        if let Some(Beams { width, .. }) = request.beams.filter(|beams| beams.width > most_beams.max(1)) {
            return Err(Error::Invalid(format!(
                "{width} beams of this length do not fit, but {most_beams} would; lower n or max_tokens, or raise \
                 --max-num-seqs and --max-batch-total-tokens"
            )));
        }
        let (events, receiver) = tokio::sync::mpsc::unbounded_channel();
        let generation = Generation { events: receiver, unfinished: request.choices };
        let submission = Submission { request, events, limit, arrived: Instant::now() };
        self.commands.send(Command::Submit(Box::new(submission))).map_err(|_| Error::Stopped)?;
        Ok(generation)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let _ = self.commands.send(Command::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
