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
    pub fn read(self, image: &Settings) -> Result<Self> {
        image.require("do_resize", true)?;
        let filter = image.optional("resample")?.map(Filter::from_number);
        let channels = |key, default, neutral| {
            anyhow::Ok(match image.optional(key)? {
                _ if !image.or("do_normalize", true)? => [neutral; 3],
                Some(PerChannel::Same(value)) => [value; 3],
                Some(PerChannel::Each(values)) => values,
                None => default,
            })
        };
        Ok(Self {
            filter: filter
                .unwrap_or(Some(self.filter))
                .ok_or_else(|| image.unsupported("resample"))?,
            rescale: if image.or("do_rescale", true)? {
                image.or("rescale_factor", self.rescale)?
            } else {
                1.0
            },
            mean: channels("image_mean", self.mean, 0.0)?,
            deviation: channels("image_std", self.deviation, 1.0)?,
        })
    }

    /// For patches of `side` pixels and `frames` equal frames.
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

    /// With the roundings of `transformers`: rescaled in f64, then normalised in f32.
    pub fn normalize(&self, channel: usize, level: f64) -> f32 {
        ((level * self.rescale) as f32 - self.mean[channel]) / self.deviation[channel]
    }
}
