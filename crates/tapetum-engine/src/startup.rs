//! Loads a model: a dry run, the self-test, the memory plan, the weights, and then the caches.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use tapetum_kernels::self_test::{self, Depth};
use tapetum_kernels::{Backend, Capabilities, Device, KEPT_DRAWS, Pending};
use tapetum_models::{Attachment, Capacity, Footprint, Model, ModelSpec, Needs, Weights};

use crate::memory::{self, Demand, MemoryPlan};
use crate::options::EngineOptions;
use crate::pictures::{self, PictureLimits, PictureQueue};
use crate::runner::ModelRunner;
use crate::scheduler::Budget;
use crate::step::Policy;

/// How much work suits one step, in tokens' worth.
#[derive(Clone, Copy)]
struct Pace {
    /// What a step spends on prefill while other sequences decode.
    prefill_tokens: usize,
    /// What it spends on pictures.
    vision_tokens: usize,
    /// The default ceiling on its rows.
    step_tokens: usize,
}

impl Pace {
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

/// The most tokens that must be computed in one step, whatever its ceiling.
fn longest_indivisible_span(spec: &ModelSpec) -> usize {
    match spec.vision().map(|vision| vision.markers().attachment) {
        Some(Attachment::TwoWay { most_slots }) => most_slots,
        _ => 0,
    }
}

/// What the model may still take of each rank that has memory of its own.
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
) -> Result<(Model, MemoryPlan)> {
    let has_vision = spec.vision().is_some();
    let free_before = free_on_cards(ranks, options)?;
    let pixel_bytes = if has_vision {
        pictures::most_bytes(options.limits.picture_pixels)
    } else {
        0
    };
    let mut demand = Demand {
        available: options
            .memory
            .unwrap_or(usize::MAX)
            .min(memory::available_bytes()),
        on_card: free_before.iter().copied().min(),
        // With several cards, each reads features that any other may have made, so those go through the host.
        keeps_features_on_card: free_before.len() == 1 && has_vision,
        footprints: &[],
        requests: options.request_bytes.saturating_add(pixel_bytes),
        context: capacity.context,
        context_may_shrink: options.context.is_none(),
        workspace_follows_context: false,
        sequences: options.sequences,
        cache_tokens: options.cache_tokens,
        feature_cache: options
            .feature_cache_bytes
            .or((!options.caching).then_some(0)),
    };
    if MemoryPlan::new(Demand {
        footprints: &footprints,
        ..demand
    })
    .is_err()
    {
        // Only the refusal's advice is worth a second dry run.
        let shortest = weights.dry_run(
            ranks,
            Capacity {
                context: 2,
                ..capacity
            },
        )?;
        demand.workspace_follows_context =
            shortest.footprints[0].workspace < footprints[0].workspace;
        MemoryPlan::new(Demand {
            footprints: &footprints,
            ..demand
        })?;
    }

    let model = weights.load(ranks, capacity)?;
    // A card rounds allocations up, and act-order's groups are padded, so a dry run may count too little.
    let free_after = free_on_cards(ranks, options)?;
    for ((footprint, before), after) in footprints.iter_mut().zip(free_before).zip(free_after) {
        let taken = before.saturating_sub(after);
        footprint.weights = footprint
            .weights
            .max(taken.saturating_sub(footprint.workspace));
    }
    Ok((
        model,
        MemoryPlan::new(Demand {
            footprints: &footprints,
            ..demand
        })?,
    ))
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
}

/// `wake` is called from another thread whenever a picture's pixels are ready.
pub fn start(
    spec: &ModelSpec,
    device: &Device,
    options: &EngineOptions,
    wake: Arc<dyn Fn() + Send + Sync>,
) -> Result<Started> {
    let context = choose_context(spec, options);
    let weights = Weights::open(spec, options.quantization.as_deref())?;
    let ranks = device.backends(
        options
            .dtype
            .unwrap_or(device.preferred_dtype(weights.stored_dtype())),
    )?;
    let capabilities = ranks[0].capabilities();
    let pace = Pace::of(capabilities);
    // The cost budget keeps a step below this, so a higher ceiling would only reserve memory.
    let most_useful_tokens = options.sequences + 8 * pace.prefill_tokens;
    let step_tokens = options
        .step_tokens
        .unwrap_or(pace.step_tokens)
        .min(most_useful_tokens);
    let capacity = Capacity {
        step_tokens: step_tokens + longest_indivisible_span(spec),
        context,
        sequences: options.sequences,
    };

    let Needs { footprints, heads } = weights.dry_run(&ranks, capacity)?;
    for (operation, outcome) in self_test::run(&ranks, Depth::Quick, &heads) {
        outcome.map_err(|problem| anyhow!("the self-test of {operation} failed: {problem}"))?;
    }
    let (
        Model {
            mut decoder,
            encoders,
        },
        memory,
    ) = load_within_memory(spec, &weights, &ranks, capacity, footprints, options)?;
    drop(weights);
    let store = decoder.reserve_features(memory.feature_store)?;
    decoder.reserve_cache(memory.pages)?;
    // The server is ready only once the graphs are.
    decoder.progress().into_iter().for_each(Pending::wait);
    log_start(spec, &ranks, &memory, options);
    if !capabilities.is_batch_invariant {
        tracing::info!(
            "on a GPU, the last bits of a request's logits depend on what shares its batch"
        );
    }

    let (token_cost, context_cost) = decoder.token_cost();
    let speculation = options
        .speculation
        .unwrap_or(capabilities.is_batch_invariant);
    let policy = Policy {
        budget: Budget {
            pages: memory.pages,
            sequences: options.sequences,
            step_tokens,
            step_cost: pace.prefill_tokens * token_cost,
            token_cost,
            context_cost,
            memory_bound_rows: capabilities.memory_bound_rows,
        },
        prefix_caching: options.caching,
        speculation,
        is_asynchronous: capabilities.is_asynchronous,
        // Only the first rank has the draws.
        runs_ahead: ranks.len() == 1 && !speculation && options.sequences <= KEPT_DRAWS,
    };
    let limits = PictureLimits {
        cache_bytes: if options.caching {
            memory.feature_cache
        } else {
            0
        },
        max_pixels: options.limits.picture_pixels,
        step_cost: pace.vision_tokens * token_cost,
    };
    let pictures = PictureQueue::new(encoders, store, limits, wake);
    Ok(Started {
        runner: ModelRunner::new(decoder, pictures),
        policy,
        memory,
    })
}
