//! Puts pictures' slots into a prompt. A slot is a token that stands for one row of features.
//!
//! Each run of slots is written into the text as one slot token, and gets its real length after the
//! text is tokenized. The tokenizer thus never reads thousands of equal tokens.

use tapetum_models::{Attachment, Layout, ModelSpec, Piece, Vision};

use super::tokenized::{PlacedPicture, SlotRun};
use crate::error::Error;

/// Returns the text that replaces a picture's placeholder.
pub fn layout_text(spec: &ModelSpec, layout: &Layout) -> String {
    let mut text = String::new();
    for piece in &layout.pieces {
        text += match piece {
            Piece::Text(piece_text) => piece_text,
            Piece::Slots { .. } => spec.tokenizer.name(spec.slot),
        };
    }
    text
}

/// Gives each run of slots in `tokens` its length, and records in `pictures` where the runs lie.
pub fn place(
    spec: &ModelSpec,
    vision: &dyn Vision,
    tokens: &[u32],
    pictures: &mut [PlacedPicture],
) -> Result<Vec<u32>, Error> {
    let stray_slot = || {
        Error::Invalid(format!(
            "the prompt has a {} that belongs to no picture; this model's placeholder is {}",
            spec.tokenizer.name(spec.slot),
            vision.markers().placeholder,
        ))
    };
    let mut between_runs = tokens.split(|&token| token == spec.slot);
    let mut placed = between_runs.next().unwrap_or_default().to_vec();
    for picture in pictures.iter_mut() {
        for piece in &picture.layout.pieces {
            let Piece::Slots { tile, rows } = piece else {
                continue;
            };
            let end = placed.len() + rows.len();
            picture.runs.push(SlotRun {
                tokens: placed.len()..end,
                tile: *tile,
                first_row: rows.start,
            });
            picture.span = picture.runs[0].tokens.start..end;
            placed.resize(end, picture.slot);
            placed.extend(between_runs.next().ok_or_else(stray_slot)?);
        }
    }
    if between_runs.next().is_some() {
        return Err(stray_slot());
    }
    if let Attachment::Cross { until } = vision.markers().attachment {
        for run in pictures.iter_mut().flat_map(|picture| &mut picture.runs) {
            run.tokens.end = cross_attention_end(&placed, run.tokens.end, spec.slot, until);
        }
    }
    Ok(placed)
}

/// Finds the end of the tokens that attend to a picture whose slots end at `from`. They stop before
/// the next slot, or after the token `until`. With neither, the whole answer attends to it too.
fn cross_attention_end(tokens: &[u32], from: usize, slot: u32, until: u32) -> usize {
    for (index, &token) in tokens.iter().enumerate().skip(from) {
        if token == until {
            return index + 1;
        }
        if token == slot {
            return index;
        }
    }
    usize::MAX
}
