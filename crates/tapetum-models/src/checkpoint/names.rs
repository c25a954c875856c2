//! How a family's checkpoints spell the names of their tensors.

/// Translates a checkpoint's tensor names to the canonical ones, which the loading code asks for.
#[derive(Clone, Debug)]
pub struct TensorNames {
    /// The weights files' name, before `.safetensors`.
    pub stem: &'static str,
    /// Pairs of a stored prefix and the canonical one that replaces it. Each is tried once, in order.
    pub prefixes: Vec<(&'static str, &'static str)>,
    /// Pairs of the same kind, for parts anywhere in a name.
    pub infixes: &'static [(&'static str, &'static str)],
    /// Parts of the canonical names of tensors that a checkpoint may ship and the model never uses.
    pub ignored: Vec<String>,
}

impl TensorNames {
    pub fn new(prefixes: &[(&'static str, &'static str)]) -> Self {
        let names = Self {
            stem: "model",
            prefixes: prefixes.to_vec(),
            infixes: &[],
            ignored: Vec::new(),
        };
        // Older `transformers` saved these two, which are computed from the settings.
        names.ignoring(["rotary_emb.inv_freq", "embeddings.position_ids"])
    }

    pub fn ignoring(mut self, parts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.ignored.extend(parts.into_iter().map(Into::into));
        self
    }

    pub fn ignores(&self, canonical: &str) -> bool {
        self.ignored.iter().any(|part| canonical.contains(part))
    }

    pub fn canonical(&self, stored_name: &str) -> String {
        let mut name = stored_name.to_owned();
        for (stored, canonical) in &self.prefixes {
            if let Some(rest) = name.strip_prefix(stored) {
                name = format!("{canonical}{rest}");
            }
        }
        for (stored, canonical) in self.infixes {
            name = name.replace(stored, canonical);
        }
        name
    }
}
