//! Sorts the words after the model into media and the question. A shell makes `-i a.jpg b.jpg` of `-i *.jpg`, and
//! `-i a.jpg "What is it?"` looks the same to a parser, so each word is judged by what it names.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::ArgMatches;

use crate::cli::files::{as_url, display_name, has_media_extension, read_medium};

pub struct Words {
    /// They are in the order of the command line, whether or not each has its own `-i`.
    pub media: Vec<PathBuf>,
    pub question: Option<String>,
}

impl Words {
    /// `ends_with_question` says that the last word came after `--`, which makes it the question whatever it names.
    pub fn sort(
        images: &[PathBuf],
        words: &[OsString],
        matches: &ArgMatches,
        ends_with_question: bool,
    ) -> Result<Self> {
        let indices = |name| matches.indices_of(name).into_iter().flatten();
        let mut media: Vec<(usize, PathBuf)> =
            indices("images").zip(images.iter().cloned()).collect();
        let last_word = indices("words").last();
        // A lone word such as `test` is the question, even where a folder has that name.
        let is_alone = images.is_empty() && words.len() == 1;
        let mut texts = Vec::new();
        for (index, word) in indices("words").zip(words) {
            let must_be_question = ends_with_question && Some(index) == last_word;
            if !must_be_question && (names_medium(word) || names_folder(word, is_alone)) {
                media.push((index, word.into()));
            } else {
                texts.push(word.as_os_str());
            }
        }
        media.sort_by_key(|&(index, _)| index);
        Ok(Self {
            media: media.into_iter().map(|(_, path)| path).collect(),
            question: only_question(&texts)?,
        })
    }
}

/// `texts` are the words that name no medium.
fn only_question(texts: &[&OsStr]) -> Result<Option<String>> {
    match texts {
        [] => Ok(None),
        [question] => {
            let question = question
                .to_str()
                .context("the question is not valid UTF-8")?;
            Ok(Some(question.to_owned()))
        }
        [first, second, ..] => {
            let first = display_name(Path::new(first));
            let second = display_name(Path::new(second));
            bail!(
                "neither {first:?} nor {second:?} is a picture, a document or a clip; put the whole question in quotes"
            )
        }
    }
}

fn names_folder(word: &OsStr, is_alone: bool) -> bool {
    let has_slash = word.as_encoded_bytes().contains(&b'/');
    Path::new(word).is_dir() && (has_slash || !is_alone)
}

/// A file that is missing or is no medium counts too if it looks like a file's name, so that it is refused by name.
fn names_medium(word: &OsStr) -> bool {
    let path = Path::new(word);
    if path.is_file() {
        let looks_like_path = path.extension().is_some() || path.components().count() > 1;
        return looks_like_path || read_medium(path, u64::MAX).is_ok();
    }
    let is_one_word = !word.as_encoded_bytes().iter().any(u8::is_ascii_whitespace);
    // `<(command)` in a shell gives the path of a pipe.
    let is_pipe = path.is_absolute() && path.exists() && !path.is_dir();
    let looks_like_medium = as_url(path).is_some() || has_media_extension(path);
    is_pipe || (is_one_word && looks_like_medium)
}
