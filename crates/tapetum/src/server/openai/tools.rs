//! Reads `tools`, `tool_choice` and `parallel_tool_calls`.

use serde_json::Value;

use crate::field::Field;
use crate::service::{Error, Kind, Result, ToolChoice, Tools};

/// Chat nests a function in its tool, and responses does not.
pub fn read(body: &Field<'_>) -> Result<Tools> {
    let function = |tool: &Field<'_>| {
        tool.get("type").one_of(&["function"])?;
        let function = if tool.get("function").is_set() {
            tool.get("function")
        } else {
            tool.clone()
        };
        function.get("name").required_text()?;
        function.get("parameters").object()?;
        let entries = function
            .object()?
            .into_iter()
            .flatten()
            .filter(|(key, value)| *key != "type" && !value.is_null());
        Ok(entries
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect())
    };
    let functions: Vec<Value> = body
        .get("tools")
        .items()?
        .iter()
        .map(function)
        .collect::<Result<_>>()?;
    let field = body.get("tool_choice");
    let choice = match field.value.as_str() {
        _ if !field.is_set() && functions.is_empty() => ToolChoice::None,
        _ if !field.is_set() => ToolChoice::Auto,
        Some("none") => ToolChoice::None,
        Some("auto") if functions.is_empty() => ToolChoice::None,
        Some("auto") => ToolChoice::Auto,
        Some("required") if !functions.is_empty() => ToolChoice::Required,
        _ => {
            let name = [field.get("function").get("name"), field.get("name")]
                .into_iter()
                .find(Field::is_set)
                .unwrap_or(field);
            let offered: Vec<&str> = functions
                .iter()
                .filter_map(|function| function["name"].as_str())
                .collect();
            let listed: String = offered.join(", ").chars().take(300).collect();
            let allowed = format!(
                "none, auto or, with `tools`, required or the name of one of them ({listed})"
            );
            ToolChoice::Named(
                offered
                    .iter()
                    .position(|offered| name.value == offered)
                    .ok_or_else(|| Error {
                        kind: Kind::Tool,
                        ..name.wrong(allowed)
                    })?,
            )
        }
    };
    Ok(Tools {
        functions,
        choice,
        parallel: body.get("parallel_tool_calls").boolean()?.unwrap_or(true),
    })
}
