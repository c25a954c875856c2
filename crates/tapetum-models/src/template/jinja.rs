//! `minijinja`, set up to behave as Jinja2 does in `transformers`.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, Value, ValueKind};
use minijinja::{Environment, Error, ErrorKind};

use super::python_json;

pub struct Jinja(Environment<'static>);

/// `{% generation %}` only marks the assistant's text for training, so it becomes a block that is always shown.
fn without_generation_tags(source: &str) -> String {
    let mut pieces = source.split("{%");
    let mut rewritten = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let tag = piece.split("%}").next().unwrap_or_default();
        rewritten += "{%";
        match tag.trim_matches(|c: char| c == '-' || c.is_whitespace()) {
            "generation" => rewritten += &piece.replacen("generation", "if true", 1),
            "endgeneration" => rewritten += &piece.replacen("endgeneration", "endif", 1),
            _ => rewritten += piece,
        }
    }
    rewritten
}

fn raise_exception(message: String) -> Result<String, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    chrono::Local::now().format(format).write_to(&mut text)?;
    Ok(text)
}

/// In Python a string or a dictionary is a sequence too.
fn is_sequence(value: &Value) -> bool {
    matches!(
        value.kind(),
        ValueKind::String | ValueKind::Seq | ValueKind::Map | ValueKind::Undefined
    )
}

/// In Python `None` is not iterable.
fn is_iterable(value: &Value) -> bool {
    is_sequence(value) || value.kind() == ValueKind::Iterable
}

impl Jinja {
    pub fn compile(source: &str) -> Result<Self, Error> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder()
            .trim_blocks(true)
            .lstrip_blocks(true)
            .build()?;
        environment.set_syntax(syntax);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", python_json::tojson);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        environment.add_test("sequence", is_sequence);
        environment.add_test("iterable", is_iterable);
        // Jinja2 reads every kind of line end as a newline.
        let source = without_generation_tags(&source.replace("\r\n", "\n"));
        environment.add_template_owned("chat", source)?;
        Ok(Self(environment))
    }

    pub fn render(&self, variables: &impl serde::Serialize) -> Result<String, String> {
        let rendered = self
            .0
            .get_template("chat")
            .and_then(|template| template.render(Serde(variables)));
        rendered.map_err(|error| match error.detail() {
            Some(detail) => detail.to_owned(),
            None => error.kind().to_string(),
        })
    }
}
