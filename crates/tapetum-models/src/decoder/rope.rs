//! Rotary position embedding: each frequency turns with one axis of a position.

use std::f32::consts::TAU;

use anyhow::{Result, ensure};
use tapetum_kernels::{Frequency, Rotary};

use crate::checkpoint::Settings;

#[derive(Clone, Debug)]
pub struct Rope {
    /// Radians a step, and the axis, for each pair of a head's values.
    pub frequencies: Vec<(f32, usize)>,
    amplitude: f32,
    /// Frequencies that replace those for sequences longer than each length, in rising order.
    pub stretched: Vec<(usize, Vec<(f32, usize)>)>,
    /// Whether that length counts the answer so far, or only the prompt.
    pub stretches_in_answers: bool,
}

/// `theta^(-i / count)` for each `i` below `count`.
pub fn geometric(theta: f32, count: usize) -> impl Iterator<Item = f32> + Clone {
    (0..count).map(move |index| theta.powf(index as f32 / count as f32).recip())
}

impl Rope {
    pub fn new(frequencies: impl IntoIterator<Item = (f32, usize)>) -> Self {
        Self {
            frequencies: frequencies.into_iter().collect(),
            amplitude: 1.0,
            stretched: Vec::new(),
            stretches_in_answers: false,
        }
    }

    /// A model's rotary settings, in the older or the current spelling.
    pub fn parameters(config: &Settings) -> Settings {
        config.section(if config.has("rope_scaling") {
            "rope_scaling"
        } else {
            "rope_parameters"
        })
    }

    /// The base of a vision tower's embedding, which gives half of a head's pairs to each of two axes.
    pub fn axial_theta(vision: &Settings, head_size: usize) -> Result<f32> {
        ensure!(
            head_size.is_multiple_of(4),
            "rotary embedding on two axes needs a head size divisible by 4, not {head_size}"
        );
        let parameters = Self::parameters(vision);
        if !["axial", "default"].contains(&parameters.or("rope_type", "axial".to_owned())?.as_str())
        {
            return Err(parameters.unsupported("rope_type"));
        }
        parameters.or("rope_theta", vision.or("rope_theta", 1e4)?)
    }

    /// On one axis. `theta` applies unless `parameters` has its own.
    pub fn read(
        parameters: &Settings,
        theta: f32,
        head_size: usize,
        context: usize,
    ) -> Result<Self> {
        ensure!(
            head_size.is_multiple_of(2),
            "rotary embedding needs an even head size, not {head_size}"
        );
        parameters.require("partial_rotary_factor", 1.0)?;
        let theta = parameters.or("rope_theta", theta)?;
        let mut rope = Self::new(geometric(theta, head_size / 2).map(|frequency| (frequency, 0)));
        let key = if parameters.has("rope_type") {
            "rope_type"
        } else {
            "type"
        };
        let trained = parameters.count_or("original_max_position_embeddings", context)? as f32;
        match parameters.or(key, "default".to_owned())?.as_str() {
            "default" | "mrope" => {}
            // Dynamic scaling starts past `max_position_embeddings`, which a request never reaches.
            "dynamic" => {}
            "linear" => rope.slow_down(parameters.get("factor")?, |_, _| 1.0),
            "llama3" => {
                let (low, high): (f32, f32) = (
                    parameters.get("low_freq_factor")?,
                    parameters.get("high_freq_factor")?,
                );
                rope.slow_down(parameters.get("factor")?, |_, frequency| {
                    (high - trained * frequency / TAU) / (high - low)
                });
            }
            "yarn" => {
                parameters.forbid("mscale_all_dim")?;
                parameters.require("truncate", true)?;
                let factor = parameters.or("factor", context as f32 / trained)?;
                let index_of = |turns: f32| {
                    head_size as f32 * (trained / (turns * TAU)).ln() / (2.0 * theta.ln())
                };
                let first = index_of(parameters.or("beta_fast", 32.0)?).floor().max(0.0);
                let last = index_of(parameters.or("beta_slow", 1.0)?)
                    .ceil()
                    .min(head_size as f32 - 1.0);
                rope.slow_down(factor, |index, _| {
                    (index as f32 - first) / (last - first).max(1e-3)
                });
                rope.amplitude =
                    parameters.or("attention_factor", 1.0 + 0.1 * factor.max(1.0).ln())?;
            }
            _ => return Err(parameters.unsupported(key)),
        }
        Ok(rope)
    }

    /// Phi-3's LongRoPE, which has one factor for each frequency in short sequences, and another in long ones.
    pub fn read_long(text: &Settings, head_size: usize, context: usize) -> Result<Self> {
        let parameters = Self::parameters(text);
        let theta = parameters.or("rope_theta", text.or("rope_theta", 1e4_f32)?)?;
        let key = if parameters.has("rope_type") {
            "rope_type"
        } else {
            "type"
        };
        match parameters.or(key, "default".to_owned())?.as_str() {
            "default" => return Self::read(&parameters, theta, head_size, context),
            "su" | "longrope" => parameters.require("partial_rotary_factor", 1.0)?,
            _ => return Err(parameters.unsupported(key)),
        }
        let frequencies = |key| {
            let factors: Vec<f32> = parameters.get(key)?;
            ensure!(
                2 * factors.len() == head_size,
                "{} needs one factor for each pair of a head's {head_size} values",
                parameters.name(key)
            );
            let period =
                |index: usize| factors[index] * theta.powf(index as f32 / factors.len() as f32);
            Ok((0..factors.len())
                .map(|index| (period(index).recip(), 0))
                .collect())
        };
        let trained = parameters.count_or(
            "original_max_position_embeddings",
            text.count_or("original_max_position_embeddings", 4096)?,
        )?;
        let amplitude = (1.0
            + (context as f64 / trained as f64)
                .max(1.0)
                .log(trained as f64))
        .sqrt() as f32;
        Ok(Self {
            frequencies: frequencies("short_factor")?,
            amplitude: parameters.or("attention_factor", amplitude)?,
            stretched: vec![(trained, frequencies("long_factor")?)],
            stretches_in_answers: true,
        })
    }

    /// Blends each frequency with itself over `factor`, by a share that is clamped to 0..=1.
    fn slow_down(&mut self, factor: f32, share: impl Fn(usize, f32) -> f32) {
        for (index, (frequency, _)) in self.frequencies.iter_mut().enumerate() {
            let share = share(index, *frequency).clamp(0.0, 1.0);
            *frequency = share * (*frequency / factor) + (1.0 - share) * *frequency;
        }
    }

    pub fn head_size(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// In the form that a backend takes.
    pub fn rotary(&self) -> Rotary {
        let sets = [&self.frequencies]
            .into_iter()
            .chain(self.stretched.iter().map(|(_, frequencies)| frequencies));
        let frequencies = sets
            .flatten()
            .map(|&(radians, axis)| Frequency {
                radians,
                axis: axis as u32,
            })
            .collect();
        Rotary {
            pairs: self.frequencies.len(),
            frequencies,
            amplitude: self.amplitude,
        }
    }
}
