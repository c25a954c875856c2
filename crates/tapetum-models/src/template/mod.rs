//! Chat templates.

mod jinja;
mod mistral;
mod python_json;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use self::jinja::Jinja;
use crate::checkpoint::Checkpoint;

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
    /// Such as `bos_token`.
    constants: Map<String, Value>,
    /// For system, user and assistant messages.
    forms: [ContentForms; 3],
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
            let source = match checkpoint.settings(file)?.value("chat_template") {
                Some(Value::Array(named)) => named
                    .iter()
                    .find(|entry| entry["name"] == "default")
                    .map(|entry| entry["template"].clone()),
                other => other.cloned(),
            };
            if let Some(Value::String(source)) = source {
                return Ok(Some(source));
            }
        }
        Ok(None)
    }

    pub fn new(source: &str, constants: Map<String, Value>) -> Result<Self> {
        let jinja = Jinja::compile(source).context("the chat template is not valid")?;
        let mut template = Self {
            constants,
            source: source.to_owned(),
            ..Self::from_fn(source.contains("tool_calls"), move |variables| {
                jinja.render(variables)
            })
        };
        template.forms =
            [&["system", "user"][..], &["user"], &["user", "assistant"]].map(|roles| {
                let shows = |list| template.shows(roles, list);
                ContentForms {
                    string: shows(false),
                    list: shows(true),
                }
            });
        Ok(template)
    }

    /// A template in another language. `render` is given every message's content as a list of parts.
    pub fn from_fn(
        knows_tools: bool,
        render: impl Fn(&Map<String, Value>) -> Result<String, String> + Send + Sync + 'static,
    ) -> Self {
        let forms = [ContentForms {
            string: false,
            list: true,
        }; 3];
        Self {
            render: Box::new(render),
            source: String::new(),
            knows_tools,
            constants: Map::new(),
            forms,
        }
    }

    pub(crate) fn mistral() -> Self {
        Self::from_fn(true, mistral::render)
    }

    /// Tries one form of content on the last of `roles` that is not a user's, with a user turn in a form that works.
    fn shows(&self, roles: &[&str], list: bool) -> bool {
        const PROBE: &str = "tapetum-probe";
        let content = |text: &str, list: bool| {
            if list {
                json!([{"type": "text", "text": text}])
            } else {
                json!(text)
            }
        };
        [false, true].into_iter().any(|user_list| {
            let message = |&role: &&str| {
                let tested = role != "user" || roles.len() == 1;
                json!({"role": role, "content": if tested { content(PROBE, list) } else { content("Hi", user_list) }})
            };
            let variables = Map::from_iter([("messages".to_owned(), roles.iter().map(message).collect())]);
            // A template that only takes strings prints a list as Python would, with the text in quotes.
            let is_quoted = |text: &str| ['"', '\''].iter().any(|quote| text.contains(&format!("{PROBE}{quote}}}")));
            self.render(variables).is_ok_and(|text| text.contains(PROBE) && !is_quoted(&text))
        })
    }

    /// What it writes around a conversation whose texts are all `x`, with a system message if it takes one.
    pub(crate) fn example(&self) -> Option<String> {
        let message = |role: &&str| {
            let content = if self.forms(role).string {
                json!("x")
            } else {
                json!([{"type": "text", "text": "x"}])
            };
            json!({"role": role, "content": content})
        };
        let roles = ["system", "user", "assistant", "user"];
        [&roles[..], &roles[1..]].into_iter().find_map(|roles| {
            let messages = ("messages".to_owned(), roles.iter().map(message).collect());
            self.render(Map::from_iter([
                messages,
                ("add_generation_prompt".to_owned(), true.into()),
            ]))
            .ok()
        })
    }

    /// Whether a Jinja template has this text in it.
    pub fn mentions(&self, text: &str) -> bool {
        self.source.contains(text)
    }

    pub fn forms(&self, role: &str) -> ContentForms {
        match role {
            "system" => self.forms[0],
            "assistant" => self.forms[2],
            _ => self.forms[1],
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
