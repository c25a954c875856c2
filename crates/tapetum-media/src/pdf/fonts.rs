//! Chooses a substitute for each font that a page uses and does not embed.
//!
//! The renderer asks for a font without saying which characters it needs, and draws nothing or the
//! wrong glyph for one that is missing. So the characters are gathered first.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, OnceLock};

use hayro::hayro_interpret::InterpreterSettings;
use hayro::hayro_interpret::hayro_cmap::{BfString, CidFamily};
use hayro::hayro_syntax::object::{Dict, Name};
use hayro_font::{
    Font, FontCache, FontData, FontGlyph, FontQuery, FontResolverFn, GlyphId, StandardFont,
};

use super::machine_fonts::{self, Style};
use crate::error::Error;

const MAX_NAME_CHARACTERS: usize = 60;

/// What the renderer asks for. Several of a page's fonts may lead to the same question.
#[derive(Clone, Copy)]
struct Question {
    key: u64,
    built_in: StandardFont,
    style: Style,
}

impl Question {
    fn new(query: &FontQuery) -> Self {
        let mut hasher = DefaultHasher::new();
        query.hash(&mut hasher);
        let (built_in, collection) = match query {
            FontQuery::Standard(font) => (*font, None),
            FontQuery::Fallback(font) => (
                font.pick_standard_font(),
                font.character_collection.as_ref(),
            ),
        };
        let region = collection.and_then(|collection| match collection.family {
            CidFamily::AdobeJapan1 => Some("JP"),
            CidFamily::AdobeGB1 => Some("SC"),
            CidFamily::AdobeCNS1 => Some("TC"),
            CidFamily::AdobeKorea1 => Some("KR"),
            _ => None,
        });
        let name = built_in.postscript_name();
        Self {
            key: hasher.finish(),
            built_in,
            style: Style {
                is_bold: name.contains("Bold"),
                is_italic: name.contains("Italic") || name.contains("Oblique"),
                is_serif: name.contains("Times"),
                is_monospaced: name.contains("Courier"),
                region,
            },
        }
    }
}

/// What the answer to a question has to draw.
struct Need {
    question: Question,
    names: BTreeSet<String>,
    characters: BTreeSet<char>,
    /// The name of a font that shows characters which the built-in substitute lacks.
    beyond_built_in: Option<String>,
    /// The name of a font whose glyphs are given by number, which only that very font can draw.
    by_number: Option<String>,
}

impl Need {
    /// Gives a font of the machine, or nothing if the built-in substitute is the one to use.
    fn machine_font(&self) -> Result<Option<(FontData, u32)>, Error> {
        let style = self.question.style;
        if let Some(name) = self.names.first()
            && self.names.len() == 1
            && name != self.question.built_in.postscript_name()
            && let Some(font) = machine_fonts::named(name, style, &self.characters)
        {
            return Ok(Some(font));
        }
        if let Some(name) = &self.by_number {
            return Err(Error::MissingFont(name.clone()));
        }
        let Some(name) = &self.beyond_built_in else {
            return Ok(None);
        };
        let font = machine_fonts::similar(style, &self.characters);
        font.map(Some)
            .ok_or_else(|| Error::MissingFont(name.clone()))
    }
}

enum UsedFont<'a> {
    Embedded,
    Unreadable,
    Substituted {
        /// The font as it is with the built-in substitute.
        font: Font<'a>,
        question: Question,
        name: String,
        is_composite: bool,
    },
}

impl<'a> UsedFont<'a> {
    fn load(dict: &Dict<'a>) -> Self {
        let asked = Arc::new(OnceLock::new());
        let record = asked.clone();
        let resolver: FontResolverFn = Arc::new(move |query| {
            let question = record.get_or_init(|| Question::new(query));
            Some(question.built_in.get_font_data())
        });
        let cmaps = InterpreterSettings::default().cmap_resolver;
        let Some(font) = FontCache::new().font(dict, &resolver, &cmaps) else {
            return Self::Unreadable;
        };
        let Some(&question) = asked.get() else {
            return Self::Embedded;
        };
        Self::Substituted {
            font,
            question,
            name: base_name(dict),
            is_composite: dict.get::<Name<'_>>("Subtype").as_deref() == Some(b"Type0"),
        }
    }
}

/// Gives a font's name in printable ASCII, without the tag that marks a subset.
fn base_name(dict: &Dict<'_>) -> String {
    let name = dict.get::<Name<'_>>("BaseFont");
    let name = match name.as_deref().unwrap_or(b"unnamed") {
        [_, _, _, _, _, _, b'+', name @ ..] | name => name,
    };
    name.escape_ascii()
        .take(MAX_NAME_CHARACTERS)
        .map(char::from)
        .collect()
}

/// The built-in substitutes have the characters of Western European languages.
fn is_built_in(character: char) -> bool {
    character <= 'ÿ' || "‘’‚“”„–—•…†‡‰™ŒœŠšŽžŸ".contains(character)
}

/// Whether a character has a shape that all fonts agree on, and leaves a gap if it is missing.
fn is_visible(character: char) -> bool {
    let is_unshaped = matches!(
        character,
        '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{e000}'..='\u{f8ff}' | '\u{fe00}'..='\u{fe0f}' | '\u{feff}' | '\u{fffd}' | '\u{e0000}'..
    );
    !is_unshaped && !character.is_whitespace() && !character.is_control()
}

/// The fonts of one page, and the characters that those which are not embedded show.
#[derive(Default)]
pub struct UsedFonts<'a> {
    /// The key is the address of the font's dictionary in the file.
    fonts: HashMap<*const u8, UsedFont<'a>>,
    needs: BTreeMap<u64, Need>,
}

impl<'a> UsedFonts<'a> {
    /// Notes a string that the page shows. Returns whether each of its codes stands for something.
    pub fn show(&mut self, dict: Option<&Dict<'a>>, codes: &[u8]) -> Result<bool, Error> {
        let used = dict.map(|dict| {
            let entry = self.fonts.entry(dict.data().as_ptr());
            &*entry.or_insert_with(|| UsedFont::load(dict))
        });
        let (font, question, name, is_composite) = match used {
            Some(UsedFont::Embedded) => return Ok(true),
            Some(UsedFont::Substituted {
                font,
                question,
                name,
                is_composite,
            }) => (font, *question, name, *is_composite),
            // Viewers show plain ASCII in Helvetica then, and so does the renderer.
            _ if codes.iter().all(|code| (b' '..=b'~').contains(code)) => return Ok(true),
            _ => return Err(Error::Damaged("a font on it cannot be read".into())),
        };
        let need = self.needs.entry(question.key).or_insert_with(|| Need {
            question,
            names: BTreeSet::new(),
            characters: BTreeSet::new(),
            beyond_built_in: None,
            by_number: None,
        });
        need.names.insert(name.clone());

        let mut is_all_known = true;
        let mut offset = 0;
        while offset < codes.len() {
            let code = font.read_code(codes, offset);
            offset += usize::from(code.len);
            let glyph_id = font.map_code(code);
            let FontGlyph::Outline(glyph) = font.glyph(glyph_id, code) else {
                continue;
            };
            let text = glyph.as_unicode().map(into_string);
            if text.is_none() && glyph_id == GlyphId::NOTDEF {
                is_all_known = false;
            } else if text.is_none() && is_composite {
                need.by_number.get_or_insert_with(|| name.clone());
            }
            for character in text
                .unwrap_or_default()
                .chars()
                .filter(|&character| is_visible(character))
            {
                need.characters.insert(character);
                // A composite font takes any glyph for a character that it lacks.
                let is_drawn = if is_composite {
                    is_built_in(character)
                } else {
                    glyph_id != GlyphId::NOTDEF
                };
                if !is_drawn {
                    need.beyond_built_in.get_or_insert_with(|| name.clone());
                }
            }
        }
        Ok(is_all_known)
    }

    /// Answers the renderer's questions, or names a font that nothing can stand in for.
    pub fn resolver(&self) -> Result<FontResolverFn, Error> {
        let mut chosen = HashMap::new();
        for (&key, need) in &self.needs {
            chosen.extend(need.machine_font()?.map(|font| (key, font)));
        }
        Ok(Arc::new(move |query| {
            let question = Question::new(query);
            let font = chosen.get(&question.key).cloned();
            Some(font.unwrap_or_else(|| question.built_in.get_font_data()))
        }))
    }
}

pub fn into_string(text: BfString) -> String {
    match text {
        BfString::Char(character) => character.into(),
        BfString::String(text) => text,
    }
}
