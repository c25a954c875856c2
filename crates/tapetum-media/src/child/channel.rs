//! The messages between a parent and its child. Each is a JSON value or an error, and raw bytes.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::Error;

pub struct Channel {
    socket: UnixStream,
    /// A longer part of a message is refused, since a decoder that has gone wrong may send anything.
    max_bytes: u64,
}

impl Channel {
    pub fn new(socket: UnixStream, max_bytes: u64) -> Self {
        Self { socket, max_bytes }
    }

    pub fn send(&mut self, value: Result<impl Serialize, Error>, bytes: &[u8]) -> io::Result<()> {
        self.write_part(&serde_json::to_vec(&value)?)?;
        self.write_part(bytes)
    }

    /// The outer error is the channel's, and the inner one was sent by the other side.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Result<(T, Vec<u8>), Error>> {
        let value: Result<T, Error> = serde_json::from_slice(&self.read_part()?)?;
        let bytes = self.read_part()?;
        Ok(value.map(|value| (value, bytes)))
    }

    fn write_part(&mut self, part: &[u8]) -> io::Result<()> {
        self.socket.write_all(&(part.len() as u64).to_le_bytes())?;
        self.socket.write_all(part)
    }

    fn read_part(&mut self) -> io::Result<Vec<u8>> {
        let mut length = [0; 8];
        self.socket.read_exact(&mut length)?;
        let length = u64::from_le_bytes(length);
        if length > self.max_bytes {
            return Err(ErrorKind::InvalidData.into());
        }
        let mut part = Vec::new();
        part.try_reserve_exact(length as usize)?;
        let received = (&self.socket).take(length).read_to_end(&mut part)?;
        if received as u64 != length {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        Ok(part)
    }
}
