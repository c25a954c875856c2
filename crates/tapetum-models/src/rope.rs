//! Rotary position embedding: each frequency turns with one axis of a position.

use std::f32::consts::TAU;

use anyhow::{Result, ensure};
use tapetum_kernels::{Frequency, Rotary};

use crate::checkpoint::Settings;

#[derive(Clone, Debug)]
pub struct Rope {
    /// There is one frequency for each pair of a head's values.
    pub frequencies: Vec<Frequency>,
    /// It multiplies the sines and cosines. `transformers` calls it the attention factor.
    amplitude: f32,
    /// Frequencies for long sequences, in rising order of length.
    pub long: Vec<LongFrequencies>,
    /// Whether the length that chooses among them counts the answer so far, or only the prompt.
    pub length_includes_answer: bool,
}

/// Frequencies that replace the usual ones in a sequence of more than `longer_than` tokens.
#[derive(Clone, Debug)]
pub struct LongFrequencies {
    pub longer_than: usize,
    pub frequencies: Vec<Frequency>,
}

/// Returns `theta^(-i / count)` radians a step for each `i` below `count`, all on one axis.
pub fn geometric(theta: f32, count: usize, axis: u32) -> impl Iterator<Item = Frequency> {
    (0..count).map(move |index| Frequency {
        radians: theta.powf(index as f32 / count as f32).recip(),
        axis,
    })
}

/// Older settings call it `type`.
fn type_key(parameters: &Settings) -> &'static str {
    if parameters.has("rope_type") {
        "rope_type"
    } else {
        "type"
    }
}

impl Rope {
    pub fn new(frequencies: impl IntoIterator<Item = Frequency>) -> Self {
        Self {
            frequencies: frequencies.into_iter().collect(),
            amplitude: 1.0,
            long: Vec::new(),
            length_includes_answer: false,
        }
    }

    /// Returns a model's rotary settings, in the older or the current spelling.
    pub fn parameters(config: &Settings) -> Settings {
        if config.has("rope_scaling") {
            config.section("rope_scaling")
        } else {
            config.section("rope_parameters")
        }
    }

    /// Reads the base of a vision tower's embedding, which gives half of a head's pairs to each of two axes.
    pub fn axial_theta(vision: &Settings, head_size: usize) -> Result<f32> {
        ensure!(
            head_size.is_multiple_of(4),
            "rotary embedding on two axes needs a head size divisible by 4, not {head_size}"
        );
        let parameters = Self::parameters(vision);
        let rope_type = parameters.or("rope_type", "axial".to_owned())?;
        if rope_type != "axial" && rope_type != "default" {
            return Err(parameters.unsupported("rope_type"));
        }
        parameters.or("rope_theta", vision.or("rope_theta", 1e4)?)
    }

    /// Reads an embedding on one axis. `theta` applies unless `parameters` has its own.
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
        let theta = parameters.or("rope_theta", theta)?;
        let mut rope = Self::new(geometric(theta, head_size / 2, 0));
        let key = type_key(parameters);
        let rope_type = parameters.or(key, "default".to_owned())?;
        if rope_type == "proportional" {
            return rope.with_fastest_pairs(parameters);
        }
        parameters.require("partial_rotary_factor", 1.0)?;
        let trained_length =
            parameters.count_or("original_max_position_embeddings", context)? as f32;
        match rope_type.as_str() {
            "default" | "mrope" => {}
            // Dynamic scaling starts past `max_position_embeddings`, which a request never reaches.
            "dynamic" => {}
            "linear" => rope.interpolate(parameters.get("factor")?, |_, _| 1.0),
            "llama3" => rope.scale_as_llama3(parameters, trained_length)?,
            "yarn" => rope.scale_as_yarn(parameters, theta, trained_length, context)?,
            _ => return Err(parameters.unsupported(key)),
        }
        Ok(rope)
    }

    /// Leaves only a share of the pairs turning. Unlike a partial rotation, that moves no pair and changes no
    /// frequency.
    fn with_fastest_pairs(mut self, parameters: &Settings) -> Result<Self> {
        let head_size = self.head_size();
        let share: f64 = parameters.or("partial_rotary_factor", 1.0)?;
        self.frequencies
            .truncate((share * head_size as f64 / 2.0) as usize);
        self.interpolate(parameters.or("factor", 1.0)?, |_, _| 1.0);
        Ok(self.padded_to(head_size))
    }

    /// Interpolates a frequency the more, the fewer turns it makes within the trained length.
    fn scale_as_llama3(&mut self, parameters: &Settings, trained_length: f32) -> Result<()> {
        let low: f32 = parameters.get("low_freq_factor")?;
        let high: f32 = parameters.get("high_freq_factor")?;
        self.interpolate(parameters.get("factor")?, |_, radians| {
            let turns = trained_length * radians / TAU;
            (high - turns) / (high - low)
        });
        Ok(())
    }

    /// Interpolates along a ramp, from the pair that makes `beta_fast` turns within the trained length to the one that
    /// makes `beta_slow`.
    fn scale_as_yarn(
        &mut self,
        parameters: &Settings,
        theta: f32,
        trained_length: f32,
        context: usize,
    ) -> Result<()> {
        parameters.require("truncate", true)?;
        let factor = parameters.or("factor", context as f32 / trained_length)?;
        let head_size = self.head_size() as f32;
        let pair_with =
            |turns: f32| head_size * (trained_length / (turns * TAU)).ln() / (2.0 * theta.ln());
        let fast_turns = parameters.or("beta_fast", 32.0)?;
        let slow_turns = parameters.or("beta_slow", 1.0)?;
        let first = pair_with(fast_turns).floor().max(0.0);
        let last = pair_with(slow_turns).ceil().min(head_size - 1.0);
        self.interpolate(factor, |pair, _| {
            (pair as f32 - first) / (last - first).max(1e-3)
        });
        let growth = |rate: f32| 1.0 + 0.1 * rate * factor.max(1.0).ln();
        let rate = parameters.or("mscale", 0.0)?;
        let common_rate = parameters.or("mscale_all_dim", 0.0)?;
        let amplitude = if rate != 0.0 && common_rate != 0.0 {
            growth(rate) / growth(common_rate)
        } else {
            growth(1.0)
        };
        self.amplitude = parameters.or("attention_factor", amplitude)?;
        Ok(())
    }

    /// Blends each frequency with itself over `factor`. `share` takes a pair's index and frequency, and gives the share
    /// of the slower one, which is clamped to 0..=1.
    fn interpolate(&mut self, factor: f32, share: impl Fn(usize, f32) -> f32) {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let radians = frequency.radians;
            let share = share(pair, radians).clamp(0.0, 1.0);
            frequency.radians = share * (radians / factor) + (1.0 - share) * radians;
        }
    }

    /// Reads Phi-3's LongRoPE, which has one factor for each frequency in short sequences, and another in long ones.
    pub fn read_long(text: &Settings, head_size: usize, context: usize) -> Result<Self> {
        const TRAINED_LENGTH: &str = "original_max_position_embeddings";
        let parameters = Self::parameters(text);
        let theta = parameters.or("rope_theta", text.or("rope_theta", 1e4_f32)?)?;
        let key = type_key(&parameters);
        match parameters.or(key, "default".to_owned())?.as_str() {
            "default" => return Self::read(&parameters, theta, head_size, context),
            "su" | "longrope" => parameters.require("partial_rotary_factor", 1.0)?,
            _ => return Err(parameters.unsupported(key)),
        }
        let trained_length =
            parameters.count_or(TRAINED_LENGTH, text.count_or(TRAINED_LENGTH, 4096)?)?;
        let extension = (context as f64 / trained_length as f64).max(1.0);
        let amplitude = (1.0 + extension.log(trained_length as f64)).sqrt() as f32;
        Ok(Self {
            frequencies: read_factored(&parameters, "short_factor", theta, head_size)?,
            amplitude: parameters.or("attention_factor", amplitude)?,
            long: vec![LongFrequencies {
                longer_than: trained_length,
                frequencies: read_factored(&parameters, "long_factor", theta, head_size)?,
            }],
            length_includes_answer: true,
        })
    }

    /// Adds pairs that never turn, for a model that rotates only a part of each head.
    pub fn padded_to(mut self, head_size: usize) -> Self {
        let still = Frequency {
            radians: 0.0,
            axis: 0,
        };
        self.frequencies.resize(head_size / 2, still);
        self
    }

    pub fn head_size(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// Returns the form that a backend takes, in which the sets of frequencies follow each other.
    pub fn rotary(&self) -> Rotary {
        let mut frequencies = self.frequencies.clone();
        for set in &self.long {
            frequencies.extend(&set.frequencies);
        }
        Rotary {
            pairs: self.frequencies.len(),
            frequencies,
            amplitude: self.amplitude,
        }
    }
}

/// Returns the usual frequencies, each divided by its factor in the list at `key`.
fn read_factored(
    parameters: &Settings,
    key: &str,
    theta: f32,
    head_size: usize,
) -> Result<Vec<Frequency>> {
    let factors: Vec<f32> = parameters.get(key)?;
    ensure!(
        2 * factors.len() == head_size,
        "{} needs one factor for each pair of a head's {head_size} values",
        parameters.name(key)
    );
    let mut frequencies = Vec::new();
    for (pair, factor) in factors.iter().enumerate() {
        let steps_per_radian = factor * theta.powf(pair as f32 / factors.len() as f32);
        frequencies.push(Frequency {
            radians: steps_per_radian.recip(),
            axis: 0,
        });
    }
    Ok(frequencies)
}
