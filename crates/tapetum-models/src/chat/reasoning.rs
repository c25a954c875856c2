//! The markers between which models reason.

#[derive(Debug, PartialEq, Eq)]
pub struct ReasoningFormat {
    /// Its names for `--reasoning-parser`, which are vLLM's.
    pub names: &'static [&'static str],
    pub open: &'static str,
    /// It follows `open`, and is no part of the reasoning.
    pub label: &'static str,
    pub close: &'static str,
}

/// An answer that may begin with reasoning.
#[derive(Clone, Copy, Debug)]
pub struct Reasoning {
    pub format: &'static ReasoningFormat,
    /// Whether the prompt has opened it already.
    pub is_open: bool,
}

impl ReasoningFormat {
    /// All that `--reasoning-parser` can name.
    pub const NAMED: [&Self; 4] = [&Self::THINK, &Self::GEMMA4, &Self::MISTRAL, &Self::OFF];

    pub const THINK: Self = Self {
        names: &["qwen3", "deepseek_r1", "deepseek_v3", "glm45", "glm47"],
        open: "<think>",
        label: "",
        close: "</think>",
    };

    pub const GEMMA4: Self = Self {
        names: &["gemma4"],
        open: "<|channel>",
        label: "thought\n",
        close: "<channel|>",
    };

    pub const MISTRAL: Self = Self {
        names: &["mistral"],
        open: "[THINK]",
        label: "",
        close: "[/THINK]",
    };

    /// Any reasoning stays in the answer's text.
    pub const OFF: Self = Self {
        names: &["off"],
        open: "",
        label: "",
        close: "",
    };

    pub fn named(name: &str) -> Option<&'static Self> {
        let mut formats = Self::NAMED.into_iter();
        formats.find(|format| format.names.contains(&name))
    }

    /// `None` if the prompt ends with reasoning that is closed, which is how templates turn it off.
    pub fn after(&'static self, prompt: &str) -> Option<Reasoning> {
        let end = prompt.trim_end();
        if end.ends_with(self.close) {
            return None;
        }
        let end = end.strip_suffix(self.label.trim_end()).unwrap_or(end);
        Some(Reasoning {
            format: self,
            is_open: end.ends_with(self.open),
        })
    }
}
