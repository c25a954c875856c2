//! Lists an MP4 track's samples from the tables in its movie box.

use crate::boxes::{Reader, child};
use crate::error::Error;
use crate::video::track::{MAX_FRAMES, Sample, Samples, too_many_frames};

pub fn incomplete() -> Error {
    Error::Damaged("its index of frames is incomplete".into())
}

/// What tables and fragments say about a sample.
pub struct Entry {
    pub offset: usize,
    pub length: usize,
    /// The ticks until the next sample is decoded.
    pub duration: usize,
    /// The ticks from decoding it to showing it.
    pub delay: i64,
    /// This counts from 1.
    pub description: usize,
    pub is_keyframe: bool,
}

/// A track's samples so far, with the clock that times them.
pub struct Timeline {
    pub samples: Samples,
    /// When the next sample is decoded, in ticks.
    pub clock: i64,
    /// The sum of the samples' durations.
    duration: usize,
    description_count: usize,
}

impl Timeline {
    pub fn new(file: &[u8], description_count: usize) -> Self {
        Self {
            samples: Samples::new(file),
            clock: 0,
            duration: 0,
            description_count,
        }
    }

    pub fn push(&mut self, entry: Entry) -> Result<(), Error> {
        if !(1..=self.description_count).contains(&entry.description) {
            return Err(incomplete());
        }
        self.samples.push(Sample {
            bytes: entry.offset..entry.offset.saturating_add(entry.length),
            time: self.clock.saturating_add(entry.delay),
            description: (entry.description - 1) as u16,
            is_marked_as_keyframe: entry.is_keyframe,
        })?;
        self.clock = self.clock.saturating_add(entry.duration as i64);
        self.duration += entry.duration;
        Ok(())
    }

    /// This is FFmpeg's average frame rate.
    pub fn frame_rate(&self, ticks_a_second: f64) -> Option<f64> {
        let count = self.samples.list.len() as f64;
        (self.duration > 0).then(|| count * ticks_a_second / self.duration as f64)
    }
}

/// Lists a table's rows of `N` numbers, each `width` bytes wide. A table that is absent has none.
fn rows<'a, const N: usize>(
    tables: &'a [u8],
    kind: &[u8; 4],
    width: usize,
) -> impl Iterator<Item = [usize; N]> + use<'a, N> {
    let table = child(tables, kind).and_then(|table| table.get(4..));
    let mut reader = Reader(table.unwrap_or_default());
    let count = reader.number(4).unwrap_or(0);
    (0..count).map_while(move |_| {
        let mut row = [0; N];
        for number in &mut row {
            *number = reader.number(width)?;
        }
        Some(row)
    })
}

/// Gives a value for each sample from a table of runs.
fn runs<'a>(tables: &'a [u8], kind: &[u8; 4]) -> impl Iterator<Item = usize> + use<'a> {
    rows(tables, kind, 4).flat_map(|[count, value]| std::iter::repeat_n(value, count))
}

/// The length of each sample.
struct Lengths<'a> {
    /// This is 0 if the lengths differ.
    common: usize,
    count: usize,
    each: Reader<'a>,
}

impl<'a> Lengths<'a> {
    fn read(tables: &'a [u8]) -> Option<Self> {
        let mut reader = Reader(child(tables, b"stsz")?);
        reader.full_box_header()?;
        Some(Self {
            common: reader.number(4)?,
            count: reader.number(4)?,
            each: reader,
        })
    }

    fn take(&mut self) -> Option<usize> {
        match self.common {
            0 => self.each.number(4),
            common => Some(common),
        }
    }
}

/// Samples that lie one after another in the file.
struct Chunk {
    offset: usize,
    sample_count: usize,
    description: usize,
}

fn chunks(tables: &[u8]) -> impl Iterator<Item = Chunk> {
    let offsets = rows(tables, b"stco", 4).chain(rows(tables, b"co64", 8));
    // A row holds from the chunk that it names until the next row's.
    let mut changes = rows::<3>(tables, b"stsc", 4).peekable();
    let mut current = [0; 3];
    offsets.zip(1..).map(move |([offset], number)| {
        while let Some(row) = changes.next_if(|&[first, ..]| first <= number) {
            current = row;
        }
        let [_, sample_count, description] = current;
        Chunk {
            offset,
            sample_count,
            description,
        }
    })
}

/// `tables` is the contents of the box `stbl`.
pub fn read(tables: &[u8], timeline: &mut Timeline) -> Result<(), Error> {
    let mut lengths = Lengths::read(tables).ok_or_else(incomplete)?;
    if lengths.count > MAX_FRAMES {
        return Err(too_many_frames());
    }
    let mut durations = runs(tables, b"stts");
    let mut delays = runs(tables, b"ctts");
    let mut keyframes = rows::<1>(tables, b"stss", 4).peekable();
    let are_all_keyframes = keyframes.peek().is_none();
    let mut number = 0;
    for chunk in chunks(tables) {
        let mut offset = chunk.offset;
        for _ in 0..chunk.sample_count.min(lengths.count - number) {
            number += 1;
            let length = lengths.take().ok_or_else(incomplete)?;
            let is_listed = keyframes.next_if(|&[listed]| listed <= number).is_some();
            timeline.push(Entry {
                offset,
                length,
                duration: durations.next().ok_or_else(incomplete)?,
                // Writers store negative delays in either version of the table.
                delay: (delays.next().unwrap_or(0) as i32).into(),
                description: chunk.description,
                is_keyframe: are_all_keyframes || is_listed,
            })?;
            offset += length;
        }
    }
    if number < lengths.count {
        return Err(incomplete());
    }
    Ok(())
}
