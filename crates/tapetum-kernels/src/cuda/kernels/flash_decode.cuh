// Attention for tiles of up to 16 slots, as in decode, where the time goes to reading the cache. As in flash decoding,
// the tile's tokens are split among `gridDim.z` blocks, each of which has one *share*. They are dealt out in runs of 16
// to all the warps of those blocks, and no warp waits for another until the end. With several shares, each leaves a
// partial result for `join_shares`.

constexpr int DECODE_WARPS = HEAD > 128 ? 2 : 4;

// One slot's running softmax over some of the tokens.
struct Partial {
    float sums[HEAD];
    float largest, total;
};

// One column's running softmax over several partial results.
struct Joined {
    float sum, largest, total;
};

// Joins one column of `count` partial results, which lie `stride` apart.
DEVICE Joined join_partials(const Partial* partials, int count, int stride, int column) {
    Joined joined = {0.0f, MINUS_INFINITY, 0.0f};
    _Pragma("unroll 16") for (int index = 0; index < count; index++) {
        const Partial& partial = partials[index * stride];
        float largest = fmaxf(joined.largest, partial.largest);
        float fade = power_of_two(joined.largest - largest);
        float weight = power_of_two(partial.largest - largest);
        float sum = joined.sum * fade + partial.sums[column] * weight;
        float total = joined.total * fade + partial.total * weight;
        joined = {sum, largest, total};
    }
    return joined;
}

// The shares of the slot `own` of this block's tile and key head.
DEVICE Partial* shares_of(Partial* partials, int own, int shares) {
    return partials + (((offset)blockIdx.x * gridDim.y + blockIdx.y) * 16 + own) * shares;
}

KERNEL(32 * DECODE_WARPS, HEAD > 128 ? 2 : 3) attend_decode(ATTENTION, Partial* partials) {
    __shared__ union alignas(16) {
        stored runs[DECODE_WARPS][2][16 * HEAD];
        Partial of_warps[DECODE_WARPS][16];
    } memory;
    Tile tile = tiles[blockIdx.x];
    const int warp = threadIdx.x / 32;
    const int stride = 16 * DECODE_WARPS * gridDim.z;
    stored* keys = memory.runs[warp][0];
    stored* values = memory.runs[warp][1];
    auto page_of = [&](int start) {
        return pages + keys_of_head(tile.page(tables, start), page_stride, blockIdx.y, HEAD);
    };
    auto fetch = [&](stored* to, const stored* page, int start) {
        if (start < tile.end_token) fetch_tokens<16, 32>(to, page, tile, start);
        commit_copies();
    };

    int start = (tile.first_token / 16 + blockIdx.z * DECODE_WARPS + warp) * 16;
    const stored* page = page_of(start);
    fetch(keys, page, start);
    fetch(values, page + PAGE * HEAD, start);
    Slots slots(tile, 0, queries, query_stride, visible, group, size);
    for (; start < tile.end_token; start += stride) {
        page = page_of(start + stride);
        unsigned weights[1][4];
        await_copies<1>();
        __syncwarp();
        slots.take_keys(keys, start, scale, weights);
        __syncwarp();
        fetch(keys, page, start + stride);
        await_copies<1>();
        __syncwarp();
        slots.take_values(values, weights);
        __syncwarp();
        fetch(values, page + PAGE * HEAD, start + stride);
    }

    // The warps' results are joined in shared memory, which the keys and values no longer need.
    __syncthreads();
    UNROLL for (int half = 0; half < 2; half++) {
        Partial& partial = memory.of_warps[warp][Slots::own(0, half)];
        partial.total = warp_reduce<Sum>(slots.total[half], 4);
        partial.largest = slots.largest[half];
        UNROLL for (int index = 0; index < HEAD / 4; index++) {
            partial.sums[Slots::column(index / 2) + index % 2] = slots.sums[index / 2][2 * half + index % 2];
        }
    }
    __syncthreads();
    // Reading it again frees its registers during the loop.
    tile = tiles[blockIdx.x];
    FOR_EACH_IN_BLOCK(index, tile.slots * HEAD) {
        int own = index / HEAD;
        int column = index % HEAD;
        Joined joined = join_partials(&memory.of_warps[0][own], DECODE_WARPS, 16, column);
        if (gridDim.z > 1) {
            Partial& share = shares_of(partials, own, gridDim.z)[blockIdx.z];
            share.sums[column] = joined.sum;
            if (column == 0) share.largest = joined.largest;
            if (column == 0) share.total = joined.total;
        } else if (column < size) {
            offset at = (offset)tile.row(own, group) * out_stride + tile.head(own, group) * size + column;
            out.set(at, joined.sum / joined.total);
        }
    }
}

// Block z is a slot of the tile, and a thread has a column.
KERNEL(256) join_shares(Partial* partials, int shares, const Tile* tiles, int group, int size, Values out,
                        int out_stride) {
    const Tile tile = tiles[blockIdx.x];
    const int own = blockIdx.z;
    const int column = threadIdx.x;
    if (own >= tile.slots || column >= size) return;
    Joined joined = join_partials(shares_of(partials, own, shares), shares, 1, column);
    offset at = (offset)tile.row(own, group) * out_stride + tile.head(own, group) * size + column;
    out.set(at, joined.sum / joined.total);
}
