// Rotary embedding, writing keys and values to pages, and attention without the tensor cores.

// Rotary embedding of the first `heads` heads of some rows, in place.
DEVICE void rotate_rows(Values matrix, int stride, int first_row, int rows, int heads, int size, Values angles) {
    const int half = size / 2;
    const int pieces = (half + 7) / 8;
    FOR_EACH_IN_BLOCK(index, rows * heads * pieces) {
        int row = first_row + index / pieces / heads;
        int column = index % pieces * 8;
        int count = half - column;
        offset at = (offset)row * stride + index / pieces % heads * size + column;
        Piece low = matrix.get_piece(at, count);
        Piece high = matrix.get_piece(at + half, count);
        Piece cosines = angles.get_piece((offset)row * size + column, count);
        Piece sines = angles.get_piece((offset)row * size + half + column, count);
        UNROLL for (int pair = 0; pair < 8; pair++) {
            float turned = low[pair] * cosines[pair] - high[pair] * sines[pair];
            high[pair] = high[pair] * cosines[pair] + low[pair] * sines[pair];
            low[pair] = turned;
        }
        matrix.set_piece(at, count, low);
        matrix.set_piece(at + half, count, high);
    }
}

// Block x is a row.
KERNEL(512) rotate(Values matrix, int stride, int heads, int size, Values angles) {
    rotate_rows(matrix, stride, blockIdx.x, 1, heads, size, angles);
}

// Rotates the first `rotated_heads` heads of `fused`, whose rows also hold the keys, and then writes the keys and the
// values to their pages. Row r goes to place `places[r]`, or to place r. A block has `1 << row_shift` rows.
KERNEL(512) store_keys(Values fused, int rotated_heads, Values angles, Values keys, int key_stride, Values values,
                       int value_stride, int rows, int row_shift, const unsigned* places, int heads, int size,
                       int padded, stored* pages, offset page_stride) {
    const int first_row = blockIdx.x << row_shift;
    // Neighbouring threads take neighbouring rows, whose pieces are neighbours in a page.
    const int row = first_row + (threadIdx.x & ((1 << row_shift) - 1));
    const unsigned place = places && row < rows ? places[row] : row;
    rotate_rows(fused, key_stride, first_row, min(1 << row_shift, rows - first_row), rotated_heads, size, angles);
    __syncthreads();
    if (row >= rows) return;
    const int pieces = padded / 8;
    for (int index = threadIdx.x >> row_shift; index < heads * pieces; index += blockDim.x >> row_shift) {
        int head = index / pieces;
        int column = index % pieces * 8;
        Piece key = keys.get_piece((offset)row * key_stride + head * size + column, size - column);
        Piece value = values.get_piece((offset)row * value_stride + head * size + column, size - column);
        stored* page = pages + keys_of_head(place / PAGE, page_stride, head, padded);
        stored* to = page + place_in_page(place % PAGE, column, padded);
        store_piece(to, key);
        store_piece(to + PAGE * padded, value);
    }
}

constexpr int LARGEST_HEAD = 512;

// The tokens that one row attends to. With `groups`, those are the tokens of its chosen groups, and then the ones after
// its last whole group.
struct RowTokens {
    const float* groups;
    int group_tokens;
    // How many of them are in those groups, and the first and the end of the others.
    int grouped, first, end;

    DEVICE int count() const { return grouped + end - first; }

    DEVICE int at(int index) const {
        if (index >= grouped) return first + index - grouped;
        return (int)groups[index / group_tokens] * group_tokens + index % group_tokens;
    }
};

// Attention for f32, for heads that the tensor cores' kernels do not take, and over chosen groups. Each warp takes one
// slot at a time, and each lane scores one key. `largest`, `total` and `sums` are the slot's running softmax.
KERNEL(128, 3) attend_plain(ATTENTION, int padded, const float* chosen, int budget, int group_tokens) {
    __shared__ float query[4][LARGEST_HEAD], weights[4][32];
    __shared__ offset places[4][32];
    const Tile tile = tiles[blockIdx.x];
    const int warp = threadIdx.x / 32;
    const int lane = threadIdx.x % 32;
    for (int own = warp; own < tile.slots; own += 4) {
        const int row = tile.row(own, group);
        const int first_column = tile.head(own, group) * size;
        const int first = visible ? visible[row].x : tile.first_token;
        const int end = visible ? visible[row].y : tile.end_token;
        RowTokens tokens = {nullptr, 0, 0, first, end};
        if (chosen && end / group_tokens > budget) {
            const int tail = end - end % group_tokens;
            tokens = {chosen + (offset)row * budget, group_tokens, budget * group_tokens, tail, end};
        }
        const int count = tokens.count();
        for (int column = lane; column < padded; column += 32) {
            query[warp][column] =
                column < size ? queries.get((offset)row * query_stride + first_column + column) : 0.0f;
        }
        __syncwarp();
        float largest = MINUS_INFINITY;
        float total = 0.0f;
        float sums[LARGEST_HEAD / 32] = {};
        for (int start = 0; start < count; start += 32) {
            int token = tokens.at(min(start + lane, count - 1));
            offset page = keys_of_head(tile.page(tables, token), page_stride, blockIdx.y, padded);
            offset key = page + place_in_page(token % PAGE, 0, padded);
            float score = 0.0f;
            for (int column = 0; column < size; column += 8) {
                Piece piece = load_piece(pages + key + place_in_page(0, column, padded));
                UNROLL for (int index = 0; index < 8; index++) score += query[warp][column + index] * piece[index];
            }
            score = start + lane < count ? score * scale : MINUS_INFINITY;
            float next = fmaxf(largest, warp_reduce<Max>(score));
            float fade = power_of_two(largest - next);
            largest = next;
            weights[warp][lane] = power_of_two(score - largest);
            places[warp][lane] = key + PAGE * padded;
            total = total * fade + weights[warp][lane];
            __syncwarp();
            UNROLL for (int part = 0; part < LARGEST_HEAD / 32; part++) {
                if (part * 32 + lane >= size) continue;
                const stored* column = pages + place_in_page(0, part * 32 + lane, padded);
                float sum = 0.0f;
                for (int other = 0; other < min(32, count - start); other++) {
                    sum += weights[warp][other] * widen(column[places[warp][other]]);
                }
                sums[part] = sums[part] * fade + sum;
            }
            __syncwarp();
        }
        total = warp_reduce<Sum>(total);
        UNROLL for (int part = 0; part < LARGEST_HEAD / 32; part++) {
            if (part * 32 + lane < size) {
                out.set((offset)row * out_stride + first_column + part * 32 + lane, sums[part] / total);
            }
        }
    }
}
