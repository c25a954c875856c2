//! Buffers that a backend owns. Models see their shapes and never their contents.

use std::any::Any;

/// Tokens in one page of the KV cache: a whole number of the widest CPU register tile's columns.
pub const PAGE_TOKENS: usize = 32;

/// A backend's own buffer, whose type only that backend knows.
pub(crate) struct Storage(Box<dyn Any + Send + Sync>);

impl Storage {
    pub fn new(inner: impl Any + Send + Sync) -> Self {
        Self(Box::new(inner))
    }

    pub fn get<T: Any>(&self) -> &T {
        self.0
            .downcast_ref()
            .expect("a buffer was passed to a backend that did not make it")
    }

    pub fn get_mut<T: Any>(&mut self) -> &mut T {
        self.0
            .downcast_mut()
            .expect("a buffer was passed to a backend that did not make it")
    }
}

/// Row-major activations. An operation sets its output's shape, within the capacity reserved at
/// load.
pub struct Matrix {
    rows: usize,
    width: usize,
    capacity: usize,
    pub(crate) storage: Storage,
}

impl Matrix {
    pub(crate) fn new(capacity: usize, storage: Storage) -> Self {
        Self {
            rows: 0,
            width: 0,
            capacity,
            storage,
        }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn width(&self) -> usize {
        self.width
    }

    /// Reads the same values under another shape, such as four rows side by side.
    pub fn reshape(&mut self, rows: usize, width: usize) {
        let fits = rows
            .checked_mul(width)
            .is_some_and(|values| values <= self.capacity);
        assert!(
            fits,
            "a {rows}x{width} matrix does not fit the {} values reserved",
            self.capacity
        );
        self.rows = rows;
        self.width = width;
    }
}

/// A linear layer or an embedding table, packed for one backend's kernels.
pub struct Weights {
    pub(crate) inputs: usize,
    pub(crate) outputs: usize,
    /// A gated layer holds two matrices of `outputs` rows each: the gate and the up projection.
    pub(crate) gated: bool,
    pub(crate) bytes: usize,
    pub(crate) site: Option<usize>,
    pub(crate) storage: Storage,
}

impl Weights {
    /// Gives the layer a *site*, which is its index among those that adapters may change.
    pub fn at_site(mut self, site: usize) -> Self {
        self.site = Some(site);
        self
    }

    pub fn site(&self) -> Option<usize> {
        self.site
    }

    pub fn is_gated(&self) -> bool {
        self.gated
    }

    pub fn inputs(&self) -> usize {
        self.inputs
    }

    pub fn outputs(&self) -> usize {
        self.outputs
    }

    /// The device memory that the packed weights take.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The number of multiply-adds for one input row.
    pub fn cost(&self) -> usize {
        self.inputs * self.outputs * if self.gated { 2 } else { 1 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    /// Divides by the root mean square.
    Rms,
    /// Subtracts the mean first.
    Layer,
}

pub struct Norm {
    pub kind: NormKind,
    pub epsilon: f32,
    /// The shape is `[1, width]`, or `[heads, head size]` where each head has its own weights.
    pub scale: Matrix,
    pub shift: Option<Matrix>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvShape {
    pub layers: usize,
    pub heads: usize,
    pub head_size: usize,
}

/// Keys and values of every layer, in pages of [`PAGE_TOKENS`] tokens.
pub struct KvCache {
    pub(crate) shape: KvShape,
    pub(crate) pages: usize,
    pub(crate) storage: Storage,
}

/// A result that a device may still be working on.
pub struct Pending<T>(Box<dyn FnOnce() -> T + Send>);

impl<T: Send + 'static> Pending<T> {
    pub(crate) fn new(wait: impl FnOnce() -> T + Send + 'static) -> Self {
        Self(Box::new(wait))
    }

    pub fn ready(value: T) -> Self {
        Self::new(|| value)
    }

    /// Blocks until the result is ready. Operations that were queued later keep running meanwhile.
    pub fn wait(self) -> T {
        self.0()
    }
}
