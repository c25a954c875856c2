// CUDA's language on the host: each thread of a block is a fibre, and blocks run one after another.
//
// A warp runs all the way to a barrier before the next warp starts, so a missing barrier gives a wrong result.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>
#include <vector>

#include "kernel.h"

#define __device__
#define __forceinline__ inline
#define __global__
#define __launch_bounds__(...)
#define __shared__ static

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
using std::max;
using std::min;

static dim3 threadIdx, blockIdx, blockDim, gridDim;

[[noreturn]] static void fault(const char* problem) {
    std::fprintf(stderr, "shim: %s\n", problem);
    std::abort();
}

namespace fibres {

enum State { AT_BARRIER, IN_WARP, DONE };

struct Fibre {
    jmp_buf place;
    bool started;
    State state;
    // Exchanges so far. Two buffers take turns, so that one stop is enough for each.
    unsigned exchanges;
};

static Fibre all[1024];
static jmp_buf scheduler;
static void (*body)();

static void stop(State state) {
    Fibre& own = all[threadIdx.x];
    own.state = state;
    if (!_setjmp(own.place)) _longjmp(scheduler, 1);
}

static void serve() {
    for (;;) {
        body();
        stop(DONE);
    }
}

__attribute__((noinline)) static void resume(unsigned thread) {
    threadIdx.x = thread;
    if (_setjmp(scheduler)) return;
    if (std::exchange(all[thread].started, true)) _longjmp(all[thread].place, 1);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {std::malloc(64 << 10), 0, 64 << 10};
    makecontext(&context, serve, 0);
    setcontext(&context);
}

// True if the warp has stopped at a barrier, and false if it has ended.
static bool run_warp(unsigned first) {
    for (;;) {
        unsigned counts[3] = {};
        for (unsigned thread = first; thread < first + 32; thread++) {
            if (all[thread].state != DONE) resume(thread);
            counts[all[thread].state]++;
        }
        if (counts[IN_WARP] == 0) return counts[AT_BARRIER] > 0;
        if (counts[IN_WARP] != 32) fault("only a part of a warp has reached an instruction for all of it");
    }
}

static void run_block() {
    for (unsigned thread = 0; thread < blockDim.x; thread++) all[thread].state = AT_BARRIER, all[thread].exchanges = 0;
    for (bool waiting = true; std::exchange(waiting, false);) {
        for (unsigned first = 0; first < blockDim.x; first += 32) waiting |= run_warp(first);
    }
}

// Gives each lane of the warp every lane's value.
template <typename T> static const T* exchange(T value) {
    static T values[2][32];
    T* turn = values[all[threadIdx.x].exchanges++ % 2];
    turn[threadIdx.x % 32] = value;
    stop(IN_WARP);
    return turn;
}

template <typename To, typename From> static To reinterpret(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

template <auto kernel, typename... Arguments, std::size_t... index>
static Kernel describe(const char* name, void (*)(Arguments...), std::index_sequence<index...>) {
    static const unsigned long long* words;
    auto run = [](dim3 grid, unsigned threads, const unsigned long long* arguments) {
        words = arguments, gridDim = grid, blockDim = {threads, 1, 1};
        body = [] { kernel(reinterpret<Arguments>(words[index])...); };
        // Backwards, since a card promises no order.
        for (blockIdx.z = grid.z; blockIdx.z--;)
            for (blockIdx.y = grid.y; blockIdx.y--;)
                for (blockIdx.x = grid.x; blockIdx.x--;) run_block();
    };
    return {name, sizeof...(Arguments), {sizeof(Arguments)...}, run};
}

template <auto kernel, typename... Arguments> static Kernel describe(const char* name, void (*pointer)(Arguments...)) {
    return describe<kernel>(name, pointer, std::index_sequence_for<Arguments...>{});
}

} // namespace fibres

static void __syncthreads() { fibres::stop(fibres::AT_BARRIER); }
static void __syncwarp() { fibres::stop(fibres::IN_WARP); }
template <typename T> static T __shfl_xor_sync(unsigned, T value, int mask) { return fibres::exchange(value)[threadIdx.x % 32 ^ mask]; }
static unsigned atomicAdd(unsigned* place, unsigned step) { return std::exchange(*place, *place + step); }
static float __uint_as_float(unsigned bits) { return fibres::reinterpret<float>(bits); }
static unsigned __float_as_uint(float value) { return fibres::reinterpret<unsigned>(value); }
static void sincospif(float half_turns, float* sine, float* cosine) { *sine = std::sin(M_PI * half_turns), *cosine = std::cos(M_PI * half_turns); }
static float __fdividef(float a, float b) { return a / b; }
