// The low-rank terms of adapters. Block x is a row, and block z is one of the terms that its adapter has for the layer.

constexpr unsigned NO_ADAPTER = 0xffffffffu;

// An adapter that has fewer terms than another fills its place in the table with terms that are all zero.
struct Term {
    Values down;  // [rank, inputs]
    Values up;    // [rank, outputs]
    int rank, first_output, outputs, padding;
};

// Without `choices`, every row has the first adapter.
DEVICE const Term* term_of_block(const Term* terms, const unsigned* choices) {
    const unsigned choice = choices ? choices[blockIdx.x] : 0;
    return choice == NO_ADAPTER ? nullptr : terms + choice * gridDim.z + blockIdx.z;
}

// Multiplies a row by `down`, a warp for each rank. `reduced` has `highest_rank` values for each row and term.
KERNEL(128) reduce_for_adapters(const Term* terms, const unsigned* choices, Values in, int inputs, float* reduced,
                                int highest_rank) {
    const Term* term = term_of_block(terms, choices);
    const int rank = blockIdx.y * 4 + threadIdx.x / 32;
    if (!term || rank >= term->rank) return;
    const Values down = term->down;
    float sum = 0.0f;
    for (int column = threadIdx.x % 32 * 8; column < inputs; column += 256) {
        Piece weights = down.get_piece((offset)rank * inputs + column, inputs - column);
        Piece piece = in.get_piece((offset)blockIdx.x * inputs + column, inputs - column);
        UNROLL for (int index = 0; index < 8; index++) sum += weights[index] * piece[index];
    }
    sum = warp_reduce<Sum>(sum);
    if (threadIdx.x % 32 == 0) reduced[((offset)blockIdx.x * gridDim.z + blockIdx.z) * highest_rank + rank] = sum;
}

// Adds the products of those values with `up` to rows of `width` sums. A thread has one piece of a term's outputs.
KERNEL(128) add_adapters(const Term* terms, const unsigned* choices, const float* reduced, int highest_rank,
                         Values sums, int width) {
    const Term* found = term_of_block(terms, choices);
    if (!found) return;
    const Term term = *found;
    const int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
    const int count = term.outputs - column;
    if (count <= 0) return;
    const float* own = reduced + ((offset)blockIdx.x * gridDim.z + blockIdx.z) * highest_rank;
    const offset at = (offset)blockIdx.x * width + term.first_output + column;
    Piece piece = sums.get_piece(at, count);
    for (int rank = 0; rank < term.rank; rank++) {
        Piece weights = term.up.get_piece((offset)rank * term.outputs + column, count);
        UNROLL for (int index = 0; index < 8; index++) piece[index] += own[rank] * weights[index];
    }
    sums.set_piece(at, count, piece);
}
