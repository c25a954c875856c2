//! What an answer consists of, once its markers have been read: reasoning, text and calls of tools.

/// The next piece of an answer. None is empty.
///
/// Reasoning comes first. Text and calls follow in the order in which they were written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Delta {
    Reasoning(String),
    Text(String),
    /// A call begins, and so the one before it is over. An answer's calls count from 0.
    Call {
        index: usize,
        id: String,
        name: String,
    },
    /// More of the latest call's arguments.
    Arguments {
        index: usize,
        text: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// JSON text, which is incomplete if the answer was cut off in it.
    pub arguments: String,
}

/// An answer's deltas, added up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Output {
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<ToolCall>,
}

impl Output {
    pub fn push(&mut self, delta: Delta) {
        match delta {
            Delta::Reasoning(text) => self.reasoning += &text,
            Delta::Text(text) => self.text += &text,
            Delta::Call { id, name, .. } => self.calls.push(ToolCall {
                id,
                name,
                arguments: String::new(),
            }),
            Delta::Arguments { index, text } => self.calls[index].arguments += &text,
        }
    }
}

impl FromIterator<Delta> for Output {
    fn from_iter<I: IntoIterator<Item = Delta>>(deltas: I) -> Self {
        let mut output = Self::default();
        for delta in deltas {
            output.push(delta);
        }
        output
    }
}
