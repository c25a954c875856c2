//! Collects the commands of one operation, or of a recording of many, with the lists that they
//! read.

use std::sync::Arc;

use super::card::Card;
use super::libraries::Address;
use super::lists::Lists;
use super::memory::Buffer;
use super::program::{Command, Kernel, Launch, Program, Upload};
use super::queue::Queue;
use crate::{DType, Error, KEPT_DRAWS, PagedRun};

/// Temporary buffers that all operations share. An operation that needs more room works in parts.
pub struct Scratch {
    /// The inputs of a product, in the weights' type.
    pub rounded: Buffer,
    /// For each row of `rounded`, the factor that it was divided by to fit f16.
    pub factors: Buffer,
    /// The general buffer. It holds a product's sums before their epilogue, a tower's packed keys,
    /// partial results of attention, pixels, or edited logits.
    pub sums: Buffer,
    /// Some rows of a quantized layer, unpacked.
    pub slab: Buffer,
    /// The tokens of the latest draws.
    pub drawn: Buffer,
}

impl Scratch {
    /// The bytes in which the buffers are sized. It grows with the card's memory, and is 7.5 MiB on
    /// a T4.
    pub fn unit(card: &Card) -> usize {
        (card.memory / 2048).min(24 << 20) / 256 * 256
    }

    /// The size of cuBLASLt's workspace.
    pub fn blas_bytes(card: &Card) -> usize {
        (4 * Self::unit(card)).min(32 << 20)
    }
}

/// The page tables of a batch's runs, on the card.
pub struct PageTables {
    pub address: Address,
    /// For each run, how many entries past that address its pages start.
    pub starts: Vec<usize>,
}

/// Turns operations into commands. The modules beside this one each add their own operations.
pub struct Builder {
    pub card: Card,
    pub dtype: DType,
    pub scratch: Scratch,
    commands: Vec<Command>,
    uploads: Vec<Upload>,
    /// The lists of operations outside a recording. They stay on the card from one operation to the
    /// next, so a repeat costs no upload.
    lists: Lists,
    /// A recording's lists whose lengths follow from its number of rows, so that each keeps its
    /// address from step to step.
    recorded_lists: Lists,
    /// A recording's page tables, which grow.
    recorded_tables: Lists,
    is_recording: bool,
}

impl Builder {
    pub fn new(queue: &Arc<Queue>, card: Card, dtype: DType) -> Result<Self, Error> {
        let unit = Scratch::unit(&card);
        Ok(Self {
            card,
            dtype,
            scratch: Scratch {
                rounded: Buffer::new(queue, 8 * unit)?,
                factors: Buffer::new(queue, unit / 16)?,
                sums: Buffer::new(queue, 16 * unit)?,
                slab: Buffer::new(queue, 2 * unit)?,
                drawn: Buffer::new(queue, 4 * KEPT_DRAWS)?,
            },
            commands: Vec::new(),
            uploads: Vec::new(),
            lists: Lists::new(Buffer::new(queue, 2 * unit)?),
            recorded_lists: Lists::new(Buffer::new(queue, unit)?),
            recorded_tables: Lists::new(Buffer::new(queue, unit)?),
            is_recording: false,
        })
    }

    pub fn is_recording(&self) -> bool {
        self.is_recording
    }

    pub fn begin_recording(&mut self) {
        self.recorded_lists.clear();
        self.recorded_tables.clear();
        self.is_recording = true;
    }

    /// Returns all that has been collected, and ends any recording.
    pub fn finish(&mut self) -> Program {
        let mut uploads = std::mem::take(&mut self.uploads);
        let lists = [
            &mut self.lists,
            &mut self.recorded_lists,
            &mut self.recorded_tables,
        ];
        uploads.extend(lists.into_iter().filter_map(Lists::take_upload));
        if self.lists.is_half_full() {
            self.lists.clear();
        }
        self.is_recording = false;
        Program {
            uploads,
            commands: std::mem::take(&mut self.commands),
        }
    }

    /// The words that one operation's lists may take together, outside a recording.
    pub fn list_room(&self) -> usize {
        self.lists.capacity() / 2 - 64
    }

    /// Adds a list to upload, and returns the address at which the kernels will find it.
    pub fn list<T: bytemuck::Pod>(&mut self, items: &[T]) -> Address {
        let words = bytemuck::cast_slice(items);
        if self.is_recording {
            self.recorded_lists.add(words)
        } else {
            self.lists.share(0, words)
        }
    }

    /// Like [`Builder::list`], for a list that later layers repeat. In a recording, only equal
    /// lists with the same label share an address. If two shared one by chance, the commands would
    /// differ from those of every captured graph.
    pub fn repeated_list<T: bytemuck::Pod>(&mut self, label: usize, items: &[T]) -> Address {
        if self.is_recording {
            self.recorded_lists
                .share(label, bytemuck::cast_slice(items))
        } else {
            self.list(items)
        }
    }

    /// Like [`Builder::list`], for page tables, whose lengths change from step to step. A step may
    /// have several sets of them, so in a recording they are found from the start of their buffer.
    pub fn page_tables(&mut self, runs: &[PagedRun<'_>]) -> PageTables {
        let pages: Vec<u32> = runs.iter().flat_map(|run| run.pages).copied().collect();
        let mut next_start = 0;
        let address = if self.is_recording {
            let buffer_start = self.recorded_tables.address(0);
            let own_start = self.recorded_tables.share(0, &pages);
            next_start = (own_start - buffer_start) as usize / size_of::<u32>();
            buffer_start
        } else {
            self.list(&pages)
        };
        let mut starts = Vec::new();
        for run in runs {
            starts.push(next_start);
            next_start += run.pages.len();
        }
        PageTables { address, starts }
    }

    /// Copies bytes to the card. Outside a recording, the copy comes before all the commands of the
    /// operation. In a recording, the bytes go up as a list, and a command copies them to their
    /// place.
    pub fn upload(&mut self, to: Address, mut bytes: Vec<u8>) {
        if !self.is_recording {
            self.uploads.push(Upload { to, bytes });
            return;
        }
        let length = bytes.len();
        bytes.resize(length.next_multiple_of(4), 0);
        let (chunks, _) = bytes.as_chunks();
        let words: Vec<u32> = chunks.iter().copied().map(u32::from_ne_bytes).collect();
        let from = self.list(&words);
        self.push(Command::Copy {
            from,
            to,
            bytes: length,
        });
    }

    pub fn push(&mut self, command: Command) {
        self.commands.push(command);
    }

    /// An empty grid launches nothing.
    pub fn launch(
        &mut self,
        kernel: impl Into<Kernel>,
        grid: [usize; 3],
        threads: usize,
        arguments: Vec<u64>,
    ) {
        if !grid.contains(&0) {
            self.push(Command::Launch(Launch {
                kernel: kernel.into(),
                grid,
                threads,
                arguments,
            }));
        }
    }
}

/// The size of a block that has a thread for each of `tasks`. It is a whole number of warps, and at
/// most `most`.
pub fn threads_for(tasks: usize, most: usize) -> usize {
    tasks.next_multiple_of(32).clamp(32, most)
}
