//! Learned position embeddings, for a grid of patches that may differ from the table's.

use tapetum_kernels::{Matrix, Tap};

use super::patches::PatchGrid;

#[derive(Clone, Copy, Debug)]
pub enum PositionKind {
    /// The grid is the table's.
    Exact,
    /// The table is stretched so that its corners meet the grid's.
    Bilinear,
    /// The table is stretched so that its edges meet the grid's, with each entry at the centre of its cell.
    CentredBilinear,
    /// The same, but where the table is shrunk a patch blends all the entries that it covers.
    Antialiased,
    /// Each axis is divided into as many buckets as the table has entries along a side.
    Buckets,
    /// The same, with the roundings of MiniCPM-V, which steps through the fractions with `torch.arange`.
    SteppedBuckets,
    /// The same, with each fraction from a single division.
    DividedBuckets,
    /// The table is resized as a picture would be.
    Bicubic,
    /// A patch has the sum of an entry for its column and one for its row, each from a table of `side` entries.
    ByAxis,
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
    /// `side * side` rows, in reading order, or the columns' table and then the rows'. Its owner may keep further rows
    /// after them.
    pub rows: Matrix,
}

impl PositionTable {
    /// Returns the most rows of the table that one of the grid's patches blends.
    pub fn taps_per_patch(&self, grid: &PatchGrid) -> usize {
        if let PositionKind::ByAxis = self.kind {
            return 2;
        }
        let most_along = |count| self.axis(count).iter().map(Vec::len).max().unwrap_or(1);
        most_along(grid.rows) * most_along(grid.columns)
    }

    /// Appends the rows that each patch blends, with their weights. Taps of no weight fill each patch's up to `count`.
    pub fn add_taps(&self, grid: &PatchGrid, count: usize, out: &mut Vec<Tap>) {
        if let PositionKind::ByAxis = self.kind {
            for &[row, column] in &grid.patches {
                let entries = [column, self.side as u32 + row];
                out.extend(entries.map(|row| Tap { row, weight: 1.0 }));
            }
            return;
        }
        let unused = Tap {
            row: 0,
            weight: 0.0,
        };
        let down = self.axis(grid.rows);
        let across = self.axis(grid.columns);
        for &[row, column] in &grid.patches {
            let end = out.len() + count;
            for (y, y_weight) in &down[row as usize] {
                for (x, x_weight) in &across[column as usize] {
                    out.push(Tap {
                        row: (y * self.side + x) as u32,
                        weight: y_weight * x_weight,
                    });
                }
            }
            out.resize(end, unused);
        }
    }

    /// For each of `count` patches along an axis, the table's entries that it blends, with their weights.
    fn axis(&self, count: usize) -> Vec<Vec<(usize, f32)>> {
        let cubic = tapetum_media::cubic_taps(self.side, count);
        let entries_per_patch = self.side as f32 / count as f32;
        let centre = |index: usize| (index as f32 + 0.5) * entries_per_patch - 0.5;
        let taps = |index: usize| match self.kind {
            PositionKind::Exact | PositionKind::ByAxis => vec![(index, 1.0)],
            PositionKind::Bilinear => self.bilinear_taps(index, count),
            PositionKind::CentredBilinear => self.triangle_taps(centre(index), 1.0),
            PositionKind::Antialiased => {
                self.triangle_taps(centre(index), entries_per_patch.max(1.0))
            }
            PositionKind::DividedBuckets => vec![(self.bucket(index as f32 / count as f32), 1.0)],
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

    /// Returns the entries within `radius` of `centre`, with weights that fall with the distance and add up to 1.
    fn triangle_taps(&self, centre: f32, radius: f32) -> Vec<(usize, f32)> {
        let mut taps: Vec<(usize, f32)> = (0..self.side)
            .map(|entry| (entry, 1.0 - (entry as f32 - centre).abs() / radius))
            .filter(|&(_, weight)| weight > 0.0)
            .collect();
        let total: f32 = taps.iter().map(|(_, weight)| weight).sum();
        for (_, weight) in &mut taps {
            *weight /= total;
        }
        taps
    }

    /// This is nearly `fraction * side`. The models compare rounded fractions instead, and were trained with the cases
    /// in which that gives one less.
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

/// Returns `index / count` as `torch.arange` steps to it. Whole runs of 16 are filled by vectors of 8, each counted
/// from its rounded first value.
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
