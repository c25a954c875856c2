//! The instruction sets that the kernels are compiled for, and the choice among them.

use crate::Error;

/// Names an [`InstructionSet`] to use in place of the best one.
pub const INSTRUCTION_SET_VARIABLE: &str = "TAPETUM_CPU";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstructionSet {
    Avx512Bf16,
    Avx512,
    Avx2,
    /// These two run the kernels of a CPU without VNNI on one that has it.
    Avx512NoVnni,
    Avx2NoVnni,
    NeonBf16,
    Neon,
    Portable,
}

/// Evaluates `$body` with the [`Simd`](crate::simd::Simd) value of an instruction set, or gives
/// `None` if this CPU lacks it.
macro_rules! with_simd {
    ($set:expr, |$simd:pat_param| $body:expr) => {
        match $set {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512Bf16 => $crate::simd::Avx512::<true>::detect().map(|$simd| $body),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 => $crate::simd::Avx512::<false>::detect().map(|$simd| $body),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => $crate::simd::Avx2::detect().map(|$simd| $body),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512NoVnni => $crate::simd::Avx512::<false>::detect()
                .and_then(|set| set.without_vnni())
                .map(|$simd| $body),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2NoVnni => $crate::simd::Avx2::detect()
                .and_then(|set| set.without_vnni())
                .map(|$simd| $body),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::NeonBf16 => $crate::simd::Neon::<true>::detect().map(|$simd| $body),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon => $crate::simd::Neon::<false>::detect().map(|$simd| $body),
            InstructionSet::Portable => Some($crate::simd::Portable::<8, false>).map(|$simd| $body),
            _ => None,
        }
    };
}

pub(super) use with_simd;

impl InstructionSet {
    /// The instruction sets that this CPU has, the fastest first.
    pub fn available() -> Vec<Self> {
        let all = [
            Self::Avx512Bf16,
            Self::Avx512,
            Self::Avx512NoVnni,
            Self::Avx2,
            Self::Avx2NoVnni,
            Self::NeonBf16,
            Self::Neon,
            Self::Portable,
        ];
        all.into_iter()
            .filter(|set| with_simd!(set, |_| ()).is_some())
            .collect()
    }

    /// The fastest instruction set, unless [`INSTRUCTION_SET_VARIABLE`] names another.
    pub fn choose() -> Result<Self, Error> {
        let available = Self::available();
        let wanted = std::env::var(INSTRUCTION_SET_VARIABLE).unwrap_or_default();
        if wanted.is_empty() {
            return Ok(available[0]);
        }
        let is_wanted = |set: &&Self| set.name().eq_ignore_ascii_case(wanted.trim());
        if let Some(&set) = available.iter().find(is_wanted) {
            return Ok(set);
        }
        let names: Vec<_> = available.iter().map(|set| set.name()).collect();
        Err(Error::Device(format!(
            "{INSTRUCTION_SET_VARIABLE} is {wanted:?}, but this CPU has: {}",
            names.join(", ")
        )))
    }

    pub fn multiplies_bf16(self) -> bool {
        matches!(self, Self::Avx512Bf16 | Self::NeonBf16)
    }

    /// Whether it multiplies 16-bit integers faster than any type of float.
    pub fn prefers_integers(self) -> bool {
        matches!(
            self,
            Self::Avx512 | Self::Avx2 | Self::Avx512NoVnni | Self::Avx2NoVnni
        )
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Avx512Bf16 => "avx512bf16",
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Avx512NoVnni => "avx512-novnni",
            Self::Avx2NoVnni => "avx2-novnni",
            Self::NeonBf16 => "neon-bf16",
            Self::Neon => "neon",
            Self::Portable => "portable",
        }
    }
}
