//! Why a request has failed.

use crate::medium::MediumName;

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
    #[error(
        "the reply does not fit the memory that is left for replies (--max-waiting-bytes); ask for \
         fewer choices, tokens or log-probabilities, read it as a stream, or try again"
    )]
    NoRoomForReply,
    #[error("the engine has stopped")]
    Stopped,
}

impl Error {
    pub(crate) fn invalid(problem: impl ToString) -> Self {
        Self::Invalid(problem.to_string())
    }

    /// Blames a prompt's picture. `index` counts from 0, and the message counts from 1.
    pub fn picture(index: usize, problem: impl std::fmt::Display) -> Self {
        Self::medium(MediumName::Picture(index), problem)
    }

    /// Blames a picture, a page or a clip. `problem` continues a sentence that begins with its name.
    pub fn medium(name: MediumName, problem: impl std::fmt::Display) -> Self {
        Self::Invalid(format!("{name} {problem}"))
    }

    /// Says why a medium could not be decoded.
    pub(crate) fn undecodable(name: MediumName, error: tapetum_media::Error) -> Self {
        match error {
            tapetum_media::Error::NoChild(_) => Self::Internal(format!("{name} {error}")),
            // The name has the page's number already.
            tapetum_media::Error::OnPage { cause, .. } => Self::medium(name, cause),
            _ => Self::medium(name, error),
        }
    }
}
