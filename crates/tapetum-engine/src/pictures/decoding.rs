//! Decides which of the queue's pictures are decoded next, within the memory for pixels.
//!
//! Pages, clips and some formats of pictures go through child processes, and one may take as long as
//! its limit allows. So they have a lane of their own, with at most half of the memory, in which a
//! request runs one job at a time.

use std::collections::HashSet;

use tapetum_media::Picture;

use super::queued::{QueuedPicture, Wake};
use super::request::FeatureRequest;
use super::source::Source;
use crate::owner::Owner;

/// This many of the largest pictures hold pixels at one time: the one that is being encoded, and
/// the next. Smaller pictures share the memory that is set aside for those.
pub const LARGEST_AT_ONCE: usize = 2;
/// No decoder takes more for a pixel than four channels of 32 bits and its own copy of them.
const MAX_BYTES_PER_PIXEL: usize = 32;
/// A frame arrives as 8-bit RGB, and is resized through at most three more canvases.
const BYTES_PER_FRAME_PIXEL: usize = 12;
/// A clip is decoded in passes that each leave at most this many bytes of tiles.
const MAX_PASS_BYTES: usize = 64 << 20;
/// A clip gives up its child process between keyframes, but only to a job that is waiting for one.
const JOBS_PER_CHILD: usize = 4;
/// A picture of at most this many pixels is decoded in a few milliseconds.
const SMALL_PIXELS: usize = 1 << 20;

fn is_small(request: &FeatureRequest) -> bool {
    matches!(&request.source, Source::Picture(picture) if picture.size().pixels() <= SMALL_PIXELS)
}

fn pixel_bytes(max_pixels: u64) -> usize {
    (Picture::most_bytes(max_pixels) as usize).saturating_mul(LARGEST_AT_ONCE)
}

/// Returns the bytes to set aside for decoded pictures, if each declares at most `max_pixels`, and
/// for the child processes that render pages and decode clips.
pub fn reserved_pixel_bytes(max_pixels: u64) -> usize {
    pixel_bytes(max_pixels).saturating_add(tapetum_media::most_child_bytes() as usize)
}

/// Returns the bytes that a picture holds from the start of its decoding until it is encoded.
fn held_bytes(request: &FeatureRequest) -> usize {
    match &request.source {
        Source::Picture(_) => {
            let pixels = request.layout.largest_canvas();
            pixels.saturating_mul(MAX_BYTES_PER_PIXEL)
        }
        Source::Frames(group) => {
            3 * group.indices.len() * request.layout.tile_areas().sum::<usize>()
        }
    }
}

/// Returns what a pass through a clip takes beside its tiles, while it works on one frame.
fn working_bytes(request: &FeatureRequest) -> usize {
    match request.source {
        Source::Picture(_) => 0,
        Source::Frames(_) => request.layout.largest_canvas() * BYTES_PER_FRAME_PIXEL,
    }
}

/// What the pictures that hold pixels take now.
#[derive(Default)]
struct Usage {
    bytes: usize,
    quick_pictures: usize,
    /// Whether any of those is small.
    has_small_picture: bool,
    slow_bytes: usize,
    /// The request of each page or group of frames.
    slow_holders: Vec<Owner>,
    /// The requests that have a child process at work.
    slow_decoders: HashSet<Owner>,
}

impl Usage {
    fn add(&mut self, queued: &QueuedPicture) {
        self.bytes += queued.reserved_bytes;
        if !queued.request.source.may_be_slow() {
            self.quick_pictures += 1;
            self.has_small_picture |= is_small(&queued.request);
            return;
        }
        self.slow_bytes += queued.reserved_bytes;
        self.slow_holders.push(queued.request.requester);
        if queued.is_decoding() {
            self.slow_decoders.insert(queued.request.requester);
        }
    }
}

#[derive(Clone, Copy)]
pub struct DecodingLimits {
    /// The bytes that the pictures which hold pixels may take together.
    bytes: usize,
    /// How many pictures may hold pixels, beside those that may be slow.
    pictures: usize,
    /// How many jobs may have a child process, or wait for one.
    slow_jobs: usize,
}

impl DecodingLimits {
    pub fn new(max_pixels: u64, pictures: usize) -> Self {
        Self {
            bytes: pixel_bytes(max_pixels),
            pictures,
            slow_jobs: JOBS_PER_CHILD * tapetum_media::decoding_places(),
        }
    }

    fn most_for_one(self) -> usize {
        self.bytes / LARGEST_AT_ONCE
    }

    /// Starts to decode the first pictures that there is room for.
    pub fn start(self, queue: &mut [QueuedPicture], wake: &Wake) {
        let mut usage = Usage::default();
        for queued in queue.iter().filter(|queued| queued.holds_pixels()) {
            usage.add(queued);
        }
        let mut slow_lane_is_full = self.slow_lane_is_full(&usage);
        for first in 0..queue.len() {
            let request = &queue[first].request;
            let is_slow = request.source.may_be_slow();
            let must_wait = if is_slow {
                slow_lane_is_full || self.has_its_share(request.requester, &usage)
            } else {
                !self.has_quick_place(is_small(request), &usage)
            };
            if must_wait || !queue[first].is_waiting() {
                continue;
            }

            let mut job = self.job(&mut queue[first..]);
            let bytes: usize = job.iter().map(|queued| queued.reserved_bytes).sum();
            if is_slow && usage.slow_bytes + bytes > self.most_for_one() {
                slow_lane_is_full = true;
                continue;
            }
            // Smaller pictures do not overtake this one, or it might never find room.
            if usage.bytes + bytes > self.bytes {
                break;
            }
            QueuedPicture::start_decoding(&mut job, wake);
            for queued in job {
                usage.add(queued);
            }
            slow_lane_is_full |= self.slow_lane_is_full(&usage);
        }
    }

    /// Decoding cannot be interrupted, so while large pictures hold every place, there is one more for
    /// a small one.
    fn has_quick_place(self, is_small: bool, usage: &Usage) -> bool {
        usage.quick_pictures < self.pictures || is_small && !usage.has_small_picture
    }

    fn slow_lane_is_full(self, usage: &Usage) -> bool {
        let holders: HashSet<&Owner> = usage.slow_holders.iter().collect();
        usage.slow_decoders.len() >= self.slow_jobs
            || holders.len() >= self.slow_jobs + self.pictures
    }

    /// A request decodes no further ahead than keeps the encoder busy.
    fn has_its_share(self, requester: Owner, usage: &Usage) -> bool {
        let held = usage
            .slow_holders
            .iter()
            .filter(|&&other| other == requester);
        usage.slow_decoders.contains(&requester) || held.count() >= self.pictures
    }

    /// Returns the first picture of `queue`, with the later groups of frames that the same pass
    /// through a clip can decode, and sets what each would reserve.
    fn job(self, queue: &mut [QueuedPicture]) -> Vec<&mut QueuedPicture> {
        let mut job: Vec<&mut QueuedPicture> = Vec::new();
        let mut room = self.most_for_one();
        let mut tile_bytes = 0;
        for queued in queue.iter_mut().filter(|queued| queued.is_waiting()) {
            let request = &queued.request;
            if let Some(last) = job.last()
                && request.requester != last.request.requester
            {
                continue;
            }
            let bytes = held_bytes(request);
            tile_bytes = bytes.saturating_add(tile_bytes);
            if let Some(last) = job.last()
                && (!request.source.follows(&last.request.source) || tile_bytes > MAX_PASS_BYTES)
            {
                break;
            }
            queued.reserved_bytes = bytes.min(room);
            room -= queued.reserved_bytes;
            job.push(queued);
        }
        // The last group is there for as long as the pass is.
        if let Some(last) = job.last_mut() {
            last.reserved_bytes += working_bytes(&last.request).min(room);
        }
        job
    }
}

#[cfg(test)]
mod tests {
    use super::{DecodingLimits, Usage};

    #[test]
    fn one_small_picture_goes_past_the_large_ones_that_hold_every_place() {
        let limits = DecodingLimits::new(1 << 26, 2);
        let mut usage = Usage {
            quick_pictures: 2,
            ..Usage::default()
        };
        assert!(!limits.has_quick_place(false, &usage));
        assert!(limits.has_quick_place(true, &usage));
        usage.has_small_picture = true;
        assert!(!limits.has_quick_place(true, &usage));
    }
}
