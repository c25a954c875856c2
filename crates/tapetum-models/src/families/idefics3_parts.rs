//! What Idefics2, Idefics3 and SmolVLM2's video have in common.

use tapetum_media::Size;

use super::common::aspect_ratio;

/// The reference never scales a picture beyond this, whatever its settings say.
pub const MAX_EDGE: usize = 4096;
/// The token that stands before and after a picture, and between its tiles.
pub const WRAPPER: &str = "<fake_token_around_image>";

/// Sets the longer side to `long`, and the other in proportion: truncated, then passed through `adjust`.
///
/// The reference goes through the aspect ratio in floating point, so the same side can come back one pixel less.
pub fn with_long_side(size: Size, long: usize, adjust: impl Fn(usize) -> usize) -> Size {
    let aspect = aspect_ratio(size);
    if size.width >= size.height {
        Size::new(long, adjust((long as f64 / aspect) as usize).max(1))
    } else {
        Size::new(adjust((long as f64 * aspect) as usize).max(1), long)
    }
}
