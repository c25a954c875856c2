//! How a family's pictures stand in a prompt.

/// How the decoder reads a picture's slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attachment {
    /// Like any other tokens.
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

#[derive(Clone, Debug)]
pub struct Markers {
    /// What a chat template writes for a picture, or for the first. A layout's pieces replace it.
    pub placeholder: String,
    /// What stands before and after the number, where a placeholder has its picture's, from 1.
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
        self.numbered.map_or_else(
            || self.placeholder.clone(),
            |[before, after]| format!("{before}{}{after}", index + 1),
        )
    }

    /// What every placeholder starts with.
    pub fn opening(&self) -> &str {
        self.numbered
            .map_or(&self.placeholder, |[before, _]| before)
    }

    /// If `text` starts with a placeholder, its length and, where it has one, its picture's index.
    pub fn read(&self, text: &str) -> Option<(usize, Option<usize>)> {
        let rest = text.strip_prefix(self.opening())?;
        let Some([before, after]) = self.numbered else {
            return Some((self.placeholder.len(), None));
        };
        let (digits, rest) =
            rest.split_at(rest.bytes().take(6).take_while(u8::is_ascii_digit).count());
        let index = digits
            .parse::<usize>()
            .ok()
            .filter(|_| rest.starts_with(after))?
            .wrapping_sub(1);
        Some((before.len() + digits.len() + after.len(), Some(index)))
    }

    /// The texts around the placeholders, and the index that each of those names.
    pub fn split<'a>(&self, text: &'a str) -> (Vec<&'a str>, Vec<Option<usize>>) {
        let (mut texts, mut indices, mut done) = (Vec::new(), Vec::new(), 0);
        for (start, _) in text.match_indices(self.opening()) {
            if let Some((length, index)) = self.read(&text[start..]).filter(|_| start >= done) {
                texts.push(&text[done..start]);
                indices.push(index);
                done = start + length;
            }
        }
        texts.push(&text[done..]);
        (texts, indices)
    }
}
