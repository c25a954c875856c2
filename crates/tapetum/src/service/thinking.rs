//! Tells a chat template what a request asks of the model's reasoning.

use serde_json::{Map, Value};
use tapetum_models::template::ChatTemplate;

use super::input::Conversation;
use super::models::ModelConfig;

const SWITCH: &str = "enable_thinking";
const EFFORT: &str = "reasoning_effort";
/// The levels that the APIs have, from the least on.
const EFFORTS: [&str; 6] = ["minimal", "low", "medium", "high", "xhigh", "max"];

/// `None` if the request leaves it to the server.
fn asked_to_think(conversation: &Conversation) -> Option<bool> {
    let thinking = &conversation.thinking;
    let by_variable = conversation.variables.get(SWITCH).and_then(Value::as_bool);
    let by_effort = thinking.effort.as_ref().map(|effort| effort != "none");
    by_variable.or(thinking.enabled).or(by_effort)
}

/// The most tokens of reasoning. Some templates have no switch, so off is also a budget of none.
pub fn budget(conversation: &Conversation, config: &ModelConfig) -> Option<usize> {
    let by_default = config.template_overrides.variables.get(SWITCH);
    match asked_to_think(conversation).or(by_default.and_then(Value::as_bool)) {
        Some(false) => Some(0),
        _ => conversation.thinking.budget,
    }
}

/// A template that lists its levels refuses any other, so it gets the nearest. Of two, that is the higher.
fn known_effort<'a>(asked: &'a str, template: &ChatTemplate) -> &'a str {
    let is_listed = |&(_, level): &(usize, &str)| {
        template.mentions(&format!("'{level}'")) || template.mentions(&format!("\"{level}\""))
    };
    let listed: Vec<_> = EFFORTS.into_iter().enumerate().filter(is_listed).collect();
    match EFFORTS.iter().position(|&level| level == asked) {
        // A single one is only a default.
        Some(rank) if listed.len() > 1 => {
            let levels = listed.into_iter().rev();
            let nearest = levels.min_by_key(|(other, _)| other.abs_diff(rank));
            nearest.map_or(asked, |(_, level)| level)
        }
        _ => asked,
    }
}

/// The conversation's own variables, and those for its reasoning.
pub fn template_variables(
    conversation: &Conversation,
    template: Option<&ChatTemplate>,
) -> Map<String, Value> {
    let mut variables = conversation.variables.clone();
    if let Some(thinks) = asked_to_think(conversation) {
        variables.entry(SWITCH).or_insert(thinks.into());
    }
    if let Some(asked) = conversation.thinking.effort.as_deref() {
        let effort = template.map_or(asked, |template| known_effort(asked, template));
        variables.insert(EFFORT.to_owned(), effort.into());
    }
    variables
}
