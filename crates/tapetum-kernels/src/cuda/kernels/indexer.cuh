// Chooses the groups of tokens that each row of sparse attention reads. Block x is a row.

struct IndexedRow {
    // Where its sequence's pages start in `tables`, and how many tokens it sees, its own included.
    int table, tokens;
};

// The arguments that find a group's key. The cache has `PAGE / group` keys of `size` values for each page.
#define GROUP_KEYS float *cache, const unsigned *tables, const IndexedRow *rows, int group, int size
#define GROUP_KEYS_ARGUMENTS cache, tables, rows, group, size

DEVICE float* key_of_group(GROUP_KEYS, int number) {
    const int groups_per_page = PAGE / group;
    const offset page = tables[rows[blockIdx.x].table + number / groups_per_page];
    return cache + (page * groups_per_page + number % groups_per_page) * size;
}

// Writes the row's key to the cache, if its token ends a group.
KERNEL(256) store_group_keys(GROUP_KEYS, Values keys) {
    const int tokens = rows[blockIdx.x].tokens;
    if (tokens % group != 0) return;
    float* key = key_of_group(GROUP_KEYS_ARGUMENTS, tokens / group - 1);
    FOR_EACH_IN_BLOCK(column, size) key[column] = keys.get((offset)blockIdx.x * size + column);
}

// A warp scores one group at a time. A row that may have all its groups needs no scores.
KERNEL(128, 4) score_groups(GROUP_KEYS, Values queries, int heads, int budget, float* scores, int score_stride) {
    const int whole_groups = rows[blockIdx.x].tokens / group;
    if (whole_groups <= budget) return;
    const int lane = threadIdx.x % 32;
    for (int number = blockIdx.y * 4 + threadIdx.x / 32; number < whole_groups; number += gridDim.y * 4) {
        const Values key = {(unsigned long long)key_of_group(GROUP_KEYS_ARGUMENTS, number)};
        float score = 0.0f;
        for (int head = 0; head < heads; head++) {
            float product = 0.0f;
            for (int column = 8 * lane; column < size; column += 256) {
                const offset at = ((offset)blockIdx.x * heads + head) * size + column;
                const Piece left = queries.get_piece(at, size - column);
                const Piece right = key.get_piece(column, size - column);
                UNROLL for (int index = 0; index < 8; index++) product += left[index] * right[index];
            }
            score += fmaxf(warp_reduce<Sum>(product), 0.0f);
        }
        if (lane == 0) scores[(offset)blockIdx.x * score_stride + number] = score;
    }
}

// Writes the numbers of the row's best groups, in rising order. A tie goes to the earlier group.
KERNEL(256) choose_groups(const IndexedRow* rows, int group, int budget, const float* scores, int score_stride,
                          float* out) {
    __shared__ int chosen_counts[256];
    const int whole_groups = rows[blockIdx.x].tokens / group;
    scores += (offset)blockIdx.x * score_stride;
    out += (offset)blockIdx.x * budget;
    if (whole_groups <= budget) {
        FOR_EACH_IN_BLOCK(number, budget) out[number] = number < whole_groups ? number : 0;
        return;
    }

    // No two keys are equal, so some threshold is reached by exactly `budget` of them. It is found bit by bit.
    unsigned long long threshold = 0;
    for (int bit = 63; bit >= 0; bit--) {
        const unsigned long long trial = threshold | 1ull << bit;
        int count = 0;
        FOR_EACH_IN_BLOCK(number, whole_groups) count += rank_key(scores[number], number) >= trial;
        count = block_reduce<Sum>(count);
        if (count >= budget) threshold = trial;
        if (count == budget) break;
    }

    // Each thread lists the chosen groups of one stretch, after those of the threads before it.
    const int stretch = (whole_groups + blockDim.x - 1) / blockDim.x;
    const int first = threadIdx.x * stretch;
    const int end = min(first + stretch, whole_groups);
    int count = 0;
    for (int number = first; number < end; number++) count += rank_key(scores[number], number) >= threshold;
    chosen_counts[threadIdx.x] = count;
    __syncthreads();
    for (unsigned earlier = 0; earlier < threadIdx.x; earlier++) out += chosen_counts[earlier];
    for (int number = first; number < end; number++) {
        if (rank_key(scores[number], number) >= threshold) *out++ = number;
    }
}
