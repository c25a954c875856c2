// Dense products with few rows, and what comes before and after those of cuBLASLt.

// Rounds a row for a product. Term i is column `order[i]`, or column i without an order, or zero past the last column.
//
// With `factors`, a row that is too large for f16 is divided by a power of two, which is exact. That factor is kept,
// and multiplies the row's sums afterwards.
KERNEL(512) round_inputs(Values in, int width, const unsigned* order, int terms, stored* out, float* factors) {
    const offset first = (offset)blockIdx.x * width;
    float factor = 1.0f;
    if (factors) {
        float largest = 0.0f;
        FOR_EACH_PIECE(column, width) {
            Piece piece = in.get_piece(first + column, width - column);
            UNROLL for (int index = 0; index < 8; index++) largest = fmaxf(largest, fabsf(piece[index]));
        }
        float power = __uint_as_float(__float_as_uint(block_reduce<Max>(largest)) & 0x7f800000u);
        factor = fmaxf(power / 16384.0f, 1.0f);
        if (threadIdx.x == 0) factors[blockIdx.x] = factor;
    }
    const float inverse = 1.0f / factor;
    FOR_EACH_PIECE(term, terms) {
        Piece piece;
        if (order) {
            UNROLL for (int index = 0; index < 8; index++) {
                unsigned column = order[term + index];
                piece[index] = column < (unsigned)width ? in.get(first + column) : 0.0f;
            }
        } else {
            piece = in.get_piece(first + term, width - term);
        }
        UNROLL for (int index = 0; index < 8; index++) piece[index] *= inverse;
        store_piece(out + (offset)blockIdx.x * terms + term, piece);
    }
}

// The arguments of a product's epilogue, which computes `out (+)= activation(sum * factor + bias)`. A gated layer has
// twice `outputs` sums, the gates first, and multiplies each activated gate by its partner. `factors` and `bias` may be
// null.
#define EPILOGUE const float *factors, Values bias, int outputs, int gated, int activation, int add, Values out

// Block x is a row, and a thread has one piece of it. `sums` may be `out`.
KERNEL(128) finish_product(Values sums, EPILOGUE) {
    const int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
    const int count = outputs - column;
    if (count <= 0) return;
    const offset first = (offset)blockIdx.x * outputs;
    Piece piece = sums.get_piece((gated ? 2 * first : first) + column, count);
    Piece partner = {};
    if (gated) partner = sums.get_piece(2 * first + outputs + column, count);
    if (factors || bias.word) {
        float factor = factors ? factors[blockIdx.x] : 1.0f;
        Piece biases = bias.get_piece(column, bias.word ? count : 0);
        Piece partner_biases = bias.get_piece(outputs + column, bias.word && gated ? count : 0);
        UNROLL for (int index = 0; index < 8; index++) {
            piece[index] = piece[index] * factor + biases[index];
            partner[index] = partner[index] * factor + partner_biases[index];
        }
    }
    activate(activation, piece);
    if (gated) {
        UNROLL for (int index = 0; index < 8; index++) piece[index] *= partner[index];
    }
    if (add) {
        Piece before = out.get_piece(first + column, count);
        UNROLL for (int index = 0; index < 8; index++) piece[index] += before[index];
    }
    out.set_piece(first + column, count, piece);
}

// A warp's sums of one output's weights with up to four rows of inputs. `weights_at` gives a piece by its first term.
template <typename Weights>
DEVICE void multiply_by_warp(Weights weights_at, const stored* inputs, int rows, int terms, float (&sums)[4]) {
    _Pragma("unroll 2") for (int term = threadIdx.x % 32 * 8; term < terms; term += 256) {
        Piece weights = weights_at(term);
        UNROLL for (int row = 0; row < 4; row++) {
            if (row >= rows) continue;
            Piece piece = load_piece(inputs + (offset)row * terms + term);
            UNROLL for (int index = 0; index < 8; index++) sums[row] += weights[index] * piece[index];
        }
    }
    UNROLL for (int row = 0; row < 4; row++) sums[row] = warp_reduce<Sum>(sums[row]);
}

// This slow kernel is only for a product that cuBLASLt has no algorithm for. Block x has four rows, and a warp has an
// output.
KERNEL(128) multiply_plain(const stored* weights, const stored* inputs, int rows, int terms, int outputs, Values bias,
                           int add, Values out, int out_stride) {
    const int first_row = blockIdx.x * 4;
    for (int output = blockIdx.y * 4 + threadIdx.x / 32; output < outputs; output += gridDim.y * 4) {
        float sums[4] = {};
        auto weights_at = [&](int term) { return load_piece(weights + (offset)output * terms + term); };
        multiply_by_warp(weights_at, inputs + (offset)first_row * terms, rows - first_row, terms, sums);
        UNROLL for (int row = 0; row < 4; row++) {
            if (threadIdx.x % 32 != 0 || first_row + row >= rows) continue;
            offset at = (offset)(first_row + row) * out_stride + output;
            out.set(at, sums[row] + (bias.word ? bias.get(output) : 0.0f) + (add ? out.get(at) : 0.0f));
        }
    }
}

#if STORED != F32

constexpr int STREAMING_WARPS = 8;
// The number of turns for which a warp loads its weights ahead.
constexpr int STEPS_AHEAD = 2;

// Multiplies up to `8 * TILES` rows, a product that is bound by memory. A block streams 16 rows of weights from memory
// straight into the tensor cores' first operand: 16 outputs, or 8 gates and their partners. Its warps take turns of 64
// terms.
//
// The order of a sum's terms is free, so a lane takes 16 neighbouring bytes of the weights and of the inputs alike.
template <int TILES>
DEVICE void multiply_streaming(const stored* weights, const stored* inputs, int rows, int terms, EPILOGUE) {
    __shared__ float4 partial_sums[STREAMING_WARPS][TILES][32];
    constexpr int STRIDE = 64 * STREAMING_WARPS;
    const int warp = threadIdx.x / 32;
    const int lane = threadIdx.x % 32;
    const int first_term = 64 * warp + lane % 4 * 8;
    const int upper_output = blockIdx.x * (gated ? 8 : 16) + lane / 4;
    const int lower_output = gated ? upper_output : upper_output + 8;
    const int upper_row = min(upper_output, outputs - 1);
    const int lower_row = min(lower_output, outputs - 1) + (gated ? outputs : 0);
    const stored* upper_weights = weights + (offset)upper_row * terms;
    const stored* lower_weights = weights + (offset)lower_row * terms;

    uint4 upper[STEPS_AHEAD][2], lower[STEPS_AHEAD][2];
    auto load_weights = [&](int step, int term) {
        UNROLL for (int half = 0; half < 2; half++) {
            bool is_inside = term + 32 * half < terms;
            upper[step][half] = is_inside ? load_streaming(upper_weights + term + 32 * half) : uint4{};
            lower[step][half] = is_inside ? load_streaming(lower_weights + term + 32 * half) : uint4{};
        }
    };
    UNROLL for (int step = 0; step < STEPS_AHEAD; step++) load_weights(step, first_term + step * STRIDE);

    float sums[TILES][4] = {};
    for (int turn = 0; turn + 64 * warp < terms; turn += STEPS_AHEAD * STRIDE) {
        UNROLL for (int step = 0; step < STEPS_AHEAD; step++) {
            const int term = first_term + turn + step * STRIDE;
            UNROLL for (int half = 0; half < 2; half++) {
                const uint4 a = upper[step][half], b = lower[step][half];
                UNROLL for (int tile = 0; tile < TILES; tile++) {
                    int row = 8 * tile + lane / 4;
                    bool is_inside = row < rows && term + 32 * half < terms;
                    uint4 x = is_inside ? *(const uint4*)(inputs + row * terms + term + 32 * half) : uint4{};
                    multiply_tiles(sums[tile], {a.x, b.x, a.y, b.y}, x.x, x.y);
                    multiply_tiles(sums[tile], {a.z, b.z, a.w, b.w}, x.z, x.w);
                }
            }
            load_weights(step, term + STEPS_AHEAD * STRIDE);
        }
    }
    UNROLL for (int tile = 0; tile < TILES; tile++) {
        partial_sums[warp][tile][lane] = {sums[tile][0], sums[tile][1], sums[tile][2], sums[tile][3]};
    }
    __syncthreads();

    // A fragment has two rows of inputs for each lane. Each of a tile's two warps finishes one of them.
    const int row = warp / 2 * 8 + lane % 4 * 2 + warp % 2;
    if (warp >= 2 * TILES || row >= rows) return;
    float upper_sum = 0.0f;
    float lower_sum = 0.0f;
    UNROLL for (int other = 0; other < STREAMING_WARPS; other++) {
        float4 part = partial_sums[other][warp / 2][lane];
        upper_sum += warp % 2 ? part.y : part.x;
        lower_sum += warp % 2 ? part.w : part.z;
    }
    const float factor = factors ? factors[row] : 1.0f;
    upper_sum = activate(activation, upper_sum * factor + (bias.word ? bias.get(upper_row) : 0.0f));
    lower_sum = lower_sum * factor + (bias.word ? bias.get(lower_row) : 0.0f);
    const offset first = (offset)row * outputs;
    const float upper_before = add ? out.get(first + min(upper_output, outputs - 1)) : 0.0f;
    const float lower_before = add ? out.get(first + min(lower_output, outputs - 1)) : 0.0f;
    if (upper_output < outputs) {
        out.set(first + upper_output, upper_before + (gated ? upper_sum * lower_sum : upper_sum));
    }
    if (lower_output < outputs && !gated) out.set(first + lower_output, lower_before + activate(activation, lower_sum));
}

KERNEL(32 * STREAMING_WARPS) multiply_8_rows(const stored* weights, const stored* inputs, int rows, int terms,
                                             EPILOGUE) {
    multiply_streaming<1>(weights, inputs, rows, terms, factors, bias, outputs, gated, activation, add, out);
}

KERNEL(32 * STREAMING_WARPS) multiply_16_rows(const stored* weights, const stored* inputs, int rows, int terms,
                                              EPILOGUE) {
    multiply_streaming<2>(weights, inputs, rows, terms, factors, bias, outputs, gated, activation, add, out);
}

#endif
