//! `tapetum batch`: a file of requests or a folder of pictures in, and a file of records out.

mod ending;
mod fingerprint;
mod folder;
mod input;
mod lines;
mod output;
mod pipeline;
mod record;
mod resume;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tapetum_media::{Rgb, Size};
use tapetum_models::checkpoint::read_text;
use tracing::level_filters::LevelFilter;

use self::fingerprint::{Job, Jobs};
use self::folder::Folder;
use self::input::CHAT_ROUTE;
use self::lines::Lines;
use self::output::Output;
use self::pipeline::{Pipeline, Tally};
use self::record::Response;
use self::resume::Earlier;
use super::files::is_same_file;
use super::logging;
use crate::config::group::flags;
use crate::config::{Config, values};
use crate::server::Embedded;

flags! {
    pub struct BatchArgs {
        /// A file of requests in OpenAI's batch format, or a folder of pictures
        #[arg(long, short, value_name = "PATH")]
        input_file: PathBuf => values::path(),
        /// Where the records go. If it has this job's already, only failed, changed and new inputs are answered
        #[arg(long, short, value_name = "FILE")]
        output_file: PathBuf => values::path(),
        /// Discard what the output file holds, and start again
        #[arg(long)]
        overwrite: bool => values::boolean(),
        /// For a folder: what to ask about each picture
        #[arg(long, value_name = "TEXT")]
        prompt: Option<String> => values::text(),
        /// For a folder: a JSON Schema that each answer follows
        #[arg(long, value_name = "FILE")]
        json_schema: Option<PathBuf> => values::path(),
        /// For a folder: the most tokens in an answer
        #[arg(long, value_name = "TOKENS")]
        max_tokens: Option<usize> => values::count,
        /// For a folder [default: 0]
        #[arg(long)]
        temperature: Option<f64> => str::parse::<f64>,
    }
    groups {
        serve: Config,
    }
}

/// Nothing in the output changes until the input, the flags and the model have all been checked.
pub fn batch(arguments: BatchArgs, notices: &[String]) -> Result<()> {
    arguments.serve.start_log(LevelFilter::WARN, notices);
    let name = arguments.input_file.display();
    let input = arguments
        .input_file
        .metadata()
        .with_context(|| format!("could not read {name}"))?;
    let is_output = arguments
        .output_file
        .metadata()
        .is_ok_and(|output| is_same_file(&input, &output) == Some(true));
    ensure!(
        !(is_output && input.is_file()),
        "{name} is both the input and the output; give another --output-file"
    );
    match (&arguments.prompt, input.is_dir()) {
        (Some(prompt), true) => answer_folder(&arguments, prompt),
        (None, false) => answer_lines(&arguments),
        (None, true) => {
            bail!("{name} is a folder, so give the question about each picture with --prompt")
        }
        (Some(_), false) => bail!("--prompt is for a folder of pictures, and {name} is a file"),
    }
}

fn answer_folder(arguments: &BatchArgs, prompt: &str) -> Result<()> {
    let schema = arguments
        .json_schema
        .as_deref()
        .map(read_schema)
        .transpose()?;
    let temperature = arguments.temperature.unwrap_or(0.0);
    ensure!(
        temperature.is_finite(),
        "--temperature must be a number from 0 to 2"
    );
    let question = json!({
        "messages": [{"role": "user", "content": [{"image_url": "attachment:0"}, {"text": prompt}]}],
        "guided_json": schema,
        "max_tokens": arguments.max_tokens,
        "temperature": temperature,
    });
    let folder = Folder::search(&arguments.input_file, &arguments.output_file)?;
    let (mut output, mut earlier) = arguments.open_output()?;
    earlier.check_folder(output.name())?;

    let (engine, mut job) = arguments.start_engine()?;
    job.set_digest("--prompt", Some(prompt.into()));
    // With a schema, an answer is whole or it is an error. So the limit changes none that is kept, and may be raised.
    job.set(
        "--max-tokens",
        arguments.max_tokens.filter(|_| schema.is_none()),
    );
    job.set_digest("--json-schema", schema);
    job.set("--temperature", Some(temperature));
    if temperature == 0.0 {
        job.unset("--seed");
    }
    let mut jobs = Jobs::new(&engine, job);
    earlier.check_job(&mut jobs, output.name())?;
    check_question(&engine, question.clone())?;

    output.begin()?;
    let pipeline = Pipeline {
        engine: &engine,
        jobs,
        earlier: &mut earlier,
        total: Some(folder.count()),
    };
    let tally = pipeline.run(folder.inputs(&question).map(Ok), &mut output)?;
    // A folder has no order of its own, so each record stays where it is, and the file is seldom rewritten.
    let orphans = earlier.orphans();
    let mut order: Vec<usize> = tally
        .kept
        .iter()
        .chain(&tally.written)
        .map(|&(_, index)| index)
        .collect();
    order.extend(&orphans);
    order.sort_unstable();
    output.finish(&order)?;
    summarize(&tally, orphans.len(), &folder.describe_skipped())
}

fn answer_lines(arguments: &BatchArgs) -> Result<()> {
    let mut lines = Lines::open(&arguments.input_file)?;
    let (mut output, mut earlier) = arguments.open_output()?;
    if !earlier.is_empty() {
        lines.spool()?;
        earlier.reserve(lines.inputs()?, output.name())?;
    }
    let total = lines.count()?;
    let inputs = lines.inputs()?.map(|input| input.map(lines::with_pictures));

    let (engine, job) = arguments.start_engine()?;
    let mut jobs = Jobs::new(&engine, job);
    earlier.check_job(&mut jobs, output.name())?;

    output.begin()?;
    let tally = Pipeline {
        engine: &engine,
        jobs,
        earlier: &mut earlier,
        total,
    }
    .run(inputs, &mut output)?;
    let orphans = earlier.orphans();
    let mut placed = [&tally.kept[..], &tally.written[..]].concat();
    placed.sort_unstable();
    let order: Vec<usize> = placed
        .into_iter()
        .map(|(_, index)| index)
        .chain(orphans.iter().copied())
        .collect();
    output.finish(&order)?;
    summarize(&tally, orphans.len(), "")
}

impl BatchArgs {
    fn open_output(&self) -> Result<(Output, Earlier)> {
        let mut output = Output::open(&self.output_file)?;
        let earlier = if self.overwrite {
            Earlier::default()
        } else {
            Earlier::read(&mut output)?
        };
        Ok((output, earlier))
    }

    fn start_engine(&self) -> Result<(Embedded, Job)> {
        let (settings, models) = self.serve.configure(true)?;
        let mut job = Job::default();
        job.set_engine_flags(&settings.service, &models);
        Ok((Embedded::new(settings, models)?, job))
    }
}

fn read_schema(path: &Path) -> Result<Value> {
    let name = path.display();
    let schema: Value = serde_json::from_str(&read_text(path)?)
        .with_context(|| format!("--json-schema {name} is not valid JSON"))?;
    ensure!(
        schema.is_object() || schema == true,
        "--json-schema {name} must hold an object"
    );
    Ok(schema)
}

/// Fails if any record is an error, so that the exit status tells.
fn summarize(tally: &Tally, orphans: usize, skipped: &str) -> Result<()> {
    let Tally {
        kept,
        written,
        errors,
        first_error,
    } = tally;
    let orphans = if orphans > 0 {
        format!(", and {orphans} more whose inputs are gone")
    } else {
        String::new()
    };
    logging::note(format_args!(
        "{} record(s) written, {errors} of them errors; {} were there already{orphans}{skipped}",
        written.len(),
        kept.len()
    ));
    match first_error {
        Some(first) => bail!(
            "{errors} input(s) failed, and the same command tries them again; the first is {first}"
        ),
        None => Ok(()),
    }
}

/// A model, a schema or a setting that is refused would otherwise be written down as an error for every picture.
fn check_question(engine: &Embedded, mut question: Value) -> Result<()> {
    let check = |route: &str, body: &Value| {
        let reply = engine.post(route, body, Vec::new())?;
        let response = Response {
            status: reply.status()?,
            body: reply.json()?,
        };
        match response.error_message() {
            Some(message) => bail!(message.replace("`guided_json`", "--json-schema")),
            None => Ok(()),
        }
    };
    // The picture is only counted: it may take long to run, or cost more tokens than those in the folder.
    question["messages"][0]["content"][0]["image_url"] =
        Rgb::new(Size::new(1, 1), vec![0; 3]).to_data_url().into();
    check("/tokenize", &question)?;
    question["messages"][0]["content"] = question["messages"][0]["content"][1]["text"].take();
    question["max_tokens"] = 1.into();
    check(CHAT_ROUTE, &question)
}
