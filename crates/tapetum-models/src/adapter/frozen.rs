//! Checks that the whole tables which PEFT has saved with an adapter are the base's own, and so need not be applied.

use anyhow::{Result, ensure};

use super::config::ADVICE;
use super::tensors::Named;
use crate::checkpoint::{Stored, TensorFiles, TensorNames};

/// The copy may be in another type than the base. Rounding to bf16 moves a value by less than this share of it.
const ROUNDING: f32 = 1.0 / 128.0;
/// Rounding to f16 moves the smallest values by less than this.
const SMALLEST_STEP: f32 = 1e-7;

fn are_equal(copy: &Stored, own: &Stored) -> Result<bool> {
    let &[rows, width] = &own.shape[..] else {
        return Ok(false);
    };
    if copy.shape != own.shape {
        return Ok(false);
    }
    let copy = copy.floats(rows, width)?;
    let own = own.floats(rows, width)?;
    let mut copy_row = vec![0.0; width];
    let mut own_row = vec![0.0; width];
    let is_rounded = |(a, b): (&f32, &f32)| (a - b).abs() <= ROUNDING * b.abs() + SMALLEST_STEP;
    Ok((0..rows).all(|row| {
        copy.read_row(row, 0, &mut copy_row);
        own.read_row(row, 0, &mut own_row);
        copy_row.iter().zip(&own_row).all(is_rounded)
    }))
}

/// Each of `tables` has its canonical name.
pub fn check_unchanged(
    tables: &[(String, Named<'_>)],
    base: &TensorFiles,
    names: &TensorNames,
) -> Result<()> {
    let find = |canonical: &str| {
        let name = base.names().find(|name| names.canonical(name) == canonical);
        base.get(name?)
    };
    for (canonical, copy) in tables {
        // A tied head is the embedding table.
        let is_unchanged = match find(canonical).or_else(|| find("embed_tokens.weight")) {
            Some(own) => are_equal(copy.stored, own)?,
            None => false,
        };
        ensure!(
            is_unchanged,
            "its tensor {} is not the base's, but tapetum does not implement tables that are \
             trained whole or resized; {ADVICE}",
            copy.name
        );
    }
    Ok(())
}
