//! The operations on vectors that every instruction set provides.

pub const MAX_LANES: usize = 16;
/// The [`Simd::stream_lead`] of most CPUs.
pub const STREAM_LEAD: usize = 1024;

/// The register tiles that suit an instruction set. A strip is two vectors wide.
pub struct TileShape {
    /// How many strips a tile of three rows or more takes: 1 or 2.
    pub strips: usize,
    /// The most strips that a single row reads side by side: 4 or 9.
    pub streams: usize,
    /// The rows of a full tile of a scaled product: 5 or 6, or 1 for no tiles.
    pub scaled_rows: usize,
    /// Whether the first tile that goes down a strip of 16-bit floats keeps the values that it has
    /// widened, for the other tiles.
    pub keeps_widened: bool,
}

/// A value of this type proves that the CPU has the instructions, so the arithmetic is safe to
/// call.
///
/// The methods only become instructions inside [`Simd::enter`]. Every function between that call
/// and these methods must be `#[inline(always)]`.
pub trait Simd: Copy + Send + Sync + 'static {
    type Vector: Copy;
    /// The same instruction set without bf16 pairs. Kernels that never use pairs are compiled only
    /// for that one.
    type WithoutPairs: Simd;
    const LANES: usize;
    /// Whether products multiply bf16 pairs with [`Simd::dot_pairs`].
    const DOT_PAIRS: bool;
    /// Whether [`Simd::dot_words`] is faster than two multiply-adds.
    const MULTIPLIES_WORDS: bool;
    /// Whether [`Simd::dot_bytes`] reads its codes as signed, so that they are packed less 128.
    const SIGNED_BYTE_CODES: bool = false;
    /// Whether it has [`Simd::dot_crossed_words`].
    const MAY_CROSS_WORDS: bool = false;
    const TILES: TileShape;

    fn without_pairs(self) -> Self::WithoutPairs;

    /// Runs `kernel` in a function that is compiled for this instruction set.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// Whether the CPU has x86's VNNI or Arm's dot product, which [`Simd::dot_bytes`] needs.
    fn multiplies_bytes(self) -> bool;

    /// Like [`Simd::enter`], with those instructions too. Panics if the CPU lacks them.
    fn enter_with_bytes<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;
    /// # Safety
    /// `LANES` values must be readable.
    unsafe fn load(self, from: *const f32) -> Self::Vector;
    /// # Safety
    /// `LANES` values must be readable.
    unsafe fn load_f16(self, from: *const u16) -> Self::Vector;
    /// # Safety
    /// `LANES` values must be writable.
    unsafe fn store(self, to: *mut f32, vector: Self::Vector);
    /// Prefetches a line into the first-level cache. It is only a hint, so any address is safe.
    fn prefetch(self, address: *const u8);
    /// Prefetches a line into the second-level cache.
    fn prefetch_far(self, address: *const u8);
    /// How far ahead of its reads a tile prefetches a strip that is read only once, in bytes.
    #[inline(always)]
    fn stream_lead(self) -> usize {
        STREAM_LEAD
    }

    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Gives `b` where either is NaN, as x86 does.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Gives `b` where either is NaN, as x86 does.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    fn sum(self, vector: Self::Vector) -> f32;
    fn largest(self, vector: Self::Vector) -> f32;

    /// Shifts each lane's low nine bits into its sign and exponent.
    fn shift_to_exponent(self, vector: Self::Vector) -> Self::Vector;
    /// Reads each lane as two bf16 values: the low halves, then the high halves.
    fn split_bf16(self, words: Self::Vector) -> [Self::Vector; 2];

    // From here to `dot_bytes`, a lane is a 32-bit integer.

    fn and(self, lanes: Self::Vector, mask: u32) -> Self::Vector;
    fn shift_left(self, lanes: Self::Vector, bits: usize) -> Self::Vector;
    /// Keeps the sign.
    fn shift_right(self, lanes: Self::Vector, bits: usize) -> Self::Vector;
    fn to_float(self, lanes: Self::Vector) -> Self::Vector;
    /// The difference wraps around.
    #[inline(always)]
    fn sub_integers(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        let [mut a_lanes, mut b_lanes] = [[0.0; MAX_LANES]; 2];
        self.write(&mut a_lanes, a);
        self.write(&mut b_lanes, b);
        for (a, b) in a_lanes.iter_mut().zip(b_lanes) {
            *a = f32::from_bits(a.to_bits().wrapping_sub(b.to_bits()));
        }
        self.read(&a_lanes, 0.0)
    }
    /// Adds the dot product of each lane's two signed halves to `sums`.
    fn dot_words(self, a: Self::Vector, b: Self::Vector, sums: Self::Vector) -> Self::Vector;
    /// Like [`Simd::dot_words`], in one instruction.
    ///
    /// # Safety
    /// Only inside [`Simd::enter_with_bytes`].
    #[inline(always)]
    unsafe fn dot_words_at_once(
        self,
        a: Self::Vector,
        b: Self::Vector,
        sums: Self::Vector,
    ) -> Self::Vector {
        self.dot_words(a, b, sums)
    }
    /// Whether one [`Simd::dot_crossed_words`] is faster than two [`Simd::dot_words`].
    fn prefers_crossed_words(self) -> bool {
        false
    }
    /// Takes two steps of a row and of a strip. It adds each step's inputs to the other step's codes,
    /// as 16-bit halves, and adds the dot product of the two results to the sums, which wrap around.
    ///
    /// # Safety
    /// The four vectors of the two steps must be readable at `codes`.
    #[inline(always)]
    unsafe fn dot_crossed_words(
        self,
        _inputs: [Self::Vector; 2],
        _codes: *const f32,
        _sums: [Self::Vector; 2],
    ) -> [Self::Vector; 2] {
        unreachable!("this instruction set never crosses words")
    }
    /// Adds the dot product of each lane's four bytes to `sums`. The inputs are signed.
    ///
    /// # Safety
    /// Only inside [`Simd::enter_with_bytes`].
    unsafe fn dot_bytes(
        self,
        codes: Self::Vector,
        inputs: Self::Vector,
        sums: Self::Vector,
    ) -> Self::Vector;

    #[inline(always)]
    fn abs(self, vector: Self::Vector) -> Self::Vector {
        self.and(vector, 0x7fff_ffff)
    }

    /// Rounds two vectors to the nearest 16-bit integers, in order, so that neighbours share a lane.
    fn round_to_words(self, first: Self::Vector, second: Self::Vector) -> Self::Vector;

    /// Rounds two vectors to bf16, in order, so that neighbours share a lane.
    #[inline(always)]
    fn round_to_pairs(self, first: Self::Vector, second: Self::Vector) -> Self::Vector {
        let mut values = [0.0; 2 * MAX_LANES];
        self.write(&mut values[..Self::LANES], first);
        self.write(&mut values[Self::LANES..], second);
        let bits = |index: usize| u32::from(half::bf16::from_f32(values[index]).to_bits());
        let words: [f32; MAX_LANES] =
            std::array::from_fn(|i| f32::from_bits(bits(2 * i) | bits(2 * i + 1) << 16));
        self.read(&words, 0.0)
    }

    /// Adds the dot product of each lane's bf16 pairs to `sums`. How it rounds is the
    /// instruction's own.
    #[inline(always)]
    fn dot_pairs(self, a: Self::Vector, b: Self::Vector, sums: Self::Vector) -> Self::Vector {
        let a = self.split_bf16(a);
        let b = self.split_bf16(b);
        self.mul_add(a[0], b[0], self.mul_add(a[1], b[1], sums))
    }

    /// Loads fewer than `LANES` values. The other lanes get `padding`.
    ///
    /// An instruction set with masks should use them. This copy is a call, around which a loop
    /// keeps its vectors in memory, even in the rounds that have no tail.
    #[inline(always)]
    fn read_tail(self, values: &[f32], padding: f32) -> Self::Vector {
        let mut padded = [padding; MAX_LANES];
        padded[..values.len()].copy_from_slice(values);
        // SAFETY: no vector is wider than MAX_LANES.
        unsafe { self.load(padded.as_ptr()) }
    }

    /// Writes fewer than `LANES` values.
    #[inline(always)]
    fn write_tail(self, out: &mut [f32], vector: Self::Vector) {
        let mut padded = [0.0; MAX_LANES];
        // SAFETY: no vector is wider than MAX_LANES.
        unsafe { self.store(padded.as_mut_ptr(), vector) };
        let length = out.len();
        out.copy_from_slice(&padded[..length]);
    }

    /// Loads the first `LANES` values. If there are fewer, the other lanes get `padding`, so that a
    /// row's tail takes the same path as its body.
    #[inline(always)]
    fn read(self, values: &[f32], padding: f32) -> Self::Vector {
        if values.len() < Self::LANES {
            return self.read_tail(values, padding);
        }
        // SAFETY: the length was just checked.
        unsafe { self.load(values.as_ptr()) }
    }

    /// Writes as many lanes as fit.
    #[inline(always)]
    fn write(self, out: &mut [f32], vector: Self::Vector) {
        if out.len() < Self::LANES {
            return self.write_tail(out, vector);
        }
        // SAFETY: the length was just checked.
        unsafe { self.store(out.as_mut_ptr(), vector) }
    }
}
