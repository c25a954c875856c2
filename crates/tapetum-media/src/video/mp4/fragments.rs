//! Lists an MP4 track's samples from its fragments, which a recorder writes as it goes.

use super::tables::{Entry, Timeline, incomplete};
use crate::boxes::{Reader, boxes, child};
use crate::error::Error;

/// A file's tracks are sought among this many.
const MAX_TRACKS: usize = 256;
/// The bytes of a box's header. A fragment is never so large that it needs the long one.
const BOX_HEADER_BYTES: usize = 8;

/// What holds for the samples of a track unless they say otherwise.
#[derive(Clone, Copy)]
struct Defaults {
    track: usize,
    description: usize,
    duration: usize,
    length: usize,
    flags: usize,
}

impl Defaults {
    /// Reads the box `trex`.
    fn read(contents: &[u8]) -> Option<Self> {
        let mut reader = Reader(contents);
        reader.full_box_header()?;
        Some(Self {
            track: reader.number(4)?,
            description: reader.number(4)?,
            duration: reader.number(4)?,
            length: reader.number(4)?,
            flags: reader.number(4)?,
        })
    }
}

/// A box whose flags say which of its fields are there.
struct OptionalFields<'a> {
    reader: Reader<'a>,
    flags: usize,
}

impl<'a> OptionalFields<'a> {
    fn new(contents: &'a [u8]) -> Option<Self> {
        let mut reader = Reader(contents);
        let flags = reader.full_box_header()?.flags;
        Some(Self { reader, flags })
    }

    fn has(&self, flag: usize) -> bool {
        self.flags & flag != 0
    }

    /// Reads four bytes if the flag is set.
    fn number_or(&mut self, flag: usize, default: usize) -> Option<usize> {
        if self.has(flag) {
            self.reader.number(4)
        } else {
            Some(default)
        }
    }
}

/// One track's part of a fragment.
struct TrackFragment {
    defaults: Defaults,
    /// Where in the file its runs' offsets count from.
    base: usize,
}

impl TrackFragment {
    /// Reads the box `tfhd`. The previous track's data end at `data_end`.
    fn read(header: &[u8], tracks: &[Defaults], start: usize, data_end: usize) -> Option<Self> {
        const HAS_BASE: usize = 0x1;
        const HAS_DESCRIPTION: usize = 0x2;
        const HAS_DURATION: usize = 0x8;
        const HAS_LENGTH: usize = 0x10;
        const HAS_FLAGS: usize = 0x20;
        const COUNTS_FROM_FRAGMENT: usize = 0x2_0000;

        let mut fields = OptionalFields::new(header)?;
        let track = fields.reader.number(4)?;
        let usual = tracks.iter().find(|defaults| defaults.track == track)?;
        let base = if fields.has(HAS_BASE) {
            fields.reader.number(8)?
        } else if fields.has(COUNTS_FROM_FRAGMENT) {
            start
        } else {
            data_end
        };
        let defaults = Defaults {
            track,
            description: fields.number_or(HAS_DESCRIPTION, usual.description)?,
            duration: fields.number_or(HAS_DURATION, usual.duration)?,
            length: fields.number_or(HAS_LENGTH, usual.length)?,
            flags: fields.number_or(HAS_FLAGS, usual.flags)?,
        };
        Some(Self { defaults, base })
    }
}

/// The box `trun`, which lists samples that lie one after another.
struct Run<'a> {
    fields: OptionalFields<'a>,
    defaults: Defaults,
    count: usize,
    /// Where the next sample starts.
    offset: usize,
    /// The next sample's flags, unless it has its own. The first one's may differ from the rest.
    flags: usize,
}

impl<'a> Run<'a> {
    const HAS_OFFSET: usize = 0x1;
    const HAS_FIRST_FLAGS: usize = 0x4;
    const HAS_DURATIONS: usize = 0x100;
    const HAS_LENGTHS: usize = 0x200;
    const HAS_FLAGS: usize = 0x400;
    const HAS_DELAYS: usize = 0x800;

    /// The previous run's data end at `data_end`.
    fn read(contents: &'a [u8], fragment: &TrackFragment, data_end: usize) -> Option<Self> {
        let mut fields = OptionalFields::new(contents)?;
        let count = fields.reader.number(4)?;
        let offset = if fields.has(Self::HAS_OFFSET) {
            let distance = fields.reader.signed(4)?;
            fragment.base.checked_add_signed(distance as isize)?
        } else {
            data_end
        };
        Some(Self {
            flags: fields.number_or(Self::HAS_FIRST_FLAGS, fragment.defaults.flags)?,
            fields,
            defaults: fragment.defaults,
            count,
            offset,
        })
    }

    fn take(&mut self) -> Option<Entry> {
        const IS_NO_KEYFRAME: usize = 0x1_0000;
        let fields = &mut self.fields;
        let entry = Entry {
            offset: self.offset,
            description: self.defaults.description,
            duration: fields.number_or(Self::HAS_DURATIONS, self.defaults.duration)?,
            length: fields.number_or(Self::HAS_LENGTHS, self.defaults.length)?,
            is_keyframe: fields.number_or(Self::HAS_FLAGS, self.flags)? & IS_NO_KEYFRAME == 0,
            delay: (fields.number_or(Self::HAS_DELAYS, 0)? as i32).into(),
        };
        self.offset = self.offset.checked_add(entry.length)?;
        self.flags = self.defaults.flags;
        Some(entry)
    }

    /// Passes over another track's samples, in a time that the box's own size bounds.
    fn skip(&mut self) -> Option<()> {
        if self.fields.has(Self::HAS_LENGTHS) {
            return (0..self.count).try_for_each(|_| self.take().map(drop));
        }
        let length = self.count.checked_mul(self.defaults.length)?;
        self.offset = self.offset.checked_add(length)?;
        Some(())
    }
}

/// `extension` is the contents of the box `mvex`, and `track` the id of the video track.
pub fn read(
    file: &[u8],
    extension: &[u8],
    track: usize,
    timeline: &mut Timeline,
) -> Result<(), Error> {
    let tracks: Vec<Defaults> = boxes(extension)
        .filter(|found| found.kind == b"trex")
        .filter_map(|found| Defaults::read(found.contents))
        .take(MAX_TRACKS)
        .collect();
    let mut end = 0;
    for found in boxes(file) {
        let contents_start = found.contents.as_ptr().addr() - file.as_ptr().addr();
        if found.kind == b"moof" {
            let start = contents_start - BOX_HEADER_BYTES;
            read_fragment(found.contents, start, &tracks, track, timeline)?;
        }
        end = contents_start + found.contents.len();
    }
    // Some phones append data of their own, so only a fragment that is cut short counts.
    if let Some(b"moof" | b"mdat") = file.get(end + 4..end + BOX_HEADER_BYTES) {
        return Err(Error::Damaged("its last fragment is incomplete".into()));
    }
    Ok(())
}

/// `start` is where the fragment's box lies in the file.
fn read_fragment(
    contents: &[u8],
    start: usize,
    tracks: &[Defaults],
    track: usize,
    timeline: &mut Timeline,
) -> Result<(), Error> {
    let mut data_end = start;
    for part in boxes(contents).filter(|found| found.kind == b"traf") {
        let header = child(part.contents, b"tfhd").ok_or_else(incomplete)?;
        let fragment = TrackFragment::read(header, tracks, start, data_end);
        let fragment = fragment.ok_or_else(incomplete)?;
        let is_video = fragment.defaults.track == track;
        if is_video && let Some(time) = decode_time(part.contents) {
            timeline.clock = time;
        }
        data_end = fragment.base;
        for run in boxes(part.contents).filter(|found| found.kind == b"trun") {
            let mut run = Run::read(run.contents, &fragment, data_end).ok_or_else(incomplete)?;
            if is_video {
                for _ in 0..run.count {
                    timeline.push(run.take().ok_or_else(incomplete)?)?;
                }
            } else {
                run.skip().ok_or_else(incomplete)?;
            }
            data_end = run.offset;
        }
    }
    Ok(())
}

/// When the first sample of a track's part is decoded, if it says so.
fn decode_time(part: &[u8]) -> Option<i64> {
    let mut reader = Reader(child(part, b"tfdt")?);
    let width = reader.full_box_header()?.time_width();
    Some(reader.number(width)? as i64)
}
