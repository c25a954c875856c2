//! How a model writes a call.

use tapetum_models::ModelSpec;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum ToolFormat {
    /// `<tool_call>{...}</tool_call>`, as Qwen writes it
    #[value(alias = "qwen", alias = "qwen25")]
    Hermes,
    /// `[TOOL_CALLS][{...}]`
    Mistral,
}

impl ToolFormat {
    pub fn marker(self) -> &'static str {
        match self {
            Self::Hermes => "<tool_call>",
            Self::Mistral => "[TOOL_CALLS]",
        }
    }

    /// As the checkpoint's tokenizer, its template or its family has it.
    pub fn of(spec: &ModelSpec) -> Option<Self> {
        let template = spec.template.as_ref();
        let is_in_template = |text| template.is_some_and(|template| template.mentions(text));
        // Qwen3.5 has the tags of Hermes, but writes XML between them.
        if is_in_template("<function=") {
            return None;
        }
        let is_known = |format: &Self| {
            spec.tokenizer.added_token(format.marker()).is_some() || is_in_template(format.marker())
        };
        let found = [Self::Mistral, Self::Hermes].into_iter().find(is_known);
        found.or(spec.calls_in_tags().then_some(Self::Hermes))
    }
}
