//! Rearranges a conversation for a template that would refuse it, or leave a part of it out.

use crate::input::{Content, Message, Part};

const PARAGRAPH: &str = "\n\n";

/// A repair returns whether it has changed anything.
type Repair = fn(&mut Vec<Message>) -> bool;

/// Each repair is applied on top of those before it, until the template shows everything. The
/// gentlest come first.
pub const REPAIRS: [Repair; 6] = [
    join_texts,
    join_turns,
    gather_system,
    give_system_to_user,
    move_text_before_calls,
    start_with_user,
];

fn into_parts(content: Content) -> Vec<Part> {
    match content {
        Content::Text(text) => vec![Part::Text(text)],
        Content::Parts(parts) => parts,
    }
}

fn take_content(message: &mut Message) -> Content {
    std::mem::replace(&mut message.content, Content::Parts(Vec::new()))
}

/// Puts a blank line between the texts of two messages that are about to be merged.
///
/// A picture that stands between them is not enough, since many templates move the pictures to the
/// front of a turn and write its texts back to back.
fn separate_texts(earlier: &mut [Part], later: &mut [Part]) {
    let has_text = |part: &Part| matches!(part, Part::Text(text) if !text.is_empty());
    if !earlier.iter().any(has_text) {
        return;
    }
    let Some(Part::Text(later_text)) = later.iter_mut().find(|part| has_text(part)) else {
        return;
    };
    match earlier.last_mut() {
        Some(Part::Text(earlier_text)) => earlier_text.push_str(PARAGRAPH),
        _ => later_text.insert_str(0, PARAGRAPH),
    }
}

/// Moves the content of `next` into `message`, as a further paragraph.
fn append(message: &mut Message, next: &mut Message) {
    let are_plain =
        matches!(message.content, Content::Text(_)) && matches!(next.content, Content::Text(_));
    let mut parts = into_parts(take_content(message));
    let mut later = into_parts(take_content(next));
    separate_texts(&mut parts, &mut later);
    if let Some(Part::Text(earlier_text)) = parts.last_mut()
        && let Some(Part::Text(later_text)) = later.first()
    {
        earlier_text.push_str(later_text);
        later.remove(0);
    }
    parts.append(&mut later);
    message.content = match &mut parts[..] {
        [Part::Text(text)] if are_plain => Content::Text(std::mem::take(text)),
        _ => Content::Parts(parts),
    };
    message.fields.append(&mut next.fields);
}

/// Joins a message's texts, for templates that show only its first part. Each text takes a line, as
/// in vLLM.
fn join_texts(messages: &mut Vec<Message>) -> bool {
    let mut has_joined = false;
    for message in messages {
        let Content::Parts(parts) = &mut message.content else {
            continue;
        };
        parts.dedup_by(|next, part| {
            let (Part::Text(text), Part::Text(next)) = (part, next) else {
                return false;
            };
            text.push('\n');
            text.push_str(next);
            has_joined = true;
            true
        });
    }
    has_joined
}

fn has_calls(message: &Message) -> bool {
    message.fields.contains_key("tool_calls")
}

/// Merges neighbours of one role, for templates whose roles must alternate. Each result of a tool
/// answers its own call, so those stay apart.
fn join_turns(messages: &mut Vec<Message>) -> bool {
    let count = messages.len();
    messages.dedup_by(|next, message| {
        let joins = message.role == next.role && message.role != "tool" && !has_calls(message);
        if joins {
            append(message, next);
        }
        joins
    });
    messages.len() < count
}

/// Moves all system text to the start, for templates that take it only there.
fn gather_system(messages: &mut Vec<Message>) -> bool {
    let is_late = messages
        .iter()
        .skip(1)
        .any(|message| message.role == "system");
    messages.sort_by_key(|message| message.role != "system");
    join_turns(messages);
    is_late
}

/// Makes the system text the user's, for templates that have no system role, or no pictures in it.
fn give_system_to_user(messages: &mut Vec<Message>) -> bool {
    let Some(system) = messages.first_mut().filter(|first| first.role == "system") else {
        return false;
    };
    system.role = "user".to_owned();
    join_turns(messages);
    true
}

/// Gives the text beside tool calls a turn of its own, for templates that show either an
/// assistant's text or its calls.
fn move_text_before_calls(messages: &mut Vec<Message>) -> bool {
    let count = messages.len();
    for mut message in std::mem::take(messages) {
        let is_empty = match &message.content {
            Content::Text(text) => text.is_empty(),
            Content::Parts(parts) => parts.is_empty(),
        };
        if has_calls(&message) && !is_empty {
            let content = std::mem::replace(&mut message.content, Content::Text(String::new()));
            messages.push(Message::new(&message.role, content));
        }
        messages.push(message);
    }
    messages.len() > count
}

/// Puts an empty turn before an assistant's greeting, for templates in which the user must speak
/// first. The repairs before this one have left no system message in front of the greeting.
fn start_with_user(messages: &mut Vec<Message>) -> bool {
    let is_greeting = messages
        .first()
        .is_some_and(|first| first.role == "assistant");
    if is_greeting {
        messages.insert(0, Message::new("user", Content::Text(String::new())));
    }
    is_greeting
}
