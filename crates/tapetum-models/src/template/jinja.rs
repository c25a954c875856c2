//! `minijinja`, set up to behave as Jinja2 does in `transformers`.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, Value, ValueKind};
use minijinja::{Environment, Error, ErrorKind};

use super::python_json;

pub struct Jinja(Environment<'static>);

/// `{% generation %}` only marks the assistant's text for training, so it becomes a block that is always shown.
fn without_generation_tags(source: &str) -> String {
    let mut pieces = source.split("{%");
    let start = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(start, |done, piece| {
        let piece = match piece
            .split("%}")
            .next()
            .unwrap_or_default()
            .trim_matches(|c: char| c == '-' || c.is_whitespace())
        {
            "generation" => &piece.replacen("generation", "if true", 1),
            "endgeneration" => &piece.replacen("endgeneration", "endif", 1),
            _ => piece,
        };
        done + "{%" + piece
    })
}

impl Jinja {
    pub fn compile(source: &str) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(
            SyntaxConfig::builder()
                .trim_blocks(true)
                .lstrip_blocks(true)
                .build()?,
        );
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", python_json::tojson);
        environment.add_function(
            "raise_exception",
            |message: String| -> Result<String, Error> {
                Err(Error::new(ErrorKind::InvalidOperation, message))
            },
        );
        environment.add_function("strftime_now", |format: &str| -> Result<String, Error> {
            let mut text = String::new();
            chrono::Local::now().format(format).write_to(&mut text)?;
            Ok(text)
        });
        // In Python a string or a dictionary is a sequence, and `None` is not iterable.
        let is_container = |value: &Value| {
            matches!(
                value.kind(),
                ValueKind::String | ValueKind::Seq | ValueKind::Map | ValueKind::Undefined
            )
        };
        environment.add_test("sequence", is_container);
        environment.add_test("iterable", move |value: &Value| {
            is_container(value) || value.kind() == ValueKind::Iterable
        });
        // Jinja2 reads every kind of line end as a newline.
        environment.add_template_owned(
            "chat",
            without_generation_tags(&source.replace("\r\n", "\n")),
        )?;
        Ok(Self(environment))
    }

    pub fn render(&self, variables: &impl serde::Serialize) -> Result<String, String> {
        let rendered = self
            .0
            .get_template("chat")
            .and_then(|template| template.render(Serde(variables)));
        rendered.map_err(|error| {
            error
                .detail()
                .map_or_else(|| error.kind().to_string(), str::to_owned)
        })
    }
}
