//! The layers of a mixture's experts, moved into one allocation with a table that describes them.
//!
//! The driver rounds each allocation up, by as much as a third for layers of an expert's size.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::libraries::{Address, NULL};
use super::memory::Buffer;
use super::program::{Command, Program};
use super::queue::Queue;
use super::weights::Packed;
use crate::handles::Storage;
use crate::{Error, Stack, Weights};

/// Kernels load up to this many bytes at once.
const ALIGNMENT: usize = 16;
/// As `kernels/experts.cuh` has it.
const NO_CODE: i32 = -1;

/// This mirrors `ExpertLayer` in `kernels/experts.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ExpertLayer {
    /// These are in the order of [`Packed::buffers`].
    addresses: [Address; 4],
    code: i32,
    block_shift: u32,
    terms: u32,
    outputs: u32,
}

/// What a [`Stack`] holds on this backend. Its layers keep only their shapes.
pub struct Stacked {
    _contents: Buffer,
    pub table: Buffer,
}

pub fn stack(queue: &Arc<Queue>, mut layers: Vec<Weights>) -> Result<Stack, Error> {
    let room = |buffer: &Buffer| buffer.bytes.next_multiple_of(ALIGNMENT);
    let buffers = layers
        .iter()
        .flat_map(|layer| layer.storage.get::<Packed>().buffers());
    let contents = Buffer::new(queue, buffers.flatten().map(room).sum())?;

    let mut commands = Vec::new();
    let mut next = contents.address;
    let mut place = |buffer: &Buffer| {
        let to = next;
        next += room(buffer) as u64;
        commands.push(Command::Copy {
            from: buffer.address,
            to,
            bytes: buffer.bytes,
        });
        to
    };
    let mut table = Vec::new();
    for layer in &layers {
        let packed: &Packed = layer.storage.get();
        let codes = packed.codes.as_ref();
        table.push(ExpertLayer {
            addresses: packed
                .buffers()
                .map(|buffer| buffer.map_or(NULL, &mut place)),
            code: codes.map_or(NO_CODE, |codes| codes.code as i32),
            block_shift: codes.map_or(0, |codes| codes.block_shift as u32),
            terms: packed.terms as u32,
            outputs: layer.outputs as u32,
        });
    }
    let copies = Program {
        uploads: Vec::new(),
        commands,
    };
    queue.call(move |executor| executor.run(&copies))?;
    for layer in &mut layers {
        layer.storage = Storage::new(());
    }
    let stacked = Stacked {
        _contents: contents,
        table: Buffer::from_vec(queue, table)?,
    };
    Ok(Stack {
        layers,
        storage: Storage::new(stacked),
    })
}
