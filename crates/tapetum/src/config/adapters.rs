//! The flags of LoRA adapters, in vLLM's and TGI's spellings.

use clap::value_parser;
use serde::Deserialize;
use tapetum_engine::AdapterOptions;

use super::group::flags;
use super::values;
use crate::service::AdapterConfig;

flags! {
    #[command(next_help_heading = "Adapters")]
    pub struct AdapterFlags {
        /// LoRA adapters that requests may name as their model, each as NAME=PATH or {"name": …, "path": …}
        #[arg(long, value_name = "ADAPTER", num_args = 1..)]
        lora_modules: Vec<AdapterList> => vllm_module,
        /// The same as TGI has them, with commas between: a hub name or NAME=PATH, and perhaps @REVISION
        #[arg(long, value_name = "ADAPTERS", num_args = 1..)]
        lora_adapters: Vec<AdapterList> => tgi_adapters,
        /// In Python, set memory aside for the adapters that requests bring
        #[arg(long)]
        enable_lora: bool => values::boolean(),
        /// How many such adapters that memory holds at once [default: 4]
        #[arg(long, value_name = "COUNT")]
        max_loras: Option<u16> => value_parser!(u16).range(1..),
        /// Refuse adapters of a higher rank [default: none is refused, and that memory is sized for 16]
        #[arg(long, value_name = "RANK")]
        max_lora_rank: Option<u16> => value_parser!(u16).range(1..),
    }
}

impl AdapterFlags {
    pub fn listed(&self) -> Vec<AdapterConfig> {
        let lists = self.lora_modules.iter().chain(&self.lora_adapters);
        lists.flat_map(|list| list.0.clone()).collect()
    }

    /// Only `trusted` requests can bring an adapter.
    pub fn options(&self, trusted: bool) -> AdapterOptions {
        AdapterOptions {
            takes_later_ones: self.enable_lora && trusted,
            count: self.max_loras.map(usize::from),
            rank: self.max_lora_rank.map(usize::from),
        }
    }
}

/// What one word of a flag gives. An empty word gives no adapter, as in both servers.
#[derive(Clone, Default)]
pub struct AdapterList(Vec<AdapterConfig>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct JsonModule {
    name: String,
    path: String,
    /// It only labels the adapter. An adapter is always applied to the model that is served.
    #[serde(rename = "base_model_name")]
    _base_model_name: Option<String>,
}

fn adapter(name: &str, source: &str, revision: Option<&str>) -> Result<AdapterConfig, String> {
    if name.is_empty() || source.is_empty() || revision == Some("") {
        return Err("an adapter's name, path and revision cannot be empty".to_owned());
    }
    Ok(AdapterConfig {
        name: name.to_owned(),
        source: source.to_owned(),
        revision: revision.map(str::to_owned),
    })
}

fn vllm_module(word: &str) -> Result<AdapterList, String> {
    const FORMS: &str = r#"expected NAME=PATH or {"name": NAME, "path": PATH}"#;
    if word.is_empty() {
        return Ok(AdapterList::default());
    }
    let config = if word.trim_start().starts_with('{') {
        let module: JsonModule =
            serde_json::from_str(word).map_err(|error| format!("{FORMS}: {error}"))?;
        adapter(&module.name, &module.path, None)?
    } else {
        let (name, path) = word.split_once('=').ok_or(FORMS)?;
        adapter(name, path, None)?
    };
    Ok(AdapterList(vec![config]))
}

fn tgi_adapters(word: &str) -> Result<AdapterList, String> {
    let mut configs = Vec::new();
    for item in values::list(&[word.to_owned()]) {
        let (item, revision) = match item.split_once('@') {
            Some((item, revision)) => (item, Some(revision)),
            None => (item.as_str(), None),
        };
        let (name, source) = item.split_once('=').unwrap_or((item, item));
        configs.push(adapter(name, source, revision)?);
    }
    Ok(AdapterList(configs))
}
