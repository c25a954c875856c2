//! The Rust API: load, chat, stream, embed, score.

use serde_json::Value;
use tapetum_engine::{Constraint, End, Finish};

use crate::fields::MediaIoKwargs;
use crate::json::Within;
use crate::service::{
    self, Conversation, Format, Generation, Input, Instruction, Item, LocalService, MediaOptions,
    Pairs, Piece, Request, Role, SentAs, Source, Truncation, Turn, block_on,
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
    role: Role,
    text: String,
    media: Vec<(SentAs, Vec<u8>)>,
}

impl Message {
    /// Instructions for the whole conversation.
    pub fn system(text: impl Into<String>) -> Self {
        Self {
            role: Role::System,
            ..Self::user(text)
        }
    }

    /// What the user says.
    pub fn user(text: impl Into<String>) -> Self {
        Self {
            role: Role::User,
            text: text.into(),
            media: Vec::new(),
        }
    }

    /// An earlier answer.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self {
            role: Role::Assistant,
            ..Self::user(text)
        }
    }

    /// Adds a picture file's bytes. A message's pictures, documents and clips come in order, before its text.
    #[must_use]
    pub fn picture(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.media.push((SentAs::Picture, bytes.into()));
        self
    }

    /// Adds the bytes of a PDF, or of a TIFF with several pages. The model sees each page as a picture.
    #[must_use]
    pub fn document(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.media.push((SentAs::File, bytes.into()));
        self
    }

    /// Adds the bytes of an MP4, MOV or WebM file.
    #[must_use]
    pub fn video(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.media.push((SentAs::Video, bytes.into()));
        self
    }

    fn turn(&self) -> Turn {
        if self.media.is_empty() {
            return Turn::text(self.role, &self.text);
        }
        let mut pieces = Vec::new();
        for (sent_as, bytes) in &self.media {
            pieces.push(Piece::medium(*sent_as, Source::Bytes(bytes.clone())));
        }
        pieces.push(Piece::Text(self.text.clone()));
        Turn::parts(self.role, pieces)
    }

    /// Its content, as an input of a pooling model.
    fn pieces(&self) -> service::Result<Vec<Piece>> {
        if self.role != Role::User {
            return Err(service::Error::invalid(
                "an input must be made with `Message::user`; an instruction goes in `PoolingOptions`",
            ));
        }
        Ok(self.turn().pieces)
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
    media_io_kwargs: Option<String>,
    prediction: Option<String>,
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

    /// Says how files are read, in the JSON of the server's field, such as `{"pdf": {"pages": "2-4", "dpi": 144}}` or
    /// `{"video": {"fps": 1}}`.
    pub fn media_io_kwargs(self, kwargs: &str) -> Self {
        Self {
            media_io_kwargs: Some(kwargs.to_owned()),
            ..self
        }
    }

    /// Gives text that the answer is likely to repeat in part. It saves steps, and changes no answer.
    pub fn prediction(self, text: impl Into<String>) -> Self {
        Self {
            prediction: Some(text.into()),
            ..self
        }
    }

    fn apply_to(&self, request: &mut Request) -> service::Result<()> {
        apply_media_io_kwargs(self.media_io_kwargs.as_deref(), &mut request.media)?;
        let options = &mut request.options;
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
        options.stopping.max_tokens = self.max_tokens.or(options.stopping.max_tokens);
        options.sampling.temperature = Some(self.temperature as f32);
        options.sampling.seed = self.seed;
        options.prediction.clone_from(&self.prediction);
        if let Some(text) = &self.json_schema {
            let schema = parse_json("json_schema", text)?;
            options.format = Some(Format {
                constraint: Constraint::JsonSchema(schema),
                field: "json_schema".to_owned(),
            });
        }
        Ok(())
    }
}

/// How embeddings and scores are made. By default, the checkpoint's files decide.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PoolingOptions {
    instruction: Option<String>,
    dimensions: Option<usize>,
    max_prompt_tokens: Option<usize>,
    media_io_kwargs: Option<String>,
}

impl PoolingOptions {
    /// Tells the model its task, in place of the checkpoint's default instruction.
    pub fn instruction(self, text: impl Into<String>) -> Self {
        Self {
            instruction: Some(text.into()),
            ..self
        }
    }

    /// Keeps this many of an embedding's first values, before it is normalised.
    pub fn dimensions(self, count: usize) -> Self {
        Self {
            dimensions: Some(count),
            ..self
        }
    }

    /// Cuts the end off a text whose prompt would have more tokens than this, or than the model takes. Otherwise such
    /// a text is an error.
    pub fn truncate(self, tokens: usize) -> Self {
        Self {
            max_prompt_tokens: Some(tokens),
            ..self
        }
    }

    /// Says how files are read, as [`Options::media_io_kwargs`] does.
    pub fn media_io_kwargs(self, kwargs: &str) -> Self {
        Self {
            media_io_kwargs: Some(kwargs.to_owned()),
            ..self
        }
    }

    fn for_service(&self) -> service::PoolingOptions {
        let keep = End::First;
        service::PoolingOptions {
            instruction: self.instruction.clone().map(Instruction::Text),
            dimensions: self.dimensions,
            truncation: self
                .max_prompt_tokens
                .map(|tokens| Truncation { tokens, keep }),
            ..service::PoolingOptions::default()
        }
    }
}

fn apply_media_io_kwargs(text: Option<&str>, media: &mut MediaOptions) -> service::Result<()> {
    if let Some(text) = text {
        let sent = parse_json("media_io_kwargs", text)?;
        let kwargs = MediaIoKwargs::read(&sent).within("media_io_kwargs")?;
        kwargs.apply_to(media);
    }
    Ok(())
}

fn parse_json(field: &str, text: &str) -> service::Result<Value> {
    serde_json::from_str(text)
        .map_err(|error| service::Error::in_field(field, format!("is not valid JSON: {error}")))
}

/// A whole answer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Answer {
    /// As the model wrote it, with any leading space, but without its reasoning.
    pub text: String,
    /// What the model has thought before it answered. It is empty if there is none.
    pub reasoning: String,
    /// Whether it ran into `max_tokens` or the end of the context.
    pub is_cut_off: bool,
    /// Pictures included.
    pub prompt_tokens: usize,
    /// The token that ended it included.
    pub answer_tokens: usize,
}

/// A loaded model. Dropping it ends its streams and frees its memory.
pub struct Model(LocalService);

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
        crate::cli::start_service(flags.collect(), false)
            .map(Self)
            .map_err(|error| Error(format!("{error:#}")))
    }

    /// Waits for the whole answer.
    pub fn chat(&self, messages: &[Message], options: &Options) -> Result<Answer, Error> {
        let mut generation = self.begin(messages, options).map_err(Error::new)?;
        let choices = block_on(generation.collect()).map_err(Error::new)?;
        let output = generation.read_output(0, &choices[0].tokens);
        Ok(Answer {
            text: output.text,
            reasoning: output.reasoning,
            is_cut_off: choices[0].finish() == Some(&Finish::Length),
            prompt_tokens: generation.prompt.tokens().len(),
            answer_tokens: generation.generated,
        })
    }

    /// Waits until the prompt has been read, and then gives the answer's text piece by piece.
    pub fn stream(&self, messages: &[Message], options: &Options) -> Result<Stream, Error> {
        let mut generation = self.begin(messages, options).map_err(Error::new)?;
        generation.release_model();
        Ok(Stream(Some(generation)))
    }

    /// Gives an embedding for each input. It needs an embedding model, or the flags `["--runner", "pooling"]`.
    pub fn embed(
        &self,
        inputs: &[Message],
        options: &PoolingOptions,
    ) -> Result<Vec<Vec<f32>>, Error> {
        self.pool(None, inputs, options).map_err(Error::new)
    }

    /// Says how well each document answers the query: a reranker gives a probability, and an embedding model a cosine.
    pub fn score(
        &self,
        query: &Message,
        documents: &[Message],
        options: &PoolingOptions,
    ) -> Result<Vec<f32>, Error> {
        let scores = self.pool(Some(query), documents, options);
        Ok(scores.map_err(Error::new)?.concat())
    }

    /// Embeds the inputs or, if there is a query, scores them.
    fn pool(
        &self,
        query: Option<&Message>,
        inputs: &[Message],
        options: &PoolingOptions,
    ) -> service::Result<Vec<Vec<f32>>> {
        if inputs.is_empty() {
            return Ok(Vec::new());
        }
        let query = query.map(Message::pieces).transpose()?;
        let inputs = inputs.iter().map(Message::pieces);
        let inputs: Vec<Vec<Piece>> = inputs.collect::<service::Result<_>>()?;
        let model = self.0.service().models.get(None)?;
        let mut media = self.0.service().settings.media.clone();
        apply_media_io_kwargs(options.media_io_kwargs.as_deref(), &mut media)?;
        let options = options.for_service();
        let pooling = block_on(self.0.pool(move |admission| match query {
            Some(query) => {
                let pairs = Pairs {
                    queries: vec![query],
                    documents: inputs,
                };
                admission.score(&model, pairs, &media, &options)
            }
            None => {
                let items = inputs.into_iter().map(Item::Content).collect();
                admission.embed(&model, items, &media, &options)
            }
        }))?;
        Ok(block_on(pooling.collect())?.outputs)
    }

    /// Returns once the prompt has been read.
    fn begin(&self, messages: &[Message], options: &Options) -> service::Result<Generation> {
        if messages.is_empty() {
            let problem = "is a list of 0, but must be a list of at least one message";
            return Err(service::Error::in_field("messages", problem));
        }
        let conversation = Conversation::new(messages.iter().map(Message::turn).collect());
        let mut request = self.0.service().request(Input::Chat(conversation))?;
        options.apply_to(&mut request)?;
        let mut generation = block_on(self.0.submit(request))?;
        block_on(generation.begin())?;
        Ok(generation)
    }
}

/// The pieces of an answer's text, without its reasoning. Dropping it stops the work.
pub struct Stream(
    /// `None` after the end, or an error.
    Option<Generation>,
);

impl Iterator for Stream {
    type Item = Result<String, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut generation = self.0.take()?;
        loop {
            let token = match block_on(generation.next()) {
                Ok(token) => token?,
                Err(error) => return Some(Err(Error::new(error))),
            };
            let text = generation.read_output(0, &[token]).text;
            if !text.is_empty() {
                self.0 = Some(generation);
                return Some(Ok(text));
            }
        }
    }
}
