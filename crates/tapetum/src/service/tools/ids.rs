//! Gives earlier calls and their results the ids by which templates pair them.

use std::collections::VecDeque;

use tapetum_models::chat::CallFormat;

use crate::service::input::{Role, Turn};

/// A call that has no result yet.
struct Pending {
    sent_id: Option<String>,
    id: String,
    name: String,
}

/// Mistral's templates accept only ids of nine letters and digits.
fn is_accepted(id: &str, format: &CallFormat) -> bool {
    let is_strict = format.marker == CallFormat::MISTRAL.marker;
    !is_strict || (id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric()))
}

/// A result without an id answers the first open call of its name, or else the first open call. New ids depend only on
/// a call's place, so that a conversation that grows keeps its cached prefix.
pub fn pair_results(turns: &mut [Turn], format: &CallFormat) {
    let mut pending = VecDeque::new();
    let mut count = 0;
    for turn in turns {
        if !turn.calls.is_empty() {
            pending.clear();
        }
        for call in &mut turn.calls {
            count += 1;
            let sent_id = call.id.take();
            let kept = sent_id.clone().filter(|id| is_accepted(id, format));
            let id = kept.unwrap_or_else(|| format!("call{count:05}"));
            call.id = Some(id.clone());
            pending.push_back(Pending {
                sent_id,
                id,
                name: call.name.clone(),
            });
        }
        if turn.role != Role::Tool {
            continue;
        }
        let mut open = pending.iter();
        let place = match (&turn.tool_call_id, &turn.name) {
            (Some(_), _) => open.position(|call| call.sent_id == turn.tool_call_id),
            (None, Some(name)) => open.position(|call| call.name == *name).or(Some(0)),
            (None, None) => Some(0),
        };
        if let Some(call) = place.and_then(|place| pending.remove(place)) {
            turn.tool_call_id = Some(call.id);
        }
    }
}
