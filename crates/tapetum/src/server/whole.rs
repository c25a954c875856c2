//! Writes a reply that is not streamed. It may be very large, so it counts against the memory for replies, and no thread
//! that moves other clients' bytes writes it.

use std::io;
use std::sync::Arc;

use axum::body::Bytes;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use tapetum_engine::ReplyMemory;
use tokio::runtime::Handle;

use crate::service::{Result, prepare_on};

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
        serde_json::to_writer(&mut self, reply)
            .map_err(|_| tapetum_engine::Error::NoRoomForReply)?;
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
