//! Reads a page's instructions ahead of the renderer, to find what it would leave out without a word.

use std::borrow::Cow;
use std::collections::HashSet;

use hayro::hayro_syntax::content::TypedIter;
use hayro::hayro_syntax::content::ops::TypedInstruction;
use hayro::hayro_syntax::object::{self, Dict, Name, Object, ObjectIdentifier, Stream};
use hayro::hayro_syntax::page::{Page, Resources};

use super::fonts::UsedFonts;
use super::{annotations, streams};
use crate::error::Error;

pub const DAMAGED_IMAGE: &str = "an image on it cannot be decoded";
const DAMAGED_CONTENTS: &str = "its contents cannot be decoded";
const MISSING_CONTENTS: &str = "a part of its contents is missing";
/// In these modes of text rendering, nothing is painted. The text under a scan has the first.
const INVISIBLE_MODES: [i64; 2] = [3, 7];

#[derive(Default)]
pub struct Findings<'a> {
    pub fonts: UsedFonts<'a>,
    /// Sound files have small faults too, which viewers pass over. Such a fault counts only if the
    /// page comes out blank.
    pub small_fault: Option<&'static str>,
}

/// The part of the graphics state that decides which glyphs are shown.
#[derive(Clone, Default)]
struct TextState<'a> {
    font: Option<Dict<'a>>,
    is_invisible: bool,
}

/// The instructions of a page or a form, with what they start from.
struct Contents<'a> {
    instructions: Cow<'a, [u8]>,
    resources: Resources<'a>,
    state: TextState<'a>,
}

#[derive(Default)]
struct Audit<'a> {
    findings: Findings<'a>,
    unread: Vec<Contents<'a>>,
    seen: HashSet<ObjectIdentifier>,
}

pub fn audit<'a>(page: &Page<'a>) -> Result<Findings<'a>, Error> {
    let mut audit = Audit::default();
    audit.unread.push(Contents {
        instructions: page_instructions(page)?.into(),
        resources: page.resources().clone(),
        state: TextState::default(),
    });
    for annotation in annotations::shown(page) {
        if let Some(form) = annotations::appearance(&annotation) {
            audit.add_form(&form, page.resources(), &TextState::default())?;
        }
    }
    while let Some(contents) = audit.unread.pop() {
        audit.read(contents)?;
    }
    Ok(audit.findings)
}

fn damaged(fault: &str) -> Error {
    Error::Damaged(fault.into())
}

fn page_instructions(page: &Page<'_>) -> Result<Vec<u8>, Error> {
    let parts: Vec<Stream<'_>> = match page.raw().get::<Object<'_>>("Contents") {
        Some(Object::Stream(stream)) => vec![stream],
        Some(Object::Array(array)) => {
            let parts: Vec<_> = array.filter_iter().collect();
            if parts.len() < array.raw_iter().count() {
                return Err(damaged(MISSING_CONTENTS));
            }
            parts
        }
        _ if page.raw().get_ref("Contents").is_some() => return Err(damaged(MISSING_CONTENTS)),
        _ => Vec::new(),
    };
    let mut joined = Vec::new();
    for part in parts {
        let part = streams::instructions(&part).ok_or_else(|| damaged(DAMAGED_CONTENTS))?;
        joined.extend_from_slice(&part);
        joined.push(b'\n');
    }
    Ok(joined)
}

impl<'a> Audit<'a> {
    fn read(&mut self, contents: Contents<'a>) -> Result<(), Error> {
        let resources = &contents.resources;
        let mut state = contents.state;
        let mut saved_states = Vec::new();
        let mut instructions = TypedIter::new(&contents.instructions);
        let mut count = 0;
        while let Some(instruction) = instructions.next() {
            count += 1;
            match instruction {
                TypedInstruction::SaveState(_) => saved_states.push(state.clone()),
                TypedInstruction::RestoreState(_) => state = saved_states.pop().unwrap_or(state),
                TypedInstruction::TextFont(font) => state.font = resources.get_font(font.0),
                TypedInstruction::TextRenderingMode(mode) => {
                    state.is_invisible = INVISIBLE_MODES.contains(&mode.0.as_i64());
                }
                TypedInstruction::ShowText(text) => self.show(&state, text.0)?,
                TypedInstruction::NextLineAndShowText(text) => self.show(&state, text.0)?,
                TypedInstruction::ShowTextWithParameters(text) => self.show(&state, text.2)?,
                TypedInstruction::ShowTexts(texts) => {
                    for text in texts.0.filter_iter::<object::String<'_>>() {
                        self.show(&state, &text)?;
                    }
                }
                TypedInstruction::XObject(name) => self.draw(name.0, resources, &state)?,
                TypedInstruction::Fallback(_) => self.findings.small_fault = Some(DAMAGED_CONTENTS),
                _ => {}
            }
        }
        if count == 0 && !is_only_comments(&contents.instructions) {
            self.findings.small_fault = Some(DAMAGED_CONTENTS);
        }
        Ok(())
    }

    fn show(&mut self, state: &TextState<'a>, text: &object::String<'_>) -> Result<(), Error> {
        if state.is_invisible {
            return Ok(());
        }
        let fonts = &mut self.findings.fonts;
        if !fonts.show(state.font.as_ref(), text.as_bytes())? {
            self.findings.small_fault = Some("a font on it lacks glyphs");
        }
        Ok(())
    }

    fn draw(
        &mut self,
        name: &Name<'_>,
        resources: &Resources<'a>,
        state: &TextState<'a>,
    ) -> Result<(), Error> {
        let Some(stream) = resources.get_x_object(name) else {
            if resources.x_objects.get_ref(name).is_some() {
                return Err(damaged(MISSING_CONTENTS));
            }
            self.findings.small_fault = Some(MISSING_CONTENTS);
            return Ok(());
        };
        match stream.dict().get::<Name<'_>>("Subtype").as_deref() {
            Some(b"Form") => self.add_form(&stream, resources, state)?,
            Some(b"Image") => {
                if self.seen.insert(stream.obj_id()) && !streams::is_whole_image(&stream) {
                    return Err(damaged(DAMAGED_IMAGE));
                }
            }
            _ => self.findings.small_fault = Some(DAMAGED_CONTENTS),
        }
        Ok(())
    }

    /// Each form is read once, however often it is drawn.
    fn add_form(
        &mut self,
        form: &Stream<'a>,
        resources: &Resources<'a>,
        state: &TextState<'a>,
    ) -> Result<(), Error> {
        if !self.seen.insert(form.obj_id()) {
            return Ok(());
        }
        if !form.dict().contains_key("BBox") {
            self.findings.small_fault = Some(DAMAGED_CONTENTS);
        }
        let own_resources = form.dict().get("Resources").map(Resources::new);
        self.unread.push(Contents {
            instructions: streams::instructions(form).ok_or_else(|| damaged(DAMAGED_CONTENTS))?,
            resources: own_resources.unwrap_or_else(|| resources.clone()),
            state: state.clone(),
        });
        Ok(())
    }
}

fn is_only_comments(instructions: &[u8]) -> bool {
    let mut lines = instructions.split(|byte| b"\r\n".contains(byte));
    lines.all(|line| matches!(line.trim_ascii(), [] | [b'%', ..]))
}
