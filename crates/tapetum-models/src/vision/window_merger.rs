//! A layer in the middle of a tower, in which the patches of each small window attend to each other and become one row.

use anyhow::Result;
use tapetum_kernels::{
    Activation, Backend, Finish, Fused, Heads, Matrix, Norm, Segment, Tap, Weights,
};

use crate::block::{BlockConfig, Mlp, MlpConfig, MlpNames, Workspace};
use crate::checkpoint::Loader;

#[derive(Clone, Copy, Debug)]
pub struct WindowMergerConfig {
    /// The scope of its tensors, within the tower's.
    pub name: &'static str,
    /// The index of the tower's layer that it follows.
    pub after_layer: usize,
}

pub struct WindowMerger {
    pub after_layer: usize,
    /// A window is this many neighbouring rows.
    pub window_rows: usize,
    heads: Heads,
    attention_norm: Norm,
    qkv: Weights,
    out: Weights,
    /// It normalises a window's rows as one.
    mlp_norm: Norm,
    mlp: Mlp,
    /// It has a row for each window.
    merged: Matrix,
}

impl WindowMerger {
    /// `block` is the tower's, and a pass has at most `max_rows` before they are merged.
    pub fn load(
        loader: &Loader<'_>,
        config: WindowMergerConfig,
        block: &BlockConfig,
        window_rows: usize,
        max_rows: usize,
    ) -> Result<Self> {
        let loader = loader.at(config.name);
        let attention = loader.at("self_attn");
        let width = block.width;
        let projections = ["q_proj", "k_proj", "v_proj"].map(|name| (name, width));
        let mlp = MlpConfig {
            names: MlpNames::plain("linear_1", "linear_2"),
            width: window_rows * block.mlp.width,
            activation: Activation::GeluTanh,
            bias: true,
        };
        Ok(Self {
            after_layer: config.after_layer,
            window_rows,
            heads: block.heads,
            attention_norm: block.norm.load(&loader, "layer_norm1", width)?,
            qkv: attention.fused(&projections, width, true)?,
            out: attention.linear("out_proj", width, width, true)?,
            mlp_norm: block.norm.load(&loader, "pre_norm", window_rows * width)?,
            mlp: Mlp::load(&loader, mlp, window_rows * width, width)?,
            merged: loader.matrix(max_rows / window_rows * width)?,
        })
    }

    /// Leaves one row for each window in `space.hidden`. Returns the multiply-adds of its products.
    pub fn apply(&mut self, backend: &dyn Backend, space: &mut Workspace) -> usize {
        let rows = space.hidden.rows();
        self.attend(backend, space);
        self.merge(backend, space);
        rows * (self.qkv.cost() + self.out.cost()) + space.hidden.rows() * self.mlp.cost()
    }

    fn attend(&self, backend: &dyn Backend, space: &mut Workspace) {
        let window_at = |first: usize| Segment {
            queries: first..first + self.window_rows,
            keys: first..first + self.window_rows,
        };
        let first_rows = (0..space.hidden.rows()).step_by(self.window_rows);
        let windows: Vec<Segment> = first_rows.map(window_at).collect();

        backend.norm(&space.hidden, &self.attention_norm, &mut space.narrow);
        backend.linear(&space.narrow, &self.qkv, Finish::Store, &mut space.wide);
        let fused = Fused {
            matrix: &mut space.wide,
            heads: self.heads,
            angles: None,
        };
        backend.attend_fused(fused, &windows, &mut space.narrow);
        backend.linear(&space.narrow, &self.out, Finish::Add, &mut space.hidden);
    }

    /// A window becomes the mean of its rows, plus what the MLP makes of them side by side.
    fn merge(&mut self, backend: &dyn Backend, space: &mut Workspace) {
        let Workspace {
            hidden,
            narrow,
            wide,
            ..
        } = space;
        let weight = (self.window_rows as f32).recip();
        let taps: Vec<Tap> = (0..hidden.rows() as u32)
            .map(|row| Tap { row, weight })
            .collect();
        backend.blend_rows(hidden, &taps, self.window_rows, &mut self.merged);

        let windows = self.merged.rows();
        hidden.reshape(windows, self.window_rows * hidden.width());
        backend.norm(hidden, &self.mlp_norm, narrow);
        self.mlp
            .apply(backend, narrow, wide, Finish::Add, &mut self.merged);
        let all_rows: Vec<u32> = (0..windows as u32).collect();
        backend.gather_rows(&self.merged, &all_rows, hidden);
    }
}
