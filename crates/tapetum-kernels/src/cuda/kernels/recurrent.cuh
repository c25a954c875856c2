// Recurrent layers. Block x is a segment of the batch. The block of a sequence's first segment does all of that
// sequence's segments, in order, and the other blocks have nothing to do.

constexpr unsigned NO_SLOT = 0xffffffffu;
constexpr int MAX_TAPS = 4;
constexpr int MAX_DELTA_HEAD_SIZE = 128;

struct StateSegment {
    int first_row, end_row;
    // `from` is NO_SLOT at the start of a sequence.
    unsigned from, to;
};

// Whether a segment goes on with the sequence of the one before it.
DEVICE bool follows(const StateSegment* segments, int index) {
    return index > 0 && index < (int)gridDim.x && segments[index].from == segments[index - 1].to;
}

// A thread has one channel. A slot holds its latest inputs as [taps - 1, channels], the oldest first. A convolution with
// fewer than MAX_TAPS taps gets zeros for its first weights.
KERNEL(128) convolve(Values in, int stride, Values weights, int taps, int channels, int activation,
                     const StateSegment* segments, float* slots, offset slot_stride, Values out) {
    const int channel = blockIdx.y * blockDim.x + threadIdx.x;
    if (channel >= channels || follows(segments, blockIdx.x)) return;
    const int unused = MAX_TAPS - taps;
    const unsigned from = segments[blockIdx.x].from;

    float weight[MAX_TAPS];
    float window[MAX_TAPS];
    UNROLL for (int tap = 0; tap < MAX_TAPS; tap++) {
        const int at = (tap - unused) * channels + channel;
        const bool is_kept = tap >= unused && tap < MAX_TAPS - 1 && from != NO_SLOT;
        weight[tap] = tap >= unused ? weights.get(at) : 0.0f;
        window[tap] = is_kept ? slots[from * slot_stride + at] : 0.0f;
    }

    int index = blockIdx.x;
    do {
        const StateSegment segment = segments[index];
        for (int row = segment.first_row; row < segment.end_row; row++) {
            window[MAX_TAPS - 1] = in.get((offset)row * stride + channel);
            float sum = 0.0f;
            UNROLL for (int tap = 0; tap < MAX_TAPS; tap++) sum += weight[tap] * window[tap];
            out.set((offset)row * channels + channel, activate(activation, sum));
            UNROLL for (int tap = 0; tap < MAX_TAPS - 1; tap++) window[tap] = window[tap + 1];
        }
        UNROLL for (int tap = 0; tap < MAX_TAPS - 1; tap++) {
            if (tap >= unused) slots[segment.to * slot_stride + (tap - unused) * channels + channel] = window[tap];
        }
    } while (follows(segments, ++index));
}

// As in PyTorch, it is the identity above 20.
DEVICE float softplus(float x) { return x > 20.0f ? x : log1pf(expf(x)); }

// A column of a head's state is shared by this many neighbouring threads, so that each one's part fits in registers.
constexpr int THREADS_PER_COLUMN = 4;
constexpr int STATE_PART = MAX_DELTA_HEAD_SIZE / THREADS_PER_COLUMN;

DEVICE float sum_over_column(float x) { return warp_reduce<Sum>(x, THREADS_PER_COLUMN); }

// Block y is a value head, and block z a run of its columns. The state stays in registers while the tokens pass, and a slot
// holds the states as [head, key_size, value_size]. Keys and queries are padded with zeros, so the loops have a constant
// length. Threads beyond the last column take part in the sums, and write nothing.
KERNEL(MAX_DELTA_HEAD_SIZE) delta_rule(Values fused, Values gates, int gate_stride, Values decay, int key_heads, int key_size,
                                       int value_size, float epsilon, const StateSegment* segments, float* slots,
                                       offset slot_stride, Values out) {
    __shared__ float query[MAX_DELTA_HEAD_SIZE];
    __shared__ float key[MAX_DELTA_HEAD_SIZE];
    if (follows(segments, blockIdx.x)) return;
    const int head = blockIdx.y;
    const int heads = gridDim.y;
    const int column = (blockIdx.z * blockDim.x + threadIdx.x) / THREADS_PER_COLUMN;
    const int lane = threadIdx.x % THREADS_PER_COLUMN;
    const bool has_column = column < value_size;
    const int key_width = key_heads * key_size;
    const int value_width = heads * value_size;
    const int query_column = head / (heads / key_heads) * key_size;
    const float rate = decay.get(head);
    const float bias = decay.get(heads + head);
    slots += head * key_size * value_size + column;

    const unsigned from = segments[blockIdx.x].from;
    float state[STATE_PART];
    UNROLL for (int own = 0; own < STATE_PART; own++) {
        const int at = own * THREADS_PER_COLUMN + lane;
        state[own] = has_column && at < key_size && from != NO_SLOT ? slots[from * slot_stride + at * value_size] : 0.0f;
    }

    int index = blockIdx.x;
    do {
        const StateSegment segment = segments[index];
        for (int row = segment.first_row; row < segment.end_row; row++) {
            const offset first = (offset)row * (2 * key_width + value_width);
            __syncthreads();
            FOR_EACH_IN_BLOCK(at, MAX_DELTA_HEAD_SIZE) {
                query[at] = at < key_size ? fused.get(first + query_column + at) : 0.0f;
                key[at] = at < key_size ? fused.get(first + key_width + query_column + at) : 0.0f;
            }
            __syncthreads();

            // Every column sums the squares for itself, which costs less than two more barriers.
            float query_squares = 0.0f;
            float key_squares = 0.0f;
            float recalled = 0.0f;
            UNROLL for (int own = 0; own < STATE_PART; own++) {
                const int at = own * THREADS_PER_COLUMN + lane;
                query_squares += query[at] * query[at];
                key_squares += key[at] * key[at];
                recalled += state[own] * key[at];
            }
            const float query_scale = 1.0f / sqrtf((sum_over_column(query_squares) + epsilon) * key_size);
            const float key_scale = 1.0f / sqrtf(sum_over_column(key_squares) + epsilon);
            const float strength = 1.0f / (1.0f + expf(-gates.get((offset)row * gate_stride + head)));
            const float kept = expf(-rate * softplus(gates.get((offset)row * gate_stride + heads + head) + bias));
            const float value = has_column ? fused.get(first + 2 * key_width + head * value_size + column) : 0.0f;
            const float change = (value - kept * key_scale * sum_over_column(recalled)) * strength * key_scale;

            float answer = 0.0f;
            UNROLL for (int own = 0; own < STATE_PART; own++) {
                const int at = own * THREADS_PER_COLUMN + lane;
                state[own] = state[own] * kept + key[at] * change;
                answer += state[own] * query[at];
            }
            answer = sum_over_column(answer) * query_scale;
            if (has_column && lane == 0) out.set((offset)row * value_width + head * value_size + column, answer);
        }
        UNROLL for (int own = 0; own < STATE_PART; own++) {
            const int at = own * THREADS_PER_COLUMN + lane;
            if (has_column && at < key_size) slots[segment.to * slot_stride + at * value_size] = state[own];
        }
    } while (follows(segments, ++index));
}
