//! Writes a query and a document into the one prompt that a reranker reads.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use crate::Markers;
use crate::template::ChatTemplate;

/// The prompt that a family's rerankers were trained on, for checkpoints whose files do not have it.
#[derive(Clone, Copy)]
pub struct PairFormat {
    /// The format applies only to a model that is scored by these tokens.
    pub answers: [&'static str; 2],
    pub before_instruction: &'static str,
    pub default_instruction: &'static str,
    pub before_query: &'static str,
    pub before_document: &'static str,
    pub end: &'static str,
}

/// It takes messages of the roles `query` and `document`, after an optional `system` message with the instruction. A
/// message's media must come before its texts.
#[derive(Clone)]
pub struct PairTemplate {
    pub template: Arc<ChatTemplate>,
    pub shows_instruction: bool,
}

/// What stands for a medium in a string.
#[derive(Clone)]
pub struct Placeholders {
    pub markers: Option<Markers>,
    pub clip: Option<String>,
}

/// One message, with its content in both forms.
struct Side<'a> {
    role: &'a str,
    parts: &'a Value,
    text: String,
}

impl Placeholders {
    /// As in vLLM, nothing parts a medium from what follows it, and each text takes a line.
    fn sides<'a>(&self, variables: &'a Map<String, Value>) -> Vec<Side<'a>> {
        let mut sides = Vec::new();
        let mut pictures = 0;
        let messages = variables.get("messages").and_then(Value::as_array);
        for message in messages.into_iter().flatten() {
            let mut media = String::new();
            let mut lines = Vec::new();
            for part in message["content"].as_array().into_iter().flatten() {
                match (part["text"].as_str(), &self.markers) {
                    (Some(text), _) if Some(text) == self.clip.as_deref() => media += text,
                    (Some(text), _) => lines.push(text),
                    (None, Some(markers)) => {
                        media += &markers.placeholder_of(pictures);
                        pictures += 1;
                    }
                    (None, None) => {}
                }
            }
            sides.push(Side {
                role: message["role"].as_str().unwrap_or_default(),
                parts: &message["content"],
                text: media + &lines.join("\n"),
            });
        }
        sides
    }
}

fn text_of<'a>(sides: &'a [Side<'_>], role: &str) -> Option<&'a str> {
    let side = sides.iter().find(|side| side.role == role)?;
    Some(&side.text)
}

/// How a Jinja template wants its pair. Those of vLLM take strings, and those of sentence-transformers often lists.
#[derive(Clone, Copy)]
struct Form {
    takes_lists: bool,
    /// A template that picks its messages by their places has no room for a third.
    takes_system: bool,
}

impl Form {
    fn variables(self, sides: &[Side<'_>], mut others: Map<String, Value>) -> Map<String, Value> {
        let mut messages = Vec::new();
        for side in sides {
            if side.role == "system" {
                others.insert("instruction".to_owned(), side.text.as_str().into());
                if !self.takes_system {
                    continue;
                }
            }
            let content = if self.takes_lists {
                side.parts.clone()
            } else {
                side.text.as_str().into()
            };
            messages.push(json!({"role": side.role, "content": content}));
        }
        others.insert("messages".to_owned(), messages.into());
        others
    }

    /// Whether the template shows a message of each of these roles, and does not print a list as Python would.
    fn shows(self, template: &ChatTemplate, roles: &[&str]) -> bool {
        let probe = |role: &str| format!("tapetum-probe-{role}");
        let part_of = |role: &&str| json!([{"type": "text", "text": probe(role)}]);
        let parts: Vec<Value> = roles.iter().map(part_of).collect();
        let mut sides = Vec::new();
        for (role, parts) in roles.iter().zip(&parts) {
            let text = probe(role);
            sides.push(Side { role, parts, text });
        }
        let Ok(text) = template.render(self.variables(&sides, Map::new())) else {
            return false;
        };
        sides.iter().all(|side| {
            let is_quoted = |end| text.contains(&format!("{}{end}", side.text));
            text.contains(&side.text) && !["\"}", "'}"].into_iter().any(is_quoted)
        })
    }
}

/// Whether a template writes out whatever role a message has, as many of those for chat do. Such a one shows a pair
/// only by accident.
pub(crate) fn writes_any_role(template: &ChatTemplate) -> bool {
    const ROLE: &str = "tapetum-probe";
    let contents = [json!("a"), json!([{"type": "text", "text": "a"}])];
    contents.into_iter().any(|content| {
        let messages = json!([{"role": ROLE, "content": content}]);
        let text = template.render(Map::from_iter([("messages".to_owned(), messages)]));
        text.is_ok_and(|text| text.to_lowercase().contains(ROLE))
    })
}

impl PairTemplate {
    /// Returns `None` unless the template shows both a query and a document.
    pub(crate) fn of_jinja(template: ChatTemplate, placeholders: Placeholders) -> Option<Self> {
        let mut forms = [true, false].into_iter().map(|takes_lists| Form {
            takes_lists,
            takes_system: false,
        });
        let mut form = forms.find(|form| form.shows(&template, &["query", "document"]))?;
        let all_roles = ["system", "query", "document"];
        let with_system = Form {
            takes_system: true,
            ..form
        };
        if with_system.shows(&template, &all_roles) {
            form = with_system;
        }
        let shows_instruction = form.shows(&template, &all_roles);
        let render = move |variables: &Map<String, Value>| {
            let sides = placeholders.sides(variables);
            template.render(form.variables(&sides, variables.clone()))
        };
        Some(Self {
            template: Arc::new(ChatTemplate::from_fn(false, render)),
            shows_instruction,
        })
    }

    pub(crate) fn of_format(format: PairFormat, placeholders: Placeholders) -> Self {
        let render = move |variables: &Map<String, Value>| {
            let sides = placeholders.sides(variables);
            let pieces = [
                format.before_instruction,
                text_of(&sides, "system").unwrap_or(format.default_instruction),
                format.before_query,
                text_of(&sides, "query").unwrap_or_default(),
                format.before_document,
                text_of(&sides, "document").unwrap_or_default(),
                format.end,
            ];
            Ok(pieces.concat())
        };
        Self {
            template: Arc::new(ChatTemplate::from_fn(false, render)),
            shows_instruction: true,
        }
    }
}
