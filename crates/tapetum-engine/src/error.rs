//! Why a request has failed.

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The request is at fault. The message says what was wrong and what to do.
    #[error("{0}")]
    Invalid(String),
    /// The prompt does not fit the context.
    #[error("{0}")]
    TooLong(String),
    /// The model's chat template refused the messages.
    #[error("{0}")]
    Template(String),
    #[error("{0}")]
    Internal(String),
    #[error("the engine has stopped")]
    Stopped,
}

impl Error {
    pub(crate) fn invalid(problem: impl ToString) -> Self {
        Self::Invalid(problem.to_string())
    }

    /// Blames a prompt's picture. `index` counts from 0, and the message counts from 1.
    pub fn picture(index: usize, problem: impl std::fmt::Display) -> Self {
        Self::Invalid(format!("picture {} {problem}", index + 1))
    }
}
