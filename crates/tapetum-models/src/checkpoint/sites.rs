//! Records which rows and columns of stored layers each packed layer was made from, so that an adapter's matrices can be
//! cut and ordered in the same way, at any time after loading.

use std::ops::Range;

/// A list of indices, kept as its runs of consecutive ones.
pub struct Indices(Vec<Range<usize>>);

impl Indices {
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.iter().cloned().flatten()
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(ExactSizeIterator::len).sum()
    }
}

impl FromIterator<usize> for Indices {
    fn from_iter<T: IntoIterator<Item = usize>>(indices: T) -> Self {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for index in indices {
            match runs.last_mut() {
                Some(run) if run.end == index => run.end += 1,
                _ => runs.push(index..index + 1),
            }
        }
        Self(runs)
    }
}

/// Where some consecutive outputs of a packed layer come from.
pub struct Origin {
    /// The stored layer's canonical name, with a dot at its end.
    pub layer: String,
    /// Its outputs and its inputs. A convolution's inputs are all the values under its kernel.
    pub shape: [usize; 2],
    pub rows: Indices,
    pub columns: Indices,
    /// A factor for each of `rows`, which has been folded into the weights.
    pub scales: Option<Vec<f32>>,
}

impl Origin {
    pub(super) fn whole(layer: String, outputs: usize, inputs: usize) -> Self {
        Self {
            layer,
            shape: [outputs, inputs],
            rows: (0..outputs).collect(),
            columns: (0..inputs).collect(),
            scales: None,
        }
    }

    pub fn with_rows(mut self, rows: impl IntoIterator<Item = usize>) -> Self {
        self.rows = rows.into_iter().collect();
        self
    }

    /// For a layer whose stored inputs are a matrix of `height` rows, which was transposed at load.
    pub fn with_inputs_transposed(mut self, height: usize) -> Self {
        let [_, inputs] = self.shape;
        let width = inputs / height;
        let of_column = |column: usize| (column..inputs).step_by(width);
        self.columns = (0..width).flat_map(of_column).collect();
        self
    }
}

/// A packed layer that adapters may change.
#[derive(Default)]
pub struct Site {
    /// They are in the order of its outputs. A gated layer's gates come first.
    pub origins: Vec<Origin>,
    /// The number of gates, if it is gated.
    pub gates: Option<usize>,
}
