//! Loads a model: a dry run, the self-test, the memory plan, the weights, and then the caches.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use tapetum_kernels::self_test::{self, Depth};
use tapetum_kernels::{Backend, Capabilities, Device, KEPT_DRAWS};
use tapetum_models::{
    AdaptableLayers, Attachment, CacheSize, Capacity, Decoder, Footprint, Model, ModelSpec, Needs,
    Weights,
};

use crate::adapters::Adapters;
use crate::host_limits::available_bytes;
use crate::memory::{Demand, MemoryPlan, MemoryShort};
use crate::options::EngineOptions;
use crate::pictures::{PictureLimits, PictureQueue, reserved_pixel_bytes};
use crate::runner::ModelRunner;
use crate::scheduler::{Budget, Window};
use crate::step::Policy;

/// How much work suits one step. Work is counted in the cost of one token of prefill.
#[derive(Clone, Copy)]
struct StepSize {
    /// What a step spends on prefill while other sequences decode.
    prefill_tokens: usize,
    /// What a step spends on pictures.
    vision_tokens: usize,
    /// The default ceiling on a step's tokens.
    step_tokens: usize,
}

impl StepSize {
    /// A device that works on its own needs much work to stay busy, and does it fast.
    fn of(capabilities: Capabilities) -> Self {
        if capabilities.is_asynchronous {
            Self {
                prefill_tokens: 2048,
                vision_tokens: 2048,
                step_tokens: 2048,
            }
        } else {
            Self {
                prefill_tokens: 96,
                vision_tokens: 48,
                step_tokens: 512,
            }
        }
    }
}

pub struct Started {
    pub runner: ModelRunner,
    pub adapters: Adapters,
    pub policy: Policy,
    pub memory: MemoryPlan,
}

fn choose_context(spec: &ModelSpec, options: &EngineOptions) -> usize {
    let longest = spec.decoder().context;
    let asked = options.context.unwrap_or(longest);
    if asked > longest {
        tracing::warn!(
            "a context of {asked} is more than this model's, so it is lowered to {longest}"
        );
    }
    asked.min(longest).max(2)
}

/// Whether any prompt can hold a picture or a clip.
fn takes_media(spec: &ModelSpec, options: &EngineOptions) -> bool {
    spec.vision().is_some() && (options.limits.pictures > 0 || options.limits.clips > 0)
}

/// The most tokens that must be computed in one step, whatever its ceiling.
fn longest_indivisible_span(spec: &ModelSpec) -> usize {
    match spec.vision().map(|vision| vision.markers().attachment) {
        Some(Attachment::TwoWay { most_slots }) => most_slots,
        _ => 0,
    }
}

fn sliding_window(spec: &ModelSpec, capacity: Capacity) -> Option<Window> {
    Some(Window {
        tokens: spec.decoder().sliding_window(capacity.context)?,
        longest_chunk: capacity.step_tokens,
    })
}

fn speculates(ranks: &[Arc<dyn Backend>], options: &EngineOptions) -> bool {
    let is_batch_invariant = ranks[0].capabilities().is_batch_invariant;
    options.speculation.unwrap_or(is_batch_invariant)
}

/// A layer for multi-token prediction changes no answer, so a model runs without one that cannot be
/// read. `capacity` then says so.
fn dry_run(
    weights: &Weights<'_>,
    ranks: &[Arc<dyn Backend>],
    capacity: &mut Capacity,
) -> Result<Needs> {
    match weights.dry_run(ranks, *capacity) {
        Err(error) if capacity.drafts => {
            capacity.drafts = false;
            let needs = weights.dry_run(ranks, *capacity)?;
            tracing::warn!("the layer for multi-token prediction is left out: {error:#}");
            Ok(needs)
        }
        outcome => outcome,
    }
}

/// Returns the bytes that the model may still take on each card. The CPU's ranks give no entry.
fn free_on_cards(ranks: &[Arc<dyn Backend>], options: &EngineOptions) -> Result<Vec<usize>> {
    let cards = ranks.iter().filter_map(|rank| rank.accelerator());
    cards
        .map(|card| Ok(card.free_memory(options.gpu_memory_share)?))
        .collect()
}

/// Plans the memory, and reads the weights only if they fit.
fn load_within_memory(
    spec: &ModelSpec,
    weights: &Weights<'_>,
    ranks: &[Arc<dyn Backend>],
    capacity: Capacity,
    mut footprints: Vec<Footprint>,
    options: &EngineOptions,
) -> Result<(Model, AdaptableLayers, MemoryPlan)> {
    let free_before = free_on_cards(ranks, options)?;
    let mut demand = demand_without_model(spec, &free_before, capacity, options);
    if plan(demand, &footprints).is_err() {
        // A second dry run tells the error message whether a shorter context would help.
        let shortest = Capacity {
            context: 2,
            ..capacity
        };
        let least = weights.dry_run(ranks, shortest)?;
        demand.workspace_follows_context = least.footprints[0].workspace < footprints[0].workspace;
        plan(demand, &footprints)?;
    }

    let (model, layers) = weights.load(ranks, capacity)?;
    // A card rounds allocations up, and act-order's groups are padded, so a dry run may count too
    // little. The caches are therefore planned again, from what the weights have really taken.
    let free_after = free_on_cards(ranks, options)?;
    for ((footprint, before), after) in footprints.iter_mut().zip(free_before).zip(free_after) {
        let taken = before.saturating_sub(after);
        let taken_by_weights = taken.saturating_sub(footprint.workspace);
        footprint.weights = footprint.weights.max(taken_by_weights);
    }
    Ok((model, layers, plan(demand, &footprints)?))
}

fn plan(demand: Demand<'_>, footprints: &[Footprint]) -> Result<MemoryPlan, MemoryShort> {
    MemoryPlan::new(Demand {
        footprints,
        ..demand
    })
}

/// Gathers all that a memory plan depends on, except for the model's footprints.
fn demand_without_model(
    spec: &ModelSpec,
    free_on_cards: &[usize],
    capacity: Capacity,
    options: &EngineOptions,
) -> Demand<'static> {
    let has_vision = takes_media(spec, options);
    let mut requests = options.request_bytes;
    if has_vision {
        requests = requests.saturating_add(reserved_pixel_bytes(options.limits.picture_pixels));
    }
    let feature_cache = match options.feature_cache_bytes {
        None if !options.caching || !has_vision => Some(0),
        given => given,
    };
    let allowed = options.memory.unwrap_or(usize::MAX);
    Demand {
        available: allowed.min(available_bytes()),
        on_card: free_on_cards.iter().copied().min(),
        // With several cards, each reads features that any other may have made, so the features go
        // through the host.
        keeps_features_on_card: free_on_cards.len() == 1 && has_vision,
        footprints: &[],
        requests,
        context: capacity.context,
        context_may_shrink: options.context.is_none(),
        workspace_follows_context: false,
        sequences: options.sequences,
        window_pages: sliding_window(spec, capacity).map(Window::pages_per_sequence),
        cache_tokens: options.cache_tokens,
        feature_cache,
    }
}

fn log_start(
    spec: &ModelSpec,
    ranks: &[Arc<dyn Backend>],
    memory: &MemoryPlan,
    options: &EngineOptions,
) {
    let context = memory.context;
    let longest = spec.decoder().context;
    if options.context.is_none() && context < longest {
        tracing::warn!(
            "the KV cache holds less than this model's context of {longest}; --max-model-len asks for more"
        );
    }
    let split = if ranks.len() > 1 {
        format!(", the first of {} ranks", ranks.len())
    } else {
        String::new()
    };
    tracing::info!(
        "{} is on {}{split}, with a context of {context}",
        spec.checkpoint.name(),
        ranks[0].describe()
    );
    tracing::info!("memory, at most: {memory}");
    if !ranks[0].capabilities().is_batch_invariant {
        tracing::info!(
            "on a GPU, the last bits of a request's logits depend on what shares its batch"
        );
    }
}

/// Returns the most tokens in a step, apart from an indivisible span.
fn step_tokens(size: StepSize, options: &EngineOptions) -> usize {
    // The cost budget keeps a step below this, so a higher ceiling would only reserve memory.
    let most_useful = options.sequences + 8 * size.prefill_tokens;
    let wanted = options.step_tokens.unwrap_or(size.step_tokens);
    wanted.min(most_useful)
}

fn choose_policy(
    decoder: &Decoder,
    ranks: &[Arc<dyn Backend>],
    memory: &MemoryPlan,
    window: Option<Window>,
    options: &EngineOptions,
) -> Policy {
    let capabilities = ranks[0].capabilities();
    let size = StepSize::of(capabilities);
    let (token_cost, context_cost) = decoder.token_cost();
    let speculation = speculates(ranks, options);
    Policy {
        budget: Budget {
            pages: memory.pages,
            window,
            sliding_pages: memory.sliding_pages,
            state_slots: memory.state_slots,
            sequences: options.sequences,
            step_tokens: step_tokens(size, options),
            step_cost: size.prefill_tokens * token_cost,
            token_cost,
            context_cost,
            memory_bound_rows: capabilities.memory_bound_rows,
        },
        prefix_caching: options.caching && !options.is_single_pass,
        speculation,
        is_asynchronous: capabilities.is_asynchronous,
        // A step that runs ahead reads the last draws on the device, and only the first rank has
        // them.
        runs_ahead: ranks.len() == 1 && !speculation && options.sequences <= KEPT_DRAWS,
    }
}

/// In a single pass, the feature cache takes by default an eighth as much as the weights do.
fn feature_cache_limit(memory: &MemoryPlan, options: &EngineOptions) -> usize {
    if !options.caching {
        0
    } else if options.is_single_pass && options.feature_cache_bytes.is_none() {
        memory.feature_cache.min(memory.weight_bytes() / 8)
    } else {
        memory.feature_cache
    }
}

/// Loads the model. `wake` is called from another thread whenever a picture's pixels are ready.
pub fn start(
    spec: &Arc<ModelSpec>,
    device: &Device,
    options: &EngineOptions,
    wake: Arc<dyn Fn() + Send + Sync>,
) -> Result<Started> {
    let context = choose_context(spec, options);
    let mut weights = Weights::open(spec, options.quantization.as_deref())?;
    if spec.vision().is_some() && !takes_media(spec, options) {
        weights.skip_vision()?;
    }
    let ranks = match options.dtype {
        Some(dtype) => device.backends(dtype)?,
        None => device.automatic_backends(weights.stored_dtype())?,
    };
    let step_size = StepSize::of(ranks[0].capabilities());
    let mut capacity = Capacity {
        step_tokens: step_tokens(step_size, options) + longest_indivisible_span(spec),
        context,
        sequences: options.sequences,
        drafts: speculates(&ranks, options),
    };

    let Needs {
        mut footprints,
        heads,
        layers,
    } = dry_run(&weights, &ranks, &mut capacity)?;
    Adapters::plan(spec, &layers, options.adapters, &mut footprints)?;
    for (operation, outcome) in self_test::run(&ranks, Depth::Quick, &heads) {
        outcome.map_err(|problem| anyhow!("the self-test of {operation} failed: {problem}"))?;
    }
    let (model, layers, memory) =
        load_within_memory(spec, &weights, &ranks, capacity, footprints, options)?;
    drop(weights);
    let adapters = Adapters::load_listed(spec, layers, options.adapters)?;

    let mut decoder = model.decoder;
    let store = decoder.reserve_features(memory.feature_store)?;
    decoder.reserve_cache(CacheSize {
        pages: memory.pages,
        sliding_pages: memory.sliding_pages,
        state_slots: memory.state_slots,
    })?;
    // A card captures its graphs now, and the server is ready only once it has.
    for queued_work in decoder.progress() {
        queued_work.wait();
    }
    log_start(spec, &ranks, &memory, options);

    if decoder.drafts() {
        tracing::info!("its layer for multi-token prediction drafts speculative tokens");
    }

    let window = sliding_window(spec, capacity);
    let policy = choose_policy(&decoder, &ranks, &memory, window, options);
    let limits = PictureLimits {
        cache_bytes: feature_cache_limit(&memory, options),
        max_pixels: options.limits.picture_pixels,
        step_cost: step_size.vision_tokens * policy.budget.token_cost,
    };
    let pictures = PictureQueue::new(model.encoders, store, limits, wake);
    Ok(Started {
        runner: ModelRunner::new(decoder, pictures, device.host_threads()?),
        adapters,
        policy,
        memory,
    })
}
