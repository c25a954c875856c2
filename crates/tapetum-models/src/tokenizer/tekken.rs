//! Mistral's `tekken.json`: byte strings by rank, merged as tiktoken merges them, after a block of special tokens.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use fancy_regex::Regex;
use serde::Deserialize;

use super::{Splitter, Token, Tokenizer};

/// Tokens never span this character, and it gives none. `mistral-common` tokenizes each part of a message alone.
pub const BOUNDARY: char = '\u{fdd0}';

/// The first special tokens of files that do not list theirs.
const UNLISTED_SPECIALS: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] \
    [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] \
    [/SYSTEM_PROMPT] [TOOL_CONTENT]";

#[derive(Deserialize)]
struct File {
    config: Config,
    vocab: Vec<Entry>,
    special_tokens: Option<Vec<Special>>,
}

#[derive(Deserialize)]
struct Config {
    pattern: String,
    default_vocab_size: usize,
    default_num_special_tokens: usize,
    version: String,
}

#[derive(Deserialize)]
struct Entry {
    token_bytes: String,
}

#[derive(Deserialize)]
struct Special {
    token_str: String,
}

struct Tekken {
    words: Regex,
    /// A lower id merges first.
    ids: HashMap<Vec<u8>, u32>,
    specials: HashMap<String, u32>,
    longest_special: usize,
}

pub fn read(text: &str) -> Result<Tokenizer> {
    let File { config, vocab, special_tokens } = serde_json::from_str(text).context("tekken.json is not valid")?;
    ensure!(
        config.version == "v3",
        "tekken.json has version {}, and only the prompt format of v3 is implemented",
        config.version
    );
    let (count, ordinary) = (
        config.default_num_special_tokens,
        config.default_vocab_size.saturating_sub(config.default_num_special_tokens),
    );
    ensure!(
        (3..=100_000).contains(&count) && (256..=vocab.len()).contains(&ordinary),
        "the sizes in tekken.json do not fit its vocabulary"
    );
    let mut names: Vec<String> = match special_tokens {
        Some(listed) => listed.into_iter().map(|special| special.token_str).collect(),
        None => UNLISTED_SPECIALS.split(' ').map(str::to_owned).collect(),
    };
    names.extend((names.len()..count).map(|id| format!("<SPECIAL_{id}>")));
    names.truncate(count);

    let mut tokens: Vec<Token> = names
        .iter()
        .map(|name| Token { name: name.clone(), bytes: name.clone().into_bytes(), special: true })
        .collect();
    for entry in &vocab[..ordinary] {
        let bytes = STANDARD.decode(&entry.token_bytes).context("tekken.json has a token that is not base64")?;
        tokens.push(Token { name: String::from_utf8_lossy(&bytes).into_owned(), bytes, special: false });
    }
    let specials: HashMap<String, u32> = names.iter().cloned().zip(0..).collect();
    let splitter = Tekken {
        words: Regex::new(&config.pattern).context("the pattern in tekken.json is not valid")?,
        ids: tokens.iter().zip(0..).skip(count).map(|(token, id)| (token.bytes.clone(), id)).collect(),
        longest_special: names.iter().map(String::len).max().unwrap_or(0),
        specials: specials.clone(),
    };
    let roles =
        [("bos_token", &names[1]), ("eos_token", &names[2])].map(|(role, name)| (role.to_owned(), name.clone())).into();
    Ok(Tokenizer {
        splitter: Box::new(splitter),
        tokens,
        added: specials,
        adds_space: false,
        frame: [vec![1], Vec::new()],
        roles,
    })
}

impl Tekken {
    /// Every special token's name is in angle or square brackets.
    fn special_at(&self, rest: &str) -> Option<(u32, usize)> {
        let length = 1 + rest.bytes().take(self.longest_special).position(|byte| byte == b'>' || byte == b']')?;
        Some((*self.specials.get(&rest[..length])?, length))
    }

    fn split_plain(&self, text: &str, breaker: Option<char>, out: &mut Vec<u32>) -> Result<()> {
        for part in text.replace(|character| Some(character) == breaker, "").split(BOUNDARY) {
            for word in self.words.find_iter(part) {
                self.merge(
                    word.map_err(|error| anyhow!("the text could not be tokenized: {error}"))?.as_str().as_bytes(),
                    out,
                );
            }
        }
        Ok(())
    }

    /// Joins the two neighbours whose union has the lowest id, the leftmost first, until no union is a token.
    fn merge(&self, word: &[u8], out: &mut Vec<u32>) {
        if let Some(&id) = self.ids.get(word) {
            return out.push(id);
        }
        // For the part that starts at each byte, where it ends and where the one before it starts.
        let (mut ends, mut previous): (Vec<usize>, Vec<usize>) =
            (0..word.len()).map(|start| (start + 1, start.wrapping_sub(1))).unzip();
        let union = |ends: &[usize], start: usize| {
            let end = *ends.get(*ends.get(start)?)?;
            Some(Reverse((*self.ids.get(&word[start..end])?, start, end)))
        };
        let mut unions: BinaryHeap<_> = (0..word.len()).filter_map(|start| union(&ends, start)).collect();
        while let Some(Reverse((_, start, end))) = unions.pop() {
            let middle = ends[start];
            if ends.get(middle) == Some(&end) {
                (ends[start], ends[middle]) = (end, usize::MAX);
                if let Some(before_next) = previous.get_mut(end) {
                    *before_next = start;
                }
                unions.extend([previous[start], start].into_iter().filter_map(|start| union(&ends, start)));
            }
        }
        let starts =
            std::iter::successors(Some(0), |&start| ends.get(start).copied()).take_while(|&start| start < word.len());
        out.extend(starts.filter_map(|start| self.ids.get(&word[start..ends[start]])));
    }
}

impl Splitter for Tekken {
    fn split(&self, text: &str, breaker: Option<char>) -> Result<Vec<u32>> {
        let (mut tokens, mut done) = (Vec::new(), 0);
        for (start, _) in text.match_indices(['<', '[']) {
            if let Some((special, length)) = self.special_at(&text[start..]).filter(|_| start >= done) {
                self.split_plain(&text[done..start], breaker, &mut tokens)?;
                tokens.push(special);
                done = start + length;
            }
        }
        self.split_plain(&text[done..], breaker, &mut tokens)?;
        Ok(tokens)
    }
}
