// Mixtures of experts. The card chooses the experts, so these launches depend only on the number of rows.
//
// A *route* is one row's way through one expert. Route `row * routes_per_row + rank` is the row's expert of that rank.

constexpr int MAX_EXPERTS = 1024;
constexpr int EXPERT_WARPS = 4;
// The `code` of a layer of floats.
constexpr int NO_CODE = -1;

// One expert's layer. All but the first address may be null.
struct ExpertLayer {
    unsigned long long weights, scales, order, bias;
    int code, block_shift, terms, outputs;
};

// Some routes through one expert. They are those from `first` on in the list that is sorted by expert.
struct ExpertTile {
    int expert, first, routes;
};

// Block x is a row, and has one warp. It writes each route's expert, and the tap that weighs the route's output.
KERNEL(32) route_rows(Values logits, int count, int chosen, int normalizes_chosen, int has_shared, const float* scales,
                      unsigned* experts, Tap* taps) {
    const offset first_logit = (offset)blockIdx.x * (count + has_shared);
    const unsigned first_route = blockIdx.x * (chosen + has_shared);
    const bool writes = threadIdx.x == 0;
    unsigned long long latest = ~0ull;
    float highest = 0.0f;
    float total = 0.0f;
    for (int rank = 0; rank < chosen; rank++) {
        unsigned long long best = 0;
        FOR_EACH_IN_BLOCK(expert, count) {
            unsigned long long key = rank_key(logits.get(first_logit + expert), expert);
            if (key < latest && key > best) best = key;
        }
        latest = warp_reduce<Max>(best);
        const unsigned expert = index_of_rank_key(latest);
        const float logit = logits.get(first_logit + expert);
        if (rank == 0) highest = logit;
        const float weight = power_of_two(LOG2_E * (logit - highest));
        total += weight;
        if (writes) {
            experts[first_route + rank] = expert;
            taps[first_route + rank] = {first_route + rank, weight * scales[expert]};
        }
    }
    if (!normalizes_chosen) {
        total = 0.0f;
        FOR_EACH_IN_BLOCK(expert, count) total += power_of_two(LOG2_E * (logits.get(first_logit + expert) - highest));
        total = warp_reduce<Sum>(total);
    }
    if (!writes) return;
    for (int rank = 0; rank < chosen; rank++) taps[first_route + rank].weight /= total;
    if (has_shared) {
        experts[first_route + chosen] = count;
        taps[first_route + chosen] = {first_route + chosen, activate(SIGMOID, logits.get(first_logit + count))};
    }
}

// One block sorts the routes by expert, and cuts each expert's into tiles. The tiles that are left over have no routes.
// The order within an expert varies from run to run, which changes no result.
KERNEL(256) group_by_expert(const unsigned* experts, int routes, int expert_count, int tile_routes, int tile_count,
                            unsigned* sorted, ExpertTile* tiles) {
    __shared__ unsigned counts[MAX_EXPERTS + 1], next_places[MAX_EXPERTS + 1];
    FOR_EACH_IN_BLOCK(expert, expert_count) counts[expert] = 0;
    FOR_EACH_IN_BLOCK(tile, tile_count) tiles[tile] = {0, 0, 0};
    __syncthreads();
    FOR_EACH_IN_BLOCK(route, routes) atomicAdd(&counts[experts[route]], 1u);
    __syncthreads();
    FOR_EACH_IN_BLOCK(expert, expert_count) {
        const int own = counts[expert];
        if (own == 0) continue;
        int first = 0;
        int tile = 0;
        for (int earlier = 0; earlier < expert; earlier++) {
            first += counts[earlier];
            tile += (counts[earlier] + tile_routes - 1) / tile_routes;
        }
        next_places[expert] = first;
        for (int done = 0; done < own; done += tile_routes) {
            tiles[tile++] = {expert, first + done, min(tile_routes, own - done)};
        }
    }
    __syncthreads();
    FOR_EACH_IN_BLOCK(route, routes) sorted[atomicAdd(&next_places[experts[route]], 1u)] = route;
}

// The eight weights of a row from `term` on.
DEVICE Piece expert_weights(const ExpertLayer& layer, int row, int term) {
    const void* weights = global_pointer(layer.weights);
    if (layer.code == NO_CODE) return load_piece((const stored*)weights + (offset)row * layer.terms + term);
    const float2* scales = (const float2*)global_pointer(layer.scales);
    return unpack((const unsigned*)weights, scales, layer.code, layer.block_shift, layer.terms, row, term);
}

// The inputs that those weights multiply.
DEVICE Piece expert_inputs(const ExpertLayer& layer, const stored* row, int term) {
    if (!layer.order) return load_piece(row + term);
    const unsigned* columns = (const unsigned*)global_pointer(layer.order) + term;
    Piece piece;
    UNROLL for (int index = 0; index < 8; index++) {
        piece[index] = columns[index] == ZERO_ROW ? 0.0f : widen(row[columns[index]]);
    }
    return piece;
}

// Both forms of `sum_expert` leave a warp's sums as the tensor cores do: lane `4 g + t` has those of its two rows of
// weights with routes `2 t` and `2 t + 1` of each eight. `inputs_of` gives the inputs of one of the tile's routes.
#if STORED == F32

template <int EIGHTS, typename Inputs>
DEVICE void sum_expert(const ExpertLayer& layer, const int (&rows)[2], Inputs inputs_of, int routes,
                       float (&sums)[EIGHTS][4]) {
    UNROLL for (int eight = 0; eight < EIGHTS; eight++) {
        UNROLL for (int part = 0; part < 4; part++) {
            const int route = 8 * eight + threadIdx.x % 4 * 2 + part % 2;
            if (route >= routes) continue;
            const stored* row = inputs_of(route);
            for (int term = 0; term < layer.terms; term += 8) {
                const Piece weights = expert_weights(layer, rows[part / 2], term);
                const Piece inputs = expert_inputs(layer, row, term);
                UNROLL for (int index = 0; index < 8; index++) sums[eight][part] += weights[index] * inputs[index];
            }
        }
    }
}

#else

DEVICE uint4 narrow_piece(const Piece& piece) {
    return {narrow_pair(piece[0], piece[1]), narrow_pair(piece[2], piece[3]), narrow_pair(piece[4], piece[5]),
            narrow_pair(piece[6], piece[7])};
}

// As in `multiply_streaming`, the weights go from memory straight into the first operand. A step has 32 terms, and the
// weights of several are asked for together, so that enough bytes are under way.
template <int EIGHTS, typename Inputs>
DEVICE void sum_expert(const ExpertLayer& layer, const int (&rows)[2], Inputs inputs_of, int routes,
                       float (&sums)[EIGHTS][4]) {
    constexpr int STEPS = EIGHTS == 1 ? 8 : 4;
    const int lane = threadIdx.x % 32;
    const stored* input_rows[EIGHTS];
    UNROLL for (int eight = 0; eight < EIGHTS; eight++) {
        input_rows[eight] = inputs_of(min(8 * eight + lane / 4, routes - 1));
    }
    auto weights_at = [&](int row, int term) {
        if (term >= layer.terms) return uint4{};
        if (layer.code != NO_CODE) return narrow_piece(expert_weights(layer, row, term));
        return load_streaming((const stored*)global_pointer(layer.weights) + (offset)row * layer.terms + term);
    };
    auto inputs_at = [&](const stored* row, int term) {
        if (term >= layer.terms) return uint4{};
        return layer.order ? narrow_piece(expert_inputs(layer, row, term)) : *(const uint4*)(row + term);
    };

    for (int turn = 0; turn < layer.terms; turn += 32 * STEPS) {
        const int first_term = turn + lane % 4 * 8;
        uint4 upper[STEPS], lower[STEPS];
        UNROLL for (int step = 0; step < STEPS; step++) {
            upper[step] = weights_at(rows[0], first_term + 32 * step);
            lower[step] = weights_at(rows[1], first_term + 32 * step);
        }
        UNROLL for (int step = 0; step < STEPS; step++) {
            const uint4 a = upper[step], b = lower[step];
            UNROLL for (int eight = 0; eight < EIGHTS; eight++) {
                if (turn + 32 * step >= layer.terms || 8 * eight >= routes) continue;
                const uint4 x = inputs_at(input_rows[eight], first_term + 32 * step);
                multiply_tiles(sums[eight], {a.x, b.x, a.y, b.y}, x.x, x.y);
                multiply_tiles(sums[eight], {a.z, b.z, a.w, b.w}, x.z, x.w);
            }
        }
    }
}

#endif

// Route r reads row `r / routes_per_input` of the inputs, and writes row r of `out`, with zeros past its expert's own
// outputs. A layer with an activation is gated. `factors` are those of `round_inputs`, and may be null.
#define EXPERT_PRODUCT                                                                                                 \
    const ExpertLayer *layers, const ExpertTile *tiles, const unsigned *sorted, const stored *inputs, int stride,      \
        int routes_per_input, const float *factors, int activation, int width, Values out
#define EXPERT_PRODUCT_ARGUMENTS \
    layers, tiles, sorted, inputs, stride, routes_per_input, factors, activation, width, out

// Block x has a tile of up to `8 * EIGHTS` routes. A warp has 16 rows of weights: 16 outputs, or 8 gates and their
// partners.
template <int EIGHTS> DEVICE void multiply_experts(EXPERT_PRODUCT) {
    const ExpertTile tile = tiles[blockIdx.x];
    const bool gated = activation != NO_ACTIVATION;
    const int lane = threadIdx.x % 32;
    const int first_output = (blockIdx.y * EXPERT_WARPS + threadIdx.x / 32) * (gated ? 8 : 16);
    if (tile.routes == 0 || first_output >= width) return;

    const ExpertLayer layer = layers[tile.expert];
    const int upper_output = first_output + lane / 4;
    const int lower_output = gated ? upper_output : upper_output + 8;
    const int rows[2] = {min(upper_output, layer.outputs - 1),
                         min(lower_output, layer.outputs - 1) + (gated ? layer.outputs : 0)};
    auto inputs_of = [&](int own) { return inputs + (offset)(sorted[tile.first + own] / routes_per_input) * stride; };
    float sums[EIGHTS][4] = {};
    if (first_output < layer.outputs) sum_expert(layer, rows, inputs_of, tile.routes, sums);

    const float* bias = (const float*)global_pointer(layer.bias);
    UNROLL for (int eight = 0; eight < EIGHTS; eight++) {
        UNROLL for (int neighbour = 0; neighbour < 2; neighbour++) {
            const int own = 8 * eight + lane % 4 * 2 + neighbour;
            if (own >= tile.routes) continue;
            const unsigned route = sorted[tile.first + own];
            const float factor = factors ? factors[route / routes_per_input] : 1.0f;
            const float upper = sums[eight][neighbour] * factor + (layer.bias ? bias[rows[0]] : 0.0f);
            const float lower = sums[eight][2 + neighbour] * factor + (layer.bias ? bias[rows[1]] : 0.0f);
            auto write = [&](int output, float value) {
                if (output < width) out.set((offset)route * width + output, output < layer.outputs ? value : 0.0f);
            };
            write(upper_output, gated ? activate(activation, upper) * lower : upper);
            if (!gated) write(lower_output, lower);
        }
    }
}

KERNEL(32 * EXPERT_WARPS) multiply_8_routes(EXPERT_PRODUCT) { multiply_experts<1>(EXPERT_PRODUCT_ARGUMENTS); }

KERNEL(32 * EXPERT_WARPS, 3) multiply_32_routes(EXPERT_PRODUCT) { multiply_experts<4>(EXPERT_PRODUCT_ARGUMENTS); }
