//! Writes a PDF of one page that draws the annotations which do not say how they look.
//!
//! Programs that fill in forms often store only the values, and leave the drawing to the viewer.
//! The renderer would show such a form as empty.

use std::collections::BTreeSet;

use hayro::hayro_syntax::Pdf;
use hayro::hayro_syntax::content::TypedIter;
use hayro::hayro_syntax::content::ops::TypedInstruction;
use hayro::hayro_syntax::object::{Array, Dict, Name, Object, Rect, Stream};
use hayro::hayro_syntax::page::Page;

use super::annotations::{self, appearance, inherited};

const MULTILINE_FLAG: i64 = 1 << 12;
const PASSWORD_FLAG: i64 = 1 << 13;
/// A text with no size of its own has this one, in points, if its field has room.
const DEFAULT_FONT_SIZE: f64 = 12.0;
const PADDING: f64 = 1.0;
/// These two are shares of the font's size.
const LINE_HEIGHT: f64 = 1.15;
const CAPITAL_HEIGHT: f64 = 0.72;
/// Characters from the CJK radicals on are as wide as the font's size.
const FIRST_WIDE_CHARACTER: u32 = 0x2e80;
/// The others are about this wide, as a share of it.
const NARROW_WIDTH: f64 = 0.55;

#[derive(Default)]
struct Drawing {
    instructions: String,
    /// The characters that are written in the font for texts beyond Latin-1.
    characters: BTreeSet<u16>,
}

/// The overlay has the page's own coordinates. There is none if it would be empty.
pub fn overlay(page: &Page<'_>) -> Option<Pdf> {
    let mut drawing = Drawing::default();
    for annotation in annotations::shown(page) {
        drawing.annotate(&annotation);
    }
    if drawing.instructions.is_empty() {
        return None;
    }
    Pdf::new(drawing.into_file(page.intersected_crop_box()).into_bytes()).ok()
}

fn inherited_number(field: &Dict<'_>, key: &str) -> i64 {
    match inherited(field, key) {
        Some(Object::Number(number)) => number.as_i64(),
        _ => 0,
    }
}

/// An empty field's appearance, which stays when only a value is stored, draws at most a border.
fn has_contents(form: &Stream<'_>) -> bool {
    let instructions = form.decoded_data().unwrap_or_default();
    let mut instructions = TypedIter::new(&instructions);
    while let Some(instruction) = instructions.next() {
        match instruction {
            TypedInstruction::ShowText(text) if text.0.as_bytes().is_empty() => {}
            TypedInstruction::ShowText(_)
            | TypedInstruction::ShowTexts(_)
            | TypedInstruction::NextLineAndShowText(_)
            | TypedInstruction::ShowTextWithParameters(_)
            | TypedInstruction::XObject(_) => return true,
            _ => {}
        }
    }
    false
}

/// Reads the size from a default appearance such as `/Helv 9 Tf 0 g`. Zero leaves it to the viewer.
fn font_size(annotation: &Dict<'_>) -> Option<f64> {
    let default_appearance = annotations::text(inherited(annotation, "DA")?)?;
    let (operands, _) = default_appearance.rsplit_once("Tf")?;
    let size: f64 = operands.split_whitespace().last()?.parse().ok()?;
    (size > 0.0).then_some(size)
}

/// Gives the instructions that set the colour and the width of an annotation's line, if it has one.
fn pen(annotation: &Dict<'_>) -> Option<String> {
    let [red, green, blue] = annotation.get::<[f64; 3]>("C").unwrap_or_default();
    let style_width = annotation
        .get::<Dict<'_>>("BS")
        .and_then(|style| style.get::<f64>("W"));
    // The older entry has two radii, and then the width.
    let border_width = annotation
        .get::<Array<'_>>("Border")
        .and_then(|border| border.iter::<f64>().nth(2));
    let width = style_width.or(border_width).unwrap_or(1.0);
    (width > 0.0).then(|| format!("{red} {green} {blue} RG {width} w"))
}

/// Estimates a text's width, as a multiple of the font's size.
fn width_of(text: &str) -> f64 {
    let width = |character| {
        if u32::from(character) < FIRST_WIDE_CHARACTER {
            NARROW_WIDTH
        } else {
            1.0
        }
    };
    text.chars().map(width).sum()
}

/// Breaks a text at its line ends, and between words where a line would pass `width`.
fn wrap(text: &str, width: f64) -> Vec<String> {
    let mut lines = Vec::new();
    for paragraph in text.replace("\r\n", "\n").split(['\r', '\n']) {
        let mut line = String::new();
        for word in paragraph.split_inclusive(|character| {
            character == ' ' || u32::from(character) >= FIRST_WIDE_CHARACTER
        }) {
            if !line.is_empty() && width_of(&line) + width_of(word.trim_end()) > width {
                lines.push(std::mem::take(&mut line));
            }
            line += word;
        }
        lines.push(line);
    }
    lines
}

impl Drawing {
    fn annotate(&mut self, annotation: &Dict<'_>) -> Option<()> {
        let kind = annotation.get::<Name<'_>>("Subtype")?;
        match kind.as_str() {
            "Widget" => self.fill_in(annotation),
            _ if annotation.contains_key("AP") => None,
            "FreeText" => self.write(
                annotation,
                &annotations::text(annotation.get("Contents")?)?,
                true,
            ),
            "Ink" => self.ink(annotation),
            "Square" => self.square(annotation),
            "Highlight" => self.mark(annotation, 0.0, 1.0),
            "Underline" | "Squiggly" => self.mark(annotation, 0.0, 0.08),
            "StrikeOut" => self.mark(annotation, 0.46, 0.54),
            _ => None,
        }
    }

    fn fill_in(&mut self, field: &Dict<'_>) -> Option<()> {
        let flags = inherited_number(field, "Ff");
        match inherited(field, "FT")?.into_name()?.as_str() {
            "Btn" if !field.contains_key("AP") => {
                let state = field.get::<Name<'_>>("AS").or_else(|| field.get("V"))?;
                self.write(field, if state.as_str() == "Off" { "" } else { "X" }, false)
            }
            "Tx" | "Ch"
                if flags & PASSWORD_FLAG == 0
                    && !appearance(field).is_some_and(|form| has_contents(&form)) =>
            {
                let value = annotations::text(inherited(field, "V")?)?;
                self.write(field, &value, flags & MULTILINE_FLAG != 0)
            }
            _ => None,
        }
    }

    fn ink(&mut self, annotation: &Dict<'_>) -> Option<()> {
        let pen = pen(annotation)?;
        for stroke in annotation.get::<Vec<Vec<f64>>>("InkList")? {
            let operators = std::iter::once('m').chain(std::iter::repeat('l'));
            let points = stroke.as_chunks().0.iter().zip(operators);
            let path: String = points
                .map(|([x, y], operator)| format!("{x} {y} {operator} "))
                .collect();
            self.instructions += &format!("q {pen} {path}S Q\n");
        }
        Some(())
    }

    fn square(&mut self, annotation: &Dict<'_>) -> Option<()> {
        let area = annotation.get::<Rect>("Rect")?;
        let path = format!(
            "{} {} {} {} re",
            area.x0,
            area.y0,
            area.width(),
            area.height()
        );
        // A see-through filling must not hide what lies under it.
        let is_opaque = annotation
            .get::<f64>("CA")
            .is_none_or(|opacity| opacity >= 1.0);
        let blend = if is_opaque { "" } else { "/Multiply gs" };
        if let Some([red, green, blue]) = annotation.get::<[f64; 3]>("IC") {
            self.instructions += &format!("q {blend} {red} {green} {blue} rg {path} f Q\n");
        }
        self.instructions += &format!("q {} {path} S Q\n", pen(annotation)?);
        Some(())
    }

    /// Colours a band of each marked line, between two shares of its height.
    fn mark(&mut self, annotation: &Dict<'_>, bottom: f64, top: f64) -> Option<()> {
        let is_highlight = top - bottom == 1.0;
        let default_colour = if is_highlight {
            [1.0, 1.0, 0.0]
        } else {
            [0.0; 3]
        };
        let [red, green, blue] = annotation.get::<[f64; 3]>("C").unwrap_or(default_colour);
        let corners: Vec<f64> = annotation.get("QuadPoints")?;
        for &[x1, y1, x2, y2, x3, y3, x4, y4] in corners.as_chunks().0 {
            let left = x1.min(x2).min(x3).min(x4);
            let width = x1.max(x2).max(x3).max(x4) - left;
            let base = y1.min(y2).min(y3).min(y4);
            let height = y1.max(y2).max(y3).max(y4) - base;
            self.instructions += &format!(
                "q /Multiply gs {red} {green} {blue} rg {left} {} {width} {} re f Q\n",
                base + bottom * height,
                (top - bottom) * height
            );
        }
        Some(())
    }

    /// Writes a text into the annotation's rectangle, small enough for all of it to be seen.
    fn write(&mut self, annotation: &Dict<'_>, text: &str, is_multiline: bool) -> Option<()> {
        if text.trim().is_empty() {
            return None;
        }
        let area = annotation.get::<Rect>("Rect")?;
        let Rect { x0, y0, x1, y1 } = area;
        let look = annotation.get::<Dict<'_>>("MK").unwrap_or_default();
        let (matrix, width, height) = match look.get::<i32>("R").unwrap_or(0).rem_euclid(360) {
            90 => (format!("0 1 -1 0 {x1} {y0}"), area.height(), area.width()),
            180 => (format!("-1 0 0 -1 {x1} {y1}"), area.width(), area.height()),
            270 => (format!("0 -1 1 0 {x0} {y1}"), area.height(), area.width()),
            _ => (format!("1 0 0 1 {x0} {y0}"), area.width(), area.height()),
        };
        let room = width - 2.0 * PADDING;
        if room <= 0.0 || height <= 0.0 {
            return None;
        }
        let wanted_size = font_size(annotation).unwrap_or(DEFAULT_FONT_SIZE);
        let lines = wrap(
            text,
            if is_multiline {
                room / wanted_size
            } else {
                f64::INFINITY
            },
        );
        let widest = lines.iter().map(|line| width_of(line)).fold(0.0, f64::max);
        let size = wanted_size
            .min(room / widest)
            .min(height / (lines.len() as f64 * LINE_HEIGHT));
        let mut baseline = if is_multiline || lines.len() > 1 {
            height - size
        } else {
            (height - size * CAPITAL_HEIGHT) / 2.0
        };
        // The values 0, 1 and 2 stand for left, centred and right.
        let alignment = inherited_number(annotation, "Q").clamp(0, 2) as f64 / 2.0;
        for line in lines {
            let left = PADDING + alignment * (room - size * width_of(&line));
            let (font, codes) = self.encode(&line);
            self.instructions += &format!(
                "q {matrix} cm BT /{font} {size} Tf {left} {baseline} Td <{codes}> Tj ET Q\n"
            );
            baseline -= size * LINE_HEIGHT;
        }
        Some(())
    }

    /// Gives the font for a line, and its codes in hexadecimal.
    fn encode(&mut self, line: &str) -> (&'static str, String) {
        let units = line
            .chars()
            .map(|character| u16::try_from(character).unwrap_or(b'?'.into()));
        if units.clone().all(|unit| unit <= 0xff) {
            return ("Latin", units.map(|unit| format!("{unit:02x}")).collect());
        }
        self.characters.extend(units.clone());
        ("Unicode", units.map(|unit| format!("{unit:04x}")).collect())
    }

    /// The file has no table of its objects, since the parser makes one.
    fn into_file(self, bounds: Rect) -> String {
        let Rect { x0, y0, x1, y1 } = bounds;
        let stream = |data: &str| format!("<</Length {}>>\nstream\n{data}\nendstream", data.len());
        let mapping = |unit: &u16| format!("1 beginbfchar <{unit:04x}> <{unit:04x}> endbfchar\n");
        let mappings: String = self.characters.iter().map(mapping).collect();
        let objects = [
            "<</Type/Catalog/Pages 2 0 R>>".into(),
            "<</Type/Pages/Kids[3 0 R]/Count 1>>".into(),
            format!(
                "<</Type/Page/MediaBox[{x0} {y0} {x1} {y1}]/Contents 4 0 R/Resources\
                 <</Font<</Latin 5 0 R/Unicode 6 0 R>>/ExtGState<</Multiply<</BM/Multiply>>>>>>>>"
            ),
            stream(&self.instructions),
            "<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>".into(),
            format!(
                "<</Type/Font/Subtype/Type0/BaseFont/FormField/Encoding/Identity-H/ToUnicode 7 0 R\
                 /DescendantFonts[<</Subtype/CIDFontType2/W[0 {} {}]>>]>>",
                FIRST_WIDE_CHARACTER - 1,
                1000.0 * NARROW_WIDTH
            ),
            stream(&format!(
                "begincmap 1 begincodespacerange <0000> <ffff> endcodespacerange\n{mappings}endcmap"
            )),
        ];
        let numbered =
            |(object, number): (&String, usize)| format!("{number} 0 obj\n{object}\nendobj\n");
        let body: String = objects.iter().zip(1..).map(numbered).collect();
        format!("%PDF-1.7\n{body}trailer\n<</Root 1 0 R>>\n")
    }
}
