//! Loading steps that several parts of the decoder share.

use anyhow::Result;
use tapetum_kernels::Weights;

use super::config::DecoderConfig;
use crate::block::Rank;
use crate::checkpoint::Loader;

/// Loads an embedding table or an output head, whose last rows may be stored apart, under `added_name`.
///
/// Its bias, which a lookup does not read, rules out the tokens that are never generated.
pub fn load_table(
    loader: &Loader<'_>,
    config: &DecoderConfig,
    name: &str,
    added_name: &str,
) -> Result<Weights> {
    let scope = loader.at(name);
    let width = config.block.width;
    let added_rows = config.added_vocabulary;
    let base_rows = config.vocabulary - added_rows;
    let mut parts = vec![scope.tensor("weight", &[base_rows, width])?];
    if added_rows > 0 {
        parts.push(
            scope
                .at(added_name)
                .tensor("weight", &[added_rows, width])?,
        );
    }

    let stored_bias = loader.biases(&[(name, base_rows)], false)?;
    if stored_bias.is_none() && config.suppressed.is_empty() {
        return loader.pack_all(&parts, None);
    }
    let mut bias = stored_bias.unwrap_or_default();
    bias.resize(config.vocabulary, 0.0);
    for &token in &config.suppressed {
        bias[token as usize] = f32::NEG_INFINITY;
    }
    loader.pack_all(&parts, Some(&bias))
}

/// Lets adapters change a table where it serves as the output head. A lookup in it adds none of their terms.
pub fn adaptable_head(loader: &Loader<'_>, config: &DecoderConfig, table: Weights) -> Weights {
    let width = config.block.width;
    let added_rows = config.added_vocabulary;
    let mut origins = vec![loader.origin("lm_head", config.vocabulary - added_rows, width)];
    if added_rows > 0 {
        origins.push(loader.origin("lm_head.additional_fc", added_rows, width));
    }
    loader.adaptable(table, origins)
}

/// Returns each rank's layers. All ranks read a layer before the next, so that the page cache still has it for the
/// others.
///
/// `load` takes a layer's tensors, its index and the rank.
pub fn load_layers<T>(
    loaders: &[Loader<'_>],
    name: &str,
    count: usize,
    load: impl Fn(&Loader<'_>, usize, Rank) -> Result<T>,
) -> Result<Vec<Vec<T>>> {
    let mut ranks: Vec<Vec<T>> = loaders.iter().map(|_| Vec::new()).collect();
    for layer in 0..count {
        for (index, loader) in loaders.iter().enumerate() {
            let quantizing = loader.quantizing(loader.quantization().decoder);
            let scope = quantizing.at(name).at(layer);
            let rank = Rank {
                index,
                count: loaders.len(),
            };
            ranks[index].push(load(&scope, layer, rank)?);
        }
    }
    Ok(ranks)
}
