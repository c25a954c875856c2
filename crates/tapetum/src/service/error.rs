//! Why a request is refused, or has failed.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Invalid,
    /// The prompt is empty or too long. It may even leave no room in the context for one token of an answer.
    PromptLength {
        fills_context: bool,
    },
    Template,
    Tool,
    Unfetchable,
    Unauthorized,
    Forbidden,
    NotFound,
    WrongMethod,
    TooLarge,
    TooSlow,
    Overloaded,
    Unavailable,
    Internal,
}

#[derive(Clone, Debug)]
pub struct Error {
    pub kind: Kind,
    pub message: String,
    /// The field at fault.
    pub param: Option<String>,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            param: None,
        }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Kind::Invalid, message)
    }

    /// `problem` continues a sentence that begins with the field's name.
    pub fn in_field(name: &str, problem: impl std::fmt::Display) -> Self {
        Self {
            param: Some(name.to_owned()),
            ..Self::invalid(format!("`{name}` {problem}"))
        }
    }
}

impl From<tapetum_engine::Error> for Error {
    fn from(error: tapetum_engine::Error) -> Self {
        use tapetum_engine::Error;
        let kind = match error {
            Error::Invalid(_) | Error::TooLong(_) => Kind::Invalid,
            Error::Template(_) => Kind::Template,
            Error::Internal(_) => Kind::Internal,
            Error::NoRoomForReply => Kind::Overloaded,
            Error::Stopped => Kind::Unavailable,
        };
        Self::new(kind, error.to_string())
    }
}
