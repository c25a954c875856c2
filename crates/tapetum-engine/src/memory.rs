//! Plans memory at start-up, before any weight is read.

use tapetum_kernels::PAGE_TOKENS;
use tapetum_models::Footprint;

const MIB: usize = 1 << 20;
const DEFAULT_KV_BYTES: usize = 4096 * MIB;
/// The context is never lowered below this unless the user says so.
const SHORTEST_DEFAULT_CONTEXT: usize = 8192;
const FEATURE_CACHE_BYTES: usize = 512 * MIB;
/// On a card, the room beyond the cache for features that wait for their prompts.
const WAITING_FEATURE_BYTES: usize = 256 * MIB;

/// What this process may still take, in its container if it has one.
pub fn available_bytes() -> usize {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    // A container's own figure for free memory counts the page cache as used.
    let in_container = system
        .cgroup_limits()
        .map(|limits| limits.total_memory.saturating_sub(limits.rss));
    system
        .available_memory()
        .min(in_container.unwrap_or(u64::MAX)) as usize
}

#[derive(Clone, Copy)]
pub struct Demand<'a> {
    /// What the host has free.
    pub available: usize,
    /// What each card has for the model, if it runs on cards.
    pub on_card: Option<usize>,
    pub keeps_features_on_card: bool,
    /// One for each rank.
    pub footprints: &'a [Footprint],
    /// What requests and their decoded pictures may take of the host's memory.
    pub requests: usize,
    pub context: usize,
    pub context_may_shrink: bool,
    /// As where a whole picture is one tile, which has no more tokens than the context.
    pub workspace_follows_context: bool,
    pub sequences: usize,
    /// The KV cache's size, if it was given.
    pub cache_tokens: Option<usize>,
    pub feature_cache: Option<usize>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct MemoryShort(String);

#[derive(Clone, Copy)]
pub struct MemoryPlan {
    pub context: usize,
    /// Of the fullest card, or of all the CPU's ranks together.
    footprint: Footprint,
    on_card: bool,
    pub pages: usize,
    pub feature_cache: usize,
    /// Of the card's memory, for the features in that cache and those in use.
    pub feature_store: usize,
    requests: usize,
}

impl MemoryPlan {
    pub fn new(demand: Demand<'_>) -> Result<Self, MemoryShort> {
        let Demand {
            available,
            on_card,
            footprints,
            requests,
            context,
            sequences,
            cache_tokens,
            ..
        } = demand;
        let join = |part: fn(&Footprint) -> usize| {
            footprints.iter().map(part).fold(
                0,
                if on_card.is_some() {
                    usize::max
                } else {
                    usize::saturating_add
                },
            )
        };
        let (weights, workspace, page) = (
            join(|rank| rank.weights),
            join(|rank| rank.workspace),
            join(|rank| rank.page),
        );
        let room = on_card.unwrap_or(available);
        let free = room.saturating_sub(weights + workspace);
        // The worst of requests is rare, and must not starve the caches of a small machine.
        let after_requests = |free: usize| free - requests.min(free / 2);
        // Features that find no room on the card wait on the host, so they get only a part of it, and give way to a context.
        let mut feature_store = 0;
        if demand.keeps_features_on_card {
            let wanted = demand
                .feature_cache
                .unwrap_or(FEATURE_CACHE_BYTES)
                .saturating_add(WAITING_FEATURE_BYTES);
            feature_store = wanted.min(free / 8);
        }
        let default_pages = match on_card {
            Some(_) => ((free - feature_store) / page)
                .min(sequences.saturating_mul(context.div_ceil(PAGE_TOKENS))),
            None => DEFAULT_KV_BYTES.min(after_requests(free) / 2) / page,
        };
        let pages = cache_tokens.map_or(default_pages, |tokens| tokens / PAGE_TOKENS);
        let context = if demand.context_may_shrink {
            context.min((pages * PAGE_TOKENS).max(SHORTEST_DEFAULT_CONTEXT))
        } else {
            context
        };
        let pages = pages.max(context.div_ceil(PAGE_TOKENS));
        let left = free.checked_sub(pages.saturating_mul(page));
        let left_on_host = if on_card.is_some() {
            available
        } else {
            left.unwrap_or(0)
        };
        let for_features = after_requests(left_on_host);
        let mut feature_cache = demand
            .feature_cache
            .map_or(FEATURE_CACHE_BYTES.min(for_features / 4), |bytes| {
                bytes.min(left_on_host)
            });
        let feature_store = feature_store.min(left.unwrap_or(0));
        if feature_store > 0 {
            feature_cache =
                feature_cache.min(feature_store - WAITING_FEATURE_BYTES.min(feature_store / 2));
        }
        let plan = Self {
            context,
            footprint: Footprint {
                weights,
                workspace,
                page,
                ..Footprint::default()
            },
            on_card: on_card.is_some(),
            pages,
            feature_cache,
            feature_store,
            requests,
        };
        if left.is_some() {
            return Ok(plan);
        }
        let advice = match free / page * PAGE_TOKENS {
            0 => {
                let shorter = demand.workspace_follows_context && weights < room;
                let shorter = if shorter {
                    "lower --max-model-len, which bounds the workspace, or "
                } else {
                    ""
                };
                let is_quantized = footprints.iter().any(|rank| rank.quantized[1] > 0);
                let narrower = if is_quantized {
                    ""
                } else {
                    ", or --quantization int8 or int4"
                };
                format!("{shorter}use a smaller model{narrower}")
            }
            tokens if tokens < context => format!("set --max-model-len {tokens} or less"),
            tokens => format!("set --max-batch-total-tokens {tokens} or less"),
        };
        let (place, more) = match on_card {
            Some(_) => (
                "the card's memory are for the model",
                ", or raise --gpu-memory-utilization or --tensor-parallel-size",
            ),
            None => ("memory are free", ""),
        };
        Err(MemoryShort(format!(
            "{} MiB of {place}, which is not enough for {plan}; {advice}{more}",
            room / MIB
        )))
    }

    /// Of the host's memory. Requests are left out, since all of a server's models share them.
    pub fn host_bytes(&self) -> usize {
        let Footprint {
            weights,
            workspace,
            page,
            ..
        } = self.footprint;
        self.feature_cache
            + if self.on_card {
                0
            } else {
                weights + workspace + self.pages * page
            }
    }
}

impl std::fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Footprint {
            weights,
            workspace,
            page,
            ..
        } = self.footprint;
        let sizes = [
            weights,
            workspace,
            self.pages.saturating_mul(page),
            self.feature_cache,
            self.requests,
        ];
        let [weights, workspace, cache, features, requests] =
            sizes.map(|bytes| bytes.div_ceil(MIB));
        let tokens = self.pages * PAGE_TOKENS;
        let then = match (self.on_card, self.feature_store.div_ceil(MIB)) {
            (false, _) => ",".to_owned(),
            (true, 0) => " on each card; on the host,".to_owned(),
            (true, store) => format!(", features {store} MiB on the card; on the host,"),
        };
        write!(
            f,
            "weights {weights} MiB, workspace {workspace} MiB, KV cache {cache} MiB ({tokens} tokens){then} feature cache \
             {features} MiB, requests and pixels {requests} MiB"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RANK: Footprint = Footprint {
        weights: 900 * MIB,
        workspace: 100 * MIB,
        page: MIB,
        quantized: [0; 2],
    };

    fn demand(available_mib: usize, context: usize) -> Demand<'static> {
        Demand {
            available: available_mib * MIB,
            on_card: None,
            keeps_features_on_card: false,
            footprints: &[RANK],
            requests: 0,
            context,
            context_may_shrink: true,
            workspace_follows_context: false,
            sequences: 256,
            cache_tokens: None,
            feature_cache: None,
        }
    }

    fn plan(available_mib: usize, context: usize) -> Result<MemoryPlan, MemoryShort> {
        MemoryPlan::new(demand(available_mib, context))
    }

    #[test]
    fn the_cache_leaves_room_for_requests() {
        assert_eq!(
            MemoryPlan::new(Demand {
                requests: 1000 * MIB,
                ..demand(3000, 8192)
            })
            .unwrap()
            .pages,
            500
        );
    }

    #[test]
    fn on_cards_the_cache_takes_all_that_each_has_left() {
        let on_cards = |mib: usize| {
            MemoryPlan::new(Demand {
                on_card: Some(mib * MIB),
                footprints: &[RANK; 2],
                ..demand(500, 8192)
            })
        };
        assert_eq!(on_cards(16_000).unwrap().pages, 15_000);
        assert!(
            on_cards(1100)
                .err()
                .unwrap()
                .to_string()
                .contains("--gpu-memory-utilization")
        );
    }

    #[test]
    fn features_on_a_card_give_way_to_a_context() {
        let on_card = |mib: usize| {
            let demand = Demand {
                on_card: Some(mib * MIB),
                keeps_features_on_card: true,
                ..demand(64_000, 8192)
            };
            let plan = MemoryPlan::new(demand).unwrap();
            [
                plan.pages,
                plan.feature_store / MIB,
                plan.feature_cache / MIB,
            ]
        };
        assert_eq!(on_card(16_000), [15_000 - 768, 768, 512]);
        assert_eq!(on_card(1800), [700, 100, 50]);
        assert_eq!(on_card(1266), [256, 10, 5]);
    }

    #[test]
    fn the_cache_is_the_smaller_of_4_gib_and_half_of_what_is_free_but_holds_a_context() {
        assert_eq!(plan(64_000, 8192).unwrap().pages, 4096);
        assert_eq!(plan(3000, 8192).unwrap().pages, 1000);
        assert_eq!(plan(1300, 8192).unwrap().pages, 256);
        assert_eq!(plan(3000, 1_000_000).unwrap().context, 32_000);
    }

    #[test]
    fn a_model_that_cannot_fit_is_told_only_the_flags_that_help() {
        let flags = |demand| {
            let message = MemoryPlan::new(demand).err().unwrap().to_string();
            ["--max-model-len", "--quantization"].map(|flag| message.contains(flag))
        };
        assert_eq!(flags(demand(950, 8192)), [false, true]);
        assert_eq!(
            flags(Demand {
                workspace_follows_context: true,
                ..demand(950, 8192)
            }),
            [true, true]
        );
        assert_eq!(
            flags(Demand {
                workspace_follows_context: true,
                ..demand(850, 8192)
            }),
            [false, true]
        );
        const QUANTIZED: Footprint = Footprint {
            quantized: [0, MIB],
            ..RANK
        };
        assert_eq!(
            flags(Demand {
                footprints: &[QUANTIZED],
                ..demand(950, 8192)
            }),
            [false, false]
        );
    }

    #[test]
    fn a_context_that_cannot_fit_is_refused_with_the_one_that_would() {
        let message = plan(1100, 8192).err().unwrap().to_string();
        assert!(
            message.contains("weights 900 MiB") && message.contains("--max-model-len 3200"),
            "{message}"
        );
    }
}
