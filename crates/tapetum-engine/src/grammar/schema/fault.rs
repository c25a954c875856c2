//! Why a part of a schema gives no value, and where that part is.

use serde_json::Value;

/// A keyword of one of the schemas in a document.
#[derive(Clone, Copy)]
pub struct Place {
    /// The schema's address. Its path is looked for only when an error is shown.
    schema: *const Value,
    /// This is empty for the schema as a whole.
    pub keyword: &'static str,
}

impl Place {
    pub fn new(schema: &Value, keyword: &'static str) -> Self {
        Self { schema, keyword }
    }

    /// Returns the JSON pointer of the schema that has the keyword.
    pub fn path(self, document: &Value) -> Option<String> {
        path_to(self.schema, document)
    }

    /// Returns the JSON pointer of the place, as a `$ref` would spell it.
    pub fn pointer(self, document: &Value) -> String {
        let path = self.path(document).unwrap_or_default();
        match self.keyword {
            "" => format!("#{path}"),
            keyword => format!("#{path}/{keyword}"),
        }
    }
}

fn path_to(wanted: *const Value, value: &Value) -> Option<String> {
    match value {
        _ if std::ptr::eq(wanted, value) => Some(String::new()),
        Value::Array(items) => items.iter().enumerate().find_map(|(index, item)| {
            let rest = path_to(wanted, item)?;
            Some(format!("/{index}{rest}"))
        }),
        Value::Object(members) => members.iter().find_map(|(key, member)| {
            let rest = path_to(wanted, member)?;
            let key = key.replace('~', "~0").replace('/', "~1");
            Some(format!("/{key}{rest}"))
        }),
        _ => None,
    }
}

/// The later a cause is here, the more it tells the schema's author.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// Every type is tried, so most attempts end like this.
    OtherType,
    /// The schema is mistaken, or really allows nothing.
    Impossible,
    /// There may be valid values, but no grammar is known for them.
    Unenforceable,
}

#[derive(Clone)]
pub struct Fault {
    pub cause: Cause,
    pub place: Place,
    pub problem: String,
}

impl Fault {
    pub fn new(cause: Cause, place: Place, problem: impl Into<String>) -> Self {
        Self {
            cause,
            place,
            problem: problem.into(),
        }
    }
}

/// Gathers what the attempts that succeed have found. If none does, this gives the most telling
/// fault, or `None` if there was no attempt.
pub fn any_of<T>(
    attempts: impl IntoIterator<Item = Result<Vec<T>, Fault>>,
) -> Result<Vec<T>, Option<Fault>> {
    let mut found = Vec::new();
    let mut best: Option<Fault> = None;
    for attempt in attempts {
        match attempt {
            Ok(more) => found.extend(more),
            Err(fault) if best.as_ref().is_none_or(|best| fault.cause > best.cause) => {
                best = Some(fault);
            }
            Err(_) => {}
        }
    }
    if found.is_empty() {
        Err(best)
    } else {
        Ok(found)
    }
}
