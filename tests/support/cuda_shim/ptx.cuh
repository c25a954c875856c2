// The instructions that the kernels write in PTX, as NVIDIA's PTX manual defines them ("Warp Level Matrix
// Multiply-Accumulate Instructions", and cp.async under "Data Movement and Conversion Instructions").
#include <deque>

DEVICE float widen_f16(unsigned short bits) { return fibres::reinterpret<_Float16>(bits); }

DEVICE unsigned short round_f16(float value) { return fibres::reinterpret<unsigned short>((_Float16)value); }

DEVICE unsigned round_bf16_pair(float low, float high) {
    auto round = [](float value) {
        unsigned bits = fibres::reinterpret<unsigned>(value);
        return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round(low) | round(high) << 16;
}

DEVICE float power_of_two(float exponent) { return exponent < -126.0f ? 0.0f : std::exp2(exponent); }

// Element `index` of a fragment, from the register that has it.
DEVICE float element(unsigned pair, int index) {
    unsigned short bits = index % 2 ? pair >> 16 : pair;
    return STORED == BF16 ? __uint_as_float((unsigned)bits << 16) : widen_f16(bits);
}

// mma.sync.aligned.m16n8k16.row.col, with the manual's formulas for the place of each element of a fragment.
DEVICE void multiply_tiles(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    static float left[2][16][16], right[2][16][8];
    int turn = fibres::all[threadIdx.x].exchanges++ % 2, group = threadIdx.x % 32 >> 2, in_group = threadIdx.x % 4;
    for (int i = 0; i < 8; i++) {
        int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
        left[turn][row][in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = element(a[i / 2], i);
    }
    for (int i = 0; i < 4; i++) right[turn][in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = element(i < 2 ? b0 : b1, i);
    __syncwarp();
    for (int i = 0; i < 4; i++) {
        for (int k = 0; k < 16; k++) c[i] += left[turn][i < 2 ? group : group + 8][k] * right[turn][k][in_group * 2 + (i & 1)];
    }
}

// ldmatrix.sync.aligned.m8n8.x4
DEVICE void load_matrices(unsigned (&out)[4], const void* row, bool transposed) {
    if ((std::size_t)row % 16) fault("ldmatrix is given a row that is not aligned");
    const unsigned short* const* rows = fibres::exchange((const unsigned short*)row);
    int lane = threadIdx.x % 32;
    for (int matrix = 0; matrix < 4; matrix++) {
        auto element = [&](int r, int column) { return transposed ? rows[8 * matrix + column][r] : rows[8 * matrix + r][column]; };
        out[matrix] = element(lane / 4, lane % 4 * 2) | (unsigned)element(lane / 4, lane % 4 * 2 + 1) << 16;
    }
}

DEVICE void load_tiles(unsigned (&out)[4], const void* row) { load_matrices(out, row, false); }
DEVICE void load_tiles_transposed(unsigned (&out)[4], const void* row) { load_matrices(out, row, true); }

// cp.async: until its thread waits, the target holds NaN, so both reading it early and overwriting it early show.
using Copies = std::vector<std::pair<void*, const void*>>;
static Copies open_copies[1024];
static std::deque<Copies> committed_copies[1024];

DEVICE void copy_ahead(void* to, const void* from, bool wanted) {
    static const char zeros[16] = {};
    if (((std::size_t)to | (std::size_t)from) % 16) fault("cp.async is given an address that is not aligned");
    *(const volatile char*)from;
    std::memset(to, 0xff, 16);
    open_copies[threadIdx.x].push_back({to, wanted ? from : zeros});
}

DEVICE void commit_copies() { committed_copies[threadIdx.x].push_back(std::exchange(open_copies[threadIdx.x], {})); }

template <int PENDING> DEVICE void await_copies() {
    for (auto& groups = committed_copies[threadIdx.x]; groups.size() > PENDING; groups.pop_front()) {
        for (auto [to, from] : groups.front()) std::memcpy(to, from, 16);
    }
}

DEVICE void* global_pointer(unsigned long long address) { return (void*)address; }
DEVICE uint4 load_streaming(const void* from) { return *(const uint4*)from; }
