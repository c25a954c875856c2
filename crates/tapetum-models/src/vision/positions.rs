//! Learned position embeddings, for a grid of patches that may differ from the table's.

use tapetum_kernels::{Matrix, Tap};

use super::patches::PatchGrid;

#[derive(Clone, Copy, Debug)]
pub enum PositionKind {
    /// The grid is the table's.
    Exact,
    /// The table is stretched so that its corners meet the grid's.
    Bilinear,
    /// Each axis is divided into as many buckets as the table has entries along a side.
    Buckets,
    /// The same, with the roundings of MiniCPM-V, which steps through the fractions with `torch.arange`.
    SteppedBuckets,
    /// The table is resized as a picture would be.
    Bicubic,
}

#[derive(Clone, Copy, Debug)]
pub struct PositionConfig {
    /// The table's tensor.
    pub name: &'static str,
    /// The table is square, with this many entries along a side.
    pub side: usize,
    pub kind: PositionKind,
}

pub struct PositionTable {
    pub kind: PositionKind,
    pub side: usize,
    /// `side * side` rows, in reading order. Its owner may keep further rows after them.
    pub rows: Matrix,
}

impl PositionTable {
    /// How many rows of the table one patch blends.
    pub fn taps_per_patch(&self) -> usize {
        match self.kind {
            PositionKind::Exact | PositionKind::Buckets | PositionKind::SteppedBuckets => 1,
            PositionKind::Bilinear => 4,
            PositionKind::Bicubic => 16,
        }
    }

    /// Appends the rows that each patch blends, with their weights.
    pub fn add_taps(&self, grid: &PatchGrid, out: &mut Vec<Tap>) {
        let down = self.axis(grid.rows);
        let across = self.axis(grid.columns);
        for &[row, column] in &grid.patches {
            for (y, y_weight) in &down[row as usize] {
                for (x, x_weight) in &across[column as usize] {
                    out.push(Tap {
                        row: (y * self.side + x) as u32,
                        weight: y_weight * x_weight,
                    });
                }
            }
        }
    }

    /// For each of `count` patches along an axis, the table's entries that it blends, with their weights.
    fn axis(&self, count: usize) -> Vec<Vec<(usize, f32)>> {
        let cubic = tapetum_media::cubic_taps(self.side, count);
        let taps = |index: usize| match self.kind {
            PositionKind::Exact => vec![(index, 1.0)],
            PositionKind::Bilinear => self.bilinear_taps(index, count),
            PositionKind::Buckets => vec![(self.bucket(scaled_fraction(index, count)), 1.0)],
            PositionKind::SteppedBuckets => {
                vec![(self.bucket(stepped_fraction(index, count)), 1.0)]
            }
            PositionKind::Bicubic => cubic[index].to_vec(),
        };
        (0..count).map(taps).collect()
    }

    fn bilinear_taps(&self, index: usize, count: usize) -> Vec<(usize, f32)> {
        let source = (index * (self.side - 1)) as f32 / (count - 1).max(1) as f32;
        let before = source as usize;
        let after = (before + 1).min(self.side - 1);
        vec![(before, 1.0 - source.fract()), (after, source.fract())]
    }

    /// This is nearly `fraction * side`. The models compare rounded fractions instead, and were trained with the cases in
    /// which that gives one less.
    fn bucket(&self, fraction: f32) -> usize {
        boundaries(self.side)
            .take_while(|&boundary| boundary <= fraction)
            .count()
    }
}

/// Returns `index / count` as `transformers` computes it.
fn scaled_fraction(index: usize, count: usize) -> f32 {
    (index as f32 * (count as f32).recip()).min(1.0 - 1e-6)
}

/// Returns `index / count` as `torch.arange` steps to it. Whole runs of 16 are filled by vectors of 8, each counted from its
/// rounded first value.
fn stepped_fraction(index: usize, count: usize) -> f32 {
    let step = f64::from((count as f32).recip());
    let is_vectorised = index < count / 16 * 16;
    let lane = if is_vectorised { index % 8 } else { 0 };
    let first_value = (step * (index - lane) as f64) as f32;
    (f64::from(first_value) + step * lane as f64) as f32
}

/// The multiples of `1 / side`, with the roundings of `torch.arange` on a CPU: it fills runs of 8, each counted
/// from its rounded first value. At the published grids of 26, 32 and 70 that changes nothing.
fn boundaries(side: usize) -> impl Iterator<Item = f32> {
    let step = (side as f64).recip();
    let first_of_run = move |index: usize| (step + step * (index / 8 * 8) as f64) as f32;
    (0..side - 1)
        .map(move |index| (f64::from(first_of_run(index)) + step * (index % 8) as f64) as f32)
}
