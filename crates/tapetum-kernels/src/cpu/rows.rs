//! Operations on one row at a time: norms and rotary embedding.

use super::census::VALUE_COST;
use super::memory::{Disjoint, values};
use super::pool::Pool;
use crate::simd::Simd;
use crate::simd::math::{activate, clamp};
use crate::{Activation, Bounds, Norm, NormKind, Pointwise};

/// Fewer values than this are not worth a parallel loop, and a task never needs more.
const TASK_VALUES: usize = 16 * 1024;
/// Once there is a loop, its tasks may be this small, so that there are enough for many threads.
const MIN_TASK_VALUES: usize = 1024;
const TASKS_PER_THREAD: usize = 4;
/// Sums over a picture's rows are taken in blocks of this many, and then added up in order.
const SUMMED_ROWS: usize = 64;

/// Calls `work(index, row)` for each row of `out`, on the pool. The last row may be short.
pub fn for_each_row(
    pool: &Pool,
    out: &mut [f32],
    width: usize,
    work: impl Fn(usize, &mut [f32]) + Sync,
) {
    let length = out.len();
    let rows = length.div_ceil(width);
    let rows_per_task = if length <= TASK_VALUES {
        rows.max(1)
    } else {
        let for_threads = rows / (TASKS_PER_THREAD * pool.threads());
        for_threads.clamp(MIN_TASK_VALUES.div_ceil(width), TASK_VALUES.div_ceil(width))
    };
    let task_values = rows_per_task * width;
    let size_of_task = |task: usize| task_values.min(length - task * task_values);
    let cost = |task| size_of_task(task) * VALUE_COST;
    let out = Disjoint::new(out);
    pool.run_costed("rows", rows.div_ceil(rows_per_task), cost, |task, _| {
        // SAFETY: each row belongs to one task.
        let own_rows = unsafe { out.part(task * task_values, size_of_task(task)) };
        for (index, row) in (task * rows_per_task..).zip(own_rows.chunks_mut(width)) {
            work(index, row);
        }
    });
}

/// Calls `work` on pieces of `out`, whatever its rows, so that one wide row is shared too.
pub fn for_each_piece(pool: &Pool, out: &mut [f32], work: impl Fn(&mut [f32]) + Sync) {
    for_each_row(pool, out, MIN_TASK_VALUES, |_, piece| work(piece));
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
    let count = row.len() as f32;
    let first = head % norm.scale.rows() * row.len();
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
            let variance = moment::<S, true>(simd, row, mean) / count;
            let factor = (variance + norm.epsilon).sqrt().recip();
            for (x, scale) in row.iter_mut().zip(scale) {
                *x = (*x - mean) * factor * scale;
            }
            if let Some(shift) = shift {
                add(shift, row);
            }
        },
    );
}

/// For each column, the sum of its values and the sum of their squares.
fn column_sums(pool: &Pool, input: &[f32], width: usize) -> (Vec<f64>, Vec<f64>) {
    let blocks: Vec<_> = input.chunks(SUMMED_ROWS * width).collect();
    let zeros = (vec![0.0; width], vec![0.0; width]);
    let mut parts = vec![zeros.clone(); blocks.len()];
    let cost = |block: usize| blocks[block].len() * VALUE_COST;
    pool.for_each("column sums", &mut parts, cost, |block, (sums, squares)| {
        for row in blocks[block].chunks(width) {
            for ((sum, square), &x) in sums.iter_mut().zip(&mut *squares).zip(row) {
                let x = f64::from(x);
                *sum += x;
                *square += x * x;
            }
        }
    });
    let (mut sums, mut squares) = zeros;
    for (part_sums, part_squares) in parts {
        for column in 0..width {
            sums[column] += part_sums[column];
            squares[column] += part_squares[column];
        }
    }
    (sums, squares)
}

/// For each column, the factor and the offset that normalise it within its group of columns, over
/// all rows.
pub fn group_transform(
    pool: &Pool,
    input: &[f32],
    groups: usize,
    norm: &Norm,
) -> (Vec<f32>, Vec<f32>) {
    let scale = values(&norm.scale);
    let count = (input.len() / groups) as f64;
    let (sums, squares) = column_sums(pool, input, scale.len());
    let size = scale.len() / groups;
    let column = |column: usize| {
        let first_in_group = column / size * size;
        let group_mean =
            |totals: &[f64]| totals[first_in_group..][..size].iter().sum::<f64>() / count;
        let mean = group_mean(&sums);
        let variance = (group_mean(&squares) - mean * mean).max(0.0);
        let factor = f64::from(scale[column]) / (variance + f64::from(norm.epsilon)).sqrt();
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
                let result = match activation {
                    Some(activation) => activate(simd, activation, x),
                    None => x,
                };
                simd.write(&mut out[first..], result);
            }
        },
    );
}

/// Writes `activation(left half) * right half` of one row.
pub fn gate<S: Simd>(simd: S, input: &[f32], activation: Activation, out: &mut [f32]) {
    let (gates, ups) = input.split_at(out.len());
    simd.enter(
        #[inline(always)]
        || {
            for first in (0..out.len()).step_by(S::LANES) {
                let gate = activate(simd, activation, simd.read(&gates[first..], 0.0));
                let up = simd.read(&ups[first..], 0.0);
                simd.write(&mut out[first..], simd.mul(gate, up));
            }
        },
    );
}

/// `out *= activation(factors)`
pub fn multiply<S: Simd>(
    simd: S,
    factors: &[f32],
    activation: Option<Activation>,
    out: &mut [f32],
) {
    simd.enter(
        #[inline(always)]
        || {
            for (out, factors) in out.chunks_mut(S::LANES).zip(factors.chunks(S::LANES)) {
                let mut factors = simd.read(factors, 0.0);
                if let Some(activation) = activation {
                    factors = activate(simd, activation, factors);
                }
                let product = simd.mul(simd.read(out, 0.0), factors);
                simd.write(out, product);
            }
        },
    );
}

pub fn map<S: Simd>(simd: S, function: Pointwise, row: &mut [f32]) {
    simd.enter(
        #[inline(always)]
        || {
            for values in row.chunks_mut(S::LANES) {
                let x = simd.read(values, 0.0);
                let result = match function {
                    Pointwise::Scale(factor) => simd.mul(x, simd.splat(factor)),
                    Pointwise::Clamp { min, max } => clamp(simd, Bounds { min, max }, x),
                    Pointwise::SoftCap(cap) => {
                        // tanh(u) is 2 sigmoid(2u) - 1.
                        let doubled = simd.mul(x, simd.splat(2.0 / cap));
                        let sigmoid = activate(simd, Activation::Sigmoid, doubled);
                        simd.mul_add(sigmoid, simd.splat(2.0 * cap), simd.splat(-cap))
                    }
                };
                simd.write(values, result);
            }
        },
    );
}

/// Rotary embedding of one row's heads, in place. `angles` holds the cosines, then the sines.
pub fn rotate<S: Simd>(simd: S, heads: &mut [f32], angles: &[f32]) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    simd.enter(
        #[inline(always)]
        || {
            for head in heads.chunks_exact_mut(angles.len()) {
                let (low, high) = head.split_at_mut(cosines.len());
                let pairs = low.iter_mut().zip(high);
                for ((low, high), (cos, sin)) in pairs.zip(cosines.iter().zip(sines)) {
                    let rotated_low = *low * cos - *high * sin;
                    let rotated_high = *high * cos + *low * sin;
                    *low = rotated_low;
                    *high = rotated_high;
                }
            }
        },
    );
}

/// Each of a row's streams gains `input`, times its factor.
pub fn add_to_streams<S: Simd>(simd: S, input: &[f32], factors: &[f32], streams: &mut [f32]) {
    simd.enter(
        #[inline(always)]
        || {
            for (stream, factor) in streams.chunks_mut(input.len()).zip(factors) {
                for (out, x) in stream.iter_mut().zip(input) {
                    *out += x * factor;
                }
            }
        },
    );
}

#[inline(always)]
pub fn add(input: &[f32], out: &mut [f32]) {
    for (out, x) in out.iter_mut().zip(input) {
        *out += x;
    }
}
