//! The image processor's settings that every family has.

use anyhow::Result;
use serde::Deserialize;
use tapetum_kernels::PatchFormat;
use tapetum_media::Filter;

use crate::checkpoint::Settings;

#[derive(Deserialize)]
#[serde(untagged)]
enum PerChannel {
    Same(f32),
    Each([f32; 3]),
}

#[derive(Clone, Debug)]
pub struct PixelSettings {
    pub filter: Filter,
    rescale: f64,
    pub mean: [f32; 3],
    deviation: [f32; 3],
}

impl PixelSettings {
    /// Maps levels to -1..=1.
    pub const fn symmetric(filter: Filter) -> Self {
        Self {
            filter,
            rescale: 1.0 / 255.0,
            mean: [0.5; 3],
            deviation: [0.5; 3],
        }
    }

    /// Maps levels to 0..=1.
    pub const fn unit(filter: Filter) -> Self {
        Self {
            mean: [0.0; 3],
            deviation: [1.0; 3],
            ..Self::symmetric(filter)
        }
    }

    /// Whether both map levels alike, apart from the rounding of the numbers in their files.
    pub fn normalizes_like(&self, other: &Self) -> bool {
        let gap = |channel, level| self.normalize(channel, level) - other.normalize(channel, level);
        (0..3).all(|channel| gap(channel, 0.0).abs() + gap(channel, 255.0).abs() < 1e-5)
    }

    /// The mean as 8-bit levels, truncated as the processors that pad with it do.
    pub fn mean_colour(&self) -> [u8; 3] {
        self.mean.map(|mean| (f64::from(mean) * 255.0) as u8)
    }

    /// The statistics of CLIP's training pictures.
    pub const fn clip(filter: Filter) -> Self {
        Self {
            mean: [0.481_454_66, 0.457_827_5, 0.408_210_73],
            deviation: [0.268_629_54, 0.261_302_6, 0.275_777_1],
            ..Self::symmetric(filter)
        }
    }

    pub const fn imagenet(filter: Filter) -> Self {
        Self {
            mean: [0.485, 0.456, 0.406],
            deviation: [0.229, 0.224, 0.225],
            ..Self::symmetric(filter)
        }
    }

    /// Reads what the checkpoint gives, with `self` as the defaults.
    pub fn read(mut self, image: &Settings) -> Result<Self> {
        image.require("do_resize", true)?;
        if let Some(number) = image.optional("resample")? {
            self.filter =
                Filter::from_number(number).ok_or_else(|| image.unsupported("resample"))?;
        }
        self.rescale = if image.or("do_rescale", true)? {
            image.or("rescale_factor", self.rescale)?
        } else {
            1.0
        };
        self.mean = read_channels(image, "image_mean", self.mean)?;
        self.deviation = read_channels(image, "image_std", self.deviation)?;
        if !image.or("do_normalize", true)? {
            self.mean = [0.0; 3];
            self.deviation = [1.0; 3];
        }
        Ok(self)
    }

    /// Returns the format of patches that have `side` pixels a side and `frames` frames.
    pub fn patch_format(&self, side: usize, frames: usize) -> PatchFormat {
        let levels = std::array::from_fn(|channel| {
            std::array::from_fn(|level| self.normalize(channel, level as f64))
        });
        PatchFormat {
            side,
            frames,
            levels,
        }
    }

    /// It rounds as `transformers` does, which rescales in f64 and then normalises in f32.
    pub fn normalize(&self, channel: usize, level: f64) -> f32 {
        ((level * self.rescale) as f32 - self.mean[channel]) / self.deviation[channel]
    }
}

fn read_channels(image: &Settings, key: &str, default: [f32; 3]) -> Result<[f32; 3]> {
    Ok(match image.optional(key)? {
        Some(PerChannel::Same(value)) => [value; 3],
        Some(PerChannel::Each(values)) => values,
        None => default,
    })
}
