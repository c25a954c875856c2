//! Finds the options under which pictures fit a budget of tokens.

use tapetum_media::Size;
use tapetum_models::{LayoutOptions, VideoOptions};

use crate::input::OwnSize;

/// No family's reference goes beyond this many pixels a side.
const LARGEST_SIDE: usize = 1 << 16;
/// This is the longer side that `detail: "low"` means in OpenAI's API.
const LOW_DETAIL_SIDE: usize = 512;

/// The options for one picture. Families that know no `max_pixels` get the longer side that it
/// comes to.
pub fn with_own_size(options: &LayoutOptions, own: OwnSize, picture: Size) -> LayoutOptions {
    let longer_side = |pixels: usize| {
        let scale = (pixels as f64 / picture.pixels() as f64).sqrt();
        (picture.width.max(picture.height) as f64 * scale).ceil() as usize
    };
    let side_limits = [
        own.low_detail.then_some(LOW_DETAIL_SIDE),
        own.max_pixels.map(longer_side),
    ];
    options
        .clone()
        .with_pixel_bounds(own.min_pixels, own.max_pixels)
        .with_side_limit(side_limits.into_iter().flatten().min())
}

pub fn with_max_frames(options: &LayoutOptions, frames: usize) -> LayoutOptions {
    options.clone().with_video(VideoOptions {
        max_frames: Some(frames),
        ..VideoOptions::default()
    })
}

/// Searches for the highest limit on a picture's side under which its layout `fits`. If none does,
/// this returns the options of the smallest layout.
pub fn largest_that_fits<E>(
    options: &LayoutOptions,
    fits: impl Fn(&LayoutOptions) -> Result<bool, E>,
) -> Result<LayoutOptions, E> {
    if fits(options)? {
        return Ok(options.clone());
    }
    let capped = |side| options.clone().with_side_limit(Some(side));
    let mut small_enough = 1;
    let mut too_large = options.side_limit.unwrap_or(LARGEST_SIDE);
    while too_large - small_enough > 1 {
        let middle = small_enough.midpoint(too_large);
        if fits(&capped(middle))? {
            small_enough = middle;
        } else {
            too_large = middle;
        }
    }
    Ok(capped(small_enough))
}

/// Returns the largest budget for each picture under which all of them together cost at most
/// `room`. Pictures that cost less than their share leave the rest of it to the others.
pub fn fair_budget(mut costs: Vec<usize>, mut room: usize) -> usize {
    costs.sort_unstable();
    for (index, cost) in costs.iter().enumerate() {
        let share = room / (costs.len() - index);
        if *cost > share {
            return share;
        }
        room -= cost;
    }
    costs.last().copied().unwrap_or(0)
}
