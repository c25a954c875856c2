//! What can go wrong with a device.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("could not reserve {bytes} bytes of memory: {source}")]
    Memory {
        bytes: usize,
        source: std::io::Error,
    },
    #[error("{call} failed with status {status}: {text}")]
    Cuda {
        call: &'static str,
        status: i32,
        text: String,
    },
    #[error("{0}")]
    Device(String),
}
