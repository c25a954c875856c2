//! Reads a page's own text, in the order in which the page draws it.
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

    /// Gives the white space that stands between this glyph and the next.
    fn separator(self, next: Self) -> Option<char> {
        let step = next.origin - self.origin;
        let font_size = self.font_size.max(next.font_size);
        if step.cross(self.direction).abs() > LEAST_LINE_STEP * font_size {
            return Some('\n');
        }
        let ahead = step.dot(self.direction);
        let is_apart = ahead - self.advance > LEAST_SPACE * font_size;
        let is_far_back = ahead < -1.5 * font_size;
        (is_apart || is_far_back).then_some(' ')
    }
}

struct Reader {
    bounds: Rect,
    text: String,
    last_glyph: Option<Place>,
    /// The start and the codes of the last run.
    last_run: (Point, Vec<u32>),
}

pub fn read(page: &Page<'_>) -> String {
    let (width, height) = page.render_dimensions();
    let bounds = Rect::new(0.0, 0.0, width.into(), height.into());
    let mut reader = Reader {
        bounds: bounds.inflate(1.0, 1.0),
        text: String::new(),
        last_glyph: None,
        last_run: (Point::ZERO, Vec::new()),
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
    reader.text.trim().into()
}

impl Reader {
    fn push(&mut self, character: char) {
        match character {
            '\n' => {
                self.text.truncate(self.text.trim_end().len());
                self.text.push('\n');
            }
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
        let glyphs = run.glyphs();
        let places: Vec<Place> = glyphs
            .iter()
            .map(|glyph| {
                Place::new(
                    glyph,
                    props.transform * glyph.transform(),
                    run.writing_mode(),
                )
            })
            .collect();
        let Some(first) = places.first() else {
            return;
        };
        let codes: Vec<u32> = glyphs.iter().map(|glyph| glyph.char_code()).collect();
        let (last_start, last_codes) = &self.last_run;
        if *last_codes == codes
            && last_start.distance(first.origin) < MOST_OVERPRINT_SHIFT * first.font_size
        {
            return;
        }
        self.last_run = (first.origin, codes);

        for (glyph, place) in glyphs.iter().zip(places) {
            if !self.bounds.contains(place.origin) || self.text.len() >= MAX_TEXT_BYTES {
                continue;
            }
            let last = self.last_glyph.replace(place);
            let separator = last.and_then(|last| last.separator(place));
            let text = glyph.as_unicode().map(into_string).unwrap_or_default();
            for character in separator.into_iter().chain(text.chars()) {
                self.push(character);
            }
        }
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
