//! Finds a font that is installed on the machine, by its name or by the characters that it has.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use fontdb::{Database, FaceInfo, Stretch, Weight};
use hayro_font::FontData;
use skrifa::{FontRef, MetadataProvider, Tag};

static FONTS: LazyLock<Database> = LazyLock::new(|| {
    let mut fonts = Database::new();
    fonts.load_system_fonts();
    fonts
});

#[derive(Clone, Copy)]
pub struct Style {
    pub is_bold: bool,
    pub is_italic: bool,
    pub is_serif: bool,
    pub is_monospaced: bool,
    /// The word by which a CJK family's name says whose forms of the characters it has, such as JP.
    pub region: Option<&'static str>,
}

impl Style {
    /// Orders faces by how far they are from the style. The name makes the order the same each time.
    fn distance(self, face: &FaceInfo) -> impl Ord + use<> {
        let has_word = |word| {
            let mut families = face.families.iter();
            families.any(|(family, _)| family.split(' ').any(|part| part == word))
        };
        let weight = if self.is_bold {
            Weight::BOLD
        } else {
            Weight::NORMAL
        };
        (
            self.region.is_some_and(|region| !has_word(region)),
            self.is_italic != (face.style != fontdb::Style::Normal),
            weight.0.abs_diff(face.weight.0),
            self.is_monospaced != face.monospaced,
            !has_word(if self.is_serif { "Serif" } else { "Sans" }),
            face.stretch != Stretch::Normal,
            face.post_script_name.clone(),
        )
    }
}

/// Names are spelt with and without spaces and hyphens.
fn plain(name: &str) -> String {
    name.replace([' ', '-', ','], "").to_lowercase()
}

/// Finds the font of this name, such as `DejaVuSans-Bold` or `DejaVu Sans,Bold`, if it has the
/// characters.
pub fn named(name: &str, style: Style, characters: &BTreeSet<char>) -> Option<(FontData, u32)> {
    let whole_name = plain(name);
    let family_name = plain(name.split(',').next()?);
    let is_it = |face: &&FaceInfo| plain(&face.post_script_name) == whole_name;
    let is_of_family = |face: &&FaceInfo| {
        let mut families = face.families.iter();
        families.any(|(family, _)| plain(family) == family_name)
    };
    nearest(FONTS.faces().filter(is_it).collect(), style, characters).or_else(|| {
        nearest(
            FONTS.faces().filter(is_of_family).collect(),
            style,
            characters,
        )
    })
}

/// Finds the font that is nearest to the style among those that have all the characters.
pub fn similar(style: Style, characters: &BTreeSet<char>) -> Option<(FontData, u32)> {
    nearest(FONTS.faces().collect(), style, characters)
}

fn nearest(
    mut faces: Vec<&FaceInfo>,
    style: Style,
    characters: &BTreeSet<char>,
) -> Option<(FontData, u32)> {
    faces.sort_by_cached_key(|face| style.distance(face));
    faces.into_iter().find_map(|face| {
        FONTS.with_face_data(face.id, |file, index| {
            let font = FontRef::from_index(file, index).ok()?;
            can_draw(&font, characters).then(|| (Arc::new(file.to_vec()) as FontData, index))
        })?
    })
}

fn can_draw(font: &FontRef<'_>, characters: &BTreeSet<char>) -> bool {
    // A font of emoji may have only bitmaps.
    let mut outline_tables = [b"glyf", b"CFF ", b"CFF2"].into_iter();
    let has_outlines = outline_tables.any(|name| font.table_data(Tag::new(name)).is_some());
    let glyphs = font.charmap();
    let has_glyph = |&character: &char| glyphs.map(character).is_some_and(|id| id.to_u32() != 0);
    has_outlines && characters.iter().all(has_glyph)
}
