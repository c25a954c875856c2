//! `tapetum batch`: a file of requests or a folder of pictures, documents and clips in, and a file of records out.
//!
//! A `Folder` or a file's `Lines` give the inputs. `EarlierRecords` says which of them have an answer already, and the
//! `Pipeline` sends the others and writes their records to the `Output`, from which a `Table` may be made.

mod digest;
mod ending;
mod file_content;
mod fingerprint;
mod input;
mod journal;
mod jsonl;
mod lines;
mod loops;
mod model_settings;
mod outline;
mod output;
mod pages;
mod pipeline;
mod pooling;
mod question;
mod record;
mod response;
mod resume;
mod route_request;
mod side_file;
mod table;
mod tally;

use std::fs::Metadata;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::value_parser;
use tracing::level_filters::LevelFilter;

use self::file_content::FileContent;
use self::fingerprint::AnswerSettings;
use self::lines::Lines;
use self::model_settings::SettingsByModel;
use self::output::Output;
use self::pages::{Per, Splitter};
use self::pipeline::{MAX_PICTURES_AHEAD_ON_CPU, MAX_REQUESTS_AHEAD, Pipeline};
use self::pooling::PoolingJob;
use self::question::Question;
use self::resume::EarlierRecords;
use self::route_request::{RouteRequest, with_pictures};
use self::table::{Answers, Table};
use super::files::{has_media_extension, is_same_file};
use super::folder::Folder;
use super::schema::Schema;
use super::streams::Stdout;
use crate::config::group::flags;
use crate::config::{Config, values};
use crate::server::Embedded;
use crate::service::LocalService;

/// In place of a file, it names stdin or stdout.
const STANDARD_STREAM: &str = "-";

flags! {
    pub struct BatchArgs {
        /// A file of requests in OpenAI's batch format, or a folder of pictures, documents and clips, or one such file; - is stdin
        #[arg(long, short, value_name = "PATH")]
        input_file: PathBuf => values::path(),
        /// Where the records go; - is stdout. If it has this job's already, only failed, changed and new inputs are answered
        #[arg(long, short, value_name = "FILE")]
        output_file: PathBuf => values::path(),
        /// Also write a CSV file, with a row for each record and a column for each field of the answers
        #[arg(long, value_name = "FILE")]
        table: Option<PathBuf> => values::path(),
        /// Discard what the output file holds, and start again
        #[arg(long)]
        overwrite: bool => values::boolean(),
        /// For a folder: what to ask about each picture, page or clip; a reranker's query; an embedding's instruction
        #[arg(long, value_name = "TEXT")]
        prompt: Option<String> => values::text(),
        /// For a folder: what each record of a PDF or a multi-page TIFF answers
        #[arg(long, default_value = "page")]
        per: Per => value_parser!(Per),
        /// For a folder: a JSON Schema that each answer follows, as a file or the JSON itself
        #[arg(long, value_name = "SCHEMA")]
        json_schema: Option<PathBuf> => values::path(),
        /// For a folder: the most tokens in an answer
        #[arg(long, value_name = "TOKENS")]
        max_tokens: Option<usize> => values::count,
        /// For a folder [default: 0]
        #[arg(long)]
        temperature: Option<f64> => str::parse::<f64>,
        /// Take no answer for a loop, however long it repeats itself
        #[arg(long)]
        no_repetition_detection: bool => values::boolean(),
    }
    groups {
        serve: Config,
    }
}

impl BatchArgs {
    fn question(&self, prompt: &str) -> Result<Question> {
        let schema = self.json_schema.as_deref().map(Schema::read).transpose()?;
        let temperature = self.temperature.unwrap_or(0.0);
        ensure!(
            (0.0..=2.0).contains(&temperature),
            "--temperature must be a number from 0 to 2"
        );
        Ok(Question {
            prompt: prompt.to_owned(),
            schema,
            max_tokens: self.max_tokens,
            temperature,
            per: self.per,
            finds_loops: !self.no_repetition_detection,
        })
    }

    /// Checks `--table`, if it is given.
    fn table(&self, output: &Output) -> Result<Option<Table>> {
        let Some(path) = &self.table else {
            return Ok(None);
        };
        ensure!(
            !output.is_stream(),
            "--table is made from the output, so --output-file must be a regular file"
        );
        let mut others = vec![self.input_file.as_path(), self.output_file.as_path()];
        others.extend(self.json_schema.as_deref());
        Table::prepare(path, &others, self.overwrite).map(Some)
    }

    /// The files that are named on the command line, which may lie in the input's folder.
    fn own_files(&self) -> Vec<&Path> {
        let mut files = vec![self.output_file.as_path()];
        files.extend(self.table.as_deref());
        files.extend(self.json_schema.as_deref());
        files
    }

    fn output_metadata(&self) -> io::Result<Metadata> {
        if self.output_file == Path::new(STANDARD_STREAM) {
            Stdout::open()?.into_file().metadata()
        } else {
            self.output_file.metadata()
        }
    }

    fn open_output(&self) -> Result<(Output, EarlierRecords)> {
        let mut output = if self.output_file == Path::new(STANDARD_STREAM) {
            Output::stdout()?
        } else {
            Output::open(&self.output_file)?
        };
        let earlier = if self.overwrite {
            EarlierRecords::default()
        } else {
            EarlierRecords::read(&mut output)?
        };
        Ok((output, earlier))
    }
}

/// Nothing in the output changes until the input, the flags and the model have all been checked.
pub fn batch(mut arguments: BatchArgs, notices: &[String]) -> Result<()> {
    arguments.serve.start_log(LevelFilter::WARN, notices);
    if arguments.input_file == Path::new(STANDARD_STREAM) {
        arguments.input_file = PathBuf::from("/dev/stdin");
    }
    let name = arguments.input_file.display();
    let input = arguments.input_file.metadata();
    let input = input.with_context(|| format!("could not read {name}"))?;
    if input.is_file()
        && let Ok(output) = arguments.output_metadata()
        && is_same_file(&input, &output) == Some(true)
    {
        bail!("{name} is both the input and the output; give another --output-file");
    }
    let is_media = input.is_dir() || has_media_extension(&arguments.input_file);
    match (&arguments.prompt, is_media) {
        (Some(prompt), true) => answer_folder(&arguments, &arguments.question(prompt)?),
        (None, false) => answer_lines(&arguments),
        (None, true) if arguments.serve.has_pooling_model()? => {
            answer_folder(&arguments, &arguments.question("")?)
        }
        (None, true) => {
            bail!("{name} is no file of requests, so give the question about it with --prompt")
        }
        (Some(_), false) => bail!(
            "--prompt is for a folder, a picture, a document or a clip, and {name} is not named as one"
        ),
    }
}

fn answer_folder(arguments: &BatchArgs, question: &Question) -> Result<()> {
    let folder = Folder::search(&arguments.input_file, &arguments.own_files())?;
    let (mut output, earlier) = arguments.open_output()?;
    let table = arguments.table(&output)?;
    earlier.check_not_answers_to_lines()?;

    let (server_settings, models) = arguments.serve.configure_single_pass()?;
    // Only the first model answers a folder.
    earlier.check_model_names(&models.configs()[..1])?;
    let mut shared = AnswerSettings::of_service(&server_settings.service, &models);
    question.add_to(&mut shared);
    let splitter = Splitter {
        per: question.per,
        pdf: server_settings.service.media.pdf.clone(),
        max_pixels: models.options().limits.picture_pixels,
        format: question.format(),
    };
    let local = LocalService::start(server_settings.service, models)?;
    let mut settings = SettingsByModel::new(&local.service().models, shared);
    earlier.check_settings(&mut settings)?;
    earlier.check_same_folder(&folder)?;
    earlier.warn_of_missing_fingerprints();
    let pooling = PoolingJob::new(&local, question)?;
    if pooling.is_none() {
        question.check(&local)?;
    }

    let pipeline = Pipeline {
        send: &|medium| match &pooling {
            Some(job) => Ok(job.send(medium)),
            None => question.send(&local, medium),
        },
        settings,
        earlier,
        total: Some(folder.count()),
        requests_ahead: if local.service().models.is_on_gpu() {
            MAX_REQUESTS_AHEAD
        } else {
            MAX_PICTURES_AHEAD_ON_CPU
        },
    };
    let inputs = FileContent::each(&folder).flat_map(|file| splitter.inputs(file));
    let tally = pipeline.run(inputs.map(Ok), &mut output)?;
    let answers = question
        .schema
        .as_ref()
        .map(Schema::unwrapped)
        .map_or(Answers::Texts, Answers::OfSchema);
    let tabled = table.map(|table| table.write(&output, &tally.in_input_order(), answers));
    // A folder has no order of its own, so each record stays where it is, and the file is seldom rewritten.
    output.finish(&tally.in_output_order())?;
    tabled.transpose()?;
    tally.summarize(&folder.describe_skipped())
}

fn answer_lines(arguments: &BatchArgs) -> Result<()> {
    let mut lines = Lines::open(&arguments.input_file)?;
    let (mut output, mut earlier) = arguments.open_output()?;
    let table = arguments.table(&output)?;
    if !earlier.is_empty() {
        lines.spool()?;
        earlier.reserve_for_unchanged_lines(lines.inputs()?)?;
    }
    let total = lines.count()?;
    let inputs = lines.inputs()?.map(|input| input.map(with_pictures));

    let (server_settings, models) = arguments.serve.configure(true)?;
    earlier.check_model_names(models.configs())?;
    let shared = AnswerSettings::of_service(&server_settings.service, &models);
    let server = Embedded::new(server_settings, models)?;
    let mut settings = SettingsByModel::new(server.models(), shared);
    earlier.check_settings(&mut settings)?;
    earlier.warn_of_missing_fingerprints();

    let pipeline = Pipeline {
        send: &|request: RouteRequest| request.send(&server, !arguments.no_repetition_detection),
        settings,
        earlier,
        total,
        requests_ahead: MAX_REQUESTS_AHEAD,
    };
    let tally = pipeline.run(inputs, &mut output)?;
    let order = tally.in_input_order();
    let tabled = table.map(|table| table.write(&output, &order, Answers::Mixed));
    output.finish(&order)?;
    tabled.transpose()?;
    tally.summarize("")
}
