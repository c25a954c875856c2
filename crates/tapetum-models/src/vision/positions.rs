//! Learned position embeddings, for a grid of patches that may differ from the table's.

use tapetum_kernels::Tensor;

use super::PatchGrid;

#[derive(Clone, Copy, Debug)]
pub enum PositionKind {
    /// Each axis is divided into as many buckets as the table has entries along a side.
    Buckets,
}

pub struct PositionTable {
    pub kind: PositionKind,
    pub side: usize,
    /// `[side * side, width]`
    pub rows: Tensor,
}

impl PositionTable {
    /// Appends one row for each patch.
    pub fn embed(&self, grid: &PatchGrid, out: &mut Vec<f32>) {
        let width = self.rows.width();
        let [down, across] = [grid.rows, grid.columns].map(|count| self.axis(count));
        let mut entry = vec![0.0; width];
        for &[row, column] in &grid.patches {
            let first = out.len();
            out.resize(first + width, 0.0);
            for (y, y_weight) in &down[row as usize] {
                for (x, x_weight) in &across[column as usize] {
                    self.rows.read_row(y * self.side + x, 0, &mut entry);
                    out[first..].iter_mut().zip(&entry).for_each(|(out, value)| *out += value * (y_weight * x_weight));
                }
            }
        }
    }

    /// For each of `count` patches along an axis, the table's entries that it blends, with their weights.
    fn axis(&self, count: usize) -> Vec<Vec<(usize, f32)>> {
        let taps = |index: usize| match self.kind {
            PositionKind::Buckets => vec![(bucket(index, count, self.side), 1.0)],
        };
        (0..count).map(taps).collect()
    }
}

/// Nearly `index * side / count`. The Idefics models compare rounded fractions instead, and were trained with the
/// cases in which that gives one less.
fn bucket(index: usize, count: usize, side: usize) -> usize {
    let fraction = (index as f32 * (count as f32).recip()).min(1.0 - 1e-6);
    (1..side).take_while(|&edge| (edge as f64 / side as f64) as f32 <= fraction).count()
}
