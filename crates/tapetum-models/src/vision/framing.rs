//! Bringing any picture to the one size that a tower takes.

use anyhow::Result;
use tapetum_media::{Filter, Reframe, Size};

use crate::checkpoint::Settings;

#[derive(Clone, Copy, Debug)]
pub struct Framing {
    /// If set, the shorter side is scaled to this and the middle is cut out. Otherwise the picture is stretched.
    shortest_edge: Option<usize>,
    size: Size,
    filter: Filter,
}

impl Framing {
    pub fn stretch(size: Size, filter: Filter) -> Self {
        Self {
            shortest_edge: None,
            size,
            filter,
        }
    }

    /// `default` is both the shorter side and the crop, where the settings give neither.
    pub fn read(image: &Settings, filter: Filter, default: usize) -> Result<Self> {
        // Older settings give a single number for `size` and for `crop_size`.
        let side = |key: &str, part: &str| match image.value(key) {
            Some(value) if value.is_number() => image.count(key),
            _ => image.section(key).count_or(part, default),
        };
        let sides = |key: &str| anyhow::Ok(Size::new(side(key, "width")?, side(key, "height")?));
        if image.section("size").has("height") {
            if image.or("do_center_crop", false)? && sides("crop_size")? != sides("size")? {
                return Err(image.unsupported("crop_size"));
            }
            return Ok(Self::stretch(sides("size")?, filter));
        }
        image.require("do_center_crop", true)?;
        Ok(Self {
            shortest_edge: Some(side("size", "shortest_edge")?),
            size: sides("crop_size")?,
            filter,
        })
    }

    pub fn size(&self) -> Size {
        self.size
    }

    pub fn step(&self, from: Size) -> Reframe {
        let Some(edge) = self.shortest_edge else {
            return Reframe::resize(self.size, self.filter);
        };
        let shorter = from.width.min(from.height);
        let scaled = Size::new(edge * from.width / shorter, edge * from.height / shorter);
        let margin = |all: usize, kept: usize| (all as isize - kept as isize).div_euclid(2);
        Reframe {
            left: margin(scaled.width, self.size.width),
            top: margin(scaled.height, self.size.height),
            window: self.size,
            ..Reframe::resize(scaled, self.filter)
        }
    }
}
