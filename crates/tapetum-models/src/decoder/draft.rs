//! What a layer for multi-token prediction has beside its block. From a token's final state and the token after it,
//! that layer drafts the next but one. A draft is only a guess, and changes no answer.

use anyhow::Result;
use tapetum_kernels::{Backend, Finish, Matrix, Norm, Weights};

use super::config::{DecoderConfig, DraftConfig};
use crate::block::Workspace;
use crate::checkpoint::Loader;

pub struct DraftLayer {
    /// The decoder's own last norm.
    final_norm: Norm,
    state_norm: Norm,
    embedding_norm: Norm,
    /// These are the two halves of one stored layer, which takes the embedding and the state side by side.
    from_embedding: Weights,
    from_state: Weights,
    /// It takes the place of the last norm, before the decoder's own head.
    pub output_norm: Norm,
}

impl DraftLayer {
    pub fn load(
        loader: &Loader<'_>,
        decoder: &DecoderConfig,
        config: &DraftConfig,
    ) -> Result<Self> {
        let width = decoder.block.width;
        let scope = loader
            .quantizing(loader.quantization().decoder)
            .at(&config.scope);
        let norm = |name| decoder.block.norm.load(&scope, name, width);
        let projection = scope
            .at(config.projection)
            .tensor("weight", &[width, 2 * width])?;
        Ok(Self {
            final_norm: decoder.block.norm.load(loader, "norm", width)?,
            state_norm: norm(config.state_norm)?,
            embedding_norm: norm(config.embedding_norm)?,
            from_embedding: scope.pack(&projection.select(0..width, 0..width), None)?,
            from_state: scope.pack(&projection.select(0..width, width..2 * width), None)?,
            output_norm: norm(config.output_norm)?,
        })
    }

    pub fn cost(&self) -> usize {
        self.from_embedding.cost() + self.from_state.cost()
    }

    /// Starts the residual stream from the decoder's `states`, as they were before its last norm.
    pub fn take_states(&self, backend: &dyn Backend, states: &Matrix, space: &mut Workspace) {
        backend.norm(states, &self.final_norm, &mut space.hidden);
        backend.norm(&space.hidden, &self.state_norm, &mut space.narrow);
        backend.linear(
            &space.narrow,
            &self.from_state,
            Finish::Store,
            &mut space.hidden,
        );
    }

    /// Adds to it the `embeddings` of the tokens that followed those states.
    pub fn add_tokens(&self, backend: &dyn Backend, embeddings: &Matrix, space: &mut Workspace) {
        backend.norm(embeddings, &self.embedding_norm, &mut space.narrow);
        backend.linear(
            &space.narrow,
            &self.from_embedding,
            Finish::Add,
            &mut space.hidden,
        );
    }
}
