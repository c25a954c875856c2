//! One vector type for each instruction set. Every CPU kernel is written once, over [`Simd`].

pub mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
pub use vector::{MAX_LANES, Simd};
#[cfg(target_arch = "x86_64")]
pub use x86::{Avx2, Avx512};
