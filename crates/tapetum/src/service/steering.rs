//! What a request's answers may hold: how the engine keeps them to it, and how they are read.

use std::sync::Arc;

use tapetum_engine::{Calls, Constraint, Grammar, Guidance, Request};
use tapetum_models::chat::{ArgumentTypes, Offer, Reader, ReasoningFormat, Signature};

use super::admission::Admission;
use super::error::{Error, Kind, Result};
use super::input::Conversation;
use super::models::Served;
use super::options::Format;
use super::thinking;
use super::tools::ToolChoice;

#[derive(Default)]
pub struct Steering {
    reasoning: Option<&'static ReasoningFormat>,
    reasoning_budget: Option<usize>,
    grammar: Option<Grammar>,
    offer: Option<Arc<Offer>>,
    pub is_call_named: bool,
}

fn check_grammars(admission: &Admission, field: &str) -> Result<()> {
    if admission.service.settings.grammars {
        return Ok(());
    }
    let problem = "needs structured output, which is turned off (--disable-grammar-support)";
    Err(Error::in_field(field, problem))
}

fn refused(field: &str, error: tapetum_engine::Error) -> Error {
    Error::in_field(field, format!("is refused: {error}"))
}

fn compile_format(admission: &Admission, model: &Served, format: &Format) -> Result<Grammar> {
    check_grammars(admission, &format.field)?;
    let compiler = model.engine.grammars();
    let grammar = compiler.compile(&format.constraint, admission.key.0);
    grammar.map_err(|error| refused(&format.field, error))
}

/// There is no grammar if the server has turned them off. Calls are then only read.
fn compile_calls(
    admission: &Admission,
    model: &Served,
    calls: &Calls,
    answer: Option<&Constraint>,
) -> Result<(Option<Grammar>, Vec<ArgumentTypes>)> {
    let compiler = model.engine.grammars();
    let compile = |calls: &Calls| -> std::result::Result<_, tapetum_engine::Error> {
        if !admission.service.settings.grammars {
            return Ok((None, compiler.argument_types(calls)?));
        }
        let (grammar, types) = compiler.compile_calls(calls, answer, admission.key.0)?;
        Ok((Some(grammar), types))
    };
    let compiled = compile(calls).or_else(|error| {
        let loosened = calls.loosened();
        if loosened == *calls {
            return Err(error);
        }
        let compiled = compile(&loosened)?;
        tracing::warn!(%error, "the tools' schemas cannot be enforced together");
        Ok(compiled)
    });
    compiled.map_err(|error| refused("tools", error))
}

impl Steering {
    /// Blocks while it compiles a grammar. A raw prompt has no `conversation`, and its answers are only text.
    pub fn new(
        admission: &Admission,
        model: &Served,
        conversation: Option<&Conversation>,
        format: Option<&Format>,
    ) -> Result<Self> {
        let mut steering = Self::default();
        if let Some(format) = format {
            steering.grammar = Some(compile_format(admission, model, format)?);
        }
        let Some(conversation) = conversation else {
            return Ok(steering);
        };
        let chat_format = model.chat_format();
        if !conversation.continues_last_turn() {
            steering.reasoning = chat_format.reasoning;
            steering.reasoning_budget = thinking::budget(conversation, &model.config);
        }
        let tools = &conversation.tools;
        let Some(calls) = tools.calls(chat_format.calls) else {
            return Ok(steering);
        };
        let mut answer = format.map(|format| &format.constraint);
        let is_forced = tools.choice != ToolChoice::Auto;
        if is_forced {
            check_grammars(admission, "tools")?;
            // Agents send the schema of their final answer with every request, also where they force a call.
            if !matches!(answer.take(), None | Some(Constraint::JsonSchema(_))) {
                let problem =
                    "a forced `tool_choice` cannot be used with a pattern, a choice or a grammar";
                return Err(Error::new(Kind::Tool, problem));
            }
        }
        let (grammar, types) = compile_calls(admission, model, &calls, answer)?;
        let names = calls.functions.into_iter().map(|function| function.name);
        let signatures = names
            .zip(types)
            .map(|(name, types)| Signature { name, types });
        steering.grammar = grammar;
        steering.is_call_named = matches!(tools.choice, ToolChoice::Named(_));
        steering.offer = Some(Arc::new(Offer {
            format: calls.format,
            functions: signatures.collect(),
            follows_text: !is_forced && answer.is_none(),
            parallel: calls.parallel,
        }));
        Ok(steering)
    }

    /// Sets the request's guidance and its markers, and returns the reader of one of its answers.
    pub fn apply(&self, model: &Served, request: &mut Request) -> Reader {
        let prompt = request.prompt.text();
        let reasoning = self.reasoning.and_then(|format| format.after(prompt));
        let calls = self.offer.as_ref().map(|offer| offer.format);
        request.guidance = Arc::new(Guidance {
            reasoning,
            reasoning_budget: self.reasoning_budget,
            grammar: self.grammar.clone(),
            calls,
            has_free_text: self.offer.as_ref().is_some_and(|offer| offer.follows_text),
        });

        let mut markers = calls.map_or(Vec::new(), |format| format.pieces());
        if let Some(reasoning) = reasoning {
            markers.extend([reasoning.format.open, reasoning.format.close]);
        }
        let tokenizer = &model.spec().tokenizer;
        let tokens = markers
            .iter()
            .filter_map(|name| tokenizer.added_token(name));
        request.stopping.markers = tokens.collect();
        Reader::new(reasoning, self.offer.clone())
    }
}
