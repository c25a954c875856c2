//! Rearranges a conversation for a template that would refuse it, or leave a part of it out.

use crate::input::{Content, Message, Part};

const PARAGRAPH: &str = "\n\n";

/// Where a template writes a turn's pictures.
#[derive(Clone, Copy, PartialEq)]
pub enum Pictures {
    /// Each picture stays between the texts around it, and so keeps them apart.
    InPlace,
    /// The pictures are moved, usually to the front, and the texts are written back to back.
    Moved,
}

/// A repair returns whether it has changed anything.
type Repair = fn(&mut Vec<Message>, Pictures) -> bool;

/// Each repair is applied on top of those before it, until the template shows everything. The
/// gentlest come first.
pub const REPAIRS: [Repair; 6] = [
    |messages, _| join_texts(messages),
    join_turns,
    gather_system,
    give_system_to_user,
    |messages, _| move_text_before_calls(messages),
    |messages, _| start_with_user(messages),
];

/// These are for templates that have no place for what a tool's result holds, or for what follows it.
pub const RESULT_REPAIRS: [fn(&mut Vec<Message>) -> bool; 2] =
    [move_media_out_of_results, answer_results];

/// It stands for a result that has nothing but pictures.
const RESULT_FOLLOWS: &str = "The result is in the next message.";
const RESULT_RECEIVED: &str = "I have the result.";

fn take_content(message: &mut Message) -> Content {
    std::mem::replace(&mut message.content, Content::Parts(Vec::new()))
}

/// Counts the parts before the first that has any text. Returns `None` if there is no such part, or
/// if a picture that stays in place comes before it.
fn distance_to_text<'a>(
    parts: impl Iterator<Item = &'a Part>,
    pictures: Pictures,
) -> Option<usize> {
    for (distance, part) in parts.enumerate() {
        match part {
            Part::Text(text) if !text.is_empty() => return Some(distance),
            Part::Text(_) => {}
            _ if pictures == Pictures::InPlace => return None,
            _ => {}
        }
    }
    None
}

/// If the template would write the last text of `earlier` and the first of `later` back to back,
/// this makes them two paragraphs of one text. A blank line at the end of a text would not do,
/// since a template may trim it.
fn join_paragraphs(earlier: &mut [Part], later: &mut Vec<Part>, pictures: Pictures) {
    if let Some(from_end) = distance_to_text(earlier.iter().rev(), pictures)
        && let Some(from_start) = distance_to_text(later.iter(), pictures)
        && let Some(Part::Text(earlier_text)) = earlier.iter_mut().nth_back(from_end)
        && let Part::Text(later_text) = later.remove(from_start)
    {
        earlier_text.push_str(PARAGRAPH);
        earlier_text.push_str(&later_text);
    }
}

/// Moves the content of `next` into `message`, as a further paragraph.
fn append(message: &mut Message, next: &mut Message, pictures: Pictures) {
    let are_plain =
        matches!(message.content, Content::Text(_)) && matches!(next.content, Content::Text(_));
    let mut parts = take_content(message).into_parts();
    let mut later = take_content(next).into_parts();
    join_paragraphs(&mut parts, &mut later, pictures);
    // If two texts still meet, one of them is empty. They become one part, since some templates
    // show only the first.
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
fn join_texts(messages: &mut [Message]) -> bool {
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
fn join_turns(messages: &mut Vec<Message>, pictures: Pictures) -> bool {
    let count = messages.len();
    messages.dedup_by(|next, message| {
        let joins = message.role == next.role && message.role != "tool" && !has_calls(message);
        if joins {
            append(message, next, pictures);
        }
        joins
    });
    messages.len() < count
}

/// Moves all system text to the start, for templates that take it only there.
fn gather_system(messages: &mut Vec<Message>, pictures: Pictures) -> bool {
    let is_late = messages
        .iter()
        .skip(1)
        .any(|message| message.role == "system");
    messages.sort_by_key(|message| message.role != "system");
    join_turns(messages, pictures);
    is_late
}

/// Makes the system text the user's, for templates that have no system role, or no pictures in it.
fn give_system_to_user(messages: &mut Vec<Message>, pictures: Pictures) -> bool {
    let Some(system) = messages.first_mut().filter(|first| first.role == "system") else {
        return false;
    };
    system.role = "user".to_owned();
    join_turns(messages, pictures);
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

/// Gives the pictures and clips of each run of results to a user's turn after it, for templates that
/// show only a result's text.
fn move_media_out_of_results(messages: &mut Vec<Message>) -> bool {
    let count = messages.len();
    let mut media = Vec::new();
    let mut originals = std::mem::take(messages).into_iter().peekable();
    while let Some(mut message) = originals.next() {
        if message.role == "tool" && !message.parts().iter().all(Part::is_text) {
            let mut parts = take_content(&mut message).into_parts();
            media.extend(parts.extract_if(.., |part| !part.is_text()));
            if parts.is_empty() {
                parts.push(Part::Text(RESULT_FOLLOWS.to_owned()));
            }
            message.content = Content::Parts(parts);
        }
        messages.push(message);
        if !media.is_empty() && originals.peek().is_none_or(|next| next.role != "tool") {
            let content = Content::Parts(std::mem::take(&mut media));
            messages.push(Message::new("user", content));
        }
    }
    messages.len() > count
}

/// Puts a turn of the assistant's between a result and a user's turn, for templates in which the
/// user may not speak before the assistant has answered.
fn answer_results(messages: &mut Vec<Message>) -> bool {
    let count = messages.len();
    for message in std::mem::take(messages) {
        if message.role == "user" && messages.last().is_some_and(|last| last.role == "tool") {
            let content = Content::Text(RESULT_RECEIVED.to_owned());
            messages.push(Message::new("assistant", content));
        }
        messages.push(message);
    }
    messages.len() > count
}
