//! Gathers the outputs of a pooling model over a prompt's tokens.

use tapetum_models::pooling::PoolingMode;

use crate::error::Error;

/// The result is the mean of the rows from `first` to the prompt's end.
pub struct Pooler {
    first: usize,
    /// The index of the next token whose row is wanted. It survives a preemption, so no row counts twice.
    next: usize,
    prompt_length: usize,
    sums: Vec<f64>,
}

impl Pooler {
    pub fn new(mode: PoolingMode, prompt_length: usize) -> Self {
        let first = match mode {
            PoolingMode::Last => prompt_length - 1,
            PoolingMode::Mean => 0,
        };
        Self {
            first,
            next: first,
            prompt_length,
            sums: Vec::new(),
        }
    }

    pub fn next_wanted(&self) -> usize {
        self.next
    }

    /// Whether it wants more than the last token's row, which is computed whatever the cache holds.
    pub fn reads_whole_prompt(&self) -> bool {
        self.first + 1 < self.prompt_length
    }

    /// Takes the next row. Returns the result if that was the last.
    pub fn add(&mut self, row: &[f32]) -> Result<Option<Vec<f32>>, Error> {
        if !row.iter().all(|value| value.is_finite()) {
            let problem = "the model's outputs are not finite; try --dtype float32";
            return Err(Error::Internal(problem.to_owned()));
        }
        self.sums.resize(row.len(), 0.0);
        for (sum, &value) in self.sums.iter_mut().zip(row) {
            *sum += f64::from(value);
        }
        self.next += 1;
        if self.next < self.prompt_length {
            return Ok(None);
        }
        let count = (self.prompt_length - self.first) as f64;
        let means = self.sums.iter().map(|sum| (sum / count) as f32);
        Ok(Some(means.collect()))
    }
}
