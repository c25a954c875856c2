//! NEON, which every 64-bit Arm CPU has. A vector is two registers, so that a tile's sums take 24 of
//! the 32.
//!
//! The dot-product and BF16 instructions have no stable intrinsics. Their `unsafe` blocks are sound
//! because `detect` checks the CPU.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;

use super::vector::{Simd, TileShape};

/// With `BF16`, products use `BFDOT`.
#[derive(Clone, Copy)]
pub struct Neon<const BF16: bool> {
    has_dot: bool,
}

impl<const BF16: bool> Neon<BF16> {
    pub fn detect() -> Option<Self> {
        let is_supported = !BF16 || is_aarch64_feature_detected!("bf16");
        is_supported.then_some(Self {
            has_dot: is_aarch64_feature_detected!("dotprod"),
        })
    }
}

#[target_feature(enable = "dotprod")]
#[inline]
fn sdot(mut sums: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
    unsafe {
        asm!(
            "sdot {sums:v}.4s, {a:v}.16b, {b:v}.16b",
            sums = inout(vreg) sums, a = in(vreg) a, b = in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

#[target_feature(enable = "bf16")]
#[inline]
fn bfdot(mut sums: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
    unsafe {
        asm!(
            "bfdot {sums:v}.4s, {a:v}.8h, {b:v}.8h",
            sums = inout(vreg) sums, a = in(vreg) a, b = in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// Rounds eight values to bf16, in order.
#[target_feature(enable = "bf16")]
#[inline]
fn bfcvtn([low, high]: [float32x4_t; 2]) -> float32x4_t {
    let pairs;
    unsafe {
        asm!(
            "bfcvtn {pairs:v}.4h, {low:v}.4s",
            "bfcvtn2 {pairs:v}.8h, {high:v}.4s",
            pairs = out(vreg) pairs, low = in(vreg) low, high = in(vreg) high,
            options(pure, nomem, nostack),
        );
    }
    pairs
}

/// Evaluates `$body` for each of a vector's two registers.
macro_rules! both {
    (|$index:ident| $body:expr) => {
        unsafe {
            [
                {
                    let $index = 0;
                    $body
                },
                {
                    let $index = 1;
                    $body
                },
            ]
        }
    };
}

macro_rules! intrinsics {
    ($($name:ident = $intrinsic:ident;)*) => {$(
        #[inline(always)]
        fn $name(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
            both!(|i| $intrinsic(a[i], b[i]))
        }
    )*};
}

macro_rules! prefetch {
    ($name:ident, $instruction:literal) => {
        #[inline(always)]
        fn $name(self, address: *const u8) {
            unsafe { asm!($instruction, in(reg) address, options(readonly, nostack, preserves_flags)) }
        }
    };
}

impl<const BF16: bool> Simd for Neon<BF16> {
    type Vector = [float32x4_t; 2];
    type WithoutPairs = Neon<false>;
    const LANES: usize = 8;
    const DOT_PAIRS: bool = BF16;
    /// `SMLAL` takes no more terms than `FMLA` does.
    const MULTIPLIES_WORDS: bool = false;
    /// The product of unsigned and signed bytes came four versions of the architecture later.
    const SIGNED_BYTE_CODES: bool = true;
    const TILES: TileShape = TileShape {
        strips: 1,
        streams: 4,
        scaled_rows: 6,
        keeps_widened: false,
    };

    #[inline(always)]
    fn without_pairs(self) -> Neon<false> {
        Neon {
            has_dot: self.has_dot,
        }
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        fn compiled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[target_feature(enable = "bf16")]
        #[inline(never)]
        fn compiled_with_bf16<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        if const { BF16 } {
            unsafe { compiled_with_bf16(kernel) }
        } else {
            compiled(kernel)
        }
    }

    fn multiplies_bytes(self) -> bool {
        self.has_dot
    }

    #[inline(always)]
    fn enter_with_bytes<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        #[inline(never)]
        fn compiled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        assert!(self.has_dot);
        unsafe { compiled(kernel) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        unsafe { [vdupq_n_f32(value); 2] }
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> Self::Vector {
        both!(|i| vld1q_f32(from.add(4 * i)))
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u16) -> Self::Vector {
        let (low, high);
        unsafe {
            asm!(
                "fcvtl {low:v}.4s, {halves:v}.4h",
                "fcvtl2 {high:v}.4s, {halves:v}.8h",
                low = out(vreg) low, high = lateout(vreg) high, halves = in(vreg) vld1q_u16(from),
                options(pure, nomem, nostack),
            );
        }
        [low, high]
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, vector: Self::Vector) {
        unsafe {
            vst1q_f32(to, vector[0]);
            vst1q_f32(to.add(4), vector[1]);
        }
    }

    prefetch!(prefetch, "prfm pldl1keep, [{}]");
    prefetch!(prefetch_far, "prfm pldl2keep, [{}]");

    intrinsics! {
        add = vaddq_f32;
        sub = vsubq_f32;
        mul = vmulq_f32;
        div = vdivq_f32;
    }

    #[inline(always)]
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        both!(|i| vbslq_f32(vcgtq_f32(a[i], b[i]), a[i], b[i]))
    }

    #[inline(always)]
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        both!(|i| vbslq_f32(vcltq_f32(a[i], b[i]), a[i], b[i]))
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        both!(|i| vfmaq_f32(c[i], b[i], a[i]))
    }

    #[inline(always)]
    fn sum(self, vector: Self::Vector) -> f32 {
        unsafe { vaddvq_f32(vaddq_f32(vector[0], vector[1])) }
    }

    #[inline(always)]
    fn largest(self, vector: Self::Vector) -> f32 {
        unsafe { vmaxnmvq_f32(vmaxnmq_f32(vector[0], vector[1])) }
    }

    #[inline(always)]
    fn shift_to_exponent(self, vector: Self::Vector) -> Self::Vector {
        self.shift_left(vector, 23)
    }

    #[inline(always)]
    fn split_bf16(self, words: Self::Vector) -> [Self::Vector; 2] {
        [self.shift_left(words, 16), self.and(words, 0xffff_0000)]
    }

    #[inline(always)]
    fn and(self, lanes: Self::Vector, mask: u32) -> Self::Vector {
        both!(|i| {
            let masked = vandq_u32(vreinterpretq_u32_f32(lanes[i]), vdupq_n_u32(mask));
            vreinterpretq_f32_u32(masked)
        })
    }

    #[inline(always)]
    fn shift_left(self, lanes: Self::Vector, bits: usize) -> Self::Vector {
        both!(|i| {
            let shifted = vshlq_s32(vreinterpretq_s32_f32(lanes[i]), vdupq_n_s32(bits as i32));
            vreinterpretq_f32_s32(shifted)
        })
    }

    #[inline(always)]
    fn shift_right(self, lanes: Self::Vector, bits: usize) -> Self::Vector {
        both!(|i| {
            let shifted = vshlq_s32(vreinterpretq_s32_f32(lanes[i]), vdupq_n_s32(-(bits as i32)));
            vreinterpretq_f32_s32(shifted)
        })
    }

    #[inline(always)]
    fn to_float(self, lanes: Self::Vector) -> Self::Vector {
        both!(|i| vcvtq_f32_s32(vreinterpretq_s32_f32(lanes[i])))
    }

    #[inline(always)]
    fn dot_words(self, a: Self::Vector, b: Self::Vector, sums: Self::Vector) -> Self::Vector {
        both!(|i| {
            let a = vreinterpretq_s16_f32(a[i]);
            let b = vreinterpretq_s16_f32(b[i]);
            let low = vmull_s16(vget_low_s16(a), vget_low_s16(b));
            let products = vpaddq_s32(low, vmull_high_s16(a, b));
            vreinterpretq_f32_s32(vaddq_s32(vreinterpretq_s32_f32(sums[i]), products))
        })
    }

    #[inline(always)]
    unsafe fn dot_bytes(
        self,
        codes: Self::Vector,
        inputs: Self::Vector,
        sums: Self::Vector,
    ) -> Self::Vector {
        both!(|i| sdot(sums[i], codes[i], inputs[i]))
    }

    #[inline(always)]
    fn round_to_words(self, first: Self::Vector, second: Self::Vector) -> Self::Vector {
        both!(|i| {
            let [low, high] = [first, second][i];
            let words = vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(low)), vcvtnq_s32_f32(high));
            transmute::<int16x8_t, float32x4_t>(words)
        })
    }

    #[inline(always)]
    fn round_to_pairs(self, first: Self::Vector, second: Self::Vector) -> Self::Vector {
        assert!(BF16);
        both!(|i| bfcvtn([first, second][i]))
    }

    #[inline(always)]
    fn dot_pairs(self, a: Self::Vector, b: Self::Vector, sums: Self::Vector) -> Self::Vector {
        assert!(BF16);
        both!(|i| bfdot(sums[i], a[i], b[i]))
    }
}
