// Flash attention on the tensor cores, for heads that are padded to HEAD columns: the running softmax of one warp, and
// the kernel in which four warps share blocks of keys.

// The running softmax of a warp's 16 slots. A lane has two of them, eight apart, in the fragments of ptx.cuh.
struct Slots {
    unsigned query[HEAD / 16][4];
    // The range of tokens that each slot sees.
    int sees_from[2], sees_until[2];
    float sums[HEAD / 8][4];
    // The largest scaled score so far, and this lane's part of the total weight.
    float largest[2], total[2];

    // The index in the tile of one of this lane's two slots, and the first of its two columns in a part of eight.
    static DEVICE int own(int first_own, int half) { return first_own + threadIdx.x % 32 / 4 + 8 * half; }
    static DEVICE int column(int part) { return 8 * part + threadIdx.x % 4 * 2; }

    // Whether a head's pairs of columns can be moved as words.
    static DEVICE bool has_pairs(Values matrix, int stride, int size) {
        return (matrix.word & 3) == 1 && STORED == BF16 && (stride | size) % 2 == 0;
    }

    // A slot past the tile's end repeats its last one, and is never written.
    DEVICE Slots(const Tile& tile, int first_own, Values queries, int stride, const uint2* visible, int group, int size)
        : sums{}, total{} {
        UNROLL for (int half = 0; half < 2; half++) {
            int slot = min(own(first_own, half), tile.slots - 1);
            int row = tile.row(slot, group);
            offset first = (offset)row * stride + tile.head(slot, group) * size;
            if (has_pairs(queries, stride, size)) {
                UNROLL for (int part = 0; part < HEAD / 8; part++) {
                    query[part / 2][part % 2 * 2 + half] =
                        column(part) < size ? *(const unsigned*)(queries.as_bf16() + first + column(part)) : 0;
                }
            } else {
                UNROLL for (int part = 0; part < HEAD / 8; part++) {
                    float low = column(part) < size ? queries.get(first + column(part)) : 0.0f;
                    float high = column(part) + 1 < size ? queries.get(first + column(part) + 1) : 0.0f;
                    query[part / 2][part % 2 * 2 + half] = narrow_pair(low, high);
                }
            }
            sees_from[half] = visible ? visible[row].x : tile.first_token;
            sees_until[half] = visible ? visible[row].y : tile.end_token;
            // It starts finite, so that a block in which a slot sees nothing gives weights of zero, not NaN.
            largest[half] = -1e30f;
        }
    }

    // Turns the scores of the tokens from `start` on into weights. `fades` gets the factors that rescale the sums so
    // far to each slot's new maximum.
    template <int TILES> DEVICE void weigh(float (&scores)[TILES][4], int start, float scale, float (&fades)[2]) {
        if (start < max(sees_from[0], sees_from[1]) || start + 8 * TILES > min(sees_until[0], sees_until[1])) {
            UNROLL for (int index = 0; index < 4 * TILES; index++) {
                int token = start + column(index / 4) + index % 2;
                int half = index / 2 % 2;
                if (token < sees_from[half] || token >= sees_until[half]) scores[index / 4][index % 4] = MINUS_INFINITY;
            }
        }
        UNROLL for (int half = 0; half < 2; half++) {
            float even = scores[0][2 * half];
            float odd = scores[0][2 * half + 1];
            UNROLL for (int tile = 1; tile < TILES; tile++) {
                even = fmaxf(even, scores[tile][2 * half]);
                odd = fmaxf(odd, scores[tile][2 * half + 1]);
            }
            float next = fmaxf(largest[half], warp_reduce<Max>(fmaxf(even, odd), 4) * scale);
            fades[half] = power_of_two(largest[half] - next);
            largest[half] = next;
        }
        UNROLL for (int half = 0; half < 2; half++) {
            total[half] *= fades[half];
            UNROLL for (int index = 0; index < 2 * TILES; index++) {
                float& score = scores[index / 2][2 * half + index % 2];
                score = power_of_two(score * scale - largest[half]);
                total[half] += score;
            }
        }
    }

    // Rescales the sums, and rounds the weights to the first operand of their product with the values.
    template <int TILES>
    DEVICE void prepare_product(const float (&weights)[TILES][4], const float (&fades)[2],
                                unsigned (&rounded)[TILES / 2][4]) {
        UNROLL for (int index = 0; index < HEAD / 2; index++) sums[index / 4][index % 4] *= fades[index / 2 % 2];
        UNROLL for (int pair = 0; pair < 2 * TILES; pair++) {
            float low = weights[pair / 2][pair % 2 * 2];
            float high = weights[pair / 2][pair % 2 * 2 + 1];
            rounded[pair / 4][pair % 4] = narrow_pair(low, high);
        }
    }

    // Scores some keys, and gives their weights. `keys` holds `16 * RUNS` tokens in shared memory, in the order of a
    // page.
    template <int RUNS>
    DEVICE void take_keys(const stored* keys, int start, float scale, unsigned (&weights)[RUNS][4]) {
        const int lane = threadIdx.x % 32;
        keys += place_in_page(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8, HEAD);
        float scores[2 * RUNS][4] = {};
        UNROLL for (int depth = 0; depth < HEAD / 16; depth++) {
            UNROLL for (int run = 0; run < RUNS; run++) {
                unsigned b[4];
                load_tiles(b, keys + place_in_page(16 * run, 16 * depth, HEAD));
                multiply_tiles(scores[2 * run], query[depth], b[0], b[1]);
                multiply_tiles(scores[2 * run + 1], query[depth], b[2], b[3]);
            }
        }
        float fades[2];
        weigh(scores, start, scale, fades);
        prepare_product(scores, fades, weights);
    }

    // Adds the weighted values of those tokens to the sums.
    template <int RUNS> DEVICE void take_values(const stored* values, const unsigned (&weights)[RUNS][4]) {
        const int lane = threadIdx.x % 32;
        values += place_in_page(lane % 16, lane / 16 * 8, HEAD);
        UNROLL for (int run = 0; run < RUNS; run++) {
            UNROLL for (int part = 0; part < HEAD / 16; part++) {
                unsigned b[4];
                load_tiles_transposed(b, values + place_in_page(16 * run, 16 * part, HEAD));
                multiply_tiles(sums[2 * part], weights[run], b[0], b[1]);
                multiply_tiles(sums[2 * part + 1], weights[run], b[2], b[3]);
            }
        }
    }

    // Divides the sums by the total weight, and writes them to `out`.
    DEVICE void write(const Tile& tile, int first_own, int group, int size, Values out, int stride) {
        UNROLL for (int half = 0; half < 2; half++) {
            float inverse = 1.0f / warp_reduce<Sum>(total[half], 4);
            int slot = own(first_own, half);
            int count = slot < tile.slots ? size : 0;
            offset first = (offset)tile.row(slot, group) * stride + tile.head(slot, group) * size;
            if (has_pairs(out, stride, size)) {
                UNROLL for (int part = 0; part < HEAD / 8; part++) {
                    unsigned pair = narrow_pair(sums[part][2 * half] * inverse, sums[part][2 * half + 1] * inverse);
                    if (column(part) < count) *(unsigned*)(out.as_bf16() + first + column(part)) = pair;
                }
            } else {
                UNROLL for (int index = 0; index < HEAD / 4; index++) {
                    int at = column(index / 2) + index % 2;
                    if (at < count) out.set(first + at, sums[index / 2][2 * half + index % 2] * inverse);
                }
            }
        }
    }
};

// Starts to copy the keys or the values of TOKENS tokens from `start` on, which lie in one page. THREADS threads take
// part. Places outside the tile's tokens may hold anything, NaN too, so they are read as zeros.
template <int TOKENS, int THREADS>
DEVICE void fetch_tokens(stored* to, const stored* page, const Tile& tile, int start) {
    page += start % PAGE * HEAD;
    UNROLL for (int first = 0; first < TOKENS * HEAD / 8; first += THREADS) {
        int piece = first + threadIdx.x % THREADS;
        if (piece < TOKENS * HEAD / 8) {
            copy_ahead(to + 8 * piece, page + 8 * piece, tile.has(start + piece / HEAD * 8 + piece % 8));
        }
    }
}

// A tile has up to 64 slots, 16 for each warp. Copying the values overlaps scoring the keys, and copying the next keys
// overlaps summing the values.
KERNEL(128) attend_flash(ATTENTION) {
    // The widest heads leave few registers for scores.
    constexpr int KEYS = HEAD > 128 ? 16 : 64;
    constexpr int AT_ONCE = KEYS < PAGE ? KEYS : PAGE;
    alignas(16) __shared__ stored keys[KEYS * HEAD], values[KEYS * HEAD];
    const Tile tile = tiles[blockIdx.x];
    const int first_own = threadIdx.x / 32 * 16;
    const bool has_slots = first_own < tile.slots;
    auto fetch = [&](stored* to, const stored* from, int start) {
        UNROLL for (int token = 0; token < KEYS; token += AT_ONCE) {
            const stored* page = from + keys_of_head(tile.page(tables, start + token), page_stride, blockIdx.y, HEAD);
            fetch_tokens<AT_ONCE, 128>(to + token * HEAD, page, tile, start + token);
        }
        commit_copies();
    };
    const int begin = tile.first_token / AT_ONCE * AT_ONCE;
    fetch(keys, pages, begin);
    Slots slots(tile, first_own, queries, query_stride, visible, group, size);
    for (int start = begin; start < tile.end_token; start += KEYS) {
        await_copies<0>();
        __syncthreads();
        fetch(values, pages + PAGE * HEAD, start);
        unsigned weights[KEYS / 16][4];
        if (has_slots) slots.take_keys(keys, start, scale, weights);
        await_copies<0>();
        __syncthreads();
        if (start + KEYS < tile.end_token) fetch(keys, pages, start + KEYS);
        if (has_slots) slots.take_values(values, weights);
    }
    slots.write(tile, first_own, group, size, out, out_stride);
}
