//! The Rust API: load, chat, stream.

use std::sync::Arc;

use tapetum_engine::{Constraint, Finish, OwnSize};

use crate::service::{
    self, Admission, Conversation, Format, Generation, GenerationOptions, Piece, Served, Service,
    Source, Tools, Turn,
};

/// What went wrong and what to do about it, in the words of the command or the server.
#[derive(Clone, Debug)]
pub struct Error(String);

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

impl Error {
    fn new(error: service::Error) -> Self {
        Self(error.message)
    }
}

/// One turn of a conversation.
#[derive(Clone, Debug)]
pub struct Message {
    role: &'static str,
    text: String,
    pictures: Vec<Vec<u8>>,
}

impl Message {
    /// Instructions for the whole conversation.
    pub fn system(text: impl Into<String>) -> Self {
        Self {
            role: "system",
            ..Self::user(text)
        }
    }

    /// What the user says.
    pub fn user(text: impl Into<String>) -> Self {
        Self {
            role: "user",
            text: text.into(),
            pictures: Vec::new(),
        }
    }

    /// An earlier answer.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self {
            role: "assistant",
            ..Self::user(text)
        }
    }

    /// Adds a picture file's bytes. A message's pictures come in order, before its text.
    #[must_use]
    pub fn picture(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.pictures.push(bytes.into());
        self
    }

    fn turn(&self) -> Turn<'_> {
        if self.pictures.is_empty() {
            return Turn::text(self.role, &self.text);
        }
        let pictures = self.pictures.iter().map(|bytes| Piece::Picture {
            source: Source::Bytes(bytes),
            size: OwnSize::default(),
        });
        Turn::parts(
            self.role,
            pictures.chain([Piece::Text(&self.text)]).collect(),
        )
    }
}

/// How an answer is made. By default it is greedy, and as long as the model makes it.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    max_tokens: Option<usize>,
    temperature: f64,
    seed: Option<u64>,
    json_schema: Option<String>,
}

impl Options {
    /// The most tokens in the answer.
    pub fn max_tokens(self, tokens: usize) -> Self {
        Self {
            max_tokens: Some(tokens),
            ..self
        }
    }

    /// From 0, which is greedy, to 2.
    pub fn temperature(self, temperature: f64) -> Self {
        Self {
            temperature,
            ..self
        }
    }

    /// Fixes the draws.
    pub fn seed(self, seed: u64) -> Self {
        Self {
            seed: Some(seed),
            ..self
        }
    }

    /// Makes the answer follow a JSON Schema, which is given as JSON text.
    pub fn json_schema(self, schema: &str) -> Self {
        Self {
            json_schema: Some(schema.to_owned()),
            ..self
        }
    }

    fn for_service(&self, model: &Served) -> service::Result<GenerationOptions> {
        if self.max_tokens == Some(0) {
            return Err(service::Error::in_field(
                "max_tokens",
                "is 0, but must be a whole number from 1 up",
            ));
        }
        if !(0.0..=2.0).contains(&self.temperature) {
            let problem = format!(
                "is {:?}, but must be a number from 0 to 2",
                self.temperature
            );
            return Err(service::Error::in_field("temperature", problem));
        }
        let mut options = GenerationOptions::default();
        options.stopping.max_tokens = self.max_tokens.or(model.defaults.max_new_tokens);
        options.sampling.temperature = Some(self.temperature as f32);
        options.sampling.seed = self.seed;
        if let Some(text) = &self.json_schema {
            let schema = serde_json::from_str(text).map_err(|error| {
                service::Error::in_field("json_schema", format!("is not valid JSON: {error}"))
            })?;
            options.format = Some(Format {
                constraint: Constraint::JsonSchema(schema),
                field: "json_schema".to_owned(),
            });
        }
        Ok(options)
    }
}

/// A whole answer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Answer {
    /// As the model wrote it, with any leading space.
    pub text: String,
    /// Whether it ran into `max_tokens` or the end of the context.
    pub is_cut_off: bool,
    /// Pictures included.
    pub prompt_tokens: usize,
    /// The token that ended it included.
    pub answer_tokens: usize,
}

/// A loaded model. Dropping it ends its streams and frees its memory.
pub struct Model(Arc<Service>);

/// Tokio would otherwise make a future yield to the runtime that this thread may be a part of, and is blocking.
fn wait<T>(work: impl Future<Output = T>) -> T {
    futures_executor::block_on(tokio::task::unconstrained(work))
}

impl Model {
    /// Takes a name on the Hugging Face hub, or a folder.
    pub fn load(name: &str) -> Result<Self, Error> {
        Self::load_with(name, &[])
    }

    /// Also takes flags of `tapetum serve`, such as `["--quantization", "int8"]`.
    pub fn load_with(name: &str, flags: &[&str]) -> Result<Self, Error> {
        let flags = flags
            .iter()
            .map(|flag| flag.to_string())
            .chain([format!("--model={name}")]);
        crate::cli::start_service(flags.collect())
            .map(Self)
            .map_err(|error| Error(format!("{error:#}")))
    }

    /// Waits for the whole answer.
    pub fn chat(&self, messages: &[Message], options: &Options) -> Result<Answer, Error> {
        let mut generation = self.ask(messages, options)?;
        let choices = wait(generation.collect()).map_err(Error::new)?;
        Ok(Answer {
            text: choices[0].text(),
            is_cut_off: choices[0].finish() == Some(&Finish::Length),
            prompt_tokens: generation.prompt.tokens().len(),
            answer_tokens: generation.generated,
        })
    }

    /// Waits until the prompt has been read, and then gives the answer's text piece by piece.
    pub fn stream(&self, messages: &[Message], options: &Options) -> Result<Stream, Error> {
        let mut generation = self.ask(messages, options)?;
        generation.release_model();
        Ok(Stream(Some(generation)))
    }

    /// Returns once the prompt has been read.
    fn ask(&self, messages: &[Message], options: &Options) -> Result<Generation, Error> {
        let failed = || Error("preparing the request failed".to_owned());
        let submitted = std::thread::scope(|scope| {
            let builder = std::thread::Builder::new().stack_size(service::STACK_BYTES);
            let thread = builder
                .spawn_scoped(scope, || self.submit(messages, options))
                .map_err(|_| failed())?;
            thread.join().map_err(|_| failed())
        });
        let mut generation = submitted?.map_err(Error::new)?;
        wait(generation.begin()).map_err(Error::new)?;
        Ok(generation)
    }

    fn submit(&self, messages: &[Message], options: &Options) -> service::Result<Generation> {
        if messages.is_empty() {
            return Err(service::Error::in_field(
                "messages",
                "is a list of 0, but must be a list of at least one message",
            ));
        }
        let (admission, _waiting) = Admission::new(&self.0)?;
        let model = self.0.models.get(None)?;
        let plan = admission.plan(&model, options.for_service(&model)?, &Tools::default())?;
        let conversation = Conversation {
            turns: messages.iter().map(Message::turn).collect(),
            ..Default::default()
        };
        let prompt = admission.chat_prompt(&model, conversation, &self.0.settings.pictures)?;
        plan.submit(&admission, prompt)
    }
}

/// The pieces of an answer's text. Dropping it stops the work.
pub struct Stream(
    /// `None` after the end, or an error.
    Option<Generation>,
);

impl Iterator for Stream {
    type Item = Result<String, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut generation = self.0.take()?;
        loop {
            let token = match wait(generation.next()) {
                Ok(token) => token?,
                Err(error) => return Some(Err(Error::new(error))),
            };
            if !token.text.is_empty() {
                self.0 = Some(generation);
                return Some(Ok(token.text));
            }
        }
    }
}
