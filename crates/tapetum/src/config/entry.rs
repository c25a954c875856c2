//! One setting as a source states it, before its name is looked up and its values are parsed.

pub struct Entry {
    /// The name of one of our flags or of an alias, with `-` for `_` and no leading dashes.
    pub name: String,
    /// What messages call it: the flag as it was typed, a variable, or a key in a file.
    pub origin: String,
    pub values: Vec<String>,
}

impl Entry {
    pub fn new(name: &str, origin: &str, value: String) -> Self {
        Self {
            name: name.to_owned(),
            origin: origin.to_owned(),
            values: vec![value],
        }
    }

    /// The first value, or an empty string if there is none.
    pub fn value(&self) -> &str {
        self.values.first().map_or("", String::as_str)
    }
}
