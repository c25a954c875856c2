//! A file of requests in OpenAI's batch format, as the input of a batch.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use url::Url;

use super::fingerprint::Digest;
use super::input::{CHAT_ROUTE, Input, Request};

const ROUTES: [&str; 3] = [CHAT_ROUTE, "/v1/completions", "/v1/responses"];
/// A file with no request among this many first lines is taken for something else.
const MAX_LEADING_BAD_LINES: usize = 1000;

pub struct Lines {
    file: File,
    name: String,
}

impl Lines {
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let file = File::open(path).with_context(|| format!("could not read {name}"))?;
        Ok(Self { file, name })
    }

    fn is_stream(&self) -> bool {
        !self.file.metadata().is_ok_and(|about| about.is_file())
    }

    /// Copies a pipe to a temporary file, so that it can be read twice.
    pub fn spool(&mut self) -> Result<()> {
        if self.is_stream() {
            let failed = || format!("could not copy {} to a temporary file", self.name);
            let mut copy = tempfile::tempfile().with_context(failed)?;
            std::io::copy(&mut self.file, &mut copy).with_context(failed)?;
            self.file = copy;
        }
        Ok(())
    }

    /// `None` for a pipe.
    pub fn count(&self) -> Result<Option<u64>> {
        if self.is_stream() {
            Ok(None)
        } else {
            Ok(Some(self.numbered()?.map_while(Result::ok).count() as u64))
        }
    }

    /// The lines that are not blank, each with its number.
    fn numbered(&self) -> Result<impl Iterator<Item = Result<(usize, Vec<u8>)>>> {
        let unreadable = move || format!("could not read {}", self.name);
        if !self.is_stream() {
            (&self.file).rewind().with_context(unreadable)?;
        }
        let mut reader = BufReader::new(&self.file);
        let is_utf16 = matches!(
            reader.fill_buf().with_context(unreadable)?,
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..]
        );
        ensure!(
            !is_utf16,
            "{} is saved as UTF-16; save it as UTF-8",
            self.name
        );
        let trim = move |(line, number): (std::io::Result<Vec<u8>>, usize)| match line
            .with_context(unreadable)
        {
            Ok(line) => {
                let line = trim_line(&line);
                (!line.is_empty()).then(|| Ok((number, line.to_vec())))
            }
            Err(error) => Some(Err(error)),
        };
        Ok(reader.split(b'\n').zip(1..).filter_map(trim))
    }

    /// Fails at once if the file is no list of requests at all. The inputs' `pictures` are left to `with_pictures`.
    pub fn inputs(&self) -> Result<impl Iterator<Item = Result<Input>>> {
        let mut lines = self.numbered()?;
        let mut leading = Vec::new();
        for line in lines.by_ref().take(MAX_LEADING_BAD_LINES) {
            let (number, line) = line?;
            // An array that spans lines may well have one that reads as a request.
            let opens_array = leading.is_empty() && line.starts_with(b"[") && !line.ends_with(b"]");
            let input = read_line(number, &line);
            let is_request = input.request.is_ok();
            leading.push(input);
            if is_request || opens_array {
                break;
            }
        }
        let Some((first, last)) = leading.first().zip(leading.last()) else {
            bail!("{} holds no requests", self.name)
        };
        if let (Err(problem), Err(_)) = (&first.request, &last.request) {
            bail!(
                "{} is neither a folder nor a file of requests in OpenAI's batch format: {problem}",
                self.name
            );
        }
        let rest = lines.map(|line| line.map(|(number, line)| read_line(number, &line)));
        Ok(leading.into_iter().map(Ok).chain(rest))
    }
}

/// Leaves out a byte-order mark and the white space around a line.
pub fn trim_line(line: &[u8]) -> &[u8] {
    line.strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(line)
        .trim_ascii()
}

fn read_line(number: usize, line: &[u8]) -> Input {
    let parsed = match serde_json::from_slice::<Value>(line) {
        _ if line.starts_with(b"[") => {
            Err("starts a JSON array; give one request a line (jq -c '.[]')".to_owned())
        }
        Err(_) if line.starts_with(b"{") && line.contains(&b'\r') => {
            Err("holds lines that end with CR alone; save them with LF".to_owned())
        }
        Err(error) => {
            Err(format!("is not valid JSON in UTF-8: {error}").replace("line 1 column", "column"))
        }
        Ok(fields) => Ok(fields),
    };
    let custom_id = parsed
        .as_ref()
        .map_or(Value::Null, |fields| fields["custom_id"].clone());
    let request = parsed
        .and_then(read_request)
        .map_err(|problem| format!("line {number} {problem}"));
    let request_digest = match &request {
        Ok(request) => Digest::of_json(&json!([request.route, request.body])),
        Err(_) => Digest::of(line),
    };
    Input {
        custom_id,
        request,
        bytes: line.len(),
        request_digest: Some(request_digest),
        pictures: Vec::new(),
        mark: Some(Digest::of(line).mark()),
    }
}

fn read_request(mut fields: Value) -> Result<Request, String> {
    let body = fields.get_mut("body").map(Value::take);
    let mut body = body
        .filter(Value::is_object)
        .ok_or("needs an object as its `body`")?;
    let route = ROUTES
        .into_iter()
        .find(|route| fields["url"].is_null() || fields["url"] == *route);
    let is_post = fields["method"]
        .as_str()
        .is_none_or(|method| method.eq_ignore_ascii_case("POST"));
    let route = route
        .filter(|_| is_post)
        .ok_or(format!("must POST to one of {}", ROUTES.join(", ")))?;
    body["stream"] = false.into();
    body["stream_options"] = Value::Null;
    Ok(Request {
        route,
        body,
        attachments: Vec::new(),
    })
}

/// Adds the digests of the files that a line names.
pub fn with_pictures(mut input: Input) -> Input {
    if let Ok(request) = &input.request {
        add_pictures(&request.body, &mut input.pictures);
    }
    input
}

/// Every string is looked at, so that this needs no list of the fields that may hold a picture.
fn add_pictures(value: &Value, pictures: &mut Vec<Option<Digest>>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| add_pictures(item, pictures)),
        Value::Object(fields) => fields
            .values()
            .for_each(|field| add_pictures(field, pictures)),
        Value::String(text) => {
            let in_markdown = text
                .split("![](")
                .skip(1)
                .filter_map(|rest| Some(rest.split_once(')')?.0));
            let sources = std::iter::once(text.as_str())
                .chain(in_markdown)
                .map(str::trim);
            let is_file_url = |url: &&str| {
                url.get(..5)
                    .is_some_and(|scheme| scheme.eq_ignore_ascii_case("file:"))
            };
            pictures.extend(sources.filter(is_file_url).map(digest_of_file_url));
        }
        _ => {}
    }
}

fn digest_of_file_url(url: &str) -> Option<Digest> {
    // Reading a pipe or a device might never end.
    let path = Url::parse(url)
        .ok()?
        .to_file_path()
        .ok()
        .filter(|path| path.is_file())?;
    Digest::of_file(&path).ok()
}
