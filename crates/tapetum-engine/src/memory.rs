//! Plans memory at start-up, before any weight is read.

use tapetum_kernels::PAGE_TOKENS;
use tapetum_models::Footprint;

const MIB: usize = 1 << 20;
const DEFAULT_KV_BYTES: usize = 4096 * MIB;
/// The context is never lowered below this unless the user says so.
const SHORTEST_DEFAULT_CONTEXT: usize = 8192;
const FEATURE_CACHE_BYTES: usize = 512 * MIB;

/// What this process may still take, in its container if it has one.
pub fn available_bytes() -> usize {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    // A container's own figure for free memory counts the page cache as used.
    let in_container = system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    system.available_memory().min(in_container.unwrap_or(u64::MAX)) as usize
}

pub struct Demand {
    pub available: usize,
    pub footprint: Footprint,
    pub page_bytes: usize,
    pub context: usize,
    pub context_may_shrink: bool,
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
    pub footprint: Footprint,
    pub pages: usize,
    pub page_bytes: usize,
    pub feature_cache: usize,
}

impl MemoryPlan {
    pub fn new(
        Demand { available, footprint, page_bytes, context, context_may_shrink, cache_tokens, feature_cache }: Demand,
    ) -> Result<Self, MemoryShort> {
        let free = available.saturating_sub(footprint.weights + footprint.workspace);
        let pages = cache_tokens.map_or(DEFAULT_KV_BYTES.min(free / 2) / page_bytes, |tokens| tokens / PAGE_TOKENS);
        let context =
            if context_may_shrink { context.min((pages * PAGE_TOKENS).max(SHORTEST_DEFAULT_CONTEXT)) } else { context };
        let pages = pages.max(context.div_ceil(PAGE_TOKENS));
        let left = free.saturating_sub(pages.saturating_mul(page_bytes));
        let plan = Self {
            context,
            footprint,
            pages,
            page_bytes,
            feature_cache: feature_cache.map_or(FEATURE_CACHE_BYTES.min(left / 4), |bytes| bytes.min(left)),
        };
        let advice = match free / page_bytes * PAGE_TOKENS {
            0 => "use a smaller model".to_owned(),
            tokens if tokens < context => format!("set --max-model-len {tokens} or less"),
            tokens => format!("set --max-batch-total-tokens {tokens} or less"),
        };
        if left == 0 {
            return Err(MemoryShort(format!(
                "{} MiB of memory are free, which is not enough for {plan}; {advice}",
                available / MIB
            )));
        }
        Ok(plan)
    }

    pub fn bytes(&self) -> usize {
        self.footprint.weights + self.footprint.workspace + self.pages * self.page_bytes + self.feature_cache
    }
}

impl std::fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let sizes = [
            self.footprint.weights,
            self.footprint.workspace,
            self.pages.saturating_mul(self.page_bytes),
            self.feature_cache,
        ];
        let ([weights, workspace, cache, features], tokens) =
            (sizes.map(|bytes| bytes.div_ceil(MIB)), self.pages * PAGE_TOKENS);
        write!(
            f,
            "weights {weights} MiB, workspace {workspace} MiB, KV cache {cache} MiB ({tokens} tokens), feature cache {features} MiB"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(available_mib: usize, context: usize) -> Result<MemoryPlan, MemoryShort> {
        let footprint = Footprint { weights: 900 * MIB, workspace: 100 * MIB };
        MemoryPlan::new(Demand {
            available: available_mib * MIB,
            footprint,
            page_bytes: MIB,
            context,
            context_may_shrink: true,
            cache_tokens: None,
            feature_cache: None,
        })
    }

    #[test]
    fn the_cache_is_the_smaller_of_4_gib_and_half_of_what_is_free_but_holds_a_context() {
        assert_eq!(plan(64_000, 8192).unwrap().pages, 4096);
        assert_eq!(plan(3000, 8192).unwrap().pages, 1000);
        assert_eq!(plan(1300, 8192).unwrap().pages, 256);
        assert_eq!(plan(3000, 1_000_000).unwrap().context, 32_000);
    }

    #[test]
    fn a_context_that_cannot_fit_is_refused_with_the_one_that_would() {
        let message = plan(1100, 8192).err().unwrap().to_string();
        assert!(message.contains("weights 900 MiB") && message.contains("--max-model-len 3200"), "{message}");
    }
}
