//! `/ui/markdown`: an answer's Markdown as a tree of elements, which the page builds without parsing any HTML.
//!
//! Tags and attributes' names are the constants of this file. What the model wrote becomes only text, or the address of
//! a link.

use std::collections::BTreeMap;
use std::ops::Range;

use axum::Json;
use axum::response::{IntoResponse, Response};
use pulldown_cmark::{Alignment, Event, HeadingLevel, Options, Parser, Tag, TagEnd};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use url::Url;

use crate::json::{self, FieldError, FieldResult, required};
use crate::server::call::Call;
use crate::service::Result;

/// The tree is many times larger than its text. This is an answer of about 60,000 tokens.
const MAX_TEXT_BYTES: usize = 256 << 10;
/// Writing the tree and building it both recurse.
const MAX_DEPTH: usize = 64;

const EXTENSIONS: Options = Options::ENABLE_TABLES
    .union(Options::ENABLE_STRIKETHROUGH)
    .union(Options::ENABLE_TASKLISTS)
    .union(Options::ENABLE_MATH);

#[derive(Deserialize, JsonSchema)]
pub struct MarkdownRequest {
    #[schemars(required)]
    text: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Markdown {
    blocks: Vec<Node>,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
#[schemars(rename = "MarkdownNode")]
enum Node {
    Text(String),
    Element(Element),
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "MarkdownElement")]
struct Element {
    tag: &'static str,
    attributes: BTreeMap<&'static str, String>,
    children: Vec<Node>,
}

impl Element {
    fn new(tag: &'static str) -> Self {
        Self {
            tag,
            attributes: BTreeMap::new(),
            children: Vec::new(),
        }
    }

    fn with(mut self, attribute: &'static str, value: impl ToString) -> Self {
        self.attributes.insert(attribute, value.to_string());
        self
    }

    fn holding(mut self, text: &str) -> Self {
        self.children.push(Node::Text(text.to_owned()));
        self
    }
}

/// An address that could run a script, or that points into this server, gives no link.
fn link(address: &str) -> Element {
    match Url::parse(address) {
        Ok(url) if ["http", "https", "mailto"].contains(&url.scheme()) => Element::new("a")
            .with("href", &url)
            .with("title", &url)
            .with("target", "_blank")
            .with("rel", "noopener noreferrer"),
        _ => Element::new("span").with("title", address),
    }
}

/// The page has the first two levels for its own headings.
fn heading(level: HeadingLevel) -> Element {
    Element::new(match level {
        HeadingLevel::H1 => "h3",
        HeadingLevel::H2 => "h4",
        HeadingLevel::H3 => "h5",
        HeadingLevel::H4 | HeadingLevel::H5 | HeadingLevel::H6 => "h6",
    })
}

struct TreeBuilder {
    /// The elements that have not ended, from the root down.
    open: Vec<Element>,
    /// The columns of the latest table.
    columns: Vec<Alignment>,
    is_in_table_head: bool,
    /// Where the latest cell ends in the text.
    cell_end: usize,
}

impl TreeBuilder {
    fn innermost(&mut self) -> &mut Element {
        self.open.last_mut().expect("the root never ends")
    }

    fn cell(&mut self) -> Element {
        let cell = Element::new(if self.is_in_table_head { "th" } else { "td" });
        let column = self.innermost().children.len();
        match self.columns.get(column) {
            Some(Alignment::Center) => cell.with("class", "centred"),
            Some(Alignment::Right) => cell.with("class", "right"),
            _ => cell,
        }
    }

    fn element_for(&mut self, tag: Tag) -> Element {
        match tag {
            Tag::Paragraph => Element::new("p"),
            Tag::Heading { level, .. } => heading(level),
            Tag::BlockQuote(_) => Element::new("blockquote"),
            Tag::CodeBlock(_) | Tag::HtmlBlock => Element::new("pre"),
            Tag::List(Some(first)) => Element::new("ol").with("start", first),
            Tag::List(None) => Element::new("ul"),
            Tag::Item => Element::new("li"),
            Tag::Table(columns) => {
                self.columns = columns;
                Element::new("table")
            }
            Tag::TableHead | Tag::TableRow => {
                self.is_in_table_head = tag == Tag::TableHead;
                Element::new("tr")
            }
            Tag::TableCell => self.cell(),
            Tag::Emphasis => Element::new("em"),
            Tag::Strong => Element::new("strong"),
            Tag::Strikethrough => Element::new("del"),
            Tag::Link { dest_url, .. } => link(&dest_url),
            // Loading a picture would tell its host whatever the model has put in the address.
            Tag::Image { dest_url, .. } => link(&dest_url).with("class", "picture-link"),
            _ => Element::new("span"),
        }
    }

    /// The parser drops the cells for which the head has no column. `rest` is what follows the last that it gave, and
    /// is shown as it is written.
    fn add_excess_cells(&mut self, rest: &str) {
        let text = rest.trim_matches(|mark: char| mark == '|' || mark.is_whitespace());
        if !text.is_empty() {
            let cell = self.cell().holding(text);
            self.innermost().children.push(Node::Element(cell));
        }
    }

    /// `range` is the part of `whole` that the event comes from.
    fn take(&mut self, event: Event, whole: &str, range: Range<usize>) {
        match event {
            Event::End(TagEnd::TableCell) => self.cell_end = range.end,
            Event::End(TagEnd::TableRow) => {
                self.add_excess_cells(whole.get(self.cell_end..range.end).unwrap_or_default());
            }
            _ => {}
        }
        let node = match event {
            Event::Start(tag) => {
                let element = self.element_for(tag);
                self.open.push(element);
                return;
            }
            Event::End(_) => Node::Element(self.open.pop().expect("every end has a start")),
            Event::Code(code) => Node::Element(Element::new("code").holding(&code)),
            Event::Rule => Node::Element(Element::new("hr")),
            Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => {
                Node::Text(text.into_string())
            }
            // The lines of a transcribed receipt or address must stay apart.
            Event::SoftBreak | Event::HardBreak => Node::Text("\n".to_owned()),
            Event::TaskListMarker(true) => Node::Text("☑ ".to_owned()),
            Event::TaskListMarker(false) => Node::Text("☐ ".to_owned()),
            // A formula keeps its dollars, stars and backslashes.
            Event::InlineMath(_) | Event::DisplayMath(_) | Event::FootnoteReference(_) => {
                Node::Text(whole[range].to_owned())
            }
        };
        self.innermost().children.push(node);
    }
}

/// The parser finds a formula between the dollars of `**$5** or **$10**`. No formula ends just before a digit, so
/// such dollars get a backslash.
fn escape_prices(text: &str) -> String {
    let mut escaped = String::new();
    let mut copied = 0;
    for (event, range) in Parser::new_ext(text, EXTENSIONS).into_offset_iter() {
        let is_before_digit = text[range.end..].starts_with(|next: char| next.is_ascii_digit());
        if matches!(event, Event::InlineMath(_)) && is_before_digit {
            for dollar in [range.start, range.end - 1] {
                escaped.push_str(&text[copied..dollar]);
                escaped.push('\\');
                copied = dollar;
            }
        }
    }
    escaped + &text[copied..]
}

/// The parser takes a line such as `[Total]: 45.00` for the definition of a link, and gives nothing for it. So each
/// colon after a bracket that would not be shown gets a backslash.
fn escape_definitions(text: &str) -> String {
    let mut is_shown = vec![false; text.len()];
    for (event, range) in Parser::new_ext(text, EXTENSIONS).into_offset_iter() {
        let is_row = event == Event::Start(Tag::TableRow);
        if is_row || !matches!(event, Event::Start(_) | Event::End(_)) {
            is_shown[range].fill(true);
        }
    }
    let mut escaped = String::new();
    for (index, character) in text.char_indices() {
        if character == ':' && escaped.ends_with(']') && !is_shown[index] {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}

fn parse(text: &str) -> FieldResult<Vec<Node>> {
    if text.len() > MAX_TEXT_BYTES {
        let problem = format!(
            "has {} bytes, and the limit is {MAX_TEXT_BYTES}",
            text.len()
        );
        return Err(FieldError::new("text", problem));
    }
    let text = escape_prices(&escape_definitions(text));
    let mut builder = TreeBuilder {
        open: vec![Element::new("div")],
        columns: Vec::new(),
        is_in_table_head: false,
        cell_end: 0,
    };
    for (event, range) in Parser::new_ext(&text, EXTENSIONS).into_offset_iter() {
        builder.take(event, &text, range);
        if builder.open.len() > MAX_DEPTH {
            let problem = format!("nests more than {MAX_DEPTH} levels deep");
            return Err(FieldError::new("text", problem));
        }
    }
    Ok(builder.open.swap_remove(0).children)
}

pub fn markdown(_: &Call, body: Value) -> Result<Response> {
    let request: MarkdownRequest = json::read(&body)?;
    let blocks = parse(&required(request.text, "text", "a string")?)?;
    Ok(Json(Markdown { blocks }).into_response())
}
