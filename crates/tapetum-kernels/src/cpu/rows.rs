//! Operations on one row at a time: norms and rotary embedding.

use super::math::activate;
use super::memory::{Disjoint, values};
use super::pool::Pool;
use super::simd::Simd;
use crate::{Activation, Norm, NormKind};

/// Less work than this is not worth handing to another thread.
const TASK_VALUES: usize = 16 * 1024;

/// Calls `work(index, row)` for each row of `out`, on the pool.
pub fn for_each_row(
    pool: &Pool,
    out: &mut [f32],
    width: usize,
    work: impl Fn(usize, &mut [f32]) + Sync,
) {
    let (rows, rows_per_task) = (out.len() / width, TASK_VALUES.div_ceil(width));
    let out = Disjoint::new(out);
    pool.run(rows.div_ceil(rows_per_task), |task, _| {
        for row in task * rows_per_task..rows.min((task + 1) * rows_per_task) {
            // SAFETY: each row belongs to one task.
            work(row, unsafe { out.part(row * width, width) });
        }
    });
}

/// The sum of `(x - centre)^2`, or of `x - centre`, in four interleaved chains.
#[inline(always)]
fn moment<S: Simd, const SQUARED: bool>(simd: S, row: &[f32], centre: f32) -> f32 {
    let mut sums = [simd.splat(0.0); 4];
    for block in row.chunks(4 * S::LANES) {
        for (sum, chunk) in sums.iter_mut().zip(block.chunks(S::LANES)) {
            let x = simd.sub(simd.read(chunk, centre), simd.splat(centre));
            *sum = if SQUARED {
                simd.mul_add(x, x, *sum)
            } else {
                simd.add(x, *sum)
            };
        }
    }
    simd.sum(simd.add(simd.add(sums[0], sums[1]), simd.add(sums[2], sums[3])))
}

/// Normalises in place. `head` picks the row of weights where each head has its own.
pub fn normalize<S: Simd>(simd: S, row: &mut [f32], norm: &Norm, head: usize) {
    let (count, first) = (row.len() as f32, head % norm.scale.rows() * row.len());
    let scale = &values(&norm.scale)[first..];
    let shift = norm.shift.as_ref().map(|shift| &values(shift)[first..]);
    simd.enter(
        #[inline(always)]
        || {
            let mean = if norm.kind == NormKind::Layer {
                moment::<S, false>(simd, row, 0.0) / count
            } else {
                0.0
            };
            let factor = (moment::<S, true>(simd, row, mean) / count + norm.epsilon)
                .sqrt()
                .recip();
            for (x, scale) in row.iter_mut().zip(scale) {
                *x = (*x - mean) * factor * scale;
            }
            if let Some(shift) = shift {
                add(shift, row);
            }
        },
    );
}

/// For each column, the factor and the offset that normalise it within its group of columns, over all rows.
pub fn group_transform(input: &[f32], groups: usize, norm: &Norm) -> (Vec<f32>, Vec<f32>) {
    let (scale, count) = (values(&norm.scale), (input.len() / groups) as f64);
    let (mut sums, mut squares) = (vec![0.0; scale.len()], vec![0.0; scale.len()]);
    for row in input.chunks(scale.len()) {
        for ((sum, square), &x) in sums.iter_mut().zip(&mut squares).zip(row) {
            (*sum, *square) = (*sum + f64::from(x), *square + f64::from(x) * f64::from(x));
        }
    }
    let size = scale.len() / groups;
    let column = |column: usize| {
        let [mean, mean_square] = [&sums, &squares]
            .map(|totals| totals[column / size * size..][..size].iter().sum::<f64>() / count);
        let factor = f64::from(scale[column])
            / ((mean_square - mean * mean).max(0.0) + f64::from(norm.epsilon)).sqrt();
        let shift = norm
            .shift
            .as_ref()
            .map_or(0.0, |shift| values(shift)[column]);
        (factor as f32, (f64::from(shift) - mean * factor) as f32)
    };
    (0..scale.len()).map(column).unzip()
}

/// `activation(input * factors + offsets)`
pub fn transform<S: Simd>(
    simd: S,
    input: &[f32],
    factors: &[f32],
    offsets: &[f32],
    activation: Option<Activation>,
    out: &mut [f32],
) {
    simd.enter(
        #[inline(always)]
        || {
            for first in (0..out.len()).step_by(S::LANES) {
                let x = simd.mul_add(
                    simd.read(&input[first..], 0.0),
                    simd.read(&factors[first..], 0.0),
                    simd.read(&offsets[first..], 0.0),
                );
                simd.write(
                    &mut out[first..],
                    if let Some(activation) = activation {
                        activate(simd, activation, x)
                    } else {
                        x
                    },
                );
            }
        },
    );
}

pub fn gate<S: Simd>(simd: S, input: &[f32], activation: Activation, out: &mut [f32]) {
    let (gates, others) = input.split_at(out.len());
    simd.enter(
        #[inline(always)]
        || {
            for first in (0..out.len()).step_by(S::LANES) {
                let gate = activate(simd, activation, simd.read(&gates[first..], 0.0));
                simd.write(
                    &mut out[first..],
                    simd.mul(gate, simd.read(&others[first..], 0.0)),
                );
            }
        },
    );
}

pub fn rotate<S: Simd>(simd: S, heads: &mut [f32], angles: &[f32]) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    simd.enter(
        #[inline(always)]
        || {
            for head in heads.chunks_exact_mut(angles.len()) {
                let (low, high) = head.split_at_mut(cosines.len());
                for ((low, high), (cos, sin)) in
                    low.iter_mut().zip(high).zip(cosines.iter().zip(sines))
                {
                    (*low, *high) = (*low * cos - *high * sin, *high * cos + *low * sin);
                }
            }
        },
    );
}

#[inline(always)]
pub fn add(input: &[f32], out: &mut [f32]) {
    out.iter_mut().zip(input).for_each(|(out, x)| *out += x);
}
