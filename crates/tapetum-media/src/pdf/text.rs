//! Reads a page's own text: its lines in the order in which they are drawn, each from its start to
//! its end.
//!
//! A PDF need not store spaces or line ends, so they are inferred from the glyphs' places. Invisible
//! text counts, since that is how a scan carries its transcript.

use hayro::hayro_interpret::font::{Glyph, GlyphRun};
use hayro::hayro_interpret::hayro_cmap::WritingMode;
use hayro::hayro_interpret::{
    BlendMode, ClipPath, Context, Device, DrawMode, DrawProps, Image, ImageDrawProps,
    InterpreterCache, InterpreterSettings, SoftMask, TransformExt, interpret_page,
};
use hayro::hayro_syntax::page::Page;
use hayro::kurbo::{Affine, BezPath, Point, Rect, Vec2};
use hayro_font::UNITS_PER_EM;

use super::fonts::into_string;

/// A dense page has a tenth of this.
const MAX_TEXT_BYTES: usize = 128 << 10;
// These distances are shares of the font's size.
/// Kerning moves a glyph by less, and the tightest space of justified text is wider.
const LEAST_SPACE: f64 = 0.15;
/// A superscript is raised by less.
const LEAST_LINE_STEP: f64 = 0.6;
/// Text that is drawn again within this distance is an outline, a shadow or imitated bold.
const MOST_OVERPRINT_SHIFT: f64 = 0.1;

/// An overprinted glyph is looked for among this many before it.
const OVERPRINT_REACH: usize = 200;

/// Where a glyph lies on the page.
#[derive(Clone, Copy)]
struct Place {
    origin: Point,
    /// The direction of writing, of length 1.
    direction: Vec2,
    advance: f64,
    font_size: f64,
}

impl Place {
    fn new(glyph: &Glyph<'_>, transform: Affine, mode: WritingMode) -> Self {
        let [a, b, c, d, x, y] = transform.as_coeffs();
        let across = Vec2::new(a, b);
        let up = Vec2::new(c, d);
        let font_size = up.length() * f64::from(UNITS_PER_EM);
        let width = match glyph {
            Glyph::Outline(glyph) => glyph.advance_width(),
            Glyph::Type3(glyph) => glyph.advance_width(),
        };
        // A substitute's glyph may be squeezed to its width, which does not shorten its advance.
        let advance = f64::from(width.unwrap_or(0.0)) * across.length().max(up.length());
        let is_vertical = mode == WritingMode::Vertical;
        Self {
            origin: Point::new(x, y),
            direction: if is_vertical { -up } else { across }.normalize(),
            advance: if is_vertical { font_size } else { advance },
            font_size,
        }
    }

    fn is_in_line_with(self, other: Self) -> bool {
        let offset = (other.origin - self.origin).cross(self.direction);
        offset.abs() <= LEAST_LINE_STEP * self.font_size.max(other.font_size)
    }

    fn has_space_before(self, next: Self) -> bool {
        let gap = (next.origin - self.origin).dot(self.direction) - self.advance;
        gap > LEAST_SPACE * self.font_size.max(next.font_size)
    }
}

struct Letter {
    place: Place,
    text: String,
}

impl Letter {
    fn overprints(&self, earlier: &Self) -> bool {
        let shift = self.place.origin.distance(earlier.place.origin);
        self.text == earlier.text && shift < MOST_OVERPRINT_SHIFT * self.place.font_size
    }
}

struct Reader {
    bounds: Rect,
    text: String,
    /// The runs of the present line, none of which is empty. A table's cells come in any order.
    line: Vec<Vec<Letter>>,
}

pub fn read(page: &Page<'_>) -> String {
    let (width, height) = page.render_dimensions();
    let bounds = Rect::new(0.0, 0.0, width.into(), height.into());
    let mut reader = Reader {
        bounds: bounds.inflate(1.0, 1.0),
        text: String::new(),
        line: Vec::new(),
    };
    let transform = page.initial_transform(true).to_kurbo();
    let cache = InterpreterCache::new();
    let mut context = Context::new(
        transform,
        bounds,
        &cache,
        page.xref(),
        InterpreterSettings::default(),
    );
    interpret_page(page, &mut context, &mut reader);
    reader.end_line();
    reader.text.trim().into()
}

impl Reader {
    fn end_line(&mut self) {
        let mut runs = std::mem::take(&mut self.line);
        let Some(direction) = runs.first().map(|run| run[0].place.direction) else {
            return;
        };
        let start = |run: &[Letter]| run[0].place.origin.to_vec2().dot(direction);
        runs.sort_by(|first, second| start(first).total_cmp(&start(second)));
        let mut kept: Vec<Letter> = Vec::new();
        for letter in runs.into_iter().flatten() {
            let mut recent = kept.iter().rev().take(OVERPRINT_REACH);
            if recent.any(|earlier| letter.overprints(earlier)) || self.text.len() >= MAX_TEXT_BYTES
            {
                continue;
            }
            if kept
                .last()
                .is_some_and(|last| last.place.has_space_before(letter.place))
            {
                self.push(' ');
            }
            for character in letter.text.chars() {
                self.push(character);
            }
            kept.push(letter);
        }
        self.text.truncate(self.text.trim_end().len());
        self.text.push('\n');
    }

    fn push(&mut self, character: char) {
        match character {
            _ if character.is_whitespace() => {
                if !self.text.ends_with([' ', '\n']) {
                    self.text.push(' ');
                }
            }
            // A model writes the letters of a ligature.
            'ﬀ' => self.text += "ff",
            'ﬁ' => self.text += "fi",
            'ﬂ' => self.text += "fl",
            'ﬃ' => self.text += "ffi",
            'ﬄ' => self.text += "ffl",
            _ if character.is_control() => {}
            _ => self.text.push(character),
        }
    }
}

impl<'a> Device<'a> for Reader {
    fn draw_glyph_run(&mut self, run: &GlyphRun<'_, 'a>, props: DrawProps<'a>, _: &DrawMode) {
        let mut letters = Vec::new();
        for glyph in run.glyphs() {
            let place = Place::new(
                glyph,
                props.transform * glyph.transform(),
                run.writing_mode(),
            );
            if self.bounds.contains(place.origin) {
                let text = glyph.as_unicode().map(into_string).unwrap_or_default();
                letters.push(Letter { place, text });
            }
        }
        let Some(first) = letters.first() else {
            return;
        };
        if self
            .line
            .last()
            .is_some_and(|last| !last[0].place.is_in_line_with(first.place))
        {
            self.end_line();
        }
        self.line.push(letters);
    }

    fn draw_path(&mut self, _: &BezPath, _: DrawProps<'a>, _: &DrawMode) {}
    fn draw_image(&mut self, _: Image<'a, '_>, _: ImageDrawProps<'a>) {}
    fn push_clip_path(&mut self, _: &ClipPath) {}
    fn pop_clip(&mut self) {}
    fn push_transparency_group(
        &mut self,
        _: f32,
        _: Option<SoftMask<'a>>,
        _: BlendMode,
        _: bool,
        _: bool,
    ) {
    }
    fn pop_transparency_group(&mut self) {}
}
