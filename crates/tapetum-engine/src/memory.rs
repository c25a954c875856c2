//! Plans memory at start-up, before any weight is read.

use tapetum_kernels::PAGE_TOKENS;
use tapetum_models::Footprint;

const MIB: usize = 1 << 20;
/// On the CPU, the KV cache takes at most this much unless the user asks for more.
const DEFAULT_KV_BYTES: usize = 4096 * MIB;
/// The context is never lowered below this unless the user says so.
const SHORTEST_DEFAULT_CONTEXT: usize = 8192;
const FEATURE_CACHE_BYTES: usize = 512 * MIB;
/// A card has this much room, beyond the feature cache, for features that wait for their prompts.
const WAITING_FEATURE_BYTES: usize = 256 * MIB;
/// A sequence needs two slots for recurrent states, and a few more keep the prefix cache of use.
const FEWEST_STATE_SLOTS: usize = 8;
/// More slots than this for each sequence would only hold snapshots that are seldom asked for.
const STATE_SLOTS_PER_SEQUENCE: usize = 4;

/// Layers with a sliding window get one page for this many of the others', which suits sequences
/// that are this many windows long.
const PAGES_PER_SLIDING_PAGE: usize = 4;

/// The memory that there is, and what is asked of it. Sizes are in bytes unless they name tokens.
#[derive(Clone, Copy)]
pub struct Demand<'a> {
    /// What the host has free.
    pub available: usize,
    /// What each card has for the model, if it runs on cards.
    pub on_card: Option<usize>,
    pub keeps_features_on_card: bool,
    /// There is one footprint for each rank.
    pub footprints: &'a [Footprint],
    /// What requests and their decoded pictures may take of the host's memory.
    pub requests: usize,
    /// The most tokens in a sequence.
    pub context: usize,
    pub context_may_shrink: bool,
    /// Whether a shorter context needs less workspace. It does where a whole picture is one tile,
    /// which has no more tokens than the context.
    pub workspace_follows_context: bool,
    pub sequences: usize,
    /// The most pages that one sequence needs in layers with a sliding window, if there are any.
    pub window_pages: Option<usize>,
    /// The KV cache's size, if it was given.
    pub cache_tokens: Option<usize>,
    /// The feature cache's size, if it was given.
    pub feature_cache: Option<usize>,
}

impl Demand<'_> {
    /// The memory that holds the weights, the workspace and the KV cache.
    fn device_bytes(&self) -> usize {
        self.on_card.unwrap_or(self.available)
    }

    /// Each card has memory of its own, so the fullest one counts. The CPU's ranks share theirs.
    fn joint_footprint(&self) -> Footprint {
        let join = match self.on_card {
            Some(_) => usize::max,
            None => usize::saturating_add,
        };
        let mut joint = Footprint::default();
        for rank in self.footprints {
            joint.weights = join(joint.weights, rank.weights);
            joint.adapters = join(joint.adapters, rank.adapters);
            joint.workspace = join(joint.workspace, rank.workspace);
            joint.page = join(joint.page, rank.page);
            joint.sliding_page = join(joint.sliding_page, rank.sliding_page);
            joint.state = join(joint.state, rank.state);
        }
        joint
    }

    /// The size of the pool for sliding windows, beside `pages` pages of the other layers. A cache
    /// whose size was given holds that many tokens, however short the sequences are.
    fn sliding_pages(&self, pages: usize) -> usize {
        let Some(for_one_sequence) = self.window_pages else {
            return 0;
        };
        let given = self.cache_tokens.unwrap_or(0) / PAGE_TOKENS;
        let wanted = (pages / PAGES_PER_SLIDING_PAGE)
            .max(for_one_sequence)
            .max(given);
        wanted.min(pages)
    }

    /// What a card has `left` goes to the pool for sliding windows, as far as its sequences can
    /// use that.
    fn extra_sliding_pages(&self, pages: usize, left: usize) -> usize {
        let (Some(_), Some(for_one_sequence)) = (self.on_card, self.window_pages) else {
            return 0;
        };
        let most_useful = pages.min(self.sequences.saturating_mul(for_one_sequence));
        let missing = most_useful.saturating_sub(self.sliding_pages(pages));
        missing.min(left / self.joint_footprint().sliding_page)
    }

    /// The size of a KV cache of `pages` pages, with its pool for sliding windows.
    fn kv_bytes(&self, pages: usize) -> usize {
        let footprint = self.joint_footprint();
        let sliding = self
            .sliding_pages(pages)
            .saturating_mul(footprint.sliding_page);
        pages.saturating_mul(footprint.page).saturating_add(sliding)
    }

    /// The most pages whose KV cache takes no more than `bytes`. They are found bit by bit.
    fn pages_within(&self, bytes: usize) -> usize {
        let mut pages = 0;
        for bit in (0..u32::BITS).rev() {
            if self.kv_bytes(pages | 1 << bit) <= bytes {
                pages |= 1 << bit;
            }
        }
        pages
    }

    /// Requests get at most half of `free`. Their worst case is rare, and must not starve the
    /// caches of a small machine.
    fn left_after_requests(&self, free: usize) -> usize {
        free - self.requests.min(free / 2)
    }

    /// Features that find no room on the card wait on the host, so they get only a part of `free`.
    fn wanted_feature_store(&self, free: usize) -> usize {
        if !self.keeps_features_on_card {
            return 0;
        }
        let cache = self.feature_cache.unwrap_or(FEATURE_CACHE_BYTES);
        cache.saturating_add(WAITING_FEATURE_BYTES).min(free / 8)
    }

    /// The tokens that the user's flags ask the KV cache to hold.
    fn required_tokens(&self) -> usize {
        let context = if self.context_may_shrink {
            0
        } else {
            self.context
        };
        context.max(self.cache_tokens.unwrap_or(0))
    }

    /// Recurrent states take up to half of what the KV cache would have had, but give way to the
    /// pages that the user has asked for.
    fn state_slots(&self, free: usize, footprint: Footprint) -> usize {
        let slot_bytes = footprint.state;
        if slot_bytes == 0 {
            return 0;
        }
        let cache_bytes = match self.on_card {
            Some(_) => free,
            None => self.default_cpu_cache_bytes(free),
        };
        let most_useful = self.sequences.saturating_mul(STATE_SLOTS_PER_SEQUENCE);
        let required_pages = self.required_tokens().div_ceil(PAGE_TOKENS);
        let left = free.saturating_sub(self.kv_bytes(required_pages));
        let slots = (left.min(cache_bytes / 2) / slot_bytes).min(most_useful);
        slots.max(FEWEST_STATE_SLOTS)
    }

    fn default_cpu_cache_bytes(&self, free: usize) -> usize {
        DEFAULT_KV_BYTES.min(self.left_after_requests(free) / 2)
    }

    /// Returns the pages of the KV cache, before they are raised to hold one whole context.
    fn wanted_pages(&self, free: usize) -> usize {
        if let Some(tokens) = self.cache_tokens {
            return tokens / PAGE_TOKENS;
        }
        if self.on_card.is_some() {
            let context_pages = self.context.div_ceil(PAGE_TOKENS);
            let most_useful = self.sequences.saturating_mul(context_pages);
            return self.pages_within(free).min(most_useful);
        }
        self.pages_within(self.default_cpu_cache_bytes(free))
    }

    /// `left` is what the KV cache leaves of the device's memory.
    fn feature_cache_bytes(&self, left: usize, feature_store: usize) -> usize {
        let left_on_host = match self.on_card {
            Some(_) => self.available,
            None => left,
        };
        let wanted = match self.feature_cache {
            Some(bytes) => bytes.min(left_on_host),
            None => FEATURE_CACHE_BYTES.min(self.left_after_requests(left_on_host) / 4),
        };
        if feature_store == 0 {
            return wanted;
        }
        let for_waiting = WAITING_FEATURE_BYTES.min(feature_store / 2);
        wanted.min(feature_store - for_waiting)
    }
}

/// The model does not fit. The message gives the plan, and the flags that would help.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct MemoryShort(String);

impl MemoryShort {
    /// `free` is what the weights and the workspace leave of the device's memory.
    fn new(demand: &Demand<'_>, plan: &MemoryPlan, free: usize) -> Self {
        let tokens = demand.pages_within(free) * PAGE_TOKENS;
        let advice = if tokens == 0 {
            advice_without_room_for_a_page(demand, plan)
        } else if tokens < plan.context {
            format!("set --max-model-len {tokens} or less")
        } else {
            format!("set --max-batch-total-tokens {tokens} or less")
        };
        let mib = demand.device_bytes() / MIB;
        Self(if plan.on_card {
            format!(
                "{mib} MiB of the card's memory are for the model, which is not enough for {plan}; \
                 {advice}, or raise --gpu-memory-utilization or --tensor-parallel-size"
            )
        } else {
            format!("{mib} MiB of memory are free, which is not enough for {plan}; {advice}")
        })
    }
}

fn advice_without_room_for_a_page(demand: &Demand<'_>, plan: &MemoryPlan) -> String {
    let mut advice = String::new();
    let weights_fit = plan.footprint.weights < demand.device_bytes();
    if weights_fit && demand.workspace_follows_context {
        advice += "lower --max-model-len, which bounds the workspace, or ";
    }
    if weights_fit && plan.footprint.adapters > 0 {
        advice += "load fewer adapters, lower --max-loras or --max-lora-rank, or ";
    }
    advice += "use a smaller model";
    let is_quantized = demand.footprints.iter().any(|rank| rank.quantized[1] > 0);
    if !is_quantized {
        advice += ", or --quantization int8 or int4";
    }
    advice
}

#[derive(Clone, Copy)]
pub struct MemoryPlan {
    /// The most tokens in a sequence.
    pub context: usize,
    /// This is the footprint of the fullest card, or of all the CPU's ranks together.
    footprint: Footprint,
    on_card: bool,
    /// The number of pages in the KV cache.
    pub pages: usize,
    /// That number in the layers with a sliding window.
    pub sliding_pages: usize,
    kv_bytes: usize,
    /// The number of slots for recurrent states.
    pub state_slots: usize,
    /// The bytes of the feature cache.
    pub feature_cache: usize,
    /// The bytes of the card's memory for the features in that cache and for those in use.
    pub feature_store: usize,
    /// The bytes for requests and their decoded pictures.
    requests: usize,
}

impl MemoryPlan {
    pub fn new(demand: Demand<'_>) -> Result<Self, MemoryShort> {
        let footprint = demand.joint_footprint();
        let model_bytes = footprint.weights + footprint.adapters + footprint.workspace;
        let free = demand.device_bytes().saturating_sub(model_bytes);
        let state_slots = demand.state_slots(free, footprint);
        let free = free.saturating_sub(state_slots * footprint.state);

        let wanted_store = demand.wanted_feature_store(free);
        let wanted_pages = demand.wanted_pages(free - wanted_store);
        let mut context = demand.context;
        if demand.context_may_shrink {
            let cache_tokens = wanted_pages * PAGE_TOKENS;
            context = context.min(cache_tokens.max(SHORTEST_DEFAULT_CONTEXT));
        }
        let pages = wanted_pages.max(context.div_ceil(PAGE_TOKENS));
        let kv_bytes = demand.kv_bytes(pages);

        // Features give way to the pages that one whole context needs.
        let left = free.saturating_sub(kv_bytes);
        let feature_store = wanted_store.min(left);
        let extra_sliding_pages = demand.extra_sliding_pages(pages, left - feature_store);
        let plan = Self {
            context,
            footprint,
            on_card: demand.on_card.is_some(),
            pages,
            sliding_pages: demand.sliding_pages(pages) + extra_sliding_pages,
            kv_bytes: kv_bytes.saturating_add(extra_sliding_pages * footprint.sliding_page),
            state_slots,
            feature_cache: demand.feature_cache_bytes(left, feature_store),
            feature_store,
            requests: demand.requests,
        };
        if kv_bytes > free {
            return Err(MemoryShort::new(&demand, &plan, free));
        }
        Ok(plan)
    }

    fn state_bytes(&self) -> usize {
        self.state_slots * self.footprint.state
    }

    pub fn weight_bytes(&self) -> usize {
        self.footprint.weights
    }

    /// Returns what the model takes of the host's memory. Requests are left out, since all of a
    /// server's models share the memory for those.
    pub fn host_bytes(&self) -> usize {
        if self.on_card {
            return self.feature_cache;
        }
        let caches = self.kv_bytes + self.state_bytes() + self.feature_cache;
        self.footprint.weights + self.footprint.adapters + self.footprint.workspace + caches
    }
}

impl std::fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mib = |bytes: usize| bytes.div_ceil(MIB);
        write!(f, "weights {} MiB, ", mib(self.footprint.weights))?;
        if self.footprint.adapters > 0 {
            write!(f, "adapters {} MiB, ", mib(self.footprint.adapters))?;
        }
        write!(
            f,
            "workspace {} MiB, KV cache {} MiB ({} tokens)",
            mib(self.footprint.workspace),
            mib(self.kv_bytes),
            self.pages * PAGE_TOKENS,
        )?;
        if (1..self.pages).contains(&self.sliding_pages) {
            write!(
                f,
                " with {} in sliding windows",
                self.sliding_pages * PAGE_TOKENS
            )?;
        }
        if self.state_slots > 0 {
            let states = mib(self.state_bytes());
            write!(
                f,
                ", recurrent states {states} MiB ({} slots)",
                self.state_slots
            )?;
        }
        if !self.on_card {
            write!(f, ",")?;
        } else if self.feature_store == 0 {
            write!(f, " on each card; on the host,")?;
        } else {
            let store = mib(self.feature_store);
            write!(f, ", features {store} MiB on the card; on the host,")?;
        }
        write!(
            f,
            " feature cache {} MiB, requests and pixels {} MiB",
            mib(self.feature_cache),
            mib(self.requests),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RANK: Footprint = Footprint {
        weights: 900 * MIB,
        adapters: 0,
        workspace: 100 * MIB,
        page: MIB,
        sliding_page: 0,
        state: 0,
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
            window_pages: None,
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
    fn recurrent_states_are_planned_before_the_pages() {
        const RECURRENT: Footprint = Footprint {
            state: 20 * MIB,
            ..RANK
        };
        let plan = |mib: usize| {
            let plan = MemoryPlan::new(Demand {
                footprints: &[RECURRENT],
                ..demand(mib, 8192)
            });
            plan.map(|plan| (plan.state_slots, plan.pages)).ok()
        };
        assert_eq!(plan(64_000), Some((102, 4096)));
        assert_eq!(plan(3000), Some((25, 750)));
        assert_eq!(plan(1416), Some((8, 256)));
        assert_eq!(plan(1415), None);

        // The context takes 1,600 of the card's 2,000 free MiB.
        let long_context = MemoryPlan::new(Demand {
            footprints: &[RECURRENT],
            on_card: Some(3000 * MIB),
            context_may_shrink: false,
            ..demand(64_000, 1600 * PAGE_TOKENS)
        });
        assert_eq!(long_context.map(|plan| plan.state_slots).ok(), Some(20));
    }

    #[test]
    fn sliding_windows_leave_their_memory_to_the_other_layers() {
        const SLIDING: Footprint = Footprint {
            sliding_page: 4 * MIB,
            ..RANK
        };
        let pages = |mib: usize, cache_tokens: Option<usize>| {
            let plan = MemoryPlan::new(Demand {
                footprints: &[SLIDING],
                window_pages: Some(100),
                cache_tokens,
                ..demand(mib, 8192)
            });
            plan.map(|plan| (plan.pages, plan.sliding_pages)).ok()
        };
        assert_eq!(pages(64_000, None), Some((2048, 512)));
        assert_eq!(pages(64_000, Some(9600)), Some((300, 300)));
        // Without freeing, a context of 256 pages would take 1,280 MiB.
        assert_eq!(pages(1656, None), Some((256, 100)));
        assert_eq!(pages(1655, None), None);

        let on_roomy_card = MemoryPlan::new(Demand {
            footprints: &[SLIDING],
            window_pages: Some(100),
            on_card: Some(64_000 * MIB),
            sequences: 8,
            ..demand(64_000, 8192)
        });
        assert_eq!(on_roomy_card.unwrap().sliding_pages, 800);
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
