// Products and lookups with quantized weights.

enum Code { INT4, INT8, FP8 };

// The arguments that describe quantized weights. The codes are row-major, and each run of `8 << block_shift` of them
// has a factor and a zero.
#define QUANTIZED const unsigned* codes, const float2* scales, int code, int block_shift, int terms
#define QUANTIZED_ARGUMENTS codes, scales, code, block_shift, terms

// The eight weights of a row from `first_term` on.
DEVICE Piece unpack(QUANTIZED, unsigned row, int first_term) {
    offset at = (offset)row * (terms / 8) + first_term / 8;
    float2 scale = scales[at >> block_shift];
    uint2 words = code == INT4 ? uint2{codes[at], 0} : ((const uint2*)codes)[at];
    Piece weights;
    UNROLL for (int term = 0; term < 8; term++) {
        unsigned bits = code == INT4 ? words.x >> 4 * term & 15
                                     : (term < 4 ? words.x : words.y) >> 8 * (term % 4) & 255;
        // An E4M3 code is the top of an f16 that is 256 times too small. An integer is the bottom of an f32 from 2^23
        // up.
        float value = code == FP8 ? 256.0f * widen_f16((bits & 0x80) << 8 | (bits & 0x7f) << 7)
                                  : __uint_as_float(0x4b000000u | bits) - (8388608.0f + scale.y);
        weights[term] = value * scale.x;
    }
    return weights;
}

// Unpacks a slab of rows for cuBLASLt.
KERNEL(256) unpack_slab(QUANTIZED, int first_row, stored* slab) {
    FOR_EACH_PIECE(term, terms) {
        stored* to = slab + (offset)blockIdx.x * terms + term;
        store_piece(to, unpack(QUANTIZED_ARGUMENTS, first_row + blockIdx.x, term));
    }
}

KERNEL(512) look_up_quantized(QUANTIZED, const unsigned* order, const unsigned* rows, const unsigned* drawn, int width,
                              float scale, Values out) {
    const unsigned token = token_to_look_up(rows, drawn);
    FOR_EACH_PIECE(term, terms) {
        Piece weights = unpack(QUANTIZED_ARGUMENTS, token, term);
        UNROLL for (int index = 0; index < 8; index++) {
            unsigned column = order ? order[term + index] : term + index;
            if (column < (unsigned)width) out.set((offset)blockIdx.x * width + column, weights[index] * scale);
        }
    }
}

// Multiplies few rows, a product that is bound by memory. A warp streams one output's codes past four rows of inputs.
KERNEL(128) multiply_quantized(QUANTIZED, const stored* inputs, int rows, int outputs, Values bias, int add,
                               Values out) {
    const int output = blockIdx.x * 4 + threadIdx.x / 32;
    const int first_row = blockIdx.y * 4;
    if (output >= outputs) return;
    float sums[4] = {};
    auto weights_at = [&](int term) { return unpack(QUANTIZED_ARGUMENTS, output, term); };
    multiply_by_warp(weights_at, inputs + (offset)first_row * terms, rows - first_row, terms, sums);
    UNROLL for (int row = 0; row < 4; row++) {
        if (threadIdx.x % 32 != 0 || first_row + row >= rows) continue;
        offset at = (offset)(first_row + row) * outputs + output;
        out.set(at, sums[row] + (bias.word ? bias.get(output) : 0.0f) + (add ? out.get(at) : 0.0f));
    }
}
