//! Buffers in a card's memory, which are freed when they are dropped.

use std::ops::Range;
use std::sync::Arc;

use super::libraries::Address;
use super::program::Values;
use super::queue::Queue;
use crate::{Error, Matrix};

/// One allocation, which is aligned to 256 bytes.
pub struct Buffer {
    queue: Arc<Queue>,
    pub address: Address,
    pub bytes: usize,
}

impl Buffer {
    pub fn new(queue: &Arc<Queue>, bytes: usize) -> Result<Self, Error> {
        let address = queue.call(move |executor| executor.allocate(bytes))?;
        Ok(Self {
            queue: Arc::clone(queue),
            address,
            bytes,
        })
    }

    pub fn addresses(&self) -> Range<Address> {
        self.address..self.address + self.bytes as u64
    }

    /// Makes a buffer that holds `values`. It waits for the copy, so that loading never has more
    /// than a layer on the host.
    pub fn from_vec<T: bytemuck::Pod + Send>(
        queue: &Arc<Queue>,
        values: Vec<T>,
    ) -> Result<Self, Error> {
        let buffer = Self::new(queue, size_of_val(values.as_slice()))?;
        let address = buffer.address;
        queue.call(move |executor| executor.write(address, bytemuck::cast_slice(&values)))?;
        Ok(buffer)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let Self { address, bytes, .. } = *self;
        self.queue
            .send(move |executor| executor.free(address, bytes));
    }
}

/// What a [`Matrix`] holds on this backend.
pub struct MatrixBuffer {
    pub buffer: Buffer,
    pub is_bf16: bool,
}

pub fn values(matrix: &Matrix) -> Values {
    let MatrixBuffer { buffer, is_bf16 } = matrix.storage.get();
    Values {
        address: buffer.address,
        is_bf16: *is_bf16,
    }
}
