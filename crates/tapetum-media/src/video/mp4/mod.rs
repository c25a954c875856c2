//! Finds the video track of an MP4 or MOV file (ISO 14496-12).
//!
//! `re_mp4` 0.5 cannot do this for us. It takes each duration from the next sample, drops the times
//! and offsets of later fragments, panics on short tables, allocates whatever a table claims, and
//! fails with any track that it cannot parse.

mod description;
mod fragments;
mod tables;

use image::metadata::Orientation;

use self::tables::{Timeline, incomplete};
use super::track::{Edit, MAX_FRAMES, Track};
use crate::boxes::{Reader, boxes, child};
use crate::error::Error;
use crate::orientation::Transform;

/// Whether `kind` starts with the type of a box that a QuickTime file may have first.
pub fn starts_old_movie(kind: &[u8]) -> bool {
    let kinds = [b"moov", b"mdat", b"wide", b"free", b"skip"];
    kinds.iter().any(|first| kind.starts_with(*first))
}

pub fn read_track(file: &[u8]) -> Result<Track, Error> {
    let Some(movie) = child(file, b"moov") else {
        let cause = "it has no index of its frames, as when a recording or a download is stopped";
        return Err(Error::Damaged(cause.into()));
    };
    let track = video_track(movie)?;
    let header = TrackHeader::read(track).ok_or_else(incomplete)?;
    let media_header = descend(track, &[b"mdia", b"mdhd"]);
    let ticks_a_second = media_header.and_then(timescale).ok_or_else(incomplete)?;
    let table = descend(track, &[b"mdia", b"minf", b"stbl"]).ok_or_else(incomplete)?;
    let descriptions = description::read_all(table)?;

    let mut timeline = Timeline::new(file, descriptions.len());
    tables::read(table, &mut timeline)?;
    let edits = match child(movie, b"mvex") {
        // FFmpeg does not cut a file that has fragments by its edits.
        Some(extension) => {
            fragments::read(file, extension, header.id, &mut timeline)?;
            Vec::new()
        }
        None => read_edits(movie, track, ticks_a_second).ok_or_else(incomplete)?,
    };
    Ok(Track {
        descriptions,
        frame_rate: timeline.frame_rate(ticks_a_second as f64),
        samples: timeline.samples.list,
        ticks_a_second: ticks_a_second as f64,
        edits,
        orientation: header.orientation,
    })
}

/// Follows a path of boxes, each inside the one before.
fn descend<'a>(bytes: &'a [u8], path: &[&[u8; 4]]) -> Option<&'a [u8]> {
    path.iter()
        .try_fold(bytes, |parent, kind| child(parent, *kind))
}

/// Takes the first video track that is enabled. The others hold previews, or chapters' pictures.
fn video_track(movie: &[u8]) -> Result<&[u8], Error> {
    let tracks = boxes(movie).filter(|found| found.kind == b"trak");
    let videos = tracks.map(|track| track.contents).filter(|track| {
        let handler = descend(track, &[b"mdia", b"hdlr"]);
        handler.and_then(|fields| fields.get(8..12)) == Some(b"vide")
    });
    let is_enabled = |track| TrackHeader::read(track).is_some_and(|header| header.is_enabled);
    let chosen = videos.min_by_key(|track| !is_enabled(track));
    chosen.ok_or(Error::NoVideoTrack)
}

/// Reads the ticks in a second from the header of a movie or of a track's media.
fn timescale(header: &[u8]) -> Option<usize> {
    let mut reader = Reader(header);
    let width = reader.full_box_header()?.time_width();
    let _created_and_modified = reader.bytes(2 * width)?;
    reader.number(4).filter(|&ticks| ticks > 0)
}

struct TrackHeader {
    id: usize,
    is_enabled: bool,
    orientation: Orientation,
}

impl TrackHeader {
    fn read(track: &[u8]) -> Option<Self> {
        let mut reader = Reader(child(track, b"tkhd")?);
        let header = reader.full_box_header()?;
        let width = header.time_width();
        let _created_and_modified = reader.bytes(2 * width)?;
        let id = reader.number(4)?;
        let _duration_layer_and_volume = reader.bytes(4 + width + 16)?;
        let a = reader.signed(4)?;
        let b = reader.signed(4)?;
        let _perspective = reader.signed(4)?;
        let c = reader.signed(4)?;
        let d = reader.signed(4)?;
        Some(Self {
            id,
            is_enabled: header.flags & 1 != 0,
            orientation: Transform { a, b, c, d }.nearest_orientation(),
        })
    }
}

fn read_edits(movie: &[u8], track: &[u8], track_ticks: usize) -> Option<Vec<Edit>> {
    let Some(list) = descend(track, &[b"edts", b"elst"]) else {
        return Some(Vec::new());
    };
    let movie_ticks = timescale(child(movie, b"mvhd")?)?;
    let mut reader = Reader(list);
    let width = reader.full_box_header()?.time_width();
    let count = reader.number(4).filter(|&count| count <= MAX_FRAMES)?;
    let mut edits = Vec::new();
    let mut start: i64 = 0;
    for _ in 0..count {
        let in_movie_ticks = reader.number(width)? as f64;
        let first = reader.signed(width)?;
        let _rate = reader.number(4)?;
        let mut duration =
            (in_movie_ticks * track_ticks as f64 / movie_ticks as f64).round() as i64;
        // A writer that did not know the length leaves it out.
        if duration == 0 && count == 1 {
            duration = i64::MAX;
        }
        // A negative time stands for a pause.
        if first >= 0 {
            let times = first..first.saturating_add(duration);
            edits.push(Edit { times, start });
        }
        start = start.saturating_add(duration);
    }
    Some(edits)
}
