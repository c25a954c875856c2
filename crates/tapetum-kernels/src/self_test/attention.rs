//! Checks attention, over segments and over the paged cache.

use std::ops::Range;

use super::kit::Kit;
use super::trial::{Depth, Outcome, Trial};
use crate::{
    Accelerator, Finish, Fused, Heads, KvCache, KvShape, Matrix, PAGE_TOKENS, PagedBatch, PagedRun,
    Segment, reference,
};

/// Each case gives the query heads, the key heads and the head size. Each of the first seven has a
/// kernel of its own on a card.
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

/// This bounds the keys of one head, so that the test of wide heads stays short.
const MAX_KEY_BYTES: usize = 300_000;

/// The heads to test: the model's own sizes, with at most two query heads since kernels do not
/// differ by their number.
pub fn cases(depth: Depth, of_model: &[Heads]) -> Vec<Heads> {
    let mut shapes: Vec<_> = of_model
        .iter()
        .map(|heads| (heads.group_size().min(2), 1, heads.size))
        .collect();
    if depth == Depth::Thorough {
        shapes.extend(HEADS);
    }
    // A large scale makes the softmax sharp, so that the running maximum matters.
    let sharp = |(query, key_value, size)| Heads {
        scale: 6.0 / (size as f32).sqrt(),
        ..Heads::new(query, key_value, size)
    };
    shapes.sort_unstable();
    shapes.dedup();
    shapes.into_iter().map(sharp).collect()
}

/// The softmax's weights may be rounded to the backend's type.
pub fn tolerance(trial: &Trial<'_>) -> f32 {
    1e-5 + trial.rounding_error()
}

/// The reference's outputs for some rows of `fused`. A row for which `visible` gives `None` comes
/// out zero.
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
    /// The angles are quarter turns, which round nothing. There are none for an odd head size.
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
            let sines = turns.iter().map(|&turn| [0.0, 1.0, 0.0, -1.0][turn]);
            let angles: Vec<f32> = cosines.chain(sines).collect();
            let rotated_heads = heads.query + heads.key_value;
            for head in row.chunks_mut(heads.size).take(rotated_heads) {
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
        let rows_for = |slots: usize| slots.div_ceil(heads.group_size());
        // Wider keys go in smaller blocks, so fewer of them do as well.
        let keys = (MAX_KEY_BYTES / (heads.size * trial.backend.dtype().bytes())).min(1100);
        let short = [
            segment(0..1, 0..1),
            segment(2..5, 1..keys),
            segment(5..5 + rows_for(70), 5..150),
        ];
        let long = [segment(0..rows_for(130), 35..keys.min(690))];
        check_segments(trial, heads, &short)?;
        check_segments(trial, heads, &long)?;
    }
    Ok(())
}

fn check_segments(trial: &Trial<'_>, heads: Heads, segments: &[Segment]) -> Outcome {
    let key_ends = segments.iter().map(|segment| segment.keys.end);
    let count = key_ends.max().unwrap_or(0);
    let rows = Rows::new(trial, 1, heads, count);
    let mut matrix = trial.matrix(&rows.fused, heads.fused_width());
    let angles = (!rows.angles.is_empty()).then(|| trial.matrix(&rows.angles, heads.size));
    let mut out = trial.output(count * heads.query_width());
    let fused = Fused {
        matrix: &mut matrix,
        heads,
        angles: angles.as_ref(),
    };
    trial.backend.attend_fused(fused, segments, &mut out);

    let keys_of = |row| {
        let segment = segments
            .iter()
            .find(|segment| segment.queries.contains(&row))?;
        Some(segment.keys.clone())
    };
    let expected = expected(&rows.rotated, heads, 0..count, keys_of);
    // An error in a score is the same relative error in its weight, and the values are within 1.
    let score_error = heads.scale * trial.integer_error(heads.size);
    let tolerance = tolerance(trial) + score_error;
    trial.compare(&out, &expected, tolerance, (heads, segments))
}

/// Gives the tokens that a token sees.
type Mask = fn(usize) -> Range<usize>;

/// The tests use the second of two layers, so that a wrong offset shows.
const LAYER: usize = 1;
const NUM_PAGES: u32 = 10;

/// Makes a cache whose pages all hold NaN, so that reading a token which was never written shows.
fn poisoned_cache(trial: &Trial<'_>, heads: Heads) -> Result<KvCache, String> {
    let backend = trial.backend;
    let shape = KvShape {
        layers: LAYER + 1,
        heads: heads.key_value,
        head_size: heads.size,
    };
    let mut cache = backend
        .kv_cache(shape, NUM_PAGES as usize)
        .map_err(|error| error.to_string())?;
    let width = heads.fused_width();
    let mut poison = trial.matrix(&vec![f32::NAN; PAGE_TOKENS * width], width);
    let fused = Fused {
        matrix: &mut poison,
        heads,
        angles: None,
    };
    let runs = [PagedRun {
        rows: 0..PAGE_TOKENS,
        start: 0,
        pages: &[0],
    }];
    let visible = vec![0..1; PAGE_TOKENS];
    let batch = PagedBatch::dense(&runs, &visible);
    let mut out = trial.output(PAGE_TOKENS * heads.query_width());
    backend.attend_paged(fused, batch, &mut cache, LAYER, &mut out);
    for page in 1..NUM_PAGES {
        backend.copy_page(&mut cache, 0, page);
    }
    Ok(cache)
}

/// Two sequences on scattered pages that first held NaN.
struct TwoSequences<'a> {
    trial: &'a Trial<'a>,
    heads: Heads,
    mask: Mask,
    sequences: [Rows; 2],
    cache: KvCache,
    input: Matrix,
    angles: Matrix,
    out: Matrix,
}

impl<'a> TwoSequences<'a> {
    const PAGES: [[u32; 5]; 2] = [[9, 2, 5, 0, 7], [1, 8, 3, 6, 4]];

    fn new(trial: &'a Trial<'a>, heads: Heads, tokens: usize, mask: Mask) -> Result<Self, String> {
        let rows = 2 * tokens;
        Ok(Self {
            trial,
            heads,
            mask,
            sequences: [1, 2].map(|seed| Rows::new(trial, seed, heads, tokens)),
            cache: poisoned_cache(trial, heads)?,
            input: trial.output(rows * heads.fused_width()),
            angles: trial.output(rows * heads.size),
            out: trial.output(rows * heads.query_width()),
        })
    }

    /// Returns the runs of a batch that has these tokens of both sequences, and what its rows see.
    fn layout(&self, tokens: Range<usize>) -> ([PagedRun<'static>; 2], Vec<Range<usize>>) {
        let count = tokens.len();
        let runs = [0, 1].map(|at| PagedRun {
            rows: at * count..(at + 1) * count,
            start: tokens.start,
            pages: &Self::PAGES[at],
        });
        let visible = tokens.clone().chain(tokens).map(self.mask).collect();
        (runs, visible)
    }

    /// Attends for tokens whose keys and values an earlier step has stored.
    fn step_over_cache(&mut self, tokens: Range<usize>) {
        let backend = self.trial.backend;
        let heads = self.heads;
        let mut queries = Vec::new();
        for sequence in &self.sequences {
            let rows = sequence.rotated.chunks(heads.fused_width());
            for row in rows.take(tokens.end).skip(tokens.start) {
                queries.extend(&row[..heads.query_width()]);
            }
        }
        backend.upload(&queries, heads.query_width(), &mut self.input);
        let (runs, visible) = self.layout(tokens);
        let batch = PagedBatch::dense(&runs, &visible);
        backend.attend_cached(&self.input, heads, batch, &self.cache, LAYER, &mut self.out);
    }

    /// Runs the same tokens of both sequences in one batch.
    fn step(&mut self, tokens: Range<usize>) {
        let backend = self.trial.backend;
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
        let (runs, visible) = self.layout(tokens);
        let batch = PagedBatch::dense(&runs, &visible);
        let fused = Fused {
            matrix: &mut self.input,
            heads: self.heads,
            angles: (!angles.is_empty()).then_some(&self.angles),
        };
        backend.attend_paged(fused, batch, &mut self.cache, LAYER, &mut self.out);
    }

    /// Compares the output of the last step, which ran `tokens`.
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
    let causal: Mask = |token| 0..token + 1;
    let sliding: Mask = |token| token.saturating_sub(20)..token + 1;
    let two_way_in_a_picture: Mask = |token| match token {
        75..130 => 0..130,
        _ => 0..token + 1,
    };
    let masks = [causal, sliding, two_way_in_a_picture];
    let steps = if trial.depth == Depth::Quick {
        &[0..70, 70..71][..]
    } else {
        &[0..70, 70..139, 139..140, 140..143]
    };
    for (&heads, mask) in trial.heads.iter().zip(masks.into_iter().cycle()) {
        let mut pair = TwoSequences::new(trial, heads, steps[steps.len() - 1].end, mask)?;
        for tokens in steps {
            pair.step(tokens.clone());
            pair.check(tokens.clone())?;
        }
        pair.step_over_cache(40..43);
        pair.check(40..43)?;
    }
    Ok(())
}

/// Checks decode steps that end in a product. On a card they replay one graph, which runs on across
/// a page's end.
pub fn replay(trial: &Trial<'_>) -> Outcome {
    let backend = trial.backend;
    let heads = *trial.heads.first().ok_or("there are no heads to test")?;
    let mut pair = TwoSequences::new(trial, heads, 34, |token| 0..token + 1)?;
    let width = heads.query_width();
    let weights = trial.identity(width)?;
    // A product of this many rows goes to cuBLASLt, whose kernels a graph must hold too.
    let copies = [0, 1].repeat(9);
    let mut repeated = trial.output(copies.len() * width);
    let mut product = trial.output(copies.len() * width);
    pair.step(0..29);

    let graphs = backend
        .accelerator()
        .filter(|accelerator| accelerator.has_graphs());
    let mut step =
        |pair: &mut TwoSequences<'_>, token: usize, end_recording: fn(&dyn Accelerator)| {
            if let Some(accelerator) = graphs {
                accelerator.begin_recording();
            }
            pair.step(token..token + 1);
            backend.gather_rows(&pair.out, &copies, &mut repeated);
            backend.linear(&repeated, &weights, Finish::Store, &mut product);
            if let Some(accelerator) = graphs {
                end_recording(accelerator);
            }
            let expected = trial.read(&repeated);
            let tolerance = trial.rounding_error() + 2e-6;
            trial.compare(&product, &expected, tolerance, ("the product", token))
        };
    // A capture computes nothing that could be compared.
    let _ = step(&mut pair, 29, |accelerator| accelerator.capture());
    for token in 29..34 {
        step(&mut pair, token, |accelerator| accelerator.replay())?;
        pair.check(token..token + 1)?;
    }
    Ok(())
}
