//! The Go templates of a LocalAI model file, and the order in which LocalAI applies them.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use gtmpl_ng::Template;
use serde_json::{Map, Value, json};
use tapetum_models::ModelSpec;
use tapetum_models::checkpoint::read_text;
use tapetum_models::template::ChatTemplate;

use super::sprig::{self, to_go};

const PICTURE_MARK: &str = "\0picture\0";
/// Stands for a message's text while `[img-N]` is replaced, so that one typed in the text stays text.
const TEXT_MARK: &str = "\0text\0";

pub struct GoTemplate {
    template: Template,
    source: String,
}

impl GoTemplate {
    /// `text` is the template itself, or the name of a `.tmpl` file in `folder`.
    pub fn read(text: &str, folder: &Path) -> Result<Self> {
        let file = folder.join(format!("{}.tmpl", text.trim_end_matches(".tmpl")));
        let source = if file.is_file() {
            read_text(&file)?.replace("\r\n", "\n")
        } else {
            text.to_owned()
        };
        ensure!(
            source.contains("{{"),
            "it is neither a Go template nor the name of one: there is no {}",
            file.display()
        );
        let mut template = Template::default();
        template.add_funcs(sprig::SPRIG);
        template.parse(&source)?;
        Ok(Self { template, source })
    }

    fn render(&self, data: &Value) -> Result<String, String> {
        self.template
            .render(&gtmpl_ng::Context::from(to_go(data)))
            .map_err(|error| error.to_string())
    }
}

#[derive(Default)]
pub struct Templates {
    pub chat: Option<GoTemplate>,
    pub chat_message: Option<GoTemplate>,
    pub function: Option<GoTemplate>,
    pub multimodal: Option<GoTemplate>,
    pub completion: Option<GoTemplate>,
    /// What goes before a message of each role.
    pub roles: BTreeMap<String, String>,
    pub separator: String,
}

impl Templates {
    /// All that they were read from, for telling whether they have changed.
    pub fn definition(&self) -> Value {
        let templates = [
            &self.chat,
            &self.chat_message,
            &self.function,
            &self.multimodal,
            &self.completion,
        ];
        let sources = templates.map(|template| template.as_ref().map(|template| &template.source));
        json!([sources, self.roles, self.separator])
    }

    pub fn completion(&self, prompt: &str) -> Result<String, String> {
        self.completion.as_ref().map_or_else(
            || Ok(prompt.to_owned()),
            |template| template.render(&json!({"Input": prompt, "SystemPrompt": ""})),
        )
    }

    /// `None` if the file has none, so that the checkpoint's applies.
    pub fn chat_template(self: &Arc<Self>, spec: &ModelSpec) -> Option<Arc<ChatTemplate>> {
        self.chat.as_ref().or(self.chat_message.as_ref())?;
        let (templates, markers) = (
            Arc::clone(self),
            spec.vision().map(|vision| vision.markers().clone()),
        );
        let knows_tools = self.function.is_some()
            || self
                .chat
                .as_ref()
                .is_some_and(|chat| chat.source.contains(".Functions"));
        Some(Arc::new(ChatTemplate::from_fn(
            knows_tools,
            move |variables| {
                templates.render_chat(variables, &|index| {
                    markers
                        .as_ref()
                        .map(|markers| markers.placeholder_of(index))
                        .unwrap_or_default()
                })
            },
        )))
    }

    fn render_chat(
        &self,
        variables: &Map<String, Value>,
        placeholder: &dyn Fn(usize) -> String,
    ) -> Result<String, String> {
        let list = |key: &str| {
            variables
                .get(key)
                .and_then(Value::as_array)
                .map_or(&[][..], Vec::as_slice)
        };
        let (messages, system_prompt) = (
            list("messages"),
            variables.get("system_prompt").cloned().unwrap_or("".into()),
        );
        let (mut turns, mut pictures) = (Vec::new(), 0);
        for (index, message) in messages.iter().enumerate() {
            let (role, content) = (
                message["role"].as_str().unwrap_or_default(),
                self.content(message, &mut pictures, placeholder)?,
            );
            let (prefix, calls) = (
                self.roles.get(role).map_or("", String::as_str),
                &message["tool_calls"],
            );
            turns.push(match &self.chat_message {
                Some(template) => template.render(&json!({
                    "SystemPrompt": system_prompt, "Role": prefix, "RoleName": role, "Content": content, "FunctionCall": calls,
                    "FunctionName": message["name"].as_str().unwrap_or_default(), "MessageIndex": index,
                    "LastMessage": index + 1 == messages.len(), "Function": !list("tools").is_empty() && index + 1 == messages.len(),
                }))?,
                None if calls.is_null() => format!("{prefix}{content}"),
                None => format!("{prefix}{content}{calls}"),
            });
        }
        let input = turns.join(&self.separator);
        let Some(outer) = self
            .function
            .as_ref()
            .filter(|_| !list("tools").is_empty())
            .or(self.chat.as_ref())
        else {
            return Ok(input);
        };
        let function = |tool: &Value| {
            let function = &tool["function"];
            json!({"Name": function["name"], "Description": function["description"], "Parameters": function["parameters"]})
        };
        outer.render(&json!({
            "Input": input, "SystemPrompt": system_prompt, "Functions": list("tools").iter().map(function).collect::<Value>(),
            "SuppressSystemPrompt": messages.iter().any(|message| message["role"] == "system"),
        }))
    }

    /// A message's pictures go before its text, numbered from 0 across the conversation.
    fn content(
        &self,
        message: &Value,
        pictures: &mut usize,
        placeholder: &dyn Fn(usize) -> String,
    ) -> Result<String, String> {
        let parts = || message["content"].as_array().into_iter().flatten();
        let text = parts()
            .filter_map(|part| part["text"].as_str())
            .collect::<Vec<_>>()
            .join("");
        let numbers = *pictures..*pictures + parts().filter(|part| part["type"] == "image").count();
        *pictures = numbers.end;
        let Some(template) = self.multimodal.as_ref().filter(|_| !numbers.is_empty()) else {
            return Ok(numbers.map(placeholder).collect::<String>() + &text);
        };
        let images: Value = numbers
            .clone()
            .map(|number| json!({"ID": number}))
            .collect();
        let written = template
            .render(&json!({"Text": TEXT_MARK, "Images": images, "Audio": [], "Video": []}))?;
        // The family's own placeholder may have a general spelling inside it, so each is first set aside.
        let mut spellings = vec![
            placeholder(numbers.start),
            "<__media__>".to_owned(),
            "<image>".to_owned(),
        ];
        spellings.extend(numbers.clone().map(|number| format!("[img-{number}]")));
        let marked = spellings.iter().fold(written, |text, spelling| {
            text.replace(spelling, PICTURE_MARK)
        });
        let mut texts = marked.split(PICTURE_MARK);
        let first = texts.next().unwrap_or_default().to_owned();
        let placed = texts
            .zip(numbers.start..)
            .fold(first, |all, (text, number)| {
                all + &placeholder(number) + text
            });
        Ok(placed.replace(TEXT_MARK, &text))
    }
}
