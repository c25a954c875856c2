//! Arrays that the compiler vectorises for whatever it targets.

use std::array::from_fn;

use bytemuck::cast;

use super::vector::{Simd, TileShape};

/// The default shape suits 128-bit registers. Tests use 16 lanes, with and without bf16 pairs and bytes, to run
/// the AVX-512 shapes on any CPU.
#[derive(Clone, Copy)]
pub struct Portable<const LANES: usize = 8, const DOT_PAIRS: bool = false>;

macro_rules! lane_by_lane {
    ($($name:ident: |$a:ident, $b:ident| $result:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, mut a: Self::Vector, b: Self::Vector) -> Self::Vector {
            for lane in 0..LANES {
                let $a = a[lane];
                let $b = b[lane];
                a[lane] = $result;
            }
            a
        }
    )*};
}

impl<const LANES: usize, const DOT_PAIRS: bool> Simd for Portable<LANES, DOT_PAIRS> {
    type Vector = [f32; LANES];
    type WithoutPairs = Self;
    const LANES: usize = LANES;
    const DOT_PAIRS: bool = DOT_PAIRS;
    const MULTIPLIES_WORDS: bool = true;
    const TILES: TileShape = TileShape {
        strips: LANES / 8,
        streams: 4,
        // Larger tiles of arrays take minutes to compile.
        scaled_rows: 1,
        keeps_widened: LANES == 16,
    };

    fn without_pairs(self) -> Self {
        self
    }

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    fn multiplies_bytes(self) -> bool {
        DOT_PAIRS
    }

    fn enter_with_bytes<R>(self, kernel: impl FnOnce() -> R) -> R {
        self.enter(kernel)
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        [value; LANES]
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> Self::Vector {
        unsafe { from.cast::<Self::Vector>().read() }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u16) -> Self::Vector {
        unsafe { from.cast::<[half::f16; LANES]>().read() }.map(half::f16::to_f32)
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, vector: Self::Vector) {
        unsafe { to.cast::<Self::Vector>().write(vector) }
    }

    #[inline(always)]
    fn prefetch(self, _: *const u8) {}

    #[inline(always)]
    fn prefetch_far(self, _: *const u8) {}

    lane_by_lane! {
        add: |a, b| a + b;
        sub: |a, b| a - b;
        mul: |a, b| a * b;
        div: |a, b| a / b;
        max: |a, b| if a > b { a } else { b };
        min: |a, b| if a < b { a } else { b };
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        // Without the instruction, a fused multiply-add is a library call.
        if cfg!(any(target_arch = "aarch64", target_feature = "fma")) {
            from_fn(|lane| a[lane].mul_add(b[lane], c[lane]))
        } else {
            self.add(self.mul(a, b), c)
        }
    }

    #[inline(always)]
    fn sum(self, vector: Self::Vector) -> f32 {
        vector.iter().sum()
    }

    #[inline(always)]
    fn largest(self, vector: Self::Vector) -> f32 {
        vector.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(always)]
    fn shift_to_exponent(self, vector: Self::Vector) -> Self::Vector {
        from_fn(|lane| f32::from_bits(vector[lane].to_bits() << 23))
    }

    #[inline(always)]
    fn and(self, lanes: Self::Vector, mask: u32) -> Self::Vector {
        from_fn(|lane| f32::from_bits(lanes[lane].to_bits() & mask))
    }

    #[inline(always)]
    fn shift_left(self, lanes: Self::Vector, bits: usize) -> Self::Vector {
        from_fn(|lane| f32::from_bits(lanes[lane].to_bits() << bits))
    }

    #[inline(always)]
    fn shift_right(self, lanes: Self::Vector, bits: usize) -> Self::Vector {
        from_fn(|lane| cast(cast::<f32, i32>(lanes[lane]) >> bits))
    }

    #[inline(always)]
    fn to_float(self, lanes: Self::Vector) -> Self::Vector {
        from_fn(|lane| cast::<f32, i32>(lanes[lane]) as f32)
    }

    #[inline(always)]
    fn dot_words(self, a: Self::Vector, b: Self::Vector, sums: Self::Vector) -> Self::Vector {
        from_fn(|lane| {
            let [a, b, sum] = [a[lane], b[lane], sums[lane]].map(cast::<f32, i32>);
            cast(sum + i32::from(a as i16) * i32::from(b as i16) + (a >> 16) * (b >> 16))
        })
    }

    #[inline(always)]
    unsafe fn dot_bytes(
        self,
        codes: Self::Vector,
        inputs: Self::Vector,
        sums: Self::Vector,
    ) -> Self::Vector {
        from_fn(|lane| {
            let terms = cast::<f32, [u8; 4]>(codes[lane])
                .into_iter()
                .zip(cast::<f32, [i8; 4]>(inputs[lane]));
            cast(terms.fold(cast::<f32, i32>(sums[lane]), |sum, (a, b)| {
                sum + i32::from(a) * i32::from(b)
            }))
        })
    }

    #[inline(always)]
    fn round_to_words(self, first: Self::Vector, second: Self::Vector) -> Self::Vector {
        let values = [first, second];
        let pairs: &[[f32; 2]] = values.as_flattened().as_chunks().0;
        from_fn(|lane| cast(pairs[lane].map(|value| value.round_ties_even() as i16)))
    }

    #[inline(always)]
    fn split_bf16(self, words: Self::Vector) -> [Self::Vector; 2] {
        [
            from_fn(|lane| f32::from_bits(words[lane].to_bits() << 16)),
            from_fn(|lane| f32::from_bits(words[lane].to_bits() & 0xffff_0000)),
        ]
    }
}
