//! Attention, over segments and over the paged cache.

use std::ops::Range;

use super::{Depth, Kit, Outcome, Trial};
use crate::{
    Accelerator, DType, Finish, Fused, Heads, KvCache, KvShape, Matrix, PAGE_TOKENS, PagedBatch,
    PagedRun, Segment, Tensor, reference,
};

/// Query heads, key heads, head size. Each of the first seven has a kernel of its own on a card.
const HEADS: [(usize, usize, usize); 12] = [
    (2, 1, 64),
    (1, 1, 72),
    (1, 1, 96),
    (1, 1, 104),
    (1, 1, 128),
    (1, 1, 256),
    (1, 1, 300),
    (1, 1, 1),
    (9, 3, 13),
    (7, 1, 80),
    (70, 1, 8),
    (3, 3, 64),
];

const MOST_KEY_BYTES: usize = 300_000;

/// The heads to test: the model's own sizes, with at most two query heads since kernels do not
/// differ by their number.
pub fn cases(depth: Depth, of_model: &[Heads]) -> Vec<Heads> {
    let mut shapes: Vec<_> = of_model
        .iter()
        .map(|heads| ((heads.query / heads.key_value).min(2), 1, heads.size))
        .collect();
    if depth == Depth::Thorough {
        shapes.extend(HEADS);
    }
    // A sharp softmax, in which the running maximum matters.
    let sharp = |(query, key_value, size)| Heads {
        scale: 6.0 / (size as f32).sqrt(),
        ..Heads::new(query, key_value, size)
    };
    shapes.sort_unstable();
    shapes.dedup();
    shapes.into_iter().map(sharp).collect()
}

/// The softmax's weights may be rounded to the backend's type.
fn tolerance(trial: &Trial<'_>) -> f32 {
    1e-5 + trial.rounding()
}

fn expected(
    fused: &[f32],
    heads: Heads,
    rows: Range<usize>,
    visible: impl Fn(usize) -> Option<Range<usize>>,
) -> Vec<f32> {
    let part = |first: usize| {
        fused
            .chunks(heads.fused_width())
            .flat_map(|row| &row[first..][..heads.key_width()])
            .copied()
            .collect::<Vec<_>>()
    };
    let keys = part(heads.query_width());
    let values = part(heads.query_width() + heads.key_width());
    let attend = |row: usize| match visible(row) {
        Some(visible) => reference::attend(
            &fused[row * heads.fused_width()..][..heads.query_width()],
            &keys,
            &values,
            heads,
            visible,
        ),
        None => vec![0.0; heads.query_width()],
    };
    rows.flat_map(attend).collect()
}

/// Random rows of queries, keys and values, and how attention is to rotate them.
struct Rows {
    heads: Heads,
    fused: Vec<f32>,
    /// Quarter turns, which round nothing. Empty for an odd head size.
    angles: Vec<f32>,
    /// `fused` after the rotation.
    rotated: Vec<f32>,
}

impl Rows {
    fn new(trial: &Trial<'_>, seed: u64, heads: Heads, count: usize) -> Self {
        let fused = trial.noise(seed, count * heads.fused_width());
        let mut rows = Self {
            heads,
            rotated: fused.clone(),
            fused,
            angles: Vec::new(),
        };
        if !heads.size.is_multiple_of(2) {
            return rows;
        }
        let mut random = fastrand::Rng::with_seed(seed);
        for row in rows.rotated.chunks_mut(heads.fused_width()) {
            let turns: Vec<usize> = (0..heads.size / 2).map(|_| random.usize(..4)).collect();
            let cosines = turns.iter().map(|&turn| [1.0, 0.0, -1.0, 0.0][turn]);
            let angles: Vec<f32> = cosines
                .chain(turns.iter().map(|&turn| [0.0, 1.0, 0.0, -1.0][turn]))
                .collect();
            for head in row
                .chunks_mut(heads.size)
                .take(heads.query + heads.key_value)
            {
                head.copy_from_slice(&reference::rotate(head, &angles));
            }
            rows.angles.extend(angles);
        }
        rows
    }

    fn fused_of(&self, rows: Range<usize>) -> &[f32] {
        &self.fused[rows.start * self.heads.fused_width()..rows.end * self.heads.fused_width()]
    }

    fn angles_of(&self, rows: Range<usize>) -> &[f32] {
        self.angles
            .get(rows.start * self.heads.size..rows.end * self.heads.size)
            .unwrap_or_default()
    }
}

/// On a card, the number of a segment's query rows chooses its kernel. Each kernel here gets keys
/// enough to go round its loop, and so to rescale its sums, several times.
pub fn segments(trial: &Trial<'_>) -> Outcome {
    let segment = |queries, keys| Segment { queries, keys };
    for &heads in trial.heads {
        let rows_for = |slots: usize| slots.div_ceil(heads.query / heads.key_value);
        // Wider keys go in smaller blocks, so fewer of them do as well.
        let keys = (MOST_KEY_BYTES / (heads.size * trial.backend.dtype().bytes())).min(1100);
        let short = [
            segment(0..1, 0..1),
            segment(2..5, 1..keys),
            segment(5..5 + rows_for(70), 5..150),
        ];
        let long = [segment(0..rows_for(130), 35..keys.min(690))];
        for segments in [&short[..], &long] {
            let count = segments
                .iter()
                .map(|segment| segment.keys.end)
                .fold(0, usize::max);
            let rows = Rows::new(trial, 1, heads, count);
            let mut matrix = trial.matrix(&rows.fused, heads.fused_width());
            let angles = (!rows.angles.is_empty()).then(|| trial.matrix(&rows.angles, heads.size));
            let mut out = trial.output(count * heads.query_width());
            trial.backend.attend_fused(
                Fused {
                    matrix: &mut matrix,
                    heads,
                    angles: angles.as_ref(),
                },
                segments,
                &mut out,
            );
            let keys_of = |row| {
                segments
                    .iter()
                    .find(|segment| segment.queries.contains(&row))
                    .map(|found| found.keys.clone())
            };
            trial.compare(
                &out,
                &expected(&rows.rotated, heads, 0..count, keys_of),
                tolerance(trial),
                (heads, segments),
            )?;
        }
    }
    Ok(())
}

type Mask = fn(usize) -> Range<usize>;

/// Two sequences on scattered pages that first held NaN.
struct Pair<'a> {
    trial: &'a Trial<'a>,
    heads: Heads,
    mask: Mask,
    sequences: [Rows; 2],
    cache: KvCache,
    input: Matrix,
    angles: Matrix,
    out: Matrix,
}

impl<'a> Pair<'a> {
    const PAGES: [[u32; 5]; 2] = [[9, 2, 5, 0, 7], [1, 8, 3, 6, 4]];

    fn new(trial: &'a Trial<'a>, heads: Heads, tokens: usize, mask: Mask) -> Result<Self, String> {
        let backend = trial.backend;
        let width = heads.fused_width();
        let rows = (2 * tokens).max(PAGE_TOKENS);
        let shape = KvShape {
            layers: 2,
            heads: heads.key_value,
            head_size: heads.size,
        };
        let mut cache = backend
            .kv_cache(shape, 10)
            .map_err(|error| error.to_string())?;
        let mut out = trial.output(rows * heads.query_width());
        let runs = [PagedRun {
            rows: 0..PAGE_TOKENS,
            start: 0,
            pages: &[0],
        }];
        let batch = PagedBatch {
            runs: &runs,
            visible: &vec![0..1; PAGE_TOKENS],
        };
        let mut poison = trial.matrix(&vec![f32::NAN; PAGE_TOKENS * width], width);
        backend.attend_paged(
            Fused {
                matrix: &mut poison,
                heads,
                angles: None,
            },
            batch,
            &mut cache,
            1,
            &mut out,
        );
        (1..10).for_each(|page| backend.copy_page(&mut cache, 0, page));
        let sequences = [1, 2].map(|seed| Rows::new(trial, seed, heads, tokens));
        let input = trial.output(rows * width);
        Ok(Self {
            trial,
            heads,
            mask,
            sequences,
            cache,
            input,
            angles: trial.output(rows * heads.size),
            out,
        })
    }

    fn step(&mut self, tokens: Range<usize>) {
        let backend = self.trial.backend;
        let count = tokens.len();
        let fused = self
            .sequences
            .each_ref()
            .map(|rows| rows.fused_of(tokens.clone()))
            .concat();
        backend.upload(&fused, self.heads.fused_width(), &mut self.input);
        let angles = self
            .sequences
            .each_ref()
            .map(|rows| rows.angles_of(tokens.clone()))
            .concat();
        backend.upload(&angles, self.heads.size, &mut self.angles);
        let runs = [0, 1].map(|at| PagedRun {
            rows: at * count..(at + 1) * count,
            start: tokens.start,
            pages: &Self::PAGES[at],
        });
        let visible: Vec<_> = tokens.clone().chain(tokens).map(self.mask).collect();
        backend.attend_paged(
            Fused {
                matrix: &mut self.input,
                heads: self.heads,
                angles: (!angles.is_empty()).then_some(&self.angles),
            },
            PagedBatch {
                runs: &runs,
                visible: &visible,
            },
            &mut self.cache,
            1,
            &mut self.out,
        );
    }

    fn check(&self, tokens: Range<usize>) -> Outcome {
        let expected = self.sequences.each_ref().map(|rows| {
            expected(&rows.rotated, self.heads, tokens.clone(), |row| {
                Some((self.mask)(row))
            })
        });
        self.trial.compare(
            &self.out,
            &expected.concat(),
            tolerance(self.trial),
            (self.heads, tokens),
        )
    }
}

pub fn paged(trial: &Trial<'_>) -> Outcome {
    let masks: [Mask; 3] = [
        |token| 0..token + 1,
        |token| token.saturating_sub(20)..token + 1,
        |token| {
            0..if (75..130).contains(&token) {
                130
            } else {
                token + 1
            }
        },
    ];
    let steps = if trial.depth == Depth::Quick {
        &[0..70, 70..71][..]
    } else {
        &[0..70, 70..139, 139..140, 140..143]
    };
    for (&heads, mask) in trial.heads.iter().zip(masks.into_iter().cycle()) {
        let mut pair = Pair::new(trial, heads, steps[steps.len() - 1].end, mask)?;
        for tokens in steps {
            pair.step(tokens.clone());
            pair.check(tokens.clone())?;
        }
    }
    Ok(())
}

/// Decode steps that end in a product. On a card they replay one graph, which runs on across a
/// page's end.
pub fn replay(trial: &Trial<'_>) -> Outcome {
    let backend = trial.backend;
    let heads = *trial.heads.first().ok_or("there are no heads to test")?;
    let mut pair = Pair::new(trial, heads, 34, |token| 0..token + 1)?;
    let width = heads.query_width();
    let identity: Vec<f32> = (0..width * width)
        .map(|at| f32::from(at % (width + 1) == 0))
        .collect();
    let weights = backend
        .pack(&[&Tensor::from_f32(DType::F32, &identity, width)], None)
        .map_err(|error| error.to_string())?;
    // So many rows go to the library, whose kernels a graph must hold too.
    let copies = [0, 1].repeat(9);
    let mut repeated = trial.output(copies.len() * width);
    let mut product = trial.output(copies.len() * width);
    pair.step(0..29);

    let mut step = |pair: &mut Pair<'_>, token: usize, end: fn(&dyn Accelerator)| {
        let graphs = backend
            .accelerator()
            .filter(|accelerator| accelerator.has_graphs());
        graphs.inspect(|accelerator| accelerator.begin_recording());
        pair.step(token..token + 1);
        backend.gather_rows(&pair.out, &copies, &mut repeated);
        backend.linear(&repeated, &weights, Finish::Store, &mut product);
        graphs.map(end);
        trial.compare(
            &product,
            &trial.read(&repeated),
            trial.rounding() + 2e-6,
            ("the product", token),
        )
    };
    // A capture computes nothing that could be compared.
    let _ = step(&mut pair, 29, |accelerator| accelerator.capture());
    (29..34).try_for_each(|token| {
        step(&mut pair, token, |accelerator| accelerator.replay())?;
        pair.check(token..token + 1)
    })
}
