//! Chat templates, which turn messages into a prompt's text.

mod jinja;
mod mistral;
mod overrides;
mod python_json;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use self::jinja::Jinja;
pub use self::overrides::{ContentFormat, TemplateOverrides};
pub(crate) use self::python_json::dumps;
use crate::checkpoint::{Checkpoint, Settings};
use crate::tokenizer::{TekkenVersion, Tokenizer};

/// The forms of a message's `content` that a template shows correctly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContentForms {
    pub string: bool,
    pub list: bool,
}

type Render = dyn Fn(&Map<String, Value>) -> Result<String, String> + Send + Sync;

pub struct ChatTemplate {
    render: Box<Render>,
    source: String,
    /// Whether it shows the tools that are offered, and the calls to them.
    pub knows_tools: bool,
    /// Variables that every rendering has, such as `bos_token`.
    constants: Map<String, Value>,
    system_forms: ContentForms,
    user_forms: ContentForms,
    assistant_forms: ContentForms,
}

fn message(role: &str, text: &str, as_list: bool) -> Value {
    if as_list {
        json!({"role": role, "content": [{"type": "text", "text": text}]})
    } else {
        json!({"role": role, "content": text})
    }
}

/// Returns the template in a settings file, which may have a list of named ones.
fn default_template(settings: &Settings) -> Option<&str> {
    match settings.value("chat_template")? {
        Value::Array(named) => {
            let default = named.iter().find(|entry| entry["name"] == "default")?;
            default["template"].as_str()
        }
        single => single.as_str(),
    }
}

impl ChatTemplate {
    /// The processor's template comes before the tokenizer's, which often knows nothing of pictures.
    pub fn source(checkpoint: &Checkpoint) -> Result<Option<String>> {
        if let Some(source) = checkpoint.text("chat_template.jinja")? {
            return Ok(Some(source));
        }
        for file in [
            "chat_template.json",
            "processor_config.json",
            "tokenizer_config.json",
        ] {
            if let Some(source) = default_template(&checkpoint.settings(file)?) {
                return Ok(Some(source.to_owned()));
            }
        }
        Ok(None)
    }

    pub fn new(source: &str, constants: Map<String, Value>) -> Result<Self> {
        let jinja = Jinja::compile(source).context("the chat template is not valid")?;
        let knows_tools = source.contains("tool_calls");
        let mut template = Self::from_fn(knows_tools, move |variables| jinja.render(variables));
        template.source = source.to_owned();
        template.constants = constants;
        template.system_forms = template.probe_forms("system");
        template.user_forms = template.probe_forms("user");
        template.assistant_forms = template.probe_forms("assistant");
        Ok(template)
    }

    /// A template in another language. `render` is given every message's content as a list of parts.
    pub fn from_fn(
        knows_tools: bool,
        render: impl Fn(&Map<String, Value>) -> Result<String, String> + Send + Sync + 'static,
    ) -> Self {
        let only_lists = ContentForms {
            string: false,
            list: true,
        };
        Self {
            render: Box::new(render),
            source: String::new(),
            knows_tools,
            constants: Map::new(),
            system_forms: only_lists,
            user_forms: only_lists,
            assistant_forms: only_lists,
        }
    }

    /// The format of `mistral-common`, in the version that the tokenizer's file names.
    pub(crate) fn mistral(tokenizer: &Tokenizer) -> Self {
        let version = tokenizer.tekken_version.unwrap_or(TekkenVersion::V3);
        Self::from_fn(true, move |variables| {
            Ok(mistral::render(variables, version))
        })
    }

    /// Finds out by rendering which forms of content the template shows for a role.
    fn probe_forms(&self, role: &str) -> ContentForms {
        // The user's turn beside the probe must be in a form that works, and it is not yet known which does.
        let shows = |as_list| self.shows(role, as_list, false) || self.shows(role, as_list, true);
        ContentForms {
            string: shows(false),
            list: shows(true),
        }
    }

    fn shows(&self, role: &str, as_list: bool, user_as_list: bool) -> bool {
        const PROBE: &str = "tapetum-probe";
        let probe = message(role, PROBE, as_list);
        let user = message("user", "Hi", user_as_list);
        let messages = match role {
            "system" => vec![probe, user],
            "assistant" => vec![user, probe],
            _ => vec![probe],
        };
        let mut variables = Map::new();
        variables.insert("messages".to_owned(), messages.into());
        let Ok(text) = self.render(variables) else {
            return false;
        };
        // A template that only takes strings prints a list as Python would, with the text in quotes before a brace.
        let is_quoted = ["\"}", "'}"]
            .iter()
            .any(|end| text.contains(&format!("{PROBE}{end}")));
        text.contains(PROBE) && !is_quoted
    }

    /// Renders a conversation whose texts are all `x`, with a system message if the template takes one.
    pub(crate) fn example(&self) -> Option<String> {
        let render = |roles: &[&str]| {
            let messages = roles
                .iter()
                .map(|role| message(role, "x", !self.forms(role).string));
            let mut variables = Map::new();
            variables.insert("messages".to_owned(), messages.collect());
            variables.insert("add_generation_prompt".to_owned(), true.into());
            self.render(variables).ok()
        };
        render(&["system", "user", "assistant", "user"])
            .or_else(|| render(&["user", "assistant", "user"]))
    }

    /// Whether a Jinja template has this text in it.
    pub fn mentions(&self, text: &str) -> bool {
        self.source.contains(text)
    }

    pub fn forms(&self, role: &str) -> ContentForms {
        match role {
            "system" => self.system_forms,
            "assistant" => self.assistant_forms,
            _ => self.user_forms,
        }
    }

    /// The error is the template's own message.
    pub fn render(&self, mut variables: Map<String, Value>) -> Result<String, String> {
        for (name, value) in &self.constants {
            variables.entry(name).or_insert_with(|| value.clone());
        }
        for name in ["tools", "documents"] {
            variables.entry(name).or_insert(Value::Null);
        }
        (self.render)(&variables)
    }
}
