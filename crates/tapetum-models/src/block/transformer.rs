//! One rank's share of a transformer block: a mixer of tokens and a feed-forward part, each added to the residual
//! stream.

use anyhow::Result;
use tapetum_kernels::{Backend, Columns, Finish, Fused, Heads, Matrix, Norm, Pointwise, States};

use super::attention::Attention;
use super::config::{BlockConfig, FeedForwardSpec, LayerSpec, MixerSpec};
use super::convolution::GatedConvolution;
use super::delta_net::DeltaNet;
use super::experts::Experts;
use super::layer_input::LayerInput;
use super::linear::Linear;
use super::mlp::{Mlp, MlpOptions};
use super::paired_experts::PairedExperts;
use super::share::Rank;
use super::streams::HyperConnection;
use super::workspace::Workspace;
use crate::checkpoint::Loader;

#[derive(Clone, Copy)]
pub enum Branch {
    Mixer,
    /// The experts of a block that has an MLP too.
    PairedExperts,
    FeedForward,
}

enum Mixer {
    Attention(Attention),
    DeltaNet(DeltaNet),
    Convolution(GatedConvolution),
}

enum FeedForward {
    Mlp(Mlp),
    Experts(Experts),
    MlpAndExperts(Mlp, Box<PairedExperts>),
}

/// How a branch gets its input from the residual stream.
enum Entry {
    Norm(Norm),
    Streams(Box<HyperConnection>),
}

impl Entry {
    fn load(loader: &Loader<'_>, config: &BlockConfig, name: &str) -> Result<Self> {
        Ok(match config.streams {
            None => Self::Norm(config.norm.load(loader, name, config.width)?),
            Some(streams) => Self::Streams(Box::new(HyperConnection::load(
                &loader.at(name),
                config,
                streams,
            )?)),
        })
    }

    fn cost(&self) -> usize {
        match self {
            Self::Norm(_) => 0,
            Self::Streams(connection) => connection.cost(),
        }
    }

    /// Leaves the input in `space.narrow`.
    fn read(&self, backend: &dyn Backend, space: &mut Workspace) {
        match self {
            Self::Norm(norm) => backend.norm(&space.hidden, norm, &mut space.narrow),
            Self::Streams(connection) => {
                connection.read(backend, &mut space.streams, &mut space.narrow)
            }
        }
    }
}

/// Each branch is computed, summed over the ranks if there are several, and added to the residual stream.
pub struct Block {
    /// How a branch's last product ends, if it goes straight to the residual stream. Only the first rank keeps the
    /// stream in its partial sum, and none does where there are several streams.
    finish: Finish,
    mixer_entry: Entry,
    mixer: Mixer,
    /// It projects the mixer's heads back to the width of the residual stream.
    out: Linear,
    feed_forward_entry: Entry,
    feed_forward: FeedForward,
    /// The norms of the mixer's output and of the MLP's.
    output_norms: Option<[Norm; 2]>,
    layer_input: Option<LayerInput>,
    /// It multiplies the residual stream at the end.
    scale: Option<f32>,
}

impl Block {
    pub fn load(
        loader: &Loader<'_>,
        stack: &BlockConfig,
        spec: LayerSpec,
        rank: Rank,
    ) -> Result<Self> {
        let config = &spec.block(stack);
        let BlockConfig { names, width, .. } = *config;
        let mut out_scales = None;
        let mut mlp_scales = None;
        if let Some([out_name, mlp_name]) = config.output_scales {
            out_scales = Some(loader.values(out_name, &[width])?);
            mlp_scales = Some(loader.values(mlp_name, &[width])?);
        }
        let norm = |name| config.norm.load(loader, name, width);

        let mixer_entry = Entry::load(loader, config, names.attention_norm)?;
        let (mixer, out) = match spec.mixer {
            MixerSpec::Attention { .. } => {
                let (attention, out) =
                    Attention::load(loader, config, spec, rank, out_scales.as_deref())?;
                (Mixer::Attention(attention), out)
            }
            MixerSpec::DeltaNet(delta_net) => {
                let (delta_net, out) = DeltaNet::load(loader, config, delta_net, rank)?;
                (Mixer::DeltaNet(delta_net), out)
            }
            MixerSpec::Convolution { taps } => {
                let (convolution, out) = GatedConvolution::load(loader, width, taps, rank)?;
                (Mixer::Convolution(convolution), out)
            }
        };
        let feed_forward_entry = Entry::load(loader, config, names.mlp_norm)?;
        let options = MlpOptions {
            rank,
            scales: mlp_scales.as_deref(),
            lora_rank: config.picture_lora_rank,
            is_clipped: config.is_clipped,
        };
        let load_mlp = || Mlp::load_with(loader, config.mlp, width, width, options);
        let feed_forward = match spec.feed_forward {
            FeedForwardSpec::Mlp => FeedForward::Mlp(load_mlp()?),
            FeedForwardSpec::MlpAndExperts(experts) => {
                assert!(config.output_norms.is_some());
                let experts = PairedExperts::load(loader, config, experts, rank)?;
                FeedForward::MlpAndExperts(load_mlp()?, Box::new(experts))
            }
            FeedForwardSpec::Experts(experts) => {
                assert!(config.output_norms.is_none() && config.output_scales.is_none());
                FeedForward::Experts(Experts::load(loader, config, experts, rank)?)
            }
        };
        Ok(Self {
            finish: if rank.is_first() && config.streams.is_none() {
                Finish::Add
            } else {
                Finish::Store
            },
            mixer_entry,
            mixer,
            out,
            feed_forward_entry,
            feed_forward,
            output_norms: match config.output_norms {
                Some([mixer, mlp]) => Some([norm(mixer)?, norm(mlp)?]),
                None => None,
            },
            layer_input: match config.layer_input_width {
                Some(input_width) => Some(LayerInput::load(loader, config, input_width)?),
                None => None,
            },
            scale: match config.layer_scale {
                Some(name) => Some(loader.values(name, &[1])?[0]),
                None => None,
            },
        })
    }

    /// Returns this rank's heads, if the block has attention.
    pub fn attention_heads(&self) -> Option<Heads> {
        match &self.mixer {
            Mixer::Attention(attention) => Some(attention.heads),
            Mixer::DeltaNet(_) | Mixer::Convolution(_) => None,
        }
    }

    /// Returns the size of its part of a sequence's recurrent state.
    pub fn state_values(&self) -> usize {
        match &self.mixer {
            Mixer::Attention(_) => 0,
            Mixer::DeltaNet(delta_net) => delta_net.state_values(),
            Mixer::Convolution(convolution) => convolution.state_values(),
        }
    }

    /// Returns the multiply-adds for one row, without those of attending to other tokens.
    pub fn cost(&self) -> usize {
        let mixer = match &self.mixer {
            Mixer::Attention(attention) => attention.cost(),
            Mixer::DeltaNet(delta_net) => delta_net.cost(),
            Mixer::Convolution(convolution) => convolution.cost(),
        };
        let feed_forward = match &self.feed_forward {
            FeedForward::Mlp(mlp) => mlp.cost(),
            FeedForward::Experts(experts) => experts.cost(),
            FeedForward::MlpAndExperts(mlp, experts) => mlp.cost() + experts.cost(),
        };
        let layer_input = self.layer_input.as_ref().map_or(0, LayerInput::cost);
        let entries = self.mixer_entry.cost() + self.feed_forward_entry.cost();
        entries + mixer + self.out.cost() + feed_forward + layer_input
    }

    /// Runs the whole of a block that has attention on `space.hidden`, where there is only one rank.
    pub fn apply(
        &self,
        backend: &dyn Backend,
        space: &mut Workspace,
        angles: Option<&Matrix>,
        attend: impl FnOnce(Fused<'_>, &mut Matrix),
    ) {
        self.prepare_mixer(backend, space);
        self.attend(backend, space, angles, attend);
        self.add_to_residual(backend, Branch::Mixer, space);
        self.feed_forward(backend, space);
        self.add_to_residual(backend, Branch::FeedForward, space);
    }

    /// Leaves the mixer's input in `space.narrow`. It comes before [`Block::attend`] or [`Block::recur`].
    pub fn prepare_mixer(&self, backend: &dyn Backend, space: &mut Workspace) {
        self.mixer_entry.read(backend, space);
    }

    /// Runs the mixer of a block that has attention. See [`Attention::apply`].
    pub fn attend(
        &self,
        backend: &dyn Backend,
        space: &mut Workspace,
        angles: Option<&Matrix>,
        attend: impl FnOnce(Fused<'_>, &mut Matrix),
    ) {
        let Mixer::Attention(attention) = &self.mixer else {
            panic!("the block has no attention");
        };
        attention.apply(backend, space, angles, attend);
        self.project_heads(backend, space);
    }

    /// Runs the mixer of a recurrent block.
    pub fn recur(&self, backend: &dyn Backend, space: &mut Workspace, states: States<'_>) {
        match &self.mixer {
            Mixer::DeltaNet(delta_net) => delta_net.apply(backend, space, states),
            Mixer::Convolution(convolution) => convolution.apply(backend, space, states),
            Mixer::Attention(_) => panic!("the block is not recurrent"),
        }
        self.project_heads(backend, space);
    }

    fn project_heads(&self, backend: &dyn Backend, space: &mut Workspace) {
        let Workspace {
            hidden,
            narrow,
            wide,
            linear,
            ..
        } = space;
        if self.output_norms.is_some() {
            self.out.apply(backend, narrow, Finish::Store, linear, wide);
        } else {
            self.out.apply(backend, narrow, self.finish, linear, hidden);
        }
    }

    pub fn feed_forward(&self, backend: &dyn Backend, space: &mut Workspace) {
        // They go first, since they overwrite the matrix in which the MLP leaves its result.
        if let FeedForward::MlpAndExperts(_, experts) = &self.feed_forward {
            experts.apply(backend, space);
        }
        self.feed_forward_entry.read(backend, space);
        match &self.feed_forward {
            FeedForward::Mlp(mlp) | FeedForward::MlpAndExperts(mlp, _) => {
                self.apply_mlp(backend, mlp, space)
            }
            FeedForward::Experts(experts) => experts.apply(backend, space, self.finish),
        }
    }

    fn apply_mlp(&self, backend: &dyn Backend, mlp: &Mlp, space: &mut Workspace) {
        let Workspace {
            hidden,
            narrow,
            wide,
            linear,
            ..
        } = space;
        let activate = Finish::Activate(mlp.activation);
        mlp.up.apply(backend, narrow, activate, linear, wide);
        if self.output_norms.is_some() {
            mlp.down.apply(backend, wide, Finish::Store, linear, narrow);
        } else {
            mlp.down.apply(backend, wide, self.finish, linear, hidden);
        }
    }

    /// Returns the matrix in which a branch has left this rank's part of the sum over all ranks.
    pub fn partial_sum<'a>(&self, branch: Branch, space: &'a mut Workspace) -> &'a mut Matrix {
        match (&self.output_norms, branch) {
            (_, Branch::PairedExperts) => &mut space.experts.result,
            (None, _) => &mut space.hidden,
            (Some(_), Branch::Mixer) => &mut space.wide,
            (Some(_), Branch::FeedForward) => &mut space.narrow,
        }
    }

    /// Adds a branch's sum to the residual streams. With one stream and no output norms, it is there already.
    pub fn add_to_residual(&self, backend: &dyn Backend, branch: Branch, space: &mut Workspace) {
        if let Entry::Streams(_) = self.mixer_entry {
            let streams = &mut space.streams;
            return backend.add_to_streams(&space.hidden, &streams.shares, &mut streams.values);
        }
        let Some([mixer_norm, mlp_norm]) = &self.output_norms else {
            return;
        };
        match branch {
            Branch::Mixer => {
                backend.norm(&space.wide, mixer_norm, &mut space.narrow);
                backend.add(&space.narrow, &mut space.hidden);
            }
            // They are added together with the MLP's output.
            Branch::PairedExperts => {}
            Branch::FeedForward => {
                if let FeedForward::MlpAndExperts(_, experts) = &self.feed_forward {
                    experts.join(backend, space);
                }
                backend.norm(&space.narrow, mlp_norm, &mut space.wide);
                backend.add(&space.wide, &mut space.hidden);
            }
        }
    }

    /// Does what follows both branches. `input` is the layer's own, in a model that has such inputs.
    pub fn end(&self, backend: &dyn Backend, input: Option<Columns<'_>>, space: &mut Workspace) {
        if let Some((layer_input, input)) = self.layer_input.as_ref().zip(input) {
            layer_input.apply(backend, input, space);
        }
        if let Some(scale) = self.scale {
            backend.map(Pointwise::Scale(scale), &mut space.hidden);
        }
    }
}
