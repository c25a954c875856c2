//! A tile's features, between the vision encoder that makes them and the decoder that reads them.
//!
//! On an accelerator they stay in rows of one matrix that is reserved at start-up. When that is full they wait on the
//! host, so no request ever waits for another's rows, and none is refused for lack of them.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use tapetum_kernels::{Accelerator, Backend, Matrix, Placement};

/// The matrix on an accelerator whose rows hold features, with the list of its free rows.
pub struct DeviceRows {
    row_bytes: usize,
    state: Mutex<State>,
}

struct State {
    matrix: Matrix,
    free: Vec<u32>,
}

impl DeviceRows {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn accelerator(backend: &dyn Backend) -> &dyn Accelerator {
    backend
        .accelerator()
        .expect("only an accelerator keeps features")
}

/// Decides where new features go. The default keeps them all on the host.
#[derive(Clone, Default)]
pub struct FeatureStore(Option<Arc<DeviceRows>>);

impl FeatureStore {
    /// Takes `bytes` of an accelerator's memory, for features of `width`.
    pub fn reserve(backend: &dyn Backend, width: usize, bytes: usize) -> Result<Self> {
        let row_bytes = width * backend.activation_dtype().bytes();
        let rows = bytes / row_bytes;
        if rows == 0 {
            return Ok(Self::default());
        }
        let mut matrix = backend.activations(rows * width)?;
        matrix.reshape(rows, width);
        let state = Mutex::new(State {
            matrix,
            free: (0..rows as u32).rev().collect(),
        });
        Ok(Self(Some(Arc::new(DeviceRows { row_bytes, state }))))
    }

    /// Copies a matrix of features to the device's rows if enough are free, and otherwise to the host.
    pub(crate) fn keep(&self, backend: &dyn Backend, matrix: &Matrix) -> FeatureMatrix {
        if let Some(features) = self.keep_on_device(backend, matrix) {
            return features;
        }
        let mut values = Vec::new();
        backend.download(matrix, &mut values);
        values.shrink_to_fit();
        FeatureMatrix::Host(values)
    }

    fn keep_on_device(&self, backend: &dyn Backend, matrix: &Matrix) -> Option<FeatureMatrix> {
        let store = self.0.as_ref()?;
        let mut state = store.lock();
        let still_free = state.free.len().checked_sub(matrix.rows())?;
        let rows = state.free.split_off(still_free);
        let sources: Vec<u32> = (0..matrix.rows() as u32).collect();
        accelerator(backend).copy_rows(
            matrix,
            &sources,
            &rows,
            Placement::Replace,
            &mut state.matrix,
        );
        Some(FeatureMatrix::Device {
            store: Arc::clone(store),
            rows,
        })
    }
}

/// Features of shape `[rows, width]`.
pub enum FeatureMatrix {
    Host(Vec<f32>),
    /// Dropping it frees its rows. Work that is queued still finds them, since whatever overwrites them comes later.
    Device {
        store: Arc<DeviceRows>,
        rows: Vec<u32>,
    },
}

impl FeatureMatrix {
    fn bytes(&self) -> usize {
        match self {
            Self::Host(values) => size_of_val(values.as_slice()),
            Self::Device { store, rows } => rows.len() * store.row_bytes,
        }
    }

    /// Row `i` becomes row `places[i]`.
    pub(crate) fn reorder(&mut self, places: &[usize]) {
        fn scatter<T: Copy>(items: &mut [T], places: &[usize]) {
            let width = items.len() / places.len();
            for (row, place) in items.to_vec().chunks(width).zip(places) {
                items[place * width..][..width].copy_from_slice(row);
            }
        }
        match self {
            Self::Host(values) => scatter(values, places),
            Self::Device { rows, .. } => scatter(rows, places),
        }
    }
}

impl Drop for FeatureMatrix {
    fn drop(&mut self) {
        if let Self::Device { store, rows } = self {
            store.lock().free.append(rows);
        }
    }
}

/// One tile's features.
#[derive(Default)]
pub struct Features {
    /// The first replaces the embeddings of the slots; any others are added to them after the decoder's first layers,
    /// one each. With cross-attention they are each layer's keys and values.
    pub depths: Vec<FeatureMatrix>,
}

impl Features {
    pub fn bytes(&self) -> usize {
        self.depths.iter().map(FeatureMatrix::bytes).sum()
    }
}

/// Collects rows of features from wherever they are, to put them into a matrix together.
#[derive(Default)]
pub(crate) struct FeatureScatter<'a> {
    host_values: Vec<f32>,
    host_targets: Vec<u32>,
    store: Option<&'a DeviceRows>,
    device_sources: Vec<u32>,
    device_targets: Vec<u32>,
}

impl<'a> FeatureScatter<'a> {
    /// The rows of `features` from `first` on go to the rows `targets`.
    pub fn add(
        &mut self,
        features: &'a FeatureMatrix,
        first: usize,
        targets: Range<usize>,
        width: usize,
    ) {
        let count = targets.len();
        let targets = targets.map(|row| row as u32);
        match features {
            FeatureMatrix::Host(values) => {
                self.host_values
                    .extend(&values[first * width..][..count * width]);
                self.host_targets.extend(targets);
            }
            FeatureMatrix::Device { store, rows } => {
                self.store = Some(store);
                self.device_sources.extend(&rows[first..][..count]);
                self.device_targets.extend(targets);
            }
        }
    }

    /// Writes the collected rows to `out`. Those on the host pass through `spare`, which must have the backend's
    /// activation type, as the store has.
    pub fn write(
        self,
        backend: &dyn Backend,
        placement: Placement,
        spare: &mut Matrix,
        out: &mut Matrix,
    ) {
        if !self.host_targets.is_empty() {
            backend.upload(&self.host_values, out.width(), spare);
            backend.scatter_rows(spare, &self.host_targets, placement, out);
        }
        if let Some(store) = self.store {
            let matrix = &store.lock().matrix;
            accelerator(backend).copy_rows(
                matrix,
                &self.device_sources,
                &self.device_targets,
                placement,
                out,
            );
        }
    }
}
