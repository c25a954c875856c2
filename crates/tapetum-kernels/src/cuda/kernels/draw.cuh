// Draws tokens and scores them, so that no row of logits leaves the card. Block x makes one draw.
//
// Weights are added up as integers. So no result depends on the order of a sum, and a search always finds its target.

// A mass is a token's weight, or a sum of weights, in fixed point.
typedef unsigned long long mass;

// The mass of the likeliest token, which is 2^40. A vocabulary of 2^23 tokens still fits a sum.
constexpr float UNIT_MASS = 1099511627776.0f;
constexpr unsigned NONE = 0xffffffffu;
// A draw that fails writes one of these in place of a token.
constexpr float NOT_FINITE = -1.0f;
constexpr float ALL_RULED_OUT = -2.0f;
constexpr float LARGEST_FLOAT = 3.402823466e38f;

// This mirrors `Record` in cuda/draw.rs. `biases`, `counts` and `allowed` are offsets into one list of words.
struct Draw {
    unsigned row, given_token;
    unsigned biases, bias_count;
    unsigned counts, count_count;
    float repetition_penalty, presence_penalty, frequency_penalty;
    unsigned allowed;
    float temperature;
    unsigned top_k;
    float top_p, min_p, typical_p;
    unsigned uniform_low, uniform_high;
    // How many of the likeliest tokens to report, or NONE for no score at all.
    unsigned top, scores_processed;
};

#define FOR_EACH_TOKEN(vocabulary) _Pragma("unroll 8") FOR_EACH_IN_BLOCK(token, vocabulary)

DEVICE float from_ordered(unsigned key) { return __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key); }

// A token with its logit, in one word. A larger word is a likelier token, or among equals an earlier one.
struct Candidate {
    unsigned long long word;

    static DEVICE Candidate of(float logit, unsigned token) {
        return {(unsigned long long)ordered(logit) << 32 | ~token};
    }
    DEVICE float logit() const { return from_ordered(word >> 32); }
    DEVICE unsigned token() const { return ~(unsigned)word; }
};

// Finds the likeliest token. A NaN counts as infinite.
DEVICE Candidate likeliest(const float* logits, int vocabulary) {
    float best = MINUS_INFINITY;
    int best_token = 0;
    FOR_EACH_TOKEN(vocabulary) {
        float logit = fminf(logits[token], -MINUS_INFINITY);
        if (logit > best) best_token = token;
        best = fmaxf(best, logit);
    }
    return {block_reduce<Max>(Candidate::of(best, best_token).word)};
}

// Logits after the temperature, with the filters so far.
struct Distribution {
    const float* logits;
    float largest, inverse_temperature;
    // The least logit that is kept.
    float floor = -LARGEST_FLOAT;
    // Typical-p keeps a token only if its log-weight is within `reach` of `mean`.
    float mean = 0.0f;
    float reach = -MINUS_INFINITY;

    DEVICE float log_weight(float logit) const { return (logit - largest) * inverse_temperature; }
    // `reach` is one token's own distance, which must come out the same everywhere. Written as a product and a
    // difference, it would be fused in some places and not in others.
    DEVICE float distance(float logit) const { return fabsf(fmaf(logit - largest, inverse_temperature, -mean)); }
    DEVICE bool keeps(float logit) const { return logit >= floor && distance(logit) <= reach; }
    DEVICE float weight(float logit) const { return keeps(logit) ? power_of_two(log_weight(logit) * LOG2_E) : 0.0f; }
    DEVICE mass mass_of(float logit) const { return (mass)(weight(logit) * UNIT_MASS); }
};

// Returns the first of `count` items at which the cumulative mass passes a target, which is `remaining` plus `share` of
// the total. Afterwards `remaining` is what is left of the target within that item. In each round, every warp sums one
// part of the range, and the range narrows to the part that holds the target.
template <typename MassOf> DEVICE int search(int count, MassOf mass_of, double share, mass& remaining) {
    __shared__ mass of_warp[32];
    const int warps = blockDim.x / 32;
    int first = 0;
    for (int end = count; end - first > 1; share = 0.0) {
        const int part = (end - first + warps - 1) / warps;
        const int own_first = first + threadIdx.x / 32 * part;
        const int own_end = min(own_first + part, end);
        mass sum = 0;
        _Pragma("unroll 8") for (int item = own_first + threadIdx.x % 32; item < own_end; item += 32) {
            sum += mass_of(item);
        }
        sum = warp_reduce<Sum>(sum);
        if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
        __syncthreads();
        mass total = 0;
        for (int warp = 0; warp < warps; warp++) total += of_warp[warp];
        remaining = min(remaining + (mass)(share * total), total - 1);
        for (int warp = 0; warp + 1 < warps && of_warp[warp] <= remaining; warp++) {
            remaining -= of_warp[warp];
            first += part;
        }
        end = min(first + part, end);
        __syncthreads();
    }
    return min(first, count - 1);
}

// A mass in two words, since shared memory adds 32 bits much faster than 64.
struct Bin {
    unsigned low, high;

    DEVICE void add(mass amount) {
        unsigned before = atomicAdd(&low, (unsigned)amount);
        unsigned carried = (amount + before) >> 32;
        if (carried) atomicAdd(&high, carried);
    }
};

// Radix selection: returns the key at which the cumulative mass, in the order of rising keys, passes `remaining` plus
// `share` of the total. The key is found twelve bits at a time, from the top.
template <typename KeyOf, typename MassOf>
DEVICE unsigned select_key(Bin* bins, const float* logits, int vocabulary, KeyOf key_of, MassOf mass_of, double share,
                           mass remaining) {
    unsigned found = 0;
    _Pragma("unroll 1") for (int open_bits = 32; open_bits > 0; share = 0.0) {
        const unsigned known = (unsigned)(~0ull << open_bits);
        const int bits = min(open_bits, 12);
        open_bits -= bits;
        FOR_EACH_IN_BLOCK(bin, 1 << bits) bins[bin] = {0, 0};
        __syncthreads();
        // Loading first keeps several loads in flight, which the atomics in between would prevent.
        for (int first = threadIdx.x; first < vocabulary; first += 8 * blockDim.x) {
            Piece piece;
            UNROLL for (int index = 0; index < 8; index++) {
                int token = first + index * blockDim.x;
                piece[index] = token < vocabulary ? logits[token] : MINUS_INFINITY;
            }
            UNROLL for (int index = 0; index < 8; index++) {
                unsigned key = key_of(piece[index]);
                mass amount = (key & known) == found ? mass_of(piece[index]) : 0;
                if (amount) bins[(key & ~known) >> open_bits].add(amount);
            }
        }
        __syncthreads();
        auto mass_of_bin = [&](int bin) { return (mass)bins[bin].high << 32 | bins[bin].low; };
        found |= (unsigned)search(1 << bits, mass_of_bin, share, remaining) << open_bits;
    }
    return found;
}

// Applies top-k, top-p, min-p and typical-p, in that order. Tokens that tie are kept or dropped together.
DEVICE void apply_filters(const Draw& draw, int vocabulary, Distribution& kept) {
    __shared__ Bin bins[1 << 12];
    // A filter needs only to reach its share, but a search must pass its target, so the share is lowered a little.
    constexpr double JUST_UNDER = 1.0 - 1e-15;
    auto falling = [](float logit) { return ~ordered(logit); };
    auto by_weight = [&](float logit) { return kept.mass_of(logit); };
    if (draw.top_k > 0 && draw.top_k < (unsigned)vocabulary) {
        auto by_count = [&](float logit) { return (mass)kept.keeps(logit); };
        unsigned key = select_key(bins, kept.logits, vocabulary, falling, by_count, 0.0, draw.top_k - 1);
        kept.floor = from_ordered(~key);
    }
    if (draw.top_p < 1.0f) {
        unsigned key = select_key(bins, kept.logits, vocabulary, falling, by_weight, draw.top_p * JUST_UNDER, 0);
        kept.floor = from_ordered(~key);
    }
    if (draw.min_p > 0.0f) kept.floor = fmaxf(kept.floor, kept.largest + draw.temperature * logf(draw.min_p));
    if (draw.typical_p < 1.0f) {
        float total = 0.0f;
        float moment = 0.0f;
        FOR_EACH_TOKEN(vocabulary) {
            float weight = kept.weight(kept.logits[token]);
            total += weight;
            moment += weight > 0.0f ? weight * kept.log_weight(kept.logits[token]) : 0.0f;
        }
        kept.mean = block_reduce<Sum>((double)moment) / block_reduce<Sum>((double)total);
        auto nearest = [&](float logit) { return ordered(kept.distance(logit)); };
        unsigned key = select_key(bins, kept.logits, vocabulary, nearest, by_weight, draw.typical_p * JUST_UNDER, 0);
        kept.reach = from_ordered(key);
    }
}

// Copies the logits to `edited`, with the biases, then the penalties, then the mask of allowed tokens.
DEVICE void apply_edits(const Draw& draw, const unsigned* lists, const float* logits, int vocabulary, float* edited) {
    // A token that is ruled out stays so under every bias and penalty, so the mask may as well come first.
    FOR_EACH_TOKEN(vocabulary) {
        bool is_allowed = draw.allowed == NONE || lists[draw.allowed + token / 32] >> token % 32 & 1;
        edited[token] = is_allowed ? logits[token] : MINUS_INFINITY;
    }
    __syncthreads();
    FOR_EACH_IN_BLOCK(index, draw.bias_count) {
        const unsigned* entry = lists + draw.biases + 2 * index;
        edited[entry[0]] += __uint_as_float(entry[1]);
    }
    __syncthreads();
    FOR_EACH_IN_BLOCK(index, draw.count_count) {
        const unsigned* entry = lists + draw.counts + 2 * index;
        float logit = edited[entry[0]];
        logit = logit < 0.0f ? logit * draw.repetition_penalty : fminf(logit / draw.repetition_penalty, LARGEST_FLOAT);
        edited[entry[0]] = logit - (draw.frequency_penalty * entry[1] + (entry[1] > 0 ? draw.presence_penalty : 0.0f));
    }
    __syncthreads();
}

// Writes the token's log-probability, its rank, a count, and that many of the likeliest tokens with their
// log-probabilities.
DEVICE void write_score(const Distribution& kept, int vocabulary, unsigned drawn, unsigned top, float* out) {
    const float own = kept.logits[drawn];
    float total = 0.0f;
    int ahead = 0;
    // The best of this thread's tokens that has not been reported.
    unsigned long long best = 0;
    FOR_EACH_TOKEN(vocabulary) {
        float logit = kept.logits[token];
        total += kept.weight(logit);
        ahead += kept.keeps(logit) && logit > own;
        if (kept.keeps(logit)) best = Max()(best, Candidate::of(logit, token).word);
    }
    const float log_total = logf(block_reduce<Sum>((double)total));
    ahead = block_reduce<Sum>(ahead);
    unsigned count = 0;
    for (; count < top; count++) {
        const Candidate next = {block_reduce<Max>(best)};
        if (next.word == 0) break;
        if (threadIdx.x == 0) out[3 + 2 * count] = next.token();
        if (threadIdx.x == 0) out[4 + 2 * count] = kept.log_weight(next.logit()) - log_total;
        // The warp of the thread that had it finds that thread's next best.
        const unsigned owner = next.token() % blockDim.x;
        if (owner / 32 != threadIdx.x / 32) continue;
        unsigned long long following = 0;
        for (int token = owner + threadIdx.x % 32 * blockDim.x; token < vocabulary; token += 32 * blockDim.x) {
            unsigned long long word = Candidate::of(kept.logits[token], token).word;
            if (kept.keeps(kept.logits[token]) && word < next.word) following = Max()(following, word);
        }
        following = warp_reduce<Max>(following);
        if (threadIdx.x == owner) best = following;
    }
    if (threadIdx.x != 0) return;
    out[0] = kept.log_weight(own) - log_total;
    out[1] = 1 + ahead;
    out[2] = count;
}

// A block has at least two warps, and a row of `copies` to edit its logits in. A row of `out` is the token and its
// score. The token also goes to `drawn`, if that is not null, for the next step to look up; a failed draw leaves 0
// there.
KERNEL(1024) draw_tokens(const float* logits, int vocabulary, const Draw* draws, const unsigned* lists, float* copies,
                         unsigned* drawn, float* out, int out_stride) {
    const Draw& draw = draws[blockIdx.x];
    logits += (offset)draw.row * vocabulary;
    out += (offset)blockIdx.x * out_stride;
    Candidate best = likeliest(logits, vocabulary);
    const Distribution raw = {logits, best.logit(), 1.0f};
    Distribution kept = raw;
    float failure = fabsf(raw.largest) < -MINUS_INFINITY ? 0.0f : NOT_FINITE;
    if (!failure && (draw.bias_count || draw.count_count || draw.allowed != NONE)) {
        float* edited = copies + (offset)blockIdx.x * vocabulary;
        apply_edits(draw, lists, logits, vocabulary, edited);
        best = likeliest(edited, vocabulary);
        kept = {edited, best.logit(), 1.0f};
        failure = fabsf(kept.largest) < -MINUS_INFINITY ? 0.0f : ALL_RULED_OUT;
    }
    if (failure) {
        if (threadIdx.x == 0) out[0] = failure;
        if (threadIdx.x == 0 && drawn) drawn[blockIdx.x] = 0;
        return;
    }

    unsigned token = draw.given_token == NONE ? best.token() : draw.given_token;
    if (draw.given_token == NONE && draw.temperature > 0.0f) {
        kept.inverse_temperature = 1.0f / draw.temperature;
        apply_filters(draw, vocabulary, kept);
        const double uniform = (draw.uniform_high + draw.uniform_low / 4294967296.0) / 4294967296.0;
        mass remaining = 0;
        token = search(vocabulary, [&](int item) { return kept.mass_of(kept.logits[item]); }, uniform, remaining);
    }
    if (threadIdx.x == 0) out[0] = token;
    if (threadIdx.x == 0 && drawn) drawn[blockIdx.x] = token;
    if (!draw.scores_processed) kept = raw;
    if (draw.top != NONE) write_score(kept, vocabulary, token, draw.top, out + 1);
}
