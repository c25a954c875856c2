//! Choosing a layout within a budget of tokens.

use tapetum_media::Size;
use tapetum_models::LayoutOptions;

use crate::input::OwnSize;

/// No family's reference goes beyond this many pixels a side.
const LARGEST_SIDE: usize = 1 << 16;
/// What `detail: "low"` means in OpenAI's API.
const LOW_DETAIL_SIDE: usize = 512;

/// The options for one picture. Families that know no `max_pixels` get the longer side that it comes to.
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

/// The options of the largest layout that costs at most `budget`, or of the smallest if none does.
pub fn within<E>(
    options: &LayoutOptions,
    budget: usize,
    cost: impl Fn(&LayoutOptions) -> Result<usize, E>,
) -> Result<LayoutOptions, E> {
    if cost(options)? <= budget {
        return Ok(options.clone());
    }
    let capped = |side| options.clone().with_side_limit(Some(side));
    let (mut fits, mut too_large) = (1, options.side_limit.unwrap_or(LARGEST_SIDE));
    while too_large - fits > 1 {
        let middle = fits.midpoint(too_large);
        *(if cost(&capped(middle))? <= budget {
            &mut fits
        } else {
            &mut too_large
        }) = middle;
    }
    Ok(capped(fits))
}

/// The largest budget for each picture under which all of them together cost at most `room`. Those that cost less
/// than their share leave the rest to the others.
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
