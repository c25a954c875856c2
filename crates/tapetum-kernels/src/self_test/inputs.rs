//! Checks patches, position tables and rotary angles.

use super::kit::Kit;
use super::trial::{Outcome, Trial};
use crate::{BLANK_PATCH, Frequency, PatchFormat, PatchSource, Pixels, Position, Rotary, Tap};

pub fn patches(trial: &Trial<'_>) -> Outcome {
    // Each case gives a patch's side and frames, and a picture's width and height. The last picture
    // is too large for a small card's scratch buffer.
    for &case @ (side, frames, width, height) in
        trial.cases(1, &[(3, 2, 10, 7), (1, 1, 2, 2), (17, 1, 500, 450)])
    {
        let mut random = fastrand::Rng::with_seed(1);
        let levels: Vec<u8> = (0..3 * width * height).map(|_| random.u8(..)).collect();
        let value = |channel: usize, level: usize| (level as f32 - 100.0) / (1 << channel) as f32;
        let format = PatchFormat {
            side,
            frames,
            levels: std::array::from_fn(|channel| {
                std::array::from_fn(|level| value(channel, level))
            }),
        };
        let values: Vec<f32> = levels
            .iter()
            .enumerate()
            .map(|(at, &level)| value(at % 3, level.into()))
            .collect();
        let last = [height / side - 1, width / side - 1].map(|index| index as u32);
        let patches = [last, BLANK_PATCH, [0, 1], [1, 0]];

        let mut expected = Vec::new();
        for patch in patches {
            for at in 0..format.width() {
                let channel = at / (frames * side * side);
                let y = patch[0] as usize * side + at / side % side;
                let x = patch[1] as usize * side + at % side;
                expected.push(if patch == BLANK_PATCH {
                    0.0
                } else {
                    values[3 * (y * width + x) + channel]
                });
            }
        }
        let sources =
            [Pixels::Levels(&levels), Pixels::Values(&values)].map(|pixels| PatchSource {
                pixels,
                width,
                patches: &patches,
            });
        let mut out = trial.output(2 * expected.len());
        trial.backend.cut_patches(&sources, &format, &mut out);
        trial.compare(&out, &expected.repeat(2), 0.0, case)?;

        // The same levels again, as a narrower picture whose frames differ.
        let width = width / frames;
        let mut expected = Vec::new();
        for at in 0..format.width() {
            let channel = at / (frames * side * side);
            let frame = at / (side * side) % frames;
            let pixel = (side + at / side % side) * width + at % side;
            expected.push(values[3 * (pixel * frames + frame) + channel]);
        }
        let source = PatchSource {
            pixels: Pixels::Frames(&levels),
            width,
            patches: &[[1, 0]],
        };
        let mut out = trial.output(expected.len());
        trial.backend.cut_patches(&[source], &format, &mut out);
        trial.compare(&out, &expected, 0.0, case)?;
    }
    Ok(())
}

pub fn blending(trial: &Trial<'_>) -> Outcome {
    for &case @ (rows, count, width) in trial.cases(1, &[(3, 4, 24), (2, 1, 701), (200, 16, 5)]) {
        let table = trial.noise(1, 7 * width);
        let weights = trial.noise(2, rows * count);
        let taps: Vec<Tap> = (0..)
            .zip(weights)
            .map(|(index, weight)| Tap {
                row: index * 3 % 7,
                weight,
            })
            .collect();
        let mut expected = Vec::new();
        for taps in taps.chunks(count) {
            for column in 0..width {
                let entry = |tap: &Tap| f64::from(table[tap.row as usize * width + column]);
                let terms = taps.iter().map(|tap| entry(tap) * f64::from(tap.weight));
                expected.push(terms.sum::<f64>() as f32);
            }
        }
        let mut out = trial.output(expected.len());
        let table = trial.matrix(&table, width);
        trial.backend.blend_rows(&table, &taps, count, &mut out);
        trial.compare(&out, &expected, 2e-6, case)?;
    }
    Ok(())
}

pub fn angles(trial: &Trial<'_>) -> Outcome {
    for &case @ (rows, pairs) in trial.cases(1, &[(4, 20), (2, 300), (1500, 1)]) {
        let frequency = |index: u32| Frequency {
            radians: match index % 40 {
                7 => 0.0,
                power => 0.7_f32.powi(power as i32),
            },
            axis: index % 3,
        };
        let rotary = Rotary {
            pairs,
            frequencies: (0..2 * pairs as u32).map(frequency).collect(),
            amplitude: 1.25,
        };
        let positions: Vec<Position> = (0..rows)
            .map(|row| Position {
                axes: [1_000_003 - row, row, 977 * row],
                set: row % 2,
            })
            .collect();
        let mut expected = Vec::new();
        for position in &positions {
            let frequencies = &rotary.frequencies[position.set as usize * pairs..][..pairs];
            for wave in [f64::cos, f64::sin] {
                for pair in frequencies {
                    let angle = position.axes[pair.axis as usize] as f32 * pair.radians;
                    let amplitude = if pair.radians == 0.0 { 1.0 } else { 1.25 };
                    expected.push((amplitude * wave(f64::from(angle))) as f32);
                }
            }
        }
        let mut out = trial.output(expected.len());
        trial.backend.angles(&rotary, &positions, &mut out);
        trial.compare(&out, &expected, 1e-6, case)?;
    }
    Ok(())
}
