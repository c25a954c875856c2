//! Writes a reply that is not streamed. It may be very large, so it counts against the memory for replies, and no thread
//! that moves other clients' bytes writes it.

use std::io;
use std::sync::Arc;

use axum::body::Bytes;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use tapetum_engine::{Error, ReplyMemory, Token};
use tokio::runtime::Handle;

use crate::service::{Generation, Result, prepare_on};

/// Memory is claimed this many bytes at a time.
const CLAIM_BYTES: usize = 16 << 10;

/// A body, which holds its memory until it has been sent.
pub struct JsonBody {
    bytes: Vec<u8>,
    claimed: usize,
    memory: Arc<ReplyMemory>,
}

impl JsonBody {
    pub fn write(mut self, reply: &impl Serialize) -> Result<Self> {
        // A reply's keys are all strings or numbers, so only the claim can fail.
        let refusal = |error| {
            let cause = io::Error::from(error).downcast::<Error>();
            cause.unwrap_or_else(|other| Error::Internal(other.to_string()))
        };
        serde_json::to_writer(&mut self, reply).map_err(refusal)?;
        Ok(self)
    }
}

impl io::Write for JsonBody {
    fn write(&mut self, piece: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + piece.len() > self.claimed {
            let more = piece.len().max(CLAIM_BYTES);
            self.memory.hold(more).map_err(io::Error::other)?;
            self.claimed += more;
        }
        self.bytes.extend_from_slice(piece);
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsRef<[u8]> for JsonBody {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Refuses a reply that is sure to be too large, before its tokens are generated. One log-probability takes at least
/// `score_text_bytes` of its body.
pub fn check_size(generations: &[Generation], score_text_bytes: usize) -> Result<()> {
    let mut bytes: usize = 0;
    for generation in generations {
        let scoring = generation.scoring;
        // Filters may leave fewer of the likeliest tokens than were asked for.
        let likeliest = match scoring.answer {
            Some(count) if !scoring.processed => count,
            _ => 0,
        };
        let score_bytes = size_of::<(u32, f32)>() + score_text_bytes;
        let token_bytes = size_of::<Token>() + likeliest * score_bytes;
        let tokens = generation.choices() * generation.fewest_tokens;
        bytes = bytes.saturating_add(tokens.saturating_mul(token_bytes));
        generation.memory.check_possible(bytes)?;
    }
    Ok(())
}

/// Runs `write` on a thread where it may take its time.
pub async fn whole_reply(
    headers: HeaderMap,
    memory: Arc<ReplyMemory>,
    write: impl FnOnce(JsonBody) -> Result<JsonBody> + Send + 'static,
) -> Result<Response> {
    let empty = JsonBody {
        bytes: Vec::new(),
        claimed: 0,
        memory,
    };
    let body = prepare_on(&Handle::current(), move || write(empty)).await??;
    let content_type = [(header::CONTENT_TYPE, "application/json")];
    Ok((headers, content_type, Bytes::from_owner(body)).into_response())
}
