//! What a file or a bitstream says about the meaning of its YUV samples.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ColourDescription {
    /// The number of the matrix coefficients in ITU-T H.273.
    pub matrix: u16,
    pub is_full_range: bool,
}

impl ColourDescription {
    pub const UNSPECIFIED: Self = Self {
        matrix: 2,
        is_full_range: false,
    };

    /// Reads a `colr` box. QuickTime's kind, `nclc`, has no flag for the range.
    pub fn from_colr(contents: &[u8]) -> Option<Self> {
        // The primaries and the transfer function come first, in two bytes each.
        let (kind, [_, _, _, _, high, low, rest @ ..]) = contents.split_at_checked(4)? else {
            return None;
        };
        let is_full_range = match kind {
            b"nclx" => rest.first()? & 0x80 != 0,
            b"nclc" => false,
            _ => return None,
        };
        Some(Self {
            matrix: u16::from_be_bytes([*high, *low]),
            is_full_range,
        })
    }

    /// Takes `other` where this names no matrix.
    pub fn or(self, other: Self) -> Self {
        if self.matrix != Self::UNSPECIFIED.matrix {
            return self;
        }
        Self {
            matrix: other.matrix,
            is_full_range: self.is_full_range || other.is_full_range,
        }
    }
}

#[derive(Clone, Copy)]
pub enum Matrix {
    /// The planes are green, blue and red themselves.
    Identity,
    /// Luma is a weighted sum, in which red and blue have these shares.
    Weighted { red: f32, blue: f32 },
}

impl Matrix {
    /// For a matrix that is not read, the error names it.
    pub fn from_number(number: u16) -> Result<Self, String> {
        let weighted = |red, blue| Ok(Self::Weighted { red, blue });
        match number {
            0 => Ok(Self::Identity),
            // BT.709.
            1 => weighted(0.2126, 0.0722),
            // BT.601, which is also taken for a matrix that is unspecified or reserved.
            2 | 3 | 5 | 6 => weighted(0.299, 0.114),
            // FCC.
            4 => weighted(0.30, 0.11),
            // SMPTE 240M.
            7 => weighted(0.212, 0.087),
            // BT.2020.
            9 | 10 => weighted(0.2627, 0.0593),
            8 | 16 | 17 => Err("in YCgCo colour".into()),
            _ => Err(format!("with colour matrix {number}")),
        }
    }
}
