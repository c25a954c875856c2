//! Splits an answer, as it arrives, into reasoning, text and calls.
//!
//! Text is held back until its meaning is certain, so what comes out does not depend on where the answer was cut.

use std::sync::Arc;

use super::arguments::{ArgumentTypes, ArgumentsReader};
use super::calls::CallFormat;
use super::output::Delta;
use super::reasoning::{Reasoning, ReasoningFormat};
use super::scan::{Miss, find_start, skip, skip_pieces};

/// Mistral's templates accept only ids of this many letters and digits.
const ID_LENGTH: usize = 9;

pub struct Signature {
    pub name: String,
    pub types: ArgumentTypes,
}

/// The calls that an answer may have.
pub struct Offer {
    pub format: &'static CallFormat,
    pub functions: Vec<Signature>,
    /// Whether text may come before them. If not, a marker within the text is part of it.
    pub follows_text: bool,
    pub parallel: bool,
}

impl Offer {
    /// Reads `pieces`, and then a call up to its arguments. Returns the function's index and the rest of the text.
    fn find_call<'a>(&self, text: &'a str, pieces: &[&str]) -> Result<(usize, &'a str), Miss> {
        let text = skip_pieces(skip_pieces(text, pieces)?, self.format.before_name)?;
        if !self.format.has_name {
            return Ok((0, text));
        }
        let mut found: Result<(usize, &str), Miss> = Err(Miss::Different);
        for (index, function) in self.functions.iter().enumerate() {
            match self.skip_name(text.trim_start(), &function.name) {
                Ok(rest) if found.is_ok_and(|(_, shorter)| shorter.len() <= rest.len()) => {}
                Ok(rest) => found = Ok((index, rest)),
                Err(Miss::Unfinished) => return Err(Miss::Unfinished),
                Err(Miss::Different) => {}
            }
        }
        found
    }

    fn skip_name<'a>(&self, text: &'a str, name: &str) -> Result<&'a str, Miss> {
        let rest = skip(text, name)?;
        match rest.chars().next() {
            None => Err(Miss::Unfinished),
            Some(next) if next.is_alphanumeric() || "_-.".contains(next) => Err(Miss::Different),
            Some(_) => skip_pieces(rest, self.format.after_name),
        }
    }

    fn find_first_call<'a>(&self, text: &'a str) -> Result<(usize, &'a str), Miss> {
        let text = skip_pieces(text, &[self.format.marker])?;
        self.find_call(text, self.format.opening)
    }
}

#[derive(Clone, Copy)]
enum State {
    /// Reasoning may yet begin.
    Opening(&'static ReasoningFormat),
    Label(&'static ReasoningFormat),
    BeforeReasoning(&'static ReasoningFormat),
    Reasoning(&'static ReasoningFormat),
    AfterReasoning,
    /// White space here is dropped if a call comes before it or after it.
    BeforeText,
    Text,
    /// It has the function's index.
    Arguments(usize),
    AfterArguments,
    AfterCall,
    /// The only call that was allowed has been made.
    Done,
}

#[derive(Clone)]
pub struct Reader {
    offer: Option<Arc<Offer>>,
    state: State,
    arguments: ArgumentsReader,
    /// The text whose meaning is not yet certain.
    held: String,
    calls: usize,
}

/// The text that is being read, and what has been made of it.
struct Input<'a> {
    text: &'a str,
    is_last: bool,
    deltas: Vec<Delta>,
}

impl<'a> Input<'a> {
    /// Returns `None` if that cannot be told before more has come.
    fn settle<T>(&self, found: Result<T, Miss>) -> Option<Result<T, Miss>> {
        match found {
            Err(Miss::Unfinished) if !self.is_last => None,
            found => Some(found),
        }
    }

    fn emit(&mut self, delta: impl FnOnce(String) -> Delta, text: &str) {
        if !text.is_empty() {
            self.deltas.push(delta(text.to_owned()));
        }
    }

    fn take(&mut self, length: usize) -> &'a str {
        let (taken, rest) = self.text.split_at(length);
        self.text = rest;
        taken
    }

    fn take_text(&mut self, length: usize) {
        let text = self.take(length);
        self.emit(Delta::Text, text);
    }
}

impl Reader {
    /// With neither, it gives all text as it comes.
    pub fn new(reasoning: Option<Reasoning>, offer: Option<Arc<Offer>>) -> Self {
        let state = match reasoning {
            Some(reasoning) if reasoning.is_open => State::Label(reasoning.format),
            Some(reasoning) => State::Opening(reasoning.format),
            None => State::BeforeText,
        };
        Self {
            offer,
            state,
            arguments: ArgumentsReader::default(),
            held: String::new(),
            calls: 0,
        }
    }

    pub fn has_calls(&self) -> bool {
        self.calls > 0
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(
            self.state,
            State::Label(_) | State::BeforeReasoning(_) | State::Reasoning(_)
        )
    }

    pub fn read(&mut self, text: &str, is_last: bool) -> Vec<Delta> {
        let held = std::mem::take(&mut self.held) + text;
        let mut input = Input {
            text: &held,
            is_last,
            deltas: Vec::new(),
        };
        let offer = self.offer.clone();
        while let Some(state) = self.next_state(offer.as_deref(), &mut input) {
            self.state = state;
        }
        self.held = input.text.to_owned();
        input.deltas
    }

    /// Returns `None` once no more can be made of the text so far.
    fn next_state(&mut self, offer: Option<&Offer>, input: &mut Input<'_>) -> Option<State> {
        match (self.state, offer) {
            (State::Opening(format), _) => {
                let Ok(rest) = input.settle(skip_pieces(input.text, &[format.open]))? else {
                    return Some(State::BeforeText);
                };
                input.text = rest;
                Some(State::Label(format))
            }
            (State::Label(format), _) => {
                if let Ok(rest) = input.settle(skip(input.text, format.label))? {
                    input.text = rest;
                }
                Some(State::BeforeReasoning(format))
            }
            (State::BeforeReasoning(format), _) => {
                input.text = input.text.trim_start();
                (!input.text.is_empty()).then_some(State::Reasoning(format))
            }
            (State::Reasoning(format), _) => read_reasoning(format, offer, input),
            (State::AfterReasoning, _) => {
                input.text = input.text.trim_start_matches('\n');
                (!input.text.is_empty()).then_some(State::BeforeText)
            }
            (State::Done, _) => {
                input.text = "";
                None
            }
            (_, None) => {
                input.take_text(input.text.len());
                None
            }
            (State::BeforeText, Some(offer)) => self.begin_text(offer, input),
            (State::Text, Some(offer)) => self.read_text(offer, input),
            (State::Arguments(function), Some(offer)) => {
                self.read_arguments(offer, function, input)
            }
            (State::AfterArguments, Some(offer)) => {
                match skip_pieces(input.text, offer.format.after_arguments) {
                    Ok(rest) => input.text = rest,
                    Err(Miss::Unfinished) => return None,
                    Err(Miss::Different) => {}
                }
                Some(State::AfterCall)
            }
            (State::AfterCall, Some(offer)) => self.read_after_call(offer, input),
        }
    }

    fn begin_call<'a>(
        &mut self,
        offer: &Offer,
        (function, rest): (usize, &'a str),
        input: &mut Input<'a>,
    ) -> State {
        input.text = rest;
        input.deltas.push(Delta::Call {
            index: self.calls,
            id: (0..ID_LENGTH).map(|_| fastrand::alphanumeric()).collect(),
            name: offer.functions[function].name.clone(),
        });
        self.calls += 1;
        self.arguments = ArgumentsReader::default();
        State::Arguments(function)
    }

    fn begin_text(&mut self, offer: &Offer, input: &mut Input<'_>) -> Option<State> {
        if self.has_calls() {
            input.text = input.text.trim_start();
        }
        match input.settle(offer.find_first_call(input.text))? {
            Ok(call) => Some(self.begin_call(offer, call, input)),
            Err(_) => Some(State::Text),
        }
    }

    fn read_text(&mut self, offer: &Offer, input: &mut Input<'_>) -> Option<State> {
        if !offer.follows_text {
            input.take_text(input.text.len());
            return None;
        }
        input.take_text(find_start(input.text, offer.format.marker));
        let first = input.text.chars().next()?;
        match input.settle(offer.find_first_call(input.text))? {
            Ok(call) => Some(self.begin_call(offer, call, input)),
            Err(_) => {
                // What is not a call is still the model's answer.
                input.take_text(first.len_utf8());
                Some(State::Text)
            }
        }
    }

    fn read_arguments(
        &mut self,
        offer: &Offer,
        function: usize,
        input: &mut Input<'_>,
    ) -> Option<State> {
        let types = &offer.functions[function].types;
        let mut json = String::new();
        let notation = offer.format.notation;
        let is_over = self
            .arguments
            .read(notation, types, &mut input.text, &mut json);
        let index = self.calls - 1;
        input.emit(|text| Delta::Arguments { index, text }, &json);
        is_over.then_some(if offer.parallel {
            State::AfterArguments
        } else {
            State::Done
        })
    }

    /// If the answer is cut off before a further call has its name, that call is left out.
    fn read_after_call(&mut self, offer: &Offer, input: &mut Input<'_>) -> Option<State> {
        match offer.find_call(input.text, offer.format.separator) {
            Ok(call) => return Some(self.begin_call(offer, call, input)),
            Err(Miss::Unfinished) => return None,
            Err(Miss::Different) => {}
        }
        match skip_pieces(input.text, offer.format.closing) {
            Ok(rest) => input.text = rest,
            Err(Miss::Unfinished) => return None,
            Err(Miss::Different) => {}
        }
        Some(State::BeforeText)
    }
}

/// The white space at the end of reasoning is left out, so it is held until more follows.
fn read_reasoning(
    format: &ReasoningFormat,
    offer: Option<&Offer>,
    input: &mut Input<'_>,
) -> Option<State> {
    let calls = offer.map(|offer| offer.format);
    let marker = calls.and_then(|calls| calls.ends_reasoning.then_some(calls.marker));
    let ends = [Some(format.close), marker].into_iter().flatten();
    let starts = ends.clone().map(|end| find_start(input.text, end));
    let mut length = starts.fold(input.text.len(), usize::min);
    let rest = &input.text[length..];
    let is_over = ends.into_iter().any(|end| rest.starts_with(end));
    if input.is_last && !is_over {
        length = input.text.len();
    }
    let reasoning = input.take(input.text[..length].trim_end().len());
    input.emit(Delta::Reasoning, reasoning);
    if !is_over {
        return None;
    }
    input.text = rest.strip_prefix(format.close).unwrap_or(rest);
    Some(State::AfterReasoning)
}
