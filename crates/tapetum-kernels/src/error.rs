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

impl Error {
    /// Whether one of NVIDIA's libraries returned this status.
    pub(crate) fn has_status(&self, wanted: i32) -> bool {
        matches!(self, Self::Cuda { status, .. } if *status == wanted)
    }
}
