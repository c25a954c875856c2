//! Gives earlier calls and their results the ids by which templates pair them.

use std::collections::{HashMap, VecDeque};

use tapetum_models::chat::CallFormat;

use crate::service::input::{Role, Turn};

/// A way in which a result says which call it answers.
#[derive(PartialEq, Eq, Hash)]
enum Reference {
    Id(String),
    Name(String),
    First,
}

/// The calls of one turn that have no result yet.
#[derive(Default)]
struct OpenCalls {
    /// Each call's id in the prompt, until it is answered.
    ids: Vec<Option<String>>,
    /// The places in `ids` of the calls that each reference may mean, in order.
    places: HashMap<Reference, VecDeque<usize>>,
}

impl OpenCalls {
    fn add(&mut self, id: String, sent_id: Option<String>, name: String) {
        let references = [Reference::First, Reference::Name(name)];
        for reference in references.into_iter().chain(sent_id.map(Reference::Id)) {
            let places = self.places.entry(reference).or_default();
            places.push_back(self.ids.len());
        }
        self.ids.push(Some(id));
    }

    /// Returns the id of the call that is answered.
    fn answer(&mut self, reference: Reference) -> Option<String> {
        let places = self.places.get_mut(&reference)?;
        std::iter::from_fn(|| places.pop_front()).find_map(|place| self.ids[place].take())
    }
}

/// Mistral's templates accept only ids of nine letters and digits.
fn is_accepted(id: &str, format: &CallFormat) -> bool {
    let is_strict = format.marker == CallFormat::MISTRAL.marker;
    !is_strict || (id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric()))
}

/// A result without an id answers the first open call of its name, or else the first open call. New ids depend only on
/// a call's place, so that a conversation that grows keeps its cached prefix.
pub fn pair_results(turns: &mut [Turn], format: &CallFormat) {
    let mut open = OpenCalls::default();
    let mut count = 0;
    for turn in turns {
        if !turn.calls.is_empty() {
            open = OpenCalls::default();
        }
        for call in &mut turn.calls {
            count += 1;
            let sent_id = call.id.take();
            let kept = sent_id.clone().filter(|id| is_accepted(id, format));
            let id = kept.unwrap_or_else(|| format!("call{count:05}"));
            call.id = Some(id.clone());
            open.add(id, sent_id, call.name.clone());
        }
        if turn.role != Role::Tool {
            continue;
        }
        let answered = match (turn.tool_call_id.clone(), turn.name.clone()) {
            (Some(id), _) => open.answer(Reference::Id(id)),
            (None, name) => {
                let by_name = name.and_then(|name| open.answer(Reference::Name(name)));
                by_name.or_else(|| open.answer(Reference::First))
            }
        };
        if answered.is_some() {
            turn.tool_call_id = answered;
        }
    }
}
