// What all the kernels share. STORED is the type of weights, of the KV cache and of the inputs of products.

#define F32 0
#define BF16 1
#define F16 2

#define DEVICE __device__ __forceinline__
// The arguments are the most threads in a block and, optionally, the number of blocks that a multiprocessor must have
// registers for.
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define UNROLL _Pragma("unroll")
#define MINUS_INFINITY __uint_as_float(0xff800000u)
#define FOR_EACH_IN_BLOCK(index, count) for (int index = threadIdx.x; index < (count); index += blockDim.x)
// Loops over the first column of each piece of eight that this thread takes.
#define FOR_EACH_PIECE(column, width) for (int column = 8 * threadIdx.x; column < (width); column += 8 * blockDim.x)

#include "ptx.cuh"

typedef long long offset;

constexpr float LOG2_E = 1.442695041f;

#if STORED == F32
typedef float stored;
DEVICE float widen(stored value) { return value; }
DEVICE stored narrow(float value) { return value; }
#elif STORED == BF16
typedef unsigned short stored;
DEVICE float widen(stored bits) { return __uint_as_float((unsigned)bits << 16); }
DEVICE unsigned narrow_pair(float low, float high) { return round_bf16_pair(low, high); }
DEVICE stored narrow(float value) { return (stored)narrow_pair(value, 0.0f); }
#else
// A value that is too large becomes infinite, so that it fails its request and never changes an answer unseen.
typedef unsigned short stored;
DEVICE float widen(stored bits) { return widen_f16(bits); }
DEVICE stored narrow(float value) { return round_f16(value); }
DEVICE unsigned narrow_pair(float low, float high) { return narrow(low) | (unsigned)narrow(high) << 16; }
#endif

// Eight neighbouring values, which move in 16-byte loads and stores.
struct Piece {
    float values[8];

    DEVICE float& operator[](int index) { return values[index]; }
    DEVICE float operator[](int index) const { return values[index]; }
};

DEVICE Piece load_piece(const float* from) {
    float4 low = ((const float4*)from)[0];
    float4 high = ((const float4*)from)[1];
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
}

DEVICE void store_piece(float* to, const Piece& piece) {
    ((float4*)to)[0] = {piece[0], piece[1], piece[2], piece[3]};
    ((float4*)to)[1] = {piece[4], piece[5], piece[6], piece[7]};
}

#if STORED != F32
DEVICE Piece load_piece(const stored* from) {
    uint4 bits = *(const uint4*)from;
    return {widen(bits.x), widen(bits.x >> 16), widen(bits.y), widen(bits.y >> 16),
            widen(bits.z), widen(bits.z >> 16), widen(bits.w), widen(bits.w >> 16)};
}

DEVICE void store_piece(stored* to, const Piece& piece) {
    *(uint4*)to = {narrow_pair(piece[0], piece[1]), narrow_pair(piece[2], piece[3]), narrow_pair(piece[4], piece[5]),
                   narrow_pair(piece[6], piece[7])};
}
#endif

// A pointer to activations. The lowest bit of the word says that they are bf16, and not f32. The rest is their address.
struct Values {
    unsigned long long word;

    DEVICE bool is_bf16() const { return STORED == BF16 && (word & 1); }
    DEVICE stored* as_bf16() const { return (stored*)global_pointer(word - 1); }
    DEVICE float* as_f32() const { return (float*)global_pointer(word); }

    DEVICE float get(offset at) const { return is_bf16() ? widen(as_bf16()[at]) : as_f32()[at]; }

    DEVICE void set(offset at, float value) const {
        if (is_bf16()) as_bf16()[at] = narrow(value);
        else as_f32()[at] = value;
    }

    DEVICE bool is_aligned(offset at) const { return ((is_bf16() ? word - 1 + 2 * at : word + 4 * at) & 15) == 0; }

    // Values past the first `count` read as zero.
    DEVICE Piece get_piece(offset at, int count) const {
        if (count >= 8 && is_aligned(at)) return is_bf16() ? load_piece(as_bf16() + at) : load_piece(as_f32() + at);
        Piece piece;
        UNROLL for (int index = 0; index < 8; index++) piece[index] = index < count ? get(at + index) : 0.0f;
        return piece;
    }

    // Writes at most `count` values.
    DEVICE void set_piece(offset at, int count, const Piece& piece) const {
        if (count >= 8 && is_aligned(at)) {
            return is_bf16() ? store_piece(as_bf16() + at, piece) : store_piece(as_f32() + at, piece);
        }
        UNROLL for (int index = 0; index < 8; index++) {
            if (index < count) set(at + index, piece[index]);
        }
    }
};

struct Sum {
    template <typename T> DEVICE T operator()(T a, T b) const { return a + b; }
};

struct Max {
    DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
    DEVICE unsigned long long operator()(unsigned long long a, unsigned long long b) const { return a > b ? a : b; }
};

// Reduces over each run of `lanes` lanes. Every lane gets its run's result.
template <typename Op, typename T> DEVICE T warp_reduce(T value, int lanes = 32) {
    UNROLL for (int step = 1; step < lanes; step *= 2) value = Op()(value, __shfl_xor_sync(0xffffffffu, value, step));
    return value;
}

// Reduces over the whole block. Every thread gets the result.
template <typename Op, typename T> DEVICE T block_reduce(T value) {
    __shared__ T of_warp[32];
    value = warp_reduce<Op>(value);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warp[0];
    for (unsigned warp = 1; warp < blockDim.x / 32; warp++) value = Op()(value, of_warp[warp]);
    __syncthreads();
    return value;
}

// Maps a float to an integer key that rises with it. Both zeros have the same key.
DEVICE unsigned ordered(float value) {
    unsigned bits = __float_as_uint(value + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// A number that is higher for a higher value or, among equal ones, for a lower index. It is neither 0 nor all ones.
DEVICE unsigned long long rank_key(float value, int index) {
    return (unsigned long long)ordered(value) << 32 | (0x7fffffffu - index);
}

DEVICE unsigned index_of_rank_key(unsigned long long key) { return 0x7fffffffu - (unsigned)key; }

enum Activation { NO_ACTIVATION, GELU, GELU_TANH, QUICK_GELU, SILU, RELU, SIGMOID };

// Returns x * sigmoid(y).
DEVICE float times_sigmoid(float x, float y) { return __fdividef(x, 1.0f + power_of_two(-LOG2_E * y)); }

DEVICE float activate(int activation, float x) {
    switch (activation) {
    case GELU: return 0.5f * x * (1.0f + erff(x * 0.707106781f));
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    case GELU_TANH: return times_sigmoid(x, 1.595769122f * x * (1.0f + 0.044715f * x * x));
    case QUICK_GELU: return times_sigmoid(x, 1.702f * x);
    case SILU: return times_sigmoid(x, x);
    case RELU: return x < 0.0f ? 0.0f : x;
    case SIGMOID: return times_sigmoid(1.0f, x);
    default: return x;
    }
}

template <int ACTIVATION> DEVICE void activate_each(Piece& piece) {
    UNROLL for (int index = 0; index < 8; index++) piece[index] = activate(ACTIVATION, piece[index]);
}

// Chooses the function once for all eight values.
DEVICE void activate(int activation, Piece& piece) {
    if (activation == SILU) activate_each<SILU>(piece);
    else if (activation == QUICK_GELU) activate_each<QUICK_GELU>(piece);
    else if (activation == GELU_TANH) activate_each<GELU_TANH>(piece);
    else if (activation == GELU) activate_each<GELU>(piece);
    else if (activation == RELU) activate_each<RELU>(piece);
    else if (activation == SIGMOID) activate_each<SIGMOID>(piece);
}
