//! How Gemma 4 scales a picture or a frame to fill a budget of tokens.

use anyhow::Result;
use tapetum_media::Size;

use crate::checkpoint::Settings;
use crate::vision::TowerConfig;
use crate::{LayoutOptions, ProcessorOption};

pub const MAX_SOFT_TOKENS: ProcessorOption = ProcessorOption::tokens("max_soft_tokens");
/// The largest budget that the models were trained with.
pub const LARGEST_BUDGET: usize = 1120;
pub const OPENING: &str = "<|image>";
pub const CLOSING: &str = "<image|>";

pub struct TokenGrid {
    /// The pixels along the side of one token.
    token_side: usize,
    /// The table of positions has room for this many tokens along a side.
    longest_side: usize,
    /// The most tokens, unless a request sets another number.
    budget: usize,
}

impl TokenGrid {
    /// `processor` has the settings of pictures or those of video.
    pub fn read(processor: &Settings, tower: &TowerConfig, default_budget: usize) -> Result<Self> {
        processor.require("patch_size", tower.patch)?;
        processor.require("pooling_kernel_size", tower.order.merge)?;
        let budget = processor.count_or("max_soft_tokens", default_budget)?;
        if budget > LARGEST_BUDGET {
            return Err(processor.unsupported("max_soft_tokens"));
        }
        Ok(Self {
            token_side: tower.token_side(),
            longest_side: tower.table_side() / tower.order.merge,
            budget,
        })
    }

    /// Returns the pixels and the tokens of the largest grid that has the picture's shape and is within the budget.
    pub fn fit(&self, size: Size, options: &LayoutOptions) -> (Size, usize) {
        let side = self.token_side;
        let budget = options.count(MAX_SOFT_TOKENS).unwrap_or(self.budget);
        let budget = options.limit_tiles(budget, side);
        let scale = ((budget * side * side) as f64 / size.pixels() as f64).sqrt();
        let tokens_along = |pixels: usize| (scale * pixels as f64 / side as f64) as usize;
        let mut columns = tokens_along(size.width);
        let mut rows = tokens_along(size.height);
        if rows == 0 {
            columns = budget.min(size.width / size.height);
        } else if columns == 0 {
            rows = budget.min(size.height / size.width);
        }
        let columns = columns.clamp(1, self.longest_side);
        let rows = rows.clamp(1, self.longest_side);
        (Size::new(columns * side, rows * side), columns * rows)
    }
}
