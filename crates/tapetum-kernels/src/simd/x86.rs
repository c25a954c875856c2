//! AVX2 and AVX-512. Each `unsafe` block is sound because a value of these types can only be made
//! by `detect`, which checks the CPU.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::vector::{STREAM_LEAD, Simd, TileShape};

const HIGH_HALF: i32 = 0xffff_0000_u32 as i32;

macro_rules! intrinsics {
    ($($name:ident($($argument:ident),*) = $intrinsic:ident;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: Self::Vector),*) -> Self::Vector {
            unsafe { $intrinsic($($argument),*) }
        }
    )*};
}

macro_rules! prefetches {
    () => {
        #[inline(always)]
        fn prefetch(self, address: *const u8) {
            unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        }

        #[inline(always)]
        fn prefetch_far(self, address: *const u8) {
            unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
        }
    };
}

/// Defines two functions that add the dot product of each lane's two signed halves to `sums`, without
/// VNNI and with it. They are assembly because the compiler may reorder integer sums: it splits
/// `VPDPWSSD` in two, makes all of a tile's products first, and then spills them.
macro_rules! word_products {
    ($vector:ty, $register:ident, $plain:ident: $features:literal, $vnni:ident: $vnni_features:literal, $prefix:literal) => {
        #[target_feature(enable = $features)]
        #[inline]
        fn $plain(a: $vector, b: $vector, mut sums: $vector) -> $vector {
            // Without a type, the compiler gives this a register of the wrong class.
            let _products: $vector;
            unsafe {
                asm!(
                    "vpmaddwd {products}, {a}, {b}",
                    "vpaddd {sums}, {sums}, {products}",
                    a = in($register) a, b = in($register) b,
                    sums = inout($register) sums, products = out($register) _products,
                    options(nomem, nostack, preserves_flags),
                );
            }
            sums
        }

        #[target_feature(enable = $vnni_features)]
        #[inline]
        fn $vnni(a: $vector, b: $vector, mut sums: $vector) -> $vector {
            unsafe {
                asm!(
                    concat!($prefix, "vpdpwssd {sums}, {a}, {b}"),
                    a = in($register) a, b = in($register) b, sums = inout($register) sums,
                    options(nomem, nostack, preserves_flags),
                );
            }
            sums
        }
    };
}
word_products!(__m256, ymm_reg, words_256: "avx2", vnni_words_256: "avx2,avxvnni", "{{vex}} ");
word_products!(__m512, zmm_reg, words_512: "avx512bw", vnni_words_512: "avx512vnni", "");

/// This is assembly so that the codes stay in memory: a tile's sums and inputs leave two registers.
///
/// # Safety
/// As for [`Simd::dot_crossed_words`].
#[target_feature(enable = "avx2")]
#[inline]
unsafe fn crossed_words_256(
    [first, second]: [__m256; 2],
    codes: *const f32,
    [mut low, mut high]: [__m256; 2],
) -> [__m256; 2] {
    let (_a, _b): (__m256, __m256);
    unsafe {
        asm!(
            "vpaddw {a}, {first}, [{codes} + 64]",
            "vpaddw {b}, {second}, [{codes}]",
            "vpmaddwd {a}, {a}, {b}",
            "vpaddd {low}, {low}, {a}",
            "vpaddw {a}, {first}, [{codes} + 96]",
            "vpaddw {b}, {second}, [{codes} + 32]",
            "vpmaddwd {a}, {a}, {b}",
            "vpaddd {high}, {high}, {a}",
            first = in(ymm_reg) first, second = in(ymm_reg) second, codes = in(reg) codes,
            low = inout(ymm_reg) low, high = inout(ymm_reg) high,
            a = out(ymm_reg) _a, b = out(ymm_reg) _b,
            options(readonly, nostack, preserves_flags),
        );
    }
    [low, high]
}

/// The operations on integer lanes, from one instruction set's intrinsics.
macro_rules! integer_intrinsics {
    ($ints:ident, $floats:ident, $splat:ident, $and:ident, $left:ident, $right:ident, $convert:ident,
     $words:ident, $words_at_once:ident, $bytes:ident, $features:literal) => {
        fn multiplies_bytes(self) -> bool {
            self.vnni
        }

        #[inline(always)]
        fn enter_with_bytes<R>(self, kernel: impl FnOnce() -> R) -> R {
            #[target_feature(enable = $features)]
            #[inline(never)]
            fn compiled<R>(kernel: impl FnOnce() -> R) -> R {
                kernel()
            }
            assert!(self.vnni);
            unsafe { compiled(kernel) }
        }

        #[inline(always)]
        fn and(self, lanes: Self::Vector, mask: u32) -> Self::Vector {
            unsafe { $floats($and($ints(lanes), $splat(mask as i32))) }
        }

        #[inline(always)]
        fn shift_left(self, lanes: Self::Vector, bits: usize) -> Self::Vector {
            unsafe { $floats($left($ints(lanes), _mm_cvtsi32_si128(bits as i32))) }
        }

        #[inline(always)]
        fn shift_right(self, lanes: Self::Vector, bits: usize) -> Self::Vector {
            unsafe { $floats($right($ints(lanes), _mm_cvtsi32_si128(bits as i32))) }
        }

        #[inline(always)]
        fn to_float(self, lanes: Self::Vector) -> Self::Vector {
            unsafe { $convert($ints(lanes)) }
        }

        #[inline(always)]
        fn dot_words(self, a: Self::Vector, b: Self::Vector, sums: Self::Vector) -> Self::Vector {
            unsafe { $words(a, b, sums) }
        }

        #[inline(always)]
        unsafe fn dot_words_at_once(
            self,
            a: Self::Vector,
            b: Self::Vector,
            sums: Self::Vector,
        ) -> Self::Vector {
            unsafe { $words_at_once(a, b, sums) }
        }

        #[inline(always)]
        unsafe fn dot_bytes(
            self,
            codes: Self::Vector,
            inputs: Self::Vector,
            sums: Self::Vector,
        ) -> Self::Vector {
            unsafe { $floats($bytes($ints(sums), $ints(codes), $ints(inputs))) }
        }
    };
}

#[derive(Clone, Copy)]
pub struct Avx2 {
    vnni: bool,
    is_early_zen: bool,
}

/// Whether the CPU is of AMD's family 17h, which is Zen, Zen+ and Zen 2.
fn is_early_zen() -> bool {
    let is_amd = __cpuid(0).ebx.to_le_bytes() == *b"Auth";
    let signature = __cpuid(1).eax;
    let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    is_amd && family == 0x17
}

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let is_supported = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        is_supported.then_some(Self {
            vnni: is_x86_feature_detected!("avxvnni"),
            is_early_zen: is_early_zen(),
        })
    }

    /// The same CPU without VNNI, and with the way to multiply words that it does not prefer.
    #[cfg(test)]
    pub fn with_other_words(self) -> Self {
        Self {
            vnni: false,
            is_early_zen: !self.is_early_zen,
        }
    }

    /// The same CPU as if it lacked VNNI, or `None` if it does.
    pub fn without_vnni(self) -> Option<Self> {
        self.vnni.then_some(Self {
            vnni: false,
            ..self
        })
    }

    /// The mask of at most the first `count` lanes.
    #[inline(always)]
    fn first_lanes(self, count: usize) -> __m256i {
        unsafe {
            let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), lanes)
        }
    }
}

/// Reduces the eight lanes of an AVX2 vector to one value, by halves.
macro_rules! fold_lanes {
    ($vector:expr, $combine:ident) => {
        unsafe {
            let four = $combine(
                _mm256_castps256_ps128($vector),
                _mm256_extractf128_ps::<1>($vector),
            );
            let two = $combine(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32($combine(two, _mm_movehdup_ps(two)))
        }
    };
}

impl Simd for Avx2 {
    type Vector = __m256;
    type WithoutPairs = Self;
    const LANES: usize = 8;
    const DOT_PAIRS: bool = false;
    const MULTIPLIES_WORDS: bool = true;
    const MAY_CROSS_WORDS: bool = true;
    const TILES: TileShape = TileShape {
        strips: 1,
        streams: 4,
        // The sums take 12 registers, the codes two, the inputs one and the products the last.
        scaled_rows: 6,
        // Widening uses other ports than the multiply-adds do.
        keeps_widened: false,
    };

    #[inline(always)]
    fn without_pairs(self) -> Self {
        self
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn compiled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        unsafe { compiled(kernel) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m256 {
        unsafe { _mm256_set1_ps(value) }
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> __m256 {
        unsafe { _mm256_loadu_ps(from) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u16) -> __m256 {
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, vector: __m256) {
        unsafe { _mm256_storeu_ps(to, vector) }
    }

    #[inline(always)]
    fn read_tail(self, values: &[f32], padding: f32) -> __m256 {
        let mask = self.first_lanes(values.len());
        // SAFETY: only the lanes within the slice are read.
        unsafe {
            let loaded = _mm256_maskload_ps(values.as_ptr(), mask);
            _mm256_blendv_ps(self.splat(padding), loaded, _mm256_castsi256_ps(mask))
        }
    }

    #[inline(always)]
    fn write_tail(self, out: &mut [f32], vector: __m256) {
        // SAFETY: only the lanes within the slice are written.
        unsafe { _mm256_maskstore_ps(out.as_mut_ptr(), self.first_lanes(out.len()), vector) }
    }

    prefetches!();

    intrinsics! {
        add(a, b) = _mm256_add_ps;
        sub(a, b) = _mm256_sub_ps;
        mul(a, b) = _mm256_mul_ps;
        div(a, b) = _mm256_div_ps;
        max(a, b) = _mm256_max_ps;
        min(a, b) = _mm256_min_ps;
        mul_add(a, b, c) = _mm256_fmadd_ps;
    }

    integer_intrinsics! {
        _mm256_castps_si256, _mm256_castsi256_ps, _mm256_set1_epi32, _mm256_and_si256, _mm256_sll_epi32,
        _mm256_sra_epi32, _mm256_cvtepi32_ps, words_256, vnni_words_256,
        _mm256_dpbusd_avx_epi32, "avx2,fma,f16c,avxvnni"
    }

    #[inline(always)]
    fn sub_integers(self, a: __m256, b: __m256) -> __m256 {
        unsafe {
            _mm256_castsi256_ps(_mm256_sub_epi32(
                _mm256_castps_si256(a),
                _mm256_castps_si256(b),
            ))
        }
    }

    /// The first Zen reads 5% faster with half of the usual lead.
    #[inline(always)]
    fn stream_lead(self) -> usize {
        if self.is_early_zen {
            STREAM_LEAD / 2
        } else {
            STREAM_LEAD
        }
    }

    /// An early Zen multiplies integers in one pipe, and adds them in three.
    fn prefers_crossed_words(self) -> bool {
        self.is_early_zen
    }

    #[inline(always)]
    unsafe fn dot_crossed_words(
        self,
        inputs: [__m256; 2],
        codes: *const f32,
        sums: [__m256; 2],
    ) -> [__m256; 2] {
        unsafe { crossed_words_256(inputs, codes, sums) }
    }

    #[inline(always)]
    fn round_to_words(self, first: __m256, second: __m256) -> __m256 {
        unsafe {
            // Packing takes four values from each operand in turn.
            let mixed = _mm256_packs_epi32(_mm256_cvtps_epi32(first), _mm256_cvtps_epi32(second));
            _mm256_castsi256_ps(_mm256_permute4x64_epi64::<0b11_01_10_00>(mixed))
        }
    }

    #[inline(always)]
    fn sum(self, vector: __m256) -> f32 {
        fold_lanes!(vector, _mm_add_ps)
    }

    #[inline(always)]
    fn largest(self, vector: __m256) -> f32 {
        fold_lanes!(vector, _mm_max_ps)
    }

    #[inline(always)]
    fn shift_to_exponent(self, vector: __m256) -> __m256 {
        unsafe { _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(vector))) }
    }

    #[inline(always)]
    fn split_bf16(self, words: __m256) -> [__m256; 2] {
        unsafe {
            let words = _mm256_castps_si256(words);
            [
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words)),
                _mm256_castsi256_ps(_mm256_and_si256(words, _mm256_set1_epi32(HIGH_HALF))),
            ]
        }
    }
}

/// With `BF16`, products use the instructions of AVX-512 BF16.
#[derive(Clone, Copy)]
pub struct Avx512<const BF16: bool> {
    vnni: bool,
}

impl<const BF16: bool> Avx512<BF16> {
    pub fn detect() -> Option<Self> {
        let base = Avx2::detect().is_some()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        let is_supported = base && (!BF16 || is_x86_feature_detected!("avx512bf16"));
        is_supported.then_some(Self {
            vnni: is_x86_feature_detected!("avx512vnni"),
        })
    }

    /// The same CPU as if it lacked VNNI, or `None` if it does.
    pub fn without_vnni(self) -> Option<Self> {
        self.vnni.then_some(Self { vnni: false })
    }
}

impl<const BF16: bool> Simd for Avx512<BF16> {
    type Vector = __m512;
    type WithoutPairs = Avx512<false>;
    const LANES: usize = 16;
    const DOT_PAIRS: bool = BF16;
    const MULTIPLIES_WORDS: bool = true;
    const TILES: TileShape = TileShape {
        strips: 2,
        streams: 9,
        scaled_rows: 6,
        // Widening takes a seventh of the time of the two multiply-add ports.
        keeps_widened: true,
    };

    #[inline(always)]
    fn without_pairs(self) -> Avx512<false> {
        Avx512 { vnni: self.vnni }
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        #[inline(never)]
        fn compiled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
        #[inline(never)]
        fn compiled_with_bf16<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        unsafe {
            if const { BF16 } {
                compiled_with_bf16(kernel)
            } else {
                compiled(kernel)
            }
        }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> __m512 {
        unsafe { _mm512_loadu_ps(from) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u16) -> __m512 {
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, vector: __m512) {
        unsafe { _mm512_storeu_ps(to, vector) }
    }

    #[inline(always)]
    fn read_tail(self, values: &[f32], padding: f32) -> __m512 {
        let mask = (1 << values.len()) - 1;
        // SAFETY: only the lanes within the slice are read.
        unsafe { _mm512_mask_loadu_ps(self.splat(padding), mask, values.as_ptr()) }
    }

    #[inline(always)]
    fn write_tail(self, out: &mut [f32], vector: __m512) {
        let mask = (1 << out.len()) - 1;
        // SAFETY: only the lanes within the slice are written.
        unsafe { _mm512_mask_storeu_ps(out.as_mut_ptr(), mask, vector) }
    }

    prefetches!();

    intrinsics! {
        add(a, b) = _mm512_add_ps;
        sub(a, b) = _mm512_sub_ps;
        mul(a, b) = _mm512_mul_ps;
        div(a, b) = _mm512_div_ps;
        max(a, b) = _mm512_max_ps;
        min(a, b) = _mm512_min_ps;
        mul_add(a, b, c) = _mm512_fmadd_ps;
    }

    integer_intrinsics! {
        _mm512_castps_si512, _mm512_castsi512_ps, _mm512_set1_epi32, _mm512_and_si512, _mm512_sll_epi32,
        _mm512_sra_epi32, _mm512_cvtepi32_ps, words_512, vnni_words_512,
        _mm512_dpbusd_epi32, "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"
    }

    #[inline(always)]
    fn round_to_words(self, first: __m512, second: __m512) -> __m512 {
        unsafe {
            // Packing takes four values from each operand in turn.
            let mixed = _mm512_packs_epi32(_mm512_cvtps_epi32(first), _mm512_cvtps_epi32(second));
            let order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
            _mm512_castsi512_ps(_mm512_permutexvar_epi64(order, mixed))
        }
    }

    #[inline(always)]
    fn sum(self, vector: __m512) -> f32 {
        unsafe { _mm512_reduce_add_ps(vector) }
    }

    #[inline(always)]
    fn largest(self, vector: __m512) -> f32 {
        unsafe { _mm512_reduce_max_ps(vector) }
    }

    #[inline(always)]
    fn shift_to_exponent(self, vector: __m512) -> __m512 {
        unsafe { _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(vector))) }
    }

    #[inline(always)]
    fn split_bf16(self, words: __m512) -> [__m512; 2] {
        unsafe {
            let words = _mm512_castps_si512(words);
            [
                _mm512_castsi512_ps(_mm512_slli_epi32::<16>(words)),
                _mm512_castsi512_ps(_mm512_and_si512(words, _mm512_set1_epi32(HIGH_HALF))),
            ]
        }
    }

    #[inline(always)]
    fn round_to_pairs(self, first: __m512, second: __m512) -> __m512 {
        assert!(BF16);
        // The instruction fills the low half of its result from its second operand.
        unsafe { transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(second, first)) }
    }

    #[inline(always)]
    fn dot_pairs(self, a: __m512, b: __m512, sums: __m512) -> __m512 {
        assert!(BF16);
        unsafe {
            _mm512_dpbf16_ps(
                sums,
                transmute::<__m512, __m512bh>(a),
                transmute::<__m512, __m512bh>(b),
            )
        }
    }
}
