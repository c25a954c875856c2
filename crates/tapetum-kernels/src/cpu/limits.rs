//! Measures the hardware's peak arithmetic and memory bandwidth, for benchmarks to compare with.

use std::hint::black_box;
use std::time::Instant;

use super::memory::Region;
use super::pool::Pool;
use crate::Error;
use crate::simd::Simd;

/// The best of several tries, since anything else on the machine only slows one down.
fn shortest_seconds(work: impl Fn()) -> f64 {
    let time = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    };
    (0..8).map(time).fold(f64::MAX, f64::min)
}

/// The rate of multiply-adds from registers, on all threads, in GFLOP/s.
pub fn peak<S: Simd>(simd: S, pool: &Pool) -> f64 {
    const ROUNDS: usize = 10_000_000;
    const CHAINS: usize = 12;
    let seconds = shortest_seconds(|| {
        pool.run(pool.threads(), |_, _| {
            simd.enter(
                #[inline(always)]
                || {
                    let (a, b) = black_box((simd.splat(0.5), simd.splat(1e-3)));
                    let mut sums = black_box([simd.splat(1.0); CHAINS]);
                    for _ in 0..ROUNDS {
                        for sum in &mut sums {
                            *sum = if S::DOT_PAIRS {
                                simd.dot_pairs(a, b, *sum)
                            } else {
                                simd.mul_add(a, b, *sum)
                            };
                        }
                    }
                    black_box(
                        sums.into_iter()
                            .fold(0.0, |total, sum| total + simd.sum(sum)),
                    );
                },
            );
        });
    });
    let flops_per_instruction = S::LANES * if S::DOT_PAIRS { 4 } else { 2 };
    (pool.threads() * ROUNDS * CHAINS * flops_per_instruction) as f64 / seconds / 1e9
}

/// The rate of reading memory, in GB/s. It is the best over one to eight streams for each thread,
/// in a buffer far larger than any cache.
pub fn bandwidth<S: Simd>(simd: S, pool: &Pool) -> Result<f64, Error> {
    const LINE_VALUES: usize = 16;
    let mut region = Region::reserve(1 << 30)?.with_huge_pages();
    region.values_mut::<f32>().fill(1.0);
    let values = region.values::<f32>();
    let rate = |streams: usize| {
        // A stream has an odd number of lines, so that the streams do not share cache sets.
        let lines = (values.len() / pool.threads() / streams / LINE_VALUES - 2) | 1;
        let length = lines * LINE_VALUES;
        let seconds = shortest_seconds(|| {
            pool.run(pool.threads(), |task, _| {
                let part = &values[task * streams * length..][..streams * length];
                simd.enter(
                    #[inline(always)]
                    || {
                        let mut total = simd.splat(0.0);
                        for line in (0..length).step_by(LINE_VALUES) {
                            for stream in 0..streams {
                                // One vector brings in the whole line.
                                let values = &part[stream * length + line..];
                                simd.prefetch(values.as_ptr().cast::<u8>().wrapping_add(1024));
                                total = simd.max(total, simd.read(values, 0.0));
                            }
                        }
                        black_box(simd.sum(total));
                    },
                );
            });
        });
        (pool.threads() * streams * length * 4) as f64 / seconds / 1e9
    };
    Ok([1, 2, 4, 8].map(rate).into_iter().fold(0.0, f64::max))
}
