//! Finds the paths in a message, in the forms that terminals give a file that is dragged or pasted in.
//!
//! | Form | Example |
//! | --- | --- |
//! | Backslashes | `/home/me/my\ cat.png` |
//! | Quotes | `'/home/me/Al'\''s cat.png'`, `"/home/me/my cat.png"` |
//! | A URL | `file:///home/me/my%20cat.png` |
//! | As it is | `/home/me/my cat.png`, `~/cat.png`, `cat.png` |
//!
//! Text alone does not tell where such a path ends, so the longest that names a file is taken.

use std::ops::Range;
use std::path::{Path, PathBuf};

use url::Url;

use crate::cli::files::{has_media_extension, read_medium};

const PATH_PREFIXES: [&str; 5] = ["/", "~/", "./", "../", "file://"];
const QUOTES: [char; 2] = ['\'', '"'];
/// These may stand between a space and a path.
const OPENING_MARKS: [char; 4] = ['(', '[', '<', '`'];
/// These two bound the search in a long paste.
const MAX_PATH_CHARACTERS: usize = 2048;
const MAX_PATH_WORDS: usize = 32;
/// A file with no extension is read to see what it is, unless it is larger than this.
const MAX_UNNAMED_BYTES: u64 = 64 << 20;

/// Of two readings of the same text, the greater is taken.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// It is named as a medium, and does not exist.
    Missing,
    /// A folder, or a file that is no medium.
    Other,
    Medium,
}

pub struct Mention {
    /// Its bytes in the message.
    pub span: Range<usize>,
    pub path: PathBuf,
    pub kind: Kind,
}

pub fn find(message: &str) -> Vec<Mention> {
    let mut mentions = Vec::new();
    let mut start = 0;
    let mut begins_word = true;
    let mut word_has_slash = false;
    while let Some(first) = message[start..].chars().next() {
        // A file that is dropped right after a word gets no space before it.
        let is_joined_path = !word_has_slash && is_plainly_path(&message[start..]);
        let is_gap = first.is_whitespace() || begins_word && OPENING_MARKS.contains(&first);
        if !is_gap
            && (begins_word || is_joined_path)
            && let Some(mention) = mention_at(message, start)
            && (begins_word || mention.kind == Kind::Medium)
        {
            start = mention.span.end;
            mentions.push(mention);
            begins_word = true;
            word_has_slash = false;
            continue;
        }
        begins_word = is_gap;
        word_has_slash = !is_gap && (word_has_slash || first == '/');
        start += first.len_utf8();
    }
    mentions
}

/// The message without the paths of its media. One that stands within a sentence leaves the file's name.
pub fn without_media(message: &str, mentions: &[Mention]) -> String {
    let media: Vec<&Mention> = mentions
        .iter()
        .filter(|mention| mention.kind == Kind::Medium)
        .collect();
    let mut media = media.as_slice();
    let mut start = 0;
    while let [first, later @ ..] = media
        && message[start..first.span.start].trim().is_empty()
    {
        start = first.span.end;
        media = later;
    }
    let mut end = message.len();
    while let [earlier @ .., last] = media
        && message[last.span.end..end].trim().is_empty()
    {
        end = last.span.start;
        media = earlier;
    }
    let mut text = String::new();
    for mention in media {
        text += &message[start..mention.span.start];
        text += &mention
            .path
            .file_name()
            .unwrap_or_default()
            .to_string_lossy();
        start = mention.span.end;
    }
    text += &message[start..end];
    text.trim().to_owned()
}

/// The paths that a text may stand for as a whole, the most decoded first.
pub fn readings(text: &str) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    if let Some(words) = shlex::split(text)
        && let [word] = words.as_slice()
        // The shell's rules drop what follows a ` #`.
        && (!text.contains(" #") || word.contains(" #"))
        && word != text
    {
        paths.push(locate(word));
    }
    paths.push(locate(text));
    paths
}

/// The paths that a text's words stand for, by the shell's rules.
pub fn words(text: &str) -> Vec<PathBuf> {
    // The shell would drop what follows a ` #`.
    let words = shlex::split(text).filter(|_| !text.contains(" #"));
    words.iter().flatten().map(|word| locate(word)).collect()
}

fn locate(name: &str) -> PathBuf {
    if let Some(rest) = name.strip_prefix("~/")
        && let Some(home) = std::env::home_dir()
    {
        return home.join(rest);
    }
    if let Some(rest) = name.strip_prefix("file://")
        // Some terminals put this machine's name before the path.
        && let Some(slash) = rest.find('/')
        && let Ok(url) = Url::parse(&format!("file://{}", escape_delimiters(&rest[slash..])))
        && let Ok(path) = url.to_file_path()
    {
        return path;
    }
    PathBuf::from(name)
}

/// A file's URL has no query and no fragment, so these belong to its name or to the text after it.
fn escape_delimiters(path: &str) -> String {
    path.replace('?', "%3F").replace('#', "%23")
}

fn is_plainly_path(text: &str) -> bool {
    let unquoted = text.strip_prefix(QUOTES).unwrap_or(text);
    PATH_PREFIXES
        .iter()
        .any(|prefix| unquoted.starts_with(prefix))
}

fn mention_at(message: &str, start: usize) -> Option<Mention> {
    let rest = &message[start..];
    let is_plain = is_plainly_path(rest);
    let mut candidates = Vec::new();
    for end in possible_ends(rest, is_plain) {
        let text = &rest[..end];
        for path in readings(text) {
            let kind = if has_media_extension(&path) && path.is_file() {
                Kind::Medium
            } else if is_plain && let Some(kind) = judge_plain_path(text, &path) {
                kind
            } else {
                continue;
            };
            let span = start..start + end;
            candidates.push(Mention { span, path, kind });
        }
    }
    // Among equals the last is taken, which must be the most decoded.
    let best_last = candidates.into_iter().rev();
    best_last.max_by_key(|mention| (mention.kind, mention.span.end))
}

/// For a text that begins as only a path does, and names no file that has a medium's extension.
fn judge_plain_path(text: &str, path: &Path) -> Option<Kind> {
    if !text.contains(char::is_alphanumeric) {
        return None;
    }
    let Ok(about) = path.metadata() else {
        let is_one_word = shlex::split(text).is_some_and(|words| words.len() == 1);
        return (is_one_word && has_media_extension(path)).then_some(Kind::Missing);
    };
    // The files in /proc have no length, and reading one may never end.
    let may_be_read = about.is_file() && (1..=MAX_UNNAMED_BYTES).contains(&about.len());
    if may_be_read && path.extension().is_none() && read_medium(path, u64::MAX).is_ok() {
        Some(Kind::Medium)
    } else {
        Some(Kind::Other)
    }
}

/// Where a path that begins `text` may end: before a space, after a quote, or after a medium's extension. Only one
/// that `is_plain` may have spaces that are neither quoted nor escaped.
fn possible_ends(text: &str, is_plain: bool) -> Vec<usize> {
    let is_quoted = text.starts_with(QUOTES);
    let mut ends = Vec::new();
    let mut words = 0;
    for (index, last) in text.char_indices().take(MAX_PATH_CHARACTERS) {
        let end = index + last.len_utf8();
        let (before, after) = text.split_at(end);
        // Other spaces, such as the narrow one in the name of a Mac's screenshot, are never escaped.
        let is_space = |next: char| next.is_ascii_whitespace();
        let ends_word = after.is_empty() || after.starts_with(is_space) && last != '\\';
        let closes_quote = index > 0 && QUOTES.contains(&last);
        if !is_space(last) && (ends_word || closes_quote || ends_media_name(before, after)) {
            ends.push(end);
        }
        words += usize::from(ends_word);
        let is_over = ends_word && !is_plain && !is_quoted || words == MAX_PATH_WORDS;
        if is_over || after.starts_with('\n') {
            break;
        }
    }
    ends
}

/// `cat.png?` ends a name before its question mark, and `cat.png.bak` does not before its second dot.
fn ends_media_name(before: &str, after: &str) -> bool {
    let goes_on = after
        .trim_start_matches(['.', '-', '_'])
        .starts_with(|next: char| next.is_ascii_alphanumeric());
    !goes_on && has_media_extension(Path::new(before)) && !before.ends_with(['/', '.'])
}
