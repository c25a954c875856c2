//! The process's environment variables.

/// A variable's value, without the spaces around it. An empty one counts as not set, as deployment tools leave many so.
pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    match value.trim() {
        "" => None,
        value => Some(value.to_owned()),
    }
}
