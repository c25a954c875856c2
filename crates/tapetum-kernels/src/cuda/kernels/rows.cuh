// Operations on whole rows: moving, looking up and normalising. Block x is the row.

constexpr unsigned ZERO_ROW = 0xffffffffu;

// Either list of rows may be null, which stands for 0, 1, 2 and so on.
KERNEL(512) move_rows(Values in, const unsigned* sources, const unsigned* targets, int width, int add, Values out) {
    unsigned source = sources ? sources[blockIdx.x] : blockIdx.x;
    offset target = (offset)(targets ? targets[blockIdx.x] : blockIdx.x) * width;
    FOR_EACH_PIECE(column, width) {
        Piece piece = in.get_piece((offset)source * width + column, source == ZERO_ROW ? 0 : width - column);
        Piece before = out.get_piece(target + column, add ? width - column : 0);
        UNROLL for (int index = 0; index < 8; index++) piece[index] += before[index];
        out.set_piece(target + column, width - column, piece);
    }
}

KERNEL(512) multiply_rows(Values factors, int stride, int activation, int width, Values out) {
    FOR_EACH_PIECE(column, width) {
        Piece factor = factors.get_piece((offset)blockIdx.x * stride + column, width - column);
        activate(activation, factor);
        Piece piece = out.get_piece((offset)blockIdx.x * width + column, width - column);
        UNROLL for (int index = 0; index < 8; index++) piece[index] *= factor[index];
        out.set_piece((offset)blockIdx.x * width + column, width - column, piece);
    }
}

// Block y is one of the row's residual streams.
KERNEL(512) add_to_streams(Values in, Values factors, int width, Values streams) {
    const offset stream = (offset)blockIdx.x * gridDim.y + blockIdx.y;
    const float factor = factors.get(stream);
    FOR_EACH_PIECE(column, width) {
        Piece added = in.get_piece((offset)blockIdx.x * width + column, width - column);
        Piece piece = streams.get_piece(stream * width + column, width - column);
        UNROLL for (int index = 0; index < 8; index++) piece[index] += added[index] * factor;
        streams.set_piece(stream * width + column, width - column, piece);
    }
}

// Scales, clamps and then, unless `cap` is 0, caps each value. Comparisons keep a NaN, which `fminf` would hide.
KERNEL(512) map_rows(Values in, int width, float factor, float low, float high, float cap, Values out, int out_stride) {
    FOR_EACH_PIECE(column, width) {
        Piece piece = in.get_piece((offset)blockIdx.x * width + column, width - column);
        UNROLL for (int index = 0; index < 8; index++) {
            float x = piece[index] * factor;
            x = x < low ? low : x > high ? high : x;
            piece[index] = cap == 0.0f ? x : cap * tanhf(x / cap);
        }
        out.set_piece((offset)blockIdx.x * out_stride + column, width - column, piece);
    }
}

struct Tap {
    unsigned row;
    float weight;
};

// Each row of `out` is the weighted sum of `count` rows of the table.
KERNEL(512) blend_rows(Values table, const Tap* taps, int count, int width, Values out) {
    taps += (offset)blockIdx.x * count;
    FOR_EACH_PIECE(column, width) {
        Piece sum = {};
        for (int tap = 0; tap < count; tap++) {
            Piece piece = table.get_piece((offset)taps[tap].row * width + column, width - column);
            UNROLL for (int index = 0; index < 8; index++) sum[index] += piece[index] * taps[tap].weight;
        }
        out.set_piece((offset)blockIdx.x * width + column, width - column, sum);
    }
}

// This block's token. With `drawn`, `rows` holds indices into the tokens that `draw_tokens` has left there.
DEVICE unsigned token_to_look_up(const unsigned* rows, const unsigned* drawn) {
    return drawn ? drawn[rows[blockIdx.x]] : rows[blockIdx.x];
}

KERNEL(512) look_up(const stored* table, int stride, const unsigned* rows, const unsigned* drawn, int width,
                    float scale, Values out) {
    table += (offset)token_to_look_up(rows, drawn) * stride;
    FOR_EACH_PIECE(column, width) {
        Piece piece = load_piece(table + column);
        UNROLL for (int index = 0; index < 8; index++) piece[index] *= scale;
        out.set_piece((offset)blockIdx.x * width + column, width - column, piece);
    }
}

// Block y is a head of `size` values, or 0 for a whole row. `in` may be `out`. A thread keeps its first piece in
// registers, which in most models is all that it has.
KERNEL(1024) normalize(Values in, int stride, int size, int centred, float epsilon, Values scale, Values shift,
                       int weight_rows, Values out) {
    const offset first = (offset)blockIdx.x * stride + blockIdx.y * size;
    const int weights = blockIdx.y % weight_rows * size;
    const int own_column = 8 * threadIdx.x;
    const Piece own = in.get_piece(first + own_column, size - own_column);
    auto piece_at = [&](int column) {
        return column == own_column ? own : in.get_piece(first + column, size - column);
    };

    float mean = 0.0f;
    if (centred) {
        FOR_EACH_PIECE(column, size) {
            Piece piece = piece_at(column);
            UNROLL for (int index = 0; index < 8; index++) mean += piece[index];
        }
        mean = block_reduce<Sum>(mean) / size;
    }
    float squares = 0.0f;
    FOR_EACH_PIECE(column, size) {
        Piece piece = piece_at(column);
        UNROLL for (int index = 0; index < 8; index++) {
            if (column + index < size) squares += (piece[index] - mean) * (piece[index] - mean);
        }
    }
    const float factor = 1.0f / sqrtf(block_reduce<Sum>(squares) / size + epsilon);
    FOR_EACH_PIECE(column, size) {
        Piece piece = piece_at(column);
        Piece scales = scale.get_piece(weights + column, size - column);
        Piece shifts = {};
        if (shift.word) shifts = shift.get_piece(weights + column, size - column);
        UNROLL for (int index = 0; index < 8; index++) {
            piece[index] = (piece[index] - mean) * factor * scales[index] + shifts[index];
        }
        out.set_piece(first + column, size - column, piece);
    }
}

// Here block x is a group of `size` columns, over all the rows.
KERNEL(512) normalize_groups(Values in, int rows, int width, int size, float epsilon, Values scale, Values shift,
                             int activation, Values out) {
    const int count = rows * size;
    const int first = blockIdx.x * size;
    double sum = 0.0;
    double squares = 0.0;
    FOR_EACH_IN_BLOCK(index, count) {
        double x = in.get((offset)(index / size) * width + first + index % size);
        sum += x;
        squares += x * x;
    }
    const double mean = block_reduce<Sum>(sum) / count;
    const double variance = block_reduce<Sum>(squares) / count - mean * mean;
    const float factor = 1.0f / sqrtf(fmaxf((float)variance, 0.0f) + epsilon);
    FOR_EACH_IN_BLOCK(index, count) {
        int column = first + index % size;
        offset at = (offset)(index / size) * width + column;
        float normal = (in.get(at) - (float)mean) * factor * scale.get(column) +
                       (shift.word ? shift.get(column) : 0.0f);
        out.set(at, activate(activation, normal));
    }
}
