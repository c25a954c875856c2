//! How a family's pictures stand in a prompt.

use std::fmt;

/// How the decoder reads a picture's slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attachment {
    /// The slots are read like any other tokens.
    Causal,
    /// The slots of a picture all see each other, so they are computed in one step.
    TwoWay { most_slots: usize },
    /// The slot is an ordinary token. From it on, tokens attend to the picture, up to the next one or to `until`.
    Cross { until: u32 },
}

/// The token that fills each slot.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Slot {
    Id(u32),
    Name(&'static str),
}

impl fmt::Display for Slot {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(id) => id.fmt(formatter),
            Self::Name(name) => name.fmt(formatter),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Markers {
    /// What a chat template writes for a picture or, if pictures are numbered, for the first. A layout's pieces replace
    /// it.
    pub placeholder: String,
    /// The texts before and after the number, for placeholders that hold their picture's number, from 1.
    pub numbered: Option<[&'static str; 2]>,
    /// Where the template takes only strings, whether pictures keep their places among a message's texts.
    pub keeps_order: bool,
    pub(crate) slot: Slot,
    pub attachment: Attachment,
}

impl Markers {
    pub(crate) fn causal(placeholder: impl Into<String>, slot: u32) -> Self {
        Self {
            slot: Slot::Id(slot),
            ..Self::named(placeholder, "")
        }
    }

    pub(crate) fn named(placeholder: impl Into<String>, slot: &'static str) -> Self {
        Self {
            placeholder: placeholder.into(),
            numbered: None,
            keeps_order: false,
            slot: Slot::Name(slot),
            attachment: Attachment::Causal,
        }
    }

    /// `index` counts from 0.
    pub fn placeholder_of(&self, index: usize) -> String {
        match self.numbered {
            Some([before, after]) => format!("{before}{}{after}", index + 1),
            None => self.placeholder.clone(),
        }
    }

    /// Returns the text that every placeholder starts with.
    pub fn opening(&self) -> &str {
        match self.numbered {
            Some([before, _]) => before,
            None => &self.placeholder,
        }
    }

    /// If `text` starts with a placeholder, returns its length in bytes and, if it is numbered, its picture's index.
    pub fn read(&self, text: &str) -> Option<(usize, Option<usize>)> {
        const MAX_DIGITS: usize = 6;
        let rest = text.strip_prefix(self.opening())?;
        let Some([before, after]) = self.numbered else {
            return Some((self.placeholder.len(), None));
        };
        let digit_count = rest
            .bytes()
            .take(MAX_DIGITS)
            .take_while(u8::is_ascii_digit)
            .count();
        let (digits, rest) = rest.split_at(digit_count);
        if !rest.starts_with(after) {
            return None;
        }
        let number: usize = digits.parse().ok()?;
        // The number 0 wraps to an index that no picture has.
        let index = number.wrapping_sub(1);
        Some((before.len() + digit_count + after.len(), Some(index)))
    }

    /// Returns the texts around the placeholders, and the index that each placeholder names.
    pub fn split<'a>(&self, text: &'a str) -> (Vec<&'a str>, Vec<Option<usize>>) {
        let mut texts = Vec::new();
        let mut indices = Vec::new();
        let mut done = 0;
        for (start, _) in text.match_indices(self.opening()) {
            if start >= done
                && let Some((length, index)) = self.read(&text[start..])
            {
                texts.push(&text[done..start]);
                indices.push(index);
                done = start + length;
            }
        }
        texts.push(&text[done..]);
        (texts, indices)
    }
}
