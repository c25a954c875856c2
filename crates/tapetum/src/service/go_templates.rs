//! The Go templates of a LocalAI model file, and the order in which LocalAI applies them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use gtmpl_ng::Template;
use serde_json::{Map, Value, json};
use tapetum_models::checkpoint::read_text;
use tapetum_models::template::ChatTemplate;
use tapetum_models::{Markers, ModelSpec};

use super::sprig::{self, to_go};

/// Stands for a picture until it gets the family's placeholder.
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
        // Go wants a space after the sign that trims, and files of LocalAI's gallery leave it out.
        template.parse(source.replace("{{-.", "{{- ."))?;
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
        match &self.completion {
            Some(template) => template.render(&json!({"Input": prompt, "SystemPrompt": ""})),
            None => Ok(prompt.to_owned()),
        }
    }

    /// `None` if the file has none, so that the checkpoint's applies.
    pub fn chat_template(self: &Arc<Self>, spec: &ModelSpec) -> Option<Arc<ChatTemplate>> {
        if self.chat.is_none() && self.chat_message.is_none() {
            return None;
        }
        let lists_functions = |chat: &GoTemplate| chat.source.contains(".Functions");
        let knows_tools =
            self.function.is_some() || self.chat.as_ref().is_some_and(lists_functions);
        let templates = Arc::clone(self);
        let markers = spec.vision().map(|vision| vision.markers().clone());
        let template = ChatTemplate::from_fn(knows_tools, move |variables| {
            templates.render_chat(variables, markers.as_ref())
        });
        Some(Arc::new(template))
    }

    /// Each message goes through `chat_message`, and then all of them together through `chat` or `function`.
    fn render_chat(
        &self,
        variables: &Map<String, Value>,
        markers: Option<&Markers>,
    ) -> Result<String, String> {
        let messages = items(variables.get("messages"));
        let tools = items(variables.get("tools"));
        let system_prompt = variables.get("system_prompt").cloned().unwrap_or("".into());

        let mut turns = Vec::new();
        let mut pictures = 0;
        for (index, message) in messages.iter().enumerate() {
            let role = message["role"].as_str().unwrap_or_default();
            let prefix = self.roles.get(role).map_or("", String::as_str);
            let content = self.content(message, &mut pictures, markers)?;
            let calls = &message["tool_calls"];
            let is_last = index + 1 == messages.len();
            turns.push(match &self.chat_message {
                Some(template) => template.render(&json!({
                    "SystemPrompt": system_prompt,
                    "Role": prefix,
                    "RoleName": role,
                    "Content": content,
                    "FunctionCall": calls,
                    "FunctionName": message["name"].as_str().unwrap_or_default(),
                    "MessageIndex": index,
                    "LastMessage": is_last,
                    "Function": is_last && !tools.is_empty(),
                }))?,
                None if calls.is_null() => format!("{prefix}{content}"),
                None => format!("{prefix}{content}{calls}"),
            });
        }
        // As in LocalAI, a message for which nothing is written takes no separator.
        turns.retain(|turn| !turn.is_empty());
        let input = turns.join(&self.separator);

        let outer = match (&self.function, &self.chat) {
            (Some(function), _) if !tools.is_empty() => function,
            (_, Some(chat)) => chat,
            (_, None) => return Ok(input),
        };
        let functions: Value = tools.iter().map(describe_function).collect();
        let has_system_message = messages.iter().any(|message| message["role"] == "system");
        outer.render(&json!({
            "Input": input,
            "SystemPrompt": system_prompt,
            "Functions": functions,
            "SuppressSystemPrompt": has_system_message,
        }))
    }

    /// A message's pictures go before its text. They are numbered from 0 across the conversation, and `pictures` counts
    /// those of the messages so far.
    fn content(
        &self,
        message: &Value,
        pictures: &mut usize,
        markers: Option<&Markers>,
    ) -> Result<String, String> {
        let parts = items(message.get("content"));
        let text: String = parts
            .iter()
            .filter_map(|part| part["text"].as_str())
            .collect();
        let first = *pictures;
        *pictures += parts.iter().filter(|part| part["type"] == "image").count();
        let numbers = first..*pictures;

        let written = match &self.multimodal {
            Some(template) if !numbers.is_empty() => mark_pictures(template, numbers, markers)?,
            _ => PICTURE_MARK.repeat(numbers.len()) + TEXT_MARK,
        };
        let mut placed = String::new();
        for (index, piece) in written.split(PICTURE_MARK).enumerate() {
            if index > 0 {
                placed += &placeholder(markers, first + index - 1);
            }
            placed += piece;
        }
        Ok(placed.replace(TEXT_MARK, &text))
    }
}

/// It is empty unless the value is a list.
fn items(value: Option<&Value>) -> &[Value] {
    value.and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

fn describe_function(tool: &Value) -> Value {
    let function = &tool["function"];
    json!({
        "Name": function["name"],
        "Description": function["description"],
        "Parameters": function["parameters"],
    })
}

fn placeholder(markers: Option<&Markers>, number: usize) -> String {
    markers.map_or(String::new(), |markers| markers.placeholder_of(number))
}

/// Renders the `multimodal` template with a mark for the text, and turns each spelling of a picture in it into a mark.
fn mark_pictures(
    template: &GoTemplate,
    numbers: Range<usize>,
    markers: Option<&Markers>,
) -> Result<String, String> {
    let images: Value = numbers
        .clone()
        .map(|number| json!({"ID": number}))
        .collect();
    let data = json!({"Text": TEXT_MARK, "Images": images, "Audio": [], "Video": []});
    let mut written = template.render(&data)?;
    // The family's own placeholder may have a general spelling inside it, so it comes first.
    let mut spellings: Vec<String> = numbers
        .clone()
        .map(|number| placeholder(markers, number))
        .collect();
    spellings.dedup();
    spellings.extend(["<__media__>".to_owned(), "<image>".to_owned()]);
    for number in numbers {
        spellings.push(format!("[img-{number}]"));
        spellings.push(format!("<|image_{}|>", number + 1));
    }
    for spelling in spellings {
        written = written.replace(&spelling, PICTURE_MARK);
    }
    Ok(written)
}
